//! A cache server that speaks memcached's, ROMA's and Redis's protocols on one port.
//!
//! Bytes flow one way, and a layer knows only those to its right:
//!
//! ```text
//! server (sockets, loop, buffers) → protocol (parse, encode) → command (meaning) → store (memory)
//! ```

pub mod auth;
pub mod certificates;
mod check;
pub mod cli;
pub mod clock;
pub mod cluster;
pub mod command;
pub mod config;
mod glob;
mod handover;
pub mod import;
pub mod insight;
pub mod instance;
pub mod mailbox;
mod marshal;
pub mod metrics;
mod plural;
pub mod primary;
mod process;
pub mod protocol;
pub mod rdb;
mod remote;
pub mod replication;
pub mod replies;
mod routing;
mod score;
mod script;
pub mod server;
mod sha1;
#[cfg(test)]
mod simulator;
pub mod snapshot;
pub mod store;
mod sys;
mod text_file;
#[cfg(feature = "top")]
mod top;

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The release of memcached whose replies we give. Some clients can read nothing but three numbers.
pub const MEMCACHED_VERSION: &str = "1.6.45";
/// The release of Redis whose replies we give. Clients choose features by it.
pub const REDIS_VERSION: &str = "8.4.0";
