//! What a bystander feels during the server's heaviest upkeep, what an idle connection costs, and how long
//! a warm restart takes, beside Valkey's if `valkey-server` is on `PATH`.
//!
//! `cargo bench --bench pauses -- [CASE...]`. The times are wall-clock, so run it on a quiet machine.

#[allow(dead_code)]
#[path = "../tests/wire/support"]
mod support {
    pub mod client;
    pub mod program;

    pub use client::Client;
}

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use rustix::process::{Resource, Rlimit, Signal, getrlimit, setrlimit};
use support::Client;
use support::client::{Resp, resp_command};
use support::program::{Program, eventually, ostia};

const MILLION: usize = 1_000_000;
/// Keys in one round trip.
const BATCH: usize = 1000;

fn start(flags: &[&str]) -> Program {
    Program::start(ostia(&["-t", "1", "-m", "2048"]).args(flags))
}

fn key(number: usize) -> String {
    format!("key:{number:016}")
}

fn value(number: usize) -> String {
    format!("{number:032}")
}

/// Sets 20 B keys to 32 B values, with SET's `options`.
fn fill(client: &mut Client, numbers: Range<usize>, options: &[&str]) {
    let words = 3 + options.len();
    let tail: String = options.iter().map(|word| format!("${}\r\n{word}\r\n", word.len())).collect();
    let set = |number| format!("*{words}\r\n$3\r\nSET\r\n$20\r\n{}\r\n$32\r\n{}\r\n{tail}", key(number), value(number));
    for first in numbers.step_by(BATCH) {
        client.send((first..first + BATCH).map(set).collect::<String>()).expect("+OK\r\n".repeat(BATCH));
    }
}

/// Runs `work` while a bystander sends a get every 200 µs, and prints what it and the server saw.
fn observe(name: &str, server: &Program, work: impl FnOnce()) {
    let (mut bystander, done) = (server.connect(), AtomicBool::new(false));
    assert_eq!(bystander.ask("stats reset"), "RESET");
    let began = Instant::now();
    let mut waits = thread::scope(|scope| {
        let watcher = scope.spawn(|| {
            let mut waits = Vec::new();
            loop {
                let sent = Instant::now();
                assert_eq!(bystander.ask("get bystander"), "END");
                waits.push(sent.elapsed());
                // The time limit ends the run if `work` panics.
                if done.load(Relaxed) || began.elapsed() > Duration::from_secs(120) {
                    return waits;
                }
                sleep(Duration::from_micros(200));
            }
        });
        work();
        done.store(true, Relaxed);
        watcher.join().expect("the bystander is answered")
    });
    waits.sort();
    let (took, p99, longest) = (began.elapsed(), waits[waits.len() * 99 / 100], waits[waits.len() - 1]);
    let [upkeep, turn] = ["longest_upkeep_us", "longest_turn_us"].map(|name| bystander.stat(name));
    println!(
        "{name}: {took:.2?}; longest upkeep {upkeep} µs, turn {turn} µs; bystander p99 {p99:.2?}, max {longest:.2?} of {}",
        waits.len()
    );
}

/// Waits until the server's background work is over.
fn await_rest(client: &mut Client) {
    let mut cpu_seconds = || {
        let lines = client.send("stats\r\n").lines_until("END");
        let times = lines.iter().filter_map(|line| line.strip_prefix("STAT rusage_")?.split(' ').nth(1));
        times.map(|time| time.parse::<f64>().expect("seconds")).sum::<f64>()
    };
    eventually(|| {
        let before = cpu_seconds();
        sleep(Duration::from_millis(200));
        cpu_seconds() - before < 0.03
    });
}

fn flush(name: &str, other_database_in_use: bool) {
    let server = start(&[]);
    let mut client = server.connect();
    if other_database_in_use {
        let mut other = server.connect();
        assert_eq!(other.call(&["SELECT", "1"]), Resp::ok());
        fill(&mut other, 0..BATCH, &[]);
    }
    observe("growth to 10M keys", &server, || fill(&mut client, 0..10 * MILLION, &[]));
    observe(name, &server, || {
        assert_eq!(client.call(&["FLUSHDB"]), Resp::ok());
        await_rest(&mut server.connect());
    });
}

fn expiry() {
    let server = start(&[]);
    let (mut client, mut operator) = (server.connect(), server.connect());
    let deadline = SystemTime::now() + Duration::from_secs(3);
    let deadline_ms = deadline.duration_since(SystemTime::UNIX_EPOCH).expect("it is after 1970").as_millis();
    fill(&mut client, 0..MILLION, &["PXAT", &deadline_ms.to_string()]);
    sleep(deadline.duration_since(SystemTime::now()).expect("the keys are stored before they expire"));
    observe("1M keys expiring, until none is counted", &server, || {
        eventually(|| operator.stat("curr_items") == 0 && client.call(&["DBSIZE"]) == Resp::Int(0));
    });
}

fn collections() {
    let server = start(&["-I", "512m"]);
    let mut client = server.connect();
    for command in ["RPUSH", "HSET"] {
        for first in (0..2 * MILLION).step_by(BATCH) {
            let elements = (first..first + BATCH).flat_map(|number| [key(number), value(number)]);
            let words: Vec<_> = [command.into(), "huge".into()].into_iter().chain(elements).collect();
            assert!(matches!(client.call(&words), Resp::Int(_)));
        }
        observe(&format!("deleting what {command} made of 4M strings"), &server, || {
            assert_eq!(client.call(&["DEL", "huge"]), Resp::Int(1));
            await_rest(&mut server.connect());
        });
    }
}

fn lower_limit() {
    let server = start(&[]);
    fill(&mut server.connect(), 0..5 * MILLION, &[]);
    let mut client = server.connect();
    observe("5M keys, limit lowered to 64 MiB", &server, || {
        assert_eq!(client.ask("cache_memlimit 64"), "OK");
        await_rest(&mut client);
    });
    println!("  {} items and {} MiB resident after", client.stat("curr_items"), server.memory_bytes("VmRSS") >> 20);
}

fn neighbour() {
    const ROUNDS: usize = 500;
    let server = start(&[]);
    fill(&mut server.connect(), 0..MILLION, &[]);
    let client = server.connect();
    let gets: Vec<u8> = (0..MILLION).step_by(50).flat_map(|number| resp_command(&["GET", &key(number)])).collect();
    observe("a neighbour's pipeline of 10M gets", &server, || {
        thread::scope(|scope| {
            scope.spawn(|| std::io::copy(&mut client.stream(), &mut std::io::sink()).expect("replies"));
            (0..ROUNDS).for_each(|_| std::io::Write::write_all(&mut client.stream(), &gets).expect("requests"));
            client.stream().shutdown(std::net::Shutdown::Write).expect("shutdown");
        });
    });
}

fn idle_connections() {
    const CONNECTIONS: usize = 10_000;
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("the file limit");
    let server = start(&["-c", "11000"]);
    let used_once = || {
        let mut client = server.connect();
        assert_eq!(client.ask("get key"), "END");
        client
    };
    let _first = used_once();
    let before = server.memory_bytes("VmRSS");
    let _idle: Vec<_> = (0..CONNECTIONS).map(|_| used_once()).collect();
    println!("idle connections: {} resident bytes each", (server.memory_bytes("VmRSS") - before) / CONNECTIONS);
}

const RESTART_ITEMS: usize = 5 * MILLION;

fn restart() {
    let folder = tempfile::tempdir().expect("a folder");
    let file = folder.path().join("snapshot");
    let flags = ["-e", file.to_str().expect("the path is text")];
    let mut server = start(&flags);
    fill(&mut server.connect(), 0..RESTART_ITEMS, &[]);
    let began = Instant::now();
    server.signal(Signal::TERM);
    assert!(server.finish().0.success());
    let (saved, began) = (began.elapsed(), Instant::now());
    let server = start(&flags);
    let mut client = server.connect();
    assert_eq!(client.call(&["DBSIZE"]), Resp::Int(RESTART_ITEMS as i64));
    let loaded = began.elapsed();
    for first in (0..RESTART_ITEMS).step_by(BATCH) {
        let words: Vec<_> = ["MGET".into()].into_iter().chain((first..first + BATCH).map(key)).collect();
        let values: String = (first..first + BATCH).map(|number| format!("$32\r\n{}\r\n", value(number))).collect();
        client.send(resp_command(&words)).expect(format!("*{BATCH}\r\n{values}"));
    }
    println!("restart of 5M items, all checked: save and exit {saved:.2?}, start {loaded:.2?}");
}

/// Killed when dropped.
struct Valkey(std::process::Child);

impl Drop for Valkey {
    fn drop(&mut self) {
        // It may have ended already.
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn valkey_restart() {
    let folder = tempfile::tempdir().expect("a folder");
    let address: SocketAddr = TcpListener::bind("127.0.0.1:0").and_then(|port| port.local_addr()).expect("a port");
    let mut command = Command::new("valkey-server");
    command.args(["--bind", "127.0.0.1", "--port", &address.port().to_string(), "--save", "", "--dir"]);
    command.arg(folder.path()).stdout(Stdio::null());
    let connect = || {
        eventually(|| TcpStream::connect(address).is_ok());
        Client::connect(address)
    };
    let server = match command.spawn() {
        Ok(child) => Valkey(child),
        Err(error) => return println!("Valkey's restart is not measured: cannot run valkey-server: {error}"),
    };
    let mut client = connect();
    fill(&mut client, 0..RESTART_ITEMS, &[]);
    let began = Instant::now();
    assert_eq!(client.call(&["SAVE"]), Resp::ok());
    let saved = began.elapsed();
    drop(server);
    let began = Instant::now();
    let _server = Valkey(command.spawn().expect("it ran before"));
    let mut client = connect();
    eventually(|| client.call(&["DBSIZE"]) == Resp::Int(RESTART_ITEMS as i64));
    println!("Valkey's restart of 5M items: SAVE {saved:.2?}, start {:.2?}", began.elapsed());
}

const CASES: &[(&str, fn())] = &[
    ("flush", || flush("flush of 10M keys", false)),
    ("flush-one-database", || flush("flush of 10M keys beside another database", true)),
    ("expiry", expiry),
    ("collections", collections),
    ("lower-limit", lower_limit),
    ("neighbour", neighbour),
    ("idle", idle_connections),
    ("restart", restart),
    ("valkey-restart", valkey_restart),
];

fn main() {
    // Cargo passes `--bench`.
    let mut chosen: Vec<_> = std::env::args().skip(1).filter(|argument| !argument.starts_with("--")).collect();
    let names: Vec<_> = CASES.iter().map(|(name, _)| name.to_string()).collect();
    if chosen.is_empty() {
        chosen.clone_from(&names);
    }
    for name in chosen {
        let case = CASES.iter().find(|(known, _)| *known == name);
        case.unwrap_or_else(|| panic!("no case is called {name:?}; there are {names:?}")).1();
    }
}
