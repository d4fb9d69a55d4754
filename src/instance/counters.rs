//! Event counts, kept per loop and summed when read.

use std::ops::Index;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Counter {
    GetHits,
    GetMisses,
    /// Attempts to store, append or prepend, whatever came of them.
    Stores,
    StoresTooLarge,
    TouchHits,
    TouchMisses,
    DeleteHits,
    DeleteMisses,
    IncrHits,
    IncrMisses,
    DecrHits,
    DecrMisses,
    CasHits,
    CasMisses,
    CasMismatches,
    Flushes,
    TextRequests,
    RespRequests,
    RespErrors,
    /// Those of `TextRequests` that are meta commands on a key.
    MetaRequests,
    BinaryRequests,
    BytesRead,
    BytesWritten,
    ConnectionsAccepted,
    ConnectionsRejected,
    /// Times that accepting stopped for lack of file descriptors.
    AcceptPauses,
    /// Times that a connection with work left gave way to the others.
    Yields,
    IdleKicks,
    /// Times that a connection waited for, was refused, or was closed for the sake of, the connection memory budget.
    BudgetPauses,
    BudgetRefusals,
    BudgetCloses,
    Logins,
    LoginsFailed,
    /// Requests refused because the client had not logged in.
    Unauthenticated,
    TlsFailures,
    /// Microseconds spent in turns rather than waiting for events.
    BusyUs,
}

/// The first counters, which tell what commands did to keys, before they are published.
#[derive(Clone, Copy, Default)]
pub struct KeyCounts {
    counts: [u32; Counter::Flushes as usize + 1],
    /// A bit for each counter that the running command has counted.
    recent: u32,
}

/// In `recent`: all the counts are the running command's.
const ALL_RECENT: u32 = 1 << 31;

impl KeyCounts {
    #[inline(always)]
    pub fn count(&mut self, counter: Counter) {
        self.counts[counter as usize] += 1;
        self.recent |= 1 << counter as u32;
    }

    /// For a command on one key, which counts nothing twice. Copying all the counts would cost more than it does.
    #[inline(always)]
    pub fn begin_command(&mut self) {
        self.recent = 0;
    }

    /// For a command that began with no counts, and may have counted something more than once.
    #[inline]
    pub fn attribute_all_to_command(&mut self) {
        self.recent = ALL_RECENT;
    }

    pub fn forget_command(&mut self) {
        if self.recent & ALL_RECENT != 0 {
            *self = Self::default();
        }
        let recent = std::mem::take(&mut self.recent);
        (0..).zip(&mut self.counts).for_each(|(bit, count)| *count -= recent >> bit & 1);
    }
}

/// Kept for each of Redis's commands, by its place in their table.
#[derive(Clone, Copy)]
pub enum CommandCounter {
    Calls,
    /// Refused before it ran.
    Rejected,
    Failed,
    /// How many calls were timed, and what those took.
    Timed,
    TimedNs,
}

pub const TRACKED_COMMANDS: usize = 288;
const COUNTERS: usize = place_of(TRACKED_COMMANDS, CommandCounter::Calls);

/// The commands' counts follow the general ones.
#[inline(always)]
const fn place_of(command: usize, counter: CommandCounter) -> usize {
    Counter::BusyUs as usize + 1 + command * (CommandCounter::TimedNs as usize + 1) + counter as usize
}

/// The greatest value seen.
#[derive(Clone, Copy)]
pub enum Peak {
    TurnUs,
    /// The part of one turn that went to the store's upkeep.
    UpkeepUs,
}

const PEAKS: usize = Peak::UpkeepUs as usize + 1;

pub struct Counters {
    counts: [AtomicU64; COUNTERS],
    /// The counts at the last reset. Another loop may reset, and must not write `counts`.
    baselines: [AtomicU64; COUNTERS],
    peaks: [AtomicU64; PEAKS],
}

impl Default for Counters {
    fn default() -> Self {
        let zeros = || std::array::from_fn(|_| AtomicU64::new(0));
        Self { counts: zeros(), baselines: zeros(), peaks: Default::default() }
    }
}

impl Counters {
    /// For the owning loop alone: with one writer there is no need for a locked instruction.
    #[inline(always)]
    pub fn add(&self, counter: Counter, amount: u64) {
        self.add_at(counter as usize, amount);
    }

    /// Adds the counts, and clears them.
    #[inline]
    pub fn publish(&self, counts: &mut KeyCounts) {
        let counts = std::mem::take(counts).counts.into_iter().enumerate();
        counts.filter(|&(_, count)| count > 0).for_each(|(place, count)| self.add_at(place, count.into()));
    }

    #[inline(always)]
    pub fn add_to_command(&self, command: usize, counter: CommandCounter, amount: u64) {
        self.add_at(place_of(command, counter), amount);
    }

    #[inline(always)]
    fn add_at(&self, place: usize, amount: u64) {
        self.counts[place].store(self.counts[place].load(Relaxed) + amount, Relaxed);
    }

    /// Since the last reset.
    #[inline(always)]
    pub fn of_command(&self, command: usize, counter: CommandCounter) -> u64 {
        let place = place_of(command, counter);
        self.counts[place].load(Relaxed).wrapping_sub(self.baselines[place].load(Relaxed))
    }

    #[inline(always)]
    pub fn count(&self, counter: Counter) {
        self.add(counter, 1);
    }

    #[inline]
    pub fn observe(&self, peak: Peak, value: u64) {
        if value > self.peaks[peak as usize].load(Relaxed) {
            self.peaks[peak as usize].store(value, Relaxed);
        }
    }

    /// Not affected by a reset.
    pub fn since_start(&self, counter: Counter) -> u64 {
        self.counts[counter as usize].load(Relaxed)
    }

    pub fn reset(&self) {
        for (baseline, count) in self.baselines.iter().zip(&self.counts) {
            baseline.store(count.load(Relaxed), Relaxed);
        }
        self.peaks.iter().for_each(|peak| peak.store(0, Relaxed));
    }
}

/// The counts of some loops together, since the last reset.
pub struct Totals {
    counts: [u64; COUNTERS],
    peaks: [u64; PEAKS],
}

impl Totals {
    pub fn of<'a>(loops: impl IntoIterator<Item = &'a Counters>) -> Self {
        let mut totals = Self { counts: [0; COUNTERS], peaks: [0; PEAKS] };
        for counters in loops {
            for (at, total) in totals.counts.iter_mut().enumerate() {
                *total += counters.counts[at].load(Relaxed).saturating_sub(counters.baselines[at].load(Relaxed));
            }
            for (total, peak) in totals.peaks.iter_mut().zip(&counters.peaks) {
                *total = peak.load(Relaxed).max(*total);
            }
        }
        totals
    }

    pub fn of_command(&self, command: usize, counter: CommandCounter) -> u64 {
        self.counts[place_of(command, counter)]
    }

    pub fn requests_by_protocol(&self) -> impl Iterator<Item = (&'static str, u64)> {
        [("text", Counter::TextRequests), ("binary", Counter::BinaryRequests), ("resp", Counter::RespRequests)]
            .map(|(protocol, counter)| (protocol, self[counter]))
            .into_iter()
    }

    pub fn requests(&self) -> u64 {
        self.requests_by_protocol().map(|(_, count)| count).sum()
    }
}

impl Index<Counter> for Totals {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        &self.counts[counter as usize]
    }
}

impl Index<Peak> for Totals {
    type Output = u64;

    fn index(&self, peak: Peak) -> &u64 {
        &self.peaks[peak as usize]
    }
}
