//! The store alone, from one thread and from several.

mod support;

use std::hint::black_box;
use std::time::Instant;

use arrayvec::ArrayVec;
use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use ostia::clock::{Deadline, Now};
use ostia::store::{Access, Key, Kind, NewItem, Options, Store};
use support::{KEYS, VALUE};

const BATCH: usize = 16;

fn name(number: u64) -> [u8; 20] {
    let mut name = *b"key:0000000000000000";
    name[12..].copy_from_slice(&number.to_le_bytes());
    name
}

fn put(access: &mut Access, key: &Key, deadline: Deadline) {
    let shard = access.shard_for_write(key, key.bytes.len() + VALUE.len());
    shard.put(key, NewItem { deadline, ..NewItem::new(Kind::String, &VALUE) }).expect("the store evicts");
}

fn filled(loops: usize, load: &Load) -> Store {
    let store = Store::new(&Options { loops, memory_limit: load.mebibytes << 20, ..Options::default() });
    let mut access = Access::new(&store, Now::at(1));
    (0..KEYS as u64).for_each(|number| put(&mut access, &store.key(0, &name(number)), load.deadline));
    drop(access);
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
    let (mut access, mut random) = (Access::new(store, Now::at(1)), fastrand::Rng::new());
    for _ in 0..batches {
        let names = [(); BATCH].map(|()| name(random.u64(..load.keys)));
        let mut keys: ArrayVec<Key, BATCH> = names.iter().map(|name| store.key(0, name)).collect();
        if load.prefetch {
            access.prefetch(&mut keys);
        }
        for key in &keys {
            if random.u8(..10) < load.sets_in_ten {
                put(&mut access, key, load.deadline);
            } else {
                black_box(access.shard(key).get(key).map(|item| item.payload()[31]));
            }
        }
        access.settle();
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
        Load { name: "half sets with a TTL", sets_in_ten: 5, deadline: Deadline(60_000), ..standard },
        // As few shards for each of two threads as the largest servers have.
        Load { name: "few shards", mebibytes: 100, ..standard },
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

criterion_group!(benches, batches);
criterion_main!(benches);
