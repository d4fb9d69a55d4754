//! The event for a key that is watched or sampled, and `WATCH` itself. To hear of all keys, see `listener`.
//!
//! An event is made only for a key that somebody listens to, and is delivered when its command commits, while the key
//! is still locked. A command that is undone has no events.

use foldhash::fast::FixedState;
use hashbrown::HashMap;

use super::item::Item;
use super::key::{Key, KeyId};
use crate::clock::Deadline;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    /// The key had no item, and was given one.
    Created,
    /// The item was replaced, or its value or flags changed.
    Written,
    /// Only the deadline changed.
    Retimed,
    /// Only the deadline was taken away.
    Persisted,
    Deleted,
    Expired,
    Evicted,
    Flushed,
}

impl Cause {
    /// Whether it leaves the key with an item.
    pub fn is_write(self) -> bool {
        matches!(self, Self::Created | Self::Written | Self::Retimed | Self::Persisted)
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Change {
    /// It includes the database.
    pub key: KeyId,
    pub cause: Cause,
    /// What the key holds once the command is over.
    pub after: Option<Footprint>,
    /// It tells of a write for which clients are blocked, and is no part of the sample.
    pub is_awaited: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// As if it were not compressed.
    pub memory_bytes: usize,
    pub deadline: Deadline,
}

impl Footprint {
    pub fn of(item: Item) -> Self {
        let saved_bytes =
            item.frame_info().map_or(0, |info| info.value_bytes().saturating_sub(info.compressed_bytes()));
        Self { memory_bytes: item.memory_bytes() + saved_bytes, deadline: item.deadline() }
    }
}

/// Tells whether a key has changed since some moment, even if it came and went in between.
/// Each must be handed back to [`Worker::unwatch`](super::Worker::unwatch).
#[derive(Debug)]
pub struct Watch {
    key: KeyId,
    changes: u64,
    is_waiter: bool,
}

impl Watch {
    /// It has no bytes, and is good only for a scope.
    pub fn key(&self) -> Key<'static> {
        Key { bytes: &[], id: self.key }
    }
}

#[derive(Default)]
struct Watched {
    changes: u64,
    watchers: usize,
    /// How many of those are blocked until it is written.
    waiters: usize,
}

/// The watched keys of one shard. Two keys with one id could only make a transaction retry. Ids are seeded hashes
/// already, so the map needs no seed of its own.
#[derive(Default)]
pub struct Watches(HashMap<KeyId, Watched, FixedState>);

impl Watches {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn keys(&self) -> impl Iterator<Item = KeyId> {
        self.0.keys().copied()
    }

    pub fn add(&mut self, key: KeyId, is_waiter: bool) -> Watch {
        let watched = self.0.entry(key).or_default();
        watched.watchers += 1;
        watched.waiters += usize::from(is_waiter);
        Watch { key, changes: watched.changes, is_waiter }
    }

    pub fn is_awaited(&self, key: KeyId) -> bool {
        self.0.get(&key).is_some_and(|watched| watched.waiters > 0)
    }

    pub fn remove(&mut self, watch: Watch) {
        let watched = self.0.get_mut(&watch.key).expect("a watch keeps its record");
        watched.watchers -= 1;
        watched.waiters -= usize::from(watch.is_waiter);
        if watched.watchers == 0 {
            self.0.remove(&watch.key);
        }
    }

    pub fn is_unchanged(&self, watch: &Watch) -> bool {
        self.0[&watch.key].changes == watch.changes
    }

    pub fn on_change(&mut self, change: &Change) {
        if let Some(watched) = self.0.get_mut(&change.key) {
            watched.changes += 1;
        }
    }

    /// Takes out the keys that `moves` picks.
    pub fn split_off(&mut self, moves: impl Fn(KeyId) -> bool) -> Self {
        Self(self.0.extract_if(|&key, _| moves(key)).collect())
    }
}
