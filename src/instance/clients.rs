//! Who is connected, for the commands that list and steer connections.

use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;

use crate::mailbox::ConnectionId;

/// What a client has said about itself.
#[derive(Clone, Default)]
pub struct Labels {
    pub name: Box<[u8]>,
    pub library: Box<[u8]>,
    pub library_version: Box<[u8]>,
    /// Whom it last logged in as.
    pub user: Box<[u8]>,
    pub listening: Listening,
}

/// What a client has asked to be sent unasked.
#[derive(Clone, Copy, Default)]
pub struct Listening {
    /// To channels, patterns and shard channels.
    pub subscriptions: [u32; 3],
    pub is_tracking: bool,
    pub is_broadcast: bool,
    /// The id of the client that gets its invalidations; 0 if it gets them itself.
    pub redirect: u64,
    pub has_broken_redirect: bool,
}

impl Listening {
    pub fn is_subscriber(self) -> bool {
        self.subscriptions != [0; 3]
    }

    /// As Redis gives it.
    pub fn shown_redirect(self) -> i64 {
        if self.is_tracking { self.redirect as i64 } else { -1 }
    }
}

/// The bytes that a connection held at the end of its last turn.
#[derive(Clone, Copy)]
pub struct Buffered {
    /// Received and not yet answered.
    pub input: usize,
    pub input_room: usize,
    /// Not yet sent.
    pub output: usize,
    /// All that counts against the budget.
    pub total: usize,
}

/// How a blocked request is to end early.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Interruption {
    Timeout = 2,
    Error,
}

const NOT_BLOCKED: u8 = 0;
const BLOCKED: u8 = 1;

/// Idle connections are many, so this stays small.
#[derive(Default)]
pub struct Client {
    pub id: u64,
    /// Its place among its loop's connections.
    pub slot: u32,
    pub fd: i32,
    /// `None` on a Unix socket. A pair is 12 bytes smaller than a `SocketAddr`.
    pub peer: Option<(IpAddr, u16)>,
    /// The address on which the client reached us; `None` on a Unix socket.
    pub local: Option<(IpAddr, u16)>,
    pub connected_ms: u64,
    pub last_active_ms: AtomicU64,
    pub db: AtomicU8,
    /// One more than the place of its latest command in RESP's table; 0 if that was unknown, or there has been none.
    pub last_command: AtomicU16,
    pub labels: Mutex<Option<Box<Labels>>>,
    pub locked_out: AtomicBool,
    /// 0 unless it speaks RESP.
    pub resp_version: AtomicU8,
    /// It keeps its share of the connection budget even if it stalls.
    pub is_spared: AtomicBool,
    /// Its next request waits for a pause to end.
    pub is_paused: AtomicBool,
    /// [`BLOCKED`] while a request waits at the client's own wish, and then perhaps an [`Interruption`].
    pub block: AtomicU8,
    /// One more than the number of commands that its transaction has queued; 0 outside one.
    pub queued: AtomicU32,
    pub watched: AtomicU32,
    pub buffered: [AtomicU32; 4],
    /// The memory of the pushes that are queued for it, which it may share with others.
    pub push_bytes: AtomicU32,
    /// It is closed or about to be, so it takes no more pushes and nothing is popped for it.
    pub is_closed: AtomicBool,
}

// In its `Arc` it then fits a block of 160 bytes from the allocator.
const _: () = assert!(size_of::<Client>() <= 136);

impl Client {
    pub fn peer_address(&self) -> Option<SocketAddr> {
        self.peer.map(SocketAddr::from)
    }

    pub fn local_address(&self) -> Option<SocketAddr> {
        self.local.map(SocketAddr::from)
    }

    #[inline(always)]
    pub fn connection(&self) -> ConnectionId {
        ConnectionId { slot: self.slot as usize, generation: self.id }
    }

    #[inline(always)]
    pub fn must_log_in(&self) -> bool {
        self.locked_out.load(Relaxed)
    }

    pub fn set_must_log_in(&self, must: bool) {
        self.locked_out.store(must, Relaxed);
    }

    pub fn labels(&self) -> MutexGuard<'_, Option<Box<Labels>>> {
        self.labels.lock().expect("no loop panics while it holds a client's labels")
    }

    pub fn listening(&self) -> Listening {
        self.labels().as_ref().map(|labels| labels.listening).unwrap_or_default()
    }

    #[inline(always)]
    pub fn push_bytes(&self) -> usize {
        self.push_bytes.load(Relaxed) as usize
    }

    #[inline(always)]
    pub fn has_pushes(&self) -> bool {
        self.push_bytes() > 0
    }

    pub fn is_blocked(&self) -> bool {
        self.is_paused.load(Relaxed) || self.is_waiting()
    }

    /// Whether it is blocked by a request of its own, and not by a pause.
    pub fn is_waiting(&self) -> bool {
        self.block.load(Relaxed) != NOT_BLOCKED
    }

    /// Asks the kernel, since the client's own loop may not have heard yet.
    pub fn has_hung_up(&self) -> bool {
        crate::sys::socket::has_hung_up(self.fd)
    }

    pub fn begin_block(&self) {
        self.block.store(BLOCKED, Relaxed);
    }

    /// Returns whether there was a blocked request to interrupt. The caller then wakes it.
    pub fn interrupt(&self, how: Interruption) -> bool {
        self.block.compare_exchange(BLOCKED, how as u8, Relaxed, Relaxed).is_ok()
    }

    pub fn is_interrupted(&self) -> bool {
        self.block.load(Relaxed) > BLOCKED
    }

    pub fn end_block(&self) -> Option<Interruption> {
        let state = self.block.swap(NOT_BLOCKED, Relaxed);
        [Interruption::Timeout, Interruption::Error].into_iter().find(|&how| how as u8 == state)
    }

    /// The commands queued, if it is in a transaction, and the keys watched.
    pub fn transaction(&self) -> (Option<u32>, u32) {
        (self.queued.load(Relaxed).checked_sub(1), self.watched.load(Relaxed))
    }

    pub fn set_transaction(&self, (queued, watched): (Option<usize>, usize)) {
        self.queued.store(queued.map_or(0, |queued| queued as u32 + 1), Relaxed);
        self.watched.store(watched as u32, Relaxed);
    }

    pub fn buffered(&self) -> Buffered {
        let [input, input_room, output, total] = self.buffered.each_ref().map(|bytes| bytes.load(Relaxed) as usize);
        Buffered { input, input_room, output, total }
    }

    /// [`Buffered::total`] alone.
    #[inline]
    pub fn buffered_bytes(&self) -> u32 {
        self.buffered[3].load(Relaxed)
    }

    pub fn set_buffered(&self, Buffered { input, input_room, output, total }: Buffered) {
        for (place, bytes) in self.buffered.iter().zip([input, input_room, output, total]) {
            place.store(bytes.try_into().unwrap_or(u32::MAX), Relaxed);
        }
    }
}

/// One loop's clients.
#[derive(Default)]
pub struct Clients(Mutex<Slab<Arc<Client>>>);

impl Clients {
    fn all(&self) -> MutexGuard<'_, Slab<Arc<Client>>> {
        self.0.lock().expect("no loop panics while it holds its clients")
    }

    /// Returns the number that `remove` takes.
    pub fn add(&self, client: Arc<Client>) -> usize {
        self.all().insert(client)
    }

    pub fn remove(&self, number: usize) {
        self.all().remove(number);
    }

    pub fn get(&self, connection: ConnectionId) -> Option<Arc<Client>> {
        self.all().get(connection.slot).filter(|client| client.connection() == connection).cloned()
    }

    pub fn with_id(&self, id: u64) -> Option<Arc<Client>> {
        self.all().iter().find(|(_, client)| client.id == id).map(|(_, client)| Arc::clone(client))
    }

    pub fn count_subscribers(&self) -> usize {
        self.all().iter().filter(|(_, client)| client.listening().is_subscriber()).count()
    }

    pub fn count_blocked(&self) -> usize {
        self.all().iter().filter(|(_, client)| client.is_blocked()).count()
    }

    pub fn list(&self) -> Vec<Arc<Client>> {
        self.all().iter().map(|(_, client)| Arc::clone(client)).collect()
    }
}
