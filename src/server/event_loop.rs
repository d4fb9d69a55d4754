//! One loop: it serves its connections in turns, and between turns keeps its partition of the store in order.

use std::os::fd::AsRawFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use slab::Slab;

use super::Control;
use super::accept::{Acceptor, Backlog};
use super::budget::{Budget, REVIEW_MS};
use super::buffers::Buffers;
use super::connection::{Connection, Next};
use super::io::Io;
use super::tls::TlsFilter;
use super::wait::Waiter;
use crate::command::Context;
use crate::insight::Delay;
use crate::instance::{Client, Counter, Instance, LoopState, Peak};
use crate::mailbox::{Accepted, ConnectionId, Message};
use crate::protocol::Session;
use crate::protocol::driver::{Scouted, Status};
use crate::store::Upkeep;

pub const WAKER: Token = Token(usize::MAX);
pub const LISTENERS: Token = Token(usize::MAX - 1);

const EVENTS_PER_TURN: usize = 256;
/// A group is sized to move about this much, so that its buffers stay in the processor's cache and no reply
/// waits long for the others.
const GROUP_BYTES: usize = 64 << 10;
const LARGE_OUTPUT_BYTES: usize = 256 << 10;
const RESERVED_CONNECTIONS: usize = 1 << 16;
/// Over budget, a request is begun with a read of this size, so that a large one holds little while it waits.
const FIRST_READ_BYTES: usize = 4 << 10;
const TICK_MS: u64 = 100;
/// The time that upkeep may take in one turn, give or take its last step.
const UPKEEP_SLICE: Duration = Duration::from_micros(250);

pub struct EventLoop<'s> {
    number: usize,
    state: &'s LoopState,
    control: &'s Control,
    cx: Context<'s>,
    waiter: Waiter,
    acceptor: Acceptor,
    io: Io,
    /// A connection's number here is also its token and its number among the loop's clients.
    connections: Slab<Connection>,
    /// The connections due a turn, and those having one.
    ready: Vec<usize>,
    serving: Vec<usize>,
    /// Those of a group that take part in a read or a write.
    taking_part: Vec<usize>,
    group_size: usize,
    buffers: Buffers,
    budget: Budget<'s>,
    opened: u64,
    next_tick_ms: u64,
    /// The time, for connections' sake. Commands read the clock for themselves.
    now_ms: u64,
    upkeep: Upkeep,
    /// Some connection was not read ahead for lack of memory. No event will tell when there is some again.
    read_ahead_put_off: bool,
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
            waiter: Waiter::new(poll),
            acceptor,
            io,
            // Room that is never used is never resident, whereas growing would leave the old copies in the heap.
            connections: Slab::with_capacity(instance.config.max_connections.min(RESERVED_CONNECTIONS)),
            ready: Vec::new(),
            serving: Vec::new(),
            taking_part: Vec::new(),
            group_size: 1,
            buffers: Buffers::default(),
            budget: Budget::new(instance),
            opened: 0,
            next_tick_ms: 0,
            now_ms: instance.clock.now().ms,
            upkeep: Upkeep::Done,
            read_ahead_put_off: false,
        }
    }

    pub fn run(mut self) {
        let mut events = Events::with_capacity(EVENTS_PER_TURN);
        while !self.control.is_stopping() {
            let timeout = self.timeout();
            self.waiter.wait(&mut events, timeout, self.cx.instance.spin());
            let started = Instant::now();
            self.turn(&events);
            let busy_us = started.elapsed().as_micros() as u64;
            self.cx.counters.add(Counter::BusyUs, busy_us);
            self.cx.counters.observe(Peak::TurnUs, busy_us);
            self.cx.observe_delay(Delay::Turn, busy_us);
        }
    }

    fn timeout(&self) -> Duration {
        if !self.ready.is_empty() || self.upkeep == Upkeep::Busy || self.acceptor.backlog == Backlog::Waiting {
            Duration::ZERO
        } else if self.upkeep == Upkeep::Stalled {
            Duration::from_millis(1)
        } else if self.budget.has_waiting() || self.budget.is_over() {
            Duration::from_millis(REVIEW_MS)
        } else {
            Duration::from_millis(self.next_tick_ms.saturating_sub(self.now_ms))
        }
    }

    fn read_clock(&mut self) {
        self.now_ms = self.cx.now().ms;
    }

    fn turn(&mut self, events: &Events) {
        self.read_clock();
        let polled_ms = self.now_ms;
        let mut has_mail = false;
        for event in events {
            match event.token() {
                WAKER => has_mail = true,
                LISTENERS => self.acceptor.backlog = Backlog::Waiting,
                Token(number) => {
                    let connection = &mut self.connections[number];
                    let failed = event.is_error() || event.is_write_closed();
                    connection.hung_up |= failed || event.is_read_closed();
                    connection.sent_urgent |= event.is_priority();
                    connection.readable |= event.is_readable() || connection.hung_up;
                    connection.blocked &= !(failed || event.is_writable());
                    if !connection.account.is_waiting() {
                        self.make_ready(number);
                    }
                }
            }
        }
        self.serve_ready();
        if self.acceptor.backlog == Backlog::Waiting {
            self.acceptor.accept(self.number, self.cx.instance, self.control);
            has_mail = true;
        }
        if has_mail {
            self.read_mail();
        }
        self.enforce_budget(polled_ms);
        if self.now_ms >= self.next_tick_ms {
            self.tick();
        }
        if self.upkeep != Upkeep::Done || self.cx.has_urgent_upkeep() {
            self.keep_up();
        }
    }

    fn read_mail(&mut self) {
        for message in self.state.mailbox.take() {
            match message {
                Message::Accepted(accepted) => self.open(*accepted),
                Message::Wake(connection) => self.wake(connection),
                Message::Close(connection) if self.is_open(connection) => self.close(connection.slot),
                Message::Close(_) | Message::Barrier(_) => {}
                Message::Upkeep => self.upkeep = Upkeep::Busy,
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
            let bytes = self.execute(group);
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
        self.taking_part.clear();
        for &number in group {
            let connection = &mut self.connections[number];
            if !(connection.wants_read() || connection.wants_read_ahead() && self.budget.has_spare()) {
                continue;
            }
            let is_restrained = self.budget.restrains(&connection.account) && !connection.blocked;
            if is_restrained && connection.input_must_grow() {
                connection.status = Status::NeedsMemory;
            } else if is_restrained && connection.input.capacity() == 0 {
                connection.input.reserve_exact(FIRST_READ_BYTES);
                self.taking_part.push(number);
            } else {
                let (needed, least_read) = (connection.session.needed(), connection.least_read());
                self.buffers.make_room(&mut connection.input, needed, least_read);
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
            let keys =
                if connection.wants_execute() && numbers.len() > 1 { connection.session.keys_to_scout() } else { 0 };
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
            self.cx.is_over_budget = self.budget.restrains(&connection.account);
            bytes += connection.input.len();
            connection.execute(&mut self.cx, &mut self.buffers, self.now_ms);
            bytes += connection.output.unsent_bytes();
            // The next connection must find a large reply already counted.
            if connection.output.heap_bytes() > LARGE_OUTPUT_BYTES {
                self.budget.update(connection, self.now_ms);
            }
            self.state.reply_bytes.store(0, Relaxed);
            if connection.status == Status::Shutdown {
                self.control.stop();
            }
        }
        bytes
    }

    fn write(&mut self, group: &[usize]) {
        self.taking_part.clear();
        self.taking_part.extend(group.iter().filter(|&&number| self.connections[number].wants_write()));
        self.io.write(&self.taking_part, &mut self.connections, self.cx.counters);
    }

    fn end_turn(&mut self, number: usize) {
        let connection = &mut self.connections[number];
        connection.queued = false;
        let next = connection.end_turn(&mut self.buffers, self.budget.is_tight());
        self.budget.update(connection, self.now_ms);
        match next {
            Next::Event if !connection.wants_read_ahead() => {}
            Next::Event if self.budget.has_spare() => self.make_ready(number),
            Next::Event => self.read_ahead_put_off = true,
            Next::Turn => self.make_ready(number),
            Next::Memory => {
                self.cx.counters.count(Counter::BudgetPauses);
                self.budget.wait(number, &mut connection.account);
            }
            Next::Close => self.close(number),
        }
    }

    fn open(&mut self, Accepted { socket, peer, listener }: Accepted) {
        let (instance, now_ms) = (self.cx.instance, self.now_ms);
        let entry = self.connections.vacant_entry();
        let interest = Interest::READABLE | Interest::WRITABLE | Interest::PRIORITY;
        if let Err(error) =
            self.waiter.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(entry.key()), interest)
        {
            log::warn!("cannot watch a new connection: {error}");
            self.cx.counters.count(Counter::ConnectionsRejected);
            self.state.connections.fetch_sub(1, Relaxed);
            return;
        }
        let client = Arc::new(Client {
            id: self.opened * instance.loops.len() as u64 + self.number as u64 + 1,
            slot: entry.key() as u32,
            fd: socket.as_raw_fd(),
            peer: peer.as_socket(),
            local: socket.local_addr().ok().and_then(|address| address.as_socket()),
            connected_ms: now_ms,
            last_active_ms: now_ms.into(),
            locked_out: instance.config.passwords.is_some().into(),
            ..Client::default()
        });
        self.opened += 1;
        self.cx.counters.count(Counter::ConnectionsAccepted);
        log::trace!("connection {} opened from {:?}", client.id, client.peer);
        assert_eq!(self.state.clients.add(Arc::clone(&client)), entry.key(), "the two slabs change together");
        let listen = &instance.config.listen[listener];
        let certificates = listen.tls.then(|| instance.config.certificates.as_ref().expect("TLS has certificates"));
        let tls = certificates.map(|certificates| Box::new(TlsFilter::new(certificates.accept())));
        let socket = socket.into();
        self.io.open(&socket);
        entry.insert(Connection::new(socket, Session::new(listen.speaks, client), tls));
    }

    fn close(&mut self, number: usize) {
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
        if let Err(error) = self.waiter.registry().deregister(&mut SourceFd(&connection.socket.as_raw_fd())) {
            log::warn!("cannot stop watching a connection: {error}");
        }
        self.io.close(connection.socket);
    }

    /// Connections are judged as of `polled_ms`, as nothing is known of what they have done since.
    fn enforce_budget(&mut self, polled_ms: u64) {
        let now_ms = self.now_ms;
        for number in self.budget.offenders(&self.connections, now_ms) {
            let connection = &self.connections[number];
            if self.budget.must_close(&connection.account, polled_ms)
                && !connection.session.client.is_spared.load(Relaxed)
            {
                let (id, bytes) = (connection.session.client.id, connection.heap_bytes());
                log::debug!("closing connection {id}, which holds {bytes} bytes while connections are over budget");
                self.cx.counters.count(Counter::BudgetCloses);
                self.close(number);
            }
        }
        if let Some(number) = self.budget.next_to_resume(&mut self.connections, now_ms) {
            self.connections[number].status = Status::Busy;
            self.make_ready(number);
        }
    }

    fn tick(&mut self) {
        let now_ms = self.now_ms;
        let is_new_second = now_ms / 1000 != self.next_tick_ms.saturating_sub(TICK_MS) / 1000;
        self.next_tick_ms = now_ms + TICK_MS;
        self.upkeep = Upkeep::Busy;
        if self.cx.tick() | self.buffers.release_unused() | crate::script::release_if_idle() {
            crate::sys::heap::trim();
        }
        if self.acceptor.backlog == Backlog::Stuck {
            self.acceptor.backlog = Backlog::Waiting;
        }
        if self.budget.has_spare() && std::mem::take(&mut self.read_ahead_put_off) {
            self.numbers_of(Connection::wants_read_ahead).into_iter().for_each(|number| self.make_ready(number));
        }
        if let Some(timeout) = self.cx.instance.idle_timeout().filter(|_| is_new_second) {
            let is_idle = |connection: &Connection| {
                let active_ms =
                    connection.session.client.last_active_ms.load(Relaxed).max(connection.account.progress_ms());
                u128::from(now_ms.saturating_sub(active_ms)) > timeout.as_millis()
                    && connection.status != Status::Parked
            };
            let idle = self.numbers_of(is_idle);
            self.cx.counters.add(Counter::IdleKicks, idle.len() as u64);
            idle.into_iter().for_each(|number| self.close(number));
        }
    }

    fn numbers_of(&self, is_wanted: impl Fn(&Connection) -> bool) -> Vec<usize> {
        self.connections.iter().filter(|(_, connection)| is_wanted(connection)).map(|(number, _)| number).collect()
    }

    fn keep_up(&mut self) {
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
