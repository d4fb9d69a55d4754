//! The processor time that this process has used.

use std::time::Duration;

/// User and system time. Unlike `/proc`, this counts microseconds and needs no file descriptor.
pub fn user_and_system() -> (Duration, Duration) {
    // SAFETY: `rusage` holds only integers, so zeros are a valid value, and `getrusage` writes within the one
    // that it is given. It cannot fail for `RUSAGE_SELF` and a valid address.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_SELF, &mut usage);
        usage
    };
    let duration = |time: libc::timeval| Duration::new(time.tv_sec as u64, time.tv_usec as u32 * 1000);
    (duration(usage.ru_utime), duration(usage.ru_stime))
}
