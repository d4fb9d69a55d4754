//! The two structures behind eviction, both in pool pages: a queue of slots and a table of fingerprints.

use std::collections::VecDeque;

use super::header::{read_u32, write_u32};
use super::pool::Pool;
use super::slots::Slot;
use crate::sys::arena::{PAGE_BYTES, Page};
use crate::sys::prefetch::prefetch;

const SLOTS_PER_PAGE: usize = PAGE_BYTES / size_of::<Slot>();
const GHOSTS_PER_PAGE: usize = PAGE_BYTES / size_of::<u16>();

/// First in, first out. Each entry has a serial number.
#[derive(Default)]
pub struct Queue {
    pages: VecDeque<Page>,
    /// The serial numbers of the entries.
    serials: std::ops::Range<usize>,
}

impl Queue {
    pub fn len(&self) -> usize {
        self.serials.len()
    }

    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    #[inline]
    pub fn push(&mut self, slot: Slot, pool: &Pool) -> usize {
        let serial = self.serials.end;
        if serial.is_multiple_of(SLOTS_PER_PAGE) {
            self.pages.push_back(pool.take());
        }
        let page = self.pages.back_mut().expect("the last page has room");
        write_u32(&mut page[..], serial % SLOTS_PER_PAGE * size_of::<Slot>(), slot.0);
        self.serials.end += 1;
        serial
    }

    /// The entry that is `distance` behind the front.
    #[inline]
    pub fn peek(&self, distance: usize) -> Option<Slot> {
        let at = self.serials.start % SLOTS_PER_PAGE + distance;
        (distance < self.len())
            .then(|| Slot(read_u32(&self.pages[at / SLOTS_PER_PAGE][..], at % SLOTS_PER_PAGE * size_of::<Slot>())))
    }

    #[inline]
    pub fn pop(&mut self, pool: &Pool) -> Option<(Slot, usize)> {
        let popped = (self.peek(0)?, self.serials.next()?);
        if self.serials.start.is_multiple_of(SLOTS_PER_PAGE) {
            pool.give(self.pages.pop_front());
        }
        Some(popped)
    }

    pub fn clear(&mut self, pool: &Pool) {
        pool.give(std::mem::take(self).pages);
    }
}

/// Remembers roughly the last `len` evicted keys: each has one place, and overwrites whoever was there.
#[derive(Default)]
pub struct Ghosts {
    pages: Vec<Page>,
    len: usize,
    /// Evictions to go before the next step of growth.
    growth_wait: usize,
}

impl Ghosts {
    pub fn pages(&self) -> usize {
        self.pages.len()
    }

    /// Moves towards `wanted` places, a few pages at a time. A change of size loses most of what was known,
    /// so small differences are left alone. Called once for each eviction.
    #[inline]
    pub fn resize_towards(&mut self, wanted: usize, pool: &Pool) {
        self.growth_wait = self.growth_wait.saturating_sub(1);
        if wanted > self.len + self.len / 2 && self.growth_wait == 0 || wanted < self.len / 2 {
            let len = wanted.min(self.len + 2 * GHOSTS_PER_PAGE);
            // Evictions pay for these pages. If it grew faster than they free memory, the first writer to find
            // the cache full would wait until the whole table was paid for.
            self.growth_wait = if len < wanted { GHOSTS_PER_PAGE / 2 } else { 0 };
            let pages = len.div_ceil(GHOSTS_PER_PAGE);
            pool.give(self.pages.drain(pages.min(self.pages.len())..));
            // Rubbish in a new page is as good as zeros: either matches one key in 32,768.
            self.pages.resize_with(pages, || pool.take());
            self.len = len;
        }
    }

    /// The page, the offset and the 15-bit fingerprint for a hash.
    #[inline]
    fn place(&self, hash: u64) -> (usize, usize, u16) {
        let at = ((u64::from(hash as u32) * self.len as u64) >> 32) as usize;
        let fingerprint = ((hash >> 52) as u16 ^ (hash >> 29) as u16) << 1;
        (at / GHOSTS_PER_PAGE, at % GHOSTS_PER_PAGE * size_of::<u16>(), fingerprint)
    }

    #[inline]
    pub fn prefetch(&self, hash: u64) {
        let (page, offset, _) = self.place(hash);
        if let Some(page) = self.pages.get(page) {
            prefetch(&page[offset]);
        }
    }

    /// Remembers a key with one bit about it.
    #[inline]
    pub fn insert(&mut self, hash: u64, mark: bool) {
        let (page, offset, fingerprint) = self.place(hash);
        if let Some(page) = self.pages.get_mut(page) {
            page[offset..offset + 2].copy_from_slice(&(fingerprint | u16::from(mark)).to_le_bytes());
        }
    }

    /// Forgets a key, and returns its mark if it was known.
    #[inline]
    pub fn take(&mut self, hash: u64) -> Option<bool> {
        let (page, offset, fingerprint) = self.place(hash);
        let place = &mut self.pages.get_mut(page)?[offset..offset + 2];
        let ghost = u16::from_le_bytes([place[0], place[1]]);
        (ghost & !1 == fingerprint).then(|| {
            place[1] = !place[1];
            ghost & 1 != 0
        })
    }

    pub fn clear(&mut self, pool: &Pool) {
        pool.give(std::mem::take(self).pages);
    }
}
