//! Which key comes next: uniform, Zipf, in order, or from a trace.

use std::ops::Range;

use fastrand::Rng;

use super::weighted::Weighted;

pub enum Keys {
    Uniform(Range<u32>),
    /// Runs of keys of nearly equal popularity.
    Zipf(Weighted<Range<u32>>),
    Sequential(Range<u32>),
    Trace(Vec<u32>),
}

/// One thread's place in an ordered source. Threads take turns, so each entry is used once a pass.
pub struct Cursor {
    /// One for each operation: in a sequence, sets and gets each walk all the keys.
    positions: Vec<usize>,
    stride: usize,
}

impl Keys {
    /// Zipf's law from a table that stays in the processor's cache: ranks up to 256 are exact, and
    /// later ones share a weight with neighbours less than 1% away.
    pub fn zipf(range: Range<u32>, exponent: f64) -> Self {
        let mut runs = Vec::new();
        let mut start = range.start;
        while start < range.end {
            let rank = start - range.start + 1;
            let len = (rank / 128).clamp(1, range.end - start);
            let middle = f64::from(rank) + f64::from(len - 1) / 2.0;
            runs.push((start..start + len, f64::from(len) * middle.powf(-exponent)));
            start += len;
        }
        Self::Zipf(Weighted::new(runs))
    }

    /// The number of keys in one pass.
    pub fn len(&self) -> usize {
        match self {
            Self::Uniform(range) | Self::Sequential(range) => range.len(),
            Self::Zipf(runs) => runs.choices().iter().map(|run| run.len()).sum(),
            Self::Trace(trace) => trace.len(),
        }
    }

    #[inline(always)]
    pub fn next(&self, operation: usize, cursor: &mut Cursor, rng: &mut Rng) -> u32 {
        match self {
            Self::Uniform(range) => within(range, rng),
            Self::Zipf(runs) => within(runs.pick(rng.u32(..)), rng),
            Self::Sequential(range) => range.start + cursor.advance(operation, range.len()) as u32,
            Self::Trace(trace) => trace[cursor.advance(0, trace.len())],
        }
    }
}

/// Scales a 64-bit draw, which leaves no bias worth a rejection loop.
#[inline(always)]
fn within(range: &Range<u32>, rng: &mut Rng) -> u32 {
    range.start + ((u128::from(rng.u64(..)) * u128::from(range.end - range.start)) >> 64) as u32
}

impl Cursor {
    pub fn new(thread: usize, threads: usize, operations: usize) -> Self {
        Self { positions: vec![thread; operations], stride: threads }
    }

    #[inline(always)]
    fn advance(&mut self, operation: usize, len: usize) -> usize {
        let position = &mut self.positions[operation];
        if *position >= len {
            *position %= len;
        }
        *position += self.stride;
        *position - self.stride
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(keys: &Keys, position: usize, stride: usize, count: usize) -> Vec<u32> {
        let (mut cursor, mut rng) = (Cursor::new(position, stride, 1), Rng::with_seed(1));
        (0..count).map(|_| keys.next(0, &mut cursor, &mut rng)).collect()
    }

    #[test]
    fn zipf_follows_its_law() {
        for exponent in [0.7, 1.0, 1.3] {
            let drawn = draw(&Keys::zipf(5..100_005, exponent), 0, 1, 200_000);
            let mass = |ranks: u32| (1..=ranks).map(|rank| f64::from(rank).powf(-exponent)).sum::<f64>();
            for top in [1, 10, 1_000, 30_000, 100_000] {
                let share = drawn.iter().filter(|&&key| key - 5 < top).count() as f64 / 200_000.0;
                let expected = mass(top) / mass(100_000);
                assert!((share - expected).abs() < 0.004, "s={exponent}, top {top}: {share}");
            }
        }
    }

    #[test]
    fn operations_walk_a_sequence_each_but_share_a_trace() {
        for (keys, expected) in [(Keys::Sequential(0..4), [0, 0, 1, 1]), (Keys::Trace(vec![0, 1, 2, 3]), [0, 1, 2, 3])]
        {
            let (mut cursor, mut rng) = (Cursor::new(0, 1, 2), Rng::with_seed(1));
            assert_eq!([0, 1, 0, 1].map(|operation| keys.next(operation, &mut cursor, &mut rng)), expected);
        }
    }

    #[test]
    fn threads_share_an_ordered_pass() {
        assert_eq!(draw(&Keys::Sequential(10..15), 0, 2, 4), [10, 12, 14, 11]);
        assert_eq!(draw(&Keys::Sequential(10..15), 1, 2, 3), [11, 13, 10]);
    }
}
