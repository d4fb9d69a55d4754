//! The one pool of pages, and the memory limit that it keeps.
//!
//! A write claims its pages here before it changes anything, in one atomic step, so no two writers count the same
//! page. Taking a page then never fails, and no operation stops halfway.
//!
//! A few pages under the limit are kept free, as a *margin* that no claim can take. In a cache that evicts, small writes
//! draw on the margin without a claim, and evict afterwards to restore it. In a cache that may refuse writes, it covers
//! the writes that take more pages than they claimed.

use std::sync::atomic::{AtomicIsize, AtomicU8, AtomicUsize, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

use crate::sys::arena::{AddressSpace, PAGE_BYTES, Page};

/// What a page costs against the limit: itself and the records kept about it.
pub const PAGE_COST: usize = PAGE_BYTES + 176;
/// The most pages by which one step of upkeep lowers the limit or the resident size.
const SHRINK_STEP_PAGES: usize = 8;
/// Free pages up to this many stay resident however long they go unused.
const KEPT_FREE_PAGES: usize = (2 << 20) / PAGE_COST;
/// The address space that orphans leave to the rest of the process.
const ORPHANS_HEADROOM_BYTES: usize = 64 << 20;
/// A write claims pages by its size in bytes, but each of its parts may be the one to start a new page of its class:
/// the item's slot, its whole blocks, its last block and a table. So it can take this many pages beyond its claim.
const PAGES_BEYOND_CLAIM: usize = 4;
/// The margin is at most this part of the limit.
const MARGINS_IN_LIMIT: usize = 128;
const IDLE_MS: u64 = 1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WhenFull {
    Evict,
    /// Evicts only items that have a deadline, and refuses once those are gone.
    EvictExpiring,
    Refuse,
}

impl WhenFull {
    const ALL: [Self; 3] = [Self::Evict, Self::EvictExpiring, Self::Refuse];

    #[inline(always)]
    pub fn evicts(self) -> bool {
        self != Self::Refuse
    }

    /// If so, even a small write claims its pages.
    #[inline(always)]
    pub fn may_refuse(self) -> bool {
        self != Self::Evict
    }
}

#[repr(align(128))]
pub struct Pool {
    /// Pages under the limit that are neither taken nor claimed; negative while in debt.
    available: AtomicIsize,
    /// The pages that large writes are evicting for.
    pledged: AtomicUsize,
    margin: AtomicIsize,
    /// The debt that is upkeep's to pay, on the way to a lower limit.
    shrink_debt: AtomicIsize,
    limit_bytes: AtomicUsize,
    when_full: AtomicU8,
    loops: usize,
    state: Mutex<PoolState>,
}

#[derive(Default)]
struct PoolState {
    space: AddressSpace,
    /// Free pages that are resident.
    free: Vec<Page>,
    /// Pages in use, and memory held elsewhere that counts as pages.
    used: isize,
    peak: isize,
    /// The pages that only replies still hold. They do not count against the limit.
    orphans: usize,
    /// Comes down to the limit in steps, so that no writer inherits a large debt.
    granted: usize,
    /// The fewest free pages that there were since `idle_since_ms`, and how many of those are still to be discarded.
    fewest_free: usize,
    idle_since_ms: u64,
    idle: usize,
}

impl Pool {
    /// It has no memory until [`Self::set_limit`].
    pub fn new(when_full: WhenFull, loops: usize) -> Self {
        let (available, pledged, margin, shrink_debt, limit_bytes, state) = Default::default();
        Self { available, pledged, margin, shrink_debt, limit_bytes, when_full: (when_full as u8).into(), loops, state }
    }

    fn state(&self) -> MutexGuard<'_, PoolState> {
        self.state.lock().expect("no loop panics while it holds the pool")
    }

    pub fn when_full(&self) -> WhenFull {
        WhenFull::ALL[usize::from(self.when_full.load(Relaxed))]
    }

    /// Call [`Self::set_limit`] next.
    pub fn set_when_full(&self, when_full: WhenFull) {
        self.when_full.store(when_full as u8, Relaxed);
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    /// The limit, or more while the pool has yet to come down to a lower one.
    pub fn granted_bytes(&self) -> usize {
        (self.state().granted * PAGE_COST).max(self.limit_bytes())
    }

    pub fn limit_pages(&self) -> usize {
        self.limit_bytes() / PAGE_COST
    }

    /// How much one command may take without a claim.
    pub fn small_write_pages(&self) -> usize {
        if self.when_full().may_refuse() { 0 } else { (self.limit_pages() / 512 / self.loops).clamp(1, 32) }
    }

    /// The most bytes of one size class that a worker keeps to itself.
    pub fn cache_bytes(&self) -> usize {
        (self.limit_bytes() / self.loops / 4096).min(64 << 10)
    }

    /// Free pages beyond the margin. A full cache has none, and one that has drawn on the margin has fewer.
    #[inline]
    pub fn surplus(&self) -> isize {
        self.available.load(Relaxed) - self.margin.load(Relaxed)
    }

    /// Whether more is taken or claimed than the limit allows, by more than a step towards a lower limit explains.
    pub fn is_in_debt(&self) -> bool {
        self.available.load(Relaxed) < -self.shrink_debt.load(Relaxed)
    }

    /// Whether it is on its way down to a lower limit.
    pub fn is_shrinking(&self) -> bool {
        self.shrink_debt.load(Relaxed) > 0
    }

    /// Claims all of `pages` from the surplus, or none.
    pub fn claim(&self, pages: usize) -> bool {
        self.claim_leaving(pages, self.margin.load(Relaxed))
    }

    /// As [`Self::claim`], but all workers together may go [`Self::most_lent_pages`] beyond the limit.
    pub fn lend(&self, pages: usize) -> bool {
        self.claim_leaving(pages, -(self.most_lent_pages() as isize))
    }

    /// As [`Self::lend`], but for pages that may not come back, so the debt stays very small.
    pub fn lend_a_little(&self, pages: usize) -> bool {
        self.claim_leaving(pages, -((self.limit_pages() / 256 + 2) as isize))
    }

    /// A transaction that replaces a value needs room for the old and the new until it commits, as any write does.
    pub fn most_lent_pages(&self) -> usize {
        self.limit_pages() / 4 + 1
    }

    fn claim_leaving(&self, pages: usize, least_left: isize) -> bool {
        let take = |left| Some(left - pages as isize).filter(|&left| left >= least_left);
        self.available.fetch_update(Relaxed, Relaxed, take).is_ok()
    }

    /// Claims what surplus there is, up to `pages`.
    pub fn claim_some(&self, pages: usize) -> usize {
        let some = (self.surplus().max(0) as usize).min(pages);
        if some > 0 && self.claim(some) { some } else { 0 }
    }

    /// Claims pages whether or not they are there.
    pub fn overdraw(&self, pages: usize) {
        self.available.fetch_sub(pages as isize, Relaxed);
    }

    pub fn unclaim(&self, pages: usize) {
        self.available.fetch_add(pages as isize, Relaxed);
    }

    /// Asks to gather a claim of `pages` bit by bit. Those who do so together get at most half of the cache,
    /// or each could wait for ever on what the others have gathered.
    pub fn pledge(&self, pages: usize) -> bool {
        let allows = |pledged| (pledged == 0 || pledged + pages <= self.limit_pages() / 2).then_some(pledged + pages);
        self.pledged.fetch_update(Relaxed, Relaxed, allows).is_ok()
    }

    pub fn unpledge(&self, pages: usize) {
        self.pledged.fetch_sub(pages, Relaxed);
    }

    pub fn pledged(&self) -> usize {
        self.pledged.load(Relaxed)
    }

    /// Turns one claimed page into memory.
    pub fn take(&self) -> Page {
        let mut state = self.state();
        state.add_used(1);
        let page = state.free.pop();
        state.fewest_free = state.fewest_free.min(state.free.len());
        // Items that were stored while the cache evicted have no room for late fields, and can outgrow any reserve.
        let wanted = state.used.max(0) as usize + state.orphans;
        if page.is_none() && wanted > space_for(state.granted) {
            state.space.grow_to(wanted, 0);
        }
        page.or_else(Page::take).expect("the address space for the limit was set aside")
    }

    pub fn give(&self, page: Page) {
        self.give_all([page].into_iter());
    }

    pub fn give_all(&self, pages: impl ExactSizeIterator<Item = Page>) {
        let (mut state, count) = (self.state(), pages.len());
        state.add_used(-(count as isize));
        state.free.extend(pages);
        self.unclaim(count);
    }

    /// Stops counting a page that is taken, until it comes back through [`Self::give_orphan`]. Returns false, and
    /// does nothing, if the system has no address space for a page to take its place.
    pub fn disown(&self) -> bool {
        let mut state = self.state();
        let wanted = space_for(state.granted) + state.orphans + 1;
        let has_space = state.space.grow_to(wanted, ORPHANS_HEADROOM_BYTES) >= wanted;
        if has_space {
            state.orphans += 1;
            state.add_used(-1);
            self.unclaim(1);
        }
        has_space
    }

    pub fn give_orphan(&self, page: Page) {
        let mut state = self.state();
        state.orphans -= 1;
        state.free.push(page);
    }

    /// Counts memory held elsewhere against the limit, or with a negative number stops counting it.
    pub fn charge(&self, pages: isize) {
        self.state().add_used(pages);
        self.available.fetch_sub(pages, Relaxed);
    }

    /// The bytes in use now, and the most that ever were.
    pub fn used_and_peak_bytes(&self) -> (usize, usize) {
        let state = self.state();
        (state.used.max(0) as usize * PAGE_COST, state.peak as usize * PAGE_COST)
    }

    /// The pages that are claimed and not yet taken.
    pub fn claimed(&self) -> isize {
        let state = self.state();
        state.granted as isize - state.used - self.available.load(Relaxed)
    }

    /// The highest limit, up to `bytes`, that the system has address space for with `headroom_bytes` to spare.
    pub fn attainable(&self, bytes: usize, headroom_bytes: usize) -> usize {
        let wanted = space_for(bytes / PAGE_COST);
        let pages = self.state().space.grow_to(wanted, headroom_bytes);
        if pages >= wanted { bytes } else { (pages.saturating_sub(64) / 5 * 4 * PAGE_COST) >> 20 << 20 }
    }

    /// A higher limit holds at once, and [`Self::shrink_step`] comes down to a lower one.
    pub fn set_limit(&self, bytes: usize) {
        let mut state = self.state();
        self.limit_bytes.store(bytes, Relaxed);
        let most = self.limit_pages() / MARGINS_IN_LIMIT;
        let margin = match self.when_full().may_refuse() {
            false => (self.small_write_pages() * self.loops).min(most),
            true => (PAGES_BEYOND_CLAIM * self.loops).min(most.max(PAGES_BEYOND_CLAIM)),
        };
        self.margin.store(margin as isize, Relaxed);
        self.lower_grant(&mut state, 0);
    }

    /// Grants the limit, or if more than that is in use, `step` pages less than what is.
    fn lower_grant(&self, state: &mut PoolState, step: usize) {
        let needed = (state.granted as isize - self.surplus()).max(0) as usize;
        let pages = needed.saturating_sub(step).min(state.granted).max(self.limit_pages());
        self.available.fetch_add(pages as isize - state.granted as isize, Relaxed);
        state.granted = pages;
        let is_shrinking = step > 0 || pages > self.limit_pages();
        self.shrink_debt.store(if is_shrinking { SHRINK_STEP_PAGES as isize } else { 0 }, Relaxed);
    }

    /// Takes one bounded step towards a lowered limit, and gives back free pages that are beyond the limit or have
    /// gone unused for a while. Returns whether it did anything.
    pub fn shrink_step(&self, now_ms: u64) -> bool {
        let mut state = self.state();
        let lowers = state.granted > self.limit_pages() && self.surplus() >= 0;
        if lowers {
            self.lower_grant(&mut state, SHRINK_STEP_PAGES);
        } else if self.is_shrinking() && self.surplus() >= 0 {
            self.shrink_debt.store(0, Relaxed);
        }
        if now_ms >= state.idle_since_ms + IDLE_MS {
            state.idle = state.fewest_free.saturating_sub(KEPT_FREE_PAGES);
            (state.idle_since_ms, state.fewest_free) = (now_ms, state.free.len());
        }
        // Discarding breaks up huge pages, so a little excess is left alone.
        let allowed = (state.granted as isize - state.used).max(0) as usize + state.granted / 1024 + 16;
        let excess = state.free.len().saturating_sub(allowed).max(state.idle.min(state.fewest_free));
        let count = excess.min(SHRINK_STEP_PAGES);
        (state.idle, state.fewest_free) = (state.idle.saturating_sub(count), state.fewest_free.saturating_sub(count));
        let kept = state.free.len() - count;
        let discarded = state.free.split_off(kept);
        if state.free.capacity() > 1024 + 4 * kept {
            state.free.shrink_to_fit();
        }
        drop(state);
        discarded.into_iter().for_each(Page::discard);
        lowers || count > 0
    }
}

/// Sparse pages and an undo log can briefly take the pool past its limit.
fn space_for(limit_pages: usize) -> usize {
    limit_pages + limit_pages / 4 + 64
}

impl PoolState {
    fn add_used(&mut self, pages: isize) {
        self.used += pages;
        self.peak = self.peak.max(self.used);
    }
}

impl Drop for PoolState {
    fn drop(&mut self) {
        self.free.drain(..).for_each(Page::discard);
    }
}
