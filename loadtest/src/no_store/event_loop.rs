//! The no-store server's one loop. As in ostia's, mio reports which connections are ready, and they are then served in
//! groups: all of a group's reads, then its answers, then all its writes.

use std::mem;
use std::os::fd::AsRawFd;
use std::time::Duration;

use anyhow::{Context, Result};
use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use slab::Slab;
use socket2::Socket;

use super::answer::{Pause, Responder};
use super::wait::Poller;
use crate::sys::server_ring::{Ring, SocketOp};

const LISTENER: Token = Token(usize::MAX);

// These five have the values that they have in ostia.
const EVENTS_PER_TURN: usize = 256;
const GROUP_BYTES: usize = 64 << 10;
const BUFFER_BYTES: usize = 72 << 10;
const SPIN: Duration = Duration::from_micros(30);
const TICK: Duration = Duration::from_millis(100);

struct Connection {
    socket: Socket,
    /// Each is borrowed from the loop for as long as it holds bytes.
    input: Vec<u8>,
    output: Vec<u8>,
    sent: usize,
    pause: Pause,
    is_readable: bool,
    has_hung_up: bool,
    /// Whether the socket took less than it was offered, and no event has come since.
    is_blocked: bool,
    has_ended: bool,
    is_queued: bool,
}

pub struct EventLoop {
    listener: Socket,
    responder: Responder,
    poller: Poller,
    ring: Option<Ring>,
    /// A connection's number here is also its token.
    connections: Slab<Connection>,
    ready: Vec<usize>,
    /// The connections of a group that take part in a read or a write, and their transfers.
    taking_part: Vec<usize>,
    transfers: Vec<SocketOp>,
    group_size: usize,
    /// Empty buffers. The last to be used is the next, as it is still in the processor's cache.
    buffers: Vec<Vec<u8>>,
}

impl EventLoop {
    pub fn new(listener: Socket, responder: Responder, ring: Option<Ring>) -> Result<Self> {
        let poller = Poller::new(Poll::new()?);
        poller.registry().register(&mut SourceFd(&listener.as_raw_fd()), LISTENER, Interest::READABLE)?;
        Ok(Self {
            listener,
            responder,
            poller,
            ring,
            connections: Slab::new(),
            ready: Vec::new(),
            taking_part: Vec::new(),
            transfers: Vec::new(),
            group_size: 1,
            buffers: Vec::new(),
        })
    }

    pub fn run(mut self) -> Result<()> {
        let (mut events, mut serving) = (Events::with_capacity(EVENTS_PER_TURN), Vec::new());
        loop {
            self.poller.wait(&mut events, if self.ready.is_empty() { TICK } else { Duration::ZERO }, SPIN);
            for event in &events {
                if event.token() == LISTENER {
                    self.accept().context("cannot accept a connection")?;
                    continue;
                }
                let connection = &mut self.connections[event.token().0];
                connection.has_hung_up |= event.is_error() || event.is_read_closed();
                connection.is_readable |= event.is_readable() || connection.has_hung_up;
                connection.is_blocked &= !(event.is_error() || event.is_writable());
                if !mem::replace(&mut connection.is_queued, true) {
                    self.ready.push(event.token().0);
                }
            }
            mem::swap(&mut self.ready, &mut serving);
            let mut rest = &serving[..];
            while !rest.is_empty() {
                let group;
                (group, rest) = rest.split_at(self.group_size.min(rest.len()));
                self.serve(group)?;
            }
            serving.clear();
        }
    }

    fn accept(&mut self) -> Result<()> {
        loop {
            let socket = match self.listener.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC) {
                Err(error) if error.kind() == std::io::ErrorKind::WouldBlock => return Ok(()),
                Err(error) if error.kind() == std::io::ErrorKind::ConnectionAborted => continue,
                accepted => accepted?.0,
            };
            let (token, interest) = (Token(self.connections.vacant_key()), Interest::READABLE | Interest::WRITABLE);
            self.poller.registry().register(&mut SourceFd(&socket.as_raw_fd()), token, interest)?;
            if let Some(ring) = &mut self.ring {
                ring.attach(&socket);
            }
            self.connections.insert(Connection::new(socket));
        }
    }

    fn serve(&mut self, group: &[usize]) -> Result<()> {
        self.read(group);
        let mut bytes = 0;
        for &number in group {
            let Connection { input, output, pause, .. } = &mut self.connections[number];
            bytes += input.len();
            if output.is_empty() && !input.is_empty() && *pause != Pause::Refused {
                *output = self.buffers.pop().unwrap_or_else(new_buffer);
                *pause = self.responder.answer(input, output);
            }
            bytes += output.len();
        }
        self.write(group);
        let largest_group = if self.ring.is_some() { Ring::CAPACITY } else { 1 };
        self.group_size = (GROUP_BYTES * group.len() / bytes.max(1)).clamp(1, largest_group);
        group.iter().try_for_each(|&number| self.end_turn(number))
    }

    fn read(&mut self, group: &[usize]) {
        self.taking_part.clear();
        self.taking_part.extend(group.iter().filter(|&&number| self.connections[number].wants_read()));
        let mut ring = self.ring.as_mut().filter(|_| self.taking_part.len() > 1);
        for &number in &self.taking_part {
            let connection = &mut self.connections[number];
            if connection.input.capacity() == 0 {
                connection.input = self.buffers.pop().unwrap_or_else(new_buffer);
            }
            connection.input.reserve(1);
            if ring.is_some() {
                self.transfers.push(SocketOp::new(&connection.socket, mem::take(&mut connection.input), 0));
            } else {
                let result = recv(&connection.socket, spare_capacity(&mut connection.input), RecvFlags::empty());
                connection.on_read(result.map(|(bytes, _)| bytes));
            }
        }
        let Some(ring) = &mut ring else { return };
        ring.receive(&mut self.transfers);
        for (&number, transfer) in self.taking_part.iter().zip(self.transfers.drain(..)) {
            self.connections[number].input = transfer.buffer;
            self.connections[number].on_read(transfer.result);
        }
    }

    fn write(&mut self, group: &[usize]) {
        self.taking_part.clear();
        self.taking_part.extend(group.iter().filter(|&&number| self.connections[number].wants_write()));
        let mut ring = self.ring.as_mut().filter(|_| self.taking_part.len() > 1);
        for &number in &self.taking_part {
            let connection = &mut self.connections[number];
            if ring.is_some() {
                let output = mem::take(&mut connection.output);
                self.transfers.push(SocketOp::new(&connection.socket, output, connection.sent));
            } else {
                let result = send(&connection.socket, &connection.output[connection.sent..], SendFlags::NOSIGNAL);
                connection.on_write(result);
            }
        }
        let Some(ring) = &mut ring else { return };
        ring.send(&mut self.transfers);
        for (&number, transfer) in self.taking_part.iter().zip(self.transfers.drain(..)) {
            self.connections[number].output = transfer.buffer;
            self.connections[number].on_write(transfer.result);
        }
    }

    fn end_turn(&mut self, number: usize) -> Result<()> {
        let connection = &mut self.connections[number];
        if connection.has_ended || connection.pause == Pause::Refused && connection.output.is_empty() {
            return self.close(number);
        }
        for buffer in [&mut connection.output, &mut connection.input] {
            if buffer.is_empty() && buffer.capacity() > 0 {
                self.buffers.push(mem::take(buffer));
            }
        }
        let can_answer = connection.pause == Pause::OutputFull && connection.output.is_empty();
        connection.is_queued = can_answer || connection.wants_read();
        if connection.is_queued {
            self.ready.push(number);
        }
        Ok(())
    }

    fn close(&mut self, number: usize) -> Result<()> {
        let Connection { socket, .. } = self.connections.remove(number);
        if self.ring.as_mut().is_some_and(|ring| ring.detach(&socket)) {
            // The ring may hold the socket open a moment longer. This fails only if the client has already gone.
            let _ = shutdown(&socket, Shutdown::Write);
        }
        Ok(self.poller.registry().deregister(&mut SourceFd(&socket.as_raw_fd()))?)
    }
}

fn new_buffer() -> Vec<u8> {
    Vec::with_capacity(BUFFER_BYTES)
}

impl Connection {
    fn new(socket: Socket) -> Self {
        Self {
            socket,
            input: Vec::new(),
            output: Vec::new(),
            sent: 0,
            pause: Pause::NeedsInput,
            is_readable: false,
            has_hung_up: false,
            is_blocked: false,
            has_ended: false,
            is_queued: false,
        }
    }

    fn wants_read(&self) -> bool {
        self.is_readable && self.pause == Pause::NeedsInput && self.output.is_empty()
    }

    fn wants_write(&self) -> bool {
        !self.is_blocked && !self.output.is_empty()
    }

    fn on_read(&mut self, result: Result<usize, Errno>) {
        match result {
            // A short read has drained the socket, which saves the read that would only say so.
            Ok(1..) => self.is_readable = self.has_hung_up || self.input.len() == self.input.capacity(),
            Err(Errno::AGAIN) => self.is_readable = false,
            Ok(0) | Err(_) => self.has_ended = true,
        }
    }

    fn on_write(&mut self, result: Result<usize, Errno>) {
        match result {
            Ok(bytes) => self.sent += bytes,
            Err(Errno::AGAIN) => {}
            Err(_) => self.has_ended = true,
        }
        self.is_blocked = self.sent < self.output.len();
        if !self.is_blocked {
            self.output.clear();
            self.sent = 0;
        }
    }
}
