//! One lock's worth of the keyspace.
//!
//! Invariants: each item is in the table of the shard that covers its key's position. The shard's version changes
//! before anything that a client could see does, and while the lock is held.

use std::ops::{Deref, DerefMut, Range};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::contents::{
    ShardContents, buckets_for, drain_with_ids, free_table, is_sparse, new_table, visit_items, visit_part,
};
use super::untimed::UntimedRuns;
use crate::clock::Deadline;
use crate::store::cas::CasCounter;
use crate::store::change::Watches;
use crate::store::item::header::{FETCHED, ItemField, write_u32};
use crate::store::item::{Extents, Header, Item};
use crate::store::key::{Hasher, Key, KeyId, Point};
use crate::store::memory::Allocator;
use crate::sys::lock::{Guard, Lock};
use crate::sys::prefetch::{Intent, prefetch_for_write};
use crate::sys::slot::{Slot, SlotNumber};
use crate::sys::table::{Bucket, Occupied, Probe, Table, TableHint};

/// A shard with more keys than this wants its database to have more shards. It is just short of filling a table.
const CROWDED_KEYS: usize = 880;
const CROWDED_BUCKETS: usize = 1024;
/// How many CAS values a shard takes from the shared counter at a time. A key's values must rise, so they cannot be
/// leased by loop.
const CAS_LEASE: u8 = 64;
/// The version's upper half counts only the keys that were added.
const INSERTION: u64 = 1 << 32;

/// What a lookup needs fills the first cache line.
#[derive(Default)]
#[repr(C, align(128))]
pub(super) struct ShardCell {
    version: AtomicU64,
    lock: Lock<ShardState>,
}

/// What is known of a shard without its lock. It seldom changes, so every loop keeps it in its cache.
pub(super) struct Hints {
    table: TableHint,
    /// No item here expires before this.
    earliest: AtomicU64,
}

impl Default for Hints {
    fn default() -> Self {
        Self { table: TableHint::default(), earliest: Deadline::NEVER.0.into() }
    }
}

#[derive(Default)]
#[repr(C)]
struct ShardState {
    /// It covers the `1 << span_bits` positions from `start`.
    start: u32,
    span_bits: u8,
    db: u8,
    flags: ShardFlags,
    table: Table,
    cold: ColdState,
}

/// Which parts of the [`ColdState`] are in use, so that a request need not load its cache line to find out.
#[derive(Default)]
struct ShardFlags {
    is_watched: bool,
    may_have_untimed_runs: bool,
}

/// The parts that most requests do not need.
#[derive(Default)]
struct ColdState {
    extents: Extents,
    watches: Option<Box<Watches>>,
    next_cas: u64,
    cas_left: u8,
    untimed: UntimedRuns,
}

const _: () = assert!(size_of::<ShardCell>() == 128 && std::mem::offset_of!(ShardState, table) == 8);

impl ShardCell {
    pub fn new(start: Point, span_bits: u32) -> Self {
        let (start, db, span_bits) = (start.position() as u32, start.db(), span_bits as u8);
        Self {
            version: AtomicU64::new(0),
            lock: Lock::new(ShardState { start, db, span_bits, ..ShardState::default() }),
        }
    }
}

/// A shard that is not locked. It may have split by the time that it is.
#[derive(Clone, Copy)]
pub struct Shard<'s> {
    cell: &'s ShardCell,
    hints: &'s Hints,
}

impl<'s> Shard<'s> {
    #[inline(always)]
    pub(super) fn new(cell: &'s ShardCell, hints: &'s Hints) -> Self {
        Self { cell, hints }
    }

    #[inline(always)]
    pub fn lock(self) -> Locked<'s> {
        Locked { state: self.cell.lock.lock(), shard: self }
    }

    #[inline(always)]
    pub fn try_lock(self) -> Option<Locked<'s>> {
        Some(Locked { state: self.cell.lock.try_lock_briefly()?, shard: self })
    }

    /// True only if it has no items. It may have none without this.
    #[inline]
    pub fn is_surely_empty(self) -> bool {
        self.hints.table.is_unallocated()
    }

    /// Some address within its table, which may have moved since.
    #[inline]
    pub fn table_address(self) -> usize {
        self.hints.table.address()
    }

    /// Its table may have changed since.
    #[inline]
    pub fn buckets(self) -> usize {
        self.hints.table.buckets()
    }

    #[inline]
    pub fn earliest(self) -> Deadline {
        Deadline(self.hints.earliest.load(Relaxed))
    }

    /// Another core most likely had the lock last, so this takes its line away from that core.
    #[inline(always)]
    pub fn prefetch_lock(self) {
        prefetch_for_write(self.lock_address());
    }

    #[inline(always)]
    pub fn lock_address(self) -> *const u8 {
        std::ptr::from_ref(self.cell).cast()
    }

    #[inline(always)]
    pub fn prefetch_table(self, key: KeyId, intent: Intent) -> Option<Probe> {
        self.hints.table.prefetch(key.bits(), intent)
    }

    /// Only the holder of the lock writes the version.
    #[inline(always)]
    fn advance_version(self, step: u64) {
        self.cell.version.store(self.cell.version.load(Relaxed).wrapping_add(step), Release);
    }
}

/// A shard's version at one moment. Checking it writes nothing.
#[derive(Clone, Copy)]
pub struct Stamp<'s> {
    cell: &'s ShardCell,
    seen: u64,
}

impl Stamp<'_> {
    /// Whether nothing in the shard has changed since. Whoever holds the lock may have fixed an instant that is
    /// already past, and have yet to write, so the version counts only once the lock is free.
    #[inline(always)]
    pub fn is_current(self) -> bool {
        self.cell.lock.is_free_soon() && self.cell.version.load(Acquire) == self.seen
    }

    /// Whether this is a later stamp of the same shard, which has gained no key in between.
    pub fn has_no_key_beyond(self, earlier: Self) -> bool {
        std::ptr::eq(self.cell, earlier.cell) && self.seen / INSERTION == earlier.seen / INSERTION
    }
}

pub struct Locked<'s> {
    state: Guard<'s, ShardState>,
    shard: Shard<'s>,
}

impl<'s> Locked<'s> {
    #[inline(always)]
    pub fn start(&self) -> Point {
        Point::new(self.state.db, self.state.start.into())
    }

    #[inline]
    pub fn end(&self) -> Point {
        Point(self.start().0 + (1 << self.state.span_bits))
    }

    #[inline(always)]
    pub fn covers(&self, point: Point) -> bool {
        (point.0 ^ self.start().0) >> self.state.span_bits == 0
    }

    #[inline(always)]
    pub fn stamp(&self) -> Stamp<'s> {
        Stamp { cell: self.shard.cell, seen: self.shard.cell.version.load(Relaxed) }
    }

    /// Makes the next read of each key that has a hot copy come here, where it is counted.
    pub fn outdate_copies(&mut self) {
        self.shard.advance_version(1);
    }

    pub fn len(&self) -> usize {
        self.state.table.len()
    }

    /// The key's item, even if that has expired.
    #[inline(always)]
    pub fn find(&mut self, key: &Key, guess: Bucket) -> Option<FoundSlot<'_>> {
        let ShardState { table, cold, flags, .. } = &mut *self.state;
        let slot = table.guessed_or(
            guess,
            #[inline(always)]
            |slot| Item::new(slot, &cold.extents).has_key(key.bytes),
            |table| search(table, &cold.extents, key),
        )?;
        Some(FoundSlot { slot, cold, shard: self.shard, flags })
    }

    /// As [`Self::find`], only to look.
    pub fn get(&self, key: &Key) -> Option<Item<'_>> {
        search(&self.state.table, self.extents(), key).map(|index| self.item(self.bucket(index)))
    }

    /// The item in a bucket that was guessed without the lock, if the guess is at least that of some item here.
    #[inline(always)]
    pub fn guessed(&self, guess: Bucket) -> Option<Item<'_>> {
        self.state.table.get(guess).map(|slot| Item::new(slot, &self.state.cold.extents))
    }

    /// `is_it` is shown the item with this id, and now and then another.
    #[inline(always)]
    pub fn find_where(&self, key: KeyId, mut is_it: impl FnMut(Item) -> bool) -> Option<Bucket> {
        self.state.table.find(
            key.bits(),
            #[inline(always)]
            |slot| is_it(Item::new(slot, &self.state.cold.extents)),
        )
    }

    #[inline]
    pub fn find_by_id(&self, key: KeyId, hasher: &Hasher) -> Option<Bucket> {
        self.find_where(key, |item| item.id(hasher) == key)
    }

    pub fn find_slot(&self, key: KeyId, number: SlotNumber) -> Option<Bucket> {
        self.state.table.find(key.bits(), |slot| slot.number() == number)
    }

    #[inline(always)]
    pub fn item(&self, bucket: Bucket) -> Item<'_> {
        self.guessed(bucket).expect("the bucket is as it was found")
    }

    /// Panics if it is empty.
    #[inline(always)]
    pub fn bucket(&self, index: usize) -> Bucket {
        self.state.table.bucket(index).expect("the bucket is in use")
    }

    /// For a shard with so few items that [`Self::visit_items`] would gain nothing by prefetching.
    #[inline]
    pub fn items(&self) -> impl Iterator<Item = Item<'_>> {
        self.state.table.iter().map(|slot| Item::new(slot, &self.state.cold.extents))
    }

    /// The items, from bucket `first` round to the one before it.
    pub fn items_from(&self, first: usize) -> impl Iterator<Item = Item<'_>> {
        let (table, extents) = (&self.state.table, &self.state.cold.extents);
        let slots = (0..table.buckets())
            .filter_map(move |step| table.get(table.bucket((first + step) & (table.buckets() - 1))?));
        slots.map(|slot| Item::new(slot, extents))
    }

    /// See [`visit_items`].
    pub fn visit_items(&mut self, visit: impl FnMut(Item) -> Option<Header>) -> bool {
        let state = &mut *self.state;
        visit_items(&mut state.table, &state.cold.extents, visit)
    }

    /// The items that have a deadline.
    pub fn expiring_items(&self) -> impl Iterator<Item = Item<'_>> {
        let runs = self.state.cold.untimed.others(self.state.table.buckets());
        runs.flat_map(|run| self.expiring_items_in(run))
    }

    fn expiring_items_in(&self, buckets: Range<usize>) -> impl Iterator<Item = Item<'_>> {
        let items = buckets.filter_map(|index| self.guessed(self.state.table.bucket(index)?));
        items.filter(|item| item.deadline() != Deadline::NEVER)
    }

    /// Finds the runs of buckets that hold no item with a deadline, so that searches for such items can skip them.
    pub fn mark_untimed_runs(&mut self) {
        let mut has_deadline = false;
        for run in self.state.cold.untimed.others(self.state.table.buckets()) {
            if self.expiring_items_in(run.clone()).next().is_some() {
                has_deadline = true;
            } else {
                self.state.cold.untimed.mark(run.start);
                self.state.flags.may_have_untimed_runs = true;
            }
        }
        if !has_deadline {
            self.set_earliest(Deadline::NEVER);
        }
    }

    /// See [`visit_part`]. With `only_expiring`, it may pass over items that have no deadline.
    #[inline(always)]
    pub fn visit_part(
        &mut self,
        part: usize,
        parts: usize,
        only_expiring: bool,
        visit: impl FnMut(Item, Bucket) -> Header,
    ) {
        let state = &mut *self.state;
        let skipped = if only_expiring { state.cold.untimed } else { UntimedRuns::default() };
        visit_part(&mut state.table, &state.cold.extents, (part, parts), skipped, visit);
    }

    #[inline(always)]
    pub fn at(&mut self, bucket: Bucket) -> FoundSlot<'_> {
        let state = &mut *self.state;
        FoundSlot { slot: state.table.at(bucket), cold: &mut state.cold, shard: self.shard, flags: &state.flags }
    }

    /// The memory that adding a key would take for the table.
    #[inline(always)]
    pub fn growth_bytes(&self) -> usize {
        let table = &self.state.table;
        if table.is_exhausted() { Table::bytes_for(buckets_for(table.len())) } else { 0 }
    }

    /// Adds an item whose key the shard does not have.
    #[inline(always)]
    pub fn insert(&mut self, key: KeyId, slot: Slot, hasher: &Hasher, allocator: &mut Allocator) -> Bucket {
        self.shard.advance_version(INSERTION + 1);
        if self.state.table.is_exhausted() {
            let ShardState { table, cold, .. } = &mut *self.state;
            rebuild(table, cold, self.shard, hasher, allocator);
        }
        self.state.table.insert(key.bits(), slot)
    }

    #[inline(always)]
    pub fn is_crowded(&self) -> bool {
        self.state.table.len() > CROWDED_KEYS || self.state.table.buckets() > CROWDED_BUCKETS
    }

    /// Moves the table to other memory, and no more of it.
    pub fn move_table(&mut self, hasher: &Hasher, allocator: &mut Allocator) {
        let buckets = buckets_for(self.len()).min(self.state.table.buckets());
        let ShardState { table, cold, .. } = &mut *self.state;
        rebuild_with(buckets, table, cold, self.shard, hasher, allocator);
    }

    pub fn extents(&self) -> &Extents {
        &self.state.cold.extents
    }

    pub fn extents_mut(&mut self) -> &mut Extents {
        &mut self.state.cold.extents
    }

    pub fn earliest(&self) -> Deadline {
        self.shard.earliest()
    }

    /// Tells expiry and eviction that the item in a bucket has this deadline.
    #[inline(always)]
    pub fn note_deadline(&mut self, bucket: Bucket, deadline: Deadline) {
        let ShardState { flags, cold, .. } = &mut *self.state;
        note_deadline(self.shard, flags, cold, bucket.index(), deadline);
    }

    /// After a walk over all the items.
    pub fn set_earliest(&mut self, deadline: Deadline) {
        self.shard.hints.earliest.store(deadline.0, Relaxed);
    }

    pub fn issue_cas(&mut self, counter: &CasCounter) -> u64 {
        self.state.cold.issue_cas(counter)
    }

    pub fn end_cas_lease(&mut self) {
        self.state.cold.cas_left = 0;
    }

    #[inline(always)]
    pub fn watches(&self) -> Option<&Watches> {
        if self.state.flags.is_watched { self.state.cold.watches.as_deref() } else { None }
    }

    pub fn edit_watches<R>(&mut self, edit: impl FnOnce(&mut Watches) -> R) -> R {
        let watches = &mut self.state.cold.watches;
        let result = edit(watches.get_or_insert_default());
        watches.take_if(|watches| watches.is_empty());
        self.state.flags.is_watched = self.state.cold.watches.is_some();
        result
    }

    /// Takes all the items out, and puts `contents` in their place.
    pub fn replace_contents(&mut self, contents: Option<ShardContents>) -> ShardContents {
        self.shard.advance_version(INSERTION + 1);
        self.set_earliest(if contents.is_some() { Deadline::PAST } else { Deadline::NEVER });
        let (table, extents) = contents.map(ShardContents::into_parts).unwrap_or_default();
        self.shard.hints.table.publish(&table);
        let state = &mut *self.state;
        state.cold.untimed = UntimedRuns::default();
        ShardContents::new(
            std::mem::replace(&mut state.table, table),
            std::mem::replace(&mut state.cold.extents, extents),
        )
    }

    /// Gives the upper half of the positions to a shard that is not yet in use.
    pub(super) fn split_into(&mut self, upper: &mut Self, hasher: &Hasher, allocator: &mut Allocator) {
        self.shard.advance_version(INSERTION + 1);
        self.state.span_bits -= 1;
        assert!(upper.start() == self.end() && upper.state.span_bits == self.state.span_bits);
        let middle = upper.start();
        if self.state.flags.is_watched {
            let moved = self.edit_watches(|watches| watches.split_off(|key| key.point() >= middle));
            upper.edit_watches(|watches| *watches = moved);
        }
        if self.state.table.buckets() == 0 {
            return;
        }
        let (mut old, mut halves) = (std::mem::take(&mut self.state.table), [Vec::new(), Vec::new()]);
        drain_with_ids(&mut old, hasher, |key, slot| halves[usize::from(key.point() >= middle)].push((key, slot)));
        free_table(old, allocator);
        if self.extents().count() > 0 {
            for (_, slot) in &mut halves[1] {
                move_extents(slot, &mut self.state.cold.extents, &mut upper.state.cold.extents, allocator);
            }
        }
        upper.set_earliest(self.earliest());
        for (shard, slots) in [self, upper].into_iter().zip(halves) {
            shard.state.cold.untimed = UntimedRuns::default();
            shard.state.table = new_table(buckets_for(slots.len()), allocator);
            slots.into_iter().for_each(|(key, slot)| _ = shard.state.table.insert(key.bits(), slot));
            shard.shard.hints.table.publish(&shard.state.table);
        }
    }
}

/// Returns only the bucket's index. A whole `Bucket` would be returned through memory, and copying it would stall the
/// caller even when it had guessed right.
#[inline(never)]
fn search(table: &Table, extents: &Extents, key: &Key) -> Option<usize> {
    let found = table.find(
        key.id.bits(),
        #[inline(always)]
        |slot| Item::new(slot, extents).has_key(key.bytes),
    );
    found.map(Bucket::index)
}

#[inline(always)]
fn note_deadline(shard: Shard, flags: &ShardFlags, cold: &mut ColdState, bucket: usize, deadline: Deadline) {
    if deadline == Deadline::NEVER {
        return;
    }
    // Other cores read this line, and would have to fetch it again after any write.
    if deadline < shard.earliest() {
        shard.hints.earliest.store(deadline.0, Relaxed);
    }
    if flags.may_have_untimed_runs {
        cold.untimed.unmark(bucket);
    }
}

fn move_extents(slot: &mut [u8], from: &mut Extents, to: &mut Extents, allocator: &mut Allocator) {
    let item = Item::new(slot, Extents::NONE);
    let (header, numbers) = (item.header(), [item.extent(), item.key_extent()]);
    let [extent, key_extent] = numbers.map(|number| Some(to.insert(from.remove(number?, allocator), allocator)));
    extent.into_iter().for_each(|number| header.set_field(slot, ItemField::Extent, number.into()));
    key_extent.into_iter().for_each(|number| write_u32(slot, header.key_offset() + 8, number));
}

/// Moves the entries to a table of the right size, which also clears the tombstones.
#[cold]
fn rebuild(table: &mut Table, cold: &mut ColdState, shard: Shard, hasher: &Hasher, allocator: &mut Allocator) {
    rebuild_with(buckets_for(table.len()), table, cold, shard, hasher, allocator);
}

fn rebuild_with(
    buckets: usize,
    table: &mut Table,
    cold: &mut ColdState,
    shard: Shard,
    hasher: &Hasher,
    allocator: &mut Allocator,
) {
    let mut old = std::mem::replace(table, new_table(buckets, allocator));
    drain_with_ids(&mut old, hasher, |key, slot| _ = table.insert(key.bits(), slot));
    shard.hints.table.publish(table);
    cold.untimed = UntimedRuns::default();
    free_table(old, allocator);
}

impl ColdState {
    #[inline]
    fn issue_cas(&mut self, counter: &CasCounter) -> u64 {
        if self.cas_left == 0 {
            (self.next_cas, self.cas_left) = (counter.take(CAS_LEASE.into()), CAS_LEASE);
        }
        (self.next_cas, self.cas_left) = (self.next_cas + 1, self.cas_left - 1);
        self.next_cas - 1
    }
}

/// One item's slot in a locked shard.
pub struct FoundSlot<'a> {
    slot: Occupied<'a>,
    cold: &'a mut ColdState,
    shard: Shard<'a>,
    flags: &'a ShardFlags,
}

impl<'a> FoundSlot<'a> {
    #[inline(always)]
    pub fn item(&self) -> Item<'_> {
        Item::new(&self.slot, &self.cold.extents)
    }

    #[inline(always)]
    pub fn into_item(self) -> Item<'a> {
        Item::new(self.slot.into_bytes(), &self.cold.extents)
    }

    #[inline(always)]
    pub fn bucket_index(&self) -> usize {
        self.slot.index()
    }

    #[inline(always)]
    pub fn parts(&mut self) -> (&mut [u8], &Extents) {
        (&mut self.slot, &self.cold.extents)
    }

    /// Counts a read, for eviction and the idle time.
    #[inline(always)]
    pub fn hit(&mut self, now_secs: u64) {
        let old = Header::read(self);
        let new = old.used_at(now_secs).with(FETCHED, 1);
        // A much used item's cache line stays shared between cores unless it is written.
        if new != old {
            new.write(self);
        }
    }

    #[inline(always)]
    pub fn is_watched(&self) -> bool {
        self.flags.is_watched
    }

    /// Call it before any change that a client could see.
    #[inline(always)]
    pub fn advance_version(&mut self) {
        self.shard.advance_version(1);
    }

    /// Tells expiry and eviction that the item has this deadline.
    #[inline(always)]
    pub fn note_deadline(&mut self, deadline: Deadline) {
        note_deadline(self.shard, self.flags, self.cold, self.slot.index(), deadline);
    }

    /// Whether no other item has its id, which is all but certain.
    pub fn is_alone_with_id(&self, key: KeyId, hasher: &Hasher) -> bool {
        let is_twin = |slot: &Slot| !std::ptr::eq(&**slot, &*self.slot) && Header::read(slot).id(slot, hasher) == key;
        self.slot.table().find(key.bits(), is_twin).is_none()
    }

    pub fn extents(&self) -> &Extents {
        &self.cold.extents
    }

    #[inline(always)]
    pub fn extents_mut(&mut self) -> &mut Extents {
        &mut self.cold.extents
    }

    #[inline]
    pub fn issue_cas(&mut self, counter: &CasCounter) -> u64 {
        self.cold.issue_cas(counter)
    }

    #[inline]
    pub fn replace(&mut self, slot: Slot) -> Slot {
        self.slot.replace(slot)
    }

    /// Takes the slot out of the table. The item's extents stay.
    #[inline]
    pub fn remove(self, hasher: &Hasher, allocator: &mut Allocator) -> Slot {
        let (slot, table) = self.slot.remove();
        if is_sparse(table) {
            rebuild(table, self.cold, self.shard, hasher, allocator);
        }
        slot
    }
}

impl Deref for FoundSlot<'_> {
    type Target = [u8];

    #[inline(always)]
    fn deref(&self) -> &[u8] {
        &self.slot
    }
}

impl DerefMut for FoundSlot<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.slot
    }
}
