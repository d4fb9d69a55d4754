//! Stores an item whole: over the old one where it fits, and otherwise in a new slot.

use super::entry::Entry;
use super::header::{self, Field, Header, Kind, LONG_KEY, fields_bytes, write_u32};
use super::key::Key;
use super::shard::Shard;
use super::slots::{MAX_SLOT_BYTES, Slot, class_of};
use super::{NoRoom, WhenFull};
use crate::clock::Deadline;

/// The longest payload, whatever the key and the fields.
pub const MAX_PAYLOAD_BYTES: usize = MAX_SLOT_BYTES - header::HEADER_BYTES - fields_bytes(15) - LONG_KEY;

/// What [`Shard::put`] stores. A collection's `value` is its first payload.
#[derive(Clone, Copy)]
pub struct NewItem<'a> {
    pub kind: Kind,
    pub value: &'a [u8],
    pub flags: u32,
    pub deadline: Deadline,
}

impl<'a> NewItem<'a> {
    /// An item with no flags and no deadline.
    pub fn new(kind: Kind, value: &'a [u8]) -> Self {
        Self { kind, value, flags: 0, deadline: Deadline::NEVER }
    }
}

impl Shard {
    /// Stores an item in place of whatever the key held. A refusal leaves that as it was.
    #[inline(always)]
    pub fn put(&mut self, key: &Key, new: NewItem) -> Result<Entry<'_>, NoRoom> {
        self.put_with_room(key, new, false)
    }

    /// As [`Self::put`], with room for a CAS value if asked.
    #[inline(always)]
    pub fn put_with_room(&mut self, key: &Key, new: NewItem, for_cas: bool) -> Result<Entry<'_>, NoRoom> {
        let old = self.find(key);
        let chained = new.value.len() > MAX_PAYLOAD_BYTES;
        let fields = (u64::from(new.deadline != Deadline::NEVER) * Field::Deadline as u64)
            | (u64::from(new.flags != 0) * Field::Flags as u64)
            | (u64::from(for_cas) * Field::Cas as u64)
            | (u64::from(chained) * Field::Extent as u64);
        let payload = if chained { &[] } else { new.value };
        let header = Header::default()
            .with(header::KEY_LEN, key.bytes.len().min(LONG_KEY) as u64)
            .with(header::PAYLOAD_LEN, payload.len() as u64)
            .with(header::FIELDS, fields)
            .with(header::TAG, new.kind as u64)
            .with(header::DB, key.db.into())
            .with(header::PARITY, self.parity)
            .with(header::ACCESSED, self.now_secs);
        let slot = match old {
            Some(slot) if !chained && self.can_overwrite(slot, header) => {
                self.overwrite(slot, key, header, new);
                slot
            }
            _ => self.put_elsewhere(old, key, header, new)?,
        };
        if new.deadline != Deadline::NEVER {
            self.slots.note_deadline(slot, new.deadline);
        }
        self.tally.stored += 1;
        Ok(Entry { shard: self, slot, hash: key.hash, changed: true })
    }

    #[inline(always)]
    fn can_overwrite(&self, slot: Slot, new: Header) -> bool {
        let old = self.item(slot).header;
        !old.has(Field::Extent) && !old.has_long_key() && self.slots.suits(slot, self.room_for(new))
    }

    #[inline(always)]
    fn overwrite(&mut self, slot: Slot, key: &Key, header: Header, new: NewItem) {
        self.will_change(slot, key.hash);
        let (old, old_deadline) = (self.item(slot).header, self.item(slot).deadline());
        self.databases[old.db()].swap_deadline(old_deadline, new.deadline);
        let header = self.inherit(header, old);
        let bytes = self.slots.get_mut(slot);
        if header.key_offset() != old.key_offset() {
            bytes[header.key_offset()..header.payload_offset()].copy_from_slice(key.bytes);
        }
        write_item(bytes, header, &new);
    }

    /// A new value takes over the old one's standing with the eviction policy.
    #[inline(always)]
    fn inherit(&self, new: Header, old: Header) -> Header {
        let new = new.with(header::HITS, old.get(header::HITS)).with(header::TICKET, old.get(header::TICKET));
        new.used_at(self.now_secs)
    }

    fn put_elsewhere(
        &mut self,
        old: Option<Slot>,
        key: &Key,
        mut header: Header,
        new: NewItem,
    ) -> Result<Slot, NoRoom> {
        let room = self.room_for(header);
        self.admit_item(old, key, header, new.value.len())?;
        let (mut old_chain, mut old_key, mut old_deadline) = (None, None, Deadline::NEVER);
        match old {
            Some(old) => {
                self.will_change(old, key.hash);
                let item = self.item(old);
                (old_key, old_deadline) = (item.key_extent(), item.deadline());
                header = self.inherit(header, item.header);
                match item.extent() {
                    Some(chain) if item.kind() == Kind::String && header.has(Field::Extent) => old_chain = Some(chain),
                    Some(extent) => self.extents.destroy(&mut self.slots, extent),
                    None => {}
                }
            }
            None => self.watches.touch(key.db, key.hash),
        }
        let slot = old.filter(|&old| self.slots.suits(old, room)).unwrap_or_else(|| self.slots.allocate(room));
        write_item(self.slots.get_mut(slot), header, &new);
        if header.has(Field::Extent) {
            let chain = old_chain.unwrap_or_else(|| self.extents.create(&self.slots));
            self.extents.resize_chain(&mut self.slots, chain, new.value.len());
            self.extents.write_chain(&mut self.slots, chain, 0, new.value);
            header.set_field(self.slots.get_mut(slot), Field::Extent, chain.into());
        }
        let key_range = header.key_offset()..header.payload_offset();
        if header.has_long_key() {
            let extent = old_key.unwrap_or_else(|| self.extents.create_chain(&mut self.slots, key.bytes));
            let stub = &mut self.slots.get_mut(slot)[key_range];
            stub[..8].copy_from_slice(&key.hash.to_le_bytes());
            write_u32(stub, 8, extent);
        } else {
            self.slots.get_mut(slot)[key_range].copy_from_slice(key.bytes);
        }
        let database = &mut self.databases[header.db()];
        database.swap_deadline(old_deadline, new.deadline);
        match old {
            None => {
                database.index.insert(key.hash, slot, &self.slots, &self.hasher);
                self.enrol(slot, key.hash);
            }
            Some(old) if old != slot => {
                self.item_moved(key.hash, old, slot);
                self.slots.free(old);
            }
            Some(_) => {}
        }
        Ok(slot)
    }

    /// The slot size for an item. A cache that does not evict leaves room for a deadline and a CAS value,
    /// so that `touch` and `gets` work when it is full.
    #[inline(always)]
    pub(super) fn room_for(&self, header: Header) -> usize {
        const LATE_FIELDS: u64 = Field::Deadline as u64 | Field::Cas as u64;
        match self.when_full {
            WhenFull::Evict => header.size(),
            WhenFull::Refuse => header.with(header::FIELDS, header.get(header::FIELDS) | LATE_FIELDS).size(),
        }
    }

    #[inline]
    fn admit_item(&mut self, old: Option<Slot>, key: &Key, header: Header, value_len: usize) -> Result<(), NoRoom> {
        if self.when_full == WhenFull::Evict {
            return self.admit(key.bytes.len() + value_len);
        }
        let takes_no_page = match old.map(|old| self.item(old)) {
            Some(old) if old.header.has(Field::Extent) => value_len <= old.stored_bytes(),
            _ if header.has(Field::Extent) || header.has_long_key() => false,
            _ => {
                self.slots.free_slots(class_of(self.room_for(header))) > 0
                    && (old.is_some() || !self.index(key).needs_page(key.hash))
            }
        };
        if takes_no_page { Ok(()) } else { self.admit(key.bytes.len() + value_len) }
    }
}

/// Writes all of an item but its key and its extent.
#[inline(always)]
fn write_item(slot: &mut [u8], header: Header, new: &NewItem) {
    header.write(slot);
    header.set_field(slot, Field::Deadline, new.deadline.0);
    header.set_field(slot, Field::Flags, new.flags.into());
    header.set_field(slot, Field::Cas, 0);
    if !header.has(Field::Extent) {
        slot[header.payload_offset()..][..new.value.len()].copy_from_slice(new.value);
    }
}
