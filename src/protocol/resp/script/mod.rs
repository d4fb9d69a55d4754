//! Lua 5.1 scripts, as Redis runs them. Their calls and results are RESP.
//!
//! Each loop makes its own interpreter on first use, and the [`Library`] tells them all of the loaded scripts.
//! The caller holds the locks, and decides which commands a script may call.

mod bit;
mod convert;
mod json;
mod limits;
mod pattern;
mod sandbox;

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;
use mlua::RegistryKey;

use crate::instance::scripts::{Library, Sha, Standing};
use crate::protocol::resp::{Error, Outcome, Reply};
use sandbox::Sandbox;

/// Compiling cannot be interrupted, and some shapes of code take quadratic time.
const MAX_SOURCE_BYTES: usize = 64 << 10;
/// The most that an interpreter keeps between scripts.
const MAX_IDLE_BYTES: usize = 8 << 20;
const MAX_COMPILED: usize = 1024;
const NO_SCRIPT: Error = Error::fixed("NOSCRIPT No matching script. Please use EVAL.");

thread_local! {
    static INTERPRETER: RefCell<Option<Interpreter>> = const { RefCell::new(None) };
}

/// Runs a script's command and appends its reply, in RESP3 if the flag is set.
pub type Host<'a> = dyn FnMut(&[&[u8]], bool, &mut Vec<u8>) + 'a;

/// A script that is compiled on this loop.
pub struct Script {
    pub sha: Sha,
    function: Rc<RegistryKey>,
}

struct Interpreter {
    compiled: HashMap<Sha, (Rc<RegistryKey>, Standing)>,
    sandbox: Sandbox,
}

fn with_interpreter<T>(work: impl FnOnce(&mut Interpreter) -> Outcome<T>) -> Outcome<T> {
    INTERPRETER.with_borrow_mut(|slot| {
        // Starting afresh is the one sure way to give back what scripts took.
        slot.take_if(|interpreter| interpreter.compiled.len() >= MAX_COMPILED || interpreter.sandbox.is_spent());
        work(slot.get_or_insert_with(|| Interpreter { compiled: HashMap::new(), sandbox: Sandbox::new() }))
    })
}

impl Interpreter {
    fn compiled(&self, sha: Sha) -> Option<Script> {
        let (function, standing) = self.compiled.get(&sha)?;
        standing.renew().then(|| Script { sha, function: Rc::clone(function) })
    }

    fn compile(&mut self, sha: Sha, source: &[u8], library: &Library) -> Outcome<Script> {
        let function = Rc::new(self.sandbox.compile(source)?);
        self.compiled.insert(sha, (Rc::clone(&function), library.add(sha, source)));
        Ok(Script { sha, function })
    }
}

impl Script {
    /// Compiles a script and adds it to the library.
    pub fn load(source: &[u8], library: &Library) -> Outcome<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("ERR script is longer than {MAX_SOURCE_BYTES} bytes").into());
        }
        let sha = Sha::of(source);
        with_interpreter(|interpreter| {
            interpreter.compiled(sha).map_or_else(|| interpreter.compile(sha, source, library), Ok)
        })
    }

    pub fn find(name: &[u8], library: &Library) -> Outcome<Self> {
        let sha = Sha::parse(name).ok_or(NO_SCRIPT)?;
        with_interpreter(|interpreter| match interpreter.compiled(sha) {
            Some(script) => Ok(script),
            None => interpreter.compile(sha, &library.source(sha).ok_or(NO_SCRIPT)?, library),
        })
    }

    /// Runs the script and writes its result. No other may have been loaded or found since this one.
    pub fn run(self, keys: &[&[u8]], args: &[&[u8]], host: &mut Host, out: &mut Reply) -> Outcome {
        INTERPRETER.with_borrow_mut(|slot| {
            let sandbox = &slot.as_ref().expect("a script has its interpreter").sandbox;
            let outcome = sandbox.run(self, keys, args, host, out);
            slot.take_if(|interpreter| interpreter.sandbox.is_spent());
            outcome
        })
    }
}
