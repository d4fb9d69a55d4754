//! What a loop does for the store between requests. No step takes long or waits for another loop.

use super::Worker;
use super::compact::SPARE_PAGES;
use super::expire::Swept;
use super::room::RoomProgress;
use crate::store::gate::Exclusive;

/// The rounds of waiting that upkeep first allows others to leave the gate: about a millisecond.
const FIRST_CLOSING_ROUNDS: u32 = 160;
/// After this many ticks of failure, longer than one script takes, the wait grows until closing works.
const TICKS_OF_SHORT_WAITS: u32 = 60;
/// After a transaction, the lists that it grew are kept for this many ticks.
const TICKS_BEFORE_SHRINKING: u32 = 10;
const KEPT_CHANGES: usize = 64;
/// The process's heap is worth trimming once the store has shrunk by this much.
const TRIM_STEP_BYTES: usize = 16 << 20;

/// What is left to do, from the least to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Upkeep {
    Done,
    /// There is more, which waits for another thread. Come back in a millisecond or so.
    Stalled,
    Busy,
}

#[derive(Default)]
pub struct UpkeepState {
    /// How often closing the gate has failed since it last worked, and whether it has since the last tick.
    failed_closings: u32,
    has_failed_closing: bool,
    /// Zero once the lists that a large command grew have been freed.
    ticks_until_shrinking: u32,
    /// The most that the store has held since the heap was last trimmed for it, and what it held at the last tick.
    high_water_bytes: usize,
    last_used_bytes: usize,
}

impl UpkeepState {
    pub fn note_large_scope(&mut self) {
        self.ticks_until_shrinking = TICKS_BEFORE_SHRINKING;
    }
}

impl<'s> Worker<'s> {
    /// Call it about ten times a second. It gives back what an idle worker would otherwise sit on.
    pub fn tick(&mut self) {
        self.upkeep.has_failed_closing = false;
        self.age_goal();
        self.unwatch([]);
        self.start_relabelling();
        self.tick_compression();
        self.local.evictor.send_report();
        self.local.allocator.empty_caches();
        self.store.index.charge_new_levels(&mut self.local.allocator);
        if self.store.pool().surplus() > self.store.pool().limit_pages() as isize / 3 * 2 {
            self.local.shared.policy.set_running(false);
        }
    }

    /// Have one worker call it at each tick. Returns whether the store's shrinking has left much free on the process's heap.
    pub fn has_shrunk(&mut self) -> bool {
        let (state, used) = (&mut self.upkeep, self.store.pool().used_and_peak_bytes().0);
        let is_steady = std::mem::replace(&mut state.last_used_bytes, used) <= used;
        let has_shrunk = is_steady && used + TRIM_STEP_BYTES < state.high_water_bytes;
        state.high_water_bytes = if has_shrunk { used } else { state.high_water_bytes.max(used) };
        has_shrunk
    }

    /// Call it at each tick. Frees the lists of large commands that have ended, and returns whether there were any.
    pub fn release_lists(&mut self) -> bool {
        let is_idle = self.upkeep.ticks_until_shrinking == 1;
        self.upkeep.ticks_until_shrinking = self.upkeep.ticks_until_shrinking.saturating_sub(1);
        if is_idle {
            self.changes.shrink_to(KEPT_CHANGES);
            self.local.changes.shrink_to(KEPT_CHANGES);
            (self.spare_undo_log, self.held) = Default::default();
        }
        is_idle
    }

    /// Closing the gate holds up the other loops while it waits. So after a failure it is not tried until the command
    /// that caused it has ended, and then for a little longer, since loops that outnumber the cores are slow to leave.
    /// If long commands follow one another for seconds, the wait grows until it outlasts one.
    pub(super) fn try_close_gate(&mut self) -> Option<Exclusive<'s>> {
        if self.upkeep.has_failed_closing {
            return None;
        }
        self.lane_guard = None;
        let failures = self.upkeep.failed_closings;
        let longer = failures.min(2) + failures.saturating_sub(TICKS_OF_SHORT_WAITS);
        let is_hopeless = failures <= TICKS_OF_SHORT_WAITS && self.store.gate.has_slow_worker();
        let exclusive = if is_hopeless { None } else { self.store.gate.try_close(FIRST_CLOSING_ROUNDS + 16 * longer) };
        self.upkeep.has_failed_closing = exclusive.is_none();
        self.upkeep.failed_closings = if exclusive.is_none() { self.upkeep.failed_closings + 1 } else { 0 };
        exclusive
    }

    /// Whether flushed shards or large items wait for [`Self::upkeep_step`] to free them.
    #[inline]
    pub fn has_garbage(&self) -> bool {
        !self.local.shared.lazy_free.is_empty()
    }

    /// One bounded step of each kind of upkeep, for worker `owner` of `owners`, which share out the partitions.
    pub fn upkeep_step(&mut self, owner: usize, owners: usize) -> Upkeep {
        let left = self.if_gate_is_open(|worker| worker.upkeep_inside_gate(owner, owners));
        if owner == 0 {
            self.drop_unused_dictionaries();
        }
        if owner == 0
            && self.clock.now().has_reached(self.flush_at)
            && let Some(exclusive) = self.try_close_gate()
        {
            self.flush_if_due_while(exclusive);
            return Upkeep::Busy;
        }
        left.unwrap_or(Upkeep::Stalled)
    }

    fn upkeep_inside_gate(&mut self, owner: usize, owners: usize) -> Upkeep {
        let mut left = match self.pursue_goal(8) {
            RoomProgress::Ready | RoomProgress::Impossible => Upkeep::Done,
            RoomProgress::Blocked => Upkeep::Stalled,
            RoomProgress::UnderWay => Upkeep::Busy,
        };
        let mut is_busy = self.local.shared.lazy_free.free_step(&mut self.local.allocator) | self.relabel_step();
        is_busy |= self.expand_step();
        for partition in (owner..self.store.partitions.len()).step_by(owners) {
            is_busy |= self.expire_step(partition) != Swept::Nothing;
            left = left.max(self.capture_step(partition));
        }
        if owner == 0 {
            is_busy |= self.store.pool().shrink_step(self.clock.now().ms) | self.pay_debt_step();
            // Slots that wait to be freed lazily cannot be moved, so that comes first.
            is_busy = is_busy || self.compact_step(SPARE_PAGES) == Some(true);
        }
        self.local.allocator.end_command();
        if is_busy { Upkeep::Busy } else { left }
    }
}
