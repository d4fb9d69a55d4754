//! Sockets served by plain system calls: one send and one receive for each batch.

use std::io::{self, ErrorKind, Read};
use std::os::fd::AsRawFd;
use std::time::Duration;

use mio::unix::SourceFd;
use mio::{Events, Interest, Poll, Token};
use socket2::Socket;

use super::{Broken, Transport, closed, uninterrupted};

#[derive(Default)]
struct Outbox {
    bytes: Vec<u8>,
    sent: usize,
    /// Whether a send has ever blocked. Until then writability is not watched.
    watched: bool,
}

pub struct Epoll<'a> {
    poll: Poll,
    events: Events,
    sockets: &'a [&'a Socket],
    outboxes: Vec<Outbox>,
    /// Connections to read, each with whether it has hung up.
    readable: Vec<(usize, bool)>,
    buffer: Vec<u8>,
}

impl<'a> Epoll<'a> {
    pub fn new(sockets: &'a [&'a Socket]) -> io::Result<Self> {
        let poll = Poll::new()?;
        for (index, socket) in sockets.iter().enumerate() {
            poll.registry().register(&mut SourceFd(&socket.as_raw_fd()), Token(index), Interest::READABLE)?;
        }
        Ok(Self {
            poll,
            events: Events::with_capacity(1024),
            sockets,
            outboxes: sockets.iter().map(|_| Outbox::default()).collect(),
            readable: Vec::with_capacity(1024),
            buffer: vec![0; 256 * 1024],
        })
    }
}

impl Outbox {
    /// Sends until nothing is left or the socket is full. Says whether it is full.
    fn flush(&mut self, socket: &Socket) -> io::Result<bool> {
        while self.sent < self.bytes.len() {
            match uninterrupted(|| socket.send(&self.bytes[self.sent..])) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return Ok(true),
                sent => self.sent += sent?,
            }
        }
        self.bytes.clear();
        self.sent = 0;
        Ok(false)
    }
}

impl Transport for Epoll<'_> {
    const NAME: &'static str = "epoll";

    fn outbox(&mut self, connection: usize) -> &mut Vec<u8> {
        &mut self.outboxes[connection].bytes
    }

    fn send(&mut self, connection: usize) -> io::Result<()> {
        let (outbox, socket) = (&mut self.outboxes[connection], self.sockets[connection]);
        if outbox.flush(socket).map_err(|error| Broken::error(connection, error))? && !outbox.watched {
            outbox.watched = true;
            let both = Interest::READABLE | Interest::WRITABLE;
            self.poll.registry().reregister(&mut SourceFd(&socket.as_raw_fd()), Token(connection), both)?;
        }
        Ok(())
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<()> {
        match self.poll.poll(&mut self.events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => return Ok(()),
            polled => polled?,
        }
        for event in &self.events {
            let Token(connection) = event.token();
            // The read that follows reports a failure, so that no other connection's event is lost.
            let has_failed = event.is_writable() && self.outboxes[connection].flush(self.sockets[connection]).is_err();
            let hung_up = has_failed || event.is_read_closed() || event.is_error();
            if event.is_readable() || hung_up {
                self.readable.push((connection, hung_up));
            }
        }
        // They are taken from the end, and the earliest must go first.
        self.readable.reverse();
        Ok(())
    }

    fn receive(&mut self) -> io::Result<Option<(usize, &[u8])>> {
        while let Some((connection, hung_up)) = self.readable.pop() {
            let mut socket = self.sockets[connection];
            let len = match uninterrupted(|| socket.read(&mut self.buffer)) {
                Ok(0) => return Err(Broken::error(connection, closed())),
                Err(error) if error.kind() == ErrorKind::WouldBlock => continue,
                read => read.map_err(|error| Broken::error(connection, error))?,
            };
            // A short read has drained the socket, which saves the read that would only say so.
            if len == self.buffer.len() || hung_up {
                self.readable.push((connection, hung_up));
            }
            return Ok(Some((connection, &self.buffer[..len])));
        }
        Ok(None)
    }
}
