//! The store's lock.
//!
//! A shard is held for tens of nanoseconds, so what counts is the cost of taking a free lock. This one takes a single
//! atomic exchange and is released by a plain store, which is half the cost of a lock that can wake sleepers. In
//! return its waiters poll.

use std::cell::UnsafeCell;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use super::sync::{AtomicBool, SPINS, STARVING, pause, wait};

#[derive(Default)]
#[repr(C)]
pub struct Lock<T> {
    locked: AtomicBool,
    has_starving_waiter: AtomicBool,
    value: UnsafeCell<T>,
}

// SAFETY: the value is only reached through a guard, and there is one guard at a time.
unsafe impl<T: Send> Sync for Lock<T> {}

impl<T> Lock<T> {
    pub fn new(value: T) -> Self {
        Self { locked: AtomicBool::new(false), has_starving_waiter: AtomicBool::new(false), value: value.into() }
    }

    #[inline(always)]
    pub fn lock(&self) -> Guard<'_, T> {
        self.try_lock().unwrap_or_else(|| self.lock_after_waiting())
    }

    #[inline(always)]
    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        pause();
        if self.has_starving_waiter.load(Relaxed) { None } else { self.acquire() }
    }

    /// Waits only as long as an ordinary command holds a lock.
    #[inline]
    pub fn try_lock_briefly(&self) -> Option<Guard<'_, T>> {
        self.try_lock().or_else(|| (0..SPINS).find_map(|round| self.retry(round)))
    }

    /// Whether the lock is free, or comes free within the time of an ordinary command. It writes nothing.
    #[inline(always)]
    pub fn is_free_soon(&self) -> bool {
        !self.locked.load(Acquire) || self.comes_free()
    }

    #[cold]
    fn comes_free(&self) -> bool {
        (0..SPINS).any(|round| {
            wait(round);
            !self.locked.load(Acquire)
        })
    }

    #[cold]
    fn lock_after_waiting(&self) -> Guard<'_, T> {
        let mut round = 0_u32;
        loop {
            if let Some(guard) = self.retry(round) {
                return guard;
            }
            round = round.saturating_add(1);
        }
    }

    #[cold]
    fn retry(&self, round: u32) -> Option<Guard<'_, T>> {
        let is_starving = round >= STARVING;
        if is_starving {
            self.has_starving_waiter.store(true, Relaxed);
        }
        wait(round);
        if self.locked.load(Relaxed) || !is_starving && self.has_starving_waiter.load(Relaxed) {
            return None;
        }
        let guard = self.acquire()?;
        if is_starving {
            self.has_starving_waiter.store(false, Relaxed);
        }
        Some(guard)
    }

    #[inline(always)]
    fn acquire(&self) -> Option<Guard<'_, T>> {
        // A guard must not exist, even for a moment, unless the exchange has won the lock.
        if self.locked.swap(true, Acquire) { None } else { Some(Guard { lock: self, value: PhantomData }) }
    }

    pub fn get_mut(&mut self) -> &mut T {
        self.value.get_mut()
    }
}

pub struct Guard<'l, T> {
    lock: &'l Lock<T>,
    /// A guard may be shared only if the value may.
    value: PhantomData<&'l mut T>,
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: this guard's exchange set `locked`, and nothing clears it before the guard is dropped. Its
        // acquiring order shows us all that the last holder wrote before its releasing store.
        unsafe { &*self.lock.value.get() }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: as in `deref`, and `&mut self` excludes every other borrow.
        unsafe { &mut *self.lock.value.get() }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        self.lock.locked.store(false, Release);
    }
}
