//! Counts by a name that a client can choose: errors by kind, and unsupported commands.
//!
//! Invariant: a name is short and holds only ASCII letters, digits and `_.|-`, so it can stand in any reply, log line
//! or metric. Whatever does not fit that, or comes after the table is full, is counted as [`OTHER`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use arrayvec::ArrayString;

use super::{ProtocolName, lock};

pub const OTHER: &str = "other";
/// For each protocol, so that one's rubbish cannot crowd out another's names.
const MOST_NAMES: usize = 128;
const LONGEST_KIND: usize = 32;

type ShortName = ArrayString<48>;
pub(super) type CountedName = (ProtocolName, ShortName);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NamedCount {
    pub protocol: ProtocolName,
    pub name: String,
    pub count: u64,
}

fn text(bytes: &[u8]) -> Option<ShortName> {
    ShortName::from(str::from_utf8(bytes).ok()?).ok()
}

fn other() -> ShortName {
    ShortName::from(OTHER).expect("it is short")
}

/// An error line's first word. Redis too takes a line without a fit one for an `ERR`.
pub(super) fn error_kind(line: &[u8]) -> ShortName {
    let line = line.strip_prefix(b"-").unwrap_or(line);
    let word = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
    let is_plain = word.iter().all(|&byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_kind = is_plain && (1..=LONGEST_KIND).contains(&word.len());
    text(if is_kind { word } else { b"ERR" }).expect("a kind is short ASCII")
}

/// A client that is out of step sends its values where commands belong. No command's name has a digit and most
/// secrets do, so such words are not kept.
pub(super) fn command_name(words: &[&[u8]]) -> ShortName {
    let mut name = ShortName::new();
    for word in words {
        let is_plain = word.first().is_some_and(u8::is_ascii_alphabetic)
            && word.iter().all(|byte| byte.is_ascii_alphabetic() || b"_.-".contains(byte));
        let separator = if name.is_empty() { "" } else { "|" };
        match text(word).filter(|word| is_plain && separator.len() + word.len() <= name.remaining_capacity()) {
            Some(word) => [separator, &word].into_iter().for_each(|part| name.push_str(part)),
            None => return other(),
        }
    }
    name.make_ascii_lowercase();
    if name.is_empty() { other() } else { name }
}

pub(super) fn opcode_name(opcode: u8) -> ShortName {
    ShortName::from(&format!("0x{opcode:02x}")).expect("it is short")
}

/// A set of names that stops growing.
#[derive(Default)]
pub(super) struct NameSet([BTreeSet<ShortName>; ProtocolName::ALL.len()]);

impl NameSet {
    /// Whether the name is new and there was room for it.
    pub fn insert(&mut self, (protocol, text): CountedName) -> bool {
        let names = &mut self.0[protocol as usize];
        names.len() < MOST_NAMES && names.insert(text)
    }

    fn contains(&self, (protocol, text): CountedName) -> bool {
        self.0[protocol as usize].contains(&text)
    }
}

/// A flood of errors on one loop must not slow the others.
#[derive(Default)]
#[repr(align(128))]
struct LoopCounts(Mutex<BTreeMap<CountedName, u64>>);

pub(super) struct NameCounter {
    loops: Box<[LoopCounts]>,
    /// The names that loops may count by. It is locked after a loop's counts.
    admitted: Mutex<NameSet>,
}

impl NameCounter {
    pub fn new(loops: usize) -> Self {
        Self { loops: (0..loops).map(|_| LoopCounts::default()).collect(), admitted: Mutex::default() }
    }

    /// Returns the name that it was counted by, if that is new to this loop.
    pub fn count(&self, loop_number: usize, mut name: CountedName) -> Option<CountedName> {
        let mut counts = lock(&self.loops[loop_number].0);
        if !counts.contains_key(&name) {
            let mut admitted = lock(&self.admitted);
            if !admitted.contains(name) && !admitted.insert(name) {
                name.1 = other();
            }
        }
        let count = counts.entry(name).or_default();
        *count += 1;
        (*count == 1).then_some(name)
    }

    /// In order of protocol and name.
    pub fn counts(&self) -> Vec<NamedCount> {
        let mut sums = BTreeMap::<CountedName, u64>::new();
        for counts in &self.loops {
            lock(&counts.0).iter().for_each(|(name, count)| *sums.entry(*name).or_default() += count);
        }
        sums.into_iter()
            .map(|((protocol, name), count)| NamedCount { protocol, name: name.to_string(), count })
            .collect()
    }

    pub fn reset(&self) {
        *lock(&self.admitted) = NameSet::default();
        self.loops.iter().for_each(|counts| lock(&counts.0).clear());
    }
}
