//! `struct`: numbers and strings in C's layouts, with the sizes and byte order of a 64-bit little-endian machine.

use memchr::memchr;

use super::numeral;
use super::text::{self, Text};
use crate::sys::lua::{Exit, Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[("pack", pack), ("size", size), ("unpack", unpack)];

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
    frame: &'a Frame,
    is_big_endian: bool,
    alignment: usize,
}

impl<'a> Format<'a> {
    fn new(text: &'a [u8], frame: &'a Frame) -> Self {
        Self { rest: text, frame, is_big_endian: false, alignment: 1 }
    }

    fn number_or(&mut self, default: usize) -> Result<usize> {
        let len = self.rest.iter().take_while(|byte| byte.is_ascii_digit()).count();
        let Some(digits @ [_, ..]) = self.rest.split_off(..len) else { return Ok(default) };
        let number =
            digits.iter().try_fold(0_i32, |sum, digit| sum.checked_mul(10)?.checked_add((digit - b'0').into()));
        number.map(|number| number as usize).ok_or_else(|| self.frame.error("integral size overflow"))
    }

    /// The next field, which follows `offset` bytes. Like a string in C, the format ends at a zero.
    #[inline]
    fn next(&mut self, offset: usize) -> Result<Option<Field>> {
        self.frame.poll()?;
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
                    return Err(self.frame.error(reason));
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
                    return Err(self.frame.error(format!("alignment {} is not a power of 2", self.alignment)));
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
    fn write(&self, bits: u64, size: usize, out: &mut Text) -> Result<()> {
        let mut bytes = [0; MAX_INTEGER_BYTES];
        if self.is_big_endian {
            bytes[MAX_INTEGER_BYTES - 8..].copy_from_slice(&bits.to_be_bytes());
            out.append(&bytes[MAX_INTEGER_BYTES - size..])
        } else {
            bytes[..8].copy_from_slice(&bits.to_le_bytes());
            out.append(&bytes[..size])
        }
    }

    /// The field's low 64 bits.
    fn read(&self, bytes: &[u8]) -> u64 {
        let push = |bits: u64, byte: &u8| bits << 8 | u64::from(*byte);
        if self.is_big_endian { bytes.iter().fold(0, push) } else { bytes.iter().rfold(0, push) }
    }
}

fn unknown(frame: &Frame, letter: u8) -> Exit {
    frame.bad_argument(1, format_args!("invalid format option '{}'", letter.escape_ascii()))
}

fn pack(frame: &mut Frame) -> Result<usize> {
    // Redis names a missing value as nil.
    frame.push(Value::Nil)?;
    let (mut format, mut position) = (Format::new(frame.string_at(1)?.bytes(), frame), 1);
    text::answer(frame, |out| {
        while let Some(Field { kind, size, gap }) = format.next(out.len())? {
            (0..gap).for_each(|_| out.push(0));
            position += usize::from(!matches!(kind, Kind::Padding | Kind::Setting));
            match kind {
                Kind::Signed | Kind::Unsigned => {
                    let number = frame.number_at(position)?;
                    format.write(if number < 0.0 { number as i64 as u64 } else { number as u64 }, size, out)?;
                }
                Kind::Float => format.write((frame.number_at(position)? as f32).to_bits().into(), size, out)?,
                Kind::Double => format.write(frame.number_at(position)?.to_bits(), size, out)?,
                Kind::Padding => out.push(0),
                Kind::Bytes | Kind::ZeroTerminated => {
                    let whole = frame.string_at(position)?.bytes();
                    let bytes = if size == 0 { Some(whole) } else { whole.get(..size) };
                    out.append(bytes.ok_or_else(|| frame.bad_argument(position, "string too short"))?)?;
                    if kind == Kind::ZeroTerminated {
                        out.push(0);
                    }
                }
                Kind::Setting => {}
                Kind::Unknown(letter) => return Err(unknown(frame, letter)),
            }
        }
        Ok(())
    })
}

/// Gives the values, and then the position of the first byte after them.
fn unpack(frame: &mut Frame) -> Result<usize> {
    let (mut format, data) = (Format::new(frame.string_at(1)?.bytes(), frame), frame.string_at(2)?.bytes());
    let position = usize::try_from(frame.integer_or(3, 1)?).ok().and_then(|position| position.checked_sub(1));
    let mut offset = position.ok_or_else(|| frame.bad_argument(3, "offset must be 1 or greater"))?;
    let too_short = || frame.bad_argument(2, "data string too short");
    frame.truncate(0);
    while let Some(Field { kind, mut size, gap }) = format.next(offset)? {
        offset += gap;
        let rest = data.get(offset..).ok_or_else(too_short)?;
        if kind == Kind::Bytes && size == 0 {
            let len = numeral::coerce(frame.last()).ok_or_else(|| frame.error("format 'c0' needs a previous size"))?;
            size = if len > -1.0 { len as usize } else { usize::MAX };
            frame.truncate(frame.count() - 1);
        } else if kind == Kind::ZeroTerminated {
            size = memchr(0, rest).ok_or_else(|| frame.error("unfinished string in data"))? + 1;
        }
        let bytes = rest.get(..size).ok_or_else(too_short)?;
        offset += size;
        frame.push(match kind {
            Kind::Signed => {
                let unused_bits = 64 - 8 * size.clamp(1, 8);
                Value::Number(((format.read(bytes) as i64) << unused_bits >> unused_bits) as f64)
            }
            Kind::Unsigned => Value::Number(format.read(bytes) as f64),
            Kind::Float => Value::Number(f32::from_bits(format.read(bytes) as u32).into()),
            Kind::Double => Value::Number(f64::from_bits(format.read(bytes))),
            Kind::Bytes => Value::String(frame.string(bytes)?),
            Kind::ZeroTerminated => Value::String(frame.string(&bytes[..size - 1])?),
            Kind::Padding | Kind::Setting => continue,
            Kind::Unknown(letter) => return Err(unknown(frame, letter)),
        })?;
    }
    frame.push(Value::Number(offset as f64 + 1.0))?;
    Ok(frame.count())
}

fn size(frame: &mut Frame) -> Result<usize> {
    let (mut format, mut total) = (Format::new(frame.string_at(1)?.bytes(), frame), 0);
    while let Some(Field { kind, size, gap }) = format.next(total)? {
        match kind {
            Kind::ZeroTerminated => return Err(frame.bad_argument(1, "option 's' has no fixed size")),
            Kind::Bytes if size == 0 => return Err(frame.bad_argument(1, "option 'c0' has no fixed size")),
            // Here alone, Redis passes over a letter or digit that it does not know.
            Kind::Unknown(letter) if !letter.is_ascii_alphanumeric() => return Err(unknown(frame, letter)),
            _ => total += gap + size,
        }
    }
    frame.answer(Value::Number(total as f64))
}
