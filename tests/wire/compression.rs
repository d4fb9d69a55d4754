//! Compressed values over real sockets: no client can tell them from plain ones.

use std::ops::Range;

use ostia::store::Compress;

use crate::replication::await_info;
use crate::restart::{place, start};
use crate::support::client::{Resp, resp_command};
use crate::support::frames::frame;
use crate::support::program::eventually;
use crate::support::{Client, TestServer};

/// About 1 kB.
fn record(key: usize) -> String {
    let mut random = fastrand::Rng::with_seed(key as u64).fork();
    let line =
        |line| format!(r#"{{"line":{line},"product":"article {}","state":"waiting for the carrier"}},"#, random.u8(..));
    (0..14).map(line).collect()
}

fn store(client: &mut Client, keys: Range<usize>) {
    let set = |key: usize| resp_command(&["SET", &format!("k{key}"), &record(key)]);
    client.send(keys.clone().flat_map(set).collect::<Vec<_>>()).expect("+OK\r\n".repeat(keys.len()));
}

/// Writes no faster than the server compresses, however busy the machine is, so that nothing is evicted.
fn store_slowly(client: &mut Client, count: usize) {
    for first in (0..count).step_by(100) {
        store(client, first..first + 100);
        eventually(|| {
            let most_percent = if client.info("compression_dictionaries") == 0 { 78 } else { 96 };
            client.info("used_memory") < client.info("maxmemory") / 100 * most_percent
        });
    }
}

fn is_compressed(client: &mut Client, key: &str) -> bool {
    matches!(client.call(&["MEMORY", "USAGE", key]), Resp::Int(..500))
}

#[test]
fn a_full_cache_compresses_by_default_and_a_replica_and_a_restart_keep_it_all() {
    const KEYS: usize = 30_000;
    let (_folder, file) = place();
    let server = start(&file, &["-m", "16", "-t", "2"]);
    let mut client = server.connect();
    store_slowly(&mut client, KEYS);
    assert_eq!((client.run("DBSIZE"), client.info("evicted_keys")), (Resp::Int(KEYS as i64), 0));
    assert!(client.info("compression_saved_bytes") > 10 << 20 && server.connect().stat("compressed_items") > 10_000);
    let replica = TestServer::with(|config| config.memory_limit = 16 << 20);
    let mut follower = replica.connect();
    assert_eq!(follower.run(&format!("REPLICAOF 127.0.0.1 {}", server.addresses()[0].port())), Resp::ok());
    await_info(&mut follower, "master_link_status:up");
    assert_eq!((follower.run("DBSIZE"), follower.run("GET k7")), (Resp::Int(KEYS as i64), Resp::bulk(record(7))));
    drop(replica);
    server.stop();

    let server = start(&file, &["-m", "16", "-t", "2"]);
    let mut client = server.connect();
    assert_eq!(client.run("DBSIZE"), Resp::Int(KEYS as i64));
    (0..KEYS).step_by(97).for_each(|key| assert_eq!(client.run(&format!("GET k{key}")), Resp::bulk(record(key))));
    assert_eq!(client.run("FLUSHALL"), Resp::ok());
    eventually(|| client.info("compression_dictionaries") == 0 && client.info("compression_overhead_bytes") < 8192);
    assert_eq!(client.info("compressed_items"), 0);
}

#[test]
fn one_flag_turns_it_off() {
    let (_folder, file) = place();
    let server = start(&file, &["-m", "8", "--no-compression"]);
    let mut client = server.connect();
    (0..120).for_each(|batch| store(&mut client, batch * 100..(batch + 1) * 100));
    assert!(client.info("evicted_keys") > 0 && client.info("compression_overhead_bytes") == 0);
    assert!(server.connect().send("stats settings\r\n").lines_until("END").contains(&"STAT compression off".into()));
}

/// `K` stands for a key that no other case uses.
#[rustfmt::skip]
const RESP_CASES: &[&str] = &[
    "GET K", "MGET K k0 none", "STRLEN K", "TYPE K", "OBJECT ENCODING K", "GETRANGE K 100 199", "GETRANGE K -5 -1",
    "GETDEL K", "GETSET K new", "GETEX K EX 9000", "EXPIRE K 9000", "APPEND K more", "SETRANGE K 7 over", "SETRANGE K 9000 far",
    "INCR K", "INCRBYFLOAT K 1", "GETBIT K 101", "SETBIT K 101 1", "BITCOUNT K 3 4001 BIT", "BITPOS K 1 50",
    "BITFIELD K GET u32 99", "BITFIELD K INCRBY u8 80 3 GET i16 75", "BITOP XOR K K k0", "LCS K k0 LEN", "DIGEST K", "DUMP K",
    "SET K new IFEQ other", "SET K new GET", "COPY K copy REPLACE", "GET copy", "RENAME K renamed", "GET renamed",
    "RENAME k1 K", "LPUSH K element", "EVAL return(redis.call('GET',KEYS[1])) 1 K",
];

#[rustfmt::skip]
const TEXT_CASES: &[&str] = &[
    "get K", "get k0 K", "gat 9000 K", "touch K 9000", "append K 0 0 4\r\nmore", "prepend K 0 0 4\r\nmore", "incr K 1",
    "add K 0 0 1\r\nx", "mg K s v f k", "mg K s v T9000", "md K I", "md K x", "ms K 4 MA s\r\nmore", "ma K",
];

#[test]
fn every_command_answers_as_it_does_for_a_plain_value() {
    let servers = [Compress::Eagerly, Compress::Never].map(|when| TestServer::with(|config| config.compress = when));
    let keys: Vec<_> = (2..100).map(|key| format!("k{key}")).collect();
    let [compressed, plain] = [0, 1].map(|number| {
        let (server, mut keys) = (&servers[number], keys.iter());
        let (mut client, mut text, mut binary, mut watcher) =
            (server.connect(), server.connect(), server.connect(), server.connect());
        store(&mut client, 0..100);
        // A number may be as long as any other value.
        assert_eq!(client.call(&["SET", "number", &format!("{:0>900}", 41)]), Resp::ok());
        let cas = text.ask("mg k99 c");
        assert_eq!(watcher.run("WATCH k99"), Resp::ok());
        let all = || keys.clone().map(String::as_str).chain(["k0", "k1", "number"]);
        eventually(|| all().all(|key| is_compressed(&mut client, key) == (number == 0)));
        assert_eq!((text.ask("mg k99 c"), watcher.transaction(&["PING"]).into_array().len()), (cas, 1));

        let mut replies = vec![text.ask("incr number 1")];
        for case in RESP_CASES {
            let key = keys.next().unwrap();
            let words: Vec<_> = case.split(' ').map(|word| if word == "K" { key } else { word }).collect();
            replies.push(format!("{case}: {:?}, then {:?}", client.call(&words), client.call(&["GET", key])));
        }
        for case in TEXT_CASES {
            let key = keys.next().unwrap();
            text.send(format!("{}\r\nget {key}\r\nmn\r\n", case.replace('K', key)));
            replies.push(format!("{case}: {:?}", text.lines_until("MN")));
        }
        replies.push(format!("{:?}", binary.send(frame(0, b"", b"k98", b"")).response().value));
        replies
    });
    assert_eq!(compressed[0], "42");
    compressed.iter().zip(&plain).for_each(|(compressed, plain)| assert_eq!(compressed, plain));
}
