//! What commands mean, written once for all protocols. Where protocols differ, the difference is an argument.
//!
//! Unless it says otherwise, a function here runs in a scope that has its keys: see [`Context::with_key`].

pub mod algebra;
pub mod bitfield;
pub mod bits;
pub mod blocking;
pub(crate) mod byte_strings;
pub mod collection;
mod context;
pub mod counters;
pub mod cursor;
mod deferred;
pub mod digest;
pub mod float;
pub mod handover;
mod import;
pub mod keys;
pub mod keyspace;
pub mod lcs;
pub mod list;
pub mod login;
pub mod map;
pub mod members;
pub mod memcached;
pub mod number;
mod parking;
pub mod prefix;
pub mod pubsub;
mod pushes;
pub mod random;
pub mod read;
pub mod refresh;
mod replication;
pub mod restore;
mod sampling;
pub mod set;
pub mod sort;
pub mod sorted_set;
pub mod string;
pub mod survey;
pub mod tracking;
mod upkeep;

pub use context::{Context, Keys, deadline_of_exptime};
pub use parking::Continuation;
pub use pushes::Reception;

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
    CollectionTooLarge,
    NoRoom,
    /// The operator has turned the command off.
    Disabled,
}

impl From<NoRoom> for Refusal {
    fn from(_: NoRoom) -> Self {
        Self::NoRoom
    }
}
