//! Readings and what they come to: medians, ratios to the best reference, and verdicts.

use serde::Serialize;

use super::figures::{Figure, Reading, Target};
use super::scenarios::Scenario;
use super::servers::Program;
use crate::protocol::Protocol;

/// One entrant's readings of one figure.
#[derive(Clone, Debug, Serialize)]
pub struct Series {
    pub program: Program,
    pub protocol: Protocol,
    pub median: Reading,
    pub rounds: Vec<f64>,
}

impl Series {
    /// Takes at least one reading.
    pub fn new(program: Program, protocol: Protocol, readings: &[Reading]) -> Self {
        let of = |part: fn(&Reading) -> Option<f64>| median(readings.iter().filter_map(part));
        let median = Reading {
            value: of(|reading| Some(reading.value)).unwrap_or(f64::NAN),
            server_ns: of(|reading| reading.server_ns),
            generator_ns: of(|reading| reading.generator_ns),
            hit_percent: of(|reading| reading.hit_percent),
        };
        let rounds = readings.iter().map(|reading| reading.value).collect();
        Self { program, protocol, median, rounds }
    }
}

/// One figure of ostia on one protocol, beside its references'.
#[derive(Debug, Serialize)]
pub struct Row {
    pub suite: &'static str,
    pub scenario: &'static str,
    pub load: String,
    pub figure: Figure,
    pub ostia: Series,
    /// The best comes first.
    #[serde(rename = "rivals")]
    pub references: Vec<Series>,
    pub ratio: Option<Ratio>,
    pub target: Target,
    pub met: Option<bool>,
    /// How ostia is run when it is its own reference.
    #[serde(rename = "own_rival")]
    pub own_reference: Option<&'static str>,
    /// The other build, on the same protocol. It has no part in the verdict.
    pub baseline: Option<Series>,
    pub to_baseline: Option<Ratio>,
    pub no_store: Option<NoStore>,
}

/// The no-store server's speed on ostia's protocol, in the same rounds. It has no part in the verdict.
#[derive(Debug, Serialize)]
pub struct NoStore {
    #[serde(flatten)]
    pub series: Series,
    /// ostia's speed over this.
    pub share: Ratio,
    /// This over the fastest peer's: the highest ratio that the kernel leaves within reach.
    pub ratio: Option<Ratio>,
}

/// One series over another, taken round by round so that the machine's drift cancels.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Ratio {
    pub median: f64,
    pub lowest: f64,
    pub highest: f64,
}

impl Ratio {
    pub fn of(over: &[f64], under: &[f64]) -> Option<Self> {
        let ratios = over.iter().zip(under).map(|(over, under)| over / under).filter(|ratio| !ratio.is_nan());
        Some(Self {
            median: median(ratios.clone())?,
            lowest: ratios.clone().reduce(f64::min)?,
            highest: ratios.reduce(f64::max)?,
        })
    }
}

impl Row {
    pub fn new(
        scenario: &Scenario,
        figure: Figure,
        target: Target,
        ostia: Series,
        mut references: Vec<Series>,
    ) -> Self {
        references.sort_by(|a, b| a.median.value.total_cmp(&b.median.value));
        if figure.more_is_better() {
            references.reverse();
        }
        let ratio = references.first().and_then(|best| Ratio::of(&ostia.rounds, &best.rounds));
        let met = match target {
            Target::RatioAtLeast(least) => ratio.map(|ratio| ratio.median >= least),
            Target::RatioAtMost(most) => ratio.map(|ratio| ratio.median <= most),
            Target::AtLeast(least) => Some(ostia.median.value >= least),
            Target::AtMost(most) => Some(ostia.median.value <= most),
            Target::Unset => None,
        };
        let (suite, load) = (scenario.suite, scenario.description());
        let own_reference = scenario.against.own_label();
        Self {
            suite,
            scenario: scenario.name,
            load,
            figure,
            ostia,
            references,
            ratio,
            target,
            met,
            own_reference,
            baseline: None,
            to_baseline: None,
            no_store: None,
        }
    }

    /// Sets ostia beside the one of `baselines` that has its protocol.
    pub fn with_baseline(self, baselines: &[Series]) -> Self {
        let baseline = baselines.iter().find(|baseline| baseline.protocol == self.ostia.protocol).cloned();
        let to_baseline = baseline.as_ref().and_then(|baseline| Ratio::of(&self.ostia.rounds, &baseline.rounds));
        Self { baseline, to_baseline, ..self }
    }

    /// Sets ostia beside the one of `no_stores` that has its protocol.
    pub fn with_no_store(self, no_stores: &[Series]) -> Self {
        let no_store = no_stores.iter().find(|series| series.protocol == self.ostia.protocol).and_then(|series| {
            let share = Ratio::of(&self.ostia.rounds, &series.rounds)?;
            let ratio = self.references.first().and_then(|best| Ratio::of(&series.rounds, &best.rounds));
            Some(NoStore { series: series.clone(), share, ratio })
        });
        Self { no_store, ..self }
    }

    /// The best reference and its share of hits, if that is far from ostia's. A miss is the cheaper job.
    pub fn reference_with_other_hits(&self) -> Option<(Program, f64)> {
        let best = self.references.first()?;
        let hits = best.median.hit_percent?;
        ((hits - self.ostia.median.hit_percent?).abs() > 5.0).then_some((best.program, hits))
    }
}

pub fn median(numbers: impl Iterator<Item = f64>) -> Option<f64> {
    let mut sorted: Vec<_> = numbers.collect();
    sorted.sort_by(f64::total_cmp);
    let upper = sorted.get(sorted.len() / 2)?;
    Some(upper.midpoint(sorted[(sorted.len() - 1) / 2]))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::scenarios::SCENARIOS;

    fn series(program: Program, rounds: [f64; 3]) -> Series {
        Series::new(program, Protocol::Text, &rounds.map(|value| Reading { value, ..Reading::default() }))
    }

    #[test]
    fn the_ratio_is_to_the_best_reference_round_by_round() {
        let cases = [
            (Figure::Throughput, Target::RatioAtLeast(2.2), Program::Redis, 2.0, Some(false)),
            (Figure::Throughput, Target::RatioAtLeast(2.0), Program::Redis, 2.0, Some(true)),
            (Figure::P99, Target::RatioAtMost(1.0), Program::Valkey, 8.0, Some(false)),
            (Figure::BytesPerKey, Target::AtMost(8.0), Program::Valkey, 8.0, Some(true)),
            (Figure::Resident, Target::Unset, Program::Valkey, 8.0, None),
        ];
        for (figure, target, best, ratio, met) in cases {
            let references = vec![series(Program::Valkey, [1.0, 1.0, 9.0]), series(Program::Redis, [4.0, 2.0, 3.0])];
            let row = Row::new(&SCENARIOS[0], figure, target, series(Program::Ostia, [8.0, 9.0, 3.0]), references);
            let actual = (row.references[0].program, row.ratio.unwrap().median, row.met);
            assert_eq!(actual, (best, ratio, met), "{figure:?} {target:?}");
        }
    }

    #[test]
    fn the_baseline_is_taken_on_the_same_protocol_and_leaves_the_verdict_alone() {
        let on_resp = Series { protocol: Protocol::Resp, ..series(Program::Baseline, [1.0; 3]) };
        let (ostia, references) = (series(Program::Ostia, [4.0; 3]), vec![series(Program::Valkey, [2.0; 3])]);
        let row = Row::new(&SCENARIOS[0], Figure::Throughput, Target::RatioAtLeast(2.0), ostia, references)
            .with_baseline(&[on_resp, series(Program::Baseline, [8.0, 5.0, 4.0])]);
        assert_eq!((row.to_baseline, row.met), (Some(Ratio { median: 0.8, lowest: 0.5, highest: 1.0 }), Some(true)));
    }

    #[test]
    fn the_no_store_server_gives_a_share_and_is_no_peer() {
        let on_resp = Series { protocol: Protocol::Resp, ..series(Program::NoStore, [1.0; 3]) };
        let (ostia, peers) = (series(Program::Ostia, [4.0, 6.0, 2.0]), vec![series(Program::Valkey, [2.0, 3.0, 1.0])]);
        let row = Row::new(&SCENARIOS[0], Figure::Throughput, Target::RatioAtLeast(2.0), ostia, peers)
            .with_no_store(&[on_resp, series(Program::NoStore, [5.0, 6.0, 4.0])]);
        let NoStore { share, ratio, .. } = row.no_store.unwrap();
        assert_eq!((share.median, ratio.unwrap().median, row.met), (0.8, 2.5, Some(true)));
    }

    #[test]
    fn a_reference_with_no_misses_is_not_passed_over() {
        let (ostia, references) = (series(Program::Ostia, [1.0; 3]), vec![series(Program::Valkey, [0.0; 3])]);
        assert_eq!(
            Row::new(&SCENARIOS[0], Figure::MissShare, Target::RatioAtMost(1.0), ostia, references).met,
            Some(false)
        );
    }

    #[test]
    fn without_a_reference_a_ratio_target_has_no_verdict() {
        let ostia = series(Program::Ostia, [1.0; 3]);
        let row = Row::new(&SCENARIOS[0], Figure::Throughput, Target::RatioAtLeast(1.0), ostia, Vec::new());
        assert_eq!((row.ratio, row.met), (None, None));
    }
}
