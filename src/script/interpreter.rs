//! This thread's interpreter and the scripts compiled in it. It is made on demand and may be dropped between runs.

use std::cell::RefCell;
use std::rc::Rc;

use hashbrown::HashMap;

use super::cache::{Handle, ScriptCache, Sha};
use super::sandbox::Sandbox;
use super::{Failure, Host, Invocation, Sink};

/// Compiling cannot be interrupted, and some shapes of code take quadratic time.
pub const MAX_SOURCE_BYTES: usize = 64 << 10;
/// The most that an interpreter keeps between scripts.
const MAX_KEPT_BYTES: usize = 8 << 20;
const MAX_COMPILED: usize = 1024;
/// An interpreter outlasts this many calls of [`release_if_idle`] without a script.
pub(super) const MAX_IDLE_TICKS: u32 = 15;
/// The sandbox's number for a script that is compiled for one run.
const TEMPORARY: u32 = 0;
const NO_SCRIPT: &str = "NOSCRIPT No matching script. Please use EVAL.";

thread_local! {
    static INTERPRETER: RefCell<Option<Interpreter>> = const { RefCell::new(None) };
}

/// A script that compiles. It can be run any number of times.
#[derive(Clone)]
pub struct Script {
    pub sha: Sha,
    /// For compiling it again if the interpreter is replaced.
    source: Rc<[u8]>,
}

struct Compiled {
    script: Script,
    /// What the sandbox keeps it under.
    number: u32,
    handle: Handle,
}

struct Interpreter {
    compiled: HashMap<Sha, Compiled>,
    /// Spares `EVAL` the SHA-1 of a script that it has seen.
    by_source: HashMap<Rc<[u8]>, Sha>,
    source_bytes: usize,
    idle_ticks: u32,
    sandbox: Sandbox,
}

/// Call it ten times a second. Drops this thread's interpreter if no script has used it for a second and a half,
/// and returns whether it did.
pub fn release_if_idle() -> bool {
    let is_idle = |interpreter: &mut Interpreter| {
        interpreter.idle_ticks += 1;
        interpreter.idle_ticks > MAX_IDLE_TICKS
    };
    INTERPRETER.with_borrow_mut(|slot| slot.take_if(is_idle).is_some())
}

fn with_interpreter<T>(work: impl FnOnce(&mut Interpreter) -> T) -> T {
    INTERPRETER.with_borrow_mut(|slot| {
        let interpreter = slot.get_or_insert_with(Interpreter::new);
        interpreter.idle_ticks = 0;
        let result = work(interpreter);
        // Starting afresh is the one sure way to give back what scripts took.
        slot.take_if(|interpreter| interpreter.is_too_large());
        result
    })
}

impl Interpreter {
    fn new() -> Self {
        Self {
            compiled: HashMap::new(),
            by_source: HashMap::new(),
            source_bytes: 0,
            idle_ticks: 0,
            sandbox: Sandbox::new(),
        }
    }

    fn is_too_large(&self) -> bool {
        self.compiled.len() > MAX_COMPILED || self.source_bytes + self.sandbox.used_bytes() > MAX_KEPT_BYTES
    }

    fn find(&self, sha: Sha) -> Option<Script> {
        let compiled = self.compiled.get(&sha)?;
        compiled.handle.touch().then(|| compiled.script.clone())
    }

    fn compile(&mut self, sha: Sha, source: &[u8], cache: &ScriptCache) -> Result<Script, String> {
        if let Some(compiled) = self.compiled.get_mut(&sha) {
            compiled.handle = cache.add(sha, source);
            return Ok(compiled.script.clone());
        }
        let number = self.compiled.len() as u32 + 1;
        self.sandbox.compile(source, number)?;
        let script = Script { sha, source: source.into() };
        self.compiled.insert(sha, Compiled { script: script.clone(), number, handle: cache.add(sha, source) });
        self.by_source.insert(Rc::clone(&script.source), sha);
        self.source_bytes += source.len();
        Ok(script)
    }
}

impl Script {
    /// Compiles a script and adds it to the cache. The error is a line for the client.
    pub fn load(source: &[u8], cache: &ScriptCache) -> Result<Self, String> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(format!("ERR script is longer than {MAX_SOURCE_BYTES} bytes"));
        }
        with_interpreter(|interpreter| {
            let sha = interpreter.by_source.get(source).copied().unwrap_or_else(|| Sha::of(source));
            interpreter.find(sha).map_or_else(|| interpreter.compile(sha, source, cache), Ok)
        })
    }

    /// The cache's script with this SHA-1.
    pub fn find(name: &[u8], cache: &ScriptCache) -> Result<Self, String> {
        let sha = Sha::parse(name).ok_or(NO_SCRIPT)?;
        with_interpreter(|interpreter| match interpreter.find(sha) {
            Some(script) => Ok(script),
            None => interpreter.compile(sha, &cache.source(sha).ok_or(NO_SCRIPT)?, cache),
        })
    }

    pub fn source(&self) -> &[u8] {
        &self.source
    }

    /// Runs the script and writes its result. The host may not load or run scripts meanwhile.
    pub fn run(&self, invocation: Invocation, host: &mut dyn Host, sink: &mut dyn Sink) -> Result<(), Failure> {
        with_interpreter(|Interpreter { compiled, sandbox, .. }| {
            let number = match compiled.get(&self.sha) {
                Some(compiled) => compiled.number,
                // It has compiled before, so only a lack of memory can fail it now.
                None => sandbox.compile(&self.source, TEMPORARY).map(|()| TEMPORARY).map_err(Failure::Limit)?,
            };
            sandbox.run(number, self.sha, invocation, host, sink)
        })
    }
}
