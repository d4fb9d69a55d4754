//! `INFO` and `TIME`: the server's statistics under Redis's names.

use std::cell::LazyCell;
use std::fmt::{Display, Write as _};
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::sync::LazyLock;

use super::saving;
use crate::clock;
use crate::config::Endpoint;
use crate::insight::{Estimate, NamedCount, ProtocolName};
use crate::instance::broker::TopicKind;
use crate::instance::replication::Access;
use crate::instance::{CommandCounter, Counter, Instance, PauseMode, Peak, Resources, Totals};
use crate::protocol::resp::call::{Args, Call, is};
use crate::protocol::resp::error::Outcome;
use crate::protocol::resp::{COMMANDS, REDIS_VERSION};
use crate::store::Usage;

/// Changes with every start, which is how monitors notice one.
static RUN_ID: LazyLock<String> =
    LazyLock::new(|| (0..5).map(|part| format!("{:08x}", RandomState::new().hash_one(part) as u32)).collect());

/// The default sections fit in this.
const USUAL_BYTES: usize = 4096;

/// The figures, and the text made of them so far.
struct InfoWriter<'a> {
    instance: &'a Instance,
    /// These take microseconds to add up, so that waits for a section which shows them.
    totals: &'a LazyCell<Totals, &'a dyn Fn() -> Totals>,
    usage: &'a LazyCell<Usage, &'a dyn Fn() -> Usage>,
    text: String,
}

type Section = (&'static str, fn(&mut InfoWriter));

const SECTIONS: [Section; 13] = [
    ("Server", server),
    ("Clients", clients),
    ("Memory", memory),
    ("Persistence", persistence),
    ("Stats", stats),
    ("Replication", replication),
    ("CPU", cpu),
    ("Commandstats", commandstats),
    ("Errorstats", errorstats),
    ("Unsupported", unsupported),
    ("Prefixes", prefixes),
    ("Cluster", |report| report.field("cluster_enabled", u8::from(report.instance.is_cluster_node()))),
    ("Keyspace", keyspace),
];

impl InfoWriter<'_> {
    fn field(&mut self, name: impl Display, value: impl Display) {
        let _ = write!(self.text, "{name}:{value}\r\n");
    }

    fn size(&mut self, name: &str, bytes: usize) {
        self.field(name, bytes);
        let human = match bytes.max(1).ilog2().min(40) / 10 {
            0 => format!("{bytes}B"),
            power => {
                format!("{:.2}{}", bytes as f64 / 1024_f64.powi(power as i32), ["K", "M", "G", "T"][power as usize - 1])
            }
        };
        self.field(format_args!("{name}_human"), human);
    }
}

pub fn info(call: &mut Call, args: Args) -> Outcome {
    call.cx.publish_counts();
    let (instance, now) = (call.cx.instance, call.cx.now());
    let (totals, usage) = (|| instance.totals(), || instance.store.usage(now));
    let (totals, usage) = (&LazyCell::new(&totals as _), &LazyCell::new(&usage as _));
    let mut report = InfoWriter { instance, totals, usage, text: String::with_capacity(USUAL_BYTES) };
    let asked = |name| args[1..].iter().any(|arg| is(arg, name));
    for (name, write) in SECTIONS {
        let by_default = !matches!(name, "Commandstats" | "Prefixes") && (args.len() == 1 || asked("default"));
        if by_default || asked(name) || asked("all") || asked("everything") {
            let gap = if report.text.is_empty() { "" } else { "\r\n" };
            let _ = write!(report.text, "{gap}# {name}\r\n");
            write(&mut report);
        }
    }
    call.out.check_budget(report.text.len())?;
    call.out.text(&report.text);
    Ok(())
}

pub fn tcp_addresses(instance: &Instance) -> impl Iterator<Item = SocketAddr> {
    instance.config.listen.iter().filter_map(|listen| match listen.endpoint {
        Endpoint::Tcp(address) => Some(address),
        Endpoint::Unix { .. } => None,
    })
}

pub fn tcp_port(instance: &Instance) -> u16 {
    tcp_addresses(instance).next().map_or(0, |address| address.port())
}

fn server(report: &mut InfoWriter) {
    let uptime_secs = report.instance.clock.uptime_secs();
    report.field("redis_version", REDIS_VERSION);
    report.field("ostia_version", env!("CARGO_PKG_VERSION"));
    report.field("redis_build_id", concat!("ostia-", env!("CARGO_PKG_VERSION")));
    report.field("redis_mode", super::cluster::mode(report.instance));
    report.field("os", format_args!("{} {}", std::env::consts::OS, std::env::consts::ARCH));
    report.field("arch_bits", usize::BITS);
    report.field("process_id", std::process::id());
    report.field("run_id", &*RUN_ID);
    report.field("tcp_port", tcp_port(report.instance));
    report.field("server_time_usec", clock::unix_us());
    report.field("uptime_in_seconds", uptime_secs);
    report.field("uptime_in_days", uptime_secs / 86_400);
    let upgrades = report.instance.upgrades.report().clone();
    report.field("upgrades", upgrades.count);
    report.field("upgrade_in_progress", u8::from(upgrades.is_running));
    upgrades.last_error.iter().for_each(|reason| report.field("upgrade_last_error", reason));
    report.field("threads", report.instance.loops.len());
}

fn clients(report: &mut InfoWriter) {
    report.field("connected_clients", report.instance.connections());
    report.field("maxclients", report.instance.max_connections());
    let blocked: usize = report.instance.loops.iter().map(|state| state.clients.count_blocked()).sum();
    report.field("blocked_clients", blocked);
    let subscribers: usize = report.instance.loops.iter().map(|state| state.clients.count_subscribers()).sum();
    report.field("pubsub_clients", subscribers);
    report.field("tracking_clients", report.instance.tracking.count_trackers());
    let now_ms = report.instance.clock.now().ms;
    let (actions, until_ms) = match report.instance.pause.at(now_ms) {
        None => ("none", now_ms),
        Some((PauseMode::Writes, until_ms)) => ("write", until_ms),
        Some((PauseMode::All, until_ms)) => ("all", until_ms),
    };
    report.field("paused_actions", actions);
    report.field("paused_timeout_milliseconds", until_ms - now_ms);
}

fn memory(report: &mut InfoWriter) {
    let used = report.usage.used_bytes;
    report.size("used_memory", used);
    report.size("used_memory_peak", report.usage.peak_bytes);
    report.field("used_memory_dataset", report.usage.item_bytes);
    report.size("maxmemory", report.usage.limit_bytes);
    report.field("maxmemory_policy", report.instance.eviction_policy());
    report.usage.compression.named().into_iter().for_each(|(name, figure)| report.field(name, figure));
    report.field("mem_clients_normal", report.instance.connection_memory());
    report.field("mem_replication_backlog", report.instance.store.feed().usage().1);
    let (scripts, script_bytes) = report.instance.scripts.usage();
    report.field("number_of_cached_scripts", scripts);
    report.field("used_memory_scripts", script_bytes);
    if let Some(resident) = Resources::resident_bytes() {
        report.size("used_memory_rss", resident);
        let ratio = if used == 0 { 0.0 } else { resident as f64 / used as f64 };
        report.field("mem_fragmentation_ratio", format_args!("{ratio:.2}"));
    }
}

fn persistence(report: &mut InfoWriter) {
    // No connection is served while a file is being loaded.
    report.field("loading", u8::from(report.instance.replication.access() == Access::Loading));
    report.field("aof_enabled", 0);
    let saves = saving::report(report.instance);
    report.field("rdb_bgsave_in_progress", u8::from(saves.requested > saves.finished));
    report.field("rdb_last_save_time", saves.last_saved_unix_secs);
    report.field("rdb_last_bgsave_status", if saves.last_error.is_some() { "err" } else { "ok" });
    report.field("rdb_saves", saves.finished);
}

fn stats(report: &mut InfoWriter) {
    const COUNTS: [(&str, Counter); 10] = [
        ("total_connections_received", Counter::ConnectionsAccepted),
        ("rejected_connections", Counter::ConnectionsRejected),
        ("total_net_input_bytes", Counter::BytesRead),
        ("total_net_output_bytes", Counter::BytesWritten),
        ("keyspace_hits", Counter::GetHits),
        ("keyspace_misses", Counter::GetMisses),
        ("total_error_replies", Counter::RespErrors),
        ("conn_budget_pauses", Counter::BudgetPauses),
        ("conn_budget_refusals", Counter::BudgetRefusals),
        ("conn_budget_closes", Counter::BudgetCloses),
    ];
    report.field("total_commands_processed", report.totals.requests());
    COUNTS.into_iter().for_each(|(name, counter)| report.field(name, report.totals[counter]));
    let syncs = report.instance.replication.syncs();
    report.field("sync_full", syncs.full);
    report.field("sync_partial_ok", syncs.resumed);
    report.field("expired_keys", report.usage.tally.expired);
    report.field("evicted_keys", report.usage.tally.evicted);
    for (name, kind) in ["pubsub_channels", "pubsub_patterns", "pubsubshard_channels"].into_iter().zip(TopicKind::ALL) {
        report.field(name, report.instance.broker.count_topics(kind));
    }
    let [keys, items, prefixes] = report.instance.tracking.counts();
    report.field("tracking_total_keys", keys);
    report.field("tracking_total_items", items);
    report.field("tracking_total_prefixes", prefixes);
    report.field("longest_turn_us", report.totals[Peak::TurnUs]);
    report.field("longest_upkeep_us", report.totals[Peak::UpkeepUs]);
    for (name, ratio) in report.instance.insight.estimate().iter().flat_map(Estimate::named) {
        report.field(name, format!("{ratio:.4}"));
    }
}

fn replication(report: &mut InfoWriter) {
    super::replication::show_fields(report.instance, |name, value| report.field(name, value));
}

fn cpu(report: &mut InfoWriter) {
    let Resources { user_time, system_time } = Resources::read();
    report.field("used_cpu_sys", format_args!("{}.{:06}", system_time.as_secs(), system_time.subsec_micros()));
    report.field("used_cpu_user", format_args!("{}.{:06}", user_time.as_secs(), user_time.subsec_micros()));
}

fn commandstats(report: &mut InfoWriter) {
    use CommandCounter::*;
    for command in COMMANDS {
        let [calls, rejected, failed, timed, timed_ns] =
            [Calls, Rejected, Failed, Timed, TimedNs].map(|counter| report.totals.of_command(command.id, counter));
        if calls + rejected > 0 {
            // The total leaves out the calls since the last timing. An estimate for them could make it fall.
            let all_us = timed_ns as f64 / 1000.0;
            let each_us = all_us / timed.max(1) as f64;
            report.field(
                format_args!("cmdstat_{}", command.name),
                format_args!(
                    "calls={calls},usec={all_us:.0},usec_per_call={each_us:.2},\
                     rejected_calls={rejected},failed_calls={failed}"
                ),
            );
        }
    }
}

fn errorstats(report: &mut InfoWriter) {
    resp_counts(report, "errorstat", report.instance.insight.errors());
}

fn unsupported(report: &mut InfoWriter) {
    resp_counts(report, "unsupported", report.instance.insight.unsupported());
}

fn prefixes(report: &mut InfoWriter) {
    for (rank, prefix) in (1..).zip(report.instance.insight.prefixes(report.instance.clock.now().ms)) {
        let figures: Vec<_> = prefix.named().map(|(name, value)| format!("{name}={value}")).collect();
        report.field(format_args!("prefix_{rank}"), figures.join(","));
    }
}

fn resp_counts(report: &mut InfoWriter, prefix: &str, counts: Vec<NamedCount>) {
    for NamedCount { name, count, .. } in counts.into_iter().filter(|count| count.protocol == ProtocolName::Resp) {
        report.field(format_args!("{prefix}_{name}"), format_args!("count={count}"));
    }
}

fn keyspace(report: &mut InfoWriter) {
    for (db, usage) in report.usage.databases.into_iter().enumerate().filter(|(_, usage)| usage.keys > 0) {
        let figures = format!("keys={},expires={},avg_ttl={}", usage.keys, usage.expiring, usage.average_ttl_ms);
        report.field(format_args!("db{db}"), figures);
    }
}

pub fn time(call: &mut Call, _: Args) -> Outcome {
    let us = clock::unix_us();
    call.out.array(2);
    [us / 1_000_000, us % 1_000_000].into_iter().for_each(|part| call.out.bulk(itoa::Buffer::new().format(part)));
    Ok(())
}
