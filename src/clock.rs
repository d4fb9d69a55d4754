//! Time as the store sees it: milliseconds on a monotonic clock, which no step of the wall clock moves.
//!
//! That clock starts at the Unix time of start-up, so it differs from Unix time only by the steps since. It goes on
//! while the machine is suspended.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::sys::cpu_time::ticks;

/// When an item expires, on the monotonic clock.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Deadline(pub u64);

impl Deadline {
    pub const NEVER: Self = Self(u64::MAX);
    pub const PAST: Self = Self(0);
}

/// One reading of the clock.
#[derive(Clone, Copy, Debug, Default)]
pub struct Now {
    pub ms: u64,
    /// Unix time less `ms`.
    pub skew_ms: i64,
}

impl Now {
    pub fn at(ms: u64) -> Self {
        Self { ms, skew_ms: 0 }
    }

    pub fn unix_ms(self) -> i64 {
        self.ms as i64 + self.skew_ms
    }

    pub fn unix_secs(self) -> i64 {
        self.unix_ms() / 1000
    }

    #[inline]
    pub fn after_ms(self, ms: i64) -> Deadline {
        Deadline(self.ms.saturating_add_signed(ms))
    }

    pub fn at_unix_ms(self, unix_ms: i64) -> Deadline {
        Deadline((unix_ms.max(0) as u64).saturating_add_signed(-self.skew_ms))
    }

    #[inline]
    pub fn has_reached(self, deadline: Deadline) -> bool {
        deadline.0 <= self.ms
    }

    /// The time left, or `None` for a deadline that never comes.
    pub fn ms_until(self, deadline: Deadline) -> Option<u64> {
        (deadline != Deadline::NEVER).then(|| deadline.0.saturating_sub(self.ms))
    }

    /// The deadline as a Unix time, or `None` if it never comes.
    pub fn unix_ms_of(self, deadline: Deadline) -> Option<i64> {
        let unix_ms = deadline.0.saturating_add_signed(self.skew_ms);
        (deadline != Deadline::NEVER).then(|| i64::try_from(unix_ms).unwrap_or(i64::MAX))
    }
}

pub struct Clock {
    started_boot_us: u64,
    started_unix_us: u64,
    /// Changes only when the wall clock steps, so a Unix time converts there and back exactly.
    skew_ms: AtomicI64,
    /// The time, for a clock that is moved by hand.
    manual_ms: Option<AtomicU64>,
}

impl Default for Clock {
    fn default() -> Self {
        Self { started_boot_us: boot_us(), started_unix_us: unix_us(), skew_ms: AtomicI64::new(0), manual_ms: None }
    }
}

impl Clock {
    /// A smaller difference between the two clocks is taken for the time between reading them.
    const STEP_MS: u64 = 20;

    /// A clock that stands still between calls of [`Self::advance`], for tests.
    pub fn manual(start: Now) -> Self {
        let (started_unix_us, manual_ms) = (start.ms * 1000, Some(start.ms.into()));
        Self { started_unix_us, skew_ms: start.skew_ms.into(), manual_ms, ..Self::default() }
    }

    pub fn advance(&self, ms: u64) {
        self.manual_ms.as_ref().expect("only a manual clock can be moved").fetch_add(ms, Relaxed);
    }

    pub fn now(&self) -> Now {
        self.now_at(self.monotonic_us() / 1000)
    }

    /// `ms` has just been read.
    fn now_at(&self, ms: u64) -> Now {
        let mut skew_ms = self.skew_ms.load(Relaxed);
        if self.manual_ms.is_none() {
            let seen_skew_ms = (unix_us() / 1000) as i64 - ms as i64;
            // The second reading tells a step from our being descheduled between the two.
            if seen_skew_ms.abs_diff(skew_ms) > Self::STEP_MS && self.monotonic_us() / 1000 - ms <= 1 {
                skew_ms = seen_skew_ms;
                self.skew_ms.store(skew_ms, Relaxed);
            }
        }
        Now { ms, skew_ms }
    }

    pub fn started_ms(&self) -> u64 {
        self.started_unix_us / 1000
    }

    pub fn uptime_secs(&self) -> u64 {
        (boot_us() - self.started_boot_us) / 1_000_000
    }

    fn monotonic_us(&self) -> u64 {
        match &self.manual_ms {
            Some(ms) => ms.load(Relaxed) * 1000,
            None => self.started_unix_us + (boot_us() - self.started_boot_us),
        }
    }
}

/// One thread's view of a clock, which is cheap enough to consult for every command. It reads the clock again only
/// when the processor's counter shows that the millisecond may have changed.
pub struct Reader {
    clock: Arc<Clock>,
    last: Cell<Now>,
    last_us: Cell<u64>,
    last_ticks: Cell<u64>,
    /// How long the last reading is good for.
    lifetime_ticks: Cell<u64>,
    is_manual: bool,
}

impl Reader {
    /// The slowest counter's rate.
    const TICKS_PER_US: u64 = 500;
    /// Time slices go by the readings too.
    const LONGEST_LIFETIME_US: u64 = 100;

    pub fn new(clock: &Arc<Clock>) -> Self {
        let ((last_us, last_ticks, lifetime_ticks), is_manual) = (Default::default(), clock.manual_ms.is_some());
        Self { clock: Arc::clone(clock), last: clock.now().into(), last_us, last_ticks, lifetime_ticks, is_manual }
    }

    #[inline(always)]
    pub fn now(&self) -> Now {
        let ticks = ticks();
        if ticks.wrapping_sub(self.last_ticks.get()) >= self.lifetime_ticks.get() {
            self.read(ticks);
        }
        self.last.get()
    }

    #[inline(always)]
    pub fn elapsed_us(&self) -> u64 {
        self.now();
        self.last_us.get()
    }

    #[inline(never)]
    fn read(&self, ticks: u64) {
        let us = self.clock.monotonic_us();
        let lifetime_us = if self.is_manual { 0 } else { (999 - us % 1000).min(Self::LONGEST_LIFETIME_US) };
        self.last_ticks.set(ticks);
        self.lifetime_ticks.set(lifetime_us * Self::TICKS_PER_US);
        self.last_us.set(us);
        if us / 1000 != self.last.get().ms {
            self.last.set(self.clock.now_at(us / 1000));
        }
    }

    /// The latest reading, which may be as old as the thread's last call of [`Self::now`].
    #[inline(always)]
    pub fn recent(&self) -> Now {
        if self.is_manual { self.now() } else { self.last.get() }
    }
}

/// Microseconds since the machine started. `Instant` would leave out the time that it was suspended.
fn boot_us() -> u64 {
    let time = clock_gettime(ClockId::Boottime);
    time.tv_sec as u64 * 1_000_000 + time.tv_nsec as u64 / 1000
}

/// The wall clock in microseconds.
pub fn unix_us() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The kernel's uptime includes suspended time too. It is cut to hundredths of a second.
    #[test]
    fn monotonic_time_follows_the_clock_that_counts_suspended_time() {
        let uptime_us = || {
            let text = std::fs::read_to_string("/proc/uptime").unwrap();
            (text.split(' ').next().unwrap().parse::<f64>().unwrap() * 1e6) as u64
        };
        let (before, ours, after) = (uptime_us(), boot_us(), uptime_us());
        assert!((before - 20_000..after + 20_000).contains(&ours), "{before} {ours} {after}");
    }

    #[test]
    fn unix_times_convert_there_and_back_after_a_step() {
        for skew_ms in [0, -3_600_000, 3_600_000] {
            let now = Now { ms: 1_800_000_000_000, skew_ms };
            assert_eq!(now.at_unix_ms(now.unix_ms() + 5), now.after_ms(5), "skew {skew_ms}");
            for unix_ms in [2_000_000_000_123, i64::MAX] {
                assert_eq!(now.unix_ms_of(now.at_unix_ms(unix_ms)), Some(unix_ms), "skew {skew_ms}");
            }
            assert!(now.has_reached(now.at_unix_ms(-1)) && now.has_reached(now.after_ms(i64::MIN)));
        }
    }
}
