//! The `table` library.
//!
//! A few far-apart keys can give a table any length, and each hole that is then copied can rebuild the whole table.
//! So every loop here watches the time.

use super::{numeral, text};
use crate::script::limits::MEMORY_LIMIT_BYTES;
use crate::script::registry::Kept;
use crate::sys::lua::{Exit, Frame, Native, Result, Table, Value};

pub const FUNCTIONS: &[(&str, Native)] = &[
    ("concat", concat),
    ("getn", |frame| frame.answer(Value::Number(frame.table_at(1)?.length() as f64))),
    ("insert", insert),
    ("maxn", maxn),
    ("remove", remove),
    ("sort", sort),
];

fn concat(frame: &mut Frame) -> Result<usize> {
    let separator = if frame.get(2).is_nil() { &[] } else { frame.string_at(2)?.bytes() };
    let table = frame.table_at(1)?;
    let (first, last) = (frame.integer_or(3, 1)?, frame.integer_or(4, table.length())?);
    text::answer(frame, |out| {
        (first..=last).try_for_each(|index| {
            match table.at(index) {
                Value::String(text) => out.append(&text)?,
                Value::Number(number) => out.append_number(number, numeral::PRECISION)?,
                other => {
                    let kind = other.type_name();
                    return Err(frame.error(format!("invalid value ({kind}) at index {index} in table for 'concat'")));
                }
            }
            if index < last { out.append(separator) } else { Ok(()) }
        })
    })
}

fn insert(frame: &mut Frame) -> Result<usize> {
    let table = frame.writable_table_at(1)?;
    let mut hole = table.length() + 1;
    let position = match frame.count() {
        2 => hole,
        3 => frame.integer_at(2)?,
        _ => return Err(Exit::Fallback),
    };
    while hole > position && !table.copy_within(position..hole, position + 1) {
        frame.set_at(table, hole, table.at(hole - 1))?;
        frame.poll()?;
        hole -= 1;
    }
    frame.set_at(table, position, frame.last()).map(|()| 0)
}

fn remove(frame: &mut Frame) -> Result<usize> {
    let table = frame.writable_table_at(1)?;
    let last = table.length();
    let mut hole = frame.integer_or(2, last)?;
    if !(1..=last).contains(&hole) {
        return Ok(0);
    }
    frame.push(table.at(hole))?;
    while hole < last && !table.copy_within(hole + 1..last + 1, hole) {
        frame.set_at(table, hole, table.at(hole + 1))?;
        frame.poll()?;
        hole += 1;
    }
    frame.set_at(table, last, Value::Nil).map(|()| 1)
}

fn maxn(frame: &mut Frame) -> Result<usize> {
    let greater = |most, (key, _)| match key {
        Value::Number(key) if key > most => key,
        _ => most,
    };
    frame.answer(Value::Number(frame.table_at(1)?.entries().fold(0.0, greater)))
}

/// Where unlike elements can tie, Lua's own sort does the work, so that they end up as they do in Redis.
fn sort(frame: &mut Frame) -> Result<usize> {
    let table = frame.writable_table_at(1)?;
    match frame.get(2) {
        Value::Nil if sort_plain(frame, table)? => return Ok(0),
        Value::Function(before) if !before.is_lua() => {}
        Value::Nil => {}
        _ => return Err(Exit::Fallback),
    }
    let before = frame.get(2);
    frame.truncate(1);
    frame.push(frame.kept(Kept::ComparerInLua))?;
    frame.push(before)?;
    frame.call(2).and(Err(Exit::Fallback))
}

/// Sorts a list of nothing but numbers or nothing but strings, and returns whether it was one.
fn sort_plain(frame: &Frame, table: Table) -> Result<bool> {
    let number = |value| match value {
        // NaN has no order, and -0 ties with 0.
        Value::Number(number) if !number.is_nan() && number.to_bits() != (-0.0_f64).to_bits() => Some(number),
        _ => None,
    };
    // This sort cannot be interrupted, so there is a bound on the bytes that it compares.
    let mut bytes_left = MEMORY_LIMIT_BYTES;
    let string = |value| match value {
        Value::String(text) => bytes_left.checked_sub(text.len()).inspect(|&left| bytes_left = left).and(Some(text)),
        _ => None,
    };
    let elements = || (1..table.length() + 1).map(|index| table.at(index));
    if let Some(mut numbers) = elements().map(number).collect::<Option<Vec<_>>>() {
        numbers.sort_unstable_by(f64::total_cmp);
        (1..).zip(numbers).try_for_each(|(index, number)| frame.set_at(table, index, Value::Number(number)))?;
    } else if let Some(mut strings) = elements().map(string).collect::<Option<Vec<_>>>() {
        strings.sort_unstable_by_key(|text| text.bytes());
        (1..).zip(strings).try_for_each(|(index, text)| frame.set_at(table, index, Value::String(text)))?;
    } else {
        return Ok(false);
    }
    Ok(true)
}
