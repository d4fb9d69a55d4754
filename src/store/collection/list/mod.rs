//! Lists: sequences of values, each with the time at which it was added.
//!
//! An element is one record of the [`tree`]: `| time: u32 | cell |`.

mod tree;

use std::ops::Range;

use super::pack::{self, END_BYTES, Pack, PackRecord, PackRecords};
use super::spill::{self, Cell, Stored};
use super::{BLOCK_OVERHEAD, Blocks, Entry, HEADER_BYTES, Item, ROOT_MAX, View, WORD, root, set_word, word};

const INLINE_MAX: usize = tree::RECORD_MAX - WORD;

#[derive(Clone, Copy, Debug)]
pub struct Element<'a> {
    pub value: Stored<'a>,
    /// Unix seconds.
    pub time: u32,
}

impl<'a> Element<'a> {
    #[inline(always)]
    fn new(blocks: Blocks<'a>, record: PackRecord<'a>) -> Element<'a> {
        let (time, cell) = record.bytes.split_at(WORD);
        Element { value: Stored::new(blocks, cell, record.spilled), time: word(time, 0) }
    }

    #[inline]
    pub fn weight(self) -> usize {
        List::weight_of(self.value.len())
    }
}

/// A list to read.
#[derive(Clone, Copy)]
pub struct List<'a>(View<'a>);

impl<'a> List<'a> {
    #[inline(always)]
    pub fn new(item: Item<'a>) -> Self {
        Self(View::of(item))
    }

    /// What an element of `length` bytes counts against the value limit.
    pub const fn weight_of(length: usize) -> usize {
        WORD + length + END_BYTES
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.header().len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether the list has no blocks.
    pub fn is_packed(self) -> bool {
        self.0.blocks.bytes() == 0
    }

    /// The sum of the elements' weights.
    #[inline]
    pub fn weight(self) -> usize {
        self.0.header().weight
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<Element<'a>> {
        (index < self.len()).then(|| {
            let (leaf, place) = tree::leaf_at(self.0, index);
            Element::new(self.0.blocks, leaf.get(place))
        })
    }

    /// The elements of `range` that exist.
    #[inline]
    pub fn range(self, range: Range<usize>) -> Elements<'a> {
        Elements { list: self, leaf: Pack::EMPTY.iter(), rest: range.start..range.end.min(self.len()) }
    }

    pub fn iter(self) -> Elements<'a> {
        self.range(0..self.len())
    }

    /// The elements of `range` that exist, with their indices, from the last to the first.
    pub fn range_backwards(self, range: Range<usize>) -> impl Iterator<Item = (usize, Element<'a>)> {
        let (mut leaf, mut place) = (Pack::EMPTY, 0);
        (range.start..range.end.min(self.len())).rev().map(move |index| {
            (leaf, place) = if place == 0 { tree::leaf_at(self.0, index) } else { (leaf, place - 1) };
            (index, Element::new(self.0.blocks, leaf.get(place)))
        })
    }

    /// An upper bound on the memory needed to add one element anywhere, or several at one end.
    pub fn room_for(list: Option<List>, count: usize, weight: usize) -> usize {
        let (height, root) = list.map_or((0, 0), |list| (list.0.header().form, root::pack(list.0.payload).used()));
        let records = weight.min(count * (tree::RECORD_MAX + END_BYTES));
        let spills = if weight > INLINE_MAX { spill::room_for(count, weight) } else { 0 };
        if height == 0 && root + records <= ROOT_MAX - pack::EMPTY_BYTES {
            return root::EMPTY_BYTES + root + records + spills;
        }
        // A node may split on every level, a leaf twice, and the root into two.
        let splits = (usize::from(height) + 4) * (tree::NODE_BYTES + BLOCK_OVERHEAD);
        // Nodes that fill from one end are well over half full, and a spill takes less than twice its
        // length. `records` and `spills` each allow for all the elements, but none is in both.
        HEADER_BYTES + ROOT_MAX + splits + (2 * records + spills).min(2 * weight)
    }
}

#[derive(Clone)]
pub struct Elements<'a> {
    list: List<'a>,
    /// What remains of the current leaf.
    leaf: PackRecords<'a>,
    /// The indices that follow it.
    rest: Range<usize>,
}

impl Elements<'_> {
    #[inline]
    fn next_leaf(&mut self) {
        let (leaf, place) = tree::leaf_at(self.list.0, self.rest.start);
        let count = self.rest.len().min(leaf.len() - place);
        self.leaf = leaf.records(place..place + count);
        self.rest.start += count;
    }
}

impl<'a> Iterator for Elements<'a> {
    type Item = Element<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Element<'a>> {
        if self.leaf.len() == 0 && !self.rest.is_empty() {
            self.next_leaf();
        }
        self.leaf.next().map(|record| Element::new(self.list.0.blocks, record))
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        let count = self.leaf.len() + self.rest.len();
        (count, Some(count))
    }
}

impl ExactSizeIterator for Elements<'_> {}

/// A list to change. Memory for what is added must have been reserved: see [`List::room_for`].
pub struct ListMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> ListMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        ListMut(entry)
    }

    #[inline(always)]
    pub fn view(&self) -> List<'_> {
        List::new(self.0.item())
    }

    /// Adds each value in turn at the head or at the tail, with one write to each leaf.
    pub fn push_all(&mut self, at_head: bool, mut values: &[&[u8]], time: u32) {
        // A small list then moves once, and not through every size on the way.
        if self.view().0.header().form == 0 {
            root::widen_up_to(self.0, values.iter().map(|value| List::weight_of(value.len())).sum());
        }
        let stamp = time.to_le_bytes();
        while !values.is_empty() {
            let count = tree::push_while_room(self.0, at_head, values.iter().map(|&value| [&stamp[..], value]));
            values = &values[count..];
            // This one needs a split or a spill.
            if let Some(value) = values.split_off_first() {
                self.insert(if at_head { 0 } else { self.view().len() }, value, time);
            }
        }
    }

    /// Writes over the element at `index` if it is short and of the same length, and says whether it did.
    #[inline]
    pub fn try_overwrite(&mut self, index: usize, value: &[u8], time: u32) -> bool {
        let Some(record) = tree::get_mut_if_alike(self.0, index, WORD + value.len()) else { return false };
        set_word(record, 0, time);
        record[WORD..].copy_from_slice(value);
        true
    }

    /// Adds an element before the one at `index`, or at the tail if `index` is the length.
    #[inline]
    pub fn insert(&mut self, index: usize, value: &[u8], time: u32) {
        let cell = Cell::new_in(self.0, value, INLINE_MAX);
        let shape = (WORD + cell.bytes().len(), cell.is_spilled());
        let record = tree::insert(self.0, index, shape, List::weight_of(value.len()));
        set_word(record, 0, time);
        record[WORD..].copy_from_slice(cell.bytes());
    }

    /// Removes the elements of `range` that exist.
    #[inline]
    pub fn remove(&mut self, mut range: Range<usize>) {
        let len = self.view().len();
        range.end = range.end.min(len);
        let empties = range.len() == len;
        let mut spills = Vec::new();
        while !range.is_empty() {
            range.end -= tree::remove_from_one_leaf(self.0, range.clone(), |view, record| {
                let element = Element::new(view.blocks, record);
                if let Some(first) = element.value.spill() {
                    spills.push(first);
                }
                element.weight()
            });
            while let Some(first) = spills.pop() {
                self.0.edit_blocks(|blocks| spill::free(blocks, first));
            }
        }
        if empties {
            // The store's table of the item's blocks is still as long as it ever was.
            self.0.free_all_blocks();
        }
    }

    pub fn clear(&mut self) {
        root::clear(self.0);
    }
}

impl Drop for ListMut<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        root::tighten(self.0);
    }
}
