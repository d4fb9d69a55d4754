//! Redis's commands beyond plain gets and sets, through the request path without sockets.

mod support;

use criterion::{Criterion, criterion_group, criterion_main};
use support::{Conversation, resp};

const BITMAP_BYTES: usize = 8 << 20;
const LIMITER: &str =
    "local n = redis.call('INCR', KEYS[1]) if n == 1 then redis.call('EXPIRE', KEYS[1], 60) end return n";

fn commands(criterion: &mut Criterion) {
    let instance = support::instance(1, 1024);
    let mut conversation = Conversation::new(&instance);
    let mut random = fastrand::Rng::with_seed(1);
    for (key, len) in [("large", BITMAP_BYTES), ("left", 1000), ("right", 1000)] {
        let value: Vec<u8> = (0..len).map(|_| random.u8(..)).collect();
        assert_eq!(conversation.serve(&resp(&[b"SET", key.as_bytes(), &value])), b"+OK\r\n");
    }
    let cases: [(&str, &[&[&str]]); 9] = [
        ("incr", &[&["INCR", "count"]]),
        ("incrbyfloat", &[&["INCRBYFLOAT", "float", "0.1"]]),
        ("set with expiry", &[&["SET", "key", "value", "EX", "100"]]),
        ("transaction", &[&["MULTI"], &["SET", "key", "value"], &["GET", "key"], &["EXEC"]]),
        ("setrange in 8 MiB", &[&["SETRANGE", "large", "5000000", "patch"]]),
        ("bitcount of 8 MiB", &[&["BITCOUNT", "large"]]),
        ("bitop of 8 MiB", &[&["BITOP", "XOR", "result", "large", "left"]]),
        ("lcs of 1 kB", &[&["LCS", "left", "right", "LEN"]]),
        ("rate limiter", &[&["EVAL", LIMITER, "1", "hits"]]),
    ];
    for (name, requests) in cases {
        let encode = |words: &&[&str]| resp(&words.iter().map(|word| word.as_bytes()).collect::<Vec<_>>());
        let requests: Vec<u8> = requests.iter().flat_map(encode).collect();
        assert!(!conversation.serve(&requests).starts_with(b"-"), "{name} is refused");
        criterion
            .bench_function(&format!("redis/{name}"), |bencher| bencher.iter(|| conversation.serve(&requests).len()));
    }
}

criterion_group!(benches, commands);
criterion_main!(benches);
