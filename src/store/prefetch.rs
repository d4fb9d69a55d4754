//! Starts loading what requests will touch, so that their cache misses overlap.
//!
//! It takes two stages, because an item's address is in its index entry: first the entry, then the item.
//! A long string takes a third, for its first block. Large values are then loaded a few requests ahead of their
//! turn, since all of them at once would leave the processor nothing to do but wait.

use arrayvec::ArrayVec;

use super::access::Access;
use super::header::Kind;
use super::key::{Hint, Key, position};
use super::shard::Shard;
use super::slots::Slot;
use crate::sys::page_table::PageTable;
use crate::sys::prefetch::{Span, prefetch_for_write};

/// How many keys are prefetched together. More would push the first ones out of the cache.
pub const PREFETCH_KEYS: usize = 64;
/// The most signposts that a thread keeps.
const MAX_SIGNPOSTS: usize = 1 << 17;
/// A slot up to this size is loaded whole in the second stage.
const SMALL_SLOT_BYTES: usize = 256;
/// How many large values are on their way while a request runs.
const VALUES_AHEAD: usize = 3;

/// One thread's memory of where the index tables are, so that the first stage takes no lock. It is learned
/// in the second stage. A signpost that is out of date only fetches the wrong lines, once.
pub(super) struct Signposts {
    /// By shard and the top `bits` of the position.
    addresses: Vec<usize>,
    bits: u32,
}

impl Signposts {
    pub fn new(shards: usize) -> Self {
        Self { addresses: vec![0; shards], bits: 0 }
    }

    #[inline(always)]
    fn place(&self, shard: usize, hash: u64) -> usize {
        (((shard as u64) << 32 | u64::from(position(hash))) >> (32 - self.bits)) as usize
    }

    /// `bits` is how many the shard's index takes to pick a table.
    #[inline(always)]
    fn learn(&mut self, shard: usize, hash: u64, address: usize, bits: u32) {
        if bits > self.bits && self.addresses.len() < MAX_SIGNPOSTS {
            self.refine();
        }
        let place = self.place(shard, hash);
        self.addresses[place] = address;
    }

    #[cold]
    fn refine(&mut self) {
        self.addresses = self.addresses.iter().flat_map(|&address| [address; 2]).collect();
        self.bits += 1;
    }
}

/// The large values of the latest batch, in its order.
#[derive(Default)]
pub(super) struct LargeValues {
    spans: ArrayVec<Span, PREFETCH_KEYS>,
    started: usize,
}

impl LargeValues {
    #[inline(always)]
    fn add(&mut self, span: Span) {
        // This has their addresses translated early, which takes as long as loading the bytes.
        span.prefetch_ends();
        if !self.spans.is_full() {
            self.spans.push(span);
        }
    }
}

impl Access<'_> {
    /// Also leaves in each key a hint that spares its lookup the index. Only hashes and databases are read, and only
    /// of the first [`PREFETCH_KEYS`].
    ///
    /// Each stage prefetches in a tight loop of its own. A prefetch that misses the TLB holds up the instructions
    /// behind it, so prefetches spread through other work overlap far less.
    #[inline]
    pub fn prefetch(&mut self, keys: &mut [Key]) {
        let count = keys.len().min(PREFETCH_KEYS);
        let keys = &mut keys[..count];
        self.large_values.spans.clear();
        self.large_values.started = 0;
        self.prefetch_entries(keys);
        let may_have_chains = self.prefetch_items(keys);
        if may_have_chains && count > 1 {
            for key in &*keys {
                if let Some(span) = self.shard(key).first_block(key.hint) {
                    self.large_values.add(span);
                }
            }
        }
        (0..VALUES_AHEAD).for_each(|_| self.prefetch_next_value());
    }

    /// Call it before each key of a batch is used.
    #[inline(always)]
    pub fn prefetch_next_value(&mut self) {
        if let Some(span) = self.large_values.spans.get(self.large_values.started) {
            span.prefetch();
            self.large_values.started += 1;
        }
    }

    #[inline(always)]
    fn prefetch_entries(&self, keys: &[Key]) {
        for key in keys {
            let number = self.number_of(key.hash);
            // Another core most likely had the lock last. It is the first thing in its mutex.
            prefetch_for_write(std::ptr::from_ref(&self.store().shards[number]).cast());
            let address = self.signposts.addresses[self.signposts.place(number, key.hash)];
            if address != 0 {
                PageTable::prefetch_at(address, key.hash);
            }
        }
    }

    /// Returns whether any of the keys' shards has extents.
    #[inline(always)]
    fn prefetch_items(&mut self, keys: &mut [Key]) -> bool {
        let mut items = ArrayVec::<Span, PREFETCH_KEYS>::new();
        let mut has_extents = false;
        for key in keys {
            let number = self.number_of(key.hash);
            let shard = self.shard_at(number);
            has_extents |= shard.extents.count() > 0;
            let index = shard.index(key);
            let Some(table) = index.table(key.hash) else { continue };
            match table.candidates(key.hash).next().map(Slot) {
                Some(slot) => {
                    key.hint = Hint(slot);
                    if let Some(span) = shard.slots.span(slot) {
                        items.push(span);
                    }
                }
                None => shard.policy.prefetch_ghost(key.hash),
            }
            let (address, bits) = (table.address(), index.directory_bits());
            self.signposts.learn(number, key.hash, address, bits);
        }
        for &item in &items {
            if item.len <= SMALL_SLOT_BYTES { item.prefetch() } else { self.large_values.add(item) }
        }
        has_extents
    }
}

impl Shard {
    /// Where a long string starts.
    #[inline]
    fn first_block(&self, hint: Hint) -> Option<Span> {
        self.slots.header_if_any(hint.0).filter(|header| header.is_item() && header.kind() == Kind::String)?;
        self.slots.span(*self.extents.slots(self.item(hint.0).extent()?).first()?)
    }
}
