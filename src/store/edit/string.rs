//! Changing a string. It is in the payload while it fits, and otherwise in a chain of blocks.

use std::ops::Range;

use super::entry::{Entry, slot_bytes_for};
use crate::store::effect::Edit;
use crate::store::item::MAX_PAYLOAD_BYTES;
use crate::store::item::header::PAYLOAD_LEN;
use crate::store::memory::{NoRoom, SEGMENT_BYTES};

/// Up to this many bytes are prepended by moving the string along where it is.
const MAX_CARRIED_BYTES: usize = 256;

impl Entry<'_> {
    /// Replaces a string's value and keeps its flags and deadline.
    #[inline]
    pub fn set_value(&mut self, value: &[u8]) -> Result<(), NoRoom> {
        self.reserve_string(value.len(), value.len())?;
        if value.len() <= MAX_PAYLOAD_BYTES {
            self.free_all_blocks();
            self.resize_payload(value.len()).copy_from_slice(value);
        } else {
            self.resize_string(value.len());
            self.write_at(0, value);
        }
        Ok(())
    }

    /// Pads a string with zeros until it is at least `len` bytes long. A long one is not copied.
    pub fn grow_to(&mut self, len: usize) -> Result<(), NoRoom> {
        let old_len = self.item().value().len();
        if len > old_len {
            self.reserve_string(len, len - old_len)?;
            let description = self.begin_edit(|| Edit::Write { offset: len, bytes: &[] });
            self.resize_string(len);
            self.edit(old_len..len, |piece| piece.fill(0));
            self.end_edit(description);
        }
        Ok(())
    }

    pub fn append(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        let old_len = self.item().value().len();
        self.reserve_string(old_len + bytes.len(), bytes.len())?;
        let description = self.begin_edit(|| Edit::Write { offset: old_len, bytes });
        self.resize_string(old_len + bytes.len());
        self.write_at(old_len, bytes);
        self.end_edit(description);
        Ok(())
    }

    pub fn prepend(&mut self, bytes: &[u8]) -> Result<(), NoRoom> {
        if bytes.len() > MAX_CARRIED_BYTES {
            let mut joined = bytes.to_vec();
            self.item().value().append_to(&mut joined);
            return self.set_value(&joined);
        }
        let len = self.item().value().len() + bytes.len();
        self.reserve_string(len, len)?;
        self.resize_string(len);
        // Each piece takes the carried bytes in at its front, and gives as many up at its back.
        let carried = &mut [0; MAX_CARRIED_BYTES][..bytes.len()];
        carried.copy_from_slice(bytes);
        // A segment that is edited whole may have lost its bytes, so no range is that long.
        for start in (0..len).step_by(SEGMENT_BYTES / 2) {
            self.edit(start..len.min(start + SEGMENT_BYTES / 2), |piece| {
                let count = carried.len().min(piece.len());
                piece.rotate_right(count);
                piece[..count].swap_with_slice(&mut carried[..count]);
                carried.rotate_left(count);
            });
        }
        Ok(())
    }

    /// Reserves what overwriting so many bytes in so many places costs, which for a plain string outside a
    /// transaction is nothing. In one, each segment that is touched is copied whole.
    pub fn reserve_overwrite(&mut self, bytes: usize, places: usize) -> Result<(), NoRoom> {
        let len = self.item().value().len();
        self.reserve_string(len, len.min(bytes + places.saturating_sub(1) * SEGMENT_BYTES))
    }

    /// Overwrites bytes within a string.
    pub fn write_at(&mut self, offset: usize, mut bytes: &[u8]) {
        let description = self.begin_edit(|| Edit::Write { offset, bytes });
        self.edit(offset..offset + bytes.len(), |piece| {
            piece.copy_from_slice(bytes.split_off(..piece.len()).expect("the pieces add up to the range"));
        });
        self.end_edit(description);
    }

    /// Calls `edit` on each piece of a range within a string, in order.
    fn edit(&mut self, range: Range<usize>, mut edit: impl FnMut(&mut [u8])) {
        if self.item().is_compressed() {
            self.expand();
        }
        if self.item().extent().is_none() {
            return edit(&mut self.payload_mut()[range]);
        }
        let (chain, allocator) = self.blocks();
        chain.edit_chain(range, allocator, edit);
    }

    /// For a string that is to be `len` bytes long, of which `written` are new. Only a plain one can be edited.
    #[inline]
    fn reserve_string(&mut self, len: usize, written: usize) -> Result<(), NoRoom> {
        self.make_plain()?;
        // An undo log keeps the blocks that are overwritten.
        let growth = len.saturating_sub(self.item().value().len());
        let cost = if self.local.is_undoable() { written } else { growth };
        let resized = || slot_bytes_for(self.header().with(PAYLOAD_LEN, len as u64), &self.local.allocator);
        if cost == 0 || len <= MAX_PAYLOAD_BYTES && resized() <= self.slot.len() {
            return Ok(());
        }
        self.local.allocator.admit_replacing(cost, cost - growth)
    }

    /// A chain stays one, so only `set_value` shortens a string.
    fn resize_string(&mut self, len: usize) {
        let mut head = Vec::new();
        if self.item().extent().is_none() {
            if len <= MAX_PAYLOAD_BYTES {
                self.resize_payload(len);
                return;
            }
            head.extend_from_slice(self.item().payload());
            self.resize_payload(0);
        }
        self.count_growth(head.len() + self.item().stored_bytes(), len);
        let (chain, allocator) = self.blocks();
        chain.resize_chain(len, allocator);
        chain.write_chain(0, &head, allocator);
    }
}
