//! The classes of size by which statistics and listings group items.
//!
//! memcached's tools expect at most 63, each about a fifth larger than the last. So a class is two classes of slots,
//! and the rest are for the items that have blocks.

use super::view::Item;
use crate::store::memory::{CLASS_BYTES, CLASSES, MAX_SLOT_BYTES, class_of};

pub const SIZE_CLASSES: usize = 63;
const SMALL_CLASSES: usize = CLASSES.div_ceil(2);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SizeClass(pub usize);

impl SizeClass {
    #[inline(always)]
    pub fn of_slots(slot_class: usize) -> Self {
        Self(slot_class / 2)
    }

    pub fn of_bytes(bytes: usize) -> Self {
        if bytes <= MAX_SLOT_BYTES { Self::of_slots(class_of(bytes)) } else { Self::of_large(bytes) }
    }

    /// Four classes to a doubling, from 5 KiB.
    fn of_large(bytes: usize) -> Self {
        let kibibytes = (bytes.saturating_sub(1) >> 10).max(4);
        let doublings = kibibytes.ilog2() as usize - 2;
        Self((SMALL_CLASSES + 4 * doublings + (kibibytes >> doublings) - 4).min(SIZE_CLASSES - 1))
    }

    /// Whether its items have blocks.
    pub fn is_large(self) -> bool {
        self.0 >= SMALL_CLASSES
    }

    /// The largest size in the class. The last also has all that are larger.
    pub fn bytes(self) -> usize {
        match self.0.checked_sub(SMALL_CLASSES) {
            None => CLASS_BYTES[(2 * self.0 + 1).min(CLASSES - 1)].into(),
            Some(step) => (5 + step % 4) << (10 + step / 4),
        }
    }
}

impl Item<'_> {
    #[inline(always)]
    pub fn size_class(&self) -> SizeClass {
        if self.extent().is_none() { SizeClass::of_slots(self.class()) } else { large_class(*self) }
    }
}

#[inline(never)]
fn large_class(item: Item) -> SizeClass {
    SizeClass::of_large(item.memory_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_in_the_first_class_that_holds_it() {
        for class in (0..SIZE_CLASSES).map(SizeClass) {
            assert_eq!(SizeClass::of_bytes(class.bytes()), class);
            assert_eq!(SizeClass::of_bytes(class.bytes() + 1).0, (class.0 + 1).min(SIZE_CLASSES - 1));
        }
        assert_eq!(SizeClass::of_bytes(usize::MAX).0, SIZE_CLASSES - 1);
    }
}
