//! Room for a write that must not cost another key its place.

use super::Worker;

/// What must stay free beyond a write's own bytes: a page for its slot, and the growth of the index.
const SPARE_BYTES: usize = 96 << 10;

impl Worker<'_> {
    /// Whether so many more bytes fit under the memory limit, once values are compressed and all is freed that no item
    /// needs. It leaves a replica's allowance alone, which ends with a promotion. Call it outside any scope.
    pub fn find_room(&mut self, bytes: usize) -> bool {
        let store = self.store;
        let is_short = || store.surplus_bytes() < (bytes + SPARE_BYTES + store.allowance_bytes()) as isize;
        if is_short() {
            self.catch_up_on_compression();
        }
        while is_short() {
            let has_freed = Self::batch(self, |worker| {
                worker.enter_gate();
                let has_freed = store.shared.lazy_free.free_step(&mut worker.local.allocator)
                    || worker.walk_flushed_step()
                    || worker.compact_step(1) == Some(true);
                worker.local.allocator.end_command();
                has_freed
            });
            // Another worker may be freeing the last of what was flushed.
            if !has_freed && store.shared.lazy_free.is_empty() {
                return false;
            }
        }
        true
    }
}
