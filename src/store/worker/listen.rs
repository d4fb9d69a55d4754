//! A worker's side of the store's listeners: saying who made its changes and how, and showing them while their keys are locked.

use std::sync::Arc;

use super::Worker;
use super::held::HeldLocks;
use crate::store::change::Cause;
use crate::store::feed::Feed;
use crate::store::index::{Index, Locked};
use crate::store::item::Item;
use crate::store::key::Key;
use crate::store::listener::Items;

impl Items for Locked<'_> {
    fn item(&mut self, key: &Key) -> Option<Item<'_>> {
        self.get(key)
    }
}

impl<'s> Items for (&mut HeldLocks<'s>, &'s Index) {
    fn item(&mut self, key: &Key) -> Option<Item<'_>> {
        self.0.shard(self.1, key.id.point()).get(key)
    }
}

impl Worker<'_> {
    /// Takes up a change of the store's listeners now, and not at the next pass through the gate.
    pub fn follow_listeners(&mut self) {
        self.local.set_listeners(&self.store.settings.lock().listeners);
    }

    #[inline(always)]
    pub fn has_listeners(&self) -> bool {
        self.local.notes.are_wanted()
    }

    /// Names the author of the changes from now on. Returns the last author.
    pub fn set_author(&mut self, author: u64) -> u64 {
        self.local.notes.set_author(author)
    }

    /// Names the running scope's changes from now on.
    #[inline(always)]
    pub fn name_changes(&mut self, name: u8) {
        if self.has_listeners() && self.is_in_scope() {
            self.local.notes.begin_step(name);
        }
    }

    /// Tells the listeners once more that the running scope has written the key, with the present origin.
    pub fn note_written(&mut self, key: &Key) {
        if self.has_listeners() {
            self.local.notes.add(*key, Cause::Written);
        }
    }

    /// The feed, if the running scope's effects go there.
    pub fn feed_of_effects(&self) -> Option<Arc<Feed>> {
        self.local.recorder.as_ref().map(|_| Arc::clone(&self.local.shared.feed))
    }

    /// Has `effect` run if the running transaction commits: after the listeners, and while its keys are still locked.
    /// Outside a transaction it runs now.
    pub fn before_unlocking(&mut self, effect: impl FnOnce() + Send + 'static) {
        if self.local.is_undoable() { self.on_commit.push(Box::new(effect)) } else { effect() }
    }

    #[inline]
    pub(super) fn tell_listeners(&mut self) {
        if self.local.notes.is_used() {
            self.local.notes.tell(&mut (&mut self.held, &self.store.index));
        }
    }

    #[inline]
    pub(super) fn tell_listeners_in(&mut self, shard: &mut Locked) {
        if self.local.notes.is_used() {
            self.local.notes.tell(shard);
        }
    }
}
