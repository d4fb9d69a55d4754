//! `redis.call`. The usual reply, which is short and in RESP2, goes straight onto Lua's stack. Errors and other
//! replies go through [`finish`].

use mlua::{Lua, Result, Value};

use super::convert::{self, Header};
use super::limits::Abort;
use super::sandbox::{HOST, SHARED, Shared, command_error};
use crate::sys::lua::{Arguments, Encoded, Native, Token};

const KEPT_REPLY_BYTES: usize = 32 << 10;

pub struct Call;

impl Native for Call {
    #[inline]
    fn call(arguments: Arguments, result: &mut Encoded) -> bool {
        SHARED.with(|shared| {
            let (reply, resp3) = (&mut *shared.reply.borrow_mut(), shared.resp3.get());
            reply.clear();
            match convert::with_words(arguments, |words| HOST.with(|host| host.call(words, resp3, reply))) {
                Ok(flow) if flow.is_break() => drop(shared.limits.abort(Abort::Host)),
                Ok(_) => {}
                Err(line) => reply.extend_from_slice(format!("-{line}\r\n").as_bytes()),
            }
            shared.limits.check().is_ok() && !resp3 && reply[0] != b'-' && result.try_extend_from_slice(reply).is_ok()
        })
    }

    #[inline]
    fn decode<'a>(reply: &mut &'a [u8]) -> Token<'a> {
        let header = Header::take(reply);
        match header.marker {
            b':' => Token::Number(header.number as f64),
            b'+' => Token::Field(c"ok", header.line),
            b'-' => Token::Field(c"err", header.line),
            _ if header.number < 0 => Token::False,
            b'$' => Token::String(header.take_text(reply)),
            _ => Token::Array(header.number.try_into().expect("a short reply has few elements")),
        }
    }
}

/// Converts the reply that [`Call`] has left, or raises the error.
pub fn finish(lua: &Lua, shared: &Shared, (): ()) -> Result<Value> {
    let reply = shared.reply.take();
    let value = shared.limits.check().and_then(|()| match reply.strip_prefix(b"-") {
        Some(line) => Err(command_error(String::from_utf8_lossy(line.trim_ascii_end()))),
        None => convert::from_resp(lua, shared, &mut &reply[..]),
    });
    if reply.capacity() <= KEPT_REPLY_BYTES {
        shared.reply.replace(reply);
    }
    value
}
