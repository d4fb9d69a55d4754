//! Moves the hand over the index, and evicts the victims that the policy names. A shard that is in use is passed over.

use super::Worker;
use crate::clock::Deadline;
use crate::store::edit::Entry;
use crate::store::eviction::rules::{Epoch, EvictionState, RentOutcome};
use crate::store::eviction::{PASSES, Stretch};
use crate::store::item::Item;
use crate::store::key::{KeyId, Point};
use crate::store::memory::WhenFull;
use crate::sys::table::Bucket;

/// A step ends once it has freed this much. The victims may be far larger than the write, so their bytes count.
const STEP_BYTES: usize = 2048;
/// An urgent search charges one more credit each time that it has looked at this many items in vain, or made a lap.
const LOOKS_PER_SURCHARGE: usize = 1024;
/// After a lap, or this many items, of which all were young, the oldest lose their protection. One database's items
/// say nothing of another's, so with several it also takes a whole pass.
const MOST_YOUNG_LOOKS: usize = 64 << 10;
/// A search gives up after this many laps, which are enough for every item to come of age.
const MOST_LAPS: usize = 10;
/// The most shards with no victim that the hand visits in one step.
const STEP_SHARDS: usize = 16;
/// A visit takes as long as skipping this many shards by their hints.
const SKIPS_PER_VISIT: usize = 16;
/// A shard's items with a deadline are sparse if one pass over it meets fewer than this many.
const SPARSE_ITEMS: usize = 4;
/// A table up to this size is visited whole in one pass, since its lock would cost more than an eighth of its items.
const SMALL_TABLE_BUCKETS: usize = 64;
/// A sample of the items with a deadline ends at the first number of them, or after shards that hold the second number
/// of items in all.
const SAMPLED_ITEMS: (usize, usize) = (4096, 64 << 10);

/// The search for the next victim.
#[derive(Default)]
pub struct VictimSearch {
    /// Sorted: the keys of the commands that the room is for.
    spared: Vec<KeyId>,
    /// Since the last victim: the shards and evictable items looked at, the items of this database alone, and whether
    /// any shard was in use.
    looks: usize,
    item_looks: usize,
    has_met_lock: bool,
    /// Those of `looks` that came after the last item that was past its youth and paid its rent.
    young_looks: usize,
    /// How many passes have ended during those.
    young_passes: usize,
    /// The oldest young item among them: the epoch in which it was seen, and how many it had left.
    oldest: Option<(Epoch, u8)>,
    /// The database and the pass of the last stretch.
    db: u8,
    pass: usize,
}

/// The items that could not pay, all in one shard. Each is checked again when its turn comes.
#[derive(Default)]
pub struct Victims {
    shard: Point,
    buckets: Vec<Bucket>,
}

/// Why a search found nothing.
pub enum Stuck {
    /// Some shards were in use.
    OnLocks,
    /// Only the keys of the waiting commands are left. From now on those may be evicted too.
    OnOperands,
    Empty,
}

impl VictimSearch {
    pub fn spare(&mut self, keys: impl Iterator<Item = KeyId>) {
        self.spared.extend(keys);
        self.spared.sort_unstable();
    }

    fn follow(&mut self, stretch: &Stretch) {
        let db = stretch.points.start.db();
        if std::mem::replace(&mut self.db, db) != db {
            self.item_looks = 0;
        }
        let is_new_pass = std::mem::replace(&mut self.pass, stretch.pass) != stretch.pass;
        self.young_passes = if self.young_looks == 0 { 0 } else { self.young_passes + usize::from(is_new_pass) };
    }

    pub fn start_again(&mut self) -> Stuck {
        (self.looks, self.item_looks, self.young_looks) = (0, 0, 0);
        if std::mem::take(&mut self.has_met_lock) {
            Stuck::OnLocks
        } else if std::mem::take(&mut self.spared).is_empty() {
            Stuck::Empty
        } else {
            Stuck::OnOperands
        }
    }
}

#[inline(always)]
fn is_evictable(item: Item, when_full: WhenFull) -> bool {
    when_full == WhenFull::Evict || when_full == WhenFull::EvictExpiring && item.deadline() != Deadline::NEVER
}

#[inline(always)]
fn phase_of(number: u64) -> u32 {
    (number.wrapping_mul(0xd6e8_feb8_6659_fd93) >> 32) as u32
}

impl Worker<'_> {
    /// Does a bounded part of the search. Returns false once it has looked everywhere several times in vain.
    /// If it `is_urgent`, it takes recently used items rather than go on looking for long.
    pub(super) fn evict_step(&mut self, is_urgent: bool) -> bool {
        if !self.room.victims.buckets.is_empty() {
            self.evict_victims();
            return true;
        }
        let VictimSearch { looks, item_looks, young_looks, .. } = self.room.search;
        if looks > MOST_LAPS * LOOKS_PER_SURCHARGE && looks > MOST_LAPS * (self.lap_looks() + LOOKS_PER_SURCHARGE) {
            if !self.is_making_room() {
                self.room.search.start_again();
            }
            return false;
        }
        if young_looks > STEP_SHARDS && self.are_all_young() {
            self.room.search.young_looks = 0;
            if let Some((epoch, epochs)) = self.room.search.oldest.take() {
                self.local.evictor.end_epochs(epoch, epochs);
            }
        }
        let is_long = is_urgent && looks >= LOOKS_PER_SURCHARGE.min(self.local.evictor.items());
        let surcharge = if is_long { (item_looks / LOOKS_PER_SURCHARGE).max(looks / self.lap_looks()) } else { 0 };
        self.move_hand(surcharge.try_into().unwrap_or(u8::MAX));
        true
    }

    fn are_all_young(&self) -> bool {
        let VictimSearch { young_looks, young_passes, .. } = self.room.search;
        let is_fair_sample = || young_passes >= 2 || self.store.index.databases_in_use().is_power_of_two();
        young_looks > self.lap_looks() || young_looks > MOST_YOUNG_LOOKS && is_fair_sample()
    }

    fn lap_looks(&self) -> usize {
        let items = match self.local.allocator.when_full() {
            WhenFull::Evict => self.local.evictor.items(),
            WhenFull::EvictExpiring | WhenFull::Refuse => self.expiring_items(),
        };
        items + PASSES * self.store.index.shard_count()
    }

    fn expiring_items(&self) -> usize {
        self.store.databases_in_use().map(|db| self.store.counts(db).expiring()).sum()
    }

    fn evict_victims(&mut self) {
        let (victims, search) = (&mut self.room.victims, &mut self.room.search);
        let Some(mut shard) = self.store.index.try_lock(victims.shard) else {
            search.has_met_lock = true;
            return victims.buckets.clear();
        };
        let (now, when_full, mut freed) = (self.clock.now(), self.local.allocator.when_full(), 0);
        while freed < STEP_BYTES
            && let Some(bucket) = victims.buckets.pop()
        {
            let is_victim =
                |item: &Item| item.header().eviction_state().has_no_credit() && is_evictable(*item, when_full);
            let Some(item) = shard.guessed(bucket).filter(is_victim) else { continue };
            let key = item.id(&self.local.shared.hasher);
            let (bytes, idle_secs) = (item.memory_bytes(), item.idle_secs(now));
            if now.has_reached(item.deadline()) {
                Entry::new(&mut shard, bucket, key, &mut self.local).expire();
            } else if search.spared.binary_search(&key).is_err() {
                Entry::new(&mut shard, bucket, key, &mut self.local).evict(idle_secs);
            } else {
                continue;
            }
            freed += bytes;
            (search.looks, search.item_looks, search.young_looks, search.has_met_lock) = (0, 0, 0, false);
        }
        self.publish_changes_in(&mut shard);
    }

    /// Collects the rent, and `surcharge` more, until it has passed a shard with victims.
    fn move_hand(&mut self, surcharge: u8) {
        let (index, search, victims) = (&self.store.index, &mut self.room.search, &mut self.room.victims);
        let (stretch, when_full) =
            (self.local.evictor.stretch(index.databases_in_use()), self.local.allocator.when_full());
        search.follow(&stretch);
        let (mut next, mut work, only_expiring) = (stretch.points.start, 0, when_full != WhenFull::Evict);
        while work < STEP_SHARDS * SKIPS_PER_VISIT && next < stretch.points.end && victims.buckets.is_empty() {
            let (shard, range) = index.shard_and_range(next);
            let has_none = shard.is_surely_empty() || only_expiring && shard.earliest() == Deadline::NEVER;
            let (part, parts) = match shard.buckets() {
                ..=SMALL_TABLE_BUCKETS => (stretch.pass ^ ((phase_of(next.0) >> 29) as usize % PASSES), 1),
                _ => (stretch.pass, PASSES),
            };
            let (mut looks, mut has_paid) = (1, false);
            // A shard that starts before this stretch belongs to the stretch before it.
            let is_due = range.start == next && !has_none && part < parts;
            work += if is_due { SKIPS_PER_VISIT } else { 1 };
            if is_due {
                let visited = index.try_lock(next).map(|mut shard| {
                    let (epoch, mut hand_counts) =
                        (self.local.shared.policy.epoch(), *self.local.evictor.hand_counts());
                    let known = search.oldest.filter(|&(seen, _)| seen == epoch && search.young_looks > 0);
                    let mut fewest_epochs = known.map_or(u8::MAX, |(_, epochs)| epochs);
                    shard.outdate_copies();
                    shard.visit_part(part, parts, only_expiring, |item, bucket| {
                        let header = item.header();
                        if !is_evictable(item, when_full) {
                            return header;
                        }
                        looks += 1;
                        let facts =
                            (header.eviction_state(), item.memory_bytes(), phase_of(next.0 + bucket.index() as u64));
                        match stretch.terms.collect(facts, epoch, surcharge, &mut hand_counts) {
                            RentOutcome::Young { epochs } => {
                                fewest_epochs = fewest_epochs.min(epochs);
                                header
                            }
                            RentOutcome::Stays(state) => {
                                has_paid = true;
                                header.with_eviction_state(state)
                            }
                            RentOutcome::Victim => {
                                victims.buckets.push(bucket);
                                header.with_eviction_state(EvictionState::default())
                            }
                        }
                    });
                    if only_expiring && part == 0 && looks <= SPARSE_ITEMS {
                        shard.mark_untimed_runs();
                    }
                    (*self.local.evictor.hand_counts(), victims.shard) = (hand_counts, next);
                    search.oldest = (fewest_epochs != u8::MAX).then_some((epoch, fewest_epochs));
                });
                search.has_met_lock |= visited.is_none();
            }
            (search.looks, search.item_looks) = (search.looks + looks, search.item_looks + looks - 1);
            (search.young_looks, search.young_passes) =
                if has_paid { (0, 0) } else { (search.young_looks + looks, search.young_passes) };
            next = range.end;
        }
        victims.buckets.iter().take(32).for_each(|bucket| bucket.span().prefetch_to_reuse());
        self.local.evictor.move_hand(next);
    }

    /// Whether the items with a deadline take at least this much memory. If they are many, it judges by a sample.
    pub(super) fn expiring_items_reach(&self, wanted_bytes: usize) -> bool {
        let (index, mut found, mut bytes, mut looks) = (&self.store.index, 0, 0, 0);
        let databases = self.store.databases_in_use().filter(|&db| self.store.counts(db).expiring() > 0);
        let shards = databases.flat_map(|db| index.shards_of(db));
        let timed = shards.filter(|(shard, _)| shard.earliest() != Deadline::NEVER);
        for shard in timed.filter_map(|(_, start)| index.try_lock(start)) {
            for item in shard.expiring_items() {
                (found, bytes) = (found + 1, bytes + item.memory_bytes());
                if bytes >= wanted_bytes {
                    return true;
                }
            }
            looks += shard.len();
            if found >= SAMPLED_ITEMS.0 || found > 0 && looks >= SAMPLED_ITEMS.1 {
                break;
            }
        }
        // If all of them are locked, their size is unknown, and a write must not be refused for that.
        bytes.checked_div(found).is_none_or(|mean| (mean + 1).saturating_mul(self.expiring_items()) >= wanted_bytes)
    }
}
