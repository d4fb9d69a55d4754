//! A hashbrown table that lives in one arena page, so that the index shares the items' memory limit and huge pages.

use std::alloc::Layout;
use std::cell::Cell;
use std::ptr::NonNull;

use allocator_api2::alloc::{AllocError, Allocator};
use hashbrown::HashTable;

use super::arena::{PAGE_BYTES, Page};
use super::prefetch::prefetch;

const BUCKETS: usize = 4096;

/// Lends one page, once. A table that tried to grow would get an allocation error.
struct OnePage {
    address: NonNull<u8>,
    lent: Cell<bool>,
}

// SAFETY: the address is that of a `Page`, which is `Send` and moves with this allocator.
unsafe impl Send for OnePage {}

// SAFETY: the one block handed out fits the layout, and stays valid while the allocator lives,
// because `PageTable` keeps the page until the table and its allocator are dropped.
unsafe impl Allocator for OnePage {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        if layout.size() > PAGE_BYTES || layout.align() > 64 || self.lent.replace(true) {
            return Err(AllocError);
        }
        Ok(NonNull::slice_from_raw_parts(self.address, layout.size()))
    }

    unsafe fn deallocate(&self, _: NonNull<u8>, _: Layout) {}
}

pub struct PageTable {
    // Declared first, so dropped before the page that it lives in.
    table: HashTable<u32, OnePage>,
    page: Page,
}

impl PageTable {
    pub const CAPACITY: usize = BUCKETS / 8 * 7;

    pub fn new(page: Page) -> Self {
        let allocator = OnePage { address: page.address(), lent: Cell::new(false) };
        Self { table: HashTable::with_capacity_in(Self::CAPACITY, allocator), page }
    }

    pub fn into_page(self) -> Page {
        drop(self.table);
        self.page
    }

    pub fn count(&self) -> usize {
        self.table.len()
    }

    /// Whether entries and tombstones have used up the room, so that `insert` may not be called.
    #[inline]
    pub fn is_exhausted(&self) -> bool {
        self.table.len() == self.table.capacity()
    }

    pub fn address(&self) -> usize {
        self.page.address().addr().get()
    }

    /// Starts loading what a probe for `hash` reads in the table at `address`: 16 control bytes, and their entries,
    /// which hashbrown keeps in reverse below them. Were that to change, this would only fetch the wrong lines.
    #[inline(always)]
    pub fn prefetch_at(address: usize, hash: u64) {
        let bucket = hash as usize % BUCKETS;
        let control = std::ptr::without_provenance::<u8>(address + BUCKETS * size_of::<u32>());
        let entry = control.wrapping_sub((bucket + 1) * size_of::<u32>());
        prefetch(control.wrapping_add(bucket));
        prefetch(control.wrapping_add(bucket + 15));
        prefetch(entry);
        prefetch(entry.wrapping_sub(7 * size_of::<u32>()));
    }

    /// The entries that may be for `hash`.
    #[inline(always)]
    pub fn candidates(&self, hash: u64) -> impl Iterator<Item = u32> {
        self.table.iter_hash(hash).copied()
    }

    #[inline]
    pub fn insert(&mut self, hash: u64, entry: u32) {
        self.table.insert_unique(hash, entry, |_| unreachable!("an exhausted table is rebuilt first"));
    }

    #[inline]
    pub fn replace(&mut self, hash: u64, old: u32, new: u32) -> bool {
        self.table.find_mut(hash, |entry| *entry == old).map(|entry| *entry = new).is_some()
    }

    #[inline]
    pub fn remove(&mut self, hash: u64, old: u32) -> bool {
        self.table.find_entry(hash, |entry| *entry == old).map(|entry| entry.remove()).is_ok()
    }

    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.table.iter().copied()
    }

    /// Empties the table and clears its tombstones.
    pub fn drain(&mut self) -> impl Iterator<Item = u32> {
        self.table.drain()
    }
}
