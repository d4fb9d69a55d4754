//! Deletes the keys that start with a prefix, a little at a time.
//!
//! Every such key that exists throughout is deleted. One that is written meanwhile may stay.

use super::{Context, Refusal, keys};
use crate::insight::Event;

/// A step ends with the index table in which it passes this many keys.
const KEYS_PER_STEP: usize = 1024;
/// Reaching a table counts as passing this many keys, so that a step over empty tables ends too.
const TABLE_COST_IN_KEYS: usize = 64;

/// A deletion under way in the connection's database.
#[derive(Default)]
pub struct PrefixWalk {
    cursor: u64,
    deleted: usize,
}

impl PrefixWalk {
    /// Starts a walk or goes on with the `running` one. Once it is over, returns how many keys it deleted.
    pub fn step(running: &mut Option<Box<Self>>, cx: &mut Context, prefix: &[u8]) -> Result<Option<usize>, Refusal> {
        if running.is_none() {
            keys::permit_flush(cx)?;
        }
        let deleted = running.get_or_insert_default().advance(cx, prefix);
        running.take_if(|_| deleted.is_some());
        Ok(deleted)
    }

    fn advance(&mut self, cx: &mut Context, prefix: &[u8]) -> Option<usize> {
        let (mut passed, mut doomed) = (0, Vec::new());
        while passed < KEYS_PER_STEP {
            passed += TABLE_COST_IN_KEYS;
            self.cursor = cx.access.scan(cx.db, self.cursor, |item| {
                passed += 1;
                doomed.extend(Some(item.key()).filter(|key| key.starts_with(prefix)).map(|key| key.into_owned()));
            });
            for bytes in doomed.drain(..) {
                let key = cx.instance.store.key(cx.db, &bytes);
                self.deleted += usize::from(cx.access.shard(&key).remove(&key));
                if cx.sampler.follows(key.hash) {
                    cx.sampler.add_event(key.hash, key.db, Event::Delete);
                }
            }
            if self.cursor == 0 {
                return Some(self.deleted);
            }
        }
        None
    }
}
