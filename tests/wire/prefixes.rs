//! The report by key prefix, against the truth. Time and hashes are fixed, so the figures are the same in every run.

use std::sync::Arc;

use ostia::clock::{Clock, Now};
use ostia::command::Context;
use ostia::config::{Config, Speaks};
use ostia::insight::Prefix;
use ostia::instance::Instance;
use ostia::protocol::Session;
use ostia::replies::Replies;
use ostia::store::Options;

use crate::support::TestServer;
use crate::support::program::eventually;

fn instance(mebibytes: usize, seed: u64) -> Instance {
    let config = Config { loops: 1, memory_limit: mebibytes << 20, ..Config::default() };
    let options = Options { seed, ..config.store_options() };
    Instance::with(config, &options, Clock::manual(Now::at(1_800_000_000_000)))
}

/// A loop with one client and no socket.
struct Loop<'s>(Context<'s>, Session);

impl<'s> Loop<'s> {
    fn new(instance: &'s Instance) -> Self {
        Self(Context::new(instance, 0), Session::new(Speaks::Any, Arc::default()))
    }

    fn ask(&mut self, request: &str) -> Vec<u8> {
        let (mut rest, mut reply) = (request.as_bytes(), Vec::new());
        while !rest.is_empty() {
            rest = &rest[Replies::copied_to(&mut reply, |out| self.1.serve(rest, &mut self.0, out)).consumed..];
        }
        reply
    }

    fn set(&mut self, key: &str, len: usize) {
        assert_eq!(self.ask(&format!("set {key} 0 0 {len}\r\n{}\r\n", "v".repeat(len))), b"STORED\r\n");
    }

    /// Lets a tenth of a second pass, so many times.
    fn tick(&mut self, times: usize) {
        for _ in 0..times {
            self.0.instance.clock.advance(100);
            self.0.tick();
            self.0.upkeep_step();
        }
    }

    fn row(&self, pattern: &str) -> Prefix {
        let rows = self.0.instance.insight.prefixes(self.0.now().ms);
        rows.iter().find(|row| row.pattern == pattern).unwrap_or_else(|| panic!("no {pattern} in {rows:#?}")).clone()
    }
}

/// A pattern, how many keys it has, their values' size, and its share of the reads in percent.
const MIX: [(&str, u32, usize, u32); 5] = [
    ("user:*:profile", 60_000, 120, 40),
    (":1:page.*", 3_000, 3_000, 25),
    ("views/item/*", 300, 20_000, 10),
    ("rate_limit_*", 200_000, 2, 20),
    ("sess*", 20_000, 400, 5),
];

#[test]
fn five_prefixes_are_within_five_points_of_the_truth() {
    const TICKS: usize = 300;
    const READS_PER_TICK: usize = 2000;
    for seed in 1..=2 {
        let (instance, mut random) = (instance(16, seed), fastrand::Rng::with_seed(seed));
        let mut server = Loop::new(&instance);
        let key = |kind: usize, number: u32| MIX[kind].0.replace('*', &number.to_string());
        let kinds: Vec<_> = (0..MIX.len()).flat_map(|kind| vec![kind; MIX[kind].3 as usize]).collect();
        let (mut reads, mut hits, mut held_halfway) = ([0.0; 5], [0.0; 5], [0.0; 5]);
        // The number of keys and their memory.
        let held = |server: &mut Loop, kind: usize| {
            let mut size = |number| {
                let key = key(kind, number);
                let key = server.0.key(key.as_bytes());
                server.0.peek(&key, |item| item.map(|item| item.memory_bytes() as f64))
            };
            (0..MIX[kind].1).filter_map(&mut size).fold((0.0, 0.0), |sum, bytes| (sum.0 + 1.0, sum.1 + bytes))
        };
        for tick in 0..TICKS {
            if tick == TICKS / 2 {
                server.ask("stats reset\r\n");
                (reads, hits) = Default::default();
                held_halfway = std::array::from_fn(|kind| held(&mut server, kind).0);
            }
            for _ in 0..READS_PER_TICK {
                let kind = kinds[random.usize(..100)];
                let key = key(kind, (f64::from(MIX[kind].1) * random.f64().powi(3)) as u32);
                reads[kind] += 1.0;
                match &server.ask(&format!("get {key}\r\n"))[..] {
                    b"END\r\n" => server.set(&key, MIX[kind].2),
                    _ => hits[kind] += 1.0,
                }
            }
            server.tick(1);
        }
        let truths: [_; 5] = std::array::from_fn(|kind| {
            let ((items, bytes), misses) = (held(&mut server, kind), reads[kind] - hits[kind]);
            [bytes, items, reads[kind] + misses, misses - (items - held_halfway[kind])]
        });
        let rows = MIX.map(|kind| server.row(kind.0));
        let seconds = (TICKS / 2) as f64 / 10.0;
        for (kind, row) in rows.iter().enumerate() {
            let (requests, evictions) = (row.requests_per_second * seconds, row.evictions_per_second * seconds);
            let told = [row.memory_bytes as f64, row.items as f64, requests, evictions];
            let points =
                |at: usize| 100.0 * (told[at] - truths[kind][at]) / truths.iter().map(|all| all[at]).sum::<f64>();
            let hit_points = 100.0 * (row.hit_ratio.unwrap() - hits[kind] / reads[kind]);
            let errors = [points(0), points(1), points(2), points(3), hit_points];
            println!("seed {seed}, {}: {errors:.1?}", row.pattern);
            assert!(errors.iter().all(|points| points.abs() < 5.0), "seed {seed}: {errors:.1?} for {row:?}");
        }
    }
}

#[test]
fn a_few_large_items_among_many_small_ones_get_their_share() {
    let instance = instance(64, 1);
    let mut server = Loop::new(&instance);
    (0..300_000).for_each(|number| server.set(&format!("small:{number}"), 10));
    (0..40).for_each(|number| server.set(&format!("report:{number}"), 100_000));
    server.tick(200);
    let (bytes, total) = (server.row("report:*").memory_bytes as f64, server.0.usage().item_bytes as f64);
    assert!((bytes - 4e6).abs() < 0.02 * total, "{bytes} of {total}");
}

#[test]
fn a_small_cache_is_counted_exactly_in_every_database_and_after_a_flush() {
    let instance = instance(16, 1);
    let mut server = Loop::new(&instance);
    (0..300).for_each(|number| drop(server.ask(&format!("SET a:{number} v\r\n"))));
    (0..70).for_each(|number| drop(server.ask(&format!("SELECT 5\r\nHSET b:{number} f v\r\n"))));
    server.tick(30);
    assert_eq!((server.row("a:*").items, server.row("b:*").items), (300, 70));
    server.ask("FLUSHDB\r\n");
    server.tick(30);
    assert_eq!((server.row("a:*").items, server.row("b:*").memory_bytes), (300, 0));
}

#[test]
fn clients_of_each_protocol_can_read_the_report() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.send("set user:1 0 0 1\r\nv\r\nget user:1 user:2\r\n").lines_until("END");
    eventually(|| {
        let lines = client.send("stats prefixes\r\n").lines_until("END");
        ["STAT 1:pattern user:*", "STAT 1:items 1", "STAT 1:hit_ratio 0.5000"]
            .iter()
            .all(|line| lines.contains(&line.to_string()))
    });
    let row: String = server.connect().run("INFO prefixes").field("prefix_1");
    assert!(row.starts_with("pattern=user:*,memory_bytes=") && row.contains(",items=1,"), "{row}");
}

#[test]
fn nothing_is_gathered_or_told_where_dumps_are_forbidden() {
    let mut instance = instance(16, 1);
    instance.config.allow_dumps = false;
    let mut server = Loop::new(&instance);
    (0..10).for_each(|number| server.set(&format!("user:{number}"), 1));
    server.tick(30);
    assert_eq!(instance.insight.prefixes(server.0.now().ms), []);
    assert_eq!(server.ask("stats prefixes\r\n"), b"CLIENT_ERROR listing keys is not allowed\r\n");
}
