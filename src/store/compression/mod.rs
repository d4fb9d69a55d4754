//! What all workers share of compression: the dictionaries, which keys are hot, and where the sweep has got to.
//!
//! One sweep goes round the whole store, and any worker with time to spare takes its next shard. Its pace is set by
//! *credit*, in looks at an item's header. Writes earn a little, memory that is saved earns more, and looking and
//! failing spend it. So the sweep keeps up with values that shrink, crawls past those that do not, and stops when
//! writes do.

mod compressor;
mod dictionaries;
mod heat;
mod reads;
mod training;

use std::sync::OnceLock;

pub use compressor::{Compressor, Effort, MIN_VALUE_BYTES, may_shrink, pays};
pub use dictionaries::{Dictionaries, DictionaryPlan};
pub use heat::Heat;
pub use reads::Reads;
pub use training::SizeTotals;

use super::item::EXPANDER_BYTES;
use super::key::Point;
use super::memory::{PAGE_COST, Pool};
use crate::sys::lock::Lock;

/// A dictionary is this part of the memory limit, within these bounds.
const LIMIT_PER_DICTIONARY_BYTE: usize = 256;
const DICTIONARY_BYTES: (usize, usize) = (16 << 10, 512 << 10);
const EAGER_DICTIONARY_BYTES: usize = 1 << 10;
/// Loops share the compressors, so that their memory follows the limit and not the number of loops.
const LIMIT_PER_COMPRESSOR: usize = 64 << 20;
/// About what the smallest dictionary takes, with its compressor.
const LEAST_BYTES: usize = 256 << 10;

/// When strings are compressed. A store that may refuse writes compresses nothing, as it could then refuse an edit that
/// adds no byte, and could not load all that it saved.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Compress {
    Never,
    WhenNearlyFull,
    /// For tests: however empty the store is, with tiny dictionaries that are renewed all the time.
    Eagerly,
}

/// How much the store needs compression, from the least to the most.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Need {
    None,
    /// It is time to have a dictionary ready.
    Soon,
    Now,
}

#[derive(Default)]
pub struct CompressionState {
    pub dictionaries: Dictionaries,
    pub next: Point,
    pub credit: isize,
    /// How many writes have earned their credit.
    pub credited_writes: i64,
    /// For how many more looks the sweep takes items that an earlier dictionary compressed badly.
    pub renewal_looks: usize,
    /// Whether compression was needed at the last look. When that begins, the sweep is given credit for a whole lap.
    pub is_needed: bool,
    /// What the memory limit has been charged with.
    pub charged_bytes: usize,
}

pub struct Compression {
    when: Compress,
    loops: usize,
    pub state: Lock<CompressionState>,
    /// It comes with the first dictionary.
    pub heat: OnceLock<Heat>,
}

impl Compression {
    pub fn new(when: Compress, loops: usize) -> Self {
        Self { when, loops, state: Lock::default(), heat: OnceLock::new() }
    }

    #[inline]
    pub fn is_on(&self) -> bool {
        self.when != Compress::Never
    }

    /// A replica's `allowance_bytes` do not count as room, since they go when it is promoted.
    pub fn need(&self, pool: &Pool, allowance_bytes: usize) -> Need {
        let allowance = (allowance_bytes / PAGE_COST) as isize;
        let (surplus, limit) = (pool.surplus() - allowance, pool.limit_pages() as isize - allowance);
        match self.when {
            Compress::Never => Need::None,
            _ if pool.when_full().may_refuse() => Need::None,
            Compress::Eagerly => Need::Now,
            _ if self.loops * EXPANDER_BYTES + LEAST_BYTES > pool.limit_bytes() / 8 => Need::None,
            _ if surplus < limit / 16 => Need::Now,
            _ if surplus < limit / 4 => Need::Soon,
            _ => Need::None,
        }
    }

    pub fn plan(&self, pool: &Pool) -> DictionaryPlan {
        let (limit, is_eager) = (pool.limit_bytes(), self.when == Compress::Eagerly);
        let usual_bytes = (limit / LIMIT_PER_DICTIONARY_BYTE).clamp(DICTIONARY_BYTES.0, DICTIONARY_BYTES.1);
        DictionaryPlan {
            dictionary_bytes: if is_eager { EAGER_DICTIONARY_BYTES } else { usual_bytes },
            compressors: (limit / LIMIT_PER_COMPRESSOR).clamp(1, self.loops),
            renewal_bytes: if is_eager { EAGER_DICTIONARY_BYTES } else { 4 * limit },
            is_eager,
        }
    }

    /// All that compression takes beside the items, and while a dictionary is on its way, what that will add.
    pub fn memory_bytes(&self, dictionaries: &Dictionaries) -> usize {
        let is_coming = dictionaries.has_samples() || dictionaries.is_training();
        let expanders = if is_coming || dictionaries.count() > 0 { self.loops * EXPANDER_BYTES } else { 0 };
        let coming = if is_coming { LEAST_BYTES } else { 0 };
        dictionaries.memory_bytes() + coming + expanders + self.heat.get().map_or(0, Heat::memory_bytes)
    }
}
