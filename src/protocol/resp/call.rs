//! Runs one command: the checks that all share, the handler, the error reply and the counts.

use std::fmt::Write as _;
use std::time::Instant;

use smallvec::SmallVec;

use super::Resp;
use super::error::{self, Error, Outcome, quoted};
use super::lookup::{self, Command, Role};
use super::reply::Reply;
use crate::command::{Context, Keys, Refusal, number, string};
use crate::instance::{Client, CommandCounter, Counter};
use crate::protocol::driver::Flow;
use crate::store::{Key, MAX_KEY_BYTES, Scope};

/// A request's words, the command's name first. Their number suits the command's arity.
pub type Args<'a> = &'a [&'a [u8]];
pub type Words<'a> = SmallVec<[&'a [u8]; 72]>;

/// Reading the clock costs as much as a `GET`, so only one call in this many is timed.
const CALLS_PER_TIMING: u64 = 256;

/// What a handler works with. If it returns an error, whatever it wrote is taken back.
pub struct Call<'c, 's> {
    pub cx: &'c mut Context<'s>,
    pub out: Reply<'c>,
    pub client: &'c Client,
    pub state: &'c mut Resp,
    /// The command being run.
    pub command: &'static Command,
    pub flow: Flow,
}

impl<'c, 's> Call<'c, 's> {
    #[inline(always)]
    pub fn new(state: &'c mut Resp, cx: &'c mut Context<'s>, client: &'c Client, out: &'c mut Vec<u8>) -> Self {
        let out = Reply { bytes: out, resp3: state.resp3, budget: cx.reply_budget() };
        Self { cx, out, client, state, command: lookup::GET, flow: Flow::Next }
    }

    /// Answers a client's request, or queues it in the open transaction.
    #[inline]
    pub fn dispatch(&mut self, named: Option<&'static Command>, args: Args) {
        match resolve(named, args) {
            Ok(command) if self.state.is_queueing() && command.role != Role::Control => self.queue(command, args),
            Ok(command) if self.cx.thrifty && self.may_reply_at_length(command, args) => {
                self.flow = Flow::WaitForMemory
            }
            Ok(command) => self.run(command, args),
            // A web page can make a browser post commands to a loopback port.
            Err(_) if is(args[0], "post") || is(args[0], "host:") => self.flow = Flow::Close,
            Err(error) => self.reject(named, error),
        }
    }

    /// As [`Self::dispatch`]. The driver does not know an inline command's key, so it is sampled here.
    pub fn dispatch_inline(&mut self, args: Args) {
        let named = lookup::find(args[0]);
        let key = named.and_then(|command| self.main_key(command, args));
        let probe = key.and_then(|key| self.cx.probe(Some(&key)));
        self.dispatch(named, args);
        if let (Some(probe), Some(key)) = (probe, key) {
            self.cx.end_key(&probe, &key, None);
        }
    }

    #[inline]
    pub fn run(&mut self, command: &'static Command, args: Args) {
        self.run_with(command, |call| (command.run)(call, args));
    }

    /// Runs a command of a transaction or script, which the driver does not see.
    pub fn run_nested(&mut self, command: &'static Command, args: Args) {
        let key = self.main_key(command, args);
        let mut run = |cx: &mut Context| Call::new(self.state, cx, self.client, self.out.bytes).run(command, args);
        match key {
            Some(key) => self.cx.observed(&key, run),
            None => run(self.cx),
        }
    }

    #[inline(always)]
    pub fn run_with(&mut self, command: &'static Command, handler: impl FnOnce(&mut Self) -> Outcome) {
        let (counters, start) = (self.cx.counters, self.out.bytes.len());
        let calls = counters.of_command(command.id, CommandCounter::Calls);
        let timer = calls.is_multiple_of(CALLS_PER_TIMING).then(Instant::now);
        self.command = command;
        if let Err(error) = handler(self) {
            self.out.bytes.truncate(start);
            counters.add_to_command(command.id, CommandCounter::Failed, 1);
            self.fail(error);
        }
        if let Some(timer) = timer {
            counters.add_to_command(command.id, CommandCounter::Timed, 1);
            counters.add_to_command(command.id, CommandCounter::TimedNs, timer.elapsed().as_nanos() as u64);
        }
        if !matches!(self.flow, Flow::Again | Flow::Later) {
            counters.add_to_command(command.id, CommandCounter::Calls, 1);
            counters.count(Counter::RespRequests);
        }
    }

    /// Refuses a request without running it, which dooms an open transaction.
    #[cold]
    pub fn reject(&mut self, command: Option<&Command>, mut error: Error) {
        if let Some(command) = command {
            self.cx.counters.add_to_command(command.id, CommandCounter::Rejected, 1);
            if command.name == "exec" {
                self.state.end_transaction(self.cx);
                error = format!("EXECABORT Transaction discarded because of: {}", &error.0["ERR ".len()..]).into();
            }
        }
        self.state.doom_transaction();
        self.fail(error);
    }

    #[cold]
    pub fn hang_up(&mut self, fault: &str) {
        self.fail(format!("ERR Protocol error: {fault}").into());
        self.flow = Flow::Close;
    }

    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.cx.counters.count(Counter::RespErrors);
        self.out.error(error.0.as_bytes());
    }

    /// Runs `work` with the scope's shards locked, after making room for writes of about `bytes`.
    #[inline]
    pub fn atomically<R>(&mut self, scope: Scope, bytes: usize, work: impl FnOnce(&mut Self) -> R) -> R {
        let section = self.cx.access.enter(scope, bytes);
        let result = work(self);
        self.cx.access.leave(section);
        result
    }

    fn main_key<'a>(&self, command: &Command, args: Args<'a>) -> Option<Key<'a>> {
        command.keys.main(args.len() - 1, args[1..].iter().copied()).map(|key| self.cx.key(key))
    }

    /// The running command's keys.
    #[inline]
    pub fn keys<'a>(&self, args: &[&'a [u8]]) -> Keys<'a> {
        let mut keys = Keys::new();
        self.command.keys.among(args).for_each(|key| keys.push(self.cx.key(key)));
        keys
    }

    /// Refuses a string of `len` bytes if that is over the value limit.
    #[inline]
    pub fn check_len(&self, len: usize) -> Outcome {
        Ok(string::check_len(self.cx.counters, len, self.cx.instance.store.value_limit())?)
    }

    pub fn arity_error(&self) -> Error {
        Error::arity(self.command.name)
    }
}

/// Finds the subcommand, if there is one, and checks the number of words and the keys' lengths.
#[inline]
pub fn resolve(named: Option<&'static Command>, args: Args) -> Outcome<&'static Command> {
    let mut command = named.ok_or_else(|| unknown_command(args))?;
    if command.has_subcommands && args.len() > 1 {
        command = subcommand(command, args[1])?;
    }
    if !command.accepts(args.len()) {
        return Err(Error::arity(command.name));
    }
    let too_long = |word: &[u8]| word.len() > MAX_KEY_BYTES;
    if args.iter().copied().any(too_long) && command.keys.among(args).any(too_long) {
        return Err(error::KEY_TOO_LONG);
    }
    Ok(command)
}

fn subcommand(parent: &Command, word: &[u8]) -> Outcome<&'static Command> {
    let found = parent.subcommands().find(|(name, _)| is(word, name));
    let unknown = || format!("ERR unknown subcommand '{}'. Try {} HELP.", quoted(word), parent.name.to_uppercase());
    Ok(found.ok_or_else(unknown)?.1)
}

#[cold]
fn unknown_command(args: Args) -> Error {
    let mut shown = String::new();
    for arg in &args[1..] {
        let Some(room @ 1..) = 128_usize.checked_sub(shown.len()) else { break };
        let _ = write!(shown, "'{}' ", quoted(&arg[..arg.len().min(room)]));
    }
    let lead = if shown.is_empty() { "" } else { ", with args beginning with: " };
    format!("ERR unknown command '{}'{lead}{shown}", quoted(args[0])).into()
}

/// Whether a word is this keyword, in any case.
#[inline]
pub fn is(word: &[u8], keyword: &str) -> bool {
    word.eq_ignore_ascii_case(keyword.as_bytes())
}

/// The value paired with the keyword that `word` is.
#[inline]
pub fn keyword<T: Copy>(word: &[u8], choices: &[(&str, T)]) -> Option<T> {
    choices.iter().find(|(name, _)| is(word, name)).map(|&(_, value)| value)
}

#[inline]
pub fn integer(word: &[u8]) -> Outcome<i64> {
    number::canonical(word).ok_or(error::NOT_AN_INTEGER)
}

/// Turns a missing key from a refusal into `None`.
#[inline(always)]
pub fn optional<T>(result: Result<T, Refusal>) -> Outcome<Option<T>> {
    match result {
        Ok(found) => Ok(Some(found)),
        Err(Refusal::Missing) => Ok(None),
        Err(refusal) => Err(refusal.into()),
    }
}
