//! Shows a sweep as Markdown.

use super::cases::{Case, Untimed};
use super::client::CONNECTIONS;
use super::measure::{Rounds, Row, Timing};
use crate::compare::results::median;
use crate::compare::servers::{Installed, Program};
use crate::report::invocation::Invocation;
use crate::report::quantity;
use crate::report::table::Table;

const CASE_HEADING: [&str; 4] = ["case", "data", "protocol", "family"];

fn case_cells(case: &Case) -> [String; 4] {
    [case.name, case.job.data.name, case.job.protocol.name(), case.family].map(String::from)
}

fn title(case: &Case) -> String {
    format!("{}/{} ({})", case.name, case.job.data.name, case.job.protocol.name())
}

fn speedup(row: &Row) -> Option<f64> {
    row.speedup_over_fastest_peer().map(|ratio| ratio.median)
}

pub fn listing(cases: &[&Case], untimed: &[Untimed]) -> String {
    let mut table = Table::new(5, CASE_HEADING.into_iter().chain(["requests"]));
    for case in cases {
        table.push(case_cells(case).into_iter().chain([case.job.requests.text.chars().take(80).collect()]));
    }
    let mut reasons = Table::new(3, ["not timed", "protocol", "reason"]);
    for Untimed { protocol, command, reason } in untimed {
        reasons.push([command, protocol.name(), reason].map(String::from));
    }
    format!("{table}\n{reasons}")
}

pub fn progress(row: &Row) -> String {
    let outcome = match (row.ostia(), speedup(row)) {
        (None, _) => "failed".into(),
        (_, None) => "no peer".into(),
        (_, Some(speedup)) => format!("{speedup:.2}x"),
    };
    format!("{} {outcome}", title(row.case))
}

pub fn results(rows: &[Row], installed: &[Installed], machine: &str, rounds: Rounds, notes: &[String]) -> String {
    let versions: Vec<_> = installed.iter().map(|one| format!("{} {}", one.program.name(), one.version)).collect();
    let Invocation { date, command_line } = Invocation::current();
    let mut text = format!(
        "`{command_line}` at {date}. {machine}. {}.\n\n\
         Each figure is a server's processor time for one step, in nanoseconds, and is the median of {} rounds. \
         Each server has one thread for requests. {CONNECTIONS} connections send up to {} steps at once. \
         The speedup is the fastest peer's time divided by ostia's.\n\n{}\n{}",
        versions.join(", "),
        rounds.count,
        rounds.depth,
        summary(rows),
        table(rows, installed),
    );
    let notes: Vec<_> = notes.iter().cloned().chain(rows.iter().flat_map(failures)).collect();
    if !notes.is_empty() {
        text += &format!("\n- {}\n", notes.join("\n- "));
    }
    text
}

fn summary(rows: &[Row]) -> Table {
    let mut families: Vec<_> = rows.iter().map(|row| row.case.family).collect();
    families.sort_unstable();
    families.dedup();
    let mut table = Table::new(1, ["family", "cases", "with a peer", "under 1x", "lowest", "median"]);
    for family in [None].into_iter().chain(families.into_iter().map(Some)) {
        let rows: Vec<_> = rows.iter().filter(|row| family.is_none_or(|family| family == row.case.family)).collect();
        let speedups: Vec<_> = rows.iter().copied().filter_map(speedup).collect();
        let counts = [rows.len(), speedups.len(), speedups.iter().filter(|&&speedup| speedup < 1.0).count()];
        let figures = [speedups.iter().copied().reduce(f64::min), median(speedups.iter().copied())];
        let cells = counts.map(|count| count.to_string()).into_iter().chain(figures.map(times));
        table.push([family.unwrap_or("all").to_owned()].into_iter().chain(cells));
    }
    table
}

fn times(ratio: Option<f64>) -> String {
    ratio.map(|ratio| format!("{ratio:.2}x")).unwrap_or_default()
}

fn table(rows: &[Row], installed: &[Installed]) -> Table {
    let mut programs: Vec<_> = installed.iter().map(|installed| installed.program).collect();
    programs.retain(|&program| rows.iter().any(|row| row.of(program).is_some()));
    let has_baseline = programs.contains(&Program::Baseline);
    let heading = CASE_HEADING.into_iter().chain(["speedup", "range"]).chain(has_baseline.then_some("new/old"));
    let mut table = Table::new(CASE_HEADING.len(), heading.chain(programs.iter().map(|program| program.name())));

    let mut rows: Vec<_> = rows.iter().map(|row| (speedup(row), row)).collect();
    rows.sort_by(|(one, _), (other, _)| one.unwrap_or(f64::INFINITY).total_cmp(&other.unwrap_or(f64::INFINITY)));
    for (speedup, row) in rows {
        let range = row.speedup_over_fastest_peer().map(|ratio| format!("{:.2}-{:.2}", ratio.lowest, ratio.highest));
        let to_baseline = has_baseline.then(|| times(row.speedup_over(Program::Baseline).map(|ratio| ratio.median)));
        let time = |&program| row.of(program).and_then(Timing::nanoseconds).map(quantity).unwrap_or_default();
        let cells = case_cells(row.case).into_iter().chain([times(speedup), range.unwrap_or_default()]);
        table.push(cells.chain(to_baseline).chain(programs.iter().map(time)));
    }
    table
}

/// Why servers were left out of a case. Pogocache lacks most commands, so its errors are not worth listing.
fn failures<'a>(row: &'a Row) -> impl Iterator<Item = String> + 'a {
    row.timings.iter().filter(|timing| timing.program != Program::Pogocache).filter_map(|timing| {
        let error = timing.rounds.as_ref().err()?;
        Some(format!("{} is left out of {}: {error:#}", timing.program.name(), title(row.case)))
    })
}
