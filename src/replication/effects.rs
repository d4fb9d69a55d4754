//! Applies a primary's effects to the store, inside a scope that has their keys and admits every write.
//!
//! An effect that cannot be applied removes its key, so a replica may lack an item but never holds a wrong one.

use super::role;
use crate::clock::Deadline;
use crate::instance::Instance;
use crate::snapshot::record::ItemRecord;
use crate::store::collection::{List, ListMut, MapMut, Member, Set, SetMut, SortedSet, SortedSetMut, counters};
use crate::store::{Attributes, Cause, Edit, Effect, Entry, Key, Kind, Worker};

/// Whether the store can take so many more bytes. As for a transaction, it may pass its limit by a quarter for a moment.
#[inline]
fn can_take(worker: &Worker, bytes: usize) -> bool {
    worker.store().surplus_bytes() + (worker.store().memory_limit() / 4) as isize >= bytes as isize
}

#[cold]
fn give_up(worker: &mut Worker, key: &Key) {
    worker.store().feed().note_loss();
    worker.entry(key).into_iter().for_each(|entry| entry.remove_as(Cause::Evicted));
}

#[inline]
pub fn put(worker: &mut Worker, key: &Key, record: &ItemRecord) {
    if can_take(worker, record.weight) { record.restore(worker, key, worker.recent(), 0) } else { give_up(worker, key) }
}

/// `keys` has one for each effect that names a key, in order.
#[inline]
pub fn apply_effects(instance: &Instance, worker: &mut Worker, effects: &[Effect<ItemRecord>], keys: &[Key]) {
    let (mut named, mut selected, mut has_shrunk) = (keys.iter(), None, false);
    let mut next_key = || named.next().expect("its key was listed");
    for effect in effects {
        match (effect, selected) {
            (Effect::Item(record), _) => put(worker, next_key(), record),
            (Effect::Select { .. }, _) => selected = Some(next_key()),
            (&Effect::Flush(db), _) => role::flush(instance, worker, db..db + 1),
            (&Effect::FlushAt(unix_ms), _) => role::flush_at(instance, worker, unix_ms),
            (_, None) => unreachable!("the message was checked"),
            (&Effect::Remove(cause), Some(key)) => {
                worker.entry(key).into_iter().for_each(|entry| entry.remove_as(cause))
            }
            (Effect::Attributes(attributes), Some(key)) => set_attributes(worker, key, attributes),
            (Effect::Move { .. }, Some(from)) => match (next_key(), worker.entry(from).is_some()) {
                (to, _) if (to.id, to.bytes) == (from.id, from.bytes) => {}
                (to, true) => worker.transfer(from, to, false).expect("it is admitted"),
                (to, false) => _ = worker.remove(to),
            },
            (&Effect::Edit(edit), Some(key)) => {
                has_shrunk |= matches!(edit, Edit::Cut { .. } | Edit::Drop(_));
                let room = |entry: &Entry| match edit {
                    Edit::Write { offset, bytes } => (offset + bytes.len()).saturating_sub(entry.item().stored_bytes()),
                    _ => 0,
                };
                let Some(bytes) = worker.entry(key).as_ref().map(room) else { continue };
                if !can_take(worker, bytes) || worker.entry(key).and_then(|entry| apply_edit(entry, edit)).is_none() {
                    give_up(worker, key);
                }
            }
        }
    }
    // Commands rely on sets not being empty. A sound stream has removed them already.
    for key in keys.iter().filter(|_| has_shrunk) {
        let is_empty = worker.item(key).is_some_and(|item| match item.kind() {
            Kind::Set => Set::new(item).is_empty(),
            Kind::SortedSet => SortedSet::new(item).is_empty(),
            _ => false,
        });
        if is_empty {
            give_up(worker, key);
        }
    }
}

fn set_attributes(worker: &mut Worker, key: &Key, new: &Attributes) {
    let now = worker.recent();
    let Some(mut entry) = worker.entry(key) else { return };
    let old = Attributes::of(entry.item(), now);
    if old.expires_unix_ms != new.expires_unix_ms {
        entry.set_deadline(new.expires_unix_ms.map_or(Deadline::NEVER, |unix_ms| now.at_unix_ms(unix_ms)));
    }
    if old.flags != new.flags {
        entry.set_flags(new.flags);
    }
    if old.is_stale != new.is_stale {
        entry.set_stale(new.is_stale);
    }
    entry.set_refresh_won(new.refresh_won);
    entry.set_cas(new.cas.unwrap_or(0));
}

/// `None` if the edit does not suit the item.
fn apply_edit(mut entry: Entry, edit: Edit) -> Option<()> {
    match (entry.kind(), edit) {
        (Kind::String, Edit::Write { offset, bytes }) if offset == entry.item().value().len() => {
            entry.append(bytes).ok()?
        }
        (Kind::String, Edit::Write { offset, bytes }) => {
            entry.grow_to(offset + bytes.len()).ok()?;
            entry.write_at(offset, bytes);
        }
        (Kind::List, Edit::Insert { index, time, value }) if index <= List::new(entry.item()).len() => {
            ListMut::new(&mut entry).insert(index, value, time);
        }
        (Kind::List, Edit::Cut { start, end }) => ListMut::new(&mut entry).remove(start..end),
        (kind @ (Kind::Map | Kind::Counters), Edit::SetField { field, value }) => {
            (kind == Kind::Map || counters::is_member(field, value))
                .then(|| MapMut::new(&mut entry).set(field, value))?;
        }
        (Kind::Map | Kind::Counters, Edit::Drop(field)) => _ = MapMut::new(&mut entry).remove(field),
        (Kind::Set, Edit::AddMember(name)) => _ = SetMut::new(&mut entry).insert(Member::new(name)),
        (Kind::Set, Edit::Drop(name)) => _ = SetMut::new(&mut entry).remove(Member::new(name)),
        (Kind::SortedSet, Edit::SetScore { member, score }) => {
            let (mut set, member) = (SortedSetMut::new(&mut entry), Member::new(member));
            set.set(member, set.view().find(member), score);
        }
        (Kind::SortedSet, Edit::Drop(name)) => _ = SortedSetMut::new(&mut entry).remove(Member::new(name)),
        (Kind::SortedSet, Edit::Cut { start, end }) if start >= end || end <= SortedSet::new(entry.item()).len() => {
            SortedSetMut::new(&mut entry).remove_range(start..end);
        }
        _ => return None,
    }
    Some(())
}
