//! How large a reply may grow when it has to be built whole, as that of `MGET` or `EXEC` has.
//!
//! Such replies share what other connections have left of the budget, also with those that other loops are
//! building at the same moment.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::Instance;

/// Output of this size is always allowed, so most replies need not look at the budget.
const SMALL_OUTPUT_BYTES: usize = 256 << 10;

#[derive(Clone, Copy)]
pub struct ReplyBudget<'s> {
    pub instance: &'s Instance,
    /// This loop's [`LoopState::reply_bytes`](super::LoopState::reply_bytes).
    pub building: &'s AtomicUsize,
    /// Connections are over budget, and this one has not waited for its turn.
    pub is_over: bool,
}

impl ReplyBudget<'_> {
    /// Whether the connection's output may grow to `len`.
    #[inline(always)]
    pub fn allows(&self, len: usize) -> bool {
        len <= SMALL_OUTPUT_BYTES || !self.is_over && self.allows_large(len)
    }

    fn allows_large(&self, len: usize) -> bool {
        let (instance, budget) = (self.instance, self.instance.connection_budget());
        // Any one value can be read, whatever the others hold.
        if len <= budget.min(instance.store.value_limit() + SMALL_OUTPUT_BYTES) {
            return true;
        }
        self.building.store(len, Relaxed);
        let building: usize = instance.loops.iter().map(|state| state.reply_bytes.load(Relaxed)).sum();
        instance.connection_bytes.load(Relaxed) + building <= budget
    }
}
