//! `EVAL` and its kin: what a script locks, and which commands it may call.
//!
//! A script is a transaction that starts with its declared keys locked, and locks any others as it meets them.

use std::ops::ControlFlow;
use std::time::Duration;

use super::keys::is_flush_mode;
use crate::cluster::slot_of;
use crate::command::Context;
use crate::instance::Client;
use crate::instance::replication::{Access, SCRIPT_LOADED, SCRIPTS_FLUSHED};
use crate::protocol::resp::call::{Args, Call, integer, resolve};
use crate::protocol::resp::error::{Error, ErrorKind, Outcome, REPLY_TOO_LARGE, REPLY_TOO_LARGE_LINE};
use crate::protocol::resp::lookup::{Command, CommandKind, KeySpec, find};
use crate::protocol::resp::shebang::{self, Flags};
use crate::protocol::resp::slots;
use crate::protocol::resp::slots::Reach;
use crate::protocol::resp::{Resp, out_of_scope};
use crate::replies::Replies;
use crate::script::{Failure, Host, Invocation, Script, ScriptCache, Sha};
use crate::store::{ClassUsage, Key, Scope};

/// Added to the time limit for each stored key, so that a script which scans them can visit them all.
const TIME_PER_KEY: Duration = Duration::from_micros(5);

fn cache<'s>(cx: &Context<'s>) -> Outcome<&'s ScriptCache> {
    if cx.instance.config.allow_scripts {
        Ok(&cx.instance.scripts)
    } else {
        Err("ERR scripts are turned off (--no-scripts)".into())
    }
}

pub fn eval(call: &mut Call, args: Args) -> Outcome {
    run(call, args, compile, false)
}

pub fn eval_ro(call: &mut Call, args: Args) -> Outcome {
    run(call, args, compile, true)
}

pub fn evalsha(call: &mut Call, args: Args) -> Outcome {
    run(call, args, recall, false)
}

pub fn evalsha_ro(call: &mut Call, args: Args) -> Outcome {
    run(call, args, recall, true)
}

type Fetch = fn(&[u8], &ScriptCache) -> Outcome<(Script, Option<Flags>)>;

fn compile(source: &[u8], cache: &ScriptCache) -> Outcome<(Script, Option<Flags>)> {
    // A script with a bad shebang must not reach the cache.
    let flags = shebang::flags(source)?;
    Ok((Script::load(source, cache)?, flags))
}

fn recall(name: &[u8], cache: &ScriptCache) -> Outcome<(Script, Option<Flags>)> {
    let script = Script::find(name, cache)?;
    let flags = shebang::flags(script.source())?;
    Ok((script, flags))
}

/// Whether a request runs a script that has declared that it does not write. `script` is the word after the name.
pub fn declares_no_writes(command: &Command, script: &[u8], cx: &Context) -> bool {
    let declares = |source: &[u8]| matches!(shebang::flags(source), Ok(Some(Flags { no_writes: true, .. })));
    match command.name {
        "eval" => declares(script),
        "evalsha" => Sha::parse(script).and_then(|sha| cx.instance.scripts.source(sha)).is_some_and(|it| declares(&it)),
        _ => false,
    }
}

/// Refuses a script, before it starts, if what it has declared cannot be done here and now.
fn admit(flags: Flags, read_only: bool, cx: &mut Context) -> Outcome {
    if flags.no_cluster && cx.instance.is_cluster_node() {
        return Err("ERR Can not run script on cluster, 'no-cluster' flag is set.".into());
    }
    if flags.no_writes {
        return Ok(());
    }
    if cx.access != Access::Open {
        return Err(super::replication::READ_ONLY);
    }
    if read_only {
        return Err("ERR Can not execute a script with write flag using *_ro command.".into());
    }
    if !flags.allow_oom {
        cx.require_room()?;
    }
    Ok(())
}

fn run(call: &mut Call, args: Args, fetch: Fetch, read_only: bool) -> Outcome {
    let cache = cache(call.cx)?;
    let count = usize::try_from(integer(args[2])?).map_err(|_| "ERR Number of keys can't be negative")?;
    let (declared, values) =
        args[3..].split_at_checked(count).ok_or("ERR Number of keys can't be greater than number of args")?;
    let (keys, (script, flags)) = (call.keys_among(args), fetch(args[1], cache)?);
    let invocation = Invocation { keys: declared, args: values, time_limit: call.cx.instance.script_time_limit() };
    call.transaction(Scope::keys(&keys), |call| {
        flags.map_or(Ok(()), |flags| admit(flags, read_only, call.cx))?;
        let read_only = read_only || flags.is_some_and(|flags| flags.no_writes);
        // A script's SELECT does not outlast it.
        let (state, first_key) = (Resp { db: call.state.db, ..Resp::default() }, keys.first().copied());
        let (client, replied) = (call.client, call.out.bytes.len());
        let reach = match flags {
            Some(flags) if !flags.allow_cross_slot_keys && call.cx.instance.is_cluster_node() => {
                Reach::One(declared.first().map(|key| slot_of(key)))
            }
            _ => Reach::Any,
        };
        let mut host =
            ScriptHost { cx: call.cx, client, state, read_only, reach, first_key, stop: None, last_error: None };
        let (outcome, ScriptHost { stop, last_error, .. }) = (script.run(invocation, &mut host, &mut call.out), host);
        let error_line = match &outcome {
            Ok(()) => call.out.bytes[replied..].strip_prefix(b"-"),
            Err(Failure::Script(line)) => Some(line.as_bytes()),
            Err(_) => None,
        };
        // An error that a command gave the script is counted already. One of its own may start with a key.
        if let Some(line) = error_line.filter(|line| last_error.is_none_or(|last| !line.starts_with(&last))) {
            call.cx.count_resp_error(if call.cx.instance.config.allow_dumps { line } else { b"ERR" });
        }
        call.state.select(call.state.db, call.cx, call.client);
        outcome.map_err(|failure| match failure {
            Failure::Script(line) => Error { is_counted: true, ..line.into() },
            Failure::Limit(line) if line.starts_with(REPLY_TOO_LARGE_LINE) => REPLY_TOO_LARGE,
            Failure::Limit(line) => Error::from(line).into_limit(),
            Failure::Stopped => stop.expect("the host knows why it stopped"),
        })
    })
}

struct ScriptHost<'h, 's> {
    cx: &'h mut Context<'s>,
    client: &'h Client,
    state: Resp,
    read_only: bool,
    reach: Reach,
    first_key: Option<Key<'h>>,
    /// The error that ended the script, which it could not catch.
    stop: Option<Error>,
    /// The line of the latest error that a command gave it.
    last_error: Option<Vec<u8>>,
}

impl Host for ScriptHost<'_, '_> {
    fn call(&mut self, words: Args, resp3: bool, reply: &mut Vec<u8>) -> ControlFlow<()> {
        self.state.resp3 = resp3;
        let first_key = self.first_key.filter(|key| key.db() == self.state.db && words.get(1) == Some(&key.bytes));
        Replies::copied_to(reply, |reply| {
            let mut inner = Call::new(&mut self.state, self.cx, self.client, reply);
            let outcome = match permit(inner.cx, words, self.read_only, &mut self.reach) {
                // The script as a whole is sampled under its first key.
                Ok(command) if first_key.is_some() && matches!(command.keys, KeySpec::At { first: 1, .. }) => {
                    inner.run_nested(command, words, first_key)
                }
                Ok(command) => inner.run_nested_sampled(command, words),
                Err(error) if error.kind == ErrorKind::Command => {
                    inner.count_if_unsupported(find(words[0]), words);
                    inner.fail(*error);
                    Ok(())
                }
                Err(error) => Err(*error),
            };
            if let Err(error) = outcome {
                self.stop = Some(error);
            }
        });
        if let Some(line) = reply.strip_prefix(b"-") {
            self.last_error = Some(line.trim_ascii_end().to_vec());
        }
        if self.stop.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    }

    fn extra_time(&mut self) -> Duration {
        if !self.cx.is_alone() {
            return Duration::ZERO;
        }
        // The keys that it has deleted so far keep their slots until it commits, so they still count.
        let keys: usize = self.cx.usage().classes.iter().map(ClassUsage::items).sum();
        TIME_PER_KEY * u32::try_from(keys).unwrap_or(u32::MAX)
    }
}

/// The command that a script's words name, if it may call that. The error is boxed to keep the usual result in registers.
fn permit(cx: &Context, words: Args, read_only: bool, reach: &mut Reach) -> Result<&'static Command, Box<Error>> {
    let refuse = |line: &'static str| Err(Box::new(line.into()));
    let Some(named) = find(words[0]) else {
        let reason = out_of_scope::reason(words[0]).unwrap_or_default();
        return Err(Box::new(format!("ERR Unknown Redis command called from script{reason}").into()));
    };
    if !named.accepts(words.len()) {
        return refuse("ERR Wrong number of args calling Redis command from script");
    }
    let command = resolve(Some(named), words)?;
    match command.kind {
        CommandKind::Write if read_only => return refuse("ERR Write commands are not allowed from read-only scripts."),
        CommandKind::Read | CommandKind::Write | CommandKind::Plain => {}
        _ => return refuse("ERR This Redis command is not allowed from script"),
    }
    slots::admit_from_script(cx, command, words, reach)?;
    Ok(command)
}

pub fn load(call: &mut Call, args: Args) -> Outcome {
    call.out.bulk(compile(args[2], cache(call.cx)?)?.0.sha.as_bytes());
    tell_replicas(call, SCRIPT_LOADED, args[2]);
    Ok(())
}

pub fn exists(call: &mut Call, args: Args) -> Outcome {
    let cache = cache(call.cx)?;
    call.out.array(args.len() - 2);
    args[2..].iter().for_each(|name| call.out.int(Sha::parse(name).and_then(|sha| cache.source(sha)).is_some()));
    Ok(())
}

pub fn flush(call: &mut Call, args: Args) -> Outcome {
    if !is_flush_mode(&args[2..]) {
        return Err("ERR SCRIPT FLUSH only support SYNC|ASYNC option".into());
    }
    let scripts = cache(call.cx)?.clear();
    call.cx.on_rollback(move |instance, _| {
        scripts.iter().for_each(|(sha, source)| _ = instance.scripts.add(*sha, source))
    });
    tell_replicas(call, SCRIPTS_FLUSHED, b"");
    call.out.ok();
    Ok(())
}

fn tell_replicas(call: &mut Call, kind: u8, body: &[u8]) {
    let body = body.to_vec();
    call.cx.on_commit(call.client, move |instance, _| instance.replication.tell_replicas(&instance.store, kind, &body));
}
