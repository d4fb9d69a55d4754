//! What one of a primary's commands does, as far as the follower must know: above all, which keys it reads and writes.
//!
//! A primary sends only writes that took effect, and has already made them repeatable: times are absolute, and a
//! random or blocking command has become the plain one that it amounted to.

use smallvec::{SmallVec, smallvec};

use super::stream::Sent;
use crate::command::number;
use crate::protocol::resp::replay;

/// A key by its database and its name, either of which may be beyond the store's limits.
pub type KeyName<'a> = (u64, &'a [u8]);
type KeyNames<'a> = SmallVec<[KeyName<'a>; 2]>;

#[allow(clippy::large_enum_variant, reason = "nearly every plan is a write")]
pub enum CommandPlan<'a> {
    Nothing,
    /// The primary wants to hear how far the follower has come.
    Acknowledge,
    Publish(Vec<&'a [u8]>),
    LoadFunctions,
    /// Empties one database, or all.
    Flush(Option<u64>),
    /// It changes keys that it does not name, so only a new copy can follow it.
    CopyAgain,
    /// A script itself, where its writes should be. Only Redis 6 and earlier can send one.
    Script,
    Write(PlannedWrite<'a>),
}

pub struct PlannedWrite<'a> {
    pub db: u64,
    pub words: Vec<&'a [u8]>,
    pub is_cut: bool,
    /// The keys that its handler locks. Those of `COPY` include one that it does not touch, if it has `DB`.
    pub locked: KeyNames<'a>,
    /// The keys whose old values decide the new ones.
    pub sources: KeyNames<'a>,
    /// The keys that it may leave with a new value.
    pub targets: KeyNames<'a>,
    /// The keys that it is certain to remove.
    pub removed: KeyNames<'a>,
    /// It may read keys that it does not name.
    pub reads_others: bool,
    pub can_grow: bool,
}

fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

impl<'a> CommandPlan<'a> {
    /// `db` is the selected database, which the command may change.
    pub fn of(Sent { mut words, is_cut }: Sent<'a>, db: &mut u64) -> Self {
        let name: SmallVec<[u8; 24]> = words[0].iter().take(24).map(u8::to_ascii_lowercase).collect();
        let has = |keyword| words.get(1).is_some_and(|word| is(word, keyword));
        match (&name[..], words.get(1)) {
            (b"ping" | b"multi" | b"exec" | b"script", _) => Self::Nothing,
            (b"replconf", _) if has("getack") => Self::Acknowledge,
            (b"function", _) if has("load") || has("restore") => Self::LoadFunctions,
            (b"replconf" | b"function", _) => Self::Nothing,
            (b"select", Some(number)) => {
                *db = number::unsigned(number).unwrap_or(u64::MAX);
                Self::Nothing
            }
            (b"publish" | b"spublish", _) if is_cut => Self::Nothing,
            (b"publish" | b"spublish", _) => Self::Publish(words),
            (b"flushdb", _) => Self::Flush(Some(*db)),
            (b"flushall", _) => Self::Flush(None),
            (b"eval" | b"evalsha", _) => Self::Script,
            (b"swapdb" | b"trimslots" | b"sflush" | b"cluster", _) | (_, None) => Self::CopyAgain,
            (name, _) => {
                if name == b"hsetex" {
                    simplify_hsetex(&mut words);
                }
                Self::Write(PlannedWrite::of(name, words, is_cut, *db))
            }
        }
    }
}

/// With no expiry among its options it is an `HSET`. Redis sends `HINCRBYFLOAT` in this form, for any hash.
fn simplify_hsetex(words: &mut Vec<&[u8]>) {
    let is_harmless = |word: &&&[u8]| ["keepttl", "fnx", "fxx", "nx", "xx"].iter().any(|option| is(word, option));
    let fields_at = 2 + words[2..].iter().take_while(is_harmless).count();
    if words.len() > fields_at + 2 && is(words[fields_at], "fields") {
        words.drain(2..fields_at + 2);
        words[0] = b"HSET";
    }
}

impl<'a> PlannedWrite<'a> {
    /// `name` is in lower case, and at least one word follows it.
    fn of(name: &[u8], words: Vec<&'a [u8]>, is_cut: bool, db: u64) -> Self {
        let after = |keyword, from: usize| {
            let pairs = words.get(from..).unwrap_or_default().windows(2);
            pairs.rev().find(|pair| is(pair[0], keyword)).map(|pair| pair[1])
        };
        let other_db = |word: Option<&[u8]>| word.map_or(db, |word| number::unsigned(word).unwrap_or(u64::MAX));
        let (first, second) = ((db, words[1]), words.get(2).copied());
        let mut keys = KeyNames::new();
        replay::for_each_key(&words, |key| keys.push((db, key)));
        let locked = keys.clone();
        if keys.is_empty() {
            // A command that we lack. Nearly all of those, modules' too, write the key that they name first.
            keys.push(match name {
                b"xgroup" | b"pfdebug" => (db, second.unwrap_or_default()),
                _ => first,
            });
        }
        // Such a `SET` needs nothing of the old value, not even that it exists.
        let is_plain_set = || words.len() == 3 || words.len() == 5 && is(words[3], "pxat");
        let (sources, targets, removed): (KeyNames, KeyNames, KeyNames) = match name {
            b"del" | b"unlink" => (KeyNames::new(), KeyNames::new(), keys),
            b"set" if is_plain_set() => (KeyNames::new(), keys, KeyNames::new()),
            b"setnx" | b"mset" | b"msetnx" | b"restore" | b"restore-asking" => (KeyNames::new(), keys, KeyNames::new()),
            b"rename" | b"renamenx" => {
                (smallvec![first], second.map(|to| (db, to)).into_iter().collect(), smallvec![first])
            }
            b"move" => (smallvec![first], smallvec![(other_db(second), words[1])], smallvec![first]),
            b"copy" => (
                smallvec![first],
                second.map(|to| (other_db(after("db", 3)), to)).into_iter().collect(),
                KeyNames::new(),
            ),
            b"sort" | b"georadius" | b"georadiusbymember" => {
                let target = after("store", 2).or_else(|| after("storedist", 2));
                (smallvec![first], target.map(|to| (db, to)).into_iter().collect(), KeyNames::new())
            }
            _ if name == b"bitop" || name.ends_with(b"store") => (keys[1..].into(), keys[..1].into(), KeyNames::new()),
            _ => (keys.clone(), keys, KeyNames::new()),
        };
        const SHRINKING: [&[u8]; 11] =
            [b"del", b"unlink", b"lpop", b"rpop", b"lrem", b"ltrim", b"hdel", b"srem", b"zrem", b"zpop", b"persist"];
        let can_grow = name == b"rpoplpush" || !SHRINKING.iter().any(|start| name.starts_with(start));
        let reads_others = name == b"sort" && words[2..].iter().any(|word| word.contains(&b'*'));
        Self { db, words, is_cut, locked, sources, targets, removed, reads_others, can_grow }
    }

    pub fn names(&self) -> impl Iterator<Item = KeyName<'a>> {
        self.sources.iter().chain(&self.targets).chain(&self.removed).copied()
    }
}
