//! Linear hashing over an [`Array`] of buckets, for every large collection that is searched by name.
//!
//! The buckets split and merge one at a time, so a table never rehashes as a whole.

use std::hash::BuildHasher;
use std::sync::LazyLock;

use super::array::Array;

/// Seeded at random, so that clients cannot choose names that share a bucket.
#[cfg(not(test))]
type NameHasher = hashbrown::DefaultHashBuilder;
/// A test's seed must give the same run in another process.
#[cfg(test)]
type NameHasher = foldhash::fast::FixedState;

static HASHER: LazyLock<NameHasher> = LazyLock::new(NameHasher::default);

#[inline]
pub fn hash_of(name: &[u8]) -> u32 {
    HASHER.hash_one(name) as u32
}

impl Array {
    /// How many buckets there were when this round of splits began.
    #[inline]
    pub fn round_len(self) -> usize {
        1 << self.len.ilog2()
    }

    #[inline]
    pub fn bucket_of(self, hash: u32) -> usize {
        let bucket = hash as usize & (2 * self.round_len() - 1);
        std::hint::select_unpredictable(bucket < self.len, bucket, bucket & (self.round_len() - 1))
    }

    /// The bucket that will share its contents with the next one to be added.
    #[inline]
    pub fn next_to_split(self) -> usize {
        self.len - self.round_len()
    }

    /// The cursor that follows the bucket of `cursor`, or 0 after the last.
    ///
    /// A cursor counts through the hashes with their bits reversed. In that order each bucket is one interval, and a
    /// split or a merge only moves the borders between intervals, so a scan misses no name that stays throughout.
    pub fn cursor_after(self, cursor: u32) -> u32 {
        let (bucket, half) = (self.bucket_of(cursor), self.round_len());
        let is_split = bucket >= half || bucket + half < self.len;
        let mask = (if is_split { 2 * half } else { half } - 1) as u32;
        (cursor | !mask).reverse_bits().wrapping_add(1).reverse_bits()
    }
}
