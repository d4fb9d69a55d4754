//! Redis's and Valkey's RDB format: whole files, and the payloads of `DUMP` and `RESTORE`.
//!
//! Nothing here trusts a length. Memory is taken only for bytes that have arrived, a value is dropped as soon as it
//! passes the caller's limit, and every loop consumes input.

mod file;
mod input;
mod packed;
pub mod payload;
mod skip;
#[cfg(test)]
mod tests;
mod value;

use std::{fmt, io};

pub use file::{FileReader, Saved};
pub use value::RdbValue;

/// The two projects have given the same numbers to different things since they parted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Vendor {
    Redis,
    Valkey,
}

/// The byte that says how a value is written.
mod encoding {
    pub const STRING: u8 = 0;
    pub const LIST: u8 = 1;
    pub const SET: u8 = 2;
    pub const SORTED_SET_TEXT: u8 = 3;
    pub const HASH: u8 = 4;
    pub const SORTED_SET: u8 = 5;
    pub const MODULE: u8 = 7;
    pub const LIST_ZIPLIST: u8 = 10;
    pub const SET_INTSET: u8 = 11;
    pub const SORTED_SET_ZIPLIST: u8 = 12;
    pub const HASH_ZIPLIST: u8 = 13;
    pub const LIST_OF_ZIPLISTS: u8 = 14;
    pub const STREAM_1: u8 = 15;
    pub const HASH_LISTPACK: u8 = 16;
    pub const SORTED_SET_LISTPACK: u8 = 17;
    pub const LIST_OF_LISTPACKS: u8 = 18;
    pub const STREAM_2: u8 = 19;
    pub const SET_LISTPACK: u8 = 20;
    pub const STREAM_3: u8 = 21;
    pub const VALKEY_TIMED_HASH: u8 = 22;
    pub const REDIS_TIMED_HASH: u8 = 24;
    pub const REDIS_TIMED_HASH_LISTPACK: u8 = 25;
    pub const REDIS_STREAM_4: u8 = 26;
    pub const REDIS_STREAM_5: u8 = 27;
    pub const REDIS_ARRAY: u8 = 28;
    /// No value, but what modules have attached to the one that follows.
    pub const REDIS_KEY_METADATA: u8 = 243;
}

/// Why reading cannot go on.
#[derive(Debug)]
pub enum ReadError {
    /// With what is wrong.
    Damaged(&'static str),
    /// It may be sound, but there is no telling where it ends or what it means.
    Unknown(String),
    /// The source failed, or ended too soon.
    Io(io::Error),
}

impl From<io::Error> for ReadError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

impl fmt::Display for ReadError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Damaged(what) => write!(f, "it is damaged: {what}"),
            Self::Unknown(what) => f.write_str(what),
            Self::Io(error) if error.kind() == io::ErrorKind::UnexpectedEof => f.write_str("it ends too soon"),
            Self::Io(error) => error.fmt(f),
        }
    }
}

/// Why a sound value was passed over. Reading can go on after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Unfit {
    /// With the type's name, as in "a stream".
    Type(&'static str),
    TooLarge,
}

/// The start of a key, quoted and safe to print.
pub fn shown(key: &[u8]) -> String {
    const MOST_BYTES: usize = 100;
    let more = if key.len() > MOST_BYTES { "..." } else { "" };
    format!("\"{}\"{more}", key[..key.len().min(MOST_BYTES)].escape_ascii())
}
