//! Saving and loading in process, on a fake clock.

use std::collections::BTreeMap;
use std::fs;

use super::folder::beside;
use super::format::HEADER_BYTES;
use super::*;
use crate::clock::Deadline;
use crate::store::collection::{self, ListMut, MapMut, Member, SetMut, SortedSetMut};
use crate::store::tests::{alone, with_key};
use crate::store::{Entry, Key, Kind, NewItem, NoRoom, Options, Popularity, WhenFull};

const START: Now = Now { ms: 1_000_000, skew_ms: 0 };

fn store(mebibytes: usize, loops: usize, when_full: WhenFull) -> Store {
    Store::new(&Options { memory_limit: mebibytes << 20, item_limit: 1 << 19, when_full, loops, ..Options::default() })
}

fn at(now: Now) -> Arc<Clock> {
    Clock::manual(now).into()
}

struct Folder(tempfile::TempDir);

impl Folder {
    fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    fn path(&self) -> PathBuf {
        self.0.path().join("cache")
    }

    fn snapshots(&self, save_every: Option<Duration>) -> Arc<Snapshots> {
        Snapshots::new(SnapshotConfig { path: self.path(), save_every }, START)
    }

    fn save(&self, store: &Store) {
        self.snapshots(None).save_at_exit(store, &at(START)).unwrap();
    }

    fn load(&self, store: Store, now: Now) -> Result<Store, String> {
        self.snapshots(None).load(&store, &at(now)).map(|_| store)
    }
}

/// Every item's record, by database and key, without the marks of use that a read changes.
fn contents(store: &Store, now: Now) -> BTreeMap<(u8, Vec<u8>), Vec<u8>> {
    let (mut worker, mut all) = (Worker::new(store, &at(now)), BTreeMap::new());
    for db in 0..16 {
        let mut cursor = Some(0);
        while let Some(from) = cursor {
            let next = worker.scan(db, from, usize::MAX, |item| {
                let mut bytes = Vec::new();
                record::encode(item, now, &mut bytes);
                bytes[0] &= 0x7f;
                bytes[1..6].fill(0);
                all.insert((db, item.key().into_owned()), bytes);
            });
            cursor = next.ok().filter(|&next| next != 0);
        }
    }
    all
}

fn change_at_random(worker: &mut Worker, random: &mut fastrand::Rng) {
    let number = random.usize(..6000);
    let name = format!("key{number}").repeat(if number.is_multiple_of(500) { 300 } else { 1 });
    let key = worker.store().key(random.u8(..2) * 15, name.as_bytes());
    let most = if random.u8(..100) == 0 { 20_000 } else { 200 };
    let value = vec![random.u8(..); random.usize(..most)];
    let deadline = if random.bool() { Deadline::NEVER } else { worker.now().after_ms(random.i64(1..100_000)) };
    let seed = random.u64(..);
    with_key(worker, &key, |worker| change(worker, &key, &value, deadline, &mut fastrand::Rng::with_seed(seed)))
        .unwrap();
}

fn change(
    worker: &mut Worker,
    key: &Key,
    value: &[u8],
    deadline: Deadline,
    random: &mut fastrand::Rng,
) -> Result<(), NoRoom> {
    match (random.u8(..8), worker.entry(key)) {
        (0, Some(entry)) => entry.remove(),
        (1, Some(mut entry)) => entry.set_deadline(deadline),
        (2, Some(mut entry)) => entry.set_stale(true),
        (3, Some(mut entry)) => assert_ne!(entry.cas(), 0),
        (4..7, Some(mut entry)) => match entry.kind() {
            Kind::String => entry.append(value)?,
            Kind::List => (0..random.u32(..30))
                .for_each(|time| ListMut::new(&mut entry).insert(0, &value[..value.len() / 9], time)),
            Kind::Map => (0..random.u8(..30))
                .for_each(|field| _ = MapMut::new(&mut entry).set(&[field], &value[..value.len() / 9])),
            Kind::Counters => _ = MapMut::new(&mut entry).set(key.bytes, b"-12"),
            Kind::Set | Kind::SortedSet => add_members(&mut entry, value, random),
        },
        _ => {
            let kinds = [Kind::String, Kind::String, Kind::List, Kind::Map, Kind::Counters, Kind::Set, Kind::SortedSet];
            let kind = kinds[random.usize(..kinds.len())];
            let payload = if kind == Kind::String { value } else { &collection::EMPTY };
            let mut entry =
                worker.put(key, NewItem { flags: random.u32(..2), deadline, ..NewItem::new(kind, payload) })?;
            add_members(&mut entry, value, random);
        }
    }
    Ok(())
}

/// A set stays small, since a large one is saved in an order that loading need not keep.
fn add_members(entry: &mut Entry, value: &[u8], random: &mut fastrand::Rng) {
    for number in 0..random.u8(1..if value.len().is_multiple_of(8) { 200 } else { 10 }) {
        let name = [&[number][..], &value[..value.len() / 40]].concat();
        match (entry.kind(), Member::new(&name)) {
            (Kind::Set, member) if number < 5 => _ = SetMut::new(entry).insert(member),
            (Kind::SortedSet, member) => {
                let mut set = SortedSetMut::new(entry);
                set.set(member, set.view().find(member), f64::from(random.i8(..)) / 2.0);
            }
            _ => {}
        }
    }
}

fn varied(mebibytes: usize, changes: usize) -> Store {
    let (store, mut random) = (store(mebibytes, 2, WhenFull::Evict), fastrand::Rng::with_seed(3));
    let mut worker = Worker::new(&store, &at(START));
    (0..changes).for_each(|_| change_at_random(&mut worker, &mut random));
    drop(worker);
    store
}

#[test]
fn a_save_while_serving_shows_the_instant_it_began() {
    // The smaller store evicts and compacts throughout.
    for (mebibytes, flushes) in [(64, false), (64, true), (3, false)] {
        let (saved, mut random) = (varied(mebibytes, 40_000), fastrand::Rng::with_seed(4));
        for _ in 0..2 {
            let place = Folder::new();
            let (snapshots, mut worker) = (place.snapshots(None), Worker::new(&saved, &at(START)));
            while worker.upkeep_step(0, 1) == Upkeep::Busy {}
            let expected = contents(&saved, START);
            snapshots.request();
            assert_eq!(snapshots.start_if_requested(&mut worker), Upkeep::Busy);
            for step in 0.. {
                (0..200).for_each(|_| change_at_random(&mut worker, &mut random));
                if flushes && step == 5 {
                    alone(&mut worker, |worker| [0, 15].into_iter().for_each(|db| worker.flush(db)));
                }
                (0..20).for_each(|_| _ = worker.upkeep_step(0, 1));
                if !snapshots.is_busy() {
                    break;
                }
            }
            worker.check();
            let loaded = place.load(store(64, 1, WhenFull::Evict), START).unwrap();
            assert!(expected.len() > 500 && contents(&loaded, START) == expected, "{mebibytes} MiB, {flushes}");
        }
    }
}

#[test]
fn time_spent_down_counts_against_deadlines() {
    let (place, saved) = (Folder::new(), varied(64, 20_000));
    place.save(&saved);
    // The next run's clock starts from a different line, 40 seconds later by the wall.
    let later = Now { ms: 77, skew_ms: START.ms as i64 + 40_000 - 77 };
    let loaded = place.load(store(64, 4, WhenFull::Evict), later).unwrap();
    let all = contents(&saved, START).len();
    let expected = contents(&saved, Now::at(START.ms + 40_000));
    assert!(expected.len() < all && contents(&loaded, later) == expected);
    assert_eq!(loaded.usage(later).items(), expected.len());
}

#[test]
fn a_delayed_flush_survives_a_restart() {
    let (place, saved) = (Folder::new(), varied(64, 100));
    alone(&mut Worker::new(&saved, &at(START)), |worker| worker.flush_at(START.after_ms(10)));
    place.save(&saved);
    let loaded = place.load(store(64, 1, WhenFull::Evict), START).unwrap();
    let counts =
        |ms| [0, 15].map(|db| alone(&mut Worker::new(&loaded, &at(Now::at(ms))), |worker| worker.key_count(db)) > 0);
    assert_eq!([counts(START.ms + 9), counts(START.ms + 10)], [[true, true], [false, true]]);
}

#[test]
fn a_smaller_cache_keeps_the_hotter_items_or_refuses() {
    let (place, saved) = (Folder::new(), store(32, 1, WhenFull::Evict));
    let mut worker = Worker::new(&saved, &at(START));
    for number in 0..60_000_u32 {
        let name = number.to_le_bytes();
        let key = saved.key(0, &name);
        let popularity = Popularity { hits: u8::from(number % 10 == 0), fetched: false, idle_secs: 0 };
        let new = NewItem::new(Kind::String, &[0; 400]);
        with_key(&mut worker, &key, |worker| worker.put(&key, new).unwrap().set_popularity(popularity));
    }
    drop(worker);
    place.save(&saved);
    let before = fs::read(place.path()).unwrap();
    assert!(place.load(store(8, 1, WhenFull::Refuse), START).err().unwrap().contains("does not fit"));
    assert!(fs::read(place.path()).unwrap() == before);
    let loaded = place.load(store(8, 2, WhenFull::Evict), START).unwrap();
    let kept = contents(&loaded, START);
    assert!((0..60_000_u32).step_by(10).all(|number| kept.contains_key(&(0, number.to_le_bytes().into()))));
    assert!(kept.len() > 15_000 && loaded.usage(START).used_bytes < 8_500_000);
}

#[test]
fn a_file_is_served_from_once_unless_saves_are_periodic() {
    for (save_every, loads) in [(None, [true, false]), (Some(Duration::from_secs(9)), [true, true])] {
        let place = Folder::new();
        place.save(&varied(64, 100));
        for is_loaded in loads {
            let loaded = store(64, 1, WhenFull::Evict);
            place.snapshots(save_every).load(&loaded, &at(START)).unwrap();
            assert_eq!(!contents(&loaded, START).is_empty(), is_loaded, "{save_every:?}");
        }
    }
}

#[test]
fn starts_from_one_file_do_not_issue_the_same_cas_values() {
    for save_every in [None, Some(Duration::from_secs(9))] {
        let (place, saved) = (Folder::new(), store(64, 1, WhenFull::Evict));
        // Beyond where a cold start begins, so that the file decides.
        saved.skip_cas_below(1 << 32);
        place.save(&saved);
        let firsts = [(); 3].map(|()| {
            let loaded = store(64, 1, WhenFull::Evict);
            place.snapshots(save_every).load(&loaded, &at(START)).unwrap();
            loaded.next_cas()
        });
        assert!(firsts.iter().all(|&first| first >= 1 << 32), "{save_every:?}: {firsts:?}");
        assert_ne!(firsts, [firsts[0]; 3], "{save_every:?}");
    }
}

#[test]
fn no_cas_value_is_issued_again_after_a_crash() {
    for save_every in [None, Some(Duration::from_secs(9))] {
        let (place, saved) = (Folder::new(), store(64, 1, WhenFull::Evict));
        saved.skip_cas_below(1 << 32);
        place.save(&saved);
        let mut issued_below = 0;
        // With no tick, so the counter runs past what was reserved.
        for count in [1, 1 << 30, 1 << 20, 64] {
            let loaded = store(64, 1, WhenFull::Evict);
            place.snapshots(save_every).load(&loaded, &at(START)).unwrap();
            let first = loaded.cas_counter().take(count);
            assert!(first >= issued_below && first < issued_below.max(1 << 32) + (1 << 23), "{save_every:?}: {first}");
            issued_below = first + count;
        }
    }
}

#[test]
fn a_flush_holds_for_the_servers_own_save_and_not_for_a_file_put_in_its_place() {
    let (other, saved, every) = (Folder::new(), varied(64, 300), Some(Duration::from_secs(9)));
    other.snapshots(None).save_at_exit(&saved, &at(Now { ms: START.ms - 1, ..START })).unwrap();
    let all = contents(&saved, START).len();
    for (is_replaced, expected) in [(false, 0), (true, all)] {
        let (place, running) = (Folder::new(), store(64, 1, WhenFull::Evict));
        place.save(&saved);
        let snapshots = place.snapshots(every);
        snapshots.load(&running, &at(START)).unwrap();
        assert!(snapshots.note_flush(0..16, &running).is_some());
        drop(snapshots);
        if is_replaced {
            fs::copy(other.path(), place.path()).unwrap();
        }
        for crash in 1..=2 {
            let loaded = store(64, 1, WhenFull::Evict);
            place.snapshots(every).load(&loaded, &at(START)).unwrap();
            assert_eq!(contents(&loaded, START).len(), expected, "replaced: {is_replaced}, crash {crash}");
        }
    }
}

#[test]
fn a_flush_during_a_save_holds_for_whichever_file_a_crash_leaves() {
    let place = Folder::new();
    let journal = Journal::open(place.path()).unwrap();
    let stamps = || [1, 2, 3].map(|save| Journal::open(place.path()).unwrap().entries().of_save(save).flushes[0]);
    journal.note_in_place(1);
    let write = || {
        _ = journal.note_flush(0..1, 7);
        Ok(stamps())
    };
    assert_eq!(journal.note_save(2, write).unwrap(), [7, 7, 0]);
    assert_eq!(stamps(), [0, 7, 0]);
}

#[test]
fn a_file_that_was_served_from_gives_up_its_room() {
    let place = Folder::new();
    place.save(&varied(64, 3000));
    place.load(store(64, 1, WhenFull::Evict), START).unwrap();
    assert_eq!(place.path().metadata().unwrap().len(), HEADER_BYTES as u64);
}

#[test]
fn a_damaged_file_is_set_aside_and_none_of_it_is_served() {
    let (place, mut random) = (Folder::new(), fastrand::Rng::with_seed(5));
    place.save(&varied(64, 3000));
    let whole = fs::read(place.path()).unwrap();
    for round in 1..=120 {
        let mut bytes = whole.clone();
        match round {
            ..=64 => bytes[round - 1] ^= 4,
            65..=90 => bytes[random.usize(64..whole.len())] ^= 1 << random.u8(..8),
            91 => bytes.clear(),
            92 => bytes.push(0),
            _ => bytes.truncate(random.usize(..whole.len())),
        }
        fs::write(place.path(), &bytes).unwrap();
        let loaded = place.load(store(64, 2, WhenFull::Evict), START).unwrap();
        assert!(contents(&loaded, START).is_empty() && !place.path().exists(), "round {round}");
        assert!(fs::read(beside(&place.path(), &format!(".set-aside-{round}"))).unwrap() == bytes);
    }
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let (place, bytes) = (Folder::new(), b"ostia\0\r\n\x03\0\0\0whatever comes next");
    fs::write(place.path(), bytes).unwrap();
    assert!(place.load(store(64, 1, WhenFull::Evict), START).err().unwrap().contains("newer ostia"));
    assert_eq!(fs::read(place.path()).unwrap(), bytes);
}

#[test]
fn a_file_that_another_server_uses_is_refused() {
    let place = Folder::new();
    let first = place.snapshots(None);
    first.load(&store(64, 1, WhenFull::Evict), &at(START)).unwrap();
    assert!(place.load(store(64, 1, WhenFull::Evict), START).err().unwrap().contains("another ostia"));
}
