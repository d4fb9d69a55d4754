//! What a loop lends to the command that it runs.

use std::sync::atomic::AtomicUsize;

use smallvec::SmallVec;

use super::scouted::{Place, Scouted};
use crate::clock::Now;
use crate::insight::Sampler;
use crate::instance::{Counters, Instance, ReplyBudget};
use crate::store::{Access, Key, PREFETCH_KEYS, Scope};

/// While connections are over their memory budget, a request for a larger item than this waits.
const THRIFTY_REPLY_BYTES: usize = 32 << 10;

pub type Keys<'a> = SmallVec<[Key<'a>; PREFETCH_KEYS]>;

pub struct Context<'s> {
    pub access: Access<'s>,
    pub instance: &'s Instance,
    pub counters: &'s Counters,
    pub sampler: Sampler<'s>,
    pub scouted: Scouted,
    /// The database of the connection being served.
    pub db: u8,
    /// Whether that connection must put off large replies.
    pub thrifty: bool,
    reply_bytes: &'s AtomicUsize,
    /// The running request's key, which was hashed to prefetch it.
    prefetched: (Key<'static>, Place),
}

impl<'s> Context<'s> {
    pub fn new(instance: &'s Instance, loop_number: usize) -> Self {
        Self {
            access: Access::new(&instance.store, instance.clock.now()),
            instance,
            counters: &instance.loops[loop_number].counters,
            sampler: Sampler::new(&instance.insight, loop_number),
            scouted: Scouted::default(),
            db: 0,
            thrifty: false,
            reply_bytes: &instance.loops[loop_number].reply_bytes,
            prefetched: (instance.store.key(0, &[]), Place::default()),
        }
    }

    #[inline(always)]
    pub fn now(&self) -> Now {
        self.access.now()
    }

    /// Lets [`Self::key`] reuse this key's hash until the next call. The key's bytes must not change meanwhile.
    #[inline(always)]
    pub fn remember(&mut self, key: Option<&Key>) {
        match key {
            Some(key) => self.prefetched = (key.without_bytes(), Place::of(key.bytes)),
            None => self.prefetched.1.forget(),
        }
    }

    /// A key in the connection's database.
    #[inline(always)]
    pub fn key<'a>(&self, bytes: &'a [u8]) -> Key<'a> {
        let (key, place) = self.prefetched;
        if place == Place::of(bytes) {
            return Key { bytes, db: self.db, ..key };
        }
        self.instance.store.key(self.db, bytes)
    }

    /// Calls `visit` with each key, after prefetching it along with its neighbours.
    #[inline]
    pub fn for_each_key(&mut self, keys: &[Key], mut visit: impl FnMut(&mut Self, &Key)) {
        for chunk in keys.chunks(PREFETCH_KEYS) {
            let mut chunk = Keys::from_slice(chunk);
            self.access.prefetch(&mut chunk);
            for key in &chunk {
                self.access.prefetch_next_value();
                self.observed(key, |cx| visit(cx, key));
            }
        }
    }

    /// Runs `work` with the scope's shards locked, after making room for writes of about `bytes`.
    #[inline]
    pub fn atomically<R>(&mut self, scope: Scope, bytes: usize, work: impl FnOnce(&mut Self) -> R) -> R {
        let section = self.access.enter(scope, bytes);
        let result = work(self);
        self.access.leave(section);
        result
    }

    /// Whether a request for this key has to wait for connection memory.
    #[inline(always)]
    pub fn must_wait_for(&mut self, key: &Key) -> bool {
        self.thrifty && self.hold_much(std::slice::from_ref(key))
    }

    /// Whether the keys' items together are too large to send while connections are over their budget.
    #[cold]
    pub fn hold_much(&mut self, keys: &[Key]) -> bool {
        let mut bytes = 0;
        keys.iter().any(|key| {
            bytes += self.access.shard(key).entry(key).map_or(0, |entry| entry.item().stored_bytes());
            bytes > THRIFTY_REPLY_BYTES
        })
    }

    #[inline(always)]
    pub fn reply_budget(&self) -> ReplyBudget<'s> {
        ReplyBudget { instance: self.instance, building: self.reply_bytes, thrifty: self.thrifty }
    }
}
