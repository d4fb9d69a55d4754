//! Finds where each request ends, without copying it.

use std::fmt;

use memchr::memchr;

use super::lookup::{Command, find};
use crate::command::number;
use crate::protocol::driver::{Parsed, Resume};

/// As in Redis, announcing more is taken for a broken stream.
const MAX_ARGUMENTS: usize = i32::MAX as usize;
/// Running a request takes memory for each argument, however short. So each counts as at least this much.
pub(super) const ARGUMENT_BYTES: usize = 32;
const MAX_INLINE_BYTES: usize = 64 << 10;
/// No setting allows a longer argument, so announcing one is taken for a broken stream.
pub(super) const MAX_BULK_BYTES: usize = 512 << 20;
/// A marker, a 64-bit number and CRLF.
const MAX_HEADER_BYTES: usize = 23;

#[derive(Clone, Copy)]
pub enum Request<'a> {
    Get {
        key: &'a [u8],
    },
    Set {
        key: &'a [u8],
        value: &'a [u8],
    },
    Array {
        command: Option<&'static Command>,
        key: Option<&'a [u8]>,
        words: Bulks<'a>,
    },
    Inline(&'a [u8]),
    /// Ends with the argument that took the request past its limit.
    TooLarge {
        to_skip: u32,
    },
    /// A later argument of such a request.
    Skipped,
    Empty,
    /// There is no telling where the next request starts.
    Broken(Fault),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    ArrayLength,
    BulkLength,
    NotBulk(u8),
    NoLineEnd,
    LongInline,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::ArrayLength => f.write_str("invalid multibulk length"),
            Self::BulkLength => f.write_str("invalid bulk length"),
            Self::NotBulk(byte) => write!(f, "expected '$', got '{}'", byte.escape_ascii()),
            Self::NoLineEnd => f.write_str("expected CRLF after bulk data"),
            Self::LongInline => f.write_str("too big inline request"),
        }
    }
}

/// Bulk strings that are known to be well formed.
#[derive(Clone, Copy)]
pub struct Bulks<'a>(pub(super) &'a [u8]);

impl<'a> Iterator for Bulks<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        let (len, rest) = bulk_header(self.0).ok()?;
        self.0 = &rest[len + 2..];
        Some(&rest[..len])
    }
}

enum Stop {
    /// The input must reach this length first, or just grow if it already has.
    Short(usize),
    Broken(Fault),
}

/// `limit` gives the most bytes that a request may have.
#[inline(always)]
pub fn parse<'a>(input: &'a [u8], resume: &mut Resume, limit: impl FnOnce() -> usize) -> Parsed<Request<'a>> {
    match get_or_set(input) {
        Some((request, consumed)) => Parsed::Complete { request, consumed },
        None if input[0] == b'*' => finish(array(input, resume, limit()), input),
        None => finish(inline(input, resume), input),
    }
}

/// Passes over one argument.
pub(super) fn skip(input: &[u8]) -> Parsed<Request<'_>> {
    finish(bulk_header(input).map(|(len, rest)| (Request::Skipped, input.len() - rest.len() + len + 2)), input)
}

#[inline(always)]
fn finish<'a>(result: Result<(Request<'a>, usize), Stop>, input: &[u8]) -> Parsed<Request<'a>> {
    match result {
        Ok((request, consumed)) => Parsed::Complete { request, consumed },
        Err(Stop::Short(needed)) => Parsed::Incomplete { needed },
        Err(Stop::Broken(fault)) => Parsed::Complete { request: Request::Broken(fault), consumed: input.len() },
    }
}

/// The two commonest requests, when they are whole and too short to break any limit.
#[inline(always)]
pub(super) fn get_or_set(input: &[u8]) -> Option<(Request<'_>, usize)> {
    const HEAD_BYTES: usize = 13;
    // Lowers the name's case, and blanks what follows the name's line.
    const FOLD: u128 = u128::from_le_bytes(*b"\0\0\0\0\0\0\0\0   \0\0\xff\xff\xff");
    const GET: u128 = u128::from_le_bytes(*b"*2\r\n$3\r\nget\r\n\xff\xff\xff");
    const SET: u128 = u128::from_le_bytes(*b"*3\r\n$3\r\nset\r\n\xff\xff\xff");
    match u128::from_le_bytes(*input.first_chunk()?) | FOLD {
        GET => short_bulk(&input[HEAD_BYTES..]).map(|(key, rest)| (Request::Get { key }, input.len() - rest.len())),
        SET => {
            let (key, rest) = short_bulk(&input[HEAD_BYTES..])?;
            short_bulk(rest).map(|(value, rest)| (Request::Set { key, value }, input.len() - rest.len()))
        }
        _ => None,
    }
}

#[inline(always)]
fn short_bulk(input: &[u8]) -> Option<(&[u8], &[u8])> {
    let (len, rest) = short_header(b'$', input)?;
    let (bulk, rest) = rest.split_at_checked(len)?;
    Some((bulk, rest.strip_prefix(b"\r\n")?))
}

/// A length of up to three digits, and what follows its line.
#[inline(always)]
fn short_header(marker: u8, input: &[u8]) -> Option<(usize, &[u8])> {
    let digit = |byte: &u8| usize::from(byte - b'0');
    match input.strip_prefix(&[marker])? {
        [a @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => Some((digit(a), rest)),
        [a @ b'1'..=b'9', b @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => Some((digit(a) * 10 + digit(b), rest)),
        [a @ b'1'..=b'9', b @ b'0'..=b'9', c @ b'0'..=b'9', b'\r', b'\n', rest @ ..] => {
            Some((digit(a) * 100 + digit(b) * 10 + digit(c), rest))
        }
        _ => None,
    }
}

/// The number after the marker, and what follows its line.
fn header(input: &[u8], fault: Fault) -> Result<(i64, &[u8]), Stop> {
    let Some(end) = input.iter().take(MAX_HEADER_BYTES).position(|&byte| byte == b'\n') else {
        return Err(if input.len() < MAX_HEADER_BYTES { Stop::Short(0) } else { Stop::Broken(fault) });
    };
    let number = input[1..end].strip_suffix(b"\r").and_then(number::canonical);
    Ok((number.ok_or(Stop::Broken(fault))?, &input[end + 1..]))
}

#[inline(always)]
fn bulk_header(input: &[u8]) -> Result<(usize, &[u8]), Stop> {
    if let Some(short) = short_header(b'$', input) {
        return Ok(short);
    }
    match input.first() {
        None => Err(Stop::Short(0)),
        Some(b'$') => match header(input, Fault::BulkLength)? {
            (len, rest) if (0..=MAX_BULK_BYTES as i64).contains(&len) => Ok((len as usize, rest)),
            _ => Err(Stop::Broken(Fault::BulkLength)),
        },
        Some(&other) => Err(Stop::Broken(Fault::NotBulk(other))),
    }
}

/// The number of arguments, and where the first starts.
#[inline(always)]
fn array_header(input: &[u8]) -> Result<(usize, usize), Stop> {
    let (count, body) = match short_header(b'*', input) {
        Some(short) => short,
        None => header(input, Fault::ArrayLength).map(|(count, body)| (count.max(0) as usize, body))?,
    };
    if count > MAX_ARGUMENTS { Err(Stop::Broken(Fault::ArrayLength)) } else { Ok((count, input.len() - body.len())) }
}

/// For giving up an incomplete request: the length of its whole arguments, and how many others there are.
pub(super) fn cut_short(input: &[u8]) -> Option<(usize, u32)> {
    let mut resume = Resume::default();
    let (count, _) = input.starts_with(b"*").then(|| array_header(input))?.ok()?;
    let is_short = matches!(array(input, &mut resume, usize::MAX), Err(Stop::Short(_)));
    // With no argument but its name it is small, and may be the `EXEC` that has to end a transaction.
    (is_short && count > 1).then_some((resume.offset, (count - resume.count) as u32))
}

fn array<'a>(input: &'a [u8], resume: &mut Resume, limit: usize) -> Result<(Request<'a>, usize), Stop> {
    let (count, start) = array_header(input)?;
    let limit = if count > limit / ARGUMENT_BYTES { 0 } else { limit };
    let mut end = resume.offset.max(start);
    for seen in resume.count..count {
        *resume = Resume { offset: end, count: seen };
        let (len, rest) = bulk_header(&input[end..])?;
        end = input.len() - rest.len() + len + 2;
        match input.get(end - 2..end) {
            Some(b"\r\n") => {}
            Some(_) => return Err(Stop::Broken(Fault::NoLineEnd)),
            // Only a request that runs past the input ends its batch, which the change to skipping needs.
            None if end > limit => return Ok((Request::TooLarge { to_skip: (count - seen - 1) as u32 }, end)),
            None => return Err(Stop::Short(end)),
        }
    }
    if end > limit {
        return Ok((Request::TooLarge { to_skip: 0 }, end));
    }
    let words = Bulks(&input[start..end]);
    let mut rest = words;
    let Some(name) = rest.next() else { return Ok((Request::Empty, end)) };
    let command = find(name);
    let key = command.and_then(|command| command.keys.main(count - 1, rest));
    Ok((Request::Array { command, key, words }, end))
}

fn inline<'a>(input: &'a [u8], resume: &mut Resume) -> Result<(Request<'a>, usize), Stop> {
    let window = &input[..input.len().min(MAX_INLINE_BYTES)];
    match memchr(b'\n', &window[resume.offset..]).map(|at| resume.offset + at) {
        Some(end) => Ok((Request::Inline(&input[..end]), end + 1)),
        None if window.len() == MAX_INLINE_BYTES => Err(Stop::Broken(Fault::LongInline)),
        None => {
            resume.offset = window.len();
            Err(Stop::Short(0))
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Offers one more byte at a time, and describes the request with the number of bytes that it took.
    fn trickled(input: &[u8]) -> String {
        let mut resume = Resume::default();
        let describe = |request| match request {
            Request::Get { key } => format!("get {}", key.escape_ascii()),
            Request::Set { key, value } => format!("set {} {}", key.escape_ascii(), value.escape_ascii()),
            Request::Array { words, .. } => words.map(|word| format!("<{}>", word.escape_ascii())).collect(),
            Request::Inline(line) => format!("inline {}", line.escape_ascii()),
            Request::TooLarge { to_skip } => format!("skip {to_skip}"),
            Request::Skipped | Request::Empty => "nothing".into(),
            Request::Broken(fault) => format!("{fault:?}"),
        };
        let outcome = (1..=input.len()).find_map(|len| match parse(&input[..len], &mut resume, || 160) {
            Parsed::Complete { request, consumed } => Some(format!("{} in {consumed}", describe(request))),
            Parsed::Incomplete { .. } => None,
        });
        outcome.unwrap_or("incomplete".into())
    }

    #[test]
    fn requests_are_framed_however_they_arrive() {
        let cases: [(&[u8], &str); 16] = [
            (b"*2\r\n$3\r\nGeT\r\n$1\r\nk\r\n", "get k in 20"),
            (b"*3\r\n$3\r\nSET\r\n$0\r\n\r\n$2\r\n\r\n\r\n", r"set  \r\n in 27"),
            (b"*2\r\n$4\r\nECHO\r\n$10\r\n0123456789\r\n", "<ECHO><0123456789> in 31"),
            (b"*0\r\n", "nothing in 4"),
            (b"*-1\r\n", "nothing in 5"),
            (b"PING\r\n", r"inline PING\r in 6"),
            (b"*2\r\n$3\r\nGET\r\n$1\r\nk\r", "incomplete"),
            (b"*5\r\n$1\r\na\r\n$200\r\n", "skip 3 in 219"),
            (b"*6\r\n$1\r\n", "skip 5 in 11"),
            (b"*2147483648\r\n", "ArrayLength in 13"),
            (b"*\n", "ArrayLength in 2"),
            (b"*111111111111111111111111", "ArrayLength in 23"),
            (b"*1\r\n$-1\r\n", "BulkLength in 9"),
            (b"*1\r\n$536870913\r\n", "BulkLength in 16"),
            (b"*1\r\n:", "NotBulk(58) in 5"),
            (b"*1\r\n$1\r\nabc", "NoLineEnd in 11"),
        ];
        for (input, expected) in cases {
            assert_eq!(trickled(input), expected, "{}", input.escape_ascii());
        }
        assert_eq!(trickled(&[b'x'; MAX_INLINE_BYTES]), "LongInline in 65536");
    }
}
