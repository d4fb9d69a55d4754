//! SASL with the PLAIN mechanism, and what a binary connection is told before it has logged in.

use super::frame::{Request, ResponseStatus};
use super::opcode::Operation;
use super::{Binary, count_if_error};
use crate::command::{Context, login};
use crate::instance::{Client, Counter};
use crate::protocol::driver::Flow;
use crate::protocol::login::Login;
use crate::replies::Replies;

const MECHANISM: &[u8] = b"PLAIN";

/// Answers either of the SASL operations.
#[cold]
pub(super) fn sasl(request: &Request, cx: &Context, client: &Client, out: &mut Vec<u8>) {
    if cx.instance.config.passwords.is_none() {
        // Clients take this to mean that no login is needed.
        return request.fail(out, ResponseStatus::Unknown);
    }
    if request.operation == Operation::ListMechanisms {
        return request.succeed(out, 0, MECHANISM);
    }
    // The first part names a user to act as, which means nothing where all have the same rights.
    let mut parts = request.value.splitn(3, |&byte| byte == 0).skip(1);
    let (user, password) = (parts.next().unwrap_or_default(), parts.next().unwrap_or_default());
    if request.key == MECHANISM && login::log_in(cx, client, user, password) {
        request.succeed(out, 0, b"Authenticated");
    } else {
        request.fail(out, ResponseStatus::Forbidden);
    }
}

impl Login for Binary {
    /// A response has to name its request.
    const TOO_LARGE: &'static [u8] = b"";

    fn before_login(&mut self, request: &Request, cx: &mut Context, client: &Client, out: &mut Replies) -> Flow {
        let (start, mut flow) = (out.len(), Flow::Close);
        match request.operation {
            Operation::ListMechanisms | Operation::LogIn => {
                sasl(request, cx, client, out);
                flow = Flow::Next;
            }
            Operation::Quit => request.succeed(out, 0, b""),
            _ => {
                cx.counters.count(Counter::Unauthenticated);
                request.fail(out, ResponseStatus::Forbidden);
            }
        }
        count_if_error(&out[start..], cx);
        flow
    }
}
