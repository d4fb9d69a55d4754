//! What a memcached's statistics and settings mean for ostia.

use std::io::{self, ErrorKind};

use super::{Findings, word};
use crate::plural::quantity;
use crate::remote::{Stats, Target, binary, text};

/// The counters that show a command in use. memcached does not count commands by name.
const COUNTED: [(&str, &[&str]); 9] = [
    ("reads", &["cmd_get"]),
    ("writes", &["cmd_set"]),
    ("cas", &["cas_hits", "cas_misses", "cas_badval"]),
    ("delete", &["delete_hits", "delete_misses"]),
    ("incr", &["incr_hits", "incr_misses"]),
    ("decr", &["decr_hits", "decr_misses"]),
    ("touch", &["cmd_touch"]),
    ("flush_all", &["cmd_flush"]),
    ("meta commands", &["cmd_meta"]),
];

pub fn check(target: &Target) -> io::Result<Findings> {
    let (stats, settings) = match text::Client::connect(target) {
        Ok(mut client) => (client.stats("")?, client.stats("settings")?),
        Err(error) if error.kind() == ErrorKind::PermissionDenied => return Err(error),
        Err(error) => {
            let is_about_login = |binary: &io::Error| binary.kind() == ErrorKind::PermissionDenied;
            let client = binary::Client::connect(target);
            let mut client = client.map_err(|binary| if is_about_login(&binary) { binary } else { error })?;
            (client.stats("")?, client.stats("settings")?)
        }
    };
    Ok(findings(&target.label, &stats, &settings))
}

fn findings(label: &str, stats: &Stats, settings: &Stats) -> Findings {
    let is_used = |(_, counters): &&(&str, &[&str])| counters.iter().any(|name| stats.count(name) > 0.0);
    let used: Vec<_> = COUNTED.iter().filter(is_used).map(|(name, _)| *name).collect();
    let used = if used.is_empty() { "no commands yet".into() } else { used.join(", ") };
    let (version, items) = (stats.text("version").unwrap_or("?"), quantity(stats.count("curr_items"), "item"));
    let summary = format!("memcached {version} at {label} holds {items}, and has counted {used}.");
    let mut findings = Findings { summary, ..Findings::default() };
    features(&mut findings, stats, settings);
    network_flags(&mut findings, settings);
    other_flags(&mut findings, settings);
    findings.note("memcached does not count `slabs`, `lru`, `lru_crawler` or `extstore`. Check your tools for them.");
    findings
}

fn features(findings: &mut Findings, stats: &Stats, settings: &Stats) {
    let features = [
        (settings.count("udpport") > 0.0, "UDP: clients must use TCP"),
        (
            stats.text("extstore_limit_maxbytes").is_some(),
            "extstore: every item is in memory, so -m must cover them all",
        ),
        (stats.text("proxy_conn_requests").is_some(), "the built-in proxy: keep it in front of ostia"),
        (
            stats.count("log_watchers") + stats.count("log_watcher_sent") > 0.0,
            "`watch`: see `stats hotkeys` and `stats slowlog`",
        ),
        (settings.is("detail_enabled", "yes"), "`stats detail`: see `stats prefixes`"),
    ];
    features.into_iter().filter(|(is_used, _)| *is_used).for_each(|(_, feature)| findings.lack(feature));
}

/// A setting that memcached has no value for is one of these words.
fn given<'a>(settings: &'a Stats, name: &str) -> Option<&'a str> {
    settings.text(name).filter(|value| !["", "NULL", "(null)"].contains(value))
}

fn network_flags(findings: &mut Findings, settings: &Stats) {
    if let Some(path) = given(settings, "domain_socket") {
        findings.flag(format_args!("-s {} -a {}", word(Some(path), "SOCKET"), word(settings.text("umask"), "700")));
    } else {
        // Without -l, memcached listens everywhere and ostia on loopback.
        let addresses = word(given(settings, "inter").or(Some("0.0.0.0")), "ADDRESS");
        findings.flag(format_args!("-l {addresses} -p {}", settings.count("tcpport")));
    }
    if settings.is("ssl_enabled", "yes") {
        let mode = settings.count("ssl_verify_mode") as u8;
        let authorities = (mode > 0).then(|| (given(settings, "ssl_ca_cert"), mode));
        findings.tls_flags(given(settings, "ssl_chain_cert"), given(settings, "ssl_key"), authorities);
    }
    // In place of a yes, memcached names the password file.
    if ["auth_enabled_ascii", "auth_enabled_sasl"]
        .iter()
        .any(|name| settings.text(name).is_some_and(|value| value != "no"))
    {
        findings.password_flag();
    } else if let Some(protocol @ ("ascii" | "binary")) = settings.text("binding_protocol") {
        // A login implies one protocol in memcached, and works over all of them here.
        findings.flag(format_args!("-B {protocol}"));
    }
}

fn other_flags(findings: &mut Findings, settings: &Stats) {
    findings.memory_flag(settings.count("maxbytes"));
    let numbers = [
        ("-c ", "maxconns", 0.0),
        ("-t ", "num_threads", 0.0),
        ("-I ", "item_size_max", super::MIB),
        ("-b ", "tcp_backlog", 1024.0),
        ("-o idle_timeout=", "idle_timeout", 0.0),
    ];
    for (flag, name, default) in numbers {
        if let Some(value) = settings.number(name).filter(|&value| value != default) {
            findings.flag(format_args!("{flag}{value}"));
        }
    }
    let switches = [
        ("-M", "evictions", "off"),
        ("-F", "flush_enabled", "no"),
        ("-X", "dump_enabled", "no"),
        ("-A", "shutdown_command", "yes"),
    ];
    switches.into_iter().filter(|(_, name, value)| settings.is(name, value)).for_each(|(flag, ..)| findings.flag(flag));
    if given(settings, "memory_file").is_some() {
        findings.flag("-e SAVE_FILE");
        findings.note("SAVE_FILE is a new file. ostia does not read memcached's memory file.");
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_become_flags() {
        let cases = [
            ("inter=NULL tcpport=11211 item_size_max=1048576", "-l 0.0.0.0 -p 11211 -m 64"),
            ("inter=a;b tcpport=1 evictions=off dump_enabled=no", "-l ADDRESS -p 1 -m 64 -M -X"),
            (
                "domain_socket=m auth_enabled_ascii=/etc/users binding_protocol=ascii",
                "-s m -a 700 -Y PASSWORD_FILE -m 64",
            ),
            ("domain_socket=/run/m umask=660 idle_timeout=9", "-s /run/m -a 660 -m 64 -o idle_timeout=9"),
            (
                "domain_socket=m ssl_enabled=yes ssl_chain_cert=c ssl_key=(null) ssl_verify_mode=2 ssl_ca_cert=a",
                "-s m -a 700 -Z -o ssl_chain_cert=c,ssl_key=c -o ssl_ca_cert=a,ssl_verify_mode=2 -m 64",
            ),
        ];
        for (settings, flags) in cases {
            let findings = findings("", &Stats::default(), &Stats::of(&format!("maxbytes=67108864 {settings}")));
            assert_eq!((findings.flags.join(" ").as_str(), findings.lacks_anything()), (flags, false));
        }
    }
}
