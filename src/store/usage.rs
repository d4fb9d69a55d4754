//! What the store holds and what it has done, for statistics.

use super::access::Access;
use super::key::DATABASES;
use super::pool::PAGE_COST;
use super::slots::{CLASSES, ClassUsage};

/// Counts of events since the start or the last reset.
#[derive(Clone, Debug)]
#[repr(C, align(64))]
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
    pub evicted_by_class: [u64; CLASSES],
    pub evicted_idle_secs: [u64; CLASSES],
}

impl Default for Tally {
    fn default() -> Self {
        Self {
            stored: 0,
            refused: 0,
            evicted: 0,
            evicted_unfetched: 0,
            expired: 0,
            expired_unfetched: 0,
            expired_on_access: 0,
            evicted_by_class: [0; CLASSES],
            evicted_idle_secs: [0; CLASSES],
        }
    }
}

impl Tally {
    pub(super) fn count_eviction(&mut self, class: usize, idle_secs: u64, fetched: bool) {
        self.evicted += 1;
        self.evicted_unfetched += u64::from(!fetched);
        self.evicted_by_class[class] += 1;
        self.evicted_idle_secs[class] = idle_secs;
    }

    fn add(&mut self, other: &Self) {
        self.stored += other.stored;
        self.refused += other.refused;
        self.evicted += other.evicted;
        self.evicted_unfetched += other.evicted_unfetched;
        self.expired += other.expired;
        self.expired_unfetched += other.expired_unfetched;
        self.expired_on_access += other.expired_on_access;
        for class in 0..CLASSES {
            self.evicted_by_class[class] += other.evicted_by_class[class];
            self.evicted_idle_secs[class] = self.evicted_idle_secs[class].max(other.evicted_idle_secs[class]);
        }
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct DatabaseUsage {
    pub keys: usize,
    pub expiring: usize,
    pub average_ttl_ms: u64,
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
    pub index_bytes: usize,
    pub eviction_bytes: usize,
}

impl Usage {
    pub fn items(&self) -> usize {
        self.databases.iter().map(|database| database.keys).sum()
    }
}

impl Access<'_> {
    /// Visits the shards in turn, so the sums are not of one instant.
    pub fn usage(&mut self) -> Usage {
        let (used_bytes, peak_bytes) = self.store().pool.used_and_peak_bytes();
        let mut usage = Usage {
            tally: Tally::default(),
            databases: Default::default(),
            classes: [ClassUsage::default(); CLASSES],
            limit_bytes: self.store().memory_limit(),
            used_bytes,
            peak_bytes,
            item_bytes: 0,
            index_bytes: 0,
            eviction_bytes: 0,
        };
        let mut deadline_sums = [0; DATABASES];
        for number in 0..self.store().shard_count() {
            let shard = self.shard_at(number);
            usage.tally.add(&shard.tally);
            for (db, database) in shard.databases.iter().enumerate() {
                usage.databases[db].keys += database.index.len();
                usage.databases[db].expiring += database.expiring;
                deadline_sums[db] += database.deadline_sum;
                usage.index_bytes += database.index.pages() * PAGE_COST;
            }
            for (sum, class) in usage.classes.iter_mut().zip(shard.slots.usage()) {
                *sum = ClassUsage {
                    pages: sum.pages + class.pages,
                    used_slots: sum.used_slots + class.used_slots,
                    blocks: sum.blocks + class.blocks,
                    ..class
                };
                usage.item_bytes += class.used_slots * class.slot_bytes;
            }
            usage.item_bytes += shard.extents.charged_pages * PAGE_COST;
            usage.eviction_bytes += shard.policy.pages() * PAGE_COST;
        }
        for (database, sum) in usage.databases.iter_mut().zip(deadline_sums) {
            let average = sum.checked_div(database.expiring as u128).unwrap_or(0) as u64;
            database.average_ttl_ms = average.saturating_sub(self.now().ms);
        }
        usage
    }

    pub fn key_count(&mut self, db: u8) -> usize {
        (0..self.store().shard_count()).map(|number| self.shard_at(number).databases[usize::from(db)].index.len()).sum()
    }

    pub fn reset_tally(&mut self) {
        (0..self.store().shard_count()).for_each(|number| self.shard_at(number).tally = Tally::default());
    }
}
