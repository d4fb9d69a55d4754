//! One worker's copies of the strings that it reads most.
//!
//! Taking a lock writes its cache line, so a key that every loop reads would pass that line from core to core. A copy
//! is checked against its shard's version, which only writers change, so its readers share the line.
//!
//! Now and then a read is sampled, and a key that is sampled twice running at its place is copied. All copies go every
//! few hundredths of a second, so that the store goes on seeing each key used.

use crate::clock::Now;
use crate::store::index::Stamp;
use crate::store::item::{Extents, Item};
use crate::store::key::{Key, KeyId};

const PLACES: usize = 512;
const MAX_BYTES: usize = 96 << 10;
const READS_PER_SAMPLE: u8 = 17;
const LIFETIME_MS: u64 = 64;
/// No key has this id, as its spare bits are set.
const VACANT: u64 = u64::MAX;

#[derive(Clone, Copy)]
struct HotCopy<'s> {
    stamp: Stamp<'s>,
    start: u32,
    len: u32,
}

pub struct HotCopies<'s> {
    /// By place: the id of the key that is copied, the copy, and part of the id that was last sampled.
    ids: Box<[u64; PLACES]>,
    copies: Box<[Option<HotCopy<'s>>; PLACES]>,
    sampled: Box<[u32; PLACES]>,
    bytes: Vec<u8>,
    reads_until_sample: u8,
    expires_ms: u64,
}

impl Default for HotCopies<'_> {
    fn default() -> Self {
        let (ids, copies, sampled) = ([VACANT; PLACES].into(), [None; PLACES].into(), [0; PLACES].into());
        Self { ids, copies, sampled, bytes: Vec::with_capacity(MAX_BYTES), reads_until_sample: 1, expires_ms: 0 }
    }
}

#[inline(always)]
fn place(key: KeyId) -> usize {
    key.bits() as usize % PLACES
}

impl<'s> HotCopies<'s> {
    #[inline(always)]
    pub fn has(&self, key: KeyId) -> bool {
        self.ids[place(key)] == key.bits()
    }

    /// The copy, if it is up to date. It may have expired.
    #[inline(always)]
    pub fn get(&self, key: &Key) -> Option<(Item<'_>, Stamp<'s>)> {
        let HotCopy { stamp, start, len } = self.copies[place(key.id)].filter(|copied| copied.stamp.is_current())?;
        let item = Item::new(&self.bytes[start as usize..][..len as usize], Extents::NONE);
        item.has_key(key.bytes).then_some((item, stamp))
    }

    #[inline]
    pub fn forget(&mut self, key: KeyId) {
        (self.ids[place(key)], self.sampled[place(key)]) = (VACANT, 0);
    }

    /// Call it for each string that is read under its shard's lock.
    #[inline(always)]
    pub fn offer(&mut self, key: KeyId, item: Item, stamp: Stamp<'s>) {
        self.reads_until_sample -= 1;
        if self.reads_until_sample == 0 {
            self.sample(key, item, stamp);
        }
    }

    #[inline]
    fn sample(&mut self, key: KeyId, item: Item, stamp: Stamp<'s>) {
        self.reads_until_sample = READS_PER_SAMPLE;
        let (place, mark) = (place(key), (key.bits() >> 12) as u32);
        if std::mem::replace(&mut self.sampled[place], mark) != mark || self.ids[place] != VACANT {
            return;
        }
        let bytes = &item.slot()[..item.header().size()];
        // A compressed string's dictionary could go before the copy does.
        let is_whole = item.extent().is_none() && item.key_extent().is_none() && !item.is_compressed();
        if is_whole && self.bytes.len() + bytes.len() <= MAX_BYTES {
            self.copies[place] = Some(HotCopy { stamp, start: self.bytes.len() as u32, len: bytes.len() as u32 });
            self.ids[place] = key.bits();
            self.bytes.extend_from_slice(bytes);
        }
    }

    #[inline]
    pub fn age(&mut self, now: Now) {
        if now.ms >= self.expires_ms && !self.bytes.is_empty() || self.bytes.len() > MAX_BYTES - (8 << 10) {
            self.ids.fill(VACANT);
            self.bytes.clear();
            self.expires_ms = now.ms + LIFETIME_MS;
        }
    }
}
