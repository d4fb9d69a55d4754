//! Sets: members in no order.
//!
//! A small set is [`tagged`](super::tagged) records in the item's payload, one cell each. One that outgrows this
//! moves its records to [`buckets`], and stays there until it is empty.

use std::iter;

use arrayvec::ArrayVec;
use fastrand::Rng;

use super::buckets::{self, Buckets, Recent, Spot};
use super::member::{self, Member, hash_of_cell};
use super::spill::{self, Stored};
use super::tagged::{Draft, Home, RECORD_OVERHEAD, RECORDS_MAX, Record, RecordBytes};
use super::{Entry, HEADER_BYTES, Header, Item, root};

const HASHED: u8 = 1;

/// Where a member lies. It is good until the set changes.
#[derive(Clone, Copy)]
enum Location {
    Packed(usize),
    Hashed(Spot),
}

/// A set to read.
#[derive(Clone, Copy)]
pub struct Set<'a>(Item<'a>);

impl<'a> Set<'a> {
    pub fn new(item: Item<'a>) -> Self {
        Self(item)
    }

    /// What a member of `length` bytes counts against the value limit.
    pub const fn weight_of(length: usize) -> usize {
        length + 2 * RECORD_OVERHEAD
    }

    #[inline]
    pub fn len(self) -> usize {
        Header::read(self.0).len
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The sum of the members' weights.
    #[inline]
    pub fn weight(self) -> usize {
        Header::read(self.0).weight
    }

    #[inline]
    pub fn contains(self, member: Member) -> bool {
        self.find(member).is_some()
    }

    /// As [`Self::contains`], for the members of another set in their order. They come a bucket at a time, and so
    /// look in one bucket after another here too.
    #[inline]
    pub fn prober(self) -> impl FnMut(Member) -> bool + use<'a> {
        let (buckets, mut recent) = (self.buckets(), Recent::default());
        move |sought: Member| {
            let is_it = |cell| member::stored(self.0, cell).equals(sought.bytes).then_some(());
            match buckets {
                None => self.contains(sought),
                Some(buckets) => buckets.probe(self.0, &mut recent, (sought.hash, sought.tag()), is_it),
            }
        }
    }

    /// Shows the members that are in `other`, or else those that are not, if both sets are small. Says whether they are.
    /// Their tags are compared, so no member is hashed.
    #[inline]
    pub fn sift_if_small(self, other: Set, is_common: bool, mut show: impl FnMut(Stored<'a>)) -> bool {
        if self.buckets().is_some() || other.buckets().is_some() {
            return false;
        }
        let others = Home::Payload.read(other.0);
        for cell in Home::Payload.read(self.0) {
            let member = member::stored(self.0, cell);
            let is_it = |cell| member::stored(other.0, cell).equals(&member.contiguous()).then_some(());
            if others.search(cell.tag, is_it).is_some() == is_common {
                show(member);
            }
        }
        true
    }

    /// Starts loading what a search for `member` will read.
    #[inline]
    pub fn prefetch(self, member: Member) {
        self.buckets().into_iter().for_each(|buckets| buckets.prefetch(self.0, member.hash));
    }

    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Stored<'a>> {
        let packed = self.buckets().is_none().then(|| Home::Payload.read(self.0));
        let hashed = self.buckets().into_iter().flat_map(move |buckets| buckets.blocks(self.0));
        packed.into_iter().chain(hashed).flatten().map(move |cell| member::stored(self.0, cell))
    }

    /// As [`Map::scan`](super::Map::scan).
    pub fn scan(self, cursor: u32, mut visit: impl FnMut(Stored<'a>)) -> u32 {
        let Some(buckets) = self.buckets() else {
            self.iter().for_each(visit);
            return 0;
        };
        buckets.scan(self.0, cursor, |cells| cells.for_each(|cell| visit(member::stored(self.0, cell))))
    }

    /// Any member of a set that is not empty, each as likely as the next.
    #[inline]
    pub fn pick(self, random: &mut Rng) -> Stored<'a> {
        self.at(self.pick_location(random))
    }

    /// An upper bound on the memory needed to add `count` members of this total weight.
    #[inline]
    pub fn room_for(set: Option<Set>, count: usize, weight: usize) -> usize {
        let payload = set.map_or(root::EMPTY_BYTES, |set| set.0.payload().len());
        let stays_packed = match set {
            Some(set) => set.buckets().is_none() && Home::Payload.has_room(set.0, count, weight),
            None => count <= RECORDS_MAX && weight <= root::ROOT_MAX,
        };
        member::room_for(payload + weight) + if stays_packed { 0 } else { buckets::SPLIT_MAX }
    }

    #[inline(always)]
    fn buckets(self) -> Option<Buckets> {
        (Header::read(self.0).form == HASHED).then(|| Buckets::read(self.0))
    }

    #[inline]
    fn find(self, sought: Member) -> Option<Location> {
        let is_it = |cell| member::stored(self.0, cell).equals(sought.bytes).then_some(());
        Some(match self.buckets() {
            None => Location::Packed(Home::Payload.read(self.0).search(sought.tag(), is_it)?.0),
            Some(buckets) => Location::Hashed(buckets.search(self.0, (sought.hash, sought.tag()), is_it)?.0),
        })
    }

    #[inline]
    fn pick_location(self, random: &mut Rng) -> Location {
        match self.buckets() {
            None => Location::Packed(random.usize(..self.len())),
            Some(buckets) => Location::Hashed(buckets.pick(self.0, self.len(), random)),
        }
    }

    #[inline]
    fn at(self, location: Location) -> Stored<'a> {
        let cell = match location {
            Location::Packed(index) => Home::Payload.read(self.0).get(index),
            Location::Hashed(spot) => spot.get(self.0),
        };
        member::stored(self.0, cell)
    }
}

/// A set to change. Memory for what is added must have been reserved: see [`Set::room_for`].
pub struct SetMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> SetMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        Self(entry)
    }

    #[inline]
    pub fn view(&self) -> Set<'_> {
        Set(self.0.item())
    }

    /// Says whether the member is new.
    #[inline]
    pub fn insert(&mut self, member: Member) -> bool {
        let is_new = !self.view().contains(member);
        if is_new {
            self.add(member);
        }
        is_new
    }

    /// Gives the number that were new.
    pub fn insert_all<'m>(&mut self, members: impl Iterator<Item = Member<'m>>) -> usize {
        let mut members = members.map(|member| (member, ())).peekable();
        let packed = member::add_packed(self.0, &mut members, Set::weight_of, |item, cells, sought, ()| {
            let is_it = |cell| member::stored(item, cell).equals(sought.bytes).then_some(());
            cells.search(sought.tag(), is_it).is_none().then(|| (cells.len(), RecordBytes::new()))
        });
        packed + members.filter(|&(member, ())| self.insert(member)).count()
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
            Home::Payload.insert(self.0, 0, cells.iter().copied());
            Header::grow(self.0, cells.len(), weight);
            return members.for_each(|member| self.add(member));
        }
        let (mut short, long): (Vec<_>, Vec<_>) = members.partition(|member| member.bytes.len() <= member::INLINE_MAX);
        self.unpack()
            .fill(self.0, &mut short, |member| (member.hash, Record { tag: member.tag(), bytes: member.bytes }));
        Header::grow(self.0, short.len(), short.iter().map(|member| Set::weight_of(member.bytes.len())).sum());
        long.into_iter().for_each(|member| self.add(member));
    }

    /// Adds a member that is not there yet.
    pub fn add(&mut self, member: Member) {
        let mut bytes = RecordBytes::new();
        member.write(self.0, &mut bytes);
        let (cell, len) = (Record { tag: member.tag(), bytes: &bytes }, self.view().len());
        let is_full = || !Home::Payload.has_room(self.0.item(), 1, bytes.len() + RECORD_OVERHEAD);
        let buckets = self.view().buckets();
        match if buckets.is_none() && is_full() { Some(self.unpack()) } else { buckets } {
            Some(mut buckets) => buckets.add(self.0, member.hash, cell, hash_of_cell),
            None => Home::Payload.insert(self.0, len, iter::once(cell)),
        }
        Header::grow(self.0, 1, Set::weight_of(member.bytes.len()));
    }

    /// Says whether the member was there.
    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        self.view().find(member).map(|location| self.remove_at(location)).is_some()
    }

    /// Removes what [`Set::pick`] gives, unless `show` refuses it.
    #[inline]
    pub fn pop<E>(&mut self, random: &mut Rng, show: impl FnOnce(Stored) -> Result<(), E>) -> Result<(), E> {
        let location = self.view().pick_location(random);
        show(self.view().at(location)).map(|()| self.remove_at(location))
    }

    fn remove_at(&mut self, location: Location) {
        if self.view().len() == 1 {
            return root::clear(self.0);
        }
        let member = self.view().at(location);
        let (weight, spilled) = (Set::weight_of(member.len()), member.spill());
        match location {
            Location::Packed(index) => Home::Payload.remove(self.0, index..index + 1),
            Location::Hashed(spot) => Buckets::read(self.0.item()).remove(self.0, spot, hash_of_cell),
        }
        spilled.into_iter().for_each(|first| spill::free(self.0, first));
        Header::update(self.0, |header| {
            header.len -= 1;
            header.weight -= weight;
        });
    }

    /// Changes from the small form to the large one.
    #[cold]
    fn unpack(&mut self) -> Buckets {
        let carried = Draft::copy_of(self.0.item(), Home::Payload);
        self.0.resize_payload(HEADER_BYTES + buckets::STATE_BYTES);
        Header::update(self.0, |header| header.form = HASHED);
        let mut buckets = Buckets::create(self.0);
        carried.records().for_each(|cell| buckets.add(self.0, hash_of_cell(cell), cell, hash_of_cell));
        buckets
    }
}
