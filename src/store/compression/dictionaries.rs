//! One store's dictionaries: when to train another, whether to adopt it, and which are no longer needed.
//!
//! Only the *current* one compresses. The others stay for as long as they have items.

use std::sync::mpsc::{Receiver, TryRecvError, sync_channel};

use super::compressor::{Compressor, pays};
use super::training::{Samples, SizeTotals, Trained};
use crate::store::item::{DICTIONARIES, Dictionary, DictionaryId};
use crate::store::key::KeyId;
use crate::sys::{heap, sync};

/// A new dictionary must beat the current one by this factor.
const LEAST_IMPROVEMENT: f64 = 1.05;
/// The values have drifted once their ratio is this factor away from what was expected.
const DRIFT: f64 = 1.12;
/// Samples are gathered for at most this long.
const GATHERING_MS: u64 = 10_000;
/// The least time between two trainings. It doubles after each that gives no better dictionary, up to a point.
const REST_MS: u64 = 500;
const MOST_DOUBLINGS: u32 = 6;

/// What follows from the memory limit.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DictionaryPlan {
    pub dictionary_bytes: usize,
    pub compressors: usize,
    /// Even without drift, another dictionary is tried after this much has been compressed.
    pub renewal_bytes: usize,
    /// For tests: it trains on the calling thread, needs few keys, never rests, and adopts every dictionary that pays.
    pub is_eager: bool,
}

#[derive(Default)]
enum Training {
    #[default]
    None,
    Gathering {
        samples: Samples,
        until_ms: u64,
    },
    Running {
        outcome: Receiver<Option<Trained>>,
        memory_bytes: usize,
        /// False once the values that it was given may have been flushed.
        is_wanted: bool,
    },
}

struct Current {
    id: DictionaryId,
    /// Those that no worker has borrowed.
    compressors: Vec<Compressor>,
    /// How many there are in all, and the memory of the largest.
    count: usize,
    compressor_bytes: usize,
    dictionary_bytes: usize,
    expected_ratio: f64,
    /// Since drift was last looked for.
    recent: SizeTotals,
    has_drifted: bool,
    /// Since the last training.
    tried_bytes: usize,
    has_had_items: bool,
}

impl Current {
    /// True after the memory limit has been lowered. It is then replaced even by a dictionary that is no better.
    fn is_too_large(&self, plan: DictionaryPlan) -> bool {
        self.dictionary_bytes > 2 * plan.dictionary_bytes || self.count > 2 * plan.compressors
    }
}

#[derive(Default)]
pub struct Dictionaries {
    /// Oldest first.
    all: Vec<Dictionary>,
    current: Option<Current>,
    training: Training,
    /// The plan of the last training.
    last_plan: Option<DictionaryPlan>,
    rests_until_ms: u64,
    failures: u32,
    adopted: u64,
}

impl Dictionaries {
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// How many there have ever been.
    pub fn adopted(&self) -> u64 {
        self.adopted
    }

    pub fn has(&self, id: DictionaryId) -> bool {
        self.all.iter().any(|dictionary| dictionary.id() == id)
    }

    /// The current dictionary, and the ratio that it is expected to reach.
    pub fn current(&self) -> Option<(DictionaryId, f64)> {
        self.current.as_ref().map(|current| (current.id, current.expected_ratio))
    }

    /// The dictionary whose items must be compressed again with another, so that its place comes free.
    pub fn draining(&self) -> Option<DictionaryId> {
        (self.all.len() == DICTIONARIES).then(|| self.all[0].id())
    }

    pub fn has_samples(&self) -> bool {
        matches!(&self.training, Training::Gathering { samples, .. } if samples.memory_bytes() > 0)
    }

    pub fn is_gathering(&self) -> bool {
        matches!(&self.training, Training::Gathering { samples, .. } if !samples.are_complete())
    }

    pub fn is_training(&self) -> bool {
        matches!(self.training, Training::Running { .. })
    }

    pub fn memory_bytes(&self) -> usize {
        let training = match &self.training {
            Training::None => 0,
            Training::Gathering { samples, .. } => samples.memory_bytes(),
            Training::Running { memory_bytes, .. } => *memory_bytes,
        };
        let compressors = self.current.as_ref().map_or(0, |current| current.count * current.compressor_bytes);
        training + compressors + self.all.iter().map(Dictionary::memory_bytes).sum::<usize>()
    }

    pub fn lend_compressor(&mut self) -> Option<Compressor> {
        self.current.as_mut()?.compressors.pop()
    }

    /// `tried` is what it made of plain values.
    pub fn take_back(&mut self, compressor: Compressor, tried: SizeTotals, has_stored: bool, plan: DictionaryPlan) {
        let Some(current) = self.current.as_mut().filter(|current| current.id == compressor.dictionary()) else {
            return;
        };
        current.compressor_bytes = current.compressor_bytes.max(compressor.memory_bytes());
        current.compressors.push(compressor);
        current.has_had_items |= has_stored;
        current.tried_bytes += tried.plain_bytes;
        current.recent.add(tried);
        if current.recent.plain_bytes >= Samples::wanted_bytes(plan.dictionary_bytes) / 2 {
            let change = std::mem::take(&mut current.recent).ratio() / current.expected_ratio;
            current.has_drifted = !(1.0 / DRIFT..=DRIFT).contains(&change);
        }
    }

    /// Returns whether the sample was wanted.
    pub fn add_sample(&mut self, key: KeyId, value: &[u8], tried: SizeTotals) -> bool {
        match &mut self.training {
            Training::Gathering { samples, .. } => samples.add(key, value, tried),
            _ => false,
        }
    }

    /// Call it once the cache has room to spare. It drops the samples, since a flush must not leave users' bytes behind.
    pub fn stop_training(&mut self) {
        match &mut self.training {
            Training::Running { outcome, is_wanted, .. } if outcome.try_recv().is_err_and(is_pending) => {
                *is_wanted = false
            }
            training => *training = Training::None,
        }
    }

    /// Takes training to its next stage, if that is due. Samples wait until the store `has_room` for what will be made
    /// of them. Returns whether there is a new current dictionary.
    pub fn advance(&mut self, plan: DictionaryPlan, has_room: bool, now_ms: u64) -> bool {
        match std::mem::take(&mut self.training) {
            Training::None if self.wants_another(plan) && (plan.is_eager || now_ms >= self.rests_until_ms) => {
                let samples = Samples::new(plan.dictionary_bytes, plan.is_eager);
                self.training = Training::Gathering { samples, until_ms: now_ms + GATHERING_MS };
                self.last_plan = Some(plan);
            }
            Training::Gathering { samples, until_ms } if has_room && (samples.are_complete() || now_ms >= until_ms) => {
                if samples.are_usable() {
                    return self.train(samples, plan, now_ms);
                }
            }
            Training::Running { outcome, memory_bytes, is_wanted } => match outcome.try_recv() {
                Err(TryRecvError::Empty) => self.training = Training::Running { outcome, memory_bytes, is_wanted },
                trained => return self.judge(trained.ok().flatten().filter(|_| is_wanted), plan, now_ms),
            },
            unchanged => self.training = unchanged,
        }
        false
    }

    fn wants_another(&self, plan: DictionaryPlan) -> bool {
        let is_stale = |current: &Current| {
            current.has_drifted
                || current.is_too_large(plan) && self.last_plan != Some(plan)
                || current.tried_bytes >> self.failures >= plan.renewal_bytes
        };
        self.all.len() < DICTIONARIES && self.current.as_ref().is_none_or(is_stale)
    }

    fn train(&mut self, samples: Samples, plan: DictionaryPlan, now_ms: u64) -> bool {
        let is_free = |&place: &usize| self.all.iter().all(|dictionary| dictionary.id().place() != place);
        let place = (0..DICTIONARIES).find(is_free).expect("samples are gathered only while a place is free");
        if plan.is_eager {
            return self.judge(samples.train(place, plan.compressors), plan, now_ms);
        }
        let ((sender, outcome), memory_bytes) = (sync_channel(1), samples.training_bytes());
        let work = move || {
            // The store may have gone.
            drop(sender.send(samples.train(place, plan.compressors)));
            heap::trim();
        };
        if let Err(error) = sync::spawn("dictionary", work) {
            log::warn!("cannot start a thread to train a dictionary: {error}");
        }
        self.training = Training::Running { outcome, memory_bytes, is_wanted: true };
        false
    }

    fn judge(&mut self, trained: Option<Trained>, plan: DictionaryPlan, now_ms: u64) -> bool {
        if let Some(current) = &mut self.current {
            (current.tried_bytes, current.has_drifted) = (0, false);
            current.expected_ratio = trained.as_ref().map_or(current.expected_ratio, |trained| trained.before.ratio());
        }
        let is_better = |&Trained { before, after, .. }: &Trained| {
            let improves = after.ratio() >= before.ratio() * LEAST_IMPROVEMENT;
            let needs_no_improvement =
                plan.is_eager || self.current.as_ref().is_none_or(|current| current.is_too_large(plan));
            pays(after.plain_bytes, after.compressed_bytes) && (improves || needs_no_improvement)
        };
        let trained = trained.filter(is_better);
        self.failures = if trained.is_some() { 0 } else { (self.failures + 1).min(MOST_DOUBLINGS) };
        self.rests_until_ms = now_ms + (REST_MS << self.failures);
        let Some(Trained { dictionary, bytes, compressors, after, .. }) = trained else { return false };
        log::debug!("a new dictionary makes values {:.1} times smaller", after.ratio());
        self.current = Some(Current {
            id: dictionary.id(),
            count: compressors.len(),
            compressor_bytes: compressors[0].memory_bytes(),
            compressors,
            dictionary_bytes: bytes,
            expected_ratio: after.ratio(),
            recent: SizeTotals::default(),
            has_drifted: false,
            tried_bytes: 0,
            has_had_items: false,
        });
        self.all.push(dictionary);
        self.adopted += 1;
        true
    }

    /// A dictionary that no item uses. `items` has the count for each place. While the cache `is_nearly_full`, a new
    /// dictionary that has yet to get its first item is kept.
    pub fn find_unused(&self, items: [usize; DICTIONARIES], is_nearly_full: bool) -> Option<DictionaryId> {
        let new = self.current.as_ref().filter(|current| is_nearly_full && !current.has_had_items);
        let is_unused = |id: &DictionaryId| items[id.place()] == 0 && new.is_none_or(|new| new.id != *id);
        self.all.iter().map(Dictionary::id).find(is_unused)
    }

    /// No item that can still be read names it, and no compressor is lent.
    pub fn remove(&mut self, id: DictionaryId) {
        self.current.take_if(|current| current.id == id);
        self.all.retain(|dictionary| dictionary.id() != id);
    }
}

fn is_pending(error: TryRecvError) -> bool {
    error == TryRecvError::Empty
}
