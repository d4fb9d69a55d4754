//! The values that we keep in Lua's registry, each at a fixed index.

use crate::sys::lua::{Frame, Result, Table, Value};

#[derive(Clone, Copy)]
pub enum Kept {
    // The results of `sandbox.lua`, in its order.
    GuardedGlobals = 1,
    Globals,
    Libraries,
    ReadOnlyTables,
    Index,
    ComparerInLua,
    // The strings of `NAMES`, in its order.
    Keys,
    Argv,
    Ok,
    Err,
    Double,
    BigNumber,
    VerbatimString,
    Map,
    Set,
    Format,
    String,
    Number,
    Table,
    /// The handler that notes the line of an error.
    Locate,
    /// A list of the compiled scripts.
    Scripts,
    /// The state of the global `cjson`.
    JsonState,
}

/// Strings that are used so often that looking them up each time would show.
const NAMES: [&str; Kept::Locate as usize - Kept::Keys as usize] = [
    "KEYS",
    "ARGV",
    "ok",
    "err",
    "double",
    "big_number",
    "verbatim_string",
    "map",
    "set",
    "format",
    "string",
    "number",
    "table",
];

/// Takes the results of `sandbox.lua` from the frame.
pub fn fill(frame: &Frame, locate: Value) -> Result<()> {
    assert_eq!(frame.count(), Kept::Keys as usize - 1);
    NAMES.iter().try_for_each(|name| frame.push(Value::String(frame.string(name.as_bytes())?)))?;
    frame.push(locate)?;
    frame.push(Value::Table(frame.table(0, 0)?))?;
    (1..=frame.count()).try_for_each(|index| frame.set_at(frame.registry(), index as i64, frame.get(index)))
}

impl Frame {
    #[inline]
    pub(super) fn kept(&self, which: Kept) -> Value<'_> {
        self.registry().at(which as i64)
    }

    #[inline]
    pub(super) fn kept_table(&self, which: Kept) -> Table<'_> {
        let Value::Table(table) = self.kept(which) else { unreachable!("this index holds a table") };
        table
    }

    /// A table with one field, such as `{ok = "OK"}`, which is how Lua holds a reply of a special type.
    #[inline]
    pub(super) fn tagged(&self, tag: Kept, value: Value) -> Result<Value<'_>> {
        let table = self.table(0, 1)?;
        self.set(table, self.kept(tag), value).map(|()| Value::Table(table))
    }
}
