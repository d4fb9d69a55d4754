//! Sorted sets: members in the order of their scores, and of their bytes where those tie. No score is NaN.
//!
//! A small sorted set is [`tagged`](super::tagged) records in the item's payload, in order. One that outgrows this
//! becomes a [`tree`] whose leaves are of the same kind, and stays one until it is empty.

mod inner;
mod record;
mod tree;

use std::iter::{self, Peekable};
use std::ops::Range;

use smallvec::SmallVec;

pub use self::record::{Cut, Scored};
use self::tree::Tree;
use super::member::{self, Member};
use super::tagged::{Draft, Home, RECORD_OVERHEAD, RECORDS_MAX, Record, Tagged};
use super::{BLOCK_OVERHEAD, Entry, Header, Item, buckets, root, spill};

/// The index and the score of a member among some records.
#[inline(always)]
fn search(item: Item, records: &Tagged, sought: Member) -> Option<(usize, f64)> {
    records.search(sought.tag(), |record| {
        let Scored { member, score } = record::scored(item, record);
        member.equals(sought.bytes).then_some(score)
    })
}

#[inline]
fn count_before(item: Item, records: &Tagged, cut: Cut) -> usize {
    records.partition_point(|record| cut.follows(record::scored(item, record)))
}

/// A member's score, and where it lies. That is good until the sorted set changes.
#[derive(Clone, Copy)]
pub struct Found {
    pub score: f64,
    home: Home,
    index: usize,
}

/// A sorted set to read.
#[derive(Clone, Copy)]
pub struct SortedSet<'a>(Item<'a>);

impl<'a> SortedSet<'a> {
    pub fn new(item: Item<'a>) -> Self {
        Self(item)
    }

    /// What a member of `length` bytes counts against the value limit, whatever its score.
    pub const fn weight_of(length: usize) -> usize {
        length + record::SCORE_MAX + tree::INDEX_RECORD_BYTES + 2 * RECORD_OVERHEAD
    }

    /// What such a member takes with this score, without any index.
    pub fn least_bytes_of(length: usize, score: f64) -> usize {
        length + record::begin(score).len() + RECORD_OVERHEAD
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
    pub fn find(self, member: Member) -> Option<Found> {
        match Tree::read(self.0) {
            None => {
                let (index, score) = search(self.0, &Home::Payload.read(self.0), member)?;
                Some(Found { score, home: Home::Payload, index })
            }
            Some(tree) => {
                tree.find(self.0, member).map(|(id, index, score)| Found { score, home: Home::Block(id), index })
            }
        }
    }

    /// Starts loading what a search for `member` will read first.
    #[inline]
    pub fn prefetch(self, member: Member) {
        Tree::read(self.0).into_iter().for_each(|tree| tree.prefetch(self.0, member));
    }

    /// The leaf that one block of the index gives for a member, or [`NO_BLOCK`](super::NO_BLOCK).
    #[inline]
    pub(super) fn leaf_in(item: Item, block: u32, member: Member) -> u32 {
        tree::leaf_in(item, block, member)
    }

    /// Starts loading all that searches for these members will read.
    #[inline]
    pub fn prefetch_all(self, members: &[Member]) {
        if let Some(tree) = Tree::read(self.0) {
            members.iter().for_each(|&member| tree.prefetch(self.0, member));
            members.iter().for_each(|&member| tree.prefetch_leaf(self.0, member));
        }
    }

    /// How many members come before this one.
    #[inline]
    pub fn rank_of(self, found: Found) -> usize {
        match (found.home, Tree::read(self.0)) {
            (Home::Block(id), Some(tree)) => tree.rank_of(self.0, id) + found.index,
            _ => found.index,
        }
    }

    /// How many members come before a cut.
    #[inline]
    pub fn rank_at(self, cut: Cut) -> usize {
        let Some(tree) = Tree::read(self.0) else { return count_before(self.0, &Home::Payload.read(self.0), cut) };
        let (id, index) = tree.seek(self.0, cut);
        tree.rank_of(self.0, id) + index
    }

    /// The member with a rank that exists.
    #[inline]
    pub fn get(self, rank: usize) -> Scored<'a> {
        let (home, index) = self.locate(rank);
        record::scored(self.0, home.read(self.0).get(index))
    }

    /// The members with these ranks, which exist.
    #[inline]
    pub fn range(self, ranks: Range<usize>) -> impl Iterator<Item = Scored<'a>> {
        self.runs(ranks).flatten().map(move |record| record::scored(self.0, record))
    }

    /// As [`Self::range`], from the last to the first.
    #[inline]
    pub fn range_backwards(self, mut ranks: Range<usize>) -> impl Iterator<Item = Scored<'a>> {
        let runs = iter::from_fn(move || {
            let (home, last) = (!ranks.is_empty()).then(|| self.locate(ranks.end - 1))?;
            let count = ranks.len().min(last + 1);
            ranks.end -= count;
            Some(home.read(self.0).run(last + 1 - count..last + 1).rev())
        });
        runs.flatten().map(move |record| record::scored(self.0, record))
    }

    pub fn iter(self) -> impl Iterator<Item = Scored<'a>> {
        self.range(0..self.len())
    }

    /// As [`Map::scan`](super::Map::scan), whatever becomes of the members' scores meanwhile.
    pub fn scan(self, cursor: u32, mut visit: impl FnMut(Scored<'a>)) -> u32 {
        let Some(tree) = Tree::read(self.0) else {
            self.iter().for_each(visit);
            return 0;
        };
        tree.scan(self.0, cursor, |record| visit(record::scored(self.0, record)))
    }

    /// An upper bound on the memory needed to add `count` members of this total weight, or to change their scores.
    #[inline]
    pub fn room_for(set: Option<SortedSet>, count: usize, weight: usize) -> usize {
        let (payload, tree) = set.map_or((root::EMPTY_BYTES, None), |set| (set.0.payload().len(), Tree::read(set.0)));
        let stays_packed = match set {
            Some(set) => tree.is_none() && Home::Payload.has_room(set.0, count, weight),
            None => count <= RECORDS_MAX && weight <= root::ROOT_MAX,
        };
        if stays_packed {
            return member::room_for(payload + weight);
        }
        // Each member can split another inner node, but few such nodes hold under 256 members.
        let len = set.map_or(0, SortedSet::len);
        let splits = count.min((len + count) / 256) + usize::from(tree.map_or(0, |tree| tree.height)) + 1;
        let unpacked = if tree.is_none() { payload + len * SortedSet::weight_of(0) } else { 0 };
        member::room_for(unpacked + weight) + splits * (inner::NODE_BYTES + BLOCK_OVERHEAD) + buckets::SPLIT_MAX
    }

    /// One pop from an end is likely to be followed by more. Every few pops, this loads the index for the next few.
    #[inline]
    fn prefetch_end(self, tree: Tree, is_low: bool, popped: usize) {
        const POPS: usize = 8;
        let (home, _) = self.locate(if is_low { 0 } else { self.len() - 1 });
        let left = home.read(self.0).len();
        if popped > 1 || left.is_multiple_of(POPS) {
            // The next leaf's first few would otherwise be left out.
            let count = self.len().min(if left == POPS { 2 * POPS } else { POPS });
            let ranks = if is_low { 0..count } else { self.len() - count..self.len() };
            tree.prefetch_buckets(self.0, self.runs(ranks).flatten().map(record::hash_of));
        }
    }

    #[inline]
    fn runs(self, mut ranks: Range<usize>) -> impl Iterator<Item = Tagged<'a>> {
        iter::from_fn(move || {
            let (home, index) = (!ranks.is_empty()).then(|| self.locate(ranks.start))?;
            let records = home.read(self.0);
            let count = ranks.len().min(records.len() - index);
            ranks.start += count;
            Some(records.run(index..index + count))
        })
    }

    #[inline]
    fn locate(self, rank: usize) -> (Home, usize) {
        let Some(tree) = Tree::read(self.0) else { return (Home::Payload, rank) };
        let (id, index) = tree.at(self.0, rank, self.len());
        (Home::Block(id), index)
    }
}

/// A sorted set to change. Memory must have been reserved: see [`SortedSet::room_for`].
pub struct SortedSetMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> SortedSetMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        Self(entry)
    }

    #[inline]
    pub fn view(&self) -> SortedSet<'_> {
        SortedSet(self.0.item())
    }

    /// Gives a member a score. `found` is what [`SortedSet::find`] has just said of it.
    #[inline]
    pub fn set(&mut self, member: Member, found: Option<Found>, score: f64) {
        match found {
            None => self.add(member, score),
            Some(found) if found.score != score => self.rescore(member, found, score),
            Some(_) => {}
        }
    }

    /// Adds the first few members in one write, if they are new and the sorted set is small. Gives their number.
    pub fn add_some<'m>(&mut self, members: &mut Peekable<impl Iterator<Item = (Member<'m>, f64)>>) -> usize {
        member::add_packed(self.0, members, SortedSet::weight_of, |item, records, member, score| {
            let place = || (count_before(item, records, Cut::before(score, member.bytes)), record::begin(score));
            search(item, records, member).is_none().then(place)
        })
    }

    /// Gives an empty sorted set members that all differ, and are in order.
    pub fn fill<'m>(&mut self, members: impl ExactSizeIterator<Item = (Member<'m>, f64)>) {
        let (count, mut members, mut weight) = (members.len(), members.peekable(), 0);
        if count <= RECORDS_MAX {
            member::add_packed(self.0, &mut members, SortedSet::weight_of, |_, records, _, score| {
                Some((records.len(), record::begin(score)))
            });
            return members.for_each(|(member, score)| self.add(member, score));
        }
        let weighed = members.inspect(|(member, _)| weight += SortedSet::weight_of(member.bytes.len()));
        Tree::create(self.0).fill(self.0, weighed);
        Header::grow(self.0, count, weight);
    }

    /// Says whether the member was there.
    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        self.view().find(member).map(|found| self.remove_run(found.home, found.index..found.index + 1)).is_some()
    }

    /// Removes the members with these ranks, which exist.
    pub fn remove_range(&mut self, mut ranks: Range<usize>) {
        let popped = ranks.len();
        while !ranks.is_empty() {
            let (home, index) = self.view().locate(ranks.start);
            let count = ranks.len().min(home.read(self.0.item()).len() - index);
            self.remove_run(home, index..index + count);
            ranks.end -= count;
        }
        let set = self.view();
        if let Some(tree) = Tree::read(set.0).filter(|_| popped > 0 && (ranks.start == 0 || ranks.start == set.len())) {
            set.prefetch_end(tree, ranks.start == 0, popped);
        }
    }

    fn add(&mut self, member: Member, score: f64) {
        let mut bytes = record::begin(score);
        member.write(self.0, &mut bytes);
        self.insert(Cut::before(score, member.bytes), member.hash, Record { tag: member.tag(), bytes: &bytes });
        Header::grow(self.0, 1, SortedSet::weight_of(member.bytes.len()));
    }

    #[inline]
    fn insert(&mut self, cut: Cut, hash: u32, record: Record) {
        let is_full = || !Home::Payload.has_room(self.0.item(), 1, record.bytes.len() + RECORD_OVERHEAD);
        let tree = Tree::read(self.0.item());
        match if tree.is_none() && is_full() { Some(self.unpack()) } else { tree } {
            Some(mut tree) => tree.insert(self.0, cut, hash, record),
            None => {
                let index = self.view().rank_at(cut);
                Home::Payload.insert(self.0, index, iter::once(record));
            }
        }
    }

    fn rescore(&mut self, member: Member, Found { home, index, score: old_score }: Found, score: f64) {
        let (item, cut) = (self.0.item(), Cut::before(score, member.bytes));
        if let Home::Block(id) = home {
            item.prefetch_block(id);
        }
        let (records, mut bytes) = (home.read(item), record::begin(score));
        let (old, score_bytes) = (records.get(index), bytes.len());
        bytes.try_extend_from_slice(record::split(old).1.bytes).expect("a cell fits in a record");
        // At the edge of a leaf, the neighbour is in another.
        let (rises, neighbour) = if score > old_score { (true, index + 1) } else { (false, index.wrapping_sub(1)) };
        let stays = match neighbour < records.len() {
            true => cut.follows(record::scored(item, records.get(neighbour))) != rises,
            false => home == Home::Payload,
        };
        if stays && bytes.len() == old.bytes.len() {
            return home.get_mut(self.0, index)[..score_bytes].copy_from_slice(&bytes[..score_bytes]);
        }
        let record = Record { tag: member.tag(), bytes: &bytes };
        if let (Home::Block(id), Some(mut tree)) = (home, Tree::read(item)) {
            return tree.relocate(self.0, (id, index), cut, member.hash, record);
        }
        home.remove(self.0, index..index + 1);
        self.insert(cut, member.hash, record);
    }

    fn remove_run(&mut self, home: Home, range: Range<usize>) {
        let (item, count) = (self.0.item(), range.len());
        if count == self.view().len() {
            return root::clear(self.0);
        }
        let (mut weight, mut spills) = (0, SmallVec::<[u32; 4]>::new());
        for Scored { member, .. } in home.read(item).run(range.clone()).map(|record| record::scored(item, record)) {
            weight += SortedSet::weight_of(member.len());
            spills.extend(member.spill());
        }
        match (home, Tree::read(item)) {
            (Home::Block(id), Some(mut tree)) => tree.remove(self.0, id, range),
            _ => home.remove(self.0, range),
        }
        spills.into_iter().for_each(|first| spill::free(self.0, first));
        Header::update(self.0, |header| {
            header.len -= count;
            header.weight -= weight;
        });
    }

    /// Changes from the small form to the large one.
    #[cold]
    fn unpack(&mut self) -> Tree {
        let carried = Draft::copy_of(self.0.item(), Home::Payload);
        let mut tree = Tree::create(self.0);
        carried.records().for_each(|record| tree.insert(self.0, Cut::END, record::hash_of(record), record));
        tree
    }
}
