//! The simulator's whole view of the server: an instance, its loops without their sockets, and their sessions.

use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;

use super::scenario::{ITEM_LIMIT, START_MS, Scenario};
use crate::clock::{Clock, Now};
use crate::command::Context;
use crate::config::{Config, Speaks};
use crate::instance::{Client, Instance};
use crate::mailbox::LoopMessage;
use crate::protocol::Session;
use crate::protocol::driver::Status;
use crate::replies::Replies;
use crate::snapshot::SnapshotConfig;
use crate::store::{Compress, CompressionUsage, Options, WhenFull};

/// Above any value that a store starts from, since that depends on the real time.
const FIRST_CAS: u64 = 1 << 32;

pub struct Server {
    instance: Instance,
    scenario: Scenario,
    directory: Arc<TempDir>,
}

pub struct Loop<'s> {
    server: &'s Server,
    number: usize,
    cx: Context<'s>,
    /// By connection: whether its request waits to be woken.
    is_parked: Vec<bool>,
}

pub struct Connection(Session);

/// In bytes.
pub struct Memory {
    pub used: usize,
    pub limit: usize,
    /// The limit was lowered, and upkeep has yet to come down to it.
    pub is_shrinking: bool,
}

impl Server {
    pub fn new(scenario: Scenario) -> Self {
        Self::start(scenario, Arc::new(tempfile::tempdir().unwrap()), START_MS)
    }

    /// Another server, with room for everything, that has loaded this one's file.
    pub fn restarted_at(&self, ms: u64) -> Self {
        let scenario = Scenario { loops: 1, is_tight: false, ..self.scenario };
        let server = Self::start(scenario, Arc::clone(&self.directory), ms);
        server.instance.load().unwrap();
        server
    }

    fn start(scenario: Scenario, directory: Arc<TempDir>, ms: u64) -> Self {
        let config = Config {
            loops: scenario.loops,
            memory_limit: scenario.memory_limit(),
            item_limit: ITEM_LIMIT,
            when_full: if scenario.refuses { WhenFull::Refuse } else { WhenFull::Evict },
            compress: if scenario.compresses { Compress::Eagerly } else { Compress::Never },
            // The model has no limit on replies.
            connection_memory: Some(1 << 30),
            snapshot: Some(SnapshotConfig { path: directory.path().join("saved"), save_every: Some(Duration::MAX) }),
            ..Config::default()
        };
        let options =
            Options { seed: scenario.hash_seed, first_shards: scenario.first_shards, ..config.store_options() };
        let instance = Instance::with(config, &options, Clock::manual(Now::at(ms)));
        instance.store.skip_cas_below(FIRST_CAS);
        Self { instance, scenario, directory }
    }

    pub fn instance(&self) -> &Instance {
        &self.instance
    }

    pub fn advance_clock(&self, ms: u64) {
        self.instance.clock.advance(ms);
    }

    /// It takes none of the store's locks, so it can be asked at any step.
    pub fn memory(&self) -> Memory {
        let (used, granted) = self.instance.store.used_and_granted_bytes();
        let limit = self.instance.store.memory_limit();
        Memory { used, limit, is_shrinking: granted > limit }
    }

    pub fn evictions(&self) -> usize {
        self.instance.store.usage(self.instance.clock.now()).tally.evicted as usize
    }

    pub fn event_loop(&self, number: usize) -> Loop<'_> {
        Loop { server: self, number, cx: Context::new(&self.instance, number), is_parked: Vec::new() }
    }
}

impl<'s> Loop<'s> {
    pub fn server(&self) -> &'s Server {
        self.server
    }

    pub fn connect(&mut self) -> Connection {
        let (slot, loops) = (self.is_parked.len(), self.server.scenario.loops);
        let client = Arc::new(Client {
            id: (slot * loops + self.number + 1) as u64,
            slot: slot as u32,
            fd: -1,
            ..Client::default()
        });
        self.is_parked.push(false);
        self.server.instance.loops[self.number].clients.add(Arc::clone(&client));
        Connection(Session::new(Speaks::Any, client))
    }

    pub fn close(&mut self, connection: Connection) {
        connection.0.close(&mut self.cx);
    }

    /// A parked request is run again only once it is woken, so a wake-up that is lost stops the run.
    pub fn serve(&mut self, Connection(session): &mut Connection, input: &mut Vec<u8>, output: &mut Vec<u8>) {
        for message in self.server.instance.loops[self.number].mailbox.take() {
            if let LoopMessage::Wake(connection) = message {
                self.is_parked[connection.slot] = false;
            }
        }
        self.cx.collect_pushes();
        while session.client.has_pushes() {
            let mut pushes = Replies::default();
            session.push(false, &mut self.cx, &mut pushes);
            output.extend_from_slice(&pushes);
        }
        let slot = session.client.connection().slot;
        if self.is_parked[slot] {
            return;
        }
        // As if the socket had taken everything so far.
        let mut unsent = Replies::sharing(Vec::new());
        let progress = session.serve(input, &mut self.cx, &mut unsent);
        assert!(matches!(progress.status, Status::NeedsInput | Status::Busy | Status::Parked), "{progress:?}");
        self.is_parked[slot] = progress.status == Status::Parked;
        input.drain(..progress.consumed);
        let ((bytes, insertions), mut copied) = (unsent.into_parts(), 0);
        for (at, excerpt) in insertions {
            // Other loops may change the string while its reply is on the way.
            crate::sys::sync::pause();
            output.extend_from_slice(&bytes[std::mem::replace(&mut copied, at)..at]);
            output.extend_from_slice(&excerpt);
        }
        output.extend_from_slice(&bytes[copied..]);
    }

    pub fn tick(&mut self) {
        self.cx.tick();
    }

    pub fn upkeep_step(&mut self) {
        self.cx.upkeep_step();
    }

    /// Takes up to so many steps of compression.
    pub fn spare(&mut self, steps: usize) {
        for _ in 0..steps {
            if self.cx.wants_spare_time() {
                self.cx.spare_step();
            }
        }
    }

    pub fn compression(&mut self) -> CompressionUsage {
        self.cx.usage().compression
    }

    /// Panics if one of the store's invariants is broken.
    pub fn check(&mut self) {
        self.cx.check();
    }
}
