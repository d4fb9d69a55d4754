//! The bytes that one part of a pattern accepts.

use std::ops::{BitOr, Not};

use memchr::memchr;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct ByteSet([u64; 4]);

impl ByteSet {
    pub const NONE: Self = Self([0; 4]);
    pub const ALL: Self = Self([!0; 4]);

    #[inline]
    pub const fn of(byte: u8) -> Self {
        let mut set = Self::NONE;
        set.0[byte as usize / 64] = 1 << (byte % 64);
        set
    }

    /// Takes each range's first and last byte.
    pub const fn of_ranges(mut ends: &[u8]) -> Self {
        let mut set = Self::NONE;
        while let [first, last, rest @ ..] = ends {
            let mut word = 0;
            while word < set.0.len() {
                set.0[word] |= bits_below(*last as usize + 1, word) & !bits_below(*first as usize, word);
                word += 1;
            }
            ends = rest;
        }
        set
    }

    /// What `%` and this byte stand for: a class, its complement, or the byte itself.
    pub fn escaped(letter: u8) -> Self {
        let class = match letter.to_ascii_lowercase() {
            b'a' => const { Self::of_ranges(b"azAZ") },
            b'c' => const { Self::of_ranges(b"\0\x1f\x7f\x7f") },
            b'd' => const { Self::of_ranges(b"09") },
            b'l' => const { Self::of_ranges(b"az") },
            b'p' => const { Self::of_ranges(b"!/:@[`{~") },
            b's' => const { Self::of_ranges(b"\t\r  ") },
            b'u' => const { Self::of_ranges(b"AZ") },
            b'w' => const { Self::of_ranges(b"azAZ09") },
            b'x' => const { Self::of_ranges(b"afAF09") },
            b'z' => Self::of(0),
            _ => return Self::of(letter),
        };
        if letter.is_ascii_lowercase() { class } else { !class }
    }

    #[inline]
    pub fn contains(&self, byte: u8) -> bool {
        self.0[usize::from(byte) / 64] >> (byte % 64) & 1 != 0
    }

    fn only_member(&self) -> Option<u8> {
        let mut words = self.0.iter().enumerate().filter(|&(_, &word)| word != 0);
        let (at, word) = words.next()?;
        (word.is_power_of_two() && words.next().is_none()).then(|| (at * 64) as u8 + word.trailing_zeros() as u8)
    }

    /// The offset of the first byte that is in the set, or the length if there is none.
    #[cfg_attr(not(debug_assertions), inline(always))]
    pub fn find(&self, text: &[u8]) -> usize {
        const NEAR: usize = 12;
        match text.iter().take(NEAR).position(|&byte| self.contains(byte)) {
            Some(at) => at,
            None if text.len() <= NEAR => text.len(),
            None => NEAR + self.find_far(&text[NEAR..]),
        }
    }

    #[inline(never)]
    fn find_far(&self, text: &[u8]) -> usize {
        match self.only_member() {
            Some(byte) => memchr(byte, text),
            None if *self == Self::NONE => None,
            None => text.iter().position(|&byte| self.contains(byte)),
        }
        .unwrap_or(text.len())
    }
}

/// One word of the set of all bytes that are less than `end`.
const fn bits_below(end: usize, word: usize) -> u64 {
    match end.saturating_sub(word * 64) {
        count @ ..64 => (1 << count) - 1,
        _ => !0,
    }
}

impl BitOr for ByteSet {
    type Output = Self;

    #[inline]
    fn bitor(self, other: Self) -> Self {
        Self(std::array::from_fn(|at| self.0[at] | other.0[at]))
    }
}

impl Not for ByteSet {
    type Output = Self;

    #[inline]
    fn not(self) -> Self {
        Self(self.0.map(|word| !word))
    }
}
