//! Tells whether a key has changed since some moment, even if it came and went in between.

use hashbrown::HashMap;

use super::key::{Hint, Key};
use super::shard::Shard;

/// A claim on a watched key. Each must be handed back to [`Shard::unwatch`].
#[derive(Debug)]
pub struct Watch {
    db: u8,
    hash: u64,
    version: u64,
}

impl Watch {
    /// A key that leads to the shard which has this watch.
    pub fn locator(&self) -> Key<'static> {
        Key { bytes: &[], hash: self.hash, db: self.db, hint: Hint::NONE }
    }
}

struct Watched {
    version: u64,
    watchers: usize,
}

/// Keys are known by their 64-bit hash. A collision could only make a transaction retry.
#[derive(Default)]
pub struct Watches(HashMap<(u8, u64), Watched>);

impl Watches {
    #[inline(always)]
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    #[inline]
    pub fn touch(&mut self, db: u8, hash: u64) {
        if !self.is_empty()
            && let Some(watched) = self.0.get_mut(&(db, hash))
        {
            watched.version += 1;
        }
    }
}

impl Shard {
    pub fn watch(&mut self, key: &Key) -> Watch {
        // An item that has already expired goes now, so that its removal is not taken for a change.
        self.entry(key);
        let watched = self.watches.0.entry((key.db, key.hash)).or_insert(Watched { version: 0, watchers: 0 });
        watched.watchers += 1;
        Watch { db: key.db, hash: key.hash, version: watched.version }
    }

    /// Ends a watch, and returns whether the key was left unchanged throughout.
    pub fn unwatch(&mut self, watch: Watch) -> bool {
        let expired = self.find_by_hash(watch.db, watch.hash).is_some_and(|item| self.has_expired(&item));
        let id = (watch.db, watch.hash);
        let watched = self.watches.0.get_mut(&id).expect("a watch keeps its record");
        let unchanged = watched.version == watch.version && !expired;
        watched.watchers -= 1;
        if watched.watchers == 0 {
            self.watches.0.remove(&id);
            if self.watches.is_empty() {
                self.watches.0.shrink_to(16);
            }
        }
        unchanged
    }

    /// Marks as changed the watched keys that exist in a database about to be flushed.
    pub(super) fn break_watches_in(&mut self, flushed: usize) {
        let mut watches = std::mem::take(&mut self.watches);
        for (&(db, hash), watched) in &mut watches.0 {
            watched.version += u64::from(usize::from(db) == flushed && self.find_by_hash(db, hash).is_some());
        }
        self.watches = watches;
    }

    fn find_by_hash(&self, db: u8, hash: u64) -> Option<super::Item<'_>> {
        let index = &self.databases[usize::from(db)].index;
        index.find(hash, |slot| self.hasher.of_item(self.slots.get(slot)) == hash).map(|slot| self.item(slot))
    }
}
