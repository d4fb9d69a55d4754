//! memcached's binary protocol.

mod execute;
pub(super) mod frame;
mod login;
pub mod opcode;
mod restriction;

use frame::Request;
use opcode::Operation;

use super::driver::{Flow, Parsed, Protocol, Resume};
use crate::command::Context;
use crate::command::memcached::Mode;
use crate::insight::ProtocolName;
use crate::instance::{Client, Counter};
use crate::replies::Replies;
use crate::store::Key;

/// No request leaves anything to remember.
pub struct Binary;

#[inline(always)]
fn count_if_error(responses: &[u8], cx: &Context) {
    if let Some(name) = frame::error_name(responses) {
        cx.count_error(ProtocolName::Binary, name.as_bytes());
    }
}

impl Protocol for Binary {
    type Request<'a> = Request<'a>;

    #[inline(always)]
    fn parse<'a>(&self, input: &'a [u8], _: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
        frame::parse(input, cx.instance.store.item_limit())
    }

    #[inline(always)]
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        (!request.key.is_empty() && request.operation != Operation::Stat).then_some(request.key)
    }

    fn sends_value(request: &Request) -> bool {
        matches!(request.operation, Operation::Get { with_value: true, .. })
    }

    #[inline(always)]
    fn is_quick(request: &Request) -> bool {
        !matches!(
            request.operation,
            Operation::Store(Mode::Prepend) | Operation::Flush | Operation::Stat | Operation::LogIn
        )
    }

    #[inline(always)]
    fn execute(
        &mut self,
        request: &Request,
        key: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Flow {
        let start = out.len();
        let flow = execute::execute(request, key, cx, client, out);
        count_if_error(&out[start..], cx);
        cx.counters.add(Counter::BinaryRequests, u64::from(!flow.repeats()));
        flow
    }
}
