//! Shows a worker's owner a sample of the keys. Like upkeep, it waits for no lock and counts as no use.

use super::Worker;
use crate::store::item::Item;
use crate::store::key::{Key, POSITIONS, Point};
use crate::store::sample::KeyStart;

/// A step ends with the shard in which it has seen this many items, or after this many shards.
const STEP_ITEMS: usize = 384;
const STEP_SHARDS: usize = 256;

/// A place in an endless walk round one database. Positions come from a hash, so any stretch is a fair sample.
#[derive(Clone, Copy, Default)]
pub struct SurveyCursor {
    position: u64,
    /// The positions left before the walk is back where its lap began.
    left: u64,
}

impl SurveyCursor {
    /// From here on, the walk meets each key once at most.
    pub fn begin_lap(&mut self) {
        self.left = POSITIONS;
    }

    pub fn has_lapped(&self) -> bool {
        self.left == 0
    }

    fn pass_to(&mut self, db: u8, point: Point) {
        let position = point.0 - Point::new(db, 0).0;
        self.left = self.left.saturating_sub(position - self.position);
        self.position = position % POSITIONS;
    }
}

impl Worker<'_> {
    /// Shows the next few keys, each with the memory of its item's own slot, and that of its blocks. A shard that is in use is passed over.
    pub fn survey_step(&mut self, db: u8, survey: &mut SurveyCursor, mut visit: impl FnMut(KeyStart, usize, usize)) {
        let hasher = &self.store.shared.hasher;
        self.survey_items(db, survey, |item| {
            let key = Key { bytes: &item.key(), id: item.id(hasher) };
            visit(KeyStart::of(key), item.slot().len(), item.memory_bytes() - item.slot().len());
        });
    }

    /// As [`Self::survey_step`], with the items themselves, expired or not.
    pub fn survey_items(&mut self, db: u8, survey: &mut SurveyCursor, mut visit: impl FnMut(Item)) {
        self.if_gate_is_open(|worker| {
            let (index, mut seen) = (&worker.store.index, 0);
            for _ in 0..STEP_SHARDS {
                if survey.has_lapped() || seen >= STEP_ITEMS {
                    break;
                }
                let point = Point::new(db, survey.position);
                let (shard, range) = index.shard_and_range(point);
                if let Some(mut shard) = (!shard.is_surely_empty()).then(|| index.try_lock(point)).flatten() {
                    seen += shard.len();
                    shard.visit_items(|item| {
                        visit(item);
                        Some(item.header())
                    });
                }
                survey.pass_to(db, range.end);
            }
        });
    }

    /// A sample of the keys that this worker has evicted since the last call, each with the number that it stands for.
    pub fn take_victims(&mut self) -> impl Iterator<Item = (KeyStart, f64)> {
        self.local.victims.take()
    }
}
