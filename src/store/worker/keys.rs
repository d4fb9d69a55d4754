//! What a command does with the keys of its scope.

use super::Worker;
use crate::clock::Deadline;
use crate::store::change::Watch;
use crate::store::edit::{Entry, NewItem, Role};
use crate::store::effect::{Due, Effect};
use crate::store::item::{Extent, Item, Kind, MAX_PAYLOAD_BYTES, SizeClass};
use crate::store::key::{Key, KeyId};
use crate::store::memory::NoRoom;
use crate::store::usage::StoreEvent;

impl Worker<'_> {
    /// The key's item, of any kind. One that has expired is removed, or on a replica hidden. Looking does not count as a use.
    #[inline(always)]
    pub fn entry(&mut self, key: &Key) -> Option<Entry<'_>> {
        let found = self.held.shard(&self.store.index, key.id.point()).find(key, self.prefetched.guess())?;
        let deadline = found.item().deadline();
        if deadline != Deadline::NEVER
            && self.scope.now(&self.clock).has_reached(deadline)
            && !self.local.serves_primary
        {
            if self.local.role == Role::Primary {
                Entry::of(found, key.id, &mut self.local).expire_on_access();
            }
            return None;
        }
        Some(Entry::of(found, key.id, &mut self.local))
    }

    /// As [`Self::entry`], to read.
    #[inline]
    pub fn item(&mut self, key: &Key) -> Option<Item<'_>> {
        self.entry(key).map(Entry::into_item)
    }

    /// Several keys' items at once. This scope has already looked each one up, so only a replica has expired ones.
    pub fn items<'w>(&'w mut self, keys: &[Key]) -> impl Iterator<Item = Option<Item<'w>>> {
        let hides_from = (self.local.role != Role::Primary && !self.local.serves_primary).then(|| self.now());
        let is_shown = move |item: &Item| hides_from.is_none_or(|now| !now.has_reached(item.deadline()));
        let shards = self.held.shards(&self.store.index, keys.iter().map(|key| key.id.point()));
        shards.zip(keys).map(move |(shard, key)| shard.get(key).filter(is_shown))
    }

    #[inline]
    pub fn remove(&mut self, key: &Key) -> bool {
        self.entry(key).map(Entry::remove).is_some()
    }

    /// Stores an item in place of whatever the key held. A refusal leaves that as it was.
    #[inline(always)]
    pub fn set(&mut self, key: &Key, new: NewItem) -> Result<SizeClass, NoRoom> {
        self.place(key, &new).map(|(_, class)| class)
    }

    /// As [`Self::set`], for an item that is to be changed further.
    #[inline(always)]
    pub fn put(&mut self, key: &Key, new: NewItem) -> Result<Entry<'_>, NoRoom> {
        let (index, _) = self.place(key, &new)?;
        Ok(Entry::just_stored(self.held.shard(&self.store.index, key.id.point()), index, key.id, &mut self.local))
    }

    /// Returns the number of the item's bucket, and its class.
    #[inline(always)]
    fn place(&mut self, key: &Key, new: &NewItem) -> Result<(usize, SizeClass), NoRoom> {
        let mut old = None;
        if let Some(entry) = self.entry(key) {
            let index = *old.insert(entry.bucket_index());
            if let Some(class) = entry.try_overwrite(key, new) {
                self.local.ledger.count(StoreEvent::Stored, 1);
                return Ok((index, class));
            }
        }
        let shard = self.held.shard(&self.store.index, key.id.point());
        let index = self.local.put_elsewhere(shard, old, key, new)?;
        self.local.ledger.count(StoreEvent::Stored, 1);
        Ok((index, shard.item(shard.bucket(index)).size_class()))
    }

    /// The memory that an item takes under a key that has none.
    pub fn cost_of(&self, key: &Key, new: &NewItem) -> usize {
        self.local.cost_of(key, new)
    }

    /// Reserves `bytes` for several writes together, and runs them. None of them is refused.
    #[inline]
    pub fn reserved<C: AsMut<Self>, R>(
        owner: &mut C,
        bytes: usize,
        writes: impl FnOnce(&mut C) -> R,
    ) -> Result<R, NoRoom> {
        owner.as_mut().local.allocator.admit(bytes)?;
        Ok(Self::admitted(owner, writes))
    }

    /// Runs writes that are never refused. The caller answers for the memory limit.
    #[inline]
    pub fn admitted<C: AsMut<Self>, R>(owner: &mut C, writes: impl FnOnce(&mut C) -> R) -> R {
        let was_admitted = owner.as_mut().local.allocator.set_admitted(true);
        let result = writes(owner);
        owner.as_mut().local.allocator.set_admitted(was_admitted);
        result
    }

    /// Reserving fewer bytes than this costs nothing, so a write that is surely smaller need not work out its size.
    #[inline(always)]
    pub fn small_write_bytes(&self) -> usize {
        self.local.allocator.small_write_bytes()
    }

    /// Stores an item that is to be given `growth` more bytes, with room for those reserved. The key's old item
    /// makes up for `replaced_bytes` of them.
    #[inline]
    pub fn put_to_grow(
        &mut self,
        key: &Key,
        new: NewItem,
        growth: usize,
        replaced_bytes: usize,
    ) -> Result<Entry<'_>, NoRoom> {
        self.local.allocator.admit_replacing(self.cost_of(key, &new) + growth, replaced_bytes)?;
        Self::admitted(self, |worker| worker.set(key, new))?;
        Ok(self.entry(key).expect("the item was just stored, with no deadline"))
    }

    /// Stores a string of `len` bytes, with no flags or deadline. `fill` is given each piece in turn, with its offset,
    /// and meanwhile the key still has its old item.
    pub fn put_filled<C: AsMut<Self>>(
        owner: &mut C,
        key: &Key,
        len: usize,
        mut fill: impl FnMut(&mut C, usize, &mut [u8]),
    ) -> Result<(), NoRoom> {
        if len <= MAX_PAYLOAD_BYTES {
            let value = &mut [0; MAX_PAYLOAD_BYTES][..len];
            fill(owner, 0, value);
            return owner.as_mut().set(key, NewItem::new(Kind::String, value)).map(drop);
        }
        let empty = NewItem::new(Kind::String, b"");
        let worker = owner.as_mut();
        let (bytes, replaced_bytes) =
            (worker.cost_of(key, &empty) + len, worker.item(key).map_or(0, |item| item.memory_bytes()));
        // A result that is no longer than the old value is welcome in a cache that is full.
        worker.local.allocator.admit_replacing(bytes, if replaced_bytes >= len { bytes } else { replaced_bytes })?;
        Self::admitted(owner, |owner| {
            let (mut chain, mut at) = (Extent::new(key.id), 0);
            chain.resize_chain(len, &mut owner.as_mut().local.allocator);
            while at < len {
                let piece = chain.piece_mut(at..len, &mut owner.as_mut().local.allocator);
                fill(owner, at, piece);
                at += piece.len();
            }
            owner.as_mut().put(key, empty).expect("the room is reserved").adopt_blocks(chain, None);
        });
        Ok(())
    }

    /// Gives `to` the item of `from`, with its flags and deadline, in place of its own. The keys differ, and `from`
    /// has an item. A large item's blocks move with it and are not copied, unless the source `is_kept`.
    pub fn transfer(&mut self, from: &Key, to: &Key, is_kept: bool) -> Result<(), NoRoom> {
        self.entry(from).expect("the source exists").make_plain()?;
        let item = self.item(from).expect("the source exists");
        let (payload, copied_bytes) = (item.payload().to_vec(), item.memory_bytes());
        let new = NewItem { flags: item.flags(), deadline: item.deadline(), ..NewItem::new(item.kind(), &payload) };
        let longer = to.bytes.len().saturating_sub(from.bytes.len());
        // An item that moves takes over its own memory, so only a longer key needs room.
        if is_kept || longer > 0 {
            self.local.allocator.admit(longer + if is_kept { copied_bytes } else { 0 })?;
        }
        let mut source = self.entry(from).expect("the source exists");
        let is_described = !is_kept && source.describe(&Effect::Move { db: to.db(), key: to.bytes });
        let blocks = if is_kept {
            source.copy_blocks(to.id).map(|blocks| (blocks, None))
        } else {
            let blocks = source.take_blocks();
            source.remove();
            blocks.map(|(blocks, place)| (blocks, Some(place)))
        };
        Self::admitted(self, |worker| {
            let mut entry = worker.put(to, new)?;
            blocks.into_iter().for_each(|(blocks, place)| entry.adopt_blocks(blocks, place));
            Ok(())
        })?;
        if let Some(recorder) = self.local.recorder.as_mut().filter(|_| is_described) {
            recorder.end_description();
            // The source's may have changed earlier in this command.
            recorder.mark(to.id, Due::Attributes);
        }
        Ok(())
    }

    /// Starts a watch. Call it outside any scope.
    pub fn watch(&mut self, key: &Key) -> Watch {
        assert!(!self.is_in_scope());
        let watch = |worker: &mut Self| {
            // An item that has already expired goes now, so that its removal is not taken for a change.
            worker.entry(key);
            worker.publish_changes();
            worker.held.shard(&worker.store.index, key.id.point()).edit_watches(|watches| watches.add(key.id, false))
        };
        Self::with_key(self, key, watch).expect("watching writes nothing")
    }

    /// Starts a watch on a key of the scope. While it lasts, whoever writes the key gets an event that says so.
    pub fn await_key(&mut self, key: KeyId) -> Watch {
        self.held.shard(&self.store.index, key.point()).edit_watches(|watches| watches.add(key, true))
    }

    /// Whether a key of the scope has such a watch.
    #[inline]
    pub fn is_awaited(&mut self, key: KeyId) -> bool {
        self.held.shard(&self.store.index, key.point()).watches().is_some_and(|watches| watches.is_awaited(key))
    }

    /// Whether the key has been left unchanged since the watch began. The scope has the watch's key.
    pub fn is_unchanged(&mut self, watch: &Watch) -> bool {
        let (now, shard) = (self.now(), self.held.shard(&self.store.index, watch.key().id.point()));
        let item = shard.find_by_id(watch.key().id, &self.local.shared.hasher).map(|bucket| shard.item(bucket));
        shard.watches().is_some_and(|watches| watches.is_unchanged(watch))
            && item.is_none_or(|item| !now.has_reached(item.deadline()))
    }

    /// Ends watches, outside any scope. Nobody needs that to be prompt, so it waits for no other worker: those whose
    /// shards are in use are left until the next call, which each tick makes.
    pub fn unwatch(&mut self, watches: impl IntoIterator<Item = Watch>) {
        assert!(!self.is_in_scope());
        self.ended_watches.extend(watches);
        if self.ended_watches.is_empty() {
            return;
        }
        self.if_gate_is_open(|worker| {
            for watch in std::mem::take(&mut worker.ended_watches) {
                match worker.store.index.try_lock(watch.key().id.point()) {
                    Some(mut shard) => shard.edit_watches(|watches| watches.remove(watch)),
                    None => worker.ended_watches.push(watch),
                }
            }
        });
    }
}
