//! The places where one of the store's threads waits for others or lets them go first.
//!
//! Tests take over here. The simulator schedules its threads at these calls, and the lock checks compile the lock and
//! the gate against a module of their own with these names.

use std::cell::Cell;
use std::io;
pub use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

#[cfg(test)]
use crate::simulator::scheduler;

pub(super) const SPINS: u32 = 128;
const YIELDS: u32 = SPINS + 16;
const SLEEP: Duration = Duration::from_micros(50);
/// A waiter that has slept this often makes newcomers stand back.
pub const STARVING: u32 = YIELDS + 16;

thread_local! {
    /// How long this thread has waited for others since it last asked. Spinning is too short to be worth timing.
    static WAITED_NS: Cell<u64> = const { Cell::new(0) };
}

/// Marks a step at which another thread may well run.
#[inline(always)]
pub fn pause() {
    #[cfg(test)]
    scheduler::pause();
}

/// One round of waiting for another thread. Later rounds give up the processor for longer.
pub fn wait(round: u32) {
    #[cfg(test)]
    if scheduler::is_simulated() {
        return scheduler::wait();
    }
    if round < SPINS {
        return std::hint::spin_loop();
    }
    let started = Instant::now();
    match round {
        ..YIELDS => std::thread::yield_now(),
        _ => std::thread::sleep(SLEEP * (1 + (round - YIELDS) / 64).min(20)),
    }
    WAITED_NS.set(WAITED_NS.get() + started.elapsed().as_nanos() as u64);
}

/// Whether this thread has spent time in [`wait`] since it last called [`take_waited_us`].
#[inline(always)]
pub fn has_waited() -> bool {
    WAITED_NS.get() != 0
}

#[inline(always)]
pub fn take_waited_us() -> u64 {
    WAITED_NS.take() / 1000
}

/// For a thread that has nothing to do until others have worked for a while.
pub fn sleep(duration: Duration) {
    #[cfg(test)]
    if scheduler::is_simulated() {
        return scheduler::rest();
    }
    std::thread::sleep(duration);
}

/// Starts a thread that works beside the loops, and that nobody joins.
pub fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> io::Result<()> {
    #[cfg(test)]
    if scheduler::is_simulated() {
        scheduler::spawn(work);
        return Ok(());
    }
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop)
}
