//! Copies out every item as it was at one instant, while the store goes on changing.
//!
//! Each item has a parity bit. Starting a capture flips the store's parity, which marks all items as not yet copied.
//! Each loop walks its partition and copies them, and so does anything about to change or remove one first. The copies
//! wait here for whoever writes them out. When too many bytes wait, so do those who would add more. A capture
//! for a replica is abandoned instead.

use std::collections::VecDeque;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use super::index::ShardContents;
use super::item::header::PARITY;
use super::item::{Header, Item};
use crate::clock::{Deadline, Now};
use crate::sys::lock::Lock;
use crate::sys::sync::wait;

pub const CHUNK_BYTES: usize = 128 << 10;
/// The walk pauses while this much waits to be written out.
const RESTING_BYTES: usize = 4 << 20;
/// Writes go on adding the old values of items, until this much waits. Then the writes wait too.
const MAX_WAITING_BYTES: usize = 8 << 20;
/// A capture is abandoned when it has held a write up for this long.
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// Appends an item, as of the given time, to a buffer.
pub type ItemEncoder = fn(Item, Now, &mut Vec<u8>);

/// What the writer of a capture gets next.
pub enum Captured {
    Chunk(Vec<u8>),
    NotYet,
    End,
    /// The chunks were taken too slowly, and some items are missing.
    Abandoned,
}

/// The store's state at the instant of a capture, apart from its items.
#[derive(Clone, Copy)]
pub struct CaptureMoment {
    pub now: Now,
    /// When database 0 is due to be flushed.
    pub flush_at: Deadline,
    pub next_cas: u64,
    /// The limit that the items fit in, which may be an earlier and higher one.
    pub memory_limit: usize,
}

pub struct Capture {
    encode: ItemEncoder,
    moment: CaptureMoment,
    parity: u64,
    chunks: Lock<VecDeque<Vec<u8>>>,
    waiting_bytes: AtomicUsize,
    /// Shards that were flushed before the walk had passed them.
    flushed: Lock<Vec<ShardContents>>,
    /// The partitions and flushed shards that have yet to be walked to their end.
    unfinished: AtomicUsize,
    is_abandoned: AtomicBool,
    replica_limit: Option<usize>,
    /// The longest piece that was ever added, which bounds the longest item.
    longest_bytes: AtomicUsize,
}

impl Capture {
    /// One that has a `replica_limit` holds no writer up, and is abandoned if writers push out more bytes than that. It
    /// includes the items that have expired, whose removal is still to come in the feed.
    pub(super) fn new(
        encode: ItemEncoder,
        moment: CaptureMoment,
        parity: u64,
        partitions: usize,
        replica_limit: Option<usize>,
    ) -> Self {
        let ((chunks, waiting_bytes, flushed, is_abandoned, longest_bytes), unfinished) =
            (Default::default(), partitions.into());
        Self {
            encode,
            moment,
            parity,
            chunks,
            waiting_bytes,
            flushed,
            unfinished,
            is_abandoned,
            replica_limit,
            longest_bytes,
        }
    }

    pub fn moment(&self) -> CaptureMoment {
        self.moment
    }

    pub fn take(&self) -> Captured {
        let is_finished = self.is_finished();
        let mut chunks = self.chunks.lock();
        let is_ready = is_finished || chunks.front().is_some_and(|chunk| chunk.len() >= CHUNK_BYTES);
        match is_ready.then(|| chunks.pop_front()).flatten() {
            Some(chunk) => {
                self.waiting_bytes.fetch_sub(chunk.len(), Relaxed);
                Captured::Chunk(chunk)
            }
            None if !is_finished => Captured::NotYet,
            None if self.is_abandoned.load(Relaxed) => Captured::Abandoned,
            None => Captured::End,
        }
    }

    /// Takes all that has been copied so far, and says whether that is the end. `None` if it was abandoned.
    pub fn take_all(&self) -> Option<(VecDeque<Vec<u8>>, bool)> {
        let is_finished = self.is_finished();
        let mut chunks = self.chunks.lock();
        self.waiting_bytes.store(0, Relaxed);
        (!self.is_abandoned.load(Relaxed)).then_some((std::mem::take(&mut *chunks), is_finished))
    }

    /// Copies nothing more. The walk goes on, as every item must have the new parity before the next capture.
    pub fn abandon(&self) {
        self.is_abandoned.store(true, Relaxed);
    }

    pub(super) fn is_finished(&self) -> bool {
        self.unfinished.load(Acquire) == 0
    }

    pub(super) fn finish_part(&self) {
        self.unfinished.fetch_sub(1, AcqRel);
    }

    pub(super) fn is_resting(&self) -> bool {
        self.waiting_bytes.load(Relaxed) >= RESTING_BYTES && !self.is_abandoned.load(Relaxed)
    }

    #[inline]
    pub(super) fn lacks(&self, header: Header) -> bool {
        header.get(PARITY) != self.parity
    }

    fn encode(&self, item: Item, bytes: &mut Vec<u8>) -> Header {
        let is_wanted = self.replica_limit.is_some() || !self.moment.now.has_reached(item.deadline());
        if is_wanted && !self.is_abandoned.load(Relaxed) {
            (self.encode)(item, self.moment.now, bytes);
        }
        item.header().with(PARITY, self.parity)
    }

    /// Copies one item that the capture [lacks](Self::lacks), and returns its new header.
    #[cold]
    pub(super) fn preserve(&self, item: Item) -> Header {
        self.append(|chunk| self.encode(item, chunk))
    }

    /// Walks some items with `visit_items`, which is given the visitor, until a chunk is full.
    /// Returns whether it reached their end.
    pub(super) fn walk(&self, visit_items: impl FnOnce(&mut dyn FnMut(Item) -> Option<Header>) -> bool) -> bool {
        let (mut bytes, mut has_copied_large) = (Vec::new(), false);
        let reached_end = visit_items(&mut |item| match self.lacks(item.header()) {
            false => Some(item.header()),
            true if bytes.len() >= CHUNK_BYTES => None,
            // Small items are encoded outside the lock. Large ones are not, so that one at a time can pass the bound.
            true if item.stored_bytes() > CHUNK_BYTES => {
                (!std::mem::replace(&mut has_copied_large, true)).then(|| self.preserve(item))
            }
            true => Some(self.encode(item, &mut bytes)),
        });
        if !bytes.is_empty() {
            self.append(|chunk| if chunk.is_empty() { *chunk = bytes } else { chunk.extend_from_slice(&bytes) });
        }
        reached_end
    }

    fn append<R>(&self, write: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        let (mut round, mut began) = (0, None);
        let mut chunks = loop {
            let chunks = self.chunks.lock();
            if let Some(limit) = self.replica_limit {
                // The walk alone can leave a long value waiting while the one before it is being sent.
                if self.waiting_bytes.load(Relaxed) > RESTING_BYTES + limit + 2 * self.longest_bytes.load(Relaxed) {
                    self.abandon();
                }
                break chunks;
            }
            if self.waiting_bytes.load(Relaxed) < MAX_WAITING_BYTES || self.is_abandoned.load(Relaxed) {
                break chunks;
            }
            drop(chunks);
            if began.get_or_insert_with(Instant::now).elapsed() > LONGEST_WAIT {
                self.abandon();
            }
            wait(round);
            round += 1;
        };
        if chunks.back().is_none_or(|chunk| chunk.len() >= CHUNK_BYTES) {
            chunks.push_back(Vec::new());
        }
        let chunk = chunks.back_mut().expect("there is an open chunk");
        let before = chunk.len();
        let result = write(chunk);
        self.waiting_bytes.fetch_add(chunk.len() - before, Relaxed);
        self.longest_bytes.fetch_max(chunk.len() - before, Relaxed);
        result
    }

    /// Takes over a flushed shard. Nobody else may be working in the store, and the capture is not finished.
    pub(super) fn adopt(&self, contents: ShardContents) {
        self.unfinished.fetch_add(1, AcqRel);
        self.flushed.lock().push(contents);
    }

    /// Walks some of a flushed shard, if there is one, and passes it to `free` once that is done.
    pub(super) fn walk_flushed(&self, free: impl FnOnce(ShardContents)) -> bool {
        let Some(mut contents) = self.flushed.lock().pop() else { return false };
        if self.walk(|visit| contents.visit_items(visit)) {
            free(contents);
            self.finish_part();
        } else {
            self.flushed.lock().push(contents);
        }
        true
    }
}
