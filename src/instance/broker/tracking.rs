//! Client-side caching: tells clients when a key that they may have copied has changed.
//!
//! A key is entered in the table *before* it is read, and a writer looks there *after* its change. So whichever way a
//! read finds its value, a write that it does not see finds the entry. A write that it does see may find the entry
//! too, and use it up, but then the invalidation follows the reply, and the client drops its copy.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, RwLock, RwLockReadGuard, RwLockWriteGuard};

use hashbrown::HashMap;

use super::Broker;
use super::inbox::Recipients;
use super::meter::Charge;
use super::push::Push;
use super::table::{Table, Trackers};
use super::tracker::{Recipient, Tracker, TrackingMode, TrackingOptions};
use crate::store::{Cause, ChangeListener, Commit, Key, Notice, Store};

/// A read that finds the table full frees more than it takes, so the table follows a limit that falls.
const EVICTIONS_PER_READ: usize = 2;
const EVICTIONS_PER_STEP: usize = 64;

/// Keeps a tracker on until it is dropped.
pub struct Registration {
    tracking: Arc<Tracking>,
    pub tracker: Arc<Tracker>,
}

impl Registration {
    /// Replaces the options. The keys that are tracked stay so.
    pub fn set_options(&self, options: TrackingOptions) {
        let (mut registry, tracker) = (self.tracking.write(), &self.tracker);
        let old = std::mem::replace(&mut *tracker.options(), options.clone());
        old.prefixes.iter().for_each(|prefix| registry.remove_prefix(prefix, tracker));
        options.prefixes.iter().for_each(|prefix| registry.add_prefix(prefix, tracker));
        self.tracking.has_prefixes.store(!registry.prefixes.is_empty(), Relaxed);
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // The table may keep the tracker for a long time, so it is left with little.
        let (mode, prefixes) = (TrackingMode::Default, Vec::new());
        self.tracker.turn_off(&self.tracking.broker.tracked_keys);
        self.set_options(TrackingOptions { mode, redirect: None, no_loop: false, prefixes });
        self.tracking.write().trackers.remove(&Arc::as_ptr(&self.tracker).addr());
    }
}

type TrackersByPrefix = HashMap<Arc<[u8]>, Vec<Arc<Tracker>>>;

struct Registry {
    /// By address.
    trackers: HashMap<usize, Arc<Tracker>>,
    /// By length, so that a key is looked up once for each length that is in use.
    prefixes: BTreeMap<usize, TrackersByPrefix>,
    charge: Charge,
    is_listening: bool,
    /// Every worker of the store knows that it is.
    is_heard_by_all: bool,
}

impl Registry {
    fn add_prefix(&mut self, prefix: &Arc<[u8]>, tracker: &Arc<Tracker>) {
        self.prefixes.entry(prefix.len()).or_default().entry(Arc::clone(prefix)).or_default().push(Arc::clone(tracker));
        self.charge.set(self.charge.bytes() + TrackingOptions::prefix_bytes(prefix));
    }

    fn remove_prefix(&mut self, prefix: &[u8], tracker: &Arc<Tracker>) {
        let of_length = self.prefixes.get_mut(&prefix.len()).expect("a tracker's prefixes are entered");
        let trackers = of_length.get_mut(prefix).expect("a tracker's prefixes are entered");
        trackers.retain(|other| !Arc::ptr_eq(other, tracker));
        if trackers.is_empty() {
            of_length.remove(prefix);
        }
        if of_length.is_empty() {
            self.prefixes.remove(&prefix.len());
        }
        self.charge.set(self.charge.bytes() - TrackingOptions::prefix_bytes(prefix));
    }
}

pub struct Tracking {
    broker: Arc<Broker>,
    registry: RwLock<Registry>,
    /// Spares writers the registry's lock.
    has_prefixes: AtomicBool,
    /// Made for the first tracker.
    table: OnceLock<Table>,
    /// 0 for no limit but that on memory.
    max_keys: AtomicUsize,
}

impl Tracking {
    pub fn new(broker: &Arc<Broker>, max_keys: usize) -> Self {
        let (trackers, prefixes, is_listening, is_heard_by_all) = Default::default();
        let charge = broker.subscriptions.charge(0);
        let registry = Registry { trackers, prefixes, charge, is_listening, is_heard_by_all }.into();
        let (has_prefixes, table) = Default::default();
        Self { broker: Arc::clone(broker), registry, has_prefixes, table, max_keys: max_keys.into() }
    }

    fn read(&self) -> RwLockReadGuard<'_, Registry> {
        self.registry.read().expect("nothing panics while it holds the trackers")
    }

    fn write(&self) -> RwLockWriteGuard<'_, Registry> {
        self.registry.write().expect("nothing panics while it holds the trackers")
    }

    fn table(&self) -> &Table {
        self.table.get_or_init(|| Table::new(&self.broker.tracked_keys))
    }

    pub fn max_keys(&self) -> usize {
        self.max_keys.load(Relaxed)
    }

    pub fn set_max_keys(&self, count: usize) {
        self.max_keys.store(count, Relaxed);
    }

    pub fn count_trackers(&self) -> usize {
        self.read().trackers.len()
    }

    /// The numbers of tracked keys, of pairs of a key and a tracker, and of prefixes.
    pub fn counts(&self) -> [usize; 3] {
        let (keys, items) =
            self.table.get().filter(|table| table.keys() > 0).map_or((0, 0), |table| (table.keys(), table.items()));
        [keys, items, self.read().prefixes.values().map(HashMap::len).sum()]
    }

    /// The tracker may miss changes until [`Self::is_heard_by_all`].
    pub fn register(self: &Arc<Self>, owner: Recipient, options: TrackingOptions, store: &Store) -> Registration {
        let bare = TrackingOptions { prefixes: Vec::new(), ..options.clone() };
        let tracker = Arc::new(Tracker::new(owner, bare));
        let was_listening = {
            let mut registry = self.write();
            registry.trackers.insert(Arc::as_ptr(&tracker).addr(), Arc::clone(&tracker));
            registry.is_listening
        };
        if !was_listening {
            self.follow_trackers(store);
        }
        let registration = Registration { tracking: Arc::clone(self), tracker };
        registration.set_options(options);
        registration
    }

    /// Listens to the store while there are trackers, and otherwise stops and forgets their keys.
    pub fn follow_trackers(self: &Arc<Self>, store: &Store) {
        let is_settled = |registry: &Registry| registry.is_listening != registry.trackers.is_empty();
        if is_settled(&self.read()) {
            return;
        }
        store.listen_if(self, || {
            let mut registry = self.write();
            registry.is_listening = !registry.trackers.is_empty();
            registry.is_heard_by_all &= registry.is_listening;
            if !registry.is_listening {
                self.table().clear();
            }
            registry.is_listening
        });
    }

    pub fn is_heard_by_all(&self) -> bool {
        self.read().is_heard_by_all
    }

    /// Call it, with a registration, once every worker has passed the gate since that was made.
    pub fn note_heard_by_all(&self) {
        self.write().is_heard_by_all = true;
    }

    /// Tells the trackers that any key may have changed. Those with prefixes are told only if `has_broadcast`.
    pub fn invalidate_all(&self, has_broadcast: bool) {
        let push = Push::flush(&self.broker.pushes);
        let is_told = |tracker: &&Arc<Tracker>| has_broadcast || tracker.options().mode != TrackingMode::Broadcast;
        self.read().trackers.values().filter(is_told).for_each(|tracker| self.send(tracker, &push));
    }

    /// Call it before the key is read.
    pub fn track(&self, key: &Key, tracker: &Arc<Tracker>) {
        self.table().add(key, tracker);
        self.evict(EVICTIONS_PER_READ);
    }

    /// Invalidates up to `most` keys while the table is over a limit. Returns whether it did so many.
    fn evict(&self, most: usize) -> bool {
        let (table, broker) = (self.table(), &self.broker);
        let is_over = || {
            (1..table.keys()).contains(&self.max_keys())
                || table.keys() > 0 && broker.tracked_keys.bytes() > broker.table_limit()
        };
        let evict_one = || table.free_step() || table.invalidate_any(|name, trackers| self.tell(name, trackers, 0));
        (0..most).all(|_| is_over() && evict_one())
    }

    /// Returns whether there may be more to do.
    pub fn upkeep_step(&self) -> bool {
        self.table.get().is_some_and(|table| table.free_step() || self.evict(EVICTIONS_PER_STEP))
    }

    /// A tracker that ignores its own write goes on tracking the key. It may have read it again in the same
    /// transaction, or keep the value that it wrote.
    fn tell(&self, name: &[u8], trackers: &mut Trackers, author: u64) {
        let push = Push::invalidation(&[name], &self.broker.pushes);
        trackers.retain(|tracker| {
            let is_ignored = tracker.ignores(author);
            if !is_ignored {
                self.send(tracker, &push);
            }
            is_ignored
        });
    }

    fn send(&self, tracker: &Tracker, push: &Arc<Push>) {
        let deliver = |to: &Recipient, push: &Arc<Push>| {
            self.broker.deliver(to.loop_number, Recipients::One(to.client.connection()), push)
        };
        match &tracker.options().redirect {
            _ if !tracker.is_on() => {}
            Some(target) if target.client.is_closed.load(Relaxed) => {
                tracker.owner.client.labels().get_or_insert_default().listening.has_broken_redirect = true;
                deliver(&tracker.owner, &Push::broken_redirect(target.client.id, &self.broker.pushes));
            }
            Some(target) => deliver(target, push),
            None if tracker.owner.client.resp_version.load(Relaxed) == 3 => deliver(&tracker.owner, push),
            // RESP2 cannot tell a push from a reply.
            None => {}
        }
    }

    /// Sends one push for each prefix, with all its keys that have changed.
    fn broadcast<'n>(&self, notices: impl Iterator<Item = Notice<'n>>) {
        let (registry, mut matches) = (self.read(), Vec::new());
        for notice in notices {
            let name = notice.key.bytes;
            for (&len, of_length) in registry.prefixes.range(..=name.len()) {
                matches.extend(of_length.contains_key(&name[..len]).then_some((
                    &name[..len],
                    name,
                    author_of(&notice),
                )));
            }
        }
        // If a key changed several times, a change with no author sorts first and is kept, so nobody ignores the key.
        matches.sort_unstable();
        matches.dedup_by_key(|&mut (prefix, name, _)| (prefix, name));
        for group in matches.chunk_by(|one, other| one.0 == other.0) {
            let push_without = |ignored: Option<u64>| {
                let names = group.iter().filter(|(.., author)| Some(*author) != ignored).map(|(_, name, _)| *name);
                let names: Vec<_> = names.collect();
                (!names.is_empty()).then(|| Push::invalidation(&names, &self.broker.pushes))
            };
            let (prefix, whole) = (group[0].0, push_without(None));
            let author = group.iter().map(|(.., author)| *author).max().unwrap_or(0);
            for tracker in &registry.prefixes[&prefix.len()][prefix] {
                let push = if tracker.ignores(author) { &push_without(Some(author)) } else { &whole };
                push.iter().for_each(|push| self.send(tracker, push));
            }
        }
    }
}

/// A key that expires or is evicted during a client's command is not that client's doing.
fn author_of(notice: &Notice) -> u64 {
    if matches!(notice.cause, Cause::Expired | Cause::Evicted) { 0 } else { notice.origin.author }
}

impl ChangeListener for Tracking {
    fn hear(&self, commit: &mut Commit) {
        if commit.notices().any(|notice| notice.cause == Cause::Flushed) {
            // Clearing comes first, so that every tracker that loses an entry gets the push, even one that has just begun.
            self.table().clear();
            return self.invalidate_all(true);
        }
        for notice in commit.notices() {
            self.table().invalidate(&notice.key, |name, trackers| self.tell(name, trackers, author_of(&notice)));
        }
        if self.has_prefixes.load(Relaxed) {
            self.broadcast(commit.notices());
        }
    }
}
