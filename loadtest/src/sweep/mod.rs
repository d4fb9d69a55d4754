//! `sweep`: times every command of every protocol by the server's processor time, beside the peers that have it.
//!
//! The `cases` are tables of text. A `client` sends one case to one server, `measure` takes the servers in turn,
//! and `render` lists the results with the worst first.

mod cases;
mod client;
mod measure;
mod render;
mod template;
#[cfg(test)]
mod tests;

use std::time::Duration;

use anyhow::{Result, ensure};
use clap::{Args, value_parser};

use crate::compare::servers::Programs;
use crate::compare::{describe_machine, scratch_folder};
use crate::report;
use crate::sys::process;
use cases::Catalog;
use measure::{Bench, Rounds};

#[derive(Args)]
pub struct Options {
    /// Commands, families or protocols, such as `lpush`, `lpush/list10k`, `z*`, `hash` or `meta` [default: all]
    #[arg(value_delimiter = ',')]
    filters: Vec<String>,
    /// Show the cases, and time nothing
    #[arg(long)]
    list: bool,
    /// Turns that each server gets in each case
    #[arg(long, default_value_t = 5, value_parser = value_parser!(u32).range(1..=1000))]
    rounds: u32,
    /// The server's processor time in a turn
    #[arg(long, value_name = "MILLISECONDS", default_value_t = 6, value_parser = value_parser!(u64).range(1..=60_000))]
    round_ms: u64,
    /// The most steps that a connection sends at once
    #[arg(long, default_value_t = 16, value_parser = value_parser!(u16).range(1..=1024))]
    depth: u16,
    #[command(flatten)]
    programs: Programs,
}

pub fn run(options: &Options) -> Result<()> {
    let catalog = Catalog::built_in()?;
    let chosen = catalog.select(&options.filters)?;
    if options.list {
        return report::print(&render::listing(&chosen, &catalog.untimed));
    }
    let mut notes = Vec::new();
    let installed = options.programs.find(&mut notes)?;
    let cpus = process::allowed_cpus()?;
    let machine = describe_machine(&cpus)?;
    // The client and the server take turns on one processor, and each works until it has to wait. So a server finds
    // a batch on every connection, as a busy one does, and never pays for waking another processor.
    let cpu = cpus[std::process::id() as usize % cpus.len()];
    process::pin(&[cpu])?;
    process::never_preempt_on_waking()?;

    let scratch = scratch_folder()?;

    let rounds = Rounds {
        count: options.rounds,
        depth: options.depth.into(),
        cpu_time: Duration::from_millis(options.round_ms),
    };
    let mut bench = Bench::new(&installed, cpu, scratch.path(), rounds);
    let mut rows = Vec::new();
    for (index, case) in chosen.iter().enumerate() {
        let row = bench.measure(case)?;
        eprintln!("[{}/{}] {}", index + 1, chosen.len(), render::progress(&row));
        rows.push(row);
    }
    report::print(&render::results(&rows, &installed, &machine, rounds, &notes))?;
    ensure!(rows.iter().all(|row| row.ostia().is_some()), "ostia failed a case; see the notes under the table");
    Ok(())
}
