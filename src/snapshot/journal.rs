//! What a start after a crash must know beside the last save: the CAS values issued since, and the flushes.
//!
//! The CAS counter orders flushes and saves. A flush takes a value from it and a save records it, each while it has
//! the whole store, so a save is older than a flush exactly if its counter is below the flush's *stamp*. That holds only
//! for saves of the same server, so the journal also says which saves its flushes belong to.

use std::fs::{self, File};
use std::io::{self, Read};
use std::ops::Range;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use crate::store::DATABASES;

/// How many CAS values are reserved ahead. A crash wastes those, and some clients keep only 32 bits, so it starts low
/// and doubles as they are used.
const FIRST_RESERVE: u64 = 1 << 20;
const MAX_RESERVE: u64 = 1 << 24;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct JournalEntries {
    /// No CAS value from here on was issued.
    pub cas_limit: u64,
    /// By database, the stamp of the last flush, or 0.
    pub flushes: [u64; DATABASES],
    /// The stamp of the last request for a delayed flush of database 0, or 0, and when that is due.
    pub delayed_flush: u64,
    pub delayed_unix_ms: i64,
    /// The instants of the save that is in place and of the one that may have replaced it.
    saves_unix_ms: [i64; 2],
}

impl JournalEntries {
    /// The entries that hold for the save of this instant. No flush holds for a file that somebody put in its place.
    pub fn of_save(self, saved_unix_ms: i64) -> Self {
        let is_known = self.saves_unix_ms.contains(&saved_unix_ms);
        let entries = if is_known { self } else { Self { cas_limit: self.cas_limit, ..Self::default() } };
        Self { saves_unix_ms: [saved_unix_ms; 2], ..entries }
    }

    /// Short enough that a disk writes it whole or not at all.
    fn encode(&self) -> Vec<u8> {
        let [saved, saving] = self.saves_unix_ms.map(i64::cast_unsigned);
        let numbers = [self.cas_limit, self.delayed_flush, self.delayed_unix_ms as u64, saved, saving];
        let numbers = numbers.into_iter().chain(self.flushes);
        let mut bytes: Vec<u8> = numbers.flat_map(u64::to_le_bytes).collect();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let numbers: Vec<u64> = bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes).collect();
        let (&[cas_limit, delayed_flush, due, saved, saving], flushes) = numbers.split_first_chunk()?;
        let (delayed_unix_ms, saves_unix_ms) = (due as i64, [saved as i64, saving as i64]);
        let entries =
            Self { cas_limit, flushes: flushes.try_into().ok()?, delayed_flush, delayed_unix_ms, saves_unix_ms };
        (entries.encode() == bytes && cas_limit < 1 << 63).then_some(entries)
    }
}

struct JournalState {
    entries: JournalEntries,
    reserve: u64,
    /// Whether the file has changed since a sync last began, and whether a thread is at that.
    is_dirty: bool,
    is_syncing: bool,
    has_warned: bool,
}

pub struct Journal {
    path: PathBuf,
    file: File,
    state: Mutex<JournalState>,
    /// The CAS limit that is known to be on the disk.
    synced_cas_limit: AtomicU64,
}

impl Journal {
    pub fn open(path: PathBuf) -> io::Result<Arc<Self>> {
        let journal = Self::read(path)?;
        File::open(journal.path.parent().unwrap_or(&journal.path))?.sync_all()?;
        Ok(journal)
    }

    /// For the journal that another process has kept until now. It does not wait for the disk.
    pub fn inherit(path: PathBuf, synced_cas_limit: u64) -> io::Result<Arc<Self>> {
        let journal = Self::read(path)?;
        journal.synced_cas_limit.store(synced_cas_limit.min(journal.entries().cas_limit), Release);
        journal.state().is_dirty = true;
        Ok(journal)
    }

    pub fn synced_cas_limit(&self) -> u64 {
        self.synced_cas_limit.load(Acquire)
    }

    fn read(path: PathBuf) -> io::Result<Arc<Self>> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
        let (file, mut bytes) = (options.open(&path)?, Vec::new());
        (&file).take(4096).read_to_end(&mut bytes)?;
        let entries = JournalEntries::decode(&bytes).unwrap_or_else(|| {
            if !bytes.is_empty() {
                log::warn!("{path:?} is damaged, so any flush since the last save is forgotten");
            }
            JournalEntries::default()
        });
        // The first entry gives the file its full length, and from then on no write needs more of the disk.
        if bytes != entries.encode() {
            file.set_len(0)?;
        }
        let state =
            JournalState { entries, reserve: FIRST_RESERVE, is_dirty: false, is_syncing: false, has_warned: false };
        Ok(Arc::new(Self { path, file, state: state.into(), synced_cas_limit: AtomicU64::new(0) }))
    }

    fn state(&self) -> MutexGuard<'_, JournalState> {
        self.state.lock().expect("nothing panics while it holds the journal")
    }

    pub fn entries(&self) -> JournalEntries {
        self.state().entries
    }

    /// The change outlives the process at once, and the machine after the next sync.
    fn change<R>(&self, change: impl FnOnce(&mut JournalState) -> R) -> R {
        let mut state = self.state();
        let (before, result) = (state.entries, change(&mut state));
        if state.entries != before {
            state.is_dirty = true;
            self.file.write_all_at(&state.entries.encode(), 0).unwrap_or_else(|error| self.warn(&mut state, &error));
        }
        result
    }

    /// A failing disk is no reason to stop serving.
    fn warn(&self, state: &mut JournalState, error: &io::Error) {
        if !std::mem::replace(&mut state.has_warned, true) {
            log::warn!("cannot write {:?}, so a crash may undo a flush or repeat CAS values: {error}", self.path);
        }
    }

    fn sync(&self) {
        let cas_limit = self.change(|state| {
            state.is_dirty = false;
            state.entries.cas_limit
        });
        self.file.sync_data().unwrap_or_else(|error| self.warn(&mut self.state(), &error));
        self.synced_cas_limit.fetch_max(cas_limit, Release);
    }

    fn reserve_ahead_of(&self, next_cas: u64) {
        self.change(|JournalState { entries, reserve, .. }| {
            if entries.cas_limit < next_cas + *reserve / 4 {
                entries.cas_limit = next_cas + *reserve;
                *reserve = (*reserve * 2).min(MAX_RESERVE);
            }
        });
    }

    /// Returns a CAS limit of at least `end` that is on the disk. It waits only if [`Self::tick`] has fallen behind.
    pub fn reserve_cas(&self, end: u64) -> u64 {
        if self.synced_cas_limit.load(Acquire) < end {
            self.reserve_ahead_of(end);
            self.sync();
        }
        self.synced_cas_limit.load(Acquire)
    }

    /// Keeps CAS values in reserve, and has changes synced in the background.
    pub fn tick(self: &Arc<Self>, next_cas: u64) {
        self.reserve_ahead_of(next_cas);
        let mut state = self.state();
        if state.is_dirty && !state.is_syncing {
            let journal = Arc::clone(self);
            let sync = move || {
                journal.sync();
                journal.state().is_syncing = false;
            };
            state.is_syncing = std::thread::Builder::new().name("ostia-journal".into()).spawn(sync).is_ok();
        }
    }

    /// Returns what takes the entry back.
    pub fn note_flush(self: &Arc<Self>, databases: Range<u8>, stamp: u64) -> impl FnOnce() + Send + use<> {
        let (journal, databases) = (Arc::clone(self), databases.start.into()..databases.end.into());
        let earlier = self.change(|JournalState { entries, .. }| {
            let earlier = entries.flushes;
            entries.flushes[databases].fill(stamp);
            earlier
        });
        move || {
            journal.change(|JournalState { entries, .. }| {
                let ours = entries.flushes.iter_mut().zip(earlier).filter(|(noted, _)| **noted == stamp);
                ours.for_each(|(noted, earlier)| *noted = earlier);
            });
        }
    }

    /// A flush of database 0 at a given time, in place of any that is still to come.
    pub fn note_delayed_flush(&self, stamp: u64, due_unix_ms: i64, now_unix_ms: i64) {
        self.change(|JournalState { entries, .. }| {
            if entries.delayed_unix_ms <= now_unix_ms {
                entries.flushes[0] = entries.flushes[0].max(entries.delayed_flush);
            }
            (entries.delayed_flush, entries.delayed_unix_ms) = (stamp, due_unix_ms);
        });
    }

    /// The file is now the save of this instant.
    pub fn note_in_place(&self, saved_unix_ms: i64) {
        self.change(|JournalState { entries, .. }| *entries = entries.of_save(saved_unix_ms));
    }

    /// Runs `write`, which replaces the file. A crash meanwhile may leave either save, so flushes hold for both.
    pub fn note_save<T>(&self, saved_unix_ms: i64, write: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.change(|JournalState { entries, .. }| entries.saves_unix_ms[1] = saved_unix_ms);
        write().inspect(|_| self.note_in_place(saved_unix_ms))
    }

    /// For when the last save shows everything.
    pub fn remove(&self) {
        fs::remove_file(&self.path).unwrap_or_else(|error| log::warn!("cannot remove {:?}: {error}", self.path));
    }
}
