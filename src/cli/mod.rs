//! The `ostia` command: reads the arguments, then serves or runs a tool.

mod changeable;
mod check;
mod cluster;
mod extended;
mod flags;
mod listen;
mod remote;
mod replication;
mod settings;
#[cfg(feature = "top")]
mod top;
mod values;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Command, CommandFactory, FromArgMatches};
use log::LevelFilter;

use crate::process::{self, Predecessor, logging};
use crate::protocol::stats::log_level;
use flags::{CommandLine, Tool};

pub fn main() -> ExitCode {
    // It says what the command line's paths mean.
    let predecessor = Predecessor::find();
    let matches = with_short_help(CommandLine::command()).get_matches();
    let line = CommandLine::from_arg_matches(&matches).unwrap_or_else(|error| error.exit());
    logging::install(match line.flags.verbose {
        0 if line.flags.quiet => LevelFilter::Warn,
        count => log_level(count.into()),
    });
    let outcome = match line.tool {
        None => predecessor.and_then(|predecessor| process::run(settings::from_flags(line.flags), predecessor)),
        #[cfg(feature = "top")]
        Some(Tool::Top(flags)) => flags.run(),
        Some(Tool::Check(flags)) => flags.run().and_then(|findings| {
            print(|text| write!(text, "{findings}"))?;
            if findings.lacks_anything() { Err("this server uses something that ostia lacks".into()) } else { Ok(()) }
        }),
        Some(Tool::Completions { shell }) => print(|text| {
            clap_complete::generate(shell, &mut CommandLine::command(), "ostia", text);
            Ok(())
        }),
        Some(Tool::Man) => print(write_man_page),
    };
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(reason) => {
            log::error!("{reason}");
            ExitCode::FAILURE
        }
    }
}

/// Lists the environment variables once at the end, which keeps each flag on one line.
fn with_short_help(command: Command) -> Command {
    let variables = command.get_arguments().filter_map(|flag| flag.get_env());
    let names: Vec<_> = variables.map(|name| name.to_string_lossy()).collect();
    let rows: Vec<_> = names.chunks(3).map(|row| row.join(" ")).collect();
    let footer = format!(
        "These variables stand in for the flag of the same name:\n  {}\n\n\
         Flags that only tune memcached's internals are accepted and ignored.",
        rows.join("\n  ")
    );
    command.mut_args(|flag| flag.hide_env(true)).after_help(footer)
}

/// One page for the server and the tools.
fn write_man_page(page: &mut Vec<u8>) -> io::Result<()> {
    let command = CommandLine::command();
    let man = clap_mangen::Man::new(command.clone());
    man.render_title(page)?;
    man.render_name_section(page)?;
    man.render_synopsis_section(page)?;
    man.render_options_section(page)?;
    for tool in command.get_subcommands() {
        let (name, about) = (tool.get_name(), tool.get_about().unwrap_or_default());
        let mut options = Vec::new();
        clap_mangen::Man::new(tool.clone()).render_options_section(&mut options)?;
        let heading = format!(".SH \"OSTIA {}\"\n{about}.", name.to_uppercase());
        let section = String::from_utf8_lossy(&options).replacen(".SH OPTIONS", &heading, 1);
        page.extend(section.as_bytes());
    }
    Ok(())
}

fn print(render: impl FnOnce(&mut Vec<u8>) -> io::Result<()>) -> Result<(), String> {
    let mut text = Vec::new();
    match render(&mut text).and_then(|()| io::stdout().write_all(&text)) {
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.to_string()),
        _ => Ok(()),
    }
}
