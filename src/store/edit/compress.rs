//! Changing a string between its plain and its compressed form. That is no change that a client could see: the item
//! keeps its fields and the rest of its header, and there is no event.

use super::entry::{Entry, slot_bytes_for};
use crate::store::item::header::{self, ItemField};
use crate::store::item::{FrameInfo, Kind, MAX_PAYLOAD_BYTES};
use crate::store::memory::NoRoom;

impl Entry<'_> {
    /// `frame` is made of the item's present value. Call it outside any transaction.
    pub(in crate::store) fn set_frame(&mut self, info: FrameInfo, frame: &[u8]) {
        assert!(!self.local.is_undoable());
        let (payload, chain) = info.lay_out(frame);
        self.rewrite(header::COMPRESSED_STRING, &payload, chain);
    }

    /// Expands a compressed string, if there is room.
    #[inline(always)]
    pub(in crate::store) fn make_plain(&mut self) -> Result<(), NoRoom> {
        if self.item().is_compressed() {
            self.reserve(self.item().value().len())?;
            self.expand();
        }
        Ok(())
    }

    /// The string is compressed. The caller answers for the memory limit.
    #[cold]
    pub(in crate::store) fn expand(&mut self) {
        if self.local.is_undoable() {
            let (slot, extents) = self.slot.parts();
            self.local.keep_old_item(self.key, slot, extents);
        }
        let value = self.item().value().to_cow().into_owned();
        let (payload, chain) = if value.len() > MAX_PAYLOAD_BYTES { (&[][..], &*value) } else { (&*value, &[][..]) };
        self.rewrite(Kind::String as u64, payload, chain);
    }

    /// Moves the item to a slot of just the right size, with this payload and, unless it is empty, this chain.
    fn rewrite(&mut self, kind: u64, payload: &[u8], chain: &[u8]) {
        let (old, old_bytes) = (self.header(), self.item().memory_bytes());
        self.local.ledger.count_compressed(old, &self.slot, -1);
        self.item().extent().into_iter().for_each(|extent| self.destroy_extent(extent));
        let extent = ItemField::Extent as u64;
        let fields = old.get(header::FIELDS) & !extent | if chain.is_empty() { 0 } else { extent };
        let new =
            old.with(header::KIND, kind).with(header::FIELDS, fields).with(header::PAYLOAD_LEN, payload.len() as u64);
        let mut slot = self.local.allocator.allocate(slot_bytes_for(new, &self.local.allocator));
        new.write(&mut slot);
        ItemField::ALL
            .into_iter()
            .for_each(|field| new.set_field(&mut slot, field, old.field(&self.slot, field).unwrap_or(0)));
        slot[new.key_offset()..new.payload_offset()]
            .copy_from_slice(&self.slot[old.key_offset()..old.payload_offset()]);
        slot[new.payload_offset()..new.size()].copy_from_slice(payload);
        self.local.allocator.free(self.slot.replace(slot));
        if !chain.is_empty() {
            let number = self.write_chain(None, chain);
            new.set_field(&mut self.slot, ItemField::Extent, number.into());
        }
        self.local.ledger.count_compressed(new, &self.slot, 1);
        let growth = self.item().memory_bytes() as isize - old_bytes as isize;
        self.local.evictor.count_written(growth);
    }
}
