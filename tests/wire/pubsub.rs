//! Publishing and subscribing, across loops and with readers that fall behind.

use std::io::Write;
use std::thread;
use std::time::Duration;

use ostia::instance::broker::TopicKind;

use crate::resp::assert_refused;
use crate::support::client::{Resp, resp_command};
use crate::support::program::eventually;
use crate::support::{Client, TestServer};

const MIB: usize = 1 << 20;

/// `command` subscribes to one name.
pub fn subscriber(server: &TestServer, command: &str) -> Client {
    let mut client = server.connect();
    assert_eq!(client.run(command).into_array()[2], Resp::Int(1));
    client
}

fn message(channel: &str, text: impl AsRef<[u8]>) -> Resp {
    Resp::bulks(&[b"message", channel.as_bytes(), text.as_ref()])
}

fn confirmation(command: &str, name: &str, count: i64) -> Resp {
    Resp::Array(vec![Resp::bulk(command), Resp::bulk(name), Resp::Int(count)])
}

/// Nothing more has been published to it, since that would come before this reply.
pub fn assert_quiet(client: &mut Client) {
    assert_eq!(client.run("PING"), Resp::bulks(&["pong", ""]));
}

#[test]
fn a_message_reaches_each_kind_of_subscription_in_its_own_form() {
    let server = TestServer::start();
    let (mut publisher, mut old, mut new) = (server.connect(), server.connect(), server.connect());
    new.run("HELLO 3");
    for (client, mark) in [(&mut old, '*'), (&mut new, '>')] {
        client.send("SUBSCRIBE news\r\nPSUBSCRIBE n?w*\r\nSSUBSCRIBE news\r\n");
        client.expect(format!("{mark}3\r\n$9\r\nsubscribe\r\n$4\r\nnews\r\n:1\r\n"));
        client.expect(format!("{mark}3\r\n$10\r\npsubscribe\r\n$4\r\nn?w*\r\n:2\r\n"));
        client.expect(format!("{mark}3\r\n$10\r\nssubscribe\r\n$4\r\nnews\r\n:1\r\n"));
    }
    let counts = ["PUBLISH news a", "SPUBLISH news b", "PUBLISH other c"].map(|line| publisher.run(line));
    assert_eq!(counts, [4, 2, 0].map(Resp::Int));
    for (client, mark) in [(&mut old, '*'), (&mut new, '>')] {
        client.expect(format!("{mark}3\r\n$7\r\nmessage\r\n$4\r\nnews\r\n$1\r\na\r\n"));
        client.expect(format!("{mark}4\r\n$8\r\npmessage\r\n$4\r\nn?w*\r\n$4\r\nnews\r\n$1\r\na\r\n"));
        client.expect(format!("{mark}3\r\n$8\r\nsmessage\r\n$4\r\nnews\r\n$1\r\nb\r\n"));
    }
    let fields = ["pubsub_clients", "pubsub_channels", "pubsub_patterns", "pubsubshard_channels"];
    assert_eq!(fields.map(|name| publisher.info(name)), [2, 1, 1, 1]);
    assert_eq!(publisher.run("CLIENT LIST TYPE pubsub").text().matches("flags=P db=0 sub=1 psub=1 ssub=1").count(), 2);
    assert_eq!(publisher.run("CLIENT LIST TYPE normal").text().lines().count(), 1);

    assert_refused(old.run("GET k"), "ERR Can't execute 'get'");
    assert_eq!((new.run("GET k"), new.run("PING")), (Resp::Nil, Resp::Simple("PONG".into())));
    assert_eq!((old.run("RESET"), old.run("GET k")), (Resp::Simple("RESET".into()), Resp::Nil));
    assert_eq!(publisher.run("CLIENT KILL TYPE pubsub"), Resp::Int(1));
    new.expect_closed();
    assert_eq!(fields.map(|name| publisher.info(name)), [0; 4]);
}

#[test]
fn all_subscribers_see_one_order_which_keeps_each_publishers_own() {
    const EACH: usize = 3000;
    let server = TestServer::with(|config| config.loops = 3);
    let mut subscribers: Vec<_> = (0..4).map(|_| subscriber(&server, "SUBSCRIBE c")).collect();
    thread::scope(|scope| {
        for number in 0..3 {
            let mut publisher = server.connect();
            scope.spawn(move || {
                publisher.send((0..EACH).map(|at| format!("PUBLISH c {number}:{at}\r\n")).collect::<String>());
                publisher.expect(":4\r\n".repeat(EACH));
            });
        }
    });
    let read = |client: &mut Client| (0..3 * EACH).map(|_| client.resp().into_array()[2].text()).collect::<Vec<_>>();
    let seen: Vec<_> = subscribers.iter_mut().map(read).collect();
    assert!(seen.iter().all(|order| *order == seen[0]));
    for number in 0..3 {
        let own = seen[0].iter().filter_map(|text| text.strip_prefix(&format!("{number}:"))?.parse::<usize>().ok());
        assert!(own.eq(0..EACH), "publisher {number}");
    }
}

#[test]
fn scripts_that_share_a_key_publish_in_the_order_in_which_they_ran() {
    const EACH: usize = 500;
    let server = TestServer::start();
    let mut listener = subscriber(&server, "SUBSCRIBE c");
    let script = resp_command(&["EVAL", "return redis.call('publish', 'c', redis.call('incr', KEYS[1]))", "1", "n"]);
    thread::scope(|scope| {
        for mut publisher in [server.connect(), server.connect()] {
            let requests = script.repeat(EACH);
            scope.spawn(move || _ = publisher.send(requests).expect(":1\r\n".repeat(EACH)));
        }
    });
    (1..=2 * EACH).for_each(|number| assert_eq!(listener.resp(), message("c", number.to_string())));
}

#[test]
fn every_counted_message_comes_between_subscribing_and_unsubscribing() {
    const PUBLISHED: usize = 20_000;
    let server = TestServer::start();
    let (mut publisher, mut listener) = (server.connect(), server.connect());
    thread::scope(|scope| {
        let publishing = scope.spawn(move || {
            let batch = |_| {
                publisher.send("PUBLISH c m\r\n".repeat(20));
                (0..20).filter(|_| publisher.resp() == Resp::Int(1)).count()
            };
            (0..PUBLISHED / 20).map(batch).sum::<usize>()
        });
        let mut received = 0;
        for (leave, last) in
            [("UNSUBSCRIBE", confirmation("unsubscribe", "c", 0)), ("RESET", Resp::Simple("RESET".into()))]
                .iter()
                .cycle()
                .take_while(|_| !publishing.is_finished())
        {
            assert_eq!(listener.run("SUBSCRIBE c"), confirmation("subscribe", "c", 1));
            listener.send(format!("{leave}\r\nECHO after\r\n"));
            let replies = std::iter::repeat_with(|| listener.resp()).take_while(|reply| reply != last);
            received += replies.inspect(|reply| assert_eq!(*reply, message("c", "m"))).count();
            assert_eq!(listener.resp(), Resp::bulk("after"));
        }
        assert_eq!(received, publishing.join().unwrap());
    });
}

#[test]
fn a_transaction_that_is_undone_or_run_again_publishes_and_subscribes_as_if_it_ran_once() {
    let server = TestServer::with(|config| config.script_time_limit = Duration::from_millis(20));
    let (mut listener, mut client) = (subscriber(&server, "SUBSCRIBE c"), server.connect());
    // `DBSIZE` needs the whole store, for which the script is run again.
    client.eval("redis.call('publish', 'c', 'once') return redis.call('dbsize')", &[]);
    assert_refused(client.eval("redis.call('publish', 'c', 'never') while true do end", &[]), "ERR");
    assert_refused(client.eval("redis.call('publish', 'c', 'kept') error('its own')", &[]), "ERR");
    assert_eq!([listener.resp(), listener.resp()], [message("c", "once"), message("c", "kept")]);
    assert_quiet(&mut listener);

    client.run("HELLO 3");
    client.run("SUBSCRIBE old");
    client.send("MULTI\r\nSUBSCRIBE new\r\nUNSUBSCRIBE old\r\nPUBLISH c never\r\nEVAL \"while true do end\" 0\r\n");
    client.expect(format!("+OK\r\n{}", "+QUEUED\r\n".repeat(4)));
    assert_refused(client.run("EXEC"), "ERR");
    let counts = |old, new| Resp::Array(vec![Resp::bulk("old"), Resp::Int(old), Resp::bulk("new"), Resp::Int(new)]);
    assert_eq!(client.run("PUBSUB NUMSUB old new"), counts(1, 0));
    let replies = client.transaction(&["SUBSCRIBE new", "UNSUBSCRIBE old", "PUBLISH new own"]).into_array();
    assert_eq!(replies, [confirmation("subscribe", "new", 2), confirmation("unsubscribe", "old", 1), Resp::Int(1)]);
    assert_eq!((client.resp(), client.run("PUBSUB NUMSUB old new")), (message("new", "own"), counts(0, 1)));
    assert_quiet(&mut listener);
}

#[test]
fn a_long_message_is_never_cut_by_a_reply() {
    let server = TestServer::start();
    let (mut listener, mut publisher) = (subscriber(&server, "SUBSCRIBE c"), server.connect());
    let long: Vec<u8> = (0..12 * MIB).map(|at| (at % 251) as u8).collect();
    for _ in 0..2 {
        assert_eq!(publisher.call(&[b"PUBLISH", &b"c"[..], &long]), Resp::Int(1));
    }
    listener.send("PING\r\n");
    assert!([listener.resp(), listener.resp()] == [message("c", &long), message("c", &long)]);
    assert_eq!(listener.resp(), Resp::bulks(&["pong", ""]));
}

#[test]
fn subscribers_that_do_not_read_share_their_backlog_and_are_closed_within_the_budget() {
    const BUDGET: usize = 16 * MIB;
    let server = TestServer::with(|config| config.connection_memory = Some(BUDGET));
    let stalled: Vec<_> = (0..10).map(|_| subscriber(&server, "SUBSCRIBE c")).collect();
    let (mut prompt, mut publisher, text) = (subscriber(&server, "SUBSCRIBE c"), server.connect(), "x".repeat(50_000));
    let (instance, mut sent) = (server.running.instance(), 0);
    while publisher.call(&["PUBLISH", "c", &text]) != Resp::Int(1) {
        sent += text.len();
        assert!(prompt.resp() == message("c", &text));
        assert!(instance.connection_memory() <= BUDGET && sent < 8 * BUDGET, "after {sent} bytes");
    }
    assert!(sent > BUDGET / 8, "they were closed after only {sent} bytes");
    assert_eq!(publisher.info("conn_budget_closes"), stalled.len());
    drop(prompt);
    eventually(|| instance.broker.bytes() == 0);
}

#[test]
fn a_publisher_waits_while_a_loop_is_too_busy_to_hand_its_messages_on() {
    const COUNT: usize = 300;
    let server = TestServer::with(|config| config.connection_memory = Some(64 * MIB));
    let (instance, text) = (server.running.instance(), "x".repeat(10_000));
    let (mut listener, mut publisher) = (subscriber(&server, "SUBSCRIBE c"), server.connect());
    publisher.run("PING");
    // The subscriber's loop is stuck for as long as it cannot read this connection's name.
    let mut clients = instance.loops.iter().flat_map(|state| state.clients.list());
    let stuck = clients.find(|client| client.listening().is_subscriber()).unwrap();
    let (labels, mut stream) = (stuck.labels(), publisher.stream().try_clone().unwrap());
    listener.send("SUBSCRIBE d\r\n");
    eventually(|| instance.broker.count_topics(TopicKind::Channel) == 2);
    thread::scope(|scope| {
        scope.spawn(|| stream.write_all(&resp_command(&["PUBLISH", "c", &text]).repeat(COUNT)).unwrap());
        eventually(|| instance.broker.pushes.bytes() > MIB);
        thread::sleep(Duration::from_millis(100));
        let waiting = instance.broker.pushes.bytes();
        drop(labels);
        assert!(waiting < MIB + 2 * text.len(), "{waiting} bytes");
        assert_eq!(listener.resp(), confirmation("subscribe", "d", 2));
        (0..COUNT).for_each(|_| assert!(listener.resp() == message("c", &text)));
    });
    publisher.expect(":1\r\n".repeat(COUNT));
}

#[test]
fn subscriptions_and_a_scripts_messages_are_refused_past_their_share_of_the_budget() {
    let server = TestServer::with(|config| config.connection_memory = Some(8 * MIB));
    let (mut listener, mut client) = (subscriber(&server, "SUBSCRIBE c"), server.connect());
    let words: Vec<_> = std::iter::once("SUBSCRIBE".into()).chain((0..10_000).map(|at| at.to_string())).collect();
    assert_refused(client.call(&words), "ERR subscriptions exceed the memory budget");
    assert_refused(client.call(&["SUBSCRIBE", &"c".repeat(MIB)]), "ERR channel exceeds");
    let flood = "local text = string.rep('x', 10000) while true do redis.call('publish', 'c', text) end";
    assert_refused(client.eval(flood, &[]), "ERR messages exceed the memory budget");
    assert_eq!(client.run("PUBSUB CHANNELS"), Resp::bulks(&["c"]));
    assert_quiet(&mut listener);
}

#[test]
fn the_idle_timeout_spares_subscribers() {
    let server = TestServer::with(|config| (config.loops, config.idle_timeout) = (1, Some(Duration::from_millis(900))));
    let mut listener = subscriber(&server, "SUBSCRIBE c");
    server.connect().expect_closed();
    assert_quiet(&mut listener);
}
