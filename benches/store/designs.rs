//! A model of the ways in which threads can share one keyspace, beside a private table each, which is the limit.
//!
//! Every design has the same tables and does the same work, with no prefetching, so only the guard differs.

use std::hash::BuildHasher;
use std::hint::black_box;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Mutex, RwLock};
use std::time::{Duration, Instant};

use criterion::{Criterion, Throughput};
use foldhash::fast::FixedState;
use hashbrown::HashMap;

const KEYS: u64 = 500_000;
const BATCH: usize = 50;

type Table = HashMap<u64, [u64; 6], FixedState>;

#[repr(align(128))]
struct Padded<T>(T);

#[derive(Clone, Copy)]
struct Request {
    key: u64,
    is_set: bool,
}

impl Request {
    fn part(self, parts: usize) -> usize {
        (FixedState::with_seed(1).hash_one(self.key) >> 32) as usize % parts
    }

    fn get(self, table: &Table) {
        black_box(table[&self.key]);
    }

    fn run(self, table: &mut Table) {
        if self.is_set { _ = table.insert(self.key, [self.key; 6]) } else { self.get(table) }
    }
}

#[derive(Clone, Copy)]
struct Load {
    name: &'static str,
    keys: u64,
    sets_in_ten: u8,
}

impl Load {
    fn batch(self, random: &mut fastrand::Rng) -> [Request; BATCH] {
        [(); BATCH].map(|()| Request { key: random.u64(..self.keys), is_set: random.u8(..10) < self.sets_in_ten })
    }
}

fn tables<T>(parts: usize, guard: impl Fn(Table) -> T) -> Vec<Padded<T>> {
    let mut tables = vec![Table::default(); parts];
    for request in (0..KEYS).map(|key| Request { key, is_set: true }) {
        request.run(&mut tables[request.part(parts)]);
    }
    tables.into_iter().map(guard).map(Padded).collect()
}

/// Gives each thread one of `states`, and times `work` on so many batches in each.
fn time<S: Send>(
    states: impl IntoIterator<Item = S>,
    (load, batches): (Load, u64),
    work: impl Fn(&mut S, &[Request]) + Sync,
) -> Duration {
    let (started, work) = (Instant::now(), &work);
    std::thread::scope(|scope| {
        for mut state in states {
            let mut random = fastrand::Rng::new();
            scope.spawn(move || (0..batches).for_each(|_| work(&mut state, &load.batch(&mut random))));
        }
    });
    started.elapsed()
}

/// A thread that alone touches its table, and runs what the others send it.
struct Owner<'t> {
    number: usize,
    table: &'t mut Table,
    inbox: Receiver<Vec<Request>>,
    outboxes: Vec<Sender<Vec<Request>>>,
}

impl Owner<'_> {
    /// Waits for one message from each other thread, as a server would wait for their replies.
    fn forward(&mut self, batch: &[Request]) {
        let threads = self.outboxes.len();
        for (number, outbox) in self.outboxes.iter().enumerate() {
            let message = batch.iter().copied().filter(|request| request.part(threads) == number);
            if number == self.number {
                message.for_each(|request| request.run(self.table));
            } else {
                outbox.send(message.collect()).expect("a thread ends only when it has had all its messages");
            }
        }
        let messages = std::iter::repeat_with(|| self.inbox.try_recv().ok()).flatten().take(threads - 1);
        messages.flatten().for_each(|request| request.run(self.table));
    }
}

pub fn designs(criterion: &mut Criterion) {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let mut group = criterion.benchmark_group("designs");
    group.throughput(Throughput::Elements((BATCH * threads) as u64));
    for load in [
        Load { name: "10% sets", keys: KEYS, sets_in_ten: 1 },
        Load { name: "overwrites", keys: KEYS, sets_in_ten: 10 },
        Load { name: "reads of one hot key", keys: 1, sets_in_ten: 0 },
    ] {
        let mut bench = |design: &str, run: &mut dyn FnMut((Load, u64)) -> Duration| {
            let name = format!("{}/{design}", load.name);
            group.bench_function(name, |bencher| bencher.iter_custom(|batches| run((load, batches))));
        };
        let mut private: Vec<_> = (0..threads).map(|_| tables(1, |table| table)).collect();
        bench("private tables", &mut |work| {
            time(&mut private, work, |tables, batch| batch.iter().for_each(|request| request.run(&mut tables[0].0)))
        });
        for parts in [8, 128, 4096] {
            let shards = tables(parts, Mutex::new);
            let run = |request: &Request| request.run(&mut shards[request.part(parts)].0.lock().unwrap());
            bench(&format!("{parts} locks"), &mut |work| time(0..threads, work, |_, batch| batch.iter().for_each(run)));
        }
        let shards = tables(4096, RwLock::new);
        let run = |request: &Request| match &shards[request.part(shards.len())].0 {
            shard if request.is_set => request.run(&mut shard.write().unwrap()),
            shard => request.get(&shard.read().unwrap()),
        };
        bench("4096 read-write locks", &mut |work| time(0..threads, work, |_, batch| batch.iter().for_each(run)));
        let mut owned = tables(threads, |table| table);
        bench("forwarding to the owner", &mut |work| {
            let (outboxes, inboxes): (Vec<_>, Vec<_>) = (0..threads).map(|_| channel()).unzip();
            let owners = owned.iter_mut().zip(inboxes).enumerate();
            let owners = owners.map(|(number, (table, inbox))| Owner {
                number,
                table: &mut table.0,
                inbox,
                outboxes: outboxes.clone(),
            });
            time(owners, work, Owner::forward)
        });
    }
}
