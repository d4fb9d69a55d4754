//! `EVAL` and its kin: what a script locks, and which commands it may call.

use std::borrow::Cow;
use std::ops::ControlFlow;
use std::time::Duration;

use super::keys::is_flush_mode;
use crate::command::Context;
use crate::instance::Client;
use crate::protocol::resp::Resp;
use crate::protocol::resp::call::{Args, Call, integer, resolve};
use crate::protocol::resp::error::{Outcome, quoted};
use crate::protocol::resp::lookup::{Command, KeySpec, Role, find};
use crate::script::{Failure, Host, Invocation, Library, Script, Sha};
use crate::store::Scope;

/// With more declared keys than this, they are sorted for searching.
const FEW_KEYS: usize = 16;

fn library<'s>(cx: &Context<'s>) -> Outcome<&'s Library> {
    if cx.instance.config.allow_scripts {
        Ok(&cx.instance.scripts)
    } else {
        Err("ERR scripts are turned off (--no-scripts)".into())
    }
}

pub fn eval(call: &mut Call, args: Args) -> Outcome {
    run(call, args, Script::load, false)
}

pub fn eval_ro(call: &mut Call, args: Args) -> Outcome {
    run(call, args, Script::load, true)
}

pub fn evalsha(call: &mut Call, args: Args) -> Outcome {
    run(call, args, Script::find, false)
}

pub fn evalsha_ro(call: &mut Call, args: Args) -> Outcome {
    run(call, args, Script::find, true)
}

type Fetch = fn(&[u8], &Library) -> Result<Script, String>;

fn run(call: &mut Call, args: Args, fetch: Fetch, read_only: bool) -> Outcome {
    let library = library(call.cx)?;
    let count = usize::try_from(integer(args[2])?).map_err(|_| "ERR Number of keys can't be negative")?;
    let (declared, values) =
        args[3..].split_at_checked(count).ok_or("ERR Number of keys can't be greater than number of args")?;
    let bytes = if read_only { 0 } else { args[2..].iter().map(|word| word.len()).sum() };
    let (mut keys, mut rules) = (call.keys(args), Rules::new(declared, read_only));
    let start = call.out.bytes.len();
    // Compiling needs no lock.
    call.cx.access.release();
    let script = fetch(args[1], library)?;
    let invocation = Invocation { keys: declared, args: values, time_limit: call.cx.instance.config.script_time_limit };
    loop {
        let scope = if keys.is_empty() { Scope::Everything } else { Scope::Keys(&keys) };
        rules.may_restart = !call.cx.access.is_atomic();
        let outcome = call.atomically(scope, bytes, |call| {
            // A script's SELECT does not outlast it.
            let state = Resp { db: call.state.db, ..Resp::default() };
            let first_key = declared.first().copied();
            let mut host = ScriptHost { cx: call.cx, client: call.client, state, rules: &mut rules, first_key };
            script.run(invocation, &mut host, &mut call.out)
        });
        call.state.select(call.state.db, call.cx, call.client);
        match outcome {
            Ok(()) => return Ok(()),
            Err(Failure::Script(line) | Failure::Limit(line)) => return Err(line.into()),
            Err(Failure::Stopped) => {}
        }
        call.out.bytes.truncate(start);
        keys.clear();
        rules = Rules::new(&[], read_only);
    }
}

struct ScriptHost<'h, 's, 'a> {
    cx: &'h mut Context<'s>,
    client: &'h Client,
    state: Resp,
    rules: &'h mut Rules<'a>,
    first_key: Option<&'a [u8]>,
}

impl Host for ScriptHost<'_, '_, '_> {
    fn call(&mut self, words: Args, resp3: bool, reply: &mut Vec<u8>) -> ControlFlow<()> {
        self.state.resp3 = resp3;
        let mut inner = Call::new(&mut self.state, self.cx, self.client, reply);
        match self.rules.permit(words) {
            // The script as a whole is sampled under its first key.
            Ok(command) if words.get(1).copied() == self.first_key => inner.run(command, words),
            Ok(command) => inner.run_nested(command, words),
            Err(_) if self.rules.must_restart => return ControlFlow::Break(()),
            Err(error) => inner.out.error(error.0.as_bytes()),
        }
        ControlFlow::Continue(())
    }

    fn extra_time(&mut self) -> Duration {
        Duration::ZERO
    }
}

/// What a running script may call.
///
/// Libraries pass a pattern as a key to scripts that list and delete by it. So a script that turns to the whole
/// keyspace before it has written anything is stopped, and run again as if it had declared no keys.
struct Rules<'a> {
    /// If there are none, every shard is locked and any key may be used.
    declared: Cow<'a, [&'a [u8]]>,
    read_only: bool,
    may_restart: bool,
    must_restart: bool,
}

impl<'a> Rules<'a> {
    fn new(declared: Args<'a>, read_only: bool) -> Self {
        let mut declared = Cow::Borrowed(declared);
        if declared.len() > FEW_KEYS {
            declared.to_mut().sort_unstable();
        }
        Self { declared, read_only, may_restart: false, must_restart: false }
    }

    fn allows(&self, key: &[u8]) -> bool {
        match self.declared.len() {
            0 => true,
            1..=FEW_KEYS => self.declared.contains(&key),
            _ => self.declared.binary_search(&key).is_ok(),
        }
    }

    fn permit(&mut self, words: Args) -> Outcome<&'static Command> {
        let named = find(words[0]).ok_or("ERR Unknown Redis command called from script")?;
        if !named.accepts(words.len()) {
            return Err("ERR Wrong number of args calling Redis command from script".into());
        }
        let command = resolve(Some(named), words)?;
        match command.role {
            Role::Write if self.read_only => {
                return Err("ERR Write commands are not allowed from read-only scripts.".into());
            }
            Role::Read | Role::Write | Role::Plain => {}
            _ => return Err("ERR This Redis command is not allowed from script".into()),
        }
        if command.keys == KeySpec::Store && !self.declared.is_empty() {
            self.must_restart = self.may_restart;
            let name = command.name;
            return Err(format!("ERR Script called '{name}', which may reach undeclared keys: declare none").into());
        }
        self.may_restart &= command.role != Role::Write;
        match command.keys.among(words).find(|key| !self.allows(key)) {
            Some(key) => {
                Err(format!("ERR Script accessed the undeclared key '{}': declare all keys, or none", quoted(key))
                    .into())
            }
            None => Ok(command),
        }
    }
}

pub fn load(call: &mut Call, args: Args) -> Outcome {
    call.cx.access.release();
    call.out.bulk(Script::load(args[2], library(call.cx)?)?.sha.as_bytes());
    Ok(())
}

pub fn exists(call: &mut Call, args: Args) -> Outcome {
    let library = library(call.cx)?;
    call.out.array(args.len() - 2);
    args[2..].iter().for_each(|name| call.out.int(Sha::parse(name).and_then(|sha| library.source(sha)).is_some()));
    Ok(())
}

pub fn flush(call: &mut Call, args: Args) -> Outcome {
    if !is_flush_mode(&args[2..]) {
        return Err("ERR SCRIPT FLUSH only support SYNC|ASYNC option".into());
    }
    library(call.cx)?.clear();
    call.out.ok();
    Ok(())
}
