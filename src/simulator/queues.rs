//! Blocked pops that wait for ever, which the model cannot judge: a wake-up that is lost stops the run, and each
//! element must come out exactly once.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};

use fastrand::Rng;

use super::reply::{Reader, Reply};
use super::request::{Request, Words};
use super::scenario::Scenario;
use super::scheduler::{self, Scheduler};
use super::server::{Connection, Loop, Server};
use super::shared::{Blob, number};

const SEEDS: u64 = 40;
/// For each loop.
const ELEMENTS: usize = 40;

/// What each loop's consumers send, again and again. Every key has one that never gives up.
const POPS: [&str; 7] = [
    "BLPOP a 0",
    "BRPOP a b 0",
    "BLMOVE c a LEFT RIGHT 0",
    "BZPOPMIN z 0",
    "BLMPOP 0.003 2 b a LEFT COUNT 2",
    "BRPOPLPUSH a b 0.002",
    "BZMPOP 0.004 1 z MAX COUNT 2",
];

struct QueueClient {
    connection: Connection,
    input: Vec<u8>,
    output: Vec<u8>,
    unanswered: VecDeque<Request>,
}

impl QueueClient {
    fn new(event_loop: &mut Loop) -> Self {
        Self { connection: event_loop.connect(), input: Vec::new(), output: Vec::new(), unanswered: VecDeque::new() }
    }

    fn send(&mut self, request: Request) {
        request.encode(&mut self.input);
        self.unanswered.push_back(request);
    }

    fn take_turn(&mut self, event_loop: &mut Loop) -> Option<Reply> {
        if !self.input.is_empty() {
            event_loop.serve(&mut self.connection, &mut self.input, &mut self.output);
        }
        let mut reader = Reader(&self.output);
        let reply = self.unanswered.front()?.read_reply(&mut reader)?;
        assert!(!matches!(reply, Reply::Error(_)), "{reply:?} to {:?}", self.unanswered);
        self.output = reader.0.to_vec();
        self.unanswered.pop_front();
        Some(reply)
    }
}

/// Adds one element by some way or other.
fn produce(element: &str, rng: &mut Rng, redis: &mut QueueClient, roma: &mut QueueClient) {
    let list = ["a", "b", "c"][rng.usize(..3)];
    let words = |line: String| Words::of(&line);
    match rng.u32(..5) {
        0 => redis.send(Request::redis(&format!("ZADD z {} {element}", rng.u8(..)))),
        1 => roma.send(Request::Text(words(format!("alist_push {list} {}", element.len())), Some(Blob::of(element)))),
        2 => redis.send(Request::Transaction(vec![
            words(format!("RPUSH {list} fleeting")),
            words(format!("RPOP {list}")),
            words(format!("LPUSH {list} {element}")),
        ])),
        3 => {
            redis.send(Request::redis(&format!("RPUSH {element} {element}")));
            redis.send(Request::redis(&format!("LMOVE {element} {list} LEFT LEFT")));
        }
        _ => redis.send(Request::redis(&format!("RPUSH {list} {element}"))),
    }
}

/// The numbers of the elements in a pop's reply. A move's element is still in a list.
fn collect(reply: &Reply, popped: &mut Vec<usize>) {
    let Reply::Array(parts) = reply else { return };
    for part in parts {
        match part {
            Reply::Bulk(bytes) if **bytes == *b"fleeting" => panic!("a pop saw into a transaction"),
            Reply::Bulk(bytes) => popped.extend(bytes.strip_prefix(b"e").and_then(number::<usize>)),
            inner => collect(inner, popped),
        }
    }
}

fn run(seed: u64) -> Result<Vec<usize>, String> {
    let mut rng = Rng::with_seed(seed);
    let scenario = Scenario { is_tight: false, ..Scenario::new(seed, &mut rng) };
    let (server, popped) = (Arc::new(Server::new(scenario)), Arc::new(Mutex::new(Vec::new())));
    let scheduler = Scheduler::new(scenario, rng.fork(), Arc::clone(&server));
    for number in 0..scenario.loops {
        let (server, popped, own, mut rng) = (server.clone(), popped.clone(), scheduler.clone(), rng.fork());
        scheduler.spawn(move || {
            let mut event_loop = server.event_loop(number);
            let [mut redis, mut roma] = [(); 2].map(|()| QueueClient::new(&mut event_loop));
            let mut consumers = POPS.map(|_| QueueClient::new(&mut event_loop));
            let mut unsent = number * ELEMENTS..(number + 1) * ELEMENTS;
            while popped.lock().unwrap().len() < scenario.loops * ELEMENTS {
                if let Some(element) = (rng.u32(..4) == 0).then(|| unsent.next()).flatten() {
                    produce(&format!("e{element}"), &mut rng, &mut redis, &mut roma);
                    own.note_progress();
                }
                [&mut redis, &mut roma].into_iter().for_each(|peer| _ = peer.take_turn(&mut event_loop));
                let at = rng.usize(..POPS.len());
                // Those that time out stop early, or they would make up for a lost wake-up.
                if consumers[at].unanswered.is_empty() && (POPS[at].ends_with(" 0") || unsent.len() > ELEMENTS / 2) {
                    consumers[at].send(Request::redis(POPS[at]));
                }
                if let Some(reply) = consumers[at].take_turn(&mut event_loop) {
                    collect(&reply, &mut popped.lock().unwrap());
                }
                event_loop.tick();
                scheduler::give_way();
            }
            consumers.into_iter().for_each(|peer| event_loop.close(peer.connection));
            event_loop.tick();
            event_loop.check();
        });
    }
    scheduler.run().map_err(|fault| format!("{scenario:?}: {fault}"))?;
    Ok(std::mem::take(&mut popped.lock().unwrap()))
}

#[test]
fn under_every_schedule_blocked_pops_take_each_element_once() {
    for seed in 0..SEEDS {
        let mut popped = run(seed).unwrap_or_else(|fault| panic!("seed {seed}: {fault}"));
        popped.sort_unstable();
        assert!(popped.iter().copied().eq(0..popped.len()), "seed {seed}: {popped:?}");
    }
}
