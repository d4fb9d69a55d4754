//! Runs a plan: opens the connections, starts the threads and adds up what they count.

mod batch;
mod cluster;
mod generator;
mod pool;
pub mod stats;
#[cfg(test)]
mod tests;
mod worker;

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Barrier, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use rustls::ClientConnection;
use serde::{Deserialize, Serialize};

use crate::net::epoll::Epoll;
use crate::net::tls::Encrypted;
use crate::net::{self, Connection, Transport};
use crate::options::{Driving, Endpoint, Io, Load};
use crate::sys::process::join;
use crate::sys::ring::Ring;
use crate::workload::{self, Plan};
use cluster::SlotMap;
use pool::Pool;
use stats::{Stats, Tally, Timing};
use worker::{Assignment, TickCounts, Worker};

/// The tick of a load whose timeline nobody reads.
pub const QUIET_TICK: Duration = Duration::from_secs(1);

/// One tick of a load, over all threads.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Sample {
    /// When the tick ended.
    pub seconds: f64,
    pub requests_per_second: f64,
    pub errors: u64,
    pub p50_us: f64,
    pub p99_us: f64,
    pub p99_9_us: f64,
}

pub struct Outcome {
    pub stats: Stats,
    pub timeline: Vec<Sample>,
    pub timing: Timing,
}

impl Outcome {
    pub fn without_errors(self) -> Result<Self> {
        match &self.stats.first_error {
            Some(first) => bail!("{} requests failed; the first got {first}", self.stats.total().errors),
            None => Ok(self),
        }
    }
}

/// A plan with its connections open. They close when it is dropped, outside any timing.
pub struct Run<'a> {
    plan: &'a Plan,
    driving: Driving,
    endpoint: Endpoint,
    /// By thread.
    pools: Vec<Pool>,
    /// Whether a connection that breaks is opened again. If not, that ends the load.
    pub reconnects: bool,
    /// Setting this ends the load early, with the counts so far.
    pub abandoned: Arc<AtomicBool>,
}

impl<'a> Run<'a> {
    pub fn connect(plan: &'a Plan, endpoint: &Endpoint, driving: Driving) -> Result<Self> {
        let count = plan.threads * plan.clients_per_thread;
        let mut all = net::connect(endpoint, plan.protocol, plan.setup.as_deref(), count, driving.timeout)?.into_iter();
        let share = |_| Pool { connections: all.by_ref().take(plan.clients_per_thread).collect(), map: None };
        let (endpoint, pools) = (endpoint.clone(), (0..plan.threads).map(share).collect());
        Ok(Self { plan, driving, endpoint, pools, reconnects: false, abandoned: Arc::default() })
    }

    /// Sends the load, once, and calls `progress` after each whole tick.
    pub fn send(&mut self, tick: Duration, progress: impl FnMut(&Sample)) -> Result<Outcome> {
        let (plan, driving, endpoint, reconnects) = (self.plan, self.driving, &self.endpoint, self.reconnects);
        let (abandoned, start, ready) = (&*self.abandoned, &OnceLock::new(), &Barrier::new(plan.threads));
        let (ticks, reports) = mpsc::channel();
        thread::scope(|scope| {
            let shares = self.pools.iter_mut().enumerate();
            let spawn = move |(thread, pool)| {
                let ticks = ticks.clone();
                let assignment =
                    Assignment { plan, endpoint, driving, reconnects, thread, tick, ticks, start, abandoned };
                scope.spawn(move || {
                    serve(pool, &assignment, ready).inspect_err(|_| abandoned.store(true, Ordering::Relaxed))
                })
            };
            let threads: Vec<_> = shares.map(spawn).collect();
            let (stats, timeline) = collect(reports, plan, tick, progress);
            let mut timing = Timing::default();
            for thread in threads {
                timing.add(&join(thread)?);
            }
            Ok(Outcome { stats, timeline, timing })
        })
    }
}

/// Connects, sends a plan and disconnects.
pub fn send(plan: &Plan, endpoint: &Endpoint, driving: Driving) -> Result<Outcome> {
    Run::connect(plan, endpoint, driving)?.send(QUIET_TICK, |_| {})
}

/// Writes every key that `load` may name.
pub fn prefill(load: &Load, endpoint: &Endpoint, driving: Driving) -> Result<()> {
    for fill in workload::prefills(load)? {
        send(&Plan::new(&fill)?, endpoint, driving)?.without_errors()?;
    }
    Ok(())
}

/// Adds up the threads' reports until they have all ended.
fn collect(
    reports: impl IntoIterator<Item = TickCounts>,
    plan: &Plan,
    tick: Duration,
    mut progress: impl FnMut(&Sample),
) -> (Stats, Vec<Sample>) {
    let mut total = Stats::new(plan.operations.len());
    let mut timeline = Vec::new();
    // For each open tick, how many threads have reported the whole of it, and what all counted.
    let mut open: BTreeMap<usize, (usize, Tally)> = BTreeMap::new();
    // The tick in which each thread ended. No later one waits for it.
    let mut ends = Vec::new();
    for report in reports {
        total.add(&report.stats);
        let (whole, tally) = open.entry(report.tick).or_default();
        tally.add(&report.stats.total());
        if report.is_last {
            ends.push(report.tick);
        } else {
            *whole += 1;
        }
        while let Some((&number, (whole @ 1.., tally))) = open.first_key_value()
            && whole + ends.iter().filter(|&&end| end <= number).count() == plan.threads
        {
            let sample = Sample {
                seconds: (tick * (number as u32 + 1)).as_secs_f64(),
                requests_per_second: tally.requests as f64 / tick.as_secs_f64(),
                errors: tally.errors,
                p50_us: tally.percentile_us(50.0),
                p99_us: tally.percentile_us(99.0),
                p99_9_us: tally.percentile_us(99.9),
            };
            progress(&sample);
            timeline.push(sample);
            open.remove(&number);
        }
    }
    (total, timeline)
}

/// Runs one thread's loop once all threads are ready, with a new transport each time it has reconnected.
fn serve(pool: &mut Pool, assignment: &Assignment, ready: &Barrier) -> Result<Timing> {
    let io = match assignment.driving {
        // Polling with larger batches is the one case in which plain calls drive a server faster, by up to 5%.
        Driving { io: Io::Auto, busy_poll: true, .. } if !assignment.plan.has_tiny_batches => Io::Epoll,
        Driving { io, .. } => io,
    };
    let mut resumed = None;
    loop {
        let halves = pool.connections.iter_mut().map(|Connection { socket, tls }| (&*socket, tls.as_deref_mut()));
        let (sockets, sessions): (Vec<_>, Vec<_>) = halves.unzip();
        let (sessions, map) = (sessions.into_iter().flatten().collect(), pool.map.as_ref());
        let ring = io.choose(|| Ring::new(&sockets));
        let mut worker = resumed.take().map_or_else(
            || {
                // Nothing above returns early, which would leave the others waiting.
                ready.wait();
                Worker::new(assignment)
            },
            Ok,
        )?;
        match ring? {
            Some(ring) => serve_over(&mut worker, ring, sessions, map),
            None => serve_over(&mut worker, Epoll::new(&sockets)?, sessions, map),
        }?;
        if !worker.reconnect(pool)? {
            return worker.finish();
        }
        resumed = Some(worker);
    }
}

fn serve_over(
    worker: &mut Worker,
    transport: impl Transport,
    sessions: Vec<&mut ClientConnection>,
    map: Option<&SlotMap>,
) -> Result<()> {
    if sessions.is_empty() { worker.run(transport, map) } else { worker.run(Encrypted::new(transport, sessions), map) }
}
