//! One save: each loop copies out its own partition in bounded steps, and a thread of the save's own does the I/O.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};

use super::format::Header;
use super::record;
use super::write::Draft;
use crate::store::{Access, Captured, WhenFull};

/// With this much waiting for the disk, the walk rests.
const RESTING_BYTES: usize = 4 << 20;
/// Old values that writes push out come on top. With this many chunks waiting, the loops wait too.
const MOST_CHUNKS: usize = 128;

/// The loops' end of a save.
pub struct Save {
    chunks: SyncSender<Captured>,
    waiting_bytes: Arc<AtomicUsize>,
    /// By shard. A loop that was held up may step this save after the next has begun, and must leave that one's
    /// capture alone.
    finished: Box<[AtomicBool]>,
}

/// The other end.
pub struct Writer {
    chunks: Receiver<Captured>,
    waiting_bytes: Arc<AtomicUsize>,
    header: Header,
    shards_left: usize,
}

/// Marks this instant as the one to save. `None` if the store is not ready, which its upkeep soon mends.
pub fn begin(access: &mut Access) -> Option<(Save, Writer)> {
    let flush_at = access.begin_capture(record::encode)?;
    let (store, now) = (access.store(), access.now());
    let header = Header {
        spent: false,
        refusing: store.when_full() == WhenFull::Refuse,
        saved_unix_ms: now.unix_ms(),
        file_bytes: 0,
        memory_limit: store.memory_limit() as u64,
        next_cas: store.next_cas(),
        flush_unix_ms: now.unix_ms_of(flush_at).unwrap_or(i64::MAX),
    };
    let ((sender, receiver), waiting_bytes) = (sync_channel(MOST_CHUNKS), Arc::default());
    let finished = (0..store.shard_count()).map(|_| AtomicBool::new(false)).collect();
    let save = Save { chunks: sender, waiting_bytes: Arc::clone(&waiting_bytes), finished };
    Some((save, Writer { chunks: receiver, waiting_bytes, header, shards_left: store.shard_count() }))
}

impl Save {
    /// One bounded step on the first unfinished shard of loop `owner` of `loops`; the others only hand in
    /// what writes have pushed out. Returns whether another step would get further at once.
    pub fn step(&self, access: &mut Access, owner: usize, loops: usize) -> bool {
        let has_room = self.waiting_bytes.load(Relaxed) < RESTING_BYTES;
        let mut walked = false;
        let owned = self.finished.iter().enumerate().skip(owner).step_by(loops);
        for (number, finished) in owned.filter(|(_, finished)| !finished.load(Relaxed)) {
            let captured = access.capture_step(number, has_room && !walked);
            access.release();
            let Some(captured) = captured else { continue };
            walked = has_room;
            finished.store(captured.is_last, Relaxed);
            if captured.is_last || !captured.bytes.is_empty() {
                self.waiting_bytes.fetch_add(captured.bytes.len(), Relaxed);
                self.chunks.send(captured).expect("the writer takes chunks until every shard has sent its last");
            }
        }
        walked
    }
}

impl Writer {
    /// Returns the file's size.
    pub fn write(mut self, path: &Path) -> io::Result<u64> {
        let mut draft = Draft::create(path, self.header);
        // Even after a failure: the capture must run to its end before another can start.
        while self.shards_left > 0 {
            let chunk = self.chunks.recv().map_err(|_| io::Error::other("the server went away"))?;
            draft = draft.and_then(|mut draft| draft.append(&chunk.bytes).map(|()| draft));
            self.waiting_bytes.fetch_sub(chunk.bytes.len(), Relaxed);
            self.shards_left -= usize::from(chunk.is_last);
        }
        draft?.finish(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::Now;
    use crate::store::{Options, Store};

    #[test]
    fn a_late_step_of_one_save_takes_nothing_from_the_next() {
        let (store, directory) = (Store::new(&Options::default()), tempfile::tempdir().unwrap());
        let mut access = Access::new(&store, Now::at(1));
        let (first, writer) = begin(&mut access).unwrap();
        while first.step(&mut access, 0, 1) {}
        writer.write(&directory.path().join("saved")).unwrap();
        let (second, _writer) = begin(&mut access).unwrap();
        assert!(!first.step(&mut access, 0, 1));
        assert!(second.step(&mut access, 0, 1));
    }
}
