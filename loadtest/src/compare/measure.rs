//! Takes the readings of a scenario, keeping servers and their data for the next where it can.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;

use super::Options;
use super::entrants::{Entrant, entrants};
use super::figures::{Figure, Reading, Target};
use super::results::{Row, Series, median};
use super::rounds::interleave;
use super::scenarios::{Against, Method, Scenario, TRACE};
use super::servers::{Installed, Program, Server, Setup};
use crate::engine::stats::Tally;
use crate::engine::{self, Outcome, QUIET_TICK, Run};
use crate::options::{Driving, Load};
use crate::protocol::Protocol;
use crate::report::quantity;
use crate::sys::process::{cpu_time, memory_bytes};
use crate::workload::{Plan, prefills};

const WARM_UP: Duration = Duration::from_millis(200);
/// How long a server is left alone before its idleness is watched, and for how long it is watched.
const IDLE_WAIT: Duration = Duration::from_secs(2);
/// Writing this many keys takes long enough to look like a hang, so it is announced.
const LONG_PREFILL_KEYS: usize = 5_000_000;
const MIB: f64 = (1 << 20) as f64;

/// For each round, an entrant's reading of each figure.
type Rounds = Vec<Vec<Reading>>;

pub struct Bench<'a> {
    pub options: &'a Options,
    pub installed: &'a [Installed],
    /// Where servers get their folders.
    pub scratch: &'a Path,
    /// A server's loops take processors from the start of this, and the generator from the end.
    pub cpus: Vec<usize>,
    /// Running servers, all of which have the setup and data of `contents`.
    pub servers: Vec<(Program, Server)>,
    pub contents: Option<(Setup, &'static str)>,
    /// The file of `--records` whose turn it is.
    pub records: Option<&'a PathBuf>,
    /// What went wrong, or should be known of a figure.
    pub notes: Vec<String>,
    pub ostia_failed: bool,
}

impl Bench<'_> {
    pub fn measure(&mut self, scenario: &Scenario) -> Result<Vec<Row>> {
        if self.options.records.len() < scenario.least_record_files() {
            let files = ["FILE", "FILE,FILE"][scenario.least_record_files() - 1];
            self.note(scenario, &format!("not run, as it needs --records {files}"));
            return Ok(Vec::new());
        }
        let (loads, figures) = match scenario.method {
            Method::Stages(stages, _) if self.options.trace.is_none() && stages.concat().contains(TRACE) => {
                self.note(scenario, "not run, as it needs --trace FILE");
                return Ok(Vec::new());
            }
            Method::Stages(stages, figures) => {
                (stages.iter().map(|stage| self.stage(stage)).collect::<Result<_>>()?, figures.to_vec())
            }
            Method::Speed | Method::SpeedAfresh | Method::FanOut(_) => {
                (vec![self.with_files(scenario.timed_load()?)], vec![(Figure::Throughput, scenario.target)])
            }
            Method::Latency | Method::LatencyAtHalfLoad => {
                let figures = [Figure::P50, Figure::P99, Figure::P999].map(|figure| (figure, scenario.target));
                (vec![scenario.timed_load()?], figures.to_vec())
            }
        };
        let programs: Vec<_> = self.installed.iter().map(|installed| installed.program).collect();
        let entrants = entrants(scenario, &loads[0], &self.options.protocols, &programs)?;
        if entrants.iter().all(|entrant| entrant.is_reference) {
            return Ok(Vec::new());
        }
        let results = match scenario.method {
            Method::Stages(..) => {
                self.servers.clear();
                let once = |&entrant| Ok(vec![self.send_stages(scenario, entrant, &loads, &figures)?]);
                entrants.iter().map(once).collect()
            }
            _ => self.run_rounds(scenario, &entrants, loads[0].clone(), &figures),
        };

        let mut finishers = Vec::new();
        for (entrant, result) in entrants.into_iter().zip(results) {
            match result {
                Ok(rounds) => finishers.push((entrant, rounds)),
                Err(error) => self.note_fault(scenario, entrant, &format!("{error:#}")),
            }
        }
        let mut rows = Vec::new();
        for (index, &(figure, target)) in figures.iter().enumerate() {
            let side = |is_reference| {
                let side = finishers.iter().filter(move |(entrant, _)| entrant.is_reference == is_reference);
                side.map(|(entrant, rounds): &(_, Rounds)| {
                    Series::new(
                        entrant.program,
                        entrant.protocol,
                        &rounds.iter().map(|round| round[index]).collect::<Vec<_>>(),
                    )
                })
            };
            let of = |program| side(false).filter(|series| series.program == program).collect::<Vec<_>>();
            let row = |ostia| {
                Row::new(scenario, figure, target, ostia, side(true).collect())
                    .with_baseline(&of(Program::Baseline))
                    .with_no_store(&of(Program::NoStore))
            };
            rows.extend(of(Program::Ostia).into_iter().map(row));
        }
        for row in &rows {
            if let Some((reference, hits)) = row.reference_with_other_hits() {
                self.note(scenario, &format!("{}'s work differed, with {hits:.0}% hits", reference.name()));
            }
        }
        Ok(rows)
    }

    fn stage(&self, words: &str) -> Result<Load> {
        Ok(self.with_files(Load::from_words(words)?))
    }

    /// Puts the user's files in place of the words that stand for them.
    fn with_files(&self, load: Load) -> Load {
        let all = &self.options.records;
        let records = match load.records.first().and_then(|word| word.to_str()) {
            Some("EACH") => self.records.into_iter().cloned().collect(),
            Some("FIRST") => all[..1].to_vec(),
            Some("SECOND") => all[1..2].to_vec(),
            Some(_) => all.clone(),
            None => Vec::new(),
        };
        Load { trace: load.trace.clone().and(self.options.trace.clone()), records, ..load }
    }

    fn note(&mut self, scenario: &Scenario, text: &str) {
        let note = format!("{}: {text}", scenario.name);
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }

    fn note_fault(&mut self, scenario: &Scenario, entrant: Entrant, fault: &str) {
        self.ostia_failed |= entrant.program == Program::Ostia;
        self.note(scenario, &format!("{entrant}: {fault}"));
    }

    /// Gives each entrant a turn in every round.
    fn run_rounds(
        &mut self,
        scenario: &Scenario,
        entrants: &[Entrant],
        mut load: Load,
        figures: &[(Figure, Target)],
    ) -> Vec<Result<Rounds>> {
        load.test_time = Some(self.options.round_seconds);
        let generator_cpus = generator_cpus(&self.cpus, self.options.server_threads.into());
        (load.threads, load.clients) = share_connections(load.clients, generator_cpus.len());
        if let Method::LatencyAtHalfLoad = scenario.method {
            match self.half_of_memcached(scenario, entrants, &load) {
                Ok(rate) => load.rate = Some(rate),
                Err(error) => {
                    self.note(scenario, &format!("not run: {error:#}"));
                    return Vec::new();
                }
            }
        }
        let mut results: Vec<Result<Rounds>> = entrants.iter().map(|_| Ok(Vec::new())).collect();
        for round in 0..self.options.rounds as usize {
            interleave(round, &mut results, |index| {
                // The state of a server that has failed is unknown.
                self.timed_turn(scenario, entrants[index], &load, round, figures)
                    .inspect_err(|_| self.servers.retain(|(program, _)| *program != entrants[index].program))
            });
        }
        results
    }

    fn half_of_memcached(&mut self, scenario: &Scenario, entrants: &[Entrant], load: &Load) -> Result<u32> {
        let memcached = entrants.iter().find(|entrant| entrant.program == Program::Memcached);
        let memcached = *memcached.context("the rate is set by memcached, which is not there")?;
        let most = |round| {
            Ok(self.timed_turn(scenario, memcached, load, round, &[(Figure::Throughput, Target::Unset)])?[0].value)
        };
        let most = median((0..3).map(most).collect::<Result<Vec<_>>>()?.into_iter()).unwrap_or_default();
        let rate = (most as u32 / 2).max(1);
        self.note(scenario, &format!("the rate is {rate} requests a second"));
        Ok(rate)
    }

    fn timed_turn(
        &mut self,
        scenario: &Scenario,
        entrant: Entrant,
        load: &Load,
        round: usize,
        figures: &[(Figure, Target)],
    ) -> Result<Vec<Reading>> {
        let afresh = matches!(scenario.method, Method::SpeedAfresh);
        let driving = self.driving(scenario.setup);
        if let Method::FanOut(fan_out) = scenario.method {
            let duration = self.options.round_seconds;
            return self.filled_server(scenario, entrant)?.awake(|server| {
                if round == 0 {
                    fan_out.measure(server, driving, WARM_UP)?;
                }
                Ok(vec![fan_out.measure(server, driving, duration)?])
            });
        }
        let load = Load { protocol: entrant.protocol, seed: seed(round, entrant.protocol), ..load.clone() };
        let plan = Plan::new(&load)?;
        if afresh {
            self.servers.clear();
        }
        let timed = self.filled_server(scenario, entrant)?.awake(|server| {
            if round == 0 && !afresh {
                let warm_up = Load { test_time: Some(WARM_UP), seed: 0, ..load };
                engine::send(&Plan::new(&warm_up)?, &server.endpoint, driving)?.without_errors()?;
            }
            let mut run = Run::connect(&plan, &server.endpoint, driving)?;
            let before = cpu_time(server.pid())?;
            let outcome = run.send(QUIET_TICK, |_| {})?.without_errors()?;
            Ok((outcome, cpu_time(server.pid())? - before))
        });
        if afresh {
            self.servers.clear();
        }
        let (outcome, server_cpu) = timed?;
        // A generator that polls never gives up its processor by choice.
        if driving.busy_poll && outcome.timing.cpu < outcome.timing.elapsed.mul_f64(0.9 * plan.threads as f64) {
            self.note(scenario, "other work took over a tenth of the generator's processor in some rounds");
        }
        if outcome.timing.unsent > outcome.stats.total().requests / 100 {
            self.note(scenario, &format!("{entrant} fell behind the rate"));
        }
        Ok(timed_readings(&plan, &outcome, server_cpu, figures))
    }

    /// The entrant's server, started and filled unless the last scenario left it so.
    fn filled_server(&mut self, scenario: &Scenario, entrant: Entrant) -> Result<&Server> {
        let contents = Some((scenario.setup, scenario.data));
        if self.contents != contents {
            self.servers.clear();
            self.contents = contents;
        }
        if !self.servers.iter().any(|(program, _)| *program == entrant.program) {
            let data = Load { protocol: entrant.protocol, ..self.stage(scenario.data)? };
            let server = self.start(entrant.program, scenario.setup, &data)?;
            for fill in prefills(&data)? {
                let plan = Plan::new(&Load { rate: data.rate, ..fill })?;
                if plan.keys.len() >= LONG_PREFILL_KEYS {
                    eprint!(" (writing {} keys to {})", quantity(plan.keys.len() as f64), entrant.program.name());
                }
                let outcome = engine::send(&plan, &server.endpoint, self.untimed_driving());
                outcome.and_then(Outcome::without_errors).context("cannot prefill")?;
            }
            self.servers.push((entrant.program, server));
        }
        let found = self.servers.iter().find(|(program, _)| *program == entrant.program);
        Ok(&found.expect("it was there or has been added").1)
    }

    fn send_stages(
        &mut self,
        scenario: &Scenario,
        entrant: Entrant,
        stages: &[Load],
        figures: &[(Figure, Target)],
    ) -> Result<Vec<Reading>> {
        let has_one_loop = entrant.is_reference && matches!(scenario.against, Against::OneLoop);
        let loops = if has_one_loop { 1 } else { scenario.setup.loops };
        let server = self.start(entrant.program, Setup { loops, ..scenario.setup }, &stages[0])?;
        let memory = |field| memory_bytes(server.pid(), field);
        let resident_at_start = memory("VmRSS")?;
        let (mut errors, mut last) = (0, Tally::default());
        for stage in stages {
            let plan = Plan::new(&Load { protocol: entrant.protocol, ..stage.clone() })?;
            let outcome = engine::send(&plan, &server.endpoint, self.untimed_driving())?;
            last = outcome.stats.total();
            errors += last.errors;
            if let Err(fault) = outcome.without_errors() {
                self.note_fault(scenario, entrant, &fault.to_string());
            }
        }
        let hit_percent = || last.hit_percent().context("nothing was read");
        let read = |&(figure, _): &(Figure, Target)| {
            let value = match figure {
                Figure::BytesPerKey => (memory("VmRSS")? - resident_at_start) / last.requests as f64,
                Figure::Resident => memory("VmRSS")? / MIB,
                Figure::PeakOverLimit => memory("VmHWM")? / MIB / f64::from(scenario.setup.memory_mib),
                Figure::Refused => errors as f64,
                Figure::Held => last.hits as f64,
                Figure::HeldPerMib => last.hits as f64 / (memory("VmRSS")? / MIB),
                Figure::HitShare => hit_percent()?,
                Figure::MissShare => 100.0 - hit_percent()?,
                Figure::MissedBytes => last.missed_bytes as f64 / (last.hits + last.misses) as f64,
                Figure::IdleCpu => idle_percent(&server)?,
                timed => unreachable!("{timed:?} is read in rounds"),
            };
            Ok(Reading { value, ..Reading::default() })
        };
        figures.iter().map(read).collect()
    }

    fn start(&self, program: Program, setup: Setup, data: &Load) -> Result<Server> {
        let no_store = Installed::no_store(data.data_size)?;
        let installed = self.installed.iter().chain([&no_store]).find(|installed| installed.program == program);
        let installed = installed.context("it is not installed")?;
        let cpus = &self.cpus[..setup.loops.min(self.cpus.len() - usize::from(setup.apart))];
        Server::start(installed, setup, cpus, self.is_crowded(setup), self.scratch)
    }

    /// Whether the server's loops reach the generator's processor.
    fn is_crowded(&self, setup: Setup) -> bool {
        !setup.apart && setup.loops >= self.cpus.len()
    }

    fn driving(&self, setup: Setup) -> Driving {
        Driving { busy_poll: !self.options.sleep && !self.is_crowded(setup), ..self.untimed_driving() }
    }

    fn untimed_driving(&self) -> Driving {
        Driving { io: self.options.io, busy_poll: false, timeout: Duration::from_secs(10) }
    }
}

/// The generator has the last processor. Against several threads it has as many as they do, if so many are left.
pub fn generator_cpus(cpus: &[usize], server_threads: usize) -> &[usize] {
    &cpus[cpus.len() - cpus.len().saturating_sub(server_threads).clamp(1, server_threads)..]
}

/// The generator's threads, and the connections of each. The total is rounded up.
fn share_connections(connections: u32, cpus: usize) -> (u32, u32) {
    let threads = connections.min(cpus as u32);
    (threads, connections.div_ceil(threads))
}

/// ostia takes a turn for each protocol on one server. With one seed for all, a later turn would
/// repeat the keys that an earlier one had just written, which no peer gets to do. The warm-up has 0.
fn seed(round: usize, protocol: Protocol) -> u64 {
    (round * Protocol::value_variants().len() + protocol as usize + 1) as u64
}

fn timed_readings(plan: &Plan, outcome: &Outcome, server_cpu: Duration, figures: &[(Figure, Target)]) -> Vec<Reading> {
    let tallies = plan.operations.iter().zip(&outcome.stats.tallies);
    let keys: f64 = tallies.map(|(operation, tally)| operation.keys as f64 * tally.requests as f64).sum();
    let total = outcome.stats.total();
    let read = |&(figure, _): &(Figure, Target)| Reading {
        value: match figure {
            Figure::Throughput => keys / outcome.timing.elapsed.as_secs_f64(),
            Figure::P50 => total.percentile_us(50.0),
            Figure::P99 => total.percentile_us(99.0),
            Figure::P999 => total.percentile_us(99.9),
            staged => unreachable!("{staged:?} is read after stages"),
        },
        server_ns: Some(server_cpu.as_nanos() as f64 / keys),
        generator_ns: Some(outcome.timing.busy.as_nanos() as f64 / keys),
        hit_percent: total.hit_percent(),
    };
    figures.iter().map(read).collect()
}

fn idle_percent(server: &Server) -> Result<f64> {
    thread::sleep(IDLE_WAIT);
    let before = cpu_time(server.pid())?;
    thread::sleep(IDLE_WAIT);
    Ok(100.0 * (cpu_time(server.pid())? - before).div_duration_f64(IDLE_WAIT))
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn the_generator_takes_the_processors_that_the_server_leaves() {
        let cases: [(_, _, &[usize], _); 5] = [
            (8, 1, &[7], (1, 50)),
            (8, 2, &[6, 7], (2, 25)),
            (8, 4, &[4, 5, 6, 7], (4, 13)),
            (4, 3, &[3], (1, 50)),
            (2, 2, &[1], (1, 50)),
        ];
        for (count, server_threads, cpus, connections) in cases {
            let all = Vec::from_iter(0..count);
            let taken = generator_cpus(&all, server_threads);
            assert_eq!((taken, share_connections(50, taken.len())), (cpus, connections), "{server_threads} of {count}");
        }
        assert_eq!(share_connections(1, 4), (1, 1));
    }

    #[test]
    fn no_turn_repeats_the_keys_of_another_or_of_the_warm_up() {
        let mut used = HashSet::from([0]);
        for round in 0..5 {
            for &protocol in Protocol::value_variants() {
                assert!(used.insert(seed(round, protocol)), "{protocol:?} in round {round}");
            }
        }
    }
}
