//! Gets memory back without evicting: expired items, orphans of a flush, and half-empty pages.

use smallvec::SmallVec;

use super::header::{self, TAG_BLOCK};
use super::shard::Shard;
use super::slots::Slot;
use crate::clock::Deadline;

/// The most pages that one step passes over in search of a due one.
const SEARCH_PAGES: usize = 2048;
/// After a lap the sweep rests a millisecond for every so many items that it read in vain. This keeps
/// scattered deadlines from costing more than a few percent of a core.
const SURVIVORS_PER_MS_OF_REST: u64 = 4000;

/// A lap over the pages whose earliest deadline has passed.
#[derive(Default)]
pub struct Sweep {
    /// The next page, while a lap is under way.
    at: Option<usize>,
    survivors: u64,
    rests_until_ms: u64,
}

impl Shard {
    /// Removes an expired item or an orphan.
    pub(super) fn reclaim(&mut self, slot: Slot, hash: u64) {
        if self.is_live(slot, hash) {
            self.tally.expired += 1;
            self.tally.expired_unfetched += u64::from(!self.item(slot).was_fetched());
        }
        self.discard(slot, hash);
    }

    /// Starts a lap that, while there are orphans, looks into every page.
    pub(super) fn sweep_everything(&mut self) {
        self.sweep = Sweep { at: Some(0), ..Sweep::default() };
    }

    /// Does a bounded piece of work that frees memory and loses nothing. Returns whether there was any.
    /// Pages are compacted in classes with `spare_pages` pages' worth of free slots.
    #[inline]
    pub(super) fn tidy_step(&mut self, spare_pages: usize) -> bool {
        self.extents.free_step(&mut self.slots) || self.sweep_step() || self.compact_step(spare_pages)
    }

    fn sweep_step(&mut self) -> bool {
        let start = match self.sweep.at {
            Some(page) => page,
            None if self.slots.earliest.0 > self.now_ms || self.sweep.rests_until_ms > self.now_ms => return false,
            None => {
                self.slots.earliest = Deadline::NEVER;
                0
            }
        };
        let end = self.slots.page_bound.min(start + SEARCH_PAGES);
        for number in start..end {
            let Some(page) = self.slots.pages.get(number) else { continue };
            if page.earliest.0 <= self.now_ms || self.orphans > 0 {
                self.sweep.at = Some(number + 1);
                self.sweep_page(number);
                return true;
            }
            self.slots.earliest = self.slots.earliest.min(page.earliest);
        }
        self.sweep.at = (end < self.slots.page_bound).then_some(end);
        if self.sweep.at.is_none() {
            let rest_ms = std::mem::take(&mut self.sweep.survivors) / SURVIVORS_PER_MS_OF_REST;
            self.sweep.rests_until_ms = self.now_ms + rest_ms;
        }
        true
    }

    fn sweep_page(&mut self, number: usize) {
        let mut dead = SmallVec::<[(Slot, u64); 1024]>::new();
        let mut earliest = Deadline::NEVER;
        for index in 0..self.slots.pages[number].used_slots() {
            let slot = Slot::new(number, index);
            let item = self.item(slot);
            if !item.header.is_item() {
                continue;
            }
            let expired = self.has_expired(&item);
            if expired || self.orphans > 0 {
                let hash = self.hasher.of_item(item.bytes);
                if expired || !self.is_live(slot, hash) {
                    self.databases[item.header.db()].index.prefetch(hash);
                    dead.push((slot, hash));
                    continue;
                }
            }
            earliest = earliest.min(item.deadline());
            self.sweep.survivors += 1;
        }
        // Each item with blocks takes a while to free, so a page of them is done in several steps.
        let mut with_blocks = dead.iter().enumerate().filter(|(_, (slot, _))| self.item(*slot).extent().is_some());
        if let Some((cut, _)) = with_blocks.nth(4) {
            dead.truncate(cut);
            (self.sweep.at, earliest) = (Some(number), Deadline::PAST);
        } else {
            self.slots.earliest = self.slots.earliest.min(earliest);
        }
        self.slots.pages[number].earliest = earliest;
        dead.into_iter().for_each(|(slot, hash)| self.reclaim(slot, hash));
    }

    /// Empties one sparse page into the others of its class and gives it back.
    fn compact_step(&mut self, spare_pages: usize) -> bool {
        // Orphans must not move behind the sweep, and freeing them here could take the free slots away.
        if self.orphans > 0 {
            return false;
        }
        let Some(number) = self.slots.withdraw_sparse_page(spare_pages) else { return false };
        for index in 0..self.slots.pages[number].used_slots() {
            let from = Slot::new(number, index);
            let (header, size) = (self.item(from).header, self.slots.get(from).len());
            if !header.is_item() && header.get(header::TAG) != TAG_BLOCK {
                continue;
            }
            let to = self.slots.allocate(size);
            self.slots.copy(from, to, size);
            if header.is_item() {
                // The copy left behind must not answer to its old queue entry.
                header.with(header::TICKET, 0).write(self.slots.get_mut(from));
                self.item_moved(self.hasher.of_item(self.slots.get(to)), from, to);
            } else {
                self.extents.block_moved(&self.slots, to);
            }
        }
        self.slots.release(number);
        true
    }

    /// One bounded step of the owner's upkeep. Returns whether there was anything to do.
    pub(super) fn upkeep_step(&mut self) -> bool {
        let spare_pages = if self.slots.pool.available() > 0 { 4 } else { 2 };
        self.extents.shrink(&self.slots);
        self.tidy_step(spare_pages)
            || self.databases.iter_mut().any(|database| database.index.shrink_step(&self.slots, &self.hasher))
    }
}
