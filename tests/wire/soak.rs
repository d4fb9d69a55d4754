//! All protocols and types at once, on two loops, under eviction and expiry: no value read is torn, stale or another
//! key's, and memory stays flat. `OSTIA_SOAK_SECONDS` sets the length.
//!
//! Each key has one writer and every client reads it. A value follows from its key and version, so it checks itself.

use std::sync::Mutex;
use std::thread;
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::support::Client;
use crate::support::client::Resp;
use crate::support::frames::{GET, SET, frame};
use crate::support::program::{Program, ostia};

const CLIENTS: usize = 4;
const KEYS: usize = 2000;
const LIMIT_MIB: usize = 32;
/// For the program itself and its connections' buffers.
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

/// From 10 B to 200 kB, each order of magnitude as likely as the next.
fn value(key: usize, version: u32) -> Vec<u8> {
    let mut random = Rng::with_seed((key as u64) << 32 | u64::from(version));
    let mut value = vec![0; (10.0 * 20_000_f64.powf(random.f64())) as usize];
    random.fill(&mut value);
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
    hits: usize,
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
        let values = match kind(key) {
            Kind::List => bulks(self.resp.call(&["LRANGE", &name, "0", "-1"])),
            Kind::Map => bulks(self.resp.call(&["HVALS", &name])),
            _ => self.get(&name).into_iter().collect(),
        };
        let versions: Vec<u32> = values.iter().map(|value| checked_version(key, value)).collect();
        let Some(&newest) = versions.iter().max() else { return };
        self.hits += 1;
        assert!(newest >= known.version, "key {key} holds version {newest} after {}", known.version);
        let has_expired = newest == known.version && known.expired_by.is_some_and(|deadline| deadline < started);
        assert!(!has_expired, "key {key} is served after its deadline");
        let mut in_order = versions.clone();
        if kind(key) == Kind::Map {
            in_order.sort_unstable_by(|a, b| b.cmp(a));
        }
        assert!(in_order.windows(2).all(|pair| pair[0] == pair[1] + 1), "key {key} holds versions {versions:?}");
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
    let server = Program::start(&mut ostia(&["-m", &LIMIT_MIB.to_string()]));
    let keys: Vec<Mutex<Acknowledged>> = (0..KEYS).map(|_| Mutex::default()).collect();
    let worker = |number| {
        let (text, binary, resp) = (server.connect(), server.connect(), server.connect());
        Worker { number, random: Rng::with_seed(number as u64), keys: &keys, text, binary, resp, hits: 0 }
    };
    let mut workers: Vec<Worker> = (0..CLIENTS).map(worker).collect();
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
        server.memory_bytes("VmRSS")
    };

    let mut monitor = server.connect();
    let mut is_warm = || monitor.stat("evictions") > 0 && monitor.stat("reclaimed") > 0;
    assert!((0..60).any(|_| run_for(Duration::from_millis(500)) > 0 && is_warm()), "nothing was evicted or expired");
    let resident = [(); 4].map(|()| run_for(Duration::from_secs(seconds) / 4));

    let (hits, peak) = (workers.iter().map(|worker| worker.hits).sum::<usize>(), server.memory_bytes("VmHWM"));
    println!("{hits} values checked, {} evictions; resident {resident:?}, peak {peak}", monitor.stat("evictions"));
    assert!(hits > 100, "{hits} hits");
    assert!(resident[3] <= resident[0] + DRIFT_BYTES, "{resident:?}");
    assert!(peak <= (LIMIT_MIB << 20) + OVERHEAD_BYTES, "{peak}");
}
