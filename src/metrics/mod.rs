//! `--metrics`: Prometheus's `/metrics` and a health check, on a thread of their own.

mod http;
mod render;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::{Arc, Mutex};

use crate::instance::Instance;

/// What the health check says.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Phase {
    #[default]
    Loading,
    Ready,
    /// No longer serving, and perhaps saving.
    Stopping,
}

/// Answers until the process ends.
pub struct Metrics {
    pub address: SocketAddr,
    phase: Arc<Mutex<Phase>>,
}

impl Metrics {
    pub fn serve(address: SocketAddr, instance: Arc<Instance>) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        let metrics = Self { address: listener.local_addr()?, phase: Arc::default() };
        let phase = Arc::clone(&metrics.phase);
        let phase = move || *phase.lock().expect("no holder panics");
        http::spawn(listener, Box::new(move |path| page(path, &instance, phase())))?;
        Ok(metrics)
    }

    pub fn set_phase(&self, phase: Phase) {
        *self.phase.lock().expect("no holder panics") = phase;
    }
}

fn page(path: &str, instance: &Instance, phase: Phase) -> (&'static str, String) {
    match path {
        "/metrics" => ("200 OK", render::page(instance, phase == Phase::Ready)),
        "/health" => match phase {
            Phase::Loading => ("503 Service Unavailable", "loading\n".into()),
            Phase::Ready => ("200 OK", "ready\n".into()),
            Phase::Stopping => ("503 Service Unavailable", "stopping\n".into()),
        },
        _ => ("404 Not Found", "try /metrics or /health\n".into()),
    }
}
