//! Finds the victims that the policy names, and evicts them. A shard that is in use is passed over.

use std::ops::Range;

use super::Worker;
use super::prefetch::{Lead, Leads, prefetch_heads};
use crate::store::edit::Entry;
use crate::store::eviction::{Candidate, PASSES, Task};
use crate::store::index::Locked;
use crate::store::item::header::{HITS, TICKET};
use crate::store::key::{KeyId, Point};
use crate::sys::table::Bucket;

/// How many candidates are prefetched together.
const GROUP: usize = 32;
/// A step ends once it has freed this much. The victims may be far larger than the write, so their bytes count.
const STEP_BYTES: usize = 2048;
/// An urgent search takes an item with one more hit each time that it has looked at this many in vain.
const LOOKS_PER_HIT: usize = 1024;
/// The most shards with no victim that the hand passes in one step.
const STEP_SHARDS: usize = 16;

/// The search for the next victim.
#[derive(Default)]
pub struct Search {
    /// Sorted: the keys of the commands that the room is for.
    spared: Vec<KeyId>,
    /// Since the last victim: the items and shards looked at, and whether any shard was in use.
    looks: usize,
    has_met_lock: bool,
}

/// Why a search found nothing.
pub enum Stuck {
    OnLocks,
    /// From now on they are not spared.
    OnOperands,
    Empty,
}

impl Search {
    pub fn spare(&mut self, keys: impl Iterator<Item = KeyId>) {
        self.spared.extend(keys);
        self.spared.sort_unstable();
    }

    pub fn start_again(&mut self) -> Stuck {
        self.looks = 0;
        if std::mem::take(&mut self.has_met_lock) {
            Stuck::OnLocks
        } else if std::mem::take(&mut self.spared).is_empty() {
            Stuck::Empty
        } else {
            Stuck::OnOperands
        }
    }
}

impl<'s> Worker<'s> {
    /// Does a bounded part of the search. Returns false once it has looked everywhere several times in vain.
    /// If it `is_urgent`, it takes recently used items rather than go on looking for long.
    pub(super) fn evict_step(&mut self, is_urgent: bool) -> bool {
        let looks = self.room.search.looks;
        let tolerance = if is_urgent { (looks / LOOKS_PER_HIT) as u64 } else { 0 };
        if looks > 4 * LOOKS_PER_HIT
            && looks > 6 * (self.local.evictor.items() + PASSES * self.store.index.shard_count())
        {
            if !self.is_making_room() {
                self.room.search.start_again();
            }
            return false;
        }
        let prefers_queue = tolerance > HITS.max() && (looks / LOOKS_PER_HIT).is_multiple_of(2);
        let databases = self.store.index.databases_in_use();
        match self.local.evictor.next_task(databases, prefers_queue, &mut self.local.allocator) {
            Task::TryCandidates => self.try_candidates(tolerance),
            Task::Sweep(stretch, pass) => self.move_hand(stretch, pass, tolerance),
        }
        true
    }

    fn prefetch_candidates(&mut self, leads: &mut Leads<'s>) {
        prefetch_heads(&self.store.index, self.local.evictor.candidates().take(GROUP).map(Candidate::key), leads);
    }

    /// Runs `work` on the candidate's item, if it still is that and its shard is free.
    #[inline(always)]
    fn with_candidate<R>(
        &mut self,
        lead: &Lead,
        work: impl FnOnce(&mut Self, &mut Locked, Bucket, Candidate) -> R,
    ) -> Option<R> {
        let candidate = self.local.evictor.next_candidate()?;
        let Some(mut shard) = lead.shard.try_lock().filter(|shard| shard.covers(lead.key.point())) else {
            self.room.search.has_met_lock = true;
            if candidate.ticket() != 0 {
                self.local.evictor.queue(candidate, &mut self.local.allocator);
            }
            return None;
        };
        let hasher = &self.local.shared.hasher;
        let is_guessed =
            shard.guessed(lead.guess).is_some_and(|item| item.header().id(item.slot(), hasher) == lead.key);
        let bucket = if is_guessed { lead.guess } else { shard.find_by_id(lead.key, hasher)? };
        let is_current = shard.item(bucket).header().get(TICKET) == u64::from(candidate.ticket());
        let result = is_current.then(|| work(self, &mut shard, bucket, candidate));
        self.publish_changes_in(&mut shard);
        result
    }

    fn try_candidates(&mut self, tolerance: u64) {
        let (now, mut freed) = (self.clock.now(), 0);
        let mut leads = Leads::new();
        self.prefetch_candidates(&mut leads);
        for lead in &leads {
            self.room.search.looks += 1;
            self.with_candidate(lead, |worker, shard, bucket, candidate| {
                let entry = Entry::new(shard, bucket, candidate.key(), &mut worker.local);
                let (item, search) = (entry.item(), &mut worker.room.search);
                let (is_on_probation, bytes) = (candidate.ticket() != 0, item.memory_bytes());
                let is_used = item.header().get(HITS) > if is_on_probation { 0 } else { tolerance };
                if now.has_reached(item.deadline()) {
                    entry.expire();
                } else if !is_used && search.spared.binary_search(&candidate.key()).is_err() {
                    let idle_secs = item.idle_secs(now);
                    entry.evict(idle_secs);
                } else {
                    if is_on_probation {
                        entry.promote();
                    }
                    return;
                }
                (freed, search.looks, search.has_met_lock) = (freed + bytes, 0, false);
            });
            if freed >= STEP_BYTES {
                break;
            }
        }
    }

    /// Takes a hit from each main item that it passes, and nominates those that have no more than `tolerance`.
    fn move_hand(&mut self, Range { mut start, end }: Range<Point>, pass: usize, tolerance: u64) {
        let (index, hasher, search) = (&self.store.index, &self.store.shared.hasher, &mut self.room.search);
        let mut has_nominated = false;
        for _ in 0..STEP_SHARDS {
            if start >= end || has_nominated {
                break;
            }
            let (shard, range) = index.shard_and_range(start);
            search.looks += 1;
            // A shard that began before the stretch was its last owner's.
            if range.start == start && !shard.is_surely_empty() {
                let visited = index.try_lock(start).map(|mut shard| {
                    shard.outdate_copies();
                    shard.visit_items(
                        |bucket| bucket % PASSES == pass,
                        |item| {
                            let (header, hits) = (item.header(), item.header().get(HITS));
                            search.looks += 1;
                            if header.get(TICKET) != 0 {
                                return Some(header);
                            }
                            if hits <= tolerance {
                                self.local.evictor.nominate(header.id(item.slot(), hasher));
                                has_nominated = true;
                            }
                            Some(header.with(HITS, hits.saturating_sub(1)))
                        },
                    )
                });
                search.has_met_lock |= visited.is_none();
            }
            start = range.end;
        }
        self.local.evictor.move_hand(start);
    }

    /// While nothing is evicted, only this keeps dead entries from piling up in the queue. It also empties a queue
    /// that is no longer wanted. Returns whether there was anything to do.
    pub(super) fn weed_queue_step(&mut self) -> bool {
        let (evictor, is_wanted) = (&mut self.local.evictor, self.local.shared.policy.has_queue());
        if is_wanted && !evictor.is_cluttered() || !evictor.take_from_queue(&mut self.local.allocator) {
            return false;
        }
        let mut leads = Leads::new();
        while self.local.evictor.candidates().next().is_some() {
            self.prefetch_candidates(&mut leads);
            for lead in &leads {
                self.with_candidate(lead, |worker, shard, bucket, candidate| match candidate.ticket() {
                    0 => {}
                    _ if is_wanted => worker.local.evictor.queue(candidate, &mut worker.local.allocator),
                    _ => Entry::new(shard, bucket, candidate.key(), &mut worker.local).promote(),
                });
            }
        }
        true
    }
}
