//! Stores an item whole: over the old one where it fits, and otherwise in a new slot.

use super::entry::{Entry, slot_bytes_for};
use super::local::Local;
use super::undo_log::UndoStep;
use crate::clock::Deadline;
use crate::store::change::Cause;
use crate::store::effect::Due;
use crate::store::eviction::rules::{EvictionState, written_bytes};
use crate::store::index::Locked;
use crate::store::item::header::{self, ItemField, LONG_KEY, write_u32};
use crate::store::item::{Extent, Header, Kind, MAX_PAYLOAD_BYTES, SizeClass};
use crate::store::key::Key;
use crate::store::memory::{Allocator, CLASS_BYTES, NoRoom, class_of};

/// The most that an item costs in the index.
const BOOKKEEPING_BYTES: usize = 32;

/// What [`Worker::put`](crate::store::Worker::put) stores. A collection's `value` is its first payload.
#[derive(Clone, Copy)]
pub struct NewItem<'a> {
    pub kind: Kind,
    pub value: &'a [u8],
    pub flags: u32,
    pub deadline: Deadline,
    /// It is about to be given a CAS value, and would have to move without room for that.
    pub wants_cas: bool,
}

impl<'a> NewItem<'a> {
    /// An item with no flags and no deadline.
    #[inline(always)]
    pub fn new(kind: Kind, value: &'a [u8]) -> Self {
        Self { kind, value, flags: 0, deadline: Deadline::NEVER, wants_cas: false }
    }

    #[inline(always)]
    fn header(&self, key: &Key, local: &Local) -> Header {
        let is_chained = self.value.len() > MAX_PAYLOAD_BYTES;
        let fields = (u64::from(self.deadline != Deadline::NEVER) * ItemField::Deadline as u64)
            | (u64::from(self.flags != 0) * ItemField::Flags as u64)
            | (u64::from(self.wants_cas) * ItemField::Cas as u64)
            | (u64::from(is_chained) * ItemField::Extent as u64);
        Header::default()
            .with(header::KIND, self.kind as u64)
            .with(header::KEY_LEN, key.bytes.len().min(LONG_KEY) as u64)
            .with(header::PAYLOAD_LEN, if is_chained { 0 } else { self.value.len() as u64 })
            .with(header::FIELDS, fields)
            .with(header::DB, key.db().into())
            .with(header::PARITY, local.parity)
            .with(header::UNDO_LOGGED, local.is_undoable().into())
            .with(header::ACCESSED, local.now_secs)
    }

    /// Writes all of the item but its key and its extents.
    #[inline(always)]
    fn write(&self, header: Header, slot: &mut [u8]) {
        header.write(slot);
        header.set_field(slot, ItemField::Deadline, self.deadline.0);
        header.set_field(slot, ItemField::Flags, self.flags.into());
        header.set_field(slot, ItemField::Cas, 0);
        if !header.has(ItemField::Extent) {
            slot[header.payload_offset()..][..self.value.len()].copy_from_slice(self.value);
        }
    }
}

impl Local {
    /// The memory that an item takes under a key that has none.
    pub fn cost_of(&self, key: &Key, new: &NewItem) -> usize {
        let header = new.header(key, self);
        let slot_bytes = usize::from(CLASS_BYTES[class_of(slot_bytes_for(header, &self.allocator))]);
        // A chain's last block is rounded up to its class, as the slot is.
        let chain = |len: usize, is_chained: bool| if is_chained { len + 512 } else { 0 };
        let chains =
            chain(new.value.len(), header.has(ItemField::Extent)) + chain(key.bytes.len(), header.has_long_key());
        slot_bytes + chains + BOOKKEEPING_BYTES
    }

    /// Stores an item in a new slot, in place of the one in bucket `old`, if any. A refusal leaves that as it was.
    /// It takes and gives bare bucket numbers, so that overwriting need keep nothing in memory for it.
    #[inline(never)]
    pub fn put_elsewhere(
        &mut self,
        shard: &mut Locked,
        old: Option<usize>,
        key: &Key,
        new: &NewItem,
    ) -> Result<usize, NoRoom> {
        let header = new.header(key, self);
        let Some(index) = old else { return self.create(shard, key, header, new) };
        Entry::new(shard, shard.bucket(index), key.id, self).overwrite_elsewhere(key, header, new).map(|()| index)
    }

    /// Admits an item that needs a slot and `more_bytes`, in place of `kept_bytes` that go to the undo log.
    #[inline(always)]
    fn admit_item(&mut self, header: Header, more_bytes: usize, kept_bytes: usize) -> Result<(), NoRoom> {
        let slot_bytes = slot_bytes_for(header, &self.allocator);
        let takes_no_page = self.allocator.when_full().may_refuse()
            && more_bytes == 0
            // While the limit is passed, free slots are left to add up to pages.
            && self.allocator.pool().surplus() >= 0
            && self.allocator.has_free_slot(class_of(slot_bytes));
        if takes_no_page { Ok(()) } else { self.allocator.admit_replacing(slot_bytes + more_bytes, kept_bytes) }
    }

    #[inline(always)]
    fn count_put(&mut self, key: &Key, new: &NewItem) {
        self.evictor.count_written(written_bytes(key.bytes.len() + new.value.len()) as isize);
    }

    #[inline(always)]
    fn create(&mut self, shard: &mut Locked, key: &Key, mut header: Header, new: &NewItem) -> Result<usize, NoRoom> {
        let chained_bytes = usize::from(header.has(ItemField::Extent)) * new.value.len()
            + usize::from(header.has_long_key()) * key.bytes.len();
        self.admit_item(header, chained_bytes + shard.growth_bytes(), 0)?;
        self.count_put(key, new);
        header = header.with_eviction_state(EvictionState::new(self.evictor.epoch_of_writes()));
        let mut slot = self.allocator.allocate(slot_bytes_for(header, &self.allocator));
        let bytes = &mut *slot;
        new.write(header, bytes);
        write_key(bytes, header, key, 0);
        let bucket = self.link(shard, key.id, slot);
        self.log(|| UndoStep::Created(key.id));
        self.mark(key.id, Due::Whole);
        if self.is_heard(key.id, shard.watches().is_some()) {
            self.announce(*key, Cause::Created, shard.watches().is_some());
        }
        shard.note_deadline(bucket, new.deadline);
        if chained_bytes > 0 {
            Entry::new(shard, bucket, key.id, self).write_chains(key, new, None, None);
        }
        Ok(bucket.index())
    }
}

/// A long key is in `extent`.
#[inline(always)]
fn write_key(slot: &mut [u8], header: Header, key: &Key, extent: u32) {
    let place = &mut slot[header.key_offset()..header.payload_offset()];
    if header.has_long_key() {
        place[..8].copy_from_slice(&key.id.bits().to_le_bytes());
        write_u32(place, 8, extent);
    } else {
        place.copy_from_slice(key.bytes);
    }
}

impl Entry<'_> {
    /// Writes the new item over this one, if it suits the slot. If so, returns its class.
    #[inline(always)]
    pub(in crate::store) fn try_overwrite(mut self, key: &Key, new: &NewItem) -> Option<SizeClass> {
        let (old, header) = (self.header(), new.header(key, self.local));
        let is_plain = !(old.has(ItemField::Extent) | header.has(ItemField::Extent) | header.has_long_key());
        if !is_plain || !Allocator::suits(self.slot.len(), slot_bytes_for(header, &self.local.allocator)) {
            return None;
        }
        if self.is_due_for_renewal() {
            self.local.count_put(key, new);
        }
        let header = self.succeed(header, new);
        if header.key_offset() != old.key_offset() {
            write_key(&mut self.slot, header, key, 0);
        }
        new.write(header, &mut self.slot);
        Some(SizeClass::of_slots(class_of(self.slot.len())))
    }

    /// Announces the write, and returns its header. A new value takes over the old one's hits, and is young.
    #[inline(always)]
    fn succeed(&mut self, header: Header, new: &NewItem) -> Header {
        self.local.mark(self.key, Due::Whole);
        self.will_write();
        let old = self.header();
        self.swap_deadline(old.deadline(&self.slot), new.deadline);
        self.local.ledger.count_compressed(old, &self.slot, -1);
        header.with_eviction_state(self.renewed_state()).used_at(self.local.now_secs)
    }

    fn overwrite_elsewhere(&mut self, key: &Key, header: Header, new: &NewItem) -> Result<(), NoRoom> {
        let (item, is_chained) = (self.item(), header.has(ItemField::Extent));
        let (old_extent, key_extent) = (item.extent(), item.key_extent());
        // Nothing can be reused that an undo log must keep.
        let is_kept = self.local.is_undoable() && !old_extent.is_some_and(|old| self.slot.extents()[old].is_new());
        let (reusable_bytes, kept_bytes) = if is_kept { (0, item.memory_bytes()) } else { (item.occupied_bytes(), 0) };
        let reused_chain = old_extent.filter(|_| is_chained && item.kind() == Kind::String && reusable_bytes > 0);
        let old_bytes = if is_chained && reused_chain.is_none() { 0 } else { reusable_bytes };
        // A value that takes the place of a longer one is welcome in a cache that is full.
        if new.value.len() > old_bytes || old_extent.is_none() {
            let chained_bytes = if is_chained { new.value.len().saturating_sub(old_bytes) } else { 0 };
            self.local.admit_item(header, chained_bytes, kept_bytes)?;
        }
        self.local.count_put(key, new);
        let header = self.succeed(header, new);
        old_extent.filter(|_| reused_chain.is_none()).into_iter().for_each(|extent| self.destroy_extent(extent));
        self.fit(header, 0);
        new.write(header, &mut self.slot);
        write_key(&mut self.slot, header, key, key_extent.unwrap_or(0));
        self.write_chains(key, new, reused_chain, key_extent);
        Ok(())
    }

    /// Gives a new item the chains that its header calls for, apart from those that it is given.
    fn write_chains(&mut self, key: &Key, new: &NewItem, chain: Option<u32>, key_chain: Option<u32>) {
        let header = self.header();
        if header.has(ItemField::Extent) {
            let number = self.write_chain(chain, new.value);
            header.set_field(&mut self.slot, ItemField::Extent, number.into());
        }
        if header.has_long_key() && key_chain.is_none() {
            let number = self.write_chain(None, key.bytes);
            write_key(&mut self.slot, header, key, number);
        }
    }

    pub(super) fn write_chain(&mut self, number: Option<u32>, bytes: &[u8]) -> u32 {
        let number = number.unwrap_or_else(|| self.add_extent(Extent::new(self.key)));
        let (chain, allocator) = self.edit_extent(number);
        chain.resize_chain(bytes.len(), allocator);
        chain.write_chain(0, bytes, allocator);
        number
    }
}
