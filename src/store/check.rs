//! Verifies the store's invariants, for tests and fuzzing.

use super::access::{Access, Scope};
use super::header::{self, TAG_BLOCK};
use super::shard::Shard;
use super::slots::Slot;
use crate::clock::Deadline;

impl Access<'_> {
    /// Walks everything and panics at the first broken invariant.
    pub fn check(&mut self) {
        self.atomically(Scope::Everything, 0, |access| {
            let pages: usize = (0..access.store().shard_count()).map(|number| access.shard_at(number).check()).sum();
            let (used_bytes, _) = access.store().pool.used_and_peak_bytes();
            assert_eq!(pages * super::pool::PAGE_COST, used_bytes, "every page in use has an owner");
        });
    }
}

impl Shard {
    /// Returns how many pages the shard holds.
    fn check(&self) -> usize {
        let (mut live, mut orphans, mut on_probation, mut expiring) = (0, 0, 0, 0);
        let (mut extents, mut blocks, mut owned_blocks) = (0, 0, 0);
        for (number, page) in &self.slots.pages {
            for slot in (0..page.used_slots()).map(|index| Slot::new(number, index)) {
                let item = self.item(slot);
                blocks += usize::from(item.header.get(header::TAG) == TAG_BLOCK);
                if !item.header.is_item() {
                    continue;
                }
                let hash = self.hasher.hash(&item.key());
                assert_eq!(hash, self.hasher.of_item(item.bytes));
                assert!(self.room_for(item.header) <= item.bytes.len(), "an item fits its slot");
                assert!(page.earliest <= item.deadline(), "a page knows its earliest deadline");
                if self.databases[item.header.db()].index.find(hash, |indexed| indexed == slot).is_some() {
                    live += 1;
                    expiring += usize::from(item.deadline() != Deadline::NEVER);
                } else {
                    orphans += 1;
                }
                on_probation += usize::from(item.header.get(header::TICKET) != 0);
                for extent in [item.extent(), item.key_extent()].into_iter().flatten() {
                    let slots = self.extents.slots(extent).iter().filter(|&&slot| slot != Slot::NONE);
                    let lens = slots.map(|&slot| super::extent::block_in(&self.slots, slot).len());
                    assert_eq!(lens.clone().sum::<usize>(), self.extents.bytes(extent));
                    owned_blocks += lens.count();
                    extents += 1;
                }
            }
        }
        assert_eq!((live, orphans), (self.live_items(), self.orphans), "live items and orphans");
        assert_eq!((live + orphans, on_probation), (self.policy.items(), self.policy.on_probation));
        assert_eq!(expiring, self.databases.iter().map(|database| database.expiring).sum::<usize>());
        assert_eq!(extents, self.extents.count(), "every extent has an owner");
        assert!(owned_blocks <= blocks, "an extent's blocks exist");
        assert_eq!(live + orphans + blocks, self.slots.usage().map(|class| class.used_slots).sum::<usize>());
        assert_eq!(blocks, self.slots.usage().map(|class| class.blocks).sum::<usize>());
        let index_pages: usize = self.databases.iter().map(|database| database.index.pages()).sum();
        self.slots.pages.len() + index_pages + self.policy.pages() + self.extents.charged_pages
    }
}
