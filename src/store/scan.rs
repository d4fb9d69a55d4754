//! Walks the keyspace a table at a time.
//!
//! A cursor is a shard and a hash position. Keys never change position, so a walk meets every key that was
//! present throughout exactly once, whatever splits, merges or moves meanwhile.

use super::access::Access;
use super::index::{POSITIONS, with_prefetch};
use super::item::Item;
use super::key::position;

impl Access<'_> {
    /// Visits up to a few thousand unexpired items from `cursor` on, and returns the next cursor.
    /// A walk starts at 0 and is over when 0 comes back. Any number is a safe cursor.
    pub fn scan(&mut self, db: u8, cursor: u64, visit: impl FnMut(Item)) -> u64 {
        self.scan_some(db, cursor, usize::MAX, visit)
    }

    /// As [`Self::scan`], but stops after about `most` items.
    pub fn scan_some(&mut self, db: u8, cursor: u64, most: usize, mut visit: impl FnMut(Item)) -> u64 {
        let (number, from) = (cursor / POSITIONS, cursor % POSITIONS);
        let shards = self.store().shard_count() as u64;
        if number >= shards {
            return 0;
        }
        let shard = &*self.shard_at(number as usize);
        let (entries, covered) = shard.databases[usize::from(db)].index.table_at(from);
        let items = with_prefetch(&entries, &shard.slots).map(|slot| shard.item(slot));
        let live = items.filter(|item| !shard.has_expired(item));
        let mut end = covered.end;
        if from == covered.start && entries.len() <= most {
            live.for_each(visit);
        } else {
            let placed = live.map(|item| (u64::from(position(shard.hasher.of_item(item.bytes))), item));
            let mut ahead: Vec<_> = placed.filter(|&(at, _)| at >= from).collect();
            if ahead.len() > most {
                end = ahead.select_nth_unstable_by_key(most, |&(at, _)| at).1.0.max(from + 1);
            }
            ahead.into_iter().filter(|&(at, _)| at < end).for_each(|(_, item)| visit(item));
        }
        (number * POSITIONS + end) % (shards * POSITIONS)
    }

    /// Some key of the database, chosen by `random`.
    pub fn random_key(&mut self, db: u8, random: u64) -> Option<Vec<u8>> {
        let shards = self.store().shard_count() as u64;
        let (mut cursor, mut passed) = (random % (shards * POSITIONS), 0);
        while passed < shards * POSITIONS {
            let shard = &*self.shard_at((cursor / POSITIONS) as usize);
            let (entries, covered) = shard.databases[usize::from(db)].index.table_at(cursor % POSITIONS);
            let (before, after) = entries.split_at((random >> 40) as usize % entries.len().max(1));
            let mut items = after.iter().chain(before).map(|&entry| shard.item(super::slots::Slot(entry)));
            if let Some(item) = items.find(|item| !shard.has_expired(item)) {
                return Some(item.key().into_owned());
            }
            passed += covered.end - covered.start;
            cursor = (cursor / POSITIONS * POSITIONS + covered.end) % (shards * POSITIONS);
        }
        None
    }
}
