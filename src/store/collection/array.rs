//! A growable array of `u32` in a radix tree of blocks. Growing copies one block at most.

use super::{BLOCK_BYTES, Blocks, BlocksMut, WORD, set_word, word};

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

fn new_page(blocks: &mut BlocksMut, first: u32) -> u32 {
    let page = blocks.add(WORD);
    set_word(blocks.get_mut(page), 0, first);
    page
}

impl Array {
    pub fn new(blocks: &mut BlocksMut, first: u32) -> Array {
        Array { root: new_page(blocks, first), len: 1 }
    }

    #[inline(always)]
    pub fn get(self, blocks: Blocks, index: usize) -> u32 {
        u32::from_le_bytes(*self.place_of(blocks, index))
    }

    /// Where a value is. Finding that does not read it.
    #[inline(always)]
    pub fn place_of(self, blocks: Blocks<'_>, index: usize) -> &[u8; WORD] {
        &blocks.get(self.page(blocks, index, 0)).as_chunks().0[place(index, 0)]
    }

    #[inline]
    pub fn set(self, blocks: &mut BlocksMut, index: usize, value: u32) {
        let page = self.page(blocks.view(), index, 0);
        set_word(blocks.get_mut(page), place(index, 0), value);
    }

    pub fn push(&mut self, blocks: &mut BlocksMut, mut value: u32) {
        let index = self.len;
        if height(index) > height(index - 1) {
            self.root = new_page(blocks, self.root);
        }
        self.len += 1;
        let mut level = 0;
        while opens_page(index, level) {
            value = new_page(blocks, value);
            level += 1;
        }
        let (page, place) = (self.page(blocks.view(), index, level), place(index, level));
        if blocks.get(page).len() == place * WORD {
            blocks.resize(page, 2 * place * WORD);
        }
        set_word(blocks.get_mut(page), place, value);
    }

    pub fn pop(&mut self, blocks: &mut BlocksMut) -> u32 {
        let index = self.len - 1;
        let value = self.get(blocks.view(), index);
        for level in (0..).take_while(|&level| opens_page(index, level)) {
            blocks.free(self.page(blocks.view(), index, level));
        }
        if height(index) > height(index - 1) {
            let old_root = self.root;
            self.root = word(blocks.get(old_root), 0);
            blocks.free(old_root);
        }
        self.len -= 1;
        value
    }

    /// The page on `level` that covers `index`.
    #[inline(always)]
    fn page(self, blocks: Blocks, index: usize, level: u32) -> u32 {
        let mut page = self.root;
        for below in (level..height(self.len - 1)).rev() {
            page = word(blocks.get(page), place(index, below + 1));
        }
        page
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
        item.edit_blocks(BLOCK_BYTES, |blocks| {
            let mut array = Array::new(blocks, 0);
            (1..=last).for_each(|value| array.push(blocks, value));
            assert!((1..=last).rev().all(|value| array.pop(blocks) == value));
            assert_eq!(array.get(blocks.view(), 0), 0);
        });
    }
}
