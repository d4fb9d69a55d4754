//! One worker's sample of its reads, for the table of heat.

use arrayvec::ArrayVec;

use super::compressor::MIN_VALUE_BYTES;
use super::heat::Heat;
use crate::store::item::{Item, Kind};
use crate::store::key::KeyId;

/// A prime, so that a client which goes round its keys does not always show the same ones.
const READS_PER_SAMPLE: u8 = 17;
const MOST_HOT_KEYS: usize = 256;

#[derive(Default)]
pub struct Reads {
    /// Whether the store has a dictionary.
    pub is_on: bool,
    since_sample: u8,
    samples: u32,
    /// Compressed strings that upkeep is to make plain.
    pub hot: ArrayVec<KeyId, MOST_HOT_KEYS>,
}

impl Reads {
    /// Call it for each read. After `true`, [`Self::sample`] it.
    #[inline(always)]
    pub fn wants(&mut self) -> bool {
        self.is_on && {
            self.since_sample = (self.since_sample + 1) % READS_PER_SAMPLE;
            self.since_sample == 0
        }
    }

    #[cold]
    pub fn sample(&mut self, key: KeyId, item: Item, heat: Option<&Heat>) {
        if item.kind() != Kind::String || item.value().len() < MIN_VALUE_BYTES {
            return;
        }
        self.samples = self.samples.wrapping_add(1);
        let is_hot = heat.is_some_and(|heat| heat.count(key, item.value().len(), self.samples));
        if is_hot && item.is_compressed() && !self.hot.is_full() && !self.hot.contains(&key) {
            self.hot.push(key);
        }
    }
}
