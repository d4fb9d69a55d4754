//! Lists: sequences of values, each with the time at which it was added.
//!
//! An element is one record of the [`tree`]: `| time: u32 | cell |`.

mod tree;

use std::ops::Range;

use super::pack::{self, END_BYTES, Pack, Record, Records};
use super::spill::{self, Cell, Stored};
use super::{BLOCK_OVERHEAD, Entry, HEADER_BYTES, Header, Item, ROOT_MAX, WORD, root, set_word, word};

const INLINE_MAX: usize = tree::RECORD_MAX - WORD;

#[derive(Clone, Copy, Debug)]
pub struct Element<'a> {
    pub value: Stored<'a>,
    /// Unix seconds.
    pub time: u32,
}

impl<'a> Element<'a> {
    #[inline]
    fn new(item: Item<'a>, record: Record<'a>) -> Element<'a> {
        let (time, cell) = record.bytes.split_at(WORD);
        Element { value: Stored::new(item, cell, record.spilled), time: word(time, 0) }
    }

    #[inline]
    pub fn weight(self) -> usize {
        List::weight_of(self.value.len())
    }
}

/// A list to read.
#[derive(Clone, Copy)]
pub struct List<'a>(Item<'a>);

impl<'a> List<'a> {
    pub fn new(item: Item<'a>) -> List<'a> {
        List(item)
    }

    /// What an element of `length` bytes counts against the value limit.
    pub const fn weight_of(length: usize) -> usize {
        WORD + length + END_BYTES
    }

    #[inline]
    pub fn len(self) -> usize {
        Header::read(self.0).len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// Whether the list has no blocks.
    pub fn is_packed(self) -> bool {
        self.0.stored_bytes() == self.0.payload().len()
    }

    /// The sum of the elements' weights.
    #[inline]
    pub fn weight(self) -> usize {
        Header::read(self.0).weight
    }

    #[inline]
    pub fn get(self, index: usize) -> Option<Element<'a>> {
        (index < self.len()).then(|| {
            let (leaf, place) = tree::leaf_at(self.0, index);
            Element::new(self.0, leaf.get(place))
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
            (index, Element::new(self.0, leaf.get(place)))
        })
    }

    /// An upper bound on the memory needed to add one element anywhere, or several at one end.
    pub fn room_for(list: Option<List>, count: usize, weight: usize) -> usize {
        let (height, root) = list.map_or((0, 0), |list| (Header::read(list.0).form, root::pack(list.0).used()));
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
    leaf: Records<'a>,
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
        self.leaf.next().map(|record| Element::new(self.list.0, record))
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

    #[inline]
    pub fn view(&self) -> List<'_> {
        List(self.0.item())
    }

    /// Gets ready for elements of this total weight, so that a small list moves once and not through every size.
    pub fn expect(&mut self, weight: usize) {
        if self.view().is_packed() {
            root::widen(self.0, weight);
        }
    }

    /// Adds an element before the one at `index`, or at the tail if `index` is the length.
    #[inline]
    pub fn insert(&mut self, index: usize, value: &[u8], time: u32) {
        let cell = Cell::new(self.0, value, INLINE_MAX);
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
            range.end -= tree::remove_from_one_leaf(self.0, range.clone(), |item, record| {
                let element = Element::new(item, record);
                if let Some(first) = element.value.spill() {
                    spills.push(first);
                }
                element.weight()
            });
            while let Some(first) = spills.pop() {
                spill::free(self.0, first);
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
