//! What a loop does between requests, apart from its sockets.

use super::Context;
use crate::mailbox::LoopMessage;
use crate::store::Upkeep;

impl Context<'_> {
    /// Call it about ten times a second, and then do the upkeep. Returns whether the process's heap is worth trimming.
    pub fn tick(&mut self) -> bool {
        self.worker.tick();
        self.tick_samples();
        self.wake_if_due();
        self.end_abandoned_watches();
        if self.loop_number == 0 {
            self.instance.broker.set_budget(self.instance.connection_budget());
            self.instance.tracking.follow_trackers(&self.instance.store);
        }
        if let Some(snapshots) = self.instance.snapshots.as_ref().filter(|_| self.loop_number == 0) {
            snapshots.tick(&self.instance.store, self.now());
        }
        if self.loop_number == 0 {
            self.instance.replication.tick(&self.instance.store, self.now().ms);
        }
        self.worker.release_lists() | (self.loop_number == 0 && self.worker.has_shrunk())
    }

    /// One bounded step on the loop's partition.
    pub fn upkeep_step(&mut self) -> Upkeep {
        let mut left = Upkeep::Done;
        if let Some(snapshots) = self.instance.snapshots.as_ref().filter(|_| self.loop_number == 0) {
            left = snapshots.start_if_requested(&mut self.worker);
            if left == Upkeep::Busy {
                self.instance.loops.iter().for_each(|state| state.mailbox.send(LoopMessage::Upkeep));
            }
        }
        left = left.max(self.worker.upkeep_step(self.loop_number, self.instance.loops.len()));
        if self.loop_number == 0 && self.instance.tracking.upkeep_step() {
            left = Upkeep::Busy;
        }
        self.follow_changes();
        self.wake_if_room_is_made();
        left
    }

    /// Whether [`Self::spare_step`] has something to do. Call it after each turn.
    #[inline]
    pub fn wants_spare_time(&mut self) -> bool {
        self.worker.wants_spare_time()
    }

    /// One short step of the work that is done only while no request is waiting.
    pub fn spare_step(&mut self) {
        self.worker.spare_step();
        self.follow_changes();
    }

    /// Walks the whole store and panics at the first broken invariant.
    pub fn check(&mut self) {
        self.worker.check();
    }
}
