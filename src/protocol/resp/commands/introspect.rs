//! `COMMAND` and the `HELP` subcommands: renderings of the command table.

use std::sync::{LazyLock, OnceLock};

use super::scan::pattern;
use crate::protocol::resp::COMMANDS;
use crate::protocol::resp::call::{Args, Call, is, resolve};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::protocol::resp::lookup::{Command, CommandKind, KeySpec, find, find_row};
use crate::protocol::resp::reply::Reply;
use crate::replies::Replies;

fn top_level() -> impl Iterator<Item = &'static Command> {
    COMMANDS.iter().filter(|command| !command.is_subcommand())
}

pub fn help(call: &mut Call, args: Args) -> Outcome {
    let parent = find(args[0]).expect("the request named a command");
    call.out.array(1 + 2 * parent.subcommands().count());
    call.out.status(format!("{} <subcommand> [<arg> ...]. Subcommands are:", parent.name.to_uppercase()));
    for (name, command) in parent.subcommands() {
        call.out.status(name.to_uppercase());
        call.out.status(format!("    {}", command.summary));
    }
    Ok(())
}

pub fn count(call: &mut Call, _: Args) -> Outcome {
    static COUNT: LazyLock<usize> = LazyLock::new(|| top_level().count());
    call.out.count(*COUNT);
    Ok(())
}

/// The commands named after the subcommand, or else all.
fn chosen(args: Args) -> Vec<Option<&'static Command>> {
    if args.len() > 2 { args[2..].iter().map(|name| find_row(name)).collect() } else { top_level().map(Some).collect() }
}

pub fn info(call: &mut Call, args: Args) -> Outcome {
    if args.len() <= 2 {
        return describe_all(&mut call.out);
    }
    let commands = chosen(args);
    call.out.array(commands.len());
    for command in commands {
        call.out.check_budget(0)?;
        match command {
            Some(command) => describe(command, &mut call.out),
            None => call.out.null(),
        }
    }
    Ok(())
}

/// Many clients ask for this each time that they connect, so it is written once for each version of RESP.
fn describe_all(out: &mut Reply) -> Outcome {
    static REPLIES: [OnceLock<Vec<u8>>; 2] = [const { OnceLock::new() }; 2];
    let reply = REPLIES[usize::from(out.resp3)].get_or_init(|| {
        let mut replies = Replies::default();
        let out = &mut Reply { bytes: &mut replies, resp3: out.resp3, budget: out.budget };
        out.array(top_level().count());
        top_level().for_each(|command| describe(command, out));
        replies.into_parts().0
    });
    out.check_budget(reply.len())?;
    out.bytes.extend_from_slice(reply);
    Ok(())
}

fn categories(command: &Command) -> impl Iterator<Item = &'static str> {
    let effect = match command.kind {
        CommandKind::Read => Some("read"),
        CommandKind::Write => Some("write"),
        _ => None,
    };
    let subject = match command.group {
        "generic" => Some("keyspace"),
        "transactions" => Some("transaction"),
        "sorted-set" => Some("sortedset"),
        "server" | "cluster" => None,
        group => Some(group),
    };
    effect.into_iter().chain(subject)
}

fn describe(command: &Command, out: &mut Reply) {
    let mut flags = match command.kind {
        CommandKind::Read => vec!["readonly"],
        CommandKind::Write => vec!["write"],
        CommandKind::Plain => vec![],
        CommandKind::Session | CommandKind::Control => vec!["noscript"],
        CommandKind::Alone => vec!["noscript", "no_multi"],
    };
    flags.extend(command.needs_no_login().then_some("no_auth"));
    flags.extend(
        matches!(command.keys, KeySpec::Counted | KeySpec::CountedPairs | KeySpec::Listed { .. } | KeySpec::Sorted)
            .then_some("movablekeys"),
    );
    out.array(10);
    out.bulk(command.name);
    out.int(command.arity);
    out.set(flags.len());
    flags.iter().for_each(|flag| out.status(flag));
    let positions = match command.keys {
        KeySpec::At { first, last, step } => [first.into(), last.into(), step.into()],
        KeySpec::Listed { count: 2 } | KeySpec::Sorted => [1; 3],
        _ => [0_i64; 3],
    };
    positions.into_iter().for_each(|position| out.int(position));
    out.set(categories(command).count());
    categories(command).for_each(|category| out.status(format!("@{category}")));
    // Tips and key specifications are for clusters.
    out.set(0);
    out.set(0);
    out.set(command.subcommands().count());
    command.subcommands().for_each(|(_, subcommand)| describe(subcommand, out));
}

pub fn docs(call: &mut Call, args: Args) -> Outcome {
    let commands: Vec<_> = chosen(args).into_iter().flatten().collect();
    call.out.map(commands.len());
    commands.into_iter().try_for_each(|command| {
        document(command, &mut call.out);
        call.out.check_budget(0)
    })
}

fn document(command: &Command, out: &mut Reply) {
    out.bulk(command.name);
    out.map(2 + usize::from(command.has_subcommands));
    ["summary", command.summary, "group", command.group].iter().for_each(|word| out.bulk(word));
    if command.has_subcommands {
        out.bulk("subcommands");
        out.map(command.subcommands().count());
        command.subcommands().for_each(|(_, subcommand)| document(subcommand, out));
    }
}

pub fn list(call: &mut Call, args: Args) -> Outcome {
    let mut commands: Vec<_> = COMMANDS.iter().collect();
    match args[2..] {
        [] => {}
        [option, filter, value] if is(option, "filterby") => match filter {
            _ if is(filter, "pattern") => {
                let pattern = pattern(&value.to_ascii_lowercase())?;
                commands.retain(|command| pattern.matches(command.name.as_bytes()));
            }
            _ if is(filter, "aclcat") => commands.retain(|command| categories(command).any(|name| is(value, name))),
            _ if is(filter, "module") => commands.clear(),
            _ => return Err(SYNTAX),
        },
        _ => return Err(SYNTAX),
    }
    call.out.array(commands.len());
    commands.iter().for_each(|command| call.out.bulk(command.name));
    Ok(())
}

pub fn getkeys(call: &mut Call, args: Args) -> Outcome {
    let words = &args[2..];
    let named = find(words[0]).ok_or("ERR Invalid command specified")?;
    let resolved = resolve(Some(named), words);
    if matches!(resolved.as_ref().unwrap_or(&named).keys, KeySpec::None | KeySpec::Store) {
        return Err("ERR The command has no key arguments".into());
    }
    let keys = resolved.map_err(|_| "ERR Invalid number of arguments specified for command")?.keys;
    let first_counted = match keys {
        KeySpec::CountedPairs => Some(0),
        KeySpec::Counted if named.group != "scripting" => Some(0),
        KeySpec::Listed { count } => Some(usize::from(count) - 1),
        _ => None,
    };
    if first_counted.is_some_and(|first| keys.among(words).nth(first).is_none()) {
        return Err("ERR Invalid arguments specified for command".into());
    }
    // A script can repeat one long string thousands of times.
    call.out.check_budget(keys.among(words).map(<[u8]>::len).sum())?;
    call.out.array(keys.among(words).count());
    keys.among(words).for_each(|key| call.out.bulk(key));
    Ok(())
}
