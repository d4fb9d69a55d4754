//! What changes for a connection that subscribes or tracks keys.

use super::Resp;
use super::call::{Args, Call};
use super::error::Error;
use super::lookup::{Command, CommandKind};
use crate::command::{Context, Reception, pubsub, tracking};
use crate::instance::Client;
use crate::protocol::driver::Flow;
use crate::replies::Replies;

#[derive(Clone, Copy, Default)]
pub(super) struct PushState {
    /// It subscribes or tracks, or the running request may have made it do so.
    pub is_on: bool,
    is_subscribed: bool,
    /// The running request's reply is a push, which `CLIENT REPLY` does not silence.
    pub has_pushed: bool,
}

impl Resp {
    pub(super) fn note_listening(&mut self) {
        self.listening.is_on = true;
    }

    /// Call it after confirming a change of subscriptions.
    pub(super) fn note_confirmation(&mut self, cx: &Context) {
        self.note_listening();
        self.listening.has_pushed = !cx.is_in_scope();
    }

    /// Whether it is in RESP2's subscribed mode, in which all that it reads has the shape of a message.
    #[inline(always)]
    pub(super) fn is_confined(&self) -> bool {
        self.listening.is_subscribed && !self.resp3
    }

    pub(in crate::protocol) fn reception(&self) -> Reception {
        match (self.resp3, self.listening.is_subscribed) {
            (true, _) => Reception::Resp3,
            (false, true) => Reception::Resp2,
            (false, false) => Reception::Discarded,
        }
    }

    pub(super) fn follow_listening(&mut self, cx: &Context, client: &Client) {
        let is_subscribed = pubsub::is_subscriber(cx, client);
        let is_on = is_subscribed || tracking::mode(cx, client).is_some();
        self.listening = PushState { is_on, is_subscribed, has_pushed: false };
    }

    /// Follows each request while [`PushState::is_on`].
    pub(super) fn update_listening(
        &mut self,
        (command, flow): (&Command, Flow),
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) {
        // `CLIENT CACHING` holds for one command, or for a whole transaction.
        let keeps_exception = flow.repeats() || self.is_queueing() || command.name.starts_with("client|");
        cx.end_tracked_request(client, !keeps_exception);
        self.follow_listening(cx, client);
        if flow == Flow::Next {
            cx.append_pushes(client, self.reception(), out);
        }
    }
}

impl Command {
    /// Whether a connection may send it in RESP2's subscribed mode.
    pub(super) fn is_for_subscribers(&self) -> bool {
        self.name.ends_with("subscribe") || matches!(self.name, "ping" | "quit" | "reset")
    }
}

#[cold]
pub(super) fn refusal_when_confined(command: &Command) -> Error {
    let allowed = "(P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET";
    format!("ERR Can't execute '{}': only {allowed} are allowed in this context", command.name).into()
}

impl Call<'_, '_> {
    /// Call it before the command runs, if [`Context::observes_reads`].
    #[cold]
    pub(super) fn observe_reads(&mut self, args: Args) {
        if self.command.kind == CommandKind::Read {
            for key in self.command.keys.among(args) {
                self.cx.before_reading(self.client, &self.cx.key(key));
            }
        }
    }
}
