//! The source of CAS values.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

/// Records that the values below some limit are used up, so that no later run issues them. Returns that limit, which
/// is at least the value that it is given.
type Reserve = Box<dyn Fn(u64) -> u64 + Send + Sync>;

pub struct CasCounter {
    next: AtomicU64,
    /// The last answer of `reserve`.
    reserved: AtomicU64,
    reserve: OnceLock<Reserve>,
}

impl CasCounter {
    pub fn new(first: u64) -> Self {
        Self { next: first.into(), reserved: u64::MAX.into(), reserve: OnceLock::new() }
    }

    /// No value from this on has been issued.
    pub fn next(&self) -> u64 {
        self.next.load(Relaxed)
    }

    pub fn skip_below(&self, cas: u64) {
        self.next.fetch_max(cas, Relaxed);
    }

    /// From now on no value is issued before `reserve` has covered it. Call it before the workers start.
    pub fn reserve_with(&self, reserve: impl Fn(u64) -> u64 + Send + Sync + 'static) {
        if self.reserve.set(Box::new(reserve)).is_ok() {
            self.reserved.store(0, Release);
        }
    }

    /// Returns the first of `count` new values.
    #[inline]
    pub fn take(&self, count: u64) -> u64 {
        let first = self.next.fetch_add(count, Relaxed);
        if first + count > self.reserved.load(Acquire) {
            self.reserve_below(first + count);
        }
        first
    }

    #[cold]
    fn reserve_below(&self, end: u64) {
        if let Some(reserve) = self.reserve.get() {
            self.reserved.fetch_max(reserve(end), Release);
        }
    }
}
