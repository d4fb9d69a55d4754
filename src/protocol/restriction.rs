//! What a replica or a cluster's node refuses of memcached's and ROMA's requests.
//!
//! On a replica, as in a pause, the driver is shown a connection's input only up to the first request that is refused.
//! That one is then intercepted, so a primary's requests pass no test at all.
//!
//! On a cluster's node these protocols serve for monitoring and administration alone, since they have no way to send a
//! client to a key's owner. If they took any key, two nodes could hold different values for it, and the wrong one would
//! be served once the map changed.

use super::driver::{Driver, Flow, Progress, Status};
use super::intercept::Intercepted;
use super::login::Login;
use super::pause::{Pausable, admitted_bytes_until};
use crate::command::Context;
use crate::instance::replication::Access;
use crate::instance::{Client, PauseMode};
use crate::replies::Replies;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Restriction {
    Loading,
    ReadOnly,
    ClusterNode,
}

pub(super) trait Restricted: Pausable + Login {
    fn names_key(request: &Self::Request<'_>) -> bool;

    /// Whether only a primary can answer it, although a pause counts it as a read.
    fn needs_primary(_request: &Self::Request<'_>) -> bool {
        false
    }

    fn refuse(&mut self, request: &Self::Request<'_>, restriction: Restriction, cx: &Context, out: &mut Replies);
}

fn replica_refuses<P: Restricted>(protocol: &P, request: &P::Request<'_>, cx: &Context) -> bool {
    protocol.is_held(request, PauseMode::Writes, cx)
        || P::needs_primary(request)
        || cx.access == Access::Loading && P::names_key(request)
}

fn answer_as_replica<P: Restricted>(
    protocol: &mut P,
    request: &P::Request<'_>,
    cx: &mut Context,
    _: &Client,
    out: &mut Replies,
) -> Flow {
    if !replica_refuses(protocol, request, cx) {
        return Flow::Again;
    }
    if cx.awaits_promotion() {
        return Flow::Park;
    }
    cx.forget_continuation();
    let restriction = if cx.access == Access::Loading { Restriction::Loading } else { Restriction::ReadOnly };
    protocol.refuse(request, restriction, cx, out);
    Flow::Next
}

fn answer_as_cluster_node<P: Restricted>(
    protocol: &mut P,
    request: &P::Request<'_>,
    cx: &mut Context,
    client: &Client,
    out: &mut Replies,
) -> Flow {
    if !P::names_key(request) {
        return protocol.execute(request, None, cx, client, out);
    }
    protocol.refuse(request, Restriction::ClusterNode, cx, out);
    Flow::Next
}

impl Driver {
    /// As [`Driver::serve_guarded`], on a cluster's node.
    #[cold]
    pub(super) fn serve_keyless<P: Restricted>(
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
            self.serve(&mut Intercepted(protocol, answer_as_cluster_node), input, cx, client, out)
        }
    }

    /// As [`Driver::serve_guarded`], with the refusals of a replica.
    #[inline(always)]
    pub(super) fn serve_in_role<P: Restricted>(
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
    fn admit_or_refuse<P: Restricted>(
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
        match admitted_bytes_until(protocol, self, input, cx, |request| replica_refuses(protocol, request, cx)) {
            0 => Err(self.serve(&mut Intercepted(protocol, answer_as_replica), input, cx, client, out)),
            len => Ok(len),
        }
    }
}
