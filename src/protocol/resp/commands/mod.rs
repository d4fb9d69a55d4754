//! The handlers that the command table names, by subject.

mod arguments;
pub mod bits;
pub mod blocking;
pub mod clients;
pub mod cluster;
mod collection_scan;
pub mod config;
pub mod connection;
mod drawing;
pub mod expiry;
pub mod hashes;
pub mod info;
pub mod introspect;
pub mod keys;
pub mod latency;
pub mod lcs;
pub mod lists;
pub mod operator;
pub mod payloads;
pub mod replication;
pub mod saving;
pub mod scan;
pub mod scripts;
pub mod sets;
pub mod sorted_ranges;
pub mod sorted_sets;
pub mod strings;
