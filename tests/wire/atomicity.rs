//! A transaction or script takes effect whole or not at all, whatever limit it meets.

use std::collections::BTreeMap;
use std::thread;
use std::time::Duration;

use rustix::process::Signal;

use crate::resp::assert_refused;
use crate::support::Client;
use crate::support::client::Resp;
use crate::support::held_script::HeldScript;
use crate::support::program::{Program, ostia};

const REPLY_TOO_LARGE: &str = "ERR reply exceeds the memory budget";

/// Each row changes what `populate` stores.
const WRITES: &[&[&str]] = &[
    &["INCR counter", "SET new v", "SET text other", "DEL small-list"],
    &["APPEND text more", "SETRANGE long 5000 changed", "SETRANGE long 200000 x", "BITFIELD counter SET u8 0 57"],
    &["PERSIST timed", "EXPIRE text 1000", "PEXPIREAT long 1"],
    &["RENAME text timed", "RENAME list moved", "COPY hash long REPLACE", "MOVE counter 1"],
    &["LPOP small-list 2", "HSET small-hash f changed g new"],
    &["LPOP list 700", "RPUSH list a", "LSET list 900 b", "LINSERT list BEFORE b c", "LREM list 0 element-2000"],
    &["LTRIM list 1000 1010", "LMOVE list other LEFT RIGHT"],
    &["HSET hash element-1 changed new v", "HDEL hash element-2 element-2000", "HINCRBY hash count 1"],
    &["UNLINK list hash long", "RPUSH hash a"],
    &["DEL text", "FLUSHDB", "SET timed again"],
    &["INCR counter", "FLUSHALL", "RPUSH list a", "FLUSHALL", "SET new v"],
];

/// Stores each kind of value, both small and large, in two databases.
fn populate(client: &mut Client) {
    let elements: Vec<_> = (0..3000).map(|number| format!("element-{number}")).collect();
    let commands = [
        "FLUSHALL",
        "SELECT 1",
        "SET elsewhere v",
        "SELECT 0",
        "MSET counter 1 text hello",
        "SET timed v PXAT 4102444800250",
        &format!("SET long {}", "0123456789".repeat(10_000)),
        "RPUSH small-list a b",
        "HSET small-hash f v",
        &format!("RPUSH list {}", elements.join(" ")),
        &format!("HSET hash {}", elements.iter().map(|it| format!("{it} {it}")).collect::<Vec<_>>().join(" ")),
    ];
    for command in commands {
        let reply = client.run(command);
        assert!(!matches!(reply, Resp::Error(_)), "{reply:?}");
    }
}

/// All that a client can read of the two databases.
fn contents(client: &mut Client) -> BTreeMap<String, Vec<Resp>> {
    let mut contents = BTreeMap::new();
    for db in [1, 0] {
        client.run(&format!("SELECT {db}"));
        contents.insert(format!("the size of {db}"), vec![client.run("DBSIZE")]);
        for key in client.run("KEYS *").into_array().iter().map(Resp::text) {
            let mut facts = match client.run(&format!("TYPE {key}")) {
                Resp::Simple(kind) if kind == "list" => client.run(&format!("LRANGE {key} 0 -1")).into_array(),
                Resp::Simple(kind) if kind == "hash" => {
                    let words = client.run(&format!("HGETALL {key}")).into_array();
                    let mut pairs: Vec<_> = words.chunks(2).collect();
                    pairs.sort_by_cached_key(|pair| pair[0].text());
                    pairs.concat()
                }
                _ => vec![client.run(&format!("GET {key}"))],
            };
            facts.push(client.run(&format!("EXPIRETIME {key}")));
            contents.insert(format!("{key} in {db}"), facts);
        }
    }
    contents
}

/// Checks that each row of `WRITES` leaves no trace when `attempt` takes it into a limit.
fn assert_undone(flags: &[&str], error: &str, attempt: impl Fn(&mut Client, &[&str]) -> Resp) {
    let server = Program::start(ostia(&["-m", "8"]).args(flags));
    let mut client = server.connect();
    populate(&mut client);
    let before = contents(&mut client);
    for writes in WRITES {
        assert_refused(attempt(&mut client, writes), error);
        let after = contents(&mut client);
        let changed = before.keys().chain(after.keys()).find(|&name| before.get(name) != after.get(name));
        assert_eq!(changed, None, "after {writes:?}");
    }
}

/// Runs a script that makes the writes and then goes on with `ending`.
fn script(client: &mut Client, writes: &[&str], ending: &str) -> Resp {
    let calls = writes.iter().map(|line| format!("redis.call('{}') ", line.replace(' ', "', '")));
    client.eval(&(calls.collect::<String>() + ending), &[])
}

#[test]
fn a_script_that_runs_out_of_time_is_undone() {
    let flags = ["--script-time-limit", "30"];
    assert_undone(&flags, "ERR Script exceeded the time limit", |client, writes| {
        script(client, writes, "while true do end")
    });
}

#[test]
fn a_script_that_runs_out_of_lua_memory_is_undone() {
    assert_undone(&[], "ERR Script exceeded the memory limit", |client, writes| {
        script(client, writes, "return ('x'):rep(2^30)")
    });
}

#[test]
fn a_script_whose_reply_is_too_large_is_undone() {
    let ending = "local reply = {('x'):rep(1e5)} for i = 2, 500 do reply[i] = reply[1] end return reply";
    assert_undone(&["--connection-memory", "12"], REPLY_TOO_LARGE, |client, writes| script(client, writes, ending));
}

#[test]
fn a_script_that_finds_no_room_is_undone() {
    let ending = "for i = 1, 10 do redis.call('setrange', 'filler' .. i, 2e6, 'x') end";
    assert_undone(&["-M"], "OOM", |client, writes| script(client, writes, ending));
}

#[test]
fn a_transaction_that_finds_no_room_is_undone() {
    let fillers: Vec<_> = (0..10).map(|number| format!("SETRANGE filler{number} 2000000 x")).collect();
    let fillers: Vec<_> = fillers.iter().map(String::as_str).collect();
    assert_undone(&["-M"], "OOM", |client, writes| client.transaction(&[writes, &fillers].concat()));
}

#[test]
fn a_transaction_whose_reply_is_too_large_is_undone() {
    let bitfield = format!("BITFIELD bits SET u8 0 1{}", " GET u8 0".repeat(100));
    // A longer string would be shared with the store, and take no room.
    let ending = [&["SETRANGE filler 20000 x"][..], &["GET filler"; 2500], &[&bitfield]].concat();
    assert_undone(&["--connection-memory", "12"], REPLY_TOO_LARGE, |client, writes| {
        client.transaction(&[writes, &ending].concat())
    });
}

#[test]
fn an_error_of_its_own_keeps_what_a_script_or_transaction_wrote() {
    let server = Program::start(&mut ostia(&[]));
    let mut client = server.connect();
    // The rows that set a time to live from now would differ from run to run.
    for writes in WRITES.iter().filter(|writes| !writes.iter().any(|line| line.starts_with("EXPIRE "))) {
        let mut outcome_of = |write: &dyn Fn(&mut Client)| {
            populate(&mut client);
            write(&mut client);
            contents(&mut client)
        };
        let one_by_one = outcome_of(&|client| writes.iter().for_each(|line| _ = client.run(line)));
        let scripted = outcome_of(&|client| assert_refused(script(client, writes, "error('mine')"), "ERR user_script"));
        let queued = outcome_of(&|client| {
            let mut replies = client.transaction(&[writes, &["INCRBY counter many"][..]].concat()).into_array();
            assert_refused(replies.pop().unwrap(), "ERR value is not an integer");
        });
        assert!(scripted == one_by_one && queued == one_by_one, "{writes:?}");
    }
}

#[test]
fn an_undone_write_keeps_the_flags_and_the_cas_value() {
    let server = Program::start(&mut ostia(&[]));
    let (mut memcached, mut redis) = (server.connect(), server.connect());
    assert_eq!(memcached.ask("set k 7 0 1\r\n1"), "STORED");
    let before = memcached.send("gets k\r\n").lines_until("END");
    for write in ["SET k 2", "INCR k", "DEL k", "RENAME k other", "FLUSHALL"] {
        assert_refused(script(&mut redis, &[write], "return ('x'):rep(2^30)"), "ERR Script exceeded the memory limit");
        assert_eq!(memcached.send("gets k\r\n").lines_until("END"), before, "{write}");
    }
}

#[test]
fn a_full_cache_that_does_not_evict_pops_and_pushes_or_does_neither() {
    type Attempt = fn(&mut Client, &[&str]) -> Resp;
    let attempts: [(&str, Attempt); 2] =
        [("a transaction", Client::transaction), ("a script", |client, writes| script(client, writes, ""))];
    let server = Program::start(&mut ostia(&["-M", "-m", "8"]));
    let mut client = server.connect();
    client.run("RPUSH todo a b c d e f");
    for len in [100_000, 1000, 1] {
        let value = "v".repeat(len);
        assert!((0..100_000).any(|number| client.run(&format!("SET {len}:{number} {value}")) != Resp::ok()));
    }
    let mut moved = 0;
    for (case, attempt) in attempts {
        for len in [1, 1000, 50_000] {
            match attempt(&mut client, &["LPOP todo", &format!("RPUSH done {}", "x".repeat(len))]) {
                refusal @ Resp::Error(_) => assert_refused(refusal, "OOM"),
                _ => moved += 1,
            }
            let lengths = [client.run("LLEN todo"), client.run("LLEN done")];
            assert_eq!(lengths, [Resp::Int(6 - moved), Resp::Int(moved)], "{case} that pushes {len} bytes");
        }
    }
}

#[test]
fn a_full_cache_makes_room_for_a_transaction_of_up_to_half_its_size() {
    let server = Program::start(&mut ostia(&["-m", "64"]));
    let mut client = server.connect();
    client.fill_until_evicting(10_000);
    let too_large = ["INCR c", "SETRANGE x 15000000 x", "SETRANGE y 15000000 x", "SETRANGE z 15000000 x"];
    assert_refused(client.transaction(&too_large), "OOM");
    assert_eq!(client.run("EXISTS c x y z"), Resp::Int(0));

    client.fill_until_evicting(10_000);
    assert_eq!(client.transaction(&too_large[..3]).into_array(), [1, 15_000_001, 15_000_001].map(Resp::Int));
    assert_eq!(client.run("EXISTS c x y"), Resp::Int(3));
}

#[test]
fn time_in_which_the_process_is_stopped_does_not_count_against_a_script() {
    let mut server = Program::start(&mut ostia(&["-v", "--script-time-limit", "1000"]));
    let mut client = server.connect();
    let (before, after) = ("redis.call('decrby', 'from', 5)", "return redis.call('incrby', 'to', 5)");
    server.hold(&mut client, HeldScript { keys: &["from", "to"], before, after, ..HeldScript::default() });
    server.signal(Signal::STOP);
    thread::sleep(Duration::from_millis(1200));
    server.signal(Signal::CONT);
    server.release();
    assert_eq!(client.resp(), Resp::Int(5));
    assert_eq!(client.run("MGET from to"), Resp::bulks(&["-5", "5"]));
}

#[test]
fn time_spent_waiting_for_a_core_does_not_count_against_a_script() {
    let server = Program::start(&mut ostia(&["-t", "64", "-m", "4096", "--script-time-limit", "200"]));
    let mut clients = server.connect_in_turn(64);
    let script = "redis.call('decr', KEYS[1]) for _ = 1, 4e6 do end return redis.call('incr', KEYS[2])";
    for (number, client) in clients.iter_mut().enumerate() {
        client.send(format!("EVAL \"{script}\" 2 from{number} to{number}\r\n"));
    }
    clients.iter_mut().for_each(|client| assert_eq!(client.resp(), Resp::Int(1)));
}

#[test]
fn scripts_that_take_undeclared_keys_in_any_order_each_run_once_and_whole() {
    const LOOPS: usize = 4;
    const ROUNDS: usize = 300;
    let server = Program::start(&mut ostia(&["-t", &LOOPS.to_string()]));
    let mut clients = server.connect_in_turn(LOOPS);
    assert_eq!(clients[0].run("MSET a0 0 a1 0 a2 0 a3 0 a4 0"), Resp::ok());
    let transfer = |(seed, client): (u64, &mut Client)| {
        let mut random = fastrand::Rng::with_seed(seed);
        for round in 0..ROUNDS {
            let (from, to) = (format!("a{}", random.u8(..5)), format!("a{}", random.u8(..5)));
            let counts = if round % 10 == 0 { "redis.call('dbsize')" } else { "" };
            let script =
                format!("redis.call('decr', KEYS[1]) redis.call('incr', 'runs') {counts} redis.call('incr', '{to}')");
            assert_eq!(client.eval(&script, &[&from]), Resp::Nil);
            let amounts = client.run("MGET a0 a1 a2 a3 a4").into_array();
            assert_eq!(amounts.iter().map(|it| it.text().parse::<i64>().unwrap()).sum::<i64>(), 0, "{amounts:?}");
        }
    };
    thread::scope(|scope| (0..).zip(&mut clients).for_each(|work| _ = scope.spawn(|| transfer(work))));
    assert_eq!(clients[0].run("GET runs"), Resp::bulk((LOOPS * ROUNDS).to_string()));
}

#[test]
fn a_transaction_that_is_run_again_for_room_gives_the_replies_of_one_run() {
    let server = Program::start(&mut ostia(&["-m", "16"]));
    let mut client = server.connect();
    client.fill_until_evicting(1000);
    let evalsha = format!("EVALSHA {} 0", client.call(&["SCRIPT", "LOAD", "return 1"]).text());
    let lines = [&evalsha, "SCRIPT FLUSH", "CLIENT GETNAME", "CLIENT SETNAME n", "SETRANGE big 3000000 x"];
    let replies = client.transaction(&lines).into_array();
    assert_eq!(replies, [Resp::Int(1), Resp::ok(), Resp::Nil, Resp::ok(), Resp::Int(3_000_001)]);
    assert_eq!(client.run("CLIENT GETNAME"), Resp::bulk("n"));
}

#[test]
fn an_undone_script_puts_deadlines_back() {
    let server = Program::start(&mut ostia(&["--script-time-limit", "50"]));
    let mut client = server.connect();
    client.run("SET lasting v");
    client.run("SET passing v PXAT 9000000000000");
    let before = client.run("PEXPIRETIME passing");
    let script = "redis.call('expire', 'lasting', 99) redis.call('append', 'lasting', 'x') \
                  redis.call('persist', 'passing') redis.call('del', 'passing') while true do end";
    assert!(matches!(client.eval(script, &[]), Resp::Error(_)));
    assert_eq!([client.run("TTL lasting"), client.run("PEXPIRETIME passing")], [Resp::Int(-1), before]);
}
