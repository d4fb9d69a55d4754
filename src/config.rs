//! How a server starts. For what can change afterwards, ask the instance: see its `settings`.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::auth::Passwords;
use crate::certificates::Certificates;
use crate::cluster::Cluster;
use crate::insight::{Latency, SlowLog};
use crate::primary::{Address, Credentials};
use crate::routing::RoutingTable;
use crate::store::{self, Compress, WhenFull};

/// The address space that the store leaves for connections and scripts, and for each loop's stack and buffers.
const BASE_HEADROOM_BYTES: usize = 80 << 20;
const LOOP_HEADROOM_BYTES: usize = 8 << 20;

/// As in Redis.
pub const DEFAULT_MAX_CONNECTIONS: usize = 10_000;

/// The protocols that a listener accepts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Speaks {
    /// Whichever the connection's first bytes belong to.
    Any,
    Text,
    Resp,
    Binary,
}

impl Speaks {
    pub fn includes_resp(self) -> bool {
        matches!(self, Self::Any | Self::Resp)
    }
}

/// How sockets are read and written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Syscalls {
    /// io_uring where the kernel allows it. A bound server has replaced this with its choice.
    Auto,
    Uring,
    Plain,
}

impl FromStr for Syscalls {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        match name.trim() {
            "auto" => Ok(Self::Auto),
            "uring" => Ok(Self::Uring),
            "plain" => Ok(Self::Plain),
            _ => Err("expected auto, uring or plain"),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Endpoint {
    /// Port 0 picks a free one.
    Tcp(SocketAddr),
    Unix {
        path: PathBuf,
        mode: u32,
    },
}

#[derive(Clone, Debug)]
pub struct Listen {
    pub endpoint: Endpoint,
    pub speaks: Speaks,
    /// Needs [`Config::certificates`].
    pub tls: bool,
}

impl Listen {
    pub fn loopback(port: u16) -> Self {
        Self { endpoint: Endpoint::Tcp((Ipv4Addr::LOCALHOST, port).into()), speaks: Speaks::Any, tls: false }
    }

    pub fn port(&self) -> Option<u16> {
        if let Endpoint::Tcp(address) = self.endpoint { Some(address.port()) } else { None }
    }
}

/// A kind of key that an import from Redis may leave out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Skip {
    Types,
    Limits,
    Memory,
}

impl Skip {
    pub const ALL: [Self; 3] = [Self::Types, Self::Limits, Self::Memory];

    pub fn name(self) -> &'static str {
        match self {
            Self::Types => "types",
            Self::Limits => "limits",
            Self::Memory => "memory",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Config {
    pub listen: Vec<Listen>,
    pub backlog: i32,
    pub loops: usize,
    pub syscalls: Syscalls,
    /// The longest that a busy loop polls for its next request before it sleeps.
    pub spin: Duration,
    pub memory_limit: usize,
    /// At most half the memory limit.
    pub item_limit: usize,
    pub when_full: WhenFull,
    /// Which of Redis's names for `when_full` was given, if any.
    pub eviction_policy: Option<i64>,
    pub compress: Compress,
    pub max_connections: usize,
    /// For all connections' buffers and queues together. The default is a share of the memory that is left.
    pub connection_memory: Option<usize>,
    pub idle_timeout: Option<Duration>,
    pub snapshot: Option<crate::snapshot::SnapshotConfig>,
    pub allow_flush: bool,
    /// Whether clients may list keys.
    pub allow_dumps: bool,
    pub allow_scripts: bool,
    /// The processor time that one run of a script may take, before any that its host adds.
    pub script_time_limit: Duration,
    pub allow_shutdown: bool,
    /// With `None`, no request is logged as slow.
    pub slow_log_threshold_us: Option<u64>,
    pub slow_log_len: usize,
    /// With 0, no latency spike is recorded.
    pub latency_threshold_ms: u64,
    /// The classes of key events that are published, as a bit for each.
    pub key_events: u16,
    /// The most keys that are tracked for clients' caches; 0 for no limit but that on memory.
    pub tracked_keys: usize,
    /// If set, every connection has to log in.
    pub passwords: Option<Passwords>,
    pub certificates: Option<Arc<Certificates>>,
    /// The servers that ROMA's clients shard over. Without it, this one names itself alone.
    pub nodes: Option<RoutingTable>,
    /// The servers that Redis Cluster's clients shard over, if this is one of them.
    pub cluster: Option<Box<Cluster>>,
    pub import_skips: Vec<Skip>,
    pub replica_of: Option<Address>,
    /// Where others reach this server while it is a replica, if that is not where its primary sees it.
    pub replica_announce: Option<Address>,
    pub replica_priority: u32,
    /// How many bytes of changes are kept for replicas. The default follows the memory limit.
    pub replication_buffer: Option<usize>,
    pub primary_credentials: Arc<Credentials>,
}

impl Default for Config {
    fn default() -> Self {
        let store = store::Options::default();
        Self {
            listen: vec![Listen::loopback(11211)],
            backlog: 1024,
            loops: std::thread::available_parallelism().map_or(1, usize::from),
            syscalls: Syscalls::Auto,
            spin: Duration::from_micros(30),
            memory_limit: store.memory_limit,
            item_limit: store.item_limit,
            when_full: store.when_full,
            eviction_policy: None,
            compress: store.compress,
            max_connections: DEFAULT_MAX_CONNECTIONS,
            connection_memory: None,
            idle_timeout: None,
            snapshot: None,
            allow_flush: true,
            allow_dumps: true,
            allow_scripts: true,
            script_time_limit: Duration::from_secs(5),
            allow_shutdown: false,
            slow_log_threshold_us: Some(SlowLog::DEFAULT_THRESHOLD_US),
            slow_log_len: SlowLog::DEFAULT_LEN,
            latency_threshold_ms: Latency::DEFAULT_THRESHOLD_MS,
            key_events: 0,
            tracked_keys: 1_000_000,
            passwords: None,
            certificates: None,
            nodes: None,
            cluster: None,
            import_skips: Vec::new(),
            replica_of: None,
            replica_announce: None,
            replica_priority: 100,
            replication_buffer: None,
            primary_credentials: Arc::default(),
        }
    }
}

impl Config {
    pub fn store_options(&self) -> store::Options {
        let Self { memory_limit, item_limit, when_full, compress, loops, replication_buffer: feed_limit, .. } = *self;
        let headroom_bytes = BASE_HEADROOM_BYTES + loops * LOOP_HEADROOM_BYTES;
        store::Options {
            memory_limit,
            item_limit,
            when_full,
            compress,
            loops,
            headroom_bytes,
            feed_limit,
            ..store::Options::default()
        }
    }
}
