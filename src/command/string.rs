//! Storing, extending and counting with strings.

use std::ops::Range;

use super::context::Owner;
use super::keys::{self, NewDeadline};
use super::sampling::count_read;
use super::{Context, Refusal, number};
use crate::clock::Deadline;
use crate::instance::broker::Event;
use crate::instance::{Counter, Counters};
use crate::store::{Entry, Item, Key, Kind, NewItem, SizeClass, Value, Worker};

/// Finds a string and counts the hit or miss. It does not mark the item as used.
#[inline(always)]
pub(super) fn look_up<'c>(cx: &'c mut Context, key: &Key) -> Result<Entry<'c>, Refusal> {
    let found = string_entry(cx.worker.entry(key));
    count_read(&mut cx.counts, &mut cx.sampler, key, found.as_ref().ok().map(Entry::item));
    found
}

#[inline(always)]
fn use_string<'c>(cx: &'c mut Context, key: &Key) -> Result<Entry<'c>, Refusal> {
    let mut entry = look_up(cx, key)?;
    entry.hit();
    Ok(entry)
}

/// Reads a string, and counts the hit or miss and the use.
#[inline(always)]
pub fn get<'c>(cx: &'c mut Context, key: &Key) -> Result<Item<'c>, Refusal> {
    use_string(cx, key).map(Entry::into_item)
}

#[inline(always)]
pub(super) fn string_entry(entry: Option<Entry>) -> Result<Entry, Refusal> {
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
        found => Ok(found?.value()),
    }
}

/// The length of a string, or 0 for a missing key. It counts as no use.
pub(super) fn len_or_zero(cx: &mut Context, key: &Key) -> Result<usize, Refusal> {
    match string_entry(cx.worker.entry(key)) {
        Err(Refusal::Missing) => Ok(0),
        found => Ok(found?.item().value().len()),
    }
}

/// What becomes of a string after it is read.
#[derive(Clone, Copy)]
pub enum AfterRead {
    Keep,
    Delete,
    Expire(Deadline),
    /// Its deadline goes. That is no change if it has none.
    Persist,
}

/// Shows a string, if there is one, and then does what `show` answers. If that refuses, nothing changes.
pub fn get_and<E: From<Refusal>>(
    cx: &mut Context,
    key: &Key,
    show: impl FnOnce(Value) -> Result<AfterRead, E>,
) -> Result<bool, E> {
    let item = match get(cx, key) {
        Err(Refusal::Missing) => return Ok(false),
        found => found?,
    };
    let deadline = match (item.deadline(), show(item.value())?) {
        (_, AfterRead::Keep) | (Deadline::NEVER, AfterRead::Persist) => return Ok(true),
        (_, AfterRead::Delete) => return Ok(keys::delete(cx, key)),
        (_, AfterRead::Expire(deadline)) => NewDeadline::new(cx, deadline),
        (_, AfterRead::Persist) => NewDeadline::new(cx, Deadline::NEVER),
    };
    cx.worker.entry(key).into_iter().for_each(|entry| deadline.apply(entry));
    Ok(true)
}

/// Deletes a key if it meets the condition, and returns whether it did.
pub fn delete_if(cx: &mut Context, key: &Key, when: Condition) -> Result<bool, Refusal> {
    match when.check(cx, key) {
        Ok(()) => Ok(keys::delete(cx, key)),
        Err(Refusal::WrongType) => Err(Refusal::WrongType),
        Err(_) => Ok(false),
    }
}

/// Redis's range within a string: both ends count, a negative one is from the back, and each is held to the string.
pub fn clamp(start: i64, end: i64, len: usize) -> Range<usize> {
    let place = |index: i64| if index < 0 { len.saturating_add_signed(index as isize) } else { index as usize };
    let end = (place(end) + 1).min(len);
    place(start).min(end)..end
}

/// As [`clamp`], but two ends from the back that are the wrong way round select nothing, even beyond the string.
pub fn clamp_unless_reversed(start: i64, end: i64, len: usize) -> Range<usize> {
    if start < 0 && start > end { 0..0 } else { clamp(start, end, len) }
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
    fn check(self, cx: &mut Context, key: &Key) -> Result<(), Refusal> {
        let item = cx.worker.item(key);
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
            cx.counts.count(match outcome {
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

impl<'a> Write<'a> {
    /// With no flags, no deadline and no condition.
    #[inline(always)]
    pub fn plain(value: &'a [u8]) -> Self {
        Self { value, flags: 0, expiry: Expiry::At(Deadline::NEVER), when: Condition::Always }
    }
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

/// Stores a string in place of an item of any type. The caller has checked the value against its protocol's limit.
#[inline(always)]
pub fn store(cx: &mut Context, key: &Key, write: Write) -> Result<(), Refusal> {
    store_classed(cx, key, write).map(drop)
}

/// As [`store`], and gives the item's class. There is none if the deadline has already passed.
#[inline(always)]
pub(super) fn store_classed(cx: &mut Context, key: &Key, write: Write) -> Result<Option<SizeClass>, Refusal> {
    let Some(new) = item_to_store(cx, key, write)? else { return Ok(None) };
    Ok(Some(cx.worker.set(key, new)?))
}

/// As [`store`], with room for a CAS value. There is no entry if the deadline has already passed.
#[inline(always)]
pub(super) fn store_for_cas<'c>(cx: &'c mut Context, key: &Key, write: Write) -> Result<Option<Entry<'c>>, Refusal> {
    let Some(new) = item_to_store(cx, key, write)? else { return Ok(None) };
    Ok(Some(cx.worker.put(key, NewItem { wants_cas: true, ..new })?))
}

/// Checks a write's condition. If its deadline has already passed, it removes the key and there is nothing to store.
#[inline(always)]
fn item_to_store<'v>(cx: &mut Context, key: &Key, write: Write<'v>) -> Result<Option<NewItem<'v>>, Refusal> {
    cx.name_event(if matches!(write.expiry, Expiry::At(Deadline::NEVER) | Expiry::Keep) {
        Event::Set
    } else {
        Event::Expire
    });
    cx.counts.count(Counter::Stores);
    if write.when != Condition::Always {
        write.when.check(cx, key)?;
    }
    let deadline = match write.expiry {
        Expiry::At(deadline) => deadline,
        Expiry::Keep => cx.worker.item(key).map_or(Deadline::NEVER, |item| item.deadline()),
    };
    if cx.has_reached(deadline) {
        cx.worker.remove(key);
        return Ok(None);
    }
    Ok(Some(NewItem { flags: write.flags, deadline, ..NewItem::new(Kind::String, write.value) }))
}

/// Stores every value under its key, or none. Returns whether the condition held for all the keys.
pub fn store_all<'v>(
    cx: &mut Context,
    keys: &[Key],
    mut values: impl Iterator<Item = &'v [u8]> + Clone,
    expiry: Expiry,
    when: Condition,
) -> Result<bool, Refusal> {
    let limit = cx.instance.store.value_limit();
    values.clone().try_for_each(|value| check_len(cx.counters, value.len(), limit))?;
    if when != Condition::Always && keys.iter().any(|key| when.check(cx, key).is_err()) {
        return Ok(false);
    }
    // A deadline that is kept takes as much room as any other.
    let deadline = if let Expiry::At(deadline) = expiry { deadline } else { Deadline::PAST };
    let cost = |(key, value)| cx.worker.cost_of(key, &NewItem { deadline, ..NewItem::new(Kind::String, value) });
    let bytes = keys.iter().zip(values.clone()).map(cost).sum();
    Worker::reserved(&mut Owner(cx), bytes, |Owner(cx)| {
        cx.for_each_key(keys, |cx, key| {
            let value = values.next().expect("each key has a value");
            store(cx, key, Write { expiry, ..Write::plain(value) }).expect("the room is reserved");
            cx.sample_key(key, || key.bytes.len() + value.len());
        });
    })?;
    Ok(true)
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

/// Appends or prepends, keeps the flags and the deadline, and returns the new length.
pub fn extend(cx: &mut Context, key: &Key, extend: Extend) -> Result<usize, Refusal> {
    extend_entry(cx, key, extend).map(|entry| entry.item().value().len())
}

pub(super) fn extend_entry<'c>(cx: &'c mut Context, key: &Key, extend: Extend) -> Result<Entry<'c>, Refusal> {
    cx.name_event(Event::Append);
    let Extend { bytes, end, limit, when, missing } = extend;
    cx.counts.count(Counter::Stores);
    if when != Condition::Always {
        when.check(cx, key)?;
    }
    if let OnMissing::Create(flags, deadline) = missing
        && cx.worker.entry(key).is_none()
    {
        check_len(cx.counters, bytes.len(), limit)?;
        return Ok(cx.worker.put(key, NewItem { flags, deadline, ..NewItem::new(Kind::String, bytes) })?);
    }
    let mut entry = string_entry(cx.worker.entry(key))?;
    check_len(cx.counters, entry.item().value().len() + bytes.len(), limit)?;
    match end {
        End::Back => entry.append(bytes)?,
        End::Front => entry.prepend(bytes)?,
    }
    Ok(entry)
}

/// A string to edit in place, created or padded with zeros to be at least `len` bytes long.
pub(super) fn padded_to<'c>(cx: &'c mut Context, key: &Key, len: usize) -> Result<Entry<'c>, Refusal> {
    if len > len_or_zero(cx, key)? {
        check_len(cx.counters, len, cx.instance.store.value_limit())?;
        if let Some(mut entry) = cx.worker.entry(key) {
            entry.grow_to(len)?;
        } else {
            let empty = NewItem::new(Kind::String, b"");
            let bytes = cx.worker.cost_of(key, &empty) + len;
            Worker::reserved(&mut cx.worker, bytes, |worker| worker.put(key, empty)?.grow_to(len))??;
        }
    }
    string_entry(cx.worker.entry(key))
}

/// Overwrites part of a string, padding it with zeros to reach that. Returns its new length. `bytes` are not empty.
pub fn write_at(cx: &mut Context, key: &Key, offset: usize, bytes: &[u8]) -> Result<usize, Refusal> {
    cx.name_event(Event::SetRange);
    let overwritten = len_or_zero(cx, key)?.saturating_sub(offset).min(bytes.len());
    let mut entry = padded_to(cx, key, offset + bytes.len())?;
    entry.reserve_overwrite(overwritten, 1)?;
    entry.write_at(offset, bytes);
    Ok(entry.item().value().len())
}

/// Stores the short text that `change` makes of a string, or of a missing key, and returns it.
/// The flags and the deadline are kept.
pub fn update<E: From<Refusal>>(
    cx: &mut Context,
    key: &Key,
    change: impl FnOnce(Option<Value>) -> Result<String, E>,
) -> Result<String, E> {
    cx.name_event(Event::IncrByFloat);
    match string_entry(cx.worker.entry(key)) {
        Err(Refusal::Missing) => {
            let text = change(None)?;
            cx.worker.put(key, NewItem::new(Kind::String, text.as_bytes())).map_err(Refusal::from)?;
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

    /// The counters of its hits and of its misses.
    pub(super) fn counters(self) -> (Counter, Counter) {
        match self {
            Self::WrappingUp(_) | Self::Checked(0..) => (Counter::IncrHits, Counter::IncrMisses),
            Self::SaturatingDown(_) | Self::Checked(_) => (Counter::DecrHits, Counter::DecrMisses),
        }
    }
}

/// Changes a counter and keeps its flags and deadline. A missing one is created with the given number,
/// to which the delta is not applied. Returns the new number.
#[inline]
pub fn adjust(cx: &mut Context, key: &Key, by: Delta, missing: OnMissing<i128>) -> Result<i128, Refusal> {
    cx.name_event(Event::IncrBy);
    let ((hits, misses), mut digits) = (by.counters(), itoa::Buffer::new());
    let mut entry = match string_entry(cx.worker.entry(key)) {
        Err(Refusal::Missing) => {
            cx.counts.count(misses);
            let OnMissing::Create(number, deadline) = missing else { return Err(Refusal::Missing) };
            cx.worker.put(key, NewItem { deadline, ..NewItem::new(Kind::String, decimal(&mut digits, number)) })?;
            return Ok(number);
        }
        found => found?,
    };
    let number = by.apply(&entry.item().value().to_cow_if_short().ok_or(Refusal::NotANumber)?)?;
    entry.set_value(decimal(&mut digits, number))?;
    cx.counts.count(hits);
    Ok(number)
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
