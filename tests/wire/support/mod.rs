//! A real server in this process, and clients for it.

pub mod client;
pub mod frames;
pub mod held_script;
pub mod program;
mod redis;
pub mod transcript;

use std::net::SocketAddr;

pub use client::Client;
use ostia::config::{Config, Listen, Syscalls};
use ostia::server::{Running, Server};
use ostia::store::Compress;
pub use transcript::{Transcript, play};

/// Stops when dropped.
pub struct TestServer {
    pub address: SocketAddr,
    pub running: Running,
}

impl TestServer {
    /// Two loops on a free loopback port, with otherwise default settings.
    pub fn start() -> Self {
        Self::with(|_| {})
    }

    pub fn with(change: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config { listen: vec![Listen::loopback(0)], loops: 2, ..Config::default() };
        // CI runs the suite a second time with this set.
        if std::env::var_os("OSTIA_TEST_PLAIN_IO").is_some() {
            config.syscalls = Syscalls::Plain;
        }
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
