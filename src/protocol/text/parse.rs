//! Reads one text request, borrowing from the input.

use super::{admin, key_fits};
use crate::command::memcached::Mode;
use crate::command::number;
use crate::command::string::Delta;
use crate::protocol::driver::{Parsed, Resume};
use crate::protocol::lines::{
    Block, Line, MAX_MEMCACHED_KEY_BYTES, Words, block, block_len, ends_as_http, line, reply, strip_noreply, word_end,
};
use crate::protocol::meta;
use crate::protocol::roma::{self, hash_name};

/// How `get`, `gets`, `gat` and `gats` differ.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Retrieval {
    pub with_cas: bool,
    pub exptime: Option<i64>,
}

/// Keys are as they were sent, with any of ROMA's hash names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Request<'a> {
    Get {
        key: &'a [u8],
        fetch: Retrieval,
    },
    GetMany {
        keys: Words<'a>,
        fetch: Retrieval,
    },
    Store {
        key: &'a [u8],
        value: &'a [u8],
        mode: Mode,
        if_cas: Option<u64>,
        flags: u32,
        exptime: i64,
        noreply: bool,
    },
    /// A storage command whose data is over the item limit, and is being thrown away.
    TooLarge {
        key: &'a [u8],
        mode: Mode,
        if_cas: Option<u64>,
        noreply: bool,
    },
    Adjust {
        key: &'a [u8],
        by: Delta,
        /// The amount was negative, which is for ROMA's clients alone.
        is_negative: bool,
        noreply: bool,
    },
    Touch {
        key: &'a [u8],
        exptime: i64,
        noreply: bool,
    },
    Delete {
        key: &'a [u8],
        noreply: bool,
    },
    DeletePrefix {
        prefix: &'a [u8],
        noreply: bool,
    },
    Flush {
        exptime: i64,
        noreply: bool,
    },
    Verbosity {
        level: u64,
        noreply: bool,
    },
    Admin(admin::Command, Words<'a>),
    Meta(meta::Request<'a>),
    MetaNoop,
    Version,
    RefreshCertificates,
    Quit,
    Roma(roma::Request<'a>),
    EmptyLine,
    /// Earns this error line.
    Invalid(&'static [u8]),
    /// The same under `noreply`.
    Withheld(&'static [u8]),
    /// A command of this name does not exist.
    Unknown {
        name: &'a [u8],
        /// It has the form of a storage command, so a data block may follow.
        has_length: bool,
    },
    /// The stream cannot be followed any further.
    LineTooLong,
}

#[inline(always)]
pub fn parse<'a>(input: &'a [u8], resume: &mut Resume, item_limit: usize) -> Parsed<Request<'a>> {
    match (resume.offset == 0).then(|| get_or_set(input, item_limit)).flatten() {
        Some((request, consumed)) => Parsed::Complete { request, consumed },
        None => parse_any(input, resume, item_limit),
    }
}

/// The two commonest requests, when they are whole and written as clients write them.
#[inline(always)]
pub(super) fn get_or_set(input: &[u8], item_limit: usize) -> Option<(Request<'_>, usize)> {
    let (name, rest) = input.split_first_chunk()?;
    let is_plain = |key: &&[u8]| (1..=MAX_MEMCACHED_KEY_BYTES).contains(&key.len());
    match name {
        b"get " => {
            let end = word_end(rest)?;
            let key = rest[..=end].strip_suffix(b"\r\n").filter(is_plain)?;
            Some((Request::Get { key, fetch: Retrieval::default() }, name.len() + end + 1))
        }
        b"set " => {
            let (key, mut rest) = rest.split_at(word_end(rest)?);
            let key = Some(key).filter(is_plain)?;
            let (flags, exptime, len) = (short_number(&mut rest)?, short_number(&mut rest)?, short_number(&mut rest)?);
            let (rest, noreply) = rest.strip_prefix(b" noreply").map_or((rest, false), |rest| (rest, true));
            let (value, rest) = rest.strip_prefix(b"\r\n")?.split_at_checked(len as usize)?;
            let consumed = input.len() - rest.strip_prefix(b"\r\n")?.len();
            let (mode, exptime) = (Mode::Set, exptime.into());
            let request = Request::Store { key, value, mode, if_cas: None, flags, exptime, noreply };
            (value.len() <= item_limit).then_some((request, consumed))
        }
        _ => None,
    }
}

/// Takes a space and then one to nine digits.
#[inline(always)]
fn short_number(input: &mut &[u8]) -> Option<u32> {
    let digits = input.strip_prefix(b" ")?;
    let (mut number, mut len) = (0, 0);
    while let Some(digit @ b'0'..=b'9') = digits.get(len).filter(|_| len < 9) {
        (number, len) = (number * 10 + u32::from(digit - b'0'), len + 1);
    }
    *input = &digits[len..];
    (len > 0).then_some(number)
}

fn parse_any<'a>(input: &'a [u8], resume: &mut Resume, item_limit: usize) -> Parsed<Request<'a>> {
    let (text, line_len) = match line(input, resume) {
        Line::Whole { text, len } => (text, len),
        Line::Partial => return Parsed::Incomplete { needed: input.len() + 1 },
        Line::TooLong => return Parsed::Complete { request: Request::LineTooLong, consumed: input.len() },
    };
    let mut words = Words(text);
    let compare_and_set = |words| storage(Mode::Set, true, words, input, line_len, item_limit);
    let storage = |mode, words| storage(mode, false, words, input, line_len, item_limit);
    let request = match words.next().unwrap_or_default() {
        b"set" => return storage(Mode::Set, words),
        b"add" => return storage(Mode::Add, words),
        b"replace" => return storage(Mode::Replace, words),
        b"append" => return storage(Mode::Append, words),
        b"prepend" => return storage(Mode::Prepend, words),
        b"cas" => return compare_and_set(words),
        b"ms" => return meta::parse_set(words, input, line_len, item_limit).map(of_meta),
        b"mg" => of_meta(meta::parse(meta::Command::Get, words)),
        b"md" => of_meta(meta::parse(meta::Command::Delete, words)),
        b"ma" => of_meta(meta::parse(meta::Command::Arithmetic, words)),
        b"me" => of_meta(meta::parse(meta::Command::Debug, words)),
        b"mn" => Request::MetaNoop,
        b"get" => retrieval(words, Retrieval { with_cas: false, exptime: None }),
        b"gets" => retrieval(words, Retrieval { with_cas: true, exptime: None }),
        b"gat" => retrieval_with_exptime(words, false),
        b"gats" => retrieval_with_exptime(words, true),
        b"incr" => adjust(words, Delta::WrappingUp, Delta::SaturatingDown),
        b"decr" => adjust(words, Delta::SaturatingDown, Delta::WrappingUp),
        b"touch" => touch(words),
        b"delete" => delete(words),
        b"delete_prefix" => delete_prefix(words),
        b"flush_all" => flush(words),
        b"verbosity" => verbosity(words),
        b"stats" => Request::Admin(admin::Command::Stats, words),
        b"lru_crawler" => Request::Admin(admin::Command::Crawler, words),
        b"cache_memlimit" => Request::Admin(admin::Command::MemoryLimit, words),
        b"shutdown" => Request::Admin(admin::Command::Shutdown, words),
        b"version" => Request::Version,
        b"refresh_certs" => Request::RefreshCertificates,
        b"quit" => Request::Quit,
        b"" => Request::EmptyLine,
        name => match roma::Command::named(name) {
            Some(command) => return roma::parse(command, words, input, line_len, item_limit).map(Request::Roma),
            // A web page can make a browser post commands to a loopback port.
            None if ends_as_http(words) => Request::Quit,
            None => Request::Unknown { name, has_length: words.nth(3).and_then(block_len).is_some() },
        },
    };
    Parsed::Complete { request, consumed: line_len }
}

#[inline(always)]
fn of_meta<'a>(parsed: Result<meta::Request<'a>, &'static [u8]>) -> Request<'a> {
    parsed.map_or_else(Request::Invalid, Request::Meta)
}

/// A client that asked for no reply reads none, so even an error would put it out of step.
fn invalid<'a>(line: &'static [u8], noreply: bool) -> Request<'a> {
    if noreply { Request::Withheld(line) } else { Request::Invalid(line) }
}

#[inline(always)]
fn storage<'a>(
    mode: Mode,
    compares: bool,
    mut words: Words<'a>,
    input: &'a [u8],
    line_len: usize,
    limit: usize,
) -> Parsed<Request<'a>> {
    let key = words.next_key();
    let noreply = strip_noreply(&mut words);
    let (Some(key), Some(flags), Some(exptime), Some(len)) = (key, words.next(), words.next(), words.next()) else {
        return Parsed::Complete { request: Request::Invalid(reply::ERROR), consumed: line_len };
    };
    let Some(len) = block_len(len) else {
        return Parsed::Complete { request: invalid(reply::BAD_FORMAT, noreply), consumed: line_len };
    };
    let consumed = line_len + len + 2;
    let if_cas = if compares { words.next().and_then(number::unsigned).map(Some) } else { Some(None) };
    let flags = number::unsigned(flags).and_then(|flags| u32::try_from(flags).ok());
    let request = match (if_cas, flags, number::signed(exptime)) {
        (Some(if_cas), Some(flags), Some(exptime)) if key_fits(key) => match block(input, line_len, len) {
            _ if len > limit => Request::TooLarge { key, mode, if_cas, noreply },
            Block::Whole(value) => Request::Store { key, value, mode, if_cas, flags, exptime, noreply },
            Block::Unterminated => invalid(reply::BAD_CHUNK, noreply),
            Block::Partial => return Parsed::Incomplete { needed: consumed },
        },
        _ => invalid(reply::BAD_FORMAT, noreply),
    };
    Parsed::Complete { request, consumed }
}

fn retrieval(keys: Words, fetch: Retrieval) -> Request {
    let mut rest = keys;
    match rest.next_key() {
        None => Request::Invalid(reply::ERROR),
        Some(key) if key_fits(key) && rest.0.iter().all(|&byte| byte == b' ') => Request::Get { key, fetch },
        Some(_) => Request::GetMany { keys, fetch },
    }
}

fn retrieval_with_exptime(mut words: Words, with_cas: bool) -> Request {
    match words.next().map(number::signed) {
        None => Request::Invalid(reply::ERROR),
        Some(None) => Request::Invalid(reply::BAD_EXPTIME),
        Some(exptime) => retrieval(words, Retrieval { with_cas, exptime }),
    }
}

/// Reads `<key> <argument> [noreply]`.
fn key_and_argument(mut words: Words<'_>) -> Result<(&[u8], &[u8], bool), Request<'_>> {
    let (Some(key), Some(argument)) = (words.next_key(), words.next()) else {
        return Err(Request::Invalid(reply::ERROR));
    };
    let noreply = argument == b"noreply" || strip_noreply(&mut words);
    if !key_fits(key) {
        return Err(invalid(reply::BAD_FORMAT, noreply));
    }
    Ok((key, argument, noreply))
}

fn adjust(words: Words, delta: fn(u64) -> Delta, opposite: fn(u64) -> Delta) -> Request {
    let (key, by, noreply) = match key_and_argument(words) {
        Ok(words) => words,
        Err(request) => return request,
    };
    let negative = by.strip_prefix(b"-").filter(|_| hash_name::may_be_present(key));
    let by = match negative {
        Some(digits) => number::unsigned(digits).map(opposite),
        None => number::lenient(by).map(delta),
    };
    let is_negative = negative.is_some();
    by.map_or(invalid(reply::BAD_DELTA, noreply), |by| Request::Adjust { key, by, is_negative, noreply })
}

fn touch(words: Words) -> Request {
    match key_and_argument(words) {
        Ok((key, exptime, noreply)) => match number::signed(exptime) {
            Some(exptime) => Request::Touch { key, exptime, noreply },
            None => invalid(reply::BAD_EXPTIME, noreply),
        },
        Err(request) => request,
    }
}

fn delete(mut words: Words) -> Request {
    let Some(key) = words.next_key() else { return Request::Invalid(reply::ERROR) };
    let noreply = strip_noreply(&mut words);
    // Old clients send a hold time, which means nothing now.
    let is_sound = words.next().is_none_or(|time| number::signed(time).is_some()) && words.next().is_none();
    if !key_fits(key) {
        invalid(reply::BAD_FORMAT, noreply)
    } else if is_sound || noreply {
        // A client that hears no error takes the key for deleted.
        Request::Delete { key, noreply }
    } else {
        Request::Invalid(b"CLIENT_ERROR bad command line format.  Usage: delete <key> [noreply]\r\n")
    }
}

fn delete_prefix(mut words: Words) -> Request {
    let Some(prefix) = words.next_key() else { return Request::Invalid(reply::ERROR) };
    let noreply = strip_noreply(&mut words);
    match words.next() {
        None if prefix.len() <= MAX_MEMCACHED_KEY_BYTES => Request::DeletePrefix { prefix, noreply },
        _ => invalid(reply::BAD_FORMAT, noreply),
    }
}

fn flush(mut words: Words) -> Request {
    let noreply = strip_noreply(&mut words);
    match words.next().map_or(Some(0), number::signed) {
        Some(exptime) => Request::Flush { exptime, noreply },
        None => invalid(reply::BAD_EXPTIME, noreply),
    }
}

fn verbosity(mut words: Words) -> Request {
    let noreply = strip_noreply(&mut words);
    match (words.next().map(number::unsigned), words.next()) {
        (Some(Some(level)), None) => Request::Verbosity { level, noreply },
        (Some(None), None) => invalid(reply::BAD_FORMAT, noreply),
        _ => invalid(reply::ERROR, noreply),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shortcut_reads_what_the_full_parser_reads() {
        let long_key = format!("get {}\r\n", "k".repeat(MAX_MEMCACHED_KEY_BYTES));
        let seeds =
            ["get k\r\n", &long_key, "set k 1 20 3 noreply\r\nabc\r\n", "set k 429496729 999999999 04\r\n\r\n\r\n\r\n"];
        let (mut random, mut taken) = (fastrand::Rng::with_seed(1), 0);
        for _ in 0..20_000 {
            let mut input = random.choice(seeds).unwrap().as_bytes().to_vec();
            for _ in 0..random.usize(..3) {
                let at = random.usize(..input.len());
                let inserted = random.choice(*b" \r\n09-k\x1b").filter(|_| random.bool());
                input.splice(at..at + random.usize(..2), inserted);
            }
            let item_limit = random.usize(3..5);
            if let Some(short) = get_or_set(&input, item_limit) {
                let Parsed::Complete { request, consumed } = parse_any(&input, &mut Resume::default(), item_limit)
                else {
                    panic!("{} is incomplete", input.escape_ascii());
                };
                assert_eq!(short, (request, consumed), "{}", input.escape_ascii());
                taken += 1;
            }
        }
        assert!((5000..15_000).contains(&taken), "the shortcut took {taken}");
    }
}
