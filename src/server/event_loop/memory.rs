//! Carries out what the connections' budget decides: who goes on, who is refused, and whose memory is taken back.

use std::sync::atomic::Ordering::Relaxed;

use super::EventLoop;
use crate::protocol::driver::Status;
use crate::server::budget::{Decision, DemandKind, Penalty};

/// A connection that holds no more is never closed for the budget's sake.
const NEGLIGIBLE_BYTES: usize = 1 << 10;

impl EventLoop<'_> {
    /// Buffers come and go by the megabyte while memory is short, and the holes that they leave count against no budget.
    #[cold]
    pub(super) fn follow_shortage(&mut self) {
        self.was_short = self.budget.is_short();
        crate::sys::heap::map_buffers_apart(self.was_short);
        self.buffers.keep_huge(self.budget.spare_bytes());
    }

    pub(super) fn end_wait(&mut self, number: usize, decision: Decision) {
        let connection = &mut self.connections[number];
        match (self.budget.accept(number, &mut connection.account, decision, self.now_ms), decision) {
            (DemandKind::Reply, _) => connection.status = Status::Busy,
            (_, Decision::Refused) => self.refuse_input(number, Penalty::Refused),
            (_, Decision::Admitted { .. }) => {}
        }
        self.make_ready(number);
    }

    /// Gives a connection another turn, in which it asks again if it still has to.
    pub(super) fn stop_waiting(&mut self, number: usize) {
        self.budget.leave_queue(number, &mut self.connections[number].account);
        self.make_ready(number);
    }

    fn refuse_input(&mut self, number: usize, penalty: Penalty) {
        let connection = &mut self.connections[number];
        self.budget.leave_queue(number, &mut connection.account);
        self.budget.record(penalty, &connection.session.client, self.now_ms);
        connection.refuse_input(&mut self.cx, &mut self.buffers);
        let held = connection.heap_bytes();
        self.budget.update(number, &mut connection.account, held);
        self.make_ready(number);
    }

    /// Tells the budget who has stalled, and takes back the memory of those that it names.
    pub(super) fn review(&mut self) {
        let (now_ms, mut reading) = (self.now_ms, Vec::new());
        self.reviewed_ms = now_ms;
        let holders = self.connections.iter_mut().filter(|(_, connection)| connection.account.counted() > 0);
        let accounts = holders.map(|(number, connection)| {
            let holds = connection.account.counted() + connection.shared_bytes();
            let is_spared = holds <= NEGLIGIBLE_BYTES || connection.session.client.is_spared.load(Relaxed);
            let is_awaited = !is_spared && connection.check_on_client(now_ms);
            let account = &connection.account;
            if is_awaited && account.progress_ms() == now_ms && account.waits_for() == Some(DemandKind::ReadAhead) {
                reading.push(number);
            }
            (number, account, holds, is_awaited)
        });
        let victims = self.budget.review(accounts, now_ms);
        reading.into_iter().for_each(|number| self.stop_waiting(number));
        victims.into_iter().for_each(|number| self.take_back_memory(number));
    }

    /// Does as little harm to a stalled connection as will free most of what it holds.
    fn take_back_memory(&mut self, number: usize) {
        let connection = &mut self.connections[number];
        // Its last turn may have come while memory was plenty, and left a few bytes in a large buffer.
        let (before, pinned) = (connection.account.counted(), connection.shared_bytes());
        connection.end_turn(&mut self.buffers, true);
        if connection.heap_bytes().max(connection.account.granted()) + pinned <= (before + pinned) / 2 {
            self.stop_waiting(number);
        } else if connection.holds_mostly_input() {
            self.refuse_input(number, Penalty::Dropped);
        } else {
            self.budget.record(Penalty::Closed, &connection.session.client, self.now_ms);
            self.close(number);
        }
    }
}
