//! Draws one thread's requests and writes them into batches. No I/O, and no allocation once warm.

use fastrand::Rng;

use super::batch::{Batch, Request};
use crate::workload::Plan;
use crate::workload::keys::Cursor;
use crate::workload::template::{decimal, digits};

pub struct Generator<'a> {
    plan: &'a Plan,
    rng: Rng,
    cursor: Cursor,
}

impl<'a> Generator<'a> {
    pub fn new(plan: &'a Plan, thread: usize) -> Self {
        // Forking scatters the seeds; neighbouring ones would give related streams.
        let rng = Rng::with_seed(plan.seed.wrapping_mul(1024).wrapping_add(thread as u64)).fork();
        Self { plan, rng, cursor: Cursor::new(thread, plan.threads, plan.operations.len()) }
    }

    /// Starts `batch` afresh with `count` drawn requests.
    pub fn fill(&mut self, batch: &mut Batch, count: usize, output: &mut Vec<u8>) {
        batch.clear();
        while let Some((operation, key)) = batch.redirected.pop() {
            self.push(batch, operation, key, output);
        }
        if let Some(refill) = self.plan.refill {
            return self.fill_after_misses(batch, refill, count, output);
        }
        for _ in 0..count {
            let operation = self.plan.mix.index(self.rng.u32(..));
            let key = self.next_key(operation);
            self.push(batch, operation, key, output);
        }
    }

    /// Sets the keys that missed, then gets more. A key's repeats wait for the next batch, so that
    /// they follow its set as they would without pipelining.
    fn fill_after_misses(&mut self, batch: &mut Batch, refill: usize, count: usize, output: &mut Vec<u8>) {
        const GET: usize = 0;
        for index in 0..batch.missed.len() {
            self.push(batch, refill, decimal(&batch.missed[index]) as u32, output);
        }
        for index in 0..batch.deferred.len() {
            self.push(batch, GET, batch.deferred[index], output);
        }
        batch.missed.clear();
        batch.deferred.clear();
        let first_drawn = batch.keys.len();
        batch.carried = batch.requests.len();
        for _ in 0..count {
            let key = self.next_key(GET);
            if batch.keys[first_drawn..].contains(&digits(key)) {
                batch.deferred.push(key);
            } else {
                self.push(batch, GET, key, output);
            }
        }
    }

    #[inline(always)]
    fn next_key(&mut self, operation: usize) -> u32 {
        self.plan.keys.next(operation, &mut self.cursor, &mut self.rng)
    }

    /// Adds a request for `key`, and for as many further keys as the operation takes.
    #[inline(always)]
    fn push(&mut self, batch: &mut Batch, index: usize, key: u32, output: &mut Vec<u8>) {
        let operation = &self.plan.operations[index];
        let first_key = batch.keys.len();
        batch.keys.push(digits(key));
        for _ in 1..operation.keys {
            batch.keys.push(digits(self.next_key(index)));
        }
        let replies = operation.write(key, &batch.keys[first_key..], &mut self.rng, output);
        batch.requests.push(Request { operation: index, replies });
    }
}
