//! The context in which a Redis primary's commands run.

use super::Context;
use super::context::Owner;
use crate::instance::{Instance, LoopState};
use crate::store::Worker;

impl<'s> Context<'s> {
    /// For a thread that is no loop, and so needs a `state` of its own. It never evicts, and never parks a request.
    pub fn for_import(instance: &'s Instance, state: &'s LoopState) -> Self {
        let mut cx = Self::new(instance, 0);
        (cx.state, cx.counters) = (state, &state.counters);
        // Its replies are thrown away one by one, so they need not wait for the connections' memory.
        cx.reply_terms.allowed_bytes = u32::MAX;
        cx.worker.stop_evicting();
        cx.serve_primary();
        cx
    }

    /// See [`Worker::find_room`].
    pub fn find_room(&mut self, bytes: usize) -> bool {
        self.worker.find_room(bytes)
    }

    /// Runs writes that are never refused for lack of memory.
    pub fn admitted<R>(&mut self, writes: impl FnOnce(&mut Self) -> R) -> R {
        Worker::admitted(&mut Owner(self), |Owner(cx)| writes(cx))
    }

    /// Call it now and then, in place of a loop's tick and upkeep.
    pub fn tidy(&mut self) {
        self.worker.tidy();
    }
}
