//! Copies out every item as it was at one instant, while the store goes on changing.
//!
//! Each item has a parity bit. Starting a capture flips the shard's parity, which marks all its items as not yet
//! copied. A walk over the pages copies them, and so does anything about to change, move or remove one first.

use super::access::{Access, Scope};
use super::entry::Entry;
use super::header::{self, Header};
use super::item::Item;
use super::shard::Shard;
use super::slots::Slot;
use crate::clock::{Deadline, Now};

/// The most pages that one step of the walk looks into.
const STEP_PAGES: usize = 4;
/// A step stops early once this much is waiting to be taken.
const CHUNK_BYTES: usize = 128 << 10;

/// Appends an item, as of the given time, to a buffer.
pub type Encoder = fn(Item, Now, &mut Vec<u8>);

pub(super) struct Capture {
    encode: Encoder,
    instant: Now,
    /// Where the walk goes on.
    page: usize,
    index: usize,
    copied: Vec<u8>,
}

/// What one shard has copied since it was last asked.
pub struct Captured {
    pub bytes: Vec<u8>,
    pub is_last: bool,
}

/// What the store has learned about an item's use, for carrying over a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    /// From 0 to 3.
    pub hits: u8,
    pub fetched: bool,
    pub idle_secs: u32,
}

impl Item<'_> {
    pub fn standing(&self) -> Standing {
        let hits = self.header.get(header::HITS) as u8;
        Standing { hits, fetched: self.was_fetched(), idle_secs: self.idle_secs() as u32 }
    }
}

impl Entry<'_> {
    pub fn set_standing(&mut self, standing: Standing) {
        let accessed = self.shard.now_secs.wrapping_sub(standing.idle_secs.into());
        let bytes = self.shard.slots.get_mut(self.slot);
        let header = Header::read(bytes).with(header::HITS, standing.hits.into());
        header.with(header::FETCHED, standing.fetched.into()).with(header::ACCESSED, accessed).write(bytes);
    }
}

impl Shard {
    /// Copies the item if a capture is under way and has yet to.
    #[inline(always)]
    pub(super) fn preserve(&mut self, slot: Slot) {
        if self.capture.is_some() {
            self.copy_once(slot);
        }
    }

    fn copy_once(&mut self, slot: Slot) {
        let header = self.item(slot).header;
        if header.is_item()
            && header.get(header::PARITY) != self.parity
            && let Some(mut capture) = self.capture.take()
        {
            if !capture.instant.has_reached(self.item(slot).deadline()) {
                (capture.encode)(self.item(slot), capture.instant, &mut capture.copied);
            }
            header.with(header::PARITY, self.parity).write(self.slots.get_mut(slot));
            self.capture = Some(capture);
        }
    }

    fn walk(&mut self) {
        let Some(capture) = &self.capture else { return };
        let (mut page, mut index) = (capture.page, capture.index);
        let end = self.slots.page_bound.min(page + STEP_PAGES);
        while page < end && self.capture.as_ref().is_some_and(|capture| capture.copied.len() < CHUNK_BYTES) {
            if self.slots.header_if_any(Slot::new(page, index)).is_some() {
                self.copy_once(Slot::new(page, index));
                index += 1;
            } else {
                (page, index) = (page + 1, 0);
            }
        }
        if let Some(capture) = &mut self.capture {
            (capture.page, capture.index) = (page, index);
        }
    }
}

impl Access<'_> {
    /// False while another capture runs or flushed items have yet to be swept away.
    pub fn can_capture(&mut self) -> bool {
        let is_ready = |shard: &Shard| shard.orphans == 0 && shard.capture.is_none();
        let all_ready = (0..self.store().shard_count()).all(|number| is_ready(self.shard_at(number)));
        self.release();
        all_ready
    }

    /// Starts a capture of this instant, and returns when database 0 is due to be flushed. Gives `None`, to be
    /// tried again later, unless [`Self::can_capture`].
    pub fn begin_capture(&mut self, encode: Encoder) -> Option<Deadline> {
        self.atomically(Scope::Everything, 0, |access| {
            let (shards, instant) = (0..access.store().shard_count(), access.now());
            if !access.can_capture() {
                return None;
            }
            for number in shards {
                let shard = access.shard_at(number);
                shard.parity ^= 1;
                shard.capture = Some(Box::new(Capture { encode, instant, page: 0, index: 0, copied: Vec::new() }));
            }
            Some(access.shard_at(0).flush_at)
        })
    }

    /// Takes what a shard has copied, if that is enough to be worth it, after a bounded walk if `walk` is set.
    /// Gives `None` if the shard has no capture under way.
    pub fn capture_step(&mut self, number: usize, walk: bool) -> Option<Captured> {
        let shard = self.shard_at(number);
        if walk {
            shard.walk();
        }
        let capture = shard.capture.as_mut()?;
        let is_last = capture.page >= shard.slots.page_bound;
        let bytes = match capture.copied.len() {
            _ if is_last => shard.capture.take()?.copied,
            CHUNK_BYTES.. => std::mem::replace(&mut capture.copied, Vec::with_capacity(CHUNK_BYTES * 9 / 8)),
            _ => Vec::new(),
        };
        Some(Captured { bytes, is_last })
    }
}
