//! Error replies, in Redis's words.

use std::borrow::Cow;

use crate::command::Refusal;
use crate::store::NoRoom;

/// The line without its leading `-`.
#[derive(Debug)]
pub struct Error(pub Cow<'static, str>);

pub type Outcome<T = ()> = Result<T, Error>;

pub const SYNTAX: Error = Error::fixed("ERR syntax error");
pub const NOT_AN_INTEGER: Error = Error::fixed("ERR value is not an integer or out of range");
pub const NOT_A_FLOAT: Error = Error::fixed("ERR value is not a valid float");
pub const NOT_FINITE: Error = Error::fixed("ERR increment would produce NaN or Infinity");
pub const TOO_LARGE: Error = Error::fixed("ERR string exceeds maximum allowed size (proto-max-bulk-len)");
pub const KEY_TOO_LONG: Error = Error::fixed("ERR key exceeds maximum allowed size (64 KiB)");
pub const REPLY_TOO_LARGE: Error = Error::fixed("ERR reply exceeds the memory budget for connections");

impl Error {
    pub const fn fixed(text: &'static str) -> Self {
        Self(Cow::Borrowed(text))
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
        Self(text.into())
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
            Refusal::NoRoom => "OOM command not allowed when used memory > 'maxmemory'.".into(),
            Refusal::Disabled => "ERR this command is turned off on this server".into(),
        }
    }
}

impl From<NoRoom> for Error {
    fn from(no_room: NoRoom) -> Self {
        Refusal::from(no_room).into()
    }
}
