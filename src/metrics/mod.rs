//! `--metrics`: Prometheus's `/metrics` and a health check, on a thread of their own.

mod http;
mod render;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use hyper::header::{ALLOW, CONTENT_TYPE, HeaderValue};
use hyper::{Method, Request, Response, StatusCode};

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
        http::spawn(listener, Arc::new(move |request| answer(&request, &instance, ready.load(Relaxed))))?;
        Ok(metrics)
    }

    pub fn set_ready(&self) {
        self.ready.store(true, Relaxed);
    }
}

fn answer(request: &Request<()>, instance: &Instance, ready: bool) -> Response<String> {
    let (status, body) = match request.uri().path() {
        _ if ![Method::GET, Method::HEAD].contains(request.method()) => {
            (StatusCode::METHOD_NOT_ALLOWED, "only GET and HEAD\n".into())
        }
        "/metrics" => (StatusCode::OK, render::page(instance, ready)),
        "/health" if ready => (StatusCode::OK, "ready\n".into()),
        "/health" => (StatusCode::SERVICE_UNAVAILABLE, "loading\n".into()),
        _ => (StatusCode::NOT_FOUND, "try /metrics or /health\n".into()),
    };
    let mut response = Response::new(body);
    *response.status_mut() = status;
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("text/plain; version=0.0.4; charset=utf-8"));
    headers.insert(ALLOW, HeaderValue::from_static("GET, HEAD"));
    response
}
