//! Finds the shard that covers a position, and adds shards by linear hashing.
//!
//! A database starts with `1 << base_bits` shards of equal span. They split one at a time, in the order of their
//! positions, and when all have split the next round begins. A shard keeps the lower half of its span. The shards that
//! one round adds form a *level*, so no shard ever moves in memory, and finding one writes nothing.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicU16, AtomicU64, AtomicUsize};

use super::shard::{Hints, Locked, Shard, ShardCell};
use crate::store::key::{DATABASES, Hasher, POSITIONS, Point};
use crate::store::memory::{Allocator, MemoryUse};

/// A shard spans at least this many bits of position. The largest tables use those.
const MIN_SPAN_BITS: u32 = 6;
const LEVELS: usize = 32;
const SHARD_BYTES: usize = size_of::<ShardCell>() + size_of::<Hints>();

struct ShardLevel {
    cells: Box<[ShardCell]>,
    hints: Box<[Hints]>,
}

#[repr(C)]
struct Database {
    /// `span_bits << 32 | boundary`: the shards from the boundary on span that many bits, and those before it one fewer.
    shape: AtomicU64,
    /// What the first shards span.
    base_span_bits: u32,
    levels: [OnceLock<ShardLevel>; LEVELS],
}

pub struct Index {
    databases: [Database; DATABASES],
    /// A bit for each database that has shards.
    in_use: AtomicU16,
    shard_count: AtomicUsize,
    /// The memory of new levels, until a worker has charged it to the pool.
    uncharged_bytes: AtomicUsize,
}

impl Index {
    /// Database 0 starts with `shards`, and the others with `fewer`. Both are powers of two.
    pub fn new(shards: usize, fewer: usize) -> Self {
        let database = |db| {
            let base_span_bits = (POSITIONS / if db == 0 { shards } else { fewer.min(shards) } as u64).ilog2();
            Database { shape: (u64::from(base_span_bits) << 32).into(), base_span_bits, levels: Default::default() }
        };
        let (in_use, shard_count, uncharged_bytes) = Default::default();
        Self { databases: std::array::from_fn(database), in_use, shard_count, uncharged_bytes }
    }

    /// A bit for each database that has ever been used.
    pub fn databases_in_use(&self) -> u16 {
        self.in_use.load(Relaxed)
    }

    /// The positions that fall to one of `count` partitions. No shard crosses their ends.
    pub fn partition(&self, number: usize, count: usize) -> Range<u64> {
        let bits = self.databases[DATABASES - 1].base_span_bits;
        let edge = |number| ((POSITIONS >> bits) * number as u64 / count as u64) << bits;
        edge(number)..edge(number + 1)
    }

    /// It includes the shards that the current round of splits has yet to bring into use.
    pub fn shard_count(&self) -> usize {
        self.shard_count.load(Relaxed)
    }

    /// A database's shards in order, each with its first point. One that splits meanwhile may be missed in part.
    pub fn shards_of(&self, db: u8) -> impl Iterator<Item = (Shard<'_>, Point)> {
        let mut next = Point::new(db, 0);
        std::iter::from_fn(move || {
            let (shard, range) = (next.db() == db).then(|| self.shard_and_range(next))?;
            Some((shard, std::mem::replace(&mut next, range.end)))
        })
    }

    #[inline(always)]
    fn span_bits(&self, point: Point) -> u32 {
        let shape = self.databases[usize::from(point.db()) % DATABASES].shape.load(Acquire);
        (shape >> 32) as u32 - u32::from(point.position() < shape % POSITIONS)
    }

    /// The shard that covers a point, or did a moment ago.
    #[inline(always)]
    pub fn shard(&self, point: Point) -> Shard<'_> {
        let span_bits = self.span_bits(point);
        self.shard_starting_at(point.db(), point.position() >> span_bits << span_bits)
    }

    /// A shard's start tells the round that made it: the lowest bit that is set is the span that it was born with.
    #[inline(always)]
    fn shard_starting_at(&self, db: u8, start: u64) -> Shard<'_> {
        let database = &self.databases[usize::from(db) % DATABASES];
        let born_bits = (start | 1 << database.base_span_bits).trailing_zeros();
        let number = (database.base_span_bits - born_bits) as usize;
        let level = match database.levels[number % LEVELS].get() {
            Some(level) => level,
            None => self.add_level(db, number),
        };
        let at = (start >> (born_bits + u32::from(number > 0))) as usize;
        Shard::new(&level.cells[at], &level.hints[at])
    }

    #[cold]
    fn add_level(&self, db: u8, number: usize) -> &ShardLevel {
        self.databases[usize::from(db)].levels[number].get_or_init(|| {
            let span_bits = self.databases[usize::from(db)].base_span_bits - number as u32;
            let (first, stride) = if number == 0 { (0, 1 << span_bits) } else { (1 << span_bits, 2 << span_bits) };
            let starts = (first..POSITIONS).step_by(stride);
            let cells: Box<[ShardCell]> =
                starts.map(|start| ShardCell::new(Point::new(db, start), span_bits)).collect();
            self.uncharged_bytes.fetch_add(cells.len() * SHARD_BYTES, Relaxed);
            self.shard_count.fetch_add(cells.len(), Relaxed);
            self.in_use.fetch_or(1 << db, Relaxed);
            ShardLevel { hints: cells.iter().map(|_| Hints::default()).collect(), cells }
        })
    }

    pub fn charge_new_levels(&self, allocator: &mut Allocator) {
        if self.uncharged_bytes.load(Relaxed) > 0 {
            allocator.charge(self.uncharged_bytes.swap(0, Relaxed) as isize, MemoryUse::Index);
        }
    }

    /// The shard that covers a point, with the points that it covered then.
    #[inline]
    pub fn shard_and_range(&self, point: Point) -> (Shard<'_>, Range<Point>) {
        let span_bits = self.span_bits(point);
        let start = Point(point.0 >> span_bits << span_bits);
        (self.shard_starting_at(start.db(), start.position()), start..Point(start.0 + (1 << span_bits)))
    }

    /// The first point in a range of one database whose shard `is_wanted`, or else the end of the range.
    #[inline]
    pub fn skip_to(&self, Range { mut start, end }: Range<Point>, is_wanted: impl Fn(Shard) -> bool) -> Point {
        while start < end && self.databases_in_use() >> start.db() & 1 != 0 {
            let (shard, range) = self.shard_and_range(start);
            if is_wanted(shard) {
                return start;
            }
            start = range.end;
        }
        end
    }

    /// As [`Self::skip_to`], for the first shard that may have items.
    pub fn skip_empty(&self, Range { start, end }: Range<Point>) -> Point {
        let database = &self.databases[usize::from(start.db()) % DATABASES];
        let has_split = || database.shape.load(Acquire) != u64::from(database.base_span_bits) << 32;
        // Until a shard splits they lie side by side. That is when the database is small, and most are empty.
        if let Some(level) = database.levels[0].get().filter(|_| start < end && !has_split()) {
            let first = (start.position() >> database.base_span_bits) as usize;
            let mut shards = level.cells[first..].iter().zip(&level.hints[first..]);
            let skipped = shards.position(|(cell, hints)| !Shard::new(cell, hints).is_surely_empty());
            let found = |skipped| Point::new(start.db(), ((first + skipped) as u64) << database.base_span_bits);
            if !has_split() {
                return skipped.map_or(end, found).clamp(start, end);
            }
        }
        self.skip_to(start..end, |shard| !shard.is_surely_empty())
    }

    #[inline(always)]
    pub fn lock(&self, point: Point) -> Locked<'_> {
        loop {
            let locked = self.shard(point).lock();
            if locked.covers(point) {
                return locked;
            }
        }
    }

    /// Waits only as long as an ordinary command holds a lock.
    #[inline]
    pub fn try_lock(&self, point: Point) -> Option<Locked<'_>> {
        self.shard(point).try_lock().filter(|locked| locked.covers(point))
    }

    /// Splits the database's next shard, unless that is in use.
    pub fn split_next(&self, db: u8, hasher: &Hasher, allocator: &mut Allocator) {
        let shape = &self.databases[usize::from(db)].shape;
        let seen = shape.load(Acquire);
        let (span_bits, start) = ((seen >> 32) as u32, seen % POSITIONS);
        // Whoever holds the next shard's lock is the only one who can change the shape.
        let Some(mut lower) = self.try_lock(Point::new(db, start)) else { return };
        if shape.load(Acquire) != seen || span_bits == MIN_SPAN_BITS {
            return;
        }
        let mut upper = self.shard_starting_at(db, start + (1 << (span_bits - 1))).lock();
        lower.split_into(&mut upper, hasher, allocator);
        let ends_round = start + (1 << span_bits) == POSITIONS;
        shape.store(if ends_round { u64::from(span_bits - 1) << 32 } else { seen + (1 << span_bits) }, Release);
    }
}
