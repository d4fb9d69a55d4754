//! The processor time that this process has used, and the processor's own counter of time.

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

/// A count that rises by at least one in two nanoseconds. Reading it costs less than half of reading a clock.
#[inline(always)]
pub fn ticks() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: reading the time-stamp counter changes nothing, and every x86-64 has one.
    return unsafe { std::arch::x86_64::_rdtsc() };
    #[cfg(not(target_arch = "x86_64"))]
    {
        let time = rustix::time::clock_gettime(rustix::time::ClockId::Monotonic);
        time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
    }
}
