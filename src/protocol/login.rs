//! What a connection may do before it has logged in.
//!
//! Its requests are parsed as usual but never reach [`Protocol::execute`], so a new command is refused here
//! without anyone having to think of it.

use super::driver::{Flow, Parsed, Progress, Protocol, Resume, Status, Stream};
use crate::command::Context;
use crate::instance::Client;
use crate::replies::Replies;
use crate::store::Key;

/// Room for any login that the password file can hold.
pub const MAX_REQUEST_BYTES: usize = 4096;

pub trait Login: Protocol {
    /// Answers a login with [`crate::command::login::log_in`], and refuses anything else.
    fn before_login(
        &mut self,
        request: &Self::Request<'_>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow;

    /// The last words to a client whose request was too large.
    const TOO_LARGE: &'static [u8];
}

struct Gate<'p, P>(&'p mut P);

impl<P: Login> Protocol for Gate<'_, P> {
    type Request<'a> = P::Request<'a>;

    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Self::Request<'a>> {
        self.0.parse(input, resume, cx)
    }

    /// Even a prefetch would let the time taken tell whether a key exists.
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
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        // A request behind a successful login is left for the ordinary path.
        if client.must_log_in() { self.0.before_login(request, cx, client, out) } else { Flow::Again }
    }

    fn may_batch(&self) -> bool {
        false
    }
}

impl Stream {
    /// As [`Stream::serve`], through the gate if the client has yet to log in.
    #[inline(always)]
    pub(super) fn serve_guarded<P: Login>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Progress {
        if client.must_log_in() {
            self.serve_stranger(protocol, input, cx, client, out)
        } else {
            self.serve(protocol, input, cx, client, out)
        }
    }

    #[cold]
    pub(super) fn serve_stranger<P: Login>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Progress {
        let window = &input[..input.len().min(MAX_REQUEST_BYTES)];
        let mut progress = self.serve(&mut Gate(protocol), window, cx, client, out);
        if client.must_log_in() && self.needed().max(self.to_discard()) > MAX_REQUEST_BYTES {
            out.extend_from_slice(P::TOO_LARGE);
            progress.status = Status::Close;
        } else if progress.status == Status::NeedsInput && window.len() < input.len() {
            progress.status = Status::Busy;
        }
        progress
    }
}
