//! Takes memory from the kernel in huge-page regions and hands it out as owned pages.
//!
//! Invariant: each page number is either free in its [`Arena`] or owned by exactly one [`Page`].

use std::ops::{Deref, DerefMut};
use std::ptr::{self, NonNull};
use std::sync::Arc;

/// Fits a hashbrown table of 4,096 entries, or five 4 KiB blocks with their headers.
pub const PAGE_BYTES: usize = 20_544;
const HUGE_PAGE_BYTES: usize = 2 << 20;
const REGION_BYTES: usize = 64 << 20;
const PAGES_PER_REGION: usize = REGION_BYTES / PAGE_BYTES;
const MAPPED_BYTES: usize = REGION_BYTES + HUGE_PAGE_BYTES;

const _: () = assert!(PAGE_BYTES.is_multiple_of(64), "pages start on cache lines");

struct Region {
    mapping: *mut libc::c_void,
    /// The first huge-page boundary in `mapping`; `REGION_BYTES` follow it.
    start: NonNull<u8>,
    first_page: usize,
}

// SAFETY: a region only records addresses. Its bytes are reached through pages, each with one owner.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Region {
    fn map(first_page: usize) -> Self {
        let protection = libc::PROT_READ | libc::PROT_WRITE;
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: an anonymous mapping at an address of the kernel's choice overlaps nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), MAPPED_BYTES, protection, flags, -1, 0) };
        assert!(
            mapping != libc::MAP_FAILED,
            "the system has less memory than -m allows: {}",
            std::io::Error::last_os_error()
        );
        let start = mapping.cast::<u8>().map_addr(|at| at.next_multiple_of(HUGE_PAGE_BYTES));
        let start = NonNull::new(start).expect("mmap does not return address zero");
        let region = Self { mapping, start, first_page };
        region.use_huge_pages(true);
        region
    }

    /// Only a hint: kernels without transparent huge pages refuse it, and we run slower.
    fn use_huge_pages(&self, wanted: bool) {
        let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
        // SAFETY: the range lies in our mapping, and neither advice changes its contents.
        unsafe { libc::madvise(self.start.as_ptr().cast(), REGION_BYTES, advice) };
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: every page holds an `Arc` of its region, so none is left that points here.
        unsafe { libc::munmap(self.mapping, MAPPED_BYTES) };
    }
}

/// `PAGE_BYTES` of memory, aligned to 64 bytes. A reused page holds its old contents.
pub struct Page {
    bytes: NonNull<[u8; PAGE_BYTES]>,
    region: Arc<Region>,
}

// SAFETY: a page is the only way to its bytes, like a `Box`.
unsafe impl Send for Page {}

impl Page {
    /// The page's address, for a caller that keeps the page and stops using it as a slice.
    pub(super) fn address(&self) -> NonNull<u8> {
        self.bytes.cast()
    }
}

impl Deref for Page {
    type Target = [u8; PAGE_BYTES];

    #[inline(always)]
    fn deref(&self) -> &Self::Target {
        // SAFETY: `region` keeps the bytes mapped, mapped bytes are initialised, and no other page has them.
        unsafe { self.bytes.as_ref() }
    }
}

impl DerefMut for Page {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut Self::Target {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { self.bytes.as_mut() }
    }
}

#[derive(Default)]
pub struct Arena {
    regions: Vec<Arc<Region>>,
    /// Free pages that are resident.
    warm: Vec<u32>,
    /// Free pages that the kernel has back, or never gave.
    cold: Vec<u32>,
    /// By page number: whether it is in `cold`.
    is_cold: Vec<bool>,
}

impl Arena {
    pub fn take(&mut self) -> Page {
        let number = self.warm.pop().unwrap_or_else(|| self.take_cold()) as usize;
        let region = Arc::clone(&self.regions[number / PAGES_PER_REGION]);
        // SAFETY: the offset is that of one of the `PAGES_PER_REGION` pages that fit in the region.
        let bytes = unsafe { region.start.add(number % PAGES_PER_REGION * PAGE_BYTES) }.cast();
        Page { bytes, region }
    }

    fn take_cold(&mut self) -> u32 {
        if self.cold.is_empty() {
            let first = self.is_cold.len();
            self.regions.push(Arc::new(Region::map(first)));
            self.is_cold.resize(first + PAGES_PER_REGION, true);
            self.cold.extend((first as u32..self.is_cold.len() as u32).rev());
        }
        let number = self.cold.pop().expect("a region was just added");
        self.is_cold[number as usize] = false;
        number
    }

    pub fn give(&mut self, page: Page) {
        let region = &self.regions[page.region.first_page / PAGES_PER_REGION];
        assert!(Arc::ptr_eq(region, &page.region), "the page is from another arena");
        let offset = page.bytes.addr().get() - region.start.addr().get();
        self.warm.push((region.first_page + offset / PAGE_BYTES) as u32);
    }

    /// How many free pages are still resident.
    pub fn warm_pages(&self) -> usize {
        self.warm.len()
    }

    /// Returns one free page's memory to the kernel.
    pub fn discard_one(&mut self) {
        let Some(number) = self.warm.pop() else { return };
        self.cold.push(number);
        self.is_cold[number as usize] = true;
        let region = &self.regions[number as usize / PAGES_PER_REGION];
        let is_cold = &self.is_cold[region.first_page..][..PAGES_PER_REGION];
        // Our pages straddle the kernel's, so one at either edge goes only if all its sharers are cold.
        let step = rustix::param::page_size();
        let unused =
            |at: usize| (at / PAGE_BYTES..=(at + step - 1) / PAGE_BYTES).all(|page| is_cold.get(page) != Some(&false));
        let offset = number as usize % PAGES_PER_REGION * PAGE_BYTES;
        let (first, last) = (offset / step * step, (offset + PAGE_BYTES - 1) / step * step);
        let start = if unused(first) { first } else { first + step };
        let end = if unused(last) { last + step } else { last };
        if start < end {
            // Otherwise the kernel would fill the holes again to make huge pages.
            region.use_huge_pages(false);
            // SAFETY: the range lies in the region and overlaps only free pages, which nothing borrows.
            unsafe { libc::madvise(region.start.as_ptr().add(start).cast(), end - start, libc::MADV_DONTNEED) };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn discarding_free_pages_leaves_their_neighbours_whole() {
        let mut arena = Arena::default();
        let mut kept = Vec::new();
        let mut pages: Vec<Page> = (0..PAGES_PER_REGION + 9).map(|_| arena.take()).collect();
        pages.iter_mut().for_each(|page| page.fill(0xa5));
        for (number, page) in pages.into_iter().enumerate() {
            if number % 7 < 2 { kept.push(page) } else { arena.give(page) }
        }
        while arena.warm_pages() > 0 {
            arena.discard_one();
        }
        assert_eq!(arena.take()[PAGE_BYTES / 2], 0, "a discarded page comes back zeroed");
        drop(arena);
        assert!(kept.iter().all(|page| **page == [0xa5; PAGE_BYTES]));
    }
}
