//! Reading an item.

use std::borrow::Cow;
use std::ops::Range;

use super::blocks::Blocks;
use super::compressed::{FRAME_INFO_BYTES, FrameInfo};
use super::dictionary;
use super::extent::{BLOCK_BYTES, Extent, Extents};
use super::header::{self, Header, ItemField, Kind, LONG_KEY, MAX_PAYLOAD_BYTES, read_u32};
use crate::clock::{Deadline, Now};
use crate::store::key::{Hasher, KeyId};
use crate::store::memory::{SEGMENT_BYTES, Segment, class_of};
use crate::sys::append::{Append, append_cold};

#[derive(Clone, Copy)]
pub struct Item<'a> {
    extents: &'a Extents,
    bytes: &'a [u8],
    header: Header,
}

/// What the store has learned about an item's use, for carrying over a restart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Popularity {
    /// From 0 to 3.
    pub hits: u8,
    pub fetched: bool,
    pub idle_secs: u32,
}

impl<'a> Item<'a> {
    #[inline(always)]
    pub(in crate::store) fn new(bytes: &'a [u8], extents: &'a Extents) -> Self {
        Self { extents, bytes, header: Header::read(bytes) }
    }

    #[inline(always)]
    pub(in crate::store) fn header(&self) -> Header {
        self.header
    }

    #[inline(always)]
    pub(in crate::store) fn id(&self, hasher: &Hasher) -> KeyId {
        self.header.id(self.bytes, hasher)
    }

    /// All of the item's own slot.
    #[inline(always)]
    pub(in crate::store) fn slot(&self) -> &'a [u8] {
        self.bytes
    }

    #[inline(always)]
    pub(in crate::store) fn has_key(&self, key: &[u8]) -> bool {
        if key.len() >= LONG_KEY {
            return Self::has_long_key(self.bytes, self.extents, key);
        }
        self.header.get(header::KEY_LEN) as usize == key.len()
            && same_bytes(&self.bytes[self.header.key_offset()..][..key.len()], key)
    }

    #[cold]
    fn has_long_key(bytes: &[u8], extents: &Extents, key: &[u8]) -> bool {
        let item = Item::new(bytes, extents);
        item.key_extent().is_some_and(|extent| item.chain(extent).equals(key))
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.header.kind()
    }

    pub fn db(&self) -> u8 {
        self.header.db()
    }

    #[inline]
    pub fn key(&self) -> Cow<'a, [u8]> {
        match self.key_extent() {
            None => Cow::Borrowed(&self.bytes[self.header.key_offset()..self.header.payload_offset()]),
            Some(extent) => self.chain(extent).to_cow(),
        }
    }

    #[inline(always)]
    pub(in crate::store) fn key_extent(&self) -> Option<u32> {
        self.header.has_long_key().then(|| read_u32(self.bytes, self.header.key_offset() + 8))
    }

    #[inline(always)]
    pub(in crate::store) fn extent(&self) -> Option<u32> {
        self.header.field(self.bytes, ItemField::Extent).map(|extent| extent as u32)
    }

    #[inline(always)]
    fn chain(&self, extent: u32) -> Value<'a> {
        Value(ValueLayout::Chain(&self.extents[extent]))
    }

    #[inline(always)]
    pub fn flags(&self) -> u32 {
        self.header.field(self.bytes, ItemField::Flags).unwrap_or(0) as u32
    }

    #[inline(always)]
    pub fn deadline(&self) -> Deadline {
        self.header.deadline(self.bytes)
    }

    /// The CAS value, if one was issued since the value last changed.
    #[inline]
    pub fn cas(&self) -> Option<u64> {
        self.header.field(self.bytes, ItemField::Cas).filter(|&cas| cas != 0)
    }

    /// Whether the item was read since it was stored.
    pub fn was_fetched(&self) -> bool {
        self.header.get(header::FETCHED) != 0
    }

    pub fn is_stale(&self) -> bool {
        self.header.get(header::STALE) != 0
    }

    /// Whether a client was already told that it is the one to refresh the item.
    pub fn refresh_won(&self) -> bool {
        self.header.get(header::REFRESH_WON) != 0
    }

    /// Seconds since the last use, modulo 2^22 (48 days).
    pub fn idle_secs(&self, now: Now) -> u64 {
        // Another loop may have read the clock a moment later than `now`, and used the item since.
        const LEAD_SECS: u64 = 60;
        let secs = (now.ms / 1000 + LEAD_SECS).wrapping_sub(self.header.get(header::ACCESSED));
        (secs & header::ACCESSED.max()).saturating_sub(LEAD_SECS)
    }

    pub fn popularity(&self, now: Now) -> Popularity {
        let hits = self.header.eviction_state().recent_uses();
        Popularity { hits, fetched: self.was_fetched(), idle_secs: self.idle_secs(now) as u32 }
    }

    /// Clients can tell only from reports of the item's memory.
    #[inline(always)]
    pub fn is_compressed(&self) -> bool {
        self.header.is_compressed()
    }

    #[inline(always)]
    pub(in crate::store) fn frame_info(&self) -> Option<FrameInfo> {
        FrameInfo::of(self.header, self.bytes)
    }

    /// A string's value. One that is compressed is expanded each time that its bytes are asked for.
    #[inline(always)]
    pub fn value(&self) -> Value<'a> {
        match (self.frame_info(), self.extent()) {
            (None, None) => Value(ValueLayout::Inline(self.raw_payload())),
            (None, Some(extent)) => self.chain(extent),
            (Some(info), None) => Value(ValueLayout::Frame(info, &self.raw_payload()[FRAME_INFO_BYTES..])),
            (Some(info), Some(extent)) => Value(ValueLayout::ChainedFrame(info, &self.extents[extent])),
        }
    }

    /// The bytes in the item's own slot: a short plain string, or whatever a collection keeps there.
    #[inline(always)]
    pub(in crate::store) fn payload(&self) -> &'a [u8] {
        assert!(!self.is_compressed(), "a compressed string is read as a value");
        self.raw_payload()
    }

    #[inline(always)]
    fn raw_payload(&self) -> &'a [u8] {
        &self.bytes[self.header.payload_offset()..self.header.size()]
    }

    #[inline(always)]
    pub(in crate::store) fn blocks(&self) -> Blocks<'a> {
        Blocks(self.extent().map(|extent| &self.extents[extent]))
    }

    /// A string's length, or that of a collection's payload and blocks together.
    #[inline]
    pub fn stored_bytes(&self) -> usize {
        self.frame_info().map_or_else(|| self.occupied_bytes(), FrameInfo::value_bytes)
    }

    /// The length of the payload and all blocks together.
    #[inline]
    pub(in crate::store) fn occupied_bytes(&self) -> usize {
        self.raw_payload().len() + self.block_bytes()
    }

    /// The length of all blocks together.
    #[inline]
    pub fn block_bytes(&self) -> usize {
        self.extent().map_or(0, |extent| self.extents[extent].bytes())
    }

    /// The size class of the item's own slot.
    pub fn class(&self) -> usize {
        class_of(self.bytes.len())
    }

    /// The memory that the item takes, short of the slack in its blocks.
    #[inline(always)]
    pub fn memory_bytes(&self) -> usize {
        let outside = |extent| self.extents[extent].memory_bytes();
        self.bytes.len() + self.extent().map_or(0, outside) + self.key_extent().map_or(0, outside)
    }
}

/// Compares slices of one length. Most keys are short enough for two loads to beat a call.
#[inline(always)]
fn same_bytes(a: &[u8], b: &[u8]) -> bool {
    fn same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        (a.first_chunk::<N>() == b.first_chunk()) & (a.last_chunk::<N>() == b.last_chunk())
    }
    match b.len() {
        16..=32 => same_ends::<16>(a, b),
        8..16 => same_ends::<8>(a, b),
        _ => a == b,
    }
}

/// A string, which is not in one piece if it is long or compressed. Whatever it gives is plain.
#[derive(Clone, Copy)]
pub struct Value<'a>(ValueLayout<'a>);

#[derive(Clone, Copy)]
enum ValueLayout<'a> {
    Inline(&'a [u8]),
    Chain(&'a Extent),
    Frame(FrameInfo, &'a [u8]),
    ChainedFrame(FrameInfo, &'a Extent),
}

/// A part of a string that is in one place.
pub enum Piece<'a> {
    Bytes(Cow<'a, [u8]>),
    Segment(&'a Segment, Range<usize>),
}

impl<'a> Piece<'a> {
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Segment(segment, range) => &segment.bytes()[range.clone()],
        }
    }

    #[inline]
    fn into_bytes(self) -> Cow<'a, [u8]> {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Segment(segment, range) => segment.bytes()[range].into(),
        }
    }
}

/// Appends a part of what a frame expands to.
#[inline(never)]
fn expand(info: FrameInfo, frame: &[u8], range: Range<usize>, out: &mut Vec<u8>) {
    let start = out.len();
    dictionary::expand(info.dictionary, frame, info.value_bytes(), out);
    if range.len() < info.value_bytes() {
        out.copy_within(start + range.start..start + range.end, start);
        out.truncate(start + range.len());
    }
}

#[inline]
fn first_piece(chain: &Extent, range: Range<usize>) -> Piece<'_> {
    let Some(at) = range.start.checked_sub(chain.segments().len() * SEGMENT_BYTES) else {
        let start = range.start % SEGMENT_BYTES;
        return Piece::Segment(
            &chain.segments()[range.start / SEGMENT_BYTES],
            start..SEGMENT_BYTES.min(start + range.len()),
        );
    };
    let rest = &chain.block((at / BLOCK_BYTES) as u32)[at % BLOCK_BYTES..];
    Piece::Bytes(rest[..rest.len().min(range.len())].into())
}

impl<'a> From<&'a [u8]> for Value<'a> {
    fn from(bytes: &'a [u8]) -> Self {
        Self(ValueLayout::Inline(bytes))
    }
}

impl<'a> Value<'a> {
    #[inline(always)]
    pub fn len(&self) -> usize {
        match self.0 {
            ValueLayout::Inline(bytes) => bytes.len(),
            ValueLayout::Chain(extent) => extent.bytes(),
            ValueLayout::Frame(info, _) | ValueLayout::ChainedFrame(info, _) => info.value_bytes(),
        }
    }

    /// Whether some of its pieces may be segments.
    #[inline]
    pub fn is_chain(&self) -> bool {
        matches!(self.0, ValueLayout::Chain(_))
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The whole value, if it lies in one piece. That is a short cut: a value of any length may not.
    #[inline(always)]
    pub fn as_slice(&self) -> Option<&'a [u8]> {
        match self.0 {
            ValueLayout::Inline(bytes) => Some(bytes),
            _ => None,
        }
    }

    /// The pieces that make up `range`, which must lie within the value.
    pub fn pieces(&self, mut range: Range<usize>) -> impl Iterator<Item = Piece<'a>> + use<'a> {
        let stored = self.0;
        std::iter::from_fn(move || {
            let piece = match stored {
                _ if range.is_empty() => return None,
                ValueLayout::Inline(bytes) => Piece::Bytes(bytes[range.clone()].into()),
                ValueLayout::Chain(extent) => first_piece(extent, range.clone()),
                ValueLayout::Frame(..) | ValueLayout::ChainedFrame(..) => {
                    Piece::Bytes(Self(stored).copy_of(range.clone()).into())
                }
            };
            assert!(!piece.bytes().is_empty(), "the range runs past the value");
            range.start += piece.bytes().len();
            Some(piece)
        })
    }

    /// As [`Self::pieces`], only to read.
    pub fn chunks(&self, range: Range<usize>) -> impl Iterator<Item = Cow<'a, [u8]>> + use<'a> {
        self.pieces(range).map(Piece::into_bytes)
    }

    #[inline(never)]
    fn copy_of(self, range: Range<usize>) -> Vec<u8> {
        let mut bytes = Vec::new();
        self.append_range_to(range, &mut bytes);
        bytes
    }

    #[inline(always)]
    pub fn append_to(&self, out: &mut Vec<u8>) {
        match self.as_slice() {
            Some(bytes) => out.append_all([bytes]),
            None => self.append_range_to(0..self.len(), out),
        }
    }

    pub fn append_range_to(&self, range: Range<usize>, out: &mut Vec<u8>) {
        // The spare bytes keep a reply's last line from doubling a large buffer.
        out.reserve(range.len() + 64);
        match self.0 {
            ValueLayout::Frame(info, frame) => expand(info, frame, range, out),
            ValueLayout::ChainedFrame(info, chain) => {
                expand(info, &Self(ValueLayout::Chain(chain)).to_cow(), range, out)
            }
            ValueLayout::Inline(_) | ValueLayout::Chain(_) => {
                let borrowed = |chunk| match chunk {
                    Cow::Borrowed(bytes) => bytes,
                    Cow::Owned(_) => unreachable!("only a frame's bytes are copied"),
                };
                append_cold(out, self.chunks(range).map(borrowed));
            }
        }
    }

    pub fn to_cow(&self) -> Cow<'a, [u8]> {
        self.as_slice().map_or_else(|| self.copy_of(0..self.len()).into(), Cow::Borrowed)
    }

    /// For reading many parts of it, each of which would otherwise expand a compressed value again.
    #[inline]
    pub fn read_in_parts<R>(self, read: impl FnOnce(Value) -> R) -> R {
        let plain = matches!(self.0, ValueLayout::Frame(..) | ValueLayout::ChainedFrame(..)).then(|| self.to_cow());
        read(plain.as_deref().map_or(self, Value::from))
    }

    /// The whole value, if it would fit in a slot.
    #[inline(always)]
    pub fn to_cow_if_short(&self) -> Option<Cow<'a, [u8]>> {
        self.as_slice().map(Cow::Borrowed).or_else(|| (self.len() <= MAX_PAYLOAD_BYTES).then(|| self.to_cow()))
    }

    pub fn equals(&self, mut other: &[u8]) -> bool {
        self.len() == other.len()
            && self.chunks(0..self.len()).all(|chunk| other.split_off(..chunk.len()) == Some(&chunk))
    }
}
