//! The sizes of slots.
//!
//! Items and blocks use the first [`CLASSES`], and may be moved to free a page. A table of the index
//! moves only by being rebuilt, so the index has classes of its own, one for each size of table.

use crate::sys::arena::PAGE_BYTES;
use crate::sys::table::{MIN_BUCKETS, Table};

pub const MAX_SLOT_BYTES: usize = PAGE_BYTES / 6 / 4 * 4;
pub const MIN_SLOT_BYTES: usize = 24;
const TABLE_CLASSES: usize = 9;
pub const ALL_CLASSES: usize = CLASSES + TABLE_CLASSES;

/// Sizes step by 4 bytes up to 128 and then by about an eleventh, each stretched to leave no spare slot in a page.
const fn next_class_size(size: usize) -> usize {
    if size < 128 { size + 4 } else { PAGE_BYTES / (PAGE_BYTES / (size + size / 11)) / 4 * 4 }
}

pub const CLASSES: usize = {
    let (mut count, mut size) = (1, MIN_SLOT_BYTES);
    while size < MAX_SLOT_BYTES {
        (count, size) = (count + 1, next_class_size(size));
    }
    assert!(size == MAX_SLOT_BYTES && count <= 64);
    count
};

pub static CLASS_BYTES: [u16; ALL_CLASSES] = {
    let mut sizes = [MIN_SLOT_BYTES as u16; ALL_CLASSES];
    let mut class = 1;
    while class < ALL_CLASSES {
        let size = match class.checked_sub(CLASSES) {
            None => next_class_size(sizes[class - 1] as usize),
            Some(doublings) => Table::bytes_for(MIN_BUCKETS << doublings),
        };
        assert!(size <= PAGE_BYTES);
        sizes[class] = size as u16;
        class += 1;
    }
    sizes
};

static CLASS_BY_WORDS: [u8; MAX_SLOT_BYTES / 4 + 1] = {
    let mut classes = [0; MAX_SLOT_BYTES / 4 + 1];
    let (mut words, mut class) = (0, 0);
    while words < classes.len() {
        if words * 4 > CLASS_BYTES[class] as usize {
            class += 1;
        }
        classes[words] = class as u8;
        words += 1;
    }
    classes
};

#[inline(always)]
pub fn class_of(bytes: usize) -> usize {
    CLASS_BY_WORDS[bytes.div_ceil(4)].into()
}

/// `None` for more than a page holds.
pub fn table_class_of(bytes: usize) -> Option<usize> {
    (CLASSES..ALL_CLASSES).find(|&class| usize::from(CLASS_BYTES[class]) >= bytes)
}
