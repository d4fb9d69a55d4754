//! One connection's state between the phases of a turn: read, execute, write.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::Errno;

use super::budget::Account;
use super::buffers::{BUFFER_BYTES, Buffers};
use super::output::Output;
use super::tls::{RECORD_BYTES, TlsFilter};
use crate::command::Context;
use crate::instance::{Buffered, Counter, Counters};
use crate::protocol::Session;
use crate::protocol::driver::{Scouted, Status};

pub struct Connection {
    pub socket: OwnedFd,
    pub session: Session,
    tls: Option<Box<TlsFilter>>,
    /// It has no capacity while it is empty between turns.
    pub input: Vec<u8>,
    /// How much of `input` is answered. It is dropped once that is cheap, so a long backlog costs linear time.
    consumed: usize,
    pub output: Output,
    /// What the session last asked for.
    pub status: Status,
    pub account: Account,
    /// The socket may have input. It is edge-triggered, so this is ours to remember.
    pub readable: bool,
    /// The socket took less than it was offered and has not reported room since.
    pub blocked: bool,
    /// The peer has closed its side, so a short read may have left the end of the stream unread.
    pub hung_up: bool,
    /// The peer has sent an urgent byte. A read stops at such a byte, though there may be more behind it.
    pub sent_urgent: bool,
    /// There will be no more input.
    ended: bool,
    /// It is on the loop's ready list.
    pub queued: bool,
}

/// What a connection needs after its turn.
#[derive(PartialEq, Eq)]
pub enum Next {
    Event,
    Turn,
    Memory,
    Close,
}

impl Connection {
    pub fn new(socket: OwnedFd, session: Session, tls: Option<Box<TlsFilter>>) -> Self {
        Self {
            socket,
            session,
            tls,
            input: Vec::new(),
            consumed: 0,
            output: Output::default(),
            status: Status::NeedsInput,
            account: Account::default(),
            readable: false,
            blocked: false,
            hung_up: false,
            sent_urgent: false,
            ended: false,
            queued: false,
        }
    }

    /// Whether everything is answered and sent, and there may be more.
    #[inline]
    pub fn wants_read(&self) -> bool {
        self.readable && self.status == Status::NeedsInput && self.output.is_empty()
    }

    /// Whether the client is sending while it does not take its replies. Many write a whole pipeline before they
    /// read, and would wait for ever if we waited for them.
    #[inline]
    pub fn wants_read_ahead(&self) -> bool {
        self.blocked && self.readable && matches!(self.status, Status::NeedsInput | Status::Busy)
    }

    /// Whether reading on would take more memory, for a request that outgrows an ordinary buffer.
    #[inline]
    pub fn input_must_grow(&self) -> bool {
        self.input.capacity() - self.input.len() < self.least_read()
            && self.input.capacity().max(self.session.needed()) >= BUFFER_BYTES
    }

    /// The least room worth reading into. Part of a TLS record adds nothing to the input, so a small gap would
    /// take many reads to fill.
    #[inline]
    pub fn least_read(&self) -> usize {
        if self.tls.is_some() { RECORD_BYTES } else { 1 }
    }

    /// Takes the result of a read that has been appended to `input`.
    #[inline]
    pub fn on_read(&mut self, result: Result<usize, Errno>, counters: &Counters) {
        match result {
            Ok(0) => (self.readable, self.ended) = (false, true),
            Ok(bytes) => {
                counters.add(Counter::BytesRead, bytes as u64);
                self.account.moved(bytes);
                self.readable = self.hung_up || self.sent_urgent || self.input.len() == self.input.capacity();
                self.status = Status::Busy;
                if self.tls.as_mut().is_some_and(|tls| !tls.decrypt(&mut self.input, bytes, counters)) {
                    (self.readable, self.ended) = (false, true);
                }
            }
            Err(error) => self.on_error(error, |connection| connection.readable = false),
        }
    }

    #[inline]
    pub fn wants_execute(&self) -> bool {
        self.status == Status::Busy && self.output.is_empty()
    }

    #[inline]
    pub fn scout(&mut self, cx: &Context, keys: &mut Scouted) {
        self.session.scout(&self.input[self.consumed..], cx, keys);
    }

    #[inline]
    pub fn execute(&mut self, cx: &mut Context, buffers: &mut Buffers, now_ms: u64) {
        if !self.wants_execute() {
            return;
        }
        self.session.client.last_active_ms.store(now_ms, Relaxed);
        let mut output = std::mem::take(&mut self.output);
        output.fill(&mut buffers.outputs, |out| self.serve(cx, out));
        self.output = output;
    }

    #[inline]
    fn serve(&mut self, cx: &mut Context, out: &mut Vec<u8>) {
        let progress = self.session.serve(&self.input[self.consumed..], cx, out);
        self.consumed += progress.consumed;
        if progress.status == Status::NeedsInput || self.consumed >= self.input.len() / 2 {
            self.input.drain(..std::mem::take(&mut self.consumed));
        }
        self.status = progress.status;
        if progress.consumed > 0 || !out.is_empty() {
            self.account.served();
        }
        if let Some(tls) = &mut self.tls {
            let finished = self.ended && self.status == Status::NeedsInput;
            if tls.has_failed() || finished {
                self.status = Status::Close;
            }
            tls.encrypt(out, matches!(self.status, Status::Close | Status::Shutdown));
        }
    }

    #[inline]
    pub fn wants_write(&self) -> bool {
        !self.blocked && !self.output.is_empty()
    }

    #[inline]
    pub fn on_write(&mut self, result: Result<usize, Errno>, counters: &Counters) {
        match result {
            Ok(bytes) => {
                counters.add(Counter::BytesWritten, bytes as u64);
                self.account.moved(bytes);
                self.output.mark_sent(bytes);
                self.blocked = !self.output.is_empty();
            }
            Err(error) => self.on_error(error, |connection| connection.blocked = true),
        }
    }

    fn on_error(&mut self, error: Errno, would_block: impl FnOnce(&mut Self)) {
        match error {
            Errno::AGAIN => would_block(self),
            Errno::INTR => {}
            _ => {
                log::debug!("connection {} failed: {error}", self.session.client.id);
                self.output.discard();
                (self.status, self.blocked) = (Status::Close, false);
            }
        }
    }

    /// Gives back the buffers that are empty. If memory is tight, the others are cut down to their contents.
    #[inline]
    pub fn end_turn(&mut self, buffers: &mut Buffers, tight: bool) -> Next {
        self.output.release(&mut buffers.outputs, tight);
        let oversized = tight || self.input.capacity() > BUFFER_BYTES && self.session.needed() < BUFFER_BYTES;
        if self.input.is_empty() || oversized && self.input.len() < self.input.capacity() / 4 {
            let unread = self.input.to_vec();
            buffers.put_back_input(std::mem::replace(&mut self.input, unread));
        }
        self.show_buffers();
        match self.status {
            _ if self.blocked => Next::Event,
            _ if !self.output.is_empty() => Next::Turn,
            Status::Close | Status::Shutdown => Next::Close,
            Status::NeedsMemory => Next::Memory,
            Status::NeedsInput if self.ended => Next::Close,
            Status::NeedsInput if !self.readable => Next::Event,
            Status::Parked if self.hung_up && self.session.ends_with_its_client() => Next::Close,
            Status::Parked => Next::Event,
            Status::NeedsInput | Status::Busy => Next::Turn,
        }
    }

    /// For the list of clients. Most connections hold nothing between turns, and write nothing here.
    #[inline]
    fn show_buffers(&self) {
        let (client, total) = (&self.session.client, self.heap_bytes());
        if total > 0 || client.buffered_bytes() > 0 {
            let (input, input_room) = (self.input.len() - self.consumed, self.input.capacity() - self.input.len());
            client.set_buffered(Buffered { input, input_room, output: self.output.unsent_bytes(), total });
        }
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.input.capacity() + self.output.heap_bytes() + self.session.heap_bytes()
    }
}
