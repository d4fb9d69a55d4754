//! Runs a primary's commands on the store.
//!
//! Invariant: each of the primary's keys is either here with the same value, or absent and known to be *left out*.
//! A write that builds on a key that is left out is not run, since it would build on nothing. Its targets are left out
//! in their turn, until the primary deletes or replaces them.

use std::collections::HashMap;

use hashbrown::HashSet;
use xxhash_rust::xxh3::xxh3_128;

use super::plan::{CommandPlan, KeyName, PlannedWrite};
use super::stream::AtomicUnit;
use super::{KeyLoss, Losses};
use crate::command::{Context, Keys, keys, keyspace};
use crate::config::Skip;
use crate::instance::replication::Access;
use crate::protocol::resp::replay::{Refused, Replay};
use crate::rdb::Unfit;
use crate::replies::Replies;
use crate::store::{DATABASES, Key, MAX_KEY_BYTES, Scope};

/// Their hashes take about 70 MiB.
const MOST_LEFT_OUT: usize = 3_000_000;

/// The keys that the primary may have and the store does not, by database and by a hash too long to collide.
#[derive(Default)]
pub struct LeftOut(HashMap<u64, HashSet<u128>>);

impl LeftOut {
    /// Returns whether that is news. Once it is full it takes no more.
    pub fn insert(&mut self, (db, key): KeyName) -> bool {
        self.is_full() || self.0.entry(db).or_default().insert(xxh3_128(key))
    }

    pub fn is_full(&self) -> bool {
        self.len() >= MOST_LEFT_OUT
    }

    fn len(&self) -> usize {
        self.0.values().map(HashSet::len).sum()
    }

    fn contains(&self, (db, key): KeyName) -> bool {
        !self.0.is_empty() && self.0.get(&db).is_some_and(|keys| keys.contains(&xxh3_128(key)))
    }

    fn remove(&mut self, (db, key): KeyName) {
        if let Some(keys) = self.0.get_mut(&db)
            && keys.remove(&xxh3_128(key))
            && keys.is_empty()
        {
            self.0.remove(&db);
        }
    }
}

/// Why the store can follow no further.
#[derive(Debug, PartialEq, Eq)]
pub enum StopReason {
    /// With the name of the command that calls for a new copy.
    CopyAgain(String),
    /// With the reason, which names no key. The store may hold part of a transaction.
    ForGood(String),
}

/// What lasts from a copy for as long as the primary's stream goes on, over any number of connections.
pub struct Follower {
    pub db: u64,
    pub left_out: LeftOut,
    pub losses: Losses,
    replay: Replay,
}

/// `None` if the store cannot have such a key.
fn key_of<'a>(cx: &Context, (db, name): KeyName<'a>) -> Option<Key<'a>> {
    (db < DATABASES as u64 && name.len() <= MAX_KEY_BYTES).then(|| cx.instance.store.key(db as u8, name))
}

fn printable(word: &[u8]) -> String {
    word[..word.len().min(32)].to_ascii_uppercase().escape_ascii().to_string()
}

impl Follower {
    pub fn new(skips: &[Skip]) -> Self {
        Self { db: 0, left_out: LeftOut::default(), losses: Losses::new(skips), replay: Replay::default() }
    }

    /// Runs a unit at one instant. Returns whether the primary has asked for an acknowledgement.
    pub fn apply(&mut self, cx: &mut Context, unit: &AtomicUnit) -> Result<bool, StopReason> {
        let (mut plans, mut keys, mut is_exclusive, mut is_asked) = (Vec::new(), Keys::new(), false, false);
        for sent in unit.commands() {
            let name = sent.words[0];
            match CommandPlan::of(sent, &mut self.db) {
                CommandPlan::Nothing => {}
                CommandPlan::Acknowledge => is_asked = true,
                CommandPlan::LoadFunctions => {
                    log::warn!("ostia has no FCALL, so the import left out a library of functions")
                }
                CommandPlan::CopyAgain => return Err(StopReason::CopyAgain(printable(name))),
                CommandPlan::Script => {
                    return Err(StopReason::ForGood("it sends scripts in place of their writes".into()));
                }
                plan => {
                    if let CommandPlan::Write(write) = &plan {
                        let others = write.names().skip_while(|name| write.locked.first() == Some(name));
                        keys.extend(write.locked.iter().copied().chain(others).filter_map(|name| key_of(cx, name)));
                    }
                    is_exclusive |= matches!(
                        plan,
                        CommandPlan::Flush(_) | CommandPlan::Write(PlannedWrite { reads_others: true, .. })
                    );
                    plans.push(plan);
                }
            }
        }
        let writes =
            plans.iter().filter_map(|plan| if let CommandPlan::Write(write) = plan { Some(write) } else { None });
        let growing = writes.filter(|write| write.can_grow).flat_map(|write| &write.words);
        let bytes: usize = growing.map(|word| word.len()).sum();
        let has_room = bytes == 0 || cx.find_room(bytes);
        // Every key is locked from the start and every write is admitted, so nothing can have this run twice.
        let mut work = Some(|cx: &mut Context| self.run(cx, &plans, has_room));
        let outcome = cx.batch(|cx| {
            cx.atomically(Scope::keys(&keys).exclusive(is_exclusive), &mut Replies::default(), |cx, _| {
                work.take().map(|work| cx.admitted(work))
            })
        });
        let outcome =
            outcome.ok().flatten().unwrap_or_else(|| Err(StopReason::CopyAgain("a write that was cut short".into())));
        self.replay.end_scope(cx);
        outcome?;
        // Subscribers who hear of a transaction's message find its writes made.
        for plan in &plans {
            if let CommandPlan::Publish(words) = plan {
                let _ = self.replay.run(cx, 0, words);
            }
        }
        Ok(is_asked)
    }

    fn run(&mut self, cx: &mut Context, plans: &[CommandPlan], has_room: bool) -> Result<(), StopReason> {
        // An eviction is counted under the key's lock. So if there is none yet, none of these keys is missing.
        if cx.instance.store.feed().losses() > 0 {
            return Err(StopReason::ForGood("its keys do not fit in -m, and some had to be evicted".into()));
        }
        for plan in plans {
            match *plan {
                CommandPlan::Write(ref write) => self.write(cx, write, has_room),
                CommandPlan::Flush(which) => {
                    self.left_out.0.retain(|&db, _| which.is_some_and(|which| which != db));
                    let all = DATABASES as u64;
                    let (first, end) = which.map_or((0, all), |db| (db.min(all), db.saturating_add(1).min(all)));
                    keyspace::flush(cx, first as u8..end as u8).expect("the scope is exclusive");
                }
                _ => {}
            }
        }
        self.check().inspect_err(|_| cx.instance.replication.set_access(Access::Loading))
    }

    /// Fails once there has been a loss that ends the import, and then logs the keys.
    pub fn check(&mut self) -> Result<(), StopReason> {
        if self.losses.is_fatal() {
            self.losses.report().map_err(StopReason::ForGood)?;
        }
        if self.left_out.is_full() {
            return Err(StopReason::ForGood(format!(
                "more than {MOST_LEFT_OUT} of its keys would have to be left out"
            )));
        }
        Ok(())
    }

    fn write(&mut self, cx: &mut Context, write: &PlannedWrite, has_room: bool) {
        let outcome = if write.targets.is_empty() { None } else { Some(self.try_write(cx, write, has_room)) };
        let discard = |cx: &mut Context, name| key_of(cx, name).map(|key| keys::delete(cx, &key));
        for &name in &write.removed {
            if outcome != Some(Ok(())) {
                discard(cx, name);
            }
            self.left_out.remove(name);
        }
        for &name in &write.targets {
            match &outcome {
                Some(Err(loss)) => {
                    discard(cx, name);
                    if self.left_out.insert(name) {
                        self.losses.add(name.0, name.1, loss);
                    }
                }
                _ => self.left_out.remove(name),
            }
        }
    }

    fn try_write(&mut self, cx: &mut Context, write: &PlannedWrite, has_room: bool) -> Result<(), KeyLoss> {
        let may_read_lost = write.reads_others && self.left_out.0.contains_key(&write.db);
        if may_read_lost || write.sources.iter().any(|&name| self.left_out.contains(name)) {
            return Err(KeyLoss::Derived);
        }
        if let Some((db, _)) = write.names().find(|&name| key_of(cx, name).is_none()) {
            return Err(if db < DATABASES as u64 { KeyLoss::LongKey } else { KeyLoss::HighDatabase });
        }
        if write.is_cut {
            return Err(KeyLoss::Unfit(Unfit::TooLarge));
        }
        if write.can_grow && !has_room {
            return Err(KeyLoss::NoRoom);
        }
        self.replay.run(cx, write.db as u8, &write.words).map_err(|refused| match refused {
            Refused::Limit => KeyLoss::Unfit(Unfit::TooLarge),
            Refused::Other => KeyLoss::Command(printable(write.words[0])),
        })
    }
}
