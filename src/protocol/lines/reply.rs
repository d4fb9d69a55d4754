//! Reply lines that several commands share.

use crate::command::{Context, number};
use crate::insight::ProtocolName;
use crate::replies::Replies;
use crate::store::Value;
use crate::sys::append::Append;

pub const ERROR: &[u8] = b"ERROR\r\n";
pub const BAD_FORMAT: &[u8] = b"CLIENT_ERROR bad command line format\r\n";
pub const BAD_CHUNK: &[u8] = b"CLIENT_ERROR bad data chunk\r\n";
pub const BAD_EXPTIME: &[u8] = b"CLIENT_ERROR invalid exptime argument\r\n";
pub const BAD_DELTA: &[u8] = b"CLIENT_ERROR invalid numeric delta argument\r\n";
pub const LINE_TOO_LONG: &[u8] = b"CLIENT_ERROR line too long\r\n";
pub const NOT_A_NUMBER: &[u8] = b"CLIENT_ERROR cannot increment or decrement non-numeric value\r\n";
pub const TOO_LARGE: &[u8] = b"SERVER_ERROR object too large for cache\r\n";
pub const NO_ROOM: &[u8] = b"SERVER_ERROR out of memory storing object\r\n";
pub const NO_ROOM_TO_COUNT: &[u8] = b"SERVER_ERROR out of memory\r\n";
pub const OK: &[u8] = b"OK\r\n";
pub const END: &[u8] = b"END\r\n";
pub const STORED: &[u8] = b"STORED\r\n";
pub const NOT_STORED: &[u8] = b"NOT_STORED\r\n";
pub const NOT_FOUND: &[u8] = b"NOT_FOUND\r\n";
pub const DELETED: &[u8] = b"DELETED\r\n";

/// Ends a reply with a line that may be an error. Call it outside the request's scope, which may be run twice.
#[inline]
pub fn finish(line: &[u8], noreply: bool, cx: &Context, out: &mut Replies) {
    count_if_error(line, cx);
    if !noreply {
        out.extend_from_slice(line);
    }
}

#[inline]
pub fn count_if_error(reply: &[u8], cx: &Context) {
    const KINDS: [&[u8]; 5] = [b"ERROR", b"CLIENT_ERROR", b"SERVER_ERROR", b"BADCLASS", b"MEMLIMIT_"];
    if let Some(kind) = KINDS.iter().find(|kind| reply.starts_with(kind)) {
        // `ERROR:` is an `ERROR` too.
        cx.count_error(ProtocolName::Text, if *kind == b"ERROR" { kind } else { reply });
    }
}

/// A `VALUE` line and its data block.
#[inline(always)]
pub fn value(out: &mut Replies, key: &[u8], flags: u32, value: Value, cas: Option<u64>) {
    if flags == 0 {
        out.append_all([b"VALUE ", key, b" 0 "]);
    } else {
        out.append_all([b"VALUE ", key, b" "]);
        number::append(out, flags);
        out.push(b' ');
    }
    number::append(out, value.len());
    if let Some(cas) = cas {
        out.push(b' ');
        number::append(out, cas);
    }
    if let Some(bytes) = value.as_slice() {
        return out.append_all([b"\r\n", bytes, b"\r\n"]);
    }
    out.append_all([b"\r\n"]);
    out.append_value(value);
    out.append_all([b"\r\n"]);
}
