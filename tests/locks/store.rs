//! The server's gate and its rules for taking shards, over an index of two shards that hold a number each.

#[path = "../../src/store/count.rs"]
mod count;
#[path = "../../src/store/gate.rs"]
pub mod gate;
#[path = "../../src/store/worker/held.rs"]
pub mod held;

pub mod key {
    pub type Point = usize;
}

pub mod index {
    use loom::cell::Cell;

    use super::key::Point;
    use crate::sys::lock::{Guard, Lock};

    /// Each shard covers two points, so that two keys of a command can share one.
    pub const SPAN: Point = 2;

    #[derive(Default)]
    pub struct Index([Lock<Cell<u32>>; 2]);

    pub struct Locked<'s> {
        start: Point,
        pub number: Guard<'s, Cell<u32>>,
    }

    impl Index {
        pub fn lock(&self, point: Point) -> Locked<'_> {
            Locked { start: point / SPAN * SPAN, number: self.0[point / SPAN].lock() }
        }

        pub fn try_lock(&self, point: Point) -> Option<Locked<'_>> {
            Some(Locked { start: point / SPAN * SPAN, number: self.0[point / SPAN].try_lock_briefly()? })
        }

        pub fn shard(&self, _: Point) -> &Self {
            self
        }

        pub fn prefetch_lock(&self) {}
    }

    impl Locked<'_> {
        pub fn start(&self) -> Point {
            self.start
        }

        pub fn covers(&self, point: Point) -> bool {
            (self.start..self.start + SPAN).contains(&point)
        }
    }
}
