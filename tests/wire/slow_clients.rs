//! Clients that are slow or send a great deal, but do nothing wrong, are served whole.
//!
//! The server's clock moves only when a test moves it, so a pause of many seconds takes none, and a busy machine
//! cannot make a client look stalled.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::ops::Deref;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use ostia::clock::{Clock, Now};
use ostia::config::Config;
use ostia::instance::{Counter, default_budget};
use ostia::mailbox::{Barrier, LoopMessage, Mailbox, WakeHandle};
use ostia::server::Server;
use socket2::{Domain, SockRef, Socket, Type};

use crate::misbehaving::room_for_sockets;
use crate::support::client::{PATIENCE, Resp, resp_command};
use crate::support::frames::{SET, frame};
use crate::support::program::{Program, eventually, ostia};
use crate::support::{Client, TestServer, test_config};

pub const MB: usize = 1_000_000;
const NO_MEMORY: &str = "-ERR request exceeds the memory budget for connections\r\n";

pub struct Timed(TestServer);

impl Deref for Timed {
    type Target = TestServer;

    fn deref(&self) -> &TestServer {
        &self.0
    }
}

impl Timed {
    /// With the budget that `-m 64` has by default on a machine of 4 GiB.
    pub fn start() -> Self {
        Self::with_budget(default_budget(4 << 30, 64 << 20, 16 << 20) >> 20)
    }

    pub fn with_budget(mebibytes: usize) -> Self {
        let config = Config { connection_memory: Some(mebibytes << 20), ..test_config() };
        let running = Server::bind_with(config, Clock::manual(Now::at(1_000_000))).and_then(Server::start).unwrap();
        let address = running.addresses().next().unwrap();
        Self(TestServer { address, running })
    }

    /// Moves the time on, and returns once every loop has looked at its connections.
    pub fn pass(&self, ms: u64) {
        let instance = self.running.instance();
        instance.clock.advance(ms);
        // A turn that was under way may have read the clock before, and the look comes at the end of the next.
        for _ in 0..3 {
            for state in &instance.loops {
                let echo = Arc::new(Mailbox::default());
                let barrier = Barrier(WakeHandle { mailbox: Arc::clone(&echo), connection: Default::default() });
                state.mailbox.send(LoopMessage::Barrier(barrier.into()));
                while echo.take().is_empty() {
                    thread::sleep(Duration::from_micros(100));
                }
            }
        }
    }

    pub fn pass_until(&self, condition: impl Fn() -> bool) {
        eventually(|| {
            self.pass(100);
            condition()
        });
    }

    fn count(&self, counter: Counter) -> u64 {
        self.running.instance().totals()[counter]
    }

    /// Refusals and closes.
    pub fn losses(&self) -> (u64, u64) {
        (self.count(Counter::BudgetRefusals), self.count(Counter::BudgetCloses))
    }

    pub fn store(&self, key: &str, len: usize) -> Vec<u8> {
        let value: Vec<u8> = (0..len).map(|at| (at % 251) as u8).collect();
        assert_eq!(self.connect().call(&[b"SET", key.as_bytes(), &value]), Resp::ok());
        value
    }

    /// Stores a list whose reply has to be built whole, and returns that reply.
    fn store_list(&self, key: &str, len: usize) -> Vec<u8> {
        let elements = vec!["e".repeat(1000); len / 1000];
        let push = [&["RPUSH".to_owned(), key.to_owned()], &elements[..]].concat();
        assert_eq!(self.connect().call(&push), Resp::Int(elements.len() as i64));
        resp_command(&elements)
    }

    pub fn reader(&self, request: &[u8]) -> TcpStream {
        reader(self.address, request)
    }

    /// Clients that have each sent `start`, which the server has read.
    fn senders(&self, count: usize, start: &[u8]) -> Vec<Client> {
        let before = self.count(Counter::BytesRead);
        let mut clients: Vec<Client> = (0..count).map(|_| self.connect()).collect();
        clients.iter_mut().for_each(|client| _ = client.send(start));
        eventually(|| self.count(Counter::BytesRead) - before == (count * start.len()) as u64);
        clients
    }
}

/// A client with a socket buffer of 64 kB, once the reply to `request` has begun.
pub fn reader(address: SocketAddr, request: &[u8]) -> TcpStream {
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.set_recv_buffer_size(64_000).and_then(|()| socket.connect(&address.into())).unwrap();
    let mut stream = TcpStream::from(socket);
    stream.set_read_timeout(Some(PATIENCE)).and_then(|()| stream.write_all(request)).unwrap();
    stream.peek(&mut [0]).unwrap();
    stream
}

pub fn bulk(value: &[u8]) -> Vec<u8> {
    [format!("${}\r\n", value.len()).as_bytes(), value, b"\r\n"].concat()
}

fn set_request(len: usize) -> Vec<u8> {
    resp_command(&[&b"SET"[..], b"upload", &vec![b'u'; len]])
}

#[track_caller]
pub fn read_exactly(mut stream: &TcpStream, expected: &[u8]) {
    let mut got = vec![0; expected.len()];
    stream.read_exact(&mut got).expect("the reply goes on");
    assert!(got == expected, "the reply is wrong");
}

#[test]
fn steady_readers_get_all_of_a_large_value() {
    let _turn = room_for_sockets();
    // Clients, the value's size, and what each reads in a second.
    for (clients, len, rate) in [(6, 12 * MB, 3 * MB), (300, MB, 250_000), (1, MB, 10_000)] {
        let server = Timed::start();
        let reply = bulk(&server.store("k", len));
        let readers: Vec<_> = (0..clients).map(|_| server.reader(b"GET k\r\n")).collect();
        for piece in reply.chunks(rate) {
            server.pass(1000);
            readers.iter().for_each(|reader| read_exactly(reader, piece));
        }
        assert_eq!(server.losses(), (0, 0), "{clients} clients");
    }
}

#[test]
fn uploads_may_pause_midway() {
    let text = [&b"set k 0 0 1000000\r\n"[..], &[b'v'; MB], b"\r\n"].concat();
    for (request, reply, pause_ms) in [(text, "STORED\r\n", 400), (set_request(MB), "+OK\r\n", 10_000)] {
        let server = Timed::start();
        let (start, rest) = request.split_at(MB / 2);
        let clients = server.senders(50, start);
        (0..4).for_each(|_| server.pass(pause_ms / 4));
        clients.into_iter().for_each(|mut client| _ = client.send(rest).expect(reply));
    }
}

#[test]
fn a_large_reply_of_many_values_waits_for_a_reader_that_pauses() {
    for (clients, values, pause_ms) in [(8, 10, 400), (4, 20, 0), (1, 20, 10_000)] {
        let server = Timed::start();
        let reply = resp_command(&vec![server.store("k", MB); values]);
        let request = format!("MGET{}\r\n", " k".repeat(values));
        let readers: Vec<_> = (0..clients).map(|_| server.reader(request.as_bytes())).collect();
        (0..4).for_each(|_| server.pass(pause_ms / 4));
        readers.iter().for_each(|reader| read_exactly(reader, &reply));
    }
}

#[test]
fn small_replies_do_not_wait_behind_uploads() {
    for server in [Timed::start(), Timed::with_budget(8)] {
        let (mut redis, mut text) = (server.connect(), server.connect());
        server.store("large", MB);
        redis.call(&["HSET", "hash", "small", "twenty bytes of data", "large", &"v".repeat(MB)]);
        redis.call(&["RPUSH", "list", "head", &"v".repeat(MB)]);
        let uploads: Vec<_> = (0..100).map(|_| server.connect()).collect();
        let request = set_request(MB);
        uploads.iter().for_each(|upload| upload.stream().write_all(&request[..20_000]).unwrap());
        let is_roomy = server.running.instance().connection_budget() > 200 * MB;
        eventually(|| is_roomy || server.count(Counter::BudgetPauses) > 0);

        // No time passes, so a request that waited would never be answered.
        assert_eq!(redis.eval("return 1", &["large", "hash"]), Resp::Int(1));
        assert_eq!(redis.run("HGET hash small"), Resp::bulk("twenty bytes of data"));
        assert_eq!(redis.transaction(&["STRLEN large"]), Resp::Array(vec![Resp::Int(MB as i64)]));
        text.send("mg large s\r\ntouch large 0\r\nalist_at list 0\r\nset large 0 0 1\r\nv\r\n");
        text.expect("HD s1000000\r\nTOUCHED\r\nVALUE list 0 4\r\nhead\r\nEND\r\nSTORED\r\n");
        assert_eq!(redis.run("SET k v"), Resp::ok());
        redis.send("GET k\r\n".repeat(20_000)).expect("$1\r\nv\r\n".repeat(20_000));

        thread::scope(|scope| {
            for mut upload in uploads {
                let rest = &request[20_000..];
                scope.spawn(move || _ = upload.send(rest).expect("+OK\r\n"));
            }
        });
        assert_eq!(server.losses(), (0, 0));
    }
}

#[test]
fn a_new_client_writes_at_once_beside_a_thousand_stalled_uploads() {
    let _turn = room_for_sockets();
    let server = Timed::start();
    let _stalled = server.senders(1000, &[b"PING\r\n", &set_request(MB)[..100_000]].concat());
    server.connect().send(set_request(100_000)).expect("+OK\r\n");
    assert_eq!(server.losses(), (0, 0));
}

#[test]
fn in_a_full_budget_a_new_client_writes_within_two_seconds() {
    let _turn = room_for_sockets();
    let server = Timed::with_budget(40);
    let mut stalled: Vec<_> = (0..1000).map(|_| server.connect()).collect();
    let start = &set_request(150_000)[..20_000];
    stalled.iter_mut().for_each(|client| _ = client.send(start));
    let mut newcomer = server.connect();
    eventually(|| server.running.instance().connections() == 1001);
    SockRef::from(newcomer.stream()).set_send_buffer_size(200_000).unwrap();
    newcomer.send(set_request(100_000));
    (0..10).for_each(|_| server.pass(0));
    assert!(server.count(Counter::BudgetPauses) > 400, "the budget is full");
    (0..19).for_each(|_| server.pass(100));
    newcomer.expect("+OK\r\n");
}

#[test]
fn transactions_that_together_exceed_the_budget_take_turns() {
    let sets = resp_command(&["SET", "key:000001", &"v".repeat(90)]).repeat(10_000);
    let request = [b"MULTI\r\n", &sets[..], b"EXEC\r\n"].concat();
    let reply = format!("+OK\r\n{}*10000\r\n{}", "+QUEUED\r\n".repeat(10_000), "+OK\r\n".repeat(10_000));
    for server in [Timed::start(), Timed::with_budget(16)] {
        thread::scope(|scope| {
            for mut client in [(); 50].map(|()| server.connect()) {
                let (request, reply) = (&request, &reply);
                scope.spawn(move || _ = client.send(request).expect(reply));
            }
        });
        assert_eq!(server.losses(), (0, 0));
    }
}

#[test]
fn a_pipeline_of_any_size_may_be_written_before_any_reply_is_read() {
    let key = "k".repeat(10_000);
    let request = resp_command(&["GET", &key]).repeat(100);
    for (clients, megabytes) in [(1, 500), (2, 28)] {
        let server = Timed::start();
        let reply = bulk(&server.store(&key, 5000)).repeat(100);
        let mut clients: Vec<_> = (0..clients).map(|_| server.connect()).collect();
        clients.iter_mut().for_each(|client| (0..megabytes).for_each(|_| _ = client.send(&request)));
        server.pass(10_000);
        clients.iter().for_each(|client| (0..megabytes).for_each(|_| read_exactly(client.stream(), &reply)));
    }
}

#[test]
fn a_transaction_may_be_half_of_the_memory_limit_and_a_request_may_name_millions_of_keys() {
    let server = Timed::start();
    let mut client = server.connect();
    let value = "v".repeat(10_000);
    client.send("MULTI\r\n");
    (0..3000).for_each(|key| _ = client.send(resp_command(&["SET", &key.to_string(), &value])));
    client.send("EXEC\r\n").expect(format!("+OK\r\n{}*3000\r\n{}", "+QUEUED\r\n".repeat(3000), "+OK\r\n".repeat(3000)));
    let words: Vec<_> = ["DEL".to_owned()].into_iter().chain((0..1_100_000).map(|key| key.to_string())).collect();
    assert_eq!(client.call(&words), Resp::Int(3000));
}

#[test]
fn only_a_request_that_has_waited_costs_a_connection_and_a_steady_reader_is_not_the_one() {
    let server = Timed::with_budget(40);
    let reply = server.store_list("list", 15 * MB);
    let [steady, stalled] = [(); 2].map(|()| server.reader(b"LRANGE list 0 -1\r\n"));
    server.pass(20_000);
    assert_eq!(server.losses(), (0, 0));

    let mut waiting = server.connect();
    waiting.send("LRANGE list 0 -1\r\n");
    eventually(|| server.count(Counter::BudgetPauses) > 0);
    // Too little to let the server write again, so only the socket's queue shows it.
    let mut pieces = reply.chunks(150_000);
    let mut waited_ms = 0;
    while server.losses() == (0, 0) {
        read_exactly(&steady, pieces.next().expect("the stalled one is closed before the steady one ends"));
        server.pass(400);
        waited_ms += 400;
    }
    assert!(waited_ms >= 1000, "it was closed after {waited_ms} ms");
    read_exactly(waiting.stream(), &reply);
    pieces.for_each(|piece| read_exactly(&steady, piece));
    assert_eq!(server.losses(), (0, 1));
    assert!(std::io::copy(&mut &stalled, &mut std::io::sink()).is_ok_and(|len| len < reply.len() as u64));
}

#[test]
fn every_protocol_s_large_reply_waits_for_room() {
    let value = "v".repeat(900_000);
    let cases = [
        ("GET k\r\n", format!("$900000\r\n{value}\r\n")),
        ("GETDEL k\r\n", format!("$900000\r\n{value}\r\n")),
        ("get k\r\n", format!("VALUE k 0 900000\r\n{value}\r\nEND\r\n")),
        ("mg k v\r\n", format!("VA 900000\r\n{value}\r\n")),
        ("alist_pop list\r\n", format!("VALUE list 0 900000\r\n{value}\r\nEND\r\n")),
        ("LPOP list\r\n", format!("$900000\r\n{value}\r\n")),
        ("*2\r\n$3\r\nGET\r\n$1\r\nk\r\n", format!("$900000\r\n{value}\r\n")),
        ("MGET k none\r\n", format!("*2\r\n$900000\r\n{value}\r\n$-1\r\n")),
        ("LINDEX list 0\r\n", format!("$900000\r\n{value}\r\n")),
        ("alist_first list\r\n", format!("VALUE list 0 900000\r\n{value}\r\nEND\r\n")),
    ];
    for (request, reply) in cases {
        let server = Timed::with_budget(8);
        server.connect().send(resp_command(&["SET", "k", &value])).expect("+OK\r\n");
        server.connect().send(resp_command(&["RPUSH", "list", &value])).expect(":1\r\n");
        let upload = set_request(8 * MB);
        let mut hog = server.senders(1, &upload[..MB]).remove(0);
        server.pass(100);
        let mut client = server.connect();
        client.send(request);
        // A reply that needs no buffer need not wait.
        client.stream().set_nonblocking(true).unwrap();
        eventually(|| server.count(Counter::BudgetPauses) > 0 || client.stream().peek(&mut [0]).is_ok());
        client.stream().set_nonblocking(false).unwrap();
        assert!(server.running.instance().connection_memory() <= 8 << 20, "{request}");
        hog.send(&upload[MB..]).expect("+OK\r\n");
        client.expect(reply);
        let reads = [Counter::GetHits, Counter::GetMisses].map(|counter| server.count(counter));
        let expected =
            if request.to_lowercase().contains("pop") { [0, 0] } else { [1, request.contains("none").into()] };
        assert_eq!(reads, expected, "{request}");
    }
}

#[test]
fn a_stalled_request_or_transaction_gets_an_error_and_its_connection_goes_on() {
    let upload = set_request(6 * MB);
    let transaction = [b"MULTI\r\n", &set_request(10_000).repeat(500)[..]].concat();
    let aborted = "-EXECABORT Transaction discarded because of: it exceeds the memory budget for connections\r\n";
    let cases: [(&[u8], &[u8], String); 2] = [
        (&upload[..MB], &upload[MB..], NO_MEMORY.into()),
        (&transaction, b"EXEC\r\n", format!("+OK\r\n{}{aborted}", "+QUEUED\r\n".repeat(500))),
    ];
    for (start, rest, reply) in cases {
        let server = Timed::with_budget(8);
        let mut stalled = server.senders(1, start).remove(0);
        server.pass(100);
        thread::scope(|scope| {
            let other = scope.spawn(|| server.store("other", 5 * MB));
            server.pass_until(|| other.is_finished());
        });
        stalled.send(rest).send("EXISTS upload\r\n").expect(reply).expect(":0\r\n");
        assert_eq!(server.losses(), (1, 0));
    }
}

#[test]
fn a_stalled_connection_whose_buffer_is_mostly_empty_loses_only_that() {
    let server = Timed::with_budget(8);
    let stalled = server.senders(40, b"set k 0 0 2\r\nv");
    server.pass(100);
    thread::scope(|scope| {
        let other = scope.spawn(|| server.store("other", 7 * MB));
        server.pass_until(|| other.is_finished());
    });
    stalled.into_iter().for_each(|mut client| _ = client.send("v\r\n").expect("STORED\r\n"));
    assert!(server.count(Counter::BudgetPauses) > 0);
}

#[test]
fn a_stalled_reader_of_a_shared_string_is_closed_for_a_request_that_waits() {
    let server = Timed::with_budget(18);
    server.connect().run("SETRANGE k 16000000 x");
    let _reader = server.reader(b"GET k\r\n");
    assert_eq!(server.connect().run("DEL k"), Resp::Int(1));
    (0..4).for_each(|_| server.pass(5000));
    assert_eq!(server.losses(), (0, 0));
    thread::scope(|scope| {
        let upload = scope.spawn(|| server.store("other", 16 * MB));
        server.pass_until(|| upload.is_finished());
    });
    assert_eq!(server.losses(), (0, 1));
}

#[test]
fn an_upload_that_can_never_fit_is_refused_at_once() {
    let server = Timed::with_budget(1);
    let value = vec![b'v'; 1 << 20];
    server.connect().send(set_request(2 * MB)).send("PING\r\n").expect(NO_MEMORY).expect("+PONG\r\n");
    let mut text = server.connect();
    text.send("set k 0 0 1048576\r\n").send(&value).expect("SERVER_ERROR out of memory reading request\r\n");
    text.expect_closed();
    let mut binary = server.connect();
    let response = binary.send(frame(SET, &[0; 8], b"k", &value)).bytes(24 + "Out of memory".len());
    assert_eq!((&response[..2], &response[6..8]), (&[0x81, SET][..], &[0, 0x82][..]));
    binary.expect_closed();
    assert_eq!(server.losses(), (3, 0));
}

#[test]
fn a_transaction_that_outgrows_the_budget_ends_in_an_error() {
    let server = Timed::with_budget(8);
    let half = set_request(10_000).repeat(500);
    let mut client = server.connect();
    thread::scope(|scope| {
        let sending = scope.spawn(|| _ = client.send("MULTI\r\n").send(&half).send(&half).send("EXEC\r\nPING\r\n"));
        server.pass_until(|| sending.is_finished() && server.losses().0 > 0);
    });
    let replies = client.lines_until("+PONG");
    assert_eq!(replies.len(), 1002);
    assert!(replies[1001].contains("EXECABORT") && replies[1001].contains("memory budget"), "{}", replies[1001]);
}

#[test]
fn a_pipeline_beyond_the_budget_gets_its_first_replies_and_then_an_error() {
    let server = Timed::with_budget(8);
    let key = "k".repeat(10_000);
    let value = server.store(&key, 20_000);
    let mut client = server.connect();
    thread::scope(|scope| {
        let sending = scope.spawn(|| _ = client.send(resp_command(&["GET", &key]).repeat(10_000)));
        eventually(|| {
            server.pass(5000);
            sending.is_finished()
        });
    });
    let last = std::iter::repeat_with(|| client.resp()).find(|reply| *reply != Resp::bulk(&value));
    assert_eq!(last, Some(Resp::Error(NO_MEMORY[1..].trim_end().into())));
    client.expect_closed();
    assert_eq!(server.losses(), (1, 0));
}

#[test]
fn a_replica_warns_if_only_replication_takes_it_past_the_memory_allowed() {
    // Of 1,024 MiB, -m and the budget take 960. Replication takes 122 more.
    let limited = "ulimit -d 1048576 && exec \"$0\" -p 0 -t 1 -m 640 --connection-memory 320 \"$@\"";
    let primary = Program::start(&mut ostia(&[]));
    let address = primary.addresses()[0].to_string();
    for (flags, warns) in [(&[][..], false), (&["--replica-of", &address][..], true)] {
        let mut command = std::process::Command::new("sh");
        let server = Program::start(command.args(["-c", limited, env!("CARGO_BIN_EXE_ostia")]).args(flags));
        assert_eq!(server.start_up.contains("lower -m"), warns, "{flags:?}: {}", server.start_up);
    }
}

#[test]
fn the_log_gives_the_most_memory_and_names_a_refused_peer_and_the_cure_but_not_each_time() {
    let server = Program::start(&mut ostia(&["--connection-memory", "2"]));
    // Replication adds a buffer of 16 MiB, and a replica's 10 MiB above -m.
    let sums = "2 MiB for connections, 91 MiB in all, or 117 MiB with replication";
    assert!(server.start_up.contains(sums), "{}", server.start_up);
    let mut client = server.connect();
    (0..50).for_each(|_| _ = client.send(set_request(3 * MB)).expect(NO_MEMORY));
    assert_eq!(server.connect().stat("conn_budget_refusals"), 50);
    let log = server.stop();
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("warning")).collect();
    assert!((1..25).contains(&warnings.len()), "{log}");
    let peer = client.stream().local_addr().unwrap().to_string();
    assert!(warnings[0].contains(&peer) && warnings[0].contains("raise --connection-memory"), "{log}");
}

#[test]
fn steady_uploads_that_fill_the_budget_do_not_hold_up_a_modest_write() {
    let server = Timed::with_budget(40);
    let start = |len: usize| server.senders(1, &set_request(len)[..100_000]);
    let _uploads = [16 * MB, 16 * MB, 9_900_000].map(start);
    eventually(|| server.running.instance().connection_memory() > (40 << 20) - 100_000);
    // The clock stands still, so nobody has stalled.
    server.connect().send(set_request(100_000)).expect("+OK\r\n");
    assert_eq!(server.losses(), (0, 0));
}
