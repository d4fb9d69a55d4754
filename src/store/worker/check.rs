//! Verifies the store's invariants, for tests and fuzzing.

use super::{Scope, Worker};
use crate::clock::Deadline;
use crate::store::count::WorkerCount;
use crate::store::item::DICTIONARIES;
use crate::store::item::header::UNDO_LOGGED;
use crate::store::key::{POSITIONS, Point};
use crate::store::memory::{CLASS_BYTES, CLASSES, MemoryCounts, class_of};
use crate::store::usage::Ledger;

impl Worker<'_> {
    /// Walks everything and panics at the first broken invariant.
    pub fn check(&mut self) {
        Self::atomically(self, Scope::everything(), Self::check_alone).expect("checking writes nothing");
    }

    fn check_alone(&mut self) {
        let (store, hasher) = (self.store, &self.store.shared.hasher);
        while store.shared.lazy_free.free_step(&mut self.local.allocator) {}
        let (mut items, mut blocks, mut segments) = ([0; CLASSES], [0; CLASSES], 0);
        for db in store.databases_in_use() {
            let (mut next, mut counted) = (Point::new(db, 0), [0; 2]);
            let mut compressed = [0; DICTIONARIES];
            while next < Point::new(db, POSITIONS) {
                let shard = self.held.shard(&store.index, next);
                assert!(shard.start() == next && store.index.shard_and_range(next).1.end == shard.end());
                assert!(shard.len() == 0 || !store.index.shard(next).is_surely_empty());
                let timed = shard.items_from(0).filter(|item| item.deadline() != Deadline::NEVER);
                assert_eq!(
                    shard.expiring_items().count(),
                    timed.count(),
                    "no item with a deadline is in an untimed run"
                );
                let mut extents = 0;
                for item in shard.items_from(0) {
                    let (header, key) = (item.header(), item.key());
                    let key = store.key(db, &key);
                    assert!(key.id == item.id(hasher) && shard.covers(key.id.point()));
                    let found = shard.get(&key).map(|item| item.slot());
                    assert!(found.is_some_and(|found| std::ptr::eq(found, item.slot())), "a key has one item");
                    assert!(header.size() <= item.slot().len() && header.get(UNDO_LOGGED) == 0);
                    assert!(shard.earliest() <= item.deadline(), "a shard knows its earliest deadline");
                    let facts = [true, item.deadline() != Deadline::NEVER];
                    counted.iter_mut().zip(facts).for_each(|(count, fact)| *count += usize::from(fact));
                    items[item.class()] += 1;
                    if let Some(info) = item.frame_info() {
                        assert!(store.shared.compression.state.lock().dictionaries.has(info.dictionary));
                        assert_eq!(item.value().to_cow().len(), info.value_bytes());
                        compressed[info.dictionary.place()] += 1;
                    }
                    for extent in [item.extent(), item.key_extent()].into_iter().flatten() {
                        shard.extents()[extent].check(key.id);
                        shard.extents()[extent].slots().for_each(|slot| blocks[class_of(slot.len())] += 1);
                        segments += shard.extents()[extent].segments().len();
                        extents += 1;
                    }
                }
                assert_eq!(extents, shard.extents().count(), "every extent has an owner");
                next = shard.end();
            }
            let counts = store.counts(db);
            assert_eq!(compressed, counts.compressed(), "database {db}");
            assert_eq!(counted, [counts.keys(), counts.expiring()], "database {db}");
        }
        // A capture may be keeping flushed items.
        if self.local.running_capture().is_none() {
            let sum = |count: &dyn Fn(&MemoryCounts) -> &WorkerCount| Ledger::sum_memory(&store.ledgers, count);
            assert_eq!(items, std::array::from_fn(|class| sum(&|counts| &counts.items[class])), "no item is lost");
            assert_eq!(blocks, std::array::from_fn(|class| sum(&|counts| &counts.blocks[class])), "no block is lost");
            assert_eq!(segments, sum(&|counts| &counts.segments), "no segment is lost");
            let bytes = (0..CLASSES).map(|class| (items[class] + blocks[class]) * usize::from(CLASS_BYTES[class]));
            assert!(bytes.sum::<usize>() <= store.shared.heap.bytes_handed_out());
        }
        assert!(store.pool().claimed() >= 0, "every page that is taken was claimed");
    }
}
