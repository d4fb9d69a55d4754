//! Feeds the sampler: reads as commands make them, writes from the store's events, and now and then a whole request.

use std::time::{Duration, Instant};

use super::Context;
use crate::insight::{Delay, Observation, ProtocolName, Sampler, Shape};
use crate::instance::{Counter, KeyCounts};
use crate::store::{Cause, Footprint, Item, Key};

/// About what an item costs in the index.
const ITEM_OVERHEAD_BYTES: usize = 11;

fn shape(Footprint { memory_bytes, deadline }: Footprint) -> Shape {
    Shape { bytes: u32::try_from(memory_bytes + ITEM_OVERHEAD_BYTES).unwrap_or(u32::MAX), deadline_ms: deadline.0 }
}

/// Counts a hit or a miss. It takes the context's parts, since the item is borrowed from another.
#[inline(always)]
pub(super) fn count_read(counts: &mut KeyCounts, sampler: &mut Sampler, key: &Key, item: Option<Item>) {
    counts.count(if item.is_some() { Counter::GetHits } else { Counter::GetMisses });
    if sampler.wants_read(key.id) {
        sample_read(sampler, key, item);
    }
}

#[cold]
fn sample_read(sampler: &mut Sampler, key: &Key, item: Option<Item>) {
    sampler.add_read(key, item.map_or(Observation::Miss, |item| Observation::Hit(shape(Footprint::of(item)))));
}

/// Shows the random sample one key of a request with several, for which `bytes` were moved.
#[inline(always)]
pub(super) fn sample_key(sampler: &mut Sampler, key: &Key, bytes: impl FnOnce() -> usize, now_ms: u64) {
    if sampler.wants() {
        let weight = sampler.draw();
        sampler.add_use(key, weight, bytes(), now_ms);
    }
}

impl Context<'_> {
    /// Call it once before each request. After `true`, run the request in [`Self::sampled`].
    #[inline(always)]
    pub fn wants_sample(&mut self) -> bool {
        self.sampler.wants()
    }

    /// `work` also gives the size of the request and its reply together.
    #[cold]
    pub fn sampled<R>(&mut self, key: Option<&Key>, work: impl FnOnce(&mut Self) -> (R, usize)) -> R {
        let (weight, started) = (self.sampler.draw(), Instant::now());
        self.sampler.weigh_reads(weight);
        let (result, bytes) = work(self);
        self.sampler.weigh_reads(0);
        self.sampler.add_time(started.elapsed());
        if let Some(key) = key {
            self.sampler.add_use(key, weight, bytes, self.now().ms);
        }
        result
    }

    /// For a key that the driver does not see, for which `bytes` were moved.
    #[inline(always)]
    pub fn sample_key(&mut self, key: &Key, bytes: impl FnOnce() -> usize) {
        sample_key(&mut self.sampler, key, bytes, self.worker.recent().ms);
    }

    /// Counts an error by the first word of its line, such as `WRONGTYPE` or `CLIENT_ERROR`.
    #[cold]
    pub fn count_error(&self, protocol: ProtocolName, line: &[u8]) {
        self.sampler.count_error(protocol, line);
    }

    /// `words` are the command's name, and its subcommand's if that is what we lack. Never pass an argument.
    #[cold]
    pub fn count_unsupported(&self, protocol: ProtocolName, words: &[&[u8]]) {
        self.sampler.count_unsupported(protocol, words);
    }

    #[cold]
    pub fn count_unsupported_opcode(&self, opcode: u8) {
        self.sampler.count_unsupported_opcode(opcode);
    }

    /// `command` is a place in Redis's table. This takes a lock, so one timing stands for many `calls`.
    #[cold]
    pub fn add_command_time(&self, command: usize, time: Duration, calls: u64) {
        self.sampler.add_command_time(command, time, calls);
    }

    /// Records a latency spike, if this is long enough for one.
    #[inline]
    pub fn observe_delay(&self, delay: Delay, us: u64) {
        self.instance.insight.latency.observe(delay, us, || self.now().unix_secs());
    }

    /// A larger cache might hold a key that this one was asked to delete and did not have.
    #[inline]
    pub(super) fn sample_missed_delete(&mut self, key: &Key) {
        if self.sampler.follows(key.id) {
            self.sampler.add_event(key.id, Observation::Delete);
        }
    }

    /// Gives the store's events to the sampler, and to the clients that are blocked on their keys.
    #[cold]
    pub(super) fn follow_changes(&mut self) {
        for change in self.worker.take_changes() {
            match (change.cause, change.after) {
                _ if change.is_awaited => self.serving.keys.push_back(change.key),
                // The models evict and expire for themselves, and hear of a flush once.
                (Cause::Evicted | Cause::Expired | Cause::Flushed, _) => {}
                (_, Some(footprint)) => self.sampler.add_event(change.key, Observation::Write(shape(footprint))),
                (_, None) => self.sampler.add_event(change.key, Observation::Delete),
            }
        }
        if !self.serving.keys.is_empty() {
            self.serve_lines();
        }
    }

    #[inline(always)]
    pub(super) fn report_samples_if_many(&mut self) {
        if self.sampler.has_batch() {
            self.report_samples();
        }
        if self.sampler.has_burst() {
            self.report_prefixes();
        }
    }

    /// Call it about ten times a second.
    pub(super) fn tick_samples(&mut self) {
        self.sampler.tick();
        self.report_samples();
        self.report_prefixes();
        if self.loop_number == 0 {
            self.instance.insight.set_compression_gain(self.instance.store.compression_gain());
        }
        if self.loop_number == 0 && self.instance.config.allow_dumps {
            let now_ms = self.now().ms;
            self.instance.insight.take_census(&mut self.worker, now_ms);
        }
    }

    #[cold]
    fn report_prefixes(&mut self) {
        if self.instance.config.allow_dumps {
            let now_ms = self.now().ms;
            self.sampler.report_prefixes(|| self.worker.take_victims(), now_ms);
        } else {
            self.sampler.discard_prefixes();
        }
    }

    #[cold]
    fn report_samples(&mut self) {
        let reads = (self.counters.since_start(Counter::GetHits), self.counters.since_start(Counter::GetMisses));
        self.sampler.report(reads, self.instance.store.memory_limit(), self.now().ms);
        self.worker.follow(self.sampler.mask());
    }
}
