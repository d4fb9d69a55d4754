//! A command sees the time at which it runs, and one instant for all its keys.

use std::thread;
use std::time::{Duration, Instant, SystemTime};

use crate::support::Client;
use crate::support::client::Resp;
use crate::support::held_script::HeldScript;
use crate::support::program::{Program, ostia};

const HOLD: Duration = Duration::from_millis(300);
const KEYS: [&str; 8] = ["a", "b", "c", "d", "e", "f", "g", "h"];

/// Where a request comes from that has to wait for a script.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Sender {
    SameConnection,
    SameLoop,
    OtherLoop,
}

const SENDERS: [Sender; 3] = [Sender::SameConnection, Sender::SameLoop, Sender::OtherLoop];

struct Waited {
    /// The connection on which the request's reply is next.
    client: Client,
    /// The request ran after this.
    released: Instant,
    _server: Program,
}

/// Sends `request` behind a script that runs `writes` on the key `k` and then takes `HOLD`.
fn wait_behind_script(sender: Sender, writes: &str, request: &str) -> Waited {
    let mut server = Program::start(&mut ostia(&["-v", "-t", if sender == Sender::OtherLoop { "2" } else { "1" }]));
    let mut clients = server.connect_in_turn(2);
    let (sender, pipelined, sent_later) =
        if sender == Sender::SameConnection { (0, request, "") } else { (1, "", request) };
    server.hold(&mut clients[0], HeldScript { keys: &["k"], before: writes, after: "return 1", pipelined });
    clients[sender].send(sent_later);
    thread::sleep(HOLD);
    let released = Instant::now();
    server.release();
    assert_eq!(clients[0].resp(), Resp::Int(1));
    Waited { client: clients.swap_remove(sender), released, _server: server }
}

#[test]
fn a_lock_taken_after_a_slow_script_lasts_its_whole_time() {
    for sender in SENDERS {
        let writes = "redis.call('set', 'k', 'v') redis.call('del', 'k')";
        let mut waited = wait_behind_script(sender, writes, "SET k a NX PX 100000\r\n");
        assert_eq!(waited.client.resp(), Resp::ok(), "{sender:?}");
        assert_eq!(waited.client.run("SET k b NX"), Resp::Nil, "{sender:?}");
        let Resp::Int(left_ms) = waited.client.run("PTTL k") else { panic!("{sender:?}: no time to live") };
        // Each of the two clocks rounds to the millisecond.
        let most_gone_ms = waited.released.elapsed().as_millis() as i64 + 2;
        assert!(100_000 - left_ms <= most_gone_ms, "{sender:?}: {left_ms} ms are left after {most_gone_ms} at most");
    }
}

#[test]
fn a_key_that_expired_during_a_script_is_gone_after_it() {
    for sender in SENDERS {
        let mut waited = wait_behind_script(sender, "redis.call('set', 'k', 'v', 'px', 250)", "GET k\r\n");
        assert_eq!(waited.client.resp(), Resp::Nil, "{sender:?}");
    }
}

#[test]
fn no_key_expires_while_a_script_runs() {
    let mut server = Program::start(&mut ostia(&["-v"]));
    let mut client = server.connect();
    let before = "redis.call('set', 'declared', 'a', 'px', 10) redis.call('set', 'other', 'b', 'px', 10)";
    let after = "return redis.call('mget', 'declared', 'other')";
    server.hold(&mut client, HeldScript { keys: &["declared"], before, after, ..HeldScript::default() });
    thread::sleep(HOLD);
    server.release();
    assert_eq!(client.resp(), Resp::bulks(&["a", "b"]));
}

/// Sets all of `KEYS`, to expire at one moment.
fn set_to_expire_in(client: &mut Client, time: Duration) {
    let deadline_ms = (SystemTime::UNIX_EPOCH.elapsed().unwrap() + time).as_millis();
    let sets = KEYS.map(|key| format!("SET {key} v PXAT {deadline_ms}"));
    assert_eq!(client.transaction(&sets.each_ref().map(String::as_str)).into_array(), KEYS.map(|_| Resp::ok()));
}

#[test]
fn a_read_that_waits_while_its_keys_expire_finds_all_of_them_or_none() {
    let read = format!("MGET held {}\r\n", KEYS.join(" "));
    for (reader, pipelined, sent_later) in [(0, &*read, ""), (1, "", &*read)] {
        let mut server = Program::start(&mut ostia(&["-v", "-t", "3", "-m", "1024"]));
        let mut clients = server.connect_in_turn(3);
        set_to_expire_in(&mut clients[0], HOLD / 3);
        let before = "redis.call('set', 'held', 'v')";
        server.hold(&mut clients[0], HeldScript { keys: &["held"], before, after: "", pipelined });
        clients[reader].send(sent_later);
        thread::sleep(HOLD / 2);
        // Meanwhile a third loop finds some of them expired.
        clients[2].send(KEYS[..4].iter().map(|key| format!("GET {key}\r\n")).collect::<String>());
        thread::sleep(HOLD / 2);
        server.release();
        assert_eq!(clients[0].resp(), Resp::Nil);
        let values = clients[reader].resp().into_array();
        assert!(values[1..].iter().all(|value| *value == values[1]), "on loop {reader}: {values:?}");
    }
}

#[test]
fn keys_with_one_deadline_expire_together() {
    const PIPELINE: usize = 60;
    let server = Program::start(&mut ostia(&[]));
    let mut clients = server.connect_in_turn(2);
    // The second loop reads only some of the keys, and so may find those expired first.
    let reads = [&KEYS[..], &KEYS[..4]].map(|keys| format!("MGET {}\r\n", keys.join(" ")).repeat(PIPELINE));
    for _ in 0..150 {
        set_to_expire_in(&mut clients[0], Duration::from_millis(2));
        let mut any_left = true;
        while any_left {
            clients.iter_mut().zip(&reads).for_each(|(client, reads)| _ = client.send(reads));
            for client in &mut clients {
                for _ in 0..PIPELINE {
                    let values = client.resp().into_array();
                    assert!(values.iter().all(|value| *value == values[0]), "{values:?}");
                    any_left &= values[0] != Resp::Nil;
                }
            }
        }
    }
}
