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
    let exchanges: [(&str, &str); 1] = [(
        "set # 0 0 2\r\nab\r\nget #\r\nset # 5 100 40\r\n0123456789012345678901234567890123456789\r\nget none absent\r\n",
        "STORED\r\nVALUE # 0 2\r\nab\r\nEND\r\nSTORED\r\nEND\r\n",
    )];
    for (requests, replies) in exchanges {
        let for_each_key =
            |text: &str| (0..50).map(|key| text.replace('#', &format!("key{key:02}"))).collect::<String>();
        let (requests, replies) = (for_each_key(requests), for_each_key(replies));
        let mut received = vec![0; replies.len()];
        let mut client = TcpStream::connect(address).unwrap();
        let mut exchange = |rounds| {
            for _ in 0..rounds {
                client.write_all(requests.as_bytes()).unwrap();
                client.read_exact(&mut received).unwrap();
                assert!(received == replies.as_bytes());
            }
        };
        // The first rounds give the loop its buffers and the store its first pages.
        exchange(20);
        let region = Region::new(ALLOCATOR);
        exchange(200);
        let change = region.change();
        assert_eq!((change.allocations, change.reallocations), (0, 0), "{}", &requests[..20]);
    }
}
