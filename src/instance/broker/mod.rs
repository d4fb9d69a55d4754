//! Carries what clients are sent unasked: published messages, key events and invalidations.
//!
//! A [`Push`] is encoded once. It is left in the inbox of each loop that has a recipient, with the list of that
//! loop's recipients, and the loop then queues it for their connections. Whoever delivers a push does so before its own
//! reply is sent, and a loop collects its inbox between reading requests and running them. So a request that follows
//! that reply is answered after the push, on whatever connection.
//!
//! Locks are taken in this order: the store's, the tracking table's or the topics', a tracker's, an inbox's.

mod inbox;
mod key_events;
mod meter;
mod push;
mod table;
mod topics;
mod tracker;
mod tracking;

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

pub use inbox::{Collected, Inbox, Recipients};
pub use key_events::{Event, EventClasses, KeyEvents};
pub use meter::{Charge, Meter};
pub use push::Push;
use topics::Topics;
pub use topics::{MAX_CHANNEL_BYTES, Subscription, TopicKind};
pub use tracker::{Recipient, TrackingMode, TrackingOptions};
pub use tracking::{Registration, Tracking};

use crate::mailbox::{Mailbox, WakeHandle};

/// Publishers wait while a loop has more than this to hand on, or less in a small budget.
const WINDOW_BYTES: usize = 1 << 20;
/// Since publishers wait, a prompt reader is never more than this many windows behind on their messages.
const WINDOWS_OF_GRACE: usize = 4;

thread_local! {
    /// The address of the inbox that this thread collects at the end of each turn, if it is a loop.
    static OWN_INBOX: Cell<usize> = const { Cell::new(0) };
    /// It has left pushes for loops that it has yet to wake.
    static OWES_WAKING: Cell<bool> = const { Cell::new(false) };
}

pub struct Broker {
    inboxes: Box<[Inbox]>,
    topics: Topics,
    /// The pushes, wherever they are, and the queues that hold them.
    pub pushes: Meter,
    subscriptions: Meter,
    tracked_keys: Meter,
    /// The connections' budget, of which each of the three has a share.
    budget: AtomicUsize,
}

impl Broker {
    pub fn new(mailboxes: impl Iterator<Item = Arc<Mailbox>>) -> Self {
        let (topics, pushes, subscriptions, tracked_keys, budget) = Default::default();
        Self { inboxes: mailboxes.map(Inbox::new).collect(), topics, pushes, subscriptions, tracked_keys, budget }
    }

    pub fn set_budget(&self, bytes: usize) {
        if self.budget.load(Relaxed) != bytes {
            self.budget.store(bytes, Relaxed);
        }
    }

    /// What it holds of the connections' budget.
    #[inline]
    pub fn bytes(&self) -> usize {
        self.pushes.bytes() + self.subscriptions.bytes() + self.tracked_keys.bytes()
    }

    /// The most that one command or transaction can send to a reader that keeps up.
    pub fn push_limit(&self) -> usize {
        self.budget.load(Relaxed) / 2
    }

    fn table_limit(&self) -> usize {
        self.budget.load(Relaxed) / 4
    }

    /// Whether subscriptions and prefixes may take this much more.
    pub fn has_room_to_subscribe(&self, bytes: usize) -> bool {
        self.subscriptions.bytes() + bytes <= self.budget.load(Relaxed) / 8
    }

    /// How much a loop may have in its inbox before publishers wait.
    pub fn window(&self) -> usize {
        WINDOW_BYTES.min(self.push_limit() / 16)
    }

    /// Past this, pushes for a congested loop are thrown away. The gap above [`Self::push_limit`] is what keeps slow
    /// readers, who are closed first, from costing a prompt one its pushes.
    fn push_ceiling(&self) -> usize {
        self.push_limit() / 2 * 3
    }

    /// How far behind a connection may be when another push comes for it. The limit falls as all pushes together take
    /// more, so any number of slow readers leave room for the prompt ones.
    ///
    /// It closes nobody while they take less than [`Self::push_limit`]. All that one command causes arrives before any
    /// of it can be sent, so even a prompt reader may be that far behind.
    pub fn backlog_limit(&self) -> usize {
        let used = self.pushes.bytes();
        let grace = if used <= 2 * self.push_limit() { WINDOWS_OF_GRACE * self.window() } else { 0 };
        (2 * self.push_ceiling().saturating_sub(used)).max(grace)
    }

    #[inline(always)]
    pub fn inbox(&self, loop_number: usize) -> &Inbox {
        &self.inboxes[loop_number]
    }

    /// Says that this thread is the loop. It must then end each turn with [`Self::wake_recipients`] and a look at its
    /// inbox. Other threads wake the recipients of each push at once.
    pub fn register_loop(&self, loop_number: usize) {
        OWN_INBOX.set(std::ptr::from_ref(self.inbox(loop_number)).addr());
    }

    fn deliver(&self, loop_number: usize, recipients: Recipients, push: &Arc<Push>) {
        let (inbox, is_full) = (self.inbox(loop_number), self.pushes.bytes() > self.push_ceiling());
        if inbox.add(recipients, push, self.window(), is_full) {
            match OWN_INBOX.get() {
                0 => inbox.wake(),
                own if own == std::ptr::from_ref(inbox).addr() => {}
                _ => {
                    inbox.ask_for_waking();
                    OWES_WAKING.set(true);
                }
            }
        }
    }

    /// Waking is put off until here, so that no lock is held meanwhile, and a batch of pushes is collected together.
    #[inline]
    pub fn wake_recipients(&self) {
        if OWES_WAKING.take() {
            self.inboxes.iter().for_each(Inbox::wake_if_asked);
        }
    }

    /// Whether a publisher has to wait for a loop to catch up. If so, it is woken then.
    #[inline]
    pub fn holds_back(&self, publisher: impl Fn() -> WakeHandle) -> bool {
        self.inboxes.iter().any(|inbox| inbox.holds_back(&publisher))
    }
}
