//! How large a request or a transaction may be, and how one is given up when connections have no memory for it.

use super::call::Call;
use super::error::Error;
use super::{Resp, parse};
use crate::command::Context;
use crate::instance::{Client, MARGIN_BYTES};
use crate::replies::Replies;

const NO_MEMORY: Error = Error::limit("ERR request exceeds the memory budget for connections");

/// The most bytes that a transaction may queue. What it writes has to fit in the cache beside what it replaces.
#[inline]
pub(super) fn transaction_limit(cx: &Context) -> usize {
    (cx.instance.store.value_limit() + MARGIN_BYTES).max(cx.instance.store.memory_limit() / 2)
}

/// The most bytes that a request may have. It may name far more keys than the cache holds.
#[inline]
pub(super) fn request_limit(cx: &Context) -> usize {
    transaction_limit(cx).max(cx.instance.connection_budget() / 4)
}

/// The limit for the first request of `input`. One that has begun must finish, even if the limit has since been lowered.
#[inline]
pub(super) fn first_request_limit(input: &[u8], cx: &Context) -> usize {
    // The limit also bounds the number of arguments.
    request_limit(cx).max(if cx.has_continuation() { input.len() * parse::ARGUMENT_BYTES } else { 0 })
}

impl Resp {
    /// Drops the queued transaction, and refuses the incomplete request in `input`, whose rest will be skipped.
    /// Returns how much of `input` is consumed, or `None` if there was nothing that could be given up.
    pub(in crate::protocol) fn refuse_input(
        &mut self,
        input: &[u8],
        cx: &mut Context,
        client: &Client,
        out: &mut Replies,
    ) -> Option<usize> {
        let has_dropped = self.drop_transaction(cx);
        let Some((consumed, to_skip)) = parse::cut_short(input) else { return has_dropped.then_some(0) };
        self.to_skip = to_skip;
        let replied = out.len();
        Call::new(self, cx, client, out).reject(None, NO_MEMORY);
        self.update_mode(true, client, out, replied);
        Some(consumed)
    }

    pub(in crate::protocol) fn refuse_connection(&mut self, cx: &mut Context, client: &Client, out: &mut Replies) {
        self.end_transaction(cx);
        Call::new(self, cx, client, out).fail(NO_MEMORY);
    }
}
