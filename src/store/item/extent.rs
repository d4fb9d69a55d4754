//! Extents: what an item keeps outside its own slot, as numbered blocks of up to 4 KiB.
//!
//! A long string or key is a chain: as many whole segments as it fills, and then the rest in blocks, in order. A large
//! collection uses its blocks as it likes. Block numbers belong to the extent, so they survive moves and copies.
//!
//! ```text
//! block slot: kind 0 and length 2 | low bits of the block number 2 | owner's id, with the number's next bits 8 | bytes
//! ```
//! The owner and the number let compaction find the way from a block to its extent.

use std::ops::{Index, IndexMut, Range};

use foldhash::fast::FixedState;
use hashbrown::HashMap;
use slab::Slab;
use smallvec::SmallVec;
use thin_vec::ThinVec;

use super::header::{read_u32, read_u64, write_u32};
use super::segments::{Segments, SegmentsUndo};
use crate::store::key::KeyId;
use crate::store::memory::{Allocator, MAX_SLOT_BYTES, MemoryUse, SEGMENT_BYTES, Segment};
use crate::sys::prefetch::{Intent, Span};
use crate::sys::slot::{Slot, SlotNumber};

pub const BLOCK_BYTES: usize = 4096;
pub const BLOCK_HEADER_BYTES: usize = 12;
const LEN_SHIFT: u32 = 3;
/// How many of a block number's bits its header has.
const NUMBER_BITS: u32 = 25;
/// The most blocks that are freed in one go.
const FREE_STEP_BLOCKS: usize = 512;
const FREE_STEP_SEGMENTS: usize = FREE_STEP_BLOCKS * BLOCK_BYTES / SEGMENT_BYTES;
/// The most blocks that are told of a new owner in one go, and at the moment of the change.
const RELABEL_STEP_BLOCKS: u32 = 512;
const RELABELLED_AT_ONCE: u32 = 8;

const _: () = assert!(BLOCK_HEADER_BYTES + BLOCK_BYTES <= MAX_SLOT_BYTES);

pub struct Extent {
    /// By block number.
    blocks: SmallVec<[Option<Slot>; 3]>,
    vacant: ThinVec<u32>,
    /// The sum of the blocks' lengths.
    bytes: usize,
    segments: Segments,
    owner: KeyId,
    /// The blocks before this one may still be labelled with an earlier owner.
    unlabelled: u32,
    undo: Option<Box<Undo>>,
}

// Every string of 4 kB has one.
const _: () = assert!(size_of::<Extent>() == 72);

/// How an extent was before the running transaction changed it.
#[derive(Default)]
struct Undo {
    /// Each block as it was, from the first time that it was touched.
    /// The hash is fixed, so that they are freed in the same order in every run.
    originals: HashMap<u32, Option<Slot>, FixedState>,
    block_count: usize,
    bytes: usize,
    segments: SegmentsUndo,
}

#[inline]
fn block_len(slot: &[u8]) -> usize {
    usize::from(read_u32(slot, 0) as u16 >> LEN_SHIFT)
}

#[inline]
fn label(slot: &mut [u8], owner: KeyId, block: u32, len: usize) {
    write_u32(slot, 0, block << 16 | (len as u32) << LEN_SHIFT);
    slot[4..BLOCK_HEADER_BYTES].copy_from_slice(&owner.with_spare((block >> 16).into()).to_le_bytes());
}

/// Reads a block's header: its owner, and the low bits of its number.
pub fn owner_of_block(header: &[u8]) -> (KeyId, u32) {
    let owner = read_u64(header, 4);
    (KeyId::from_bits(owner), (KeyId::spare_of(owner) as u32) << 16 | read_u32(header, 0) >> 16)
}

impl Extent {
    pub fn new(owner: KeyId) -> Self {
        let (blocks, vacant, segments) = Default::default();
        Self { blocks, vacant, bytes: 0, segments, owner, unlabelled: 0, undo: None }
    }

    #[inline]
    pub fn bytes(&self) -> usize {
        self.bytes + self.segments.bytes()
    }

    #[inline]
    pub fn segments(&self) -> &[Segment] {
        &self.segments
    }

    /// Its memory, short of the slack in its blocks.
    pub fn memory_bytes(&self) -> usize {
        self.bytes() + self.blocks.len() * (BLOCK_HEADER_BYTES + size_of::<Slot>())
    }

    #[inline]
    pub fn block(&self, block: u32) -> &[u8] {
        let slot = &**self.blocks[block as usize].as_ref().expect("the block exists");
        &slot[BLOCK_HEADER_BYTES..][..block_len(slot)]
    }

    #[inline]
    pub fn prefetch_block(&self, block: u32) {
        self.blocks[block as usize].iter().for_each(|slot| slot.span().prefetch(Intent::Read));
    }

    #[inline]
    pub fn prefetch_block_ends(&self, block: u32) {
        for Span { address, len } in self.blocks[block as usize].iter().map(Slot::span) {
            // The block may end well short of its slot.
            let offsets = [0, len.saturating_sub(129), len.saturating_sub(65), len - 1];
            offsets.into_iter().for_each(|offset| Intent::Read.prefetch(address + offset));
        }
    }

    #[inline]
    pub fn prefetch_handle(&self, block: u32) {
        Intent::Read.prefetch(std::ptr::from_ref(&self.blocks[block as usize]).addr());
    }

    /// Where a chain begins.
    pub fn first_span(&self) -> Option<Span> {
        let head = |segment: &Segment| Span { address: segment.bytes().as_ptr().addr(), len: BLOCK_BYTES };
        self.segments.first().map(head).or_else(|| self.slots().next().map(Slot::span))
    }

    pub fn slots(&self) -> impl Iterator<Item = &Slot> {
        self.blocks.iter().flatten()
    }

    fn heap_bytes(&self) -> usize {
        let spilled = if self.blocks.spilled() { self.blocks.capacity() } else { 0 };
        spilled * size_of::<Slot>() + self.vacant.capacity() * size_of::<u32>()
    }

    /// Changes the lists and accounts for their heap memory.
    #[inline]
    fn edit_lists<R>(&mut self, allocator: &mut Allocator, change: impl FnOnce(&mut Self) -> R) -> R {
        let before = self.heap_bytes();
        let result = change(self);
        if self.heap_bytes() != before {
            allocator.charge(self.heap_bytes() as isize - before as isize, MemoryUse::Extents);
        }
        result
    }

    /// Takes a block's slot. It goes to the undo log if that needs it, and to the caller otherwise.
    #[inline]
    fn vacate(&mut self, block: u32, allocator: &mut Allocator) -> Option<Slot> {
        let slot = self.blocks[block as usize].take();
        match &mut self.undo {
            Some(undo) if undo.lacks(block) => {
                allocator.retain(slot.as_ref().map_or(0, |slot| slot.len()));
                undo.originals.insert(block, slot);
                None
            }
            _ => slot,
        }
    }

    /// Moves a block to a new slot, with `len` bytes of which the first are its old ones.
    #[cold]
    fn reallocate(&mut self, block: u32, len: usize, allocator: &mut Allocator) {
        let (mut slot, old) = (allocator.allocate_block(BLOCK_HEADER_BYTES + len, 0), self.block(block));
        let kept = len.min(old.len());
        slot[BLOCK_HEADER_BYTES..][..kept].copy_from_slice(&old[..kept]);
        label(&mut slot, self.owner, block, len);
        self.vacate(block, allocator).into_iter().for_each(|old| allocator.free_block(old));
        self.blocks[block as usize] = Some(slot);
    }

    #[inline(always)]
    fn must_copy(&self, block: u32) -> bool {
        self.undo.as_ref().is_some_and(|undo| undo.lacks(block))
    }

    #[inline]
    pub fn block_mut(&mut self, block: u32, allocator: &mut Allocator) -> &mut [u8] {
        if self.must_copy(block) {
            self.reallocate(block, self.block(block).len(), allocator);
        }
        let slot = &mut **self.blocks[block as usize].as_mut().expect("the block exists");
        let len = block_len(slot);
        &mut slot[BLOCK_HEADER_BYTES..][..len]
    }

    /// Adds a block whose bytes are rubbish, and returns its number. `more` full blocks will follow.
    pub fn add_block(&mut self, len: usize, more: usize, allocator: &mut Allocator) -> u32 {
        let mut slot = allocator.allocate_block(BLOCK_HEADER_BYTES + len, more);
        let block = self.edit_lists(allocator, |extent| {
            extent.vacant.pop().unwrap_or_else(|| {
                extent.blocks.push(None);
                extent.blocks.len() as u32 - 1
            })
        });
        label(&mut slot, self.owner, block, len);
        let old = self.vacate(block, allocator);
        assert!(old.is_none(), "a new block's place is vacant");
        (self.blocks[block as usize], self.bytes) = (Some(slot), self.bytes + len);
        block
    }

    /// Keeps the block's first bytes. Any new ones are rubbish.
    pub fn resize_block(&mut self, block: u32, len: usize, allocator: &mut Allocator) {
        let must_copy = self.must_copy(block);
        let slot = &mut **self.blocks[block as usize].as_mut().expect("the block exists");
        self.bytes = self.bytes + len - block_len(slot);
        if !must_copy && Allocator::suits(slot.len(), BLOCK_HEADER_BYTES + len) {
            label(slot, self.owner, block, len);
        } else {
            self.reallocate(block, len, allocator);
        }
    }

    pub fn free_block(&mut self, block: u32, allocator: &mut Allocator) {
        self.bytes -= self.block(block).len();
        self.vacate(block, allocator).into_iter().for_each(|slot| allocator.free_block(slot));
        self.edit_lists(allocator, |extent| {
            if block as usize + 1 == extent.blocks.len() {
                extent.blocks.truncate(block as usize)
            } else {
                extent.vacant.push(block)
            }
        });
    }

    /// For compaction: the block in this slot, if the extent has it. `number` is from [`owner_of_block`].
    pub fn block_in_slot(&mut self, slot: SlotNumber, number: u32) -> Option<&mut Slot> {
        let candidates = self.blocks.iter_mut().skip(number as usize).step_by(1 << NUMBER_BITS);
        candidates.flatten().find(|candidate| candidate.number() == slot)
    }

    /// Makes a chain `len` bytes long. Any new bytes are rubbish, and if it gets shorter, all are.
    pub fn resize_chain(&mut self, len: usize, allocator: &mut Allocator) {
        let (old_count, count) = (self.segments.len(), len / SEGMENT_BYTES);
        if count != old_count {
            self.segments.resize(count, self.undo.as_mut().map(|undo| &mut undo.segments), allocator);
        }
        if count > old_count {
            let mut place = self.segments.edit(old_count, 0, None, allocator);
            for slot in self.blocks.iter().flatten() {
                let bytes = &slot[BLOCK_HEADER_BYTES..][..block_len(slot)];
                place.split_off_mut(..bytes.len()).expect("a chain's blocks fill no segment").copy_from_slice(bytes);
            }
        }
        self.resize_blocks(len % SEGMENT_BYTES, allocator);
    }

    fn resize_blocks(&mut self, len: usize, allocator: &mut Allocator) {
        let (old_count, count) = (self.blocks.len(), len.div_ceil(BLOCK_BYTES));
        let len_of = |block: usize| (len - block * BLOCK_BYTES).min(BLOCK_BYTES);
        for block in (count..old_count).rev() {
            self.free_block(block as u32, allocator);
        }
        if let Some(last_kept) = count.min(old_count).checked_sub(1) {
            self.resize_block(last_kept as u32, len_of(last_kept), allocator);
        }
        self.edit_lists(allocator, |extent| extent.blocks.reserve(count.saturating_sub(old_count)));
        for block in old_count..count {
            self.add_block(len_of(block), (len / BLOCK_BYTES).saturating_sub(block + 1), allocator);
        }
    }

    /// Calls `edit` on each piece of a range of a chain, in order. It must overwrite them, as they may hold rubbish.
    pub fn edit_chain(&mut self, range: Range<usize>, allocator: &mut Allocator, mut edit: impl FnMut(&mut [u8])) {
        let mut at = range.start;
        while at < range.end {
            let piece = self.piece_mut(at..range.end, allocator);
            at += piece.len();
            edit(piece);
        }
    }

    /// The first piece of a range of a chain, to be overwritten.
    pub fn piece_mut(&mut self, range: Range<usize>, allocator: &mut Allocator) -> &mut [u8] {
        let rest = match range.start.checked_sub(self.segments.bytes()) {
            Some(at) => &mut self.block_mut((at / BLOCK_BYTES) as u32, allocator)[at % BLOCK_BYTES..],
            None => {
                let (number, at) = (range.start / SEGMENT_BYTES, range.start % SEGMENT_BYTES);
                let undo = self.undo.as_mut().map(|undo| &mut undo.segments);
                &mut self.segments.edit(number, range.len().min(SEGMENT_BYTES - at), undo, allocator)[at..]
            }
        };
        let len = rest.len().min(range.len());
        &mut rest[..len]
    }

    pub fn write_chain(&mut self, offset: usize, mut bytes: &[u8], allocator: &mut Allocator) {
        self.edit_chain(offset..offset + bytes.len(), allocator, |piece| {
            piece.copy_from_slice(bytes.split_off(..piece.len()).expect("the pieces add up to the range"));
        });
    }

    /// A copy for another key, whose blocks have the same numbers.
    pub fn duplicate(&self, owner: KeyId, allocator: &mut Allocator) -> Self {
        let mut copy_of = |slot: &Slot, block: u32| {
            let mut copy = allocator.allocate_block(slot.len(), 0);
            copy.copy_from_slice(slot);
            label(&mut copy, owner, block, block_len(slot));
            copy
        };
        let blocks =
            (0..).zip(&self.blocks).map(|(block, slot)| slot.as_ref().map(|slot| copy_of(slot, block))).collect();
        let segments = self.segments.duplicate(allocator);
        let copy = Self { blocks, vacant: self.vacant.clone(), bytes: self.bytes, segments, ..Self::new(owner) };
        allocator.charge(copy.heap_bytes() as isize, MemoryUse::Extents);
        copy
    }

    /// Takes constant time. Returns false if some blocks are left for [`Self::relabel_step`].
    pub fn set_owner(&mut self, owner: KeyId) -> bool {
        (self.owner, self.unlabelled) = (owner, self.blocks.len() as u32);
        self.unlabelled <= RELABELLED_AT_ONCE && self.relabel_step()
    }

    /// Returns whether all the blocks now know their owner.
    pub fn relabel_step(&mut self) -> bool {
        let end = self.unlabelled.min(self.blocks.len() as u32);
        self.unlabelled = end.saturating_sub(RELABEL_STEP_BLOCKS);
        for block in self.unlabelled..end {
            if let Some(slot) = &mut self.blocks[block as usize] {
                let len = block_len(slot);
                label(slot, self.owner, block, len);
            }
        }
        self.unlabelled == 0
    }

    /// Frees some of the blocks, and returns whether that was all. Nothing else may be done with it after this.
    pub fn free_step(&mut self, allocator: &mut Allocator) -> bool {
        self.commit(allocator);
        let kept = self.blocks.len().saturating_sub(FREE_STEP_BLOCKS);
        allocator.free_blocks(self.blocks.drain(kept..).flatten());
        if !self.segments.is_empty() {
            self.segments.resize(self.segments.len().saturating_sub(FREE_STEP_SEGMENTS), None, allocator);
        }
        let is_finished = kept == 0 && self.segments.is_empty();
        if is_finished {
            self.edit_lists(allocator, |extent| *extent = Self::new(extent.owner));
        }
        is_finished
    }

    /// Panics if an invariant is broken.
    pub fn check(&self, owner: KeyId) {
        assert!(self.owner == owner && self.undo.is_none());
        assert_eq!(self.slots().map(|slot| block_len(slot)).sum::<usize>(), self.bytes);
        assert_eq!(self.slots().count() + self.vacant.len(), self.blocks.len());
        for (block, slot) in (0..).zip(&self.blocks).filter_map(|(block, slot)| Some((block, slot.as_ref()?))) {
            assert!(block < self.unlabelled || owner_of_block(slot) == (owner, block % (1 << NUMBER_BITS)));
        }
    }

    /// Keeps what is needed to undo the changes from now on. Returns false if it already does.
    pub fn start_undo(&mut self) -> bool {
        let starts = self.undo.is_none();
        if starts {
            let (block_count, bytes, segments) = (self.blocks.len(), self.bytes, self.segments.start_undo());
            self.undo = Some(Box::new(Undo { originals: HashMap::default(), block_count, bytes, segments }));
        }
        starts
    }

    /// As [`Self::start_undo`], for one that the running transaction has made, and perhaps filled.
    pub fn mark_as_new(&mut self) {
        self.undo = Some(Box::default());
    }

    /// Whether the running transaction made it, so that none of it need be kept.
    pub fn is_new(&self) -> bool {
        self.undo.as_ref().is_some_and(|undo| undo.block_count == 0 && undo.segments.is_of_none())
    }

    /// Frees the blocks that were added since [`Self::start_undo`]. Only committing or rolling back may follow.
    pub fn free_added_blocks(&mut self, allocator: &mut Allocator) {
        self.undo.iter().for_each(|undo| self.segments.free_added(&undo.segments, allocator));
        if let Some(undo) = self.undo.as_ref().filter(|undo| undo.block_count < self.blocks.len()) {
            let added = self.blocks.drain(undo.block_count..).flatten();
            allocator.free_blocks(added.inspect(|slot| self.bytes -= block_len(slot)));
            self.edit_lists(allocator, |extent| extent.blocks.shrink_to_fit());
        }
    }

    pub fn commit(&mut self, allocator: &mut Allocator) {
        if let Some(undo) = self.undo.take() {
            allocator.free_blocks(undo.originals.into_values().flatten());
            undo.segments.commit(allocator);
        }
    }

    pub fn roll_back(&mut self, allocator: &mut Allocator) {
        self.free_added_blocks(allocator);
        let Some(undo) = self.undo.take() else { return };
        self.edit_lists(allocator, |extent| extent.blocks.resize_with(undo.block_count, || None));
        let restore = |(block, original)| std::mem::replace(&mut self.blocks[block as usize], original);
        allocator.free_blocks(undo.originals.into_iter().filter_map(restore));
        self.segments.roll_back(undo.segments, allocator);
        self.bytes = undo.bytes;
        self.edit_lists(allocator, |extent| {
            extent.vacant = (0..).zip(&extent.blocks).filter_map(|(at, slot)| slot.is_none().then_some(at)).collect();
        });
    }
}

impl Undo {
    #[inline]
    fn lacks(&self, block: u32) -> bool {
        (block as usize) < self.block_count && !self.originals.contains_key(&block)
    }
}

/// The extents of one shard's items, which know them by number. Most shards have none.
#[derive(Default)]
pub struct Extents(Option<Box<Slab<Extent>>>);

impl Extents {
    pub const NONE: &Self = &Self(None);

    /// The shards' lists grow in step, and leave holes of about half their size in the process's heap.
    fn heap_bytes(&self) -> isize {
        self.0.as_ref().map_or(0, |all| size_of::<Slab<Extent>>() + all.capacity() * size_of::<Extent>() * 3 / 2)
            as isize
    }

    #[inline(always)]
    pub fn count(&self) -> usize {
        self.0.as_ref().map_or(0, |all| all.len())
    }

    pub fn insert(&mut self, extent: Extent, allocator: &mut Allocator) -> u32 {
        let before = self.heap_bytes();
        let all = self.0.get_or_insert_default();
        if all.len() == all.capacity() {
            all.reserve_exact(1 + all.len() / 2);
        }
        let number = all.insert(extent);
        allocator.charge(self.heap_bytes() - before, MemoryUse::Extents);
        number as u32
    }

    pub fn remove(&mut self, number: u32, allocator: &mut Allocator) -> Extent {
        let all = self.0.as_mut().expect("the extent exists");
        let extent = all.remove(number as usize);
        if all.is_empty() {
            allocator.charge(-std::mem::take(self).heap_bytes(), MemoryUse::Extents);
        }
        extent
    }

    pub fn get_mut(&mut self, number: u32) -> Option<&mut Extent> {
        self.0.as_mut()?.get_mut(number as usize)
    }

    pub fn into_all(self, allocator: &mut Allocator) -> impl Iterator<Item = Extent> + use<> {
        allocator.charge(-self.heap_bytes(), MemoryUse::Extents);
        self.0.into_iter().flat_map(|all| all.into_iter()).map(|(_, extent)| extent)
    }
}

impl Index<u32> for Extents {
    type Output = Extent;

    #[inline]
    fn index(&self, number: u32) -> &Extent {
        &self.0.as_ref().expect("the extent exists")[number as usize]
    }
}

impl IndexMut<u32> for Extents {
    #[inline]
    fn index_mut(&mut self, number: u32) -> &mut Extent {
        self.get_mut(number).expect("the extent exists")
    }
}
