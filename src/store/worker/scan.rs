//! Walks a database a shard at a time.
//!
//! A cursor is a position. Keys never change position, so a walk meets every key that was present throughout exactly
//! once, whatever splits or moves meanwhile.

use std::ops::Range;

use super::{Halt, Scope, Worker};
use crate::clock::{Deadline, Now};
use crate::store::index::{Index, Locked, Stamp};
use crate::store::item::Item;
use crate::store::key::{Hasher, Key, KeyId, POSITIONS, Point};

/// The most keys in a small shard, and in all those that one step takes.
const SMALL_SHARD_KEYS: usize = 8;
const SMALL_SHARDS_KEYS: usize = 256;

/// The ids of the last shard that was walked in part, in the order of their positions. Sorting them again for every
/// few keys would take far longer than the walk.
#[derive(Default)]
pub struct SortedIds<'s> {
    ids: Vec<KeyId>,
    stamp: Option<Stamp<'s>>,
}

/// Reading the clock costs more than walking a shard with few keys, so it waits for an item that has a deadline.
#[inline(always)]
fn is_live(item: &Item, now: impl FnOnce() -> Now) -> bool {
    item.deadline() == Deadline::NEVER || !now().has_reached(item.deadline())
}

/// Goes on through shards that have few keys, for which a scope each would cost more than the keys do. It stops at one
/// that is larger or in use, or after `budget` keys, and returns where that is.
fn visit_small_shards(
    index: &Index,
    Range { mut start, end }: Range<Point>,
    mut budget: usize,
    mut visit: impl FnMut(Item),
) -> Point {
    while budget > 0 {
        start = index.skip_empty(start..end);
        let is_small = |shard: &Locked| shard.start() == start && shard.len() <= budget.min(SMALL_SHARD_KEYS);
        let Some(shard) = (start < end).then(|| index.try_lock(start)).flatten().filter(is_small) else { break };
        shard.items().for_each(&mut visit);
        (start, budget) = (shard.end(), budget - shard.len().max(1));
    }
    start
}

impl<'s> Worker<'s> {
    /// Runs `work` on the shard that covers a point, as a part of the running scope or else in one of its own.
    fn with_shard<R>(&mut self, point: Point, mut work: impl FnMut(&mut Self, Point) -> R) -> Result<R, Halt> {
        if self.is_in_scope() {
            return Self::atomically(self, Scope::everything(), |worker| work(worker, point));
        }
        Self::with_key(self, &Key { bytes: &[], id: KeyId::at(point) }, |worker| work(worker, point))
    }

    /// It enters the gate first. Otherwise it could see the empty shards of a flush that is later undone.
    fn next_occupied(&mut self, from: Point, end: Point) -> Option<Point> {
        let skip = |worker: &mut Self| worker.store.index.skip_empty(from..end);
        let enter_and_skip = |worker: &mut Self| {
            worker.enter_gate();
            skip(worker)
        };
        Some(if self.is_in_scope() { skip(self) } else { Self::batch(self, enter_and_skip) })
            .filter(|&point| point < end)
    }

    /// Visits unexpired items from `cursor` on: about `most` of them, and at most one large shard's or a few small ones'. Returns the next cursor.
    /// A walk starts at 0 and is over when 0 comes back. Any number is a safe cursor.
    pub fn scan(&mut self, db: u8, cursor: u64, most: usize, mut visit: impl FnMut(Item)) -> Result<u64, Halt> {
        self.need_everything_if_in_scope()?;
        let end = Point::new(db, POSITIONS);
        let Some(from) = self.next_occupied(Point::new(db, cursor.min(POSITIONS)), end) else { return Ok(0) };
        let next = self.with_shard(from, |worker, from| {
            let is_live = |item: &Item| is_live(item, || worker.scope.now(&worker.clock));
            let shard = worker.held.shard(&worker.store.index, from);
            let mut visit = |item: Item| {
                if is_live(&item) {
                    visit(item);
                }
                Some(item.header())
            };
            if from == shard.start() && shard.len() <= most {
                let (index, budget) = (&worker.store.index, most.min(SMALL_SHARDS_KEYS).saturating_sub(shard.len()));
                shard.visit_items(&mut visit);
                return visit_small_shards(index, shard.end()..end, budget, |item| _ = visit(item));
            }
            let hasher = &worker.store.shared.hasher;
            let ids = worker.scanned.ids_of(shard, hasher);
            let ids = &ids[ids.partition_point(|id| id.point() < from)..];
            // Keys at one position stay together.
            let last = ids.get(most.max(1) - 1).map(|id| id.point());
            let (wanted, rest) = ids.split_at(ids.partition_point(|id| last.is_none_or(|last| id.point() <= last)));
            for &id in wanted {
                // Two keys may have one id, so the search goes on to its end.
                shard.find_where(id, |item| item.header().id(item.slot(), hasher) == id && visit(item).is_none());
            }
            rest.first().map_or(shard.end(), |id| id.point())
        })?;
        Ok(if next < end { next.position() } else { 0 })
    }

    /// A walk passes over empty shards without locking them. A scope must see one instant, so it then needs the whole store.
    fn need_everything_if_in_scope(&mut self) -> Result<(), Halt> {
        if self.is_in_scope() { Self::atomically(self, Scope::everything(), |_| ()) } else { Ok(()) }
    }

    /// Some key of the database, chosen by `random`.
    pub fn random_key(&mut self, db: u8, random: u64) -> Result<Option<Vec<u8>>, Halt> {
        self.need_everything_if_in_scope()?;
        let (start, middle) = (Point::new(db, 0), Point::new(db, random % POSITIONS));
        for (mut from, end) in [(middle, Point::new(db, POSITIONS)), (start, middle)] {
            while let Some(point) = self.next_occupied(from, end) {
                let key;
                (key, from) = self.with_shard(point, |worker, point| {
                    let is_live = |item: &Item| is_live(item, || worker.scope.now(&worker.clock));
                    let shard = worker.held.shard(&worker.store.index, point);
                    let item = shard.items_from((random >> 40) as usize).find(is_live);
                    (item.map(|item| item.key().into_owned()), shard.end())
                })?;
                if key.is_some() {
                    return Ok(key);
                }
            }
        }
        Ok(None)
    }
}

impl<'s> SortedIds<'s> {
    /// Some of them may have gone since.
    fn ids_of(&mut self, shard: &mut Locked<'s>, hasher: &Hasher) -> &[KeyId] {
        if !self.stamp.is_some_and(|earlier| shard.stamp().has_no_key_beyond(earlier)) {
            self.ids.clear();
            shard.visit_items(|item| {
                self.ids.push(item.header().id(item.slot(), hasher));
                Some(item.header())
            });
            self.ids.sort_unstable_by_key(|id| (id.point(), *id));
            self.ids.dedup();
            self.stamp = Some(shard.stamp());
        }
        &self.ids
    }
}
