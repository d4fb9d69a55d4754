//! A script's allowance of time and memory. Once either is broken it stays broken, whatever the script catches.

use std::cell::Cell;
use std::time::{Duration, Instant};

use mlua::{Error, Result};

pub const TIME_LIMIT: Duration = Duration::from_secs(1);
/// For the interpreter with its garbage, and again for any one text that is built outside it.
pub const MEMORY_LIMIT_BYTES: usize = 64 << 20;
/// Of tables within tables, in a result or in JSON. It bounds our recursion.
pub const MAX_DEPTH: usize = 200;
/// How much work, in bytes or like steps, is done between readings of the clock.
const STEPS_PER_CHECK: usize = 1 << 14;
/// For passing one value into or out of Lua. Making a string can be slow: Lua hashes only some bytes of a long one,
/// and then compares it with every other that shares them.
const STEPS_PER_VALUE: usize = 64;

#[derive(Clone, Copy)]
pub enum Breach {
    Time,
    Memory,
}

pub struct Limits {
    deadline: Cell<Instant>,
    steps: Cell<usize>,
    breach: Cell<Option<Breach>>,
}

impl Limits {
    pub fn new() -> Self {
        Self { deadline: Cell::new(Instant::now() + TIME_LIMIT), steps: Cell::new(0), breach: Cell::new(None) }
    }

    pub fn start(&self) {
        self.deadline.set(Instant::now() + TIME_LIMIT);
    }

    pub fn breach(&self) -> Option<Breach> {
        self.breach.get()
    }

    pub fn record(&self, breach: Breach) -> Error {
        self.breach.set(self.breach().or(Some(breach)));
        Error::runtime("the script broke a limit")
    }

    pub fn check(&self) -> Result<()> {
        if self.breach().is_some() || Instant::now() > self.deadline.get() {
            Err(self.record(Breach::Time))
        } else {
            Ok(())
        }
    }

    /// Accounts for work that the interpreter's hook does not see.
    #[inline]
    pub fn spend(&self, steps: usize) -> Result<()> {
        self.steps.set(self.steps.get() + steps);
        if self.steps.get() < STEPS_PER_CHECK {
            return Ok(());
        }
        self.steps.set(0);
        self.check()
    }

    #[inline]
    pub fn spend_on_value(&self) -> Result<()> {
        self.spend(STEPS_PER_VALUE)
    }

    /// Accounts for one more value in a text that has grown to `len` bytes.
    pub fn spend_on_text(&self, len: usize) -> Result<()> {
        if len > MEMORY_LIMIT_BYTES { Err(self.record(Breach::Memory)) } else { self.spend_on_value() }
    }
}
