//! What the commands on collections of every type share: finding the key, checking its type and the
//! limits, and what a protocol wants done after a change.

use super::sampling::count_read;
use super::string::check_len;
use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::instance::{Counter, Counters};
use crate::store::collection::{EMPTY, is_worth_prefetching, outgrows_cache};
use crate::store::{Entry, Item, Key, KeyId, Kind, NewItem, Worker};

/// What else happens to a key whose collection changes. The protocols disagree on this.
#[derive(Clone, Copy, Debug)]
pub struct AfterWrite {
    /// `None` keeps the expiry.
    pub deadline: Option<Deadline>,
    pub keeps_empty: bool,
}

impl AfterWrite {
    /// Keeps the expiry, and removes a collection with its last element.
    pub const DROP_EMPTY: Self = Self { deadline: None, keeps_empty: false };
    pub const KEEP_EMPTY: Self = Self { deadline: None, keeps_empty: true };

    /// Sets the expiry, and keeps a collection that is empty.
    pub const fn expire_at(deadline: Deadline) -> Self {
        Self { deadline: Some(deadline), keeps_empty: true }
    }

    #[inline]
    pub(super) fn apply(self, mut entry: Entry, is_empty: bool) {
        if is_empty && !self.keeps_empty {
            entry.remove();
        } else if let Some(deadline) = self.deadline.filter(|&deadline| deadline != entry.item().deadline()) {
            entry.set_deadline(deadline);
        }
    }
}

/// Finds a collection to change, and counts the use.
#[inline]
pub(super) fn find<'c>(cx: &'c mut Context, key: &Key, kinds: &[Kind]) -> Result<Entry<'c>, Refusal> {
    find_with((&mut cx.worker, &mut cx.member_prefetch), key, kinds)
}

#[inline]
fn find_with<'c>(
    (worker, prefetch): (&'c mut Worker, &mut MemberPrefetch),
    key: &Key,
    kinds: &[Kind],
) -> Result<Entry<'c>, Refusal> {
    let mut entry = worker.entry(key).ok_or(Refusal::Missing)?;
    if !kinds.contains(&entry.kind()) {
        return Err(Refusal::WrongType);
    }
    entry.hit();
    prefetch.note(key, entry.item());
    Ok(entry)
}

/// Decides whether a loop prefetches the members that its requests name.
#[derive(Default)]
pub(super) struct MemberPrefetch {
    /// For how many more batches it does.
    pub batches: u8,
    /// The last collection in its large form that a command met.
    last: KeyId,
}

impl MemberPrefetch {
    /// One collection of middling size that is used again and again stays in the processor's cache.
    #[inline(always)]
    fn note(&mut self, key: &Key, item: Item) {
        const BATCHES: u8 = 16;
        if is_worth_prefetching(item) && (std::mem::replace(&mut self.last, key.id) != key.id || outgrows_cache(item)) {
            self.batches = BATCHES;
        }
    }
}

/// Finds a collection to read, and counts the hit or miss too.
#[inline]
pub(super) fn look_up<'c>(cx: &'c mut Context, key: &Key, kinds: &[Kind]) -> Result<Item<'c>, Refusal> {
    let found = find_with((&mut cx.worker, &mut cx.member_prefetch), key, kinds).map(Entry::into_item);
    count_read(&mut cx.counts, &mut cx.sampler, key, found.ok());
    found
}

/// What a look at the collection decided.
pub(super) enum WritePlan<P, R> {
    /// Make the change, which takes at most `room` more bytes.
    Change { room: usize, details: P },
    /// As `Change`, where nothing is added, and `room` is only for how the contents may fall.
    Rearrange { room: usize, details: P },
    /// Answer without changing or creating anything.
    Leave(R),
}

impl<P, R> WritePlan<P, R> {
    #[inline(always)]
    pub fn of(adds: bool, room: usize, details: P) -> Self {
        if adds { Self::Change { room, details } } else { Self::Rearrange { room, details } }
    }
}

/// Runs a write in two parts: `plan` may refuse but changes nothing, and `change` cannot fail. Between them its memory
/// is reserved, and a missing key is created as the first of `kinds`.
#[inline]
pub(super) fn grow<P, R, E: From<Refusal>>(
    cx: &mut Context,
    key: &Key,
    kinds: &[Kind],
    plan: impl FnOnce(Option<Item>) -> Result<WritePlan<P, R>, E>,
    change: impl FnOnce(Entry, P) -> R,
) -> Result<R, E> {
    cx.counts.count(Counter::Stores);
    let found = cx.worker.entry(key);
    if found.as_ref().is_some_and(|entry| !kinds.contains(&entry.kind())) {
        return Err(Refusal::WrongType.into());
    }
    found.iter().for_each(|entry| cx.member_prefetch.note(key, entry.item()));
    let (room, details, adds) = match plan(found.as_ref().map(Entry::item))? {
        WritePlan::Change { room, details } => (room, details, true),
        WritePlan::Rearrange { room, details } => (room, details, false),
        WritePlan::Leave(answer) => return Ok(answer),
    };
    let entry = match found {
        Some(entry) if room == 0 => Ok(entry),
        Some(mut entry) if adds => entry.reserve(room).map(|()| entry),
        Some(mut entry) => entry.reserve_to_rearrange(room).map(|()| entry),
        None => cx.worker.put_to_grow(key, NewItem::new(kinds[0], &EMPTY), room, 0),
    };
    Ok(change(entry.map_err(Refusal::from)?, details))
}

/// Stores an empty collection in place of whatever the key holds, with `room` to grow. `is_no_smaller` judges an old one
/// of the same kind: a cache that is full takes a result that is no larger.
pub(super) fn replace_with_empty<'c>(
    cx: &'c mut Context,
    key: &Key,
    kind: Kind,
    room: usize,
    is_no_smaller: impl FnOnce(Item) -> bool,
) -> Result<Entry<'c>, Refusal> {
    cx.counts.count(Counter::Stores);
    let freed = |old: Item| if old.kind() == kind && is_no_smaller(old) { usize::MAX } else { old.memory_bytes() };
    let replaced_bytes = cx.worker.item(key).map_or(0, freed);
    Ok(cx.worker.put_to_grow(key, NewItem::new(kind, &EMPTY), room, replaced_bytes)?)
}

/// The most that a collection may weigh.
#[derive(Clone, Copy)]
pub(super) struct ValueLimit<'s> {
    pub weight: usize,
    /// Reserving less memory than this costs nothing.
    small_write_bytes: usize,
    counters: &'s Counters,
}

impl<'s> ValueLimit<'s> {
    #[inline]
    pub fn of(cx: &Context<'s>) -> Self {
        Self {
            weight: cx.instance.store.value_limit(),
            small_write_bytes: cx.worker.small_write_bytes(),
            counters: cx.counters,
        }
    }

    /// Whether a write can go ahead on upper bounds for the collection's `weight` after it and for the `room` that it
    /// takes. That spares it a first search for each of its members, to find which of them are new.
    #[inline]
    pub fn allows_unseen(self, weight: usize, room: usize) -> bool {
        weight <= self.weight && room < self.small_write_bytes
    }

    /// Refuses growth past the limit, and counts the refusal. A collection above a lowered limit may shrink.
    #[inline]
    pub fn check(self, before: usize, after: usize) -> Result<(), Refusal> {
        check_len(self.counters, after, self.weight.max(before)).map_err(|_| Refusal::CollectionTooLarge)
    }
}
