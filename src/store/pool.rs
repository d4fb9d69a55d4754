//! The one pool of pages that all shards share, and the memory limit that it keeps.
//!
//! Taking a page never fails, so no operation stops halfway. Writers make room before they lock, and
//! whatever they take beyond the limit is a debt that the next writer pays.

use std::sync::atomic::{AtomicIsize, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::sys::arena::{Arena, PAGE_BYTES, Page};

/// What a page costs against the limit: itself and the records kept about it.
pub const PAGE_COST: usize = PAGE_BYTES + 128;
/// The most pages by which one step of upkeep lowers the limit or the resident size.
const SHRINK_STEP_PAGES: usize = 8;

#[repr(align(128))]
pub struct Pool {
    /// Pages left under the limit; negative while in debt.
    available: AtomicIsize,
    /// Pages promised to writes under way, when the cache does not evict.
    claimed: AtomicUsize,
    inner: Mutex<Inner>,
}

struct Inner {
    arena: Arena,
    /// Comes down to `wanted_pages` in steps, so that no writer inherits a large debt.
    limit_pages: usize,
    wanted_pages: usize,
    peak_pages: usize,
}

impl Pool {
    pub fn new(limit_bytes: usize) -> Self {
        let pages = limit_bytes / PAGE_COST;
        let inner = Inner { arena: Arena::default(), limit_pages: pages, wanted_pages: pages, peak_pages: 0 };
        Self { available: AtomicIsize::new(pages as isize), claimed: AtomicUsize::new(0), inner: Mutex::new(inner) }
    }

    fn inner(&self) -> MutexGuard<'_, Inner> {
        self.inner.lock().expect("no loop panics while it holds the pool")
    }

    #[inline]
    pub fn available(&self) -> isize {
        self.available.load(Relaxed)
    }

    pub fn take(&self) -> Page {
        let mut inner = self.inner();
        self.charge(1);
        inner.peak_pages = inner.peak_pages.max(self.used_pages(&inner));
        inner.arena.take()
    }

    pub fn give(&self, pages: impl IntoIterator<Item = Page>) {
        let mut inner = self.inner();
        let count = pages.into_iter().map(|page| inner.arena.give(page)).count();
        self.charge(-(count as isize));
    }

    /// Counts memory held elsewhere against the limit, or with a negative number stops counting it.
    pub fn charge(&self, pages: isize) {
        self.available.fetch_sub(pages, Relaxed);
    }

    /// Promises `pages` until `unclaim`, if they are free and not promised to another writer.
    pub fn claim(&self, pages: usize) -> bool {
        let claimed = self.claimed.fetch_add(pages, Relaxed) + pages;
        let granted = self.available() > claimed as isize;
        if !granted {
            self.unclaim(pages);
        }
        granted
    }

    pub fn unclaim(&self, pages: usize) {
        self.claimed.fetch_sub(pages, Relaxed);
    }

    fn used_pages(&self, inner: &Inner) -> usize {
        inner.limit_pages.saturating_add_signed(-self.available())
    }

    /// The bytes in use now, and the most that ever were.
    pub fn used_and_peak_bytes(&self) -> (usize, usize) {
        let inner = self.inner();
        let used = self.used_pages(&inner);
        (used * PAGE_COST, inner.peak_pages.max(used) * PAGE_COST)
    }

    pub fn set_limit(&self, limit_bytes: usize) {
        let mut inner = self.inner();
        inner.wanted_pages = limit_bytes / PAGE_COST;
        let pages = inner.wanted_pages.max(self.used_pages(&inner).min(inner.limit_pages));
        self.move_limit(&mut inner, pages);
    }

    fn move_limit(&self, inner: &mut Inner, pages: usize) {
        self.charge(inner.limit_pages as isize - pages as isize);
        inner.limit_pages = pages;
    }

    /// Takes one bounded step towards a lowered limit and gives back memory held beyond it.
    /// Returns whether it did anything.
    pub fn shrink_step(&self) -> bool {
        let mut inner = self.inner();
        let lowering = inner.limit_pages > inner.wanted_pages && self.available() >= 0;
        if lowering {
            let pages = self.used_pages(&inner).saturating_sub(SHRINK_STEP_PAGES);
            let pages = pages.clamp(inner.wanted_pages, inner.limit_pages);
            self.move_limit(&mut inner, pages);
        }
        // Discarding breaks up huge pages, so a little excess is left alone.
        let kept = self.available().max(0) as usize + inner.limit_pages / 1024 + 16;
        let excess = inner.arena.warm_pages().saturating_sub(kept);
        (0..excess.min(SHRINK_STEP_PAGES)).for_each(|_| inner.arena.discard_one());
        lowering || excess > 0
    }
}
