//! memcached's binary protocol.

mod execute;
pub mod frame;
mod login;
pub mod opcode;

use frame::Request;
use opcode::Operation;

use super::driver::{Flow, Parsed, Protocol, Resume};
use crate::command::Context;
use crate::instance::{Client, Counter};

/// No request leaves anything to remember.
pub struct Binary;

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

    #[inline(always)]
    fn execute(&mut self, request: &Request, cx: &mut Context, client: &Client, out: &mut Vec<u8>) -> Flow {
        cx.counters.count(Counter::BinaryRequests);
        execute::execute(request, cx, client, out)
    }
}
