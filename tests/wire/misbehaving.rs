//! Whatever other clients do, memory stays bounded and a bystander gets right answers.
//!
//! Each case runs the real binary, with a full cache of 64 MiB and 40 MiB for connections. `--nocapture` shows the figures.

use std::io::{ErrorKind, Write};
use std::net::{SocketAddr, TcpStream};
use std::process::Command;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use ostia::instance::{available_memory_under, default_budget};
use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit, setrlimit};

use crate::support::Client;
use crate::support::client::{Resp, resp_command};
use crate::support::frames::{GET, SET, frame};
use crate::support::program::{Program, eventually, ostia};

const MAX_RESIDENT_BYTES: usize = 160 << 20;
const LARGE_BYTES: usize = 500_000;

/// These tests use many sockets, so they take turns.
pub fn room_for_sockets() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let maximum = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).expect("the soft limit can be raised");
    TURN.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Opens connections and sends `bytes` down each, for as long as the server takes them. Nothing is ever read.
fn send_without_reading(address: SocketAddr, connections: usize, bytes: &[u8]) -> Vec<TcpStream> {
    let sockets: Vec<TcpStream> = (0..connections).map(|_| TcpStream::connect(address).unwrap()).collect();
    sockets.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    let mut unsent: Vec<(&TcpStream, &[u8])> = sockets.iter().map(|socket| (socket, bytes)).collect();
    let mut last_progress = Instant::now();
    while !unsent.is_empty() && last_progress.elapsed() < Duration::from_millis(500) {
        unsent.retain_mut(|(socket, rest)| match socket.write(rest) {
            Ok(sent) => {
                (*rest, last_progress) = (&rest[sent..], Instant::now());
                !rest.is_empty()
            }
            Err(error) => error.kind() == ErrorKind::WouldBlock,
        });
        thread::sleep(Duration::from_millis(1));
    }
    sockets
}

/// `misbehave` returns the connections that it leaves open.
fn survives(case: &str, misbehave: impl FnOnce(SocketAddr) -> Vec<TcpStream> + Send) {
    survives_with(40, case, misbehave);
}

fn survives_with(budget_mib: usize, case: &str, misbehave: impl FnOnce(SocketAddr) -> Vec<TcpStream> + Send) {
    let _turn = room_for_sockets();
    let server = Program::start(&mut ostia(&["-m", "64", "--connection-memory", &budget_mib.to_string()]));
    let (address, mut text, mut resp) = (server.addresses()[0], server.connect(), server.connect());
    let large = vec![b'v'; LARGE_BYTES];
    for key in (0..150).map(|number| format!("filler{number}")).chain(["large".into()]) {
        assert_eq!(resp.call(&[b"SET", key.as_bytes(), &large]), Resp::ok());
    }
    assert!(resp.call(&["GET", "large"]) == Resp::bulk(&large));

    let (mut round, mut slowest_small, mut slowest_large) = (0, Duration::ZERO, Duration::ZERO);
    let mut stand_by = || {
        round += 1;
        let started = Instant::now();
        assert_eq!(text.ask(&format!("set small 0 0 8\r\n{round:08}")), "STORED", "{case}");
        assert_eq!(resp.call(&["GET", "small"]), Resp::bulk(format!("{round:08}")), "{case}");
        slowest_small = slowest_small.max(started.elapsed());
        if round % 20 == 1 {
            let (value, started) = (vec![round as u8; LARGE_BYTES], Instant::now());
            assert_eq!(resp.call(&[&b"SET"[..], b"upload", &value]), Resp::ok(), "{case}");
            assert!(resp.call(&["MGET", "upload", "large"]) == Resp::bulks(&[&value, &large]), "{case}");
            text.send("mg upload v\r\n").expect(format!("VA {LARGE_BYTES}\r\n")).expect(value).expect("\r\n");
            slowest_large = slowest_large.max(started.elapsed());
        }
        thread::sleep(Duration::from_millis(5));
    };
    let left_open = thread::scope(|scope| {
        let offender = scope.spawn(|| misbehave(address));
        while !offender.is_finished() {
            stand_by();
        }
        offender.join().unwrap()
    });
    (0..60).for_each(|_| stand_by());

    let peak = server.memory_bytes("VmHWM");
    println!("{case}: peak {} MiB; slowest small {slowest_small:.1?}, large {slowest_large:.1?}", peak >> 20);
    assert!(peak < MAX_RESIDENT_BYTES, "{case}: {peak} bytes were resident");
    assert_eq!(resp.call(&["STRLEN", "large"]), Resp::Int(LARGE_BYTES as i64), "{case}");
    drop(left_open);
    eventually(|| text.stat("curr_connections") == 2 && text.stat("conn_bytes") == 0);
}

#[test]
fn clients_that_ask_for_a_large_value_and_never_read() {
    let cases = [
        ("text gets", b"get large\r\n".repeat(1000)),
        ("one text multi-get", format!("get{}\r\n", " large".repeat(5000)).into()),
        ("meta gets in base64", b"mg bGFyZ2U= b v\r\n".repeat(1000)),
        ("binary gets", frame(GET, b"", b"large", b"").repeat(1000)),
        ("RESP gets", resp_command(&["GET", "large"]).repeat(1000)),
    ];
    for (case, requests) in cases {
        survives(case, |address| send_without_reading(address, 200, &requests));
    }
}

#[test]
fn clients_that_ask_for_30_mb_at_one_instant_and_never_read() {
    let cases = [
        ("RESP multi-gets", resp_command(&[&["MGET"][..], &["large"; 60]].concat()).repeat(10)),
        ("RESP transactions", format!("MULTI\r\n{}EXEC\r\n", "GET large\r\n".repeat(60)).repeat(10).into()),
    ];
    for (case, requests) in cases {
        survives(case, |address| send_without_reading(address, 200, &requests));
    }
}

#[test]
fn uploads_that_stall_halfway() {
    let value = vec![b'v'; 1_000_000];
    let cases = [
        ("text uploads", [b"set k 0 0 1000000\r\n", &value[..]].concat()),
        ("RESP uploads", resp_command(&[&b"SET"[..], b"k", &value])),
    ];
    for (case, request) in cases {
        survives(case, |address| send_without_reading(address, 1000, &request[..request.len() / 2]));
    }
}

#[test]
fn the_default_budget_fits_a_cgroup_of_192_mib() {
    let root = tempfile::tempdir().unwrap();
    let files = [
        ("proc/meminfo", "MemTotal: 16000000 kB\n"),
        ("proc/self/cgroup", "0::/pod/cache\n"),
        ("proc/self/mountinfo", "30 24 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw\n"),
        ("sys/fs/cgroup/pod/memory.max", "201326592\n"),
        ("sys/fs/cgroup/pod/cache/memory.max", "max\n"),
    ];
    for (path, text) in files.map(|(name, text)| (root.path().join(name), text)) {
        std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
    }
    let budget_mib = default_budget(available_memory_under(root.path()), 64 << 20, 16 << 20) >> 20;
    let upload = resp_command(&[&b"SET"[..], b"k", &[b'v'; 1_000_000]]);
    survives_with(budget_mib, "uploads and gets in a cgroup", |address| {
        let mut sockets = send_without_reading(address, 500, &upload[..900_000]);
        sockets.extend(send_without_reading(address, 200, &b"get large\r\n".repeat(1000)));
        sockets
    });
}

#[test]
fn a_crowd_that_asks_for_small_values_and_never_reads() {
    survives("small gets", |address| {
        assert_eq!(Client::connect(address).call(&["SET", "medium", &"v".repeat(30_000)]), Resp::ok());
        send_without_reading(address, 300, &b"get medium\r\n".repeat(2000))
    });
}

#[test]
fn absurd_announced_lengths() {
    let mut huge_frame = frame(SET, &[0; 8], b"k", b"v");
    huge_frame[8..12].fill(0xff);
    let requests: [&[u8]; 8] = [
        b"set k 0 0 2000000000\r\nv",
        b"ms k 99999999999999999999\r\nv",
        b"alist_push k 2000000000\r\nv",
        &huge_frame,
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$16000000\r\nv",
        b"*3\r\n$3\r\nSET\r\n$1\r\nk\r\n$500000000\r\nv",
        b"*1000000\r\n$4\r\nMSET\r\n",
        b"*9223372036854775807\r\n",
    ];
    survives("absurd lengths", |address| {
        requests.iter().flat_map(|request| send_without_reading(address, 100, request)).collect()
    });
}

#[test]
fn lines_and_transactions_that_never_end() {
    let endless = |start: &[u8], more: &[u8]| [start, &more.repeat((200 << 20) / more.len())].concat();
    let cases: [(&str, &[u8], &[u8]); 5] = [
        ("endless text line", b"set ", b"xxxxxxxx"),
        ("endless multi-get", b"get ", b"somekey "),
        ("endless inline command", b"PING\r\nECHO ", b"xxxxxxxx"),
        ("endless array", b"*1000000\r\n", &[b"$1000\r\n", &[b'x'; 1000][..], b"\r\n"].concat()),
        ("endless MULTI", b"MULTI\r\n", &resp_command(&[&b"SET"[..], b"k", &[b'x'; 10_000]])),
    ];
    for (case, start, more) in cases {
        survives(case, |address| send_without_reading(address, 10, &endless(start, more)));
    }
}

#[test]
fn connection_churn() {
    let requests: [&[u8]; 5] = [
        b"",
        b"get large\r\n",
        b"set k 0 0 100\r\nhalf",
        b"WATCH k\r\nMULTI\r\nGET k\r\n",
        b"lru_crawler metadump all\r\n",
    ];
    survives("churn", |address| {
        for request in requests.iter().cycle().take(3000) {
            TcpStream::connect(address).unwrap().write_all(request).unwrap();
        }
        Vec::new()
    });
}

#[test]
fn an_idle_connection_costs_at_most_400_bytes() {
    let _turn = room_for_sockets();
    let allowed = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let count = allowed.saturating_sub(1000).min(10_000) as usize;
    let server = Program::start(&mut ostia(&["-c", &(count + 100).to_string()]));
    let open = |number: usize| {
        let mut client = server.connect();
        client.send(["mn\r\n", "PING\r\n"][number / 2 % 2]).line();
        client.stream().try_clone().unwrap()
    };
    let _first: Vec<TcpStream> = (0..20).map(open).collect();
    let before = server.memory_bytes("RssAnon");
    let _idle: Vec<TcpStream> = (0..count).map(open).collect();
    let each = server.memory_bytes("RssAnon").saturating_sub(before) / count;
    println!("{count} idle connections: {each} bytes each");
    assert!(each <= 400, "{each} bytes for each of {count}");
}

#[test]
fn the_connection_limit_is_ten_thousand_or_what_the_descriptors_allow() {
    let allowed = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let usual = Program::start(&mut ostia(&[])).connect().stat("max_connections");
    assert!(usual == 10_000 || allowed < 10_200 && usual > allowed - 200, "{usual} with {allowed} descriptors");

    let mut limited = Command::new("sh");
    limited.args(["-c", "ulimit -n 200 && exec \"$0\" -p 0 -t 2 -c 500", env!("CARGO_BIN_EXE_ostia")]);
    // The superuser may raise even the hard limit.
    let server = Program::start(limited.env_clear());
    let mut first = server.connect();
    let limit = first.stat("max_connections") as usize;
    assert!(limit == 500 || limit < 200 && server.start_up.contains("ulimit -n"), "{limit}: {}", server.start_up);
    let _turn = room_for_sockets();
    let _others = server.connect_in_turn(limit - 1);
    server.connect().send("PING\r\n").expect("-ERR max number of clients reached\r\n");
}

#[test]
fn out_of_file_descriptors_it_refuses_rests_and_recovers() {
    let server = Program::start(&mut ostia(&[]));
    // Lowered after the start, when the server would have lowered its own limit to fit.
    let few = Rlimit { current: Some(64), maximum: Some(64) };
    prlimit(Some(Pid::from_child(&server.child)), Resource::Nofile, few).expect("it is our child");
    let mut bystander = server.connect();
    assert_eq!(bystander.ask("mn"), "MN");
    let crowd: Vec<Client> = (0..100).map(|_| server.connect()).collect();
    // The loops accept in no fixed order, but each connection is either served or refused.
    eventually(|| bystander.stat("curr_connections") + bystander.stat("rejected_connections") == 101);
    assert!(server.connect().line().contains("ERROR"));

    let before = bystander.busy_us();
    thread::sleep(Duration::from_millis(500));
    assert!(bystander.busy_us() - before < 100_000, "the server spins");

    drop(crowd);
    eventually(|| bystander.stat("curr_connections") == 1);
    assert_eq!(server.connect().ask("mn"), "MN");
}
