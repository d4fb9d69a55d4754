//! memcached's meta commands. They share a connection with the classic text ones, whose driver calls in here.
//!
//! Parsing only finds the key and the data block. Flags are read when the request runs, which keeps a batch small.

mod execute;
mod flags;
mod reply;

use super::driver::Parsed;
use super::lines::reply::{BAD_CHUNK, BAD_FORMAT};
use super::lines::{Block, MAX_MEMCACHED_KEY_BYTES, Words, block, block_len};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command<'a> {
    Get,
    /// There is no data if it is over the item limit, and is being thrown away.
    Set(Option<&'a [u8]>),
    Delete,
    Arithmetic,
    Debug,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request<'a> {
    pub command: Command<'a>,
    /// As it was sent, which may be in base64.
    pub key: &'a [u8],
    flags: Words<'a>,
}

impl Request<'_> {
    pub fn sends_value(&self) -> bool {
        self.command == Command::Get && { self.flags }.any(|flag| flag.starts_with(b"v"))
    }

    pub fn asks_to_refresh(&self) -> bool {
        self.command == Command::Get && { self.flags }.any(|flag| flag[0] == b'R')
    }

    /// Whether it can neither change an item's value or expiry, nor create one.
    pub fn only_reads(&self) -> bool {
        matches!(self.command, Command::Get | Command::Debug) && !{ self.flags }.any(|flag| b"NT".contains(&flag[0]))
    }
}

/// Reads the words after any command but `ms`. The error is the line to reply with.
#[inline(always)]
pub(super) fn parse<'a>(command: Command<'a>, mut words: Words<'a>) -> Result<Request<'a>, &'static [u8]> {
    match words.next_key() {
        Some(key) if key.len() <= MAX_MEMCACHED_KEY_BYTES => Ok(Request { command, key, flags: words }),
        _ => Err(BAD_FORMAT),
    }
}

/// Reads the words after `ms`, and the data block that follows its line.
#[inline(always)]
pub(super) fn parse_set<'a>(
    mut words: Words<'a>,
    input: &'a [u8],
    line_len: usize,
    item_limit: usize,
) -> Parsed<Result<Request<'a>, &'static [u8]>> {
    let (Some(key), Some(len)) = (words.next_key(), words.next().and_then(block_len)) else {
        return Parsed::Complete { request: Err(BAD_FORMAT), consumed: line_len };
    };
    let consumed = line_len + len + 2;
    let set = |data| Ok(Request { command: Command::Set(data), key, flags: words });
    let request = match block(input, line_len, len) {
        _ if key.len() > MAX_MEMCACHED_KEY_BYTES => Err(BAD_FORMAT),
        _ if len > item_limit => set(None),
        Block::Whole(data) => set(Some(data)),
        Block::Unterminated => Err(BAD_CHUNK),
        Block::Partial => return Parsed::Incomplete { needed: consumed },
    };
    Parsed::Complete { request, consumed }
}
