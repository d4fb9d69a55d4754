//! Arguments that the commands on several types of collection read alike.

use crate::command::number;
use crate::protocol::resp::call::{Args, integer, is, keyword};
use crate::protocol::resp::error::{Outcome, SYNTAX};

pub fn not_negative(word: &[u8], complaint: &'static str) -> Outcome<usize> {
    Ok(number::canonical(word).and_then(|number| number.try_into().ok()).ok_or(complaint)?)
}

fn positive(word: &[u8], complaint: &'static str) -> Outcome<usize> {
    Ok(Some(not_negative(word, complaint)?).filter(|&number| number > 0).ok_or(complaint)?)
}

pub fn zero_is_all(count: usize) -> usize {
    if count == 0 { usize::MAX } else { count }
}

/// A count whose sign has a meaning of its own: whether it is negative, and its size.
pub fn signed_count(word: &[u8]) -> Outcome<(bool, usize)> {
    match integer(word)? {
        i64::MIN => Err(format!("ERR value is out of range, value must between {} and {}", -i64::MAX, i64::MAX).into()),
        count => Ok((count < 0, count.unsigned_abs() as usize)),
    }
}

/// How many to pop, from the words after the key.
#[inline]
pub fn pop_count(words: Args) -> Outcome<Option<usize>> {
    match words {
        [] => Ok(None),
        [count] => not_negative(count, "ERR value is out of range, must be positive").map(Some),
        _ => Err(SYNTAX),
    }
}

pub fn key_count(word: &[u8]) -> Outcome<usize> {
    positive(word, "ERR numkeys should be greater than 0")
}

/// The `LIMIT` of the commands that count an intersection.
pub fn count_limit(word: &[u8]) -> Outcome<usize> {
    not_negative(word, "ERR LIMIT can't be negative").map(zero_is_all)
}

/// Reads `numkeys key... END [COUNT n]`, and gives the end and the count.
pub fn multiple_pop<T: Copy>(words: Args, ends: &[(&str, T)]) -> Outcome<(T, usize)> {
    let (end, options) = words[1..].get(key_count(words[0])?..).and_then(<[_]>::split_first).ok_or(SYNTAX)?;
    let end = keyword(end, ends).ok_or(SYNTAX)?;
    match options {
        [] => Ok((end, 1)),
        [name, count, rest @ ..] if is(name, "count") => {
            let count = positive(count, "ERR count should be greater than 0")?;
            if rest.is_empty() { Ok((end, count)) } else { Err(SYNTAX) }
        }
        _ => Err(SYNTAX),
    }
}
