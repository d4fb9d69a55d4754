//! Clients that keep what they read until it is invalidated, while other loops write, flush, expire and evict.
//!
//! Now and then a connection that tracks nothing reads the keys again. If it finds another value than a client's copy,
//! that change has been made, so the copy's invalidation must be among the pushes that the client can read by then.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use fastrand::Rng;

use super::reply::{Reader, Reply};
use super::request::{Request, Words};
use super::scenario::Scenario;
use super::scheduler::{self, Scheduler};
use super::server::{Connection, Loop, Server};
use super::shared::Blob;

const SEEDS: u64 = 36;
/// For each loop.
const STEPS: usize = 120;
const KEYS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];
/// Together they are more than a tight store holds. Only their lengths are read.
const LARGE_KEYS: [&str; 12] = ["a0", "a1", "a2", "a3", "b0", "b1", "b2", "b3", "c0", "c1", "c2", "c3"];
/// Enough reads of one key that its loop makes a hot copy.
const HOT_READS: usize = 40;
const MODES: [&str; 5] =
    ["", " NOLOOP", " OPTIN", " BCAST", " BCAST PREFIX a PREFIX b PREFIX c PREFIX d PREFIX e PREFIX f"];

#[derive(Default)]
struct TrackingCoverage {
    /// Copies that were found current, and copies that were found outdated and then invalidated in time.
    current: AtomicUsize,
    outdated: AtomicUsize,
    evictions: AtomicUsize,
}

struct TrackingClient {
    connection: Connection,
    copies: BTreeMap<&'static str, Reply>,
    mode: &'static str,
}

impl TrackingClient {
    fn new(event_loop: &mut Loop) -> Self {
        Self { connection: event_loop.connect(), copies: BTreeMap::new(), mode: "" }
    }

    /// Sends the requests together. `on_reply` is shown each reply in its place among the invalidations.
    fn exchange(&mut self, event_loop: &mut Loop, requests: &[Request], mut on_reply: impl FnMut(&mut Self, Reply)) {
        let (mut input, mut output) = (Vec::new(), Vec::new());
        requests.iter().for_each(|request| request.encode(&mut input));
        event_loop.serve(&mut self.connection, &mut input, &mut output);
        while !input.is_empty() {
            event_loop.upkeep_step();
            scheduler::give_way();
            event_loop.serve(&mut self.connection, &mut input, &mut output);
        }
        let mut reader = Reader(&output);
        while !reader.0.is_empty() {
            let is_push = reader.0[0] == b'>';
            let reply = if matches!(requests, [Request::Text(..)]) { reader.text() } else { reader.resp() };
            match reply.expect("the output is whole") {
                Reply::Array(push) if is_push => self.copies.retain(|key, _| match &push[1] {
                    Reply::Array(keys) => !keys.contains(&Reply::Bulk(Blob::of(key))),
                    _ => false,
                }),
                reply => on_reply(self, reply),
            }
        }
    }

    fn ask(&mut self, event_loop: &mut Loop, request: Request) -> Reply {
        let mut last = Reply::Nil;
        self.exchange(event_loop, &[request], |_, reply| last = reply);
        last
    }

    fn start_tracking(&mut self, event_loop: &mut Loop, rng: &mut Rng) {
        self.ask(event_loop, Request::redis("CLIENT TRACKING OFF"));
        (self.copies, self.mode) = (BTreeMap::new(), MODES[rng.usize(..MODES.len())]);
        let reply = self.ask(event_loop, Request::redis(&format!("CLIENT TRACKING ON{}", self.mode)));
        assert_eq!(reply, Reply::line("OK"));
    }

    /// Reads a key or two, by one of the store's paths.
    fn read(&mut self, event_loop: &mut Loop, rng: &mut Rng) {
        let keys @ [mut one, other] = [(); 2].map(|()| KEYS[rng.usize(..KEYS.len())]);
        let script = Words::of("EVAL return{redis.call('get',ARGV[1]),redis.call('get',ARGV[2])} 0");
        let (request, times) = match rng.u32(..8) {
            0 => (Request::redis(&format!("MGET {one} {other}")), 1),
            1 => (Request::Redis(script.with(keys.map(Blob::of))), 1),
            2 => (Request::Transaction(keys.map(|key| Words::of(&format!("GET {key}"))).into()), 1),
            3 if self.mode == " NOLOOP" => {
                let words = [format!("SET {one} own{}", rng.u32(..)), format!("GET {one}")];
                (Request::Transaction(words.map(|line| Words::of(&line)).into()), 0)
            }
            3 => (plain_read(one), HOT_READS),
            4..6 => {
                one = LARGE_KEYS[rng.usize(..LARGE_KEYS.len())];
                (plain_read(one), 1)
            }
            _ => (plain_read(one), 1),
        };
        let asking = (self.mode == " OPTIN").then(|| Request::redis("CLIENT CACHING YES"));
        let requests: Vec<_> =
            (0..times.max(1)).flat_map(|_| asking.clone().into_iter().chain([request.clone()])).collect();
        self.exchange(event_loop, &requests, |peer, reply| match reply {
            Reply::Line(_) => {}
            Reply::Array(mut values) if times == 0 => _ = peer.copies.insert(one, values.remove(1)),
            Reply::Array(values) => peer.copies.extend(keys.into_iter().zip(values)),
            Reply::Error(error) => panic!("{error}"),
            value => _ = peer.copies.insert(one, value),
        });
    }
}

fn plain_read(key: &str) -> Request {
    Request::redis(&format!("{} {key}", if LARGE_KEYS.contains(&key) { "STRLEN" } else { "GET" }))
}

fn write(event_loop: &mut Loop, [redis, text]: &mut [TrackingClient; 2], is_tight: bool, rng: &mut Rng) {
    let ([key, other], value) = ([(); 2].map(|()| KEYS[rng.usize(..KEYS.len())]), rng.u32(..));
    let stored = |line: String| Request::Text(Words::of(&line), Some(Blob::of(format!("{value:010}"))));
    let request = match rng.u32(..40) {
        0 => Request::redis("FLUSHALL"),
        1 => Request::Text(Words::of(["flush_all", "flush_all 1"][rng.usize(..2)]), None),
        2..5 => Request::redis(&format!("DEL {key}")),
        5..7 => Request::redis(&format!("RENAME {key} {other}")),
        7..10 => Request::redis(&format!("MSET {key} {value} {other} {value}")),
        10..15 => Request::redis(&format!("SET {key} {value} PX {}", rng.u32(1..60))),
        // It is undone and run again, as it comes to need the whole store.
        15..17 => Request::redis(&format!("EVAL redis.call('set','{key}',{value})redis.call('dbsize') 0")),
        17..22 => stored(format!("set {key} 0 0 10")),
        22..24 => stored(format!("append {key} 0 0 10")),
        24..36 if is_tight => {
            Request::redis(&format!("SETRANGE {} 1500000 x", LARGE_KEYS[rng.usize(..LARGE_KEYS.len())]))
        }
        _ => Request::redis(&format!("SET {key} {value}")),
    };
    let peer = if matches!(request, Request::Text(..)) { text } else { redis };
    peer.ask(event_loop, request);
}

fn audit(event_loop: &mut Loop, auditor: &mut TrackingClient, cache: &mut TrackingClient, coverage: &TrackingCoverage) {
    let mut outdated = Vec::new();
    for (&key, copy) in &cache.copies {
        match auditor.ask(event_loop, plain_read(key)) {
            value if value == *copy => _ = coverage.current.fetch_add(1, Relaxed),
            value => outdated.push((key, value)),
        }
    }
    cache.exchange(event_loop, &[], |_, reply| panic!("{reply:?} answers nothing"));
    for (key, value) in outdated {
        assert!(
            !cache.copies.contains_key(key),
            "ON{} keeps {:?} for {key}, not {value:?}",
            cache.mode,
            cache.copies[key]
        );
        coverage.outdated.fetch_add(1, Relaxed);
    }
}

fn run(seed: u64, coverage: &Arc<TrackingCoverage>) -> Result<(), String> {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario { refuses: false, is_tight: seed % 3 != 1, ..Scenario::new(seed, &mut rng) };
    let server = Arc::new(Server::new(scenario));
    let scheduler = Scheduler::new(scenario, rng.fork(), Arc::clone(&server));
    for number in 0..scenario.loops {
        let (server, coverage, own, mut rng) = (server.clone(), coverage.clone(), scheduler.clone(), rng.fork());
        scheduler.spawn(move || {
            let event_loop = &mut server.event_loop(number);
            let [mut auditor, mut cache] = [(); 2].map(|()| TrackingClient::new(event_loop));
            let mut writers = [(); 2].map(|()| TrackingClient::new(event_loop));
            // In some runs the table is always full.
            auditor.ask(event_loop, Request::redis(&format!("CONFIG SET tracking-table-max-keys {}", seed % 4 * 3)));
            cache.ask(event_loop, Request::redis("HELLO 3"));
            // The other loops may be writing already when the first client starts to track.
            (0..rng.usize(..4)).for_each(|_| write(event_loop, &mut writers, false, &mut rng));
            cache.start_tracking(event_loop, &mut rng);
            for _ in 0..STEPS {
                match rng.u32(..40) {
                    0 => cache.start_tracking(event_loop, &mut rng),
                    1..3 => event_loop.tick(),
                    3..6 => event_loop.upkeep_step(),
                    6..9 => audit(event_loop, &mut auditor, &mut cache, &coverage),
                    9..27 => write(event_loop, &mut writers, scenario.is_tight, &mut rng),
                    27..31 => cache.read(event_loop, &mut rng),
                    // A copy that missed a write would soon be invalidated by the next.
                    _ => {
                        cache.read(event_loop, &mut rng);
                        audit(event_loop, &mut auditor, &mut cache, &coverage);
                    }
                }
                own.note_progress();
            }
            audit(event_loop, &mut auditor, &mut cache, &coverage);
            [auditor, cache].into_iter().chain(writers).for_each(|peer| event_loop.close(peer.connection));
        });
    }
    scheduler.run().map_err(|fault| format!("{scenario:?}: {fault}"))?;
    coverage.evictions.fetch_add(server.evictions(), Relaxed);
    Ok(())
}

#[test]
fn under_every_schedule_no_tracking_client_keeps_a_stale_copy() {
    let (coverage, seeds) =
        (Arc::default(), super::setting("OSTIA_SIMULATOR_SEED").map_or(0..SEEDS, |seed| seed..seed + 1));
    let until = std::time::Instant::now()
        + std::time::Duration::from_secs(super::setting("OSTIA_SIMULATOR_SECONDS").unwrap_or(0));
    for seed in seeds.clone().chain((seeds.end..).take_while(|_| std::time::Instant::now() < until)) {
        run(seed, &coverage).unwrap_or_else(|fault| panic!("{fault}\nReplay it with OSTIA_SIMULATOR_SEED={seed}"));
    }
    let counts = [&coverage.current, &coverage.outdated, &coverage.evictions].map(|count| count.load(Relaxed));
    println!("current copies, outdated copies and evictions: {counts:?}");
    assert!(
        seeds != (0..SEEDS) || counts.iter().all(|&count| count >= 20),
        "the workload reaches too little: {counts:?}"
    );
}
