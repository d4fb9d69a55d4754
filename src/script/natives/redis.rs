//! The `redis` table. `sandbox.lua` adds its constants, and the functions that do nothing.

use smallvec::SmallVec;

use super::{numeral, reply, text};
use crate::score;
use crate::script::Sha;
use crate::script::registry::Kept;
use crate::script::run::{HOST, RUN, Stop, stop};
use crate::sys::lua::{Exit, Frame, Native, Result, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("call", |frame| call(frame, true)),
    ("error_reply", error_reply),
    ("log", log),
    ("pcall", |frame| call(frame, false)),
    ("set_repl", set_repl),
    ("setresp", setresp),
    ("sha1hex", sha1hex),
    ("status_reply", status_reply),
];

fn error_table<'a>(frame: &'a Frame, line: &[u8]) -> Result<Value<'a>> {
    frame.tagged(Kept::Err, Value::String(frame.string(line)?))
}

/// Raises an error whose line reaches the client as it is.
#[cold]
fn fail(frame: &Frame, line: &str) -> Exit {
    error_table(frame, line.as_bytes()).map_or_else(|exit| exit, |error| frame.throw(error))
}

fn call(frame: &Frame, raises_errors: bool) -> Result<usize> {
    RUN.with(|run| {
        let reply = &mut *run.reply.borrow_mut();
        reply.clear();
        match with_words(frame, |words| HOST.with(|host| host.call(words, run.resp3.get(), reply))) {
            Ok(flow) if flow.is_break() => return Err(stop(frame, Stop::Host)),
            Ok(_) => {}
            Err(line) => reply.extend_from_slice(format!("-{line}\r\n").as_bytes()),
        }
        let value = reply::take_value(frame, &mut &reply[..])?;
        frame.truncate(0);
        if raises_errors && reply[0] == b'-' { Err(frame.throw(value)) } else { frame.answer(value) }
    })
}

/// Calls `visit` with the arguments as a request's words. The error is a reply's line.
#[inline]
fn with_words<T>(frame: &Frame, visit: impl FnOnce(&[&[u8]]) -> T) -> std::result::Result<T, &'static str> {
    let mut numerals = SmallVec::<[(usize, SmallVec<[u8; 24]>); 4]>::new();
    let mut words = SmallVec::<[&[u8]; 32]>::new();
    for position in 1..frame.count() + 1 {
        match frame.get(position) {
            Value::String(text) => words.push(text.bytes()),
            Value::Number(number) => {
                numerals.push((words.len(), exact_numeral(number)));
                words.push(&[]);
            }
            _ => return Err("ERR Lua redis lib command arguments must be strings or integers"),
        }
    }
    numerals.iter().for_each(|(at, digits)| words[*at] = digits);
    if words.is_empty() {
        return Err("ERR Please specify at least one argument for this redis lib call");
    }
    Ok(visit(&words))
}

/// A command gets all of a number's digits. -0, which no command takes for an integer, becomes 0.
fn exact_numeral(number: f64) -> SmallVec<[u8; 24]> {
    match number as i64 {
        whole if whole as f64 == number && whole < i64::MAX => {
            SmallVec::from_slice(itoa::Buffer::new().format(whole).as_bytes())
        }
        _ => SmallVec::from_slice(&score::format(number)),
    }
}

const BAD_REPLY: &[u8] = b"ERR wrong number or type of arguments";

fn status_reply(frame: &mut Frame) -> Result<usize> {
    frame.answer(match frame.get(1) {
        line @ Value::String(_) => frame.tagged(Kept::Ok, line)?,
        _ => error_table(frame, BAD_REPLY)?,
    })
}

fn error_reply(frame: &mut Frame) -> Result<usize> {
    let Value::String(line) = frame.get(1) else { return frame.answer(error_table(frame, BAD_REPLY)?) };
    let line = line.strip_prefix(b"-").unwrap_or(&line);
    // A line's first word is its code, and a line of one word gets the usual one.
    let code = if line.contains(&b' ') { "" } else { "ERR " };
    text::answer(frame, |out| out.append(code.as_bytes()).and_then(|()| out.append(line)))?;
    frame.answer(frame.tagged(Kept::Err, frame.last())?)
}

fn is_text(value: Value) -> bool {
    matches!(value, Value::String(_) | Value::Number(_))
}

fn sha1hex(frame: &mut Frame) -> Result<usize> {
    if frame.count() != 1 {
        return Err(fail(frame, "ERR wrong number of arguments"));
    }
    let text = if is_text(frame.get(1)) { frame.string_at(1)?.bytes() } else { &[] };
    frame.answer(Value::String(frame.string(Sha::of(text).as_bytes())?))
}

fn setresp(frame: &mut Frame) -> Result<usize> {
    if frame.count() != 1 {
        return Err(fail(frame, "ERR redis.setresp() requires one argument."));
    }
    let Some(version @ (2 | 3)) = numeral::coerce(frame.get(1)).map(|version| version as i64) else {
        return Err(fail(frame, "ERR RESP version must be 2 or 3."));
    };
    RUN.with(|run| run.resp3.set(version == 3));
    Ok(0)
}

/// Whether it truncates to a number from 0 to 3, as both the levels of the log and the targets of replication do.
fn is_level(number: f64) -> bool {
    number > -1.0 && number < 4.0
}

/// A replica is an exact copy, so it gets every write whatever a script asks.
fn set_repl(frame: &mut Frame) -> Result<usize> {
    if frame.count() != 1 {
        return Err(fail(frame, "ERR redis.set_repl() requires one argument."));
    }
    if !numeral::coerce(frame.get(1)).is_none_or(is_level) {
        return Err(fail(frame, "ERR Invalid replication flags. Use REPL_AOF, REPL_REPLICA, REPL_ALL or REPL_NONE."));
    }
    Ok(0)
}

fn log(frame: &mut Frame) -> Result<usize> {
    match numeral::coerce(frame.get(1)) {
        _ if frame.count() < 2 => return Err(fail(frame, "ERR redis.log() requires two arguments or more.")),
        None => return Err(fail(frame, "ERR First argument must be a number (log level).")),
        Some(level) if !is_level(level) => return Err(fail(frame, "ERR Invalid log level.")),
        Some(_) if !log::log_enabled!(log::Level::Debug) => return Ok(0),
        Some(_) => {}
    }
    text::Draft::new().write(frame, |out| {
        for position in (2..=frame.count()).filter(|&position| is_text(frame.get(position))) {
            out.push(b' ');
            out.append(&frame.string_at(position)?)?;
        }
        log::debug!("a script says:{}", out.bytes_mut().escape_ascii());
        Ok(0)
    })
}
