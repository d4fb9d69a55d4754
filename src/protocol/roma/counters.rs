//! The `mapcount_*` commands.

use memchr::memchr;
use smallvec::SmallVec;

use super::reply::{Fault, Reply, end_if_missing};
use super::{Arguments, date, is_digits};
use crate::clock::Deadline;
use crate::command::counters::{self, CounterField, Counters};
use crate::command::{Context, Refusal, number};
use crate::marshal::Marshal;
use crate::protocol::lines::Words;
use crate::store::Key;
use crate::store::collection::counters::is_name;

const DATE_NAME: &[u8] = b"last_updated_date";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Command {
    verb: Verb,
    format: Format,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Verb {
    CountUp,
    Update,
    Get,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Format {
    Json,
    Marshal,
}

impl Command {
    /// `name` is what follows `mapcount_`.
    #[inline]
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        let (name, format) = name.strip_suffix(b"_ms").map_or((name, Format::Json), |name| (name, Format::Marshal));
        let verb = match name {
            b"countup" => Verb::CountUp,
            b"update" => Verb::Update,
            b"get" => Verb::Get,
            _ => return None,
        };
        Some(Self { verb, format })
    }

    pub(super) fn only_reads(self) -> bool {
        self.verb == Verb::Get
    }

    /// The short form, with fewer than two words, has no block.
    #[inline]
    pub(super) fn block_word(self, mut words: Words) -> Option<usize> {
        words.nth(1)?;
        // ROMA's Java client sends the expiry twice.
        Some(1 + usize::from(self.verb == Verb::Update && words.next().is_some_and(is_digits)))
    }

    pub(super) fn run(
        self,
        key: &Key,
        mut words: Arguments,
        data: &[u8],
        cx: &mut Context,
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        let has_exptime = self.verb != Verb::Get && words.0.clone().next().is_some();
        let deadline = if has_exptime { words.deadline(cx)? } else { Deadline::NEVER };
        match self.verb {
            Verb::CountUp => {
                let Some(amounts) = amounts(data) else { return malformed(data, reply) };
                counters::count(cx, key, &amounts?, deadline, |counters| self.format.everything(counters, reply))?
            }
            Verb::Update => counters::renew(cx, key, deadline, |counters| self.format.selection(counters, data, reply))
                .map_err(end_if_missing)?,
            Verb::Get => self.format.selection(counters::read(cx, key).map_err(end_if_missing)?, data, reply),
        }
    }
}

fn is_space(byte: &u8) -> bool {
    matches!(byte, b' ' | b'\t'..=b'\r')
}

fn trim_end(bytes: &[u8]) -> &[u8] {
    &bytes[..bytes.iter().rposition(|byte| !is_space(byte)).map_or(0, |last| last + 1)]
}

/// Splits a block at its commas, without the white space that touches one or empty items at the end.
#[inline]
fn items(mut block: &[u8]) -> impl Iterator<Item = &[u8]> {
    while let [before @ .., b','] = trim_end(block) {
        block = trim_end(before);
    }
    let mut rest = Some(block).filter(|block| !block.is_empty());
    std::iter::from_fn(move || {
        let block = rest.take()?;
        let Some(comma) = block.iter().position(|&byte| byte == b',') else { return Some(block) };
        let after = &block[comma + 1..];
        rest = Some(&after[after.iter().take_while(|byte| is_space(byte)).count()..]);
        Some(trim_end(&block[..comma]))
    })
}

type Amounts<'a> = SmallVec<[(&'a [u8], i64); 8]>;

/// Reads items of the form `name` or `name:amount`. `None` if one is malformed, which outranks an overflow.
#[inline]
fn amounts(block: &[u8]) -> Option<Result<Amounts<'_>, Refusal>> {
    let (mut amounts, mut overflows) = (Amounts::new(), false);
    for item in items(block) {
        let (name, amount) = memchr(b':', item).map_or((item, &b"1"[..]), |colon| (&item[..colon], &item[colon + 1..]));
        if !is_name(name) || !is_digits(amount.strip_prefix(b"-").unwrap_or(amount)) {
            return None;
        }
        match number::signed(amount) {
            Some(amount) => amounts.push((name, amount)),
            None => overflows = true,
        }
    }
    Some(if overflows { Err(Refusal::Overflow) } else { Ok(amounts) })
}

fn malformed(block: &[u8], reply: &mut Reply) -> Result<(), Fault> {
    reply.out.extend_from_slice(b"CLIENT_ERROR invalid sub_keys format: ");
    reply.out.extend(block.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
    reply.line(b"\r\n")
}

impl Format {
    #[inline]
    fn everything(self, counters: Counters, reply: &mut Reply) -> Result<(), Fault> {
        self.write(counters.members(), counters.member_count(), reply)
    }

    fn selection(self, counters: Counters, block: &[u8], reply: &mut Reply) -> Result<(), Fault> {
        if items(block).next().is_none() {
            return self.everything(counters, reply);
        }
        let members = counters.select(items(block));
        self.write(members.iter().copied(), members.len(), reply)
    }

    /// The reply is smaller than the counters' weight, so it needs no limit of its own.
    #[inline]
    fn write<'a>(
        self,
        members: impl Iterator<Item = CounterField<'a>>,
        count: usize,
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        reply.value_with(|reply| {
            match self {
                Self::Json => json(members, reply.out),
                Self::Marshal => marshal(members, count, reply.out),
            }
            Ok(())
        })?;
        reply.end()
    }
}

/// Names hold nothing that JSON escapes, and there is always a member: the date.
#[inline]
fn json<'a>(members: impl Iterator<Item = CounterField<'a>>, out: &mut Vec<u8>) {
    let mut lead = b"{\"";
    for member in members {
        out.extend_from_slice(lead);
        lead = b",\"";
        match member {
            CounterField::Count { name, count } => {
                name.append_to(out);
                out.extend_from_slice(b"\":");
                number::append(out, count);
            }
            CounterField::Date(seconds) => {
                out.extend_from_slice(DATE_NAME);
                out.extend_from_slice(b"\":\"");
                out.extend_from_slice(&date::of_counters(seconds));
                out.push(b'"');
            }
        }
    }
    out.push(b'}');
}

fn marshal<'a>(members: impl Iterator<Item = CounterField<'a>>, count: usize, out: &mut Vec<u8>) {
    let mut document = Marshal::new(out);
    document.hash(count);
    for member in members {
        match member {
            CounterField::Count { name, count } => document.string(&name.contiguous()).integer(count),
            CounterField::Date(seconds) => document.string(DATE_NAME).string(&date::of_counters(seconds)),
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_lose_only_the_white_space_that_touches_a_comma() {
        let cases: [(&str, &[&str]); 7] = [
            ("", &[]),
            (" ,\x0b, ", &[]),
            (" ", &[" "]),
            (" a \t,\r\n b c ", &[" a", "b c "]),
            ("a , ,, ", &["a"]),
            (",a", &["", "a"]),
            ("a, ,b", &["a", "", "b"]),
        ];
        for (block, expected) in cases {
            let actual: Vec<_> = items(block.as_bytes()).map(String::from_utf8_lossy).collect();
            assert_eq!(actual, expected, "{block:?}");
        }
    }
}
