//! The members of sets and sorted sets, as cells of [`tagged`](super::tagged) records.
//!
//! A tag is the top 7 bits of the member's hash, and a bit that says that it has spilled. Such a member's cell is the
//! reference and then the hash, so that moving it between buckets does not read it.

use std::iter::Peekable;

use super::linear::hash_of;
use super::spill::{Cell, Stored};
use super::tagged::{Draft, Home, RECORD_OVERHEAD, Record, RecordBytes, Tagged};
use super::{Entry, Header, Item, word};

/// It leaves room in a record for a score.
pub const INLINE_MAX: usize = 240;
const SPILLED: u8 = 1 << 7;
const HASH_WORD: usize = 2;

/// A member to look for or to add, with its hash worked out.
#[derive(Clone, Copy)]
pub struct Member<'a> {
    pub(super) bytes: &'a [u8],
    pub(super) hash: u32,
}

impl<'a> Member<'a> {
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, hash: hash_of(bytes) }
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub(super) fn tag(self) -> u8 {
        (self.hash >> 25) as u8 | if self.bytes.len() > INLINE_MAX { SPILLED } else { 0 }
    }

    /// Appends its cell, and spills it if it is long.
    #[inline]
    pub(super) fn write(self, entry: &mut Entry, record: &mut RecordBytes) {
        let cell = Cell::new(entry, self.bytes, INLINE_MAX);
        record.try_extend_from_slice(cell.bytes()).expect("a cell fits in a record");
        if cell.is_spilled() {
            record.extend(self.hash.to_le_bytes());
        }
    }
}

#[inline(always)]
pub fn stored<'a>(item: Item<'a>, cell: Record<'a>) -> Stored<'a> {
    Stored::new(item, cell.bytes, cell.tag & SPILLED != 0)
}

#[inline]
pub fn hash_of_cell(cell: Record) -> u32 {
    if cell.tag & SPILLED != 0 { word(cell.bytes, HASH_WORD) } else { hash_of(cell.bytes) }
}

/// Adds members to a small collection in one write, for as long as they are short, fit and have a `place`, which is an
/// index and the start of a record. Gives their number.
#[inline]
pub fn add_packed<'m, T: Copy>(
    entry: &mut Entry,
    members: &mut Peekable<impl Iterator<Item = (Member<'m>, T)>>,
    weight_of: fn(usize) -> usize,
    place: impl Fn(Item, &Tagged, Member, T) -> Option<(usize, RecordBytes)>,
) -> usize {
    let item = entry.item();
    if Header::read(item).form != 0 {
        return 0;
    }
    let (mut draft, mut count, mut weight) = (Draft::copy_of(item, Home::Payload), 0, 0);
    while let Some(&(member, detail)) = members.peek().filter(|(member, _)| member.bytes.len() <= INLINE_MAX)
        && let Some((index, mut bytes)) = place(item, &draft.records(), member, detail)
        && Home::Payload.would_fit(&draft.records(), 1, bytes.len() + member.bytes.len() + RECORD_OVERHEAD)
    {
        bytes.try_extend_from_slice(member.bytes).expect("a cell fits in a record");
        draft.insert(index, Record { tag: member.tag(), bytes: &bytes });
        (count, weight) = (count + 1, weight + weight_of(member.bytes.len()));
        members.next();
    }
    if count > 0 {
        draft.write(entry, Home::Payload);
        Header::grow(entry, count, weight);
    }
    count
}

/// An upper bound on the memory that members of this weight take in blocks. Beyond the weight come spills, the
/// blocks' own headers and the rounding of their sizes.
pub const fn room_for(weight: usize) -> usize {
    weight + weight / 3
}
