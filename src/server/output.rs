//! The replies that a connection has yet to send.

use super::backlog::Backlog;
use super::buffers::{BUFFER_BYTES, BufferPool, LARGEST_KEPT_BYTES};
use crate::replies::Replies;

/// How much of a backlog is copied for one write. The kernel copies faster from a buffer that is in the processor's
/// cache, by more than filling it costs.
const MOST_STAGED_BYTES: usize = 512 << 10;
const LEAST_STAGED_BYTES: usize = 32 << 10;
const KEPT_STAGED_BYTES: usize = 64 << 10;

/// It holds no memory while it is empty between turns.
#[derive(Default)]
pub struct Output {
    /// What the next write offers.
    bytes: Vec<u8>,
    /// How much of `bytes` is sent.
    sent: usize,
    stream: Option<Box<Streaming>>,
}

/// Replies that pass through the buffer a part at a time.
struct Streaming {
    backlog: Backlog,
    /// The buffer holds a copy of the backlog's first bytes, and is not kept if the socket leaves some.
    is_copied: bool,
    /// Twice what the socket last took, so that little is copied in vain for a slow reader.
    step_bytes: usize,
}

impl From<Vec<u8>> for Output {
    fn from(bytes: Vec<u8>) -> Self {
        Self { bytes, ..Self::default() }
    }
}

impl Output {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.is_buffer_sent() && self.stream.is_none()
    }

    #[inline]
    pub fn is_buffer_sent(&self) -> bool {
        self.sent == self.bytes.len()
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        match &self.stream {
            Some(stream) if stream.is_copied => stream.backlog.len(),
            stream => self.unsent().len() + stream.as_ref().map_or(0, |stream| stream.backlog.len()),
        }
    }

    /// The memory that it holds, which counts against the budget.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.bytes.capacity() + self.stream.as_ref().map_or(0, |stream| stream.backlog.heap_bytes())
    }

    /// Its share of the store's memory that replies share. It takes a walk over them.
    pub fn pinned_bytes(&self) -> usize {
        self.stream.as_ref().map_or(0, |stream| stream.backlog.pinned_bytes())
    }

    /// Has `write` produce the next replies. Call it only when the last ones are sent. If they are to be
    /// encrypted, which takes copies, long ones are streamed.
    #[inline]
    pub fn fill<R>(&mut self, pool: &mut BufferPool, is_encrypted: bool, write: impl FnOnce(&mut Replies) -> R) -> R {
        pool.exchange(&mut self.bytes, BUFFER_BYTES);
        let mut replies = Replies::sharing(std::mem::take(&mut self.bytes));
        let result = write(&mut replies);
        let (mut bytes, insertions) = replies.into_parts();
        // Growing doubled it, and the budget counts capacity.
        if bytes.capacity() > LARGEST_KEPT_BYTES {
            bytes.shrink_to_fit();
        }
        if insertions.is_empty() && !(is_encrypted && bytes.len() > 4 * KEPT_STAGED_BYTES) {
            self.bytes = bytes;
        } else {
            cut_down(&mut bytes, &mut 0, pool);
            let backlog = Backlog::new(bytes, insertions);
            self.stream = Some(Streaming { backlog, is_copied: false, step_bytes: MOST_STAGED_BYTES }.into());
        }
        result
    }

    #[inline]
    pub fn is_streaming(&self) -> bool {
        self.stream.is_some()
    }

    /// Refills the buffer, which is sent, from the backlog. If the bytes are to be encrypted, the buffer `is_kept` until
    /// it is sent, and they leave the backlog now.
    pub fn stage(&mut self, pool: &mut BufferPool, is_kept: bool) {
        let Some(stream) = &mut self.stream else { return };
        let len = stream.backlog.len().min(if is_kept { KEPT_STAGED_BYTES } else { stream.step_bytes });
        pool.exchange(&mut self.bytes, len.max(BUFFER_BYTES));
        stream.backlog.copy_to(&mut self.bytes, len);
        stream.is_copied = !is_kept;
        if is_kept {
            self.advance_stream(len);
        }
    }

    fn advance_stream(&mut self, bytes: usize) {
        let Some(stream) = &mut self.stream else { return };
        stream.backlog.mark_sent(bytes);
        stream.step_bytes = (2 * bytes).clamp(LEAST_STAGED_BYTES, MOST_STAGED_BYTES);
        self.stream.take_if(|stream| stream.backlog.len() == 0);
    }

    #[inline]
    fn is_copied(&self) -> bool {
        self.stream.as_ref().is_some_and(|stream| stream.is_copied)
    }

    /// For encrypting, before any of it is sent.
    pub fn buffer(&mut self) -> &mut Vec<u8> {
        &mut self.bytes
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
    }

    /// Appends all that is unsent, and keeps it.
    pub fn copy_unsent(&self, to: &mut Vec<u8>) {
        to.reserve(self.unsent_bytes());
        if !self.is_copied() {
            to.extend_from_slice(self.unsent());
        }
        self.stream.iter().for_each(|stream| stream.backlog.copy_to(to, stream.backlog.len()));
    }

    /// Hands the buffer and the sent offset to a ring, until [`Self::take_back`].
    #[inline]
    pub fn lend(&mut self) -> (Vec<u8>, usize) {
        (std::mem::take(&mut self.bytes), self.sent)
    }

    #[inline]
    pub fn take_back(&mut self, bytes: Vec<u8>) {
        self.bytes = bytes;
    }

    #[inline]
    pub fn mark_sent(&mut self, bytes: usize) {
        self.sent += bytes;
        if self.is_copied() {
            self.advance_stream(bytes);
        }
    }

    /// Gives up on what is unsent.
    pub fn discard(&mut self) {
        (self.sent, self.stream) = (self.bytes.len(), None);
    }

    /// Gives back the buffer if all is sent. Otherwise, if memory `is_short`, cuts it down to what is left.
    #[inline]
    pub fn release(&mut self, pool: &mut BufferPool, is_short: bool) {
        if self.is_buffer_sent() || self.is_copied() {
            self.sent = 0;
            pool.put_back(std::mem::take(&mut self.bytes));
        } else if is_short || self.is_streaming() {
            cut_down(&mut self.bytes, &mut self.sent, pool);
        }
    }
}

/// If less than half of a buffer is unsent bytes, gives it back and keeps a copy of those.
fn cut_down(bytes: &mut Vec<u8>, sent: &mut usize, pool: &mut BufferPool) {
    if bytes.len() - *sent < bytes.capacity() / 2 {
        let unsent = bytes[std::mem::take(sent)..].to_vec();
        pool.put_back(std::mem::replace(bytes, unsent));
    }
}
