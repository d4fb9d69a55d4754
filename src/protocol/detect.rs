//! Decides a connection's protocol from its first bytes.

use memchr::memchr;

use super::driver::Status;
use super::{Dialect, text};
use crate::config::Speaks;

/// The most of a first line that is waited for. Browsers send no longer request line than servers take.
const FIRST_LINE_BYTES: usize = 8 << 10;
const HTTP_METHODS: [&[u8]; 7] = [b"POST /", b"PUT /", b"HEAD /", b"OPTIONS ", b"PATCH /", b"DELETE /", b"GET /"];

/// The dialect, or else whether to wait for more input or to close.
pub(super) fn dialect(speaks: Speaks, input: &[u8]) -> Result<Dialect, Status> {
    let head = &input[..input.len().min(FIRST_LINE_BYTES)];
    let line = match memchr(b'\n', head) {
        Some(end) => head[..end].trim_ascii_end(),
        None if head.len() < FIRST_LINE_BYTES => return Err(Status::NeedsInput),
        None => head,
    };
    // A web page can make a browser post commands to a loopback port.
    if is_http(line) {
        return Err(Status::Close);
    }
    match speaks {
        Speaks::Any | Speaks::Text => Ok(Dialect::Text(text::Text::default())),
    }
}

fn is_http(line: &[u8]) -> bool {
    if line.len() == FIRST_LINE_BYTES {
        return HTTP_METHODS.iter().any(|method| line.starts_with(method));
    }
    let mut words = line.split(|&byte| byte == b' ');
    words.next().is_some_and(|method| method.iter().all(u8::is_ascii_uppercase))
        && matches!(words.nth(1), Some(b"HTTP/1.0" | b"HTTP/1.1" | b"HTTP/2.0"))
}
