//! Runs threads one at a time, in an order that a seed decides, and moves the clock between them.
//!
//! The thread that has the baton runs until it has used up its quantum of steps, and then draws its successor.
//! Nothing else is random, so a seed replays exactly. After a failure the other threads stay parked for good, since
//! they may be in the middle of anything.

use std::backtrace::Backtrace;
use std::cell::{Cell, OnceCell};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{self, Thread};
use std::time::Duration;

use fastrand::Rng;

use super::history::Timestamp;
use super::limit::LimitWatch;
use super::scenario::{START_MS, Scenario};
use super::server::Server;

/// With no request answered in this many changes of thread, the threads wait for each other.
const MOST_IDLE_SWITCHES: u64 = 100_000;
/// A run takes a fraction of a second, unless a thread blocks or spins where the scheduler cannot see it.
const LONGEST_RUN: Duration = Duration::from_secs(300);
/// Work on hundreds of keys is interrupted this much less often, or it would take up most of a run's time.
const BULK_STRIDE: u32 = 48;
const STALL_ODDS: u32 = 24;
const NOBODY: usize = usize::MAX;

thread_local! {
    /// Unset on a thread that is no part of a simulation.
    static SEAT: OnceCell<(Arc<Scheduler>, usize)> = const { OnceCell::new() };
    static STEPS_LEFT: Cell<u32> = const { Cell::new(0) };
    static ROUNDS_LEFT: Cell<u32> = const { Cell::new(0) };
    static STEP_COST: Cell<u32> = const { Cell::new(BULK_STRIDE) };
}

struct Runner {
    thread: Thread,
    has_ended: bool,
    /// It is passed over until this many switches have been made, as if the kernel had descheduled it.
    stalled_until: u64,
}

struct SchedulerState {
    rng: Rng,
    runners: Vec<Runner>,
    switches: u64,
    last_progress: u64,
    order: u64,
    instants_ms: Vec<u64>,
}

pub struct Scheduler {
    scenario: Scenario,
    state: Mutex<SchedulerState>,
    /// The runner that has the baton.
    holder: AtomicUsize,
    server: Arc<Server>,
    limit: Mutex<LimitWatch>,
    outcome: Sender<Result<(), String>>,
    awaited_outcome: Mutex<Receiver<Result<(), String>>>,
}

fn with_seat(act: impl FnOnce(&Arc<Scheduler>, usize)) {
    // A thread that is ending may have lost its seat already.
    _ = SEAT.try_with(|seat| seat.get().map(|(scheduler, number)| act(scheduler, *number)));
}

pub fn is_simulated() -> bool {
    SEAT.try_with(|seat| seat.get().is_some()).unwrap_or(false)
}

/// A step at which another thread may run.
pub fn pause() {
    with_seat(|scheduler, number| {
        scheduler.check_limit(number);
        match STEPS_LEFT.get().checked_sub(STEP_COST.get()) {
            Some(left) => STEPS_LEFT.set(left),
            None => scheduler.switch(number, STALL_ODDS),
        }
    });
}

/// A round of waiting for another thread.
pub fn wait() {
    match ROUNDS_LEFT.get().checked_sub(1) {
        Some(left) => ROUNDS_LEFT.set(left),
        None => give_way(),
    }
}

/// Hands the baton on.
pub fn give_way() {
    with_seat(|scheduler, number| scheduler.switch(number, u32::MAX));
}

/// Hands the baton on, and does without it for a while.
pub fn rest() {
    with_seat(|scheduler, number| scheduler.switch(number, 1));
}

/// Adds a thread to this one's simulation.
pub fn spawn(work: impl FnOnce() + Send + 'static) {
    with_seat(|scheduler, _| scheduler.spawn(work));
}

/// Runs `work`, with longer quanta if it `is_bulk`.
pub fn striding<R>(is_bulk: bool, work: impl FnOnce() -> R) -> R {
    let cost = STEP_COST.replace(if is_bulk { 1 } else { BULK_STRIDE });
    let result = work();
    STEP_COST.set(cost);
    result
}

/// Runs `work`, which shares nothing with other threads, as one step.
pub fn unscheduled<R>(work: impl FnOnce() -> R) -> R {
    let cost = STEP_COST.replace(0);
    let result = work();
    STEP_COST.set(cost);
    result
}

impl Scheduler {
    pub fn new(scenario: Scenario, rng: Rng, server: Arc<Server>) -> Arc<Self> {
        let (outcome, awaited_outcome) = channel();
        let instants_ms = vec![START_MS];
        Arc::new(Self {
            scenario,
            state: Mutex::new(SchedulerState {
                rng,
                runners: Vec::new(),
                switches: 0,
                last_progress: 0,
                order: 0,
                instants_ms,
            }),
            holder: AtomicUsize::new(NOBODY),
            server,
            limit: Mutex::default(),
            outcome,
            awaited_outcome: Mutex::new(awaited_outcome),
        })
    }

    fn state(&self) -> MutexGuard<'_, SchedulerState> {
        self.state.lock().expect("the scheduler does not panic")
    }

    /// Adds a thread, which runs when it is first handed the baton.
    pub fn spawn(self: &Arc<Self>, work: impl FnOnce() + Send + 'static) {
        let mut state = self.state();
        let (scheduler, number, seed) = (Arc::clone(self), state.runners.len(), state.rng.u64(..));
        let handle = thread::spawn(move || {
            fastrand::seed(seed);
            SEAT.with(|seat| drop(seat.set((Arc::clone(&scheduler), number))));
            scheduler.await_baton(number);
            match catch_unwind(AssertUnwindSafe(work)) {
                Ok(()) => scheduler.retire(number),
                Err(panic) => {
                    let message = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied());
                    scheduler.conclude(Err(format!("thread {number} panicked: {}", message.unwrap_or_default())));
                }
            }
        });
        state.runners.push(Runner { thread: handle.thread().clone(), has_ended: false, stalled_until: 0 });
    }

    /// Runs the threads until all have ended or one has failed.
    pub fn run(&self) -> Result<(), String> {
        self.hand_to(self.state(), 0);
        let outcome = self.awaited_outcome.lock().expect("only this thread takes it").recv_timeout(LONGEST_RUN);
        outcome.unwrap_or_else(|_| Err(format!("thread {} never handed the baton on", self.holder.load(SeqCst))))
    }

    pub fn timestamp(&self) -> Timestamp {
        let mut state = self.state();
        state.order += 1;
        Timestamp { order: state.order, ms: state.now_ms() }
    }

    pub fn pass_time(&self, ms: u64) {
        self.advance_clock(&mut self.state(), ms);
    }

    fn advance_clock(&self, state: &mut SchedulerState, ms: u64) {
        state.instants_ms.push(state.now_ms() + ms);
        self.server.advance_clock(ms);
    }

    pub fn note_progress(&self) {
        let mut state = self.state();
        state.last_progress = state.switches;
    }

    pub fn instants_ms(&self) -> Vec<u64> {
        self.state().instants_ms.clone()
    }

    pub fn switches(&self) -> u64 {
        self.state().switches
    }

    fn conclude(&self, outcome: Result<(), String>) {
        self.outcome.send(outcome).expect("the scheduler holds the receiver");
    }

    /// At every step, since a store may pass its limit for the length of one request.
    fn check_limit(&self, number: usize) {
        let verdict = self.limit().check(self.server.memory());
        verdict.unwrap_or_else(|fault| self.fail_here(&fault, number));
    }

    fn limit(&self) -> MutexGuard<'_, LimitWatch> {
        self.limit.lock().expect("the scheduler does not panic")
    }

    /// Runs a turn, which under `-M` may borrow memory if it `has_transaction_or_script`: a transaction or a script.
    pub fn borrowing(&self, has_transaction_or_script: bool, turn: impl FnOnce()) {
        let borrowers = usize::from(has_transaction_or_script && self.scenario.refuses);
        self.limit().borrowers += borrowers;
        turn();
        self.limit().borrowers -= borrowers;
    }

    /// A panic would run the server's destructors in the middle of a step, so the thread stops where it is.
    fn fail_here(&self, fault: &str, number: usize) -> ! {
        self.conclude(Err(format!("{fault}, and thread {number} is at\n{}", Backtrace::force_capture())));
        loop {
            thread::park();
        }
    }

    fn retire(&self, number: usize) {
        let mut state = self.state();
        state.runners[number].has_ended = true;
        match state.successor(number) {
            Some(next) => self.hand_to(state, next),
            None => self.conclude(Ok(())),
        }
    }

    /// The thread is stalled at one in `stall_odds` switches.
    fn switch(&self, number: usize, stall_odds: u32) {
        let mut state = self.state();
        state.switches += 1;
        let idle_switches = state.switches - state.last_progress;
        if idle_switches > MOST_IDLE_SWITCHES {
            drop(state);
            self.fail_here("no request is answered any more", number);
        }
        if state.rng.u32(..self.scenario.switches_per_tick) == 0 {
            // Memcached's protocols count in seconds, so the clock sometimes leaps.
            let ms = if state.rng.u32(..25) == 0 { state.rng.u64(100..1200) } else { state.rng.u64(1..4) };
            self.advance_clock(&mut state, ms);
        }
        if state.rng.u32(..stall_odds) == 0 {
            state.runners[number].stalled_until = state.switches + state.rng.u64(4..40);
        }
        // Mostly a few steps, and now and then enough for whole requests.
        let most_steps = self.scenario.quantum * if state.rng.u32(..6) == 0 { 12 } else { 1 };
        // A request that makes room for megabytes takes more steps than are worth interrupting one by one.
        let haste = 1 + (idle_switches / 200).min(50) as u32;
        STEPS_LEFT.set(state.rng.u32(..most_steps * haste * BULK_STRIDE));
        // A long wait costs no switches, and takes a waiter to the point at which it backs off or starves.
        ROUNDS_LEFT.set([0, 0, 20, 200][state.rng.usize(..4)]);
        if let Some(next) = state.successor(number) {
            self.hand_to(state, next);
            self.await_baton(number);
        }
    }

    fn hand_to(&self, state: MutexGuard<SchedulerState>, next: usize) {
        let thread = state.runners[next].thread.clone();
        drop(state);
        self.holder.store(next, SeqCst);
        thread.unpark();
    }

    fn await_baton(&self, number: usize) {
        while self.holder.load(SeqCst) != number {
            thread::park();
        }
    }
}

impl SchedulerState {
    fn now_ms(&self) -> u64 {
        *self.instants_ms.last().expect("the clock has a start")
    }

    /// `None` if the current runner is the only one that is left, or is to go on while the others are stalled.
    fn successor(&mut self, current: usize) -> Option<usize> {
        let is_other = |&number: &usize| number != current && !self.runners[number].has_ended;
        let is_awake = |&number: &usize| {
            let runner = &self.runners[number];
            !runner.has_ended && runner.stalled_until <= self.switches
        };
        let others: Vec<_> = (0..self.runners.len()).filter(is_other).collect();
        let awake: Vec<_> = others.iter().copied().filter(is_awake).collect();
        match (awake.is_empty(), is_awake(&current)) {
            (false, _) => self.rng.choice(awake),
            (true, true) => None,
            (true, false) => self.rng.choice(others),
        }
    }
}
