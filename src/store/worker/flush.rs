//! Empties a database. Its shards' tables are taken out whole, and freed later in steps.

use super::Worker;
use crate::clock::Deadline;
use crate::store::change::Cause;
use crate::store::edit::{Flushed, Role, UndoStep};
use crate::store::effect::Effect;
use crate::store::gate::Exclusive;
use crate::store::key::{Key, KeyId, POSITIONS, Point};
use crate::store::lazy_free::Garbage;

impl Worker<'_> {
    /// The scope is exclusive.
    pub fn flush(&mut self, db: u8) {
        assert!(self.held.is_exclusive());
        let (index, end) = (&self.store.index, Point::new(db, POSITIONS));
        let (mut shards, mut next) = (Vec::new(), Point::new(db, 0));
        self.local.recorder.iter_mut().for_each(|recorder| recorder.add(&Effect::Flush(db)));
        if self.has_listeners() {
            self.local.notes.add(Key { bytes: &[], id: KeyId::at(next) }, Cause::Flushed);
        }
        loop {
            next = index.skip_empty(next..end);
            if next == end {
                break;
            }
            let shard = self.held.shard(index, next);
            let watched: Vec<KeyId> = shard.watches().into_iter().flat_map(|watches| watches.keys()).collect();
            for key in watched {
                if shard.find_by_id(key, &self.local.shared.hasher).is_some() {
                    self.local.push_change(key, Cause::Flushed, true);
                }
            }
            shards.push((next, shard.replace_contents(None)));
            next = shard.end();
        }
        if shards.is_empty() {
            return;
        }
        let flush = Flushed { db, counts: self.store.counts(db), shards };
        self.count_flush(&flush, -1);
        if self.local.is_undoable() {
            self.local.allocator.retain(self.store.memory_limit());
            self.local.log(|| UndoStep::Flushed(flush.into()));
        } else {
            self.dispose_of(flush);
        }
    }

    fn count_flush(&mut self, flush: &Flushed, sign: isize) {
        self.local.ledger.count_database(flush.db, flush.counts, sign as i64);
        self.local.evictor.count_items(sign * flush.counts.keys() as isize);
        self.local.evictor.send_report();
    }

    pub(super) fn dispose_of(&mut self, flush: Flushed) {
        let capture = self.local.running_capture();
        for (_, contents) in flush.shards {
            match capture {
                Some(capture) => capture.adopt(contents),
                None => self.local.shared.lazy_free.defer(Garbage::Shard(contents)),
            }
        }
    }

    pub(super) fn unflush(&mut self, flush: Flushed) {
        self.count_flush(&flush, 1);
        for (point, contents) in flush.shards {
            let shard = self.held.shard(&self.store.index, point);
            let emptied = shard.replace_contents(Some(contents));
            self.local.shared.lazy_free.defer(Garbage::Shard(emptied));
        }
    }

    /// Empties database 0 at `deadline`, in place of any flush still to come. The scope is exclusive.
    pub fn flush_at(&mut self, deadline: Deadline) {
        assert!(self.held.is_exclusive() && !self.local.is_undoable());
        let is_due = self.local.role == Role::Primary && self.now().has_reached(deadline);
        if is_due {
            self.flush(0);
        }
        let deadline = if is_due { Deadline::NEVER } else { deadline };
        let effect = Effect::FlushAt(self.now().unix_ms_of(deadline));
        self.local.recorder.iter_mut().for_each(|recorder| recorder.add(&effect));
        self.store.change_settings(|settings| settings.flush_at = deadline);
        self.follow_settings();
    }

    /// Carries out a delayed flush whose time has come. The worker holds no lock.
    #[cold]
    pub(super) fn flush_if_due(&mut self) {
        self.lane_guard = None;
        let exclusive = self.store.gate.close();
        self.flush_if_due_while(exclusive);
    }

    pub(super) fn flush_if_due_while(&mut self, _alone: Exclusive) {
        self.follow_settings();
        if self.clock.now().has_reached(self.flush_at) {
            self.held.set_exclusive();
            self.flush_at(Deadline::PAST);
            self.publish_changes();
            self.held.release_all();
        }
    }

    /// The number of keys in a database. The scope is exclusive.
    pub fn key_count(&self, db: u8) -> usize {
        assert!(self.held.is_exclusive());
        self.store.counts(db).keys()
    }
}
