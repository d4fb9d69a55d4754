//! The server's role, its link to a primary, and its replicas, as commands see and steer them.
//!
//! The work is done by threads of its own, in [`replication`](crate::replication). Nothing here waits for those.

use std::os::fd::OwnedFd;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU32, AtomicU64};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use rustix::net::{Shutdown, shutdown};
use rustls::ServerConnection;

use crate::config::Config;
use crate::mailbox::WakeHandle;
use crate::primary::Address;
use crate::store::{FeedPosition, FeedWaker, Role, Store};

/// Each has a thread.
pub const MAX_REPLICAS: usize = 64;
/// A primary that has had no replica for this long stops recording effects.
const RESUME_WITHIN_MS: u64 = 60_000;
/// Far more CAS values than a primary can issue in a millisecond, as each of them passes through its one feed.
const CAS_PER_MS: u64 = 1 << 14;
/// For the values that its shards lease ahead.
const CAS_LEAD: u64 = 1 << 20;

/// The version of the stream.
pub const VERSION: u64 = 1;
/// The kinds of message that commands put in the feed, beside effects.
pub const SCRIPT_LOADED: u8 = 1;
pub const SCRIPTS_FLUSHED: u8 = 2;
/// Whether the channel is sharded (1 byte), the length of its name (4), its name, and the message.
pub const PUBLISHED: u8 = 3;

/// The body of a [`PUBLISHED`].
pub fn publication(is_sharded: bool, channel: &[u8], message: &[u8]) -> Vec<u8> {
    [&[is_sharded.into()], &(channel.len() as u32).to_le_bytes()[..], channel, message].concat()
}

/// What a blocked request is told when its server becomes a replica.
pub const DEMOTED: &str =
    "UNBLOCKED force unblock from blocking operation, instance state changed (master -> replica?)";

/// What clients may do with keys.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Open,
    ReadOnly,
    /// The store holds part of a copy.
    Loading,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LinkPhase {
    #[default]
    Connecting,
    Copying,
    Up,
}

/// A replica's link to its primary.
#[derive(Clone, Default)]
pub struct LinkReport {
    pub phase: LinkPhase,
    pub offset: u64,
    pub heard_ms: u64,
    /// `None` if it has never been up.
    pub down_since_ms: Option<u64>,
    /// Why it last failed, in printable ASCII.
    pub fault: Option<String>,
}

/// One replica, as its primary knows it.
pub struct Replica {
    /// Where it serves clients.
    pub address: Address,
    /// [`Self::COPYING`] until it has a whole copy.
    acknowledged: AtomicU64,
    /// Set from when another replica connects until this one next answers. The newcomer may be this one again, if its
    /// link broke without our noticing.
    may_be_gone: AtomicBool,
    pub heard_ms: AtomicU64,
    pub wants_acknowledgement: AtomicBool,
    pub is_finishing: AtomicBool,
    pub is_dismissed: AtomicBool,
    /// Wakes the thread that feeds it.
    pub waker: OnceLock<FeedWaker>,
}

impl Replica {
    pub const COPYING: u64 = u64::MAX;

    fn new(address: Address, now_ms: u64) -> Arc<Self> {
        let (may_be_gone, wants_acknowledgement, is_finishing, is_dismissed, waker) = Default::default();
        let (acknowledged, heard_ms) = (Self::COPYING.into(), now_ms.into());
        Arc::new(Self {
            address,
            acknowledged,
            may_be_gone,
            heard_ms,
            wants_acknowledgement,
            is_finishing,
            is_dismissed,
            waker,
        })
    }

    pub fn offset(&self) -> Option<u64> {
        Some(self.acknowledged.load(Acquire)).filter(|&offset| offset != Self::COPYING)
    }

    /// Whether `WAIT` may count on it for this offset.
    fn has_confirmed(&self, offset: u64) -> bool {
        self.offset().is_some_and(|reached| reached >= offset)
            && !self.may_be_gone.load(Acquire)
            && !self.is_dismissed.load(Acquire)
    }

    fn raise(&self, flag: &AtomicBool) {
        if !flag.swap(true, Release) {
            self.waker.get().into_iter().for_each(|wake| wake());
        }
    }

    /// Has it acknowledge what was done so far without delay.
    pub fn ask(&self) {
        self.raise(&self.wants_acknowledgement);
    }

    /// Ends its feed once it has all that was done so far.
    pub fn finish(&self) {
        self.raise(&self.is_finishing);
    }

    /// Ends its feed at once. It is free to come back.
    pub fn dismiss(&self) {
        self.raise(&self.is_dismissed);
    }
}

/// What a command asks a new thread to do.
pub enum Task {
    /// Takes up the role with this number, unless there has been a later one.
    ChangeRole(u64),
    Feed {
        socket: OwnedFd,
        tls: Option<Box<ServerConnection>>,
        replica: Arc<Replica>,
        reached: FeedPosition,
    },
}

#[derive(Clone, Copy, Default)]
pub struct Syncs {
    pub full: u64,
    pub resumed: u64,
}

#[derive(Default)]
struct State {
    /// The primary that was last asked for, and the one that is shown, which goes only once a promotion is complete.
    wanted: Option<Address>,
    primary: Option<Address>,
    /// The numbers of the last role that was asked for, and of the last that the store has taken up.
    asked: u64,
    settled: u64,
    link: LinkReport,
    /// The link's socket, by which it is interrupted.
    socket: Option<OwnedFd>,
    /// The primary's next CAS value, and the time at which it was that.
    primary_cas: Option<(u64, u64)>,
    replicas: Vec<Arc<Replica>>,
    has_successor: bool,
    /// When there last was a replica or a primary.
    needed_ms: u64,
    /// Each with the offset that it wants acknowledged.
    waiting: Vec<(u64, WakeHandle)>,
    syncs: Syncs,
    is_stopping: bool,
}

impl State {
    fn break_link(&mut self) {
        // It fails only if the connection has ended already.
        self.socket.take().into_iter().for_each(|socket| _ = shutdown(socket, Shutdown::Both));
    }
}

/// Each turn of a connection reads it, so nothing that is often written shares its cache line.
#[repr(align(128))]
struct SharedAccess(AtomicU8);

pub struct Replication {
    access: SharedAccess,
    state: Mutex<State>,
    /// Sentinel promotes the replica with the lowest, but never one with 0.
    pub priority: AtomicU32,
    spawn: OnceLock<Box<dyn Fn(Task) + Send + Sync>>,
    /// Held by the thread that changes the store's role or applies a primary's changes.
    pub link_turn: Mutex<()>,
    /// Held by the thread that has a worker to begin a copy with.
    pub copy_turn: Mutex<()>,
}

impl Replication {
    pub fn new(config: &Config) -> Self {
        let (access, priority) = (SharedAccess(AtomicU8::new(Access::Open as u8)), config.replica_priority.into());
        let (state, spawn, link_turn, copy_turn) = Default::default();
        let replication = Self { access, state, priority, spawn, link_turn, copy_turn };
        replication.ask_for(config.replica_of.clone());
        replication
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics while it holds the state of replication")
    }

    #[inline(always)]
    pub fn is_restricted(&self) -> bool {
        self.access.0.load(Acquire) != Access::Open as u8
    }

    #[inline]
    pub fn access(&self) -> Access {
        [Access::Open, Access::ReadOnly, Access::Loading][usize::from(self.access.0.load(Acquire))]
    }

    pub fn set_access(&self, access: Access) {
        self.access.0.store(access as u8, Release);
    }

    // Threads.

    /// Call it once the loops run.
    pub fn start(&self, spawn: impl Fn(Task) + Send + Sync + 'static) {
        assert!(self.spawn.set(Box::new(spawn)).is_ok(), "a server starts once");
        let pending = Some(self.state()).filter(|state| state.asked > state.settled).map(|state| state.asked);
        pending.into_iter().for_each(|number| self.spawn(Task::ChangeRole(number)));
    }

    pub fn spawn(&self, task: Task) {
        if let Some(spawn) = self.spawn.get() {
            spawn(task);
        }
    }

    pub fn has_running_loops(&self) -> bool {
        self.spawn.get().is_some() && !self.state().is_stopping
    }

    /// Ends the link for good, and lets the feeds finish.
    pub fn stop(&self) {
        let mut state = self.state();
        state.is_stopping = true;
        state.break_link();
        state.replicas.iter().for_each(|replica| replica.finish());
    }

    // The role.

    /// Makes the server a replica of `primary`, or a primary. Returns the number of that role, unless it has it already.
    pub fn ask_for(&self, primary: Option<Address>) -> Option<u64> {
        let mut state = self.state();
        // Asking again is the way to restart a link that has given up.
        if state.wanted == primary && (primary.is_none() || state.link.fault.is_none()) {
            return None;
        }
        if primary.is_some() {
            if state.primary.is_none() {
                state.link = LinkReport::default();
            }
            (state.link.phase, state.link.fault) = (LinkPhase::Connecting, None);
            state.primary.clone_from(&primary);
            if !self.is_restricted() {
                self.set_access(Access::ReadOnly);
            }
        }
        (state.wanted, state.asked) = (primary, state.asked + 1);
        state.break_link();
        let number = state.asked;
        drop(state);
        self.spawn(Task::ChangeRole(number));
        Some(number)
    }

    /// The primary of the role with this number, unless that role is no longer wanted.
    pub fn wanted(&self, number: u64) -> Option<Option<Address>> {
        let state = self.state();
        (state.asked == number && !state.is_stopping).then(|| state.wanted.clone())
    }

    pub fn role_number(&self) -> u64 {
        self.state().asked
    }

    /// The store has taken up this role.
    pub fn settle(&self, number: u64, now_ms: u64) {
        let mut state = self.state();
        if state.asked == number {
            (state.settled, state.needed_ms) = (number, now_ms);
            if state.wanted.is_none() {
                (state.primary, state.primary_cas) = (None, None);
                self.set_access(Access::Open);
            }
            state.waiting.drain(..).for_each(|(_, handle)| handle.wake());
        }
    }

    /// Whether the store has the role that was last asked for. If not, `handle` is woken when it does.
    pub fn is_settled_or_wake(&self, handle: impl FnOnce() -> WakeHandle) -> bool {
        let mut state = self.state();
        let is_settled = state.settled == state.asked;
        if !is_settled {
            state.waiting.push((Replica::COPYING, handle()));
        }
        is_settled
    }

    /// Whether the server is about to be a primary, or has just become one. If so, `handle` is woken when it is.
    pub fn wake_if_promoting(&self, handle: impl FnOnce() -> WakeHandle) -> bool {
        let mut state = self.state();
        if !self.is_restricted() {
            handle().wake();
            return true;
        }
        let is_promoting = state.wanted.is_none() && state.primary.is_some();
        if is_promoting {
            state.waiting.push((Replica::COPYING, handle()));
        }
        is_promoting
    }

    // The link.

    pub fn link(&self) -> Option<(Address, LinkReport)> {
        let state = self.state();
        Some((state.primary.clone()?, state.link.clone()))
    }

    /// Does nothing once the role with this number is no longer wanted.
    pub fn report(&self, number: u64, change: impl FnOnce(&mut LinkReport)) {
        let mut state = self.state();
        if state.asked == number {
            change(&mut state.link);
        }
    }

    /// Has the socket shut down when this role is no longer wanted. Returns false if that is so already.
    pub fn attach(&self, number: u64, socket: Option<OwnedFd>) -> bool {
        let mut state = self.state();
        let is_wanted = state.asked == number && !state.is_stopping;
        if is_wanted {
            state.socket = socket;
        }
        is_wanted
    }

    /// The link then connects again.
    pub fn break_link(&self) {
        self.state().break_link();
    }

    pub fn note_primary_cas(&self, next_cas: u64, at_ms: u64) {
        self.state().primary_cas = Some((next_cas, at_ms));
    }

    /// A CAS value that the primary cannot have reached by now, even if it has gone on unheard.
    pub fn beyond_primary_cas(&self, now_ms: u64) -> Option<u64> {
        let (next_cas, at_ms) = self.state().primary_cas?;
        Some(next_cas + CAS_LEAD + CAS_PER_MS * now_ms.saturating_sub(at_ms))
    }

    // Replicas.

    /// Each must be [removed](Self::remove_replica). `None` if there are too many.
    pub fn add_replica(&self, address: Address, now_ms: u64) -> Option<Arc<Replica>> {
        let mut state = self.state();
        (state.replicas.len() < MAX_REPLICAS && !state.is_stopping).then(|| {
            // It may be gone again before the next tick.
            state.needed_ms = now_ms;
            // An address does not tell replicas apart: one may change it, and several may share one behind NAT.
            for earlier in &state.replicas {
                earlier.may_be_gone.store(true, Release);
                earlier.ask();
            }
            let replica = Replica::new(address, now_ms);
            state.replicas.push(Arc::clone(&replica));
            replica
        })
    }

    /// For the process that an upgrade warms. It is not among the replicas, as neither `WAIT` nor Sentinel may count on it.
    pub fn add_successor(&self, now_ms: u64) -> Arc<Replica> {
        self.state().has_successor = true;
        Replica::new(Address { host: "localhost".into(), port: 0 }, now_ms)
    }

    pub fn remove_successor(&self) {
        self.state().has_successor = false;
    }

    pub fn remove_replica(&self, replica: &Arc<Replica>) {
        self.state().replicas.retain(|known| !Arc::ptr_eq(known, replica));
    }

    pub fn replicas(&self) -> Vec<Arc<Replica>> {
        self.state().replicas.clone()
    }

    pub fn count_sync(&self, is_full: bool) {
        let syncs = &mut self.state().syncs;
        *if is_full { &mut syncs.full } else { &mut syncs.resumed } += 1;
    }

    pub fn syncs(&self) -> Syncs {
        self.state().syncs
    }

    pub fn acknowledge(&self, replica: &Replica, offset: u64, now_ms: u64) {
        replica.heard_ms.store(now_ms, Relaxed);
        let has_advanced = replica.acknowledged.swap(offset, Release) != offset;
        let is_back = replica.may_be_gone.swap(false, Release);
        if (has_advanced || is_back) && offset != Replica::COPYING {
            self.state().waiting.extract_if(.., |(wanted, _)| *wanted <= offset).for_each(|(_, handle)| handle.wake());
        }
    }

    /// How many replicas have reached an offset. If they are fewer than `wanted`, the others are asked, and `handle`
    /// is woken when one of them has.
    pub fn count_at(&self, offset: u64, wanted: usize, handle: impl FnOnce() -> WakeHandle) -> usize {
        let mut state = self.state();
        let is_behind = |replica: &&Arc<Replica>| !replica.has_confirmed(offset);
        let count = state.replicas.len() - state.replicas.iter().filter(is_behind).count();
        if count < wanted {
            state.replicas.iter().filter(is_behind).for_each(|replica| replica.ask());
            state.waiting.push((offset, handle()));
        }
        count
    }

    /// Puts a message in the feed that is no command's effect. A replica only passes on its primary's.
    pub fn tell_replicas(&self, store: &Store, kind: u8, body: &[u8]) {
        if !self.is_restricted() || store.role() == Role::Importer {
            store.feed().append(kind, body);
        }
    }

    /// For one loop's tick.
    pub fn tick(&self, store: &Store, now_ms: u64) {
        let mut state = self.state();
        // Those that have timed out or left must not pile up. The others ask again.
        state.waiting.drain(..).for_each(|(_, handle)| handle.wake());
        if !state.replicas.is_empty() || state.has_successor || self.is_restricted() && store.role() == Role::Replica {
            state.needed_ms = now_ms;
        } else if now_ms > state.needed_ms + RESUME_WITHIN_MS && state.asked == state.settled && store.feed().is_open()
        {
            store.close_feed();
        }
    }
}
