//! `string.format`, for the usual conversions.

use std::io::Write;

use super::numeral::{self, Numeral, PRECISION};
use super::text::{self, Text};
use crate::sys::lua::{Exit, Frame, Result, Value};

/// What follows a `%`.
struct Conversion {
    /// `-` to pad on the right, `0` to pad with zeros, or else a space.
    flag: u8,
    width: usize,
    precision: Option<usize>,
    letter: u8,
}

impl Conversion {
    fn take(rest: &mut &[u8]) -> Option<Self> {
        fn take_one(rest: &mut &[u8], wanted: impl Fn(u8) -> bool) -> Option<u8> {
            rest.first().copied().filter(|&byte| wanted(byte)).inspect(|_| *rest = &rest[1..])
        }
        fn number(rest: &mut &[u8]) -> usize {
            let digits = (0..2).map_while(|_| take_one(rest, |byte| byte.is_ascii_digit()));
            digits.fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
        }
        let flag = take_one(rest, |byte| matches!(byte, b'-' | b'0')).unwrap_or(b' ');
        let width = (!rest.starts_with(b"0")).then(|| number(rest))?;
        let precision = take_one(rest, |byte| byte == b'.').map(|_| number(rest));
        Some(Self { flag, width, precision, letter: *rest.split_off_first()? })
    }

    fn numeral(&self, number: f64) -> Option<Numeral> {
        let mut numeral = Numeral::new();
        match (self.letter, self.precision) {
            _ if !number.is_finite() => return None,
            (b'f', decimals) => return numeral::fixed(number, decimals.unwrap_or(6)),
            (b'e', None | Some(0..PRECISION)) => return Some(numeral::scientific(number, self.precision.unwrap_or(6))),
            (b'g', None | Some(1..=PRECISION)) => return Some(numeral::general(number, self.precision.unwrap_or(6))),
            _ if number.abs() >= 2_f64.powi(63) => return None,
            (b'd' | b'i', None) => numeral.write_all(itoa::Buffer::new().format(number as i64).as_bytes()),
            (b'x', None) if number >= 0.0 => write!(numeral, "{:x}", number as i64),
            (b'X', None) if number >= 0.0 => write!(numeral, "{:X}", number as i64),
            _ => return None,
        }
        .ok()?;
        Some(numeral)
    }

    fn pad(&self, bytes: &[u8], out: &mut Text) -> Result<()> {
        let padding = self.width.saturating_sub(bytes.len());
        // Where the padding goes.
        let (before, after) = bytes.split_at(match self.flag {
            b'-' => bytes.len(),
            b'0' => bytes.starts_with(b"-").into(),
            _ => 0,
        });
        out.append(before)?;
        (0..padding).for_each(|_| out.push(if self.flag == b'0' { b'0' } else { b' ' }));
        out.append(after)
    }

    fn write(&self, argument: Value, out: &mut Text) -> Result<()> {
        match (self.letter, argument) {
            (b'q', Value::String(text)) => quote(&text, out),
            (b's', _) if self.flag == b'0' || self.precision.is_some() => Err(Exit::Fallback),
            // Lua passes a string of under 100 bytes through C, where a zero ends it.
            (b's', Value::String(text)) if text.len() >= 100 || !text.contains(&0) => self.pad(&text, out),
            (b's', Value::Number(number)) => self.pad(&numeral::format(number), out),
            _ => {
                self.pad(&numeral::coerce(argument).and_then(|number| self.numeral(number)).ok_or(Exit::Fallback)?, out)
            }
        }
    }
}

/// As a string in Lua's source.
fn quote(text: &[u8], out: &mut Text) -> Result<()> {
    out.push(b'"');
    for piece in text.split_inclusive(|byte| matches!(byte, b'"' | b'\\' | b'\n' | b'\r' | 0)) {
        let (last, plain) = piece.split_last().expect("a piece is not empty");
        out.append(plain)?;
        match *last {
            b'"' | b'\\' | b'\n' => out.append(&[b'\\', *last])?,
            b'\r' => out.append(b"\\r")?,
            0 => out.append(b"\\000")?,
            plain => out.push(plain),
        }
    }
    out.append(b"\"")
}

pub fn format(frame: &mut Frame) -> Result<usize> {
    let (mut rest, mut position) = (frame.string_at(1)?.bytes(), 1);
    text::answer(frame, |out| {
        while let Some(at) = rest.iter().position(|&byte| byte == b'%') {
            out.append(&rest[..at])?;
            rest = &rest[at + 1..];
            if let [b'%', after @ ..] = rest {
                out.push(b'%');
                rest = after;
            } else {
                position += 1;
                Conversion::take(&mut rest).ok_or(Exit::Fallback)?.write(frame.get(position), out)?;
            }
        }
        out.append(rest)
    })
}
