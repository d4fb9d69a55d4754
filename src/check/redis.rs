//! What a Redis's or Valkey's statistics and settings mean for ostia.

use std::cmp::Reverse;
use std::io;

use super::{Findings, LEAST_MEBIBYTES, MIB, word};
use crate::instance::broker::EventClasses;
use crate::instance::settings::Setting;
use crate::plural::quantity;
use crate::protocol::resp::COMMANDS;
use crate::remote::resp::Client;
use crate::remote::{Stats, Target};
use crate::store::DATABASES;

/// They are asked for by name, so that no password is among them.
const SETTINGS: &[&str] = &[
    "bind",
    "protected-mode",
    "port",
    "unixsocket",
    "unixsocketperm",
    "tls-port",
    "tls-cert-file",
    "tls-key-file",
    "tls-ca-cert-file",
    "tls-auth-clients",
    "maxclients",
    "timeout",
    "save",
    "notify-keyspace-events",
    "tracking-table-max-keys",
    "slowlog-log-slower-than",
    "slowlog-max-len",
    "latency-monitor-threshold",
];

/// The classes of key events that only Redis has.
const OTHER_EVENT_CLASSES: [char; 2] = ['o', 'c'];

/// Commands that operators and replicas send, and applications do not.
const OPERATORS_COMMANDS: &[&str] = &[
    "acl",
    "bgrewriteaof",
    "commandlog",
    "config",
    "debug",
    "failover",
    "hotkeys",
    "latency",
    "lolwut",
    "memory",
    "module",
    "monitor",
    "psync",
    "replconf",
    "slowlog",
    "sync",
];

pub fn check(target: &Target) -> io::Result<Findings> {
    let mut client = Client::connect(target)?;
    let (info, has_passwords) = client.info(target)?;
    let settings = client.settings(SETTINGS)?;
    let mut findings = findings(&target.label, &info, settings.as_ref().unwrap_or(&Stats::default()), has_passwords);
    if settings.is_none() {
        findings
            .note("The server refuses CONFIG GET, so its addresses, TLS, timeout, saves and key events are unknown.");
    }
    Ok(findings)
}

fn findings(label: &str, info: &Stats, settings: &Stats, has_passwords: bool) -> Findings {
    let mut findings = Findings::default();
    commands(&mut findings, label, info);
    features(&mut findings, info, settings);
    network_flags(&mut findings, info, settings, has_passwords);
    memory_flags(&mut findings, info);
    other_flags(&mut findings, info, settings);
    findings
}

/// Clients probe for features, as with `CLUSTER SLOTS`. A command that has never succeeded is not in use.
fn calls_in_use(fields: &str) -> u64 {
    let figure = |name| fields.split(',').find_map(|field| field.strip_prefix(name)?.parse::<u64>().ok()).unwrap_or(0);
    let calls = figure("calls=");
    if calls > figure("failed_calls=") { calls } else { 0 }
}

fn commands(findings: &mut Findings, label: &str, info: &Stats) {
    let counted = info.under("cmdstat_").map(|(name, fields)| (name.to_lowercase(), calls_in_use(fields)));
    let mut used: Vec<_> = counted.filter(|&(_, calls)| calls > 0).collect();
    used.sort_by_key(|&(_, calls)| Reverse(calls));
    let names = [("ostia", "ostia_version"), ("Valkey", "valkey_version"), ("Redis", "redis_version")];
    let (name, version) =
        names.iter().find_map(|(name, field)| Some((*name, info.text(field)?))).unwrap_or(("Redis", "?"));
    let calls = used.iter().fold(0_u64, |sum, &(_, calls)| sum.saturating_add(calls));
    findings.summary = format!(
        "{name} {version} at {label} has counted {} of {} since it started or was reset.",
        quantity(calls, "call"),
        quantity(used.len(), "command")
    );
    if used.is_empty() {
        findings.note("No command has been counted. Check again once the application has run for a while.");
    }
    let lacking = used.into_iter().filter(|(name, _)| COMMANDS.iter().all(|command| command.name != name));
    let is_for_operators =
        |name: &str| name.split('|').next().is_some_and(|parent| OPERATORS_COMMANDS.contains(&parent));
    let operators: Vec<_>;
    (operators, findings.lacking_commands) = lacking.partition(|(name, _)| is_for_operators(name));
    if !operators.is_empty() {
        let names: Vec<_> = operators.into_iter().map(|(name, _)| name).collect();
        findings.note(format_args!("Tools or replicas have sent these, which ostia lacks too: {}.", names.join(", ")));
    }
    findings.note("Commands are compared by name. Redis does not count their options.");
}

/// The classes of key events, if any are published.
fn key_events(settings: &Stats) -> Option<&str> {
    settings.text("notify-keyspace-events").filter(|events| events.contains(['K', 'E']))
}

fn features(findings: &mut Findings, info: &Stats, settings: &Stats) {
    if info.count("connected_slaves") > 0.0 || info.is("role", "slave") {
        findings.note("It is replicated. An ostia feeds only other ostias, so replace its replicas too.");
    }
    let has_high_database = info.under("db").any(|(db, _)| db.parse().is_ok_and(|db: usize| db >= DATABASES));
    let has_other_events = key_events(settings).is_some_and(|events| events.contains(OTHER_EVENT_CLASSES));
    let features = [
        (info.is("aof_enabled", "1"), "the append-only file: a crash loses the writes since the last save"),
        (has_other_events, "key events for overwritten keys and changed types"),
        (has_high_database, "databases above 15"),
    ];
    features.into_iter().filter(|(is_used, _)| *is_used).for_each(|(_, feature)| findings.lack(feature));
    if info.is("cluster_enabled", "1") {
        findings.flag(format_args!("--cluster-nodes HOST:PORT,..."));
        findings.note("ostia's cluster has a fixed map of slots: they do not migrate, and nodes do not fail over.");
    }
}

fn network_flags(findings: &mut Findings, info: &Stats, settings: &Stats, has_passwords: bool) {
    let given = |name| settings.text(name).filter(|value| !value.is_empty());
    let (plain_port, tls_port) =
        (settings.number("port").unwrap_or(info.count("tcp_port")), settings.count("tls-port"));
    let port = if tls_port > 0.0 { tls_port } else { plain_port };
    match given("unixsocket") {
        Some(path) if port == 0.0 => {
            let mode = given("unixsocketperm").filter(|&mode| mode != "0");
            findings.flag(format_args!("-s {} -a {}", word(Some(path), "SOCKET"), word(mode, "700")));
        }
        socket => {
            // Protected mode turns away other machines, whatever the addresses, and so does ostia's default.
            let is_protected = settings.is("protected-mode", "yes") && !has_passwords;
            if let Some(bind) = given("bind").filter(|_| !is_protected) {
                findings.flag(format_args!("-l {}", word(Some(&addresses(bind)), "ADDRESS")));
            }
            findings.flag(format_args!("-p {port}"));
            if socket.is_some() {
                findings.note("The server also has a Unix socket. ostia listens on that (-s) or on TCP.");
            }
        }
    }
    if tls_port > 0.0 {
        let mode = [("yes", 2), ("optional", 1)].into_iter().find(|(value, _)| settings.is("tls-auth-clients", value));
        let authorities = mode.map(|(_, mode)| (given("tls-ca-cert-file"), mode));
        findings.tls_flags(given("tls-cert-file"), given("tls-key-file"), authorities);
        if plain_port > 0.0 {
            findings
                .note(format_args!("The server also has port {plain_port} without TLS, which these flags leave out."));
        }
    }
    if has_passwords {
        findings.password_flag();
    }
}

/// Redis goes on without an address that starts with `-` and is not there. ostia would stop, so those are left out
/// unless there is no other.
fn addresses(bind: &str) -> String {
    let all = bind.split_whitespace();
    let has_required = all.clone().any(|address| !address.starts_with('-'));
    let kept = all.filter(|address| !(has_required && address.starts_with('-')));
    let ours = kept.map(|address| match address.trim_start_matches('-') {
        "*" => "0.0.0.0",
        "::*" => "::",
        address => address,
    });
    ours.collect::<Vec<_>>().join(",")
}

fn memory_flags(findings: &mut Findings, info: &Stats) {
    let (limit, policy) = (info.count("maxmemory"), info.text("maxmemory_policy").unwrap_or_default());
    if limit > 0.0 {
        findings.memory_flag(limit);
    } else {
        findings.memory_flag((2.0 * info.count("used_memory_peak")).max(LEAST_MEBIBYTES * MIB));
        findings.note("The server has no memory limit and ostia needs one: -m is twice its peak so far, or 64 MiB.");
    }
    if limit == 0.0 || policy == "noeviction" {
        findings.flag("-M");
        findings
            .note("-M refuses writes when memory is full, since this server never evicts. Leave it out for a cache.");
    } else if policy.starts_with("volatile") {
        findings.flag("--maxmemory-policy volatile-lru");
    }
}

fn other_flags(findings: &mut Findings, info: &Stats, settings: &Stats) {
    if let Some(count) = settings.number("maxclients").or(info.number("maxclients")) {
        findings.flag(format_args!("-c {count}"));
    }
    if let Some(secs) = settings.number("timeout").filter(|&secs| secs > 0.0) {
        findings.flag(format_args!("-o idle_timeout={secs}"));
    }
    // `save` has pairs of seconds and numbers of changes.
    let periods = settings.text("save").unwrap_or_default().split_whitespace().step_by(2);
    let period = periods.filter_map(|secs| secs.parse::<u32>().ok()).min();
    if let Some(secs) = period.or(info.is("aof_enabled", "1").then_some(60)) {
        findings.flag(format_args!("-e SAVE_FILE --save-every {}", secs.max(1)));
        findings.note("SAVE_FILE is a new file. To start with Redis's keys, add --import-rdb and its dump.rdb.");
    }
    if let Some(events) = key_events(settings) {
        let ours: String = events
            .chars()
            .filter(|&letter| EventClasses::parse(&[letter as u8]).is_ok() && letter.is_ascii())
            .collect();
        findings.flag(format_args!("--notify-keyspace-events='{ours}'"));
    }
    let same_names = [
        ("tracking-table-max-keys", 1_000_000),
        ("slowlog-log-slower-than", 10_000),
        ("slowlog-max-len", 128),
        ("latency-monitor-threshold", 0),
    ];
    for (name, default_in_redis) in same_names {
        let range = Setting::named(name.as_bytes()).expect("ostia has the setting too").values.range();
        let value = settings.text(name).and_then(|value| value.parse::<i64>().ok());
        if let Some(value) = value.filter(|&value| value != default_in_redis) {
            findings.flag(format_args!("--{name}={}", value.clamp(*range.start(), *range.end())));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commands_that_we_lack_are_listed_by_their_calls() {
        let info = "cmdstat_get=calls=9 cmdstat_GEOADD=calls=2,usec=1 cmdstat_xadd=calls=5,failed_calls=1 \
                    cmdstat_xlen=calls=0,rejected_calls=1 cmdstat_client|id=calls=1 cmdstat_acl|log=calls=1 \
                    cmdstat_cluster|slots=calls=3,rejected_calls=0,failed_calls=3";
        let findings = findings("", &Stats::of(info), &Stats::default(), false);
        assert_eq!(findings.lacking_commands, [("xadd".into(), 5), ("geoadd".into(), 2)]);
        assert!(findings.notes[0].ends_with("acl|log."), "{:?}", findings.notes);
    }

    #[test]
    fn the_flags_never_open_a_server_that_was_protected() {
        let cases = [
            ("yes", false, "-p 1"),
            ("yes", true, "-l 0.0.0.0 -p 1 -Y PASSWORD_FILE"),
            ("no", false, "-l 0.0.0.0 -p 1"),
        ];
        for (protected, has_passwords, flags) in cases {
            let mut settings = Stats::of(&format!("port=1 protected-mode={protected}"));
            settings.insert("bind", "* -::*");
            let findings = findings("", &Stats::of("maxmemory=1048577"), &settings, has_passwords);
            assert_eq!(findings.flags.join(" "), format!("{flags} -m 2"));
        }
    }
}
