//! Scale models of the cache at several memory limits, fed with the same few keys.
//!
//! A cache that is shown one key in n and has an nth of the memory misses about as often as the
//! real one. Each model follows the store's policy: a probation queue, ghosts of the keys that
//! failed it, and a clock over the rest. All models share one table, so a sample costs one lookup.

use std::collections::VecDeque;

use hashbrown::HashTable;

/// The modelled limits, in halves of the real one.
pub const HALVES: [u64; 4] = [1, 2, 4, 8];
/// Which of them is the real limit.
pub const ACTUAL: usize = 1;

/// The models take under 1.5 MiB, and a sweep of them well under a millisecond, if kept to about this many entries.
pub const MAX_ENTRIES: usize = 6000;

const PROBATION_PERCENT: u64 = 10;
const MAX_READS: u8 = 3;

/// What a model needs to know of an item.
#[derive(Clone, Copy, Debug)]
pub struct Shape {
    pub bytes: u32,
    /// `u64::MAX` for an item that never expires.
    pub deadline_ms: u64,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Place {
    #[default]
    Absent,
    Probation,
    Main,
    Ghost,
}

/// A key's residency in one model.
#[derive(Clone, Copy, Default)]
struct Residency {
    place: Place,
    reads: u8,
    /// For a ghost, the model's count of ghosts when it became one.
    ghost_number: u16,
}

struct Key {
    hash: u64,
    /// Tells this key's queue entries from those of a deleted key with the same hash.
    birth: u32,
    shape: Shape,
    residency: [Residency; HALVES.len()],
}

/// A place in a queue. Deleting a key leaves its tickets behind, to be skipped.
#[derive(Clone, Copy)]
struct Ticket {
    hash: u64,
    birth: u32,
}

impl Ticket {
    fn holder(self, keys: &mut HashTable<Key>) -> Option<&mut Key> {
        keys.find_mut(self.hash, |key| key.hash == self.hash).filter(|key| key.birth == self.birth)
    }
}

#[derive(Default)]
struct Model {
    probation: VecDeque<Ticket>,
    main: VecDeque<Ticket>,
    probation_bytes: u64,
    bytes: u64,
    items: usize,
    ghosts_made: u16,
}

impl Model {
    /// A model remembers as many ghosts as it holds items.
    fn remembers(&self, residency: Residency) -> bool {
        let age = self.ghosts_made.wrapping_sub(residency.ghost_number);
        match residency.place {
            Place::Absent => false,
            Place::Ghost => usize::from(age) <= self.items,
            Place::Probation | Place::Main => true,
        }
    }

    fn charge(&mut self, place: Place, bytes: u32) {
        if matches!(place, Place::Probation | Place::Main) {
            self.items += 1;
            self.bytes += u64::from(bytes);
            self.probation_bytes += u64::from(bytes) * u64::from(place == Place::Probation);
        }
    }

    fn refund(&mut self, place: Place, bytes: u32) {
        if matches!(place, Place::Probation | Place::Main) {
            self.items -= 1;
            self.bytes -= u64::from(bytes);
            self.probation_bytes -= u64::from(bytes) * u64::from(place == Place::Probation);
        }
    }

    /// Evicts until the model, which is number `index` in each key's residency, fits `limit`.
    fn shrink(&mut self, index: usize, limit: u64, keys: &mut HashTable<Key>) {
        while self.bytes > limit {
            let from_probation = self.probation_bytes * 100 >= limit * PROBATION_PERCENT || self.main.is_empty();
            let queue = match from_probation {
                true => &mut self.probation,
                false => &mut self.main,
            };
            let Some(ticket) = queue.pop_front() else {
                return;
            };
            let Some(key) = ticket.holder(keys) else {
                continue;
            };
            let residency = &mut key.residency[index];
            self.refund(residency.place, key.shape.bytes);
            if residency.reads > 0 {
                residency.reads -= 1;
                residency.place = Place::Main;
                self.main.push_back(ticket);
            } else if from_probation {
                self.ghosts_made = self.ghosts_made.wrapping_add(1);
                residency.ghost_number = self.ghosts_made;
                residency.place = Place::Ghost;
            } else {
                residency.place = Place::Absent;
            }
            self.charge(residency.place, key.shape.bytes);
        }
    }
}

pub struct Miniatures {
    keys: HashTable<Key>,
    models: [Model; HALVES.len()],
    /// The sample's share of the real limit.
    limit_bytes: u64,
    births: u32,
}

/// Everything is allocated at the start, so that a request never is what makes the models grow.
impl Default for Miniatures {
    fn default() -> Self {
        let queue = || VecDeque::with_capacity(MAX_ENTRIES + MAX_ENTRIES / 8);
        Self {
            // A table that is at most half full gets rid of its tombstones in place.
            keys: HashTable::with_capacity(2 * MAX_ENTRIES),
            models: HALVES.map(|_| Model { probation: queue(), main: queue(), ..Model::default() }),
            limit_bytes: 0,
            births: 0,
        }
    }
}

impl Miniatures {
    pub fn set_limit(&mut self, limit_bytes: u64) {
        self.limit_bytes = limit_bytes;
        self.shrink();
    }

    /// Keys in the table and, at most, tickets left behind: what [`Self::retain`] can reduce.
    pub fn entries(&self) -> usize {
        let tickets = |model: &Model| model.probation.len() + model.main.len();
        let longest = self.models.iter().map(tickets).max();
        self.keys.len().max(longest.unwrap_or(0))
    }

    /// Tells which models miss. `found` is what the real cache had. A client that is answered does
    /// not store the value again, so a model that lacks it stores it on the client's behalf.
    pub fn read(&mut self, hash: u64, found: Option<Shape>, now_ms: u64) -> [bool; HALVES.len()] {
        let mut missed = [true; HALVES.len()];
        if let Some(key) = self.keys.find_mut(hash, |key| key.hash == hash) {
            if found.is_none() && key.shape.deadline_ms <= now_ms {
                self.remove(hash);
                return missed;
            }
            if let Some(shape) = found {
                key.shape.deadline_ms = shape.deadline_ms;
            }
            for (residency, missed) in key.residency.iter_mut().zip(&mut missed) {
                if matches!(residency.place, Place::Probation | Place::Main) {
                    residency.reads = MAX_READS.min(residency.reads + 1);
                    *missed = false;
                }
            }
        }
        if let Some(shape) = found.filter(|_| missed.contains(&true)) {
            self.write(hash, shape);
        }
        missed
    }

    pub fn write(&mut self, hash: u64, shape: Shape) {
        let entry = self.keys.entry(hash, |key| key.hash == hash, |key| key.hash);
        let key = entry.or_insert_with(|| {
            self.births = self.births.wrapping_add(1);
            Key { hash, birth: self.births, shape, residency: Default::default() }
        });
        let key = key.into_mut();
        let birth = key.birth;
        for (model, residency) in self.models.iter_mut().zip(&mut key.residency) {
            match residency.place {
                Place::Probation | Place::Main => model.refund(residency.place, key.shape.bytes),
                Place::Ghost if model.remembers(*residency) => {
                    residency.place = Place::Main;
                    model.main.push_back(Ticket { hash, birth });
                }
                Place::Ghost | Place::Absent => {
                    residency.place = Place::Probation;
                    model.probation.push_back(Ticket { hash, birth });
                }
            }
            model.charge(residency.place, shape.bytes);
        }
        key.shape = shape;
        self.shrink();
    }

    pub fn remove(&mut self, hash: u64) {
        if let Ok(entry) = self.keys.find_entry(hash, |key| key.hash == hash) {
            refund_everywhere(&mut self.models, &entry.remove().0);
        }
    }

    /// Forgets the keys that are not `wanted`, have expired or that no model remembers.
    pub fn retain(&mut self, now_ms: u64, wanted: impl Fn(u64) -> bool) {
        self.keys.retain(|key| {
            let mut standings = self.models.iter().zip(key.residency);
            let keep = wanted(key.hash)
                && key.shape.deadline_ms > now_ms
                && standings.any(|(model, residency)| model.remembers(residency));
            if !keep {
                refund_everywhere(&mut self.models, key);
            }
            keep
        });
        for model in &mut self.models {
            if model.probation.len() + model.main.len() > model.items {
                for queue in [&mut model.probation, &mut model.main] {
                    queue.retain(|ticket| ticket.holder(&mut self.keys).is_some());
                }
            }
        }
    }

    fn shrink(&mut self) {
        for (index, model) in self.models.iter_mut().enumerate() {
            model.shrink(index, self.limit_bytes * HALVES[index] / 2, &mut self.keys);
        }
    }
}

fn refund_everywhere(models: &mut [Model], key: &Key) {
    for (model, residency) in models.iter_mut().zip(key.residency) {
        model.refund(residency.place, key.shape.bytes);
    }
}
