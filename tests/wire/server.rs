//! Listening, loops, and connections that are slow, greedy or half closed.

use std::collections::HashMap;
use std::io::{Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixStream;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use ostia::clock::{Clock, Now};
use ostia::config::{Config, Endpoint, Listen, Speaks};
use ostia::mailbox::LoopMessage;
use ostia::server::Server;
use ostia::store::WhenFull;

use crate::support::client::{Resp, resp_command};
use crate::support::program::eventually;
use crate::support::{Client, TestServer, test_config};

fn set(client: &mut Client, key: &str, value: &[u8]) -> String {
    client.send(format!("set {key} 0 0 {}\r\n", value.len())).send(value).ask("")
}

#[test]
fn a_port_that_another_instance_holds_is_refused() {
    let server = TestServer::start();
    let config = Config { listen: vec![Listen::loopback(server.address.port())], ..Config::default() };
    let error = Server::bind(config).err().expect("the port is taken").to_string();
    assert!(error.contains(&server.address.to_string()) && error.contains("in use"), "{error}");
}

#[test]
fn connections_are_dealt_evenly() {
    let server = TestServer::with(|config| config.loops = 4);
    let mut clients: Vec<Client> = Vec::new();
    for _ in 0..8 {
        clients.push(server.connect());
        assert_eq!(clients.last_mut().unwrap().ask("get k"), "END");
    }
    let counts: Vec<usize> =
        server.running.instance().loops.iter().map(|state| state.connections.load(Relaxed)).collect();
    assert_eq!(counts, [2; 4]);
}

#[test]
fn short_pipelines_that_are_prefetched_together_each_get_their_own_answers() {
    let server = TestServer::with(|config| config.loops = 1);
    let mut random = fastrand::Rng::with_seed(1);
    // Each client's selected database, and the values of its own keys.
    let mut clients: Vec<_> = (0..40).map(|_| (server.connect(), 0, HashMap::new())).collect();
    for round in 0..100 {
        let mut batches = Vec::new();
        for (number, (_, db, values)) in clients.iter_mut().enumerate() {
            let (mut requests, mut replies) = (Vec::new(), Vec::new());
            for _ in 0..random.usize(1..12) {
                let key = format!("{number}:{}", random.u8(..4));
                let (request, reply) = match random.u8(..8) {
                    0 => {
                        *db = random.u8(..2);
                        (resp_command(&["SELECT", &db.to_string()]), Resp::ok())
                    }
                    1 => (resp_command(&["DEL", &key]), Resp::Int(values.remove(&(*db, key)).is_some().into())),
                    2 | 3 => {
                        let value = format!("{key}/{round}").repeat([1, 60, 900][random.usize(..3)]);
                        values.insert((*db, key.clone()), value.clone());
                        (resp_command(&["SET", &key, &value]), Resp::ok())
                    }
                    _ => (resp_command(&["GET", &key]), values.get(&(*db, key)).map_or(Resp::Nil, Resp::bulk)),
                };
                requests.extend(request);
                replies.push(reply);
            }
            batches.push((requests, replies));
        }
        clients.iter_mut().zip(&batches).for_each(|((client, ..), (requests, _))| _ = client.send(requests));
        for ((client, ..), (_, replies)) in clients.iter_mut().zip(batches) {
            replies.into_iter().for_each(|reply| assert_eq!(client.resp(), reply, "round {round}"));
        }
    }
}

#[test]
fn concurrent_incr_and_cas_add_up_across_loops() {
    let server = TestServer::start();
    assert_eq!([set(&mut server.connect(), "incr", b"0"), set(&mut server.connect(), "cas", b"0")], ["STORED"; 2]);
    thread::scope(|scope| {
        for mut client in [(); 4].map(|()| server.connect()) {
            scope.spawn(move || {
                let mut swapped = 0;
                while swapped < 300 {
                    let lines = client.send("gets cas\r\n").lines_until("END");
                    let (token, next) = (lines[0].rsplit(' ').next().unwrap(), lines[1].parse::<u64>().unwrap() + 1);
                    if client.ask(&format!("cas cas 0 0 {} {token}\r\n{next}", next.to_string().len())) == "STORED" {
                        client.send("incr incr 1 noreply\r\n".repeat(50));
                        swapped += 1;
                    }
                }
                assert_eq!(client.ask("get none"), "END");
            });
        }
    });
    server.connect().send("get incr cas\r\n").expect("VALUE incr 0 5\r\n60000\r\nVALUE cas 0 4\r\n1200\r\nEND\r\n");
}

#[test]
fn a_long_pipeline_cut_anywhere_is_answered_in_order() {
    let server = TestServer::start();
    let mut random = fastrand::Rng::with_seed(5);
    let (mut requests, mut replies) = (Vec::new(), Vec::new());
    for number in 0..20_000 {
        let most = if number % 200 == 0 { 300_000 } else { 60 };
        let (key, value) = (number % 70, random.alphanumeric().to_string().repeat(random.usize(..most)));
        write!(requests, "set {key} {number} 0 {}\r\n{value}\r\nget none {key}\r\n", value.len()).unwrap();
        write!(replies, "STORED\r\nVALUE {key} {number} {}\r\n{value}\r\nEND\r\n", value.len()).unwrap();
    }
    let mut client = server.connect();
    let mut sender = client.stream().try_clone().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut rest = &requests[..];
            while !rest.is_empty() {
                let most = 1 << random.u8(..18);
                sender.write_all(rest.split_off(..random.usize(1..=most).min(rest.len())).unwrap()).unwrap();
            }
        });
        assert!(client.bytes(replies.len()) == replies);
    });
}

#[test]
fn replies_are_sent_after_a_half_close() {
    let server = TestServer::start();
    let mut client = server.connect();
    assert_eq!(set(&mut client, "k", &[b'v'; 900_000]), "STORED");
    client.send("get k\r\n".repeat(20) + "get incomplete").half_close();
    for _ in 0..20 {
        client.expect("VALUE k 0 900000\r\n").expect([b'v'; 900_000]).expect("\r\nEND\r\n");
    }
    client.expect_closed();
}

#[test]
fn an_urgent_byte_is_left_out_and_holds_up_nothing() {
    let server = TestServer::start();
    let mut client = server.connect();
    let socket = socket2::Socket::from(client.stream().try_clone().unwrap());
    for _ in 0..20 {
        // Corked, so that all three arrive together.
        socket.set_tcp_cork(true).unwrap();
        client.send("mn\r\n");
        socket.send_out_of_band(b"!").unwrap();
        client.send("get k\r\n");
        socket.set_tcp_cork(false).unwrap();
        client.expect("MN\r\nEND\r\n");
    }
}

#[test]
fn a_message_closes_the_connection_that_it_names_and_no_later_one() {
    let server = TestServer::with(|config| config.loops = 1);
    let state = &server.running.instance().loops[0];
    let mut blocked = server.connect();
    assert_eq!(set(&mut blocked, "k", &[b'v'; 900_000]), "STORED");
    blocked.send("get k\r\n".repeat(100)).expect("VALUE");
    let id = state.clients.list()[0].connection();
    state.mailbox.send(LoopMessage::Close(id));
    eventually(|| server.running.instance().connections() == 0);

    let mut successor = server.connect();
    assert_eq!(successor.ask("mn"), "MN");
    assert_eq!(state.clients.list()[0].connection().slot, id.slot);
    state.mailbox.send(LoopMessage::Close(id));
    (0..2).for_each(|_| assert_eq!(successor.ask("mn"), "MN"));
}

#[test]
fn a_client_that_does_not_read_is_paused_and_loses_nothing() {
    let server = TestServer::with(|config| config.loops = 1);
    let mut slow = server.connect();
    assert_eq!(set(&mut slow, "k", &[b'v'; 200_000]), "STORED");
    slow.send(format!("get{}\r\n", " k".repeat(500)));
    eventually(|| server.running.instance().connection_bytes.load(Relaxed) > 0);
    assert_eq!(server.connect().ask("get other"), "END");
    assert!(server.running.instance().connection_bytes.load(Relaxed) < 1 << 20 && server.stat("get_hits") < 250);
    for _ in 0..500 {
        slow.expect("VALUE k 0 200000\r\n").expect([b'v'; 200_000]).expect("\r\n");
    }
    slow.expect("END\r\n");
}

#[test]
fn clients_that_keep_moving_all_finish_within_a_small_budget() {
    let server = TestServer::with(|config| config.connection_memory = Some(8 << 20));
    thread::scope(|scope| {
        for number in 0..24_u8 {
            let mut client = server.connect();
            scope.spawn(move || {
                let (key, value) = (format!("k{number}"), vec![number; 900_000]);
                for _ in 0..3 {
                    assert_eq!(set(&mut client, &key, &value), "STORED");
                    client.send(format!("get {key}\r\n")).expect(format!("VALUE {key} 0 900000\r\n"));
                    client.expect(&value).expect("\r\nEND\r\n");
                }
            });
        }
    });
}

#[test]
fn a_pipeline_that_is_written_whole_before_any_reply_is_read_finishes() {
    let (key, value, count) = ("k".repeat(200), "v".repeat(400), 80_000);
    let cases = [
        (format!("get {key}\r\n").into_bytes(), format!("VALUE {key} 0 400\r\n{value}\r\nEND\r\n")),
        (resp_command(&["GET", &key]), format!("$400\r\n{value}\r\n")),
    ];
    for (request, reply) in cases {
        let server = TestServer::start();
        assert_eq!(set(&mut server.connect(), &key, value.as_bytes()), "STORED");
        let mut client = server.connect();
        client.stream().set_write_timeout(Some(Duration::from_secs(20))).unwrap();
        client.send(request.repeat(count)).half_close();
        assert!(client.bytes(reply.len() * count) == reply.repeat(count).as_bytes());
        client.expect_closed();
    }
}

#[test]
fn values_of_the_largest_size_move_on_many_loops_at_once() {
    let server = TestServer::with(|config| config.loops = 8);
    let value = vec![b'v'; 16_000_000];
    let (write, read) = (resp_command(&[&b"SET"[..], b"k", &value]), resp_command(&["GET", "k"]));
    for (request, reply_bytes) in [(&write, "+OK\r\n".len()), (&read, "$16000000\r\n\r\n".len() + value.len())] {
        thread::scope(|scope| {
            for client in [(); 12].map(|()| server.connect()) {
                scope.spawn(move || {
                    client.stream().write_all(request).unwrap();
                    let mut reply = client.stream().take(reply_bytes as u64);
                    assert_eq!(std::io::copy(&mut reply, &mut std::io::sink()).unwrap(), reply_bytes as u64);
                });
            }
        });
    }
    assert_eq!(server.connect().call(&["STRLEN", "k"]), Resp::Int(16_000_000));
}

#[test]
fn a_listing_within_the_budget_waits_for_its_reader_and_a_larger_one_is_refused() {
    let server = TestServer::with(|config| config.connection_memory = Some(32 << 20));
    let (key, mut client) = ("k".repeat(200), server.connect());
    let push = [vec!["RPUSH", &key], vec!["x"; 110_000]].concat();
    assert_eq!(server.connect().call(&push), Resp::Int(110_000));
    client.send(format!("alist_gets {key}\r\n")).expect(format!("VALUE {key} 0 6\r\n110000\r\n"));
    let listing = format!("VALUE {key} 0 1\r\nx\r\n").repeat(110_000) + "END\r\n";
    assert!(client.bytes(listing.len()) == listing.as_bytes());
    assert_eq!(server.connect().call(&push), Resp::Int(220_000));
    let refusal = client.ask(&format!("alist_gets {key}"));
    assert_eq!(refusal, "SERVER_ERROR reply too large for the connection memory; ask for less");
    assert_eq!(client.ask(&format!("alist_length {key}")), "220000");
}

#[test]
fn connections_over_the_limit_are_refused_until_there_is_room() {
    let server = TestServer::with(|config| config.max_connections = 2);
    let mut clients = vec![server.connect(), server.connect()];
    clients.iter_mut().for_each(|client| assert_eq!(client.ask("get k"), "END"));
    server.connect().expect("ERROR Too many open connections\r\n").expect_closed();
    clients.pop();
    eventually(|| server.running.instance().connections() == 1);
    assert_eq!(server.stat("rejected_connections"), 1);
}

#[test]
fn a_client_past_the_limit_is_refused_in_its_own_protocol() {
    const REDIS: &str = "-ERR max number of clients reached\r\n";
    let resp_only = Listen { speaks: Speaks::Resp, ..Listen::loopback(0) };
    let config = Config { listen: vec![Listen::loopback(0), resp_only], max_connections: 1, ..test_config() };
    // The clock stands still, so a client has all the time that it needs to speak.
    let running = Server::bind_with(config, Clock::manual(Now::at(1000))).and_then(Server::start).unwrap();
    let [shared, resp] = running.addresses().collect::<Vec<_>>()[..] else { panic!("it has two ports") };
    let mut first = Client::connect(shared);
    assert_eq!(first.ask("mn"), "MN");
    let cases = [
        (resp, "", REDIS),
        (shared, "*1\r\n$4\r\nPING\r\n", REDIS),
        (shared, "PING\r\n", REDIS),
        (shared, "get k\r\n", "ERROR Too many open connections\r\n"),
    ];
    for (refused, (address, request, reply)) in (1..).zip(cases) {
        let mut client = Client::connect(address);
        eventually(|| first.stat("rejected_connections") == refused);
        client.send(request).expect(reply).expect_closed();
    }
}

#[test]
fn a_connection_that_waits_is_closed_when_its_client_resets_it() {
    let config = Config { connection_memory: Some(8 << 20), ..test_config() };
    let running = Server::bind_with(config, Clock::manual(Now::at(1000))).and_then(Server::start).unwrap();
    let mut clients = [(); 3].map(|()| Client::connect(running.addresses().next().unwrap()));
    let start = &resp_command(&["SET", "k", &"v".repeat(6_000_000)])[..100_000];
    clients[1].send(start);
    eventually(|| clients[0].stat("conn_bytes") > 6_000_000);
    clients[2].send(&start[..20_000]);
    eventually(|| clients[0].stat("conn_budget_pauses") == 1);
    let [mut observer, _holder, waiting] = clients;
    socket2::SockRef::from(waiting.stream()).set_linger(Some(Duration::ZERO)).unwrap();
    drop(waiting);
    eventually(|| observer.stat("curr_connections") == 2);
}

#[test]
fn idle_connections_are_closed_when_asked_for() {
    let server = TestServer::with(|config| config.idle_timeout = Some(Duration::from_millis(200)));
    let mut client = server.connect();
    assert_eq!(client.ask("get k"), "END");
    client.expect_closed();
}

#[test]
fn expired_items_go_without_being_read() {
    let server = TestServer::start();
    let sets: String = (0..5000).map(|key| format!("set {key} 0 1 1 noreply\r\nv\r\n")).collect();
    assert_eq!(server.connect().send(sets).ask("get none"), "END");
    eventually(|| server.stat("reclaimed") == 5000);
    assert_eq!((server.stat("curr_items"), server.stat("bytes")), (0, 0));
}

#[test]
fn a_full_cache_evicts_or_refuses_as_told() {
    for when_full in [WhenFull::Evict, WhenFull::EvictExpiring, WhenFull::Refuse] {
        let server = TestServer::with(|config| (config.memory_limit, config.when_full) = (2 << 20, when_full));
        let mut client = server.connect();
        let replies: Vec<String> = (0..200).map(|key| set(&mut client, &key.to_string(), &[0; 30_000])).collect();
        let stored = replies.iter().filter(|reply| *reply == "STORED").count() as u64;
        assert_eq!(server.stat("curr_items") + server.stat("evictions"), stored);
        match when_full {
            WhenFull::Evict => assert_eq!(stored, 200),
            WhenFull::EvictExpiring | WhenFull::Refuse => {
                assert_eq!(
                    (server.stat("evictions"), &*replies[199]),
                    (0, "SERVER_ERROR out of memory storing object")
                );
            }
        }
    }
}

#[test]
fn http_requests_and_endless_lines_close_the_connection() {
    let server = TestServer::start();
    server.connect().send("POST / HTTP/1.1\r\n\r\nset k 0 0 1\r\nv\r\n").expect_closed();
    server
        .connect()
        .send(format!("set {}", "k".repeat(70_000)))
        .expect("CLIENT_ERROR line too long\r\n")
        .expect_closed();
    assert_eq!(server.stat("curr_items"), 0);
}

#[test]
fn a_unix_socket_has_its_mode_and_goes_with_the_server() {
    let path = std::env::temp_dir().join(format!("ostia-test-{}.sock", std::process::id()));
    drop(std::os::unix::net::UnixListener::bind(&path).unwrap());
    let listen =
        Listen { endpoint: Endpoint::Unix { path: path.clone(), mode: 0o640 }, speaks: Speaks::Any, tls: false };
    let server = TestServer::with(|config| config.listen.push(listen));
    assert_eq!(path.metadata().unwrap().permissions().mode() & 0o777, 0o640);
    let (mut client, mut reply) = (UnixStream::connect(&path).unwrap(), String::new());
    client.write_all(b"get k\r\nquit\r\n").unwrap();
    client.read_to_string(&mut reply).unwrap();
    assert_eq!(reply, "END\r\n");
    drop(server);
    assert!(!path.exists());
}
