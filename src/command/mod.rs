//! What commands mean, written once for all protocols. Where protocols differ, the difference is an argument.
//!
//! Unless it says otherwise, a function here runs in a scope that has its keys: see [`Context::with_key`].

pub(crate) mod algebra;
pub(crate) mod bitfield;
pub(crate) mod bits;
pub(crate) mod blocking;
pub(crate) mod byte_strings;
pub mod collection;
mod context;
pub mod counters;
pub(crate) mod cursor;
mod deferred;
pub(crate) mod digest;
pub(crate) mod float;
pub(crate) mod handover;
mod import;
pub mod keys;
pub(crate) mod keyspace;
pub(crate) mod lcs;
pub mod list;
pub(crate) mod login;
pub mod map;
pub(crate) mod members;
pub(crate) mod memcached;
pub(crate) mod number;
mod parking;
pub(crate) mod prefix;
pub(crate) mod pubsub;
mod pushes;
pub(crate) mod random;
pub(crate) mod read;
pub(crate) mod refresh;
mod replication;
pub mod restore;
mod sampling;
pub(crate) mod set;
pub(crate) mod sort;
pub(crate) mod sorted_set;
pub mod string;
pub(crate) mod survey;
pub(crate) mod tracking;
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
