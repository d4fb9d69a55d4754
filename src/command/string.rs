//! Reading, storing, extending and counting with strings.

use std::ops::Range;

use super::{Context, Refusal, number};
use crate::clock::Deadline;
use crate::instance::{Counter, Counters};
use crate::store::{Entry, Key, Kind, NewItem, Value};

/// Finds a string and counts the hit or miss. The item has not been marked as used.
#[inline(always)]
pub fn look_up<'c>(cx: &'c mut Context, key: &Key) -> Result<Entry<'c>, Refusal> {
    let found = string_entry(cx.access.shard(key).entry(key));
    cx.counters.count(if found.is_ok() { Counter::GetHits } else { Counter::GetMisses });
    found
}

/// Reads a string: [`look_up`], and the use is counted.
#[inline(always)]
pub fn get<'c>(cx: &'c mut Context, key: &Key) -> Result<Entry<'c>, Refusal> {
    let mut entry = look_up(cx, key)?;
    entry.hit();
    Ok(entry)
}

#[inline(always)]
pub fn string_entry(entry: Option<Entry>) -> Result<Entry, Refusal> {
    match entry {
        Some(entry) if entry.kind() == Kind::String => Ok(entry),
        Some(_) => Err(Refusal::WrongType),
        None => Err(Refusal::Missing),
    }
}

/// Reads a string, taking a missing key for an empty one.
#[inline]
pub fn value_or_empty<'c>(cx: &'c mut Context, key: &Key) -> Result<Value<'c>, Refusal> {
    match get(cx, key) {
        Err(Refusal::Missing) => Ok(Value::from(&[][..])),
        found => Ok(found?.into_item().value()),
    }
}

/// Redis's range within a string: both ends count, a negative one is from the back, and each is held to the string.
pub fn clamp(start: i64, end: i64, len: usize) -> Range<usize> {
    let place = |index: i64| if index < 0 { len.saturating_add_signed(index as isize) } else { index as usize };
    let end = (place(end) + 1).min(len);
    place(start).min(end)..end
}

/// What the key must hold for a write to go ahead.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition<'a> {
    Always,
    Absent,
    Present,
    /// A string with this CAS value.
    Unchanged(u64),
    /// This string.
    Equal(&'a [u8]),
    /// Another string, or nothing.
    Unequal(&'a [u8]),
}

impl Condition<'_> {
    /// Checks the key, and counts the outcome of a comparison of CAS values.
    pub fn check(self, cx: &mut Context, key: &Key) -> Result<(), Refusal> {
        let item = cx.access.shard(key).entry(key).map(Entry::into_item);
        let outcome = match (self, item) {
            (Self::Always, _) | (Self::Absent | Self::Unequal(_), None) | (Self::Present, Some(_)) => Ok(()),
            (Self::Absent, Some(_)) => Err(Refusal::Exists),
            (_, None) => Err(Refusal::Missing),
            (Self::Unchanged(cas), Some(item)) if item.kind() == Kind::String && item.cas() == Some(cas) => Ok(()),
            (Self::Equal(_) | Self::Unequal(_), Some(item)) if item.kind() != Kind::String => Err(Refusal::WrongType),
            (Self::Equal(value), Some(item)) if item.value().equals(value) => Ok(()),
            (Self::Unequal(value), Some(item)) if !item.value().equals(value) => Ok(()),
            (Self::Unchanged(_) | Self::Equal(_) | Self::Unequal(_), Some(_)) => Err(Refusal::Changed),
        };
        if let Self::Unchanged(_) = self {
            cx.counters.count(match outcome {
                Ok(()) => Counter::CasHits,
                Err(Refusal::Missing) => Counter::CasMisses,
                Err(_) => Counter::CasMismatches,
            });
        }
        outcome
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Expiry {
    At(Deadline),
    /// That of the item replaced, if there is one.
    Keep,
}

#[derive(Clone, Copy)]
pub struct Write<'a> {
    pub value: &'a [u8],
    pub flags: u32,
    pub expiry: Expiry,
    pub when: Condition<'a>,
}

/// Refuses a value that would be longer than `limit`, and counts the refusal.
#[inline]
pub fn check_len(counters: &Counters, len: usize, limit: usize) -> Result<(), Refusal> {
    if len > limit {
        counters.count(Counter::StoresTooLarge);
        return Err(Refusal::TooLarge);
    }
    Ok(())
}

/// Makes room for a write. The key's shard then stays locked while the command uses no other.
#[inline(always)]
pub fn prepare_write(cx: &mut Context, key: &Key, bytes: usize) {
    cx.access.shard_for_write(key, key.bytes.len() + bytes);
}

/// Stores a string in place of an item of any type. There is no entry if the deadline has already passed.
/// The caller has checked the value against its protocol's limit.
#[inline(always)]
pub fn store<'c>(cx: &'c mut Context, key: &Key, write: Write) -> Result<Option<Entry<'c>>, Refusal> {
    store_with_room(cx, key, write, false)
}

/// As [`store`]. An item that is about to be given a CAS value would have to move, unless it has room `for_cas`.
#[inline(always)]
pub fn store_with_room<'c>(
    cx: &'c mut Context,
    key: &Key,
    write: Write,
    for_cas: bool,
) -> Result<Option<Entry<'c>>, Refusal> {
    cx.counters.count(Counter::Stores);
    let optional_fields =
        8 * usize::from(write.expiry != Expiry::At(Deadline::NEVER)) + 4 * usize::from(write.flags != 0);
    prepare_write(cx, key, write.value.len() + optional_fields + 8 * usize::from(for_cas));
    if write.when != Condition::Always {
        write.when.check(cx, key)?;
    }
    let now = cx.now();
    let shard = cx.access.shard(key);
    let deadline = match write.expiry {
        Expiry::At(deadline) => deadline,
        Expiry::Keep => shard.entry(key).map_or(Deadline::NEVER, |entry| entry.item().deadline()),
    };
    if now.has_reached(deadline) {
        shard.remove(key);
        return Ok(None);
    }
    Ok(Some(shard.put_with_room(
        key,
        NewItem { kind: Kind::String, value: write.value, flags: write.flags, deadline },
        for_cas,
    )?))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Front,
    Back,
}

/// What to do about a missing key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OnMissing<T> {
    Refuse,
    /// Create it, from this, with this deadline.
    Create(T, Deadline),
}

#[derive(Clone, Copy)]
pub struct Extend<'a> {
    pub bytes: &'a [u8],
    pub end: End,
    /// The longest that the string may become.
    pub limit: usize,
    pub when: Condition<'a>,
    /// Holds the flags of a new item.
    pub missing: OnMissing<u32>,
}

/// Appends or prepends, and keeps the flags and the deadline.
pub fn extend<'c>(cx: &'c mut Context, key: &Key, extend: Extend) -> Result<Entry<'c>, Refusal> {
    let Extend { bytes, end, limit, when, missing } = extend;
    cx.counters.count(Counter::Stores);
    prepare_write(cx, key, bytes.len());
    if when != Condition::Always {
        when.check(cx, key)?;
    }
    let shard = cx.access.shard(key);
    if let OnMissing::Create(flags, deadline) = missing
        && shard.entry(key).is_none()
    {
        check_len(cx.counters, bytes.len(), limit)?;
        return Ok(shard.put(key, NewItem { kind: Kind::String, value: bytes, flags, deadline })?);
    }
    let mut entry = string_entry(shard.entry(key))?;
    check_len(cx.counters, entry.item().value().len() + bytes.len(), limit)?;
    match end {
        End::Back => entry.append(bytes)?,
        End::Front => {
            let mut joined = bytes.to_vec();
            entry.item().value().append_to(&mut joined);
            entry.set_value(&joined)?;
        }
    }
    Ok(entry)
}

/// A string to edit in place, created or padded with zeros to be at least `len` bytes long.
pub fn padded_to<'c>(cx: &'c mut Context, key: &Key, len: usize) -> Result<Entry<'c>, Refusal> {
    let old_len = match string_entry(cx.access.shard(key).entry(key)) {
        Err(Refusal::Missing) => 0,
        found => found?.item().value().len(),
    };
    if len > old_len {
        check_len(cx.counters, len, cx.instance.store.value_limit())?;
        prepare_write(cx, key, len - old_len);
    }
    let shard = cx.access.shard(key);
    if shard.entry(key).is_none() {
        return Ok(shard.put(key, NewItem::new(Kind::String, &vec![0; len]))?);
    }
    let mut entry = string_entry(shard.entry(key))?;
    entry.grow_to(len)?;
    Ok(entry)
}

/// Stores the short text that `change` makes of a string, or of a missing key, and returns it.
/// The flags and the deadline are kept.
pub fn update<E: From<Refusal>>(
    cx: &mut Context,
    key: &Key,
    change: impl FnOnce(Option<Value>) -> Result<String, E>,
) -> Result<String, E> {
    let shard = cx.access.shard_for_write(key, key.bytes.len() + 1);
    match string_entry(shard.entry(key)) {
        Err(Refusal::Missing) => {
            let text = change(None)?;
            shard.put(key, NewItem::new(Kind::String, text.as_bytes())).map_err(Refusal::from)?;
            Ok(text)
        }
        found => {
            let mut entry = found?;
            let text = change(Some(entry.item().value()))?;
            entry.set_value(text.as_bytes()).map_err(Refusal::from)?;
            Ok(text)
        }
    }
}

/// A change to a counter, with its protocol's idea of a number and of overflow.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Delta {
    WrappingUp(u64),
    SaturatingDown(u64),
    Checked(i64),
}

impl Delta {
    /// The result is within `u64` or `i64`, as the delta is.
    pub fn apply(self, stored: &[u8]) -> Result<i128, Refusal> {
        let unsigned = || number::lenient(stored).ok_or(Refusal::NotANumber);
        Ok(match self {
            Self::WrappingUp(by) => unsigned()?.wrapping_add(by).into(),
            Self::SaturatingDown(by) => unsigned()?.saturating_sub(by).into(),
            Self::Checked(by) => {
                number::canonical(stored).ok_or(Refusal::NotANumber)?.checked_add(by).ok_or(Refusal::Overflow)?.into()
            }
        })
    }

    fn counters(self) -> (Counter, Counter) {
        match self {
            Self::WrappingUp(_) | Self::Checked(0..) => (Counter::IncrHits, Counter::IncrMisses),
            Self::SaturatingDown(_) | Self::Checked(_) => (Counter::DecrHits, Counter::DecrMisses),
        }
    }
}

/// Changes a counter and keeps its flags and deadline. A missing one is created with the given number,
/// to which the delta is not applied. Returns the new number.
pub fn adjust<'c>(
    cx: &'c mut Context,
    key: &Key,
    by: Delta,
    missing: OnMissing<i128>,
) -> Result<(i128, Entry<'c>), Refusal> {
    let (hits, misses) = by.counters();
    let mut digits = itoa::Buffer::new();
    let shard = cx.access.shard_for_write(key, key.bytes.len() + 1);
    if shard.entry(key).is_none() {
        cx.counters.count(misses);
        let OnMissing::Create(number, deadline) = missing else { return Err(Refusal::Missing) };
        let value = decimal(&mut digits, number);
        return Ok((number, shard.put(key, NewItem { deadline, ..NewItem::new(Kind::String, value) })?));
    }
    let mut entry = string_entry(shard.entry(key))?;
    let number = by.apply(entry.item().value().as_slice().ok_or(Refusal::NotANumber)?)?;
    entry.set_value(decimal(&mut digits, number))?;
    cx.counters.count(hits);
    Ok((number, entry))
}

fn decimal(digits: &mut itoa::Buffer, number: i128) -> &[u8] {
    match i64::try_from(number) {
        Ok(number) => digits.format(number).as_bytes(),
        Err(_) => digits.format(number as u64).as_bytes(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counters_follow_their_overflow_rule() {
        let cases = [
            ("18446744073709551615", Delta::WrappingUp(2), Ok(1)),
            ("18446744073709551614", Delta::WrappingUp(1), Ok(u64::MAX.into())),
            ("3 ", Delta::SaturatingDown(5), Ok(0)),
            ("-3", Delta::SaturatingDown(5), Err(Refusal::NotANumber)),
            ("3", Delta::Checked(-5), Ok(-2)),
            ("9223372036854775807", Delta::Checked(1), Err(Refusal::Overflow)),
            ("03", Delta::Checked(1), Err(Refusal::NotANumber)),
        ];
        for (stored, delta, expected) in cases {
            assert_eq!(delta.apply(stored.as_bytes()), expected, "{delta:?} on {stored:?}");
        }
    }
}
