//! The `bit` library: operations on 32-bit integers, which Lua 5.1 lacks.

use crate::sys::lua::{Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("tobit", |frame| answer(frame, bits_at(frame, 1)?)),
    ("bnot", |frame| answer(frame, !bits_at(frame, 1)?)),
    ("bswap", |frame| answer(frame, bits_at(frame, 1)?.swap_bytes())),
    ("band", |frame| fold(frame, |a, b| a & b)),
    ("bor", |frame| fold(frame, |a, b| a | b)),
    ("bxor", |frame| fold(frame, |a, b| a ^ b)),
    ("lshift", |frame| shift(frame, |bits, by| bits << by)),
    ("rshift", |frame| shift(frame, |bits, by| (bits as u32 >> by) as i32)),
    ("arshift", |frame| shift(frame, |bits, by| bits >> by)),
    ("rol", |frame| shift(frame, i32::rotate_left)),
    ("ror", |frame| shift(frame, i32::rotate_right)),
    ("tohex", tohex),
];

/// Adding this rounds a number to an integer, and leaves that in the low bits of the sum.
const ROUNDING_BIAS: f64 = (3_u64 << 51) as f64;

#[cfg_attr(not(debug_assertions), inline(always))]
fn bits_at(frame: &Frame, position: usize) -> Result<i32> {
    frame.number_at(position).map(|number| (number + ROUNDING_BIAS).to_bits() as i32)
}

#[inline]
fn answer(frame: &Frame, bits: i32) -> Result<usize> {
    frame.answer(Value::Number(bits.into()))
}

fn fold(frame: &Frame, apply: impl Fn(i32, i32) -> i32) -> Result<usize> {
    let mut bits = bits_at(frame, 1)?;
    for position in (2..frame.count() + 1).rev() {
        bits = apply(bits, bits_at(frame, position)?);
    }
    answer(frame, bits)
}

fn shift(frame: &Frame, apply: impl Fn(i32, u32) -> i32) -> Result<usize> {
    answer(frame, apply(bits_at(frame, 1)?, bits_at(frame, 2)? as u32 % 32))
}

/// A negative width asks for capitals.
fn tohex(frame: &mut Frame) -> Result<usize> {
    let (bits, width) = (bits_at(frame, 1)? as u32, if frame.get(2).is_nil() { 8 } else { bits_at(frame, 2)? });
    let alphabet = if width < 0 { b"0123456789ABCDEF" } else { b"0123456789abcdef" };
    let digits: [u8; 8] = std::array::from_fn(|at| alphabet[(bits >> (28 - 4 * at) & 15) as usize]);
    frame.answer(Value::String(frame.string(&digits[8 - width.unsigned_abs().min(8) as usize..])?))
}
