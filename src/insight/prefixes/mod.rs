//! Memory, items, requests, hit ratio and evictions by key prefix.
//!
//! Nobody tells us how keys are named. `segment` guesses which parts of a key are ids, and `tree` learns the rest from
//! which words recur. What is held comes from the `census`, and the traffic from the loops' samples.

mod census;
mod segment;
#[cfg(test)]
mod tests;
mod tree;

pub use census::Census;
pub use tree::Figure;
use tree::{Figures, PrefixTree};

use crate::store::KeyStart;

/// Traffic loses half its weight in this time.
const HALF_LIFE_MS: f64 = 10_000.0;
const AGEING_STEP_MS: u64 = 1000;
/// Fewer requests, reads or evictions than this have faded away.
const FADED: f64 = 0.05;

/// The keys of one pattern. The figures are estimates, and those of traffic are recent.
#[derive(Clone, Debug, PartialEq)]
pub struct Prefix {
    /// Such as `user:*:profile`. It holds only ASCII letters, digits and `*:/_.-|#{}`.
    pub pattern: String,
    pub memory_bytes: u64,
    pub items: u64,
    pub requests_per_second: f64,
    /// From 0 to 1. `None` if none has been read.
    pub hit_ratio: Option<f64>,
    pub evictions_per_second: f64,
}

impl Prefix {
    /// The figures under the names that `stats` and `INFO` use.
    pub fn named(&self) -> impl Iterator<Item = (&'static str, String)> {
        let figures = [
            ("pattern", Some(self.pattern.clone())),
            ("memory_bytes", Some(self.memory_bytes.to_string())),
            ("items", Some(self.items.to_string())),
            ("requests_per_second", Some(format!("{:.1}", self.requests_per_second))),
            ("hit_ratio", self.hit_ratio.map(|ratio| format!("{ratio:.4}"))),
            ("evictions_per_second", Some(format!("{:.1}", self.evictions_per_second))),
        ];
        figures.into_iter().filter_map(|(name, value)| Some((name, value?)))
    }
}

/// A request, a read or an eviction of a key, and how many it stands for.
pub type TrafficSample = (KeyStart, Figure, f64);

#[derive(Clone, Default)]
pub struct Prefixes {
    pub held: PrefixTree,
    traffic: PrefixTree,
    aged_at_ms: u64,
    /// The time that the traffic stood for at `aged_at_ms`. It fades with it.
    span_ms: f64,
}

impl Prefixes {
    pub fn reset_traffic(&mut self, now_ms: u64) {
        (self.traffic, self.aged_at_ms, self.span_ms) = (PrefixTree::default(), now_ms, 0.0);
    }

    pub fn add(&mut self, samples: impl Iterator<Item = TrafficSample>, now_ms: u64) {
        self.age(now_ms);
        samples.for_each(|(key, figure, weight)| self.traffic.add(&key, &Figures::default().with(figure, weight)));
    }

    fn age(&mut self, now_ms: u64) {
        let elapsed_ms = now_ms.saturating_sub(self.aged_at_ms);
        if elapsed_ms >= AGEING_STEP_MS {
            let (factor, total) = (0.5_f64.powf(elapsed_ms as f64 / HALF_LIFE_MS), self.traffic.total());
            let mut factors = Figures::all(factor);
            for figure in [Figure::Requests, Figure::Evictions] {
                factors[figure] *= f64::from(total[figure] >= FADED);
            }
            self.traffic.scale(&factors);
            (self.aged_at_ms, self.span_ms) = (now_ms, (self.span_ms + elapsed_ms as f64) * factor);
        }
    }

    /// Those with the most memory first.
    pub fn into_rows(mut self, now_ms: u64) -> Vec<Prefix> {
        self.age(now_ms);
        let seconds = (self.span_ms + now_ms.saturating_sub(self.aged_at_ms) as f64).max(1000.0) / 1000.0;
        self.held.merge(self.traffic);
        let row = |(pattern, figures): (String, Figures)| {
            let reads = figures[Figure::Hits] + figures[Figure::Misses];
            Prefix {
                pattern,
                memory_bytes: figures.bytes().round() as u64,
                items: figures[Figure::Items].round() as u64,
                requests_per_second: figures[Figure::Requests] / seconds,
                hit_ratio: (reads >= FADED).then(|| figures[Figure::Hits] / reads),
                evictions_per_second: figures[Figure::Evictions] / seconds,
            }
        };
        let mut rows: Vec<_> = self.held.rows().into_iter().map(row).collect();
        rows.sort_by(|a, b| {
            b.memory_bytes.cmp(&a.memory_bytes).then(b.requests_per_second.total_cmp(&a.requests_per_second))
        });
        rows
    }
}
