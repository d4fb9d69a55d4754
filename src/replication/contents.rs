//! Everything in a store, in a form that can be compared with another's. For tests.

use std::collections::{BTreeMap, BTreeSet};

use crate::clock::{Clock, Now};
use crate::snapshot::record::{self, ItemRecord, RecordReader};
use crate::store::collection::Set;
use crate::store::{Attributes, DATABASES, FeedPosition, Item, Kind, Scope, Store, Worker};

#[derive(Debug, PartialEq)]
struct ItemCopy {
    kind: Kind,
    attributes: Attributes,
    body: Vec<u8>,
}

/// As of one instant, and with the items that have expired and are yet to be removed.
pub struct StoreContents {
    pub position: FeedPosition,
    items: BTreeMap<(u8, Vec<u8>), ItemCopy>,
}

fn body(item: Item) -> Vec<u8> {
    let mut bytes = Vec::new();
    if item.kind() == Kind::Set {
        let members: BTreeSet<_> = Set::new(item).iter().map(|member| member.contiguous()).collect();
        members.iter().for_each(|member| bytes.extend([&member.len().to_le_bytes(), &**member].concat()));
        return bytes;
    }
    record::encode(item, Now::default(), &mut bytes);
    ItemRecord::decode(&mut RecordReader(&bytes)).expect("it was just encoded").body.to_vec()
}

impl StoreContents {
    pub fn of(store: &Store) -> Self {
        let read = |worker: &mut Worker| {
            let mut items = BTreeMap::new();
            for db in 0..DATABASES as u8 {
                let mut add = |item: Item| {
                    let held = ItemCopy {
                        kind: item.kind(),
                        attributes: Attributes::of(item, Now::default()),
                        body: body(item),
                    };
                    items.insert((db, item.key().into_owned()), held);
                };
                let mut cursor = 0;
                while let next @ 1.. = worker.scan(db, cursor, usize::MAX, &mut add).expect("the scope has everything")
                {
                    cursor = next;
                }
            }
            Self { position: store.feed().end(), items }
        };
        let mut worker = Worker::new(store, &Clock::manual(Now::default()).into());
        Worker::atomically(&mut worker, Scope::everything(), read).expect("reading needs no room")
    }

    pub fn key_count(&self) -> usize {
        self.items.len()
    }

    /// Describes the first key that differs.
    pub fn difference(&self, other: &Self) -> Option<String> {
        let place = self
            .items
            .keys()
            .chain(other.items.keys())
            .find(|&place| self.items.get(place) != other.items.get(place))?;
        let show = |contents: &Self| {
            let ItemCopy { kind, attributes, body } = contents.items.get(place)?;
            Some(format!(
                "{kind:?} {attributes:?} of {} bytes: {}",
                body.len(),
                body[..body.len().min(200)].escape_ascii()
            ))
        };
        Some(format!("in database {}, {} is\n{:?} and\n{:?}", place.0, place.1.escape_ascii(), show(self), show(other)))
    }
}
