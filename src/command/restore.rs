//! Puts a value that was read from Redis's format under a key, and writes a key's value in that format.

use smallvec::SmallVec;

use super::map::Fields;
use super::sampling::count_read;
use super::sorted_set::fill_unordered;
use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::instance::Counter;
use crate::instance::broker::Event;
use crate::rdb::{RdbValue, payload};
use crate::store::collection::{EMPTY, List, ListMut, Map, MapMut, Member, Set, SetMut, SortedSet, SortedSetMut};
use crate::store::{Entry, Item, Key, Kind, NewItem, NoRoom, Popularity, Worker};

/// What goes with a value.
#[derive(Clone, Copy)]
pub struct Details {
    pub deadline: Deadline,
    pub idle_secs: Option<u64>,
}

/// An upper bound on the memory that the value takes, apart from its item's header and key.
pub fn room_for(value: &RdbValue) -> usize {
    let (count, weight) = (value.elements().len(), value.weight());
    match value.kind() {
        Kind::String => weight,
        Kind::List => List::room_for(None, count, weight),
        Kind::Map | Kind::Counters => Map::room_for(None, count / 2, weight),
        Kind::Set => Set::room_for(None, count, weight),
        Kind::SortedSet => SortedSet::room_for(None, count, weight),
    }
}

/// Stores the value in place of whatever the key holds. A refusal leaves that as it was.
pub fn put(worker: &mut Worker, key: &Key, value: &RdbValue, details: Details) -> Result<(), NoRoom> {
    let (Details { deadline, idle_secs }, now) = (details, worker.now());
    let mut entry = match value.kind() {
        Kind::String => worker.put(key, NewItem { deadline, ..NewItem::new(Kind::String, value.bytes()) })?,
        kind => {
            let mut entry = worker.put_to_grow(key, NewItem::new(kind, &EMPTY), room_for(value), 0)?;
            fill(&mut entry, value, now.unix_secs().clamp(0, u32::MAX.into()) as u32);
            if deadline != Deadline::NEVER {
                entry.set_deadline(deadline);
            }
            entry
        }
    };
    if let Some(idle_secs) = idle_secs {
        let idle_secs = idle_secs.try_into().unwrap_or(u32::MAX);
        entry.set_popularity(Popularity { idle_secs, ..entry.item().popularity(now) });
    }
    Ok(())
}

/// A list's elements get `time` as theirs.
fn fill(entry: &mut Entry, value: &RdbValue, time: u32) {
    let elements = value.elements();
    match value.kind() {
        Kind::String => {}
        Kind::List => ListMut::new(entry).push_all(false, &elements.collect::<SmallVec<[_; 32]>>(), time),
        Kind::Map | Kind::Counters => {
            let elements: SmallVec<[_; 32]> = elements.collect();
            MapMut::new(entry).fill(elements.as_chunks().0.iter().map(|&[field, value]| (Member::new(field), value)));
        }
        Kind::Set => SetMut::new(entry).fill(elements.map(Member::new)),
        Kind::SortedSet => {
            let members = elements.map(Member::new).zip(value.scores().iter().copied());
            fill_unordered(&mut SortedSetMut::new(entry), members);
        }
    }
}

/// As [`put`], for a client. A deadline that has passed removes the key instead.
pub fn restore(cx: &mut Context, key: &Key, value: &RdbValue, details: Details) -> Result<(), Refusal> {
    cx.name_event(Event::Restore);
    cx.counts.count(Counter::Stores);
    if cx.has_reached(details.deadline) {
        cx.worker.remove(key);
        return Ok(());
    }
    Ok(put(&mut cx.worker, key, value, details)?)
}

/// The key's value as a payload. `may_grow` is first asked whether there is room for about so many bytes.
pub fn dump<E>(
    cx: &mut Context,
    key: &Key,
    may_grow: impl FnOnce(usize) -> Result<(), E>,
) -> Result<Option<Vec<u8>>, E> {
    let item = cx.worker.entry(key).map(|mut entry| {
        entry.hit();
        entry.into_item()
    });
    count_read(&mut cx.counts, &mut cx.sampler, key, item);
    item.map(|item| may_grow(item.stored_bytes()).map(|()| encode(item))).transpose()
}

fn encode(item: Item) -> Vec<u8> {
    match item.kind() {
        Kind::String => payload::of_string(item.value().len(), item.value().chunks(0..item.value().len())),
        Kind::List => payload::of_list(List::new(item).len(), List::new(item).iter().map(|element| element.value)),
        Kind::Map | Kind::Counters => {
            let fields = Fields::new(item);
            payload::of_hash(fields.len(), fields.iter().map(|pair| [pair.field, pair.value]))
        }
        Kind::Set => payload::of_set(Set::new(item).len(), Set::new(item).iter()),
        Kind::SortedSet => payload::of_sorted_set(SortedSet::new(item).len(), SortedSet::new(item).iter()),
    }
}
