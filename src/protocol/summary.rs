//! What the slow log keeps of each protocol's requests: our name for the command, and its first key.
//!
//! Nothing else is taken from a request, so a value or a password cannot get into the log.

use super::binary::frame::Fault;
use super::binary::opcode::Operation;
use super::driver::Protocol;
use super::resp::KeySpec;
use super::stopwatch::Summarize;
use super::{binary, resp, text};
use crate::command::memcached::Mode;
use crate::insight::{KEPT_KEY_BYTES, ProtocolName, Summary};
use crate::sha1::Sha;

const UNKNOWN: &str = "unknown";

fn summary(protocol: ProtocolName, command: &str, key: Option<&[u8]>) -> Summary {
    let key = key.map(|key| key[..key.len().min(KEPT_KEY_BYTES)].to_vec());
    Summary { protocol, command: command.into(), key, script: None }
}

fn words(line: &[u8]) -> impl Iterator<Item = &[u8]> + Clone {
    line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

impl Summarize for text::Request<'_> {
    fn summary(&self, sent: &[u8]) -> Summary {
        let key = match *self {
            Self::GetMany { mut keys, .. } => keys.next(),
            Self::DeletePrefix { prefix, .. } => Some(prefix),
            _ => text::Text::key(self),
        };
        // The parser has matched the first word against our names, unless it has made nothing of the line.
        let name = match self {
            Self::Invalid(_) | Self::Unknown { .. } | Self::LineTooLong => None,
            _ => words(sent).next().and_then(|name| str::from_utf8(name).ok()),
        };
        summary(ProtocolName::Text, name.unwrap_or(UNKNOWN), key)
    }
}

impl Summarize for binary::frame::Request<'_> {
    fn summary(&self, _: &[u8]) -> Summary {
        let name = match self.operation {
            _ if self.fault.is_some_and(|fault| fault != Fault::TooLarge) => UNKNOWN,
            Operation::Get { with_value: false, .. } => "touch",
            Operation::Get { touches: true, .. } => "gat",
            Operation::Get { .. } => "get",
            Operation::Store(Mode::Set) => "set",
            Operation::Store(Mode::Add) => "add",
            Operation::Store(Mode::Replace) => "replace",
            Operation::Store(Mode::Append) => "append",
            Operation::Store(Mode::Prepend) => "prepend",
            Operation::Delete => "delete",
            Operation::Increment => "incr",
            Operation::Decrement => "decr",
            Operation::Flush => "flush",
            Operation::Noop => "noop",
            Operation::Version => "version",
            Operation::Stat => "stat",
            Operation::Quit => "quit",
            Operation::ListMechanisms => "sasl_list_mechs",
            Operation::LogIn => "sasl_auth",
        };
        summary(ProtocolName::Binary, name, binary::Binary::key(self).filter(|_| self.operation != Operation::LogIn))
    }
}

impl Summarize for resp::Request<'_> {
    fn summary(&self, _: &[u8]) -> Summary {
        match *self {
            Self::Get { key } => summary(ProtocolName::Resp, "get", Some(key)),
            Self::Set { key, .. } => summary(ProtocolName::Resp, "set", Some(key)),
            Self::Array { words, .. } => of_redis_command(words),
            // Past a quote, the spaces no longer tell a key from a value.
            Self::Inline(line) => of_redis_command(words(line).take_while(|word| !word.iter().any(is_quote))),
            _ => summary(ProtocolName::Resp, UNKNOWN, None),
        }
    }
}

fn is_quote(byte: &u8) -> bool {
    matches!(byte, b'"' | b'\'')
}

fn of_redis_command<'a>(words: impl Iterator<Item = &'a [u8]> + Clone) -> Summary {
    let word = |at: usize| words.clone().nth(at);
    let Some(parent) = word(0).and_then(resp::find) else { return summary(ProtocolName::Resp, UNKNOWN, None) };
    let command = word(1).and_then(|word| parent.subcommand(word)).unwrap_or(parent);
    let key = match command.keys {
        KeySpec::At { first, .. } => word(first.into()),
        KeySpec::Counted if word(2).is_some_and(|count| matches!(count, [b'1'..=b'9', ..])) => word(3),
        KeySpec::Sorted => word(1),
        KeySpec::Listed { count } => word(3 - usize::from(count)),
        KeySpec::CountedPairs if word(1).is_some_and(|count| matches!(count, [b'1'..=b'9', ..])) => word(2),
        _ => None,
    };
    let script = word(1).and_then(|word| match command.name {
        "eval" | "eval_ro" => Some(Sha::of(word).to_string()),
        "evalsha" | "evalsha_ro" if word.len() == 40 && word.iter().all(u8::is_ascii_hexdigit) => {
            Some(String::from_utf8_lossy(word).to_ascii_lowercase())
        }
        _ => None,
    });
    Summary { script, ..summary(ProtocolName::Resp, command.name, key) }
}
