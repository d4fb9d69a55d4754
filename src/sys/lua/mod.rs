//! A Lua 5.1 state, and a safe way to write its library functions in Rust.
//!
//! Three rules make it safe:
//! - Lua raises an error by `longjmp`, which must never cross a Rust frame that owns something. No method of [`Frame`]
//!   raises one. It returns an [`Exit`], and the error is raised once the Rust function has returned.
//! - The collector runs only when a Rust function has returned or has lent out its frame mutably, so a [`Value`] that
//!   borrows the frame cannot outlive its object. Each collection is a whole cycle, so no write needs a barrier.
//! - A thread has one state at most, so a value cannot reach a state that is not its own.

mod bytecode;
mod frame;
mod heap;
mod interning;
mod layout;
#[cfg(test)]
mod tests;
mod ticker;
mod value;

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use mlua_sys as ffi;

pub use frame::{Exit, Frame, Native, Result};
use heap::Heap;
use layout::{State, api};
use ticker::Ticker;
pub use value::{Str, Table, Value};

/// Lua collects when its memory has doubled. It is told that it holds this much more than it does, or else it would mark
/// all the libraries again after every few short scripts.
const BALLAST_BYTES: usize = 256 << 10;
/// For a state without a [`Ticker`]. One instruction can copy tens of megabytes, so the number is small.
const INSTRUCTIONS_PER_TICK: c_int = 200;
/// Lua makes this string after it has caught an error, where a lack of memory would end the process. So we make it first.
const NESTED_ERROR: &[u8] = b"error in error handling";
/// In an object's colour, it keeps the collector from freeing the object.
const FIXED_BIT: u8 = 1 << 5;

thread_local! {
    static HAS_STATE: Cell<bool> = const { Cell::new(false) };
}

/// What we keep beside a state. Lua holds its address for the allocator.
struct Runtime {
    heap: Heap,
    ticker: Option<Ticker>,
    may_continue: Cell<fn() -> bool>,
    is_stopped: Cell<bool>,
}

impl Runtime {
    fn must_stop(&self) -> bool {
        self.is_stopped.get() || self.heap.has_refused.get()
    }
}

/// # Safety
/// `state` must be that of a [`Lua`] which outlives `'a`.
#[inline]
unsafe fn runtime<'a>(state: *mut State) -> &'a Runtime {
    // SAFETY: the state was made with its runtime's address, and nothing borrows a runtime mutably.
    unsafe { &*(*(*state).global).allocator_data.cast() }
}

pub struct Lua {
    state: *mut State,
    runtime: Rc<Runtime>,
}

impl Lua {
    /// With Lua's base, string, table and math libraries.
    pub fn new(memory_limit_bytes: usize) -> Self {
        Self::with_ticker(memory_limit_bytes, Ticker::start())
    }

    fn with_ticker(memory_limit_bytes: usize, ticker: Option<Ticker>) -> Self {
        // The libraries fit in the least, and the most keeps a table far from the size at which Lua refuses it.
        assert!((1 << 20..=1 << 28).contains(&memory_limit_bytes));
        assert!(!HAS_STATE.replace(true), "a thread has one Lua state at most");
        let instructions_per_tick = if ticker.is_some() { 1 } else { INSTRUCTIONS_PER_TICK };
        let runtime = Rc::new(Runtime {
            heap: Heap::new(memory_limit_bytes),
            ticker,
            may_continue: Cell::new(|| true),
            is_stopped: Cell::new(false),
        });
        // SAFETY: the runtime outlives the state. Only a lack of memory could fail these calls, and the limit is ample.
        unsafe {
            let lua = ffi::lua_newstate(allocate, Rc::as_ptr(&runtime).cast_mut().cast());
            // With no bound on a step, each is a whole cycle. That also keeps garbage of large strings from reaching the
            // limit, since Lua takes one step for an allocation of any size, and does not collect when one fails.
            ffi::lua_gc(lua, ffi::LUA_GCSETSTEPMUL, 0);
            for open in [ffi::luaopen_base, ffi::luaopen_string, ffi::luaopen_table, ffi::luaopen_math] {
                ffi::lua_pushcfunction(lua, open);
                ffi::lua_call(lua, 0, 0);
            }
            ffi::lua_sethook(lua, Some(hook), ffi::LUA_MASKCOUNT, instructions_per_tick);
            let state = lua.cast::<State>();
            (*interning::intern(state, NESTED_ERROR.as_ptr(), NESTED_ERROR.len())).colour |= FIXED_BIT;
            (*(*state).global).total_bytes += BALLAST_BYTES;
            Self { state, runtime }
        }
    }

    pub fn used_bytes(&self) -> usize {
        self.runtime.heap.used_bytes()
    }

    /// Gives `work` an empty frame. `may_continue` is asked every few milliseconds of processor time, and stops the
    /// script if it says no.
    #[inline]
    pub fn enter<T>(&mut self, may_continue: fn() -> bool, work: impl FnOnce(&mut Frame) -> T) -> T {
        self.runtime.may_continue.set(may_continue);
        self.runtime.is_stopped.set(false);
        self.runtime.heap.has_refused.set(false);
        // SAFETY: the state is alive and no call is running in it. The mutable borrow makes this the only frame.
        let (mut frame, hook_mask) = unsafe { (Frame::new(self.state), &(*self.state).hook_mask) };
        frame.truncate(0);
        ticker::while_ticking(hook_mask, || work(&mut frame))
    }
}

impl Drop for Lua {
    fn drop(&mut self) {
        // SAFETY: no frame or value outlives its state, and the runtime is dropped after this.
        unsafe { ffi::lua_close(api(self.state)) };
        HAS_STATE.set(false);
    }
}

/// # Safety
/// Only Lua may call it, with the address of its runtime.
unsafe extern "C" fn allocate(runtime: *mut c_void, block: *mut c_void, old_len: usize, new_len: usize) -> *mut c_void {
    // SAFETY: Lua 5.1 passes a block that it got here with its size, or null and 0.
    unsafe { (*runtime.cast::<Runtime>()).heap.resize(block, old_len, new_len) }
}

/// Answers a tick, and returns whether the script may go on. It cannot unwind, since Lua's frames are below it.
///
/// # Safety
/// `state` must be that of a live [`Lua`].
#[cold]
unsafe extern "C" fn tick(state: *mut State) -> bool {
    // SAFETY: the caller's promise.
    let (runtime, hook_mask) = unsafe { (runtime(state), &(*state).hook_mask) };
    if runtime.ticker.is_some() {
        hook_mask.store(0, Relaxed);
    }
    if !runtime.may_continue.get()() {
        runtime.is_stopped.set(true);
    }
    !runtime.must_stop()
}

/// # Safety
/// Only Lua may call it, as its hook.
unsafe extern "C-unwind" fn hook(lua: *mut ffi::lua_State, _: *mut ffi::lua_Debug) {
    // SAFETY: a hook has free slots and may raise an error. This frame owns nothing.
    unsafe {
        if !tick(lua.cast()) {
            ffi::lua_pushnil(lua);
            ffi::lua_error(lua);
        }
    }
}
