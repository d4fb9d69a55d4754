//! `no-store`: a server that stores nothing, and so shows the most that the kernel lets one loop do.
//!
//! It makes the system calls that ostia's loop makes by default. So that this stays true, the code that waits for
//! events and the code that drives io_uring are ostia's own files, compiled here too.

mod answer;
mod event_loop;
#[allow(dead_code, reason = "the server uses the rest")]
#[path = "../../../src/server/wait.rs"]
mod wait;

use std::net::{Ipv4Addr, SocketAddr};

use anyhow::{Context, Result};
use clap::Args;
use socket2::{Domain, Socket, Type};

use crate::options::{Io, size};
use crate::sys::server_ring::Ring;
use answer::Responder;
use event_loop::EventLoop;

const BACKLOG: i32 = 1024;

#[derive(Args)]
pub struct Options {
    /// The TCP port, on 127.0.0.1
    #[arg(short, long, default_value_t = 11211)]
    port: u16,
    /// Bytes in the value that answers every get
    #[arg(short, long, value_name = "BYTES", default_value_t = 32, value_parser = size)]
    data_size: u32,
}

pub fn run(options: &Options) -> Result<()> {
    let listener = listen(options.port).with_context(|| format!("cannot listen on port {}", options.port))?;
    serve(listener, options.data_size as usize, Io::Auto)
}

/// Returns only if it fails.
fn serve(listener: Socket, value_len: usize, io: Io) -> Result<()> {
    EventLoop::new(listener, Responder::new(value_len), io.choose(Ring::new)?)?.run()
}

/// Accepted sockets inherit the options, which are those of ostia on loopback.
fn listen(port: u16) -> Result<Socket> {
    let socket = Socket::new(Domain::IPV4, Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.set_tcp_nodelay(true)?;
    socket.set_keepalive(true)?;
    if let Err(error) = socket.set_tcp_congestion(b"reno") {
        eprintln!("keeping the system's congestion control: {error}");
    }
    socket.bind(&SocketAddr::from((Ipv4Addr::LOCALHOST, port)).into())?;
    socket.listen(BACKLOG)?;
    Ok(socket)
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::time::Duration;

    use super::*;
    use crate::engine;
    use crate::net::identity::identify;
    use crate::options::{Driving, Endpoint, Load};
    use crate::protocol::Protocol;
    use crate::workload::Plan;

    const TIMEOUT: Duration = Duration::from_secs(60);

    fn start(value_len: usize, io: Io) -> Endpoint {
        let listener = listen(0).unwrap();
        let port = listener.local_addr().unwrap().as_socket().unwrap().port();
        std::thread::spawn(move || serve(listener, value_len, io).unwrap());
        Endpoint { server: "127.0.0.1".into(), port, ..Endpoint::default() }
    }

    #[test]
    fn every_get_of_a_checked_load_is_a_hit() {
        let cases = [
            ("-w get -c 40 -n 5", 200, 200),
            ("-w get -c 3 -n 640 --pipeline 64 -d 1024", 1920, 1920),
            ("-w mget --multi-key-get 32 -c 3 -n 5", 15, 480),
            ("-w mget --multi-key-get 10000 -c 2 -n 1 -d 9", 2, 20_000),
            ("-w set -c 3 -n 64 --pipeline 16 -d 1", 192, 0),
            ("-w set -c 3 -n 4 --pipeline 2 -d 1000000", 12, 0),
            ("-w get -c 3 -n 16 --pipeline 16 -d 1000000", 48, 48),
        ];
        for io in [Io::Auto, Io::Epoll] {
            for (options, requests, hits) in cases {
                for protocol in ["text", "resp"] {
                    let load = Load::from_words(&format!("-P {protocol} {options}")).unwrap();
                    let driving = Driving { io: Io::Auto, busy_poll: false, timeout: TIMEOUT };
                    let endpoint = start(load.data_size as usize, io);
                    let total = engine::send(&Plan::new(&load).unwrap(), &endpoint, driving).unwrap().stats.total();
                    let counts = [total.requests, total.hits, total.misses, total.errors];
                    assert_eq!(counts, [requests, hits, 0, 0], "{options} on {protocol} with {io:?}");
                }
            }
        }
    }

    #[test]
    fn it_says_what_it_is() {
        for protocol in [Protocol::Text, Protocol::Resp] {
            assert_eq!(identify(&start(1, Io::Auto), protocol), ("no-store".into(), env!("CARGO_PKG_VERSION").into()));
        }
    }

    #[test]
    fn another_request_is_refused_and_ends_its_connection() {
        let mut stream = TcpStream::connect(("127.0.0.1", start(1, Io::Auto).port)).unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        stream.write_all(b"set k 0 0 1\r\na\r\ndelete k\r\n").unwrap();
        let mut replies = String::new();
        stream.read_to_string(&mut replies).unwrap();
        assert_eq!(replies, "STORED\r\nCLIENT_ERROR this server answers only gets and sets\r\n");
    }
}
