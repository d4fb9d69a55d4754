//! What commands mean, written once for all protocols. Where protocols differ, the difference is an argument.

pub mod access;
pub mod bitfield;
pub mod bits;
pub mod collection;
mod context;
pub mod counters;
pub mod float;
pub mod glob;
pub mod keys;
pub mod lcs;
pub mod list;
pub mod map;
pub mod memcached;
pub mod number;
pub mod prefix;
mod sampling;
mod scouted;
pub mod string;

pub use context::{Context, Keys};

use crate::store::NoRoom;

/// Why a command changed nothing. Each protocol has its own words for these.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
// A whole word: as one byte it made a `Result<Entry, _>` be copied in pieces, which stalled every get.
#[repr(u64)]
pub enum Refusal {
    Missing,
    Exists,
    /// The item is not the one that the client last saw.
    Changed,
    /// The item is not one that the storage mode can work on.
    Declined,
    WrongType,
    NotANumber,
    /// The index names no place in the list.
    NoSuchIndex,
    Overflow,
    TooLarge,
    NoRoom,
    /// The operator has turned the command off.
    Disabled,
}

impl From<NoRoom> for Refusal {
    fn from(_: NoRoom) -> Self {
        Self::NoRoom
    }
}
