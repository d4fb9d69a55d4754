//! What all workers share.

use std::hash::{BuildHasher, RandomState};
use std::ops::RangeInclusive;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use super::capture::Capture;
use super::cas::CasCounter;
use super::compression::{Compress, Compression};
use super::count::Padded;
use super::edit::{Local, Role, SharedParts};
use super::effect::EffectEncoder;
use super::eviction::Policy;
use super::feed::Feed;
use super::gate::Gate;
use super::index::{Index, Partition, Shard};
use super::key::{DATABASES, Hasher, Key, Point};
use super::lazy_free::Garbage;
use super::listener::ChangeListener;
use super::memory::{Heap, PAGE_COST, Pool, SEGMENT_BYTES, WhenFull};
use super::usage::{DatabaseCounts, Ledger, Tally, Usage};
use crate::clock::{Deadline, Now};
use crate::sys::lock::Lock;

const MAX_MEMORY_BYTES: usize = 4 << 40;
/// With this many locks for each loop, a loop seldom finds that another has taken one from under its prefetch.
const SHARDS_PER_LOOP: usize = 1024;
/// The other databases get fewer, since they are seldom busy and even a read of one allocates its shards.
const OTHER_SHARDS_PER_LOOP: usize = 32;
/// A small cache has at most one shard for this much memory, as each takes about 150 bytes.
const MIN_SHARD_BYTES: usize = 32 << 10;
/// Workers beyond one for each loop, for replication, tests and tools.
const SPARE_WORKERS: usize = 4;
/// Unless the feed is given a limit, it has a sixteenth of the store's, within these bounds.
const FEED_BYTES: RangeInclusive<usize> = 16 << 20..=256 << 20;

/// The most that [`Store::allowance_bytes`] can be.
fn replica_allowance(memory_limit: usize) -> usize {
    memory_limit / 8 + (2 << 20)
}

#[derive(Clone, Debug)]
pub struct Options {
    pub memory_limit: usize,
    pub item_limit: usize,
    /// The value limit grows with the memory limit, up to this.
    pub max_value_bytes: usize,
    pub when_full: WhenFull,
    pub compress: Compress,
    /// How many threads will use the store at once.
    pub loops: usize,
    /// The address space that the rest of the process needs. The store takes less than its limit rather than this.
    pub headroom_bytes: usize,
    /// Seeds the hash. Clients that knew it could choose colliding keys.
    pub seed: u64,
    /// How many shards a database starts with: a power of two. Tests ask for few, so that few keys make them split.
    pub first_shards: Option<usize>,
    /// How much of the feed is kept for replicas.
    pub feed_limit: Option<usize>,
}

impl Default for Options {
    fn default() -> Self {
        let (seed, when_full) = (RandomState::new().hash_one(0), WhenFull::Evict);
        Self {
            memory_limit: 64 << 20,
            item_limit: 1 << 20,
            max_value_bytes: 512 << 20,
            when_full,
            compress: Compress::WhenNearlyFull,
            loops: 1,
            headroom_bytes: 0,
            seed,
            first_shards: None,
            feed_limit: None,
        }
    }
}

/// What changes only while one worker has the whole store. The others look at it as they pass the gate.
#[derive(Clone)]
pub(super) struct Settings {
    pub parity: u64,
    pub capture: Option<Arc<Capture>>,
    /// When database 0 is to be flushed.
    pub flush_at: Deadline,
    pub role: Role,
    /// `Some` while effects are recorded. Unlike the fields above, it may be taken away at any time.
    pub effects: Option<EffectEncoder>,
    /// These may change at any time.
    pub listeners: Vec<Arc<dyn ChangeListener>>,
}

impl Settings {
    pub fn is_capturing(&self) -> bool {
        self.capture.as_ref().is_some_and(|capture| !capture.is_finished())
    }
}

pub struct Store {
    pub(super) shared: SharedParts,
    pub(super) index: Index,
    pub(super) gate: Gate,
    pub(super) partitions: Box<[Padded<Partition>]>,
    pub(super) settings: Lock<Settings>,
    /// Rises when the settings or the limit have changed.
    pub(super) settings_version: Padded<AtomicU64>,
    /// By lane: a worker's counts, and whether a worker has the lane.
    pub(super) ledgers: Box<[Arc<Ledger>]>,
    pub(super) lanes_in_use: Box<[AtomicBool]>,
    baseline: Ledger,
    /// Read by parsers, so it is not on the pool's line, which writers change.
    value_limit: AtomicU64,
    /// The pool's limit, less a replica's allowance.
    memory_limit: AtomicUsize,
    feed_limit: Option<usize>,
    item_limit: usize,
    max_value_bytes: usize,
    headroom_bytes: usize,
}

/// Some clients, meta-memcache among them, drop a CAS value of more than 32 bits and then write unconditionally,
/// so a run starts low. It starts by the clock, so that a value kept from an earlier run matches by chance alone,
/// about once in 2^31 tries. A warm restart goes on from the saved run's last value.
fn first_cas() -> u64 {
    crate::clock::unix_us() / 8 % (1 << 31) + 1
}

impl Store {
    /// Its limit is lower than asked if the system cannot give that much.
    pub fn new(options: &Options) -> Self {
        let &Options { loops, item_limit, max_value_bytes, headroom_bytes, .. } = options;
        let pool = Pool::new(options.when_full, loops);
        let limit = pool.attainable(options.memory_limit.min(MAX_MEMORY_BYTES), headroom_bytes);
        let wanted_shards =
            if loops == 1 { SHARDS_PER_LOOP / 4 } else { (loops * SHARDS_PER_LOOP).next_power_of_two() };
        let most_shards = 1 << (limit / MIN_SHARD_BYTES).max(16).ilog2();
        let other_shards = (loops * OTHER_SHARDS_PER_LOOP).next_power_of_two();
        let index = Index::new(options.first_shards.unwrap_or(wanted_shards.min(most_shards)), other_shards);
        let partition = |number| Padded(Partition::new(&index, number, loops));
        let store = Self {
            shared: SharedParts {
                heap: Heap::new(pool).into(),
                policy: Policy::new(loops).into(),
                lazy_free: Arc::default(),
                compression: Compression::new(options.compress, loops).into(),
                next_cas: Padded(CasCounter::new(first_cas())).into(),
                hasher: Hasher::new(options.seed),
                feed: Arc::default(),
            },
            gate: Gate::new(loops + SPARE_WORKERS),
            partitions: (0..loops).map(partition).collect(),
            index,
            settings: Lock::new(Settings {
                parity: 0,
                capture: None,
                flush_at: Deadline::NEVER,
                role: Role::Primary,
                effects: None,
                listeners: Vec::new(),
            }),
            settings_version: Padded::default(),
            ledgers: (0..loops + SPARE_WORKERS).map(|_| Arc::default()).collect(),
            lanes_in_use: (0..loops + SPARE_WORKERS).map(|_| AtomicBool::new(false)).collect(),
            baseline: Ledger::default(),
            value_limit: AtomicU64::new(0),
            memory_limit: AtomicUsize::new(0),
            feed_limit: options.feed_limit,
            item_limit,
            max_value_bytes,
            headroom_bytes,
        };
        store.apply(|| limit);
        store
    }

    /// Callers refuse keys of more than [`MAX_KEY_BYTES`](super::MAX_KEY_BYTES) and databases from [`DATABASES`] on.
    #[inline(always)]
    pub fn key<'a>(&self, db: u8, bytes: &'a [u8]) -> Key<'a> {
        Key { bytes, id: self.shared.hasher.id(db, bytes) }
    }

    #[inline]
    pub(super) fn pool(&self) -> &Pool {
        self.shared.heap.pool()
    }

    pub fn loops(&self) -> usize {
        self.partitions.len()
    }

    /// No CAS value from this on has been issued.
    pub fn next_cas(&self) -> u64 {
        self.cas_counter().next()
    }

    pub fn cas_counter(&self) -> &CasCounter {
        &self.shared.next_cas.0
    }

    /// Before any is issued, rules out the CAS values of an earlier run, in case the clock has gone back since.
    pub fn skip_cas_below(&self, cas: u64) {
        self.cas_counter().skip_below(cas);
    }

    pub fn when_full(&self) -> WhenFull {
        self.pool().when_full()
    }

    /// The most that one value or data block may be on memcached's protocols.
    #[inline]
    pub fn item_limit(&self) -> usize {
        self.item_limit
    }

    /// The most that a RESP string or a whole collection may be.
    #[inline]
    pub fn value_limit(&self) -> usize {
        self.value_limit.load(Relaxed) as usize
    }

    pub fn memory_limit(&self) -> usize {
        self.memory_limit.load(Relaxed)
    }

    /// How far past its limit the store may go while it is a replica. Its pages never fill just as its primary's do,
    /// and it should not have to evict what the primary keeps.
    pub fn allowance_bytes(&self) -> usize {
        self.pool().limit_bytes().saturating_sub(self.memory_limit())
    }

    /// What replication adds to the store's limit in either role: the feed, and a replica's allowance.
    pub fn replication_bytes(&self) -> usize {
        self.feed_limit().saturating_add(replica_allowance(self.memory_limit()))
    }

    pub fn feed(&self) -> &Feed {
        &self.shared.feed
    }

    pub fn feed_limit(&self) -> usize {
        self.feed_limit.unwrap_or((self.memory_limit() / 16).clamp(*FEED_BYTES.start(), *FEED_BYTES.end()))
    }

    /// Stops recording effects, and frees those that are kept.
    pub fn close_feed(&self) {
        self.change_settings(|settings| settings.effects = None);
        self.feed().close();
    }

    pub fn role(&self) -> Role {
        self.settings.lock().role
    }

    /// The memory that is free under the limit. It is negative while more is in use.
    #[inline]
    pub fn surplus_bytes(&self) -> isize {
        self.pool().surplus() * PAGE_COST as isize
    }

    /// The memory of the long strings that replies share, whether or not the store still has them.
    #[inline]
    pub fn pinned_bytes(&self) -> usize {
        self.shared.heap.pinned_segments() * SEGMENT_BYTES
    }

    /// The second is the limit, or more while the store is coming down to one that was lowered.
    #[cfg(test)]
    pub fn used_and_granted_bytes(&self) -> (usize, usize) {
        (self.pool().used_and_peak_bytes().0, self.pool().granted_bytes())
    }

    /// The limits that [`Self::set_memory_limit`] accepts.
    pub fn memory_limit_range(&self) -> RangeInclusive<usize> {
        2 * self.item_limit..=MAX_MEMORY_BYTES
    }

    /// A higher limit holds at once. Upkeep brings the store down to a lower one, by evicting if it may.
    /// Returns false, and changes nothing, if the system cannot give that much.
    pub fn set_memory_limit(&self, bytes: usize) -> bool {
        assert!(self.memory_limit_range().contains(&bytes));
        let is_attainable = self.pool().attainable(bytes, self.headroom_bytes) == bytes;
        if is_attainable {
            self.apply(|| bytes);
        }
        is_attainable
    }

    pub(super) fn follow_role(&self) {
        self.change_settings(|settings| self.limit_pool(settings.role));
    }

    fn limit_pool(&self, role: Role) {
        let limit = self.memory_limit();
        let allowed = || self.pool().attainable(limit + replica_allowance(limit), self.headroom_bytes).max(limit);
        self.pool().set_limit(if role == Role::Primary { limit } else { allowed() });
    }

    pub fn set_when_full(&self, when_full: WhenFull) {
        self.apply(|| {
            self.pool().set_when_full(when_full);
            self.memory_limit()
        });
    }

    /// Sets the limit that `choose` gives. The lock keeps two changes from leaving a part of each.
    fn apply(&self, choose: impl FnOnce() -> usize) {
        self.change_settings(|settings| {
            let bytes = choose();
            self.memory_limit.store(bytes, Relaxed);
            self.limit_pool(settings.role);
            self.feed().set_limit(self.feed_limit());
            self.shared.policy.set_limit(bytes, self.when_full() == WhenFull::EvictExpiring);
            self.value_limit.store((bytes / 4).min(self.max_value_bytes).max(self.item_limit) as u64, Relaxed);
        });
    }

    /// Adds a listener or takes it away, as `decide` says, which runs for one caller at a time. Each worker
    /// follows when it next passes the gate, so all have done so by the end of any exclusive scope that begins later.
    pub fn listen_if(&self, listener: &Arc<impl ChangeListener + 'static>, decide: impl FnOnce() -> bool) {
        self.change_settings(|settings| {
            let is_on = decide();
            settings.listeners.retain(|known| !std::ptr::addr_eq(Arc::as_ptr(known), Arc::as_ptr(listener)));
            settings.listeners.extend(is_on.then(|| Arc::clone(listener) as Arc<dyn ChangeListener>));
        });
    }

    pub(super) fn change_settings<R>(&self, change: impl FnOnce(&mut Settings) -> R) -> R {
        let mut settings = self.settings.lock();
        self.settings_version.0.fetch_add(1, Relaxed);
        change(&mut settings)
    }

    /// Takes no shard's lock, so the sums are not of one instant.
    pub fn usage(&self, now: Now) -> Usage {
        let mut usage = Usage::of(&self.ledgers, &self.baseline, &self.shared.heap, now);
        usage.limit_bytes = self.memory_limit();
        let dictionaries = &self.shared.compression.state.lock().dictionaries;
        usage.compression.dictionaries = dictionaries.count();
        usage.compression.dictionaries_adopted = dictionaries.adopted();
        usage
    }

    /// What compression saves, as a share of the memory in use.
    pub fn compression_gain(&self) -> f64 {
        if self.shared.compression.state.lock().dictionaries.count() == 0 {
            return 0.0;
        }
        let usage = self.usage(Now::at(0));
        usage.compression.saved_bytes() as f64 / usage.used_bytes.max(1) as f64
    }

    pub(super) fn counts(&self, db: u8) -> DatabaseCounts {
        DatabaseCounts::of(&self.ledgers, db)
    }

    pub(super) fn databases_in_use(&self) -> impl Iterator<Item = u8> + use<> {
        let in_use = self.index.databases_in_use();
        (0..DATABASES as u8).filter(move |db| in_use >> db & 1 != 0)
    }

    /// See [`Index::shards_of`].
    pub(super) fn all_shards(&self) -> impl Iterator<Item = (Shard<'_>, Point)> {
        self.databases_in_use().flat_map(|db| self.index.shards_of(db))
    }

    pub fn reset_tally(&self) {
        Tally::reset(&self.ledgers, &self.baseline);
    }
}

/// Slots are not freed by being dropped, and the pages belong to the process.
impl Drop for Store {
    fn drop(&mut self) {
        if std::thread::panicking() {
            return;
        }
        let (Local { mut allocator, .. }, lazy_free) =
            (Local::new(self.shared.clone(), Arc::default()), &self.shared.lazy_free);
        for (shard, _) in self.all_shards() {
            lazy_free.defer(Garbage::Shard(shard.lock().replace_contents(None)));
        }
        if let Some(capture) = self.settings.get_mut().capture.take() {
            capture.abandon();
            while capture.walk_flushed(|contents| lazy_free.defer(Garbage::Shard(contents))) {}
        }
        while lazy_free.free_step(&mut allocator) {}
    }
}
