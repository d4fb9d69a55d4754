//! The latest messages for replicas, in the order in which their commands took effect.
//!
//! A writer appends while its keys are still locked, and never waits for a reader. Only so many bytes are kept, so a
//! reader that falls further behind loses its place.
//!
//! ```text
//! | kind: u8 | length: u32 | body |
//! ```

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use crate::sys::append::Append;
use crate::sys::lock::Lock;

pub const MESSAGE_HEADER_BYTES: usize = 5;
/// The kind of the message that holds one command's effects.
pub const EFFECTS: u8 = 0;
const CHUNK_BYTES: usize = 64 << 10;
/// A message up to this long is split among chunks, which are reused. Allocating one for each would leave holes in every
/// loop's arena. A longer message gets a chunk of its own, so that it can be copied before the lock is taken.
const MAX_SPLIT_BYTES: usize = 4 * CHUNK_BYTES;

/// Two stores at one position hold the same items.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FeedPosition {
    /// Names an unbroken run of messages. It is never 0.
    pub history: u64,
    pub offset: u64,
}

/// What a reader asked for is no longer kept.
#[derive(Debug)]
pub struct Lost;

pub type FeedWaker = Arc<dyn Fn() + Send + Sync>;

pub fn message_header(kind: u8, len: usize) -> [u8; MESSAGE_HEADER_BYTES] {
    let [a, b, c, d] = u32::try_from(len).expect("no message is that long").to_le_bytes();
    [kind, a, b, c, d]
}

#[derive(Default)]
struct FeedState {
    is_open: bool,
    end: FeedPosition,
    /// The last chunk, which is still being filled.
    tail: Vec<u8>,
    /// The readers that have read everything and sleep.
    wakers: Vec<FeedWaker>,
    /// The earlier chunks, each with its offset. The first may start in the middle of a message.
    chunks: VecDeque<(u64, Arc<Vec<u8>>)>,
    /// The memory of `chunks`, and of the largest that holds a single long message.
    held_bytes: usize,
    largest_bytes: usize,
    limit_bytes: usize,
    /// Where this history parted from the one before it.
    parent: Option<FeedPosition>,
}

#[derive(Default)]
#[repr(align(128))]
pub struct Feed {
    state: Lock<FeedState>,
    /// As the state has it, for those who must not take the lock of a feed that is closed.
    is_open: AtomicBool,
    losses: AtomicU64,
}

fn new_history() -> u64 {
    RandomState::new().hash_one(0) | 1
}

impl FeedState {
    fn start(&self) -> u64 {
        self.chunks.front().map_or(self.tail_start(), |(start, _)| *start)
    }

    fn tail_start(&self) -> u64 {
        self.end.offset - self.tail.len() as u64
    }

    /// Adds a chunk that ends the feed, and returns an empty buffer: that of a dropped chunk, if possible.
    fn push(&mut self, chunk: Vec<u8>) -> Vec<u8> {
        let long_bytes = |chunk: &Vec<u8>| if chunk.len() > CHUNK_BYTES { chunk.capacity() } else { 0 };
        self.held_bytes += chunk.capacity();
        self.largest_bytes = self.largest_bytes.max(long_bytes(&chunk));
        self.chunks.push_back((self.end.offset - chunk.len() as u64, Arc::new(chunk)));
        let mut spare = Vec::new();
        // One long value does not push out everything else.
        while self.held_bytes - self.largest_bytes > self.limit_bytes {
            let (_, oldest) = self.chunks.pop_front().expect("it holds some bytes");
            self.held_bytes -= oldest.capacity();
            if long_bytes(&oldest) == 0 {
                spare = Arc::into_inner(oldest).unwrap_or_default();
            } else if long_bytes(&oldest) == self.largest_bytes {
                self.largest_bytes = self.chunks.iter().map(|(_, chunk)| long_bytes(chunk)).max().unwrap_or(0);
            }
        }
        spare.clear();
        spare
    }

    #[cold]
    fn seal(&mut self) {
        if !self.tail.is_empty() {
            let tail = std::mem::take(&mut self.tail);
            self.tail = self.push(tail);
        }
        self.tail.reserve_exact(CHUNK_BYTES);
    }

    #[cold]
    fn append_across_chunks(&mut self, parts: [&[u8]; 2]) {
        for mut part in parts {
            while !part.is_empty() {
                if self.tail.len() == self.tail.capacity() {
                    self.seal();
                }
                let (fitting, rest) = part.split_at(part.len().min(self.tail.capacity() - self.tail.len()));
                self.tail.extend_from_slice(fitting);
                (self.end.offset, part) = (self.end.offset + fitting.len() as u64, rest);
            }
        }
    }
}

impl Feed {
    /// Wakes the sleeping readers once `change` is made.
    #[inline]
    fn change<R>(&self, change: impl FnOnce(&mut FeedState) -> R) -> R {
        let mut state = self.state.lock();
        let result = change(&mut state);
        if !state.wakers.is_empty() {
            let wakers = std::mem::take(&mut state.wakers);
            drop(state);
            wakers.iter().for_each(|wake| wake());
        }
        result
    }

    /// Does nothing while the feed is closed.
    #[inline]
    pub fn append(&self, kind: u8, body: &[u8]) {
        let (header, len) = (message_header(kind, body.len()), MESSAGE_HEADER_BYTES + body.len());
        let long = (len > MAX_SPLIT_BYTES).then(|| [&header, body].concat());
        self.change(|state| {
            if !state.is_open {
                return;
            }
            match long {
                Some(message) => {
                    state.seal();
                    state.end.offset += len as u64;
                    state.push(message);
                }
                None if state.tail.capacity() - state.tail.len() < len => state.append_across_chunks([&header, body]),
                None => {
                    state.end.offset += len as u64;
                    state.tail.append_all([&header, body]);
                }
            }
        });
    }

    /// Forgets all messages, and goes on from a position.
    fn reset(&self, is_open: bool, end: impl FnOnce(FeedPosition) -> FeedPosition) {
        let forgotten = self.change(|state| {
            self.is_open.store(is_open, Relaxed);
            let (wakers, limit_bytes) = (std::mem::take(&mut state.wakers), state.limit_bytes);
            std::mem::replace(
                state,
                FeedState { is_open, end: end(state.end), wakers, limit_bytes, ..FeedState::default() },
            )
        });
        drop(forgotten);
    }

    /// Begins a history that no reader can be in. The offset rises, so that no earlier acknowledgement counts for it.
    pub fn start_afresh(&self) {
        self.reset(true, |end| FeedPosition { history: new_history(), offset: end.offset + 1 });
    }

    /// For a store that is being given a copy of another, as of this position.
    pub fn start_at(&self, position: FeedPosition) {
        self.reset(true, |_| position);
    }

    pub fn close(&self) {
        self.reset(false, |end| FeedPosition { history: 0, ..end });
    }

    /// Goes on as another history, or a new one. Readers lose their place, and may [resume](Self::resume).
    pub fn branch(&self, history: Option<u64>) {
        let history = history.unwrap_or_else(new_history);
        self.change(|state| {
            if state.is_open && state.end.history != history {
                state.parent = Some(state.end);
                state.end.history = history;
            }
        });
    }

    pub fn set_limit(&self, bytes: usize) {
        self.state.lock().limit_bytes = bytes;
    }

    pub fn is_open(&self) -> bool {
        self.is_open.load(Relaxed)
    }

    /// Its history is 0 while the feed is closed.
    pub fn end(&self) -> FeedPosition {
        self.state.lock().end
    }

    /// The bytes of the messages that are kept, and the memory that they take.
    pub fn usage(&self) -> (u64, usize) {
        let state = self.state.lock();
        (state.end.offset - state.start(), state.held_bytes + state.tail.capacity())
    }

    /// Where a reader that had got so far goes on, if it can.
    pub fn resume(&self, reached: FeedPosition) -> Option<FeedPosition> {
        let state = self.state.lock();
        let is_on = |end: FeedPosition| {
            end.history == reached.history && (state.start()..=end.offset).contains(&reached.offset)
        };
        let can_resume = state.is_open && (is_on(state.end) || state.parent.is_some_and(is_on));
        can_resume.then_some(FeedPosition { history: state.end.history, ..reached })
    }

    /// Shows the next few bytes of those between a position and `end`, with no lock held. `spare` is room for a copy.
    pub fn read<R>(
        &self,
        at: FeedPosition,
        end: u64,
        spare: &mut Vec<u8>,
        show: impl FnOnce(&[u8]) -> R,
    ) -> Result<R, Lost> {
        let state = self.state.lock();
        if at.history != state.end.history || at.offset < state.start() {
            return Err(Lost);
        }
        let part = |start: u64, len: usize| (at.offset - start) as usize..len.min((end - start) as usize);
        if at.offset >= state.tail_start() {
            state.tail[part(state.tail_start(), state.tail.len())].clone_into(spare);
            drop(state);
            return Ok(show(spare));
        }
        let (start, chunk) = state.chunks[state.chunks.partition_point(|(start, _)| *start <= at.offset) - 1].clone();
        drop(state);
        Ok(show(&chunk[part(start, chunk.len())]))
    }

    /// Has `waker` called once the feed no longer ends at this position. Returns false if that is so already.
    pub fn wake_after(&self, position: FeedPosition, waker: &FeedWaker) -> bool {
        let mut state = self.state.lock();
        let is_at_end = state.end == position;
        if is_at_end && !state.wakers.iter().any(|known| Arc::ptr_eq(known, waker)) {
            state.wakers.push(Arc::clone(waker));
        }
        is_at_end
    }

    /// For a reader that leaves.
    pub fn forget(&self, waker: &FeedWaker) {
        self.state.lock().wakers.retain(|known| !Arc::ptr_eq(known, waker));
    }

    /// Counts an item that a replica has given up, although its primary has it.
    #[cold]
    pub fn note_loss(&self) {
        self.losses.fetch_add(1, Relaxed);
    }

    /// The count since the last [`Self::clear_losses`].
    pub fn losses(&self) -> u64 {
        self.losses.load(Relaxed)
    }

    pub fn clear_losses(&self) {
        self.losses.store(0, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn open(limit: usize) -> Feed {
        let feed = Feed::default();
        feed.set_limit(limit);
        feed.start_afresh();
        feed
    }

    fn read_to_end(feed: &Feed, mut at: FeedPosition) -> Result<Vec<u8>, Lost> {
        let (mut bytes, end) = (Vec::new(), feed.end().offset);
        while at.offset < end {
            let before = bytes.len();
            feed.read(at, end, &mut Vec::new(), |part| bytes.extend_from_slice(part))?;
            at.offset += (bytes.len() - before) as u64;
        }
        Ok(bytes)
    }

    #[test]
    fn a_reader_gets_every_byte_or_loses_its_place_and_memory_is_bounded() {
        const LIMIT: usize = 1 << 20;
        let (feed, mut random) = (open(LIMIT), fastrand::Rng::with_seed(1));
        let (mut all, mut positions, mut longest) = (vec![0; feed.end().offset as usize], Vec::new(), 0);
        for round in 0..1500 {
            let most = [40, 40, 9000, 9000, 70_000, if round % 100 == 0 { 3 << 20 } else { 9 }][round % 6];
            let body = vec![round as u8; random.usize(..most)];
            positions.push(feed.end());
            feed.append(7, &body);
            all.extend_from_slice(&message_header(7, body.len()));
            all.extend_from_slice(&body);
            longest = longest.max(body.len());
            assert!(feed.usage().1 <= LIMIT + CHUNK_BYTES + longest + MESSAGE_HEADER_BYTES, "round {round}");
            let at = positions[round - random.usize(..=round.min(200))];
            match read_to_end(&feed, at) {
                Ok(bytes) => assert!(bytes == all[at.offset as usize..], "round {round}"),
                Err(Lost) => assert!(all.len() - at.offset as usize > LIMIT / 4 && feed.resume(at).is_none()),
            }
        }
    }

    #[test]
    fn messages_of_middling_length_fill_their_chunks_and_need_no_others() {
        const LIMIT: usize = 1 << 20;
        for len in [33_000, 70_000, 200_000] {
            let feed = open(LIMIT);
            (0..100).for_each(|_| feed.append(7, &vec![0; len]));
            assert!(feed.usage().0 >= LIMIT as u64, "{len} bytes: {:?}", feed.usage());
            assert!(feed.state.lock().chunks.iter().all(|(_, chunk)| chunk.len() == CHUNK_BYTES), "{len} bytes");
        }
    }

    #[test]
    fn a_reader_resumes_in_a_branch_only_if_it_had_not_passed_the_fork() {
        let feed = open(1 << 20);
        let early = feed.end();
        feed.append(0, b"shared");
        let fork = feed.end();
        feed.branch(None);
        feed.append(0, b"ours alone");
        let history = feed.end().history;
        assert!(read_to_end(&feed, fork).is_err());
        assert_eq!(feed.resume(early), Some(FeedPosition { history, ..early }));
        assert_eq!(feed.resume(fork), Some(FeedPosition { history, ..fork }));
        assert_eq!(feed.resume(FeedPosition { offset: fork.offset + 1, ..fork }), None);
        feed.close();
        assert_eq!(feed.resume(feed.end()), None);
    }
}
