//! What a client is told when the server turns away its connection, or a request that it has not read whole.

use super::binary::frame;
use super::driver::{Driver, Parsed};
use super::{Dialect, Session, detect};
use crate::command::Context;
use crate::config::Speaks;
use crate::replies::Replies;

const TEXT_NO_MEMORY: &[u8] = b"SERVER_ERROR out of memory reading request\r\n";

/// The line for a client past the connection limit, if `first_bytes` or the listener tell its protocol.
pub fn too_many_connections(speaks: Speaks, first_bytes: &[u8]) -> Option<&'static [u8]> {
    match (speaks, detect::dialect(speaks, first_bytes)) {
        (Speaks::Resp, _) | (_, Ok(Dialect::Resp(_))) => Some(b"-ERR max number of clients reached\r\n"),
        (Speaks::Any, _) if first_bytes.is_empty() => None,
        _ => Some(TOO_MANY_CONNECTIONS),
    }
}

/// memcached's line, which is also for a client that has not shown its protocol.
pub const TOO_MANY_CONNECTIONS: &[u8] = b"ERROR Too many open connections\r\n";

impl Session {
    /// Gives up the open transaction, and the incomplete request that `input` holds. Returns how much of `input` is
    /// consumed, or `None` if the connection cannot go on and has to [`Self::give_up`].
    pub fn refuse_input(&mut self, input: &[u8], cx: &mut Context, out: &mut Replies) -> Option<usize> {
        let Dialect::Resp(resp) = &mut self.dialect else { return None };
        let consumed = resp.refuse_input(input, cx, &self.client, out)?;
        if consumed > 0 {
            self.driver = Driver::default();
        }
        Some(consumed)
    }

    /// Ends the conversation, as its unanswered `input` is thrown away for lack of memory. The error is kept for
    /// [`Self::write_final_error`], since earlier replies may be unsent.
    pub fn give_up(&mut self, input: &[u8], cx: &mut Context) {
        let mut out = Vec::new();
        match &mut self.dialect {
            Dialect::Resp(resp) => Replies::copied_to(&mut out, |out| resp.refuse_connection(cx, &self.client, out)),
            // With no room for a value, a frame is complete after its key.
            Dialect::Binary if !input.is_empty() => {
                if let Parsed::Complete { request, .. } = frame::parse(input, 0) {
                    request.fail(&mut out, frame::ResponseStatus::NoRoom);
                }
            }
            Dialect::Binary => {}
            _ => out.extend_from_slice(TEXT_NO_MEMORY),
        }
        self.driver = Driver::default();
        cx.serving(self.client.connection(), &mut self.continuation, |cx| cx.suspend(out, 0));
    }

    #[cold]
    pub fn write_final_error(&mut self, cx: &mut Context, out: &mut Vec<u8>) {
        let error = cx.serving(self.client.connection(), &mut self.continuation, Context::resume::<Vec<u8>>);
        out.extend(error.unwrap_or_default());
    }
}
