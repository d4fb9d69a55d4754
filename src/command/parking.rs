//! The one way for a request to wait.
//!
//! A request that cannot finish stays in its connection's input, and is run again from the start: on the connection's
//! next turn, or when a message wakes it. What it has done so far, it keeps in a continuation. It may be woken early,
//! so it checks again for what it waits for.

use std::any::Any;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Weak};

use super::Context;
use crate::clock::Deadline;
use crate::instance::Answer;
use crate::mailbox::{Barrier, ConnectionId, LoopMessage, Mailbox, WakeHandle};

/// What an unfinished request keeps between its runs. It goes with its connection.
pub struct Continuation {
    pub(super) state: Box<dyn Any + Send>,
    heap_bytes: usize,
    pub(super) carry: Carry,
}

/// How another process could go on with the request after an upgrade.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Carry {
    /// It cannot, so the upgrade waits for it.
    Never,
    Afresh,
    /// Past so many bytes of its arguments.
    From(usize),
    /// Afresh, but with this deadline.
    Until(Deadline),
}

/// The continuation of a request that was waiting in the process before this one.
pub struct InheritedWait {
    pub deadline: Deadline,
    /// Its number among the waiters.
    pub(super) place: u64,
    pub(super) answer: Option<Answer>,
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
    /// By the connection's slot, so that those which have gone cannot pile up.
    alarms: BTreeMap<usize, (ConnectionId, Deadline)>,
    /// The same slots, in the order in which they are due.
    due: BTreeSet<(Deadline, usize)>,
}

impl Parking {
    pub fn new(mailbox: Arc<Mailbox>) -> Self {
        let (connection, awaiting_room, alarms, due) = Default::default();
        Self { mailbox, connection, continuation: None, awaiting_room, alarms, due }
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
        self.keep(Box::new(state), heap_bytes, Carry::Never);
    }

    /// As [`Self::suspend`], for a request that has sent nothing and may as well start again.
    pub fn suspend_repeatable<T: Any + Send>(&mut self, state: T, heap_bytes: usize) {
        self.keep(Box::new(state), heap_bytes, Carry::Afresh);
    }

    /// Likewise for one that waits. If it starts again, [`Self::resume_inherited`] gives it the deadline.
    pub fn suspend_until<T: Any + Send>(&mut self, state: T, deadline: Deadline) {
        self.keep(Box::new(state), 0, Carry::Until(deadline));
    }

    /// For a request whose whole state is how many bytes of its arguments it has answered.
    pub fn suspend_at(&mut self, offset: usize) {
        self.keep(Box::new(offset), 0, Carry::From(offset));
    }

    fn keep(&mut self, state: Box<dyn Any + Send>, heap_bytes: usize, carry: Carry) {
        self.parking.continuation = Some(Continuation { state, heap_bytes, carry }.into());
    }

    /// A request that can wait asks this before it calls [`Self::resume`].
    #[inline]
    pub fn resume_inherited(&mut self) -> Option<InheritedWait> {
        self.resume_if_kept()
    }

    /// As [`Self::resume`], for a request that may have kept something of another type.
    #[inline]
    pub(super) fn resume_if_kept<T: Any>(&mut self) -> Option<T> {
        self.parking.continuation.as_ref().filter(|continuation| continuation.state.is::<T>())?;
        self.resume()
    }

    /// What the running request's last run kept, if it has had one.
    #[inline]
    pub fn resume<T: Any>(&mut self) -> Option<T> {
        let state = self.parking.continuation.take()?.state;
        Some(*state.downcast().expect("a continuation is resumed by the request that left it"))
    }

    #[inline]
    pub fn has_continuation(&self) -> bool {
        self.parking.continuation.is_some()
    }

    /// For a request that is refused after it has begun.
    pub fn forget_continuation(&mut self) {
        self.parking.continuation = None;
    }

    /// For whoever will know when the running request can go on.
    pub fn wake_handle(&self) -> WakeHandle {
        self.parking.handle(self.parking.connection)
    }

    /// Has a connection of this loop woken at the deadline, in place of any earlier alarm of its own.
    pub fn wake_at(&mut self, connection: ConnectionId, deadline: Deadline) {
        let Parking { alarms, due, .. } = &mut self.parking;
        if let Some((_, old)) = alarms.remove(&connection.slot) {
            due.remove(&(old, connection.slot));
        }
        if deadline != Deadline::NEVER {
            alarms.insert(connection.slot, (connection, deadline));
            due.insert((deadline, connection.slot));
        }
    }

    /// When to call [`Self::wake_if_due`].
    #[inline]
    pub fn next_alarm(&self) -> Deadline {
        self.parking.due.first().map_or(Deadline::NEVER, |&(deadline, _)| deadline)
    }

    pub fn wake_if_due(&mut self) {
        let (now, Parking { alarms, due, mailbox, .. }) = (self.now(), &mut self.parking);
        let before = due.len();
        while let Some(&(_, slot)) = due.first().filter(|&&(deadline, _)| now.has_reached(deadline)) {
            due.pop_first();
            mailbox.leave(LoopMessage::Wake(alarms.remove(&slot).expect("each alarm is in both").0));
        }
        if due.len() < before {
            mailbox.wake();
        }
    }

    /// Whether the running request has run before, and has left a continuation that it must be let collect.
    #[inline]
    pub fn is_resuming(&self) -> bool {
        let is_afresh =
            |state: &dyn Any| state.downcast_ref::<InheritedWait>().is_some_and(|wait| wait.answer.is_none());
        self.parking.continuation.as_ref().is_some_and(|continuation| !is_afresh(&*continuation.state))
    }

    /// Calls `start` on the request's first run. Gives its result once every loop has since ended a turn and read its
    /// mail; until then the request must park.
    pub fn after_all_loops<T: Any + Send>(&mut self, start: impl FnOnce(&mut Self) -> T) -> Option<T> {
        let (result, barrier): (T, Weak<Barrier>) = self.resume().unwrap_or_else(|| {
            let (result, barrier) = (start(self), Arc::new(Barrier(self.wake_handle())));
            self.instance.loops.iter().for_each(|state| state.mailbox.send(LoopMessage::Barrier(Arc::clone(&barrier))));
            (result, Arc::downgrade(&barrier))
        });
        if barrier.strong_count() == 0 {
            return Some(result);
        }
        self.suspend((result, barrier), 0);
        None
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

    /// Whether upkeep should not wait for the next tick: requests are waiting on it, or there is memory to free.
    #[inline]
    pub fn has_urgent_upkeep(&self) -> bool {
        !self.parking.awaiting_room.is_empty() || self.worker.has_garbage()
    }
}
