//! Maps keys to their items, under many locks.
//!
//! Each database is cut into shards by position. A shard is a lock and one small hashbrown table, which owns the slots
//! of its items: holding the lock is the only way to their bytes. Shards split as the keys grow in number, so no table
//! has more than about a thousand keys, and two loops seldom want the same lock.

mod contents;
mod directory;
mod partition;
mod shard;
mod untimed;

pub use contents::ShardContents;
pub use directory::Index;
pub use partition::Partition;
pub use shard::{FoundSlot, Locked, Shard, Stamp};
