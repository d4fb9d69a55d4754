//! Lazy freeing of what has left the keyspace but is too large to free at once: flushed shards, and the extents of
//! large items.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::index::ShardContents;
use super::item::Extent;
use super::memory::Allocator;
use crate::sys::lock::Lock;

/// A step frees about this many bytes of extents.
const STEP_BYTES: usize = 2 << 20;

pub enum Garbage {
    Shard(ShardContents),
    Extents(Vec<Extent>),
}

#[derive(Default)]
pub struct LazyFree {
    garbage: Lock<Vec<Garbage>>,
    /// Includes what a worker has taken out to work on.
    count: AtomicUsize,
}

impl LazyFree {
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub fn defer(&self, garbage: Garbage) {
        self.count.fetch_add(1, Relaxed);
        self.garbage.lock().push(garbage);
    }

    /// Frees a small extent now, and leaves the rest of a large one for later.
    pub fn free_extent(&self, mut extent: Extent, allocator: &mut Allocator) {
        if !extent.free_step(allocator) {
            self.defer(Garbage::Extents(vec![extent]));
        }
    }

    /// Frees a bounded amount. Returns whether there was any.
    pub fn free_step(&self, allocator: &mut Allocator) -> bool {
        let Some(garbage) = (!self.is_empty()).then(|| self.garbage.lock().pop()).flatten() else { return false };
        let mut extents = match garbage {
            Garbage::Shard(contents) => contents.free(allocator).into_all(allocator).collect(),
            Garbage::Extents(extents) => extents,
        };
        let mut freed = 0;
        while let Some(extent) = extents.last_mut().filter(|_| freed < STEP_BYTES) {
            freed += extent.memory_bytes() + 1024;
            if !extent.free_step(allocator) {
                break;
            }
            extents.pop();
        }
        if !extents.is_empty() {
            self.defer(Garbage::Extents(extents));
        }
        self.count.fetch_sub(1, Relaxed);
        true
    }
}
