//! Tells the blocks of renamed collections their new key. Only compaction reads those labels, so a rename need not
//! wait for this.

use super::Worker;
use crate::store::key::KeyId;

impl Worker<'_> {
    /// Call it at each tick.
    pub(super) fn start_relabelling(&mut self) {
        self.to_relabel.extend(std::mem::take(&mut self.local.renamed));
    }

    /// Returns whether there was anything to do.
    pub(super) fn relabel_step(&mut self) -> bool {
        let Some(key) = self.to_relabel.pop() else {
            self.to_relabel.shrink_to_fit();
            return false;
        };
        // A key that has been renamed again waits for the next tick, or this work would never end.
        if !self.local.renamed.contains(&key) {
            match self.relabel(key) {
                Some(true) => {}
                Some(false) => self.to_relabel.push(key),
                None => _ = self.local.renamed.insert(key),
            }
        }
        true
    }

    /// Returns whether it has finished, unless the shard is in use.
    fn relabel(&self, key: KeyId) -> Option<bool> {
        let mut shard = self.store.index.try_lock(key.point())?;
        let extent = shard.find_by_id(key, &self.store.shared.hasher).and_then(|bucket| shard.item(bucket).extent());
        Some(extent.is_none_or(|extent| shard.extents_mut()[extent].relabel_step()))
    }
}
