//! What the server reported, and the rates between two reports.

use std::collections::VecDeque;
use std::time::Instant;

use crate::remote::Stats;

/// Enough for the widest terminal.
const HISTORY_POINTS: usize = 512;
/// Percentiles are of this many intervals, since one has too few samples for the highest.
const LATENCY_POINTS: usize = 10;

pub struct Reading {
    pub taken: Instant,
    pub general: Stats,
    pub loops: Stats,
    pub errors: Stats,
    pub unsupported: Stats,
    pub latency: Stats,
    pub slow_log: Stats,
    /// `None` if the server hides its keys.
    pub hot_keys: Option<Stats>,
    pub prefixes: Option<Stats>,
}

impl Reading {
    fn error_count(&self) -> f64 {
        self.errors.under("").filter_map(|(_, count)| count.parse::<f64>().ok()).sum()
    }
}

/// Rates a second over one interval.
#[derive(Clone, Copy, Default)]
pub struct Rates {
    pub requests: f64,
    pub evictions: f64,
    pub errors: f64,
    pub slow_requests: f64,
    pub bytes_in: f64,
    pub bytes_out: f64,
    /// `None` if nothing was read.
    pub hit_ratio: Option<f64>,
}

pub struct LoopLoad {
    /// The share of the interval that the loop spent working, from 0 to 1.
    pub busy: f64,
    pub connections: f64,
}

/// Everything that the screen shows.
#[derive(Default)]
pub struct History {
    pub latest: Option<Reading>,
    /// Oldest first.
    pub points: VecDeque<Rates>,
    pub loops: Vec<LoopLoad>,
    /// The latest reports of `stats latency`, oldest first.
    latencies: VecDeque<Stats>,
    /// Why the last attempt to reach the server failed.
    pub trouble: Option<String>,
}

impl History {
    pub fn add(&mut self, now: Reading) {
        if let Some(before) = &self.latest {
            let seconds = (now.taken - before.taken).as_secs_f64().max(1e-3);
            // A restart or `stats reset` takes counters back; that is no negative rate.
            let rate =
                |before: &Stats, now: &Stats, name: &str| (now.count(name) - before.count(name)).max(0.0) / seconds;
            let general = |name| rate(&before.general, &now.general, name);
            let reads = general("get_hits") + general("get_misses");
            if self.points.len() == HISTORY_POINTS {
                self.points.pop_front();
            }
            self.points.push_back(Rates {
                requests: general("total_commands"),
                evictions: general("evictions"),
                errors: (now.error_count() - before.error_count()).max(0.0) / seconds,
                slow_requests: rate(&before.latency, &now.latency, "slow_requests"),
                bytes_in: general("bytes_read"),
                bytes_out: general("bytes_written"),
                hit_ratio: (reads > 0.0).then(|| general("get_hits") / reads),
            });
            let load = |index| {
                let busy = rate(&before.loops, &now.loops, &format!("{index}:busy_seconds"));
                Some(LoopLoad { connections: now.loops.number(&format!("{index}:connections"))?, busy: busy.min(1.0) })
            };
            self.loops = (0..).map_while(load).collect();
        }
        // After a restart or a reset, the earlier counts are nothing to subtract.
        self.latencies.retain(|before| before.count("samples") <= now.latency.count("samples"));
        if self.latencies.len() > LATENCY_POINTS {
            self.latencies.pop_front();
        }
        self.latencies.push_back(now.latency.clone());
        self.latest = Some(now);
        self.trouble = None;
    }

    /// The time in nanoseconds within which this share of the recent requests ran: the bound of a histogram's bucket,
    /// or infinity. `None` if there were none.
    pub fn percentile_ns(&self, share: f64) -> Option<f64> {
        let (now, before) = (self.latencies.back()?, self.latencies.front().filter(|_| self.latencies.len() > 1));
        let recent = |name: &str| now.count(name) - before.map_or(0.0, |before| before.count(name));
        let samples = Some(recent("samples")).filter(|&samples| samples > 0.0)?;
        let bounds =
            now.under("within_ns:").filter(|(bound, _)| recent(&format!("within_ns:{bound}")) >= share * samples);
        Some(bounds.filter_map(|(bound, _)| bound.parse().ok()).fold(f64::INFINITY, f64::min))
    }
}
