//! Tells which strings are read so often that they should be plain.
//!
//! A header has no bits left for this, so a small table counts a sample of the reads. Every few samples cool one of its
//! counters in turn. A key is therefore hot if it has more than a fixed share of the reads, at any rate of requests,
//! and that bounds the memory of the hot keys. A long value needs a larger share.
//!
//! Counts are read and written with no lock, and one that is lost does no harm.

use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use crate::store::key::KeyId;

const MEMORY_BYTES_PER_COUNTER: usize = 8 << 10;
const MAX_COUNTERS: usize = 1 << 18;
/// How many counters a key may choose from.
const WAYS: usize = 4;
const SAMPLES_PER_COOLING: u32 = 4;
/// Only some samples of a value longer than this count.
const USUAL_VALUE_BYTES: usize = 1024;
/// A counter holds its count in these bits, and some of its key's id in the others.
const COUNT: u16 = 7;
const HOT: u16 = 3;

pub struct Heat(Box<[[AtomicU16; WAYS]]>);

impl Heat {
    pub fn new(memory_limit: usize) -> Self {
        let sets = (memory_limit / MEMORY_BYTES_PER_COUNTER).clamp(WAYS, MAX_COUNTERS) / WAYS;
        Self((0..sets).map(|_| Default::default()).collect())
    }

    pub fn memory_bytes(&self) -> usize {
        size_of_val(&*self.0)
    }

    fn set_and_tag(&self, key: KeyId) -> (&[AtomicU16; WAYS], u16) {
        let mixed = key.bits().wrapping_mul(0x9e37_79b9_7f4a_7c15);
        (&self.0[(((mixed >> 32) * self.0.len() as u64) >> 32) as usize], (mixed >> 16) as u16 & !COUNT)
    }

    pub fn is_hot(&self, key: KeyId) -> bool {
        let (set, tag) = self.set_and_tag(key);
        set.iter().any(|counter| (tag | HOT..=tag | COUNT).contains(&counter.load(Relaxed)))
    }

    /// Counts a worker's `nth` sample, a read of `len` bytes. Returns whether it shows the key to be hot.
    pub fn count(&self, key: KeyId, len: usize, nth: u32) -> bool {
        if nth.is_multiple_of(SAMPLES_PER_COOLING) {
            let counters = self.0.as_flattened();
            let counter = &counters[(nth / SAMPLES_PER_COOLING) as usize % counters.len()];
            let old = counter.load(Relaxed);
            if old & COUNT > 0 {
                counter.store(old - 1, Relaxed);
            }
        }
        if (nth.wrapping_mul(0x9e37_79b9) >> 16) as usize * len > USUAL_VALUE_BYTES << 16 {
            return false;
        }
        let (set, tag) = self.set_and_tag(key);
        let counters = set.each_ref().map(|counter| (counter, counter.load(Relaxed)));
        let own = counters.iter().find(|(_, old)| old & !COUNT == tag);
        let Some(&(counter, old)) = own.or_else(|| counters.iter().find(|(_, old)| old & COUNT == 0)) else {
            return false;
        };
        // The line of a key that every loop reads stays shared.
        if old & COUNT < COUNT {
            counter.store(tag | ((old & COUNT) + 1), Relaxed);
        }
        (old & COUNT) + 1 >= HOT
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::key::Hasher;

    #[test]
    fn only_keys_with_a_large_share_of_the_reads_are_hot() {
        // The values' length, and how many keys share the half of the reads that the 20 hot ones leave.
        for (len, others) in [(300, 200_000), (1000, 100_000), (30_000, 7000)] {
            let (heat, mut random) = (Heat::new(64 << 20), fastrand::Rng::with_seed(1));
            let keys: Vec<_> = (0..20 + others).map(|key: u32| Hasher::new(1).id(0, &key.to_le_bytes())).collect();
            for nth in 0..200_000 {
                let key = if random.bool() { random.usize(..20) } else { random.usize(20..keys.len()) };
                heat.count(keys[key], len, nth);
            }
            let hot = |keys: &[KeyId]| keys.iter().filter(|&&key| heat.is_hot(key)).count();
            assert_eq!(hot(&keys[..20]), 20, "{len} bytes");
            assert!(hot(&keys[20..]) * len < 2 << 20, "{} others of {len} bytes", hot(&keys[20..]));
        }
    }
}
