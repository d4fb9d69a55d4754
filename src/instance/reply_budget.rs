//! How far a connection's output may grow while its requests run.
//!
//! A reply's size is known only as it is built, so a command asks as it goes, and before it changes anything. If the
//! answer is no, the command is taken back and waits. The loop runs it again when there is room, or to refuse it.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use super::{BudgetLevel, Instance, ORDINARY_BYTES};

/// A growing reply looks at the budget again after this much.
const STEP_BYTES: usize = 256 << 10;

/// The limits that the loop has set on the replies of the connection that it is serving.
#[derive(Clone, Copy, Debug)]
pub struct ReplyTerms {
    /// Output of this size needs no look at the budget.
    pub allowed_bytes: u32,
    /// Even a reply of one value has to ask.
    pub is_memory_short: bool,
    /// Other requests wait for memory, and came first.
    pub is_out_of_turn: bool,
}

impl Default for ReplyTerms {
    fn default() -> Self {
        Self { allowed_bytes: ORDINARY_BYTES as u32, is_memory_short: false, is_out_of_turn: false }
    }
}

/// What a loop's running request has asked for. Other loops only read it.
#[derive(Default)]
pub struct ReplyState {
    /// What it has taken beyond its terms.
    building: AtomicUsize,
    /// The size of output that it was last denied.
    denied: AtomicUsize,
    must_refuse: AtomicBool,
}

impl ReplyState {
    pub(super) fn building(&self) -> usize {
        self.building.load(Relaxed)
    }

    /// Call it once the output counts as its connection's.
    #[inline]
    pub fn finish(&self) {
        if self.building() != 0 {
            self.building.store(0, Relaxed);
        }
    }

    pub fn denied_bytes(&self) -> usize {
        self.denied.load(Relaxed)
    }

    /// Has the next large reply refused, where it would wait.
    pub fn refuse_next(&self) {
        self.must_refuse.store(true, Relaxed);
    }

    /// Ends [`Self::refuse_next`], and returns whether the refusal was still to come.
    pub fn take_refusal(&self) -> bool {
        self.must_refuse.swap(false, Relaxed)
    }

    /// Takes what a reply needs beyond its terms, if `level` has room for that.
    fn take(&self, extra: usize, terms: ReplyTerms, level: impl FnOnce() -> BudgetLevel) -> bool {
        let taken = self.building();
        if extra <= taken {
            return true;
        }
        let level = level();
        let others = BudgetLevel { used: level.used.saturating_sub(taken), ..level };
        let free = others.room_for(extra + terms.allowed_bytes as usize, !terms.is_out_of_turn);
        if extra <= free {
            self.building.store(free.min(extra + STEP_BYTES), Relaxed);
        }
        extra <= free
    }
}

#[derive(Clone, Copy)]
pub struct ReplyBudget<'s> {
    pub instance: &'s Instance,
    pub state: &'s ReplyState,
    pub terms: ReplyTerms,
}

impl ReplyBudget<'_> {
    /// Whether the connection's output may grow to `len`.
    #[inline(always)]
    pub fn allows(&self, len: usize) -> bool {
        self.allows_with_pinned(len, || 0)
    }

    /// As [`Self::allows`], where `pinned_bytes` of that already count against the budget.
    #[inline(always)]
    pub fn allows_with_pinned(&self, len: usize, pinned_bytes: impl FnOnce() -> usize) -> bool {
        len <= self.terms.allowed_bytes as usize || self.allows_more(len, pinned_bytes())
    }

    #[inline(never)]
    fn allows_more(&self, len: usize, pinned_bytes: usize) -> bool {
        let extra = len - self.terms.allowed_bytes as usize;
        let level = || {
            let level = self.instance.budget_level();
            BudgetLevel { used: level.used.saturating_sub(pinned_bytes), ..level }
        };
        let is_allowed = self.may_wait() && self.state.take(extra, self.terms, level);
        if !is_allowed {
            self.state.denied.store(len, Relaxed);
        }
        is_allowed
    }

    /// Whether a request that is denied will wait, and not be refused.
    pub fn may_wait(&self) -> bool {
        !self.state.must_refuse.load(Relaxed)
    }

    /// Decides the fate of a request that was denied: it waits, or else the caller answers it with an error.
    pub fn waits(&self) -> bool {
        !self.state.take_refusal()
    }

    /// For a reply that has no error to give. If its wait cannot end, it goes ahead.
    #[inline(always)]
    pub fn must_wait_for(&self, len: usize) -> bool {
        self.terms.is_memory_short && !self.allows(len) && self.may_wait()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    #[test]
    fn a_reply_grows_into_what_is_free_and_less_far_out_of_turn() {
        for (is_out_of_turn, most) in [(false, 16 * MIB), (true, 2 * MIB)] {
            let (state, terms) = (ReplyState::default(), ReplyTerms { is_out_of_turn, ..ReplyTerms::default() });
            let level = || BudgetLevel { used: 24 * MIB + state.building(), limit: 40 * MIB };
            for extra in [1, MIB, most] {
                assert!(state.take(extra, terms, level), "{extra} bytes");
                assert!((extra..=most).contains(&state.building()), "other loops see {extra} bytes");
            }
            assert!(!state.take(most + 1, terms, level));
            state.finish();
            assert_eq!(state.building(), 0);
        }
    }
}
