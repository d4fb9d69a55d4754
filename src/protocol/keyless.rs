//! memcached's and ROMA's protocols on a cluster's node, where they serve for monitoring and administration alone.
//!
//! They have no way to send a client to a key's owner. If they took any key, two nodes could hold different values for
//! it, and the wrong one would be served once the map changed.

use super::binary::{Binary, frame};
use super::driver::{Flow, Parsed, Progress, Protocol, Resume, Stream};
use super::login::Login;
use super::text::{self, Text};
use crate::command::Context;
use crate::insight::ProtocolName;
use crate::instance::Client;
use crate::replies::Replies;
use crate::store::Key;

const TEXT_REFUSAL: &[u8] = b"SERVER_ERROR this is a cluster node, whose keys only Redis Cluster clients can use\r\n";

pub(super) trait RefusesKeys: Login {
    /// Answers a request that names a key, and says whether this was one.
    fn refuse_keys(request: &Self::Request<'_>, cx: &Context, out: &mut Replies) -> bool;
}

impl RefusesKeys for Text {
    fn refuse_keys(request: &text::Request, cx: &Context, out: &mut Replies) -> bool {
        use text::Request::*;
        let noreply = match *request {
            Store { noreply, .. } | TooLarge { noreply, .. } | Adjust { noreply, .. } => noreply,
            Touch { noreply, .. } | Delete { noreply, .. } => noreply,
            GetMany { .. } => false,
            _ if Self::key(request).is_some() => false,
            _ => return false,
        };
        text::reply::finish(TEXT_REFUSAL, noreply, cx, out);
        true
    }
}

impl RefusesKeys for Binary {
    fn refuse_keys(request: &frame::Request, cx: &Context, out: &mut Replies) -> bool {
        let names_key = Self::key(request).is_some() && request.operation != super::binary::opcode::Operation::LogIn;
        if names_key {
            request.fail(out, frame::Status::ClusterNode);
            cx.count_error(ProtocolName::Binary, b"CLUSTER_NODE");
        }
        names_key
    }
}

struct Keyless<'p, P>(&'p mut P);

impl<P: RefusesKeys> Protocol for Keyless<'_, P> {
    type Request<'a> = P::Request<'a>;

    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Self::Request<'a>> {
        self.0.parse(input, resume, cx)
    }

    fn key<'a>(_: &Self::Request<'a>) -> Option<&'a [u8]> {
        None
    }

    fn is_quick(request: &Self::Request<'_>) -> bool {
        P::is_quick(request)
    }

    fn execute(
        &mut self,
        request: &Self::Request<'_>,
        _: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        if P::refuse_keys(request, cx, out) { Flow::Next } else { self.0.execute(request, None, cx, client, out) }
    }
}

impl Stream {
    /// As [`Stream::serve_guarded`], on a cluster's node.
    #[cold]
    pub(super) fn serve_keyless<P: RefusesKeys>(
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
            self.serve(&mut Keyless(protocol), input, cx, client, out)
        }
    }
}
