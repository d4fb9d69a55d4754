//! Accepts connections, refuses those over the limit, and deals the rest evenly among the loops.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rustix::io::Errno;
use socket2::{Domain, SockAddr, Socket, Type};

use super::Control;
use super::event_loop::LISTENERS;
use super::listen::Listener;
use crate::instance::{Counter, Counters, Instance};

const ACCEPTS_PER_TURN: usize = 64;
const REFUSAL: &[u8] = b"ERROR Too many open connections\r\n";

pub struct Accepted {
    pub socket: Socket,
    pub peer: SockAddr,
    /// The listener's place in the configuration.
    pub listener: usize,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    Empty,
    Waiting,
    /// Accepting failed. The listeners are edge-triggered, so it is tried again on the next tick.
    Stuck,
}

pub struct Acceptor {
    listeners: Vec<Listener>,
    /// Given up when file descriptors run out, to accept a connection just long enough to refuse it.
    spare: Option<OwnedFd>,
    pub backlog: Backlog,
}

fn spare_descriptor() -> Option<OwnedFd> {
    Socket::new(Domain::UNIX, Type::DGRAM, None).ok().map(OwnedFd::from)
}

fn refuse(socket: Socket, counters: &Counters) {
    counters.count(Counter::ConnectionsRejected);
    // The client may be gone already, and there is nothing more to do for it.
    let _ = socket.send_with_flags(REFUSAL, libc::MSG_NOSIGNAL);
    super::io::close(socket.into());
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, registry: &Registry) -> io::Result<Self> {
        for listener in &listeners {
            registry.register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)?;
        }
        Ok(Self { listeners, spare: spare_descriptor(), backlog: Backlog::Empty })
    }

    /// Accepts a bounded number of connections, and leaves each in the mailbox of the loop with the fewest.
    pub fn accept(&mut self, own: usize, instance: &Instance, control: &Control) {
        let counters = &instance.loops[own].counters;
        self.backlog = Backlog::Empty;
        for listener in &self.listeners {
            let accept = || listener.socket.accept4(libc::SOCK_NONBLOCK | libc::SOCK_CLOEXEC);
            for attempt in 1..=ACCEPTS_PER_TURN {
                if self.spare.is_none() {
                    self.spare = spare_descriptor();
                }
                match accept().map_err(|error| Errno::from_io_error(&error)) {
                    Ok((socket, _)) if instance.connections() >= instance.config.max_connections => {
                        refuse(socket, counters)
                    }
                    Ok((socket, peer)) => {
                        deal(Accepted { socket, peer, listener: listener.number }, own, instance, control)
                    }
                    Err(Some(Errno::AGAIN)) => break,
                    Err(Some(Errno::CONNABORTED | Errno::INTR)) => {}
                    Err(Some(Errno::MFILE | Errno::NFILE)) if self.spare.take().is_some() => match accept() {
                        Ok((socket, _)) => refuse(socket, counters),
                        // The kernel reports a lack of descriptors even when nobody is waiting.
                        Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                        Err(_) => {}
                    },
                    Err(error) => {
                        log::debug!("cannot accept a connection: {error:?}");
                        counters.count(Counter::AcceptPauses);
                        self.backlog = Backlog::Stuck;
                        break;
                    }
                }
                if attempt == ACCEPTS_PER_TURN {
                    self.backlog = Backlog::Waiting;
                }
            }
        }
        if self.spare.is_none() {
            self.spare = spare_descriptor();
        }
    }
}

fn deal(accepted: Accepted, own: usize, instance: &Instance, control: &Control) {
    let load = |number: &usize| (instance.loops[*number].connections.load(Relaxed), *number != own);
    let chosen = (0..instance.loops.len()).min_by_key(load).unwrap_or(own);
    instance.loops[chosen].connections.fetch_add(1, Relaxed);
    let mailbox = &control.mailboxes[chosen];
    mailbox.handed.lock().expect("no loop panics while it holds a mailbox").push(accepted);
    if chosen != own {
        mailbox.wake();
    }
}
