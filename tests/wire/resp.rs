//! Redis's protocol.

use std::collections::HashSet;

use ostia::config::Speaks;
use ostia::protocol::resp::COMMANDS;
use ostia::store::WhenFull;

use crate::support::client::{Resp, resp_command};
use crate::support::{Client, TestServer, Transcript, play};

#[test]
fn the_manuals_examples_hold() {
    play(&Transcript::load("redis-manual"));
}

#[test]
fn strings_bits_keys_and_transactions_answer_as_redis_does() {
    play(&Transcript::load("redis-strings"));
}

#[test]
fn later_commands_and_the_rest_of_luas_libraries_answer_as_redis_does() {
    play(&Transcript::load("redis-extras"));
}

/// Valkey answers so. Redis refuses both outside a cluster.
#[test]
fn a_client_may_ask_to_read_from_replicas() {
    TestServer::start().connect().send("READONLY\r\nSET k v\r\nREADWRITE\r\n").expect("+OK\r\n".repeat(3));
}

pub fn assert_refused(reply: Resp, start: &str) {
    assert!(matches!(&reply, Resp::Error(line) if line.starts_with(start)), "{reply:?} is not {start:?}");
}

/// Run with OSTIA_REWRITE_DOCS set to bring the page up to date.
#[test]
fn the_docs_list_the_command_table() {
    let mut page = String::from(
        "# Redis commands\n\n\
        These are all the commands that ostia accepts from Redis clients. They take the same arguments and give the\n\
        same replies as in Redis, apart from [a few differences](redis.md#differences-from-redis). If a command is\n\
        not here, see [what is missing](redis.md#what-is-missing).\n",
    );
    for group in COMMANDS.chunk_by(|a, b| a.group == b.group) {
        page += &format!("\n## {}\n\n| Command | What it does |\n| --- | --- |\n", group[0].group);
        for command in group {
            page += &format!("| `{}` | {} |\n", command.name.to_uppercase().replace('|', " "), command.summary);
        }
    }
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/redis-commands.md");
    if std::env::var_os("OSTIA_REWRITE_DOCS").is_some() {
        std::fs::write(path, &page).unwrap();
    }
    assert!(std::fs::read_to_string(path).unwrap() == page, "{path} is stale: rerun with OSTIA_REWRITE_DOCS=1");
}

#[test]
fn the_first_bytes_choose_the_protocol() {
    let cases = [
        (Speaks::Any, "get k", "END"),
        (Speaks::Any, "GET k", "$-1"),
        (Speaks::Any, "ping", "+PONG"),
        (Speaks::Any, "\r\n*1\r\n$4\r\nPING", "+PONG"),
        (Speaks::Resp, "get k", "$-1"),
        (Speaks::Resp, "version", "-ERR unknown command 'version'"),
        (Speaks::Text, "PING", "ERROR"),
    ];
    for (speaks, request, reply) in cases {
        let server = TestServer::with(|config| config.listen[0].speaks = speaks);
        assert_eq!(server.connect().ask(request), reply, "{request:?} to {speaks:?}");
    }
}

#[test]
fn a_change_over_either_protocol_breaks_cas_values_and_watches() {
    let server = TestServer::start();
    let (mut memcached, mut redis) = (server.connect(), server.connect());
    assert_eq!(memcached.ask("set k 7 0 1\r\n1"), "STORED");
    for change in ["APPEND k 0", "SETRANGE k 0 2", "SETBIT k 7 1", "INCR k", "INCRBYFLOAT k 1"] {
        let header = memcached.send("gets k\r\n").lines_until("END").remove(0);
        assert!(header.starts_with("VALUE k 7 "), "the flags are lost before {change}: {header}");
        redis.run(change);
        assert_eq!(memcached.ask(&format!("cas k 0 0 1 {}\r\nx", header.rsplit(' ').next().unwrap())), "EXISTS");
    }
    for change in ["incr k 1", "touch k 100", "delete k", "add k 0 0 1\r\nx", "flush_all"] {
        redis.run("WATCH k");
        memcached.ask(change);
        redis.send("MULTI\r\nEXEC\r\n").expect("+OK\r\n*-1\r\n");
    }
}

#[test]
fn a_reader_on_another_loop_never_sees_half_a_write() {
    const KEYS: &str = "a b c d e f g h";
    let server = TestServer::start();
    let (mut writer, mut reader) = (server.connect(), server.connect());
    let for_each_key = |part: &str| KEYS.split(' ').map(|key| part.replace('#', key)).collect::<String>();
    let script = "\"for _, key in ipairs(KEYS) do redis.call('incr', key) end\"";
    let writes = format!(
        "MSET{}\r\nMULTI\r\n{}EXEC\r\nEVAL {script} 8 {KEYS}\r\nDEL {KEYS}\r\n",
        for_each_key(" # 5"),
        for_each_key("INCR #\r\n")
    );
    std::thread::scope(|scope| {
        let writing = scope
            .spawn(|| (0..100).for_each(|_| drop(writer.send(writes.repeat(20) + "PING\r\n").lines_until("+PONG"))));
        while !writing.is_finished() {
            reader.send(format!("MGET {KEYS}\r\n").repeat(50));
            for _ in 0..50 {
                let values = reader.resp().into_array();
                assert!(values.iter().all(|value| *value == values[0]), "{values:?}");
            }
        }
    });
}

#[test]
fn listings_have_every_lasting_key_while_tables_split() {
    const LASTING: usize = 30_000;
    let server = TestServer::start();
    let mut client = server.connect();
    let fill = |client: &mut Client, name: &str, count| {
        let pairs = (0..count).flat_map(|number| [format!("{name}:{number}"), String::new()]);
        assert_eq!(client.call(&["MSET".into()].into_iter().chain(pairs).collect::<Vec<_>>()), Resp::ok());
    };
    fill(&mut client, "lasting", LASTING);
    let (mut cursor, mut seen) = ("0".to_owned(), HashSet::new());
    for round in 0.. {
        let [next, keys] = client.run(&format!("SCAN {cursor} MATCH last* COUNT 500")).into_array().try_into().unwrap();
        let keys = keys.into_array();
        assert!(keys.len() <= 501);
        assert!(keys.iter().all(|key| seen.insert(key.text())));
        cursor = next.text();
        if cursor == "0" {
            break;
        }
        fill(&mut client, &format!("new{round}"), 400);
    }
    assert_eq!(seen.len(), LASTING);
    assert_eq!(client.run("KEYS last*").into_array().iter().map(Resp::text).collect::<HashSet<_>>(), seen);
}

#[test]
fn what_is_past_a_limit_is_refused_and_the_connection_goes_on() {
    const TOO_LARGE: &str = "ERR string exceeds maximum allowed size";
    let server = TestServer::with(|config| (config.memory_limit, config.connection_memory) = (8 << 20, Some(20 << 20)));
    let mut client = server.connect();
    let (largest, long_key) = ("v".repeat(2 << 20), "k".repeat(65_537));
    assert_eq!(client.call(&["SET", "k", &largest]), Resp::ok());
    let cases = [
        (format!("SET k {largest}v"), TOO_LARGE),
        (format!("SET k {} EX 10 GET", largest.repeat(6)), TOO_LARGE),
        (format!("MSET a 1 k {largest}v"), TOO_LARGE),
        ("APPEND k v".into(), TOO_LARGE),
        ("SETBIT a 4294967295 1".into(), TOO_LARGE),
        ("BITFIELD a SET u8 #2097152 1".into(), TOO_LARGE),
        (format!("MSET a 1 {long_key} v"), "ERR key exceeds"),
        (format!("KEYS {long_key}"), "ERR pattern is longer"),
        (format!("MGET{}", " k".repeat(10_000)), "ERR reply exceeds"),
        ("LCS k k".into(), "ERR String too long"),
        (format!("WATCH{}", " a".repeat(65_537)), "ERR a connection may watch"),
    ];
    for (request, error) in cases {
        assert_refused(client.run(&request), error);
        client.send("DBSIZE\r\nSTRLEN k\r\n").expect(":1\r\n:2097152\r\n");
    }
    client.run("MULTI");
    let refusal = (0..6).map(|_| client.call(&["SET", "a", &largest])).find(|reply| matches!(reply, Resp::Error(_)));
    assert_refused(refusal.unwrap(), "ERR transaction exceeds");
    assert_refused(client.run("EXEC"), "EXECABORT");
}

#[test]
fn many_small_replies_of_a_transaction_stay_within_the_budget() {
    let server = TestServer::with(|config| (config.memory_limit, config.connection_memory) = (8 << 20, Some(12 << 20)));
    let (mut client, key) = (server.connect(), "k".repeat(60_000));
    client.call(&["SET", &key, "v"]);
    let commands = [&["RANDOMKEY"; 500][..], &["INCRBYFLOAT f 1e4000", "INCR n"]].concat();
    assert_refused(client.transaction(&commands), "ERR reply exceeds the memory budget");
    assert_eq!(client.run("EXISTS f n"), Resp::Int(0));
}

#[test]
fn only_set_takes_both_ex_and_px() {
    let server = TestServer::start();
    let mut client = server.connect();
    assert_eq!(client.run("SET k v EX 1 PX 100000"), Resp::ok());
    assert_refused(client.run("GETEX k EX 1 PX 100000"), "ERR syntax error");
}

#[test]
fn a_full_cache_that_does_not_evict_stores_all_of_an_mset_or_none() {
    let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (8 << 20, WhenFull::Refuse));
    let (mut client, value) = (server.connect(), "v".repeat(50_000));
    let stored =
        (0..).take_while(|n| client.run(&format!("MSET a{n} {value} b{n} {value} c{n} {value}")) == Resp::ok());
    let count = stored.count() as i64;
    assert!(count > 30);
    assert_eq!(client.run("DBSIZE"), Resp::Int(3 * count));
    assert_refused(client.run("SETRANGE new 1000000 x"), "OOM");
    assert_refused(client.run(&format!("MSETEX 4 s 1 x {value} y {value} z {value} EX 100")), "OOM");
    assert_eq!(client.run("DBSIZE"), Resp::Int(3 * count));
}

#[test]
fn what_the_operator_turned_off_is_off_for_redis_clients_too() {
    let server = TestServer::with(|config| {
        (config.allow_flush, config.allow_dumps, config.allow_scripts) = (false, false, false)
    });
    for request in ["FLUSHDB", "FLUSHALL", "KEYS *", "SCAN 0", "RANDOMKEY"] {
        assert_refused(server.connect().run(request), "ERR this command is turned off");
    }
    for request in ["EVAL return 0", "EVALSHA x 0", "SCRIPT LOAD return"] {
        assert_refused(server.connect().run(request), "ERR scripts are turned off");
    }
    assert_refused(server.connect().run("SAVE"), "ERR there is no file");
}

#[test]
fn every_command_survives_awkward_arguments_inside_and_outside_a_transaction() {
    let words = ["k", "", "0", "1", "-1", "9223372036854775807", "-9223372036854775808", "*", "nx", "get", "u8"];
    let server = TestServer::start();
    let (mut client, mut random) = (server.connect(), fastrand::Rng::with_seed(1));
    for command in COMMANDS.iter().filter(|command| !["quit", "shutdown"].contains(&command.name)) {
        for round in 0..60 {
            let mut request: Vec<&str> = command.name.split('|').collect();
            let len = usize::from(command.arity.unsigned_abs()) + [0, 0, 1, 2][round % 4];
            request.resize_with(len, || words[random.usize(..words.len())]);
            // Outside a transaction, these would stop the connection for as long as their words say.
            let again = if ["wait", "client|pause"].contains(&command.name) { &["PING"][..] } else { &request };
            let requests = [&["MULTI"][..], &request, &["EXEC"], again, &["RESET"]];
            client.send(requests.map(resp_command).concat());
            // As in Redis, these give a reply for each name, in a transaction too.
            let names = if command.name.ends_with("subscribe") { len.max(2) - 1 } else { 1 };
            let last = (0..requests.len() + 2 * (names - 1)).map(|_| client.resp()).last();
            assert_eq!(last, Some(Resp::Simple("RESET".into())), "{request:?}");
        }
    }
}
