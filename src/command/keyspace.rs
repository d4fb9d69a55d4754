//! Commands on whole databases. Each opens the scope that it needs, or widens a transaction's.

use std::ops::Range;

use super::context::Owner;
use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::instance::{Counter, Instance};
use crate::store::{Halt, Item, Scope, Worker};

/// Counts a request to remove keys wholesale, and refuses it if the operator has forbidden that.
pub fn permit_flush(cx: &mut Context) -> Result<(), Refusal> {
    cx.counts.count(Counter::Flushes);
    if cx.instance.config.allow_flush { Ok(()) } else { Err(Refusal::Disabled) }
}

/// The caller has asked [`permit_flush`].
pub fn flush(cx: &mut Context, databases: Range<u8>) -> Result<(), Halt> {
    let Instance { snapshots, store, .. } = cx.instance;
    let noted = Worker::atomically(&mut cx.worker, Scope::everything(), |worker| {
        databases.clone().for_each(|db| worker.flush(db));
        snapshots.as_ref()?.note_flush(databases.clone(), store)
    })?;
    if let Some(take_back) = noted {
        cx.on_rollback(|_, _| take_back());
    }
    cx.instance.insight.flushed(databases);
    Ok(())
}

/// Empties database 0 at memcached's `exptime`, or now if that is 0, in place of any flush still to come.
pub fn flush_after(cx: &mut Context, exptime: i64) -> Result<(), Refusal> {
    permit_flush(cx)?;
    let flush = |Owner(cx): &mut Owner| {
        let deadline = if exptime == 0 { Deadline::PAST } else { cx.deadline_of_exptime(exptime) };
        cx.worker.flush_at(deadline);
        if let Some(snapshots) = &cx.instance.snapshots {
            snapshots.note_delayed_flush(deadline, &cx.instance.store, cx.now());
        }
    };
    Worker::atomically(&mut Owner(cx), Scope::everything(), flush).expect("it is in no transaction, and needs no room");
    cx.instance.insight.flushed(0..1);
    Ok(())
}

pub fn key_count(cx: &mut Context) -> Result<usize, Halt> {
    let db = cx.db;
    Worker::atomically(&mut cx.worker, Scope::everything(), |worker| worker.key_count(db))
}

pub fn random_key(cx: &mut Context) -> Result<Option<Vec<u8>>, Halt> {
    cx.worker.random_key(cx.db, fastrand::u64(..))
}

/// Visits about `most` items from `cursor` on, or fewer, and returns the next cursor. A walk starts at 0 and is over
/// when 0 comes back. It meets each key that was present throughout exactly once.
pub fn scan(cx: &mut Context, cursor: u64, most: usize, visit: impl FnMut(Item)) -> Result<u64, Halt> {
    cx.worker.scan(cx.db, cursor, most, visit)
}
