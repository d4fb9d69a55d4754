//! A whole page of a long string, which replies share instead of copying.
//!
//! A segment is *pinned* while any reply has an excerpt of it. It then never changes: a writer takes a new one in its
//! place. A pinned segment counts once as the connections' memory, since the store may let go of it at any moment. If
//! the store does, it is an *orphan*, and stops counting against the memory limit. So a slow reader evicts nothing.

use std::ops::{Deref, Range};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};

use super::heap::Heap;
use crate::sys::arena::{PAGE_BYTES, Page};

pub const SEGMENT_BYTES: usize = PAGE_BYTES;

struct SegmentPage {
    /// Taken only as this is freed.
    page: Option<Page>,
    heap: Arc<Heap>,
    excerpts: AtomicU32,
    is_orphan: AtomicBool,
}

impl SegmentPage {
    #[inline]
    fn bytes(&self) -> &[u8] {
        self.page.as_ref().expect("a segment has its page").bytes()
    }
}

impl Drop for SegmentPage {
    fn drop(&mut self) {
        match self.page.take() {
            Some(page) if *self.is_orphan.get_mut() => self.heap.pool().give_orphan(page),
            Some(page) => self.heap.pool().give(page),
            None => {}
        }
    }
}

/// The store's own handle, of which there is one. It goes back through
/// [`Allocator::free_segment`](super::Allocator::free_segment).
#[must_use]
pub struct Segment(Arc<SegmentPage>);

impl Segment {
    pub(super) fn new(heap: &Arc<Heap>) -> Self {
        let (excerpts, is_orphan) = Default::default();
        Self(SegmentPage { page: Some(heap.pool().take()), heap: Arc::clone(heap), excerpts, is_orphan }.into())
    }

    pub(super) fn free(self) {
        if self.is_pinned() && self.0.heap.pool().disown() {
            self.0.is_orphan.store(true, Relaxed);
        }
    }

    /// As [`Self::free`], but leaves it to the caller to give the page back if no reply shares it.
    pub(super) fn into_page(self) -> Option<Page> {
        match Arc::try_unwrap(self.0) {
            Ok(mut unshared) => unshared.page.take(),
            Err(shared) => {
                Self(shared).free();
                None
            }
        }
    }

    #[inline]
    pub fn bytes(&self) -> &[u8] {
        self.0.bytes()
    }

    /// `None` while it is pinned.
    #[inline]
    pub fn bytes_mut(&mut self) -> Option<&mut [u8]> {
        Arc::get_mut(&mut self.0)?.page.as_mut().map(Page::bytes_mut)
    }

    /// Only the holder of its shard's lock can pin it.
    #[inline]
    pub fn is_pinned(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }

    pub fn share(&self, Range { start, end }: Range<usize>) -> Excerpt {
        let is_first = self.0.excerpts.fetch_add(1, Relaxed) == 0;
        if is_first {
            self.0.heap.count_pinned(1);
        }
        Excerpt { segment: Arc::clone(&self.0), range: start as u16..end as u16, is_first }
    }
}

/// Part of a segment, as it was when this was made. It needs no lock.
pub struct Excerpt {
    segment: Arc<SegmentPage>,
    range: Range<u16>,
    is_first: bool,
}

const _: () = assert!(SEGMENT_BYTES <= u16::MAX as usize);

impl Excerpt {
    /// What making it added to the pinned memory.
    pub fn added_bytes(&self) -> usize {
        if self.is_first { SEGMENT_BYTES } else { 0 }
    }

    /// Its share of the pinned memory now.
    pub fn pinned_bytes(&self) -> usize {
        SEGMENT_BYTES.div_ceil(self.segment.excerpts.load(Relaxed) as usize)
    }
}

impl Deref for Excerpt {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        &self.segment.bytes()[self.range.start.into()..self.range.end.into()]
    }
}

impl Drop for Excerpt {
    fn drop(&mut self) {
        if self.segment.excerpts.fetch_sub(1, Relaxed) == 1 {
            self.segment.heap.count_pinned(-1);
        }
    }
}
