//! The size of the budget for connections' memory, and how full it is. `server::budget` keeps to it.

use std::sync::atomic::Ordering::Relaxed;

use super::{Instance, available_memory};

const USUAL_MOST_BYTES: usize = 1 << 30;
/// What a budget has besides the values of the largest size that it must fit.
pub const MARGIN_BYTES: usize = 8 << 20;
/// A modest request or reply. While memory is not short, a connection may hold at least this much without asking.
pub const ORDINARY_BYTES: usize = 256 << 10;
/// The program itself, and each loop's stack and pooled buffers.
const PROGRAM_BYTES: usize = 16 << 20;
const LOOP_BYTES: usize = 4 << 20;

/// A third of the memory that `-m` leaves, so that the kernel's socket buffers and our own overhead fit too.
pub fn default_budget(available: usize, memory_limit: usize, value_limit: usize) -> usize {
    let (least, most) = (value_limit + MARGIN_BYTES, USUAL_MOST_BYTES.max(2 * value_limit + MARGIN_BYTES));
    (available.saturating_sub(memory_limit) / 3).clamp(least, most) >> 20 << 20
}

/// How full the budget is.
#[derive(Clone, Copy, Debug)]
pub struct BudgetLevel {
    pub used: usize,
    pub limit: usize,
}

impl BudgetLevel {
    pub fn free(self) -> usize {
        self.limit.saturating_sub(self.used)
    }

    /// The most that a request of `total_bytes` in all may take now.
    ///
    /// A request that goes ahead of others gets only an eighth of what is free, so it hardly delays them. A modest
    /// request may also pass the limit a little; otherwise a few slow but steady clients could keep out all the rest.
    pub fn room_for(self, total_bytes: usize, is_in_turn: bool) -> usize {
        let usual = if is_in_turn { self.free() } else { self.free() / 8 };
        let beyond = self.limit.saturating_add(self.limit / 16).saturating_sub(self.used);
        if total_bytes <= ORDINARY_BYTES { usual.max(beyond.min(total_bytes)) } else { usual }
    }

    /// Small requests never wait, so many of them can pass the limit, but only up to here.
    pub fn ceiling(self) -> usize {
        self.limit.saturating_add(self.limit / 4)
    }
}

impl Instance {
    /// It follows the memory limit when that is changed.
    pub(super) fn default_connection_budget(&self) -> usize {
        default_budget(available_memory(), self.store.memory_limit(), self.store.value_limit())
    }

    /// All that counts against the budget, but for replies that are still being built.
    #[inline]
    pub fn connection_memory(&self) -> usize {
        self.connection_bytes.load(Relaxed)
            + self.store.pinned_bytes()
            + self.waiters.reply_bytes()
            + self.broker.bytes()
    }

    /// It visits every loop, so it is for large requests only.
    pub fn budget_level(&self) -> BudgetLevel {
        let building: usize =
            self.loops.iter().map(|state| state.reply.building() + state.waiter_reply.building()).sum();
        BudgetLevel { used: self.connection_memory() + building, limit: self.connection_budget() }
    }

    /// About the most that the process holds between requests. A running script or transaction has its own limits.
    pub fn most_memory(&self) -> usize {
        (self.store.memory_limit() + self.overhead_bytes()).saturating_add(self.budget_level().ceiling())
    }

    /// What the process takes besides its items and its connections.
    pub fn overhead_bytes(&self) -> usize {
        PROGRAM_BYTES + self.loops.len() * LOOP_BYTES
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_is_a_third_of_what_is_left_within_bounds() {
        // In MiB: available, the memory limit, the value limit, and the budget.
        let cases = [
            (192, 64, 16, 42),
            (2048, 512, 128, 512),
            (24_000, 64, 16, 1024),
            (24_000, 4096, 512, 1032),
            (24_000, 4096, 1024, 2056),
            (100, 64, 16, 24),
            (1024, 2048, 512, 520),
        ];
        for (available, limit, value_limit, expected) in cases {
            let budget = default_budget(available << 20, limit << 20, value_limit << 20);
            assert_eq!(budget, expected << 20, "-m {limit} in {available}");
        }
    }
}
