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
pub struct PackRecord<'a> {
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
    pub fn get(self, index: usize) -> PackRecord<'a> {
        let end = self.end(index);
        PackRecord { bytes: &self.data[self.start(index)..usize::from(end & !SPILLED)], spilled: end & SPILLED != 0 }
    }

    #[inline]
    pub fn records(self, range: Range<usize>) -> PackRecords<'a> {
        PackRecords {
            data: self.data,
            ends: &self.ends[self.len() - range.end..self.len() - range.start],
            start: self.start(range.start),
        }
    }

    #[inline]
    pub fn iter(self) -> PackRecords<'a> {
        self.records(0..self.len())
    }

    /// All the records, end to end.
    #[inline]
    pub fn concatenated(self) -> &'a [u8] {
        &self.data[..self.start(self.len())]
    }

    /// What the records of `range` take, with their ends.
    #[inline]
    pub fn bytes_of(self, range: Range<usize>) -> usize {
        self.start(range.end) - self.start(range.start) + range.len() * END_BYTES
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
pub struct PackRecords<'a> {
    data: &'a [u8],
    ends: &'a [[u8; END_BYTES]],
    start: usize,
}

impl PackRecords<'_> {
    /// Whether any of them refers to a spill.
    #[inline]
    pub fn has_spills(&self) -> bool {
        self.ends.iter().fold(0, |all, end| all | u16::from_le_bytes(*end)) & SPILLED != 0
    }
}

impl<'a> Iterator for PackRecords<'a> {
    type Item = PackRecord<'a>;

    #[inline]
    fn next(&mut self) -> Option<PackRecord<'a>> {
        let end = u16::from_le_bytes(*self.ends.split_off_last()?);
        let start = std::mem::replace(&mut self.start, usize::from(end & !SPILLED));
        Some(PackRecord { bytes: &self.data[start..self.start], spilled: end & SPILLED != 0 })
    }

    #[inline]
    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.ends.len(), Some(self.ends.len()))
    }
}

impl ExactSizeIterator for PackRecords<'_> {}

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

    /// Adds records before the one at `index`, with one move of those after it. Each is made of two parts, and does not
    /// refer to a spill.
    pub fn insert_all<'r>(mut self, index: usize, records: impl ExactSizeIterator<Item = [&'r [u8]; 2]> + Clone) {
        let pack = Pack::new(self.0);
        let (count, mut start, total) = (pack.len(), pack.start(index), pack.start(pack.len()));
        let (added, length) =
            (records.len(), records.clone().map(|[one, other]| one.len() + other.len()).sum::<usize>());
        assert!(pack.gap() >= length + added * END_BYTES, "no room in the pack");
        self.move_records(start..total, start + length);
        self.move_ends(index..count, index + added, length as u16);
        for ([one, other], index) in records.zip(index..) {
            self.0[COUNT_BYTES + start..][..one.len()].copy_from_slice(one);
            self.0[COUNT_BYTES + start + one.len()..][..other.len()].copy_from_slice(other);
            start += one.len() + other.len();
            let place = self.ends(index..index + 1);
            self.0[place].copy_from_slice(&(start as u16).to_le_bytes());
        }
        self.set_count(count + added);
    }

    /// Adds records of another pack after the last.
    pub fn append(mut self, PackRecords { data, ends, start }: PackRecords) {
        let pack = Pack::new(self.0);
        let (count, total) = (pack.len(), pack.start(pack.len()));
        let bytes = &data[start..ends.first().map_or(start, |end| usize::from(u16::from_le_bytes(*end) & !SPILLED))];
        assert!(pack.gap() >= bytes.len() + ends.len() * END_BYTES, "no room in the pack");
        self.0[COUNT_BYTES + total..][..bytes.len()].copy_from_slice(bytes);
        let (places, shift) = (self.ends(count..count + ends.len()), (total as u16).wrapping_sub(start as u16));
        for (place, end) in self.0[places].as_chunks_mut().0.iter_mut().zip(ends) {
            *place = u16::from_le_bytes(*end).wrapping_add(shift).to_le_bytes();
        }
        self.set_count(count + ends.len());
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
