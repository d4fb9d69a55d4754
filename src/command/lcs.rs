//! The longest common subsequence of two strings.
//!
//! Along a row of the usual table the length grows by 0 or 1, so a cell is one bit and an addition computes
//! 64 of them (the bit-vector method of Crochemore and others).

use super::{Context, Refusal, string};
use crate::store::Key;

/// Bounds memory at 32 MiB and time at some milliseconds: two strings of 16 kB fit.
const MAX_WORDS: usize = 4 << 20;

pub struct Comparison<'a> {
    a: &'a [u8],
    b: &'a [u8],
    /// Bit `j` of row `i` is clear if `b[j]` lengthens the subsequence shared with `a[..i]`.
    rows: Vec<u64>,
}

/// Bytes that are next to each other in both strings.
#[derive(Debug, PartialEq, Eq)]
pub struct Run {
    pub in_a: usize,
    pub in_b: usize,
    pub len: usize,
}

impl<'a> Comparison<'a> {
    /// Whether strings of these lengths may be compared.
    pub fn fits(a_len: usize, b_len: usize) -> bool {
        // A row for each prefix of `a`, and one for each byte's places in `b`.
        (a_len + 1 + 256).saturating_mul(b_len.div_ceil(64)) <= MAX_WORDS
    }

    /// The strings must fit.
    pub fn new(a: &'a [u8], b: &'a [u8]) -> Self {
        let words = b.len().div_ceil(64);
        let mut places = vec![0_u64; 256 * words];
        for (at, &byte) in b.iter().enumerate() {
            places[usize::from(byte) * words + at / 64] |= 1 << (at % 64);
        }
        let mut rows = vec![u64::MAX; (a.len() + 1) * words];
        for (i, &byte) in a.iter().enumerate() {
            let (above, row) = rows[i * words..][..2 * words].split_at_mut(words);
            let mut carry = 0;
            for ((cells, &above), &places) in row.iter_mut().zip(&*above).zip(&places[usize::from(byte) * words..]) {
                let sum = u128::from(above) + u128::from(above & places) + carry;
                (*cells, carry) = (sum as u64 | above & !places, sum >> 64);
            }
        }
        Self { a, b, rows }
    }

    /// The subsequence from its end backwards. Of several, this is the one that Redis picks.
    pub fn runs(&self) -> Vec<Run> {
        let (mut i, mut j, words) = (self.a.len(), self.b.len(), self.b.len().div_ceil(64));
        let mut runs = Vec::<Run>::new();
        while i > 0 && j > 0 {
            if self.a[i - 1] == self.b[j - 1] {
                let len = runs.pop_if(|run| (run.in_a, run.in_b) == (i, j)).map_or(0, |run| run.len) + 1;
                (i, j) = (i - 1, j - 1);
                runs.push(Run { in_a: i, in_b: j, len });
            } else if self.rows[i * words + (j - 1) / 64] >> ((j - 1) % 64) & 1 == 0 {
                i -= 1;
            } else {
                j -= 1;
            }
        }
        runs
    }
}

/// Copies both strings, so that they are compared with no lock held. `None` if they are too long for that.
pub fn operands(cx: &mut Context, a: &Key, b: &Key) -> Result<Option<[Vec<u8>; 2]>, Refusal> {
    let (b_len, a) = (string::len_or_zero(cx, b)?, string::value_or_empty(cx, a)?);
    if !Comparison::fits(a.len(), b_len) {
        return Ok(None);
    }
    Ok(Some([a.to_cow().into_owned(), string::value_or_empty(cx, b)?.to_cow().into_owned()]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_common_and_as_long_as_the_plain_table_finds() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200 {
            let [a, b] = [(); 2].map(|()| (0..random.usize(..200)).map(|_| random.u8(..4)).collect::<Vec<_>>());
            let mut row = vec![0; b.len() + 1];
            for x in &a {
                let above = row.clone();
                (0..b.len())
                    .for_each(|j| row[j + 1] = if *x == b[j] { above[j] + 1 } else { row[j].max(above[j + 1]) });
            }
            let runs = Comparison::new(&a, &b).runs();
            assert_eq!(runs.iter().map(|run| run.len).sum::<usize>(), row[b.len()], "{a:?} {b:?}");
            assert!(runs.iter().all(|run| a[run.in_a..][..run.len] == b[run.in_b..][..run.len]));
        }
        assert!(Comparison::fits(16_000, 16_000) && !Comparison::fits(20_000, 20_000));
    }
}
