//! Decides a connection's protocol from its first bytes.

use memchr::memchr;

use super::binary::frame::REQUEST_MAGIC;
use super::driver::Status;
use super::lines::{Words, ends_as_http};
use super::{Dialect, resp, text};
use crate::config::Speaks;

/// The most of a first line that is waited for. Browsers send no longer request line than servers take.
const FIRST_LINE_BYTES: usize = 8 << 10;
const HTTP_METHODS: [&[u8]; 7] = [b"POST /", b"PUT /", b"HEAD /", b"OPTIONS ", b"PATCH /", b"DELETE /", b"GET /"];

/// The dialect, or else whether to wait for more input or to close.
pub(super) fn dialect(speaks: Speaks, input: &[u8]) -> Result<Dialect, Status> {
    match (speaks, input.first()) {
        (Speaks::Any | Speaks::Binary, Some(&REQUEST_MAGIC)) => return Ok(Dialect::Binary),
        // A client of the wrong protocol would otherwise wait for ever.
        (Speaks::Binary, Some(_)) | (Speaks::Text, Some(&REQUEST_MAGIC)) => return Err(Status::Close),
        _ => {}
    }
    // redis-cli's --pipe sends an empty line ahead of its closing array.
    if matches!(speaks, Speaks::Any | Speaks::Resp) && input.strip_prefix(b"\r\n").unwrap_or(input).starts_with(b"*") {
        return Ok(Dialect::Resp(resp::Resp::default()));
    }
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
        Speaks::Resp => Ok(Dialect::Resp(resp::Resp::default())),
        Speaks::Any if is_inline_resp(line) => Ok(Dialect::Resp(resp::Resp::default())),
        Speaks::Any | Speaks::Text => Ok(Dialect::Text(text::Text::opening_with(line))),
        Speaks::Binary => Ok(Dialect::Binary),
    }
}

/// Whether the first word is one that only Redis knows. memcached's are all in lower case.
fn is_inline_resp(line: &[u8]) -> bool {
    const SHARED: [&[u8]; 9] = [b"get", b"set", b"append", b"incr", b"decr", b"touch", b"quit", b"watch", b"shutdown"];
    let mut words = Words(line);
    match words.next().unwrap_or_default() {
        // ElastiCache's memcached clients open with `config get cluster`, and go on without it after an error.
        b"config" => words.nth(1) != Some(b"cluster"),
        word => resp::find(word).is_some() && !SHARED.contains(&word) || resp::part_with(word).is_some(),
    }
}

fn is_http(line: &[u8]) -> bool {
    if line.len() == FIRST_LINE_BYTES {
        return HTTP_METHODS.iter().any(|method| line.starts_with(method));
    }
    let mut words = Words(line);
    words.next().is_some_and(|method| method.iter().all(u8::is_ascii_uppercase)) && ends_as_http(words)
}
