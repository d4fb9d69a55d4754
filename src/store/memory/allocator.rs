//! One worker's memory: a few free slots of each class, and the reservation for its next write.
//!
//! Allocating never fails. A write first asks [`Allocator::admit`], which either reserves its cost or refuses it.

use std::sync::Arc;

use super::classes::{CLASS_BYTES, CLASSES, MAX_SLOT_BYTES, MIN_SLOT_BYTES, class_of, table_class_of};
use super::heap::Heap;
use super::pool::{PAGE_COST, Pool, WhenFull};
use super::segment::Segment;
use crate::store::count::WorkerCount;
use crate::sys::slot::Slot;

const MAX_CACHED_SLOTS: usize = 128;
/// The cache of the favoured class may hold at least this much.
const FAVOURED_BYTES: usize = 16 << 10;
/// How many of a value's bytes a page is sure to hold, with the records that are kept about them.
const USEFUL_PAGE_BYTES: usize = 6 * 4096 * 127 / 128;

/// The write does not fit under the memory limit, and nothing was changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NoRoom;

/// What memory other than the items' slots is for.
#[derive(Clone, Copy)]
pub enum MemoryUse {
    Index,
    /// The lists of large items' blocks.
    Extents,
    /// Dictionaries, their samples, and zstd's contexts.
    Compression,
}

const MEMORY_USES: usize = MemoryUse::Compression as usize + 1;

/// One worker's share of what is in use.
pub struct MemoryCounts {
    /// Slots, by class.
    pub items: [WorkerCount; CLASSES],
    pub blocks: [WorkerCount; CLASSES],
    pub segments: WorkerCount,
    /// The bytes of the slots that hold the index's tables.
    pub table_bytes: WorkerCount,
    /// Bytes on the process's heap, by [`MemoryUse`].
    pub heap_bytes: [WorkerCount; MEMORY_USES],
}

impl Default for MemoryCounts {
    fn default() -> Self {
        let zeros = || std::array::from_fn(|_| WorkerCount::default());
        let (segments, table_bytes, heap_bytes) = Default::default();
        Self { items: zeros(), blocks: zeros(), segments, table_bytes, heap_bytes }
    }
}

/// What the running command has reserved and taken.
#[derive(Default)]
struct Reservation {
    /// Pages claimed from the pool and not yet taken.
    claimed: usize,
    /// As `claimed`, beyond the limit, and only for a value that replaces another.
    lent: usize,
    /// The pages that it has taken less those that it has freed, and the most that this has been.
    taken: usize,
    most_taken: usize,
    /// Pages for which there was no surplus.
    overdrawn: usize,
    /// Memory that an undo log holds, and that comes free when the transaction commits.
    retained_bytes: usize,
    /// The pages that a refused write wanted beyond `most_taken`.
    refused: usize,
    has_used_claim: bool,
}

/// What a command did with memory, in pages.
pub struct Spending {
    pub taken: usize,
    pub refused: usize,
    /// Whether it had a write too large to go without a claim.
    pub has_used_claim: bool,
}

impl Reservation {
    fn take_page(&mut self, pool: &Pool) -> bool {
        self.taken += 1;
        self.most_taken = self.most_taken.max(self.taken);
        if self.claimed > 0 {
            self.claimed -= 1;
        } else if self.lent > 0 {
            self.lent -= 1;
        } else if !pool.claim(1) {
            pool.overdraw(1);
            self.overdrawn += 1;
        }
        true
    }

    /// A command that frees what it took may take that again, so its claim need cover only its peak.
    fn take_back(&mut self, pages: usize, pool: &Pool) {
        let pages = pages.min(self.taken);
        let repaid = pages.min(self.overdrawn);
        (self.taken, self.overdrawn) = (self.taken - pages, self.overdrawn - repaid);
        if self.has_used_claim && pages > repaid {
            self.claimed += pool.claim_some(pages - repaid);
        }
    }

    fn refuse(&mut self, pages: usize) -> Result<(), NoRoom> {
        self.refused = (self.taken + pages).saturating_sub(self.most_taken).max(1);
        Err(NoRoom)
    }
}

fn pages_for(bytes: usize) -> usize {
    bytes / USEFUL_PAGE_BYTES + 1
}

fn cache_limit(class: usize, bytes: usize) -> u8 {
    (bytes / usize::from(CLASS_BYTES[class])).clamp(2, MAX_CACHED_SLOTS) as u8
}

pub struct Allocator {
    heap: Arc<Heap>,
    counts: Arc<MemoryCounts>,
    caches: [Vec<Slot>; CLASSES],
    cache_limits: [u8; CLASSES],
    /// The class that last ran out, whose cache has room for all the victims of a step of eviction.
    favoured: usize,
    /// A bit for each class whose cache has run out.
    exhausted: u64,
    reservation: Reservation,
    /// What a command may take without a claim.
    small_write_bytes: usize,
    /// Set inside a write whose whole cost is already reserved.
    is_admitted: bool,
    /// Whether the running command has done anything that [`Self::end_command`] must see to.
    is_unsettled: bool,
    /// Memory on the process's heap that the pool has yet to be charged for.
    uncharged_bytes: isize,
    when_full: WhenFull,
}

impl Allocator {
    pub fn new(heap: Arc<Heap>, counts: Arc<MemoryCounts>) -> Self {
        let mut allocator = Self {
            when_full: heap.pool().when_full(),
            heap,
            counts,
            caches: std::array::from_fn(|_| Vec::with_capacity(MAX_CACHED_SLOTS)),
            cache_limits: [0; CLASSES],
            favoured: 0,
            exhausted: 0,
            reservation: Reservation::default(),
            small_write_bytes: 0,
            is_admitted: false,
            is_unsettled: false,
            uncharged_bytes: 0,
        };
        allocator.follow_limit();
        allocator
    }

    /// Fits the caches and the size of a small write to the memory limit, and to what happens at it.
    pub fn follow_limit(&mut self) {
        self.when_full = self.pool().when_full();
        self.cache_limits = std::array::from_fn(|class| cache_limit(class, self.pool().cache_bytes()));
        self.small_write_bytes = self.pool().small_write_pages() * PAGE_COST;
    }

    #[inline]
    pub fn pool(&self) -> &Pool {
        self.heap.pool()
    }

    #[inline(always)]
    pub fn when_full(&self) -> WhenFull {
        self.when_full
    }

    // Admission.

    /// A write of fewer bytes than this needs no claim. It is 0 in a cache that may refuse writes.
    #[inline(always)]
    pub fn small_write_bytes(&self) -> usize {
        self.small_write_bytes
    }

    /// Reserves memory for a write of `bytes`, or refuses it.
    #[inline(always)]
    pub fn admit(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let is_small = bytes + self.reservation.overdrawn * PAGE_COST < self.small_write_bytes;
        if is_small || self.is_admitted { Ok(()) } else { self.claim_for(bytes) }
    }

    /// As [`Self::admit`], in a transaction whose undo log will keep the `replaced_bytes` that the write does away with.
    #[inline(always)]
    pub fn admit_replacing(&mut self, bytes: usize, replaced_bytes: usize) -> Result<(), NoRoom> {
        let may_borrow = replaced_bytes > 0 && self.when_full.may_refuse() && !self.is_admitted;
        if may_borrow { self.borrow_to_replace(bytes, replaced_bytes) } else { self.admit(bytes) }
    }

    /// As [`Self::admit`], but a cache that cannot evict lends it the room.
    #[inline(always)]
    pub fn admit_rearranging(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let missing = pages_for(bytes).saturating_sub(self.reservation.claimed);
        if self.when_full == WhenFull::Refuse && missing > 0 && self.pool().lend_a_little(missing) {
            self.reservation.lent += missing;
            self.is_unsettled = true;
            return Ok(());
        }
        self.admit(bytes)
    }

    fn borrow_to_replace(&mut self, bytes: usize, replaced_bytes: usize) -> Result<(), NoRoom> {
        if bytes > replaced_bytes {
            self.admit(bytes - replaced_bytes)?;
        }
        let missing = pages_for(bytes).saturating_sub(self.reservation.claimed + self.reservation.lent);
        self.is_unsettled = true;
        if missing == 0 || self.pool().claim(missing) {
            self.reservation.claimed += missing;
        } else if self.pool().lend(missing) {
            self.reservation.lent += missing;
            self.reservation.overdrawn += missing;
        } else {
            return self.reservation.refuse(pages_for(bytes));
        }
        Ok(())
    }

    fn claim_for(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let pages = pages_for(bytes);
        self.reservation.has_used_claim = true;
        self.is_unsettled |= pages > 1 || self.when_full == WhenFull::Evict;
        let missing = pages.saturating_sub(self.reservation.claimed);
        if missing > 0 && (self.pool().claim(missing) || self.borrow(missing)) {
            (self.reservation.claimed, self.is_unsettled) = (pages, true);
        } else if missing > 0 {
            self.is_unsettled = true;
            return self.reservation.refuse(pages);
        }
        Ok(())
    }

    /// Claims pages on credit.
    fn borrow(&mut self, pages: usize) -> bool {
        let is_lent = self.reservation.overdrawn + pages <= self.credit_pages() && self.pool().lend(pages);
        self.reservation.overdrawn += if is_lent { pages } else { 0 };
        is_lent
    }

    /// A cache that cannot evict lets a transaction reuse the memory of what it has replaced, up to a point.
    fn credit_pages(&self) -> usize {
        match self.when_full {
            WhenFull::Evict => 0,
            WhenFull::EvictExpiring | WhenFull::Refuse => {
                (self.reservation.retained_bytes / PAGE_COST).min(self.pool().most_lent_pages())
            }
        }
    }

    /// Between the commands of a transaction, refuses to go on if it has taken more than it may. Undo logs and small
    /// changes ask for no room.
    #[inline]
    pub fn admit_next_command(&mut self) -> Result<(), NoRoom> {
        let overdrawn = self.reservation.overdrawn;
        // Slots do not fill their pages to the last byte.
        let credit = || (self.credit_pages() / 8 + self.credit_pages()).min(self.pool().most_lent_pages());
        if overdrawn > 0 && overdrawn > self.small_write_bytes / PAGE_COST + credit() + 4 {
            return self.reservation.refuse(1);
        }
        Ok(())
    }

    /// Admits every write until it is set back. Returns the old setting.
    pub fn set_admitted(&mut self, is_admitted: bool) -> bool {
        std::mem::replace(&mut self.is_admitted, is_admitted)
    }

    pub fn retain(&mut self, bytes: usize) {
        self.reservation.retained_bytes = self.reservation.retained_bytes.saturating_add(bytes);
        self.is_unsettled = true;
    }

    #[inline(always)]
    pub fn has_refused(&self) -> bool {
        self.reservation.refused != 0
    }

    #[inline(always)]
    pub fn is_unsettled(&self) -> bool {
        self.is_unsettled
    }

    pub fn end_command(&mut self) -> Spending {
        let Reservation { claimed, lent, most_taken: taken, refused, has_used_claim, .. } = self.reservation;
        if lent > 0 {
            self.pool().unclaim(lent);
        }
        (self.reservation, self.is_unsettled) = (Reservation { claimed, ..Reservation::default() }, false);
        Spending { taken, refused, has_used_claim }
    }

    pub fn claimed_pages(&self) -> usize {
        self.reservation.claimed
    }

    /// Adds whatever surplus there is to the claim, until that is `pages`. Returns whether it is.
    pub fn gather(&mut self, pages: usize) -> bool {
        self.reservation.claimed += self.pool().claim_some(pages.saturating_sub(self.reservation.claimed));
        self.reservation.claimed >= pages
    }

    /// Makes the claim `pages`, even beyond the limit.
    pub fn force_claim(&mut self, pages: usize) {
        self.pool().overdraw(pages.saturating_sub(self.reservation.claimed));
        self.reservation.claimed = self.reservation.claimed.max(pages);
    }

    /// Gives back all of the claim but `kept` pages.
    pub fn release_claim(&mut self, kept: usize) {
        if self.reservation.claimed > kept {
            self.pool().unclaim(self.reservation.claimed - kept);
            self.reservation.claimed = kept;
        }
    }

    // Items and blocks.

    /// Whether `bytes` may stay in a slot of `slot_bytes`. The slack spares a value that wavers in size a move each time.
    #[inline(always)]
    pub fn suits(slot_bytes: usize, bytes: usize) -> bool {
        bytes <= slot_bytes && bytes.max(MIN_SLOT_BYTES) + slot_bytes / 4 + 8 >= slot_bytes
    }

    #[inline(always)]
    pub fn allocate(&mut self, bytes: usize) -> Slot {
        let class = class_of(bytes);
        self.counts.items[class].add(1);
        self.pop(class, 0)
    }

    #[inline(always)]
    pub fn free(&mut self, slot: Slot) {
        let class = class_of(slot.len());
        self.counts.items[class].add(-1);
        self.push(class, slot);
    }

    /// As [`Self::free`], for an item that has moved to another size. One command can take a collection through
    /// dozens of sizes, and has reserved no room to keep a page of each.
    pub fn free_outgrown(&mut self, slot: Slot) {
        let class = class_of(slot.len());
        self.free(slot);
        if self.reservation.most_taken > 1 {
            self.empty_cache(class);
        }
    }

    /// `more` is how many full blocks the caller is about to ask for as well.
    #[inline]
    pub fn allocate_block(&mut self, bytes: usize, more: usize) -> Slot {
        let class = class_of(bytes);
        self.counts.blocks[class].add(1);
        self.pop(class, more)
    }

    #[inline]
    pub fn free_block(&mut self, slot: Slot) {
        let class = class_of(slot.len());
        self.counts.blocks[class].add(-1);
        self.push(class, slot);
    }

    /// As [`Self::free_block`] for each, with one visit to the heap for a run of full blocks.
    pub fn free_blocks(&mut self, slots: impl Iterator<Item = Slot>) {
        const LAST: usize = CLASSES - 1;
        for slot in slots {
            if slot.len() == MAX_SLOT_BYTES && self.caches[LAST].len() < MAX_CACHED_SLOTS - 1 {
                self.counts.blocks[LAST].add(-1);
                self.caches[LAST].push(slot);
            } else {
                self.free_block(slot);
            }
        }
        if self.caches[LAST].len() >= self.cache_limits[LAST].into() {
            self.spill(LAST);
        }
    }

    pub fn allocate_segment(&mut self) -> Segment {
        self.counts.segments.add(1);
        self.reservation.take_page(self.heap.pool());
        self.is_unsettled = true;
        Segment::new(&self.heap)
    }

    pub fn free_segment(&mut self, segment: Segment) {
        self.free_segments([segment].into_iter());
    }

    /// Takes the pool's lock once for all of them.
    pub fn free_segments(&mut self, segments: impl ExactSizeIterator<Item = Segment>) {
        let count = segments.len();
        let pages: smallvec::SmallVec<[_; 64]> = segments.filter_map(Segment::into_page).collect();
        self.counts.segments.add(-(count as i64));
        self.heap.pool().give_all(pages.into_iter());
        self.reservation.take_back(count, self.heap.pool());
    }

    #[inline(always)]
    fn pop(&mut self, class: usize, more: usize) -> Slot {
        if self.caches[class].is_empty() {
            self.refill(class, more, true);
        }
        if self.caches[class].len() == 1 {
            (self.exhausted, self.is_unsettled) = (self.exhausted | 1 << class, true);
        }
        self.caches[class].pop().expect("the cache was just refilled")
    }

    #[inline(always)]
    fn push(&mut self, class: usize, slot: Slot) {
        self.caches[class].push(slot);
        if self.caches[class].len() >= self.cache_limits[class].into() {
            self.spill(class);
        }
    }

    #[cold]
    fn refill(&mut self, class: usize, more: usize, may_take_page: bool) {
        let most = (usize::from(self.cache_limits[class]) / 2).max(more + 1).min(MAX_CACHED_SLOTS - 1);
        let (cache, reservation) = (&mut self.caches[class], &mut self.reservation);
        let claim_page = || may_take_page && reservation.take_page(self.heap.pool());
        self.heap.take(class, most, claim_page, |slot| cache.push(slot));
        // A chain's blocks then lie in the order in which they are read.
        cache.reverse();
        self.is_unsettled |= may_take_page;
    }

    #[cold]
    fn spill(&mut self, class: usize) {
        let excess = self.caches[class].len() - usize::from(self.cache_limits[class]) / 2;
        self.give_back(class, excess);
    }

    fn give_back(&mut self, class: usize, slots: usize) {
        let freed_pages = self.heap.put(class, self.caches[class].drain(..slots));
        self.reservation.take_back(freed_pages, self.heap.pool());
    }

    /// Whether a slot of this class can be had without a new page.
    #[inline]
    pub fn has_free_slot(&mut self, class: usize) -> bool {
        if self.caches[class].is_empty() {
            self.refill(class, 0, false);
        }
        !self.caches[class].is_empty()
    }

    /// Whether the next write like the last ones would need a new page.
    pub fn is_out_of_slots(&mut self) -> bool {
        while self.exhausted != 0 && self.has_free_slot(self.exhausted.trailing_zeros() as usize) {
            self.exhausted &= self.exhausted - 1;
        }
        if self.exhausted != 0 {
            self.favour(self.exhausted.trailing_zeros() as usize);
        }
        self.exhausted != 0
    }

    /// Gives a larger cache to the class that has run out. In a small store, the slots of evicted items would otherwise
    /// go to the heap and come back a few at a time.
    fn favour(&mut self, class: usize) {
        let (last, bytes) = (std::mem::replace(&mut self.favoured, class), self.pool().cache_bytes());
        self.cache_limits[last] = cache_limit(last, bytes);
        self.cache_limits[class] = cache_limit(class, bytes.max(FAVOURED_BYTES));
    }

    pub fn forget_exhausted(&mut self) {
        self.exhausted = 0;
    }

    /// A copy of a slot in another page that is already in use. The original goes straight back to the heap.
    pub fn copy_elsewhere(&mut self, slot: &[u8]) -> Option<Slot> {
        let class = class_of(slot.len());
        let mut copy = self.has_free_slot(class).then(|| self.caches[class].pop())??;
        copy.copy_from_slice(slot);
        Some(copy)
    }

    pub fn empty_cache(&mut self, class: usize) {
        if !self.caches[class].is_empty() {
            self.give_back(class, self.caches[class].len());
        }
    }

    pub fn empty_caches(&mut self) {
        (0..CLASSES).for_each(|class| self.empty_cache(class));
    }

    // The index.

    /// `None` for more than a page holds.
    pub fn allocate_table(&mut self, bytes: usize) -> Option<Slot> {
        let (class, mut taken) = (table_class_of(bytes)?, None);
        self.heap.take(class, 1, || self.reservation.take_page(self.heap.pool()), |slot| taken = Some(slot));
        self.counts.table_bytes.add(CLASS_BYTES[class].into());
        self.is_unsettled = true;
        taken
    }

    pub fn free_table(&mut self, slot: Slot) {
        self.counts.table_bytes.add(-(slot.len() as i64));
        self.heap.put(table_class_of(slot.len()).expect("it came from a class of tables"), [slot]);
    }

    /// Counts memory on the process's heap against the limit, or with a negative number stops counting it.
    #[inline]
    pub fn charge(&mut self, bytes: isize, memory_use: MemoryUse) {
        self.counts.heap_bytes[memory_use as usize].add(bytes as i64);
        self.uncharged_bytes += bytes;
        let pages = self.uncharged_bytes / PAGE_COST as isize;
        if pages != 0 {
            self.pool().charge(pages);
            self.uncharged_bytes -= pages * PAGE_COST as isize;
            self.is_unsettled = true;
        }
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        self.empty_caches();
        self.release_claim(0);
    }
}
