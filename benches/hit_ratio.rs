//! The store's misses under set-on-miss, beside plain LRU and plain S3-FIFO that hold as many items.
//!
//! `cargo bench --bench hit_ratio -- [TRACE...]`. A trace is an uncompressed series of 32-bit keys.
//! Everything is seeded, so a change in a figure is a change in the policy.

use std::collections::VecDeque;

use hashbrown::HashMap;
use ostia::clock::{Clock, Now};
use ostia::store::{Kind, NewItem, Options, Store, Worker};

const ZIPF_KEYS: usize = 1_000_000;
const ZIPF_WARM_UP: usize = 3_000_000;
const ZIPF_COUNTED: usize = 1_000_000;

struct Workload<'a> {
    keys: &'a [u32],
    /// How many of the first requests are not counted.
    warm_up: usize,
    value_bytes: usize,
    mebibytes: usize,
}

impl Workload<'_> {
    fn miss_percent(&self, mut hits: impl FnMut(u32) -> bool) -> f64 {
        let (warm_up, counted) = self.keys.split_at(self.warm_up);
        warm_up.iter().for_each(|&key| _ = hits(key));
        100.0 * counted.iter().filter(|&&key| !hits(key)).count() as f64 / counted.len() as f64
    }

    /// The misses, and the items held at the end.
    fn store(&self) -> (f64, usize) {
        let store = Store::new(&Options { memory_limit: self.mebibytes << 20, seed: 1, ..Options::default() });
        let mut worker = Worker::new(&store, &Clock::manual(Now::at(1)).into());
        let (mut name, value) = ([b'k'; 20], vec![b'v'; self.value_bytes]);
        let misses = self.miss_percent(|number| {
            name[16..].copy_from_slice(&number.to_le_bytes());
            let key = store.key(0, &name);
            let hit = worker.read(&key, false, |item| item.is_some());
            if !hit {
                let put = |worker: &mut Worker| worker.put(&key, NewItem::new(Kind::String, &value)).is_ok();
                assert_eq!(Worker::with_key(&mut worker, &key, put), Ok(true), "the store evicts");
            }
            hit
        });
        (misses, store.usage(worker.now()).items())
    }

    fn lru(&self, capacity: usize) -> f64 {
        let (mut last_use, mut time, mut oldest) = (HashMap::new(), 0, 0);
        self.miss_percent(|key| {
            let hit = last_use.insert(key, time).is_some();
            time += 1;
            // The requests themselves are the recency list, once those that were repeated later are skipped.
            while last_use.len() > capacity {
                if last_use.get(&self.keys[oldest]) == Some(&oldest) {
                    last_use.remove(&self.keys[oldest]);
                }
                oldest += 1;
            }
            hit
        })
    }

    /// A tenth of the items on probation, promotion after one hit, and as many ghosts as main items.
    fn s3_fifo(&self, capacity: usize) -> f64 {
        let (mut small, mut main) = (VecDeque::new(), VecDeque::new());
        let (mut uses, mut ghosts, mut ghosts_made) = (HashMap::<u32, u8>::new(), HashMap::new(), 0);
        self.miss_percent(|key| {
            if let Some(count) = uses.get_mut(&key) {
                *count = (*count + 1).min(3);
                return true;
            }
            while uses.len() >= capacity {
                let from_small = small.len() > capacity / 10;
                let old = if from_small { small.pop_front() } else { main.pop_front() }.expect("the cache is full");
                let count = uses.remove(&old).expect("it was queued");
                if count > 0 {
                    uses.insert(old, if from_small { 0 } else { count - 1 });
                    main.push_back(old);
                } else if from_small {
                    ghosts_made += 1;
                    ghosts.insert(old, ghosts_made);
                }
            }
            let returns = ghosts.remove(&key).is_some_and(|made| ghosts_made - made < capacity * 9 / 10);
            if returns { &mut main } else { &mut small }.push_back(key);
            uses.insert(key, 0);
            false
        })
    }

    fn report(&self, name: &str) {
        let (misses, items) = self.store();
        let (lru, s3_fifo) = (self.lru(items), self.s3_fifo(items));
        println!("{name:<20} {:>4} {items:>8} {misses:>7.2}% {lru:>7.2}% {s3_fifo:>7.2}%", self.mebibytes);
    }
}

fn zipf(exponent: f64) -> Vec<u32> {
    let mut total = 0.0;
    let add_rank = |rank| {
        total += (rank as f64).powf(-exponent);
        total
    };
    let bounds: Vec<f64> = (1..=ZIPF_KEYS).map(add_rank).collect();
    let mut random = fastrand::Rng::with_seed(1);
    let draw = |_| {
        let point = random.f64() * total;
        bounds.partition_point(|&bound| bound < point) as u32
    };
    (0..ZIPF_WARM_UP + ZIPF_COUNTED).map(draw).collect()
}

fn main() {
    println!("{:<20} {:>4} {:>8} {:>8} {:>8} {:>8}", "misses on", "MiB", "items", "ostia", "LRU", "S3-FIFO");
    for (exponent, sizes) in [(1.0, &[24, 8][..]), (0.8, &[24]), (1.2, &[8])] {
        let keys = &zipf(exponent);
        for &mebibytes in sizes {
            Workload { keys, warm_up: ZIPF_WARM_UP, value_bytes: 32, mebibytes }.report(&format!("Zipf({exponent})"));
        }
    }
    // Cargo passes `--bench`.
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let bytes = std::fs::read(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"));
        let (words, rest) = bytes.as_chunks::<4>();
        assert!(!words.is_empty() && rest.is_empty(), "{path:?} is not a series of 32-bit keys");
        assert!(!bytes.starts_with(b"\xfd7zXZ\0"), "{path:?} is compressed; unpack it with xz first");
        let keys: &Vec<u32> = &words.iter().copied().map(u32::from_be_bytes).collect();
        for mebibytes in [32, 8] {
            let name = path.rsplit('/').next().unwrap_or_default();
            Workload { keys, warm_up: 0, value_bytes: 2048, mebibytes }.report(name);
        }
    }
}
