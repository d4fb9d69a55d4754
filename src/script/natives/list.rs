//! Gathers a list's elements while they are decoded, so that its table is made once and never grows.

use smallvec::SmallVec;

use crate::script::limits::MEMORY_LIMIT_BYTES;
use crate::sys::lua::{Frame, Result, Table, Value};

/// The elements of all the lists that are open, with those of the innermost last.
#[derive(Default)]
pub struct Lists<'a>(SmallVec<[Value<'a>; 32]>);

impl<'a> Lists<'a> {
    /// Returns what [`Self::close`] needs.
    pub fn open(&self) -> usize {
        self.0.len()
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push(&mut self, frame: &Frame, element: Value<'a>) -> Result<()> {
        self.0.push(element);
        if size_of_val(&self.0[..]) > MEMORY_LIMIT_BYTES { Err(frame.out_of_memory()) } else { Ok(()) }
    }

    pub fn close(&mut self, frame: &'a Frame, start: usize) -> Result<Table<'a>> {
        let elements = &self.0[start..];
        // What `#` makes of a list with holes depends on the table's size, so that is what growing it would give.
        let is_dense = !elements.is_empty() && !elements.iter().any(|element| element.is_nil());
        let table = frame.table(if is_dense { elements.len().next_power_of_two() } else { 0 }, 0)?;
        for (index, &element) in (1..).zip(elements) {
            frame.set_at(table, index, element)?;
            frame.poll()?;
        }
        self.0.truncate(start);
        Ok(table)
    }
}
