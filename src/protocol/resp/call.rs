//! Runs one command: the checks that all share, the handler, the error reply and the counts.

use std::fmt::Write as _;
use std::time::Instant;

use smallvec::SmallVec;

use super::commands::replication;
use super::error::{self, Error, ErrorKind, Outcome, quoted};
use super::listening::refusal_when_confined;
use super::lookup::{self, Command, CommandKind, KeySpec};
use super::reply::Reply;
use super::slots;
use super::{Resp, out_of_scope};
use crate::command::{Context, Keys, Refusal, number, string};
use crate::instance::broker::Event;
use crate::instance::replication::Access;
use crate::instance::{Client, CommandCounter, Counter};
use crate::protocol::driver::Flow;
use crate::replies::Replies;
use crate::store::{Halt, Key, MAX_KEY_BYTES, Scope};

/// A request's words, the command's name first. Their number suits the command's arity.
pub type Args<'a> = &'a [&'a [u8]];
pub type ArgList<'a> = SmallVec<[&'a [u8]; 72]>;

/// Reading the clock costs as much as a `GET`, so only one call in this many is timed.
const CALLS_PER_TIMING: u64 = 256;

/// `None` if this call is not timed. Otherwise it stands for all the calls since the last timed one, and this counts them.
/// A command's first calls are all timed, so that a rare one is well known. `GET` and `SET` are spared the test.
#[inline(always)]
fn timing_weight(command: &Command, calls: u64) -> Option<u64> {
    if command.id > lookup::SET.id && calls <= CALLS_PER_TIMING {
        return Some(1);
    }
    calls.is_multiple_of(CALLS_PER_TIMING).then(|| calls.clamp(1, CALLS_PER_TIMING))
}

/// What a handler works with. If it returns an error, whatever it wrote is taken back.
pub struct Call<'c, 's> {
    pub cx: &'c mut Context<'s>,
    pub out: Reply<'c>,
    pub client: &'c Client,
    pub state: &'c mut Resp,
    /// The command being run, and its keys if it is run in their scope.
    pub command: &'static Command,
    pub keys: &'c [Key<'c>],
    pub flow: Flow,
}

impl<'c, 's> Call<'c, 's> {
    #[inline(always)]
    pub fn new(state: &'c mut Resp, cx: &'c mut Context<'s>, client: &'c Client, out: &'c mut Replies) -> Self {
        let out = Reply { bytes: out, resp3: state.resp3, budget: cx.reply_budget() };
        Self { cx, out, client, state, command: lookup::GET, keys: &[], flow: Flow::Next }
    }

    /// Answers a client's request, or queues it in the open transaction. `key` is its main key, if that is at hand.
    #[inline]
    pub fn dispatch(&mut self, named: Option<&'static Command>, args: Args, key: Option<&Key>) {
        let resolved = resolve(named, args);
        lookup::set_last_command(self.client, resolved.as_ref().ok().copied().or(named));
        match resolved.and_then(|command| self.route(command, args)) {
            Ok(command) if self.state.is_confined() && !command.is_for_subscribers() => {
                self.reject(Some(command), refusal_when_confined(command));
            }
            Ok(command) if self.cx.access != Access::Open && replication::refuse(self, command) => {}
            Ok(command) if self.state.is_queueing() && command.kind != CommandKind::Control => {
                self.queue(command, args)
            }
            Ok(command) => _ = self.answer(command, |call| call.run_handler(args, key)),
            // A web page can make a browser post commands to a loopback port.
            Err(_) if is(args[0], "post") || is(args[0], "host:") => self.flow = Flow::Close,
            Err(error) => {
                self.count_if_unsupported(named, args);
                self.reject(named, error);
            }
        }
    }

    #[inline(always)]
    fn route(&self, command: &'static Command, args: Args) -> Outcome<&'static Command> {
        if self.state.is_routed { slots::admit(self.cx, command, args).map(|()| command) } else { Ok(command) }
    }

    /// Call it for a request that has been refused.
    #[cold]
    pub fn count_if_unsupported(&mut self, named: Option<&Command>, args: Args) {
        match (named, args.get(1)) {
            (None, _) => self.cx.count_resp_unsupported(&args[..1]),
            (Some(parent), Some(word)) if parent.has_subcommands && parent.subcommand(word).is_none() => {
                self.cx.count_resp_unsupported(&args[..2]);
            }
            _ => {}
        }
    }

    /// As [`Self::dispatch`]. The driver does not know an inline command's key, so it is sampled here.
    pub fn dispatch_inline(&mut self, args: Args) {
        let named = lookup::find(args[0]);
        let key = named.and_then(|command| self.main_key(command, args));
        let replied = self.out.bytes.total_len();
        self.dispatch(named, args, key.as_ref());
        self.sample(key, args, replied);
    }

    fn sample(&mut self, key: Option<Key>, args: Args, replied: usize) {
        if let Some(key) = key {
            let bytes = || {
                args.iter().map(|word| word.len()).sum::<usize>() + self.out.bytes.total_len().saturating_sub(replied)
            };
            self.cx.sample_key(&key, bytes);
        }
    }

    /// Runs a client's own command, and answers whatever comes of it.
    #[inline(always)]
    pub fn answer(&mut self, command: &'static Command, handler: impl FnOnce(&mut Self) -> Outcome) -> Flow {
        self.cx.begin_counts();
        match self.attempt(command, self.cx.counters.of_command(command.id, CommandCounter::Calls), handler) {
            Ok(()) if self.flow.repeats() => {}
            Ok(()) => self.count_call(),
            Err(error) => self.answer_error(error),
        }
        self.flow
    }

    #[cold]
    fn answer_error(&mut self, error: Error) {
        match error.kind {
            ErrorKind::Halted(Halt::Postponed) => {
                self.cx.await_room();
                self.flow = Flow::Park;
            }
            ErrorKind::Budget if self.out.budget.waits() => {
                self.cx.forget_counts();
                self.flow = Flow::WaitForMemory;
            }
            _ => {
                self.cx.forget_continuation();
                self.count_call();
                self.cx.counters.add_to_command(self.command.id, CommandCounter::Failed, 1);
                self.fail(error);
            }
        }
    }

    /// Runs a command of a transaction or script. If it returns an error, the whole transaction or script must end.
    #[inline]
    pub fn run_nested(&mut self, command: &'static Command, args: Args, key: Option<Key>) -> Outcome {
        let calls = self.cx.counters.of_command(command.id, CommandCounter::Calls) + self.cx.deferred_calls(command.id);
        let mut call = Call::new(self.state, self.cx, self.client, self.out.bytes);
        let outcome = match replication::refusal(command, call.cx.access) {
            None => call.attempt(command, calls, |call| call.run_handler(args, key.as_ref())),
            Some(error) => Err(error),
        };
        call.cx.defer_call(command.id, outcome.is_err());
        match outcome {
            Err(error) if error.kind == ErrorKind::Command => call.fail(error),
            outcome => outcome?,
        }
        Ok(())
    }

    /// As [`Self::run_nested`], and shows the command's key to the sampler, as the driver cannot.
    pub fn run_nested_sampled(&mut self, command: &'static Command, args: Args) -> Outcome {
        let (key, replied) = (self.main_key(command, args), self.out.bytes.total_len());
        self.run_nested(command, args, key)?;
        self.sample(key, args, replied);
        Ok(())
    }

    /// Runs a handler, and perhaps times it. `calls` is the number of the command's calls before this one.
    #[inline(always)]
    fn attempt(
        &mut self,
        command: &'static Command,
        calls: u64,
        handler: impl FnOnce(&mut Self) -> Outcome,
    ) -> Outcome {
        let start = self.out.bytes.len();
        let timing = timing_weight(command, calls).map(|weight| (Instant::now(), weight));
        self.command = command;
        let outcome = handler(self);
        if let Some((started, weight)) = timing
            && !self.flow.repeats()
            && !outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Command)
        {
            self.cx.time_command(command.id, started.elapsed(), weight);
        }
        if outcome.is_err() {
            self.out.bytes.truncate(start);
        }
        outcome
    }

    #[inline(always)]
    fn count_call(&self) {
        self.cx.counters.add_to_command(self.command.id, CommandCounter::Calls, 1);
        self.cx.counters.count(Counter::RespRequests);
    }

    /// Runs the command's handler, in the scope of its keys if it wants that.
    #[inline]
    pub(super) fn run_handler(&mut self, args: Args, key: Option<&Key>) -> Outcome {
        if self.cx.observes_reads() {
            self.observe_reads(args);
        }
        self.cx.name_event(Event::Unnamed);
        let (command, state, client) = (self.command, &mut *self.state, self.client);
        if !command.is_scoped {
            return (command.run)(self, args);
        }
        // An error is kept aside. As the scope's result it would be copied several times, also when there is none.
        let mut failure = None;
        let mut run = |cx: &mut Context, out: &mut Replies, keys: &[Key]| match (command.run)(
            &mut Call { command, keys, ..Call::new(state, cx, client, out) },
            args,
        ) {
            Ok(()) => true,
            Err(error) => {
                failure = Some(error);
                false
            }
        };
        let has_one_key =
            matches!(command.keys, KeySpec::At { first, last, .. } if last == first as i8 || args.len() == 2);
        let has_succeeded = if let Some(key) = key.filter(|_| has_one_key) {
            self.cx.with_key(key, self.out.bytes, |cx, out| run(cx, out, std::slice::from_ref(key)))?
        } else {
            let mut keys = Keys::new();
            command.keys.among(args).for_each(|key| keys.push(self.cx.key(key)));
            self.cx.atomically(Scope::keys(&keys), self.out.bytes, |cx, out| run(cx, out, &keys))?
        };
        if has_succeeded { Ok(()) } else { Err(failure.expect("the last run has left its error")) }
    }

    /// Refuses a request without running it, which dooms an open transaction.
    #[cold]
    pub fn reject(&mut self, command: Option<&Command>, mut error: Error) {
        if let Some(command) = command {
            self.cx.counters.add_to_command(command.id, CommandCounter::Rejected, 1);
            if command.name == "exec" {
                self.state.end_transaction(self.cx);
                error = format!("EXECABORT Transaction discarded because of: {}", &error.line["ERR ".len()..]).into();
            }
        }
        self.cx.forget_continuation();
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
        if !error.is_counted {
            self.cx.count_resp_error(error.line.as_bytes());
        }
        self.out.error(error.line.as_bytes());
    }

    /// Runs several commands whole or not at all. `work` may be run more than once, and if it ends with an error that
    /// is not a command's own, all that it did is undone. Inside another transaction it is a part of that one.
    pub fn transaction(&mut self, scope: Scope, mut work: impl FnMut(&mut Call) -> Outcome) -> Outcome {
        let (command, is_nested, db, resp3) = (self.command, self.cx.is_in_scope(), self.state.db, self.state.resp3);
        let rewind = |state: &mut Resp, cx: &mut Context| {
            state.select(db, cx, self.client);
            if state.resp3 != resp3 {
                state.choose_version(resp3, self.client);
            }
            if !is_nested {
                cx.end_run(false, self.client);
            }
        };
        let outcome = self.cx.atomically(scope.undoable(), self.out.bytes, |cx, out| {
            rewind(self.state, cx);
            if !is_nested {
                cx.discard_deferred();
            }
            let outcome = work(&mut Call { command, ..Call::new(self.state, cx, self.client, out) });
            if !is_nested && outcome.as_ref().is_err_and(|error| error.kind != ErrorKind::Command) {
                cx.abort();
            }
            outcome
        });
        let outcome = outcome.unwrap_or_else(|halt| Err(halt.into())).inspect_err(|_| rewind(self.state, self.cx));
        if !is_nested {
            self.cx.end_run(true, self.client);
            match &outcome {
                Err(error) if error.kind != ErrorKind::Command => self.cx.discard_deferred(),
                _ => self.cx.commit_deferred(self.client),
            }
        }
        outcome
    }

    /// The running command's only key, or its first.
    #[inline(always)]
    pub fn key(&self) -> Key<'c> {
        self.keys[0]
    }

    pub fn main_key<'a>(&self, command: &Command, args: Args<'a>) -> Option<Key<'a>> {
        command.keys.main(args.len() - 1, args[1..].iter().copied()).map(|key| self.cx.key(key))
    }

    /// The running command's keys, for a handler that opens its own scope.
    #[inline]
    pub fn keys_among<'a>(&self, args: &[&'a [u8]]) -> Keys<'a> {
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

    /// For a subcommand with too many words, where its arity does not say so.
    pub fn subcommand_error(args: Args) -> Error {
        let (parent, name) = (quoted(args[0]).to_uppercase(), quoted(args[1]));
        format!("ERR unknown subcommand or wrong number of arguments for '{name}'. Try {parent} HELP.").into()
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
    let unknown = || format!("ERR unknown subcommand '{}'. Try {} HELP.", quoted(word), parent.name.to_uppercase());
    Ok(parent.subcommand(word).ok_or_else(unknown)?)
}

#[cold]
fn unknown_command(args: Args) -> Error {
    if let Some(reason) = out_of_scope::reason(args[0]) {
        return format!("ERR unknown command '{}'{reason}", quoted(args[0])).into();
    }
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
