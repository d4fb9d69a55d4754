//! One Lua state: how it is set up, and how a run starts and ends. `sandbox.lua` lists what scripts can reach.

use std::ffi::CStr;

use super::limits::MEMORY_LIMIT_BYTES;
use super::registry::{self, Kept};
use super::result::ResultWriter;
use super::run::{HOST, RUN, Run, Stop, has_time_left};
use super::{Failure, Host, Invocation, Sha, Sink, natives};
use crate::REDIS_VERSION;
use crate::sys::lua::{Frame, Lua, Result, Value};

const CHUNK_NAME: &CStr = c"@user_script";
/// The same, as Lua shows it.
const SOURCE_NAME: &str = "user_script";
/// Of what a script throws, the client is told this much.
const MAX_THROWN_BYTES: usize = 64 << 10;

pub struct Sandbox {
    lua: Lua,
    run: Run,
}

impl Sandbox {
    pub fn new() -> Self {
        let mut lua = Lua::new(MEMORY_LIMIT_BYTES);
        lua.enter(|| true, set_up).expect("the sandbox's own code runs");
        Self { lua, run: Run::default() }
    }

    pub fn used_bytes(&self) -> usize {
        self.lua.used_bytes()
    }

    /// Keeps the compiled script under `number`, in place of any other. The error is a line for the client.
    pub fn compile(&mut self, source: &[u8], number: u32) -> std::result::Result<(), String> {
        // A shebang is for the host. The end of its line stays, so that errors give the right line numbers.
        let shebang = source.strip_prefix(b"#!").and_then(|_| memchr::memchr(b'\n', source));
        let compile = |frame: &mut Frame| {
            frame.compile(&source[shebang.unwrap_or(0)..], CHUNK_NAME)?;
            let Value::Function(script) = frame.last() else { unreachable!("compiling gives a function") };
            // A guard doubles the cost of a lookup, so it is left out wherever the code shows that nothing can be written.
            let assigns_globals = frame.inline_libraries(script, frame.kept_table(Kept::Libraries));
            let globals = if assigns_globals { Kept::GuardedGlobals } else { Kept::Globals };
            script.set_environment(frame.kept_table(globals));
            frame.set_at(frame.kept_table(Kept::Scripts), number.into(), Value::Function(script))
        };
        let explain = |frame: &Frame| {
            let reason = if frame.is_out_of_memory() { "not enough memory".into() } else { thrown_text(frame.last()) };
            format!("ERR Error compiling script (new function): {reason}")
        };
        self.lua.enter(|| true, |frame| compile(frame).map_err(|_| explain(frame)))
    }

    pub fn run(
        &mut self,
        number: u32,
        sha: Sha,
        invocation: Invocation,
        host: &mut dyn Host,
        sink: &mut dyn Sink,
    ) -> std::result::Result<(), Failure> {
        let Self { lua, run } = self;
        run.start(invocation.time_limit);
        let mut call = |frame: &mut Frame| {
            set_list(frame, Kept::Keys, invocation.keys)?;
            set_list(frame, Kept::Argv, invocation.args)?;
            natives::reset_json_options(frame)?;
            frame.push(frame.kept(Kept::Locate))?;
            frame.push(frame.kept_table(Kept::Scripts).at(number.into()))?;
            frame.call_with_handler(2, 1)?;
            ResultWriter { frame, sink, resp3: run.resp3.get() }.value(frame.get(2), 0)
        };
        let outcome = HOST.set(host, || {
            RUN.set(run, || lua.enter(has_time_left, |frame| call(frame).map_err(|_| explain(frame, run, sha))))
        });
        run.release_large_buffers();
        outcome
    }
}

fn set_up(frame: &mut Frame) -> Result<()> {
    natives::install(frame)?;
    frame.compile(include_bytes!("sandbox.lua"), c"=sandbox")?;
    frame.push(Value::String(frame.string(REDIS_VERSION.as_bytes())?))?;
    frame.call(1)?;
    registry::fill(frame, Value::Function(frame.function(locate, [])?))
}

/// Sets `KEYS` or `ARGV`.
#[inline]
fn set_list(frame: &Frame, name: Kept, words: &[&[u8]]) -> Result<()> {
    let list = frame.table(words.len(), 0)?;
    for (index, word) in (1..).zip(words) {
        frame.set_at(list, index, Value::String(frame.string(word)?))?;
        frame.poll()?;
    }
    frame.set(frame.kept_table(Kept::Globals), frame.kept(name), Value::Table(list))
}

/// The handler of an error that ends the script. It notes the script's line, if that is near the top of the stack.
fn locate(frame: &mut Frame) -> Result<usize> {
    let line = || (1..16).map_while(|level| frame.caller(level)).find(|call| call.source == SOURCE_NAME)?.line;
    // A library function that called the script's own code passes the error on, so it may come here again.
    RUN.with(|run| run.error_line.set(run.error_line.get().or_else(line)));
    Ok(1)
}

/// Why a run failed. Its error is at the top of the frame.
#[cold]
fn explain(frame: &Frame, run: &Run, sha: Sha) -> Failure {
    let located = |text: String| {
        let place = run.error_line.get().map_or(String::new(), |line| format!(", on @{SOURCE_NAME}:{line}."));
        format!("{text} script: {}{place}", sha.as_bytes().escape_ascii())
    };
    let exceeded = |limit: String| Failure::Limit(located(format!("ERR Script exceeded the {limit}")));
    match (run.stop.take(), frame.last()) {
        (Some(Stop::Host), _) => Failure::Stopped,
        (Some(Stop::Time(limit)), _) => exceeded(format!("time limit of {} ms", limit.as_millis())),
        (Some(Stop::Result(line)), _) => Failure::Limit(located(line)),
        _ if frame.is_out_of_memory() => exceeded(format!("memory limit of {} MiB", MEMORY_LIMIT_BYTES >> 20)),
        (None, Value::Table(thrown)) => Failure::Script(located(match thrown.get(frame.kept(Kept::Err)) {
            line @ Value::String(_) => thrown_text(line),
            _ => "ERR unknown error".into(),
        })),
        (None, thrown) => Failure::Script(located(format!("ERR {}", thrown_text(thrown)))),
    }
}

fn thrown_text(thrown: Value) -> String {
    match thrown {
        Value::String(text) => String::from_utf8_lossy(&text[..text.len().min(MAX_THROWN_BYTES)]).into(),
        Value::Number(number) => number.to_string(),
        Value::Boolean(truth) => truth.to_string(),
        other => other.type_name().into(),
    }
}
