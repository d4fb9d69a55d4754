//! Whole loads over real sockets, against a small cache that speaks the text protocol.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::TcpListener;
use std::sync::{Arc, Mutex};

use rustls::pki_types::PrivateKeyDer;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use super::*;

#[derive(Clone, Copy, Default)]
enum Flaw {
    #[default]
    None,
    /// Sleeps before its first answer to a get.
    Stalls(Duration),
    HangsUp,
    /// Hangs up at the first get of any connection, and is slow to greet the next one.
    Restarts(Duration),
}

#[derive(Clone, Default)]
struct Cache {
    items: Arc<Mutex<HashMap<String, Vec<u8>>>>,
    flaw: Flaw,
    has_restarted: Arc<AtomicBool>,
    tls: Option<Arc<ServerConfig>>,
}

impl Cache {
    fn listen(&self) -> Endpoint {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let port = listener.local_addr().unwrap().port();
        let cache = self.clone();
        thread::spawn(move || {
            for stream in listener.incoming() {
                let (stream, cache) = (stream.unwrap(), cache.clone());
                stream.set_nodelay(true).unwrap();
                thread::spawn(move || match cache.tls.clone() {
                    Some(config) => cache.serve(StreamOwned::new(ServerConnection::new(config).unwrap(), stream)),
                    None => cache.serve(stream),
                });
            }
        });
        Endpoint { server: "127.0.0.1".into(), port, ..Endpoint::default() }
    }

    fn serve(mut self, stream: impl Read + Write) -> io::Result<()> {
        let mut stream = BufReader::new(stream);
        loop {
            let mut line = String::new();
            stream.read_line(&mut line)?;
            let mut reply = Vec::new();
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["version"] => {
                    if let (Flaw::Restarts(time), true) = (self.flaw, self.has_restarted.load(Ordering::Relaxed)) {
                        thread::sleep(time);
                    }
                    reply.extend(b"VERSION 1\r\n")
                }
                ["set", key, _, _, len] => {
                    let mut block = vec![0; len.parse::<usize>().unwrap() + 2];
                    stream.read_exact(&mut block)?;
                    self.items.lock().unwrap().insert(key.into(), block);
                    reply.extend(b"STORED\r\n");
                }
                ["get", ref keys @ ..] => {
                    match std::mem::take(&mut self.flaw) {
                        Flaw::None => {}
                        Flaw::Stalls(time) => thread::sleep(time),
                        Flaw::Restarts(_) if self.has_restarted.swap(true, Ordering::Relaxed) => {}
                        Flaw::HangsUp | Flaw::Restarts(_) => return Ok(()),
                    }
                    let items = self.items.lock().unwrap();
                    for (key, block) in keys.iter().filter_map(|&key| items.get_key_value(key)) {
                        write!(reply, "VALUE {key} 0 {}\r\n", block.len() - 2)?;
                        reply.extend(block);
                    }
                    reply.extend(b"END\r\n");
                }
                _ => return Ok(()),
            }
            stream.get_mut().write_all(&reply)?;
        }
    }
}

fn transports() -> Vec<Io> {
    let socket = socket2::Socket::new(socket2::Domain::UNIX, socket2::Type::STREAM, None).unwrap();
    let ring =
        Ring::new(&[&socket]).inspect_err(|error| eprintln!("io_uring is not tested, as it is refused: {error}"));
    if ring.is_ok() { vec![Io::Uring, Io::Epoll] } else { vec![Io::Epoll] }
}

fn driving(io: Io) -> Driving {
    Driving { io, busy_poll: false, timeout: Duration::from_secs(30) }
}

fn load(options: &str, endpoint: &Endpoint, driving: Driving) -> Result<Outcome> {
    send(&Plan::new(&Load::from_words(options)?)?, endpoint, driving)
}

/// Requests, hits, misses and errors.
fn counts(outcome: &Outcome) -> [u64; 4] {
    let total = outcome.stats.total();
    assert_eq!(total.latencies.len(), total.requests, "every request is timed once");
    [total.requests, total.hits, total.misses, total.errors]
}

#[test]
fn every_request_is_sent_and_counted_once() {
    let cases = [
        (
            "--key-maximum 101 -t 3 -c 2",
            "-w get -n allkeys --key-pattern S:S --key-maximum 150 --pipeline 7",
            [150, 101, 49, 0],
        ),
        ("--key-maximum 30 -c 1", "-w mget -n 5 --key-pattern S:S --key-maximum 50", [5, 30, 20, 0]),
        ("--key-maximum 9 -c 300", "-w get -n 3", [900, 900, 0, 0]),
        ("--key-maximum 2 -c 2 -d 6000000", "-w get -n 2 --pipeline 2", [4, 4, 0, 0]),
        ("--key-maximum 1 -c 1", "--set-on-miss -n 500 --pipeline 8 --key-maximum 10", [509, 491, 9, 0]),
        ("--key-maximum 1 -c 1", "--set-on-miss -n allkeys --key-pattern S:S --key-maximum 3", [5, 1, 2, 0]),
        ("--key-maximum 5 -c 2", "-w get -n 50 --rate 10000", [100, 100, 0, 0]),
    ];
    for io in transports() {
        for (data, options, expected) in cases {
            let endpoint = Cache::default().listen();
            prefill(&Load::from_words(data).unwrap(), &endpoint, driving(io)).unwrap();
            let outcome = load(&format!("{data} {options}"), &endpoint, driving(io)).unwrap();
            assert_eq!(counts(&outcome), expected, "{options} on {io:?}");
        }
    }
}

#[test]
fn an_open_loop_charges_a_stall_to_the_requests_that_waited() {
    let endpoint = Cache { flaw: Flaw::Stalls(Duration::from_millis(300)), ..Cache::default() }.listen();
    let outcome = load("-w get -c 1 -n 100 --rate 1000", &endpoint, driving(Io::Auto)).unwrap();
    // All were due within 100 ms, so none waited less than 200 ms.
    assert!(outcome.stats.total().percentile_us(1.0) > 190_000.0);
}

#[test]
fn an_open_loop_that_falls_behind_says_by_how_much() {
    let endpoint = Cache { flaw: Flaw::Stalls(Duration::from_millis(300)), ..Cache::default() }.listen();
    let outcome = load("-w get -c 1 --test-time 0.1 --rate 1000", &endpoint, driving(Io::Auto)).unwrap();
    assert_eq!((counts(&outcome)[0], outcome.timing.unsent), (1, 98));
}

#[test]
fn the_threads_of_an_open_loop_take_turns() {
    let outcome = load("-w get -t 4 -c 1 -n 1 --rate 20", &Cache::default().listen(), driving(Io::Auto)).unwrap();
    assert!(outcome.timing.elapsed >= Duration::from_millis(150), "the fourth request is not due before");
}

#[test]
fn the_timeline_goes_on_after_a_thread_has_ended() {
    let plan = Plan::new(&Load::from_words("-w get -t 2").unwrap()).unwrap();
    let reports = [(0, false), (1, false), (0, true), (2, false), (3, true)].map(|(tick, is_last)| {
        let mut stats = Stats::new(1);
        stats.tallies[0].requests = 1;
        TickCounts { tick, is_last, stats }
    });
    let (_, timeline) = collect(reports, &plan, Duration::from_secs(1), |_| {});
    let rates: Vec<_> = timeline.iter().map(|sample| sample.requests_per_second).collect();
    assert_eq!(rates, [2.0, 1.0, 1.0]);
}

#[test]
fn an_abandoned_load_keeps_its_counts() {
    let plan = Plan::new(&Load::from_words("-w get -t 2 -c 1 --test-time 60").unwrap()).unwrap();
    let mut run = Run::connect(&plan, &Cache::default().listen(), driving(Io::Auto)).unwrap();
    let abandoned = run.abandoned.clone();
    let stop = |sample: &Sample| {
        abandoned.fetch_or(sample.requests_per_second > 0.0, Ordering::Relaxed);
    };
    let outcome = run.send(Duration::from_millis(10), stop).unwrap();
    assert!(counts(&outcome)[0] > 0 && outcome.timing.elapsed < Duration::from_secs(60));
}

#[test]
fn a_server_that_stops_answering_ends_the_load() {
    let cases = [(Flaw::HangsUp, "closed"), (Flaw::Stalls(Duration::from_secs(60)), "silent")];
    for io in transports() {
        for (flaw, reason) in cases {
            let endpoint = Cache { flaw, ..Cache::default() }.listen();
            let plan = Plan::new(&Load::from_words("-w get -t 2 -c 1").unwrap()).unwrap();
            let mut run = Run::connect(&plan, &endpoint, driving(io)).unwrap();
            if reason == "silent" {
                run.driving.timeout = Duration::from_millis(50);
            }
            let error = run.send(Duration::from_millis(20), |_| {}).err().unwrap();
            assert!(error.to_string().contains(reason), "{io:?}: {error}");
        }
    }
}

#[test]
fn a_broken_connection_costs_its_own_requests_and_is_opened_again() {
    const AWAY: Duration = Duration::from_millis(100);
    for io in transports() {
        for options in ["-c 3 -n 40 --pipeline 4", "-c 1 -n 120 --pipeline 4", "-c 1 -n 120 --rate 100000"] {
            let endpoint = Cache { flaw: Flaw::Restarts(AWAY), ..Cache::default() }.listen();
            let plan = Plan::new(&Load::from_words(&format!("-w get {options}")).unwrap()).unwrap();
            let mut run = Run { reconnects: true, ..Run::connect(&plan, &endpoint, driving(io)).unwrap() };
            let outcome = run.send(Duration::from_millis(20), |_| {}).unwrap();
            let lost = plan.depth as u64;
            assert_eq!(counts(&outcome), [120, 0, 120 - lost, lost], "{options} on {io:?}");
            assert_eq!(outcome.stats.broken_connections, 1);
            // Other connections may finish the load before the break is seen.
            assert!(
                plan.clients_per_thread > 1 || outcome.timing.longest_gap >= AWAY,
                "{:?}",
                outcome.timing.longest_gap
            );
        }
    }
}

/// Two nodes with half the slots each and no keys. Returns the first.
fn empty_cluster() -> Endpoint {
    let listeners = [(); 2].map(|()| TcpListener::bind("127.0.0.1:0").unwrap());
    let ports = listeners.each_ref().map(|listener| listener.local_addr().unwrap().port());
    let serve = move |mut stream: std::net::TcpStream, own: usize| -> io::Result<()> {
        stream.set_nodelay(true)?;
        let mut lines = BufReader::new(stream.try_clone()?).lines().map_while(Result::ok);
        while let Some(header) = lines.next() {
            let words: Vec<_> = lines.by_ref().skip(1).step_by(2).take(header[1..].parse().unwrap()).collect();
            let slot = cluster::slot_of(words[words.len() - 1].as_bytes());
            let reply = match words[0].as_str() {
                "PING" => "+PONG".into(),
                "CLUSTER" => {
                    let [first, second] = ports.map(|port| format!("id 127.0.0.1:{port}@0 master - 0 0 1 connected"));
                    let text = format!("{first} 0-8191\n{second} 8192-16383\n");
                    format!("${}\r\n{text}", text.len())
                }
                _ if slot / 8192 == own => "$-1".into(),
                _ => format!("-MOVED {slot} 127.0.0.1:{}", ports[1 - own]),
            };
            stream.write_all((reply + "\r\n").as_bytes())?;
        }
        Ok(())
    };
    for (own, listener) in listeners.into_iter().enumerate() {
        thread::spawn(move || listener.incoming().for_each(|it| drop(thread::spawn(move || serve(it?, own)))));
    }
    Endpoint { server: "127.0.0.1".into(), port: ports[0], ..Endpoint::default() }
}

#[test]
fn redirected_requests_are_repeated_once_and_later_ones_go_to_their_owners() {
    for io in transports() {
        for options in ["", "--pipeline 8", "--rate 100000 --pipeline 4", "--pipeline 300"] {
            let outcome = load(&format!("-P resp -w get -t 2 -c 2 -n 300 {options}"), &empty_cluster(), driving(io));
            let outcome = outcome.unwrap();
            assert_eq!(counts(&outcome), [1200, 0, 1200, 0], "{options} on {io:?}");
            // Only what was in flight before the map was known.
            let depth = options.rsplit_once("--pipeline ").map_or(1, |(_, depth)| depth.parse().unwrap());
            assert!((1..=4 * depth).contains(&outcome.stats.redirections), "{options} on {io:?}");
        }
    }
}

#[test]
fn tls_carries_the_load_and_checks_the_certificate_unless_told_not_to() {
    let identity = || rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let (ours, stranger) = (identity(), identity());
    let key = PrivateKeyDer::Pkcs8(ours.signing_key.serialize_der().into());
    let config = ServerConfig::builder_with_provider(net::tls::provider().into())
        .with_safe_default_protocol_versions()
        .unwrap()
        .with_no_client_auth()
        .with_single_cert(vec![ours.cert.der().clone()], key);
    let config = Arc::new(config.unwrap());
    let folder = tempfile::tempdir().unwrap();
    for (trusted, connects) in [(Some(&ours), true), (Some(&stranger), false), (None, true)] {
        let cacert = trusted.map(|_| folder.path().join("ca.pem"));
        if let Some((path, trusted)) = cacert.as_ref().zip(trusted) {
            std::fs::write(path, trusted.cert.pem()).unwrap();
        }
        let cache = Cache { tls: Some(config.clone()), ..Cache::default() };
        let endpoint = Endpoint { tls: true, tls_skip_verify: cacert.is_none(), cacert, ..cache.listen() };
        let options = "--set-on-miss -c 1 -n 20 --key-maximum 1 -d 100000";
        let outcome = load(options, &endpoint, driving(Io::Auto));
        assert_eq!(outcome.is_ok(), connects);
        assert!(outcome.iter().all(|outcome| counts(outcome) == [21, 19, 1, 0]));
    }
}
