//! The binary protocol's opcodes, and the frame that each must come in.

use crate::command::memcached::Mode;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    /// `touch` is a get that sets the deadline and sends no value.
    Get {
        with_key: bool,
        with_value: bool,
        touches: bool,
    },
    Store(Mode),
    Delete,
    Increment,
    Decrement,
    Flush,
    Noop,
    Version,
    Stat,
    Quit,
    ListMechanisms,
    LogIn,
}

impl Operation {
    /// Whether the three parts of a request's body may have these lengths.
    #[inline(always)]
    pub fn takes(self, extras: usize, key: usize, value: usize) -> bool {
        match self {
            Self::Get { touches, .. } => extras == 4 * usize::from(touches) && key > 0 && value == 0,
            Self::Store(Mode::Append | Mode::Prepend) => extras == 0 && key > 0,
            Self::Store(_) => extras == 8 && key > 0,
            Self::Delete => extras == 0 && key > 0 && value == 0,
            Self::Increment | Self::Decrement => extras == 20 && key > 0 && value == 0,
            Self::Flush => (extras == 0 || extras == 4) && key + value == 0,
            Self::Stat => extras + value == 0,
            Self::Noop | Self::Version | Self::Quit | Self::ListMechanisms => extras + key + value == 0,
            Self::LogIn => extras == 0,
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Opcode {
    pub operation: Operation,
    pub quiet: bool,
}

/// Each operation with its opcode, and that of its quiet form.
pub const OPCODES: &[(Operation, u8, Option<u8>)] = &[
    (Operation::Get { with_key: false, with_value: true, touches: false }, 0x00, Some(0x09)),
    (Operation::Get { with_key: true, with_value: true, touches: false }, 0x0c, Some(0x0d)),
    (Operation::Get { with_key: false, with_value: false, touches: true }, 0x1c, None),
    (Operation::Get { with_key: false, with_value: true, touches: true }, 0x1d, Some(0x1e)),
    (Operation::Get { with_key: true, with_value: true, touches: true }, 0x23, Some(0x24)),
    (Operation::Store(Mode::Set), 0x01, Some(0x11)),
    (Operation::Store(Mode::Add), 0x02, Some(0x12)),
    (Operation::Store(Mode::Replace), 0x03, Some(0x13)),
    (Operation::Store(Mode::Append), 0x0e, Some(0x19)),
    (Operation::Store(Mode::Prepend), 0x0f, Some(0x1a)),
    (Operation::Delete, 0x04, Some(0x14)),
    (Operation::Increment, 0x05, Some(0x15)),
    (Operation::Decrement, 0x06, Some(0x16)),
    (Operation::Quit, 0x07, Some(0x17)),
    (Operation::Flush, 0x08, Some(0x18)),
    (Operation::Noop, 0x0a, None),
    (Operation::Version, 0x0b, None),
    (Operation::Stat, 0x10, None),
    (Operation::ListMechanisms, 0x20, None),
    (Operation::LogIn, 0x21, None),
];

static BY_BYTE: [Option<Opcode>; 256] = {
    let (mut table, mut row) = ([None; 256], 0);
    while row < OPCODES.len() {
        let (operation, loud, quiet) = OPCODES[row];
        table[loud as usize] = Some(Opcode { operation, quiet: false });
        if let Some(quiet) = quiet {
            table[quiet as usize] = Some(Opcode { operation, quiet: true });
        }
        row += 1;
    }
    table
};

impl Opcode {
    #[inline(always)]
    pub fn of(byte: u8) -> Option<Self> {
        BY_BYTE[usize::from(byte)]
    }
}
