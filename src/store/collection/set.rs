//! Sets: members in no order.
//!
//! A small set is [`tagged`](super::tagged) records in the item's payload, one cell each. One that outgrows this
//! moves its records to [`buckets`], and stays there until it is empty.

use std::iter;

use arrayvec::ArrayVec;
use fastrand::Rng;

use super::buckets::{self, BucketPosition, Buckets, LastBucket};
use super::member::{self, Member, hash_of_cell};
use super::prefetch::prefetch_names;
use super::spill::{self, Stored};
use super::tagged::{Container, InPayload, RECORD_OVERHEAD, RECORDS_MAX, Record, RecordBytes, StackRecords, Tagged};
use super::{Entry, HEADER_BYTES, Item, RootHeader, View, root};
use crate::store::item::Kind;
use crate::sys::prefetch::Intent;

const HASHED: u8 = 1;

/// Where a member lies. It is good until the set changes.
#[derive(Clone, Copy)]
enum Location {
    Packed(usize),
    Hashed(BucketPosition),
}

/// A set to read.
#[derive(Clone, Copy)]
pub struct Set<'a>(View<'a>);

impl<'a> Set<'a> {
    #[inline(always)]
    pub fn new(item: Item<'a>) -> Self {
        Self(View::of(item))
    }

    /// What a member of `length` bytes counts against the value limit.
    pub const fn weight_of(length: usize) -> usize {
        length + 2 * RECORD_OVERHEAD
    }

    #[inline]
    pub fn len(self) -> usize {
        self.0.header().len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The sum of the members' weights.
    #[inline]
    pub fn weight(self) -> usize {
        self.0.header().weight
    }

    #[inline]
    pub fn contains(self, member: Member) -> bool {
        self.find(member).is_some()
    }

    /// As [`Self::contains`], for the members of another set in their order. They come a bucket at a time, and so
    /// look in one bucket after another here too.
    #[inline]
    pub fn prober(self) -> impl FnMut(Member) -> bool + use<'a> {
        let (buckets, mut recent) = (self.buckets(), LastBucket::default());
        move |sought: Member| {
            let is_it = |cell| member::stored(self.0.blocks, cell).equals(sought.bytes).then_some(());
            match buckets {
                None => self.contains(sought),
                Some(buckets) => buckets.probe(self.0.blocks, &mut recent, sought.fingerprint(), is_it),
            }
        }
    }

    /// Shows the members that are in `other`, or else those that are not, if both sets are small. Says whether they are.
    /// Their tags are compared, so no member is hashed.
    #[inline]
    pub fn filter_if_small(self, other: Set, is_common: bool, mut show: impl FnMut(Stored<'a>)) -> bool {
        if self.buckets().is_some() || other.buckets().is_some() {
            return false;
        }
        let others = Tagged::in_payload(other.0.payload);
        for cell in Tagged::in_payload(self.0.payload).iter() {
            let member = member::stored(self.0.blocks, cell);
            let is_it = |cell| member::stored(other.0.blocks, cell).equals(&member.contiguous()).then_some(());
            if others.search(cell.tag, is_it).is_some() == is_common {
                show(member);
            }
        }
        true
    }

    /// Starts loading what searches for the first few of these members will read.
    #[inline]
    pub fn prefetch(self, names: impl ExactSizeIterator<Item = &'a [u8]>) {
        prefetch_names(Kind::Set, self.0, names, Intent::Read);
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Stored<'a>> {
        let packed = self.buckets().is_none().then(|| Tagged::in_payload(self.0.payload));
        let hashed = self.buckets().into_iter().flat_map(move |buckets| buckets.all(self.0.blocks));
        packed.into_iter().chain(hashed).flat_map(Tagged::iter).map(move |cell| member::stored(self.0.blocks, cell))
    }

    /// As [`Map::scan`](super::Map::scan).
    pub fn scan(self, cursor: u32, mut visit: impl FnMut(Stored<'a>)) -> u32 {
        let Some(buckets) = self.buckets() else {
            self.iter().for_each(visit);
            return 0;
        };
        buckets.scan(self.0.blocks, cursor, |cells| {
            cells.iter().for_each(|cell| visit(member::stored(self.0.blocks, cell)))
        })
    }

    /// Any member of a set that is not empty, each as likely as the next.
    #[inline]
    pub fn pick(self, random: &mut Rng) -> Stored<'a> {
        self.at(self.pick_location(random))
    }

    /// An upper bound on the memory needed to add `count` members of this total weight.
    #[inline]
    pub fn room_for(set: Option<Set>, count: usize, weight: usize) -> usize {
        let payload = set.map_or(root::EMPTY_BYTES, |set| set.0.payload.len());
        let stays_packed = match set {
            Some(set) => set.buckets().is_none() && Tagged::in_payload(set.0.payload).payload_has_room(count, weight),
            None => count <= RECORDS_MAX && weight <= root::ROOT_MAX,
        };
        member::room_for(payload + weight) + if stays_packed { 0 } else { buckets::SPLIT_MAX }
    }

    #[inline(always)]
    fn buckets(self) -> Option<Buckets> {
        (self.0.header().form == HASHED).then(|| Buckets::read(self.0.payload))
    }

    #[inline(always)]
    fn find(self, sought: Member) -> Option<Location> {
        let is_it = |cell| member::stored(self.0.blocks, cell).equals(sought.bytes).then_some(());
        Some(match self.buckets() {
            None => Location::Packed(Tagged::in_payload(self.0.payload).search(sought.tag(), is_it)?.0),
            Some(buckets) => Location::Hashed(buckets.search(self.0.blocks, sought.fingerprint(), is_it)?.0),
        })
    }

    #[inline]
    fn pick_location(self, random: &mut Rng) -> Location {
        match self.buckets() {
            None => Location::Packed(random.usize(..self.len())),
            Some(buckets) => Location::Hashed(buckets.pick(self.0.blocks, self.len(), random)),
        }
    }

    #[inline(always)]
    fn at(self, location: Location) -> Stored<'a> {
        let cell = match location {
            Location::Packed(index) => Tagged::in_payload(self.0.payload).get(index),
            Location::Hashed(position) => position.get(self.0.blocks),
        };
        member::stored(self.0.blocks, cell)
    }
}

/// A set to change. Memory for what is added must have been reserved: see [`Set::room_for`].
pub struct SetMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> SetMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        Self(entry)
    }

    #[inline(always)]
    pub fn view(&self) -> Set<'_> {
        Set::new(self.0.item())
    }

    /// As [`Set::prefetch`], for members that are to be added or removed.
    #[inline]
    pub fn prefetch<'n>(&'n self, names: impl ExactSizeIterator<Item = &'n [u8]>) {
        prefetch_names(Kind::Set, self.view().0, names, Intent::Write);
    }

    /// Adds the first few members in one write, if they are new and the set is small. Gives their number.
    pub fn add_some(&mut self, names: &[&[u8]]) -> usize {
        let mut members = names.iter().map(|name| (Member::new(name), ())).peekable();
        member::add_packed(self.0, &mut members, Set::weight_of, |blocks, cells, sought, ()| {
            let is_it = |cell| member::stored(blocks, cell).equals(sought.bytes).then_some(());
            cells.search(sought.tag(), is_it).is_none().then(|| (cells.len(), RecordBytes::new()))
        })
    }

    /// Gives an empty set members that all differ.
    pub fn fill<'m>(&mut self, members: impl ExactSizeIterator<Item = Member<'m>>) {
        if members.len() <= RECORDS_MAX {
            let (mut cells, mut weight, mut members) = (ArrayVec::<_, RECORDS_MAX>::new(), 0, members.peekable());
            while let Some(member) = members.next_if(|member| {
                member.bytes.len() <= member::INLINE_MAX
                    && weight + Set::weight_of(member.bytes.len()) <= root::ROOT_MAX
            }) {
                cells.push(Record { tag: member.tag(), bytes: member.bytes });
                weight += Set::weight_of(member.bytes.len());
            }
            InPayload(self.0).insert(0, cells.iter().copied());
            RootHeader::grow(self.0.payload_mut(), cells.len(), weight);
            return members.for_each(|member| self.add(member));
        }
        let (mut short, mut long) = (Vec::with_capacity(members.len()), Vec::new());
        members.for_each(|member| {
            if member.bytes.len() <= member::INLINE_MAX { &mut short } else { &mut long }.push(member)
        });
        let mut buckets = self.unpack();
        self.0.edit_blocks(|blocks| {
            buckets.fill(blocks, &short, |member| (member.hash, Record { tag: member.tag(), bytes: member.bytes }));
        });
        let payload = self.0.payload_mut();
        buckets.write(payload);
        RootHeader::grow(payload, short.len(), short.iter().map(|member| Set::weight_of(member.bytes.len())).sum());
        long.into_iter().for_each(|member| self.add(member));
    }

    /// Adds a member that is not there yet.
    pub fn add(&mut self, member: Member) {
        let (mut spilled, mut cell) = (RecordBytes::new(), Record { tag: member.tag(), bytes: member.bytes });
        if member.bytes.len() > member::INLINE_MAX {
            member.write_in(self.0, &mut spilled);
            cell.bytes = &spilled;
        }
        let (buckets, weight) = (self.view().buckets(), Set::weight_of(member.bytes.len()));
        if buckets.is_none() && InPayload(self.0).try_append(iter::once(cell)) {
            return RootHeader::grow(self.0.payload_mut(), 1, weight);
        }
        let mut buckets = buckets.unwrap_or_else(|| self.unpack());
        self.0.edit_blocks(|blocks| buckets.add(blocks, member.hash, cell, hash_of_cell));
        let payload = self.0.payload_mut();
        buckets.write(payload);
        RootHeader::grow(payload, 1, weight);
    }

    /// Says whether the member was there.
    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        let set = self.view();
        let Some(location) = set.find(member) else { return false };
        let spill = if member.bytes.len() > member::INLINE_MAX { set.at(location).spill() } else { None };
        self.remove_at(location, member.bytes.len(), spill);
        true
    }

    /// Removes what [`Set::pick`] gives, unless `show` refuses it.
    #[inline]
    pub fn pop<E>(&mut self, random: &mut Rng, show: impl FnOnce(Stored) -> Result<(), E>) -> Result<(), E> {
        let set = self.view();
        let location = set.pick_location(random);
        let member = set.at(location);
        let (length, spill) = (member.len(), member.spill());
        show(member).map(|()| self.remove_at(location, length, spill))
    }

    fn remove_at(&mut self, location: Location, length: usize, spill: Option<u32>) {
        let payload = self.0.item().payload();
        match location {
            _ if RootHeader::read(payload).len == 1 => return root::clear(self.0),
            Location::Packed(index) => InPayload(self.0).remove(index..index + 1),
            Location::Hashed(position) => {
                let mut buckets = Buckets::read(payload);
                self.0.edit_blocks(|blocks| buckets.remove(blocks, position));
                buckets.write(self.0.payload_mut());
            }
        }
        if let Some(first) = spill {
            self.0.edit_blocks(|blocks| spill::free(blocks, first));
        }
        RootHeader::shrink(self.0.payload_mut(), 1, Set::weight_of(length));
    }

    /// Changes from the small form to the large one. The caller writes the buckets' state.
    #[cold]
    fn unpack(&mut self) -> Buckets {
        let carried = StackRecords::copy_of(Tagged::in_payload(self.0.item().payload()));
        RootHeader::update(self.0.resize_payload(HEADER_BYTES + buckets::STATE_BYTES), |header| header.form = HASHED);
        let cells: ArrayVec<_, RECORDS_MAX> = carried.records().iter().map(|cell| (hash_of_cell(cell), cell)).collect();
        self.0.edit_blocks(|blocks| {
            let mut buckets = Buckets::create(blocks);
            buckets.fill(blocks, &cells, |&cell| cell);
            buckets
        })
    }
}
