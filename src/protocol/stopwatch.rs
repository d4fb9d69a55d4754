//! Times a connection's turn, for its time slice and for the slow log.
//!
//! Reading the clock would add a tenth to a quick request, so those are timed together, in *runs*. A request has a
//! *lap* to itself if it is not quick, and ends one if it turns out to have waited for a lock or moved much data. It is
//! then charged with the quick ones before it, which took microseconds. A run that is slow all the same, as when the
//! system takes the processor away, is logged as a whole.

use std::time::Instant;

use crate::command::Context;
use crate::insight::{Delay, KEPT_KEY_BYTES, SlowRequest, Summary};
use crate::instance::Client;
use crate::sys::sync::{has_waited, take_waited_us};

/// After this long a connection with more requests gives way to the others.
const TIME_SLICE_US: u64 = 250;
/// The loop's clock may be some tens of microseconds behind. For a lower threshold than this, each request is timed by
/// the system's.
const LEAST_ROUGH_THRESHOLD_US: u64 = 1000;

/// A request that the slow log can name.
pub trait Summarize {
    /// `sent` is the request as it arrived.
    fn summary(&self, sent: &[u8]) -> Summary;
}

/// What an unfinished request has taken in its earlier turns. Time in between does not count.
#[derive(Clone, Copy, Default)]
pub struct Spent {
    us: u32,
    lock_wait_us: u32,
}

/// Who made the requests, and where their time is reported.
pub type Parties<'a, 's> = (&'a Context<'s>, &'a Client);

pub struct Stopwatch {
    /// Present if each request is timed exactly. Times then count from it.
    exact_start: Option<Instant>,
    started_us: u64,
    lap_started_us: u64,
    /// Where in the input the lap's first request is.
    pub lap_offset: usize,
    pub spent: Spent,
    /// Whether the next request has a lap to itself even if it is quick.
    pub times_next: bool,
    /// Never true before a request has been answered.
    pub is_slice_over: bool,
}

impl Stopwatch {
    #[inline(always)]
    pub fn start(cx: &Context, offset: usize, spent: Spent) -> Self {
        let is_exact = cx.instance.insight.slow_log.threshold_us().is_some_and(|us| us < LEAST_ROUGH_THRESHOLD_US);
        // The waits so far were upkeep's.
        take_waited_us();
        let started_us = if is_exact { 0 } else { cx.elapsed_us() };
        Self {
            exact_start: is_exact.then(Instant::now),
            started_us,
            lap_started_us: started_us,
            lap_offset: offset,
            spent,
            times_next: is_exact || spent.us > 0,
            is_slice_over: false,
        }
    }

    /// Whether the request that has just run waited for a lock.
    #[inline(always)]
    pub fn has_waited(&self) -> bool {
        has_waited()
    }

    /// Starts a lap at `offset`, and returns the length of the last.
    #[inline(always)]
    fn lap(&mut self, cx: &Context, offset: usize) -> u64 {
        let now_us = self.exact_start.map_or_else(|| cx.elapsed_us(), |start| start.elapsed().as_micros() as u64);
        self.is_slice_over = now_us - self.started_us >= TIME_SLICE_US;
        self.lap_offset = offset;
        now_us - std::mem::replace(&mut self.lap_started_us, now_us)
    }

    /// Ends the run of quick requests before `offset`, if there is one. `first` gives its first request's summary and
    /// its number of requests.
    #[inline(always)]
    pub fn end_run(&mut self, offset: usize, parties: Parties, first: impl FnOnce(usize) -> Option<(Summary, usize)>) {
        let from = self.lap_offset;
        if offset > from {
            let us = self.lap(parties.0, offset);
            if us >= LEAST_ROUGH_THRESHOLD_US {
                report(us, 0, parties, || first(from));
            }
        }
    }

    /// Ends the lap with a request that is finished. The next one is at `offset`.
    #[inline(always)]
    pub fn end_request(&mut self, request: &impl Summarize, sent: &[u8], offset: usize, parties: Parties) {
        let (us, lock_wait_us) = self.lap_with_spent(parties.0, offset);
        self.times_next = self.exact_start.is_some();
        if us >= LEAST_ROUGH_THRESHOLD_US || self.times_next {
            report(us, lock_wait_us, parties, || Some((request.summary(sent), 1)));
        }
    }

    /// Ends the lap with the request at `offset`, which is to be run again.
    #[cold]
    pub fn suspend_request(&mut self, offset: usize, cx: &Context) {
        let (us, lock_wait_us) = self.lap_with_spent(cx, offset);
        let capped = |us| u32::try_from(us).unwrap_or(u32::MAX);
        self.spent = Spent { us: capped(us), lock_wait_us: capped(lock_wait_us) };
    }

    #[inline(always)]
    fn lap_with_spent(&mut self, cx: &Context, offset: usize) -> (u64, u64) {
        let (spent, waited_us) = (std::mem::take(&mut self.spent), take_waited_us());
        (self.lap(cx, offset).max(waited_us) + u64::from(spent.us), waited_us + u64::from(spent.lock_wait_us))
    }
}

#[cold]
#[inline(never)]
fn report(us: u64, lock_wait_us: u64, (cx, client): Parties, first: impl FnOnce() -> Option<(Summary, usize)>) {
    cx.observe_delay(Delay::Command, us);
    cx.observe_delay(Delay::LockWait, lock_wait_us);
    let insight = &cx.instance.insight;
    let is_slow = insight.slow_log.threshold_us().is_some_and(|threshold_us| us >= threshold_us);
    let Some((mut request, requests)) = is_slow.then(first).flatten() else { return };
    if requests > 1 {
        (request.command, request.key) = ("pipeline".into(), None);
    }
    request.key.take_if(|_| !cx.instance.config.allow_dumps);
    let client_name =
        client.labels().iter().flat_map(|labels| labels.name.iter().copied().take(KEPT_KEY_BYTES)).collect();
    insight.slow_log.add(SlowRequest {
        id: 0,
        unix_secs: cx.now().unix_secs(),
        duration_us: us,
        lock_wait_us,
        request,
        requests,
        db: cx.db,
        client_id: client.id,
        peer: client.peer_address(),
        client_name,
    });
}
