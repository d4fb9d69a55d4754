//! Watches a few requests from outside, so that no command has to report on itself.
//!
//! What a request did to its key is read off the hit and miss counters, and off the item afterwards.

use std::time::Instant;

use super::Context;
use crate::insight::{Event, Name, Shape};
use crate::instance::Counter;
use crate::store::Key;

/// About what an item costs in the index and the eviction state.
const ITEM_OVERHEAD_BYTES: usize = 9;

/// The state of things before a sampled request.
pub struct Probe {
    /// How many requests it stands for in the random sample, and when it began; `None` if it is not in that.
    random: Option<(u32, Instant)>,
    reads: (u64, u64),
    deletes: u64,
}

impl Context<'_> {
    /// Call it before a request, and pass a result to [`Self::end_request`] or [`Self::end_key`] after it.
    #[inline(always)]
    pub fn probe(&mut self, key: Option<&Key>) -> Option<Probe> {
        self.sampler.wants(key.map(|key| key.hash)).then(|| self.start_probe())
    }

    /// Runs the part of a multi-key request that concerns one key.
    #[inline(always)]
    pub fn observed<R>(&mut self, key: &Key, work: impl FnOnce(&mut Self) -> R) -> R {
        let probe = self.probe(Some(key));
        let result = work(self);
        if let Some(probe) = probe {
            self.end_key(&probe, key, None);
        }
        result
    }

    /// For a request that the sampler wants.
    #[cold]
    pub fn start_probe(&mut self) -> Probe {
        let weight = self.sampler.draw();
        Probe { reads: self.reads(), deletes: self.deletes(), random: (weight > 0).then(|| (weight, Instant::now())) }
    }

    /// `bytes` is the size of the request and its reply together.
    #[cold]
    pub fn end_request(&mut self, probe: &Probe, key: Option<&Key>, bytes: usize) {
        if let Some((_, started)) = probe.random {
            self.sampler.add_time(started.elapsed());
        }
        if let Some(key) = key {
            self.end_key(probe, &Key { db: self.db, ..*key }, Some(bytes));
        }
    }

    /// Without `bytes`, the key and its value count as moved.
    #[cold]
    pub fn end_key(&mut self, probe: &Probe, key: &Key, bytes: Option<usize>) {
        let item = self.access.shard(key).entry(key).map(|entry| entry.into_item());
        let bytes = bytes.unwrap_or(key.bytes.len() + item.map_or(0, |item| item.stored_bytes()));
        let shape = item.map(|item| Shape {
            bytes: u32::try_from(item.memory_bytes() + ITEM_OVERHEAD_BYTES).unwrap_or(u32::MAX),
            deadline_ms: item.deadline().0,
        });
        if let Some((weight, _)) = probe.random {
            let name = Name { hash: key.hash, database: key.db, key: key.bytes };
            self.sampler.add_key(name, weight, bytes, self.now().ms);
        }
        if self.sampler.follows(key.hash) {
            let (hits, misses) = self.reads();
            let event = match (hits - probe.reads.0, misses - probe.reads.1, shape) {
                (1, 0, Some(shape)) => Event::Hit(shape),
                (0, 1, _) => Event::Miss,
                (_, _, Some(shape)) => Event::Write(shape),
                (1, 0, None) => Event::Delete,
                (_, _, None) if self.deletes() > probe.deletes => Event::Delete,
                // A larger cache might still hold the key.
                (_, _, None) => return,
            };
            self.sampler.add_event(key.hash, key.db, event);
        }
    }

    /// Call it between batches of requests, with no shard held.
    #[inline(always)]
    pub fn report_samples_if_many(&mut self) {
        if self.sampler.has_batch() {
            self.report_samples();
        }
    }

    #[cold]
    pub fn report_samples(&mut self) {
        self.access.release();
        self.sampler.report(self.reads(), self.instance.store.memory_limit(), self.now().ms);
    }

    fn reads(&self) -> (u64, u64) {
        (self.counters.since_start(Counter::GetHits), self.counters.since_start(Counter::GetMisses))
    }

    fn deletes(&self) -> u64 {
        self.counters.since_start(Counter::DeleteHits) + self.counters.since_start(Counter::DeleteMisses)
    }
}
