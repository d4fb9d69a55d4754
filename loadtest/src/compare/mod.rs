//! `compare`: starts ostia and its peers, pins them away from the generator, and gives them the
//! same loads in interleaved rounds.

mod entrants;
mod fan_out;
mod figures;
mod measure;
mod render;
pub mod replication;
pub mod results;
mod rounds;
mod scaling;
pub mod scenarios;
pub mod servers;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};
use tempfile::TempDir;

use crate::options::{Io, seconds};
use crate::protocol::Protocol;
use crate::report::invocation::Invocation;
use crate::report::{self, quantity};
use crate::sys::process;
use crate::workload::records::Records;
use crate::workload::trace;
use measure::{Bench, generator_cpus};
use render::Comparison;
use scenarios::{SCENARIOS, Scenario};
use servers::Programs;

#[derive(Args)]
pub struct Options {
    /// Scenarios or suites, as `list` shows them, or `all`
    #[arg(default_value = "core", value_delimiter = ',')]
    scenarios: Vec<String>,
    /// Turns that each server gets in a timed scenario
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The length of a turn
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = seconds)]
    round_seconds: Duration,
    /// The protocols on which ostia is measured, where a scenario has them
    #[arg(long, value_enum, value_delimiter = ',', default_value = "text,meta,binary,resp")]
    protocols: Vec<Protocol>,
    /// Give each server this many threads and processors in the timed scenarios; the generator gets the rest
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u16).range(1..))]
    server_threads: u16,
    /// The file for the `trace` scenario
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
    /// The files of values for the `records` suite
    #[arg(long, value_name = "FILE,...", value_delimiter = ',')]
    records: Vec<PathBuf>,
    /// N for the `scaling` suite [default: the processors that this program may use]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(2..=1024))]
    loops: Option<u16>,
    /// The memory limits for the `scaling` suite
    #[arg(short, long, value_name = "MIB", value_delimiter = ',', default_value = "64,2048", value_parser = value_parser!(u32).range(1..))]
    memory: Vec<u32>,

    #[command(flatten)]
    programs: Programs,

    /// How the generator serves its sockets
    #[arg(long, value_enum, default_value_t = Io::Auto)]
    io: Io,
    /// Let the generator sleep between replies; the server then pays for waking it
    #[arg(long)]
    sleep: bool,

    /// Also write the results as JSON, with every round
    #[arg(long, value_name = "FILE")]
    json_out_file: Option<PathBuf>,
    /// Also write a chart of the speeds
    #[arg(long, value_name = "FILE")]
    svg: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let invocation = Invocation::current();
    let (mut chosen, streamed) = scenarios::select(&options.scenarios)?;
    report::check_writable([&options.json_out_file, &options.svg])?;
    if let Some(path) = &options.trace {
        // Otherwise a bad file would show late, and as a fault of each server.
        trace::read(path)?;
    }
    Records::read(&options.records)?;
    let mut notes = Vec::new();
    let installed = options.programs.find(&mut notes)?;
    let cpus = process::allowed_cpus()?;
    let machine = describe_machine(&cpus)?;
    ensure!(cpus.len() > 1, "a comparison needs two processors: one for the server and one for the load");
    let server_threads = usize::from(options.server_threads);
    ensure!(server_threads <= cpus.len(), "--server-threads is more than the {} processors here", cpus.len());
    if server_threads == cpus.len() {
        notes.push("The generator shared a processor with the servers, so Valkey and Redis kept to one thread.".into());
    }
    process::pin(generator_cpus(&cpus, server_threads))?;

    let scratch = scratch_folder()?;

    let first_like = |scenario: &&Scenario| {
        SCENARIOS.iter().position(|other| (other.setup, other.data) == (scenario.setup, scenario.data))
    };
    chosen.sort_by_key(first_like);
    let mut bench = Bench {
        options,
        installed: &installed,
        scratch: scratch.path(),
        cpus,
        servers: Vec::new(),
        contents: None,
        records: None,
        notes,
        ostia_failed: false,
    };
    let mut rows = Vec::new();
    let trials = trials(&chosen, &options.records);
    for (index, (scenario, records)) in trials.iter().enumerate() {
        eprint!("[{}/{}] {}", index + 1, trials.len(), scenario.name);
        if std::mem::replace(&mut bench.records, *records) != *records {
            bench.contents = None;
        }
        for row in bench.measure(&scenario.with_server_threads(server_threads))? {
            let ratio = render::ratio(&row).unwrap_or_default();
            eprint!("   {} {} {ratio}", row.ostia.protocol.name(), quantity(row.ostia.median.value));
            if let Some(ratio) = row.to_baseline {
                eprint!(" new/old {:.3}", ratio.median);
            }
            if let Some(no_store) = &row.no_store {
                eprint!(" ({} of no-store)", render::percent(no_store.share));
            }
            rows.push(row);
        }
        eprintln!();
    }
    rows.sort_by_key(|row| SCENARIOS.iter().position(|scenario| row.scenario.split(' ').next() == Some(scenario.name)));

    bench.servers.clear();

    let mut suite = scaling::Suite::new(options, &installed, scratch.path(), &bench.cpus);
    let scaling = measure_scaling(&mut suite, &streamed, &options.memory)?;
    let notes = [bench.notes, suite.notes].concat();

    let (rounds, round_seconds) = (options.rounds, options.round_seconds.as_secs_f64());
    let comparison = Comparison {
        invocation,
        machine,
        programs: &installed,
        server_threads,
        rounds,
        round_seconds,
        rows,
        scaling,
        notes,
    };
    report::print(&comparison.to_string())?;
    report::save(&options.json_out_file, || Ok(serde_json::to_string_pretty(&comparison)? + "\n"))?;
    report::save(&options.svg, || comparison.chart())?;
    ensure!(!bench.ostia_failed && !suite.ostia_failed, "ostia failed a scenario; see the notes under the tables");
    Ok(())
}

/// The scenarios, some of them once for each file of records and named after it.
fn trials<'a>(chosen: &[&Scenario], files: &'a [PathBuf]) -> Vec<(Scenario, Option<&'a PathBuf>)> {
    let is_repeated = |scenario: &&&Scenario| scenario.is_for_each_file() && !files.is_empty();
    let mut trials: Vec<_> =
        chosen.iter().filter(|scenario| !is_repeated(scenario)).map(|&&scenario| (scenario, None)).collect();
    for file in files {
        let stem = file
            .file_stem()
            .unwrap_or_default()
            .to_string_lossy()
            .replace(|letter: char| !letter.is_alphanumeric(), "-");
        let named = |&&scenario: &&Scenario| Scenario { name: format!("{} {stem}", scenario.name).leak(), ..scenario };
        trials.extend(chosen.iter().filter(is_repeated).map(|scenario| (named(scenario), Some(file))));
    }
    trials
}

fn measure_scaling(
    suite: &mut scaling::Suite,
    chosen: &[&scaling::scenarios::Scenario],
    memory_limits: &[u32],
) -> Result<Vec<scaling::results::Row>> {
    let trials = memory_limits.iter().flat_map(|&limit| chosen.iter().map(move |scenario| (scenario, limit)));
    let mut rows = Vec::new();
    for (index, (scenario, limit)) in trials.enumerate() {
        eprint!("[{}/{}] {} -m {limit}", index + 1, chosen.len() * memory_limits.len(), scenario.name);
        for row in suite.measure(scenario, limit)? {
            eprint!("   {} {:.2}", row.protocol.name(), row.share.map_or(f64::NAN, |share| share.median));
            rows.push(row);
        }
        eprintln!();
    }
    rows.sort_by_key(|row| chosen.iter().position(|scenario| scenario.name == row.scenario));
    Ok(rows)
}

/// A folder for the servers' files, which is removed at Ctrl-C too. Call it while there is no other thread.
pub fn scratch_folder() -> Result<TempDir> {
    let scratch = TempDir::with_prefix("ostia-loadtest-")?;
    let folder = scratch.path().to_owned();
    process::on_interrupt(|status| {
        // Nobody is left to tell of a failure. The servers die with this process.
        let _ = fs::remove_dir_all(folder);
        std::process::exit(status);
    })?;
    Ok(scratch)
}

pub fn describe_machine(cpus: &[usize]) -> Result<String> {
    // Not every architecture names its model.
    let model = process::proc_field("/proc/cpuinfo", "model name").unwrap_or(std::env::consts::ARCH.into());
    let kernel = fs::read_to_string("/proc/sys/kernel/osrelease")?;
    Ok(format!("{model}, {} processors, Linux {}", cpus.len(), kernel.trim()))
}
