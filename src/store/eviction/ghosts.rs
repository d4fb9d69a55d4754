//! Remembers roughly the keys that one shard evicted last: each has one place, and overwrites whoever was there.

use crate::store::key::KeyId;
use crate::store::memory::{Allocator, Purpose};
use crate::sys::prefetch::Intent;
use crate::sys::slot::Slot;

const GHOST_BYTES: usize = size_of::<u16>();
const MAX_BYTES: usize = 3000;

#[derive(Default)]
pub struct Ghosts(Option<Slot>);

/// The offset of a key's place among `bytes`, and its 15-bit fingerprint.
#[inline]
fn place(key: KeyId, bytes: usize) -> (usize, u16) {
    let at = (usize::from(key.bits() as u16) * (bytes / GHOST_BYTES)) >> 16;
    (at * GHOST_BYTES, ((key.bits() >> 57) as u16 | ((key.bits() >> 16) as u16) << 7) << 1)
}

impl Ghosts {
    /// Makes room for about `keys`, and returns whether that moved them. It loses all that was known, so small
    /// differences are left alone.
    #[inline]
    pub fn fit(&mut self, keys: usize, allocator: &mut Allocator) -> bool {
        // Slots come in powers of two, and this picks the nearest.
        let wanted = (keys * GHOST_BYTES * 3 / 4).clamp(1, MAX_BYTES);
        let fits = self.0.as_ref().is_some_and(|slot| wanted <= slot.len() * 5 / 4 && slot.len() <= 4 * wanted + 128);
        if !fits {
            self.clear(allocator);
            self.0 = allocator.allocate_pinned(wanted, Purpose::Eviction);
            self.0.iter_mut().for_each(|slot| slot.fill(0));
        }
        !fits
    }

    pub fn clear(&mut self, allocator: &mut Allocator) {
        self.0.take().into_iter().for_each(|slot| allocator.free_pinned(slot, Purpose::Eviction));
    }

    /// Remembers a key with one bit about it.
    #[inline]
    pub fn insert(&mut self, key: KeyId, mark: bool) {
        if let Some(bytes) = self.0.as_deref_mut() {
            let (offset, fingerprint) = place(key, bytes.len());
            bytes[offset..offset + GHOST_BYTES].copy_from_slice(&(fingerprint | u16::from(mark)).to_le_bytes());
        }
    }

    /// Forgets a key, and returns its mark if it was known.
    #[inline]
    pub fn take(&mut self, key: KeyId) -> Option<bool> {
        let bytes = self.0.as_deref_mut()?;
        let (offset, fingerprint) = place(key, bytes.len());
        let ghost = u16::from_le_bytes([bytes[offset], bytes[offset + 1]]);
        (ghost & !1 == fingerprint).then(|| {
            bytes[offset + 1] ^= u8::MAX;
            ghost & 1 != 0
        })
    }

    /// Where they are, for [`Self::prefetch`]; zero if there are none.
    pub fn hint(&self) -> u64 {
        self.0.as_ref().map(Slot::span).map_or(0, |span| (span.address as u64) << 16 | span.len as u64)
    }

    #[inline(always)]
    pub fn prefetch(hint: u64, key: KeyId, intent: Intent) {
        if hint != 0 {
            intent.prefetch((hint >> 16) as usize + place(key, usize::from(hint as u16)).0);
        }
    }
}
