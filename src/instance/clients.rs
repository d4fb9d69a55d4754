//! Who is connected, for the commands that list connections.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicU8, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use slab::Slab;

use crate::mailbox::ConnectionId;

/// What a client has said about itself.
#[derive(Clone, Default)]
pub struct Labels {
    pub name: Box<[u8]>,
    pub library: Box<[u8]>,
    pub library_version: Box<[u8]>,
}

/// Idle connections are many, so this stays small.
#[derive(Default)]
pub struct Client {
    pub id: u64,
    /// Its place among its loop's connections.
    pub slot: u32,
    pub fd: i32,
    /// `None` on a Unix socket.
    pub peer: Option<SocketAddr>,
    /// The address on which the client reached us; `None` on a Unix socket.
    pub local: Option<SocketAddr>,
    pub connected_ms: u64,
    pub last_active_ms: AtomicU64,
    pub db: AtomicU8,
    pub labels: Mutex<Option<Box<Labels>>>,
    pub locked_out: AtomicBool,
}

impl Client {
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

    pub fn list(&self) -> Vec<Arc<Client>> {
        self.all().iter().map(|(_, client)| Arc::clone(client)).collect()
    }
}
