//! `string.find`, on which the sandbox builds `match`, `gmatch` and `gsub`.
//!
//! Lua's patterns backtrack, and its own matcher cannot be interrupted. This one counts its steps against the
//! script's time limit.

use arrayvec::ArrayVec;
use memchr::memmem;
use mlua::{Error, Lua, LuaString, MultiValue, Result, Value};

use super::limits::{Limits, MAX_DEPTH};
use super::sandbox::Shared;

const MAX_CAPTURES: usize = 32;
const SPECIALS: &[u8] = b"^$*+?.([%-";

#[derive(Clone, Copy)]
enum Capture {
    Open(usize),
    Closed(usize, usize),
    Position(usize),
}

struct Matcher<'a> {
    text: &'a [u8],
    limits: &'a Limits,
    captures: ArrayVec<Capture, MAX_CAPTURES>,
}

/// The text, the pattern, where to start, and whether the pattern is plain.
type Search = (LuaString, LuaString, Option<f64>, bool);

pub fn find(lua: &Lua, shared: &Shared, (text, pattern, from, plain): Search) -> Result<MultiValue> {
    let (text, pattern) = (&*text.as_bytes(), &*pattern.as_bytes());
    let from = match from.unwrap_or(1.0) as isize {
        back @ ..0 => text.len().saturating_add_signed(back),
        from => (from as usize).saturating_sub(1).min(text.len()),
    };
    let mut matcher = Matcher { text, limits: &shared.limits, captures: ArrayVec::new() };
    let found = if plain || !pattern.iter().any(|byte| SPECIALS.contains(byte)) {
        memmem::find(&text[from..], pattern).map(|at| (from + at, from + at + pattern.len()))
    } else {
        matcher.search(from, pattern)?
    };
    let Some((start, end)) = found else { return Ok([Value::Nil].into_iter().collect()) };
    let place = |at: usize| Ok(Value::Number(at as f64));
    let captures = matcher.captures.iter().map(|capture| match *capture {
        Capture::Open(_) => Err(Error::runtime("unfinished capture")),
        Capture::Closed(start, end) => lua.create_string(&text[start..end]).map(Value::String),
        Capture::Position(at) => place(at + 1),
    });
    [place(start + 1), place(end)].into_iter().chain(captures).collect()
}

impl Matcher<'_> {
    fn search(&mut self, from: usize, pattern: &[u8]) -> Result<Option<(usize, usize)>> {
        let (last, pattern) = pattern.strip_prefix(b"^").map_or((self.text.len(), pattern), |rest| (from, rest));
        for start in from..=last {
            if let Some(end) = self.attempt(start, pattern, 0)? {
                return Ok(Some((start, end)));
            }
        }
        Ok(None)
    }

    /// Where a match from `at` ends. A failure leaves the captures as they were.
    fn attempt(&mut self, mut at: usize, mut pattern: &[u8], depth: usize) -> Result<Option<usize>> {
        if depth == MAX_DEPTH {
            return Err(Error::runtime("pattern too complex"));
        }
        loop {
            let ahead = &self.text[at..];
            let (len, rest) = match pattern {
                [] => return Ok(Some(at)),
                [b'$'] => return Ok(ahead.is_empty().then_some(at)),
                [b'(', b')', rest @ ..] => return self.open(Capture::Position(at), at, rest, depth),
                [b'(', rest @ ..] => return self.open(Capture::Open(at), at, rest, depth),
                [b')', rest @ ..] => return self.close(at, rest, depth),
                [b'%', b'b', open, close, rest @ ..] => (self.balanced(ahead, *open, *close)?, rest),
                [b'%', b'b', ..] => return Err(Error::runtime("unbalanced pattern")),
                [b'%', b'f', rest @ ..] if rest.starts_with(b"[") => {
                    let (set, rest) = split_item(rest)?;
                    let before = self.text[..at].last().copied().unwrap_or(0);
                    let is_frontier =
                        !self.accepts(set, before)? && self.accepts(set, ahead.first().copied().unwrap_or(0))?;
                    (is_frontier.then_some(0), rest)
                }
                [b'%', b'f', ..] => return Err(Error::runtime("missing '[' after '%f' in pattern")),
                [b'%', digit @ b'0'..=b'9', rest @ ..] => (self.repeated(ahead, *digit)?, rest),
                _ => match split_item(pattern)? {
                    (item, [b'*', rest @ ..]) => return self.greedy(at, item, 0..=usize::MAX, rest, depth),
                    (item, [b'+', rest @ ..]) => return self.greedy(at, item, 1..=usize::MAX, rest, depth),
                    (item, [b'?', rest @ ..]) => return self.greedy(at, item, 0..=1, rest, depth),
                    (item, [b'-', rest @ ..]) => return self.lazy(at, item, rest, depth),
                    (item, rest) => (self.accepts_at(item, at)?.then_some(1), rest),
                },
            };
            let Some(len) = len else { return Ok(None) };
            (at, pattern) = (at + len, rest);
        }
    }

    fn open(&mut self, capture: Capture, at: usize, rest: &[u8], depth: usize) -> Result<Option<usize>> {
        self.captures.try_push(capture).map_err(|_| Error::runtime("too many captures"))?;
        let end = self.attempt(at, rest, depth + 1)?;
        if end.is_none() {
            self.captures.pop();
        }
        Ok(end)
    }

    fn close(&mut self, at: usize, rest: &[u8], depth: usize) -> Result<Option<usize>> {
        let innermost = self.captures.iter().enumerate().rev().find_map(|(number, capture)| match *capture {
            Capture::Open(start) => Some((number, start)),
            _ => None,
        });
        let (number, start) = innermost.ok_or_else(|| Error::runtime("invalid pattern capture"))?;
        self.captures[number] = Capture::Closed(start, at);
        let end = self.attempt(at, rest, depth + 1)?;
        if end.is_none() {
            self.captures[number] = Capture::Open(start);
        }
        Ok(end)
    }

    fn greedy(
        &mut self,
        at: usize,
        item: &[u8],
        times: std::ops::RangeInclusive<usize>,
        rest: &[u8],
        depth: usize,
    ) -> Result<Option<usize>> {
        let mut most = 0;
        while most < *times.end() && self.accepts_at(item, at + most)? {
            most += 1;
        }
        (*times.start()..=most).rev().find_map(|len| self.attempt(at + len, rest, depth + 1).transpose()).transpose()
    }

    fn lazy(&mut self, mut at: usize, item: &[u8], rest: &[u8], depth: usize) -> Result<Option<usize>> {
        loop {
            let end = self.attempt(at, rest, depth + 1)?;
            if end.is_some() || !self.accepts_at(item, at)? {
                return Ok(end);
            }
            at += 1;
        }
    }

    /// The length of the bracketed run that `ahead` starts with.
    fn balanced(&self, ahead: &[u8], open: u8, close: u8) -> Result<Option<usize>> {
        let Some(inside) = ahead.strip_prefix(&[open]) else { return self.limits.spend(1).map(|()| None) };
        let mut level = 1;
        let end = inside.iter().position(|&byte| {
            level += if byte == close { -1 } else { isize::from(byte == open) };
            level == 0
        });
        self.limits.spend(end.unwrap_or(inside.len()) + 1)?;
        Ok(end.map(|end| end + 2))
    }

    /// The length of an earlier capture, if `ahead` starts with it.
    fn repeated(&self, ahead: &[u8], digit: u8) -> Result<Option<usize>> {
        let earlier = match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
            Some(&Capture::Closed(start, end)) => Some(&self.text[start..end]),
            Some(Capture::Position(_)) => None,
            _ => return Err(Error::runtime("invalid capture index")),
        };
        self.limits.spend(earlier.map_or(0, <[u8]>::len) + 1)?;
        Ok(earlier.filter(|earlier| ahead.starts_with(earlier)).map(<[u8]>::len))
    }

    fn accepts_at(&self, item: &[u8], at: usize) -> Result<bool> {
        Ok(self.accepts(item, self.text.get(at).copied().unwrap_or(0))? && at < self.text.len())
    }

    fn accepts(&self, item: &[u8], byte: u8) -> Result<bool> {
        self.limits.spend(item.len())?;
        Ok(match item {
            [b'.'] => true,
            [b'%', class] => in_class(*class, byte),
            [b'[', b'^', members @ .., _] => !in_set(members, byte),
            [b'[', members @ .., _] => in_set(members, byte),
            _ => item[0] == byte,
        })
    }
}

/// Splits off the part of a pattern that stands for one byte.
fn split_item(pattern: &[u8]) -> Result<(&[u8], &[u8])> {
    let mut len = 1;
    match pattern {
        [b'%'] => return Err(Error::runtime("malformed pattern (ends with '%')")),
        [b'%', ..] => len = 2,
        [b'[', rest @ ..] => {
            len += usize::from(rest.starts_with(b"^"));
            // The first member may be a closing bracket.
            loop {
                let member = pattern.get(len).ok_or_else(|| Error::runtime("malformed pattern (missing ']')"))?;
                len += if *member == b'%' { 2 } else { 1 };
                if pattern.get(len) == Some(&b']') {
                    return Ok(pattern.split_at(len + 1));
                }
            }
        }
        _ => {}
    }
    Ok(pattern.split_at(len))
}

fn in_set(mut members: &[u8], byte: u8) -> bool {
    loop {
        let (found, rest) = match members {
            [] => return false,
            [b'%', class, rest @ ..] => (in_class(*class, byte), rest),
            [from, b'-', to, rest @ ..] => ((*from..=*to).contains(&byte), rest),
            [member, rest @ ..] => (*member == byte, rest),
        };
        if found {
            return true;
        }
        members = rest;
    }
}

fn in_class(class: u8, byte: u8) -> bool {
    let member = match class.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return class == byte,
    };
    member == class.is_ascii_lowercase()
}
