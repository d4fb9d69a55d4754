//! One connection: it sends requests, reads their replies and records both.

use std::collections::VecDeque;

use super::history::{Operation, Timestamp};
use super::reply::{Reader, Reply};
use super::request::{Request, Words};
use super::scheduler::{self, Scheduler};
use super::server::{Connection, Loop, Server};
use super::shared::Blob;
use super::workload::{self, ClientView, Protocol};

pub struct Client {
    number: usize,
    protocol: Protocol,
    db: u8,
    connection: Connection,
    unanswered: VecDeque<Request>,
    input: Vec<u8>,
    output: Vec<u8>,
    /// The first unanswered request cannot have begun before this.
    earliest_start: Option<Timestamp>,
    last_cas: Option<(Blob, u64)>,
    operations: Vec<Operation>,
}

impl Client {
    pub fn new(number: usize, protocol: Protocol, db: u8, event_loop: &mut Loop) -> Self {
        let mut client = Self {
            number,
            protocol,
            db,
            connection: event_loop.connect(),
            unanswered: VecDeque::new(),
            input: Vec::new(),
            output: Vec::new(),
            earliest_start: None,
            last_cas: None,
            operations: Vec::new(),
        };
        if protocol == Protocol::Resp {
            client.send(vec![Request::redis(&format!("SELECT {db}"))]);
        }
        client
    }

    pub fn view(&self, now_ms: u64) -> ClientView<'_> {
        let Self { protocol, db, .. } = *self;
        ClientView { protocol, db, may_save: self.number == 0, last_cas: self.last_cas.as_ref(), now_ms }
    }

    pub fn is_idle(&self) -> bool {
        self.unanswered.is_empty()
    }

    pub fn send(&mut self, requests: Vec<Request>) {
        requests.iter().for_each(|request| request.encode(&mut self.input));
        self.unanswered.extend(requests);
    }

    /// Gives the connection one turn. Returns how many requests were answered.
    pub fn take_turn(&mut self, event_loop: &mut Loop, scheduler: &Scheduler) -> usize {
        let (turn_start, before) = (scheduler.timestamp(), self.unanswered.len());
        let is_bulk = before > 16 || self.unanswered.front().is_some_and(Request::is_bulk);
        scheduler.borrowing(self.unanswered.iter().any(Request::is_transaction_or_script), || {
            scheduler::striding(is_bulk, || event_loop.serve(&mut self.connection, &mut self.input, &mut self.output));
        });
        let (end, mut earliest_start) = (scheduler.timestamp(), self.earliest_start.unwrap_or(turn_start));
        let output = std::mem::take(&mut self.output);
        let mut unread = &output[..];
        while let Some((request, mut reply)) = self.next_answer(&mut unread) {
            if request == Request::Save && reply == Reply::line("OK") {
                reply = read_saved_file(event_loop.server(), end.ms);
            }
            let start = if request.spans_turns() { earliest_start } else { turn_start };
            self.record(Operation { connection: self.number, db: self.db, start, end, request, reply });
            earliest_start = turn_start;
        }
        self.earliest_start = (!self.is_idle()).then_some(earliest_start);
        self.output = unread.to_vec();
        assert!(!self.is_idle() || unread.is_empty(), "a reply to no request: {}", unread.escape_ascii());
        before - self.unanswered.len()
    }

    fn next_answer(&mut self, output: &mut &[u8]) -> Option<(Request, Reply)> {
        let mut reader = Reader(output);
        let reply = self.unanswered.front()?.read_reply(&mut reader)?;
        *output = reader.0;
        Some((self.unanswered.pop_front()?, reply))
    }

    fn record(&mut self, operation: Operation) {
        if let Request::Text(Words(words), None) = &operation.request {
            if let Some((cas, _)) = operation.reply.cas() {
                self.last_cas = Some((words[1].clone(), cas));
            } else if operation.request.is_multi_get() {
                return words[1..].iter().for_each(|key| self.record(get_of_one(key, &operation)));
            }
        }
        // Whatever explains a read also explains its repeats in the same turn.
        let repeats = |last: &Operation| {
            (last.start, last.end, &last.request, &last.reply)
                == (operation.start, operation.end, &operation.request, &operation.reply)
        };
        if !(operation.request.is_plain_read() && self.operations.last().is_some_and(repeats)) {
            self.operations.push(operation);
        }
    }

    pub fn close(self, event_loop: &mut Loop) -> Vec<Operation> {
        event_loop.close(self.connection);
        self.operations
    }
}

/// A `get` of several keys is not atomic, so each key is an operation of its own.
fn get_of_one(key: &Blob, get: &Operation) -> Operation {
    let head = format!("VALUE {} ", key.escape_ascii());
    let reply = match &get.reply {
        Reply::Array(parts) => {
            let hit = parts.chunks(2).find(|hit| matches!(&hit[0], Reply::Line(line) if line.starts_with(&head)));
            hit.map_or(Reply::line("END"), |hit| Reply::Array([hit, &parts[parts.len() - 1..]].concat()))
        }
        other => other.clone(),
    };
    Operation { request: Request::Text(Words::of("get").with([key.clone()]), None), reply, ..get.clone() }
}

/// Starts a second server from the file, and reads everything from it.
fn read_saved_file(server: &Server, at_ms: u64) -> Reply {
    let read = || {
        let restarted = server.restarted_at(at_ms);
        let mut event_loop = restarted.event_loop(0);
        let mut connection = event_loop.connect();
        let mut ask = |request: &Request| {
            let (mut input, mut output) = (Vec::new(), Vec::new());
            request.encode(&mut input);
            while !input.is_empty() {
                event_loop.serve(&mut connection, &mut input, &mut output);
            }
            request.read_reply(&mut Reader(&output)).expect("a request that is consumed is answered")
        };
        let audit = workload::audit().into_iter().map(|(db, request)| {
            ask(&Request::redis(&format!("SELECT {db}")));
            let reply = ask(&request);
            (db, request, reply)
        });
        let reads = audit.collect();
        event_loop.check();
        Reply::Saved { at_ms, reads }
    };
    // On a thread that the scheduler does not know, so that no simulated thread runs meanwhile.
    std::thread::scope(|scope| scope.spawn(read).join()).unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
