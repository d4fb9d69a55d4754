//! Pops and moves that wait for an element.

use std::io::{ErrorKind, Write};
use std::net::TcpListener;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use ostia::store::WhenFull;

use crate::clients::{await_blocked, id, listed};
use crate::resp::assert_refused;
use crate::support::client::{Resp, resp_command};
use crate::support::held_script::HeldScript;
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

fn command(line: &str) -> Vec<u8> {
    resp_command(&line.split(' ').collect::<Vec<_>>())
}

/// New clients, on each loop in turn, that have blocked in this order. No others are blocked.
fn block(server: &TestServer, lines: &[&str]) -> Vec<Client> {
    let block_one = |(before, line): (usize, &&str)| {
        let mut client = server.connect();
        client.send(command(line));
        await_blocked(server, before + 1);
        client
    };
    lines.iter().enumerate().map(block_one).collect()
}

#[test]
fn each_command_gets_the_same_reply_at_once_as_after_waiting() {
    let server = TestServer::start();
    let cases = [
        ("BLPOP none k 0", "RPUSH k a b", "*2\r\n$1\r\nk\r\n$1\r\na\r\n"),
        ("BRPOP k k 9000", "RPUSH k a b", "*2\r\n$1\r\nk\r\n$1\r\nb\r\n"),
        ("BLMPOP 0 2 none k RIGHT COUNT 5", "RPUSH k a b", "*2\r\n$1\r\nk\r\n*2\r\n$1\r\nb\r\n$1\r\na\r\n"),
        ("BLMOVE k other LEFT LEFT 0", "RPUSH k a b", "$1\r\na\r\n"),
        ("BRPOPLPUSH k k 0", "RPUSH k a b", "$1\r\nb\r\n"),
        ("BZPOPMIN k 0", "ZADD k 1.5 a 2 b", "*3\r\n$1\r\nk\r\n$1\r\na\r\n$3\r\n1.5\r\n"),
        ("BZPOPMAX none k 0", "ZADD k 1.5 a 2 b", "*3\r\n$1\r\nk\r\n$1\r\nb\r\n$1\r\n2\r\n"),
        ("BZMPOP 0 1 k MAX", "ZADD k 1 a 2 b", "*2\r\n$1\r\nk\r\n*1\r\n*2\r\n$1\r\nb\r\n$1\r\n2\r\n"),
    ];
    let mut writer = server.connect();
    for (pop, write, reply) in cases {
        let mut waiter = block(&server, &[pop]).remove(0);
        assert_eq!(writer.run(write), Resp::Int(2), "{pop}");
        waiter.expect(reply);
        ["FLUSHALL", write].into_iter().for_each(|line| _ = writer.run(line));
        waiter.send(command(pop)).expect(reply).run("FLUSHALL");
    }
}

#[test]
fn clients_are_served_in_order_and_before_the_writers_next_request() {
    let server = TestServer::start();
    let mut waiters = block(&server, &["BLPOP k 0"; 7]);
    let mut writer = server.connect();
    writer.send([command("RPUSH k 0 1 2"), command("LLEN k"), command("RPUSH k 3"), command("LPOP k")].concat());
    writer.expect(":3\r\n:0\r\n:1\r\n$-1\r\n");
    assert_eq!(writer.info("blocked_clients"), 3);
    writer.run("RPUSH k 4 5 6 7");
    for (number, waiter) in waiters.iter_mut().enumerate() {
        assert_eq!(waiter.resp(), Resp::bulks(&["k", &number.to_string()]));
    }
    assert_eq!(writer.run("LRANGE k 0 -1"), Resp::bulks(&["7"]));

    let mut waiters = block(&server, &["BLPOP a 0", "BLPOP a b 0"]);
    writer.transaction(&["RPUSH b second", "RPUSH a first"]);
    assert_eq!([0, 1].map(|at| waiters[at].resp()), [["a", "first"], ["b", "second"]].map(|it| Resp::bulks(&it)));
}

#[test]
fn every_way_of_filling_a_key_serves_and_nothing_else_does() {
    let server = TestServer::start();
    let (mut writer, mut roma) = (server.connect(), server.connect());
    let cases: [(&str, &[&str]); 8] = [
        ("BLPOP k 0", &["RPUSH from v", "RENAME from k"]),
        ("BLPOP k 0", &["RPUSH from v", "COPY from k"]),
        ("BLPOP k 0", &["SELECT 1", "RPUSH k v", "MOVE k 0", "SELECT 0"]),
        ("BLPOP k 0", &["RPUSH from v", "LMOVE from k LEFT LEFT"]),
        ("BLPOP k 0", &["EVAL redis.call('rpush','k','v','w')redis.call('rpop','k') 0"]),
        ("BLPOP k 0", &["SET k text", "DEL k", "ZADD k 1 m", "FLUSHALL", "RPUSH k v"]),
        ("BZPOPMIN k 0", &["ZADD from 1 v", "ZUNIONSTORE k 1 from"]),
        ("BZPOPMIN k 0", &["RPUSH k list", "ZADD from 1 v", "ZRANGESTORE k from 0 -1"]),
    ];
    for (pop, writes) in cases {
        let mut waiter = block(&server, &[pop]).remove(0);
        writer.transaction(&["RPUSH k fleeting", "DEL k"]);
        writes.iter().for_each(|line| _ = writer.run(line));
        assert_eq!(waiter.resp().into_array()[..2], ["k", "v"].map(Resp::bulk), "{writes:?}");
        assert_eq!([writer.run("EXISTS k"), writer.run("FLUSHALL")], [Resp::Int(0), Resp::ok()], "{writes:?}");
    }
    roma.send("alist_push k 1\r\nx\r\nalist_clear k\r\n").expect("STORED\r\nCLEARED\r\n");
    let mut waiter = block(&server, &["BLPOP k 0"]).remove(0);
    roma.send("alist_push k 1\r\nv\r\n").expect("STORED\r\n");
    assert_eq!(waiter.resp(), Resp::bulks(&["k", "v"]));
}

#[test]
fn moves_follow_one_another_and_one_that_fails_leaves_its_element() {
    let server = TestServer::start();
    let mut writer = server.connect();
    let mut waiters =
        block(&server, &["BRPOPLPUSH a text 0", "BRPOPLPUSH a b 0", "BRPOPLPUSH b c 0", "BRPOPLPUSH c a 0"]);
    ["SET text v", "RPUSH a job"].into_iter().for_each(|line| _ = writer.run(line));
    assert_eq!([writer.run("LRANGE a 0 -1"), writer.run("EXISTS b c")], [Resp::bulks(&["job"]), Resp::Int(0)]);
    assert_refused(waiters.remove(0).resp(), "WRONGTYPE");
    waiters.iter_mut().for_each(|waiter| assert_eq!(waiter.resp(), Resp::bulk("job")));
}

#[test]
fn nothing_is_popped_for_a_client_that_has_gone_even_if_its_loop_is_busy() {
    let mut program = Program::start(&mut ostia(&["-v"]));
    let mut clients: Vec<_> = program.connect_in_turn(6).into_iter().map(|mut it| (id(&mut it) % 2, it)).collect();
    clients.sort_by_key(|(event_loop, _)| *event_loop);
    let [mut gone, mut last, mut holder, mut writer] = [(); 4].map(|()| clients.remove(0).1);
    for (before, waiter) in [&mut gone, &mut last].into_iter().enumerate() {
        waiter.send(command("BLPOP k 0"));
        eventually(|| writer.info("blocked_clients") == before + 1);
    }
    program.hold(&mut holder, HeldScript::default());
    gone.half_close();
    eventually(|| is_known_to_be_closed(&gone));
    assert_eq!([writer.run("RPUSH k first second"), writer.run("LLEN k")], [2, 1].map(Resp::Int));
    program.release();
    assert_eq!(last.resp(), Resp::bulks(&["k", "first"]));
    gone.expect_closed();
}

/// Whether the server's socket has had the end of the client's stream.
fn is_known_to_be_closed(client: &Client) -> bool {
    const CLOSE_WAIT: &str = "08";
    let peer = format!(":{:04X} {CLOSE_WAIT} ", client.stream().local_addr().unwrap().port());
    std::fs::read_to_string("/proc/net/tcp").unwrap().contains(&peer)
}

#[test]
fn a_close_is_seen_behind_a_long_pipeline_and_a_live_client_loses_none_of_it() {
    const PINGS: usize = 400_000;
    let server = TestServer::start();
    let [mut gone, mut live] = block(&server, &["BLPOP k 0"; 2]).try_into().ok().unwrap();
    [&mut gone, &mut live].into_iter().for_each(|waiter| _ = waiter.send("PING\r\n".repeat(PINGS)));
    drop(gone);
    await_blocked(&server, 1);
    let mut writer = server.connect();
    assert_eq!([writer.run("RPUSH k first second"), writer.run("LLEN k")], [2, 1].map(Resp::Int));
    assert_eq!(live.resp(), Resp::bulks(&["k", "first"]));
    live.expect("+PONG\r\n".repeat(PINGS));
}

/// A server with 40 MiB for connections, and a client that holds 24 MB of them by waiting for `hog` and long keys.
fn with_a_large_waiter() -> (TestServer, Client) {
    let server =
        TestServer::with(|config| (config.memory_limit, config.connection_memory) = (128 << 20, Some(40 << 20)));
    let keys: Vec<_> = (0..200).map(|number| format!("{number:060000}")).collect();
    let hog = block(&server, &[&format!("BLPOP hog {} 0", keys.join(" "))]).remove(0);
    (server, hog)
}

#[test]
fn a_waiting_request_outlives_a_lower_limit_on_its_size() {
    let (server, mut waiter) = with_a_large_waiter();
    let mut writer = server.connect();
    assert_eq!([writer.run("CONFIG SET maxmemory 8mb"), writer.run("RPUSH hog v")], [Resp::ok(), Resp::Int(1)]);
    assert_eq!(waiter.resp(), Resp::bulks(&["hog", "v"]));
    waiter.send(command("BLPOP k 0.01")).expect("*-1\r\n");
}

#[test]
fn a_pop_that_waits_for_memory_outlives_a_lower_limit_on_its_arguments() {
    const KEYS: usize = 400_000;
    let (server, hog) = with_a_large_waiter();
    let (mut waiter, mut writer) = (server.connect(), server.connect());
    (0..200).for_each(|_| _ = writer.call(&["RPUSH", "k", &"v".repeat(100_000)]));
    let pauses = writer.info("conn_budget_pauses");
    waiter.send(command(&format!("BLMPOP 0 {KEYS} {}LEFT COUNT 1000", "k ".repeat(KEYS))));
    eventually(|| writer.info("conn_budget_pauses") > pauses);
    ["LTRIM k 0 0", "CONFIG SET maxmemory 16mb"].into_iter().for_each(|line| assert_eq!(writer.run(line), Resp::ok()));
    drop(hog);
    assert_eq!(waiter.resp().into_array()[0], Resp::bulk("k"));
    waiter.send(command("BLPOP k 0.01")).expect("*-1\r\n");
}

/// Stops once the server has stopped reading and the sockets are full.
fn send_what_fits(client: &Client, requests: &str) {
    client.stream().set_write_timeout(Some(Duration::from_millis(100))).unwrap();
    if let Err(error) = client.stream().write_all(requests.as_bytes()) {
        assert_eq!(error.kind(), ErrorKind::WouldBlock);
    }
}

#[test]
fn pipelines_behind_waits_leave_memory_for_others_and_are_read_once_there_is_room() {
    let (server, hog) = with_a_large_waiter();
    let (mut waiters, mut client) = ([(); 8].map(|()| server.connect()), server.connect());
    waiters.iter_mut().for_each(|waiter| _ = waiter.send(command("BLPOP k 0")));
    await_blocked(&server, 1 + waiters.len());
    let pipeline = "PING\r\n".repeat(2 << 20);
    let mut gone = server.connect();
    gone.send(command("BLPOP other 0"));
    await_blocked(&server, 2 + waiters.len());
    send_what_fits(&gone, &pipeline[..500_000]);
    drop([gone, hog]);
    await_blocked(&server, waiters.len());

    waiters.iter().for_each(|waiter| send_what_fits(waiter, &pipeline));
    let value = "v".repeat(22 << 20);
    assert_eq!(client.call(&["SET", "large", &value]), Resp::ok());
    assert!(client.run("GET large") == Resp::bulk(&value));
}

#[test]
fn a_pop_that_waits_for_memory_happens_only_if_its_client_and_its_primary_are_still_there() {
    const ELEMENTS: usize = 200;
    let silent_primary = TcpListener::bind("127.0.0.1:0").unwrap();
    for event in ["nothing", "close", "demotion"] {
        let (server, hog) = with_a_large_waiter();
        let (mut waiter, mut writer) = (server.connect(), server.connect());
        waiter.send(command("BLMPOP 0 1 k LEFT COUNT 1000"));
        await_blocked(&server, 2);
        (0..ELEMENTS).for_each(|_| _ = writer.call(&["RPUSH", "from", &"v".repeat(100_000)]));
        let pauses = writer.info("conn_budget_pauses");
        writer.run("RENAME from k");
        eventually(|| writer.info("conn_budget_pauses") > pauses);
        match event {
            "close" => {
                waiter.half_close();
                eventually(|| is_known_to_be_closed(&waiter));
            }
            "demotion" => {
                _ = writer.run(&format!("REPLICAOF 127.0.0.1 {}", silent_primary.local_addr().unwrap().port()))
            }
            _ => assert_eq!(writer.run("LLEN k"), Resp::Int(ELEMENTS as i64)),
        }
        drop(hog);
        match event {
            "close" => waiter.expect_closed(),
            "demotion" => assert_refused(waiter.resp(), "UNBLOCKED"),
            _ => assert_eq!(waiter.resp().into_array().remove(1).into_array().len(), ELEMENTS),
        }
        assert_eq!(writer.run("EXISTS k"), Resp::Int((event != "nothing").into()), "{event}");
    }
}

#[test]
fn nothing_is_popped_for_a_client_that_a_transaction_has_killed() {
    let server = TestServer::start();
    let (mut waiter, mut writer) = (server.connect(), server.connect());
    let kill = format!("CLIENT KILL ID {}", id(&mut waiter));
    waiter.send(command("BLPOP k 0"));
    await_blocked(&server, 1);
    assert_eq!(writer.transaction(&[&kill, "RPUSH k a"]).into_array(), [1, 1].map(Resp::Int));
    waiter.expect_closed();
    assert_eq!(writer.run("LLEN k"), Resp::Int(1));
}

#[test]
fn a_wait_ends_by_its_timeout_or_by_an_operator_and_never_by_idleness() {
    let server = TestServer::with(|config| config.idle_timeout = Some(Duration::from_secs(1)));
    let mut waiter = server.connect();
    for line in ["BLPOP k 0.05", "BLMOVE k k LEFT LEFT 5e-2", "BZMPOP .05 1 k MIN"] {
        let started = Instant::now();
        waiter.send([command("PING"), command(line), command("PING")].concat()).expect("+PONG\r\n*-1\r\n+PONG\r\n");
        assert!(started.elapsed() >= Duration::from_millis(50), "{line}");
    }
    let number = id(&mut waiter);
    waiter.send([command("BLPOP k 0"), command("BZPOPMIN k 0")].concat());
    await_blocked(&server, 1);
    server.connect().expect_closed();
    let mut operator = server.connect();
    assert_eq!(listed(&mut operator, &waiter)["flags"], "b");
    assert_eq!(operator.run(&format!("CLIENT UNBLOCK {number}")), Resp::Int(1));
    waiter.expect("*-1\r\n");
    await_blocked(&server, 1);
    assert_eq!(operator.run(&format!("CLIENT UNBLOCK {number} ERROR")), Resp::Int(1));
    operator.run("ZADD k 1 m");
    assert_refused(waiter.resp(), "UNBLOCKED");
    assert_eq!([operator.run("ZCARD k"), operator.run(&format!("CLIENT UNBLOCK {number}"))], [1, 0].map(Resp::Int));
}

/// The loop is held so that it wakes the waiter and looks for idle connections in the same turn.
#[test]
fn a_client_whose_long_wait_has_just_ended_is_not_idle() {
    let mut program = Program::start(&mut ostia(&["-v", "-t", "1"]));
    let (mut waiter, mut writer) = (program.connect(), program.connect());
    waiter.send(command("BLPOP k 0"));
    eventually(|| writer.info("blocked_clients") == 1);
    let (before, pipelined) = ("redis.call('RPUSH', KEYS[1], 'job')", "CONFIG SET timeout 1\r\n");
    program.hold(&mut writer, HeldScript { keys: &["k"], before, pipelined, ..HeldScript::default() });
    std::thread::sleep(Duration::from_millis(1100));
    program.release();
    assert_eq!(waiter.resp(), Resp::bulks(&["k", "job"]));
}

#[test]
fn a_waiting_client_still_hears_of_changes_and_its_pop_has_its_key_events() {
    let server = TestServer::start();
    let [mut waiter, mut listener, mut writer] = [(); 3].map(|()| server.connect());
    ["HELLO 3", "CLIENT TRACKING ON", "GET cached"].into_iter().for_each(|line| _ = waiter.run(line));
    ["CONFIG SET notify-keyspace-events KA", "SUBSCRIBE __keyspace@0__:k"]
        .into_iter()
        .for_each(|line| _ = listener.run(line));
    waiter.send(command("BLPOP k 0"));
    await_blocked(&server, 1);
    writer.run("SET cached v");
    assert_eq!(waiter.resp(), Resp::Array(vec![Resp::bulk("invalidate"), Resp::bulks(&["cached"])]));
    writer.run("RPUSH k v");
    assert_eq!(waiter.resp(), Resp::bulks(&["k", "v"]));
    assert_eq!([(); 3].map(|()| listener.resp().into_array()[2].text()), ["rpush", "lpop", "del"]);
}

#[test]
fn a_transaction_or_script_does_not_wait_and_bad_timeouts_are_refused() {
    let server = TestServer::start();
    let mut client = server.connect();
    let replies = client.transaction(&["BLPOP k 0", "BLMOVE k l LEFT LEFT 0", "RPUSH k v", "BLMPOP 0 1 k LEFT"]);
    let popped = Resp::Array(vec![Resp::bulk("k"), Resp::bulks(&["v"])]);
    assert_eq!(replies.into_array(), [Resp::Nil, Resp::Nil, Resp::Int(1), popped]);
    assert_eq!(client.eval("return redis.call('bzpopmin', 'k', 0)", &[]), Resp::Nil);
    let cases = [
        ("x", "ERR timeout is not a float or out of range"),
        ("-1", "ERR timeout is negative"),
        ("-0.5", "ERR timeout is negative"),
        ("inf", "ERR timeout is out of range"),
        ("9223372036854775", "ERR timeout is out of range"),
    ];
    cases.into_iter().for_each(|(timeout, error)| assert_refused(client.call(&["BLPOP", "k", timeout]), error));
}

#[test]
fn waiting_clients_hold_little_and_a_push_runs_only_the_one_that_it_serves() {
    let server = TestServer::start();
    let mut waiters = block(&server, &["BRPOP k 0"; 300]);
    let mut writer = server.connect();
    eventually(|| listed(&mut writer, &waiters[299])["tot-mem"].parse::<usize>().unwrap() < 1024);
    let before = writer.info("total_commands_processed");
    writer.run("RPUSH k v");
    assert_eq!(waiters[0].resp(), Resp::bulks(&["k", "v"]));
    assert_eq!(writer.info("total_commands_processed") - before, 3);
    assert_eq!(writer.info("blocked_clients"), 299);
}

#[test]
fn a_move_into_a_full_cache_is_refused_or_makes_room_and_keeps_its_element() {
    for when_full in [WhenFull::Refuse, WhenFull::Evict] {
        let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (8 << 20, when_full));
        let (mut writer, element) = (server.connect(), "v".repeat(900_000));
        let mut waiter = block(&server, &["BLMOVE k to LEFT LEFT 0"]).remove(0);
        (0..100).for_each(|number| _ = writer.call(&["SET", &format!("filler{number}"), &element[..100_000]]));
        (90..100).chain(0..10).for_each(|number| _ = writer.run(&format!("DEL filler{number}")));
        assert_eq!(writer.call(&["RPUSH", "k", &element]), Resp::Int(1));
        let holder = match waiter.resp() {
            Resp::Error(line) if when_full == WhenFull::Refuse && line.starts_with("OOM") => "k",
            reply => {
                assert!(reply == Resp::bulk(&element), "{reply:?}");
                "to"
            }
        };
        assert_eq!([writer.run("EXISTS k to"), writer.run(&format!("LLEN {holder}"))], [1, 1].map(Resp::Int));
    }
}

#[test]
fn racing_producers_and_consumers_pass_each_element_once() {
    const EACH: usize = 1500;
    let (server, taken) = (TestServer::with(|config| config.loops = 3), AtomicUsize::new(0));
    let mut popped: Vec<usize> = std::thread::scope(|threads| {
        let consume = |line: &'static str| {
            let (mut client, taken, mut popped) = (server.connect(), &taken, Vec::new());
            threads.spawn(move || {
                while taken.load(Relaxed) < 2 * EACH {
                    if let Resp::Array(pair) = client.run(line) {
                        popped.push(pair[1].text().parse::<usize>().unwrap());
                        taken.fetch_add(1, Relaxed);
                    }
                }
                popped
            })
        };
        let consumers =
            ["BLPOP a 0.001", "BRPOP a b 0.2", "BLPOP b a 0.002", "BLMOVE a b LEFT LEFT 0.001"].map(consume);
        let (mut redis, mut roma) = (server.connect(), server.connect());
        threads.spawn(move || (0..EACH).for_each(|number| _ = redis.run(&format!("LPUSH a {number}"))));
        (EACH..2 * EACH)
            .for_each(|number| _ = roma.send(format!("alist_push b 4\r\n{number}\r\n")).expect("STORED\r\n"));
        consumers.into_iter().flat_map(|consumer| consumer.join().unwrap()).collect()
    });
    popped.sort_unstable();
    assert!(popped.into_iter().eq(0..2 * EACH));
}
