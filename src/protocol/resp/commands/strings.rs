//! Commands on strings.

use std::mem::discriminant;

use super::expiry::TimeUnit;
use crate::clock::Deadline;
use crate::command::float::Float;
use crate::command::string::{self, AfterRead, Condition, Delta, End, Expiry, Extend, OnMissing, Write};
use crate::command::{Refusal, digest, number, read};
use crate::instance::Counter;
use crate::protocol::resp::call::{Args, Call, integer, is, keyword, optional};
use crate::protocol::resp::error::{
    NOT_A_FLOAT, NOT_FINITE, Outcome, REPLY_TOO_LARGE_LINE, SYNTAX, TOO_LARGE_FOR_REDIS,
};
use crate::protocol::resp::parse::MAX_BULK_BYTES;
use crate::protocol::resp::reply::Reply;
use crate::replies::Replies;
use crate::store::{Item, Key, Kind};

/// An `MGET` that has written this much adds up the rest, so that one which cannot fit is refused before the copying.
const UNSIZED_REPLY_BYTES: usize = 256 << 10;
const NO_EXPIRY: Expiry = Expiry::At(Deadline::NEVER);

#[inline(always)]
fn value_or_null(out: &mut Reply, item: Option<Item>) -> Outcome {
    match item {
        Some(item) => out.value(item.value())?,
        None => out.null(),
    }
    Ok(())
}

#[inline(always)]
pub fn get_key(call: &mut Call, key: &Key) -> Outcome {
    read::string(
        call.cx,
        key,
        false,
        #[inline(always)]
        |found| value_or_null(&mut call.out, optional(found)?),
    )
}

/// For a value that is known to be within the limit. It opens the key's scope.
#[inline(always)]
pub fn set_plain(call: &mut Call, key: &Key, value: &[u8]) -> Outcome {
    call.cx.with_key(
        key,
        call.out.bytes,
        #[inline(always)]
        |cx, _| string::store(cx, key, Write::plain(value)),
    )??;
    call.out.ok();
    Ok(())
}

pub fn get(call: &mut Call, _: Args) -> Outcome {
    get_key(call, &call.key())
}

/// Returns whether the write's condition held.
fn store(call: &mut Call, key: &Key, write: Write) -> Outcome<bool> {
    call.check_len(write.value.len())?;
    match string::store(call.cx, key, write) {
        Ok(()) => Ok(true),
        Err(Refusal::Exists | Refusal::Missing | Refusal::Changed) => Ok(false),
        Err(refusal) => Err(refusal.into()),
    }
}

/// Stores, and replies with the old value.
fn swap(call: &mut Call, key: Key, write: Write) -> Outcome {
    call.check_len(write.value.len())?;
    get_key(call, &key)?;
    store(call, &key, write).map(drop)
}

/// The options of `SET` and `GETEX` that concern expiry.
#[derive(Default)]
struct ExpiryOptions<'a> {
    time: Option<(TimeUnit, &'a [u8])>,
    /// `KEEPTTL` or `PERSIST` was given.
    untimed: bool,
    /// Whether `EX` and `PX` may both be given, the last one counting. Redis never allows that; our `SET` does.
    mixes_units: bool,
}

impl<'a> ExpiryOptions<'a> {
    fn take(&mut self, option: &[u8], untimed: &str, rest: &mut impl Iterator<Item = &'a [u8]>) -> Outcome {
        const UNITS: [(&str, TimeUnit); 4] =
            [("ex", TimeUnit::Secs), ("px", TimeUnit::Ms), ("exat", TimeUnit::UnixSecs), ("pxat", TimeUnit::UnixMs)];
        let may_mix = |old: TimeUnit, new: TimeUnit| self.mixes_units && !old.is_unix() && !new.is_unix();
        let may_follow = |unit: TimeUnit| self.time.is_none_or(|(old, _)| old == unit || may_mix(old, unit));
        match keyword(option, &UNITS) {
            Some(unit) if !self.untimed && may_follow(unit) => self.time = Some((unit, rest.next().ok_or(SYNTAX)?)),
            None if is(option, untimed) && self.time.is_none() => self.untimed = true,
            _ => return Err(SYNTAX),
        }
        Ok(())
    }

    fn deadline(&self, call: &Call) -> Outcome<Deadline> {
        self.time.map_or(Ok(Deadline::NEVER), |(unit, time)| unit.positive_deadline(call, time))
    }

    fn expiry(&self, call: &Call) -> Outcome<Expiry> {
        Ok(if self.untimed { Expiry::Keep } else { Expiry::At(self.deadline(call)?) })
    }
}

/// A condition as a client states it.
#[derive(Clone, Copy)]
enum StatedCondition<'a> {
    Value(Condition<'a>),
    Digest(digest::DigestCondition<'a>),
}

impl<'a> StatedCondition<'a> {
    /// Reads the option, if it is one that compares, with the word that it takes.
    fn comparing(option: &[u8], word: impl FnOnce() -> Option<&'a [u8]>) -> Outcome<Option<Self>> {
        type Make<'a> = fn(&'a [u8]) -> StatedCondition<'a>;
        let kinds: [(&str, Make<'a>); 4] = [
            ("ifeq", |value| Self::Value(Condition::Equal(value))),
            ("ifne", |value| Self::Value(Condition::Unequal(value))),
            ("ifdeq", |digest| Self::Digest(digest::DigestCondition { digest, wants_equal: true })),
            ("ifdne", |digest| Self::Digest(digest::DigestCondition { digest, wants_equal: false })),
        ];
        keyword(option, &kinds).map(|make| word().map(make).ok_or(SYNTAX)).transpose()
    }

    /// An option may be repeated, but not joined by another.
    fn followed_by(self, next: Self) -> Outcome<Self> {
        let agrees = match (self, next) {
            (Self::Value(Condition::Always), _) => true,
            (Self::Value(old), Self::Value(new)) => discriminant(&old) == discriminant(&new),
            (Self::Digest(old), Self::Digest(new)) => old.wants_equal == new.wants_equal,
            _ => false,
        };
        if agrees { Ok(next) } else { Err(SYNTAX) }
    }

    #[inline]
    fn condition(self, call: &mut Call) -> Outcome<Condition<'a>> {
        match self {
            Self::Value(condition) => Ok(condition),
            Self::Digest(test) => {
                Ok(test.to_condition(call.cx, &call.key())?.ok_or("ERR must be exactly 16 hexadecimal characters")?)
            }
        }
    }
}

const EXISTENCE: [(&str, Condition); 2] = [("nx", Condition::Absent), ("xx", Condition::Present)];

pub fn set(call: &mut Call, args: Args) -> Outcome {
    let (mut when, mut get, mut expiry_options) = (
        StatedCondition::Value(Condition::Always),
        false,
        ExpiryOptions { mixes_units: true, ..ExpiryOptions::default() },
    );
    let mut options = args[3..].iter().copied();
    while let Some(option) = options.next() {
        if let Some(condition) = keyword(option, &EXISTENCE) {
            when = when.followed_by(StatedCondition::Value(condition))?;
        } else if let Some(comparison) = StatedCondition::comparing(option, || options.next())? {
            when = when.followed_by(comparison)?;
        } else if is(option, "get") {
            get = true;
        } else {
            expiry_options.take(option, "keepttl", &mut options)?;
        }
    }
    let (expiry, when) = (expiry_options.expiry(call)?, when.condition(call)?);
    let (key, write) = (call.key(), Write { expiry, when, ..Write::plain(args[2]) });
    if get {
        return swap(call, key, write);
    }
    if store(call, &key, write)? {
        call.out.ok()
    } else {
        call.out.null()
    }
    Ok(())
}

pub fn setnx(call: &mut Call, args: Args) -> Outcome {
    let stored = store(call, &call.key(), Write { when: Condition::Absent, ..Write::plain(args[2]) })?;
    call.out.int(stored);
    Ok(())
}

pub fn setex(call: &mut Call, args: Args) -> Outcome {
    set_for(call, args, TimeUnit::Secs)
}

pub fn psetex(call: &mut Call, args: Args) -> Outcome {
    set_for(call, args, TimeUnit::Ms)
}

fn set_for(call: &mut Call, args: Args, unit: TimeUnit) -> Outcome {
    let expiry = Expiry::At(unit.positive_deadline(call, args[2])?);
    store(call, &call.key(), Write { expiry, ..Write::plain(args[3]) })?;
    call.out.ok();
    Ok(())
}

pub fn getset(call: &mut Call, args: Args) -> Outcome {
    swap(call, call.key(), Write::plain(args[2]))
}

/// Replies with a string or null, and then does to the string what `then` says.
fn get_and(call: &mut Call, then: Outcome<AfterRead>) -> Outcome {
    let key = call.key();
    if !string::get_and(call.cx, &key, |value| call.out.value(value).and(then))? {
        call.out.null();
    }
    Ok(())
}

pub fn getdel(call: &mut Call, _: Args) -> Outcome {
    get_and(call, Ok(AfterRead::Delete))
}

pub fn getex(call: &mut Call, args: Args) -> Outcome {
    let (mut expiry_options, mut options) = (ExpiryOptions::default(), args[2..].iter().copied());
    while let Some(option) = options.next() {
        expiry_options.take(option, "persist", &mut options)?;
    }
    // A bad time is an error only if the key holds a string.
    let then = match expiry_options.time {
        Some(_) => expiry_options.deadline(call).map(AfterRead::Expire),
        None => Ok(if expiry_options.untimed { AfterRead::Persist } else { AfterRead::Keep }),
    };
    get_and(call, then)
}

pub fn delex(call: &mut Call, args: Args) -> Outcome {
    const NO_SUCH_TEST: &str = "ERR Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE";
    let when = match args[2..] {
        [] => Condition::Always,
        // Redis looks at the key before the condition.
        [test, word] => match call.cx.peek(&call.key(), |item| item.map(|item| item.kind() == Kind::String)) {
            Some(true) => StatedCondition::comparing(test, || Some(word))?.ok_or(NO_SUCH_TEST)?.condition(call)?,
            Some(false) => return Err("ERR Key should be of string type if conditions are specified".into()),
            None => Condition::Present,
        },
        _ => return Err(call.arity_error()),
    };
    let deleted = string::delete_if(call.cx, &call.key(), when)?;
    call.out.int(deleted);
    Ok(())
}

pub fn digest(call: &mut Call, _: Args) -> Outcome {
    match optional(string::get(call.cx, &call.key()))? {
        Some(item) => call.out.bulk(digest::of(item.value())),
        None => call.out.null(),
    }
    Ok(())
}

pub fn mget(call: &mut Call, args: Args) -> Outcome {
    let (keys, resp3, budget) = (call.keys_among(args), call.out.resp3, call.out.budget);
    call.out.array(keys.len());
    let may_grow = |bytes: &mut Replies, more| Reply { bytes, resp3, budget }.check_budget(more);
    read::strings(call.cx, &keys, call.out.bytes, (UNSIZED_REPLY_BYTES, may_grow), |bytes, item| {
        value_or_null(&mut Reply { bytes, resp3, budget }, item)
    })
}

pub fn mset(call: &mut Call, args: Args) -> Outcome {
    store_all(call, &args[1..], NO_EXPIRY, Condition::Always)?;
    call.out.ok();
    Ok(())
}

pub fn msetnx(call: &mut Call, args: Args) -> Outcome {
    let stored = store_all(call, &args[1..], NO_EXPIRY, Condition::Absent)?;
    call.out.int(stored);
    Ok(())
}

pub fn msetex(call: &mut Call, args: Args) -> Outcome {
    let count = number::canonical(args[1]).filter(|count| (1..=i32::MAX.into()).contains(count));
    let count = count.ok_or("ERR invalid numkeys value")? as usize;
    let (pairs, options) = args[2..].split_at_checked(2 * count).ok_or("ERR wrong number of key-value pairs")?;
    let (mut when, mut expiry_options) = (StatedCondition::Value(Condition::Always), ExpiryOptions::default());
    let mut options = options.iter().copied();
    while let Some(option) = options.next() {
        match keyword(option, &EXISTENCE) {
            Some(condition) => when = when.followed_by(StatedCondition::Value(condition))?,
            None => expiry_options.take(option, "keepttl", &mut options)?,
        }
    }
    let (expiry, when) = (expiry_options.expiry(call)?, when.condition(call)?);
    let stored = store_all(call, pairs, expiry, when)?;
    call.out.int(stored);
    Ok(())
}

/// Stores every pair or none. Returns whether the condition held for all the keys.
fn store_all(call: &mut Call, pairs: Args, expiry: Expiry, when: Condition) -> Outcome<bool> {
    let (pairs, []) = pairs.as_chunks() else { return Err(call.arity_error()) };
    Ok(string::store_all(call.cx, call.keys, pairs.iter().map(|&[_, value]| value), expiry, when)?)
}

pub fn append(call: &mut Call, args: Args) -> Outcome {
    let (limit, missing) = (call.cx.instance.store.value_limit(), OnMissing::Create(0, Deadline::NEVER));
    let extend = Extend { bytes: args[2], end: End::Back, limit, when: Condition::Always, missing };
    let len = string::extend(call.cx, &call.key(), extend)?;
    call.out.count(len);
    Ok(())
}

pub fn strlen(call: &mut Call, _: Args) -> Outcome {
    let found = optional(string::get(call.cx, &call.key()))?;
    call.out.count(found.map_or(0, |item| item.value().len()));
    Ok(())
}

pub fn getrange(call: &mut Call, args: Args) -> Outcome {
    let (start, end) = (integer(args[2])?, integer(args[3])?);
    let value = string::value_or_empty(call.cx, &call.key())?;
    call.out.value_range(value, string::clamp_unless_reversed(start, end, value.len()))
}

pub fn setrange(call: &mut Call, args: Args) -> Outcome {
    let offset = usize::try_from(integer(args[2])?).map_err(|_| "ERR offset is out of range")?;
    if args[3].is_empty() {
        return strlen(call, args);
    }
    if offset + args[3].len() > MAX_BULK_BYTES {
        // Redis looks at the type before the length.
        string::value_or_empty(call.cx, &call.key())?;
        call.cx.counters.count(Counter::StoresTooLarge);
        return Err(TOO_LARGE_FOR_REDIS);
    }
    let len = string::write_at(call.cx, &call.key(), offset, args[3])?;
    call.out.count(len);
    Ok(())
}

pub fn incr(call: &mut Call, args: Args) -> Outcome {
    add(call, args.get(2).map_or(Ok(1), |by| integer(by))?)
}

pub fn decr(call: &mut Call, args: Args) -> Outcome {
    let by = args.get(2).map_or(Ok(1), |by| integer(by))?;
    add(call, by.checked_neg().ok_or("ERR decrement would overflow")?)
}

fn add(call: &mut Call, by: i64) -> Outcome {
    let missing = OnMissing::Create(by.into(), Deadline::NEVER);
    let number = string::adjust(call.cx, &call.key(), Delta::Checked(by), missing)?;
    call.out.int(number as i64);
    Ok(())
}

/// The sum as it is stored and sent. It can have thousands of digits, so it must fit the reply before it is stored.
pub fn float_sum(old: Float, by: Float, out: &Reply) -> Outcome<String> {
    let sum = old.checked_add(by).ok_or(NOT_FINITE)?.to_text();
    // Refusing a short one would save nothing.
    if sum.len() > REPLY_TOO_LARGE_LINE.len() {
        out.check_budget(sum.len())?;
    }
    Ok(sum)
}

pub fn incrbyfloat(call: &mut Call, args: Args) -> Outcome {
    let sum = string::update(call.cx, &call.key(), |old| {
        let old = old.map_or(Some(Float::ZERO), |old| Float::parse(&old.to_cow()));
        let (old, by) = old.zip(Float::parse(args[2])).ok_or(NOT_A_FLOAT)?;
        float_sum(old, by, &call.out)
    })?;
    call.out.bulk(sum);
    Ok(())
}
