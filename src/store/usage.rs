//! What the store holds and what it has done, for statistics. Each worker keeps its own counts, and a reader sums them.

use std::sync::Arc;

use super::count::WorkerCount;
use super::item::{DICTIONARIES, FrameInfo, Header, SIZE_CLASSES};
use super::key::DATABASES;
use super::memory::{CLASS_BYTES, CLASSES, Heap, MemoryCounts, MemoryUse, SEGMENT_BYTES};
use crate::clock::{Deadline, Now};

#[derive(Clone, Copy)]
pub enum StoreEvent {
    Stored,
    /// A write that was refused for lack of memory.
    Refused,
    Evicted,
    EvictedUnfetched,
    Expired,
    ExpiredUnfetched,
    /// An expired item that a command found before the sweep did.
    ExpiredOnAccess,
}

const EVENTS: usize = StoreEvent::ExpiredOnAccess as usize + 1;

/// What is counted for each database. The sum of the deadlines is kept as two, of their high and their low halves.
#[derive(Clone, Copy)]
enum DatabaseField {
    Keys,
    Expiring,
    DeadlinesHigh,
    DeadlinesLow,
    /// The length of the compressed strings, and what they take.
    PlainBytes,
    CompressedBytes,
    /// The first of several: their number, for each place of a dictionary.
    Compressed,
}

const DATABASE_FIELDS: usize = DatabaseField::Compressed as usize + DICTIONARIES;

/// One database's figures, summed over the workers.
#[derive(Clone, Copy)]
pub struct DatabaseCounts([i64; DATABASE_FIELDS]);

impl DatabaseCounts {
    pub fn of(ledgers: &[Arc<Ledger>], db: u8) -> Self {
        let mut sums = [0_i64; DATABASE_FIELDS];
        for ledger in ledgers {
            for (sum, share) in sums.iter_mut().zip(&ledger.databases[usize::from(db)]) {
                *sum = sum.wrapping_add(share.get());
            }
        }
        Self(sums)
    }

    pub fn keys(self) -> usize {
        self.0[DatabaseField::Keys as usize].max(0) as usize
    }

    pub fn expiring(self) -> usize {
        self.0[DatabaseField::Expiring as usize].max(0) as usize
    }

    /// The compressed strings, by their dictionary's place.
    pub fn compressed(self) -> [usize; DICTIONARIES] {
        std::array::from_fn(|place| self.0[DatabaseField::Compressed as usize + place].max(0) as usize)
    }

    fn usage(self, now: Now) -> DatabaseUsage {
        let half = |field: DatabaseField| u128::from(self.0[field as usize] as u64);
        let sum = (half(DatabaseField::DeadlinesHigh) << 32) + half(DatabaseField::DeadlinesLow);
        let average = sum.checked_div(self.expiring() as u128).unwrap_or(0) as u64;
        DatabaseUsage { keys: self.keys(), expiring: self.expiring(), average_ttl_ms: average.saturating_sub(now.ms) }
    }
}

/// One worker's counts.
#[repr(align(128))]
pub struct Ledger {
    events: [WorkerCount; EVENTS],
    databases: [[WorkerCount; DATABASE_FIELDS]; DATABASES],
    evicted_by_class: [WorkerCount; SIZE_CLASSES],
    evicted_idle_secs: [WorkerCount; SIZE_CLASSES],
    memory: Arc<MemoryCounts>,
}

impl Default for Ledger {
    fn default() -> Self {
        let zeros = || std::array::from_fn(|_| WorkerCount::default());
        let (events, databases, memory) = Default::default();
        Self { events, databases, evicted_by_class: zeros(), evicted_idle_secs: zeros(), memory }
    }
}

impl Ledger {
    /// One of the counts of memory, summed over the workers.
    pub fn sum_memory(ledgers: &[Arc<Self>], count: impl Fn(&MemoryCounts) -> &WorkerCount) -> usize {
        WorkerCount::sum(ledgers.iter().map(|ledger| count(&ledger.memory)))
    }

    fn resettable(&self) -> impl Iterator<Item = &WorkerCount> {
        self.events.iter().chain(&self.evicted_by_class)
    }

    pub fn memory(&self) -> &Arc<MemoryCounts> {
        &self.memory
    }

    #[inline(always)]
    pub fn count(&self, event: StoreEvent, amount: impl Into<i64>) {
        self.events[event as usize].add(amount.into());
    }

    /// This worker's count since the start.
    #[inline(always)]
    pub fn events(&self, event: StoreEvent) -> i64 {
        self.events[event as usize].get()
    }

    #[inline]
    pub fn count_eviction(&self, class: usize, idle_secs: u64, was_fetched: bool) {
        self.count(StoreEvent::Evicted, 1);
        self.count(StoreEvent::EvictedUnfetched, !was_fetched);
        self.evicted_by_class[class].add(1);
        self.evicted_idle_secs[class].set(idle_secs as i64);
    }

    #[inline(always)]
    fn add(&self, db: u8, field: DatabaseField, amount: i64) {
        self.databases[usize::from(db) % DATABASES][field as usize].add(amount);
    }

    #[inline(always)]
    pub fn count_keys(&self, db: u8, keys: i64) {
        self.add(db, DatabaseField::Keys, keys);
    }

    /// `sign` is 1 for a deadline that comes, and -1 for one that goes.
    #[inline(always)]
    pub fn count_deadline(&self, db: u8, deadline: Deadline, sign: i64) {
        if deadline != Deadline::NEVER {
            self.add(db, DatabaseField::Expiring, sign);
            self.add(db, DatabaseField::DeadlinesHigh, sign * (deadline.0 >> 32) as i64);
            self.add(db, DatabaseField::DeadlinesLow, sign * i64::from(deadline.0 as u32));
        }
    }

    /// Counts the item in `slot` if it is compressed. `sign` is 1 if it comes, and -1 if it goes.
    #[inline(always)]
    pub fn count_compressed(&self, header: Header, slot: &[u8], sign: i64) {
        if header.is_compressed() {
            self.count_frame(header, slot, sign);
        }
    }

    #[inline(never)]
    fn count_frame(&self, header: Header, slot: &[u8], sign: i64) {
        let (info, db) = (FrameInfo::of(header, slot).expect("it is compressed"), header.db());
        self.add(db, DatabaseField::PlainBytes, sign * info.value_bytes() as i64);
        self.add(db, DatabaseField::CompressedBytes, sign * info.compressed_bytes() as i64);
        self.databases[usize::from(db)][DatabaseField::Compressed as usize + info.dictionary.place()].add(sign);
    }

    /// Adds a whole database's figures, or with a `sign` of -1 takes them away.
    pub fn count_database(&self, db: u8, counts: DatabaseCounts, sign: i64) {
        let fields = self.databases[usize::from(db)].iter().zip(counts.0);
        fields.for_each(|(count, field)| count.add(field.wrapping_mul(sign)));
    }
}

/// Counts of events since the start or the last reset.
#[derive(Clone, Debug)]
pub struct Tally {
    pub stored: u64,
    /// Writes refused for lack of memory.
    pub refused: u64,
    pub evicted: u64,
    pub evicted_unfetched: u64,
    pub expired: u64,
    pub expired_unfetched: u64,
    /// Those of `expired` that a command found before the sweep did.
    pub expired_on_access: u64,
    /// By size class: evictions, and how long the last victim had been idle.
    pub evicted_by_class: [u64; SIZE_CLASSES],
    pub evicted_idle_secs: [u64; SIZE_CLASSES],
}

impl Tally {
    /// `baseline` holds the counts at the last reset. Another thread may reset, and must not write a worker's counts.
    fn of(ledgers: &[Arc<Ledger>], baseline: &Ledger) -> Self {
        let since_reset = |count: &dyn Fn(&Ledger) -> &WorkerCount| {
            WorkerCount::sum(ledgers.iter().map(|ledger| count(ledger))).saturating_sub(count(baseline).get() as usize)
                as u64
        };
        let event = |event: StoreEvent| since_reset(&|ledger| &ledger.events[event as usize]);
        let evicted_by_class = std::array::from_fn(|class| since_reset(&|ledger| &ledger.evicted_by_class[class]));
        let idle_secs = |class: usize| {
            let longest = ledgers.iter().map(|ledger| ledger.evicted_idle_secs[class].get() as u64).max();
            longest.filter(|_| evicted_by_class[class] > 0).unwrap_or(0)
        };
        Self {
            stored: event(StoreEvent::Stored),
            refused: event(StoreEvent::Refused),
            evicted: event(StoreEvent::Evicted),
            evicted_unfetched: event(StoreEvent::EvictedUnfetched),
            expired: event(StoreEvent::Expired),
            expired_unfetched: event(StoreEvent::ExpiredUnfetched),
            expired_on_access: event(StoreEvent::ExpiredOnAccess),
            evicted_idle_secs: std::array::from_fn(idle_secs),
            evicted_by_class,
        }
    }

    pub(super) fn reset(ledgers: &[Arc<Ledger>], baseline: &Ledger) {
        let shares: Vec<Vec<_>> = ledgers.iter().map(|ledger| ledger.resettable().collect()).collect();
        for (at, count) in baseline.resettable().enumerate() {
            count.set(shares.iter().map(|share| share[at].get()).sum());
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DatabaseUsage {
    pub keys: usize,
    pub expiring: usize,
    pub average_ttl_ms: u64,
}

/// How one size class is used.
#[derive(Clone, Copy, Debug, Default)]
pub struct ClassUsage {
    pub slot_bytes: usize,
    pub slots_per_page: usize,
    pub pages: usize,
    pub used_slots: usize,
    /// Those of `used_slots` that hold a block of some item.
    pub blocks: usize,
}

impl ClassUsage {
    /// Includes expired and flushed items until upkeep reaches them.
    pub fn items(&self) -> usize {
        self.used_slots - self.blocks
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompressionUsage {
    /// The strings that are compressed, their length, and what they take.
    pub items: usize,
    pub plain_bytes: usize,
    pub compressed_bytes: usize,
    /// What the dictionaries and the work on them take of the memory limit.
    pub overhead_bytes: usize,
    /// How many there are, and how many there have ever been.
    pub dictionaries: usize,
    pub dictionaries_adopted: u64,
}

impl CompressionUsage {
    fn of(ledgers: &[Arc<Ledger>], overhead_bytes: usize) -> Self {
        let mut usage = Self { overhead_bytes, ..Self::default() };
        for counts in (0..DATABASES as u8).map(|db| DatabaseCounts::of(ledgers, db)) {
            usage.items += counts.compressed().iter().sum::<usize>();
            usage.plain_bytes += counts.0[DatabaseField::PlainBytes as usize].max(0) as usize;
            usage.compressed_bytes += counts.0[DatabaseField::CompressedBytes as usize].max(0) as usize;
        }
        usage
    }

    /// How much more memory the same items would take without compression.
    pub fn saved_bytes(&self) -> usize {
        self.plain_bytes.saturating_sub(self.compressed_bytes + self.overhead_bytes)
    }

    /// As `stats` and `INFO` show them.
    pub fn named(&self) -> [(&'static str, u64); 7] {
        [
            ("compressed_items", self.items as u64),
            ("compressed_plain_bytes", self.plain_bytes as u64),
            ("compressed_bytes", self.compressed_bytes as u64),
            ("compression_overhead_bytes", self.overhead_bytes as u64),
            ("compression_saved_bytes", self.saved_bytes() as u64),
            ("compression_dictionaries", self.dictionaries as u64),
            ("compression_dictionaries_adopted", self.dictionaries_adopted),
        ]
    }
}

#[derive(Clone, Debug)]
pub struct Usage {
    pub tally: Tally,
    pub databases: [DatabaseUsage; DATABASES],
    /// Slots hold items and the blocks of large ones.
    pub classes: [ClassUsage; CLASSES],
    pub limit_bytes: usize,
    /// All that counts against the limit, and the most that ever did.
    pub used_bytes: usize,
    pub peak_bytes: usize,
    /// Parts of `used_bytes`. The rest is free slots.
    pub item_bytes: usize,
    /// The part of `item_bytes` that is in the whole pages of long strings.
    pub segment_bytes: usize,
    pub index_bytes: usize,
    pub compression: CompressionUsage,
}

impl Usage {
    /// The sums are not of one instant.
    pub(super) fn of(ledgers: &[Arc<Ledger>], baseline: &Ledger, heap: &Heap, now: Now) -> Self {
        let sum = |count: &dyn Fn(&MemoryCounts) -> &WorkerCount| Ledger::sum_memory(ledgers, count);
        let bytes_for = |memory_use: MemoryUse| sum(&|counts| &counts.heap_bytes[memory_use as usize]);
        let classes = std::array::from_fn(|class| {
            let ((pages, slots_per_page), blocks) = (heap.pages(class), sum(&|counts| &counts.blocks[class]));
            let used_slots = (sum(&|counts| &counts.items[class]) + blocks).min(pages * slots_per_page);
            let (slot_bytes, blocks) = (CLASS_BYTES[class].into(), blocks.min(used_slots));
            ClassUsage { slot_bytes, slots_per_page, pages, used_slots, blocks }
        });
        let segment_bytes = sum(&|counts| &counts.segments) * SEGMENT_BYTES;
        let (used_bytes, peak_bytes) = heap.pool().used_and_peak_bytes();
        let slot_bytes: usize = classes.iter().map(|class: &ClassUsage| class.used_slots * class.slot_bytes).sum();
        Self {
            tally: Tally::of(ledgers, baseline),
            databases: std::array::from_fn(|db| DatabaseCounts::of(ledgers, db as u8).usage(now)),
            limit_bytes: heap.pool().limit_bytes(),
            segment_bytes,
            item_bytes: slot_bytes + segment_bytes + bytes_for(MemoryUse::Extents),
            index_bytes: sum(&|counts| &counts.table_bytes) + bytes_for(MemoryUse::Index),
            compression: CompressionUsage::of(ledgers, bytes_for(MemoryUse::Compression)),
            classes,
            used_bytes,
            peak_bytes,
        }
    }

    pub fn items(&self) -> usize {
        self.databases.iter().map(|database| database.keys).sum()
    }
}
