//! The pages of each size class. All workers share them, so the part-filled pages are as few with many loops as with
//! one. Workers come here for slots in batches.
//!
//! Invariant: a page with a free slot is in its class's `partial` list, except while it is withdrawn,
//! and a page with no slot in use goes back to the pool at once.

use std::sync::atomic::{AtomicIsize, AtomicU64, Ordering::Relaxed};

use slab::Slab;

use super::classes::{ALL_CLASSES, CLASS_BYTES, CLASSES};
use super::pool::Pool;
use crate::store::count::Padded;
use crate::sys::lock::Lock;
use crate::sys::slot::{Occupant, Slot, SlotPage, slots_per_page};

const FULL: u32 = u32::MAX;
const WITHDRAWN: u32 = u32::MAX - 1;

struct PageRecord {
    page: SlotPage,
    /// The page's place in `partial`, or one of the constants above.
    partial_at: u32,
}

#[derive(Default)]
struct ClassPages {
    /// A page's tag is its place here.
    pages: Slab<PageRecord>,
    /// Slots are taken from the last.
    partial: Vec<u32>,
    /// Free slots in the `partial` pages.
    free: usize,
}

pub struct Heap {
    pool: Pool,
    classes: [Padded<Lock<ClassPages>>; ALL_CLASSES],
    /// A bit for each movable class that has a page's worth of free slots.
    loose: Padded<AtomicU64>,
    /// The segments that replies share.
    pinned: Padded<AtomicIsize>,
}

/// A page from which no slot is taken, so that its occupants can be moved out. Pass it to [`Heap::restore`].
#[must_use]
pub struct Withdrawn {
    class: usize,
    tag: usize,
}

impl Withdrawn {
    pub fn class(&self) -> usize {
        self.class
    }
}

fn per_page(class: usize) -> usize {
    slots_per_page(CLASS_BYTES[class].into())
}

impl ClassPages {
    fn list(&mut self, tag: usize) {
        self.pages[tag].partial_at = self.partial.len() as u32;
        self.partial.push(tag as u32);
        self.free += self.pages[tag].page.free_slots();
    }

    fn unlist(&mut self, tag: usize, state: u32) {
        let at = std::mem::replace(&mut self.pages[tag].partial_at, state);
        self.free -= self.pages[tag].page.free_slots();
        self.partial.swap_remove(at as usize);
        if let Some(&moved) = self.partial.get(at as usize) {
            self.pages[moved as usize].partial_at = at;
        }
    }

    fn put(&mut self, slot: Slot, pool: &Pool) {
        let tag = slot.page_tag() as usize;
        let record = &mut self.pages[tag];
        record.page.put(slot);
        let is_empty = record.page.used_slots() == 0;
        match record.partial_at {
            WITHDRAWN => return,
            FULL => self.list(tag),
            _ => self.free += 1,
        }
        if is_empty {
            self.unlist(tag, FULL);
            self.release(tag, pool);
        }
    }

    fn release(&mut self, tag: usize, pool: &Pool) {
        pool.give(self.pages.remove(tag).page.into_page());
        if self.pages.capacity() > 64 + 8 * self.pages.len() {
            self.shrink();
        }
    }

    /// Frees the records of pages that have gone, since their memory no longer counts against the limit.
    #[cold]
    fn shrink(&mut self) {
        self.pages.compact(|record, _, tag| {
            match record.partial_at {
                // Whoever has withdrawn it knows it by its tag.
                WITHDRAWN => return false,
                FULL => {}
                at => self.partial[at as usize] = tag as u32,
            }
            record.page.set_tag(tag as u32);
            true
        });
        self.partial.shrink_to_fit();
    }
}

impl Heap {
    pub fn new(pool: Pool) -> Self {
        Self {
            pool,
            classes: std::array::from_fn(|_| Padded::default()),
            loose: Padded::default(),
            pinned: Padded::default(),
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    pub fn count_pinned(&self, segments: isize) {
        self.pinned.0.fetch_add(segments, Relaxed);
    }

    #[inline]
    pub fn pinned_segments(&self) -> usize {
        self.pinned.0.load(Relaxed).max(0) as usize
    }

    fn with_class<R>(&self, number: usize, work: impl FnOnce(&mut ClassPages) -> R) -> R {
        let mut class = self.classes[number].0.lock();
        let was_loose = class.free >= per_page(number);
        let result = work(&mut class);
        if number < CLASSES && was_loose != (class.free >= per_page(number)) {
            self.loose.0.fetch_xor(1 << number, Relaxed);
        }
        result
    }

    /// Hands out up to `most` free slots. If there are none, and `claim_page` claims one, it cuts a new page.
    pub fn take(&self, number: usize, most: usize, claim_page: impl FnOnce() -> bool, mut accept: impl FnMut(Slot)) {
        self.with_class(number, |class| {
            if class.partial.is_empty() && claim_page() {
                let tag = class.pages.vacant_key();
                let page = SlotPage::new(self.pool.take(), CLASS_BYTES[number].into(), tag as u32);
                class.pages.insert(PageRecord { page, partial_at: FULL });
                class.list(tag);
            }
            let mut wanted = most;
            while let Some(&tag) = class.partial.last().filter(|_| wanted > 0) {
                let page = &mut class.pages[tag as usize].page;
                let count = wanted.min(page.free_slots());
                (0..count).filter_map(|_| page.take()).for_each(&mut accept);
                (wanted, class.free) = (wanted - count, class.free - count);
                if page.free_slots() == 0 {
                    class.unlist(tag as usize, FULL);
                }
            }
        });
    }

    /// Returns how many pages that has freed.
    pub fn put(&self, number: usize, slots: impl IntoIterator<Item = Slot>) -> usize {
        self.with_class(number, |class| {
            let before = class.pages.len();
            slots.into_iter().for_each(|slot| class.put(slot, &self.pool));
            before - class.pages.len()
        })
    }

    /// Withdraws a sparse page from a class with `spare_pages` pages' worth of free slots or more, so that the
    /// others can take its contents. The search begins at class `first`.
    pub fn withdraw_sparse(&self, spare_pages: usize, first: usize) -> Option<Withdrawn> {
        let loose = self.loose.0.load(Relaxed);
        if loose == 0 {
            return None;
        }
        let mut classes = (first..CLASSES).chain(0..first).filter(|number| loose >> number & 1 != 0);
        classes.find_map(|number| self.withdraw_from(number, spare_pages))
    }

    /// As [`Self::withdraw_sparse`], for a page of the index.
    pub fn withdraw_sparse_tables(&self, spare_pages: usize) -> Option<Withdrawn> {
        (CLASSES..ALL_CLASSES).find_map(|number| self.withdraw_from(number, spare_pages))
    }

    fn withdraw_from(&self, number: usize, spare_pages: usize) -> Option<Withdrawn> {
        self.with_class(number, |class| {
            // The last page is being filled, and may be one that could not be emptied a moment ago.
            let (_, others) = class.partial.split_last().filter(|_| class.free >= per_page(number) * spare_pages)?;
            let sample = others.iter().step_by(others.len().div_ceil(16).max(1));
            let tag = *sample.min_by_key(|&&tag| class.pages[tag as usize].page.used_slots())? as usize;
            class.unlist(tag, WITHDRAWN);
            Some(Withdrawn { class: number, tag })
        })
    }

    pub fn occupants(&self, page: &Withdrawn, list: &mut Vec<Occupant>) {
        self.with_class(page.class, |class| list.extend(class.pages[page.tag].page.occupants()));
    }

    /// Returns whether the page is empty, and so has gone back to the pool.
    pub fn restore(&self, Withdrawn { class: number, tag }: Withdrawn) -> bool {
        self.with_class(number, |class| {
            let is_empty = class.pages[tag].page.used_slots() == 0;
            if is_empty {
                class.release(tag, &self.pool)
            } else {
                class.list(tag)
            }
            is_empty
        })
    }

    /// A class's pages, and the slots in each.
    pub fn pages(&self, number: usize) -> (usize, usize) {
        (self.with_class(number, |class| class.pages.len()), per_page(number))
    }

    /// The bytes of all slots that are handed out.
    pub fn bytes_handed_out(&self) -> usize {
        let used =
            |class: &mut ClassPages| class.pages.iter().map(|(_, record)| record.page.used_slots()).sum::<usize>();
        (0..ALL_CLASSES).map(|number| self.with_class(number, used) * usize::from(CLASS_BYTES[number])).sum()
    }
}
