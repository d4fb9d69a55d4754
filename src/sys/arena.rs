//! Takes memory from the kernel in huge-page regions, and hands it out as numbered pages.
//!
//! There is one arena in the process, so a number alone leads to its page.
//! Invariants: a region is never unmapped, and each page is either free here or owned by exactly one [`Page`].

use std::collections::BTreeSet;
use std::ptr;
use std::sync::atomic::{AtomicPtr, AtomicU16, AtomicU32, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard};

/// Fits a hashbrown table of 4,096 slots, or six 4 KiB blocks with their headers.
pub const PAGE_BYTES: usize = 24_704;
const HUGE_PAGE_BYTES: usize = 2 << 20;
const REGION_BYTES: usize = 32 << 20;
const PAGES_PER_REGION: usize = (REGION_BYTES - size_of::<RegionHeader>()) / PAGE_BYTES;
/// A page's number is its region's, followed by this many bits.
const PAGE_BITS: u32 = 11;
const MAX_REGIONS: usize = 1 << 18;

const _: () = assert!(PAGE_BYTES.is_multiple_of(64) && size_of::<RegionHeader>().is_multiple_of(4096));
const _: () = assert!(PAGES_PER_REGION <= 1 << PAGE_BITS);
// A word that starts within the last page can be read whole.
const _: () = assert!(size_of::<RegionHeader>() + PAGES_PER_REGION * PAGE_BYTES + size_of::<u64>() <= REGION_BYTES);

/// Starts each region, and holds what the owners of its pages have noted about them.
#[repr(C)]
struct RegionHeader {
    slot_bytes: [AtomicU16; 1 << PAGE_BITS],
    tags: [AtomicU32; 1 << PAGE_BITS],
}

/// By region number. Null until the region is mapped.
static REGIONS: [AtomicPtr<RegionHeader>; MAX_REGIONS] = [const { AtomicPtr::new(ptr::null_mut()) }; MAX_REGIONS];
static ARENA: Mutex<Arena> =
    Mutex::new(Arena { mapped: 0, reserved: 0, fresh: 0, discarded: BTreeSet::new(), holes: Vec::new() });

/// Where a page is, and its entries in its region's header. Its bytes are mapped, but not this type's to use.
#[derive(Clone, Copy)]
pub(super) struct PageLocation {
    region: *mut RegionHeader,
    index: usize,
}

impl PageLocation {
    /// Any number is safe. One that no page has gives `None`, or a location whose slot size is zero.
    #[inline(always)]
    pub fn find(number: u32) -> Option<Self> {
        let region = Self::entry(number).load(Relaxed);
        (!region.is_null()).then_some(Self { region, index: number as usize % (1 << PAGE_BITS) })
    }

    /// Also gives the page's slot size. Plain loads, unlike atomic ones, can be merged by the compiler.
    ///
    /// # Safety
    /// The number must be that of a [`Page`], and nobody may set its slot size meanwhile.
    #[inline(always)]
    pub unsafe fn of(number: u32) -> (Self, usize) {
        // SAFETY: a region's entry is written once, before any of its pages is taken.
        let region = unsafe { *Self::entry(number).as_ptr() };
        let location = Self { region, index: number as usize % (1 << PAGE_BITS) };
        // SAFETY: by the caller's promise, no write races with this read.
        (location, unsafe { *location.slot_bytes().as_ptr() }.into())
    }

    #[inline(always)]
    fn entry(number: u32) -> &'static AtomicPtr<RegionHeader> {
        &REGIONS[(number >> PAGE_BITS) as usize % MAX_REGIONS]
    }

    #[inline(always)]
    fn header(self) -> &'static RegionHeader {
        // SAFETY: both constructors give a mapped region, which stays mapped. It starts with its header, for which
        // any bytes are valid and whose fields are atomics.
        unsafe { &*self.region }
    }

    #[inline(always)]
    pub fn slot_bytes(self) -> &'static AtomicU16 {
        &self.header().slot_bytes[self.index]
    }

    #[inline(always)]
    pub fn tag(self) -> &'static AtomicU32 {
        &self.header().tags[self.index]
    }

    #[inline(always)]
    pub fn start(self) -> *mut u8 {
        self.region.cast::<u8>().wrapping_add(size_of::<RegionHeader>() + self.index * PAGE_BYTES)
    }
}

/// [`PAGE_BYTES`] of memory, aligned to 64 bytes. One that is dropped rather than discarded is never used again.
pub struct Page(u32);

impl Page {
    /// Returns `None` if the system has no more address space to give.
    pub fn take() -> Option<Self> {
        arena().take().map(Self)
    }

    /// Returns the page's memory to the kernel.
    pub fn discard(self) {
        arena().discard(self.0);
    }

    pub fn number(&self) -> u32 {
        self.0
    }

    /// They hold whatever was last written there.
    #[inline]
    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the page's bytes stay mapped, mapped bytes are initialised, and this is their only owner. A page
        // that is cut into slots is inside a `SlotPage`, which never calls this.
        unsafe { std::slice::from_raw_parts(self.location().start(), PAGE_BYTES) }
    }

    #[inline]
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and `&mut self` excludes every other borrow.
        unsafe { std::slice::from_raw_parts_mut(self.location().start(), PAGE_BYTES) }
    }

    #[inline]
    pub(super) fn location(&self) -> PageLocation {
        PageLocation::find(self.0).expect("a page's region is mapped")
    }
}

/// Address space that is mapped ahead of its use, so that taking that many pages cannot fail.
#[derive(Default)]
pub struct AddressSpace {
    pages: usize,
}

impl AddressSpace {
    /// Grows to `pages`, or as far as the system allows while `headroom_bytes` stay free for other uses.
    /// Returns how many pages there now are.
    pub fn grow_to(&mut self, pages: usize, headroom_bytes: usize) -> usize {
        let (mut arena, added) = (arena(), pages.saturating_sub(self.pages));
        let wanted = arena.reserved.saturating_add(added).div_ceil(PAGES_PER_REGION).min(MAX_REGIONS);
        let mut step = wanted.saturating_sub(arena.mapped);
        while step > 0 && arena.mapped < wanted {
            let count = step.min(wanted - arena.mapped);
            // A server needs some memory to be of any use, whatever the headroom.
            let headroom_bytes = if arena.mapped == 0 && count == 1 { 0 } else { headroom_bytes };
            if !arena.map(count, headroom_bytes) {
                step /= 2;
            }
        }
        let added = added.min(arena.mapped * PAGES_PER_REGION - arena.reserved);
        arena.reserved += added;
        self.pages += added;
        self.pages
    }
}

impl Drop for AddressSpace {
    fn drop(&mut self) {
        arena().reserved -= self.pages;
    }
}

struct Arena {
    /// How many regions there are, and how many of their pages are spoken for by an [`AddressSpace`].
    mapped: usize,
    reserved: usize,
    /// How many pages have ever been taken. They are taken in order.
    fresh: usize,
    discarded: BTreeSet<u32>,
    /// By region: how many of its pages are in `discarded`. A region with holes has no huge pages, or the kernel
    /// would fill the holes again.
    holes: Vec<usize>,
}

fn arena() -> MutexGuard<'static, Arena> {
    ARENA.lock().expect("nothing panics while it holds the arena")
}

impl Arena {
    /// Adds regions, if the system would also allow `headroom_bytes` more.
    fn map(&mut self, count: usize, headroom_bytes: usize) -> bool {
        let (bytes, spare_bytes) = (count * REGION_BYTES, headroom_bytes.next_multiple_of(HUGE_PAGE_BYTES));
        let (len, protection) = (HUGE_PAGE_BYTES + bytes + spare_bytes, libc::PROT_READ | libc::PROT_WRITE);
        let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
        // SAFETY: an anonymous mapping at an address of the kernel's choice overlaps nothing.
        let mapping = unsafe { libc::mmap(ptr::null_mut(), len, protection, flags, -1, 0) };
        if mapping == libc::MAP_FAILED {
            return false;
        }
        let start = mapping.map_addr(|at| at.next_multiple_of(HUGE_PAGE_BYTES));
        // Addresses in regions are also passed around as plain numbers.
        start.expose_provenance();
        let end = start.wrapping_byte_add(bytes);
        // SAFETY: this is the end of the new mapping, past its regions, and nothing points there.
        unsafe { libc::munmap(end, len - (end.addr() - mapping.addr())) };
        for (at, region) in REGIONS[self.mapped..][..count].iter().enumerate() {
            region.store(start.wrapping_byte_add(at * REGION_BYTES).cast(), Relaxed);
        }
        self.mapped += count;
        true
    }

    /// The lowest free page, so that regions fill one after another.
    fn take(&mut self) -> Option<u32> {
        if let Some(number) = self.discarded.pop_first() {
            let region = (number >> PAGE_BITS) as usize;
            self.holes[region] -= 1;
            if self.holes[region] == 0 {
                use_huge_pages(region, true);
            }
            return Some(number);
        }
        let (region, index) = (self.fresh / PAGES_PER_REGION, self.fresh % PAGES_PER_REGION);
        if region == self.mapped && (region == MAX_REGIONS || !self.map(1, 0)) {
            return None;
        }
        if index == 0 {
            self.holes.push(0);
            use_huge_pages(region, true);
        }
        self.fresh += 1;
        Some((region << PAGE_BITS | index) as u32)
    }

    fn discard(&mut self, number: u32) {
        let (region, index) = ((number >> PAGE_BITS) as usize, number as usize % (1 << PAGE_BITS));
        self.discarded.insert(number);
        self.holes[region] += 1;
        let taken = (self.fresh - region * PAGES_PER_REGION).min(PAGES_PER_REGION);
        let (start, end) = if self.holes[region] == taken {
            // With nothing left in it, the region can start again with huge pages.
            use_huge_pages(region, true);
            (0, REGION_BYTES)
        } else {
            use_huge_pages(region, false);
            // Our pages straddle the kernel's, so one at either edge goes only if all its sharers are free.
            let (step, offset) = (rustix::param::page_size(), size_of::<RegionHeader>() + index * PAGE_BYTES);
            let is_free =
                |page: usize| page >= taken || self.discarded.contains(&((region << PAGE_BITS | page) as u32));
            let is_unused = |at: usize| {
                let at = at.checked_sub(size_of::<RegionHeader>());
                at.is_some_and(|at| (at / PAGE_BYTES..=(at + step - 1) / PAGE_BYTES).all(is_free))
            };
            let (first, last) = (offset / step * step, (offset + PAGE_BYTES - 1) / step * step);
            (if is_unused(first) { first } else { first + step }, if is_unused(last) { last + step } else { last })
        };
        if start < end {
            let start_address = REGIONS[region].load(Relaxed).wrapping_byte_add(start).cast();
            // SAFETY: the range lies in the region, and overlaps only free pages. It includes the header only if
            // every page is free, and then no slot reads its entry there.
            unsafe { libc::madvise(start_address, end - start, libc::MADV_DONTNEED) };
        }
    }
}

/// Only a hint: kernels without transparent huge pages refuse it, and we run slower.
fn use_huge_pages(region: usize, wanted: bool) {
    let advice = if wanted { libc::MADV_HUGEPAGE } else { libc::MADV_NOHUGEPAGE };
    // SAFETY: the range is a mapped region, and neither advice changes its contents.
    unsafe { libc::madvise(REGIONS[region].load(Relaxed).cast(), REGION_BYTES, advice) };
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::sys::slot::SlotPage;

    #[test]
    fn discarding_free_pages_leaves_their_neighbours_whole() {
        let fill = |_| {
            let mut page = SlotPage::new(Page::take().unwrap(), PAGE_BYTES, 0);
            let mut slot = page.take().unwrap();
            slot.fill(0xa5);
            (page, slot)
        };
        let mut kept = Vec::new();
        for (number, (mut page, slot)) in Vec::from_iter((0..PAGES_PER_REGION + 9).map(fill)).into_iter().enumerate() {
            if number % 7 < 2 {
                kept.push(slot);
            } else {
                page.put(slot);
                page.into_page().discard();
            }
        }
        assert!(kept.iter().all(|slot| **slot == [0xa5; PAGE_BYTES]));
    }
}
