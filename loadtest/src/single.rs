//! The default mode: one load against one running server.

use std::path::PathBuf;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::engine::{self, Run, Sample};
use crate::net::identity::identify;
use crate::options::{Driving, Endpoint, Load};
use crate::report::invocation::Invocation;
use crate::report::summary::{About, Summary};
use crate::report::{self, html, quantity};
use crate::sys::process;
use crate::workload::Plan;
use crate::workload::description::describe;

#[derive(Args)]
#[group(skip)]
pub struct Options {
    #[command(flatten)]
    endpoint: Endpoint,
    #[command(flatten)]
    load: Load,
    /// Write every key first, outside the timing
    #[arg(long, conflicts_with = "trace")]
    prefill: bool,
    #[command(flatten)]
    driving: Driving,
    /// End the load when a connection breaks, instead of opening it again
    #[arg(long, help_heading = "Generator")]
    no_reconnect: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(Args)]
#[command(next_help_heading = "Output")]
struct Output {
    /// Print JSON instead of a table
    #[arg(long)]
    json: bool,
    /// Also write JSON to a file
    #[arg(long, value_name = "FILE")]
    json_out_file: Option<PathBuf>,
    /// Also write a page with plots, which needs no other file
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// The latency percentiles to show
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "50,99,99.9", value_parser = percentile)]
    print_percentiles: Vec<f64>,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
    /// memtier_benchmark's switches for what is always so here.
    #[arg(long = "hide-histogram", aliases = ["distinct-client-seed", "cluster-mode"], hide = true)]
    _always_so: bool,
}

pub fn run(options: &Options) -> Result<()> {
    let Options { endpoint, load, driving, output, .. } = options;
    let (invocation, plan) = (Invocation::current(), Plan::new(load)?);
    report::check_writable([&output.json_out_file, &output.html])?;
    if options.prefill {
        if !output.quiet {
            eprintln!("writing {} keys", plan.keys.len());
        }
        engine::prefill(load, endpoint, *driving).context("cannot prefill")?;
    }
    let mut next_line = 1.0;
    let progress = |sample: &Sample| {
        if !output.quiet && sample.seconds >= next_line {
            next_line = sample.seconds.floor() + 1.0;
            let rate = quantity(sample.requests_per_second);
            let Sample { seconds, p99_us, errors, .. } = sample;
            eprintln!("{seconds:5.0} s {rate:>8} requests/s   p99 {p99_us:.0} µs   {errors} errors");
        }
    };
    let mut run = Run::connect(&plan, endpoint, *driving)?;
    run.reconnects = !options.no_reconnect;
    let abandoned = run.abandoned.clone();
    process::on_interrupt(move |_| abandoned.store(true, Ordering::Relaxed))?;
    let (server, version) = identify(endpoint, load.protocol);
    let outcome = run.send(tick(&plan), progress)?;

    let address = format!("{endpoint}{}", if endpoint.tls { " over TLS" } else { "" });
    let about = About { server, version, address, invocation, load: describe(load, &plan) };
    let summary = Summary::new(about, &plan, &outcome, &output.print_percentiles);
    let json = serde_json::to_string_pretty(&summary)? + "\n";
    report::print(&if output.json { json.clone() } else { summary.to_string() })?;
    report::save(&output.json_out_file, || Ok(json))?;
    report::save(&output.html, || html::one_run(&summary))?;
    outcome.without_errors()?;
    ensure!(!run.abandoned.load(Ordering::Relaxed), "interrupted; the figures are of the load so far");
    Ok(())
}

/// Fine enough to plot a short load, coarse enough to keep a long one's timeline small.
fn tick(plan: &Plan) -> Duration {
    match plan.duration.map_or(0, |duration| duration.as_secs()) {
        ..=30 => Duration::from_millis(100),
        seconds => Duration::from_secs(seconds.div_ceil(3600)),
    }
}

fn percentile(text: &str) -> Result<f64> {
    let percentile = text.parse().ok().filter(|number| (0.0..=100.0).contains(number));
    percentile.context("expected a number from 0 to 100")
}
