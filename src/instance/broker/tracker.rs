//! A client that tracks keys, and the options that it has chosen.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock};

use super::meter::{Charge, Meter};
use crate::instance::clients::Client;

/// A prefix's places in the registry and in its tracker's options, besides its bytes in each.
const PREFIX_BYTES: usize = 192;
/// A tracker and its client's record.
const TRACKER_BYTES: usize = 512;

#[derive(Clone)]
pub struct Recipient {
    pub loop_number: usize,
    pub client: Arc<Client>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TrackingMode {
    /// The keys that the client reads.
    Default,
    /// Only those that it asks for.
    OptIn,
    /// Apart from those that it asks to leave out.
    OptOut,
    /// All keys with one of its prefixes, read or not.
    Broadcast,
}

#[derive(Clone)]
pub struct TrackingOptions {
    pub mode: TrackingMode,
    pub redirect: Option<Recipient>,
    /// It is not told of its own writes.
    pub no_loop: bool,
    /// None starts with another.
    pub prefixes: Vec<Arc<[u8]>>,
}

impl TrackingOptions {
    pub fn prefix_bytes(prefix: &[u8]) -> usize {
        PREFIX_BYTES + prefix.len()
    }
}

/// One client, from when it turns tracking on until it turns it off.
pub struct Tracker {
    pub(super) owner: Recipient,
    is_on: AtomicBool,
    options: Mutex<TrackingOptions>,
    /// Once it is off, only the table keeps it, so its memory counts as the table's.
    remains: OnceLock<Charge>,
}

impl Tracker {
    pub(super) fn new(owner: Recipient, options: TrackingOptions) -> Self {
        Self { owner, is_on: true.into(), options: options.into(), remains: OnceLock::new() }
    }

    pub(super) fn turn_off(&self, meter: &Meter) {
        self.is_on.store(false, Relaxed);
        self.remains.get_or_init(|| meter.charge(TRACKER_BYTES));
    }

    pub(super) fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    pub fn options(&self) -> MutexGuard<'_, TrackingOptions> {
        self.options.lock().expect("nothing panics while it holds a tracker")
    }

    /// Whether it has asked not to hear of this author's changes.
    pub(super) fn ignores(&self, author: u64) -> bool {
        author != 0 && author == self.owner.client.id && self.options().no_loop
    }
}
