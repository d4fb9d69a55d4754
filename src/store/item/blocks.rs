//! A collection's blocks, to read or to change.
//!
//! Finding an item's extent costs more than finding a block in it, so a command does that once and keeps one of these.

use super::extent::Extent;
use crate::store::memory::Allocator;

#[derive(Clone, Copy)]
pub struct Blocks<'a>(pub(super) Option<&'a Extent>);

impl<'a> Blocks<'a> {
    pub const NONE: Self = Self(None);

    /// Whether the item has no extent.
    #[inline(always)]
    pub fn is_none(self) -> bool {
        self.0.is_none()
    }

    /// The sum of the blocks' lengths.
    #[inline]
    pub fn bytes(self) -> usize {
        self.0.map_or(0, Extent::bytes)
    }

    #[inline(always)]
    fn extent(self) -> &'a Extent {
        self.0.expect("the item has blocks")
    }

    #[inline(always)]
    pub fn get(self, block: u32) -> &'a [u8] {
        self.extent().block(block)
    }

    /// Starts loading all of a block.
    #[inline]
    pub fn prefetch(self, block: u32) {
        self.extent().prefetch_block(block);
    }

    /// Starts loading a block's start and its last hundred bytes or so.
    #[inline]
    pub fn prefetch_ends(self, block: u32) {
        self.extent().prefetch_block_ends(block);
    }

    /// Starts loading the record of where a block is.
    #[inline]
    pub fn prefetch_handle(self, block: u32) {
        self.extent().prefetch_handle(block);
    }
}

pub struct BlocksMut<'a> {
    extent: &'a mut Extent,
    allocator: &'a mut Allocator,
}

impl<'a> BlocksMut<'a> {
    #[inline(always)]
    pub(in crate::store) fn new(extent: &'a mut Extent, allocator: &'a mut Allocator) -> Self {
        Self { extent, allocator }
    }

    #[inline(always)]
    pub fn view(&self) -> Blocks<'_> {
        Blocks(Some(self.extent))
    }

    #[inline(always)]
    pub fn get(&self, block: u32) -> &[u8] {
        self.extent.block(block)
    }

    #[inline(always)]
    pub fn get_mut(&mut self, block: u32) -> &mut [u8] {
        self.extent.block_mut(block, self.allocator)
    }

    /// Adds a block of up to `BLOCK_BYTES` of rubbish and returns its number.
    #[inline(always)]
    pub fn add(&mut self, len: usize) -> u32 {
        self.extent.add_block(len, 0, self.allocator)
    }

    /// Keeps the block's first bytes. Any new ones are rubbish.
    #[inline(always)]
    pub fn resize(&mut self, block: u32, len: usize) -> &mut [u8] {
        self.extent.resize_block(block, len, self.allocator);
        self.get_mut(block)
    }

    #[inline(always)]
    pub fn free(&mut self, block: u32) {
        self.extent.free_block(block, self.allocator);
    }
}
