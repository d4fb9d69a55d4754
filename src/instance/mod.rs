//! What all the loops of one server share. On the request path they only read it, apart from the shards.

mod available_memory;
pub mod broker;
mod budget;
mod class_counts;
mod clients;
mod counters;
pub(crate) mod open_files;
mod pause;
pub mod replication;
mod reply_budget;
mod resources;
pub mod settings;
mod upgrades;
mod waiters;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

pub use available_memory::{available_memory, available_memory_under, spare_memory};
pub use budget::{BudgetLevel, MARGIN_BYTES, ORDINARY_BYTES, default_budget};
pub use class_counts::{ClassCounter, ClassCounts};
pub use clients::{Buffered, Client, Clients, Interruption, Labels};
pub use counters::{CommandCounter, Counter, Counters, KeyCounts, Peak, TRACKED_COMMANDS, Totals};
pub use pause::{Pause, PauseMode};
pub use reply_budget::{ReplyBudget, ReplyState, ReplyTerms};
pub use resources::Resources;
pub use waiters::{Answer, WaitLine, WaitState, Waiter, Waiters};

use self::broker::{Broker, KeyEvents, Recipient, Tracking};
use crate::clock::Clock;
use crate::config::Config;
use crate::insight::Insight;
use crate::mailbox::Mailbox;
use crate::script::ScriptCache;
use crate::snapshot::Snapshots;
use crate::store::{self, Store};

/// What one loop publishes. Only that loop writes the counters.
#[derive(Default)]
#[repr(align(128))]
pub struct LoopState {
    pub counters: Counters,
    pub class_counts: ClassCounts,
    pub clients: Clients,
    pub mailbox: Arc<Mailbox>,
    /// Includes connections that another loop accepted for this one and it has yet to pick up.
    pub connections: AtomicUsize,
    pub reply: ReplyState,
    /// For the reply that it builds for a blocked client, in the middle of its own connection's request.
    pub waiter_reply: ReplyState,
}

/// One loop's share of the work, since the last reset.
pub struct Load {
    pub connections: usize,
    pub requests: u64,
    pub busy: Duration,
}

impl LoopState {
    pub fn load(&self) -> Load {
        let totals = Totals::of([&self.counters]);
        let busy = Duration::from_micros(totals[Counter::BusyUs]);
        Load { connections: self.connections.load(Relaxed), requests: totals.requests(), busy }
    }
}

pub struct Instance {
    /// As it was at the start, with the ports that were really bound. What can change has a method: see [`settings`].
    pub config: Config,
    live: settings::Live,
    pub pause: Pause,
    pub replication: replication::Replication,
    pub upgrades: upgrades::Upgrades,
    pub waiters: Arc<Waiters>,
    pub broker: Arc<Broker>,
    pub tracking: Arc<Tracking>,
    pub key_events: Arc<KeyEvents>,
    pub store: Store,
    pub clock: Arc<Clock>,
    pub insight: Insight,
    pub snapshots: Option<Arc<Snapshots>>,
    pub scripts: ScriptCache,
    has_roma_clients: AtomicBool,
    pub loops: Box<[LoopState]>,
    /// The memory that connections hold between turns. Loops add to it in coarse steps.
    pub connection_bytes: AtomicUsize,
    /// Whether any request waits for such memory.
    pub has_waiting: AtomicBool,
}

impl Instance {
    pub fn new(config: Config) -> Self {
        let options = config.store_options();
        Self::with(config, &options, Clock::default())
    }

    /// For tests, which choose the hash seed and the time.
    pub fn with(mut config: Config, options: &store::Options, clock: Clock) -> Self {
        let store = Store::new(options);
        if store.memory_limit() < config.memory_limit {
            let (had, asked) = (store.memory_limit() >> 20, config.memory_limit >> 20);
            log::warn!(
                "the system gives less memory than -m asks for, so the limit is {had} MiB and not {asked}; \
                 see `ulimit -v`, `ulimit -d` and vm.overcommit_memory"
            );
            config.memory_limit = store.memory_limit();
        }
        let insight = Insight::new(config.loops, clock.now().ms);
        insight.slow_log.set_threshold_us(config.slow_log_threshold_us);
        insight.slow_log.set_max_len(config.slow_log_len);
        insight.latency.set_threshold_ms(config.latency_threshold_ms);
        let loops: Box<[LoopState]> = (0..config.loops).map(|_| LoopState::default()).collect();
        let broker = Arc::new(Broker::new(loops.iter().map(|state| Arc::clone(&state.mailbox))));
        let instance = Self {
            tracking: Tracking::new(&broker, config.tracked_keys).into(),
            key_events: KeyEvents::new(&broker).into(),
            broker,
            live: settings::Live::new(&config),
            pause: Pause::default(),
            replication: replication::Replication::new(&config),
            upgrades: upgrades::Upgrades::default(),
            waiters: Arc::default(),
            insight,
            store,
            snapshots: config.snapshot.clone().map(|settings| Snapshots::new(settings, clock.now())),
            clock: clock.into(),
            loops,
            scripts: ScriptCache::default(),
            has_roma_clients: config.nodes.is_some().into(),
            connection_bytes: AtomicUsize::new(0),
            has_waiting: AtomicBool::new(false),
            config,
        };
        instance.broker.set_budget(instance.connection_budget());
        instance.key_events.set_classes(broker::EventClasses(instance.config.key_events), &instance.store);
        instance
    }

    /// Fills the store from its file, if it has one. Call it before the loops start.
    pub fn load(&self) -> Result<(), String> {
        let Some(snapshots) = &self.snapshots else { return Ok(()) };
        if let Some(saved_unix_ms) = snapshots.load(&self.store, &self.clock)?
            && self.config.replica_of.is_some()
        {
            // Its primary has gone on since, and it may be promoted before it hears how far.
            self.replication.note_primary_cas(self.store.next_cas(), self.clock.now().at_unix_ms(saved_unix_ms).0);
        }
        Ok(())
    }

    /// Saves the store to its file, if it has one. Call it after the loops have ended.
    pub fn save(&self) -> Result<(), String> {
        let save = |snapshots: &Arc<Snapshots>| snapshots.save_at_exit(&self.store, &self.clock);
        self.snapshots.as_ref().map_or(Ok(()), save)
    }

    #[inline(always)]
    pub fn is_cluster_node(&self) -> bool {
        self.config.cluster.is_some()
    }

    /// Whether the server was given a routing table, or has been asked for one.
    #[inline(always)]
    pub fn has_roma_clients(&self) -> bool {
        self.has_roma_clients.load(Relaxed)
    }

    pub fn note_roma_client(&self) {
        if !self.has_roma_clients() {
            self.has_roma_clients.store(true, Relaxed);
        }
    }

    pub fn connections(&self) -> usize {
        self.loops.iter().map(|state| state.connections.load(Relaxed)).sum()
    }

    pub fn find_client(&self, id: u64) -> Option<Recipient> {
        let mut loops = self.loops.iter().enumerate();
        loops.find_map(|(loop_number, state)| Some(Recipient { loop_number, client: state.clients.with_id(id)? }))
    }

    pub fn totals(&self) -> Totals {
        Totals::of(self.loops.iter().map(|state| &state.counters))
    }

    pub fn reset_counters(&self) {
        self.loops.iter().for_each(|state| state.counters.reset());
        self.loops.iter().for_each(|state| state.class_counts.reset());
        self.store.reset_tally();
        self.insight.reset(self.clock.now().ms);
    }
}
