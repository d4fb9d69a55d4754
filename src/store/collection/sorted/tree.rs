//! The large form of a sorted set: a counted B+ tree of its records, and an index from a member's hash to its leaf.
//!
//! ```text
//! after the header: | the index's state | root: u32 |        index record: | hash: u24 | leaf: u32 |
//! ```
//!
//! A member is held once, in its leaf, so a range reads little else. Leaves are blocks of [`tagged`] records, no
//! larger than they need be. Every node links to its parent, so a member's rank is found from below without comparing.
//! [`inner`] nodes hold scores alone; where those tie, a search compares with the first member under the child.
//!
//! Invariants: no node but the root is empty; an inner root has two children or more; the index has one record for
//! each member. Two records with one hash and one leaf are alike, so either serves for either member.

use std::iter;
use std::ops::Range;

use arrayvec::ArrayVec;

use super::inner::{self, Child, FANOUT, Inner};
use super::record::{self, Cut};
use crate::store::collection::buckets::{self, Buckets, Spot};
use crate::store::collection::member::Member;
use crate::store::collection::tagged::{self, Draft, Home, RECORD_OVERHEAD, Record, Tagged};
use crate::store::collection::{HEADER_BYTES, Header, NO_BLOCK, WORD, set_word, word};
use crate::store::edit::Entry;
use crate::store::item::Item;
use crate::sys::prefetch::prefetch;

const ROOT_AT: usize = HEADER_BYTES + buckets::STATE_BYTES;

/// A leaf is loaded whole, and an edit moves half of it. It splits at either of these.
const LEAF_RECORDS: usize = 48;
const LEAF_BYTES: usize = 2048;

const HASH_BYTES: usize = 3;
pub const INDEX_RECORD_BYTES: usize = HASH_BYTES + WORD;

#[inline]
fn index_record(hash: u32, leaf: u32) -> [u8; INDEX_RECORD_BYTES] {
    let ([a, b, c, _], [d, e, f, g]) = (hash.to_le_bytes(), leaf.to_le_bytes());
    [a, b, c, d, e, f, g]
}

#[inline]
fn indexed_hash(record: Record) -> u32 {
    short(word(record.bytes, 0))
}

#[inline]
fn indexed_leaf(record: Record) -> u32 {
    word(&record.bytes[HASH_BYTES..], 0)
}

#[inline]
fn short(hash: u32) -> u32 {
    hash % (1 << (8 * HASH_BYTES))
}

#[inline]
pub fn leaf_in(item: Item, block: u32, member: Member) -> u32 {
    let is_it = |indexed| (indexed_hash(indexed) == short(member.hash)).then(|| indexed_leaf(indexed));
    Home::Block(block).read(item).search(member.tag(), is_it).map_or(NO_BLOCK, |(_, leaf)| leaf)
}

#[inline(always)]
fn leaf(item: Item<'_>, id: u32) -> Tagged<'_> {
    Home::Block(id).read(item)
}

#[inline]
fn has_room(leaf: &Tagged, length: usize) -> bool {
    leaf.len() < LEAF_RECORDS && leaf.bytes() + length + RECORD_OVERHEAD <= LEAF_BYTES
}

/// A node that is less full than the first of these merges with a neighbour, if they are no fuller than the second.
const SPARSE: usize = 16;
const MERGED_MAX: usize = 56;

/// How full a node is, in 64ths. Only an empty one has none.
fn fullness(item: Item, node: u32, level: u8) -> usize {
    if level > 0 {
        return Inner::read(item, node).len() * 64 / FANOUT;
    }
    let records = leaf(item, node);
    (records.len() * 64).div_ceil(LEAF_RECORDS).max(records.bytes() * 64 / LEAF_BYTES)
}

/// A copy of the state in the payload. A method that changes it writes it back.
#[derive(Clone, Copy)]
pub struct Tree {
    index: Buckets,
    root: u32,
    /// The levels above the leaves. The header's `form` is one more.
    pub height: u8,
}

impl Tree {
    /// Puts an empty tree in the place of the payload's records.
    pub fn create(entry: &mut Entry) -> Self {
        entry.resize_payload(ROOT_AT + WORD);
        let mut tree = Self { index: Buckets::create(entry), root: NO_BLOCK, height: 0 };
        let root = tagged::new_block(entry, NO_BLOCK);
        tree.set_root(entry, root, 0);
        tree
    }

    /// `None` for the small form.
    #[inline(always)]
    pub fn read(item: Item) -> Option<Self> {
        let height = Header::read(item).form.checked_sub(1)?;
        Some(Self { index: Buckets::read(item), root: word(&item.payload()[ROOT_AT..], 0), height })
    }

    fn set_root(&mut self, entry: &mut Entry, root: u32, height: u8) {
        (self.root, self.height) = (root, height);
        tagged::set_link(entry, root, NO_BLOCK);
        set_word(&mut entry.payload_mut()[ROOT_AT..], 0, root);
        Header::update(entry, |header| header.form = height + 1);
    }

    // Reading. A member's position is its leaf and its index there.

    #[inline]
    pub fn prefetch(self, item: Item, member: Member) {
        self.index.prefetch(item, member.hash);
    }

    #[inline]
    pub fn prefetch_leaf(self, item: Item, member: Member) {
        self.index.search(item, (member.hash, member.tag()), |indexed| {
            (indexed_hash(indexed) == short(member.hash)).then(|| item.prefetch_block(indexed_leaf(indexed)))
        });
    }

    #[inline]
    pub fn find(self, item: Item, sought: Member) -> Option<(u32, usize, f64)> {
        let found = self.index.search(item, (sought.hash, sought.tag()), |indexed| {
            let id = (indexed_hash(indexed) == short(sought.hash)).then(|| indexed_leaf(indexed))?;
            item.prefetch_block_ends(id);
            super::search(item, &leaf(item, id), sought).map(|(index, score)| (id, index, score))
        });
        found.map(|(_, position)| position)
    }

    /// How many members come before a leaf.
    #[inline]
    pub fn rank_of(self, item: Item, mut node: u32) -> usize {
        let (mut parent, mut rank) = (tagged::link(item, node), 0);
        while parent != NO_BLOCK {
            let inner = Inner::read(item, parent);
            rank += inner.count_before(inner.place_of(node));
            (node, parent) = (parent, inner.parent());
        }
        rank
    }

    /// The position of the member with this rank, among `len`.
    #[inline]
    pub fn at(self, item: Item, mut rank: usize, len: usize) -> (u32, usize) {
        let (mut node, mut below) = (self.root, len);
        for _ in 0..self.height {
            let inner = Inner::read(item, node);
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
        item.prefetch_block(node);
        (node, rank)
    }

    /// The position of a cut, which may be just past a leaf's last member.
    #[inline]
    pub fn seek(self, item: Item, cut: Cut) -> (u32, usize) {
        let mut node = self.root;
        for level in (0..self.height).rev() {
            let inner = Inner::read(item, node);
            let starts_before = |child: Child| {
                cut.follows_score(child.floor).unwrap_or_else(|| {
                    let first = (0..level).fold(child.id, |node, _| Inner::read(item, node).child(0).id);
                    cut.follows(record::scored(item, leaf(item, first).get(0)))
                })
            };
            let (mut place, mut size) = (0, inner.len());
            while size > 1 {
                let middle = place + size / 2;
                place = std::hint::select_unpredictable(starts_before(inner.child(middle)), middle, place);
                size -= size / 2;
            }
            node = inner.child(place).id;
        }
        item.prefetch_block(node);
        (node, super::count_before(item, &leaf(item, node), cut))
    }

    /// Visits the members of one bucket of the index, and gives the next cursor.
    pub fn scan<'a>(self, item: Item<'a>, cursor: u32, mut visit: impl FnMut(Record<'a>)) -> u32 {
        self.index.scan(item, cursor, |bucket| {
            bucket.clone().for_each(|indexed| item.prefetch_block(indexed_leaf(indexed)));
            for indexed in bucket {
                leaf(item, indexed_leaf(indexed)).search(indexed.tag, |record| {
                    if short(record::hash_of(record)) == indexed_hash(indexed) {
                        visit(record);
                    }
                    None::<()>
                });
            }
        })
    }

    // Changing. The caller keeps the header's length and weight, and frees spills.

    /// Adds a record that belongs at `cut`.
    #[inline]
    pub fn insert(&mut self, entry: &mut Entry, cut: Cut, hash: u32, record: Record) {
        let bytes = index_record(hash, self.put(entry, cut, record));
        self.index.add(entry, hash, Record { tag: record.tag, bytes: &bytes }, indexed_hash);
    }

    /// Gives an empty tree members that are in order, with one write to each leaf and to each bucket.
    pub fn fill<'m>(&mut self, entry: &mut Entry, members: impl Iterator<Item = (Member<'m>, f64)>) {
        let (mut id, mut draft, mut index) = (self.root, Draft::empty(), Vec::with_capacity(members.size_hint().0));
        for (member, score) in members {
            let mut bytes = record::begin(score);
            member.write(entry, &mut bytes);
            if !has_room(&draft.records(), bytes.len()) {
                let kept = close_leaf(entry, id, &draft);
                let sibling = tagged::new_block(entry, NO_BLOCK);
                self.adopt(entry, id, kept, Child { id: sibling, count: 0, floor: score });
                (id, draft) = (sibling, Draft::empty());
            }
            draft.insert(draft.records().len(), Record { tag: member.tag(), bytes: &bytes });
            index.push((member.tag(), index_record(member.hash, id)));
        }
        close_leaf(entry, id, &draft);
        self.index.fill(entry, &mut index, |(tag, bytes)| (short(word(bytes, 0)), Record { tag: *tag, bytes }));
    }

    /// Replaces a member's record with one that belongs at `cut`.
    #[inline]
    pub fn relocate(&mut self, entry: &mut Entry, (from, index): (u32, usize), cut: Cut, hash: u32, record: Record) {
        self.take(entry, from, index..index + 1);
        let to = self.put(entry, cut, record);
        if to != from {
            self.repoint(entry, (hash, record.tag), from, to);
        }
    }

    #[inline]
    pub fn remove(&mut self, entry: &mut Entry, id: u32, range: Range<usize>) {
        for sought in self.prefetch_index(entry.item(), leaf(entry.item(), id).run(range.clone())) {
            let spot = self.spot(entry.item(), sought, id);
            self.index.remove(entry, spot, indexed_hash);
        }
        self.take(entry, id, range);
    }

    /// Gives the records' hashes and tags, and starts loading their buckets.
    #[inline]
    fn prefetch_index(self, item: Item, records: Tagged) -> ArrayVec<(u32, u8), LEAF_RECORDS> {
        let mut sought = ArrayVec::new();
        records.for_each(|record| sought.push((record::hash_of(record), record.tag)));
        if sought.len() > 1 {
            self.prefetch_buckets(item, sought.iter().map(|&(hash, _)| hash));
        }
        sought
    }

    /// In steps, so that the misses overlap. There are no more hashes than a leaf has records.
    #[inline]
    pub fn prefetch_buckets(self, item: Item, hashes: impl Iterator<Item = u32>) {
        let (heads, mut places) = (self.index.heads, ArrayVec::<_, LEAF_RECORDS>::new());
        for place in hashes.map(|hash| heads.place_of(item, heads.bucket_of(hash))) {
            prefetch(place.as_ptr());
            places.push(place);
        }
        let blocks = || places.iter().map(|place| u32::from_le_bytes(**place));
        blocks().for_each(|block| item.prefetch_handle(block));
        blocks().for_each(|block| item.prefetch_block(block));
    }

    #[inline]
    fn spot(self, item: Item, sought: (u32, u8), leaf: u32) -> Spot {
        let bytes = index_record(sought.0, leaf);
        let found = self.index.search(item, sought, |indexed| (indexed.bytes == bytes).then_some(()));
        found.expect("every member is in the index").0
    }

    #[inline]
    fn repoint(self, entry: &mut Entry, sought: (u32, u8), from: u32, to: u32) {
        set_word(&mut self.spot(entry.item(), sought, from).get_mut(entry)[HASH_BYTES..], 0, to);
    }

    /// Puts a record in its leaf, and gives that.
    fn put(&mut self, entry: &mut Entry, cut: Cut, record: Record) -> u32 {
        loop {
            let (id, index) = self.seek(entry.item(), cut);
            let held = leaf(entry.item(), id);
            if has_room(&held, record.bytes.len()) {
                Home::Block(id).insert(entry, index, iter::once(record));
                recount(entry, id, 1);
                return id;
            }
            // Scores that only rise, such as times, leave full leaves behind and move next to nothing.
            let at = if index == held.len() { index - 1 } else { held.len() / 2 };
            self.split_leaf(entry, id, at);
        }
    }

    fn take(&mut self, entry: &mut Entry, id: u32, range: Range<usize>) {
        let (len, is_last) = (Header::read(entry.item()).len, range.end == leaf(entry.item(), id).len());
        recount(entry, id, -(range.len() as i32));
        Home::Block(id).remove(entry, range.clone());
        // Pops will soon empty a leaf at an end, so moving its members to another would be wasted.
        if (range.start == 0 || is_last) && (1..SPARSE).contains(&fullness(entry.item(), id, 0)) {
            let rank = self.rank_of(entry.item(), id);
            if rank + range.start == 0 || rank + range.end == len {
                return;
            }
        }
        let (mut node, mut level) = (id, 0);
        while level < self.height && fullness(entry.item(), node, level) < SPARSE {
            let parent = tagged::link(entry.item(), node);
            if !self.dissolve(entry, parent, node, level) {
                break;
            }
            (node, level) = (parent, level + 1);
        }
        while level > 0 && self.height > 0 && Inner::read(entry.item(), self.root).len() == 1 {
            let only = Inner::read(entry.item(), self.root).child(0).id;
            entry.free_block(self.root);
            self.set_root(entry, only, self.height - 1);
        }
    }

    #[cold]
    fn split_leaf(&mut self, entry: &mut Entry, id: u32, at: usize) {
        let full = leaf(entry.item(), id);
        let (len, floor) = (full.len(), record::split(full.get(at)).0);
        let sibling = tagged::new_block(entry, NO_BLOCK);
        self.move_records(entry, (id, at..len), (sibling, 0));
        self.adopt(entry, id, at as u32, Child { id: sibling, count: (len - at) as u32, floor });
    }

    fn move_records(self, entry: &mut Entry, (from, range): (u32, Range<usize>), (to, index): (u32, usize)) {
        let carried = Draft::copy_of(entry.item(), Home::Block(from));
        let records = carried.records().run(range.clone());
        let moved = self.prefetch_index(entry.item(), records.clone());
        Home::Block(from).remove(entry, range);
        Home::Block(to).insert(entry, index, records);
        moved.into_iter().for_each(|sought| self.repoint(entry, sought, from, to));
    }

    /// Enters a `sibling` after the node that it was split from, which has `kept` members left.
    fn adopt(&mut self, entry: &mut Entry, node: u32, kept: u32, sibling: Child) {
        let mut parent = tagged::link(entry.item(), node);
        if parent == NO_BLOCK {
            parent = inner::create(entry, NO_BLOCK);
            inner::write(entry, parent, &[Child { id: node, ..sibling }]);
            tagged::set_link(entry, node, parent);
            self.set_root(entry, parent, self.height + 1);
        } else if Inner::read(entry.item(), parent).len() == FANOUT {
            self.split_inner(entry, parent);
            parent = tagged::link(entry.item(), node);
        }
        let place = Inner::read(entry.item(), parent).place_of(node);
        inner::edit(entry, parent, |children| {
            children[place].count = kept;
            children.insert(place + 1, sibling);
        });
        tagged::set_link(entry, sibling.id, parent);
    }

    fn split_inner(&mut self, entry: &mut Entry, id: u32) {
        let full = Inner::read(entry.item(), id);
        let (kept, moved) = (full.count_before(FANOUT / 2) as u32, full.children(FANOUT / 2..FANOUT));
        let sibling = inner::create(entry, NO_BLOCK);
        inner::edit(entry, id, |children| children.truncate(FANOUT / 2));
        inner::write(entry, sibling, &moved);
        moved.iter().for_each(|child| tagged::set_link(entry, child.id, sibling));
        let count = moved.iter().map(|child| child.count).sum();
        self.adopt(entry, id, kept, Child { id: sibling, count, floor: moved[0].floor });
    }

    /// Frees a small node if it is empty, or if a neighbour has room for what it holds. Says whether it did.
    #[cold]
    fn dissolve(self, entry: &mut Entry, parent: u32, node: u32, level: u8) -> bool {
        let (item, siblings) = (entry.item(), Inner::read(entry.item(), parent));
        let (place, own) = (siblings.place_of(node), fullness(item, node, level));
        let has_room = |&other: &usize| {
            other < siblings.len() && own + fullness(item, siblings.child(other).id, level) <= MERGED_MAX
        };
        let heir = [place.wrapping_sub(1), place + 1].into_iter().filter(|_| own > 0).find(has_room);
        match heir {
            Some(heir) => {
                let (to, floor) = (siblings.child(heir).id, siblings.child(heir.max(place)).floor);
                self.merge(entry, (node, level), to, heir < place, floor);
            }
            None if own > 0 => return false,
            None => {}
        }
        inner::edit(entry, parent, |children| {
            if let Some(heir) = heir {
                children[heir].count += children[place].count;
                children[heir].floor = children[heir.min(place)].floor;
            }
            children.remove(place);
        });
        entry.free_block(node);
        true
    }

    /// Moves all that a node holds to the start or the end of its neighbour. `floor` parts the two.
    fn merge(self, entry: &mut Entry, (node, level): (u32, u8), to: u32, is_at_end: bool, floor: f64) {
        let item = entry.item();
        if level == 0 {
            let index = if is_at_end { leaf(item, to).len() } else { 0 };
            return self.move_records(entry, (node, 0..leaf(item, node).len()), (to, index));
        }
        let moved = Inner::read(item, node).children(0..Inner::read(item, node).len());
        inner::edit(entry, to, |children| {
            let seam = if is_at_end { children.len() } else { moved.len() };
            children.extend(moved.iter().copied());
            children.rotate_right(if is_at_end { 0 } else { moved.len() });
            children[seam].floor = floor;
        });
        moved.iter().for_each(|child| tagged::set_link(entry, child.id, to));
    }
}

/// Gives an empty leaf its records, and says how many they are.
fn close_leaf(entry: &mut Entry, id: u32, draft: &Draft) -> u32 {
    draft.write(entry, Home::Block(id));
    recount(entry, id, draft.records().len() as i32);
    draft.records().len() as u32
}

/// Tells a leaf's ancestors that it has gained or lost members.
#[inline]
fn recount(entry: &mut Entry, mut node: u32, change: i32) {
    let mut parent = tagged::link(entry.item(), node);
    while parent != NO_BLOCK {
        (node, parent) = (parent, inner::recount(entry, parent, node, change));
    }
}
