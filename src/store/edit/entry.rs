//! Changing one item: its fields, its payload and its blocks.

use super::local::{Local, Role};
use super::undo_log::{ExtentRef, UndoStep};
use crate::clock::Deadline;
use crate::store::change::Cause;
use crate::store::effect::Due;
use crate::store::eviction::rules::{EvictionState, written_bytes};
use crate::store::index::{FoundSlot, Locked};
use crate::store::item::header::{self, Bits, ItemField};
use crate::store::item::{BlocksMut, Extent, Header, Item, Kind, MAX_PAYLOAD_BYTES, Popularity};
use crate::store::key::{Key, KeyId};
use crate::store::memory::{Allocator, NoRoom, WhenFull};
use crate::store::sample::KeyStart;
use crate::store::usage::StoreEvent;
use crate::sys::table::Bucket;

/// An item in a locked shard.
pub struct Entry<'a> {
    pub(super) slot: FoundSlot<'a>,
    pub(super) local: &'a mut Local,
    pub(super) key: KeyId,
    pub(super) announcement: Announcement,
}

/// Whether an entry has already announced a change of value. A whole word: as one byte it made entries be copied in
/// pieces that did not match how they were written, which stalled every write.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u64)]
pub(super) enum Announcement {
    Due,
    Made,
    /// As `Made`, but replicas have only been told of the edits so far.
    Described,
}

/// The slot size for an item. A cache that may refuse writes leaves room for a deadline and a CAS value,
/// so that `touch` and `gets` work when it is full.
#[inline(always)]
pub(super) fn slot_bytes_for(header: Header, allocator: &Allocator) -> usize {
    const LATE_FIELDS: u64 = ItemField::Deadline as u64 | ItemField::Cas as u64;
    match allocator.when_full() {
        WhenFull::Evict => header.size(),
        WhenFull::EvictExpiring | WhenFull::Refuse => {
            header.with(header::FIELDS, header.get(header::FIELDS) | LATE_FIELDS).size()
        }
    }
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub(in crate::store) fn new(shard: &'a mut Locked, bucket: Bucket, key: KeyId, local: &'a mut Local) -> Self {
        Self::of(shard.at(bucket), key, local)
    }

    #[inline(always)]
    pub(in crate::store) fn of(slot: FoundSlot<'a>, key: KeyId, local: &'a mut Local) -> Self {
        Self { slot, local, key, announcement: Announcement::Due }
    }

    #[inline(always)]
    pub(in crate::store) fn just_stored(shard: &'a mut Locked, index: usize, key: KeyId, local: &'a mut Local) -> Self {
        Self { announcement: Announcement::Made, ..Self::new(shard, shard.bucket(index), key, local) }
    }

    #[inline(always)]
    pub(in crate::store) fn bucket_index(&self) -> usize {
        self.slot.bucket_index()
    }

    #[inline(always)]
    pub fn item(&self) -> Item<'_> {
        self.slot.item()
    }

    #[inline(always)]
    pub fn into_item(self) -> Item<'a> {
        self.slot.into_item()
    }

    #[inline(always)]
    pub(super) fn header(&self) -> Header {
        Header::read(&self.slot)
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.header().kind()
    }

    /// Counts a read, for eviction and the idle time.
    #[inline(always)]
    pub fn hit(&mut self) {
        self.slot.hit(self.local.now_secs);
        self.local.note_read(self.key, self.slot.item());
    }

    /// Reserves memory to grow by `bytes`.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.local.allocator.admit(bytes)
    }

    /// As [`Self::reserve`], for a change that adds nothing and so will most likely take none of them.
    #[inline]
    pub fn reserve_to_rearrange(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.local.allocator.admit_rearranging(bytes)
    }

    // Announcing a change.

    /// Call it before anything that a client could see changes.
    #[inline(always)]
    fn will_change(&mut self) {
        self.slot.advance_version();
        self.local.mark(self.key, Due::Attributes);
        if self.local.keeps_old_items {
            let (slot, extents) = self.slot.parts();
            self.local.keep_old_item(self.key, slot, extents);
        }
    }

    /// As [`Self::will_change`], for the value, the flags or the deadline.
    #[inline(always)]
    pub(super) fn will_write(&mut self) {
        self.will_write_as(Cause::Written);
    }

    #[inline(always)]
    fn will_write_as(&mut self, cause: Cause) {
        self.will_change();
        self.local.writes.changed += 1;
        self.emit(cause);
    }

    #[inline(always)]
    fn emit(&mut self, cause: Cause) {
        if self.local.is_heard(self.key, self.slot.is_watched()) {
            self.local.announce_item(self.key, self.slot.item(), cause, self.slot.is_watched());
        }
    }

    /// Withdraws the CAS value and announces the write, once.
    #[inline(always)]
    pub(super) fn change_value(&mut self) {
        assert!(!self.header().is_compressed(), "a string is made plain before it is edited");
        let announcement = std::mem::replace(&mut self.announcement, Announcement::Made);
        if announcement != Announcement::Made {
            self.local.mark(self.key, Due::Whole);
        }
        if announcement == Announcement::Due {
            self.will_write();
            if self.is_due_for_renewal() {
                self.renew();
            }
            let header = self.header().used_at(self.local.now_secs);
            header.with(header::STALE, 0).with(header::REFRESH_WON, 0).write(&mut self.slot);
            header.set_field(&mut self.slot, ItemField::Cas, 0);
        }
    }

    // Removing.

    #[inline]
    pub fn remove(self) {
        self.discard(Cause::Deleted);
    }

    /// Removes what a primary has removed.
    pub fn remove_as(self, cause: Cause) {
        self.discard(cause);
    }

    /// Expires or evicts the item. On a replica that is a loss, since its primary still has the item.
    #[inline]
    fn give_up(self, cause: Cause) {
        if self.local.role != Role::Primary {
            self.local.shared.feed.note_loss();
        }
        self.discard(cause);
    }

    #[cold]
    pub(in crate::store) fn expire_on_access(self) {
        self.local.ledger.count(StoreEvent::ExpiredOnAccess, 1);
        self.expire();
    }

    pub(in crate::store) fn expire(self) {
        self.local.ledger.count(StoreEvent::Expired, 1);
        self.local.ledger.count(StoreEvent::ExpiredUnfetched, !self.item().was_fetched());
        self.give_up(Cause::Expired);
    }

    #[inline]
    pub(in crate::store) fn evict(self, idle_secs: u64) {
        let item = self.item();
        self.local.ledger.count_eviction(item.size_class().0, idle_secs, item.was_fetched());
        if self.local.victims.wants(self.key) {
            let start = KeyStart::of(Key { bytes: &self.item().key(), id: self.key });
            self.local.victims.keep(start);
        }
        self.give_up(Cause::Evicted);
    }

    #[inline]
    fn discard(mut self, cause: Cause) {
        self.announce_without_log(cause);
        if let Some(recorder) = &mut self.local.recorder {
            recorder.note_removal(self.slot.item(), cause);
        }
        let (item, is_unlogged) = (self.item(), self.local.is_unlogged(self.header()));
        let (header, deadline, extents) = (item.header(), item.deadline(), [item.extent(), item.key_extent()]);
        extents.into_iter().flatten().for_each(|extent| self.destroy_extent(extent));
        let Self { slot, local, key, .. } = self;
        local.count_item(header, deadline, -1);
        local.ledger.count_compressed(header, &slot, -1);
        let slot = slot.remove(&local.shared.hasher, &mut local.allocator);
        if is_unlogged {
            local.allocator.retain(slot.len());
            local.log(|| UndoStep::Removed(key, slot));
        } else {
            local.allocator.free(slot);
        }
    }

    // Age. Every write that makes an item young is counted as written, or young items could fill the whole cache.

    #[inline(always)]
    pub(super) fn is_due_for_renewal(&self) -> bool {
        self.local
            .evictor
            .epoch_of_writes()
            .is_some_and(|epoch| epoch.tenure() != self.header().eviction_state().tenure)
    }

    #[inline(always)]
    pub(super) fn renewed_state(&self) -> EvictionState {
        let state = self.header().eviction_state();
        self.local.evictor.epoch_of_writes().map_or(state, |epoch| state.renewed(epoch))
    }

    /// After an edit. To count all of a large item for each small edit would age the others too fast, so it stays as
    /// old as it is, and has only the hit.
    #[inline(never)]
    fn renew(&mut self) {
        let header = self.header();
        if !header.has(ItemField::Extent) {
            self.local.evictor.count_written(written_bytes(header.size() - header.key_offset()) as isize);
            header.with_eviction_state(self.renewed_state()).write(&mut self.slot);
        }
    }

    /// Counts a change of size as written bytes. Shrinking is subtracted, so moving elements about counts as nothing.
    #[inline(always)]
    pub(super) fn count_growth(&mut self, old_len: usize, len: usize) {
        self.local.evictor.count_written(len as isize - old_len as isize);
    }

    // Fields.

    /// A deadline that has passed leaves the item readable through this entry alone.
    pub fn set_deadline(&mut self, deadline: Deadline) {
        let cause = if deadline == Deadline::NEVER { Cause::Persisted } else { Cause::Retimed };
        if self.local.is_unlogged(self.header()) && self.slot.is_alone_with_id(self.key, &self.local.shared.hasher) {
            self.will_retime(cause);
        } else {
            self.will_write_as(cause);
        }
        self.swap_deadline(self.item().deadline(), deadline);
        self.set_field(ItemField::Deadline, deadline.0, deadline != Deadline::NEVER);
    }

    /// As [`Self::will_write`], but logs the old deadline alone. Copies of whole items would have a transaction that
    /// only sets deadlines evict as much as it touches.
    #[cold]
    fn will_retime(&mut self, cause: Cause) {
        self.announce_without_log(cause);
        self.local.mark(self.key, Due::Attributes);
        let step = UndoStep::Retimed(self.key, self.item().deadline());
        self.local.log(|| step);
    }

    #[inline(always)]
    fn announce_without_log(&mut self, cause: Cause) {
        self.slot.advance_version();
        let (slot, extents) = self.slot.parts();
        self.local.capture_item(slot, extents);
        self.emit(cause);
    }

    /// Keeps the counts and the sweep's hint. The caller writes the field.
    #[inline(always)]
    pub(super) fn swap_deadline(&mut self, old: Deadline, new: Deadline) {
        self.local.ledger.count_deadline(self.key.db(), old, -1);
        self.local.ledger.count_deadline(self.key.db(), new, 1);
        self.slot.note_deadline(new);
    }

    pub fn set_flags(&mut self, flags: u32) {
        self.will_write();
        self.set_field(ItemField::Flags, flags.into(), flags != 0);
    }

    /// The CAS value, issued now if no client has seen one. Most items are never asked, and save its room.
    #[inline]
    pub fn cas(&mut self) -> u64 {
        self.item().cas().unwrap_or_else(|| {
            let cas = match self.local.role {
                // The primary goes on issuing values, and never gets this far.
                Role::Replica => fastrand::u64(1 << 62..1 << 63),
                _ => self.slot.issue_cas(&self.local.shared.next_cas.0),
            };
            self.set_cas(cas);
            cas
        })
    }

    /// Sets a CAS value of the client's choosing; 0 withdraws the present one.
    pub fn set_cas(&mut self, cas: u64) {
        self.will_change();
        self.set_field(ItemField::Cas, cas, cas != 0);
        self.announcement = Announcement::Due;
    }

    /// Makes the item count as not read since it was stored.
    pub fn forget_fetch(&mut self) {
        self.set_bits(header::FETCHED, 0);
    }

    pub fn set_stale(&mut self, stale: bool) {
        self.will_write();
        self.set_bits(header::STALE, stale.into());
    }

    pub fn set_refresh_won(&mut self, won: bool) {
        self.set_bits(header::REFRESH_WON, won.into());
    }

    pub fn set_popularity(&mut self, popularity: Popularity) {
        let accessed = self.local.now_secs.wrapping_sub(popularity.idle_secs.into());
        let header = self.header().with(header::HITS, popularity.hits.into());
        header.with(header::FETCHED, popularity.fetched.into()).with(header::ACCESSED, accessed).write(&mut self.slot);
    }

    fn set_bits(&mut self, bits: Bits, value: u64) {
        self.will_change();
        self.header().with(bits, value).write(&mut self.slot);
    }

    pub(super) fn set_field(&mut self, field: ItemField, value: u64, needed: bool) {
        if needed && !self.header().has(field) {
            self.set_fields(self.header().get(header::FIELDS) | field as u64);
        }
        self.header().set_field(&mut self.slot, field, value);
    }

    /// Adds or removes optional fields. A new one holds zero.
    fn set_fields(&mut self, fields: u64) {
        let old = self.header();
        let new = old.with(header::FIELDS, fields);
        let values = ItemField::ALL.map(|field| old.field(&self.slot, field));
        if new.size() > old.size() {
            self.fit(new, old.size());
        }
        self.slot.copy_within(old.key_offset()..old.size(), new.key_offset());
        new.write(&mut self.slot);
        for (field, value) in ItemField::ALL.into_iter().zip(values) {
            new.set_field(&mut self.slot, field, value.unwrap_or(0));
        }
    }

    /// Moves the item's first `kept` bytes, if need be, to a slot that suits the size in `new`.
    #[inline(always)]
    pub(super) fn fit(&mut self, new: Header, kept: usize) {
        let bytes = slot_bytes_for(new, &self.local.allocator);
        if !Allocator::suits(self.slot.len(), bytes) {
            self.reallocate(bytes, kept);
        }
    }

    fn reallocate(&mut self, bytes: usize, kept: usize) {
        let mut slot = self.local.allocator.allocate(bytes);
        slot[..kept].copy_from_slice(&self.slot[..kept]);
        self.local.allocator.free_outgrown(self.slot.replace(slot));
    }

    // Extents. The caller has announced the change.

    fn extent_ref(&self, number: u32) -> ExtentRef {
        ExtentRef { owner: self.key, number }
    }

    pub(super) fn add_extent(&mut self, mut extent: Extent) -> u32 {
        if self.local.is_undoable() {
            extent.mark_as_new();
        }
        let number = self.slot.extents_mut().insert(extent, &mut self.local.allocator);
        let created = self.extent_ref(number);
        self.local.log(|| UndoStep::ExtentCreated(created));
        number
    }

    #[inline(always)]
    pub(super) fn edit_extent(&mut self, number: u32) -> (&mut Extent, &mut Allocator) {
        let edited = self.extent_ref(number);
        let extent = &mut self.slot.extents_mut()[number];
        if self.local.is_undoable() && extent.start_undo() {
            self.local.log(|| UndoStep::ExtentEdited(edited));
        }
        (extent, &mut self.local.allocator)
    }

    pub(super) fn destroy_extent(&mut self, number: u32) {
        let (retired, is_undoable) = (self.extent_ref(number), self.local.is_undoable());
        let (extents, allocator) = (self.slot.extents_mut(), &mut self.local.allocator);
        if is_undoable {
            extents[number].free_added_blocks(allocator);
            allocator.retain(extents[number].memory_bytes());
            self.local.log(|| UndoStep::ExtentRetired(retired));
        } else {
            self.local.shared.lazy_free.free_extent(extents.remove(number, allocator), allocator);
        }
    }

    /// Takes the item's blocks away, for [`Self::adopt_blocks`]. The item must be removed next.
    pub(in crate::store) fn take_blocks(&mut self) -> Option<(Extent, ExtentRef)> {
        let number = self.item().extent()?;
        self.change_value();
        Some((std::mem::replace(&mut self.slot.extents_mut()[number], Extent::new(self.key)), self.extent_ref(number)))
    }

    pub(in crate::store) fn copy_blocks(&mut self, owner: KeyId) -> Option<Extent> {
        let number = self.item().extent()?;
        Some(self.slot.extents_mut()[number].duplicate(owner, &mut self.local.allocator))
    }

    /// Gives a new item the blocks that were made for it, or taken `from` another.
    pub(in crate::store) fn adopt_blocks(&mut self, mut extent: Extent, from: Option<ExtentRef>) {
        let number = match from {
            None => {
                self.count_growth(0, extent.bytes());
                self.header().with_eviction_state(self.renewed_state()).write(&mut self.slot);
                self.add_extent(extent)
            }
            Some(from) => {
                self.local.renamed.remove(&from.owner);
                self.local.set_owner(&mut extent, self.key);
                let number = self.slot.extents_mut().insert(extent, &mut self.local.allocator);
                let to = self.extent_ref(number);
                self.local.log(|| UndoStep::ExtentMoved([from, to].into()));
                number
            }
        };
        self.set_field(ItemField::Extent, number.into(), true);
    }

    // Collections lay out the payload and the blocks as they like.

    #[inline(always)]
    pub(in crate::store) fn payload_mut(&mut self) -> &mut [u8] {
        self.change_value();
        let header = self.header();
        &mut self.slot[header.payload_offset()..header.size()]
    }

    /// Keeps the payload's first bytes. Any new ones are rubbish, for the caller to overwrite.
    #[inline]
    pub(in crate::store) fn resize_payload(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= MAX_PAYLOAD_BYTES);
        self.change_value();
        let (old, new) = (self.header(), self.header().with(header::PAYLOAD_LEN, len as u64));
        self.count_growth(old.size(), new.size());
        self.fit(new, old.size().min(new.size()));
        new.write(&mut self.slot);
        &mut self.slot[new.payload_offset()..new.size()]
    }

    #[inline]
    pub(super) fn blocks(&mut self) -> (&mut Extent, &mut Allocator) {
        self.change_value();
        let number = self.item().extent().unwrap_or_else(|| {
            let number = self.add_extent(Extent::new(self.key));
            self.set_field(ItemField::Extent, number.into(), true);
            number
        });
        self.edit_extent(number)
    }

    /// Adds a block of up to `BLOCK_BYTES` of rubbish and returns its number. An item's first blocks are
    /// numbered from 0 in order; later ones reuse freed numbers.
    pub(in crate::store) fn add_block(&mut self, len: usize) -> u32 {
        self.count_growth(0, len);
        let (extent, allocator) = self.blocks();
        extent.add_block(len, 0, allocator)
    }

    #[inline]
    pub(in crate::store) fn block_mut(&mut self, block: u32) -> &mut [u8] {
        let (extent, allocator) = self.blocks();
        extent.block_mut(block, allocator)
    }

    /// For several changes to the blocks, which then cost less than each does alone.
    #[inline(always)]
    pub(in crate::store) fn edit_blocks<R>(&mut self, change: impl FnOnce(&mut BlocksMut) -> R) -> R {
        let (extent, allocator) = self.blocks();
        let before = extent.bytes();
        let result = change(&mut BlocksMut::new(extent, allocator));
        let after = extent.bytes();
        self.count_growth(before, after);
        result
    }

    pub(in crate::store) fn free_block(&mut self, block: u32) {
        self.edit_blocks(|blocks| blocks.free(block));
    }

    pub(in crate::store) fn free_all_blocks(&mut self) {
        if let Some(extent) = self.item().extent() {
            self.change_value();
            self.destroy_extent(extent);
            self.set_fields(self.header().get(header::FIELDS) & !(ItemField::Extent as u64));
        }
    }
}
