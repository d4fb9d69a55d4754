//! The definition of the command line, with [`Changeable`]. Help, completions and the man page are made from it.
//!
//! Short and long names are memcached's. Where a flag with one value repeats, the last counts.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Arg, ArgAction, Args, Parser, Subcommand, ValueHint};

use super::changeable::Changeable;
use super::cluster::ClusterFlags;
use super::replication::ReplicationFlags;
use super::values;
use crate::config::{Skip, Speaks, Syscalls};
use crate::routing::RoutingTable;

/// A cache server for memcached, ROMA and Redis clients, on one port
#[derive(Parser)]
#[command(
    name = "ostia",
    version,
    args_override_self = true,
    args_conflicts_with_subcommands = true,
    disable_help_subcommand = true,
    mut_args = without_service_link
)]
pub struct CommandLine {
    #[command(subcommand)]
    pub tool: Option<Tool>,
    #[command(flatten)]
    pub flags: ServerFlags,
}

#[derive(Subcommand)]
pub enum Tool {
    /// Watch a running server
    #[cfg(feature = "top")]
    Top(super::top::TopFlags),
    /// Tell whether ostia can replace a running Redis or memcached, and with which flags
    Check(super::check::CheckFlags),
    /// Print a shell's completion script
    Completions { shell: clap_complete::Shell },
    /// Print the man page
    Man,
}

#[derive(Args)]
pub struct ServerFlags {
    /// Addresses, with or without ports (default: 127.0.0.1)
    #[arg(short, long, help_heading = "Network", value_name = "ADDRESS")]
    #[arg(env = "OSTIA_LISTEN", value_parser = values::text)]
    pub listen: Vec<String>,

    /// TCP port; 0 picks a free one
    #[arg(short, long, help_heading = "Network", default_value = "11211")]
    #[arg(env = "OSTIA_PORT", value_parser = values::port)]
    pub port: u16,

    /// Also listen on this port, for Redis's protocol alone
    #[arg(long, help_heading = "Network", value_name = "PORT")]
    #[arg(env = "OSTIA_RESP_PORT", value_parser = values::port)]
    pub resp_port: Option<u16>,

    /// Listen on a Unix socket instead of TCP
    #[arg(short = 's', long, help_heading = "Network", value_name = "FILE")]
    #[arg(env = "OSTIA_UNIX_SOCKET", value_parser = values::path, value_hint = ValueHint::FilePath)]
    pub unix_socket: Option<PathBuf>,

    /// Its permissions
    #[arg(short = 'a', long, help_heading = "Network", value_name = "MODE")]
    #[arg(default_value = "700", value_parser = values::file_mode)]
    pub unix_mask: u32,

    /// Connections waiting to be accepted
    #[arg(short = 'b', long, help_heading = "Network", value_name = "N")]
    #[arg(default_value = "1024", value_parser = values::between(1, i32::MAX))]
    pub listen_backlog: i32,

    /// Speak only this: auto, ascii or binary
    #[arg(short = 'B', long, help_heading = "Network", value_name = "NAME")]
    #[arg(default_value = "auto", value_parser = protocol)]
    pub protocol: Speaks,

    /// The servers that ROMA's clients shard over
    #[arg(long, help_heading = "Network", value_name = "HOST:PORT,...", env = "OSTIA_NODES")]
    pub nodes: Option<RoutingTable>,

    #[command(flatten)]
    pub changeable: Changeable,

    /// Largest memcached value
    #[arg(short = 'I', long, help_heading = "Memory", value_name = "SIZE", default_value = "1m")]
    #[arg(env = "OSTIA_MAX_ITEM_SIZE", value_parser = values::item_limit)]
    pub max_item_size: usize,

    /// When full, refuse writes instead of evicting
    #[arg(short = 'M', long, help_heading = "Memory")]
    pub disable_evictions: bool,

    /// When full, evict values without first compressing them
    #[arg(long, help_heading = "Memory")]
    pub no_compression: bool,

    /// Save here when stopping, and load at start
    #[arg(short = 'e', long, help_heading = "Memory", value_name = "FILE")]
    #[arg(env = "OSTIA_MEMORY_FILE", value_parser = values::path, value_hint = ValueHint::FilePath)]
    pub memory_file: Option<PathBuf>,

    /// Also save while serving, and recover after a crash
    #[arg(long, help_heading = "Memory", value_name = "SECONDS", requires = "memory_file")]
    #[arg(env = "OSTIA_SAVE_EVERY", value_parser = values::between(1, u64::from(u32::MAX)))]
    pub save_every: Option<u64>,

    /// Start with the keys of this Redis dump.rdb
    #[arg(long, help_heading = "Memory", value_name = "FILE")]
    #[arg(env = "OSTIA_IMPORT_RDB", value_parser = values::path, value_hint = ValueHint::FilePath)]
    pub import_rdb: Option<PathBuf>,

    /// What an import may leave out: types, limits, memory
    #[arg(long, help_heading = "Memory", value_name = "LIST", value_delimiter = ',')]
    #[arg(env = "OSTIA_IMPORT_SKIP", value_parser = skip)]
    pub import_skip: Vec<Skip>,

    #[command(flatten)]
    pub cluster: ClusterFlags,

    /// Require a login from this user:password file
    #[arg(short = 'Y', long, help_heading = "Access", value_name = "FILE")]
    #[arg(env = "OSTIA_AUTH_FILE", value_parser = values::path, value_hint = ValueHint::FilePath)]
    pub auth_file: Option<PathBuf>,

    // -Y turns SASL on by itself, and this needs it.
    #[arg(short = 'S', long, hide = true)]
    pub enable_sasl: bool,

    /// TLS; needs -o ssl_chain_cert=FILE,ssl_key=FILE
    #[arg(short = 'Z', long, help_heading = "Access")]
    pub enable_ssl: bool,

    /// Allow the shutdown command
    #[arg(short = 'A', long, help_heading = "Access")]
    pub enable_shutdown: bool,

    /// Forbid listing keys
    #[arg(short = 'X', long, help_heading = "Access")]
    pub disable_dumping: bool,

    /// Forbid Lua scripts
    #[arg(long, help_heading = "Access")]
    pub no_scripts: bool,

    /// Forbid flushes and deleting by prefix
    #[arg(short = 'F', long, help_heading = "Access")]
    pub disable_flush_all: bool,

    /// Event loops (default: one a core)
    #[arg(short, long, help_heading = "Process", value_name = "N")]
    #[arg(env = "OSTIA_THREADS", value_parser = values::between(1, 1024usize))]
    pub threads: Option<usize>,

    /// How sockets are served: auto, uring or plain
    #[arg(long, help_heading = "Process", value_name = "KIND", default_value = "auto")]
    #[arg(env = "OSTIA_IO")]
    pub io: Syscalls,

    /// If started as root, run as this user
    #[arg(short, long, help_heading = "Process", value_parser = values::text)]
    #[arg(value_hint = ValueHint::Username)]
    pub user: Option<String>,

    /// Go to the background once serving
    #[arg(short, long, help_heading = "Process")]
    pub daemon: bool,

    /// Keep the process id in this file
    #[arg(short = 'P', long, help_heading = "Process", value_name = "FILE")]
    #[arg(value_parser = values::path, value_hint = ValueHint::FilePath)]
    pub pidfile: Option<PathBuf>,

    /// Allow core dumps
    #[arg(short = 'r', long, help_heading = "Process")]
    pub enable_coredumps: bool,

    /// idle_timeout=SECONDS and ssl_* options
    #[arg(short = 'o', long, help_heading = "Process", value_name = "LIST", value_delimiter = ',')]
    #[arg(env = "OSTIA_EXTENDED", value_parser = values::text)]
    pub extended: Vec<String>,

    /// Serve /metrics and /health at this [HOST:]PORT
    #[arg(long, help_heading = "Monitoring", value_name = "ADDRESS")]
    #[arg(env = "OSTIA_METRICS", value_parser = values::address_with_port)]
    pub metrics: Option<SocketAddr>,

    /// Log more; may repeat
    #[arg(short, long, help_heading = "Monitoring", action = ArgAction::Count)]
    pub verbose: u8,

    /// Log only warnings and errors
    #[arg(short, long, help_heading = "Monitoring")]
    pub quiet: bool,

    #[arg(short = 'U', long, hide = true, value_parser = no_udp)]
    udp_port: Option<u16>,

    #[command(flatten)]
    pub tuning: Tuning,

    #[command(flatten)]
    pub replication: ReplicationFlags,
}

// Flags that only tune memcached's internals.
#[derive(Args)]
pub struct Tuning {
    #[arg(short = 'f', long, hide = true)]
    slab_growth_factor: Option<String>,
    #[arg(short = 'n', long, hide = true)]
    slab_min_size: Option<String>,
    #[arg(short = 'R', long, hide = true)]
    max_reqs_per_event: Option<String>,
    #[arg(short = 'D', hide = true)]
    prefix_delimiter: Option<String>,
    #[arg(short = 'N', long, alias = "napi_ids", hide = true)]
    napi_ids: Option<String>,
    #[arg(short = 'k', long, hide = true)]
    lock_memory: bool,
    #[arg(short = 'L', long, hide = true)]
    enable_largepages: bool,
    #[arg(short = 'C', long, hide = true)]
    disable_cas: bool,
    #[arg(short = 'W', long, hide = true)]
    disable_watch: bool,
}

impl Tuning {
    pub fn given(&self) -> impl Iterator<Item = &'static str> {
        let flags = [
            ("-f", self.slab_growth_factor.is_some()),
            ("-n", self.slab_min_size.is_some()),
            ("-R", self.max_reqs_per_event.is_some()),
            ("-D", self.prefix_delimiter.is_some()),
            ("-N", self.napi_ids.is_some()),
            ("-k", self.lock_memory),
            ("-L", self.enable_largepages),
            ("-C", self.disable_cas),
            ("-W", self.disable_watch),
        ];
        flags.into_iter().filter_map(|(name, given)| given.then_some(name))
    }
}

/// Beside a service named `ostia` or `ostia-resp`, Kubernetes sets `OSTIA_PORT` or `OSTIA_RESP_PORT` to the service's
/// URL in every pod. Nobody chose that as a setting, so the variable counts as unset.
fn without_service_link(flag: Arg) -> Arg {
    let value = flag.get_env().filter(|name| name.as_encoded_bytes().ends_with(b"_PORT")).and_then(std::env::var_os);
    let is_link = |value: &str| ["tcp://", "udp://", "sctp://"].iter().any(|scheme| value.starts_with(scheme));
    if value.is_some_and(|value| is_link(&value.to_string_lossy())) { flag.env(None) } else { flag }
}

fn protocol(value: &str) -> Result<Speaks, &'static str> {
    match value.trim() {
        "auto" => Ok(Speaks::Any),
        "ascii" => Ok(Speaks::Text),
        "binary" => Ok(Speaks::Binary),
        _ => Err("expected auto, ascii or binary"),
    }
}

fn skip(value: &str) -> Result<Skip, &'static str> {
    Skip::ALL.into_iter().find(|skip| skip.name() == value.trim()).ok_or("expected types, limits or memory")
}

fn no_udp(value: &str) -> Result<u16, String> {
    match values::port(value)? {
        0 => Ok(0),
        _ => Err("ostia does not speak UDP; use -U 0 and TCP".to_owned()),
    }
}
