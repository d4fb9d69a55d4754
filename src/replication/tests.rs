//! The two ends of the stream, with no sockets between them.

use std::sync::Arc;

use super::{Applier, Sender, StoreContents, demote};
use crate::clock::{Clock, Now};
use crate::command::Context;
use crate::config::{Config, Speaks};
use crate::instance::{Client, Instance};
use crate::primary::Address;
use crate::protocol::Session;
use crate::protocol::driver::Status;
use crate::replies::Replies;
use crate::store::{FeedPosition, Upkeep};

fn instance() -> Instance {
    let config = Config { loops: 1, memory_limit: 8 << 20, ..Config::default() };
    Instance::with(config.clone(), &config.store_options(), Clock::manual(Now::at(1 << 40)))
}

fn replica() -> Instance {
    let replica = instance();
    demote(&replica);
    replica
}

/// Runs inline commands, which are separated by commas.
fn run(cx: &mut Context, commands: &str) {
    let (mut session, input) =
        (Session::new(Speaks::Resp, Arc::new(Client::default())), commands.replace(", ", "\r\n") + "\r\n");
    let mut rest = input.as_bytes();
    while !rest.is_empty() {
        let progress = Replies::copied_to(&mut Vec::new(), |out| session.serve(rest, cx, out));
        assert!(matches!(progress.status, Status::NeedsInput | Status::Busy));
        rest = &rest[progress.consumed..];
    }
    session.close(cx);
}

fn finish_copy(sender: &mut Sender, cx: &mut Context, stream: &mut Vec<u8>) {
    while sender.is_copying() {
        cx.upkeep_step();
        sender.step(stream).unwrap();
    }
}

const FILL: &str = "SET s v EX 99, RPUSH l a b c, HSET h f v g w, SADD e a b, ZADD z 1 a 2 b 3 c, SET t v";
const EDIT: &str = "APPEND s x, SETBIT s 90 1, LPUSH l x, RPOP l, HSET h i j, HDEL h f, SADD e c, SREM e a, ZADD z 9 a, \
    ZPOPMIN z, ZREM z c, MULTI, PERSIST s, RENAME s r, MOVE l 1, DEL t, SET u v, EXEC, SREM e b c, SELECT 1, FLUSHDB";

/// No item has been walked when the changes begin, so each is copied by the write that first meets it.
#[test]
fn changes_during_a_copy_apply_to_items_that_were_yet_to_be_copied() {
    for changes in [
        EDIT,
        "COPY l m, RENAME h l, SUNIONSTORE s e",
        "SET t w, FLUSHDB, RPUSH l x",
        "MULTI, FLUSHALL, SADD e x, EXEC",
    ] {
        let (primary, replica, mut stream) = (instance(), replica(), Vec::new());
        let cx = &mut Context::new(&primary, 0);
        run(cx, FILL);
        let mut sender = Sender::begin(&primary, FeedPosition::default(), &mut stream).unwrap().unwrap();
        run(cx, changes);
        sender.step(&mut stream).unwrap();
        finish_copy(&mut sender, cx, &mut stream);
        assert_eq!(Applier::new(&replica).apply(&stream).unwrap(), stream.len());
        assert_eq!(StoreContents::of(&primary.store).difference(&StoreContents::of(&replica.store)), None, "{changes}");
    }
}

#[test]
fn a_damaged_stream_leaves_the_store_sound() {
    let (primary, mut stream) = (instance(), Vec::new());
    let cx = &mut Context::new(&primary, 0);
    run(cx, FILL);
    let mut sender = Sender::begin(&primary, FeedPosition::default(), &mut stream).unwrap().unwrap();
    finish_copy(&mut sender, cx, &mut stream);
    run(cx, EDIT);
    Sender::beat(&primary, &mut stream).and_then(|()| sender.step(&mut stream)).unwrap();

    let (replica, mut random, mut faults) = (replica(), fastrand::Rng::with_seed(1), 0);
    let cx = &mut Context::new(&replica, 0);
    for at in 0..stream.len() {
        let mut damaged = stream.clone();
        damaged[at] = [random.u8(..14), random.u8(..), damaged[at] ^ 1][random.usize(..3)];
        faults += usize::from(Applier::new(&replica).apply(&damaged).is_err());
        run(cx, "SRANDMEMBER e, ZRANDMEMBER z, LRANGE l 0 -1, HGETALL h, STRLEN r");
        cx.check();
    }
    assert!(faults > stream.len() / 10, "{faults}");
}

#[test]
fn a_replica_gives_no_copy_while_its_own_is_incomplete() {
    let (primary, replica, mut stream) = (instance(), replica(), Vec::new());
    let _sender = Sender::begin(&primary, FeedPosition::default(), &mut stream).unwrap().unwrap();
    let mut applier = Applier::new(&replica);
    applier.apply(&stream).unwrap();
    assert!(Sender::begin(&replica, FeedPosition::default(), &mut Vec::new()).unwrap().is_none());
}

#[test]
fn a_primary_records_only_while_it_has_a_replica_or_has_lately_had_one() {
    let primary = instance();
    let (cx, feed) = (&mut Context::new(&primary, 0), primary.store.feed());
    run(cx, FILL);
    assert_eq!((feed.end(), feed.usage()), (FeedPosition::default(), (0, 0)));

    let replica = primary.replication.add_replica(Address { host: "replica".into(), port: 1 }, 0).unwrap();
    drop(Sender::begin(&primary, FeedPosition::default(), &mut Vec::new()));
    for (leaves, wait_ms, records) in [(false, 100_000, true), (true, 59_000, true), (true, 2000, false)] {
        if leaves {
            primary.replication.remove_replica(&replica);
        }
        primary.clock.advance(wait_ms);
        cx.tick();
        while cx.upkeep_step() == Upkeep::Busy {}
        let before = feed.end();
        run(cx, "INCR n");
        assert_eq!(
            [feed.end() != before, feed.usage().1 > 0, feed.resume(before).is_some()],
            [records; 3],
            "{wait_ms}"
        );
    }
}
