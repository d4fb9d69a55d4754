//! Publishes what happens to keys, under Redis's names for it.
//!
//! The store says that a key was created, written, given a deadline or removed. The command that did so has named
//! its change, as `lpush` or `incrby`, in whatever protocol it came.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU16, Ordering::Relaxed};

use smallvec::SmallVec;

use super::Broker;
use super::topics::TopicKind;
use crate::clock::Deadline;
use crate::store::{Cause, ChangeListener, Commit, Key, Kind, Notice, Store};

/// A set of the letters of `notify-keyspace-events`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EventClasses(pub u16);

/// In the order in which Redis writes them. Streams (`t`) and modules (`d`) have no events here.
const LETTERS: &[u8] = b"g$lshzxetdnKEm";

const fn classes(letters: &[u8]) -> u16 {
    let [letter, rest @ ..] = letters else { return 0 };
    let mut bit = 0;
    while LETTERS[bit] != *letter {
        bit += 1;
    }
    1 << bit | classes(rest)
}

/// What `A` stands for.
const ALL: u16 = classes(b"g$lshzxetd");
const KEYSPACE: u16 = classes(b"K");
const KEYEVENT: u16 = classes(b"E");

impl EventClasses {
    pub fn parse(letters: &[u8]) -> Result<Self, &'static str> {
        let of = |letter: &u8| {
            if *letter == b'A' { Some(ALL) } else { LETTERS.contains(letter).then(|| classes(&[*letter])) }
        };
        let bits = letters.iter().try_fold(0, |bits, letter| Some(bits | of(letter)?));
        bits.map(Self).ok_or("Invalid event class character. Use 'Ag$lshzxeKEtmdn'.")
    }

    fn publishes(self, wanted: u16) -> bool {
        self.0 & (KEYSPACE | KEYEVENT) != 0 && self.0 & wanted != 0
    }
}

impl fmt::Display for EventClasses {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let (all, rest) = if self.0 & ALL == ALL { ("A", self.0 & !ALL) } else { ("", self.0) };
        let letters = LETTERS.iter().filter(|&&letter| rest & classes(&[letter]) != 0);
        write!(f, "{all}{}", letters.map(|&letter| char::from(letter)).collect::<String>())
    }
}

macro_rules! events {
    ($($class:literal: $($event:ident $name:literal),*;)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Event {
            /// The change has no name, and is called after what it left: see [`Event::of_unnamed`].
            Unnamed,
            $($($event,)*)*
        }

        /// In the order of the enum: each event, its name and its class.
        const EVENTS: &[(Event, &str, u16)] = &[(Event::Unnamed, "", 0), $($((Event::$event, $name, classes($class)),)*)*];
    };
}

events! {
    b"g": Del "del", Expire "expire", Persist "persist", Restore "restore", CopyTo "copy_to",
        RenameFrom "rename_from", RenameTo "rename_to", MoveFrom "move_from", MoveTo "move_to";
    b"$": Set "set", SetRange "setrange", Append "append", IncrBy "incrby", IncrByFloat "incrbyfloat", SetBit "setbit";
    b"l": LPush "lpush", RPush "rpush", LPop "lpop", RPop "rpop", LInsert "linsert", LSet "lset", LRem "lrem",
        LTrim "ltrim", SortStore "sortstore";
    b"h": HSet "hset", HDel "hdel", HIncrBy "hincrby", HIncrByFloat "hincrbyfloat";
    b"s": SAdd "sadd", SRem "srem", SPop "spop", SInterStore "sinterstore", SUnionStore "sunionstore",
        SDiffStore "sdiffstore";
    b"z": ZAdd "zadd", ZIncr "zincr", ZRem "zrem", ZRemRangeByRank "zremrangebyrank",
        ZRemRangeByScore "zremrangebyscore", ZRemRangeByLex "zremrangebylex", ZPopMin "zpopmin", ZPopMax "zpopmax",
        ZInterStore "zinterstore", ZUnionStore "zunionstore", ZDiffStore "zdiffstore", ZRangeStore "zrangestore";
    b"x": Expired "expired";
    b"e": Evicted "evicted";
    b"m": KeyMiss "keymiss";
    b"n": New "new";
}

impl Event {
    /// The usual way to write a value of this kind.
    fn of_unnamed(kind: Kind) -> Self {
        match kind {
            Kind::String => Self::Set,
            Kind::List => Self::RPush,
            Kind::Map | Kind::Counters => Self::HSet,
            Kind::Set => Self::SAdd,
            Kind::SortedSet => Self::ZAdd,
        }
    }

    /// Whether it takes elements out of a collection, and so has happened even if that was removed in one piece.
    fn removes_elements(self) -> bool {
        use Event::*;
        matches!(self, LPop | RPop | LRem | LTrim | HDel | SRem | SPop | ZRem | ZPopMin | ZPopMax)
            || matches!(self, ZRemRangeByRank | ZRemRangeByScore | ZRemRangeByLex)
    }

    /// For the event of a destination, that of the key which the item has left.
    fn at_source(self) -> Option<Self> {
        match self {
            Self::RenameTo => Some(Self::RenameFrom),
            Self::MoveTo => Some(Self::MoveFrom),
            _ => None,
        }
    }
}

pub struct KeyEvents {
    broker: Arc<Broker>,
    classes: AtomicU16,
}

impl KeyEvents {
    pub fn new(broker: &Arc<Broker>) -> Self {
        Self { broker: Arc::clone(broker), classes: 0.into() }
    }

    #[inline(always)]
    pub fn classes(&self) -> EventClasses {
        EventClasses(self.classes.load(Relaxed))
    }

    pub fn set_classes(self: &Arc<Self>, new: EventClasses, store: &Store) {
        store.listen_if(self, || {
            self.classes.store(new.0, Relaxed);
            new.publishes(const { ALL | classes(b"n") })
        });
    }

    #[inline(always)]
    pub fn wants_misses(&self) -> bool {
        self.classes().0 & const { classes(b"m") } != 0
    }

    pub fn publish(&self, event: Event, key: &Key) {
        let (chosen, (_, name, class)) = (self.classes(), EVENTS[event as usize]);
        if !chosen.publishes(class) {
            return;
        }
        let mut digits = itoa::Buffer::new();
        let (db, name) = (digits.format(key.db()).as_bytes(), name.as_bytes());
        let forms = [(KEYSPACE, b"__keyspace@", key.bytes, name), (KEYEVENT, b"__keyevent@", name, key.bytes)];
        for (_, start, subject, message) in forms.into_iter().filter(|(form, ..)| chosen.0 & form != 0) {
            let mut channel = SmallVec::<[u8; 256]>::new();
            [start, db, b"__:", subject].iter().for_each(|part| channel.extend_from_slice(part));
            self.broker.publish(TopicKind::Channel, &channel, message);
        }
    }

    /// Publishes what one command did to one key.
    fn publish_step(&self, notices: &[Notice], commit: &mut Commit) {
        let Notice { key, origin, .. } = notices[0];
        let has = |cause| notices.iter().any(|notice| notice.cause == cause);
        let publish_if = |is_so: bool, event| {
            if is_so {
                self.publish(event, &key);
            }
        };
        let (named, last) = (EVENTS[usize::from(origin.name)].0, notices[notices.len() - 1].cause);
        let (is_written, is_deleted) = (has(Cause::Created) || has(Cause::Written), last == Cause::Deleted);
        publish_if(has(Cause::Expired), Event::Expired);
        publish_if(has(Cause::Evicted), Event::Evicted);
        // A command may remove a key in order to fill it afresh, or make one and find nothing to put there.
        let is_new = notices
            .iter()
            .find(|notice| notice.cause != Cause::Expired)
            .is_some_and(|first| first.cause == Cause::Created);
        if is_new && is_deleted {
            return;
        }
        publish_if(is_new, Event::New);
        match named {
            _ if is_deleted => {
                publish_if(named.removes_elements(), named);
                return self.publish(named.at_source().unwrap_or(Event::Del), &key);
            }
            _ if !is_written => {}
            Event::Unnamed => {
                let (kind, deadline) =
                    commit.item(&key).map_or((Kind::String, Deadline::NEVER), |item| (item.kind(), item.deadline()));
                self.publish(Event::of_unnamed(kind), &key);
                publish_if(kind == Kind::String && deadline != Deadline::NEVER && !has(Cause::Retimed), Event::Expire);
            }
            // A string that is stored with a deadline.
            Event::Expire => [Event::Set, Event::Expire].into_iter().for_each(|event| self.publish(event, &key)),
            _ => self.publish(named, &key),
        }
        publish_if(has(Cause::Retimed) && named != Event::Restore, Event::Expire);
        publish_if(has(Cause::Persisted), Event::Persist);
    }
}

impl ChangeListener for KeyEvents {
    fn hear(&self, commit: &mut Commit) {
        if !self.broker.may_have_subscribers() {
            return;
        }
        let notices: SmallVec<[Notice; 4]> = commit.notices().filter(|notice| notice.cause != Cause::Flushed).collect();
        let is_same_step = |one: &Notice, other: &Notice| {
            (one.origin, one.key.id, one.key.bytes) == (other.origin, other.key.id, other.key.bytes)
        };
        notices.chunk_by(is_same_step).for_each(|step| self.publish_step(step, commit));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn classes_are_written_back_as_redis_writes_them() {
        let cases = [("", Some("")), ("KEA", Some("AKE")), ("Egx", Some("gxE")), ("mnK$", Some("$nKm")), ("Kq", None)];
        for (given, expected) in cases {
            let shown = EventClasses::parse(given.as_bytes()).ok().map(|classes| classes.to_string());
            assert_eq!(shown.as_deref(), expected, "{given}");
        }
    }
}
