//! A short sequence of records that is searched by a byte of each one's hash, its *tag*.
//!
//! ```text
//! | record 0 | record 1 | ... | length 0: u8 | length 1 | ... | tag 0: u8 | tag 1 | ... | count: u16 |
//! ```
//!
//! Like a [`pack`](super::pack) it takes two bytes for each record. It has no gap: it fills the rest of the payload or
//! of a block, which grows and shrinks with it. All zeros is an empty one.

use std::hint::select_unpredictable;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::{BLOCK_BYTES, Blocks, BlocksMut, Entry, HEADER_BYTES, WORD, set_word, word};
use crate::store::item::MAX_PAYLOAD_BYTES;
use crate::sys::window::{self, WINDOW_BYTES};

const COUNT_BYTES: usize = 2;

/// The bytes that a record takes beyond its own.
pub const RECORD_OVERHEAD: usize = 2;
pub const RECORD_MAX: usize = u8::MAX as usize;
/// The tags of this many are compared in a few instructions.
pub const RECORDS_MAX: usize = 2 * WINDOW_BYTES;

pub type RecordBytes = ArrayVec<u8, RECORD_MAX>;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub tag: u8,
    pub bytes: &'a [u8],
}

/// The records of one payload or block.
#[derive(Clone, Copy, Default)]
pub struct Tagged<'a> {
    /// Without the count.
    buffer: &'a [u8],
    len: usize,
}

impl<'a> Tagged<'a> {
    #[inline(always)]
    fn new(buffer: &'a [u8]) -> Self {
        let (buffer, count) = buffer.split_last_chunk().expect("there is a count");
        Self { buffer, len: u16::from_le_bytes(*count).into() }
    }

    #[inline(always)]
    pub fn in_payload(payload: &'a [u8]) -> Self {
        Self::new(&payload[HEADER_BYTES..])
    }

    #[inline(always)]
    pub fn in_block(blocks: Blocks<'a>, block: u32) -> Self {
        read_block(blocks, block).0
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.len
    }

    /// What the records take, with their lengths and tags.
    #[inline]
    pub fn bytes(self) -> usize {
        self.buffer.len()
    }

    /// Whether a payload with these records can take `count` more, which take `bytes` with their overhead.
    #[inline]
    pub fn payload_has_room(self, count: usize, bytes: usize) -> bool {
        self.has_room(count, bytes, InPayload::MOST_BYTES)
    }

    #[inline(always)]
    fn has_room(self, count: usize, bytes: usize, most_bytes: usize) -> bool {
        self.len + count <= RECORDS_MAX && self.bytes() + bytes + COUNT_BYTES <= most_bytes
    }

    #[inline(always)]
    pub fn get(self, index: usize) -> Record<'a> {
        self.at(index, self.start(index))
    }

    #[inline(always)]
    pub fn length_of(self, index: usize) -> usize {
        self.buffer[self.lengths_at() + index].into()
    }

    #[inline(always)]
    pub fn iter(self) -> Run<'a> {
        let (data, columns) = self.buffer.split_at(self.lengths_at());
        let (lengths, tags) = columns.split_at(self.len);
        Run { data, lengths, tags }
    }

    #[inline]
    pub fn run(self, range: Range<usize>) -> Run<'a> {
        let Run { data, lengths, tags } = self.iter();
        let data = &data[self.span(range.clone())];
        Run { data, lengths: &lengths[range.clone()], tags: &tags[range] }
    }

    /// The first record with this tag that `accept` makes something of, and its index.
    #[inline(always)]
    pub fn search<T>(self, tag: u8, mut accept: impl FnMut(Record<'a>) -> Option<T>) -> Option<(usize, T)> {
        let (tags_at, mut first) = (self.buffer.len() - self.len, 0);
        while first < self.len {
            let end = self.len.min(first + WINDOW_BYTES);
            let mut matches = window::places_of(tag, self.buffer, tags_at + first..tags_at + end);
            while matches != 0 {
                let index = first + matches.trailing_zeros() as usize;
                if let Some(found) = accept(self.get(index)) {
                    return Some((index, found));
                }
                matches &= matches - 1;
            }
            first = end;
        }
        None
    }

    /// How many records are `before` some point, given that those come first.
    #[inline(always)]
    pub fn partition_point(self, mut before: impl FnMut(Record<'a>) -> bool) -> usize {
        let (mut starts, mut start) = ([0_u16; RECORDS_MAX], 0);
        for (place, &length) in starts.iter_mut().zip(self.iter().lengths) {
            *place = start;
            start += u16::from(length);
        }
        let (mut low, mut size) = (0, self.len + 1);
        while size > 1 {
            let middle = low + size / 2;
            low = select_unpredictable(before(self.at(middle - 1, starts[middle - 1].into())), middle, low);
            size -= size / 2;
        }
        low
    }

    #[inline(always)]
    fn lengths_at(self) -> usize {
        self.buffer.len() - RECORD_OVERHEAD * self.len
    }

    #[inline(always)]
    fn at(self, index: usize, start: usize) -> Record<'a> {
        let length_at = self.lengths_at() + index;
        Record { tag: self.buffer[length_at + self.len], bytes: &self.buffer[start..][..self.buffer[length_at].into()] }
    }

    /// Where these records' bytes are.
    #[inline(always)]
    fn span(self, range: Range<usize>) -> Range<usize> {
        let start = self.start(range.start);
        start..if range.len() == 1 { start + self.length_of(range.start) } else { self.start(range.end) }
    }

    /// The offset of a record's bytes, or of their end if `index` is the count.
    #[inline(always)]
    fn start(self, index: usize) -> usize {
        let at = self.lengths_at();
        match index {
            0 => 0,
            1..=WINDOW_BYTES => window::sum(self.buffer, at..at + index),
            _ => at - window::sum(self.buffer, at + index..at + self.len),
        }
    }
}

/// Some neighbouring records, which it gives up from either end.
#[derive(Clone, Default)]
pub struct Run<'a> {
    data: &'a [u8],
    lengths: &'a [u8],
    tags: &'a [u8],
}

impl<'a> Iterator for Run<'a> {
    type Item = Record<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Record<'a>> {
        let length = usize::from(*self.lengths.split_off_first()?);
        Some(Record { tag: *self.tags.split_off_first()?, bytes: self.data.split_off(..length)? })
    }

    #[inline(always)]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.tags.len(), Some(self.tags.len()))
    }
}

impl DoubleEndedIterator for Run<'_> {
    #[inline(always)]
    fn next_back(&mut self) -> Option<Self::Item> {
        let start = self.data.len() - usize::from(*self.lengths.split_off_last()?);
        Some(Record { tag: *self.tags.split_off_last()?, bytes: self.data.split_off(start..)? })
    }
}

impl ExactSizeIterator for Run<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.tags.len()
    }
}

/// A copy of some records on the stack. Records move between blocks by way of one, because only one block at a time can
/// be borrowed for writing. Many new records are also gathered in one, so that their container is resized only once.
pub struct StackRecords(ArrayVec<u8, BLOCK_BYTES>);

impl StackRecords {
    #[inline(always)]
    pub fn empty() -> Self {
        Self([0; COUNT_BYTES].into_iter().collect())
    }

    #[inline(always)]
    pub fn copy_of(records: Tagged) -> Self {
        let mut bytes = ArrayVec::new();
        for part in [records.buffer, &(records.len as u16).to_le_bytes()] {
            bytes.try_extend_from_slice(part).expect("a payload is smaller than a block");
        }
        Self(bytes)
    }

    #[inline]
    pub fn records(&self) -> Tagged<'_> {
        Tagged::new(&self.0)
    }

    #[inline]
    pub fn insert(&mut self, index: usize, record: Record) {
        let gap = Gap::new(self.records(), index, 1, record.bytes.len());
        let more = &[0; RECORD_MAX + RECORD_OVERHEAD][..gap.buffer_len() - self.0.len()];
        self.0.try_extend_from_slice(more).expect("there is room");
        gap.fill(&mut self.0, std::iter::once(record));
    }

    /// Replaces the records that are there.
    pub fn write(&self, mut to: impl Container) {
        to.resize(self.0.len()).copy_from_slice(&self.0);
    }
}

/// The place of `added` records of `bytes` in all, before the one at `index`.
struct Gap {
    index: usize,
    added: usize,
    bytes: usize,
    /// The old number of records, their bytes, and the bytes of those before the gap.
    count: usize,
    data: usize,
    start: usize,
}

impl Gap {
    #[inline(always)]
    fn new(old: Tagged, index: usize, added: usize, bytes: usize) -> Self {
        let start = if index == old.len() { old.lengths_at() } else { old.start(index) };
        Self { index, added, bytes, count: old.len(), data: old.lengths_at(), start }
    }

    #[inline(always)]
    fn buffer_len(&self) -> usize {
        self.data + self.bytes + RECORD_OVERHEAD * (self.count + self.added) + COUNT_BYTES
    }

    /// The buffer has been given its new length.
    #[inline(always)]
    fn fill<'r>(self, buffer: &mut [u8], records: impl Iterator<Item = Record<'r>>) {
        let Self { index, added, bytes, count, data, mut start } = self;
        let (length_at, tag_at, end) = (data + index, data + count + index, data + 2 * count);
        if index < count {
            buffer.copy_within(tag_at..end, tag_at + bytes + 2 * added);
        }
        buffer.copy_within(length_at..tag_at, length_at + bytes + added);
        buffer.copy_within(start..length_at, start + bytes);
        for (number, record) in records.enumerate() {
            buffer[start..][..record.bytes.len()].copy_from_slice(record.bytes);
            buffer[length_at + bytes + number] = record.bytes.len() as u8;
            buffer[tag_at + bytes + added + number] = record.tag;
            start += record.bytes.len();
        }
        set_count(buffer, count + added);
    }
}

/// Where records are kept, to change them.
pub trait Container: Sized {
    const MOST_BYTES: usize;

    fn records(&self) -> Tagged<'_>;
    fn buffer_mut(&mut self) -> &mut [u8];
    fn resize(&mut self, len: usize) -> &mut [u8];

    /// Adds records before the one at `index`. The caller sees to it that there is room.
    #[inline]
    fn insert<'r>(mut self, index: usize, records: impl Iterator<Item = Record<'r>> + Clone) {
        let (added, bytes) = measure(records.clone());
        let gap = Gap::new(self.records(), index, added, bytes);
        let buffer = self.resize(gap.buffer_len());
        gap.fill(buffer, records);
    }

    /// Adds records after the last if there is room for them all, and says whether there was.
    #[inline]
    fn try_append<'r>(mut self, records: impl Iterator<Item = Record<'r>> + Clone) -> bool {
        let (held, (added, bytes)) = (self.records(), measure(records.clone()));
        let fits = held.has_room(added, bytes + added * RECORD_OVERHEAD, Self::MOST_BYTES);
        if fits {
            let gap = Gap::new(held, held.len(), added, bytes);
            let buffer = self.resize(gap.buffer_len());
            gap.fill(buffer, records);
        }
        fits
    }

    #[inline]
    fn remove(mut self, range: Range<usize>) {
        let buffer = self.buffer_mut();
        let old = Tagged::new(buffer);
        let (count, data, Range { start, end }) = (old.len(), old.lengths_at(), old.span(range.clone()));
        let (gone, bytes) = (range.len(), end - start);
        let (length_at, tag_at, end) = (data + range.start, data + count + range.start, data + 2 * count);
        buffer.copy_within(start + bytes..length_at, start);
        buffer.copy_within(length_at + gone..tag_at, length_at - bytes);
        buffer.copy_within(tag_at + gone..end, tag_at - bytes - gone);
        set_count(self.resize(end - bytes - 2 * gone + COUNT_BYTES), count - gone);
    }

    /// Writes over part of a record.
    #[inline]
    fn overwrite(mut self, index: usize, offset: usize, bytes: &[u8]) {
        let buffer = self.buffer_mut();
        let span = Tagged::new(buffer).span(index..index + 1);
        buffer[span][offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// After the payload's header.
pub struct InPayload<'e, 's>(pub &'e mut Entry<'s>);

impl Container for InPayload<'_, '_> {
    const MOST_BYTES: usize = MAX_PAYLOAD_BYTES - HEADER_BYTES;

    #[inline(always)]
    fn records(&self) -> Tagged<'_> {
        Tagged::in_payload(self.0.item().payload())
    }

    #[inline(always)]
    fn buffer_mut(&mut self) -> &mut [u8] {
        &mut self.0.payload_mut()[HEADER_BYTES..]
    }

    #[inline(always)]
    fn resize(&mut self, len: usize) -> &mut [u8] {
        &mut self.0.resize_payload(HEADER_BYTES + len)[HEADER_BYTES..]
    }
}

/// After a block's first word, which is its *link* to another.
pub struct InBlock<'b, 'e>(pub &'b mut BlocksMut<'e>, pub u32);

impl Container for InBlock<'_, '_> {
    const MOST_BYTES: usize = BLOCK_BYTES - WORD;

    #[inline(always)]
    fn records(&self) -> Tagged<'_> {
        Tagged::in_block(self.0.view(), self.1)
    }

    #[inline(always)]
    fn buffer_mut(&mut self) -> &mut [u8] {
        &mut self.0.get_mut(self.1)[WORD..]
    }

    #[inline(always)]
    fn resize(&mut self, len: usize) -> &mut [u8] {
        &mut self.0.resize(self.1, WORD + len)[WORD..]
    }
}

/// Makes a block of records that fit in one.
pub fn new_block<'r>(blocks: &mut BlocksMut, link: u32, records: impl Iterator<Item = Record<'r>> + Clone) -> u32 {
    let (added, bytes) = measure(records.clone());
    let gap = Gap::new(Tagged::default(), 0, added, bytes);
    let id = blocks.add(WORD + gap.buffer_len());
    let block = blocks.get_mut(id);
    set_word(block, 0, link);
    gap.fill(&mut block[WORD..], records);
    id
}

/// A block's records, and its link.
#[inline(always)]
pub fn read_block(blocks: Blocks<'_>, block: u32) -> (Tagged<'_>, u32) {
    let bytes = blocks.get(block);
    (Tagged::new(&bytes[WORD..]), word(bytes, 0))
}

#[inline(always)]
pub fn link(blocks: Blocks, block: u32) -> u32 {
    word(blocks.get(block), 0)
}

pub fn set_link(blocks: &mut BlocksMut, block: u32, link: u32) {
    set_word(blocks.get_mut(block), 0, link);
}

/// The number of records, and their bytes in all.
#[inline(always)]
fn measure<'r>(records: impl Iterator<Item = Record<'r>>) -> (usize, usize) {
    records.fold((0, 0), |(count, bytes), record| (count + 1, bytes + record.bytes.len()))
}

#[inline(always)]
fn set_count(buffer: &mut [u8], count: usize) {
    *buffer.last_chunk_mut().expect("there is a count") = (count as u16).to_le_bytes();
}
