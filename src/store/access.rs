//! One thread's way into the store: it takes the shard locks, and takes them in an order that cannot deadlock.
//!
//! Outside [`Access::atomically`] at most one shard is locked. It stays locked until another is needed or
//! [`Access::release`] is called, so that a run of requests for one shard locks it once.

use std::sync::MutexGuard;

use smallvec::SmallVec;

use super::key::{Key, MAX_SHARDS, shard_bits};
use super::pool::PAGE_COST;
use super::prefetch::{LargeValues, Signposts};
use super::shard::{Overdraft, Shard};
use super::{NoRoom, Store};
use crate::clock::{Deadline, Now};

/// Which shards an atomic section locks.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Keys(&'a [Key<'a>]),
    Everything,
    /// Every shard, for a command whose operands are these keys.
    EverythingWith(&'a [Key<'a>]),
}

impl<'a> Scope<'a> {
    fn keys(self) -> &'a [Key<'a>] {
        match self {
            Self::Keys(keys) | Self::EverythingWith(keys) => keys,
            Self::Everything => &[],
        }
    }
}

pub struct Access<'s> {
    store: &'s Store,
    now: Now,
    /// By shard number.
    guards: Box<[Option<MutexGuard<'s, Shard>>]>,
    /// The locked shards, in ascending order.
    held: Vec<u8>,
    atomic: bool,
    pub(super) signposts: Signposts,
    pub(super) large_values: LargeValues,
    /// The shard that is next compared with a writer's own when memory is short.
    pub(super) rival: usize,
    /// Counts the writes that found memory short.
    pub(super) shortages: usize,
}

impl<'s> Access<'s> {
    pub fn new(store: &'s Store, now: Now) -> Self {
        let guards = (0..store.shard_count()).map(|_| None).collect();
        Self {
            store,
            now,
            guards,
            held: Vec::with_capacity(MAX_SHARDS),
            atomic: false,
            signposts: Signposts::new(store.shard_count()),
            large_values: LargeValues::default(),
            rival: 0,
            shortages: 0,
        }
    }

    #[inline(always)]
    pub fn store(&self) -> &'s Store {
        self.store
    }

    #[inline(always)]
    pub fn now(&self) -> Now {
        self.now
    }

    pub fn set_now(&mut self, now: Now) {
        self.release();
        self.now = now;
    }

    /// The number of the shard that a hash falls in.
    #[inline(always)]
    pub fn number_of(&self, hash: u64) -> usize {
        shard_bits(hash) & (self.guards.len() - 1)
    }

    /// The key's shard, locked. In an atomic section it must be one of the section's.
    #[inline(always)]
    pub fn shard(&mut self, key: &Key) -> &mut Shard {
        self.shard_at(self.number_of(key.hash))
    }

    /// As [`Self::shard`], after making room for a write of about `bytes`, key included.
    #[inline(always)]
    pub fn shard_for_write(&mut self, key: &Key, bytes: usize) -> &mut Shard {
        if self.is_short_of(bytes) {
            self.make_room(&[key.hash], bytes);
        }
        self.shard(key)
    }

    #[inline(always)]
    pub(super) fn shard_at(&mut self, number: usize) -> &mut Shard {
        if self.guards[number].is_none() {
            self.switch_to(number);
        }
        self.guards[number].as_mut().expect("the shard was just locked")
    }

    #[inline]
    fn switch_to(&mut self, number: usize) {
        assert!(!self.atomic, "an atomic section reached a shard that it did not lock");
        if let Some(held) = self.held.pop() {
            self.unlock(held);
        }
        self.lock(number);
    }

    #[inline(always)]
    fn lock(&mut self, number: usize) {
        let mut shard = self.store.shards[number].0.lock().expect("no loop panics while it holds a shard");
        if shard.now_ms < self.now.ms {
            shard.advance_to(self.now.ms);
        }
        self.guards[number] = Some(shard);
        self.held.push(number as u8);
    }

    #[inline(always)]
    fn unlock(&mut self, number: u8) {
        if let Some(mut shard) = self.guards[usize::from(number)].take() {
            shard.drop_claim();
        }
    }

    /// Unlocks, unless an atomic section is under way. Call it before anything that waits or takes long.
    #[inline]
    pub fn release(&mut self) {
        while !self.atomic
            && let Some(held) = self.held.pop()
        {
            self.unlock(held);
        }
    }

    #[inline(always)]
    pub fn is_atomic(&self) -> bool {
        self.atomic
    }

    /// Starts an atomic section, after making room for writes of about `bytes`. One inside another
    /// must stay within the outer one's scope. Pass the result to [`Self::leave`].
    pub fn enter(&mut self, scope: Scope, bytes: usize) -> Section {
        if self.atomic {
            return Section { outermost: false };
        }
        if bytes > 0 && self.is_short_of(bytes) {
            let mut operands: SmallVec<[u64; 32]> = scope.keys().iter().map(|key| key.hash).collect();
            operands.sort_unstable();
            self.make_room(&operands, bytes);
        }
        match scope {
            Scope::Keys([key]) => _ = self.shard(key),
            _ => self.lock_in_order(scope),
        }
        self.atomic = true;
        self.set_overdraft(self.capped());
        Section { outermost: true }
    }

    fn lock_in_order(&mut self, scope: Scope) {
        let mut wanted = [0_u64; MAX_SHARDS / 64];
        let mut want = |number: usize| wanted[number / 64] |= 1 << (number % 64);
        match scope {
            Scope::Keys(keys) => keys.iter().for_each(|key| want(self.number_of(key.hash))),
            Scope::Everything | Scope::EverythingWith(_) => (0..self.guards.len()).for_each(want),
        }
        self.release();
        for (word, mut bits) in wanted.into_iter().enumerate() {
            while bits != 0 {
                self.lock(word * 64 + bits.trailing_zeros() as usize);
                bits &= bits - 1;
            }
        }
    }

    #[inline]
    pub fn leave(&mut self, section: Section) {
        if !section.outermost {
            return self.set_overdraft(self.capped());
        }
        self.set_overdraft(Overdraft::Single);
        self.atomic = false;
        self.release();
    }

    /// Runs `work` with all the scope's shards locked. See [`Self::enter`].
    pub fn atomically<R>(&mut self, scope: Scope, bytes: usize, work: impl FnOnce(&mut Self) -> R) -> R {
        let section = self.enter(scope, bytes);
        let result = work(self);
        self.leave(section);
        result
    }

    /// In an atomic section, asks for room for all its writes together. After this none of them is refused.
    pub fn reserve(&mut self, bytes: usize) -> Result<(), NoRoom> {
        if let Some(&first) = self.held.first() {
            self.shard_at(first.into()).admit(bytes)?;
        }
        self.waive_limit();
        Ok(())
    }

    /// In an atomic section, admits all its writes. The caller answers for the memory limit.
    pub fn waive_limit(&mut self) {
        assert!(self.atomic);
        self.set_overdraft(Overdraft::Reserved);
    }

    /// A section cannot evict, so it may overdraw by one value of the largest size and a little more.
    fn capped(&self) -> Overdraft {
        Overdraft::Capped((self.store.value_limit() / PAGE_COST * 9 / 8 + 64) as u32)
    }

    fn set_overdraft(&mut self, overdraft: Overdraft) {
        for &number in &self.held {
            if let Some(shard) = &mut self.guards[usize::from(number)] {
                shard.overdraft = overdraft;
            }
        }
    }

    /// Empties a database.
    pub fn flush(&mut self, db: u8) {
        self.atomically(Scope::Everything, 0, |access| {
            (0..access.guards.len()).for_each(|number| access.shard_at(number).flush(db.into()));
        });
    }

    /// Empties database 0 at `deadline`, in place of any flush still to come.
    pub fn flush_at(&mut self, deadline: Deadline) {
        self.atomically(Scope::Everything, 0, |access| {
            for number in 0..access.guards.len() {
                let shard = access.shard_at(number);
                shard.flush_at = deadline;
                shard.advance_to(shard.now_ms);
            }
        });
    }
}

#[must_use]
pub struct Section {
    outermost: bool,
}
