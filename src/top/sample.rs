//! What the server reported, and the rates between two reports.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

/// Enough for the widest terminal.
const HISTORY_POINTS: usize = 512;

/// The lines of a `stats` reply.
#[derive(Clone, Default)]
pub struct Stats(HashMap<String, String>);

impl Stats {
    pub fn insert(&mut self, name: &str, value: &str) {
        self.0.insert(name.to_owned(), value.to_owned());
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str)
    }

    pub fn number(&self, name: &str) -> Option<f64> {
        let number: f64 = self.text(name)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then_some(number)
    }

    pub fn count(&self, name: &str) -> f64 {
        self.number(name).unwrap_or(0.0)
    }
}

pub struct Sample {
    pub taken: Instant,
    pub general: Stats,
    pub loops: Stats,
    pub hot_keys: Stats,
}

/// Rates a second over one interval.
#[derive(Clone, Copy, Default)]
pub struct Point {
    pub requests: f64,
    pub evictions: f64,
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
    pub latest: Option<Sample>,
    /// Oldest first.
    pub points: VecDeque<Point>,
    pub loops: Vec<LoopLoad>,
    /// Why the last attempt to reach the server failed.
    pub trouble: Option<String>,
}

impl History {
    pub fn add(&mut self, now: Sample) {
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
            self.points.push_back(Point {
                requests: general("total_commands"),
                evictions: general("evictions"),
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
        self.latest = Some(now);
        self.trouble = None;
    }
}
