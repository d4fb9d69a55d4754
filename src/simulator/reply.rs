//! Replies as a client reads them.

use std::fmt;

use super::request::Request;
use super::shared::{Abridged, Blob, number};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Reply {
    Nil,
    Int(i64),
    Bulk(Blob),
    /// A RESP status, or a line of the text protocol.
    Line(String),
    /// A RESP error, of which the model knows only the first word.
    Error(String),
    Array(Vec<Reply>),
    /// What a server that started from the saved file at `at_ms` answered, by database.
    Saved {
        at_ms: u64,
        reads: Vec<(u8, Request, Reply)>,
    },
}

impl Reply {
    pub fn line(text: impl Into<String>) -> Self {
        Self::Line(text.into())
    }

    pub fn error(kind: &str) -> Self {
        Self::Error(kind.into())
    }

    pub fn count(count: impl TryInto<i64>) -> Self {
        Self::Int(count.try_into().ok().expect("a count fits 63 bits"))
    }

    /// Whether this is the reply that the model gave.
    pub fn matches(&self, expected: &Self) -> bool {
        match (self, expected) {
            (Self::Error(text), Self::Error(kind)) => text.split(' ').next() == Some(kind),
            (Self::Array(ours), Self::Array(theirs)) => {
                ours.len() == theirs.len() && ours.iter().zip(theirs).all(|(ours, theirs)| ours.matches(theirs))
            }
            _ => self == expected,
        }
    }

    /// Whether the whole request was turned down for lack of memory.
    pub fn is_refusal(&self) -> bool {
        match self {
            Self::Error(text) => text.contains("OOM "),
            Self::Line(text) => text.starts_with("SERVER_ERROR out of memory"),
            _ => false,
        }
    }

    /// The CAS value in the reply to a `gets` that hit, and the data that it stands for.
    pub fn cas(&self) -> Option<(u64, &Blob)> {
        let Self::Array(parts) = self else { return None };
        let [Self::Line(head), Self::Bulk(data), _] = &parts[..] else { return None };
        Some((head.strip_prefix("VALUE ")?.split(' ').nth(3)?.parse().ok()?, data))
    }
}

impl fmt::Debug for Reply {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Nil => write!(f, "nil"),
            Self::Int(number) => write!(f, ":{number}"),
            Self::Bulk(bytes) => bytes.fmt(f),
            Self::Line(text) => write!(f, "+{text}"),
            Self::Error(text) if text.starts_with("WRONGTYPE") => write!(f, "-WRONGTYPE"),
            Self::Error(text) => write!(f, "-{text}"),
            Self::Array(parts) => Abridged(parts).fmt(f),
            Self::Saved { at_ms, reads } => {
                write!(f, "a file that at {at_ms} ms gives")?;
                reads.iter().try_for_each(|(db, request, reply)| write!(f, "\n      db {db} {request:?} → {reply:?}"))
            }
        }
    }
}

/// The server's output. Each method gives `None` if the reply is not all there yet.
pub struct Reader<'a>(pub &'a [u8]);

impl Reader<'_> {
    fn line(&mut self) -> Option<String> {
        let (line, rest) = self.0.split_at(memchr::memchr(b'\n', self.0)? + 1);
        self.0 = rest;
        Some(String::from_utf8_lossy(line.strip_suffix(b"\r\n").expect("a line ends in CRLF")).into_owned())
    }

    fn data(&mut self, len: &str) -> Option<Reply> {
        let len: usize = len.parse().expect("a length is a number");
        let (block, rest) = self.0.split_at_checked(len + 2)?;
        self.0 = rest;
        Some(Reply::Bulk(Blob::new(block.strip_suffix(b"\r\n").expect("data ends in CRLF").to_vec())))
    }

    pub fn resp(&mut self) -> Option<Reply> {
        let line = self.line()?;
        let integer = |digits: &str| number::<i64>(digits.as_bytes()).expect("an integer");
        Some(match line.split_at(1) {
            ("$" | "*", "-1") | ("_", "") => Reply::Nil,
            ("+", text) => Reply::line(text),
            ("-", text) => Reply::error(text),
            (":", digits) => Reply::Int(integer(digits)),
            ("$", len) => self.data(len)?,
            ("*" | ">", len) => Reply::Array((0..integer(len)).map(|_| self.resp()).collect::<Option<_>>()?),
            ("%", len) => Reply::Array((0..2 * integer(len)).map(|_| self.resp()).collect::<Option<_>>()?),
            _ => panic!("{line:?} is not RESP"),
        })
    }

    /// A reply of one line is that line. Any other is an array of its lines and data blocks.
    pub fn text(&mut self) -> Option<Reply> {
        let mut parts = Vec::new();
        loop {
            let line = self.line()?;
            match line.split(' ').collect::<Vec<_>>()[..] {
                ["VALUE", _, _, len, ..] => parts.extend([Reply::line(&line), self.data(len)?]),
                ["VA", len, ..] => return Some(Reply::Array(vec![Reply::line(&line), self.data(len)?])),
                _ if parts.is_empty() => return Some(Reply::Line(line)),
                _ => {
                    parts.push(Reply::Line(line));
                    return Some(Reply::Array(parts));
                }
            }
        }
    }
}
