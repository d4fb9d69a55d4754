//! Sorted sets: members in the order of their scores, and of their bytes where those tie. No score is NaN.
//!
//! A small sorted set is [`tagged`](super::tagged) records in the item's payload, in order. One that outgrows this
//! becomes a [`tree`] whose leaves are of the same kind, and stays one until it is empty.

mod inner;
mod record;
mod tree;

use std::iter::{self, Peekable};
use std::ops::{ControlFlow, Range};

use smallvec::SmallVec;

pub use self::record::{Boundary, Scored};
use self::record::{count_before, search};
use self::tree::Tree;
use super::buckets::{self, BucketPosition};
use super::member::{self, Member};
use super::prefetch::prefetch_names;
use super::tagged::{Container, InBlock, InPayload, RECORD_OVERHEAD, RECORDS_MAX, Record, Run, StackRecords, Tagged};
use super::{BLOCK_OVERHEAD, Blocks, BlocksMut, Entry, Item, RootHeader, View, block_index, root, spill};
use crate::store::item::Kind;
use crate::sys::prefetch::Intent;

/// A member's score, and where it lies. That is good until the sorted set changes.
#[derive(Clone, Copy)]
pub struct FoundMember {
    pub score: f64,
    index: usize,
    /// In the large form, its place in the index and its leaf.
    in_tree: Option<(BucketPosition, u32)>,
}

/// A sorted set to read.
#[derive(Clone, Copy)]
pub struct SortedSet<'a>(View<'a>);

impl<'a> SortedSet<'a> {
    #[inline(always)]
    pub fn new(item: Item<'a>) -> Self {
        Self(View::of(item))
    }

    /// What a member of `length` bytes counts against the value limit, whatever its score.
    pub const fn weight_of(length: usize) -> usize {
        length + record::SCORE_MAX + block_index::RECORD_BYTES + 2 * RECORD_OVERHEAD
    }

    /// What such a member takes with this score, without any index.
    pub fn least_bytes_of(length: usize, score: f64) -> usize {
        length + record::begin(score).len() + RECORD_OVERHEAD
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

    #[inline(always)]
    pub fn find(self, member: Member) -> Option<FoundMember> {
        match self.tree() {
            None => {
                let (index, score) = search(self.0.blocks, Tagged::in_payload(self.0.payload), member)?;
                Some(FoundMember { score, index, in_tree: None })
            }
            Some(tree) => {
                let (position, (id, index, score)) = tree.find(self.0.blocks, member)?;
                Some(FoundMember { score, index, in_tree: Some((position, id)) })
            }
        }
    }

    #[inline]
    pub fn score_of(self, member: Member) -> Option<f64> {
        self.find(member).map(|found| found.score)
    }

    /// As [`Self::score_of`], for about so many `searches`, most of which may find nothing. It takes up to 2 MiB.
    #[inline]
    pub fn prober(self, searches: usize) -> impl Fn(Member) -> Option<f64> + use<'a> {
        let tree = self.tree().filter(|_| searches >= self.len() / 2);
        let filter = tree.map(|tree| tree.index.filter(self.0.blocks, self.len()));
        #[inline(always)]
        move |member: Member| match &filter {
            Some(filter) if !filter.may_contain(member.hash) => None,
            _ => self.score_of(member),
        }
    }

    /// Shows every member in order, until `show` breaks off.
    #[inline(always)]
    pub fn visit(self, mut show: impl FnMut(Scored<'a>) -> ControlFlow<()>) -> ControlFlow<()> {
        for run in self.runs(0..self.len()) {
            for record in run {
                show(record::scored(self.0.blocks, record))?;
            }
        }
        ControlFlow::Continue(())
    }

    /// Starts loading what searches for the first few of these members will read.
    #[inline]
    pub fn prefetch(self, names: impl ExactSizeIterator<Item = &'a [u8]>) {
        prefetch_names(Kind::SortedSet, self.0, names, Intent::Read);
    }

    /// How many members come before this one.
    #[inline]
    pub fn rank_of(self, found: FoundMember) -> usize {
        found.index + found.in_tree.map_or(0, |(_, id)| tree::rank_of(self.0.blocks, id))
    }

    /// The ranks of the members between two boundaries. There are none if `high` is the lower.
    #[inline]
    pub fn ranks_between(self, low: Boundary, high: Boundary) -> Range<usize> {
        let Some(tree) = self.tree() else {
            let [start, end] =
                [low, high].map(|boundary| count_before(self.0.blocks, Tagged::in_payload(self.0.payload), boundary));
            return start..end.max(start);
        };
        tree.ranks_between(self.0.blocks, low, high)
    }

    /// The member with a rank that exists.
    #[inline]
    pub fn get(self, rank: usize) -> Scored<'a> {
        let (records, index) = self.locate(rank);
        record::scored(self.0.blocks, records.get(index))
    }

    /// The members with these ranks, which exist.
    #[inline]
    pub fn range(self, ranks: Range<usize>) -> impl Iterator<Item = Scored<'a>> {
        self.runs(ranks).flatten().map(move |record| record::scored(self.0.blocks, record))
    }

    /// As [`Self::range`], from the last to the first.
    #[inline]
    pub fn range_backwards(self, mut ranks: Range<usize>) -> impl Iterator<Item = Scored<'a>> {
        let runs = iter::from_fn(move || {
            let (records, last) = (!ranks.is_empty()).then(|| self.locate(ranks.end - 1))?;
            let count = ranks.len().min(last + 1);
            ranks.end -= count;
            Some(records.run(last + 1 - count..last + 1).rev())
        });
        runs.flatten().map(move |record| record::scored(self.0.blocks, record))
    }

    pub fn iter(self) -> impl Iterator<Item = Scored<'a>> {
        self.range(0..self.len())
    }

    /// As [`Map::scan`](super::Map::scan), whatever becomes of the members' scores meanwhile.
    pub fn scan(self, cursor: u32, mut visit: impl FnMut(Scored<'a>)) -> u32 {
        let Some(tree) = self.tree() else {
            self.iter().for_each(visit);
            return 0;
        };
        tree.scan(self.0.blocks, cursor, |record| visit(record::scored(self.0.blocks, record)))
    }

    /// An upper bound on the memory needed to add `count` members of this total weight, or to change their scores.
    #[inline]
    pub fn room_for(set: Option<SortedSet>, count: usize, weight: usize) -> usize {
        let (payload, tree) = set.map_or((root::EMPTY_BYTES, None), |set| (set.0.payload.len(), set.tree()));
        let stays_packed = match set {
            Some(set) => tree.is_none() && Tagged::in_payload(set.0.payload).payload_has_room(count, weight),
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
    fn prefetch_end(self, is_low: bool, popped: usize) {
        const POPS: usize = 8;
        let left = self.locate(if is_low { 0 } else { self.len() - 1 }).0.len();
        if let Some(tree) = self.tree().filter(|_| popped > 1 || left.is_multiple_of(POPS)) {
            // The next leaf's first few would otherwise be left out.
            let count = self.len().min(if left == POPS { 2 * POPS } else { POPS });
            let ranks = if is_low { 0..count } else { self.len() - count..self.len() };
            tree.index
                .prefetch(self.0.blocks, self.runs(ranks).flatten().map(|record| record::fingerprint(record).hash));
        }
    }

    #[inline]
    fn runs(self, mut ranks: Range<usize>) -> impl Iterator<Item = Run<'a>> {
        iter::from_fn(move || {
            let (records, index) = (!ranks.is_empty()).then(|| self.locate(ranks.start))?;
            let count = ranks.len().min(records.len() - index);
            ranks.start += count;
            Some(records.run(index..index + count))
        })
    }

    /// The records among which a rank lies, and its index there.
    #[inline]
    fn locate(self, rank: usize) -> (Tagged<'a>, usize) {
        let Some(tree) = self.tree() else { return (Tagged::in_payload(self.0.payload), rank) };
        let (id, index) = tree.at(self.0.blocks, rank, self.len());
        (Tagged::in_block(self.0.blocks, id), index)
    }

    #[inline(always)]
    fn tree(self) -> Option<Tree> {
        Tree::read(self.0.payload)
    }
}

/// What goes with the members that are being removed.
#[derive(Default)]
struct Removal {
    count: usize,
    weight: usize,
    spills: SmallVec<[u32; 4]>,
}

impl Removal {
    #[inline]
    fn include(&mut self, blocks: Blocks, records: Run) {
        self.count += records.len();
        for Scored { member, .. } in records.map(|record| record::scored(blocks, record)) {
            self.weight += SortedSet::weight_of(member.len());
            if let Some(first) = member.spill() {
                self.spills.push(first);
            }
        }
    }

    #[inline]
    fn finish(&self, entry: &mut Entry) {
        for &first in &self.spills {
            entry.edit_blocks(|blocks| spill::free(blocks, first));
        }
        RootHeader::shrink(entry.payload_mut(), self.count, self.weight);
    }
}

/// A sorted set to change. Memory must have been reserved: see [`SortedSet::room_for`].
pub struct SortedSetMut<'e, 's>(pub(super) &'e mut Entry<'s>);

impl<'e, 's> SortedSetMut<'e, 's> {
    pub fn new(entry: &'e mut Entry<'s>) -> Self {
        Self(entry)
    }

    #[inline(always)]
    pub fn view(&self) -> SortedSet<'_> {
        SortedSet::new(self.0.item())
    }

    /// As [`SortedSet::prefetch`], for members that are to be changed.
    #[inline]
    pub fn prefetch<'n>(&'n self, names: impl ExactSizeIterator<Item = &'n [u8]>) {
        prefetch_names(Kind::SortedSet, self.view().0, names, Intent::Write);
    }

    /// Gives a member a score. `found` is what [`SortedSet::find`] has just said of it.
    #[inline]
    pub fn set(&mut self, member: Member, found: Option<FoundMember>, score: f64) {
        match found {
            None => self.add(member, score),
            Some(found) if found.score != score => self.rescore(member, found, score),
            Some(_) => {}
        }
    }

    /// Adds the first few members in one write, if they are new and the sorted set is small. Gives their number.
    pub fn add_some<'m>(&mut self, members: &mut Peekable<impl Iterator<Item = (Member<'m>, f64)>>) -> usize {
        member::add_packed(self.0, members, SortedSet::weight_of, |blocks, records, member, score| {
            let place = || (count_before(blocks, records, Boundary::before(score, member.bytes)), record::begin(score));
            search(blocks, records, member).is_none().then(place)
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
        let tree = self.create_tree();
        self.edit_tree(tree, |tree, blocks| tree.fill(blocks, weighed));
        RootHeader::grow(self.0.payload_mut(), count, weight);
    }

    /// Says whether the member was there.
    #[inline]
    pub fn remove(&mut self, member: Member) -> bool {
        let (set, mut removal) = (self.view(), Removal::default());
        let Some(FoundMember { index, in_tree, .. }) = set.find(member) else { return false };
        match in_tree.zip(set.tree()) {
            _ if set.len() == 1 => {
                root::clear(self.0);
                return true;
            }
            None => self.remove_packed(index..index + 1, &mut removal),
            Some(((position, id), tree)) => self.edit_tree(tree, |tree, blocks| {
                removal.include(blocks.view(), Tagged::in_block(blocks.view(), id).run(index..index + 1));
                tree.remove_found(blocks, position, (id, index));
            }),
        }
        removal.finish(self.0);
        true
    }

    /// Removes the members with these ranks, which exist.
    pub fn remove_range(&mut self, ranks: Range<usize>) {
        /// To remove a member from the index costs about as much as to pass over this many.
        const PASSED_FOR_ONE: usize = 6;
        let (set, mut removal) = (self.view(), Removal::default());
        let (len, tree) = (set.len(), set.tree());
        match tree {
            _ if ranks.is_empty() => return,
            _ if ranks.len() == len => return root::clear(self.0),
            None => self.remove_packed(ranks.clone(), &mut removal),
            Some(tree) => self.edit_tree(tree, |tree, blocks| {
                if ranks.len() >= len / PASSED_FOR_ONE {
                    tree.remove_leaves(blocks, (ranks.clone(), len), |blocks, records| {
                        removal.include(blocks, records)
                    });
                }
                while removal.count < ranks.len() {
                    let (id, index) = tree.at(blocks.view(), ranks.start, len - removal.count);
                    let records = Tagged::in_block(blocks.view(), id);
                    let run = index..records.len().min(index + ranks.len() - removal.count);
                    removal.include(blocks.view(), records.run(run.clone()));
                    tree.remove(blocks, id, run);
                }
            }),
        }
        removal.finish(self.0);
        if (ranks.start == 0 || ranks.end == len) && tree.is_some_and(|tree| tree.index.outgrows_cache()) {
            self.view().prefetch_end(ranks.start == 0, ranks.len());
        }
    }

    fn remove_packed(&mut self, range: Range<usize>, removal: &mut Removal) {
        let View { payload, blocks } = self.view().0;
        removal.include(blocks, Tagged::in_payload(payload).run(range.clone()));
        InPayload(self.0).remove(range);
    }

    fn add(&mut self, member: Member, score: f64) {
        let mut bytes = record::begin(score);
        member.write_in(self.0, &mut bytes);
        self.insert(Boundary::before(score, member.bytes), member.hash, Record { tag: member.tag(), bytes: &bytes });
        RootHeader::grow(self.0.payload_mut(), 1, SortedSet::weight_of(member.bytes.len()));
    }

    #[inline]
    fn insert(&mut self, boundary: Boundary, hash: u32, record: Record) {
        let set = self.view();
        let tree = set.tree();
        if tree.is_none() {
            let records = Tagged::in_payload(set.0.payload);
            if records.payload_has_room(1, record.bytes.len() + RECORD_OVERHEAD) {
                let index = count_before(set.0.blocks, records, boundary);
                return InPayload(self.0).insert(index, iter::once(record));
            }
        }
        let tree = tree.unwrap_or_else(|| self.unpack());
        self.edit_tree(tree, |tree, blocks| tree.insert(blocks, boundary, hash, record));
    }

    fn rescore(&mut self, member: Member, FoundMember { index, score: old_score, in_tree }: FoundMember, score: f64) {
        let (set, boundary) = (self.view(), Boundary::before(score, member.bytes));
        let (View { payload, blocks }, leaf) = (set.0, in_tree.map(|(_, id)| id).zip(set.tree()));
        let records = leaf.map_or_else(|| Tagged::in_payload(payload), |(id, tree)| tree.load_leaf(blocks, id));
        let (old, mut bytes) = (records.get(index), record::begin(score));
        let score_bytes = bytes.len();
        bytes.try_extend_from_slice(record::split(old).1.bytes).expect("a cell fits in a record");
        // At the edge of a leaf, the neighbour is in another.
        let (rises, neighbour) = if score > old_score { (true, index + 1) } else { (false, index.wrapping_sub(1)) };
        let stays = match neighbour < records.len() {
            true => boundary.follows(record::scored(blocks, records.get(neighbour))) != rises,
            false => leaf.is_none(),
        };
        let (is_in_place, record) =
            (stays && bytes.len() == old.bytes.len(), Record { tag: member.tag(), bytes: &bytes });
        match leaf {
            None if is_in_place => InPayload(self.0).overwrite(index, 0, &bytes[..score_bytes]),
            None => {
                InPayload(self.0).remove(index..index + 1);
                self.insert(boundary, member.hash, record);
            }
            Some((id, _)) if is_in_place => {
                self.0.edit_blocks(|blocks| InBlock(blocks, id).overwrite(index, 0, &bytes[..score_bytes]));
            }
            Some((id, tree)) => {
                self.edit_tree(tree, |tree, blocks| tree.relocate(blocks, (id, index), boundary, member.hash, record));
            }
        }
    }

    #[inline(always)]
    fn edit_tree(&mut self, mut tree: Tree, change: impl FnOnce(&mut Tree, &mut BlocksMut)) {
        self.0.edit_blocks(|blocks| change(&mut tree, blocks));
        tree.write(self.0.payload_mut());
    }

    /// Puts an empty tree in the place of the payload's records. The caller writes its state.
    fn create_tree(&mut self) -> Tree {
        self.0.resize_payload(tree::PAYLOAD_BYTES);
        self.0.edit_blocks(Tree::create)
    }

    /// Changes from the small form to the large one. The caller writes the tree's state.
    #[cold]
    fn unpack(&mut self) -> Tree {
        let carried = StackRecords::copy_of(Tagged::in_payload(self.0.item().payload()));
        let mut tree = self.create_tree();
        self.0.edit_blocks(|blocks| {
            for record in carried.records().iter() {
                tree.insert(blocks, Boundary::END, record::fingerprint(record).hash, record);
            }
        });
        tree
    }
}
