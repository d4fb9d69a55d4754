//! Publishes to one channel, and counts a message once its subscribers have it.

use std::fmt;
use std::io::{Read, Write};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::figures::Reading;
use super::servers::Server;
use crate::net::epoll::Epoll;
use crate::net::{self, Transport};
use crate::options::Driving;
use crate::protocol::Protocol;
use crate::sys::process::cpu_time;
use crate::sys::ring::Ring;

const MESSAGE_BYTES: usize = 32;
/// Publishers stop while subscribers have this many of their batches still to read. A server that answers sooner
/// than it delivers would otherwise seem fast until it closed them.
const BATCHES_AHEAD: usize = 4;

#[derive(Clone, Copy)]
pub struct FanOut {
    pub publishers: usize,
    pub depth: usize,
    pub subscribers: usize,
}

impl fmt::Display for FanOut {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let Self { publishers, depth, subscribers } = self;
        write!(out, "PUBLISH of {MESSAGE_BYTES} B from {publishers} at depth {depth} to {subscribers} subscribers")
    }
}

impl FanOut {
    /// Gives the messages published in a second, and the server's processor time for each.
    pub fn measure(self, server: &Server, driving: Driving, duration: Duration) -> Result<Reading> {
        // The last round's subscribers may not all be gone yet.
        let channel = format!("channel:{:08x}", fastrand::u32(..));
        let count = self.subscribers + self.publishers;
        let connections = net::connect(&server.endpoint, Protocol::Resp, None, count, driving.timeout)?;
        let sockets: Vec<_> = connections.iter().map(|connection| &connection.socket).collect();
        let confirmation = format!("*3\r\n$9\r\nsubscribe\r\n{}:1\r\n", bulk(&channel));
        for mut socket in sockets[..self.subscribers].iter().copied() {
            let mut reply = vec![0; confirmation.len()];
            socket.set_nonblocking(false)?;
            socket.write_all(format!("*2\r\n$9\r\nSUBSCRIBE\r\n{}", bulk(&channel)).as_bytes())?;
            socket.read_exact(&mut reply).context("SUBSCRIBE was not confirmed")?;
            ensure!(reply == confirmation.as_bytes(), "SUBSCRIBE was answered with {}", net::quote(&reply));
            socket.set_nonblocking(true)?;
        }
        let (before, started) = (cpu_time(server.pid())?, Instant::now());
        let published = match driving.io.choose(|| Ring::new(&sockets))? {
            Some(ring) => self.publish(ring, &channel, driving, duration),
            None => self.publish(Epoll::new(&sockets)?, &channel, driving, duration),
        }? as f64;
        let (value, server_cpu) = (published / started.elapsed().as_secs_f64(), cpu_time(server.pid())? - before);
        Ok(Reading { value, server_ns: Some(server_cpu.as_nanos() as f64 / published), ..Reading::default() })
    }

    /// Returns the number of messages, once every subscriber has had them all, byte for byte.
    fn publish(
        self,
        mut transport: impl Transport,
        channel: &str,
        driving: Driving,
        duration: Duration,
    ) -> Result<usize> {
        let Self { publishers, depth, subscribers } = self;
        let words = bulk(channel) + &bulk(&"m".repeat(MESSAGE_BYTES));
        let batch = format!("*3\r\n$7\r\nPUBLISH\r\n{words}").repeat(depth);
        let (message, reply) = (format!("*3\r\n$7\r\nmessage\r\n{words}"), format!(":{subscribers}\r\n"));
        let streams = [Repeats::of(&message), Repeats::of(&reply)];
        let (mut received, mut idle) =
            (vec![0; subscribers + publishers], Vec::from_iter(subscribers..subscribers + publishers));
        let (mut published, mut delivered_bytes, started) = (0, 0, Instant::now());
        loop {
            let (elapsed, owed_bytes) = (started.elapsed(), published * subscribers * message.len() - delivered_bytes);
            if elapsed >= duration && owed_bytes == 0 && idle.len() == publishers {
                return Ok(published);
            }
            ensure!(elapsed < duration + driving.timeout, "some messages or replies never came");
            if elapsed < duration && owed_bytes <= BATCHES_AHEAD * publishers * depth * subscribers * message.len() {
                for publisher in idle.drain(..) {
                    transport.outbox(publisher).extend_from_slice(batch.as_bytes());
                    transport.send(publisher)?;
                    published += depth;
                }
            }
            transport.wait(if driving.busy_poll { Duration::ZERO } else { Duration::from_millis(10) })?;
            while let Some((connection, bytes)) = transport.receive()? {
                let is_publisher = connection >= subscribers;
                let is_expected = streams[usize::from(is_publisher)].go_on_with(received[connection], bytes);
                ensure!(is_expected, "unexpected bytes: {}", net::quote(bytes));
                received[connection] += bytes.len();
                if !is_publisher {
                    delivered_bytes += bytes.len();
                } else if received[connection].is_multiple_of(depth * reply.len()) {
                    idle.push(connection);
                }
            }
            ensure!(delivered_bytes <= published * subscribers * message.len(), "messages were repeated");
        }
    }
}

fn bulk(word: &str) -> String {
    format!("${}\r\n{word}\r\n", word.len())
}

/// A stream of one text again and again.
struct Repeats {
    period: usize,
    start: String,
}

impl Repeats {
    const COMPARED_AT_ONCE: usize = 64;

    fn of(text: &str) -> Self {
        Self { period: text.len(), start: text.repeat(Self::COMPARED_AT_ONCE + 1) }
    }

    /// Whether these are its bytes from `offset` on.
    fn go_on_with(&self, offset: usize, bytes: &[u8]) -> bool {
        let expected = &self.start.as_bytes()[offset % self.period..];
        bytes.chunks(Self::COMPARED_AT_ONCE * self.period).all(|chunk| expected.starts_with(chunk))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_stream_is_checked_from_any_offset() {
        let (stream, long) = (Repeats::of("abc"), "abc".repeat(200));
        for (offset, bytes, expected) in
            [(0, "ab", true), (4, &long[1..], true), (1, "abc", false), (0, &(long.clone() + "b"), false)]
        {
            assert_eq!(stream.go_on_with(offset, bytes.as_bytes()), expected, "{offset}: {bytes}");
        }
    }
}
