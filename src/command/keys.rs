//! Commands on keys of any type. Each runs in a scope that has its keys.

use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::instance::Counter;
use crate::instance::broker::Event;
use crate::store::{Entry, Halt, Key, Scope, Watch, Worker};

#[inline]
pub fn delete(cx: &mut Context, key: &Key) -> bool {
    let deleted = cx.worker.remove(key);
    cx.counts.count(if deleted { Counter::DeleteHits } else { Counter::DeleteMisses });
    if !deleted {
        cx.sample_missed_delete(key);
    }
    deleted
}

#[inline(always)]
fn count_keys(cx: &mut Context, keys: &[Key], test: impl Fn(&mut Context, &Key) -> bool) -> usize {
    let mut count = 0;
    cx.for_each_key(keys, |cx, key| {
        count += usize::from(test(cx, key));
        if keys.len() > 1 {
            cx.sample_key(key, || key.bytes.len());
        }
    });
    count
}

/// Returns how many of the keys existed.
pub fn delete_all(cx: &mut Context, keys: &[Key]) -> usize {
    count_keys(cx, keys, delete)
}

pub fn count_existing(cx: &mut Context, keys: &[Key]) -> usize {
    count_keys(cx, keys, |cx, key| cx.worker.entry(key).is_some())
}

/// Counts a use of each key, and returns how many exist.
pub fn use_all(cx: &mut Context, keys: &[Key]) -> usize {
    count_keys(cx, keys, |cx, key| cx.worker.entry(key).map(|mut entry| entry.hit()).is_some())
}

/// A new deadline, and whether it has already passed. That is settled before the item is borrowed.
#[derive(Clone, Copy)]
pub(super) struct NewDeadline(Deadline, bool);

impl NewDeadline {
    #[inline(always)]
    pub fn new(cx: &Context, deadline: Deadline) -> Self {
        Self(deadline, cx.has_reached(deadline))
    }

    /// Removes the item if the deadline has passed.
    #[inline]
    pub fn apply(self, mut entry: Entry) {
        if self.1 { entry.remove() } else { entry.set_deadline(self.0) }
    }
}

/// Sets a key's deadline and counts that as a use. Returns whether the key existed.
pub fn touch(cx: &mut Context, key: &Key, deadline: Deadline) -> bool {
    let deadline = NewDeadline::new(cx, deadline);
    let touched = cx.worker.entry(key).map(|mut entry| {
        entry.hit();
        deadline.apply(entry);
    });
    cx.counts.count(if touched.is_some() { Counter::TouchHits } else { Counter::TouchMisses });
    touched.is_some()
}

/// What a key's present deadline must be for a new one to replace it. No deadline counts as the latest of all.
#[derive(Clone, Copy, Default)]
pub struct DeadlineCondition {
    pub has_none: bool,
    pub has_one: bool,
    pub is_earlier: bool,
    pub is_later: bool,
}

/// Returns whether the key existed and the condition held.
pub fn replace_deadline(cx: &mut Context, key: &Key, new: Deadline, when: DeadlineCondition) -> bool {
    let (deadline, entry) = (NewDeadline::new(cx, new), cx.worker.entry(key));
    cx.counts.count(if entry.is_some() { Counter::TouchHits } else { Counter::TouchMisses });
    let holds = |entry: &Entry| {
        let old = entry.item().deadline();
        let needs = [when.has_none, when.has_one, when.is_earlier, when.is_later];
        let facts = [old == Deadline::NEVER, old != Deadline::NEVER, old < new, old > new];
        needs.into_iter().zip(facts).all(|(is_needed, is_so)| is_so || !is_needed)
    };
    entry.filter(holds).map(|entry| deadline.apply(entry)).is_some()
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub keep_source: bool,
    /// Whether the destination may already hold an item.
    pub replace: bool,
}

/// Renames, moves or copies an item of any type, with its flags and deadline. It adds `to` to the scope.
pub fn transfer(cx: &mut Context, from: Key, to: Key, how: Transfer) -> Result<Result<(), Refusal>, Halt> {
    cx.name_event(if how.keep_source {
        Event::CopyTo
    } else if from.db() == to.db() {
        Event::RenameTo
    } else {
        Event::MoveTo
    });
    Worker::atomically(&mut cx.worker, Scope::keys(&[from, to]), |worker| {
        worker.entry(&from).ok_or(Refusal::Missing)?;
        if worker.entry(&to).is_some() && !how.replace {
            return Err(Refusal::Exists);
        }
        if (from.db(), from.bytes) != (to.db(), to.bytes) {
            worker.transfer(&from, &to, how.keep_source)?;
        }
        Ok(())
    })
}

/// Starts watching a key, outside any scope.
pub fn watch(cx: &mut Context, key: &Key) -> Watch {
    cx.worker.watch(key)
}

/// Whether no watched key has changed. The scope has their keys.
pub fn are_unchanged(cx: &mut Context, watches: &[Watch]) -> bool {
    watches.iter().all(|watch| cx.worker.is_unchanged(watch))
}

/// Ends watches, outside any scope.
pub fn unwatch(cx: &mut Context, watches: Vec<Watch>) {
    cx.worker.unwatch(watches);
}
