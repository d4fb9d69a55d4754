//! Makes room: after small writes, for the next ones, and before a large write that was refused for lack of it.
//!
//! Memory that loses nothing comes first: what is flushed or expired, and free slots that add up to a page.

use super::Worker;
use super::compact::SPARE_PAGES;
use super::evict::{Stuck, VictimSearch, Victims};
use super::expire::Swept;
use crate::store::edit::Role;
use crate::store::key::KeyId;
use crate::store::memory::{PAGE_COST, Spending, WhenFull};

/// The most steps that a request waits for before it gives way to others. That is under a millisecond.
const STEPS_PER_TURN: usize = 256;
/// After a small write, eviction gives up after this many steps unless the limit is passed. The next writer goes on.
const STEPS_PER_SMALL_WRITE: usize = 32;
/// Room that was made for a request is kept this many ticks for it.
const KEPT_TICKS: u32 = 2;
/// A request that has waited this many ticks for room takes it beyond the limit.
const LONGEST_WAIT_TICKS: u32 = 100;

/// After a page could not be emptied, eviction takes this many steps before another is tried.
const STEPS_WITHOUT_COMPACTION: u32 = 64;
/// A replica tries this many pages first. Its primary's evictions leave it holes, and its own would make it differ.
const REPLICA_COMPACTION_TRIES: usize = 32;
/// A command that adds keys to crowded shards splits one shard for every so many of those keys, and at least one.
const KEYS_PER_SPLIT: u32 = 256;

pub enum RoomProgress {
    Ready,
    UnderWay,
    /// It waits for other workers.
    Blocked,
    Impossible,
}

/// The claim that a refused command needs.
struct Goal {
    pages: usize,
    is_pledged: bool,
    is_reached: bool,
    ticks: u32,
}

#[derive(Default)]
pub struct RoomState {
    goal: Option<Goal>,
    pub search: VictimSearch,
    pub victims: Victims,
    /// The size class that compaction tries first, and the partition that is next looked at for expired items.
    pub next_class: usize,
    next_partition: usize,
    never_evicts: bool,
    steps_until_compaction: u32,
    /// How often the running transaction has been short of room.
    shortages: u32,
}

impl Worker<'_> {
    /// Returns the pages that the command took, and those that it was refused.
    pub(super) fn end_command(&mut self) -> (usize, usize) {
        let Spending { taken, refused, has_used_claim } = self.local.allocator.end_command();
        // Small writes may run between the making of room and the request that it was made for.
        let is_spent = has_used_claim || taken > 1;
        if is_spent && self.room.goal.as_ref().is_some_and(|goal| goal.is_reached) {
            self.drop_goal();
        }
        if is_spent && refused == 0 {
            self.room.shortages = 0;
        }
        (taken, refused)
    }

    pub(super) fn drop_goal(&mut self) {
        if let Some(goal) = self.room.goal.take().filter(|goal| goal.is_pledged) {
            self.store.pool().unpledge(goal.pages);
        }
        self.room.search = VictimSearch::default();
    }

    /// For filling the store at the start, when the caller chooses what to leave out.
    pub fn stop_evicting(&mut self) {
        self.room.never_evicts = true;
    }

    /// Whether a postponed command has yet to get its room.
    pub fn is_making_room(&self) -> bool {
        self.room.goal.as_ref().is_some_and(|goal| !goal.is_reached)
    }

    pub(super) fn age_goal(&mut self) {
        match &mut self.room.goal {
            Some(goal) if !goal.is_reached || goal.ticks < KEPT_TICKS => goal.ticks += 1,
            _ => {
                self.drop_goal();
                self.local.allocator.release_claim(0);
            }
        }
    }

    /// Frees some memory that no live item needs. Returns whether it did, or is at least getting somewhere.
    fn reclaim_step(&mut self) -> bool {
        self.local.shared.lazy_free.free_step(&mut self.local.allocator)
            || self.walk_flushed_step()
            || self.expire_some()
            || self.compact_some()
    }

    fn compact_some(&mut self) -> bool {
        if self.room.steps_until_compaction > 0 {
            self.room.steps_until_compaction -= 1;
            return false;
        }
        let tries = if self.local.serves_primary { REPLICA_COMPACTION_TRIES } else { 1 };
        for _ in 0..tries {
            match self.compact_step(1) {
                Some(true) => return true,
                Some(false) => {}
                None => return false,
            }
        }
        if self.store.when_full().evicts() {
            self.room.steps_until_compaction = STEPS_WITHOUT_COMPACTION;
        }
        false
    }

    /// A replica's loops cannot move the items that its link has locked, so only the link can tell that nothing but
    /// eviction is left. It may be down, though, when the limit is lowered.
    fn leaves_eviction_to_link(&self) -> bool {
        self.local.role == Role::Replica && !self.local.serves_primary && !self.store.pool().is_shrinking()
    }

    fn expire_some(&mut self) -> bool {
        // Owners look after their partitions a few times a second, so a writer that can evict need not visit them all.
        let partitions = self.store.partitions.len();
        let evicts = self.store.when_full().evicts();
        (0..if evicts { partitions.min(2) } else { partitions }).any(|_| {
            let mut swept = self.expire_step(self.room.next_partition);
            while swept == Swept::InVain && !evicts {
                swept = self.expire_step(self.room.next_partition);
            }
            self.room.next_partition = (self.room.next_partition + usize::from(swept == Swept::Nothing)) % partitions;
            swept == Swept::Items
        })
    }

    /// After a command: splits crowded shards, gives back the unused claim, and evicts until the next small write
    /// will find a slot and the margin is whole.
    pub(super) fn restore_margin(&mut self) {
        let (pool, when_full) = (self.store.pool(), self.store.when_full());
        if self.room.goal.is_none() {
            // With a page in hand, a cache that may refuse admits small writes without a visit to the pool.
            self.local.allocator.release_claim(usize::from(when_full.may_refuse()));
        }
        self.store.index.charge_new_levels(&mut self.local.allocator);
        self.if_gate_is_open(|worker| {
            worker.split_crowded();
            // Epochs start here. An earlier item is no longer young by the first eviction, as over half the limit follows it.
            if pool.surplus() < pool.limit_pages() as isize * 9 / 16 {
                worker.local.shared.policy.set_running(true);
            }
            if !when_full.evicts() || worker.room.never_evicts || worker.leaves_eviction_to_link() {
                return;
            }
            for step in 0.. {
                let is_short = pool.surplus() < 0 || pool.surplus() == 0 && worker.local.allocator.is_out_of_slots();
                let is_urgent = pool.is_in_debt();
                let gives_up = step >= STEPS_PER_SMALL_WRITE && !is_urgent || step >= 64 * STEPS_PER_TURN;
                let may_find = |worker: &Self| step < STEPS_PER_SMALL_WRITE || worker.has_evictable_items();
                if !is_short || gives_up || !(worker.reclaim_step() || may_find(worker) && worker.evict_step(is_urgent))
                {
                    break;
                }
            }
        });
        self.local.allocator.forget_exhausted();
        self.local.allocator.end_command();
    }

    fn split_crowded(&mut self) {
        while self.local.crowded != 0 {
            let db = self.local.crowded.trailing_zeros() as u8;
            self.local.crowded &= self.local.crowded - 1;
            for _ in 0..std::mem::take(&mut self.local.crowding[usize::from(db)]).div_ceil(KEYS_PER_SPLIT) {
                self.store.index.split_next(db, &self.local.shared.hasher, &mut self.local.allocator);
                if self.store.pool().is_in_debt() {
                    break;
                }
            }
        }
    }

    fn has_evictable_items(&self) -> bool {
        let mut databases = self.store.databases_in_use().map(|db| self.store.counts(db));
        match self.store.when_full() {
            WhenFull::Evict => databases.any(|counts| counts.keys() > 0),
            WhenFull::EvictExpiring => databases.any(|counts| counts.expiring() > 0),
            WhenFull::Refuse => false,
        }
    }

    /// One step towards the margin, for upkeep. Returns whether there was anything to do.
    pub(super) fn pay_debt_step(&mut self) -> bool {
        let is_short = self.store.pool().surplus() < 0;
        let evicts = is_short && !self.leaves_eviction_to_link() && self.has_evictable_items();
        let is_shrinking = is_short && self.store.pool().is_shrinking();
        is_shrinking && self.compact_tables_step(SPARE_PAGES)
            || is_short && self.reclaim_step()
            || evicts && self.evict_step(false)
    }

    /// For a command that took `taken` pages and was refused `refused` more. Its `operands` are not evicted.
    pub(super) fn make_room(
        &mut self,
        taken: usize,
        refused: usize,
        is_transaction: bool,
        operands: impl Iterator<Item = KeyId>,
    ) -> RoomProgress {
        let (limit, needed) = (self.store.pool().limit_pages(), taken + refused);
        self.enter_gate();
        if self.is_beyond_eviction(needed) {
            return self.reclaim_for(needed);
        }
        let most = if is_transaction { limit / 2 + limit / 16 } else { limit / 8 * 7 };
        if needed > most {
            self.room.shortages = 0;
            if self.room.goal.is_none() {
                self.local.allocator.release_claim(0);
            }
            return RoomProgress::Impossible;
        }
        self.local.shared.policy.set_running(true);
        let waiting = self.room.goal.as_ref().map_or(0, |goal| if goal.is_reached { 0 } else { goal.pages });
        // A transaction does not say how much more it will want. It gets a sixteenth more than it has taken, and a
        // larger share each time that it falls short, up to a half.
        let extra = if is_transaction { taken >> 4_u32.saturating_sub(self.room.shortages).max(1) } else { 0 };
        self.room.shortages += 1;
        let pages = (needed + extra).min(most);
        if pages > waiting {
            self.drop_goal();
            self.room.goal = Some(Goal { pages, is_pledged: false, is_reached: false, ticks: 0 });
        }
        self.room.search.spare(operands);
        self.pursue_goal(STEPS_PER_TURN)
    }

    /// Whether evicting all that may be evicted would not make room for so many pages. Such a write evicts nothing.
    fn is_beyond_eviction(&self, pages: usize) -> bool {
        let free_pages = self.store.pool().surplus() + self.local.allocator.claimed_pages() as isize;
        // One page is asked for by a write of any small size, which a single victim's slot may do for.
        let missing_bytes = if pages > 1 { (pages as isize - free_pages).max(0) as usize * PAGE_COST } else { 0 };
        self.store.when_full().may_refuse()
            && (!self.has_evictable_items() || missing_bytes > 0 && !self.expiring_items_reach(missing_bytes))
    }

    /// Without evicting. Whatever is freed may be just the slot that the command needs.
    fn reclaim_for(&mut self, pages: usize) -> RoomProgress {
        let mut has_freed = false;
        if pages * PAGE_COST <= self.store.memory_limit() {
            while !self.local.allocator.gather(pages) && self.reclaim_step() {
                has_freed = true;
            }
        }
        self.local.allocator.end_command();
        if self.local.allocator.claimed_pages() >= pages || has_freed && pages == 1 {
            return RoomProgress::Ready;
        }
        self.local.allocator.release_claim(0);
        RoomProgress::Impossible
    }

    pub(super) fn pursue_goal(&mut self, steps: usize) -> RoomProgress {
        let pool = self.store.pool();
        let Some(goal) = self.room.goal.as_mut().filter(|goal| !goal.is_reached) else { return RoomProgress::Ready };
        let (pages, is_overdue) = (goal.pages, goal.ticks > LONGEST_WAIT_TICKS);
        goal.is_pledged = goal.is_pledged || pool.pledge(pages);
        if !goal.is_pledged && !is_overdue {
            // What it has gathered so far could be what the others are waiting for.
            self.local.allocator.release_claim(0);
            return RoomProgress::Blocked;
        }
        for _ in 0..steps {
            if self.local.allocator.gather(pages) {
                return self.reach_goal();
            }
            let may_refuse = self.store.when_full().may_refuse();
            if self.reclaim_step() || (!may_refuse || self.has_evictable_items()) && self.evict_step(true) {
                continue;
            }
            self.local.allocator.empty_caches();
            // The search may have missed items that other workers were adding, or had picked as their own victims.
            let is_alone =
                pool.pledged() <= pages && !self.has_evictable_items() && self.local.shared.lazy_free.is_empty();
            let is_alone = is_alone && pool.claimed() <= self.local.allocator.claimed_pages() as isize;
            match self.room.search.start_again() {
                Stuck::OnLocks if !is_overdue => return RoomProgress::Blocked,
                Stuck::OnOperands => {}
                // The command tries again with what has come free, and is refused if there is still no room.
                _ if may_refuse && (is_overdue || !self.has_evictable_items()) => return self.reach_goal(),
                _ if !is_alone && !is_overdue => return RoomProgress::Blocked,
                // All that is left is the store's own state. A cache that evicts does not refuse.
                _ => {
                    self.local.allocator.force_claim(pages);
                    return self.reach_goal();
                }
            }
        }
        RoomProgress::UnderWay
    }

    fn reach_goal(&mut self) -> RoomProgress {
        self.room.goal.iter_mut().for_each(|goal| (goal.is_reached, goal.ticks) = (true, 0));
        self.local.allocator.end_command();
        RoomProgress::Ready
    }
}
