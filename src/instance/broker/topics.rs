//! Who is subscribed to what, and publishing to them.
//!
//! A publisher keeps the topics locked until its pushes are in the inboxes. So a connection that has ended a
//! subscription and then collects its loop's inbox has all the messages that it was counted for, and gets no more.

use std::sync::{Arc, Mutex, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::Broker;
use super::inbox::Recipients;
use super::meter::Charge;
use super::push::Push;
use crate::glob::Glob;
use crate::mailbox::ConnectionId;

/// Room for the channel of the longest key's events. It bounds the time that matching a pattern takes.
pub const MAX_CHANNEL_BYTES: usize = 128 << 10;
/// A subscription's places in its topic and among its connection's, and a topic's own record.
const SUBSCRIPTION_BYTES: usize = 160;
const TOPIC_BYTES: usize = 320;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TopicKind {
    Channel,
    Pattern,
    /// It has nothing to do with the channel of the same name, and no pattern matches it.
    ShardChannel,
}

impl TopicKind {
    pub const ALL: [Self; 3] = [Self::Channel, Self::Pattern, Self::ShardChannel];

    fn topic_bytes(self, name: &[u8]) -> usize {
        TOPIC_BYTES + name.len() + if self == Self::Pattern { Glob::heap_bytes_for(name) } else { 0 }
    }

    /// The most that a new subscription takes.
    pub fn cost_of(self, name: &[u8]) -> usize {
        SUBSCRIPTION_BYTES + self.topic_bytes(name)
    }
}

struct Topic {
    /// The loops that have subscribers, each with those in order. A push on its way keeps the list that it was sent to.
    loops: SmallVec<[(usize, Arc<Vec<ConnectionId>>); 2]>,
    pattern: Option<Box<Glob>>,
    /// Held while a push goes round the loops, so that all subscribers see one order.
    turn: Mutex<()>,
    charge: Charge,
}

impl Topic {
    fn subscribers(&self) -> usize {
        self.loops.iter().map(|(_, connections)| connections.len()).sum()
    }
}

type ByKind = [HashMap<Arc<[u8]>, Topic>; 3];

#[derive(Default)]
pub(super) struct Topics(RwLock<ByKind>);

impl Topics {
    fn read(&self) -> RwLockReadGuard<'_, ByKind> {
        self.0.read().expect("nothing panics while it holds the topics")
    }

    fn write(&self) -> RwLockWriteGuard<'_, ByKind> {
        self.0.write().expect("nothing panics while it holds the topics")
    }
}

/// A connection's place in a topic, which it leaves when this is dropped.
pub struct Subscription {
    broker: Arc<Broker>,
    kind: TopicKind,
    pub name: Arc<[u8]>,
    loop_number: usize,
    connection: ConnectionId,
}

impl Drop for Subscription {
    fn drop(&mut self) {
        let topics = &mut self.broker.topics.write()[self.kind as usize];
        let topic = topics.get_mut(&self.name).expect("a subscription keeps its topic");
        let (_, connections) =
            topic.loops.iter_mut().find(|(number, _)| *number == self.loop_number).expect("and loop");
        let connections = Arc::make_mut(connections);
        connections.remove(connections.binary_search(&self.connection).expect("and its place"));
        if connections.len() < connections.capacity() / 4 {
            connections.shrink_to_fit();
        }
        topic.loops.retain(|(_, connections)| !connections.is_empty());
        topic.charge.set(topic.charge.bytes() - SUBSCRIPTION_BYTES);
        if topic.loops.is_empty() {
            topics.remove(&self.name);
            if topics.len() < topics.capacity() / 8 {
                topics.shrink_to_fit();
            }
        }
    }
}

impl Broker {
    /// The connection is not subscribed to it yet, and a pattern is one that [`Glob`] takes.
    pub fn subscribe(
        self: &Arc<Self>,
        kind: TopicKind,
        name: &[u8],
        loop_number: usize,
        connection: ConnectionId,
    ) -> Subscription {
        let topics = &mut self.topics.write()[kind as usize];
        let name = topics.get_key_value(name).map_or_else(|| name.into(), |(name, _)| Arc::clone(name));
        let topic = topics.entry(Arc::clone(&name)).or_insert_with(|| Topic {
            loops: SmallVec::new(),
            pattern: (kind == TopicKind::Pattern).then(|| Glob::new(&name).expect("it was checked").into()),
            turn: Mutex::default(),
            charge: self.subscriptions.charge(kind.topic_bytes(&name)),
        });
        let at = topic.loops.iter().position(|(number, _)| *number == loop_number).unwrap_or_else(|| {
            topic.loops.push((loop_number, Arc::default()));
            topic.loops.len() - 1
        });
        let connections = Arc::make_mut(&mut topic.loops[at].1);
        connections.insert(connections.partition_point(|other| *other < connection), connection);
        topic.charge.set(topic.charge.bytes() + SUBSCRIPTION_BYTES);
        Subscription { broker: Arc::clone(self), kind, name, loop_number, connection }
    }

    /// Whether anybody might be subscribed to anything. It takes no lock.
    #[inline]
    pub(super) fn may_have_subscribers(&self) -> bool {
        self.subscriptions.bytes() > 0
    }

    /// Shows the topics that a message on this channel reaches, each with its pattern if it is one.
    fn for_each_match(&self, kind: TopicKind, channel: &[u8], mut visit: impl FnMut(&Topic, Option<&[u8]>)) {
        let topics = self.topics.read();
        topics[kind as usize].get(channel).into_iter().for_each(|topic| visit(topic, None));
        if kind == TopicKind::Channel {
            let matches = |topic: &Topic| topic.pattern.as_ref().is_some_and(|pattern| pattern.matches(channel));
            let patterns = topics[TopicKind::Pattern as usize].iter().filter(|(_, topic)| matches(topic));
            patterns.for_each(|(pattern, topic)| visit(topic, Some(pattern)));
        }
    }

    /// Returns how many subscriptions get the message. `kind` is one of the two kinds of channel.
    pub fn publish(&self, kind: TopicKind, channel: &[u8], message: &[u8]) -> usize {
        let mut count = 0;
        self.for_each_match(kind, channel, |topic, pattern| {
            let push = match pattern {
                None => Push::message(kind == TopicKind::ShardChannel, channel, message, &self.pushes),
                Some(pattern) => Push::pattern_message(pattern, channel, message, &self.pushes),
            };
            let _turn = (topic.loops.len() > 1).then(|| topic.turn.lock());
            for (number, connections) in &topic.loops {
                self.deliver(*number, Recipients::Many(Arc::clone(connections)), &push);
            }
            count += topic.subscribers();
        });
        count
    }

    /// What [`Self::publish`] would return.
    pub fn count_receivers(&self, kind: TopicKind, channel: &[u8]) -> usize {
        let mut count = 0;
        self.for_each_match(kind, channel, |topic, _| count += topic.subscribers());
        count
    }

    pub fn count_subscribers(&self, kind: TopicKind, name: &[u8]) -> usize {
        self.topics.read()[kind as usize].get(name).map_or(0, Topic::subscribers)
    }

    pub fn count_topics(&self, kind: TopicKind) -> usize {
        self.topics.read()[kind as usize].len()
    }

    pub fn topic_names(&self, kind: TopicKind) -> Vec<Arc<[u8]>> {
        self.topics.read()[kind as usize].keys().cloned().collect()
    }
}
