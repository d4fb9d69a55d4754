//! The `string` functions that take no pattern or format.

use super::text;
use crate::sys::lua::{Exit, Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("byte", byte),
    ("char", from_codes),
    ("len", |frame| frame.answer(Value::Number(frame.string_at(1)?.len() as i64 as f64))),
    ("lower", |frame| transform(frame, <[u8]>::make_ascii_lowercase)),
    ("rep", rep),
    ("reverse", |frame| transform(frame, <[u8]>::reverse)),
    ("sub", sub),
    ("upper", |frame| transform(frame, <[u8]>::make_ascii_uppercase)),
];

/// Lua counts from 1, or from the back if a position is negative. This gives 0 for one that is before the start.
#[inline]
pub fn from_start(position: i64, text: &[u8]) -> usize {
    if position < 0 { (text.len() + 1).saturating_add_signed(position as isize) } else { position as usize }
}

#[inline]
fn slice(text: &[u8], first: i64, last: i64) -> &[u8] {
    text.get(from_start(first, text).saturating_sub(1)..from_start(last, text).min(text.len())).unwrap_or_default()
}

fn sub(frame: &mut Frame) -> Result<usize> {
    let part = slice(frame.string_at(1)?.bytes(), frame.integer_at(2)?, frame.integer_or(3, -1)?);
    frame.answer(Value::String(frame.string(part)?))
}

fn byte(frame: &mut Frame) -> Result<usize> {
    let (text, first) = (frame.string_at(1)?.bytes(), frame.integer_or(2, 1)?);
    let part = slice(text, first, frame.integer_or(3, first)?);
    if part.len() > 1 && !frame.reserve(part.len()) {
        return Err(Exit::Fallback);
    }
    part.iter().try_for_each(|&byte| frame.push(Value::Number(byte.into()))).map(|()| part.len())
}

fn from_codes(frame: &mut Frame) -> Result<usize> {
    text::answer(frame, |out| {
        for position in 1..frame.count() + 1 {
            out.push(frame.integer_at(position)?.try_into().map_err(|_| Exit::Fallback)?);
        }
        Ok(())
    })
}

fn transform(frame: &Frame, change: impl Fn(&mut [u8])) -> Result<usize> {
    let text = frame.string_at(1)?;
    text::answer(frame, |out| out.append(&text).map(|()| change(out.bytes_mut())))
}

fn rep(frame: &mut Frame) -> Result<usize> {
    let text = frame.string_at(1)?;
    let len = text.len().saturating_mul(frame.integer_at(2)?.max(0) as usize);
    text::answer(frame, |out| if len == 0 { Ok(()) } else { out.append(&text).and_then(|()| out.repeat_to(len)) })
}
