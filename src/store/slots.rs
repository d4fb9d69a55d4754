//! A shard's pages, each cut into slots of one size class.
//!
//! Invariant: a page with a free slot is in its class's `partial` list, except while it is being emptied,
//! and a page with no live slot goes back to the pool at once.

use std::sync::Arc;

use slab::Slab;

use super::header::{Header, TAG, TAG_FREE, read_u32, write_u32};
use super::pool::Pool;
use crate::clock::Deadline;
use crate::sys::arena::{PAGE_BYTES, Page};
use crate::sys::prefetch::{Span, prefetch};

pub const MAX_SLOT_BYTES: usize = PAGE_BYTES / 5 / 4 * 4;
const MIN_SLOT_BYTES: usize = 24;
const INDEX_BITS: u32 = 10;
const NO_SLOT: u16 = u16::MAX;
/// Where a free slot keeps the index of the next: clear of the tag.
const NEXT_FREE_OFFSET: usize = 4;

const _: () = assert!(PAGE_BYTES / MIN_SLOT_BYTES < (1 << INDEX_BITS) - 1);

/// Sizes step by 4 bytes up to 128 and then by about a twelfth, each stretched to leave no spare slot in a page.
const fn next_class_size(size: usize) -> usize {
    if size < 128 { size + 4 } else { PAGE_BYTES / (PAGE_BYTES / (size + size / 12)) / 4 * 4 }
}

pub const CLASSES: usize = {
    let (mut count, mut size) = (1, MIN_SLOT_BYTES);
    while size < MAX_SLOT_BYTES {
        (count, size) = (count + 1, next_class_size(size));
    }
    assert!(size == MAX_SLOT_BYTES && count <= 64);
    count
};

pub static CLASS_BYTES: [u16; CLASSES] = {
    let mut sizes = [MIN_SLOT_BYTES as u16; CLASSES];
    let mut class = 1;
    while class < CLASSES {
        sizes[class] = next_class_size(sizes[class - 1] as usize) as u16;
        class += 1;
    }
    sizes
};

static CLASS_BY_WORDS: [u8; MAX_SLOT_BYTES / 4 + 1] = {
    let mut classes = [0; MAX_SLOT_BYTES / 4 + 1];
    let (mut words, mut class) = (0, 0);
    while words < classes.len() {
        if words * 4 > CLASS_BYTES[class] as usize {
            class += 1;
        }
        classes[words] = class as u8;
        words += 1;
    }
    classes
};

#[inline(always)]
pub fn class_of(bytes: usize) -> usize {
    CLASS_BY_WORDS[bytes.div_ceil(4)].into()
}

/// Where an item or block is: a page of its shard and a slot in that page.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Slot(pub u32);

impl Slot {
    pub const NONE: Self = Self(u32::MAX);

    #[inline(always)]
    pub fn new(page: usize, index: usize) -> Self {
        Self((page as u32) << INDEX_BITS | index as u32)
    }

    #[inline(always)]
    pub fn page(self) -> usize {
        (self.0 >> INDEX_BITS) as usize
    }

    #[inline(always)]
    pub fn index(self) -> usize {
        (self.0 % (1 << INDEX_BITS)) as usize
    }
}

pub struct SlotPage {
    bytes: Page,
    /// No item here expires before this.
    pub earliest: Deadline,
    /// The page's place in its class's `partial` list, while it is there.
    partial_at: u32,
    slot_bytes: u16,
    live: u16,
    /// Slots from here on have never been used and hold rubbish.
    fresh: u16,
    free_head: u16,
    class: u8,
}

impl SlotPage {
    pub fn used_slots(&self) -> usize {
        self.fresh.into()
    }

    #[inline(always)]
    fn range(&self, slot: Slot) -> std::ops::Range<usize> {
        let start = slot.index() * usize::from(self.slot_bytes);
        start..start + usize::from(self.slot_bytes)
    }
}

#[derive(Default)]
#[repr(align(64))]
struct Class {
    partial: Vec<u32>,
    per_page: usize,
    pages: usize,
    /// Free slots in the `partial` pages.
    free: usize,
    /// Used slots that hold a block of some item.
    blocks: usize,
}

/// How one size class is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassUsage {
    pub slot_bytes: usize,
    pub slots_per_page: usize,
    pub pages: usize,
    pub used_slots: usize,
    /// Those of `used_slots` that hold a block of some item.
    pub blocks: usize,
}

impl ClassUsage {
    /// Includes expired and flushed items until upkeep reaches them.
    pub fn items(&self) -> usize {
        self.used_slots - self.blocks
    }
}

pub struct Slots {
    pub pool: Arc<Pool>,
    pub pages: Slab<SlotPage>,
    classes: [Class; CLASSES],
    /// A bit for each class that may have a page's worth of free slots.
    loose: u64,
    /// One past the highest page number in use so far.
    pub page_bound: usize,
    /// No page's `earliest` is before this, apart from pages that a running sweep has yet to reach.
    pub earliest: Deadline,
}

impl Slots {
    pub fn new(pool: Arc<Pool>) -> Self {
        let class = |class| Class { per_page: PAGE_BYTES / usize::from(CLASS_BYTES[class]), ..Class::default() };
        let classes = std::array::from_fn(class);
        Self { pool, pages: Slab::new(), classes, loose: 0, page_bound: 0, earliest: Deadline::NEVER }
    }

    /// Gives every page back.
    pub fn clear(&mut self) {
        self.pool.give(self.pages.drain().map(|page| page.bytes));
        *self = Self::new(Arc::clone(&self.pool));
    }

    #[inline(always)]
    pub fn get(&self, slot: Slot) -> &[u8] {
        let page = &self.pages[slot.page()];
        &page.bytes[page.range(slot)]
    }

    #[inline(always)]
    pub fn get_mut(&mut self, slot: Slot) -> &mut [u8] {
        let page = &mut self.pages[slot.page()];
        let range = page.range(slot);
        &mut page.bytes[range]
    }

    /// A slot that may have been freed since, page and all.
    #[inline(always)]
    pub fn get_if_any(&self, slot: Slot) -> Option<&[u8]> {
        let page = self.pages.get(slot.page()).filter(|page| slot.index() < page.used_slots())?;
        Some(&page.bytes[page.range(slot)])
    }

    #[inline]
    pub fn header_if_any(&self, slot: Slot) -> Option<Header> {
        self.get_if_any(slot).map(Header::read)
    }

    /// The addresses of a slot that may have been freed since. They are for prefetching alone.
    #[inline(always)]
    pub fn span(&self, slot: Slot) -> Option<Span> {
        let page = self.pages.get(slot.page())?;
        Some(Span { address: page.bytes.as_ptr().addr() + page.range(slot).start, len: page.slot_bytes.into() })
    }

    /// Starts loading only the header and the start of the key.
    #[inline(always)]
    pub fn prefetch_head(&self, slot: Slot) {
        if let Some(page) = self.pages.get(slot.page()) {
            let start = page.bytes.as_ptr().wrapping_add(page.range(slot).start);
            prefetch(start);
            prefetch(start.wrapping_add(32));
        }
    }

    /// Whether `bytes` may stay in the slot. The slack spares a value that wavers in size a move each time.
    #[inline(always)]
    pub fn suits(&self, slot: Slot, bytes: usize) -> bool {
        let room = usize::from(self.pages[slot.page()].slot_bytes);
        bytes <= room && bytes.max(MIN_SLOT_BYTES) + room / 4 + 8 >= room
    }

    #[inline]
    pub fn free_slots(&self, class: usize) -> usize {
        self.classes[class].free
    }

    /// A slot for `bytes`. The caller writes its tag before anything walks the page.
    #[inline]
    pub fn allocate(&mut self, bytes: usize) -> Slot {
        let class_number = class_of(bytes);
        let number = match self.classes[class_number].partial.last() {
            Some(&number) => number as usize,
            None => self.add_page(class_number),
        };
        let (class, page) = (&mut self.classes[class_number], &mut self.pages[number]);
        let slot;
        if page.free_head == NO_SLOT {
            slot = Slot::new(number, page.fresh.into());
            page.fresh += 1;
        } else {
            slot = Slot::new(number, page.free_head.into());
            page.free_head = read_u32(&page.bytes[page.range(slot)], NEXT_FREE_OFFSET) as u16;
        }
        page.live += 1;
        class.free -= 1;
        if usize::from(page.live) == class.per_page {
            class.partial.pop();
        }
        slot
    }

    #[cold]
    fn add_page(&mut self, class_number: usize) -> usize {
        let class = &mut self.classes[class_number];
        let number = self.pages.insert(SlotPage {
            bytes: self.pool.take(),
            earliest: Deadline::NEVER,
            partial_at: class.partial.len() as u32,
            slot_bytes: CLASS_BYTES[class_number],
            live: 0,
            fresh: 0,
            free_head: NO_SLOT,
            class: class_number as u8,
        });
        class.partial.push(number as u32);
        class.pages += 1;
        class.free += class.per_page;
        self.page_bound = self.page_bound.max(number + 1);
        number
    }

    #[inline]
    pub fn free(&mut self, slot: Slot) {
        let page = &mut self.pages[slot.page()];
        let range = page.range(slot);
        Header::default().with(TAG, TAG_FREE).write(&mut page.bytes[range.clone()]);
        write_u32(&mut page.bytes[range], NEXT_FREE_OFFSET, page.free_head.into());
        page.free_head = slot.index() as u16;
        let class = &mut self.classes[usize::from(page.class)];
        if usize::from(page.live) == class.per_page {
            page.partial_at = class.partial.len() as u32;
            class.partial.push(slot.page() as u32);
        }
        page.live -= 1;
        class.free += 1;
        if class.free >= class.per_page && self.loose >> page.class & 1 == 0 {
            self.loose |= 1 << page.class;
        }
        if page.live == 0 {
            self.withdraw(slot.page());
            self.release(slot.page());
        }
    }

    pub fn allocate_block(&mut self, bytes: usize) -> Slot {
        self.classes[class_of(bytes)].blocks += 1;
        self.allocate(bytes)
    }

    pub fn free_block(&mut self, slot: Slot) {
        self.classes[usize::from(self.pages[slot.page()].class)].blocks -= 1;
        self.free(slot);
    }

    /// Stops allocating from a partial page.
    fn withdraw(&mut self, number: usize) {
        let page = &self.pages[number];
        let (class, at) = (&mut self.classes[usize::from(page.class)], page.partial_at);
        class.free -= class.per_page - usize::from(page.live);
        class.partial.swap_remove(at as usize);
        if let Some(&moved) = class.partial.get(at as usize) {
            self.pages[moved as usize].partial_at = at;
        }
    }

    /// Gives a withdrawn page back to the pool.
    pub fn release(&mut self, number: usize) {
        let page = self.pages.remove(number);
        self.classes[usize::from(page.class)].pages -= 1;
        self.pool.give([page.bytes]);
    }

    /// Withdraws a sparse page from a class with `spare_pages` pages' worth of free slots or more, so that the
    /// others can take its contents. The caller copies them out and calls `release`.
    pub fn withdraw_sparse_page(&mut self, spare_pages: usize) -> Option<usize> {
        let mut candidates = self.loose;
        while candidates != 0 {
            let class_number = candidates.trailing_zeros();
            candidates &= candidates - 1;
            let class = &self.classes[class_number as usize];
            if class.free < class.per_page {
                self.loose &= !(1 << class_number);
            } else if class.free >= class.per_page * spare_pages {
                let sample = class.partial.iter().step_by(class.partial.len().div_ceil(16));
                let number = *sample.min_by_key(|&&number| self.pages[number as usize].live)? as usize;
                self.withdraw(number);
                return Some(number);
            }
        }
        None
    }

    /// Copies the start of a slot to a slot in another page.
    pub fn copy(&mut self, from: Slot, to: Slot, bytes: usize) {
        let (source, target) = self.pages.get2_mut(from.page(), to.page()).expect("both pages exist");
        let (from, to) = (source.range(from), target.range(to));
        target.bytes[to][..bytes].copy_from_slice(&source.bytes[from][..bytes]);
    }

    /// Tells the expiry sweep that the item in `slot` has this deadline.
    #[inline]
    pub fn note_deadline(&mut self, slot: Slot, deadline: Deadline) {
        let page = &mut self.pages[slot.page()];
        // Other cores read these lines, and would have to fetch them again after any write.
        if deadline < page.earliest {
            page.earliest = deadline;
        }
        if deadline < self.earliest {
            self.earliest = deadline;
        }
    }

    pub fn usage(&self) -> impl Iterator<Item = ClassUsage> {
        self.classes.iter().zip(CLASS_BYTES).map(|(class, slot_bytes)| ClassUsage {
            slot_bytes: slot_bytes.into(),
            slots_per_page: class.per_page,
            pages: class.pages,
            used_slots: class.pages * class.per_page - class.free,
            blocks: class.blocks,
        })
    }
}
