//! The layout of an item in its slot.
//!
//! ```text
//! header 8 | [deadline 8] [CAS 8] [client flags 4] [extent 4] | key | payload
//!
//! header bits  0..3   kind            27..31 database     35     stale             41     undo logged
//!              3..11  key length      31     save parity  36     refresh won       42..64 last access, seconds
//!              11..23 payload length  32..34 hits         37..41 tenure
//!              23..27 fields present  34     fetched
//! ```
//! A block starts with kind 0, which tells it from an item.

use crate::clock::Deadline;
use crate::store::eviction::rules::EvictionState;
use crate::store::key::{Hasher, KeyId};
use crate::store::memory::MAX_SLOT_BYTES;

pub const HEADER_BYTES: usize = 8;
/// The key length that marks a key kept in an extent. In its place stand its id and the extent.
pub const LONG_KEY: usize = 255;
const LONG_KEY_STUB_BYTES: usize = 12;
/// The furthest that a key can end from the start of its slot.
pub const MAX_PAYLOAD_OFFSET: usize = HEADER_BYTES + fields_bytes(15) + LONG_KEY;
/// The longest payload, whatever the key and the fields.
pub const MAX_PAYLOAD_BYTES: usize = MAX_SLOT_BYTES - MAX_PAYLOAD_OFFSET;

/// In [`KIND`]: a string whose payload is laid out as `compressed` says. To everyone else it is a [`Kind::String`].
pub const COMPRESSED_STRING: u64 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    String = 1,
    List = 2,
    Map = 3,
    Counters = 4,
    Set = 5,
    SortedSet = 6,
}

/// A run of bits in the header.
#[derive(Clone, Copy)]
pub struct Bits {
    shift: u32,
    width: u32,
}

impl Bits {
    #[inline(always)]
    pub const fn max(self) -> u64 {
        (1 << self.width) - 1
    }
}

pub const KIND: Bits = Bits { shift: 0, width: 3 };
pub const KEY_LEN: Bits = Bits { shift: 3, width: 8 };
pub const PAYLOAD_LEN: Bits = Bits { shift: 11, width: 12 };
pub const FIELDS: Bits = Bits { shift: 23, width: 4 };
pub const DB: Bits = Bits { shift: 27, width: 4 };
pub const PARITY: Bits = Bits { shift: 31, width: 1 };
pub const HITS: Bits = Bits { shift: 32, width: 2 };
pub const FETCHED: Bits = Bits { shift: 34, width: 1 };
pub const STALE: Bits = Bits { shift: 35, width: 1 };
pub const REFRESH_WON: Bits = Bits { shift: 36, width: 1 };
/// With [`HITS`], the item's [`EvictionState`] in eviction.
const TENURE: Bits = Bits { shift: 37, width: 4 };
/// Set while the running transaction can already undo whatever it does to the item.
pub const UNDO_LOGGED: Bits = Bits { shift: 41, width: 1 };
pub const ACCESSED: Bits = Bits { shift: 42, width: 22 };

/// An optional field. Its value is its bit in [`FIELDS`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ItemField {
    Deadline = 1,
    Cas = 2,
    Flags = 4,
    Extent = 8,
}

impl ItemField {
    pub const ALL: [Self; 4] = [Self::Deadline, Self::Cas, Self::Flags, Self::Extent];
}

/// The room that a set of fields takes.
#[inline(always)]
const fn fields_bytes(fields: u64) -> usize {
    const BYTES: [u8; 16] = [0, 8, 8, 16, 4, 12, 12, 20, 4, 12, 12, 20, 8, 16, 16, 24];
    BYTES[fields as usize % 16] as usize
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Header(u64);

impl Header {
    #[inline(always)]
    pub fn read(slot: &[u8]) -> Self {
        Self(read_u64(slot, 0))
    }

    #[inline(always)]
    pub fn write(self, slot: &mut [u8]) {
        slot[..HEADER_BYTES].copy_from_slice(&self.0.to_le_bytes());
    }

    #[inline(always)]
    pub fn get(self, bits: Bits) -> u64 {
        self.0 >> bits.shift & bits.max()
    }

    /// Keeps as many of the value's low bits as fit.
    #[inline(always)]
    #[must_use]
    pub fn with(self, bits: Bits, value: u64) -> Self {
        Self(self.0 & !(bits.max() << bits.shift) | (value & bits.max()) << bits.shift)
    }

    /// Counts a use, for eviction and for the idle time.
    #[inline(always)]
    #[must_use]
    pub fn used_at(self, now_secs: u64) -> Self {
        self.with(HITS, (self.get(HITS) + 1).min(HITS.max())).with(ACCESSED, now_secs)
    }

    #[inline(always)]
    pub fn eviction_state(self) -> EvictionState {
        EvictionState { tenure: self.get(TENURE) as u8, hits: self.get(HITS) as u8 }
    }

    #[inline(always)]
    #[must_use]
    pub fn with_eviction_state(self, state: EvictionState) -> Self {
        self.with(TENURE, state.tenure.into()).with(HITS, state.hits.into())
    }

    #[inline(always)]
    pub fn is_item(self) -> bool {
        self.get(KIND) != 0
    }

    #[inline(always)]
    pub fn kind(self) -> Kind {
        match self.get(KIND) {
            1 | COMPRESSED_STRING => Kind::String,
            2 => Kind::List,
            3 => Kind::Map,
            4 => Kind::Counters,
            5 => Kind::Set,
            _ => Kind::SortedSet,
        }
    }

    #[inline(always)]
    pub fn is_compressed(self) -> bool {
        self.get(KIND) == COMPRESSED_STRING
    }

    #[inline(always)]
    pub fn db(self) -> u8 {
        self.get(DB) as u8
    }

    #[inline(always)]
    pub fn has(self, field: ItemField) -> bool {
        self.get(FIELDS) & field as u64 != 0
    }

    #[inline(always)]
    pub fn has_long_key(self) -> bool {
        self.get(KEY_LEN) as usize == LONG_KEY
    }

    #[inline(always)]
    pub fn key_offset(self) -> usize {
        HEADER_BYTES + fields_bytes(self.get(FIELDS))
    }

    #[inline(always)]
    pub fn payload_offset(self) -> usize {
        self.key_offset() + if self.has_long_key() { LONG_KEY_STUB_BYTES } else { self.get(KEY_LEN) as usize }
    }

    #[inline(always)]
    pub fn size(self) -> usize {
        self.payload_offset() + self.get(PAYLOAD_LEN) as usize
    }

    #[inline(always)]
    fn offset(self, field: ItemField) -> usize {
        HEADER_BYTES + fields_bytes(self.get(FIELDS) & (field as u64 - 1))
    }

    #[inline(always)]
    pub fn field(self, slot: &[u8], field: ItemField) -> Option<u64> {
        self.has(field).then(|| match field {
            ItemField::Deadline | ItemField::Cas => read_u64(slot, self.offset(field)),
            ItemField::Flags | ItemField::Extent => read_u32(slot, self.offset(field)).into(),
        })
    }

    #[inline(always)]
    pub fn deadline(self, slot: &[u8]) -> Deadline {
        self.field(slot, ItemField::Deadline).map_or(Deadline::NEVER, Deadline)
    }

    /// The id of the key of the item in `slot`.
    #[inline]
    pub fn id(self, slot: &[u8], hasher: &Hasher) -> KeyId {
        let key = &slot[self.key_offset()..self.payload_offset()];
        if self.has_long_key() { KeyId::from_bits(read_u64(key, 0)) } else { hasher.id(self.db(), key) }
    }

    /// Writes a field if this header has it.
    #[inline(always)]
    pub fn set_field(self, slot: &mut [u8], field: ItemField, value: u64) {
        if self.has(field) {
            let width = fields_bytes(field as u64);
            slot[self.offset(field)..][..width].copy_from_slice(&value.to_le_bytes()[..width]);
        }
    }
}

#[inline(always)]
pub fn read_u64(bytes: &[u8], at: usize) -> u64 {
    u64::from_le_bytes(bytes[at..at + 8].try_into().expect("eight bytes"))
}

#[inline(always)]
pub fn read_u32(bytes: &[u8], at: usize) -> u32 {
    u32::from_le_bytes(bytes[at..at + 4].try_into().expect("four bytes"))
}

#[inline(always)]
pub fn write_u32(bytes: &mut [u8], at: usize, value: u32) {
    bytes[at..at + 4].copy_from_slice(&value.to_le_bytes());
}
