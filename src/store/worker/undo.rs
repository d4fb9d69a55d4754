//! Ends a transaction by replaying its undo log, last step first. The scope's locks are still held.

use super::Worker;
use crate::store::edit::{Entry, ExtentRef, UndoStep};
use crate::store::item::header::UNDO_LOGGED;
use crate::store::item::{Extent, Header};
use crate::store::key::KeyId;
use crate::store::memory::NoRoom;
use crate::sys::slot::Slot;
use crate::sys::table::Bucket;

/// A larger log is not kept for the next transaction.
const KEPT_STEPS: usize = 1024;

impl Worker<'_> {
    /// Between the commands of a transaction, refuses to go on if it has outgrown its memory.
    #[inline]
    pub(super) fn admit_next_command(&mut self) -> Result<(), NoRoom> {
        // The log itself is not in the pool. It can name every key, but a key that comes and goes is named again.
        if self.local.undo_log_bytes() > 1 << 20 && self.local.undo_log_bytes() > self.store.memory_limit() {
            return self.local.allocator.admit(usize::MAX / 2);
        }
        self.local.allocator.admit_next_command()
    }

    /// Frees what was kept, and returns the empty log.
    pub(super) fn commit(&mut self, mut log: Vec<UndoStep>) -> Vec<UndoStep> {
        // A bit for each database that a later step has flushed, along with all that the log names in it.
        let mut flushed = 0_u16;
        while let Some(step) = log.pop() {
            let remains = move |key: KeyId| flushed >> key.db() & 1 == 0;
            match step {
                UndoStep::Created(key) if remains(key) => self.unmark(key),
                UndoStep::Changed(key, old) => {
                    self.local.allocator.free(old);
                    if remains(key) {
                        self.unmark(key);
                    }
                }
                UndoStep::Removed(_, old) => self.local.allocator.free(old),
                UndoStep::ExtentCreated(place) | UndoStep::ExtentEdited(place) if remains(place.owner) => {
                    self.commit_extent(place)
                }
                UndoStep::ExtentMoved(places) if remains(places[1].owner) => self.commit_extent(places[1]),
                UndoStep::ExtentRetired(place) if remains(place.owner) => self.free_extent(place),
                UndoStep::Flushed(flush) => {
                    flushed |= 1 << flush.db;
                    self.dispose_of(*flush);
                }
                _ => {}
            }
        }
        log.shrink_to(KEPT_STEPS);
        log
    }

    /// Puts everything back as it was, and returns the empty log.
    pub(super) fn roll_back(&mut self, mut log: Vec<UndoStep>) -> Vec<UndoStep> {
        while let Some(step) = log.pop() {
            match step {
                UndoStep::Created(key) => self.remove_logged(key),
                UndoStep::Changed(key, old) => {
                    self.remove_logged(key);
                    self.restore(key, old);
                }
                UndoStep::Removed(key, old) => self.restore(key, old),
                UndoStep::Retimed(key, deadline) => {
                    let shard = self.held.shard(&self.store.index, key.point());
                    let bucket = shard.find_by_id(key, &self.local.shared.hasher).expect("later steps are undone");
                    Entry::new(shard, bucket, key, &mut self.local).set_deadline(deadline);
                }
                UndoStep::ExtentCreated(place) => self.free_extent(place),
                UndoStep::ExtentEdited(place) => {
                    let extents = self.held.shard(&self.store.index, place.owner.point()).extents_mut();
                    extents[place.number].roll_back(&mut self.local.allocator);
                    self.local.set_owner(&mut extents[place.number], place.owner);
                }
                UndoStep::ExtentMoved(places) => {
                    let [from, to] = *places;
                    let mut extent = self.take_extent(to);
                    self.local.set_owner(&mut extent, from.owner);
                    self.held.shard(&self.store.index, from.owner.point()).extents_mut()[from.number] = extent;
                }
                UndoStep::ExtentRetired(_) => {}
                UndoStep::Flushed(flush) => self.unflush(*flush),
            }
        }
        log.shrink_to(KEPT_STEPS);
        log
    }

    /// The bucket of a logged item with this id.
    fn find_logged(&mut self, key: KeyId) -> Option<Bucket> {
        let (shard, hasher) = (self.held.shard(&self.store.index, key.point()), &self.local.shared.hasher);
        shard.find_where(key, |item| item.header().get(UNDO_LOGGED) != 0 && item.id(hasher) == key)
    }

    fn unmark(&mut self, key: KeyId) {
        if let Some(bucket) = self.find_logged(key) {
            let mut slot = self.held.shard(&self.store.index, key.point()).at(bucket);
            Header::read(&slot).with(UNDO_LOGGED, 0).write(&mut slot);
        }
    }

    /// Two keys with one id have a step each, so it does not matter which of them a step removes.
    fn remove_logged(&mut self, key: KeyId) {
        if let Some(bucket) = self.find_logged(key) {
            self.local.unlink(self.held.shard(&self.store.index, key.point()), bucket);
        }
    }

    fn restore(&mut self, key: KeyId, old: Slot) {
        let (shard, deadline) = (self.held.shard(&self.store.index, key.point()), Header::read(&old).deadline(&old));
        let bucket = self.local.link(shard, key, old);
        shard.note_deadline(bucket, deadline);
    }

    /// A later step may already have freed it.
    fn commit_extent(&mut self, place: ExtentRef) {
        let extents = self.held.shard(&self.store.index, place.owner.point()).extents_mut();
        if let Some(extent) = extents.get_mut(place.number) {
            extent.commit(&mut self.local.allocator);
        }
    }

    fn take_extent(&mut self, place: ExtentRef) -> Extent {
        let extents = self.held.shard(&self.store.index, place.owner.point()).extents_mut();
        extents.remove(place.number, &mut self.local.allocator)
    }

    fn free_extent(&mut self, place: ExtentRef) {
        let extent = self.take_extent(place);
        self.local.shared.lazy_free.free_extent(extent, &mut self.local.allocator);
    }
}
