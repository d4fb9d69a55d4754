//! Maps: fields with values, in the order in which the fields were created.
//!
//! A small map is the pack in the item's payload, searched from the start, with a record
//! `| field length: u8 | field | value |` for each field. One that outgrows this becomes a
//! [`table`], and stays one until it is empty.

mod table;

use fastrand::Rng;

use self::table::Table;
use super::buckets::{self, BucketPosition};
use super::pack::{END_BYTES, Pack, PackMut, PackRecord, PackRecords};
use super::prefetch::prefetch_names;
use super::spill::{self, Stored, same_bytes};
use super::{Blocks, Entry, HEADER_BYTES, Item, Member, NO_BLOCK, ROOT_MAX, RootHeader, View, root};
use crate::store::item::Kind;
use crate::sys::prefetch::Intent;

/// A search of this many packed fields costs about as much as one lookup in a table.
const PACKED_FIELDS_MAX: usize = 64;

/// About what a table takes for a field beyond its bytes and its value's.
const FIELD_OVERHEAD: usize = 38;

const PACKED: u8 = 0;
const HASHED: u8 = 1;

#[derive(Clone, Copy, Debug)]
pub struct Pair<'a> {
    pub field: Stored<'a>,
    pub value: Stored<'a>,
}

#[inline]
fn split_record(record: PackRecord<'_>) -> (&[u8], &[u8]) {
    record.bytes[1..].split_at(usize::from(record.bytes[0]))
}

#[inline]
fn insert_record(pack: PackMut, index: usize, field: &[u8], value: &[u8]) {
    let record = pack.insert(index, 1 + field.len() + value.len(), false);
    record[0] = field.len() as u8;
    record[1..][..field.len()].copy_from_slice(field);
    record[1 + field.len()..].copy_from_slice(value);
}

#[inline]
fn packed_pair(record: PackRecord<'_>) -> Pair<'_> {
    let (field, value) = split_record(record);
    Pair { field: field.into(), value: value.into() }
}

#[derive(Clone, Copy)]
enum Location {
    Packed(usize),
    /// Its place in the index, and its pair.
    Hashed(BucketPosition, u32),
}

/// Where a field lies. It is good until the map changes.
#[derive(Clone, Copy)]
pub struct FoundField {
    location: Location,
    value_length: usize,
}

/// A map to read.
#[derive(Clone, Copy)]
pub struct Map<'a>(View<'a>);

impl<'a> Map<'a> {
    #[inline(always)]
    pub fn new(item: Item<'a>) -> Self {
        Self(View::of(item))
    }

    /// What a field and a value of these lengths count against the value limit.
    pub const fn weight_of(field_length: usize, value_length: usize) -> usize {
        field_length + value_length + FIELD_OVERHEAD
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.header().len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The sum of the fields' weights.
    #[inline]
    pub fn weight(self) -> usize {
        self.0.header().weight
    }

    #[inline]
    pub fn get(self, field: &[u8]) -> Option<Stored<'a>> {
        self.find(field).map(|(_, value)| value)
    }

    /// Starts loading what searches for the first few of these fields will read.
    #[inline]
    pub fn prefetch(self, fields: impl ExactSizeIterator<Item = &'a [u8]>) {
        prefetch_names(Kind::Map, self.0, fields, Intent::Read);
    }

    /// The fields, oldest first.
    #[inline]
    pub fn iter(self) -> Pairs<'a> {
        let (pack, next) = match self.table() {
            None => (root::pack(self.0.payload), NO_BLOCK),
            Some(table) => (Pack::EMPTY, table.oldest),
        };
        Pairs { blocks: self.0.blocks, records: pack.iter(), next }
    }

    /// Visits some fields and gives the cursor to go on with. A scan starts and ends at 0, and
    /// visits each field that is there throughout at least once.
    pub fn scan(self, cursor: u32, visit: impl FnMut(Pair<'a>)) -> u32 {
        match self.table() {
            Some(table) => table.scan(self.0.blocks, cursor, visit),
            None => {
                self.iter().for_each(visit);
                0
            }
        }
    }

    /// Any field of a map that is not empty.
    pub fn pick(self, random: &mut Rng) -> Pair<'a> {
        match self.table() {
            Some(table) => table.pick(self.0.blocks, self.len(), random),
            None => packed_pair(root::pack(self.0.payload).get(random.usize(..self.len()))),
        }
    }

    /// An upper bound on the memory needed to set `count` fields of this total weight.
    pub fn room_for(map: Option<Map>, count: usize, weight: usize) -> usize {
        let (len, held) = map.map_or((0, 0), |map| (map.len(), map.weight()));
        let payload = map.map_or(root::EMPTY_BYTES, |map| map.0.payload.len());
        let is_packed = map.is_none_or(|map| map.table().is_none());
        let surely_fits =
            len + count <= PACKED_FIELDS_MAX && weight <= usize::from(u8::MAX) && payload + weight <= ROOT_MAX;
        if is_packed && surely_fits {
            return payload + weight;
        }
        let unpacked = if is_packed { held + payload } else { 0 };
        unpacked + spill::room_for(2 * count, weight) + buckets::SPLIT_MAX
    }

    #[inline(always)]
    fn table(self) -> Option<Table> {
        (self.0.header().form == HASHED).then(|| Table::read(self.0.payload))
    }

    /// A field's place and its value.
    #[inline]
    pub fn find(self, field: &[u8]) -> Option<(FoundField, Stored<'a>)> {
        let (location, value) = match self.table() {
            Some(table) => table
                .find(self.0.blocks, field)
                .map(|(position, (id, value))| (Location::Hashed(position, id), value))?,
            None => {
                let mut records = root::pack(self.0.payload).iter().map(split_record).enumerate();
                let (index, (_, value)) = records.find(|(_, (name, _))| same_bytes(name, field))?;
                (Location::Packed(index), value.into())
            }
        };
        Some((FoundField { location, value_length: value.len() }, value))
    }
}

#[derive(Clone)]
pub struct Pairs<'a> {
    blocks: Blocks<'a>,
    records: PackRecords<'a>,
    /// The next pair of a table.
    next: u32,
}

impl<'a> Iterator for Pairs<'a> {
    type Item = Pair<'a>;

    #[inline(always)]
    fn next(&mut self) -> Option<Pair<'a>> {
        if self.next == NO_BLOCK {
            return self.records.next().map(packed_pair);
        }
        let pair;
        (pair, self.next) = table::pair_and_newer(self.blocks, self.next);
        Some(pair)
    }
}

/// A map to change. Memory for what is set must have been reserved: see [`Map::room_for`].
pub struct MapMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> MapMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        MapMut(entry)
    }

    #[inline(always)]
    pub fn view(&self) -> Map<'_> {
        Map::new(self.0.item())
    }

    /// Gets ready for new fields and their values, so that a small map moves once and not through every size on the way.
    pub fn expect(&mut self, pairs: &[[&[u8]; 2]]) {
        if self.view().table().is_none() {
            root::widen_up_to(
                self.0,
                pairs.iter().map(|[field, value]| 1 + field.len() + value.len() + END_BYTES).sum(),
            );
        }
    }

    /// Gives a field a value. `found` is what [`Map::find`] has just said of it. One that exists keeps its place in the
    /// order.
    #[inline]
    pub fn set_found(&mut self, field: &[u8], found: Option<FoundField>, value: &[u8]) {
        let Some(FoundField { location, value_length: old_length }) = found else { return self.add(field, value) };
        match location {
            Location::Hashed(_, id) => self.0.edit_blocks(|blocks| table::replace_value(blocks, id, value)),
            Location::Packed(index) if value.len() == old_length => {
                root::pack_mut(self.0).get_mut(index)[1 + field.len()..].copy_from_slice(value);
                return;
            }
            Location::Packed(index) => {
                if !root::widen(self.0, value.len().saturating_sub(old_length)) {
                    self.unpack();
                    return self.set_found(field, self.view().find(field).map(|(found, _)| found), value);
                }
                root::pack_mut(self.0).remove(index..index + 1);
                insert_record(root::pack_mut(self.0), index, field, value);
            }
        }
        RootHeader::update(self.0.payload_mut(), |header| header.weight = header.weight + value.len() - old_length);
    }

    /// Removes a field, and says whether it was there.
    pub fn remove(&mut self, field: &[u8]) -> bool {
        let Some((found, _)) = self.view().find(field) else {
            return false;
        };
        let payload = self.0.item().payload();
        match found.location {
            _ if RootHeader::read(payload).len == 1 => {
                self.clear();
                return true;
            }
            Location::Packed(index) => _ = root::pack_mut(self.0).remove(index..index + 1),
            Location::Hashed(position, id) => {
                let mut table = Table::read(payload);
                self.0.edit_blocks(|blocks| table.remove(blocks, position, id));
                table.write(self.0.payload_mut());
            }
        }
        RootHeader::shrink(self.0.payload_mut(), 1, Map::weight_of(field.len(), found.value_length));
        true
    }

    pub fn clear(&mut self) {
        root::clear(self.0);
    }

    /// Gives an empty map fields that all differ, with their values.
    pub fn fill<'p>(&mut self, pairs: impl ExactSizeIterator<Item = (Member<'p>, &'p [u8])> + Clone) {
        let (count, lengths) = (pairs.len(), pairs.clone().map(|(field, value)| (field.bytes.len(), value.len())));
        let (bytes, longest) =
            lengths.fold((0, 0), |(sum, longest), (field, value)| (sum + field + value, field.max(longest)));
        if count <= PACKED_FIELDS_MAX
            && longest <= u8::MAX.into()
            && root::widen(self.0, bytes + count * (1 + END_BYTES))
        {
            let pack = root::pack_mut(self.0).0;
            for ((field, value), index) in pairs.zip(0..) {
                insert_record(PackMut(pack), index, field.bytes, value);
            }
        } else {
            self.create_table(pairs);
        }
        RootHeader::grow(self.0.payload_mut(), count, bytes + count * FIELD_OVERHEAD);
    }

    fn add(&mut self, field: &[u8], value: &[u8]) {
        let (len, table) = (self.view().len(), self.view().table());
        let table = table.or_else(|| {
            let fits = len < PACKED_FIELDS_MAX
                && field.len() <= usize::from(u8::MAX)
                && root::widen(self.0, 1 + field.len() + value.len() + END_BYTES);
            (!fits).then(|| self.unpack())
        });
        match table {
            Some(mut table) => {
                self.0.edit_blocks(|blocks| table.add(blocks, field, value));
                table.write(self.0.payload_mut());
            }
            None => insert_record(root::pack_mut(self.0), len, field, value),
        }
        RootHeader::grow(self.0.payload_mut(), 1, Map::weight_of(field.len(), value.len()));
    }

    /// Changes from the small form to the large one.
    #[cold]
    fn unpack(&mut self) -> Table {
        let mut buffer = [0; ROOT_MAX];
        let packed = &self.0.item().payload()[HEADER_BYTES..];
        let carried = &mut buffer[..packed.len()];
        carried.copy_from_slice(packed);
        self.create_table(Pack::new(carried).iter().map(split_record).map(|(field, value)| (Member::new(field), value)))
    }

    /// Puts a table in the place of the pack.
    fn create_table<'p>(&mut self, pairs: impl Iterator<Item = (Member<'p>, &'p [u8])>) -> Table {
        RootHeader::update(self.0.resize_payload(table::PAYLOAD_BYTES), |header| header.form = HASHED);
        let table = self.0.edit_blocks(|blocks| Table::create(blocks, pairs));
        table.write(self.0.payload_mut());
        table
    }
}

impl Drop for MapMut<'_, '_> {
    #[inline]
    fn drop(&mut self) {
        if RootHeader::read(self.0.item().payload()).form == PACKED {
            root::tighten(self.0);
        }
    }
}
