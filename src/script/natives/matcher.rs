//! Matches a pattern. Patterns backtrack, and Lua's own matcher cannot be interrupted. This one watches the time.

use std::ops::Range;

use memchr::{memchr, memmem};

use super::compiled_pattern::{CaptureKind, MAX_CAPTURES, Pattern, Repeat, Step};
use crate::script::limits::MAX_DEPTH;
use crate::sys::lua::{Frame, Result, Value};

/// What a script gets for a capture.
pub enum Captured<'a> {
    Text(&'a [u8]),
    Position(usize),
}

pub struct Matcher<'a> {
    frame: &'a Frame,
    pub text: &'a [u8],
    pattern: &'a Pattern,
    /// What the pattern was compiled from.
    source: &'a [u8],
    /// These two are of the latest match. A match passes every step, so a failed attempt need not undo its captures.
    pub whole: Range<usize>,
    captures: [(u32, u32); MAX_CAPTURES],
}

impl<'a> Matcher<'a> {
    /// The text is one of Lua's strings, so its offsets fit in 32 bits.
    #[inline]
    pub fn new(frame: &'a Frame, text: &'a [u8], pattern: &'a Pattern, source: &'a [u8]) -> Self {
        Self { frame, text, pattern, source, whole: 0..0, captures: [(0, 0); MAX_CAPTURES] }
    }

    /// Where the search for the next match starts. An empty match must not be found again, and an anchored one is the last.
    #[inline]
    pub fn next_start(&self) -> usize {
        if self.pattern.is_anchored { self.text.len() + 1 } else { self.whole.end + usize::from(self.whole.is_empty()) }
    }

    /// Returns whether there is a match at `from` or later.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn search(&mut self, mut from: usize) -> Result<bool> {
        let Pattern { is_anchored, first, steps, .. } = self.pattern;
        while let Some(ahead) = self.text.get(from..) {
            from += if *is_anchored { 0 } else { first.find(ahead) };
            if self.attempt(from, steps, 0)? {
                self.whole.start = from;
                return Ok(true);
            }
            if *is_anchored {
                break;
            }
            from += 1;
        }
        Ok(false)
    }

    #[inline]
    pub fn capture_count(&self) -> usize {
        self.pattern.captures.len()
    }

    /// In a pattern with no captures, the whole match stands for the first. As in Lua, a capture that was left open
    /// is an error only if it is asked for.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn captured(&self, number: usize) -> Result<Captured<'a>> {
        match self.pattern.captures.get(number) {
            Some(CaptureKind::Text) => Ok(Captured::Text(self.captured_text(number))),
            Some(CaptureKind::Position) => Ok(Captured::Position(self.captures[number].0 as usize + 1)),
            Some(CaptureKind::Unfinished) => Err(self.frame.error("unfinished capture")),
            None if number == 0 => Ok(Captured::Text(&self.text[self.whole.clone()])),
            None => Err(self.frame.error("invalid capture index")),
        }
    }

    #[inline]
    fn captured_text(&self, number: usize) -> &'a [u8] {
        let (start, end) = self.captures[number];
        &self.text[start as usize..end as usize]
    }

    /// Pushes the first `count` captures, and gives that number.
    #[inline]
    pub fn push_captures(&self, count: usize) -> Result<usize> {
        for number in 0..count {
            match self.captured(number)? {
                Captured::Text(text) => self.frame.push(Value::String(self.frame.string(text)?))?,
                Captured::Position(position) => self.frame.push(Value::Number(position as f64))?,
            }
        }
        Ok(count)
    }

    /// Whether the steps match from `at`. If so, it notes where the match ends.
    fn attempt(&mut self, mut at: usize, mut steps: &[Step], depth: usize) -> Result<bool> {
        if depth == MAX_DEPTH {
            return Err(self.frame.error("pattern too complex"));
        }
        while let Some(step) = steps.split_off_first() {
            self.frame.poll()?;
            let ahead = &self.text[at..];
            let len = match step {
                Step::One(set) => ahead.first().is_some_and(|&byte| set.contains(byte)).then_some(1),
                Step::Literal(bytes) => ahead.starts_with(&self.source[bytes.clone()]).then_some(bytes.len()),
                Step::Greedy { repeat, least, is_optional, has_choice } => {
                    let most = repeat.stops.find(if *is_optional { &ahead[..ahead.len().min(1)] } else { ahead });
                    let least = usize::from(*least);
                    if *has_choice {
                        return self.greedy(at + least..at + most + 1, repeat, steps, depth);
                    }
                    (most >= least).then_some(most)
                }
                Step::Lazy(repeat) => return self.lazy(at, repeat, steps, depth),
                Step::Open(number) => {
                    self.captures[usize::from(*number)].0 = at as u32;
                    continue;
                }
                Step::Close(number) => {
                    self.captures[usize::from(*number)].1 = at as u32;
                    continue;
                }
                Step::Again(number) => {
                    let earlier = self.captured_text(usize::from(*number));
                    ahead.starts_with(earlier).then_some(earlier.len())
                }
                Step::Balanced { open, close } => balanced(ahead, *open, *close),
                Step::Frontier(set) => {
                    let (before, after) = (self.text[..at].last().unwrap_or(&0), ahead.first().unwrap_or(&0));
                    (!set.contains(*before) && set.contains(*after)).then_some(0)
                }
                Step::End => ahead.is_empty().then_some(0),
                Step::Malformed(message) => return Err(self.frame.error(message)),
            };
            let Some(len) = len else { return Ok(false) };
            at += len;
        }
        self.whole.end = at;
        Ok(true)
    }

    /// Tries the rest of the pattern from each of `starts`, the last first.
    #[inline(never)]
    fn greedy(&mut self, starts: Range<usize>, repeat: &Repeat, rest: &[Step], depth: usize) -> Result<bool> {
        for start in starts.rev() {
            if self.text.get(start).is_none_or(|&byte| repeat.follow.contains(byte))
                && self.attempt(start, rest, depth + 1)?
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    #[inline(never)]
    fn lazy(&mut self, mut at: usize, repeat: &Repeat, rest: &[Step], depth: usize) -> Result<bool> {
        let worth_a_look = repeat.follow | repeat.stops;
        loop {
            at += worth_a_look.find(&self.text[at..]);
            if self.attempt(at, rest, depth + 1)? {
                return Ok(true);
            }
            if self.text.get(at).is_none_or(|&byte| repeat.stops.contains(byte)) {
                return Ok(false);
            }
            at += 1;
        }
    }
}

/// The length of the bracketed run that `ahead` starts with.
fn balanced(ahead: &[u8], open: u8, close: u8) -> Option<usize> {
    let mut level = 1;
    let end = ahead.strip_prefix(&[open])?.iter().position(|&byte| {
        level += if byte == close { -1 } else { isize::from(byte == open) };
        level == 0
    });
    end.map(|end| end + 2)
}

/// `memmem` takes linear time on any input, but is slow to set up. So a few places that start right are tried first.
#[inline]
pub fn find_plain(text: &[u8], wanted: &[u8]) -> Option<usize> {
    let Some((&first, others)) = wanted.split_first() else { return Some(0) };
    let mut from = 0;
    for _ in 0..4 {
        from += memchr(first, &text[from..])? + 1;
        if text[from..].iter().take(others.len()).eq(others) {
            return Some(from - 1);
        }
    }
    memmem::find(&text[from..], wanted).map(|at| from + at)
}
