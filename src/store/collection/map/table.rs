//! The large form of a map: one block for each field, linked in order of creation and indexed by
//! [`linear`](crate::store::collection::linear) hashing.
//!
//! ```text
//! after the header: | oldest: u32 | newest: u32 | buckets' root: u32 | bucket count: u32 |
//! pair: | older: u32 | newer: u32 | next in bucket: u32 | hash: u32 | shape: u16 | field | value |
//! ```
//!
//! `shape` is the length of the field's cell, and a bit for each cell that refers to a spill.

use std::iter;

use fastrand::Rng;
use smallvec::SmallVec;

use super::Pair;
use crate::store::collection::array::Array;
use crate::store::collection::linear::hash_of;
use crate::store::collection::spill::{self, Cell, Stored};
use crate::store::collection::{HEADER_BYTES, NO_BLOCK, WORD, set_word, word};
use crate::store::edit::Entry;
use crate::store::item::{BLOCK_BYTES, Item};

const STATE_BYTES: usize = 4 * WORD;

const OLDER: usize = 0;
const NEWER: usize = 1;
const NEXT_IN_BUCKET: usize = 2;
const HASH: usize = 3;
const SHAPE_AT: usize = 4 * WORD;
pub const CELLS_AT: usize = SHAPE_AT + 2;

const FIELD_SPILLED: u16 = 1 << 15;
const VALUE_SPILLED: u16 = 1 << 14;

const FIELD_INLINE_MAX: usize = 1024;
const VALUE_INLINE_MAX: usize = BLOCK_BYTES - CELLS_AT - FIELD_INLINE_MAX;

/// Buckets merge once there are this many for each field.
const SPARSE: usize = 4;

#[inline]
pub fn pair(item: Item<'_>, id: u32) -> Pair<'_> {
    let block = item.block(id);
    let (shape, field_end) = shape_of(block);
    Pair {
        field: Stored::new(item, &block[CELLS_AT..field_end], shape & FIELD_SPILLED != 0),
        value: Stored::new(item, &block[field_end..], shape & VALUE_SPILLED != 0),
    }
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

#[inline]
pub fn newer(item: Item, id: u32) -> u32 {
    word(item.block(id), NEWER)
}

/// The next pair in the bucket, unless this one has the hash.
#[inline]
pub fn next_candidate(item: Item, id: u32, hash: u32) -> u32 {
    if word(item.block(id), HASH) == hash { NO_BLOCK } else { word(item.block(id), NEXT_IN_BUCKET) }
}

/// Gives the pair `id` another value.
#[inline]
pub fn replace_value(entry: &mut Entry, id: u32, value: &[u8]) {
    if let Some(first) = pair(entry.item(), id).value.spill() {
        spill::free(entry, first);
    }
    let value = Cell::new(entry, value, VALUE_INLINE_MAX);
    let block = entry.item().block(id);
    let (shape, field_end) = shape_of(block);
    if block.len() != field_end + value.bytes().len() {
        entry.resize_block(id, field_end + value.bytes().len());
    }
    write_value(entry.block_mut(id), shape & !VALUE_SPILLED, &value);
}

/// A copy of the state in the payload. A method that changes it writes it back.
#[derive(Clone, Copy)]
pub struct Table {
    pub oldest: u32,
    newest: u32,
    pub buckets: Array,
}

impl Table {
    /// Puts an empty table in the place of the payload's pack.
    pub fn create(entry: &mut Entry) -> Table {
        entry.resize_payload(HEADER_BYTES + STATE_BYTES);
        let buckets = Array::new(entry, NO_BLOCK);
        let table = Table { oldest: NO_BLOCK, newest: NO_BLOCK, buckets };
        table.write(entry);
        table
    }

    #[inline]
    pub fn read(item: Item) -> Table {
        let state = &item.payload()[HEADER_BYTES..][..STATE_BYTES];
        Table {
            oldest: word(state, 0),
            newest: word(state, 1),
            buckets: Array { root: word(state, 2), len: word(state, 3) as usize },
        }
    }

    fn write(self, entry: &mut Entry) {
        let state = &mut entry.payload_mut()[HEADER_BYTES..];
        let words = [self.oldest, self.newest, self.buckets.root, self.buckets.len as u32];
        for (index, value) in words.into_iter().enumerate() {
            set_word(state, index, value);
        }
    }

    #[inline]
    pub fn find(self, item: Item, field: &[u8]) -> Option<u32> {
        let hash = hash_of(field);
        self.chain(item, self.buckets.bucket_of(hash))
            .find(|&id| word(item.block(id), HASH) == hash && pair(item, id).field.equals(field))
    }

    /// Starts loading the first pairs of the buckets that `count` new fields will split.
    pub fn prefetch_splits(self, item: Item, count: usize) {
        const MOST: usize = 64;
        let buckets = (self.buckets.next_to_split()..self.buckets.round_len()).take(count.min(MOST));
        let heads = || buckets.clone().map(|bucket| self.buckets.get(item, bucket)).filter(|&id| id != NO_BLOCK);
        heads().for_each(|id| item.prefetch_handle(id));
        heads().for_each(|id| item.prefetch_block_ends(id));
    }

    /// Adds a field that is not there yet, which makes `len` of them.
    pub fn add(&mut self, entry: &mut Entry, field: &[u8], value: &[u8], len: usize) {
        let hash = hash_of(field);
        let field = Cell::new(entry, field, FIELD_INLINE_MAX);
        let value = Cell::new(entry, value, VALUE_INLINE_MAX);
        let id = entry.add_block(CELLS_AT + field.bytes().len() + value.bytes().len());
        let block = entry.block_mut(id);
        set_word(block, HASH, hash);
        block[CELLS_AT..][..field.bytes().len()].copy_from_slice(field.bytes());
        let spilled = if field.is_spilled() { FIELD_SPILLED } else { 0 };
        write_value(block, field.bytes().len() as u16 | spilled, &value);

        self.join(entry, self.newest, id);
        self.join(entry, id, NO_BLOCK);
        self.enter_bucket(entry, id);
        if len > self.buckets.len {
            let splitting = self.buckets.next_to_split();
            let chain = self.buckets.get(entry.item(), splitting);
            self.buckets.set(entry, splitting, NO_BLOCK);
            self.buckets.push(entry, NO_BLOCK);
            self.deal(entry, chain);
        }
        self.write(entry);
    }

    /// Removes the pair `id`, which leaves `len` of them, at least one.
    pub fn remove(&mut self, entry: &mut Entry, id: u32, len: usize) {
        let view = entry.item();
        let [older, newer, next, hash] = [OLDER, NEWER, NEXT_IN_BUCKET, HASH].map(|index| word(view.block(id), index));
        let Pair { field, value } = pair(view, id);
        let spills = [field.spill(), value.spill()];
        let bucket = self.buckets.bucket_of(hash);
        match self.chain(view, bucket).take_while(|&other| other != id).last() {
            Some(before) => set_word(entry.block_mut(before), NEXT_IN_BUCKET, next),
            None => self.buckets.set(entry, bucket, next),
        }
        self.join(entry, older, newer);
        for first in spills.into_iter().flatten() {
            spill::free(entry, first);
        }
        entry.free_block(id);
        while self.buckets.len > SPARSE * len {
            let chain = self.buckets.pop(entry);
            self.deal(entry, chain);
        }
        self.write(entry);
    }

    /// Visits the bucket that `cursor` names, and gives the next cursor, or 0 after the last.
    pub fn scan<'a>(self, item: Item<'a>, cursor: u32, visit: impl FnMut(Pair<'a>)) -> u32 {
        self.chain(item, self.buckets.bucket_of(cursor)).map(|id| pair(item, id)).for_each(visit);
        self.buckets.cursor_after(cursor)
    }

    /// Draws a bucket and a place in it until that holds a pair. Those of the few longer chains are a little less likely.
    pub fn pick<'a>(self, item: Item<'a>, random: &mut Rng) -> Pair<'a> {
        const PLACES: usize = 4;
        loop {
            let (bucket, place) = (random.usize(..self.buckets.len), random.usize(..PLACES));
            let candidates: SmallVec<[u32; 2]> = self.chain(item, bucket).skip(place).step_by(PLACES).collect();
            if let Some(&id) = random.choice(&candidates) {
                return pair(item, id);
            }
        }
    }

    #[inline]
    fn chain(self, item: Item<'_>, bucket: usize) -> impl Iterator<Item = u32> {
        let present = |id| (id != NO_BLOCK).then_some(id);
        let first = present(self.buckets.get(item, bucket));
        iter::successors(first, move |&id| present(word(item.block(id), NEXT_IN_BUCKET)))
    }

    /// Makes two pairs neighbours in the order of creation. Either may be the end of the order.
    fn join(&mut self, entry: &mut Entry, older: u32, newer: u32) {
        match older {
            NO_BLOCK => self.oldest = newer,
            _ => set_word(entry.block_mut(older), NEWER, newer),
        }
        match newer {
            NO_BLOCK => self.newest = older,
            _ => set_word(entry.block_mut(newer), OLDER, older),
        }
    }

    fn enter_bucket(self, entry: &mut Entry, id: u32) {
        let bucket = self.buckets.bucket_of(word(entry.item().block(id), HASH));
        let next = self.buckets.get(entry.item(), bucket);
        set_word(entry.block_mut(id), NEXT_IN_BUCKET, next);
        self.buckets.set(entry, bucket, id);
    }

    /// Puts each pair of a detached chain into the bucket where it now belongs.
    fn deal(self, entry: &mut Entry, mut next: u32) {
        while next != NO_BLOCK {
            let id = next;
            next = word(entry.item().block(id), NEXT_IN_BUCKET);
            self.enter_bucket(entry, id);
        }
    }
}
