//! Keys, and the ids by which the store finds them.
//!
//! ```text
//! id bits  0..12 bucket in a table | 12..44 position, which picks the shard | 44..48 database | 57..64 hashbrown's tag
//! ```
//! Bits 48 to 56 are zero, so that whoever stores an id can keep something of its own there.

use std::hash::Hasher as _;

use foldhash::SharedSeed;
use foldhash::quality::FoldHasher;

pub const DATABASES: usize = 16;
pub const MAX_KEY_BYTES: usize = 64 << 10;
/// How many positions a database has.
pub const POSITIONS: u64 = 1 << 32;

const POSITION_SHIFT: u32 = 12;
const DATABASE_SHIFT: u32 = 44;
const SPARE_SHIFT: u32 = 48;
const SPARE_MASK: u64 = 0x1ff << SPARE_SHIFT;

#[derive(Clone, Copy, Debug)]
pub struct Key<'a> {
    pub bytes: &'a [u8],
    pub id: KeyId,
}

impl Key<'_> {
    #[inline(always)]
    pub fn db(&self) -> u8 {
        self.id.db()
    }

    /// The same name in another database.
    #[inline(always)]
    pub fn in_db(self, db: u8) -> Self {
        let bits = self.id.0 & !(15 << DATABASE_SHIFT) | u64::from(db) << DATABASE_SHIFT;
        Self { id: KeyId(bits), ..self }
    }
}

/// A key's database and hash. Two keys seldom share one, but they may.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct KeyId(u64);

impl KeyId {
    /// Ignores the spare bits.
    #[inline(always)]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits & !SPARE_MASK)
    }

    /// An id that leads to the shard which covers a point.
    pub(super) fn at(point: Point) -> Self {
        Self(point.0 << POSITION_SHIFT)
    }

    #[inline(always)]
    pub fn bits(self) -> u64 {
        self.0
    }

    #[inline(always)]
    pub fn db(self) -> u8 {
        (self.0 >> DATABASE_SHIFT) as u8 % DATABASES as u8
    }

    #[inline(always)]
    pub(super) fn point(self) -> Point {
        Point((self.0 >> POSITION_SHIFT) % (DATABASES as u64 * POSITIONS))
    }

    /// The id with up to nine bits of the caller's. [`Self::spare_of`] reads them back.
    #[inline(always)]
    pub(super) fn with_spare(self, spare: u64) -> u64 {
        self.0 | spare << SPARE_SHIFT & SPARE_MASK
    }

    #[inline(always)]
    pub(super) fn spare_of(bits: u64) -> u64 {
        (bits & SPARE_MASK) >> SPARE_SHIFT
    }
}

/// A database and a position in it. Locks are taken, and the keyspace is walked, in the order of points.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Point(pub u64);

impl Point {
    /// A position of [`POSITIONS`] is the start of the next database.
    #[inline(always)]
    pub fn new(db: u8, position: u64) -> Self {
        Self(u64::from(db) * POSITIONS + position)
    }

    #[inline(always)]
    pub fn db(self) -> u8 {
        (self.0 / POSITIONS) as u8
    }

    #[inline(always)]
    pub fn position(self) -> u64 {
        self.0 % POSITIONS
    }
}

#[derive(Clone)]
pub struct Hasher {
    seed: u64,
    shared: SharedSeed,
}

impl Hasher {
    pub fn new(seed: u64) -> Self {
        Self { seed, shared: SharedSeed::from_u64(seed) }
    }

    #[inline(always)]
    pub fn id(&self, db: u8, bytes: &[u8]) -> KeyId {
        const KEPT: u64 = !((1 << 57) - (1 << POSITION_SHIFT));
        let mut hasher = FoldHasher::with_seed(self.seed, &self.shared);
        hasher.write(bytes);
        let hash = hasher.finish();
        // Keys lie twice as densely at the first position as at the last. With even shards, all tables would
        // grow in the same few turns, and would all be half empty just after.
        let even = (hash >> POSITION_SHIFT) % POSITIONS;
        let position = ((2 * even + ((even * even) >> 32)) * 0x5555_5555) >> 32;
        KeyId(hash & KEPT | position << POSITION_SHIFT | u64::from(db) << DATABASE_SHIFT)
    }
}
