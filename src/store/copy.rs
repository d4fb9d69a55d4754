//! Copies an item of any kind to another key, which may be in another shard.

use super::NoRoom;
use super::entry::Entry;
use super::extent::block_in;
use super::header::Kind;
use super::item::Item;
use super::key::Key;
use super::put::NewItem;
use super::shard::{Overdraft, Shard};
use super::slots::Slot;
use crate::clock::Deadline;

/// An item's contents, held outside the store.
pub struct Detached {
    kind: Kind,
    flags: u32,
    deadline: Deadline,
    payload: Vec<u8>,
    /// By block number; `None` for a vacant one.
    blocks: Vec<Option<Box<[u8]>>>,
    stored_bytes: usize,
}

impl Item<'_> {
    pub fn detach(&self) -> Detached {
        let slots = self.extent().map_or(&[][..], |extent| self.shard.extents.slots(extent));
        let copy = |&slot: &Slot| (slot != Slot::NONE).then(|| block_in(&self.shard.slots, slot).into());
        Detached {
            kind: self.kind(),
            flags: self.flags(),
            deadline: self.deadline(),
            payload: self.payload().to_vec(),
            blocks: slots.iter().map(copy).collect(),
            stored_bytes: self.stored_bytes(),
        }
    }
}

impl Shard {
    /// Stores a copy in place of whatever the key held. A refusal leaves that as it was.
    pub fn attach(&mut self, key: &Key, item: &Detached) -> Result<Entry<'_>, NoRoom> {
        self.admit(key.bytes.len() + item.stored_bytes)?;
        let overdraft = std::mem::replace(&mut self.overdraft, Overdraft::Reserved);
        let new = NewItem { kind: item.kind, value: &item.payload, flags: item.flags, deadline: item.deadline };
        let mut entry = self.put(key, new).expect("the room is reserved");
        entry.shard.overdraft = overdraft;
        for bytes in &item.blocks {
            let bytes = bytes.as_deref().unwrap_or_default();
            let block = entry.add_block(bytes.len());
            entry.block_mut(block).copy_from_slice(bytes);
        }
        for (block, _) in item.blocks.iter().enumerate().filter(|(_, bytes)| bytes.is_none()) {
            entry.free_block(block as u32);
        }
        Ok(entry)
    }
}
