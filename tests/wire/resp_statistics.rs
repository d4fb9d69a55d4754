//! What Redis's monitors read: the slow log, latency, and the counts of commands and errors.

use ostia::insight::Delay;

use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::program::eventually;
use crate::support::{Client, TestServer};

/// The lines of one section of `INFO`, without its heading.
fn section(client: &mut Client, name: &str) -> Vec<String> {
    client.run(&format!("INFO {name}")).text().lines().skip(1).map(String::from).collect()
}

/// A command's calls, and how many of them failed.
fn calls(client: &mut Client, command: &str) -> (u64, u64) {
    let lines = section(client, "commandstats");
    let Some(line) = lines.iter().find_map(|line| line.strip_prefix(&format!("cmdstat_{command}:"))) else {
        return (0, 0);
    };
    let figure = |name| line.split(',').find_map(|pair| pair.strip_prefix(name)?.parse().ok()).unwrap();
    (figure("calls="), figure("failed_calls="))
}

/// The words of each entry of the slow log, the oldest first.
fn slow_commands(client: &mut Client) -> Vec<Vec<String>> {
    let entries = client.run("SLOWLOG GET -1").into_array().into_iter().rev();
    entries.map(|entry| entry.into_array().remove(3).into_array().iter().map(Resp::text).collect()).collect()
}

#[test]
fn work_that_is_run_again_with_more_locks_counts_once() {
    let server = TestServer::start();
    let mut client = server.connect();
    // DBSIZE needs the whole store, so all that came before it is undone and run again.
    let script = "redis.call('incr', KEYS[1]) redis.pcall('lpop', KEYS[1]) redis.pcall('xadd') redis.call('dbsize')";
    assert_eq!(client.eval(script, &["n"]), Resp::Nil);
    client.run("MULTI");
    client.run("INCR n");
    client.eval(script, &["n"]);
    assert_eq!(client.run("EXEC"), Resp::Array(vec![Resp::Int(2), Resp::Nil]));
    assert_eq!(client.info("total_commands_processed"), 11);
    let counted = ["incr", "lpop", "dbsize", "eval", "exec"].map(|command| calls(&mut client, command));
    assert_eq!(counted, [(3, 0), (2, 2), (2, 0), (2, 0), (1, 0)]);
    assert_eq!(section(&mut client, "errorstats"), ["errorstat_ERR:count=2", "errorstat_WRONGTYPE:count=2"]);
    assert_eq!(section(&mut client, "unsupported"), ["unsupported_xadd:count=2"]);
    assert_eq!(client.run("LATENCY HISTOGRAM incr").into_array().remove(1).into_array()[1], Resp::Int(3));
}

#[test]
fn commands_count_if_their_writes_stay() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    assert_refused(client.transaction(&["INCR n", "SETRANGE k 4000000 x"]), "ERR string exceeds");
    assert_eq!([calls(&mut client, "incr"), calls(&mut client, "exec")], [(0, 0), (1, 1)]);
    assert_refused(client.eval("redis.call('incr', 'n') error('late')", &[]), "ERR");
    assert_eq!([calls(&mut client, "incr"), calls(&mut client, "eval")], [(1, 0), (1, 1)]);
}

#[test]
fn a_scripts_error_cannot_name_a_key_when_keys_are_hidden() {
    let server = TestServer::with(|config| config.allow_dumps = false);
    let mut client = server.connect();
    for script in ["return redis.error_reply(KEYS[1] .. ' is locked')", "error({err = KEYS[1] .. ' is locked'})"] {
        assert_refused(client.eval(script, &["user_17"]), "user_17 is locked");
    }
    assert_refused(
        client.eval("redis.call('set', KEYS[1], 1) return redis.call('llen', KEYS[1])", &["k"]),
        "WRONGTYPE",
    );
    assert_eq!(section(&mut client, "errorstats"), ["errorstat_ERR:count=2", "errorstat_WRONGTYPE:count=1"]);
}

#[test]
fn each_error_counts_once_under_its_kind_and_what_we_lack_under_its_name() {
    let cases: [(&[&str], &str, Option<&str>); _] = [
        (&["LPOP", "string"], "WRONGTYPE", None),
        (&["GET"], "ERR", None),
        (&["EVALSHA", "none", "0"], "NOSCRIPT", None),
        (&["XADD", "z", "1", "secret"], "ERR", Some("xadd")),
        (&["CLIENT", "NO-TOUCH", "ON"], "ERR", Some("client|no-touch")),
        (&["CLIENT", "SETNAME"], "ERR", None),
        (&["\r\nforged:1"], "ERR", Some("other")),
        (&["EVAL", "return redis.call('lpop', 'string')", "0"], "WRONGTYPE", None),
        (&["EVAL", "return redis.pcall('lpop', 'string')", "0"], "WRONGTYPE", None),
        (&["EVAL", "return redis.call('XADD', 'z')", "0"], "ERR", Some("xadd")),
        (&["EVAL", "return redis.call('object', 'encoding', 'z')", "0"], "ERR", Some("object|encoding")),
        (&["EVAL", "return redis.error_reply('MINE alone')", "0"], "MINE", None),
        (&["EVAL", "error({err = 'MINE alone'})", "0"], "MINE", None),
    ];
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("SET string v");
    for (words, kind, unsupported) in cases {
        client.run("CONFIG RESETSTAT");
        assert_refused(client.call(words), kind);
        assert_eq!(section(&mut client, "errorstats"), [format!("errorstat_{kind}:count=1")], "{words:?}");
        let expected = Vec::from_iter(unsupported.map(|name| format!("unsupported_{name}:count=1")));
        assert_eq!(section(&mut client, "unsupported"), expected, "{words:?}");
        assert_eq!(client.info("total_error_replies"), 1, "{words:?}");
    }
}

#[test]
fn the_slow_log_names_commands_and_keys_but_no_value_and_under_x_no_key() {
    for allow_dumps in [true, false] {
        let server = TestServer::with(|config| config.allow_dumps = allow_dumps);
        let (mut client, mut memcached) = (server.connect(), server.connect());
        client.run("CONFIG SET slowlog-log-slower-than 0");
        ["AUTH user secret", "MSETEX 1 key secret EX 9"].into_iter().for_each(|line| _ = client.run(line));
        client.call(&["EVAL", "return", "1", "key", "secret"]);
        memcached.send("set key 0 0 6\r\nsecret\r\n").expect("STORED\r\n");
        let sha = "63143b6f8007b98c53ca2149822777b3566f9241";
        let expected =
            [("AUTH", "resp"), ("MSETEX key", "resp"), (&format!("EVAL {sha} key"), "resp"), ("SET key", "text")];
        let logged = slow_commands(&mut client);
        for (words, (command, protocol)) in logged[logged.len() - expected.len()..].iter().zip(expected) {
            let command = if allow_dumps { command } else { command.trim_end_matches(" key") };
            let start = format!("{command} (protocol={protocol} db=0 lock_wait_us=");
            assert!(words.join(" ").starts_with(&start), "{words:?} is not {start:?}");
        }
    }
}

#[test]
fn the_slow_log_has_redis_fields_and_keeps_to_its_length() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("CLIENT SETNAME web");
    client.run("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 12");
    (0..20).for_each(|_| _ = client.run("PING"));
    client.run("CONFIG SET slowlog-log-slower-than -1");
    assert_eq!(client.run("SLOWLOG LEN"), Resp::Int(12));
    assert_eq!(
        ["", " 0", " 3", " -1"].map(|n| client.run(&format!("SLOWLOG GET{n}")).into_array().len()),
        [10, 0, 3, 12]
    );
    let entries: Vec<_> = client.run("SLOWLOG GET 2").into_array().into_iter().map(Resp::into_array).collect();
    let [Resp::Int(id), Resp::Int(1_700_000_000..), Resp::Int(0..), Resp::Array(_), peer, name] = &entries[0][..]
    else {
        panic!("{entries:?}");
    };
    assert_eq!((peer.text(), name.text()), (client.stream().local_addr().unwrap().to_string(), "web".into()));
    assert_eq!(entries[1][0], Resp::Int(id - 1));
    assert_eq!([client.run("SLOWLOG RESET"), client.run("SLOWLOG LEN")], [Resp::ok(), Resp::Int(0)]);
}

#[test]
fn latency_gives_spikes_by_event() {
    // No real delay is as long as this threshold.
    let server = TestServer::with(|config| config.latency_threshold_ms = 1_000_000);
    let (mut client, latency) = (server.connect(), &server.running.instance().insight.latency);
    latency.observe(Delay::Command, 3_000_000_000, || 10);
    latency.observe(Delay::Command, 2_000_000_000, || 11);
    latency.observe(Delay::Upkeep, 1_000_000_000, || 12);
    let command = "*4\r\n$7\r\ncommand\r\n:11\r\n:2000000\r\n:3000000\r\n";
    let upkeep = "*4\r\n$6\r\nupkeep\r\n:12\r\n:1000000\r\n:1000000\r\n";
    client.send("LATENCY LATEST\r\n").expect(format!("*2\r\n{command}{upkeep}"));
    client.send("LATENCY HISTORY command\r\n").expect("*2\r\n*2\r\n:10\r\n:3000000\r\n*2\r\n:11\r\n:2000000\r\n");
    client.send("LATENCY RESET command lock-wait none\r\nLATENCY HISTORY command\r\n").expect(":1\r\n*0\r\n");
    client.send("LATENCY RESET\r\nLATENCY LATEST\r\n").expect(":1\r\n*0\r\n");
}

#[test]
fn a_commands_histogram_accounts_for_its_calls() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.send("INCR n\r\n".repeat(513) + "CLIENT ID\r\nHELLO 3\r\n");
    (0..515).for_each(|_| _ = client.resp());
    let Resp::Map(commands) = client.run("LATENCY HISTOGRAM INCR client get none") else { panic!("no map") };
    assert_eq!(commands.iter().map(|(name, _)| name.text()).collect::<Vec<_>>(), ["incr", "client|id"]);
    let Resp::Map(fields) = &commands[0].1 else { panic!("{commands:?}") };
    let [(_, calls), (_, Resp::Map(buckets))] = &fields[..] else { panic!("{fields:?}") };
    assert_eq!([calls, &buckets.last().unwrap().1], [&Resp::Int(513); 2]);
}

#[test]
fn object_freq_and_hotkeys_get_single_out_a_hot_key() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("MSET hot 1 cold 1");
    eventually(|| {
        client.send("GET hot\r\n".repeat(2000)).expect("$1\r\n1\r\n".repeat(2000));
        let frequencies = ["hot", "cold", "none"].map(|key| client.run(&format!("OBJECT FREQ {key}")));
        matches!(frequencies, [Resp::Int(hot @ ..=255), Resp::Int(cold), Resp::Nil] if hot > cold + 30)
    });
    let fields = client.run("HOTKEYS GET").into_array().remove(0).into_array();
    for ranking in ["by-requests", "by-net-bytes"] {
        let at = fields.iter().position(|field| *field == Resp::bulk(ranking)).unwrap();
        assert_eq!(fields[at + 1].clone().into_array()[0], Resp::bulk("hot"), "{ranking}");
    }
}
