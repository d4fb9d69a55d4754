//! One run: the loops that a seed calls for, their clients, and what is checked while they run and afterwards.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::checker::{self, Verdict};
use super::client::Client;
use super::history::History;
use super::replica;
use super::scenario::Scenario;
use super::scheduler::{self, Scheduler};
use super::server::{Loop, Memory, Server};
use super::workload::{self, Protocol, Workload};
use crate::store::CompressionUsage;

/// Each loop's connections, by protocol and database.
const CONNECTIONS: [(Protocol, u8); 4] =
    [(Protocol::Resp, 0), (Protocol::Resp, 1), (Protocol::Resp, 0), (Protocol::Text, 0)];
/// Which of them a turn goes to. Database 0 has most of the traffic, so that requests meet.
const TURNS: [usize; 9] = [0, 0, 0, 1, 2, 2, 3, 3, 3];

/// A run in which no fault was proven.
pub struct RunResult {
    pub history: History,
    pub switches: u64,
    pub verdict: Verdict,
    pub comparisons: usize,
    pub compressed_seen: usize,
    pub dictionaries: usize,
}

/// What the loops share. Only the thread with the baton touches it.
struct World {
    scenario: Scenario,
    server: Arc<Server>,
    scheduler: Arc<Scheduler>,
    workload: Mutex<Workload>,
    history: Mutex<History>,
    /// How many loops still have requests to send.
    busy_loops: AtomicUsize,
    /// Zero until the replica, if there is one, has caught up for the last time.
    comparisons: AtomicUsize,
    /// The compressed items, summed over some looks at the store, and how many dictionaries it has had.
    compressed_seen: AtomicUsize,
    dictionaries: AtomicUsize,
}

pub fn run(seed: u64) -> Result<RunResult, String> {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario::new(seed, &mut rng);
    simulate(scenario, rng).map_err(|fault| format!("{scenario:?}: {fault}"))
}

fn simulate(scenario: Scenario, mut rng: Rng) -> Result<RunResult, String> {
    let server = Arc::new(Server::new(scenario));
    let connections = vec![Vec::new(); scenario.loops * CONNECTIONS.len()];
    let world = Arc::new(World {
        scenario,
        scheduler: Scheduler::new(scenario, rng.fork(), Arc::clone(&server)),
        server,
        workload: Mutex::new(Workload::new(scenario, rng.fork())),
        history: Mutex::new(History { connections, instants_ms: Vec::new() }),
        busy_loops: AtomicUsize::new(scenario.loops),
        comparisons: AtomicUsize::new(0),
        compressed_seen: AtomicUsize::new(0),
        dictionaries: AtomicUsize::new(0),
    });
    for number in 0..scenario.loops {
        let (shared, rng) = (Arc::clone(&world), rng.fork());
        world.scheduler.spawn(move || LoopRunner::new(&shared, number, rng).run());
    }
    if scenario.has_replica {
        let (world, rng) = (Arc::clone(&world), rng.fork());
        Arc::clone(&world.scheduler).spawn(move || {
            let is_busy = || world.busy_loops.load(Relaxed) > 0;
            world.comparisons.store(replica::follow(world.server.instance(), rng, is_busy), Relaxed);
        });
    }
    world.scheduler.run()?;
    let mut history = std::mem::take(&mut *world.history.lock().unwrap());
    history.instants_ms = world.scheduler.instants_ms();
    let verdict = checker::check(&history, scenario.rules())?;
    let (compressed_seen, dictionaries) = (world.compressed_seen.load(Relaxed), world.dictionaries.load(Relaxed));
    let (switches, comparisons) = (world.scheduler.switches(), world.comparisons.load(Relaxed));
    Ok(RunResult { history, switches, verdict, comparisons, compressed_seen, dictionaries })
}

/// Stands in for an event loop.
struct LoopRunner<'w> {
    world: &'w World,
    number: usize,
    rng: Rng,
    event_loop: Loop<'w>,
    clients: Vec<Client>,
}

impl<'w> LoopRunner<'w> {
    fn new(world: &'w World, number: usize, rng: Rng) -> Self {
        let mut event_loop = world.server.event_loop(number);
        let connections = CONNECTIONS.into_iter().zip(number * CONNECTIONS.len()..);
        let clients = connections.map(|((protocol, db), at)| Client::new(at, protocol, db, &mut event_loop)).collect();
        Self { world, number, rng, event_loop, clients }
    }

    fn run(mut self) {
        let world = self.world;
        if self.number == 0 {
            self.clients[0].send(world.workload.lock().unwrap().first_ballast());
        }
        for _ in 0..world.scenario.batches {
            let client = &mut self.clients[TURNS[self.rng.usize(..TURNS.len())]];
            if client.is_idle() {
                let batch = world.workload.lock().unwrap().batch(client.view(world.scheduler.timestamp().ms));
                client.send(batch);
            }
            self.turn();
            if self.rng.u32(..60) == 0 {
                self.outlive_copy();
            }
        }
        self.answer_everything();
        if world.busy_loops.load(Relaxed) == 1 {
            self.audit();
        }
        world.busy_loops.fetch_sub(1, Relaxed);
        // The others may need this loop's upkeep.
        while world.busy_loops.load(Relaxed) > 0 || world.scenario.has_replica && world.comparisons.load(Relaxed) == 0 {
            self.turn();
            scheduler::rest();
        }
        for (client, at) in self.clients.into_iter().zip(self.number * CONNECTIONS.len()..) {
            let operations = client.close(&mut self.event_loop);
            world.history.lock().unwrap().connections[at] = operations;
        }
    }

    /// Left to chance, something else nearly always removes an expired key before a copy of it is read.
    fn outlive_copy(&mut self) {
        let wait_ms = self.rng.u64(5..30);
        let [before, after] = self.world.workload.lock().unwrap().outlive_copy(wait_ms);
        self.clients[2].send(before);
        self.answer_everything();
        self.world.scheduler.pass_time(wait_ms);
        self.clients[2].send(after);
        self.turn();
    }

    fn answer_everything(&mut self) {
        while !self.clients.iter().all(Client::is_idle) {
            self.turn();
        }
    }

    fn turn(&mut self) {
        scheduler::pause();
        let mut is_stuck = false;
        for at in 0..self.clients.len() {
            if !self.clients[at].is_idle() {
                match self.clients[at].take_turn(&mut self.event_loop, &self.world.scheduler) {
                    0 => is_stuck = true,
                    _ => self.world.scheduler.note_progress(),
                }
            }
        }
        if self.rng.u32(..8) == 0 {
            self.event_loop.tick();
        }
        // Upkeep falls behind at times, as it does under load.
        for _ in 0..[0, 0, 1, 1, 1, 6][self.rng.usize(..6)] {
            scheduler::striding(self.rng.bool(), || self.event_loop.upkeep_step());
        }
        let steps = [0, 2, 8, 32][self.rng.usize(..4)];
        scheduler::striding(self.rng.bool(), || self.event_loop.spare(steps));
        if steps == 32 {
            let CompressionUsage { items, dictionaries_adopted, .. } =
                scheduler::striding(true, || self.event_loop.compression());
            self.world.compressed_seen.fetch_add(items, Relaxed);
            self.world.dictionaries.store(dictionaries_adopted as usize, Relaxed);
        }
        if self.rng.u32(..300) == 0 {
            scheduler::striding(true, || self.event_loop.check());
        }
        if is_stuck {
            scheduler::give_way();
        }
    }

    /// Reads everything, and then sees that upkeep brings an evicting store down to a limit that was lowered.
    fn audit(&mut self) {
        for (db, request) in workload::audit() {
            self.clients[usize::from(db)].send(vec![request]);
            scheduler::striding(true, || self.answer_everything());
        }
        let is_over = |memory: Memory| memory.used > memory.limit || memory.is_shrinking;
        while !self.world.scenario.refuses && is_over(self.world.server.memory()) {
            self.turn();
            scheduler::give_way();
        }
        scheduler::striding(true, || self.event_loop.check());
    }
}
