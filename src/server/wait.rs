//! How a loop waits for events: by polling for a moment where that has been paying, and otherwise asleep.
//!
//! Being woken takes longer than serving a request, so a loop whose next request is microseconds away answers
//! sooner if it stays awake.

use std::io::ErrorKind;
use std::time::{Duration, Instant};

use mio::{Events, Poll, Registry};

/// A spin that finds nothing must be paid for with this many other waits, so little time is ever wasted:
/// a loop spins throughout only while nearly all its spins succeed.
const WAITS_PER_FAILURE: u32 = 32;

pub struct Poller {
    poll: Poll,
    allowance: Allowance,
}

impl Poller {
    pub fn new(poll: Poll) -> Self {
        Self { poll, allowance: Allowance::default() }
    }

    pub fn registry(&self) -> &Registry {
        self.poll.registry()
    }

    /// `events` holds those of the last wait. If there were none the loop is idle, and does not spin.
    pub fn wait(&mut self, events: &mut Events, timeout: Duration, longest_spin: Duration) {
        let longest_spin = longest_spin.min(timeout);
        if !events.is_empty() && !longest_spin.is_zero() && self.allowance.may_spin() {
            if self.spin(events, longest_spin) {
                return;
            }
            self.allowance.spin_failed();
        }
        self.poll(events, timeout);
    }

    /// Returns whether any events came.
    fn spin(&mut self, events: &mut Events, longest: Duration) -> bool {
        let mut started = None;
        loop {
            self.poll(events, Duration::ZERO);
            if !events.is_empty() || started.get_or_insert_with(Instant::now).elapsed() >= longest {
                return !events.is_empty();
            }
        }
    }

    fn poll(&mut self, events: &mut Events, timeout: Duration) {
        match self.poll.poll(events, Some(timeout)) {
            Err(error) if error.kind() == ErrorKind::Interrupted => events.clear(),
            result => result.expect("the loop's epoll instance is sound"),
        }
    }
}

#[derive(Default)]
struct Allowance {
    /// The waits still owed for failed spins.
    debt: u32,
}

impl Allowance {
    /// Call it once for each wait. One failure may be outstanding, so that a stray one costs nothing.
    fn may_spin(&mut self) -> bool {
        self.debt = self.debt.saturating_sub(1);
        self.debt < WAITS_PER_FAILURE
    }

    fn spin_failed(&mut self) {
        self.debt += WAITS_PER_FAILURE;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spinning_goes_on_only_while_it_pays() {
        const WAITS: u32 = 32_000;
        // One spin in so many fails, and the number of spins that should follow from that.
        for (failing_one_in, expected) in [(1, 1000..=1002), (2, 2000..=2004), (8, 8000..=8016), (40, WAITS..=WAITS)] {
            let (mut allowance, mut spins) = (Allowance::default(), 0);
            for _ in 0..WAITS {
                if allowance.may_spin() {
                    spins += 1;
                    if spins % failing_one_in == 0 {
                        allowance.spin_failed();
                    }
                }
            }
            assert!(expected.contains(&spins), "{spins} spins when one in {failing_one_in} fails");
        }
    }
}
