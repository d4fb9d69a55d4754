//! The payload that every collection starts with: a header, then a pack that grows and shrinks.
//!
//! ```text
//! | len: u32 | weight: u32 | form: u8 | pack ... |
//! ```
//!
//! Sets and sorted sets have [`tagged`](super::tagged) records in the place of the pack.

use super::pack::{self, Pack, PackMut};
use super::{Blocks, Entry, Item, WORD, set_word, word};

pub const HEADER_BYTES: usize = 2 * WORD + 1;

pub const EMPTY_BYTES: usize = HEADER_BYTES + pack::EMPTY_BYTES;

/// The most that the pack takes. An edit may move all of it, so this bounds the cost of one.
pub const ROOT_MAX: usize = 3000;
const _: () = assert!(HEADER_BYTES + ROOT_MAX <= crate::store::item::MAX_PAYLOAD_BYTES);

/// All of a collection, to read.
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub payload: &'a [u8],
    pub blocks: Blocks<'a>,
}

impl<'a> View<'a> {
    #[inline(always)]
    pub fn of(item: Item<'a>) -> Self {
        Self { payload: item.payload(), blocks: item.blocks() }
    }

    #[inline(always)]
    pub fn header(self) -> RootHeader {
        RootHeader::read(self.payload)
    }
}

#[derive(Clone, Copy)]
pub struct RootHeader {
    /// The number of elements, fields or members.
    pub len: usize,
    /// The size that is held against the value limit. It does not depend on the form.
    pub weight: usize,
    /// 0 while everything is in the pack. Each type gives its own meaning to the other values.
    pub form: u8,
}

impl RootHeader {
    #[inline(always)]
    pub fn read(payload: &[u8]) -> RootHeader {
        let bytes = &payload[..HEADER_BYTES];
        RootHeader { len: word(bytes, 0) as usize, weight: word(bytes, 1) as usize, form: bytes[2 * WORD] }
    }

    #[inline(always)]
    pub fn update(payload: &mut [u8], change: impl FnOnce(&mut RootHeader)) {
        let bytes = &mut payload[..HEADER_BYTES];
        let mut header = RootHeader::read(bytes);
        change(&mut header);
        set_word(bytes, 0, header.len as u32);
        set_word(bytes, 1, header.weight as u32);
        bytes[2 * WORD] = header.form;
    }

    #[inline(always)]
    pub fn grow(payload: &mut [u8], count: usize, weight: usize) {
        RootHeader::update(payload, |header| {
            (header.len, header.weight) = (header.len + count, header.weight + weight)
        });
    }

    #[inline(always)]
    pub fn shrink(payload: &mut [u8], count: usize, weight: usize) {
        RootHeader::update(payload, |header| {
            (header.len, header.weight) = (header.len - count, header.weight - weight)
        });
    }
}

#[inline(always)]
pub fn pack(payload: &[u8]) -> Pack<'_> {
    Pack::new(&payload[HEADER_BYTES..])
}

#[inline]
pub fn pack_mut<'a>(entry: &'a mut Entry) -> PackMut<'a> {
    PackMut(&mut entry.payload_mut()[HEADER_BYTES..])
}

/// Widens the pack's gap to at least `gap` bytes, unless that would pass [`ROOT_MAX`].
#[inline]
pub fn widen(entry: &mut Entry, gap: usize) -> bool {
    let pack = pack(entry.item().payload());
    let (size, needed) = (pack.used() + pack.gap(), pack.used() + gap);
    if size < needed && needed <= ROOT_MAX {
        PackMut(&mut entry.resize_payload(HEADER_BYTES + needed)[HEADER_BYTES..]).refit(size, needed);
    }
    needed <= ROOT_MAX
}

/// As [`widen`], but by as much as it can.
pub fn widen_up_to(entry: &mut Entry, gap: usize) {
    widen(entry, gap.min(ROOT_MAX.saturating_sub(pack(entry.item().payload()).used())));
}

/// Gives the pack's gap back to the store. Removals leave this to the end of the command, so one
/// that removes and adds the same amount does not move the item.
#[inline]
pub fn tighten(entry: &mut Entry) {
    let pack = pack(entry.item().payload());
    let (used, gap) = (pack.used(), pack.gap());
    if gap > 0 {
        entry.relayout(|entry| {
            pack_mut(entry).refit(used + gap, used);
            entry.resize_payload(HEADER_BYTES + used);
        });
    }
}

/// Empties a collection of any type and form.
pub fn clear(entry: &mut Entry) {
    entry.free_all_blocks();
    entry.resize_payload(EMPTY_BYTES).fill(0);
}
