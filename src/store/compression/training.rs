//! Gathers samples, makes a dictionary of them, and judges it on those that it was not shown.

use foldhash::fast::FixedState;
use hashbrown::HashSet;

use super::compressor::{Compressor, Effort, LEVEL};
use crate::store::item::Dictionary;
use crate::store::key::KeyId;
use crate::sys::dictionary;

const SAMPLE_BYTES_PER_DICTIONARY_BYTE: usize = 8;
/// One sample in so many is kept back, to judge the dictionary by.
const HELD_BACK_ONE_IN: usize = 8;
/// About what the lists take for each sample.
const RECORD_BYTES: usize = 32;

/// The size of some values, and what they came to.
#[derive(Clone, Copy, Default)]
pub struct SizeTotals {
    pub plain_bytes: usize,
    pub compressed_bytes: usize,
}

impl SizeTotals {
    pub fn ratio(self) -> f64 {
        self.plain_bytes as f64 / self.compressed_bytes.max(1) as f64
    }

    pub fn add(&mut self, other: Self) {
        self.plain_bytes += other.plain_bytes;
        self.compressed_bytes += other.compressed_bytes;
    }
}

#[derive(Default)]
struct SampleValues {
    bytes: Vec<u8>,
    lens: Vec<usize>,
}

impl SampleValues {
    fn yield_of(&self, compressor: &mut Compressor, effort: Effort) -> SizeTotals {
        let (mut rest, mut frame, mut total) = (&self.bytes[..], Vec::new(), SizeTotals::default());
        for &len in &self.lens {
            let info = compressor.compress(rest.split_off(..len).expect("the lengths add up"), effort, &mut frame);
            total.add(SizeTotals {
                plain_bytes: len,
                compressed_bytes: info.map_or(len, |info| info.compressed_bytes()),
            });
        }
        total
    }
}

pub struct Samples {
    dictionary_bytes: usize,
    /// The keys that have been sampled. `None` if a key may be sampled again.
    keys: Option<HashSet<KeyId, FixedState>>,
    shown: SampleValues,
    held_back: SampleValues,
    /// What the present dictionary made of those that are held back.
    before: SizeTotals,
}

pub struct Trained {
    pub dictionary: Dictionary,
    /// The dictionary's length.
    pub bytes: usize,
    pub compressors: Vec<Compressor>,
    /// What the present dictionary and this one make of the same values.
    pub before: SizeTotals,
    pub after: SizeTotals,
}

impl Samples {
    pub fn new(dictionary_bytes: usize, may_repeat: bool) -> Self {
        let (shown, held_back, before) = Default::default();
        Self { dictionary_bytes, keys: (!may_repeat).then(HashSet::default), shown, held_back, before }
    }

    pub fn wanted_bytes(dictionary_bytes: usize) -> usize {
        dictionary_bytes * SAMPLE_BYTES_PER_DICTIONARY_BYTE
    }

    /// With fewer, a dictionary would cost more than it could save.
    pub fn are_usable(&self) -> bool {
        !self.held_back.lens.is_empty() && self.shown.bytes.len() >= self.dictionary_bytes
    }

    pub fn are_complete(&self) -> bool {
        self.are_usable() && self.shown.bytes.len() >= Self::wanted_bytes(self.dictionary_bytes)
    }

    /// It includes a growing share of what training will take, so that the room is made bit by bit.
    pub fn memory_bytes(&self) -> usize {
        let progress = (self.shown.bytes.len() as f64 / Self::wanted_bytes(self.dictionary_bytes) as f64).min(1.0);
        self.own_bytes() + (dictionary::working_bytes(self.dictionary_bytes) as f64 * progress) as usize
    }

    fn own_bytes(&self) -> usize {
        self.shown.bytes.len() + self.held_back.bytes.len() + self.count() * RECORD_BYTES
    }

    fn count(&self) -> usize {
        self.shown.lens.len() + self.held_back.lens.len()
    }

    /// The memory that [`Self::train`] holds.
    pub fn training_bytes(&self) -> usize {
        self.own_bytes() + dictionary::working_bytes(self.dictionary_bytes)
    }

    /// `tried` is what the present dictionary made of the value. Returns whether it was wanted.
    pub fn add(&mut self, key: KeyId, value: &[u8], tried: SizeTotals) -> bool {
        if self.are_complete() || self.keys.as_mut().is_some_and(|keys| !keys.insert(key)) {
            return false;
        }
        let is_held_back = (self.count() + 1).is_multiple_of(HELD_BACK_ONE_IN);
        if is_held_back {
            self.before.add(tried);
        }
        let values = if is_held_back { &mut self.held_back } else { &mut self.shown };
        // Room that is never used is never resident, whereas growing would copy megabytes on a loop.
        if values.bytes.is_empty() {
            values.bytes.reserve(Self::wanted_bytes(self.dictionary_bytes) + usize::from(u16::MAX));
        }
        values.bytes.extend_from_slice(value);
        values.lens.push(value.len());
        true
    }

    /// Makes a dictionary for a store's `place`, and so many compressors. It takes tens of milliseconds.
    pub fn train(self, place: usize, compressors: usize) -> Option<Trained> {
        let Self { dictionary_bytes, shown, held_back, before, .. } = self;
        let bytes = dictionary::train(&shown.bytes, &shown.lens, dictionary_bytes.min(shown.bytes.len() / 2), LEVEL)?;
        drop(shown);
        let dictionary = Dictionary::new(&bytes, place)?;
        let compressors = (0..compressors).map(|_| Compressor::new(dictionary.id(), &bytes));
        let mut compressors: Vec<_> = compressors.collect::<Option<_>>()?;
        let [quick, after] =
            [Effort::Quick, Effort::Thorough].map(|effort| held_back.yield_of(&mut compressors[0], effort));
        compressors.iter_mut().for_each(|compressor| compressor.thorough_share = quick.ratio() / after.ratio());
        Some(Trained { dictionary, bytes: bytes.len(), compressors, before, after })
    }
}
