//! A real server in this process, and clients for it.

pub mod client;
pub mod frames;
pub mod held_script;
pub mod program;
mod redis;
pub mod transcript;

use std::net::SocketAddr;

pub use client::Client;
use ostia::config::{Config, Listen};
use ostia::server::{Running, Server};
use ostia::store::Compress;
pub use program::io_under_test;
pub use transcript::{Transcript, play};

/// Two loops on a free loopback port, with otherwise default settings.
pub fn test_config() -> Config {
    let syscalls = io_under_test().parse().expect("OSTIA_TEST_IO is valid");
    Config { listen: vec![Listen::loopback(0)], loops: 2, syscalls, ..Config::default() }
}

/// Stops when dropped.
pub struct TestServer {
    pub address: SocketAddr,
    pub running: Running,
}

impl TestServer {
    pub fn start() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = test_config();
        change(&mut config);
        let running = Server::bind(config).and_then(Server::start).expect("the server starts");
        let address = running.addresses().next().expect("the server has a TCP address");
        Self { address, running }
    }

    /// For tests of eviction, whose values would otherwise shrink to nothing whenever the server had a moment.
    pub fn uncompressed(mebibytes: usize) -> Self {
        Self::with(|config| (config.memory_limit, config.compress) = (mebibytes << 20, Compress::Never))
    }

    /// Connections made one after another land on different loops.
    pub fn connect(&self) -> Client {
        Client::connect(self.address)
    }

    /// One figure of `stats`.
    pub fn stat(&self, name: &str) -> u64 {
        self.connect().stat(name)
    }
}
