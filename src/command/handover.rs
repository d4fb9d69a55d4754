//! What this layer keeps for a connection, as an upgrade carries it: an unfinished request, subscriptions and tracking.

use std::sync::Arc;

use super::blocking::{Retry, Ticket};
use super::parking::{Carry, InheritedWait};
use super::{Context, Continuation, pubsub, tracking};
use crate::handover::{Fields, Record, name_of};
use crate::instance::broker::{Recipient, TopicKind, TrackingMode, TrackingOptions};
use crate::instance::{Answer, Client};

const TOPICS: [(&str, TopicKind); 3] =
    [("channels", TopicKind::Channel), ("patterns", TopicKind::Pattern), ("shard channels", TopicKind::ShardChannel)];
const TRACKING_MODES: [(&str, TrackingMode); 4] = [
    ("default", TrackingMode::Default),
    ("optin", TrackingMode::OptIn),
    ("optout", TrackingMode::OptOut),
    ("bcast", TrackingMode::Broadcast),
];

impl Continuation {
    pub fn can_be_carried(&self) -> bool {
        self.carry != Carry::Never || self.state.is::<Ticket>() || self.state.is::<InheritedWait>()
    }

    pub fn describe(&self, cx: &Context, record: &mut Record) {
        let mut put_wait = |deadline, place: u64, answer: Option<&Answer>| {
            record.put_record("wait", |wait| {
                wait.put_time("deadline", deadline, cx.now()).put_number("place", place);
                match answer {
                    Some(Answer::Reply(reply)) => _ = wait.put("reply", reply),
                    Some(Answer::Error(line)) => _ = wait.put("error", &**line),
                    Some(Answer::Retry) | None => {}
                }
            });
        };
        if let Some(ticket) = self.state.downcast_ref::<Ticket>() {
            ticket.show(put_wait);
        } else if let Some(wait) = self.state.downcast_ref::<InheritedWait>() {
            put_wait(wait.deadline, wait.place, wait.answer.as_ref());
        } else if let Some(&Retry(deadline)) = self.state.downcast_ref() {
            put_wait(deadline, cx.instance.waiters.next_number(), None);
        } else if let Carry::Until(deadline) = self.carry {
            put_wait(deadline, 0, None);
        } else if let Carry::From(offset) = self.carry {
            record.put_record("answered", |answered| _ = answered.put_number("bytes", offset as u64));
        }
    }
}

/// Gives the running request the continuation that [`Continuation::describe`] has recorded.
pub fn inherit_continuation(cx: &mut Context, fields: Fields) {
    if let Some(answered) = fields.record("answered") {
        cx.suspend_at(answered.number("bytes") as usize);
    }
    if let Some(wait) = fields.record("wait") {
        let reply = wait.get("reply").map(|reply| Answer::Reply(reply.to_vec()));
        let answer = reply.or_else(|| wait.get("error").map(|_| Answer::Error(wait.text("error").to_owned().into())));
        let (deadline, place) = (wait.time("deadline", cx.now()), wait.number("place"));
        cx.instance.waiters.skip_past(place);
        cx.suspend(InheritedWait { deadline, place, answer }, wait.bytes("reply").len());
    }
}

/// Whether the connection's first request was waiting for an element or for replicas.
pub fn was_waiting(fields: Fields) -> bool {
    fields.record("wait").is_some()
}

pub fn describe_listening(cx: &Context, client: &Client, record: &mut Record) {
    let Some(receiver) = cx.known_receiver(client) else { return };
    for (field, kind) in TOPICS {
        record.put_record(field, |topics| {
            for (name, is_live) in receiver.subscriptions.of_kind(kind) {
                topics.put(if is_live { "name" } else { "stopped" }, name);
            }
        });
    }
    if let Some(options) = tracking::options(cx, client) {
        record.put_record("tracking", |record| {
            record.put("mode", name_of(options.mode, &TRACKING_MODES)).put_number("noloop", options.no_loop);
            record.put_number("redirect", options.redirect.map_or(0, |target| target.client.id));
            record.put_number("excepted", tracking::is_excepted(cx, client));
            options.prefixes.iter().for_each(|prefix| _ = record.put("prefix", prefix));
        });
    }
}

/// `find` gives the client with an id, if that has come along.
pub fn inherit_listening(
    cx: &mut Context,
    client: &Client,
    fields: Fields,
    find: impl Fn(u64) -> Option<Recipient>,
) -> Result<(), String> {
    for (topics, kind) in TOPICS.iter().filter_map(|&(field, kind)| Some((fields.record(field)?, kind))) {
        let stopped: Vec<_> = topics.all("stopped").collect();
        let names: Vec<_> = topics.all("name").chain(stopped.iter().copied()).collect();
        pubsub::subscribe(cx, client, kind, &names, |_, _| ())
            .map_err(|_| "the subscriptions do not fit in the connections' memory")?;
        if !stopped.is_empty() {
            pubsub::stop_messages(cx, client, kind, &stopped);
        }
    }
    if let Some(fields) = fields.record("tracking") {
        let gone = |id| Recipient {
            loop_number: 0,
            client: Client { id, is_closed: true.into(), ..Client::default() }.into(),
        };
        let options = TrackingOptions {
            mode: fields.choice("mode", &TRACKING_MODES)?,
            redirect: Some(fields.number("redirect"))
                .filter(|&id| id != 0)
                .map(|id| find(id).unwrap_or_else(|| gone(id))),
            no_loop: fields.flag("noloop"),
            prefixes: fields.all("prefix").map(Arc::from).collect(),
        };
        tracking::start(cx, client, options).expect("it is in no transaction");
        cx.end_tracked_request(client, false);
        if fields.flag("excepted") {
            tracking::except_next(cx, client);
        }
    }
    Ok(())
}
