//! A growable array of `u32` in a radix tree of blocks. Growing copies one block at most.

use super::{WORD, set_word, word};
use crate::store::edit::Entry;
use crate::store::item::{BLOCK_BYTES, Item};

const PAGE_BITS: u32 = (BLOCK_BYTES / WORD).ilog2();
const PAGE_WORDS: usize = 1 << PAGE_BITS;

/// The most memory that one [`Array::push`] takes: a page that doubles, and a new one on each level.
pub const PUSH_MAX: usize = 2 * BLOCK_BYTES;

/// The handle, which its owner keeps. An array is never empty.
#[derive(Clone, Copy)]
pub struct Array {
    pub root: u32,
    pub len: usize,
}

/// The levels of pages above the values, in an array whose highest index is `last`.
#[inline]
fn height(last: usize) -> u32 {
    (last | 1).ilog2() / PAGE_BITS
}

#[inline]
fn place(index: usize, level: u32) -> usize {
    (index >> (level * PAGE_BITS)) % PAGE_WORDS
}

/// Whether `index` is the first that its page on `level` covers.
fn opens_page(index: usize, level: u32) -> bool {
    index.trailing_zeros() >= (level + 1) * PAGE_BITS
}

fn new_page(entry: &mut Entry, first: u32) -> u32 {
    let page = entry.add_block(WORD);
    set_word(entry.block_mut(page), 0, first);
    page
}

impl Array {
    pub fn new(entry: &mut Entry, first: u32) -> Array {
        Array { root: new_page(entry, first), len: 1 }
    }

    #[inline]
    pub fn get(self, item: Item, index: usize) -> u32 {
        u32::from_le_bytes(*self.place_of(item, index))
    }

    /// Where a value is. Finding that does not read it.
    #[inline]
    pub fn place_of(self, item: Item<'_>, index: usize) -> &[u8; WORD] {
        &item.block(self.page(item, index, 0)).as_chunks().0[place(index, 0)]
    }

    #[inline]
    pub fn set(self, entry: &mut Entry, index: usize, value: u32) {
        let page = self.page(entry.item(), index, 0);
        set_word(entry.block_mut(page), place(index, 0), value);
    }

    pub fn push(&mut self, entry: &mut Entry, mut value: u32) {
        let index = self.len;
        if height(index) > height(index - 1) {
            self.root = new_page(entry, self.root);
        }
        self.len += 1;
        let mut level = 0;
        while opens_page(index, level) {
            value = new_page(entry, value);
            level += 1;
        }
        let (page, place) = (self.page(entry.item(), index, level), place(index, level));
        if entry.item().block(page).len() == place * WORD {
            entry.resize_block(page, 2 * place * WORD);
        }
        set_word(entry.block_mut(page), place, value);
    }

    pub fn pop(&mut self, entry: &mut Entry) -> u32 {
        let index = self.len - 1;
        let value = self.get(entry.item(), index);
        for level in (0..).take_while(|&level| opens_page(index, level)) {
            entry.free_block(self.page(entry.item(), index, level));
        }
        if height(index) > height(index - 1) {
            let old_root = self.root;
            self.root = word(entry.item().block(old_root), 0);
            entry.free_block(old_root);
        }
        self.len -= 1;
        value
    }

    /// The page on `level` that covers `index`.
    #[inline]
    fn page(self, item: Item, index: usize, level: u32) -> u32 {
        (level..height(self.len - 1))
            .rev()
            .fold(self.root, |page, below| word(item.block(page), place(index, below + 1)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::collection::tests::Fixture;
    use crate::store::{Options, Store};

    #[test]
    fn an_array_keeps_its_values_through_three_levels_and_back() {
        let store = Store::new(&Options::default());
        let mut item = Fixture::new(&store);
        let last = (PAGE_WORDS * PAGE_WORDS + PAGE_WORDS + 1) as u32;
        item.edit(BLOCK_BYTES, |entry| {
            let mut array = Array::new(entry, 0);
            (1..=last).for_each(|value| array.push(entry, value));
            assert!((1..=last).rev().all(|value| array.pop(entry) == value));
            assert_eq!(array.get(entry.item(), 0), 0);
        });
    }
}
