//! Maps: fields with values, in the order in which the fields were created.
//!
//! A small map is the pack in the item's payload, searched from the start, with a record
//! `| field length: u8 | field | value |` for each field. One that outgrows this becomes a
//! [`table`], and stays one until it is empty.

mod table;

use fastrand::Rng;

use self::table::Table;
use super::array::Array;
use super::pack::{END_BYTES, Pack, Record, Records};
use super::prefetch::prefetch_members;
use super::spill::{self, Stored, same_bytes};
use super::{BLOCK_OVERHEAD, Entry, HEADER_BYTES, Header, Item, Member, NO_BLOCK, ROOT_MAX, WORD, array, root};
use crate::sys::prefetch::Intent;

/// A search of this many packed fields costs about as much as one lookup in a table.
const PACKED_FIELDS_MAX: usize = 64;

const PACKED: u8 = 0;
const HASHED: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Pair<'a> {
    pub field: Stored<'a>,
    pub value: Stored<'a>,
}

#[inline]
fn split_record(record: Record<'_>) -> (&[u8], &[u8]) {
    record.bytes[1..].split_at(usize::from(record.bytes[0]))
}

#[inline]
fn packed_pair(record: Record<'_>) -> Pair<'_> {
    let (field, value) = split_record(record);
    Pair { field: field.into(), value: value.into() }
}

/// Where a field lies. It is good until a field is added or removed, or the form changes.
#[derive(Clone, Copy)]
enum Location {
    Record(usize),
    Block(u32),
}

/// A map to read.
#[derive(Clone, Copy)]
pub struct Map<'a>(Item<'a>);

impl<'a> Map<'a> {
    pub fn new(item: Item<'a>) -> Map<'a> {
        Map(item)
    }

    /// What a field and a value of these lengths count against the value limit.
    pub const fn weight_of(field_length: usize, value_length: usize) -> usize {
        field_length + value_length + table::CELLS_AT + WORD + BLOCK_OVERHEAD
    }

    #[inline]
    pub fn len(self) -> usize {
        Header::read(self.0).len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The sum of the fields' weights.
    #[inline]
    pub fn weight(self) -> usize {
        Header::read(self.0).weight
    }

    #[inline]
    pub fn get(self, field: &[u8]) -> Option<Stored<'a>> {
        self.find(field).map(|(_, value)| value)
    }

    /// Starts loading what searches for the first few of these fields will read.
    #[inline]
    pub fn prefetch(self, fields: impl Iterator<Item = &'a [u8]>) {
        if self.table().is_some() {
            prefetch_members(fields.map(|field| (self.0, Member::new(field))), Intent::Read);
        }
    }

    /// Those of a large map.
    #[inline]
    pub(super) fn buckets(item: Item) -> Array {
        Table::read(item).buckets
    }

    /// The pair that a search for `field` reads after this one, or [`NO_BLOCK`].
    #[inline]
    pub(super) fn pair_after(item: Item, pair: u32, field: Member) -> u32 {
        table::next_candidate(item, pair, field.hash)
    }

    /// The fields, oldest first.
    #[inline]
    pub fn iter(self) -> Pairs<'a> {
        let (pack, next) = match self.table() {
            None => (root::pack(self.0), NO_BLOCK),
            Some(table) => (Pack::EMPTY, table.oldest),
        };
        Pairs { item: self.0, records: pack.iter(), next }
    }

    /// Visits some fields and gives the cursor to go on with. A scan starts and ends at 0, and
    /// visits each field that is there throughout at least once.
    pub fn scan(self, cursor: u32, visit: impl FnMut(Pair<'a>)) -> u32 {
        match self.table() {
            Some(table) => table.scan(self.0, cursor, visit),
            None => {
                self.iter().for_each(visit);
                0
            }
        }
    }

    /// Any field of a map that is not empty.
    pub fn pick(self, random: &mut Rng) -> Pair<'a> {
        match self.table() {
            Some(table) => table.pick(self.0, random),
            None => packed_pair(root::pack(self.0).get(random.usize(..self.len()))),
        }
    }

    /// An upper bound on the memory needed to set `count` fields of this total weight.
    pub fn room_for(map: Option<Map>, count: usize, weight: usize) -> usize {
        let (len, held) = map.map_or((0, 0), |map| (map.len(), map.weight()));
        let payload = map.map_or(root::EMPTY_BYTES, |map| map.0.payload().len());
        let is_packed = map.is_none_or(|map| map.table().is_none());
        let surely_fits =
            len + count <= PACKED_FIELDS_MAX && weight <= usize::from(u8::MAX) && payload + weight <= ROOT_MAX;
        if is_packed && surely_fits {
            return payload + weight;
        }
        let unpacked = if is_packed { held + payload } else { 0 };
        unpacked + spill::room_for(2 * count, weight) + count * WORD + array::PUSH_MAX
    }

    #[inline]
    fn table(self) -> Option<Table> {
        (Header::read(self.0).form == HASHED).then(|| Table::read(self.0))
    }

    #[inline]
    fn find(self, field: &[u8]) -> Option<(Location, Stored<'a>)> {
        if let Some(table) = self.table() {
            let id = table.find(self.0, field)?;
            return Some((Location::Block(id), table::pair(self.0, id).value));
        }
        let mut records = root::pack(self.0).iter().map(split_record).enumerate();
        let (index, (_, value)) = records.find(|(_, (name, _))| same_bytes(name, field))?;
        Some((Location::Record(index), value.into()))
    }
}

#[derive(Clone)]
pub struct Pairs<'a> {
    item: Item<'a>,
    records: Records<'a>,
    /// The next pair of a table.
    next: u32,
}

impl<'a> Iterator for Pairs<'a> {
    type Item = Pair<'a>;

    #[inline]
    fn next(&mut self) -> Option<Pair<'a>> {
        if self.next == NO_BLOCK {
            return self.records.next().map(packed_pair);
        }
        let id = self.next;
        self.next = table::newer(self.item, id);
        Some(table::pair(self.item, id))
    }
}

/// A map to change. Memory for what is set must have been reserved: see [`Map::room_for`].
pub struct MapMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> MapMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        MapMut(entry)
    }

    #[inline]
    pub fn view(&self) -> Map<'_> {
        Map(self.0.item())
    }

    /// Gets ready for `count` new fields whose names and values have `bytes` in all, so that a small map moves once and
    /// not through every size on the way.
    pub fn expect(&mut self, count: usize, bytes: usize) {
        match self.view().table() {
            Some(table) => table.prefetch_splits(self.0.item(), count),
            None => root::widen_up_to(self.0, bytes + count * (1 + END_BYTES)),
        }
    }

    /// Sets a field, and says whether it is new. One that exists keeps its place in the order.
    #[inline]
    pub fn set(&mut self, field: &[u8], value: &[u8]) -> bool {
        let Some((place, old)) = self.view().find(field) else {
            self.add(field, value);
            return true;
        };
        let old_length = old.len();
        match place {
            Location::Block(id) => table::replace_value(self.0, id, value),
            Location::Record(index) if value.len() == old_length => {
                root::pack_mut(self.0).get_mut(index)[1 + field.len()..].copy_from_slice(value);
                return false;
            }
            Location::Record(index) => {
                if !root::widen(self.0, value.len().saturating_sub(old_length)) {
                    self.unpack();
                    return self.set(field, value);
                }
                root::pack_mut(self.0).remove(index..index + 1);
                self.insert_record(index, field, value);
            }
        }
        Header::update(self.0, |header| header.weight = header.weight + value.len() - old_length);
        false
    }

    /// Removes a field, and says whether it was there.
    pub fn remove(&mut self, field: &[u8]) -> bool {
        let Some((place, value)) = self.view().find(field) else {
            return false;
        };
        let (len, weight) = (self.view().len() - 1, Map::weight_of(field.len(), value.len()));
        Header::update(self.0, |header| {
            header.len = len;
            header.weight -= weight;
        });
        match place {
            _ if len == 0 => self.clear(),
            Location::Record(index) => _ = root::pack_mut(self.0).remove(index..index + 1),
            Location::Block(id) => Table::read(self.0.item()).remove(self.0, id, len),
        }
        true
    }

    pub fn clear(&mut self) {
        root::clear(self.0);
    }

    fn add(&mut self, field: &[u8], value: &[u8]) {
        let len = self.view().len();
        let table = self.view().table().or_else(|| {
            let fits = len < PACKED_FIELDS_MAX
                && field.len() <= usize::from(u8::MAX)
                && root::widen(self.0, 1 + field.len() + value.len() + END_BYTES);
            (!fits).then(|| self.unpack())
        });
        match table {
            Some(mut table) => table.add(self.0, field, value, len + 1),
            None => self.insert_record(len, field, value),
        }
        Header::update(self.0, |header| {
            header.len += 1;
            header.weight += Map::weight_of(field.len(), value.len());
        });
    }

    fn insert_record(&mut self, index: usize, field: &[u8], value: &[u8]) {
        let record = root::pack_mut(self.0).insert(index, 1 + field.len() + value.len(), false);
        record[0] = field.len() as u8;
        record[1..][..field.len()].copy_from_slice(field);
        record[1 + field.len()..].copy_from_slice(value);
    }

    /// Changes from the small form to the large one.
    #[cold]
    fn unpack(&mut self) -> Table {
        let mut buffer = [0; ROOT_MAX];
        let packed = &self.0.item().payload()[HEADER_BYTES..];
        let carried = &mut buffer[..packed.len()];
        carried.copy_from_slice(packed);
        let mut table = Table::create(self.0);
        Header::update(self.0, |header| header.form = HASHED);
        for ((field, value), len) in Pack::new(carried).iter().map(split_record).zip(1..) {
            table.add(self.0, field, value, len);
        }
        table
    }
}

impl Drop for MapMut<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if Header::read(self.0.item()).form == PACKED {
            root::tighten(self.0);
        }
    }
}
