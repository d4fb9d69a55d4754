//! Starts loading what requests will touch, so that their cache misses overlap.
//!
//! It takes two stages, because an item's address is in its index entry: first the entry, then the item.
//! A long string takes a third, for its first block.

use super::access::Access;
use super::header::Kind;
use super::key::{Hint, Key, position};
use super::shard::Shard;
use super::slots::Slot;
use crate::sys::page_table::PageTable;
use crate::sys::prefetch_for_write;

/// The most signposts that a thread keeps.
const MAX_SIGNPOSTS: usize = 1 << 17;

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

    #[cold]
    fn refine(&mut self) {
        self.addresses = self.addresses.iter().flat_map(|&address| [address; 2]).collect();
        self.bits += 1;
    }
}

impl Access<'_> {
    /// Also leaves in each key a hint that spares its lookup the index. Only hashes and databases are read.
    ///
    /// Each stage is a tight loop of its own. A prefetch that misses the TLB holds up the instructions behind it,
    /// so prefetches spread through the parsing overlap far less.
    #[inline]
    pub fn prefetch(&mut self, keys: &mut [Key]) {
        for key in &*keys {
            let number = self.number_of(key.hash);
            // Another core most likely had the lock last. It is the first thing in its mutex.
            prefetch_for_write(std::ptr::from_ref(&self.store().shards[number]).cast());
            let address = self.signposts.addresses[self.signposts.place(number, key.hash)];
            if address != 0 {
                PageTable::prefetch_at(address, key.hash);
            }
        }
        let mut may_have_chains = false;
        for key in &mut *keys {
            let number = self.number_of(key.hash);
            let shard = self.shard_at(number);
            may_have_chains |= shard.extents.count() > 0;
            let index = shard.index(key);
            let Some(table) = index.table(key.hash) else { continue };
            match table.candidates(key.hash).next().map(Slot) {
                Some(slot) => {
                    key.hint = Hint(slot);
                    shard.slots.prefetch(slot);
                }
                None => shard.policy.prefetch_ghost(key.hash),
            }
            let (address, bits) = (table.address(), index.directory_bits());
            let signposts = &mut self.signposts;
            if bits > signposts.bits && signposts.addresses.len() < MAX_SIGNPOSTS {
                signposts.refine();
            }
            let place = signposts.place(number, key.hash);
            signposts.addresses[place] = address;
        }
        if may_have_chains && keys.len() > 1 {
            keys.iter().for_each(|key| self.shard(key).prefetch_chain(key.hint));
        }
    }
}

impl Shard {
    /// The third stage, for a long string: its first block.
    #[inline]
    fn prefetch_chain(&self, hint: Hint) {
        if self.slots.header_if_any(hint.0).is_some_and(|header| header.is_item() && header.kind() == Kind::String)
            && let Some(&first) = self.item(hint.0).extent().and_then(|extent| self.extents.slots(extent).first())
        {
            self.slots.prefetch(first);
        }
    }
}
