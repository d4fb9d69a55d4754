//! Lua 5.1 scripts, as Redis runs them.
//!
//! Each loop makes its own interpreter on first use, and the [`ScriptCache`] tells them all of the loaded scripts.
//! The runtime knows nothing of the server: a [`Host`] runs a script's commands, and a [`Sink`] takes its result.

mod cache;
mod interpreter;
mod limits;
mod natives;
mod registry;
mod result;
mod run;
mod sandbox;
#[cfg(test)]
mod tests;

use std::ops::ControlFlow;
use std::time::Duration;

pub use cache::{ScriptCache, Sha};
pub use interpreter::{MAX_SOURCE_BYTES, Script, release_if_idle};

/// What one run of a script is given.
#[derive(Clone, Copy)]
pub struct Invocation<'a> {
    pub keys: &'a [&'a [u8]],
    pub args: &'a [&'a [u8]],
    /// Of the thread's processor time, the host's commands included.
    pub time_limit: Duration,
}

/// The server, as a running script sees it.
pub trait Host {
    /// Runs a command and appends its reply, in RESP3 or else RESP2. `Break` ends the script at once, whatever it
    /// catches, and the host hears no more of that run.
    fn call(&mut self, words: &[&[u8]], resp3: bool, reply: &mut Vec<u8>) -> ControlFlow<()>;

    /// What to add to the time limit. It is asked only when the limit is reached, and at most once a run.
    fn extra_time(&mut self) -> Duration;
}

/// One part of a script's result. An aggregate gives its size, and its members follow.
#[derive(Clone, Copy, Debug)]
pub enum Part<'a> {
    Null,
    Boolean(bool),
    Integer(i64),
    Double(f64),
    BigNumber(&'a [u8]),
    Bulk(&'a [u8]),
    Verbatim { format: &'a [u8], text: &'a [u8] },
    Status(&'a [u8]),
    Error(&'a [u8]),
    Array(usize),
    Set(usize),
    Map(usize),
}

/// Takes a script's result. If the run fails, the caller discards what was written.
pub trait Sink {
    /// Refuses, with an error line, a part that makes the result too large.
    fn write(&mut self, part: Part) -> Result<(), String>;
}

/// Why a run gave no result. The strings are error lines for the client.
#[derive(Debug, PartialEq, Eq)]
pub enum Failure {
    /// The script raised an error, or did not catch that of a command. Its writes stay.
    Script(String),
    /// It met our limit on time, on memory or on the size of its result. Its writes are to be undone.
    Limit(String),
    /// The host answered a call with `Break`.
    Stopped,
}
