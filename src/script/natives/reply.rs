//! Redis's conversion of a command's reply into a Lua value. The reply is our own, so it needs no checking.

use crate::score;
use crate::script::registry::Kept;
use crate::sys::lua::{Frame, Result, Value};

#[inline]
fn take_line<'a>(reply: &mut &'a [u8]) -> &'a [u8] {
    let (line, rest) =
        reply.split_at(reply.iter().position(|&byte| byte == b'\r').expect("a reply starts with a line"));
    *reply = &rest[2..];
    line
}

#[cfg_attr(not(debug_assertions), inline(always))]
fn take_integer(reply: &mut &[u8]) -> i64 {
    let (sign, mut len) = if reply[0] == b'-' { (-1, 1) } else { (1, 0) };
    let mut number = 0;
    while reply[len] != b'\r' {
        (number, len) = (number * 10 + sign * i64::from(reply[len] - b'0'), len + 1);
    }
    *reply = &reply[len + 2..];
    number
}

#[inline]
fn take_text<'a>(reply: &mut &'a [u8], len: i64) -> &'a [u8] {
    let (text, rest) = reply.split_at(len as usize);
    *reply = &rest[2..];
    text
}

/// Takes one reply from the start of `reply`.
#[cfg_attr(not(debug_assertions), inline(always))]
pub fn take_value<'a>(frame: &'a Frame, reply: &mut &[u8]) -> Result<Value<'a>> {
    frame.poll()?;
    match *reply.split_off_first().expect("a reply has a type") {
        b':' => Ok(Value::Number(take_integer(reply) as f64)),
        b'$' => match take_integer(reply) {
            ..0 => Ok(Value::Boolean(false)),
            len => frame.string(take_text(reply, len)).map(Value::String),
        },
        marker => take_other(frame, marker, reply),
    }
}

fn take_other<'a>(frame: &'a Frame, marker: u8, reply: &mut &[u8]) -> Result<Value<'a>> {
    let string = |text| frame.string(text).map(Value::String);
    let len = match marker {
        b'+' => return frame.tagged(Kept::Ok, string(take_line(reply))?),
        b'-' => return frame.tagged(Kept::Err, string(take_line(reply))?),
        b',' => return frame.tagged(Kept::Double, Value::Number(score::parse(take_line(reply)).unwrap_or(f64::NAN))),
        b'_' => {
            take_line(reply);
            return Ok(Value::Nil);
        }
        _ => take_integer(reply),
    };
    if len < 0 {
        return Ok(Value::Boolean(false));
    }
    let table = frame.table(if marker == b'*' { len as usize } else { 0 }, 0)?;
    match marker {
        b'=' => {
            let text = take_text(reply, len);
            frame.set(table, frame.kept(Kept::Format), string(&text[..3])?)?;
            frame.set(table, frame.kept(Kept::String), string(&text[4..])?)?;
            frame.tagged(Kept::VerbatimString, Value::Table(table))
        }
        b'%' => {
            (0..len).try_for_each(|_| frame.set(table, take_value(frame, reply)?, take_value(frame, reply)?))?;
            frame.tagged(Kept::Map, Value::Table(table))
        }
        b'~' => {
            (0..len).try_for_each(|_| frame.set(table, take_value(frame, reply)?, Value::Boolean(true)))?;
            frame.tagged(Kept::Set, Value::Table(table))
        }
        _ => {
            (1..len + 1).try_for_each(|index| frame.set_at(table, index, take_value(frame, reply)?))?;
            Ok(Value::Table(table))
        }
    }
}
