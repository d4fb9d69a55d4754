//! Keeps the C library's allocator from sitting on memory that connections have given back.
//!
//! The settings are glibc's. With another library these functions do nothing.

/// The free memory at the top of an arena that is kept. The default would have buffers of 1 MiB returned and fetched
/// again for every request.
#[cfg(target_env = "gnu")]
const TRIM_THRESHOLD_BYTES: libc::c_int = 8 << 20;

/// Has each buffer of 2 MiB or more mapped by itself, so that freeing it returns it to the system.
///
/// By default glibc raises that size to the largest buffer yet freed, up to 32 MiB, and the holes that such
/// buffers leave in its heaps can be as large as the whole connection budget. Call this before starting threads.
pub fn return_large_buffers() {
    #[cfg(target_env = "gnu")]
    {
        map_buffers_apart(false);
        // It stops following the first setting once either is set.
        set(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
    }
}

/// While `is_on`, buffers of 64 KiB are mapped by themselves too. That is slower, but they leave no holes, and what
/// one thread frees another can use.
pub fn map_buffers_apart(is_on: bool) {
    #[cfg(target_env = "gnu")]
    set(libc::M_MMAP_THRESHOLD, if is_on { 64 << 10 } else { 2 << 20 });
    #[cfg(not(target_env = "gnu"))]
    let _ = is_on;
}

/// Has all threads share one arena, as each further one reserves 64 MiB of address space. Call this before starting
/// threads.
pub fn use_one_arena() {
    #[cfg(target_env = "gnu")]
    set(libc::M_ARENA_MAX, 1);
}

/// Returns free memory to the system. Call it on the thread that freed the memory, and seldom: it visits every arena.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    {
        trim_own_arena();
        // SAFETY: `malloc_trim` takes an integer, locks each arena in turn, and discards only pages that are free.
        unsafe { libc::malloc_trim(0) };
    }
}

/// `malloc_trim` leaves the top of every arena but the main thread's. That shrinks only when a block of 64 KiB or
/// more is freed while the top is over the threshold.
#[cfg(target_env = "gnu")]
fn trim_own_arena() {
    static THRESHOLD: std::sync::Mutex<()> = std::sync::Mutex::new(());
    let _lowered = THRESHOLD.lock().expect("nothing panics while the threshold is lowered");
    set(libc::M_TRIM_THRESHOLD, 0);
    drop(std::hint::black_box(Vec::<u8>::with_capacity(64 << 10)));
    set(libc::M_TRIM_THRESHOLD, TRIM_THRESHOLD_BYTES);
}

#[cfg(target_env = "gnu")]
fn set(setting: libc::c_int, value: libc::c_int) {
    // SAFETY: `mallopt` takes two integers, and these settings affect only later calls of the allocator. Those that we
    // change while threads run are the two thresholds: single words, any values of which are valid, and which by
    // default glibc's own `free` changes while other threads read them.
    unsafe { libc::mallopt(setting, value) };
}
