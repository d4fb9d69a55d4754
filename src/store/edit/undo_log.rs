//! What a transaction keeps so that it can be undone. The worker replays it, since that takes the shards.
//!
//! An item is logged once, before its first change, and then marked as journaled. An extent keeps its own old blocks,
//! and stays in its shard under its number until the transaction ends. So the log grows with what is touched, not with
//! the size of a collection.

use crate::store::index::Contents;
use crate::store::key::{KeyId, Point};
use crate::store::usage::Census;
use crate::sys::slot::Slot;

/// An extent, by a key that leads to its shard and its number there.
#[derive(Clone, Copy)]
pub struct ExtentRef {
    pub owner: KeyId,
    pub number: u32,
}

pub enum Step {
    Created(KeyId),
    /// With the item as it was.
    Changed(KeyId, Slot),
    Removed(KeyId, Slot),
    ExtentCreated(ExtentRef),
    ExtentEdited(ExtentRef),
    /// No item has it any more, and it is to be freed.
    ExtentRetired(ExtentRef),
    /// From the first place to the second. An empty one has taken its place.
    ExtentMoved(Box<[ExtentRef; 2]>),
    Flushed(Box<Flushed>),
}

pub struct Flushed {
    pub db: u8,
    pub census: Census,
    pub shards: Vec<(Point, Contents)>,
}
