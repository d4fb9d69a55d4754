//! Slow work holds up only those who must wait for it, and more loops cost no capacity.

use std::collections::BTreeSet;
use std::thread;
use std::time::Duration;

use crate::support::Client;
use crate::support::client::{Resp, resp_command};
use crate::support::held_script::HeldScript;
use crate::support::program::{Program, ostia};

#[test]
fn another_loop_answers_ping_while_a_script_holds_keys() {
    let keys = ["a", "b", "c", "d", "e", "f", "g", "h"];
    // Keys that expire give upkeep a reason to want them.
    let writes = "for _, key in ipairs(KEYS) do redis.call('set', key, 'v', 'px', 1) end";
    for before in [writes, &format!("{writes} redis.call('dbsize')")] {
        let mut server = Program::start(&mut ostia(&["-v"]));
        let mut clients = server.connect_in_turn(2);
        server.hold(&mut clients[0], HeldScript { keys: &keys, before, after: "return 1", ..HeldScript::default() });
        // Long enough for several rounds of upkeep.
        for _ in 0..25 {
            clients[1].send("PING\r\n").expect("+PONG\r\n");
            thread::sleep(Duration::from_millis(20));
        }
        clients[0].expect_silence();
        server.release();
        assert_eq!(clients[0].resp(), Resp::Int(1), "{before}");
    }
}

#[test]
fn a_request_for_a_key_that_a_script_holds_waits_for_it() {
    for key in ["declared", "other"] {
        let mut server = Program::start(&mut ostia(&["-v"]));
        let mut clients = server.connect_in_turn(2);
        let (before, after) = (&format!("redis.call('set', '{key}', 1)"), &format!("redis.call('incr', '{key}')"));
        server.hold(&mut clients[0], HeldScript { keys: &["declared"], before, after, ..HeldScript::default() });
        clients[1].send(format!("GET {key}\r\n")).expect_silence();
        server.release();
        assert_eq!([clients[0].resp(), clients[1].resp()], [Resp::Nil, Resp::bulk("2")], "{key}");
    }
}

#[test]
fn only_the_loop_that_needs_the_whole_store_waits_for_a_script() {
    let mut server = Program::start(&mut ostia(&["-v", "-t", "3"]));
    let with_loop = |mut client: Client| match client.send("CLIENT ID\r\n").resp() {
        Resp::Int(id) => (id % 3, client),
        other => panic!("{other:?}"),
    };
    let mut clients: Vec<_> = server.connect_in_turn(6).into_iter().map(with_loop).collect();
    clients.sort_by_key(|(number, _)| *number);
    let clients: Vec<_> = clients.into_iter().map(|(_, client)| client).collect();
    let Ok([mut scripter, _, mut counter, _, mut reader, mut watcher]) = <[Client; 6]>::try_from(clients) else {
        unreachable!()
    };
    watcher.run("WATCH held");
    server.hold(&mut scripter, HeldScript { keys: &["held"], after: "return 1", ..HeldScript::default() });
    drop(watcher);
    counter.send("DBSIZE\r\n").expect_silence();
    for _ in 0..5 {
        reader.send("SELECT 1\r\nGET other\r\n").expect("+OK\r\n$-1\r\n");
        thread::sleep(Duration::from_millis(20));
    }
    server.release();
    assert_eq!([scripter.resp(), counter.resp()], [Resp::Int(1), Resp::Int(0)]);
}

/// Has both pipelines arrive while the one loop is held, so that their order depends on nothing but the loop.
fn start_together(server: &mut Program, first: (&mut Client, &str), second: (&mut Client, &str)) {
    server.hold(first.0, HeldScript { pipelined: first.1, ..HeldScript::default() });
    second.0.send(second.1);
    server.release();
    assert_eq!(first.0.resp(), Resp::Nil);
}

#[test]
fn a_pipeline_of_slow_commands_gives_way_between_them() {
    const COMMANDS: usize = 24;
    for slow in ["EVAL \"for _ = 1, 5e5 do end return 1\" 1 a", "LCS a a LEN"] {
        let mut server = Program::start(&mut ostia(&["-v", "-t", "1"]));
        let Ok([mut busy, mut other]) = <[Client; 2]>::try_from(server.connect_in_turn(2)) else { unreachable!() };
        busy.run("SETRANGE a 10000 x");
        let pipeline = format!("{slow}\r\nINCR done\r\n").repeat(COMMANDS);
        start_together(&mut server, (&mut busy, &pipeline), (&mut other, "INCRBY done 0\r\n"));
        let done = other.resp();
        assert!(matches!(done, Resp::Int(..=4)), "{done:?} of {COMMANDS} came first: {slow}");
        (0..2 * COMMANDS).for_each(|_| assert!(matches!(busy.resp(), Resp::Int(_)), "{slow}"));
    }
}

#[test]
fn a_huge_write_to_a_full_cache_evicts_in_steps_while_others_are_served() {
    const READINGS: usize = 500;
    let mut server = Program::start(&mut ostia(&["-v", "-t", "1", "-m", "32"]));
    let Ok([mut writer, mut other]) = <[Client; 2]>::try_from(server.connect_in_turn(2)) else { unreachable!() };
    writer.fill_until_evicting(100);
    let before = writer.info("evicted_keys");
    let readings = "INFO stats\r\n".repeat(READINGS);
    start_together(&mut server, (&mut writer, "SETRANGE huge 8000000 x\r\n"), (&mut other, &readings));
    let seen: BTreeSet<usize> = (0..READINGS).map(|_| other.resp().field("evicted_keys")).collect();
    assert_eq!(writer.resp(), Resp::Int(8_000_001));
    let after = writer.info("evicted_keys");
    let midway = seen.range(before + 1..before + (after - before) * 3 / 4).count();
    assert!(midway >= 2, "evictions went from {before} to {after}, and the other client saw {seen:?}");
}

#[test]
fn eight_loops_hold_as_many_items_of_mixed_sizes_as_one() {
    let value = "v".repeat(5000);
    let items_held = |loops: &str| {
        let server = Program::start(&mut ostia(&["-m", "256", "-t", loops, "--no-compression"]));
        let (mut clients, mut random) = (server.connect_in_turn(8), fastrand::Rng::with_seed(1));
        for batch in 0..3600 {
            let keys: Vec<_> = (0..100).map(|number| format!("{batch}:{number}")).collect();
            let mut words = vec!["MSET"];
            // From 8 to 5,000 bytes, with as many in each doubling.
            keys.iter().for_each(|key| words.extend([key, &value[..(8.0 * 625_f64.powf(random.f64())) as usize]]));
            clients[batch % 8].send(resp_command(&words)).expect("+OK\r\n");
        }
        assert!(clients[0].info("evicted_keys") > 0, "the cache is not full");
        server.connect().stat("curr_items")
    };
    let (one, eight) = (items_held("1"), items_held("8"));
    assert!(one.abs_diff(eight) <= one / 20, "one loop holds {one} items, and eight hold {eight}");
}

#[test]
fn a_walk_of_the_keys_does_not_see_a_flush_that_is_not_committed() {
    for request in ["KEYS *", "SCAN 0 COUNT 100000", "RANDOMKEY"] {
        let mut server = Program::start(&mut ostia(&["-v"]));
        let mut clients = server.connect_in_turn(2);
        clients[0].run("SET old v");
        let (before, after) = ("redis.call('flushdb')", "redis.call('set', 'new', 'v')");
        server.hold(&mut clients[0], HeldScript { before, after, ..HeldScript::default() });
        clients[1].send(format!("{request}\r\n")).expect_silence();
        server.release();
        let key = Resp::bulk("new");
        assert!(format!("{:?}", clients[1].resp()).contains(&format!("{key:?}")), "{request}");
    }
}
