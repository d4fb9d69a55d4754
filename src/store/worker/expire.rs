//! Removes expired items that nobody asks for. Each shard knows its earliest deadline, so most are passed over.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use smallvec::SmallVec;

use super::Worker;
use crate::clock::{Deadline, Now};
use crate::store::edit::{Entry, Role};
use crate::store::index::{Locked, Shard};
use crate::store::item::Item;
use crate::store::key::KeyId;

/// After a lap the sweep rests a millisecond for every so many items that it read in vain. This keeps
/// scattered deadlines from costing more than a few percent of a core.
const WASTED_PER_MS_OF_REST: isize = 2000;
/// An expired item pays for reading this many others, so the sweep does not rest while a tenth have expired.
const LOOKS_PER_FIND: isize = 10;
/// A step ends once it has freed this much, or passed this many shards that are not due.
const STEP_BYTES: usize = 2 << 20;
const STEP_SHARDS: usize = 4096;

/// What a step of a lap did.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Swept {
    /// No lap is under way or due.
    Nothing,
    InVain,
    Items,
}

impl Worker<'_> {
    /// Sweeps one shard of a partition.
    pub(super) fn expire_step(&mut self, partition: usize) -> Swept {
        let (partition, now) = (&self.store.partitions[partition].0, self.clock.now());
        if partition.rests_until_ms.load(Relaxed) > now.ms || self.local.role != Role::Primary {
            return Swept::Nothing;
        }
        let Some(mut walk) = partition.expiry.try_lock() else { return Swept::Nothing };
        let (passed, timeless) = (Cell::new(0), Cell::new(0));
        let ends_step = |shard: Shard| {
            timeless.set(timeless.get() + isize::from(shard.earliest() == Deadline::NEVER));
            now.has_reached(shard.earliest()) || passed.replace(passed.get() + 1) == STEP_SHARDS
        };
        let point = partition.next_point(walk.next, &self.store.index, ends_step);
        // Where keys have no deadlines, another lap is even less likely to pay.
        walk.wasted += passed.get() as isize / 2 + 2 * timeless.get();
        let Some(point) = point else {
            let rest_ms = (std::mem::take(&mut *walk).wasted / WASTED_PER_MS_OF_REST).max(0) as u64;
            // Every writer that evicts helps every partition, so together they make at most a lap each millisecond.
            let least_ms = if self.store.when_full().evicts() { self.store.loops() as u64 } else { 1 };
            partition.rests_until_ms.store(now.ms + rest_ms.max(least_ms), Relaxed);
            return Swept::Nothing;
        };
        let mut swept = Swept::InVain;
        walk.next = match self.store.index.try_lock(point) {
            Some(mut shard) if now.has_reached(shard.earliest()) => {
                let (before, is_finished) = (shard.len() as isize, self.sweep(&mut shard, now));
                walk.wasted += shard.len() as isize - LOOKS_PER_FIND * (before - shard.len() as isize);
                if before > shard.len() as isize {
                    swept = Swept::Items;
                }
                if is_finished { shard.end() } else { point }
            }
            _ => self.store.index.shard_and_range(point).1.end,
        };
        swept
    }

    /// Returns whether it has removed all that were due.
    fn sweep(&mut self, shard: &mut Locked, now: Now) -> bool {
        let (mut due, mut bytes, mut earliest) = (SmallVec::<[KeyId; 1024]>::new(), 0, Deadline::NEVER);
        let hasher = &self.store.shared.hasher;
        let is_finished = shard.visit_items(|item| {
            if now.has_reached(item.deadline()) {
                due.push(item.id(hasher));
                bytes += item.memory_bytes();
            } else {
                earliest = earliest.min(item.deadline());
            }
            (bytes < STEP_BYTES).then(|| item.header())
        });
        for key in due {
            let is_it = |item: Item| now.has_reached(item.deadline()) && item.id(hasher) == key;
            let bucket = shard.find_where(key, is_it).expect("the item was just seen");
            Entry::new(shard, bucket, key, &mut self.local).expire();
        }
        if is_finished {
            shard.set_earliest(earliest);
        }
        self.publish_changes_in(shard);
        is_finished
    }
}
