//! Counting, searching and combining the bits of strings. Bit 0 is the first byte's highest.
//!
//! The inner loops are compiled once for each kind of vector unit, and the processor's is chosen at run time.

use std::ops::Range;

use multiversion::multiversion;

use super::context::Owner;
use super::string::{self, Expiry, Write};
use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::instance::Counter;
use crate::instance::broker::Event;
use crate::store::{Key, Value, Worker};
use crate::sys::prefetch::prefetch;

fn bit(value: Value, at: usize) -> bool {
    value.chunks(at / 8..at / 8 + 1).any(|byte| byte[0] << (at % 8) >= 0x80)
}

/// Splits bits into those before the first whole byte, the whole bytes, and the bits after them.
fn split(bits: Range<usize>) -> (Range<usize>, Range<usize>, Range<usize>) {
    let start = bits.start.next_multiple_of(8).min(bits.end);
    let end = (bits.end / 8 * 8).max(start);
    (bits.start..start, start / 8..end / 8, end..bits.end)
}

/// How many of these bits are set.
pub fn count(value: Value, bits: Range<usize>) -> usize {
    let (head, bytes, tail) = split(bits);
    head.chain(tail).filter(|&at| bit(value, at)).count() + count_in_bytes(value, bytes)
}

#[multiversion(targets("x86_64+avx512f+avx512vpopcntdq+popcnt", "x86_64+avx2+popcnt", "x86_64+popcnt"))]
fn count_in_bytes(value: Value, bytes: Range<usize>) -> usize {
    let (mut ones, mut chunks) = (0, value.chunks(bytes).peekable());
    while let Some(chunk) = chunks.next() {
        // Finding the next piece takes loads of its own, which overlap with counting this one.
        chunks.peek().into_iter().for_each(|next| prefetch(next.as_ptr()));
        ones += count_ones(&chunk);
    }
    ones
}

#[inline(always)]
fn count_ones(bytes: &[u8]) -> usize {
    let (words, rest) = bytes.as_chunks();
    // An iterator's `sum` that was not inlined would be compiled for the baseline processor.
    let mut in_words = 0;
    for word in words {
        in_words += u64::from_ne_bytes(*word).count_ones() as usize;
    }
    in_words + rest.iter().map(|byte| byte.count_ones() as usize).sum::<usize>()
}

/// The first of these bits that is as wanted.
pub fn position(value: Value, bits: Range<usize>, wanted: bool) -> Option<usize> {
    let (head, bytes, tail) = split(bits);
    let search = |mut bits: Range<usize>| bits.find(|&at| bit(value, at) == wanted);
    let search_bytes = || {
        let mut at = bytes.start;
        for chunk in value.chunks(bytes) {
            if let Some(byte) = first_other_than(&chunk, if wanted { 0 } else { u8::MAX }) {
                return search((at + byte) * 8..(at + byte + 1) * 8);
            }
            at += chunk.len();
        }
        None
    };
    search(head).or_else(search_bytes).or_else(|| search(tail))
}

#[multiversion(targets("x86_64+avx2"))]
fn first_other_than(bytes: &[u8], filler: u8) -> Option<usize> {
    const STRIDE: usize = 256;
    // With no early exit inside a stride, the comparison vectorises.
    let is_filler =
        |stride: &&[u8; STRIDE]| stride.iter().fold(0, |differences, byte| differences | byte ^ filler) == 0;
    let skipped = bytes.as_chunks().0.iter().take_while(is_filler).count() * STRIDE;
    bytes[skipped..].iter().position(|&byte| byte != filler).map(|at| skipped + at)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operator {
    And,
    Or,
    Xor,
    Not,
    /// In the first source and no other.
    Diff,
    /// In some other source and not the first.
    Diff1,
    /// In the first source and some other.
    AndOr,
    /// In exactly one source.
    One,
}

/// Stores under the first key what the others combine to, and returns its length. An empty result deletes the key.
pub fn combine(cx: &mut Context, operator: Operator, keys: &[Key]) -> Result<usize, Refusal> {
    cx.name_event(Event::Set);
    let (destination, sources) = (&keys[0], &keys[1..]);
    let with_len = |source| Ok((source, string::value_or_empty(cx, source)?.len()));
    let mut sources = sources.iter().map(with_len).collect::<Result<Vec<_>, Refusal>>()?;
    let lens = || sources.iter().map(|&(_, len)| len);
    let (longest, shortest) = (lens().max().unwrap_or(0), lens().min().unwrap_or(0));
    if longest == 0 {
        string::store(cx, destination, Write { expiry: Expiry::At(Deadline::PAST), ..Write::plain(b"") })?;
        return Ok(0);
    }
    cx.counts.count(Counter::Stores);
    let is_compressed = |&&(source, _): &&Source| cx.worker.item(source).is_some_and(|item| item.is_compressed());
    let head_len = sources.iter().filter(is_compressed).map(|&(_, len)| len).max().unwrap_or(0);
    let (first, is_pair) = (sources.remove(0), keys.len() == 3 || operator == Operator::Not);
    let mut combiner = Combiner { operator, first, others: sources, is_pair, shortest, repeated: Vec::new() };
    // A compressed source is expanded whenever it is read, so all that those cover is worked out in one go.
    let mut head = vec![0; head_len];
    if head_len > 0 {
        combiner.fill(cx, 0, &mut head);
    }
    // A piece at a time, so that the result stays in the processor's cache while the sources go by.
    Worker::put_filled(&mut Owner(cx), destination, longest, |Owner(cx), at, result| {
        let known = &head[at.min(head_len)..(at + result.len()).min(head_len)];
        let (start, rest) = result.split_at_mut(known.len());
        start.copy_from_slice(known);
        if !rest.is_empty() {
            combiner.fill(cx, at + known.len(), rest);
        }
    })?;
    Ok(longest)
}

/// A key, and the length of its string.
type Source<'a> = (&'a Key<'a>, usize);

struct Combiner<'a> {
    operator: Operator,
    first: Source<'a>,
    /// Those that reach as far as the result has come.
    others: Vec<Source<'a>>,
    /// There are two sources, or the one of [`Operator::Not`].
    is_pair: bool,
    shortest: usize,
    /// For [`Operator::One`]: the bits of this piece that more than one source has.
    repeated: Vec<u8>,
}

impl Combiner<'_> {
    /// Works out the part of the result that starts at `at`. The parts come in order.
    fn fill(&mut self, cx: &mut Context, at: usize, result: &mut [u8]) {
        // Many short sources must cost no more than their lengths.
        self.others.retain(|&(_, len)| len > at);
        if self.is_pair && at + result.len() <= self.shortest {
            self.fill_from_pair(cx, at, result);
        } else {
            self.fill_source_by_source(cx, at, result);
        }
    }

    /// The usual case takes one pass. Both sources cover the part.
    fn fill_from_pair(&self, cx: &mut Context, at: usize, result: &mut [u8]) {
        let keys = [*self.first.0, *self.others.first().unwrap_or(&self.first).0];
        let mut values = cx.worker.items(&keys).map(|item| item.expect("a source that has a length exists").value());
        let [first, second] = [(); 2].map(|()| values.next().expect("there are two keys"));
        let mut done = 0;
        for left in first.chunks(at..at + result.len()) {
            let start = done;
            for right in second.chunks(at + start..at + start + left.len()) {
                merge_pair(self.operator, &mut result[done..], &left[done - start..], &right);
                done += right.len();
            }
        }
    }

    fn fill_source_by_source(&mut self, cx: &mut Context, at: usize, result: &mut [u8]) {
        let Self { operator, first, ref others, shortest, ref mut repeated, .. } = *self;
        result.fill(if operator == Operator::And { u8::MAX } else { 0 });
        repeated.clear();
        repeated.resize(if operator == Operator::One { result.len() } else { 0 }, 0);
        let mut merge_source = |step, (source, len): Source| {
            let (Some(item), mut done) = (cx.worker.item(source), 0) else { return };
            for chunk in item.value().chunks(at..len.min(at + result.len())) {
                merge(step, &mut result[done..], repeated.get_mut(done..).unwrap_or_default(), &chunk);
                done += chunk.len();
            }
        };
        let treats_first_apart = matches!(operator, Operator::Diff | Operator::Diff1 | Operator::AndOr);
        for &source in others {
            merge_source(if treats_first_apart { Operator::Or } else { operator }, source);
        }
        merge_source(operator, first);
        let zeros_from = match operator {
            Operator::And => shortest,
            Operator::AndOr | Operator::Diff => first.1,
            _ => return,
        };
        result.get_mut(zeros_from.saturating_sub(at)..).unwrap_or_default().fill(0);
    }
}

#[multiversion(targets("x86_64+avx512f+avx512bw", "x86_64+avx2"))]
fn merge_pair(operator: Operator, result: &mut [u8], first: &[u8], second: &[u8]) {
    #[inline(always)]
    fn each(result: &mut [u8], first: &[u8], second: &[u8], combine: impl Fn(u8, u8) -> u8) {
        for ((result, &first), &second) in result.iter_mut().zip(first).zip(second) {
            *result = combine(first, second);
        }
    }
    match operator {
        Operator::And | Operator::AndOr => each(result, first, second, |first, second| first & second),
        Operator::Or => each(result, first, second, |first, second| first | second),
        Operator::Xor | Operator::One => each(result, first, second, |first, second| first ^ second),
        Operator::Not => each(result, first, second, |first, _| !first),
        Operator::Diff => each(result, first, second, |first, second| first & !second),
        Operator::Diff1 => each(result, first, second, |first, second| !first & second),
    }
}

#[multiversion(targets("x86_64+avx2"))]
fn merge(operator: Operator, result: &mut [u8], repeated: &mut [u8], source: &[u8]) {
    let pairs = result.iter_mut().zip(source);
    match operator {
        Operator::And | Operator::AndOr => pairs.for_each(|(result, source)| *result &= source),
        Operator::Or => pairs.for_each(|(result, source)| *result |= source),
        Operator::Xor => pairs.for_each(|(result, source)| *result ^= source),
        Operator::Not => pairs.for_each(|(result, source)| *result = !source),
        Operator::Diff => pairs.for_each(|(result, source)| *result = source & !*result),
        Operator::Diff1 => pairs.for_each(|(result, source)| *result &= !source),
        Operator::One => pairs.zip(repeated).for_each(|((result, source), repeated)| {
            *repeated |= *result & source;
            *result = (*result | source) & !*repeated;
        }),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn counts_and_positions_agree_with_looking_at_each_bit() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..500 {
            let mut bytes = vec![if random.bool() { 0 } else { u8::MAX }; random.usize(1..900)];
            let len = bytes.len();
            (0..random.usize(..4)).for_each(|_| bytes[random.usize(..len)] = random.u8(..));
            let start = random.usize(..len * 8);
            let bits = start..random.usize(start..=len * 8);
            let (value, is_set) = (Value::from(&bytes[..]), |at: usize| bytes[at / 8] >> (7 - at % 8) & 1 == 1);
            assert_eq!(count(value, bits.clone()), bits.clone().filter(|&at| is_set(at)).count(), "{bits:?}");
            for wanted in [false, true] {
                assert_eq!(position(value, bits.clone(), wanted), bits.clone().find(|&at| is_set(at) == wanted));
            }
        }
    }
}
