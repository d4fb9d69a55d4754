//! The settings that can change while the server runs. The command line's flags for them, `CONFIG SET` and
//! `CONFIG GET` all come from [`SETTINGS`].
//!
//! No row may name a file, or lift a restriction such as `-F`, `-X` or `-A`: any client can change these.

use std::ops::RangeInclusive;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use log::LevelFilter;

use super::broker::EventClasses;
use super::{Instance, open_files};
use crate::config::Config;
use crate::insight::SlowLog;
use crate::store::WhenFull;

const MIB: i64 = 1 << 20;
const LOG_LEVELS: [(&str, i64); 5] = [
    ("debug", LevelFilter::Trace as i64),
    ("verbose", LevelFilter::Debug as i64),
    ("notice", LevelFilter::Info as i64),
    ("warning", LevelFilter::Warn as i64),
    ("nothing", LevelFilter::Off as i64),
];

/// Redis's names say which keys may go and in what order. The order is always our own.
pub const EVICTION_POLICIES: [(&str, i64); 11] = [
    ("allkeys-s3fifo", 0),
    ("allkeys-lru", 1),
    ("allkeys-lfu", 2),
    ("allkeys-lrm", 3),
    ("allkeys-random", 4),
    ("volatile-lru", 5),
    ("volatile-lfu", 6),
    ("volatile-lrm", 7),
    ("volatile-random", 8),
    ("volatile-ttl", 9),
    ("noeviction", 10),
];

pub struct Setting {
    /// Redis's, if it has the setting.
    pub name: &'static str,
    pub values: Values,
    /// `None` if the command line has memcached's own way to say it.
    pub flag: Option<Flag>,
    /// Gives a server that has yet to start this value.
    pub configure: fn(&mut Config, i64),
    pub read: fn(&Instance) -> i64,
    /// Changes nothing if it fails.
    pub write: fn(&Instance, i64) -> Result<(), String>,
}

pub enum Values {
    Numbers(RangeInclusive<i64>),
    /// At least 1 MiB.
    Bytes,
    Names(&'static [(&'static str, i64)]),
    /// The letters of [`EventClasses`].
    EventClasses,
}

impl Values {
    pub fn range(&self) -> RangeInclusive<i64> {
        match self {
            Self::Numbers(range) => range.clone(),
            Self::Bytes => MIB..=i64::MAX,
            Self::Names(_) | Self::EventClasses => i64::MIN..=i64::MAX,
        }
    }
}

pub struct Flag {
    pub short: Option<char>,
    pub long: &'static str,
    pub variable: &'static str,
    pub value_name: &'static str,
    pub default: Option<&'static str>,
    pub heading: &'static str,
    pub help: &'static str,
}

pub const MEMORY_LIMIT: &str = "maxmemory";
pub const EVICTION_POLICY: &str = "maxmemory-policy";
pub const IDLE_TIMEOUT: &str = "timeout";

/// Those that can fail come first. A lower memory limit cannot be taken back once it has evicted, so it is their last.
pub static SETTINGS: &[Setting] = &[
    Setting {
        name: "maxclients",
        values: Values::Numbers(1..=1 << 24),
        flag: Some(Flag {
            short: Some('c'),
            long: "conn-limit",
            variable: "OSTIA_CONN_LIMIT",
            value_name: "N",
            default: Some("10000"),
            heading: "Network",
            help: "Most connections at once",
        }),
        configure: |config, count| config.max_connections = count as usize,
        read: |instance| instance.max_connections() as i64,
        write: set_max_connections,
    },
    Setting {
        name: "notify-keyspace-events",
        values: Values::EventClasses,
        flag: Some(Flag {
            short: None,
            long: "notify-keyspace-events",
            variable: "OSTIA_NOTIFY_KEYSPACE_EVENTS",
            value_name: "CLASSES",
            default: None,
            heading: "Monitoring",
            help: "Key events to publish, in Redis's letters, such as Ex",
        }),
        configure: |config, classes| config.key_events = classes as u16,
        read: |instance| instance.key_events.classes().0.into(),
        write: |instance, classes| {
            if !instance.config.allow_dumps && classes as u16 & !instance.config.key_events != 0 {
                return Err("-X forbids events beyond those of --notify-keyspace-events, as they name keys".into());
            }
            instance.key_events.set_classes(EventClasses(classes as u16), &instance.store);
            Ok(())
        },
    },
    Setting {
        name: EVICTION_POLICY,
        values: Values::Names(&EVICTION_POLICIES),
        flag: Some(Flag {
            short: None,
            long: "maxmemory-policy",
            variable: "OSTIA_MAXMEMORY_POLICY",
            value_name: "NAME",
            default: None,
            heading: "Memory",
            help: "volatile-lru evicts only keys with an expiry",
        }),
        configure: |config, policy| {
            (config.when_full, config.eviction_policy) = (when_full_under(policy), Some(policy))
        },
        read: |instance| instance.live.eviction_policy.load(Relaxed) as i64,
        write: set_eviction_policy,
    },
    Setting {
        name: MEMORY_LIMIT,
        values: Values::Bytes,
        flag: Some(Flag {
            short: Some('m'),
            long: "memory-limit",
            variable: "OSTIA_MEMORY_LIMIT",
            value_name: "MIB",
            default: Some("64"),
            heading: "Memory",
            help: "Memory for items and index",
        }),
        configure: |config, bytes| config.memory_limit = bytes as usize,
        read: |instance| instance.store.memory_limit() as i64,
        write: set_memory_limit,
    },
    Setting {
        name: "maxmemory-clients",
        values: Values::Bytes,
        flag: Some(Flag {
            short: None,
            long: "connection-memory",
            variable: "OSTIA_CONNECTION_MEMORY",
            value_name: "MIB",
            default: None,
            heading: "Memory",
            help: "For all connections' buffers (default: what fits)",
        }),
        configure: |config, bytes| config.connection_memory = Some(bytes as usize),
        read: |instance| instance.connection_budget() as i64,
        write: |instance, bytes| {
            // Putting back the default that was read must not stop it from following the memory limit.
            let chosen = if bytes as usize == instance.default_connection_budget() { 0 } else { bytes as usize };
            instance.live.connection_memory.store(chosen, Relaxed);
            instance.broker.set_budget(bytes as usize);
            Ok(())
        },
    },
    Setting {
        name: IDLE_TIMEOUT,
        values: Values::Numbers(0..=u32::MAX as i64),
        flag: None,
        configure: |config, secs| config.idle_timeout = (secs > 0).then(|| Duration::from_secs(secs as u64)),
        read: |instance| instance.idle_timeout().unwrap_or_default().as_secs() as i64,
        write: |instance, secs| store(&instance.live.idle_timeout_ms, secs * 1000),
    },
    Setting {
        name: "replica-priority",
        values: Values::Numbers(0..=i32::MAX as i64),
        flag: Some(Flag {
            short: None,
            long: "replica-priority",
            variable: "OSTIA_REPLICA_PRIORITY",
            value_name: "N",
            default: Some("100"),
            heading: "Replication",
            help: "Sentinel promotes the lowest, and never 0",
        }),
        configure: |config, priority| config.replica_priority = priority as u32,
        read: |instance| instance.replication.priority.load(Relaxed).into(),
        write: |instance, priority| {
            instance.replication.priority.store(priority as u32, Relaxed);
            Ok(())
        },
    },
    // Redis's `lua-time-limit` is another thing: it never stops a script.
    Setting {
        name: "script-time-limit",
        values: Values::Numbers(1..=u32::MAX as i64),
        flag: Some(Flag {
            short: None,
            long: "script-time-limit",
            variable: "OSTIA_SCRIPT_TIME_LIMIT",
            value_name: "MILLISECONDS",
            default: Some("5000"),
            heading: "Access",
            help: "Processor time that a script may take",
        }),
        configure: |config, ms| config.script_time_limit = Duration::from_millis(ms as u64),
        read: |instance| instance.script_time_limit().as_millis() as i64,
        write: |instance, ms| store(&instance.live.script_time_limit_ms, ms),
    },
    Setting {
        name: "spin",
        values: Values::Numbers(0..=1000),
        flag: Some(Flag {
            short: None,
            long: "spin",
            variable: "OSTIA_SPIN",
            value_name: "N",
            default: Some("30"),
            heading: "Process",
            help: "Microseconds that a busy loop may poll before sleeping",
        }),
        configure: |config, us| config.spin = Duration::from_micros(us as u64),
        read: |instance| instance.spin().as_micros() as i64,
        write: |instance, us| store(&instance.live.spin_us, us),
    },
    Setting {
        name: "slowlog-log-slower-than",
        values: Values::Numbers(-1..=i64::MAX),
        flag: Some(Flag {
            short: None,
            long: "slowlog-log-slower-than",
            variable: "OSTIA_SLOWLOG_LOG_SLOWER_THAN",
            value_name: "N",
            default: Some("10000"),
            heading: "Monitoring",
            help: "Microseconds that make a request slow",
        }),
        configure: |config, us| config.slow_log_threshold_us = us.try_into().ok(),
        read: |instance| instance.insight.slow_log.threshold_us().map_or(-1, |us| us as i64),
        write: |instance, us| {
            instance.insight.slow_log.set_threshold_us(us.try_into().ok());
            Ok(())
        },
    },
    Setting {
        name: "slowlog-max-len",
        values: Values::Numbers(0..=SlowLog::LONGEST as i64),
        flag: Some(Flag {
            short: None,
            long: "slowlog-max-len",
            variable: "OSTIA_SLOWLOG_MAX_LEN",
            value_name: "N",
            default: Some("128"),
            heading: "Monitoring",
            help: "Slow requests to keep",
        }),
        configure: |config, len| config.slow_log_len = len as usize,
        read: |instance| instance.insight.slow_log.max_len() as i64,
        write: |instance, len| {
            instance.insight.slow_log.set_max_len(len as usize);
            Ok(())
        },
    },
    Setting {
        name: "latency-monitor-threshold",
        values: Values::Numbers(0..=i64::MAX),
        flag: Some(Flag {
            short: None,
            long: "latency-monitor-threshold",
            variable: "OSTIA_LATENCY_MONITOR_THRESHOLD",
            value_name: "N",
            default: Some("100"),
            heading: "Monitoring",
            help: "Milliseconds that make a latency spike",
        }),
        configure: |config, ms| config.latency_threshold_ms = ms as u64,
        read: |instance| instance.insight.latency.threshold_ms() as i64,
        write: |instance, ms| {
            instance.insight.latency.set_threshold_ms(ms as u64);
            Ok(())
        },
    },
    Setting {
        name: "tracking-table-max-keys",
        values: Values::Numbers(0..=i64::MAX),
        flag: Some(Flag {
            short: None,
            long: "tracking-table-max-keys",
            variable: "OSTIA_TRACKING_TABLE_MAX_KEYS",
            value_name: "N",
            default: Some("1000000"),
            heading: "Memory",
            help: "Most keys to track for client-side caches",
        }),
        configure: |config, count| config.tracked_keys = count as usize,
        read: |instance| instance.tracking.max_keys() as i64,
        write: |instance, count| {
            instance.tracking.set_max_keys(count as usize);
            Ok(())
        },
    },
    // The log belongs to the process, not to one server.
    Setting {
        name: "loglevel",
        values: Values::Names(&LOG_LEVELS),
        flag: None,
        configure: |_, level| set_log_level(level),
        read: |_| log::max_level() as i64,
        write: |_, level| {
            set_log_level(level);
            Ok(())
        },
    },
];

impl Setting {
    /// The name may be in any case.
    pub fn named(name: &[u8]) -> Option<&'static Self> {
        SETTINGS.iter().find(|setting| name.eq_ignore_ascii_case(setting.name.as_bytes()))
    }
}

/// The present values that have no other home. The loops read them, so nothing that is often written is near.
#[repr(align(128))]
pub(super) struct Live {
    max_connections: AtomicUsize,
    /// As in [`EVICTION_POLICIES`].
    eviction_policy: AtomicU64,
    /// 0 for the default.
    connection_memory: AtomicUsize,
    /// 0 for none.
    idle_timeout_ms: AtomicU64,
    script_time_limit_ms: AtomicU64,
    spin_us: AtomicU64,
}

impl Live {
    pub fn new(config: &Config) -> Self {
        let mut policies = EVICTION_POLICIES.iter().map(|&(_, policy)| policy);
        let policy =
            config.eviction_policy.or_else(|| policies.find(|&policy| when_full_under(policy) == config.when_full));
        Self {
            max_connections: config.max_connections.into(),
            eviction_policy: (policy.expect("there is a name for each case") as u64).into(),
            connection_memory: config.connection_memory.unwrap_or(0).into(),
            idle_timeout_ms: (config.idle_timeout.unwrap_or_default().as_millis() as u64).into(),
            script_time_limit_ms: (config.script_time_limit.as_millis() as u64).into(),
            spin_us: (config.spin.as_micros() as u64).into(),
        }
    }
}

impl Instance {
    pub fn max_connections(&self) -> usize {
        self.live.max_connections.load(Relaxed)
    }

    /// Lowering the limit and raising it again would be a flush, which `-F` forbids.
    pub fn forbids_memory_limit(&self, bytes: usize) -> bool {
        let store = &self.store;
        let evicts = || store.when_full().evicts() && bytes < store.usage(self.clock.now()).used_bytes;
        !self.config.allow_flush && bytes < store.memory_limit() && evicts()
    }

    pub fn eviction_policy(&self) -> &'static str {
        EVICTION_POLICIES[self.live.eviction_policy.load(Relaxed) as usize].0
    }

    pub fn connection_budget(&self) -> usize {
        match self.live.connection_memory.load(Relaxed) {
            0 => self.default_connection_budget(),
            chosen => chosen,
        }
    }

    pub fn idle_timeout(&self) -> Option<Duration> {
        Some(Duration::from_millis(self.live.idle_timeout_ms.load(Relaxed))).filter(|timeout| !timeout.is_zero())
    }

    pub fn script_time_limit(&self) -> Duration {
        Duration::from_millis(self.live.script_time_limit_ms.load(Relaxed))
    }

    pub fn spin(&self) -> Duration {
        Duration::from_micros(self.live.spin_us.load(Relaxed))
    }
}

fn store(place: &AtomicU64, value: i64) -> Result<(), String> {
    place.store(value as u64, Relaxed);
    Ok(())
}

fn set_log_level(level: i64) {
    LevelFilter::iter().filter(|&filter| filter as i64 == level).for_each(log::set_max_level);
}

fn set_max_connections(instance: &Instance, count: i64) -> Result<(), String> {
    if count as usize > instance.max_connections() {
        open_files::allow_for(&instance.config, count as usize).map_err(|shortfall| format!("that {shortfall}"))?;
    }
    instance.live.max_connections.store(count as usize, Relaxed);
    Ok(())
}

fn when_full_under(policy: i64) -> WhenFull {
    match EVICTION_POLICIES[policy as usize].0.split_once('-') {
        Some(("allkeys", _)) => WhenFull::Evict,
        Some(_) => WhenFull::EvictExpiring,
        None => WhenFull::Refuse,
    }
}

fn set_eviction_policy(instance: &Instance, policy: i64) -> Result<(), String> {
    let (store, when_full) = (&instance.store, when_full_under(policy));
    // With the limit lowered meanwhile, going back to evicting would be a flush.
    let is_over_limit = || store.usage(instance.clock.now()).used_bytes > store.memory_limit();
    if !instance.config.allow_flush && when_full != store.when_full() && when_full.evicts() && is_over_limit() {
        return Err("-F forbids this while more memory is in use than the limit".into());
    }
    instance.live.eviction_policy.store(policy as u64, Relaxed);
    store.set_when_full(when_full);
    Ok(())
}

fn set_memory_limit(instance: &Instance, bytes: i64) -> Result<(), String> {
    let (store, bytes) = (&instance.store, bytes as usize);
    let range = store.memory_limit_range();
    if !range.contains(&bytes) {
        return Err(format!("argument must be between {} and {} inclusive", range.start(), range.end()));
    }
    if instance.forbids_memory_limit(bytes) {
        return Err("-F forbids a limit below the memory in use".into());
    }
    if store.set_memory_limit(bytes) { Ok(()) } else { Err("the system cannot give that much memory".into()) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_default_budget_is_still_the_default_after_it_is_put_back() {
        let instance = Instance::new(Config { loops: 1, ..Config::default() });
        let setting = Setting::named(b"maxmemory-clients").unwrap();
        let default = (setting.read)(&instance);
        for (value, chosen) in [(MIB, MIB as usize), (default, 0)] {
            (setting.write)(&instance, value).unwrap();
            assert_eq!(((setting.read)(&instance), instance.live.connection_memory.load(Relaxed)), (value, chosen));
        }
    }
}
