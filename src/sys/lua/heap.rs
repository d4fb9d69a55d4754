//! Lua's allocator. It enforces the memory limit, and keeps small freed blocks for reuse.
//!
//! Each collection frees thousands of small blocks at once, which is far more than the C library keeps at hand.

use std::alloc::{Layout, handle_alloc_error};
use std::cell::Cell;
use std::ffi::c_void;
use std::ptr::null_mut;

/// Blocks of up to 520 bytes are kept.
const SIZE_CLASSES: usize = 33;
/// A fuzzer's sanitizer sees a use after free only if the block was really freed.
const MAX_SPARE_BYTES: usize = if cfg!(fuzzing) { 0 } else { 4 << 20 };

/// The sizes are those to which glibc would round in any case.
#[inline]
const fn class_bytes(class: usize) -> usize {
    class * 16 + 8
}

#[inline]
fn class_of(len: usize) -> Option<usize> {
    (len <= class_bytes(SIZE_CLASSES - 1)).then(|| (len + 7) / 16)
}

pub struct Heap {
    limit_bytes: usize,
    used_bytes: Cell<usize>,
    is_limit_lifted: Cell<bool>,
    /// Whether the limit has refused anything since this was last cleared.
    pub has_refused: Cell<bool>,
    /// For each class, a list of blocks from `malloc` that nothing uses, linked through their first word.
    spare: [Cell<*mut c_void>; SIZE_CLASSES],
    spare_bytes: Cell<usize>,
}

impl Heap {
    pub fn new(limit_bytes: usize) -> Self {
        Self {
            limit_bytes,
            used_bytes: Cell::new(0),
            is_limit_lifted: Cell::new(false),
            has_refused: Cell::new(false),
            spare: [const { Cell::new(null_mut()) }; SIZE_CLASSES],
            spare_bytes: Cell::new(0),
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.used_bytes.get()
    }

    #[inline]
    pub fn has_room(&self, bytes: usize) -> bool {
        self.used_bytes.get().saturating_add(bytes) <= self.limit_bytes
    }

    /// No allocation fails during `work`, so Lua raises no error for want of memory.
    #[inline]
    pub fn without_limit<T>(&self, work: impl FnOnce() -> T) -> T {
        self.is_limit_lifted.set(true);
        let result = work();
        self.is_limit_lifted.set(false);
        result
    }

    /// Allocates, resizes or frees, as `lua_Alloc` does. Only growth beyond the limit fails.
    ///
    /// # Safety
    /// `block` must be null with an `old_len` of 0, or a block of `old_len` bytes that this heap gave out.
    #[inline]
    pub unsafe fn resize(&self, block: *mut c_void, old_len: usize, new_len: usize) -> *mut c_void {
        if new_len > old_len && !self.has_room(new_len - old_len) && !self.is_limit_lifted.get() {
            self.has_refused.set(true);
            return null_mut();
        }
        self.used_bytes.set(self.used_bytes.get() - old_len + new_len);
        // SAFETY: in each arm that uses it, the block is ours and has `old_len` bytes.
        unsafe {
            match (old_len, new_len) {
                (0, 0) => null_mut(),
                (0, _) => self.allocate(new_len),
                (_, 0) => {
                    self.release(block, old_len);
                    null_mut()
                }
                _ => self.relocate(block, old_len, new_len),
            }
        }
    }

    #[inline]
    fn allocate(&self, len: usize) -> *mut c_void {
        let class = class_of(len);
        if let Some(class) = class
            && let block = self.spare[class].get()
            && !block.is_null()
        {
            // SAFETY: a spare block starts with the address of the next.
            self.spare[class].set(unsafe { *block.cast() });
            self.spare_bytes.set(self.spare_bytes.get() - class_bytes(class));
            return block;
        }
        // SAFETY: `malloc` takes any size.
        or_abort(unsafe { libc::malloc(class.map_or(len, class_bytes)) }, len)
    }

    /// # Safety
    /// The block must be ours, have been given out for `len` bytes, and not be used again.
    #[inline]
    unsafe fn release(&self, block: *mut c_void, len: usize) {
        match class_of(len) {
            Some(class) if self.spare_bytes.get() < MAX_SPARE_BYTES => {
                // SAFETY: the smallest class holds an address, and `malloc` aligns for one.
                unsafe { *block.cast() = self.spare[class].replace(block) };
                self.spare_bytes.set(self.spare_bytes.get() + class_bytes(class));
            }
            // SAFETY: each of our blocks comes from `malloc`.
            _ => unsafe { libc::free(block) },
        }
    }

    /// # Safety
    /// As for [`Self::release`], with `old_len`.
    #[inline(never)]
    unsafe fn relocate(&self, block: *mut c_void, old_len: usize, new_len: usize) -> *mut c_void {
        // SAFETY: the block comes from `malloc`. The copy is within both blocks, which are distinct.
        unsafe {
            if class_of(old_len).is_none() && class_of(new_len).is_none() {
                return or_abort(libc::realloc(block, new_len), new_len);
            }
            let moved = self.allocate(new_len);
            moved.cast::<u8>().copy_from_nonoverlapping(block.cast(), old_len.min(new_len));
            self.release(block, old_len);
            moved
        }
    }
}

/// As with any allocation in Rust, the process ends if the system has no memory.
fn or_abort(block: *mut c_void, len: usize) -> *mut c_void {
    if block.is_null() {
        handle_alloc_error(Layout::array::<u8>(len).unwrap_or(Layout::new::<u8>()));
    }
    block
}

impl Drop for Heap {
    fn drop(&mut self) {
        for list in &self.spare {
            while !list.get().is_null() {
                // SAFETY: a spare block comes from `malloc`, starts with the address of the next, and has no other user.
                unsafe { libc::free(list.replace(*list.get().cast())) };
            }
        }
    }
}
