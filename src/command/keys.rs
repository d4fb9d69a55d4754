//! Commands on a key of any type, and on whole databases.

use super::{Context, Refusal};
use crate::clock::{Deadline, Now};
use crate::instance::Counter;
use crate::store::{Entry, Key, Scope};

/// The longest expiry that memcached's protocols read as relative: 30 days.
const MAX_RELATIVE_SECS: i64 = 2_592_000;

/// Reads memcached's `exptime`: 0 is never, up to 30 days is relative, and more is a Unix time.
#[inline]
pub fn deadline_of_exptime(exptime: i64, now: Now) -> Deadline {
    match exptime {
        0 => Deadline::NEVER,
        ..0 => Deadline::PAST,
        1..=MAX_RELATIVE_SECS => now.after_ms(exptime * 1000),
        _ => now.at_unix_ms(exptime.saturating_mul(1000)),
    }
}

#[inline]
pub fn delete(cx: &mut Context, key: &Key) -> bool {
    let deleted = cx.access.shard(key).remove(key);
    cx.counters.count(if deleted { Counter::DeleteHits } else { Counter::DeleteMisses });
    deleted
}

/// Sets an item's deadline, and removes the item if that has passed.
pub fn expire(mut entry: Entry, deadline: Deadline, now: Now) {
    if now.has_reached(deadline) { entry.remove() } else { entry.set_deadline(deadline) }
}

/// Sets a key's deadline and counts that as a use. Returns whether the key existed.
pub fn touch(cx: &mut Context, key: &Key, deadline: Deadline) -> bool {
    let now = cx.now();
    let touched = cx.access.shard(key).entry(key).map(|mut entry| {
        entry.hit();
        expire(entry, deadline, now);
    });
    cx.counters.count(if touched.is_some() { Counter::TouchHits } else { Counter::TouchMisses });
    touched.is_some()
}

#[derive(Clone, Copy)]
pub struct Transfer {
    pub keep_source: bool,
    /// Whether the destination may already hold an item.
    pub replace: bool,
}

/// Renames, moves or copies an item of any type, with its flags and deadline, at one instant.
pub fn transfer(cx: &mut Context, from: Key, to: Key, how: Transfer) -> Result<(), Refusal> {
    let source_bytes = cx.access.shard(&from).entry(&from).map_or(0, |entry| entry.item().stored_bytes());
    let growth = to.bytes.len() + if how.keep_source { source_bytes } else { 0 };
    cx.access.atomically(Scope::Keys(&[from, to]), growth, |access| {
        let taken = access.shard(&to).entry(&to).is_some();
        let source = access.shard(&from).entry(&from).ok_or(Refusal::Missing)?;
        if taken && !how.replace {
            return Err(Refusal::Exists);
        }
        if (from.db, from.bytes) != (to.db, to.bytes) {
            let item = source.item().detach();
            if !how.keep_source {
                // The item takes over its own memory, so only a longer key needs room.
                match to.bytes.len().saturating_sub(from.bytes.len()) {
                    0 => access.waive_limit(),
                    longer => access.reserve(longer)?,
                }
                access.shard(&from).remove(&from);
                access.shard(&from).finish_freeing();
            }
            access.shard(&to).attach(&to, &item)?;
        }
        Ok(())
    })
}

/// Empties database 0 at memcached's `exptime`, or now if that is 0, in place of any flush still to come.
pub fn flush_after(cx: &mut Context, exptime: i64) -> Result<(), Refusal> {
    permit_flush(cx)?;
    let deadline = if exptime == 0 { Deadline::PAST } else { deadline_of_exptime(exptime, cx.now()) };
    cx.access.flush_at(deadline);
    cx.instance.insight.flushed(0);
    Ok(())
}

/// Counts a request to remove keys wholesale, and refuses it if the operator has forbidden that.
pub fn permit_flush(cx: &Context) -> Result<(), Refusal> {
    cx.counters.count(Counter::Flushes);
    if cx.instance.config.allow_flush { Ok(()) } else { Err(Refusal::Disabled) }
}
