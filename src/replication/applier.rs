//! The replica's end of the stream.
//!
//! Each message of effects is applied in one scope, so readers see it whole.

use std::io;
use std::ops::Range;

use super::effects::{apply_effects, put};
use super::message::{StreamMessage, decode_effect, measure};
use super::role;
use crate::instance::Instance;
use crate::instance::broker::TopicKind;
use crate::instance::replication::{Access, Replica};
use crate::script::Sha;
use crate::snapshot::record::{ItemRecord, RecordReader};
use crate::store::{EFFECTS, Effect, Key, MESSAGE_HEADER_BYTES, PREFETCH_KEYS, Scope, Worker};

#[derive(Clone, Copy, PartialEq, Eq)]
enum ApplyStage {
    Starting,
    /// With a bit for each database that has been flushed since the copy began. Its records are out of date.
    Copying {
        flushed: u16,
    },
    Following,
    Ended,
}

pub struct Applier<'s> {
    instance: &'s Instance,
    worker: Worker<'s>,
    stage: ApplyStage,
    is_answer_due: bool,
    /// No warning is due until the feed has counted more losses than this.
    known_losses: u64,
}

/// Messages of effects that have been read, and whose keys are prefetched together.
#[derive(Default)]
struct EffectBatch<'a> {
    effects: Vec<Effect<'a, ItemRecord<'a>>>,
    /// One for each effect that names a key.
    keys: Vec<Key<'a>>,
    messages: Vec<DecodedEffects<'a>>,
}

struct DecodedEffects<'a> {
    body: &'a [u8],
    effects: Range<usize>,
    keys: Range<usize>,
    is_exclusive: bool,
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the stream is damaged")
}

fn too_large() -> io::Error {
    io::Error::new(io::ErrorKind::OutOfMemory, "the primary's items do not fit in -m")
}

impl<'s> Applier<'s> {
    /// The store has been [demoted](super::demote).
    pub fn new(instance: &'s Instance) -> Self {
        let mut worker = Worker::new(&instance.store, &instance.clock);
        worker.serve_primary();
        Self {
            instance,
            worker,
            stage: ApplyStage::Starting,
            is_answer_due: false,
            known_losses: instance.store.feed().losses(),
        }
    }

    pub fn is_copying(&self) -> bool {
        matches!(self.stage, ApplyStage::Copying { .. })
    }

    pub fn has_ended(&self) -> bool {
        self.stage == ApplyStage::Ended
    }

    /// How far the store has come, once it holds a whole copy.
    pub fn offset(&self) -> Option<u64> {
        matches!(self.stage, ApplyStage::Following | ApplyStage::Ended).then(|| self.instance.store.feed().end().offset)
    }

    /// What to send to the primary now, if anything.
    pub fn answer(&mut self) -> Option<[u8; 8]> {
        std::mem::take(&mut self.is_answer_due).then(|| self.offset().unwrap_or(Replica::COPYING).to_le_bytes())
    }

    /// Applies the whole messages that `bytes` begin with, and returns their length.
    pub fn apply(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // After a fault the store's position says nothing of what it holds.
        self.apply_messages(bytes).inspect_err(|_| self.instance.store.feed().close())
    }

    fn apply_messages(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let (mut rest, mut batch) = (bytes, EffectBatch::default());
        while let Some((kind, len)) = measure(rest) {
            if len > 2 * self.instance.store.memory_limit() + (16 << 20) {
                return Err(too_large());
            }
            let Some(whole) = rest.split_off(..len) else { break };
            let body = &whole[MESSAGE_HEADER_BYTES..];
            if kind != EFFECTS || batch.keys.len() >= PREFETCH_KEYS {
                self.commit_batch(&mut batch)?;
            }
            match (StreamMessage::decode(kind, body).ok_or_else(damaged)?, self.stage) {
                (StreamMessage::Effects(_), ApplyStage::Copying { .. } | ApplyStage::Following) => {
                    self.add_to(&mut batch, body).ok_or_else(damaged)?;
                }
                (
                    message @ (StreamMessage::ScriptLoaded(_) | StreamMessage::ScriptsFlushed),
                    ApplyStage::Copying { .. } | ApplyStage::Following,
                ) => {
                    self.edit_scripts(message);
                    self.instance.store.feed().append(kind, body);
                }
                (
                    StreamMessage::Published { is_sharded, channel, message },
                    ApplyStage::Copying { .. } | ApplyStage::Following,
                ) => {
                    let topic = if is_sharded { TopicKind::ShardChannel } else { TopicKind::Channel };
                    self.instance.broker.publish(topic, channel, message);
                    self.instance.store.feed().append(kind, body);
                }
                (message, _) => self.control(message)?,
            }
        }
        self.commit_batch(&mut batch)?;
        self.make_room()?;
        Ok(bytes.len() - rest.len())
    }

    fn control(&mut self, message: StreamMessage) -> io::Result<()> {
        let (instance, feed) = (self.instance, self.instance.store.feed());
        match (message, self.stage) {
            (StreamMessage::Copy { position, flush_unix_ms, has_losses }, ApplyStage::Starting) => {
                role::begin_copy(instance, &mut self.worker);
                let flush_at = |worker: &mut Worker| role::flush_at(instance, worker, flush_unix_ms);
                Worker::atomically(&mut self.worker, Scope::everything(), flush_at).expect("it needs no room");
                feed.start_at(position);
                if has_losses {
                    feed.note_loss();
                }
                (self.stage, self.known_losses) = (ApplyStage::Copying { flushed: 0 }, has_losses.into());
            }
            (StreamMessage::Records(records), ApplyStage::Copying { flushed }) => self.restore(records, flushed)?,
            (StreamMessage::Script(_), ApplyStage::Copying { .. }) => self.edit_scripts(message),
            (StreamMessage::Copied, ApplyStage::Copying { .. }) => {
                self.make_room()?;
                instance.replication.set_access(Access::ReadOnly);
                (self.stage, self.is_answer_due) = (ApplyStage::Following, true);
            }
            (StreamMessage::Resume { history }, ApplyStage::Starting) if feed.is_open() => {
                feed.branch(Some(history));
                (self.stage, self.is_answer_due) = (ApplyStage::Following, true);
            }
            (StreamMessage::Beat { next_cas, unix_ms }, _) => {
                // The beat may have been long on its way.
                let now = instance.clock.now();
                let age_ms = now.unix_ms().saturating_sub(unix_ms).max(0) as u64;
                instance.replication.note_primary_cas(next_cas, now.ms.saturating_sub(age_ms));
                instance.store.skip_cas_below(next_cas);
                self.is_answer_due = true;
                self.worker.tidy();
            }
            (StreamMessage::End, ApplyStage::Following) => (self.stage, self.is_answer_due) = (ApplyStage::Ended, true),
            _ => return Err(damaged()),
        }
        Ok(())
    }

    fn edit_scripts(&self, message: StreamMessage) {
        match message {
            _ if !self.instance.config.allow_scripts => {}
            StreamMessage::Script(source) | StreamMessage::ScriptLoaded(source) => {
                _ = self.instance.scripts.add(Sha::of(source), source)
            }
            _ => _ = self.instance.scripts.clear(),
        }
    }

    /// Comes back within the limit, by evicting if there is no other way.
    fn make_room(&mut self) -> io::Result<()> {
        let store = &self.instance.store;
        // Values arrive plain, and may not fit unless they are compressed. The loops mostly keep up, but not with a copy.
        if self.is_copying() || store.surplus_bytes() < store.memory_limit() as isize / 32 {
            self.worker.catch_up_on_compression();
        }
        // Other workers may be about to free some, so being a little over the limit is no error.
        let is_over = !self.worker.pay_debts() && store.surplus_bytes() < -(store.memory_limit() as isize / 8);
        let has_lost = store.feed().losses() > self.known_losses;
        if is_over && store.when_full().may_refuse() || has_lost && !store.when_full().evicts() {
            return Err(too_large());
        }
        if has_lost {
            log::warn!("this replica lacks items that its primary has; give it at least the primary's -m");
            self.known_losses = u64::MAX;
        }
        Ok(())
    }

    fn restore(&mut self, records: &[u8], flushed: u16) -> io::Result<()> {
        let (store, mut reader) = (&self.instance.store, RecordReader(records));
        while !reader.0.is_empty() {
            let (keys, records) = reader.batch(store, |record| flushed >> record.db & 1 == 0).ok_or_else(damaged)?;
            self.make_room()?;
            Worker::batch(&mut self.worker, |worker| {
                worker.prefetch(&keys);
                for (key, record) in keys.iter().zip(&records) {
                    worker.next_prefetched();
                    let put = |worker: &mut Worker| put(worker, key, record);
                    Worker::with_key(worker, key, |worker| Worker::admitted(worker, put)).expect("it is admitted");
                }
            });
        }
        Ok(())
    }

    /// `None` if the message is damaged.
    #[inline]
    fn add_to<'a>(&mut self, batch: &mut EffectBatch<'a>, body: &'a [u8]) -> Option<()> {
        let (store, mut reader) = (&self.instance.store, RecordReader(body));
        let (first_effect, first_key) = (batch.effects.len(), batch.keys.len());
        let (mut is_exclusive, mut has_selected) = (false, false);
        while !reader.0.is_empty() {
            let effect = decode_effect(&mut reader)?;
            match effect {
                Effect::Item(ItemRecord { db, key, .. }) => batch.keys.push(store.key(db, key)),
                Effect::Flush(_) | Effect::FlushAt(_) => is_exclusive = true,
                Effect::Select { db, key } => {
                    batch.keys.push(store.key(db, key));
                    has_selected = true;
                }
                _ if !has_selected => return None,
                Effect::Move { db, key } => batch.keys.push(store.key(db, key)),
                _ => {}
            }
            if let (Effect::Flush(db), ApplyStage::Copying { flushed }) = (effect, &mut self.stage) {
                *flushed |= 1 << db;
            }
            batch.effects.push(effect);
        }
        let (effects, keys) = (first_effect..batch.effects.len(), first_key..batch.keys.len());
        batch.messages.push(DecodedEffects { body, effects, keys, is_exclusive });
        Some(())
    }

    fn commit_batch(&mut self, batch: &mut EffectBatch) -> io::Result<()> {
        if batch.messages.is_empty() {
            return Ok(());
        }
        self.make_room()?;
        let instance = self.instance;
        Worker::batch(&mut self.worker, |worker| {
            worker.prefetch(&batch.keys[..batch.keys.len().min(PREFETCH_KEYS)]);
            for commit in batch.messages.drain(..) {
                let (effects, keys) = (&batch.effects[commit.effects], &batch.keys[commit.keys]);
                let work = |worker: &mut Worker| {
                    Worker::admitted(worker, |worker| apply_effects(instance, worker, effects, keys));
                    // Under the locks, so that a copy of this store is of a position in its feed.
                    instance.store.feed().append(EFFECTS, commit.body);
                };
                let outcome = match keys {
                    [key] if !commit.is_exclusive => Worker::with_key(worker, key, work),
                    _ => Worker::atomically(worker, Scope::keys(keys).exclusive(commit.is_exclusive), work),
                };
                outcome.expect("it is admitted");
            }
        });
        batch.effects.clear();
        batch.keys.clear();
        Ok(())
    }
}

/// A replica that was stopped halfway through a copy has nothing to resume from.
impl Drop for Applier<'_> {
    fn drop(&mut self) {
        if self.is_copying() {
            self.instance.store.feed().close();
        }
    }
}
