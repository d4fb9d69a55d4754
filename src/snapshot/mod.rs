//! Warm restart: saves the keyspace to a file, and loads it at the next start.
//!
//! This module decides when to save, and `start` whether a file may be loaded. `save` and `load` do the work.

mod folder;
pub mod format;
mod handover;
mod journal;
pub mod load;
pub mod record;
mod save;
mod start;
#[cfg(test)]
mod tests;
mod write;

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};
use std::time::{Duration, Instant};

use journal::Journal;
use save::Save;

use crate::clock::{Clock, Deadline, Now};
use crate::mailbox::WakeHandle;
use crate::plural::quantity;
use crate::store::{Store, Upkeep, Worker};
use crate::sys::sync;

#[derive(Clone, Debug)]
pub struct SnapshotConfig {
    /// An absolute path.
    pub path: PathBuf,
    /// Also makes a file good for more than one start.
    pub save_every: Option<Duration>,
}

/// How the saves have gone.
#[derive(Clone, Debug, Default)]
pub struct SaveStatus {
    /// Saves are numbered from 1, and run one at a time.
    pub requested: u64,
    pub started: u64,
    pub finished: u64,
    /// How many of those failed.
    pub failed: u64,
    pub last_error: Option<String>,
    /// The instant that the last good save shows, or else the start of the server.
    pub last_saved_unix_secs: i64,
}

#[derive(Default)]
struct SaveState {
    report: SaveStatus,
    /// The requests that wait for a save to finish.
    waiting: Vec<WakeHandle>,
    last_started_ms: u64,
    /// Held so that no second server uses the same file.
    lock: Option<Arc<File>>,
    /// No save starts, as another process is about to have the file.
    is_held: bool,
}

pub struct Snapshots {
    config: SnapshotConfig,
    state: Mutex<SaveState>,
    /// Whether a save is requested or running.
    busy: AtomicBool,
    /// There once the file is claimed.
    journal: OnceLock<Arc<Journal>>,
}

impl Snapshots {
    pub fn new(config: SnapshotConfig, now: Now) -> Arc<Self> {
        let report = SaveStatus { last_saved_unix_secs: now.unix_secs(), ..SaveStatus::default() };
        let state = Mutex::new(SaveState { report, last_started_ms: now.ms, ..SaveState::default() });
        Arc::new(Self { config, state, busy: AtomicBool::new(false), journal: OnceLock::new() })
    }

    fn state(&self) -> MutexGuard<'_, SaveState> {
        self.state.lock().expect("nothing panics while it holds the state of saves")
    }

    pub fn report(&self) -> SaveStatus {
        self.state().report.clone()
    }

    /// The report, once save `number` has finished. Until then `None`, and `handle` is woken when a save does.
    pub fn report_or_wake(&self, number: u64, handle: WakeHandle) -> Option<SaveStatus> {
        let mut state = self.state();
        if state.report.finished >= number {
            return Some(state.report.clone());
        }
        state.waiting.push(handle);
        None
    }

    #[inline]
    pub fn is_busy(&self) -> bool {
        self.busy.load(Relaxed)
    }

    /// Asks for a save of an instant from now on, and returns the number that it will have.
    pub fn request(&self) -> u64 {
        let mut state = self.state();
        state.report.requested = state.report.requested.max(state.report.started + 1);
        self.busy.store(true, Relaxed);
        state.report.requested
    }

    /// Keeps the journal, and asks for a periodic save if one is due.
    pub fn tick(&self, store: &Store, now: Now) {
        if let Some(journal) = self.journal.get() {
            journal.tick(store.next_cas());
        }
        let elapsed = || Duration::from_millis(now.ms.saturating_sub(self.state().last_started_ms));
        if !self.is_busy() && self.config.save_every.is_some_and(|every| elapsed() >= every) {
            self.request();
        }
    }

    /// Keeps a crash from bringing back what these databases held. Call it in the flush's scope. Returns what takes
    /// that back.
    pub fn note_flush(&self, databases: Range<u8>, store: &Store) -> Option<impl FnOnce() + Send + use<>> {
        Some(self.journal.get()?.note_flush(databases, store.cas_counter().take(1) + 1))
    }

    /// As [`Self::note_flush`], for a flush of database 0 at `deadline`.
    pub fn note_delayed_flush(&self, deadline: Deadline, store: &Store, now: Now) {
        if let Some(journal) = self.journal.get() {
            let due_unix_ms = if now.has_reached(deadline) { 0 } else { now.unix_ms_of(deadline).unwrap_or(i64::MAX) };
            journal.note_delayed_flush(store.cas_counter().take(1) + 1, due_unix_ms, now.unix_ms());
        }
    }

    /// For one loop's upkeep. Gives `Busy` if it has started a save, whose walk is then every loop's upkeep.
    pub fn start_if_requested(self: &Arc<Self>, worker: &mut Worker) -> Upkeep {
        if !self.is_busy() {
            return Upkeep::Done;
        }
        // Counted before the instant is taken, so that a request from here on gets a later save. Commands ask
        // while they hold locks, so the state cannot be held while the store is closed.
        let number = {
            let SaveState { report, is_held, .. } = &mut *self.state();
            if report.requested == report.finished || *is_held {
                return Upkeep::Done;
            }
            if report.started > report.finished {
                // The next one, if that is requested, starts as soon as this has finished.
                return if report.requested > report.started { Upkeep::Stalled } else { Upkeep::Done };
            }
            report.started += 1;
            report.started
        };
        let Some(save) = Save::begin(worker) else {
            let report = &mut self.state().report;
            (report.started, report.requested) = (number - 1, report.requested.max(number));
            return Upkeep::Stalled;
        };
        let (snapshots, now) = (Arc::clone(self), save.instant());
        self.state().last_started_ms = now.ms;
        let write = move || {
            let (began, write) = (Instant::now(), || save.write(&snapshots.config.path));
            let written = match snapshots.journal.get() {
                Some(journal) => journal.note_save(now.unix_ms(), write),
                None => write(),
            };
            snapshots.finish(number, now, written, began.elapsed());
        };
        if let Err(error) = sync::spawn("ostia-save", write) {
            self.finish(number, now, Err(io::Error::other(format!("no thread for it: {error}"))), Duration::ZERO);
        }
        Upkeep::Busy
    }

    /// `written` is the size of the file that holds the store as of `instant`.
    fn finish(&self, number: u64, instant: Now, written: io::Result<u64>, took: Duration) {
        let path = &self.config.path;
        let outcome = written.map_err(|error| format!("cannot save to {path:?}: {error}"));
        match &outcome {
            Ok(bytes) => log::debug!("saved {bytes} bytes to {path:?} in {took:.2?}"),
            Err(message) => log::warn!("{message}"),
        }
        let mut state = self.state();
        if outcome.is_ok() {
            state.report.last_saved_unix_secs = instant.unix_secs();
        }
        state.report.failed += u64::from(outcome.is_err());
        (state.report.finished, state.report.last_error) = (number, outcome.err());
        self.busy.store(state.report.requested > number, Relaxed);
        state.waiting.drain(..).for_each(WakeHandle::wake);
    }

    /// Saves once the loops have ended, with a thread in the place of each.
    pub fn save_at_exit(self: &Arc<Self>, store: &Store, clock: &Arc<Clock>) -> Result<(), String> {
        let (began, number) = (Instant::now(), self.request());
        std::thread::scope(|scope| {
            for owner in 0..store.loops() {
                scope.spawn(move || {
                    let mut worker = Worker::new(store, clock);
                    while self.state().report.finished < number {
                        let started = if owner == 0 { self.start_if_requested(&mut worker) } else { Upkeep::Done };
                        if started.max(worker.saving_step(owner)) != Upkeep::Busy {
                            std::thread::sleep(Duration::from_micros(500));
                            worker.tick();
                        }
                    }
                });
            }
        });
        if let Some(message) = self.report().last_error {
            let earlier = if self.config.path.exists() { "; the earlier file is unchanged" } else { "" };
            return Err(format!("{message}{earlier}"));
        }
        if let Some(journal) = self.journal.get() {
            journal.remove();
        }
        let items = quantity(store.usage(clock.now()).items(), "item");
        log::info!("saved {items} to {:?} in {:.2?}", self.config.path, began.elapsed());
        Ok(())
    }
}
