//! Error replies, in Redis's words.

use std::borrow::Cow;

use crate::command::Refusal;
use crate::store::Halt;

#[derive(Debug)]
pub struct Error {
    /// Without its leading `-`.
    pub line: Cow<'static, str>,
    pub kind: ErrorKind,
    /// A script is passing on the error of a command that it called, which has been counted as that.
    pub is_counted: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ErrorKind {
    /// The command's own error, which Redis gives too. A transaction or script goes on after it.
    Command,
    /// One of our limits. A transaction or script that meets it is undone.
    Limit,
    /// As `Limit`, for the memory of connections, which waiting may cure.
    Budget,
    /// The command has no result. Nothing is sent for it, unless it found no room.
    Halted(Halt),
}

pub type Outcome<T = ()> = Result<T, Error>;

pub const SYNTAX: Error = Error::fixed("ERR syntax error");
pub const NOT_AN_INTEGER: Error = Error::fixed("ERR value is not an integer or out of range");
pub const NOT_A_FLOAT: Error = Error::fixed("ERR value is not a valid float");
pub const NOT_FINITE: Error = Error::fixed("ERR increment would produce NaN or Infinity");
pub const TOO_LARGE_FOR_REDIS: Error = Error::fixed(TOO_LARGE_LINE);
pub const TOO_LARGE: Error = Error::limit(TOO_LARGE_LINE);
pub const KEY_TOO_LONG: Error = Error::limit("ERR key exceeds maximum allowed size (64 KiB)");
pub const REPLY_TOO_LARGE: Error = Error::new(Cow::Borrowed(REPLY_TOO_LARGE_LINE), ErrorKind::Budget);
pub const REPLY_TOO_LARGE_LINE: &str = "ERR reply exceeds the memory budget for connections";
const TOO_LARGE_LINE: &str = "ERR string exceeds maximum allowed size (proto-max-bulk-len)";
const NO_ROOM_LINE: &str = "OOM command not allowed when used memory > 'maxmemory'.";

impl Error {
    const fn new(line: Cow<'static, str>, kind: ErrorKind) -> Self {
        Self { line, kind, is_counted: false }
    }

    pub const fn fixed(text: &'static str) -> Self {
        Self::new(Cow::Borrowed(text), ErrorKind::Command)
    }

    pub const fn limit(text: &'static str) -> Self {
        Self::new(Cow::Borrowed(text), ErrorKind::Limit)
    }

    pub fn into_limit(self) -> Self {
        Self { kind: ErrorKind::Limit, ..self }
    }

    pub fn arity(command: &str) -> Self {
        format!("ERR wrong number of arguments for '{command}' command").into()
    }
}

/// The start of a client's word, for quoting in an error.
pub fn quoted(word: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&word[..word.len().min(128)])
}

impl From<&'static str> for Error {
    fn from(text: &'static str) -> Self {
        Self::fixed(text)
    }
}

impl From<String> for Error {
    fn from(text: String) -> Self {
        Self::new(text.into(), ErrorKind::Command)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Missing => "ERR no such key".into(),
            Refusal::Exists => "BUSYKEY Target key name already exists.".into(),
            Refusal::Changed | Refusal::Declined => "ERR the value has changed".into(),
            Refusal::WrongType => "WRONGTYPE Operation against a key holding the wrong kind of value".into(),
            Refusal::NotANumber => NOT_AN_INTEGER,
            Refusal::NoSuchIndex => "ERR index out of range".into(),
            Refusal::Overflow => "ERR increment or decrement would overflow".into(),
            Refusal::TooLarge => TOO_LARGE,
            Refusal::CollectionTooLarge => {
                Self::limit("ERR collection exceeds maximum allowed size (proto-max-bulk-len)")
            }
            Refusal::NoRoom => NO_ROOM_LINE.into(),
            Refusal::Disabled => "ERR this command is turned off on this server".into(),
        }
    }
}

impl From<Halt> for Error {
    fn from(halt: Halt) -> Self {
        Self::new(NO_ROOM_LINE.into(), ErrorKind::Halted(halt))
    }
}
