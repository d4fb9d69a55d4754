//! The memory limit holds, only what must go is evicted, and what is not needed goes back to the system.

use std::process::Command;
use std::sync::Barrier;
use std::thread;
use std::time::Duration;

use crate::support::client::{Resp, resp_command};
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

const MIB: usize = 1 << 20;
/// What the process may keep beyond its data: so much in all, and so much for each loop.
const FIXED_BYTES: usize = 16 * MIB;
const LOOP_BYTES: usize = MIB / 2;

#[test]
fn a_refused_write_evicts_nothing() {
    const LEN: usize = 1_000_000;
    let value = "v".repeat(LEN);
    let redis = |line: &str| resp_command(&line.replace('#', &value).split(' ').collect::<Vec<_>>());
    let text = |line: &str| format!("{line}\r\n{value}\r\n").replacen('#', &LEN.to_string(), 1).into_bytes();
    let redis_cases = [
        ("SET k # NX", "$-1"),
        ("SET missing # XX", "$-1"),
        ("SET k # IFEQ other", "$-1"),
        ("SETNX k #", ":0"),
        ("MSETNX missing # k v", ":0"),
        ("COPY large k", ":0"),
        ("RPUSHX missing #", ":0"),
        ("HSETNX hash f #", ":0"),
        ("LSET list 5 #", "-ERR index out of range"),
        ("SET list # GET", "-WRONGTYPE"),
        ("APPEND list #", "-WRONGTYPE"),
        ("SETRANGE list 1000000 x", "-WRONGTYPE"),
        ("SETBIT list 8000000 1", "-WRONGTYPE"),
        ("RPUSH k #", "-WRONGTYPE"),
        ("HSET k f #", "-WRONGTYPE"),
    ];
    let text_cases = [
        ("add k 0 0 #", "NOT_STORED"),
        ("replace missing 0 0 #", "NOT_STORED"),
        ("append missing 0 0 #", "NOT_STORED"),
        ("cas k 0 0 # 18446744073709551615", "EXISTS"),
        ("cas missing 0 0 # 1", "NOT_FOUND"),
        ("ms k # C18446744073709551615", "EX"),
    ];
    let cases = redis_cases.map(|(line, reply)| (line, redis(line), reply)).into_iter();
    let cases = cases.chain(text_cases.map(|(line, reply)| (line, text(line), reply)));

    let server = Program::start(&mut ostia(&["-m", "8"]));
    let mut operator = server.connect();
    for (case, request, refusal) in cases {
        // Upkeep may still be evicting for the writes that filled the cache, but it does not do so every time.
        let evicts_nothing = (0..10).any(|_| {
            operator.fill_until_evicting(1000);
            operator.transaction(&["DEL list", "SET k v", "RPUSH list a", "HSET hash f v", "SETRANGE large 999999 x"]);
            thread::sleep(Duration::from_millis(10));
            let before = operator.info("evicted_keys");
            let reply = server.connect().send(&request).line();
            assert!(reply.starts_with(refusal), "{case}: {reply}");
            operator.info("evicted_keys") == before
        });
        assert!(evicts_nothing, "{case}");
    }
}

/// Has eight loops write to a cache of 64 MiB at the same moments. `request` is given the loop and the round.
fn write_on_eight_loops(server: &Program, rounds: usize, request: impl Fn(usize, usize) -> Vec<u8> + Sync) {
    let mut clients = server.connect_in_turn(8);
    let together = Barrier::new(clients.len());
    for round in 0..rounds {
        let write = |(number, client): (usize, &mut Client)| {
            let request = request(number, round);
            together.wait();
            let reply = client.send(request).resp();
            assert!(!matches!(reply, Resp::Error(_)), "loop {number}, round {round}: {reply:?}");
        };
        thread::scope(|scope| clients.iter_mut().enumerate().for_each(|work| _ = scope.spawn(|| write(work))));
    }
    let peak = clients[0].info("used_memory_peak");
    assert!(peak <= 64 * MIB * 105 / 100, "the store held {peak} bytes");
}

#[test]
fn eight_loops_that_each_make_a_huge_value_stay_within_the_limit() {
    let server = Program::start(&mut ostia(&["-m", "64", "-t", "8"]));
    let at_start = server.memory_bytes("VmRSS");
    write_on_eight_loops(&server, 4, |number, round| format!("SETRANGE {number}:{round} 16000000 x\r\n").into());
    let grown = server.memory_bytes("VmHWM") - at_start;
    assert!(grown <= 64 * MIB + FIXED_BYTES + 8 * LOOP_BYTES, "resident memory grew by {grown} bytes");
}

#[test]
fn eight_loops_that_write_huge_values_to_new_and_shared_keys_stay_within_the_limit() {
    // The budget lets all the uploads arrive at once.
    let server = Program::start(&mut ostia(&["-m", "64", "-t", "8", "--connection-memory", "256"]));
    let value = "v".repeat(16_000_000);
    write_on_eight_loops(&server, 8, |number, round| {
        let mut random = fastrand::Rng::with_seed((number * 100 + round) as u64);
        let (new, shared) = (format!("{number}:{round}"), format!("shared{}", random.u8(..3)));
        let len = random.usize(..value.len());
        match (number + round) % 8 {
            0 => resp_command(&["SET", &new, &value]),
            1 => resp_command(&["APPEND", &new, &value]),
            2 => resp_command(&["SETRANGE", &new, "16000000", "x"]),
            3 => resp_command(&["SET", &shared, &value[..len]]),
            4 => resp_command(&["SETRANGE", &shared, "16000000", "x"]),
            // All of these together do not take a value past its limit.
            5 => resp_command(&["APPEND", &shared, &value[..50_000]]),
            6 => resp_command(&["SET", &shared, &value[..len / 1000]]),
            _ => resp_command(&["SETRANGE", &shared, &len.to_string(), "x"]),
        }
    });
}

#[test]
fn a_much_lower_limit_keeps_as_many_items_as_fit_and_the_most_used_first() {
    const HOT: usize = 1000;
    let small = Program::start(&mut ostia(&["-m", "8", "-t", "1"]));
    let mut client = small.connect();
    client.fill_until_evicting(8);
    let fitting = client.info("used_memory_dataset");

    let server = Program::start(&mut ostia(&["-m", "64", "-t", "1"]));
    let (mut redis, mut operator) = (server.connect(), server.connect());
    let hot: String = (0..HOT).map(|number| format!(" hot{number}")).collect();
    redis.fill("hot", HOT, 8);
    redis.fill("cold:", 800_000, 8);
    (0..4).for_each(|_| _ = redis.run(&format!("MGET{hot}")));
    assert_eq!(operator.ask("cache_memlimit 8"), "OK");
    eventually(|| redis.info("used_memory") <= 8 * MIB);
    let kept = redis.info("used_memory_dataset");
    assert!(kept >= fitting * 85 / 100, "{kept} bytes of items are left, and {fitting} fit");
    assert_eq!(redis.run(&format!("EXISTS{hot}")), Resp::Int(HOT as i64));
}

/// The measure is processor time, against the same writes without the flush, so other work cannot upset it.
#[test]
fn a_write_to_a_full_cache_does_not_search_it_for_flushed_keys() {
    const DATABASES: usize = 9;
    let server = Program::start(&mut ostia(&["-m", "32", "-t", "1"]));
    let mut client = server.connect();
    // The keys to flush come late, so that a search would not find them soon.
    for round in 0.. {
        client.fill(&format!("early{round}:"), 10_000, 16);
        if client.info("used_memory") > 28 * MIB || client.info("evicted_keys") > 0 {
            break;
        }
    }
    (1..=DATABASES).for_each(|db| _ = client.transaction(&[&format!("SELECT {db}"), "SET k v", "SELECT 0"]));
    client.fill_until_evicting(16);
    let mut median_cost = |command: &str| {
        let mut costs: [Duration; DATABASES] = std::array::from_fn(|round| {
            let (db, write) = (round + 1, format!("SETRANGE {command}{round} 50000 x"));
            client.send(format!("INFO cpu\r\nSELECT {db}\r\n{command}\r\nSELECT 0\r\n{write}\r\nINFO cpu\r\n"));
            let [before, _, _, _, written, after] = std::array::from_fn(|_| client.resp());
            assert_eq!(written, Resp::Int(50_001));
            after.processor_time().saturating_sub(before.processor_time())
        });
        costs.sort();
        costs[DATABASES / 2]
    };
    let (counting, flushing) = (median_cost("DBSIZE"), median_cost("FLUSHDB"));
    assert!(flushing < 4 * counting + Duration::from_millis(1), "{flushing:?} against {counting:?}");
}

#[test]
fn with_too_little_address_space_it_lowers_the_limit_and_says_so() {
    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -v 262144 && exec \"$0\" -p 0 -t 2 -m 1024", env!("CARGO_BIN_EXE_ostia")]);
    let server = Program::start(limited.env_clear());
    let (mut redis, mut operator) = (server.connect(), server.connect());
    redis.fill("k", 3000, 100_000);
    assert_eq!(redis.run("GET k2999"), Resp::bulk("v".repeat(100_000)));
    let (limit, stored) = (operator.stat("limit_maxbytes") as usize, operator.stat("bytes") as usize);
    assert!((16 * MIB..256 * MIB).contains(&limit), "the limit is {limit} bytes");
    assert!((limit / 2..=limit).contains(&stored), "{stored} bytes are stored of {limit}");
    let log = server.start_up.clone() + &server.stop();
    assert!(log.lines().any(|line| line.contains("warning") && line.contains("less memory than -m")), "{log}");
}

/// The program's own code is left out, as a debug build has much more of it.
#[track_caller]
fn assert_gives_back(server: &Program, stored_bytes: usize, loops: usize) {
    let resident = || server.memory_bytes("RssAnon") + server.memory_bytes("RssShmem");
    let most = stored_bytes + FIXED_BYTES + loops * LOOP_BYTES;
    println!("{} bytes are resident after the traffic, and at most {most} may stay", resident());
    eventually(|| resident() <= most);
}

#[test]
fn the_buffers_of_idle_loops_are_given_back() {
    let server = Program::start(&mut ostia(&["-m", "64", "-t", "64"]));
    let value = "v".repeat(1_000_000);
    for (number, client) in server.connect_in_turn(64).iter_mut().enumerate() {
        let key = (number % 40).to_string();
        assert_eq!(client.call(&["SET", &key, &value]), Resp::ok());
        assert_eq!(client.call(&["GET", &key]), Resp::bulk(&value));
    }
    assert_gives_back(&server, 40 * value.len(), 64);
}

#[test]
fn the_interpreters_of_idle_loops_are_given_back() {
    let server = Program::start(&mut ostia(&["-m", "64", "-t", "32"]));
    let script = "local parts, part = {}, ('x'):rep(1e4) for i = 1, 300 do parts[i] = i .. part end return #parts";
    for client in &mut server.connect_in_turn(32) {
        assert_eq!(client.eval(script, &["k"]), Resp::Int(300));
    }
    assert_gives_back(&server, 0, 32);
}

#[test]
fn the_memory_of_removed_items_is_given_back() {
    thread::scope(|scope| {
        for removal in ["FLUSHALL", "DELPREFIX k"] {
            scope.spawn(move || {
                let server = Program::start(&mut ostia(&["-m", "64"]));
                let mut client = server.connect();
                client.fill("k", 40_000, 1000);
                client.run(removal);
                assert_eq!(client.run("DBSIZE"), Resp::Int(0), "{removal}");
                assert_gives_back(&server, 0, 2);
            });
        }
    });
}

#[test]
fn a_transaction_evicts_only_for_what_it_holds_at_once() {
    let churn = ["SETRANGE tmp 1000000 x", "DEL tmp"].repeat(60).join(",");
    let every_deadline = "for _, key in ipairs(redis.call('keys', '*')) do redis.call('expire', key, 1000) end";
    let overwrites = "local value = string.rep('x', 5000) for i = 1, 30000 do redis.call('set', 'tmp', value) end";
    let server = Program::start(&mut ostia(&[]));
    let mut client = server.connect();
    client.fill("k", 45_000, 1000);
    for script in [every_deadline, overwrites] {
        assert_eq!(client.eval(&format!("{script} return 1"), &[]), Resp::Int(1), "{script}");
    }
    let lines: Vec<&str> = churn.split(',').chain(["SETRANGE big 10000000 x"]).collect();
    assert_eq!(client.transaction(&lines).into_array().pop(), Some(Resp::Int(10_000_001)));
    assert_eq!(client.info("evicted_keys"), 0);
}

#[test]
fn a_full_cache_that_does_not_evict_lets_a_transaction_overwrite_but_not_grow() {
    let server = Program::start(&mut ostia(&["-M"]));
    let mut client = server.connect();
    let sets = [100, 5000, 8_000_000].map(|len| format!("SET k{len} {}", "v".repeat(len)));
    sets.iter().for_each(|set| assert_eq!(client.run(set), Resp::ok()));
    let value = "v".repeat(10_000);
    (0..).take_while(|n| client.run(&format!("SET fill{n} {value}")) == Resp::ok()).count();
    for set in &sets {
        assert_eq!(client.transaction(&[set]).into_array(), [Resp::ok()], "{} bytes", set.len());
    }
    for n in 0..500 {
        client.transaction(&[&sets[1], &format!("SET more{n} {value}")]);
    }
    assert!(client.info("used_memory") < 65 * MIB);
}

#[test]
fn an_endless_script_keeps_little_beside_the_store() {
    let loops = ["redis.call('incr', 'a') redis.call('incr', 'b')", "redis.call('flushall')"];
    for body in loops {
        let server = Program::start(&mut ostia(&["--script-time-limit", "700"]));
        let (mut watcher, mut client) = (server.connect(), server.connect());
        assert_eq!(watcher.run("WATCH a b"), Resp::ok());
        let before = server.memory_bytes("VmHWM");
        assert!(matches!(client.eval(&format!("while true do {body} end"), &[]), Resp::Error(_)));
        assert!(server.memory_bytes("VmHWM") < before + 12 * MIB, "{body}");
    }
}

#[test]
fn clients_that_wait_for_room_are_served_and_not_closed() {
    let server = Program::start(&mut ostia(&[]));
    server.connect().fill("k", 1_200_000, 20);
    let value = "v".repeat(6_000_000);
    thread::scope(|scope| {
        for n in 0..6 {
            let (mut client, value) = (server.connect(), &value);
            scope.spawn(move || assert_eq!(client.call(&["SET", &format!("big{n}"), value]), Resp::ok()));
        }
    });
}

#[test]
fn a_key_that_is_read_from_its_hot_copy_is_not_evicted() {
    let server = Program::start(&mut ostia(&["-m", "16"]));
    let mut client = server.connect();
    client.run("SET hot v");
    for n in 0..600 {
        let reads = format!("GETRANGE k{n} 0 0\r\n{}", "GET hot\r\n".repeat(40));
        client.send(format!("SETRANGE k{n} 1000000 x\r\n{reads}"));
        let replies: Vec<Resp> = (0..42).map(|_| client.resp()).collect();
        assert_eq!(replies[41], Resp::bulk("v"), "after {n} writes");
    }
}

#[test]
fn unused_databases_cost_little_and_do_not_hold_up_a_refusal() {
    let server = Program::start(&mut ostia(&["-m", "256", "-t", "64", "-M"]));
    let mut client = server.connect();
    for db in 0..16 {
        client.run(&format!("SELECT {db}"));
        client.run("GET x");
    }
    let stored = (0..).take_while(|n| client.run(&format!("SETRANGE k{n} 1000000 x")) == Resp::Int(1_000_001)).count();
    assert!(stored > 255, "{stored} values were stored");
}

#[test]
fn freeing_a_large_collection_goes_on_without_waiting_for_a_tick() {
    let server = TestServer::with(|config| config.loops = 1);
    let mut client = server.connect();
    // Each field has a block. The command frees 512 blocks, and one step of upkeep the rest.
    let pairs = (0..900).flat_map(|field| [field.to_string(), "v".repeat(100)]);
    let write: Vec<_> = ["HSET", "large"].map(String::from).into_iter().chain(pairs).collect();
    let empty = client.info("used_memory_dataset");
    // One round could meet a tick by chance.
    for round in 0..10 {
        client.call(&write);
        assert!(client.info("used_memory_dataset") > empty + 90_000);
        client.run("DEL large");
        // The turn of the deletion is over once another request has been answered.
        client.run("PING");
        assert_eq!(client.info("used_memory_dataset"), empty, "round {round}");
    }
}
