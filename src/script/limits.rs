//! The limits on a script, and the clock that it runs against.

use std::cell::Cell;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};

/// For the interpreter with its garbage, and again for the text that library functions are building outside it.
pub const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// Of tables within tables, and of a pattern's parts. It bounds our recursion.
pub const MAX_DEPTH: usize = 200;

/// That of this thread.
pub fn processor_time() -> Duration {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// Reading the thread's clock is a system call, so a script's time counts from the first check. Most scripts end
/// before there is one.
#[derive(Default)]
pub struct TimeLimit {
    allowed: Cell<Duration>,
    is_extended: Cell<bool>,
    first_check: Cell<Option<Duration>>,
}

impl TimeLimit {
    pub fn start(&self, allowed: Duration) {
        self.allowed.set(allowed);
        self.is_extended.set(false);
        self.first_check.set(None);
    }

    /// If the time is up, the error is how much was allowed. `extension` is asked once, when the limit is first reached.
    pub fn check(&self, extension: impl FnOnce() -> Duration) -> Result<(), Duration> {
        let now = processor_time();
        let start = self.first_check.get().unwrap_or(now);
        self.first_check.set(Some(start));
        if now - start >= self.allowed.get() && !self.is_extended.replace(true) {
            self.allowed.set(self.allowed.get().saturating_add(extension()));
        }
        if now - start < self.allowed.get() { Ok(()) } else { Err(self.allowed.get()) }
    }
}
