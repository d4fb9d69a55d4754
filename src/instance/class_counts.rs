//! What memcached's commands did to the items of each size class, for `stats slabs`.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::store::{SIZE_CLASSES, SizeClass};

#[derive(Clone, Copy)]
pub enum ClassCounter {
    GetHits,
    Stores,
    DeleteHits,
    IncrHits,
    DecrHits,
    CasHits,
    CasMismatches,
    TouchHits,
}

/// A power of two, so that indexing needs no check.
const PLACES: usize = SIZE_CLASSES.next_power_of_two();
type Table = [[AtomicU64; PLACES]; ClassCounter::TouchHits as usize + 1];

/// One loop's counts.
pub struct ClassCounts {
    counts: Table,
    /// The counts at the last reset. Another loop may reset, and must not write `counts`.
    baselines: Table,
}

impl Default for ClassCounts {
    fn default() -> Self {
        let zeros = || std::array::from_fn(|_| std::array::from_fn(|_| AtomicU64::new(0)));
        Self { counts: zeros(), baselines: zeros() }
    }
}

impl ClassCounts {
    /// For the owning loop alone. Nothing takes it back, so call it once the command cannot be run again.
    #[inline(always)]
    pub fn count(&self, counter: ClassCounter, class: SizeClass) {
        let count = &self.counts[counter as usize][class.0 % PLACES];
        count.store(count.load(Relaxed) + 1, Relaxed);
    }

    /// Since the last reset.
    pub fn get(&self, counter: ClassCounter, class: SizeClass) -> u64 {
        let [count, baseline] = [&self.counts, &self.baselines].map(|it| it[counter as usize][class.0].load(Relaxed));
        count.saturating_sub(baseline)
    }

    pub fn reset(&self) {
        for (baseline, count) in self.baselines.as_flattened().iter().zip(self.counts.as_flattened()) {
            baseline.store(count.load(Relaxed), Relaxed);
        }
    }
}
