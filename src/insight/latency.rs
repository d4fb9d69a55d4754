//! When the server was slow, and at what: the readings of Redis's `LATENCY`.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::lock;

/// As in Redis.
const KEPT_SPIKES: usize = 160;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delay {
    /// One request, with its waits for locks.
    Command,
    /// One request's waits for locks.
    LockWait,
    /// One turn of a loop, for which all its connections waited.
    Turn,
    /// The part of a turn that went to expiry, eviction and saving.
    Upkeep,
}

impl Delay {
    pub const ALL: [Self; 4] = [Self::Command, Self::LockWait, Self::Turn, Self::Upkeep];

    /// What `LATENCY` calls the event.
    pub fn name(self) -> &'static str {
        match self {
            Self::Command => "command",
            Self::LockWait => "lock-wait",
            Self::Turn => "loop-turn",
            Self::Upkeep => "upkeep",
        }
    }

    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|delay| name.eq_ignore_ascii_case(delay.name().as_bytes()))
    }
}

/// The longest delay of one second.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Spike {
    pub unix_secs: i64,
    pub ms: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct SpikeHistory {
    /// The oldest first.
    pub spikes: VecDeque<Spike>,
    /// Includes spikes that are no longer kept.
    pub longest_ms: u64,
}

pub struct Latency {
    threshold_ms: AtomicU64,
    histories: Mutex<[SpikeHistory; Delay::ALL.len()]>,
}

impl Default for Latency {
    fn default() -> Self {
        Self { threshold_ms: Self::DEFAULT_THRESHOLD_MS.into(), histories: Mutex::default() }
    }
}

impl Latency {
    pub const DEFAULT_THRESHOLD_MS: u64 = 100;

    /// A delay of at least this is recorded. With 0, none is.
    pub fn threshold_ms(&self) -> u64 {
        self.threshold_ms.load(Relaxed)
    }

    pub fn set_threshold_ms(&self, threshold_ms: u64) {
        self.threshold_ms.store(threshold_ms, Relaxed);
    }

    /// Records the delay if it is long enough.
    #[inline]
    pub fn observe(&self, delay: Delay, us: u64, unix_secs: impl FnOnce() -> i64) {
        if us >= 1000 && (1..=us / 1000).contains(&self.threshold_ms()) {
            self.record(delay, Spike { unix_secs: unix_secs(), ms: us / 1000 });
        }
    }

    #[cold]
    fn record(&self, delay: Delay, spike: Spike) {
        let history = &mut lock(&self.histories)[delay as usize];
        history.longest_ms = history.longest_ms.max(spike.ms);
        match history.spikes.back_mut() {
            Some(last) if last.unix_secs == spike.unix_secs => last.ms = last.ms.max(spike.ms),
            _ => history.spikes.push_back(spike),
        }
        if history.spikes.len() > KEPT_SPIKES {
            history.spikes.pop_front();
        }
    }

    /// `None` unless it has a spike.
    pub fn history(&self, delay: Delay) -> Option<SpikeHistory> {
        Some(lock(&self.histories)[delay as usize].clone()).filter(|history| !history.spikes.is_empty())
    }

    /// Returns whether there was anything to forget.
    pub fn forget(&self, delay: Delay) -> bool {
        !std::mem::take(&mut lock(&self.histories)[delay as usize]).spikes.is_empty()
    }
}

/// How long the timed calls of one command took, in buckets that end at 1, 2, 4 and so on microseconds.
#[derive(Clone, Default)]
pub struct CommandTimes([u64; 25]);

impl CommandTimes {
    pub(super) fn add(&mut self, ns: u64, calls: u64) {
        let bucket = ns.div_ceil(1000).next_power_of_two().ilog2() as usize;
        self.0[bucket.min(self.0.len() - 1)] += calls;
    }

    pub(super) fn merge(&mut self, other: &Self) {
        self.0.iter_mut().zip(other.0).for_each(|(count, more)| *count += more);
    }

    pub fn count(&self) -> u64 {
        self.0.iter().sum()
    }

    /// The bound in microseconds of each bucket that has calls, and how many calls took no longer.
    pub fn cumulative(&self) -> impl Iterator<Item = (u64, u64)> {
        let used = self.0.into_iter().enumerate().filter(|&(_, count)| count > 0);
        used.scan(0, |so_far, (bucket, count)| {
            *so_far += count;
            Some((1 << bucket, *so_far))
        })
    }
}
