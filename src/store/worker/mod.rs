//! One thread's way into the store.
//!
//! Every command runs in a scope, which holds its locks and fixes its instant: see `scope`. Reads of strings have a
//! shorter path, in `read`. Nothing is evicted or moved inside a scope. Between scopes a worker makes room, with no
//! lock held, and never waits for a lock in doing so.

mod check;
mod compact;
mod compress;
mod evict;
mod expire;
mod feeding;
mod flush;
mod held;
mod hot;
mod importing;
mod keys;
mod listen;
mod prefetch;
mod read;
mod relabel;
mod room;
mod saving;
mod scan;
mod scope;
mod survey;
mod undo;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

pub use prefetch::PREFETCH_KEYS;
pub use scope::{Halt, Scope};
pub use survey::SurveyCursor;
pub use upkeep::Upkeep;

use super::change::{Change, Watch};
use super::edit::{Local, Role};
use super::gate::LaneGuard;
use super::key::KeyId;
use super::shared::Store;
use crate::clock::{Clock, Deadline, Now, Reader};

pub struct Worker<'s> {
    store: &'s Store,
    local: Local,
    held: held::HeldLocks<'s>,
    scope: scope::ScopeState,
    clock: Reader,
    lane: usize,
    lane_guard: Option<LaneGuard<'s>>,
    /// Whether the lane is kept from one command to the next.
    is_in_batch: bool,
    /// The store's settings as of this version, apart from those in `local`.
    settings_version: u64,
    flush_at: Deadline,
    /// The events of finished commands, for the worker's owner.
    changes: Vec<Change>,
    /// What the running transaction does if it commits.
    on_commit: Vec<Box<dyn FnOnce() + Send>>,
    /// Watches that are over, and that their shards have yet to hear of.
    ended_watches: Vec<Watch>,
    to_relabel: Vec<KeyId>,
    hot: hot::HotCopies<'s>,
    reads: read::State<'s>,
    prefetched: prefetch::Prefetched<'s>,
    room: room::RoomState,
    compressing: compress::CompressionWork,
    scanned: scan::SortedIds<'s>,
    /// Kept between transactions for its capacity.
    spare_undo_log: Vec<super::edit::UndoStep>,
    upkeep: upkeep::UpkeepState,
}

impl AsMut<Self> for Worker<'_> {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Self {
        self
    }
}

impl<'s> Worker<'s> {
    /// A store has room for a worker for each of its loops, and a few more.
    pub fn new(store: &'s Store, clock: &Arc<Clock>) -> Self {
        let lane = store.lanes_in_use.iter().position(|in_use| !in_use.swap(true, Acquire));
        let lane = lane.expect("the store has a lane for each worker");
        let mut worker = Self {
            store,
            local: Local::new(store.shared.clone(), Arc::clone(&store.ledgers[lane])),
            held: held::HeldLocks::default(),
            scope: scope::ScopeState::default(),
            clock: Reader::new(clock),
            lane,
            lane_guard: None,
            is_in_batch: false,
            settings_version: u64::MAX,
            flush_at: Deadline::NEVER,
            changes: Vec::with_capacity(64),
            on_commit: Vec::new(),
            ended_watches: Vec::new(),
            to_relabel: Vec::new(),
            hot: hot::HotCopies::default(),
            reads: read::State::default(),
            prefetched: prefetch::Prefetched::default(),
            room: room::RoomState::default(),
            compressing: compress::CompressionWork::default(),
            scanned: scan::SortedIds::default(),
            spare_undo_log: Vec::new(),
            upkeep: upkeep::UpkeepState::default(),
        };
        worker.follow_settings();
        worker
    }

    #[inline(always)]
    pub fn store(&self) -> &'s Store {
        self.store
    }

    /// In a scope, the command's instant. It is read when first asked for, and so after the locks were taken.
    #[inline(always)]
    pub fn now(&self) -> Now {
        self.scope.now(&self.clock)
    }

    /// The time as it was last read, for what needs no exact one.
    #[inline(always)]
    pub fn recent(&self) -> Now {
        self.clock.recent()
    }

    #[inline(always)]
    pub fn elapsed_us(&self) -> u64 {
        self.clock.elapsed_us()
    }

    /// Runs several commands, which then pass the gate once between them. `work` must not wait for anything else.
    #[inline(always)]
    pub fn batch<C: AsMut<Self>, R>(owner: &mut C, work: impl FnOnce(&mut C) -> R) -> R {
        let was_in_batch = std::mem::replace(&mut owner.as_mut().is_in_batch, true);
        let result = work(owner);
        let worker = owner.as_mut();
        worker.is_in_batch = was_in_batch;
        worker.leave_gate_unless_in_batch();
        result
    }

    #[inline(always)]
    fn enter_gate(&mut self) {
        if self.lane_guard.is_none() {
            self.lane_guard = Some(self.store.gate.enter(self.lane));
            self.follow_settings();
        }
    }

    #[inline(always)]
    fn leave_gate_unless_in_batch(&mut self) {
        if !self.is_in_batch {
            self.lane_guard = None;
        }
    }

    /// Runs `work` inside the gate, unless that would mean waiting.
    fn if_gate_is_open<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> Option<R> {
        let was_outside = self.lane_guard.is_none();
        if was_outside {
            self.lane_guard = Some(self.store.gate.try_enter(self.lane)?);
            self.follow_settings();
        }
        let result = Self::batch(self, work);
        self.lane_guard.take_if(|_| was_outside);
        Some(result)
    }

    #[inline]
    fn follow_settings(&mut self) {
        let now = self.clock.recent();
        self.local.now_secs = now.ms / 1000;
        self.hot.age(now);
        if self.store.settings_version.0.load(Relaxed) != self.settings_version {
            let settings = self.store.settings.lock();
            // A replica keeps the time of a delayed flush only for its promotion.
            let flush_at = if settings.role == Role::Primary { settings.flush_at } else { Deadline::NEVER };
            (self.settings_version, self.flush_at) = (self.store.settings_version.0.load(Relaxed), flush_at);
            self.local.set_role(settings.role, settings.effects, self.store.memory_limit().min(1 << 30));
            self.local.set_capture(settings.capture.clone(), settings.parity);
            self.local.set_listeners(&settings.listeners);
            self.local.allocator.follow_limit();
        }
    }

    /// Asks for the events of every key whose id has none of these bits.
    pub fn follow(&mut self, mask: u64) {
        self.local.follow(mask);
    }

    #[inline(always)]
    pub fn has_changes(&self) -> bool {
        !self.changes.is_empty()
    }

    /// The events since the last call.
    pub fn take_changes(&mut self) -> impl Iterator<Item = Change> {
        self.changes.drain(..)
    }
}

impl Drop for Worker<'_> {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.drop_goal();
            self.local.evictor.send_report();
            self.lane_guard = None;
            self.store.lanes_in_use[self.lane].store(false, Release);
        }
    }
}
