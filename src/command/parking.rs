//! The one way for a request to wait.
//!
//! A request that cannot finish stays in its connection's input, and is run again from the start: on the connection's
//! next turn, or when a message wakes it. What it has done so far, it keeps in a continuation. It may be woken early,
//! so it checks again for what it waits for.

use std::any::Any;
use std::sync::Arc;

use super::Context;
use crate::mailbox::{ConnectionId, Mailbox, WakeHandle};

/// What an unfinished request keeps between its runs. It goes with its connection.
pub struct Continuation {
    state: Box<dyn Any + Send>,
    heap_bytes: usize,
}

impl Continuation {
    pub fn heap_bytes(&self) -> usize {
        self.heap_bytes
    }
}

pub struct Parking {
    mailbox: Arc<Mailbox>,
    /// Those of the connection being served.
    connection: ConnectionId,
    continuation: Option<Box<Continuation>>,
    /// The requests for which this loop is making room.
    awaiting_room: Vec<ConnectionId>,
}

impl Parking {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        Self { mailbox, connection: ConnectionId::default(), continuation: None, awaiting_room: Vec::new() }
    }

    fn handle(&self, connection: ConnectionId) -> WakeHandle {
        WakeHandle { mailbox: Arc::clone(&self.mailbox), connection }
    }
}

impl Context<'_> {
    /// Runs some of a connection's requests. The first may have a continuation, and the last may leave one.
    #[inline(always)]
    pub fn serving<R>(
        &mut self,
        connection: ConnectionId,
        continuation: &mut Option<Box<Continuation>>,
        work: impl FnOnce(&mut Self) -> R,
    ) -> R {
        self.parking.connection = connection;
        std::mem::swap(&mut self.parking.continuation, continuation);
        let result = work(self);
        std::mem::swap(&mut self.parking.continuation, continuation);
        result
    }

    /// Keeps `state` for the running request's next run. `heap_bytes` count against the connection's budget.
    pub fn suspend<T: Any + Send>(&mut self, state: T, heap_bytes: usize) {
        self.parking.continuation = Some(Continuation { state: Box::new(state), heap_bytes }.into());
    }

    /// What the running request's last run kept, if it has had one.
    #[inline]
    pub fn resume<T: Any>(&mut self) -> Option<T> {
        let state = self.parking.continuation.take()?.state;
        Some(*state.downcast().expect("a continuation is resumed by the request that left it"))
    }

    /// For whoever will know when the running request can go on.
    pub fn wake_handle(&self) -> WakeHandle {
        self.parking.handle(self.parking.connection)
    }

    /// Has the running request woken once the room for which it was postponed is made.
    #[cold]
    pub fn await_room(&mut self) {
        self.parking.awaiting_room.push(self.parking.connection);
    }

    pub(super) fn wake_if_room_is_made(&mut self) {
        if !self.worker.is_making_room() {
            let connections = std::mem::take(&mut self.parking.awaiting_room);
            connections.into_iter().for_each(|connection| self.parking.handle(connection).wake());
        }
    }

    /// Whether upkeep has requests waiting on it.
    #[inline]
    pub fn has_urgent_upkeep(&self) -> bool {
        !self.parking.awaiting_room.is_empty()
    }
}
