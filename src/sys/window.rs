//! Searches or adds up a few dozen bytes with no branch that depends on how many they are.
//!
//! A loop over so few bytes spends most of its time on the mispredicted branch that ends it. These functions load a
//! window of a fixed size around the range, which may take in other bytes of the slice, and mask those out.

use std::ops::Range;

/// The longest range.
pub const WINDOW_BYTES: usize = 64;
const VECTOR_BYTES: usize = 16;

type Vector = [u8; VECTOR_BYTES];

/// A bit for each byte of `range` that equals `byte`. The lowest is for the first.
#[inline(always)]
pub fn places_of(byte: u8, bytes: &[u8], range: Range<usize>) -> u64 {
    let in_window = |(vectors, skipped): (&[Vector], usize)| {
        let all = vectors.iter().rev().fold(0, |all, vector| all << VECTOR_BYTES | u64::from(equal(vector, byte)));
        all.unbounded_shr(skipped as u32) & !u64::MAX.unbounded_shl(range.len() as u32)
    };
    window::<WINDOW_BYTES>(bytes, &range)
        .map(in_window)
        .or_else(|| window::<VECTOR_BYTES>(bytes, &range).map(in_window))
        .unwrap_or_else(|| bytes[range.clone()].iter().rev().fold(0, |all, &own| all << 1 | u64::from(own == byte)))
}

#[inline(always)]
pub fn sum(bytes: &[u8], range: Range<usize>) -> usize {
    match window::<WINDOW_BYTES>(bytes, &range) {
        Some((vectors, skipped)) => masked_sum(vectors, skipped as u8, range.len() as u8),
        None => bytes[range].iter().copied().map(usize::from).sum(),
    }
}

/// `N` bytes that include the range, and how many of them come before it.
#[inline(always)]
fn window<'a, const N: usize>(bytes: &'a [u8], range: &Range<usize>) -> Option<(&'a [Vector], usize)> {
    let start = range.start.min(bytes.len().checked_sub(N).filter(|_| range.len() <= N)?);
    Some((bytes[start..][..N].as_chunks().0, range.start - start))
}

#[cfg(not(target_arch = "x86_64"))]
use portable::{equal, masked_sum};
#[cfg(target_arch = "x86_64")]
use sse2::{equal, masked_sum};

#[cfg(target_arch = "x86_64")]
mod sse2 {
    use std::arch::x86_64::*;

    use super::{VECTOR_BYTES, Vector};

    #[inline(always)]
    fn load(vector: &Vector) -> __m128i {
        // SAFETY: the reference covers the 16 bytes that are read, at any alignment. Every x86-64 has SSE2.
        unsafe { _mm_loadu_si128(vector.as_ptr().cast()) }
    }

    #[inline(always)]
    pub fn equal(vector: &Vector, byte: u8) -> u16 {
        // SAFETY: these only compute, and every x86-64 has SSE2.
        unsafe { _mm_movemask_epi8(_mm_cmpeq_epi8(load(vector), _mm_set1_epi8(byte as i8))) as u16 }
    }

    #[inline(always)]
    pub fn masked_sum(vectors: &[Vector], skipped: u8, len: u8) -> usize {
        // SAFETY: these only compute, and every x86-64 has SSE2.
        unsafe {
            // The comparison is signed, so both of its sides are offset by 128.
            let mut places =
                _mm_sub_epi8(load(&std::array::from_fn(|at| at as u8 ^ 0x80)), _mm_set1_epi8(skipped as i8));
            let (end, mut sums) = (_mm_set1_epi8((len ^ 0x80) as i8), _mm_setzero_si128());
            for vector in vectors {
                let wanted = _mm_and_si128(load(vector), _mm_cmplt_epi8(places, end));
                sums = _mm_add_epi64(sums, _mm_sad_epu8(wanted, _mm_setzero_si128()));
                places = _mm_add_epi8(places, _mm_set1_epi8(VECTOR_BYTES as i8));
            }
            _mm_cvtsi128_si64(_mm_add_epi64(sums, _mm_unpackhi_epi64(sums, sums))) as usize
        }
    }
}

#[cfg(any(test, not(target_arch = "x86_64")))]
mod portable {
    use super::Vector;

    #[inline(always)]
    pub fn equal(vector: &Vector, byte: u8) -> u16 {
        const LOW: u64 = u64::from_le_bytes([0x7f; 8]);
        vector.as_chunks().0.iter().rev().fold(0, |all, word| {
            let differences = u64::from_le_bytes(*word) ^ u64::from_le_bytes([byte; 8]);
            let top_bits = !(((differences & LOW) + LOW) | differences | LOW);
            // The product gathers them in its highest byte.
            all << 8 | ((top_bits >> 7).wrapping_mul(0x0102_0408_1020_4080) >> 56) as u16
        })
    }

    #[inline(always)]
    pub fn masked_sum(vectors: &[Vector], skipped: u8, len: u8) -> usize {
        let wanted = |(at, &byte): (usize, &u8)| if (at as u8).wrapping_sub(skipped) < len { byte } else { 0 };
        vectors.as_flattened().iter().enumerate().map(wanted).map(u16::from).sum::<u16>().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_range_of_every_length_of_slice_gives_what_a_loop_does() {
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..100_usize {
            let bytes: Vec<u8> = (0..len).map(|_| [0, 0x7f, 0x80, 0xff, random.u8(..)][random.usize(..5)]).collect();
            for range in (0..=len).flat_map(|start| (start..=len.min(start + WINDOW_BYTES)).map(move |end| start..end))
            {
                let (part, byte) = (&bytes[range.clone()], [0, 0x7f, 0x80, 0xff][random.usize(..4)]);
                let places = (0..part.len()).filter(|&at| part[at] == byte).map(|at| 1 << at).sum::<u64>();
                assert_eq!(places_of(byte, &bytes, range.clone()), places, "{range:?} of {len}");
                let total = part.iter().copied().map(usize::from).sum::<usize>();
                assert_eq!(sum(&bytes, range.clone()), total, "{range:?} of {len}");
                if let Some((vectors, skipped)) = window::<WINDOW_BYTES>(&bytes, &range) {
                    assert_eq!(portable::masked_sum(vectors, skipped as u8, range.len() as u8), total);
                    assert!(vectors.iter().all(|vector| portable::equal(vector, byte) == equal(vector, byte)));
                }
            }
        }
    }
}
