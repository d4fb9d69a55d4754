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
