//! A hashbrown table of slots that lives in a slot itself, so that the index shares the items' memory limit and
//! huge pages.

use std::alloc::Layout;
use std::cell::Cell;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use allocator_api2::alloc::{AllocError, Allocator, Global};
use hashbrown::HashTable;

use super::prefetch::{Intent, Span, opaque, peek, prefetch};
use super::slot::{Slot, SlotNumber};

const ENTRY_BYTES: usize = size_of::<Slot>();
/// How many control bytes hashbrown reads at a time, at most.
const GROUP_BYTES: usize = 16;
pub const MIN_BUCKETS: usize = 16;

/// Lends the table's slot, once, or else the heap's memory. A table that tried to grow would get an error.
struct SlotAllocator(Cell<Backing>);

/// The address of a slot, or one of these constants.
type Backing = *mut u8;
const HEAP: Backing = std::ptr::null_mut();
const SPENT: Backing = std::ptr::without_provenance_mut(1);

// SAFETY: the address is that of a `Slot`, which is `Send` and moves with this allocator.
unsafe impl Send for SlotAllocator {}

// SAFETY: a block from the heap goes back to the heap. The block in a slot is handed out once, and only for a layout
// within the slot's length and within the alignment that `Table::new` has checked. It stays valid while the allocator
// lives: `Table` keeps the slot, and makes no reference to its bytes, until the table and its allocator are dropped.
unsafe impl Allocator for SlotAllocator {
    fn allocate(&self, layout: Layout) -> Result<NonNull<[u8]>, AllocError> {
        match self.0.get() {
            HEAP => Global.allocate(layout),
            SPENT => Err(AllocError),
            address => {
                self.0.set(SPENT);
                // SAFETY: `Table::new` has just written the slot's length at its start, which is aligned.
                let len = unsafe { address.cast::<usize>().read() };
                let fits = layout.size() <= len && layout.align() <= GROUP_BYTES;
                let start = NonNull::new(address).filter(|_| fits).ok_or(AllocError)?;
                Ok(NonNull::slice_from_raw_parts(start, layout.size()))
            }
        }
    }

    unsafe fn deallocate(&self, address: NonNull<u8>, layout: Layout) {
        if self.0.get() == HEAP {
            // SAFETY: the caller passes a block of ours, and ours all came from the heap.
            unsafe { Global.deallocate(address, layout) }
        }
    }
}

/// It never grows by itself. Dropping it loses its slots, so callers drain it and take its memory back.
#[repr(C)]
pub struct Table {
    entries: HashTable<Slot, SlotAllocator>,
    memory: Option<Slot>,
}

impl Default for Table {
    fn default() -> Self {
        Self { entries: HashTable::new_in(SlotAllocator(Cell::new(SPENT))), memory: None }
    }
}

impl Table {
    /// The memory that a table of this many buckets takes.
    pub const fn bytes_for(buckets: usize) -> usize {
        buckets * (ENTRY_BYTES + 1) + GROUP_BYTES
    }

    const fn capacity_of(buckets: usize) -> usize {
        buckets / 8 * 7
    }

    /// `buckets` is a power of two from [`MIN_BUCKETS`] on. Without `memory`, the table is on the heap.
    pub fn new(buckets: usize, mut memory: Option<Slot>) -> Self {
        let backing = memory.as_mut().map_or(HEAP, |slot| {
            let len = slot.len();
            slot[..size_of::<usize>()].copy_from_slice(&len.to_ne_bytes());
            assert!(slot.as_ptr().addr().is_multiple_of(GROUP_BYTES) && len >= Self::bytes_for(buckets));
            slot.bytes().as_ptr().cast()
        });
        let entries = HashTable::with_capacity_in(Self::capacity_of(buckets), SlotAllocator(Cell::new(backing)));
        assert_eq!(entries.num_buckets(), buckets);
        Self { entries, memory }
    }

    pub fn into_memory(self) -> Option<Slot> {
        drop(self.entries);
        self.memory
    }

    #[inline(always)]
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Zero for a table with no memory.
    #[inline]
    pub fn buckets(&self) -> usize {
        self.entries.num_buckets() & !1
    }

    /// Whether entries and tombstones have used up the room, so that `insert` may not be called.
    #[inline(always)]
    pub fn is_exhausted(&self) -> bool {
        self.entries.len() == self.entries.capacity()
    }

    /// The first slot for `hash` that `is_it`.
    #[inline(always)]
    pub fn find(&self, hash: u64, mut is_it: impl FnMut(&Slot) -> bool) -> Option<Bucket> {
        // hashbrown's own `find` takes a closure that is not inlined.
        for index in self.entries.iter_hash_buckets(hash) {
            // SAFETY: the iterator gives only buckets that are in use.
            let slot = unsafe { self.entries.get_bucket_unchecked(index) };
            if is_it(slot) {
                return Some(Bucket { index, span: slot.span() });
            }
        }
        None
    }

    /// `None` if that bucket is empty.
    #[inline(always)]
    pub fn bucket(&self, index: usize) -> Option<Bucket> {
        self.entries.get_bucket(index).map(|slot| Bucket { index, span: slot.span() })
    }

    /// The bytes of the slot in a bucket, if it is still there.
    ///
    /// The way from a table to a slot's bytes is a long chain of loads. Here that only decides a branch, and the
    /// address comes from the bucket, so the processor can go on without waiting for it.
    #[inline(always)]
    fn verify(&self, bucket: Bucket) -> Option<NonNull<[u8]>> {
        let Span { address, len } = bucket.span;
        let start = NonNull::new(std::ptr::with_exposed_provenance_mut(opaque(address)))?;
        let len_as_given = opaque(len);
        (self.entries.get_bucket(bucket.index)?.span() == bucket.span)
            .then(|| NonNull::slice_from_raw_parts(start, len_as_given))
    }

    #[inline(always)]
    pub fn get(&self, bucket: Bucket) -> Option<&[u8]> {
        // SAFETY: these are the bytes of a slot in this table, which is borrowed for as long as they are.
        self.verify(bucket).map(|bytes| unsafe { bytes.as_ref() })
    }

    /// Panics if the table has changed since the bucket was found.
    #[inline(always)]
    pub fn at(&mut self, bucket: Bucket) -> Occupied<'_> {
        let bytes = self.verify(bucket).expect("the bucket is as it was found");
        Occupied { table: self, bucket: bucket.index, bytes }
    }

    /// The slot in the bucket that was guessed if that `is_it`, and otherwise the one in the bucket that `search` finds.
    #[inline(always)]
    pub fn guessed_or(
        &mut self,
        guess: Bucket,
        is_it: impl FnOnce(&[u8]) -> bool,
        search: impl FnOnce(&Self) -> Option<usize>,
    ) -> Option<Occupied<'_>> {
        let (bucket, bytes) = match self.verify(guess) {
            // SAFETY: as in `get`.
            Some(bytes) if is_it(unsafe { bytes.as_ref() }) => (guess.index, bytes),
            _ => {
                let index = search(self)?;
                (index, self.entries.get_bucket(index)?.bytes())
            }
        };
        Some(Occupied { table: self, bucket, bytes })
    }

    #[inline(always)]
    pub fn insert(&mut self, hash: u64, slot: Slot) -> Bucket {
        let span = slot.span();
        let entry = self.entries.insert_unique(hash, slot, |_| unreachable!("an exhausted table is rebuilt first"));
        Bucket { index: entry.bucket_index(), span }
    }

    /// Starts loading all of it.
    pub fn prefetch(&self) {
        self.memory.iter().for_each(|slot| slot.span().prefetch(Intent::Read));
    }

    /// Starts loading some buckets' control bytes and entries.
    #[inline]
    pub fn prefetch_buckets(&self, buckets: Range<usize>) {
        let Some(memory) = &self.memory else { return };
        let control = memory.span().address + self.buckets() * ENTRY_BYTES;
        Span { address: control + buckets.start, len: buckets.len() }.prefetch(Intent::Write);
        Span { address: control - buckets.end * ENTRY_BYTES, len: buckets.len() * ENTRY_BYTES }.prefetch(Intent::Read);
    }

    #[inline(always)]
    pub fn is_used(&self, index: usize) -> bool {
        self.entries.get_bucket(index).is_some()
    }

    /// The buckets that are in use.
    pub fn used_buckets(&self) -> impl Iterator<Item = usize> {
        self.entries.iter_buckets()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Slot> + Clone {
        self.entries.iter()
    }

    pub fn drain(&mut self) -> impl Iterator<Item = Slot> {
        self.entries.drain()
    }
}

/// A place in a table, and where its slot's bytes are. It is checked whenever it is used.
#[derive(Clone, Copy, Default)]
pub struct Bucket {
    index: usize,
    span: Span,
}

impl Bucket {
    #[inline(always)]
    pub fn index(self) -> usize {
        self.index
    }

    #[inline(always)]
    pub fn span(self) -> Span {
        self.span
    }
}

/// A slot in a table, whose address is already worked out.
pub struct Occupied<'t> {
    table: &'t mut Table,
    bucket: usize,
    /// Those of the slot in `bucket`.
    bytes: NonNull<[u8]>,
}

impl<'t> Occupied<'t> {
    #[inline(always)]
    pub fn into_bytes(self) -> &'t [u8] {
        // SAFETY: as in `deref`; the table stays borrowed for as long as the result lives.
        unsafe { self.bytes.as_ref() }
    }

    #[inline(always)]
    pub fn index(&self) -> usize {
        self.bucket
    }

    pub fn table(&self) -> &Table {
        self.table
    }

    #[inline]
    pub fn replace(&mut self, slot: Slot) -> Slot {
        self.bytes = slot.bytes();
        std::mem::replace(self.table.entries.get_bucket_mut(self.bucket).expect("the bucket is in use"), slot)
    }

    /// Also gives the table back.
    #[inline]
    pub fn remove(self) -> (Slot, &'t mut Table) {
        let slot = self.table.entries.get_bucket_entry(self.bucket).ok().expect("the bucket is in use").remove().0;
        (slot, self.table)
    }
}

impl Deref for Occupied<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        // SAFETY: the slot that owns these bytes is in the table, which nobody else can reach while we borrow it.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Occupied<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { self.bytes.as_mut() }
    }
}

/// Tells threads that do not hold a table's lock where it is, so that they can prefetch what a lookup will read.
///
/// They rely on hashbrown's layout: the entries in reverse, then a control byte for each. Were that to change, or the
/// table to move meanwhile, they would only fetch the wrong lines.
#[derive(Default)]
pub struct TableHint(AtomicUsize);

/// The bits of a hint above the address of the control bytes hold the logarithm of the number of buckets.
const ADDRESS_BITS: u32 = 56;
/// A one in each byte.
const ONES: u64 = u64::MAX / 255;

impl TableHint {
    pub fn publish(&self, table: &Table) {
        let control = table.memory.as_ref().map(|slot| slot.bytes().as_ptr().expose_provenance());
        let control = control.map_or(0, |start| start + table.buckets() * ENTRY_BYTES);
        self.0.store(control | (table.entries.num_buckets().ilog2() as usize) << ADDRESS_BITS, Relaxed);
    }

    /// Whether the table has no memory, and so no entries.
    #[inline]
    pub fn is_unallocated(&self) -> bool {
        self.0.load(Relaxed) == 0
    }

    /// Some address within the table's memory, or zero.
    #[inline]
    pub fn address(&self) -> usize {
        self.0.load(Relaxed) % (1 << ADDRESS_BITS)
    }

    #[inline]
    pub fn buckets(&self) -> usize {
        1 << (self.0.load(Relaxed) >> ADDRESS_BITS)
    }

    /// Starts loading the first group that a probe for `hash` reads. The `intent` is for its control bytes.
    #[inline(always)]
    pub fn prefetch(&self, hash: u64, intent: Intent) -> Option<Probe> {
        let word = self.0.load(Relaxed);
        let (control, mask) = (word % (1 << ADDRESS_BITS), (1 << (word >> ADDRESS_BITS)) - 1);
        if control == 0 {
            return None;
        }
        let bucket = hash as usize & mask;
        let entry = control - (bucket + 1) * ENTRY_BYTES;
        intent.prefetch(control + bucket);
        for address in [control + bucket + GROUP_BYTES - 1, entry + 4, entry - 7 * ENTRY_BYTES] {
            prefetch(std::ptr::without_provenance(address));
        }
        Some(Probe { control, mask: mask as u16, bucket: bucket as u16, tag: (hash >> 57) as u8 })
    }
}

/// A lookup whose first group is on its way.
#[derive(Clone, Copy)]
pub struct Probe {
    control: usize,
    mask: u16,
    bucket: u16,
    tag: u8,
}

impl Probe {
    /// Loads what adding an entry writes: the group's first free bucket. Taking the next lock has to wait for any write
    /// that misses the cache.
    #[inline(always)]
    pub fn prefetch_to_insert(self) {
        let bucket = self.first(|word| word & ONES << 7).unwrap_or(self.bucket.into());
        Intent::Write.prefetch(self.control + bucket);
        Span { address: self.entry(bucket), len: ENTRY_BYTES }.prefetch_ends(Intent::Write);
    }

    /// As [`Self::prefetch_to_insert`], for removing an entry. That reads a group on either side of it.
    #[inline(always)]
    pub fn prefetch_to_remove(self, bucket: Bucket) {
        let control = self.control + bucket.index;
        Intent::Write.prefetch(control);
        Span { address: control - GROUP_BYTES, len: 2 * GROUP_BYTES }.prefetch_ends(Intent::Read);
    }

    #[inline(always)]
    fn entry(self, bucket: usize) -> usize {
        self.control - (bucket + 1) * ENTRY_BYTES
    }

    /// The group's first bucket whose control byte gets its top bit from `pick`, which is given eight at a time.
    #[inline(always)]
    fn first(self, pick: impl Fn(u64) -> u64) -> Option<usize> {
        let group = self.control + usize::from(self.bucket);
        // SAFETY: a hint is published only for a table in a slot, whose control bytes run on for a whole group past its
        // last bucket. The table may be gone, but regions stay mapped.
        let picked = |offset: usize| u128::from(pick(u64::from_le(unsafe { peek(group + offset) })));
        let picked = picked(0) | picked(8) << 64;
        (picked != 0)
            .then(|| (usize::from(self.bucket) + picked.trailing_zeros() as usize / 8) & usize::from(self.mask))
    }

    /// What the lookup will probably find.
    #[inline(always)]
    pub fn guess(self) -> Option<Bucket> {
        let bucket = self.first(|word| {
            let differences = word ^ (ONES * u64::from(self.tag));
            differences.wrapping_sub(ONES) & !differences & ONES << 7
        })?;
        // SAFETY: as in `first`, for one of the table's entries and the three bytes after it.
        let entry = unsafe { peek(self.entry(bucket)) };
        Some(Bucket { index: bucket, span: SlotNumber::from_word(entry).span()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::arena::Page;
    use crate::sys::slot::SlotPage;

    #[test]
    fn a_hint_leads_to_what_hashbrown_finds() {
        let page = |slot_bytes| SlotPage::new(Page::take().unwrap(), slot_bytes, 0);
        let (mut items, mut random) = (page(24), fastrand::Rng::with_seed(1));
        let (mut table, hint) = (Table::new(1024, page(Table::bytes_for(1024)).take()), TableHint::default());
        assert!(hint.is_unallocated());
        hint.publish(&table);
        let insert = |_| {
            let (hash, slot) = (random.u64(..), items.take().unwrap());
            (hash, table.insert(hash, slot).span)
        };
        let entries: Vec<_> = (0..600).map(insert).collect();
        let right = entries.iter().filter(|&&(hash, span)| {
            let guess = hint.prefetch(hash, Intent::Read).unwrap().guess();
            guess.is_some_and(|guess| guess.span == span && table.get(guess).is_some())
        });
        assert!(right.count() > 580);
    }
}
