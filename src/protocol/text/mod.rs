//! memcached's classic text protocol.

mod admin;
mod dump;
mod execute;
pub mod line;
mod login;
mod parse;
pub mod reply;

pub use parse::{Request, parse};

use super::driver::{Flow, Parsed, Protocol, Resume};
use super::roma::hash_name;
use crate::command::Context;
use crate::command::memcached::Mode;
use crate::instance::{Client, Counter};
use crate::store::Key;

/// libmemcached wants a number first, and some clients break on a second word.
pub const VERSION: &str = concat!("1.6.45-ostia-", env!("CARGO_PKG_VERSION"));
pub const MAX_KEY_BYTES: usize = 250;

/// Whether a key as it was sent is short enough, not counting ROMA's default hash name.
#[inline(always)]
pub fn key_fits(sent: &[u8]) -> bool {
    sent.len() <= MAX_KEY_BYTES || hash_name::strip(sent).len() <= MAX_KEY_BYTES
}

#[derive(Default)]
pub struct Text {
    /// Whether the last request was one that ROMA's clients follow with an empty line.
    skips_empty_lines: bool,
}

impl Protocol for Text {
    type Request<'a> = Request<'a>;

    #[inline(always)]
    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
        parse(input, resume, cx.instance.store.item_limit())
    }

    #[inline(always)]
    fn parse_common<'a>(&self, input: &'a [u8], cx: &Context) -> Option<(Request<'a>, usize)> {
        parse::get_or_set(input, cx.instance.store.item_limit())
    }

    #[inline(always)]
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        match *request {
            Request::Get { key, .. } | Request::Store { key, .. } => Some(hash_name::strip(key)),
            Request::Adjust { key, .. } | Request::Touch { key, .. } | Request::Delete { key, .. } => Some(key),
            Request::TooLarge { key, .. } => Some(key),
            Request::Meta(ref request) => Some(request.key),
            Request::Roma(ref request) => request.key(),
            _ => None,
        }
    }

    #[inline(always)]
    fn is_quick(request: &Request) -> bool {
        matches!(
            request,
            Request::Get { .. } | Request::Store { mode: Mode::Set, .. } | Request::Meta(_) | Request::Adjust { .. }
        )
    }

    #[inline(always)]
    fn execute(
        &mut self,
        request: &Request,
        key: Option<&Key>,
        cx: &mut Context,
        client: &Client,
        out: &mut Vec<u8>,
    ) -> Flow {
        self.skips_empty_lines = match request {
            Request::EmptyLine if self.skips_empty_lines => return Flow::Next,
            Request::Roma(request) => request.excuses_empty_lines(),
            _ => false,
        };
        let flow = execute::execute(request, key, cx, client, out);
        cx.counters.add(Counter::TextRequests, u64::from(!flow.repeats()));
        flow
    }
}
