//! Keys that were hashed and prefetched before their connections were served.
//!
//! A batch waits twice for memory however few keys it has, so short batches of several connections share one wait.
//! A key is known again by the address of its bytes. Invariant: those bytes do not change until [`Scouted::clear`],
//! or at least until their connection has been served.

use arrayvec::ArrayVec;

use crate::store::{Access, Key, PREFETCH_KEYS};

/// Where a key's bytes are, which tells it from any other for as long as they stay there unchanged.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Place {
    address: usize,
    len: usize,
}

impl Place {
    #[inline(always)]
    pub fn of(bytes: &[u8]) -> Self {
        Self { address: bytes.as_ptr().addr(), len: bytes.len() }
    }

    /// Makes it the place of no bytes.
    #[inline(always)]
    pub fn forget(&mut self) {
        self.address = 0;
    }
}

#[derive(Default)]
pub struct Scouted {
    keys: ArrayVec<Key<'static>, PREFETCH_KEYS>,
    places: ArrayVec<Place, PREFETCH_KEYS>,
    taken: usize,
}

impl Scouted {
    pub fn clear(&mut self) {
        self.keys.clear();
        self.places.clear();
        self.taken = 0;
    }

    /// How many more keys fit.
    #[inline(always)]
    pub fn room(&self) -> usize {
        self.keys.remaining_capacity()
    }

    #[inline(always)]
    pub fn add(&mut self, key: Key) {
        self.places.push(Place::of(key.bytes));
        self.keys.push(key.without_bytes());
    }

    pub fn prefetch(&mut self, access: &mut Access) {
        access.prefetch(&mut self.keys);
        access.release();
    }

    /// The next key in order, if it is the one with these very bytes.
    #[inline(always)]
    pub fn take<'a>(&mut self, bytes: &'a [u8]) -> Option<Key<'a>> {
        if self.places.get(self.taken) != Some(&Place::of(bytes)) {
            return None;
        }
        self.taken += 1;
        Some(Key { bytes, ..self.keys[self.taken - 1] })
    }
}
