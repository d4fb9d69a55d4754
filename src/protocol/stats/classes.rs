//! The statistics of size classes, in the shape of memcached's slabs.

use super::StatWriter;
use crate::command::Context;
use crate::command::survey::{self, ClassStats};
use crate::instance::ClassCounter;
use crate::store::{SIZE_CLASSES, SizeClass, Usage};
use crate::sys::arena::PAGE_BYTES;

/// Clients that list keys ask for each of the classes up to this one.
pub const MAX_CLASS_ID: usize = 63;
const _: () = assert!(class_id(SizeClass(SIZE_CLASSES - 1)) <= MAX_CLASS_ID);

const COUNTERS: [(&str, ClassCounter); 8] = [
    ("get_hits", ClassCounter::GetHits),
    ("cmd_set", ClassCounter::Stores),
    ("delete_hits", ClassCounter::DeleteHits),
    ("incr_hits", ClassCounter::IncrHits),
    ("decr_hits", ClassCounter::DecrHits),
    ("cas_hits", ClassCounter::CasHits),
    ("cas_badval", ClassCounter::CasMismatches),
    ("touch_hits", ClassCounter::TouchHits),
];

/// A size class under memcached's numbering.
pub const fn class_id(class: SizeClass) -> usize {
    class.0 + 1
}

fn classes(cx: &mut Context, usage: &Usage, wants_ages: bool) -> impl Iterator<Item = (SizeClass, ClassStats)> + use<> {
    (0..).map(SizeClass).zip(survey::classes(cx, usage, wants_ages))
}

/// The last class has no upper bound, so it shows the mean of its items.
fn chunk_bytes(class: SizeClass, held: &ClassStats) -> usize {
    let mean = held.bytes.checked_div(held.items).filter(|_| class.0 == SIZE_CLASSES - 1);
    class.bytes().max(mean.unwrap_or(0))
}

pub(super) fn items(cx: &mut Context, report: &mut StatWriter) {
    let usage = cx.usage();
    for (class, held) in classes(cx, &usage, true) {
        let evicted = usage.tally.evicted_by_class[class.0];
        if held.items > 0 || evicted > 0 {
            let mut add = |name, value: u64| report.add(format_args!("items:{}:{name}", class_id(class)), value);
            add("number", held.items as u64);
            add("age", held.longest_idle_secs);
            add("mem_requested", held.bytes as u64);
            add("evicted", evicted);
            add("evicted_time", usage.tally.evicted_idle_secs[class.0]);
        }
    }
}

pub(super) fn slabs(cx: &mut Context, report: &mut StatWriter) {
    let (usage, loops, mut listed) = (cx.usage(), &cx.instance.loops, 0);
    for (class, held) in classes(cx, &usage, false) {
        let counts =
            COUNTERS.map(|(_, counter)| loops.iter().map(|it| it.class_counts.get(counter, class)).sum::<u64>());
        let (pages, chunk_bytes) = ((held.bytes + held.free_bytes).div_ceil(PAGE_BYTES), chunk_bytes(class, &held));
        if pages == 0 && counts == [0; COUNTERS.len()] {
            continue;
        }
        listed += 1;
        let mut add = |name, value: usize| report.add(format_args!("{}:{name}", class_id(class)), value);
        add("chunk_size", chunk_bytes);
        add("chunks_per_page", (PAGE_BYTES / chunk_bytes).max(1));
        add("total_pages", pages);
        add("total_chunks", held.items + held.free_slots);
        add("used_chunks", held.items);
        add("free_chunks", held.free_slots);
        // As in memcached, a page is cut into slots whole, so none is left at its end.
        add("free_chunks_end", 0);
        COUNTERS.iter().zip(counts).for_each(|(&(name, _), count)| add(name, count as usize));
    }
    report.add("active_slabs", listed);
    report.add("total_malloced", usage.used_bytes);
}

pub(super) fn sizes(cx: &mut Context, report: &mut StatWriter) {
    let usage = cx.usage();
    for (class, held) in classes(cx, &usage, false).filter(|(_, held)| held.items > 0) {
        report.add(chunk_bytes(class, &held), held.items);
    }
}
