//! What the readings of a scaling scenario come to.

use serde::Serialize;

use super::scenarios::{Contrast, LEAD_TARGET, Scenario};
use crate::compare::results::{Ratio, Series};
use crate::compare::servers::Program;
use crate::protocol::Protocol;

/// The part that an arrangement of servers plays in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Shown for context beside N loops.
    OneLoop,
    /// What the target is about.
    Subject,
    /// What the subject's speed is a share of.
    Reference,
    Peer,
}

#[derive(Clone, Serialize)]
pub struct Measured {
    pub role: Role,
    pub processes: usize,
    pub loops: usize,
    /// Keys a second.
    #[serde(flatten)]
    pub series: Series,
    pub server_ns_rounds: Vec<f64>,
}

/// One scenario on one protocol under one memory limit.
#[derive(Serialize)]
pub struct Row {
    pub scenario: &'static str,
    pub load: String,
    pub contrast: Contrast,
    pub protocol: Protocol,
    pub memory_mib: u32,
    pub arrangements: Vec<Measured>,
    /// The subject's speed over the reference's.
    pub share: Option<Ratio>,
    pub target: f64,
    pub met: Option<bool>,
    /// The processor time for each key of the peer that takes least, over the subject's.
    pub lead: Option<Ratio>,
    pub lead_met: Option<bool>,
    /// The subject's speed over the baseline's, and the same with one loop.
    pub to_baseline: Option<Ratio>,
    pub one_loop_to_baseline: Option<Ratio>,
    pub round_trips_ns: Vec<f64>,
}

impl Row {
    pub fn new(
        scenario: &Scenario,
        protocol: Protocol,
        memory_mib: u32,
        arrangements: Vec<Measured>,
        round_trips_ns: Vec<f64>,
    ) -> Self {
        let find = |program, role| find(&arrangements, program, role);
        let speed =
            |over: Option<&Measured>, under: Option<&Measured>| Ratio::of(&over?.series.rounds, &under?.series.rounds);
        let subject = find(Program::Ostia, Role::Subject);
        let share = speed(subject, find(Program::Ostia, Role::Reference));
        let cost = |peer: &Measured| peer.series.median.server_ns.unwrap_or(f64::INFINITY);
        let best =
            arrangements.iter().filter(|peer| peer.role == Role::Peer).min_by(|a, b| cost(a).total_cmp(&cost(b)));
        let lead = best.zip(subject).and_then(|(best, ours)| Ratio::of(&best.server_ns_rounds, &ours.server_ns_rounds));
        Self {
            scenario: scenario.name,
            load: scenario.description(),
            contrast: scenario.contrast,
            protocol,
            memory_mib,
            share,
            target: scenario.target,
            met: share.map(|share| share.median >= scenario.target),
            lead,
            lead_met: lead.map(|lead| lead.median >= LEAD_TARGET),
            to_baseline: speed(subject, find(Program::Baseline, Role::Subject)),
            one_loop_to_baseline: speed(find(Program::Ostia, Role::OneLoop), find(Program::Baseline, Role::OneLoop)),
            arrangements,
            round_trips_ns,
        }
    }

    pub fn find(&self, program: Program, role: Role) -> Option<&Measured> {
        find(&self.arrangements, program, role)
    }
}

fn find(arrangements: &[Measured], program: Program, role: Role) -> Option<&Measured> {
    arrangements.iter().find(|measured| (measured.series.program, measured.role) == (program, role))
}

#[cfg(test)]
mod tests {
    use super::super::scenarios::SCENARIOS;
    use super::*;
    use crate::compare::figures::Reading;

    fn measured(program: Program, role: Role, speed: f64, server_ns: f64) -> Measured {
        let median = Reading { value: speed, server_ns: Some(server_ns), ..Reading::default() };
        let series = Series { program, protocol: Protocol::Text, median, rounds: vec![speed] };
        Measured { role, processes: 1, loops: 2, series, server_ns_rounds: vec![server_ns] }
    }

    #[test]
    fn the_share_is_of_speed_and_the_lead_is_over_the_cheapest_peer() {
        let arrangements = vec![
            measured(Program::Baseline, Role::Subject, 4.0, 1.0),
            measured(Program::Ostia, Role::Subject, 8.0, 100.0),
            measured(Program::Ostia, Role::Reference, 10.0, 90.0),
            measured(Program::Memcached, Role::Peer, 3.0, 600.0),
            measured(Program::Redis, Role::Peer, 2.0, 400.0),
        ];
        let row = Row::new(&SCENARIOS[0], Protocol::Text, 64, arrangements, Vec::new());
        let medians = [row.share, row.lead, row.to_baseline, row.one_loop_to_baseline].map(|ratio| Some(ratio?.median));
        assert_eq!(medians, [Some(0.8), Some(4.0), Some(2.0), None]);
        assert_eq!((row.met, row.lead_met), (Some(false), Some(true)));
    }
}
