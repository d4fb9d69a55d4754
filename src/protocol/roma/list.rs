//! The `alist_*` commands.

use super::listing::Listing;
use super::reply::{CLEARED, Fault, NOT_DELETED, Reply, end_if_missing};
use super::{Arguments, magnitude};
use crate::clock::Deadline;
use crate::command::collection::AfterWrite;
use crate::command::list::{self, AddSteps, Added, End, Full, Position};
use crate::command::{Context, Refusal};
use crate::protocol::lines::reply::{DELETED, NOT_FOUND, STORED};
use crate::store::Key;
use crate::store::collection::List;

/// Every change to a list removes its expiry, as in ROMA.
const AFTER: AfterWrite = AfterWrite::expire_at(Deadline::NEVER);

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
    fn steps(self, mut words: Arguments) -> Result<AddSteps<'static>, Fault> {
        let age = self.purges.then(|| words.word()).transpose()?;
        let size = self.sized.then(|| words.size()).transpose()?;
        let purge_age = age.map(seconds).transpose()?;
        let steps = AddSteps { purge_age, swap: self.swaps, ..AddSteps::at(Position::End(self.end)) };
        Ok(match (self.end, size) {
            (_, None) | (End::Head, Some(0)) => steps,
            (End::Head, cut_to) => AddSteps { cut_to, ..steps },
            (End::Tail, Some(size)) if self.purges => AddSteps { full: Full::At(size), ..steps },
            (End::Tail, Some(size)) => AddSteps { full: Full::AtUnlessSwapped(size), ..steps },
        })
    }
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
            Self::Insert => add(key, data, &AddSteps::at(Position::Index(words.integer()?)), cx, reply),
            Self::Add(adding) => add(key, data, &adding.steps(words)?, cx, reply),
            Self::List(listing) => {
                let selector = words.0.nth(usize::from(self.block_word().is_some()));
                listing.write(list::read(cx, key).map_err(end_if_missing)?, selector, data, reply)
            }
            Self::At => element_at(key, words.integer()?, cx, reply),
            Self::Peek(end) => element_at(key, if end == End::Head { 0 } else { -1 }, cx, reply),
            Self::Pop(end) => {
                let mut sent = Ok(());
                let send = |list: List, range| {
                    sent = list.range(range).try_for_each(|element| reply.stored(element.value));
                    sent.is_ok()
                };
                list::pop(cx, key, (end, 1), AFTER, send).map_err(end_if_missing)?;
                sent.and_then(|()| reply.end())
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

fn add(key: &Key, value: &[u8], steps: &AddSteps, cx: &mut Context, reply: &mut Reply) -> Result<(), Fault> {
    let is_full = list::add(cx, key, value, steps, AFTER)? == Added::Full;
    reply.line(if is_full { b"NOT_PUSHED\r\n" } else { STORED })
}

fn element_at(key: &Key, index: i64, cx: &mut Context, reply: &mut Reply) -> Result<(), Fault> {
    let list = list::read(cx, key).map_err(end_if_missing)?;
    if let Some(element) = list::resolve(index, list.len()).and_then(|index| list.get(index)) {
        reply.stored(element.value)?;
    }
    reply.end()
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

#[cfg(test)]
mod tests {
    use super::*;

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
