//! Reads a library function's arguments as Lua's own functions do, and refuses them in the same words.
//!
//! They come in a table, and several results go back in one. As handles they could use up the 8,000 places that mlua
//! has for those.

use std::fmt::Display;

use mlua::{Error, Lua, LuaString, Result, Table, Value};

pub struct Arguments<'a> {
    pub lua: &'a Lua,
    pub function: &'static str,
    pub values: Table,
}

impl Arguments<'_> {
    /// Places count from 1.
    pub fn bad(&self, place: usize, reason: impl Display) -> Error {
        Error::runtime(format!("bad argument #{place} to '{}' ({reason})", self.function))
    }

    fn coerced<T>(&self, place: usize, wanted: &str, coerce: fn(&Lua, Value) -> Result<Option<T>>) -> Result<T> {
        let value: Value = self.values.raw_get(place)?;
        let found = match value {
            Value::Integer(_) => "number",
            Value::LightUserData(_) => "userdata",
            _ => value.type_name(),
        };
        coerce(self.lua, value)?.ok_or_else(|| self.bad(place, format_args!("{wanted} expected, got {found}")))
    }

    pub fn string(&self, place: usize) -> Result<LuaString> {
        self.coerced(place, "string", Lua::coerce_string)
    }

    pub fn number(&self, place: usize) -> Result<f64> {
        self.coerced(place, "number", Lua::coerce_number)
    }

    pub fn integer_or(&self, place: usize, default: i64) -> Result<i64> {
        if self.values.raw_get::<Value>(place)?.is_nil() { Ok(default) } else { Ok(self.number(place)? as i64) }
    }
}

/// A table of results and their number, since some may be nil.
pub type Results = (Table, usize);
