//! The life of the server's process, from the limits and the user to the signal that ends it.

mod cluster;
mod daemon;
mod limits;
pub mod logging;
mod pid_file;
mod signals;
mod user;

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::Arc;

use log::Level;

use crate::config::{Config, DEFAULT_MAX_CONNECTIONS, Endpoint, Listen, Speaks};
use crate::instance::{Instance, available_memory, open_files};
use crate::metrics::{Metrics, Phase};
use crate::server::Server;
use pid_file::PidFile;
use signals::Signals;

pub struct Launch {
    pub config: Config,
    /// No address was given. memcached would listen on all of them, so the start-up line explains.
    pub listens_by_default: bool,
    /// An RDB file to start from.
    pub import: Option<PathBuf>,
    pub metrics: Option<SocketAddr>,
    pub user: Option<String>,
    pub daemon: bool,
    /// Whether a daemon goes on writing to standard error.
    pub keep_log: bool,
    pub pid_file: Option<PathBuf>,
    pub core_dumps: bool,
}

/// Serves until a signal or a `shutdown` command.
pub fn run(mut launch: Launch) -> Result<(), String> {
    let config = &mut launch.config;
    crate::sys::heap::return_large_buffers();
    if limits::is_address_space_limited() {
        crate::sys::heap::use_one_arena();
    }
    let background = |error| format!("cannot go to the background: {error}");
    let starting = launch.daemon.then(daemon::detach).transpose().map_err(background)?;
    let signals = Signals::block().map_err(|error| format!("cannot block signals: {error}"))?;

    if let Err(shortfall) = open_files::allow_for(config, config.max_connections) {
        // Many systems allow fewer than the default, and few servers need that many.
        let level = if config.max_connections == DEFAULT_MAX_CONNECTIONS { Level::Info } else { Level::Warn };
        config.max_connections = shortfall.fit(config.max_connections);
        let kept = config.max_connections;
        log::log!(level, "-c {shortfall}, so it is {kept}; raise the limit with `ulimit -n` or LimitNOFILE");
    }
    // Before the sockets, so that a Unix socket's file belongs to the user.
    if let Some(name) = &launch.user {
        user::assume(name)?;
    }
    if launch.core_dumps {
        limits::allow_core_dumps();
    }

    let server = Server::bind(launch.config).map_err(|error| error.to_string())?;
    let metrics = launch.metrics.map(|address| serve_metrics(address, server.instance())).transpose()?;
    // Distributions pass -P whether or not anything reads the file, and memcached serves without it.
    let _pid_file = launch.pid_file.and_then(|path| {
        PidFile::create(&path).inspect_err(|error| log::warn!("cannot write {}: {error}", path.display())).ok()
    });
    let instance = Arc::clone(server.instance());
    let set_phase = |phase| metrics.iter().for_each(|metrics| metrics.set_phase(phase));
    fill(&instance, launch.import)?;
    let served = serve(server, signals, || {
        set_phase(Phase::Ready);
        announce(&instance, launch.listens_by_default);
        starting.map_or(Ok(()), |starting| starting.finish(launch.keep_log)).map_err(background)
    });
    set_phase(Phase::Stopping);
    // Even if the loops never started: loading has marked the file as served from.
    match (served, instance.save()) {
        (Err(not_served), Err(not_saved)) => Err(format!("{not_served}; {not_saved}")),
        (served, saved) => served.and(saved),
    }
}

/// Loads the saved file, or else the RDB file.
fn fill(instance: &Instance, import: Option<PathBuf>) -> Result<(), String> {
    let saved = instance.config.snapshot.as_ref().map(|settings| &settings.path).filter(|path| path.exists());
    instance.load()?;
    cluster::drop_moved_keys(instance)?;
    match (import, saved) {
        // The flag may stay in a unit file, and the old values must not come back with each restart.
        (Some(path), Some(saved)) => log::info!("not importing {path:?}, since {saved:?} shows an earlier run"),
        (Some(path), None) => crate::import::load_file(&path, instance)?,
        (None, _) => {}
    }
    Ok(())
}

/// Starts the loops, calls `on_ready`, and returns once they have all ended.
fn serve(server: Server, signals: Signals, on_ready: impl FnOnce() -> Result<(), String>) -> Result<(), String> {
    let mut running = server.start().map_err(|error| format!("cannot start the loops: {error}"))?;
    let (control, instance) = (Arc::clone(running.control()), Arc::clone(running.instance()));
    let reload = move || {
        if let Some(certificates) = &instance.config.certificates {
            certificates.reload();
        }
        if let Some(passwords) = &instance.config.passwords {
            passwords.reload();
        }
        instance.config.primary_credentials.reload();
    };
    signals.handle(move || control.stop(), reload).map_err(|error| format!("cannot wait for signals: {error}"))?;
    on_ready()?;
    running.wait();
    Ok(())
}

fn serve_metrics(address: SocketAddr, instance: &Arc<Instance>) -> Result<Metrics, String> {
    Metrics::serve(address, Arc::clone(instance))
        .inspect(|metrics| log::info!("metrics at http://{}/metrics", metrics.address))
        .map_err(|error| format!("cannot serve metrics on {address}: {error}"))
}

fn announce(instance: &Instance, listens_by_default: bool) {
    let (config, budget) = (&instance.config, instance.connection_budget());
    let (budget_mib, most_mib) = (budget >> 20, instance.most_memory().div_ceil(1 << 20));
    if config.memory_limit.saturating_add(budget) > available_memory() {
        log::warn!(
            "the cache and its connections may need {most_mib} MiB, but the machine or its limits allow {}; lower -m",
            available_memory() >> 20
        );
    }
    let places: Vec<String> = config.listen.iter().map(describe).collect();
    let advice = if listens_by_default { "; only this machine can connect, -l 0.0.0.0 opens it to others" } else { "" };
    let (memory_mib, loops) = (config.memory_limit >> 20, config.loops);
    let plural = if loops == 1 { "" } else { "s" };
    log::info!(
        "version {} listening on {} with {memory_mib} MiB and {loops} loop{plural} \
         (up to {budget_mib} MiB for connections, {most_mib} MiB in all){advice}",
        crate::VERSION,
        places.join(", ")
    );
}

fn describe(listen: &Listen) -> String {
    match &listen.endpoint {
        Endpoint::Tcp(address) => match (listen.speaks == Speaks::Resp, listen.tls) {
            (false, false) => address.to_string(),
            (false, true) => format!("{address} (TLS)"),
            (true, false) => format!("{address} (RESP)"),
            (true, true) => format!("{address} (RESP over TLS)"),
        },
        Endpoint::Unix { path, .. } => path.display().to_string(),
    }
}
