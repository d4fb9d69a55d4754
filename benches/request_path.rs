//! The whole request path without sockets, on the standard load: a million keys, uniform.

mod support;

use criterion::{Criterion, Throughput, criterion_group, criterion_main};
use support::{Conversation, KEYS};

struct Protocol {
    name: &'static str,
    set: fn(usize) -> Vec<u8>,
    get: fn(&[usize]) -> Vec<u8>,
}

const PROTOCOLS: &[Protocol] = &[
    Protocol { name: "text", set: support::text_set, get: support::text_get },
    Protocol { name: "resp", set: support::resp_set, get: support::resp_get },
    Protocol { name: "meta", set: support::meta_set, get: support::meta_get },
    Protocol { name: "binary", set: support::binary_set, get: support::binary_get },
];

/// A name, the pipeline depth, the keys of a get, and how many requests in ten are sets.
const LOADS: [(&str, usize, usize, u8); 5] = [
    ("depth 1", 1, 1, 1),
    ("depth 16", 16, 1, 1),
    ("depth 64", 64, 1, 1),
    ("32-key gets", 1, 32, 0),
    ("depth 32, half sets", 32, 1, 5),
];

fn standard_loads(criterion: &mut Criterion) {
    for loops in [1, 8] {
        let instance = support::instance(loops, 1024);
        let mut filler = Conversation::new(&instance);
        (0..KEYS).for_each(|number| assert_eq!(filler.serve(&support::text_set(number)), b"STORED\r\n"));
        for protocol in PROTOCOLS {
            let mut group = criterion.benchmark_group(format!("{}/store for {loops} loops", protocol.name));
            let mut conversation = Conversation::new(&instance);
            for (name, depth, keys_per_get, sets_in_ten) in LOADS {
                let mut random = fastrand::Rng::with_seed(1);
                let mut request = move || match random.u8(..10) < sets_in_ten {
                    true => (protocol.set)(random.usize(..KEYS)),
                    false => (protocol.get)(&(0..keys_per_get).map(|_| random.usize(..KEYS)).collect::<Vec<_>>()),
                };
                let batches = std::cell::LazyCell::new(move || {
                    let batch = |_| (0..depth).flat_map(|_| request()).collect();
                    (0..KEYS / depth / keys_per_get).map(batch).collect::<Vec<Vec<u8>>>()
                });
                let mut next = 0;
                group.throughput(Throughput::Elements((depth * keys_per_get) as u64));
                group.bench_function(name, |bencher| {
                    let batches = &*batches;
                    bencher.iter(|| {
                        next = (next + 1) % batches.len();
                        conversation.serve(&batches[next]).len()
                    });
                });
            }
        }
    }
}

criterion_group!(benches, standard_loads);
criterion_main!(benches);
