//! Extents: what an item keeps outside its own slot, as numbered blocks of up to 4 KiB.
//!
//! A long string or key is a chain: block `n` holds its bytes from `n * BLOCK_BYTES`. A large collection
//! uses its blocks as it likes. Block numbers belong to the item, so they survive moves and copies.
//!
//! ```text
//! block slot: length and tag 4 | extent 4 | block number 4 | bytes
//! ```

use std::ops::Range;

use slab::Slab;
use smallvec::SmallVec;

use super::header::{Header, TAG, TAG_BLOCK, read_u32, write_u32};
use super::pool::PAGE_COST;
use super::slots::{MAX_SLOT_BYTES, Slot, Slots};

pub const BLOCK_BYTES: usize = 4096;
const BLOCK_HEADER_BYTES: usize = 12;
/// The most blocks that are freed in one go.
const FREE_STEP_BLOCKS: usize = 512;

const _: () = assert!(BLOCK_HEADER_BYTES + BLOCK_BYTES == MAX_SLOT_BYTES);

#[derive(Default)]
struct Extent {
    /// By block number; `Slot::NONE` for a vacant one.
    blocks: SmallVec<[Slot; 4]>,
    vacant: Vec<u32>,
    /// The sum of the blocks' lengths.
    bytes: usize,
}

impl Extent {
    fn heap_bytes(&self) -> usize {
        let spilled = if self.blocks.spilled() { self.blocks.capacity() } else { 0 };
        (spilled + self.vacant.capacity()) * size_of::<u32>()
    }
}

#[derive(Default)]
pub struct Extents {
    all: Slab<Extent>,
    /// Extents of removed items that were too large to free at once.
    dying: Vec<u32>,
    /// Heap memory behind the extents, and the pages' worth that the pool was charged for it and for `all`.
    heap_bytes: usize,
    pub charged_pages: usize,
}

fn block_len(slot: &[u8]) -> usize {
    usize::from(read_u32(slot, 0) as u16)
}

fn write_block_header(slot: &mut [u8], extent: u32, block: u32, len: usize) {
    Header::default().with(TAG, TAG_BLOCK).write(slot);
    slot[..2].copy_from_slice(&(len as u16).to_le_bytes());
    write_u32(slot, 4, extent);
    write_u32(slot, 8, block);
}

impl Extents {
    pub fn create(&mut self, slots: &Slots) -> u32 {
        let extent = self.all.insert(Extent::default()) as u32;
        self.recharge(slots);
        extent
    }

    pub fn clear(&mut self, slots: &Slots) {
        slots.pool.charge(-(std::mem::take(self).charged_pages as isize));
    }

    pub fn count(&self) -> usize {
        self.all.len() - self.dying.len()
    }

    fn recharge(&mut self, slots: &Slots) {
        let pages = (self.heap_bytes + self.all.capacity() * size_of::<Extent>()) / PAGE_COST;
        if pages != self.charged_pages {
            slots.pool.charge(pages as isize - self.charged_pages as isize);
            self.charged_pages = pages;
        }
    }

    /// Changes an extent's lists and accounts for their heap memory.
    fn edit<R>(&mut self, slots: &Slots, extent: u32, change: impl FnOnce(&mut Extent) -> R) -> R {
        let extent = &mut self.all[extent as usize];
        let before = extent.heap_bytes();
        let result = change(extent);
        if extent.heap_bytes() != before {
            self.heap_bytes = self.heap_bytes + extent.heap_bytes() - before;
            self.recharge(slots);
        }
        result
    }

    #[inline]
    pub fn bytes(&self, extent: u32) -> usize {
        self.all[extent as usize].bytes
    }

    /// The slots of an extent's blocks, by number.
    #[inline]
    pub fn slots(&self, extent: u32) -> &[Slot] {
        &self.all[extent as usize].blocks
    }

    #[inline]
    pub fn block<'a>(&self, slots: &'a Slots, extent: u32, block: u32) -> &'a [u8] {
        block_in(slots, self.slots(extent)[block as usize])
    }

    #[inline]
    pub fn block_mut<'a>(&self, slots: &'a mut Slots, extent: u32, block: u32) -> &'a mut [u8] {
        let slot = slots.get_mut(self.slots(extent)[block as usize]);
        let len = block_len(slot);
        &mut slot[BLOCK_HEADER_BYTES..][..len]
    }

    /// Adds a block whose bytes are rubbish, and returns its number.
    pub fn add_block(&mut self, slots: &mut Slots, extent: u32, len: usize) -> u32 {
        let slot = slots.allocate_block(BLOCK_HEADER_BYTES + len);
        let block = self.edit(slots, extent, |extent| {
            extent.bytes += len;
            let block = extent.vacant.pop().unwrap_or_else(|| {
                extent.blocks.push(Slot::NONE);
                extent.blocks.len() as u32 - 1
            });
            extent.blocks[block as usize] = slot;
            block
        });
        write_block_header(slots.get_mut(slot), extent, block, len);
        block
    }

    /// Keeps the block's first bytes. Any new ones are rubbish.
    pub fn resize_block(&mut self, slots: &mut Slots, extent: u32, block: u32, len: usize) {
        let owner = &mut self.all[extent as usize];
        let slot = &mut owner.blocks[block as usize];
        let old_len = block_len(slots.get(*slot));
        if !slots.suits(*slot, BLOCK_HEADER_BYTES + len) {
            let old = std::mem::replace(slot, slots.allocate_block(BLOCK_HEADER_BYTES + len));
            slots.copy(old, *slot, BLOCK_HEADER_BYTES + len.min(old_len));
            slots.free_block(old);
        }
        write_block_header(slots.get_mut(*slot), extent, block, len);
        owner.bytes = owner.bytes + len - old_len;
    }

    pub fn free_block(&mut self, slots: &mut Slots, extent: u32, block: u32) {
        let slot = self.slots(extent)[block as usize];
        let len = block_len(slots.get(slot));
        slots.free_block(slot);
        self.edit(slots, extent, |extent| {
            extent.bytes -= len;
            extent.blocks[block as usize] = Slot::NONE;
            if block as usize + 1 == extent.blocks.len() {
                extent.blocks.pop();
            } else {
                extent.vacant.push(block);
            }
        });
    }

    /// Records that compaction has copied a block to `slot`.
    pub fn block_moved(&mut self, slots: &Slots, slot: Slot) {
        let bytes = slots.get(slot);
        self.all[read_u32(bytes, 4) as usize].blocks[read_u32(bytes, 8) as usize] = slot;
    }

    pub fn destroy(&mut self, slots: &mut Slots, extent: u32) {
        self.dying.push(extent);
        self.free_step(slots);
    }

    /// Frees some blocks of a destroyed extent. Returns whether there were any.
    pub fn free_step(&mut self, slots: &mut Slots) -> bool {
        let Some(&number) = self.dying.last() else { return false };
        let blocks = &mut self.all[number as usize].blocks;
        let kept = blocks.len().saturating_sub(FREE_STEP_BLOCKS);
        blocks[kept..].iter().for_each(|&slot| slots.prefetch_head(slot));
        blocks.drain(kept..).rev().filter(|&slot| slot != Slot::NONE).for_each(|slot| slots.free_block(slot));
        if kept == 0 {
            self.heap_bytes -= self.all.remove(number as usize).heap_bytes();
            self.dying.pop();
            self.recharge(slots);
        }
        true
    }

    /// Gives back the table of extents once nothing uses it.
    pub fn shrink(&mut self, slots: &Slots) {
        if self.all.is_empty() && self.charged_pages > 0 {
            self.clear(slots);
        }
    }

    /// Makes a chain `len` bytes long. Any new bytes are rubbish.
    pub fn resize_chain(&mut self, slots: &mut Slots, extent: u32, len: usize) {
        let (old_count, count) = (self.slots(extent).len(), len.div_ceil(BLOCK_BYTES));
        let len_of = |block: usize| (len - block * BLOCK_BYTES).min(BLOCK_BYTES);
        for block in (count..old_count).rev() {
            self.free_block(slots, extent, block as u32);
        }
        if let Some(last_kept) = count.min(old_count).checked_sub(1) {
            self.resize_block(slots, extent, last_kept as u32, len_of(last_kept));
        }
        self.edit(slots, extent, |extent| extent.blocks.reserve(count.saturating_sub(old_count)));
        for block in old_count..count {
            self.add_block(slots, extent, len_of(block));
        }
    }

    /// Calls `edit` on each piece of a range of a chain, in order.
    pub fn edit_chain(&self, slots: &mut Slots, extent: u32, range: Range<usize>, mut edit: impl FnMut(&mut [u8])) {
        let mut at = range.start;
        while at < range.end {
            let block = &mut self.block_mut(slots, extent, (at / BLOCK_BYTES) as u32)[at % BLOCK_BYTES..];
            let len = block.len().min(range.end - at);
            edit(&mut block[..len]);
            at += len;
        }
    }

    pub fn write_chain(&self, slots: &mut Slots, extent: u32, offset: usize, mut bytes: &[u8]) {
        self.edit_chain(slots, extent, offset..offset + bytes.len(), |piece| {
            piece.copy_from_slice(bytes.split_off(..piece.len()).expect("the pieces add up to the range"));
        });
    }

    pub fn create_chain(&mut self, slots: &mut Slots, bytes: &[u8]) -> u32 {
        let extent = self.create(slots);
        self.resize_chain(slots, extent, bytes.len());
        self.write_chain(slots, extent, 0, bytes);
        extent
    }
}

#[inline]
pub fn block_in(slots: &Slots, slot: Slot) -> &[u8] {
    let slot = slots.get(slot);
    &slot[BLOCK_HEADER_BYTES..][..block_len(slot)]
}
