//! One worker's side of eviction: what it has yet to report, and its stretch of the hand's lap.

use std::sync::Arc;

use super::policy::{Policy, PolicyState, PolicyView, Stretch, WorkerReport};
use super::rules::{Epoch, HandCounts};
use crate::store::key::Point;

pub struct Evictor {
    policy: Arc<Policy>,
    report: WorkerReport,
    view: PolicyView,
    stretch: Stretch,
}

impl Evictor {
    pub fn new(policy: Arc<Policy>) -> Self {
        let (report, view, stretch) = Default::default();
        Self { policy, report, view, stretch }
    }

    /// See [`Policy::epoch_of_writes`].
    #[inline(always)]
    pub fn epoch_of_writes(&self) -> Option<Epoch> {
        self.policy.epoch_of_writes()
    }

    /// About how many items the store has.
    #[inline(always)]
    pub fn items(&self) -> usize {
        self.view.items
    }

    #[inline(always)]
    pub fn count_items(&mut self, items: isize) {
        self.report.items += items;
    }

    /// Ages the young items. A negative number is memory that came free with nothing lost.
    #[inline(always)]
    pub fn count_written(&mut self, bytes: isize) {
        if self.epoch_of_writes().is_some() {
            self.report.written_bytes += bytes as i64;
            if self.report.written_bytes.abs() > self.view.report_bytes {
                self.send_report();
            }
        }
    }

    fn visit<R>(&mut self, work: impl FnOnce(&mut PolicyState) -> R) -> R {
        let (result, view) = self.policy.visit(std::mem::take(&mut self.report), work);
        self.view = view;
        result
    }

    /// Tells the policy all that it has yet to hear.
    #[cold]
    pub fn send_report(&mut self) {
        self.visit(|_| ());
    }

    /// For when nothing but young items is left to evict.
    pub fn end_epochs(&mut self, epoch: Epoch, count: u8) {
        self.visit(|state| state.end_epochs(epoch, count));
    }

    /// What is left of this worker's stretch, or else a new one. `databases` has a bit for each that is in use.
    #[inline]
    pub fn stretch(&mut self, databases: u16) -> Stretch {
        if self.stretch.points.is_empty() {
            self.stretch = self.visit(|state| state.next_stretch(databases));
        }
        self.stretch.clone()
    }

    pub fn hand_counts(&mut self) -> &mut HandCounts {
        &mut self.report.hand_counts
    }

    pub fn move_hand(&mut self, to: Point) {
        self.stretch.points.start = to;
    }
}
