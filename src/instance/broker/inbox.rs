//! The pushes that wait for one loop.
//!
//! Publishers wait while it is congested. Writes to keys cannot, so past a bound their pushes are thrown away, and
//! those who would have missed one are closed instead.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashSet;

use super::push::Push;
use crate::mailbox::{ConnectionId, Mailbox, WakeHandle};

/// Connections of one loop.
#[derive(Clone)]
pub enum Recipients {
    One(ConnectionId),
    /// As they were when the push was delivered.
    Many(Arc<Vec<ConnectionId>>),
}

impl Recipients {
    pub fn as_slice(&self) -> &[ConnectionId] {
        match self {
            Self::One(connection) => std::slice::from_ref(connection),
            Self::Many(connections) => connections,
        }
    }

    /// It may say no of two lists that are equal.
    pub fn are(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::One(ours), Self::One(theirs)) => ours == theirs,
            (Self::Many(ours), Self::Many(theirs)) => Arc::ptr_eq(ours, theirs),
            _ => false,
        }
    }
}

#[derive(Default)]
pub struct Collected {
    pub pushes: Vec<(Recipients, Arc<Push>)>,
    /// Those for whom a push was thrown away.
    pub overrun: HashSet<ConnectionId>,
}

#[derive(Default)]
struct State {
    mail: Collected,
    bytes: usize,
    is_over_window: bool,
    /// The loop has more queued for a connection than it has had the time to write.
    is_behind: bool,
    publishers: Vec<WakeHandle>,
}

#[repr(align(128))]
pub struct Inbox {
    has_mail: AtomicBool,
    is_congested: AtomicBool,
    wants_waking: AtomicBool,
    state: Mutex<State>,
    mailbox: Arc<Mailbox>,
}

impl Inbox {
    pub(super) fn new(mailbox: Arc<Mailbox>) -> Self {
        let (has_mail, is_congested, wants_waking, state) = Default::default();
        Self { has_mail, is_congested, wants_waking, state, mailbox }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds an inbox")
    }

    /// Returns whether it was empty. If the memory for pushes `is_full`, it takes no more than a `window` of them.
    pub(super) fn add(&self, recipients: Recipients, push: &Arc<Push>, window: usize, is_full: bool) -> bool {
        let mut state = self.state();
        if is_full && state.is_over_window {
            state.mail.overrun.extend(recipients.as_slice());
            return false;
        }
        state.mail.pushes.push((recipients, Arc::clone(push)));
        state.bytes += push.heap_bytes();
        if state.bytes > window {
            state.is_over_window = true;
            self.is_congested.store(true, Relaxed);
        }
        let was_empty = state.mail.pushes.len() == 1;
        if was_empty {
            self.has_mail.store(true, Release);
        }
        was_empty
    }

    pub(super) fn wake(&self) {
        self.mailbox.wake();
    }

    pub(super) fn ask_for_waking(&self) {
        self.wants_waking.store(true, Release);
    }

    pub(super) fn wake_if_asked(&self) {
        if self.wants_waking.load(Relaxed) && self.wants_waking.swap(false, AcqRel) {
            self.wake();
        }
    }

    #[inline]
    pub(super) fn holds_back(&self, publisher: impl FnOnce() -> WakeHandle) -> bool {
        self.is_congested.load(Relaxed) && {
            let mut state = self.state();
            let is_congested = state.is_over_window || state.is_behind;
            state.publishers.extend(is_congested.then(publisher));
            is_congested
        }
    }

    #[inline(always)]
    pub fn has_mail(&self) -> bool {
        self.has_mail.load(Acquire)
    }

    pub fn collect(&self) -> Collected {
        self.update(|state| {
            self.has_mail.store(false, Relaxed);
            (state.bytes, state.is_over_window) = (0, false);
            std::mem::take(&mut state.mail)
        })
    }

    pub fn set_behind(&self, is_behind: bool) {
        self.update(|state| state.is_behind = is_behind);
    }

    /// Makes a change, and lets the publishers go on if that ends the congestion.
    fn update<R>(&self, change: impl FnOnce(&mut State) -> R) -> R {
        let mut state = self.state();
        let result = change(&mut state);
        let is_congested = state.is_over_window || state.is_behind;
        self.is_congested.store(is_congested, Relaxed);
        let publishers = if is_congested { Vec::new() } else { std::mem::take(&mut state.publishers) };
        drop(state);
        publishers.into_iter().for_each(WakeHandle::wake);
        result
    }
}
