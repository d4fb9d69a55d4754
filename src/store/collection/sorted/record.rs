//! A sorted set's record: a score of 1 to 9 bytes, and then the member's cell.
//!
//! The low 3 bits of the first byte say how many more the score has. Up to 6, the other bits are a signed integer.
//! 7 stands for the 8 bytes of a double.

use std::cmp::Ordering;

use crate::store::collection::member::{self, Fingerprint, Member};
use crate::store::collection::spill::Stored;
use crate::store::collection::tagged::{Record, RecordBytes, Tagged};
use crate::store::item::Blocks;

pub const SCORE_MAX: usize = 9;
const DOUBLE: u8 = 7;
const SIZE_BITS: u32 = 3;

#[derive(Clone, Copy, Debug)]
pub struct Scored<'a> {
    pub member: Stored<'a>,
    pub score: f64,
}

/// A record so far. -0 becomes 0.
#[inline(always)]
pub fn begin(score: f64) -> RecordBytes {
    let (whole, mut bytes) = (score as i64, RecordBytes::new());
    let bits = 1 + SIZE_BITS + i64::BITS - (whole ^ whole >> 63).leading_zeros();
    let size = bits.div_ceil(8) as usize;
    if whole as f64 == score && size <= DOUBLE.into() {
        bytes.try_extend_from_slice(&(whole << SIZE_BITS | (size as i64 - 1)).to_le_bytes()).expect("it is empty");
        bytes.truncate(size);
    } else {
        bytes.push(DOUBLE);
        bytes.try_extend_from_slice(&score.to_le_bytes()).expect("it has one byte");
    }
    bytes
}

/// Gives the score and the cell.
#[inline(always)]
pub fn split(Record { tag, bytes }: Record<'_>) -> (f64, Record<'_>) {
    let more = bytes[0] % (1 << SIZE_BITS);
    if more == DOUBLE {
        let (double, bytes) = bytes[1..].split_first_chunk().expect("a double follows");
        return (f64::from_le_bytes(*double), Record { tag, bytes });
    }
    let size = usize::from(more) + 1;
    let word = match bytes.first_chunk() {
        Some(word) => i64::from_le_bytes(*word),
        None => bytes[..size].iter().rev().fold(0, |word, &byte| word << 8 | i64::from(byte)),
    };
    let unused = i64::BITS - 8 * size as u32;
    ((word << unused >> (unused + SIZE_BITS)) as f64, Record { tag, bytes: &bytes[size..] })
}

#[inline(always)]
pub fn scored<'a>(blocks: Blocks<'a>, record: Record<'a>) -> Scored<'a> {
    let (score, cell) = split(record);
    Scored { member: member::stored(blocks, cell), score }
}

#[inline]
pub fn fingerprint(record: Record) -> Fingerprint {
    Fingerprint { hash: member::hash_of_cell(split(record).1), tag: record.tag }
}

/// The index and the score of a member among some records.
#[inline(always)]
pub fn search(blocks: Blocks, records: Tagged, sought: Member) -> Option<(usize, f64)> {
    records.search(sought.tag(), |record| {
        let Scored { member, score } = scored(blocks, record);
        member.equals(sought.bytes).then_some(score)
    })
}

/// How many of some records come before a boundary.
#[inline]
pub fn count_before(blocks: Blocks, records: Tagged, boundary: Boundary) -> usize {
    records.partition_point(|record| boundary.follows(scored(blocks, record)))
}

/// A place in the order, between two members or at an end.
#[derive(Clone, Copy, Debug)]
pub struct Boundary<'a> {
    /// `None` takes all scores to be equal.
    pub score: Option<f64>,
    /// `None` takes all members of that score to be equal.
    pub member: Option<&'a [u8]>,
    /// Whether it lies after what is equal to it.
    pub is_after: bool,
}

impl<'a> Boundary<'a> {
    pub const START: Self = Self { score: None, member: None, is_after: false };
    pub const END: Self = Self { score: None, member: None, is_after: true };

    #[inline]
    pub(super) fn before(score: f64, member: &'a [u8]) -> Self {
        Self { score: Some(score), member: Some(member), is_after: false }
    }

    /// Whether a member with this score lies before the boundary, if the score settles that.
    #[inline(always)]
    pub(super) fn follows_score(self, score: f64) -> Option<bool> {
        match self.score {
            Some(own) if own != score => Some(own > score),
            _ => self.member.is_none().then_some(self.is_after),
        }
    }

    #[inline(always)]
    pub(super) fn follows(self, Scored { member, score }: Scored) -> bool {
        self.follows_score(score).unwrap_or_else(|| match member.compare(self.member.unwrap_or_default()) {
            Ordering::Equal => self.is_after,
            order => order.is_lt(),
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_score_comes_back_from_as_few_bytes_as_it_needs() {
        let cases = [
            (0.0, 1),
            (15.0, 1),
            (-16.0, 1),
            (16.0, 2),
            (-4097.0, 3),
            (1.8e9, 5),
            (1.8e12, 6),
            (-(2_f64.powi(52)), 7),
            (2_f64.powi(52), 9),
            (2_f64.powi(63), 9),
            (0.5, 9),
            (f64::NEG_INFINITY, 9),
        ];
        for (score, size) in cases {
            for cell in [&b""[..], b"a longer member"] {
                let mut bytes = begin(score);
                assert_eq!(bytes.len(), size, "{score}");
                bytes.try_extend_from_slice(cell).unwrap();
                let (read, rest) = split(Record { tag: 0, bytes: &bytes });
                assert_eq!((read, rest.bytes), (score, cell));
            }
        }
    }
}
