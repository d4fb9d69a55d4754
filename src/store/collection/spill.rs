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

use super::{BLOCK_BYTES, BLOCK_OVERHEAD, Entry, Item, NO_BLOCK, WORD, set_word, word};

const REFERENCE_BYTES: usize = 2 * WORD;
const PIECE_BYTES: usize = BLOCK_BYTES - WORD;

/// A byte string held by a collection, borrowed where it lies.
#[derive(Clone, Copy)]
pub struct Stored<'a> {
    cell: &'a [u8],
    /// Present if `cell` is a reference.
    spilled_in: Option<Item<'a>>,
}

impl<'a> Stored<'a> {
    #[inline]
    pub(super) fn new(item: Item<'a>, cell: &'a [u8], spilled: bool) -> Stored<'a> {
        Stored { cell, spilled_in: spilled.then_some(item) }
    }

    #[inline]
    pub fn len(self) -> usize {
        match self.spilled_in {
            None => self.cell.len(),
            Some(_) => word(self.cell, 1) as usize,
        }
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The bytes, in order, in as many pieces as they are kept in.
    pub fn pieces(self) -> impl Iterator<Item = &'a [u8]> {
        let (whole, mut next) = match self.spilled_in {
            None => (Some(self.cell), NO_BLOCK),
            Some(_) => (None, word(self.cell, 0)),
        };
        whole.into_iter().chain(iter::from_fn(move || {
            let block = self.spilled_in.filter(|_| next != NO_BLOCK)?.block(next);
            next = word(block, 0);
            Some(&block[WORD..])
        }))
    }

    #[inline]
    pub fn append_to(self, output: &mut Vec<u8>) {
        match self.spilled_in {
            None => output.extend_from_slice(self.cell),
            Some(_) => self.pieces().for_each(|piece| output.extend_from_slice(piece)),
        }
    }

    /// The bytes in one piece, which is a copy only if they are long.
    #[inline]
    pub fn contiguous(self) -> Cow<'a, [u8]> {
        match self.spilled_in {
            None => Cow::Borrowed(self.cell),
            Some(_) => {
                let mut bytes = Vec::with_capacity(self.len());
                self.append_to(&mut bytes);
                Cow::Owned(bytes)
            }
        }
    }

    #[inline]
    pub fn equals(self, other: &[u8]) -> bool {
        match self.spilled_in {
            None => same_bytes(self.cell, other),
            Some(_) => self.len() == other.len() && self.pieces().eq(other.chunks(PIECE_BYTES)),
        }
    }

    /// Compares byte by byte.
    #[inline]
    pub fn compare(self, other: &[u8]) -> Ordering {
        match self.spilled_in {
            None => self.cell.cmp(other),
            Some(_) => self.pieces().cmp(other.chunks(PIECE_BYTES)),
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
        self.spilled_in.map(|_| word(self.cell, 0))
    }
}

impl<'a> From<&'a [u8]> for Stored<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Stored { cell: bytes, spilled_in: None }
    }
}

impl fmt::Debug for Stored<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.contiguous().escape_ascii())
    }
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
    #[inline]
    pub fn new(entry: &mut Entry, bytes: &'a [u8], inline_max: usize) -> Cell<'a> {
        if bytes.len() <= inline_max { Cell::Inline(bytes) } else { Cell::spill(entry, bytes) }
    }

    fn spill(entry: &mut Entry, bytes: &[u8]) -> Cell<'a> {
        let mut next = NO_BLOCK;
        for piece in bytes.chunks(PIECE_BYTES).rev() {
            let id = entry.add_block(WORD + piece.len());
            let block = entry.block_mut(id);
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
pub(super) fn free(entry: &mut Entry, mut next: u32) {
    while next != NO_BLOCK {
        let id = next;
        next = word(entry.item().block(id), 0);
        entry.free_block(id);
    }
}
