//! memcached's text login: a `set` of any key, whose value is `user password`.

use super::Text;
use super::parse::Request;
use crate::command::memcached::Mode;
use crate::command::{Context, login};
use crate::instance::{Client, Counter};
use crate::protocol::driver::Flow;
use crate::protocol::lines::reply;
use crate::protocol::login::Login;
use crate::replies::Replies;

const UNAUTHENTICATED: &[u8] = b"CLIENT_ERROR unauthenticated\r\n";

impl Login for Text {
    const TOO_LARGE: &'static [u8] = UNAUTHENTICATED;

    fn before_login(&mut self, request: &Request, cx: &mut Context, client: &Client, out: &mut Replies) -> Flow {
        let line = match *request {
            // As in memcached, `noreply` does not silence the answer.
            Request::Store { mode: Mode::Set, if_cas: None, value, .. } => {
                let space = memchr::memchr(b' ', value).unwrap_or(value.len());
                match login::log_in(cx, client, &value[..space], value.get(space + 1..).unwrap_or_default()) {
                    true => reply::STORED,
                    false => b"CLIENT_ERROR authentication failure\r\n",
                }
            }
            Request::Quit => return Flow::Close,
            _ => {
                cx.counters.count(Counter::Unauthenticated);
                UNAUTHENTICATED
            }
        };
        reply::finish(line, false, cx, out);
        Flow::Next
    }
}
