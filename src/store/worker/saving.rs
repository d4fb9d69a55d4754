//! A worker's part in a [`Capture`]: starting one, and walking a partition for it.

use std::sync::Arc;

use super::{Upkeep, Worker};
use crate::store::capture::{Capture, CaptureMoment, ItemEncoder};
use crate::store::key::Point;
use crate::store::lazy_free::Garbage;

impl Worker<'_> {
    /// Starts a capture of this instant. Gives `None`, to be tried again later, while another capture runs or a long
    /// command does.
    pub fn begin_capture(&mut self, encode: ItemEncoder) -> Option<Arc<Capture>> {
        self.follow_settings();
        if self.local.running_capture().is_some() {
            return None;
        }
        let _alone = self.try_close_gate()?;
        self.begin_capture_alone(encode, None)
    }

    /// Nobody else is working in the store. For `replica_limit`, see [`Capture::new`].
    pub(super) fn begin_capture_alone(
        &mut self,
        encode: ItemEncoder,
        replica_limit: Option<usize>,
    ) -> Option<Arc<Capture>> {
        let store = self.store;
        let capture = store.change_settings(|settings| {
            if settings.is_capturing() {
                return None;
            }
            let (now, memory_limit) = (self.clock.now(), store.pool().granted_bytes() - store.allowance_bytes());
            let moment = CaptureMoment { now, flush_at: settings.flush_at, next_cas: store.next_cas(), memory_limit };
            settings.parity ^= 1;
            let capture = Capture::new(encode, moment, settings.parity, store.partitions.len(), replica_limit);
            Some(Arc::clone(settings.capture.insert(capture.into())))
        })?;
        store.partitions.iter().for_each(|partition| *partition.0.capture.lock() = Some(Point::default()));
        self.follow_settings();
        Some(capture)
    }

    /// The part of [`Self::upkeep_step`] that a capture needs, for one partition.
    pub fn saving_step(&mut self, partition: usize) -> Upkeep {
        self.if_gate_is_open(|worker| worker.capture_step(partition)).unwrap_or(Upkeep::Stalled)
    }

    pub(super) fn capture_step(&mut self, partition: usize) -> Upkeep {
        let Some(capture) = self.local.capture() else { return Upkeep::Done };
        if capture.is_finished() {
            // Every item now has the new parity, so nobody needs to pass the gate before forgetting the capture.
            self.store.change_settings(|settings| settings.capture.take_if(|current| Arc::ptr_eq(current, capture)));
            self.follow_settings();
            return Upkeep::Done;
        }
        let (partition, index) = (&self.store.partitions[partition].0, &self.store.index);
        let mut next = partition.capture.lock();
        if capture.is_resting() {
            return Upkeep::Stalled;
        }
        let Some(from) = *next else {
            drop(next);
            return if self.walk_flushed_step() { Upkeep::Busy } else { Upkeep::Done };
        };
        *next = partition.next_point(from, index, |shard| !shard.is_surely_empty());
        let Some(point) = *next else {
            capture.finish_part();
            return Upkeep::Busy;
        };
        let Some(mut shard) = index.try_lock(point) else { return Upkeep::Stalled };
        if capture.walk(|visit| shard.visit_items(visit)) {
            *next = Some(shard.end());
        }
        Upkeep::Busy
    }

    /// Copies some of what was flushed during a capture, which can be freed only then. Returns whether there was any.
    pub(super) fn walk_flushed_step(&mut self) -> bool {
        let defer = |contents| self.local.shared.lazy_free.defer(Garbage::Shard(contents));
        self.local.capture().is_some_and(|capture| capture.walk_flushed(defer))
    }
}
