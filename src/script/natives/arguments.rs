//! Reads a library function's arguments as Lua's own functions do, and refuses them in the same words.

use std::fmt::Display;

use super::numeral;
use crate::script::registry::Kept;
use crate::sys::lua::{Exit, Frame, Result, Str, Table, Value};

impl Frame {
    #[cold]
    pub(super) fn bad_argument(&self, position: usize, reason: impl Display) -> Exit {
        let (name, is_method) = self.caller(0).map_or((None, false), |call| (call.name, call.is_method));
        let name = name.as_deref().unwrap_or("?");
        self.error(match (is_method, position) {
            (true, 1) => format!("calling '{name}' on bad self ({reason})"),
            _ => format!("bad argument #{} to '{name}' ({reason})", position.saturating_sub(is_method.into())),
        })
    }

    #[cold]
    fn wrong_type(&self, position: usize, wanted: &str) -> Exit {
        let found = if position > self.count() { "no value" } else { self.get(position).type_name() };
        self.bad_argument(position, format_args!("{wanted} expected, got {found}"))
    }

    #[inline]
    pub(super) fn string_at(&self, position: usize) -> Result<Str<'_>> {
        if let Value::String(text) = self.get(position) { Ok(text) } else { self.convert_to_string(position) }
    }

    /// As in Lua, the string takes the number's place.
    #[cold]
    fn convert_to_string(&self, position: usize) -> Result<Str<'_>> {
        let Value::Number(number) = self.get(position) else { return Err(self.wrong_type(position, "string")) };
        self.string(&numeral::format(number)).inspect(|&text| self.replace(position, Value::String(text)))
    }

    #[inline]
    pub(super) fn number_at(&self, position: usize) -> Result<f64> {
        if let Value::Number(number) = self.get(position) { Ok(number) } else { self.convert_to_number(position) }
    }

    #[inline(never)]
    fn convert_to_number(&self, position: usize) -> Result<f64> {
        numeral::coerce(self.get(position)).ok_or_else(|| self.wrong_type(position, "number"))
    }

    #[inline]
    pub(super) fn integer_at(&self, position: usize) -> Result<i64> {
        self.number_at(position).map(|number| number as i64)
    }

    #[inline]
    pub(super) fn integer_or(&self, position: usize, default: i64) -> Result<i64> {
        if self.get(position).is_nil() { Ok(default) } else { self.integer_at(position) }
    }

    #[inline]
    pub(super) fn table_at(&self, position: usize) -> Result<Table<'_>> {
        if let Value::Table(table) = self.get(position) { Ok(table) } else { Err(self.wrong_type(position, "table")) }
    }

    /// For a function that writes to a table without heeding its metatable.
    #[inline]
    pub(super) fn writable_table_at(&self, position: usize) -> Result<Table<'_>> {
        let table = self.table_at(position)?;
        if table.metatable().is_some() && self.kept_table(Kept::ReadOnlyTables).get(Value::Table(table)).is_truthy() {
            return Err(self.error("Attempt to modify a readonly table"));
        }
        Ok(table)
    }
}
