//! "Would more memory help?": the hit ratio at half, twice and four times the memory limit.
//!
//! Keys are sampled by hash, so a sampled key is seen every time. The sample starts as all keys and
//! is halved whenever it costs too much memory or time. Whether the hottest keys fall into it is
//! luck, so its hit ratio says little; its misses are steady. The estimate therefore scales the
//! real miss ratio by how the models' misses compare.

use super::miniature::{ACTUAL, HALVES, MAX_ENTRIES, Miniatures, Shape};

/// Above this rate the sample is halved: always down to one key in 2^`CHEAP_SHIFT`, and further
/// while it has `ENTRIES_TO_SPARE`.
const MAX_SAMPLES_A_SECOND: u64 = 20_000;
const CHEAP_SHIFT: u32 = 6;
const ENTRIES_TO_SPARE: usize = 2000;
/// The counts are halved after this many sampled reads, so that old traffic fades.
const WINDOW_READS: f64 = 200_000.0;

#[derive(Clone, Copy, Debug)]
pub enum Observation {
    Hit(Shape),
    Miss,
    Write(Shape),
    Delete,
}

/// Hit ratios from 0 to 1 over recent reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Estimate {
    pub half: f64,
    /// Measured, not estimated.
    pub actual: f64,
    pub double: f64,
    pub quadruple: f64,
}

impl Estimate {
    /// Under the names that `stats` and `INFO` use.
    pub fn named(&self) -> [(&'static str, f64); 4] {
        [
            ("hit_ratio_at_half_memory", self.half),
            ("hit_ratio_recent", self.actual),
            ("hit_ratio_at_2x_memory", self.double),
            ("hit_ratio_at_4x_memory", self.quadruple),
        ]
    }
}

/// The bits that are zero in the hashes of the sample of one key in 2^`shift`. Hash tables use the lowest bits and
/// the top seven, so those stay evenly spread within the sample.
pub fn sample_mask(shift: u32) -> u64 {
    ((1 << shift) - 1) << 16
}

fn is_sampled(hash: u64, shift: u32) -> bool {
    hash & sample_mask(shift) == 0
}

#[derive(Default)]
pub struct Estimator {
    models: Miniatures,
    limit_bytes: u64,
    /// What compression saves, as a share of the memory in use. The models hold plain items, in that much more memory.
    compression_gain: f64,
    shift: u32,
    reads: f64,
    misses: f64,
    sampled_reads: f64,
    model_misses: [f64; HALVES.len()],
    second_began_ms: u64,
    samples_this_second: u64,
}

impl Estimator {
    pub fn shift(&self) -> u32 {
        self.shift
    }

    /// Counts from another limit say nothing about this one, so a change discards them.
    pub fn set_limit(&mut self, limit_bytes: u64) {
        if limit_bytes != self.limit_bytes {
            self.limit_bytes = limit_bytes;
            self.fit_models();
            self.scale_counts(0.0);
        }
    }

    pub fn set_compression_gain(&mut self, gain: f64) {
        if (gain - self.compression_gain).abs() > 0.01 * (1.0 + gain) {
            self.compression_gain = gain;
            self.fit_models();
        }
    }

    fn fit_models(&mut self) {
        self.models.set_limit((self.limit_bytes as f64 * (1.0 + self.compression_gain)) as u64 >> self.shift);
    }

    /// Adds the real cache's reads of all keys, sampled or not.
    pub fn count_reads(&mut self, hits: u64, misses: u64) {
        self.reads += (hits + misses) as f64;
        self.misses += misses as f64;
    }

    pub fn record(&mut self, hash: u64, event: Observation, now_ms: u64) {
        if !is_sampled(hash, self.shift) {
            return;
        }
        match event {
            Observation::Hit(shape) => self.read(hash, Some(shape), now_ms),
            Observation::Miss => self.read(hash, None, now_ms),
            Observation::Write(shape) => self.models.write(hash, shape),
            Observation::Delete => self.models.remove(hash),
        }
        self.samples_this_second += 1;
    }

    /// Keeps the cost bounded. Call it after every batch of samples.
    pub fn upkeep(&mut self, now_ms: u64) {
        let crowded = self.models.entries() > MAX_ENTRIES;
        let second_over = now_ms >= self.second_began_ms + 1000;
        if crowded || second_over {
            self.models.retain(now_ms, |_| true);
        }
        let busy = self.samples_this_second > MAX_SAMPLES_A_SECOND
            && (self.shift < CHEAP_SHIFT || self.models.entries() > ENTRIES_TO_SPARE);
        if busy || (crowded && self.models.entries() > MAX_ENTRIES * 3 / 4) {
            self.halve_sample(now_ms);
        }
        if busy || second_over {
            self.second_began_ms = now_ms;
            self.samples_this_second = 0;
        }
        if self.sampled_reads > WINDOW_READS {
            self.scale_counts(0.5);
        }
    }

    pub fn forget(&mut self, is_gone: impl Fn(u64) -> bool) {
        self.models.retain(0, |hash| !is_gone(hash));
    }

    pub fn reset_counts(&mut self) {
        self.scale_counts(0.0);
    }

    /// `None` until something has been read.
    pub fn estimate(&self) -> Option<Estimate> {
        if self.reads == 0.0 {
            return None;
        }
        let miss_ratio = self.misses / self.reads;
        // The added one keeps a handful of misses from being magnified.
        let [half, actual, double, quadruple] = self.model_misses.map(|misses| {
            let factor = (misses + 1.0) / (self.model_misses[ACTUAL] + 1.0);
            1.0 - (miss_ratio * factor).min(1.0)
        });
        Some(Estimate { half, actual, double, quadruple })
    }

    fn read(&mut self, hash: u64, found: Option<Shape>, now_ms: u64) {
        let missed = self.models.read(hash, found, now_ms);
        self.sampled_reads += 1.0;
        for (count, missed) in self.model_misses.iter_mut().zip(missed) {
            *count += f64::from(u8::from(missed));
        }
    }

    fn halve_sample(&mut self, now_ms: u64) {
        self.shift += 1;
        self.models.retain(now_ms, |hash| is_sampled(hash, self.shift));
        self.fit_models();
        // From now on a sampled miss stands for twice as many.
        self.model_misses = self.model_misses.map(|count| count / 2.0);
        self.sampled_reads /= 2.0;
    }

    fn scale_counts(&mut self, factor: f64) {
        let totals = [&mut self.reads, &mut self.misses, &mut self.sampled_reads];
        for count in totals.into_iter().chain(&mut self.model_misses) {
            *count *= factor;
        }
    }
}
