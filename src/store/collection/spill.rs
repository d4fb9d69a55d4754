//! Elements, members, fields and values of any length.
//!
//! A short one lies where it belongs, as a *cell*. A long one *spills* into a chain of blocks, and
//! its cell holds a reference:
//!
//! ```text
//! cell: | first block: u32 | length: u32 |      block: | next block: u32 | bytes ... |
//! ```

use std::borrow::Cow;
use std::cmp::Ordering;
use std::{fmt, iter};

use super::{BLOCK_BYTES, BLOCK_OVERHEAD, Blocks, BlocksMut, Entry, NO_BLOCK, WORD, set_word, word};
use crate::sys::append::Append;

const REFERENCE_BYTES: usize = 2 * WORD;
const PIECE_BYTES: usize = BLOCK_BYTES - WORD;

/// A byte string held by a collection, borrowed where it lies.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    cell: &'a [u8],
    /// The collection's blocks if `cell` is a reference, and otherwise none.
    spilled_in: Blocks<'a>,
}

impl<'a> Stored<'a> {
    #[inline(always)]
    pub(super) fn new(blocks: Blocks<'a>, cell: &'a [u8], spilled: bool) -> Stored<'a> {
        Stored { cell, spilled_in: if spilled { blocks } else { Blocks::NONE } }
    }

    /// The bytes, unless they have spilled.
    #[inline(always)]
    pub fn as_slice(self) -> Option<&'a [u8]> {
        self.spilled_in.is_none().then_some(self.cell)
    }

    #[inline(always)]
    pub fn len(self) -> usize {
        self.as_slice().map_or_else(|| word(self.cell, 1) as usize, <[u8]>::len)
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The bytes, in order, in as many pieces as they are kept in.
    pub fn pieces(self) -> impl Iterator<Item = &'a [u8]> {
        let mut next = self.spill().unwrap_or(NO_BLOCK);
        self.as_slice().into_iter().chain(iter::from_fn(move || {
            let block = (next != NO_BLOCK).then(|| self.spilled_in.get(next))?;
            next = word(block, 0);
            Some(&block[WORD..])
        }))
    }

    #[inline(always)]
    pub fn append_to(self, output: &mut Vec<u8>) {
        match self.as_slice() {
            Some(bytes) => output.append_all([bytes]),
            None => out_of_line(move || self.pieces().for_each(|piece| output.extend_from_slice(piece))),
        }
    }

    /// The bytes in one piece, which is a copy only if they are long.
    #[inline(always)]
    pub fn contiguous(self) -> Cow<'a, [u8]> {
        match self.as_slice() {
            Some(bytes) => Cow::Borrowed(bytes),
            None => Cow::Owned(out_of_line(move || {
                let mut bytes = Vec::with_capacity(self.len());
                self.append_to(&mut bytes);
                bytes
            })),
        }
    }

    #[inline(always)]
    pub fn equals(self, other: &[u8]) -> bool {
        match self.as_slice() {
            Some(bytes) => same_bytes(bytes, other),
            None => self.len() == other.len() && self.compare(other).is_eq(),
        }
    }

    /// Compares byte by byte.
    #[inline(always)]
    pub fn compare(self, other: &[u8]) -> Ordering {
        match self.as_slice() {
            Some(bytes) => bytes.cmp(other),
            None => out_of_line(move || self.pieces().cmp(other.chunks(PIECE_BYTES))),
        }
    }

    /// Tells it from every other string of its collection, while that is unchanged.
    #[inline]
    pub fn identity(self) -> (usize, usize) {
        (self.cell.as_ptr().addr(), self.cell.len())
    }

    /// The first block of the spill, if there is one.
    #[inline]
    pub(super) fn spill(self) -> Option<u32> {
        (!self.spilled_in.is_none()).then(|| word(self.cell, 0))
    }
}

impl<'a> From<&'a [u8]> for Stored<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Stored { cell: bytes, spilled_in: Blocks::NONE }
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.contiguous().escape_ascii())
    }
}

/// Keeps the code for spills out of the loops over short strings.
#[cold]
#[inline(never)]
fn out_of_line<R>(work: impl FnOnce() -> R) -> R {
    work()
}

/// Equality for searches. Names in one collection tend to share a length and a prefix, so the
/// last byte settles most comparisons without a call to `memcmp`.
#[inline]
pub(super) fn same_bytes(left: &[u8], right: &[u8]) -> bool {
    left.len() == right.len() && left.last() == right.last() && left == right
}

/// A cell that is ready to be written.
pub(super) enum Cell<'a> {
    Inline(&'a [u8]),
    Reference([u8; REFERENCE_BYTES]),
}

impl<'a> Cell<'a> {
    /// Spills `bytes` if there are more than `inline_max` of them.
    #[inline(always)]
    pub fn new(blocks: &mut BlocksMut, bytes: &'a [u8], inline_max: usize) -> Cell<'a> {
        if bytes.len() <= inline_max { Cell::Inline(bytes) } else { Cell::spill(blocks, bytes) }
    }

    /// As [`Self::new`], for a collection that may have no blocks.
    #[inline(always)]
    pub fn new_in(entry: &mut Entry, bytes: &'a [u8], inline_max: usize) -> Cell<'a> {
        if bytes.len() <= inline_max { Cell::Inline(bytes) } else { entry.edit_blocks(|it| Cell::spill(it, bytes)) }
    }

    #[inline(never)]
    fn spill(blocks: &mut BlocksMut, bytes: &[u8]) -> Cell<'a> {
        let mut next = NO_BLOCK;
        for piece in bytes.chunks(PIECE_BYTES).rev() {
            let id = blocks.add(WORD + piece.len());
            let block = blocks.get_mut(id);
            set_word(block, 0, next);
            block[WORD..].copy_from_slice(piece);
            next = id;
        }
        let mut reference = [0; REFERENCE_BYTES];
        set_word(&mut reference, 0, next);
        set_word(&mut reference, 1, bytes.len() as u32);
        Cell::Reference(reference)
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Cell::Inline(bytes) => bytes,
            Cell::Reference(reference) => reference,
        }
    }

    #[inline]
    pub fn is_spilled(&self) -> bool {
        matches!(self, Cell::Reference(_))
    }
}

/// An upper bound on the memory that `count` spills of `length` bytes in all take.
pub(super) fn room_for(count: usize, length: usize) -> usize {
    length + (count + length / PIECE_BYTES) * (WORD + BLOCK_OVERHEAD)
}

/// Frees the spill that starts at block `next`.
pub(super) fn free(blocks: &mut BlocksMut, mut next: u32) {
    while next != NO_BLOCK {
        let id = next;
        next = word(blocks.get(id), 0);
        blocks.free(id);
    }
}
