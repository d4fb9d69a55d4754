//! Writes the flags that a meta reply returns, in the order of the request.

use super::Request;
use super::flags::{Flags, Letters};
use crate::clock::{Deadline, Now};
use crate::command::number;

/// The flags that each kind of reply returns, besides `k` and `O`.
pub const NOTHING: Letters = Letters::of(b"");
pub const OF_GET: Letters = Letters::of(b"cfhlst");
pub const OF_SET: Letters = Letters::of(b"cs");
pub const OF_ARITHMETIC: Letters = Letters::of(b"ct");

/// What there is to say about the item.
#[derive(Default)]
pub struct Facts {
    pub cas: u64,
    pub client_flags: u32,
    pub len: usize,
    pub was_fetched: bool,
    pub idle_secs: u64,
    /// The deadline before this command, or `None` if it created the item.
    pub old_deadline: Option<Deadline>,
}

pub struct Reply<'r> {
    pub request: &'r Request<'r>,
    pub flags: &'r Flags,
    pub now: Now,
}

impl Reply<'_> {
    /// A whole reply that says nothing about an item.
    #[inline(always)]
    pub fn bare(&self, out: &mut Vec<u8>, code: &[u8; 2]) {
        self.line(out, code, NOTHING, Facts::default);
    }

    #[inline(always)]
    pub fn line(&self, out: &mut Vec<u8>, code: &[u8; 2], letters: Letters, facts: impl FnOnce() -> Facts) {
        out.extend_from_slice(code);
        self.returned_flags(out, letters, facts);
        out.extend_from_slice(b"\r\n");
    }

    #[inline(always)]
    pub fn returned_flags(&self, out: &mut Vec<u8>, letters: Letters, facts: impl FnOnce() -> Facts) {
        const ECHOED: Letters = Letters::of(b"kO");
        if self.flags.given.meets(letters) || self.flags.given.meets(ECHOED) {
            self.write_flags(out, letters, &facts());
        }
    }

    fn write_flags(&self, out: &mut Vec<u8>, letters: Letters, facts: &Facts) {
        // As in memcached, `t` shows the effect of only the flags to its left.
        let mut deadline = facts.old_deadline;
        for word in self.request.flags {
            match word[0] {
                b'T' => deadline = self.flags.touch,
                b'N' if facts.old_deadline.is_none() => deadline = self.flags.create,
                b'O' => {
                    out.push(b' ');
                    out.extend_from_slice(word);
                }
                b'k' => {
                    out.extend_from_slice(b" k");
                    out.extend_from_slice(self.request.key);
                    if self.flags.has(b'b') {
                        out.extend_from_slice(b" b");
                    }
                }
                letter if letters.has(letter) => {
                    out.extend_from_slice(&[b' ', letter]);
                    match letter {
                        b'c' => number::append(out, facts.cas),
                        b'f' => number::append(out, facts.client_flags),
                        b'h' => number::append(out, u8::from(facts.was_fetched)),
                        b'l' => number::append(out, facts.idle_secs),
                        b's' => number::append(out, facts.len),
                        _ => number::append(out, secs_left(deadline.unwrap_or(Deadline::NEVER), self.now)),
                    }
                }
                _ => {}
            }
        }
    }
}

/// Rounded up, since a client that stores the item elsewhere would read 0 as never. Never is -1.
pub fn secs_left(deadline: Deadline, now: Now) -> i64 {
    now.ms_until(deadline).map_or(-1, |ms| ms.div_ceil(1000) as i64)
}
