//! What ends a script against its will: our limits, or the host. Once it is aborted it stays so, whatever it catches.

use std::cell::{Cell, RefCell};
use std::time::Duration;

use mlua::{Error, Result};
use rustix::time::{ClockId, clock_gettime};

use super::sandbox::HOST;

/// For the interpreter with its garbage, and again for any one text that is built outside it.
pub const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// Of tables within tables, in a result or in JSON. It bounds our recursion.
pub const MAX_DEPTH: usize = 200;
/// Reading the thread's clock is a system call, so a script's time counts only after this much has passed on the
/// wall clock. It is more than that clock's longest tick.
const UNTIMED: Duration = Duration::from_millis(11);
/// How much work, in bytes or like steps, is done between readings of the clock.
const STEPS_PER_CHECK: usize = 1 << 14;
/// For passing one value into or out of Lua. Making a string can be slow: Lua hashes only some bytes of a long one,
/// and then compares it with every other that shares them.
const STEPS_PER_VALUE: usize = 64;

#[derive(Clone)]
pub enum Abort {
    /// With the limit, as the host extended it.
    Time(Duration),
    Memory,
    /// The result cannot be sent, and this error line says why.
    Result(String),
    Host,
}

fn read(clock: ClockId) -> Duration {
    let time = clock_gettime(clock);
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// The coarse clock is cheap enough to read after every command.
fn wall_time() -> Duration {
    read(ClockId::MonotonicCoarse)
}

/// That of this thread.
pub fn processor_time() -> Duration {
    read(ClockId::ThreadCPUTime)
}

#[derive(Default)]
pub struct Limits {
    time_limit: Cell<Duration>,
    is_extended: Cell<bool>,
    /// The thread's processor time when it was first read in this run.
    cpu_start: Cell<Option<Duration>>,
    /// Until this wall time, the script cannot have used up its processor time.
    next_cpu_check: Cell<Duration>,
    steps: Cell<usize>,
    abort: RefCell<Option<Abort>>,
}

impl Limits {
    pub fn start(&self, time_limit: Duration) {
        self.time_limit.set(time_limit);
        self.is_extended.set(false);
        self.cpu_start.set(None);
        self.next_cpu_check.set(wall_time() + UNTIMED);
        self.abort.take();
    }

    pub fn aborted(&self) -> Option<Abort> {
        self.abort.borrow().clone()
    }

    /// Returns the error to raise. The first cause is the one that counts.
    #[cold]
    pub fn abort(&self, cause: Abort) -> Error {
        self.abort.borrow_mut().get_or_insert(cause);
        aborted()
    }

    #[inline]
    pub fn check(&self) -> Result<()> {
        if self.abort.borrow().is_some() {
            Err(aborted())
        } else if wall_time() < self.next_cpu_check.get() {
            Ok(())
        } else {
            self.check_cpu_time()
        }
    }

    #[cold]
    fn check_cpu_time(&self) -> Result<()> {
        let now = processor_time();
        let start = self.cpu_start.get().unwrap_or(now);
        self.cpu_start.set(Some(start));
        let used = now - start;
        if used >= self.time_limit.get() && !self.is_extended.replace(true) {
            self.time_limit.set(self.time_limit.get().saturating_add(HOST.with(|host| host.extra_time())));
        }
        let limit = self.time_limit.get();
        if used >= limit {
            return Err(self.abort(Abort::Time(limit)));
        }
        self.next_cpu_check.set(wall_time().saturating_add(limit - used));
        Ok(())
    }

    /// Accounts for work that the interpreter's hook does not see.
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.steps.set(self.steps.get() + steps);
        if self.steps.get() < STEPS_PER_CHECK {
            return Ok(());
        }
        self.steps.set(0);
        self.check()
    }

    #[inline]
    pub fn spend_on_value(&self) -> Result<()> {
        self.spend(STEPS_PER_VALUE)
    }

    /// Accounts for one more value in a text that has grown to `len` bytes.
    pub fn spend_on_text(&self, len: usize) -> Result<()> {
        if len > MEMORY_LIMIT_BYTES { Err(self.abort(Abort::Memory)) } else { self.spend_on_value() }
    }
}

#[cold]
fn aborted() -> Error {
    Error::runtime("the script was aborted")
}
