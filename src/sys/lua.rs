//! A Rust function that works directly on Lua's stack, for the one call that scripts make by the million.
//!
//! mlua gives each argument and result a handle, and under a memory limit protects each allocation by itself.
//! Here a failed allocation raises Lua's error as it would in C: by a `longjmp` over our frames. So the call has two
//! phases. [`Native::call`] runs first and cannot touch Lua's heap. Then the result is pushed by frames that own
//! nothing to drop.

use std::ffi::{CStr, c_int};
use std::marker::PhantomData;
use std::mem::ManuallyDrop;
use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind};

use arrayvec::ArrayVec;
use mlua::{Function, Lua, ffi, lua_State};

/// A result between the phases. It is on the thread's stack, so that a `longjmp` leaks nothing.
pub type Encoded = ArrayVec<u8, { 32 << 10 }>;

pub trait Native {
    /// Returns whether it has encoded its result. If not, the function's fallback gives the result or the error.
    fn call(arguments: Arguments, result: &mut Encoded) -> bool;

    /// Takes the next token from the start of an encoded result.
    fn decode<'a>(encoded: &mut &'a [u8]) -> Token<'a>;
}

#[derive(Clone, Copy)]
pub enum Token<'a> {
    False,
    Number(f64),
    String(&'a [u8]),
    /// A table with one field, which holds a string.
    Field(&'static CStr, &'a [u8]),
    /// That many elements follow.
    Array(u16),
}

pub enum Argument<'a> {
    String(&'a [u8]),
    Number(f64),
    Other,
}

/// The arguments of the running call, which stay on Lua's stack for `'a`.
pub struct Arguments<'a> {
    state: *mut lua_State,
    indices: RangeInclusive<c_int>,
    strings: PhantomData<&'a [u8]>,
}

impl<'a> Iterator for Arguments<'a> {
    type Item = Argument<'a>;

    #[inline]
    fn next(&mut self) -> Option<Argument<'a>> {
        let index = self.indices.next()?;
        // SAFETY: the index is within the running call's frame. Reading a value as the type that it has neither
        // allocates nor raises. Lua never moves or changes a string, and does not free one that is on its stack.
        Some(unsafe {
            match ffi::lua_type(self.state, index) {
                ffi::LUA_TSTRING => {
                    let mut len = 0;
                    let start = ffi::lua_tolstring(self.state, index, &mut len);
                    Argument::String(std::slice::from_raw_parts(start.cast(), len))
                }
                ffi::LUA_TNUMBER => Argument::Number(ffi::lua_tonumber(self.state, index)),
                _ => Argument::Other,
            }
        })
    }
}

/// Makes `N` a Lua function. `fallback` is called with no arguments.
pub fn function<N: Native>(lua: &Lua, fallback: Function) -> mlua::Result<Function> {
    // SAFETY: `exec_raw` runs this in a protected call with `fallback` on the stack, which becomes the one upvalue.
    unsafe { lua.exec_raw(fallback, |state| ffi::lua_pushcclosure(state, enter::<N>, 1)) }
}

/// Unwinding must not reach Lua's frames, and a panic ends the server in any case.
#[inline(always)]
fn or_abort<T>(work: impl FnOnce() -> T) -> T {
    catch_unwind(AssertUnwindSafe(work)).unwrap_or_else(|_| std::process::abort())
}

/// # Safety
/// Only Lua may call it, as the closure that [`function`] makes.
unsafe extern "C-unwind" fn enter<N: Native>(state: *mut lua_State) -> c_int {
    let mut result = ManuallyDrop::new(Encoded::new());
    // SAFETY: `state` is running this call, and its frame holds just the arguments.
    let arguments = Arguments { state, indices: 1..=unsafe { ffi::lua_gettop(state) }, strings: PhantomData };
    let is_encoded = or_abort(|| N::call(arguments, &mut result));
    // SAFETY: `N::call` takes any lifetime, so it has kept no argument. The emptied frame has Lua's 20 free slots, and
    // the upvalue is the fallback. Nothing here needs dropping if Lua raises an error.
    unsafe {
        ffi::lua_settop(state, 0);
        if is_encoded {
            push::<N>(state, &mut &result[..]);
        } else {
            ffi::lua_pushvalue(state, ffi::lua_upvalueindex(1));
            ffi::lua_call(state, 0, 1);
        }
    }
    1
}

/// Pushes one value.
///
/// # Safety
/// `state` must be running a C function and have two free slots. No frame up to that function may need dropping.
unsafe fn push<N: Native>(state: *mut lua_State, encoded: &mut &[u8]) {
    // SAFETY: Lua copies exactly these bytes. Each use below has a free slot for the string.
    let push_string = |text: &[u8]| unsafe { ffi::lua_pushlstring_(state, text.as_ptr().cast(), text.len()) };
    // SAFETY: no arm but the last uses more than two slots, and that one asks for its own. Each table that is written
    // is the one just made, under the value. A token needs no dropping.
    unsafe {
        match or_abort(|| N::decode(encoded)) {
            Token::False => ffi::lua_pushboolean(state, 0),
            Token::Number(number) => ffi::lua_pushnumber(state, number),
            Token::String(text) => push_string(text),
            Token::Field(name, text) => {
                ffi::lua_createtable(state, 0, 1);
                push_string(text);
                ffi::lua_setfield(state, -2, name.as_ptr());
            }
            Token::Array(len) => {
                ffi::luaL_checkstack(state, 3, c"result nested too deeply".as_ptr());
                ffi::lua_createtable(state, len.into(), 0);
                for index in 1..=len {
                    push::<N>(state, encoded);
                    ffi::lua_rawseti_(state, -2, index.into());
                }
            }
        }
    }
}
