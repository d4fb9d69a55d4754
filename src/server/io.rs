//! The system calls of a turn: one read and one write for each connection of a group.
//!
//! Where the kernel allows, a group's reads go in one io_uring call and its writes in another.
//! Either way it is mio that reports readiness.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags, Shutdown, recv, send, shutdown};
use slab::Slab;

use super::connection::Connection;
use crate::config::{Config, Syscalls};
use crate::instance::Counters;
use crate::sys::ring::{Ring, SocketOp};

/// Makes each loop's [`Io`], and replaces `Auto` with what they use. Either all have a ring or none has, so that
/// one setting describes the server.
pub fn open_all(config: &mut Config) -> io::Result<Vec<Io>> {
    if config.syscalls != Syscalls::Plain {
        match new_rings(config.loops) {
            Ok(rings) => {
                config.syscalls = Syscalls::Uring;
                return Ok(rings.into_iter().map(Some).map(Io::new).collect());
            }
            Err(error) if config.syscalls == Syscalls::Uring => {
                return Err(io::Error::other(format!("cannot use io_uring: {}", explain(&error))));
            }
            Err(error) => log::info!("using plain system calls, as io_uring is not available: {}", explain(&error)),
        }
    }
    config.syscalls = Syscalls::Plain;
    Ok((0..config.loops).map(|_| Io::new(None)).collect())
}

/// Closing a ring interrupts the system calls of every thread that has used it, so the caller's is kept out of it.
fn new_rings(count: usize) -> io::Result<Vec<Ring>> {
    let make = move || (0..count).map(|_| Ring::new()).collect();
    std::thread::Builder::new().spawn(make)?.join().expect("setting up a ring does not panic")
}

fn explain(error: &io::Error) -> String {
    let hint = if error.kind() == io::ErrorKind::OutOfMemory { "; rings count against `ulimit -l`" } else { "" };
    format!("{error}{hint}")
}

pub struct Io {
    ring: Option<Ring>,
    transfers: Vec<SocketOp>,
}

impl Io {
    fn new(ring: Option<Ring>) -> Self {
        Self { ring, transfers: Vec::with_capacity(Ring::CAPACITY) }
    }

    /// The most connections that go through the phases of a turn together.
    pub fn group_size(&self) -> usize {
        if self.ring.is_some() { Ring::CAPACITY } else { 1 }
    }

    /// Call it for each connection's socket, and later [`Self::close`].
    pub fn open(&mut self, socket: &OwnedFd) {
        if let Some(ring) = &mut self.ring {
            ring.attach(socket);
        }
    }

    pub fn close(&mut self, socket: OwnedFd) {
        if self.detach(&socket) {
            // Some kernels let go of it a second later, and the client must not wait for that. It may be gone already.
            let _ = shutdown(&socket, Shutdown::Write);
        }
        drain_and_close(socket);
    }

    /// Returns whether the ring had the socket.
    pub fn detach(&mut self, socket: &OwnedFd) -> bool {
        self.ring.as_mut().is_some_and(|ring| ring.detach(socket))
    }

    /// Reads into the spare capacity of each connection's input.
    pub fn read(&mut self, numbers: &[usize], connections: &mut Slab<Connection>, counters: &Counters) {
        let Some(ring) = self.ring.as_mut().filter(|_| numbers.len() > 1) else {
            for &number in numbers {
                let connection = &mut connections[number];
                let result = recv(&connection.socket, spare_capacity(&mut connection.input), RecvFlags::empty());
                connection.on_read(result.map(|(bytes, _)| bytes), counters);
            }
            return;
        };
        self.transfers.extend(numbers.iter().map(|&number| {
            let connection = &mut connections[number];
            SocketOp::new(&connection.socket, std::mem::take(&mut connection.input), 0)
        }));
        ring.receive(&mut self.transfers);
        for (&number, transfer) in numbers.iter().zip(self.transfers.drain(..)) {
            connections[number].input = transfer.buffer;
            connections[number].on_read(transfer.result, counters);
        }
    }

    pub fn write(&mut self, numbers: &[usize], connections: &mut Slab<Connection>, counters: &Counters) {
        let Some(ring) = self.ring.as_mut().filter(|_| numbers.len() > 1) else {
            for &number in numbers {
                let connection = &mut connections[number];
                let result = send(&connection.socket, connection.output.unsent(), SendFlags::NOSIGNAL);
                connection.on_write(result, counters);
            }
            return;
        };
        self.transfers.extend(numbers.iter().map(|&number| {
            let connection = &mut connections[number];
            let (bytes, sent) = connection.output.lend();
            SocketOp::new(&connection.socket, bytes, sent)
        }));
        ring.send(&mut self.transfers);
        for (&number, transfer) in numbers.iter().zip(self.transfers.drain(..)) {
            connections[number].output.take_back(transfer.buffer);
            connections[number].on_write(transfer.result, counters);
        }
    }
}

/// Closing a socket with unread input resets it, which can cost the client our last reply. So what has
/// arrived is thrown away first, up to a bound.
pub fn drain_and_close(socket: OwnedFd) {
    let mut unread = [0; 16 << 10];
    for _ in 0..16 {
        if !matches!(recv(&socket, &mut unread, RecvFlags::empty()), Ok((1.., _))) {
            break;
        }
    }
}
