//! Replicas: their role, what they refuse, and what becomes of them and their primary when a link is slow or breaks.

use std::io::Write;
use std::net::TcpListener;
use std::os::unix::net::UnixStream;

use ostia::clock::{Clock, Now};
use ostia::primary::Address;
use ostia::replication::{self, StoreContents, Succession};
use ostia::server::Server;
use ostia::store::WhenFull;

use crate::support::client::{Resp, resp_command};
use crate::support::frames::{self, frame};
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer, test_config};

const READ_ONLY: &str = "READONLY You can't write against a read only replica.";
const TEXT_READ_ONLY: &str = "SERVER_ERROR this server is a read-only replica";

fn replicate(replica: &TestServer, port: u16) {
    assert_eq!(replica.connect().run(&format!("REPLICAOF 127.0.0.1 {port}")), Resp::ok());
}

#[track_caller]
pub fn await_info(client: &mut Client, text: &str) {
    eventually(|| client.run("INFO").text().contains(text));
}

fn follow(replica: &TestServer, primary: &TestServer) {
    replicate(replica, primary.address.port());
    await_info(&mut replica.connect(), "master_link_status:up");
}

fn pair() -> (TestServer, TestServer) {
    let (primary, replica) = (TestServer::start(), TestServer::with(|config| config.loops = 3));
    follow(&replica, &primary);
    (primary, replica)
}

#[track_caller]
fn confirm(client: &mut Client) {
    assert_eq!(client.run("WAIT 1 0"), Resp::Int(1));
}

fn contents(server: &TestServer) -> StoreContents {
    StoreContents::of(&server.running.instance().store)
}

fn cas_of(client: &mut Client, key: &str) -> u64 {
    client.ask(&format!("mg {key} c")).strip_prefix("HD c").unwrap().parse().unwrap()
}

#[test]
fn both_sides_show_their_roles_as_sentinel_reads_them() {
    let (primary, replica) = pair();
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    writer.run("SET k v");
    confirm(&mut writer);
    let (offset, [ours, theirs]) =
        (writer.info("master_repl_offset"), [&primary, &replica].map(|server| server.address.port()));
    let listed = Resp::bulks(&["127.0.0.1".into(), theirs.to_string(), offset.to_string()]);
    assert_eq!(
        writer.run("ROLE").into_array(),
        [Resp::bulk("master"), Resp::Int(offset as i64), Resp::Array(vec![listed])]
    );
    let info = writer.run("INFO replication").text();
    assert!(info.contains(&format!("slave0:ip=127.0.0.1,port={theirs},state=online,offset={offset},lag=")), "{info}");

    let role = [
        Resp::bulk("slave"),
        Resp::bulk("127.0.0.1"),
        Resp::Int(ours.into()),
        Resp::bulk("connected"),
        Resp::Int(offset as i64),
    ];
    assert_eq!(reader.run("ROLE").into_array(), role);
    assert_eq!(reader.run("CONFIG SET replica-priority 7"), Resp::ok());
    assert_eq!(
        ["master_port", "slave_repl_offset", "slave_priority"].map(|name| reader.info(name)),
        [ours.into(), offset, 7]
    );
    assert_eq!(
        reader.run(&format!("SLAVEOF 127.0.0.1 {ours}")),
        Resp::Simple("OK Already connected to specified master".into())
    );
    assert_eq!(reader.run("WAIT 0 0"), Resp::Error("ERR WAIT cannot be used with replica instances.".into()));
    assert_eq!(writer.run("WAIT 2 20"), Resp::Int(1));

    drop(primary);
    await_info(&mut reader, "master_link_down_since_seconds:");
    assert_eq!(reader.run("GET k"), Resp::bulk("v"));
    // Sentinel's own words. A write that follows at once must not find the old role.
    let promotion = [
        "MULTI",
        "SLAVEOF NO ONE",
        "CONFIG REWRITE",
        "CLIENT KILL TYPE normal",
        "CLIENT KILL TYPE pubsub",
        "EXEC",
        "SET k w",
    ];
    reader.send(promotion.map(|line| resp_command(&line.split(' ').collect::<Vec<_>>())).concat());
    let replies = promotion.map(|_| reader.resp());
    assert!(matches!(&replies[5], Resp::Array(results) if results[0] == Resp::ok()), "{replies:?}");
    assert_eq!(replies[6], Resp::ok());
    assert_eq!(reader.run("ROLE").into_array()[0], Resp::bulk("master"));
}

#[test]
fn a_replica_refuses_writes_on_every_protocol_and_stays_in_step() {
    let (primary, replica) = pair();
    let mut writer = primary.connect();
    writer.run("SET k v");
    confirm(&mut writer);

    let (mut resp, refusal) = (replica.connect(), Resp::Error(READ_ONLY.into()));
    for line in ["SET k w", "DEL k", "RPUSH l x", "BLPOP l 0", "GETEX k EX 1", "FLUSHALL", "DELPREFIX k"] {
        assert_eq!(resp.run(line), refusal, "{line}");
    }
    assert!(format!("{:?}", resp.eval("return redis.call('del', 'k')", &[])).starts_with("-READONLY"));
    assert_eq!(resp.eval("return redis.call('get', 'k')", &[]), Resp::bulk("v"));
    assert_eq!((resp.run("MULTI"), resp.run("DEL k")), (Resp::ok(), refusal));
    assert!(format!("{:?}", resp.run("EXEC")).starts_with("-EXECABORT"));

    let mut text = replica.connect();
    let writes = [
        "set k 0 0 5\r\nget k",
        "delete k",
        "gat 1 k",
        "flush_all",
        "delete_prefix k",
        "ms k 1\r\nx",
        "mg k T1",
        "mg missing N9",
        "alist_push l 1\r\nx",
        "mapcount_countup c 0 1\r\na\r\n",
    ];
    text.send(writes.map(|write| format!("{write}\r\ntouch k 1 noreply\r\nget k\r\n")).concat());
    text.expect(format!("{TEXT_READ_ONLY}\r\nVALUE k 0 1\r\nv\r\nEND\r\n").repeat(writes.len()));
    text.trickle("set k 0 0 1\r\nx\r\nmn\r\n").expect(format!("{TEXT_READ_ONLY}\r\nMN\r\n"));
    text.send(format!("set k 0 0 2000000\r\n{}\r\nmn\r\n", "x".repeat(2_000_000)))
        .expect(format!("{TEXT_READ_ONLY}\r\nMN\r\n"));

    let mut binary = replica.connect();
    assert_eq!(binary.send(frame(frames::SET, &[0; 8], b"k", b"w")).response().status, 0x86);
    assert_eq!(contents(&primary).difference(&contents(&replica)), None);
    assert_eq!(binary.send(frame(frames::GET, b"", b"k", b"")).response().value, b"v");
}

#[test]
fn becoming_a_replica_ends_blocked_requests_and_refuses_the_rest_of_a_pipeline() {
    let (primary, demoted) = (TestServer::start(), TestServer::start());
    let (mut popper, mut waiter, mut operator) = (demoted.connect(), demoted.connect(), demoted.connect());
    popper.send(resp_command(&["BLPOP", "l", "0"]));
    waiter.send(resp_command(&["WAIT", "1", "0"]));
    await_info(&mut operator, "blocked_clients:2");
    operator.send(format!("REPLICAOF 127.0.0.1 {}\r\n", primary.address.port())).send(resp_command(&["SET", "k", "v"]));
    operator.expect(format!("+OK\r\n-{READ_ONLY}\r\n"));
    assert!([popper, waiter].iter_mut().all(|client| client.line().starts_with("-UNBLOCKED")));
}

#[test]
fn a_transaction_that_was_queued_on_a_primary_does_not_run_in_part_on_a_replica() {
    let (primary, demoted) = (TestServer::start(), TestServer::start());
    let (mut writer, mut reader, mut subscriber) = (demoted.connect(), demoted.connect(), demoted.connect());
    subscriber.run("SUBSCRIBE c");
    ["MULTI", "SET k v", "PUBLISH c stored"].into_iter().for_each(|line| _ = writer.run(line));
    ["MULTI", "GET k"].into_iter().for_each(|line| _ = reader.run(line));
    follow(&demoted, &primary);
    assert_eq!(writer.run("EXEC"), Resp::Error(format!("EXECABORT Transaction discarded because of: {READ_ONLY}")));
    assert_eq!(reader.run("EXEC"), Resp::Array(vec![Resp::Nil]));
    assert_eq!(writer.run("PUBLISH c later"), Resp::Int(1));
    assert_eq!(subscriber.resp(), Resp::bulks(&["message", "c", "later"]));
}

#[test]
fn only_a_primarys_reader_wins_the_refresh_of_a_stale_item() {
    let (primary, replica) = pair();
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    writer.send("ms k 1\r\nv\r\nmd k I\r\n").expect("HD\r\nHD\r\n");
    confirm(&mut primary.connect());
    assert_eq!([reader.ask("mg k"), reader.ask("mg k"), writer.ask("mg k")], ["HD X", "HD X", "HD X W"]);
    confirm(&mut primary.connect());
    assert_eq!(reader.ask("mg k"), "HD Z X");
}

#[test]
fn an_edit_of_a_large_value_sends_only_the_edit() {
    let (primary, replica) = pair();
    let mut client = primary.connect();
    let fill = "for i = 1, 3000 do redis.call('rpush', 'l', i) redis.call('hset', 'h', i, i) redis.call('sadd', 'e', i) \
        redis.call('zadd', 'z', i, i) end redis.call('setrange', 's', 500000, 'x') redis.call('rpush', 'short', ('x'):rep(2000), 1)";
    client.eval(fill, &[]);
    let edits = [
        "RPUSH l x",
        "LPOP l",
        "LSET l 9 x",
        "LREM l 1 77",
        "LTRIM l 5 -5",
        "RPOP short",
        "HSET h a b",
        "HDEL h 7",
        "SADD e x y",
        "SPOP e",
        "SREM e 8",
        "ZADD z 1 x",
        "ZINCRBY z 1 5",
        "ZPOPMIN z",
        "APPEND s x",
        "SETBIT s 9 1",
        "SETRANGE s 600000 y",
        "EXPIRE l 99",
        "RENAME z y",
        "MOVE h 1",
        "DEL e",
    ];
    for edit in edits {
        let before = client.info("master_repl_offset");
        client.run(edit);
        assert!((1..100).contains(&(client.info("master_repl_offset") - before)), "{edit}");
    }
    confirm(&mut client);
    assert_eq!(contents(&primary).difference(&contents(&replica)), None);
}

#[test]
fn a_reader_of_a_replica_never_sees_half_a_transaction() {
    let (primary, replica) = pair();
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    std::thread::scope(|scope| {
        scope.spawn(|| (0..300).for_each(|_| _ = writer.transaction(&["INCR a", "INCR b", "INCR c"])));
        eventually(|| {
            (0..50).any(|_| {
                let counts = reader.run("MGET a b c").into_array();
                assert!(counts[0] == counts[1] && counts[1] == counts[2], "{counts:?}");
                counts[0] == Resp::bulk("300")
            })
        });
    });
}

#[test]
fn a_replica_hides_an_expired_item_until_its_primary_decides() {
    let [primary, replica] = [(); 2].map(|()| {
        let config = test_config();
        let running = Server::bind_with(config, Clock::manual(Now::at(1 << 40))).and_then(Server::start).unwrap();
        TestServer { address: { running.addresses().next().unwrap() }, running }
    });
    follow(&replica, &primary);
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    writer.transaction(&["SADD e a", "PEXPIRE e 500", "SET kept v"]);
    assert_eq!(primary.connect().ask("flush_all 9"), "OK");
    confirm(&mut writer);
    replica.running.instance().clock.advance(1000);
    assert_eq!([reader.run("SCARD e"), reader.run("SUNION e e")], [Resp::Int(0), Resp::Array(vec![])]);
    writer.transaction(&["SADD e b", "PERSIST e"]);
    confirm(&mut writer);
    assert_eq!(reader.run("SCARD e"), Resp::Int(2));

    // A delayed flush outlives the primary that was asked for it.
    assert_eq!((reader.run("REPLICAOF NO ONE"), reader.run("GET kept")), (Resp::ok(), Resp::bulk("v")));
    replica.running.instance().clock.advance(9000);
    assert_eq!(reader.run("GET kept"), Resp::Nil);
}

#[test]
fn a_broken_link_and_a_fail_over_need_no_new_copy() {
    let ((primary, first), second) = (pair(), TestServer::start());
    follow(&second, &primary);
    let mut writer = primary.connect();
    assert_eq!(first.connect().run("CLIENT KILL TYPE master"), Resp::Int(1));
    writer.run("RPUSH l 1");
    await_info(&mut writer, "sync_partial_ok:1");
    assert_eq!((writer.run("WAIT 2 0"), writer.info("sync_full")), (Resp::Int(2), 2));

    let mut writer = first.connect();
    assert_eq!((writer.run("REPLICAOF NO ONE"), writer.run("RPUSH l 2")), (Resp::ok(), Resp::Int(2)));
    follow(&second, &first);
    assert_eq!((writer.info("sync_partial_ok"), writer.info("sync_full")), (1, 0));
    // The old primary has gone its own way, so it needs a copy.
    primary.connect().run("RPUSH l lost");
    follow(&primary, &first);
    assert_eq!((writer.run("WAIT 2 0"), writer.info("sync_full")), (Resp::Int(2), 1));
    assert_eq!([&primary, &second].map(|server| contents(&first).difference(&contents(server))), [None, None]);
}

#[test]
fn a_promoted_replica_keeps_cas_values_and_issues_none_that_its_primary_did() {
    let (primary, replica) = (TestServer::start(), TestServer::start());
    let (mut old, mut new) = (primary.connect(), replica.connect());
    // Each shard leases some values before the server is a replica.
    (0..2000).for_each(|key| _ = new.send(format!("ms {key} 1 c\r\nv\r\n")).line());
    primary.running.instance().store.skip_cas_below(1 << 32);
    follow(&replica, &primary);
    old.send("ms k 1\r\nv\r\n").expect("HD\r\n");
    let held = cas_of(&mut old, "k");
    confirm(&mut primary.connect());
    replica.connect().run("REPLICAOF NO ONE");

    assert_eq!(new.ask(&format!("ms k 1 C{held}\r\nw")), "HD");
    for key in (0..200).map(|key| key.to_string()) {
        let [unheard, issued] = [&mut old, &mut new].map(|client| {
            client.ask(&format!("ms {key} 1\r\nv"));
            cas_of(client, &key)
        });
        assert!(unheard < issued && issued < 1 << 40, "{unheard} {issued}");
    }
}

#[test]
fn a_replica_that_restarts_warm_and_never_hears_its_primary_again_issues_none_of_its_cas_values() {
    let (folder, primary) = (tempfile::tempdir().unwrap(), TestServer::start());
    let (address, instance) = (primary.address.to_string(), primary.running.instance());
    let start = || Program::start(ostia(&["--replica-of", &address, "-e"]).arg(folder.path().join("saved")));
    instance.store.skip_cas_below(1 << 32);
    let (replica, mut old) = (start(), primary.connect());
    old.send("ms k 1\r\nv\r\n").expect("HD\r\n");
    confirm(&mut primary.connect());
    replica.stop();
    // Long enough for the primary to issue more values than any start skips.
    std::thread::sleep(std::time::Duration::from_millis(300));
    let unheard = instance.store.next_cas() + (1 << 22);
    drop(primary);

    let replica = start();
    assert_eq!(replica.connect().run("REPLICAOF NO ONE"), Resp::ok());
    let issued = cas_of(&mut replica.connect(), "k");
    assert!(unheard < issued && issued < 1 << 40, "{unheard} {issued}");
}

#[test]
fn a_replica_that_reads_nothing_holds_up_no_write_and_no_more_than_the_buffer() {
    const BUFFER_BYTES: usize = 1 << 20;
    for (keys, case) in [(0, "while following"), (400, "during its copy")] {
        let primary = TestServer::with(|config| config.replication_buffer = Some(BUFFER_BYTES));
        let (mut stalled, mut writer) = (primary.connect(), primary.connect());
        writer.fill("k", keys, 100_000);
        stalled.send(resp_command(&["OSTIASYNC", "1", "0", "0", "1"])).expect("+OK\r\n");
        await_info(&mut writer, "sync_full:1");
        writer.fill("k", 400, 100_000);
        assert!(writer.info("mem_replication_backlog") < BUFFER_BYTES + (256 << 10), "{case}");
        assert_eq!(writer.run("WAIT 1 1"), Resp::Int(0), "{case}");
        std::io::copy(&mut stalled.stream(), &mut std::io::sink()).unwrap();
        await_info(&mut writer, "connected_slaves:0");
    }
}

#[test]
fn a_replica_that_connects_again_is_counted_once_by_wait() {
    let (primary, other) = pair();
    let mut writer = primary.connect();
    writer.run("SET k v");
    let offset = (writer.info("master_repl_offset") as u64).to_le_bytes();
    let join = || {
        let mut link = primary.connect();
        link.send(resp_command(&["OSTIASYNC", "1", "0", "0", "1"])).expect("+OK\r\n").send(offset);
        link
    };
    // The first link stays open and falls silent, as one does that the network has cut.
    let mut first = join();
    assert_eq!(writer.run("WAIT 2 0"), Resp::Int(2));
    let _second = join();
    assert_eq!(writer.run("WAIT 2 0"), Resp::Int(2));
    assert_eq!(writer.run("WAIT 3 200"), Resp::Int(2));

    // If it answers after all, it is another replica with the same address.
    writer.send(resp_command(&["WAIT", "3", "0"]));
    first.send(offset);
    assert_eq!(writer.resp(), Resp::Int(3));
    drop(other);
}

#[test]
fn a_value_longer_than_the_buffer_arrives_without_a_new_copy() {
    let (primary, replica) =
        (TestServer::with(|config| config.replication_buffer = Some(1 << 20)), TestServer::start());
    follow(&replica, &primary);
    let mut writer = primary.connect();
    writer.call(&["SET", "k", &"v".repeat(5 << 20)]);
    confirm(&mut writer);
    assert_eq!((replica.connect().run("STRLEN k"), writer.info("sync_full")), (Resp::Int(5 << 20), 1));
}

#[test]
fn a_smaller_replica_lacks_items_but_has_no_wrong_one() {
    let (primary, replica) = (TestServer::start(), TestServer::with(|config| config.memory_limit = 4 << 20));
    follow(&replica, &primary);
    let (mut writer, mut reader, value) = (primary.connect(), replica.connect(), "v".repeat(40_000));
    for round in 0..2 {
        (0..200).for_each(|key| _ = writer.call(&["RPUSH", &key.to_string(), &value]));
        confirm(&mut writer);
        let lengths = (0..200).map(|key| reader.run(&format!("LLEN {key}")));
        assert!(lengths.into_iter().all(|len| len == Resp::Int(0) || len == Resp::Int(round + 1)));
    }
    assert!(reader.info("replica_lost_keys") > 0 && reader.info("used_memory") < 8 << 20);

    let refusing = TestServer::with(|config| (config.memory_limit, config.when_full) = (4 << 20, WhenFull::Refuse));
    replicate(&refusing, primary.address.port());
    let mut reader = refusing.connect();
    await_info(&mut reader, "master_link_error:the primary's items do not fit in -m");
    assert!(format!("{:?}", reader.run("GET 1")).starts_with("-LOADING"));
    assert_eq!(refusing.connect().ask("get 1 2"), "SERVER_ERROR this replica is loading its copy");
}

#[test]
fn a_replica_with_its_primarys_limit_loses_nothing_when_the_sizes_of_values_change() {
    let [primary, replica] = [(); 2].map(|()| TestServer::uncompressed(32));
    follow(&replica, &primary);
    let mut writer = primary.connect();
    // The primary evicts the small values one here and one there, which leaves holes in all of the replica's pages.
    for (name, count, len) in [("small", 100_000, 300), ("large", 5000, 6000)] {
        let value = "v".repeat(len);
        for keys in (0..count).collect::<Vec<_>>().chunks(500_000 / len) {
            let pairs = keys.iter().flat_map(|key| [format!("{name}{key}"), value.clone()]);
            writer.call(&["MSET".to_owned()].into_iter().chain(pairs).collect::<Vec<_>>());
            confirm(&mut writer);
        }
    }
    let mut reader = replica.connect();
    assert!(writer.info("evicted_keys") > 10_000);
    assert_eq!((reader.info("replica_lost_keys"), writer.info("sync_full")), (0, 1));

    // With the link down, the loops must bring it down to a lower limit.
    drop(primary);
    assert_eq!(reader.run("CONFIG SET maxmemory 16mb"), Resp::ok());
    eventually(|| reader.info("used_memory") < 21 << 20);
}

#[test]
fn loaded_scripts_reach_a_replica() {
    let (primary, replica) = (TestServer::start(), TestServer::start());
    let (mut writer, mut reader) = (primary.connect(), replica.connect());
    let early = writer.call(&["SCRIPT", "LOAD", "return 1"]).text();
    follow(&replica, &primary);
    let late = writer.call(&["SCRIPT", "LOAD", "return 2"]).text();
    confirm(&mut writer);
    assert_eq!([&early, &late].map(|sha| reader.call(&["EVALSHA", sha, "0"])), [Resp::Int(1), Resp::Int(2)]);
    writer.run("SCRIPT FLUSH");
    confirm(&mut writer);
    assert_eq!(reader.info("number_of_cached_scripts"), 0);
}

#[test]
fn what_would_get_round_the_restricting_flags_is_refused() {
    let primary = TestServer::with(|config| (config.allow_dumps, config.allow_flush) = (false, false));
    let replica = TestServer::start();
    replica.connect().run("SET mine 1");
    replicate(&replica, primary.address.port());
    await_info(&mut replica.connect(), "which -X forbids");
    assert_eq!(replica.connect().run("GET mine"), Resp::bulk("1"));
    let refusal = primary.connect().run(&format!("REPLICAOF 127.0.0.1 {}", replica.address.port()));
    assert!(format!("{refusal:?}").contains("-F forbids"));
    assert_eq!(primary.connect().run("REPLICAOF NO ONE"), Resp::ok());
}

#[test]
fn a_server_that_follows_itself_keeps_its_keys() {
    let server = TestServer::start();
    let mut client = server.connect();
    client.run("SET k v");
    for words in [["a b", "1"], ["a\r\nrole:master", "1"], ["localhost", "65536"], ["localhost", "x"]] {
        assert!(format!("{:?}", client.call(&["REPLICAOF", words[0], words[1]])).starts_with("-ERR Invalid master"));
    }
    replicate(&server, server.address.port());
    await_info(&mut client, "NOMASTERLINK");
    assert_eq!(client.run("GET k"), Resp::bulk("v"));
}

#[test]
fn a_primary_that_sends_rubbish_only_breaks_the_link() {
    let (listener, replica) = (TcpListener::bind("127.0.0.1:0").unwrap(), TestServer::start());
    replicate(&replica, listener.local_addr().unwrap().port());
    let cases: [(&[u8], &str); 3] = [
        (b"-ERR \x1b[2J\r\n", "it answers ERR ?[2J"),
        (b"+OK\r\n\x63\0\0\0\0", "the stream is damaged"),
        (b"+OK\r\n\x11\xff\xff\xff\xff", "do not fit"),
    ];
    for (reply, fault) in cases {
        let (mut socket, _) = listener.accept().unwrap();
        socket.write_all(&[b"+PONG\r\n", reply].concat()).unwrap();
        await_info(&mut replica.connect(), fault);
    }
}

#[test]
fn a_replica_logs_in_and_starts_in_its_role() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("right"), "link:secret\n").unwrap();
    std::fs::write(folder.path().join("wrong"), "link:guess\n").unwrap();
    let primary = Program::start(ostia(&["-Y", "right"]).current_dir(&folder));
    let address = primary.addresses()[0].to_string();
    let cases: [(&[&str], _); 3] = [
        (&[], "it wants a login"),
        (&["--primary-auth-file", "wrong"], "it refuses the login"),
        (&["--primary-auth-file", "right"], "master_link_status:up"),
    ];
    for (flags, expected) in cases {
        let replica = Program::start(ostia(&["--replica-of", &address]).args(flags).current_dir(&folder));
        assert_eq!(replica.connect().run("SET k v"), Resp::Error(READ_ONLY.into()));
        await_info(&mut replica.connect(), expected);
    }
}

#[test]
fn a_server_that_stops_first_sends_its_replica_everything() {
    let (primary, replica) = pair();
    await_info(&mut primary.connect(), "state=online");
    primary.connect().fill("k", 2000, 10);
    drop(primary);
    let mut reader = replica.connect();
    eventually(|| reader.run("DBSIZE") == Resp::Int(2000));
}

#[test]
fn a_successor_takes_over_through_a_socket_pair_with_no_gap_in_cas_values() {
    let (old, new) = (TestServer::start(), TestServer::start());
    let ((theirs, ours), [from, to]) =
        (UnixStream::pair().unwrap(), [&old, &new].map(|server| server.running.instance()));
    from.store.skip_cas_below(1 << 32);
    old.connect().fill("early", 1000, 10);
    let successor = from.replication.add_replica(Address { host: "successor".into(), port: 0 }, 0).unwrap();
    std::thread::scope(|scope| {
        scope.spawn(|| replication::feed(from, theirs.into(), &successor).unwrap());
        scope.spawn(|| replication::follow(to, ours).unwrap());
        old.connect().fill("late", 1000, 10);
        successor.finish();
    });
    replication::promote(to, Succession::Agreed);
    assert_eq!((contents(&new).key_count(), contents(&old).difference(&contents(&new))), (2000, None));
    assert_eq!(to.store.next_cas(), from.store.next_cas());
}

#[test]
fn a_replicas_clients_get_its_primarys_messages_invalidations_and_key_events() {
    let ((primary, replica), last) = (pair(), TestServer::start());
    follow(&last, &replica);
    let (mut writer, mut reader) = (primary.connect(), last.connect());
    let setup = ["HELLO 3", "CONFIG SET notify-keyspace-events Ex", "CLIENT TRACKING ON", "GET k", "SSUBSCRIBE c"];
    setup.into_iter().chain(["SUBSCRIBE c", "SUBSCRIBE __keyevent@0__:expired"]).for_each(|line| _ = reader.run(line));
    // A replica's own message is no part of its primary's stream.
    assert_eq!(replica.connect().run("PUBLISH c local"), Resp::Int(0));
    assert_eq!(writer.run("SPUBLISH c first"), Resp::Int(0));
    writer.transaction(&["PUBLISH c second", "SET k v"]);
    assert_eq!(reader.resp(), Resp::bulks(&["smessage", "c", "first"]));
    assert_eq!(reader.resp(), Resp::Array(vec![Resp::bulk("invalidate"), Resp::bulks(&["k"])]));
    assert_eq!(reader.resp(), Resp::bulks(&["message", "c", "second"]));
    writer.run("PEXPIRE k 1");
    assert_eq!(reader.resp(), Resp::bulks(&["message", "__keyevent@0__:expired", "k"]));
    confirm(&mut writer);
    eventually(|| reader.info("master_repl_offset") == writer.info("master_repl_offset"));
}

#[test]
fn a_replica_has_room_for_all_that_its_primary_keeps_compressed() {
    const LIMIT: usize = 16 << 20;
    let [primary, early, late] = [(); 3].map(|()| TestServer::with(|config| config.memory_limit = LIMIT));
    follow(&early, &primary);
    let mut writer = primary.connect();
    let value =
        |key: usize| (0..40).map(|field| format!("{{\"id\":{key},\"field\":\"name {field}\"}}")).collect::<String>();
    let holds_more_than_fits = (0..2000).any(|batch| {
        let pairs = (batch * 200..batch * 200 + 200).flat_map(|key| [key.to_string(), value(key)]);
        writer.call(&["MSET".to_owned()].into_iter().chain(pairs).collect::<Vec<_>>());
        confirm(&mut writer);
        matches!(writer.run("DBSIZE"), Resp::Int(keys) if keys as usize * value(0).len() > LIMIT * 3 / 2)
    });
    assert!(holds_more_than_fits);
    follow(&late, &primary);
    for replica in [&early, &late] {
        assert_eq!(replica.connect().info("replica_lost_keys"), 0);
        eventually(|| contents(&primary).difference(&contents(replica)).is_none());
    }
}
