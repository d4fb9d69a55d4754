//! Starts loading what requests will touch, so that their cache misses overlap. It takes no lock.
//!
//! It takes two stages, because an item's address is in its index entry: first the entry, then the item.
//! A long string takes a third, for its first block. Large values are then loaded a few requests ahead of their
//! turn, since all of them at once would leave the processor nothing to do but wait.
//!
//! What it finds out on the way, each key's shard and probable bucket, is kept for the lookup. That checks both.

use arrayvec::ArrayVec;

use super::Worker;
use crate::store::collection::{self, Member, PREFETCH_MEMBERS, is_worth_prefetching};
use crate::store::edit::Writes;
use crate::store::index::{Index, Locked, Shard};
use crate::store::item::{Item, Kind};
use crate::store::key::{Key, KeyId};
use crate::sys::prefetch::{Intent, Span, prefetch_for_write};
use crate::sys::table::{Bucket, Probe};

/// How many keys are prefetched together. More would push the first ones out of the cache.
pub const PREFETCH_KEYS: usize = 64;
/// A slot up to this size is loaded whole in the second stage.
const SMALL_SLOT_BYTES: usize = 256;
/// How many large values are on their way while a request runs.
const VALUES_AHEAD: usize = 3;

/// Where a key probably is.
#[derive(Clone, Copy)]
pub struct Lead<'s> {
    pub key: KeyId,
    pub shard: Shard<'s>,
    pub guess: Bucket,
}

pub type Leads<'s> = ArrayVec<Lead<'s>, PREFETCH_KEYS>;

/// The latest batch's keys and large values, in its order.
#[derive(Default)]
pub struct Prefetched<'s> {
    leads: Leads<'s>,
    /// How many keys have had their turn.
    used: usize,
    large_values: ArrayVec<Span, PREFETCH_KEYS>,
    started: usize,
    /// How many long strings were read since the batch was prefetched.
    chains_read: usize,
    /// What the items are loaded for.
    intent: Intent,
}

impl<'s> Prefetched<'s> {
    #[inline(always)]
    fn current(&self) -> Option<&Lead<'s>> {
        self.leads.get(self.used.wrapping_sub(1))
    }

    /// For the key whose turn it is, which may not be the one that is looked up.
    #[inline(always)]
    pub fn guess(&self) -> Bucket {
        self.current().map_or_else(Bucket::default, |lead| lead.guess)
    }

    #[inline(always)]
    fn add_large_value(&mut self, span: Span) {
        // This has their addresses translated early, which takes as long as loading the bytes.
        span.prefetch_ends(self.intent);
        if !self.large_values.is_full() {
            self.large_values.push(span);
        }
    }

    #[inline(always)]
    fn load_next_value(&mut self) {
        if let Some(span) = self.large_values.get(self.started) {
            span.prefetch(self.intent);
            self.started += 1;
        }
    }

    #[inline(always)]
    pub fn note(&mut self, item: Item) {
        if item.extent().is_some() {
            self.chains_read += 1;
        }
    }
}

/// What will probably be done to the keys' index entries.
#[derive(Clone, Copy, PartialEq, Eq)]
enum TableAccess {
    LookUp,
    Insert,
    Remove,
}

/// Finds the keys' leads. A key that `is_hot` is not going to be locked.
///
/// Each stage prefetches in a tight loop of its own. A prefetch that misses the TLB holds up the instructions behind
/// it, so prefetches spread through other work overlap far less.
#[inline(always)]
fn find_leads<'s>(
    index: &'s Index,
    keys: impl Iterator<Item = KeyId>,
    (is_hot, access, may_insert): (impl Fn(KeyId) -> bool, TableAccess, bool),
    leads: &mut Leads<'s>,
) {
    let mut probes = ArrayVec::<Option<Probe>, PREFETCH_KEYS>::new();
    let intent = if access == TableAccess::LookUp { Intent::Read } else { Intent::Write };
    leads.clear();
    for key in keys.take(PREFETCH_KEYS) {
        let shard = index.shard(key.point());
        // Choosing an address costs less than a branch that cannot be foreseen.
        prefetch_for_write(std::hint::select_unpredictable(is_hot(key), probes.as_ptr().cast(), shard.lock_address()));
        probes.push(shard.prefetch_table(key, intent));
        leads.push(Lead { key, shard, guess: Bucket::default() });
    }
    for (lead, probe) in leads.iter_mut().zip(&probes) {
        let Some(probe) = probe else { continue };
        let guess = probe.guess();
        lead.guess = guess.unwrap_or_default();
        if access == TableAccess::Remove {
            probe.prefetch_to_remove(lead.guess);
        } else if access == TableAccess::Insert || guess.is_none() && may_insert {
            probe.prefetch_to_insert();
        }
    }
}

/// For items that are to be moved or removed, whose values are not wanted.
#[inline(always)]
pub fn prefetch_heads<'s>(index: &'s Index, keys: impl Iterator<Item = KeyId>, leads: &mut Leads<'s>) {
    find_leads(index, keys, (|_| false, TableAccess::Remove, false), leads);
    leads.iter().map(|lead| lead.guess.span()).filter(|item| item.len > 0).for_each(Span::prefetch_to_reuse);
}

/// Holds the keys' shards together, which is safe in any order as it waits for none.
fn prefetch_members(index: &Index, sought: &[(&Key, Member)], intent: Intent) {
    let (mut shards, mut runs) = (ArrayVec::<Locked, PREFETCH_MEMBERS>::new(), ArrayVec::<_, PREFETCH_MEMBERS>::new());
    for run in sought.chunk_by(|one, next| one.0.id == next.0.id) {
        let point = run[0].0.id.point();
        let at = shards.iter().position(|shard| shard.covers(point)).unwrap_or(shards.len());
        if at == shards.len() {
            shards.extend(index.try_lock(point));
        }
        if at < shards.len() {
            runs.push((at, run));
        }
    }
    let large = runs.iter().filter_map(|&(at, run)| {
        let item = shards[at].get(run[0].0).filter(|&item| is_worth_prefetching(item))?;
        Some(run.iter().map(move |&(_, member)| (item, member)))
    });
    collection::prefetch_members(large.flatten(), intent);
}

impl<'s> Worker<'s> {
    /// Only the first [`PREFETCH_KEYS`] count.
    #[inline]
    pub fn prefetch(&mut self, keys: &[Key]) {
        let (batch, is_hot) = (&mut self.prefetched, |key| self.hot.has(key));
        batch.large_values.clear();
        // A batch is taken to be like the last one.
        let (Writes { changed, added }, half) = (std::mem::take(&mut self.local.writes), batch.used / 2);
        let access = if added > half { TableAccess::Insert } else { TableAccess::LookUp };
        batch.intent = if changed > half { Intent::Write } else { Intent::Read };
        (batch.used, batch.started) = (0, 0);
        find_leads(&self.store.index, keys.iter().map(|key| key.id), (is_hot, access, added > 0), &mut batch.leads);
        for at in 0..batch.leads.len() {
            match batch.leads[at].guess.span() {
                Span { len: 0, .. } => {}
                item @ Span { len: ..=SMALL_SLOT_BYTES, .. } => item.prefetch(batch.intent),
                item => batch.add_large_value(item),
            }
        }
        // The third stage takes the locks, which pays only where long strings are common.
        if std::mem::take(&mut batch.chains_read) * 8 > keys.len() && keys.len() > 1 {
            self.prefetch_first_blocks(&keys[..keys.len().min(PREFETCH_KEYS)]);
        }
        (0..VALUES_AHEAD).for_each(|_| self.prefetched.load_next_value());
    }

    /// For the members of large collections, after their keys. It takes the keys' locks for a moment, if they are free.
    #[inline]
    pub fn prefetch_members<'a>(&mut self, sought: impl Iterator<Item = (&'a Key<'a>, &'a [u8])>) {
        let mut all = ArrayVec::<_, PREFETCH_KEYS>::new();
        sought.take(PREFETCH_KEYS).for_each(|(key, name)| all.push((key, Member::new(name))));
        if all.len() > 1 && !self.is_in_scope() {
            let (index, intent) = (&self.store.index, self.prefetched.intent);
            self.if_gate_is_open(|_| {
                all.chunks(PREFETCH_MEMBERS).for_each(|some| prefetch_members(index, some, intent))
            });
        }
    }

    /// Call it before each key of a batch is used.
    #[inline(always)]
    pub fn next_prefetched(&mut self) {
        self.prefetched.used += 1;
        self.prefetched.load_next_value();
    }

    #[inline(always)]
    pub(super) fn lock(&self, key: KeyId) -> Locked<'s> {
        let mut foreseen = self.prefetched.current().filter(|lead| lead.key == key).map(|lead| lead.shard);
        loop {
            let shard = foreseen.take().unwrap_or_else(|| self.find_shard(key)).lock();
            if shard.covers(key.point()) {
                return shard;
            }
        }
    }

    #[inline(never)]
    fn find_shard(&self, key: KeyId) -> Shard<'s> {
        self.store.index.shard(key.point())
    }

    #[cold]
    fn prefetch_first_blocks(&mut self, keys: &[Key]) {
        if self.is_in_scope() {
            return;
        }
        self.if_gate_is_open(|worker| {
            for key in keys {
                let Some(shard) = worker.store.index.try_lock(key.id.point()) else { continue };
                let item = shard.get(key).filter(|item| item.kind() == Kind::String);
                if let Some(span) = item.and_then(|item| shard.extents()[item.extent()?].first_span()) {
                    worker.prefetched.add_large_value(span);
                }
            }
        });
    }
}
