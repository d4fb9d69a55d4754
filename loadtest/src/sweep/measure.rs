//! Gives a case to each server in turn, and reads how much processor time it took.

use std::net::{Ipv4Addr, TcpListener};
use std::path::Path;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, ensure};

use super::cases::{Case, Catalog, Job, Undo};
use super::client::{Client, Pass};
use crate::compare::results::{Ratio, median};
use crate::compare::servers::{Installed, Link, Program, Server, Setup};
use crate::net;
use crate::protocol::{Protocol, request};
use crate::sys::process;

const SETUP: Setup =
    Setup { memory_mib: 2048, evicts: None, item_mib: Some(4), loops: 1, apart: true, link: Link::Tcp };
const TIMEOUT: Duration = Duration::from_secs(10);
/// The longest wait for a server to finish what it has put off.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(1);
/// A turn ends early once it has taken this many times its processor time, with the undoing counted in.
const MAX_TURN_FACTOR: u32 = 4;

#[derive(Clone, Copy)]
pub struct Rounds {
    pub count: u32,
    /// The most steps that a connection sends at once.
    pub depth: usize,
    /// Of the server, in one turn.
    pub cpu_time: Duration,
}

/// What one server did with a case.
pub struct Timing {
    pub program: Program,
    /// Nanoseconds of processor time for a step, in each round.
    pub rounds: Result<Vec<f64>>,
}

impl Timing {
    pub fn nanoseconds(&self) -> Option<f64> {
        median(self.rounds.as_ref().ok()?.iter().copied())
    }
}

pub struct Row<'a> {
    pub case: &'a Case,
    pub timings: Vec<Timing>,
}

impl Row<'_> {
    /// Its timing, if it took part and did not fail.
    pub fn of(&self, program: Program) -> Option<&Timing> {
        self.timings.iter().find(|timing| timing.program == program && timing.rounds.is_ok())
    }

    pub fn ostia(&self) -> Option<&Timing> {
        self.of(Program::Ostia)
    }

    /// How many times as fast as `other` ostia is.
    pub fn speedup_over(&self, other: Program) -> Option<Ratio> {
        Ratio::of(self.of(other)?.rounds.as_ref().ok()?, self.ostia()?.rounds.as_ref().ok()?)
    }

    pub fn speedup_over_fastest_peer(&self) -> Option<Ratio> {
        let ratios = Program::PEERS.into_iter().filter_map(|peer| self.speedup_over(peer));
        ratios.min_by(|one, other| one.median.total_cmp(&other.median))
    }
}

pub struct Bench<'a> {
    installed: &'a [Installed],
    cpu: usize,
    scratch: &'a Path,
    rounds: Rounds,
    /// Each is started when a case needs it.
    servers: Vec<Option<Server>>,
    is_cluster: bool,
}

impl<'a> Bench<'a> {
    pub fn new(installed: &'a [Installed], cpu: usize, scratch: &'a Path, rounds: Rounds) -> Self {
        Self { installed, cpu, scratch, rounds, servers: installed.iter().map(|_| None).collect(), is_cluster: false }
    }

    pub fn measure<'c>(&mut self, case: &'c Case) -> Result<Row<'c>> {
        // A peer that has been through other cases may be slower, so each case has new ones. Only a cluster's are kept,
        // as they take seconds to form it.
        let was_cluster = std::mem::replace(&mut self.is_cluster, case.needs_cluster());
        for (installed, server) in self.installed.iter().zip(&mut self.servers) {
            server.take_if(|_| was_cluster != self.is_cluster || !(self.is_cluster || installed.program.is_ostia()));
        }
        let mut entrants = Vec::new();
        for (installed, server) in self.installed.iter().zip(&mut self.servers) {
            let program = installed.program;
            let job = case.peers_job.as_ref().filter(|_| !program.is_ostia()).unwrap_or(&case.job);
            if !takes_part(program, case, job) {
                continue;
            }
            let server = match server {
                Some(server) => server,
                None => server.insert(start(installed, self.is_cluster, self.cpu, self.scratch)?),
            };
            let pid = server.pid();
            let runner =
                Client::prepare(&server.endpoint, job, self.rounds.depth).and_then(|client| Runner::new(client, pid));
            entrants.push((program, runner));
        }

        // All get the same steps, so that all touch the same keys and members. The slowest decides how many.
        let mut steps = 1;
        while steps < case.job.data.max_steps {
            steps = (steps * 16).min(self.affordable_steps(&entrants)).clamp(steps, case.job.data.max_steps);
            each(&mut entrants, |runner| runner.calibrate(steps));
            if self.affordable_steps(&entrants) < 2 * steps {
                break;
            }
        }
        for _ in 0..self.rounds.count {
            each(&mut entrants, |runner| runner.take_turn(self.rounds.cpu_time));
        }
        let timing =
            |(program, runner): (_, Result<Runner>)| Timing { program, rounds: runner.map(|runner| runner.rounds) };
        Ok(Row { case, timings: entrants.into_iter().map(timing).collect() })
    }

    fn affordable_steps(&self, entrants: &[(Program, Result<Runner>)]) -> usize {
        let slowest = entrants.iter().filter_map(|(_, runner)| Some(runner.as_ref().ok()?.step_time)).max();
        slowest.map_or(0, |step_time| self.rounds.cpu_time.div_duration_f64(step_time) as usize)
    }
}

/// A server that fails keeps its error, and takes no further part in the case.
fn each(entrants: &mut [(Program, Result<Runner>)], mut action: impl FnMut(&mut Runner) -> Result<()>) {
    for (_, entrant) in entrants {
        if let Ok(runner) = entrant
            && let Err(error) = action(runner)
        {
            *entrant = Err(error);
        }
    }
}

fn takes_part(program: Program, case: &Case, job: &Job) -> bool {
    match program {
        Program::Ostia | Program::Baseline => true,
        Program::NoStore => false,
        Program::Valkey | Program::Redis => job.protocol == Protocol::Resp,
        Program::Memcached => job.protocol != Protocol::Resp && case.family != "roma",
        Program::Pogocache => job.protocol == Protocol::Resp && !case.needs_cluster() || case.family == "classic",
    }
}

fn start(installed: &Installed, is_cluster: bool, cpu: usize, scratch: &Path) -> Result<Server> {
    let mut installed = installed.clone();
    let is_ostia = installed.program.is_ostia();
    let mut flags = String::from(match installed.program {
        // Polling for the next request takes processor time, but is no part of a command's cost.
        Program::Ostia | Program::Baseline => "--spin 0",
        // ostia's DUMP does not compress, so theirs would otherwise do more work.
        Program::Valkey | Program::Redis => "--rdbcompression no",
        _ => "",
    });
    if is_cluster && is_ostia {
        // A node never connects to the addresses in its map.
        flags += " --cluster-nodes 127.0.0.1:1 --cluster-self 127.0.0.1:1";
    } else if is_cluster {
        let bus_port = TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?.local_addr()?.port();
        flags += &format!(" --cluster-enabled yes --cluster-port {bus_port}");
    }
    installed.extra_arguments.extend(flags.split_whitespace().map(String::from));
    let server = Server::start(&installed, SETUP, &[cpu], false, scratch)?;
    if is_ostia {
        warm_up(&server)?;
    } else if is_cluster {
        take_all_slots(&server)?;
    }
    Ok(server)
}

/// ostia's estimate of the hit ratio starts by following every key, and under load comes down to one key in 64.
/// That takes over a million requests, which is less than a second but far more than a case sends.
fn warm_up(server: &Server) -> Result<()> {
    const REQUESTS: usize = 1_500_000;
    let catalog = Catalog::built_in()?;
    let job = &catalog.select(&["get/32B".into()])?[0].job;
    let mut client = Client::prepare(&server.endpoint, job, 256)?;
    let pass = client.plan(job.data.max_steps)?;
    client.run(&pass, REQUESTS / pass.steps)
}

fn take_all_slots(server: &Server) -> Result<()> {
    let ask = |words: &[&[u8]]| net::ask_once(&server.endpoint, Protocol::Resp, &request::resp(words), TIMEOUT);
    ask(&[b"CLUSTER", b"ADDSLOTSRANGE", b"0", b"16383"])?;
    let start = Instant::now();
    while !ask(&[b"CLUSTER", b"INFO"])?.starts_with(b"cluster_state:ok") {
        ensure!(start.elapsed() < TIMEOUT, "a peer's cluster did not form within {TIMEOUT:?}");
        thread::sleep(Duration::from_millis(50));
    }
    Ok(())
}

/// One server's part in a case.
struct Runner<'a> {
    client: Client<'a>,
    pid: u32,
    pass: Pass,
    /// The latest estimate.
    step_time: Duration,
    rounds: Vec<f64>,
}

impl<'a> Runner<'a> {
    fn new(client: Client<'a>, pid: u32) -> Result<Self> {
        let mut runner = Self { pass: client.plan(1)?, client, pid, step_time: Duration::ZERO, rounds: Vec::new() };
        runner.step_time = runner.time_pass(1)?;
        Ok(runner)
    }

    fn calibrate(&mut self, steps: usize) -> Result<()> {
        self.pass = self.client.plan(steps)?;
        self.step_time = self.time_pass(1)? / steps as u32;
        Ok(())
    }

    fn take_turn(&mut self, length: Duration) -> Result<()> {
        let start = process::cpu_time(self.pid)?;
        let (mut timed, mut steps) = (Duration::ZERO, 0);
        loop {
            // With nothing to undo, passes follow one another without a pause.
            let pass_time = (self.step_time * self.pass.steps as u32).max(Duration::from_micros(1));
            let times = match self.client.job.undo {
                Undo::Nothing => (length - timed).div_duration_f64(pass_time).ceil() as usize,
                Undo::EachStep(_) | Undo::Refill => 1,
            };
            timed += self.time_pass(times)?;
            steps += times * self.pass.steps;
            self.step_time = timed.div_f64(steps as f64);
            if timed >= length * 3 / 4 || process::cpu_time(self.pid)? - start >= length * MAX_TURN_FACTOR {
                self.rounds.push(timed.as_nanos() as f64 / steps as f64);
                return Ok(());
            }
        }
    }

    fn time_pass(&mut self, times: usize) -> Result<Duration> {
        let before = settled_cpu_time(self.pid)?;
        self.client.run(&self.pass, times)?;
        let after = settled_cpu_time(self.pid)?;
        self.client.undo(&self.pass)?;
        Ok(after - before)
    }
}

/// A process's processor time, once all its threads sleep. So work that a server does after its reply, such as freeing
/// a deleted value, counts too. The kernel's figure for a thread that is still running may also be a tick old.
fn settled_cpu_time(pid: u32) -> Result<Duration> {
    let start = Instant::now();
    while has_runnable_thread(pid)? && start.elapsed() < SETTLE_TIMEOUT {
        thread::sleep(Duration::from_micros(50));
    }
    process::cpu_time(pid)
}

fn has_runnable_thread(pid: u32) -> Result<bool> {
    // The state follows the thread's name, which is in brackets. A thread may end before its file is read.
    let is_runnable = |stat: String| stat.rsplit_once(") ").is_some_and(|(_, fields)| fields.starts_with('R'));
    let mut threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten();
    Ok(threads.any(|thread| fs::read_to_string(thread.path().join("stat")).is_ok_and(is_runnable)))
}
