//! One Lua state: what scripts can reach, and how a run starts and ends. `sandbox.lua` is its other half.

use std::cell::{Cell, RefCell};
use std::rc::Rc;

use mlua::chunk::ChunkMode;
use mlua::{
    Error, Function, HookTriggers, Lua, LuaOptions, LuaString, RegistryKey, Result, StdLib, Table, Value, VmState,
};

use super::call::{self, Call};
use super::convert::{self, Fields};
use super::limits::{Abort, Limits, MAX_DEPTH, MEMORY_LIMIT_BYTES, processor_time};
use super::{Failure, Host, Invocation, Sha, Sink, bit, json, msgpack, pattern, structs};
use crate::{REDIS_VERSION, sys};

const CHUNK_NAME: &str = "@user_script";
/// One instruction can copy tens of megabytes, so the clock is read often.
const INSTRUCTIONS_PER_CHECK: u32 = 200;
/// Lua's own message, which is all that tells a failed allocation from another error.
const NO_MEMORY: &str = "not enough memory";
/// Of what a script throws, the client is told this much.
const MAX_THROWN_BYTES: usize = 64 << 10;

// The running script's host. Making a Lua function for it at each run would cost a fifth of a short script.
scoped_tls_hkt::scoped_thread_local!(pub static mut HOST: for<'a> &'a mut (dyn Host + 'a));
scoped_tls_hkt::scoped_thread_local!(pub static SHARED: Shared);

/// What the functions called from Lua share with the run.
pub struct Shared {
    pub limits: Limits,
    pub fields: Fields,
    /// The reply to the script's latest call.
    pub reply: RefCell<Vec<u8>>,
    /// Whether the script asked for its calls' replies in RESP3.
    pub resp3: Cell<bool>,
    /// Where the error that ends the script was raised.
    line: Cell<Option<usize>>,
}

pub struct Sandbox {
    environment: Table,
    start: Function,
    shared: Rc<Shared>,
    lua: Lua,
}

/// A command's error line, which reaches the client as it is.
#[derive(Debug)]
struct CommandError(String);

impl std::fmt::Display for CommandError {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for CommandError {}

pub fn command_error(line: impl Into<String>) -> Error {
    Error::external(CommandError(line.into()))
}

impl Sandbox {
    pub fn new() -> Self {
        Self::build().expect("the sandbox's own code runs")
    }

    fn build() -> Result<Self> {
        let lua = Lua::new_with(StdLib::STRING | StdLib::TABLE | StdLib::MATH, LuaOptions::new())?;
        let shared = Rc::new(Shared {
            limits: Limits::default(),
            fields: Fields::new(&lua)?,
            reply: RefCell::default(),
            resp3: Cell::new(false),
            line: Cell::new(None),
        });
        let prelude = lua.load(include_str!("sandbox.lua")).set_name("=sandbox");
        let (environment, start) = prelude.call(native_functions(&lua, &shared)?)?;
        let hooked = Rc::clone(&shared);
        let triggers = HookTriggers::new().every_nth_instruction(INSTRUCTIONS_PER_CHECK);
        lua.set_global_hook(triggers, move |_, _| hooked.limits.check().map(|()| VmState::Continue))?;
        lua.set_memory_limit(MEMORY_LIMIT_BYTES)?;
        Ok(Self { environment, start, shared, lua })
    }

    pub fn used_bytes(&self) -> usize {
        self.lua.used_memory()
    }

    /// The function is kept in Lua's registry. As a handle it would take one of the 8,000 places that mlua also
    /// needs for the arguments of a call.
    pub fn compile(&self, source: &[u8]) -> std::result::Result<RegistryKey, String> {
        // A shebang is for the host. The end of its line stays, so that errors give the right line numbers.
        let shebang = source.strip_prefix(b"#!").and_then(|_| memchr::memchr(b'\n', source));
        let chunk = self.lua.load(&source[shebang.unwrap_or(0)..]).set_name(CHUNK_NAME).set_mode(ChunkMode::Text);
        let compiled = chunk.set_environment(self.environment.clone()).into_function();
        let compiled = compiled.and_then(|function| self.lua.create_registry_value(function));
        compiled.map_err(|error| format!("ERR Error compiling script (new function): {}", message(&error)))
    }

    pub fn run(
        &self,
        function: &RegistryKey,
        sha: Sha,
        invocation: Invocation,
        host: &mut dyn Host,
        sink: &mut dyn Sink,
    ) -> std::result::Result<(), Failure> {
        let shared = &*self.shared;
        shared.limits.start(invocation.time_limit);
        shared.resp3.set(false);
        shared.line.set(None);
        let thrown = HOST.set(host, || {
            // Under a memory limit mlua wraps each allocation in a protected call. A request's size bounds these.
            self.lua.set_memory_limit(0)?;
            let (keys, args) = (self.sequence(invocation.keys), self.sequence(invocation.args));
            self.lua.set_memory_limit(MEMORY_LIMIT_BYTES)?;
            match SHARED.set(shared, || self.start.call::<(bool, Value)>((function, keys?, args?)))? {
                (true, result) => convert::write_result(&result, shared, sink, 0).map(|()| None),
                (false, thrown) => Ok(Some(thrown)),
            }
        });
        match thrown.unwrap_or_else(|error| Some(Value::Error(error.into()))) {
            None if shared.limits.aborted().is_none() => Ok(()),
            thrown => Err(self.explain(&thrown.unwrap_or(Value::Nil), sha)),
        }
    }

    /// `KEYS` or `ARGV`.
    fn sequence(&self, words: &[&[u8]]) -> Result<Table> {
        let mut in_time = Ok(());
        let words = words.iter().map(|&word| {
            // The iterator cannot fail, so once the time is up it passes over the remaining words.
            if in_time.is_ok() {
                in_time = self.shared.limits.spend_on_value();
            }
            LuaString::wrap(if in_time.is_ok() { word } else { &[][..] })
        });
        let sequence = self.lua.create_sequence_from(words);
        in_time.and(sequence)
    }

    #[cold]
    fn explain(&self, thrown: &Value, sha: Sha) -> Failure {
        note_lack_of_memory(thrown, &self.shared.limits);
        let located = |text: String| {
            let place = self.shared.line.get().map_or(String::new(), |line| format!(", on {CHUNK_NAME}:{line}."));
            format!("{text} script: {}{place}", sha.as_bytes().escape_ascii())
        };
        let exceeded = |limit: String| Failure::Limit(located(format!("ERR Script exceeded the {limit}")));
        match self.shared.limits.aborted() {
            Some(Abort::Host) => Failure::Stopped,
            Some(Abort::Time(limit)) => exceeded(format!("time limit of {} ms", limit.as_millis())),
            Some(Abort::Memory) => exceeded(format!("memory limit of {} MiB", MEMORY_LIMIT_BYTES >> 20)),
            Some(Abort::Result(line)) => Failure::Limit(located(line)),
            None => Failure::Script(located(self.error_line(thrown))),
        }
    }

    fn error_line(&self, thrown: &Value) -> String {
        match thrown {
            Value::Table(table) => match table.raw_get(&self.shared.fields.err) {
                Ok(Value::String(line)) => thrown_text(&line),
                _ => "ERR unknown error".into(),
            },
            Value::Error(error) if is_from_command(error) => message(error),
            Value::Error(error) => format!("ERR {}", message(error)),
            Value::String(text) => format!("ERR {}", thrown_text(text)),
            other => format!("ERR {}", other.to_string().unwrap_or_default()),
        }
    }
}

fn thrown_text(text: &LuaString) -> String {
    let bytes = text.as_bytes();
    String::from_utf8_lossy(&bytes[..bytes.len().min(MAX_THROWN_BYTES)]).into()
}

fn is_from_command(error: &Error) -> bool {
    error.downcast_ref::<CommandError>().is_some()
}

fn root_cause(error: &Error) -> &Error {
    match error {
        Error::CallbackError { cause, .. } => root_cause(cause),
        _ => error,
    }
}

/// The error without the wrapping that its way through Lua added.
fn message(error: &Error) -> String {
    match root_cause(error) {
        Error::RuntimeError(message) | Error::SyntaxError { message, .. } => message.clone(),
        Error::MemoryError(_) => NO_MEMORY.into(),
        other => other.to_string(),
    }
}

fn note_lack_of_memory(thrown: &Value, limits: &Limits) {
    let lacking = match thrown {
        Value::String(text) => text == NO_MEMORY,
        Value::Error(error) => message(error) == NO_MEMORY,
        _ => false,
    };
    if lacking {
        limits.abort(Abort::Memory);
    }
}

/// The line of the script that is running, if it is near the top of the stack.
fn script_line(lua: &Lua) -> Option<usize> {
    (1..16).find_map(|level| {
        let in_script = |frame: &mlua::debug::Debug| frame.source().source.as_deref() == Some(CHUNK_NAME);
        lua.inspect_stack(level, |frame| frame.current_line().filter(|_| in_script(frame)))?
    })
}

/// What `sandbox.lua` builds on.
fn native_functions(lua: &Lua, shared: &Rc<Shared>) -> Result<Table> {
    fn with_shared<A: mlua::FromLuaMulti, R: mlua::IntoLuaMulti>(
        lua: &Lua,
        shared: &Rc<Shared>,
        function: impl Fn(&Lua, &Shared, A) -> Result<R> + 'static,
    ) -> Result<Function> {
        let shared = Rc::clone(shared);
        lua.create_function(move |lua, args| function(lua, &shared, args))
    }
    let caught = |lua: &Lua, shared: &Shared, thrown: Value| {
        note_lack_of_memory(&thrown, &shared.limits);
        shared.limits.check()?;
        match thrown {
            Value::Error(error) if is_from_command(&error) => {
                lua.pack(lua.create_table_from([(&shared.fields.err, message(&error))])?)
            }
            Value::Error(error) => lua.pack(message(&error)),
            _ => Ok(thrown),
        }
    };
    let locate = |lua: &Lua, shared: &Shared, thrown: Value| {
        shared.line.set(script_line(lua));
        Ok(thrown)
    };
    let setresp = |_: &Lua, shared: &Shared, version: i64| {
        shared.resp3.set(version == 3);
        if matches!(version, 2 | 3) { Ok(()) } else { Err(Error::runtime("RESP version must be 2 or 3.")) }
    };
    let log = |_: &Lua, text: LuaString| {
        log::debug!("a script says: {}", text.as_bytes().escape_ascii());
        Ok(())
    };
    let sha1hex = |lua: &Lua, shared: &Shared, text: LuaString| {
        shared.limits.spend(text.as_bytes().len())?;
        lua.create_string(Sha::of(&text.as_bytes()).as_bytes())
    };
    let native = lua.create_table_from([
        ("call", sys::lua::function::<Call>(lua, with_shared(lua, shared, call::finish)?)?),
        ("caught", with_shared(lua, shared, caught)?),
        ("locate", with_shared(lua, shared, locate)?),
        ("setresp", with_shared(lua, shared, setresp)?),
        ("find", with_shared(lua, shared, pattern::find)?),
        ("match", with_shared(lua, shared, pattern::first_match)?),
        ("next_match", with_shared(lua, shared, pattern::next_match)?),
        ("substitute", with_shared(lua, shared, pattern::substitute)?),
        ("encode", with_shared(lua, shared, json::encode)?),
        ("decode", with_shared(lua, shared, json::decode)?),
        ("msgpack_pack", with_shared(lua, shared, msgpack::pack)?),
        ("msgpack_unpack", with_shared(lua, shared, msgpack::unpack)?),
        ("msgpack_unpack_one", with_shared(lua, shared, msgpack::unpack_one)?),
        ("msgpack_unpack_limit", with_shared(lua, shared, msgpack::unpack_limit)?),
        ("struct_pack", with_shared(lua, shared, structs::pack)?),
        ("struct_unpack", with_shared(lua, shared, structs::unpack)?),
        ("struct_size", with_shared(lua, shared, structs::size)?),
        ("log", lua.create_function(log)?),
        ("clock", lua.create_function(|_, ()| Ok(processor_time().as_secs_f64()))?),
        ("sha1hex", with_shared(lua, shared, sha1hex)?),
    ])?;
    native.set("null", json::NULL)?;
    native.set("bit", bit::library(lua)?)?;
    native.set("memory_limit", MEMORY_LIMIT_BYTES)?;
    native.set("no_memory", NO_MEMORY)?;
    native.set("version", REDIS_VERSION)?;
    let parts = REDIS_VERSION.split('.').map(|part| part.parse::<u32>().expect("a version has numbers"));
    native.set("version_number", parts.fold(0, |number, part| number << 8 | part))?;
    native.set("max_depth", MAX_DEPTH)?;
    native.set("new_cjson", lua.load(include_str!("json.lua")).set_name("=cjson").call::<Function>(&native)?)?;
    Ok(native)
}
