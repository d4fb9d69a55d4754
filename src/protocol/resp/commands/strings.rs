//! Commands on strings.

use super::expiry::Unit;
use crate::clock::Deadline;
use crate::command::float::Float;
use crate::command::string::{self, Condition, Delta, End, Expiry, Extend, OnMissing, Write};
use crate::command::{Context, Refusal, keys};
use crate::protocol::resp::call::{Args, Call, integer, is, keyword, optional};
use crate::protocol::resp::error::{NOT_A_FLOAT, NOT_FINITE, Outcome, REPLY_TOO_LARGE, SYNTAX};
use crate::protocol::resp::reply::Reply;
use crate::store::{Entry, Key, Scope};

/// About what an item takes besides its key and value.
const ITEM_OVERHEAD_BYTES: usize = 32;
/// An `MGET` that has written this much adds up the rest, so that one which cannot fit is refused before the copying.
const UNSIZED_REPLY_BYTES: usize = 256 << 10;

#[inline(always)]
fn plain(value: &[u8]) -> Write<'_> {
    Write { value, flags: 0, expiry: Expiry::At(Deadline::NEVER), when: Condition::Always }
}

/// Replies with a string or null. The entry is there for the caller to go on with.
#[inline(always)]
fn read<'c>(call: &'c mut Call, key: &Key) -> Outcome<Option<Entry<'c>>> {
    let found = optional(string::get(call.cx, key))?;
    match &found {
        Some(entry) => call.out.value(entry.item().value())?,
        None => call.out.null(),
    }
    Ok(found)
}

#[inline(always)]
pub fn get_key(call: &mut Call, key: &[u8]) -> Outcome {
    read(call, &call.cx.key(key)).map(drop)
}

/// For a value that is known to be within the limit.
#[inline(always)]
pub fn set_plain(call: &mut Call, key: &[u8], value: &[u8]) -> Outcome {
    string::store(call.cx, &call.cx.key(key), plain(value))?;
    call.out.ok();
    Ok(())
}

pub fn get(call: &mut Call, args: Args) -> Outcome {
    get_key(call, args[1])
}

/// Returns whether the write's condition held.
fn store(call: &mut Call, key: &Key, write: Write) -> Outcome<bool> {
    call.check_len(write.value.len())?;
    match string::store(call.cx, key, write) {
        Ok(_) => Ok(true),
        Err(Refusal::Exists | Refusal::Missing | Refusal::Changed) => Ok(false),
        Err(refusal) => Err(refusal.into()),
    }
}

/// Stores, and replies with the old value.
fn swap(call: &mut Call, key: Key, write: Write) -> Outcome {
    call.check_len(write.value.len())?;
    call.atomically(Scope::Keys(&[key]), key.bytes.len() + write.value.len(), |call| {
        read(call, &key)?;
        store(call, &key, write).map(drop)
    })
}

/// The options of `SET` and `GETEX` that concern expiry.
#[derive(Default)]
struct Lifetime<'a> {
    time: Option<(Unit, &'a [u8])>,
    /// `KEEPTTL` or `PERSIST` was given.
    untimed: bool,
    /// Whether `EX` and `PX` may both be given, the last one counting. Redis never allows that; our `SET` does.
    mixes_units: bool,
}

impl<'a> Lifetime<'a> {
    fn take(&mut self, option: &[u8], untimed: &str, rest: &mut impl Iterator<Item = &'a [u8]>) -> Outcome {
        const UNITS: [(&str, Unit); 4] =
            [("ex", Unit::Secs), ("px", Unit::Ms), ("exat", Unit::UnixSecs), ("pxat", Unit::UnixMs)];
        let may_mix = |old: Unit, new: Unit| self.mixes_units && !old.is_unix() && !new.is_unix();
        let may_follow = |unit: Unit| self.time.is_none_or(|(old, _)| old == unit || may_mix(old, unit));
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
}

pub fn set(call: &mut Call, args: Args) -> Outcome {
    let (mut when, mut get, mut lifetime) =
        (Condition::Always, false, Lifetime { mixes_units: true, ..Lifetime::default() });
    let mut options = args[3..].iter().copied();
    while let Some(option) = options.next() {
        let condition = match option {
            _ if is(option, "nx") => Condition::Absent,
            _ if is(option, "xx") => Condition::Present,
            _ if is(option, "ifeq") => Condition::Equal(options.next().ok_or(SYNTAX)?),
            _ if is(option, "ifne") => Condition::Unequal(options.next().ok_or(SYNTAX)?),
            _ if is(option, "get") => {
                get = true;
                continue;
            }
            _ => {
                lifetime.take(option, "keepttl", &mut options)?;
                continue;
            }
        };
        if when != Condition::Always && std::mem::discriminant(&when) != std::mem::discriminant(&condition) {
            return Err(SYNTAX);
        }
        when = condition;
    }
    let expiry = if lifetime.untimed { Expiry::Keep } else { Expiry::At(lifetime.deadline(call)?) };
    let (key, write) = (call.cx.key(args[1]), Write { expiry, when, ..plain(args[2]) });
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
    let stored = store(call, &call.cx.key(args[1]), Write { when: Condition::Absent, ..plain(args[2]) })?;
    call.out.int(stored);
    Ok(())
}

pub fn setex(call: &mut Call, args: Args) -> Outcome {
    set_for(call, args, Unit::Secs)
}

pub fn psetex(call: &mut Call, args: Args) -> Outcome {
    set_for(call, args, Unit::Ms)
}

fn set_for(call: &mut Call, args: Args, unit: Unit) -> Outcome {
    let expiry = Expiry::At(unit.positive_deadline(call, args[2])?);
    store(call, &call.cx.key(args[1]), Write { expiry, ..plain(args[3]) })?;
    call.out.ok();
    Ok(())
}

pub fn getset(call: &mut Call, args: Args) -> Outcome {
    swap(call, call.cx.key(args[1]), plain(args[2]))
}

pub fn getdel(call: &mut Call, args: Args) -> Outcome {
    let key = call.cx.key(args[1]);
    if read(call, &key)?.is_some() {
        keys::delete(call.cx, &key);
    }
    Ok(())
}

pub fn getex(call: &mut Call, args: Args) -> Outcome {
    let (mut lifetime, mut options) = (Lifetime::default(), args[2..].iter().copied());
    while let Some(option) = options.next() {
        lifetime.take(option, "persist", &mut options)?;
    }
    // A bad time is an error only if the key holds a string.
    let (deadline, now) = (lifetime.deadline(call), call.cx.now());
    if let Some(entry) = read(call, &call.cx.key(args[1]))? {
        let deadline = deadline?;
        if lifetime.time.is_some() || lifetime.untimed && entry.item().deadline() != Deadline::NEVER {
            keys::expire(entry, deadline, now);
        }
    }
    Ok(())
}

pub fn delex(call: &mut Call, args: Args) -> Outcome {
    let key = call.cx.key(args[1]);
    let goes = match args[2..] {
        [] => true,
        [test, value] => match string::string_entry(call.cx.access.shard(&key).entry(&key)) {
            Err(Refusal::Missing) => false,
            Err(_) => return Err("ERR Key should be of string type if conditions are specified".into()),
            Ok(entry) => {
                let wanted = keyword(test, &[("ifeq", true), ("ifne", false)]);
                entry.item().value().equals(value) == wanted.ok_or("ERR Invalid condition. Use IFEQ or IFNE")?
            }
        },
        _ => return Err(call.arity_error()),
    };
    let deleted = goes && keys::delete(call.cx, &key);
    call.out.int(deleted);
    Ok(())
}

pub fn mget(call: &mut Call, args: Args) -> Outcome {
    let keys = call.keys(args);
    call.out.array(keys.len());
    let (mut outcome, start, mut is_sized) = (Ok(()), call.out.bytes.len(), false);
    let mut answer = |cx: &mut Context, key: &Key| {
        let written = call.out.bytes.len() - start;
        if written > UNSIZED_REPLY_BYTES && !std::mem::replace(&mut is_sized, true) && outcome.is_ok() {
            outcome = call.out.make_room(total_len(cx, &keys).saturating_sub(written));
        }
        match string::get(cx, key) {
            Ok(entry) if outcome.is_ok() => outcome = call.out.value(entry.item().value()),
            _ => call.out.null(),
        }
    };
    match &keys[..] {
        [key] => answer(call.cx, key),
        _ => call.cx.atomically(Scope::Keys(&keys), 0, |cx| cx.for_each_key(&keys, answer)),
    }
    outcome
}

fn total_len(cx: &mut Context, keys: &[Key]) -> usize {
    let len = |key| string::string_entry(cx.access.shard(key).entry(key)).map_or(0, |entry| entry.item().value().len());
    keys.iter().map(len).sum()
}

pub fn mset(call: &mut Call, args: Args) -> Outcome {
    store_all(call, args, Condition::Always)?;
    call.out.ok();
    Ok(())
}

pub fn msetnx(call: &mut Call, args: Args) -> Outcome {
    let stored = store_all(call, args, Condition::Absent)?;
    call.out.int(stored);
    Ok(())
}

/// Stores every pair or none. Returns whether the condition held for all the keys.
fn store_all(call: &mut Call, args: Args, when: Condition) -> Outcome<bool> {
    let (pairs, []) = args[1..].as_chunks() else { return Err(call.arity_error()) };
    pairs.iter().try_for_each(|[_, value]| call.check_len(value.len()))?;
    let bytes = pairs.iter().map(|[key, value]| key.len() + value.len() + ITEM_OVERHEAD_BYTES).sum();
    let keys = call.keys(args);
    call.cx.atomically(Scope::Keys(&keys), bytes, |cx| {
        if when != Condition::Always && keys.iter().any(|key| when.check(cx, key).is_err()) {
            return Ok(false);
        }
        cx.access.reserve(bytes)?;
        let mut values = pairs.iter().map(|[_, value]| value);
        cx.for_each_key(&keys, |cx, key| {
            let value = values.next().expect("each key has a value");
            string::store(cx, key, plain(value)).expect("the room is reserved");
        });
        Ok(true)
    })
}

pub fn append(call: &mut Call, args: Args) -> Outcome {
    let (limit, missing) = (call.cx.instance.store.value_limit(), OnMissing::Create(0, Deadline::NEVER));
    let extend = Extend { bytes: args[2], end: End::Back, limit, when: Condition::Always, missing };
    let entry = string::extend(call.cx, &call.cx.key(args[1]), extend)?;
    call.out.count(entry.item().value().len());
    Ok(())
}

pub fn strlen(call: &mut Call, args: Args) -> Outcome {
    let found = optional(string::get(call.cx, &call.cx.key(args[1])))?;
    call.out.count(found.map_or(0, |entry| entry.item().value().len()));
    Ok(())
}

pub fn getrange(call: &mut Call, args: Args) -> Outcome {
    let (start, end) = (integer(args[2])?, integer(args[3])?);
    let value = string::value_or_empty(call.cx, &call.cx.key(args[1]))?;
    let backwards = start < 0 && start > end;
    call.out.value_range(value, if backwards { 0..0 } else { string::clamp(start, end, value.len()) })
}

pub fn setrange(call: &mut Call, args: Args) -> Outcome {
    let offset = usize::try_from(integer(args[2])?).map_err(|_| "ERR offset is out of range")?;
    if args[3].is_empty() {
        return strlen(call, args);
    }
    let mut entry = string::padded_to(call.cx, &call.cx.key(args[1]), offset + args[3].len())?;
    entry.write_at(offset, args[3]);
    call.out.count(entry.item().value().len());
    Ok(())
}

pub fn incr(call: &mut Call, args: Args) -> Outcome {
    add(call, args[1], args.get(2).map_or(Ok(1), |by| integer(by))?)
}

pub fn decr(call: &mut Call, args: Args) -> Outcome {
    let by = args.get(2).map_or(Ok(1), |by| integer(by))?;
    add(call, args[1], by.checked_neg().ok_or("ERR decrement would overflow")?)
}

fn add(call: &mut Call, key: &[u8], by: i64) -> Outcome {
    let missing = OnMissing::Create(by.into(), Deadline::NEVER);
    let (number, _) = string::adjust(call.cx, &call.cx.key(key), Delta::Checked(by), missing)?;
    call.out.int(number as i64);
    Ok(())
}

/// The sum as it is stored and sent. It can have thousands of digits, so it must fit the reply before it is stored.
pub fn float_sum(old: Float, by: Float, out: &Reply) -> Outcome<String> {
    let sum = old.checked_add(by).ok_or(NOT_FINITE)?.to_text();
    // Refusing a short one would save nothing.
    if sum.len() > REPLY_TOO_LARGE.0.len() {
        out.make_room(sum.len())?;
    }
    Ok(sum)
}

pub fn incrbyfloat(call: &mut Call, args: Args) -> Outcome {
    let sum = string::update(call.cx, &call.cx.key(args[1]), |old| {
        let old = old.map_or(Some(Float::ZERO), |old| Float::parse(&old.to_cow()));
        let (old, by) = old.zip(Float::parse(args[2])).ok_or(NOT_A_FLOAT)?;
        float_sum(old, by, &call.out)
    })?;
    call.out.bulk(sum);
    Ok(())
}
