//! A number that one thread changes and any may read.

use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

/// One worker's share of a total. It may be negative, as one worker removes what another added.
#[derive(Default)]
pub struct WorkerCount(AtomicI64);

impl WorkerCount {
    /// With one writer there is no need for a locked instruction.
    #[inline(always)]
    pub fn add(&self, amount: i64) {
        self.set(self.get().wrapping_add(amount));
    }

    #[inline(always)]
    pub fn get(&self) -> i64 {
        self.0.load(Relaxed)
    }

    #[inline(always)]
    pub fn set(&self, value: i64) {
        self.0.store(value, Relaxed);
    }

    /// The shares are not read at one instant, so their sum can be slightly off while workers run.
    pub fn sum<'a>(shares: impl Iterator<Item = &'a Self>) -> usize {
        shares.map(Self::get).sum::<i64>().max(0) as usize
    }
}

/// Keeps a value on cache lines of its own.
#[derive(Default)]
#[repr(align(128))]
pub struct Padded<T>(pub T);
