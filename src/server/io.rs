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
use crate::config::Syscalls;
use crate::instance::Counters;
use crate::sys::ring::{Ring, Transfer};

/// Replaces `Auto` with what this machine allows, and checks a demand for io_uring.
pub fn choose(wanted: Syscalls) -> io::Result<Syscalls> {
    if wanted == Syscalls::Plain {
        return Ok(wanted);
    }
    match new_ring() {
        Ok(_) => Ok(Syscalls::Uring),
        Err(error) if wanted == Syscalls::Uring => Err(io::Error::other(format!("cannot use io_uring: {error}"))),
        Err(error) => {
            log::debug!("using plain system calls, as io_uring is not available: {error}");
            Ok(Syscalls::Plain)
        }
    }
}

/// Closing a ring interrupts the system calls of every thread that has used it, so the caller's is kept out of it.
fn new_ring() -> io::Result<Ring> {
    std::thread::Builder::new().spawn(Ring::new)?.join().expect("setting up a ring does not panic")
}

pub struct Io {
    ring: Option<Ring>,
    transfers: Vec<Transfer>,
}

impl Io {
    pub fn new(chosen: Syscalls) -> io::Result<Self> {
        let ring = (chosen == Syscalls::Uring).then(new_ring).transpose();
        let ring = ring.map_err(|error| io::Error::other(format!("cannot use io_uring ({error}); try --io plain")))?;
        Ok(Self { ring, transfers: Vec::with_capacity(Ring::CAPACITY) })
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
        if self.ring.as_mut().is_some_and(|ring| ring.detach(&socket)) {
            // Some kernels let go of it a second later, and the client must not wait for that. It may be gone already.
            let _ = shutdown(&socket, Shutdown::Write);
        }
        drain_and_close(socket);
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
            Transfer::new(&connection.socket, std::mem::take(&mut connection.input), 0)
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
                connection.on_write(send(&connection.socket, connection.unsent(), SendFlags::NOSIGNAL), counters);
            }
            return;
        };
        self.transfers.extend(numbers.iter().map(|&number| {
            let connection = &mut connections[number];
            Transfer::new(&connection.socket, std::mem::take(&mut connection.output), connection.sent)
        }));
        ring.send(&mut self.transfers);
        for (&number, transfer) in numbers.iter().zip(self.transfers.drain(..)) {
            connections[number].output = transfer.buffer;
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
