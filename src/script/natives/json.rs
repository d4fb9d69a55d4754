//! `cjson.encode` and `cjson.decode`.
//!
//! Lua's strings are bytes, and cjson passes those that are not UTF-8 through in both directions. Rust's JSON
//! crates refuse them, which is why this is written out.

use super::json_options::{NotFinite, Options, SETTERS};
use super::list::Lists;
use super::numeral;
use super::text::{self, Draft, Text};
use crate::sys::lua::{Exit, Frame, Native, Result, Str, Table, Value};

/// Each escape's letter and the byte that it stands for.
const ESCAPES: [(u8, u8); 8] =
    [(b'"', b'"'), (b'\\', b'\\'), (b'/', b'/'), (b'b', 8), (b'f', 12), (b'n', b'\n'), (b'r', b'\r'), (b't', b'\t')];
/// The field of a metatable that makes its table an array, even when it is empty.
const ARRAY_MARK: &[u8] = b"__is_cjson_array";

/// A new `cjson` table, and the state that holds its options. Each of its functions has that as its first upvalue.
pub fn library(frame: &Frame) -> Result<(Table<'_>, Table<'_>)> {
    let (cjson, state) = (frame.table(0, 16)?, frame.table(1, 0)?);
    let string = |text: &str| frame.string(text.as_bytes()).map(Value::String);
    let new: Native = |frame| frame.answer(Value::Table(library(frame)?.0));
    for &(name, native) in [("new", new), ("encode", encode), ("decode", decode)].iter().chain(SETTERS) {
        frame.set(cjson, string(name)?, Value::Function(frame.function(native, [Value::Table(state)])?))?;
    }
    for (name, value) in [("_NAME", string("cjson")?), ("_VERSION", string("2.1.0")?), ("null", Value::Null)] {
        frame.set(cjson, string(name)?, value)?;
    }
    Ok((cjson, state))
}

/// The offset of the first byte that is `wanted`, or the length if there is none. The compiler can test a whole block at once.
#[cfg_attr(not(debug_assertions), inline(always))]
fn find(text: &[u8], wanted: impl Fn(u8) -> bool) -> usize {
    let mut passed = 0;
    for block in text.as_chunks::<16>().0 {
        let marks = u128::from_le_bytes(block.map(|byte| if wanted(byte) { 0xff } else { 0 }));
        if marks != 0 {
            return passed + marks.trailing_zeros() as usize / 8;
        }
        passed += block.len();
    }
    text[passed..].iter().position(|&byte| wanted(byte)).map_or(text.len(), |at| passed + at)
}

fn encode(frame: &mut Frame) -> Result<usize> {
    let encoder = Encoder { frame, options: Options::current(frame) };
    text::answer(frame, |out| encoder.value(frame.get(1), 0, out))
}

struct Encoder<'a> {
    frame: &'a Frame,
    options: Options,
}

impl Encoder<'_> {
    #[cold]
    fn unfit(&self, what: &str, why: &str) -> Exit {
        self.frame.error(format!("Cannot serialise {what}: {why}"))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn value(&self, value: Value, depth: usize, out: &mut Text) -> Result<()> {
        match value {
            Value::Nil | Value::Null => out.append(b"null"),
            Value::Boolean(true) => out.append(b"true"),
            Value::Boolean(false) => out.append(b"false"),
            Value::Number(number) if !number.is_finite() && self.options.not_finite == NotFinite::Null => {
                out.append(b"null")
            }
            Value::Number(number) => self.number(number, out),
            Value::String(text) => write_string(&text, out),
            Value::Table(table) => self.table(table, depth + 1, out),
            Value::Function(_) => Err(self.unfit("function", "type not supported")),
        }
    }

    #[inline]
    fn number(&self, number: f64, out: &mut Text) -> Result<()> {
        if !number.is_finite() && self.options.not_finite == NotFinite::Refused {
            return Err(self.unfit("number", "must not be NaN or Inf"));
        }
        out.append_number(if number.is_nan() { number.abs() } else { number }, self.options.precision)
    }

    /// `None` for a table that is written as an object.
    fn array_len(&self, table: Table) -> Result<Option<i64>> {
        if let Some(metatable) = table.metatable()
            && metatable.get(Value::String(self.frame.string(ARRAY_MARK)?)).is_truthy()
        {
            return Ok(Some(table.length()));
        }
        let (mut entries, mut places) = (0, 0);
        for (key, _) in table.entries() {
            match key {
                Value::Number(index) if index >= 1.0 && index as i64 as f64 == index => {
                    places = places.max(index as i64)
                }
                _ => return Ok(None),
            }
            entries += 1;
        }
        let Options { convert_sparse, sparse_ratio, sparse_safe, .. } = self.options;
        match sparse_ratio > 0 && places > sparse_safe.max(sparse_ratio * entries) {
            true if convert_sparse => Ok(None),
            true => Err(self.unfit("table", "excessively sparse array")),
            false => Ok((places > 0).then_some(places)),
        }
    }

    #[inline(never)]
    fn table(&self, table: Table, depth: usize, out: &mut Text) -> Result<()> {
        if depth > self.options.encode_depth {
            return Err(self.frame.error(format!("Cannot serialise, excessive nesting ({depth})")));
        }
        if let Some(places) = self.array_len(table)? {
            out.push(b'[');
            for passed in 0..places {
                if passed > 0 {
                    out.push(b',');
                }
                self.value(table.at(passed + 1), depth, out)?;
            }
            return out.append(b"]");
        }
        out.push(b'{');
        for (passed, (key, value)) in table.entries().enumerate() {
            if passed > 0 {
                out.push(b',');
            }
            match key {
                Value::String(name) => write_string(&name, out)?,
                Value::Number(number) => {
                    out.push(b'"');
                    self.number(number, out)?;
                    out.push(b'"');
                }
                other => return Err(self.unfit(other.type_name(), "table key must be a number or string")),
            }
            out.push(b':');
            self.value(value, depth, out)?;
        }
        out.append(b"}")
    }
}

fn write_string(mut text: &[u8], out: &mut Text) -> Result<()> {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    out.push(b'"');
    loop {
        let plain =
            find(text, |byte| (byte < b' ') | (byte == b'"') | (byte == b'\\') | (byte == b'/') | (byte == 0x7f));
        out.append(&text[..plain])?;
        let [byte, rest @ ..] = &text[plain..] else { break };
        match ESCAPES.iter().find(|(_, meant)| meant == byte) {
            Some(&(letter, _)) => out.append(&[b'\\', letter])?,
            None => out.append(&[b'\\', b'u', b'0', b'0', HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]])?,
        }
        text = rest;
    }
    out.push(b'"');
    Ok(())
}

fn decode(frame: &mut Frame) -> Result<usize> {
    let (text, options) = (frame.string_at(1)?.bytes(), Options::current(frame));
    let mut decoder = Decoder { frame, options, len: text.len(), rest: text, lists: Lists::default() };
    let value = decoder.value(0)?;
    if decoder.peek().is_none() { frame.answer(value) } else { Err(decoder.expected("the end")) }
}

/// cjson's invalid numbers are those that start with a plus sign, a word, `0x` or a needless zero.
fn is_invalid_number(text: &[u8]) -> bool {
    let unsigned = text.strip_prefix(b"-").unwrap_or(text);
    matches!(unsigned, [b'0', b'0'..=b'9' | b'x' | b'X', ..] | [b'A'..=b'z' | b'+', ..])
}

fn parse_number(text: &str) -> Option<f64> {
    let unsigned = text.strip_prefix(['-', '+']).unwrap_or(text);
    let Some(digits) = unsigned.strip_prefix("0x").or(unsigned.strip_prefix("0X")) else { return text.parse().ok() };
    let magnitude = u64::from_str_radix(digits, 16).ok()? as f64;
    Some(if text.starts_with('-') { -magnitude } else { magnitude })
}

struct Decoder<'a> {
    frame: &'a Frame,
    options: Options,
    len: usize,
    rest: &'a [u8],
    lists: Lists<'a>,
}

impl<'a> Decoder<'a> {
    #[cold]
    fn expected(&self, what: &str) -> Exit {
        self.frame
            .error(format!("Expected {what} but found invalid token at character {}", self.len - self.rest.len() + 1))
    }

    /// Passes over white space, and gives the byte after it.
    #[inline]
    fn peek(&mut self) -> Option<u8> {
        if self.rest.first().is_some_and(|&byte| byte <= b' ') {
            let len = self.rest.iter().take_while(|byte| matches!(byte, b' ' | b'\t' | b'\n' | b'\r')).count();
            self.rest = &self.rest[len..];
        }
        self.rest.first().copied()
    }

    /// Passes over white space, and then over `token` if that is next.
    #[inline]
    fn take<const N: usize>(&mut self, token: &[u8; N]) -> bool {
        self.peek();
        self.rest.strip_prefix(token).inspect(|rest| self.rest = rest).is_some()
    }

    #[inline]
    fn require(&mut self, token: &[u8; 1], what: &str) -> Result<()> {
        if self.take(token) { Ok(()) } else { Err(self.expected(what)) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn value(&mut self, depth: usize) -> Result<Value<'a>> {
        self.frame.poll()?;
        match self.peek() {
            Some(b'"') => self.string("value").map(Value::String),
            Some(b'[' | b'{') if depth == self.options.decode_depth => {
                Err(self.frame.error("Found too many nested data structures"))
            }
            Some(b'[') => self.array(depth + 1).map(Value::Table),
            Some(b'{') => self.object(depth + 1).map(Value::Table),
            Some(b't') if self.take(b"true") => Ok(Value::Boolean(true)),
            Some(b'f') if self.take(b"false") => Ok(Value::Boolean(false)),
            Some(b'n') if self.take(b"null") => Ok(Value::Null),
            _ => self.number().map(Value::Number).ok_or_else(|| self.expected("value")),
        }
    }

    #[inline]
    fn number(&mut self) -> Option<f64> {
        let is_in_number = |byte: &u8| byte.is_ascii_alphanumeric() || matches!(byte, b'+' | b'-' | b'.');
        if !self.options.decode_invalid && is_invalid_number(self.rest) {
            return None;
        }
        let (number, len) = match numeral::leading_decimal(self.rest) {
            Some((number, len)) if !self.rest.get(len).is_some_and(is_in_number) => (number, len),
            _ if self.rest.starts_with(b".") => return None,
            _ => {
                let len = self.rest.iter().take_while(|byte| is_in_number(byte)).count();
                (parse_number(str::from_utf8(&self.rest[..len]).ok()?)?, len)
            }
        };
        self.rest = &self.rest[len..];
        Some(number)
    }

    /// Starts at the opening bracket.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn members(&mut self, closer: &[u8; 1], mut member: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        self.rest = &self.rest[1..];
        if self.take(closer) {
            return Ok(());
        }
        loop {
            member(self)?;
            if !self.take(b",") {
                return self.require(closer, "comma or end");
            }
        }
    }

    #[inline(never)]
    fn array(&mut self, depth: usize) -> Result<Table<'a>> {
        let (frame, start) = (self.frame, self.lists.open());
        self.members(b"]", |decoder| decoder.value(depth).and_then(|element| decoder.lists.push(frame, element)))?;
        let table = self.lists.close(frame, start)?;
        if self.options.marks_arrays {
            let metatable = frame.table(0, 1)?;
            frame.set(metatable, Value::String(frame.string(ARRAY_MARK)?), Value::Boolean(true))?;
            table.set_metatable(metatable);
        }
        Ok(table)
    }

    #[inline(never)]
    fn object(&mut self, depth: usize) -> Result<Table<'a>> {
        let table = self.frame.table(0, 0)?;
        self.members(b"}", |decoder| {
            let key = decoder.string("object key string")?;
            decoder.require(b":", "colon")?;
            decoder.frame.set(table, Value::String(key), decoder.value(depth)?)
        })?;
        Ok(table)
    }

    /// Takes the bytes up to the next quote or backslash.
    #[cfg_attr(not(debug_assertions), inline(always))]
    fn take_plain(&mut self) -> Result<&'a [u8]> {
        let len = find(self.rest, |byte| (byte == b'"') | (byte == b'\\'));
        if len == self.rest.len() {
            return Err(self.expected("end of string"));
        }
        let plain;
        (plain, self.rest) = self.rest.split_at(len);
        Ok(plain)
    }

    #[inline]
    fn string(&mut self, what: &str) -> Result<Str<'a>> {
        self.require(b"\"", what)?;
        let plain = self.take_plain()?;
        if self.take(b"\"") { self.frame.string(plain) } else { self.string_with_escapes(plain) }
    }

    /// Starts at the first backslash.
    #[inline(never)]
    fn string_with_escapes(&mut self, start: &[u8]) -> Result<Str<'a>> {
        Draft::new().write(self.frame, |out| {
            out.append(start)?;
            while !self.take(b"\"") {
                if self.rest.starts_with(b"\\u") {
                    let first = self.code_unit();
                    let second = first.filter(|unit| (0xd800..0xdc00).contains(unit)).and_then(|_| self.code_unit());
                    let letter =
                        char::decode_utf16(first.into_iter().chain(second)).next().and_then(|letter| letter.ok());
                    out.append(
                        letter.ok_or_else(|| self.expected("unicode escape"))?.encode_utf8(&mut [0; 4]).as_bytes(),
                    )?;
                } else {
                    let escape = ESCAPES.iter().find(|(letter, _)| self.rest.get(1) == Some(letter));
                    out.push(escape.ok_or_else(|| self.expected("escape"))?.1);
                    self.rest = &self.rest[2..];
                }
                out.append(self.take_plain()?)?;
            }
            self.frame.string(out.bytes_mut())
        })
    }

    /// Takes `\u` and four hexadecimal digits.
    fn code_unit(&mut self) -> Option<u16> {
        let (digits, rest) = self.rest.strip_prefix(b"\\u")?.split_first_chunk::<4>()?;
        self.rest = rest;
        digits.iter().try_fold(0, |unit, &digit| Some(unit << 4 | char::from(digit).to_digit(16)? as u16))
    }
}
