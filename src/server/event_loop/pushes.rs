//! Gives turns to the connections that have pushes to be sent, and closes those that have fallen too far behind.

use super::EventLoop;
use crate::server::budget::Penalty;
use crate::server::connection::Connection;

/// The fewest connections that a turn serves only to send them pushes, if so many wait for that.
const PUSHED_PER_TURN: usize = 16;

impl EventLoop<'_> {
    #[inline]
    fn collect_pushes(&mut self) {
        self.cx.collect_pushes();
        self.to_push.extend(std::iter::from_fn(|| self.cx.next_with_pushes()));
    }

    /// Adds some of the connections that have pushes to this turn.
    ///
    /// A write costs far more than a message. With a long round of writes spread over several turns, requests are not
    /// kept waiting for it, and what they publish meanwhile goes out in the same writes.
    #[inline]
    pub(super) fn admit_pushes(&mut self) {
        self.collect_pushes();
        let most = self.ready.len() + self.ready.len().max(self.to_push.len() / 8).max(PUSHED_PER_TURN);
        while self.ready.len() < most
            && let Some(id) = self.to_push.pop_front()
        {
            // One that waits for memory has its turn when that ends.
            let is_due = |connection: &Connection| connection.has_pushes() && connection.account.waits_for().is_none();
            if self.is_open(id) && is_due(&self.connections[id.slot]) {
                self.make_ready(id.slot);
            }
        }
    }

    /// Ends a turn, in any part of which pushes may have been delivered.
    pub(super) fn finish_pushes(&mut self) {
        let broker = &self.cx.instance.broker;
        broker.wake_recipients();
        self.collect_pushes();
        while let Some(id) = self.cx.next_overrun() {
            if self.is_open(id) {
                self.budget.record(Penalty::Closed, &self.connections[id.slot].session.client, self.now_ms);
                self.close(id.slot);
            }
        }
        let is_behind = std::mem::take(&mut self.is_behind) && !self.ready.is_empty();
        if std::mem::replace(&mut self.was_behind, is_behind) != is_behind {
            broker.inbox(self.number).set_behind(is_behind);
        }
    }
}
