//! Commands as memcached's three protocols mean them: storage modes, CAS values, and the marks with which clients
//! agree on who refreshes an item.

use super::string::{self, Condition, Delta, End, Expiry, Extend, OnMissing, Write};
use super::{Context, Refusal, keys};
use crate::clock::Deadline;
use crate::instance::Counter;
use crate::store::{Entry, Item, Key, Kind, NewItem, Scope};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    Set,
    Add,
    Replace,
    Append,
    Prepend,
}

/// The CAS value that a command leaves its item with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NewCas {
    /// The client will not see it, so the item need not carry one.
    Unasked,
    Issued,
    Chosen(u64),
}

impl NewCas {
    /// Returns the value, or 0 if it was not asked for.
    #[inline(always)]
    fn apply(self, entry: &mut Entry) -> u64 {
        match self {
            Self::Unasked => 0,
            Self::Issued | Self::Chosen(0) => entry.cas(),
            Self::Chosen(cas) => {
                entry.set_cas(cas);
                cas
            }
        }
    }
}

/// Runs a command that looks before it writes. Making room may unlock the key's shard, so that is done first.
fn in_one_step<R>(cx: &mut Context, key: &Key, bytes: usize, work: impl FnOnce(&mut Context) -> R) -> R {
    cx.atomically(Scope::Keys(&[*key]), key.bytes.len() + bytes, work)
}

/// Finds a string, and counts that as a get or, if the client will set its deadline, as a touch.
#[inline(always)]
pub fn look_up<'c>(cx: &'c mut Context, key: &Key, touches: bool) -> Result<Entry<'c>, Refusal> {
    if !touches {
        return string::look_up(cx, key);
    }
    let found = string::string_entry(cx.access.shard(key).entry(key));
    cx.counters.count(if found.is_ok() { Counter::TouchHits } else { Counter::TouchMisses });
    found
}

/// Shows a string and, if asked for, its CAS value; then sets its deadline. Returns whether there was one.
#[inline(always)]
pub fn get(
    cx: &mut Context,
    key: &Key,
    with_cas: bool,
    touch: Option<Deadline>,
    show: impl FnOnce(Item, Option<u64>),
) -> bool {
    let now = cx.now();
    let Ok(mut entry) = look_up(cx, key, touch.is_some()) else { return false };
    entry.hit();
    let cas = with_cas.then(|| entry.cas());
    show(entry.item(), cas);
    if let Some(deadline) = touch {
        keys::expire(entry, deadline, now);
    }
    true
}

/// Stores an empty item in place of a missing one, for others to wait on while one client fetches the value.
/// The caller gives it its deadline.
pub fn claim_miss<'c>(cx: &'c mut Context, key: &Key, new_cas: NewCas) -> Result<Entry<'c>, Refusal> {
    let shard = cx.access.shard_for_write(key, key.bytes.len() + 16);
    if shard.entry(key).is_some() {
        return Err(Refusal::Exists);
    }
    let mut entry = shard.put(key, NewItem::new(Kind::String, b""))?;
    new_cas.apply(&mut entry);
    Ok(entry)
}

#[derive(Clone, Copy)]
pub struct Put<'a> {
    pub value: &'a [u8],
    pub mode: Mode,
    /// An item that is appended or prepended to keeps its own flags and deadline.
    pub flags: u32,
    pub deadline: Deadline,
    /// The CAS value that the item must have. Adding ignores it.
    pub if_cas: Option<u64>,
    /// Lets appending and prepending create the item, with this deadline.
    pub create: Option<Deadline>,
    pub new_cas: NewCas,
}

impl<'a> Put<'a> {
    #[inline(always)]
    pub fn new(mode: Mode, value: &'a [u8], flags: u32, deadline: Deadline) -> Self {
        Self { value, mode, flags, deadline, if_cas: None, create: None, new_cas: NewCas::Unasked }
    }
}

/// What a write left behind.
#[derive(Clone, Copy, Debug, Default)]
pub struct Written {
    pub cas: u64,
    pub len: usize,
}

/// The caller has checked the value against the item limit. [`Refusal::Missing`] means that there was no item to
/// compare a CAS value with; an item that the mode wanted and did not find is a [`Refusal::Declined`].
#[inline(always)]
pub fn put(cx: &mut Context, key: &Key, put: &Put) -> Result<Written, Refusal> {
    let when = match (put.mode, put.if_cas) {
        (Mode::Append, _) => return extend(cx, key, put, End::Back),
        (Mode::Prepend, _) => return extend(cx, key, put, End::Front),
        (Mode::Add, _) => Condition::Absent,
        (_, Some(cas)) => Condition::Unchanged(cas),
        (Mode::Set, None) => Condition::Always,
        (Mode::Replace, None) => Condition::Present,
    };
    let write = Write { value: put.value, flags: put.flags, expiry: Expiry::At(put.deadline), when };
    let cas = match string::store_with_room(cx, key, write, put.new_cas != NewCas::Unasked) {
        Ok(Some(mut entry)) => put.new_cas.apply(&mut entry),
        // The item expired as it was stored.
        Ok(None) => match put.new_cas {
            NewCas::Chosen(cas) => cas,
            _ => cx.access.shard(key).issue_cas(),
        },
        Err(Refusal::Missing) if put.if_cas.is_none() => return Err(Refusal::Declined),
        Err(refusal) => return Err(refusal),
    };
    Ok(Written { cas, len: put.value.len() })
}

fn extend(cx: &mut Context, key: &Key, put: &Put, end: End) -> Result<Written, Refusal> {
    let extend = Extend {
        bytes: put.value,
        end,
        limit: cx.instance.store.item_limit(),
        when: put.if_cas.filter(|&cas| cas != 0).map_or(Condition::Always, Condition::Unchanged),
        missing: put.create.map_or(OnMissing::Refuse, |deadline| OnMissing::Create(put.flags, deadline)),
    };
    match string::extend(cx, key, extend) {
        Ok(mut entry) => {
            entry.forget_fetch();
            Ok(Written { cas: put.new_cas.apply(&mut entry), len: entry.item().value().len() })
        }
        Err(refusal @ (Refusal::Changed | Refusal::NoRoom)) => Err(refusal),
        Err(_) => Err(Refusal::Declined),
    }
}

/// As [`put`], but a write that a newer one has overtaken is stored all the same. It is marked as stale, and keeps
/// the newer one's deadline and its claim to a refresh.
pub fn put_even_if_overtaken(cx: &mut Context, key: &Key, late: &Put) -> Result<Written, Refusal> {
    in_one_step(cx, key, late.value.len(), |cx| {
        let newer = match (late.mode, late.if_cas, string::string_entry(cx.access.shard(key).entry(key))) {
            (Mode::Set | Mode::Replace, Some(cas), Ok(mut entry)) => {
                (entry.cas() > cas).then(|| (entry.cas(), entry.item().deadline(), entry.item().refresh_won()))
            }
            _ => None,
        };
        let Some((cas, deadline, refresh_won)) = newer else { return put(cx, key, late) };
        let written = put(cx, key, &Put { deadline, if_cas: Some(cas), ..*late })?;
        if let Some(mut entry) = cx.access.shard(key).entry(key) {
            entry.set_stale(true);
            entry.set_refresh_won(refresh_won);
        }
        Ok(written)
    })
}

/// Turns down a value over the item limit.
pub fn refuse_too_large(cx: &mut Context, key: &Key, mode: Mode, if_cas: Option<u64>) {
    cx.counters.count(Counter::StoresTooLarge);
    // The client meant to replace the old value, which must not go on being served.
    if (mode, if_cas) == (Mode::Set, None) {
        cx.access.shard(key).remove(key);
    }
}

/// Checks a CAS value for a command that is not counted as a `cas`.
fn compare(cx: &mut Context, key: &Key, if_cas: Option<u64>) -> Result<(), Refusal> {
    match if_cas.and_then(|cas| Some(cx.access.shard(key).entry(key)?.item().cas() == Some(cas))) {
        Some(false) => Err(Refusal::Changed),
        _ => Ok(()),
    }
}

pub fn delete(cx: &mut Context, key: &Key, if_cas: Option<u64>) -> Result<(), Refusal> {
    compare(cx, key, if_cas)?;
    if keys::delete(cx, key) { Ok(()) } else { Err(Refusal::Missing) }
}

/// A deletion that leaves the item in place.
pub struct Invalidate {
    pub if_cas: Option<u64>,
    /// Replaces the item with an empty one that has these flags.
    pub empty: Option<u32>,
    /// Marks it as stale, so that the next reader refreshes it.
    pub stale: bool,
    pub deadline: Option<Deadline>,
    pub new_cas: NewCas,
}

pub fn invalidate(cx: &mut Context, key: &Key, how: &Invalidate) -> Result<(), Refusal> {
    let now = cx.now();
    compare(cx, key, how.if_cas)?;
    let found = cx.access.shard(key).entry(key);
    cx.counters.count(if found.is_some() { Counter::DeleteHits } else { Counter::DeleteMisses });
    let mut entry = match found {
        None => return Err(Refusal::Missing),
        Some(entry) if entry.kind() == Kind::String => entry,
        // A collection cannot be served stale, and must not go on being served as fresh.
        Some(entry) => {
            entry.remove();
            return Ok(());
        }
    };
    if let Some(flags) = how.empty {
        entry.set_value(b"")?;
        entry.set_flags(flags);
        entry.set_deadline(Deadline::NEVER);
        entry.forget_fetch();
    }
    entry.set_stale(how.stale);
    entry.set_refresh_won(false);
    entry.set_cas(0);
    how.new_cas.apply(&mut entry);
    if let Some(deadline) = how.deadline {
        keys::expire(entry, deadline, now);
    }
    Ok(())
}

pub struct Count {
    pub by: Delta,
    pub if_cas: Option<u64>,
    /// The first number and the deadline of a counter that is missing.
    pub create: Option<(u64, Deadline)>,
    /// The new deadline of one that is not.
    pub touch: Option<Deadline>,
    pub new_cas: NewCas,
}

pub struct Counted {
    pub number: u64,
    pub cas: u64,
    /// `None` if the counter was created.
    pub old_deadline: Option<Deadline>,
}

pub fn count(cx: &mut Context, key: &Key, count: &Count) -> Result<Counted, Refusal> {
    let now = cx.now();
    in_one_step(cx, key, 1, |cx| {
        let old = cx.access.shard(key).entry(key).map(Entry::into_item);
        let old_deadline = old.map(|item| item.deadline());
        // memcached calls an empty value no number whatever its CAS value.
        if old.is_some_and(|item| item.stored_bytes() > 0) {
            compare(cx, key, count.if_cas.filter(|&cas| cas != 0))?;
        }
        let missing = count.create.map_or(OnMissing::Refuse, |(first, at)| OnMissing::Create(first.into(), at));
        let (number, mut entry) = string::adjust(cx, key, count.by, missing)?;
        let cas = count.new_cas.apply(&mut entry);
        if let Some(deadline) = count.touch.filter(|_| old_deadline.is_some()) {
            keys::expire(entry, deadline, now);
        }
        Ok(Counted { number: number as u64, cas, old_deadline })
    })
}
