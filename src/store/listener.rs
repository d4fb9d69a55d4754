//! Those who hear of every change, with its key's bytes: key events and tracking clients.
//!
//! While there is a listener, a worker notes what its command changes. When the command commits, the listeners hear
//! those notes, before the keys are unlocked. So they hear of one key's changes in the order in which they were made,
//! and before any other worker can read the result. They never hear of a command that is undone.

use std::ops::Range;
use std::sync::Arc;

use super::change::Cause;
use super::item::Item;
use super::key::{Key, KeyId};

/// Lists that have grown past this are not kept for the next command.
const KEPT_BYTES: usize = 64 << 10;

pub trait ChangeListener: Send + Sync {
    /// It runs on the writer's thread, under the store's locks. It may take only locks that are held briefly, and
    /// never around a call into the store.
    fn hear(&self, commit: &mut Commit);
}

/// What a worker's owner has said of the changes that it makes. The store only passes it on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Origin {
    /// 0 for nobody in particular.
    pub author: u64,
    /// 0 unless the change has been named.
    pub name: u8,
    /// Tells apart the steps of a transaction, which may have the same name.
    pub step: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Notice<'a> {
    /// For a flush it has no bytes, and only gives the database.
    pub key: Key<'a>,
    pub cause: Cause,
    pub origin: Origin,
}

/// Finds the items of keys that are locked.
pub(super) trait Items {
    fn item(&mut self, key: &Key) -> Option<Item<'_>>;
}

/// All that one command or transaction, or one step of expiry or eviction, has changed.
pub struct Commit<'a> {
    notes: &'a Notes,
    items: &'a mut dyn Items,
}

impl<'a> Commit<'a> {
    /// In order. A key has a notice for each thing that happened to it, but the same notice never comes twice running.
    pub fn notices(&self) -> impl Iterator<Item = Notice<'a>> + Clone + use<'a> {
        let Notes { list, keys, .. } = self.notes;
        list.iter().map(|note| Notice {
            key: Key { bytes: &keys[note.bytes.clone()], id: note.key },
            cause: note.cause,
            origin: note.origin,
        })
    }

    /// What one of the changed keys holds now. Its deadline may have passed.
    pub fn item(&mut self, key: &Key) -> Option<Item<'_>> {
        self.items.item(key)
    }
}

struct Note {
    key: KeyId,
    bytes: Range<usize>,
    cause: Cause,
    origin: Origin,
}

/// One worker's listeners, and what they have yet to hear.
#[derive(Default)]
pub struct Notes {
    /// The running command has left something here, so it must end with [`Self::clear`].
    is_used: bool,
    origin: Origin,
    list: Vec<Note>,
    keys: Vec<u8>,
    pub listeners: Vec<Arc<dyn ChangeListener>>,
}

impl Notes {
    #[inline(always)]
    pub fn are_wanted(&self) -> bool {
        !self.listeners.is_empty()
    }

    #[inline(always)]
    pub fn is_used(&self) -> bool {
        self.is_used
    }

    pub fn heap_bytes(&self) -> usize {
        self.list.len() * size_of::<Note>() + self.keys.len()
    }

    pub fn set_author(&mut self, author: u64) -> u64 {
        std::mem::replace(&mut self.origin.author, author)
    }

    pub fn begin_step(&mut self, name: u8) {
        (self.is_used, self.origin.name, self.origin.step) = (true, name, self.origin.step.wrapping_add(1));
    }

    pub fn add(&mut self, key: Key, cause: Cause) {
        let bytes = match self.list.last() {
            Some(last) if last.key == key.id && self.keys[last.bytes.clone()] == *key.bytes => {
                if (last.cause, last.origin) == (cause, self.origin) {
                    return;
                }
                last.bytes.clone()
            }
            _ => {
                self.keys.extend_from_slice(key.bytes);
                self.keys.len() - key.bytes.len()..self.keys.len()
            }
        };
        self.is_used = true;
        self.list.push(Note { key: key.id, bytes, cause, origin: self.origin });
    }

    pub(super) fn tell(&mut self, items: &mut dyn Items) {
        if !self.list.is_empty() {
            self.listeners.iter().for_each(|listener| listener.hear(&mut Commit { notes: self, items }));
        }
        self.clear();
    }

    pub fn clear(&mut self) {
        (self.is_used, self.origin.name) = (false, 0);
        self.list.clear();
        self.keys.clear();
        self.list.shrink_to(KEPT_BYTES / size_of::<Note>());
        self.keys.shrink_to(KEPT_BYTES);
    }
}
