//! The items of each size class: their number, their memory and their age.
//!
//! The store counts slots, and does not know which blocks belong together or how long items have been idle. Those two
//! facts come from a walk over a bounded number of items, which in a large cache is a sample.

use super::Context;
use crate::clock::Now;
use crate::store::{ClassUsage, Item, SIZE_CLASSES, SizeClass, SurveyCursor, Usage};

/// The walk looks at about this many items.
const SAMPLE_ITEMS: usize = 8192;
/// Bounds a walk over shards that are nearly all empty.
const MAX_STEPS: usize = 256;

#[derive(Clone, Copy, Debug, Default)]
pub struct ClassStats {
    pub items: usize,
    /// The slots that the items take.
    pub bytes: usize,
    pub free_slots: usize,
    pub free_bytes: usize,
    pub longest_idle_secs: u64,
}

/// What the walk met.
struct Sample {
    /// By size class: large items, and the bytes of their blocks.
    large: [(f64, f64); SIZE_CLASSES],
    /// By size class: the large items whose own slot is in it.
    heads: [f64; SIZE_CLASSES],
    longest_idle_secs: [u64; SIZE_CLASSES],
    is_complete: bool,
}

/// Unless it `wants_ages`, the idle times may all be 0.
pub fn classes(cx: &mut Context, usage: &Usage, wants_ages: bool) -> [ClassStats; SIZE_CLASSES] {
    let block_bytes = usage.classes.iter().map(|slots| slots.blocks * slots.slot_bytes).sum::<usize>();
    let block_bytes = (block_bytes + usage.segment_bytes) as f64;
    let sample = if wants_ages || block_bytes > 0.0 { walk(cx, usage) } else { Sample::EMPTY };
    let mut classes =
        sample.longest_idle_secs.map(|longest_idle_secs| ClassStats { longest_idle_secs, ..ClassStats::default() });
    let sampled_block_bytes: f64 = sample.large.iter().map(|(_, bytes)| bytes).sum();
    for (slot_class, slots @ &ClassUsage { slot_bytes, pages, slots_per_page, .. }) in usage.classes.iter().enumerate()
    {
        let class = &mut classes[SizeClass::of_slots(slot_class).0];
        let free_slots = pages * slots_per_page - slots.used_slots;
        // Blocks whose items the walk missed are shown where they lie.
        let used_slots = if sampled_block_bytes > 0.0 { slots.items() } else { slots.used_slots };
        class.items += slots.items();
        class.bytes += used_slots * slot_bytes;
        class.free_slots += free_slots;
        class.free_bytes += free_slots * slot_bytes;
    }
    if sampled_block_bytes == 0.0 {
        return classes;
    }
    // The memory in blocks is known, and tells better than the sample how many large items there are.
    let bytes_scale = block_bytes / sampled_block_bytes;
    let items_scale = if sample.is_complete { 1.0 } else { bytes_scale };
    let mut moved = 0;
    for (class, heads) in classes.iter_mut().zip(sample.heads).filter(|(class, _)| class.items > 0) {
        let heads = ((heads * items_scale).round() as usize).min(class.items);
        class.bytes -= class.bytes / class.items * heads;
        class.items -= heads;
        moved += heads;
    }
    // Rounding the running total keeps the sum of the classes exact.
    let (all, mut so_far, mut dealt) = (sample.large.iter().map(|(items, _)| items).sum::<f64>(), 0.0, 0);
    for (class, (items, bytes)) in classes.iter_mut().zip(sample.large) {
        so_far += items;
        let share = (moved as f64 * so_far / all).round() as usize - dealt;
        class.items += share;
        class.bytes += (bytes * bytes_scale) as usize;
        dealt += share;
    }
    classes
}

/// False only if the class has no item.
pub fn may_hold(cx: &mut Context, class: SizeClass) -> bool {
    let usage = cx.usage();
    let mut slots = usage.classes.into_iter().enumerate();
    match class.is_large() {
        true => usage.segment_bytes > 0 || slots.any(|(_, slots)| slots.blocks > 0),
        false => slots.any(|(slot_class, slots)| SizeClass::of_slots(slot_class) == class && slots.items() > 0),
    }
}

/// It always starts at the same place, so that figures asked for one after the other agree. It waits for no lock.
fn walk(cx: &mut Context, usage: &Usage) -> Sample {
    let (mut sample, now) = (Sample::EMPTY, cx.now());
    for (db, database) in (0..).zip(&usage.databases).filter(|(_, database)| database.keys > 0) {
        // One more than a share, so that a small cache is walked to its end.
        let (mut survey, mut left) = (SurveyCursor::default(), SAMPLE_ITEMS * database.keys / usage.items() + 1);
        survey.begin_lap();
        for _ in 0..MAX_STEPS {
            if left == 0 || survey.has_lapped() {
                break;
            }
            cx.worker.survey_items(db, &mut survey, |item| {
                left = left.saturating_sub(1);
                sample.add(item, now);
            });
        }
        sample.is_complete &= survey.has_lapped();
    }
    sample
}

impl Sample {
    const EMPTY: Self = Self {
        large: [(0.0, 0.0); SIZE_CLASSES],
        heads: [0.0; SIZE_CLASSES],
        longest_idle_secs: [0; SIZE_CLASSES],
        is_complete: true,
    };

    fn add(&mut self, item: Item, now: Now) {
        let class = item.size_class();
        self.longest_idle_secs[class.0] = item.idle_secs(now).max(self.longest_idle_secs[class.0]);
        if class.is_large() {
            let (items, bytes) = &mut self.large[class.0];
            (*items, *bytes) = (*items + 1.0, *bytes + item.memory_bytes() as f64);
            self.heads[SizeClass::of_slots(item.class()).0] += 1.0;
        }
    }
}
