//! Which of memcached's and ROMA's requests a replica refuses.
//!
//! As for a pause, the driver is shown a connection's input only up to the first such request. That one is then served
//! by a stand-in for its protocol, so a primary's requests pass no test at all.

use super::binary::frame::{self, Fault};
use super::binary::{self, Binary};
use super::driver::{Flow, Parsed, Progress, Protocol, Resume, Status, Stream};
use super::login::Login;
use super::pause::{Pausable, admitted_bytes_until};
use super::text::{self, Text};
use crate::command::Context;
use crate::instance::replication::Access;
use crate::instance::{Client, Counter, Held};
use crate::replies::Replies;
use crate::store::Key;

pub(super) trait Refusable: Pausable {
    fn is_refused(&self, request: &Self::Request<'_>, cx: &Context) -> bool;

    fn refuse(&mut self, request: &Self::Request<'_>, cx: &Context, out: &mut Replies);
}

struct Refusing<'p, P>(&'p mut P);

impl<P: Refusable> Protocol for Refusing<'_, P> {
    type Request<'a> = P::Request<'a>;

    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Self::Request<'a>> {
        self.0.parse(input, resume, cx)
    }

    fn key<'a>(_: &Self::Request<'a>) -> Option<&'a [u8]> {
        None
    }

    fn is_quick(_: &Self::Request<'_>) -> bool {
        true
    }

    fn execute(
        &mut self,
        request: &Self::Request<'_>,
        _: Option<&Key>,
        cx: &mut Context,
        _: &Client,
        out: &mut Replies,
    ) -> Flow {
        if !self.0.is_refused(request, cx) {
            return Flow::Again;
        }
        if cx.awaits_promotion() {
            return Flow::Park;
        }
        cx.forget_continuation();
        self.0.refuse(request, cx, out);
        Flow::Next
    }

    fn may_batch(&self) -> bool {
        false
    }
}

impl Stream {
    /// As [`Stream::serve_guarded`], with the refusals of a replica.
    #[inline(always)]
    pub(super) fn serve_in_role<P: Login + Refusable>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Progress {
        let mut admitted = input;
        if cx.access != Access::Open {
            match self.admit_or_refuse(protocol, input, cx, client, out) {
                Ok(len) => admitted = &input[..len],
                Err(progress) => return progress,
            }
        }
        let mut progress = self.serve_guarded(protocol, admitted, cx, client, out);
        if admitted.len() < input.len() && progress.status == Status::NeedsInput {
            progress.status = Status::Busy;
        }
        progress
    }

    /// How much of the input may be served, unless it starts with requests that are refused.
    #[inline(never)]
    fn admit_or_refuse<P: Refusable>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Result<usize, Progress> {
        if input.is_empty() || client.must_log_in() {
            return Ok(input.len());
        }
        match admitted_bytes_until(protocol, self, input, cx, |request| protocol.is_refused(request, cx)) {
            0 => Err(self.serve(&mut Refusing(protocol), input, cx, client, out)),
            len => Ok(len),
        }
    }
}

impl Refusable for Text {
    fn is_refused(&self, request: &text::Request, cx: &Context) -> bool {
        let has_keys = || Self::key(request).is_some() || matches!(request, text::Request::GetMany { .. });
        // Winning the right to refresh an item is a write, which only the primary can decide.
        let may_win = matches!(request, text::Request::Meta(request) if request.asks_to_refresh());
        self.is_held(request, Held::Writes, cx) || may_win || cx.access == Access::Loading && has_keys()
    }

    fn refuse(&mut self, request: &text::Request, cx: &Context, out: &mut Replies) {
        use text::Request::*;
        let line: &[u8] = match cx.access {
            Access::Loading => b"SERVER_ERROR this replica is loading its copy\r\n",
            _ => b"SERVER_ERROR this server is a read-only replica\r\n",
        };
        let noreply = match *request {
            Store { noreply, .. } | TooLarge { noreply, .. } | Adjust { noreply, .. } | Touch { noreply, .. } => {
                noreply
            }
            Delete { noreply, .. } | DeletePrefix { noreply, .. } | Flush { noreply, .. } => noreply,
            _ => false,
        };
        self.note_refused(request);
        text::reply::finish(line, noreply, cx, out);
        cx.counters.count(Counter::TextRequests);
    }
}

impl Refusable for Binary {
    fn is_refused(&self, request: &frame::Request, cx: &Context) -> bool {
        let has_key = || matches!(request.operation, binary::opcode::Operation::Get { .. });
        let is_sound = request.fault.is_none_or(|fault| fault == Fault::TooLarge);
        is_sound && (self.is_held(request, Held::Writes, cx) || cx.access == Access::Loading && has_key())
    }

    fn refuse(&mut self, request: &frame::Request, cx: &Context, out: &mut Replies) {
        let start = out.len();
        request.fail(out, frame::Status::Replica);
        binary::count_if_error(&out[start..], cx);
        cx.counters.count(Counter::BinaryRequests);
    }
}
