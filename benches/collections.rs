//! The cost of a command against the size of its collection, on the whole request path without sockets.
//!
//! There is one collection, so it stays in the processor's cache as far as it fits.

mod support;

use criterion::{BenchmarkId, Criterion, Throughput, criterion_group, criterion_main};
use support::Conversation;

const SIZES: [usize; 3] = [100, 10_000, 100_000];
const BATCH: usize = 1024;
const ELEMENT: &str = "0123456789abcdef";

/// A name, and requests that leave the collection's size as it was. `SIZE` stands for that size,
/// `ANY` for a random number below it, `FIELD` for the field of that number, and `DATA` for a block of 16 bytes.
const WORK: [(&str, &str); 12] = [
    ("list: length", "alist_length list\r\n"),
    ("list: sized insert at the head", "alist_sized_insert list SIZE DATA"),
    ("list: push and pop", "alist_push list DATAalist_pop list\r\n"),
    ("list: push and shift", "alist_push list DATAalist_shift list\r\n"),
    ("list: the first 50", "alist_gets list 0..49\r\n"),
    ("list: read at an index", "alist_at list ANY\r\n"),
    ("list: insert and delete at an index", "alist_insert list ANY DATAalist_delete_at list ANY\r\n"),
    ("map: get", "map_get map FIELD\r\n"),
    ("map: set", "map_set map FIELD 0 0 DATA"),
    ("map: delete and set", "map_delete map FIELD\r\nmap_set map FIELD 0 0 DATA"),
    ("counters: get one", "mapcount_get counters 0 8\r\nFIELD\r\n"),
    ("counters: update one", "mapcount_update counters 0 8\r\nFIELD\r\n"),
];

fn field(number: usize) -> String {
    format!("f{number:07}")
}

fn fill(template: &str, size: usize, number: usize) -> String {
    let data = format!("{}\r\n{ELEMENT}\r\n", ELEMENT.len());
    let filled = template.replace("SIZE", &size.to_string()).replace("ANY", &number.to_string());
    filled.replace("FIELD", &field(number)).replace("DATA", &data)
}

fn cost_against_size(criterion: &mut Criterion) {
    for size in SIZES {
        let instance = support::instance(1, 256);
        let mut conversation = Conversation::new(&instance);
        for number in 0..size {
            let requests = fill("alist_push list DATAmap_set map FIELD 0 0 DATA", size, number);
            assert_eq!(conversation.serve(requests.as_bytes()), b"STORED\r\nSTORED\r\n");
        }
        let names = (0..size).map(field).collect::<Vec<_>>().join(",");
        let request = format!("mapcount_countup counters 0 {}\r\n{names}\r\n", names.len());
        assert!(conversation.serve(request.as_bytes()).starts_with(b"VALUE"));

        let mut group = criterion.benchmark_group("collections");
        group.throughput(Throughput::Elements(BATCH as u64));
        for (name, template) in WORK {
            let mut random = fastrand::Rng::with_seed(1);
            let mut batch = || (0..BATCH).map(|_| fill(template, size, random.usize(..size))).collect::<String>();
            let batches: Vec<_> = (0..100).map(|_| batch()).collect();
            let replies = conversation.serve(batches[0].as_bytes());
            assert!(!replies.starts_with(b"END") && !replies.windows(4).any(|word| word == b"NOT_" || word == b"ERRO"));
            let mut batches = batches.iter().cycle();
            group.bench_function(BenchmarkId::new(name, size), |bencher| {
                bencher.iter(|| batches.next().map(|batch| conversation.serve(batch.as_bytes()).len()));
            });
        }
    }
}

criterion_group!(benches, cost_against_size);
criterion_main!(benches);
