//! The subcommands of `CLIENT` with which an operator sees and steers the connections of all protocols.

use std::collections::HashSet;
use std::fmt::Write as _;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use super::connection::DEFAULT_USER;
use super::expiry::timeout_ms;
use crate::command::{Context, number};
use crate::instance::{Buffered, Client, Instance, Interruption, PauseMode};
use crate::mailbox::{ConnectionId, LoopMessage};
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, integer, is, keyword};
use crate::protocol::resp::error::{Outcome, SYNTAX, quoted};
use crate::protocol::resp::lookup::last_command;

/// A user's name must stay one word of the list.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%');

pub fn address(address: Option<SocketAddr>) -> String {
    address.map_or("unix:0".into(), |address| address.to_string())
}

fn secs_since(ms: u64, now_ms: u64) -> u64 {
    now_ms.saturating_sub(ms) / 1000
}

/// Empty until a client that has to log in has done so.
fn user(client: &Client, instance: &Instance) -> Box<[u8]> {
    match &instance.config.passwords {
        None => DEFAULT_USER.into(),
        Some(_) if client.must_log_in() => Box::default(),
        Some(_) => client.labels().as_ref().map(|labels| labels.user.clone()).unwrap_or_default(),
    }
}

/// `argv-mem`, `obl` and `oll` count copies and buffers that only Redis has. Clients insist on them.
fn describe(client: &Client, instance: &Instance, now_ms: u64, text: &mut String) {
    let labels = client.labels().clone().unwrap_or_default();
    let [name, library, version] =
        [&labels.name, &labels.library, &labels.library_version].map(|label| String::from_utf8_lossy(label));
    let ((queued, watched), Buffered { input, input_room, output, total }) = (client.transaction(), client.buffered());
    let (listening, output) = (labels.listening, output + client.push_bytes());
    let [channels, patterns, shard_channels] = listening.subscriptions;
    let states = [
        (listening.is_subscriber(), 'P'),
        (queued.is_some(), 'x'),
        (client.is_blocked(), 'b'),
        (listening.is_tracking, 't'),
        (listening.has_broken_redirect, 'R'),
        (listening.is_broadcast, 'B'),
        (client.peer_address().is_none(), 'U'),
        (client.is_spared.load(Relaxed), 'e'),
    ];
    let flags: String = states.into_iter().filter_map(|(is_so, letter)| is_so.then_some(letter)).collect();
    let _ = writeln!(
        text,
        "id={} addr={} laddr={} fd={} name={name} age={} idle={} flags={} db={} sub={channels} psub={patterns} \
         ssub={shard_channels} multi={} watch={watched} qbuf={input} qbuf-free={input_room} argv-mem=0 obl=0 \
         oll=0 omem={output} tot-mem={} cmd={} user={} redir={} resp={} lib-name={library} lib-ver={version}",
        client.id,
        address(client.peer_address()),
        address(client.local_address()),
        client.fd,
        secs_since(client.connected_ms, now_ms),
        secs_since(client.last_active_ms.load(Relaxed), now_ms),
        if flags.is_empty() { "N" } else { &flags },
        client.db.load(Relaxed),
        queued.map_or(-1, i64::from),
        total + client.push_bytes(),
        last_command(client).map_or("NULL", |command| command.name),
        percent_encode(&user(client, instance), ESCAPED),
        listening.shown_redirect(),
        client.resp_version.load(Relaxed),
    );
}

/// Each with the number of its loop, in the order of their ids.
fn all(instance: &Instance) -> Vec<(usize, Arc<Client>)> {
    let of_loop = |number: usize| instance.loops[number].clients.list().into_iter().map(move |client| (number, client));
    let mut clients: Vec<_> = (0..instance.loops.len()).flat_map(of_loop).collect();
    clients.sort_by_key(|(_, client)| client.id);
    clients
}

/// As [`all`], for the one that has this id.
fn with_id(instance: &Instance, id: u64) -> Vec<(usize, Arc<Client>)> {
    instance.find_client(id).map(|found| (found.loop_number, found.client)).into_iter().collect()
}

fn send(instance: &Instance, message: fn(ConnectionId) -> LoopMessage, clients: &[(usize, Arc<Client>)]) {
    clients.iter().for_each(|(number, client)| instance.loops[*number].mailbox.leave(message(client.connection())));
    if !clients.is_empty() {
        instance.loops.iter().for_each(|state| state.mailbox.wake());
    }
}

/// Nothing is popped for them from here on, though their loops have yet to hear of it.
fn close(instance: &Instance, clients: &[(usize, Arc<Client>)]) {
    clients.iter().for_each(|(_, client)| client.is_closed.store(true, Relaxed));
    send(instance, LoopMessage::Close, clients);
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum ClientType {
    Normal,
    Subscriber,
    /// The links between servers are not among the loops' connections.
    Primary,
    Replica,
}

impl ClientType {
    fn named(word: &[u8]) -> Outcome<Self> {
        let (normal, link) = (Self::Normal, Self::Replica);
        let types = [
            ("normal", normal),
            ("pubsub", Self::Subscriber),
            ("master", Self::Primary),
            ("replica", link),
            ("slave", link),
        ];
        Ok(keyword(word, &types).ok_or_else(|| format!("ERR Unknown client type '{}'", quoted(word)))?)
    }

    fn of(client: &Client) -> Self {
        if client.listening().is_subscriber() { Self::Subscriber } else { Self::Normal }
    }
}

pub fn info(call: &mut Call, _: Args) -> Outcome {
    let mut text = String::new();
    describe(call.client, call.cx.instance, call.cx.now().ms, &mut text);
    call.out.text(&text);
    Ok(())
}

pub fn list(call: &mut Call, args: Args) -> Outcome {
    let mut clients = all(call.cx.instance);
    match args[2..] {
        [] => {}
        [option, kind] if is(option, "type") => {
            let wanted = ClientType::named(kind)?;
            clients.retain(|(_, client)| ClientType::of(client) == wanted);
        }
        [option, _, ..] if is(option, "id") => {
            let ids: Option<HashSet<_>> = args[3..].iter().map(|id| number::canonical(id)).collect();
            let ids = ids.ok_or("ERR Invalid client ID")?;
            clients.retain(|(_, client)| ids.contains(&(client.id as i64)));
        }
        _ => return Err(SYNTAX),
    }
    let mut text = String::new();
    clients.iter().for_each(|(_, client)| describe(client, call.cx.instance, call.cx.now().ms, &mut text));
    call.out.check_budget(text.len())?;
    call.out.text(&text);
    Ok(())
}

/// What `CLIENT KILL` asks of a connection. Of an option that is given twice, the last counts.
#[derive(Default)]
struct KillFilter<'a> {
    id: Option<u64>,
    peer: Option<&'a [u8]>,
    local: Option<&'a [u8]>,
    user: Option<&'a [u8]>,
    least_age_secs: u64,
    kind: Option<ClientType>,
    takes_caller: bool,
}

impl<'a> KillFilter<'a> {
    fn parse(words: Args<'a>, instance: &Instance) -> Outcome<Self> {
        if let [peer] = *words {
            return Ok(Self { peer: Some(peer), takes_caller: true, ..Self::default() });
        }
        let positive = |number: i64| u64::try_from(number).ok().filter(|&number| number > 0);
        let mut filter = Self::default();
        for pair in words.chunks(2) {
            let [option, value] = *pair else { return Err(SYNTAX) };
            match option {
                _ if is(option, "id") => {
                    let id = number::canonical(value).and_then(positive);
                    filter.id = Some(id.ok_or("ERR client-id should be greater than 0")?);
                }
                _ if is(option, "maxage") => {
                    let secs = number::canonical(value).ok_or("ERR maxage is not an integer or out of range")?;
                    filter.least_age_secs = positive(secs).ok_or("ERR maxage should be greater than 0")?;
                }
                _ if is(option, "addr") => filter.peer = Some(value),
                _ if is(option, "laddr") => filter.local = Some(value),
                // A user who has been taken out of the password file may still be connected.
                _ if is(option, "user") && instance.config.passwords.is_none() && value != DEFAULT_USER => {
                    return Err(format!("ERR No such user '{}'", quoted(value)).into());
                }
                _ if is(option, "user") => filter.user = Some(value),
                _ if is(option, "type") => filter.kind = Some(ClientType::named(value)?),
                _ if is(option, "skipme") => {
                    filter.takes_caller = keyword(value, &[("yes", false), ("no", true)]).ok_or(SYNTAX)?;
                }
                _ => return Err(SYNTAX),
            }
        }
        Ok(filter)
    }

    fn takes(&self, client: &Client, caller: &Client, cx: &Context) -> bool {
        self.id.is_none_or(|id| id == client.id)
            && self.peer.is_none_or(|peer| peer == address(client.peer_address()).as_bytes())
            && self.local.is_none_or(|local| local == address(client.local_address()).as_bytes())
            && self.user.is_none_or(|name| *name == *user(client, cx.instance))
            && secs_since(client.connected_ms, cx.now().ms) >= self.least_age_secs
            && self.kind.is_none_or(|kind| kind == ClientType::of(client))
            && (self.takes_caller || client.id != caller.id)
    }
}

/// Outside a transaction it answers once the other connections are closed.
pub fn kill(call: &mut Call, args: Args) -> Outcome {
    let (filter, caller) = (KillFilter::parse(&args[2..], call.cx.instance)?, call.client);
    if let (Some(kind @ (ClientType::Primary | ClientType::Replica)), 4) = (filter.kind, args.len()) {
        return super::replication::kill_links(call, kind == ClientType::Primary);
    }
    let chosen = |cx: &Context| {
        let mut clients = filter.id.map_or_else(|| all(cx.instance), |id| with_id(cx.instance, id));
        clients.retain(|(_, client)| filter.takes(client, caller, cx));
        clients
    };
    let count = if call.cx.is_in_scope() {
        let mut to_close = chosen(call.cx);
        to_close.retain(|(_, client)| call.cx.defer_kill(client));
        let count = to_close.len();
        // `EXEC` closes its own connection, once it has answered.
        to_close.retain(|(_, client)| client.id != caller.id);
        to_close.shrink_to_fit();
        call.cx.on_commit(caller, move |instance, _| close(instance, &to_close));
        count
    } else if !call.cx.is_resuming() && chosen(call.cx).is_empty() {
        0
    } else {
        let closed = call.cx.after_all_loops(|cx| {
            let (own, others): (Vec<_>, _) = chosen(cx).into_iter().partition(|(_, client)| client.id == caller.id);
            close(cx.instance, &others);
            (own.len(), others.len())
        });
        let Some((own, others)) = closed else {
            call.flow = Flow::Park;
            return Ok(());
        };
        call.flow = if own > 0 { Flow::Close } else { Flow::Next };
        own + others
    };
    match (args.len(), count) {
        (3, 0) => return Err("ERR No such client".into()),
        (3, _) => call.out.ok(),
        _ => call.out.count(count),
    }
    Ok(())
}

pub fn unblock(call: &mut Call, args: Args) -> Outcome {
    let reasons = [("timeout", Interruption::Timeout), ("error", Interruption::Error)];
    let reason = match args[3..] {
        [] => Interruption::Timeout,
        [reason] => keyword(reason, &reasons).ok_or("ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")?,
        _ => return Err(Call::subcommand_error(args)),
    };
    let mut clients = with_id(call.cx.instance, integer(args[2])? as u64);
    clients.retain(|(_, client)| client.interrupt(reason));
    send(call.cx.instance, LoopMessage::Wake, &clients);
    call.out.count(clients.len());
    Ok(())
}

/// Answers once no loop is still running a request that the pause would have held.
pub fn pause(call: &mut Call, args: Args) -> Outcome {
    let modes = [("write", PauseMode::Writes), ("all", PauseMode::All)];
    let held = match args[3..] {
        [] => PauseMode::All,
        [mode] => keyword(mode, &modes).ok_or("ERR CLIENT PAUSE mode must be WRITE or ALL")?,
        _ => return Err(Call::subcommand_error(args)),
    };
    let now = call.cx.now();
    let until_ms = now.ms + timeout_ms(args[2], now)?;
    match call.cx.after_all_loops(|cx| cx.instance.pause.start(held, until_ms, now.ms)) {
        Some(()) => call.out.ok(),
        None => call.flow = Flow::Park,
    }
    Ok(())
}

pub fn unpause(call: &mut Call, _: Args) -> Outcome {
    call.cx.on_commit(call.client, |instance, _| {
        if instance.pause.end() {
            // All of them, since one may be about to park.
            send(instance, LoopMessage::Wake, &all(instance));
        }
    });
    call.out.ok();
    Ok(())
}
