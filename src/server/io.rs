//! The system calls of a turn: one read and one write for each connection of a group.

use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use rustix::net::{RecvFlags, SendFlags, recv, send};
use slab::Slab;

use super::connection::Connection;
use crate::instance::Counters;

pub struct Io;

impl Io {
    /// How many connections go through the phases of a turn together.
    pub fn group_size(&self) -> usize {
        1
    }

    /// Reads into the spare capacity of each connection's input.
    pub fn read(&mut self, numbers: &[usize], connections: &mut Slab<Connection>, counters: &Counters) {
        for &number in numbers {
            let connection = &mut connections[number];
            let result = recv(&connection.socket, spare_capacity(&mut connection.input), RecvFlags::empty());
            connection.on_read(result.map(|(bytes, _)| bytes), counters);
        }
    }

    pub fn write(&mut self, numbers: &[usize], connections: &mut Slab<Connection>, counters: &Counters) {
        for &number in numbers {
            let connection = &mut connections[number];
            connection.on_write(send(&connection.socket, connection.unsent(), SendFlags::NOSIGNAL), counters);
        }
    }
}

/// Closing a socket with unread input resets it, which can cost the client our last reply. So what has
/// arrived is thrown away first, up to a bound.
pub fn close(socket: OwnedFd) {
    let mut unread = [0; 16 << 10];
    for _ in 0..16 {
        if !matches!(recv(&socket, &mut unread, RecvFlags::empty()), Ok((1.., _))) {
            break;
        }
    }
}
