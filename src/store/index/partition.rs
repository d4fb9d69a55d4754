//! The shards whose upkeep falls to one loop: the same run of positions in every database.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::directory::Index;
use super::shard::Shard;
use crate::store::key::{DATABASES, Point};
use crate::sys::lock::Lock;

/// A lap in search of expired items.
#[derive(Default)]
pub struct Sweep {
    pub next: Point,
    /// The items that it has looked at in vain, less some for each that had expired.
    pub wasted: isize,
}

pub struct Partition {
    positions: Range<u64>,
    /// Any worker that is short of memory may take a step of it.
    pub expiry: Lock<Sweep>,
    pub rests_until_ms: AtomicU64,
    /// Where a capture's walk goes on, while it has yet to end.
    pub capture: Lock<Option<Point>>,
}

impl Partition {
    pub fn new(index: &Index, number: usize, count: usize) -> Self {
        let (expiry, rests_until_ms, capture) = Default::default();
        Self { positions: index.partition(number, count), expiry, rests_until_ms, capture }
    }

    /// The partition's first point, from `point` on, whose shard `is_wanted`. `None` at the end of the last database.
    pub fn next_point(&self, mut point: Point, index: &Index, is_wanted: impl Fn(Shard) -> bool) -> Option<Point> {
        while usize::from(point.db()) < DATABASES {
            let (start, end) =
                (Point::new(point.db(), self.positions.start), Point::new(point.db(), self.positions.end));
            let found = index.skip_to(point.max(start)..end, &is_wanted);
            if found < end {
                return Some(found);
            }
            point = Point::new(point.db() + 1, 0);
        }
        None
    }
}
