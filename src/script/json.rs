//! `cjson.encode` and `cjson.decode`.
//!
//! Lua's strings are bytes, and cjson passes those that are not UTF-8 through in both directions. Rust's JSON
//! crates refuse them, which is why this is written out.

use memchr::memchr2;
use mlua::{Error, FromLua, Function, Lua, LuaString, Result, Table, Value};

use super::limits::{Limits, MAX_DEPTH};
use super::sandbox::Shared;

pub const NULL: Value = Value::NULL;
/// Each escape's letter and the byte that it stands for.
const ESCAPES: [(u8, u8); 8] =
    [(b'"', b'"'), (b'\\', b'\\'), (b'/', b'/'), (b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];
/// The field of a metatable that makes its table an array, even when it is empty.
const ARRAY_MARK: &str = "__is_cjson_array";

/// What becomes of NaN and the infinities.
#[derive(Clone, Copy, PartialEq, Eq)]
enum NotFinite {
    Refused,
    Written,
    Null,
}

/// What a script has chosen through `json.lua`.
pub struct Options {
    /// An array with more places than `sparse_safe` is too sparse if it has over `sparse_ratio` for each entry.
    /// It is then an object if `convert_sparse`, and otherwise an error.
    convert_sparse: bool,
    sparse_ratio: i64,
    sparse_safe: i64,
    encode_depth: usize,
    decode_depth: usize,
    /// `string.format` and its pattern, unless Lua's own 14 digits are wanted.
    number_format: Option<(Function, String)>,
    not_finite: NotFinite,
    decode_invalid: bool,
    marks_arrays: bool,
}

impl FromLua for Options {
    fn from_lua(value: Value, _: &Lua) -> Result<Self> {
        let Value::Table(chosen) = value else { return Ok(Self::DEFAULT) };
        Ok(Self {
            convert_sparse: chosen.get("convert_sparse")?,
            sparse_ratio: chosen.get("sparse_ratio")?,
            sparse_safe: chosen.get("sparse_safe")?,
            encode_depth: MAX_DEPTH.min(chosen.get("encode_depth")?),
            decode_depth: MAX_DEPTH.min(chosen.get("decode_depth")?),
            number_format: Some((chosen.get("format")?, format!("%.{}g", chosen.get::<u8>("precision")?))),
            not_finite: match chosen.get("encode_invalid")? {
                Value::Boolean(false) => NotFinite::Refused,
                Value::Boolean(true) => NotFinite::Written,
                _ => NotFinite::Null,
            },
            decode_invalid: chosen.get("decode_invalid")?,
            marks_arrays: chosen.get("marks_arrays")?,
        })
    }
}

impl Options {
    const DEFAULT: Self = Self {
        convert_sparse: false,
        sparse_ratio: 2,
        sparse_safe: 10,
        encode_depth: MAX_DEPTH,
        decode_depth: MAX_DEPTH,
        number_format: None,
        not_finite: NotFinite::Refused,
        decode_invalid: true,
        marks_arrays: false,
    };
}

pub fn encode(lua: &Lua, shared: &Shared, (value, options): (Value, Options)) -> Result<LuaString> {
    let mut encoder = Encoder { lua, limits: &shared.limits, options, out: Vec::new() };
    encoder.value(value, 0)?;
    lua.create_string(encoder.out)
}

struct Encoder<'a> {
    lua: &'a Lua,
    limits: &'a Limits,
    options: Options,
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
            Value::Number(number) if !number.is_finite() && self.options.not_finite == NotFinite::Null => {
                self.out.extend_from_slice(b"null")
            }
            Value::Number(_) | Value::Integer(_) => self.out.extend_from_slice(&self.numeral(value)?.as_bytes()),
            Value::String(text) => self.string(&text.as_bytes())?,
            Value::Table(_) if depth == self.options.encode_depth => {
                return Err(Error::runtime(format!("Cannot serialise, excessive nesting ({})", depth + 1)));
            }
            Value::Table(table) => self.table(&table, depth + 1)?,
            other => return Err(unfit(other.type_name(), "type not supported")),
        }
        self.limits.spend_on_text(self.out.len())
    }

    fn numeral(&self, number: Value) -> Result<LuaString> {
        match (&number, &self.options.number_format) {
            (Value::Number(number), _) if !number.is_finite() && self.options.not_finite == NotFinite::Refused => {
                Err(unfit("number", "must not be NaN or Inf"))
            }
            (Value::Number(number), _) if number.is_nan() => self.lua.create_string("nan"),
            (_, Some((format, pattern))) => format.call((pattern.as_str(), number)),
            (_, None) => self.lua.unpack(number),
        }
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

    /// `None` for a table that is written as an object.
    fn array_len(&self, table: &Table) -> Result<Option<i64>> {
        if table.metatable().map(|metatable| metatable.raw_get(ARRAY_MARK)).transpose()? == Some(true) {
            return Ok(Some(table.raw_len() as i64));
        }
        let (mut entries, mut places) = (0, Some(0));
        table.for_each(|key: Value, _: Value| {
            entries += 1;
            places = places.zip(key.as_i64().filter(|&index| index > 0)).map(|(most, index)| index.max(most));
            self.limits.spend_on_value()
        })?;
        let Options { convert_sparse, sparse_ratio, sparse_safe, .. } = self.options;
        match places {
            Some(places) if sparse_ratio > 0 && places > sparse_safe.max(sparse_ratio * entries) => {
                if convert_sparse {
                    Ok(None)
                } else {
                    Err(unfit("table", "excessively sparse array"))
                }
            }
            places => Ok(places.filter(|&places| places > 0)),
        }
    }

    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        match self.array_len(table)? {
            Some(places) => {
                self.out.push(b'[');
                for index in 1..=places {
                    self.value(table.raw_get(index)?, depth)?;
                    self.out.push(b',');
                }
                self.out.pop_if(|last| *last == b',');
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

pub fn decode(lua: &Lua, shared: &Shared, (text, options): (LuaString, Options)) -> Result<Value> {
    let text = &*text.as_bytes();
    let mut decoder = Decoder { lua, limits: &shared.limits, options, len: text.len(), rest: text };
    let value = decoder.value(0)?;
    if decoder.rest.trim_ascii_start().is_empty() { Ok(value) } else { Err(decoder.expected("the end")) }
}

/// cjson's invalid numbers are those that start with a plus sign, a word, `0x` or a needless zero.
fn number(text: &str, takes_invalid: bool) -> Option<f64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let is_invalid = matches!(unsigned.as_bytes(), [b'0', b'0'..=b'9' | b'x' | b'X', ..] | [b'A'..=b'z', ..]);
    if !takes_invalid && (is_invalid || text.starts_with('+')) {
        return None;
    }
    let Some(digits) = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")) else { return text.parse().ok() };
    let magnitude = u64::from_str_radix(digits, 16).ok()? as f64;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

struct Decoder<'a> {
    lua: &'a Lua,
    limits: &'a Limits,
    options: Options,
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
        if depth == self.options.decode_depth && matches!(self.rest.trim_ascii_start(), [b'[' | b'{', ..]) {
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
                let digits = str::from_utf8(&self.rest[..len]).ok();
                let number = digits.and_then(|digits| number(digits, self.options.decode_invalid));
                let number = number.ok_or_else(|| self.expected("value"))?;
                self.rest = &self.rest[len..];
                Ok(Value::Number(number))
            }
        }
    }

    fn members(&mut self, closer: &str, member: impl Fn(&mut Self, &Table) -> Result<()>) -> Result<Value> {
        let table = self.lua.create_table()?;
        if self.options.marks_arrays && closer == "]" {
            table.set_metatable(Some(self.lua.create_table_from([(ARRAY_MARK, true)])?))?;
        }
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
