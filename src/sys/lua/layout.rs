//! Lua 5.1.5's own structures, and those of its internal functions that we call.
//!
//! Lua's C API costs a call or two for each value, and most of it may run the collector. Reading these structures does
//! neither. Lua 5.1 has had its last release, and the tests compare what is read here with what its compiler made.
//! A structure that we never allocate stops at the last field that we use.

use std::ffi::{c_char, c_int, c_void};
use std::sync::atomic::AtomicU8;

use mlua_sys::{lua_CFunction, lua_State};

/// `TValue`: a place on the stack or in a table.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Slot {
    pub payload: Payload,
    pub tag: c_int,
}

#[repr(C)]
#[derive(Clone, Copy)]
pub union Payload {
    pub pointer: *mut c_void,
    /// Those of a number, or 0 or 1 for a boolean.
    pub bits: u64,
}

/// `TString`. The bytes follow it, and then a zero.
#[repr(C)]
pub struct StringHeader {
    pub next: *mut StringHeader,
    pub tag: u8,
    pub colour: u8,
    pub keyword: u8,
    pub hash: u32,
    pub len: usize,
}

#[repr(C)]
pub struct Node {
    pub value: Slot,
    pub key: Slot,
    _next: *mut Node,
}

#[repr(C)]
pub struct RawTable {
    _next: *mut c_void,
    _tag_colour_and_flags: [u8; 3],
    pub log2_nodes: u8,
    pub metatable: *mut RawTable,
    pub array: *mut Slot,
    pub nodes: *mut Node,
    _last_free: *mut Node,
    _gray_list: *mut c_void,
    pub array_len: c_int,
}

#[repr(C)]
pub struct Closure {
    _next: *mut c_void,
    _tag_and_colour: [u8; 2],
    pub is_c: u8,
    pub upvalue_count: u8,
    _gray_list: *mut c_void,
    pub environment: *mut RawTable,
    pub code: Code,
    /// Only those of a C function are slots.
    pub upvalues: [Slot; 0],
}

#[repr(C)]
pub union Code {
    pub c: lua_CFunction,
    pub lua: *mut Prototype,
}

/// `Proto`: a compiled function.
#[repr(C)]
pub struct Prototype {
    _next: *mut c_void,
    _tag_and_colour: [u8; 2],
    pub constants: *mut Slot,
    pub instructions: *mut u32,
    pub children: *const *mut Prototype,
    _debug_information: [*const c_void; 4],
    _upvalue_count: c_int,
    pub constant_count: c_int,
    pub instruction_count: c_int,
    _line_count: c_int,
    pub child_count: c_int,
}

#[repr(C)]
pub struct CallInfo {
    _base: *mut Slot,
    pub function: *mut Slot,
    /// The end of the slots that the call may use.
    pub top: *mut Slot,
}

/// `global_State`.
#[repr(C)]
pub struct Global {
    pub string_buckets: *mut *mut StringHeader,
    pub string_count: u32,
    pub string_bucket_count: c_int,
    _allocator: *const c_void,
    pub allocator_data: *mut c_void,
    pub current_white: u8,
    _collector_phase: u8,
    _swept_buckets: c_int,
    _collector_lists: [*mut c_void; 6],
    _concatenation_buffer: [usize; 3],
    pub collection_threshold: usize,
    pub total_bytes: usize,
    _estimate_and_debt: [usize; 2],
    _pause_and_step: [c_int; 2],
    _panic: *const c_void,
    pub registry: Slot,
}

/// `lua_State`.
#[repr(C)]
pub struct State {
    _next: *mut c_void,
    _tag_colour_and_status: [u8; 3],
    pub top: *mut Slot,
    pub base: *mut Slot,
    pub global: *mut Global,
    pub call: *mut CallInfo,
    _saved_pc: *const u32,
    pub stack_last: *mut Slot,
    pub stack: *mut Slot,
    _calls: [*mut CallInfo; 2],
    _sizes: [c_int; 2],
    _c_calls: [u16; 2],
    /// A signal handler writes it.
    pub hook_mask: AtomicU8,
    _allows_hook: u8,
    _hook_counts: [c_int; 2],
    _hook: *const c_void,
    pub globals: Slot,
    _environment: Slot,
    _open_upvalues: *mut c_void,
    _gray_list: *mut c_void,
    _error_jump: *mut c_void,
    /// Where the handler of errors is, in bytes from the start of the stack, or 0.
    pub error_handler: isize,
}

const _: () = assert!(size_of::<Slot>() == 16 && size_of::<StringHeader>() == 24 && size_of::<Node>() == 40);
const _: () = assert!(size_of::<RawTable>() == 64 && size_of::<State>() == 184);

pub type Protected = unsafe extern "C-unwind" fn(*mut State, *mut c_void);

unsafe extern "C-unwind" {
    pub fn luaC_step(state: *mut State);
    pub fn luaD_call(state: *mut State, function: *mut Slot, results: c_int);
    pub fn luaD_pcall(state: *mut State, run: Protected, data: *mut c_void, old_top: isize, handler: isize) -> c_int;
    pub fn luaD_rawrunprotected(state: *mut State, run: Protected, data: *mut c_void) -> c_int;
    pub fn luaF_newCclosure(state: *mut State, upvalues: c_int, environment: *mut RawTable) -> *mut Closure;
    pub fn luaH_get(table: *mut RawTable, key: *const Slot) -> *const Slot;
    pub fn luaH_getn(table: *mut RawTable) -> c_int;
    pub fn luaH_getstr(table: *mut RawTable, key: *mut StringHeader) -> *const Slot;
    pub fn luaH_new(state: *mut State, array_len: c_int, nodes: c_int) -> *mut RawTable;
    pub fn luaH_set(state: *mut State, table: *mut RawTable, key: *const Slot) -> *mut Slot;
    pub fn luaM_realloc_(state: *mut State, block: *mut c_void, old_len: usize, new_len: usize) -> *mut c_void;
    pub fn luaO_str2d(text: *const c_char, number: *mut f64) -> c_int;
}

/// The same state, as the C API's bindings name it.
#[inline]
pub fn api(state: *mut State) -> *mut lua_State {
    state.cast()
}
