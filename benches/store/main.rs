//! The store alone, from one thread and from several.

mod designs;
#[path = "../support/mod.rs"]
mod support;

use std::hint::black_box;
use std::time::Instant;

use arrayvec::ArrayVec;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ostia::clock::{Clock, Deadline};
use ostia::store::{Key, Kind, NewItem, Options, Store, Worker};
use support::{KEYS, VALUE};

const BATCH: usize = 16;

fn name(number: u64) -> [u8; 20] {
    let mut name = *b"key:0000000000000000";
    name[12..].copy_from_slice(&number.to_le_bytes());
    name
}

fn put(worker: &mut Worker, key: &Key, deadline: Deadline) {
    let new = NewItem { deadline, ..NewItem::new(Kind::String, &VALUE) };
    assert_eq!(Worker::with_key(worker, key, |worker| worker.put(key, new).is_ok()), Ok(true), "the store evicts");
}

fn filled(loops: usize, load: &Load) -> Store {
    let store = Store::new(&Options { loops, memory_limit: load.mebibytes << 20, ..Options::default() });
    let mut worker = Worker::new(&store, &Clock::default().into());
    (0..KEYS as u64).for_each(|number| put(&mut worker, &store.key(0, &name(number)), load.deadline));
    drop(worker);
    store
}

struct Load {
    name: &'static str,
    mebibytes: usize,
    keys: u64,
    sets_in_ten: u8,
    deadline: Deadline,
    prefetch: bool,
}

fn run(store: &Store, load: &Load, batches: u64) {
    let (mut worker, mut random) = (Worker::new(store, &Clock::default().into()), fastrand::Rng::new());
    for _ in 0..batches {
        let names = [(); BATCH].map(|()| name(random.u64(..load.keys)));
        let keys: ArrayVec<Key, BATCH> = names.iter().map(|name| store.key(0, name)).collect();
        Worker::batch(&mut worker, |worker| {
            if load.prefetch {
                worker.prefetch(&keys);
            }
            for key in &keys {
                worker.next_prefetched();
                if random.u8(..10) < load.sets_in_ten {
                    put(worker, key, load.deadline);
                } else {
                    black_box(worker.read(key, false, |item| item.and_then(|item| Some(item.value().as_slice()?[31]))));
                }
            }
        });
    }
}

fn batches(criterion: &mut Criterion) {
    let standard = Load {
        name: "10% sets",
        mebibytes: 1024,
        keys: KEYS as u64,
        sets_in_ten: 1,
        deadline: Deadline::NEVER,
        prefetch: true,
    };
    let loads = [
        Load { name: "no prefetch", prefetch: false, ..standard },
        Load { name: "one hot key", keys: 1, ..standard },
        Load { name: "half sets with a TTL", sets_in_ten: 5, deadline: Deadline(u64::MAX / 2), ..standard },
        Load { name: "reads of one hot key", keys: 1, sets_in_ten: 0, ..standard },
        Load { name: "overwrites", sets_in_ten: 10, ..standard },
        Load { name: "evicting sets", mebibytes: 64, keys: u64::MAX, sets_in_ten: 10, ..standard },
        standard,
    ];
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let mut group = criterion.benchmark_group("store");
    for load in loads {
        // The store of a server with one loop, and then that of a larger one from one thread and from all.
        for (loops, threads) in [(1, 1), (cores.max(2), 1), (cores.max(2), cores)] {
            let store = std::sync::LazyLock::new(|| filled(loops, &load));
            group.throughput(Throughput::Elements((BATCH * threads) as u64));
            group.bench_function(format!("{}/{threads} of {loops} loops", load.name), |bencher| {
                let store = &*store;
                bencher.iter_custom(|batches| {
                    let started = Instant::now();
                    std::thread::scope(|scope| {
                        (0..threads).for_each(|_| drop(scope.spawn(|| run(store, &load, batches))))
                    });
                    started.elapsed()
                });
            });
            if threads == cores && loops > 1 {
                break;
            }
        }
    }
}

criterion_group!(benches, batches, designs::designs);
criterion_main!(benches);
