//! Subscribing and publishing.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::{Context, Refusal};
use crate::instance::broker::{Subscription, TopicKind};
use crate::instance::replication::{PUBLISHED, publication};
use crate::instance::{Client, Instance};

/// What a transaction keeps for a message besides its bytes.
const DEFERRED_MESSAGE_BYTES: usize = 128;

type Name = Arc<[u8]>;

/// One connection's.
#[derive(Default)]
pub(super) struct Subscriptions {
    /// By kind. One that is `None` gets no more messages, and the client has yet to be told so.
    names: [BTreeMap<Name, Option<Subscription>>; 3],
    /// Those that the running transaction has made, and those that it has ended. These last until it commits.
    added: BTreeSet<(TopicKind, Name)>,
    ended: BTreeMap<(TopicKind, Name), Subscription>,
}

impl Subscriptions {
    /// The number that replies give, in which channels and patterns count together.
    fn count_with(&self, kind: TopicKind) -> usize {
        let [channels, patterns, shard_channels] = self.names.each_ref().map(BTreeMap::len);
        if kind == TopicKind::ShardChannel { shard_channels } else { channels + patterns }
    }

    /// Each name, and whether it still gets messages.
    pub fn of_kind(&self, kind: TopicKind) -> impl Iterator<Item = (&[u8], bool)> {
        self.names[kind as usize].iter().map(|(name, subscription)| (&**name, subscription.is_some()))
    }

    fn show(&self, client: &Client) {
        let counts = self.names.each_ref().map(|names| names.len() as u32);
        client.labels().get_or_insert_default().listening.subscriptions = counts;
    }

    pub fn settle(&mut self, is_kept: bool, client: &Client) {
        let (added, ended) = (std::mem::take(&mut self.added), std::mem::take(&mut self.ended));
        if !is_kept {
            added.into_iter().for_each(|(kind, name)| _ = self.names[kind as usize].remove(&name));
            ended.into_iter().for_each(|((kind, name), kept)| _ = self.names[kind as usize].insert(name, Some(kept)));
            self.show(client);
        }
    }
}

pub fn is_subscriber(cx: &Context, client: &Client) -> bool {
    cx.known_receiver(client).is_some_and(|receiver| receiver.subscriptions.names.iter().any(|names| !names.is_empty()))
}

/// Subscribes to all the names or none. `confirm` is given each, with the number of subscriptions that it makes.
pub fn subscribe(
    cx: &mut Context,
    client: &Client,
    kind: TopicKind,
    names: &[&[u8]],
    mut confirm: impl FnMut(&[u8], usize),
) -> Result<(), Refusal> {
    let (broker, loop_number, is_undoable) = (&cx.instance.broker, cx.loop_number, cx.is_in_scope());
    cx.receivers.has_undo |= is_undoable;
    let subscriptions = &mut cx.receiver(client).subscriptions;
    let new = names.iter().filter(|name| !subscriptions.names[kind as usize].contains_key(**name));
    match new.map(|name| kind.cost_of(name)).sum() {
        bytes @ 1.. if !broker.has_room_to_subscribe(bytes) => return Err(Refusal::NoRoom),
        _ => {}
    }
    for &name in names {
        if !subscriptions.names[kind as usize].contains_key(name) {
            let ended = is_undoable.then(|| subscriptions.ended.remove(&(kind, name.into()))).flatten();
            let subscription = ended.unwrap_or_else(|| {
                let new = broker.subscribe(kind, name, loop_number, client.connection());
                subscriptions.added.extend(is_undoable.then(|| (kind, Arc::clone(&new.name))));
                new
            });
            subscriptions.names[kind as usize].insert(Arc::clone(&subscription.name), Some(subscription));
        }
        confirm(name, subscriptions.count_with(kind));
    }
    subscriptions.show(client);
    Ok(())
}

/// The first half of unsubscribing, from these names or else from all. Returns whether the request has to be run again,
/// so that the last messages go out ahead of its reply.
pub fn stop_messages(cx: &mut Context, client: &Client, kind: TopicKind, names: &[&[u8]]) -> bool {
    if cx.is_in_scope() || !is_subscriber(cx, client) {
        return false;
    }
    let known = &mut cx.receiver(client).subscriptions.names[kind as usize];
    let stopped = match names {
        [] => known.values_mut().filter_map(Option::take).count(),
        _ => names.iter().filter_map(|&name| known.get_mut(name)?.take()).count(),
    };
    cx.collect_pushes();
    stopped > 0 && client.has_pushes()
}

/// The second half. `confirm` is given each name, or `None` if there are none at all, with the number that is left.
pub fn unsubscribe(
    cx: &mut Context,
    client: &Client,
    kind: TopicKind,
    names: &[&[u8]],
    mut confirm: impl FnMut(Option<&[u8]>, usize),
) {
    let is_undoable = cx.is_in_scope();
    cx.receivers.has_undo |= is_undoable;
    let subscriptions = &mut cx.receiver(client).subscriptions;
    let all: Vec<Name> = subscriptions.names[kind as usize].keys().take_while(|_| names.is_empty()).cloned().collect();
    if names.is_empty() && all.is_empty() {
        return confirm(None, subscriptions.count_with(kind));
    }
    for name in names.iter().copied().chain(all.iter().map(|name| &**name)) {
        if let Some((name, Some(subscription))) = subscriptions.names[kind as usize].remove_entry(name)
            && is_undoable
            && !subscriptions.added.remove(&(kind, Arc::clone(&name)))
        {
            subscriptions.ended.insert((kind, name), subscription);
        }
        confirm(Some(name), subscriptions.count_with(kind));
    }
    subscriptions.show(client);
}

/// Whether a request to publish has to park until the loops have caught up. A transaction cannot, once it has begun.
pub fn must_wait_to_publish(cx: &Context) -> bool {
    !cx.is_in_scope() && cx.instance.broker.holds_back(|| cx.wake_handle())
}

/// Returns how many subscriptions get the message here. Those of replicas get it too.
///
/// A transaction publishes when it commits, before its keys are unlocked. So the messages of two that share a key come
/// in the order in which they ran. It is refused if it has more to publish than there is memory for.
pub fn publish(cx: &mut Context, kind: TopicKind, channel: &[u8], message: &[u8]) -> Result<usize, Refusal> {
    let (Instance { broker, replication, store, .. }, is_sharded) = (cx.instance, kind == TopicKind::ShardChannel);
    if !cx.is_in_scope() {
        if store.feed().is_open() {
            replication.tell_replicas(store, PUBLISHED, &publication(is_sharded, channel, message));
        }
        return Ok(broker.publish(kind, channel, message));
    }
    let charge = broker.pushes.charge(channel.len() + message.len() + DEFERRED_MESSAGE_BYTES);
    if cx.defer_bytes(charge.bytes()) > broker.push_limit() {
        return Err(Refusal::NoRoom);
    }
    let (count, broker, feed) =
        (broker.count_receivers(kind, channel), Arc::clone(broker), cx.worker.feed_of_effects());
    let (bytes, channel_len) = ([channel, message].concat(), channel.len());
    cx.worker.before_unlocking(move || {
        drop(charge);
        let (channel, message) = bytes.split_at(channel_len);
        feed.into_iter().for_each(|feed| feed.append(PUBLISHED, &publication(is_sharded, channel, message)));
        broker.publish(kind, channel, message);
    });
    Ok(count)
}
