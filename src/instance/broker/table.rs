//! Which trackers may hold a copy of which key. As in Redis, a key is a name, in whatever database.
//!
//! A key goes when it is invalidated. Its trackers are told while its stripe is locked, so a writer that finds a key
//! gone knows that they have their pushes.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

use hashbrown::HashTable;
use smallvec::SmallVec;

use super::meter::{Charge, Meter};
use super::tracker::Tracker;
use crate::store::Key;

/// With this many, loops seldom meet, and a stripe of a full table is quick to grow or to free.
const STRIPES: usize = 1024;
/// An entry in a table that has just grown, and the allocator's share of its name.
const KEY_BYTES: usize = 128;
const ITEM_BYTES: usize = 16;

/// In the order of their addresses.
pub type Trackers = SmallVec<[Arc<Tracker>; 2]>;

struct Tracked {
    hash: u64,
    name: Box<[u8]>,
    trackers: Trackers,
}

struct Contents {
    keys: HashTable<Tracked>,
    /// Pairs of a key and a tracker.
    items: usize,
    charge: Charge,
}

#[repr(align(128))]
struct Stripe(Mutex<Contents>);

pub struct Table {
    stripes: Box<[Stripe]>,
    keys: AtomicUsize,
    /// The next stripe to give up a key.
    hand: AtomicUsize,
    /// What was cleared, to be freed in steps.
    cleared: Mutex<Vec<Contents>>,
    meter: Meter,
}

fn hash_of(key: &Key) -> u64 {
    key.in_db(0).id.bits()
}

impl Contents {
    fn new(meter: &Meter) -> Self {
        Self { keys: HashTable::new(), items: 0, charge: meter.charge(0) }
    }

    /// Counts a key's change from one number of trackers to another. With none it is not in the table.
    fn recount(&mut self, name_bytes: usize, before: usize, after: usize) {
        let bytes = |trackers| if trackers == 0 { 0 } else { KEY_BYTES + name_bytes + trackers * ITEM_BYTES };
        self.items = self.items + after - before;
        self.charge.set(self.charge.bytes() + bytes(after) - bytes(before));
    }
}

impl Table {
    pub fn new(meter: &Meter) -> Self {
        let stripes = (0..STRIPES).map(|_| Stripe(Contents::new(meter).into())).collect();
        Self { stripes, keys: 0.into(), hand: 0.into(), cleared: Mutex::default(), meter: meter.clone() }
    }

    fn lock(&self, number: usize) -> MutexGuard<'_, Contents> {
        self.stripes[number % STRIPES].0.lock().expect("nothing panics while it holds a stripe")
    }

    /// The bits above those that pick a bucket.
    fn lock_for(&self, hash: u64) -> MutexGuard<'_, Contents> {
        self.lock((hash >> 20) as usize)
    }

    pub fn keys(&self) -> usize {
        self.keys.load(Relaxed)
    }

    pub fn items(&self) -> usize {
        (0..STRIPES).map(|number| self.lock(number).items).sum()
    }

    pub fn add(&self, key: &Key, tracker: &Arc<Tracker>) {
        let hash = hash_of(key);
        let mut stripe = self.lock_for(hash);
        let new = || {
            self.keys.fetch_add(1, Relaxed);
            Tracked { hash, name: key.bytes.into(), trackers: Trackers::new() }
        };
        let entry = stripe.keys.entry(hash, |tracked| *tracked.name == *key.bytes, |tracked| tracked.hash);
        let trackers = &mut entry.or_insert_with(new).into_mut().trackers;
        let (before, place) =
            (trackers.len(), |trackers: &Trackers| trackers.binary_search_by_key(&Arc::as_ptr(tracker), Arc::as_ptr));
        if place(trackers).is_ok() {
            return;
        }
        // A key that never changes would otherwise keep every tracker that ever read it.
        if trackers.len() == trackers.capacity() {
            trackers.retain(|tracker| tracker.is_on());
        }
        trackers.insert(place(trackers).unwrap_or_else(|at| at), Arc::clone(tracker));
        let after = trackers.len();
        stripe.recount(key.bytes.len(), before, after);
    }

    /// If the key is tracked, has `tell` tell its trackers. Those that it leaves in the list go on tracking the key.
    pub fn invalidate(&self, key: &Key, tell: impl FnOnce(&[u8], &mut Trackers)) {
        let hash = hash_of(key);
        let mut stripe = self.lock_for(hash);
        if let Some(bucket) = stripe.keys.find_bucket_index(hash, |tracked| *tracked.name == *key.bytes) {
            self.invalidate_at(&mut stripe, bucket, tell);
        }
    }

    /// As [`Self::invalidate`], for a key at random. Returns false if there is none.
    pub fn invalidate_any(&self, tell: impl FnOnce(&[u8], &mut Trackers)) -> bool {
        let stripes = (0..STRIPES).map(|_| self.lock(self.hand.fetch_add(1, Relaxed)));
        let Some(mut stripe) = { stripes }.find(|stripe| !stripe.keys.is_empty()) else { return false };
        let buckets = stripe.keys.num_buckets();
        let mut places = (fastrand::usize(..buckets)..).map(|bucket| bucket % buckets);
        let bucket = places.find(|&bucket| stripe.keys.get_bucket(bucket).is_some()).expect("the range has no end");
        self.invalidate_at(&mut stripe, bucket, tell);
        true
    }

    fn invalidate_at(&self, stripe: &mut Contents, bucket: usize, tell: impl FnOnce(&[u8], &mut Trackers)) {
        let mut entry = stripe.keys.get_bucket_entry(bucket).ok().expect("the bucket was just found");
        let Tracked { name, trackers, .. } = entry.get_mut();
        let before = trackers.len();
        tell(name, trackers);
        let (name_bytes, after) = (name.len(), trackers.len());
        if after == 0 {
            entry.remove();
            self.keys.fetch_sub(1, Relaxed);
            if stripe.keys.len() < stripe.keys.capacity() / 8 {
                stripe.keys.shrink_to_fit(|tracked| tracked.hash);
            }
        }
        stripe.recount(name_bytes, before, after);
    }

    /// Forgets every key, and tells nobody.
    pub fn clear(&self) {
        for number in 0..if self.keys() == 0 { 0 } else { STRIPES } {
            let mut stripe = self.lock(number);
            if !stripe.keys.is_empty() {
                self.keys.fetch_sub(stripe.keys.len(), Relaxed);
                self.cleared().push(std::mem::replace(&mut stripe, Contents::new(&self.meter)));
            }
        }
    }

    fn cleared(&self) -> MutexGuard<'_, Vec<Contents>> {
        self.cleared.lock().expect("nothing panics while it holds the list")
    }

    /// Frees a little of what was cleared. Returns false if there was nothing.
    pub fn free_step(&self) -> bool {
        let contents = self.cleared().pop();
        contents.is_some()
    }
}
