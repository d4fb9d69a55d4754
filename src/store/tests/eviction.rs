//! What the eviction policy promises.

use super::*;
use crate::store::key::Point;

const MEBIBYTES: usize = 8;
const LIMIT: usize = MEBIBYTES << 20;

/// Several workers that take turns, and count the keys and values that they write.
struct Workers<'s> {
    workers: Vec<Worker<'s>>,
    random: fastrand::Rng,
    written: usize,
    next_page: usize,
}

impl<'s> Workers<'s> {
    fn new(store: &'s Store) -> Self {
        let workers = (0..store.loops()).map(|_| Worker::new(store, &clock())).collect();
        Self { workers, random: fastrand::Rng::with_seed(1), written: 0, next_page: 1 << 40 }
    }

    fn any(&mut self) -> &mut Worker<'s> {
        let number = self.random.usize(..self.workers.len());
        &mut self.workers[number]
    }

    fn write(&mut self, number: usize, len: usize) {
        set(self.any(), 0, &name(number), &vec![b'v'; len], Deadline::NEVER).unwrap();
        self.written += name(number).len() + len;
    }

    /// Writes the key if it is missing, and returns whether it was there.
    fn read(&mut self, number: usize, len: usize) -> bool {
        let hits = has(self.any(), 0, &name(number));
        if !hits {
            self.write(number, len);
        }
        hits
    }

    fn write_page(&mut self, len: usize) -> usize {
        self.next_page += 1;
        self.write(self.next_page, len);
        self.next_page
    }

    fn zipf(&mut self) -> usize {
        1e6_f64.powf(self.random.f64()) as usize
    }

    fn go_on(&mut self, bytes: usize, mut traffic: impl FnMut(&mut Self)) {
        let end = self.written + bytes;
        while self.written < end {
            traffic(self);
        }
    }
}

/// Does not count as a use.
fn is_there(worker: &mut Worker, number: usize) -> bool {
    let name = name(number);
    let key = worker.store().key(0, &name);
    with_key(worker, &key, |worker| worker.entry(&key).is_some())
}

#[test]
fn a_key_stays_until_a_third_of_the_limit_is_written_behind_it() {
    type Traffic = fn(&mut Workers);
    let cases: [(&str, Traffic); 6] = [
        ("Zipf", |clients| {
            let number = clients.zipf();
            clients.read(number, 400);
        }),
        ("pages read once", |clients| {
            let page = clients.write_page(3000);
            assert!(clients.read(page, 0));
        }),
        ("pages never read", |clients| _ = clients.write_page(3000)),
        ("long pages", |clients| _ = clients.write_page(150_000)),
        ("tiny pages", |clients| _ = clients.write_page(80)),
        ("growing values", |clients| {
            let name = name(clients.written / 20_000 + clients.random.usize(..50));
            let worker = clients.any();
            let key = worker.store().key(0, &name);
            let append = |worker: &mut Worker| match worker.entry(&key) {
                Some(mut entry) => entry.append(&[b'e'; 500]),
                None => worker.set(&key, NewItem::new(Kind::String, &[b'e'; 500])).map(drop),
            };
            with_key(worker, &key, append).unwrap();
            clients.written += 500;
        }),
    ];
    for (case, traffic) in cases {
        // The first keys are written as the cache fills.
        for (loops, warm_up) in [(1, LIMIT * 2 / 5), (1, LIMIT * 3 / 4), (1, 2 * LIMIT), (8, 2 * LIMIT)] {
            let store = store(MEBIBYTES, loops, WhenFull::Evict);
            let (mut clients, sessions) = (Workers::new(&store), 1 << 50..(1 << 50) + 200);
            clients.go_on(warm_up, traffic);
            sessions.clone().for_each(|number| clients.write(number, [8, 200, 2000][number % 3]));
            clients.go_on(LIMIT / 3 - 300_000, traffic);
            assert_eq!(count_present(clients.any(), sessions), 200, "{case}, {loops} loops, after {warm_up}");
        }
    }
}

#[test]
fn a_key_that_is_written_again_is_young_again() {
    let store = store(MEBIBYTES, 1, WhenFull::Evict);
    let mut clients = Workers::new(&store);
    let page_read_twice = |clients: &mut Workers| {
        let page = clients.write_page(500);
        assert!(clients.read(page, 0) && clients.read(page, 0));
    };
    clients.go_on(2 * LIMIT, page_read_twice);
    for round in 0..8 {
        (0..100).for_each(|number| clients.write(number, 3000));
        clients.go_on(LIMIT / 3 - 310_000, page_read_twice);
        assert_eq!((0..100).filter(|&number| is_there(clients.any(), number)).count(), 100, "round {round}");
    }
}

#[test]
fn small_items_outlast_large_ones_that_are_used_as_often() {
    let store = store(MEBIBYTES, 2, WhenFull::Evict);
    let (mut clients, mut hits) = (Workers::new(&store), [0, 0]);
    for request in 0..150_000 {
        let number = clients.random.usize(..20_000);
        let hit = clients.read(number, [40, 4000][number % 2]);
        hits[number % 2] += usize::from(hit && request >= 130_000);
    }
    assert!(hits[0] > 8500 && hits[1] < 2500, "{hits:?} of 10,000 each");
}

#[test]
fn a_large_item_that_is_used_often_stays() {
    let store = store(MEBIBYTES, 1, WhenFull::Evict);
    let mut clients = Workers::new(&store);
    clients.write(0, 400_000);
    clients.go_on(3 * LIMIT, |clients| {
        let page = clients.write_page(200);
        assert!(clients.read(page, 0) && clients.read(0, 0));
    });
}

#[test]
fn a_large_item_that_is_used_often_outlives_its_youth() {
    let store = store(2, 1, WhenFull::Evict);
    let mut clients = Workers::new(&store);
    let page_in_use = |clients: &mut Workers| {
        let page = clients.write_page(400);
        (0..4).for_each(|_| assert!(clients.read(page, 0)));
    };
    clients.go_on(5 << 20, page_in_use);
    clients.write(0, 150_000);
    clients.go_on(3 << 20, |clients| {
        page_in_use(clients);
        assert!(clients.read(0, 0));
    });
}

#[test]
fn a_database_of_young_keys_alone_keeps_them() {
    const SESSIONS: usize = 600_000;
    let store = store(96, 1, WhenFull::Evict);
    let mut clients = Workers::new(&store);
    clients.go_on(110 << 20, |clients| _ = clients.write_page(100_000));
    (0..SESSIONS as u32).for_each(|key| set(clients.any(), 1, &key.to_le_bytes(), b"", Deadline::NEVER).unwrap());
    clients.go_on(12 << 20, |clients| _ = clients.write_page(100_000));
    assert_eq!(store.counts(1).keys(), SESSIONS);
}

#[test]
fn among_few_long_values_those_in_use_stay() {
    let store = store(32, 4, WhenFull::Evict);
    let (mut clients, mut misses) = (Workers::new(&store), 0);
    for _ in 0..600 {
        clients.write_page(300_000);
        let number = clients.random.usize(..5);
        misses += (0..20).filter(|step| step % 5 == number && !clients.read(*step, 300_000)).count();
    }
    assert!(misses <= 25, "{misses}");
}

#[test]
fn without_reads_the_newest_keys_are_kept() {
    let store = store(MEBIBYTES, 1, WhenFull::Evict);
    let (mut worker, count) = (Worker::new(&store, &clock()), 4 * LIMIT / 1000);
    fill(&mut worker, 0..count, 1000);
    let newest = usage(&worker).items() * 2 / 3;
    assert!(count_present(&mut worker, count - newest..count) > newest * 95 / 100);
}

#[test]
fn only_keys_with_a_deadline_are_evicted_if_that_is_the_policy() {
    const LIMIT: usize = 2 << 20;
    let store = store(LIMIT >> 20, 2, WhenFull::EvictExpiring);
    let (mut clients, later) = (Workers::new(&store), Deadline(START_MS + 1000));
    let (mut lasting, mut expiring) = (0, 1 << 40);
    loop {
        for _ in 0..3 {
            let value = vec![b'v'; 1 << clients.random.usize(..16)];
            let outcome = set(clients.any(), 0, &name(expiring), &value, later);
            assert!(outcome.is_ok() || store.counts(0).expiring() == 0 || value.len() > 4000, "victims are left");
            assert!(outcome.is_err() || has(clients.any(), 0, &name(expiring)) || store.counts(0).expiring() < 100);
            expiring += 1;
        }
        if set(clients.any(), 0, &name(lasting), &[b'v'; 1000], Deadline::NEVER).is_err() {
            break;
        }
        lasting += 1;
    }
    assert_eq!((count_present(clients.any(), 0..lasting), store.counts(0).expiring()), (lasting, 0));
    let peak_bytes = usage(clients.any()).peak_bytes;
    assert!(lasting > LIMIT / 1300 && peak_bytes <= LIMIT, "{lasting}, {peak_bytes}");
    clients.any().check();
}

#[test]
fn a_write_whose_parts_each_start_a_page_stays_within_the_limit() {
    const LIMIT: usize = 2 << 20;
    for when_full in [WhenFull::EvictExpiring, WhenFull::Refuse] {
        for (loops, seed) in [1, 2].into_iter().flat_map(|loops| (0..10).map(move |seed| (loops, seed))) {
            let store = store(LIMIT >> 20, loops, when_full);
            let mut clients = Workers { random: fastrand::Rng::with_seed(seed), ..Workers::new(&store) };
            let mut number = 0;
            while store.surplus_bytes() > 8 * SEGMENT_BYTES as isize {
                clients.write(number, 1000);
                number += 1;
            }
            // These keys and values are in size classes that have no page yet.
            for number in number..number + 50 {
                let (repeats, len) = (clients.random.usize(1..40), clients.random.usize(4000..20_000));
                _ = set(clients.any(), 0, &name(number).repeat(repeats), &vec![b'v'; len], Deadline::NEVER);
            }
            let Usage { peak_bytes, tally, .. } = usage(clients.any());
            assert!(
                tally.refused > 0 && peak_bytes <= LIMIT,
                "{when_full:?}, {loops} loops, seed {seed}: {peak_bytes}"
            );
        }
    }
}

#[test]
fn a_write_that_the_keys_with_a_deadline_cannot_make_room_for_evicts_none() {
    let store = store(MEBIBYTES, 1, WhenFull::EvictExpiring);
    let (mut worker, value) = (Worker::new(&store, &clock()), vec![b'v'; 500_000]);
    let mut count = 0;
    while store.surplus_bytes() > 100_000 {
        let deadline = if count < 200 { Deadline(START_MS + 1000) } else { Deadline::NEVER };
        set(&mut worker, 0, &name(count), &value[..1000], deadline).unwrap();
        count += 1;
    }
    assert_eq!(set(&mut worker, 0, b"large", &value, Deadline::NEVER), Err(NoRoom));
    assert_eq!(count_present(&mut worker, 0..count), count);
    assert_eq!(set(&mut worker, 0, b"large", &value[..200_000], Deadline::NEVER), Ok(()));
    assert_eq!(count_present(&mut worker, 200..count), count - 200);
}

#[test]
fn a_few_keys_with_a_deadline_are_found_without_reading_the_shards_that_have_none() {
    let store = store(MEBIBYTES, 1, WhenFull::EvictExpiring);
    let (mut worker, mut lasting) = (Worker::new(&store, &clock()), 0);
    while usage(&worker).used_bytes < LIMIT - 300_000 {
        fill(&mut worker, lasting..lasting + 100, 200);
        lasting += 100;
    }
    for number in lasting..lasting + 400 {
        set(&mut worker, 0, &name(number), &[b'v'; 60_000], Deadline(START_MS + 1000)).unwrap();
    }
    let (mut next, mut read) = (Point::new(0, 0), 0);
    while next.db() == 0 {
        let (shard, range) = store.index.shard_and_range(next);
        (next, read) = (range.end, read + usize::from(shard.earliest() != Deadline::NEVER));
    }
    assert!(read <= 12 && store.index.shard_count() > 30, "{read} of {} shards", store.index.shard_count());
    assert_eq!(count_present(&mut worker, 0..lasting), lasting);
    worker.check();
}

#[test]
fn a_few_keys_with_a_deadline_are_found_without_reading_most_of_their_neighbours() {
    let options = Options { memory_limit: LIMIT, when_full: WhenFull::EvictExpiring, seed: 7, ..Options::default() };
    let store = Store::new(&Options { first_shards: Some(16), ..options });
    let (mut worker, mut lasting, later) = (Worker::new(&store, &clock()), 0, Deadline(START_MS + 1000));
    while store.surplus_bytes() > 500_000 {
        fill(&mut worker, lasting..lasting + 100, 200);
        lasting += 100;
    }
    for number in lasting..lasting + 1000 {
        set(&mut worker, 0, &name(number), &[b'v'; 3900], later).unwrap();
    }
    let mut read = 0;
    for (shard, _) in store.index.shards_of(0) {
        shard.lock().visit_part(0, 1, true, |item, _| (read += 1, item.header()).1);
    }
    assert!(store.counts(0).expiring() > store.index.shard_count() && read < lasting / 4, "{read} of {lasting}");

    // A key that is given a deadline later must be found too, wherever it is.
    for name in (0..lasting).step_by(50).map(name) {
        edit(&mut worker, &store.key(0, &name), |mut entry| entry.set_deadline(later));
    }
    worker.check();
    while set(&mut worker, 0, &name(1 << 40 | lasting), &[b'v'; 200], Deadline::NEVER).is_ok() {
        lasting += 1;
    }
    assert_eq!(store.counts(0).expiring(), 0);
    worker.check();
}
