//! `SUBSCRIBE`, `PUBLISH` and their kin.

use super::scan::pattern;
use crate::command::pubsub;
use crate::instance::broker::MAX_CHANNEL_BYTES;
use crate::instance::broker::TopicKind::{self, Channel, Pattern, ShardChannel};
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call};
use crate::protocol::resp::error::{Error, Outcome};
use crate::protocol::resp::reply::Reply;

pub const NO_ROOM_TO_SUBSCRIBE: Error = Error::limit("ERR subscriptions exceed the memory budget for connections");
const NO_ROOM_TO_PUBLISH: Error = Error::limit("ERR messages exceed the memory budget for connections");
const CHANNEL_TOO_LONG: Error = Error::limit("ERR channel exceeds maximum allowed size (128 KiB)");

pub fn subscribe(call: &mut Call, args: Args) -> Outcome {
    join(call, Channel, &args[1..])
}

pub fn psubscribe(call: &mut Call, args: Args) -> Outcome {
    args[1..].iter().try_for_each(|word| pattern(word).map(drop))?;
    join(call, Pattern, &args[1..])
}

pub fn ssubscribe(call: &mut Call, args: Args) -> Outcome {
    join(call, ShardChannel, &args[1..])
}

pub fn unsubscribe(call: &mut Call, args: Args) -> Outcome {
    leave(call, Channel, &args[1..])
}

pub fn punsubscribe(call: &mut Call, args: Args) -> Outcome {
    leave(call, Pattern, &args[1..])
}

pub fn sunsubscribe(call: &mut Call, args: Args) -> Outcome {
    leave(call, ShardChannel, &args[1..])
}

fn confirm(out: &mut Reply, command: &str, name: Option<&[u8]>, count: usize) {
    out.push(3);
    out.bulk(command);
    match name {
        Some(name) => out.bulk(name),
        None => out.null(),
    }
    out.count(count);
}

fn join(call: &mut Call, kind: TopicKind, names: Args) -> Outcome {
    if names.iter().any(|name| name.len() > MAX_CHANNEL_BYTES) {
        return Err(CHANNEL_TOO_LONG);
    }
    let confirm = |name: &[u8], count| confirm(&mut call.out, call.command.name, Some(name), count);
    pubsub::subscribe(call.cx, call.client, kind, names, confirm).map_err(|_| NO_ROOM_TO_SUBSCRIBE)?;
    call.state.note_confirmation(call.cx);
    Ok(())
}

fn leave(call: &mut Call, kind: TopicKind, names: Args) -> Outcome {
    if pubsub::stop_messages(call.cx, call.client, kind, names) {
        call.flow = Flow::Again;
        return Ok(());
    }
    let confirm = |name: Option<&[u8]>, count| confirm(&mut call.out, call.command.name, name, count);
    pubsub::unsubscribe(call.cx, call.client, kind, names, confirm);
    call.state.note_confirmation(call.cx);
    Ok(())
}

/// Ends all subscriptions in silence. Returns false if the request has to be run again first.
pub fn leave_all(call: &mut Call) -> bool {
    if pubsub::is_subscriber(call.cx, call.client) {
        if TopicKind::ALL.map(|kind| pubsub::stop_messages(call.cx, call.client, kind, &[])).contains(&true) {
            return false;
        }
        TopicKind::ALL.into_iter().for_each(|kind| pubsub::unsubscribe(call.cx, call.client, kind, &[], |_, _| {}));
    }
    true
}

pub fn publish(call: &mut Call, args: Args) -> Outcome {
    send(call, Channel, args[1], args[2])
}

pub fn spublish(call: &mut Call, args: Args) -> Outcome {
    send(call, ShardChannel, args[1], args[2])
}

fn send(call: &mut Call, kind: TopicKind, channel: &[u8], message: &[u8]) -> Outcome {
    if channel.len() > MAX_CHANNEL_BYTES {
        return Err(CHANNEL_TOO_LONG);
    }
    if pubsub::must_wait_to_publish(call.cx) {
        call.flow = Flow::Park;
    } else {
        call.out.count(pubsub::publish(call.cx, kind, channel, message).map_err(|_| NO_ROOM_TO_PUBLISH)?);
    }
    Ok(())
}

pub fn channels(call: &mut Call, args: Args) -> Outcome {
    list(call, Channel, args)
}

pub fn shardchannels(call: &mut Call, args: Args) -> Outcome {
    list(call, ShardChannel, args)
}

fn list(call: &mut Call, kind: TopicKind, args: Args) -> Outcome {
    let mut names = call.cx.instance.broker.topic_names(kind);
    match args[2..] {
        [] => {}
        [word] => {
            let pattern = pattern(word)?;
            names.retain(|name| pattern.matches(name));
        }
        _ => return Err(Call::subcommand_error(args)),
    }
    call.out.check_budget(names.iter().map(|name| name.len()).sum())?;
    call.out.array(names.len());
    names.iter().for_each(|name| call.out.bulk(name));
    Ok(())
}

pub fn numsub(call: &mut Call, args: Args) -> Outcome {
    count(call, Channel, &args[2..])
}

pub fn shardnumsub(call: &mut Call, args: Args) -> Outcome {
    count(call, ShardChannel, &args[2..])
}

fn count(call: &mut Call, kind: TopicKind, names: Args) -> Outcome {
    // A script can repeat one long string thousands of times.
    call.out.check_budget(names.iter().map(|name| name.len()).sum())?;
    call.out.array(2 * names.len());
    for name in names {
        call.out.bulk(name);
        call.out.count(call.cx.instance.broker.count_subscribers(kind, name));
    }
    Ok(())
}

pub fn numpat(call: &mut Call, _: Args) -> Outcome {
    call.out.count(call.cx.instance.broker.count_topics(Pattern));
    Ok(())
}
