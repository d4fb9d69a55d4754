//! Cuts a page into slots of one size. A [`Slot`] owns its bytes as a `Box` does, in five bytes.
//!
//! Invariant: each slot of a [`SlotPage`] is either marked free there or owned by exactly one `Slot`. The page keeps
//! its slot size, and cannot be used for anything else, until every slot is back.

use std::num::NonZeroU8;
use std::ops::{Deref, DerefMut};
use std::ptr::NonNull;
use std::sync::atomic::Ordering::Relaxed;

use super::arena::{PAGE_BYTES, Page, PageLocation};
use super::prefetch::{Span, peek};

const INDEX_BITS: u32 = 10;
const MAX_SLOTS: usize = 1 << INDEX_BITS;
const NUMBER_BITS: u32 = 39;

/// Some bytes of a page. They hold whatever was last written there. A slot that is dropped is never used again.
#[must_use]
#[repr(C, packed)]
pub struct Slot {
    low: u32,
    /// The top bit is always set, so that an `Option<Slot>` takes no more room.
    high: NonZeroU8,
}

/// Names a slot without owning it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SlotNumber(u64);

impl SlotNumber {
    /// Reads a [`Slot`]'s bytes at the start of a word. Any word is safe.
    #[inline(always)]
    pub(super) fn from_word(word: u64) -> Self {
        Self(word % (1 << NUMBER_BITS))
    }

    #[inline(always)]
    fn page(self) -> u32 {
        (self.0 >> INDEX_BITS) as u32
    }

    #[inline(always)]
    fn start_in(self, page: PageLocation, slot_bytes: usize) -> *mut u8 {
        page.start().wrapping_add(self.0 as usize % MAX_SLOTS * slot_bytes)
    }

    #[inline(always)]
    fn span_in(self, page: PageLocation) -> Span {
        let len = page.slot_bytes().load(Relaxed).into();
        Span { address: self.start_in(page, len).addr(), len }
    }

    /// Where the slot is, if it still exists, for prefetching alone.
    #[inline(always)]
    pub fn span(self) -> Option<Span> {
        Some(self.span_in(PageLocation::find(self.page())?))
    }
}

impl Slot {
    #[inline(always)]
    pub fn number(&self) -> SlotNumber {
        SlotNumber::from_word(u64::from(self.low) | u64::from(self.high.get()) << 32)
    }

    #[inline(always)]
    fn page(&self) -> (PageLocation, usize) {
        // SAFETY: only `SlotPage::take` makes a slot, from its page's number, and the page keeps its slot size
        // until this slot is back.
        unsafe { PageLocation::of(self.number().page()) }
    }

    /// What its page was given in [`SlotPage::new`].
    #[inline]
    pub fn page_tag(&self) -> u32 {
        self.page().0.tag().load(Relaxed)
    }

    #[inline(always)]
    pub fn span(&self) -> Span {
        let bytes = self.bytes();
        Span { address: bytes.addr().get(), len: bytes.len() }
    }

    #[inline(always)]
    pub(super) fn bytes(&self) -> NonNull<[u8]> {
        let (page, len) = self.page();
        let start = self.number().start_in(page, len);
        // SAFETY: the slot lies in a mapped region, which is not at address zero.
        NonNull::slice_from_raw_parts(unsafe { NonNull::new_unchecked(start) }, len)
    }
}

impl Deref for Slot {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the bytes stay mapped, mapped bytes are initialised, and by the module's invariant they lie within
        // the page and no other slot has them.
        unsafe { self.bytes().as_ref() }
    }
}

impl DerefMut for Slot {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { self.bytes().as_mut() }
    }
}

pub const fn slots_per_page(slot_bytes: usize) -> usize {
    if PAGE_BYTES / slot_bytes < MAX_SLOTS { PAGE_BYTES / slot_bytes } else { MAX_SLOTS }
}

/// A page and which of its slots are free.
pub struct SlotPage {
    page: Page,
    used: u16,
    slots: u16,
    /// A bit for each word of `free` that is not zero.
    words_with_free: u16,
    free: [u64; MAX_SLOTS / 64],
}

impl SlotPage {
    pub fn new(page: Page, slot_bytes: usize, tag: u32) -> Self {
        assert!((1..=PAGE_BYTES).contains(&slot_bytes));
        page.location().slot_bytes().store(slot_bytes as u16, Relaxed);
        page.location().tag().store(tag, Relaxed);
        let slots = slots_per_page(slot_bytes);
        let free = std::array::from_fn(|word| ((1_u128 << slots.saturating_sub(word * 64).min(64)) - 1) as u64);
        Self { page, used: 0, slots: slots as u16, words_with_free: ((1_u32 << slots.div_ceil(64)) - 1) as u16, free }
    }

    pub fn set_tag(&mut self, tag: u32) {
        self.page.location().tag().store(tag, Relaxed);
    }

    /// Panics unless every slot is back.
    pub fn into_page(self) -> Page {
        assert_eq!(self.used, 0, "a page with slots in use cannot be reused");
        self.page
    }

    pub fn used_slots(&self) -> usize {
        self.used.into()
    }

    pub fn free_slots(&self) -> usize {
        (self.slots - self.used).into()
    }

    /// The lowest free slot.
    #[inline]
    pub fn take(&mut self) -> Option<Slot> {
        let word = self.words_with_free.trailing_zeros() as usize;
        let bits = self.free.get_mut(word)?;
        let index = word * 64 + bits.trailing_zeros() as usize;
        *bits &= *bits - 1;
        self.words_with_free &= !(u16::from(*bits == 0) << word);
        self.used += 1;
        let number = self.number_of(index).0;
        Some(Slot { low: number as u32, high: NonZeroU8::new(0x80).expect("not zero") | (number >> 32) as u8 })
    }

    #[inline]
    pub fn put(&mut self, slot: Slot) {
        assert_eq!(slot.number().page(), self.page.number(), "a slot goes back to its own page");
        let index = slot.number().0 as usize % MAX_SLOTS;
        self.free[index / 64] |= 1 << (index % 64);
        self.words_with_free |= 1 << (index / 64);
        self.used -= 1;
    }

    fn number_of(&self, index: usize) -> SlotNumber {
        SlotNumber(u64::from(self.page.number()) << INDEX_BITS | index as u64)
    }

    /// The slots that are in use.
    pub fn occupants(&self) -> impl Iterator<Item = Occupant> {
        let is_used = |&index: &usize| self.free[index / 64] >> (index % 64) & 1 == 0;
        (0..self.slots.into()).filter(is_used).map(|index| {
            let number = self.number_of(index);
            Occupant { number, span: number.span_in(self.page.location()) }
        })
    }
}

/// A slot that somebody else owns, or did a moment ago.
#[derive(Clone, Copy)]
pub struct Occupant {
    number: SlotNumber,
    span: Span,
}

impl Occupant {
    pub fn number(self) -> SlotNumber {
        self.number
    }

    pub fn span(self) -> Span {
        self.span
    }

    /// Fills `bytes` with what the slot seems to hold from `offset` on. Its owner may be writing it, so the result is
    /// only a hint, to be checked against something that is properly locked.
    #[inline]
    pub fn peek(self, offset: usize, bytes: &mut [u8]) {
        for (at, piece) in (offset..self.span.len).step_by(8).zip(bytes.chunks_mut(8)) {
            // SAFETY: the word starts within a page. Regions stay mapped, and `arena` asserts that they end
            // at least a word after their last page.
            let word = unsafe { peek(self.span.address + at) };
            piece.copy_from_slice(&word.to_ne_bytes()[..piece.len()]);
        }
    }
}
