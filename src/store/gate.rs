//! Lets one worker have the whole store, without taking thousands of locks.
//!
//! Each worker has a lane: a lock on a cache line of its own, which it holds whenever it works in the store. Whoever
//! holds all the lanes is alone. Nobody waits for a lane while holding a shard.

use std::sync::atomic::Ordering::Relaxed;

use super::count::Padded;
use crate::sys::lock::{Guard, Lock};
use crate::sys::sync::{AtomicBool, STARVING, wait};

/// A closer that meets a long command lets the others go on until that ends. After this many tries it holds them up
/// instead, or it could wait for ever.
const SHORT_TRIES: usize = 3;

#[derive(Default)]
struct Lane {
    lock: Lock<()>,
    /// A closer has given up waiting for the worker's present command.
    is_slow: AtomicBool,
}

pub struct Gate {
    lanes: Box<[Padded<Lane>]>,
    /// Held by whoever has, or is collecting, all the lanes.
    closer: Padded<Lock<()>>,
    /// Keeps busy workers from taking their lanes again before the closer can.
    is_closing: Padded<AtomicBool>,
}

/// Allows work in the store beside others.
pub struct LaneGuard<'g> {
    _lane: Guard<'g, ()>,
}

/// Allows work in the store while nobody else does any.
pub struct Exclusive<'g> {
    gate: &'g Gate,
    lanes: Vec<Guard<'g, ()>>,
    _closer: Guard<'g, ()>,
}

impl Gate {
    pub fn new(lanes: usize) -> Self {
        let (closer, is_closing) = Default::default();
        Self { lanes: (0..lanes).map(|_| Padded::default()).collect(), closer, is_closing }
    }

    #[inline]
    pub fn enter(&self, lane: usize) -> LaneGuard<'_> {
        self.try_enter(lane).unwrap_or_else(|| {
            // Queueing with the closers gives this worker a turn between any two of them.
            let _turn = self.closer.0.lock();
            self.lanes[lane].0.lane_guard(self.lanes[lane].0.lock.lock())
        })
    }

    #[inline]
    pub fn try_enter(&self, lane: usize) -> Option<LaneGuard<'_>> {
        let lane = &self.lanes[lane].0;
        if self.is_closing.0.load(Relaxed) { None } else { Some(lane.lane_guard(lane.lock.try_lock()?)) }
    }

    /// The caller holds no lane. If a worker is in a long command, the others go on until that has ended.
    pub fn close(&self) -> Exclusive<'_> {
        for _ in 0..SHORT_TRIES {
            match self.collect(self.closer.0.lock(), STARVING) {
                Ok(exclusive) => return exclusive,
                Err(slow) => drop(slow.lock.lock()),
            }
        }
        self.collect(self.closer.0.lock(), u32::MAX).ok().expect("the wait has no end")
    }

    /// As [`Self::close`], but gives up after so many rounds of [`wait`].
    pub fn try_close(&self, rounds: u32) -> Option<Exclusive<'_>> {
        self.collect(self.closer.0.try_lock()?, rounds).ok()
    }

    /// Whether a worker is still in the command that made a closer give up.
    pub fn has_slow_worker(&self) -> bool {
        self.lanes.iter().any(|Padded(lane)| lane.is_slow.load(Relaxed) && !lane.lock.is_free_soon())
    }

    /// Fails with the lane that it could not get.
    fn collect<'g>(&'g self, closer: Guard<'g, ()>, rounds: u32) -> Result<Exclusive<'g>, &'g Lane> {
        self.is_closing.0.store(true, Relaxed);
        let mut exclusive = Exclusive { gate: self, lanes: Vec::with_capacity(self.lanes.len()), _closer: closer };
        let mut round = 0;
        while let Some(Padded(lane)) = self.lanes.get(exclusive.lanes.len()) {
            match lane.lock.try_lock() {
                Some(guard) => exclusive.lanes.push(guard),
                None if round == rounds => {
                    lane.is_slow.store(true, Relaxed);
                    return Err(lane);
                }
                None => {
                    wait(round);
                    round = (round + 1).min(u32::MAX - 1);
                }
            }
        }
        Ok(exclusive)
    }
}

impl Lane {
    #[inline]
    fn lane_guard<'g>(&self, guard: Guard<'g, ()>) -> LaneGuard<'g> {
        self.is_slow.store(false, Relaxed);
        LaneGuard { _lane: guard }
    }
}

impl Drop for Exclusive<'_> {
    fn drop(&mut self) {
        self.gate.is_closing.0.store(false, Relaxed);
    }
}
