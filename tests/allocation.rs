//! Plain gets and sets allocate nothing, from the socket to the store and back.
//!
//! This is a binary of its own, since the allocator counts for the whole process.

use std::alloc::System;
use std::io::{Read, Write};
use std::net::TcpStream;

use ostia::config::{Config, Listen};
use ostia::server::Server;
use stats_alloc::{INSTRUMENTED_SYSTEM, Region, StatsAlloc};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

#[test]
fn plain_gets_and_sets_do_not_allocate() {
    let config = Config { listen: vec![Listen::loopback(0)], loops: 2, ..Config::default() };
    let server = Server::bind(config).and_then(Server::start).unwrap();
    let address = server.addresses().next().unwrap();
    // `#` stands for a key of five bytes, and `?` for any byte.
    let exchanges: [(&[u8], &[u8]); _] = [
        (
            b"set # 0 0 2\r\nab\r\nget #\r\nset # 5 100 40\r\n0123456789012345678901234567890123456789\r\nget none absent\r\n",
            b"STORED\r\nVALUE # 0 2\r\nab\r\nEND\r\nSTORED\r\nEND\r\n",
        ),
        (
            b"*3\r\n$3\r\nSET\r\n$5\r\n#\r\n$2\r\nab\r\n*2\r\n$3\r\nGET\r\n$5\r\n#\r\n\
              *5\r\n$3\r\nSET\r\n$5\r\n#\r\n$1\r\nc\r\n$2\r\nEX\r\n$3\r\n100\r\n\
              *3\r\n$4\r\nMGET\r\n$5\r\n#\r\n$1\r\nx\r\n",
            b"+OK\r\n$2\r\nab\r\n+OK\r\n*2\r\n$1\r\nc\r\n$-1\r\n",
        ),
        (b"ms # 2 F5 T100\r\nab\r\nmg # k f v\r\nmg bm9uZQ== b v\r\n", b"HD\r\nVA 2 k# f5\r\nab\r\nEN\r\n"),
        (
            b"\x80\x01\0\x05\x08\0\0\0\0\0\0\x0fopaq\0\0\0\0\0\0\0\0flag\0\0\0\0#ab\
              \x80\x00\0\x05\0\0\0\0\0\0\0\x05opaq\0\0\0\0\0\0\0\0#",
            b"\x81\x01\0\0\0\0\0\0\0\0\0\0opaq????????\x81\x00\0\0\x04\0\0\0\0\0\0\x06opaq????????flagab",
        ),
    ];
    for (requests, replies) in exchanges {
        let for_each_key = |text: &[u8]| -> Vec<u8> {
            let parts: Vec<&[u8]> = text.split(|&byte| byte == b'#').collect();
            (0..50).flat_map(|key| parts.join(format!("key{key:02}").as_bytes())).collect()
        };
        let (requests, replies) = (for_each_key(requests), for_each_key(replies));
        let mut received = vec![0; replies.len()];
        let mut client = TcpStream::connect(address).unwrap();
        let mut exchange = |rounds| {
            for _ in 0..rounds {
                client.write_all(&requests).unwrap();
                client.read_exact(&mut received).unwrap();
                assert!(received.iter().zip(&replies).all(|(got, want)| got == want || *want == b'?'));
            }
        };
        // The first rounds give the loop its buffers and the store its first pages.
        exchange(20);
        // Upkeep runs by the clock and allocates now and then. What requests allocate shows in every stretch.
        let is_clean = (0..5).any(|_| {
            let region = Region::new(ALLOCATOR);
            exchange(200);
            let change = region.change();
            (change.allocations, change.reallocations) == (0, 0)
        });
        assert!(is_clean, "{}", requests[..20].escape_ascii());
    }
}
