//! Runs a command whole or not at all.
//!
//! A scope takes its locks, runs the command, and lets them go. The command may meet a *setback*: there is no room for
//! a write, or it needs a key that another worker holds. A single command meets that before it changes anything, and a
//! transaction is rolled back. The worker then mends the cause with no lock held, and runs the command again. So
//! whatever else the command does, such as writing a reply, must start afresh each time.

use std::cell::Cell;

use super::Worker;
use super::room::RoomProgress;
use crate::clock::{Deadline, Now, Reader};
use crate::store::change::{Cause, Change, Footprint};
use crate::store::edit::Local;
use crate::store::gate::Exclusive;
use crate::store::index::Locked;
use crate::store::key::{Key, KeyId};
use crate::store::usage::StoreEvent;
use crate::sys::sync::pause;

/// The most events that wait for an owner who does not take them.
const MAX_UNTAKEN_CHANGES: usize = 8192;

/// A scope with more keys or events than this leaves lists behind that are worth freeing.
const LARGE_SCOPE_ENTRIES: usize = 64;

/// What a command needs.
#[derive(Clone, Copy)]
pub struct Scope<'a> {
    keys: &'a [Key<'a>],
    is_exclusive: bool,
    is_undoable: bool,
}

impl<'a> Scope<'a> {
    /// These keys are locked, and are not evicted to make room for the command.
    pub fn keys(keys: &'a [Key<'a>]) -> Self {
        Self { keys, is_exclusive: false, is_undoable: false }
    }

    pub fn everything() -> Self {
        Self::keys(&[]).exclusive(true)
    }

    /// Nobody else works in the store meanwhile, and any key may be used.
    pub fn exclusive(self, is_exclusive: bool) -> Self {
        Self { is_exclusive, ..self }
    }

    /// For several commands together. Any of them may meet a setback, or [abort](Worker::abort).
    pub fn undoable(self) -> Self {
        Self { is_undoable: true, ..self }
    }
}

/// Why a scope has no result. It has changed nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Halt {
    /// Making room will take many steps of upkeep. Try again once [`Worker::is_making_room`] is false.
    Postponed,
    /// The transaction does not fit under the memory limit. A single command gives its own refusal.
    NoRoom,
    /// The enclosing scope has met a setback, and must end without doing any more.
    Interrupted,
}

#[derive(Default)]
pub struct ScopeState {
    is_open: bool,
    /// The running command's instant, once it has been asked for.
    instant: Cell<Option<Now>>,
    /// The command needs what only an exclusive scope can give it.
    has_conflict: bool,
    is_aborted: bool,
}

impl ScopeState {
    #[inline(always)]
    pub fn now(&self, clock: &Reader) -> Now {
        self.instant.get().unwrap_or_else(|| {
            let now = clock.now();
            self.instant.set(self.is_open.then_some(now));
            now
        })
    }
}

/// How one run of a command ended.
enum RunOutcome {
    Finished,
    Conflict,
    /// It took some pages, and was refused some more.
    Shortage {
        taken: usize,
        refused: usize,
    },
}

impl<'s> Worker<'s> {
    /// As [`Self::atomically`], for one key.
    #[inline(always)]
    pub fn with_key<C: AsMut<Self>, R>(owner: &mut C, key: &Key, mut work: impl FnMut(&mut C) -> R) -> Result<R, Halt> {
        let worker = owner.as_mut();
        let scope = Scope::keys(std::slice::from_ref(key));
        if worker.scope.is_open || worker.lane_guard.is_none() || worker.flush_at != Deadline::NEVER {
            return Self::run_slowly(owner, scope, None, work);
        }
        worker.held.hold_one(worker.lock(key.id));
        worker.scope.is_open = true;
        let result = work(owner);
        let worker = owner.as_mut();
        let local = &worker.local;
        let has_events = !local.changes.is_empty() | local.notes.is_used();
        if local.allocator.is_unsettled() | (local.crowded != 0) | has_events | worker.scope.has_conflict {
            let outcome = worker.close(scope);
            if !matches!(outcome, RunOutcome::Finished) {
                return Self::run_slowly(owner, scope, Some((result, outcome)), work);
            }
        } else {
            worker.publish_effects();
            worker.held.release_one();
            worker.scope.is_open = false;
            worker.scope.instant.set(None);
        }
        Ok(result)
    }

    /// Runs `work` at one instant, with the scope's keys locked. It may be run more than once.
    ///
    /// Inside another scope it runs once, as a part of that one, whose locks it adds to.
    #[inline]
    pub fn atomically<C: AsMut<Self>, R>(
        owner: &mut C,
        scope: Scope,
        work: impl FnMut(&mut C) -> R,
    ) -> Result<R, Halt> {
        Self::run_slowly(owner, scope, None, work)
    }

    #[inline(never)]
    fn run_slowly<C: AsMut<Self>, R>(
        owner: &mut C,
        mut scope: Scope,
        mut last_run: Option<(R, RunOutcome)>,
        mut work: impl FnMut(&mut C) -> R,
    ) -> Result<R, Halt> {
        if owner.as_mut().scope.is_open {
            owner.as_mut().widen(scope)?;
            let result = work(owner);
            return if owner.as_mut().has_setback() { Err(Halt::Interrupted) } else { Ok(result) };
        }
        Self::batch(owner, |owner| {
            loop {
                let (result, outcome) = last_run.take().unwrap_or_else(|| Self::run_once(owner, scope, &mut work));
                let worker = owner.as_mut();
                match outcome {
                    RunOutcome::Finished => return Ok(result),
                    RunOutcome::Conflict => scope.is_exclusive = true,
                    RunOutcome::Shortage { taken, refused } => {
                        let operands = scope.keys.iter().map(|key| key.id);
                        match worker.make_room(taken, refused, scope.is_undoable, operands) {
                            RoomProgress::Ready => {}
                            RoomProgress::UnderWay | RoomProgress::Blocked => return Err(Halt::Postponed),
                            RoomProgress::Impossible => {
                                worker.local.ledger.count(StoreEvent::Refused, 1);
                                return if scope.is_undoable { Err(Halt::NoRoom) } else { Ok(result) };
                            }
                        }
                    }
                }
            }
        })
    }

    fn run_once<C: AsMut<Self>, R>(owner: &mut C, scope: Scope, work: &mut impl FnMut(&mut C) -> R) -> (R, RunOutcome) {
        let exclusive = owner.as_mut().open(scope);
        let result = work(owner);
        let worker = owner.as_mut();
        let outcome = worker.end(scope);
        drop(exclusive);
        worker.settle(&outcome);
        (result, outcome)
    }

    fn open(&mut self, scope: Scope) -> Option<Exclusive<'s>> {
        let exclusive = loop {
            let exclusive = scope.is_exclusive.then(|| {
                self.lane_guard = None;
                self.store.gate.close()
            });
            if scope.is_exclusive {
                self.follow_settings();
                self.held.set_exclusive();
            } else {
                self.enter_gate();
                match scope.keys {
                    [key] => self.held.hold_one(self.lock(key.id)),
                    keys => self.held.lock_all(&self.store.index, keys.iter().map(|key| key.id.point())),
                }
            }
            self.scope.is_open = true;
            if self.flush_at == Deadline::NEVER || !self.now().has_reached(self.flush_at) {
                break exclusive;
            }
            self.unlock();
            drop(exclusive);
            self.flush_if_due();
        };
        if scope.is_undoable {
            // A key that is locked late is checked against this.
            self.now();
            self.local.replace_undo_log(Some(std::mem::take(&mut self.spare_undo_log)));
        }
        pause();
        exclusive
    }

    /// Adds a nested scope's keys to the running one's.
    #[inline]
    fn widen(&mut self, scope: Scope) -> Result<(), Halt> {
        if self.local.is_undoable() && self.admit_next_command().is_err() || self.has_setback() {
            return Err(Halt::Interrupted);
        }
        if self.held.is_exclusive() {
            return Ok(());
        }
        let mut add = |key: &Key| {
            // Others may have changed the key since this scope's instant, so that must still be the time.
            self.held.covers(key.id.point())
                || self.held.try_add(&self.store.index, key.id.point()) && self.clock.now().ms == self.now().ms
        };
        self.scope.has_conflict = scope.is_exclusive || !scope.keys.iter().all(&mut add);
        if self.scope.has_conflict { Err(Halt::Interrupted) } else { Ok(()) }
    }

    /// Whether the running scope will be run again, or given up. Nothing that it does from here on counts.
    #[inline(always)]
    pub fn has_setback(&self) -> bool {
        self.scope.has_conflict | self.scope.is_aborted | self.local.allocator.has_refused()
    }

    /// Has the running transaction rolled back when it ends. Its result stands.
    pub fn abort(&mut self) {
        assert!(self.local.is_undoable(), "only a transaction can be aborted");
        self.scope.is_aborted = true;
    }

    pub fn is_undoable(&self) -> bool {
        self.local.is_undoable()
    }

    pub fn is_alone(&self) -> bool {
        self.held.is_exclusive()
    }

    #[inline(always)]
    pub fn is_in_scope(&self) -> bool {
        self.scope.is_open
    }

    #[cold]
    fn close(&mut self, scope: Scope) -> RunOutcome {
        let outcome = self.end(scope);
        self.settle(&outcome);
        outcome
    }

    /// Commits or rolls back, and unlocks.
    fn end(&mut self, scope: Scope) -> RunOutcome {
        pause();
        if scope.keys.len().max(self.local.changes.len()) > LARGE_SCOPE_ENTRIES || self.local.undo_log_bytes() > 4096 {
            self.upkeep.note_large_scope();
        }
        let is_kept = !(scope.is_undoable && self.has_setback());
        if let Some(log) = self.local.replace_undo_log(None) {
            self.spare_undo_log = if is_kept { self.commit(log) } else { self.roll_back(log) };
        }
        if is_kept {
            self.publish_changes();
        } else {
            self.local.changes.clear();
            self.local.notes.clear();
            self.local.recorder.iter_mut().for_each(|recorder| recorder.clear());
        }
        if !self.on_commit.is_empty() {
            std::mem::take(&mut self.on_commit).into_iter().filter(|_| is_kept).for_each(|effect| effect());
        }
        let (ScopeState { has_conflict, is_aborted, .. }, (taken, refused)) = (self.unlock(), self.end_command());
        match (has_conflict, is_aborted) {
            (true, _) => RunOutcome::Conflict,
            (false, false) if refused > 0 => RunOutcome::Shortage { taken, refused },
            _ => RunOutcome::Finished,
        }
    }

    fn unlock(&mut self) -> ScopeState {
        self.held.release_all();
        std::mem::take(&mut self.scope)
    }

    /// After a command: gives back what it did not use, and gets ready for the next.
    fn settle(&mut self, outcome: &RunOutcome) {
        if matches!(outcome, RunOutcome::Finished) {
            self.restore_margin();
        }
    }

    pub(super) fn publish_changes(&mut self) {
        for at in 0..self.local.changes.len() {
            let point = self.local.changes[at].key.point();
            let shard = self.held.shard(&self.store.index, point);
            deliver(shard, &self.local, at, &mut self.changes);
        }
        self.local.changes.clear();
        self.publish_effects();
        self.tell_listeners();
    }

    /// For upkeep, which changes a shard outside any scope.
    #[inline]
    pub(super) fn publish_changes_in(&mut self, shard: &mut Locked) {
        if !self.local.changes.is_empty() {
            (0..self.local.changes.len()).for_each(|at| deliver(shard, &self.local, at, &mut self.changes));
            self.local.changes.clear();
        }
        self.publish_effects_in(shard);
        self.tell_listeners_in(shard);
    }

    /// A CAS value for an item that expired as it was stored.
    pub fn issue_cas(&mut self, key: KeyId) -> u64 {
        self.held.shard(&self.store.index, key.point()).issue_cas(&self.local.shared.next_cas.0)
    }
}

/// Gives one of the running command's events to those who listen.
fn deliver(shard: &mut Locked, local: &Local, at: usize, followed: &mut Vec<Change>) {
    let mut change = local.changes[at];
    if shard.watches().is_some() {
        shard.edit_watches(|watches| watches.on_change(&change));
        if change.cause == Cause::Written && shard.watches().is_some_and(|watches| watches.is_awaited(change.key)) {
            followed.push(Change { is_awaited: true, ..change });
        }
    }
    if change.key.bits() & local.follow_mask == 0 && followed.len() < MAX_UNTAKEN_CHANGES {
        let item = shard.find_by_id(change.key, &local.shared.hasher).map(|bucket| shard.item(bucket));
        change.after = item.map(Footprint::of);
        followed.push(change);
    }
}
