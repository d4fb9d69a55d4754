//! What a transaction counts, or does outside the store, only if it is kept. It may be undone, or run again.

use std::collections::BTreeSet;
use std::time::Duration;

use super::Context;
use crate::insight::ProtocolName;
use crate::instance::{Client, CommandCounter, Counter, Instance};

/// A script can name any number of commands that we lack. Past this many kinds of error, it is counted at once.
const MAX_ERROR_EVENTS: usize = 32;
/// More than the statistics keep of a name.
const MAX_WORD_BYTES: usize = 64;

type CommitAction = Box<dyn FnOnce(&Instance, &Client) + Send>;

#[derive(Default)]
struct Calls {
    command: usize,
    all: u64,
    failed: u64,
}

#[derive(PartialEq, Eq)]
enum ErrorEvent {
    /// With the first word of its line.
    Error(Vec<u8>),
    Unsupported(Vec<Vec<u8>>),
}

#[derive(Default)]
pub struct Deferred {
    /// A transaction uses few different commands, so a search is quick.
    calls: Vec<Calls>,
    /// A command, a time, and the calls that it stands for.
    times: Vec<(usize, Duration, u64)>,
    errors: Vec<(ErrorEvent, u64)>,
    actions: Vec<CommitAction>,
    /// The ids of the clients that it has killed.
    killed: BTreeSet<u64>,
    /// The memory of the messages that it is to publish.
    bytes: usize,
}

impl Deferred {
    #[inline]
    fn calls_of(&mut self, command: usize) -> &mut Calls {
        let at = self.calls.iter().position(|calls| calls.command == command).unwrap_or_else(|| {
            self.calls.push(Calls { command, ..Calls::default() });
            self.calls.len() - 1
        });
        &mut self.calls[at]
    }
}

fn shortened(word: &[u8]) -> Vec<u8> {
    word[..word.len().min(MAX_WORD_BYTES)].to_vec()
}

impl Context<'_> {
    /// How often the running transaction has called one of Redis's commands.
    #[inline]
    pub fn deferred_calls(&mut self, command: usize) -> u64 {
        self.deferred.calls_of(command).all
    }

    #[inline]
    pub fn defer_call(&mut self, command: usize, has_failed: bool) {
        let calls = self.deferred.calls_of(command);
        calls.all += 1;
        calls.failed += u64::from(has_failed);
    }

    /// Records the time of one call, which stands for `calls` of them, in a transaction or not.
    #[cold]
    pub fn time_command(&mut self, command: usize, time: Duration, calls: u64) {
        if self.is_in_scope() {
            return self.deferred.times.push((command, time, calls));
        }
        self.counters.add_to_command(command, CommandCounter::Timed, calls);
        self.counters.add_to_command(command, CommandCounter::TimedNs, time.as_nanos() as u64 * calls);
        self.add_command_time(command, time, calls);
    }

    /// Counts an error of Redis's protocol, in a transaction or not.
    #[cold]
    pub fn count_resp_error(&mut self, line: &[u8]) {
        let kind = line.split(u8::is_ascii_whitespace).next().unwrap_or_default();
        self.defer_error(ErrorEvent::Error(shortened(kind)));
    }

    /// Likewise for a command that we lack. `words` are its name, and its subcommand's if that is what we lack.
    #[cold]
    pub fn count_resp_unsupported(&mut self, words: &[&[u8]]) {
        self.defer_error(ErrorEvent::Unsupported(words.iter().map(|word| shortened(word)).collect()));
    }

    fn defer_error(&mut self, error: ErrorEvent) {
        if let Some((_, count)) = self.deferred.errors.iter_mut().find(|(known, _)| *known == error) {
            *count += 1;
        } else if self.is_in_scope() && self.deferred.errors.len() < MAX_ERROR_EVENTS {
            self.deferred.errors.push((error, 1));
        } else {
            self.count_error_event(&error);
        }
    }

    fn count_error_event(&self, error: &ErrorEvent) {
        match error {
            ErrorEvent::Error(kind) => {
                self.counters.count(Counter::RespErrors);
                self.count_error(ProtocolName::Resp, kind);
            }
            ErrorEvent::Unsupported(words) => {
                self.count_unsupported(ProtocolName::Resp, &words.iter().map(Vec::as_slice).collect::<Vec<_>>());
            }
        }
    }

    /// For an effect that cannot be taken back. Outside a transaction it happens now.
    pub fn on_commit(&mut self, client: &Client, effect: impl FnOnce(&Instance, &Client) + Send + 'static) {
        if self.is_in_scope() { self.deferred.actions.push(Box::new(effect)) } else { effect(self.instance, client) }
    }

    /// Adds to the memory that the running transaction holds for its messages, and returns the total.
    pub(super) fn defer_bytes(&mut self, bytes: usize) -> usize {
        self.deferred.bytes += bytes;
        self.deferred.bytes
    }

    /// Notes that the running transaction closes this client's connection. Returns whether that is news.
    pub fn defer_kill(&mut self, client: &Client) -> bool {
        self.deferred.killed.insert(client.id)
    }

    #[inline]
    pub fn has_killed(&self, client: &Client) -> bool {
        self.deferred.killed.contains(&client.id)
    }

    #[inline]
    pub fn discard_deferred(&mut self) {
        self.deferred.calls.clear();
        self.deferred.bytes = 0;
        (self.deferred.times, self.deferred.errors, self.deferred.actions, self.deferred.killed) = Default::default();
    }

    /// Call it once the transaction's scope has ended, if its work is kept.
    #[inline]
    pub fn commit_deferred(&mut self, client: &Client) {
        for Calls { command, all, failed } in self.deferred.calls.drain(..) {
            self.counters.add_to_command(command, CommandCounter::Calls, all);
            self.counters.add_to_command(command, CommandCounter::Failed, failed);
            self.counters.add(Counter::RespRequests, all);
        }
        for (command, time, calls) in std::mem::take(&mut self.deferred.times) {
            self.time_command(command, time, calls);
        }
        for (error, count) in std::mem::take(&mut self.deferred.errors) {
            (0..count).for_each(|_| self.count_error_event(&error));
        }
        std::mem::take(&mut self.deferred.actions).into_iter().for_each(|effect| effect(self.instance, client));
    }
}
