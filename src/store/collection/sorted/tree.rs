//! The large form of a sorted set: a counted B+ tree of its records, and a [`BlockIndex`] of its members' leaves.
//!
//! ```text
//! after the header: | the index's state | root: u32 |
//! ```
//!
//! A member is held once, in its leaf, so a range reads little else. Leaves are blocks of [`tagged`] records, no
//! larger than they need be. Every node links to its parent, so a member's rank is found from below without comparing.
//! [`inner`] nodes hold scores alone; where those tie, a search compares with the first member under the child.
//!
//! Invariants: no node but the root is empty; an inner root has two children or more; the index has one record for
//! each member.

use std::iter;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::inner::{self, Child, FANOUT, Inner};
use super::record::{self, Boundary};
use crate::store::collection::block_index::{self, BlockIndex, NewRecord};
use crate::store::collection::buckets::{self, BucketPosition};
use crate::store::collection::member::{Fingerprint, Member};
use crate::store::collection::tagged::{self, Container, InBlock, RECORD_OVERHEAD, Record, Run, StackRecords, Tagged};
use crate::store::collection::{Blocks, BlocksMut, HEADER_BYTES, NO_BLOCK, RootHeader, WORD, set_word, word};

const ROOT_AT: usize = HEADER_BYTES + buckets::STATE_BYTES;
pub const PAYLOAD_BYTES: usize = ROOT_AT + WORD;

/// A leaf is loaded whole, and an edit moves half of it. It splits at either of these.
const LEAF_RECORDS: usize = 48;
const LEAF_BYTES: usize = 2048;

/// A node splits only when full, so even the largest tree is far less high than this.
const HEIGHT_MAX: usize = 16;

#[inline(always)]
fn leaf(blocks: Blocks<'_>, id: u32) -> Tagged<'_> {
    Tagged::in_block(blocks, id)
}

#[inline]
fn has_room(leaf: Tagged, length: usize) -> bool {
    leaf.len() < LEAF_RECORDS && leaf.bytes() + length + RECORD_OVERHEAD <= LEAF_BYTES
}

/// A node that is less full than the first of these merges with a neighbour, if they are no fuller than the second.
const SPARSE: usize = 16;
const MERGED_MAX: usize = 56;

/// How full a node is, in 64ths. Only an empty one has none.
fn fullness(blocks: Blocks, node: u32, level: u8) -> usize {
    if level > 0 {
        return Inner::read(blocks, node).len() * 64 / FANOUT;
    }
    let records = leaf(blocks, node);
    (records.len() * 64).div_ceil(LEAF_RECORDS).max(records.bytes() * 64 / LEAF_BYTES)
}

/// A copy of the state in the payload. Whoever changes it writes it back.
#[derive(Clone, Copy)]
pub struct Tree {
    pub index: BlockIndex,
    root: u32,
    /// The levels above the leaves. The header's `form` is one more.
    pub height: u8,
}

impl Tree {
    pub fn create(blocks: &mut BlocksMut) -> Self {
        Self { index: BlockIndex::create(blocks), root: tagged::new_block(blocks, NO_BLOCK, iter::empty()), height: 0 }
    }

    /// `None` for the small form.
    #[inline(always)]
    pub fn read(payload: &[u8]) -> Option<Self> {
        let height = RootHeader::read(payload).form.checked_sub(1)?;
        Some(Self { index: BlockIndex::read(payload), root: word(&payload[ROOT_AT..], 0), height })
    }

    #[inline(always)]
    pub fn write(self, payload: &mut [u8]) {
        self.index.write(payload);
        set_word(&mut payload[ROOT_AT..], 0, self.root);
        RootHeader::update(payload, |header| header.form = self.height + 1);
    }

    fn set_root(&mut self, blocks: &mut BlocksMut, root: u32, height: u8) {
        (self.root, self.height) = (root, height);
        tagged::set_link(blocks, root, NO_BLOCK);
    }

    // Reading. A member's position is its leaf and its index there.

    /// A member's place in the index, and its position and score.
    #[inline(always)]
    pub fn find(self, blocks: Blocks, sought: Member) -> Option<(BucketPosition, (u32, usize, f64))> {
        self.index.search(blocks, sought.fingerprint(), |id| {
            if self.index.outgrows_cache() {
                blocks.prefetch_ends(id);
            }
            record::search(blocks, leaf(blocks, id), sought).map(|(index, score)| (id, index, score))
        })
    }

    /// The position of the member with this rank, among `len`.
    #[inline]
    pub fn at(self, blocks: Blocks, mut rank: usize, len: usize) -> (u32, usize) {
        let (mut node, mut below) = (self.root, len);
        for _ in 0..self.height {
            let inner = Inner::read(blocks, node);
            let count = |place| inner.child(place).count as usize;
            // Counting from the nearer end makes work at either end independent of the length.
            let (mut place, mut before) = (0, 0);
            if rank < below / 2 {
                while rank >= before + count(place) {
                    (before, place) = (before + count(place), place + 1);
                }
            } else {
                (place, before) = (inner.len(), below);
                while rank < before {
                    (before, place) = (before - count(place - 1), place - 1);
                }
            }
            (node, below, rank) = (inner.child(place).id, count(place), rank - before);
        }
        self.prefetch_leaf(blocks, node);
        (node, rank)
    }

    /// The ranks of the members between two boundaries.
    #[inline]
    pub fn ranks_between(self, blocks: Blocks, low: Boundary, high: Boundary) -> Range<usize> {
        const WALKED_MAX: usize = 3;
        let ranked_leaf = |boundary| {
            let mut rank = 0;
            let id = self.leaf_for(blocks, boundary, |inner, place| rank += inner.count_before(place));
            (leaf(blocks, id), rank)
        };
        let (mut records, mut before) = ranked_leaf(low);
        let index = record::count_before(blocks, records, low);
        let start = before + index;
        // A short range mostly ends in the leaf where it starts, and a very short one is quicker to walk than to search.
        let mut nearest = records.run(index..records.len().min(index + WALKED_MAX));
        if let Some(count) = nearest.position(|record| !high.follows(record::scored(blocks, record))) {
            return start..start + count;
        }
        if records.iter().next_back().is_some_and(|last| high.follows(record::scored(blocks, last))) {
            (records, before) = ranked_leaf(high);
        }
        start..start.max(before + record::count_before(blocks, records, high))
    }

    /// A leaf's records, all of which are about to be read or moved.
    #[inline(always)]
    pub fn load_leaf(self, blocks: Blocks<'_>, id: u32) -> Tagged<'_> {
        self.prefetch_leaf(blocks, id);
        leaf(blocks, id)
    }

    #[inline(always)]
    fn prefetch_leaf(self, blocks: Blocks, id: u32) {
        if self.index.outgrows_cache() {
            blocks.prefetch(id);
        }
    }

    /// The leaf that a boundary is in, or is just past. `pass` sees each inner node on the way, and the place taken in it.
    #[inline(always)]
    fn leaf_for(self, blocks: Blocks, boundary: Boundary, mut pass: impl FnMut(Inner, usize)) -> u32 {
        let mut node = self.root;
        for level in (0..self.height).rev() {
            let inner = Inner::read(blocks, node);
            let starts_before = |child: Child| {
                let first = (0..level).fold(child.id, |node, _| Inner::read(blocks, node).child(0).id);
                boundary.follows(record::scored(blocks, leaf(blocks, first).get(0)))
            };
            let (mut place, mut size) = (0, inner.len());
            while size > 1 {
                let middle = place + size / 2;
                let child = inner.child(middle);
                match boundary.follows_score(child.floor) {
                    Some(is_before) => place = std::hint::select_unpredictable(is_before, middle, place),
                    // A branch lets the next comparison's loads start before this one ends.
                    None if starts_before(child) => place = middle,
                    None => {}
                }
                size -= size / 2;
            }
            pass(inner, place);
            node = inner.child(place).id;
        }
        self.prefetch_leaf(blocks, node);
        node
    }

    /// The first leaf or the last.
    #[inline]
    fn end_leaf(self, blocks: Blocks, is_low: bool) -> u32 {
        (0..self.height).fold(self.root, |node, _| {
            let inner = Inner::read(blocks, node);
            inner.child(if is_low { 0 } else { inner.len() - 1 }).id
        })
    }

    /// Visits the members of one bucket of the index, and gives the next cursor.
    pub fn scan<'a>(self, blocks: Blocks<'a>, cursor: u32, mut visit: impl FnMut(Record<'a>)) -> u32 {
        self.index.scan(blocks, cursor, |indexed, id| {
            leaf(blocks, id).search(indexed.tag, |record| {
                if block_index::shorten(record::fingerprint(record).hash) == indexed.hash {
                    visit(record);
                }
                None::<()>
            });
        })
    }

    // Changing. The caller keeps the header's length and weight, and frees spills.

    /// Adds a record that belongs at `boundary`.
    #[inline]
    pub fn insert(&mut self, blocks: &mut BlocksMut, boundary: Boundary, hash: u32, record: Record) {
        let id = self.put(blocks, boundary, record);
        self.index.add(blocks, Fingerprint { hash, tag: record.tag }, id);
    }

    /// Gives an empty tree members that are in order, with one write to each leaf and to each bucket.
    pub fn fill<'m>(&mut self, blocks: &mut BlocksMut, members: impl Iterator<Item = (Member<'m>, f64)>) {
        let (mut id, mut draft, mut index) =
            (self.root, StackRecords::empty(), Vec::with_capacity(members.size_hint().0));
        for (member, score) in members {
            let mut bytes = record::begin(score);
            member.write(blocks, &mut bytes);
            if !has_room(draft.records(), bytes.len()) {
                let kept = close_leaf(blocks, id, &draft);
                let sibling = tagged::new_block(blocks, NO_BLOCK, iter::empty());
                self.adopt(blocks, id, kept, Child { id: sibling, count: 0, floor: score });
                (id, draft) = (sibling, StackRecords::empty());
            }
            draft.insert(draft.records().len(), Record { tag: member.tag(), bytes: &bytes });
            index.push(NewRecord::new(member.fingerprint(), id));
        }
        close_leaf(blocks, id, &draft);
        self.index.fill(blocks, &index);
    }

    /// Replaces a member's record with one that belongs at `boundary`.
    #[inline]
    pub fn relocate(
        &mut self,
        blocks: &mut BlocksMut,
        (from, index): (u32, usize),
        boundary: Boundary,
        hash: u32,
        record: Record,
    ) {
        self.take(blocks, from, index..index + 1);
        let to = self.put(blocks, boundary, record);
        if to != from {
            self.index.repoint(blocks, Fingerprint { hash, tag: record.tag }, from, to);
        }
    }

    /// Removes a run of one leaf's members.
    #[inline]
    pub fn remove(&mut self, blocks: &mut BlocksMut, id: u32, range: Range<usize>) {
        let mut members = ArrayVec::new();
        self.prefetch_index(blocks.view(), leaf(blocks.view(), id).run(range.clone()), &mut members);
        for &member in &members {
            self.index.remove(blocks, self.index.locate(blocks.view(), member, id));
        }
        self.take(blocks, id, range);
    }

    /// Removes the leaves that lie wholly within `ranks`, of `len` members in all, with one pass over the index. `show`
    /// first sees their records. Some members are outside `ranks`.
    pub fn remove_leaves(
        &mut self,
        blocks: &mut BlocksMut,
        (mut ranks, len): (Range<usize>, usize),
        mut show: impl FnMut(Blocks, Run),
    ) {
        let (mut gone, mut count) = (Vec::new(), 0);
        while !ranks.is_empty() {
            let (id, index) = self.at(blocks.view(), ranks.start, len - count);
            let records = leaf(blocks.view(), id);
            let held = records.len();
            if index > 0 || held > ranks.len() {
                ranks.start += held - index;
                continue;
            }
            show(blocks.view(), records.iter());
            // This makes no block and moves no member, so the index goes on naming only these leaves by their numbers.
            self.take(blocks, id, 0..held);
            gone.resize(gone.len().max(id as usize + 1), false);
            gone[id as usize] = true;
            (count, ranks.end) = (count + held, ranks.end - held);
        }
        if count > 0 {
            self.index.remove_blocks(blocks, |id| gone.get(id as usize) == Some(&true));
        }
    }

    /// Removes the member that [`Self::find`] has just found.
    #[inline]
    pub fn remove_found(&mut self, blocks: &mut BlocksMut, position: BucketPosition, (id, index): (u32, usize)) {
        self.index.remove(blocks, position);
        self.take(blocks, id, index..index + 1);
    }

    /// Lists the fingerprints of some of a leaf's records, and starts loading their buckets.
    #[inline]
    fn prefetch_index(self, blocks: Blocks, records: Run, members: &mut ArrayVec<Fingerprint, LEAF_RECORDS>) {
        records.for_each(|record| members.push(record::fingerprint(record)));
        if members.len() > 1 {
            self.index.prefetch(blocks, members.iter().map(|member| member.hash));
        }
    }

    /// Puts a record in its leaf, and gives that.
    fn put(&mut self, blocks: &mut BlocksMut, boundary: Boundary, record: Record) -> u32 {
        loop {
            let mut path = ArrayVec::<usize, HEIGHT_MAX>::new();
            let id = self.leaf_for(blocks.view(), boundary, |_, place| path.push(place));
            let held = leaf(blocks.view(), id);
            let index = record::count_before(blocks.view(), held, boundary);
            if has_room(held, record.bytes.len()) {
                InBlock(blocks, id).insert(index, iter::once(record));
                path.into_iter().fold(self.root, |node, place| inner::count_one_more(blocks, node, place));
                return id;
            }
            // Scores that only rise, such as times, leave full leaves behind and move next to nothing.
            let at = if index == held.len() { index - 1 } else { held.len() / 2 };
            self.split_leaf(blocks, id, at);
        }
    }

    fn take(&mut self, blocks: &mut BlocksMut, id: u32, range: Range<usize>) {
        let is_last = range.end == leaf(blocks.view(), id).len();
        recount(blocks, id, -(range.len() as i32));
        InBlock(blocks, id).remove(range.clone());
        let own = fullness(blocks.view(), id, 0);
        let is_at_end = |is_low| self.end_leaf(blocks.view(), is_low) == id;
        // Pops will soon empty a leaf at an end, so moving its members to another would be wasted.
        if own >= SPARSE || own > 0 && (range.start == 0 && is_at_end(true) || is_last && is_at_end(false)) {
            return;
        }
        let (mut node, mut level) = (id, 0);
        while level < self.height && fullness(blocks.view(), node, level) < SPARSE {
            let parent = tagged::link(blocks.view(), node);
            if !self.drop_or_merge(blocks, parent, node, level) {
                break;
            }
            (node, level) = (parent, level + 1);
        }
        while level > 0 && self.height > 0 && Inner::read(blocks.view(), self.root).len() == 1 {
            let only = Inner::read(blocks.view(), self.root).child(0).id;
            blocks.free(self.root);
            self.set_root(blocks, only, self.height - 1);
        }
    }

    #[cold]
    fn split_leaf(&mut self, blocks: &mut BlocksMut, id: u32, at: usize) {
        let full = leaf(blocks.view(), id);
        let (len, floor) = (full.len(), record::split(full.get(at)).0);
        let sibling = tagged::new_block(blocks, NO_BLOCK, iter::empty());
        self.move_records(blocks, (id, at..len), (sibling, 0));
        self.adopt(blocks, id, at as u32, Child { id: sibling, count: (len - at) as u32, floor });
    }

    fn move_records(self, blocks: &mut BlocksMut, (from, range): (u32, Range<usize>), (to, index): (u32, usize)) {
        let carried = StackRecords::copy_of(leaf(blocks.view(), from));
        let records = carried.records().run(range.clone());
        let mut moved = ArrayVec::new();
        self.prefetch_index(blocks.view(), records.clone(), &mut moved);
        InBlock(blocks, from).remove(range);
        InBlock(blocks, to).insert(index, records);
        moved.into_iter().for_each(|member| self.index.repoint(blocks, member, from, to));
    }

    /// Enters a `sibling` after the node that it was split from, which has `kept` members left.
    fn adopt(&mut self, blocks: &mut BlocksMut, node: u32, kept: u32, sibling: Child) {
        let mut parent = tagged::link(blocks.view(), node);
        if parent == NO_BLOCK {
            parent = inner::create(blocks, NO_BLOCK);
            inner::write(blocks, parent, &[Child { id: node, ..sibling }]);
            tagged::set_link(blocks, node, parent);
            self.set_root(blocks, parent, self.height + 1);
        } else if Inner::read(blocks.view(), parent).len() == FANOUT {
            self.split_inner(blocks, parent);
            parent = tagged::link(blocks.view(), node);
        }
        let place = Inner::read(blocks.view(), parent).place_of(node);
        inner::edit(blocks, parent, |children| {
            children[place].count = kept;
            children.insert(place + 1, sibling);
        });
        tagged::set_link(blocks, sibling.id, parent);
    }

    fn split_inner(&mut self, blocks: &mut BlocksMut, id: u32) {
        let full = Inner::read(blocks.view(), id);
        let (kept, moved) = (full.count_before(FANOUT / 2) as u32, full.children(FANOUT / 2..FANOUT));
        let sibling = inner::create(blocks, NO_BLOCK);
        inner::edit(blocks, id, |children| children.truncate(FANOUT / 2));
        inner::write(blocks, sibling, &moved);
        moved.iter().for_each(|child| tagged::set_link(blocks, child.id, sibling));
        let count = moved.iter().map(|child| child.count).sum();
        self.adopt(blocks, id, kept, Child { id: sibling, count, floor: moved[0].floor });
    }

    /// Frees a small node if it is empty, or if a neighbour has room for what it holds. Says whether it did.
    #[cold]
    fn drop_or_merge(self, blocks: &mut BlocksMut, parent: u32, node: u32, level: u8) -> bool {
        let (view, siblings) = (blocks.view(), Inner::read(blocks.view(), parent));
        let (place, own) = (siblings.place_of(node), fullness(view, node, level));
        let has_room = |&other: &usize| {
            other < siblings.len() && own + fullness(view, siblings.child(other).id, level) <= MERGED_MAX
        };
        let receiver = [place.wrapping_sub(1), place + 1].into_iter().filter(|_| own > 0).find(has_room);
        match receiver {
            Some(receiver) => {
                let (to, floor) = (siblings.child(receiver).id, siblings.child(receiver.max(place)).floor);
                self.merge(blocks, (node, level), to, receiver < place, floor);
            }
            None if own > 0 => return false,
            None => {}
        }
        inner::edit(blocks, parent, |children| {
            if let Some(receiver) = receiver {
                children[receiver].count += children[place].count;
                children[receiver].floor = children[receiver.min(place)].floor;
            }
            children.remove(place);
        });
        blocks.free(node);
        true
    }

    /// Moves all that a node holds to the start or the end of its neighbour. `floor` parts the two.
    fn merge(self, blocks: &mut BlocksMut, (node, level): (u32, u8), to: u32, is_at_end: bool, floor: f64) {
        let view = blocks.view();
        if level == 0 {
            let (index, count) = (if is_at_end { leaf(view, to).len() } else { 0 }, leaf(view, node).len());
            return self.move_records(blocks, (node, 0..count), (to, index));
        }
        let moved = Inner::read(view, node).children(0..Inner::read(view, node).len());
        inner::edit(blocks, to, |children| {
            let seam = if is_at_end { children.len() } else { moved.len() };
            children.extend(moved.iter().copied());
            children.rotate_right(if is_at_end { 0 } else { moved.len() });
            children[seam].floor = floor;
        });
        moved.iter().for_each(|child| tagged::set_link(blocks, child.id, to));
    }
}

/// How many members come before a leaf.
#[inline]
pub fn rank_of(blocks: Blocks, mut node: u32) -> usize {
    let (mut parent, mut rank) = (tagged::link(blocks, node), 0);
    while parent != NO_BLOCK {
        let inner = Inner::read(blocks, parent);
        rank += inner.count_before(inner.place_of(node));
        (node, parent) = (parent, inner.parent());
    }
    rank
}

/// Gives an empty leaf its records, and says how many they are.
fn close_leaf(blocks: &mut BlocksMut, id: u32, draft: &StackRecords) -> u32 {
    draft.write(InBlock(blocks, id));
    recount(blocks, id, draft.records().len() as i32);
    draft.records().len() as u32
}

/// Tells a leaf's ancestors that it has gained or lost members.
#[inline]
fn recount(blocks: &mut BlocksMut, mut node: u32, change: i32) {
    let mut parent = tagged::link(blocks.view(), node);
    while parent != NO_BLOCK {
        (node, parent) = (parent, inner::recount(blocks, parent, node, change));
    }
}
