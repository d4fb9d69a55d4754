//! Accepts connections, refuses those over the limit, and deals the rest evenly among the loops.

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rustix::io::Errno;
use socket2::{Domain, Socket, Type};

use super::Control;
use super::event_loop::LISTENERS;
use super::listen::Listener;
use crate::instance::{Counter, Counters, Instance};
use crate::mailbox::{Accepted, Message};

const ACCEPTS_PER_TURN: usize = 64;
const REFUSAL: &[u8] = b"ERROR Too many open connections\r\n";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Backlog {
    Empty,
    Waiting,
    /// Accepting failed. The listeners are edge-triggered, so it is tried again on the next tick.
    Stuck,
}

pub struct Acceptor {
    listeners: Vec<Listener>,
    pub backlog: Backlog,
}

pub fn spare_descriptor() -> Option<OwnedFd> {
    Socket::new(Domain::UNIX, Type::DGRAM, None).ok().map(OwnedFd::from)
}

fn refuse(socket: Socket, counters: &Counters) {
    counters.count(Counter::ConnectionsRejected);
    // The client may be gone already, and there is nothing more to do for it.
    let _ = socket.send_with_flags(REFUSAL, libc::MSG_NOSIGNAL);
    super::io::drain_and_close(socket.into());
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, registry: &Registry) -> io::Result<Self> {
        for listener in &listeners {
            registry.register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)?;
        }
        Ok(Self { listeners, backlog: Backlog::Empty })
    }

    /// Accepts a bounded number of connections, and leaves each in the mailbox of the loop with the fewest.
    pub fn accept(&mut self, own: usize, instance: &Instance, control: &Control) {
        let counters = &instance.loops[own].counters;
        self.backlog = Backlog::Empty;
        for listener in &self.listeners {
            for attempt in 1..=ACCEPTS_PER_TURN {
                let accepted = match &*control.spare_descriptor.read().expect("no loop panics while it accepts") {
                    Some(_) => listener.accept().map(Some),
                    None => Ok(None),
                };
                let outcome = match accepted {
                    Ok(Some((socket, _))) if instance.connections() >= instance.max_connections() => {
                        refuse(socket, counters);
                        Ok(())
                    }
                    Ok(Some((socket, peer))) => {
                        deal(Accepted { socket, peer, listener: listener.number }, own, instance);
                        Ok(())
                    }
                    Ok(None) => restore_spare(control),
                    Err(Errno::MFILE | Errno::NFILE) => refuse_with_spare(listener, control, counters),
                    Err(error) => Err(error),
                };
                match outcome {
                    Err(Errno::AGAIN) => break,
                    Ok(()) | Err(Errno::CONNABORTED | Errno::INTR) if attempt < ACCEPTS_PER_TURN => {}
                    Ok(()) | Err(Errno::CONNABORTED | Errno::INTR) => self.backlog = Backlog::Waiting,
                    Err(error) => {
                        log::debug!("cannot accept a connection: {error}");
                        counters.count(Counter::AcceptPauses);
                        self.backlog = Backlog::Stuck;
                        break;
                    }
                }
            }
        }
    }
}

/// Gives up the spare descriptor for just long enough to accept a connection and refuse it.
fn refuse_with_spare(listener: &Listener, control: &Control, counters: &Counters) -> Result<(), Errno> {
    let mut spare = control.spare_descriptor.write().expect("no loop panics while it accepts");
    *spare = None;
    let outcome = listener.accept().map(|(socket, _)| refuse(socket, counters));
    *spare = spare_descriptor();
    outcome
}

/// Another thread may open a file just as the spare is given up. No client may then have that descriptor, or nobody
/// could be refused again.
fn restore_spare(control: &Control) -> Result<(), Errno> {
    let mut spare = control.spare_descriptor.write().expect("no loop panics while it accepts");
    *spare = spare.take().or_else(spare_descriptor);
    if spare.is_some() { Ok(()) } else { Err(Errno::MFILE) }
}

fn deal(accepted: Accepted, own: usize, instance: &Instance) {
    let load = |number: &usize| (instance.loops[*number].connections.load(Relaxed), *number != own);
    let chosen = (0..instance.loops.len()).min_by_key(load).unwrap_or(own);
    instance.loops[chosen].connections.fetch_add(1, Relaxed);
    let (mailbox, message) = (&instance.loops[chosen].mailbox, Message::Accepted(accepted.into()));
    if chosen == own { mailbox.leave(message) } else { mailbox.send(message) }
}
