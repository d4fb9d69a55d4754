//! One connection's state between the phases of a turn: read, execute, write.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::Relaxed;

use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{Shutdown, shutdown};

use super::budget::{Account, Budget, Demand, DemandKind, SMALL_BYTES};
use super::buffers::{BUFFER_BYTES, Buffers};
use super::output::Output;
use super::tls::{RECORD_BYTES, TlsFilter};
use crate::command::Context;
use crate::handover::{Fields, Record, name_of};
use crate::instance::{Buffered, Counter, Counters};
use crate::protocol::Session;
use crate::protocol::driver::{Progress, Scouted, Status};
use crate::replies::Replies;
use crate::sys::socket::undelivered_bytes;

/// While memory is short, a request is begun with a read of this size, so that a large one holds little as it waits.
const FIRST_READ_BYTES: usize = 4 << 10;
/// For what follows a request's long argument.
const SLACK_BYTES: usize = 1 << 10;
/// A transaction's queue doubles up to this size, and then grows by about this much at a time.
const QUEUE_GROWTH_BYTES: usize = 256 << 10;

pub struct Connection {
    pub socket: OwnedFd,
    pub session: Session,
    pub tls: Option<Box<TlsFilter>>,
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
    linger: Option<Linger>,
}

/// The stages of a lingering close, which ends a connection whose input was given up.
/// What the client still sends is thrown away, as it may not read
/// before it has written everything, and closing on it would destroy the error.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Linger {
    /// The error is to follow the unsent replies.
    ErrorPending,
    Sending,
    /// Our side is closed, and the client is left to close its own.
    HalfClosed,
}

const LINGER_STATES: [(&str, Option<Linger>); 3] =
    [("", None), ("sending", Some(Linger::Sending)), ("said", Some(Linger::HalfClosed))];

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
            linger: None,
        }
    }

    /// Whether an upgrade can pass it on as it is now.
    pub fn can_be_carried(&self) -> bool {
        self.tls.is_none() && self.linger != Some(Linger::ErrorPending) && self.session.can_be_carried()
    }

    /// What the socket is ready for is left out, as watching it tells that again.
    pub fn describe(&self, cx: &Context, record: &mut Record) {
        let is_closing = matches!(self.status, Status::Close | Status::Shutdown);
        record.put_number("closing", is_closing).put("farewell", name_of(self.linger, &LINGER_STATES));
        record.put("input", &self.input[self.consumed..]).put_with("output", |bytes| {
            self.output.copy_unsent(bytes);
            if self.linger.is_none() && !is_closing {
                self.session.copy_pushes(cx, bytes);
            }
        });
        self.session.describe(cx, record);
    }

    pub fn inherit(fields: Fields, socket: OwnedFd, session: Session) -> Result<Self, String> {
        let (input, output) = (fields.bytes("input").to_vec(), fields.bytes("output").to_vec().into());
        let status = match input.len() {
            _ if fields.flag("closing") => Status::Close,
            0 => Status::NeedsInput,
            _ => Status::Busy,
        };
        Ok(Self {
            input,
            output,
            status,
            linger: fields.choice("farewell", &LINGER_STATES)?,
            ..Self::new(socket, session, None)
        })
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
        self.blocked && self.readable && !self.hung_up && matches!(self.status, Status::NeedsInput | Status::Busy)
    }

    /// Whether the client is sending behind a request that is blocked. Its close would come behind those bytes, and
    /// has to be seen, or an element could be popped for nobody.
    #[inline]
    pub fn wants_read_behind_wait(&self) -> bool {
        self.status == Status::Parked && self.readable && !self.hung_up && self.session.client.is_waiting()
    }

    /// Makes room for such a read, and returns whether there is to be one. It never waits for memory.
    #[inline]
    pub fn prepare_read_behind_wait(&mut self, buffers: &mut Buffers, budget: &Budget) -> bool {
        let len = self.input.len();
        let is_to_read = self.wants_read_behind_wait() && budget.may_read_behind_wait(len);
        if is_to_read && self.input.capacity() - len < RECORD_BYTES {
            buffers.reserve_input(&mut self.input, grown_capacity(len, 0) + RECORD_BYTES, true);
        }
        is_to_read
    }

    /// Makes room for the next read, and returns whether there is to be one. If the budget has no room, the
    /// connection is denied.
    #[inline]
    pub fn prepare_read(&mut self, buffers: &mut Buffers, budget: &mut Budget) -> bool {
        if self.account.counted() == 0 && !budget.is_short() {
            buffers.reserve_input(&mut self.input, BUFFER_BYTES, false);
            return true;
        }
        self.prepare_further_read(buffers, budget)
    }

    fn prepare_further_read(&mut self, buffers: &mut Buffers, budget: &mut Budget) -> bool {
        // Part of a TLS record adds nothing to the input, so a small gap would take many reads to fill.
        let least_read = if self.tls.is_some() { RECORD_BYTES } else { 1 };
        let (len, needed, queued) = (self.input.len(), self.session.needed(), self.session.heap_bytes());
        let reads_little = budget.is_short() && self.account.counted() <= SMALL_BYTES && self.linger.is_none();
        let least = self.input.capacity().max(if reads_little { FIRST_READ_BYTES } else { BUFFER_BYTES });
        let must_grow = least - len < least_read;
        let mut capacity = if must_grow { grown_capacity(len, needed).max(len + least_read) } else { least };

        // An open transaction copies what is read, and its queue may grow to take that.
        let copies = 1 + usize::from(queued > 0);
        let besides = queued + queued.min(QUEUE_GROWTH_BYTES) + self.output.heap_bytes();
        let granted = self.account.granted().saturating_sub(besides) / copies;
        if granted >= needed.max(len) + least_read {
            capacity = capacity.min(granted);
        } else if self.blocked && budget.is_short() && ioctl_fionread(&self.socket) == Ok(0) {
            // The last read happened to fill its buffer, which is no cause to wait.
            self.readable = false;
            return false;
        } else if self.linger.is_none() && besides + copies * needed.max(len) > SMALL_BYTES {
            // The whole request is asked for at once, or uploads could each hold a part and wait for one another.
            let is_announced = must_grow && len >= FIRST_READ_BYTES / 2 && needed > len;
            let whole = if is_announced { capacity.max(needed + least_read + SLACK_BYTES) } else { capacity };
            let kind = match self.blocked {
                true => DemandKind::ReadAhead,
                false if queued == 0 && len <= BUFFER_BYTES && needed > len + SLACK_BYTES => DemandKind::Upload,
                false => DemandKind::Part,
            };
            if !budget.ask(&mut self.account, Demand { bytes: besides + copies * whole, kind }) {
                return false;
            }
        }
        if must_grow && needed > len && !budget.is_short() {
            buffers.reuse_huge(&mut self.input, needed + least_read);
        }
        buffers.reserve_input(&mut self.input, capacity, budget.is_short());
        true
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
                if self.tls.as_mut().is_some_and(|tls| !tls.decrypt(&mut self.input, bytes, counters)) {
                    (self.readable, self.ended) = (false, true);
                }
                match self.linger {
                    None if self.status == Status::Parked => {}
                    None => self.status = Status::Busy,
                    Some(_) => self.input.clear(),
                }
            }
            Err(error) => self.on_error(error, |connection| connection.readable = false),
        }
    }

    #[inline]
    pub fn wants_execute(&self) -> bool {
        (self.status == Status::Busy || self.has_pushes()) && self.output.is_empty()
    }

    /// Whether there are pushes to send it. Nothing follows the final error of a lingering close.
    #[inline]
    pub fn has_pushes(&self) -> bool {
        self.session.client.has_pushes()
            && matches!(self.linger, None | Some(Linger::ErrorPending))
            && matches!(self.status, Status::NeedsInput | Status::Busy | Status::Parked)
    }

    #[inline]
    pub fn scout(&mut self, cx: &Context, keys: &mut Scouted) {
        self.session.scout(&self.input[self.consumed..], cx, keys);
    }

    #[inline]
    pub fn execute(&mut self, cx: &mut Context, buffers: &mut Buffers, now_ms: u64) {
        self.reply(buffers, |connection, out| {
            if connection.has_pushes() {
                if connection.linger.is_none() && connection.session.may_have_answer(cx) {
                    return Some(connection.session.answer_or_push(&connection.input[connection.consumed..], cx, out));
                }
                connection.session.push(connection.status == Status::Busy, cx, out).then_some(())?;
            }
            connection.session.client.last_active_ms.store(now_ms, Relaxed);
            if connection.linger.is_none() {
                return Some(connection.session.serve(&connection.input[connection.consumed..], cx, out));
            }
            connection.linger = Some(Linger::Sending);
            connection.session.write_final_error(cx, out);
            Some(Progress { consumed: 0, status: Status::NeedsInput })
        });
    }

    /// Has `answer` consume some of the input and produce the next output. It gives `None` if it has only pushed.
    #[inline]
    fn reply(&mut self, buffers: &mut Buffers, answer: impl FnOnce(&mut Self, &mut Replies) -> Option<Progress>) {
        let mut output = std::mem::take(&mut self.output);
        output.fill(&mut buffers.outputs, self.tls.is_some(), |out| {
            let Some(progress) = answer(self, out) else { return };
            self.consumed += progress.consumed;
            if progress.status == Status::NeedsInput || self.consumed >= self.input.len() / 2 {
                self.input.drain(..std::mem::take(&mut self.consumed));
            }
            self.status = progress.status;
            if progress.consumed > 0 || !out.is_empty() {
                self.account.served();
                // It may be only the replies before it that left a request no room.
                if self.status == Status::NeedsMemory {
                    self.status = Status::Busy;
                }
            }
        });
        self.output = output;
        if let Some(tls) = &self.tls {
            if tls.has_failed() || self.ended && self.status == Status::NeedsInput {
                self.status = Status::Close;
            }
            if !self.output.is_streaming() {
                self.encrypt();
            }
        }
    }

    fn encrypt(&mut self) {
        let is_ending = matches!(self.status, Status::Close | Status::Shutdown) || self.linger == Some(Linger::Sending);
        let is_last = is_ending && !self.output.is_streaming();
        self.tls.iter_mut().for_each(|tls| tls.encrypt(self.output.buffer(), is_last));
    }

    /// Frees its input and its transaction, and answers with an error. It goes on if its protocol can.
    pub fn refuse_input(&mut self, cx: &mut Context, buffers: &mut Buffers) {
        let mut goes_on = false;
        if self.output.is_empty() && !cx.is_within_push(&self.session.client) {
            self.reply(buffers, |connection, out| {
                let consumed = connection.session.refuse_input(&connection.input[connection.consumed..], cx, out);
                goes_on = consumed.is_some();
                Some(Progress { consumed: consumed.unwrap_or(0), status: Status::Busy })
            });
        }
        if !goes_on {
            self.session.give_up(&self.input[std::mem::take(&mut self.consumed)..], cx);
            (self.linger, self.status) = (Some(Linger::ErrorPending), Status::Busy);
            self.input.clear();
        }
        self.account.served();
        self.end_turn(buffers, true);
    }

    /// Whether [`Self::refuse_input`] would free most of what it holds.
    pub fn holds_mostly_input(&self) -> bool {
        let is_open = self.linger.is_none() && matches!(self.status, Status::NeedsInput | Status::Busy);
        is_open
            && (self.output.is_empty() || self.output.heap_bytes() + self.shared_bytes() < self.account.counted() / 2)
    }

    /// The memory that its unsent output keeps, and that is counted elsewhere, as others may keep it too.
    pub fn shared_bytes(&self) -> usize {
        self.output.pinned_bytes() + self.session.client.push_bytes()
    }

    /// Whether nothing can happen until the client sends or reads.
    #[inline]
    pub fn awaits_client(&self) -> bool {
        self.blocked || self.status == Status::NeedsInput && !self.readable
    }

    /// As [`Self::awaits_client`], but it asks the socket, which may have moved on without our being told.
    pub fn check_on_client(&mut self, now_ms: u64) -> bool {
        if self.blocked {
            undelivered_bytes(&self.socket).is_ok_and(|bytes| self.account.note_undelivered(bytes, now_ms))
        } else {
            self.awaits_client() && ioctl_fionread(&self.socket) == Ok(0)
        }
    }

    /// Gets the next bytes ready, and returns whether there is to be a write.
    #[inline]
    pub fn prepare_write(&mut self, buffers: &mut Buffers) -> bool {
        if !self.blocked && self.output.is_streaming() && self.output.is_buffer_sent() {
            self.output.stage(&mut buffers.outputs, self.tls.is_some());
            self.encrypt();
        }
        !self.blocked && !self.output.is_empty()
    }

    #[inline]
    pub fn on_write(&mut self, result: Result<usize, Errno>, counters: &Counters) {
        match result {
            Ok(bytes) => {
                counters.add(Counter::BytesWritten, bytes as u64);
                self.account.sent(bytes);
                self.output.mark_sent(bytes);
                self.blocked = !self.output.is_buffer_sent();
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

    /// Gives back the buffers that are empty. If memory `is_short`, the others are cut down to their contents.
    #[inline]
    pub fn end_turn(&mut self, buffers: &mut Buffers, is_short: bool) -> Next {
        self.output.release(&mut buffers.outputs, is_short);
        let oversized = is_short || self.input.capacity() > BUFFER_BYTES && self.session.needed() < BUFFER_BYTES;
        // A blocked request may keep its input for hours.
        let oversized = oversized || self.status == Status::Parked && self.session.client.is_blocked();
        if self.input.is_empty() || oversized && self.input.len() < self.input.capacity() / 4 {
            buffers.trim_input(&mut self.input);
        }
        if self.linger == Some(Linger::Sending) && self.output.is_empty() {
            // If the client has gone, reading will tell.
            let _ = shutdown(&self.socket, Shutdown::Write);
            self.linger = Some(Linger::HalfClosed);
        }
        self.show_buffers();
        match self.status {
            _ if self.account.is_denied() => Next::Memory,
            _ if self.blocked => Next::Event,
            _ if !self.output.is_empty() => Next::Turn,
            Status::Close | Status::Shutdown => Next::Close,
            Status::NeedsInput if self.ended => Next::Close,
            Status::Parked if (self.hung_up || self.ended) && self.session.ends_with_its_client() => Next::Close,
            Status::NeedsInput | Status::Parked if self.has_pushes() => Next::Turn,
            Status::NeedsInput if !self.readable => Next::Event,
            Status::Parked | Status::NeedsMemory => Next::Event,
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

/// For a full buffer of `len` bytes, and a request of at least `needed`. It at most doubles, so memory is touched
/// only as bytes come.
fn grown_capacity(len: usize, needed: usize) -> usize {
    if needed > len + len / 4 { (2 * len).min(needed + SLACK_BYTES) } else { len + len / 4 + SLACK_BYTES }
}
