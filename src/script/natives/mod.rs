//! The library functions that are written in Rust.
//!
//! Many take the place of one of Lua's own, and handle only the usual arguments. For the rest they return
//! [`Exit::Fallback`](crate::sys::lua::Exit), and Lua's function gives the answer or the error.
//!
//! Inlining is forced only in optimised builds. In others it makes frames so large that 200 levels would overflow the stack.

mod arguments;
mod base;
mod bit;
mod byte_set;
mod compiled_pattern;
mod format;
mod json;
mod json_options;
mod list;
mod matcher;
mod math;
mod msgpack;
mod numeral;
mod pattern;
mod redis;
mod reply;
mod strings;
mod structs;
mod tables;
mod text;

pub use json_options::reset as reset_json_options;

use super::limits::processor_time;
use super::registry::Kept;
use crate::sys::lua::{Frame, Native, Result, Value};

const LIBRARIES: &[(&str, &[(&str, Native)])] = &[
    ("_G", base::FUNCTIONS),
    ("bit", bit::FUNCTIONS),
    ("cmsgpack", msgpack::FUNCTIONS),
    ("math", math::FUNCTIONS),
    ("os", &[("clock", |frame| frame.answer(Value::Number(processor_time().as_secs_f64())))]),
    ("redis", redis::FUNCTIONS),
    ("string", &[("format", format::format)]),
    ("string", pattern::FUNCTIONS),
    ("string", strings::FUNCTIONS),
    ("struct", structs::FUNCTIONS),
    ("table", tables::FUNCTIONS),
];

/// Adds the functions to Lua's own globals. Each keeps the one that it replaces as its upvalue.
pub fn install(frame: &Frame) -> Result<()> {
    let name = |text: &str| frame.string(text.as_bytes()).map(Value::String);
    for &(library_name, functions) in LIBRARIES {
        let library = match frame.globals().get(name(library_name)?) {
            Value::Table(library) => library,
            _ => frame.table(0, 0)?,
        };
        frame.set(frame.globals(), name(library_name)?, Value::Table(library))?;
        for &(function_name, native) in functions {
            let key = name(function_name)?;
            frame.set(library, key, Value::Function(frame.function(native, [library.get(key)])?))?;
        }
    }
    let (cjson, state) = json::library(frame)?;
    frame.set(frame.globals(), name("cjson")?, Value::Table(cjson))?;
    frame.set_at(frame.registry(), Kept::JsonState as i64, Value::Table(state))?;
    base::install_iterators(frame)
}
