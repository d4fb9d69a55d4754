//! Reads a saved file into an empty store, on several threads.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::format::{CHUNK_HEADER_BYTES, FileHeader, HEADER_BYTES, Unreadable};
use super::record::{ItemRecord, RecordReader, USE_GRADES};
use crate::clock::{Clock, Now};
use crate::store::{DATABASES, Scope, Store, Upkeep, Worker};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum LoadError {
    Unreadable(Unreadable),
    /// There is no room for everything, and the store does not evict.
    DoesNotFit,
    Io(io::Error),
}

impl From<io::Error> for LoadError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

const DAMAGED: LoadError = LoadError::Unreadable(Unreadable::Damaged);

pub fn read_header(file: &File) -> Result<FileHeader, LoadError> {
    let mut bytes = Vec::new();
    file.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    FileHeader::decode(&bytes).map_err(LoadError::Unreadable)
}

/// Returns how many items were left out for lack of room. After a failure the store is empty.
pub fn load(file: &File, header: &FileHeader, store: &Store, clock: &Arc<Clock>) -> Result<usize, LoadError> {
    if file.metadata()?.len() != header.file_bytes {
        return Err(DAMAGED);
    }
    let (refusing, now) = (store.when_full().may_refuse(), clock.now());
    let load_in = |use_grades: &[Option<u8>], spare_bytes| {
        let outcome = use_grades.iter().try_fold(0, |left_out, &use_grade| {
            let next = Mutex::new((HEADER_BYTES as u64, Instant::now()));
            let pass = LoadPass { file, header, store, clock, now, use_grade, spare_bytes, next };
            std::thread::scope(|scope| {
                let workers: Vec<_> = (0..store.loops()).map(|_| scope.spawn(|| pass.work())).collect();
                let counts = workers.into_iter().map(|worker| worker.join().expect("loading does not panic"));
                Ok(left_out + counts.sum::<Result<usize, LoadError>>()?)
            })
        });
        outcome.inspect_err(|_| empty(0..DATABASES as u8, store, clock))
    };
    // What fitted before is all loaded, although the pages may fill a little differently this time. Some files
    // give a limit that was lowered a moment before, so there is a bound on that.
    let fitted = header.memory_limit <= store.memory_limit() as u64 && (header.refusing || !refusing);
    let spare_bytes = if fitted { store.memory_limit() / 4 + (1 << 20) } else { 0 };
    let outcome = match (fitted || refusing).then(|| load_in(&[None], spare_bytes)) {
        None | Some(Err(LoadError::DoesNotFit)) if !refusing => {
            load_in(&Vec::from_iter((0..USE_GRADES).rev().map(Some)), 0)
        }
        outcome => outcome.expect("a store that refuses is loaded in one pass"),
    };
    if outcome.is_ok() && header.flush_unix_ms != i64::MAX {
        alone(&mut Worker::new(store, clock), |worker| worker.flush_at(now.at_unix_ms(header.flush_unix_ms)));
    }
    store.reset_tally();
    outcome
}

fn alone<'s>(worker: &mut Worker<'s>, work: impl FnMut(&mut Worker<'s>)) {
    Worker::atomically(worker, Scope::everything(), work).expect("a flush needs no room");
}

pub(super) fn empty(databases: impl Iterator<Item = u8> + Clone, store: &Store, clock: &Arc<Clock>) {
    let mut worker = Worker::new(store, clock);
    alone(&mut worker, |worker| databases.clone().for_each(|db| worker.flush(db)));
    while worker.upkeep_step(0, 1) == Upkeep::Busy {}
}

/// One reading of the file, shared by the threads.
struct LoadPass<'a> {
    file: &'a File,
    header: &'a FileHeader,
    store: &'a Store,
    clock: &'a Arc<Clock>,
    now: Now,
    /// If set, only items with this grade of use are loaded, and those that do not fit are left out.
    use_grade: Option<u8>,
    /// How far past the limit the store may go.
    spare_bytes: usize,
    /// The offset of the next chunk, and when progress was last reported.
    next: Mutex<(u64, Instant)>,
}

impl LoadPass<'_> {
    fn work(&self) -> Result<usize, LoadError> {
        let (mut worker, mut bytes, mut left_out) = (Worker::new(self.store, self.clock), Vec::new(), 0);
        worker.stop_evicting();
        while let Some((offset, chunk_header, len)) = self.claim_chunk()? {
            bytes.resize(len, 0);
            self.file.read_exact_at(&mut bytes, offset + CHUNK_HEADER_BYTES as u64)?;
            if self.header.chunk_header(offset, &bytes) != chunk_header {
                return Err(DAMAGED);
            }
            left_out += Worker::batch(&mut worker, |worker| self.load_records(worker, &bytes))?;
            // The file has the plain values, which may be several times the limit.
            worker.catch_up_on_compression();
        }
        Ok(left_out)
    }

    fn claim_chunk(&self) -> Result<Option<(u64, [u8; CHUNK_HEADER_BYTES], usize)>, LoadError> {
        let mut next = self.next.lock().expect("loading does not panic");
        let (offset, total) = (next.0, self.header.file_bytes);
        if offset == total {
            return Ok(None);
        }
        let rest = (total - offset).checked_sub(CHUNK_HEADER_BYTES as u64).ok_or(DAMAGED)?;
        let mut chunk_header = [0; CHUNK_HEADER_BYTES];
        self.file.read_exact_at(&mut chunk_header, offset)?;
        let len =
            RecordReader(&chunk_header).array().map(u64::from_le_bytes).filter(|&len| len <= rest).ok_or(DAMAGED)?;
        next.0 += CHUNK_HEADER_BYTES as u64 + len;
        if next.1.elapsed() >= PROGRESS_EVERY {
            next.1 = Instant::now();
            log::info!("loading: {}% of {} MiB", offset * 100 / total, total >> 20);
        }
        Ok(Some((offset, chunk_header, len as usize)))
    }

    fn load_records(&self, worker: &mut Worker, bytes: &[u8]) -> Result<usize, LoadError> {
        let down_secs = (self.now.unix_ms().saturating_sub(self.header.saved_unix_ms) / 1000).try_into().unwrap_or(0);
        let (mut reader, mut left_out) = (RecordReader(bytes), 0);
        while !reader.0.is_empty() {
            let is_wanted = |record: &ItemRecord| {
                self.use_grade.is_none_or(|grade| grade == record.use_grade())
                    && !self.now.has_reached(record.deadline(self.now))
            };
            let (keys, records) = reader.batch(self.store, is_wanted).ok_or(DAMAGED)?;
            worker.prefetch(&keys);
            for (key, record) in keys.iter().zip(&records) {
                let is_allowed = self.spare_bytes > 0 || record.weight <= self.store.value_limit();
                if is_allowed && self.store.surplus_bytes() + self.spare_bytes as isize > record.weight as isize {
                    let restore = |worker: &mut Worker| record.restore(worker, key, self.now, down_secs);
                    Worker::with_key(worker, key, |worker| Worker::admitted(worker, restore)).expect("it is admitted");
                } else if self.use_grade.is_some() {
                    left_out += 1;
                } else {
                    return Err(LoadError::DoesNotFit);
                }
            }
        }
        Ok(left_out)
    }
}
