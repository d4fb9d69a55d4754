//! Lua's string patterns: `find`, `match` and the parts from which `sandbox.lua` builds `gmatch` and `gsub`.
//!
//! Patterns backtrack, and Lua's own matcher cannot be interrupted. This one counts its steps against the
//! script's time limit.

use std::ops::Range;

use arrayvec::ArrayVec;
use memchr::{memchr, memmem};
use mlua::{Error, Lua, LuaString, MultiValue, Result, Value};

use super::limits::{Limits, MAX_DEPTH};
use super::sandbox::Shared;

const MAX_CAPTURES: usize = 32;
/// `find` takes a pattern with none of these for plain text. The other functions also mind a `)`.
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
    /// Those of the latest search.
    captures: ArrayVec<Capture, MAX_CAPTURES>,
}

/// The text, the pattern, and where to start, as Lua counts.
type Search = (LuaString, LuaString, Option<f64>);
/// A search with a flag, whose meaning the function gives.
type FlaggedSearch = (LuaString, LuaString, Option<f64>, bool);

/// `string.find`.
pub fn find(lua: &Lua, shared: &Shared, (text, pattern, from, plain): FlaggedSearch) -> Result<MultiValue> {
    let (text, pattern) = (&*text.as_bytes(), &*pattern.as_bytes());
    let (mut matcher, from) = (Matcher::new(text, &shared.limits), offset(from, text));
    let found =
        if plain || is_plain(pattern) { matcher.search_plain(from, pattern) } else { matcher.search(from, pattern) };
    let Some(whole) = found? else { return lua.pack_multi(Value::Nil) };
    lua.pack_multi((whole.start + 1, whole.end, matcher.values(lua, matcher.captures.len(), &whole)?))
}

/// `string.match`.
pub fn first_match(lua: &Lua, shared: &Shared, (text, pattern, from): Search) -> Result<MultiValue> {
    let text = &*text.as_bytes();
    let mut matcher = Matcher::new(text, &shared.limits);
    let Some(whole) = matcher.search(offset(from, text), &pattern.as_bytes())? else {
        return lua.pack_multi(Value::Nil);
    };
    matcher.values(lua, matcher.captures.len().max(1), &whole)
}

/// A match's first and last places, then what `string.match` would give, or only the first of that.
pub fn next_match(lua: &Lua, shared: &Shared, (text, pattern, from, only_first): FlaggedSearch) -> Result<MultiValue> {
    let text = &*text.as_bytes();
    let mut matcher = Matcher::new(text, &shared.limits);
    let Some(whole) = matcher.search(offset(from, text), &pattern.as_bytes())? else { return Ok(MultiValue::new()) };
    let count = if only_first { 1 } else { matcher.captures.len().max(1) };
    lua.pack_multi((whole.start + 1, whole.end, matcher.values(lua, count, &whole)?))
}

/// `string.gsub` with a string for the replacement. It runs no script code, so it need not return to Lua at each match.
pub fn substitute(
    lua: &Lua,
    shared: &Shared,
    (text, pattern, template, most): (LuaString, LuaString, LuaString, f64),
) -> Result<(LuaString, usize)> {
    let (text, pattern, template) = (&*text.as_bytes(), &*pattern.as_bytes(), &*template.as_bytes());
    let mut matcher = Matcher::new(text, &shared.limits);
    let (mut out, mut count, mut copied, mut from) = (Vec::new(), 0, 0, 0);
    while count < most as usize
        && from <= text.len()
        && let Some(whole) = matcher.search(from, pattern)?
    {
        out.extend_from_slice(&text[copied..whole.start]);
        matcher.expand(template, &whole, &mut out)?;
        (count, copied, from) = (count + 1, whole.end, whole.end + usize::from(whole.is_empty()));
    }
    out.extend_from_slice(&text[copied..]);
    Ok((lua.create_string(out)?, count))
}

/// Lua counts from 1, or from the back if the place is negative.
fn offset(place: Option<f64>, text: &[u8]) -> usize {
    match place.unwrap_or(1.0) as isize {
        back @ ..0 => text.len().saturating_add_signed(back),
        place => (place as usize).saturating_sub(1).min(text.len()),
    }
}

fn is_plain(pattern: &[u8]) -> bool {
    !pattern.iter().any(|byte| SPECIALS.contains(byte))
}

/// What a script gets for a capture.
enum Captured<'a> {
    Text(&'a [u8]),
    Place(usize),
}

impl<'a> Matcher<'a> {
    fn new(text: &'a [u8], limits: &'a Limits) -> Self {
        Self { text, limits, captures: ArrayVec::new() }
    }

    /// In a pattern with no captures, the whole match stands for the first. As in Lua, a capture that was left open
    /// is an error only if it is asked for.
    fn captured(&self, number: usize, whole: &Range<usize>) -> Result<Captured<'a>> {
        match self.captures.get(number) {
            Some(&Capture::Closed(start, end)) => Ok(Captured::Text(&self.text[start..end])),
            Some(&Capture::Position(at)) => Ok(Captured::Place(at + 1)),
            Some(Capture::Open(_)) => Err(Error::runtime("unfinished capture")),
            None if number == 0 => Ok(Captured::Text(&self.text[whole.clone()])),
            None => Err(Error::runtime("invalid capture index")),
        }
    }

    fn values(&self, lua: &Lua, count: usize, whole: &Range<usize>) -> Result<MultiValue> {
        let value = |number| match self.captured(number, whole)? {
            Captured::Text(text) => lua.create_string(text).map(Value::String),
            Captured::Place(place) => lua.pack(place),
        };
        (0..count).map(value).collect()
    }

    /// Appends a replacement, with each of `%0` to `%9` filled in.
    fn expand(&self, mut template: &[u8], whole: &Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        while let Some(at) = memchr(b'%', template) {
            out.extend_from_slice(&template[..at]);
            // After a final `%`, Lua reads the zero that ends its strings.
            match template.get(at + 1).copied().unwrap_or(0) {
                b'0' => out.extend_from_slice(&self.text[whole.clone()]),
                digit @ b'1'..=b'9' => match self.captured(usize::from(digit - b'1'), whole)? {
                    Captured::Text(text) => out.extend_from_slice(text),
                    Captured::Place(place) => out.extend_from_slice(itoa::Buffer::new().format(place).as_bytes()),
                },
                escaped => out.push(escaped),
            }
            template = template.get(at + 2..).unwrap_or_default();
            self.limits.spend_on_text(out.len())?;
        }
        out.extend_from_slice(template);
        self.limits.spend_on_text(out.len())
    }

    fn search_plain(&self, from: usize, wanted: &[u8]) -> Result<Option<Range<usize>>> {
        let passed = memmem::find(&self.text[from..], wanted);
        self.limits.spend(passed.unwrap_or(self.text.len() - from) + wanted.len())?;
        Ok(passed.map(|passed| from + passed..from + passed + wanted.len()))
    }

    fn search(&mut self, from: usize, pattern: &[u8]) -> Result<Option<Range<usize>>> {
        self.captures.clear();
        if is_plain(pattern) && !pattern.contains(&b')') {
            return self.search_plain(from, pattern);
        }
        let (last, pattern) = pattern.strip_prefix(b"^").map_or((self.text.len(), pattern), |rest| (from, rest));
        for start in from..=last {
            if let Some(end) = self.attempt(start, pattern, 0)? {
                return Ok(Some(start..end));
            }
        }
        Ok(None)
    }

    /// Where a match from `at` ends. A failure leaves the captures as they were.
    fn attempt(&mut self, mut at: usize, mut pattern: &[u8], depth: usize) -> Result<Option<usize>> {
        if depth == MAX_DEPTH {
            return Err(Error::runtime("pattern too complex"));
        }
        self.limits.spend(1)?;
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
