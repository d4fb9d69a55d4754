//! memcached's classic text protocol.

mod execute;
pub mod line;
mod login;
mod parse;
pub mod reply;
mod stats;

pub use parse::{Request, parse};

use super::driver::{Flow, Parsed, Protocol, Resume};
use crate::command::Context;
use crate::instance::{Client, Counter};

/// libmemcached wants a number first, and some clients break on a second word.
pub const VERSION: &str = concat!("1.6.45-ostia-", env!("CARGO_PKG_VERSION"));
pub const MAX_KEY_BYTES: usize = 250;

#[derive(Default)]
pub struct Text {
    /// How much of the running multi-key get's list is already answered.
    answered: u32,
}

impl Protocol for Text {
    type Request<'a> = Request<'a>;

    #[inline(always)]
    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
        parse(input, resume, cx.instance.store.item_limit())
    }

    #[inline(always)]
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        match *request {
            Request::Get { key, .. }
            | Request::Store { key, .. }
            | Request::Adjust { key, .. }
            | Request::Touch { key, .. }
            | Request::Delete { key, .. } => Some(key),
            _ => None,
        }
    }

    #[inline(always)]
    fn execute(&mut self, request: &Request, cx: &mut Context, _: &Client, out: &mut Vec<u8>) -> Flow {
        let flow = execute::execute(self, request, cx, out);
        cx.counters.add(Counter::TextRequests, u64::from(!matches!(flow, Flow::Again | Flow::WaitForMemory)));
        flow
    }
}
