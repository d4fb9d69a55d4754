//! A histogram of how long sampled requests took to execute.

use std::time::Duration;

/// The buckets' upper bounds. One more bucket takes the rest.
const BOUNDS_NS: [u64; 11] =
    [250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 100_000, 1_000_000, 10_000_000, 100_000_000];

#[derive(Default)]
pub struct ServiceTimes {
    counts: [u64; BOUNDS_NS.len() + 1],
    pub total: Duration,
}

impl ServiceTimes {
    pub fn add(&mut self, time: Duration) {
        self.counts[BOUNDS_NS.partition_point(|&bound| Duration::from_nanos(bound) < time)] += 1;
        self.total += time;
    }

    pub fn merge(&mut self, other: &Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(count, more)| *count += more);
        self.total += other.total;
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// Each bound, and how many requests took no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (Duration, u64)> {
        BOUNDS_NS.into_iter().zip(self.counts).scan(0, |so_far, (bound, count)| {
            *so_far += count;
            Some((Duration::from_nanos(bound), *so_far))
        })
    }
}
