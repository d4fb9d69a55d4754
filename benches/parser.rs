//! Parsing alone.

mod support;

use std::hint::black_box;

use criterion::{Criterion, criterion_group, criterion_main};
use ostia::protocol::driver::{Parsed, Resume};
use ostia::protocol::{resp, text};

fn text_requests(criterion: &mut Criterion) {
    let cases = [
        ("get", support::text_get(&[1])),
        ("get of 32 keys", support::text_get(&[1; 32])),
        ("set", support::text_set(1)),
        ("incr", format!("incr {} 1\r\n", support::key(1)).into_bytes()),
    ];
    for (name, request) in cases {
        criterion.bench_function(&format!("parse/text/{name}"), |bencher| {
            bencher.iter(|| {
                let parsed = text::parse(black_box(&request), &mut Resume::default(), 1 << 20);
                assert!(matches!(black_box(&parsed), Parsed::Complete { .. }));
            });
        });
    }
}

fn resp_requests(criterion: &mut Criterion) {
    let cases = [
        ("get", support::resp_get(&[1])),
        ("mget of 32 keys", support::resp_get(&[1; 32])),
        ("set", support::resp_set(1)),
        ("incr", support::resp(&[b"INCR", support::key(1).as_bytes()])),
    ];
    for (name, request) in cases {
        criterion.bench_function(&format!("parse/resp/{name}"), |bencher| {
            bencher.iter(|| {
                let parsed = resp::parse(black_box(&request), &mut Resume::default(), || 1 << 20);
                assert!(matches!(black_box(&parsed), Parsed::Complete { .. }));
            });
        });
    }
}

criterion_group!(benches, text_requests, resp_requests);
criterion_main!(benches);
