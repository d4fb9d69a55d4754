//! What a transaction keeps so that it can be undone. The worker replays it, since that takes the shards.
//!
//! An item is logged once, before its first change, and then marked as logged. An extent keeps its own old blocks,
//! and stays in its shard under its number until the transaction ends. So the log grows with what is touched, not with
//! the size of a collection.

use crate::clock::Deadline;
use crate::store::index::ShardContents;
use crate::store::key::{KeyId, Point};
use crate::store::usage::DatabaseCounts;
use crate::sys::slot::Slot;

/// An extent, by a key that leads to its shard and its number there.
#[derive(Clone, Copy)]
pub struct ExtentRef {
    pub owner: KeyId,
    pub number: u32,
}

pub enum UndoStep {
    Created(KeyId),
    /// With the item as it was.
    Changed(KeyId, Slot),
    Removed(KeyId, Slot),
    /// With its old deadline. The item is not marked, and no other has its id.
    Retimed(KeyId, Deadline),
    ExtentCreated(ExtentRef),
    ExtentEdited(ExtentRef),
    /// No item has it any more, and it is to be freed.
    ExtentRetired(ExtentRef),
    /// From the first place to the second. An empty one has taken its place.
    ExtentMoved(Box<[ExtentRef; 2]>),
    Flushed(Box<Flushed>),
}

/// About what the allocator takes for a box, and for an extent's own record of what to undo.
const BOX_BYTES: usize = 64;
const EXTENT_UNDO_BYTES: usize = 160;

impl UndoStep {
    /// What it keeps outside the pool.
    pub fn heap_bytes(&self) -> usize {
        size_of::<Self>()
            + match self {
                Self::ExtentCreated(_) | Self::ExtentEdited(_) => EXTENT_UNDO_BYTES,
                Self::ExtentMoved(_) => BOX_BYTES + EXTENT_UNDO_BYTES,
                Self::Flushed(flush) => 2 * BOX_BYTES + flush.shards.capacity() * size_of::<(Point, ShardContents)>(),
                _ => 0,
            }
    }
}

pub struct Flushed {
    pub db: u8,
    pub counts: DatabaseCounts,
    pub shards: Vec<(Point, ShardContents)>,
}
