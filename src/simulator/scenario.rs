//! What a seed decides before its run starts.

use fastrand::Rng;

use super::model::Rules;

pub const MIB: usize = 1 << 20;
pub const ITEM_LIMIT: usize = MIB;
/// The least limit that a running server accepts, which keeps it cheap to fill the store.
pub const TIGHT_LIMIT: usize = 8 * MIB;
/// No string or collection may be larger under that limit.
pub const VALUE_LIMIT: usize = TIGHT_LIMIT / 4;
/// Far more than a run writes when it does not mean to fill the store.
pub const ROOMY_LIMIT: usize = 128 * MIB;
/// In 2027. A power of ten makes the times in a report easy to read.
pub const START_MS: u64 = 1_800_000_000_000;

#[derive(Clone, Copy, Debug)]
pub struct Scenario {
    pub loops: usize,
    pub hash_seed: u64,
    /// With few, keys share locks and shards split. `None` leaves it to the store.
    pub first_shards: Option<usize>,
    /// Whether the server has `-M`.
    pub refuses: bool,
    /// Whether strings are compressed, which here does not wait for the store to fill.
    pub compresses: bool,
    /// Whether the store gets full. If not, nothing may be evicted or refused.
    pub is_tight: bool,
    pub has_replica: bool,
    /// How many batches of requests each loop is sent.
    pub batches: usize,
    /// A thread mostly runs for up to this many steps at a time.
    pub quantum: u32,
    /// The clock moves at one in this many changes of thread.
    pub switches_per_tick: u32,
}

impl Scenario {
    pub fn new(seed: u64, rng: &mut Rng) -> Self {
        let loops = [1, 2, 2, 2, 3, 3, 3, 4][rng.usize(..8)];
        Self {
            loops,
            hash_seed: rng.u64(..),
            first_shards: [Some(loops.next_power_of_two()), Some(4), Some(16), None][rng.usize(..4)],
            refuses: seed % 2 == 1,
            compresses: seed % 10 != 8,
            is_tight: seed % 6 >= 2,
            has_replica: seed % 5 < 2,
            batches: 360 / loops,
            quantum: [3, 8, 24][rng.usize(..3)],
            switches_per_tick: [3, 6, 16, 100][rng.usize(..4)],
        }
    }

    pub fn memory_limit(&self) -> usize {
        if self.is_tight { TIGHT_LIMIT } else { ROOMY_LIMIT }
    }

    pub fn rules(&self) -> Rules {
        Rules {
            may_evict: self.is_tight && !self.refuses,
            may_refuse: self.is_tight && self.refuses,
            transaction_bytes: if self.is_tight { VALUE_LIMIT } else { usize::MAX },
        }
    }
}
