//! Stores the keys of an RDB file, without evicting any to make room for another.

use std::fmt;
use std::io::BufRead;

use super::{KeyLoss, Losses};
use crate::clock::Deadline;
use crate::command::restore::{self, Details};
use crate::instance::Instance;
use crate::plural::quantity;
use crate::rdb::{FileReader, ReadError, Saved};
use crate::store::{DATABASES, MAX_KEY_BYTES, Worker};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ImportSource {
    File,
    /// It may yet extend a deadline that has passed here, so such keys are stored too.
    Primary,
}

#[derive(Default)]
pub struct ImportTotals {
    pub keys: u64,
    expired: u64,
    /// Those that belong to other nodes of the cluster.
    foreign: u64,
    /// The database of the commands that follow a primary's copy.
    pub stream_db: Option<u64>,
}

impl fmt::Display for ImportTotals {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&quantity(self.keys, "key"))?;
        let others = [(self.expired, "that had expired"), (self.foreign, "of other nodes")];
        others.iter().filter(|(count, _)| *count > 0).try_for_each(|(count, which)| write!(f, ", not {count} {which},"))
    }
}

pub struct Loader<'a, 's> {
    pub instance: &'s Instance,
    pub worker: &'a mut Worker<'s>,
    pub source: ImportSource,
    pub losses: &'a mut Losses,
}

impl Loader<'_, '_> {
    /// Reads to the end even after a loss that fails the import, so that the user hears of all such keys at once.
    /// `left_out` is told of each, by database and name.
    pub fn load(
        &mut self,
        file: impl BufRead,
        mut left_out: impl FnMut(u64, &[u8]),
    ) -> Result<ImportTotals, ReadError> {
        let (mut reader, mut loaded) =
            (FileReader::open(file, self.instance.store.value_limit())?, ImportTotals::default());
        self.worker.stop_evicting();
        while let Some(saved) = reader.next_key()? {
            if let Err(loss) = self.store(&saved, &mut loaded) {
                self.losses.add(saved.db, saved.key, &loss);
                left_out(saved.db, saved.key);
            }
            if self.worker.wants_spare_time() {
                self.worker.catch_up_on_compression();
            }
        }
        if reader.function_libraries > 0 {
            log::warn!(
                "ostia has no FCALL, so the import left out libraries of functions: {}",
                reader.function_libraries
            );
        }
        Ok(ImportTotals { stream_db: reader.stream_db, ..loaded })
    }

    fn store(&mut self, saved: &Saved, loaded: &mut ImportTotals) -> Result<(), KeyLoss> {
        let (Instance { store, config, .. }, now) = (self.instance, self.worker.now());
        let deadline = saved.expires_unix_ms.map_or(Deadline::NEVER, |unix_ms| now.at_unix_ms(unix_ms));
        if self.source == ImportSource::File && now.has_reached(deadline) {
            loaded.expired += 1;
            return Ok(());
        }
        if saved.db >= if config.cluster.is_some() { 1 } else { DATABASES as u64 } {
            return Err(KeyLoss::HighDatabase);
        }
        if config.cluster.as_ref().is_some_and(|cluster| !cluster.owns(saved.key)) {
            loaded.foreign += 1;
            return Ok(());
        }
        let value = saved.value.map_err(KeyLoss::Unfit)?;
        if saved.key.len() > MAX_KEY_BYTES {
            return Err(KeyLoss::LongKey);
        }
        // Old releases could save such a thing, and Redis itself does not load it.
        if value.is_empty_collection() {
            return Ok(());
        }
        if !self.worker.find_room(restore::room_for(value) + saved.key.len()) {
            return Err(KeyLoss::NoRoom);
        }
        let (key, details) = (store.key(saved.db as u8, saved.key), Details { deadline, idle_secs: saved.idle_secs });
        let put = |worker: &mut Worker| Worker::admitted(worker, |worker| restore::put(worker, &key, value, details));
        let stored = Worker::with_key(self.worker, &key, put);
        assert!(matches!(stored, Ok(Ok(()))), "it is admitted");
        loaded.keys += 1;
        Ok(())
    }
}
