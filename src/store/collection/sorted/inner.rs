//! An inner node of a sorted set's tree.
//!
//! ```text
//! | parent: u32 | len: u32 | children: [u32; 64] | members below each: [u32; 64] | floors: [f64; 64] |
//! ```
//!
//! No score in a child is under its *floor*, and none in the child before it is over that. The first floor is not read.

use std::ops::Range;

use arrayvec::ArrayVec;

use crate::store::collection::{Blocks, BlocksMut, NO_BLOCK, WORD, set_word, word};

pub const FANOUT: usize = 64;
const LEN: usize = 1;
const CHILDREN: usize = 2;
const COUNTS: usize = CHILDREN + FANOUT;
const FLOORS_AT: usize = (COUNTS + FANOUT) * WORD;
pub const NODE_BYTES: usize = FLOORS_AT + FANOUT * size_of::<f64>();

#[derive(Clone, Copy)]
pub struct Child {
    pub id: u32,
    pub count: u32,
    pub floor: f64,
}

#[derive(Clone, Copy)]
pub struct Inner<'a>(&'a [u8; NODE_BYTES]);

impl<'a> Inner<'a> {
    #[inline(always)]
    pub fn read(blocks: Blocks<'a>, id: u32) -> Self {
        Self(blocks.get(id).try_into().expect("it is an inner node"))
    }

    #[inline(always)]
    pub fn parent(self) -> u32 {
        word(self.0, 0)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        word(self.0, LEN) as usize
    }

    #[inline(always)]
    pub fn child(self, place: usize) -> Child {
        let floor = f64::from_le_bytes(self.0[FLOORS_AT..].as_chunks().0[place]);
        Child { id: word(self.0, CHILDREN + place), count: word(self.0, COUNTS + place), floor }
    }

    pub fn children(self, places: Range<usize>) -> ArrayVec<Child, FANOUT> {
        places.map(|place| self.child(place)).collect()
    }

    /// The two loops below run over whole columns with no branch, which the compiler does several words at a time.
    #[inline(always)]
    fn column(self, first: usize) -> impl Iterator<Item = (u32, u32)> {
        let words = &self.0.as_chunks().0[first..first + FANOUT];
        words.iter().enumerate().map(|(place, word)| (place as u32, u32::from_le_bytes(*word)))
    }

    /// Unused places name no block.
    #[inline]
    pub fn place_of(self, child: u32) -> usize {
        self.column(CHILDREN).fold(0, |found, (place, id)| found | if id == child { place } else { 0 }) as usize
    }

    /// How many members the children before `end` have.
    #[inline]
    pub fn count_before(self, end: usize) -> usize {
        self.column(COUNTS).map(|(place, count)| if place < end as u32 { count } else { 0 }).sum::<u32>() as usize
    }
}

pub fn create(blocks: &mut BlocksMut, parent: u32) -> u32 {
    let id = blocks.add(NODE_BYTES);
    set_word(blocks.get_mut(id), 0, parent);
    write(blocks, id, &[]);
    id
}

/// Replaces all the children.
pub fn write(blocks: &mut BlocksMut, id: u32, children: &[Child]) {
    let node = blocks.get_mut(id);
    set_word(node, LEN, children.len() as u32);
    for place in 0..FANOUT {
        let child = children.get(place).unwrap_or(&Child { id: NO_BLOCK, count: 0, floor: 0.0 });
        set_word(node, CHILDREN + place, child.id);
        set_word(node, COUNTS + place, child.count);
        node[FLOORS_AT..].as_chunks_mut().0[place] = child.floor.to_le_bytes();
    }
}

/// Changes the list of children. The caller tells those that are new to it of their parent.
pub fn edit(blocks: &mut BlocksMut, id: u32, change: impl FnOnce(&mut ArrayVec<Child, FANOUT>)) {
    let node = Inner::read(blocks.view(), id);
    let mut children = node.children(0..node.len());
    change(&mut children);
    write(blocks, id, &children);
}

/// Counts one more member below the child at `place`, and gives that child.
#[inline]
pub fn count_one_more(blocks: &mut BlocksMut, id: u32, place: usize) -> u32 {
    let node = blocks.get_mut(id);
    set_word(node, COUNTS + place, word(node, COUNTS + place) + 1);
    word(node, CHILDREN + place)
}

/// Changes the count of one child, and gives the node's parent.
#[inline]
pub fn recount(blocks: &mut BlocksMut, id: u32, child: u32, change: i32) -> u32 {
    let node: &mut [u8; NODE_BYTES] = blocks.get_mut(id).try_into().expect("it is an inner node");
    let at = COUNTS + Inner(node).place_of(child);
    let count = word(node, at).wrapping_add_signed(change);
    set_word(node, at, count);
    Inner(node).parent()
}
