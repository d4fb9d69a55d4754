//! `--metrics`: Prometheus's `/metrics` and a health check, on a thread of their own.

mod http;
mod render;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::instance::Instance;

/// Answers until the process ends.
pub struct Metrics {
    pub address: SocketAddr,
    ready: Arc<AtomicBool>,
}

impl Metrics {
    /// The health check says "loading" until [`Self::set_ready`].
    pub fn serve(address: SocketAddr, instance: Arc<Instance>) -> io::Result<Self> {
        let listener = TcpListener::bind(address)?;
        let metrics = Self { address: listener.local_addr()?, ready: Arc::default() };
        let ready = Arc::clone(&metrics.ready);
        http::spawn(listener, Box::new(move |path| page(path, &instance, ready.load(Relaxed))))?;
        Ok(metrics)
    }

    pub fn set_ready(&self) {
        self.ready.store(true, Relaxed);
    }
}

fn page(path: &str, instance: &Instance, ready: bool) -> (&'static str, String) {
    match path {
        "/metrics" => ("200 OK", render::page(instance, ready)),
        "/health" if ready => ("200 OK", "ready\n".into()),
        "/health" => ("503 Service Unavailable", "loading\n".into()),
        _ => ("404 Not Found", "try /metrics or /health\n".into()),
    }
}
