//! Compression against a plain map, and its promises about memory, time and dictionaries.

use std::collections::HashMap;
use std::sync::Arc;

use fastrand::Rng;

use super::{alone, clock, with_key};
use crate::clock::{Clock, Deadline};
use crate::store::*;

const LIMIT: usize = 8 << 20;

fn store(compress: Compress, when_full: WhenFull) -> Store {
    Store::new(&Options { memory_limit: LIMIT, compress, when_full, seed: 7, ..Options::default() })
}

/// Text of `len` bytes. Each `family` has words of its own, which only a dictionary can know.
fn record(family: u64, key: usize, len: usize) -> Vec<u8> {
    let (mut random, mut bytes) = (Rng::with_seed(key as u64), Vec::new());
    while bytes.len() < len {
        let mut word = Rng::with_seed(family * 1000 + random.u64(..100)).fork();
        bytes.extend(std::iter::repeat_with(|| word.lowercase() as u8).take(24).chain([random.digit(10) as u8]));
    }
    bytes.truncate(len);
    bytes
}

fn noise(key: usize, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    Rng::with_seed(key as u64).fork().fill(&mut bytes);
    bytes
}

struct Harness<'s> {
    worker: Worker<'s>,
    clock: Arc<Clock>,
}

impl<'s> Harness<'s> {
    fn new(store: &'s Store) -> Self {
        let clock = clock();
        Self { worker: Worker::new(store, &clock), clock }
    }

    fn usage(&self) -> Usage {
        self.worker.store().usage(self.worker.now())
    }

    fn set(&mut self, key: usize, value: &[u8]) -> Result<(), NoRoom> {
        let name = key.to_le_bytes();
        let key = self.worker.store().key(0, &name);
        with_key(&mut self.worker, &key, |worker| worker.set(&key, NewItem::new(Kind::String, value)).map(drop))
    }

    /// The value, and whether it is compressed.
    fn get(&mut self, key: usize) -> Option<(Vec<u8>, bool)> {
        let name = key.to_le_bytes();
        let key = self.worker.store().key(0, &name);
        let show = |item: Option<Item>| item.map(|item| (item.value().to_cow().into_owned(), item.is_compressed()));
        Worker::batch(&mut self.worker, |worker| worker.read(&key, false, show))
    }

    /// A tick, with time to spare for all that is due. Returns the steps of compression.
    fn rest(&mut self) -> usize {
        while self.worker.store().shared.compression.state.lock().dictionaries.is_training() {
            std::thread::sleep(std::time::Duration::from_millis(1));
            self.worker.tick();
        }
        self.clock.advance(100);
        self.worker.tick();
        while self.worker.upkeep_step(0, 1) == Upkeep::Busy {}
        std::iter::from_fn(|| self.worker.wants_spare_time().then(|| self.worker.spare_step())).count()
    }

    /// Returns the steps of compression.
    fn fill(&mut self, keys: std::ops::Range<usize>, value: impl Fn(usize) -> Vec<u8>) -> usize {
        let write = |key| {
            self.set(key, &value(key)).unwrap();
            if key % 100 == 0 { self.rest() } else { 0 }
        };
        keys.map(write).sum()
    }
}

#[test]
fn a_full_cache_holds_several_times_as_much_and_then_rests() {
    let store = store(Compress::WhenNearlyFull, WhenFull::Evict);
    let mut harness = Harness::new(&store);
    assert_eq!(harness.fill(0..5000, |key| record(1, key, 1000)), 0, "there is room to spare");
    assert_eq!(harness.usage().compression, CompressionUsage::default());

    harness.fill(5000..25_000, |key| record(1, key, 1000));
    let usage = harness.usage();
    assert_eq!((usage.items(), usage.tally.evicted), (25_000, 0), "{:?}", usage.compression);
    assert!(usage.used_bytes <= LIMIT && usage.compression.saved_bytes() > 2 * LIMIT, "{:?}", usage.compression);
    assert!(usage.item_bytes + usage.index_bytes + usage.compression.overhead_bytes <= usage.used_bytes + (32 << 10));
    (0..25_000).step_by(7).for_each(|key| assert_eq!(harness.get(key).unwrap().0, record(1, key, 1000), "{key}"));
    harness.worker.check();

    (0..5).for_each(|_| _ = harness.rest());
    assert_eq!((0..1000).map(|_| harness.rest()).sum::<usize>(), 0, "an idle store stays idle");

    alone(&mut harness.worker, |worker| worker.flush(0));
    (0..2).for_each(|_| _ = harness.rest());
    let left = harness.usage().compression;
    assert!((left.items, left.plain_bytes, left.dictionaries) == (0, 0, 0) && left.overhead_bytes < 4096, "{left:?}");
}

#[test]
fn little_is_spent_on_values_that_do_not_shrink() {
    let printable = |key| noise(key, 1000).into_iter().map(|byte| byte % 96 + 32).collect();
    let random: fn(usize) -> Vec<u8> = |key| noise(key, 1000);
    for (name, value, most_steps) in [("random", random, 1000), ("printable", printable, 4000)] {
        let store = store(Compress::WhenNearlyFull, WhenFull::Evict);
        let mut harness = Harness::new(&store);
        let steps = harness.fill(0..30_000, value);
        let usage = harness.usage().compression;
        assert!(steps < most_steps && usage.items + usage.dictionaries == 0, "{name}: {steps} steps, {usage:?}");
        (0..200).for_each(|_| _ = harness.rest());
        assert_eq!((0..1000).map(|_| harness.rest()).sum::<usize>(), 0, "{name}: an idle store stays idle");
    }
}

#[test]
fn nothing_is_compressed_if_it_is_off_or_the_store_never_evicts() {
    for (compress, when_full) in [(Compress::Never, WhenFull::Evict), (Compress::WhenNearlyFull, WhenFull::Refuse)] {
        let store = store(compress, when_full);
        let mut harness = Harness::new(&store);
        for key in 0..5000 {
            let _ = harness.set(key, &record(1, key, 2000));
            assert!(key % 100 != 0 || harness.rest() == 0);
        }
        assert_eq!(harness.usage().compression, CompressionUsage::default(), "{compress:?}, {when_full:?}");
    }
}

#[test]
fn a_hot_value_goes_back_to_plain_until_it_cools() {
    let store = store(Compress::Eagerly, WhenFull::Evict);
    let mut harness = Harness::new(&store);
    harness.fill(0..300, |key| record(1, key, 500));
    (0..3).for_each(|_| _ = harness.rest());
    assert!((0..200).all(|_| harness.get(5) == Some((record(1, 5, 500), true))));
    (0..3).for_each(|_| _ = harness.rest());
    assert_eq!([5, 6].map(|key| harness.get(key).unwrap()), [(record(1, 5, 500), false), (record(1, 6, 500), true)]);
    harness.clock.advance(20_000);
    (0..3).for_each(|_| _ = harness.rest());
    assert_eq!(harness.get(5), Some((record(1, 5, 500), true)));
}

#[test]
fn dictionaries_follow_the_values_through_more_changes_than_there_are_places() {
    let store = store(Compress::WhenNearlyFull, WhenFull::Evict);
    let mut harness = Harness::new(&store);
    for family in 1..=6 {
        harness.fill(0..10_000, |key| record(family, key, 1000));
        let usage = harness.usage().compression;
        assert!(usage.plain_bytes > 4 * usage.compressed_bytes, "family {family}: {usage:?}");
        assert!(usage.dictionaries_adopted >= family, "family {family}: {usage:?}");
    }
    harness.worker.check();
}

#[test]
fn a_lower_limit_brings_a_smaller_dictionary() {
    let store = Store::new(&Options { memory_limit: 8 * LIMIT, seed: 7, ..Options::default() });
    let mut harness = Harness::new(&store);
    harness.fill(1..100, |_| vec![0; 600_000]);
    harness.fill(100..6000, |key| record(1, key, 2000));
    let large = harness.usage().compression;
    assert!(large.items > 0 && large.overhead_bytes > LIMIT / 8, "{large:?}");
    assert!(store.set_memory_limit(LIMIT));
    harness.fill(6000..16_000, |key| record(1, key, 2000));
    let small = harness.usage().compression;
    assert!(small.items > 0 && small.overhead_bytes < LIMIT / 8, "{large:?}, {small:?}");
}

#[test]
fn a_capture_reads_plain_values_even_after_a_flush() {
    let store = store(Compress::Eagerly, WhenFull::Evict);
    let mut harness = Harness::new(&store);
    harness.fill(0..301, |key| record(1, key, 500));
    assert!(harness.usage().compression.items > 200);
    let capture = harness.worker.begin_capture(|item, _, out| item.value().append_to(out)).unwrap();
    alone(&mut harness.worker, |worker| worker.flush(0));
    (0..3).for_each(|_| _ = harness.rest());
    let next = || if let Captured::Chunk(chunk) = capture.take() { Some(chunk) } else { None };
    let saved: Vec<u8> = std::iter::from_fn(next).flatten().collect();
    let (mut saved, mut expected): (Vec<_>, Vec<_>) =
        (saved.chunks(500).collect(), (0..301).map(|key| record(1, key, 500)).collect());
    saved.sort_unstable();
    expected.sort_unstable();
    assert!(saved == expected && harness.usage().compression.dictionaries == 0);
}

#[derive(Clone, Debug, PartialEq)]
struct Expected {
    value: Vec<u8>,
    flags: u32,
    deadline: Deadline,
    cas: Option<u64>,
}

#[test]
fn no_edit_or_undoing_can_tell_a_compressed_string_from_a_plain_one() {
    let store = Store::new(&Options { compress: Compress::Eagerly, seed: 7, ..Options::default() });
    let (mut harness, mut random) = (Harness::new(&store), Rng::with_seed(1));
    let (mut model, mut met) = (HashMap::<Vec<u8>, Expected>::new(), [0; 3]);
    for step in 0..6000 {
        let names = [(); 2].map(|()| random.usize(..40)).map(|key| format!("{key:0len$}", len = [3, 300][key % 5 / 4]));
        let keys = names.each_ref().map(|name| store.key(0, name.as_bytes()));
        let [key, target] = &keys;
        let most = [200, 200, 3000, 3000, 8000, 70_000][random.usize(..6)];
        let len = random.usize(1..most);
        let (bytes, flags, choice) = (record(step as u64 / 500, step, len), random.u32(..3), random.u8(..9));
        let (deadline, is_undone) = (harness.worker.now().after_ms(random.i64(1 << 30..1 << 31)), random.u8(..4) == 0);
        let command = |worker: &mut Worker| {
            let mut after = worker.item(key).map(|item| {
                let (value, part) = (item.value(), item.value().len() / 3..item.value().len() / 2);
                assert_eq!(value.chunks(part.clone()).collect::<Vec<_>>().concat(), value.to_cow()[part]);
                value.read_in_parts(|parts| {
                    assert!(parts.equals(&value.to_cow()) && (parts.as_slice().is_some() || !item.is_compressed()));
                });
                assert_eq!((item.stored_bytes(), &*item.key()), (value.len(), key.bytes));
                met[usize::from(item.is_compressed()) * (1 + usize::from(item.extent().is_some()))] += 1;
                Expected {
                    value: value.to_cow().into(),
                    flags: item.flags(),
                    deadline: item.deadline(),
                    cas: item.cas(),
                }
            });
            assert!(after.as_ref() == model.get(key.bytes), "step {step}");
            let mut moved = None;
            match (choice, worker.entry(key), &mut after) {
                (0, Some(mut entry), Some(expected)) => {
                    entry.set_deadline(deadline);
                    entry.set_flags(flags);
                    (expected.deadline, expected.flags) = (deadline, flags);
                }
                (1, Some(mut entry), Some(expected)) => expected.cas = Some(entry.cas()),
                (2, Some(mut entry), Some(expected)) => {
                    entry.append(&bytes).unwrap();
                    (expected.value, expected.cas) = ([&expected.value[..], &bytes].concat(), None);
                }
                (3, Some(mut entry), Some(expected)) => {
                    entry.set_value(&bytes).unwrap();
                    (expected.value, expected.cas) = (bytes.clone(), None);
                }
                (4, Some(mut entry), Some(expected)) => {
                    let at = expected.value.len() / 2;
                    entry.reserve_overwrite(1, 1).unwrap();
                    entry.write_at(at, b"!");
                    (expected.value[at], expected.cas) = (b'!', None);
                }
                (5, Some(_), Some(expected)) if names[0] != names[1] => {
                    worker.transfer(key, target, flags > 0).unwrap();
                    moved = Some(Expected { cas: None, ..expected.clone() });
                    after.take_if(|_| flags == 0);
                }
                (6, Some(entry), _) => {
                    entry.remove();
                    after = None;
                }
                _ => {
                    worker.set(key, NewItem { flags, ..NewItem::new(Kind::String, &bytes) }).unwrap();
                    after = Some(Expected { value: bytes.clone(), flags, deadline: Deadline::NEVER, cas: None });
                }
            }
            if is_undone {
                worker.abort();
            }
            (after, moved)
        };
        let scope = if is_undone || step % 3 == 0 { Scope::keys(&keys).undoable() } else { Scope::keys(&keys) };
        let (after, moved) = Worker::atomically(&mut harness.worker, scope, command).unwrap();
        if !is_undone {
            model.remove(key.bytes);
            model.extend(
                [(key, after), (target, moved)].into_iter().filter_map(|(key, now)| Some((key.bytes.into(), now?))),
            );
        }
        if step % 20 == 0 {
            let watch = harness.worker.watch(key);
            harness.rest();
            assert!(with_key(&mut harness.worker, key, |worker| worker.is_unchanged(&watch)), "step {step}");
            harness.worker.unwatch([watch]);
            harness.worker.check();
        }
    }
    let usage = harness.usage().compression;
    assert!(met.iter().all(|&count| count > 50) && usage.dictionaries_adopted > 10, "{met:?}, {usage:?}");
}
