//! The slow log and the latency spikes, as the driver fills them.

use ostia::insight::{Delay, Insight, ProtocolName, SlowRequest};
use ostia::store::{Scope, Worker};

use crate::support::TestServer;
use crate::support::client::resp_command;
use crate::support::frames::frame;
use crate::support::program::eventually;

fn insight(server: &TestServer) -> &Insight {
    &server.running.instance().insight
}

/// What these requests leave in a log that takes everything, the oldest first.
fn logged(server: &TestServer, requests: &[u8]) -> Vec<SlowRequest> {
    let log = &insight(server).slow_log;
    log.set_threshold_us(Some(0));
    log.clear();
    let mut client = server.connect();
    std::io::copy(&mut client.send(requests).half_close().stream(), &mut std::io::sink()).unwrap();
    log.newest(usize::MAX).into_iter().rev().collect()
}

#[test]
fn an_entry_has_the_command_and_its_first_key_and_never_a_value_or_password() {
    use ProtocolName::{Binary, Resp, Text};
    let resp = |line: &str| resp_command(&line.split(' ').collect::<Vec<_>>());
    let cases: [(Vec<u8>, _, _, _); _] = [
        ("get k\r\n".into(), Text, "get", Some("k")),
        ("gets k other\r\n".into(), Text, "gets", Some("k")),
        ("set k 0 0 6\r\nsecret\r\n".into(), Text, "set", Some("k")),
        ("ms k 6\r\nsecret\r\n".into(), Text, "ms", Some("k")),
        ("alist_push k2 6\r\nsecret\r\n".into(), Text, "alist_push", Some("k2")),
        ("version\r\nsecret\r\n".into(), Text, "unknown", None),
        (frame(0x01, &[0; 8], b"k", b"secret"), Binary, "set", Some("k")),
        (frame(0x21, &[], b"PLAIN", b"\0user\0secret"), Binary, "sasl_auth", None),
        (resp("SET k secret"), Resp, "set", Some("k")),
        (resp("MSET k secret other secret"), Resp, "mset", Some("k")),
        (resp("BITOP NOT k other"), Resp, "bitop", Some("k")),
        (resp("MEMORY USAGE k"), Resp, "memory|usage", Some("k")),
        (resp("AUTH user secret"), Resp, "auth", None),
        (resp("HELLO 2 AUTH user secret"), Resp, "hello", None),
        (resp("CLIENT SETINFO lib-name secret"), Resp, "client|setinfo", None),
        (resp("CONFIG secret"), Resp, "config", None),
        (resp("EVAL return'secret' 1 k secret"), Resp, "eval", Some("k")),
        (resp("EVAL return 0 secret"), Resp, "eval", None),
        (resp("EVALSHA secret 0"), Resp, "evalsha", None),
        (resp("secret secret"), Resp, "unknown", None),
        ("PING\r\nSET k secret\r\n".into(), Resp, "set", Some("k")),
        ("PING\r\nSET \"k secret\" secret\r\n".into(), Resp, "set", None),
    ];
    let server = TestServer::start();
    for (request, protocol, command, key) in cases {
        let (entry, request) = (logged(&server, &request).pop().unwrap().request, request.escape_ascii());
        let kept = (entry.protocol, entry.command.as_str(), entry.key.as_deref());
        assert_eq!(kept, (protocol, command, key.map(str::as_bytes)), "{request}");
        assert!(entry.script.is_none_or(|sha| sha.len() == 40), "{request}");
    }
}

#[test]
fn an_entry_names_its_client_database_and_script() {
    let requests = [&["CLIENT", "SETNAME", "worker"][..], &["SELECT", "3"], &["EVAL", "return 1", "0"]];
    let entries = logged(&TestServer::start(), &requests.map(resp_command).concat());
    assert_eq!(entries.iter().map(|entry| entry.id).collect::<Vec<_>>(), [0, 1, 2]);
    let last = &entries[2];
    assert_eq!((&last.client_name[..], last.db), (&b"worker"[..], 3));
    assert!(last.peer.unwrap().ip().is_loopback());
    assert_eq!(last.request.script.as_deref(), Some("e0e1f9fabfc9d4800c877a703b823ac0578ff8db"));
}

#[test]
fn keys_are_left_out_where_dumps_are_forbidden() {
    let entries = logged(&TestServer::with(|config| config.allow_dumps = false), b"get k\r\n");
    assert_eq!((entries[0].request.command.as_str(), &entries[0].request.key), ("get", &None));
}

#[test]
fn the_log_keeps_the_newest_and_can_be_turned_off() {
    let server = TestServer::start();
    let log = &insight(&server).slow_log;
    log.set_max_len(2);
    let keys = logged(&server, b"get a\r\nget b\r\nget c\r\n").into_iter().map(|entry| entry.request.key.unwrap());
    assert_eq!(keys.collect::<Vec<_>>(), [b"b", b"c"]);
    log.set_threshold_us(None);
    server.connect().send("get d\r\n").expect("END\r\n");
    assert_eq!((log.kept(), log.total()), (2, 3));
}

/// The gets around the one that waits are in its batch, and must not take the blame.
#[test]
fn a_plain_get_that_waits_for_a_lock_is_logged_with_its_wait() {
    for (is_exclusive, waiter) in [(false, "held"), (true, "before")] {
        let server = TestServer::start();
        let (instance, mut client) = (server.running.instance(), server.connect());
        let (insight, key) = (insight(&server), instance.store.key(0, b"held"));
        insight.latency.set_threshold_ms(10);
        let mut worker = Worker::new(&instance.store, &instance.clock);
        let has_waited = |entry: &SlowRequest| entry.lock_wait_us >= 10_000;
        // On a busy machine the loop may not get to the request while the lock is held.
        eventually(|| {
            let scope = Scope::keys(std::slice::from_ref(&key)).exclusive(is_exclusive);
            let hold = |_: &mut Worker| {
                client.send("get before\r\nget held\r\nget after\r\n");
                std::thread::sleep(std::time::Duration::from_millis(50));
            };
            Worker::atomically(&mut worker, scope, hold).unwrap();
            client.expect("END\r\n".repeat(3));
            insight.slow_log.newest(10).iter().any(has_waited)
        });
        let entry = insight.slow_log.newest(10).into_iter().find(has_waited).unwrap();
        let blamed = entry.request.key.as_deref().unwrap();
        // Another key may share the held one's shard.
        assert!(blamed == waiter.as_bytes() || blamed == b"before" && !is_exclusive, "{entry:?}");
        assert!(entry.request.command == "get" && entry.duration_us >= entry.lock_wait_us, "{entry:?}");
        for delay in [Delay::Command, Delay::LockWait, Delay::Turn] {
            eventually(|| insight.latency.history(delay).is_some());
        }
    }
}

#[test]
fn a_script_and_the_get_behind_it_are_both_logged() {
    let server = TestServer::start();
    let (mut scripted, mut plain, log) = (server.connect(), server.connect(), &insight(&server).slow_log);
    log.set_threshold_us(Some(1000));
    let has = |command: &str, least_wait_us| {
        log.newest(128).iter().any(|entry| entry.request.command == command && entry.lock_wait_us >= least_wait_us)
    };
    eventually(|| {
        log.clear();
        scripted.send(resp_command(&["EVAL", "for _ = 1, 5e6 do end return 1", "1", "k"]));
        eventually(|| plain.ask("get k") == "END" && has("eval", 0));
        scripted.expect(":1\r\n");
        has("get", 1000)
    });
}

#[test]
fn a_request_that_takes_many_turns_is_logged_once_with_them_all() {
    let server = TestServer::start();
    server.connect().fill("k", 100_000, 1);
    let log = &insight(&server).slow_log;
    log.set_threshold_us(Some(1000));
    assert!(server.connect().ask("delete_prefix k").starts_with("DELETED"));
    let entries = log.newest(128).into_iter().filter(|entry| entry.request.command == "delete_prefix");
    assert_eq!(entries.count(), 1);
}
