//! Turns a connection's bytes into commands, and their results into bytes. Nothing here does I/O.

pub mod binary;
mod detect;
pub mod driver;
mod handover;
mod intercept;
mod lines;
mod login;
mod meta;
mod pause;
pub(crate) mod refusal;
pub mod resp;
mod restriction;
mod roma;
pub(crate) mod stats;
mod stopwatch;
mod summary;
pub mod text;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use driver::{Driver, Progress, Scouted, Status};

use crate::clock::Deadline;
use crate::command::{Context, Continuation, Reception};
use crate::config::Speaks;
use crate::instance::Client;
use crate::replies::Replies;

/// Idle connections are many, so a variant boxes whatever is large or seldom used.
enum Dialect {
    Undecided(Speaks),
    Text(text::Text),
    Resp(resp::Resp),
    Binary,
}

/// One connection's side of the conversation.
pub struct Session {
    dialect: Dialect,
    driver: Driver,
    continuation: Option<Box<Continuation>>,
    pub client: Arc<Client>,
}

impl Session {
    pub fn new(speaks: Speaks, client: Arc<Client>) -> Self {
        Self { dialect: Dialect::Undecided(speaks), driver: Driver::default(), continuation: None, client }
    }

    /// Answers requests from the start of `input`. The caller drops the bytes consumed, and calls again with the
    /// rest as the status says. No lock is held on return.
    pub fn serve(&mut self, input: &[u8], cx: &mut Context, out: &mut Replies) -> Progress {
        if let Dialect::Undecided(speaks) = self.dialect {
            match detect::dialect(speaks, input) {
                Ok(dialect) => self.dialect = dialect,
                Err(status) => return Progress { consumed: 0, status },
            }
            if let Dialect::Resp(resp) = &mut self.dialect {
                resp.begin(cx);
            }
            self.client.resp_version.store(if matches!(self.dialect, Dialect::Resp(_)) { 2 } else { 0 }, Relaxed);
        }
        let may_be_paused = cx.instance.pause.may_be_on() | self.client.is_paused.load(Relaxed);
        let Some(admitted) = (if may_be_paused { self.admit(input, cx) } else { Some(input.len()) }) else {
            return Progress { consumed: 0, status: Status::Parked };
        };
        let (input, has_more) = (&input[..admitted], admitted < input.len());
        let (driver, client) = (&mut self.driver, &*self.client);
        cx.follow_role();
        let mut progress = cx.serving(client.connection(), &mut self.continuation, |cx| match &mut self.dialect {
            Dialect::Text(text) if cx.instance.is_cluster_node() => driver.serve_keyless(text, input, cx, client, out),
            Dialect::Binary if cx.instance.is_cluster_node() => {
                driver.serve_keyless(&mut binary::Binary, input, cx, client, out)
            }
            Dialect::Text(text) => driver.serve_in_role(text, input, cx, client, out),
            Dialect::Resp(resp) => {
                resp.follow_key_events(cx);
                resp.follow_access(cx);
                driver.serve_guarded(resp, input, cx, client, out)
            }
            Dialect::Binary => driver.serve_in_role(&mut binary::Binary, input, cx, client, out),
            Dialect::Undecided(_) => unreachable!("it was just decided"),
        });
        if has_more && progress.status == Status::NeedsInput {
            progress.status = Status::Busy;
        }
        progress
    }

    /// Starts the output with what the client is sent unasked. If it `has_requests`, returns whether they may be served
    /// now. Call it whenever the client has pushes, and so before [`Self::serve`].
    pub fn push(&mut self, has_requests: bool, cx: &mut Context, out: &mut Replies) -> bool {
        let reception = if let Dialect::Resp(resp) = &self.dialect { resp.reception() } else { Reception::Discarded };
        cx.write_pushes(&self.client, reception, has_requests, out)
    }

    /// Whether it has an unfinished request, such as a blocking pop, which another loop may have run for it.
    /// If so, the reply has to go before the pushes that the request caused.
    pub fn may_have_answer(&self, cx: &Context) -> bool {
        self.continuation.is_some() && !cx.is_within_push(&self.client)
    }

    /// As [`Self::serve`], but writes the pushes if the request is still unfinished.
    pub fn answer_or_push(&mut self, input: &[u8], cx: &mut Context, out: &mut Replies) -> Progress {
        let progress = self.serve(input, cx, out);
        if progress.status == Status::Parked || progress == (Progress { consumed: 0, status: Status::Busy }) {
            self.push(false, cx, out);
        }
        progress
    }

    /// How much of the input a pause lets through. With `None` the first request is held, and is woken at the end.
    /// Logging in is never held.
    #[cold]
    fn admit(&mut self, input: &[u8], cx: &mut Context) -> Option<usize> {
        self.client.is_paused.store(false, Relaxed);
        let pause = cx.instance.pause.at(cx.now().ms).filter(|_| !input.is_empty() && !self.client.must_log_in());
        let Some((held, until_ms)) = pause else { return Some(input.len()) };
        let admitted = cx.serving(self.client.connection(), &mut self.continuation, |cx| match &self.dialect {
            Dialect::Text(text) => pause::admitted_bytes(text, &self.driver, input, held, cx),
            Dialect::Resp(resp) => pause::admitted_bytes(resp, &self.driver, input, held, cx),
            Dialect::Binary => pause::admitted_bytes(&binary::Binary, &self.driver, input, held, cx),
            Dialect::Undecided(_) => unreachable!("the caller has decided it"),
        });
        if admitted == 0 {
            self.client.is_paused.store(true, Relaxed);
            cx.wake_at(self.client.connection(), Deadline(until_ms));
        }
        (admitted > 0).then_some(admitted)
    }

    /// Whether a parked request is dropped if its client stops sending, as Redis drops a blocked one. A memcached
    /// client may have sent a `noreply` write and left, and that must still happen.
    pub fn ends_with_its_client(&self) -> bool {
        matches!(self.dialect, Dialect::Resp(_)) && self.client.is_blocked()
    }

    /// How many keys [`Self::scout`] is likely to find. With none it is not worth calling.
    #[inline]
    pub fn keys_to_scout(&self) -> usize {
        if self.client.must_log_in() { 0 } else { self.driver.keys_to_scout() }
    }

    /// Adds the first keys in `input` to those that the caller will prefetch.
    pub fn scout(&mut self, input: &[u8], cx: &Context, keys: &mut Scouted) {
        match &self.dialect {
            Dialect::Text(text) => self.driver.scout(text, input, cx, keys),
            Dialect::Resp(resp) => self.driver.scout(resp, input, cx, keys),
            Dialect::Binary => self.driver.scout(&binary::Binary, input, cx, keys),
            Dialect::Undecided(_) => {}
        }
    }

    /// How long the unconsumed input must be before it is worth serving again, as far as is known.
    pub fn needed(&self) -> usize {
        self.driver.needed()
    }

    /// The memory held for the connection, such as a queued transaction. It counts against the budget.
    pub fn heap_bytes(&self) -> usize {
        let queued = if let Dialect::Resp(resp) = &self.dialect { resp.heap_bytes() } else { 0 };
        queued + self.continuation.as_ref().map_or(0, |continuation| continuation.heap_bytes())
    }

    /// Gives back what the connection holds in the store, and ends its subscriptions.
    pub fn close(self, cx: &mut Context) {
        cx.close_receiver(&self.client);
        if let Dialect::Resp(resp) = self.dialect {
            resp.close(cx);
        }
    }
}
