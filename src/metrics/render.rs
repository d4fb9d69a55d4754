//! The counters behind `stats` and `INFO`, in Prometheus's text format.
//!
//! A label is a constant, a number, or a name from `insight`, whose few characters need no escaping.

use std::fmt::{Display, Write};

use crate::insight::{NamedCount, Prefix};
use crate::instance::replication::LinkPhase;
use crate::instance::{Counter, Instance, Peak, Resources, Totals};
use crate::store::{CompressionUsage, Usage};

#[derive(Default)]
struct Page(String);

impl Page {
    fn line(&mut self, line: impl Display) {
        writeln!(self.0, "{line}").expect("writing to memory succeeds");
    }

    /// By Prometheus's convention, a name that ends in `_total` is a counter's.
    fn heading(&mut self, name: &str, help: &str) {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        self.line(format_args!("# HELP {name} {help}\n# TYPE {name} {kind}"));
    }

    fn single(&mut self, name: &str, help: &str, value: impl Display) {
        self.heading(name, help);
        self.line(format_args!("{name} {value}"));
    }

    fn by<L: Display, V: Display>(
        &mut self,
        name: &str,
        label: &str,
        help: &str,
        rows: impl IntoIterator<Item = (L, V)>,
    ) {
        self.heading(name, help);
        rows.into_iter().for_each(|(row, value)| self.line(format_args!("{name}{{{label}=\"{row}\"}} {value}")));
    }

    fn by_protocol(&mut self, name: &str, label: &str, help: &str, counts: Vec<NamedCount>) {
        self.heading(name, help);
        for NamedCount { protocol, name: row, count } in counts {
            self.line(format_args!("{name}{{protocol=\"{}\",{label}=\"{row}\"}} {count}", protocol.as_str()));
        }
    }
}

pub fn page(instance: &Instance, ready: bool) -> String {
    let usage = instance.store.usage(instance.clock.now());
    let (mut page, totals) = (Page::default(), instance.totals());
    page.single("ostia_ready", "1 while serving, 0 while loading or stopping.", u8::from(ready));
    page.by("ostia_build_info", "version", "Always 1.", [(crate::VERSION, 1)]);
    requests(&mut page, instance, &totals, &usage);
    service_times(&mut page, instance);
    troubles(&mut page, instance);
    memory(&mut page, instance, &usage);
    compression(&mut page, &usage.compression);
    prefixes(&mut page, instance);
    saves(&mut page, instance);
    replication(&mut page, instance);
    connections(&mut page, instance, &totals);
    process(&mut page, instance);
    page.0
}

fn requests(page: &mut Page, instance: &Instance, totals: &Totals, usage: &Usage) {
    page.by("ostia_commands_total", "protocol", "Commands answered.", totals.requests_by_protocol());
    let outcomes = [
        ("get", Counter::GetHits, Counter::GetMisses),
        ("touch", Counter::TouchHits, Counter::TouchMisses),
        ("delete", Counter::DeleteHits, Counter::DeleteMisses),
        ("incr", Counter::IncrHits, Counter::IncrMisses),
        ("decr", Counter::DecrHits, Counter::DecrMisses),
        ("cas", Counter::CasHits, Counter::CasMisses),
    ];
    let hits = outcomes.map(|(operation, hits, _)| (operation, totals[hits]));
    page.by("ostia_hits_total", "operation", "Keys that were found.", hits);
    let misses = outcomes.map(|(operation, _, misses)| (operation, totals[misses]));
    page.by("ostia_misses_total", "operation", "Keys that were not found.", misses);
    page.single("ostia_items_stored_total", "Items written.", usage.tally.stored);
    page.single("ostia_evictions_total", "Live items removed to make room.", usage.tally.evicted);
    page.single("ostia_expirations_total", "Items removed after their deadline.", usage.tally.expired);
    let refusals = [
        ("too_large", totals[Counter::StoresTooLarge]),
        ("no_memory", usage.tally.refused),
        ("connection_limit", totals[Counter::ConnectionsRejected]),
        ("connection_memory", totals[Counter::BudgetRefusals] + totals[Counter::BudgetCloses]),
        ("idle_timeout", totals[Counter::IdleKicks]),
        ("not_logged_in", totals[Counter::Unauthenticated]),
        ("wrong_password", totals[Counter::LoginsFailed]),
        ("tls", totals[Counter::TlsFailures]),
    ];
    page.by("ostia_refusals_total", "cause", "Requests refused and connections turned away.", refusals);
    if let Some(estimate) = instance.insight.estimate() {
        let rows = [(0.5, estimate.half), (1.0, estimate.actual), (2.0, estimate.double), (4.0, estimate.quadruple)];
        let help = "Recent hit ratio: measured at 1, estimated at other multiples of the memory limit.";
        page.by("ostia_hit_ratio", "memory", help, rows);
    }
}

fn service_times(page: &mut Page, instance: &Instance) {
    const NAME: &str = "ostia_sampled_service_seconds";
    let times = instance.insight.service_times();
    page.line(format_args!("# HELP {NAME} Time to execute a sampled request.\n# TYPE {NAME} histogram"));
    for (bound, count) in times.cumulative() {
        page.line(format_args!("{NAME}_bucket{{le=\"{}\"}} {count}", bound.as_secs_f64()));
    }
    let (count, seconds) = (times.count(), times.total.as_secs_f64());
    page.line(format_args!("{NAME}_bucket{{le=\"+Inf\"}} {count}\n{NAME}_sum {seconds}\n{NAME}_count {count}"));
}

fn troubles(page: &mut Page, instance: &Instance) {
    let insight = &instance.insight;
    page.by_protocol("ostia_errors_total", "kind", "Error replies.", insight.errors());
    let help = "Requests for commands that ostia lacks.";
    page.by_protocol("ostia_unsupported_commands_total", "command", help, insight.unsupported());
    page.single("ostia_slow_requests_total", "Requests that went into the slow log.", insight.slow_log.total());
}

fn prefixes(page: &mut Page, instance: &Instance) {
    type Read = fn(&Prefix) -> Option<f64>;
    let families: [(&str, &str, Read); 5] = [
        ("ostia_prefix_memory_bytes", "Estimated memory of the items.", |row| Some(row.memory_bytes as f64)),
        ("ostia_prefix_items", "Estimated keys held.", |row| Some(row.items as f64)),
        ("ostia_prefix_request_rate", "Recent uses of the keys, a second.", |row| Some(row.requests_per_second)),
        ("ostia_prefix_hit_ratio", "Share of recent reads that found their key.", |row| row.hit_ratio),
        ("ostia_prefix_eviction_rate", "Recent evictions, a second.", |row| Some(row.evictions_per_second)),
    ];
    let rows = instance.insight.prefixes(instance.clock.now().ms);
    for (name, help, read) in families {
        page.by(name, "prefix", help, rows.iter().filter_map(|row| Some((&row.pattern, read(row)?))));
    }
}

fn compression(page: &mut Page, usage: &CompressionUsage) {
    page.single("ostia_compressed_items", "Strings that are held compressed.", usage.items);
    let sizes = [("plain", usage.plain_bytes), ("compressed", usage.compressed_bytes)];
    page.by("ostia_compressed_value_bytes", "form", "The size of the compressed strings.", sizes);
    let help = "How much more memory the items would take without compression.";
    page.single("ostia_compression_saved_bytes", help, usage.saved_bytes());
    page.single("ostia_compression_dictionaries", "Dictionaries that are held.", usage.dictionaries);
    let help = "Dictionaries that were trained and put to use.";
    page.single("ostia_compression_dictionaries_adopted_total", help, usage.dictionaries_adopted);
}

fn saves(page: &mut Page, instance: &Instance) {
    let Some(report) = instance.snapshots.as_ref().map(|snapshots| snapshots.report()) else { return };
    page.single("ostia_saves_total", "Saves that have ended, well or not.", report.finished);
    page.single("ostia_save_failures_total", "Saves that failed.", report.failed);
    page.single("ostia_last_save_failed", "1 if the latest save failed.", u8::from(report.last_error.is_some()));
    let help = "The instant that the last good save shows, or else the start.";
    page.single("ostia_last_save_timestamp_seconds", help, report.last_saved_unix_secs);
}

fn replication(page: &mut Page, instance: &Instance) {
    let (link, replicas, feed) = (instance.replication.link(), instance.replication.replicas(), instance.store.feed());
    page.single("ostia_is_replica", "1 on a replica, 0 on a primary.", u8::from(link.is_some()));
    page.single("ostia_replicas", "Replicas that are connected.", replicas.len());
    if let Some(slowest) = replicas.iter().filter_map(|replica| replica.offset()).min() {
        let help = "Changes that the slowest replica has yet to acknowledge.";
        page.single("ostia_replica_lag_bytes", help, feed.end().offset.saturating_sub(slowest));
    }
    if let Some((_, link)) = link {
        page.single(
            "ostia_primary_link_up",
            "1 while this replica follows its primary.",
            u8::from(link.phase == LinkPhase::Up),
        );
        page.single("ostia_replica_lost_keys", "Keys that it has had no room for since its last copy.", feed.losses());
    }
}

fn memory(page: &mut Page, instance: &Instance, usage: &Usage) {
    let databases = usage.databases.iter().enumerate().filter(|(db, database)| *db == 0 || database.keys > 0);
    page.by("ostia_items", "db", "Keys held.", databases.map(|(db, database)| (db, database.keys)));
    page.single("ostia_memory_limit_bytes", "The memory limit, -m.", usage.limit_bytes);
    let uses = [
        ("items", usage.item_bytes),
        ("index", usage.index_bytes),
        ("compression", usage.compression.overhead_bytes),
        (
            "free_slots",
            usage.used_bytes.saturating_sub(usage.item_bytes + usage.index_bytes + usage.compression.overhead_bytes),
        ),
    ];
    page.by("ostia_memory_bytes", "use", "Memory that counts against the limit.", uses);
    let held = instance.connection_memory();
    page.single("ostia_connection_memory_bytes", "Memory that connections hold between turns.", held);
    page.single("ostia_connection_memory_limit_bytes", "The budget for that.", instance.connection_budget());
}

fn connections(page: &mut Page, instance: &Instance, totals: &Totals) {
    page.single("ostia_connections_limit", "The most connections at once, -c.", instance.max_connections());
    page.single("ostia_connections_accepted_total", "Connections accepted.", totals[Counter::ConnectionsAccepted]);
    let traffic = [("in", totals[Counter::BytesRead]), ("out", totals[Counter::BytesWritten])];
    page.by("ostia_network_bytes_total", "direction", "Bytes read from and written to sockets.", traffic);
    let loads: Vec<_> = instance.loops.iter().map(|state| state.load()).enumerate().collect();
    let open = loads.iter().map(|(number, load)| (number, load.connections));
    page.by("ostia_connections", "loop", "Open connections.", open);
    let commands = loads.iter().map(|(number, load)| (number, load.requests));
    page.by("ostia_loop_commands_total", "loop", "Commands answered.", commands);
    let busy = loads.iter().map(|(number, load)| (number, load.busy.as_secs_f64()));
    page.by("ostia_loop_busy_seconds_total", "loop", "Time spent working rather than waiting.", busy);
    let longest = totals[Peak::TurnUs] as f64 / 1e6;
    page.single("ostia_loop_longest_turn_seconds", "The longest turn of any loop.", longest);
}

fn process(page: &mut Page, instance: &Instance) {
    let resources = Resources::read();
    page.single("ostia_uptime_seconds", "Time since the start.", instance.clock.uptime_secs());
    let cpu = resources.user_time + resources.system_time;
    page.single("process_cpu_seconds_total", "User and system CPU time.", cpu.as_secs_f64());
    if let Some(bytes) = Resources::resident_bytes() {
        page.single("process_resident_memory_bytes", "Resident memory.", bytes);
    }
}
