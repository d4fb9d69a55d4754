//! The handlers that the command table names, by subject.

pub mod bits;
pub mod clients;
pub mod config;
pub mod connection;
pub mod expiry;
pub mod hashes;
pub mod info;
pub mod introspect;
pub mod keys;
pub mod latency;
pub mod lcs;
pub mod lists;
pub mod operator;
pub mod replication;
pub mod saving;
pub mod scan;
pub mod scripts;
pub mod strings;
