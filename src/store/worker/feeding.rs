//! A worker's part in replication: the store's role, and putting each command's effects in the feed.

use std::sync::Arc;

use super::{Scope, Worker};
use crate::store::capture::{Capture, ItemEncoder};
use crate::store::edit::{Local, Role};
use crate::store::effect::EffectEncoder;
use crate::store::feed::{EFFECTS, FeedPosition};
use crate::store::index::Locked;
use crate::store::item::Item;
use crate::store::key::{Hasher, KeyId};

fn show_all_with_id(shard: &Locked, key: KeyId, hasher: &Hasher, show: &mut dyn FnMut(Item)) {
    shard.find_where(key, |item| {
        if item.id(hasher) == key {
            show(item);
        }
        false
    });
}

#[inline]
fn append_effects(local: &mut Local) {
    let (recorder, feed) = (local.recorder.as_mut().expect("there are effects"), &local.shared.feed);
    match recorder.bytes() {
        Some([]) => {}
        Some(bytes) => feed.append(EFFECTS, bytes),
        None => feed.start_afresh(),
    }
    recorder.clear();
}

impl Worker<'_> {
    /// Commits the running scope's effects. Its keys are still locked.
    #[inline(always)]
    pub(super) fn publish_effects(&mut self) {
        if self.local.recorder.is_some() {
            self.publish_recorded();
        }
    }

    #[inline(never)]
    fn publish_recorded(&mut self) {
        let Some(recorder) = self.local.recorder.as_mut().filter(|recorder| !recorder.is_empty()) else { return };
        let (held, store) = (&mut self.held, self.store);
        recorder.add_due(self.clock.recent(), |key, show| {
            show_all_with_id(held.shard(&store.index, key.point()), key, &store.shared.hasher, show);
        });
        append_effects(&mut self.local);
    }

    /// For upkeep, which changes a shard outside any scope.
    #[inline]
    pub(super) fn publish_effects_in(&mut self, shard: &Locked) {
        if let Some(recorder) = self.local.recorder.as_mut().filter(|recorder| !recorder.is_empty()) {
            let hasher = &self.store.shared.hasher;
            recorder.add_due(self.clock.recent(), |key, show| show_all_with_id(shard, key, hasher, show));
            append_effects(&mut self.local);
        }
    }

    /// Has effects recorded from this instant on, and starts a capture of it for a replica. Gives `None` while
    /// another capture runs, or unless the store `is_whole` at that instant. It waits for a long command to end, so it is not for a loop.
    pub fn begin_copy(
        &mut self,
        items: ItemEncoder,
        effects: EffectEncoder,
        is_whole: impl Fn() -> bool,
    ) -> Option<(Arc<Capture>, FeedPosition)> {
        let store = self.store;
        if store.settings.lock().is_capturing() {
            return None;
        }
        let _alone = is_whole().then(|| store.gate.close()).filter(|_| is_whole())?;
        let capture = self.begin_capture_alone(items, Some(store.feed_limit()))?;
        store.change_settings(|settings| settings.effects = Some(effects));
        if !store.feed().is_open() {
            store.feed().start_afresh();
        }
        Some((capture, store.feed().end()))
    }

    /// Call it outside any scope, once no client may write and no other worker serves a primary.
    ///
    /// A store that stops being a [`Role::Replica`] records its own effects from then on, in a history of its own.
    pub fn set_role(&mut self, role: Role, effects: EffectEncoder) {
        let change = |worker: &mut Self| {
            let (store, feed) = (worker.store, worker.store.feed());
            let old = store.change_settings(|settings| {
                settings.effects = feed.is_open().then_some(effects);
                std::mem::replace(&mut settings.role, role)
            });
            if old == Role::Replica && role != Role::Replica && feed.is_open() {
                // Those who have followed the same history may hold items that this store has lost.
                if feed.losses() == 0 { feed.branch(None) } else { feed.start_afresh() }
            }
            if role == Role::Primary {
                feed.clear_losses();
                worker.end_cas_leases();
            }
            store.follow_role();
            worker.follow_settings();
        };
        Self::atomically(self, Scope::everything(), change).expect("it needs no room");
    }

    /// Drops the CAS values that shards have leased, since a primary may have issued the same ones meanwhile.
    fn end_cas_leases(&mut self) {
        for (_, start) in self.store.all_shards() {
            self.held.shard(&self.store.index, start).end_cas_lease();
        }
    }

    /// Makes this the worker that applies a primary's changes. Items are there for it until the primary removes them,
    /// whatever their deadlines.
    pub fn serve_primary(&mut self) {
        self.local.serves_primary = true;
    }

    pub fn serves_primary(&self) -> bool {
        self.local.serves_primary
    }

    /// The tick and the upkeep of a worker that has no partition.
    pub fn tidy(&mut self) {
        self.tick();
        self.release_lists();
        self.changes.clear();
        while self.if_gate_is_open(Self::relabel_step) == Some(true) {}
    }

    /// Frees or evicts until the store is within its limit. Returns whether it is.
    pub fn pay_debts(&mut self) -> bool {
        Self::batch(self, |worker| {
            while worker.store.surplus_bytes() < 0 {
                worker.enter_gate();
                let is_paying = worker.pay_debt_step();
                worker.local.allocator.end_command();
                worker.lane_guard = None;
                if !is_paying {
                    return false;
                }
            }
            true
        })
    }
}
