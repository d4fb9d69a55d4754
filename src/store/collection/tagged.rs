//! A short sequence of records that is searched by a byte of each one's hash, its *tag*.
//!
//! ```text
//! | record 0 | record 1 | ... | length 0: u8 | length 1 | ... | tag 0: u8 | tag 1 | ... | count: u16 |
//! ```
//!
//! Like a [`pack`](super::pack) it takes two bytes for each record. It has no gap: it fills the rest of the payload or
//! of a block, which grows and shrinks with it. All zeros is an empty one.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::{BLOCK_BYTES, Entry, HEADER_BYTES, Item, WORD, set_word, word};
use crate::store::item::MAX_PAYLOAD_BYTES;

const COUNT_BYTES: usize = 2;

/// The bytes that a record takes beyond its own.
pub const RECORD_OVERHEAD: usize = 2;
pub const RECORD_MAX: usize = u8::MAX as usize;
/// The tags of this many are compared in a few instructions.
pub const RECORDS_MAX: usize = 128;

pub type RecordBytes = ArrayVec<u8, RECORD_MAX>;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub tag: u8,
    pub bytes: &'a [u8],
}

/// Adds up to [`RECORDS_MAX`] lengths, eight at a time.
#[inline(always)]
fn sum(lengths: &[u8]) -> usize {
    const EVEN: u64 = 0x00ff_00ff_00ff_00ff;
    let (words, rest) = lengths.as_chunks();
    let lanes: u64 = words.iter().map(|word| u64::from_le_bytes(*word)).map(|w| (w & EVEN) + (w >> 8 & EVEN)).sum();
    (lanes.wrapping_mul(0x0001_0001_0001_0001) >> 48) as usize + rest.iter().copied().map(usize::from).sum::<usize>()
}

/// The records, or a run of them. As an iterator it gives them up from either end.
#[derive(Clone, Default)]
pub struct Tagged<'a> {
    data: &'a [u8],
    lengths: &'a [u8],
    tags: &'a [u8],
}

impl<'a> Tagged<'a> {
    #[inline(always)]
    pub fn new(buffer: &'a [u8]) -> Self {
        let (rest, count) = buffer.split_last_chunk().expect("there is a count");
        let count = usize::from(u16::from_le_bytes(*count));
        let (data, columns) = rest.split_at(rest.len() - RECORD_OVERHEAD * count);
        let (lengths, tags) = columns.split_at(count);
        Self { data, lengths, tags }
    }

    /// What the records take, with their lengths and tags.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.data.len() + RECORD_OVERHEAD * self.len()
    }

    #[inline(always)]
    pub fn get(&self, index: usize) -> Record<'a> {
        self.at(index, self.start(index))
    }

    #[inline]
    pub fn run(&self, range: Range<usize>) -> Self {
        let data = &self.data[self.start(range.start)..self.start(range.end)];
        Self { data, lengths: &self.lengths[range.clone()], tags: &self.tags[range] }
    }

    /// The first record with this tag that `accept` makes something of, and its index.
    #[inline(always)]
    pub fn search<T>(&self, tag: u8, mut accept: impl FnMut(Record<'a>) -> Option<T>) -> Option<(usize, T)> {
        const LOW: u64 = u64::from_le_bytes([0x7f; 8]);
        // Eight tags at a time. Calling memchr would take longer than a short search does.
        let (words, rest) = self.tags.as_chunks();
        let last = match self.tags.last_chunk() {
            Some(last) => u64::from_le_bytes(*last).unbounded_shr(64 - 8 * rest.len() as u32),
            None => rest.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)),
        };
        for at in 0..self.len().div_ceil(8) {
            let differences =
                words.get(at).map_or(last, |word| u64::from_le_bytes(*word)) ^ u64::from_le_bytes([tag; 8]);
            let mut matches = !(((differences & LOW) + LOW) | differences | LOW);
            while matches != 0 {
                let index = 8 * at + matches.trailing_zeros() as usize / 8;
                if let Some(found) = (index < self.len()).then(|| accept(self.get(index))).flatten() {
                    return Some((index, found));
                }
                matches &= matches - 1;
            }
        }
        None
    }

    /// How many records are `before` some point, given that those come first.
    #[inline]
    pub fn partition_point(&self, mut before: impl FnMut(Record<'a>) -> bool) -> usize {
        let (mut low, mut high, mut low_start) = (0, self.len(), 0);
        while low < high {
            let middle = (low + high) / 2;
            let start = low_start + sum(&self.lengths[low..middle]);
            let record = self.at(middle, start);
            if before(record) { (low, low_start) = (middle + 1, start + record.bytes.len()) } else { high = middle }
        }
        low
    }

    #[inline(always)]
    fn at(&self, index: usize, start: usize) -> Record<'a> {
        Record { tag: self.tags[index], bytes: &self.data[start..][..self.lengths[index].into()] }
    }

    #[inline(always)]
    fn start(&self, index: usize) -> usize {
        if index == self.len() { self.data.len() } else { sum(&self.lengths[..index]) }
    }
}

impl<'a> Iterator for Tagged<'a> {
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

impl DoubleEndedIterator for Tagged<'_> {
    #[inline(always)]
    fn next_back(&mut self) -> Option<Self::Item> {
        let start = self.data.len() - usize::from(*self.lengths.split_off_last()?);
        Some(Record { tag: *self.tags.split_off_last()?, bytes: self.data.split_off(start..)? })
    }
}

impl ExactSizeIterator for Tagged<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        self.tags.len()
    }
}

/// Records on the stack. They travel this way because only one block can be borrowed for writing. Many are also
/// gathered here and then written at once, which spares their home a move through every size on the way.
pub struct Draft(ArrayVec<u8, BLOCK_BYTES>);

impl Draft {
    pub fn empty() -> Self {
        Self([0; COUNT_BYTES].into_iter().collect())
    }

    pub fn copy_of(item: Item, from: Home) -> Self {
        let mut bytes = ArrayVec::new();
        bytes.try_extend_from_slice(from.buffer(item)).expect("a payload is smaller than a block");
        Self(bytes)
    }

    #[inline]
    pub fn records(&self) -> Tagged<'_> {
        Tagged::new(&self.0)
    }

    #[inline]
    pub fn insert(&mut self, index: usize, record: Record) {
        let gap = Gap::new(&self.records(), index, 1, record.bytes.len());
        let more = &[0; RECORD_MAX + RECORD_OVERHEAD][..gap.buffer_len() - self.0.len()];
        self.0.try_extend_from_slice(more).expect("there is room");
        gap.fill(&mut self.0, std::iter::once(record));
    }

    /// Replaces the records that are there.
    pub fn write(&self, entry: &mut Entry, to: Home) {
        to.resize(entry, self.0.len()).copy_from_slice(&self.0);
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
    fn new(old: &Tagged, index: usize, added: usize, bytes: usize) -> Self {
        Self { index, added, bytes, count: old.len(), data: old.data.len(), start: old.start(index) }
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
        buffer.copy_within(tag_at..end, tag_at + bytes + 2 * added);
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

/// Where records are kept: after the payload's header, or after a block's first word, its *link* to another.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    Payload,
    Block(u32),
}

pub fn new_block(entry: &mut Entry, link: u32) -> u32 {
    let id = entry.add_block(WORD + COUNT_BYTES);
    let block = entry.block_mut(id);
    block.fill(0);
    set_word(block, 0, link);
    id
}

#[inline(always)]
pub fn link(item: Item, block: u32) -> u32 {
    word(item.block(block), 0)
}

pub fn set_link(entry: &mut Entry, block: u32, link: u32) {
    set_word(entry.block_mut(block), 0, link);
}

impl Home {
    #[inline(always)]
    pub fn read(self, item: Item<'_>) -> Tagged<'_> {
        Tagged::new(self.buffer(item))
    }

    /// Whether it can take `count` more records, which take `bytes` with their overhead.
    #[inline]
    pub fn has_room(self, item: Item, count: usize, bytes: usize) -> bool {
        self.would_fit(&self.read(item), count, bytes)
    }

    /// As [`Self::has_room`], if it had these records.
    #[inline]
    pub fn would_fit(self, held: &Tagged, count: usize, bytes: usize) -> bool {
        let most = if self == Self::Payload { MAX_PAYLOAD_BYTES - HEADER_BYTES } else { BLOCK_BYTES - WORD };
        held.len() + count <= RECORDS_MAX && held.bytes() + bytes + COUNT_BYTES <= most
    }

    /// Adds records before the one at `index`. The caller sees to it that there is room.
    #[inline]
    pub fn insert<'r>(self, entry: &mut Entry, index: usize, records: impl Iterator<Item = Record<'r>> + Clone) {
        let (added, bytes) = records.clone().fold((0, 0), |(count, bytes), new| (count + 1, bytes + new.bytes.len()));
        let gap = Gap::new(&self.read(entry.item()), index, added, bytes);
        let buffer = self.resize(entry, gap.buffer_len());
        gap.fill(buffer, records);
    }

    #[inline]
    pub fn remove(self, entry: &mut Entry, range: Range<usize>) {
        let old = self.read(entry.item());
        let (count, data, start) = (old.len(), old.data.len(), old.start(range.start));
        let (gone, bytes) = (range.len(), sum(&old.lengths[range.clone()]));
        let (length_at, tag_at, end) = (data + range.start, data + count + range.start, data + 2 * count);
        let buffer = self.buffer_mut(entry);
        buffer.copy_within(start + bytes..length_at, start);
        buffer.copy_within(length_at + gone..tag_at, length_at - bytes);
        buffer.copy_within(tag_at + gone..end, tag_at - bytes - gone);
        set_count(self.resize(entry, end - bytes - 2 * gone + COUNT_BYTES), count - gone);
    }

    #[inline]
    pub fn get_mut<'a>(self, entry: &'a mut Entry, index: usize) -> &'a mut [u8] {
        let buffer = self.buffer_mut(entry);
        let records = Tagged::new(buffer);
        let (start, length) = (records.start(index), usize::from(records.lengths[index]));
        &mut buffer[start..][..length]
    }

    #[inline(always)]
    fn buffer(self, item: Item<'_>) -> &[u8] {
        match self {
            Self::Payload => &item.payload()[HEADER_BYTES..],
            Self::Block(id) => &item.block(id)[WORD..],
        }
    }

    #[inline(always)]
    fn buffer_mut<'a>(self, entry: &'a mut Entry) -> &'a mut [u8] {
        match self {
            Self::Payload => &mut entry.payload_mut()[HEADER_BYTES..],
            Self::Block(id) => &mut entry.block_mut(id)[WORD..],
        }
    }

    #[inline(always)]
    fn resize<'a>(self, entry: &'a mut Entry, len: usize) -> &'a mut [u8] {
        match self {
            Self::Payload => &mut entry.resize_payload(HEADER_BYTES + len)[HEADER_BYTES..],
            Self::Block(id) => &mut entry.resize_block(id, WORD + len)[WORD..],
        }
    }
}

#[inline(always)]
fn set_count(buffer: &mut [u8], count: usize) {
    *buffer.last_chunk_mut().expect("there is a count") = (count as u16).to_le_bytes();
}
