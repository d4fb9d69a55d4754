//! The replies that a connection has yet to send.

use super::buffers::{BUFFER_BYTES, BufferPool, LARGEST_KEPT_BYTES};

/// It holds no memory while it is empty between turns.
#[derive(Default)]
pub struct Output {
    bytes: Vec<u8>,
    /// How much of `bytes` is sent.
    sent: usize,
}

impl Output {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.unsent_bytes() == 0
    }

    #[inline]
    pub fn unsent_bytes(&self) -> usize {
        self.bytes.len() - self.sent
    }

    /// The memory that it holds, which counts against the budget.
    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.bytes.capacity()
    }

    /// Has `write` produce the next replies. Call it only when the last ones are sent.
    #[inline]
    pub fn fill<R>(&mut self, pool: &mut BufferPool, write: impl FnOnce(&mut Vec<u8>) -> R) -> R {
        pool.exchange(&mut self.bytes, BUFFER_BYTES);
        let result = write(&mut self.bytes);
        // Growing doubled it, and the budget counts capacity.
        if self.bytes.capacity() > LARGEST_KEPT_BYTES {
            self.bytes.shrink_to_fit();
        }
        result
    }

    #[inline]
    pub fn unsent(&self) -> &[u8] {
        &self.bytes[self.sent..]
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
    }

    /// Gives up on what is unsent.
    pub fn discard(&mut self) {
        self.sent = self.bytes.len();
    }

    /// Gives back the buffer if all is sent. Otherwise, if memory is `tight`, cuts it down to what is left.
    #[inline]
    pub fn release(&mut self, pool: &mut BufferPool, tight: bool) {
        if self.is_empty() {
            pool.put_back(std::mem::take(self).bytes);
        } else if tight && self.unsent_bytes() < self.bytes.capacity() / 2 {
            let unsent = Self { bytes: self.unsent().to_vec(), sent: 0 };
            pool.put_back(std::mem::replace(self, unsent).bytes);
        }
    }
}
