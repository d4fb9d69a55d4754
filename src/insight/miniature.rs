//! Scale models of the cache at several memory limits, fed with the same few keys.
//!
//! A cache that is shown one key in n and has an nth of the memory misses about as often as the real one. Each model
//! evicts by the store's own rules. All models share one table, so a sample costs one lookup.

use hashbrown::HashTable;

use crate::store::eviction_rules::{EvictionState, HandCounts, Landlord, OVERHEAD_BYTES, RentOutcome, written_bytes};

/// The modelled limits, in halves of the real one.
pub const HALVES: [u64; 4] = [1, 2, 4, 8];
/// Which of them is the real limit.
pub const ACTUAL: usize = 1;

/// The models take under 1 MiB, and a sweep of them well under a millisecond, if kept to about this many entries.
pub const MAX_ENTRIES: usize = 6000;

/// How many items a model's hand passes between reviews of the rent.
const STRETCH_ITEMS: usize = 16;

/// What a model needs to know of an item.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub bytes: u32,
    /// `u64::MAX` for an item that never expires.
    pub deadline_ms: u64,
}

struct SampledKey {
    hash: u64,
    shape: Shape,
    /// Whether the real cache's last read of it missed, with no write since.
    was_missed: bool,
    /// For each model that holds the key, its place among that model's items.
    places: [Option<u16>; HALVES.len()],
}

struct ModelItem {
    hash: u64,
    bytes: u32,
    state: EvictionState,
}

#[derive(Default)]
struct ScaleModel {
    /// The hand goes round these. A new item takes the place of one that has gone.
    items: Vec<Option<ModelItem>>,
    vacant: Vec<u16>,
    hand: usize,
    landlord: Landlord,
    limit_bytes: u64,
    bytes: u64,
}

impl ScaleModel {
    fn item(&mut self, place: u16) -> &mut ModelItem {
        self.items[usize::from(place)].as_mut().expect("a key's places are in use")
    }

    fn len(&self) -> usize {
        self.items.len() - self.vacant.len()
    }

    /// Returns the item's place, unless there are too many.
    fn write(&mut self, old: Option<u16>, hash: u64, bytes: u32) -> Option<u16> {
        let old_state = old.map(|place| self.remove(place).state);
        if old_state.is_none_or(|state| state.tenure != self.landlord.epoch().tenure()) {
            self.landlord.count_written(written_bytes((bytes as usize).saturating_sub(OVERHEAD_BYTES)) as i64);
        }
        let epoch = self.landlord.epoch();
        let state = old_state.map_or(EvictionState::new(Some(epoch)), |state| state.renewed(epoch).used());
        let place =
            self.vacant.pop().or_else(|| self.items.len().try_into().ok().inspect(|_| self.items.push(None)))?;
        self.items[usize::from(place)] = Some(ModelItem { hash, bytes, state });
        self.bytes += u64::from(bytes);
        Some(place)
    }

    fn remove(&mut self, place: u16) -> ModelItem {
        let item = self.items[usize::from(place)].take().expect("a key's places are in use");
        self.bytes -= u64::from(item.bytes);
        self.vacant.push(place);
        item
    }

    /// Evicts until the model fits its limit, and shows each victim's hash.
    fn shrink(&mut self, mut evicted: impl FnMut(u64)) {
        let (mut young_looks, mut looks) = (0, 0);
        while self.bytes > self.limit_bytes {
            let (terms, mut hand_counts) = (self.landlord.terms(self.len()), HandCounts::default());
            // As in the store, a search that goes on for long takes items that have credit.
            let surcharge = (looks / self.items.len()).try_into().unwrap_or(u8::MAX);
            for _ in 0..STRETCH_ITEMS.min(self.items.len()) {
                self.hand = (self.hand + 1) % self.items.len();
                if self.hand == 0 {
                    self.landlord.end_lap();
                }
                (young_looks, looks) = (young_looks + 1, looks + 1);
                let Some(item) = &mut self.items[self.hand] else { continue };
                let facts = (item.state, item.bytes as usize, item.hash.rotate_left(12) as u32);
                match terms.collect(facts, self.landlord.epoch(), surcharge, &mut hand_counts) {
                    RentOutcome::Young { .. } => {}
                    RentOutcome::Stays(state) => (item.state, young_looks) = (state, 0),
                    RentOutcome::Victim => {
                        evicted(self.remove(self.hand as u16).hash);
                        (young_looks, looks) = (0, 0);
                        break;
                    }
                }
            }
            self.landlord.learn(hand_counts, self.len());
            if young_looks >= self.items.len() {
                young_looks = 0;
                self.landlord.end_epochs(1);
            }
        }
    }
}

pub struct Miniatures {
    keys: HashTable<SampledKey>,
    models: [ScaleModel; HALVES.len()],
}

/// Everything is allocated at the start, so that a request never is what makes the models grow.
impl Default for Miniatures {
    fn default() -> Self {
        const ITEMS: usize = MAX_ENTRIES + MAX_ENTRIES / 8;
        let model = |_| ScaleModel {
            items: Vec::with_capacity(ITEMS),
            vacant: Vec::with_capacity(ITEMS),
            ..ScaleModel::default()
        };
        // A table that is at most half full gets rid of its tombstones in place.
        Self { keys: HashTable::with_capacity(2 * MAX_ENTRIES), models: HALVES.map(model) }
    }
}

impl Miniatures {
    /// `limit_bytes` is the sample's share of the real limit.
    pub fn set_limit(&mut self, limit_bytes: u64) {
        for (model, halves) in self.models.iter_mut().zip(HALVES) {
            model.limit_bytes = limit_bytes * halves / 2;
            model.landlord.set_capacity(model.limit_bytes);
        }
        self.shrink();
    }

    pub fn entries(&self) -> usize {
        self.keys.len()
    }

    /// Tells which models miss. `found` is what the real cache had. A client that is answered does
    /// not store the value again, so a model that lacks it stores it on the client's behalf.
    pub fn read(&mut self, hash: u64, mut found: Option<Shape>, now_ms: u64) -> [bool; HALVES.len()] {
        let mut missed = [true; HALVES.len()];
        if let Some(key) = self.keys.find_mut(hash, |key| key.hash == hash) {
            if found.is_none() && key.shape.deadline_ms <= now_ms {
                self.remove(hash);
                return missed;
            }
            key.was_missed = found.is_none();
            if let Some(shape) = &mut found {
                (key.shape.deadline_ms, shape.bytes) = (shape.deadline_ms, key.shape.bytes);
            }
            for ((model, place), missed) in self.models.iter_mut().zip(key.places).zip(&mut missed) {
                if let Some(item) = place.map(|place| model.item(place)) {
                    (item.state, *missed) = (item.state.used(), false);
                }
            }
        }
        if let Some(shape) = found.filter(|_| missed.contains(&true)) {
            self.write_where(hash, shape, missed);
        }
        missed
    }

    /// If the real cache has just missed the key, this is its refill, which the models that hit would not have seen.
    pub fn write(&mut self, hash: u64, shape: Shape) {
        let key = self.keys.find(hash, |key| key.hash == hash).filter(|key| key.was_missed);
        self.write_where(hash, shape, key.map_or([true; HALVES.len()], |key| key.places.map(|place| place.is_none())));
    }

    fn write_where(&mut self, hash: u64, shape: Shape, wanted: [bool; HALVES.len()]) {
        let entry = self.keys.entry(hash, |key| key.hash == hash, |key| key.hash);
        let key = entry
            .or_insert_with(|| SampledKey { hash, shape, was_missed: false, places: Default::default() })
            .into_mut();
        (key.shape, key.was_missed) = (shape, false);
        for ((model, place), _) in self.models.iter_mut().zip(&mut key.places).zip(wanted).filter(|&(_, wanted)| wanted)
        {
            *place = model.write(*place, hash, shape.bytes);
        }
        self.shrink();
    }

    pub fn remove(&mut self, hash: u64) {
        if let Ok(entry) = self.keys.find_entry(hash, |key| key.hash == hash) {
            remove_everywhere(&mut self.models, &entry.remove().0);
        }
    }

    /// Forgets the keys that are not `wanted` or have expired.
    pub fn retain(&mut self, now_ms: u64, wanted: impl Fn(u64) -> bool) {
        self.keys.retain(|key| {
            let keeps = wanted(key.hash) && key.shape.deadline_ms > now_ms;
            if !keeps {
                remove_everywhere(&mut self.models, key);
            }
            keeps
        });
    }

    fn shrink(&mut self) {
        for (number, model) in self.models.iter_mut().enumerate() {
            model.shrink(|hash| {
                let mut entry = self.keys.find_entry(hash, |key| key.hash == hash).ok().expect("an item has its key");
                entry.get_mut().places[number] = None;
                if entry.get().places == [None; HALVES.len()] {
                    entry.remove();
                }
            });
        }
    }
}

fn remove_everywhere(models: &mut [ScaleModel], key: &SampledKey) {
    for (model, place) in models.iter_mut().zip(key.places) {
        place.into_iter().for_each(|place| _ = model.remove(place));
    }
}
