//! All protocols and types at once, on two loops, under eviction, expiry and compression, with a replica and
//! subscribers. No value read is torn, stale or another key's, no message is lost, the replica ends equal to its
//! primary, and memory stays flat. `OSTIA_SOAK_SECONDS` sets the length.
//!
//! Each key has one writer and every client reads it. A value follows from its key and version, so it checks itself.

use std::sync::{LazyLock, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::replication::await_info;
use crate::support::Client;
use crate::support::client::Resp;
use crate::support::frames::{GET, SET, frame};
use crate::support::program::{Program, eventually, ostia};

const CLIENTS: usize = 4;
const KEYS: usize = 3000;
const LIMIT_MIB: usize = 32;
/// A replica that ran short would evict keys of its own choosing, and then differ.
const REPLICA_LIMIT_MIB: usize = 4 * LIMIT_MIB;
const REPLICATION_BUFFER_MIB: usize = 16;
/// A client waits for the replica after writing this much, so the replica never falls out of that buffer.
const UNCONFIRMED_BYTES: usize = 512 << 10;
const EVICTIONS_CHANNEL: &str = "__keyevent@0__:evicted";
/// For the connections' buffers, and for what the C library's allocator keeps.
const OVERHEAD_BYTES: usize = 24 << 20;
const DRIFT_BYTES: usize = 6 << 20;
const LIST_LEN: usize = 6;
/// The server reads its clock once a turn, so a request may be served by a slightly older time.
const CLOCK_SLACK: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, PartialEq, Debug)]
enum Kind {
    String,
    List,
    Map,
    Counters,
}

fn kind(key: usize) -> Kind {
    [Kind::List, Kind::Map, Kind::Counters].get(key / CLIENTS % 16).copied().unwrap_or(Kind::String)
}

/// Few enough for a dictionary to learn.
static WORDS: LazyLock<Vec<[u8; 40]>> = LazyLock::new(|| {
    let mut random = Rng::with_seed(1);
    (0..100).map(|_| [(); 40].map(|()| random.lowercase() as u8)).collect()
});

/// From 10 B to 200 kB, each order of magnitude as likely as the next. Half are text, which can be compressed.
fn value(key: usize, version: u32) -> Vec<u8> {
    let mut random = Rng::with_seed((key as u64) << 32 | u64::from(version));
    let mut value = vec![0; (10.0 * 20_000_f64.powf(random.f64())) as usize];
    if random.bool() {
        value.chunks_mut(40).for_each(|part| part.copy_from_slice(&WORDS[random.usize(..WORDS.len())][..part.len()]));
    } else {
        random.fill(&mut value);
    }
    value[..4].copy_from_slice(&version.to_le_bytes());
    value
}

fn checked_version(key: usize, bytes: &[u8]) -> u32 {
    let version = u32::from_le_bytes(*bytes.first_chunk().expect("a value has its version"));
    assert!(bytes == value(key, version), "key {key} holds a torn or foreign value");
    version
}

/// What the server has acknowledged of one key.
#[derive(Clone, Copy, Default)]
struct Acknowledged {
    version: u32,
    expired_by: Option<Instant>,
}

struct Worker<'a> {
    number: usize,
    random: Rng,
    keys: &'a [Mutex<Acknowledged>],
    text: Client,
    binary: Client,
    resp: Client,
    replica: Client,
    unconfirmed_bytes: usize,
    published: usize,
    /// How many values it has checked: in all, of those that were compressed, and on the replica.
    hits: usize,
    compressed_hits: usize,
    replica_hits: usize,
}

impl Worker<'_> {
    fn step(&mut self) {
        // Low keys are the hot ones.
        let key = (self.random.f64().powi(2) * KEYS as f64) as usize;
        if kind(key) != Kind::Counters && self.random.bool() {
            self.read(key);
        } else {
            self.write(key - key % CLIENTS + self.number);
        }
    }

    fn write(&mut self, key: usize) {
        let old = self.keys[key].lock().unwrap().version;
        let (mut version, mut ttl_ms) = (old + 1, 0);
        let value = value(key, version);
        let len = value.len();
        match kind(key) {
            Kind::String if self.random.u8(..10) == 0 => self.delete(key),
            Kind::String => {
                ttl_ms = [0, 0, 0, 0, 20, 1000][self.random.usize(..6)];
                self.set(key, &value, ttl_ms);
            }
            Kind::List => self.store(format!("alist_sized_insert {key} {LIST_LEN} {len}"), &value, "STORED"),
            Kind::Map => self.store(format!("map_set {key} field{} 0 0 {len}", version % 6), &value, "STORED"),
            Kind::Counters => {
                let lines = self.text.send(format!("mapcount_countup {key} 0 1\r\nn\r\n")).lines_until("END");
                let count = lines[1].split_once("\"n\":").map(|(_, rest)| rest.split(['}', ',']).next());
                version = count.flatten().and_then(|count| count.parse().ok()).expect(&lines[1]);
                assert!(version == old + 1 || version == 1, "counter {key} went from {old} to {version}");
            }
        }
        let expired_by = (ttl_ms > 0).then(|| Instant::now() + Duration::from_millis(ttl_ms) + CLOCK_SLACK);
        *self.keys[key].lock().unwrap() = Acknowledged { version, expired_by };
        if self.random.u8(..4) == 0 {
            assert_eq!(self.resp.run(&format!("PUBLISH writes {}:{}", self.number, self.published)), Resp::Int(1));
            self.published += 1;
        }
        self.unconfirmed_bytes += len;
        if self.unconfirmed_bytes > UNCONFIRMED_BYTES && kind(key) != Kind::Counters {
            self.confirm(key);
        }
    }

    /// Once `WAIT` has answered, the replica must not show an earlier version of the key.
    fn confirm(&mut self, key: usize) {
        assert_eq!(self.resp.run("WAIT 1 0"), Resp::Int(1));
        self.unconfirmed_bytes = 0;
        let (known, started) = (*self.keys[key].lock().unwrap(), Instant::now());
        self.replica_hits += usize::from(check(key, &values_of(key, &mut self.replica), known, started));
    }

    fn store(&mut self, line: String, value: &[u8], reply: &str) {
        assert_eq!(self.text.send([line.as_bytes(), b"\r\n", value, b"\r\n"].concat()).line(), reply, "{line}");
    }

    fn set(&mut self, key: usize, value: &[u8], ttl_ms: u64) {
        let (name, ttl) = (key.to_string().into_bytes(), (ttl_ms / 1000) as u8);
        // Only RESP has expiry in milliseconds.
        match if ttl_ms.is_multiple_of(1000) { self.random.u8(..4) } else { 3 } {
            0 => self.store(format!("set {key} 0 {ttl} {}", value.len()), value, "STORED"),
            1 => self.store(format!("ms {key} {} T{ttl}", value.len()), value, "HD"),
            2 => {
                assert_eq!(self.binary.send(frame(SET, &[0, 0, 0, 0, 0, 0, 0, ttl], &name, value)).response().status, 0)
            }
            _ if ttl_ms == 0 => assert_eq!(self.resp.call(&[b"SET", &name[..], value]), Resp::ok()),
            _ => assert_eq!(self.resp.call(&[b"PSETEX", &name[..], ttl_ms.to_string().as_bytes(), value]), Resp::ok()),
        }
    }

    fn delete(&mut self, key: usize) {
        assert!(matches!(&*self.text.ask(&format!("md {key}")), "HD" | "NF"));
    }

    fn read(&mut self, key: usize) {
        let (known, started, name) = (*self.keys[key].lock().unwrap(), Instant::now(), key.to_string());
        if kind(key) != Kind::String {
            self.hits += usize::from(check(key, &values_of(key, &mut self.resp), known, started));
            return;
        }
        // Only its memory shows that a string is compressed, and only its writer knows that it is still the same one.
        let memory = (key % CLIENTS == self.number).then(|| self.resp.call(&["MEMORY", "USAGE", &name]));
        let Some(value) = self.get(&name) else { return };
        self.compressed_hits += usize::from(matches!(memory, Some(Resp::Int(bytes)) if bytes < value.len() as i64));
        self.hits += usize::from(check(key, &[value], known, started));
    }

    fn get(&mut self, name: &str) -> Option<Vec<u8>> {
        let (request, miss, end) = match self.random.u8(..4) {
            0 => (format!("get {name}"), "END", "\r\nEND\r\n"),
            1 => (format!("mg {name} v"), "EN", "\r\n"),
            2 => {
                let response = self.binary.send(frame(GET, b"", name.as_bytes(), b"")).response();
                assert!(response.status <= 1, "{response:?}");
                return (response.status == 0).then_some(response.value);
            }
            _ => return bulks(self.resp.call(&["MGET", name])).pop(),
        };
        let line = Some(self.text.ask(&request)).filter(|line| line != miss)?;
        let value = self.text.bytes(line.rsplit(' ').next()?.parse().expect(&line));
        self.text.expect(end);
        Some(value)
    }
}

fn values_of(key: usize, resp: &mut Client) -> Vec<Vec<u8>> {
    bulks(resp.run(&match kind(key) {
        Kind::String => format!("MGET {key}"),
        Kind::List => format!("LRANGE {key} 0 -1"),
        Kind::Map | Kind::Counters => format!("HVALS {key}"),
    }))
}

/// Checks what a read that `started` after the `known` write has found. Returns whether it found anything.
fn check(key: usize, values: &[Vec<u8>], known: Acknowledged, started: Instant) -> bool {
    let versions: Vec<u32> = values.iter().map(|value| checked_version(key, value)).collect();
    let Some(&newest) = versions.iter().max() else { return false };
    assert!(newest >= known.version, "key {key} holds version {newest} after {}", known.version);
    let has_expired = newest == known.version && known.expired_by.is_some_and(|deadline| deadline < started);
    assert!(!has_expired, "key {key} is served after its deadline");
    let mut in_order = versions.clone();
    if kind(key) == Kind::Map {
        in_order.sort_unstable_by(|a, b| b.cmp(a));
    }
    assert!(in_order.windows(2).all(|pair| pair[0] == pair[1] + 1), "key {key} holds versions {versions:?}");
    true
}

/// Listens until the message `end`, and checks that each client's messages come in order with none missing. Gives the
/// number of each one's messages, and the number of evictions that it has heard of.
fn subscribe(mut client: Client) -> JoinHandle<([usize; CLIENTS], usize)> {
    for channel in ["writes", EVICTIONS_CHANNEL] {
        assert_eq!(client.call(&["SUBSCRIBE", channel]).into_array()[1], Resp::bulk(channel));
    }
    thread::spawn(move || {
        let (mut messages, mut evictions) = ([0; CLIENTS], 0);
        loop {
            let [_, channel, message] = &bulks(client.resp())[..] else { panic!("want a message") };
            let message = str::from_utf8(message).unwrap();
            match message.split_once(':') {
                _ if channel == EVICTIONS_CHANNEL.as_bytes() => evictions += 1,
                None if message == "end" => return (messages, evictions),
                None => panic!("nobody has published {message:?}"),
                Some((number, sequence)) => {
                    let count = &mut messages[number.parse::<usize>().unwrap()];
                    assert_eq!(sequence, count.to_string(), "from client {number}");
                    *count += 1;
                }
            }
        }
    })
}

/// Keys may still expire or be evicted meanwhile, so a difference counts only if it lasts. Returns the number of keys.
fn compare(primary: &mut Client, replica: &mut Client) -> usize {
    assert_eq!(primary.run("WAIT 1 0"), Resp::Int(1));
    let mut is_on_both = |&key: &usize| {
        let mut values = Vec::new();
        eventually(|| {
            values = values_of(key, primary);
            values == values_of(key, replica)
        });
        !values.is_empty()
    };
    let count = (0..KEYS).filter(&mut is_on_both).count();
    eventually(|| primary.run("DBSIZE") == replica.run("DBSIZE"));
    count
}

fn bulks(reply: Resp) -> Vec<Vec<u8>> {
    let Resp::Array(items) = reply else { panic!("want an array, got {reply:?}") };
    let bytes = |item| match item {
        Resp::Bulk(bytes) => Some(bytes),
        Resp::Nil => None,
        _ => panic!("want a string, got {item:?}"),
    };
    items.into_iter().filter_map(bytes).collect()
}

#[test]
fn values_stay_whole_and_fresh_and_memory_stays_flat() {
    let seconds = std::env::var("OSTIA_SOAK_SECONDS").map_or(4, |seconds| seconds.parse().expect("whole seconds"));
    let start = |flags: String| Program::start(&mut ostia(&flags.split(' ').collect::<Vec<_>>()));
    let server = start(format!("-m {LIMIT_MIB} --replication-buffer {REPLICATION_BUFFER_MIB}"));
    let replica = start(format!("-m {REPLICA_LIMIT_MIB} --replica-of {}", server.addresses()[0]));
    await_info(&mut replica.connect(), "master_link_status:up");
    let subscribers = [&server, &replica].map(|program| {
        assert_eq!(program.connect().run("CONFIG SET notify-keyspace-events Ee"), Resp::ok());
        subscribe(program.connect())
    });

    let keys: Vec<Mutex<Acknowledged>> = (0..KEYS).map(|_| Mutex::default()).collect();
    let worker = |number| Worker {
        number,
        random: Rng::with_seed(number as u64),
        keys: &keys,
        text: server.connect(),
        binary: server.connect(),
        resp: server.connect(),
        replica: replica.connect(),
        unconfirmed_bytes: 0,
        published: 0,
        hits: 0,
        compressed_hits: 0,
        replica_hits: 0,
    };
    let mut workers: Vec<Worker> = (0..CLIENTS).map(worker).collect();
    // Gives the counts so far of what must keep happening.
    let mut monitor = server.connect();
    let mut run_for = |time: Duration| {
        let end = Instant::now() + time;
        thread::scope(|scope| {
            for worker in &mut workers {
                scope.spawn(move || {
                    while Instant::now() < end {
                        worker.step();
                    }
                });
            }
        });
        let sum = |count: fn(&Worker) -> usize| workers.iter().map(count).sum::<usize>();
        [
            ("values checked", sum(|worker| worker.hits)),
            ("compressed values checked", sum(|worker| worker.compressed_hits)),
            ("values checked on the replica", sum(|worker| worker.replica_hits)),
            ("messages", sum(|worker| worker.published)),
            ("evictions", monitor.stat("evictions") as usize),
            ("expired", monitor.stat("reclaimed") as usize),
        ]
    };

    let mut counts = run_for(Duration::ZERO);
    let is_warm = (0..240).any(|_| {
        counts = run_for(Duration::from_millis(500));
        counts.iter().all(|&(_, count)| count >= 10)
    });
    assert!(is_warm, "something hardly happens: {counts:?}");
    let resident = [(); 4].map(|()| {
        let before = std::mem::replace(&mut counts, run_for(Duration::from_secs(seconds) / 4));
        // A busy machine may get little done in the quarter of a short run.
        let goes_on = seconds < 60 || before.iter().zip(&counts).all(|(before, after)| before.1 < after.1);
        assert!(goes_on, "something has stopped: {before:?}, then {counts:?}");
        [&server, &replica].map(|program| program.memory_bytes("RssAnon"))
    });

    let mut primary = server.connect();
    assert_eq!(primary.run("PUBLISH writes end"), Resp::Int(1));
    let published: Vec<usize> = workers.iter().map(|worker| worker.published).collect();
    for (messages, evictions) in subscribers.map(|subscriber| subscriber.join().expect("the subscriber has failed")) {
        assert!(messages[..] == published && evictions >= 10, "{messages:?} of {published:?}, {evictions} evictions");
    }
    let equal_keys = compare(&mut primary, &mut replica.connect());
    assert!(equal_keys > 100, "{equal_keys} keys");
    assert_eq!(primary.info("sync_full"), 1, "a new copy would hide a difference");

    // The program's code is left out, since its size depends on how it was built.
    let [peak, replica_peak] =
        [&server, &replica].map(|program| program.memory_bytes("VmHWM") - program.memory_bytes("RssFile"));
    println!("{counts:?}; {equal_keys} keys equal on the replica");
    println!("primary and replica: resident {resident:?}, peaks {peak} and {replica_peak}");
    assert!(counts[0].1 > 100, "{counts:?}");
    assert!(resident[3][0] <= resident[0][0] + DRIFT_BYTES, "{resident:?}");
    assert!(peak <= ((LIMIT_MIB + REPLICATION_BUFFER_MIB) << 20) + OVERHEAD_BYTES, "{peak}");
    assert!(replica_peak <= ((REPLICA_LIMIT_MIB + REPLICATION_BUFFER_MIB) << 20) + OVERHEAD_BYTES, "{replica_peak}");
}
