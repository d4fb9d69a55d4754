//! One lock's worth of the keyspace: finding, moving and removing items. `put` stores them.
//!
//! An item is live if its database's index points at it. A flush drops the index and leaves the items
//! behind as orphans, which whoever meets them frees.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::capture::Capture;
use super::entry::Entry;
use super::evict::Policy;
use super::expire::Sweep;
use super::extent::Extents;
use super::header::{self, Header, LONG_KEY};
use super::index::Index;
use super::item::Item;
use super::key::{DATABASES, Hasher, Key};
use super::pool::Pool;
use super::slots::{Slot, Slots};
use super::usage::Tally;
use super::watch::Watches;
use super::{NoRoom, WhenFull};
use crate::clock::Deadline;
use crate::sys::arena::PAGE_BYTES;

/// How many CAS values a shard takes from the shared counter at a time.
const CAS_LEASE: u64 = 4096;

#[derive(Default)]
#[repr(C, align(64))]
pub(super) struct Database {
    pub index: Index,
    /// How many items have a deadline, and the sum of those.
    pub expiring: usize,
    pub deadline_sum: u128,
}

impl Database {
    #[inline(always)]
    pub fn swap_deadline(&mut self, old: Deadline, new: Deadline) {
        if new != Deadline::NEVER {
            self.expiring += 1;
            self.deadline_sum += u128::from(new.0);
        }
        if old != Deadline::NEVER {
            self.expiring -= 1;
            self.deadline_sum -= u128::from(old.0);
        }
    }
}

/// How far the holder of the lock may go beyond the memory limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Overdraft {
    /// One command, which made room before it locked.
    Single,
    /// Several commands, which cannot make room in between: up to this many pages.
    Capped(u32),
    /// The room was reserved for all the writes together.
    Reserved,
}

/// Every loop reads a shard, and must fetch a cache line again once another has written it. So the fields that
/// writers seldom change come first, and the others have lines of their own.
#[repr(C)]
pub struct Shard {
    /// The latest time that any holder of the lock has brought.
    pub(super) now_ms: u64,
    pub(super) now_secs: u64,
    pub(super) when_full: WhenFull,
    pub(super) orphans: usize,
    /// When database 0 is to be flushed.
    pub(super) flush_at: Deadline,
    /// The parity of new items, and of those that the running capture has copied.
    pub(super) parity: u64,
    pub(super) capture: Option<Box<Capture>>,
    pub(super) hasher: Hasher,
    pub(super) watches: Watches,
    pub(super) extents: Extents,
    pub(super) slots: Slots,
    pub(super) databases: [Database; DATABASES],
    pub(super) policy: Policy,
    pub(super) tally: Tally,
    pub(super) overdraft: Overdraft,
    /// Pages claimed from the pool for the write under way.
    pub(super) claim: usize,
    cas_lease: std::ops::Range<u64>,
    next_cas: Arc<AtomicU64>,
    pub(super) sweep: Sweep,
}

impl Shard {
    pub(super) fn new(pool: Arc<Pool>, hasher: Hasher, when_full: WhenFull, next_cas: Arc<AtomicU64>) -> Self {
        Self {
            now_ms: 0,
            now_secs: 0,
            when_full,
            overdraft: Overdraft::Single,
            claim: 0,
            flush_at: Deadline::NEVER,
            parity: 0,
            capture: None,
            slots: Slots::new(pool),
            extents: Extents::default(),
            databases: Default::default(),
            orphans: 0,
            hasher,
            policy: Policy::default(),
            sweep: Sweep::default(),
            watches: Watches::default(),
            tally: Tally::default(),
            cas_lease: 0..0,
            next_cas,
        }
    }

    #[cold]
    pub(super) fn advance_to(&mut self, now_ms: u64) {
        (self.now_ms, self.now_secs) = (now_ms, now_ms / 1000);
        if self.flush_at.0 <= now_ms {
            self.flush_at = Deadline::NEVER;
            self.flush(0);
        }
    }

    #[inline(always)]
    pub(super) fn item(&self, slot: Slot) -> Item<'_> {
        let bytes = self.slots.get(slot);
        Item { shard: self, bytes, header: Header::read(bytes) }
    }

    #[inline(always)]
    pub(super) fn index(&self, key: &Key) -> &Index {
        &self.databases[usize::from(key.db) % DATABASES].index
    }

    pub(super) fn live_items(&self) -> usize {
        self.databases.iter().map(|database| database.index.len()).sum()
    }

    /// The key's slot, even if its item has expired.
    #[inline(always)]
    pub(super) fn locate(&self, key: &Key) -> Option<Slot> {
        // Without orphans every item in a page is live, so one that has the key is the key's.
        if let Some(bytes) = self.slots.get_if_any(key.hint.0)
            && self.orphans == 0
            && has_short_key(bytes, key)
        {
            return Some(key.hint.0);
        }
        self.look_up(key)
    }

    fn look_up(&self, key: &Key) -> Option<Slot> {
        if key.bytes.len() < LONG_KEY {
            return self.index(key).find(key.hash, |slot| has_short_key(self.slots.get(slot), key));
        }
        self.index(key).find(key.hash, |slot| {
            let item = self.item(slot);
            item.key_extent().is_some_and(|extent| item.chain(extent).equals(key.bytes))
        })
    }

    #[inline(always)]
    pub(super) fn has_expired(&self, item: &Item) -> bool {
        item.deadline().0 <= self.now_ms
    }

    #[inline(always)]
    pub(super) fn find(&mut self, key: &Key) -> Option<Slot> {
        let slot = self.locate(key)?;
        if self.has_expired(&self.item(slot)) {
            self.tally.expired_on_access += 1;
            self.reclaim(slot, key.hash);
            return None;
        }
        Some(slot)
    }

    /// The key's item, of any kind. Looking does not count as a use.
    #[inline(always)]
    pub fn entry(&mut self, key: &Key) -> Option<Entry<'_>> {
        let slot = self.find(key)?;
        Some(Entry { shard: self, slot, hash: key.hash, changed: false })
    }

    /// Reads the key's item, of any kind, and counts the use.
    #[inline(always)]
    pub fn get(&mut self, key: &Key) -> Option<Item<'_>> {
        let mut entry = self.entry(key)?;
        entry.hit();
        Some(entry.into_item())
    }

    pub fn remove(&mut self, key: &Key) -> bool {
        self.entry(key).map(Entry::remove).is_some()
    }

    /// Decides whether a write may take about `bytes` more.
    #[inline]
    pub fn admit(&mut self, bytes: usize) -> Result<(), NoRoom> {
        let pages = bytes / PAGE_BYTES;
        let admitted = match (self.when_full, self.overdraft) {
            (_, Overdraft::Reserved) | (WhenFull::Evict, Overdraft::Single) => true,
            (WhenFull::Evict, Overdraft::Capped(cap)) => self.slots.pool.available() + cap as isize >= pages as isize,
            (WhenFull::Refuse, _) if pages == 0 => self.slots.pool.available() > 0,
            (WhenFull::Refuse, _) => {
                self.drop_claim();
                let claimed = self.slots.pool.claim(pages);
                self.claim = if claimed { pages } else { 0 };
                claimed
            }
        };
        if !admitted && self.finish_freeing() {
            return self.admit(bytes);
        }
        self.tally.refused += u64::from(!admitted);
        if admitted { Ok(()) } else { Err(NoRoom) }
    }

    /// Frees now what removed items have left for upkeep, which cannot run inside an atomic section.
    /// Returns whether there was any.
    #[cold]
    pub fn finish_freeing(&mut self) -> bool {
        std::iter::from_fn(|| self.extents.free_step(&mut self.slots).then_some(())).count() > 0
    }

    #[inline(always)]
    pub(super) fn drop_claim(&mut self) {
        if self.claim != 0 {
            self.slots.pool.unclaim(std::mem::take(&mut self.claim));
        }
    }

    /// Called before a live item's value, flags or deadline change, or it goes.
    #[inline(always)]
    pub(super) fn will_change(&mut self, slot: Slot, hash: u64) {
        self.preserve(slot);
        if !self.watches.is_empty() {
            self.watches.touch(self.item(slot).db(), hash);
        }
    }

    /// Follows a live item that was copied to another slot.
    pub(super) fn item_moved(&mut self, hash: u64, from: Slot, to: Slot) {
        // It may have moved behind a capture's walk.
        self.preserve(to);
        let item = self.item(to);
        let (header, deadline) = (item.header, item.deadline());
        let indexed = self.databases[header.db()].index.replace(hash, from, to);
        assert!(indexed, "a live item is in the index");
        self.slots.note_deadline(to, deadline);
        if header.get(header::TICKET) != 0 {
            self.queue(to);
        }
    }

    pub(super) fn is_live(&self, slot: Slot, hash: u64) -> bool {
        let index = &self.databases[self.item(slot).header.db()].index;
        self.orphans == 0 || index.find(hash, |indexed| indexed == slot).is_some()
    }

    /// Removes an item, or an orphan, and frees its memory.
    #[inline]
    pub(super) fn discard(&mut self, slot: Slot, hash: u64) {
        self.unlink(slot, hash);
        self.slots.free(slot);
    }

    /// Does all of `discard` but free the item's own slot.
    #[inline]
    pub(super) fn unlink(&mut self, slot: Slot, hash: u64) {
        let item = self.item(slot);
        let (header, deadline, extents) = (item.header, item.deadline(), [item.extent(), item.key_extent()]);
        let database = &mut self.databases[header.db()];
        if database.index.remove(hash, slot) {
            database.swap_deadline(deadline, Deadline::NEVER);
            self.will_change(slot, hash);
        } else {
            self.orphans -= 1;
            self.preserve(slot);
        }
        self.policy.forget(header);
        for extent in extents.into_iter().flatten() {
            self.extents.destroy(&mut self.slots, extent);
        }
    }

    /// Empties a database at once. Its memory comes back now, or else with the next expiry sweep.
    pub(super) fn flush(&mut self, db: usize) {
        self.break_watches_in(db);
        let database = &mut self.databases[db];
        let flushed = database.index.len();
        database.index.clear(&self.slots.pool);
        *database = Database::default();
        self.orphans += flushed;
        if self.live_items() == 0 && self.capture.is_none() {
            self.extents.clear(&self.slots);
            self.policy.clear(&self.slots.pool);
            self.slots.clear();
            (self.orphans, self.sweep) = (0, Sweep::default());
        } else if flushed > 0 {
            self.sweep_everything();
        }
    }

    pub fn issue_cas(&mut self) -> u64 {
        self.cas_lease.next().unwrap_or_else(|| {
            let first = self.next_cas.fetch_add(CAS_LEASE, Relaxed);
            self.cas_lease = first + 1..first + CAS_LEASE;
            first
        })
    }
}

/// Whether a slot of any kind holds an item with this key in it.
#[inline(always)]
fn has_short_key(slot: &[u8], key: &Key) -> bool {
    let header = Header::read(slot);
    let is_alike = header.is_item() & (header.db() == key.db.into()) & !header.has_long_key();
    is_alike & (header.get(header::KEY_LEN) as usize == key.bytes.len())
        && same_bytes(&slot[header.key_offset()..][..key.bytes.len()], key.bytes)
}

/// Compares slices of one length. Most keys are short enough for two loads to beat a call.
#[inline(always)]
fn same_bytes(a: &[u8], b: &[u8]) -> bool {
    fn same_ends<const N: usize>(a: &[u8], b: &[u8]) -> bool {
        (a.first_chunk::<N>() == b.first_chunk()) & (a.last_chunk::<N>() == b.last_chunk())
    }
    match b.len() {
        16..=32 => same_ends::<16>(a, b),
        8..16 => same_ends::<8>(a, b),
        _ => a == b,
    }
}
