//! Reads strings by a shorter path than a scope's: from a hot copy, or under a lock that is held for the read alone.

use super::Worker;
use crate::clock::Deadline;
use crate::store::index::Stamp;
use crate::store::item::{Item, Kind};
use crate::store::key::Key;
use crate::sys::sync::pause;

/// More keys than this are read under their locks, as one of them would too often have changed.
const MAX_OPTIMISTIC_KEYS: usize = 256;

#[derive(Default)]
pub struct State<'s> {
    /// Those of the reads that are to be checked together.
    stamps: Vec<Stamp<'s>>,
}

/// What a read depends on.
struct ReadCheck<'s> {
    stamp: Stamp<'s>,
    deadline: Deadline,
}

impl<'s> Worker<'s> {
    /// Shows the key's item, of any kind, and counts a use of a string. If it `needs_cas`, a string has a CAS value.
    /// In a scope, the key is one of the scope's.
    #[inline(always)]
    pub fn read<R>(&mut self, key: &Key, needs_cas: bool, mut show: impl FnMut(Option<Item>) -> R) -> R {
        match self.read_quickly(key, needs_cas, &mut show) {
            Some((result, _)) => result,
            None => self.read_in_scope(key, needs_cas, show),
        }
    }

    /// Gives `None`, having shown nothing, unless the read needs no change to the store.
    #[inline(always)]
    fn read_quickly<R>(
        &mut self,
        key: &Key,
        needs_cas: bool,
        show: &mut impl FnMut(Option<Item>) -> R,
    ) -> Option<(R, ReadCheck<'s>)> {
        if self.is_in_scope() | (self.flush_at != Deadline::NEVER) {
            return None;
        }
        if self.lane_guard.is_none() {
            self.enter_for_reads()?;
        }
        let clock = &self.clock;
        let is_fit = |item: &Item| {
            let is_live = item.deadline() == Deadline::NEVER || !clock.now().has_reached(item.deadline());
            is_live && (!needs_cas || item.cas().is_some())
        };
        if self.hot.has(key.id) {
            pause();
            match self.hot.get(key).filter(|(item, _)| is_fit(item)) {
                Some((item, stamp)) => return Some((show(Some(item)), ReadCheck { stamp, deadline: item.deadline() })),
                None => self.hot.forget(key.id),
            }
        }
        let mut shard = self.lock(key.id);
        let stamp = shard.stamp();
        let Some(mut found) = shard.find(key, self.prefetched.guess()) else {
            return Some((show(None), ReadCheck { stamp, deadline: Deadline::NEVER }));
        };
        if !is_fit(&found.item()) {
            return None;
        }
        if found.item().kind() == Kind::String {
            found.hit(self.local.now_secs);
            self.hot.offer(key.id, found.item(), stamp);
            self.local.note_read(key.id, found.item());
        }
        let item = found.into_item();
        self.prefetched.note(item);
        Some((show(Some(item)), ReadCheck { stamp, deadline: item.deadline() }))
    }

    #[inline(never)]
    fn enter_for_reads(&mut self) -> Option<()> {
        self.is_in_batch.then(|| self.enter_gate()).filter(|()| self.flush_at == Deadline::NEVER)
    }

    #[inline(never)]
    fn read_in_scope<R>(&mut self, key: &Key, needs_cas: bool, mut show: impl FnMut(Option<Item>) -> R) -> R {
        let mut read = |worker: &mut Self| {
            let mut entry = worker.entry(key);
            if let Some(entry) = entry.as_mut().filter(|entry| entry.kind() == Kind::String) {
                entry.hit();
                if needs_cas {
                    entry.cas();
                }
            }
            show(entry.as_ref().map(|entry| entry.item()))
        };
        if self.is_in_scope() { read(self) } else { Self::with_key(self, key, read).expect("a read is never refused") }
    }

    /// Shows each key's item in turn, with at most one lock held, and then checks that they were all there together
    /// at one instant. If not, or if `show` declines, it returns false, and the caller must take back what was shown and use a scope.
    #[inline]
    pub fn read_together(&mut self, keys: &[Key], mut show: impl FnMut(&Key, Option<Item>) -> bool) -> bool {
        if keys.len() > MAX_OPTIMISTIC_KEYS || self.is_in_scope() {
            return false;
        }
        self.reads.stamps.clear();
        let mut earliest = Deadline::NEVER;
        for chunk in keys.chunks(super::PREFETCH_KEYS) {
            self.prefetch(chunk);
            for key in chunk {
                self.next_prefetched();
                let Some((true, check)) = self.read_quickly(key, false, &mut |item| show(key, item)) else {
                    return false;
                };
                self.reads.stamps.push(check.stamp);
                earliest = earliest.min(check.deadline);
            }
        }
        // The instant is this one. Whatever was read was already there, and by its stamp still is.
        pause();
        (earliest == Deadline::NEVER || !self.clock.now().has_reached(earliest))
            && self.reads.stamps.iter().all(|stamp| stamp.is_current())
    }
}
