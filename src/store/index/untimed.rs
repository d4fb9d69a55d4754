//! Remembers which parts of a shard's table hold no item with a deadline.
//!
//! A policy that evicts only items with a deadline would otherwise read hundreds of other items to find each one.
//! Invariant: no item in a marked run of buckets has a deadline. A run that is not marked may have none either.

use std::ops::Range;

/// How many buckets share a mark.
pub(super) const RUN_BUCKETS: usize = 32;

/// A bit for each run of buckets. A table has more runs than bits only if its shard cannot split, and those further
/// runs are never marked.
#[derive(Clone, Copy, Default)]
pub(super) struct UntimedRuns(u64);

#[inline(always)]
fn bit_of(bucket: usize) -> u64 {
    1_u64.unbounded_shl((bucket / RUN_BUCKETS) as u32)
}

impl UntimedRuns {
    #[inline(always)]
    pub fn contains(self, bucket: usize) -> bool {
        self.0 & bit_of(bucket) != 0
    }

    pub fn mark(&mut self, bucket: usize) {
        self.0 |= bit_of(bucket);
    }

    #[inline(always)]
    pub fn unmark(&mut self, bucket: usize) {
        self.0 &= !bit_of(bucket);
    }

    /// The runs that are not marked, in a table of so many buckets.
    pub fn others(self, buckets: usize) -> impl Iterator<Item = Range<usize>> {
        let starts = (0..buckets).step_by(RUN_BUCKETS).filter(move |&start| !self.contains(start));
        starts.map(move |start| start..buckets.min(start + RUN_BUCKETS))
    }
}
