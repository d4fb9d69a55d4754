//! Deletes the keys that start with a prefix, a little at a time. It is never part of a transaction.
//!
//! Every such key that exists throughout is deleted. One that is written meanwhile may stay.

use super::{Context, Refusal, keyspace};
use crate::store::Worker;

/// A step ends with the shard in which it passes this many keys.
const KEYS_PER_STEP: usize = 1024;
/// Reaching a shard counts as passing this many keys, so that a step over empty shards ends too.
const SHARD_COST_IN_KEYS: usize = 4;

#[derive(Default)]
struct PrefixWalk {
    cursor: u64,
    deleted: usize,
}

/// Takes one step in the connection's database. Once the walk is over, returns how many keys it deleted.
/// Until then the request is to be run again.
pub fn delete_step(cx: &mut Context, prefix: &[u8]) -> Result<Option<usize>, Refusal> {
    let mut walk = match cx.resume() {
        Some(walk) => walk,
        None => keyspace::permit_flush(cx).map(|()| PrefixWalk::default())?,
    };
    let (mut passed, mut to_delete) = (0, Vec::new());
    while passed < KEYS_PER_STEP {
        passed += SHARD_COST_IN_KEYS;
        let scanned = keyspace::scan(cx, walk.cursor, usize::MAX, |item| {
            passed += 1;
            to_delete.extend(Some(item.key()).filter(|key| key.starts_with(prefix)).map(|key| key.into_owned()));
        });
        walk.cursor = scanned.expect("it is in no transaction");
        for bytes in to_delete.drain(..) {
            let key = cx.key(&bytes);
            walk.deleted +=
                usize::from(Worker::with_key(&mut cx.worker, &key, |worker| worker.remove(&key)) == Ok(true));
        }
        cx.follow_changes();
        if walk.cursor == 0 {
            return Ok(Some(walk.deleted));
        }
    }
    cx.suspend(walk, 0);
    Ok(None)
}
