//! The locks of the running scope.
//!
//! A worker waits for shards only in the order of their points. One that is wanted out of order is only tried, so
//! workers cannot deadlock. A worker that has the whole store needs no order, and holds only what it is using.

use crate::store::index::{Index, Locked};
use crate::store::key::Point;

#[derive(Default)]
pub struct HeldLocks<'s> {
    /// The only shard of most scopes.
    first: Option<Locked<'s>>,
    /// In order.
    others: Vec<Locked<'s>>,
    /// The worker has the whole store.
    is_exclusive: bool,
    /// Where each of `others` starts. A search of the shards themselves would load a cache line at each step.
    starts: Vec<Point>,
    /// The place in `others` that was last used. A command mostly looks a key up more than once.
    latest: usize,
}

/// A larger list of locks is not kept for the next scope.
const KEPT_LOCKS: usize = 1024;

impl<'s> HeldLocks<'s> {
    #[inline(always)]
    pub fn hold_one(&mut self, shard: Locked<'s>) {
        self.first = Some(shard);
    }

    /// It holds no others.
    pub fn lock_all(&mut self, index: &'s Index, points: impl Iterator<Item = Point>) {
        self.starts.extend(points);
        self.starts.iter().take(KEPT_LOCKS).for_each(|&point| index.shard(point).prefetch_lock());
        self.starts.sort_unstable();
        self.starts.retain_mut(|point| {
            let is_new = self.others.last().is_none_or(|last| !last.covers(*point));
            if is_new {
                let shard = index.lock(*point);
                *point = shard.start();
                self.others.push(shard);
            }
            is_new
        });
    }

    pub fn set_exclusive(&mut self) {
        self.is_exclusive = true;
    }

    pub fn is_exclusive(&self) -> bool {
        self.is_exclusive
    }

    #[inline]
    fn search(&self, point: Point) -> Result<usize, usize> {
        let after = self.starts.partition_point(|&start| start <= point);
        after.checked_sub(1).filter(|&at| self.others[at].covers(point)).ok_or(after)
    }

    #[inline]
    pub fn covers(&self, point: Point) -> bool {
        self.is_exclusive || self.first.as_ref().is_some_and(|first| first.covers(point)) || self.search(point).is_ok()
    }

    /// Adds a shard that is not held, if it is free.
    pub fn try_add(&mut self, index: &'s Index, point: Point) -> bool {
        let at = self.search(point).expect_err("the shard is not held");
        let Some(shard) = index.try_lock(point) else { return false };
        self.starts.insert(at, shard.start());
        self.others.insert(at, shard);
        true
    }

    /// Panics unless the scope [covers](Self::covers) the point.
    #[inline(always)]
    pub fn shard(&mut self, index: &'s Index, point: Point) -> &mut Locked<'s> {
        if self.first.as_ref().is_some_and(|first| first.covers(point)) {
            return self.first.as_mut().expect("it was just looked at");
        }
        self.other_shard(index, point)
    }

    /// The shards of several points that the scope covers, all at once, to read.
    pub fn shards(
        &mut self,
        index: &'s Index,
        points: impl Iterator<Item = Point> + Clone,
    ) -> impl Iterator<Item = &Locked<'s>> {
        if self.is_exclusive {
            self.unlock_all();
            self.lock_all(index, points.clone());
        }
        let held = &*self;
        points.map(|point| match &held.first {
            Some(first) if first.covers(point) => first,
            _ => &held.others[held.search(point).expect("a command uses only the keys of its scope")],
        })
    }

    fn other_shard(&mut self, index: &'s Index, point: Point) -> &mut Locked<'s> {
        if self.is_exclusive {
            self.unlock_all();
            return self.first.insert(index.lock(point));
        }
        if !self.others.get(self.latest).is_some_and(|shard| shard.covers(point)) {
            self.latest = self.search(point).expect("a command uses only the keys of its scope");
        }
        &mut self.others[self.latest]
    }

    fn unlock_all(&mut self) {
        self.first = None;
        self.others.clear();
        self.starts.clear();
    }

    #[inline(always)]
    pub fn release_one(&mut self) {
        self.first = None;
        if !self.others.is_empty() {
            self.release_all();
        }
    }

    pub fn release_all(&mut self) {
        self.unlock_all();
        self.is_exclusive = false;
        self.others.shrink_to(KEPT_LOCKS);
        self.starts.shrink_to(KEPT_LOCKS);
    }
}
