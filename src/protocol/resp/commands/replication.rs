//! Replicas and their primary: choosing the role, asking for it, and what a replica refuses.

use std::fmt::Display;
use std::sync::atomic::Ordering::Relaxed;

use super::expiry::timeout_ms;
use super::keys::permit_listing;
use crate::clock::Deadline;
use crate::command::number;
use crate::instance::replication::{Access, LinkPhase, MAX_REPLICAS, VERSION};
use crate::instance::{Instance, Interruption};
use crate::mailbox::{Detachment, LoopMessage};
use crate::primary::Address;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::protocol::resp::lookup::{Command, CommandKind};
use crate::store::FeedPosition;

pub const READ_ONLY: Error = Error::fixed("READONLY You can't write against a read only replica.");
const LOADING: Error = Error::fixed("LOADING the replica is loading its copy of the primary");

/// What a server with this access answers in place of running the command.
#[inline]
pub fn refusal(command: &Command, access: Access) -> Option<Error> {
    match access {
        Access::Open => None,
        _ if command.kind == CommandKind::Write || command.name == "delprefix" => Some(READ_ONLY),
        Access::Loading if command.kind == CommandKind::Read => Some(LOADING),
        _ => None,
    }
}

/// Refuses a client's own request if the server's role calls for that, and returns whether it has.
#[cold]
pub fn refuse(call: &mut Call, command: &'static Command) -> bool {
    // A blocked request comes back for a reply that is already made.
    let is_collecting = call.cx.is_resuming() && command.name != "delprefix";
    let Some(error) = refusal(command, call.cx.access).filter(|_| !is_collecting) else { return false };
    if call.cx.awaits_promotion() {
        call.flow = Flow::Park;
    } else {
        call.reject(Some(command), error);
    }
    true
}

/// Outside a transaction it answers once the store has the role.
pub fn replicaof(call: &mut Call, args: Args) -> Outcome {
    let (instance, id) = (call.cx.instance, call.client.id);
    let primary =
        if is(args[1], "no") && is(args[2], "one") { None } else { Some(primary(instance, args[1], args[2])?) };
    let ask = move |instance: &Instance, primary| {
        instance.replication.ask_for(primary).inspect(|_| log::info!("connection {id} has changed the role")).is_some()
    };
    if call.cx.is_in_scope() {
        call.cx.on_commit(call.client, move |instance, _| _ = ask(instance, primary));
        call.out.ok();
        return Ok(());
    }
    let is_needless = call.cx.resume().unwrap_or_else(|| !ask(instance, primary.clone()) && primary.is_some());
    if instance.replication.is_settled_or_wake(|| call.cx.wake_handle()) {
        call.out.status(if is_needless { "OK Already connected to specified master" } else { "OK" });
    } else {
        call.cx.suspend_repeatable(is_needless, 0);
        call.flow = Flow::Park;
    }
    Ok(())
}

fn primary(instance: &Instance, host: &[u8], port: &[u8]) -> Outcome<Address> {
    let port = number::canonical(port).and_then(|port| u16::try_from(port).ok()).ok_or("ERR Invalid master port")?;
    let address = Address::new(host, port).ok_or("ERR Invalid master host")?;
    if !instance.config.allow_flush {
        return Err("ERR becoming a replica drops every key, which -F forbids; use --replica-of".into());
    }
    Ok(address)
}

/// `OSTIASYNC version history offset port [host]`. The connection then leaves its loop, and carries the stream.
pub fn sync(call: &mut Call, args: Args) -> Outcome {
    permit_listing(call).map_err(|_| "ERR a replica would get every key, which -X forbids")?;
    let numbers: Option<Vec<u64>> = args[1..].iter().take(4).map(|word| number::unsigned(word)).collect();
    let Some(&[VERSION, history, offset, port]) = numbers.as_deref() else {
        return Err(format!("ERR this server sends version {VERSION} of the stream").into());
    };
    let peer = call.client.peer_address().map_or("localhost".into(), |peer| peer.ip().to_canonical().to_string());
    let host = args.get(5).copied().unwrap_or(peer.as_bytes());
    let address =
        u16::try_from(port).ok().and_then(|port| Address::new(host, port)).filter(|_| args.len() <= 6).ok_or(SYNTAX)?;
    let replication = &call.cx.instance.replication;
    // Two servers that follow one another must not empty each other.
    if replication.link().is_some_and(|(_, link)| link.phase != LinkPhase::Up) {
        return Err("NOMASTERLINK this server is a replica, and its own link is down".into());
    }
    if replication.replicas().len() >= MAX_REPLICAS {
        return Err(format!("ERR this server has {MAX_REPLICAS} replicas already").into());
    }
    let (handle, reached) = (call.cx.wake_handle(), FeedPosition { history, offset });
    handle.mailbox.send(LoopMessage::Detach(Detachment { connection: handle.connection, address, reached }.into()));
    call.flow = Flow::Park;
    Ok(())
}

pub fn role(call: &mut Call, _: Args) -> Outcome {
    let (Instance { replication, store, .. }, out) = (call.cx.instance, &mut call.out);
    if let Some((primary, link)) = replication.link() {
        out.array(5);
        out.bulk("slave");
        out.bulk(primary.host);
        out.int(primary.port);
        out.bulk(match link.phase {
            LinkPhase::Connecting => "connect",
            LinkPhase::Copying => "sync",
            LinkPhase::Up => "connected",
        });
        out.int(if link.phase == LinkPhase::Up { link.offset as i64 } else { -1 });
        return Ok(());
    }
    let replicas = replication.replicas();
    let online: Vec<_> = replicas.iter().filter_map(|replica| Some((&replica.address, replica.offset()?))).collect();
    out.array(3);
    out.bulk("master");
    out.int(store.feed().end().offset as i64);
    out.array(online.len());
    for (address, offset) in online {
        out.array(3);
        [&address.host, &address.port.to_string(), &offset.to_string()].into_iter().for_each(|word| out.bulk(word));
    }
    Ok(())
}

/// The fields of `INFO replication`.
pub fn show_fields(instance: &Instance, mut field: impl FnMut(&str, &dyn Display)) {
    let (Instance { replication, store, .. }, now_ms) = (instance, instance.clock.now().ms);
    let secs_since = |ms: u64| (now_ms.saturating_sub(ms) / 1000) as i64;
    let (link, end) = (replication.link(), store.feed().end());
    field("role", &if link.is_some() { "slave" } else { "master" });
    if let Some((primary, link)) = &link {
        let is_up = link.phase == LinkPhase::Up;
        field("master_host", &primary.host);
        field("master_port", &primary.port);
        field("master_link_status", &if is_up { "up" } else { "down" });
        field("master_last_io_seconds_ago", &if is_up { secs_since(link.heard_ms) } else { -1 });
        field("master_sync_in_progress", &u8::from(link.phase == LinkPhase::Copying));
        field("slave_read_repl_offset", &link.offset);
        field("slave_repl_offset", &link.offset);
        if !is_up {
            field("master_link_down_since_seconds", &link.down_since_ms.map_or(-1, secs_since));
        }
        link.fault.iter().for_each(|fault| field("master_link_error", fault));
        field("slave_priority", &replication.priority.load(Relaxed));
        field("slave_read_only", &1);
        field("replica_announced", &1);
        field("replica_lost_keys", &store.feed().losses());
    }
    let replicas = replication.replicas();
    field("connected_slaves", &replicas.len());
    for (number, replica) in replicas.iter().enumerate() {
        let (Address { host, port }, lag) = (&replica.address, secs_since(replica.heard_ms.load(Relaxed)));
        let (state, offset) = replica.offset().map_or(("send_bulk", 0), |offset| ("online", offset));
        field(&format!("slave{number}"), &format!("ip={host},port={port},state={state},offset={offset},lag={lag}"));
    }
    let (kept_bytes, _) = store.feed().usage();
    field("master_replid", &format_args!("{:040x}", end.history));
    field("master_repl_offset", &link.map_or(end.offset, |(_, link)| link.offset));
    field("repl_backlog_active", &u8::from(end.history != 0));
    field("repl_backlog_size", &store.feed_limit());
    field("repl_backlog_histlen", &kept_bytes);
}

/// `CLIENT KILL TYPE master`, or else `TYPE replica`.
pub fn kill_links(call: &mut Call, to_primary: bool) -> Outcome {
    let replication = &call.cx.instance.replication;
    let replicas = if to_primary { Vec::new() } else { replication.replicas() };
    let has_link = to_primary && replication.link().is_some_and(|(_, link)| link.phase != LinkPhase::Connecting);
    call.out.count(replicas.len() + usize::from(has_link));
    call.cx.on_commit(call.client, move |instance, _| {
        replicas.iter().for_each(|replica| replica.dismiss());
        if has_link {
            instance.replication.break_link();
        }
    });
    Ok(())
}

/// `READONLY` and `READWRITE` say whether a client will read from replicas. It is served either way.
pub fn read_mode(call: &mut Call, _: Args) -> Outcome {
    call.out.ok();
    Ok(())
}

/// Sentinel sends it with every change of role, and goes on whatever it answers.
pub fn config_rewrite(_: &mut Call, _: Args) -> Outcome {
    Err("ERR The server is running without a config file".into())
}

#[derive(Clone, Copy)]
struct Wait {
    deadline: Deadline,
    /// All that was done when the request came, by any client.
    offset: u64,
    role: u64,
}

pub fn wait(call: &mut Call, args: Args) -> Outcome {
    let (now, client, Instance { replication, store, .. }) = (call.cx.now(), call.client, call.cx.instance);
    let (wanted, timeout_ms) = (integer(args[1])?.max(0) as usize, timeout_ms(args[2], now)?);
    let inherited = call.cx.resume_inherited();
    if call.cx.access != Access::Open && !call.cx.is_resuming() {
        return Err("ERR WAIT cannot be used with replica instances.".into());
    }
    if wanted == 0 || call.cx.is_in_scope() {
        call.out.count(replication.count_at(store.feed().end().offset, 0, || call.cx.wake_handle()));
        return Ok(());
    }
    let wait = call.cx.resume().unwrap_or_else(|| {
        client.begin_block();
        let deadline = if timeout_ms == 0 { Deadline::NEVER } else { Deadline(now.ms + timeout_ms) };
        let deadline = inherited.map_or(deadline, |wait| wait.deadline);
        Wait { deadline, offset: store.feed().end().offset, role: replication.role_number() }
    });
    let count = replication.count_at(wait.offset, wanted, || call.cx.wake_handle());
    // After a change of role, an offset is that of other writes.
    let is_demoted = replication.role_number() != wait.role || replication.is_restricted();
    if count < wanted && !is_demoted && !now.has_reached(wait.deadline) && !client.is_interrupted() {
        call.cx.suspend_until(wait, wait.deadline);
        call.cx.wake_at(client.connection(), wait.deadline);
        call.flow = Flow::Park;
        return Ok(());
    }
    match client.end_block() {
        Some(Interruption::Error) => return Err(super::blocking::UNBLOCKED),
        _ if is_demoted => return Err(crate::instance::replication::DEMOTED.into()),
        _ => call.out.count(count),
    }
    Ok(())
}
