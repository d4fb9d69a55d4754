//! `cjson.encode` and `cjson.decode`.
//!
//! Lua's strings are bytes, and cjson passes those that are not UTF-8 through in both directions. Rust's JSON
//! crates refuse them, which is why this is written out.

use memchr::memchr2;
use mlua::{Error, Lua, LuaString, Result, Table, Value};

use super::limits::{Limits, MAX_DEPTH};
use super::sandbox::Shared;

pub const NULL: Value = Value::NULL;
/// Each escape's letter and the byte that it stands for.
const ESCAPES: [(u8, u8); 8] =
    [(b'"', b'"'), (b'\\', b'\\'), (b'/', b'/'), (b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];
/// An array with more places than this must be at least half full.
const SPARSE_ARRAY_PLACES: i64 = 10;

pub fn encode(lua: &Lua, shared: &Shared, value: Value) -> Result<LuaString> {
    let mut encoder = Encoder { lua, limits: &shared.limits, out: Vec::new() };
    encoder.value(value, 0)?;
    lua.create_string(encoder.out)
}

struct Encoder<'a> {
    lua: &'a Lua,
    limits: &'a Limits,
    out: Vec<u8>,
}

fn unfit(what: &str, why: &str) -> Error {
    Error::runtime(format!("Cannot serialise {what}: {why}"))
}

impl Encoder<'_> {
    fn value(&mut self, value: Value, depth: usize) -> Result<()> {
        match value {
            Value::Nil | Value::LightUserData(_) => self.out.extend_from_slice(b"null"),
            Value::Boolean(truth) => self.out.extend_from_slice(if truth { b"true" } else { b"false" }),
            Value::Number(number) if !number.is_finite() => return Err(unfit("number", "must not be NaN or Inf")),
            // Lua writes 14 digits, as cjson does.
            Value::Number(_) | Value::Integer(_) => {
                self.out.extend_from_slice(&self.lua.unpack::<LuaString>(value)?.as_bytes())
            }
            Value::String(text) => self.string(&text.as_bytes())?,
            Value::Table(_) if depth == MAX_DEPTH => return Err(unfit("table", "excessive nesting")),
            Value::Table(table) => self.table(&table, depth + 1)?,
            other => return Err(unfit(other.type_name(), "type not supported")),
        }
        self.limits.spend_on_text(self.out.len())
    }

    fn string(&mut self, text: &[u8]) -> Result<()> {
        self.out.push(b'"');
        for piece in text.chunks(64) {
            for &byte in piece {
                match ESCAPES.iter().find(|&&(_, meant)| meant == byte) {
                    Some(&(letter, _)) => self.out.extend([b'\\', letter]),
                    None if byte.is_ascii_control() => self.out.extend(format!("\\u{byte:04x}").bytes()),
                    None => self.out.push(byte),
                }
            }
            self.limits.spend_on_text(self.out.len())?;
        }
        self.out.push(b'"');
        Ok(())
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        let (mut entries, mut places) = (0, Some(0));
        table.for_each(|key: Value, _: Value| {
            entries += 1;
            places = places.zip(key.as_i64().filter(|&index| index > 0)).map(|(most, index)| index.max(most));
            self.limits.spend_on_value()
        })?;
        match places {
            Some(places) if places > SPARSE_ARRAY_PLACES.max(2 * entries) => {
                return Err(unfit("table", "excessively sparse array"));
            }
            Some(places @ 1..) => {
                for index in 1..=places {
                    self.out.push(if index == 1 { b'[' } else { b',' });
                    self.value(table.raw_get(index)?, depth)?;
                }
                self.out.push(b']');
            }
            _ => {
                self.out.push(b'{');
                table.for_each(|key: Value, value| {
                    let key = self.lua.coerce_string(key)?;
                    self.string(
                        &key.ok_or_else(|| unfit("table", "table key must be a number or string"))?.as_bytes(),
                    )?;
                    self.out.push(b':');
                    self.value(value, depth)?;
                    self.out.push(b',');
                    Ok(())
                })?;
                self.out.pop_if(|last| *last == b',');
                self.out.push(b'}');
            }
        }
        Ok(())
    }
}

pub fn decode(lua: &Lua, shared: &Shared, text: LuaString) -> Result<Value> {
    let text = &*text.as_bytes();
    let mut decoder = Decoder { lua, limits: &shared.limits, len: text.len(), rest: text };
    let value = decoder.value(0)?;
    if decoder.rest.trim_ascii_start().is_empty() { Ok(value) } else { Err(decoder.expected("the end")) }
}

struct Decoder<'a> {
    lua: &'a Lua,
    limits: &'a Limits,
    len: usize,
    rest: &'a [u8],
}

impl Decoder<'_> {
    fn expected(&self, what: &str) -> Error {
        Error::runtime(format!(
            "Expected {what} but found invalid token at character {}",
            self.len - self.rest.len() + 1
        ))
    }

    /// Passes over white space, and then over `token` if that is next.
    fn take(&mut self, token: &str) -> bool {
        self.rest = self.rest.trim_ascii_start();
        self.rest.strip_prefix(token.as_bytes()).inspect(|rest| self.rest = rest).is_some()
    }

    fn require(&mut self, token: &str, what: &str) -> Result<()> {
        if self.take(token) { Ok(()) } else { Err(self.expected(what)) }
    }

    fn value(&mut self, depth: usize) -> Result<Value> {
        self.limits.spend_on_value()?;
        if depth > MAX_DEPTH {
            return Err(Error::runtime("Found too many nested data structures"));
        }
        match () {
            _ if self.take("\"") => self.string(),
            _ if self.take("[") => self.members("]", |decoder, table| table.raw_push(decoder.value(depth + 1)?)),
            _ if self.take("{") => self.members("}", |decoder, table| {
                decoder.require("\"", "object key string")?;
                let key = decoder.string()?;
                decoder.require(":", "colon")?;
                table.raw_set(key, decoder.value(depth + 1)?)
            }),
            _ if self.take("true") => Ok(Value::Boolean(true)),
            _ if self.take("false") => Ok(Value::Boolean(false)),
            _ if self.take("null") => Ok(NULL),
            _ => {
                let len =
                    self.rest.iter().take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte)).count();
                let number = str::from_utf8(&self.rest[..len]).ok().and_then(|digits| digits.parse().ok());
                let number = number.ok_or_else(|| self.expected("value"))?;
                self.rest = &self.rest[len..];
                Ok(Value::Number(number))
            }
        }
    }

    fn members(&mut self, closer: &str, member: impl Fn(&mut Self, &Table) -> Result<()>) -> Result<Value> {
        let table = self.lua.create_table()?;
        if !self.take(closer) {
            member(self, &table)?;
            while self.take(",") {
                member(self, &table)?;
            }
            self.require(closer, "comma or end")?;
        }
        Ok(Value::Table(table))
    }

    /// Starts after the opening quote.
    fn string(&mut self) -> Result<Value> {
        let mut text = Vec::new();
        loop {
            let plain = memchr2(b'"', b'\\', self.rest).ok_or_else(|| self.expected("end of string"))?;
            self.limits.spend(plain + 1)?;
            text.extend_from_slice(&self.rest[..plain]);
            self.rest = &self.rest[plain..];
            match *self.rest {
                [b'\\', b'u', ..] => {
                    let first = self.code_unit();
                    let second = first.filter(|unit| (0xd800..0xdc00).contains(unit)).and_then(|_| self.code_unit());
                    let letter =
                        char::decode_utf16(first.into_iter().chain(second)).next().and_then(|letter| letter.ok());
                    text.extend(
                        letter.ok_or_else(|| self.expected("unicode escape"))?.encode_utf8(&mut [0; 4]).bytes(),
                    );
                }
                [b'\\', ..] => {
                    let escape = ESCAPES.iter().find(|(letter, _)| self.rest.get(1) == Some(letter));
                    text.push(escape.ok_or_else(|| self.expected("escape"))?.1);
                    self.rest = &self.rest[2..];
                }
                _ => {
                    self.rest = &self.rest[1..];
                    return self.lua.create_string(text).map(Value::String);
                }
            }
        }
    }

    /// Takes `\u` and four hexadecimal digits.
    fn code_unit(&mut self) -> Option<u16> {
        let (digits, rest) = self.rest.strip_prefix(b"\\u")?.split_first_chunk::<4>()?;
        self.rest = rest;
        digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    }
}
