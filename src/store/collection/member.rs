//! The members of sets and sorted sets, as cells of [`tagged`](super::tagged) records.
//!
//! A tag is the top 7 bits of the member's hash, and a bit that says that it has spilled. Such a member's cell is the
//! reference and then the hash, so that moving it between buckets does not read it.

use std::iter::Peekable;

use hashbrown::HashTable;
use hashbrown::hash_table::Entry as Slot;

use super::linear::hash_of;
use super::spill::{Cell, Stored, same_bytes};
use super::tagged::{InPayload, RECORD_OVERHEAD, Record, RecordBytes, StackRecords, Tagged};
use super::{Blocks, BlocksMut, Entry, RootHeader, View, word};

/// It leaves room in a record for a score.
pub const INLINE_MAX: usize = 240;
const SPILLED: u8 = 1 << 7;
const HASH_WORD: usize = 2;

/// All that a hash table needs to find where a member's record may be.
#[derive(Clone, Copy)]
pub struct Fingerprint {
    pub hash: u32,
    pub tag: u8,
}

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

    #[inline]
    pub(super) fn fingerprint(self) -> Fingerprint {
        Fingerprint { hash: self.hash, tag: self.tag() }
    }

    /// Appends its cell, and spills it if it is long.
    #[inline(always)]
    pub(super) fn write(self, blocks: &mut BlocksMut, record: &mut RecordBytes) {
        self.write_cell(Cell::new(blocks, self.bytes, INLINE_MAX), record);
    }

    /// As [`Self::write`], for a collection that may have no blocks.
    #[inline(always)]
    pub(super) fn write_in(self, entry: &mut Entry, record: &mut RecordBytes) {
        self.write_cell(Cell::new_in(entry, self.bytes, INLINE_MAX), record);
    }

    #[inline(always)]
    fn write_cell(self, cell: Cell, record: &mut RecordBytes) {
        record.try_extend_from_slice(cell.bytes()).expect("a cell fits in a record");
        if cell.is_spilled() {
            record.extend(self.hash.to_le_bytes());
        }
    }
}

/// Whether no two of them are equal.
pub fn are_distinct(members: &[Member]) -> bool {
    if members.len() <= 16 {
        let is_same = |one: &Member, other: &Member| one.hash == other.hash && one.bytes == other.bytes;
        return members.iter().enumerate().all(|(at, one)| !members[..at].iter().any(|other| is_same(one, other)));
    }
    // The table takes its own tags from the top bits.
    let widen = |member: Member| u64::from(member.hash) << u32::BITS | u64::from(member.hash);
    let mut seen = HashTable::<u32>::with_capacity(members.len());
    members.iter().zip(0..).all(|(&member, place)| {
        let is_it = |&other: &u32| same_bytes(members[other as usize].bytes, member.bytes);
        match seen.entry(widen(member), is_it, |&other| widen(members[other as usize])) {
            Slot::Occupied(_) => false,
            Slot::Vacant(slot) => {
                slot.insert(place);
                true
            }
        }
    })
}

#[inline(always)]
pub fn stored<'a>(blocks: Blocks<'a>, cell: Record<'a>) -> Stored<'a> {
    Stored::new(blocks, cell.bytes, cell.tag & SPILLED != 0)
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
    place: impl Fn(Blocks, Tagged, Member, T) -> Option<(usize, RecordBytes)>,
) -> usize {
    let view = View::of(entry.item());
    if view.header().form != 0 {
        return 0;
    }
    let (mut draft, mut count, mut weight) = (StackRecords::copy_of(Tagged::in_payload(view.payload)), 0, 0);
    while let Some(&(member, detail)) = members.peek().filter(|(member, _)| member.bytes.len() <= INLINE_MAX)
        && let Some((index, mut bytes)) = place(view.blocks, draft.records(), member, detail)
        && draft.records().payload_has_room(1, bytes.len() + member.bytes.len() + RECORD_OVERHEAD)
    {
        bytes.try_extend_from_slice(member.bytes).expect("a cell fits in a record");
        draft.insert(index, Record { tag: member.tag(), bytes: &bytes });
        (count, weight) = (count + 1, weight + weight_of(member.bytes.len()));
        members.next();
    }
    if count > 0 {
        draft.write(InPayload(entry));
        RootHeader::grow(entry.payload_mut(), count, weight);
    }
    count
}

/// An upper bound on the memory that members of this weight take in blocks. Beyond the weight come spills, the
/// blocks' own headers and the rounding of their sizes.
pub const fn room_for(weight: usize) -> usize {
    weight + weight / 3
}
