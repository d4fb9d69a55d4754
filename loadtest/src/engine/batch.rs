//! One connection's requests in flight, and the check of each reply against its request. No I/O.
//!
//! Replies may arrive cut anywhere. They are read where they lie: only an unfinished small
//! element is copied, and the middle of a large value is skipped as it passes.

use std::fmt::Display;
use std::mem;

use anyhow::{Result, bail, ensure};

use super::stats::Stats;
use crate::net::quote;
use crate::protocol::Protocol;
use crate::protocol::reply::{self, Element, Kind, Stop};
use crate::workload::Plan;
use crate::workload::catalog::Answer;
use crate::workload::template::{DIGITS, Digits, decimal};

/// A value at least this long is not kept while the rest of it arrives.
const LARGE_VALUE: usize = 1024;

#[derive(Clone, Copy)]
pub struct Request {
    pub operation: usize,
    /// Set to 0 once it has been redirected.
    pub replies: usize,
}

impl Request {
    pub fn was_redirected(&self) -> bool {
        self.replies == 0
    }
}

/// How far the oldest unanswered request's reply has come.
#[derive(Clone, Copy, Default)]
struct Progress {
    /// Elements still to come; 0 between requests.
    owed: usize,
    /// The request's first key, and the first that is not yet a hit or a miss, in `Batch::keys`.
    first_key: usize,
    next_key: usize,
    faulty: bool,
    is_redirected: bool,
}

/// The rest of a large value whose start has been checked.
#[derive(Clone, Copy)]
struct LargeValue {
    /// Bytes before the value's last `DIGITS`.
    skip: usize,
    trailer_len: usize,
    end: Option<Digits>,
}

#[derive(Default)]
pub struct Batch {
    pub requests: Vec<Request>,
    /// The keys of all the requests, in order.
    pub keys: Vec<Digits>,
    /// Under set-on-miss, the keys that the next batch must set, and get. They outlive `clear`.
    pub missed: Vec<Digits>,
    pub deferred: Vec<u32>,
    /// How many of the requests were carried over in that way, and not drawn for this batch.
    pub carried: usize,
    /// The operations and keys that a cluster has redirected, for the next batch to repeat, and the last node named.
    pub redirected: Vec<(usize, u32)>,
    pub redirect: Option<String>,
    answered: usize,
    /// How many of those were errors or redirections.
    failed: usize,
    progress: Progress,
    large_value: Option<LargeValue>,
    unfinished: Vec<u8>,
}

impl Batch {
    pub fn answered(&self) -> usize {
        self.answered
    }

    pub fn failed(&self) -> usize {
        self.failed
    }

    pub fn is_answered(&self) -> bool {
        self.answered == self.requests.len()
    }

    /// Whether the next batch must carry sets for misses, deferred gets or redirected requests.
    pub fn has_follow_up(&self) -> bool {
        !self.missed.is_empty() || !self.deferred.is_empty() || !self.redirected.is_empty()
    }

    pub fn take_follow_up_of(&mut self, part: &mut Self) {
        self.missed.append(&mut part.missed);
        self.redirected.append(&mut part.redirected);
        self.redirect = part.redirect.take().or(self.redirect.take());
    }

    /// Counts the unanswered requests as errors, and forgets any part of a reply.
    pub fn give_up(&mut self, why: &dyn Display, stats: &mut Stats) {
        for request in &self.requests[self.answered..] {
            stats.tallies[request.operation].requests += 1;
            stats.tallies[request.operation].errors += 1;
            stats.first_error.get_or_insert_with(|| format!("no reply: {why}"));
            self.failed += 1;
        }
        (self.answered, self.large_value) = (self.requests.len(), None);
        self.unfinished.clear();
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.keys.clear();
        (self.answered, self.failed) = (0, 0);
        self.progress = Progress::default();
    }

    /// Counts the replies in `bytes`. Fails if the stream can no longer be followed.
    pub fn receive(&mut self, bytes: &[u8], plan: &Plan, stats: &mut Stats) -> Result<()> {
        if self.unfinished.is_empty() {
            let used = self.scan(bytes, plan, stats)?;
            self.unfinished.extend_from_slice(&bytes[used..]);
        } else {
            let mut joined = mem::take(&mut self.unfinished);
            joined.extend_from_slice(bytes);
            let used = self.scan(&joined, plan, stats)?;
            joined.drain(..used);
            self.unfinished = joined;
        }
        Ok(())
    }

    /// Gives each protocol its own copy of the loop, with its parser inlined.
    fn scan(&mut self, input: &[u8], plan: &Plan, stats: &mut Stats) -> Result<usize> {
        match plan.protocol {
            Protocol::Text | Protocol::Meta => self.scan_as(Protocol::Text, input, plan, stats),
            Protocol::Binary => self.scan_as(Protocol::Binary, input, plan, stats),
            Protocol::Resp => self.scan_as(Protocol::Resp, input, plan, stats),
        }
    }

    /// Returns how many bytes it used.
    #[inline(always)]
    fn scan_as(&mut self, protocol: Protocol, input: &[u8], plan: &Plan, stats: &mut Stats) -> Result<usize> {
        let mut rest = input;
        while !rest.is_empty() {
            let Some(&request) = self.requests.get(self.answered) else {
                bail!("the server sent {} unasked", quote(rest));
            };
            if self.large_value.is_some() {
                if !self.skip_large_value(&mut rest, stats)? {
                    break;
                }
            } else {
                let element = match reply::element(protocol, rest, plan.key_len) {
                    Ok(element) => element,
                    Err(Stop::Incomplete) => break,
                    Err(Stop::Malformed) => {
                        bail!("the server sent {}, which is no reply", quote(rest))
                    }
                };
                if let Some((whole, after)) = rest.split_at_checked(element.len()) {
                    check_trailer(whole, element.trailer_len)?;
                    let value = &whole[element.header_len..][..element.value_len];
                    self.check(request, &element, whole, value, plan, stats);
                    rest = after;
                } else if element.value_len >= LARGE_VALUE && rest.len() >= element.header_len + DIGITS {
                    let (start, after) = rest.split_at(element.header_len + DIGITS);
                    let end = self.check(request, &element, start, &start[element.header_len..], plan, stats);
                    let skip = element.value_len - 2 * DIGITS;
                    self.large_value = Some(LargeValue { skip, trailer_len: element.trailer_len, end });
                    rest = after;
                    continue;
                } else {
                    break;
                }
            }
            if self.progress.owed == 0 {
                self.finish(request, plan, stats);
            }
        }
        Ok(input.len() - rest.len())
    }

    /// Moves `rest` through a large value. Says whether the value has ended.
    #[cold]
    fn skip_large_value(&mut self, rest: &mut &[u8], stats: &mut Stats) -> Result<bool> {
        let Some(large_value) = &mut self.large_value else {
            return Ok(true);
        };
        let skipped = large_value.skip.min(rest.len());
        large_value.skip -= skipped;
        *rest = &rest[skipped..];
        let Some(end) = rest.split_off(..DIGITS + large_value.trailer_len) else {
            return Ok(false);
        };
        check_trailer(end, large_value.trailer_len)?;
        if large_value.end.is_some_and(|expected| !end.starts_with(&expected)) {
            self.fault("a value with the wrong end", end, stats);
        }
        self.large_value = None;
        Ok(true)
    }

    /// Judges one element, of which `bytes` are at hand. Returns the bytes that its value must end with.
    #[inline(always)]
    fn check(
        &mut self,
        request: Request,
        element: &Element,
        bytes: &[u8],
        value: &[u8],
        plan: &Plan,
        stats: &mut Stats,
    ) -> Option<Digits> {
        let operation = &plan.operations[request.operation];
        let is_first = self.progress.owed == 0;
        let owed = if is_first { request.replies } else { self.progress.owed };
        self.progress.owed = owed - 1 + element.promises;
        if element.kind == Kind::Error {
            self.fault("an error", bytes, stats);
        } else if operation.answer == Answer::OwnValues {
            let keys_end = self.progress.first_key + operation.keys;
            if let Kind::NamedValue(name) = element.kind {
                // The text protocol says nothing of the keys that it did not find.
                while self.progress.next_key < keys_end && self.keys[self.progress.next_key] != name {
                    self.miss(request, plan, stats);
                }
            }
            let key = self.keys[..keys_end].get(self.progress.next_key).copied();
            let is_value = matches!(element.kind, Kind::Value | Kind::NamedValue(_));
            let end = key.filter(|_| is_value).and_then(|key| plan.check_value(key, value, element.value_len));
            match (element.kind, key) {
                _ if end.is_some() => {
                    stats.tallies[request.operation].hits += 1;
                    self.progress.next_key += 1;
                    return end;
                }
                (Kind::Nothing, Some(_)) => self.miss(request, plan, stats),
                (Kind::Nothing | Kind::Array, _) => {}
                _ => {
                    self.fault("not this key's value", bytes, stats);
                    self.progress.next_key += usize::from(key.is_some());
                }
            }
        } else if is_first {
            let tally = &mut stats.tallies[request.operation];
            // The start is a few bytes, for which a loop beats a call to compare them.
            let start = operation.reply_start;
            let as_expected = bytes.len() >= start.len() && bytes.iter().zip(start).all(|(a, b)| a == b);
            match (operation.answer, element.kind) {
                (Answer::HitOrMiss, Kind::Nothing) => tally.misses += 1,
                (Answer::HitOrMiss, _) if as_expected => tally.hits += 1,
                (Answer::Any, Kind::Value | Kind::NamedValue(_) | Kind::Array) => tally.hits += 1,
                (Answer::Any, kind) => tally.misses += u64::from(kind == Kind::Nothing && reply::is_no_data(bytes)),
                // `:0` is a count like any other, but an unnamed refusal is not a success.
                (_, kind) if as_expected && (kind != Kind::Nothing || !start.is_empty()) => {}
                _ => self.fault("an unexpected reply", bytes, stats),
            }
        }
        None
    }

    #[inline(always)]
    fn miss(&mut self, request: Request, plan: &Plan, stats: &mut Stats) {
        stats.tallies[request.operation].misses += 1;
        if let Some(refill) = plan.refill {
            let key = self.keys[self.progress.next_key];
            self.missed.push(key);
            stats.tallies[request.operation].missed_bytes +=
                plan.operations[refill].template(decimal(&key) as u32).value_len as u64;
        }
        self.progress.next_key += 1;
    }

    #[inline(always)]
    fn finish(&mut self, request: Request, plan: &Plan, stats: &mut Stats) {
        let operation = &plan.operations[request.operation];
        let keys_end = self.progress.first_key + operation.keys;
        if operation.answer == Answer::OwnValues && !self.progress.faulty {
            while self.progress.next_key < keys_end {
                self.miss(request, plan, stats);
            }
        }
        if self.progress.faulty {
            self.finish_faulty(request, stats);
        } else {
            stats.tallies[request.operation].requests += 1;
        }
        self.answered += 1;
        self.progress = Progress { first_key: keys_end, next_key: keys_end, ..Progress::default() };
    }

    /// A request that was redirected is counted when it has been repeated.
    #[cold]
    fn finish_faulty(&mut self, request: Request, stats: &mut Stats) {
        self.failed += 1;
        if self.progress.is_redirected {
            self.redirected.push((request.operation, decimal(&self.keys[self.progress.first_key]) as u32));
            self.requests[self.answered].replies = 0;
            stats.redirections += 1;
        } else {
            stats.tallies[request.operation].requests += 1;
            stats.tallies[request.operation].errors += 1;
        }
    }

    #[cold]
    fn fault(&mut self, what: &str, bytes: &[u8], stats: &mut Stats) {
        self.progress.faulty = true;
        if let Some(place) = bytes.strip_prefix(b"-MOVED ") {
            self.progress.is_redirected = true;
            self.redirect = String::from_utf8_lossy(place).split_whitespace().last().map(String::from);
        }
        // A transaction that was redirected ends with an error.
        if !self.progress.is_redirected {
            stats.first_error.get_or_insert_with(|| format!("{what}: {}", quote(bytes)));
        }
    }
}

#[inline(always)]
fn check_trailer(bytes: &[u8], trailer_len: usize) -> Result<()> {
    ensure!(trailer_len == 0 || matches!(bytes, [.., b'\r', b'\n']), "a value is not as long as the server said");
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::options::Load;
    use crate::workload::template::digits;

    /// Answers one request for keys 1, 2, ... with `reply`, `piece` bytes at a time.
    fn answer(options: &str, reply: &[u8], piece: usize) -> Result<[u64; 3]> {
        let plan =
            Plan::new(&Load::from_words(&format!("--key-size 12 --key-prefix key: --multi-key-get 3 {options}"))?)?;
        let operation = &plan.operations[0];
        let mut stats = Stats::new(1);
        let mut batch = Batch::default();
        batch.requests.push(Request { operation: 0, replies: operation.template(0).replies });
        batch.keys.extend((1..=operation.keys as u32).map(digits));
        for bytes in reply.chunks(piece) {
            batch.receive(bytes, &plan, &mut stats)?;
        }
        let tally = &stats.tallies[0];
        assert!(batch.is_answered() && tally.requests == 1, "{options} is unanswered");
        assert_eq!(stats.first_error.is_some(), tally.errors > 0);
        Ok([tally.hits, tally.misses, tally.errors])
    }

    #[test]
    fn replies_count_as_hits_misses_and_errors_however_they_are_cut() {
        let large = |end: &str| format!("$2016\r\n00000001{}{end}\r\n", "x".repeat(2000)).into_bytes();
        let binary = |status: u8, extras: u8, body: &[u8]| {
            let header = [0x81, 0, 0, 0, extras, 0, 0, status, 0, 0, 0, body.len() as u8];
            [&header[..], &[0; 12], body].concat()
        };
        let cases: &[(&str, &[u8], [u64; 3])] = &[
            ("-w get", b"VALUE key:00000001 0 8\r\n00000001\r\nEND\r\n", [1, 0, 0]),
            ("-w get", b"VALUE key:00000001 0 3\r\nabc\r\nEND\r\n", [1, 0, 0]),
            ("-w get", b"END\r\n", [0, 1, 0]),
            ("-w get", b"VALUE key:00000001 0 8\r\n00000002\r\nEND\r\n", [0, 0, 1]),
            ("-w get", b"STORED\r\n", [0, 0, 1]),
            ("-w mget", b"VALUE key:00000002 0 8\r\n00000002\r\nEND\r\n", [1, 2, 0]),
            ("-w mget", b"SERVER_ERROR out of memory\r\n", [0, 0, 1]),
            ("-w set", b"STORED\r\n", [0, 0, 0]),
            ("-w set", b"NOT_STORED\r\n", [0, 0, 1]),
            ("-w delete", b"NOT_FOUND\r\n", [0, 1, 0]),
            ("-w mget -P meta", b"EN\r\nVA 8\r\n00000002\r\nEN\r\n", [1, 2, 0]),
            ("-w mget -P resp", b"*3\r\n$-1\r\n$-1\r\n$8\r\n00000003\r\n", [1, 2, 0]),
            ("-w get -P resp", &large("00000001"), [1, 0, 0]),
            ("-w get -P resp", b"$16\r\n0000000100000009\r\n", [0, 0, 1]),
            ("--command X -P resp", b"+OK\r\n", [0, 0, 0]),
            ("--command X -P resp", b":0\r\n", [0, 0, 0]),
            ("--command X -P resp", b"$-1\r\n", [0, 1, 0]),
            ("--command X -P resp", b"$1\r\na\r\n", [1, 0, 0]),
            ("--command X", b"STORED\r\n", [0, 0, 0]),
            ("--command X", b"END\r\n", [0, 1, 0]),
            ("-w hset -P resp", b":0\r\n", [0, 0, 0]),
            ("-w lrange -P resp", b"*2\r\n$1\r\na\r\n$1\r\nb\r\n", [1, 0, 0]),
            ("-w transaction -P resp", b"+OK\r\n+QUEUED\r\n+QUEUED\r\n*2\r\n-OOM\r\n$-1\r\n", [0, 0, 1]),
            ("-w get -P binary", &binary(0, 4, b"\0\0\0\x0000000001"), [1, 0, 0]),
            ("-w get -P binary", &binary(1, 0, b"Not found"), [0, 1, 0]),
            ("-w set -P binary", &binary(5, 0, b""), [0, 0, 1]),
        ];
        for piece in [1, 2, 7, 100, 2020, 9999] {
            for &(options, reply, expected) in cases {
                let actual = answer(options, reply, piece).unwrap();
                assert_eq!(actual, expected, "{options} in pieces of {piece}: {}", quote(reply));
            }
            let [.., errors] = answer("-w get -P resp", &large("00000002"), piece).unwrap();
            assert_eq!(errors, 1, "a large value's end, in pieces of {piece}");
        }
    }

    #[test]
    fn a_stream_out_of_step_ends_the_load() {
        let cases: [(&[u8], &str); 3] = [
            (b"$1\r\nab\r\n", "not as long"),
            (b"$-1\r\n$-1\r\n", "unasked"),
            (b"\x1b[2J\r\n", "\"\\x1b[2J\", which is no reply"),
        ];
        for (reply, reason) in cases {
            let error = answer("-w get -P resp", reply, 99).unwrap_err().to_string();
            assert!(error.contains(reason), "{error}");
        }
    }
}
