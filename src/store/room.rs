//! Makes room before a write, and does the upkeep of a loop's partition.
//!
//! Both hold one lock at a time, so they can go to any shard. Nothing is evicted or moved during a command.

use super::WhenFull;
use super::access::Access;
use super::evict::Pressure;
use super::header::HEADER_BYTES;
use super::put::MAX_PAYLOAD_BYTES;
use super::shard::Shard;
use super::slots::{CLASS_BYTES, CLASSES, class_of};
use crate::sys::arena::PAGE_BYTES;

/// A debt of more pages than this is paid with recently used items, if no others come to hand.
const PATIENT_DEBT_PAGES: isize = 8;
/// How often a writer that could serve itself checks that its shard is not the smaller one.
const SHORTAGES_PER_COMPARISON: usize = 256;
/// The most steps of eviction or tidying under one hold of a lock.
const STEPS_PER_HOLD: usize = 128;
/// A writer that has to evict makes about this much room beyond its need.
const SPARE_BYTES: usize = 1024;

/// What a write needs: free slots of a class in its own shard, or the pages to make them.
#[derive(Clone, Copy)]
struct Need {
    class: usize,
    slots: usize,
}

impl Need {
    fn of(bytes: usize, when_full: WhenFull) -> Self {
        match bytes {
            0 => Self { class: 0, slots: 0 },
            1..=MAX_PAYLOAD_BYTES => {
                let late_fields = if when_full == WhenFull::Refuse { 16 } else { 0 };
                Self { class: class_of(HEADER_BYTES + late_fields + bytes), slots: 1 }
            }
            _ => Self { class: CLASSES - 1, slots: bytes.div_ceil(super::BLOCK_BYTES) },
        }
    }

    /// How many more pages must come free.
    #[inline]
    fn shortfall(self, shard: &Shard) -> isize {
        let slots = self.slots.saturating_sub(shard.slots.free_slots(self.class));
        slots.div_ceil(PAGE_BYTES / super::BLOCK_BYTES) as isize - shard.slots.pool.available()
    }
}

impl Shard {
    /// Frees memory until `done`, for a bounded number of steps. Returns whether it freed any.
    fn free_until(&mut self, pressure: Pressure, done: impl Fn(&Self) -> bool) -> bool {
        for step in 0..STEPS_PER_HOLD {
            let evicts = self.when_full == WhenFull::Evict;
            if done(self) || !(self.tidy_step(1) || evicts && self.evict_one(pressure).is_some()) {
                return step > 0;
            }
        }
        true
    }

    /// As `free_until` the need is met, and then evicts a few small items more for the next writers. Those are likely
    /// to be on other cores, which would each have to fetch the policy's state and the victim.
    fn free_for(&mut self, need: Need, pressure: Pressure) -> bool {
        let freed = self.free_until(pressure, |shard| need.shortfall(shard) <= 0);
        if self.when_full == WhenFull::Evict && need.slots == 1 {
            // The victims may be far larger than the write, so it is their bytes that count.
            let mut wanted = SPARE_BYTES;
            while wanted >= usize::from(CLASS_BYTES[need.class])
                && self.slots.pool.available() <= 0
                && let Some(bytes) = self.evict_one(pressure)
            {
                wanted = wanted.saturating_sub(bytes);
            }
        }
        freed
    }
}

impl Access<'_> {
    #[inline(always)]
    pub(super) fn is_short_of(&self, bytes: usize) -> bool {
        !self.store().has_room(bytes) && !self.is_atomic()
    }

    /// Frees memory until a write of `bytes` fits in the shard of the first of `operands`, which are sorted hashes.
    pub(super) fn make_room(&mut self, operands: &[u64], bytes: usize) {
        let (store, shards) = (self.store(), self.store().shard_count());
        let own = operands.first().map_or(self.rival, |&hash| self.number_of(hash));
        // Whatever is asked for, half the cache stays.
        let need = Need::of(bytes.min(store.memory_limit() / 2), store.when_full);
        let mut fruitless = 0;
        for round in 0.. {
            let shortfall = need.shortfall(self.shard_at(own));
            let urgent = shortfall > PATIENT_DEBT_PAGES;
            // Giving up leaves a small debt, which buys the next writers time to find better victims.
            let patience = if urgent || store.when_full == WhenFull::Refuse { 4 * shards + 64 } else { 1 };
            if shortfall <= 0 || fruitless >= patience {
                break;
            }
            self.shortages += 1;
            let pressure = Pressure { operands, urgent };
            let compare = round > 0 || urgent || self.shortages.is_multiple_of(SHORTAGES_PER_COMPARISON);
            let freed = match compare.then(|| self.larger_rival(own, fruitless > 0)).flatten() {
                Some(rival) => self.free_a_page(rival, pressure),
                None if urgent => self.free_a_page(own, pressure),
                None => self.shard_at(own).free_for(need, pressure),
            };
            fruitless = if freed { 0 } else { fruitless + 1 };
            if round > 0 {
                self.release();
            }
        }
    }

    /// The next shard in turn, if it has more items than `own`. Keys fall evenly, so equal counts mean equal ages.
    fn larger_rival(&mut self, own: usize, take_any: bool) -> Option<usize> {
        self.rival = (self.rival + 1) % self.store().shard_count();
        let items = self.shard_at(own).policy.items();
        let larger = self.shard_at(self.rival).policy.items() > items + items / 64;
        (larger || take_any).then_some(self.rival)
    }

    fn free_a_page(&mut self, number: usize, pressure: Pressure) -> bool {
        let shard = self.shard_at(number);
        let before = shard.slots.pages.len();
        let done = |shard: &Shard| shard.slots.pages.len() < before;
        // A page of the smallest items takes about a thousand evictions.
        (0..8).take_while(|_| shard.free_until(pressure, done)).count() > 0
    }

    /// Pays off whatever the last commands took beyond the limit.
    #[inline]
    pub fn settle(&mut self) {
        if self.must_evict() {
            self.make_room(&[], 0);
        }
        self.release();
    }

    #[inline]
    fn must_evict(&self) -> bool {
        self.store().pool.available() < 0 && self.store().when_full == WhenFull::Evict
    }

    /// One bounded step of upkeep on each shard that loop `owner` of `loops` owns. Returns whether more is to do.
    pub fn upkeep_step(&mut self, owner: usize, loops: usize) -> bool {
        let mut busy = false;
        for number in (owner..self.store().shard_count()).step_by(loops) {
            busy |= self.shard_at(number).upkeep_step();
        }
        self.release();
        if owner == 0 {
            busy |= self.store().pool.shrink_step() | self.must_evict();
            self.settle();
        }
        busy
    }
}
