//! The `alist_*` commands.

use std::cmp::Ordering;
use std::ops::Range;

use memchr::memmem;

use super::reply::{CLEARED, Fault, NOT_DELETED, Reply, end_if_missing};
use super::{Arguments, is_digits, text};
use crate::clock::Deadline;
use crate::command::collection::Aftermath;
use crate::command::list::{self, Added, End, Full, Place, Steps};
use crate::command::{Context, Refusal, number};
use crate::protocol::text::reply::{DELETED, NOT_FOUND, STORED};
use crate::store::Key;
use crate::store::collection::List;

/// Every change to a list removes its expiry, as in ROMA.
const AFTER: Aftermath = Aftermath::expire_at(Deadline::NEVER);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    At,
    Peek(End),
    Pop(End),
    Length,
    IsEmpty,
    Includes,
    Index,
    UpdateAt,
    Delete,
    DeleteAt,
    Clear,
    Insert,
    Add(Adding),
    List(Listing),
}

/// A command that adds at one end. Its words are an age if it purges, and then a size if it is sized.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Adding {
    purges: bool,
    swaps: bool,
    sized: bool,
    end: End,
}

const INSERT: Adding = Adding { purges: false, swaps: false, sized: false, end: End::Head };
const PUSH: Adding = Adding { end: End::Tail, ..INSERT };

impl Adding {
    #[inline]
    fn steps(self, mut words: Arguments) -> Result<Steps<'static>, Fault> {
        let age = self.purges.then(|| words.word()).transpose()?;
        let size = self.sized.then(|| words.size()).transpose()?;
        let purge_age = age.map(seconds).transpose()?;
        let steps = Steps { purge_age, swap: self.swaps, ..Steps::at(Place::End(self.end)) };
        Ok(match (self.end, size) {
            (_, None) | (End::Head, Some(0)) => steps,
            (End::Head, cut_to) => Steps { cut_to, ..steps },
            (End::Tail, Some(size)) if self.purges => Steps { full: Full::At(size), ..steps },
            (End::Tail, Some(size)) => Steps { full: Full::AtUnlessSwapped(size), ..steps },
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Values { with_times: bool },
    Joined { with_times: bool },
    Ruby,
    Json,
}

impl Command {
    /// `name` is what follows `alist_`.
    #[inline]
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        use End::{Head, Tail};
        Some(match name {
            b"at" => Self::At,
            b"first" => Self::Peek(Head),
            b"last" => Self::Peek(Tail),
            b"shift" => Self::Pop(Head),
            b"pop" => Self::Pop(Tail),
            b"length" => Self::Length,
            b"empty?" => Self::IsEmpty,
            b"include?" => Self::Includes,
            b"index" => Self::Index,
            b"update_at" => Self::UpdateAt,
            b"delete" => Self::Delete,
            b"delete_at" => Self::DeleteAt,
            b"clear" => Self::Clear,
            b"insert" => Self::Insert,
            b"sized_insert" | b"sized_prepend" => Self::Add(Adding { sized: true, ..INSERT }),
            b"swap_and_insert" | b"delete_and_prepend" => Self::Add(Adding { swaps: true, ..INSERT }),
            b"swap_and_sized_insert" | b"sized_delete_and_prepend" => {
                Self::Add(Adding { swaps: true, sized: true, ..INSERT })
            }
            b"expired_swap_and_insert" => Self::Add(Adding { purges: true, swaps: true, ..INSERT }),
            b"expired_swap_and_sized_insert" => Self::Add(Adding { purges: true, swaps: true, sized: true, ..INSERT }),
            b"push" => Self::Add(PUSH),
            b"sized_push" => Self::Add(Adding { sized: true, ..PUSH }),
            b"swap_and_push" => Self::Add(Adding { swaps: true, ..PUSH }),
            b"swap_and_sized_push" => Self::Add(Adding { swaps: true, sized: true, ..PUSH }),
            b"expired_swap_and_push" => Self::Add(Adding { purges: true, swaps: true, ..PUSH }),
            b"expired_swap_and_sized_push" => Self::Add(Adding { purges: true, swaps: true, sized: true, ..PUSH }),
            b"gets" => Self::List(Listing::Values { with_times: false }),
            b"gets_with_time" => Self::List(Listing::Values { with_times: true }),
            b"join" => Self::List(Listing::Joined { with_times: false }),
            b"join_with_time" => Self::List(Listing::Joined { with_times: true }),
            b"to_s" => Self::List(Listing::Ruby),
            b"to_json" => Self::List(Listing::Json),
            _ => return None,
        })
    }

    #[inline]
    pub(super) fn block_word(self) -> Option<usize> {
        match self {
            Self::Includes | Self::Index | Self::Delete | Self::List(Listing::Joined { .. }) => Some(0),
            Self::UpdateAt | Self::Insert => Some(1),
            Self::Add(Adding { purges, sized, .. }) => Some(usize::from(purges) + usize::from(sized)),
            _ => None,
        }
    }

    #[inline]
    pub(super) fn run(
        self,
        key: &Key,
        mut words: Arguments,
        data: &[u8],
        cx: &mut Context,
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        let deleted = |count| if count > 0 { DELETED } else { NOT_DELETED };
        match self {
            Self::Insert => add(key, data, &Steps::at(Place::Index(words.integer()?)), cx, reply),
            Self::Add(adding) => add(key, data, &adding.steps(words)?, cx, reply),
            Self::List(listing) => {
                let selector = words.0.nth(usize::from(self.block_word().is_some()));
                listing.write(list::read(cx, key).map_err(end_if_missing)?, selector, data, reply)
            }
            Self::At => element_at(key, words.integer()?, cx, reply),
            Self::Peek(end) => element_at(key, if end == End::Head { 0 } else { -1 }, cx, reply),
            Self::Pop(end) => {
                let send = |list: List, range| {
                    list.range(range).for_each(|element| reply.value(element.value));
                    true
                };
                list::pop(cx, key, (end, 1), AFTER, send).map_err(end_if_missing)?;
                reply.end()
            }
            Self::Length => reply.number(list::read(cx, key)?.len()),
            Self::IsEmpty => reply.truth(list::read(cx, key)?.is_empty()),
            Self::Includes => reply.truth(list::position(list::read(cx, key)?, data).is_some()),
            Self::Index => match list::position(list::read(cx, key)?, data) {
                Some(index) => reply.number(index),
                None => reply.line(b"nil\r\n"),
            },
            Self::UpdateAt => {
                // This command alone does not count from the tail.
                let index = Some(words.integer()?).filter(|&index| index >= 0).unwrap_or(i64::MAX);
                match list::replace(cx, key, index, data, AFTER) {
                    Err(Refusal::NoSuchIndex) => reply.line(NOT_FOUND),
                    outcome => reply.line(outcome.map(|()| STORED)?),
                }
            }
            Self::Delete => reply.line(deleted(list::remove_value(cx, key, data, (End::Head, usize::MAX), AFTER)?)),
            Self::DeleteAt => reply.line(deleted(list::remove_at(cx, key, words.integer()?, AFTER)?)),
            Self::Clear => reply.line(list::clear(cx, key, AFTER).map(|()| CLEARED)?),
        }
    }
}

fn add(key: &Key, value: &[u8], steps: &Steps, cx: &mut Context, reply: &mut Reply) -> Result<(), Fault> {
    let is_full = list::add(cx, key, value, steps, AFTER)? == Added::Full;
    reply.line(if is_full { b"NOT_PUSHED\r\n" } else { STORED })
}

fn element_at(key: &Key, index: i64, cx: &mut Context, reply: &mut Reply) -> Result<(), Fault> {
    let list = list::read(cx, key).map_err(end_if_missing)?;
    if let Some(element) = list::resolve(index, list.len()).and_then(|index| list.get(index)) {
        reply.value(element.value);
    }
    reply.end()
}

/// Digits, however many: a number past 63 bits is as good as the largest.
fn magnitude(word: &[u8]) -> Option<i64> {
    is_digits(word).then(|| number::signed(word).unwrap_or(i64::MAX))
}

/// Reads an age: seconds, or hours or days with `h` or `d`.
fn seconds(age: &[u8]) -> Result<u64, Fault> {
    let (digits, unit) = match age {
        [digits @ .., b'h' | b'H'] => (digits, 3600),
        [digits @ .., b'd' | b'D'] => (digits, 86_400),
        digits => (digits, 1),
    };
    let count = magnitude(digits).ok_or(Fault::Line(b"SERVER_ERROR format error in expire-time.\r\n"))?;
    Ok(count.unsigned_abs().saturating_mul(unit))
}

/// What a selector picks. The listings differ in how they answer one that lies beyond the list.
#[derive(Clone, Debug, PartialEq, Eq)]
enum Selection {
    Within(Range<usize>),
    IndexAtLength,
    IndexPastLength,
    RangePastLength,
}

impl Selection {
    #[inline]
    fn of(selector: Option<&[u8]>, len: usize) -> Self {
        selector.and_then(|word| Self::read(word, len)).unwrap_or(Self::Within(0..len))
    }

    fn read(word: &[u8], len: usize) -> Option<Self> {
        let Some(dots) = memmem::find(word, b"..") else {
            let index = magnitude(word)? as usize;
            return Some(match index.cmp(&len) {
                Ordering::Less => Self::Within(index..index + 1),
                Ordering::Equal => Self::IndexAtLength,
                Ordering::Greater => Self::IndexPastLength,
            });
        };
        let first = magnitude(&word[..dots])?;
        let last = match &word[dots + 2..] {
            [b'-', digits @ ..] => -magnitude(digits)?,
            digits => magnitude(digits)?,
        };
        Some(if first as usize > len {
            Self::RangePastLength
        } else {
            Self::Within(list::resolve_range(first, last, len))
        })
    }
}

impl Listing {
    #[inline]
    fn write(self, list: List, selector: Option<&[u8]>, separator: &[u8], reply: &mut Reply) -> Result<(), Fault> {
        let range = match (self, Selection::of(selector, list.len())) {
            (_, Selection::Within(range)) => range,
            (Self::Ruby, Selection::IndexAtLength) => 0..0,
            (Self::Ruby, _) => {
                reply.number_value(list.len());
                reply.value(b""[..].into());
                return reply.end();
            }
            (Self::Json, Selection::RangePastLength) => {
                reply.value(b"null"[..].into());
                return reply.end();
            }
            (_, Selection::RangePastLength) => 0..0,
            _ => return reply.end(),
        };
        if self != Self::Json {
            reply.number_value(list.len());
        }
        let elements = list.range(range);
        match self {
            Self::Values { with_times: false } => reply.values(elements.map(|element| element.value))?,
            Self::Values { with_times: true } => {
                for element in elements {
                    reply.value(element.value);
                    reply.number_value(element.time);
                    reply.check_size()?;
                }
            }
            Self::Joined { with_times } => {
                reply
                    .joined_value(elements.clone(), ["", ""], separator, |out, element| element.value.append_to(out))?;
                if with_times {
                    reply.joined_value(elements, ["", ""], separator, |out, element| {
                        number::append(out, element.time)
                    })?;
                }
            }
            Self::Ruby => {
                reply.joined_value(elements, ["[", "]"], b", ", |out, element| {
                    text::ruby_string(out, &element.value.contiguous())
                })?;
            }
            Self::Json => {
                if elements.clone().any(|element| str::from_utf8(&element.value.contiguous()).is_err()) {
                    return Err(Fault::Line(b"SERVER_ERROR element is not valid UTF-8\r\n"));
                }
                reply.joined_value(elements, ["[", "]"], b",", |out, element| {
                    text::json_string(out, &element.value.contiguous())
                })?;
            }
        }
        reply.end()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_selector_that_is_no_index_or_range_picks_the_whole_list() {
        let cases = [
            ("2", Selection::Within(2..3)),
            ("5", Selection::IndexAtLength),
            ("99999999999999999999", Selection::IndexPastLength),
            ("1..3", Selection::Within(1..4)),
            ("1..-2", Selection::Within(1..4)),
            ("1..99999999999999999999", Selection::Within(1..5)),
            ("1..-99999999999999999999", Selection::Within(1..1)),
            ("5..9", Selection::Within(5..5)),
            ("6..9", Selection::RangePastLength),
            ("-1", Selection::Within(0..5)),
            ("-2..-1", Selection::Within(0..5)),
            ("1..", Selection::Within(0..5)),
            ("1...3", Selection::Within(0..5)),
        ];
        for (word, expected) in cases {
            assert_eq!(Selection::of(Some(word.as_bytes()), 5), expected, "{word}");
        }
    }

    #[test]
    fn an_age_is_seconds_hours_or_days() {
        let cases = [
            ("90", Some(90)),
            ("2H", Some(7200)),
            ("1d", Some(86_400)),
            ("999999999999999999d", Some(u64::MAX)),
            ("d", None),
            ("-1", None),
            ("5m", None),
        ];
        for (word, expected) in cases {
            assert_eq!(seconds(word.as_bytes()).ok(), expected, "{word}");
        }
    }
}
