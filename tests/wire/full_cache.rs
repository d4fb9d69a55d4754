//! Commands on several keys when memory has run out.

use ostia::store::{Access, WhenFull};

use crate::support::client::Resp;
use crate::support::{Client, TestServer};

/// Writes values of 100 kB under the keys 0, 1 and so on, more than fit.
fn fill(client: &mut Client) {
    let value = "v".repeat(100_000);
    (0..700).for_each(|key| drop(client.call(&["SET", &key.to_string(), &value])));
}

fn transaction(client: &mut Client, commands: &[&[&str]]) -> Vec<Resp> {
    assert_eq!(client.call(&["MULTI"]), Resp::ok());
    commands.iter().for_each(|command| drop(client.call(command)));
    match client.call(&["EXEC"]) {
        Resp::Array(replies) => replies,
        other => panic!("EXEC gave {other:?}"),
    }
}

#[test]
fn a_transaction_that_locks_every_shard_does_not_evict_its_own_keys() {
    let server = TestServer::start();
    let mut client = server.connect();
    fill(&mut client);
    let keys = (0..700).map(|key| key.to_string());
    let oldest: Vec<String> = keys.filter(|key| client.call(&["EXISTS", key]) == Resp::Int(1)).take(50).collect();
    let exists: Vec<&str> = ["EXISTS"].into_iter().chain(oldest.iter().map(String::as_str)).collect();
    let replies = transaction(&mut client, &[&["DBSIZE"], &["SET", "large", &"v".repeat(15_000_000)], &exists]);
    assert_eq!(replies[1..], [Resp::ok(), Resp::Int(50)]);
}

#[test]
fn a_full_cache_that_does_not_evict_lets_an_item_reuse_its_own_memory() {
    let server = TestServer::with(|config| config.when_full = WhenFull::Refuse);
    let (mut client, value) = (server.connect(), "v".repeat(10_000_000));
    assert_eq!(client.call(&["SET", "a", &value]), Resp::ok());
    fill(&mut client);
    let there_and_back: [&[&str]; 2] = [&["RENAME", "a", "b"], &["RENAME", "b", "a"]];
    assert!(transaction(&mut client, &there_and_back.repeat(3)).iter().all(|reply| *reply == Resp::ok()));
    let instance = server.running.instance();
    assert!(Access::new(&instance.store, instance.clock.now()).usage().peak_bytes < 65 << 20);
    assert_eq!(client.call(&["MOVE", "0", "1"]), Resp::Int(1));
    assert_eq!(client.call(&["COPY", "a", "b"]), client.call(&["SET", "b", &value]), "both are refused");
    assert!(client.call(&["GET", "a"]) == Resp::bulk(&value));
    let replies = transaction(&mut client, &[&["DEL", "a"], &["SET", "a", &value[..9_000_000]]]);
    assert_eq!(replies, [Resp::Int(1), Resp::ok()]);
}
