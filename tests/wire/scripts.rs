//! Lua scripts: locking, the sandbox and the limits.

use std::time::{Duration, Instant};

use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::{TestServer, Transcript, play};

#[test]
fn the_examples_in_the_docs_hold() {
    play(&Transcript::from_docs("docs/scripts.md"));
}

#[test]
fn all_loops_know_a_loaded_script_until_it_is_flushed() {
    let server = TestServer::start();
    let (mut one, mut other) = (server.connect(), server.connect());
    let Resp::Bulk(sha) = one.call(&["SCRIPT", "LOAD", "return 7"]) else { panic!("no SHA-1") };
    let sha = String::from_utf8(sha).unwrap();
    assert_eq!(other.call(&["EVALSHA", &sha.to_uppercase(), "0"]), Resp::Int(7));
    assert_eq!(other.call(&["SCRIPT", "EXISTS", &sha, "x"]), Resp::Array(vec![Resp::Int(1), Resp::Int(0)]));
    assert_eq!(one.call(&["SCRIPT", "FLUSH"]), Resp::ok());
    assert_refused(other.call(&["EVALSHA", &sha, "0"]), "NOSCRIPT");
}

#[test]
fn an_undeclared_key_is_refused_whatever_its_shard() {
    let server = TestServer::start();
    let mut client = server.connect();
    for key in (0..100).map(|number| format!("k{number}")) {
        let script = "return redis.call('mset', KEYS[1], 1, ARGV[1], 1)";
        assert_refused(client.call(&["EVAL", script, "1", "a", &key]), "ERR Script accessed the undeclared key");
    }
    assert_eq!(client.call(&["DBSIZE"]), Resp::Int(0));
}

#[test]
fn a_script_may_turn_to_the_whole_keyspace_only_before_it_writes() {
    let server = TestServer::start();
    let mut client = server.connect();
    let counts_first = "pcall(redis.call, 'dbsize') return redis.call('incr', KEYS[1])";
    assert_eq!(client.call(&["EVAL", counts_first, "1", "n"]), Resp::Int(1));
    let writes_first = "redis.call('incr', KEYS[1]) return redis.call('dbsize')";
    assert_refused(client.call(&["EVAL", writes_first, "1", "n"]), "ERR Script called 'dbsize'");
    assert_eq!(client.call(&["GET", "n"]), Resp::bulk("2"));
    client.send("MULTI\r\nEVAL \"return redis.call('dbsize')\" 1 n\r\nEXEC\r\n").expect("+OK\r\n+QUEUED\r\n*1\r\n");
    assert_refused(client.resp(), "ERR Script called 'dbsize'");
}

#[test]
fn scripts_reach_nothing_outside_and_leave_nothing_behind() {
    let server = TestServer::start();
    let mut client = server.connect();
    let absent =
        "io os debug package require module dofile loadfile load loadstring getfenv setfenv newproxy coroutine print";
    for name in absent.split(' ') {
        assert_refused(client.call(&["EVAL", &format!("return {name}"), "0"]), "ERR user_script:1: Script attempted");
    }
    let changes = [
        "left = 1",
        "_G.left = 1",
        "rawset(_G, 'left', 1)",
        "rawset(redis, 'call', 1)",
        "string.left = 1",
        "table.insert(math, 1)",
        "setmetatable(_G, nil)",
        "getmetatable('').__index.left = 1",
        "getmetatable(cjson).__index.left = 1",
        "collectgarbage('stop')",
        "return string.dump(function() end)",
        "\x1bLuaQ",
    ];
    for script in changes {
        assert_refused(client.call(&["EVAL", script, "0"]), "ERR");
    }
}

#[test]
fn oversized_things_are_errors() {
    let server = TestServer::start();
    let mut client = server.connect();
    let sparse = format!("local t = {{{}}}", (0..31).map(|power| format!("[{}] = 1,", 1 << power)).collect::<String>());
    let scripts = [
        "local t = {} t[1] = t return t".into(),
        "local t = {} t[1] = t return cjson.encode(t)".into(),
        "return cjson.decode(('['):rep(100000))".into(),
        "return ('a'):rep(1000):find(('a?'):rep(1000))".into(),
        "local function f() return f() + 1 end f()".into(),
        "local function f() return (('a'):gsub('a', f)) end f()".into(),
        "return unpack({}, -2^31, 2^31 - 1)".into(),
        "table.insert({}, -2^31, 1)".into(),
        format!("{sparse} table.remove(t, 1) error('short')"),
        " ".repeat(65_537),
    ];
    for script in scripts {
        assert_refused(client.call(&["EVAL", &script, "0"]), "ERR");
    }
    // Around the most values that Lua's stack holds for one call.
    for count in [5000, 7950, 7990, 7996, 9000] {
        let script = "local t = {} for i = 1, ARGV[1] do t[i] = 'k' .. i end return redis.call('del', unpack(t))";
        let reply = client.call(&["EVAL", script, "0", &count.to_string()]);
        assert!(reply == Resp::Int(0) || count > 5000 && matches!(reply, Resp::Error(_)), "{count}: {reply:?}");
    }
}

#[test]
fn a_script_that_breaks_a_limit_ends_and_frees_its_locks() {
    const TIME: &str = "ERR Script exceeded the time limit";
    const MEMORY: &str = "ERR Script exceeded the memory limit";
    const EITHER: &str = "ERR Script exceeded the";
    let cases = [
        ("while true do end", TIME),
        ("while true do pcall(function() while true do end end) end", TIME),
        ("local function spin() while true do end end xpcall(spin, spin) return 1", TIME),
        ("return pcall(string.find, ('a'):rep(100), ('a*'):rep(50) .. 'b')", TIME),
        ("return ('a'):rep(100):gsub(('.-'):rep(50) .. 'b', '')", TIME),
        ("return pcall(string.rep, 'x', 2^30)", MEMORY),
        ("pcall(function() local s = 'x' while true do s = s .. s end end) return 1", EITHER),
        ("local t = {} while true do pcall(function() t[#t + 1] = {('x'):rep(99) .. #t} end) end", EITHER),
        ("local t = {} for i = 1, 60 do t = {t, t} end return cjson.encode(t)", EITHER),
        ("local t = {} for i = 1, 60 do t = {t, t} end return t", EITHER),
    ];
    std::thread::scope(|scope| {
        for (script, error) in cases {
            scope.spawn(move || {
                let server = TestServer::start();
                let (mut client, began) = (server.connect(), Instant::now());
                assert_refused(client.call(&["EVAL", script, "0"]), error);
                assert!(began.elapsed() < Duration::from_secs(15), "{script}");
                assert_eq!(server.connect().call(&["SET", "k", "v"]), Resp::ok());
                assert_eq!(client.call(&["EVAL", "return redis.call('get', 'k')", "0"]), Resp::bulk("v"));
            });
        }
    });
}
