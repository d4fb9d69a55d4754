//! Key events, from all protocols and from the store's own upkeep.

use std::time::Duration;

use crate::pubsub::{assert_quiet, subscriber};
use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::program::{Program, ostia};
use crate::support::{Client, TestServer};

/// With `E`, and subscribed to all of them.
fn listener(server: &TestServer, classes: &str) -> Client {
    assert_eq!(server.connect().run(&format!("CONFIG SET notify-keyspace-events E{classes}")), Resp::ok());
    subscriber(server, "PSUBSCRIBE __keyevent@*")
}

fn shown(push: Resp) -> Option<String> {
    let [_, _, channel, key] = &push.into_array()[..] else { return None };
    Some(format!("{} {}", channel.text().split_once("__:")?.1, key.text()))
}

/// The events of the requests that are already answered.
fn heard(listener: &mut Client) -> String {
    listener.send("PING\r\n");
    std::iter::repeat_with(|| listener.resp()).map_while(shown).collect::<Vec<_>>().join(", ")
}

#[test]
fn commands_of_every_protocol_give_redis_names() {
    let cases = [
        ("SET s 1 EX 100", "new s, set s, expire s"),
        ("INCR s", "incrby s"),
        ("SET s 1 KEEPTTL", "set s"),
        ("PERSIST s", "persist s"),
        ("SET s 2 NX", ""),
        ("RENAME s t", "rename_from s, new t, rename_to t"),
        ("EXPIRE t -1", "del t"),
        ("MSET a 1 b 2", "new a, set a, new b, set b"),
        ("RPUSH l x", "new l, rpush l"),
        ("RPOPLPUSH l l", "lpush l, rpop l"),
        ("BLMOVE l m LEFT RIGHT 0", "new m, rpush m, lpop l, del l"),
        ("ZINCRBY z 1 x", "new z, zincr z"),
        ("ZUNIONSTORE m 1 z", "zunionstore m"),
        ("ZPOPMIN z", "zpopmin z, del z"),
        ("ZUNIONSTORE m 1 z", "del m"),
        ("MGET a none", "keymiss none"),
        ("GET none", "keymiss none"),
        ("FLUSHALL", ""),
        ("set k 0 100 1\r\n1", "new k, set k, expire k"),
        ("prepend k 0 0 1\r\n1", "append k"),
        ("decr k 1", "incrby k"),
        ("touch k 200", "expire k"),
        ("delete k", "del k"),
        ("alist_push r 1\r\nx", "new r, rpush r"),
        ("map_set h f 0 0 1\r\nx", "new h, hset h"),
    ];
    let server = TestServer::start();
    let (mut listener, mut redis, mut text) = (listener(&server, "Anm"), server.connect(), server.connect());
    for (request, expected) in cases {
        if request.starts_with(char::is_lowercase) {
            drop(text.ask(request))
        } else {
            drop(redis.run(request))
        }
        assert_eq!(heard(&mut listener), expected, "{request}");
    }
}

#[test]
fn a_transaction_gives_each_of_its_commands_events_once_and_none_if_it_is_undone() {
    let server = TestServer::with(|config| config.script_time_limit = Duration::from_millis(20));
    let (mut listener, mut client) = (listener(&server, "A"), server.connect());
    client.transaction(&["SET k 1", "INCR k", "INCR k", "DEL k", "SADD k x", "EXPIRE k 100"]);
    assert_eq!(heard(&mut listener), "set k, incrby k, incrby k, del k, sadd k, expire k");
    // `DBSIZE` needs the whole store, for which the script is run again.
    client.eval("redis.call('del', 'k') return redis.call('dbsize')", &[]);
    assert_refused(client.eval("redis.call('set', 'k', 1) while true do end", &[]), "ERR");
    assert_eq!(heard(&mut listener), "del k");
}

#[test]
fn keys_that_expire_unread_or_are_evicted_are_named() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let (mut listener, mut client) = (listener(&server, "xe"), server.connect());
    let long = "k".repeat(5000);
    client.call(&["SET", &long, "v", "PX", "1"]);
    assert_eq!(shown(listener.resp()), Some(format!("expired {long}")));
    client.fill("k", 1000, 20_000);
    let (evicted, events) = (client.info("evicted_keys"), heard(&mut listener));
    let keys: Vec<_> = events.split(", ").map(|event| event.strip_prefix("evicted ").unwrap()).collect();
    assert!(evicted > 500 && (evicted..=client.info("evicted_keys")).contains(&keys.len()), "{evicted}: {events}");
    assert_eq!(client.call(&[&["EXISTS"], &keys[..]].concat()), Resp::Int(0));
}

#[test]
fn the_flag_and_the_setting_choose_the_classes_and_the_channels() {
    let program = Program::start(&mut ostia(&["--notify-keyspace-events", "lK"]));
    let (mut listener, mut client) = (program.connect(), program.connect());
    listener.run("PSUBSCRIBE *");
    ["SELECT 3", "SET s 1", "LPUSH l x"].into_iter().for_each(|line| _ = client.run(line));
    assert_eq!(listener.resp(), Resp::bulks(&["pmessage", "*", "__keyspace@3__:l", "lpush"]));
    assert_refused(client.run("CONFIG SET notify-keyspace-events Kq"), "ERR CONFIG SET failed");
    assert_eq!(client.run("CONFIG GET notify-keyspace-events"), Resp::bulks(&["notify-keyspace-events", "lK"]));
    assert_eq!(client.call(&["CONFIG", "SET", "notify-keyspace-events", ""]), Resp::ok());
    client.run("LPUSH l x");
    assert_quiet(&mut listener);
}

#[test]
fn where_keys_may_not_be_listed_no_client_can_have_their_names_sent() {
    let program = Program::start(&mut ostia(&["-X", "--notify-keyspace-events", "Ex"]));
    let mut client = program.connect();
    assert_refused(client.run("CONFIG SET notify-keyspace-events EA"), "ERR CONFIG SET failed");
    assert_refused(client.run("CLIENT TRACKING ON BCAST"), "ERR this command is turned off");
    for line in ["CONFIG SET notify-keyspace-events E", "CONFIG SET notify-keyspace-events xE", "CLIENT TRACKING ON"] {
        assert_eq!(client.run(line), Resp::ok(), "{line}");
    }
}

#[test]
fn a_prompt_reader_gets_all_of_a_burst_that_takes_nearly_half_of_the_budget() {
    // An event takes about 280 bytes, so these are two fifths of the budget.
    const COUNT: usize = 12_000;
    let keys: Vec<_> = (0..COUNT).map(|at| at.to_string()).collect();
    let pairs: Vec<_> = ["MSET"].into_iter().chain(keys.iter().flat_map(|key| [key, "v"])).collect();
    for loops in [1, 2] {
        let server = TestServer::with(|config| (config.loops, config.connection_memory) = (loops, Some(8 << 20)));
        let (mut listener, mut writer) = (listener(&server, "$"), server.connect());
        assert_eq!((writer.call(&pairs), writer.run("SET last v")), (Resp::ok(), Resp::ok()));
        for key in keys.iter().map(String::as_str).chain(["last"]) {
            assert_eq!(shown(listener.resp()), Some(format!("set {key}")), "with {loops} loops");
        }
    }
}
