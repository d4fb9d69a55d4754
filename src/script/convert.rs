//! Redis's conversions between Lua's values and those of commands, replies and results.

use mlua::{Lua, LuaString, Result, Table, Value};
use smallvec::SmallVec;

use super::limits::{Abort, Limits, MAX_DEPTH};
use super::sandbox::Shared;
use super::{Part, Sink};
use crate::score;
use crate::sys::lua::{Argument, Arguments};

/// The names that mark a table as a reply of a special type, made once.
pub struct Fields {
    pub err: LuaString,
    ok: LuaString,
    double: LuaString,
    big_number: LuaString,
    verbatim_string: LuaString,
    map: LuaString,
    set: LuaString,
}

impl Fields {
    pub fn new(lua: &Lua) -> Result<Self> {
        Ok(Self {
            err: lua.create_string("err")?,
            ok: lua.create_string("ok")?,
            double: lua.create_string("double")?,
            big_number: lua.create_string("big_number")?,
            verbatim_string: lua.create_string("verbatim_string")?,
            map: lua.create_string("map")?,
            set: lua.create_string("set")?,
        })
    }
}

/// Calls `visit` with what a script passed to `redis.call`, as a request's words. The error is a reply's line.
#[inline]
pub fn with_words<T>(arguments: Arguments, visit: impl FnOnce(&[&[u8]]) -> T) -> std::result::Result<T, &'static str> {
    let mut numerals = SmallVec::<[(usize, SmallVec<[u8; 24]>); 4]>::new();
    let mut words = SmallVec::<[&[u8]; 32]>::new();
    for argument in arguments {
        match argument {
            Argument::String(text) => words.push(text),
            Argument::Number(number) => {
                numerals.push((words.len(), numeral(number)));
                words.push(&[]);
            }
            Argument::Other => return Err("ERR Lua redis lib command arguments must be strings or integers"),
        }
    }
    numerals.iter().for_each(|(at, digits)| words[*at] = digits);
    if words.is_empty() {
        return Err("ERR Please specify at least one argument for this redis lib call");
    }
    Ok(visit(&words))
}

/// -0, which no command takes for an integer, becomes 0.
fn numeral(number: f64) -> SmallVec<[u8; 24]> {
    match number as i64 {
        whole if whole as f64 == number && whole < i64::MAX => {
            SmallVec::from_slice(itoa::Buffer::new().format(whole).as_bytes())
        }
        _ => SmallVec::from_slice(&score::format(number)),
    }
}

/// The first line of one of our own replies, which needs no checking.
pub struct Header<'a> {
    pub marker: u8,
    pub line: &'a [u8],
    /// An integer's value, or the length of what follows.
    pub number: i64,
}

impl<'a> Header<'a> {
    #[inline]
    pub fn take(reply: &mut &'a [u8]) -> Self {
        let end = reply.iter().position(|&byte| byte == b'\r').expect("a reply starts with a line");
        let (marker, line) = (reply[0], &reply[1..end]);
        *reply = &reply[end + 2..];
        let (sign, digits) = match line {
            _ if matches!(marker, b'+' | b'-' | b',') => (0, &[][..]),
            [b'-', digits @ ..] => (-1, digits),
            digits => (1, digits),
        };
        Self {
            marker,
            line,
            number: digits.iter().fold(0, |number, digit| number * 10 + sign * i64::from(digit - b'0')),
        }
    }

    /// Takes the string that this header announces.
    #[inline]
    pub fn take_text(&self, reply: &mut &'a [u8]) -> &'a [u8] {
        let text = &reply[..self.number as usize];
        *reply = &reply[text.len() + 2..];
        text
    }
}

/// Takes one of our own replies from the start of `reply`.
pub fn from_resp(lua: &Lua, shared: &Shared, reply: &mut &[u8]) -> Result<Value> {
    shared.limits.spend_on_value()?;
    let fields = &shared.fields;
    let header @ Header { marker, line, number } = Header::take(reply);
    let marked = |name: &LuaString, value: Value| lua.create_table_from([(name, value)]).map(Value::Table);
    match marker {
        b':' => Ok(Value::Number(number as f64)),
        b'+' => marked(&fields.ok, Value::String(lua.create_string(line)?)),
        b'-' => marked(&fields.err, Value::String(lua.create_string(line)?)),
        b',' => marked(&fields.double, Value::Number(score::parse(line).unwrap_or(f64::NAN))),
        b'_' => Ok(Value::Nil),
        _ if number < 0 => Ok(Value::Boolean(false)),
        b'$' | b'=' => {
            let text = header.take_text(reply);
            if marker == b'$' {
                return lua.create_string(text).map(Value::String);
            }
            let parts = [("format", LuaString::wrap(&text[..3])), ("string", LuaString::wrap(&text[4..]))];
            marked(&fields.verbatim_string, Value::Table(lua.create_table_from(parts)?))
        }
        _ => {
            let table = lua.create_table_with_capacity(if marker == b'*' { number as usize } else { 0 }, 0)?;
            for at in 1..=number {
                let element = from_resp(lua, shared, reply)?;
                match marker {
                    b'%' => table.raw_set(element, from_resp(lua, shared, reply)?)?,
                    b'~' => table.raw_set(element, true)?,
                    _ => table.raw_set(at, element)?,
                }
            }
            match marker {
                b'%' => marked(&fields.map, Value::Table(table)),
                b'~' => marked(&fields.set, Value::Table(table)),
                _ => Ok(Value::Table(table)),
            }
        }
    }
}

fn emit(part: Part, shared: &Shared, sink: &mut dyn Sink) -> Result<()> {
    sink.write(part).map_err(|line| shared.limits.abort(Abort::Result(line)))?;
    shared.limits.spend_on_value()
}

pub fn write_result(value: &Value, shared: &Shared, sink: &mut dyn Sink, depth: usize) -> Result<()> {
    let part = match *value {
        Value::Integer(number) => Part::Integer(number),
        // Redis's cast gives the least integer for a number out of range.
        Value::Number(number) => Part::Integer(if number < 2_f64.powi(63) { number as i64 } else { i64::MIN }),
        Value::String(ref text) => Part::Bulk(&text.as_bytes()),
        Value::Boolean(truth) if shared.resp3.get() => Part::Boolean(truth),
        Value::Boolean(true) => Part::Integer(1),
        Value::Table(_) if depth == MAX_DEPTH => {
            return Err(shared.limits.abort(Abort::Result("ERR reached lua stack limit".into())));
        }
        Value::Table(ref table) => return write_table(table, shared, sink, depth + 1),
        _ => Part::Null,
    };
    emit(part, shared, sink)
}

fn write_table(table: &Table, shared: &Shared, sink: &mut dyn Sink, depth: usize) -> Result<()> {
    let fields = &shared.fields;
    let field = |name| table.raw_get::<Value>(name);
    let write = |value: Value, sink: &mut dyn Sink| write_result(&value, shared, sink, depth);
    let size = |members: &Table| count(members.pairs::<Value, Value>(), &shared.limits);
    if let Value::String(line) = field(&fields.err)? {
        emit(Part::Error(&line.as_bytes()), shared, sink)
    } else if let Value::String(line) = field(&fields.ok)? {
        emit(Part::Status(&line.as_bytes()), shared, sink)
    } else if let number @ (Value::Number(_) | Value::Integer(_)) = field(&fields.double)? {
        let number = number.as_f64().or(number.as_i64().map(|whole| whole as f64)).unwrap_or(0.0);
        emit(Part::Double(number), shared, sink)
    } else if let Value::String(digits) = field(&fields.big_number)? {
        emit(Part::BigNumber(&digits.as_bytes()), shared, sink)
    } else if let Value::Table(parts) = field(&fields.verbatim_string)?
        && let (Value::String(format), Value::String(text)) = (parts.raw_get("format")?, parts.raw_get("string")?)
    {
        emit(Part::Verbatim { format: &format.as_bytes(), text: &text.as_bytes() }, shared, sink)
    } else if let Value::Table(pairs) = field(&fields.map)? {
        emit(Part::Map(size(&pairs)?), shared, sink)?;
        pairs.for_each(|key, value| write(key, sink).and_then(|()| write(value, sink)))
    } else if let Value::Table(members) = field(&fields.set)? {
        emit(Part::Set(size(&members)?), shared, sink)?;
        members.for_each(|member, _: Value| write(member, sink))
    } else {
        // An array ends at its first nil, which Lua's idea of length may lie beyond.
        let elements = || table.sequence_values::<Value>();
        emit(Part::Array(count(elements(), &shared.limits)?), shared, sink)?;
        elements().try_for_each(|element| write(element?, sink))
    }
}

/// A table that holds itself is counted again at each level, before any value is written.
fn count(mut members: impl Iterator, limits: &Limits) -> Result<usize> {
    members.try_fold(0, |count, _| limits.spend_on_value().map(|()| count + 1))
}
