//! Which binary requests are held by a pause, or refused by a replica or a cluster's node.

use super::frame::{Request, ResponseStatus};
use super::opcode::Operation;
use super::{Binary, count_if_error};
use crate::command::Context;
use crate::instance::{Counter, PauseMode};
use crate::protocol::driver::Protocol;
use crate::protocol::pause::Pausable;
use crate::protocol::restriction::{Restricted, Restriction};
use crate::replies::Replies;

impl Pausable for Binary {
    fn is_held(&self, request: &Request, held: PauseMode, _: &Context) -> bool {
        use Operation::*;
        let only_reads = matches!(
            request.operation,
            Get { touches: false, .. } | Noop | Version | Stat | Quit | ListMechanisms | LogIn
        );
        held == PauseMode::All || !only_reads
    }
}

impl Restricted for Binary {
    fn names_key(request: &Request) -> bool {
        Self::key(request).is_some() && request.operation != Operation::LogIn
    }

    fn refuse(&mut self, request: &Request, restriction: Restriction, cx: &Context, out: &mut Replies) {
        let start = out.len();
        request.fail(
            out,
            if restriction == Restriction::ClusterNode { ResponseStatus::ClusterNode } else { ResponseStatus::Replica },
        );
        count_if_error(&out[start..], cx);
        cx.counters.count(Counter::BinaryRequests);
    }
}
