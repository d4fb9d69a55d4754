//! Draws the requests of a run.
//!
//! The keys are few, so that requests meet. Each seed draws its own weights for the kinds of request and leaves some
//! kinds out, since a fault that needs one kind to be frequent may be hidden by another.

use fastrand::Rng;

use super::request::{KeyGroup, Request, ScriptEnding, Words};
use super::scenario::{MIB, Scenario, TIGHT_LIMIT, VALUE_LIMIT};
use super::shared::Blob;

/// Read so often that each loop keeps a copy.
const HOT: [&str; 2] = ["hot0", "hot1"];
/// Mostly written together, with one deadline.
const TWINS: [&str; 4] = ["twin0", "twin1", "twin2", "twin3"];
const STRINGS: [&str; 4] = ["s0", "s1", "s2", "s3"];
const LISTS: [&str; 2] = ["list0", "list1"];
const HASHES: [&str; 2] = ["hash0", "hash1"];
const FAMILIES: [&[&str]; 5] = [&HOT, &TWINS, &STRINGS, &LISTS, &HASHES];
/// The sizes of the groups of filler keys, which make the index grow and split.
const GROUPS: [usize; 5] = [40, 150, 500, 1200, 2500];
/// So that the checker has few sets of evictions to try.
const MOST_COMMANDS: usize = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Protocol {
    Resp,
    Text,
}

/// What the workload knows of the connection that it draws for.
#[derive(Clone, Copy)]
pub struct ClientView<'a> {
    pub protocol: Protocol,
    pub db: u8,
    /// Only one connection saves, so that no save replaces the file of another before it is read.
    pub may_save: bool,
    /// The key and the CAS value that it read last.
    pub last_cas: Option<&'a (Blob, u64)>,
    pub now_ms: u64,
}

type Draw = fn(&mut Workload, ClientView) -> Vec<Request>;

macro_rules! words {
    ($($line:tt)*) => { Words::of(&format!($($line)*)) };
}

/// The kinds of batch, with their usual weights.
const KINDS: [(Protocol, u32, Draw); 26] = [
    (Protocol::Resp, 40, |w, to| w.several(|w| Request::Redis(w.string_command(to)))),
    (Protocol::Resp, 20, |w, to| w.several(|w| Request::Redis(w.key_command(to)))),
    (Protocol::Resp, 20, |w, _| w.several(|w| Request::Redis(w.collection_command()))),
    (Protocol::Resp, 10, |w, _| vec![Request::Redis(w.blocking_command())]),
    (Protocol::Resp, 25, |w, _| w.hot_reads(|key| Request::redis(&format!("GET {key}")))),
    (Protocol::Resp, 30, |w, _| w.several(|w| Request::redis(&format!("MGET {}", w.twins().join(" "))))),
    (Protocol::Resp, 20, |w, to| vec![w.write_twins(to)]),
    (Protocol::Resp, 20, |w, to| vec![Request::Transaction(w.commands(to))]),
    (Protocol::Resp, 20, |w, to| vec![w.script(to)]),
    (Protocol::Resp, 10, |w, to| vec![w.timed_script(to)]),
    (Protocol::Resp, 8, Workload::disturb_copy),
    (Protocol::Resp, 10, |w, _| w.several(|w| Request::redis(&format!("GET {}", w.pick(&TWINS))))),
    (Protocol::Resp, 1, |w, _| vec![w.flood()]),
    (Protocol::Resp, 10, |w, _| vec![Request::redis(&format!("WATCH {}", w.string_key()))]),
    (Protocol::Resp, 2, |w, _| vec![Request::Redis(w.flush())]),
    (Protocol::Resp, 2, |w, to| vec![w.oversized(to)]),
    (Protocol::Resp, 4, |w, _| vec![w.filler()]),
    (Protocol::Resp, 8, |w, _| vec![w.ballast()]),
    (Protocol::Resp, 6, |_, to| to.may_save.then_some(Request::Save).into_iter().collect()),
    (Protocol::Text, 60, |w, to| w.several(|w| w.text_request(to))),
    (Protocol::Text, 20, |w, _| w.hot_reads(|key| Request::text(&format!("get {key}")))),
    (Protocol::Text, 8, |w, _| w.hot_reads(|key| Request::text(&format!("mg {key} f v")))),
    (Protocol::Text, 6, |w, _| w.hot_reads(|key| Request::text(&format!("mg {key} f t v")))),
    (Protocol::Text, 8, |w, _| w.several(Workload::roma_request)),
    (Protocol::Text, 2, |w, _| vec![Request::text(&format!("flush_all {}", w.rng.u32(..3)))]),
    (Protocol::Text, 3, |w, _| vec![w.limit_change()]),
];

pub struct Workload {
    scenario: Scenario,
    rng: Rng,
    weights: [u32; KINDS.len()],
    /// Makes each value different from all before it.
    serial: u64,
}

/// Requests that together read everything that the model keeps, by database.
pub fn audit() -> Vec<(u8, Request)> {
    let read = |key| {
        Request::Transaction(vec![
            words!("GET {key}"),
            words!("LRANGE {key} 0 -1"),
            words!("HGETALL {key}"),
            words!("PEXPIRETIME {key}"),
        ])
    };
    let requests =
        || FAMILIES.concat().into_iter().map(read).chain((0..GROUPS.len()).map(|at| Request::Survey(group(at))));
    (0..2).flat_map(|db| requests().map(move |request| (db, request))).collect()
}

fn group(number: usize) -> KeyGroup {
    KeyGroup { name: Blob::of(format!("group{number}")), keys: GROUPS[number] }
}

impl Workload {
    pub fn new(scenario: Scenario, mut rng: Rng) -> Self {
        let weights = KINDS.map(|(_, weight, _)| weight * [0, 0, 1, 1, 2, 8][rng.usize(..6)]);
        Self { scenario, rng, weights, serial: 0 }
    }

    /// Requests to send in one write. There may be none.
    pub fn batch(&mut self, to: ClientView) -> Vec<Request> {
        let kinds = || KINDS.iter().zip(self.weights).filter(|(kind, _)| kind.0 == to.protocol);
        let mut ticket = self.rng.u32(..=kinds().map(|(_, weight)| weight).sum::<u32>());
        let drawn = kinds().find(|(_, weight)| ticket.checked_sub(*weight).map(|rest| ticket = rest).is_none());
        drawn.map_or(Vec::new(), |((_, _, draw), _)| draw(self, to))
    }

    /// Two batches for database 0, with a wait between them in which a key that the loop has copied expires.
    pub fn outlive_copy(&mut self, wait_ms: u64) -> [Vec<Request>; 2] {
        let key = self.pick(&HOT);
        let get = Request::Redis(words!("GET {key}"));
        let mut first =
            vec![Request::Redis(words!("SET {key}").with([self.value_of(0)]).with(words!("PX {wait_ms}").0))];
        // A loop's first copies may be dropped at once, so there are enough reads to make another.
        first.extend(vec![get.clone(); 150]);
        [first, vec![if self.one_in(2) { get } else { Request::Redis(words!("MGET {key} {}", TWINS[0])) }]]
    }

    /// What a tight run starts with, so that it is full or nearly so.
    pub fn first_ballast(&mut self) -> Vec<Request> {
        let megabytes = if self.scenario.is_tight { self.rng.usize(6..11) } else { 0 };
        (0..megabytes).map(|_| self.ballast_of(MIB, None)).collect()
    }

    fn one_in(&mut self, many: u32) -> bool {
        self.rng.u32(..many) == 0
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.rng.usize(..choices.len())]
    }

    fn several(&mut self, mut draw: impl FnMut(&mut Self) -> Request) -> Vec<Request> {
        (0..self.pick(&[1, 1, 1, 2, 3, 4])).map(|_| draw(self)).collect()
    }

    fn any_key(&mut self) -> &'static str {
        let family = self.pick(&FAMILIES);
        self.pick(family)
    }

    /// One of a family, and now and then a key that is likely to have another type.
    fn key_of(&mut self, family: &[&'static str]) -> &'static str {
        if self.one_in(12) { self.any_key() } else { self.pick(family) }
    }

    fn string_key(&mut self) -> &'static str {
        let family = self.pick(&[&HOT[..], &STRINGS]);
        self.key_of(family)
    }

    fn other_key(&mut self, key: &str, mut draw: impl FnMut(&mut Self) -> &'static str) -> &'static str {
        std::iter::repeat_with(|| draw(self)).find(|other| *other != key).expect("there are other keys")
    }

    fn twins(&mut self) -> Vec<&'static str> {
        let mut keys = TWINS.to_vec();
        keys.extend(self.one_in(2).then(|| self.pick(&HOT)));
        self.rng.shuffle(&mut keys);
        keys
    }

    /// A value of at least `bytes`. Short ones are numbers, so that they can be counted up.
    fn value_of(&mut self, bytes: usize) -> Blob {
        self.serial += 1;
        if bytes == 0 {
            return Blob::of(self.serial * 1000);
        }
        // A prime period shows a block that is out of place.
        let mut period = format!("v{}-", self.serial).into_bytes();
        let len = bytes.max(period.len());
        period.extend(std::iter::repeat_with(|| self.rng.alphanumeric() as u8).take(61 - period.len()));
        let mut value = period.repeat(len.div_ceil(period.len()));
        value.truncate(len);
        Blob::new(value)
    }

    fn value(&mut self) -> Blob {
        let most = match self.rng.u32(..100) {
            ..50 => 0,
            50..85 => 60,
            85..94 => 3000,
            94..99 => 20_000,
            _ => 300_000,
        };
        let bytes = self.rng.usize(most / 8..=most);
        self.value_of(bytes)
    }

    /// It starts with a letter, so that no number outgrows 64 bits by being appended to.
    fn part(&mut self) -> Blob {
        let bytes = self.pick(&[1, 1, 40, 2500]);
        self.value_of(bytes)
    }

    fn ttl_ms(&mut self) -> u64 {
        let most = self.pick(&[4, 12, 60, 5000]);
        self.rng.u64(1..most)
    }

    fn hot_reads(&mut self, read: fn(&str) -> Request) -> Vec<Request> {
        vec![read(self.pick(&HOT)); self.pick(&[1, 2, 6, 40, 150])]
    }

    /// Has the loop copy a key, does something that may change the key, and reads it by both paths.
    fn disturb_copy(&mut self, to: ClientView) -> Vec<Request> {
        let (key, kind) = (self.pick(&HOT), self.rng.u32(..10));
        let ms = if kind < 2 { 60_000 } else { self.pick(&[2, 5, 5000]) };
        let get = Request::Redis(words!("GET {key}"));
        let mut batch = vec![Request::Redis(words!("SET {key}").with([self.value_of(0)]).with(words!("PX {ms}").0))];
        batch.extend(vec![get.clone(); 60]);
        batch.push(match kind {
            0..2 => self.flood(),
            2 => self.filler(),
            3..5 => self.script(to),
            5..7 => Request::Redis(self.key_command(to)),
            _ => Request::Redis(self.string_command(to)),
        });
        batch.extend([get.clone(), Request::Redis(words!("PTTL {key}")), get]);
        batch
    }

    /// A script that shows its instant, and only then comes to a key that others use.
    fn timed_script(&mut self, to: ClientView) -> Request {
        let (first, second) = (self.pick(&STRINGS), self.pick(&TWINS));
        let set = words!("SET {first}").with([self.value_of(0)]).with(words!("PX {}", self.ttl_ms()).0);
        let commands = vec![set, words!("PEXPIRETIME {first}"), words!("GET {second}"), self.string_command(to)];
        self.script_of(commands, ScriptEnding::Returns)
    }

    fn string_command(&mut self, to: ClientView) -> Words {
        let (key, ms) = (self.string_key(), self.ttl_ms());
        match self.rng.u32(..20) {
            0..8 => {
                let condition = self.pick(&["", "", "", "NX", "XX", "GET"]);
                let expiries =
                    [String::new(), format!("PX {ms}"), format!("PXAT {}", to.now_ms + ms), "KEEPTTL".into()];
                let options = format!("{condition} {}", expiries[self.pick(&[0, 0, 1, 1, 2, 3])]);
                words!("SET {key}").with([self.value()]).with(options.split_whitespace().map(Blob::of))
            }
            8..11 => words!("GET {key}"),
            11 => words!("STRLEN {key}"),
            12 => words!("GETDEL {key}"),
            13 => words!("GETEX {key} PX {ms}"),
            14..16 => words!("INCRBY {key} {}", self.rng.u32(1..9)),
            16 => words!("APPEND {key}").with([self.part()]),
            17 => words!("SETRANGE {key} {}", self.pick(&[0, 0, 4090, 70_000])).with([self.part()]),
            _ => {
                let (name, other) = (self.pick(&["MSET", "MSETNX"]), self.other_key(key, Self::string_key));
                words!("{name} {key}").with([self.value(), Blob::of(other), self.value()])
            }
        }
    }

    fn key_command(&mut self, to: ClientView) -> Words {
        let key = if self.one_in(2) { self.string_key() } else { self.any_key() };
        let family = FAMILIES.into_iter().find(|family| family.contains(&key)).expect("every key has a family");
        let (other, ms) = (self.other_key(key, |w| w.key_of(family)), self.ttl_ms());
        match self.rng.u32(..14) {
            0 => words!("DEL {key}"),
            1 => words!("UNLINK {key} {other}"),
            2 => words!("EXISTS {key} {other}"),
            3..5 => words!("PEXPIRE {key} {ms}"),
            5 => words!("PEXPIREAT {key} {}", to.now_ms + ms),
            6 => words!("PERSIST {key}"),
            7..9 => words!("PTTL {key}"),
            9 => words!("PEXPIRETIME {key}"),
            10..12 => words!("RENAME {key} {other}"),
            12 => words!("COPY {key} {other} REPLACE"),
            _ => words!("MOVE {key} {}", 1 - to.db),
        }
    }

    /// Enough elements, at times, to take a collection out of its item.
    fn elements(&mut self) -> Vec<Blob> {
        let (count, bytes) = self.pick(&[(1, 0), (1, 0), (3, 30), (1, 5000), (90, 10), (150, 100)]);
        (0..count).map(|_| self.value_of(bytes)).collect()
    }

    fn collection_command(&mut self) -> Words {
        let (list, hash, first) = (self.key_of(&LISTS), self.key_of(&HASHES), self.pick(&[0, 1, 2, 80]));
        let fields = (first..).map(|number| Blob::of(format!("f{number}")));
        match self.rng.u32(..17) {
            0..4 => words!("{} {list}", self.pick(&["LPUSH", "RPUSH"])).with(self.elements()),
            4..6 => words!("{} {list}", self.pick(&["LPOP", "RPOP", "LLEN"])),
            6 => words!("LRANGE {list} 0 -1"),
            7 => words!("LSET {list} {first}").with([self.part()]),
            8 => words!("LTRIM {list} {} -1", first + 1),
            9 => words!("LMOVE {list} {} LEFT RIGHT", self.other_key(list, |w| w.key_of(&LISTS))),
            10..13 => words!("HSET {hash}").with(fields.zip(self.elements()).flat_map(<[Blob; 2]>::from)),
            13 => words!("HDEL {hash}").with(fields.take(self.pick(&[1, 3, 100]))),
            14 => words!("HGET {hash} f{first}"),
            15 => words!("HLEN {hash}"),
            _ => words!("HGETALL {hash}"),
        }
    }

    fn blocking_command(&mut self) -> Words {
        let (list, secs) = (self.key_of(&LISTS), self.pick(&[0.005, 0.05, 0.5]));
        let other = self.other_key(list, |w| w.key_of(&LISTS));
        match self.rng.u32(..3) {
            0 => words!("BLPOP {list} {secs}"),
            1 => words!("BRPOP {list} {other} {secs}"),
            _ => words!("BLMOVE {list} {other} LEFT RIGHT {secs}"),
        }
    }

    fn flush(&mut self) -> Words {
        Words::of(self.pick(&["FLUSHDB", "FLUSHDB", "FLUSHALL"]))
    }

    /// The body of a transaction or script.
    fn commands(&mut self, to: ClientView) -> Vec<Words> {
        let count = self.rng.usize(2..=MOST_COMMANDS);
        let draw = |_| match self.rng.u32(..100) {
            ..45 => self.string_command(to),
            45..70 => self.key_command(to),
            70..99 => self.collection_command(),
            _ => self.flush(),
        };
        (0..count).map(draw).collect()
    }

    fn script(&mut self, to: ClientView) -> Request {
        let mut commands = self.commands(to);
        let ending = match self.rng.u32(..5) {
            0 => ScriptEnding::HitsLimit,
            // An error hides which keys were evicted, and the checker would have to carry every guess along.
            1 if !self.scenario.rules().may_evict => ScriptEnding::Raises,
            _ => ScriptEnding::Returns,
        };
        // A flush that is undone costs the run none of its keys, so it can be frequent.
        if ending == ScriptEnding::HitsLimit && self.one_in(3) {
            commands.insert(self.rng.usize(..commands.len()), self.flush());
        }
        self.script_of(commands, ending)
    }

    /// It declares all of its keys, some or none.
    fn script_of(&mut self, commands: Vec<Words>, ending: ScriptEnding) -> Request {
        let (keys, share) = (FAMILIES.concat(), self.pick(&[0, 1, 1, 2]));
        let named = commands.iter().flat_map(|command| &command.0);
        let named = named.filter(|word| keys.iter().any(|key| key.as_bytes() == word.as_slice()));
        let declared = named.filter(|_| self.rng.u32(..2) < share).cloned().collect();
        Request::Script { commands, declared, ending }
    }

    fn transaction_or_script(&mut self, commands: Vec<Words>) -> Request {
        if self.one_in(2) { Request::Transaction(commands) } else { self.script_of(commands, ScriptEnding::Returns) }
    }

    fn write_twins(&mut self, to: ClientView) -> Request {
        let (keys, value, deadline_ms) = (self.twins(), self.value(), to.now_ms + self.rng.u64(2..12));
        if self.one_in(2) {
            return Request::Redis(words!("MSET").with(keys.iter().flat_map(|key| [Blob::of(key), value.clone()])));
        }
        let set = |key| words!("SET {key}").with([value.clone(), Blob::of("PXAT"), Blob::of(deadline_ms)]);
        self.transaction_or_script(keys.into_iter().map(set).collect())
    }

    /// A few ordinary commands, and then values of nearly the largest size: at times more than the store can hold.
    fn oversized(&mut self, to: ClientView) -> Request {
        let count = self.pick(&[1, 1, 2, 5]);
        let mut commands = self.commands(to);
        commands.truncate(2);
        let offset = VALUE_LIMIT * 7 / 8;
        for key in STRINGS.iter().chain(&HOT).take(count) {
            commands.push(words!("SETRANGE {key} {offset}").with([self.part()]));
        }
        if count == 1 && self.one_in(2) {
            return Request::Redis(commands.pop().expect("one was pushed"));
        }
        // Left in place, the values would make every later read of them slow.
        commands.push(words!("DEL {}", STRINGS[1..].join(" ")));
        self.transaction_or_script(commands)
    }

    fn filler(&mut self) -> Request {
        let group = group(self.rng.usize(..GROUPS.len()));
        if self.one_in(3) { Request::Survey(group) } else { Request::Fill(group, self.value_of(0)) }
    }

    fn ballast(&mut self) -> Request {
        let bytes = if self.scenario.is_tight { self.pick(&[MIB / 8, MIB / 2, MIB]) } else { MIB / 16 };
        let ttl_ms = self.one_in(3).then(|| self.ttl_ms());
        self.ballast_of(bytes, ttl_ms)
    }

    fn ballast_of(&mut self, total_bytes: usize, ttl_ms: Option<u64>) -> Request {
        let bytes = self.pick(&[1000, 2500, 9000, 60_000, 60_000]);
        let keys = self.new_keys(total_bytes / bytes);
        Request::Ballast { keys, bytes, ttl_ms, touched: self.one_in(3) }
    }

    /// Replaces all that a tight store holds, with values so large that this takes few requests.
    fn flood(&mut self) -> Request {
        let (bytes, floods) = (self.pick(&[MIB / 4, MIB * 7 / 8]), if self.scenario.is_tight { 2 } else { 0 });
        let keys = self.new_keys(1 + floods * TIGHT_LIMIT / bytes);
        Request::Ballast { keys, bytes, ttl_ms: None, touched: true }
    }

    fn new_keys(&mut self, keys: usize) -> KeyGroup {
        self.serial += 1;
        KeyGroup { name: Blob::of(format!("ballast{}", self.serial)), keys }
    }

    fn limit_change(&mut self) -> Request {
        let more = self.pick(&[0, 0, 0, TIGHT_LIMIT / 8, TIGHT_LIMIT / 2]);
        Request::text(&format!("cache_memlimit {}", (self.scenario.memory_limit() + more) / MIB))
    }

    fn text_request(&mut self, to: ClientView) -> Request {
        let (key, flags, secs) = (self.string_key(), self.pick(&[0, 7]), self.pick(&[0, 0, 1, 2]));
        let (value, part) = (self.value(), self.part());
        let (words, data) = match (self.rng.u32(..20), to.last_cas) {
            (0..5, _) => {
                let name = self.pick(&["set", "set", "add", "replace"]);
                (words!("{name} {key} {flags} {secs} {}", value.len()), Some(value))
            }
            (5, _) => (words!("ms {key} {} F{flags} T{secs}", value.len()), Some(value)),
            (6, _) => (words!("{} {key} 0 0 {}", self.pick(&["append", "prepend"]), part.len()), Some(part)),
            (7..10, Some((key, cas))) => {
                (words!("cas {} {flags} {secs} {} {cas}", key.escape_ascii(), value.len()), Some(value))
            }
            (7..13, _) => (words!("gets {key}"), None),
            (13, _) => (words!("gat {secs} {key}"), None),
            (14, _) => (words!("touch {key} {secs}"), None),
            (15, _) => (words!("{} {key}", self.pick(&["delete", "md"])), None),
            (16, _) => (words!("incr {key} 3"), None),
            (17, _) => (words!("mg {key} f t v"), None),
            _ => (words!("get {key} {}", self.other_key(key, Self::string_key)), None),
        };
        Request::Text(words, data)
    }

    fn roma_request(&mut self) -> Request {
        let (list, hash, part) = (self.key_of(&LISTS), self.key_of(&HASHES), self.part());
        match self.rng.u32(..3) {
            0 => Request::Text(words!("alist_push {list} {}", part.len()), Some(part)),
            1 => Request::Text(words!("map_set {hash} f1 0 {} {}", self.rng.u32(..2), part.len()), Some(part)),
            _ => Request::Text(words!("alist_last {list}"), None),
        }
    }
}
