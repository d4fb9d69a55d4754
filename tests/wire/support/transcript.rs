//! Plays wire transcripts against a server. `tests/transcripts/README.md` gives their format.

use std::collections::HashMap;
use std::fs;
use std::net::SocketAddr;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Mutex;
use std::thread;
use std::time::{Duration, SystemTime};

use super::client::{Client, resp_command, shown};

/// Cases mostly wait, for a sleep or a reply, so many run at once whatever the number of cores.
const CASES_AT_ONCE: usize = 8;

/// Longer requests go whole even in a split run, which would otherwise take minutes.
const LONGEST_SPLIT_REQUEST: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Delivery {
    Whole,
    Split,
}

/// The cases of one file.
pub struct Transcript {
    source: String,
    cases: Vec<Case>,
}

struct Case {
    name: String,
    reset: String,
    steps: Vec<Step>,
}

struct Step {
    line_number: usize,
    mark: String,
    text: String,
}

impl Transcript {
    /// Reads `tests/transcripts/<name>.wire`.
    pub fn load(name: &str) -> Transcript {
        let source = format!("tests/transcripts/{name}.wire");
        Transcript::parse(&source, &read_project_file(&source))
    }

    /// Reads the examples of a Markdown page: each block fenced as `wire` is one case.
    pub fn from_docs(page: &str) -> Transcript {
        let mut inside = false;
        let markdown = read_project_file(page);
        // Other lines are blanked, not dropped, so that failures give the page's line numbers.
        let lines = markdown.lines().map(|line| {
            let opens = line == "```wire";
            inside = opens || (inside && line != "```");
            match (opens, inside) {
                (true, _) => "=== example",
                (_, true) => line,
                _ => "",
            }
        });
        Transcript::parse(page, &lines.collect::<Vec<_>>().join("\n"))
    }

    /// Reads `text`; failures will name `source`.
    pub fn parse(source: &str, text: &str) -> Transcript {
        let mut cases: Vec<Case> = Vec::new();
        let mut reset = "none";
        for (line, line_number) in text.lines().zip(1..) {
            if line.trim().is_empty() || line.starts_with('#') {
                continue;
            }
            let (mark, text) = line.split_once(' ').unwrap_or((line, ""));
            match (mark, cases.last_mut()) {
                ("reset:", _) => reset = text.trim(),
                ("===", _) => cases.push(Case { name: text.into(), reset: reset.into(), steps: Vec::new() }),
                (">" | ">>" | "$" | "<" | "<<" | "!", Some(case)) => {
                    case.steps.push(Step { line_number, mark: mark.into(), text: text.into() })
                }
                _ => panic!("{source}:{line_number}: cannot read this line"),
            }
        }
        assert!(!cases.is_empty(), "{source} has no cases");
        Transcript { source: source.into(), cases }
    }

    /// Plays every case whole and split, each time on a new server, and panics with all the
    /// failures. `start` gives a server's address and a guard that stops it when dropped.
    #[track_caller]
    pub fn play<Guard>(&self, start: impl Fn() -> (SocketAddr, Guard) + Sync) {
        self.play_on_threads(CASES_AT_ONCE, start);
    }

    #[track_caller]
    fn play_on_threads<G>(&self, threads: usize, start: impl Fn() -> (SocketAddr, G) + Sync) {
        let both_ways = |case| [(case, Delivery::Whole), (case, Delivery::Split)];
        let runs = Mutex::new(self.cases.iter().flat_map(both_ways));
        let next_run = || runs.lock().unwrap().next();
        let failures = Mutex::new(Vec::new());
        thread::scope(|scope| {
            for _ in 0..threads {
                scope.spawn(|| {
                    while let Some((case, delivery)) = next_run() {
                        let (address, _server) = start();
                        if let Err(failure) = case.play(address, delivery) {
                            let failure = format!("{}:{failure}", self.source);
                            failures.lock().unwrap().push(failure);
                        }
                    }
                });
            }
        });
        let failures = failures.into_inner().unwrap();
        assert!(failures.is_empty(), "\n{}", failures.join("\n"));
    }
}

fn read_project_file(path: &str) -> String {
    let full = Path::new(env!("CARGO_MANIFEST_DIR")).join(path);
    fs::read_to_string(full).unwrap_or_else(|error| panic!("{path}: {error}"))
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
        if self.delivery == Delivery::Split && request.len() <= LONGEST_SPLIT_REQUEST {
            self.client().trickle(request);
        } else {
            self.client().send(request);
        }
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

enum Piece<'a> {
    Literal(Vec<u8>),
    Hole(&'a str),
}

/// Splits `text` at its placeholders, resolving escapes and repeats. A literal comes first and last.
fn pieces(mut text: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut literal = Vec::new();
    while let Some((before, after)) = text.split_once("%{")
        && let Some((hole, after)) = after.split_once('}')
    {
        literal.extend(unescape(before));
        match hole.rsplit_once('*').map(|(unit, n)| (unit, n.parse())) {
            Some((unit, Ok(count))) => literal.extend(unescape(unit).repeat(count)),
            _ => pieces.extend([Piece::Literal(literal.split_off(0)), Piece::Hole(hole)]),
        }
        text = after;
    }
    literal.extend(unescape(text));
    pieces.push(Piece::Literal(literal));
    pieces
}

fn unescape(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut rest = text;
    while let Some((plain, escape)) = rest.split_once('\\') {
        let (byte, length) = match escape.as_bytes() {
            [b'r', ..] => (b'\r', 1),
            [b'n', ..] => (b'\n', 1),
            [b'\\', ..] => (b'\\', 1),
            [b'x', _, _, ..] => (u8::from_str_radix(&escape[1..3], 16).expect("hex"), 3),
            _ => panic!("unknown escape in {text}"),
        };
        bytes.extend(plain.bytes().chain([byte]));
        rest = &escape[length..];
    }
    bytes.extend(rest.bytes());
    bytes
}

/// Splits at spaces outside quotes. Unlike a shell, it leaves backslashes for `unescape`.
fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut open_quote = None;
    for character in text.chars() {
        match (open_quote, character) {
            (None, ' ') => words.extend(word.take()),
            (None, '"' | '\'') => {
                open_quote = Some(character);
                word.get_or_insert_default();
            }
            _ if open_quote == Some(character) => open_quote = None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}

fn unix_now() -> i128 {
    let since_epoch = SystemTime::UNIX_EPOCH.elapsed().expect("a clock after 1970");
    since_epoch.as_secs().into()
}
