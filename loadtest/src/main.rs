//! `ostia-loadtest`: a load generator for memcached's and Redis's protocols.
//!
//! Options become a plan (`workload`), which the `engine` sends over `net` and checks with
//! `protocol`; `report` shows the outcome. `compare` runs named loads against several servers,
//! of which `no_store` is one. `show` reports runs that were saved.

mod compare;
mod engine;
mod net;
mod no_store;
mod options;
mod protocol;
mod report;
mod show;
mod single;
mod sweep;
mod sys;
mod workload;

use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};

use report::table::Table;
use workload::catalog::COMMANDS;

/// Sends checked load to a server that speaks memcached's protocols or RESP.
#[derive(Parser)]
#[command(version, about, args_conflicts_with_subcommands = true, args_override_self = true)]
struct Arguments {
    #[command(subcommand)]
    mode: Option<Mode>,
    #[command(flatten)]
    single: single::Options,
}

#[derive(Subcommand)]
enum Mode {
    /// Start ostia and its installed peers, and give them the same loads
    Compare(Box<compare::Options>),
    /// Time every command by the server's processor time, beside the peers that have it
    Sweep(Box<sweep::Options>),
    /// Time a new replica, and what feeding it costs its primary, beside Valkey
    Replication(compare::replication::Options),
    /// Show a run that was saved as JSON, or two side by side
    Show(show::Options),
    /// Serve gets and sets without storing anything, to show what the kernel allows one loop
    NoStore(no_store::Options),
    /// List the commands of --workload and the scenarios of `compare`
    List,
}

fn main() -> ExitCode {
    match run(Arguments::parse()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("ostia-loadtest: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn run(arguments: Arguments) -> Result<()> {
    sys::process::raise_file_limit()?;
    match arguments.mode {
        None => single::run(&arguments.single),
        Some(Mode::Compare(options)) => compare::run(&options),
        Some(Mode::Sweep(options)) => sweep::run(&options),
        Some(Mode::Replication(options)) => compare::replication::run(&options),
        Some(Mode::NoStore(options)) => no_store::run(&options),
        Some(Mode::Show(options)) => show::run(&options),
        Some(Mode::List) => report::print(&format!("{}\n{}", commands(), compare::scenarios::listing())),
    }
}

fn commands() -> Table {
    let mut table = Table::new(3, ["command", "protocols", "request"]);
    for command in COMMANDS {
        let protocols: Vec<_> = command.forms.iter().map(|form| form.0.name()).collect();
        let request = command.forms[0].1.escape_default().to_string();
        table.push([command.name.to_owned(), protocols.join(" "), request]);
    }
    table
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn a_password_is_found_after_any_short_switch() {
        let command = Arguments::command();
        let switches = command.get_arguments().filter(|argument| !argument.get_action().takes_values());
        let letters: Vec<_> = switches.filter_map(clap::Arg::get_short).collect();
        assert_eq!(letters, report::invocation::SHORT_SWITCHES);
    }
}
