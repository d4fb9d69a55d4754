//! What a server does with its saved file as it starts: it claims the file, and loads it if that is safe.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::Arc;
use std::time::Instant;

use super::Snapshots;
use super::folder::{self, beside};
use super::format::{FileHeader, HEADER_BYTES, Unreadable};
use super::journal::Journal;
use super::load::{self, LoadError};
use super::write::PendingFile;
use crate::clock::Clock;
use crate::plural::quantity;
use crate::store::{DATABASES, Store};

/// A file that was copied comes without its journal, while clients may hold CAS values issued after it was saved. So
/// each start skips a random number of values below this. A wider gap would soon use up the 32 bits that some clients
/// keep.
const CAS_GAP: u64 = 1 << 20;

impl Snapshots {
    /// Claims the file, checks that it can be replaced, and loads it if it may be. If so, gives the Unix time of its save.
    pub fn load(&self, store: &Store, clock: &Arc<Clock>) -> Result<Option<i64>, String> {
        let (path, began, mut saved_at) = (&self.config.path, Instant::now(), None);
        let journal = self.claim().map_err(|error| match error.kind() {
            ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem => {
                format!("cannot save to {path:?}: {error}; its folder must be writable, not the file alone")
            }
            _ => format!("cannot save to {path:?}: {error}"),
        })?;
        store.skip_cas_below(journal.entries().cas_limit);
        match self.load_file(&journal, store, clock) {
            Ok(LoadOutcome::Nothing) => log::info!("starting empty: {path:?} does not exist yet"),
            Ok(LoadOutcome::Spent) => log::warn!(
                "starting empty: {path:?} was served from and not saved again, so its values may be out of date \
                 (--save-every would recover from the next crash)"
            ),
            Ok(LoadOutcome::Items { left_out, saved_unix_ms }) => {
                saved_at = Some(saved_unix_ms);
                let items = quantity(store.usage(clock.now()).items(), "item");
                log::info!("loaded {items} from {path:?} in {:.2?}", began.elapsed());
                if left_out > 0 {
                    log::warn!("left out {left_out} of the least used or largest items, which did not fit in -m");
                }
            }
            Err(LoadError::Unreadable(Unreadable::Newer(version))) => {
                return Err(format!("{path:?} is in format {version}, from a newer ostia; upgrade, or move it away"));
            }
            Err(LoadError::Unreadable(fault)) => {
                let fault = if fault == Unreadable::Foreign { "is not an ostia file" } else { "is damaged" };
                let mut names = folder::set_aside_names(path);
                let aside = names.find(|name| name.symlink_metadata().is_err()).expect("some number is unused");
                fs::rename(path, &aside).map_err(|error| format!("{path:?} {fault}, and cannot be moved: {error}"))?;
                log::warn!(
                    "starting empty: {path:?} {fault}, and is kept as {aside:?}; remove it if saves need its room"
                );
            }
            Err(LoadError::DoesNotFit) => {
                return Err(format!(
                    "{path:?} does not fit in -m, and -M or the eviction policy forbids dropping items"
                ));
            }
            Err(LoadError::Io(error)) => return Err(format!("cannot load {path:?}: {error}")),
        }
        journal.reserve_cas(store.next_cas());
        self.keep_journal(journal, store);
        Ok(saved_at)
    }

    /// Makes sure that the next start finds a file from this run, even after a crash. Call it before the loops start.
    pub fn leave_trace(&self, store: &Store) -> Result<(), String> {
        if self.config.save_every.is_some() {
            self.request();
            return Ok(());
        }
        let (path, next_cas) = (&self.config.path, store.next_cas());
        let header = FileHeader { spent: true, next_cas, flush_unix_ms: i64::MAX, ..FileHeader::default() };
        let written = PendingFile::create(path, header).and_then(PendingFile::finish);
        written.map(drop).map_err(|error| format!("cannot save to {path:?}: {error}"))
    }

    pub(super) fn keep_journal(&self, journal: Arc<Journal>, store: &Store) {
        let journal = Arc::clone(self.journal.get_or_init(|| journal));
        store.cas_counter().reserve_with(move |end| journal.reserve_cas(end));
    }

    fn claim(&self) -> io::Result<Arc<Journal>> {
        let path = &self.config.path;
        folder::check_replaceable(path)?;
        let lock = File::options().append(true).create(true).mode(0o600).open(beside(path, ".lock"))?;
        lock.try_lock().map_err(|error| match error {
            fs::TryLockError::WouldBlock => io::Error::other("another ostia is using it"),
            fs::TryLockError::Error(error) => error,
        })?;
        self.state().lock = Some(lock.into());
        PendingFile::create(path, FileHeader::default())?;
        Journal::open(beside(path, ".journal"))
    }

    fn load_file(&self, journal: &Journal, store: &Store, clock: &Arc<Clock>) -> Result<LoadOutcome, LoadError> {
        let spends = self.config.save_every.is_none();
        let file = match File::options().read(true).write(spends).open(&self.config.path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(LoadOutcome::Nothing),
            file => file?,
        };
        let header = load::read_header(&file)?;
        store.skip_cas_below(header.next_cas + fastrand::u64(..CAS_GAP));
        let mut loaded = LoadOutcome::Spent;
        if !header.spent {
            let (noted, is_since) = (journal.entries().of_save(header.saved_unix_ms), |stamp| stamp > header.next_cas);
            let delayed_unix_ms = if is_since(noted.delayed_flush) { noted.delayed_unix_ms } else { i64::MAX };
            let flush_unix_ms = header.flush_unix_ms.min(delayed_unix_ms);
            let left_out = load::load(&file, &FileHeader { flush_unix_ms, ..header }, store, clock)?;
            loaded = LoadOutcome::Items { left_out, saved_unix_ms: header.saved_unix_ms };
            let flushed = (0..DATABASES as u8).filter(|&db| is_since(noted.flushes[usize::from(db)]));
            if flushed.clone().next().is_some() || delayed_unix_ms <= clock.now().unix_ms() {
                log::info!("leaving out what was flushed after {:?} was saved", self.config.path);
                load::empty(flushed, store, clock);
            }
            journal.note_in_place(header.saved_unix_ms);
        }
        // On disk before any client can delete or overwrite a value that a crash would then bring back.
        if spends {
            file.write_all_at(&FileHeader { spent: true, ..header }.encode(), 0)?;
            file.sync_data()?;
            // The rest can never be loaded again, and the next save may need its room.
            file.set_len(HEADER_BYTES as u64)?;
        }
        Ok(loaded)
    }
}

enum LoadOutcome {
    Nothing,
    Spent,
    Items { left_out: usize, saved_unix_ms: i64 },
}
