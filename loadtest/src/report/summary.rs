//! The report of one load. The JSON output is this structure, so a field that it gains must be optional.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::invocation::Invocation;
use super::quantity;
use super::table::Table;
use super::text::printable;
use crate::engine::stats::Tally;
use crate::engine::{Outcome, Sample};
use crate::protocol::Protocol;
use crate::workload::Plan;

/// The spectrum has this many points for each nine, up to 99.999%.
const POINTS_PER_NINE: u32 = 20;
const MOST_NINES: u32 = 5;

#[derive(Serialize, Deserialize)]
pub struct Summary {
    /// Release 0.1.0 did not save this.
    pub about: Option<About>,
    protocol: Protocol,
    threads: usize,
    connections: usize,
    pipeline: usize,
    rate: Option<u32>,
    io: String,
    seconds: f64,
    pub total: CommandFigures,
    pub commands: Vec<CommandFigures>,
    bytes_sent: u64,
    bytes_received: u64,
    unsent: u64,
    broken_connections: u64,
    redirections: u64,
    longest_gap_ms: f64,
    generator_ns_per_request: f64,
    pub first_error: Option<String>,
    pub timeline: Vec<Sample>,
    /// The latency of all requests, at enough percentiles for a plot.
    #[serde(default)]
    pub spectrum: Vec<Percentile>,
}

/// What was measured, when and how.
#[derive(Serialize, Deserialize)]
pub struct About {
    /// These two are as the server gave them.
    pub server: String,
    pub version: String,
    pub address: String,
    #[serde(flatten)]
    pub invocation: Invocation,
    pub load: String,
}

/// The figures of one command, or of all together.
#[derive(Serialize, Deserialize)]
pub struct CommandFigures {
    pub name: String,
    requests: u64,
    pub requests_per_second: f64,
    hits: u64,
    misses: u64,
    pub hit_percent: Option<f64>,
    pub errors: u64,
    pub mean_us: f64,
    pub percentiles: Vec<Percentile>,
    pub max_us: f64,
}

#[derive(Serialize, Deserialize)]
pub struct Percentile {
    pub percentile: f64,
    pub us: f64,
}

impl Percentile {
    fn of(tally: &Tally, percentile: f64) -> Self {
        Self { percentile, us: tally.percentile_us(percentile) }
    }

    pub fn label(&self) -> String {
        format!("p{} µs", self.percentile)
    }

    /// 1 for 90%, 2 for 99%, and so on.
    pub fn nines(&self) -> f64 {
        // Rounding keeps 99.999% from lying a hair beyond its place on an axis.
        (-(1.0 - self.percentile / 100.0).log10() * 1e6).round() / 1e6
    }
}

impl Summary {
    pub fn new(about: About, plan: &Plan, outcome: &Outcome, percentiles: &[f64]) -> Self {
        let Outcome { stats, .. } = outcome;
        let seconds = outcome.timing.elapsed.as_secs_f64();
        let figures = |name: &str, tally: &Tally| CommandFigures {
            name: name.into(),
            requests: tally.requests,
            requests_per_second: tally.requests as f64 / seconds,
            hits: tally.hits,
            misses: tally.misses,
            hit_percent: tally.hit_percent(),
            errors: tally.errors,
            mean_us: tally.latencies.mean() / 1e3,
            percentiles: percentiles.iter().map(|&percentile| Percentile::of(tally, percentile)).collect(),
            max_us: tally.percentile_us(100.0),
        };
        let all = stats.total();
        let total = figures("total", &all);
        let nines = (0..=MOST_NINES * POINTS_PER_NINE).map(|point| f64::from(point) / f64::from(POINTS_PER_NINE));
        let commands = plan.operations.iter().zip(&stats.tallies);
        Self {
            about: Some(about),
            protocol: plan.protocol,
            threads: plan.threads,
            connections: plan.threads * plan.clients_per_thread,
            pipeline: plan.depth,
            rate: plan.rate,
            io: outcome.timing.io.into(),
            seconds,
            commands: commands.map(|(operation, tally)| figures(&operation.name, tally)).collect(),
            bytes_sent: stats.bytes_sent,
            bytes_received: stats.bytes_received,
            unsent: outcome.timing.unsent,
            broken_connections: stats.broken_connections,
            redirections: stats.redirections,
            longest_gap_ms: outcome.timing.longest_gap.as_secs_f64() * 1e3,
            generator_ns_per_request: outcome.timing.busy.as_nanos() as f64 / total.requests.max(1) as f64,
            total,
            first_error: stats.first_error.clone(),
            timeline: outcome.timeline.clone(),
            spectrum: nines.map(|nines| Percentile::of(&all, 100.0 - 100.0 * 0.1f64.powf(nines))).collect(),
        }
    }

    /// The server, the date, the command line and the load, each with its label.
    pub fn facts(&self) -> [(&'static str, String); 4] {
        let [server, date, command_line, load] = match &self.about {
            Some(About { server, version, address, invocation, load }) => [
                format!("{server}, version {version}, at {address}"),
                invocation.date.clone(),
                invocation.command_line.clone(),
                load.clone(),
            ],
            None => {
                let Self { protocol, connections, pipeline, .. } = self;
                let load = format!("{} protocol; {connections} connections at depth {pipeline}", protocol.name());
                ["not recorded", "not recorded", "not recorded", &load].map(String::from)
            }
        };
        [("Server", server), ("Date", date), ("Command", command_line), ("Load", load)]
    }

    /// The same as lines of text.
    pub fn heading(&self) -> String {
        self.facts().map(|(label, fact)| format!("{:<9}{}\n", format!("{label}:"), printable(&fact))).concat()
    }

    pub fn table(&self) -> Table {
        let heading = ["command", "requests", "per second", "hits", "misses", "errors", "mean µs"].map(String::from);
        let percentiles = self.total.percentiles.iter().map(Percentile::label);
        let mut table = Table::new(1, heading.into_iter().chain(percentiles).chain(["max µs".into()]));
        for row in self.commands.iter().chain([&self.total]) {
            let counts = [row.requests, row.requests_per_second.round() as u64, row.hits, row.misses, row.errors];
            // A file that was edited may have fewer percentiles in one row than in another.
            let percentiles = (0..self.total.percentiles.len()).map(|index| Some(row.percentiles.get(index)?.us));
            let latencies = [Some(row.mean_us)].into_iter().chain(percentiles).chain([Some(row.max_us)]);
            let latencies = latencies.map(|us| us.map(quantity).unwrap_or_default());
            let counts = counts.map(|count| count.to_string());
            table.push([row.name.to_owned()].into_iter().chain(counts).chain(latencies));
        }
        table
    }

    /// Sentences on what the table leaves out.
    pub fn remarks(&self) -> Vec<String> {
        let Self { seconds, threads, io, .. } = self;
        let per_second = |bytes| quantity(bytes as f64 / seconds);
        let [sent, received] = [self.bytes_sent, self.bytes_received].map(per_second);
        let mut remarks = vec![format!("Ran for {seconds:.2} s. Sent {sent}B/s, received {received}B/s.")];
        remarks.extend(self.total.hit_percent.map(|percent| format!("Hit ratio {percent:.2}%.")));
        let Self { broken_connections, redirections, longest_gap_ms, .. } = self;
        remarks.push(format!(
            "Errors {}, broken connections {broken_connections}, longest gap {longest_gap_ms:.1} ms.",
            self.total.errors
        ));
        if *redirections > 0 {
            remarks.push(format!("A cluster redirected {redirections} requests, which were repeated."));
        }
        let busy = self.generator_ns_per_request * self.total.requests_per_second / 1e7 / *threads as f64;
        let cost = self.generator_ns_per_request;
        remarks.push(format!("Generator: {io}, threads {threads}, {cost:.0} ns a request, {busy:.0}% busy."));
        if let Some(rate) = self.rate {
            remarks.push(format!("Open loop at {rate} requests a second; latencies include queueing."));
        }
        if self.unsent > 0 {
            remarks.push(format!("The rate was not held: {} requests were still waiting at the end.", self.unsent));
        }
        remarks
    }
}

impl fmt::Display for Summary {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}\n{}", self.heading(), self.table())?;
        self.remarks().iter().try_for_each(|remark| writeln!(out, "{}", printable(remark)))
    }
}
