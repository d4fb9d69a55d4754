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

use crate::store::collection::pack::{END_BYTES, Pack, PackMut, Record};
use crate::store::collection::{BLOCK_OVERHEAD, HEADER_BYTES, Header, ROOT_MAX, WORD, root, set_word, word};
use crate::store::edit::Entry;
use crate::store::item::Item;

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
fn pack(item: Item<'_>, node: Node) -> Pack<'_> {
    match node {
        Node::Root => root::pack(item),
        Node::Block(id) => Pack::new(item.block(id)),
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
pub fn leaf_at(item: Item<'_>, index: usize) -> (Pack<'_>, usize) {
    let (leaf, place) = descend(item, index, |_, _| {});
    (pack(item, leaf), place)
}

#[inline]
fn descend(item: Item, mut index: usize, mut pass: impl FnMut(Node, usize)) -> (Node, usize) {
    let header = Header::read(item);
    let (mut node, mut below) = (Node::Root, header.len);
    for _ in 0..header.form {
        let children = children(pack(item, node));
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
fn path_to(item: Item, index: usize, ancestors: &mut Path) -> (Node, usize) {
    ancestors.clear();
    descend(item, index, |node, place| ancestors.push((node, place)))
}

/// Opens a record of `length` bytes at `index`, for the caller to fill, and adds `weight` to the list's.
#[inline]
pub fn insert<'a>(entry: &'a mut Entry, index: usize, (length, spilled): (usize, bool), weight: usize) -> &'a mut [u8] {
    let mut ancestors = Path::new();
    loop {
        let (leaf, place) = path_to(entry.item(), index, &mut ancestors);
        if make_room(entry, leaf, length) {
            recount(entry, &ancestors, 1, weight as isize);
            return pack_mut(entry, leaf).insert(place, length, spilled);
        }
        split(entry, &ancestors, leaf, index);
    }
}

/// Removes the records of `range` that lie in its first leaf, and says how many they were.
/// `weigh` sees each of them first, and gives its weight.
#[inline]
pub fn remove_from_one_leaf(
    entry: &mut Entry,
    range: Range<usize>,
    mut weigh: impl FnMut(Item, Record) -> usize,
) -> usize {
    let (item, mut ancestors) = (entry.item(), Path::new());
    let (leaf, place) = path_to(item, range.start, &mut ancestors);
    let before = pack(item, leaf);
    let count = range.len().min(before.len() - place);
    let weight: usize = before.records(place..place + count).map(|record| weigh(item, record)).sum();
    let used = pack_mut(entry, leaf).remove(place..place + count);
    recount(entry, &ancestors, -(count as i32), -(weight as isize));
    if leaf != Node::Root && used < NODE_BYTES / 2 {
        mend(entry, &ancestors);
    }
    count
}

/// Whether `node` can now take a record of `length` bytes.
#[inline]
fn make_room(entry: &mut Entry, node: Node, length: usize) -> bool {
    match node {
        Node::Root => root::widen(entry, length + END_BYTES),
        Node::Block(_) => pack(entry.item(), node).gap() >= length + END_BYTES,
    }
}

#[inline]
fn recount(entry: &mut Entry, ancestors: &[(Node, usize)], records: i32, weight: isize) {
    for &(node, place) in ancestors {
        add_to_count(entry, node, place, records);
    }
    Header::update(entry, |header| {
        header.len = header.len.wrapping_add_signed(records as isize);
        header.weight = header.weight.wrapping_add_signed(weight);
    });
}

#[inline]
fn add_to_count(entry: &mut Entry, node: Node, place: usize, change: i32) {
    let child = pack_mut(entry, node).get_mut(place);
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
    let header = Header::read(entry.item());
    let full = pack(entry.item(), node);
    // A list that grows at one end leaves full nodes behind it, not half-empty ones.
    let at = match index {
        0 => 1,
        _ if index == header.len => full.len() - 1,
        _ => full.middle(),
    };
    let is_leaf = ancestors.len() == usize::from(header.form);
    let (sibling, moved) = split_off(entry, node, at, is_leaf);
    add_to_count(entry, parent, place, -(moved as i32));
    insert_child(entry, parent, place + 1, sibling, moved);
}

/// Moves the root's records into two new children.
fn raise_root(entry: &mut Entry) {
    let is_leaf = Header::read(entry.item()).form == 0;
    let middle = root::pack(entry.item()).middle();
    let right = split_off(entry, Node::Root, middle, is_leaf);
    let left = split_off(entry, Node::Root, 0, is_leaf);
    for (place, (child, count)) in [left, right].into_iter().enumerate() {
        insert_child(entry, Node::Root, place, child, count);
    }
    Header::update(entry, |header| header.form += 1);
}

/// Moves the records from `at` on into a new node. Gives its id and the leaf records below it.
fn split_off(entry: &mut Entry, node: Node, at: usize, is_leaf: bool) -> (u32, u32) {
    let id = entry.add_block(NODE_BYTES);
    pack_mut(entry, Node::Block(id)).clear();
    move_records(entry, node, at, Node::Block(id));
    let moved = pack(entry.item(), Node::Block(id));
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
    let from = pack(entry.item(), source);
    let range = at..from.len();
    PackMut(&mut carried).extend(from.records(range.clone()));
    pack_mut(entry, source).remove(range);
    pack_mut(entry, target).extend(Pack::new(&carried).iter());
}

/// Restores the invariants along a path whose leaf has lost records.
fn mend(entry: &mut Entry, ancestors: &[(Node, usize)]) {
    for &(parent, place) in ancestors.iter().rev() {
        if !drop_or_merge(entry, parent, place) {
            break;
        }
    }
    while lower_root(entry) {}
}

/// Frees the child at `place` if it is empty, or merges it if it is small. Says whether it did.
fn drop_or_merge(entry: &mut Entry, parent: Node, place: usize) -> bool {
    let view = entry.item();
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
        add_to_count(entry, parent, right - 1, count as i32);
    } else {
        return false;
    }
    entry.free_block(gone_id);
    pack_mut(entry, parent).remove(gone..gone + 1);
    true
}

/// Makes the root's only child the root, if it is small. Says whether it did.
fn lower_root(entry: &mut Entry) -> bool {
    if Header::read(entry.item()).form == 0 {
        return false;
    }
    match children(root::pack(entry.item())) {
        [] => Header::update(entry, |header| header.form = 0),
        [only] if Pack::new(entry.item().block(word(only, 0))).used() < NODE_BYTES / 2 => {
            let id = word(only, 0);
            let mut carried = [0; NODE_BYTES];
            carried.copy_from_slice(entry.item().block(id));
            // Freed first, so that removing elements never needs more memory than it gives back.
            entry.free_block(id);
            let child = Pack::new(&carried);
            entry.resize_payload(HEADER_BYTES + child.used());
            root::pack_mut(entry).clear();
            root::pack_mut(entry).extend(child.iter());
            Header::update(entry, |header| header.form -= 1);
        }
        _ => return false,
    }
    true
}
