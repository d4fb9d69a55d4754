//! The meta protocol's read, by which clients agree on who refreshes an item.
//!
//! One reader *wins* the refresh of an item that is missing, stale or about to expire. The others are told that
//! somebody has, and go on with what there is.

use super::keys::NewDeadline;
use super::memcached::{NewCas, look_up};
use super::{Context, Refusal, read};
use crate::clock::Deadline;
use crate::instance::ClassCounter;
use crate::instance::replication::Access;
use crate::store::{Entry, Item, Key, Kind, NewItem};

#[derive(Clone, Copy)]
pub struct MetaRead {
    pub needs_cas: bool,
    pub counts_use: bool,
    /// The new deadline of an item that is found.
    pub touch: Option<Deadline>,
    /// Stores an empty item with this deadline and CAS value in place of a missing one, for others to wait on.
    pub create: Option<(Deadline, NewCas)>,
    /// An item that expires before this is due a refresh. That may be judged by the deadline of `touch`.
    pub refresh: Option<Deadline>,
    pub refresh_follows_touch: bool,
}

/// The item as it was before the read.
pub struct Fetched<'a> {
    pub item: Item<'a>,
    pub is_new: bool,
    pub wins: bool,
}

/// A read that sets no deadline and does not ask how the item was used. It needs no scope. Returns false, having shown
/// nothing, if it turns out that the reader may win a refresh; that takes [`fetch`].
#[inline(always)]
pub fn try_fetch(cx: &mut Context, key: &Key, needs_cas: bool, mut show: impl FnMut(Option<Fetched>)) -> bool {
    let class_counts = &cx.state.class_counts;
    read::string_if(
        cx,
        key,
        needs_cas,
        #[inline(always)]
        |item| {
            match item {
                Some(item) if item.is_stale() && !item.refresh_won() => return false,
                Some(item) => class_counts.count(ClassCounter::GetHits, item.size_class()),
                None => {}
            }
            show(item.map(|item| Fetched { item, is_new: false, wins: false }));
            true
        },
    )
}

/// Shows the string, or that there is none, and then records the read.
pub fn fetch(cx: &mut Context, key: &Key, how: &MetaRead, show: impl FnOnce(Option<Fetched>)) {
    let touch = how.touch.map(|deadline| NewDeadline::new(cx, deadline));
    // A replica's reader would win beside its primary's.
    let may_win = cx.access == Access::Open;
    let (deadline, new_cas) = match (look_up(cx, key, touch.is_some()), how.create) {
        (Ok(entry), _) => return serve(entry, false, may_win, how, touch, show),
        (Err(Refusal::Missing), Some(create)) => create,
        (Err(_), _) => return show(None),
    };
    let deadline = NewDeadline::new(cx, deadline);
    let Ok(mut entry) = cx.worker.put(key, NewItem::new(Kind::String, b"")) else { return show(None) };
    new_cas.apply(&mut entry);
    serve(entry, true, may_win, how, Some(deadline), show);
}

fn serve(
    mut entry: Entry,
    is_new: bool,
    may_win: bool,
    how: &MetaRead,
    deadline: Option<NewDeadline>,
    show: impl FnOnce(Option<Fetched>),
) {
    if how.needs_cas {
        entry.cas();
    }
    let item = entry.item();
    let judged = how.touch.filter(|_| how.refresh_follows_touch).unwrap_or(item.deadline());
    let is_due = is_new || item.is_stale() || how.refresh.is_some_and(|soon| judged < soon);
    let wins = may_win && is_due && !item.refresh_won();
    show(Some(Fetched { item, is_new, wins }));
    if wins {
        entry.set_refresh_won(true);
    }
    if how.counts_use {
        entry.hit();
    }
    if let Some(deadline) = deadline {
        deadline.apply(entry);
    }
}
