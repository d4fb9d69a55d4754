//! ROMA's commands on a key of any type: `set_expt`, `get_expt` and `out`.

use super::reply::{Fault, NOT_DELETED, Reply};
use super::{Arguments, date};
use crate::command::{Context, keys, number};
use crate::protocol::lines::reply::{DELETED, NOT_STORED, STORED};
use crate::store::Key;

pub const ARGUMENT_COUNT: &[u8] = b"CLIENT_ERROR Wrong number of arguments.\r\n";

/// The expiry that ROMA shows for a key that has none.
const NEVER: i64 = i32::MAX as i64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    SetExpiry,
    GetExpiry,
    Out,
}

impl Command {
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"set_expt" => Self::SetExpiry,
            b"get_expt" => Self::GetExpiry,
            b"out" => Self::Out,
            _ => return None,
        })
    }

    pub(super) fn run(self, key: &Key, mut words: Arguments, cx: &mut Context, reply: &mut Reply) -> Result<(), Fault> {
        match self {
            Self::SetExpiry => reply.line(if keys::touch(cx, key, words.deadline(cx)?) { STORED } else { NOT_STORED }),
            Self::Out => reply.line(if keys::delete(cx, key) { DELETED } else { NOT_DELETED }),
            Self::GetExpiry => {
                let as_number = match (words.0.next(), words.0.next()) {
                    (None, _) => false,
                    (Some(b"unix"), None) => true,
                    (Some(_), None) => return Err(Fault::Line(b"CLIENT_ERROR Wrong format of arguments.\r\n")),
                    (Some(_), Some(_)) => return Err(Fault::Line(ARGUMENT_COUNT)),
                };
                if let Some(deadline) = cx.peek(key, |item| item.map(|item| item.deadline())) {
                    let seconds = cx.now().unix_ms_of(deadline).map_or(NEVER, |unix_ms| unix_ms / 1000);
                    match as_number {
                        true => number::append(reply.out, seconds),
                        false => reply.out.extend_from_slice(&date::of_expiry(seconds)),
                    }
                    reply.line(b"\r\n")?;
                }
                reply.end()
            }
        }
    }
}
