//! What has left the keyspace but is too large to free at once: flushed shards, and the extents of large items.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::index::Contents;
use super::item::Extent;
use super::memory::Allocator;
use crate::sys::sync::Lock;

/// A step frees about this many bytes of extents.
const STEP_BYTES: usize = 2 << 20;

pub enum Remains {
    Shard(Contents),
    Extents(Vec<Extent>),
}

#[derive(Default)]
pub struct Graveyard {
    remains: Lock<Vec<Remains>>,
    /// Includes what a worker has taken out to work on.
    count: AtomicUsize,
}

impl Graveyard {
    pub fn is_empty(&self) -> bool {
        self.count.load(Relaxed) == 0
    }

    pub fn bury(&self, remains: Remains) {
        self.count.fetch_add(1, Relaxed);
        self.remains.lock().push(remains);
    }

    /// Frees a small extent now, and leaves the rest of a large one for later.
    pub fn free_extent(&self, mut extent: Extent, allocator: &mut Allocator) {
        if !extent.free_step(allocator) {
            self.bury(Remains::Extents(vec![extent]));
        }
    }

    /// Frees a bounded amount. Returns whether there was any.
    pub fn free_step(&self, allocator: &mut Allocator) -> bool {
        let Some(remains) = (!self.is_empty()).then(|| self.remains.lock().pop()).flatten() else { return false };
        let mut extents = match remains {
            Remains::Shard(contents) => contents.free(allocator).into_all(allocator).collect(),
            Remains::Extents(extents) => extents,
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
            self.bury(Remains::Extents(extents));
        }
        self.count.fetch_sub(1, Relaxed);
        true
    }
}
