//! memcached's `-o` list: which options we honour, which only tune its internals, and which
//! promise something that ostia does not do.

use std::path::PathBuf;

use super::{changeable, values};
use crate::instance::settings::{IDLE_TIMEOUT, Setting};

/// Options about memcached's hash table, slabs, LRU and buffers. Each may carry a `no_` prefix.
const TUNING: &[&str] = &[
    "hash_algorithm",
    "hashexpand",
    "hashpower",
    "hot_lru_pct",
    "hot_max_factor",
    "inline_ascii_resp",
    "lru_crawler",
    "lru_crawler_sleep",
    "lru_crawler_tocrawl",
    "lru_maintainer",
    "maxconns_fast",
    "modern",
    "chunked_items",
    "read_buf_mem_limit",
    "resp_obj_mem_limit",
    "slab_automove",
    "slab_automove_freeratio",
    "slab_automove_ratio",
    "slab_automove_window",
    "slab_chunk_max",
    "slab_reassign",
    "slab_sizes",
    "ssl_kernel_tls",
    "ssl_session_cache",
    "ssl_wbuf_size",
    "tail_repair_time",
    "temporary_ttl",
    "track_sizes",
    "warm_lru_pct",
    "warm_max_factor",
    "watcher_logbuf_size",
    "worker_logbuf_size",
];

/// Name prefixes that stop the start, each with the reason.
const REFUSED: &[(&str, &str)] = &[
    (
        "ext_",
        "ostia has no extstore and keeps every item in memory; remove the ext_ options and size -m for all the data",
    ),
    ("proxy_", "ostia has no built-in proxy; put twemproxy or memcached's proxy in front of it"),
    ("drop_privileges", "ostia installs no seccomp filter; use SystemCallFilter in its systemd unit"),
    ("sock_cookie_id", "ostia does not mark its sockets"),
    ("ssl_ciphers", "ostia offers only forward-secret AEAD ciphers, and the list cannot be changed"),
];

#[derive(Default)]
pub struct Extended {
    pub settings: Vec<(&'static Setting, i64)>,
    pub ssl_chain_cert: Option<PathBuf>,
    pub ssl_key: Option<PathBuf>,
    pub ssl_ca_cert: Option<PathBuf>,
    pub ssl_verify_mode: u8,
    pub tls13_only: bool,
    /// The options that were accepted and have no effect.
    pub ignored: Vec<String>,
}

impl Extended {
    pub fn parse(options: &[String]) -> Result<Self, String> {
        let mut extended = Self::default();
        for option in options.iter().filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            extended.set(name, value).map_err(|reason| format!("-o {}: {reason}", name.escape_debug()))?;
        }
        Ok(extended)
    }

    fn set(&mut self, name: &str, value: &str) -> Result<(), String> {
        match name {
            "idle_timeout" => {
                let setting = Setting::named(IDLE_TIMEOUT.as_bytes()).expect("it is in the table");
                self.settings.push((setting, changeable::parse(setting, value)?));
            }
            "ssl_chain_cert" => self.ssl_chain_cert = Some(values::path(value)?),
            "ssl_key" => self.ssl_key = Some(values::path(value)?),
            "ssl_ca_cert" => self.ssl_ca_cert = Some(values::path(value)?),
            "ssl_verify_mode" => self.ssl_verify_mode = values::between(0, 3)(value)?,
            "ssl_min_version" => {
                self.tls13_only = match value {
                    "2" | "tlsv1.2" => false,
                    "3" | "tlsv1.3" => true,
                    _ => return Err("expected 2 (TLS 1.2) or 3 (TLS 1.3)".to_owned()),
                }
            }
            "ssl_keyformat" if value == "1" || value.eq_ignore_ascii_case("pem") => {}
            "ssl_keyformat" => return Err("only PEM keys are read".to_owned()),
            "no_drop_privileges" => {}
            _ if TUNING.contains(&name.strip_prefix("no_").unwrap_or(name)) => {
                self.ignored.push(format!("-o {name}"));
            }
            _ => {
                let refusal = REFUSED.iter().find(|(start, _)| name.starts_with(start));
                return Err(refusal.map_or("no such option", |(_, why)| why).to_owned());
            }
        }
        Ok(())
    }
}
