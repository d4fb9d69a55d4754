//! Checks the store's locks with loom, which tries every schedule and every result that the memory model allows.
//!
//! The lock, the gate and the order of locking are the server's own source files, compiled here against loom's
//! atomics. Loom fails a test if two threads touch a `Cell` with nothing to order them, or if they never finish.

// The server uses more of those files than the checks do.
#[allow(dead_code)]
mod store;
#[allow(dead_code)]
mod sys;

use std::rc::Rc;

use loom::cell::Cell;
use store::gate::Gate;
use store::held::HeldLocks;
use store::index::{Index, SPAN};
use store::key::Point;
use sys::lock::Lock;

/// A waiter polls, so without a bound there would be no end to the schedules.
const PREEMPTIONS: usize = 6;

/// Runs two threads on what `make` gives, and then `verify` with their results.
fn race<T: 'static, R: 'static>(make: fn() -> T, [first, second]: [fn(&T) -> R; 2], verify: fn(&T, [R; 2])) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(PREEMPTIONS);
    model.check(move || {
        let shared = Rc::new(make());
        let theirs = Rc::clone(&shared);
        let other = loom::thread::spawn(move || second(&theirs));
        let results = [first(&shared), other.join().unwrap()];
        verify(&shared, results);
    });
}

fn count_up(number: &Cell<u32>) {
    number.set(number.get() + 1);
}

#[test]
fn a_lock_has_one_holder_who_sees_what_the_last_one_wrote() {
    let twice = |lock: &Lock<Cell<u32>>| (0..2).for_each(|_| count_up(&lock.lock()));
    race(Lock::default, [twice; 2], |lock, _| {
        assert_eq!(lock.try_lock().expect("no waiter is left to stand back for").get(), 4);
    });
}

#[test]
fn a_try_that_fails_leaves_the_lock_with_its_holder() {
    let tries = |lock: &Lock<Cell<u32>>| {
        let first = lock.try_lock().map(|number| count_up(&number));
        let second = lock.try_lock_briefly().map(|number| count_up(&number));
        u32::from(first.is_some()) + u32::from(second.is_some())
    };
    race(Lock::default, [tries; 2], |lock, [ours, theirs]| assert_eq!(lock.lock().get(), ours + theirs));
}

/// A number for each lane. A worker inside the gate uses its own, and one that has closed the gate uses all.
struct Lanes {
    gate: Gate,
    numbers: [Cell<u32>; 2],
}

impl Lanes {
    fn new() -> Self {
        Self { gate: Gate::new(2), numbers: Default::default() }
    }

    fn work_inside(&self, lane: usize) {
        let _pass = self.gate.enter(lane);
        count_up(&self.numbers[lane]);
    }

    fn work_alone(&self) {
        let _alone = self.gate.close();
        self.numbers.iter().for_each(count_up);
    }

    fn assert_open_with(&self, numbers: [u32; 2]) {
        assert!((0..2).all(|lane| self.gate.try_enter(lane).is_some()), "the gate is open again");
        assert_eq!(self.numbers.each_ref().map(Cell::get), numbers);
    }
}

#[test]
fn whoever_closes_the_gate_is_alone() {
    let enters_first = |lanes: &Lanes| {
        lanes.work_inside(0);
        lanes.work_alone();
    };
    let closes_first = |lanes: &Lanes| {
        lanes.work_alone();
        lanes.work_inside(1);
    };
    race(Lanes::new, [enters_first, closes_first], |lanes, _| lanes.assert_open_with([3, 3]));
}

#[test]
fn a_closer_that_gives_up_leaves_the_gate_open() {
    let tries = |lanes: &Lanes| lanes.gate.try_close(1).map(|_alone| lanes.numbers.iter().for_each(count_up)).is_some();
    let works = |lanes: &Lanes| {
        (0..2).for_each(|_| lanes.work_inside(1));
        true
    };
    race(Lanes::new, [tries, works], |lanes, [has_closed, _]| {
        lanes.assert_open_with([u32::from(has_closed), u32::from(has_closed) + 2]);
    });
}

struct Store {
    gate: Gate,
    index: Index,
}

impl Store {
    fn new() -> Self {
        Self { gate: Gate::new(2), index: Index::default() }
    }

    /// Counts up in both shards as a scope does: with the `declared` points locked in order, the others tried, and
    /// the whole store taken if a try fails.
    fn transact(&self, lane: usize, declared: &[Point]) {
        let (pass, mut held) = (self.gate.enter(lane), HeldLocks::default());
        held.lock_all(&self.index, declared.iter().copied());
        let has_both = [SPAN, 0].into_iter().all(|point| held.covers(point) || held.try_add(&self.index, point));
        let _alone = (!has_both).then(|| {
            held.release_all();
            drop(pass);
            held.set_exclusive();
            self.gate.close()
        });
        let [first, second] = [0, SPAN].map(|point| {
            let number = &held.shard(&self.index, point).number;
            number.replace(number.get() + 1)
        });
        assert_eq!(first, second, "no transaction sees half of another");
        held.release_all();
    }

    fn assert_both_ran(&self, _: [(); 2]) {
        assert_eq!([0, SPAN].map(|point| self.index.lock(point).number.get()), [2, 2]);
    }
}

#[test]
fn keys_named_in_any_order_do_not_deadlock() {
    let (up, down) = (|store: &Store| store.transact(0, &[0, 1, SPAN]), |store: &Store| store.transact(1, &[SPAN, 0]));
    race(Store::new, [up, down], Store::assert_both_ran);
}

#[test]
fn two_that_each_want_the_other_s_shard_late_both_finish() {
    let (low, high) = (|store: &Store| store.transact(0, &[0]), |store: &Store| store.transact(1, &[SPAN]));
    race(Store::new, [low, high], Store::assert_both_ran);
}

#[test]
fn late_locking_does_not_deadlock_with_locking_in_order() {
    let (ordered, late) = (|store: &Store| store.transact(0, &[0, SPAN]), |store: &Store| store.transact(1, &[SPAN]));
    race(Store::new, [ordered, late], Store::assert_both_ran);
}
