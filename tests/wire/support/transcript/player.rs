//! Plays a transcript's cases against servers.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime};

use super::notation::{Piece, pieces, split_words};
use super::{Case, Transcript};
use crate::support::TestServer;
use crate::support::client::{Client, resp_command, shown};

/// Cases mostly wait, for a sleep or a reply, so many run at once whatever the number of cores.
const CASES_AT_ONCE: usize = 8;

/// Longer requests go whole even in a split run, which would otherwise take minutes.
const LONGEST_SPLIT_REQUEST: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Delivery {
    Whole,
    Split,
}

impl Delivery {
    pub fn send(self, client: &mut Client, request: &[u8]) {
        if self == Delivery::Split && request.len() <= LONGEST_SPLIT_REQUEST {
            client.trickle(request);
        } else {
            client.send(request);
        }
    }
}

/// Plays every case whole and split, each time on a new server, and panics with all the failures.
#[track_caller]
pub fn play(transcript: &Transcript) {
    let both_ways = |case| [(case, Delivery::Whole), (case, Delivery::Split)];
    let runs = Mutex::new(transcript.cases.iter().flat_map(both_ways));
    let next_run = || runs.lock().unwrap().next();
    let failures = Mutex::new(Vec::new());
    thread::scope(|scope| {
        for _ in 0..CASES_AT_ONCE {
            scope.spawn(|| {
                while let Some((case, delivery)) = next_run() {
                    let server = TestServer::start();
                    if let Err(failure) = case.play(server.address, delivery) {
                        failures.lock().unwrap().push(format!("{}:{failure}", transcript.source));
                    }
                }
            });
        }
    });
    let failures = failures.into_inner().unwrap();
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

impl Case {
    /// On failure, gives the line number and the first difference.
    fn play(&self, address: SocketAddr, delivery: Delivery) -> Result<(), String> {
        let mut line_number = 0;
        let outcome = panic::catch_unwind(AssertUnwindSafe(|| {
            let mut player =
                Player { address, delivery, clients: HashMap::new(), current: "1".into(), captured: HashMap::new() };
            player.reset(&self.reset);
            for step in &self.steps {
                line_number = step.line_number;
                player.step(&step.mark, &step.text);
            }
            for client in player.clients.values_mut() {
                client.expect_silence();
            }
        }));
        outcome.map_err(|panic| {
            let why = panic.downcast_ref::<String>().map_or("", String::as_str);
            format!("{line_number}: {} ({delivery:?}): {why}", self.name)
        })
    }
}

/// The state of one case as it runs.
struct Player {
    address: SocketAddr,
    delivery: Delivery,
    clients: HashMap<String, Client>,
    current: String,
    captured: HashMap<String, i128>,
}

impl Player {
    fn client(&mut self) -> &mut Client {
        self.clients.entry(self.current.clone()).or_insert_with(|| Client::connect(self.address))
    }

    fn reset(&mut self, how: &str) {
        let (request, reply) = match how {
            "memcached" => ("flush_all\r\n", "OK\r\n"),
            "resp" => ("*1\r\n$8\r\nFLUSHALL\r\n", "+OK\r\n"),
            "none" => ("", ""),
            _ => panic!("unknown reset: {how}"),
        };
        self.client().send(request).expect(reply);
    }

    fn step(&mut self, mark: &str, text: &str) {
        match (mark, text.split_once(' ').unwrap_or((text, ""))) {
            (">", _) => self.send([self.fill(text), b"\r\n".into()].concat()),
            (">>", _) => self.send(self.fill(text)),
            ("$", _) => {
                let words: Vec<_> = split_words(text).iter().map(|w| self.fill(w)).collect();
                self.send(resp_command(&words));
            }
            ("<", _) => self.expect_line(text),
            ("<<", _) => {
                let want = self.fill(text);
                self.client().expect(want);
            }
            (_, ("sleep", seconds)) => {
                thread::sleep(Duration::from_secs_f64(seconds.parse().expect("seconds")));
            }
            (_, ("connection", name)) => {
                self.current = name.into();
                self.client();
            }
            (_, ("closed", _)) => self.client().expect_closed(),
            _ => panic!("unknown step: ! {text}"),
        }
    }

    fn send(&mut self, request: Vec<u8>) {
        self.delivery.send(self.client(), &request);
    }

    /// The bytes that `text` stands for in a request.
    fn fill(&self, text: &str) -> Vec<u8> {
        let bytes = |piece| match piece {
            Piece::Literal(bytes) => bytes,
            Piece::Hole(name) => {
                let shift = name.strip_prefix("now").and_then(|s| s.parse::<i128>().ok());
                let number = shift.map_or_else(|| self.captured[name], |s| unix_now() + s);
                number.to_string().into_bytes()
            }
        };
        pieces(text).into_iter().flat_map(bytes).collect()
    }

    fn expect_line(&mut self, text: &str) {
        let pattern = pieces(text);
        if let [Piece::Literal(want)] = &pattern[..] {
            self.client().expect([want, &b"\r\n"[..]].concat());
            return;
        }
        let got = self.client().raw_line();
        let fits = self.matches(&pattern, &got);
        assert!(fits, "want \"{text}\", got {}", shown(&got));
    }

    fn matches(&mut self, pattern: &[Piece], got: &[u8]) -> bool {
        match pattern {
            [] => got.is_empty(),
            [Piece::Literal(want), rest @ ..] => got.strip_prefix(&want[..]).is_some_and(|got| self.matches(rest, got)),
            [Piece::Hole("*"), rest @ ..] => (0..=got.len()).any(|n| self.matches(rest, &got[n..])),
            [Piece::Hole(name), rest @ ..] => {
                let sign = usize::from(got.starts_with(b"-"));
                let digits = got[sign..].iter().take_while(|b| b.is_ascii_digit());
                let (number, got) = got.split_at(sign + digits.count());
                let number = String::from_utf8_lossy(number).parse();
                number.is_ok_and(|number| self.matches(rest, got) && self.fits(name, number))
            }
        }
    }

    fn fits(&mut self, hole: &str, number: i128) -> bool {
        let bound = |text: &str| text.parse().expect("a range of integers");
        match (hole, hole.split_once("..")) {
            ("int", _) => true,
            ("now", _) => (number - unix_now()).abs() <= 10,
            (_, Some((low, high))) => (bound(low)..=bound(high)).contains(&number),
            _ => *self.captured.entry(hole.into()).or_insert(number) == number,
        }
    }
}

fn unix_now() -> i128 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970");
    since_epoch.as_secs().into()
}
