//! Counting, searching and combining the bits of strings. Bit 0 is the first byte's highest.
//!
//! The inner loops are compiled once for each kind of vector unit, and the processor's is chosen at run time.

use std::ops::Range;

use multiversion::multiversion;

use super::string::{self, Condition, Expiry, Write};
use super::{Context, Refusal};
use crate::clock::Deadline;
use crate::store::{BLOCK_BYTES, Key, Value};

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
    let mut ones = 0;
    for chunk in value.chunks(bytes) {
        ones += match chunk.try_into() {
            Ok(block) => count_in_block(block),
            Err(_) => count_ones(chunk),
        };
    }
    ones
}

/// A block starts anywhere in a cache line, and loads that straddle two lines are slower. So the whole lines are
/// counted where they lie, and the bytes before and after them as one more line.
#[inline(always)]
fn count_in_block(block: &[u8; BLOCK_BYTES]) -> usize {
    const LINE: usize = 64;
    static MASKS: [[u8; LINE]; 2] = [[u8::MAX; LINE], [0; LINE]];
    let head = block.as_ptr().addr().wrapping_neg() % LINE;
    let (in_head, mut ends) = (&MASKS.as_flattened()[LINE - head..][..LINE], [0; LINE]);
    for at in 0..LINE {
        ends[at] = block[at] & in_head[at] | block[BLOCK_BYTES - LINE + at] & !in_head[at];
    }
    count_ones(&ends) + count_ones(&block[head..][..BLOCK_BYTES - LINE])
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
            if let Some(byte) = first_other_than(chunk, if wanted { 0 } else { u8::MAX }) {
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
    let (destination, sources) = (&keys[0], &keys[1..]);
    let longest = sources.iter().map(|key| cx.worker.item(key).map_or(0, |item| item.stored_bytes())).max();
    let mut result = vec![0; longest.unwrap_or(0)];
    // For `One`: the bits that more than one source has.
    let mut repeated = vec![0; if operator == Operator::One { result.len() } else { 0 }];
    // From here on the result is all zeros, so that many short sources cost no more than their lengths.
    let mut zeros_from = 0;
    // The first source goes last, which the operators that treat it specially need.
    for (done, source) in sources.iter().rev().enumerate() {
        let value = string::value_or_empty(cx, source)?;
        let step = match operator {
            Operator::And if done == 0 => Operator::Or,
            Operator::Diff | Operator::Diff1 | Operator::AndOr if done + 1 < sources.len() => Operator::Or,
            _ => operator,
        };
        let mut at = 0;
        for chunk in value.chunks(0..value.len()) {
            merge(step, &mut result[at..], repeated.get_mut(at..).unwrap_or_default(), chunk);
            at += chunk.len();
        }
        if matches!(step, Operator::And | Operator::AndOr | Operator::Diff) {
            result[at..zeros_from.max(at)].fill(0);
            zeros_from = at;
        } else {
            zeros_from = zeros_from.max(at);
        }
    }
    let deadline = if result.is_empty() { Deadline::PAST } else { Deadline::NEVER };
    let write = Write { value: &result, flags: 0, expiry: Expiry::At(deadline), when: Condition::Always };
    string::store(cx, destination, write)?;
    Ok(result.len())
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
    fn a_block_counts_the_same_at_any_alignment() {
        let mut random = fastrand::Rng::with_seed(1);
        let bytes: Vec<u8> = (0..BLOCK_BYTES + 64).map(|_| random.u8(..)).collect();
        for block in bytes.windows(BLOCK_BYTES) {
            assert_eq!(count(block.into(), 0..8 * BLOCK_BYTES), count_ones(block));
        }
    }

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
