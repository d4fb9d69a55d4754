//! Finds what a compiled function does with globals.

use super::layout::Prototype;
use super::value::{Function, Value};

const GET_GLOBAL: u32 = 5;
const GET_TABLE: u32 = 6;
const SET_GLOBAL: u32 = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GlobalUse {
    Assigned,
    /// As `math` is in `math.pi`: the next instruction replaces its value with one of its fields.
    Indexed,
    /// Its value may be kept, or passed on.
    Read,
}

/// ```text
///  31      23 22      14 13     6 5      0
/// |    B     |    C     |   A    | opcode |
/// |      constant       |
/// ```
#[derive(Clone, Copy)]
struct Instruction(u32);

impl Instruction {
    fn opcode(self) -> u32 {
        self.0 & 0x3f
    }

    fn a(self) -> u32 {
        self.0 >> 6 & 0xff
    }

    fn constant(self) -> usize {
        (self.0 >> 14) as usize
    }

    /// Whether it is `register = register[key]`, with the key held elsewhere.
    fn replaces_with_field(self, register: u32) -> bool {
        let (b, c) = (self.0 >> 23, self.0 >> 14 & 0x1ff);
        self.opcode() == GET_TABLE && self.a() == register && b == register && c != register
    }
}

impl<'a> Function<'a> {
    /// Each use of a global, with its name, in this function and those within it. A word of data in the code of a
    /// very long table constructor may be listed too.
    pub fn global_uses(self) -> Vec<(GlobalUse, Value<'a>)> {
        let mut uses = Vec::new();
        // SAFETY: the code of a Lua function is its prototype.
        let mut pending: Vec<*const Prototype> =
            self.is_lua().then(|| unsafe { (*self.0).code.lua }).into_iter().collect();
        while let Some(prototype) = pending.pop() {
            // SAFETY: the function keeps its prototypes alive and unchanged, and each array has the length beside it.
            let (code, constants, children) = unsafe {
                let it = &*prototype;
                (
                    array(it.instructions, it.instruction_count),
                    array(it.constants, it.constant_count),
                    array(it.children, it.child_count),
                )
            };
            pending.extend(children);
            // The last instruction is always a return.
            for (this, next) in code.windows(2).map(|pair| (Instruction(pair[0]), Instruction(pair[1]))) {
                let kind = match this.opcode() {
                    SET_GLOBAL => GlobalUse::Assigned,
                    GET_GLOBAL if next.replaces_with_field(this.a()) => GlobalUse::Indexed,
                    GET_GLOBAL => GlobalUse::Read,
                    _ => continue,
                };
                // SAFETY: a prototype keeps its constants alive.
                uses.extend(constants.get(this.constant()).map(|name| (kind, unsafe { Value::read(name) })));
            }
        }
        uses
    }
}

/// # Safety
/// Unless `len` is 0, `start` must be the first of that many elements, which stay unchanged for `'a`.
unsafe fn array<'a, T>(start: *const T, len: i32) -> &'a [T] {
    // SAFETY: the caller's promise.
    if len == 0 { &[] } else { unsafe { std::slice::from_raw_parts(start, len as usize) } }
}
