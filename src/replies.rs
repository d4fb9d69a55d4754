//! What requests write their replies to: bytes, with excerpts of long stored strings between them.
//!
//! An excerpt is copied only as the socket takes it, so a slow reader needs no buffer the size of its reply.

use std::ops::{Deref, DerefMut, Range};

use crate::store::{Excerpt, Piece, SEGMENT_BYTES, Value};

/// Replies are plain bytes up to this length, which the socket most likely takes at once.
const COPIED_BYTES: usize = 96 << 10;

/// A short part of a segment is copied, since sharing it would pin the whole segment.
fn is_worth_sharing(part: &Range<usize>) -> bool {
    part.len() >= SEGMENT_BYTES / 2
}

/// An excerpt, and how many of the bytes come before it.
pub type Insertion = (usize, Excerpt);

/// It derefs to its own bytes. A reply that has an excerpt begins with some of those, so their length marks the place
/// between two replies.
#[derive(Default)]
pub struct Replies {
    bytes: Vec<u8>,
    insertions: Vec<Insertion>,
    inserted_bytes: usize,
    pinned_bytes: usize,
    may_share: bool,
}

impl Replies {
    #[inline]
    pub fn sharing(buffer: Vec<u8>) -> Self {
        Self { bytes: buffer, may_share: true, ..Self::default() }
    }

    /// Has `write` append to a plain buffer, for a reader that wants the replies in one piece.
    #[inline]
    pub fn copied_to<R>(buffer: &mut Vec<u8>, write: impl FnOnce(&mut Self) -> R) -> R {
        let mut replies = Self { bytes: std::mem::take(buffer), ..Self::default() };
        let result = write(&mut replies);
        *buffer = replies.bytes;
        result
    }

    #[inline]
    pub fn into_parts(self) -> (Vec<u8>, Vec<Insertion>) {
        (self.bytes, self.insertions)
    }

    /// With the excerpts.
    #[inline(always)]
    pub fn total_len(&self) -> usize {
        self.bytes.len() + self.inserted_bytes
    }

    /// What it adds to the memory that connections hold.
    #[inline(always)]
    pub fn held_bytes(&self) -> usize {
        self.bytes.len() + self.insertions.len() * size_of::<Insertion>() + self.pinned_bytes
    }

    /// The part of that which is segments that it was the first to share. The store has already counted those.
    #[inline(always)]
    pub fn pinned_bytes(&self) -> usize {
        self.pinned_bytes
    }

    /// Takes back the replies that began once its own bytes were `len` long.
    #[inline]
    pub fn truncate(&mut self, len: usize) {
        while let Some((at, excerpt)) = self.insertions.last()
            && *at > len
        {
            self.inserted_bytes -= excerpt.len();
            self.pinned_bytes -= excerpt.added_bytes();
            self.insertions.pop();
        }
        self.bytes.truncate(len);
    }

    /// Whether so many bytes of this string are to be appended as excerpts, as far as they can be.
    fn shares(&self, value: Value, len: usize) -> bool {
        self.may_share && self.total_len() + len > COPIED_BYTES && value.is_chain()
    }

    /// What appending this part of a stored string would add to [`Self::held_bytes`].
    pub fn cost_of(&self, value: Value, range: Range<usize>) -> usize {
        if !self.shares(value, range.len()) {
            return range.len();
        }
        let cost = |piece| match piece {
            Piece::Segment(segment, range) if is_worth_sharing(&range) => {
                size_of::<Insertion>() + if segment.is_pinned() { 0 } else { SEGMENT_BYTES }
            }
            piece => piece.bytes().len(),
        };
        value.pieces(range).map(cost).sum()
    }

    #[inline(always)]
    pub fn append_value(&mut self, value: Value) {
        match value.as_slice() {
            Some(_) => value.append_to(&mut self.bytes),
            None => self.append_range(value, 0..value.len()),
        }
    }

    pub fn append_range(&mut self, value: Value, range: Range<usize>) {
        if !self.shares(value, range.len()) {
            return value.append_range_to(range, &mut self.bytes);
        }
        // Counting a reference waits for its cache line. This pass loads all those lines together.
        self.insertions.reserve(value.pieces(range.clone()).count());
        for piece in value.pieces(range) {
            match piece {
                Piece::Segment(segment, range) if is_worth_sharing(&range) => {
                    let excerpt = segment.share(range);
                    self.inserted_bytes += excerpt.len();
                    self.pinned_bytes += excerpt.added_bytes();
                    self.insertions.push((self.bytes.len(), excerpt));
                }
                piece => self.bytes.extend_from_slice(piece.bytes()),
            }
        }
    }
}

impl Deref for Replies {
    type Target = Vec<u8>;

    #[inline(always)]
    fn deref(&self) -> &Vec<u8> {
        &self.bytes
    }
}

impl DerefMut for Replies {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }
}
