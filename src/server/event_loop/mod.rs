//! One loop: it serves its connections in turns, and between turns keeps its partition of the store in order.
//!
//! This file decides when the loop wakes and what a turn consists of. The files beside it hold the parts of a turn.

pub mod held;
mod lifecycle;
mod memory;
mod pushes;
mod serve;

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::{Events, Poll, Token};
use slab::Slab;

use super::accept::{AcceptState, Acceptor};
use super::budget::{Budget, DemandKind};
use super::buffers::Buffers;
use super::connection::Connection;
use super::io::Io;
use super::wait::Poller;
use super::{Control, LISTENERS, TURNED_AWAY, WAKER};
use crate::command::Context;
use crate::insight::Delay;
use crate::instance::{Counter, Instance, LoopState, Peak};
use crate::mailbox::{ConnectionId, LoopMessage};
use crate::protocol::driver::Status;
use crate::store::Upkeep;

const EVENTS_PER_TURN: usize = 256;
const RESERVED_CONNECTIONS: usize = 1 << 16;
const TICK_MS: u64 = 100;
/// Stalled connections are looked for at each tick, and this often while memory is past the budget's ceiling.
const URGENT_REVIEW_MS: u64 = 10;
/// The time that upkeep may take in one turn, give or take its last step.
const UPKEEP_SLICE: Duration = Duration::from_micros(250);

pub struct EventLoop<'s> {
    number: usize,
    state: &'s LoopState,
    control: &'s Control,
    cx: Context<'s>,
    poller: Poller,
    acceptor: Acceptor,
    io: Io,
    /// A connection's number here is also its token and its number among the loop's clients.
    connections: Slab<Connection>,
    /// The connections due a turn, and those having one.
    ready: Vec<usize>,
    serving: Vec<usize>,
    /// Those for which pushes have come, oldest first. Some may have had a turn since, or gone.
    to_push: VecDeque<ConnectionId>,
    /// Those of a group that take part in a read or a write.
    taking_part: Vec<usize>,
    group_size: usize,
    buffers: Buffers,
    budget: Budget<'s>,
    /// Whether connections' memory was short at the last read.
    was_short: bool,
    /// Some blocked connection has input that there was no memory to read. No event will remind us of it.
    has_put_off_reads: bool,
    opened: u64,
    next_tick_ms: u64,
    /// The time, for connections' sake. Commands read the clock for themselves.
    now_ms: u64,
    upkeep: Upkeep,
    wants_spare_time: bool,
    reviewed_ms: u64,
    /// Whether this turn, and the last, left many pushes unsent to a connection whose socket could have taken more.
    is_behind: bool,
    was_behind: bool,
    /// Its sockets belong to another process, so the loop ends as soon as it is no longer [held].
    is_leaving: bool,
}

impl<'s> EventLoop<'s> {
    pub fn new(
        number: usize,
        instance: &'s Instance,
        control: &'s Control,
        poll: Poll,
        acceptor: Acceptor,
        io: Io,
    ) -> Self {
        Self {
            number,
            state: &instance.loops[number],
            control,
            cx: Context::new(instance, number),
            poller: Poller::new(poll),
            acceptor,
            io,
            // Room that is never used is never resident, whereas growing would leave the old copies in the heap.
            connections: Slab::with_capacity(instance.config.max_connections.min(RESERVED_CONNECTIONS)),
            ready: Vec::new(),
            serving: Vec::new(),
            to_push: VecDeque::new(),
            taking_part: Vec::new(),
            group_size: 1,
            buffers: Buffers::default(),
            budget: Budget::new(instance, &control.budget, number),
            was_short: false,
            has_put_off_reads: false,
            opened: 0,
            next_tick_ms: 0,
            now_ms: instance.clock.now().ms,
            upkeep: Upkeep::Done,
            wants_spare_time: false,
            reviewed_ms: 0,
            is_behind: false,
            was_behind: false,
            is_leaving: false,
        }
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_TURN);
        self.cx.instance.broker.register_loop(self.number);
        while !self.control.is_stopping() && (!self.control.hold.is_on() || self.follow_orders()) {
            let timeout = self.timeout();
            self.poller.wait(&mut events, timeout, self.cx.instance.spin());
            if self.wants_spare_time && events.is_empty() && self.ready.is_empty() && self.to_push.is_empty() {
                // This is not counted as load, since it gives way to the next request.
                self.cx.spare_step();
            }
            let started = Instant::now();
            self.turn(&events);
            self.wants_spare_time = self.cx.wants_spare_time();
            let busy_us = started.elapsed().as_micros() as u64;
            self.cx.counters.add(Counter::BusyUs, busy_us);
            self.cx.counters.observe(Peak::TurnUs, busy_us);
            self.cx.observe_delay(Delay::Turn, busy_us);
        }
    }

    fn timeout(&self) -> Duration {
        let has_work =
            !self.ready.is_empty() || !self.to_push.is_empty() || self.upkeep == Upkeep::Busy || self.budget.has_work();
        if has_work || self.wants_spare_time || self.acceptor.state == AcceptState::Waiting {
            Duration::ZERO
        } else if self.upkeep == Upkeep::Stalled {
            Duration::from_millis(1)
        } else if self.budget.is_past_ceiling() {
            Duration::from_millis(URGENT_REVIEW_MS)
        } else {
            Duration::from_millis(self.next_tick_ms.min(self.cx.next_alarm().0).saturating_sub(self.now_ms))
        }
    }

    fn read_clock(&mut self) {
        self.now_ms = self.cx.now().ms;
    }

    fn turn(&mut self, events: &Events) {
        self.read_clock();
        self.budget.refresh();
        let mut has_mail = false;
        for event in events {
            match event.token() {
                WAKER => has_mail = true,
                LISTENERS => self.acceptor.state = AcceptState::Waiting,
                TURNED_AWAY => self.acceptor.answer_turned_away(self.poller.registry(), self.now_ms),
                Token(number) => self.on_event(number, event),
            }
        }
        self.admit_pushes();
        self.serve_ready();
        if self.acceptor.state == AcceptState::Waiting {
            self.acceptor.accept(self.number, self.cx.instance, self.control, self.poller.registry());
            has_mail = true;
        }
        if self.now_ms >= self.cx.next_alarm().0 {
            self.cx.wake_if_due();
        }
        if has_mail {
            self.read_mail();
        }
        if self.now_ms >= self.next_tick_ms {
            self.tick();
        } else if self.budget.is_past_ceiling() && self.now_ms >= self.reviewed_ms + URGENT_REVIEW_MS {
            self.review();
        }
        for (number, decision) in self.budget.decisions(has_mail, self.now_ms) {
            self.end_wait(number, decision);
        }
        if self.upkeep != Upkeep::Done || self.cx.has_urgent_upkeep() {
            self.run_upkeep();
        }
        self.finish_pushes();
    }

    #[inline]
    fn on_event(&mut self, number: usize, event: &Event) {
        let connection = &mut self.connections[number];
        let failed = event.is_error() || event.is_write_closed();
        connection.hung_up |= failed || event.is_read_closed();
        connection.sent_urgent |= event.is_priority();
        connection.readable |= event.is_readable() || connection.hung_up;
        connection.blocked &= !(failed || event.is_writable());
        match connection.account.waits_for() {
            None if connection.status != Status::Parked => self.make_ready(number),
            // It would not be read until its wait ends. A client that has only closed its side still wants its reply.
            _ if event.is_error() => self.close(number),
            None => self.make_ready(number),
            Some(DemandKind::ReadAhead) if !connection.wants_read_ahead() => self.stop_waiting(number),
            Some(_) => {}
        }
    }

    fn read_mail(&mut self) {
        for message in self.state.mailbox.take() {
            match message {
                LoopMessage::Accepted(accepted) => self.open(*accepted),
                LoopMessage::Wake(connection) => self.wake(connection),
                LoopMessage::Close(connection) if self.is_open(connection) => self.close(connection.slot),
                LoopMessage::Detach(detachment) if self.is_open(detachment.connection) => self.detach(*detachment),
                LoopMessage::Close(_) | LoopMessage::Detach(_) | LoopMessage::Barrier(_) => {}
                LoopMessage::Upkeep => self.upkeep = Upkeep::Busy,
            }
        }
    }

    fn is_open(&self, id: ConnectionId) -> bool {
        self.connections.get(id.slot).is_some_and(|connection| connection.session.client.connection() == id)
    }

    fn wake(&mut self, id: ConnectionId) {
        if self.is_open(id) && self.connections[id.slot].status == Status::Parked {
            self.connections[id.slot].status = Status::Busy;
            self.make_ready(id.slot);
        }
    }

    fn make_ready(&mut self, number: usize) {
        if !std::mem::replace(&mut self.connections[number].queued, true) {
            self.ready.push(number);
        }
    }

    fn tick(&mut self) {
        let now_ms = self.now_ms;
        let is_new_second = now_ms / 1000 != self.next_tick_ms.saturating_sub(TICK_MS) / 1000;
        self.next_tick_ms = now_ms + TICK_MS;
        self.upkeep = Upkeep::Busy;
        self.budget.tick();
        if self.budget.wants_review() {
            self.review();
        }
        if std::mem::take(&mut self.has_put_off_reads) {
            self.numbers_of(Connection::wants_read_behind_wait).into_iter().for_each(|number| self.make_ready(number));
        }
        self.acceptor.answer_turned_away(self.poller.registry(), now_ms);
        self.buffers.keep_huge(self.budget.spare_bytes());
        if self.cx.tick() | self.buffers.release_unused() | crate::script::release_if_idle() {
            crate::sys::heap::trim();
        }
        if self.acceptor.state == AcceptState::Stuck {
            self.acceptor.state = AcceptState::Waiting;
        }
        if let Some(timeout) = self.cx.instance.idle_timeout().filter(|_| is_new_second) {
            self.close_idle(timeout);
        }
    }

    fn numbers_of(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<usize> {
        self.connections.iter().filter(|(_, connection)| is_wanted(connection)).map(|(number, _)| number).collect()
    }

    fn run_upkeep(&mut self) {
        let started = Instant::now();
        self.upkeep = self.cx.upkeep_step();
        while self.upkeep == Upkeep::Busy && started.elapsed() < UPKEEP_SLICE {
            self.upkeep = self.cx.upkeep_step();
        }
        let upkeep_us = started.elapsed().as_micros() as u64;
        self.cx.counters.observe(Peak::UpkeepUs, upkeep_us);
        self.cx.observe_delay(Delay::Upkeep, upkeep_us);
    }
}
