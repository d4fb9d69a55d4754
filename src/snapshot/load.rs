//! Reads a saved file into an empty store, on several threads.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use super::format::{CHUNK_HEADER_BYTES, HEADER_BYTES, Header, Unreadable};
use super::record::{HEATS, Reader, Record};
use crate::clock::Now;
use crate::store::{Access, DATABASES, Key, PREFETCH_KEYS, Scope, Store, WhenFull};

const PROGRESS_EVERY: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub enum Failure {
    Unreadable(Unreadable),
    /// The store does not evict, and has no room for everything.
    DoesNotFit,
    Io(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

const DAMAGED: Failure = Failure::Unreadable(Unreadable::Damaged);

pub fn read_header(file: &File) -> Result<Header, Failure> {
    let mut bytes = Vec::new();
    file.take(HEADER_BYTES as u64).read_to_end(&mut bytes)?;
    Header::decode(&bytes).map_err(Failure::Unreadable)
}

/// Returns how many items were left out for lack of room. After a failure the store is empty.
pub fn load(file: &File, header: &Header, store: &Store, now: Now, threads: usize) -> Result<usize, Failure> {
    if file.metadata()?.len() != header.file_bytes {
        return Err(DAMAGED);
    }
    let refusing = store.when_full() == WhenFull::Refuse;
    // What fitted before is all loaded, although the pages may fill a little differently this time.
    let fitted = header.memory_limit <= store.memory_limit() as u64 && (header.refusing || !refusing);
    let passes: Vec<Option<u8>> = if fitted || refusing { vec![None] } else { (0..HEATS).rev().map(Some).collect() };
    let outcome = passes.into_iter().try_fold(0, |left_out, heat| {
        let next = Mutex::new((HEADER_BYTES as u64, Instant::now()));
        let pass = Pass { file, header, store, now, heat, fitted, next };
        std::thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(|| pass.work())).collect();
            let counts = workers.into_iter().map(|worker| worker.join().expect("loading does not panic"));
            Ok(left_out + counts.sum::<Result<usize, Failure>>()?)
        })
    });
    let mut access = Access::new(store, now);
    if outcome.is_ok() {
        if header.flush_unix_ms != i64::MAX {
            access.flush_at(now.at_unix_ms(header.flush_unix_ms));
        }
    } else {
        (0..DATABASES as u8).for_each(|db| access.flush(db));
    }
    access.reset_tally();
    outcome
}

/// One reading of the file, shared by the threads.
struct Pass<'a> {
    file: &'a File,
    header: &'a Header,
    store: &'a Store,
    now: Now,
    /// If set, only items of this heat are loaded.
    heat: Option<u8>,
    fitted: bool,
    /// The offset of the next chunk, and when progress was last reported.
    next: Mutex<(u64, Instant)>,
}

impl Pass<'_> {
    fn work(&self) -> Result<usize, Failure> {
        let (mut access, mut bytes, mut left_out) = (Access::new(self.store, self.now), Vec::new(), 0);
        while let Some((offset, chunk_header, len)) = self.claim_chunk()? {
            bytes.resize(len, 0);
            self.file.read_exact_at(&mut bytes, offset + CHUNK_HEADER_BYTES as u64)?;
            if self.header.chunk_header(offset, &bytes) != chunk_header {
                return Err(DAMAGED);
            }
            left_out += self.load_records(&mut access, &bytes)?;
        }
        Ok(left_out)
    }

    fn claim_chunk(&self) -> Result<Option<(u64, [u8; CHUNK_HEADER_BYTES], usize)>, Failure> {
        let mut next = self.next.lock().expect("loading does not panic");
        let (offset, total) = (next.0, self.header.file_bytes);
        if offset == total {
            return Ok(None);
        }
        let rest = (total - offset).checked_sub(CHUNK_HEADER_BYTES as u64).ok_or(DAMAGED)?;
        let mut chunk_header = [0; CHUNK_HEADER_BYTES];
        self.file.read_exact_at(&mut chunk_header, offset)?;
        let len = Reader(&chunk_header).array().map(u64::from_le_bytes).filter(|&len| len <= rest).ok_or(DAMAGED)?;
        next.0 += CHUNK_HEADER_BYTES as u64 + len;
        if next.1.elapsed() >= PROGRESS_EVERY {
            next.1 = Instant::now();
            log::info!("loading: {}% of {} MiB", offset * 100 / total, total >> 20);
        }
        Ok(Some((offset, chunk_header, len as usize)))
    }

    fn load_records(&self, access: &mut Access, bytes: &[u8]) -> Result<usize, Failure> {
        // Grouped by shard, so that a lock is taken once for many items.
        let mut by_shard = vec![(Vec::<Key>::new(), Vec::<Record>::new()); self.store.shard_count()];
        let mut reader = Reader(bytes);
        while !reader.0.is_empty() {
            let record = Record::decode(&mut reader).ok_or(DAMAGED)?;
            if self.heat.is_none_or(|heat| heat == record.heat()) && !self.now.has_reached(record.deadline(self.now)) {
                let key = self.store.key(record.db, record.key);
                let (keys, records) = &mut by_shard[access.number_of(key.hash)];
                keys.push(key);
                records.push(record);
            }
        }
        let down_secs = (self.now.unix_ms().saturating_sub(self.header.saved_unix_ms) / 1000).try_into().unwrap_or(0);
        let mut left_out = 0;
        for (keys, records) in by_shard.iter_mut().filter(|(keys, _)| !keys.is_empty()) {
            access.atomically(Scope::Keys(&[keys[0]]), 0, |access| {
                access.waive_limit();
                for (keys, records) in keys.chunks_mut(PREFETCH_KEYS).zip(records.chunks(PREFETCH_KEYS)) {
                    access.prefetch(keys);
                    for (key, record) in keys.iter().zip(records) {
                        let fits = || record.weight <= self.store.value_limit() && self.store.has_room(record.weight);
                        if self.fitted || fits() {
                            record.restore(access.shard(key), key, self.now, down_secs);
                        } else {
                            left_out += 1;
                        }
                    }
                }
            });
        }
        if left_out > 0 && self.store.when_full() == WhenFull::Refuse { Err(Failure::DoesNotFit) } else { Ok(left_out) }
    }
}
