//! The life of the server's process, from the limits and the user to the signal that ends it.

mod cluster;
mod daemon;
mod limits;
pub mod logging;
mod notify;
mod pid_file;
mod signals;
mod upgrade;
mod user;

use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::sync::Arc;

use log::Level;
use rustix::process::Signal;

use crate::config::{Config, DEFAULT_MAX_CONNECTIONS, Endpoint, Listen, Speaks};
use crate::instance::{Instance, available_memory, open_files};
use crate::metrics::{Health, Metrics};
use crate::plural::quantity;
use crate::server::{Running, Server};
use crate::text_file;
use pid_file::PidFile;
use signals::Signals;
pub use upgrade::Predecessor;
use upgrade::{Baseline, Inheritance, Upgrader};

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

/// Serves until a signal, a `shutdown` command or an upgrade. A predecessor is told why this process cannot take over.
pub fn run(launch: Result<Launch, String>, mut predecessor: Option<Predecessor>) -> Result<(), String> {
    text_file::end_inheriting();
    let outcome = launch.and_then(|launch| start_and_serve(launch, predecessor.as_mut()));
    outcome.inspect_err(|reason| predecessor.iter().for_each(|predecessor| predecessor.report(reason)))
}

fn start_and_serve(mut launch: Launch, mut predecessor: Option<&mut Predecessor>) -> Result<(), String> {
    let (config, program) = (&mut launch.config, upgrade::own_path());
    text_file::first_folder();
    crate::sys::heap::return_large_buffers();
    if limits::is_address_space_limited() {
        crate::sys::heap::use_one_arena();
    }
    let background = |error| format!("cannot go to the background: {error}");
    let starting = (launch.daemon && predecessor.is_none()).then(daemon::detach).transpose().map_err(background)?;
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
    if config.certificates.is_some() {
        crate::certificates::seed_random_numbers();
    }

    let server = match &mut predecessor {
        None => Server::bind(launch.config).map_err(|error| error.to_string())?,
        Some(predecessor) => predecessor.server(launch.config)?,
    };
    let instance = Arc::clone(server.instance());
    let inherited = predecessor.as_mut().and_then(|predecessor| predecessor.take("metrics"));
    let metrics = launch.metrics.map(|address| serve_metrics(address, inherited, &instance)).transpose()?;
    let (metrics, metrics_listener) = metrics.unzip();
    let inheritance = Inheritance {
        program,
        listeners: server.listeners(),
        metrics: metrics_listener,
        baseline: Baseline::of(&instance),
    };
    let set_health = |health| metrics.iter().for_each(|metrics| metrics.set_health(health));
    // Distributions pass -P whether or not anything reads the file, and memcached serves without it.
    let write_pid_file = || {
        let path = launch.pid_file.as_ref()?;
        PidFile::create(path).inspect_err(|error| log::warn!("cannot write {}: {error}", path.display())).ok()
    };
    let no_loops = |error| format!("cannot start the loops: {error}");
    let (_pid_file, running) = match &mut predecessor {
        None => {
            let pid_file = write_pid_file();
            fill(&instance, launch.import)?;
            (pid_file, server.start().map_err(no_loops))
        }
        Some(predecessor) => {
            let (running, held) = server.start_held().map_err(no_loops)?;
            predecessor.take_over(&instance, held)?;
            (write_pid_file(), Ok(running))
        }
    };
    let served = running.and_then(|running| {
        serve(running, signals, inheritance, || {
            set_health(Health::Ready);
            announce(&instance, launch.listens_by_default);
            notify::ready("");
            predecessor.iter().for_each(|predecessor| predecessor.dismiss());
            starting.map_or(Ok(()), |starting| starting.finish(launch.keep_log)).map_err(background)
        })
    });
    if served == Ok(Ending::HandedOver) {
        metrics.iter().for_each(Metrics::retire);
        return Ok(());
    }
    set_health(Health::Stopping);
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
        (Some(path), None) => {
            crate::import::load_file(&path, instance)?;
            instance.snapshots.iter().try_for_each(|snapshots| snapshots.leave_trace(&instance.store))?;
        }
        (None, _) => {}
    }
    Ok(())
}

#[derive(PartialEq, Eq)]
enum Ending {
    Stopped,
    HandedOver,
}

/// Calls `on_ready`, and returns once the loops have all ended.
fn serve(
    mut running: Running,
    signals: Signals,
    inheritance: Inheritance,
    on_ready: impl FnOnce() -> Result<(), String>,
) -> Result<Ending, String> {
    let (control, instance) = (Arc::clone(running.control()), Arc::clone(running.instance()));
    let upgrader = Upgrader::new(Arc::clone(&instance), Arc::clone(&control), inheritance);
    let shared = Arc::clone(&upgrader);
    let on_signal = move |signal| match signal {
        _ if !shared.is_for_us(signal) => {}
        Signal::HUP => reload(&instance.config),
        Signal::USR2 => shared.begin(),
        _ => {
            log::info!("stopping on {}", signals::name(signal));
            control.stop();
        }
    };
    signals.handle(on_signal).map_err(|error| format!("cannot wait for signals: {error}"))?;
    on_ready()?;
    running.join();
    Ok(if upgrader.finish() { Ending::HandedOver } else { Ending::Stopped })
}

fn reload(config: &Config) {
    if let Some(certificates) = &config.certificates {
        certificates.reload();
    }
    if let Some(passwords) = &config.passwords {
        passwords.reload();
    }
    config.primary_credentials.reload();
}

/// Also gives a descriptor of its listener. One that is inherited is left to the old process until this one is ready.
fn serve_metrics(
    address: SocketAddr,
    inherited: Option<OwnedFd>,
    instance: &Arc<Instance>,
) -> Result<(Metrics, OwnedFd), String> {
    let health = if inherited.is_some() { Health::Absent } else { Health::Loading };
    let listener = inherited.map_or_else(|| TcpListener::bind(address), |inherited| Ok(inherited.into()));
    let serve = |listener: TcpListener| {
        let descriptor = listener.try_clone()?.into();
        Ok((Metrics::serve(listener, Arc::clone(instance), health)?, descriptor))
    };
    listener
        .and_then(serve)
        .inspect(|(metrics, _)| log::info!("metrics at http://{}/metrics", metrics.address))
        .map_err(|error| format!("cannot serve metrics on {address}: {error}"))
}

fn announce(instance: &Instance, listens_by_default: bool) {
    let (config, budget) = (&instance.config, instance.connection_budget());
    let most_mib_with = |extra: usize| instance.most_memory().saturating_add(extra).div_ceil(1 << 20);
    let replication_bytes = instance.store.replication_bytes();
    let role_bytes = if config.replica_of.is_some() { replication_bytes } else { 0 };
    if config.memory_limit.saturating_add(role_bytes).saturating_add(budget) > available_memory() {
        log::warn!(
            "the cache and its connections may need {} MiB, but the machine or its limits allow {}; lower -m",
            most_mib_with(role_bytes),
            available_memory() >> 20
        );
    }
    let places: Vec<String> = config.listen.iter().map(describe).collect();
    let advice = if listens_by_default { "; only this machine can connect, -l 0.0.0.0 opens it to others" } else { "" };
    let (memory_mib, loops) = (config.memory_limit >> 20, quantity(config.loops, "loop"));
    let (budget_mib, most_mib, replicating_mib) = (budget >> 20, most_mib_with(0), most_mib_with(replication_bytes));
    log::info!(
        "version {} listening on {} with {memory_mib} MiB and {loops} \
         (up to {budget_mib} MiB for connections, {most_mib} MiB in all, or {replicating_mib} MiB with replication){advice}",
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
