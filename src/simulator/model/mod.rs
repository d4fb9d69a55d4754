//! What the server must look like from outside: a map, a clock, and one request at a time.
//!
//! The model shares no code with the server. It knows only the forms of commands that the workload sends.

mod redis;
mod text;

use std::collections::BTreeMap;
use std::fmt;

use arrayvec::ArrayVec;

use super::history::Operation;
use super::reply::Reply;
use super::request::{Request, ScriptEnding, Words};
use super::shared::{Abridged, Blob, Digested, digest, number};

/// The ways in which a run's store may fall short of a plain map.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    /// Any key may go between two requests.
    pub may_evict: bool,
    /// A request that stores anything may be refused, and then changes nothing.
    pub may_refuse: bool,
    /// A transaction or script whose items are larger than this together may be refused by any store.
    pub transaction_bytes: usize,
}

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key {
    db: u8,
    name: ArrayVec<u8, 8>,
}

impl Key {
    /// `None` for a word that is too long to be one of the workload's keys.
    fn named(db: u8, name: &[u8]) -> Option<Self> {
        Some(Self { db, name: name.try_into().ok()? })
    }

    fn new(db: u8, name: &[u8]) -> Self {
        Self::named(db, name).expect("the workload's keys are short")
    }
}

#[derive(Clone, PartialEq, Eq, Hash)]
enum Value {
    String(Blob),
    List(Digested<Vec<Blob>>),
    /// Fields and their values, oldest first.
    Hash(Digested<Vec<(Blob, Blob)>>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Item {
    value: Value,
    flags: u32,
    deadline_ms: Option<u64>,
    /// The server chooses this, so it is unknown until a client has read it.
    cas: Option<u64>,
}

impl Item {
    fn new(value: Value) -> Self {
        Self { value, flags: 0, deadline_ms: None, cas: None }
    }

    fn bytes(&self) -> usize {
        match &self.value {
            Value::String(bytes) => bytes.len(),
            Value::List(elements) => elements.iter().map(|element| element.len()).sum(),
            Value::Hash(fields) => fields.iter().map(|(field, value)| field.len() + value.len()).sum(),
        }
    }
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Watch {
    keys: Vec<Key>,
    is_broken: bool,
}

/// Invariant: no deadline in it has been reached.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Model {
    now_ms: u64,
    items: BTreeMap<Key, Item>,
    /// When database 0 is to be emptied.
    flush_ms: Option<u64>,
    /// By connection.
    watches: BTreeMap<usize, Watch>,
}

/// How far a request went. Each includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Impact {
    /// The reply shows that nothing changed, whatever the state was.
    None,
    Changed,
    Stored,
}

impl Model {
    pub fn now_ms(&self) -> u64 {
        self.now_ms
    }

    pub fn advance_to(&mut self, now_ms: u64) {
        self.now_ms = now_ms;
        let is_flushed = self.flush_ms.take_if(|flush_ms| *flush_ms <= now_ms).is_some();
        self.remove_if(|key, item| is_flushed && key.db == 0 || item.deadline_ms.is_some_and(|ms| ms <= now_ms));
    }

    pub fn evict(&mut self, key: &Key) {
        self.remove(key);
    }

    fn remove(&mut self, key: &Key) -> Option<Item> {
        let item = self.items.remove(key)?;
        self.break_watches(key);
        Some(item)
    }

    fn remove_if(&mut self, goes: impl Fn(&Key, &Item) -> bool) {
        let keys: Vec<_> =
            self.items.iter().filter(|(key, item)| goes(key, item)).map(|(key, _)| key.clone()).collect();
        keys.iter().for_each(|key| drop(self.remove(key)));
    }

    fn break_watches(&mut self, key: &Key) {
        self.watches.values_mut().for_each(|watch| watch.is_broken |= watch.keys.contains(key));
    }

    /// Whether evictions alone lead from this state to `other`.
    pub fn can_become(&self, other: &Self) -> bool {
        let mut evicted = self.clone();
        evicted.remove_if(|key, _| !other.items.contains_key(key));
        evicted == *other
    }

    /// The keys that exist, and whose eviction could change what the request does.
    pub fn keys_of(&self, connection: usize, db: u8, request: &Request) -> Vec<Key> {
        let mut keys = Vec::new();
        for command in request.commands() {
            keys.extend(command.0[1..].iter().filter_map(|word| Key::named(db, word)));
            if let [b"MOVE", name, to] = command.slices()[..] {
                keys.push(Key::new(argument(to), name));
            }
        }
        match request {
            Request::Survey(group) => keys.push(Key::new(db, &group.name)),
            Request::Transaction(_) => {
                keys.extend(self.watches.get(&connection).into_iter().flat_map(|w| w.keys.clone()))
            }
            _ => {}
        }
        keys.retain(|key| self.items.contains_key(key));
        keys.sort();
        keys.dedup();
        keys
    }

    /// Stands for all that the reply to a request on these keys depends on, unless that is a save.
    pub fn digest_of(&self, connection: usize, keys: &[Key]) -> u64 {
        let items: Vec<_> = keys.iter().map(|key| (key, &self.items[key])).collect();
        digest(&(self.now_ms, self.watches.get(&connection), items))
    }

    /// Runs the operation now. `None` if it cannot have given its reply, which leaves the model in no useful state.
    pub fn apply(&mut self, operation: &Operation, rules: Rules) -> Option<Impact> {
        let Operation { connection, db, request, reply, .. } = operation;
        match reply {
            Reply::Saved { at_ms, reads } => self.save(*at_ms, reads, rules),
            _ if reply.is_refusal() => self.refuse(operation, rules),
            _ => self.answer(*connection, *db, request, reply, rules),
        }
    }

    fn answer(&mut self, connection: usize, db: u8, request: &Request, reply: &Reply, rules: Rules) -> Option<Impact> {
        let (expected, impact) = self.run(connection, db, request, reply);
        let is_partly_evicted = || match (request, reply, &expected) {
            (Request::Survey(_), Reply::Array(answers), Reply::Array(whole)) => {
                *answers == [whole[0].clone(), Reply::Nil]
            }
            _ => false,
        };
        (reply.matches(&expected) || rules.may_evict && is_partly_evicted()).then_some(impact)
    }

    fn refuse(&mut self, operation: &Operation, rules: Rules) -> Option<Impact> {
        let Operation { connection, db, request, reply, .. } = operation;
        let mut step =
            Execution { model: &mut self.clone(), connection: *connection, db: *db, impact: Impact::None, bytes: 0 };
        step.attempt(request, reply);
        let is_excused = rules.may_refuse || request.is_transaction_or_script() && step.bytes > rules.transaction_bytes;
        let ends_watch = matches!(request, Request::Transaction(_)) && self.watches.remove(connection).is_some();
        (step.impact == Impact::Stored && is_excused).then_some(if ends_watch { Impact::Changed } else { Impact::None })
    }

    /// The file must hold this state, less what has expired by the time that it is loaded.
    fn save(&mut self, loaded_ms: u64, reads: &[(u8, Request, Reply)], rules: Rules) -> Option<Impact> {
        const READER: usize = usize::MAX;
        let (mut loaded, mut impact) = (self.clone(), Impact::None);
        loaded.advance_to(loaded_ms);
        for (db, request, reply) in reads {
            if loaded.answer(READER, *db, request, reply, rules).is_none() {
                for key in loaded.keys_of(READER, *db, request).iter().filter(|_| rules.may_evict) {
                    loaded.remove(key);
                    self.remove(key);
                    impact = Impact::Changed;
                }
                loaded.answer(READER, *db, request, reply, rules)?;
            }
        }
        Some(impact)
    }

    /// The right reply. `seen` supplies what the server is free to choose.
    pub fn run(&mut self, connection: usize, db: u8, request: &Request, seen: &Reply) -> (Reply, Impact) {
        let undone = matches!(request, Request::Script { ending: ScriptEnding::HitsLimit, .. });
        if undone {
            return (Reply::error("ERR"), Impact::None);
        }
        let mut step = Execution { model: self, connection, db, impact: Impact::None, bytes: 0 };
        (step.attempt(request, seen), step.impact)
    }
}

/// One request under way.
struct Execution<'a> {
    model: &'a mut Model,
    connection: usize,
    db: u8,
    impact: Impact,
    /// The size of all the items that it has stored, replaced or removed.
    bytes: usize,
}

impl Execution<'_> {
    fn attempt(&mut self, request: &Request, seen: &Reply) -> Reply {
        match request {
            Request::Redis(words) => self.redis(words),
            Request::Text(words, data) => self.text(words, data.as_ref(), seen),
            Request::Transaction(commands) => match self.end_watch() {
                Some(Watch { is_broken: true, .. }) => Reply::Nil,
                _ => self.redis_all(commands),
            },
            Request::Script { commands, ending: ScriptEnding::Returns, .. } => self.redis_all(commands),
            Request::Script { commands, .. } => {
                self.note(Impact::Changed);
                self.redis_all(commands);
                Reply::error("ERR")
            }
            Request::Fill(group, value) => self.redis(&Words::of("SET").with([group.name.clone(), value.clone()])),
            Request::Survey(group) => self.redis(&Words::of("MGET").with([group.name.clone()])),
            Request::Ballast { .. } => {
                self.note(if seen.is_refusal() { Impact::Stored } else { Impact::None });
                Reply::line("OK")
            }
            Request::Save => Reply::line("a file"),
        }
    }

    fn redis_all(&mut self, commands: &[Words]) -> Reply {
        Reply::Array(commands.iter().map(|command| self.redis(command)).collect())
    }

    fn note(&mut self, impact: Impact) {
        self.impact = self.impact.max(impact);
    }

    fn end_watch(&mut self) -> Option<Watch> {
        self.model.watches.remove(&self.connection).inspect(|_| self.note(Impact::Changed))
    }

    fn get(&self, name: &[u8]) -> Option<&Item> {
        self.model.items.get(&Key::new(self.db, name))
    }

    fn put(&mut self, name: &[u8], item: Item) {
        self.put_in(self.db, name, item);
    }

    fn put_in(&mut self, db: u8, name: &[u8], item: Item) {
        let key = Key::new(db, name);
        self.note(Impact::Stored);
        self.bytes += item.bytes() + self.model.remove(&key).map_or(0, |old| old.bytes());
        if item.deadline_ms.is_none_or(|deadline_ms| deadline_ms > self.model.now_ms) {
            self.model.break_watches(&key);
            self.model.items.insert(key, item);
        }
    }

    /// Replaces a key's value, and keeps its flags and deadline.
    fn update(&mut self, name: &[u8], value: Value) {
        let item = match self.get(name) {
            Some(old) => Item { value, cas: None, ..*old },
            None => Item::new(value),
        };
        self.put(name, item);
    }

    fn delete(&mut self, name: &[u8]) -> Option<Item> {
        let item = self.model.remove(&Key::new(self.db, name))?;
        self.note(Impact::Changed);
        self.bytes += item.bytes();
        Some(item)
    }

    /// Returns whether the key existed.
    fn expire(&mut self, name: &[u8], deadline_ms: Option<u64>) -> bool {
        self.get(name).cloned().map(|item| self.put(name, Item { deadline_ms, ..item })).is_some()
    }

    fn flush(&mut self, goes: impl Fn(u8) -> bool) {
        self.note(Impact::Changed);
        self.model.remove_if(|key, _| goes(key.db));
    }
}

fn argument<T: std::str::FromStr>(word: &[u8]) -> T {
    number(word).expect("the workload sends a number here")
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        writeln!(f, "  at {} ms, to be flushed at {:?}", self.now_ms, self.flush_ms)?;
        for (Key { db, name }, Item { value, flags, deadline_ms, cas }) in &self.items {
            let value = match value {
                Value::String(bytes) => format!("{bytes:?}"),
                Value::List(elements) => format!("list {:?}", Abridged(elements)),
                Value::Hash(fields) => format!("hash {:?}", Abridged(fields)),
            };
            writeln!(
                f,
                "  db {db} {} = {value}, flags {flags}, until {deadline_ms:?}, CAS {cas:?}",
                name.escape_ascii()
            )?;
        }
        self.watches.iter().try_for_each(|(connection, watch)| {
            writeln!(f, "  connection {connection} has a watch, broken: {}", watch.is_broken)
        })
    }
}
