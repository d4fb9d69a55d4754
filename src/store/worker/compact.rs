//! Empties a sparse page into the others of its class and gives it back, so that memory moves between sizes.
//!
//! A page does not know who owns its slots, and their bytes are under their shards' locks. So the worker peeks at each
//! slot to guess its key, takes that shard's lock, and moves the slot only if the index does lead to it.

use arrayvec::ArrayVec;

use super::Worker;
use super::prefetch::{Leads, prefetch_heads};
use crate::store::item::header::{HEADER_BYTES, MAX_PAYLOAD_OFFSET};
use crate::store::item::{BLOCK_HEADER_BYTES, Header, owner_of_block};
use crate::store::key::KeyId;
use crate::store::memory::CLASSES;
use crate::sys::slot::{Occupant, Slot, SlotNumber};

/// Upkeep compacts a class once it has this many pages' worth of free slots, even if memory is not short.
pub(super) const SPARE_PAGES: usize = 4;
/// How many slots are prefetched and moved together.
const GROUP: usize = 32;

impl Worker<'_> {
    /// Compacts a class with `spare_pages` pages' worth of free slots. Returns whether that freed a page, if there
    /// is such a class.
    pub(super) fn compact_step(&mut self, spare_pages: usize) -> Option<bool> {
        let heap = &*self.store.shared.heap;
        let page = heap.withdraw_sparse(spare_pages, self.room.next_class)?;
        self.room.next_class = (page.class() + 1) % CLASSES;
        self.local.allocator.empty_cache(page.class());
        let (mut occupants, mut vacated) = (Vec::new(), Vec::new());
        heap.occupants(&page, &mut occupants);
        for group in occupants.chunks(GROUP) {
            group.iter().for_each(|occupant| occupant.span().prefetch_head());
            // A wrong guess can name any database, and must not bring one into use.
            let in_use = self.store.index.databases_in_use();
            let guesses = group.iter().map(|&occupant| (occupant.number(), self.guess_owner(occupant)));
            let guesses: ArrayVec<_, GROUP> = guesses.filter(|(_, (key, _))| in_use >> key.db() & 1 != 0).collect();
            prefetch_heads(&self.store.index, guesses.iter().map(|&(_, (key, _))| key), &mut Leads::new());
            vacated.extend(guesses.into_iter().filter_map(|(slot, (key, block))| self.relocate(slot, key, block)));
        }
        heap.put(page.class(), vacated);
        Some(heap.restore(page))
    }

    /// Empties a sparse page of the index, and returns whether it did. As a limit comes down most tables shrink, and
    /// the few that do not would each keep a page. Their owners are found by a look at every shard.
    pub(super) fn compact_tables_step(&mut self, spare_pages: usize) -> bool {
        let (heap, mut tables) = (&*self.store.shared.heap, Vec::new());
        let Some(page) = heap.withdraw_sparse_tables(spare_pages) else { return false };
        heap.occupants(&page, &mut tables);
        let ends = tables.iter().map(|table| table.span()).flat_map(|span| [span.address, span.address + span.len]);
        let memory = ends.clone().min().unwrap_or(0)..ends.max().unwrap_or(0);
        let owners = self.store.all_shards().filter(|(shard, _)| memory.contains(&shard.table_address()));
        for mut shard in owners.filter_map(|(shard, _)| shard.try_lock()).filter(|shard| shard.len() > 0) {
            shard.move_table(&self.store.shared.hasher, &mut self.local.allocator);
        }
        heap.restore(page)
    }

    /// The key, and for a block its number.
    fn guess_owner(&self, occupant: Occupant) -> (KeyId, Option<u32>) {
        let mut bytes = [0; MAX_PAYLOAD_OFFSET];
        occupant.peek(0, &mut bytes[..HEADER_BYTES]);
        let header = Header::read(&bytes);
        let len = if header.is_item() { header.payload_offset() } else { BLOCK_HEADER_BYTES };
        occupant.peek(HEADER_BYTES, &mut bytes[HEADER_BYTES..len]);
        if header.is_item() {
            (header.id(&bytes, &self.store.shared.hasher), None)
        } else {
            let (key, block) = owner_of_block(&bytes);
            (key, Some(block))
        }
    }

    /// Returns the old slot, if the guess was right and there is somewhere to move to.
    fn relocate(&mut self, slot: SlotNumber, key: KeyId, block: Option<u32>) -> Option<Slot> {
        let (mut shard, allocator) = (self.store.index.try_lock(key.point())?, &mut self.local.allocator);
        let Some(block) = block else {
            let mut found = shard.find_slot(key, slot).map(|bucket| shard.at(bucket))?;
            return allocator.copy_elsewhere(&found).map(|copy| found.replace(copy));
        };
        let item = shard.item(shard.find_by_id(key, &self.store.shared.hasher)?);
        [item.extent(), item.key_extent()].into_iter().flatten().find_map(|extent| {
            let old = shard.extents_mut()[extent].block_in_slot(slot, block)?;
            allocator.copy_elsewhere(old).map(|copy| std::mem::replace(old, copy))
        })
    }
}
