//! What a worker brings to every change.

use std::sync::Arc;

use foldhash::fast::FixedState;
use hashbrown::HashSet;

use super::undo_log::UndoStep;
use crate::clock::Deadline;
use crate::store::capture::Capture;
use crate::store::cas::CasCounter;
use crate::store::change::{Cause, Change};
use crate::store::compression::{Compression, Reads};
use crate::store::count::Padded;
use crate::store::effect::{Due, EffectEncoder, Recorder};
use crate::store::eviction::{Evictor, Policy};
use crate::store::feed::Feed;
use crate::store::index::Locked;
use crate::store::item::header::UNDO_LOGGED;
use crate::store::item::{Extent, Extents, Header, Item};
use crate::store::key::{DATABASES, Hasher, Key, KeyId};
use crate::store::lazy_free::LazyFree;
use crate::store::listener::{ChangeListener, Notes};
use crate::store::memory::{Allocator, Heap};
use crate::store::sample::VictimSample;
use crate::store::usage::Ledger;
use crate::sys::slot::Slot;
use crate::sys::table::Bucket;

/// Followed keys have no more events than this in one command.
const MAX_FOLLOWED_CHANGES: usize = 4096;

/// The parts of the store that a change can reach.
#[derive(Clone)]
pub struct SharedParts {
    pub heap: Arc<Heap>,
    pub policy: Arc<Policy>,
    pub lazy_free: Arc<LazyFree>,
    pub compression: Arc<Compression>,
    pub next_cas: Arc<Padded<CasCounter>>,
    pub hasher: Hasher,
    pub feed: Arc<Feed>,
}

/// Who decides what the store holds. Unless it is the store itself, expired items are hidden and not removed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    #[default]
    Primary,
    /// It applies another store's effects, and passes them on as they came.
    Replica,
    /// It runs another program's commands, and has effects and CAS values of its own.
    Importer,
}

/// How many items were changed and added since the last batch was prefetched.
#[derive(Default)]
pub struct Writes {
    pub changed: usize,
    pub added: usize,
}

pub struct Local {
    pub allocator: Allocator,
    pub evictor: Evictor,
    pub ledger: Arc<Ledger>,
    pub victims: VictimSample,
    pub reads: Reads,
    pub shared: SharedParts,
    /// For items' times of last use.
    pub now_secs: u64,
    /// The parity of new items, and of those that the running capture has copied.
    pub(super) parity: u64,
    pub(super) capture: Option<Arc<Capture>>,
    undo_log: Option<Vec<UndoStep>>,
    undo_log_bytes: usize,
    /// Whether there is a capture or an undo log.
    pub(super) keeps_old_items: bool,
    /// The running command's events.
    pub changes: Vec<Change>,
    /// The worker's owner hears of every key whose id has none of these bits.
    pub follow_mask: u64,
    /// As `follow_mask`, but 0 while the store has listeners, which hear of every key.
    emit_mask: u64,
    pub notes: Notes,
    /// `Some` while the effects of commands are recorded for replicas.
    pub recorder: Option<Box<Recorder>>,
    pub role: Role,
    pub serves_primary: bool,
    pub writes: Writes,
    /// The keys whose blocks may still be labelled with another.
    pub renamed: HashSet<KeyId, FixedState>,
    /// A bit for each database that wants more shards, and by database how many keys were added to crowded ones.
    pub crowded: u16,
    pub crowding: [u32; DATABASES],
}

impl Local {
    pub fn new(shared: SharedParts, ledger: Arc<Ledger>) -> Self {
        Self {
            allocator: Allocator::new(Arc::clone(&shared.heap), Arc::clone(ledger.memory())),
            evictor: Evictor::new(Arc::clone(&shared.policy)),
            ledger,
            victims: VictimSample::default(),
            reads: Reads::default(),
            shared,
            now_secs: 0,
            parity: 0,
            capture: None,
            undo_log: None,
            undo_log_bytes: 0,
            keeps_old_items: false,
            changes: Vec::with_capacity(64),
            follow_mask: u64::MAX,
            emit_mask: u64::MAX,
            notes: Notes::default(),
            recorder: None,
            role: Role::Primary,
            serves_primary: false,
            writes: Writes::default(),
            renamed: HashSet::default(),
            crowded: 0,
            crowding: [0; DATABASES],
        }
    }

    pub fn capture(&self) -> Option<&Arc<Capture>> {
        self.capture.as_ref()
    }

    /// The capture, unless it has copied everything.
    pub fn running_capture(&self) -> Option<&Arc<Capture>> {
        self.capture().filter(|capture| !capture.is_finished())
    }

    pub fn set_capture(&mut self, capture: Option<Arc<Capture>>, parity: u64) {
        (self.capture, self.parity) = (capture, parity);
        self.keeps_old_items = self.capture.is_some() || self.undo_log.is_some();
    }

    pub fn set_role(&mut self, role: Role, effects: Option<EffectEncoder>, most_bytes: usize) {
        self.role = role;
        match effects.filter(|_| role != Role::Replica) {
            Some(encode) => {
                self.recorder.get_or_insert_with(|| Recorder::new(encode).into()).set_most_bytes(most_bytes)
            }
            None => self.recorder = None,
        }
    }

    /// Has the key's item sent to replicas when the command ends.
    #[inline(always)]
    pub fn mark(&mut self, key: KeyId, due: Due) {
        if let Some(recorder) = &mut self.recorder {
            recorder.mark(key, due);
        }
    }

    #[inline(always)]
    pub fn is_undoable(&self) -> bool {
        self.undo_log.is_some()
    }

    /// Starts or ends an undo log, and returns the old one.
    pub fn replace_undo_log(&mut self, log: Option<Vec<UndoStep>>) -> Option<Vec<UndoStep>> {
        self.keeps_old_items = self.capture.is_some() || log.is_some();
        self.undo_log_bytes = 0;
        std::mem::replace(&mut self.undo_log, log)
    }

    /// It includes the notes for listeners, which also last as long as the transaction.
    pub fn undo_log_bytes(&self) -> usize {
        self.undo_log_bytes + self.notes.heap_bytes()
    }

    /// Does nothing outside a transaction.
    #[inline]
    pub fn log(&mut self, step: impl FnOnce() -> UndoStep) {
        if let Some(log) = &mut self.undo_log {
            let step = step();
            self.undo_log_bytes += step.heap_bytes();
            log.push(step);
        }
    }

    /// Gives an item that is about to change to the capture and the undo log, if they have yet to get it.
    #[inline(never)]
    pub(super) fn keep_old_item(&mut self, key: KeyId, slot: &mut [u8], extents: &Extents) {
        self.capture_item(slot, extents);
        if self.is_unlogged(Header::read(slot)) {
            let mut copy = self.allocator.allocate(slot.len());
            copy.copy_from_slice(slot);
            self.allocator.retain(slot.len());
            self.log(|| UndoStep::Changed(key, copy));
            Header::read(slot).with(UNDO_LOGGED, 1).write(slot);
        }
    }

    #[inline]
    pub(super) fn is_unlogged(&self, header: Header) -> bool {
        self.is_undoable() && header.get(UNDO_LOGGED) == 0
    }

    #[inline]
    pub(super) fn capture_item(&self, slot: &mut [u8], extents: &Extents) {
        if let Some(capture) = self.capture.as_ref().filter(|capture| capture.lacks(Header::read(slot))) {
            capture.preserve(Item::new(slot, extents)).write(slot);
        }
    }

    pub fn follow(&mut self, mask: u64) {
        (self.follow_mask, self.emit_mask) = (mask, if self.notes.are_wanted() { 0 } else { mask });
    }

    pub fn set_listeners(&mut self, listeners: &Vec<Arc<dyn ChangeListener>>) {
        self.notes.listeners.clone_from(listeners);
        self.follow(self.follow_mask);
    }

    /// Whether a change of the key has to be announced.
    #[inline(always)]
    pub(super) fn is_heard(&self, key: KeyId, is_watched: bool) -> bool {
        is_watched || key.bits() & self.emit_mask == 0
    }

    #[cold]
    #[inline(never)]
    pub(super) fn announce_item(&mut self, id: KeyId, item: Item, cause: Cause, is_watched: bool) {
        let bytes = if self.notes.are_wanted() { item.key() } else { Default::default() };
        self.announce(Key { bytes: &bytes, id }, cause, is_watched);
    }

    #[cold]
    #[inline(never)]
    pub(super) fn announce(&mut self, key: Key, cause: Cause, is_watched: bool) {
        if self.notes.are_wanted() {
            self.notes.add(key, cause);
        }
        if is_watched || key.id.bits() & self.follow_mask == 0 {
            // A sampled key counts once for a command, however the command writes it.
            self.push_change(key.id, if cause.is_write() { Cause::Written } else { cause }, is_watched);
        }
    }

    pub fn push_change(&mut self, key: KeyId, cause: Cause, is_watched: bool) {
        let is_repeat = self.changes.last().is_some_and(|last| (last.key, last.cause) == (key, cause));
        if !is_repeat && (is_watched || self.changes.len() < MAX_FOLLOWED_CHANGES) {
            if self.changes.len() == self.changes.capacity() && self.changes.len() >= MAX_FOLLOWED_CHANGES {
                // A script can go round the same watched keys for ever.
                self.changes.sort_by_key(|change| (change.key, change.cause as u8));
                self.changes.dedup_by_key(|change| (change.key, change.cause));
                self.changes.reserve(self.changes.len());
            }
            self.changes.push(Change { key, cause, after: None, is_awaited: false });
        }
    }

    /// Call it for each read, so that a compressed string that is much read goes back to plain.
    #[inline(always)]
    pub fn note_read(&mut self, key: KeyId, item: Item) {
        if self.reads.wants() {
            self.reads.sample(key, item, self.shared.compression.heat.get());
        }
    }

    pub fn set_owner(&mut self, extent: &mut Extent, owner: KeyId) {
        if !extent.set_owner(owner) {
            self.renamed.insert(owner);
        }
    }

    /// Counts an item that comes, or with a `sign` of -1 one that goes.
    #[inline(always)]
    pub(super) fn count_item(&mut self, header: Header, deadline: Deadline, sign: i64) {
        self.ledger.count_keys(header.db(), sign);
        self.ledger.count_deadline(header.db(), deadline, sign);
        self.evictor.count_items(sign as isize);
    }

    /// Adds a whole item to its shard, and tells nobody. Returns its bucket.
    #[inline(always)]
    pub fn link(&mut self, shard: &mut Locked, key: KeyId, slot: Slot) -> Bucket {
        let header = Header::read(&slot);
        self.count_item(header, header.deadline(&slot), 1);
        self.ledger.count_compressed(header, &slot, 1);
        self.writes.added += 1;
        let bucket = shard.insert(key, slot, &self.shared.hasher, &mut self.allocator);
        if shard.is_crowded() {
            self.crowded |= 1 << key.db();
            self.crowding[usize::from(key.db())] += 1;
        }
        bucket
    }

    /// Removes an item but not its extents, and tells nobody.
    pub fn unlink(&mut self, shard: &mut Locked, bucket: Bucket) {
        let mut found = shard.at(bucket);
        found.advance_version();
        self.count_item(found.item().header(), found.item().deadline(), -1);
        self.ledger.count_compressed(found.item().header(), &found, -1);
        let slot = found.remove(&self.shared.hasher, &mut self.allocator);
        self.allocator.free(slot);
    }
}
