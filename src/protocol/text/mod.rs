//! memcached's classic text protocol. Its connections also carry meta's and ROMA's commands, which it passes on.

mod admin;
mod dump;
mod execute;
mod login;
mod parse;
mod restriction;

pub use parse::{Request, parse};

use super::driver::{Flow, Parsed, Protocol, Resume};
use super::lines::{MAX_MEMCACHED_KEY_BYTES, Words};
use super::roma::{self, hash_name};
use crate::command::Context;
use crate::command::memcached::Mode;
use crate::handover::{Fields, Record, name_of};
use crate::insight::{OTHER, ProtocolName};
use crate::instance::{Client, Counter};
use crate::replies::Replies;
use crate::store::Key;

/// Whether a key as it was sent is short enough, not counting ROMA's default hash name.
#[inline(always)]
fn key_fits(sent: &[u8]) -> bool {
    sent.len() <= MAX_MEMCACHED_KEY_BYTES || hash_name::strip(sent).len() <= MAX_MEMCACHED_KEY_BYTES
}

/// What the last request leads us to expect.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Expected {
    #[default]
    Request,
    /// ROMA's clients follow some requests with one.
    EmptyLine,
    /// The data block of a request that could not be read. Its words must stay out of the log and the statistics.
    StrayData,
}

impl Expected {
    #[inline(always)]
    fn after_roma(request: &roma::Request) -> Self {
        match (request.has_lost_its_block(), request.excuses_empty_lines()) {
            (true, _) => Self::StrayData,
            (_, true) => Self::EmptyLine,
            _ => Self::Request,
        }
    }
}

const EXPECTATIONS: [(&str, Expected); 3] =
    [("request", Expected::Request), ("empty line", Expected::EmptyLine), ("stray data", Expected::StrayData)];

#[derive(Default)]
pub struct Text {
    expected: Expected,
    /// Whether the connection has shown that it is from one of ROMA's clients, which read `stats` in another form.
    is_roma_client: bool,
}

impl Text {
    pub fn opening_with(line: &[u8]) -> Self {
        Self { is_roma_client: Words(line).nth(1).is_some_and(hash_name::is_default), ..Self::default() }
    }

    pub(super) fn describe(&self, record: &mut Record) {
        record.put("expectation", name_of(self.expected, &EXPECTATIONS)).put_number("roma", self.is_roma_client);
    }

    pub(super) fn inherit(fields: Fields) -> Result<Self, String> {
        Ok(Self { expected: fields.choice("expectation", &EXPECTATIONS)?, is_roma_client: fields.flag("roma") })
    }

    #[cold]
    fn count_unknown(&self, name: &[u8], has_length: bool, cx: &Context) -> Expected {
        let is_stray = self.expected == Expected::StrayData;
        cx.count_unsupported(ProtocolName::Text, &[if is_stray { OTHER.as_bytes() } else { name }]);
        if is_stray || has_length { Expected::StrayData } else { Expected::Request }
    }
}

#[cold]
fn parse_large<'a>(input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
    parse(input, resume, cx.instance.store.value_limit())
}

impl Protocol for Text {
    type Request<'a> = Request<'a>;

    #[inline(always)]
    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Request<'a>> {
        let mut parsed = parse(input, resume, cx.instance.store.item_limit());
        // ROMA has no limit on values, and its Java client cannot take an error.
        if let Parsed::Complete { request: Request::TooLarge { key, .. }, .. } = parsed
            && hash_name::is_present(key, cx)
        {
            parsed = parse_large(input, resume, cx);
        }
        parsed
    }

    #[inline(always)]
    fn parse_common<'a>(&self, input: &'a [u8], cx: &Context) -> Option<(Request<'a>, usize)> {
        parse::get_or_set(input, cx.instance.store.item_limit())
    }

    #[inline(always)]
    fn key<'a>(request: &Self::Request<'a>) -> Option<&'a [u8]> {
        match *request {
            Request::Get { key, .. }
            | Request::Store { key, .. }
            | Request::TooLarge { key, .. }
            | Request::Adjust { key, .. }
            | Request::Touch { key, .. }
            | Request::Delete { key, .. } => Some(hash_name::strip(key)),
            Request::Meta(ref request) => Some(request.key),
            Request::Roma(ref request) => request.key(),
            _ => None,
        }
    }

    fn sends_value(request: &Request) -> bool {
        matches!(request, Request::Get { .. }) || matches!(request, Request::Meta(request) if request.sends_value())
    }

    #[inline(always)]
    fn is_quick(request: &Request) -> bool {
        matches!(
            request,
            Request::Get { .. }
                | Request::Store { mode: Mode::Set | Mode::Add | Mode::Replace | Mode::Append, .. }
                | Request::Meta(_)
                | Request::Adjust { .. }
                | Request::Touch { .. }
                | Request::Delete { .. }
                | Request::MetaNoop
        ) || matches!(request, Request::Roma(roma) if roma.is_quick())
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
        self.expected = match *request {
            Request::EmptyLine if self.expected == Expected::EmptyLine => return Flow::Next,
            Request::EmptyLine => self.expected,
            Request::Invalid(_) | Request::Withheld(_) => Expected::StrayData,
            Request::Unknown { name, has_length } => self.count_unknown(name, has_length, cx),
            Request::Roma(ref request) => {
                self.is_roma_client |= request.is_from_router();
                Expected::after_roma(request)
            }
            _ => Expected::Request,
        };
        let flow = execute::execute(request, key, self, cx, client, out);
        cx.counters.add(Counter::TextRequests, u64::from(!flow.repeats()));
        flow
    }
}
