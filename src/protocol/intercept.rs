//! Serves a connection whose requests must not simply run, such as one that has yet to log in.
//!
//! They are parsed as usual, and then given to a handler one at a time. So the ordinary path needs no test for them.

use super::driver::{Flow, Parsed, Protocol, Resume};
use crate::command::Context;
use crate::instance::Client;
use crate::replies::Replies;
use crate::store::Key;

type Handler<P> = fn(&mut P, &<P as Protocol>::Request<'_>, &mut Context, &Client, &mut Replies) -> Flow;

/// A protocol with a handler in place of its [`Protocol::execute`].
pub(super) struct Intercepted<'p, P: Protocol>(pub &'p mut P, pub Handler<P>);

impl<P: Protocol> Protocol for Intercepted<'_, P> {
    type Request<'a> = P::Request<'a>;

    fn parse<'a>(&self, input: &'a [u8], resume: &mut Resume, cx: &Context) -> Parsed<Self::Request<'a>> {
        self.0.parse(input, resume, cx)
    }

    /// Even a prefetch would let the time taken tell whether a key exists.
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
        (self.1)(self.0, request, cx, client, out)
    }

    fn may_batch(&self) -> bool {
        false
    }
}
