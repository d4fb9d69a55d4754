//! Reads and changes what a compiled function does with globals.

use std::ptr::slice_from_raw_parts_mut;

use super::layout::{Prototype, Slot, State, luaM_realloc_};
use super::runtime;
use super::value::{Function, Table, Value};

const LOAD_CONSTANT: u32 = 1;
const GET_GLOBAL: u32 = 5;
const GET_TABLE: u32 = 6;
const SET_GLOBAL: u32 = 7;
const SET_LIST: u32 = 34;

/// ```text
///  31      23 22      14 13     6 5      0
/// |    B     |    C     |   A    | opcode |
/// |      constant       |
/// ```
#[derive(Clone, Copy)]
struct Instruction(u32);

impl Instruction {
    fn load_constant(register: u32, constant: usize) -> Self {
        assert!(constant < 1 << 18);
        Self((constant as u32) << 14 | register << 6 | LOAD_CONSTANT)
    }

    fn opcode(self) -> u32 {
        self.0 & 0x3f
    }

    fn a(self) -> u32 {
        self.0 >> 6 & 0xff
    }

    fn b(self) -> u32 {
        self.0 >> 23
    }

    fn c(self) -> u32 {
        self.0 >> 14 & 0x1ff
    }

    fn constant(self) -> usize {
        (self.0 >> 14) as usize
    }

    /// Whether it is `register = register[key]`, with the key held elsewhere.
    fn replaces_with_field(self, register: u32) -> bool {
        self.opcode() == GET_TABLE && self.a() == register && self.b() == register && self.c() != register
    }
}

/// Does the work of [`Frame::inline_libraries`](super::Frame::inline_libraries).
///
/// # Safety
/// The state must be alive and running no function, and both values must be its own.
pub unsafe fn inline_libraries(state: *mut State, function: Function, libraries: Table) -> bool {
    let mut assigns_globals = false;
    // SAFETY: the code of a Lua function is its prototype.
    let mut pending = Vec::from_iter(function.is_lua().then(|| unsafe { (*function.0).code.lua }));
    while let Some(prototype) = pending.pop() {
        // SAFETY: the function keeps its prototypes alive, and nothing else is using them. Each array has the length beside
        // it. Lua's compiler ends all code with a return, and names a global by a constant that exists.
        unsafe {
            pending.extend((0..(*prototype).child_count as usize).map(|at| *(*prototype).children.add(at)));
            let code =
                &mut *slice_from_raw_parts_mut((*prototype).instructions, (*prototype).instruction_count as usize);
            let (first_added, mut at) = ((*prototype).constant_count as usize, 0);
            while at + 1 < code.len() {
                let (this, next) = (Instruction(code[at]), Instruction(code[at + 1]));
                assigns_globals |= this.opcode() == SET_GLOBAL;
                if this.opcode() == GET_GLOBAL
                    && next.replaces_with_field(this.a())
                    && let library @ Value::Table(_) =
                        libraries.get(Value::read((*prototype).constants.add(this.constant())))
                {
                    code[at] =
                        Instruction::load_constant(this.a(), add_constant(state, prototype, first_added, library)).0;
                }
                // In a very long table constructor, the word after this instruction is a number.
                at += if this.opcode() == SET_LIST && this.c() == 0 { 2 } else { 1 };
            }
        }
    }
    assigns_globals
}

/// Returns the index of a constant with this value, adding one if there is none from `first` on.
///
/// # Safety
/// The prototype and the value must be of this state, and the prototype must not be running.
unsafe fn add_constant(state: *mut State, prototype: *mut Prototype, first: usize, value: Value) -> usize {
    // SAFETY: the array has `count` slots, and is resized with that size. With the limit lifted that raises no error.
    unsafe {
        let (constants, count) = ((*prototype).constants, (*prototype).constant_count as usize);
        (first..count).find(|&at| Value::read(constants.add(at)) == value).unwrap_or_else(|| {
            let bytes = count * size_of::<Slot>();
            let grow = || luaM_realloc_(state, constants.cast(), bytes, bytes + size_of::<Slot>());
            (*prototype).constants = runtime(state).heap.without_limit(grow).cast();
            (*prototype).constants.add(count).write(value.to_slot());
            (*prototype).constant_count += 1;
            count
        })
    }
}
