//! What a scenario can measure, and the targets that it can set.

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Figure {
    /// Requests a second; a multi-key request counts once for each key.
    Throughput,
    P50,
    P99,
    P999,
    /// The growth of resident memory, over the keys written.
    BytesPerKey,
    Resident,
    PeakOverLimit,
    Refused,
    /// The keys that the last stage found.
    Held,
    /// Those, over the resident memory.
    HeldPerMib,
    HitShare,
    MissShare,
    /// The bytes of the values that were missed and set again, over the keys read.
    MissedBytes,
    IdleCpu,
}

impl Figure {
    pub fn label(self) -> &'static str {
        match self {
            Self::Throughput => "keys a second",
            Self::P50 => "p50, µs",
            Self::P99 => "p99, µs",
            Self::P999 => "p99.9, µs",
            Self::BytesPerKey => "resident bytes a key",
            Self::Resident => "resident MiB",
            Self::PeakOverLimit => "peak resident / limit",
            Self::Refused => "requests refused",
            Self::Held => "items held",
            Self::HeldPerMib => "items held a resident MiB",
            Self::HitShare => "hits, %",
            Self::MissShare => "misses, %",
            Self::MissedBytes => "bytes missed a get",
            Self::IdleCpu => "idle CPU, %",
        }
    }

    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Throughput | Self::Held | Self::HeldPerMib | Self::HitShare)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Target {
    RatioAtLeast(f64),
    RatioAtMost(f64),
    AtLeast(f64),
    AtMost(f64),
    /// The figure is shown for its context.
    #[serde(rename = "open")]
    Unset,
}

/// One entrant's result in one round.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Reading {
    pub value: f64,
    /// Processor time for each key, in timed rounds.
    pub server_ns: Option<f64>,
    pub generator_ns: Option<f64>,
    pub hit_percent: Option<f64>,
}
