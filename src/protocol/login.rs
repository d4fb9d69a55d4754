//! What a connection may do before it has logged in.
//!
//! Its requests are parsed as usual but never reach [`Protocol::execute`], so a new command is refused here
//! without anyone having to think of it.

use super::driver::{Driver, Flow, Progress, Protocol, Status};
use super::intercept::Intercepted;
use crate::command::Context;
use crate::instance::Client;
use crate::replies::Replies;

/// Room for any login that the password file can hold.
const MAX_REQUEST_BYTES: usize = 4096;

pub trait Login: Protocol {
    /// Answers a login with [`crate::command::login::log_in`], and refuses anything else.
    fn before_login(
        &mut self,
        request: &Self::Request<'_>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow;

    /// What a client is told before it is closed for too large a request.
    const TOO_LARGE: &'static [u8];
}

/// A request behind a successful login is left for the ordinary path.
fn answer<P: Login>(
    protocol: &mut P,
    request: &P::Request<'_>,
    cx: &mut Context,
    client: &Client,
    out: &mut Replies,
) -> Flow {
    if client.must_log_in() { protocol.before_login(request, cx, client, out) } else { Flow::Again }
}

impl Driver {
    /// As [`Driver::serve`], but a client that has yet to log in can do nothing else.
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
            self.serve_before_login(protocol, input, cx, client, out)
        } else {
            self.serve(protocol, input, cx, client, out)
        }
    }

    #[cold]
    pub(super) fn serve_before_login<P: Login>(
        &mut self,
        protocol: &mut P,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Progress {
        let window = &input[..input.len().min(MAX_REQUEST_BYTES)];
        let mut progress = self.serve(&mut Intercepted(protocol, answer), window, cx, client, out);
        if client.must_log_in() && self.needed().max(self.to_discard()) > MAX_REQUEST_BYTES {
            out.extend_from_slice(P::TOO_LARGE);
            progress.status = Status::Close;
        } else if progress.status == Status::NeedsInput && window.len() < input.len() {
            progress.status = Status::Busy;
        }
        progress
    }
}
