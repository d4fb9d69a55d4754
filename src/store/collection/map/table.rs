//! The large form of a map: one block for each field, linked in order of creation and found by a [`BlockIndex`].
//!
//! ```text
//! after the header: | the index's state | oldest: u32 | newest: u32 |
//! pair: | older: u32 | newer: u32 | shape: u16 | field | value |
//! ```
//!
//! `shape` is the length of the field's cell, and a bit for each cell that refers to a spill.

use fastrand::Rng;

use super::Pair;
use crate::store::collection::block_index::{BlockIndex, NewRecord};
use crate::store::collection::buckets::{self, BucketPosition};
use crate::store::collection::spill::{self, Cell, Stored};
use crate::store::collection::{BLOCK_BYTES, Blocks, BlocksMut, HEADER_BYTES, Member, NO_BLOCK, WORD, set_word, word};

const ENDS_AT: usize = HEADER_BYTES + buckets::STATE_BYTES;
pub const PAYLOAD_BYTES: usize = ENDS_AT + 2 * WORD;

const OLDER: usize = 0;
const NEWER: usize = 1;
const SHAPE_AT: usize = 2 * WORD;
const CELLS_AT: usize = SHAPE_AT + 2;

const FIELD_SPILLED: u16 = 1 << 15;
const VALUE_SPILLED: u16 = 1 << 14;

const FIELD_INLINE_MAX: usize = 1024;
const VALUE_INLINE_MAX: usize = BLOCK_BYTES - CELLS_AT - FIELD_INLINE_MAX;

#[inline(always)]
pub fn pair(blocks: Blocks<'_>, id: u32) -> Pair<'_> {
    pair_and_newer(blocks, id).0
}

/// A pair, and the next one in the order of creation.
#[inline(always)]
pub fn pair_and_newer(blocks: Blocks<'_>, id: u32) -> (Pair<'_>, u32) {
    let block = blocks.get(id);
    let (shape, field_end) = shape_of(block);
    let field = Stored::new(blocks, &block[CELLS_AT..field_end], shape & FIELD_SPILLED != 0);
    (Pair { field, value: Stored::new(blocks, &block[field_end..], shape & VALUE_SPILLED != 0) }, word(block, NEWER))
}

/// A pair's shape, and where its field's cell ends.
#[inline]
fn shape_of(block: &[u8]) -> (u16, usize) {
    let shape = u16::from_le_bytes([block[SHAPE_AT], block[SHAPE_AT + 1]]);
    (shape, CELLS_AT + usize::from(shape & !(FIELD_SPILLED | VALUE_SPILLED)))
}

/// Writes the value's cell, which ends the block, and the shape that goes with it.
#[inline]
fn write_value(block: &mut [u8], field_shape: u16, value: &Cell) {
    let shape = field_shape | if value.is_spilled() { VALUE_SPILLED } else { 0 };
    block[SHAPE_AT..CELLS_AT].copy_from_slice(&shape.to_le_bytes());
    let start = block.len() - value.bytes().len();
    block[start..].copy_from_slice(value.bytes());
}

/// Gives the pair `id` another value.
#[inline]
pub fn replace_value(blocks: &mut BlocksMut, id: u32, value: &[u8]) {
    let old = pair(blocks.view(), id).value;
    if let Some(first) = old.spill() {
        spill::free(blocks, first);
    }
    let value = Cell::new(blocks, value, VALUE_INLINE_MAX);
    let mut block = blocks.get_mut(id);
    let (shape, field_end) = shape_of(block);
    if block.len() != field_end + value.bytes().len() {
        block = blocks.resize(id, field_end + value.bytes().len());
    }
    write_value(block, shape & !VALUE_SPILLED, &value);
}

/// A copy of the state in the payload. Whoever changes it writes it back.
#[derive(Clone, Copy)]
pub struct Table {
    pub oldest: u32,
    newest: u32,
    index: BlockIndex,
}

impl Table {
    /// Makes a table of fields that all differ, with their values.
    pub fn create<'p>(blocks: &mut BlocksMut, pairs: impl Iterator<Item = (Member<'p>, &'p [u8])>) -> Table {
        let mut table = Table { oldest: NO_BLOCK, newest: NO_BLOCK, index: BlockIndex::create(blocks) };
        let index =
            |(field, value): (Member, _)| NewRecord::new(field.fingerprint(), table.append(blocks, field.bytes, value));
        let records: Vec<_> = pairs.map(index).collect();
        table.index.fill(blocks, &records);
        table
    }

    #[inline(always)]
    pub fn read(payload: &[u8]) -> Table {
        let ends = &payload[ENDS_AT..PAYLOAD_BYTES];
        Table { oldest: word(ends, 0), newest: word(ends, 1), index: BlockIndex::read(payload) }
    }

    #[inline(always)]
    pub fn write(self, payload: &mut [u8]) {
        self.index.write(payload);
        let ends = &mut payload[ENDS_AT..PAYLOAD_BYTES];
        set_word(ends, 0, self.oldest);
        set_word(ends, 1, self.newest);
    }

    /// Where a field is in the index, its pair, and its value.
    #[inline(always)]
    pub fn find<'a>(self, blocks: Blocks<'a>, name: &[u8]) -> Option<(BucketPosition, (u32, Stored<'a>))> {
        self.index.search(blocks, Member::new(name).fingerprint(), |id| {
            let Pair { field, value } = pair(blocks, id);
            field.equals(name).then_some((id, value))
        })
    }

    /// Adds a field that is not there yet.
    pub fn add(&mut self, blocks: &mut BlocksMut, name: &[u8], value: &[u8]) {
        let id = self.append(blocks, name, value);
        self.index.add(blocks, Member::new(name).fingerprint(), id);
    }

    /// Makes the newest pair, which is not yet in the index.
    #[inline]
    fn append(&mut self, blocks: &mut BlocksMut, name: &[u8], value: &[u8]) -> u32 {
        let field = Cell::new(blocks, name, FIELD_INLINE_MAX);
        let value = Cell::new(blocks, value, VALUE_INLINE_MAX);
        let id = blocks.add(CELLS_AT + field.bytes().len() + value.bytes().len());
        let block = blocks.get_mut(id);
        set_word(block, OLDER, self.newest);
        set_word(block, NEWER, NO_BLOCK);
        block[CELLS_AT..][..field.bytes().len()].copy_from_slice(field.bytes());
        let spilled = if field.is_spilled() { FIELD_SPILLED } else { 0 };
        write_value(block, field.bytes().len() as u16 | spilled, &value);

        self.set_newer(blocks, self.newest, id);
        self.newest = id;
        id
    }

    /// Removes the pair `id`, which is at `position` in the index and is not the only one.
    pub fn remove(&mut self, blocks: &mut BlocksMut, position: BucketPosition, id: u32) {
        let (older, (Pair { field, value }, newer)) = (word(blocks.get(id), OLDER), pair_and_newer(blocks.view(), id));
        let spills = [field.spill(), value.spill()];
        self.set_newer(blocks, older, newer);
        match newer {
            NO_BLOCK => self.newest = older,
            _ => set_word(blocks.get_mut(newer), OLDER, older),
        }
        for first in spills.into_iter().flatten() {
            spill::free(blocks, first);
        }
        blocks.free(id);
        self.index.remove(blocks, position);
    }

    /// Visits a few pairs, and gives the next cursor, or 0 after the last.
    pub fn scan<'a>(self, blocks: Blocks<'a>, cursor: u32, mut visit: impl FnMut(Pair<'a>)) -> u32 {
        const STEP_BYTES: usize = 64 << 10;
        let size_of = |id| {
            let Pair { field, value } = pair(blocks, id);
            field.len() + value.len()
        };
        self.index.scan_up_to(blocks, (cursor, STEP_BYTES), size_of, |id| visit(pair(blocks, id)))
    }

    /// Any of the `len` pairs.
    pub fn pick<'a>(self, blocks: Blocks<'a>, len: usize, random: &mut Rng) -> Pair<'a> {
        pair(blocks, self.index.pick(blocks, len, random))
    }

    /// Says which pair follows `id`, or with [`NO_BLOCK`] which is the oldest.
    #[inline]
    fn set_newer(&mut self, blocks: &mut BlocksMut, id: u32, newer: u32) {
        match id {
            NO_BLOCK => self.oldest = newer,
            _ => set_word(blocks.get_mut(id), NEWER, newer),
        }
    }
}
