//! Statistics under memcached's names, for its text and binary protocols. A figure that has no meaning here is
//! left out.

mod classes;
mod insight;

use std::fmt::{Display, Write as _};
use std::net::SocketAddr;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use log::LevelFilter;

pub use self::classes::{MAX_CLASS_ID, class_id};
use crate::MEMCACHED_VERSION;
use crate::command::{Context, Refusal};
use crate::config::{Config, Endpoint, Speaks, Syscalls};
use crate::insight::Estimate;
use crate::instance::{Counter, Instance, Peak, Resources};
use crate::store::Compress;

/// What `verbosity` and `-v` count up through.
const VERBOSITY_LEVELS: [LevelFilter; 3] = [LevelFilter::Info, LevelFilter::Debug, LevelFilter::Trace];

const COUNTERS: &[(&str, Counter)] = &[
    ("total_connections", Counter::ConnectionsAccepted),
    ("rejected_connections", Counter::ConnectionsRejected),
    ("cmd_set", Counter::Stores),
    ("cmd_flush", Counter::Flushes),
    ("cmd_meta", Counter::MetaRequests),
    ("get_hits", Counter::GetHits),
    ("get_misses", Counter::GetMisses),
    ("delete_hits", Counter::DeleteHits),
    ("delete_misses", Counter::DeleteMisses),
    ("incr_hits", Counter::IncrHits),
    ("incr_misses", Counter::IncrMisses),
    ("decr_hits", Counter::DecrHits),
    ("decr_misses", Counter::DecrMisses),
    ("cas_hits", Counter::CasHits),
    ("cas_misses", Counter::CasMisses),
    ("cas_badval", Counter::CasMismatches),
    ("touch_hits", Counter::TouchHits),
    ("touch_misses", Counter::TouchMisses),
    ("store_too_large", Counter::StoresTooLarge),
    ("auth_errors", Counter::LoginsFailed),
    ("auth_cmds", Counter::Logins),
    ("ssl_handshake_errors", Counter::TlsFailures),
    ("idle_kicks", Counter::IdleKicks),
    ("bytes_read", Counter::BytesRead),
    ("bytes_written", Counter::BytesWritten),
    ("listen_disabled_num", Counter::AcceptPauses),
    ("conn_yields", Counter::Yields),
    ("conn_budget_pauses", Counter::BudgetPauses),
    ("conn_budget_refusals", Counter::BudgetRefusals),
    ("conn_budget_closes", Counter::BudgetCloses),
];

/// The level for a verbosity. Any above the highest means the highest.
pub fn log_level(verbosity: u64) -> LevelFilter {
    VERBOSITY_LEVELS[verbosity.min(VERBOSITY_LEVELS.len() as u64 - 1) as usize]
}

/// Takes each figure's name and value.
pub struct StatWriter<'e> {
    emit: &'e mut dyn FnMut(&str, &str),
    /// Room to write them in.
    text: String,
}

impl StatWriter<'_> {
    pub fn add(&mut self, name: impl Display, value: impl Display) {
        self.text.clear();
        let _ = write!(self.text, "{name}");
        let name_len = self.text.len();
        let _ = write!(self.text, "{value}");
        (self.emit)(&self.text[..name_len], &self.text[name_len..]);
    }
}

/// Calls `emit` with each figure of a group. The general one has no name, and `reset` has no figures.
pub fn report(group: &[u8], cx: &mut Context, emit: &mut dyn FnMut(&str, &str)) -> Result<(), Refusal> {
    let report = &mut StatWriter { emit, text: String::new() };
    match group {
        b"" => general(cx, report),
        b"settings" => settings(cx.instance, report),
        b"items" => classes::items(cx, report),
        b"slabs" => classes::slabs(cx, report),
        b"sizes" => classes::sizes(cx, report),
        b"conns" => connections(cx, report),
        b"loops" => loops(cx.instance, report),
        b"hotkeys" | b"prefixes" if !cx.instance.config.allow_dumps => return Err(Refusal::Disabled),
        b"hotkeys" => insight::hot_keys(cx, report),
        b"prefixes" => insight::prefixes(cx, report),
        b"slowlog" => insight::slow_log(cx, report),
        b"latency" => insight::latency(cx, report),
        b"errors" => insight::counts(&cx.instance.insight.errors(), report),
        b"unsupported" => insight::counts(&cx.instance.insight.unsupported(), report),
        b"reset" => cx.reset_statistics(),
        _ => return Err(Refusal::Missing),
    }
    Ok(())
}

fn general(cx: &mut Context, report: &mut StatWriter) {
    let (instance, usage, totals, process) = (cx.instance, cx.usage(), cx.instance.totals(), Resources::read());
    let seconds = |time: Duration| format!("{}.{:06}", time.as_secs(), time.subsec_micros());
    report.add("pid", std::process::id());
    report.add("uptime", instance.clock.uptime_secs());
    report.add("time", cx.now().unix_secs());
    report.add("version", MEMCACHED_VERSION);
    report.add("ostia_version", crate::VERSION);
    report.add("pointer_size", usize::BITS);
    report.add("rusage_user", seconds(process.user_time));
    report.add("rusage_system", seconds(process.system_time));
    report.add("threads", instance.loops.len());
    report.add("max_connections", instance.max_connections());
    report.add("curr_connections", instance.connections());
    report.add("accepting_conns", u8::from(instance.connections() < instance.max_connections()));
    report.add("is_replica", u8::from(instance.replication.is_restricted()));
    report.add("total_commands", totals.requests());
    report.add("cmd_get", totals[Counter::GetHits] + totals[Counter::GetMisses]);
    report.add("cmd_touch", totals[Counter::TouchHits] + totals[Counter::TouchMisses]);
    COUNTERS.iter().for_each(|&(name, counter)| report.add(name, totals[counter]));
    report.add("conn_budget_bytes", instance.connection_budget());
    report.add("conn_bytes", instance.connection_memory());
    report.add("longest_turn_us", totals[Peak::TurnUs]);
    report.add("longest_upkeep_us", totals[Peak::UpkeepUs]);
    report.add("slow_requests", instance.insight.slow_log.total());
    report.add("limit_maxbytes", usage.limit_bytes);
    report.add("total_malloced", usage.used_bytes);
    report.add("bytes", usage.item_bytes);
    report.add("hash_bytes", usage.index_bytes);
    usage.compression.named().into_iter().for_each(|(name, figure)| report.add(name, figure));
    report.add("curr_items", usage.items());
    report.add("total_items", usage.tally.stored);
    report.add("store_no_memory", usage.tally.refused);
    report.add("evictions", usage.tally.evicted);
    report.add("evicted_unfetched", usage.tally.evicted_unfetched);
    report.add("reclaimed", usage.tally.expired);
    report.add("expired_unfetched", usage.tally.expired_unfetched);
    report.add("get_expired", usage.tally.expired_on_access);
    for (name, ratio) in instance.insight.estimate().iter().flat_map(Estimate::named) {
        report.add(name, format_args!("{ratio:.4}"));
    }
}

fn loops(instance: &Instance, report: &mut StatWriter) {
    for (number, load) in instance.loops.iter().map(|state| state.load()).enumerate() {
        report.add(format_args!("{number}:connections"), load.connections);
        report.add(format_args!("{number}:commands"), load.requests);
        report.add(format_args!("{number}:busy_seconds"), format_args!("{:.6}", load.busy.as_secs_f64()));
    }
}

fn settings(instance: &Instance, report: &mut StatWriter) {
    let config = &instance.config;
    let yes_no = |yes| if yes { "yes" } else { "no" };
    report.add("maxbytes", instance.store.memory_limit());
    report.add("maxconns", instance.max_connections());
    endpoints(config, report);
    report.add("verbosity", VERBOSITY_LEVELS.iter().rposition(|&level| level <= log::max_level()).unwrap_or(0));
    report.add("evictions", if instance.store.when_full().evicts() { "on" } else { "off" });
    report.add("compression", if config.compress == Compress::Never { "off" } else { "on" });
    report.add("num_threads", config.loops);
    report.add("tcp_backlog", config.backlog);
    report.add("item_size_max", config.item_limit);
    report.add("value_size_max", instance.store.value_limit());
    report.add("client_flags_size", size_of::<u32>());
    report.add("idle_timeout", instance.idle_timeout().unwrap_or_default().as_secs());
    report.add("cas_enabled", "yes");
    report.add("track_sizes", "yes");
    // Monitors look for LRU tuning if this says yes.
    report.add("lru_crawler", "no");
    report.add("shutdown_command", yes_no(config.allow_shutdown));
    report.add("flush_enabled", yes_no(config.allow_flush));
    report.add("dump_enabled", yes_no(config.allow_dumps));
    report.add("auth_enabled_ascii", yes_no(config.passwords.is_some()));
    report.add("auth_enabled_sasl", yes_no(config.passwords.is_some()));
    report.add("ssl_enabled", yes_no(config.certificates.is_some()));
    if let Some(snapshot) = &config.snapshot {
        report.add("memory_file", snapshot.path.as_os_str().as_encoded_bytes().escape_ascii());
    }
    report.add("io", if config.syscalls == Syscalls::Uring { "uring" } else { "plain" });
    report.add("spin_us", instance.spin().as_micros());
}

fn endpoints(config: &Config, report: &mut StatWriter) {
    let (mut addresses, mut socket) = (Vec::new(), None);
    for listen in &config.listen {
        match &listen.endpoint {
            Endpoint::Tcp(address) => addresses.push(address),
            Endpoint::Unix { path, mode } => socket = Some((path.as_os_str().as_encoded_bytes().escape_ascii(), mode)),
        }
    }
    let listed = addresses.iter().map(ToString::to_string).collect::<Vec<_>>().join(",");
    report.add("tcpport", addresses.first().map_or(0, |address| address.port()));
    report.add("udpport", 0);
    report.add("inter", if listed.is_empty() { "NULL" } else { &listed });
    match socket {
        Some((path, mode)) => {
            report.add("domain_socket", path);
            report.add("umask", format_args!("{mode:o}"));
        }
        None => report.add("domain_socket", "NULL"),
    }
    let protocol = match config.listen.first().map(|listen| listen.speaks) {
        Some(Speaks::Text) => "ascii",
        Some(Speaks::Binary) => "binary",
        _ => "auto-negotiate",
    };
    report.add("binding_protocol", protocol);
}

fn shown_address(address: Option<SocketAddr>) -> String {
    match address {
        Some(SocketAddr::V4(address)) => format!("tcp:{address}"),
        Some(SocketAddr::V6(address)) => format!("tcp6:{address}"),
        None => "unix:".to_owned(),
    }
}

fn connections(cx: &Context, report: &mut StatWriter) {
    for client in cx.instance.loops.iter().flat_map(|state| state.clients.list()) {
        let idle_ms = cx.now().ms.saturating_sub(client.last_active_ms.load(Relaxed));
        report.add(format_args!("{}:addr", client.fd), shown_address(client.peer_address()));
        report.add(format_args!("{}:listen_addr", client.fd), shown_address(client.local_address()));
        report.add(format_args!("{}:secs_since_last_cmd", client.fd), idle_ms / 1000);
    }
}
