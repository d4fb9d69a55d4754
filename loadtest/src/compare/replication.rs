//! `replication`: how soon a new replica is warm, and what feeding one costs its primary, beside Valkey.
//!
//! The primary has a processor to itself, for all its threads. With only two, the replica shares the generator's, so
//! the cost is given as the primary's processor time for each request.

use std::path::{Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use super::results::median;
use super::scenarios::ROOMY;
use super::servers::{Installed, Program, Server};
use crate::engine::{self, QUIET_TICK, Run};
use crate::net::ask_once;
use crate::options::{Driving, Io, Load, seconds};
use crate::protocol::{Protocol, request};
use crate::report::{self, table::Table};
use crate::sys::process::{self, cpu_time};
use crate::workload::Plan;

const LONGEST_COPY: Duration = Duration::from_secs(120);
const DRIVING: Driving = Driving { io: Io::Auto, busy_poll: false, timeout: Duration::from_secs(30) };
/// The time that a loop spends polling would hide what it spends on a replica.
const OSTIA_FLAGS: &str = "--spin 0";
/// Valkey's quickest way to a replica: no delay, no disk, and no limit that could make it start again.
const VALKEY_FLAGS: &str = "--repl-diskless-sync yes --repl-diskless-sync-delay 0 --repl-diskless-load swapdb \
    --client-output-buffer-limit replica 0 0 0";
const DATA: &str = "--key-maximum 1000000";
const LOADS: [(&str, &str); 2] = [("10% sets", "-w get:9,set:1"), ("all sets", "-w set")];

#[derive(Args)]
pub struct Options {
    /// The items that a new replica is given; 0 leaves that measurement out
    #[arg(long, default_value_t = 5_000_000)]
    items: u32,
    /// New replicas of each server
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..=1000))]
    copies: u32,
    /// Turns that each primary gets under each load; 0 leaves that measurement out
    #[arg(long, default_value_t = 7)]
    rounds: u32,
    /// The length of a turn
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    round_seconds: Duration,
    /// [default: beside this program]
    #[arg(long, value_name = "PATH")]
    ostia: Option<PathBuf>,
    /// [default: valkey-server on PATH]
    #[arg(long, value_name = "PATH")]
    valkey: Option<PathBuf>,
}

/// A program that is measured, and where it runs.
struct Subject<'a> {
    installed: &'a Installed,
    cpus: &'a [usize],
    scratch: &'a Path,
}

pub fn run(options: &Options) -> Result<()> {
    let ostia = Installed::find(Program::Ostia, options.ostia.as_deref(), OSTIA_FLAGS)?;
    let valkey = Installed::find(Program::Valkey, options.valkey.as_deref(), VALKEY_FLAGS)?;
    let (cpus, scratch) = (process::allowed_cpus()?, super::scratch_folder()?);
    ensure!(cpus.len() > 1, "it needs two processors: one for the primary, and one for the replica and the load");
    report::print(&format!("{}\n\n", super::describe_machine(&cpus)?))?;
    process::pin(&cpus[cpus.len() - 1..])?;
    let subjects = [&ostia, &valkey].map(|installed| Subject { installed, cpus: &cpus, scratch: scratch.path() });
    if options.items > 0 {
        let mut table =
            Table::new(1, ["server", &format!("seconds until a replica of {} items is warm", options.items)]);
        for subject in &subjects {
            table.push([subject.name(), format!("{:.2}", subject.warm_up_seconds(options)?)]);
        }
        report::print(&format!("{table}\n"))?;
    }
    if options.rounds > 0 {
        let mut table = Table::new(2, ["server", "load at depth 16", "ns a request alone", "with a replica", "cost"]);
        for subject in &subjects {
            subject.costs(options)?.into_iter().for_each(|row| table.push(row));
        }
        report::print(&table.to_string())?;
    }
    Ok(())
}

fn ask(server: &Server, words: &[&str]) -> Result<String> {
    let request = request::resp(&words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>());
    Ok(String::from_utf8_lossy(&ask_once(&server.endpoint, Protocol::Resp, &request, LONGEST_COPY)?).into())
}

fn info(server: &Server, name: &str) -> Result<String> {
    let text = ask(server, &["INFO"])?;
    Ok(text.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')).unwrap_or_default().into())
}

fn wait_until(mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let began = Instant::now();
    while !condition()? {
        ensure!(began.elapsed() < LONGEST_COPY, "the replica has not caught up within {LONGEST_COPY:?}");
        thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn load(words: &str) -> Result<Load> {
    Ok(Load { protocol: Protocol::Resp, ..Load::from_words(words)? })
}

impl Subject<'_> {
    fn name(&self) -> String {
        format!("{} {}", self.installed.program.name(), self.installed.version)
    }

    fn primary(&self, data: &str) -> Result<Server> {
        let server = Server::start(self.installed, ROOMY, &self.cpus[..1], false, self.scratch)?;
        engine::prefill(&load(data)?, &server.endpoint, DRIVING)?;
        Ok(server)
    }

    /// With the time that it took to have every key.
    fn replica(&self, primary: &Server) -> Result<(Server, Duration)> {
        let replica = Server::start(self.installed, ROOMY, &self.cpus[1..2], false, self.scratch)?;
        let began = Instant::now();
        ask(&replica, &["REPLICAOF", &primary.endpoint.server, &primary.endpoint.port.to_string()])?;
        // Valkey refuses a new connection's first request while it loads.
        wait_until(|| Ok(info(&replica, "master_link_status").is_ok_and(|status| status == "up")))?;
        let took = began.elapsed();
        ensure!(info(&replica, "db0")? == info(primary, "db0")?, "the replica lacks some keys");
        Ok((replica, took))
    }

    fn warm_up_seconds(&self, options: &Options) -> Result<f64> {
        let primary = self.primary(&format!("--key-maximum {}", options.items))?;
        let times = (0..options.copies).map(|_| Ok(self.replica(&primary)?.1.as_secs_f64()));
        Ok(median(times.collect::<Result<Vec<_>>>()?.into_iter()).unwrap_or_default())
    }

    /// Either server goes on recording for a while after its replica has left, so there are two primaries.
    fn costs(&self, options: &Options) -> Result<Vec<[String; 5]>> {
        let primaries = [self.primary(DATA)?, self.primary(DATA)?];
        let (replica, _) = self.replica(&primaries[1])?;
        let mut rows = Vec::new();
        for (name, mix) in LOADS {
            let load = Load { test_time: Some(options.round_seconds), ..load(&format!("{DATA} {mix} --pipeline 16"))? };
            let (plan, mut rounds) = (Plan::new(&load)?, Vec::new());
            let turn = |primary: &Server| {
                let (mut run, before) = (Run::connect(&plan, &primary.endpoint, DRIVING)?, cpu_time(primary.pid())?);
                let requests = run.send(QUIET_TICK, |_| {})?.without_errors()?.stats.total().requests;
                wait_until(|| Ok(info(&replica, "slave_repl_offset")? == info(&primaries[1], "master_repl_offset")?))?;
                anyhow::Ok((cpu_time(primary.pid())? - before).as_nanos() as f64 / requests as f64)
            };
            for _ in 0..options.rounds {
                rounds.push([turn(&primaries[0])?, turn(&primaries[1])?]);
            }
            let middle = |figure: fn(&[f64; 2]) -> f64| median(rounds.iter().map(figure)).unwrap_or_default();
            let [alone, fed] = [middle(|round| round[0]), middle(|round| round[1])].map(|ns| format!("{ns:.0}"));
            let cost = format!("{:+.1}%", middle(|round| 100.0 * (round[1] / round[0] - 1.0)));
            rows.push([self.name(), name.into(), alone, fed, cost]);
        }
        ensure!(
            info(&primaries[1], "sync_full")? == "1",
            "the replica of {} fell behind and started again",
            self.name()
        );
        Ok(rows)
    }
}
