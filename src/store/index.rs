//! Maps key hashes to slots, for one database of one shard.
//!
//! The index is many tables of one page, each covering a range of hash positions. A full table splits in two,
//! so growth rehashes a few thousand keys and never the keyspace.
//! Invariant: each live item has exactly one entry, and whoever moves the item updates it.

use smallvec::SmallVec;

use super::key::{Hasher, position};
use super::pool::Pool;
use super::slots::{Slot, Slots};
use crate::sys::page_table::PageTable;

/// An exhausted table with fewer entries than this is choked by tombstones, and is rebuilt rather than split.
const SPLIT_ENTRIES: usize = PageTable::CAPACITY * 4 / 5;
/// Two halves with fewer entries than this between them are merged.
const MERGE_ENTRIES: usize = PageTable::CAPACITY / 2;
const STAGGERED_TABLES: u64 = 256;
pub const POSITIONS: u64 = 1 << 32;

struct Table {
    entries: PageTable,
    /// The table covers `span` positions from `start`. The span is a power of two that divides the start.
    start: u64,
    span: u64,
    /// It splits at this many entries.
    limit: usize,
}

impl Table {
    /// Tables fill at one pace, so with one limit they would all split within a few turns. That matters once
    /// the keys to rehash have outgrown the processor's cache.
    fn limit_for(start: u64, span: u64) -> usize {
        let spread = if POSITIONS / span < STAGGERED_TABLES { 1 } else { PageTable::CAPACITY / 4 };
        PageTable::CAPACITY - (start / span) as usize * 389 % spread
    }

    #[inline(always)]
    fn has_room(&self) -> bool {
        !self.entries.is_exhausted() && self.entries.count() < self.limit
    }

    /// For a table without room: whether it is full, rather than choked by tombstones.
    fn must_split(&self) -> bool {
        self.entries.count() >= SPLIT_ENTRIES.min(self.limit)
    }
}

/// What a lookup reads fills the first cache line, and `len`, which writers change, starts the next.
#[derive(Default)]
#[repr(C)]
pub struct Index {
    /// The table for each run of `1 << shift` positions. Empty while there is no table.
    directory: Vec<u32>,
    shift: u32,
    tables: Vec<Table>,
    /// The table that `shrink_step` looks at next.
    shrink_at: usize,
    len: usize,
}

impl Index {
    pub fn len(&self) -> usize {
        self.len
    }

    /// How many of a position's top bits pick its table.
    #[inline(always)]
    pub fn directory_bits(&self) -> u32 {
        POSITIONS.ilog2() - self.shift
    }

    pub fn pages(&self) -> usize {
        self.tables.len()
    }

    #[inline(always)]
    fn number_at(&self, position: u64) -> Option<usize> {
        self.directory.get((position >> self.shift) as usize).map(|&number| number as usize)
    }

    #[inline(always)]
    pub fn table(&self, hash: u64) -> Option<&PageTable> {
        Some(&self.tables[self.number_at(position(hash).into())?].entries)
    }

    #[inline(always)]
    fn table_mut(&mut self, hash: u64) -> Option<&mut PageTable> {
        let number = self.number_at(position(hash).into())?;
        Some(&mut self.tables[number].entries)
    }

    #[inline(always)]
    pub fn prefetch(&self, hash: u64) {
        if let Some(table) = self.table(hash) {
            PageTable::prefetch_at(table.address(), hash);
        }
    }

    #[inline(always)]
    pub fn find(&self, hash: u64, mut is_it: impl FnMut(Slot) -> bool) -> Option<Slot> {
        self.table(hash)?.candidates(hash).map(Slot).find(|&slot| is_it(slot))
    }

    /// Whether inserting `hash` would take a page.
    pub fn needs_page(&self, hash: u64) -> bool {
        let table = self.number_at(position(hash).into()).map(|number| &self.tables[number]);
        table.is_none_or(|table| !table.has_room() && table.must_split())
    }

    #[inline]
    pub fn insert(&mut self, hash: u64, slot: Slot, slots: &Slots, hasher: &Hasher) {
        loop {
            match self.number_at(position(hash).into()).map(|number| &mut self.tables[number]) {
                Some(table) if table.has_room() => break table.entries.insert(hash, slot.0),
                _ => self.grow(hash, slots, hasher),
            }
        }
        self.len += 1;
    }

    /// Points the entry for `old` at `new`. False if there is none, which means that the item was flushed.
    #[inline]
    pub fn replace(&mut self, hash: u64, old: Slot, new: Slot) -> bool {
        self.table_mut(hash).is_some_and(|table| table.replace(hash, old.0, new.0))
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, slot: Slot) -> bool {
        let removed = self.table_mut(hash).is_some_and(|table| table.remove(hash, slot.0));
        self.len -= usize::from(removed);
        removed
    }

    #[cold]
    fn grow(&mut self, hash: u64, slots: &Slots, hasher: &Hasher) {
        let Some(number) = self.number_at(position(hash).into()) else {
            (self.directory, self.shift) = (vec![0], POSITIONS.ilog2());
            return self.add_table(0, POSITIONS, &slots.pool);
        };
        let table = &mut self.tables[number];
        let splits = table.must_split();
        let entries: Entries = table.entries.drain().collect();
        if splits {
            table.span /= 2;
            table.limit = Table::limit_for(table.start, table.span);
            let (start, span) = (table.start + table.span, table.span);
            if span < 1 << self.shift {
                self.directory = self.directory.iter().flat_map(|&number| [number; 2]).collect();
                self.shift -= 1;
            }
            self.add_table(start, span, &slots.pool);
        }
        self.refill(&entries, slots, hasher);
    }

    fn add_table(&mut self, start: u64, span: u64, pool: &Pool) {
        self.tables.push(Table {
            entries: PageTable::new(pool.take()),
            start,
            span,
            limit: Table::limit_for(start, span),
        });
        self.point_at(self.tables.len() - 1);
    }

    fn point_at(&mut self, number: usize) {
        let Table { start, span, .. } = self.tables[number];
        self.directory[(start >> self.shift) as usize..][..(span >> self.shift) as usize].fill(number as u32);
    }

    fn refill(&mut self, entries: &[u32], slots: &Slots, hasher: &Hasher) {
        for slot in with_prefetch(entries, slots) {
            let hash = hasher.of_item(slots.get(slot));
            self.table_mut(hash).expect("the tables cover every position").insert(hash, slot.0);
        }
    }

    /// Merges one pair of sparse tables, if a bounded search finds one. Returns whether it did.
    pub fn shrink_step(&mut self, slots: &Slots, hasher: &Hasher) -> bool {
        if self.len == 0 {
            self.clear(&slots.pool);
        }
        if self.len > self.tables.len() * MERGE_ENTRIES / 2 {
            return false;
        }
        for _ in 0..self.tables.len().min(256) {
            self.shrink_at = (self.shrink_at + 1) % self.tables.len();
            let (number, low) = (self.shrink_at, &self.tables[self.shrink_at]);
            let Some(twin) = self.number_at(low.start + low.span).filter(|_| low.start & low.span == 0) else {
                continue;
            };
            let high = &self.tables[twin];
            if high.span != low.span || low.entries.count() + high.entries.count() > MERGE_ENTRIES {
                continue;
            }
            let mut entries: Entries = high.entries.iter().collect();
            entries.extend(self.tables[number].entries.drain());
            self.tables[number].span *= 2;
            self.point_at(number);
            slots.pool.give([self.tables.swap_remove(twin).entries.into_page()]);
            if twin < self.tables.len() {
                self.point_at(twin);
            }
            self.refill(&entries, slots, hasher);
            return true;
        }
        false
    }

    pub fn clear(&mut self, pool: &Pool) {
        if !self.tables.is_empty() {
            pool.give(std::mem::take(self).tables.into_iter().map(|table| table.entries.into_page()));
        }
    }

    /// The entries of the table that covers `position`, and the positions that it covers.
    pub fn table_at(&self, position: u64) -> (Entries, std::ops::Range<u64>) {
        match self.number_at(position).map(|number| &self.tables[number]) {
            Some(table) => (table.entries.iter().collect(), table.start..table.start + table.span),
            None => (Entries::new(), 0..POSITIONS),
        }
    }
}

pub type Entries = SmallVec<[u32; PageTable::CAPACITY]>;

/// Goes through entries while loading the items a little ahead.
pub fn with_prefetch<'a>(entries: &'a [u32], slots: &'a Slots) -> impl Iterator<Item = Slot> + 'a {
    entries.iter().enumerate().map(|(at, &entry)| {
        if let Some(&ahead) = entries.get(at + 16) {
            slots.prefetch_head(Slot(ahead));
        }
        Slot(entry)
    })
}
