//! A table of items with their extents, and keeping that table the right size.

use arrayvec::ArrayVec;
use smallvec::SmallVec;

use super::untimed::{RUN_BUCKETS, UntimedRuns};
use crate::store::item::{Extents, Header, Item};
use crate::store::key::{Hasher, KeyId};
use crate::store::memory::{Allocator, MemoryUse};
use crate::sys::prefetch::{Span, prefetch};
use crate::sys::slot::Slot;
use crate::sys::table::{Bucket, MIN_BUCKETS, Table};

/// How many items are on their way from memory while one is looked at.
const ITEMS_AHEAD: usize = 16;

/// How many runs of buckets are read together, and the most buckets in those.
const PART_RUNS: usize = 4;
const PART_BUCKETS: usize = PART_RUNS * RUN_BUCKETS;
const _: () = assert!(RUN_BUCKETS <= u32::BITS as usize);

/// What a shard held when it was flushed.
pub struct ShardContents {
    table: Table,
    extents: Extents,
}

impl ShardContents {
    pub(super) fn new(table: Table, extents: Extents) -> Self {
        Self { table, extents }
    }

    pub(super) fn into_parts(self) -> (Table, Extents) {
        (self.table, self.extents)
    }

    /// See [`visit_items`].
    pub fn visit_items(&mut self, visit: impl FnMut(Item) -> Option<Header>) -> bool {
        visit_items(&mut self.table, &self.extents, visit)
    }

    /// Frees the table and the items' own slots, and returns what is left.
    pub fn free(mut self, allocator: &mut Allocator) -> Extents {
        self.table.drain().for_each(|slot| allocator.free(slot));
        free_table(self.table, allocator);
        self.extents
    }
}

/// Shows each item, and gives it the header that `visit` returns. Stops if that is `None`. Returns whether it reached
/// the end.
pub(super) fn visit_items(table: &mut Table, extents: &Extents, mut visit: impl FnMut(Item) -> Option<Header>) -> bool {
    let mut buckets = SmallVec::<[Bucket; 1024]>::new();
    table.prefetch();
    buckets.extend(table.used_buckets().filter_map(|index| table.bucket(index)));
    buckets.iter().take(ITEMS_AHEAD).for_each(|bucket| bucket.span().prefetch_head());
    buckets.iter().enumerate().all(|(at, &bucket)| {
        buckets.get(at + ITEMS_AHEAD).into_iter().for_each(|ahead| ahead.span().prefetch_head());
        let mut slot = table.at(bucket);
        let old = Header::read(&slot);
        visit(Item::new(&slot, extents)).map(|new| (new != old).then(|| new.write(&mut slot))).is_some()
    })
}

/// Shows the items in one of so many `parts` of the table, and gives each the header that `visit` returns. It passes
/// over the `skipped` runs.
#[inline(always)]
pub(super) fn visit_part(
    table: &mut Table,
    extents: &Extents,
    (part, parts): (usize, usize),
    skipped: UntimedRuns,
    mut visit: impl FnMut(Item, Bucket) -> Header,
) {
    // A part is a few runs of buckets. One run would be crowded before its turn, and single buckets would take
    // every line of the table.
    let run = (table.buckets() / parts / PART_RUNS).clamp(1, RUN_BUCKETS);
    for first in (part * run..table.buckets()).step_by(PART_RUNS * parts * run) {
        let starts = (first..table.buckets()).step_by(parts * run).take(PART_RUNS);
        let runs = starts.filter(|&start| !skipped.contains(start)).map(|start| start..start + run);
        runs.clone().for_each(|run| table.prefetch_buckets(run));
        let mut buckets = ArrayVec::<Bucket, PART_BUCKETS>::new();
        for run in runs {
            // Half of the buckets are empty, so a branch for each could not be foreseen.
            let mut used = run.clone().rev().fold(0_u32, |used, index| used << 1 | u32::from(table.is_used(index)));
            while used != 0 {
                buckets.extend(table.bucket(run.start + used.trailing_zeros() as usize));
                used &= used - 1;
            }
        }
        buckets.iter().for_each(|bucket| prefetch(std::ptr::without_provenance(bucket.span().address)));
        for bucket in buckets {
            let mut slot = table.at(bucket);
            let new = visit(Item::new(&slot, extents), bucket);
            if new != Header::read(&slot) {
                new.write(&mut slot);
            }
        }
    }
}

/// The size of table that leaves `len` entries room to come and go.
pub(super) fn buckets_for(len: usize) -> usize {
    ((len + 1) * 10).div_ceil(7).next_power_of_two().max(MIN_BUCKETS)
}

/// Whether the table should shrink. A small one's count wavers more, so it is given more leeway.
#[inline(always)]
pub(super) fn is_sparse(table: &Table) -> bool {
    (table.len() + 2) * 10 < table.buckets() * 3 && table.buckets() > MIN_BUCKETS
}

/// A table beyond the size of a page, which only a shard that cannot split needs, is on the process's heap.
pub(super) fn new_table(buckets: usize, allocator: &mut Allocator) -> Table {
    let memory = allocator.allocate_table(Table::bytes_for(buckets));
    if memory.is_none() {
        allocator.charge(Table::bytes_for(buckets) as isize, MemoryUse::Index);
    }
    Table::new(buckets, memory)
}

/// The table must be empty.
pub(super) fn free_table(table: Table, allocator: &mut Allocator) {
    assert_eq!(table.len(), 0, "a table's slots are freed before it is");
    match (table.buckets(), table.into_memory()) {
        (_, Some(memory)) => allocator.free_table(memory),
        (0, None) => {}
        (buckets, None) => allocator.charge(-(Table::bytes_for(buckets) as isize), MemoryUse::Index),
    }
}

/// Empties a table, and calls `place` with each slot and its key's id.
pub(super) fn drain_with_ids(table: &mut Table, hasher: &Hasher, mut place: impl FnMut(KeyId, Slot)) {
    let mut ahead = table.iter().map(Slot::span);
    ahead.by_ref().take(ITEMS_AHEAD).for_each(Span::prefetch_head);
    let id_of = |slot: &Slot| {
        ahead.next().into_iter().for_each(Span::prefetch_head);
        Header::read(slot).id(slot, hasher)
    };
    let ids: SmallVec<[KeyId; 1024]> = table.iter().map(id_of).collect();
    drop(ahead);
    ids.into_iter().zip(table.drain()).for_each(|(id, slot)| place(id, slot));
}
