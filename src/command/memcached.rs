//! Commands as memcached's three protocols mean them: storage modes, CAS values and counters.

use super::keys::NewDeadline;
use super::string::{self, Condition, Delta, End, Expiry, Extend, OnMissing, Write};
use super::{Context, Refusal, keys, read};
use crate::clock::Deadline;
use crate::instance::broker::Event;
use crate::instance::{ClassCounter, Counter};
use crate::store::{Entry, Item, Key, Kind, SizeClass};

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
    pub(super) fn apply(self, entry: &mut Entry) -> u64 {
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

/// Finds a string, and counts that as a get or, if the client will set its deadline, as a touch.
#[inline(always)]
pub(super) fn look_up<'c>(cx: &'c mut Context, key: &Key, touches: bool) -> Result<Entry<'c>, Refusal> {
    let class_counts = &cx.state.class_counts;
    let (found, counter) = if touches {
        let found = string::string_entry(cx.worker.entry(key));
        cx.counts.count(if found.is_ok() { Counter::TouchHits } else { Counter::TouchMisses });
        (found, ClassCounter::TouchHits)
    } else {
        (string::look_up(cx, key), ClassCounter::GetHits)
    };
    found.inspect(|entry| class_counts.count(counter, entry.item().size_class()))
}

/// Counts for the size class of the key's item, if it has one.
#[inline]
fn count_in_class(cx: &mut Context, key: &Key, counter: ClassCounter) {
    if let Some(item) = cx.worker.item(key) {
        cx.state.class_counts.count(counter, item.size_class());
    }
}

/// Sets a key's deadline. Returns whether the key existed.
pub fn touch(cx: &mut Context, key: &Key, deadline: Deadline) -> bool {
    count_in_class(cx, key, ClassCounter::TouchHits);
    keys::touch(cx, key, deadline)
}

/// Shows a string and, if asked for, its CAS value. Returns whether there was one. It needs no scope.
#[inline(always)]
pub fn get(cx: &mut Context, key: &Key, with_cas: bool, mut show: impl FnMut(Item, Option<u64>)) -> bool {
    let class_counts = &cx.state.class_counts;
    read::string(
        cx,
        key,
        with_cas,
        #[inline(always)]
        |item| {
            let Ok(item) = item else { return false };
            class_counts.count(ClassCounter::GetHits, item.size_class());
            show(item, if with_cas { item.cas() } else { None });
            true
        },
    )
}

/// As [`get`], and then sets the string's deadline.
pub fn get_and_touch(
    cx: &mut Context,
    key: &Key,
    with_cas: bool,
    deadline: Deadline,
    show: impl FnOnce(Item, Option<u64>),
) -> bool {
    let deadline = NewDeadline::new(cx, deadline);
    let Ok(mut entry) = look_up(cx, key, true) else { return false };
    entry.hit();
    let cas = with_cas.then(|| entry.cas());
    show(entry.item(), cas);
    deadline.apply(entry);
    true
}

/// Shows an item of any type with its CAS value, and counts no use. Returns whether there was one.
pub fn inspect(cx: &mut Context, key: &Key, show: impl FnOnce(Item, u64)) -> bool {
    cx.worker.entry(key).map(|mut entry| (entry.cas(), entry)).map(|(cas, entry)| show(entry.item(), cas)).is_some()
}

#[derive(Clone, Copy)]
pub struct Put<'a> {
    pub value: &'a [u8],
    pub mode: Mode,
    /// An item that is appended or prepended to keeps its own flags, and its deadline unless this `sets_deadline`.
    pub flags: u32,
    pub deadline: Deadline,
    pub sets_deadline: bool,
    /// The CAS value that the item must have. Adding ignores it.
    pub if_cas: Option<u64>,
    /// Lets appending and prepending create the item, with this deadline.
    pub create: Option<Deadline>,
    pub new_cas: NewCas,
    /// Lets appending and prepending go past the item limit, up to the value limit.
    pub is_large: bool,
}

impl<'a> Put<'a> {
    #[inline(always)]
    pub fn new(mode: Mode, value: &'a [u8], flags: u32, deadline: Deadline) -> Self {
        Self {
            value,
            mode,
            flags,
            deadline,
            sets_deadline: false,
            if_cas: None,
            create: None,
            new_cas: NewCas::Unasked,
            is_large: false,
        }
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
    let stored = match put.new_cas {
        NewCas::Unasked => string::store_classed(cx, key, write).map(|class| class.map(|class| (0, class))),
        asked => string::store_for_cas(cx, key, write)
            .map(|entry| entry.map(|mut entry| (asked.apply(&mut entry), entry.item().size_class()))),
    };
    let (cas, class) = match stored {
        Ok(Some(stored)) => stored,
        // The item expired as it was stored.
        Ok(None) => match put.new_cas {
            NewCas::Chosen(cas) => (cas, class_if_stored(key, put.value)),
            _ => (cx.worker.issue_cas(key.id), class_if_stored(key, put.value)),
        },
        Err(Refusal::Missing) if put.if_cas.is_none() => return Err(refused(cx, key, put.value, Refusal::Declined)),
        Err(refusal) => return Err(refused(cx, key, put.value, refusal)),
    };
    cx.state.class_counts.count(ClassCounter::Stores, class);
    if let Condition::Unchanged(_) = when {
        cx.state.class_counts.count(ClassCounter::CasHits, class);
    }
    Ok(Written { cas, len: put.value.len() })
}

fn class_if_stored(key: &Key, value: &[u8]) -> SizeClass {
    const HEADER_BYTES: usize = 8;
    SizeClass::of_bytes(HEADER_BYTES + key.bytes.len() + value.len())
}

/// Counts a write that stored nothing. One that found no room is left out, as in memcached, and may be run again.
#[inline(never)]
fn refused(cx: &mut Context, key: &Key, value: &[u8], refusal: Refusal) -> Refusal {
    if refusal != Refusal::NoRoom {
        let class = cx.worker.item(key).map_or(class_if_stored(key, value), |item| item.size_class());
        cx.state.class_counts.count(ClassCounter::Stores, class);
        if refusal == Refusal::Changed {
            cx.state.class_counts.count(ClassCounter::CasMismatches, class);
        }
    }
    refusal
}

fn extend(cx: &mut Context, key: &Key, put: &Put, end: End) -> Result<Written, Refusal> {
    let (store, class_counts) = (&cx.instance.store, &cx.state.class_counts);
    // An item that is created has nothing to be compared with.
    let if_cas = put.if_cas.filter(|&cas| cas != 0 && (put.create.is_none() || cx.worker.item(key).is_some()));
    let extend = Extend {
        bytes: put.value,
        end,
        limit: if put.is_large { store.value_limit() } else { store.item_limit() },
        when: if_cas.map_or(Condition::Always, Condition::Unchanged),
        missing: put.create.map_or(OnMissing::Refuse, |deadline| OnMissing::Create(put.flags, deadline)),
    };
    let deadline = put.sets_deadline.then(|| NewDeadline::new(cx, put.deadline));
    match string::extend_entry(cx, key, extend) {
        Ok(mut entry) => {
            entry.forget_fetch();
            class_counts.count(ClassCounter::Stores, entry.item().size_class());
            if if_cas.is_some() {
                class_counts.count(ClassCounter::CasHits, entry.item().size_class());
            }
            let written = Written { cas: put.new_cas.apply(&mut entry), len: entry.item().value().len() };
            if let Some(deadline) = deadline {
                deadline.apply(entry);
            }
            Ok(written)
        }
        Err(refusal @ (Refusal::Changed | Refusal::NoRoom)) => Err(refused(cx, key, put.value, refusal)),
        Err(_) => Err(refused(cx, key, put.value, Refusal::Declined)),
    }
}

/// As [`put`], but a write that a newer one has overtaken is stored all the same. It is marked as stale, and keeps
/// the newer one's deadline and its claim to a refresh.
pub fn put_even_if_overtaken(cx: &mut Context, key: &Key, late: &Put) -> Result<Written, Refusal> {
    let newer = match (late.mode, late.if_cas, string::string_entry(cx.worker.entry(key))) {
        (Mode::Set | Mode::Replace, Some(cas), Ok(mut entry)) => {
            (entry.cas() > cas).then(|| (entry.cas(), entry.item().deadline(), entry.item().refresh_won()))
        }
        _ => None,
    };
    let Some((cas, deadline, refresh_won)) = newer else { return put(cx, key, late) };
    let written = put(cx, key, &Put { deadline, if_cas: Some(cas), ..*late })?;
    if let Some(mut entry) = cx.worker.entry(key) {
        entry.set_stale(true);
        entry.set_refresh_won(refresh_won);
    }
    Ok(written)
}

/// Turns down a value over the item limit.
pub fn refuse_too_large(cx: &mut Context, key: &Key, mode: Mode, if_cas: Option<u64>) {
    cx.counters.count(Counter::StoresTooLarge);
    // The client meant to replace the old value, which must not go on being served.
    if (mode, if_cas) == (Mode::Set, None) {
        cx.worker.remove(key);
    }
}

/// Checks a CAS value for a command that is not counted as a `cas`.
fn compare(cx: &mut Context, key: &Key, if_cas: Option<u64>) -> Result<(), Refusal> {
    match if_cas.and_then(|cas| Some(cx.worker.entry(key)?.item().cas() == Some(cas))) {
        Some(false) => Err(Refusal::Changed),
        _ => Ok(()),
    }
}

pub fn delete(cx: &mut Context, key: &Key, if_cas: Option<u64>) -> Result<(), Refusal> {
    compare(cx, key, if_cas)?;
    count_in_class(cx, key, ClassCounter::DeleteHits);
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
    let deadline = how.deadline.map(|deadline| NewDeadline::new(cx, deadline));
    compare(cx, key, how.if_cas)?;
    let found = cx.worker.entry(key);
    cx.counts.count(if found.is_some() { Counter::DeleteHits } else { Counter::DeleteMisses });
    let mut entry = match found {
        None => return Err(Refusal::Missing),
        Some(entry) if entry.kind() == Kind::String => entry,
        // A collection cannot be served stale, and must not go on being served as fresh.
        Some(entry) => {
            entry.remove();
            return Ok(());
        }
    };
    let (old_cas, class) = (entry.item().cas(), entry.item().size_class());
    if let Some(flags) = how.empty {
        entry.set_value(b"")?;
        entry.set_flags(flags);
        entry.set_deadline(Deadline::NEVER);
        entry.forget_fetch();
    }
    entry.set_stale(how.stale);
    entry.set_refresh_won(false);
    // As in memcached, emptying alone keeps the CAS value, so that the client which read the item can fill it again.
    entry.set_cas(old_cas.filter(|_| !how.stale).unwrap_or(0));
    how.new_cas.apply(&mut entry);
    if let Some(deadline) = deadline {
        deadline.apply(entry);
    }
    cx.state.class_counts.count(ClassCounter::DeleteHits, class);
    Ok(())
}

/// Changes a counter that exists, and returns its new number.
pub fn adjust(cx: &mut Context, key: &Key, by: Delta) -> Result<u64, Refusal> {
    let number = string::adjust(cx, key, by, OnMissing::Refuse)?;
    count_in_class(cx, key, hits_of(by));
    Ok(number as u64)
}

/// As [`adjust`], for a string that is no number. As in ROMA, it counts as the digits that it starts with, or as 0.
pub fn adjust_from_digits(cx: &mut Context, key: &Key, by: Delta) -> Result<u64, Refusal> {
    cx.name_event(Event::IncrBy);
    let mut entry = string::string_entry(cx.worker.entry(key))?;
    let value = entry.item().value();
    let start = value.chunks(0..value.len()).next().unwrap_or_default();
    let digits = &start[..start.iter().take_while(|byte| byte.is_ascii_digit()).count()];
    let number = by.apply(digits).or_else(|_| by.apply(b"0"))? as u64;
    entry.set_value(itoa::Buffer::new().format(number).as_bytes())?;
    cx.counts.count(by.counters().0);
    count_in_class(cx, key, hits_of(by));
    Ok(number)
}

fn hits_of(by: Delta) -> ClassCounter {
    if matches!(by, Delta::WrappingUp(_)) { ClassCounter::IncrHits } else { ClassCounter::DecrHits }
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
    let old = cx.worker.item(key);
    let old_deadline = old.map(|item| item.deadline());
    // memcached calls an empty value no number whatever its CAS value.
    if old.is_some_and(|item| item.stored_bytes() > 0) {
        compare(cx, key, count.if_cas.filter(|&cas| cas != 0))?;
    }
    // A counter that is created gets its deadline last, as that may have passed.
    let missing = count.create.map_or(OnMissing::Refuse, |(first, at)| {
        OnMissing::Create(first.into(), if cx.has_reached(at) { Deadline::NEVER } else { at })
    });
    let number = string::adjust(cx, key, count.by, missing)? as u64;
    let deadline = if old_deadline.is_some() { count.touch } else { count.create.map(|(_, at)| at) };
    let deadline = deadline.map(|deadline| NewDeadline::new(cx, deadline));
    let mut entry = cx.worker.entry(key).expect("the counter was just written");
    let cas = count.new_cas.apply(&mut entry);
    if old_deadline.is_some() {
        cx.state.class_counts.count(hits_of(count.by), entry.item().size_class());
    }
    if let Some(deadline) = deadline {
        deadline.apply(entry);
    }
    Ok(Counted { number, cas, old_deadline })
}
