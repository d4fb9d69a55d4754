//! Changing an item.
//!
//! No change here can fail or disturb another item. One that adds more than a few bytes follows a
//! successful [`Entry::reserve`], so that a refused command changes nothing.

use std::ops::Range;

use super::NoRoom;
use super::header::{self, Bits, Field, Header, Kind};
use super::item::Item;
use super::put::MAX_PAYLOAD_BYTES;
use super::shard::Shard;
use super::slots::Slot;
use crate::clock::Deadline;

/// A live item in a locked shard.
pub struct Entry<'a> {
    pub(super) shard: &'a mut Shard,
    pub(super) slot: Slot,
    pub(super) hash: u64,
    /// Whether this entry has already announced a change of value.
    pub(super) changed: bool,
}

impl<'a> Entry<'a> {
    #[inline(always)]
    pub fn item(&self) -> Item<'_> {
        self.shard.item(self.slot)
    }

    #[inline(always)]
    pub fn into_item(self) -> Item<'a> {
        self.shard.item(self.slot)
    }

    #[inline(always)]
    fn header(&self) -> Header {
        Header::read(self.shard.slots.get(self.slot))
    }

    #[inline(always)]
    pub fn kind(&self) -> Kind {
        self.header().kind()
    }

    /// Counts a read, for eviction and the idle time.
    #[inline(always)]
    pub fn hit(&mut self) {
        let bytes = self.shard.slots.get_mut(self.slot);
        let old = Header::read(bytes);
        let new = old.used_at(self.shard.now_secs).with(header::FETCHED, 1);
        // A hot item's cache line stays shared between cores unless it is written.
        if new != old {
            new.write(bytes);
        }
    }

    #[inline]
    pub fn remove(self) {
        self.shard.discard(self.slot, self.hash);
    }

    /// Asks for room to grow by about `bytes`.
    #[inline]
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoRoom> {
        self.shard.admit(bytes)
    }

    /// A deadline that has passed leaves the item readable through this entry alone.
    pub fn set_deadline(&mut self, deadline: Deadline) {
        let (old, db) = (self.item().deadline(), self.header().db());
        self.shard.will_change(self.slot, self.hash);
        self.shard.databases[db].swap_deadline(old, deadline);
        self.set_field(Field::Deadline, deadline.0, deadline != Deadline::NEVER);
        self.shard.slots.note_deadline(self.slot, deadline);
    }

    pub fn set_flags(&mut self, flags: u32) {
        self.shard.will_change(self.slot, self.hash);
        self.set_field(Field::Flags, flags.into(), flags != 0);
    }

    /// The CAS value, issued now if no client has seen one. Most items are never asked, and save its room.
    #[inline]
    pub fn cas(&mut self) -> u64 {
        self.item().cas().unwrap_or_else(|| {
            let cas = self.shard.issue_cas();
            self.set_cas(cas);
            cas
        })
    }

    /// Sets a CAS value of the client's choosing; 0 withdraws the present one.
    pub fn set_cas(&mut self, cas: u64) {
        self.shard.preserve(self.slot);
        self.set_field(Field::Cas, cas, cas != 0);
        self.changed = false;
    }

    /// Makes the item count as not read since it was stored.
    pub fn forget_fetch(&mut self) {
        self.set_bits(header::FETCHED, 0);
    }

    pub fn set_stale(&mut self, stale: bool) {
        self.set_bits(header::STALE, stale.into());
    }

    pub fn set_refresh_won(&mut self, won: bool) {
        self.set_bits(header::REFRESH_WON, won.into());
    }

    fn set_bits(&mut self, bits: Bits, value: u64) {
        self.shard.preserve(self.slot);
        self.header().with(bits, value).write(self.shard.slots.get_mut(self.slot));
    }

    fn set_field(&mut self, field: Field, value: u64, needed: bool) {
        if needed && !self.header().has(field) {
            self.set_fields(self.header().get(header::FIELDS) | field as u64);
        }
        self.header().set_field(self.shard.slots.get_mut(self.slot), field, value);
    }

    /// Adds or removes optional fields. A new one holds rubbish.
    fn set_fields(&mut self, fields: u64) {
        let old = self.header();
        let new = old.with(header::FIELDS, fields);
        let values = Field::ALL.map(|field| old.field(self.item().bytes, field));
        if new.size() > old.size() {
            self.fit(new);
        }
        let bytes = self.shard.slots.get_mut(self.slot);
        bytes.copy_within(old.key_offset()..old.size(), new.key_offset());
        // Moving may have changed the probation ticket.
        Header::read(bytes).with(header::FIELDS, fields).write(bytes);
        for (field, value) in Field::ALL.into_iter().zip(values) {
            new.set_field(bytes, field, value.unwrap_or(0));
        }
    }

    /// Moves the item, if need be, to a slot that suits the size in `new`.
    #[inline]
    fn fit(&mut self, new: Header) {
        let room = self.shard.room_for(new);
        if !self.shard.slots.suits(self.slot, room) {
            let (old, kept) = (self.slot, self.header().size().min(new.size()));
            self.slot = self.shard.slots.allocate(room);
            self.shard.slots.copy(old, self.slot, kept);
            self.shard.item_moved(self.hash, old, self.slot);
            self.shard.slots.free(old);
        }
    }

    /// Withdraws the CAS value and breaks watches, once.
    #[inline(always)]
    fn change_value(&mut self) {
        if !std::mem::replace(&mut self.changed, true) {
            self.shard.will_change(self.slot, self.hash);
            let bytes = self.shard.slots.get_mut(self.slot);
            let header = Header::read(bytes).used_at(self.shard.now_secs);
            header.with(header::STALE, 0).with(header::REFRESH_WON, 0).write(bytes);
            header.set_field(bytes, Field::Cas, 0);
        }
    }

    // Collections lay out the payload and the blocks as they like.

    #[inline(always)]
    pub fn payload_mut(&mut self) -> &mut [u8] {
        self.change_value();
        let header = self.header();
        &mut self.shard.slots.get_mut(self.slot)[header.payload_offset()..header.size()]
    }

    /// Keeps the payload's first bytes. Any new ones are rubbish, for the caller to overwrite.
    #[inline]
    pub fn resize_payload(&mut self, len: usize) -> &mut [u8] {
        assert!(len <= MAX_PAYLOAD_BYTES);
        self.change_value();
        self.fit(self.header().with(header::PAYLOAD_LEN, len as u64));
        self.set_bits(header::PAYLOAD_LEN, len as u64);
        self.payload_mut()
    }

    #[inline]
    fn extent(&mut self) -> u32 {
        self.change_value();
        self.item().extent().unwrap_or_else(|| {
            let extent = self.shard.extents.create(&self.shard.slots);
            self.set_field(Field::Extent, extent.into(), true);
            extent
        })
    }

    /// Adds a block of up to `BLOCK_BYTES` of rubbish and returns its number. An item's first blocks are
    /// numbered from 0 in order; later ones reuse freed numbers.
    pub fn add_block(&mut self, len: usize) -> u32 {
        let extent = self.extent();
        self.shard.extents.add_block(&mut self.shard.slots, extent, len)
    }

    #[inline]
    pub fn block_mut(&mut self, block: u32) -> &mut [u8] {
        let extent = self.extent();
        self.shard.extents.block_mut(&mut self.shard.slots, extent, block)
    }

    /// Keeps the block's first bytes. Any new ones are rubbish.
    pub fn resize_block(&mut self, block: u32, len: usize) -> &mut [u8] {
        let extent = self.extent();
        self.shard.extents.resize_block(&mut self.shard.slots, extent, block, len);
        self.block_mut(block)
    }

    pub fn free_block(&mut self, block: u32) {
        let extent = self.extent();
        self.shard.extents.free_block(&mut self.shard.slots, extent, block);
    }

    pub fn free_all_blocks(&mut self) {
        if let Some(extent) = self.item().extent() {
            self.change_value();
            self.shard.extents.destroy(&mut self.shard.slots, extent);
            self.set_fields(self.header().get(header::FIELDS) & !(Field::Extent as u64));
        }
    }

    // Strings are in the payload while they fit, and otherwise in a chain of blocks.

    /// Replaces a string's value and keeps its flags and deadline.
    pub fn set_value(&mut self, value: &[u8]) -> Result<(), NoRoom> {
        self.reserve_string(value.len())?;
        if value.len() <= MAX_PAYLOAD_BYTES {
            self.free_all_blocks();
        }
        self.resize_string(value.len());
        self.write_at(0, value);
        Ok(())
    }

    /// Pads a string with zeros until it is at least `len` bytes long. A long one is not copied.
    pub fn grow_to(&mut self, len: usize) -> Result<(), NoRoom> {
        let old_len = self.item().value().len();
        if len > old_len {
            self.reserve_string(len)?;
            self.resize_string(len);
            self.edit(old_len..len, |piece| piece.fill(0));
        }
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        let old_len = self.item().value().len();
        self.reserve_string(old_len + bytes.len())?;
        self.resize_string(old_len + bytes.len());
        self.write_at(old_len, bytes);
        Ok(())
    }

    /// Overwrites bytes within a string.
    pub fn write_at(&mut self, offset: usize, bytes: &[u8]) {
        self.change_value();
        match self.item().extent() {
            None => self.payload_mut()[offset..][..bytes.len()].copy_from_slice(bytes),
            Some(extent) => self.shard.extents.write_chain(&mut self.shard.slots, extent, offset, bytes),
        }
    }

    /// Calls `edit` on each piece of a range within a string, in order.
    pub fn edit(&mut self, range: Range<usize>, mut edit: impl FnMut(&mut [u8])) {
        self.change_value();
        match self.item().extent() {
            None => edit(&mut self.payload_mut()[range]),
            Some(extent) => self.shard.extents.edit_chain(&mut self.shard.slots, extent, range, edit),
        }
    }

    fn reserve_string(&mut self, len: usize) -> Result<(), NoRoom> {
        let growth = len.saturating_sub(self.item().value().len());
        let resized = || self.shard.room_for(self.header().with(header::PAYLOAD_LEN, len as u64));
        if growth == 0 || len <= MAX_PAYLOAD_BYTES && resized() <= self.item().bytes.len() {
            return Ok(());
        }
        self.reserve(growth)
    }

    /// A chain stays one, so only `set_value` shortens a string.
    fn resize_string(&mut self, len: usize) {
        if self.item().extent().is_none() {
            if len <= MAX_PAYLOAD_BYTES {
                self.resize_payload(len);
                return;
            }
            let mut head = [0; MAX_PAYLOAD_BYTES];
            let head = &mut head[..self.item().payload().len()];
            head.copy_from_slice(self.item().payload());
            self.resize_payload(0);
            let extent = self.shard.extents.create_chain(&mut self.shard.slots, head);
            self.set_field(Field::Extent, extent.into(), true);
        }
        let extent = self.extent();
        self.shard.extents.resize_chain(&mut self.shard.slots, extent, len);
    }
}
