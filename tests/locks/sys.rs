//! The server's lock, built on loom's atomics and threads.

#[allow(unsafe_code)]
#[path = "../../src/sys/lock.rs"]
pub mod lock;

/// Takes the place of the server's module of this name.
pub mod sync {
    use std::sync::atomic::Ordering;

    /// So few rounds that waiters give up, and starve, within a short schedule.
    pub const SPINS: u32 = 1;
    pub const STARVING: u32 = 1;

    #[derive(Default)]
    pub struct AtomicBool(loom::sync::atomic::AtomicBool);

    impl AtomicBool {
        pub fn new(value: bool) -> Self {
            Self(value.into())
        }

        pub fn load(&self, order: Ordering) -> bool {
            self.0.load(order)
        }

        pub fn swap(&self, value: bool, order: Ordering) -> bool {
            self.0.swap(value, order)
        }

        /// Loom leaves a store unordered with another thread's exchange, so a waiter could read back its own failed
        /// exchange for ever. The memory model puts all writes to one place in one order, and so does this.
        pub fn store(&self, value: bool, order: Ordering) {
            self.0.swap(value, order);
        }
    }

    /// Loom tries another thread at every atomic operation already.
    pub fn pause() {}

    pub fn wait(_round: u32) {
        loom::thread::yield_now();
    }
}
