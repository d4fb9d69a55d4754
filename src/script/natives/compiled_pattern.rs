//! Turns one of Lua's string patterns into a list of steps, and remembers the latest.

use std::cell::RefCell;
use std::rc::Rc;

use super::byte_set::ByteSet;
use crate::script::limits::MEMORY_LIMIT_BYTES;
use crate::sys::lua::{Frame, Result, Str};

pub const MAX_CAPTURES: usize = 32;
/// Steps are outside Lua's heap, and their list grows by doubling.
const MAX_STEPS: usize = MEMORY_LIMIT_BYTES / size_of::<Step>() / 2;
const CACHED_PATTERNS: usize = 32;
const MAX_CACHED_BYTES: usize = 64;

thread_local! {
    static CACHE: RefCell<[Option<Rc<Pattern>>; CACHED_PATTERNS]> = const { RefCell::new([const { None }; CACHED_PATTERNS]) };
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Syntax {
    Usual,
    /// In `gmatch`, a `^` at the start stands for itself.
    NoAnchor,
}

/// A run of any length, as `*`, `+`, `?` and `-` allow.
pub struct Repeat {
    /// The bytes that end it.
    pub stops: ByteSet,
    /// The bytes at which the rest of the pattern might match.
    pub follow: ByteSet,
}

#[repr(u8)]
pub enum Step {
    One(ByteSet),
    /// These bytes of the source.
    Literal(std::ops::Range<usize>),
    /// The longest run first. It has no choice if the rest cannot match at a byte that it would give back.
    Greedy {
        repeat: Repeat,
        least: u8,
        is_optional: bool,
        has_choice: bool,
    },
    Lazy(Repeat),
    /// These three have the number of a capture.
    Open(u8),
    Close(u8),
    Again(u8),
    Balanced {
        open: u8,
        close: u8,
    },
    Frontier(ByteSet),
    End,
    /// As in Lua, a fault in a pattern is an error only if matching reaches it.
    Malformed(&'static str),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureKind {
    Text,
    Position,
    Unfinished,
}

pub struct Pattern {
    /// Empty unless it is cached.
    source: Box<[u8]>,
    syntax: Syntax,
    pub is_anchored: bool,
    /// The bytes at which a match might start. One might always start at the end of the text.
    pub first: ByteSet,
    pub steps: Vec<Step>,
    pub captures: Vec<CaptureKind>,
}

/// Whether `find` takes the pattern for plain text.
#[inline]
pub fn is_plain(pattern: &[u8]) -> bool {
    const SPECIALS: ByteSet = ByteSet::of_ranges(b"^^$%*+??-.(([[");
    !pattern.iter().any(|&byte| SPECIALS.contains(byte))
}

impl Pattern {
    #[inline]
    pub fn get(frame: &Frame, source: Str, syntax: Syntax) -> Result<Rc<Self>> {
        CACHE.with_borrow_mut(|cache| {
            let cached = &mut cache[source.hash() as usize % CACHED_PATTERNS];
            if let Some(pattern) =
                cached.as_ref().filter(|pattern| pattern.syntax == syntax && pattern.source.iter().eq(source.iter()))
            {
                return Ok(Rc::clone(pattern));
            }
            let pattern = Rc::new(Self::compile(frame, &source, syntax)?);
            if source.len() <= MAX_CACHED_BYTES {
                *cached = Some(Rc::clone(&pattern));
            }
            Ok(pattern)
        })
    }

    #[inline(never)]
    fn compile(frame: &Frame, source: &[u8], syntax: Syntax) -> Result<Self> {
        let is_anchored = syntax == Syntax::Usual && source.starts_with(b"^");
        let (steps, captures) = (Vec::with_capacity(source.len().min(16)), Vec::new());
        let copy = if source.len() <= MAX_CACHED_BYTES { source.into() } else { Box::default() };
        let mut pattern = Self { source: copy, syntax, is_anchored, first: ByteSet::ALL, steps, captures };
        let mut rest = &source[is_anchored.into()..];
        while !rest.is_empty() {
            frame.poll()?;
            if pattern.steps.len() == MAX_STEPS {
                return Err(frame.out_of_memory());
            }
            let step = pattern.take_step(source, &mut rest);
            pattern.steps.push(step.unwrap_or_else(|message| {
                rest = &[];
                Step::Malformed(message)
            }));
        }
        pattern.look_ahead(source);
        Ok(pattern)
    }

    fn take_step(&mut self, source: &[u8], rest: &mut &[u8]) -> std::result::Result<Step, &'static str> {
        let step;
        (step, *rest) = match *rest {
            [b'$'] => (Step::End, &[][..]),
            [b'(', ..] if self.captures.len() == MAX_CAPTURES => return Err("too many captures"),
            [b'(', b')', after @ ..] => (self.open(CaptureKind::Position), after),
            [b'(', after @ ..] => (self.open(CaptureKind::Unfinished), after),
            [b')', after @ ..] => {
                let innermost = self.captures.iter().rposition(|&kind| kind == CaptureKind::Unfinished);
                let number = innermost.ok_or("invalid pattern capture")?;
                self.captures[number] = CaptureKind::Text;
                (Step::Close(number as u8), after)
            }
            [b'%', b'b', open, close, after @ ..] => (Step::Balanced { open: *open, close: *close }, after),
            [b'%', b'b', ..] => return Err("unbalanced pattern"),
            [b'%', b'f', after @ ..] if after.starts_with(b"[") => {
                split_item(after).map(|(set, after)| (Step::Frontier(set), after))?
            }
            [b'%', b'f', ..] => return Err("missing '[' after '%f' in pattern"),
            [b'%', digit @ b'0'..=b'9', after @ ..] => match self.captures.get(usize::from(digit.wrapping_sub(b'1'))) {
                Some(CaptureKind::Text) => (Step::Again(digit - b'1'), after),
                Some(CaptureKind::Position) => (Step::One(ByteSet::NONE), after),
                _ => return Err("invalid capture index"),
            },
            whole => match (literal_len(whole), split_item(whole)?) {
                (len @ 4.., _) => {
                    let start = source.len() - whole.len();
                    (Step::Literal(start..start + len), &whole[len..])
                }
                (_, (set, [quantifier @ (b'*' | b'+' | b'?' | b'-'), after @ ..])) => {
                    (repeated(set, *quantifier), after)
                }
                (_, (set, after)) => (Step::One(set), after),
            },
        };
        Ok(step)
    }

    fn open(&mut self, kind: CaptureKind) -> Step {
        self.captures.push(kind);
        Step::Open(self.captures.len() as u8 - 1)
    }

    /// Works out, from the last step back, the bytes at which each might match.
    fn look_ahead(&mut self, source: &[u8]) {
        let mut is_rest_certain = true;
        for step in self.steps.iter_mut().rev() {
            let follow = self.first;
            self.first = match step {
                Step::Open(_) | Step::Close(_) => continue,
                Step::One(set) => *set,
                Step::Literal(bytes) => ByteSet::of(source[bytes.start]),
                Step::Greedy { repeat, least, has_choice, .. } => {
                    repeat.follow = follow;
                    *has_choice = !is_rest_certain && repeat.stops | !follow != ByteSet::ALL;
                    if *least == 0 { !repeat.stops | follow } else { !repeat.stops }
                }
                Step::Lazy(repeat) => {
                    repeat.follow = follow;
                    !repeat.stops | follow
                }
                Step::Balanced { open, .. } => ByteSet::of(*open),
                Step::End => ByteSet::NONE,
                Step::Again(_) | Step::Frontier(_) | Step::Malformed(_) => ByteSet::ALL,
            };
            is_rest_certain = false;
        }
    }
}

fn repeated(set: ByteSet, quantifier: u8) -> Step {
    let repeat = Repeat { stops: !set, follow: ByteSet::ALL };
    match quantifier {
        b'-' => Step::Lazy(repeat),
        _ => Step::Greedy {
            repeat,
            least: (quantifier == b'+').into(),
            is_optional: quantifier == b'?',
            has_choice: true,
        },
    }
}

/// How many bytes at the start stand for themselves. The one before a special byte may be repeated, so it is left out.
fn literal_len(pattern: &[u8]) -> usize {
    let special = pattern.iter().position(|&byte| byte == b')' || !is_plain(&[byte]));
    special.map_or(pattern.len(), |at| at.saturating_sub(1))
}

/// Splits off the part of a pattern that stands for one byte.
fn split_item(pattern: &[u8]) -> std::result::Result<(ByteSet, &[u8]), &'static str> {
    match pattern {
        [b'.', rest @ ..] => Ok((ByteSet::ALL, rest)),
        [b'%', letter, rest @ ..] => Ok((ByteSet::escaped(*letter), rest)),
        [] | [b'%'] => Err("malformed pattern (ends with '%')"),
        [b'[', b'^', rest @ ..] => split_set(rest).map(|(set, rest)| (!set, rest)),
        [b'[', rest @ ..] => split_set(rest),
        [byte, rest @ ..] => Ok((ByteSet::of(*byte), rest)),
    }
}

/// Starts at the first member, which may be a closing bracket.
fn split_set(pattern: &[u8]) -> std::result::Result<(ByteSet, &[u8]), &'static str> {
    let mut len = 0;
    while len == 0 || pattern.get(len) != Some(&b']') {
        len += if *pattern.get(len).ok_or("malformed pattern (missing ']')")? == b'%' { 2 } else { 1 };
    }
    let (mut set, mut members) = (ByteSet::NONE, &pattern[..len]);
    loop {
        (set, members) = match members {
            [] => return Ok((set, &pattern[len + 1..])),
            [b'%', letter, rest @ ..] => (set | ByteSet::escaped(*letter), rest),
            [first, b'-', last, rest @ ..] => (set | ByteSet::of_ranges(&[*first, *last]), rest),
            [member, rest @ ..] => (set | ByteSet::of(*member), rest),
        };
    }
}
