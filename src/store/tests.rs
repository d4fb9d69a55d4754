//! The store against a plain map, on a fake clock, and its promises about memory.

mod compression;
mod eviction;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;

use super::*;
use crate::clock::{Clock, Deadline, Now};

const START_MS: u64 = 1_000_000;

fn store(mebibytes: usize, loops: usize, when_full: WhenFull) -> Store {
    Store::new(&Options {
        memory_limit: mebibytes << 20,
        item_limit: 1 << 19,
        when_full,
        loops,
        seed: 7,
        ..Options::default()
    })
}

fn name(number: usize) -> Vec<u8> {
    format!("key:{number:016}").into_bytes()
}

pub fn clock() -> Arc<Clock> {
    Clock::manual(Now::at(START_MS)).into()
}

/// Runs a command in a scope as a loop does, making room for it if that takes steps.
fn run<'s, R>(worker: &mut Worker<'s>, scope: Scope, mut work: impl FnMut(&mut Worker<'s>) -> R) -> Result<R, Halt> {
    loop {
        match Worker::atomically(worker, scope, &mut work) {
            Err(Halt::Postponed) => {
                while worker.is_making_room() {
                    worker.upkeep_step(0, 1);
                }
            }
            outcome => return outcome,
        }
    }
}

pub fn with_key<'s, R>(worker: &mut Worker<'s>, key: &Key, work: impl FnMut(&mut Worker<'s>) -> R) -> R {
    run(worker, Scope::keys(&[*key]), work).unwrap()
}

pub fn alone<'s, R>(worker: &mut Worker<'s>, work: impl FnMut(&mut Worker<'s>) -> R) -> R {
    run(worker, Scope::everything(), work).unwrap()
}

fn usage(worker: &Worker) -> Usage {
    worker.store().usage(worker.now())
}

fn set(worker: &mut Worker, db: u8, name: &[u8], value: &[u8], deadline: Deadline) -> Result<(), NoRoom> {
    let (key, new) = (worker.store().key(db, name), NewItem { deadline, ..NewItem::new(Kind::String, value) });
    with_key(worker, &key, |worker| worker.put(&key, new).map(drop))
}

fn has(worker: &mut Worker, db: u8, name: &[u8]) -> bool {
    worker.read(&worker.store().key(db, name), false, |item| item.is_some())
}

fn edit(worker: &mut Worker, key: &Key, mut change: impl FnMut(Entry)) {
    with_key(worker, key, |worker| change(worker.entry(key).unwrap()));
}

fn fill(worker: &mut Worker, numbers: std::ops::Range<usize>, value_len: usize) {
    let value = vec![b'v'; value_len];
    numbers.for_each(|number| set(worker, 0, &name(number), &value, Deadline::NEVER).unwrap());
}

fn count_present(worker: &mut Worker, numbers: std::ops::Range<usize>) -> usize {
    numbers.filter(|&number| has(worker, 0, &name(number))).count()
}

fn finish_upkeep(worker: &mut Worker) {
    worker.tick();
    while worker.upkeep_step(0, 1) == Upkeep::Busy {}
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
    let clock = clock();
    let mut worker = Worker::new(store, &clock);
    let mut model: HashMap<(u8, Vec<u8>), Expected> = HashMap::new();
    let mut issued = HashSet::new();
    for step in 0..120_000 {
        let now = worker.now();
        let number = random.usize(..12_000);
        let name = if number.is_multiple_of(97) { name(number).repeat(13 + number % 300) } else { name(number) };
        let key = store.key(u8::from(random.u8(..8) == 0), &name);
        worker.prefetch(&[key]);
        let id = (key.db(), name.clone());
        // The usual size changes with time, so that memory has to move between classes.
        let most = if random.u8(..40) == 0 { 30_000 } else { [30, 900, 120, 4500][step / 15_000 % 4] };
        let (len, first) = (random.usize(..most), random.u8(..));
        let bytes: Vec<u8> = (0..len).map(|at| first.wrapping_add((at % 251) as u8)).collect();
        let deadline = if random.bool() { Deadline::NEVER } else { now.after_ms(random.i64(1..4000)) };

        let (choice, flags, target) = (random.u8(..12), random.u32(..3), key.in_db(1 - key.db()));
        let is_undone = random.u8(..10) == 0;
        let command = |worker: &mut Worker| {
            let actual = worker.item(&key).map(|item| {
                assert_eq!(*item.key(), *name);
                let value = item.value().to_cow().into_owned();
                Expected { value, flags: item.flags(), deadline: item.deadline(), cas: item.cas() }
            });
            let expected = model.get(&id).filter(|expected| !now.has_reached(expected.deadline));
            assert!(actual.as_ref() == expected || may_evict && actual.is_none(), "seed {seed}, step {step}");
            let (mut after, mut moved) = (actual.clone(), None);
            match (choice, worker.entry(&key), &mut after) {
                (0, Some(entry), _) => {
                    entry.remove();
                    after = None;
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
                        (expected.value, expected.cas) = (bytes.clone(), None);
                    }
                }
                (5, Some(mut entry), Some(expected)) => {
                    if len > 0 && entry.grow_to(2 * len).is_ok() {
                        entry.write_at(len, &bytes);
                        expected.value.resize(expected.value.len().max(2 * len), 0);
                        expected.value[len..2 * len].copy_from_slice(&bytes);
                        expected.cas = None;
                    }
                }
                (6, Some(_), Some(expected)) => {
                    if worker.transfer(&key, &target, flags > 0).is_ok() {
                        moved = Some(Expected { cas: None, ..expected.clone() });
                        after.take_if(|_| flags == 0);
                    }
                }
                (7 | 8, Some(mut entry), _) => entry.hit(),
                _ => {
                    if worker.put(&key, NewItem { flags, deadline, ..NewItem::new(Kind::String, &bytes) }).is_ok() {
                        after = Some(Expected { value: bytes.clone(), flags, deadline, cas: None });
                    }
                }
            }
            if is_undone && !worker.has_setback() {
                worker.abort();
            }
            (after, moved)
        };
        let keys = [key, target];
        let scope = if is_undone || step % 7 == 0 { Scope::keys(&keys).undoable() } else { Scope::keys(&keys) };
        if let Some((after, moved)) = run(&mut worker, scope, command).ok().filter(|_| !is_undone) {
            model.remove(&id);
            model.extend(
                after
                    .map(|after| (id, after))
                    .into_iter()
                    .chain(moved.map(|moved| ((target.db(), name.clone()), moved))),
            );
        }
        if step % 16 == 0 {
            clock.advance(1);
            worker.upkeep_step(0, 1);
        }
        if random.u16(..20_000) == 0 {
            alone(&mut worker, |worker| worker.flush(key.db()));
            model.retain(|(db, _), _| *db != key.db());
        }
        if step % 4000 == 0 {
            worker.check();
        }
    }
    let usage = usage(&worker);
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
        let mut worker = Worker::new(&store, &clock());
        let mut next = 0;
        for value_len in [100, 4096, 700, 200_000] {
            let count = (64 << 20) / (value_len + 30);
            for start in (next..next + count).step_by(500) {
                fill(&mut worker, start..(start + 500).min(next + count), value_len);
                worker.upkeep_step(0, 1);
            }
            next += count;
            let mut present = |number: &usize| {
                let name = name(*number);
                let key = store.key(0, &name);
                with_key(&mut worker, &key, |worker| worker.entry(&key).is_some())
            };
            let kept = (next - count / 4..next).filter(&mut present).count();
            assert!(kept * 100 >= count / 4 * 95, "{loops} loops, {value_len} B: {kept} of {}", count / 4);
        }
        worker.check();
        assert!(usage(&worker).peak_bytes <= 33 << 20);
    }
}

#[test]
fn a_value_of_the_largest_size_displaces_little_more_than_itself() {
    let store = store(32, 2, WhenFull::Evict);
    let mut worker = Worker::new(&store, &clock());
    fill(&mut worker, 0..100_000, 500);
    let before = usage(&worker).items();
    set(&mut worker, 0, b"large", &vec![1; store.value_limit()], Deadline::NEVER).unwrap();
    fill(&mut worker, 100_000..101_000, 500);
    assert!(has(&mut worker, 0, b"large"));
    assert!(usage(&worker).items() * 100 > before * 70 && usage(&worker).peak_bytes <= 33 << 20);
}

#[test]
fn a_small_write_evicts_few_large_items_ahead() {
    let store = store(8, 1, WhenFull::Evict);
    let mut worker = Worker::new(&store, &clock());
    // Small and large items alternate, and those that are used keep each page from emptying.
    for number in 0..4400 {
        fill(&mut worker, number..number + 1, if number % 2 == 0 { 1 } else { 3900 });
        if number % 6 == 1 {
            has(&mut worker, 0, &name(number));
        }
    }
    for number in 4400..4900 {
        let before = usage(&worker).items();
        fill(&mut worker, number..number + 1, 1);
        let evicted = before + 1 - usage(&worker).items();
        assert!(evicted <= 6, "write {number} evicted {evicted}");
    }
}

#[test]
fn a_scan_of_cold_keys_spares_the_hot_ones() {
    let store = store(8, 1, WhenFull::Evict);
    let mut worker = Worker::new(&store, &clock());
    fill(&mut worker, 0..20_000, 100);
    assert_eq!(count_present(&mut worker, 0..20_000) + count_present(&mut worker, 0..20_000), 40_000);
    fill(&mut worker, 20_000..400_000, 100);
    assert!(count_present(&mut worker, 0..20_000) > 19_800);
}

#[test]
fn expired_items_go_unread_and_before_live_ones() {
    let store = store(8, 2, WhenFull::Evict);
    let clock = clock();
    let mut worker = Worker::new(&store, &clock);
    for number in 0..40_000 {
        let deadline = if number % 2 == 0 { Deadline(START_MS + 5) } else { Deadline::NEVER };
        set(&mut worker, 0, &name(number), &[0; 100], deadline).unwrap();
    }
    clock.advance(5);
    fill(&mut worker, 40_000..70_000, 100);
    finish_upkeep(&mut worker);
    let usage = usage(&worker);
    assert_eq!((usage.items(), usage.tally.expired_unfetched, usage.tally.evicted), (50_000, 20_000, 0));
}

#[test]
fn a_full_refusing_store_still_issues_cas_values_and_takes_deadlines() {
    let store = store(2, 1, WhenFull::Refuse);
    let clock = clock();
    let mut worker = Worker::new(&store, &clock);
    let stored =
        (0..).take_while(|&number| set(&mut worker, 0, &name(number), &[0; 32], Deadline::NEVER).is_ok()).count();
    for number in 0..stored {
        let name = name(number);
        let key = store.key(0, &name);
        edit(&mut worker, &key, |mut entry| {
            entry.cas();
            entry.set_deadline(Deadline(START_MS + 1));
        });
    }
    assert!(stored > 20_000 && usage(&worker).peak_bytes <= 2 << 20);
    clock.advance(1);
    assert_eq!(set(&mut worker, 0, b"after", &[0; 2000], Deadline::NEVER), Ok(()));
}

#[test]
fn a_scan_meets_each_lasting_key_once_while_the_index_grows_and_shrinks() {
    let store = store(64, 1, WhenFull::Evict);
    let mut worker = Worker::new(&store, &clock());
    fill(&mut worker, 0..3000, 1);
    let (mut seen, mut cursor) = (HashMap::new(), 0);
    for step in 0.. {
        if step % 40 == 0 && step < 240 {
            fill(&mut worker, 3000..300_000, 1);
        } else if step % 40 == 20 && step < 240 {
            for name in (3000..300_000).map(name) {
                let key = store.key(0, &name);
                with_key(&mut worker, &key, |worker| worker.remove(&key));
            }
            finish_upkeep(&mut worker);
        }
        cursor = worker
            .scan(0, cursor, [3, 50, 5000][step % 3], |item| *seen.entry(item.key().into_owned()).or_insert(0) += 1)
            .unwrap();
        if cursor == 0 {
            break;
        }
    }
    assert!((0..3000).all(|number| seen.get(&name(number)) == Some(&1)));
    assert!(usage(&worker).index_bytes < 300_000, "the tables have shrunk again");
}

#[test]
fn a_flush_spares_other_databases_and_gives_its_memory_back() {
    let store = store(64, 2, WhenFull::Evict);
    let clock = clock();
    let mut worker = Worker::new(&store, &clock);
    fill(&mut worker, 0..100_000, 100);
    (0..100).for_each(|number| set(&mut worker, 1, &name(number), b"v", Deadline::NEVER).unwrap());
    alone(&mut worker, |worker| worker.flush_at(Deadline(START_MS + 10)));
    assert!(has(&mut worker, 0, &name(0)));
    clock.advance(10);
    assert_eq!(alone(&mut worker, |worker| (worker.key_count(0), worker.key_count(1))), (0, 100));
    finish_upkeep(&mut worker);
    worker.check();
    assert!(usage(&worker).used_bytes < 1 << 20);
}

#[test]
fn a_lowered_limit_is_reached_in_steps() {
    let store = store(32, 2, WhenFull::Evict);
    let mut worker = Worker::new(&store, &clock());
    fill(&mut worker, 0..60_000, 400);
    assert!(store.set_memory_limit(8 << 20));
    worker.upkeep_step(0, 1);
    assert!(usage(&worker).used_bytes > 20 << 20);
    finish_upkeep(&mut worker);
    worker.check();
    assert!((7 << 20..=(8 << 20) + (1 << 18)).contains(&usage(&worker).used_bytes));
}

#[test]
fn a_watch_sees_every_change_and_nothing_else() {
    type Action = fn(&mut Worker, &Key, &Clock);
    let flush: Action = |worker, _, _| alone(worker, |worker| worker.flush(0));
    let cases: [(&str, bool, Action, bool); 9] = [
        ("read", true, |worker, key, _| edit(worker, key, |mut entry| assert!(entry.cas() > 0)), true),
        ("flush of a missing key", false, flush, true),
        ("flush", true, flush, false),
        ("overwrite", true, |worker, key, _| set(worker, 0, key.bytes, b"v", Deadline::NEVER).unwrap(), false),
        ("append", true, |worker, key, _| edit(worker, key, |mut entry| entry.append(b"x").unwrap()), false),
        (
            "new deadline",
            true,
            |worker, key, _| edit(worker, key, |mut entry| entry.set_deadline(Deadline::NEVER)),
            false,
        ),
        ("expiry", true, |_, _, clock| clock.advance(9), false),
        (
            "came and went",
            false,
            |worker, key, _| {
                set(worker, 0, key.bytes, b"v", Deadline::NEVER).unwrap();
                edit(worker, key, |entry| entry.remove());
            },
            false,
        ),
        (
            "undone",
            true,
            |worker, key, _| {
                run(worker, Scope::keys(&[*key]).undoable(), |worker| (worker.remove(key), worker.abort()).1).unwrap()
            },
            true,
        ),
    ];
    for (case, exists, step, unchanged) in cases {
        let (store, clock) = (store(2, 1, WhenFull::Evict), clock());
        let (mut worker, key) = (Worker::new(&store, &clock), store.key(0, b"k"));
        if exists {
            set(&mut worker, 0, key.bytes, b"v", Deadline(START_MS + 9)).unwrap();
        }
        let watch = worker.watch(&key);
        step(&mut worker, &key, &clock);
        assert_eq!(with_key(&mut worker, &key, |worker| worker.is_unchanged(&watch)), unchanged, "{case}");
        worker.unwatch([watch]);
    }
}

#[test]
fn no_single_write_evicts_much() {
    let store = Store::new(&Options { memory_limit: 16 << 20, seed: 1, ..Options::default() });
    let (mut worker, mut most_evicted) = (Worker::new(&store, &clock()), 0);
    for number in 0..900_000_u32 {
        let before = store.counts(0).keys();
        set(&mut worker, 0, &number.to_le_bytes(), b"1234", Deadline::NEVER).unwrap();
        most_evicted = most_evicted.max(before.saturating_sub(store.counts(0).keys()));
    }
    assert!((1..10_000).contains(&most_evicted), "{most_evicted}");
}

/// A string's first bytes, as replies would share them.
fn share(worker: &mut Worker, key: &Key) -> Vec<Excerpt> {
    let excerpts = |value: Value| {
        let excerpt =
            |piece| if let Piece::Segment(segment, range) = piece { Some(segment.share(range)) } else { None };
        value.pieces(0..value.len()).filter_map(excerpt).collect()
    };
    worker.read(key, false, |item| excerpts(item.unwrap().value()))
}

#[test]
fn excerpts_keep_their_bytes_whatever_happens_to_the_string() {
    let (store, mut random) = (store(32, 1, WhenFull::Refuse), fastrand::Rng::with_seed(1));
    let (mut worker, key, other) = (Worker::new(&store, &clock()), store.key(0, b"key"), store.key(1, b"other"));
    let noise: Vec<u8> = std::iter::repeat_with(|| random.u8(..)).take(8 * SEGMENT_BYTES).collect();
    let (mut expected, mut readers) = (Vec::new(), Vec::new());
    set(&mut worker, 0, b"key", b"", Deadline::NEVER).unwrap();
    for step in 0..3000 {
        let (is_undone, seed, mut after) = (random.u8(..3) == 0, random.u64(..), Vec::new());
        let (keys, commands) = ([key, other], if is_undone || random.bool() { random.usize(1..5) } else { 0 });
        let scope = if commands > 0 { Scope::keys(&keys).undoable() } else { Scope::keys(&keys) };
        let transaction = |worker: &mut Worker| {
            let mut random = fastrand::Rng::with_seed(seed);
            after.clone_from(&expected);
            for _ in 0..commands.max(1) {
                // Lengths at and beside the edges of segments are the likeliest to go wrong.
                let edge = (random.usize(..4) * SEGMENT_BYTES + random.usize(..3)).saturating_sub(1);
                let len = [edge, random.usize(..100), random.usize(..4 * SEGMENT_BYTES)][random.usize(..3)];
                let (bytes, mut entry) =
                    (&noise[random.usize(..noise.len() - len)..][..len], worker.entry(&key).unwrap());
                match random.u8(..6) {
                    0 => entry.set_value(bytes).map(|()| after = bytes.to_vec()).unwrap(),
                    1 => worker.set(&key, NewItem::new(Kind::String, bytes)).map(|_| after = bytes.to_vec()).unwrap(),
                    2 => entry.append(bytes).map(|()| after.extend(bytes)).unwrap(),
                    3 | 4 if len <= after.len() => {
                        let at = random.usize(..=after.len() - len);
                        entry.write_at(at, bytes);
                        after[at..][..len].copy_from_slice(bytes);
                    }
                    _ => {
                        worker.transfer(&key, &other, random.bool()).unwrap();
                        worker.transfer(&other, &key, false).unwrap();
                    }
                }
            }
            if is_undone {
                worker.abort();
            }
        };
        run(&mut worker, scope, transaction).unwrap();
        if !is_undone {
            expected = after;
        }
        assert!(worker.read(&key, false, |item| item.unwrap().value().equals(&expected)), "step {step}");
        if random.bool() {
            readers.push((share(&mut worker, &key), expected.clone()));
        }
        if readers.len() > 4 {
            let (excerpts, bytes) = readers.swap_remove(random.usize(..readers.len()));
            let mut segments = excerpts.iter().zip(bytes.chunks_exact(SEGMENT_BYTES));
            assert!(
                excerpts.len() == bytes.len() / SEGMENT_BYTES && segments.all(|(got, due)| **got == *due),
                "step {step}"
            );
        }
        worker.check();
    }
    readers.clear();
    assert_eq!(store.pinned_bytes(), 0);
}

#[test]
fn a_string_that_only_replies_hold_is_outside_the_limit() {
    let store = store(8, 1, WhenFull::Refuse);
    let (mut worker, key, len) = (Worker::new(&store, &clock()), store.key(0, b"key"), 80 * SEGMENT_BYTES);
    let write_and_share = |byte| {
        set(&mut worker, 0, b"key", &vec![byte; len], Deadline::NEVER).unwrap();
        (share(&mut worker, &key), usage(&worker).used_bytes)
    };
    let readers: Vec<_> = (0..10).map(write_and_share).collect();
    assert!(readers.iter().all(|(_, used)| *used == readers[0].1));
    let shares: usize = readers.iter().flat_map(|(excerpts, _)| excerpts).map(Excerpt::pinned_bytes).sum();
    assert_eq!((store.pinned_bytes(), shares / len), (shares, 10));
    drop(readers);
    assert_eq!(store.pinned_bytes(), 0);
}

#[test]
fn the_blocks_of_a_renamed_collection_can_be_compacted() {
    let store = store(64, 1, WhenFull::Refuse);
    let mut worker = Worker::new(&store, &clock());
    let [kept, dropped, renamed] = [b"a", b"b", b"c"].map(|name| store.key(0, name));
    // The two take turns, so that every page is left half empty.
    for key in [kept, dropped].iter().cycle().take(4000) {
        with_key(&mut worker, key, |worker| {
            if worker.entry(key).is_none() {
                worker.set(key, NewItem::new(Kind::List, b"")).unwrap();
            }
            worker.entry(key).unwrap().add_block(BLOCK_BYTES);
        });
    }
    let before = usage(&worker).used_bytes;
    alone(&mut worker, |worker| worker.transfer(&kept, &renamed, false).map(|()| worker.remove(&dropped))).unwrap();
    finish_upkeep(&mut worker);
    worker.check();
    assert!(usage(&worker).used_bytes < before * 11 / 20, "{} of {before} bytes", usage(&worker).used_bytes);
}
