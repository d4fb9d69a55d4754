//! Lua's values, read in place.
//!
//! Each borrows the [`Frame`](super::Frame) that gave it. The collector runs only while the frame is borrowed mutably, so
//! a value's object is alive for as long as the value is, whether or not anything in Lua refers to it.

use std::marker::PhantomData;
use std::mem::transmute;
use std::ops::{Deref, Range};

use mlua_sys::{LUA_TBOOLEAN, LUA_TFUNCTION, LUA_TLIGHTUSERDATA, LUA_TNIL, LUA_TNUMBER, LUA_TSTRING, LUA_TTABLE};

use super::layout::{
    Closure, Node, Payload, RawTable, Slot, StringHeader, luaH_get, luaH_getn, luaH_getstr, luaO_str2d,
};

/// It has Lua's own tags and payloads, so converting a slot takes no branch.
#[derive(Clone, Copy, PartialEq)]
#[repr(C, i32)]
pub enum Value<'a> {
    Nil = LUA_TNIL,
    Boolean(bool) = LUA_TBOOLEAN,
    /// The light userdata with no address, which is JSON's null.
    Null = LUA_TLIGHTUSERDATA,
    Number(f64) = LUA_TNUMBER,
    String(Str<'a>) = LUA_TSTRING,
    Table(Table<'a>) = LUA_TTABLE,
    Function(Function<'a>) = LUA_TFUNCTION,
}

/// The layout of a [`Value`].
#[repr(C)]
struct Tagged(i32, Payload);

// A `bool` is then the low byte of Lua's `int`.
const _: () = assert!(cfg!(target_endian = "little"));

impl Value<'_> {
    /// # Safety
    /// The slot must hold a value whose object lives as long as the result.
    #[inline]
    pub(super) unsafe fn read(slot: *const Slot) -> Self {
        // SAFETY: the tags up to that of a function are those of the variants. The tag says which field of the payload was
        // written, and a boolean is 0 or 1.
        unsafe {
            let tag = (*slot).tag;
            transmute(Tagged(if tag as u32 <= LUA_TFUNCTION as u32 { tag } else { LUA_TNIL }, (*slot).payload))
        }
    }

    #[inline]
    pub(super) fn to_slot(self) -> Slot {
        // SAFETY: the layouts are the same, and a union may hold any bytes.
        let Tagged(tag, payload) = unsafe { transmute::<Self, Tagged>(self) };
        let payload = match self {
            Self::Boolean(truth) => Payload { bits: truth.into() },
            Self::Null => Payload { bits: 0 },
            _ => payload,
        };
        Slot { payload, tag }
    }

    #[inline]
    pub fn is_nil(self) -> bool {
        matches!(self, Self::Nil)
    }

    #[inline]
    pub fn is_truthy(self) -> bool {
        !matches!(self, Self::Nil | Self::Boolean(false))
    }

    pub fn type_name(self) -> &'static str {
        match self {
            Self::Nil => "nil",
            Self::Boolean(_) => "boolean",
            Self::Null => "userdata",
            Self::Number(_) => "number",
            Self::String(_) => "string",
            Self::Table(_) => "table",
            Self::Function(_) => "function",
        }
    }
}

/// Lua keeps one copy of each string, so two are equal if their addresses are.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Str<'a>(*mut StringHeader, PhantomData<&'a ()>);

impl<'a> Str<'a> {
    /// # Safety
    /// The string must live for `'a`.
    pub(super) unsafe fn new(header: *mut StringHeader) -> Self {
        Self(header, PhantomData)
    }

    #[inline]
    pub fn bytes(self) -> &'a [u8] {
        // SAFETY: that many bytes follow the header, and Lua never moves or changes them.
        unsafe { std::slice::from_raw_parts(self.0.add(1).cast(), (*self.0).len) }
    }

    #[inline]
    pub fn hash(self) -> u32 {
        // SAFETY: the string is alive.
        unsafe { (*self.0).hash }
    }

    /// As Lua's arithmetic would read it.
    pub fn to_number(self) -> Option<f64> {
        let mut number = 0.0;
        // SAFETY: a zero follows the bytes, and the function only parses them.
        (unsafe { luaO_str2d(self.0.add(1).cast(), &mut number) } != 0).then_some(number)
    }
}

impl Deref for Str<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        self.bytes()
    }
}

/// Nothing here heeds a metatable. A table has an array part, for the keys from 1 up, and nodes for all other keys.
#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Table<'a>(pub(super) *mut RawTable, PhantomData<&'a ()>);

impl<'a> Table<'a> {
    /// # Safety
    /// The table, and all that it holds, must live for `'a`.
    pub(super) unsafe fn new(table: *mut RawTable) -> Self {
        Self(table, PhantomData)
    }

    #[inline]
    fn array_len(self) -> usize {
        // SAFETY: the table is alive.
        unsafe { (*self.0).array_len as usize }
    }

    #[inline]
    fn node_count(self) -> usize {
        // SAFETY: the table is alive.
        1 << unsafe { (*self.0).log2_nodes }
    }

    #[inline]
    pub(super) fn bytes(self) -> usize {
        size_of::<RawTable>() + self.array_len() * size_of::<Slot>() + self.node_count() * size_of::<Node>()
    }

    /// The slot for this key, if it is in the array part. It is valid until the table next grows.
    #[inline]
    pub(super) fn array_slot(self, index: i64) -> Option<*mut Slot> {
        let offset = index.wrapping_sub(1) as usize;
        // SAFETY: the offset is within the array.
        (offset < self.array_len()).then(|| unsafe { (*self.0).array.add(offset) })
    }

    /// What `#` gives.
    #[inline]
    pub fn length(self) -> i64 {
        // SAFETY: the function only reads the table.
        unsafe { luaH_getn(self.0) }.into()
    }

    /// The key's slot in the table, or else a static nil.
    #[inline]
    fn slot_of(self, key: Value) -> *const Slot {
        // SAFETY: these functions only read the table and the key.
        unsafe {
            if let Value::String(name) = key { luaH_getstr(self.0, name.0) } else { luaH_get(self.0, &key.to_slot()) }
        }
    }

    #[inline]
    pub fn get(self, key: Value) -> Value<'a> {
        // SAFETY: what the table holds is alive.
        unsafe { Value::read(self.slot_of(key)) }
    }

    #[inline]
    pub fn at(self, index: i64) -> Value<'a> {
        match self.array_slot(index) {
            // SAFETY: the slot is in the table.
            Some(slot) => unsafe { Value::read(slot) },
            None => self.get(Value::Number(index as f64)),
        }
    }

    /// Whether it is plain at a glance that all entries are in the array part.
    #[inline]
    pub fn is_array_only(self) -> bool {
        // SAFETY: a table has at least one node.
        self.node_count() == 1 && unsafe { (*(*self.0).nodes).value.tag } == LUA_TNIL
    }

    /// The first entry after `passed` slots, counting the array's and then the nodes. It advances `passed` beyond that.
    #[inline]
    pub fn next_entry(self, passed: &mut usize) -> Option<(Value<'a>, Value<'a>)> {
        // SAFETY: each slot is within the table's present sizes. The key of a node is alive if its value is not nil.
        unsafe {
            while *passed < self.array_len() {
                let slot = (*self.0).array.add(*passed);
                *passed += 1;
                if (*slot).tag != LUA_TNIL {
                    return Some((Value::Number(*passed as i64 as f64), Value::read(slot)));
                }
            }
            while *passed - self.array_len() < self.node_count() {
                let node = (*self.0).nodes.add(*passed - self.array_len());
                *passed += 1;
                if (*node).value.tag != LUA_TNIL {
                    return Some((Value::read(&raw const (*node).key), Value::read(&raw const (*node).value)));
                }
            }
        }
        None
    }

    /// The keys and values, in the order of `next`.
    #[inline]
    pub fn entries(self) -> impl Iterator<Item = (Value<'a>, Value<'a>)> {
        let mut passed = 0;
        std::iter::from_fn(move || self.next_entry(&mut passed))
    }

    /// How many slots there are up to and including that of `key`, if it has one.
    #[inline]
    pub fn slots_through(self, key: Value) -> Option<usize> {
        if let Value::Number(index) = key
            && index as i64 as f64 == index
            && self.array_slot(index as i64).is_some()
        {
            return Some(index as i64 as usize);
        }
        // SAFETY: the table is alive. A node starts with its value.
        let node = self.slot_of(key).addr().wrapping_sub(unsafe { (*self.0).nodes }.addr()) / size_of::<Node>();
        (node < self.node_count()).then(|| self.array_len() + node + 1)
    }

    /// Copies the values at `from` to the keys that start at `to`, if all are in the array part. Returns whether it did.
    pub fn copy_within(self, from: Range<i64>, to: i64) -> bool {
        let count = from.end.saturating_sub(from.start);
        let run = |first: i64| self.array_slot(first.saturating_add(count - 1)).and(self.array_slot(first));
        let Some((source, target)) = (count > 0).then(|| run(from.start).zip(run(to))).flatten() else { return false };
        // SAFETY: the first and the last slot of both runs are in the array.
        unsafe { target.copy_from(source, count as usize) };
        true
    }

    #[inline]
    pub fn metatable(self) -> Option<Table<'a>> {
        // SAFETY: a table keeps its metatable alive.
        unsafe { Some((*self.0).metatable).filter(|table| !table.is_null()).map(|table| Table::new(table)) }
    }

    pub fn set_metatable(self, metatable: Table) {
        // SAFETY: both tables are alive, and no write needs a barrier.
        unsafe { (*self.0).metatable = metatable.0 };
    }
}

#[derive(Clone, Copy, PartialEq)]
#[repr(transparent)]
pub struct Function<'a>(pub(super) *mut Closure, PhantomData<&'a ()>);

impl Function<'_> {
    /// # Safety
    /// The function must live as long as the result.
    pub(super) unsafe fn new(closure: *mut Closure) -> Self {
        Self(closure, PhantomData)
    }

    /// Whether it is written in Lua, so that the hook can interrupt it.
    pub fn is_lua(self) -> bool {
        // SAFETY: the closure is alive.
        unsafe { (*self.0).is_c == 0 }
    }

    /// Chooses the table in which it, and each function that it makes, finds its globals.
    pub fn set_environment(self, globals: Table) {
        // SAFETY: both are alive, and no write needs a barrier.
        unsafe { (*self.0).environment = globals.0 };
    }
}
