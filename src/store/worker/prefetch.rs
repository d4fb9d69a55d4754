//! Starts loading what requests will touch, so that their cache misses overlap. It takes no lock.
//!
//! It takes two stages, because an item's address is in its index entry: first the entry, then the item.
//! A long string takes a third, for its first block. Large values are then loaded a few requests ahead of their
//! turn, since all of them at once would leave the processor nothing to do but wait.

use arrayvec::ArrayVec;

use super::Worker;
use crate::store::index::Shard;
use crate::store::item::{Item, Kind};
use crate::store::key::{Key, KeyId};
use crate::sys::prefetch::{Span, prefetch_for_write};
use crate::sys::table::Probe;

/// How many keys are prefetched together. More would push the first ones out of the cache.
pub const PREFETCH_KEYS: usize = 64;
/// A slot up to this size is loaded whole in the second stage.
const SMALL_SLOT_BYTES: usize = 256;
/// How many large values are on their way while a request runs.
const VALUES_AHEAD: usize = 3;

/// The large values of the latest batch, in its order.
#[derive(Default)]
pub struct LargeValues {
    spans: ArrayVec<Span, PREFETCH_KEYS>,
    started: usize,
    /// How many long strings were read since the last batch was prefetched.
    chains_read: usize,
}

impl LargeValues {
    #[inline(always)]
    fn add(&mut self, span: Span) {
        // This has their addresses translated early, which takes as long as loading the bytes.
        span.prefetch_ends();
        if !self.spans.is_full() {
            self.spans.push(span);
        }
    }

    #[inline(always)]
    pub fn note(&mut self, item: Item) {
        if item.extent().is_some() {
            self.chains_read += 1;
        }
    }
}

impl<'s> Worker<'s> {
    /// Only the first [`PREFETCH_KEYS`] count.
    #[inline]
    pub fn prefetch(&mut self, keys: &[Key]) {
        self.large_values.spans.clear();
        self.large_values.started = 0;
        self.prefetch_ids(keys.iter().map(|key| key.id), false);
        // The third stage takes the locks, which pays only where long strings are common.
        if std::mem::take(&mut self.large_values.chains_read) * 8 > keys.len() && keys.len() > 1 {
            self.prefetch_first_blocks(&keys[..keys.len().min(PREFETCH_KEYS)]);
        }
        (0..VALUES_AHEAD).for_each(|_| self.prefetch_next_value());
    }

    /// Call it before each key of a batch is used.
    #[inline(always)]
    pub fn prefetch_next_value(&mut self) {
        if let Some(span) = self.large_values.spans.get(self.large_values.started) {
            span.prefetch();
            self.large_values.started += 1;
        }
    }

    /// For keys that are `to_remove`, the values are not wanted.
    ///
    /// Each stage prefetches in a tight loop of its own. A prefetch that misses the TLB holds up the instructions
    /// behind it, so prefetches spread through other work overlap far less.
    #[inline(always)]
    pub(super) fn prefetch_ids(&mut self, keys: impl Iterator<Item = KeyId>, to_remove: bool) {
        let mut probes = ArrayVec::<(KeyId, Shard<'s>, Option<Probe>), PREFETCH_KEYS>::new();
        for key in keys.take(PREFETCH_KEYS) {
            let shard = self.store.index.shard(key.point());
            // A hot key's lock stays where it is. Choosing an address costs less than a branch that cannot be foreseen.
            let elsewhere = std::ptr::from_ref(&self.large_values).cast();
            prefetch_for_write(std::hint::select_unpredictable(self.hot.has(key), elsewhere, shard.lock_address()));
            probes.push((key, shard, shard.prefetch_table(key)));
        }
        let mut items = ArrayVec::<Span, PREFETCH_KEYS>::new();
        for &(key, shard, probe) in &probes {
            let item = probe.and_then(|probe| probe.guess()?.span());
            if item.is_none() || to_remove {
                shard.prefetch_ghost(key);
            }
            items.extend(item);
        }
        for &item in &items {
            match item.len {
                _ if to_remove => item.prefetch_head(),
                ..=SMALL_SLOT_BYTES => item.prefetch(),
                _ => self.large_values.add(item),
            }
        }
    }

    #[cold]
    fn prefetch_first_blocks(&mut self, keys: &[Key]) {
        if self.is_in_scope() {
            return;
        }
        self.if_gate_is_open(|worker| {
            for key in keys {
                let Some(shard) = worker.store.index.try_lock(key.id.point()) else { continue };
                let item = shard.find(key).map(|bucket| shard.item(bucket)).filter(|item| item.kind() == Kind::String);
                if let Some(span) = item.and_then(|item| shard.extents()[item.extent()?].span(0)) {
                    worker.large_values.add(span);
                }
            }
        });
    }
}
