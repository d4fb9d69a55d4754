//! A sequence of records as a counted B-tree of packs.
//!
//! The root is the pack in the item's payload, so a short list is a tree of height 0 with no
//! blocks. Every other node is a block of one size. A leaf's records are the sequence; a record of
//! an inner node is `| child: u32 | records below it: u32 |`. The header's `form` is the height.
//!
//! Invariants: no node but the root is empty, and a node under half full is merged as soon as it
//! and a neighbour fit in one.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::store::collection::pack::{END_BYTES, Pack, PackMut, PackRecord};
use crate::store::collection::{BLOCK_OVERHEAD, HEADER_BYTES, ROOT_MAX, RootHeader, View, WORD, root, set_word, word};
use crate::store::edit::Entry;

pub const NODE_BYTES: usize = 2048 - BLOCK_OVERHEAD;

/// The longest record. Either half of a full root then fits in a node.
pub const RECORD_MAX: usize = 400;
const _: () = assert!(ROOT_MAX / 2 + RECORD_MAX + 2 * END_BYTES <= NODE_BYTES);

const CHILD_BYTES: usize = 2 * WORD;

/// Two nodes merge if they take no more than this, which leaves room before the next split.
const MERGED_MAX: usize = NODE_BYTES * 7 / 8;

#[derive(Clone, Copy, PartialEq)]
enum Node {
    Root,
    Block(u32),
}

/// From the root down: each node, and the place in it of the child or record that was sought.
/// A node splits only when full, so even the largest list is far less high than this.
type Path = ArrayVec<(Node, usize), 16>;

#[inline(always)]
fn pack(view: View<'_>, node: Node) -> Pack<'_> {
    match node {
        Node::Root => root::pack(view.payload),
        Node::Block(id) => Pack::new(view.blocks.get(id)),
    }
}

#[inline(always)]
fn pack_mut<'a>(entry: &'a mut Entry, node: Node) -> PackMut<'a> {
    match node {
        Node::Root => root::pack_mut(entry),
        Node::Block(id) => PackMut(entry.block_mut(id)),
    }
}

#[inline]
fn children(inner: Pack<'_>) -> &[[u8; CHILD_BYTES]] {
    inner.concatenated().as_chunks().0
}

/// The leaf that holds record `index`, and the record's place in it. The length of the sequence
/// gives the place just past the last leaf's records.
#[inline]
pub fn leaf_at(view: View<'_>, index: usize) -> (Pack<'_>, usize) {
    let (leaf, place) = descend(view, index, |_, _| {});
    (pack(view, leaf), place)
}

#[inline(always)]
fn descend(view: View, mut index: usize, mut pass: impl FnMut(Node, usize)) -> (Node, usize) {
    let header = view.header();
    let (mut node, mut below) = (Node::Root, header.len);
    for _ in 0..header.form {
        let children = children(pack(view, node));
        let count = |place: usize| word(&children[place], 1) as usize;
        // Counting from the nearer end makes work at either end independent of the length.
        let mut place;
        if index < below / 2 {
            place = 0;
            while index >= count(place) {
                index -= count(place);
                place += 1;
            }
        } else {
            place = children.len() - 1;
            let mut before = below - count(place);
            while index < before {
                place -= 1;
                before -= count(place);
            }
            index -= before;
        }
        pass(node, place);
        (node, below) = (Node::Block(word(&children[place], 0)), count(place));
    }
    (node, index)
}

#[inline]
fn path_to(view: View, index: usize, ancestors: &mut Path) -> (Node, usize) {
    ancestors.clear();
    descend(view, index, |node, place| ancestors.push((node, place)))
}

/// Opens a record of `length` bytes at `index`, for the caller to fill, and adds `weight` to the list's.
#[inline]
pub fn insert<'a>(entry: &'a mut Entry, index: usize, (length, spilled): (usize, bool), weight: usize) -> &'a mut [u8] {
    let mut ancestors = Path::new();
    loop {
        let view = View::of(entry.item());
        let (leaf, place) = path_to(view, index, &mut ancestors);
        if pack(view, leaf).gap() >= length + END_BYTES || make_room(entry, leaf, length) {
            recount(entry, &ancestors, 1, weight as isize);
            return pack_mut(entry, leaf).insert(place, length, spilled);
        }
        split(entry, &ancestors, leaf, index);
    }
}

/// Adds as many of `records` as the leaf at one end has room for, each further out than the one before, and says how many
/// they were. A record is made of two parts, and weighs what it takes.
#[inline]
pub fn push_while_room<'r>(
    entry: &mut Entry,
    at_head: bool,
    records: impl DoubleEndedIterator<Item = [&'r [u8]; 2]> + ExactSizeIterator + Clone,
) -> usize {
    let (view, mut ancestors) = (View::of(entry.item()), Path::new());
    let (leaf, place) = path_to(view, if at_head { 0 } else { view.header().len }, &mut ancestors);
    let (gap, mut count, mut weight) = (pack(view, leaf).gap(), 0, 0);
    for length in records.clone().map(|[one, other]| one.len() + other.len()) {
        if length > RECORD_MAX || weight + length + END_BYTES > gap {
            break;
        }
        (count, weight) = (count + 1, weight + length + END_BYTES);
    }
    if count > 0 {
        recount(entry, &ancestors, count as i32, weight as isize);
        match at_head {
            true => pack_mut(entry, leaf).insert_all(place, records.take(count).rev()),
            false => pack_mut(entry, leaf).insert_all(place, records.take(count)),
        }
    }
    count
}

/// The record at `index`, to be overwritten, if it has this length and does not refer to a spill.
#[inline]
pub fn get_mut_if_alike<'a>(entry: &'a mut Entry, index: usize, length: usize) -> Option<&'a mut [u8]> {
    let (leaf, place) = descend(View::of(entry.item()), index, |_, _| {});
    let old = pack(View::of(entry.item()), leaf).get(place);
    (old.bytes.len() == length && !old.spilled).then(|| pack_mut(entry, leaf).get_mut(place))
}

/// Removes the records of `range` that lie in its first leaf, and says how many they were. If any of them refers to a
/// spill, `weigh` sees each of them first and gives its weight. Otherwise they weigh what they take.
#[inline]
pub fn remove_from_one_leaf(
    entry: &mut Entry,
    range: Range<usize>,
    mut weigh: impl FnMut(View, PackRecord) -> usize,
) -> usize {
    let (view, mut ancestors) = (View::of(entry.item()), Path::new());
    let (leaf, place) = path_to(view, range.start, &mut ancestors);
    let before = pack(view, leaf);
    let count = range.len().min(before.len() - place);
    let weight = match before.records(place..place + count) {
        records if records.has_spills() => records.map(|record| weigh(view, record)).sum(),
        _ => before.bytes_of(place..place + count),
    };
    let used = pack_mut(entry, leaf).remove(place..place + count);
    recount(entry, &ancestors, -(count as i32), -(weight as isize));
    if leaf != Node::Root && used < NODE_BYTES / 2 {
        rebalance(entry, &ancestors);
    }
    count
}

/// Whether `node` can now take a record of `length` bytes.
#[inline]
fn make_room(entry: &mut Entry, node: Node, length: usize) -> bool {
    match node {
        Node::Root => root::widen(entry, length + END_BYTES),
        Node::Block(_) => pack(View::of(entry.item()), node).gap() >= length + END_BYTES,
    }
}

#[inline]
fn recount(entry: &mut Entry, ancestors: &[(Node, usize)], records: i32, weight: isize) {
    let payload = entry.payload_mut();
    RootHeader::update(payload, |header| {
        header.len = header.len.wrapping_add_signed(records as isize);
        header.weight = header.weight.wrapping_add_signed(weight);
    });
    if let Some((&(_, place), below)) = ancestors.split_first() {
        add_to_count(PackMut(&mut payload[HEADER_BYTES..]), place, records);
        below.iter().for_each(|&(node, place)| add_to_count(pack_mut(entry, node), place, records));
    }
}

#[inline(always)]
fn add_to_count(inner: PackMut, place: usize, change: i32) {
    let child = inner.get_mut(place);
    set_word(child, 1, word(child, 1).wrapping_add_signed(change));
}

/// Splits the full `node`, or else the full ancestor that stands in the way of that, on behalf of
/// an insertion at `index`.
#[cold]
fn split(entry: &mut Entry, ancestors: &[(Node, usize)], node: Node, index: usize) {
    let Some((&(parent, place), above)) = ancestors.split_last() else {
        return raise_root(entry);
    };
    if !make_room(entry, parent, CHILD_BYTES) {
        return split(entry, above, parent, index);
    }
    let header = RootHeader::read(entry.item().payload());
    let full = pack(View::of(entry.item()), node);
    // A list that grows at one end leaves full nodes behind it, not half-empty ones.
    let at = match index {
        0 => 1,
        _ if index == header.len => full.len() - 1,
        _ => full.middle(),
    };
    let is_leaf = ancestors.len() == usize::from(header.form);
    let (sibling, moved) = split_off(entry, node, at, is_leaf);
    add_to_count(pack_mut(entry, parent), place, -(moved as i32));
    insert_child(entry, parent, place + 1, sibling, moved);
}

/// Moves the root's records into two new children.
fn raise_root(entry: &mut Entry) {
    let is_leaf = RootHeader::read(entry.item().payload()).form == 0;
    let middle = root::pack(entry.item().payload()).middle();
    let right = split_off(entry, Node::Root, middle, is_leaf);
    let left = split_off(entry, Node::Root, 0, is_leaf);
    for (place, (child, count)) in [left, right].into_iter().enumerate() {
        insert_child(entry, Node::Root, place, child, count);
    }
    RootHeader::update(entry.payload_mut(), |header| header.form += 1);
}

/// Moves the records from `at` on into a new node. Gives its id and the leaf records below it.
fn split_off(entry: &mut Entry, node: Node, at: usize, is_leaf: bool) -> (u32, u32) {
    let id = entry.add_block(NODE_BYTES);
    pack_mut(entry, Node::Block(id)).clear();
    move_records(entry, node, at, Node::Block(id));
    let moved = pack(View::of(entry.item()), Node::Block(id));
    let below = match is_leaf {
        true => moved.len() as u32,
        false => children(moved).iter().map(|child| word(child, 1)).sum(),
    };
    (id, below)
}

fn insert_child(entry: &mut Entry, parent: Node, place: usize, child: u32, count: u32) {
    let record = pack_mut(entry, parent).insert(place, CHILD_BYTES, false);
    set_word(record, 0, child);
    set_word(record, 1, count);
}

/// Moves the records of `source`, from `at` on, to the end of `target`.
fn move_records(entry: &mut Entry, source: Node, at: usize, target: Node) {
    // Only one node can be borrowed for writing, so the records travel by way of the stack.
    let mut carried = [0; NODE_BYTES];
    let from = pack(View::of(entry.item()), source);
    let range = at..from.len();
    PackMut(&mut carried).append(from.records(range.clone()));
    pack_mut(entry, source).remove(range);
    pack_mut(entry, target).append(Pack::new(&carried).iter());
}

/// Restores the invariants along a path whose leaf has lost records.
fn rebalance(entry: &mut Entry, ancestors: &[(Node, usize)]) {
    for &(parent, place) in ancestors.iter().rev() {
        if !drop_or_merge(entry, parent, place) {
            break;
        }
    }
    while lower_root(entry) {}
}

/// Frees the child at `place` if it is empty, or merges it if it is small. Says whether it did.
fn drop_or_merge(entry: &mut Entry, parent: Node, place: usize) -> bool {
    let view = View::of(entry.item());
    let siblings = children(pack(view, parent));
    let id = |place: usize| word(&siblings[place], 0);
    let child = |place: usize| pack(view, Node::Block(id(place)));
    let (gone, gone_id);
    if child(place).len() == 0 {
        (gone, gone_id) = (place, id(place));
    } else if child(place).used() < NODE_BYTES / 2
        && let Some(right) = (place.max(1)..siblings.len().min(place + 2))
            .find(|&right| child(right - 1).used() + child(right).used() <= MERGED_MAX)
    {
        (gone, gone_id) = (right, id(right));
        let (left_id, count) = (id(right - 1), word(&siblings[right], 1));
        move_records(entry, Node::Block(gone_id), 0, Node::Block(left_id));
        add_to_count(pack_mut(entry, parent), right - 1, count as i32);
    } else {
        return false;
    }
    entry.free_block(gone_id);
    pack_mut(entry, parent).remove(gone..gone + 1);
    true
}

/// Makes the root's only child the root, if it is small. Says whether it did.
fn lower_root(entry: &mut Entry) -> bool {
    if RootHeader::read(entry.item().payload()).form == 0 {
        return false;
    }
    match children(root::pack(entry.item().payload())) {
        [] => RootHeader::update(entry.payload_mut(), |header| header.form = 0),
        [only] if Pack::new(entry.item().blocks().get(word(only, 0))).used() < NODE_BYTES / 2 => {
            let id = word(only, 0);
            let mut carried = [0; NODE_BYTES];
            carried.copy_from_slice(entry.item().blocks().get(id));
            // Freed first, so that removing elements never needs more memory than it gives back.
            entry.free_block(id);
            let child = Pack::new(&carried);
            entry.resize_payload(HEADER_BYTES + child.used());
            root::pack_mut(entry).clear();
            root::pack_mut(entry).append(child.iter());
            RootHeader::update(entry.payload_mut(), |header| header.form -= 1);
        }
        _ => return false,
    }
    true
}
