//! Redis's CRC-64. Where the processor can multiply without carries, long inputs are first folded down to 64 bytes.

use crc::{CRC_64_REDIS, Crc, Table};

static TABLES: Crc<u64, Table<16>> = Crc::<u64, Table<16>>::new(&CRC_64_REDIS);

/// The checksum of some bytes whose checksum is `crc`, followed by `bytes`. That of no bytes is 0.
#[inline]
pub fn extend(crc: u64, bytes: &[u8]) -> u64 {
    #[cfg(target_arch = "x86_64")]
    if bytes.len() >= 2 * folding::STRIDE && is_x86_feature_detected!("pclmulqdq") {
        let (strides, rest) = bytes.as_chunks();
        // SAFETY: the function's only requirement is the instruction that was just detected.
        let folded = unsafe { folding::fold(crc, strides) };
        return extend_by_tables(extend_by_tables(0, folded.as_flattened()), rest);
    }
    extend_by_tables(crc, bytes)
}

fn extend_by_tables(crc: u64, bytes: &[u8]) -> u64 {
    let mut digest = TABLES.digest_with_initial(crc.reverse_bits());
    digest.update(bytes);
    digest.finalize()
}

#[cfg(target_arch = "x86_64")]
mod folding {
    use std::arch::x86_64::{
        __m128i, _mm_clmulepi64_si128, _mm_cvtsi128_si64, _mm_set_epi64x, _mm_unpackhi_epi64, _mm_xor_si128,
    };

    /// Four lanes of 16 bytes, whose multiplications overlap.
    pub const STRIDE: usize = 64;

    /// The remainder of x to this power. As everywhere in this CRC, the highest bit is the lowest power.
    const fn remainder(mut power: usize) -> i64 {
        let mut bits = 1_u64 << 63;
        while power > 0 {
            (bits, power) = ((bits >> 1) ^ ((bits & 1) * crc::CRC_64_REDIS.poly.reverse_bits()), power - 1);
        }
        bits as i64
    }

    /// One stride that has the same checksum from 0 as all of them have from `crc`.
    #[target_feature(enable = "pclmulqdq")]
    pub fn fold(crc: u64, strides: &[[u8; STRIDE]]) -> [[u8; 8]; 8] {
        // These move each half of a lane on by a stride. With the bits reversed, a product gains one power.
        let factors = _mm_set_epi64x(const { remainder(8 * STRIDE - 1) }, const { remainder(8 * STRIDE + 63) });
        let load = |stride: &[u8; STRIDE], lane: usize| {
            let half = |at: usize| i64::from_le_bytes(stride.as_chunks().0[at]);
            _mm_set_epi64x(half(2 * lane + 1), half(2 * lane))
        };
        let mut lanes: [__m128i; 4] = std::array::from_fn(|lane| load(&strides[0], lane));
        lanes[0] = _mm_xor_si128(lanes[0], _mm_set_epi64x(0, crc as i64));
        for stride in &strides[1..] {
            for (at, lane) in lanes.iter_mut().enumerate() {
                let moved =
                    _mm_xor_si128(_mm_clmulepi64_si128(*lane, factors, 0), _mm_clmulepi64_si128(*lane, factors, 0x11));
                *lane = _mm_xor_si128(moved, load(stride, at));
            }
        }
        std::array::from_fn(|at| {
            let lane = lanes[at / 2];
            _mm_cvtsi128_si64(if at % 2 == 0 { lane } else { _mm_unpackhi_epi64(lane, lane) }).to_le_bytes()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_parts_give_the_checksum_of_the_whole() {
        assert_eq!(extend(0, b"123456789"), CRC_64_REDIS.check);
        let mut random = fastrand::Rng::with_seed(1);
        for len in 0..700 {
            let bytes: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
            let (first, second) = bytes.split_at(random.usize(..=len));
            assert_eq!(extend(extend(0, first), second), TABLES.checksum(&bytes), "{} of {len}", first.len());
        }
    }
}
