//! The eviction policy's arithmetic, for any cache that has a hand to sweep its items.

/// An item stays young for this many whole epochs after its own.
const YOUNG_EPOCHS: u8 = 6;
/// Epochs are numbered round and round. An item that the hand does not reach in time looks young again.
const EPOCHS: u8 = 12;
/// This makes the young epochs a little over a third of the capacity, which allows for writes that are reported late.
const EPOCHS_IN_CAPACITY: f64 = 17.5;
/// A write counts as its key and value. For a small item the overhead is too large a part to leave out.
const SMALL_WRITE_BYTES: usize = 100;
/// About what an item takes beyond its key and value.
pub const OVERHEAD_BYTES: usize = 20;

/// The rent is steered so that the hand passes so many bytes for each that it frees. More looks choose better, and
/// one is allowed for every so many bytes of the mean item.
const LOOKS_PER_VICTIM: (f32, f32) = (6.0, 16.0);
const BYTES_PER_LOOK: f32 = 32.0;
/// How much the pressure changes when the hand has freed a whole capacity too little or too much.
const GAIN: f32 = 20.0;
/// At this pressure every unused item gets a second chance.
const LEAST_PRESSURE: f32 = -4.0;
/// The scale of the rent, in credit that an item of the mean size pays in a lap, and the most that a byte pays.
const BASE_RENT: f32 = 0.01;
const MOST_RENT_PER_BYTE: f32 = 0.1;
/// Less than the hits that one lap can count, so that an item of any size can pay if it is used often enough.
const MOST_DUE: u64 = 2;

/// The hits that an item loses as its youth ends. Otherwise one that was used in a short burst would stay too long.
const HITS_TO_COME_OF_AGE: u8 = 2;
const MAX_HITS: u8 = 3;
/// The credit that an item with the most hits has left as it comes of age. If it could owe more than that, a large
/// item would be evicted however often it was used.
const MOST_DUE_ON_COMING_OF_AGE: u64 = (MAX_HITS - HITS_TO_COME_OF_AGE) as u64;
const MAX_CREDIT: u8 = 7;
/// The values of [`EvictionState::tenure`]. A used item has one of three, for 0, 2 or 4 credit beyond its hits.
const UNUSED: u8 = 0;
const USED: u8 = 1;
const FIRST_EPOCH: u8 = 4;

/// One, in the fixed-point numbers of [`Terms`].
const ONE: f32 = (1_u64 << 32) as f32;
/// Its multiples are spread evenly, so an item that owes a third pays in every third lap and not at random.
const GOLDEN_RATIO: u32 = 0x9e37_79b9;

/// What the policy knows of an item.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EvictionState {
    /// Four bits: unused, used, or young since some [`Epoch`].
    pub tenure: u8,
    /// Two bits, which a use adds to.
    pub hits: u8,
}

impl EvictionState {
    /// For an item that is written in this epoch, or before the epochs have begun.
    #[inline(always)]
    pub fn new(epoch: Option<Epoch>) -> Self {
        Self { tenure: epoch.map_or(UNUSED, Epoch::tenure), hits: 0 }
    }

    #[must_use]
    pub fn used(self) -> Self {
        Self { hits: (self.hits + 1).min(MAX_HITS), ..self }
    }

    /// For an item that is written again.
    #[must_use]
    #[inline]
    pub fn renewed(self, epoch: Epoch) -> Self {
        Self { tenure: epoch.tenure(), hits: self.recent_uses() }
    }

    /// From 0 to 3.
    #[inline]
    pub fn recent_uses(self) -> u8 {
        self.credit().min(MAX_HITS)
    }

    /// Whether it is past its youth and has nothing to pay with.
    #[inline(always)]
    pub fn has_no_credit(self) -> bool {
        self.tenure <= USED && self.hits == 0
    }

    #[inline(always)]
    fn credit(self) -> u8 {
        self.hits + if self.tenure < FIRST_EPOCH { 2 * self.tenure.saturating_sub(USED) } else { 0 }
    }

    /// As much as can be is moved out of the hits, to leave room for the next lap's.
    #[inline(always)]
    fn with_credit(credit: u8) -> Self {
        let pairs = (credit / 2).min(FIRST_EPOCH - 1 - USED);
        Self { tenure: USED + pairs, hits: credit - 2 * pairs }
    }
}

/// A stretch of writes that adds up to about a seventeenth of the capacity.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Epoch(pub(super) u8);

impl Epoch {
    #[inline(always)]
    pub fn tenure(self) -> u8 {
        FIRST_EPOCH + self.0
    }

    #[inline(always)]
    fn epochs_of_youth(self, tenure: u8) -> u8 {
        let age = if self.tenure() >= tenure { self.tenure() - tenure } else { self.tenure() + EPOCHS - tenure };
        (YOUNG_EPOCHS + 1).saturating_sub(age) * u8::from(tenure >= FIRST_EPOCH)
    }
}

/// What a write of a key and a value of these bytes together counts as.
#[inline(always)]
pub fn written_bytes(bytes: usize) -> usize {
    bytes.max((bytes + OVERHEAD_BYTES).min(SMALL_WRITE_BYTES))
}

/// What the hand has met since it last reported, in bytes of memory.
#[derive(Clone, Copy, Default)]
pub struct HandCounts {
    pub passed: u64,
    freed: u64,
    /// The sum of the sizes of the unused items past their youth, and of the sizes' squares.
    unused: u64,
    unused_squares: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RentOutcome {
    /// It comes of age once so many epochs have ended.
    Young {
        epochs: u8,
    },
    Stays(EvictionState),
    /// If it is not evicted after all, its state is the default one.
    Victim,
}

/// What items owe in one stretch of a lap. The numbers are fixed-point, with 32 bits of fraction.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    rent_per_byte: u64,
    per_typical_byte: u64,
    /// The share of unused items that are let off in the lap in which their youth ends.
    second_chance: u64,
    lap_phase: u32,
}

impl Terms {
    /// Collects an item's rent, and `surcharge` more. Its `phase` is any hash that stays the same from lap to lap.
    #[inline(always)]
    pub fn collect(
        &self,
        (state, bytes, phase): (EvictionState, usize, u32),
        epoch: Epoch,
        surcharge: u8,
        hand_counts: &mut HandCounts,
    ) -> RentOutcome {
        let (bytes, phase) = (bytes.min(1 << 30) as u64, u64::from(phase.wrapping_add(self.lap_phase)));
        hand_counts.passed += bytes;
        if let epochs @ 1.. = epoch.epochs_of_youth(state.tenure) {
            return RentOutcome::Young { epochs };
        }
        let comes_of_age = state.tenure >= FIRST_EPOCH;
        let is_unused = (comes_of_age | (state.tenure == UNUSED)) & (state.hits == 0);
        let unused_bytes = bytes * u64::from(is_unused);
        hand_counts.unused += unused_bytes;
        hand_counts.unused_squares = hand_counts.unused_squares.saturating_add(unused_bytes * bytes);
        let has_second_chance = is_unused & comes_of_age & (phase < self.second_chance);
        // An unused item of the typical size owes a whole credit, and one of half that size a quarter.
        let unused_rent = ((unused_bytes * self.per_typical_byte) >> 16).min(2 << 16).pow(2);
        let rent = (bytes * self.rent_per_byte).max(unused_rent) * u64::from(!has_second_chance);
        let is_proven = comes_of_age & (state.hits == MAX_HITS);
        let most_due = if is_proven { MOST_DUE_ON_COMING_OF_AGE } else { MOST_DUE };
        let due = (((rent + phase) >> 32).min(most_due) as u8).saturating_add(surcharge);
        let credit = state.credit().saturating_sub(HITS_TO_COME_OF_AGE * u8::from(comes_of_age)).min(MAX_CREDIT);
        if due > credit {
            hand_counts.freed += bytes;
            return RentOutcome::Victim;
        }
        RentOutcome::Stays(if is_unused { EvictionState::default() } else { EvictionState::with_credit(credit - due) })
    }
}

/// Keeps the epochs and sets the rent.
#[derive(Clone, Default)]
pub struct Landlord {
    capacity_bytes: f32,
    epoch: Epoch,
    /// What has been written in this epoch.
    written_bytes: i64,
    /// Above zero it sets the rent, and below zero the share of second chances.
    pressure: f32,
    /// One over the size of the item that a typical unused byte belongs to.
    per_typical_byte: f32,
    laps: u32,
}

impl Landlord {
    pub fn set_capacity(&mut self, bytes: u64) {
        self.capacity_bytes = bytes.max(1) as f32;
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn epoch_bytes(&self) -> i64 {
        (f64::from(self.capacity_bytes) / EPOCHS_IN_CAPACITY) as i64 + 1
    }

    /// `bytes` is negative for memory that comes free with no item lost, as when a string is compressed.
    pub fn count_written(&mut self, bytes: i64) {
        let epoch_bytes = self.epoch_bytes();
        self.written_bytes = (self.written_bytes + bytes).max(-epoch_bytes);
        self.end_epochs((self.written_bytes / epoch_bytes).clamp(0, (YOUNG_EPOCHS + 1).into()) as u8);
        if self.written_bytes > 0 {
            self.written_bytes %= epoch_bytes;
        }
    }

    /// A cache in which every item is young calls this too, so that the oldest come of age early.
    pub fn end_epochs(&mut self, count: u8) {
        self.epoch = Epoch((self.epoch.0 + count) % EPOCHS);
    }

    pub fn end_lap(&mut self) {
        self.laps = self.laps.wrapping_add(1);
    }

    fn base_rent_per_byte(&self, items: usize) -> f32 {
        BASE_RENT * items.max(1) as f32 / self.capacity_bytes
    }

    /// Learns from the hand, in a cache of so many items.
    pub fn learn(&mut self, hand_counts: HandCounts, items: usize) {
        if hand_counts.passed == 0 {
            return;
        }
        let capacity = self.capacity_bytes;
        let looks = (capacity / items.max(1) as f32 / BYTES_PER_LOOK).clamp(LOOKS_PER_VICTIM.0, LOOKS_PER_VICTIM.1);
        let shortfall = hand_counts.passed as f32 / looks - hand_counts.freed as f32;
        let most_pressure = (MOST_RENT_PER_BYTE / self.base_rent_per_byte(items)).ln_1p();
        self.pressure = (self.pressure + GAIN * shortfall / capacity).clamp(LEAST_PRESSURE, most_pressure);
        if hand_counts.unused > 0 {
            let seen = hand_counts.unused as f32 / hand_counts.unused_squares as f32;
            let weight = (64.0 * hand_counts.unused as f32 / capacity).min(1.0);
            let is_first = self.per_typical_byte == 0.0;
            self.per_typical_byte += if is_first { seen } else { weight * (seen - self.per_typical_byte) };
        }
    }

    /// For the hand's next stretch.
    pub fn terms(&self, items: usize) -> Terms {
        let rent_per_byte = self.base_rent_per_byte(items) * self.pressure.max(0.0).exp_m1();
        Terms {
            rent_per_byte: (rent_per_byte * ONE) as u64,
            per_typical_byte: (self.per_typical_byte * ONE) as u64,
            second_chance: (self.pressure / LEAST_PRESSURE * ONE) as u64,
            lap_phase: self.laps.wrapping_mul(GOLDEN_RATIO),
        }
    }
}
