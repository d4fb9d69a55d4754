//! Reads the flags of a meta command. As in memcached, every command accepts every flag and ignores those that mean
//! nothing to it.

use crate::clock::{Deadline, Now};
use crate::command::memcached::NewCas;
use crate::command::{deadline_of_exptime, number};
use crate::protocol::lines::Words;
use crate::protocol::lines::reply::BAD_FORMAT;

/// Counts the `O`.
const MAX_OPAQUE_BYTES: usize = 32;

const INVALID: &[u8] = b"CLIENT_ERROR invalid flag\r\n";
const DUPLICATE: &[u8] = b"CLIENT_ERROR duplicate flag\r\n";
const BAD_TOKEN: &[u8] = b"CLIENT_ERROR bad token in command line format\r\n";
const BAD_INITIAL: &[u8] = b"CLIENT_ERROR invalid numeric initial value\r\n";
const BAD_DELTA: &[u8] = b"CLIENT_ERROR invalid numeric delta value\r\n";
pub const LONG_OPAQUE: &[u8] = b"CLIENT_ERROR opaque token too long\r\n";

/// A set of flag letters.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Letters(u64);

impl Letters {
    /// The letters are among `A` to `z`.
    #[inline(always)]
    pub const fn of(letters: &[u8]) -> Self {
        let (mut bits, mut at) = (0, 0);
        while at < letters.len() {
            bits |= 1 << (letters[at] % 64);
            at += 1;
        }
        Self(bits)
    }

    #[inline(always)]
    pub fn has(self, letter: u8) -> bool {
        self.meets(Self::of(&[letter]))
    }

    #[inline(always)]
    pub fn meets(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub given: Letters,
    /// `T`, `N` and `R` as they were sent. [`Self::resolve`] makes the deadlines of them.
    exptimes: [Option<i64>; 3],
    /// `T`, and `N` for an item that is created.
    pub touch: Option<Deadline>,
    pub create: Option<Deadline>,
    /// `R`: an item that expires before this is due a refresh.
    pub refresh: Option<Deadline>,
    /// memcached acts on flags from left to right, so `R` may see the deadline that `T` set...
    pub refresh_follows_touch: bool,
    /// ...and a new item takes its deadline from whichever of `N` and `T` came last.
    touch_follows_create: bool,
    /// `C` and `E`.
    pub if_cas: Option<u64>,
    chosen_cas: Option<u64>,
    /// `F`, `M`, `J` and `D`.
    pub client_flags: u32,
    pub mode: Option<u8>,
    pub initial: u64,
    pub delta: Option<u64>,
}

impl Flags {
    /// Fills in default flags. The error is the line to reply with.
    #[inline(always)]
    pub fn read(&mut self, words: Words) -> Result<(), &'static [u8]> {
        const PLAIN: Letters = Letters::of(b"bcfhklqstuvxILP");
        for word in words {
            let letter = word[0];
            if !letter.is_ascii_alphabetic() {
                return Err(INVALID);
            }
            if self.given.has(letter) {
                return Err(DUPLICATE);
            }
            self.given.0 |= Letters::of(&[letter]).0;
            if !PLAIN.has(letter) {
                self.read_token(letter, &word[1..])?;
            }
        }
        Ok(())
    }

    fn read_token(&mut self, letter: u8, token: &[u8]) -> Result<(), &'static [u8]> {
        let (exptime, [touch, create, refresh]) = (|| number::signed(token).ok_or(BAD_TOKEN), &mut self.exptimes);
        let unsigned = |error| number::unsigned(token).ok_or(error);
        match letter {
            b'T' => (*touch, self.touch_follows_create) = (Some(exptime()?), create.is_some()),
            b'N' => *create = Some(exptime()?),
            // `R0` asks for no refresh, though an expiry of 0 is the furthest of all.
            b'R' => {
                (*refresh, self.refresh_follows_touch) = (Some(exptime()?).filter(|&time| time != 0), touch.is_some())
            }
            b'C' => self.if_cas = Some(unsigned(BAD_TOKEN)?),
            b'E' => self.chosen_cas = Some(unsigned(BAD_TOKEN)?),
            b'F' => self.client_flags = unsigned(BAD_FORMAT)?.try_into().map_err(|_| BAD_FORMAT)?,
            b'J' => self.initial = unsigned(BAD_INITIAL)?,
            b'D' => self.delta = Some(unsigned(BAD_DELTA)?),
            // Only the first letter counts, so `MSET` is `MS`.
            b'M' => self.mode = Some(token.first().copied().unwrap_or(b' ')),
            b'O' if token.len() < MAX_OPAQUE_BYTES => {}
            b'O' => return Err(LONG_OPAQUE),
            _ => return Err(INVALID),
        }
        Ok(())
    }

    /// Call it in the command's scope, so that times count from when the command runs.
    #[inline(always)]
    pub fn resolve(&mut self, now: impl Fn() -> Now) {
        if self.given.meets(Letters::of(b"TNR")) {
            [self.touch, self.create, self.refresh] = self.exptimes.map(|time| Some(deadline_of_exptime(time?, &now)));
        }
    }

    #[inline(always)]
    pub fn has(&self, letter: u8) -> bool {
        self.given.has(letter)
    }

    /// The deadline of an item that `mg` or `ma` creates, if they may.
    pub fn deadline_if_created(&self) -> Option<Deadline> {
        if self.touch_follows_create { self.touch } else { self.create }
    }

    #[inline(always)]
    pub fn new_cas(&self) -> NewCas {
        match self.chosen_cas {
            Some(cas) => NewCas::Chosen(cas),
            None if self.has(b'c') => NewCas::Issued,
            None => NewCas::Unasked,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const NOW: Now = Now { ms: 1_800_000_000_000, skew_ms: 0 };

    fn read(words: &str) -> Result<Flags, &'static [u8]> {
        let mut flags = Flags::default();
        flags.read(Words(words.as_bytes()))?;
        flags.resolve(|| NOW);
        Ok(flags)
    }

    #[test]
    fn a_bad_flag_earns_its_own_error() {
        let cases = [
            ("z", INVALID),
            ("v 6", INVALID),
            ("é", INVALID),
            ("v k v", DUPLICATE),
            ("T1 T2", DUPLICATE),
            ("T", BAD_TOKEN),
            ("N1.5", BAD_TOKEN),
            ("C-1", BAD_TOKEN),
            ("E18446744073709551616", BAD_TOKEN),
            ("F4294967296", BAD_FORMAT),
            ("Jx", BAD_INITIAL),
            ("D-1", BAD_DELTA),
            ("O01234567890123456789012345678901", LONG_OPAQUE),
        ];
        for (words, error) in cases {
            assert_eq!(read(words), Err(error), "{words}");
        }
    }

    #[test]
    fn a_new_item_takes_the_last_deadline_given() {
        let cases = [("T5", None), ("N7", Some(7)), ("T5 N7", Some(7)), ("N7  v T5", Some(5))];
        for (words, secs) in cases {
            let expected = secs.map(|secs| NOW.after_ms(secs * 1000));
            assert_eq!(read(words).unwrap().deadline_if_created(), expected, "{words}");
        }
    }
}
