//! `CONFIG SET` and `CONFIG GET`, and the flags that share their table.

use ostia::instance::settings::SETTINGS;

use crate::resp::assert_refused;
use crate::support::client::Resp;
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer};

const FAILED: &str = "ERR CONFIG SET failed (possibly related to argument";

#[track_caller]
fn setting(client: &mut Client, name: &str) -> String {
    let [shown_name, value] = client.run(&format!("CONFIG GET {name}")).into_array().try_into().unwrap();
    assert_eq!(shown_name.text(), name);
    value.text()
}

#[test]
fn a_flag_and_config_set_reach_the_same_setting() {
    // The name, a flag and what it gives, and then a word for CONFIG SET and what that gives.
    let cases = [
        ("maxclients", "-c50", "50", "60", "60"),
        ("notify-keyspace-events", "--notify-keyspace-events=Ex", "xE", "KA", "AK"),
        ("maxmemory-policy", "--maxmemory-policy=volatile-lfu", "volatile-lfu", "noeviction", "noeviction"),
        ("maxmemory", "-m32", "33554432", "48mb", "50331648"),
        ("maxmemory-clients", "--connection-memory=9", "9437184", "20M", "20000000"),
        ("timeout", "-oidle_timeout=700", "700", "0", "0"),
        ("replica-priority", "--replica-priority=0", "0", "9", "9"),
        ("script-time-limit", "--script-time-limit=70", "70", "80", "80"),
        ("spin", "--spin=0", "0", "5", "5"),
        ("slowlog-log-slower-than", "--slowlog-log-slower-than -1", "-1", "0", "0"),
        ("slowlog-max-len", "--slowlog-max-len=3", "3", "10000", "10000"),
        ("latency-monitor-threshold", "--latency-monitor-threshold=0", "0", "7", "7"),
        ("tracking-table-max-keys", "--tracking-table-max-keys=0", "0", "9", "9"),
        ("loglevel", "-v", "verbose", "NOTICE", "notice"),
    ];
    assert!(SETTINGS.iter().map(|setting| setting.name).eq(cases.map(|case| case.0)));
    let flags: Vec<_> = cases.iter().flat_map(|case| case.1.split(' ')).collect();
    let mut program = Program::start(&mut ostia(&flags));
    let [mut client, mut other] = program.connect_in_turn(2).try_into().ok().unwrap();
    for (name, _, at_start, word, changed) in cases {
        assert_eq!(setting(&mut client, name), at_start);
        assert_eq!(client.run(&format!("CONFIG SET {} {word}", name.to_uppercase())), Resp::ok(), "{name}");
        assert_eq!(setting(&mut other, name), changed);
        program.await_log(&format!("has set {name} to {changed}"));
    }
    let lines = program.connect().send("stats settings\r\n").lines_until("END");
    for line in ["maxconns 60", "maxbytes 50331648", "idle_timeout 0", "spin_us 5"] {
        assert!(lines.contains(&format!("STAT {line}")), "{line} is not in {lines:?}");
    }
}

#[test]
fn the_docs_name_every_setting() {
    let (docs, server) = (include_str!("../../docs/command-line.md"), TestServer::start());
    for name in server.connect().run("CONFIG GET *").into_array().iter().step_by(2).map(Resp::text) {
        assert!(docs.contains(&format!("`{name}`")), "docs/command-line.md lacks {name}");
    }
}

#[test]
fn a_changed_limit_holds_for_those_who_are_already_connected() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.fill("k", 20_000, 1000);
    assert_eq!(client.run("CONFIG SET maxmemory 8mb script-time-limit 20 maxclients 1"), Resp::ok());
    eventually(|| client.info("used_memory") <= 8 << 20);
    assert_refused(client.eval("while true do end", &[]), "ERR Script exceeded the time limit of 20 ms");
    assert!(server.connect().ask("version").contains("ERR"));
    assert_eq!(client.run("CONFIG SET maxclients 2"), Resp::ok());
    assert_eq!(server.connect().run("PING"), Resp::Simple("PONG".into()));
    assert_eq!(client.run("CONFIG SET timeout 1"), Resp::ok());
    client.expect_closed();
}

#[test]
fn a_refused_config_set_changes_nothing() {
    let server = TestServer::start();
    let mut client = server.connect();
    let before = client.run("CONFIG GET *");
    let cases = [
        ("maxmemory 0", "argument must be between"),
        ("maxmemory 1mb", "argument must be between 2097152 and"),
        ("maxmemory 1tb", "argument must be a memory value"),
        ("maxmemory 99999999999gb", "argument must be a memory value"),
        ("maxmemory-clients 5%", "argument must be a memory value"),
        ("spin soon", "argument couldn't be parsed into an integer"),
        ("slowlog-max-len 10001", "argument must be between 0 and 10000 inclusive"),
        ("loglevel loud", "must be one of the following: debug, verbose, notice, warning, nothing"),
        ("TIMEOUT 6", "duplicate parameter"),
        ("databases 32", "can't set immutable config"),
        ("maxmemory-policy some", "must be one of the following: allkeys-s3fifo, allkeys-lru"),
        ("nothing 1", "Unknown option or number of arguments for CONFIG SET - 'nothing'"),
        ("spin", "ERR syntax error"),
    ];
    for (words, reason) in cases {
        let reply = client.run(&format!("CONFIG SET timeout 500 maxclients 7 {words}"));
        assert!(matches!(&reply, Resp::Error(line) if line.contains(reason)), "{words}: {reply:?}");
        assert_eq!(client.run("CONFIG GET *"), before, "{words}");
    }
    assert_eq!(client.call(&["CONFIG", "SET", "appendonly", "no", "save", ""]), Resp::ok());
}

#[test]
fn restrictions_and_files_are_out_of_reach() {
    let server = TestServer::with(|config| {
        (config.allow_flush, config.allow_dumps, config.allow_scripts) = (false, false, false);
    });
    let mut client = server.connect();
    for words in ["disable-flush-all no", "disable-dumping no", "enable-shutdown yes", "no-scripts no", "save 1"] {
        assert_refused(client.run(&format!("CONFIG SET {words}")), FAILED);
    }
    for name in ["dir", "dbfilename", "memory-file", "logfile", "pidfile", "unixsocket", "auth-file", "tls-key-file"] {
        assert_refused(client.run(&format!("CONFIG SET {name} file")), "ERR Unknown option");
    }
    client.fill("k", 8000, 1500);
    assert_refused(client.run("CONFIG SET maxmemory 4mb"), &format!("{FAILED} 'maxmemory') - -F forbids"));
    assert_eq!(
        server.connect().ask("cache_memlimit 8"),
        "MEMLIMIT_TOO_SMALL -F forbids a limit below the memory in use"
    );
    assert_eq!(server.connect().ask("cache_memlimit 40"), "OK");
    assert_eq!(client.run("CONFIG SET maxmemory 32mb"), Resp::ok());
    for request in ["FLUSHALL", "KEYS *", "HOTKEYS GET"] {
        assert_refused(client.run(request), "ERR this command is turned off");
    }
    assert_eq!(client.run("DBSIZE"), Resp::Int(8000));
    assert_eq!(server.connect().ask("shutdown"), "ERROR: shutdown not enabled");
}

#[test]
fn a_transaction_that_is_undone_takes_its_settings_with_it() {
    let server = TestServer::with(|config| config.memory_limit = 8 << 20);
    let mut client = server.connect();
    let before = client.run("CONFIG GET *");
    let change = "CONFIG SET spin 9 maxmemory-clients 30mb";
    assert_refused(client.transaction(&[change, "SETRANGE k 4000000 x"]), "ERR string exceeds");
    assert_eq!(client.run("CONFIG GET *"), before);

    let [set, read, refused] =
        client.transaction(&[change, "CONFIG GET spin", "CONFIG SET maxmemory 9mb"]).into_array().try_into().unwrap();
    assert_eq!((set, read), (Resp::ok(), Resp::bulks(&["spin", "9"])));
    assert_refused(refused, FAILED);
}
