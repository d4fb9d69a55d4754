//! Takes the ready connections, a group at a time, through the three phases of a turn: read, execute and write.

use super::EventLoop;
use crate::protocol::driver::{Scouted, Status};
use crate::server::budget::Penalty;
use crate::server::connection::Next;

/// A group is sized to move about this much, so that its buffers stay in the processor's cache and no reply
/// waits long for the others.
const GROUP_BYTES: usize = 64 << 10;
const LARGE_OUTPUT_BYTES: usize = 256 << 10;

impl EventLoop<'_> {
    pub(super) fn serve_ready(&mut self) {
        let mut serving = std::mem::replace(&mut self.ready, std::mem::take(&mut self.serving));
        let mut rest = &serving[..];
        while let Some(group) = rest.split_off(..self.group_size.min(rest.len())).filter(|group| !group.is_empty()) {
            self.read(group);
            self.cx.collect_pushes();
            let bytes = self.execute(group);
            self.cx.instance.broker.wake_recipients();
            self.write(group);
            // The time that a large reply took us must not count as its reader's stall.
            if bytes > LARGE_OUTPUT_BYTES {
                self.read_clock();
            }
            group.iter().for_each(|&number| self.end_turn(number));
            self.group_size = (GROUP_BYTES * group.len() / bytes.max(1)).clamp(1, self.io.group_size());
            if !rest.is_empty() {
                self.read_clock();
            }
        }
        serving.clear();
        self.serving = serving;
    }

    fn read(&mut self, group: &[usize]) {
        if self.was_short != self.budget.is_short() {
            self.follow_shortage();
        }
        self.taking_part.clear();
        for &number in group {
            let connection = &mut self.connections[number];
            if (connection.wants_read() || connection.wants_read_ahead())
                && connection.prepare_read(&mut self.buffers, &mut self.budget)
                || connection.prepare_read_behind_wait(&mut self.buffers, &self.budget)
            {
                self.taking_part.push(number);
            }
        }
        self.io.read(&self.taking_part, &mut self.connections, self.cx.counters);
    }

    /// Prefetches for as many of these connections as make one full batch, and returns how many that is.
    fn scout(&mut self, numbers: &[usize]) -> usize {
        let (mut scouted, mut count) = (Scouted::new(), 0);
        for &number in numbers {
            let connection = &mut self.connections[number];
            let has_requests = connection.status == Status::Busy && connection.wants_execute();
            let keys = if has_requests && numbers.len() > 1 { connection.session.keys_to_scout() } else { 0 };
            // One that prefetches for itself would push the others' items out of the cache before their turn.
            if count > 0 && (keys == 0 || keys > scouted.remaining_capacity()) {
                break;
            }
            count += 1;
            if keys == 0 {
                return count;
            }
            connection.scout(&self.cx, &mut scouted);
        }
        self.cx.prefetch(&scouted);
        count
    }

    /// Returns the size of the requests and their replies together.
    pub(super) fn execute(&mut self, group: &[usize]) -> usize {
        let (mut bytes, mut scouted_to) = (0, 0);
        for (at, &number) in group.iter().enumerate() {
            if at == scouted_to {
                scouted_to += self.scout(&group[at..]);
            }
            let connection = &mut self.connections[number];
            bytes += connection.input.len();
            if !connection.wants_execute() {
                bytes += connection.output.unsent_bytes();
                continue;
            }
            let is_refused = self.budget.refuses(&connection.account);
            self.cx.reply_terms = self.budget.begin_replies(&connection.account, || connection.heap_bytes());
            connection.execute(&mut self.cx, &mut self.buffers, self.now_ms);
            bytes += connection.output.unsent_bytes();
            if is_refused && !self.state.reply.take_refusal() {
                self.budget.record(Penalty::Refused, &connection.session.client, self.now_ms);
            }
            if connection.status == Status::NeedsMemory {
                self.budget.deny_reply(&mut connection.account);
            }
            // The next connection must find a large reply already counted.
            if connection.output.heap_bytes() > LARGE_OUTPUT_BYTES {
                let held = connection.heap_bytes();
                self.budget.update(number, &mut connection.account, held);
            }
            self.state.reply.finish();
            if connection.output.is_streaming() {
                self.budget.refresh();
            }
            if connection.status == Status::Shutdown {
                self.control.stop();
            }
        }
        bytes
    }

    fn write(&mut self, group: &[usize]) {
        self.taking_part.clear();
        self.taking_part
            .extend(group.iter().filter(|&&number| self.connections[number].prepare_write(&mut self.buffers)));
        self.io.write(&self.taking_part, &mut self.connections, self.cx.counters);
    }

    fn end_turn(&mut self, number: usize) {
        let connection = &mut self.connections[number];
        connection.queued = false;
        let next = connection.end_turn(&mut self.buffers, self.budget.is_short());
        if next == Next::Turn && connection.has_pushes() {
            self.is_behind |= connection.session.client.push_bytes() > self.cx.instance.broker.window();
        }
        // A connection that held no memory before this turn has kept nobody waiting, so it has not stalled.
        let is_awaited = connection.account.counted() > 0 && connection.awaits_client();
        connection.account.note_progress(is_awaited, self.now_ms);
        let held = connection.heap_bytes();
        self.budget.update(number, &mut connection.account, held);
        match next {
            Next::Event if connection.wants_read_behind_wait() => {
                if self.budget.may_read_behind_wait(connection.input.len()) {
                    self.make_ready(number);
                } else {
                    self.has_put_off_reads = true;
                }
            }
            Next::Event if !connection.wants_read_ahead() => {}
            Next::Event | Next::Turn => self.make_ready(number),
            Next::Memory => {
                if let Some(decision) = self.budget.wait(number, &mut connection.account, self.now_ms) {
                    self.end_wait(number, decision);
                }
            }
            Next::Close => self.close(number),
        }
    }
}
