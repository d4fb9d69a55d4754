//! Keys and their hashes.
//!
//! ```text
//! hash bits  0..12 bucket in a table | 12..44 position, which picks the table | 44..52 shard | 57..64 hashbrown's tag
//! ```
//! The database is not hashed, so a key is in the same shard in every database.

use std::hash::Hasher as _;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;

use super::header::{Header, read_u64};
use super::slots::Slot;

pub const DATABASES: usize = 16;
pub const MAX_KEY_BYTES: usize = 64 << 10;
pub const MAX_SHARDS: usize = 256;

#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub hash: u64,
    pub db: u8,
    pub hint: Hint,
}

impl Key<'_> {
    /// Enough of the key to find its shard and to prefetch it.
    pub fn without_bytes(self) -> Key<'static> {
        Key { bytes: &[], ..self }
    }
}

/// Where prefetching last saw an item that may be the key's. It is checked before it is believed.
#[derive(Clone, Copy, Debug)]
pub struct Hint(pub(super) Slot);

impl Hint {
    pub(super) const NONE: Self = Self(Slot::NONE);
}

#[inline(always)]
pub fn position(hash: u64) -> u32 {
    (hash >> 12) as u32
}

#[inline(always)]
pub fn shard_bits(hash: u64) -> usize {
    (hash >> 44) as usize % MAX_SHARDS
}

#[derive(Clone)]
pub struct Hasher {
    seed: u64,
    shared: SharedSeed,
}

impl Hasher {
    pub fn new(seed: u64) -> Self {
        Self { seed, shared: SharedSeed::from_u64(seed) }
    }

    #[inline(always)]
    pub fn hash(&self, bytes: &[u8]) -> u64 {
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared);
        hasher.write(bytes);
        hasher.finish()
    }

    /// The hash of the key of the item in `slot`.
    #[inline]
    pub(super) fn of_item(&self, slot: &[u8]) -> u64 {
        let header = Header::read(slot);
        let key = &slot[header.key_offset()..header.payload_offset()];
        if header.has_long_key() { read_u64(key, 0) } else { self.hash(key) }
    }
}
