//! One thread's loop: give batches to idle connections, read replies, and keep time.
//!
//! A connection has one batch in flight. In a closed loop the next leaves when the last is
//! answered. In an open loop request `n` is due at `n` intervals from the start, and is timed from
//! then however long it waited for a connection. The clock is read once for each read, not reply.

use std::collections::VecDeque;
use std::mem;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::batch::Batch;
use super::generator::Generator;
use super::stats::Stats;
use crate::net::Transport;
use crate::options::Driving;
use crate::sys::process::thread_cpu_time;
use crate::workload::Plan;

/// Sleeps overshoot, so an open loop polls when a request is due within this time.
const POLL_AHEAD_NS: u64 = 2_000_000;

/// A poll that finds nothing is quicker than this; the rest of a longer one was another process's.
const LONGEST_POLL_NS: u64 = 5_000;

/// What the coordinator gives each thread.
pub struct Assignment<'a> {
    pub plan: &'a Plan,
    pub driving: Driving,
    pub thread: usize,
    pub tick: Duration,
    pub ticks: Sender<Report>,
    /// When the load began. All threads keep the same time, or their rates could not be added.
    pub start: &'a OnceLock<Instant>,
    /// Set when a thread has failed or the user has interrupted, so that all stop.
    pub abandoned: &'a AtomicBool,
}

/// A thread's counts since its last report.
pub struct Report {
    pub tick: usize,
    /// Whether the thread ended within the tick.
    pub is_last: bool,
    pub stats: Stats,
}

pub struct Finish {
    pub io: &'static str,
    pub elapsed: Duration,
    pub cpu: Duration,
    /// `cpu`, less the time spent polling in vain.
    pub busy: Duration,
    /// Requests of an open loop that were due but found no connection before the end.
    pub unsent: u64,
}

#[derive(Default)]
struct Client {
    batch: Batch,
    /// When the batch was sent, or in an open loop when its first request was due.
    started_ns: u64,
}

struct Worker<'a, T> {
    plan: &'a Plan,
    transport: T,
    generator: Generator<'a>,
    clients: Vec<Client>,
    idle: VecDeque<usize>,
    stats: Stats,
    issued: u64,
    /// The thread's share of the requests.
    quota: u64,
    deadline_ns: u64,
    /// The time between this thread's requests in an open loop.
    interval_ns: Option<f64>,
    /// The part of an interval by which they follow the first thread's, so that threads take turns.
    phase: f64,
}

pub fn run<T: Transport>(transport: T, assignment: &Assignment) -> Result<Finish> {
    let Assignment { plan, thread, .. } = *assignment;
    let threads = plan.threads as u64;
    let share = |all: u64| all / threads + u64::from((thread as u64) < all % threads);
    Worker {
        plan,
        transport,
        generator: Generator::new(plan, thread),
        clients: (0..plan.clients_per_thread).map(|_| Client::default()).collect(),
        idle: (0..plan.clients_per_thread).collect(),
        stats: Stats::new(plan.operations.len()),
        issued: 0,
        quota: plan.requests.map_or(u64::MAX, share),
        deadline_ns: plan.duration.map_or(u64::MAX, nanoseconds),
        interval_ns: plan.rate.map(|rate| 1e9 * threads as f64 / f64::from(rate)),
        phase: thread as f64 / threads as f64,
    }
    .run(assignment)
}

impl<T: Transport> Worker<'_, T> {
    fn run(mut self, assignment: &Assignment) -> Result<Finish> {
        let tick_ns = nanoseconds(assignment.tick);
        let timeout = assignment.driving.timeout;
        let cpu_at_start = thread_cpu_time()?;
        let start = *assignment.start.get_or_init(Instant::now);
        let clock = || nanoseconds(start.elapsed());
        let (mut now, mut tick, mut last_heard, mut in_vain_ns) = (clock(), 0, 0, 0);
        let mut heard_last_turn = false;
        while !assignment.abandoned.load(Ordering::Relaxed) {
            let (turn_start, issued_before) = (now, self.issued);
            if self.idle.len() == self.clients.len() {
                last_heard = now;
            }
            self.dispatch(now)?;
            if self.idle.len() == self.clients.len() && (self.issued >= self.quota || now >= self.deadline_ns) {
                break;
            }
            let next_tick = (tick as u64 + 1) * tick_ns;
            let patience = if assignment.driving.busy_poll { 0 } else { self.patience(now, next_tick) };
            self.transport.wait(Duration::from_nanos(patience))?;

            let mut heard = false;
            while let Some((connection, bytes)) = self.transport.receive()? {
                now = clock();
                heard = true;
                self.stats.bytes_received += bytes.len() as u64;
                let batch = &mut self.clients[connection].batch;
                let answered_before = batch.answered();
                batch.receive(bytes, self.plan, &mut self.stats)?;
                self.settle(connection, answered_before, now)?;
            }
            now = clock();
            if heard {
                last_heard = now;
            } else if patience == 0 && self.issued == issued_before && !heard_last_turn {
                // After a turn with replies, the next one sends their successors.
                in_vain_ns += (now - turn_start).min(LONGEST_POLL_NS);
            }
            heard_last_turn = heard;
            ensure!(now - last_heard < nanoseconds(timeout), "the server was silent for {timeout:?}");
            while now >= (tick as u64 + 1) * tick_ns {
                self.report(tick, false, assignment)?;
                tick += 1;
            }
        }
        let cpu = thread_cpu_time()? - cpu_at_start;
        let busy = cpu.saturating_sub(Duration::from_nanos(in_vain_ns));
        self.report(tick, true, assignment)?;
        // What fell due during the last turn was never refused a connection.
        let overdue = self.due(now.min(self.deadline_ns).saturating_sub(POLL_AHEAD_NS));
        let unsent = self.interval_ns.map_or(0, |_| overdue.saturating_sub(self.issued));
        Ok(Finish { io: T::NAME, elapsed: Duration::from_nanos(now), cpu, busy, unsent })
    }

    /// How many requests should have left by `now`.
    fn due(&self, now: u64) -> u64 {
        self.interval_ns
            .map_or(self.quota, |interval| self.quota.min((now as f64 / interval + (1.0 - self.phase)) as u64))
    }

    fn next_due_ns(&self) -> Option<u64> {
        self.interval_ns.map(|interval| ((self.issued as f64 + self.phase) * interval) as u64)
    }

    /// How long the thread may sleep.
    fn patience(&self, now: u64, next_tick: u64) -> u64 {
        let may_send = !self.idle.is_empty() && now < self.deadline_ns && self.issued < self.quota;
        let wake = match self.next_due_ns() {
            Some(due) if may_send => due.min(self.deadline_ns).saturating_sub(POLL_AHEAD_NS).min(next_tick),
            _ => next_tick,
        };
        wake.saturating_sub(now)
    }

    /// Gives the requests that are due to idle connections.
    fn dispatch(&mut self, now: u64) -> Result<()> {
        if now < self.deadline_ns {
            let due = self.due(now);
            while self.issued < due
                && let Some(connection) = self.idle.pop_front()
            {
                self.send(connection, (due - self.issued).min(self.plan.depth as u64) as usize, now)?;
            }
        }
        Ok(())
    }

    fn send(&mut self, connection: usize, count: usize, now: u64) -> Result<()> {
        let started_ns = self.next_due_ns().unwrap_or(now);
        let client = &mut self.clients[connection];
        let outbox = self.transport.outbox(connection);
        let queued = outbox.len();
        client.started_ns = started_ns;
        self.generator.fill(&mut client.batch, count, outbox);
        self.issued += count as u64;
        self.stats.bytes_sent += (outbox.len() - queued) as u64;
        Ok(self.transport.send(connection)?)
    }

    /// Times the replies that a read completed, and reuses the connection if it has no more coming.
    fn settle(&mut self, connection: usize, answered_before: usize, now: u64) -> Result<()> {
        let Client { batch, started_ns } = &self.clients[connection];
        if batch.answered() == answered_before {
            return Ok(());
        }
        let waited = now.saturating_sub(*started_ns);
        if let Some(interval) = self.interval_ns {
            for index in answered_before..batch.answered() {
                let latency = waited.saturating_sub((index as f64 * interval) as u64);
                self.stats.tallies[batch.requests[index].operation].record(latency, 1);
            }
        } else {
            for tally in &mut self.stats.tallies {
                let untimed = tally.requests - tally.latencies.len();
                if untimed > 0 {
                    tally.record(waited, untimed);
                }
            }
        }
        if !batch.is_answered() {
            return Ok(());
        }
        if batch.has_sequel() && (self.issued >= self.quota || now >= self.deadline_ns) {
            // No batch will follow to carry it.
            return self.send(connection, 0, now);
        }
        self.idle.push_back(connection);
        self.dispatch(now)
    }

    fn report(&mut self, tick: usize, is_last: bool, assignment: &Assignment) -> Result<()> {
        let stats = mem::replace(&mut self.stats, Stats::new(self.plan.operations.len()));
        Ok(assignment.ticks.send(Report { tick, is_last, stats })?)
    }
}

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}
