//! What the server can tell an operator about its requests, in bounded memory. All of it is in `instance.insight`.
//!
//! **Samples** give hot keys, figures by key prefix, service times, and the hit ratio with other amounts of memory. Each loop has a
//! [`Sampler`], whose verdict on most requests is a decrement and a test of the key's hash.
//!
//! **The slow log** and **latency spikes** are filled by the protocols' driver, so a command does nothing to be in
//! them. Read and set them through [`Insight::slow_log`] and [`Insight::latency`], from any thread. An entry's key and
//! client name are a client's own bytes: escape them for any line. Under `-X` entries have no keys.
//!
//! **Counts** are the protocols' to make, through their `Context`:
//!
//! | when | call | read with |
//! | --- | --- | --- |
//! | an error is sent, or `noreply` withholds one | `count_error(protocol, line)` | [`Insight::errors`] |
//! | a client that may run commands, or its script, names one that we lack | `count_unsupported(protocol, &[name])`, or `&[name, subcommand]`; `count_unsupported_opcode(byte)` | [`Insight::unsupported`] |
//! | a call of a Redis command has been timed | `add_command_time(id, time, calls)` | [`Insight::command_times`] |
//!
//! An unsupported command's error is counted by a call of its own. Pass a client's bytes as they are: the names that
//! come back hold only ASCII letters, digits and `_.|-`. Each unsupported name is logged once.

mod estimate;
mod hot_keys;
mod latency;
mod miniature;
mod prefixes;
mod sampler;
mod service_times;
mod slow_log;
mod tally;

#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::{Mutex, MutexGuard};

pub use estimate::{Estimate, Observation};
pub use hot_keys::{HotKey, KEPT_KEY_BYTES, RankBy, SampledName};
pub use latency::{CommandTimes, Delay, Latency};
pub use miniature::Shape;
pub use prefixes::Prefix;
pub use sampler::Sampler;
pub use service_times::ServiceTimes;
pub use slow_log::{SlowLog, SlowRequest, Summary};
pub use tally::{NamedCount, OTHER};

use estimate::Estimator;
use hot_keys::{HotKeys, Ranking};
use prefixes::{Census, Prefixes};
use tally::{NameCounter, NameSet};

use crate::store::{KeyId, Worker};

/// How many hot keys are reported.
const HOT_KEYS: usize = 10;

/// Meta and ROMA's commands count as text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ProtocolName {
    Text,
    Binary,
    Resp,
}

impl ProtocolName {
    pub const ALL: [Self; 3] = [Self::Text, Self::Binary, Self::Resp];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::Text => "text",
            Self::Binary => "binary",
            Self::Resp => "resp",
        }
    }
}

/// Written by one loop, and read when someone asks.
struct LoopView {
    hot_keys: HotKeys,
    service_times: ServiceTimes,
    /// By the command's place in Redis's table, as far as any has been timed.
    command_times: Vec<CommandTimes>,
}

impl LoopView {
    fn new(now_ms: u64) -> Self {
        Self { hot_keys: HotKeys::new(now_ms), service_times: ServiceTimes::default(), command_times: Vec::new() }
    }
}

/// Whoever holds one of these locks takes none outside this module, so they may be taken while a shard is held.
pub struct Insight {
    loops: Box<[Mutex<LoopView>]>,
    estimator: Mutex<Estimator>,
    prefixes: Mutex<Prefixes>,
    /// The exception: its holder tries the store's locks. Nobody else takes it.
    census: Mutex<Census>,
    pub slow_log: SlowLog,
    pub latency: Latency,
    errors: NameCounter,
    unsupported: NameCounter,
    /// The unsupported commands that the log has named. A reset does not clear it.
    logged: Mutex<NameSet>,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().expect("a loop that panics ends the process")
}

impl Insight {
    pub fn new(loops: usize, now_ms: u64) -> Self {
        let mut prefixes = Prefixes::default();
        prefixes.reset_traffic(now_ms);
        Self {
            prefixes: prefixes.into(),
            census: Mutex::default(),
            loops: (0..loops).map(|_| LoopView::new(now_ms).into()).collect(),
            estimator: Mutex::default(),
            slow_log: SlowLog::default(),
            latency: Latency::default(),
            errors: NameCounter::new(loops),
            unsupported: NameCounter::new(loops),
            logged: Mutex::default(),
        }
    }

    /// Error replies by their first word, in order of protocol and name.
    pub fn errors(&self) -> Vec<NamedCount> {
        self.errors.counts()
    }

    /// In order of protocol and name. A subcommand's name is `parent|child`, and an opcode's is like `0x2a`.
    pub fn unsupported(&self) -> Vec<NamedCount> {
        self.unsupported.counts()
    }

    pub fn command_times(&self, command: usize) -> CommandTimes {
        let mut all = CommandTimes::default();
        for view in &self.loops {
            lock(view).command_times.get(command).into_iter().for_each(|times| all.merge(times));
        }
        all
    }

    /// The hottest first.
    pub fn hot_keys(&self, measure: RankBy, now_ms: u64) -> Vec<HotKey> {
        let mut ranking = Ranking::default();
        self.loops.iter().for_each(|view| ranking.add(&mut lock(view).hot_keys, measure, now_ms));
        ranking.top(HOT_KEYS)
    }

    /// Those with the most memory first. Under `-X` nothing is gathered, so there are none.
    pub fn prefixes(&self, now_ms: u64) -> Vec<Prefix> {
        let prefixes = lock(&self.prefixes).clone();
        prefixes.into_rows(now_ms)
    }

    /// One step of counting what the store holds by prefix. One loop calls it at each tick.
    pub fn take_census(&self, worker: &mut Worker, now_ms: u64) {
        let held = lock(&self.census).step(worker, now_ms);
        if let Some(held) = held {
            lock(&self.prefixes).held = held;
        }
    }

    /// 0 for a key that the sample has not met lately.
    pub fn requests_per_second(&self, key: KeyId, now_ms: u64) -> f64 {
        self.loops.iter().map(|view| lock(view).hot_keys.requests_per_second(key.bits(), now_ms)).sum()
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

    /// `gain` is what compression saves, as a share of the memory in use.
    pub fn set_compression_gain(&self, gain: f64) {
        lock(&self.estimator).set_compression_gain(gain);
    }

    /// These databases were emptied.
    pub fn flushed(&self, databases: Range<u8>) {
        lock(&self.estimator).forget(|id| databases.contains(&KeyId::from_bits(id).db()));
    }

    /// Forgets what was counted. The models keep their contents, as the cache does. The slow log and the latency
    /// spikes stay too, as in Redis.
    pub fn reset(&self, now_ms: u64) {
        for view in &self.loops {
            *lock(view) = LoopView::new(now_ms);
        }
        lock(&self.prefixes).reset_traffic(now_ms);
        self.slow_log.reset_total();
        self.errors.reset();
        self.unsupported.reset();
        lock(&self.estimator).reset_counts();
    }
}
