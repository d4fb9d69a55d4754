//! A comparison as Markdown and as a chart. Its JSON is the same structure.

mod scaling;

use std::fmt;

use anyhow::{Result, ensure};
use serde::Serialize;

use super::figures::{Figure, Target};
use super::results::{Ratio, Row, Series};
use super::servers::{Installed, Program};
use crate::report::chart::{Bars, Group};
use crate::report::invocation::Invocation;
use crate::report::quantity;
use crate::report::table::Table;
use crate::report::text::html_text;

#[derive(Serialize)]
pub struct Comparison<'a> {
    #[serde(flatten)]
    pub invocation: Invocation,
    pub machine: String,
    pub programs: &'a [Installed],
    pub server_threads: usize,
    pub rounds: u32,
    pub round_seconds: f64,
    pub rows: Vec<Row>,
    pub scaling: Vec<super::scaling::results::Row>,
    pub notes: Vec<String>,
}

impl Comparison<'_> {
    /// One suite's rows. A peer that took no part in it gets no column.
    fn table(&self, rows: &[Row]) -> Table {
        let took_part =
            |peer: &Program| rows.iter().flat_map(|row| &row.references).any(|reference| reference.program == *peer);
        let own_reference = rows[0].own_reference.filter(|_| rows.iter().all(|row| row.own_reference.is_some()));
        let references = own_reference.map(|_| Program::Ostia).into_iter().chain(Program::PEERS);
        let peers: Vec<_> = references.filter(took_part).collect();
        let has_baseline = rows.iter().any(|row| row.baseline.is_some());
        let has_no_store = rows.iter().any(|row| row.no_store.is_some());
        let is_speed = rows[0].figure == Figure::Throughput;
        let mut heading = vec!["scenario", if is_speed { "protocol" } else { "figure" }, "ostia"];
        heading.extend(peers.iter().map(|peer| own_reference.filter(|_| peer.is_ostia()).unwrap_or(peer.name())));
        heading.extend(["ratio", "target", "met"]);
        if has_no_store {
            heading.extend(["no-store", "no-store ratio", "share of no-store"]);
        }
        if is_speed {
            heading.extend(["range", "ostia ns", "peer ns", "generator ns", "hits"]);
        }
        if has_baseline {
            heading.extend(["baseline", "new/old"]);
            heading.extend(is_speed.then_some(["new/old range", "baseline ns"]).into_iter().flatten());
        }
        let mut table = Table::new(2, heading);
        for row in rows {
            let value = |series: &Series| quantity(series.median.value);
            let kind = if is_speed { row.ostia.protocol.name() } else { row.figure.label() };
            let mut cells = vec![Some(row.scenario.to_owned()), Some(kind.to_owned()), Some(value(&row.ostia))];
            cells.extend(
                peers.iter().map(|&peer| row.references.iter().find(|reference| reference.program == peer).map(value)),
            );
            cells.extend([ratio(row), target(row.target), row.met.map(verdict)]);
            if has_no_store {
                let no_store = row.no_store.as_ref();
                cells.extend([
                    no_store.map(|no_store| value(&no_store.series)),
                    no_store.and_then(|no_store| no_store.ratio).map(times),
                    no_store.map(|no_store| percent(no_store.share)),
                ]);
            }
            if is_speed {
                cells.extend([
                    row.ratio.map(range),
                    row.ostia.median.server_ns.map(quantity),
                    row.references.first().and_then(|best| best.median.server_ns).map(quantity),
                    row.ostia.median.generator_ns.map(quantity),
                    row.ostia.median.hit_percent.map(|percent| format!("{percent:.0}%")),
                ]);
            }
            if has_baseline {
                let baseline = row.baseline.as_ref();
                cells.extend([baseline.map(value), row.to_baseline.map(fine_ratio)]);
                if is_speed {
                    let server_ns = baseline.and_then(|baseline| baseline.median.server_ns);
                    cells.extend([row.to_baseline.map(range), server_ns.map(quantity)]);
                }
            }
            table.push(cells.into_iter().map(Option::unwrap_or_default));
        }
        table
    }

    /// The load of each scenario that has a row.
    fn loads(&self) -> Table {
        let streamed = self.scaling.iter().map(|row| (row.scenario, &row.load));
        let mut loads: Vec<_> = self.rows.iter().map(|row| (row.scenario, &row.load)).chain(streamed).collect();
        loads.dedup();
        let mut table = Table::new(2, ["scenario", "load"]);
        loads.into_iter().for_each(|(scenario, load)| table.push([scenario.into(), format!("`{load}`")]));
        table
    }

    /// The speed rows as bars: a group for each scenario.
    pub fn chart(&self) -> Result<String> {
        let legend: Vec<_> = self.programs.iter().map(|installed| installed.program.name()).collect();
        let bar = |series: &Series, remark: String| {
            let color = legend.iter().position(|&name| name == series.program.name()).unwrap_or(0);
            (color, series.median.value, format!("{} {remark}", quantity(series.median.value)))
        };
        let group = |rows: &[Row]| {
            let ours = rows.iter().map(|row| {
                bar(&row.ostia, format!("{} {}", row.ostia.protocol.name(), ratio(row).unwrap_or_default()))
            });
            let references = rows[0].references.iter().map(|reference| match reference.program {
                Program::Ostia => bar(reference, reference.protocol.name().into()),
                peer => bar(reference, peer.name().into()),
            });
            let baselines = rows.iter().flat_map(|row| &row.baseline);
            let baselines = baselines.map(|baseline| bar(baseline, format!("baseline {}", baseline.protocol.name())));
            Group { name: rows[0].scenario.into(), bars: ours.chain(baselines).chain(references).collect() }
        };
        let scenarios = self.rows.chunk_by(|a, b| a.scenario == b.scenario);
        let groups: Vec<_> = scenarios.filter(|rows| rows[0].figure == Figure::Throughput).map(group).collect();
        ensure!(!groups.is_empty(), "no speed was measured outside `scaling`, so there is nothing to chart");
        let title = "Keys a second, and the ratio to the fastest peer. Each load has its own scale.";
        Bars { title, legend, groups }.to_svg()
    }
}

pub fn ratio(row: &Row) -> Option<String> {
    Some(match row.own_reference {
        Some(label) => format!("{}x {label}", fine_ratio(row.ratio?)),
        None => times(row.ratio?),
    })
}

fn times(ratio: Ratio) -> String {
    format!("{:.2}x", ratio.median)
}

pub fn percent(share: Ratio) -> String {
    format!("{:.0}%", 100.0 * share.median)
}

/// For two runs of ostia, where a few percent matter.
fn fine_ratio(ratio: Ratio) -> String {
    format!("{:.3}", ratio.median)
}

fn range(ratio: Ratio) -> String {
    format!("{:.2}-{:.2}", ratio.lowest, ratio.highest)
}

fn verdict(met: bool) -> String {
    if met { "yes" } else { "NO" }.into()
}

fn target(target: Target) -> Option<String> {
    match target {
        Target::RatioAtLeast(ratio) => Some(format!("≥ {ratio}x")),
        Target::RatioAtMost(ratio) => Some(format!("≤ {ratio}x")),
        Target::AtLeast(value) => Some(format!("≥ {value}")),
        Target::AtMost(value) => Some(format!("≤ {value}")),
        Target::Unset => None,
    }
}

impl fmt::Display for Comparison<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let describe = |installed: &Installed| {
            let words = [installed.program.name(), &installed.version].into_iter();
            words.chain(installed.extra_arguments.iter().map(String::as_str)).collect::<Vec<_>>().join(" ")
        };
        let programs: Vec<_> = self.programs.iter().map(describe).collect();
        let Self { invocation: Invocation { date, command_line }, server_threads, rounds, round_seconds, .. } = self;
        writeln!(out, "- Servers: {}", html_text(&programs.join(", ")))?;
        writeln!(out, "- Machine: {}", html_text(&self.machine))?;
        writeln!(out, "- Date: {date}\n\nThe command was:\n\n    {command_line}\n")?;
        writeln!(
            out,
            "Speeds are keys a second, and `ns` is processor time for each key. Each is the median of {rounds} \
             interleaved rounds of {round_seconds} s.\n\
             A ratio is ostia's figure over the best peer's. Unless a scenario sets its own number, each server had {}.",
            if *server_threads == 1 { "one thread".into() } else { format!("{server_threads} threads") }
        )?;
        for rows in self.rows.chunk_by(|a, b| a.suite == b.suite) {
            write!(out, "\n### {}\n\n{}", rows[0].suite, self.table(rows))?;
        }
        scaling::write(out, &self.scaling)?;
        write!(
            out,
            "\n### loads\n\nUnless its options say otherwise, a load has 100,000 uniform keys of 20 B and values of 32 B.\n\
             Outside `scaling` it has 50 connections at depth 1, and a timed load that names no command has 10% sets.\n\n{}",
            self.loads()
        )?;
        if !self.notes.is_empty() {
            writeln!(out, "\n### notes\n")?;
        }
        // A note may quote a server, and Markdown passes tags on to the page.
        self.notes.iter().try_for_each(|note| writeln!(out, "- {}", html_text(note)))
    }
}
