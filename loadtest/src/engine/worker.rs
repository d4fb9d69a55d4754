//! One thread's loop: give batches to idle clients, read replies, and keep time.
//!
//! A client has one batch in flight. In a closed loop the next leaves when the last is
//! answered. In an open loop request `n` is due at `n` intervals from the start, and is timed from
//! then, however long it waited for a client. The clock is read once for each read from a socket, not for each reply.
//!
//! When a connection breaks or a request is redirected, the thread sends no more and waits for the replies that are
//! still due. It then reconnects and goes on with a new transport. So a load that meets neither pays nothing.

use std::collections::VecDeque;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::Sender;
use std::time::{Duration, Instant};
use std::{io, mem, thread};

use anyhow::{Result, ensure};

use super::batch::Batch;
use super::cluster::{self, Part, SlotMap};
use super::generator::Generator;
use super::pool::{Disruption, Pool};
use super::stats::{Stats, Timing};
use crate::net::{Broken, Transport};
use crate::options::{Driving, Endpoint};
use crate::sys::process::thread_cpu_time;
use crate::workload::Plan;

/// Sleeps overshoot, so an open loop polls when a request is due within this time.
const POLL_AHEAD_NS: u64 = 2_000_000;

/// A poll that finds nothing is quicker than this; the rest of a longer one was another process's.
const LONGEST_POLL_NS: u64 = 5_000;

/// The time between attempts to connect again, and so the most that they add to a gap.
const RETRY_PAUSE: Duration = Duration::from_millis(5);

/// What the coordinator gives each thread.
pub struct Assignment<'a> {
    pub plan: &'a Plan,
    pub endpoint: &'a Endpoint,
    pub driving: Driving,
    /// Whether a connection that breaks is opened again. If not, that ends the load.
    pub reconnects: bool,
    pub thread: usize,
    pub tick: Duration,
    pub ticks: Sender<TickCounts>,
    /// When the load began. All threads keep the same time, or their rates could not be added.
    pub start: &'a OnceLock<Instant>,
    /// Set when a thread has failed or the user has interrupted, so that all stop.
    pub abandoned: &'a AtomicBool,
}

/// A thread's counts since its last report.
pub struct TickCounts {
    pub tick: usize,
    /// Whether the thread ended within the tick.
    pub is_last: bool,
    pub stats: Stats,
}

#[derive(Default)]
struct Client {
    batch: Batch,
    /// When the batch was sent, or in an open loop when its first request was due.
    started_ns: u64,
    /// On a cluster, how many nodes have yet to answer their parts of it.
    open_parts: usize,
}

pub struct Worker<'a> {
    assignment: &'a Assignment<'a>,
    plan: &'a Plan,
    generator: Generator<'a>,
    clients: Vec<Client>,
    idle: VecDeque<usize>,
    /// On a cluster, one for each connection. Otherwise a client's batch goes whole over its own connection.
    parts: Vec<Part>,
    /// A batch's bytes before they are split among the nodes.
    wire: Vec<u8>,
    disruption: Disruption,
    stats: Stats,
    issued: u64,
    /// The thread's share of the requests.
    quota: u64,
    deadline_ns: u64,
    /// The deadline, or 0 while there is a disruption.
    sends_until_ns: u64,
    /// The time between this thread's requests in an open loop.
    interval_ns: Option<f64>,
    /// The part of an interval by which they follow the first thread's, so that threads take turns.
    phase: f64,
    start: Instant,
    cpu_at_start: Duration,
    /// The time, and the thread's processor time, when it last stopped sending or reconnecting.
    stopped: (u64, Duration),
    io: &'static str,
    tick: usize,
    idle_poll_ns: u64,
    /// When a request last succeeded, or the thread last had nothing to wait for.
    served_ns: u64,
    /// Whether a request has failed since, or the thread has been kept from sending.
    is_failing: bool,
    longest_gap_ns: u64,
}

impl<'a> Worker<'a> {
    /// The load begins with the first thread's call of this.
    pub fn new(assignment: &'a Assignment) -> Result<Self> {
        let Assignment { plan, thread, .. } = *assignment;
        let threads = plan.threads as u64;
        let share = |all: u64| all / threads + u64::from((thread as u64) < all % threads);
        Ok(Self {
            assignment,
            plan,
            generator: Generator::new(plan, thread),
            clients: (0..plan.clients_per_thread).map(|_| Client::default()).collect(),
            idle: (0..plan.clients_per_thread).collect(),
            parts: Vec::new(),
            wire: Vec::new(),
            disruption: Disruption::default(),
            stats: Stats::new(plan.operations.len()),
            issued: 0,
            quota: plan.requests.map_or(u64::MAX, share),
            deadline_ns: plan.duration.map_or(u64::MAX, nanoseconds),
            sends_until_ns: 0,
            interval_ns: plan.rate.map(|rate| 1e9 * threads as f64 / f64::from(rate)),
            phase: thread as f64 / threads as f64,
            cpu_at_start: thread_cpu_time()?,
            start: *assignment.start.get_or_init(Instant::now),
            stopped: Default::default(),
            io: "",
            tick: 0,
            idle_poll_ns: 0,
            served_ns: 0,
            is_failing: false,
            longest_gap_ns: 0,
        })
    }

    /// Runs until the load is over, or there is a disruption and no reply is due. Call [`Self::reconnect`] next.
    pub fn run<T: Transport>(&mut self, mut transport: T, map: Option<&SlotMap>) -> Result<()> {
        let Assignment { driving, abandoned, .. } = *self.assignment;
        let (start, tick_ns, route) = (self.start, nanoseconds(self.assignment.tick), &mut (&mut transport, map));
        let clock = || nanoseconds(start.elapsed());
        let (mut now, mut heard_last_turn) = (clock(), false);
        let mut last_heard = now;
        (self.io, self.sends_until_ns) = (T::NAME, self.deadline_ns);
        self.parts.clear();
        self.parts.resize_with(map.map_or(0, |map| map.nodes.len()) * self.clients.len(), Part::default);
        for client in mem::take(&mut self.idle) {
            if self.clients[client].batch.has_follow_up() && self.disruption.is_none() {
                self.send(route, client, 0, now)?;
            } else {
                self.idle.push_back(client);
            }
        }
        while !abandoned.load(Ordering::Relaxed) {
            let (turn_start, issued_before) = (now, self.issued);
            if self.idle.len() == self.clients.len() {
                last_heard = now;
                self.served_ns = if self.is_failing { self.served_ns } else { now };
            }
            self.dispatch(route, now)?;
            if self.idle.len() == self.clients.len() && (self.issued >= self.quota || now >= self.sends_until_ns) {
                break;
            }
            let next_tick = (self.tick as u64 + 1) * tick_ns;
            let sleep_ns = if driving.busy_poll { 0 } else { self.sleep_ns(now, next_tick) };
            route.0.wait(Duration::from_nanos(sleep_ns))?;

            let mut heard = false;
            loop {
                let (connection, bytes) = match route.0.receive() {
                    Ok(Some(received)) => received,
                    Ok(None) => break,
                    Err(error) => {
                        self.on_broken(error, clock())?;
                        continue;
                    }
                };
                now = clock();
                heard = true;
                self.stats.bytes_received += bytes.len() as u64;
                let batch = match map {
                    None => &mut self.clients[connection].batch,
                    Some(_) => &mut self.parts[connection].batch,
                };
                let before = (batch.answered(), batch.failed());
                match batch.receive(bytes, self.plan, &mut self.stats) {
                    Ok(()) => self.on_replies(route, connection, before, now)?,
                    // Replies can still arrive after a send has failed.
                    Err(_) if self.disruption.broken.contains(&connection) => {}
                    Err(error) => return Err(error),
                }
            }
            now = clock();
            if heard {
                last_heard = now;
            } else if sleep_ns == 0 && self.issued == issued_before && !heard_last_turn {
                // After a turn with replies, the next one sends their successors.
                self.idle_poll_ns += (now - turn_start).min(LONGEST_POLL_NS);
            }
            heard_last_turn = heard;
            ensure!(now - last_heard < nanoseconds(driving.timeout), "the server was silent for {:?}", driving.timeout);
            self.report_ticks(now, tick_ns)?;
        }
        // Taking the transport down is no part of the load.
        self.stopped = (now, thread_cpu_time()?);
        Ok(())
    }

    /// Tries until the connections are whole again. Returns whether the load goes on.
    pub fn reconnect(&mut self, pool: &mut Pool) -> Result<bool> {
        let Assignment { endpoint, driving: Driving { timeout, .. }, abandoned, tick, .. } = *self.assignment;
        let (began, served) = (Instant::now(), self.start + Duration::from_nanos(self.served_ns));
        let is_circling = self.disruption.redirect.is_some() && began - served >= timeout;
        ensure!(!is_circling, "the nodes have done nothing but redirect requests for {timeout:?}");
        while !self.disruption.is_none() && !abandoned.load(Ordering::Relaxed) {
            let now = nanoseconds(self.start.elapsed());
            (self.stopped.0, self.is_failing) = (now, true);
            self.report_ticks(now, nanoseconds(tick))?;
            let has_follow_up = self.clients.iter().any(|client| client.batch.has_follow_up());
            if now >= self.deadline_ns || self.issued >= self.quota && !has_follow_up {
                break;
            }
            match pool.reconnect(&mut self.disruption, self.plan, endpoint, timeout) {
                Ok(()) => return Ok(true),
                Err(error) if !self.assignment.reconnects => return Err(error),
                Err(error) if began.elapsed() >= timeout => {
                    return Err(error.context(format!("the server was away for {timeout:?}")));
                }
                Err(_) => thread::sleep(RETRY_PAUSE),
            }
        }
        Ok(false)
    }

    pub fn finish(mut self) -> Result<Timing> {
        let (now, cpu) = (self.stopped.0, self.stopped.1 - self.cpu_at_start);
        let busy = cpu.saturating_sub(Duration::from_nanos(self.idle_poll_ns));
        self.report(true)?;
        // Requests that fell due during the last turn had no chance to leave, so they are not counted.
        let overdue = self.due(now.min(self.deadline_ns).saturating_sub(POLL_AHEAD_NS));
        let unsent = self.interval_ns.map_or(0, |_| overdue.saturating_sub(self.issued));
        let last_gap_ns = if self.is_failing { now.saturating_sub(self.served_ns) } else { 0 };
        let longest_gap = Duration::from_nanos(self.longest_gap_ns.max(last_gap_ns));
        Ok(Timing { io: self.io, elapsed: Duration::from_nanos(now), cpu, busy, unsent, longest_gap })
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
    fn sleep_ns(&self, now: u64, next_tick: u64) -> u64 {
        let may_send = !self.idle.is_empty() && now < self.sends_until_ns && self.issued < self.quota;
        let wake = match self.next_due_ns() {
            Some(due) if may_send => due.min(self.deadline_ns).saturating_sub(POLL_AHEAD_NS).min(next_tick),
            _ => next_tick,
        };
        wake.saturating_sub(now)
    }

    /// Gives the requests that are due to idle clients.
    fn dispatch(&mut self, route: &mut Route<impl Transport>, now: u64) -> Result<()> {
        let due = self.due(now);
        while now < self.sends_until_ns
            && self.issued < due
            && let Some(client) = self.idle.pop_front()
        {
            self.send(route, client, (due - self.issued).min(self.plan.depth as u64) as usize, now)?;
        }
        Ok(())
    }

    fn send(&mut self, route: &mut Route<impl Transport>, number: usize, count: usize, now: u64) -> Result<()> {
        let (started_ns, (transport, map)) = (self.next_due_ns().unwrap_or(now), route);
        let client = &mut self.clients[number];
        client.started_ns = started_ns;
        self.issued += count as u64;
        if let Some(map) = map {
            return self.send_parts(*transport, map, number, count, now);
        }
        let outbox = transport.outbox(number);
        let queued = outbox.len();
        self.generator.fill(&mut client.batch, count, outbox);
        self.stats.bytes_sent += (outbox.len() - queued) as u64;
        transport.send(number).or_else(|error| self.on_broken(error, now))
    }

    #[inline(never)]
    fn send_parts(
        &mut self,
        transport: &mut impl Transport,
        map: &SlotMap,
        number: usize,
        count: usize,
        now: u64,
    ) -> Result<()> {
        let (client, connections) =
            (&mut self.clients[number], number * map.nodes.len()..(number + 1) * map.nodes.len());
        self.wire.clear();
        self.generator.fill(&mut client.batch, count, &mut self.wire);
        self.stats.bytes_sent += self.wire.len() as u64;
        let parts = &mut self.parts[connections.clone()];
        map.split(&client.batch, &self.wire, self.plan, parts, |node, bytes| {
            transport.outbox(connections.start + node).extend_from_slice(bytes);
        });
        client.open_parts = parts.iter().filter(|part| !part.places.is_empty()).count();
        for connection in connections {
            if !self.parts[connection].places.is_empty() {
                transport.send(connection).or_else(|error| self.on_broken(error, now))?;
            }
        }
        Ok(())
    }

    /// Times the replies that a read completed, and reuses the client if it has no more coming. `before` is how many
    /// had been answered, and how many of those had failed.
    #[inline(always)]
    fn on_replies(
        &mut self,
        route: &mut Route<impl Transport>,
        connection: usize,
        before: (usize, usize),
        now: u64,
    ) -> Result<()> {
        let Some(client) = self.time_replies(connection, before, now) else { return Ok(()) };
        if self.clients[client].batch.has_follow_up() {
            if let Some(node) = self.clients[client].batch.redirect.take() {
                self.disruption.redirect = cluster::address(&node, &self.assignment.endpoint.server);
                ensure!(self.disruption.redirect.is_some(), "the server redirected a request to {node:?}");
                self.sends_until_ns = 0;
            }
            if self.disruption.is_none() && (self.issued >= self.quota || now >= self.deadline_ns) {
                // No batch will follow to carry it.
                return self.send(route, client, 0, now);
            }
        }
        self.idle.push_back(client);
        self.dispatch(route, now)
    }

    /// Returns the connection's client, if that has now had all its replies.
    #[inline(always)]
    fn time_replies(&mut self, connection: usize, (answered, failed): (usize, usize), now: u64) -> Option<usize> {
        let part = self.parts.get(connection);
        let number = part.map_or(connection, |_| connection / (self.parts.len() / self.clients.len()));
        let client = &self.clients[number];
        let batch = part.map_or(&client.batch, |part| &part.batch);
        if batch.answered() == answered {
            return None;
        }
        self.is_failing = batch.answered() - answered == batch.failed() - failed;
        if !self.is_failing {
            self.longest_gap_ns = self.longest_gap_ns.max(now.saturating_sub(self.served_ns));
            self.served_ns = now;
        }
        let waited = now.saturating_sub(client.started_ns);
        if let Some(interval) = self.interval_ns {
            for index in (answered..batch.answered()).filter(|&index| !batch.requests[index].was_redirected()) {
                let place = part.map_or(index, |part| part.places[index]).saturating_sub(client.batch.carried);
                let latency = waited.saturating_sub((place as f64 * interval) as u64);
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
            return None;
        }
        let Some(part) = self.parts.get_mut(connection) else { return Some(number) };
        let client = &mut self.clients[number];
        client.batch.take_follow_up_of(&mut part.batch);
        client.open_parts -= 1;
        (client.open_parts == 0).then_some(number)
    }

    /// Counts the requests that a broken connection has left unanswered as errors. They may or may not have run.
    #[cold]
    fn on_broken(&mut self, error: io::Error, now: u64) -> Result<()> {
        let Some(connection) = Broken::connection_of(&error).filter(|_| self.assignment.reconnects) else {
            return Err(error.into());
        };
        if self.disruption.broken.contains(&connection) {
            return Ok(());
        }
        self.disruption.broken.push(connection);
        self.stats.broken_connections += 1;
        (self.sends_until_ns, self.is_failing) = (0, true);
        let batch = match self.parts.get_mut(connection) {
            None => &mut self.clients[connection].batch,
            Some(part) => &mut part.batch,
        };
        let before = (batch.answered(), batch.failed());
        batch.give_up(&error, &mut self.stats);
        let client = self.time_replies(connection, before, now);
        self.idle.extend(client);
        Ok(())
    }

    #[inline]
    fn report_ticks(&mut self, now: u64, tick_ns: u64) -> Result<()> {
        while now >= (self.tick as u64 + 1) * tick_ns {
            self.report(false)?;
            self.tick += 1;
        }
        Ok(())
    }

    fn report(&mut self, is_last: bool) -> Result<()> {
        let stats = mem::replace(&mut self.stats, Stats::new(self.plan.operations.len()));
        Ok(self.assignment.ticks.send(TickCounts { tick: self.tick, is_last, stats })?)
    }
}

/// How batches reach the server, or a cluster's nodes.
type Route<'w, T> = (&'w mut T, Option<&'w SlotMap>);

fn nanoseconds(duration: Duration) -> u64 {
    duration.as_nanos() as u64
}
