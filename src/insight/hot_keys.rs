//! Finds the keys that get the most requests and move the most bytes, in fixed memory.
//!
//! This is the Space-Saving sketch, cut into small buckets so that an update looks at one cache
//! line of hashes. A newcomer takes over its bucket's lightest slot and inherits that weight, so a
//! key with more than an eighth of its bucket's traffic is never lost. Only the weight that a key
//! has earned itself is reported.

use hashbrown::HashMap;

const BUCKETS: usize = 32;
const WAYS: usize = 8;
/// Longer keys, which only RESP can carry, are reported by their beginning.
pub const KEPT_KEY_BYTES: usize = 250;
/// Traffic loses half its weight in this time.
const HALF_LIFE_MS: u64 = 10_000;

/// A key and its recent traffic, in requests or bytes a second.
#[derive(Clone, Debug, PartialEq)]
pub struct HotKey {
    pub database: u8,
    pub key: Vec<u8>,
    pub per_second: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RankBy {
    Requests,
    Bytes,
}

impl RankBy {
    pub const NAMED: [(&str, Self); 2] = [("requests", Self::Requests), ("bytes", Self::Bytes)];
}

#[derive(Clone, Copy)]
pub struct SampledName<'a> {
    pub hash: u64,
    pub database: u8,
    pub key: &'a [u8],
}

#[derive(Clone, Default)]
struct SketchBucket {
    hashes: [u64; WAYS],
    weights: [u64; WAYS],
    earned: [u64; WAYS],
    databases: [u8; WAYS],
    key_lengths: [u8; WAYS],
}

struct Sketch {
    buckets: Vec<SketchBucket>,
    /// `KEPT_KEY_BYTES` for each slot.
    keys: Vec<u8>,
}

impl Sketch {
    fn new() -> Self {
        Self { buckets: vec![SketchBucket::default(); BUCKETS], keys: vec![0; BUCKETS * WAYS * KEPT_KEY_BYTES] }
    }

    fn add(&mut self, name: SampledName, weight: u64) {
        let index = name.hash as usize % BUCKETS;
        let bucket = &mut self.buckets[index];
        let known = (0..WAYS).find(|&way| bucket.hashes[way] == name.hash);
        let way = known.unwrap_or_else(|| {
            let lightest = (0..WAYS).min_by_key(|&way| bucket.weights[way]);
            let way = lightest.expect("a bucket has slots");
            let key = &name.key[..name.key.len().min(KEPT_KEY_BYTES)];
            self.keys[(index * WAYS + way) * KEPT_KEY_BYTES..][..key.len()].copy_from_slice(key);
            bucket.key_lengths[way] = key.len() as u8;
            bucket.databases[way] = name.database;
            bucket.hashes[way] = name.hash;
            bucket.earned[way] = 0;
            way
        });
        bucket.weights[way] += weight;
        bucket.earned[way] += weight;
    }

    fn halve(&mut self, times: u32) {
        for bucket in &mut self.buckets {
            for weight in bucket.weights.iter_mut().chain(&mut bucket.earned) {
                *weight = weight.unbounded_shr(times);
            }
        }
    }

    fn entries(&self) -> impl Iterator<Item = (SampledName<'_>, u64)> {
        let slots = self.keys.chunks(KEPT_KEY_BYTES).enumerate();
        slots.map(|(slot, key)| {
            let (bucket, way) = (&self.buckets[slot / WAYS], slot % WAYS);
            let name = SampledName {
                hash: bucket.hashes[way],
                database: bucket.databases[way],
                key: &key[..bucket.key_lengths[way].into()],
            };
            (name, bucket.earned[way])
        })
    }
}

/// One loop's view of the traffic.
pub struct HotKeys {
    requests: Sketch,
    bytes: Sketch,
    halved_at_ms: u64,
    /// The time that the weights stood for at `halved_at_ms`. It is halved with them.
    span_ms: u64,
}

impl HotKeys {
    pub fn new(now_ms: u64) -> Self {
        Self { requests: Sketch::new(), bytes: Sketch::new(), halved_at_ms: now_ms, span_ms: 0 }
    }

    /// Records one sampled request, which stands for `requests` of them.
    pub fn add(&mut self, name: SampledName, requests: u64, bytes_each: u64, now_ms: u64) {
        self.age(now_ms);
        self.requests.add(name, requests);
        if bytes_each > 0 {
            self.bytes.add(name, requests * bytes_each);
        }
    }

    pub fn requests_per_second(&mut self, hash: u64, now_ms: u64) -> f64 {
        let seconds = self.seconds(now_ms);
        let bucket = &self.requests.buckets[hash as usize % BUCKETS];
        (0..WAYS).find(|&way| bucket.hashes[way] == hash).map_or(0.0, |way| bucket.earned[way] as f64 / seconds)
    }

    /// Ages the weights, and gives the time that they stand for.
    fn seconds(&mut self, now_ms: u64) -> f64 {
        self.age(now_ms);
        (self.span_ms + now_ms.saturating_sub(self.halved_at_ms)).max(1000) as f64 / 1000.0
    }

    fn age(&mut self, now_ms: u64) {
        let periods = now_ms.saturating_sub(self.halved_at_ms) / HALF_LIFE_MS;
        if periods > 0 {
            let times = periods.min(64) as u32;
            self.requests.halve(times);
            self.bytes.halve(times);
            self.span_ms = HALF_LIFE_MS - (HALF_LIFE_MS - self.span_ms).unbounded_shr(times);
            self.halved_at_ms += periods * HALF_LIFE_MS;
        }
    }
}

/// Adds up the loops' views.
#[derive(Default)]
pub struct Ranking(HashMap<u64, HotKey>);

impl Ranking {
    pub fn add(&mut self, view: &mut HotKeys, measure: RankBy, now_ms: u64) {
        let seconds = view.seconds(now_ms);
        let sketch = match measure {
            RankBy::Requests => &view.requests,
            RankBy::Bytes => &view.bytes,
        };
        for (name, weight) in sketch.entries().filter(|&(_, weight)| weight > 0) {
            let hot = self.0.entry(name.hash).or_insert_with(|| HotKey {
                database: name.database,
                key: name.key.to_vec(),
                per_second: 0.0,
            });
            hot.per_second += weight as f64 / seconds;
        }
    }

    pub fn top(self, count: usize) -> Vec<HotKey> {
        let mut keys: Vec<HotKey> = self.0.into_values().collect();
        keys.sort_by(|a, b| (b.per_second.total_cmp(&a.per_second)).then(a.key.cmp(&b.key)));
        keys.truncate(count);
        keys
    }
}
