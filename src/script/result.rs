//! Redis's conversion of the value that a script returns.

use super::limits::MAX_DEPTH;
use super::registry::Kept;
use super::run::{Stop, stop};
use super::{Part, Sink};
use crate::sys::lua::{Frame, Result, Table, Value};

pub struct ResultWriter<'a> {
    pub frame: &'a Frame,
    pub sink: &'a mut dyn Sink,
    pub resp3: bool,
}

impl ResultWriter<'_> {
    #[inline]
    fn emit(&mut self, part: Part) -> Result<()> {
        self.sink.write(part).map_err(|line| stop(self.frame, Stop::Result(line)))?;
        self.frame.poll()
    }

    #[inline]
    pub fn value(&mut self, value: Value, depth: usize) -> Result<()> {
        self.emit(match value {
            // Redis's cast gives the least integer for a number out of range.
            Value::Number(number) => Part::Integer(if number < 2_f64.powi(63) { number as i64 } else { i64::MIN }),
            Value::String(text) => Part::Bulk(text.bytes()),
            Value::Boolean(truth) if self.resp3 => Part::Boolean(truth),
            Value::Boolean(true) => Part::Integer(1),
            Value::Table(table) => return self.table(table, depth + 1),
            _ => Part::Null,
        })
    }

    fn table(&mut self, table: Table, depth: usize) -> Result<()> {
        let frame = self.frame;
        if depth > MAX_DEPTH {
            return Err(stop(frame, Stop::Result("ERR reached lua stack limit".into())));
        }
        let field = |name| table.get(frame.kept(name));
        if table.is_array_only() {
            self.array(table, depth)
        } else if let Value::String(line) = field(Kept::Err) {
            self.emit(Part::Error(&line))
        } else if let Value::String(line) = field(Kept::Ok) {
            self.emit(Part::Status(&line))
        } else if let Value::Number(number) = field(Kept::Double) {
            self.emit(Part::Double(number))
        } else if let Value::String(digits) = field(Kept::BigNumber) {
            self.emit(Part::BigNumber(&digits))
        } else if let Value::Table(parts) = field(Kept::VerbatimString)
            && let Value::String(format) = parts.get(frame.kept(Kept::Format))
            && let Value::String(text) = parts.get(frame.kept(Kept::String))
        {
            self.emit(Part::Verbatim { format: &format, text: &text })
        } else if let Value::Table(pairs) = field(Kept::Map) {
            self.emit(Part::Map(pairs.entries().count()))?;
            pairs.entries().try_for_each(|(key, value)| self.value(key, depth).and_then(|()| self.value(value, depth)))
        } else if let Value::Table(members) = field(Kept::Set) {
            self.emit(Part::Set(members.entries().count()))?;
            members.entries().try_for_each(|(member, _)| self.value(member, depth))
        } else {
            self.array(table, depth)
        }
    }

    /// An array ends at its first nil, which may come before the length that `#` gives.
    fn array(&mut self, table: Table, depth: usize) -> Result<()> {
        let len = (1..).take_while(|&index| !table.at(index).is_nil()).count();
        self.emit(Part::Array(len))?;
        (1..len as i64 + 1).try_for_each(|index| self.value(table.at(index), depth))
    }
}
