//! Commands on a key of any type, and on whole databases.

use super::{Context, Refusal};
use crate::clock::{Deadline, Now};
use crate::instance::Counter;
use crate::store::{Entry, Key};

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

/// Empties database 0 at `deadline`, which may have passed, in place of any flush still to come.
pub fn flush_at(cx: &mut Context, deadline: Deadline) -> Result<(), Refusal> {
    permit_flush(cx)?;
    cx.access.flush_at(deadline);
    cx.instance.insight.flushed(0);
    Ok(())
}

/// Counts a request to remove keys wholesale, and refuses it if the operator has forbidden that.
pub fn permit_flush(cx: &Context) -> Result<(), Refusal> {
    cx.counters.count(Counter::Flushes);
    if cx.instance.config.allow_flush { Ok(()) } else { Err(Refusal::Disabled) }
}
