//! Makes frames with one dictionary, and tells cheaply which values are not worth trying.

use zstd::zstd_safe::{CCtx, CParameter, DictAttachPref, FrameFormat, Strategy};

use crate::store::item::{DictionaryId, FRAME_INFO_BYTES, FrameInfo};

/// zstd's level for a thorough effort, with its depth of search.
pub const LEVEL: i32 = 6;
const SEARCH_BITS: u32 = 3;
const SHORTEST_MATCH: u32 = 4;

/// A shorter value cannot shrink by enough to pay.
pub const MIN_VALUE_BYTES: usize = 64;
const PROBE_BYTES: usize = 128;

/// False for what is already compressed or encrypted. Of 128 random bytes about 101 differ, and of text about 35.
pub fn may_shrink(value: &[u8]) -> bool {
    let probe = &value[value.len().saturating_sub(PROBE_BYTES) / 2..][..value.len().min(PROBE_BYTES)];
    let mut is_seen = [false; 256];
    probe.iter().for_each(|&byte| is_seen[usize::from(byte)] = true);
    is_seen.iter().map(|&is_seen| usize::from(is_seen)).sum::<usize>() * 3 <= probe.len() * 2
}

/// Whether going from one size to the other is worth the time that each read will take.
pub fn pays(plain_bytes: usize, compressed_bytes: usize) -> bool {
    compressed_bytes * 5 <= plain_bytes * 4
}

/// The quick way takes about a quarter of the time, and its frames are about a tenth longer.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Effort {
    Quick,
    #[default]
    Thorough,
}

pub struct Compressor {
    /// By effort.
    contexts: [CCtx<'static>; 2],
    dictionary: DictionaryId,
    /// The length of thorough frames over that of quick ones.
    pub thorough_share: f64,
}

fn new_context(dictionary: &[u8], effort: Effort) -> Option<CCtx<'static>> {
    // A level alone would make tables of up to ten times the dictionary's size, which find hardly more.
    let table_bits = dictionary.len().next_power_of_two().ilog2().saturating_sub(2).max(8);
    let (strategy, second_table_bits) = match effort {
        Effort::Quick => (Strategy::ZSTD_dfast, table_bits - 1),
        Effort::Thorough => (Strategy::ZSTD_lazy, table_bits),
    };
    let parameters = [
        CParameter::CompressionLevel(LEVEL),
        CParameter::Strategy(strategy),
        CParameter::SearchLog(SEARCH_BITS),
        CParameter::MinMatch(SHORTEST_MATCH),
        CParameter::HashLog(table_bits),
        CParameter::ChainLog(second_table_bits),
        CParameter::ForceAttachDict(DictAttachPref::ForceAttach),
        // The item's `FrameInfo` says all that these would.
        CParameter::Format(FrameFormat::Magicless),
        CParameter::ContentSizeFlag(false),
        CParameter::DictIdFlag(false),
        CParameter::ChecksumFlag(false),
    ];
    let mut context = CCtx::try_create()?;
    parameters.into_iter().try_for_each(|parameter| context.set_parameter(parameter).map(drop)).ok()?;
    context.load_dictionary(dictionary).ok()?;
    // zstd indexes the dictionary when it meets the first value, which must not be on a loop.
    context.compress2(&mut [0; 2 * MIN_VALUE_BYTES][..], &[0; MIN_VALUE_BYTES]).ok()?;
    Some(context)
}

impl Compressor {
    /// It takes a few milliseconds.
    pub fn new(dictionary: DictionaryId, bytes: &[u8]) -> Option<Self> {
        let contexts = [new_context(bytes, Effort::Quick)?, new_context(bytes, Effort::Thorough)?];
        Some(Self { contexts, dictionary, thorough_share: 1.0 })
    }

    pub fn dictionary(&self) -> DictionaryId {
        self.dictionary
    }

    pub fn memory_bytes(&self) -> usize {
        self.contexts.iter().map(CCtx::sizeof).sum()
    }

    /// Replaces the contents of `frame`. Gives `None` if the value does not shrink at all.
    pub fn compress(&mut self, value: &[u8], effort: Effort, frame: &mut Vec<u8>) -> Option<FrameInfo> {
        frame.clear();
        frame.reserve(zstd::compress_bound(value.len()));
        let len = self.contexts[effort as usize].compress2(frame, value).ok()?;
        (len + FRAME_INFO_BYTES < value.len()).then(|| FrameInfo::new(self.dictionary, value.len(), len))
    }

    /// Estimates a frame's length at the thorough effort, so that a change of effort is not taken for a change of values.
    pub fn if_thorough(&self, bytes: usize, effort: Effort) -> usize {
        if effort == Effort::Quick { (bytes as f64 * self.thorough_share) as usize } else { bytes }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_probe_turns_down_random_bytes_and_passes_text() {
        let (mut random, text) = (fastrand::Rng::with_seed(1), include_bytes!("compressor.rs"));
        for len in (MIN_VALUE_BYTES..2000).step_by(7) {
            let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(len).collect();
            assert!(!may_shrink(&noise) && may_shrink(&text[len / 2..][..len]), "{len} bytes");
        }
    }
}
