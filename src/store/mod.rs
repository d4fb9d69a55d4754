//! The keyspace in memory. It takes the time as an argument and never asks who is calling.
//!
//! A [`Store`] is a set of locked [`Shard`]s over one pool of pages. A thread reaches them through its [`Access`],
//! reads an [`Item`] and changes an [`Entry`].

mod access;
mod capture;
mod check;
pub mod collection;
mod copy;
mod entry;
mod evict;
mod expire;
mod extent;
mod header;
mod index;
mod item;
mod key;
mod pool;
mod prefetch;
mod put;
mod queue;
mod room;
mod scan;
mod shard;
mod slots;
mod usage;
mod watch;

#[cfg(test)]
mod tests;

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

pub use access::{Access, Scope, Section};
pub use capture::{Captured, Standing};
pub use copy::Detached;
pub use entry::Entry;
pub use extent::BLOCK_BYTES;
pub use header::Kind;
pub use item::{Item, Value};
pub use key::{DATABASES, Key, MAX_KEY_BYTES};
pub use prefetch::PREFETCH_KEYS;
pub use put::{MAX_PAYLOAD_BYTES, NewItem};
pub use shard::Shard;
pub use slots::{CLASSES, ClassUsage};
pub use usage::{DatabaseUsage, Tally, Usage};
pub use watch::Watch;

use key::{Hasher, MAX_SHARDS};
use pool::Pool;

use crate::sys::arena::PAGE_BYTES;

const MAX_VALUE_BYTES: usize = 512 << 20;
/// A shard may leave half a page unused in each size class, so smaller shards would waste too much.
const MIN_SHARD_BYTES: usize = 8 << 20;
/// Well below what a 32-bit slot number can reach.
const MAX_SHARD_BYTES: usize = 48 << 30;
const SHARDS_PER_LOOP: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    Evict,
    Refuse,
}

/// The write does not fit under the memory limit, and nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoRoom;

#[derive(Clone, Debug)]
pub struct Options {
    pub memory_limit: usize,
    pub item_limit: usize,
    pub when_full: WhenFull,
    /// How many threads will use the store at once.
    pub loops: usize,
    /// Seeds the hash. Clients that knew it could choose colliding keys.
    pub seed: u64,
}

impl Default for Options {
    fn default() -> Self {
        let seed = RandomState::new().hash_one(0);
        Self { memory_limit: 64 << 20, item_limit: 1 << 20, when_full: WhenFull::Evict, loops: 1, seed }
    }
}

/// Keeps each lock on cache lines of its own.
#[repr(align(128))]
struct Padded(Mutex<Shard>);

pub struct Store {
    shards: Box<[Padded]>,
    pool: Arc<Pool>,
    hasher: Hasher,
    when_full: WhenFull,
    item_limit: usize,
    memory_limit: AtomicUsize,
    next_cas: Arc<AtomicU64>,
}

/// Some clients, meta-memcache among them, drop a CAS value of more than 32 bits and then write unconditionally,
/// so a run starts low. It starts by the clock, so that a value kept from an earlier run matches by chance alone,
/// about once in 2^31 tries. A warm restart goes on from the saved run's last value.
fn first_cas() -> u64 {
    crate::clock::unix_us() / 8 % (1 << 31) + 1
}

/// Loops disturb each other less the more shards there are, so a larger cache gets more than it must have.
fn shard_count(options: &Options) -> usize {
    let within = |per_loop: usize, shard_bytes: usize| {
        let most = 1 << (options.memory_limit / shard_bytes).clamp(2, MAX_SHARDS).ilog2();
        (options.loops * per_loop).next_power_of_two().min(most)
    };
    let for_loops = within(SHARDS_PER_LOOP, MIN_SHARD_BYTES).max(within(8 * SHARDS_PER_LOOP, 2 * MIN_SHARD_BYTES));
    let for_size = options.memory_limit.div_ceil(MAX_SHARD_BYTES / 4).next_power_of_two().min(MAX_SHARDS);
    if options.loops > 1 { for_loops.max(for_size) } else { for_size }
}

impl Store {
    pub fn new(options: &Options) -> Self {
        let pool = Arc::new(Pool::new(options.memory_limit));
        let hasher = Hasher::new(options.seed);
        let next_cas = Arc::new(AtomicU64::new(first_cas()));
        let shard = || Shard::new(Arc::clone(&pool), hasher.clone(), options.when_full, Arc::clone(&next_cas));
        Self {
            shards: (0..shard_count(options)).map(|_| Padded(Mutex::new(shard()))).collect(),
            pool,
            hasher,
            next_cas,
            when_full: options.when_full,
            item_limit: options.item_limit,
            memory_limit: AtomicUsize::new(options.memory_limit),
        }
    }

    /// Callers refuse keys of more than [`MAX_KEY_BYTES`] and databases from [`DATABASES`] on.
    #[inline(always)]
    pub fn key<'a>(&self, db: u8, bytes: &'a [u8]) -> Key<'a> {
        Key { bytes, hash: self.hasher.hash(bytes), db, hint: key::Hint::NONE }
    }

    pub fn shard_count(&self) -> usize {
        self.shards.len()
    }

    /// Whether about `bytes` more fit under the limit without evicting.
    #[inline]
    pub fn has_room(&self, bytes: usize) -> bool {
        self.pool.available() > (bytes / PAGE_BYTES) as isize
    }

    /// No CAS value from this on has been issued.
    pub fn next_cas(&self) -> u64 {
        self.next_cas.load(Relaxed)
    }

    /// Before any is issued, rules out the CAS values of an earlier run, in case the clock has gone back since.
    pub fn skip_cas_below(&self, cas: u64) {
        self.next_cas.fetch_max(cas, Relaxed);
    }

    pub fn when_full(&self) -> WhenFull {
        self.when_full
    }

    /// The most that one value or data block may be on memcached's protocols.
    #[inline]
    pub fn item_limit(&self) -> usize {
        self.item_limit
    }

    /// The most that a RESP string or a whole collection may be.
    #[inline]
    pub fn value_limit(&self) -> usize {
        (self.memory_limit() / 4).min(MAX_VALUE_BYTES).max(self.item_limit)
    }

    #[inline]
    pub fn memory_limit(&self) -> usize {
        self.memory_limit.load(Relaxed)
    }

    /// The limits that [`Self::set_memory_limit`] accepts.
    pub fn memory_limit_range(&self) -> std::ops::RangeInclusive<usize> {
        2 * self.item_limit..=self.shard_count() * MAX_SHARD_BYTES
    }

    /// A higher limit holds at once. Upkeep brings the store down to a lower one, by evicting if it may.
    pub fn set_memory_limit(&self, bytes: usize) {
        assert!(self.memory_limit_range().contains(&bytes));
        self.memory_limit.store(bytes, Relaxed);
        self.pool.set_limit(bytes);
    }
}
