//! Accepts connections, refuses those over the limit, and deals the rest evenly among the loops.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::Ordering::Relaxed;

use mio::unix::SourceFd;
use mio::{Interest, Registry};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recv};
use socket2::{Domain, Socket, Type};

use super::listen::Listener;
use super::{Control, LISTENERS, TURNED_AWAY};
use crate::config::Speaks;
use crate::instance::open_files::MOST_TURNED_AWAY;
use crate::instance::{Counter, Counters, Instance};
use crate::mailbox::{Accepted, LoopMessage};
use crate::protocol::refusal::{TOO_MANY_CONNECTIONS, too_many_connections};

const ACCEPTS_PER_TURN: usize = 64;
/// A client that is refused on a port of several protocols has this long to show which it speaks.
const DETECTION_MS: u64 = 200;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum AcceptState {
    Empty,
    Waiting,
    /// Accepting failed. The listeners are edge-triggered, so it is tried again on the next tick.
    Stuck,
}

pub struct Acceptor {
    listeners: Vec<Listener>,
    pub state: AcceptState,
    /// Refused clients that have yet to say anything, oldest first, and until when they may.
    turned_away: VecDeque<(Socket, u64)>,
}

pub fn spare_descriptor() -> Option<OwnedFd> {
    Socket::new(Domain::UNIX, Type::DGRAM, None).ok().map(OwnedFd::from)
}

/// The line that refuses a client in its own protocol, if that is known by now.
fn refusal(socket: &Socket, speaks: Speaks) -> Option<&'static [u8]> {
    let mut first = [0; 256];
    let len = recv(socket, &mut first, RecvFlags::PEEK).map_or(0, |(len, _)| len);
    too_many_connections(speaks, &first[..len])
}

fn refuse(socket: Socket, speaks: Speaks) {
    // The client may be gone already, and there is nothing more to do for it.
    let _ = socket.send_with_flags(refusal(&socket, speaks).unwrap_or(TOO_MANY_CONNECTIONS), libc::MSG_NOSIGNAL);
    super::io::drain_and_close(socket.into());
}

impl Acceptor {
    pub fn new(listeners: Vec<Listener>, registry: &Registry) -> io::Result<Self> {
        for listener in &listeners {
            registry.register(&mut SourceFd(&listener.socket.as_raw_fd()), LISTENERS, Interest::READABLE)?;
        }
        Ok(Self { listeners, state: AcceptState::Empty, turned_away: VecDeque::new() })
    }

    pub fn set_owns_files(&mut self, owns: bool) {
        self.listeners.iter_mut().for_each(|listener| listener.owns_file = owns);
    }

    /// Accepts a bounded number of connections, and leaves each in the mailbox of the loop with the fewest.
    pub fn accept(&mut self, own: usize, instance: &Instance, control: &Control, registry: &Registry) {
        let counters = &instance.loops[own].counters;
        self.state = AcceptState::Empty;
        for listener in &self.listeners {
            let listen = &instance.config.listen[listener.number];
            for attempt in 1..=ACCEPTS_PER_TURN {
                let accepted = match &*control.spare_descriptor.read().expect("no loop panics while it accepts") {
                    Some(_) => listener.accept().map(Some),
                    None => Ok(None),
                };
                let outcome = match accepted {
                    Ok(Some((socket, _))) if instance.connections() >= instance.max_connections() => {
                        counters.count(Counter::ConnectionsRejected);
                        if refusal(&socket, listen.speaks).is_some() || listen.tls {
                            refuse(socket, listen.speaks);
                        } else {
                            turn_away(&mut self.turned_away, socket, registry, instance.clock.now().ms);
                        }
                        Ok(())
                    }
                    Ok(Some((socket, peer))) => {
                        deal(Accepted { socket, peer, listener: listener.number }, own, instance);
                        Ok(())
                    }
                    Ok(None) => restore_spare(control),
                    Err(Errno::MFILE | Errno::NFILE) => refuse_with_spare(listener, listen.speaks, control, counters),
                    Err(error) => Err(error),
                };
                match outcome {
                    Err(Errno::AGAIN) => break,
                    Ok(()) | Err(Errno::CONNABORTED | Errno::INTR) if attempt < ACCEPTS_PER_TURN => {}
                    Ok(()) | Err(Errno::CONNABORTED | Errno::INTR) => self.state = AcceptState::Waiting,
                    Err(error) => {
                        log::debug!("cannot accept a connection: {error}");
                        counters.count(Counter::AcceptPauses);
                        self.state = AcceptState::Stuck;
                        break;
                    }
                }
            }
        }
    }

    /// Refuses those that have spoken since, or whose time is up.
    pub fn answer_turned_away(&mut self, registry: &Registry, now_ms: u64) {
        for (socket, until_ms) in std::mem::take(&mut self.turned_away) {
            if now_ms >= until_ms || refusal(&socket, Speaks::Any).is_some() {
                refuse_watched(socket, registry);
            } else {
                self.turned_away.push_back((socket, until_ms));
            }
        }
    }
}

fn turn_away(turned_away: &mut VecDeque<(Socket, u64)>, socket: Socket, registry: &Registry, now_ms: u64) {
    if registry.register(&mut SourceFd(&socket.as_raw_fd()), TURNED_AWAY, Interest::READABLE).is_err() {
        return refuse(socket, Speaks::Any);
    }
    turned_away.push_back((socket, now_ms + DETECTION_MS));
    let excess = turned_away.len().saturating_sub(MOST_TURNED_AWAY);
    turned_away.drain(..excess).for_each(|(oldest, _)| refuse_watched(oldest, registry));
}

fn refuse_watched(socket: Socket, registry: &Registry) {
    // At worst its events outlive it, and they name no socket.
    let _ = registry.deregister(&mut SourceFd(&socket.as_raw_fd()));
    refuse(socket, Speaks::Any);
}

/// Gives up the spare descriptor for just long enough to accept a connection and refuse it.
fn refuse_with_spare(listener: &Listener, speaks: Speaks, control: &Control, counters: &Counters) -> Result<(), Errno> {
    let mut spare = control.spare_descriptor.write().expect("no loop panics while it accepts");
    *spare = None;
    let outcome = listener.accept().map(|(socket, _)| {
        counters.count(Counter::ConnectionsRejected);
        refuse(socket, speaks);
    });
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
    let (mailbox, message) = (&instance.loops[chosen].mailbox, LoopMessage::Accepted(accepted.into()));
    if chosen == own { mailbox.leave(message) } else { mailbox.send(message) }
}
