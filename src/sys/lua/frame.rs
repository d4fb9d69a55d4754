//! What a Rust function sees of Lua: its part of the stack, and the means to make values and to call functions.

use std::ffi::{CStr, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::Relaxed;

use mlua_sys as ffi;

use super::interning::intern;
use super::layout::{self, Closure, Node, Payload, RawTable, Slot, State, StringHeader, api};
use super::value::{Function, Str, Table, Value};
use super::{Runtime, bytecode, runtime, tick};

/// A library function. It returns how many values at the top of its frame are its results.
pub type Native = fn(&mut Frame) -> Result<usize>;

pub type Result<T> = std::result::Result<T, Exit>;

/// How a [`Native`] ends without results. It is as wide as a count, so that either is returned in registers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(usize)]
pub enum Exit {
    /// The value at the top of the frame is raised as an error.
    Error,
    /// The C function that is its first upvalue takes over, with the frame as it stands.
    Fallback,
}

/// The most by which one more key can multiply a table's size: an array may turn into twice as many nodes.
const MAX_TABLE_GROWTH: usize = 6;

/// The stack of the running call. Positions count from 1, and the arguments come first.
pub struct Frame {
    /// It is alive, and no Lua code runs in it except during a call of a method that takes `&mut self`.
    state: *mut State,
}

impl Frame {
    /// # Safety
    /// `state` must be that of a live [`Lua`](super::Lua), and be running a C function or nothing. No other frame may be
    /// usable while this one is.
    pub(super) unsafe fn new(state: *mut State) -> Self {
        Self { state }
    }

    #[inline]
    fn runtime(&self) -> &Runtime {
        // SAFETY: the state outlives the frame.
        unsafe { runtime(self.state) }
    }

    // The stack

    /// How many values the frame holds.
    #[inline]
    pub fn count(&self) -> usize {
        // SAFETY: both point into the stack, and the top is never below the base.
        unsafe { (*self.state).top.offset_from_unsigned((*self.state).base) }
    }

    /// The address is valid until the stack next grows.
    #[inline]
    fn slot(&self, position: usize) -> Option<*mut Slot> {
        // SAFETY: the offset is below the top.
        (position.wrapping_sub(1) < self.count()).then(|| unsafe { (*self.state).base.add(position - 1) })
    }

    /// Nil if there is no such position.
    #[inline]
    pub fn get(&self, position: usize) -> Value<'_> {
        // SAFETY: what is on the stack is alive, and stays so while the frame is borrowed.
        self.slot(position).map_or(Value::Nil, |slot| unsafe { Value::read(slot) })
    }

    #[inline]
    pub fn last(&self) -> Value<'_> {
        self.get(self.count())
    }

    #[inline]
    pub fn replace(&self, position: usize, value: Value) {
        // SAFETY: the slot is in the frame.
        unsafe { self.slot(position).expect("the position is in the frame").write(value.to_slot()) };
    }

    #[inline]
    pub fn truncate(&self, count: usize) {
        // SAFETY: the new top is between the base and the old one.
        unsafe { (*self.state).top = (*self.state).base.add(count.min(self.count())) };
    }

    /// Makes room for `count` more values, and returns whether it could. A frame holds 8,000 at most.
    pub fn reserve(&self, count: usize) -> bool {
        // SAFETY: both point into the stack.
        if unsafe { (*(*self.state).call).top.offset_from((*self.state).top) }.max(0) as usize >= count {
            return true;
        }
        let (heap, Ok(slots)) = (&self.runtime().heap, c_int::try_from(count)) else { return false };
        // SAFETY: all three point into the stack. With the limit lifted, growing it raises no error. It does not collect.
        unsafe {
            let State { stack, top, stack_last, .. } = *self.state;
            // Lua doubles a stack that is too small.
            if stack_last.offset_from(top) <= count as isize
                && !heap.has_room(stack_last.byte_offset_from_unsigned(stack))
            {
                heap.has_refused.set(true);
                return false;
            }
            heap.without_limit(|| ffi::lua_checkstack(api(self.state), slots)) != 0
        }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn push(&self, value: Value) -> Result<()> {
        // SAFETY: the slot at the top is written only when it is below the end of the call's slots.
        unsafe {
            if (*self.state).top >= (*(*self.state).call).top {
                self.grow()?;
            }
            (*self.state).top.write(value.to_slot());
            (*self.state).top = (*self.state).top.add(1);
        }
        Ok(())
    }

    #[cold]
    fn grow(&self) -> Result<()> {
        if self.reserve(64) || self.reserve(1) { Ok(()) } else { Err(self.error("stack overflow (too many results)")) }
    }

    /// Pushes a function's only result, and gives their number.
    #[inline]
    pub fn answer(&self, value: Value) -> Result<usize> {
        self.push(value).map(|()| 1)
    }

    // Tables that are always there

    /// Lua's own globals, with all of its libraries.
    pub fn globals(&self) -> Table<'_> {
        // SAFETY: the state keeps this table alive.
        unsafe { Table::new((*self.state).globals.payload.pointer.cast()) }
    }

    /// A table that no Lua code can reach.
    #[inline]
    pub fn registry(&self) -> Table<'_> {
        // SAFETY: the state keeps this table alive.
        unsafe { Table::new((*(*self.state).global).registry.payload.pointer.cast()) }
    }

    // Making and changing values

    /// Runs `allocate`, which takes about `bytes`, so that it cannot raise an error.
    #[inline]
    fn allocating<T>(&self, bytes: usize, allocate: impl FnOnce() -> T) -> Result<T> {
        let heap = &self.runtime().heap;
        if heap.has_room(bytes) { Ok(heap.without_limit(allocate)) } else { Err(self.out_of_memory()) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn string(&self, bytes: &[u8]) -> Result<Str<'_>> {
        // SAFETY: it raises no error with the limit lifted, and does not collect.
        self.allocating(size_of::<StringHeader>() + bytes.len() + 1, || unsafe {
            Str::new(intern(self.state, bytes.as_ptr(), bytes.len()))
        })
    }

    /// An empty table with room for that many elements and other fields.
    #[inline]
    pub fn table(&self, elements: usize, fields: usize) -> Result<Table<'_>> {
        let parts =
            elements.saturating_mul(size_of::<Slot>()).saturating_add(fields.saturating_mul(2 * size_of::<Node>()));
        // SAFETY: sizes within the memory limit are within Lua's, so it raises no error. It does not collect.
        self.allocating(parts.saturating_add(size_of::<RawTable>()), || unsafe {
            Table::new(layout::luaH_new(self.state, elements as c_int, fields as c_int))
        })
    }

    /// As `rawset` does.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn set(&self, table: Table, key: Value, value: Value) -> Result<()> {
        match key {
            Value::Nil => return Err(self.bare_error(b"table index is nil")),
            Value::Number(number) if number.is_nan() => return Err(self.bare_error(b"table index is NaN")),
            _ => {}
        }
        let (heap, key) = (&self.runtime().heap, key.to_slot());
        let slot = if heap.has_room(table.bytes() * MAX_TABLE_GROWTH) {
            // SAFETY: the key is valid, the limit is lifted and the table is small, so it raises no error. It does not collect.
            heap.without_limit(|| unsafe { layout::luaH_set(self.state, table.0, &key) })
        } else {
            self.slot_near_limit(table, key)?
        };
        // SAFETY: the slot is in the table, which has not changed since. No write needs a barrier.
        unsafe { slot.write(value.to_slot()) };
        Ok(())
    }

    /// Finds or adds the slot for a valid key with the limit in force, since growing the table might go far beyond that.
    #[cold]
    fn slot_near_limit(&self, table: Table, key: Slot) -> Result<*mut Slot> {
        type Request = (*mut RawTable, Slot, *mut Slot);
        unsafe extern "C-unwind" fn find(state: *mut State, request: *mut c_void) {
            // SAFETY: the request is the one below. This frame owns nothing if an error is raised.
            unsafe {
                let (table, key, found) = &mut *request.cast::<Request>();
                *found = layout::luaH_set(state, *table, key);
            }
        }
        let mut request: Request = (table.0, key, std::ptr::null_mut());
        // SAFETY: the only error is for want of memory. That one calls no handler, and leaves the stack as it was.
        let status = unsafe { layout::luaD_rawrunprotected(self.state, find, (&raw mut request).cast()) };
        if status == 0 { Ok(request.2) } else { Err(self.out_of_memory()) }
    }

    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn set_at(&self, table: Table, index: i64, value: Value) -> Result<()> {
        let Some(slot) = table.array_slot(index) else { return self.set(table, Value::Number(index as f64), value) };
        // SAFETY: the slot is in the table, and no write needs a barrier.
        unsafe { slot.write(value.to_slot()) };
        Ok(())
    }

    pub fn function<const N: usize>(&self, native: Native, upvalues: [Value; N]) -> Result<Function<'_>> {
        const { assert!(N < u8::MAX as usize) };
        // The address of the native is an upvalue too, before the others.
        let address = Slot { payload: Payload { pointer: native as *mut c_void }, tag: ffi::LUA_TLIGHTUSERDATA };
        // SAFETY: it raises no error with the limit lifted, and does not collect. Its code and all its upvalues are written.
        self.allocating(size_of::<Closure>() + (N + 1) * size_of::<Slot>(), || unsafe {
            let closure = layout::luaF_newCclosure(self.state, N as c_int + 1, self.globals().0);
            (*closure).code.c = run_native;
            let first = (&raw mut (*closure).upvalues).cast::<Slot>();
            first.write(address);
            first.add(1).cast::<[Slot; N]>().write(upvalues.map(Value::to_slot));
            Function::new(closure)
        })
    }

    #[inline]
    fn upvalue_slot(&self, number: usize) -> *mut Slot {
        // SAFETY: a function that has a frame is a closure that `function` made, and the number is within its upvalues.
        unsafe {
            let function = (*(*self.state).call).function;
            assert!((*function).tag == ffi::LUA_TFUNCTION, "a function is running");
            let closure = (*function).payload.pointer.cast::<Closure>();
            assert!((1..usize::from((*closure).upvalue_count)).contains(&number), "the function has this upvalue");
            (&raw mut (*closure).upvalues).cast::<Slot>().add(number)
        }
    }

    /// One of those that the running function was made with, counting from 1.
    #[inline]
    pub fn upvalue(&self, number: usize) -> Value<'_> {
        // SAFETY: the function keeps its upvalues alive.
        unsafe { Value::read(self.upvalue_slot(number)) }
    }

    #[inline]
    pub fn set_upvalue(&self, number: usize, value: Value) {
        // SAFETY: the slot is in the closure, and no write needs a barrier.
        unsafe { self.upvalue_slot(number).write(value.to_slot()) };
    }

    // Running Lua code

    /// Compiles source, never bytecode, and pushes the function. The error is Lua's message.
    pub fn compile(&mut self, source: &[u8], name: &CStr) -> Result<()> {
        if source.starts_with(b"\x1b") {
            return Err(self.error("attempt to load a binary chunk"));
        }
        // Lua's parser holds the name where the collector does not look (CVE-2025-49844), so it is held here as well.
        self.push(Value::String(self.string(name.to_bytes())?))?;
        self.push(Value::Nil)?;
        let position = self.count() - 1;
        self.truncate(position);
        // SAFETY: the slot that was just freed takes the result. Loading catches its own errors, and no value is borrowed.
        let status =
            unsafe { ffi::luaL_loadbuffer(api(self.state), source.as_ptr().cast(), source.len(), name.as_ptr()) };
        self.replace(position, self.last());
        self.truncate(position);
        if status == 0 { Ok(()) } else { Err(Exit::Error) }
    }

    /// Where the function takes a field of a global that `libraries` has, as in `math.pi`, it is changed to use that table
    /// without looking it up. The next instruction overwrites the table, so the function can neither keep nor change it.
    /// Returns whether the function, or one within it, assigns to any global.
    pub fn inline_libraries(&self, function: Function, libraries: Table) -> bool {
        // SAFETY: the state is alive, and its first call is the only one without a function.
        unsafe {
            assert!((*(*(*self.state).call).function).tag != ffi::LUA_TFUNCTION, "no function is running");
            bytecode::inline_libraries(self.state, function, libraries)
        }
    }

    /// Calls the function at `position` with the values above it, and leaves its results, or its error, in their place.
    /// `handler` is the offset on the stack of the function that sees an error first, or 0.
    #[inline]
    fn protected_call(&mut self, position: usize, handler: isize) -> Result<()> {
        unsafe extern "C-unwind" fn call(state: *mut State, function: *mut c_void) {
            // SAFETY: the function and its arguments end the stack. This frame owns nothing if an error is raised.
            unsafe { layout::luaD_call(state, function.cast(), ffi::LUA_MULTRET) };
        }
        let function = self.slot(position).expect("the function is in the frame");
        // SAFETY: any error ends in `luaD_pcall`, which raises none itself, since the messages that it gives already exist.
        // No value is borrowed while the collector may run. The results may go beyond the call's slots, though not beyond
        // the stack, and Lua's own API then extends the call over them.
        let status = unsafe {
            let offset = function.byte_offset_from((*self.state).stack);
            let status = layout::luaD_pcall(self.state, call, function.cast(), offset, handler);
            let call = (*self.state).call;
            (*call).top = (*call).top.max((*self.state).top);
            status
        };
        if status == 0 { Ok(()) } else { Err(Exit::Error) }
    }

    /// Calls the function at `position` with the values above it, and leaves its results in their place.
    #[inline]
    pub fn call(&mut self, position: usize) -> Result<()> {
        // SAFETY: the state is alive.
        self.protected_call(position, unsafe { (*self.state).error_handler })
    }

    /// The same, but the function at `handler` is given any error while the calls that led to it are still on the stack.
    #[inline]
    pub fn call_with_handler(&mut self, position: usize, handler: usize) -> Result<()> {
        let handler = self.slot(handler).filter(|_| handler < position).expect("the handler is below the function");
        // SAFETY: the slot is in the stack.
        self.protected_call(position, unsafe { handler.byte_offset_from((*self.state).stack) })
    }

    /// As [`Self::call`], but it returns whether the call succeeded, and if not leaves the error at `position`.
    /// It fails only if the script is stopped.
    #[inline]
    pub fn try_call(&mut self, position: usize) -> Result<bool> {
        let has_succeeded = self.protected_call(position, 0).is_ok();
        if self.runtime().must_stop() { Err(self.stop()) } else { Ok(has_succeeded) }
    }

    // Errors and limits

    /// Fails if the script is to stop. Any loop that may run for long must call it, and it costs next to nothing.
    #[inline]
    pub fn poll(&self) -> Result<()> {
        // SAFETY: the state is alive.
        if unsafe { (*self.state).hook_mask.load(Relaxed) == 0 || tick(self.state) } {
            Ok(())
        } else {
            Err(self.stop())
        }
    }

    /// Empties the frame but for the error.
    #[cold]
    pub fn throw(&self, error: Value) -> Exit {
        // SAFETY: every call has at least twenty slots.
        unsafe {
            (*self.state).base.write(error.to_slot());
            (*self.state).top = (*self.state).base.add(1);
        }
        Exit::Error
    }

    /// An error that starts with the caller's place in its source, as those of Lua's own functions do.
    #[cold]
    pub fn error(&self, message: impl AsRef<[u8]>) -> Exit {
        let place = self.caller(1).and_then(|caller| Some(format!("{}:{}: ", caller.source, caller.line?)));
        self.bare_error(&[place.unwrap_or_default().as_bytes(), message.as_ref()].concat())
    }

    /// An error with no place, as Lua's core gives while a C function is running.
    #[cold]
    fn bare_error(&self, message: &[u8]) -> Exit {
        match self.string(message) {
            Ok(message) => self.throw(Value::String(message)),
            Err(exit) => exit,
        }
    }

    /// Ends the script with an error that it cannot catch.
    #[cold]
    pub fn stop(&self) -> Exit {
        self.runtime().is_stopped.set(true);
        self.throw(Value::Nil)
    }

    #[cold]
    pub fn out_of_memory(&self) -> Exit {
        self.runtime().heap.has_refused.set(true);
        self.stop()
    }

    pub fn used_bytes(&self) -> usize {
        self.runtime().heap.used_bytes()
    }

    pub fn is_out_of_memory(&self) -> bool {
        self.runtime().heap.has_refused.get()
    }

    /// Level 0 is the running function, 1 is the one that called it, and so on.
    pub fn caller(&self, level: u8) -> Option<Caller> {
        // SAFETY: zeros are valid for the record. With these options Lua only fills it in, with strings that end in a zero.
        unsafe {
            let mut record: ffi::lua_Debug = std::mem::zeroed();
            if ffi::lua_getstack(api(self.state), level.into(), &mut record) == 0 {
                return None;
            }
            ffi::lua_getinfo(api(self.state), c"Sln".as_ptr(), &mut record);
            let text = |start: *const std::ffi::c_char| {
                (!start.is_null()).then(|| CStr::from_ptr(start).to_string_lossy().into_owned())
            };
            Some(Caller {
                source: text(record.short_src.as_ptr())?,
                line: u32::try_from(record.currentline).ok().filter(|&line| line > 0),
                name: text(record.name),
                is_method: text(record.namewhat).is_some_and(|kind| kind == "method"),
            })
        }
    }
}

/// A call in progress.
pub struct Caller {
    pub source: String,
    /// `None` unless the function is written in Lua.
    pub line: Option<u32>,
    /// The name by which it was called.
    pub name: Option<String>,
    pub is_method: bool,
}

/// The C function of every [`Native`].
///
/// # Safety
/// Only Lua may call it, as a closure that [`Frame::function`] made.
unsafe extern "C-unwind" fn run_native(lua: *mut ffi::lua_State) -> c_int {
    /// Unwinding must not reach Lua's frames, and a panic ends the server in any case.
    #[inline]
    fn or_abort<T>(work: impl FnOnce() -> T) -> T {
        catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort())
    }
    let state = lua.cast::<State>();
    // SAFETY: the closure's first upvalue is a native. Any other frame is lent mutably to the call that led here. Once the
    // native has returned, no value is borrowed and nothing needs dropping, so Lua may collect or raise an error.
    unsafe {
        let closure = (*(*(*state).call).function).payload.pointer.cast::<Closure>();
        let address = (*(&raw const (*closure).upvalues).cast::<Slot>()).payload.pointer;
        let mut frame = Frame::new(state);
        let outcome = or_abort(|| std::mem::transmute::<*mut c_void, Native>(address)(&mut frame));
        if (*(*state).global).total_bytes >= (*(*state).global).collection_threshold {
            layout::luaC_step(state);
        }
        match outcome {
            Ok(results) => results.min(frame.count()) as c_int,
            Err(Exit::Error) => ffi::lua_error(lua),
            Err(Exit::Fallback) => or_abort(|| match frame.upvalue(1) {
                Value::Function(function) if !function.is_lua() => (*function.0).code.c,
                _ => unreachable!("a native falls back only on a C function"),
            })(lua),
        }
    }
}
