//! What a load counts. Threads count on their own, and their counts are added up.

use std::time::Duration;

use hdrhistogram::Histogram;

/// Nanoseconds, to two significant digits.
type Latencies = Histogram<u64>;

fn latencies() -> Latencies {
    const AN_HOUR_NS: u64 = 3_600_000_000_000;
    Histogram::new_with_max(AN_HOUR_NS, 2).expect("the bounds are valid")
}

/// The counts of one operation. Hits and misses are of keys; the others are of requests.
#[derive(Clone)]
pub struct Tally {
    pub requests: u64,
    pub hits: u64,
    pub misses: u64,
    /// Under set-on-miss, the missed values' lengths.
    pub missed_bytes: u64,
    pub errors: u64,
    pub latencies: Latencies,
}

impl Default for Tally {
    fn default() -> Self {
        Self { requests: 0, hits: 0, misses: 0, missed_bytes: 0, errors: 0, latencies: latencies() }
    }
}

impl Tally {
    pub fn add(&mut self, other: &Self) {
        self.requests += other.requests;
        self.hits += other.hits;
        self.misses += other.misses;
        self.missed_bytes += other.missed_bytes;
        self.errors += other.errors;
        self.latencies += &other.latencies;
    }

    /// Records a latency, counting anything beyond the histogram's range as its largest value.
    #[inline]
    pub fn record(&mut self, nanoseconds: u64, count: u64) {
        self.latencies.saturating_record_n(nanoseconds, count);
    }

    pub fn hit_percent(&self) -> Option<f64> {
        let lookups = self.hits + self.misses;
        (lookups > 0).then(|| 100.0 * self.hits as f64 / lookups as f64)
    }

    pub fn percentile_us(&self, percentile: f64) -> f64 {
        self.latencies.value_at_percentile(percentile) as f64 / 1e3
    }
}

#[derive(Clone, Default)]
pub struct Stats {
    /// One for each operation of the plan.
    pub tallies: Vec<Tally>,
    pub bytes_sent: u64,
    pub bytes_received: u64,
    pub broken_connections: u64,
    /// The requests that a cluster's node sent on to another.
    pub redirections: u64,
    pub first_error: Option<String>,
}

impl Stats {
    pub fn new(operations: usize) -> Self {
        Self { tallies: vec![Tally::default(); operations], ..Self::default() }
    }

    pub fn add(&mut self, other: &Self) {
        self.tallies.iter_mut().zip(&other.tallies).for_each(|(ours, theirs)| ours.add(theirs));
        self.bytes_sent += other.bytes_sent;
        self.bytes_received += other.bytes_received;
        self.broken_connections += other.broken_connections;
        self.redirections += other.redirections;
        self.first_error = self.first_error.take().or_else(|| other.first_error.clone());
    }

    pub fn total(&self) -> Tally {
        let mut total = Tally::default();
        self.tallies.iter().for_each(|tally| total.add(tally));
        total
    }
}

/// What is known only when a thread, or the whole load, has ended.
#[derive(Default)]
pub struct Timing {
    /// The name of the transport.
    pub io: &'static str,
    pub elapsed: Duration,
    /// The generator's own processor time, and the part of it that was not idle polling.
    pub cpu: Duration,
    pub busy: Duration,
    /// Requests of an open loop that were due but found no connection before the end.
    pub unsent: u64,
    /// The longest time for which a thread wanted replies and no request succeeded.
    pub longest_gap: Duration,
}

impl Timing {
    pub fn add(&mut self, thread: &Self) {
        self.io = thread.io;
        self.elapsed = self.elapsed.max(thread.elapsed);
        self.cpu += thread.cpu;
        self.busy += thread.busy;
        self.unsent += thread.unsent;
        self.longest_gap = self.longest_gap.max(thread.longest_gap);
    }
}
