//! The figures of one load. The JSON output is this structure.

use std::fmt;

use serde::Serialize;

use super::quantity;
use super::table::Table;
use crate::engine::stats::Tally;
use crate::engine::{Outcome, Sample};
use crate::protocol::Protocol;
use crate::workload::Plan;

#[derive(Serialize)]
pub struct Summary<'a> {
    protocol: Protocol,
    threads: usize,
    connections: usize,
    pipeline: usize,
    rate: Option<u32>,
    io: &'static str,
    seconds: f64,
    total: Figures<'a>,
    commands: Vec<Figures<'a>>,
    bytes_sent: u64,
    bytes_received: u64,
    unsent: u64,
    broken_connections: u64,
    redirections: u64,
    longest_gap_ms: f64,
    generator_ns_per_request: f64,
    first_error: Option<&'a str>,
    timeline: &'a [Sample],
}

#[derive(Serialize)]
struct Figures<'a> {
    name: &'a str,
    requests: u64,
    requests_per_second: f64,
    hits: u64,
    misses: u64,
    hit_percent: Option<f64>,
    errors: u64,
    mean_us: f64,
    percentiles: Vec<Percentile>,
    max_us: f64,
}

#[derive(Serialize)]
struct Percentile {
    percentile: f64,
    us: f64,
}

impl<'a> Summary<'a> {
    pub fn new(plan: &'a Plan, outcome: &'a Outcome, percentiles: &[f64]) -> Self {
        let Outcome { stats, .. } = outcome;
        let seconds = outcome.elapsed.as_secs_f64();
        let figures = |name, tally: &Tally| Figures {
            name,
            requests: tally.requests,
            requests_per_second: tally.requests as f64 / seconds,
            hits: tally.hits,
            misses: tally.misses,
            hit_percent: tally.hit_percent(),
            errors: tally.errors,
            mean_us: tally.latencies.mean() / 1e3,
            percentiles: percentiles
                .iter()
                .map(|&percentile| Percentile { percentile, us: tally.percentile_us(percentile) })
                .collect(),
            max_us: tally.percentile_us(100.0),
        };
        let total = figures("total", &stats.total());
        let commands = plan.operations.iter().zip(&stats.tallies);
        Self {
            protocol: plan.protocol,
            threads: plan.threads,
            connections: plan.threads * plan.clients_per_thread,
            pipeline: plan.depth,
            rate: plan.rate,
            io: outcome.io,
            seconds,
            commands: commands.map(|(operation, tally)| figures(&operation.name, tally)).collect(),
            bytes_sent: stats.bytes_sent,
            bytes_received: stats.bytes_received,
            unsent: outcome.unsent,
            broken_connections: stats.broken_connections,
            redirections: stats.redirections,
            longest_gap_ms: outcome.longest_gap.as_secs_f64() * 1e3,
            generator_ns_per_request: outcome.busy.as_nanos() as f64 / total.requests.max(1) as f64,
            total,
            first_error: stats.first_error.as_deref(),
            timeline: &outcome.timeline,
        }
    }

    pub fn table(&self) -> Table {
        let heading = ["command", "requests", "per second", "hits", "misses", "errors", "mean µs"].map(String::from);
        let percentiles = self.total.percentiles.iter().map(|point| format!("p{} µs", point.percentile));
        let mut table = Table::new(1, heading.into_iter().chain(percentiles).chain(["max µs".into()]));
        for row in self.commands.iter().chain([&self.total]) {
            let counts = [row.requests, row.requests_per_second.round() as u64, row.hits, row.misses, row.errors];
            let percentiles = row.percentiles.iter().map(|point| point.us);
            let latencies = [row.mean_us].into_iter().chain(percentiles).chain([row.max_us]);
            let counts = counts.map(|count| count.to_string());
            table.push([row.name.to_owned()].into_iter().chain(counts).chain(latencies.map(quantity)));
        }
        table
    }

    /// Sentences on the load and on what the table leaves out.
    pub fn remarks(&self) -> Vec<String> {
        let Self { connections, pipeline, seconds, threads, io, .. } = self;
        let per_second = |bytes| quantity(bytes as f64 / seconds);
        let mut remarks = vec![
            format!("Protocol {}, connections {connections}, depth {pipeline}, {seconds:.2} s.", self.protocol.name()),
            format!("Sent {}B/s, received {}B/s.", per_second(self.bytes_sent), per_second(self.bytes_received)),
        ];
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

impl fmt::Display for Summary<'_> {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        writeln!(out, "{}\n{}", self.table(), self.remarks().join("\n"))
    }
}
