//! `--metrics`: Prometheus's `/metrics` and a health check, on a thread of their own.

mod http;
mod render;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use crate::instance::Instance;
use crate::instance::replication::Access;

/// What the health check says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Loading,
    Ready,
    /// No longer serving, and perhaps saving.
    Stopping,
    /// Another process answers on the same listener.
    Absent,
}

/// Answers until the process ends.
pub struct Metrics {
    pub address: SocketAddr,
    phase: Arc<Mutex<Phase>>,
    switch: Arc<http::Switch>,
}

impl Metrics {
    pub fn serve(address: SocketAddr, instance: Arc<Instance>) -> io::Result<Self> {
        Self::serve_on(TcpListener::bind(address)?, instance, Phase::Loading)
    }

    pub fn serve_on(listener: TcpListener, instance: Arc<Instance>, first: Phase) -> io::Result<Self> {
        let (address, phase) = (listener.local_addr()?, Arc::new(Mutex::new(first)));
        let shared = Arc::clone(&phase);
        let pages = Box::new(move |path: &str| {
            let phase = *shared.lock().expect("no holder panics");
            page(path, &instance, phase)
        });
        let metrics = Self { address, phase, switch: http::spawn(listener, pages)? };
        metrics.set_phase(first);
        Ok(metrics)
    }

    pub fn set_phase(&self, phase: Phase) {
        *self.phase.lock().expect("no holder panics") = phase;
        self.switch.set_accepting(phase != Phase::Absent);
    }

    /// Leaves the listener to another process, and gives the requests that have begun a moment to end.
    pub fn retire(&self) {
        self.switch.set_accepting(false);
        self.switch.await_idle();
    }
}

fn page(path: &str, instance: &Instance, phase: Phase) -> (&'static str, String) {
    let is_copying = phase == Phase::Ready && instance.replication.access() == Access::Loading;
    let phase = if is_copying { Phase::Loading } else { phase };
    match path {
        "/metrics" => ("200 OK", render::page(instance, phase == Phase::Ready)),
        "/health" => match phase {
            Phase::Loading | Phase::Absent => ("503 Service Unavailable", "loading\n".into()),
            Phase::Ready => ("200 OK", "ready\n".into()),
            Phase::Stopping => ("503 Service Unavailable", "stopping\n".into()),
        },
        _ => ("404 Not Found", "try /metrics or /health\n".into()),
    }
}
