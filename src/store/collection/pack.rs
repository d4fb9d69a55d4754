//! A short sequence of byte records, packed into one buffer.
//!
//! ```text
//! | count: u16 | record 0 | record 1 | ...   gap   ... | end 1: u16 | end 0: u16 |
//! ```
//!
//! Each `end` is the offset just past its record, counted from the first record, so any record is
//! found without walking the others. Its top bit says that the record refers to a spill. All zeros
//! is an empty pack.

use std::ops::Range;

const COUNT_BYTES: usize = 2;
const SPILLED: u16 = 1 << 15;

/// The bytes that a pack with no records needs.
pub const EMPTY_BYTES: usize = COUNT_BYTES;

/// The bytes that a record takes beyond its own.
pub const END_BYTES: usize = 2;

#[derive(Clone, Copy)]
pub struct Record<'a> {
    pub bytes: &'a [u8],
    pub spilled: bool,
}

#[derive(Clone, Copy)]
pub struct Pack<'a> {
    /// The records, and then the gap.
    data: &'a [u8],
    /// The last record's end comes first.
    ends: &'a [[u8; END_BYTES]],
}

impl<'a> Pack<'a> {
    pub const EMPTY: Pack<'static> = Pack { data: &[], ends: &[] };

    #[inline]
    pub fn new(buffer: &'a [u8]) -> Pack<'a> {
        let (count, rest) = buffer.split_first_chunk().expect("a pack has a count");
        let count = usize::from(u16::from_le_bytes(*count));
        let (data, ends) = rest.split_at(rest.len() - count * END_BYTES);
        Pack { data, ends: ends.as_chunks().0 }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.ends.len()
    }

    /// The size of the smallest buffer that holds these records.
    #[inline]
    pub fn used(self) -> usize {
        COUNT_BYTES + self.start(self.len()) + self.len() * END_BYTES
    }

    #[inline]
    pub fn gap(self) -> usize {
        self.data.len() - self.start(self.len())
    }

    #[inline]
    pub fn get(self, index: usize) -> Record<'a> {
        let end = self.end(index);
        Record { bytes: &self.data[self.start(index)..usize::from(end & !SPILLED)], spilled: end & SPILLED != 0 }
    }

    #[inline]
    pub fn records(self, range: Range<usize>) -> Records<'a> {
        Records {
            data: self.data,
            ends: &self.ends[self.len() - range.end..self.len() - range.start],
            start: self.start(range.start),
        }
    }

    #[inline]
    pub fn iter(self) -> Records<'a> {
        self.records(0..self.len())
    }

    /// All the records, end to end.
    #[inline]
    pub fn concatenated(self) -> &'a [u8] {
        &self.data[..self.start(self.len())]
    }

    /// The index that splits the records into two runs of about equal size, neither empty.
    pub fn middle(self) -> usize {
        let size_before = |index: usize| self.start(index) + index * END_BYTES;
        let half = size_before(self.len()) / 2;
        let last = self.len() - 1;
        (1..last).find(|&i| size_before(i) >= half).unwrap_or(last)
    }

    #[inline]
    fn end(self, index: usize) -> u16 {
        u16::from_le_bytes(self.ends[self.len() - 1 - index])
    }

    #[inline]
    fn start(self, index: usize) -> usize {
        index.checked_sub(1).map_or(0, |before| usize::from(self.end(before) & !SPILLED))
    }
}

#[derive(Clone)]
pub struct Records<'a> {
    data: &'a [u8],
    ends: &'a [[u8; END_BYTES]],
    start: usize,
}

impl<'a> Iterator for Records<'a> {
    type Item = Record<'a>;

    #[inline]
    fn next(&mut self) -> Option<Record<'a>> {
        let end = u16::from_le_bytes(*self.ends.split_off_last()?);
        let start = std::mem::replace(&mut self.start, usize::from(end & !SPILLED));
        Some(Record { bytes: &self.data[start..self.start], spilled: end & SPILLED != 0 })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.ends.len(), Some(self.ends.len()))
    }
}

impl ExactSizeIterator for Records<'_> {}

/// Edits a pack within its buffer. The caller sees to it that the gap is wide enough.
pub struct PackMut<'a>(pub &'a mut [u8]);

impl<'a> PackMut<'a> {
    /// Opens a record of `length` bytes at `index`, for the caller to fill.
    #[inline]
    pub fn insert(mut self, index: usize, length: usize, spilled: bool) -> &'a mut [u8] {
        let pack = Pack::new(self.0);
        let (count, start, total) = (pack.len(), pack.start(index), pack.start(pack.len()));
        assert!(pack.gap() >= length + END_BYTES, "no room in the pack");
        self.move_records(start..total, start + length);
        self.move_ends(index..count, index + 1, length as u16);
        let end = (start + length) as u16 | if spilled { SPILLED } else { 0 };
        let place = self.ends(index..index + 1);
        self.0[place].copy_from_slice(&end.to_le_bytes());
        self.set_count(count + 1);
        &mut self.0[COUNT_BYTES + start..][..length]
    }

    pub fn extend<'r>(self, records: impl Iterator<Item = Record<'r>>) {
        for Record { bytes, spilled } in records {
            let count = Pack::new(self.0).len();
            PackMut(self.0).insert(count, bytes.len(), spilled).copy_from_slice(bytes);
        }
    }

    /// Gives what [`Pack::used`] is afterwards.
    #[inline]
    pub fn remove(mut self, range: Range<usize>) -> usize {
        let pack = Pack::new(self.0);
        let (count, total) = (pack.len(), pack.start(pack.len()));
        let (start, end) = (pack.start(range.start), pack.start(range.end));
        self.move_records(end..total, start);
        let shift = ((end - start) as u16).wrapping_neg();
        self.move_ends(range.end..count, range.start, shift);
        self.set_count(count - range.len());
        COUNT_BYTES + total - (end - start) + (count - range.len()) * END_BYTES
    }

    #[inline]
    pub fn get_mut(self, index: usize) -> &'a mut [u8] {
        let pack = Pack::new(self.0);
        let range = pack.start(index)..pack.start(index + 1);
        &mut self.0[COUNT_BYTES..][range]
    }

    /// Turns a pack that fills the first `from` bytes into one that fills the first `to`.
    #[inline]
    pub fn refit(self, from: usize, to: usize) {
        let ends = Pack::new(&self.0[..from]).len() * END_BYTES;
        self.0.copy_within(from - ends..from, to - ends);
    }

    pub fn clear(mut self) {
        self.set_count(0);
    }

    #[inline]
    fn set_count(&mut self, count: usize) {
        self.0[..COUNT_BYTES].copy_from_slice(&(count as u16).to_le_bytes());
    }

    /// Where the ends of these records lie in the buffer.
    #[inline]
    fn ends(&self, records: Range<usize>) -> Range<usize> {
        self.0.len() - records.end * END_BYTES..self.0.len() - records.start * END_BYTES
    }

    #[inline]
    fn move_records(&mut self, bytes: Range<usize>, to: usize) {
        if !bytes.is_empty() {
            self.0[COUNT_BYTES..].copy_within(bytes, to);
        }
    }

    /// Renumbers `records` to start at index `to`, and adds `shift` to their ends.
    #[inline]
    fn move_ends(&mut self, records: Range<usize>, to: usize, shift: u16) {
        if records.is_empty() {
            return;
        }
        let (source, target) = (self.ends(records.clone()), self.ends(to..to + records.len()));
        self.0.copy_within(source, target.start);
        for end in self.0[target].as_chunks_mut().0 {
            *end = u16::from_le_bytes(*end).wrapping_add(shift).to_le_bytes();
        }
    }
}
