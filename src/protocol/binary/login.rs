//! What a binary connection is told before it has logged in.

use super::Binary;
use super::frame::{Request, Status};
use crate::command::Context;
use crate::instance::{Client, Counter};
use crate::protocol::driver::Flow;
use crate::protocol::login::Login;

impl Login for Binary {
    /// A response has to name its request.
    const TOO_LARGE: &'static [u8] = b"";

    fn before_login(&mut self, request: &Request, cx: &mut Context, _: &Client, out: &mut Vec<u8>) -> Flow {
        cx.counters.count(Counter::Unauthenticated);
        request.fail(out, Status::Forbidden);
        Flow::Close
    }
}
