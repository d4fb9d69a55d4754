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
pub enum Health {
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
    health: Arc<Mutex<Health>>,
    switch: Arc<http::Switch>,
}

impl Metrics {
    pub fn serve(listener: TcpListener, instance: Arc<Instance>, first: Health) -> io::Result<Self> {
        let (address, health) = (listener.local_addr()?, Arc::new(Mutex::new(first)));
        let shared = Arc::clone(&health);
        let pages = Box::new(move |path: &str| {
            let health = *shared.lock().expect("no holder panics");
            page(path, &instance, health)
        });
        let metrics = Self { address, health, switch: http::spawn(listener, pages)? };
        metrics.set_health(first);
        Ok(metrics)
    }

    pub fn set_health(&self, health: Health) {
        *self.health.lock().expect("no holder panics") = health;
        self.switch.set_accepting(health != Health::Absent);
    }

    /// Leaves the listener to another process, and gives the requests that have begun a moment to end.
    pub fn retire(&self) {
        self.switch.set_accepting(false);
        self.switch.await_idle();
    }
}

fn page(path: &str, instance: &Instance, health: Health) -> (&'static str, String) {
    let is_copying = health == Health::Ready && instance.replication.access() == Access::Loading;
    let health = if is_copying { Health::Loading } else { health };
    match path {
        "/metrics" => ("200 OK", render::page(instance, health == Health::Ready)),
        "/health" => match health {
            Health::Loading | Health::Absent => ("503 Service Unavailable", "loading\n".into()),
            Health::Ready => ("200 OK", "ready\n".into()),
            Health::Stopping => ("503 Service Unavailable", "stopping\n".into()),
        },
        _ => ("404 Not Found", "try /metrics or /health\n".into()),
    }
}
