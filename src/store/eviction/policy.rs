//! What all workers share of eviction: the epoch, the rent and the hand.

use std::ops::Range;
use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use super::rules::{Epoch, HandCounts, Landlord, Terms};
use crate::store::count::Padded;
use crate::store::key::{DATABASES, POSITIONS, Point};
use crate::sys::lock::Lock;

/// A lap of the hand passes over the shards this often, and takes one in so many of each one's buckets every time.
/// Emptying whole shards in turn would have the others' tables grow meanwhile.
pub const PASSES: usize = 8;
/// About the most evictable items in one worker's stretch of a pass.
const STRETCH_ITEMS: usize = 1024;
/// Workers report their writes often enough that the unreported bytes stay below an epoch's divided by this.
const REPORTS_PER_EPOCH: i64 = 16;
/// Set beside the epoch while the cache is too empty for ages to matter.
const IS_STOPPED: u8 = 0x80;

/// What a worker has seen since it last reported.
#[derive(Default)]
pub struct WorkerReport {
    pub items: isize,
    pub written_bytes: i64,
    pub hand_counts: HandCounts,
}

/// What a worker goes by until it next reports.
#[derive(Clone, Copy, Default)]
pub struct PolicyView {
    pub items: usize,
    /// It reports once it has written this much.
    pub report_bytes: i64,
}

/// One worker's part of a lap: the shards that start in a range, in one of the [`PASSES`].
#[derive(Clone, Default)]
pub struct Stretch {
    pub points: Range<Point>,
    pub pass: usize,
    pub terms: Terms,
}

pub struct Policy {
    /// Every write reads it, since even a worker that has long been idle must date its items right.
    epoch: Padded<AtomicU8>,
    state: Lock<PolicyState>,
}

#[derive(Default)]
pub struct PolicyState {
    landlord: Landlord,
    limit_bytes: usize,
    /// Whether some items are never evicted. The capacity is then what the hand finds of the others in a lap.
    is_partial: bool,
    lap_bytes: u64,
    /// How many times longer a stretch may be, because so few of the items that it passes can be evicted.
    sparseness: usize,
    is_running: bool,
    items: isize,
    hand: Point,
    pass: usize,
    loops: usize,
}

impl Policy {
    pub fn new(loops: usize) -> Self {
        Self { epoch: Padded(IS_STOPPED.into()), state: Lock::new(PolicyState { loops, ..PolicyState::default() }) }
    }

    /// The epoch of an item that is written now. There is none while so much memory is free that the item is sure of
    /// its stay anyway.
    #[inline(always)]
    pub fn epoch_of_writes(&self) -> Option<Epoch> {
        Some(self.epoch.0.load(Relaxed)).filter(|epoch| epoch & IS_STOPPED == 0).map(Epoch)
    }

    /// Read it after locking the items' shard. An item of a later epoch than this would look very old.
    pub fn epoch(&self) -> Epoch {
        Epoch(self.epoch.0.load(Relaxed) & !IS_STOPPED)
    }

    #[inline]
    pub fn set_running(&self, is_running: bool) {
        if self.epoch_of_writes().is_some() != is_running {
            self.visit(WorkerReport::default(), |state| state.is_running = is_running);
        }
    }

    pub fn set_limit(&self, limit_bytes: usize, is_partial: bool) {
        self.visit(WorkerReport::default(), |state| {
            (state.limit_bytes, state.is_partial, state.sparseness) = (limit_bytes, is_partial, 1);
            state.landlord.set_capacity(limit_bytes as u64);
        });
    }

    #[cold]
    pub(super) fn visit<R>(&self, report: WorkerReport, work: impl FnOnce(&mut PolicyState) -> R) -> (R, PolicyView) {
        let mut state = self.state.lock();
        state.items += report.items;
        state.lap_bytes += report.hand_counts.passed;
        state.landlord.count_written(report.written_bytes);
        let items = state.items();
        state.landlord.learn(report.hand_counts, items);
        let result = work(&mut state);
        let epoch = state.landlord.epoch().0 | if state.is_running { 0 } else { IS_STOPPED };
        if epoch != self.epoch.0.load(Relaxed) {
            self.epoch.0.store(epoch, Relaxed);
        }
        (
            result,
            PolicyView { items, report_bytes: state.landlord.epoch_bytes() / REPORTS_PER_EPOCH / state.loops as i64 },
        )
    }
}

impl PolicyState {
    fn items(&self) -> usize {
        self.items.max(1) as usize
    }

    /// Does nothing if `epoch` has ended meanwhile.
    pub fn end_epochs(&mut self, epoch: Epoch, count: u8) {
        if self.landlord.epoch() == epoch {
            self.landlord.end_epochs(count);
        }
    }

    /// `databases` has a bit for each that is in use.
    pub fn next_stretch(&mut self, databases: u16) -> Stretch {
        let later = u32::from(databases) >> self.hand.db();
        if later == 0 {
            self.end_pass();
            self.hand = Point::new((databases.trailing_zeros() as usize % DATABASES) as u8, 0);
        } else if later & 1 == 0 {
            self.hand = Point::new(self.hand.db() + later.trailing_zeros() as u8, 0);
        }
        // The rent is reviewed after each stretch, so all workers' stretches together are a small part of a lap.
        let items = (self.items() / 64 / self.loops).clamp(1, STRETCH_ITEMS * self.sparseness.max(1));
        let span = POSITIONS * (PASSES * items) as u64 / self.items() as u64;
        let end = Point::new(self.hand.db(), (self.hand.position() + span.max(1)).min(POSITIONS));
        let points = std::mem::replace(&mut self.hand, end)..end;
        Stretch { points, pass: self.pass, terms: self.landlord.terms(self.items()) }
    }

    fn end_pass(&mut self) {
        self.pass = (self.pass + 1) % PASSES;
        if self.pass == 0 {
            self.landlord.end_lap();
            let lap_bytes = std::mem::take(&mut self.lap_bytes);
            if self.is_partial && lap_bytes > 0 {
                self.landlord.set_capacity(lap_bytes.min(self.limit_bytes as u64));
                self.sparseness = self.limit_bytes / lap_bytes as usize;
            }
        }
    }
}
