//! The `scaling` suite: what ostia gains from each further loop.
//!
//! The limit is N processes of one loop, which share nothing. They and the N loops get the same
//! processors, connections and requests, in interleaved rounds.

mod fleet;
mod prebuilt;
pub mod results;
mod round_trip;
pub mod scenarios;
mod stream;

use std::path::Path;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use anyhow::{Context, Result};

use super::Options;
use super::figures::Reading;
use super::results::Series;
use super::rounds::interleave;
use super::servers::{Installed, Link, Program, Server, Setup};
use crate::engine;
use crate::options::{Driving, Load};
use crate::protocol::Protocol;
use crate::sys::process;
use crate::workload::named_commands;
use fleet::{Fleet, Layout};
use prebuilt::Prebuilt;
use results::{Measured, Role, Row};
use scenarios::{Contrast, Data, Scenario};
use stream::Senders;

const WARM_UP: Duration = Duration::from_millis(50);
const TIMEOUT: Duration = Duration::from_secs(10);
const LONE_CONNECTION_LOOPS: usize = 8;
const MANY_LOOPS_PER_PROCESSOR: usize = 32;
/// The most memory that a process takes for keys that do not fill it, or beyond a limit that they do.
const PROCESS_MIB: u64 = 160;

/// An arrangement of servers, and how it is driven.
#[derive(Clone, Copy)]
struct Arrangement {
    role: Role,
    layout: Layout,
    protocol: Protocol,
    /// To each process.
    connections: usize,
}

pub struct Suite<'a> {
    options: &'a Options,
    installed: &'a [Installed],
    scratch: &'a Path,
    /// N.
    loops: usize,
    server_cpus: &'a [usize],
    /// The two processors between which the round trip is timed.
    far_ends: [usize; 2],
    senders: Senders<'a>,
    /// Running servers, all of which have the data and memory limit of `contents`.
    fleets: Vec<Fleet>,
    contents: Option<(Data, u32)>,
    pub notes: Vec<String>,
    pub ostia_failed: bool,
}

/// One scenario under one memory limit.
struct Trial<'a> {
    scenario: &'a Scenario,
    memory_mib: u32,
    prebuilt: [Prebuilt; 2],
}

impl Trial<'_> {
    fn prebuilt(&self, protocol: Protocol) -> &Prebuilt {
        &self.prebuilt[usize::from(protocol == Protocol::Resp)]
    }

    /// A row's protocol if the program can be streamed to on it, and otherwise the program's own.
    fn driven_over(&self, program: Program, protocol: Protocol) -> Protocol {
        // Pogocache answers in spite of `noreply`.
        let ignores_noreply = program == Program::Pogocache && self.prebuilt(protocol).counted_by.is_some();
        if program.protocols().contains(&protocol) && !ignores_noreply { protocol } else { program.protocols()[0] }
    }

    fn footprint_mib(&self, layout: Layout) -> u64 {
        let filled = if self.scenario.data == Data::Full { u64::from(self.memory_mib) } else { 0 };
        layout.processes as u64 * (filled + filled / 8 + PROCESS_MIB)
    }
}

impl<'a> Suite<'a> {
    /// Takes at least two processors.
    pub fn new(options: &'a Options, installed: &'a [Installed], scratch: &'a Path, cpus: &'a [usize]) -> Self {
        let loops = options.loops.map_or(cpus.len(), usize::from);
        let (server_cpus, spare_cpus) = cpus.split_at(loops.min(cpus.len()));
        let sender_cpus = if spare_cpus.len() >= loops { spare_cpus } else { cpus };
        Self {
            options,
            installed,
            scratch,
            loops,
            server_cpus,
            far_ends: [cpus[0], server_cpus[server_cpus.len() - 1]],
            senders: Senders { threads: loops, cpus: sender_cpus, timeout: TIMEOUT, serial: AtomicU64::new(0) },
            fleets: Vec::new(),
            contents: None,
            notes: Vec::new(),
            ostia_failed: false,
        }
    }

    /// A row for each wanted protocol.
    pub fn measure(&mut self, scenario: &Scenario, memory_mib: u32) -> Result<Vec<Row>> {
        let wanted = |protocol: &Protocol| self.options.protocols.contains(protocol);
        let protocols: Vec<_> = scenario.protocols.iter().copied().filter(wanted).collect();
        if protocols.is_empty() {
            return Ok(Vec::new());
        }
        let prebuilt = |protocol| Prebuilt::new(&scenario.load(protocol)?, scenario.data == Data::Full);
        let trial = Trial { scenario, memory_mib, prebuilt: [prebuilt(Protocol::Text)?, prebuilt(Protocol::Resp)?] };
        let arrangements = self.arrangements(&trial, &protocols)?;

        let (mut measured, mut round_trips) = (Vec::new(), None);
        for group in self.groups_that_fit(&trial, &arrangements)? {
            self.fleets.retain(|fleet| group.iter().any(|arrangement| arrangement.layout == fleet.layout));
            let trips = self.run_rounds(&trial, &group, &mut measured)?;
            round_trips.get_or_insert(trips);
        }
        let row = |protocol| {
            let belongs =
                |other: &&Measured| other.series.protocol == trial.driven_over(other.series.program, protocol);
            let in_row = measured.iter().filter(belongs).cloned().collect();
            Row::new(scenario, protocol, memory_mib, in_row, round_trips.clone().unwrap_or_default())
        };
        Ok(protocols.into_iter().map(row).collect())
    }

    /// ostia's arrangements, then the baseline's, then the peers that have the command.
    fn arrangements(&self, trial: &Trial, protocols: &[Protocol]) -> Result<Vec<Arrangement>> {
        use Role::{OneLoop, Peer, Reference, Subject};
        let (n, many) = (self.loops, self.loops * MANY_LOOPS_PER_PROCESSOR);
        // The role, the processes, and the loops and connections of each.
        let shapes: &[_] = match trial.scenario.contrast {
            Contrast::Processes => &[(Subject, 1, n, n), (Reference, n, 1, 1), (OneLoop, 1, 1, 1), (Peer, 1, n, n)],
            Contrast::LoneConnection => &[(Subject, 1, LONE_CONNECTION_LOOPS, 1), (Reference, 1, 1, 1)],
            Contrast::ManyLoops => &[(Subject, 1, many, many), (Reference, 1, n, many)],
        };
        let mut arrangements = Vec::new();
        for &Installed { program, .. } in self.installed {
            let roles: &[_] = match program {
                Program::Ostia => &[Subject, Reference, OneLoop],
                Program::Baseline => &[Subject, OneLoop],
                _ => &[Peer],
            };
            let mut spoken: Vec<_> = protocols.iter().map(|&protocol| trial.driven_over(program, protocol)).collect();
            spoken.dedup();
            for protocol in spoken {
                let (command, _) = named_commands(&trial.scenario.load(protocol)?)?[0];
                let shapes =
                    shapes.iter().filter(|shape| roles.contains(&shape.0) && program.has_command(command, protocol));
                arrangements.extend(shapes.map(|&(role, processes, loops, connections)| Arrangement {
                    role,
                    layout: Layout { program, processes, loops },
                    protocol,
                    connections,
                }));
            }
        }
        Ok(arrangements)
    }

    /// Splits the arrangements into groups whose servers fit in memory together. Usually there is one.
    fn groups_that_fit(&mut self, trial: &Trial, arrangements: &[Arrangement]) -> Result<Vec<Vec<Arrangement>>> {
        let contents = Some((trial.scenario.data, trial.memory_mib));
        if std::mem::replace(&mut self.contents, contents) != contents {
            self.fleets.clear();
        }
        let resident = self
            .fleets
            .iter()
            .flat_map(|fleet| &fleet.servers)
            .map(|server| process::memory_bytes(server.pid(), "VmRSS"));
        let usable_bytes = process::available_memory_bytes()? + resident.flatten().sum::<f64>();
        let budget_mib = (usable_bytes * 0.75) as u64 >> 20;

        let (mut groups, mut left_mib) = (Vec::<Vec<Arrangement>>::new(), 0);
        for &arrangement in arrangements {
            let needed_mib = trial.footprint_mib(arrangement.layout);
            if let Some(group) =
                groups.iter_mut().find(|group| group.iter().any(|other| other.layout == arrangement.layout))
            {
                group.push(arrangement);
            } else if let Some(group) = groups.last_mut().filter(|_| needed_mib <= left_mib) {
                group.push(arrangement);
                left_mib -= needed_mib;
            } else if needed_mib <= budget_mib {
                groups.push(vec![arrangement]);
                left_mib = budget_mib - needed_mib;
            } else {
                self.note_of(trial, arrangement, &format!("not run, as it needs {needed_mib} MiB"));
            }
        }
        for later in groups.iter().skip(1).flatten() {
            self.note_of(trial, *later, "measured in rounds of its own, for lack of memory");
        }
        Ok(groups)
    }

    /// Gives each arrangement a turn in every round.
    /// Returns each round's round trip.
    fn run_rounds(
        &mut self,
        trial: &Trial,
        arrangements: &[Arrangement],
        measured: &mut Vec<Measured>,
    ) -> Result<Vec<f64>> {
        let mut results: Vec<Result<Vec<Reading>>> = arrangements
            .iter()
            .map(|&arrangement| self.turn(trial, arrangement, WARM_UP).map(|_| Vec::new()))
            .collect();
        let mut round_trips = Vec::new();
        for round in 0..self.options.rounds as usize {
            round_trips.push(round_trip::nanoseconds(self.far_ends)?);
            interleave(round, &mut results, |index| self.turn(trial, arrangements[index], self.options.round_seconds));
        }
        for (&arrangement, result) in arrangements.iter().zip(results) {
            let Arrangement { role, layout: Layout { program, processes, loops }, protocol, .. } = arrangement;
            match result {
                Ok(readings) => {
                    let series = Series::new(program, protocol, &readings);
                    let server_ns_rounds = readings.iter().filter_map(|reading| reading.server_ns).collect();
                    measured.push(Measured { role, processes, loops, series, server_ns_rounds });
                }
                Err(error) => {
                    self.ostia_failed |= program == Program::Ostia;
                    self.note_of(trial, arrangement, &format!("{error:#}"));
                }
            }
        }
        Ok(round_trips)
    }

    /// Servers that fail a turn are dropped, as their state is unknown.
    fn turn(&mut self, trial: &Trial, arrangement: Arrangement, duration: Duration) -> Result<Reading> {
        let fleet = match self.fleets.iter().position(|fleet| fleet.layout == arrangement.layout) {
            Some(index) => self.fleets.swap_remove(index),
            None => self.start(trial, arrangement.layout)?,
        };
        let reading = fleet.awake(|fleet| {
            fleet.turn(&self.senders, trial.prebuilt(arrangement.protocol), arrangement.connections, duration)
        })?;
        self.fleets.push(fleet);
        Ok(reading)
    }

    fn start(&self, trial: &Trial, layout: Layout) -> Result<Fleet> {
        let installed = self.installed.iter().find(|installed| installed.program == layout.program);
        let installed = installed.context("it is not installed")?;
        let (data, memory_mib) = (trial.scenario.data, trial.memory_mib);
        let evicts = (data == Data::Full).then_some("allkeys-lru");
        let setup = Setup { memory_mib, evicts, item_mib: None, loops: layout.loops, apart: false, link: Link::Tcp };
        let start = |_| Server::start(installed, setup, self.server_cpus, false, self.scratch);
        let fleet = Fleet { layout, servers: (0..layout.processes).map(start).collect::<Result<_>>()? };
        let protocol = trial.driven_over(layout.program, Protocol::Text);
        match data {
            Data::Full => fleet.fill(&self.senders, trial.prebuilt(protocol), memory_mib).context("cannot fill")?,
            Data::Keys(options) => {
                let load = Load { protocol, ..Load::from_words(options)? };
                let driving = Driving { io: self.options.io, busy_poll: false, timeout: TIMEOUT };
                let prefill = |server: &Server| engine::prefill(&load, &server.endpoint, driving);
                fleet.servers.iter().try_for_each(prefill).context("cannot prefill")?;
            }
        }
        Ok(fleet)
    }

    fn note_of(&mut self, trial: &Trial, arrangement: Arrangement, text: &str) {
        let Layout { program, processes, loops } = arrangement.layout;
        let copies = if processes > 1 { format!("{processes} of ") } else { String::new() };
        let (scenario, memory_mib) = (trial.scenario.name, trial.memory_mib);
        let note = format!("{scenario}: {copies}{} -t {loops} -m {memory_mib}: {text}", program.name());
        if !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
