//! A whole page of a long string, which replies share instead of copying.
//!
//! A segment never changes while it is shared: a writer takes a new one in its place. One that the store lets go of
//! while replies still have it is an *orphan*. That stops counting against the memory limit, so that a slow reader
//! never makes the store evict, and counts as the connections' memory instead.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::heap::Heap;
use super::pool::PAGE_COST;
use crate::sys::arena::{PAGE_BYTES, Page};

pub const SEGMENT_BYTES: usize = PAGE_BYTES;

struct Shared {
    /// Taken only as this is dropped.
    page: Option<Page>,
    heap: Arc<Heap>,
    is_orphan: AtomicBool,
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.page.take().into_iter().for_each(|page| self.heap.pool().give_orphan(page));
    }
}

/// The store's own handle, of which there is one. It goes back through [`Allocator::free_segment`](super::Allocator::free_segment).
#[must_use]
pub struct Segment(Arc<Shared>);

impl Segment {
    pub(super) fn new(heap: &Arc<Heap>) -> Self {
        Self(Shared { page: Some(heap.pool().take()), heap: Arc::clone(heap), is_orphan: false.into() }.into())
    }

    /// Either way the pool gains a page.
    pub(super) fn free(self, heap: &Heap) {
        match Arc::try_unwrap(self.0) {
            Ok(mut shared) => heap.pool().give(shared.page.take().expect("a segment has its page")),
            Err(shared) => {
                shared.is_orphan.store(true, Relaxed);
                heap.pool().disown();
            }
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// `None` while it is shared.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.0)?.page.as_mut().map(Page::bytes_mut)
    }

    /// Only the holder of its shard's lock can make it so.
    #[inline]
    pub fn is_shared(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn share(&self, Range { start, end }: Range<usize>) -> Excerpt {
        Excerpt { segment: Arc::clone(&self.0), range: start as u32..end as u32 }
    }
}

impl Shared {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self.page.as_ref().expect("a segment has its page").bytes()
    }
}

/// Part of a segment, as it was when this was made. It needs no lock.
pub struct Excerpt {
    segment: Arc<Shared>,
    range: Range<u32>,
}

impl Excerpt {
    /// Its share of its segment, if that is an orphan.
    pub fn orphaned_bytes(&self) -> usize {
        if self.segment.is_orphan.load(Relaxed) { PAGE_COST.div_ceil(Arc::strong_count(&self.segment)) } else { 0 }
    }
}

impl Deref for Excerpt {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.segment.bytes()[self.range.start as usize..self.range.end as usize]
    }
}
