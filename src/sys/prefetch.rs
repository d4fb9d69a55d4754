//! Hints: loading memory early, and guessing at what it holds without owning it.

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

/// What a line is loaded for. One that is loaded to read and then written makes two trips to the core that had it.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Intent {
    #[default]
    Read,
    Write,
}

impl Intent {
    #[inline(always)]
    pub fn prefetch(self, address: usize) {
        match self {
            Self::Read => prefetch(std::ptr::without_provenance(address)),
            Self::Write => prefetch_for_write(std::ptr::without_provenance(address)),
        }
    }
}

/// Gives an arbitrary word, which on x86-64 and AArch64 is in practice what the eight bytes at `address` hold.
///
/// A Rust load that raced with another thread's plain write would be undefined. To the compiler this instruction is
/// only a source of unknown values, and callers treat the result as such.
///
/// # Safety
/// The eight bytes must be mapped.
#[inline(always)]
pub(super) unsafe fn peek(address: usize) -> u64 {
    let word;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: the caller's promise keeps the load from faulting, and it changes nothing.
    unsafe {
        std::arch::asm!("mov {}, [{}]", lateout(reg) word, in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: as above.
    unsafe {
        std::arch::asm!("ldr {}, [{}]", lateout(reg) word, in(reg) address, options(nostack, readonly, preserves_flags));
    }
    #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
    {
        word = address as u64;
    }
    word
}

/// The same number, which the compiler cannot then replace with an equal one that takes longer to work out.
#[inline(always)]
pub(super) fn opaque(mut number: usize) -> usize {
    #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
    // SAFETY: there is no instruction.
    unsafe {
        std::arch::asm!("/* {} */", inout(reg) number, options(pure, nomem, nostack, preserves_flags));
    }
    number
}

/// Some bytes that will be read soon.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Span {
    pub address: usize,
    pub len: usize,
}

impl Span {
    /// Loads an item's header and the start of its key.
    #[inline(always)]
    pub fn prefetch_head(self) {
        prefetch(std::ptr::without_provenance(self.address));
        prefetch(std::ptr::without_provenance(self.address + 32));
    }

    /// Loads the start of a slot, which is all of a small one, ready to be overwritten.
    #[inline(always)]
    pub fn prefetch_to_reuse(self) {
        for offset in [0, LINE_BYTES, 2 * LINE_BYTES] {
            prefetch_for_write(std::ptr::without_provenance(self.address + offset.min(self.len - 1)));
        }
    }

    #[inline(always)]
    pub fn prefetch_ends(self, intent: Intent) {
        intent.prefetch(self.address);
        intent.prefetch(self.address + self.len - 1);
    }

    #[inline(always)]
    pub fn prefetch(self, intent: Intent) {
        self.prefetch_ends(intent);
        let mut offset = LINE_BYTES;
        while offset < self.len {
            intent.prefetch(self.address + offset);
            offset += LINE_BYTES;
        }
    }
}
