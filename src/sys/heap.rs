//! Keeps the C library's allocator from sitting on memory that connections have given back.

/// Has each buffer of 2 MiB or more mapped by itself, so that freeing it returns it to the system.
///
/// By default glibc raises that size to the largest buffer yet freed, up to 32 MiB, and the holes that such
/// buffers leave in its heaps can be as large as the whole connection budget. Call this before starting threads.
pub fn return_large_buffers() {
    // The second setting stops following the first once either is set, and its default would have buffers of
    // 1 MiB returned and fetched again for every request.
    #[cfg(target_env = "gnu")]
    for (setting, bytes) in [(libc::M_MMAP_THRESHOLD, 2 << 20), (libc::M_TRIM_THRESHOLD, 8 << 20)] {
        // SAFETY: `mallopt` takes two integers, and these settings affect only later calls of the allocator.
        unsafe { libc::mallopt(setting, bytes) };
    }
}
