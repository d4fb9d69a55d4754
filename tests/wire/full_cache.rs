//! Commands on several keys when memory has run out.

use ostia::store::WhenFull;

use crate::support::client::Resp;
use crate::support::{Client, TestServer};

/// Writes values of 100 kB under the keys 0, 1 and so on, more than fit.
fn fill(client: &mut Client) {
    let value = "v".repeat(100_000);
    (0..700).for_each(|key| drop(client.call(&["SET", &key.to_string(), &value])));
}

#[test]
fn a_transaction_that_locks_every_shard_does_not_evict_its_own_keys() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client);
    let keys = (0..700).map(|key| key.to_string());
    let oldest: Vec<String> = keys.filter(|key| client.call(&["EXISTS", key]) == Resp::Int(1)).take(50).collect();
    let exists = format!("EXISTS {}", oldest.join(" "));
    let replies =
        client.transaction(&["DBSIZE", &format!("SET large {}", "v".repeat(15_000_000)), &exists]).into_array();
    assert_eq!(replies[1..], [Resp::ok(), Resp::Int(50)]);
}

#[test]
fn a_full_cache_that_does_not_evict_lets_an_item_reuse_its_own_memory() {
    let server = TestServer::with(|config| config.when_full = WhenFull::Refuse);
    let (mut client, value) = (server.connect(), "v".repeat(10_000_000));
    assert_eq!(client.call(&["SET", "a", &value]), Resp::ok());
    fill(&mut client);
    let there_and_back = ["RENAME a b", "RENAME b a"].repeat(3);
    assert_eq!(client.transaction(&there_and_back).into_array(), vec![Resp::ok(); 6]);
    assert!(client.info("used_memory_peak") < 65 << 20);
    assert_eq!(client.call(&["MOVE", "0", "1"]), Resp::Int(1));
    assert_eq!(client.call(&["COPY", "a", "b"]), client.call(&["SET", "b", &value]), "both are refused");
    assert!(client.call(&["GET", "a"]) == Resp::bulk(&value));
    let replies = client.transaction(&["DEL a", &format!("SET a {}", &value[..9_000_000])]).into_array();
    assert_eq!(replies, [Resp::Int(1), Resp::ok()]);
}

#[test]
fn the_policy_says_which_keys_may_go_and_changes_while_the_server_runs() {
    let server = TestServer::uncompressed(8);
    let (mut client, value) = (server.connect(), "v".repeat(50_000));
    let mut write = |policy: &str, words: &[&str]| {
        assert_eq!(client.call(&["CONFIG", "SET", "maxmemory-policy", policy]), Resp::ok());
        assert_eq!(client.run("CONFIG GET maxmemory-policy"), Resp::bulks(&["maxmemory-policy", policy]));
        assert_eq!(client.run("INFO").field::<String>("maxmemory_policy"), policy);
        let key = |number| format!("{policy}:{}:{number}", words.len());
        let set = |&number: &usize| client.call(&[&["SET", &key(number), &value], words].concat()) == Resp::ok();
        let stored = (0..400).filter(set).count();
        (stored, (0..400).filter(|&number| client.call(&["EXISTS", &key(number)]) == Resp::Int(1)).count())
    };
    assert!(matches!(write("volatile-lru", &["EX", "1000"]), (400, 140..170)));
    assert!(matches!(write("noeviction", &[]), (0..3, 0..3)));
    let (stored, kept) = write("volatile-lru", &[]);
    assert!(stored == kept && (140..170).contains(&kept), "{stored} {kept}");
    assert!(matches!(write("volatile-ttl", &["EX", "1000"]).1, 0..3));
    assert!(matches!(write("allkeys-lru", &[]), (400, 100..170)));
}

#[test]
fn items_stored_while_the_cache_evicted_can_gain_deadlines_after_it_has_stopped() {
    let server = TestServer::with(|config| config.memory_limit = 4 << 20);
    let mut client = server.connect();
    client.fill("", 150_000, 12);
    assert_eq!(client.run("CONFIG SET maxmemory-policy noeviction"), Resp::ok());
    let (keys, mut memcached) = (client.run("DBSIZE"), server.connect());
    for first in (0..150_000).step_by(1000) {
        let names: Vec<_> = (first..first + 1000).map(|number| number.to_string()).collect();
        memcached.send(format!("gats 1000 {}\r\n", names.join(" "))).lines_until("END");
    }
    assert_eq!(client.run("DBSIZE"), keys);
    let Resp::Int(keys) = keys else { panic!("{keys:?}") };
    assert!(client.run("INFO").text().contains(&format!("expires={keys},")));
}
