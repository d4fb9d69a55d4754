//! Listing, closing, pausing and unblocking the connections of all protocols.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use ostia::auth::Passwords;

use crate::resp::assert_refused;
use crate::support::client::{Resp, resp_command};
use crate::support::frames::{GET, SET, frame};
use crate::support::held_script::HeldScript;
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

/// Longer than any test.
const PAUSE: &str = "CLIENT PAUSE 900000";

pub fn id(client: &mut Client) -> i64 {
    let Resp::Int(id) = client.run("CLIENT ID") else { panic!("no id") };
    id
}

fn address(client: &Client) -> String {
    client.stream().local_addr().unwrap().to_string()
}

/// The fields of a connection's line in the list. There are none if it is not listed.
pub fn listed(operator: &mut Client, client: &Client) -> HashMap<String, String> {
    let list = operator.run("CLIENT LIST").text();
    let line = list.lines().find(|line| line.contains(&format!(" addr={} ", address(client))));
    let fields = line.into_iter().flat_map(|line| line.split(' ')).map(|field| field.split_once('=').unwrap());
    fields.map(|(name, value)| (name.into(), value.into())).collect()
}

pub fn await_blocked(server: &TestServer, count: usize) {
    let loops = &server.running.instance().loops;
    eventually(|| loops.iter().map(|state| state.clients.count_blocked()).sum::<usize>() == count);
}

#[test]
fn the_list_shows_what_each_connection_is_doing_and_holding() {
    let server = TestServer::start();
    let (mut operator, mut redis, mut memcached) = (server.connect(), server.connect(), server.connect());
    ["HELLO 3", "CLIENT NO-EVICT ON", "WATCH a b", "MULTI", "PING"].into_iter().for_each(|line| _ = redis.run(line));
    let fields = listed(&mut operator, &redis);
    assert_eq!(["flags", "multi", "watch", "resp", "user"].map(|name| &fields[name]), ["xe", "1", "2", "3", "default"]);
    redis.run("RESET");
    let fields = listed(&mut operator, &redis);
    assert_eq!(["flags", "multi", "watch", "resp"].map(|name| &fields[name]), ["N", "-1", "0", "2"]);

    let half = "set k 0 0 4\r\nab";
    memcached.send(half);
    eventually(|| listed(&mut operator, &memcached).get("qbuf") == Some(&half.len().to_string()));
    let fields = listed(&mut operator, &memcached);
    let number = |name: &str| fields[name].parse::<usize>().unwrap();
    assert_eq!((number("resp"), number("omem"), number("qbuf") + number("qbuf-free")), (0, 0, number("tot-mem")));
    memcached.send("cd\r\n").expect("STORED\r\n");
    eventually(|| listed(&mut operator, &memcached)["tot-mem"] == "0");
}

#[test]
fn the_list_shows_each_connections_latest_command() {
    let server = TestServer::start();
    let (mut operator, mut client) = (server.connect(), server.connect());
    let cases = [
        ("SET k v", "set"),
        ("GET k", "get"),
        ("CLIENT ID", "client|id"),
        ("NONSENSE", "NULL"),
        ("LLEN", "llen"),
        ("MULTI", "multi"),
        ("GET k", "get"),
        ("EXEC", "exec"),
    ];
    for (request, name) in cases {
        client.run(request);
        assert_eq!(listed(&mut operator, &client)["cmd"], name, "{request}");
    }
    client.send("BLPOP list 0\r\n");
    await_blocked(&server, 1);
    assert_eq!(listed(&mut operator, &client)["cmd"], "blpop");
}

#[test]
fn kill_closes_just_the_chosen_connections_before_it_answers() {
    let server = TestServer::start();
    let [mut operator, mut by_id, mut by_address, mut memcached, mut bystander] = [(); 5].map(|()| server.connect());
    memcached.ask("version");
    assert_ne!(id(&mut by_address), id(&mut bystander));
    let cases = [
        (format!("ID {} ADDR {}", id(&mut by_id), address(&memcached)), Resp::Int(0), None),
        ("TYPE pubsub".into(), Resp::Int(0), None),
        ("MAXAGE 100000".into(), Resp::Int(0), None),
        ("LADDR 127.0.0.1:1".into(), Resp::Int(0), None),
        (format!("ID {}", id(&mut operator)), Resp::Int(0), None),
        (format!("ID {}", id(&mut by_id)), Resp::Int(1), Some(by_id)),
        (address(&by_address), Resp::ok(), Some(by_address)),
        (format!("ADDR {} LADDR {} TYPE normal", address(&memcached), server.address), Resp::Int(1), Some(memcached)),
    ];
    for (filter, reply, victim) in cases {
        assert_eq!(operator.run(&format!("CLIENT KILL {filter}")), reply, "{filter}");
        if let Some(mut victim) = victim {
            assert!(listed(&mut operator, &victim).is_empty(), "{filter}");
            victim.expect_closed();
        }
    }
    assert_eq!(operator.info("connected_clients"), 2);
    operator.send("CLIENT KILL USER default SKIPME no\r\nSET k v\r\n").expect(":2\r\n").expect_closed();
    bystander.expect_closed();
    assert_eq!(server.connect().run("GET k"), Resp::Nil);
}

#[test]
fn kill_finds_a_user_on_any_protocol() {
    let passwords = Passwords::parse(b"app:one\nadmin:two").unwrap();
    let server = TestServer::with(|config| config.passwords = Some(passwords));
    let [mut operator, mut redis, mut memcached, mut stranger] = [(); 4].map(|()| server.connect());
    operator.run("AUTH admin two");
    redis.run("AUTH app one");
    memcached.send("set login 0 0 7\r\napp one\r\n").expect("STORED\r\n");
    assert_refused(stranger.run("AUTH app wrong"), "WRONGPASS");
    assert_eq!(listed(&mut operator, &memcached)["user"], "app");
    assert_eq!(operator.run("CLIENT KILL USER app"), Resp::Int(2));
    [redis, memcached].iter_mut().for_each(Client::expect_closed);
    assert_refused(stranger.run("PING"), "NOAUTH");
}

#[test]
fn a_transaction_kills_only_if_it_is_kept() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let (mut operator, mut victim) = (server.connect(), server.connect());
    let kill = format!("CLIENT KILL ID {}", id(&mut victim));
    assert_refused(operator.transaction(&[&kill, "SETRANGE k 4000000 x"]), "ERR string exceeds");
    // This answers only after every loop has read its mail.
    assert_eq!(operator.run("CLIENT KILL TYPE master"), Resp::Int(0));
    id(&mut victim);
    assert_eq!(operator.transaction(&[&kill, &kill]), Resp::Array(vec![Resp::Int(1), Resp::Int(0)]));
    victim.expect_closed();
}

#[test]
fn a_transaction_that_kills_its_own_connection_is_answered_and_nothing_runs_after_it() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.send("MULTI\r\nCLIENT KILL TYPE normal SKIPME no\r\nINCR n\r\nEXEC\r\nINCR n\r\n");
    client.expect("+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n:1\r\n:1\r\n").expect_closed();
    assert_eq!(server.connect().run("GET n"), Resp::bulk("1"));
}

#[test]
fn a_transaction_of_client_commands_takes_memory_in_proportion_to_its_length() {
    const COMMANDS: usize = 10_000;
    for line in ["CLIENT SETNAME a", "CLIENT UNPAUSE", "CLIENT KILL TYPE normal"] {
        let server = Program::start(&mut ostia(&["-t", "1"]));
        let mut clients = server.connect_in_turn(120);
        let client = &mut clients[0];
        for attribute in ["lib-name", "lib-ver"] {
            assert_eq!(client.call(&["CLIENT", "SETINFO", attribute, &"x".repeat(1024)]), Resp::ok());
        }
        client.run("MULTI");
        client.send(format!("{line}\r\n").repeat(COMMANDS)).expect("+QUEUED\r\n".repeat(COMMANDS));
        let before = server.memory_bytes("VmHWM");
        assert_eq!(client.run("EXEC").into_array().len(), COMMANDS);
        let grown = server.memory_bytes("VmHWM").saturating_sub(before);
        assert!(grown < 10 << 20, "{line}: {grown}");
    }
}

#[test]
fn no_evict_lets_a_stalled_upload_keep_memory_that_another_waits_for() {
    for (mode, reply) in [("OFF", "-ERR request exceeds the memory budget for connections"), ("ON", "+OK")] {
        let server = TestServer::with(|config| config.connection_memory = Some(8 << 20));
        let [mut operator, mut stalled, mut other] = [(); 3].map(|()| server.connect());
        let upload = resp_command(&["SET", "k", &"v".repeat(6 << 20)]);
        let (start, end) = upload.split_at(upload.len() - 10);
        stalled.run(&format!("CLIENT NO-EVICT {mode}"));
        stalled.send(start);
        eventually(|| listed(&mut operator, &stalled)["qbuf"] == start.len().to_string());
        std::thread::scope(|scope| {
            let waiting = scope.spawn(|| _ = other.send(&upload).expect("+OK\r\n"));
            if mode == "ON" {
                // Twice as long as a stall is tolerated.
                std::thread::sleep(Duration::from_secs(2));
            } else {
                waiting.join().unwrap();
            }
            assert_eq!(stalled.send(end).line(), reply);
        });
    }
}

#[test]
fn wait_lasts_until_its_timeout_or_unblock_or_the_clients_leaving() {
    let server = TestServer::start();
    let (mut operator, mut waiter) = (server.connect(), server.connect());
    let (started, unblock) = (Instant::now(), format!("CLIENT UNBLOCK {}", id(&mut waiter)));
    assert_eq!(waiter.run("WAIT 1 150"), Resp::Int(0));
    assert!(started.elapsed() >= Duration::from_millis(149));
    assert_eq!(waiter.transaction(&["WAIT 1 0"]), Resp::Array(vec![Resp::Int(0)]));
    assert_eq!(operator.run(&unblock), Resp::Int(0));
    for (how, reply) in [("", ":0"), (" TIMEOUT", ":0"), (" ERROR", "-UNBLOCKED client unblocked via CLIENT UNBLOCK")] {
        waiter.send("WAIT 1 0\r\nPING\r\n");
        eventually(|| operator.info("blocked_clients") == 1);
        assert_eq!(listed(&mut operator, &waiter)["flags"], "b");
        assert_eq!(operator.run(&format!("{unblock}{how}")), Resp::Int(1));
        waiter.expect(format!("{reply}\r\n+PONG\r\n"));
    }
    waiter.send("WAIT 1 0\r\n");
    drop(waiter);
    eventually(|| operator.info("connected_clients") == 1);
}

#[test]
fn a_pause_holds_the_writes_of_every_protocol_and_with_all_the_reads_too() {
    let resp = |line: &str| resp_command(&line.split(' ').collect::<Vec<_>>());
    let reads: [Vec<u8>; _] = [
        resp("GET k"),
        resp("EVAL_RO return 0"),
        resp("INFO"),
        "LLEN list\r\n".into(),
        "get k other\r\n".into(),
        "mg k v t\r\n".into(),
        "stats\r\n".into(),
        "nonsense\r\n".into(),
        "alist_length list\r\n".into(),
        "map_get map f\r\n".into(),
        "mapcount_get counts\r\n".into(),
        frame(GET, &[], b"k", b""),
    ];
    let writes: [Vec<u8>; _] = [
        resp("SET k v"),
        resp("DELPREFIX p"),
        resp("EVAL return 0"),
        "EXPIRE k 100\r\n".into(),
        "set k 0 0 1\r\nv\r\n".into(),
        "gat 100 k\r\n".into(),
        "delete other\r\n".into(),
        "mg k T100\r\n".into(),
        "mg new N100\r\n".into(),
        "ma n N0\r\n".into(),
        "alist_pop list\r\n".into(),
        "map_clear map\r\n".into(),
        "mapcount_update counts\r\n".into(),
        "flush_all\r\n".into(),
        frame(SET, &[0; 8], b"k", b"v"),
    ];
    for (mode, holds_reads) in [("WRITE", false), ("ALL", true)] {
        let server = TestServer::start();
        let mut operator = server.connect();
        assert_eq!(operator.run(&format!("{PAUSE} {mode}")), Resp::ok());
        let mut held = Vec::new();
        for request in reads.iter().chain(&writes) {
            let mut client = server.connect();
            client.send(request);
            if holds_reads || writes.contains(request) {
                held.push(client);
                await_blocked(&server, held.len());
            } else {
                client.bytes(1);
            }
        }
        held[0].expect_silence();
        assert_eq!(server.connect().run("CLIENT UNPAUSE"), Resp::ok());
        held.iter_mut().for_each(|client| _ = client.bytes(1));
        assert_eq!(operator.info("blocked_clients"), 0, "{mode}");
    }
}

#[test]
fn a_pipeline_runs_up_to_its_first_write_and_keeps_its_order() {
    let server = TestServer::start();
    let [mut operator, mut pipeline, mut transaction, mut reader] = [(); 4].map(|()| server.connect());
    transaction.send("MULTI\r\nINCR n\r\n").expect("+OK\r\n+QUEUED\r\n");
    // The pause holds what follows it on its own connection too.
    operator.send(format!("{PAUSE} WRITE\r\nSET own 1\r\n")).expect("+OK\r\n");
    pipeline.send(format!("{}set k 0 0 1\r\nv\r\nget k\r\n", "get k\r\n".repeat(1000))).expect("END\r\n".repeat(1000));
    transaction.send("EXEC\r\n");
    await_blocked(&server, 3);
    assert_eq!(reader.transaction(&["DBSIZE"]), Resp::Array(vec![Resp::Int(0)]));
    assert_eq!(reader.run("INFO").field::<String>("paused_actions"), "write");
    reader.run("CLIENT UNPAUSE");
    pipeline.expect("STORED\r\nVALUE k 0 1\r\nv\r\nEND\r\n");
    transaction.expect("*1\r\n:1\r\n");
    operator.expect("+OK\r\n");
}

#[test]
fn a_pause_ends_by_itself() {
    let (server, started) = (TestServer::start(), Instant::now());
    assert_eq!(server.connect().run("CLIENT PAUSE 300"), Resp::ok());
    assert_eq!(server.connect().ask("get k"), "END");
    assert!(started.elapsed() >= Duration::from_millis(299));
}

#[test]
fn a_held_write_outlives_its_client_only_on_memcacheds_protocols() {
    let server = TestServer::start();
    let mut operator = server.connect();
    operator.run(&format!("{PAUSE} WRITE"));
    let (mut memcached, mut redis) = (server.connect(), server.connect());
    memcached.send("set kept 0 0 1 noreply\r\nv\r\n").half_close();
    redis.send("SET dropped v\r\n").half_close().expect_closed();
    operator.run("CLIENT UNPAUSE");
    memcached.expect_closed();
    assert_eq!(operator.run("KEYS *"), Resp::bulks(&["kept"]));
}

#[test]
fn pause_answers_only_when_a_write_under_way_on_another_loop_is_over() {
    let mut program = Program::start(&mut ostia(&["-v"]));
    let [mut writer, mut operator] = program.connect_in_turn(2).try_into().ok().unwrap();
    let script = HeldScript { keys: &["k"], after: "redis.call('set', KEYS[1], 1)", ..HeldScript::default() };
    program.hold(&mut writer, script);
    operator.send(format!("{PAUSE} WRITE\r\n")).expect_silence();
    program.release();
    assert_eq!(operator.expect("+OK\r\n").run("GET k"), Resp::bulk("1"));
}

#[test]
fn replies_can_be_dropped_while_the_commands_still_run() {
    let server = TestServer::start();
    let cases: [(&[&str], &str); 6] = [
        (&["CLIENT REPLY SKIP", "RESET", "PING"], "+PONG\r\n"),
        (&["CLIENT REPLY OFF", "SET k 1", "GET k", "NOTHING", "CLIENT REPLY ON", "GET k"], "+OK\r\n$1\r\n1\r\n"),
        (&["CLIENT REPLY SKIP", "SET k 2", "GET k"], "$1\r\n2\r\n"),
        (&["CLIENT REPLY SKIP", "CLIENT REPLY SKIP", "KEYS *", "PING"], "+PONG\r\n"),
        (&["CLIENT REPLY OFF", "CLIENT REPLY SKIP", "PING", "PING", "RESET"], "+RESET\r\n"),
        (&["CLIENT REPLY OFF", "MULTI", "INCR k", "EXEC", "CLIENT REPLY ON", "INCR k"], "+OK\r\n:4\r\n"),
    ];
    for (lines, replies) in cases {
        let requests: Vec<_> = lines.iter().map(|line| resp_command(&line.split(' ').collect::<Vec<_>>())).collect();
        server.connect().send(requests.concat()).expect(replies).send("ECHO end\r\n").expect("$3\r\nend\r\n");
    }
}
