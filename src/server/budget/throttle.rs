//! Keeps a flood of refusals from becoming a flood of log lines.

const INTERVAL_MS: u64 = 5000;

#[derive(Default)]
pub struct Throttle {
    next_ms: u64,
    left_out: u64,
}

impl Throttle {
    /// If a line may be written now, how many were left out since the last.
    pub fn pass(&mut self, now_ms: u64) -> Option<u64> {
        if now_ms < self.next_ms {
            self.left_out += 1;
            return None;
        }
        self.next_ms = now_ms + INTERVAL_MS;
        Some(std::mem::take(&mut self.left_out))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_line_passes_in_an_interval_and_the_next_tells_of_the_rest() {
        let mut throttle = Throttle::default();
        let passed = [7, 8, 5006, 5007, 60_000].map(|now_ms| throttle.pass(now_ms));
        assert_eq!(passed, [Some(0), None, None, Some(2), Some(0)]);
    }
}
