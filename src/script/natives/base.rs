//! Lua's base functions.

use super::numeral;
use crate::script::registry::Kept;
use crate::sys::lua::{Exit, Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("assert", |frame| if frame.get(1).is_truthy() { Ok(frame.count()) } else { Err(Exit::Fallback) }),
    ("collectgarbage", collectgarbage),
    ("next", next),
    ("pcall", pcall),
    ("rawequal", rawequal),
    ("rawget", rawget),
    ("rawset", rawset),
    ("select", select),
    ("tonumber", tonumber),
    ("tostring", tostring),
    ("type", type_name),
    ("unpack", unpack),
    ("xpcall", xpcall),
];

/// As in Redis, it gives a command's error as its line.
fn pcall(frame: &mut Frame) -> Result<usize> {
    if frame.count() == 0 {
        return Err(frame.bad_argument(1, "value expected"));
    }
    let has_succeeded = frame.try_call(1)?;
    if !has_succeeded {
        unwrap_error(frame);
    }
    prepend(frame, Value::Boolean(has_succeeded))
}

fn unwrap_error(frame: &Frame) {
    if let Value::Table(thrown) = frame.last()
        && let line = thrown.get(frame.kept(Kept::Err))
        && line.is_truthy()
    {
        frame.replace(frame.count(), line);
    }
}

/// Makes the results `first` and then all that is in the frame.
#[inline]
fn prepend(frame: &Frame, first: Value) -> Result<usize> {
    frame.push(Value::Nil)?;
    (1..frame.count()).rev().for_each(|position| frame.replace(position + 1, frame.get(position)));
    frame.replace(1, first);
    Ok(frame.count())
}

/// The handler is called after unwinding. Lua would call it even for the error that stops a script, with the hook off.
fn xpcall(frame: &mut Frame) -> Result<usize> {
    if frame.count() < 2 {
        return Err(frame.bad_argument(2, "value expected"));
    }
    frame.truncate(2);
    let (body, handler) = (frame.get(1), frame.get(2));
    frame.replace(1, handler);
    frame.replace(2, body);
    if frame.try_call(2)? {
        frame.replace(1, Value::Boolean(true));
        return Ok(frame.count());
    }
    if !frame.try_call(1)? {
        frame.replace(1, Value::String(frame.string(b"error in error handling")?));
    }
    frame.truncate(1);
    prepend(frame, Value::Boolean(false))
}

/// Lua's other options would outlast the script.
fn collectgarbage(frame: &mut Frame) -> Result<usize> {
    match frame.get(1) {
        Value::String(option) if *option == *b"count" => {
            frame.answer(Value::Number(frame.used_bytes() as f64 / 1024.0))
        }
        Value::String(option) if !matches!(&*option, b"collect" | b"step") => {
            Err(frame.error("collectgarbage takes only collect, count and step"))
        }
        _ => {
            frame.truncate(1);
            Err(Exit::Fallback)
        }
    }
}

fn select(frame: &mut Frame) -> Result<usize> {
    let count = frame.count();
    match frame.get(1) {
        Value::String(mark) if mark.starts_with(b"#") => frame.answer(Value::Number(count as f64 - 1.0)),
        Value::Number(first) if first >= 1.0 => Ok(count.saturating_sub(first as usize)),
        _ => Err(Exit::Fallback),
    }
}

fn rawequal(frame: &mut Frame) -> Result<usize> {
    if frame.count() < 2 { Err(Exit::Fallback) } else { frame.answer(Value::Boolean(frame.get(1) == frame.get(2))) }
}

fn rawget(frame: &mut Frame) -> Result<usize> {
    if frame.count() < 2 { Err(Exit::Fallback) } else { frame.answer(frame.table_at(1)?.get(frame.get(2))) }
}

fn rawset(frame: &mut Frame) -> Result<usize> {
    let table = frame.writable_table_at(1)?;
    if frame.count() < 3 {
        return Err(Exit::Fallback);
    }
    frame.set(table, frame.get(2), frame.get(3))?;
    frame.answer(Value::Table(table))
}

fn tonumber(frame: &mut Frame) -> Result<usize> {
    frame.answer(match (frame.get(1), frame.get(2)) {
        (value, Value::Nil) if frame.count() > 0 => numeral::coerce(value).map_or(Value::Nil, Value::Number),
        // Twelve digits of any base fit in 63 bits.
        (Value::String(digits), Value::Number(base @ 2.0..=36.0)) if (1..=12).contains(&digits.len()) => {
            let base = base as u32;
            let add = |sum: i64, &digit| Some(sum * i64::from(base) + i64::from(char::from(digit).to_digit(base)?));
            Value::Number(digits.iter().try_fold(0, add).ok_or(Exit::Fallback)? as f64)
        }
        _ => return Err(Exit::Fallback),
    })
}

fn tostring(frame: &mut Frame) -> Result<usize> {
    match frame.get(1) {
        Value::Number(number) => frame.answer(Value::String(frame.string(&numeral::format(number))?)),
        text @ Value::String(_) => frame.answer(text),
        Value::Boolean(truth) => frame.answer(Value::String(frame.string(if truth { b"true" } else { b"false" })?)),
        Value::Nil if frame.count() > 0 => frame.answer(Value::String(frame.string(b"nil")?)),
        _ => Err(Exit::Fallback),
    }
}

fn type_name(frame: &mut Frame) -> Result<usize> {
    frame.answer(match frame.get(1) {
        Value::Number(_) => frame.kept(Kept::Number),
        Value::String(_) => frame.kept(Kept::String),
        Value::Table(_) => frame.kept(Kept::Table),
        _ if frame.count() == 0 => return Err(Exit::Fallback),
        other => Value::String(frame.string(other.type_name().as_bytes())?),
    })
}

/// Lua's own overflows when it counts the values between ends that are far apart (CVE-2025-46817).
fn unpack(frame: &mut Frame) -> Result<usize> {
    let table = frame.table_at(1)?;
    let (first, last) =
        (frame.integer_or(2, 1)?, if frame.get(3).is_nil() { table.length() } else { frame.integer_at(3)? });
    let count = if first > last { 0 } else { last.abs_diff(first).saturating_add(1) as usize };
    if !frame.reserve(count) {
        return Err(frame.error("too many results to unpack"));
    }
    (0..count as i64).try_for_each(|offset| frame.push(table.at(first + offset))).map(|()| count)
}

/// Replaces `ipairs` and `pairs`. Each keeps the iterator that it gives as its upvalue.
pub fn install_iterators(frame: &Frame) -> Result<()> {
    let name = |text: &[u8]| frame.string(text).map(Value::String);
    let ipairs = frame
        .function(|frame| iterate(frame, Value::Number(0.0)), [Value::Function(frame.function(next_element, [])?)])?;
    let pairs = frame.function(|frame| iterate(frame, Value::Nil), [frame.globals().get(name(b"next")?)])?;
    frame.set(frame.globals(), name(b"ipairs")?, Value::Function(ipairs))?;
    frame.set(frame.globals(), name(b"pairs")?, Value::Function(pairs))
}

#[inline]
fn iterate(frame: &Frame, start: Value) -> Result<usize> {
    let table = frame.table_at(1)?;
    [frame.upvalue(1), Value::Table(table), start].into_iter().try_for_each(|value| frame.push(value)).map(|()| 3)
}

fn next_element(frame: &mut Frame) -> Result<usize> {
    let index = frame.integer_at(2)?.saturating_add(1);
    match frame.table_at(1)?.at(index) {
        Value::Nil => Ok(0),
        element => frame.push(Value::Number(index as f64)).and_then(|()| frame.push(element)).map(|()| 2),
    }
}

fn next(frame: &mut Frame) -> Result<usize> {
    let (table, key) = (frame.table_at(1)?, frame.get(2));
    let mut passed = if key.is_nil() { 0 } else { table.slots_through(key).ok_or(Exit::Fallback)? };
    let Some((key, value)) = table.next_entry(&mut passed) else { return frame.answer(Value::Nil) };
    frame.push(key).and_then(|()| frame.push(value)).map(|()| 2)
}
