//! The `string` functions that take a pattern.

use std::rc::Rc;

use super::compiled_pattern::{Pattern, Syntax, is_plain};
use super::matcher::{Captured, Matcher, find_plain};
use super::numeral;
use super::strings::from_start;
use super::text::{Draft, Text};
use crate::script::registry::Kept;
use crate::sys::lua::{Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[("find", find), ("gmatch", gmatch), ("gsub", gsub), ("match", first_match)];

fn position(offset: usize) -> Value<'static> {
    Value::Number(offset as i64 as f64)
}

/// The offset at which the third argument says to start.
#[inline]
fn start(frame: &Frame, text: &[u8]) -> Result<usize> {
    Ok(from_start(frame.integer_or(3, 1)?, text).saturating_sub(1).min(text.len()))
}

fn find(frame: &mut Frame) -> Result<usize> {
    let (text, source) = (frame.string_at(1)?, frame.string_at(2)?);
    let from = start(frame, &text)?;
    if frame.get(4).is_truthy() || is_plain(&source) {
        let Some(passed) = find_plain(&text[from..], &source) else { return frame.answer(Value::Nil) };
        frame.push(position(from + passed + 1))?;
        return frame.push(position(from + passed + source.len())).map(|()| 2);
    }
    let pattern = Pattern::get(frame, source, Syntax::Usual)?;
    let mut matcher = Matcher::new(frame, &text, &pattern, &source);
    if !matcher.search(from)? {
        return frame.answer(Value::Nil);
    }
    frame.push(position(matcher.whole.start + 1))?;
    frame.push(position(matcher.whole.end))?;
    Ok(2 + matcher.push_captures(matcher.capture_count())?)
}

fn first_match(frame: &mut Frame) -> Result<usize> {
    let (text, source) = (frame.string_at(1)?, frame.string_at(2)?);
    let pattern = Pattern::get(frame, source, Syntax::Usual)?;
    let mut matcher = Matcher::new(frame, &text, &pattern, &source);
    if !matcher.search(start(frame, &text)?)? {
        return frame.answer(Value::Nil);
    }
    matcher.push_captures(matcher.capture_count().max(1))
}

fn gmatch(frame: &mut Frame) -> Result<usize> {
    let state = [Value::String(frame.string_at(1)?), Value::String(frame.string_at(2)?), position(0)];
    frame.answer(Value::Function(frame.function(next_match, state)?))
}

fn next_match(frame: &mut Frame) -> Result<usize> {
    let (Value::String(text), Value::String(source), Value::Number(from)) =
        (frame.upvalue(1), frame.upvalue(2), frame.upvalue(3))
    else {
        unreachable!("gmatch made the upvalues")
    };
    let pattern = Pattern::get(frame, source, Syntax::NoAnchor)?;
    let mut matcher = Matcher::new(frame, &text, &pattern, &source);
    if !matcher.search(from as i64 as usize)? {
        return Ok(0);
    }
    frame.set_upvalue(3, position(matcher.next_start()));
    matcher.push_captures(matcher.capture_count().max(1))
}

fn gsub(frame: &mut Frame) -> Result<usize> {
    let (text, source) = (frame.string_at(1)?, frame.string_at(2)?);
    let pattern = Pattern::get(frame, source, Syntax::Usual)?;
    let (most, draft) = (frame.integer_or(4, i64::MAX)?, Draft::new());
    let count = match frame.get(3) {
        Value::String(_) | Value::Number(_) => {
            let (mut matcher, template) = (Matcher::new(frame, &text, &pattern, &source), frame.string_at(3)?);
            draft.write(frame, |out| substitute(&mut matcher, &template, most, out))?
        }
        Value::Table(_) | Value::Function(_) => substitute_computed(frame, pattern, most, &draft)?,
        _ => return Err(frame.bad_argument(3, "string/function/table expected")),
    };
    if count == 0 {
        frame.push(frame.get(1))?;
    } else {
        draft.answer(frame)?;
    }
    frame.push(Value::Number(count as f64)).map(|()| 2)
}

/// Returns the number of matches. If there are none, it writes nothing.
fn substitute(matcher: &mut Matcher, template: &[u8], most: i64, out: &mut Text) -> Result<i64> {
    let (mut count, mut copied, mut from) = (0, 0, 0);
    let is_literal = !template.contains(&b'%');
    while count < most && matcher.search(from)? {
        out.append(&matcher.text[copied..matcher.whole.start])?;
        if is_literal { out.append(template) } else { expand(matcher, template, out) }?;
        (count, copied, from) = (count + 1, matcher.whole.end, matcher.next_start());
    }
    out.append(if count == 0 { &[] } else { &matcher.text[copied..] }).map(|()| count)
}

/// Appends a replacement, with each of `%0` to `%9` filled in.
fn expand(matcher: &Matcher, mut template: &[u8], out: &mut Text) -> Result<()> {
    while let Some(at) = template.iter().position(|&byte| byte == b'%') {
        out.append(&template[..at])?;
        // After a final `%`, Lua reads the zero that ends its strings.
        match template.get(at + 1).copied().unwrap_or(0) {
            b'0' => out.append(&matcher.text[matcher.whole.clone()])?,
            digit @ b'1'..=b'9' => match matcher.captured(usize::from(digit - b'1'))? {
                Captured::Text(text) => out.append(text)?,
                Captured::Position(position) => out.append(itoa::Buffer::new().format(position).as_bytes())?,
            },
            escaped => out.push(escaped),
        }
        template = template.get(at + 2..).unwrap_or_default();
    }
    out.append(template)
}

/// As [`substitute`], where a table or a function gives each replacement. The collector may run at each match, so the
/// arguments are read again.
fn substitute_computed(frame: &mut Frame, pattern: Rc<Pattern>, most: i64, draft: &Draft) -> Result<i64> {
    const REPLACER: usize = 3;
    const REPLACEMENT: usize = 4;
    // Calls within one another would each hold their steps, so a huge pattern is compiled again for each match.
    let held = Some(pattern).filter(|pattern| pattern.steps.len() <= 4096);
    let (mut count, mut copied, mut from) = (0, 0, 0);
    while count < most {
        frame.truncate(REPLACER);
        let pattern = held.clone().map_or_else(|| Pattern::get(frame, frame.string_at(2)?, Syntax::Usual), Ok)?;
        let mut matcher = Matcher::new(frame, frame.string_at(1)?.bytes(), &pattern, frame.string_at(2)?.bytes());
        if !matcher.search(from)? {
            break;
        }
        let whole = matcher.whole.clone();
        (count, from) = (count + 1, matcher.next_start());
        let needs_call = match frame.get(REPLACER) {
            Value::Table(table) if table.metatable().is_none() => {
                matcher.push_captures(1)?;
                frame.replace(REPLACEMENT, table.get(frame.last()));
                false
            }
            table @ Value::Table(_) => {
                frame
                    .push(frame.kept(Kept::Index))
                    .and_then(|()| frame.push(table))
                    .and_then(|()| matcher.push_captures(1))?;
                true
            }
            function => {
                frame.push(function).and_then(|()| matcher.push_captures(matcher.capture_count().max(1)))?;
                true
            }
        };
        drop(pattern);
        if needs_call {
            frame.call(REPLACEMENT)?;
        }
        let numeral;
        let replacement = match frame.get(REPLACEMENT) {
            Value::Nil | Value::Boolean(false) => {
                frame.poll()?;
                continue;
            }
            Value::String(text) => text.bytes(),
            Value::Number(number) => {
                numeral = numeral::format(number);
                &numeral
            }
            other => return Err(frame.error(format!("invalid replacement value (a {})", other.type_name()))),
        };
        let kept = &frame.string_at(1)?[copied..whole.start];
        draft.write(frame, |out| out.append(kept).and_then(|()| out.append(replacement)))?;
        copied = whole.end;
    }
    draft.write(frame, |out| out.append(&frame.string_at(1)?[copied..])).map(|()| count)
}
