//! One save: the loops copy out their partitions in bounded steps, and a thread of the save's own does the I/O.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use super::format::FileHeader;
use super::record;
use super::write::PendingFile;
use crate::clock::Now;
use crate::store::{Capture, Captured, Worker};
use crate::sys::sync;

/// How long the writer sleeps when the loops have nothing for it.
const IDLE_SLEEP: Duration = Duration::from_micros(200);

pub struct Save {
    capture: Arc<Capture>,
    header: FileHeader,
}

impl Save {
    /// Marks this instant as the one to save. `None` while a long command runs, to be tried again.
    pub fn begin(worker: &mut Worker) -> Option<Self> {
        let (capture, store) = (worker.begin_capture(record::encode)?, worker.store());
        let moment = capture.moment();
        let header = FileHeader {
            spent: false,
            refusing: store.when_full().may_refuse(),
            saved_unix_ms: moment.now.unix_ms(),
            file_bytes: 0,
            memory_limit: moment.memory_limit as u64,
            next_cas: moment.next_cas,
            flush_unix_ms: moment.now.unix_ms_of(moment.flush_at).unwrap_or(i64::MAX),
        };
        Some(Self { capture, header })
    }

    pub fn instant(&self) -> Now {
        self.capture.moment().now
    }

    /// Returns the file's size.
    pub fn write(self, path: &Path) -> io::Result<u64> {
        let mut pending = PendingFile::create(path, self.header)?;
        loop {
            match self.capture.take() {
                Captured::Chunk(records) => pending.append(&records)?,
                Captured::NotYet => sync::sleep(IDLE_SLEEP),
                Captured::End => return pending.finish(),
                Captured::Abandoned => return Err(io::Error::other("the disk held writes up for too long")),
            }
        }
    }
}

/// After a failure nobody takes the chunks, and writers must not wait for that.
impl Drop for Save {
    fn drop(&mut self) {
        self.capture.abandon();
    }
}
