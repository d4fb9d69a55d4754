//! Redis's glob patterns: `*`, `?`, `[a-z]`, `[^abc]` and `\` to escape.
//!
//! A pattern becomes an automaton whose states are bits, so matching never backtracks: it takes one pass over
//! the text, with a word operation for each 64 bytes of the pattern.

use std::ops::RangeInclusive;

use smallvec::{SmallVec, smallvec};

pub const MAX_PATTERN_BYTES: usize = 64 << 10;
/// A pattern whose states fit in this many words costs about as much as copying the text.
const CHEAP_WORDS: usize = 4;
/// What a longer one may spend on its further words under a lock: enough for the longest on the longest key.
const MAX_WORD_OPERATIONS: usize = 1 << 26;

/// State `n` means that the pattern's first `n` one-byte tests are passed.
pub struct Glob {
    /// For each 64 states and each byte, the states whose next test the byte passes.
    passes: Vec<[u64; 256]>,
    /// The states at which a star lets any byte by.
    stars: Vec<u64>,
    last_state: usize,
}

impl Glob {
    /// `None` if the pattern is too long.
    pub fn new(mut pattern: &[u8]) -> Option<Self> {
        if pattern.len() > MAX_PATTERN_BYTES {
            return None;
        }
        let words = pattern.len() / 64 + 1;
        let mut glob = Self { passes: vec![[0; 256]; words], stars: vec![0; words], last_state: 0 };
        loop {
            let (word, bit) = (glob.last_state / 64, 1 << (glob.last_state % 64));
            let passes = &mut glob.passes[word];
            let mut allow = |bytes: RangeInclusive<u8>| bytes.for_each(|byte| passes[usize::from(byte)] |= bit);
            pattern = match pattern {
                [] => return Some(glob),
                [b'*', rest @ ..] => {
                    glob.stars[word] |= bit;
                    pattern = rest;
                    continue;
                }
                [b'?', rest @ ..] => {
                    allow(0..=u8::MAX);
                    rest
                }
                [b'[', b'^', members @ ..] => {
                    let rest = class(members, allow);
                    passes.iter_mut().for_each(|states| *states ^= bit);
                    rest
                }
                [b'[', members @ ..] => class(members, allow),
                [b'\\', byte, rest @ ..] | [byte, rest @ ..] => {
                    allow(*byte..=*byte);
                    rest
                }
            };
            glob.last_state += 1;
        }
    }

    /// The memory that [`Self::new`] takes for this pattern.
    pub fn heap_bytes_for(pattern: &[u8]) -> usize {
        (pattern.len() / 64 + 1) * size_of::<[u64; 257]>()
    }

    fn words(&self) -> usize {
        self.last_state / 64 + 1
    }

    /// How many bytes of text may be read with this pattern while others wait.
    pub fn allowance(&self) -> usize {
        MAX_WORD_OPERATIONS.checked_div(self.words().saturating_sub(CHEAP_WORDS)).unwrap_or(usize::MAX)
    }

    pub fn matches(&self, text: &[u8]) -> bool {
        self.matches_within(text, &mut { usize::MAX }) == Some(true)
    }

    /// Takes the bytes that it reads from `allowance`, and gives `None` if that runs out before the answer is known.
    #[inline]
    pub fn matches_within(&self, text: &[u8], allowance: &mut usize) -> Option<bool> {
        // Each test takes a byte. With this, short keys cost little however long the pattern is.
        if text.len() < self.last_state {
            return Some(false);
        }
        if self.words() == 1 {
            return Some(self.matches_in_one_word(text));
        }
        let mut states: SmallVec<[u64; CHEAP_WORDS]> = smallvec![0; self.words()];
        states[0] = 1;
        for &byte in text {
            *allowance = allowance.checked_sub(1)?;
            let (mut carry, mut alive) = (0, 0);
            for ((states, passes), stars) in states.iter_mut().zip(&self.passes).zip(&self.stars) {
                let passed = *states & passes[usize::from(byte)];
                *states = passed << 1 | carry | *states & stars;
                (carry, alive) = (passed >> 63, alive | *states);
            }
            if alive == 0 {
                return Some(false);
            }
        }
        Some(states[self.last_state / 64] >> (self.last_state % 64) & 1 == 1)
    }

    /// The same automaton for the usual, short pattern, whose allowance has no end.
    #[inline]
    fn matches_in_one_word(&self, text: &[u8]) -> bool {
        let (passes, stars, last, mut states) = (&self.passes[0], self.stars[0], 1 << self.last_state, 1_u64);
        for &byte in text {
            // A star at the end takes whatever is left.
            if states == 0 || states & stars & last != 0 {
                break;
            }
            states = (states & passes[usize::from(byte)]) << 1 | states & stars;
        }
        states & last != 0
    }
}

/// Reports a class's members and returns what follows it. One left open runs to the end of the pattern.
fn class(mut members: &[u8], mut allow: impl FnMut(RangeInclusive<u8>)) -> &[u8] {
    loop {
        let (from, to, rest) = match members {
            [] => return members,
            [b']', rest @ ..] => return rest,
            [b'\\', byte, rest @ ..] => (byte, byte, rest),
            [from, b'-', to, rest @ ..] => (from, to, rest),
            [byte, rest @ ..] => (byte, byte, rest),
        };
        allow(*from.min(to)..=*from.max(to));
        members = rest;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_as_in_redis() {
        let (many_stars, many_letters) = ("a*".repeat(200), "a".repeat(5000));
        let cases = [
            ("", "", true),
            ("*", "", true),
            ("h?llo", "hello", true),
            ("h?llo", "hllo", false),
            ("h*l*o", "heo-lo", true),
            ("h*o", "hot", false),
            ("h*o*", "hot", true),
            ("ho", "hot", false),
            (&"?".repeat(63), &many_letters[..63], true),
            (&"?".repeat(63), &many_letters[..64], false),
            ("[^e]", "e", false),
            ("[^e]", "f", true),
            ("[c-a]x", "bx", true),
            (r"[\]]", "]", true),
            ("[]", "]", false),
            ("[ab", "b", true),
            (r"\*\", r"*\", true),
            (r"\*", "x", false),
            (&many_stars, &many_letters, true),
            (&many_stars, &many_letters[..200], true),
            (&many_stars, &many_letters[..199], false),
            (&"*".repeat(200), "any", true),
            (&format!("{many_stars}b"), &many_letters, false),
        ];
        for (pattern, text, expected) in cases {
            assert_eq!(
                Glob::new(pattern.as_bytes()).unwrap().matches(text.as_bytes()),
                expected,
                "{pattern} on {text}"
            );
        }
    }
}
