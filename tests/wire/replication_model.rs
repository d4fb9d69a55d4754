//! A replica equals its primary after random commands on all protocols, with eviction, expiry and broken links.
//!
//! `OSTIA_REPLICATION_SEEDS` sets how many seeds run.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::thread::JoinHandle;

use fastrand::Rng;
use ostia::clock::{Clock, Now};
use ostia::config::Config;
use ostia::protocol::resp::COMMANDS;
use ostia::replication::StoreContents;
use ostia::server::Server;

use crate::support::client::{Resp, resp_command};
use crate::support::frames::{NOOP, frame};
use crate::support::program::eventually;
use crate::support::{Client, TestServer, test_config};

const START_MS: u64 = 1_800_000_000_000;

/// `$` and a letter stands for a random word: see [`Writer::word`].
#[rustfmt::skip]
const RESP: &[&str] = &[
    "SET $s $v", "SET $k $v PX $t", "SET $s $n", "SET $s $V KEEPTTL", "SETNX $s $v", "GETSET $s $v", "GETDEL $s",
    "GETEX $s PX $t", "GETEX $s PERSIST", "MSET $s $v $s $v", "MSETNX $s $v $k $v", "APPEND $s $v", "APPEND $s $V",
    "SETRANGE $s $o $v", "INCRBY $s $i", "INCRBYFLOAT $s 0.5", "SETBIT $s $o 1", "BITOP XOR $s $s $s",
    "BITFIELD $s SET u8 $o 7 INCRBY i16 $o $i",
    "LPUSH $l $v $m", "RPUSH $l $*", "RPUSH $l $V", "LPOP $l", "RPOP $l $n", "LSET $l $i $v", "LINSERT $l BEFORE $m $v",
    "LREM $l $i $m", "LTRIM $l $n -$n", "LMOVE $l $l LEFT RIGHT", "LMPOP 2 $l $l RIGHT COUNT $n",
    "HSET $h $m $v", "HSET $h $* $*", "HSET $h $m $V", "HDEL $h $m $m", "HINCRBY $h $m $i", "HGETDEL $h FIELDS 1 $m",
    "SADD $e $m", "SADD $e $*", "SADD $e $v $v", "SREM $e $*", "SPOP $e", "SPOP $e $n", "SMOVE $e $e $m",
    "SUNIONSTORE $e $e $e", "SINTERSTORE $k $e $e",
    "ZADD $z $i $m", "ZADD $z $#", "ZADD $z GT $i $v", "ZINCRBY $z 0.25 $m", "ZREM $z $m $m", "ZPOPMIN $z $n", "ZPOPMAX $z",
    "ZREMRANGEBYRANK $z $n $n", "ZREMRANGEBYSCORE $z $i $i", "ZUNIONSTORE $z 2 $z $e", "ZRANGESTORE $z $z 0 $n",
    "DEL $k", "RENAME $l $l", "RENAME $s $s", "RENAME $k $k", "RENAMENX $k $k", "COPY $k $k REPLACE", "MOVE $k $d",
    "PEXPIRE $k $t", "PERSIST $k", "SELECT $d", "GET $s", "SINTER $e $e",
];

/// `$b` is a data block's length, and the block follows the line.
#[rustfmt::skip]
const TEXT: &[&str] = &[
    "set $s $n 0 $b", "add $s 0 $n $b", "append $s 0 0 $b", "prepend $s 0 0 $b", "incr $s $n", "touch $s $n", "delete $k",
    "gets $s $s", "gats $n $s", "ms $s $b c F$n", "ms $s $b MA", "ms $s $b E$o", "md $s I T$n", "md $s x", "ma $s N$n c",
    "mg $s c N$n", "mg $s T$n v", "alist_push $l $b", "alist_sized_insert $l $n $b", "alist_swap_and_push $l $b",
    "alist_expired_swap_and_sized_push $l $n 90 $b", "alist_shift $l", "alist_delete_at $l $n", "alist_update_at $l $n $b",
    "alist_clear $l", "map_set $h $m 0 $n $b", "map_delete $h $m", "map_clear $h", "mapcount_countup $c $n 3\r\na:2",
    "mapcount_countup $c 0 5\r\nb,c:3", "mapcount_update $c $n 0\r\n", "set_expt $k $n",
];

/// Runs each of its arguments as a command. It may be made to fail, or be undone, halfway.
const SCRIPT: &str = "for _, line in ipairs(ARGV) do local words = {} \
    for word in line:gmatch('%S+') do words[#words + 1] = word end redis.pcall(unpack(words)) end";

struct Writer {
    rng: Rng,
    resp: Client,
    text: Client,
    binary: Client,
}

impl Writer {
    fn new(server: &TestServer, rng: Rng) -> Self {
        Self { rng, resp: server.connect(), text: server.connect(), binary: server.connect() }
    }

    fn word(&mut self, kind: char) -> String {
        let rng = &mut self.rng;
        match kind {
            'k' => {
                let kind = char::from(*rng.choice(b"slhezc").unwrap());
                self.word(kind)
            }
            // A key that is long is kept apart from its item.
            's' | 'l' | 'h' | 'e' | 'z' | 'c' => format!("{kind}{}", ["0", "1", "2", &"3".repeat(300)][rng.usize(..4)]),
            'm' => format!("m{}", rng.u32(..300)),
            'v' => rng.alphabetic().to_string().repeat([1, 3, 20, 20, 300, 2500][rng.usize(..6)]),
            'V' => rng.alphabetic().to_string().repeat(rng.usize(3000..70_000)),
            '*' => (0..2 * rng.usize(1..40)).map(|_| self.word('m')).collect::<Vec<_>>().join(" "),
            '#' => (0..rng.usize(1..80)).map(|_| self.fill("$i $m")).collect::<Vec<_>>().join(" "),
            'n' => rng.u32(..9).to_string(),
            'i' => rng.i32(-20..20).to_string(),
            'o' => (rng.u32(..60_000) / [1, 12, 6000][rng.usize(..3)]).to_string(),
            't' => rng.u32(1..3000).to_string(),
            'd' => [0, 0, 1, 15][rng.usize(..4)].to_string(),
            _ => panic!("no word for {kind}"),
        }
    }

    fn fill(&mut self, template: &str) -> String {
        let (mut parts, mut block) = (template.split('$'), String::new());
        let mut line = parts.next().unwrap().to_owned();
        for part in parts {
            let word = match part.chars().next().unwrap() {
                'b' => {
                    block = format!("\r\n{}", self.word('v'));
                    (block.len() - 2).to_string()
                }
                kind => self.word(kind),
            };
            line.extend([&word, &part[1..]]);
        }
        line + &block
    }

    fn resp_line(&mut self) -> String {
        // Any command at all, so that one which is added later is tried too.
        let command = self.rng.choice(COMMANDS).unwrap();
        let is_fit = !["server", "connection", "scripting", "transactions", "pubsub", "cluster"]
            .contains(&command.group)
            && !command.name.starts_with('b')
            && !["wait", "delprefix"].contains(&command.name);
        if is_fit && self.rng.u32(..6) == 0 {
            let words = (1..command.arity.abs())
                .map(|at| if at == 1 { " $k" } else { [" $k", " $n", " $m"][self.rng.usize(..3)] });
            let template = command.name.replace('|', " ") + &words.collect::<String>();
            return self.fill(&template);
        }
        let template = self.rng.choice(RESP).unwrap();
        self.fill(template)
    }

    fn run_resp(&mut self) {
        let line = self.resp_line();
        self.resp.run(&line);
    }

    fn step(&mut self) {
        match self.rng.u32(..1000) {
            0..550 => self.run_resp(),
            550..620 => {
                let lines: Vec<_> = (0..self.rng.usize(1..8)).map(|_| self.resp_line()).collect();
                let lines = [&["MULTI".into()], &lines[..], &["EXEC".into()]].concat();
                lines.iter().for_each(|line| _ = self.resp.send(resp_command(&line.split(' ').collect::<Vec<_>>())));
                lines.iter().for_each(|_| _ = self.resp.resp());
            }
            620..690 => {
                let mut words = vec!["EVAL".to_owned(), SCRIPT.into(), "0".into()];
                words.extend((0..self.rng.usize(1..8)).map(|_| self.resp_line()));
                // One of our limits, which undoes the script.
                words.extend((self.rng.u32(..4) == 0).then(|| "SETRANGE huge 400000000 x".into()));
                self.resp.call(&words);
            }
            690..900 => {
                let template = self.rng.choice(TEXT).unwrap();
                let line = self.fill(template).replace(&"3".repeat(300), "3");
                self.text.send(line + "\r\nmn\r\n");
                while self.text.raw_line().trim_ascii_end() != b"MN" {}
            }
            900..940 => {
                let (key, value) = (format!("s{}", self.rng.u32(..3)), self.word('v'));
                let (opcode, extras, value): (u8, &[u8], &str) = match self.rng.u32(..5) {
                    0 => (0x01, &[0, 0, 0, 9, 0, 0, 0, 2], &value),
                    1 => (0x0e, &[], &value),
                    2 => (0x05, &[0, 0, 0, 0, 0, 0, 0, 3, 0, 0, 0, 0, 0, 0, 0, 5, 0, 0, 0, 0], ""),
                    3 => (0x1c, &[0, 0, 0, 1], ""),
                    _ => (0x04, &[], ""),
                };
                self.binary
                    .send(frame(opcode, extras, key.as_bytes(), value.as_bytes()))
                    .send(frame(NOOP, b"", b"", b""));
                while self.binary.response().opcode != NOOP {}
            }
            940..999 => {
                let (key, bytes) = (format!("ballast{}", self.rng.u32(..)), self.rng.usize(..200_000));
                self.resp.call(&["SETRANGE", &key, &bytes.to_string(), "x"]);
            }
            _ => match self.rng.u32(..4) {
                0 => _ = self.resp.run("FLUSHDB"),
                1 => _ = self.resp.run("DELPREFIX l"),
                2 => _ = self.text.ask("flush_all 1"),
                _ => _ = self.resp.call(&["EVAL", SCRIPT, "0", "SET s0 before", "FLUSHDB", "RPUSH l0 after"]),
            },
        }
    }
}

/// Passes connections on, and cuts one once it has carried a given number of bytes from the server.
struct Wire {
    address: SocketAddr,
    bytes_left: Arc<AtomicUsize>,
    is_stopping: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl Wire {
    fn to(server: SocketAddr) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let (bytes_left, is_stopping) = (Arc::new(AtomicUsize::new(usize::MAX)), Arc::new(AtomicBool::new(false)));
        let (address, left, stops) = (listener.local_addr().unwrap(), bytes_left.clone(), is_stopping.clone());
        let serve = move || {
            for client in listener.incoming().map(Result::unwrap).take_while(|_| !stops.load(Relaxed)) {
                let Ok(server) = TcpStream::connect(server) else { continue };
                [&client, &server].into_iter().for_each(|socket| socket.set_nodelay(true).unwrap());
                std::thread::scope(|scope| {
                    scope.spawn(|| {
                        _ = std::io::copy(&mut &client, &mut &server);
                        _ = server.shutdown(Shutdown::Both);
                    });
                    let mut bytes = vec![0; 64 << 10];
                    while let Ok(read @ 1..) = (&server).read(&mut bytes) {
                        let before = left
                            .fetch_update(Relaxed, Relaxed, |left| Some(left.checked_sub(read).unwrap_or(usize::MAX)));
                        let passed = read.min(before.unwrap());
                        if (&client).write_all(&bytes[..passed]).is_err() || passed < read {
                            break;
                        }
                    }
                    _ = client.shutdown(Shutdown::Both);
                });
            }
        };
        Self { address, bytes_left, is_stopping, thread: Some(std::thread::spawn(serve)) }
    }
}

/// The server or its client has gone first.
impl Drop for Wire {
    fn drop(&mut self) {
        self.is_stopping.store(true, Relaxed);
        _ = TcpStream::connect(self.address);
        self.thread.take().map(JoinHandle::join);
    }
}

struct Node {
    server: TestServer,
    wire: Wire,
}

impl Node {
    fn start(loops: usize) -> Self {
        let config = Config { loops, memory_limit: 8 << 20, replication_buffer: Some(2 << 20), ..test_config() };
        let running = Server::bind_with(config, Clock::manual(Now::at(START_MS))).and_then(Server::start).unwrap();
        let address = running.addresses().next().unwrap();
        Self { server: TestServer { address, running }, wire: Wire::to(address) }
    }

    fn follow(&self, primary: &Self) {
        assert_eq!(
            self.server.connect().run(&format!("REPLICAOF 127.0.0.1 {}", primary.wire.address.port())),
            Resp::ok()
        );
    }

    fn contents(&self) -> StoreContents {
        StoreContents::of(&self.server.running.instance().store)
    }

    #[track_caller]
    fn expect_equal_to(&self, primary: &Self, context: &str) {
        let position = |node: &Self| node.server.running.instance().store.feed().end();
        let mut client = self.server.connect();
        eventually(|| {
            if position(self) != position(primary) || !client.run("INFO replication").text().contains("link_status:up")
            {
                return false;
            }
            // The primary's upkeep may still be removing what has expired.
            let (ours, theirs) = (self.contents(), primary.contents());
            let difference = theirs.difference(&ours).filter(|_| ours.position == theirs.position);
            difference.inspect(|difference| panic!("{context}: {difference}"));
            ours.position == theirs.position
        });
    }
}

#[derive(Debug, Default)]
struct Coverage {
    evicted: usize,
    expired: usize,
    copies: usize,
    resumptions: usize,
}

fn run(seed: u64, coverage: &mut Coverage) {
    let mut rng = Rng::with_seed(seed);
    // The second follows the first, and the third the second.
    let mut nodes = [2, 3, 1].map(Node::start);
    for round in 0..12 {
        if round == 7 {
            assert_eq!(nodes[1].server.connect().run("REPLICAOF NO ONE"), Resp::ok());
            nodes.rotate_left(1);
            nodes[2].follow(&nodes[1]);
        }
        let [primary, replica, last] = &nodes;
        std::thread::scope(|scope| {
            for (node, steps) in [(primary, 200), (primary, 200), (last, if round > 1 { 20 } else { 0 })] {
                let mut writer = Writer::new(&node.server, rng.fork());
                // What is sent to a replica must change nothing.
                let step = move |_| if steps < 200 { writer.run_resp() } else { writer.step() };
                scope.spawn(move || (0..steps).for_each(step));
            }
            if round == 1 {
                replica.follow(primary);
                last.follow(replica);
            }
            let cut = rng.choice([primary, primary, replica]).unwrap();
            cut.wire.bytes_left.store(rng.usize(..400_000), Relaxed);
            if rng.u32(..4) == 0 {
                // As if the replica had been away for too long.
                primary.server.running.instance().store.feed().branch(None);
                primary.server.running.instance().store.feed().branch(None);
            }
            for _ in 0..20 {
                let ms = rng.u64(..100);
                nodes.iter().for_each(|node| node.server.running.instance().clock.advance(ms));
                std::thread::sleep(std::time::Duration::from_millis(2));
            }
        });
        if round >= 1 {
            replica.expect_equal_to(primary, &format!("seed {seed}, round {round}"));
            last.expect_equal_to(primary, &format!("seed {seed}, round {round}, at one remove"));
        }
    }
    // Whether those breaks could be resumed from was a matter of timing. The second of these can.
    let mut client = nodes[0].server.connect();
    nodes.iter().for_each(|node| node.wire.bytes_left.store(usize::MAX, Relaxed));
    let [_, resumed] = ["first ", "second "].map(|prefix| {
        let resumptions = client.info("sync_partial_ok");
        let syncs = resumptions + client.info("sync_full");
        assert!(matches!(client.run("CLIENT KILL TYPE replica"), Resp::Int(_)));
        client.fill(prefix, 100, 10);
        eventually(|| client.info("sync_partial_ok") + client.info("sync_full") > syncs);
        nodes[1].expect_equal_to(&nodes[0], &format!("seed {seed}, after a short break"));
        client.info("sync_partial_ok") > resumptions
    });
    assert!(resumed, "seed {seed}");
    for node in &nodes {
        let info = node.server.connect().run("INFO");
        coverage.evicted += info.field::<usize>("evicted_keys");
        coverage.expired += info.field::<usize>("expired_keys");
        coverage.copies += info.field::<usize>("sync_full");
        coverage.resumptions += info.field::<usize>("sync_partial_ok");
    }
    // A wire ends once its connections have.
    nodes.iter().for_each(|node| _ = node.server.connect().run("REPLICAOF NO ONE"));
}

#[test]
fn a_replica_equals_its_primary_after_random_commands() {
    let seeds = std::env::var("OSTIA_REPLICATION_SEEDS").map_or(2, |count| count.parse().unwrap());
    let mut coverage = Coverage::default();
    (0..seeds).for_each(|seed| run(seed, &mut coverage));
    println!("{coverage:?}");
    let Coverage { evicted, expired, copies, resumptions } = coverage;
    assert!(
        evicted.min(expired).min(copies).min(resumptions) > 0,
        "the workload no longer reaches every case: {coverage:?}"
    );
}
