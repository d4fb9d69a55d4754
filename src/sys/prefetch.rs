//! Hints that ask the processor to load memory early. No address needs to be valid.

const LINE_BYTES: usize = 64;

/// Starts loading the cache line at `address`.
#[inline(always)]
pub fn prefetch(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no visible state, and every x86-64 has SSE.
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: a prefetch never faults and changes no visible state.
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    let _ = address;
}

/// As [`prefetch`], and takes the line away from other cores, ready to be written.
#[inline(always)]
pub fn prefetch_for_write(address: *const u8) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: a prefetch never faults and changes no visible state. Processors without this one ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{}]", in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(target_arch = "x86_64"))]
    prefetch(address);
}

/// Some bytes that will be read soon.
#[derive(Clone, Copy)]
pub struct Span {
    pub address: usize,
    /// Not zero.
    pub len: usize,
}

impl Span {
    #[inline(always)]
    pub fn prefetch_ends(self) {
        prefetch(std::ptr::without_provenance(self.address));
        prefetch(std::ptr::without_provenance(self.address + self.len - 1));
    }

    #[inline(always)]
    pub fn prefetch(self) {
        self.prefetch_ends();
        let mut offset = LINE_BYTES;
        while offset < self.len {
            prefetch(std::ptr::without_provenance(self.address + offset));
            offset += LINE_BYTES;
        }
    }
}
