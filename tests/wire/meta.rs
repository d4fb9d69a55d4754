//! memcached's meta protocol.

use std::thread;

use ostia::store::WhenFull;

use crate::support::{TestServer, Transcript, play};

#[test]
fn the_transcript_passes() {
    play(&Transcript::load("memcached-meta"));
}

#[test]
fn exactly_one_of_many_racing_clients_wins_each_miss() {
    const KEYS: usize = 2000;
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let requests: String = (0..KEYS).map(|key| format!("mg key{key} N100\r\n")).collect();
    let wins = || server.connect().send(&requests).send("mn\r\n").lines_until("MN");
    let replies: Vec<Vec<String>> = thread::scope(|scope| {
        let racers: Vec<_> = (0..4).map(|_| scope.spawn(wins)).collect();
        racers.into_iter().map(|racer| racer.join().unwrap()).collect()
    });
    for key in 0..KEYS {
        let mut seen: Vec<&str> = replies.iter().map(|lines| lines[key].as_str()).collect();
        seen.sort_unstable();
        assert_eq!(seen, ["HD W", "HD Z", "HD Z", "HD Z"], "key {key}");
    }
}

#[test]
fn a_collection_is_a_miss_that_no_placeholder_overwrites() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.send("alist_push list 1\r\na\r\n").expect("STORED\r\n");
    assert_eq!(client.ask("mg list N30 v"), "EN");
    assert_eq!(client.ask("ms list 1 MA N30\r\nb"), "NS");
    assert!(client.ask("ma list N30").starts_with("CLIENT_ERROR"));
    assert_eq!(client.ask("alist_length list"), "1");
    assert_eq!(client.ask("md list I"), "HD");
    assert_eq!(client.ask("me list"), "EN");
}

#[test]
fn a_full_cache_that_does_not_evict_still_reads_marks_and_touches() {
    let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (2 << 20, WhenFull::Refuse));
    let mut client = server.connect();
    let value = "v".repeat(1000);
    let refused = (0..4000).find(|key| client.ask(&format!("ms {key:04} 1000\r\n{value}")) != "HD");
    assert!(refused.is_some_and(|key| key > 1000), "{refused:?}");
    assert_eq!(client.ask("md 0000 I T100 E7"), "HD");
    assert_eq!(client.ask("mg 0000 T200 c t s"), "HD c7 t200 s1000 X W");
    assert_eq!(client.ask("md 0001 x"), "HD");
    assert_eq!(server.stat("evictions"), 0);
}

#[test]
fn the_smallest_item_changes_in_place() {
    let server = TestServer::start();
    server
        .connect()
        .send("ms k 0\r\n\r\nms k 0 MA\r\n\r\nms k 1 MP\r\n1\r\nmg k v\r\n")
        .expect("HD\r\nHD\r\nHD\r\nVA 1\r\n1\r\n");
}

#[test]
fn the_first_cas_values_fit_in_32_bits() {
    let reply = TestServer::start().connect().ask("ms k 1 c\r\na");
    assert!(reply.strip_prefix("HD c").is_some_and(|cas| cas.parse::<u32>().is_ok()), "{reply}");
}
