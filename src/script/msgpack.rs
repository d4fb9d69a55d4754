//! `cmsgpack`: Lua's values in MessagePack.
//!
//! It knows the types that Redis's library knows, so binary strings and extensions are bad data.

use mlua::{Error, Lua, LuaString, Result, Table, Value};
use rmp::Marker;
use rmp::encode::{self, ByteBuf};

use super::arguments::{Arguments, Results};
use super::limits::{Limits, MAX_DEPTH};
use super::sandbox::Shared;

/// A table within this many others is packed as nil, which is how one that holds itself ends.
const PACKED_DEPTH: usize = 16;

pub fn pack(lua: &Lua, shared: &Shared, (values, count): (Table, usize)) -> Result<LuaString> {
    let arguments = Arguments { lua, function: "pack", values };
    if count == 0 {
        return Err(arguments.bad(0, "MessagePack pack needs input."));
    }
    let mut packer = Packer { limits: &shared.limits, out: ByteBuf::new() };
    (1..=count).try_for_each(|place| packer.value(arguments.values.raw_get(place)?, 0))?;
    lua.create_string(packer.out.as_slice())
}

struct Packer<'a> {
    limits: &'a Limits,
    /// Writing to it cannot fail.
    out: ByteBuf,
}

impl Packer<'_> {
    fn value(&mut self, value: Value, depth: usize) -> Result<()> {
        let out = &mut self.out;
        match value {
            Value::Boolean(truth) => _ = encode::write_bool(out, truth),
            Value::Integer(whole) => self.number(whole as f64),
            Value::Number(number) => self.number(number),
            Value::String(text) => {
                let text = text.as_bytes();
                self.limits.spend_on_text(out.as_slice().len() + text.len())?;
                self.limits.spend(text.len())?;
                _ = encode::write_str_len(out, text.len() as u32);
                out.as_mut_vec().extend_from_slice(&text);
            }
            Value::Table(table) if depth < PACKED_DEPTH => self.table(&table, depth + 1)?,
            _ => _ = encode::write_nil(out),
        }
        self.limits.spend_on_text(self.out.as_slice().len())
    }

    /// In the shortest form that keeps its value.
    fn number(&mut self, number: f64) {
        match number as i64 {
            whole if whole as f64 == number && whole < i64::MAX => _ = encode::write_sint(&mut self.out, whole),
            _ if f64::from(number as f32) == number => _ = encode::write_f32(&mut self.out, number as f32),
            _ => _ = encode::write_f64(&mut self.out, number),
        }
    }

    /// It is an array if its keys are 1 to some number, or if it has none.
    fn table(&mut self, table: &Table, depth: usize) -> Result<()> {
        let (mut entries, mut last_index) = (0, Some(0));
        table.for_each(|key: Value, _: Value| {
            entries += 1;
            last_index = last_index.zip(key.as_u32().filter(|&index| index > 0)).map(|(last, index)| index.max(last));
            self.limits.spend_on_value()
        })?;
        if last_index == Some(entries) {
            _ = encode::write_array_len(&mut self.out, entries);
            (1..=entries).try_for_each(|index| self.value(table.raw_get(index)?, depth))
        } else {
            _ = encode::write_map_len(&mut self.out, entries);
            table.for_each(|key, value| self.value(key, depth).and_then(|()| self.value(value, depth)))
        }
    }
}

pub fn unpack(lua: &Lua, shared: &Shared, values: Table) -> Result<Results> {
    unpack_part(&Arguments { lua, function: "unpack", values }, shared, 0, 0)
}

pub fn unpack_one(lua: &Lua, shared: &Shared, values: Table) -> Result<Results> {
    let arguments = Arguments { lua, function: "unpack_one", values };
    unpack_part(&arguments, shared, 1, arguments.integer_or(2, 0)?)
}

pub fn unpack_limit(lua: &Lua, shared: &Shared, values: Table) -> Result<Results> {
    let arguments = Arguments { lua, function: "unpack_limit", values };
    unpack_part(&arguments, shared, arguments.number(2)? as i64, arguments.integer_or(3, 0)?)
}

/// Gives the next offset, which is -1 at the end, and up to `limit` values. With neither a limit nor an offset it gives
/// all the values, and nothing before them.
fn unpack_part(arguments: &Arguments, shared: &Shared, limit: i64, offset: i64) -> Result<Results> {
    let (lua, text) = (arguments.lua, arguments.string(1)?);
    let text = &*text.as_bytes();
    let (Ok(most), Ok(start)) = (usize::try_from(limit), usize::try_from(offset)) else {
        return Err(Error::runtime(format!("Invalid request to unpack with offset of {offset} and limit of {limit}.")));
    };
    let beyond = || Error::runtime(format!("Start offset {start} greater than input length {}.", text.len()));
    let mut unpacker = Unpacker { lua, limits: &shared.limits, rest: text.get(start..).ok_or_else(beyond)? };
    let is_whole = (most, start) == (0, 0);
    let (results, mut count) = (lua.create_table()?, usize::from(!is_whole));
    while !unpacker.rest.is_empty() && (is_whole || count <= most) {
        count += 1;
        results.raw_set(count, unpacker.value(0)?)?;
    }
    if !is_whole {
        results.raw_set(1, if unpacker.rest.is_empty() { -1 } else { (text.len() - unpacker.rest.len()) as i64 })?;
    }
    Ok((results, count))
}

struct Unpacker<'a> {
    lua: &'a Lua,
    limits: &'a Limits,
    rest: &'a [u8],
}

fn cut_short<E>(_: E) -> Error {
    Error::runtime("Missing bytes in input.")
}

impl Unpacker<'_> {
    fn value(&mut self, depth: usize) -> Result<Value> {
        use Marker::*;
        use rmp::decode::{read_array_len, read_f32, read_f64, read_int, read_map_len, read_str_len, read_u64};

        self.limits.spend_on_value()?;
        let rest = &mut self.rest;
        // Each reader takes the marker too, so all that it can lack is bytes.
        Ok(match Marker::from_u8(*rest.first().ok_or(()).map_err(cut_short)?) {
            marker @ (Null | True | False) => {
                *rest = &rest[1..];
                if marker == Null { Value::Nil } else { Value::Boolean(marker == True) }
            }
            FixPos(_) | FixNeg(_) | U8 | U16 | U32 | I8 | I16 | I32 | I64 => {
                Value::Number(read_int::<i64, _>(rest).map_err(cut_short)? as f64)
            }
            // Redis reads it as signed.
            U64 => Value::Number(read_u64(rest).map_err(cut_short)? as i64 as f64),
            F32 => Value::Number(read_f32(rest).map_err(cut_short)?.into()),
            F64 => Value::Number(read_f64(rest).map_err(cut_short)?),
            FixStr(_) | Str8 | Str16 | Str32 => {
                let len = read_str_len(rest).map_err(cut_short)? as usize;
                let text = rest.split_off(..len).ok_or(()).map_err(cut_short)?;
                self.limits.spend(len)?;
                Value::String(self.lua.create_string(text)?)
            }
            FixArray(_) | Array16 | Array32 => {
                let len = read_array_len(rest).map_err(cut_short)?;
                self.table(len, depth, |_, index| Ok(Value::Number(index.into())))?
            }
            FixMap(_) | Map16 | Map32 => {
                let len = read_map_len(rest).map_err(cut_short)?;
                self.table(len, depth, |unpacker, _| unpacker.value(depth + 1))?
            }
            _ => return Err(Error::runtime("Bad data format in input.")),
        })
    }

    /// The table grows as its entries are read, since `len` may be a lie.
    fn table(&mut self, len: u32, depth: usize, key: impl Fn(&mut Self, u32) -> Result<Value>) -> Result<Value> {
        if depth == MAX_DEPTH {
            return Err(Error::runtime("Found too many nested data structures"));
        }
        let table = self.lua.create_table()?;
        for index in 1..=len {
            let (key, value) = (key(self, index)?, self.value(depth + 1)?);
            match key {
                Value::Nil => return Err(Error::runtime("table index is nil")),
                Value::Number(number) if number.is_nan() => return Err(Error::runtime("table index is NaN")),
                key => table.raw_set(key, value)?,
            }
        }
        Ok(Value::Table(table))
    }
}
