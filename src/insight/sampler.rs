//! One loop's choice of the requests to look at.
//!
//! There are two samples. Hot keys, prefixes and service times take a request now and then, at random. The estimate
//! takes every request for a few keys, and hands them to the shared models in batches.

use std::time::Duration;

use super::estimate::{Observation, sample_mask};
use super::prefixes::{Figure, TrafficSample};
use super::{Insight, OTHER, ProtocolName, SampledName, lock, tally};
use crate::store::{Key, KeyId, KeyStart};

/// The random sample aims at this many requests between two ticks, so a quiet server looks at every one.
const SAMPLES_PER_TICK: u32 = 256;
const LONGEST_INTERVAL: u32 = 8192;
const BATCH_EVENTS: usize = 32;
/// Events beyond this, which only one huge request can bring, are dropped.
const MAX_EVENTS: usize = 4096;
/// Samples for the prefixes wait for the tick, so that no request allocates for them, unless a burst brings this many.
const BURST_SAMPLES: usize = 1024;
const MAX_SAMPLES: usize = 2048;
/// One request of many keys can fill that with its reads, and must leave room for the others.
const MAX_SAMPLES_WITH_READS: usize = 1536;

pub struct Sampler<'s> {
    insight: &'s Insight,
    loop_number: usize,
    /// Requests until the next random sample, and the mean gap between those.
    countdown: u32,
    interval: u32,
    random: fastrand::Rng,
    /// Since the last tick: the random samples, and the requests that they stood for.
    samples: u32,
    requests: u32,
    /// A key is in the estimate's sample if its hash has none of these bits.
    mask: u64,
    events: Vec<(u64, Observation)>,
    /// As `mask`, or 0 while a request of the random sample runs, which stands for `read_weight` requests.
    read_mask: u64,
    read_weight: u32,
    prefix_samples: Vec<TrafficSample>,
    /// The loop's hits and misses that the estimator has been told of.
    reported: (u64, u64),
}

impl<'s> Sampler<'s> {
    pub fn new(insight: &'s Insight, loop_number: usize) -> Self {
        Self {
            insight,
            loop_number,
            countdown: 1,
            interval: 1,
            random: fastrand::Rng::with_seed(loop_number as u64),
            samples: 0,
            requests: 0,
            mask: 0,
            events: Vec::with_capacity(MAX_EVENTS),
            read_mask: 0,
            read_weight: 0,
            prefix_samples: Vec::with_capacity(MAX_SAMPLES),
            reported: (0, 0),
        }
    }

    /// Call it once for each request. After `true`, call [`Self::draw`].
    #[inline(always)]
    pub fn wants(&mut self) -> bool {
        self.countdown -= 1;
        self.countdown == 0
    }

    /// Whether the key is in the estimate's sample.
    #[inline(always)]
    pub fn follows(&self, key: KeyId) -> bool {
        key.bits() & self.mask == 0
    }

    /// Whether either sample wants a read of the key. After `true`, call [`Self::add_read`].
    #[inline(always)]
    pub fn wants_read(&self, key: KeyId) -> bool {
        key.bits() & self.read_mask == 0
    }

    /// Until it is called with 0, each read stands for `weight` in the random sample.
    pub fn weigh_reads(&mut self, weight: u32) {
        (self.read_weight, self.read_mask) = (weight, if weight == 0 { self.mask } else { 0 });
    }

    pub fn add_read(&mut self, key: &Key, event: Observation) {
        if self.follows(key.id) {
            self.add_event(key.id, event);
        }
        if self.read_weight > 0 && self.prefix_samples.len() < MAX_SAMPLES_WITH_READS {
            let figure = if matches!(event, Observation::Miss) { Figure::Misses } else { Figure::Hits };
            self.prefix_samples.push((KeyStart::of(*key), figure, self.read_weight.into()));
        }
    }

    /// A use of the key, which stands for `weight` of them.
    pub fn add_use(&mut self, key: &Key, weight: u32, bytes: usize, now_ms: u64) {
        self.add_key(SampledName { hash: key.id.bits(), database: key.db(), key: key.bytes }, weight, bytes, now_ms);
        if self.prefix_samples.len() < MAX_SAMPLES {
            self.prefix_samples.push((KeyStart::of(*key), Figure::Requests, weight.into()));
        }
    }

    #[inline(always)]
    pub fn has_burst(&self) -> bool {
        self.prefix_samples.len() >= BURST_SAMPLES
    }

    /// Hands in the samples for the prefixes, unless another loop is at them. Only then are the `victims` taken.
    pub fn report_prefixes<V: Iterator<Item = (KeyStart, f64)>>(&mut self, victims: impl FnOnce() -> V, now_ms: u64) {
        if let Ok(mut prefixes) = self.insight.prefixes.try_lock() {
            let victims = victims().map(|(key, weight)| (key, Figure::Evictions, weight));
            prefixes.add(self.prefix_samples.drain(..).chain(victims), now_ms);
        }
    }

    pub fn discard_prefixes(&mut self) {
        self.prefix_samples.clear();
    }

    pub fn mask(&self) -> u64 {
        self.mask
    }

    /// How many requests this one stands for in the random sample.
    #[cold]
    pub fn draw(&mut self) -> u32 {
        let weight = self.interval;
        self.requests = self.requests.saturating_add(weight);
        self.samples = self.samples.wrapping_add(1);
        let is_burst = self.samples.is_multiple_of(2 * SAMPLES_PER_TICK);
        self.restart(if is_burst { 4 * weight } else { weight });
        weight
    }

    /// Fits the random sample to the traffic. Call it about ten times a second.
    pub fn tick(&mut self) {
        self.samples = 0;
        let interval = std::mem::take(&mut self.requests) / SAMPLES_PER_TICK;
        self.restart(interval);
    }

    /// A fixed gap would keep meeting the same key of a repeating pattern.
    fn restart(&mut self, interval: u32) {
        self.interval = interval.clamp(1, LONGEST_INTERVAL);
        self.countdown = self.random.u32(1..2 * self.interval);
    }

    pub fn add_time(&self, time: Duration) {
        lock(&self.insight.loops[self.loop_number]).service_times.add(time);
    }

    pub fn add_command_time(&self, command: usize, time: Duration, calls: u64) {
        let times = &mut lock(&self.insight.loops[self.loop_number]).command_times;
        if times.len() <= command {
            times.resize(command + 1, Default::default());
        }
        times[command].add(time.as_nanos() as u64, calls);
    }

    pub fn count_error(&self, protocol: ProtocolName, line: &[u8]) {
        self.insight.errors.count(self.loop_number, (protocol, tally::error_kind(line)));
    }

    pub fn count_unsupported(&self, protocol: ProtocolName, words: &[&[u8]]) {
        self.count_and_log((protocol, tally::command_name(words)));
    }

    pub fn count_unsupported_opcode(&self, opcode: u8) {
        self.count_and_log((ProtocolName::Binary, tally::opcode_name(opcode)));
    }

    fn count_and_log(&self, name: tally::CountedName) {
        let new = self.insight.unsupported.count(self.loop_number, name);
        if let Some((protocol, name)) = new.filter(|&name| &name.1 != OTHER && lock(&self.insight.logged).insert(name))
        {
            log::warn!(
                "a client sent the unsupported {} command '{name}'; repeats are only counted",
                protocol.as_str()
            );
        }
    }

    pub(super) fn add_key(&self, name: SampledName, weight: u32, bytes: usize, now_ms: u64) {
        lock(&self.insight.loops[self.loop_number]).hot_keys.add(name, weight.into(), bytes as u64, now_ms);
    }

    pub fn add_event(&mut self, key: KeyId, event: Observation) {
        if self.events.len() < MAX_EVENTS {
            self.events.push((key.bits(), event));
        }
    }

    #[inline(always)]
    pub fn has_batch(&self) -> bool {
        self.events.len() >= BATCH_EVENTS
    }

    /// Hands the events to the models, unless another loop is at them. `reads` are this loop's hits and misses so far.
    pub fn report(&mut self, reads: (u64, u64), memory_limit: usize, now_ms: u64) {
        if self.events.is_empty() && reads == self.reported {
            return;
        }
        let Ok(mut estimator) = self.insight.estimator.try_lock() else { return };
        estimator.set_limit(memory_limit as u64);
        estimator.count_reads(reads.0 - self.reported.0, reads.1 - self.reported.1);
        self.reported = reads;
        for batch in self.events.chunks(BATCH_EVENTS) {
            batch.iter().for_each(|&(id, event)| estimator.record(id, event, now_ms));
            estimator.upkeep(now_ms);
        }
        self.events.clear();
        self.mask = sample_mask(estimator.shift());
        self.weigh_reads(self.read_weight);
    }
}
