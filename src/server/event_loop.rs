//! One loop: it serves its connections in turns, and between turns keeps its partition of the store in order.

pub mod held;

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::event::Event;
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;
use socket2::Socket;

use super::accept::{AcceptState, Acceptor};
use super::budget::{Budget, Decision, DemandKind, Penalty};
use super::buffers::Buffers;
use super::connection::{Connection, Next};
use super::io::Io;
use super::tls::TlsFilter;
use super::wait::Poller;
use super::{Control, LISTENERS, TURNED_AWAY, WAKER};
use crate::command::Context;
use crate::insight::Delay;
use crate::instance::replication::Task;
use crate::instance::{Client, Counter, Instance, LoopState, Peak};
use crate::mailbox::{Accepted, ConnectionId, Detachment, LoopMessage};
use crate::protocol::Session;
use crate::protocol::driver::{Scouted, Status};
use crate::store::Upkeep;

const EVENTS_PER_TURN: usize = 256;
/// A group is sized to move about this much, so that its buffers stay in the processor's cache and no reply
/// waits long for the others.
const GROUP_BYTES: usize = 64 << 10;
/// The fewest connections that a turn serves only to send them pushes, if so many wait for that.
const PUSHED_PER_TURN: usize = 16;
const LARGE_OUTPUT_BYTES: usize = 256 << 10;
const RESERVED_CONNECTIONS: usize = 1 << 16;
const TICK_MS: u64 = 100;
/// Stalled connections are looked for at each tick, and this often while memory is past the budget's ceiling.
const URGENT_REVIEW_MS: u64 = 10;
/// A connection that holds no more is never closed for the budget's sake.
const NEGLIGIBLE_BYTES: usize = 1 << 10;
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
    opened: u64,
    next_tick_ms: u64,
    /// The time, for connections' sake. Commands read the clock for themselves.
    now_ms: u64,
    upkeep: Upkeep,
    wants_spare_time: bool,
    reviewed_ms: u64,
    /// In this turn and in the last, whether a connection that takes what it is sent was left far behind with its pushes.
    is_behind: bool,
    was_behind: bool,
    /// Its sockets are another process's, so it ends when it is no longer [held].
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
    fn collect_pushes(&mut self) {
        self.cx.collect_pushes();
        self.to_push.extend(std::iter::from_fn(|| self.cx.next_with_pushes()));
    }

    /// Adds some of the connections that have pushes to this turn.
    ///
    /// A write costs far more than a message. With a long round of writes spread over several turns, requests are not
    /// kept waiting for it, and what they publish meanwhile goes out in the same writes.
    #[inline]
    fn admit_pushes(&mut self) {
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
    fn finish_pushes(&mut self) {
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

    fn serve_ready(&mut self) {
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

    /// Buffers come and go by the megabyte while memory is short, and the holes that they leave count against no budget.
    #[cold]
    fn follow_shortage(&mut self) {
        self.was_short = self.budget.is_short();
        crate::sys::heap::map_buffers_apart(self.was_short);
        self.buffers.keep_huge(self.budget.spare_bytes());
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
    fn execute(&mut self, group: &[usize]) -> usize {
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
        // Until now it held nothing, so it has kept nobody waiting.
        let is_awaited = connection.account.counted() > 0 && connection.awaits_client();
        connection.account.note_progress(is_awaited, self.now_ms);
        let held = connection.heap_bytes();
        self.budget.update(number, &mut connection.account, held);
        match next {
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

    /// Watches the socket of the connection that is to be inserted next, and lists its client.
    fn register(
        &mut self,
        socket: &Socket,
        peer: Option<SocketAddr>,
        id: u64,
        connected_ms: u64,
    ) -> std::io::Result<Arc<Client>> {
        let number = self.connections.vacant_key();
        let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        self.poller.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(number), interest)?;
        let client = Arc::new(Client {
            id,
            slot: number as u32,
            fd: socket.as_raw_fd(),
            peer,
            local: socket.local_addr().ok().and_then(|address| address.as_socket()).map(|at| (at.ip(), at.port())),
            connected_ms,
            last_active_ms: connected_ms.into(),
            locked_out: self.cx.instance.config.passwords.is_some().into(),
            ..Client::default()
        });
        assert_eq!(self.state.clients.add(Arc::clone(&client)), number, "the two slabs change together");
        Ok(client)
    }

    fn open(&mut self, Accepted { socket, peer, listener }: Accepted) {
        let instance = self.cx.instance;
        let id = self.opened * instance.loops.len() as u64 + self.number as u64 + 1;
        let client = match self.register(&socket, peer.as_socket(), id, self.now_ms) {
            Ok(client) => client,
            Err(error) => {
                log::warn!("cannot watch a new connection: {error}");
                self.cx.counters.count(Counter::ConnectionsRejected);
                self.state.connections.fetch_sub(1, Relaxed);
                return;
            }
        };
        self.opened += 1;
        self.cx.counters.count(Counter::ConnectionsAccepted);
        log::trace!("connection {} opened from {:?}", client.id, client.peer);
        let listen = &instance.config.listen[listener];
        let certificates = listen.tls.then(|| instance.config.certificates.as_ref().expect("TLS has certificates"));
        let tls = certificates.map(|certificates| Box::new(TlsFilter::new(certificates.accept())));
        let socket = socket.into();
        self.io.open(&socket);
        self.connections.insert(Connection::new(socket, Session::new(listen.speaks, client), tls));
    }

    fn close(&mut self, number: usize) {
        let (socket, _) = self.remove(number);
        self.io.close(socket);
    }

    fn detach(&mut self, Detachment { connection, address, reached }: Detachment) {
        let (replication, (socket, tls)) = (&self.cx.instance.replication, self.remove(connection.slot));
        let Some(replica) = replication.add_replica(address, self.now_ms) else { return self.io.close(socket) };
        self.io.detach(&socket);
        replication.spawn(Task::Feed { socket, tls: tls.map(|tls| tls.into_session().into()), replica, reached });
    }

    fn remove(&mut self, number: usize) -> (OwnedFd, Option<Box<TlsFilter>>) {
        let mut connection = self.connections.remove(number);
        log::trace!("connection {} closed", connection.session.client.id);
        if connection.queued {
            self.ready.retain(|&ready| ready != number);
        }
        self.budget.close(number, &mut connection.account);
        self.state.clients.remove(number);
        self.state.connections.fetch_sub(1, Relaxed);
        connection.session.close(&mut self.cx);
        // Closing alone would leave it registered while a forked child still has the descriptor.
        if let Err(error) = self.poller.registry().deregister(&mut SourceFd(&connection.socket.as_raw_fd())) {
            log::warn!("cannot stop watching a connection: {error}");
        }
        (connection.socket, connection.tls)
    }

    fn end_wait(&mut self, number: usize, decision: Decision) {
        let connection = &mut self.connections[number];
        match (self.budget.accept(number, &mut connection.account, decision, self.now_ms), decision) {
            (DemandKind::Reply, _) => connection.status = Status::Busy,
            (_, Decision::Refused) => self.refuse_input(number, Penalty::Refused),
            (_, Decision::Admitted { .. }) => {}
        }
        self.make_ready(number);
    }

    /// Gives a connection another turn, in which it asks again if it still has to.
    fn stop_waiting(&mut self, number: usize) {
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
    fn review(&mut self) {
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

    fn tick(&mut self) {
        let now_ms = self.now_ms;
        let is_new_second = now_ms / 1000 != self.next_tick_ms.saturating_sub(TICK_MS) / 1000;
        self.next_tick_ms = now_ms + TICK_MS;
        self.upkeep = Upkeep::Busy;
        self.budget.tick();
        if self.budget.wants_review() {
            self.review();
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
            let is_idle = |connection: &Connection| {
                let active_ms =
                    connection.session.client.last_active_ms.load(Relaxed).max(connection.account.progress_ms());
                u128::from(now_ms.saturating_sub(active_ms)) > timeout.as_millis()
                    && connection.status != Status::Parked
                    && connection.account.waits_for().is_none()
                    && !connection.session.client.listening().is_subscriber()
            };
            let idle = self.numbers_of(is_idle);
            self.cx.counters.add(Counter::IdleKicks, idle.len() as u64);
            idle.into_iter().for_each(|number| self.close(number));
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
