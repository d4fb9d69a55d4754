//! `cmsgpack`: Lua's values in MessagePack.
//!
//! It knows the types that Redis's library knows, so binary strings and extensions are bad data.

use rmp::Marker;
use rmp::encode;

use super::list::Lists;
use super::text::{self, Text};
use crate::script::limits::MAX_DEPTH;
use crate::sys::lua::{Frame, Native, Result, Table, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("pack", pack),
    ("unpack", |frame| unpack(frame, 0, 0)),
    ("unpack_limit", |frame| unpack(frame, frame.integer_at(2)?, frame.integer_or(3, 0)?)),
    ("unpack_one", |frame| unpack(frame, 1, frame.integer_or(2, 0)?)),
];

/// A table within this many others is packed as nil, which is how one that holds itself ends.
const PACKED_DEPTH: usize = 16;

fn pack(frame: &mut Frame) -> Result<usize> {
    if frame.count() == 0 {
        return Err(frame.bad_argument(0, "MessagePack pack needs input."));
    }
    text::answer(frame, |out| (1..=frame.count()).try_for_each(|position| pack_value(frame.get(position), 0, out)))
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn pack_value(value: Value, depth: usize, out: &mut Text) -> Result<()> {
    // Writing to a `Text` cannot fail.
    match value {
        Value::Boolean(truth) => _ = encode::write_bool(out, truth),
        // In the shortest form that keeps its value.
        Value::Number(number) => match number as i64 {
            whole if whole as f64 == number && whole < i64::MAX => _ = encode::write_sint(out, whole),
            _ if f64::from(number as f32) == number => _ = encode::write_f32(out, number as f32),
            _ => _ = encode::write_f64(out, number),
        },
        Value::String(text) => {
            _ = encode::write_str_len(out, text.len() as u32);
            return out.append(&text);
        }
        Value::Table(table) if depth < PACKED_DEPTH => return pack_table(table, depth + 1, out),
        _ => _ = encode::write_nil(out),
    }
    out.admit(0)
}

/// It is an array if its keys are 1 to some number, or if it has none.
fn pack_table(table: Table, depth: usize, out: &mut Text) -> Result<()> {
    out.admit(0)?;
    let len = table.entries().count() as u32;
    let mut elements = (1..i64::from(len) + 1).map(|index| table.at(index));
    if !elements.clone().any(Value::is_nil) {
        _ = encode::write_array_len(out, len);
        return elements.try_for_each(|element| pack_value(element, depth, out));
    }
    _ = encode::write_map_len(out, len);
    table
        .entries()
        .try_for_each(|(key, value)| pack_value(key, depth, out).and_then(|()| pack_value(value, depth, out)))
}

/// Gives the next offset, which is -1 at the end, and up to `limit` values. With neither a limit nor an offset it gives
/// all the values, and nothing before them.
fn unpack(frame: &Frame, limit: i64, offset: i64) -> Result<usize> {
    let text = frame.string_at(1)?.bytes();
    let (Ok(most), Ok(start)) = (usize::try_from(limit), usize::try_from(offset)) else {
        return Err(frame.error(format!("Invalid request to unpack with offset of {offset} and limit of {limit}.")));
    };
    let beyond = || frame.error(format!("Start offset {start} greater than input length {}.", text.len()));
    let mut unpacker = Unpacker { frame, rest: text.get(start..).ok_or_else(beyond)?, lists: Lists::default() };
    let is_whole = (most, start) == (0, 0);
    frame.truncate(usize::from(!is_whole));
    while !unpacker.rest.is_empty() && (is_whole || frame.count() <= most) {
        frame.push(unpacker.value(0)?)?;
    }
    if !is_whole {
        let next = if unpacker.rest.is_empty() { -1.0 } else { (text.len() - unpacker.rest.len()) as f64 };
        frame.replace(1, Value::Number(next));
    }
    Ok(frame.count())
}

struct Unpacker<'a> {
    frame: &'a Frame,
    rest: &'a [u8],
    lists: Lists<'a>,
}

impl<'a> Unpacker<'a> {
    #[inline]
    fn take(&mut self, len: usize) -> Result<&'a [u8]> {
        self.rest.split_off(..len).ok_or_else(|| self.frame.error("Missing bytes in input."))
    }

    #[inline]
    fn take_array<const N: usize>(&mut self) -> Result<[u8; N]> {
        self.take(N).map(|bytes| bytes.try_into().expect("it took that many bytes"))
    }

    #[inline]
    fn take_len<const N: usize>(&mut self) -> Result<usize> {
        Ok(self.take_array::<N>()?.into_iter().fold(0, |len, byte| len << 8 | usize::from(byte)))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn value(&mut self, depth: usize) -> Result<Value<'a>> {
        use Marker::*;
        self.frame.poll()?;
        Ok(Value::Number(match Marker::from_u8(self.take(1)?[0]) {
            Null => return Ok(Value::Nil),
            True => return Ok(Value::Boolean(true)),
            False => return Ok(Value::Boolean(false)),
            FixPos(number) => number.into(),
            FixNeg(number) => number.into(),
            U8 => u8::from_be_bytes(self.take_array()?).into(),
            U16 => u16::from_be_bytes(self.take_array()?).into(),
            U32 => u32::from_be_bytes(self.take_array()?).into(),
            I8 => i8::from_be_bytes(self.take_array()?).into(),
            I16 => i16::from_be_bytes(self.take_array()?).into(),
            I32 => i32::from_be_bytes(self.take_array()?).into(),
            // Redis reads both as signed.
            I64 | U64 => i64::from_be_bytes(self.take_array()?) as f64,
            F32 => f32::from_be_bytes(self.take_array()?).into(),
            F64 => f64::from_be_bytes(self.take_array()?),
            FixStr(len) => return self.string(len.into()),
            Str8 => return self.take_len::<1>().and_then(|len| self.string(len)),
            Str16 => return self.take_len::<2>().and_then(|len| self.string(len)),
            Str32 => return self.take_len::<4>().and_then(|len| self.string(len)),
            FixArray(len) => return self.array(len.into(), depth).map(Value::Table),
            Array16 => return self.take_len::<2>().and_then(|len| self.array(len, depth)).map(Value::Table),
            Array32 => return self.take_len::<4>().and_then(|len| self.array(len, depth)).map(Value::Table),
            FixMap(len) => return self.map(len.into(), depth).map(Value::Table),
            Map16 => return self.take_len::<2>().and_then(|len| self.map(len, depth)).map(Value::Table),
            Map32 => return self.take_len::<4>().and_then(|len| self.map(len, depth)).map(Value::Table),
            _ => return Err(self.frame.error("Bad data format in input.")),
        }))
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    fn string(&mut self, len: usize) -> Result<Value<'a>> {
        self.frame.string(self.take(len)?).map(Value::String)
    }

    fn deeper(&self, depth: usize) -> Result<usize> {
        if depth < MAX_DEPTH { Ok(depth + 1) } else { Err(self.frame.error("Found too many nested data structures")) }
    }

    /// Neither this nor a map takes memory ahead of its entries, since `len` may be a lie.
    fn array(&mut self, len: usize, depth: usize) -> Result<Table<'a>> {
        let (start, depth) = (self.lists.open(), self.deeper(depth)?);
        for _ in 0..len {
            let element = self.value(depth)?;
            self.lists.push(self.frame, element)?;
        }
        self.lists.close(self.frame, start)
    }

    fn map(&mut self, len: usize, depth: usize) -> Result<Table<'a>> {
        let (table, depth) = (self.frame.table(0, 0)?, self.deeper(depth)?);
        (0..len).try_for_each(|_| self.frame.set(table, self.value(depth)?, self.value(depth)?))?;
        Ok(table)
    }
}
