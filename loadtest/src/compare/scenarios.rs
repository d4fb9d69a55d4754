//! The scenarios of `compare`, as data. Loads are written in this program's own options.

use anyhow::{Result, ensure};

use super::fan_out::FanOut;
use super::figures::Figure::{self, *};
use super::figures::Target::{self, *};
use super::scaling::scenarios as scaling;
use super::servers::{Link, Program, Setup};
use crate::options::Load;
use crate::protocol::Protocol::{self, Binary, Meta, Resp, Text};

#[derive(Clone, Copy)]
pub struct Scenario {
    pub suite: &'static str,
    pub name: &'static str,
    pub setup: Setup,
    /// What is written first. Scenarios with the same data and setup share their servers.
    pub data: &'static str,
    /// The load, as changes to `data`.
    pub load: &'static str,
    pub method: Method,
    pub protocols: &'static [Protocol],
    pub against: Against,
    pub target: Target,
    /// Whether the no-store server takes turns too, to show what the kernel allows.
    pub has_no_store: bool,
}

#[derive(Clone, Copy)]
pub enum Method {
    /// Interleaved rounds, as fast as the server goes.
    Speed,
    /// The same for a load that uses its data up or makes it grow: each round has new servers.
    SpeedAfresh,
    /// Interleaved rounds, for percentiles.
    Latency,
    /// The same in an open loop, at half the rate that memcached can reach.
    LatencyAtHalfLoad,
    /// Interleaved rounds of publishing, in place of the load.
    FanOut(FanOut),
    /// Loads that are sent once, in order, to a new server, and the figures that follow.
    Stages(&'static [&'static str], &'static [(Figure, Target)]),
}

#[derive(Clone, Copy)]
pub enum Against {
    /// The best of these, as far as they are installed and have the commands.
    Peers(&'static [Program]),
    /// ostia's own text protocol.
    OwnText,
    /// ostia with one loop.
    OneLoop,
}

impl Against {
    pub fn own_label(self) -> Option<&'static str> {
        match self {
            Self::Peers(_) => None,
            Self::OwnText => Some("text"),
            Self::OneLoop => Some("-t 1"),
        }
    }
}

/// 1M keys of 20 B with 32 B values.
const STANDARD: &str = "--key-maximum 1000000";
const LISTS: &str = "-w fill-list -d 16";
const MAPS: &str = "-w fill-map -d 16 --elements 10";
const SETS: &str = "-w fill-set --elements 10";
const SORTED_SETS: &str = "-w fill-zset --elements 10";
const SORTED_SETS_OF_100: &str = "-w fill-zset --elements 100 --key-maximum 10000";
/// 1M members of 20 B.
const LARGE_SET: &str = "-w large-sadd --key-maximum 1000000";
const LARGE_SORTED_SET: &str = "-w large-zadd --key-maximum 1000000 --elements 500000";
const NUMBERS: &str = "-w incr --key-maximum 1000000";
const BLOBS: &str = "-w fill-blob";

const MEMCACHED: Against = Against::Peers(&[Program::Memcached]);
const MEMCACHED_AND_VALKEY: Against = Against::Peers(&[Program::Memcached, Program::Valkey]);
const TEXT_AND_RESP: &[Protocol] = &[Text, Resp];
const ALL: &[Protocol] = &[Text, Meta, Binary, Resp];

pub const ROOMY: Setup =
    Setup { memory_mib: 2048, evicts: None, item_mib: None, loops: 1, apart: false, link: Link::Tcp };

const fn evicting(memory_mib: u32, policy: &'static str) -> Setup {
    Setup { memory_mib, evicts: Some(policy), ..ROOMY }
}

const fn speed(
    suite: &'static str,
    name: &'static str,
    data: &'static str,
    load: &'static str,
    ratio: f64,
) -> Scenario {
    let (setup, method, protocols) = (ROOMY, Method::Speed, TEXT_AND_RESP);
    let against = Against::Peers(&Program::PEERS);
    Scenario {
        suite,
        name,
        setup,
        data,
        load,
        method,
        protocols,
        against,
        target: RatioAtLeast(ratio),
        has_no_store: false,
    }
}

const fn core(name: &'static str, data: &'static str, load: &'static str, ratio: f64) -> Scenario {
    Scenario { has_no_store: true, ..speed("core", name, data, load, ratio) }
}

const fn wide(name: &'static str, data: &'static str, load: &'static str) -> Scenario {
    speed("wide", name, data, load, 1.0)
}

const fn large(name: &'static str, data: &'static str, load: &'static str, ratio: f64) -> Scenario {
    Scenario { setup: Setup { item_mib: Some(16), ..ROOMY }, ..speed("large", name, data, load, ratio) }
}

const fn family(name: &'static str, data: &'static str, load: &'static str) -> Scenario {
    Scenario { protocols: ALL, ..speed("families", name, data, load, 1.0) }
}

const fn sets(name: &'static str, data: &'static str, load: &'static str, ratio: f64) -> Scenario {
    only(&[Resp], speed("sets", name, data, load, ratio))
}

const fn fan_out(name: &'static str, publishers: usize, depth: usize, subscribers: usize, ratio: f64) -> Scenario {
    let (method, against) =
        (Method::FanOut(FanOut { publishers, depth, subscribers }), Against::Peers(&[Program::Valkey, Program::Redis]));
    Scenario { method, against, protocols: &[Resp], ..speed("pubsub", name, "--key-maximum 1", "", ratio) }
}

const fn set_memory(
    name: &'static str,
    load: &'static [&'static str],
    figures: &'static [(Figure, Target)],
) -> Scenario {
    let against = Against::Peers(&[Program::Valkey]);
    Scenario { against, protocols: &[Resp], ..stages("sets", name, ROOMY, load, figures) }
}

const fn latency(name: &'static str, method: Method, load: &'static str) -> Scenario {
    let base = speed("latency", name, STANDARD, load, 1.0);
    Scenario { method, protocols: &[Text], against: MEMCACHED, target: RatioAtMost(1.0), ..base }
}

const fn stages(
    suite: &'static str,
    name: &'static str,
    setup: Setup,
    loads: &'static [&'static str],
    figures: &'static [(Figure, Target)],
) -> Scenario {
    // Stages are not timed, so they take the quickest link. memcached sends its reply to each set alone,
    // and TCP halves its pace.
    let setup = Setup { link: Link::Unix, ..setup };
    Scenario { setup, method: Method::Stages(loads, figures), protocols: &[Text], ..speed(suite, name, "", "", 1.0) }
}

/// Three times the limit in values of 8 B to 5 kB, over connections on every loop; then every key is read.
const MIXED_FILL: &[&str] = &[
    "-w set -n allkeys --key-pattern sequential -c 128 --pipeline 16 --key-maximum 1000000 --data-size-range 8-5000 --data-size-log",
    "-w get -n allkeys --key-pattern sequential -c 4 --pipeline 64 --key-maximum 1000000",
];

/// The first stage fills the cache; the second is counted.
const MIXED_ZIPF: &[&str] = &[
    "--set-on-miss -c 128 --pipeline 16 --key-pattern zipf --key-maximum 4000000 -n 32000 --data-size-range 8-5000 --data-size-log",
    "--set-on-miss -c 128 --pipeline 16 --key-pattern zipf --key-maximum 4000000 -n 16000 --data-size-range 8-5000 --data-size-log --seed 2",
];

/// A full cache of 64 MiB; 10,000 sessions, which follow a miss; a third of the limit in all; the sessions again.
const FLOOR_ZIPF: &[&str] = &[
    "--set-on-miss -c 16 --pipeline 16 -d 1000 --key-pattern zipf --key-maximum 1000000 -n 60000",
    "--set-on-miss -c 16 --pipeline 16 -d 200 --key-pattern sequential --key-minimum 5000001 --key-maximum 5010000 -n allkeys",
    "--set-on-miss -c 16 --pipeline 16 -d 1000 --key-pattern zipf --key-maximum 1000000 -n 5500 --seed 2",
    READ_SESSIONS,
];
const FLOOR_UNREAD: &[&str] = &[
    "-w set -c 16 --pipeline 16 -d 8000 --key-pattern sequential --key-maximum 20000 -n allkeys",
    "-w set -c 16 --pipeline 16 -d 200 --key-pattern sequential --key-minimum 5000001 --key-maximum 5010000 -n allkeys",
    "-w set -c 16 --pipeline 16 -d 8000 --key-pattern sequential --key-minimum 20001 --key-maximum 22520 -n allkeys",
    READ_SESSIONS,
];
const READ_SESSIONS: &str =
    "-w get -c 1 --pipeline 64 --key-pattern sequential --key-minimum 5000001 --key-maximum 5010000 -n allkeys";

const fn floor(name: &'static str, loops: usize, loads: &'static [&'static str]) -> Scenario {
    let setup = Setup { loops, ..evicting(64, "allkeys-lru") };
    Scenario { against: MEMCACHED_AND_VALKEY, ..stages("hits", name, setup, loads, &[(HitShare, AtLeast(99.0))]) }
}

const fn capacity(
    name: &'static str,
    loops: usize,
    loads: &'static [&'static str],
    figures: &'static [(Figure, Target)],
) -> Scenario {
    let setup = Setup { memory_mib: 256, loops, ..ROOMY };
    Scenario { against: Against::OneLoop, ..stages("capacity", name, setup, loads, figures) }
}

const fn only(protocol: &'static [Protocol], scenario: Scenario) -> Scenario {
    Scenario { protocols: protocol, ..scenario }
}

const fn afresh(scenario: Scenario) -> Scenario {
    Scenario { method: Method::SpeedAfresh, ..scenario }
}

/// `EACH` repeats a scenario for each file of `--records`; `ALL`, `FIRST` and `SECOND` name those files. Writes are
/// paced, since ostia compresses only in its spare time.
macro_rules! records {
    (fill $files:literal $keys:literal) => {
        concat!(
            "-w set -n allkeys --key-pattern sequential -c 4 --pipeline 64 --rate 40000 --records ",
            $files,
            " ",
            $keys
        )
    };
    (count $files:literal $keys:literal) => {
        concat!("-w get -n allkeys --key-pattern sequential -c 4 --pipeline 64 --records ", $files, " ", $keys)
    };
    (zipf $files:literal $rest:literal) => {
        concat!(
            "--set-on-miss -c 1 --pipeline 64 --rate 100000 --key-pattern zipf --key-zipf-exp 0.8 --records ",
            $files,
            " ",
            $rest
        )
    };
}

const FULL: Setup = evicting(64, "allkeys-lfu");
const EACH_FILE: &str = "--records EACH";
const RECORDS: &str = "--records EACH --key-maximum 300000 --rate 40000";
const NOISE: &str = "--key-maximum 300000 -d 1000";

const fn held(name: &'static str, loads: &'static [&'static str]) -> Scenario {
    stages("records", name, FULL, loads, &[(HeldPerMib, RatioAtLeast(2.5)), (Held, Unset), (Resident, Unset)])
}

/// Pogocache is left out, as it holds far more than its limit while it is written to.
const fn misses(name: &'static str, loads: &'static [&'static str]) -> Scenario {
    let figures = &[(MissShare, RatioAtMost(0.5)), (Resident, Unset)];
    Scenario { against: MEMCACHED_AND_VALKEY, ..stages("records", name, FULL, loads, figures) }
}

const fn record_speed(name: &'static str, load: &'static str) -> Scenario {
    let against = Against::Peers(&[Program::Valkey]);
    Scenario { against, protocols: &[Resp], setup: FULL, ..speed("records", name, RECORDS, load, 1.3) }
}

/// In a stage, this stands for the path given as `--trace`.
pub const TRACE: &str = "--trace TRACE";

/// Among scenarios that share data, those that add expiries or tokens to it come last.
#[rustfmt::skip]
pub const SCENARIOS: &[Scenario] = &[
    core("depth-1", STANDARD, "", 1.2),
    core("depth-16", STANDARD, "--pipeline 16", 2.2),
    core("depth-64", STANDARD, "--pipeline 64", 3.6),
    core("32-key-gets", STANDARD, "--multi-key-get 32", 2.2),
    core("half-sets", STANDARD, "--pipeline 32 --ratio 1:1", 3.0),
    core("1kB-values", "--key-maximum 300000 -d 1024", "--pipeline 16", 2.2),
    core("64kB-values", "--key-maximum 5000 -d 65536", "", 1.0),

    Scenario { protocols: &[Meta, Binary], against: Against::OwnText,
        ..speed("protocols", "meta-binary", STANDARD, "--pipeline 16", 0.9) },
    Scenario { setup: Setup { link: Link::Tls, ..ROOMY }, against: MEMCACHED_AND_VALKEY,
        ..speed("protocols", "tls", STANDARD, "--pipeline 16", 1.5) },

    only(&[Text], speed("roma", "alist-sized-insert", LISTS, "-w sized-insert --pipeline 16", 2.0)),
    only(&[Text], speed("roma", "alist-gets", LISTS, "-w lrange --pipeline 16", 1.5)),
    only(&[Text], speed("roma", "mapcount-countup", "-w countup", "--pipeline 16", 2.0)),

    only(&[Resp], afresh(speed("redis", "lpush", "-w fill-list -d 16 --elements 1", "-w lpush --pipeline 16 -n 100000", 1.5))),
    only(&[Resp], afresh(speed("redis", "lpop", LISTS, "-w lpop --pipeline 16 -n 60000", 1.5))),
    only(&[Resp], speed("redis", "hset", MAPS, "-w hset --pipeline 16", 1.5)),
    only(&[Resp], speed("redis", "hget", MAPS, "-w hget --pipeline 16", 1.5)),
    only(&[Resp], speed("redis", "hincrby", "-w hincrby", "--pipeline 16", 1.5)),
    only(&[Resp], speed("redis", "rate-limiter", "-w rate-limit", "--pipeline 16", 1.0)),

    large("get-64kB", "--key-maximum 4000 -d 65536", "-w get", 1.25),
    large("set-64kB", "--key-maximum 4000 -d 65536", "-w set", 1.1),
    large("get-256kB", "--key-maximum 1000 -d 262144 -c 16", "-w get", 1.25),
    large("set-256kB", "--key-maximum 1000 -d 262144 -c 16", "-w set", 1.1),
    large("get-1MB", "--key-maximum 250 -d 1000000 -c 8", "-w get", 1.25),
    large("set-1MB", "--key-maximum 250 -d 1000000 -c 8", "-w set", 1.1),
    large("get-10MB", "--key-maximum 25 -d 10000000 -c 4", "-w get", 1.25),
    large("set-10MB", "--key-maximum 25 -d 10000000 -c 4", "-w set", 1.1),
    only(&[Resp], large("bitcount-8MB", "-w bitcount --key-maximum 1 -d 8388608 -c 4", "", 1.0)),
    only(&[Resp], large("bitop-8MB", "-w bitop --key-maximum 2 -d 8388608 -c 4", "", 1.0)),
    only(&[Resp], large("rename-long-list", "-w rename-list --key-maximum 2 -d 16 --elements 50000 -c 1", "--pipeline 16", 1.0)),

    sets("sadd", SETS, "-w sadd --pipeline 16", 1.75),
    sets("sismember", SETS, "-w sismember --pipeline 16", 1.75),
    sets("srandmember", SETS, "-w srandmember --pipeline 16", 1.0),
    sets("srem-sadd", SETS, "-w srem,sadd --pipeline 16", 1.0),
    sets("spop-sadd", SETS, "-w spop,sadd --pipeline 16", 1.0),
    sets("large-sadd", LARGE_SET, "-w large-sadd --pipeline 16", 1.75),
    sets("large-sismember", LARGE_SET, "-w large-sismember --pipeline 16", 1.75),
    sets("large-srandmember", LARGE_SET, "-w large-srandmember --pipeline 16", 1.0),
    sets("large-srem-sadd", LARGE_SET, "-w large-srem,large-sadd --pipeline 16", 1.0),
    sets("large-spop-sadd", LARGE_SET, "-w large-spop,large-sadd --pipeline 16", 1.0),
    afresh(sets("large-sadd-new", LARGE_SET, "-w large-sadd --pipeline 16 --key-maximum 99999999 -n 40000", 1.75)),
    sets("zrank", SORTED_SETS, "-w zrank --pipeline 16", 1.75),
    sets("zscore", SORTED_SETS, "-w zscore --pipeline 16", 1.0),
    sets("zadd", SORTED_SETS, "-w zadd --pipeline 16", 1.75),
    sets("zincrby", SORTED_SETS, "-w zincrby --pipeline 16", 1.75),
    sets("zrem-zadd", SORTED_SETS, "-w zrem,zadd --pipeline 16", 1.0),
    sets("zpopmin-zadd", SORTED_SETS, "-w zpopmin,zadd --pipeline 16", 1.0),
    sets("large-zrank", LARGE_SORTED_SET, "-w large-zrank --pipeline 16", 1.75),
    sets("large-zscore", LARGE_SORTED_SET, "-w large-zscore --pipeline 16", 1.0),
    sets("large-zrange", LARGE_SORTED_SET, "-w large-zrange --pipeline 16", 1.75),
    sets("large-zadd", LARGE_SORTED_SET, "-w large-zadd --pipeline 16", 1.75),
    sets("large-zincrby", LARGE_SORTED_SET, "-w large-zincrby --pipeline 16", 1.75),
    sets("large-zrem-zadd", LARGE_SORTED_SET, "-w large-zrem,large-zadd --pipeline 16", 1.0),
    sets("large-zpopmin-zadd", LARGE_SORTED_SET, "-w large-zpopmin,large-zadd --pipeline 16", 1.0),
    afresh(sets("large-zpopmin", LARGE_SORTED_SET, "-w large-zpopmin --pipeline 16 -n 8000", 1.0)),
    sets("zrange", SORTED_SETS_OF_100, "-w zrange --pipeline 16", 1.75),
    sets("zadd-100", SORTED_SETS_OF_100, "-w zadd --pipeline 16", 1.75),
    set_memory("small-sets-bytes",
        &["-w fill-set -n allkeys --key-pattern sequential -c 4 --pipeline 16 --elements 10 --key-maximum 500000"],
        &[(BytesPerKey, RatioAtMost(1.0))]),
    set_memory("small-zsets-bytes",
        &["-w fill-zset -n allkeys --key-pattern sequential -c 4 --pipeline 16 --elements 10 --key-maximum 500000"],
        &[(BytesPerKey, RatioAtMost(1.0))]),
    set_memory("zsets-of-100-bytes",
        &["-w fill-zset -n allkeys --key-pattern sequential -c 4 --pipeline 16 --elements 100 --key-maximum 100000"],
        &[(BytesPerKey, RatioAtMost(1.0))]),
    set_memory("large-set-bytes",
        &["-w large-sadd -n allkeys --key-pattern sequential -c 4 --pipeline 128 --key-maximum 4000000"],
        &[(BytesPerKey, AtMost(32.0))]),
    set_memory("large-zset-bytes",
        &["-w large-zadd -n allkeys --key-pattern sequential -c 4 --pipeline 128 --key-maximum 4000000 --elements 500000"],
        &[(BytesPerKey, AtMost(52.0))]),

    latency("half-load", Method::LatencyAtHalfLoad, ""),
    Scenario { setup: Setup { loops: 2, apart: true, ..ROOMY }, ..latency("lone-request", Method::Latency, "-c 1") },
    stages("latency", "idle", ROOMY, &["-w set -n allkeys --key-pattern sequential --pipeline 64 --ttl 3600"],
        &[(IdleCpu, AtMost(0.1))]),

    stages("memory", "small-items", ROOMY,
        &["-w set -n allkeys --key-pattern sequential -c 4 --pipeline 128 --key-maximum 2000000"],
        &[(BytesPerKey, AtMost(76.0))]),
    stages("memory", "small-items-ttl", ROOMY,
        &["-w set -n allkeys --key-pattern sequential -c 4 --pipeline 128 --key-maximum 2000000 --ttl 3600"],
        &[(BytesPerKey, AtMost(84.0))]),
    // Three times the limit in values of each size; then the newest 128 MiB are read.
    stages("memory", "size-shift", evicting(256, "allkeys-lru"), &[
        "-w set -n allkeys --key-pattern sequential -c 4 --pipeline 128 -d 100 --key-maximum 8053064",
        "-w set -n allkeys --key-pattern sequential -c 4 --pipeline 16 -d 4096 --key-minimum 10000001 --key-maximum 10196608",
        "-w get -n allkeys --key-pattern sequential -c 4 --pipeline 16 --key-minimum 10163841 --key-maximum 10196608",
    ], &[(PeakOverLimit, AtMost(1.05)), (Refused, AtMost(0.0)), (HitShare, AtLeast(90.0))]),
    Scenario { against: Against::Peers(&[Program::Valkey]), ..stages("memory", "lists", ROOMY,
        &["-w fill-list -n allkeys --key-pattern sequential -c 4 --pipeline 16 -d 16"],
        &[(Resident, RatioAtMost(1.25))]) },

    // The first stage warms the cache; the second is counted.
    Scenario { against: MEMCACHED_AND_VALKEY, ..stages("hits", "zipf", evicting(24, "allkeys-lfu"), &[
        "--set-on-miss -c 1 --pipeline 64 --key-pattern zipf --key-maximum 1000000 -n 3000000",
        "--set-on-miss -c 1 --pipeline 64 --key-pattern zipf --key-maximum 1000000 -n 1000000 --seed 2",
    ], &[(MissShare, RatioAtMost(0.8)), (Resident, Unset)]) },
    Scenario { against: MEMCACHED_AND_VALKEY, ..stages("hits", "trace", evicting(32, "allkeys-lfu"),
        &["--set-on-miss -c 1 --pipeline 64 -d 2048 --trace TRACE"],
        &[(MissShare, RatioAtMost(1.0)), (Resident, Unset)]) },
    stages("hits", "mixed-sizes", evicting(64, "allkeys-lfu"), &[
        "--set-on-miss -c 1 --pipeline 64 --key-pattern zipf --key-maximum 1000000 --data-size-range 8-5000 --data-size-log -n 5000000",
        "--set-on-miss -c 1 --pipeline 64 --key-pattern zipf --key-maximum 1000000 --data-size-range 8-5000 --data-size-log -n 1000000 --seed 2",
    ], &[(MissShare, RatioAtMost(0.7)), (MissedBytes, Unset), (Resident, Unset)]),
    floor("floor-zipf", 1, FLOOR_ZIPF),
    floor("floor-zipf-8", 8, FLOOR_ZIPF),
    floor("floor-unread", 1, FLOOR_UNREAD),
    floor("floor-unread-8", 8, FLOOR_UNREAD),
    // A hot set, one pass over cold keys of three times the limit, and the hot set again.
    Scenario { against: MEMCACHED_AND_VALKEY, ..stages("hits", "scan", evicting(32, "allkeys-lfu"), &[
        "--set-on-miss -c 1 --pipeline 64 -d 200 --key-maximum 30000 -n 300000",
        "--set-on-miss -c 1 --pipeline 64 -d 200 --key-pattern sequential --key-minimum 1000001 --key-maximum 1500000 -n allkeys",
        "-w get -c 1 --pipeline 64 --key-pattern sequential --key-maximum 30000 -n allkeys",
    ], &[(HitShare, AtLeast(90.0))]) },

    held("held", &[records!(fill "EACH" "--key-maximum 400000"), records!(count "EACH" "--key-maximum 400000")]),
    held("held-mixed", &[records!(fill "ALL" "--key-maximum 400000"), records!(count "ALL" "--key-maximum 400000")]),
    // Only the second set is counted, so what is left of the first is a loss.
    held("held-replaced", &[
        records!(fill "FIRST" "--key-maximum 300000"),
        records!(fill "SECOND" "--key-minimum 1000001 --key-maximum 1600000"),
        records!(count "SECOND" "--key-minimum 1000001 --key-maximum 1600000"),
    ]),
    // 300,000 values of 1 kB are about five times the limit. The last stage is counted.
    misses("misses", &[
        records!(fill "EACH" "--key-maximum 300000"),
        records!(zipf "EACH" "--key-maximum 300000 -n 700000"),
        records!(zipf "EACH" "--key-maximum 300000 -n 300000 --seed 2"),
    ]),
    misses("misses-mixed", &[
        records!(fill "ALL" "--key-maximum 300000"),
        records!(zipf "ALL" "--key-maximum 300000 -n 700000"),
        records!(zipf "ALL" "--key-maximum 300000 -n 300000 --seed 2"),
    ]),
    misses("misses-replaced", &[
        records!(fill "FIRST" "--key-maximum 300000"),
        records!(zipf "FIRST" "--key-maximum 300000 -n 300000"),
        records!(fill "SECOND" "--key-minimum 1000001 --key-maximum 1300000"),
        records!(zipf "SECOND" "--key-minimum 1000001 --key-maximum 1300000 -n 1500000"),
        records!(zipf "SECOND" "--key-minimum 1000001 --key-maximum 1300000 -n 300000 --seed 2"),
    ]),
    record_speed("zipf-speed", "--pipeline 16 --key-pattern zipf --key-zipf-exp 0.8"),
    record_speed("refill-speed", "--pipeline 16 --key-pattern zipf --key-zipf-exp 0.8 --set-on-miss"),
    // These show what compression costs where it gains nothing, beside a baseline that has it off.
    Scenario { setup: FULL, target: Unset, ..speed("records", "noise-speed", NOISE, "--pipeline 16 --key-pattern zipf --key-zipf-exp 0.8", 1.0) },
    Scenario { suite: "records", setup: FULL, data: NOISE, target: Unset, ..latency("noise-latency", Method::LatencyAtHalfLoad, "") },
    stages("records", "full-idle", FULL, &[records!(fill "FIRST" "--key-maximum 300000")], &[(IdleCpu, AtMost(1.0))]),

    capacity("items-8-loops", 8, MIXED_FILL, &[(Held, RatioAtLeast(0.95))]),
    capacity("items-64-loops", 64, MIXED_FILL, &[(Held, RatioAtLeast(0.95))]),
    capacity("misses-8-loops", 8, MIXED_ZIPF, &[(MissShare, RatioAtMost(1.02))]),
    capacity("misses-64-loops", 64, MIXED_ZIPF, &[(MissShare, RatioAtMost(1.02))]),

    fan_out("publish-100", 1, 16, 100, 1.5),
    fan_out("publish-100-from-8", 8, 16, 100, 1.5),
    fan_out("publish-100-singly", 1, 1, 100, 1.0),
    fan_out("publish-1", 50, 16, 1, 1.0),

    wide("all-misses", STANDARD, "--pipeline 16 --ratio 0:1 --key-minimum 2000001 --key-maximum 3000000"),
    wide("hot-key", STANDARD, "--pipeline 16 --key-maximum 1"),
    wide("zipf-keys", STANDARD, "--pipeline 16 --key-pattern zipf"),
    wide("1-connection", STANDARD, "-c 1"),
    wide("1-connection-16", STANDARD, "-c 1 --pipeline 16"),
    wide("5000-connections", STANDARD, "-c 5000"),
    wide("8B-values", "--key-maximum 1000000 -d 8", "--pipeline 16"),
    wide("256B-values", "--key-maximum 1000000 -d 256", "--pipeline 16"),
    wide("4kB-values", "--key-maximum 100000 -d 4096", "--pipeline 16"),
    wide("16kB-values", "--key-maximum 20000 -d 16384", "--pipeline 4"),
    wide("256kB-values", "--key-maximum 1000 -d 262144", ""),
    wide("1MB-values", "--key-maximum 300 -d 1000000", ""),
    wide("mixed-values", "--key-maximum 300000 --data-size-list 40:60,300:30,2000:9,30000:1", "--pipeline 16"),
    wide("250B-keys", "--key-maximum 1000000 --key-size 250", "--pipeline 16"),
    // memcached is left out. Filling it takes nearly as long as filling all the others, and it is far from the fastest here.
    Scenario { against: Against::Peers(&[Program::Valkey, Program::Redis, Program::Pogocache]),
        ..wide("20M-keys", "--key-maximum 20000000", "--pipeline 16").with(Setup { memory_mib: 4096, ..ROOMY }) },
    wide("full-cache-writes", "--key-maximum 1000000 -d 100", "--pipeline 16 --ratio 1:0 --key-maximum 99999999")
        .with(evicting(64, "allkeys-lru")),
    wide("ttl-churn", "--key-maximum 1000000 --ttl 1-2", "--pipeline 16 --ratio 1:1 --key-maximum 5000000"),
    wide("unix-socket", STANDARD, "").with(Setup { link: Link::Unix, ..ROOMY }),
    wide("unix-socket-16", STANDARD, "--pipeline 16").with(Setup { link: Link::Unix, ..ROOMY }),
    wide("tls-depth-1", STANDARD, "").with(Setup { link: Link::Tls, ..ROOMY }),
    wide("two-loops", STANDARD, "--pipeline 16").with(Setup { loops: 2, ..ROOMY }),

    family("get", STANDARD, "-w get --pipeline 16"),
    family("set", STANDARD, "-w set --pipeline 16"),
    family("mget", STANDARD, "-w mget --pipeline 4"),
    family("mset", STANDARD, "-w mset --pipeline 4"),
    family("add", STANDARD, "-w add --pipeline 16"),
    family("replace", STANDARD, "-w replace --pipeline 16"),
    family("stale-cas", STANDARD, "-w stale-cas --pipeline 16"),
    family("transaction", STANDARD, "-w transaction --pipeline 16"),
    family("gets", STANDARD, "-w gets --pipeline 16"),
    family("touch", STANDARD, "-w touch --pipeline 16"),
    family("gat", STANDARD, "-w gat --pipeline 16"),
    family("delete-and-set", "--key-maximum 500000", "-w delete,set --pipeline 16"),
    family("incr", NUMBERS, "--pipeline 16"),
    family("setbit", BLOBS, "-w setbit,clearbit --pipeline 16"),
    family("append-and-reset", BLOBS, "-w append:9,fill-blob --pipeline 16"),
    only(&[Resp], family("lpush-ltrim", LISTS, "-w sized-insert --pipeline 16")),
    only(&[Resp], family("lrange", LISTS, "-w lrange --pipeline 16")),
    family("push-and-pop", LISTS, "-w lpush,lpop --pipeline 16"),
    only(&[Text], family("map-set", MAPS, "-w hset --pipeline 16")),
    only(&[Text], family("map-get", MAPS, "-w hget --pipeline 16")),
];

impl Scenario {
    const fn with(self, setup: Setup) -> Self {
        Self { setup, ..self }
    }

    /// Gives the servers of a timed scenario more than their one thread. Its target was for one, so it then has none.
    pub fn with_server_threads(self, loops: usize) -> Self {
        if loops == 1 || self.setup.loops > 1 || matches!(self.method, Method::Stages(..)) {
            return self;
        }
        Self { setup: Setup { loops, ..self.setup }, target: Unset, has_no_store: false, ..self }
    }

    /// The load that is timed. Unless it says otherwise, a tenth of its requests are sets.
    pub fn timed_load(&self) -> Result<Load> {
        let mut load = Load::from_words(&format!("{} {}", self.data, self.load))?;
        // That is the pace at which the data is written.
        load.rate = None;
        if !self.load.contains("--ratio") {
            load.ratio = (1, 9);
        }
        Ok(load)
    }

    /// Whether it is run once for each file of records.
    pub fn is_for_each_file(&self) -> bool {
        self.description().contains(EACH_FILE)
    }

    pub fn least_record_files(&self) -> usize {
        let needs = |words| usize::from(self.description().contains(words));
        needs("--records") + needs("--records SECOND").max(needs("--records ALL"))
    }

    /// Every load of the scenario, as options.
    pub fn description(&self) -> String {
        match self.method {
            Method::Stages(stages, _) => stages.join("; "),
            Method::FanOut(fan_out) => fan_out.to_string(),
            _ => format!("{} {}", self.data, self.load).trim().to_owned(),
        }
    }
}

/// The suite, name and load of every scenario, those of `scaling` included.
fn directory() -> impl Iterator<Item = (&'static str, &'static str, String)> {
    let streamed = scaling::SCENARIOS.iter().map(|scenario| (scaling::SUITE, scenario.name, scenario.description()));
    SCENARIOS.iter().map(|scenario| (scenario.suite, scenario.name, scenario.description())).chain(streamed)
}

/// The scenarios with these names or in these suites, in the order of their tables.
pub fn select(names: &[String]) -> Result<(Vec<&'static Scenario>, Vec<&'static scaling::Scenario>)> {
    let names_it = |word: &str, suite, name| [suite, name, "all"].contains(&word);
    for word in names {
        ensure!(
            directory().any(|(suite, name, _)| names_it(word, suite, name)),
            "no scenario or suite is called {word:?}; `ostia-loadtest list` shows them"
        );
    }
    let is_chosen = |suite, name| names.iter().any(|word| names_it(word, suite, name));
    Ok((
        SCENARIOS.iter().filter(|scenario| is_chosen(scenario.suite, scenario.name)).collect(),
        scaling::SCENARIOS.iter().filter(|scenario| is_chosen(scaling::SUITE, scenario.name)).collect(),
    ))
}

pub fn listing() -> String {
    let lines = [("suite", "scenario", "load".to_owned())].into_iter().chain(directory());
    lines.map(|(suite, name, load)| format!("{suite:<10} {name:<19} {load}\n")).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::compare::entrants::entrants;

    #[test]
    fn every_scenario_has_its_own_name() {
        for (_, name, _) in directory() {
            let (plain, streamed) = select(&[name.to_owned()]).unwrap();
            assert_eq!(plain.len() + streamed.len(), 1, "{name}");
        }
    }

    #[test]
    fn only_timed_scenarios_of_one_loop_get_more_threads() {
        let cases = [
            ("depth-16", 1, (1, true, true)),
            ("depth-16", 4, (4, false, false)),
            ("two-loops", 4, (2, true, false)),
            ("small-items", 4, (1, true, false)),
        ];
        for (name, threads, expected) in cases {
            let scenario = select(&[name.into()]).unwrap().0[0].with_server_threads(threads);
            assert_eq!((scenario.setup.loops, scenario.target != Unset, scenario.has_no_store), expected, "{name}");
        }
    }

    #[test]
    fn every_scenario_has_valid_loads_and_a_reference() {
        for scenario in SCENARIOS {
            let name = scenario.name;
            let loads = match scenario.method {
                Method::Stages(stages, _) => stages.iter().map(|stage| Load::from_words(stage)).collect(),
                _ => vec![Load::from_words(scenario.data), scenario.timed_load()],
            };
            for load in loads {
                let load = load.unwrap_or_else(|error| panic!("{name}: {error}"));
                let programs = [&[Program::Ostia][..], &Program::PEERS].concat();
                let entrants = entrants(scenario, &load, ALL, &programs).unwrap();
                assert!(entrants.iter().any(|entrant| entrant.is_reference), "{name}");
                assert!(entrants.iter().any(|entrant| !entrant.is_reference), "{name}");
            }
        }
    }
}
