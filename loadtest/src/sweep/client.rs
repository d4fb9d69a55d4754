//! Sends one job to one server, and checks every reply.

use std::io::{Read, Write};
use std::ops::Range;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use socket2::Socket;

use super::cases::{Job, Undo};
use super::template::{Bindings, Template};
use crate::net::{self, quote};
use crate::options::Endpoint;
use crate::protocol::reply::{self, Element, Kind, Stop};
use crate::protocol::{Protocol, request};

pub const CONNECTIONS: usize = 8;
/// Fewer steps are sent at once if they and their replies would be longer than this. So a write never waits for a
/// server that is itself waiting for its replies to be read.
const BATCH_BYTES: usize = 64 << 10;
const READ_BYTES: usize = 256 << 10;
const TIMEOUT: Duration = Duration::from_secs(20);

/// Requests that are written together.
#[derive(Default)]
struct Batch {
    bytes: Vec<u8>,
    replies: usize,
}

/// So many steps of a job and their undo, ready to send.
pub struct Pass {
    pub steps: usize,
    timed: Vec<Batch>,
    undo: Vec<Batch>,
}

pub struct Client<'a> {
    pub job: &'a Job,
    /// Sends all that is not timed.
    control: Connection,
    connections: Vec<Connection>,
    fill: Vec<Batch>,
    /// The value in the last reply to the filling.
    last_reply: Vec<u8>,
    depth: usize,
}

impl<'a> Client<'a> {
    /// Connects, replaces the server's data with the job's, and tries one step.
    pub fn prepare(endpoint: &Endpoint, job: &'a Job, max_depth: usize) -> Result<Self> {
        let control = Connection::open(endpoint, job.data.protocol, 1)?.remove(0);
        let connections = Connection::open(endpoint, job.protocol, CONNECTIONS)?;
        let mut client = Self { job, control, connections, fill: Vec::new(), last_reply: Vec::new(), depth: 1 };
        client.fill = client.untimed_batches(&job.data.fill, job.data.keys)?;
        client.refill().context("filling")?;
        if let Some(script) = job.requests.script {
            let load = Batch { bytes: request::resp(&[b"SCRIPT", b"LOAD", script.as_bytes()]), replies: 1 };
            client.control.exchange(&[load])?;
        }
        client.last_reply = client.control.last_value().to_vec();

        let trial = client.plan(1)?;
        client.run(&trial, 1)?;
        client.undo(&trial)?;
        let step_bytes = trial.timed[0].bytes.len() + client.connections[0].received_bytes;
        client.depth = (BATCH_BYTES / step_bytes).clamp(1, max_depth);
        Ok(client)
    }

    pub fn plan(&self, steps: usize) -> Result<Pass> {
        let mut timed = Vec::new();
        for first in (0..steps).step_by(self.depth) {
            let mut batch = Batch::default();
            for step in first..steps.min(first + self.depth) {
                self.job.requests.write(self.job.protocol, self.bindings(step), &mut batch.bytes)?;
                batch.replies += self.job.replies.len();
            }
            timed.push(batch);
        }
        let undo = match &self.job.undo {
            Undo::EachStep(template) => self.untimed_batches(template, steps)?,
            Undo::Nothing | Undo::Refill => Vec::new(),
        };
        Ok(Pass { steps, timed, undo })
    }

    /// Sends the pass so many times, with a batch in flight on each connection.
    pub fn run(&mut self, pass: &Pass, times: usize) -> Result<()> {
        let total = pass.timed.len() * times;
        let batch = |index: usize| &pass.timed[index % pass.timed.len()];
        for index in 0..total + CONNECTIONS {
            let connection = &mut self.connections[index % CONNECTIONS];
            if let Some(earlier) = index.checked_sub(CONNECTIONS) {
                connection.receive(batch(earlier).replies, &self.job.replies)?;
            }
            if index < total {
                connection.socket.write_all(&batch(index).bytes)?;
            }
        }
        Ok(())
    }

    pub fn undo(&mut self, pass: &Pass) -> Result<()> {
        if matches!(self.job.undo, Undo::Refill) { self.refill() } else { self.control.exchange(&pass.undo) }
            .context("undoing")
    }

    fn refill(&mut self) -> Result<()> {
        let protocol = self.job.data.protocol;
        let flush: &[u8] = if protocol == Protocol::Resp { b"FLUSHALL" } else { b"flush_all" };
        self.control.exchange(&[Batch { bytes: request::frame(protocol, flush, 0)?, replies: 1 }])?;
        self.control.exchange(&self.fill)
    }

    fn untimed_batches(&self, template: &Template, steps: usize) -> Result<Vec<Batch>> {
        let mut batches: Vec<Batch> = Vec::new();
        for step in 0..steps {
            let mut batch = batches.pop_if(|batch| batch.bytes.len() < BATCH_BYTES).unwrap_or_default();
            batch.replies += template.write(self.job.data.protocol, self.bindings(step), &mut batch.bytes)?;
            batches.push(batch);
        }
        Ok(batches)
    }

    fn bindings(&self, step: usize) -> Bindings<'_> {
        Bindings { step, key: step % self.job.data.keys, size: self.job.data.size, last_reply: &self.last_reply }
    }
}

struct Connection {
    socket: Socket,
    protocol: Protocol,
    buffer: Vec<u8>,
    /// The part of `buffer` that has been received and not yet parsed.
    unread: Range<usize>,
    /// Where in `buffer` the value of the last element is.
    value: Range<usize>,
    received_bytes: usize,
}

impl Connection {
    fn open(endpoint: &Endpoint, protocol: Protocol, count: usize) -> Result<Vec<Self>> {
        let blocking = |net::Connection { socket, .. }| {
            socket.set_nonblocking(false)?;
            // On loopback a server's write also runs this end's congestion control, so that had better be the simplest.
            socket.set_tcp_congestion(b"reno")?;
            Ok(Self { socket, protocol, buffer: vec![0; READ_BYTES], unread: 0..0, value: 0..0, received_bytes: 0 })
        };
        net::connect(endpoint, protocol, None, count, TIMEOUT)?.into_iter().map(blocking).collect()
    }

    /// Sends batches one at a time. Any reply but an error will do.
    fn exchange(&mut self, batches: &[Batch]) -> Result<()> {
        batches.iter().try_for_each(|batch| {
            self.socket.write_all(&batch.bytes)?;
            self.receive(batch.replies, &["?"])
        })
    }

    fn last_value(&self) -> &[u8] {
        &self.buffer[self.value.clone()]
    }

    /// Reads whole replies, which must begin as `expected` says, over and over.
    fn receive(&mut self, replies: usize, expected: &[&str]) -> Result<()> {
        let protocol = self.protocol;
        for &expected in expected.iter().cycle().take(replies) {
            let (mut elements_left, mut is_first) = (1, true);
            while elements_left > 0 {
                let (element, bytes) = self.next_element()?;
                ensure!(element.kind != Kind::Error, "it answered {}", quote(bytes));
                if std::mem::take(&mut is_first) {
                    ensure!(
                        begins_as(protocol, &element, bytes, expected),
                        "it answered {}, not {expected}",
                        quote(bytes)
                    );
                }
                elements_left += element.promises + usize::from(is_line_of_listing(protocol, bytes));
                elements_left -= 1;
            }
        }
        Ok(())
    }

    fn next_element(&mut self) -> Result<(Element, &[u8])> {
        loop {
            let start = self.unread.start;
            match reply::element(self.protocol, &self.buffer[self.unread.clone()], None) {
                Ok(element) if element.len() <= self.unread.len() => {
                    self.unread.start += element.len();
                    self.value = start + element.header_len..self.unread.start - element.trailer_len;
                    return Ok((element, &self.buffer[start..self.unread.start]));
                }
                Ok(_) | Err(Stop::Incomplete) => self.read_more()?,
                Err(Stop::Malformed) => bail!("it answered {}", quote(&self.buffer[self.unread.clone()])),
            }
        }
    }

    fn read_more(&mut self) -> Result<()> {
        if self.unread.start > 0 {
            self.buffer.copy_within(self.unread.clone(), 0);
            self.unread = 0..self.unread.len();
        }
        if self.unread.end == self.buffer.len() {
            self.buffer.resize(2 * self.buffer.len(), 0);
        }
        let read = net::uninterrupted(|| self.socket.read(&mut self.buffer[self.unread.end..]));
        let len = read.context("it does not answer")?;
        ensure!(len > 0, net::closed());
        self.unread.end += len;
        self.received_bytes += len;
        Ok(())
    }
}

/// In `expected`, `?` stands for any byte and `#` for a digit other than 0. A binary reply is `ok` or `miss`.
fn begins_as(protocol: Protocol, element: &Element, bytes: &[u8], expected: &str) -> bool {
    let bytes: &[u8] = match (protocol, element.kind) {
        (Protocol::Binary, Kind::Nothing) => b"miss",
        (Protocol::Binary, _) => b"ok",
        _ => bytes,
    };
    let fits = |(wanted, &byte)| matches!((wanted, byte), (b'?', _) | (b'#', b'1'..=b'9')) || wanted == byte;
    bytes.len() >= expected.len() && expected.bytes().zip(bytes).all(fits)
}

/// Whether this is one of many statistics or keys, which an end mark follows.
fn is_line_of_listing(protocol: Protocol, bytes: &[u8]) -> bool {
    const STAT: u8 = 0x10;
    match protocol {
        Protocol::Resp => false,
        Protocol::Binary => bytes[1] == STAT && bytes[2..4] != [0, 0],
        Protocol::Text | Protocol::Meta => {
            ["STAT ", "ITEM ", "key=", "mg "].iter().any(|start| bytes.starts_with(start.as_bytes()))
        }
    }
}
