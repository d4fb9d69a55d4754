//! Which text requests are held by a pause, or refused by a replica or a cluster's node.

use super::{Expected, Request, Text};
use crate::command::Context;
use crate::instance::{Counter, PauseMode};
use crate::protocol::driver::Protocol;
use crate::protocol::lines::reply;
use crate::protocol::pause::Pausable;
use crate::protocol::restriction::{Restricted, Restriction};
use crate::replies::Replies;

impl Pausable for Text {
    fn is_held(&self, request: &Request, held: PauseMode, _: &Context) -> bool {
        use Request::*;
        let only_reads = match request {
            Get { fetch, .. } | GetMany { fetch, .. } => fetch.exptime.is_none(),
            Meta(request) => request.only_reads(),
            Roma(request) => request.only_reads(),
            Admin(..) | Verbosity { .. } | MetaNoop | Version | RefreshCertificates | Quit => true,
            EmptyLine | Invalid(_) | Withheld(_) | Unknown { .. } | LineTooLong => true,
            _ => false,
        };
        held == PauseMode::All || !only_reads
    }
}

impl Restricted for Text {
    fn names_key(request: &Request) -> bool {
        Self::key(request).is_some() || matches!(request, Request::GetMany { .. })
    }

    /// Winning the right to refresh an item is a write.
    fn needs_primary(request: &Request) -> bool {
        matches!(request, Request::Meta(request) if request.asks_to_refresh())
    }

    fn refuse(&mut self, request: &Request, restriction: Restriction, cx: &Context, out: &mut Replies) {
        use Request::*;
        let line: &[u8] = match restriction {
            Restriction::Loading => b"SERVER_ERROR this replica is loading its copy\r\n",
            Restriction::ReadOnly => b"SERVER_ERROR this server is a read-only replica\r\n",
            Restriction::ClusterNode => {
                b"SERVER_ERROR this is a cluster node, whose keys only Redis Cluster clients can use\r\n"
            }
        };
        let noreply = match *request {
            Store { noreply, .. } | TooLarge { noreply, .. } | Adjust { noreply, .. } => noreply,
            Touch { noreply, .. } | Delete { noreply, .. } => noreply,
            DeletePrefix { noreply, .. } | Flush { noreply, .. } => noreply,
            _ => false,
        };
        self.expected = if let Roma(request) = request { Expected::after_roma(request) } else { Expected::Request };
        reply::finish(line, noreply, cx, out);
        cx.counters.count(Counter::TextRequests);
    }
}
