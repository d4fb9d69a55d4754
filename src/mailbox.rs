//! How other threads reach a loop: a typed message, and a wake-up.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use mio::Waker;
use socket2::{SockAddr, Socket};

use crate::primary::Address;
use crate::store::FeedPosition;

/// A connection's place in its loop. The place is reused, and the generation tells its holders apart.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId {
    pub slot: usize,
    pub generation: u64,
}

pub struct Accepted {
    pub socket: Socket,
    pub peer: SockAddr,
    /// The listener's place in the configuration.
    pub listener: usize,
}

/// A connection on which a replica has asked for the stream.
pub struct Detachment {
    pub connection: ConnectionId,
    pub address: Address,
    pub reached: FeedPosition,
}

pub enum LoopMessage {
    /// A connection that another loop accepted on this one's behalf.
    Accepted(Box<Accepted>),
    /// What the connection's parked request waits for may have happened.
    Wake(ConnectionId),
    /// Closes the connection at once, whatever it is doing. Replies that its socket has not taken are lost.
    Close(ConnectionId),
    /// The loop gives the connection's socket to a thread that feeds the replica.
    Detach(Box<Detachment>),
    /// The loop drops it, which shows that it has ended the turn that was under way.
    Barrier(Arc<Barrier>),
    /// There is upkeep that should not wait for the next tick.
    Upkeep,
}

#[derive(Default)]
pub struct Mailbox {
    messages: Mutex<Vec<LoopMessage>>,
    /// Set once the loop has a poll to wake.
    waker: OnceLock<Waker>,
}

impl Mailbox {
    fn messages(&self) -> MutexGuard<'_, Vec<LoopMessage>> {
        self.messages.lock().expect("nothing panics while it holds a mailbox")
    }

    pub fn set_waker(&self, waker: Waker) {
        assert!(self.waker.set(waker).is_ok(), "a loop starts once");
    }

    pub fn send(&self, message: LoopMessage) {
        self.leave(message);
        self.wake();
    }

    /// For the loop itself, if it is about to look.
    pub fn leave(&self, message: LoopMessage) {
        self.messages().push(message);
    }

    pub fn wake(&self) {
        if let Some(waker) = self.waker.get() {
            waker.wake().expect("an eventfd can be written");
        }
    }

    pub fn take(&self) -> Vec<LoopMessage> {
        std::mem::take(&mut self.messages())
    }
}

/// Wakes one parked request, from any thread. It does nothing if the connection has gone.
pub struct WakeHandle {
    pub mailbox: Arc<Mailbox>,
    pub connection: ConnectionId,
}

impl WakeHandle {
    pub fn wake(self) {
        self.mailbox.send(LoopMessage::Wake(self.connection));
    }
}

/// Wakes a parked request once all who were sent it have dropped it.
pub struct Barrier(pub WakeHandle);

impl Drop for Barrier {
    fn drop(&mut self) {
        self.0.mailbox.send(LoopMessage::Wake(self.0.connection));
    }
}
