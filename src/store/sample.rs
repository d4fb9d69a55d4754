//! Copies of a few keys, which tell a worker's owner what the store holds and what it evicts.

use arrayvec::ArrayVec;

use super::key::{Key, KeyId};

/// The sample of victims aims at this many between two takes, and never holds more than four times that.
const VICTIMS_PER_TAKE: u64 = 64;

/// The start of a key.
#[derive(Clone)]
pub struct KeyStart {
    /// It is that of the whole key, in database 0.
    pub id: KeyId,
    pub bytes: ArrayVec<u8, 80>,
}

impl KeyStart {
    pub fn of(key: Key) -> Self {
        let mut bytes = ArrayVec::new();
        bytes.try_extend_from_slice(&key.bytes[..key.bytes.len().min(bytes.capacity())]).expect("it was cut to fit");
        Self { id: key.in_db(0).id, bytes }
    }
}

/// A sample of one worker's evictions.
pub struct VictimSample {
    keys: Vec<KeyStart>,
    evicted: u64,
    /// A victim is kept if its id and the salt agree in these bits. The salt changes, so that every key has its turn.
    mask: u64,
    salt: u64,
}

impl Default for VictimSample {
    fn default() -> Self {
        Self { keys: Vec::with_capacity(4 * VICTIMS_PER_TAKE as usize), evicted: 0, mask: 0, salt: 0 }
    }
}

impl VictimSample {
    /// Counts a victim. After `true`, [`Self::keep`] it.
    #[inline(always)]
    pub fn wants(&mut self, id: KeyId) -> bool {
        self.evicted += 1;
        (id.bits() ^ self.salt) & self.mask == 0 && self.keys.len() < self.keys.capacity()
    }

    #[cold]
    pub fn keep(&mut self, key: KeyStart) {
        self.keys.push(key);
    }

    /// The keys since the last call, each with the number of evictions that it stands for.
    pub fn take(&mut self) -> impl Iterator<Item = (KeyStart, f64)> {
        let evicted = self.evicted;
        self.mask = (evicted / VICTIMS_PER_TAKE).clamp(1, 1 << 12).next_power_of_two() - 1;
        self.salt += 1;
        if self.keys.is_empty() {
            self.mask = 0;
        } else {
            self.evicted = 0;
        }
        let weight = evicted as f64 / self.keys.len().max(1) as f64;
        self.keys.drain(..).map(move |key| (key, weight))
    }
}
