//! Chooses what to evict: S3-FIFO's idea without list pointers.
//!
//! A new item waits in a probation queue. If it is used there it joins the main set, which a CLOCK hand sweeps
//! page by page; otherwise it is evicted and leaves a ghost, and goes straight to the main set if it returns.
//! Returning ghosts also steer the queue's length, so that workloads ruled by recency get a long one.
//!
//! Until a shard first evicts there is no queue, and the hand's first lap stands in for it.
//! A queue entry outlives an item that moves or goes, so the item carries a ticket that names its entry.

use super::header::{self, Header};
use super::pool::Pool;
use super::queue::{Ghosts, Queue};
use super::shard::Shard;
use super::slots::Slot;

/// The most items that one search for a victim passes over.
const SEARCH_STEPS: usize = 256;
/// The least and the most that probation may hold, as a share of the items.
const PROBATION_SHARE: (f32, f32) = (0.03, 0.9);
const FIRST_PROBATION_SHARE: f32 = 0.1;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Filling,
    FirstLap,
    Steady,
}

#[derive(Default)]
#[repr(align(64))]
pub struct Policy {
    phase: Phase,
    queue: Queue,
    ghosts: Ghosts,
    /// Items and orphans in all, and those of them on probation.
    items: usize,
    pub on_probation: usize,
    probation_share: f32,
    /// Recent evictions from the main set as a share of all, to weigh the two kinds of ghost.
    main_eviction_share: f32,
    hand_page: usize,
    hand_index: usize,
}

impl Policy {
    pub fn clear(&mut self, pool: &Pool) {
        self.queue.clear(pool);
        self.ghosts.clear(pool);
        *self = Self::default();
    }

    pub fn pages(&self) -> usize {
        self.queue.pages() + self.ghosts.pages()
    }

    pub fn items(&self) -> usize {
        self.items
    }

    #[inline]
    pub fn forget(&mut self, item: Header) {
        self.items -= 1;
        self.on_probation -= usize::from(item.get(header::TICKET) != 0);
    }

    #[inline(always)]
    pub fn prefetch_ghost(&self, hash: u64) {
        self.ghosts.prefetch(hash);
    }

    /// A key came back, so the part that evicted it was too small. Each kind of ghost counts in inverse
    /// proportion to how many of its kind there are.
    fn learn(&mut self, from_main: bool) {
        let main = self.main_eviction_share.clamp(0.02, 0.98);
        let step = if from_main { -((1.0 - main) / main).max(1.0) } else { (main / (1.0 - main)).max(1.0) };
        let share = self.probation_share + step / self.items as f32;
        self.probation_share = share.clamp(PROBATION_SHARE.0, PROBATION_SHARE.1);
    }
}

fn ticket(serial: usize) -> u64 {
    serial as u64 % header::TICKET.max() + 1
}

/// What a search for a victim must leave alone, and how hard it tries.
#[derive(Clone, Copy)]
pub struct Pressure<'a> {
    /// The sorted hashes of the keys that the room is being made for.
    pub operands: &'a [u64],
    /// Take a recently used item rather than come back with none.
    pub urgent: bool,
}

impl Shard {
    /// Takes in a new item.
    #[inline]
    pub(super) fn enrol(&mut self, slot: Slot, hash: u64) {
        self.policy.items += 1;
        if self.policy.phase == Phase::Filling {
            return;
        }
        match self.policy.ghosts.take(hash) {
            Some(from_main) => self.policy.learn(from_main),
            None => {
                self.policy.on_probation += 1;
                self.queue(slot);
            }
        }
    }

    /// Puts an item on probation at the back of the queue.
    #[inline]
    pub(super) fn queue(&mut self, slot: Slot) {
        self.push(slot);
        // While nothing is evicted, only this keeps dead entries from piling up.
        if self.policy.queue.len() > 2 * self.policy.on_probation + 1024 {
            for _ in 0..2 {
                if let Some((slot, _)) = self.pop() {
                    self.push(slot);
                }
            }
        }
    }

    #[inline]
    fn push(&mut self, slot: Slot) {
        let serial = self.policy.queue.push(slot, &self.slots.pool);
        let bytes = self.slots.get_mut(slot);
        Header::read(bytes).with(header::TICKET, ticket(serial)).write(bytes);
    }

    /// Takes the queue's first entry, and returns its item if it still has one.
    #[inline]
    fn pop(&mut self) -> Option<(Slot, Header)> {
        let (slot, serial) = self.policy.queue.pop(&self.slots.pool)?;
        let header = self.slots.header_if_any(slot)?;
        (header.is_item() && header.get(header::TICKET) == ticket(serial)).then_some((slot, header))
    }

    /// Evicts one item and gives the bytes that it took, unless a bounded search finds none.
    pub(super) fn evict_one(&mut self, pressure: Pressure) -> Option<usize> {
        let policy = &mut self.policy;
        if policy.phase == Phase::Filling {
            (policy.phase, policy.probation_share) = (Phase::FirstLap, FIRST_PROBATION_SHARE);
        }
        policy.ghosts.resize_towards(policy.items, &self.slots.pool);
        // An item must be readable for a moment after it is stored, so the newest is never first to go.
        let share = if policy.phase == Phase::FirstLap { 0.98 } else { policy.probation_share };
        let kept = ((policy.items as f32 * share) as usize).max(1);
        let victim = (self.probation_victim(kept, pressure))
            .or_else(|| self.main_victim(pressure))
            .or_else(|| pressure.urgent.then(|| self.probation_victim(0, pressure))?);
        let (slot, hash) = victim?;
        let item = self.item(slot);
        let bytes = item.memory_bytes();
        let (from_main, fetched) = (item.header.get(header::TICKET) == 0, item.was_fetched());
        if self.has_expired(&item) || !self.is_live(slot, hash) {
            self.reclaim(slot, hash);
            return Some(bytes);
        }
        let (class, idle_secs) = (item.class(), item.idle_secs());
        self.tally.count_eviction(class, idle_secs, fetched);
        let policy = &mut self.policy;
        policy.ghosts.insert(hash, from_main);
        policy.main_eviction_share += (f32::from(from_main) - policy.main_eviction_share) / policy.items as f32;
        self.discard(slot, hash);
        Some(bytes)
    }

    fn probation_victim(&mut self, kept: usize, pressure: Pressure) -> Option<(Slot, u64)> {
        for _ in 0..SEARCH_STEPS {
            if self.policy.on_probation <= kept {
                break;
            }
            self.prefetch_queue();
            let Some((slot, header)) = self.pop() else { continue };
            let hits = header.get(header::HITS);
            if hits == 0 {
                let hash = self.hasher.of_item(self.slots.get(slot));
                if pressure.operands.binary_search(&hash).is_err() {
                    return Some((slot, hash));
                }
            }
            // Promotion spends a hit, or an item that was used in one short burst would outlast an extra lap.
            header.with(header::TICKET, 0).with(header::HITS, hits.saturating_sub(1)).write(self.slots.get_mut(slot));
            self.policy.on_probation -= 1;
        }
        None
    }

    /// Starts loading what the coming evictions will touch: first the item, later its index entry and ghost.
    #[inline]
    fn prefetch_queue(&self) {
        if let Some(far) = self.policy.queue.peek(12) {
            self.slots.prefetch_head(far);
        }
        if let Some(near) = self.policy.queue.peek(6) {
            self.prefetch_removal(near);
        }
    }

    #[inline]
    fn prefetch_removal(&self, slot: Slot) {
        if let Some(header) = self.slots.header_if_any(slot)
            && header.is_item()
            && header.get(header::HITS) == 0
        {
            let hash = self.hasher.of_item(self.slots.get(slot));
            self.databases[header.db()].index.prefetch(hash);
            self.policy.ghosts.prefetch(hash);
        }
    }

    fn main_victim(&mut self, pressure: Pressure) -> Option<(Slot, u64)> {
        let mut coldest: Option<(u64, Slot, u64)> = None;
        for _ in 0..SEARCH_STEPS {
            if self.policy.items == self.policy.on_probation {
                break;
            }
            let Some((slot, header)) = self.advance_hand() else { continue };
            let hits = header.get(header::HITS);
            if hits == 0 || pressure.urgent && coldest.is_none_or(|(least, ..)| hits < least) {
                let hash = self.hasher.of_item(self.slots.get(slot));
                if pressure.operands.binary_search(&hash).is_ok() {
                    continue;
                }
                if hits == 0 {
                    self.prefetch_removal(Slot::new(slot.page(), slot.index() + 4));
                    return Some((slot, hash));
                }
                coldest = Some((hits, slot, hash));
            }
            header.with(header::HITS, hits - 1).write(self.slots.get_mut(slot));
        }
        coldest.map(|(_, slot, hash)| (slot, hash))
    }

    /// Moves the hand by one slot or to the next page, and returns what it passed if that is a main item.
    #[inline]
    fn advance_hand(&mut self) -> Option<(Slot, Header)> {
        let policy = &mut self.policy;
        let slot = Slot::new(policy.hand_page, policy.hand_index);
        let Some(header) = self.slots.header_if_any(slot) else {
            (policy.hand_page, policy.hand_index) = (policy.hand_page + 1, 0);
            if policy.hand_page >= self.slots.page_bound {
                (policy.hand_page, policy.phase) = (0, Phase::Steady);
            }
            return None;
        };
        policy.hand_index += 1;
        self.slots.prefetch_head(Slot::new(slot.page(), slot.index() + 8));
        (header.is_item() && header.get(header::TICKET) == 0).then_some((slot, header))
    }
}
