//! Commands about the connection itself.

use std::sync::atomic::Ordering::Relaxed;

use super::keys::database;
use super::pubsub;
use crate::command::login::log_in;
use crate::command::{number, tracking};
use crate::instance::Labels;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, is, keyword};
use crate::protocol::resp::error::{Outcome, SYNTAX, quoted};
use crate::protocol::resp::{REDIS_VERSION, ReplyMode, slots};
use crate::sys::append::Append;

const MAX_LABEL_BYTES: usize = 1024;
pub const DEFAULT_USER: &[u8] = b"default";

pub fn ping(call: &mut Call, args: Args) -> Outcome {
    match args {
        [_] | [_, _] if call.state.is_confined() => {
            call.out.array(2);
            [b"pong", args.get(1).copied().unwrap_or_default()].into_iter().for_each(|word| call.out.bulk(word));
        }
        [_] => call.out.bytes.append_all([b"+PONG\r\n"]),
        [_, message] => call.out.bulk(message),
        _ => return Err(call.arity_error()),
    }
    Ok(())
}

pub fn select(call: &mut Call, args: Args) -> Outcome {
    call.state.select(slots::permit_database(call.cx, database(args[1])?, "SELECT")?, call.cx, call.client);
    call.out.ok();
    Ok(())
}

pub fn quit(call: &mut Call, _: Args) -> Outcome {
    // Those who redirect to it must know by the time that this is answered.
    call.client.is_closed.store(true, Relaxed);
    call.out.ok();
    call.flow = Flow::Close;
    Ok(())
}

pub fn reset(call: &mut Call, _: Args) -> Outcome {
    if !pubsub::leave_all(call) {
        call.flow = Flow::Again;
        return Ok(());
    }
    tracking::stop(call.cx, call.client);
    if call.cx.instance.config.passwords.is_some() && !call.client.must_log_in() {
        // Running again, behind the login gate, keeps the rest of this batch from slipping past it.
        call.client.set_must_log_in(true);
        call.flow = Flow::Again;
        return Ok(());
    }
    call.state.end_transaction(call.cx);
    call.state.select(0, call.cx, call.client);
    call.state.choose_version(false, call.client);
    // A client that has asked to skip this reply does not read it.
    if call.state.replies == ReplyMode::Off {
        call.state.replies = ReplyMode::On;
    }
    call.client.is_spared.store(false, Relaxed);
    if let Some(labels) = call.client.labels().as_mut() {
        labels.name = Box::default();
    }
    call.out.status("RESET");
    Ok(())
}

/// With no password file, the default user has no password and there is no other.
fn authenticate(call: &Call, user: &[u8], password: &[u8]) -> Outcome {
    let is_open = call.cx.instance.config.passwords.is_none();
    let accepted = if is_open { user == DEFAULT_USER } else { log_in(call.cx, call.client, user, password) };
    if accepted { Ok(()) } else { Err("WRONGPASS invalid username-password pair or user is disabled.".into()) }
}

pub fn auth(call: &mut Call, args: Args) -> Outcome {
    match args[1..] {
        [_] if call.cx.instance.config.passwords.is_none() => {
            return Err("ERR AUTH <password> called without any password configured for the default user. \
                Are you sure your configuration is correct?"
                .into());
        }
        [password] => authenticate(call, DEFAULT_USER, password)?,
        [user, password] => authenticate(call, user, password)?,
        _ => return Err(SYNTAX),
    }
    call.out.ok();
    Ok(())
}

pub fn hello(call: &mut Call, args: Args) -> Outcome {
    let resp3 = match args.get(1).map(|version| number::canonical(version)) {
        None => call.state.resp3,
        Some(None) => return Err("ERR Protocol version is not an integer or out of range".into()),
        Some(Some(version @ (2 | 3))) => version == 3,
        Some(Some(_)) => return Err("NOPROTO unsupported protocol version".into()),
    };
    let (mut login, mut name, mut options) = (None, None, args.get(2..).unwrap_or_default());
    loop {
        match *options {
            [] => break,
            [option, user, password, ref rest @ ..] if is(option, "auth") => {
                (login, options) = (Some((user, password)), rest)
            }
            [option, word, ref rest @ ..] if is(option, "setname") => {
                (name, options) = (Some(label("Client names", word)?), rest)
            }
            [option, ..] => return Err(format!("ERR Syntax error in HELLO option '{}'", quoted(option)).into()),
        }
    }
    if let Some((user, password)) = login {
        authenticate(call, user, password)?;
    }
    if call.client.must_log_in() {
        return Err("NOAUTH HELLO must be called with the client already authenticated, otherwise the \
            HELLO <proto> AUTH <user> <pass> option can be used to authenticate the client and \
            select the RESP protocol version at the same time"
            .into());
    }
    if let Some(name) = name {
        set_label(call, |labels| &mut labels.name, name);
    }
    call.state.choose_version(resp3, call.client);
    call.out.resp3 = resp3;
    let role = if call.cx.instance.replication.is_restricted() { "replica" } else { "master" };
    let out = &mut call.out;
    out.map(7);
    ["server", "redis", "version", REDIS_VERSION, "proto"].iter().for_each(|word| out.bulk(word));
    out.int(if resp3 { 3 } else { 2 });
    out.bulk("id");
    out.int(call.client.id as i64);
    ["mode", super::cluster::mode(call.cx.instance), "role", role, "modules"].iter().for_each(|word| out.bulk(word));
    out.array(0);
    Ok(())
}

type LabelField = fn(&mut Labels) -> &mut Box<[u8]>;

/// A transaction keeps only the label that is replaced, so it holds no more than its commands did.
fn set_label(call: &mut Call, field: LabelField, new: Box<[u8]>) {
    let old = std::mem::replace(field(call.client.labels().get_or_insert_default()), new);
    call.cx.on_rollback(move |_, client| *field(client.labels().get_or_insert_default()) = old);
}

/// Labels appear in `CLIENT LIST`, so they are single printable words.
fn label(what: &str, word: &[u8]) -> Outcome<Box<[u8]>> {
    if !word.iter().all(u8::is_ascii_graphic) {
        return Err(format!("ERR {what} cannot contain spaces, newlines or special characters.").into());
    }
    if word.len() > MAX_LABEL_BYTES {
        return Err(format!("ERR {what} cannot be longer than {MAX_LABEL_BYTES} bytes.").into());
    }
    Ok(word.into())
}

pub fn id(call: &mut Call, _: Args) -> Outcome {
    call.out.int(call.client.id as i64);
    Ok(())
}

pub fn setname(call: &mut Call, args: Args) -> Outcome {
    set_label(call, |labels| &mut labels.name, label("Client names", args[2])?);
    call.out.ok();
    Ok(())
}

pub fn getname(call: &mut Call, _: Args) -> Outcome {
    match call.client.labels().as_ref().filter(|labels| !labels.name.is_empty()) {
        Some(labels) => call.out.bulk(&labels.name),
        None => call.out.null(),
    }
    Ok(())
}

pub fn setinfo(call: &mut Call, args: Args) -> Outcome {
    let attribute = quoted(args[2]);
    let field: LabelField = match args[2] {
        word if is(word, "lib-name") => |labels| &mut labels.library,
        word if is(word, "lib-ver") => |labels| &mut labels.library_version,
        _ => return Err(format!("ERR Unrecognized option '{attribute}'").into()),
    };
    set_label(call, field, label(&attribute, args[3])?);
    call.out.ok();
    Ok(())
}

pub fn no_evict(call: &mut Call, args: Args) -> Outcome {
    let is_spared = keyword(args[2], &[("on", true), ("off", false)]).ok_or(SYNTAX)?;
    let was_spared = call.client.is_spared.swap(is_spared, Relaxed);
    call.cx.on_rollback(move |_, client| client.is_spared.store(was_spared, Relaxed));
    call.out.ok();
    Ok(())
}

/// Its own reply is dropped like any other, unless it turns them on.
pub fn reply(call: &mut Call, args: Args) -> Outcome {
    let modes = [("on", ReplyMode::On), ("off", ReplyMode::Off), ("skip", ReplyMode::Skip(2))];
    match keyword(args[2], &modes).ok_or(SYNTAX)? {
        ReplyMode::Skip(_) if call.state.replies == ReplyMode::Off => {}
        mode => call.state.replies = mode,
    }
    call.out.ok();
    Ok(())
}
