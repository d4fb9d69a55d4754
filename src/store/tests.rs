//! The store against a plain map, on a fake clock, and its promises about memory.

use std::collections::{HashMap, HashSet};

use super::*;
use crate::clock::{Deadline, Now};

const START_MS: u64 = 1_000_000;

fn store(mebibytes: usize, loops: usize, when_full: WhenFull) -> Store {
    Store::new(&Options { memory_limit: mebibytes << 20, item_limit: 1 << 19, when_full, loops, seed: 7 })
}

fn name(number: usize) -> Vec<u8> {
    format!("key:{number:016}").into_bytes()
}

fn set(access: &mut Access, db: u8, name: &[u8], value: &[u8], deadline: Deadline) -> Result<(), NoRoom> {
    let key = access.store().key(db, name);
    let new = NewItem { deadline, ..NewItem::new(Kind::String, value) };
    let result = access.shard_for_write(&key, name.len() + value.len()).put(&key, new).map(drop);
    access.settle();
    result
}

fn has(access: &mut Access, db: u8, name: &[u8]) -> bool {
    let key = access.store().key(db, name);
    access.shard(&key).get(&key).is_some()
}

fn fill(access: &mut Access, numbers: std::ops::Range<usize>, value_len: usize) {
    let value = vec![b'v'; value_len];
    numbers.for_each(|number| set(access, 0, &name(number), &value, Deadline::NEVER).unwrap());
}

fn count_present(access: &mut Access, numbers: std::ops::Range<usize>) -> usize {
    numbers.filter(|&number| has(access, 0, &name(number))).count()
}

fn finish_upkeep(access: &mut Access) {
    while access.upkeep_step(0, 1) {}
}

#[derive(Clone, Debug, PartialEq)]
struct Expected {
    value: Vec<u8>,
    flags: u32,
    deadline: Deadline,
    cas: Option<u64>,
}

/// Runs random operations. If the store may evict, a key may be missing, but what is there must be right.
fn run_model(seed: u64, store: &Store, may_evict: bool) -> Tally {
    let mut random = fastrand::Rng::with_seed(seed);
    let mut access = Access::new(store, Now::at(START_MS));
    let mut model: HashMap<(u8, Vec<u8>), Expected> = HashMap::new();
    let mut hints = HashMap::new();
    let mut issued = HashSet::new();
    for step in 0..120_000 {
        let now = access.now();
        let number = random.usize(..12_000);
        let name = if number.is_multiple_of(97) { name(number).repeat(13 + number % 300) } else { name(number) };
        // Half of the keys carry the hint of the step before, or of their own last use, right or wrong by now.
        let mut keys = [store.key(u8::from(random.u8(..8) == 0), &name)];
        let old_hint = hints.get(&if random.bool() { number } else { usize::MAX }).copied();
        access.prefetch(&mut keys);
        hints.extend([(number, keys[0].hint), (usize::MAX, keys[0].hint)]);
        let key = Key { hint: old_hint.filter(|_| random.bool()).unwrap_or(keys[0].hint), ..keys[0] };
        let id = (key.db, name.clone());
        // The usual size changes with time, so that memory has to move between classes.
        let most = if random.u8(..40) == 0 { 30_000 } else { [30, 900, 120, 4500][step / 15_000 % 4] };
        let (len, first) = (random.usize(..most), random.u8(..));
        let bytes: Vec<u8> = (0..len).map(|at| first.wrapping_add((at % 251) as u8)).collect();
        let deadline = if random.bool() { Deadline::NEVER } else { now.after_ms(random.i64(1..4000)) };

        let shard = access.shard_for_write(&key, name.len() + len);
        let actual = shard.entry(&key).map(Entry::into_item).map(|item| {
            assert_eq!(*item.key(), *name);
            let value = item.value().to_cow().into_owned();
            Expected { value, flags: item.flags(), deadline: item.deadline(), cas: item.cas() }
        });
        if model.get(&id).is_some_and(|expected| now.has_reached(expected.deadline)) || may_evict && actual.is_none() {
            model.remove(&id);
        }
        assert!(actual.as_ref() == model.get(&id), "seed {seed}, step {step}");

        match (random.u8(..12), shard.entry(&key), model.get_mut(&id)) {
            (0, Some(entry), _) => {
                entry.remove();
                model.remove(&id);
            }
            (1, Some(mut entry), Some(expected)) => {
                entry.set_deadline(deadline);
                expected.deadline = deadline;
            }
            (2, Some(mut entry), Some(expected)) => {
                let cas = entry.cas();
                assert_eq!(issued.insert(cas), expected.cas.replace(cas).is_none(), "a CAS value is issued once");
            }
            (3, Some(mut entry), Some(expected)) => {
                if len > 0 && entry.append(&bytes).is_ok() {
                    expected.value.extend(&bytes);
                    expected.cas = None;
                }
            }
            (4, Some(mut entry), Some(expected)) => {
                if entry.set_value(&bytes).is_ok() {
                    (expected.value, expected.cas) = (bytes, None);
                }
            }
            (5, Some(mut entry), Some(expected)) => {
                if entry.grow_to(2 * len).is_ok() {
                    entry.write_at(len, &bytes);
                    expected.value.resize(expected.value.len().max(2 * len), 0);
                    expected.value[len..2 * len].copy_from_slice(&bytes);
                    expected.cas = None;
                }
            }
            (6, Some(entry), Some(expected)) => {
                let (copy, expected) = (entry.item().detach(), Expected { cas: None, ..expected.clone() });
                let target = Key { db: 1 - key.db, ..key };
                if shard.attach(&target, &copy).is_ok() {
                    model.insert((target.db, name.clone()), expected);
                }
            }
            (7 | 8, Some(mut entry), _) => entry.hit(),
            _ => {
                let flags = random.u32(..3);
                if shard.put(&key, NewItem { kind: Kind::String, value: &bytes, flags, deadline }).is_ok() {
                    model.insert(id, Expected { value: bytes, flags, deadline, cas: None });
                }
            }
        }
        access.settle();
        if step % 16 == 0 {
            access.set_now(Now::at(now.ms + 1));
            access.upkeep_step(0, 1);
        }
        if random.u16(..20_000) == 0 {
            access.flush(key.db);
            model.retain(|(db, _), _| *db != key.db);
        }
        if step % 4000 == 0 {
            access.check();
        }
    }
    let usage = access.usage();
    assert!(usage.peak_bytes <= usage.limit_bytes + (1 << 20), "seed {seed}: peak {}", usage.peak_bytes);
    usage.tally
}

#[test]
fn a_roomy_store_loses_nothing() {
    let tally = run_model(1, &store(256, 2, WhenFull::Evict), false);
    assert!(tally.evicted == 0 && tally.expired > 1000, "{tally:?}");
}

#[test]
fn an_evicting_store_gives_only_right_answers_and_refuses_nothing() {
    for (seed, loops) in [(2, 1), (3, 2)] {
        let tally = run_model(seed, &store(4, loops, WhenFull::Evict), true);
        assert!(tally.evicted > 1000 && tally.refused == 0, "{tally:?}");
    }
}

#[test]
fn a_refusing_store_loses_nothing() {
    let tally = run_model(4, &store(4, 2, WhenFull::Refuse), false);
    assert!(tally.evicted == 0 && tally.refused > 1000, "{tally:?}");
}

#[test]
fn memory_moves_between_value_sizes_and_keeps_the_newest() {
    for loops in [1, 2] {
        let store = store(32, loops, WhenFull::Evict);
        let mut access = Access::new(&store, Now::at(START_MS));
        let mut next = 0;
        for value_len in [100, 4096, 700, 200_000] {
            let count = (64 << 20) / (value_len + 30);
            for start in (next..next + count).step_by(500) {
                fill(&mut access, start..(start + 500).min(next + count), value_len);
                access.upkeep_step(0, 1);
            }
            next += count;
            let mut present = |number: &usize| {
                let name = name(*number);
                let key = store.key(0, &name);
                access.shard(&key).entry(&key).is_some()
            };
            let kept = (next - count / 4..next).filter(&mut present).count();
            assert!(kept * 100 >= count / 4 * 95, "{loops} loops, {value_len} B: {kept} of {}", count / 4);
        }
        access.check();
        assert!(access.usage().peak_bytes <= 33 << 20);
    }
}

#[test]
fn a_value_of_the_largest_size_displaces_little_more_than_itself() {
    let store = store(32, 2, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    fill(&mut access, 0..100_000, 500);
    let before = access.usage().items();
    set(&mut access, 0, b"large", &vec![1; store.value_limit()], Deadline::NEVER).unwrap();
    fill(&mut access, 100_000..101_000, 500);
    assert!(has(&mut access, 0, b"large"));
    assert!(access.usage().items() * 100 > before * 70 && access.usage().peak_bytes <= 33 << 20);
}

#[test]
fn a_small_write_evicts_few_large_items_ahead() {
    let store = store(8, 1, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    // Small and large items alternate, and those that are used keep each page from emptying.
    for number in 0..4400 {
        fill(&mut access, number..number + 1, if number % 2 == 0 { 1 } else { 3900 });
        if number % 6 == 1 {
            has(&mut access, 0, &name(number));
        }
    }
    for number in 4400..4900 {
        let before = access.usage().items();
        fill(&mut access, number..number + 1, 1);
        let evicted = before + 1 - access.usage().items();
        assert!(evicted <= 6, "write {number} evicted {evicted}");
    }
}

#[test]
fn a_scan_of_cold_keys_spares_the_hot_ones() {
    let store = store(8, 1, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    fill(&mut access, 0..20_000, 100);
    assert_eq!(count_present(&mut access, 0..20_000) + count_present(&mut access, 0..20_000), 40_000);
    fill(&mut access, 20_000..400_000, 100);
    assert!(count_present(&mut access, 0..20_000) > 19_800);
}

#[test]
fn expired_items_go_unread_and_before_live_ones() {
    let store = store(8, 2, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    for number in 0..40_000 {
        let deadline = if number % 2 == 0 { Deadline(START_MS + 5) } else { Deadline::NEVER };
        set(&mut access, 0, &name(number), &[0; 100], deadline).unwrap();
    }
    access.set_now(Now::at(START_MS + 5));
    fill(&mut access, 40_000..70_000, 100);
    finish_upkeep(&mut access);
    let usage = access.usage();
    assert_eq!((usage.items(), usage.tally.expired_unfetched, usage.tally.evicted), (50_000, 20_000, 0));
}

#[test]
fn a_full_refusing_store_still_issues_cas_values_and_takes_deadlines() {
    let store = store(2, 1, WhenFull::Refuse);
    let mut access = Access::new(&store, Now::at(START_MS));
    let stored =
        (0..).take_while(|&number| set(&mut access, 0, &name(number), &[0; 32], Deadline::NEVER).is_ok()).count();
    for number in 0..stored {
        let name = name(number);
        let key = store.key(0, &name);
        let mut entry = access.shard(&key).entry(&key).expect("nothing is evicted");
        entry.cas();
        entry.set_deadline(Deadline(START_MS + 1));
    }
    assert!(stored > 20_000 && access.usage().peak_bytes <= 2 << 20);
    access.set_now(Now::at(START_MS + 1));
    assert_eq!(set(&mut access, 0, b"after", &[0; 2000], Deadline::NEVER), Ok(()));
}

#[test]
fn a_scan_meets_each_lasting_key_once_while_the_index_grows_and_shrinks() {
    let store = store(64, 2, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    fill(&mut access, 0..3000, 1);
    let (mut seen, mut cursor) = (HashMap::new(), 0);
    for step in 0.. {
        if step % 2 == 0 && step < 12 {
            fill(&mut access, 3000..80_000, 1);
        } else {
            for name in (3000..80_000).map(name) {
                let key = store.key(0, &name);
                access.shard(&key).remove(&key);
            }
            finish_upkeep(&mut access);
        }
        cursor = access.scan(0, cursor, |item| *seen.entry(item.key().into_owned()).or_insert(0) += 1);
        if cursor == 0 {
            break;
        }
    }
    assert!((0..3000).all(|number| seen.get(&name(number)) == Some(&1)));
    assert_eq!(access.usage().index_bytes, store.shard_count() * pool::PAGE_COST);
}

#[test]
fn a_flush_spares_other_databases_and_gives_its_memory_back() {
    let store = store(64, 2, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    fill(&mut access, 0..100_000, 100);
    (0..100).for_each(|number| set(&mut access, 1, &name(number), b"v", Deadline::NEVER).unwrap());
    access.flush_at(Deadline(START_MS + 10));
    assert!(has(&mut access, 0, &name(0)));
    access.set_now(Now::at(START_MS + 10));
    assert_eq!((access.key_count(0), access.key_count(1)), (0, 100));
    finish_upkeep(&mut access);
    access.check();
    assert!(access.usage().used_bytes < 1 << 20);
}

#[test]
fn a_lowered_limit_is_reached_in_steps() {
    let store = store(32, 2, WhenFull::Evict);
    let mut access = Access::new(&store, Now::at(START_MS));
    fill(&mut access, 0..60_000, 400);
    store.set_memory_limit(8 << 20);
    access.upkeep_step(0, 1);
    assert!(access.usage().used_bytes > 20 << 20);
    finish_upkeep(&mut access);
    access.check();
    assert!((7 << 20..=(8 << 20) + (1 << 18)).contains(&access.usage().used_bytes));
}

#[test]
fn a_watch_sees_every_change_and_nothing_else() {
    type Step = fn(&mut Access, &Key);
    let cases: [(&str, bool, Step, bool); 8] = [
        ("read", true, |access, key| assert!(access.shard(key).entry(key).unwrap().cas() > 0), true),
        ("flush of a missing key", false, |access, _| access.flush(0), true),
        ("flush", true, |access, _| access.flush(0), false),
        ("overwrite", true, |access, key| set(access, 0, key.bytes, b"v", Deadline::NEVER).unwrap(), false),
        ("append", true, |access, key| access.shard(key).entry(key).unwrap().append(b"x").unwrap(), false),
        (
            "new deadline",
            true,
            |access, key| access.shard(key).entry(key).unwrap().set_deadline(Deadline::NEVER),
            false,
        ),
        ("expiry", true, |access, _| access.set_now(Now::at(START_MS + 9)), false),
        (
            "came and went",
            false,
            |access, key| {
                set(access, 0, key.bytes, b"v", Deadline::NEVER).unwrap();
                access.shard(key).remove(key);
            },
            false,
        ),
    ];
    for (case, exists, step, unchanged) in cases {
        let store = store(2, 1, WhenFull::Evict);
        let (mut access, key) = (Access::new(&store, Now::at(START_MS)), store.key(0, b"k"));
        if exists {
            set(&mut access, 0, key.bytes, b"v", Deadline(START_MS + 9)).unwrap();
        }
        let watch = access.shard(&key).watch(&key);
        step(&mut access, &key);
        assert_eq!(access.shard(&key).unwatch(watch), unchanged, "{case}");
    }
}

#[test]
fn no_single_write_pays_for_all_the_ghosts() {
    let store = Store::new(&Options { memory_limit: 16 << 20, seed: 1, ..Options::default() });
    let mut access = Access::new(&store, Now::at(1));
    let mut most_evicted = 0;
    for number in 0..900_000_u32 {
        let name = number.to_le_bytes();
        let key = store.key(0, &name);
        let before = access.shard(&key).policy.items();
        access.shard_for_write(&key, 8).put(&key, NewItem::new(Kind::String, b"1234")).unwrap();
        access.settle();
        most_evicted = most_evicted.max(before.saturating_sub(access.shard(&key).policy.items()));
    }
    assert!((1..10_000).contains(&most_evicted), "{most_evicted}");
}
