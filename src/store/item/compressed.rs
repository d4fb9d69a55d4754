//! The payload of a compressed string.
//!
//! ```text
//! dictionary 2 | the value's length 2 | frame
//! dictionary 2 | the value's length 2 | the frame's length 2     if the frame is too long, and is in a chain
//! ```
//! Nothing outside this folder can read a frame: a [`Value`](super::Value) gives only what it expands to.

use super::dictionary::DictionaryId;
use super::header::{Header, ItemField, MAX_PAYLOAD_BYTES};

pub const FRAME_INFO_BYTES: usize = 4;
/// A longer value would hold up its loop for too long.
pub const MAX_COMPRESSED_VALUE_BYTES: usize = u16::MAX as usize;

/// What is known of a compressed string without expanding it.
#[derive(Clone, Copy)]
pub struct FrameInfo {
    pub dictionary: DictionaryId,
    len: u16,
    frame_len: u16,
}

impl FrameInfo {
    pub fn new(dictionary: DictionaryId, len: usize, frame_len: usize) -> Self {
        let [len, frame_len] = [len, frame_len].map(|len| u16::try_from(len).expect("a longer value stays plain"));
        Self { dictionary, len, frame_len }
    }

    /// That of the item in `slot`, if it is compressed.
    #[inline(always)]
    pub fn of(header: Header, slot: &[u8]) -> Option<Self> {
        header.is_compressed().then(|| {
            let payload = &slot[header.payload_offset()..header.size()];
            let number = |at: usize| u16::from_le_bytes([payload[at], payload[at + 1]]);
            let is_chained = header.has(ItemField::Extent);
            let frame_len =
                if is_chained { number(FRAME_INFO_BYTES) } else { (payload.len() - FRAME_INFO_BYTES) as u16 };
            Self { dictionary: DictionaryId(number(0)), len: number(2), frame_len }
        })
    }

    #[inline(always)]
    pub fn value_bytes(self) -> usize {
        self.len.into()
    }

    /// What is stored in place of the value.
    pub fn compressed_bytes(self) -> usize {
        FRAME_INFO_BYTES + usize::from(self.frame_len)
    }

    /// The item's payload, and its chain, which is empty unless it needs one.
    pub fn lay_out(self, frame: &[u8]) -> (Vec<u8>, &[u8]) {
        let (info, frame_len) = ([self.dictionary.0, self.len].map(u16::to_le_bytes), self.frame_len.to_le_bytes());
        let (rest, chain) =
            if self.compressed_bytes() > MAX_PAYLOAD_BYTES { (&frame_len[..], frame) } else { (frame, &[][..]) };
        ([info.as_flattened(), rest].concat(), chain)
    }
}
