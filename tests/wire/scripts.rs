//! Lua scripts: locking, the sandbox and the limits.

use std::time::{Duration, Instant};

use crate::resp::assert_refused;
use crate::support::TestServer;
use crate::support::client::Resp;

const TIME: &str = "ERR Script exceeded the time limit";
const SHORT_LIMIT: Duration = Duration::from_millis(150);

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
fn a_script_may_use_keys_that_it_did_not_declare() {
    let server = TestServer::start();
    let mut client = server.connect();
    let script = "redis.call('set', KEYS[1], 1) return redis.call('set', KEYS[1] .. ':at', 2)";
    for number in 0..100 {
        assert_eq!(client.eval(script, &[&format!("k{number}")]), Resp::ok());
        assert_eq!(client.run(&format!("MGET k{number} k{number}:at")), Resp::bulks(&["1", "2"]));
    }
    client.run("MULTI");
    client.eval(script, &["queued"]);
    assert_eq!(client.run("EXEC"), Resp::Array(vec![Resp::ok()]));
    assert_eq!(client.run("MGET queued queued:at"), Resp::bulks(&["1", "2"]));
}

#[test]
fn a_script_may_turn_to_the_whole_keyspace_at_any_point() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("SET other v");
    let counts_first = "pcall(redis.call, 'dbsize') return redis.call('incr', KEYS[1])";
    assert_eq!(client.eval(counts_first, &["n"]), Resp::Int(1));
    let writes_first = "return {redis.call('incr', KEYS[1]), redis.call('dbsize')}";
    let numbers = |count, keys| Resp::Array(vec![Resp::Int(count), Resp::Int(keys)]);
    assert_eq!(client.eval(writes_first, &["n"]), numbers(2, 2));
    client.run("MULTI");
    client.run("INCR n");
    client.eval(writes_first, &["n"]);
    assert_eq!(client.run("EXEC"), Resp::Array(vec![Resp::Int(3), numbers(4, 2)]));
    assert_eq!(client.run("GET n"), Resp::bulk("4"));
}

/// WordPress flushes a group so.
#[test]
fn a_script_that_scans_and_deletes_in_pages_of_ten_finishes() {
    const KEYS: usize = 200_000;
    let server = TestServer::start();
    let mut client = server.connect();
    client.fill("group:", KEYS, 1);
    client.fill("other:", 100, 1);
    let script = "local cursor, deleted = '0', 0 \
                  repeat \
                    local page = redis.call('scan', cursor, 'match', KEYS[1]) \
                    for _, key in ipairs(page[2]) do deleted = deleted + redis.call('del', key) end \
                    cursor = page[1] \
                  until cursor == '0' \
                  return deleted";
    assert_eq!(client.eval(script, &["group:*"]), Resp::Int(KEYS as i64));
    assert_eq!(client.run("DBSIZE"), Resp::Int(100));
}

#[test]
fn the_time_limit_grows_with_the_number_of_keys_for_a_script_that_scans() {
    const KEYS: u32 = 30_000;
    let limit = Duration::from_millis(10);
    let server = TestServer::with(|config| config.script_time_limit = limit);
    let mut client = server.connect();
    client.fill("k", KEYS as usize, 1);
    let began = Instant::now();
    assert_refused(client.eval("redis.call('scan', 0) while true do end", &[]), TIME);
    assert!(began.elapsed() >= limit + KEYS * Duration::from_micros(5), "stopped after {:?}", began.elapsed());
    let refusal = client.eval("while true do end", &[]);
    assert!(matches!(&refusal, Resp::Error(line) if line.contains(" 10 ms")), "{refusal:?}");
}

#[test]
fn scripts_reach_nothing_outside_and_leave_nothing_behind() {
    let server = TestServer::start();
    let mut client = server.connect();
    let absent =
        "io debug package require module dofile loadfile load loadstring getfenv setfenv newproxy coroutine print";
    for name in absent.split(' ') {
        assert_refused(client.call(&["EVAL", &format!("return {name}"), "0"]), "ERR user_script:1: Script attempted");
    }
    for name in ["execute", "exit", "getenv", "remove", "rename", "tmpname", "setlocale", "date", "time"] {
        assert_eq!(client.eval(&format!("return type(os.{name})"), &[]), Resp::bulk("nil"), "os.{name}");
    }
    let changes = [
        "left = 1",
        "_G.left = 1",
        "rawset(_G, 'left', 1)",
        "rawset(redis, 'call', 1)",
        "string.left = 1",
        "struct.pack = 1",
        "cmsgpack.pack = 1",
        "table.insert(math, 1)",
        "setmetatable(_G, nil)",
        "getmetatable('').__index.left = 1",
        "getmetatable(cjson).__index.left = 1",
        "collectgarbage('stop')",
        "return string.dump(function() end)",
        "\x1bLuaQ",
        "KEYS = 1",
        "local function later() type = 1 end later()",
        "local library = math library.pi = 3",
        "(nil or math).pi = 3",
        "({bit})[1].band = 1",
        "_G.redis.call = 1",
        "server.call = 1",
        "table.remove(cjson)",
        "table.sort(string)",
    ];
    for script in changes {
        assert_refused(client.call(&["EVAL", script, "0"]), "ERR");
    }
}

#[test]
fn cjsons_options_last_for_one_run() {
    let server = TestServer::start();
    let mut client = server.connect();
    assert_eq!(client.eval("cjson.encode_number_precision(2) return cjson.encode(math.pi)", &[]), Resp::bulk("3.1"));
    assert_eq!(client.eval("return cjson.encode(0.125)", &[]), Resp::bulk("0.125"));
    let endless = "cjson.encode_max_depth(1e9) local t = {} t[1] = t return cjson.encode(t)";
    assert_refused(client.eval(endless, &[]), "ERR user_script:1: Cannot serialise, excessive nesting (201)");
}

#[test]
fn library_functions_answer_as_in_redis() {
    let server = TestServer::start();
    let mut client = server.connect();
    let cases = [
        ("return ('x'):rep(ARGV[1])", "xx"),
        ("return (('aaa'):gsub('a', 'b', ARGV[1]))", "bba"),
        ("return (('ab'):gsub('()(.)', '%2%1%%'))", "a1%b2%"),
        ("return (('ab'):gsub('', '-'))", "-a-b-"),
        ("return (('abc'):gsub('.', {b = 7}))", "a7c"),
        ("return (('a'):gsub('(a', '<%0>'))", "<a>"),
        (r"return (('>?@\127\128\255'):gsub('[?-\254z-a]', '.'):gsub('[\255-\255]', '!'))", ">....!"),
        ("return select(2, pcall(string.match, 'a)', ')'))", "invalid pattern capture"),
        ("local t = {1, 2, 3} table.insert(t, ARGV[1], 9) return table.remove(t, 1) .. table.concat(t)", "1923"),
        ("local t = setmetatable({1}, {__newindex = error}) table.insert(t, 1, 0) return table.concat(t)", "01"),
        ("return select(2, pcall(rawset, {}, nil, 1))", "table index is nil"),
        ("return select(2, pcall(function() rawset({}, 0/0, 1) end))", "table index is NaN"),
        (r"return cjson.encode(cjson.decode(' \t\r\n[ -.5 ]\n'))", "[-0.5]"),
        (r"return tostring(pcall(cjson.decode, '.5') or pcall(cjson.decode, '\f1'))", "false"),
        ("return redis.call('echo', -(ARGV[1] - 2))", "0"),
        ("return select(2, xpcall(function() redis.call('select', 99) end, type))", "table"),
    ];
    for (script, expected) in cases {
        assert_eq!(client.call(&["EVAL", script, "0", "2"]), Resp::bulk(expected), "{script}");
    }
}

#[test]
fn a_shebang_decides_whether_a_script_may_write() {
    let server = TestServer::start();
    let mut client = server.connect();
    let cases = [
        ("EVAL", "#!lua flags=no-writes", "ERR Write commands are not allowed from read-only scripts"),
        ("EVAL_RO", "#!lua", "ERR Can not execute a script with write flag"),
        ("EVAL", "#!lua flags=writes", "ERR Unexpected flag in script shebang: writes"),
    ];
    for (command, shebang, error) in cases {
        assert_refused(client.call(&[command, &format!("{shebang}\nreturn redis.call('incr', 'n')"), "0"]), error);
    }
    assert_eq!(client.eval("#!lua\nreturn redis.call('incr', 'n')", &[]), Resp::Int(1));
}

#[test]
fn garbage_of_large_strings_is_collected_before_it_reaches_the_memory_limit() {
    let server = TestServer::start();
    let script = "local kept, large = {}, ('x'):rep(2e6) for i = 1, 5000 do kept[i] = {} end \
                  for i = 1, 40 do local garbage = large .. i end return 1";
    assert_eq!(server.connect().call(&["EVAL", script, "0"]), Resp::Int(1));
}

#[test]
fn long_strings_that_differ_in_a_few_bytes_are_as_quick_as_any() {
    let server = TestServer::with(|config| config.script_time_limit = Duration::from_secs(2));
    let mut client = server.connect();
    // In a string of 128 bytes, Lua's own hash skips the fourth to the seventh.
    let alike: Vec<_> = (0..60_000).map(|number| format!("xxx{number:04x}{}", "x".repeat(121))).collect();
    let with_alike =
        |words: &[&'static str]| words.iter().copied().chain(alike.iter().map(String::as_str)).collect::<Vec<_>>();
    let requests = [
        with_alike(&["RPUSH", "list"]),
        with_alike(&["EVAL", "return #ARGV", "0"]),
        vec!["EVAL", "return #redis.call('lrange', 'list', 0, -1)", "0"],
        vec![
            "EVAL",
            "local t, x = {}, ('x'):rep(121) for i = 1, 6e4 do t[i] = 'xx' .. 1e4 + i .. x end return #t",
            "0",
        ],
    ];
    for request in requests {
        assert_eq!(client.call(&request), Resp::Int(60_000), "{:?}", &request[..2]);
    }
}

/// Each row names the fault, as the table in docs/scripts.md does.
#[test]
fn faults_that_redis_fixed_in_its_lua_give_a_result_or_an_error() {
    let server = TestServer::start();
    let mut client = server.connect();
    let parameters = (1..=150).map(|number| format!("p{number},")).collect::<String>();
    let many_parameters = format!(
        "local function f({parameters} ...) return p1 end \
         local function deep(n) if n > 0 then return (deep(n - 1)) end return f('first') end \
         for n = 1, 300 do deep(n) end return deep(0)"
    );
    let long_bracket = format!("return [{0}[text]{0}]", "=".repeat(30_000));
    let cases = [
        ("CVE-2014-5461", &*many_parameters, Ok("first")),
        ("bytecode", "\x1bLuaQ", Err("attempt to load a binary chunk")),
        ("CVE-2015-8080", "return struct.pack('>I2147483648', 1)", Err("integral size overflow")),
        ("CVE-2020-14147", "return struct.size('c4294967297')", Err("integral size overflow")),
        ("struct's offset", "return struct.unpack('b', 'x', 0)", Err("offset must be 1 or greater")),
        ("struct's offset", "return struct.unpack('bc0', '\\255x')", Err("data string too short")),
        ("cmsgpack's stack", "return '' .. #cmsgpack.pack(('x'):rep(7000):byte(1, -1))", Ok("7000")),
        ("cmsgpack's stack", "return cmsgpack.unpack(('\\1'):rep(9000))", Err("too many results")),
        ("CVE-2021-32626", "local t = {} for i = 1, 5000 do t = {t} end return t", Err("reached lua stack limit")),
        ("CVE-2022-24834", "return cmsgpack.unpack('\\219\\255\\255\\255\\255x')", Err("Missing bytes in input")),
        ("CVE-2022-24834", "return '' .. #cjson.encode(('\\0'):rep(1e5))", Ok("600002")),
        ("CVE-2022-24834", "local s = ('x'):rep(2e7) cmsgpack.pack(s, s, s, s)", Err("exceeded the memory limit")),
        ("CVE-2024-31449", "return bit.tohex(65535, -2^31)", Ok("0000FFFF")),
        ("CVE-2024-46981", "setmetatable({}, {__gc = error}) collectgarbage() return 'kept'", Ok("kept")),
        ("CVE-2024-46981", "return newproxy(true)", Err("nonexistent global variable 'newproxy'")),
        ("CVE-2025-46817", "return unpack({1}, 0, 2^31 - 1)", Err("too many results to unpack")),
        ("CVE-2025-46817", "return unpack({1}, -2^63, 2^63)", Err("too many results to unpack")),
        ("CVE-2025-46817", "local t = {1, [-2^31] = 'low'} return t[-2^31] .. unpack(t, -2^31, -2^31)", Ok("lowlow")),
        ("CVE-2025-46818", "return tostring(getmetatable(''))", Ok("false")),
        ("CVE-2025-46818", "setmetatable(1, {})", Err("table expected")),
        ("CVE-2025-46819", &*long_bracket, Ok("text")),
        ("CVE-2025-46819", "return [==", Err("invalid long string delimiter")),
    ];
    for (fault, script, expected) in cases {
        match (client.eval(script, &[]), expected) {
            (Resp::Error(line), Err(part)) if line.contains(part) => {}
            (reply, Ok(text)) if reply == Resp::bulk(text) => {}
            (reply, _) => panic!("{fault}: {reply:?}"),
        }
    }
}

/// CVE-2025-49844. Each script has enough constants for the collector to run while it is compiled.
#[test]
fn a_scripts_name_outlasts_collections_during_compiling() {
    let server = TestServer::start();
    let mut client = server.connect();
    for round in 0..20 {
        let constants: String = (0..4000).map(|number| format!("'{round}.{number}',")).collect();
        assert_refused(
            client.eval(&format!("local t = {{{constants}}}\n)"), &[]),
            "ERR Error compiling script (new function): user_script:2:",
        );
    }
}

/// Lua reports a second overflow of its calls with a message of its own, for which there is no memory here.
#[test]
fn a_nested_overflow_with_all_memory_in_use_is_an_error() {
    let server = TestServer::start();
    let mut client = server.connect();
    let script = "local function bytes_left() return 2^26 - collectgarbage('count') * 1024 end
        local function overflow() return 1 + overflow() end
        local function descend(depth)
            if depth > 0 then return (descend(depth - 1)) end
            pcall(overflow) pcall(overflow)
            local half = ('x'):rep(2^25)
            collectgarbage()
            local most = ('y'):rep(bytes_left() - 2000)
            local rest = ('z'):rep(bytes_left() - 30)
            overflow()
        end
        pcall(overflow)
        descend(19996)";
    assert_refused(client.eval(script, &[]), "ERR error in error handling");
    assert_eq!(client.eval("return 1", &[]), Resp::Int(1));
}

#[test]
fn oversized_things_are_errors() {
    let server = TestServer::with(|config| config.connection_memory = Some(40 << 20));
    let mut client = server.connect();
    let scripts = [
        "local t = {} t[1] = t return t".into(),
        "local t = {} t[1] = t return cjson.encode(t)".into(),
        "return cjson.decode(('['):rep(100000))".into(),
        "return cmsgpack.unpack(('\\145'):rep(100000))".into(),
        "return cmsgpack.unpack(('\\144'):rep(100000))".into(),
        "return struct.unpack(('c'):rep(9000), ('x'):rep(9000))".into(),
        format!("#!lua {}\nreturn 1", "flags= ".repeat(10_000)),
        "return ('a'):rep(1000):find(('a?'):rep(1000))".into(),
        "local function f() return f() + 1 end f()".into(),
        "local function f() return (('a'):gsub('a', f)) end f()".into(),
        "return unpack({}, -2^31, 2^31 - 1)".into(),
        "local t = {('k'):rep(6e4)} for i = 2, 4000 do t[i] = t[1] end \
         redis.call('command', 'getkeys', 'del', unpack(t))"
            .into(),
        " ".repeat(65_537),
    ];
    for script in scripts {
        assert_refused(client.call(&["EVAL", &script, "0"]), "ERR");
    }
    let Resp::Error(line) = client.call(&["EVAL", "error(('x'):rep(1e6))", "0"]) else { panic!("no error") };
    assert!(line.len() < 66_000);
    // Around the most values that Lua's stack holds for one call. Other scripts take none of those places.
    (0..900).for_each(|number| drop(client.call(&["SCRIPT", "LOAD", &format!("return {number}")])));
    for count in [7900, 7950, 7990, 7996, 9000] {
        let script = "local t = {} for i = 1, ARGV[1] do t[i] = 'k' .. i end return redis.call('del', unpack(t))";
        let reply = client.call(&["EVAL", script, "0", &count.to_string()]);
        assert!(reply == Resp::Int(0) || count > 7900 && matches!(reply, Resp::Error(_)), "{count}: {reply:?}");
    }
}

#[test]
fn a_script_that_breaks_a_limit_ends_and_frees_its_locks() {
    const MEMORY: &str = "ERR Script exceeded the memory limit";
    const EITHER: &str = "ERR Script exceeded the";
    let sparse: String = (0..31).map(|power| format!("[{}] = 1,", 1 << power)).collect();
    let shifts_holes = format!("local t = {{{sparse}}} while true do table.remove(t, 1) table.insert(t, 1, 1) end");
    let sorts_holes = format!("local t = {{{sparse}}} while true do pcall(table.sort, t, rawequal) end");
    let cases = [
        (&*shifts_holes, TIME),
        ("local t = {} for i = 1, 65535 do t['k' .. i] = 1 end table.insert(t, -4e6, 1)", TIME),
        ("table.insert({}, -2^31, 1)", TIME),
        ("local t = {} for i = 1, 1e6 do t[i] = 1 end t[1] = t return t", TIME),
        ("return ('x'):rep(1e7):find(('()'):rep(32) .. '.-y')", TIME),
        ("return ('x'):rep(1e6):gsub('.+', ('%0'):rep(100))", EITHER),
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
        ("local t = {} for i = 1, 9 do t[i] = t end return pcall(cmsgpack.pack, t)", EITHER),
        ("local s, t = ('x'):rep(1e6), {} for i = 1, 99 do t[i] = s end return pcall(cmsgpack.pack, t)", EITHER),
        ("return pcall(cmsgpack.unpack, '\\221\\1\\0\\0\\0' .. ('\\144'):rep(5e6))", EITHER),
        ("local s, t = ('x'):rep(1e6), {} for i = 1, 99 do t[i] = s end struct.pack(('s'):rep(99), unpack(t))", EITHER),
        ("local s = ('x'):rep(1e7) local function f(c) return c == 'a' and s or ('ab'):gsub('.', f) end f()", EITHER),
        (&*sorts_holes, TIME),
        ("local format = ('x'):rep(2e6) while true do struct.size(format) end", TIME),
    ];
    std::thread::scope(|scope| {
        for (script, error) in cases {
            scope.spawn(move || {
                let server = TestServer::with(|config| config.script_time_limit = SHORT_LIMIT);
                let (mut client, began) = (server.connect(), Instant::now());
                assert_refused(client.call(&["EVAL", script, "0"]), error);
                assert!(began.elapsed() < Duration::from_secs(15), "{script}");
                assert_eq!(server.connect().call(&["SET", "k", "v"]), Resp::ok());
                assert_eq!(client.call(&["EVAL", "return redis.call('get', 'k')", "0"]), Resp::bulk("v"));
            });
        }
    });
}
