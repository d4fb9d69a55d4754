//! Long strings stream from the store: readers share them, and each gets the value that it asked for.

use std::net::TcpStream;

use crate::resp::assert_refused;
use crate::slow_clients::{MB, Timed, bulk, read_exactly, reader};
use crate::support::client::Resp;
use crate::support::frames::frame;
use crate::support::program::{Program, eventually, ostia};

fn noise(len: usize, seed: u64) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn three_hundred_slow_readers_of_one_value_add_little_memory() {
    let server = Program::start(&mut ostia(&["-t", "2"]));
    let value = noise(12 * MB, 1);
    assert_eq!(server.connect().call(&[b"SET", b"k".as_slice(), &value]), Resp::ok());
    // The upload's buffer is kept for a moment.
    eventually(|| server.memory_bytes("RssAnon") < 22 * MB);
    let before = server.memory_bytes("VmRSS");
    let readers: Vec<_> = (0..300).map(|_| reader(server.addresses()[0], b"GET k\r\n")).collect();
    let reply = bulk(&value);
    readers.iter().for_each(|reader| read_exactly(reader, &reply[..100_000]));
    let added = server.memory_bytes("VmRSS").saturating_sub(before);
    assert!(added < 32 << 20, "{added} bytes");
    readers.iter().step_by(100).for_each(|reader| read_exactly(reader, &reply[100_000..]));
}

#[test]
fn a_reply_shows_its_own_instant_while_the_key_changes() {
    const GET: u8 = 0;
    let server = Timed::start();
    // Each reply is more than a socket's buffers hold.
    let (value, text_value) = (noise(9 * MB, 1), noise(9 * MB, 2));
    let (len, both) = (value.len(), [b"*2\r\n".to_vec(), bulk(&value), bulk(&text_value)].concat());
    let block = |line: String, end: &str| [line.as_bytes(), &text_value, b"\r\n", end.as_bytes()].concat();
    let requests = [
        (b"GET a\r\n".to_vec(), bulk(&value)),
        (b"GETRANGE a 12345 8765432\r\n".to_vec(), bulk(&value[12345..=8_765_432])),
        (b"MGET a b\r\n".to_vec(), both.clone()),
        (b"MULTI\r\nGET a\r\nGET b\r\nEXEC\r\n".to_vec(), [b"+OK\r\n+QUEUED\r\n+QUEUED\r\n", &both[..]].concat()),
        (b"get b\r\n".to_vec(), block(format!("VALUE b 0 {len}\r\n"), "END\r\n")),
        (b"mg b v\r\n".to_vec(), block(format!("VA {len}\r\n"), "")),
    ];
    let changes = [
        "SETRANGE KEY 8000000 changed",
        "SETBIT KEY 68000000 1",
        "APPEND KEY more",
        "SET KEY short",
        "BITOP NOT KEY KEY",
        "RENAME KEY elsewhere",
        "DEL KEY",
        "FLUSHALL",
    ];
    for change in changes {
        let mut writer = server.connect();
        assert_eq!(writer.call(&[b"SET".as_slice(), b"a", &value]), Resp::ok());
        assert_eq!(writer.call(&[b"SET".as_slice(), b"b", &text_value]), Resp::ok());
        // The replies before a transaction's may arrive before it has run.
        let start = |(request, reply): &(Vec<u8>, Vec<u8>)| {
            let stream = reader(server.address, request);
            read_exactly(&stream, &reply[..100]);
            stream
        };
        let (readers, binary) = (requests.each_ref().map(start), reader(server.address, &frame(GET, b"", b"b", b"")));
        for key in ["a", "b"] {
            let reply = writer.run(&change.replace("KEY", key));
            assert!(matches!(reply, Resp::Int(_)) || reply == Resp::ok(), "{change}: {reply:?}");
            // This takes over whatever memory has been freed.
            assert_eq!(writer.call(&[b"SET".as_slice(), b"elsewhere", &vec![0; len]]), Resp::ok());
        }
        readers.iter().zip(&requests).for_each(|(reader, (_, reply))| read_exactly(reader, &reply[100..]));
        std::io::Read::read_exact(&mut &binary, &mut [0; 28]).unwrap();
        read_exactly(&binary, &text_value);
    }
    assert_eq!(server.losses(), (0, 0));
}

#[test]
fn a_transaction_reads_a_value_between_its_own_writes() {
    let (server, mut value) = (Timed::start(), noise(MB, 1));
    let mut client = server.connect();
    assert_eq!(client.call(&[b"SET".as_slice(), b"k", &value]), Resp::ok());
    let before = Resp::bulk(&value);
    value[500_000] = b'x';
    let expected = [before, Resp::Int(MB as i64), Resp::bulk(&value), Resp::Int(1)];
    assert!(client.transaction(&["GET k", "SETRANGE k 500000 x", "GET k", "DEL k"]).into_array() == expected);
}

#[test]
fn values_that_stalled_readers_hold_count_against_the_budget_and_evict_nothing() {
    let server = Timed::with_budget(40);
    let mut writer = server.connect();
    writer.fill("small", 1000, 100);
    // More than the readers below leave free.
    let wanted = ["a", "b"].map(|key| server.store(key, 11 * MB));
    let stall = |_| {
        server.store("k", 12 * MB);
        server.reader(b"GET k\r\n")
    };
    let _stalled: Vec<TcpStream> = (0..3).map(stall).collect();
    assert_eq!(writer.run("DEL k"), Resp::Int(1));
    let store = &server.running.instance().store;
    assert!(store.pinned_bytes() > 20 * MB, "{}", store.pinned_bytes());
    server.pass(5000);
    assert_eq!(server.losses(), (0, 0), "nobody needs the memory yet");

    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| server.connect().run("MGET a b") == Resp::bulks(&wanted));
        server.pass_until(|| waiting.is_finished());
        assert!(waiting.join().unwrap());
    });
    assert_eq!(writer.info("evicted_keys"), 0);
    assert!(matches!(server.losses(), (0, 1..)), "{:?}", server.losses());
}

#[test]
fn replies_pin_no_more_than_the_budget() {
    let server = Timed::with_budget(24);
    let mut client = server.connect();
    let rounds = ["DEL k", "SETRANGE k 2470399 x", "GET k"].repeat(200);
    assert_refused(client.transaction(&rounds), "ERR reply exceeds the memory budget");
    let values = ["a", "b", "c"].map(|key| server.store(key, 10 * MB));
    assert_refused(client.run("MGET a b c"), "ERR reply exceeds the memory budget");
    let replies = client.transaction(&["GET a", "GET b", "GET a", "DEL a b"]).into_array();
    assert!(replies[..3] == [0, 1, 0].map(|at| Resp::bulk(&values[at])));
    eventually(|| server.running.instance().connection_memory() == 0);
}

#[test]
fn bit_operations_reuse_the_memory_of_what_they_replace() {
    let server = Program::start(&mut ostia(&["-M"]));
    let mut client = server.connect();
    client.run("SETRANGE day 2500000 x");
    let script = "for _ = 1, 30 do redis.call('bitop', 'or', 'sum', 'sum', 'day') redis.call('copy', 'sum', 'copy', 'replace') end";
    assert_eq!(client.eval(script, &[]), Resp::Nil);
    for len in [MB, 10_000] {
        let is_refused = |number| matches!(client.run(&format!("SETRANGE {len}:{number} {len} x")), Resp::Error(_));
        (0..).map(is_refused).find(|&is_refused| is_refused);
    }
    assert_eq!(client.run("BITOP XOR sum sum day"), Resp::Int(2_500_001));
}

#[test]
fn bit_operations_agree_with_doing_them_byte_by_byte() {
    type Rule = fn(u8, u8, u8) -> u8;
    let rules: [(&str, Rule); 7] = [
        ("AND", |a, b, c| a & b & c),
        ("OR", |a, b, c| a | b | c),
        ("XOR", |a, b, c| a ^ b ^ c),
        ("DIFF", |a, b, c| a & !(b | c)),
        ("DIFF1", |a, b, c| !a & (b | c)),
        ("ANDOR", |a, b, c| a & (b | c)),
        ("ONE", |a, b, c| (a ^ b ^ c) & !(a & b & c)),
    ];
    let (server, mut random) = (Timed::start(), fastrand::Rng::with_seed(1));
    let mut client = server.connect();
    for (operator, rule) in rules.iter().cycle().take(140) {
        let mut source = |key: &str| {
            let most = [2, 5000, 30_000, 120_000][random.usize(..4)];
            let value = noise(random.usize(1..most), random.u64(..));
            assert_eq!(client.call(&[b"SET", key.as_bytes(), &value]), Resp::ok());
            value
        };
        let sources = ["a", "b", "c"].map(&mut source);
        let lens = sources.each_ref().map(Vec::len);
        let byte = |at: usize| {
            let [a, b, c] = sources.each_ref().map(|source| source.get(at).copied().unwrap_or(0));
            rule(a, b, c)
        };
        let expected: Vec<u8> = (0..*lens.iter().max().unwrap()).map(byte).collect();
        let destination = ["a", "c", "other"][random.usize(..3)];
        assert_eq!(client.run(&format!("BITOP {operator} {destination} a b c")), Resp::Int(expected.len() as i64));
        assert!(
            client.call(&["GET", destination]) == Resp::bulk(&expected),
            "{operator} into {destination}, of {lens:?}"
        );
    }
}

#[test]
fn prepending_moves_every_byte_along() {
    let server = Timed::start();
    let mut client = server.connect();
    // The lengths lie just short of the end of a slot, a block and a segment.
    for len in [0, 3, 3900, 8190, 24_700, 49_408, 100_000] {
        let mut expected = noise(len, 1);
        assert_eq!(client.call(&[b"SET", b"k".as_slice(), &expected]), Resp::ok());
        let mut text_client = server.connect();
        for added in [0, 1, 7, 256, 257, 200] {
            let bytes = noise(added, 2);
            let request = [format!("prepend k 0 0 {added}\r\n").as_bytes(), &bytes, b"\r\n"].concat();
            text_client.send(request).expect("STORED\r\n");
            expected.splice(..0, bytes);
            assert!(client.run("GET k") == Resp::bulk(&expected), "{added} bytes before {len}");
        }
    }
}

#[test]
fn long_strings_combine_as_their_bytes_do() {
    type Combine = fn(u8, u8) -> u8;
    let operators: [(&str, Combine); 7] = [
        ("AND", |a, b| a & b),
        ("OR", |a, b| a | b),
        ("XOR", |a, b| a ^ b),
        ("DIFF", |a, b| a & !b),
        ("DIFF1", |a, b| !a & b),
        ("ANDOR", |a, b| a & b),
        ("ONE", |a, b| a ^ b),
    ];
    let server = Timed::start();
    let mut client = server.connect();
    for lens in [[100, 100], [60_000, 60_000], [80_000, 40_000], [30_000, 74_112], [5000, 0]] {
        let [a, b] = [noise(lens[0], 1), noise(lens[1], 2)];
        assert_eq!(client.call(&[b"MSET", b"a".as_slice(), &a, b"b", &b]), Resp::ok());
        let byte = |bytes: &[u8], at: usize| bytes.get(at).copied().unwrap_or(0);
        for (name, combine) in operators {
            let expected: Vec<_> = (0..a.len().max(b.len())).map(|at| combine(byte(&a, at), byte(&b, at))).collect();
            client.run(&format!("BITOP {name} out a b"));
            assert!(client.run("GET out") == Resp::bulk(&expected), "{name} of {lens:?}");
        }
        client.run("BITOP NOT a a");
        assert!(client.run("GET a") == Resp::bulk(a.iter().map(|byte| !byte).collect::<Vec<_>>()), "NOT of {lens:?}");
    }
}
