//! `struct`: numbers and strings in C's layouts, with the sizes and byte order of a 64-bit little-endian machine.

use memchr::memchr;
use mlua::{Error, Lua, LuaString, Result, Table, Value};

use super::arguments::{Arguments, Results};
use super::limits::Limits;
use super::sandbox::Shared;

const MAX_INTEGER_BYTES: usize = 32;
/// What `!` asks for without a number.
const NATURAL_ALIGNMENT: usize = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    Signed,
    Unsigned,
    Float,
    Double,
    Padding,
    /// With a size of 0, a whole string when packing, and as long as the value before it says when unpacking.
    Bytes,
    ZeroTerminated,
    /// A change of byte order or alignment, or a space.
    Setting,
    Unknown(u8),
}

struct Field {
    kind: Kind,
    size: usize,
    /// The bytes that go before it, for alignment.
    gap: usize,
}

struct Format<'a> {
    rest: &'a [u8],
    limits: &'a Limits,
    is_big_endian: bool,
    alignment: usize,
}

impl<'a> Format<'a> {
    fn new(text: &'a [u8], limits: &'a Limits) -> Self {
        Self { rest: text, limits, is_big_endian: false, alignment: 1 }
    }

    fn number_or(&mut self, default: usize) -> Result<usize> {
        let len = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        self.limits.spend(len)?;
        let Some(digits @ [_, ..]) = self.rest.split_off(..len) else { return Ok(default) };
        let number =
            digits.iter().try_fold(0_i32, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()));
        number.map(|number| number as usize).ok_or_else(|| Error::runtime("integral size overflow"))
    }

    /// The next field, which follows `offset` bytes. Like a string in C, the format ends at a zero.
    fn next(&mut self, offset: usize) -> Result<Option<Field>> {
        self.limits.spend_on_value()?;
        let Some(&letter @ 1..) = self.rest.split_off_first() else { return Ok(None) };
        let integer = if letter.is_ascii_lowercase() { Kind::Signed } else { Kind::Unsigned };
        let (kind, size) = match letter {
            b'b' | b'B' => (integer, 1),
            b'h' | b'H' => (integer, 2),
            b'l' | b'L' | b'T' => (integer, 8),
            b'i' | b'I' => match self.number_or(4)? {
                size @ ..=MAX_INTEGER_BYTES => (integer, size),
                size => {
                    let reason = format!("integral size {size} is larger than limit of {MAX_INTEGER_BYTES}");
                    return Err(Error::runtime(reason));
                }
            },
            b'f' => (Kind::Float, 4),
            b'd' => (Kind::Double, 8),
            b'x' => (Kind::Padding, 1),
            b'c' => (Kind::Bytes, self.number_or(1)?),
            b's' => (Kind::ZeroTerminated, 0),
            b' ' => (Kind::Setting, 0),
            b'<' | b'>' => {
                self.is_big_endian = letter == b'>';
                (Kind::Setting, 0)
            }
            b'!' => {
                self.alignment = self.number_or(NATURAL_ALIGNMENT)?;
                if !self.alignment.is_power_of_two() {
                    return Err(Error::runtime(format!("alignment {} is not a power of 2", self.alignment)));
                }
                (Kind::Setting, 0)
            }
            _ => (Kind::Unknown(letter), 0),
        };
        // Masks serve even for a size that is no power of two, so that the layout is Redis's.
        let unit = if kind == Kind::Bytes { 1 } else { size.clamp(1, self.alignment) };
        Ok(Some(Field { kind, size, gap: (unit - (offset & (unit - 1))) & (unit - 1) }))
    }

    /// A field of more than eight bytes is filled up with zeros.
    fn write(&self, bits: u64, size: usize, out: &mut Vec<u8>) {
        let start = out.len();
        out.extend(bits.to_le_bytes());
        out.resize(start + size, 0);
        if self.is_big_endian {
            out[start..].reverse();
        }
    }

    /// The field's low 64 bits.
    fn read(&self, bytes: &[u8]) -> u64 {
        let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) }
    }
}

fn unknown(arguments: &Arguments, letter: u8) -> Error {
    arguments.bad(1, format_args!("invalid format option '{}'", letter.escape_ascii()))
}

pub fn pack(lua: &Lua, shared: &Shared, values: Table) -> Result<LuaString> {
    let arguments = Arguments { lua, function: "pack", values };
    let text = arguments.string(1)?.as_bytes();
    let (mut format, mut out, mut place) = (Format::new(&text, &shared.limits), Vec::new(), 1);
    while let Some(Field { kind, size, gap }) = format.next(out.len())? {
        out.resize(out.len() + gap, 0);
        place += usize::from(!matches!(kind, Kind::Padding | Kind::Setting));
        match kind {
            Kind::Signed | Kind::Unsigned => {
                let number = arguments.number(place)?;
                format.write(if number < 0.0 { number as i64 as u64 } else { number as u64 }, size, &mut out);
            }
            Kind::Float => format.write((arguments.number(place)? as f32).to_bits().into(), size, &mut out),
            Kind::Double => format.write(arguments.number(place)?.to_bits(), size, &mut out),
            Kind::Padding => out.push(0),
            Kind::Bytes | Kind::ZeroTerminated => {
                let whole = arguments.string(place)?.as_bytes();
                let bytes = if size == 0 { Some(&*whole) } else { whole.get(..size) };
                let bytes = bytes.ok_or_else(|| arguments.bad(place, "string too short"))?;
                shared.limits.spend_on_text(out.len() + bytes.len())?;
                shared.limits.spend(bytes.len())?;
                out.extend_from_slice(bytes);
                out.extend((kind == Kind::ZeroTerminated).then_some(0));
            }
            Kind::Setting => {}
            Kind::Unknown(letter) => return Err(unknown(&arguments, letter)),
        }
        shared.limits.spend_on_text(out.len())?;
    }
    lua.create_string(out)
}

/// Gives the values, and then the position of the first byte after them.
pub fn unpack(lua: &Lua, shared: &Shared, values: Table) -> Result<Results> {
    let arguments = Arguments { lua, function: "unpack", values };
    let (text, data) = (arguments.string(1)?.as_bytes(), arguments.string(2)?.as_bytes());
    let position = usize::try_from(arguments.integer_or(3, 1)?).ok().and_then(|position| position.checked_sub(1));
    let mut offset = position.ok_or_else(|| arguments.bad(3, "offset must be 1 or greater"))?;
    let (mut format, results, mut count) = (Format::new(&text, &shared.limits), lua.create_table()?, 0);
    let too_short = || arguments.bad(2, "data string too short");
    while let Some(Field { kind, mut size, gap }) = format.next(offset)? {
        offset += gap;
        let rest = data.get(offset..).ok_or_else(too_short)?;
        if kind == Kind::Bytes && size == 0 {
            let len = lua.coerce_number(results.raw_get(count)?)?;
            let len = len.ok_or_else(|| Error::runtime("format 'c0' needs a previous size"))?;
            (size, count) = (if len > -1.0 { len as usize } else { usize::MAX }, count - 1);
        } else if kind == Kind::ZeroTerminated {
            size = memchr(0, rest).ok_or_else(|| Error::runtime("unfinished string in data"))? + 1;
        }
        let bytes = rest.get(..size).ok_or_else(too_short)?;
        shared.limits.spend(size)?;
        offset += size;
        let value = match kind {
            Kind::Signed => {
                let unused_bits = 64 - 8 * size.clamp(1, 8);
                Value::Number(((format.read(bytes) as i64) << unused_bits >> unused_bits) as f64)
            }
            Kind::Unsigned => Value::Number(format.read(bytes) as f64),
            Kind::Float => Value::Number(f32::from_bits(format.read(bytes) as u32).into()),
            Kind::Double => Value::Number(f64::from_bits(format.read(bytes))),
            Kind::Bytes => Value::String(lua.create_string(bytes)?),
            Kind::ZeroTerminated => Value::String(lua.create_string(&bytes[..size - 1])?),
            Kind::Padding | Kind::Setting => continue,
            Kind::Unknown(letter) => return Err(unknown(&arguments, letter)),
        };
        count += 1;
        results.raw_set(count, value)?;
    }
    results.raw_set(count + 1, offset as f64 + 1.0)?;
    Ok((results, count + 1))
}

pub fn size(lua: &Lua, shared: &Shared, values: Table) -> Result<f64> {
    let arguments = Arguments { lua, function: "size", values };
    let text = arguments.string(1)?.as_bytes();
    let (mut format, mut total) = (Format::new(&text, &shared.limits), 0);
    while let Some(Field { kind, size, gap }) = format.next(total)? {
        match kind {
            Kind::ZeroTerminated => return Err(arguments.bad(1, "option 's' has no fixed size")),
            Kind::Bytes if size == 0 => return Err(arguments.bad(1, "option 'c0' has no fixed size")),
            // Here alone, Redis passes over a letter or digit that it does not know.
            Kind::Unknown(letter) if !letter.is_ascii_alphanumeric() => return Err(unknown(&arguments, letter)),
            _ => total += gap + size,
        }
    }
    Ok(total as f64)
}
