//! What all workers share of eviction: the probation queue, the hand, and the balance between the two.
//!
//! Until the cache is nearly full there is no queue, and the hand's first lap stands in for it.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::store::count::Padded;
use crate::store::item::header::TICKET;
use crate::store::key::{DATABASES, POSITIONS, Point};
use crate::sys::slot::Slot;
use crate::sys::sync::Lock;

/// The least and the most that probation may hold, as a share of the items.
const PROBATION_SHARE: (f32, f32) = (0.03, 0.9);
const FIRST_PROBATION_SHARE: f32 = 0.1;
pub const MAX_CHUNK_LEN: usize = 384;
/// A lap of the hand passes over the shards this often, and takes one in so many of each one's buckets every time.
/// Emptying whole shards in turn would have the others' tables grow meanwhile.
pub const PASSES: usize = 8;

/// A run of the queue's entries.
pub struct Chunk {
    pub entries: Slot,
    pub len: usize,
}

/// What a worker has seen since it last reported.
#[derive(Default)]
pub struct Report {
    pub items: isize,
    pub on_probation: isize,
    /// Keys that came back after being evicted from probation, and from the main set.
    pub returned: [u32; 2],
    pub evicted: [u32; 2],
}

/// What a worker goes by until it next reports.
#[derive(Clone, Copy)]
pub struct Advice {
    /// For the items that it puts on probation. An entry outlives an item that goes, and the ticket tells that entry
    /// from the entry of a later item with the same key.
    pub ticket: u8,
    pub chunk_len: usize,
    pub items: usize,
    /// Whether so many entries have lost their items that the queue should be weeded.
    pub is_cluttered: bool,
}

impl Default for Advice {
    fn default() -> Self {
        Self { ticket: 1, chunk_len: 1, items: 0, is_cluttered: false }
    }
}

pub enum Source {
    Queue(Chunk),
    /// The shards that start in this range, and which of the [`PASSES`] this is.
    Hand(Range<Point>, usize),
}

pub struct Policy {
    has_queue: Padded<AtomicBool>,
    state: Lock<State>,
}

#[derive(Default)]
pub struct State {
    queue: VecDeque<Chunk>,
    entries: usize,
    items: isize,
    on_probation: isize,
    probation_share: f32,
    /// Recent evictions from the main set as a share of all, to weigh the two kinds of ghost.
    main_eviction_share: f32,
    is_first_lap: bool,
    hand: Point,
    pass: usize,
    ticket: u8,
    entries_with_ticket: usize,
    loops: usize,
}

impl Policy {
    pub fn new(loops: usize) -> Self {
        Self { has_queue: Padded::default(), state: Lock::new(State { loops, ..State::default() }) }
    }

    #[inline(always)]
    pub fn has_queue(&self) -> bool {
        self.has_queue.0.load(Relaxed)
    }

    pub fn set_has_queue(&self, wanted: bool) {
        if self.has_queue() != wanted && self.has_queue.0.swap(wanted, Relaxed) != wanted {
            let mut state = self.state.lock();
            (state.is_first_lap, state.probation_share) = (true, FIRST_PROBATION_SHARE);
            (state.hand, state.pass) = Default::default();
        }
    }

    pub(super) fn visit<R>(&self, report: Report, work: impl FnOnce(&mut State) -> R) -> (R, Advice) {
        let mut state = self.state.lock();
        state.learn(&report);
        (work(&mut state), state.advice())
    }
}

impl State {
    fn items(&self) -> usize {
        self.items.max(1) as usize
    }

    /// A key that came back means that the part which evicted it was too small. Each kind of ghost counts in inverse
    /// proportion to how many of its kind there are.
    fn learn(&mut self, report: &Report) {
        self.items += report.items;
        self.on_probation += report.on_probation;
        let (items, [from_probation, from_main]) = (self.items() as f32, report.evicted.map(|count| count as f32));
        let surprise = from_main - (from_probation + from_main) * self.main_eviction_share;
        self.main_eviction_share += surprise / items.max(from_probation + from_main);
        let (main, [up, down]) =
            (self.main_eviction_share.clamp(0.02, 0.98), report.returned.map(|count| count as f32));
        let step = up * (main / (1.0 - main)).max(1.0) - down * ((1.0 - main) / main).max(1.0);
        self.probation_share = (self.probation_share + step / items).clamp(PROBATION_SHARE.0, PROBATION_SHARE.1);
    }

    fn advice(&self) -> Advice {
        Advice {
            ticket: self.ticket + 1,
            // What all workers hold back together stays a small part of the shortest queue.
            chunk_len: (self.items() / 128 / self.loops).clamp(1, MAX_CHUNK_LEN),
            items: self.items(),
            is_cluttered: self.entries > 2 * self.on_probation.max(0) as usize + 1024,
        }
    }

    pub fn push(&mut self, chunk: Chunk) {
        self.entries += chunk.len;
        self.entries_with_ticket += chunk.len;
        // A ticket comes round again only when the queue has turned over about twice.
        if self.entries_with_ticket > self.entries / 8 {
            (self.ticket, self.entries_with_ticket) = ((self.ticket + 1) % TICKET.max() as u8, 0);
        }
        self.queue.push_back(chunk);
    }

    pub fn push_front(&mut self, chunk: Chunk) {
        self.entries += chunk.len;
        self.queue.push_front(chunk);
    }

    pub fn pop(&mut self) -> Option<Chunk> {
        self.queue.pop_front().inspect(|chunk| self.entries -= chunk.len)
    }

    /// Where to look for victims next. `databases` has a bit for each that is in use.
    pub fn next_source(&mut self, databases: u16, prefers_queue: bool) -> Source {
        // An item must be readable for a moment after it is stored, so the newest is never first to go.
        let share = if self.is_first_lap { 0.98 } else { self.probation_share };
        let is_long = self.on_probation > ((self.items as f32 * share) as isize).max(1);
        if (is_long || prefers_queue || self.on_probation >= self.items)
            && let Some(chunk) = self.pop()
        {
            return Source::Queue(chunk);
        }
        let later = u32::from(databases) >> self.hand.db();
        if later == 0 {
            self.pass = (self.pass + 1) % PASSES;
            self.is_first_lap &= self.pass != 0;
            self.hand = Point::new((databases.trailing_zeros() as usize % DATABASES) as u8, 0);
        } else if later & 1 == 0 {
            self.hand = Point::new(self.hand.db() + later.trailing_zeros() as u8, 0);
        }
        let span = POSITIONS * (PASSES * self.advice().chunk_len) as u64 / self.items() as u64;
        let end = Point::new(self.hand.db(), (self.hand.position() + span.max(1)).min(POSITIONS));
        Source::Hand(std::mem::replace(&mut self.hand, end)..end, self.pass)
    }
}
