//! The latest requests that took long, of all protocols and loops.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::sync::Mutex;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use super::{ProtocolName, lock};

const OFF: u64 = u64::MAX;

/// What is kept of a request. It holds no value and no password.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Summary {
    pub protocol: ProtocolName,
    /// One of our own names, in lower case, such as `get` or `config|set`. Otherwise `unknown`, or `pipeline` for
    /// several quick requests that were timed together.
    pub command: String,
    /// The start of its first key, as the client's own bytes. `None` under `-X` too.
    pub key: Option<Vec<u8>>,
    /// The SHA-1 of the script that it ran, in hexadecimal.
    pub script: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlowRequest {
    /// Counts up from 0, and is never used again. The log fills it in.
    pub id: u64,
    /// When it ended.
    pub unix_secs: i64,
    pub duration_us: u64,
    /// The part of the duration in which it waited for other loops' locks.
    pub lock_wait_us: u64,
    pub request: Summary,
    /// More than 1 only for `pipeline`.
    pub requests: usize,
    pub db: u8,
    pub client_id: u64,
    /// `None` on a Unix socket.
    pub peer: Option<SocketAddr>,
    /// The start of the name that the client gave itself, as its own bytes.
    pub client_name: Vec<u8>,
}

struct SlowLogState {
    newest_first: VecDeque<SlowRequest>,
    max_len: usize,
    next_id: u64,
    /// `next_id` at the last reset of the statistics.
    counted_from: u64,
}

/// Every turn of a connection reads the threshold, so nothing that is often written shares its cache line.
#[repr(align(128))]
struct Threshold(AtomicU64);

pub struct SlowLog {
    threshold_us: Threshold,
    entries: Mutex<SlowLogState>,
}

impl Default for SlowLog {
    fn default() -> Self {
        let entries =
            SlowLogState { newest_first: VecDeque::new(), max_len: Self::DEFAULT_LEN, next_id: 0, counted_from: 0 };
        Self { threshold_us: Threshold(Self::DEFAULT_THRESHOLD_US.into()), entries: entries.into() }
    }
}

impl SlowLog {
    pub const DEFAULT_THRESHOLD_US: u64 = 10_000;
    pub const DEFAULT_LEN: usize = 128;
    /// The log is outside the memory limit. This many entries take 7 MB at most.
    pub const LONGEST: usize = 10_000;

    /// A request that takes at least this long is logged. With `None`, none is.
    #[inline]
    pub fn threshold_us(&self) -> Option<u64> {
        Some(self.threshold_us.0.load(Relaxed)).filter(|&us| us != OFF)
    }

    pub fn set_threshold_us(&self, threshold_us: Option<u64>) {
        self.threshold_us.0.store(threshold_us.unwrap_or(OFF), Relaxed);
    }

    pub fn max_len(&self) -> usize {
        lock(&self.entries).max_len
    }

    /// More than [`Self::LONGEST`] is taken as that.
    pub fn set_max_len(&self, max_len: usize) {
        let entries = &mut *lock(&self.entries);
        entries.max_len = max_len.min(Self::LONGEST);
        entries.newest_first.truncate(entries.max_len);
        entries.newest_first.shrink_to(entries.max_len);
    }

    pub fn add(&self, request: SlowRequest) {
        let entries = &mut *lock(&self.entries);
        entries.newest_first.push_front(SlowRequest { id: entries.next_id, ..request });
        entries.newest_first.truncate(entries.max_len);
        entries.next_id += 1;
    }

    /// Up to `count` entries, the newest first.
    pub fn newest(&self, count: usize) -> Vec<SlowRequest> {
        lock(&self.entries).newest_first.iter().take(count).cloned().collect()
    }

    /// How many entries there are.
    pub fn kept(&self) -> usize {
        lock(&self.entries).newest_first.len()
    }

    pub fn clear(&self) {
        lock(&self.entries).newest_first = VecDeque::new();
    }

    /// How many have been logged since the statistics were reset, whether or not they are still kept.
    pub fn total(&self) -> u64 {
        let entries = lock(&self.entries);
        entries.next_id - entries.counted_from
    }

    pub(super) fn reset_total(&self) {
        let entries = &mut *lock(&self.entries);
        entries.counted_from = entries.next_id;
    }
}
