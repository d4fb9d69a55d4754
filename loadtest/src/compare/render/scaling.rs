//! The tables of the `scaling` suite.

use std::fmt;

use super::{fine_ratio, verdict};
use crate::compare::scaling::results::{Measured, Role, Row};
use crate::compare::scaling::scenarios::{Contrast, LEAD_TARGET};
use crate::compare::servers::Program;
use crate::report::quantity;
use crate::report::table::Table;

/// A heading, and what a row has under it.
type Column<'a> = (String, Box<dyn Fn(&Row) -> Option<String> + 'a>);

fn column<'a>(heading: impl Into<String>, cell: impl Fn(&Row) -> Option<String> + 'a) -> Column<'a> {
    (heading.into(), Box::new(cell))
}

pub fn write(out: &mut fmt::Formatter, rows: &[Row]) -> fmt::Result {
    let titles = [
        (Contrast::Processes, "loops as a share of processes"),
        (Contrast::LoneConnection, "one busy connection"),
        (Contrast::ManyLoops, "more loops than processors"),
    ];
    for (contrast, title) in titles {
        let rows: Vec<_> = rows.iter().filter(|row| row.contrast == contrast).collect();
        if rows.is_empty() {
            continue;
        }
        write!(out, "\n### scaling: {title}\n\n{}", table(&rows, speed_columns(&rows)))?;
        if contrast == Contrast::Processes {
            write!(out, "\n### scaling: server ns for each key\n\n{}", table(&rows, cost_columns(&rows)))?;
        }
    }
    Ok(())
}

/// Leaves out the columns in which no row has anything.
fn table(rows: &[&Row], mut columns: Vec<Column>) -> Table {
    columns.retain(|(_, cell)| rows.iter().any(|row| cell(row).is_some()));
    let headings = columns.iter().map(|(heading, _)| heading.as_str());
    let mut table = Table::new(2, ["scenario", "protocol", "-m"].into_iter().chain(headings));
    for row in rows {
        let cells = columns.iter().map(|(_, cell)| cell(row).unwrap_or_default());
        table.push(
            [row.scenario.into(), row.protocol.name().into(), row.memory_mib.to_string()].into_iter().chain(cells),
        );
    }
    table
}

/// A column for each of a program's arrangements.
fn arrangements(rows: &[&Row], program: Program, figure: fn(&Measured) -> Option<f64>) -> Vec<Column<'static>> {
    let column = |role| {
        let Measured { processes, loops, .. } = rows.iter().find_map(|row| row.find(program, role))?;
        let heading = match program {
            Program::Ostia if *processes > 1 => format!("{processes} processes"),
            Program::Ostia => format!("-t {loops}"),
            Program::Baseline => format!("baseline -t {loops}"),
            peer => peer.name().into(),
        };
        Some(column(heading, move |row| figure(row.find(program, role)?).map(quantity)))
    };
    [Role::OneLoop, Role::Subject, Role::Reference, Role::Peer].into_iter().filter_map(column).collect()
}

fn speed_columns(rows: &[&Row]) -> Vec<Column<'static>> {
    let mut columns = arrangements(rows, Program::Ostia, |measured| Some(measured.series.median.value));
    columns.extend([
        column("share", |row| Some(format!("{:.2}", row.share?.median))),
        column("target", |row| Some(format!("≥ {}", row.target))),
        column("met", |row| row.met.map(verdict)),
        column("new/old", |row| row.to_baseline.map(fine_ratio)),
        column("new/old -t 1", |row| row.one_loop_to_baseline.map(fine_ratio)),
        column("sender ns", |row| row.find(Program::Ostia, Role::Subject)?.series.median.generator_ns.map(quantity)),
        column("each round: share @ round trip, ns", rounds),
    ]);
    columns
}

fn cost_columns(rows: &[&Row]) -> Vec<Column<'static>> {
    let programs = [Program::Ostia, Program::Baseline].into_iter().chain(Program::PEERS);
    let mut columns: Vec<_> =
        programs.flat_map(|program| arrangements(rows, program, |measured| measured.series.median.server_ns)).collect();
    columns.extend([
        column("lead", |row| Some(format!("{:.2}x", row.lead?.median))),
        column("target", |row| row.lead.map(|_| format!("≥ {LEAD_TARGET}x"))),
        column("met", |row| row.lead_met.map(verdict)),
    ]);
    columns
}

fn rounds(row: &Row) -> Option<String> {
    let [subject, reference] = [Role::Subject, Role::Reference].map(|role| row.find(Program::Ostia, role));
    let shares = subject?.series.rounds.iter().zip(&reference?.series.rounds).map(|(over, under)| over / under);
    let rounds: Vec<_> = shares.zip(&row.round_trips_ns).map(|(share, trip)| format!("{share:.2}@{trip:.0}")).collect();
    Some(rounds.join(" "))
}
