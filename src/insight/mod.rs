//! What a sample of the requests tells: hot keys, service times, and the hit ratio with other amounts of memory.
//!
//! Each loop has a [`Sampler`], whose verdict on most requests is a decrement and a test of the key's hash.

mod estimate;
mod hot_keys;
mod miniature;
mod sampler;
mod service_times;

#[cfg(test)]
mod tests;

use std::sync::{Mutex, MutexGuard};

pub use estimate::{Estimate, Event};
pub use hot_keys::{HotKey, Measure, Name};
pub use miniature::Shape;
pub use sampler::Sampler;
pub use service_times::ServiceTimes;

use estimate::Estimator;
use hot_keys::{HotKeys, Ranking};

use crate::store::KeyId;

/// How many hot keys are reported.
const HOT_KEYS: usize = 10;

/// Written by one loop, and read when someone asks.
struct LoopView {
    hot_keys: HotKeys,
    service_times: ServiceTimes,
}

/// Whoever holds one of these locks takes no other, so they may be taken while a shard is held.
pub struct Insight {
    loops: Box<[Mutex<LoopView>]>,
    estimator: Mutex<Estimator>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a loop that panics ends the process")
}

impl Insight {
    pub fn new(loops: usize, now_ms: u64) -> Self {
        let view = |_| Mutex::new(LoopView { hot_keys: HotKeys::new(now_ms), service_times: ServiceTimes::default() });
        Self { loops: (0..loops).map(view).collect(), estimator: Mutex::default() }
    }

    /// The hottest first.
    pub fn hot_keys(&self, measure: Measure, now_ms: u64) -> Vec<HotKey> {
        let mut ranking = Ranking::default();
        self.loops.iter().for_each(|view| ranking.add(&mut lock(view).hot_keys, measure, now_ms));
        ranking.top(HOT_KEYS)
    }

    pub fn service_times(&self) -> ServiceTimes {
        let mut all = ServiceTimes::default();
        self.loops.iter().for_each(|view| all.merge(&lock(view).service_times));
        all
    }

    /// `None` until something has been read.
    pub fn estimate(&self) -> Option<Estimate> {
        lock(&self.estimator).estimate()
    }

    /// A database was emptied.
    pub fn flushed(&self, db: u8) {
        lock(&self.estimator).forget(|id| KeyId::from_bits(id).db() == db);
    }

    /// Forgets what was counted. The models keep their contents, as the cache does.
    pub fn reset(&self, now_ms: u64) {
        for view in &self.loops {
            *lock(view) = LoopView { hot_keys: HotKeys::new(now_ms), service_times: ServiceTimes::default() };
        }
        lock(&self.estimator).reset_counts();
    }
}
