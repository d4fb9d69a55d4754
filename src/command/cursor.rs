//! The cursors that clients see.
//!
//! The store's cursor is a part of some key's hash, and whoever sees enough of those may learn to choose colliding
//! keys. So clients get its image under a secret permutation. That keeps 0 and stays below 2^32, which Lua and
//! JavaScript hold exactly.
//!
//! A cursor means nothing to the process that an upgrade starts, as that has other hashes. So from the first upgrade on,
//! a *generation* stands above those 32 bits. A scan of another generation starts again, and so misses nothing.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const ROUNDS: u8 = 10;
/// Lua prints a number of up to 14 digits in full.
const GENERATIONS: u64 = 1 << 14;

static GENERATION: AtomicU64 = AtomicU64::new(0);

/// A Feistel network whose round function is the standard library's keyed hash.
struct Permutation {
    key: RandomState,
    image_of_zero: u32,
}

static PERMUTATION: LazyLock<Permutation> = LazyLock::new(Permutation::new);

impl Permutation {
    fn new() -> Self {
        let unshifted = Self { key: RandomState::new(), image_of_zero: 0 };
        Self { image_of_zero: unshifted.forward(0), ..unshifted }
    }

    /// The same rounds in the opposite order undo this.
    fn apply(&self, number: u32, rounds: impl Iterator<Item = u8>) -> u32 {
        let (mut high, mut low) = ((number >> 16) as u16, number as u16);
        for round in rounds {
            (high, low) = (low, high ^ self.key.hash_one(u32::from(round) << 16 | u32::from(low)) as u16);
        }
        u32::from(low) << 16 | u32::from(high)
    }

    fn forward(&self, number: u32) -> u32 {
        self.apply(number, 0..ROUNDS) ^ self.image_of_zero
    }

    fn back(&self, number: u32) -> u32 {
        self.apply(number ^ self.image_of_zero, (0..ROUNDS).rev())
    }
}

/// For a process that has come after one or more upgrades.
pub fn set_generation(upgrades: u64) {
    GENERATION.store(1 + upgrades % GENERATIONS, Relaxed);
}

/// What to send for the store's cursor.
pub fn to_client(cursor: u64) -> u64 {
    let image = |cursor| u64::from(PERMUTATION.forward(cursor)) | GENERATION.load(Relaxed) << 32;
    u32::try_from(cursor).ok().filter(|&cursor| cursor != 0).map_or(cursor, image)
}

/// The store's cursor for any number that a client sends.
pub fn from_client(cursor: u64) -> u64 {
    match GENERATION.load(Relaxed) {
        generation if generation == cursor >> 32 => PERMUTATION.back(cursor as u32).into(),
        0 => cursor,
        _ => 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_cursor_comes_back_and_only_zero_is_zero() {
        for cursor in (0..10_000).chain([u32::MAX.into(), 1 << 32, u64::MAX]) {
            assert_eq!(from_client(to_client(cursor)), cursor);
            assert_eq!(to_client(cursor) == 0, cursor == 0, "{cursor}");
        }
    }

    #[test]
    fn no_bit_of_a_cursor_shows_through() {
        let (first, second, mut random) = (Permutation::new(), Permutation::new(), fastrand::Rng::with_seed(1));
        let cursors: Vec<u32> = (0..4000).map(|_| random.u32(..)).collect();
        let images: Vec<u32> = cursors.iter().map(|&cursor| first.forward(cursor)).collect();
        for (from, to) in (0..32).flat_map(|from| (0..32).map(move |to| (from, to))) {
            let same = cursors.iter().zip(&images).filter(|&(cursor, image)| (cursor >> from ^ image >> to) & 1 == 0);
            // Chance alone stays within 12 standard deviations.
            assert!((1600..2400).contains(&same.count()), "bit {from} shows as bit {to}");
        }
        assert!(cursors.iter().zip(images).any(|(&cursor, image)| second.forward(cursor) != image));
    }
}
