//! Client-side caching: who is told of what, and that nobody is left with a stale value.

use std::collections::HashMap;
use std::thread;
use std::time::Duration;

use crate::pubsub::{assert_quiet, subscriber};
use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::frames::{SET, frame};
use crate::support::program::eventually;
use crate::support::{Client, TestServer};

const MIB: usize = 1 << 20;

fn tracker(server: &TestServer, options: &str) -> Client {
    let mut client = server.connect();
    client.run("HELLO 3");
    assert_eq!(client.run(format!("CLIENT TRACKING ON {options}").trim_end()), Resp::ok());
    client
}

/// The keys of an invalidation, or `*` for all. `None` for any other reply.
fn invalidated(reply: &Resp) -> Option<Vec<String>> {
    match reply {
        Resp::Array(parts) if parts.first() == Some(&Resp::bulk("invalidate")) => Some(match &parts[1] {
            Resp::Array(keys) => keys.iter().map(Resp::text).collect(),
            _ => vec!["*".into()],
        }),
        _ => None,
    }
}

/// All that the client has been told of writes that are already answered.
fn told(client: &mut Client) -> Vec<String> {
    client.send("PING\r\n");
    std::iter::repeat_with(|| client.resp()).map_while(|reply| invalidated(&reply)).flatten().collect()
}

#[test]
fn each_mode_tracks_its_own_keys() {
    let script = "EVAL return(redis.call('get','a')) 1 b";
    let cases: [(&str, &[&str], &[&str]); _] = [
        ("", &["GET a", "MGET a c", "TTL other"], &["a", "c"]),
        ("", &[script, "MULTI", "STRLEN c", "EXEC"], &["a", "c"]),
        ("", &["GETEX a", "GET b", "CLIENT TRACKING OFF"], &[]),
        ("", &["GET a", "RESET", "HELLO 3"], &[]),
        ("", &["SELECT 1", "GET a"], &["a"]),
        ("OPTIN", &["GET a", "CLIENT CACHING YES", "GET b", "GET c"], &["b"]),
        ("OPTIN", &["CLIENT CACHING YES", "MULTI", "PTTL a", "GET b", "EXEC", "GET c"], &["a", "b"]),
        ("OPTOUT", &["GET a", "CLIENT CACHING NO", "GET b", "GET c"], &["a", "c"]),
        ("BCAST", &[], &["a", "b", "c", "a", "b", "c"]),
        ("BCAST PREFIX c PREFIX ab", &["GET a"], &["c", "c"]),
    ];
    let server = TestServer::start();
    let mut writer = server.connect();
    for (options, reads, expected) in cases {
        let mut client = tracker(&server, options);
        reads.iter().for_each(|line| _ = client.run(line));
        (0..2).for_each(|_| _ = writer.run("MSET a 1 b 2 c 3"));
        assert_eq!(told(&mut client), expected, "{options} {reads:?}");
    }
}

#[test]
fn every_kind_of_change_in_every_protocol_invalidates() {
    let server = TestServer::start();
    let (mut client, mut redis, mut text) = (tracker(&server, ""), server.connect(), server.connect());
    let changes = [
        ("set k 0 0 1\r\n2", "k"),
        ("append k 0 0 1\r\n2", "k"),
        ("incr k 1", "k"),
        ("touch k 100", "k"),
        ("md k I", "k"),
        ("delete k", "k"),
        ("flush_all", "*"),
        ("RENAME k other", "k"),
        ("EXPIRE k 100", "k"),
        ("DELPREFIX k", "k"),
        ("FLUSHDB", "*"),
    ];
    for (change, expected) in changes {
        redis.run("SET k 1");
        client.run("GET k");
        _ = if change.starts_with(char::is_lowercase) { text.ask(change) } else { redis.ask(change) };
        assert_eq!(told(&mut client), [expected], "{change}");
    }
    client.run("GET k");
    server.connect().send(frame(SET, &[0; 8], b"k", b"v")).response();
    client.send("LLEN list\r\n");
    assert_eq!((invalidated(&client.resp()), client.resp()), (Some(vec!["k".into()]), Resp::Int(0)));
    text.ask("alist_push list 1\r\nx");
    assert_eq!(told(&mut client), ["list"]);

    // Nobody touches these again.
    client.transaction(&["SET short v PX 20", "GET short"]);
    told(&mut client);
    assert_eq!(client.run("CLIENT TRACKING OFF"), Resp::ok());
    let mut client = tracker(&server, "NOLOOP");
    client.transaction(&["SET shorter v PX 20", "GET shorter"]);
    assert_eq!(invalidated(&client.resp()).unwrap(), ["shorter"]);
    client.run("GET k");
    text.ask("flush_all 1");
    assert_eq!(invalidated(&client.resp()).unwrap(), ["*"]);
}

#[test]
fn a_key_that_is_evicted_is_invalidated() {
    let server = TestServer::with(|config| config.memory_limit = 8 * MIB);
    let (mut cache, mut writer) = (Cache { client: tracker(&server, ""), copies: HashMap::new() }, server.connect());
    for key in (0..600).map(|at| at.to_string()) {
        writer.call(&["SET", &key, &"x".repeat(20_000)]);
        cache.read(&[&key]);
    }
    let is_gone = |key: &String| writer.call(&["EXISTS", key]) == Resp::Int(0);
    let gone: Vec<_> = (0..600).map(|at| at.to_string()).filter(is_gone).collect();
    cache.client.send("PING\r\n");
    cache.reply();
    assert!(gone.len() > 100 && gone.iter().all(|key| cache.copies.get(key).is_none_or(|copy| *copy == Resp::Nil)));
}

#[test]
fn a_write_that_is_undone_invalidates_nothing_and_tracking_is_undone_with_its_transaction() {
    let server = TestServer::with(|config| config.script_time_limit = Duration::from_millis(20));
    let (mut client, mut writer) = (tracker(&server, ""), server.connect());
    client.run("GET k");
    assert_refused(writer.eval("redis.call('set', 'k', 1) redis.call('flushall') while true do end", &[]), "ERR");
    client.send("MULTI\r\nCLIENT TRACKING OFF\r\nCLIENT TRACKING ON BCAST\r\nEVAL \"while true do end\" 0\r\n");
    client.expect(format!("+OK\r\n{}", "+QUEUED\r\n".repeat(3)));
    assert_refused(client.run("EXEC"), "ERR");
    writer.run("MSET k 2 other 2");
    assert_eq!(told(&mut client), ["k"]);
    assert_eq!(["tracking_clients", "tracking_total_prefixes"].map(|name| writer.info(name)), [1, 0]);
}

#[test]
fn a_client_that_ignores_its_own_writes_still_hears_of_the_next_by_another() {
    let server = TestServer::start();
    let (mut client, mut writer) = (tracker(&server, "NOLOOP"), server.connect());
    client.transaction(&["SET k own", "GET k"]);
    assert_eq!(told(&mut client), [""; 0]);
    writer.run("SET k other");
    assert_eq!(told(&mut client), ["k"]);
}

#[test]
fn a_blocked_client_is_told_while_it_waits_and_of_its_own_move_only_after_the_reply() {
    let server = TestServer::start();
    let (mut client, mut writer) = (tracker(&server, ""), server.connect());
    ["GET k", "LLEN to"].into_iter().for_each(|line| _ = client.run(line));
    client.send("BLMOVE from to LEFT LEFT 0\r\n");
    eventually(|| writer.info("blocked_clients") == 1);
    writer.run("SET k 1");
    assert_eq!(invalidated(&client.resp()).unwrap(), ["k"]);
    writer.run("RPUSH from x");
    assert_eq!((client.resp(), told(&mut client)), (Resp::bulk("x"), vec!["to".into()]));
}

#[test]
fn invalidations_are_redirected_until_their_connection_goes() {
    let server = TestServer::start();
    let (mut target, mut writer) = (server.connect(), server.connect());
    let Resp::Int(id) = target.run("CLIENT ID") else { panic!("no id") };
    target.run("SUBSCRIBE __redis__:invalidate");
    let (mut bystander, mut client) =
        (subscriber(&server, "SUBSCRIBE __redis__:invalidate"), tracker(&server, &format!("REDIRECT {id}")));
    client.run("GET k");
    ["SET k 1", "FLUSHALL"].into_iter().for_each(|line| _ = writer.run(line));
    let head = "*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n";
    target.expect(format!("{head}*1\r\n$1\r\nk\r\n{head}$-1\r\n"));
    assert_quiet(&mut bystander);

    client.run("GET k");
    target.run("QUIT");
    writer.run("SET k 2");
    client.expect(format!(">2\r\n$21\r\ntracking-redir-broken\r\n:{id}\r\n"));
    assert!(client.run("CLIENT INFO").text().contains(" flags=tR "));
}

#[test]
fn a_full_table_invalidates_the_keys_that_it_forgets() {
    for (max_keys, budget, most) in [(100, 64 * MIB, 100), (0, MIB, MIB / 4 / 128)] {
        let server =
            TestServer::with(|config| (config.tracked_keys, config.connection_memory) = (max_keys, Some(budget)));
        let (mut client, mut operator, mut forgotten) = (tracker(&server, ""), server.connect(), 0);
        for hundreds in 0..50 {
            client.run(&(0..100).fold("MGET".into(), |line, at| format!("{line} {hundreds}:{at}")));
            forgotten += told(&mut client).len();
        }
        let kept = operator.info("tracking_total_keys");
        // Upkeep may have chosen a key at the same moment as a read.
        assert!((most / 2..=most).contains(&kept) && forgotten + told(&mut client).len() + kept == 5000, "{kept} kept");
        drop(client);
        eventually(|| server.running.instance().broker.bytes() == 0);
    }
}

#[test]
fn a_client_that_falls_too_far_behind_is_closed_rather_than_left_unaware() {
    let server = TestServer::with(|config| config.connection_memory = Some(8 * MIB));
    let (_stalled, mut writer, name) = (tracker(&server, "BCAST"), server.connect(), "k".repeat(30_000));
    let instance = server.running.instance();
    for _ in (0..5000).take_while(|_| instance.tracking.count_trackers() == 1) {
        assert_eq!(writer.call(&["SET", &name, "v"]), Resp::ok());
        assert!(instance.connection_memory() <= 8 * MIB);
    }
    assert_eq!(["conn_budget_closes", "tracking_clients"].map(|name| writer.info(name)), [1, 0]);
}

/// Reads through its copies, as a client library does.
struct Cache {
    client: Client,
    copies: HashMap<String, Resp>,
}

impl Cache {
    fn reply(&mut self) -> Resp {
        loop {
            let reply = self.client.resp();
            let Some(keys) = invalidated(&reply) else { return reply };
            self.copies.retain(|key, _| !keys.contains(key) && keys != ["*"]);
        }
    }

    fn read(&mut self, keys: &[&str]) {
        self.client.send(format!("{} {}\r\n", if keys.len() == 1 { "GET" } else { "MGET" }, keys.join(" ")));
        let values = if keys.len() == 1 { vec![self.reply()] } else { self.reply().into_array() };
        self.copies.extend(keys.iter().map(|&key| key.into()).zip(values));
    }
}

#[test]
fn after_racing_writes_every_copy_that_is_left_is_current() {
    const KEYS: [&str; 4] = ["a", "b", "c", "d"];
    let server = TestServer::with(|config| config.loops = 3);
    let cache = |options| Cache { client: tracker(&server, options), copies: HashMap::new() };
    let (mut caches, mut redis, mut text) = (["", "", "BCAST"].map(cache), server.connect(), server.connect());
    let mut compared = 0;
    for round in 0..150 {
        thread::scope(|scope| {
            scope.spawn(|| KEYS.map(|key| text.ask(&format!("set {key} 0 0 3\r\n{round:03}"))));
            scope.spawn(|| {
                ["APPEND a x", "MSET b 1 c 2", "DEL d", "FLUSHDB"]
                    .iter()
                    .take(round % 5)
                    .map(|line| redis.run(line))
                    .count()
            });
            for cache in &mut caches {
                scope.spawn(|| (0..12).for_each(|at| cache.read(&KEYS[at % 4..(at % 4 + 1 + at / 8).min(4)])));
            }
        });
        for cache in &mut caches {
            cache.client.send("PING\r\n");
            cache.reply();
            cache
                .copies
                .iter()
                .for_each(|(key, copy)| assert_eq!(*copy, redis.call(&["GET", key]), "{key} in {round}"));
            compared += cache.copies.len();
            // So that later rounds have something to compare, however the threads are scheduled.
            cache.read(&["a", "never-written"]);
        }
    }
    assert!(compared >= 150);
}
