//! The replies of the `alist_*` commands that read many elements, and the selector that they share.

use std::cmp::Ordering;
use std::ops::Range;

use memchr::memmem;

use super::magnitude;
use super::quote::Syntax;
use super::reply::{Fault, Reply};
use crate::command::{list, number};
use crate::store::collection::List;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Listing {
    Values { with_times: bool },
    Joined { with_times: bool },
    Ruby,
    Json,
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
    pub(super) fn write(
        self,
        list: List,
        selector: Option<&[u8]>,
        separator: &[u8],
        reply: &mut Reply,
    ) -> Result<(), Fault> {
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
                reply.joined_value(elements.clone(), ["", ""], separator, |reply, element| {
                    element.value.append_to(reply.out);
                    Ok(())
                })?;
                if with_times {
                    reply.joined_value(elements, ["", ""], separator, |reply, element| {
                        number::append(reply.out, element.time);
                        Ok(())
                    })?;
                }
            }
            Self::Ruby => {
                reply.joined_value(elements, ["[", "]"], b", ", |reply, element| {
                    reply.quoted(Syntax::Ruby, element.value)
                })?;
            }
            Self::Json => {
                let is_text = |bytes: &[u8]| bytes.is_ascii() || str::from_utf8(bytes).is_ok();
                if !elements.clone().all(|element| is_text(&element.value.contiguous())) {
                    return Err(Fault::Line(b"SERVER_ERROR element is not valid UTF-8\r\n"));
                }
                reply.joined_value(elements, ["[", "]"], b",", |reply, element| {
                    reply.quoted(Syntax::Json, element.value)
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
}
