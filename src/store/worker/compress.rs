//! A worker's part in compression: the sweep, in its spare time, and as upkeep, expanding what has become hot and
//! dropping the dictionaries that have no items.
//!
//! A value is copied out and compressed with no lock held. The frame is stored only if the key still has that value.

use std::time::Duration;

use super::compact::SPARE_PAGES;
use super::{Upkeep, Worker};
use crate::store::compression::{
    CompressionState, Compressor, Effort, Heat, MIN_VALUE_BYTES, Need, SizeTotals, may_shrink, pays,
};
use crate::store::edit::Entry;
use crate::store::index::Partition;
use crate::store::item::{self, DICTIONARIES, DictionaryId, FrameInfo, Item, Kind, MAX_COMPRESSED_VALUE_BYTES};
use crate::store::key::{KeyId, Point};
use crate::store::memory::{MemoryUse, PAGE_COST};
use crate::store::usage::StoreEvent;
use crate::sys::sync;

/// A worker adds its writes to the sweep's credit once it has made this many.
const WRITES_PER_REPORT: i64 = 256;
/// The credit for that many, with a dictionary and with none.
const LOOKS_PER_REPORT: (isize, isize) = (2048, 64);
/// A look is earned by saving this many bytes, and spent by compressing as many in vain.
const BYTES_PER_LOOK: usize = 4;
/// What it costs to probe a value: in credit, and in the bytes of a step.
const PROBE_LOOKS: isize = 8;
const PROBE_BYTES: usize = 64;
/// A step ends once it has been through this much, which takes about 30 µs.
const STEP_BYTES: usize = 2048;
/// The room for a new dictionary is taken in steps of this part of the limit.
const STEPS_IN_LIMIT: usize = 128;
const STEP_EXPANSIONS: usize = 16;
/// Heat cools only as reads go by, so a key that has been idle for this long is cold whatever its heat.
const HOT_IDLE_SECS: u64 = 10;
/// An item is compressed again with a new dictionary if its ratio is this factor below what that should reach.
const POOR: f64 = 1.25;
/// The sweep is behind if more than one in so many of a shard's bytes are still to be compressed.
const BEHIND_ONE_IN: usize = 8;
/// How long a thread that may wait does so, for a compressor or a dictionary.
const STALL: Duration = Duration::from_micros(200);

#[derive(Default)]
pub struct CompressionWork {
    wants_time: bool,
    reported_writes: i64,
    /// The keys of the last shard that are still to be tried.
    candidates: Vec<KeyId>,
    effort: Effort,
    /// Whether the last tick found a dictionary with no items.
    has_unused_dictionary: bool,
}

/// What one step works with, and what it has done.
#[derive(Default)]
struct CompressionStep {
    compressor: Option<Compressor>,
    draining: Option<DictionaryId>,
    is_gathering: bool,
    value: Vec<u8>,
    frame: Vec<u8>,
    spent_bytes: usize,
    credit: isize,
    tried: SizeTotals,
    has_stored: bool,
}

impl Worker<'_> {
    /// Whether [`Self::spare_step`] has something to do. Call it after each turn.
    #[inline]
    pub fn wants_spare_time(&mut self) -> bool {
        if self.local.ledger.events(StoreEvent::Stored) - self.compressing.reported_writes >= WRITES_PER_REPORT {
            self.report_writes();
        }
        self.compressing.wants_time
    }

    /// One short step of compression, for a loop that has no request to serve.
    pub fn spare_step(&mut self) {
        self.compressing.wants_time = self.sweep_step() == Upkeep::Busy;
    }

    /// Compresses all that is due, and waits for a dictionary if need be. For a thread that fills the store, and is
    /// no loop.
    pub fn catch_up_on_compression(&mut self) {
        while self.compression_need() > Need::None {
            self.report_writes();
            match self.sweep_step() {
                Upkeep::Busy => {}
                Upkeep::Stalled => sync::sleep(STALL),
                Upkeep::Done => break,
            }
        }
    }

    fn sweep_step(&mut self) -> Upkeep {
        let step = |worker: &mut Self| match worker.compressing.candidates.is_empty() {
            true => worker.find_candidates(),
            false => worker.compress_candidates(),
        };
        self.if_gate_is_open(step).unwrap_or(Upkeep::Stalled)
    }

    fn compression_need(&self) -> Need {
        self.local.shared.compression.need(self.store.pool(), self.store.allowance_bytes())
    }

    /// The credit for looking at every item once. No more is ever saved up.
    fn looks_in_a_lap(&self) -> usize {
        self.store.databases_in_use().map(|db| self.store.counts(db).keys()).sum::<usize>()
    }

    #[cold]
    fn report_writes(&mut self) {
        let writes = self.local.ledger.events(StoreEvent::Stored);
        let writes = writes - std::mem::replace(&mut self.compressing.reported_writes, writes);
        if self.compression_need() == Need::None {
            return;
        }
        let Some(mut state) = self.store.shared.compression.state.try_lock() else { return };
        earn_credit(&mut state, writes);
        self.advance_training(&mut state);
        self.compressing.wants_time = self.sweeping_left(&state) == Upkeep::Busy;
    }

    fn sweeping_left(&self, state: &CompressionState) -> Upkeep {
        let (is_full, dictionaries) = (self.compression_need() == Need::Now, &state.dictionaries);
        let has_credit = state.credit > 0 || !self.compressing.candidates.is_empty();
        if has_credit && (is_full && dictionaries.current().is_some() || dictionaries.is_gathering()) {
            Upkeep::Busy
        } else if is_full && dictionaries.is_training() {
            Upkeep::Stalled
        } else {
            Upkeep::Done
        }
    }

    /// Also keeps the memory limit charged with what compression takes.
    fn advance_training(&mut self, state: &mut CompressionState) {
        let (compression, pool) = (&*self.store.shared.compression, self.store.pool());
        let is_needed = self.compression_need() > Need::None;
        let has_room = state.charged_bytes >= compression.memory_bytes(&state.dictionaries) && !pool.is_in_debt();
        if !is_needed {
            state.dictionaries.stop_training();
        } else if state.dictionaries.advance(compression.plan(pool), has_room, self.clock.now().ms) {
            compression.heat.get_or_init(|| Heat::new(pool.limit_bytes()));
            state.renewal_looks = self.looks_in_a_lap();
            state.credit = state.renewal_looks as isize;
        } else if !state.is_needed {
            state.credit = self.looks_in_a_lap() as isize;
        }
        if state.dictionaries.current().is_none() && !state.dictionaries.is_gathering() {
            // Samples earn credit. If that paid for gathering the next samples, an idle server would never stop.
            state.credit = state.credit.min(0);
            self.compressing.candidates.clear();
        }
        state.is_needed = is_needed;
        self.local.reads.is_on = state.dictionaries.count() > 0;
        let mut bytes = compression.memory_bytes(&state.dictionaries);
        if state.dictionaries.has_samples()
            && (bytes - bytes.min(state.charged_bytes)) as isize > pool.surplus() * PAGE_COST as isize
        {
            // A full cache makes the room in steps, and so stays within its limit.
            let step_bytes = if pool.is_in_debt() { 0 } else { pool.limit_bytes() / STEPS_IN_LIMIT };
            bytes = bytes.min(state.charged_bytes + step_bytes);
        }
        let growth = bytes as isize - std::mem::replace(&mut state.charged_bytes, bytes) as isize;
        self.local.allocator.charge(growth, MemoryUse::Compression);
    }

    pub(super) fn tick_compression(&mut self) {
        let compression = &*self.store.shared.compression;
        if !compression.is_on() {
            return;
        }
        item::release_dropped_dictionaries();
        let Some(mut state) = compression.state.try_lock() else { return };
        // Workers that write little, or that are no loops, do not report for themselves.
        let writes: i64 = self.store.ledgers.iter().map(|ledger| ledger.events(StoreEvent::Stored)).sum();
        let uncredited = (writes - state.credited_writes).max(0);
        earn_credit(&mut state, uncredited);
        self.compressing.reported_writes = self.local.ledger.events(StoreEvent::Stored);
        self.advance_training(&mut state);
        let lap = if state.is_needed { self.looks_in_a_lap() as isize } else { 0 };
        state.credit = if compression.plan(self.store.pool()).is_eager { lap } else { state.credit.min(lap) };
        self.compressing.wants_time = self.sweeping_left(&state) == Upkeep::Busy;
        self.compressing.has_unused_dictionary = self.unused_dictionary(&state).is_some();
    }

    /// Looks at the headers of the sweep's next shard.
    fn find_candidates(&mut self) -> Upkeep {
        let (compression, index, now) = (&*self.store.shared.compression, &self.store.index, self.clock.now());
        let Some(mut state) = compression.state.try_lock_briefly() else { return Upkeep::Stalled };
        let left = self.sweeping_left(&state);
        if left != Upkeep::Busy {
            return left;
        }
        state.credit -= 1;
        let Some(point) = Partition::new(index, 0, 1).next_point(state.next, index, |shard| !shard.is_surely_empty())
        else {
            state.next = Point::default();
            return Upkeep::Busy;
        };
        state.next = index.shard_and_range(point).1.end;
        let Some(mut shard) = index.try_lock(point) else { return Upkeep::Busy };
        let renewed = state.dictionaries.current().filter(|_| state.renewal_looks > 0);
        let draining = state.dictionaries.draining();
        state.credit -= shard.len() as isize;
        state.renewal_looks = state.renewal_looks.saturating_sub(shard.len());
        drop(state);
        let is_poor = |info: FrameInfo| {
            let ratio = info.value_bytes() as f64 / info.compressed_bytes() as f64;
            renewed.is_some_and(|(current, expected)| info.dictionary != current && ratio * POOR < expected)
        };
        let (mut all_bytes, mut plain_bytes) = (0, 0);
        let visit = |item: Item| {
            let id = || item.id(&self.store.shared.hasher);
            let is_hot =
                || item.idle_secs(now) < HOT_IDLE_SECS && compression.heat.get().is_some_and(|heat| heat.is_hot(id()));
            let is_candidate = match item.is_compressed() {
                false => is_compressible(item) && !is_hot(),
                // The frame info may be in another cache line.
                true if renewed.is_none() && draining.is_none() => false,
                true => item.frame_info().is_some_and(|info| Some(info.dictionary) == draining || is_poor(info)),
            };
            self.compressing.candidates.extend(is_candidate.then(id));
            all_bytes += item.memory_bytes();
            plain_bytes += if is_candidate && !item.is_compressed() { item.memory_bytes() } else { 0 };
            Some(item.header())
        };
        shard.visit_items(visit);
        self.compressing.effort =
            if plain_bytes * BEHIND_ONE_IN > all_bytes { Effort::Quick } else { Effort::Thorough };
        Upkeep::Busy
    }

    fn compress_candidates(&mut self) -> Upkeep {
        let (compression, compresses) = (&*self.store.shared.compression, self.compression_need() == Need::Now);
        let Some(mut state) = compression.state.try_lock_briefly() else { return Upkeep::Stalled };
        let left = self.sweeping_left(&state);
        if left != Upkeep::Busy {
            return left;
        }
        let (draining, is_gathering) = (state.dictionaries.draining(), state.dictionaries.is_gathering());
        let mut step = CompressionStep {
            compressor: state.dictionaries.lend_compressor(),
            draining,
            is_gathering,
            ..CompressionStep::default()
        };
        // A new dictionary is judged against the current one, so even samples need a compressor if there is one.
        if step.compressor.is_none() && state.dictionaries.current().is_some() {
            return Upkeep::Stalled;
        }
        drop(state);
        while step.spent_bytes < STEP_BYTES
            && let Some(key) = self.compressing.candidates.pop()
        {
            (step.spent_bytes, step.credit) = (step.spent_bytes + PROBE_BYTES, step.credit - PROBE_LOOKS);
            self.try_to_compress(key, compresses, &mut step);
        }
        let mut state = compression.state.lock();
        if let Some(compressor) = step.compressor {
            state.dictionaries.take_back(compressor, step.tried, step.has_stored, compression.plan(self.store.pool()));
        }
        state.credit += step.credit;
        self.advance_training(&mut state);
        let left = self.sweeping_left(&state);
        drop(state);
        if step.has_stored {
            self.compact_step(SPARE_PAGES);
        }
        self.restore_margin();
        left
    }

    /// Unless it `compresses`, the value is only a sample.
    fn try_to_compress(&mut self, key: KeyId, compresses: bool, step: &mut CompressionStep) -> Option<()> {
        let (index, hasher) = (&self.store.index, &self.store.shared.hasher);
        let shard = index.try_lock(key.point())?;
        let item = shard.item(shard.find_by_id(key, hasher)?);
        let (value, old, head_bytes) = (item.value(), item.frame_info(), item.header().payload_offset());
        if !is_compressible(item) || old.is_none() && !may_shrink(&value.chunks(0..value.len()).next()?) {
            return None;
        }
        step.value.clear();
        value.append_to(&mut step.value);
        drop(shard);

        let (len, effort) = (step.value.len(), self.compressing.effort);
        let new =
            step.compressor.as_mut().and_then(|compressor| compressor.compress(&step.value, effort, &mut step.frame));
        let new = new.filter(|new| pays(head_bytes + len, head_bytes + new.compressed_bytes()));
        let [old_bytes, new_bytes] = [old, new].map(|info| info.map_or(len, FrameInfo::compressed_bytes));
        step.spent_bytes += if step.compressor.is_some() { len } else { len / 8 };
        if old.is_none() {
            let compressor = step.compressor.as_ref().filter(|_| new.is_some());
            let compressed_bytes = compressor.map_or(len, |compressor| compressor.if_thorough(new_bytes, effort));
            let tried = SizeTotals { plain_bytes: len, compressed_bytes };
            step.tried.add(tried);
            let state = &self.store.shared.compression.state;
            let is_sample = step.is_gathering && state.lock().dictionaries.add_sample(key, &step.value, tried);
            if is_sample && !(compresses && new.is_some()) {
                step.credit += (len / BYTES_PER_LOOK) as isize;
                return None;
            }
        }
        let must_move = old.is_some_and(|old| Some(old.dictionary) == step.draining);
        if !compresses || !must_move && new_bytes * 8 > old_bytes * 7 {
            // A lap that renews items is granted once, and must not be cut short by those that it cannot improve.
            step.credit -= if old.is_none() { (len / BYTES_PER_LOOK) as isize } else { -PROBE_LOOKS };
            return None;
        }

        let mut shard = index.try_lock(key.point())?;
        let bucket = shard.find_by_id(key, hasher)?;
        let mut entry = Entry::new(&mut shard, bucket, key, &mut self.local);
        if entry.kind() != Kind::String || !entry.item().value().equals(&step.value) {
            return None;
        }
        match new {
            Some(info) => entry.set_frame(info, &step.frame),
            None if entry.item().is_compressed() => entry.expand(),
            None => {}
        }
        step.has_stored |= new.is_some();
        step.credit += PROBE_LOOKS + ((len - new_bytes) / BYTES_PER_LOOK) as isize;
        Some(())
    }

    /// Makes plain some of the strings that have become hot. Returns whether there were any.
    pub(super) fn expand_step(&mut self) -> bool {
        if self.local.reads.hot.is_empty() {
            return false;
        }
        let (mut spent_bytes, mut expanded, evicts) = (0, 0, !self.store.when_full().may_refuse());
        while spent_bytes < STEP_EXPANSIONS * STEP_BYTES
            && let Some(key) = self.local.reads.hot.pop()
        {
            let Some(mut shard) = self.store.index.try_lock(key.point()) else { continue };
            let Some(bucket) = shard.find_by_id(key, &self.store.shared.hasher) else { continue };
            let mut entry = Entry::new(&mut shard, bucket, key, &mut self.local);
            let len = entry.item().stored_bytes();
            // Room is made afterwards, as for a small write.
            if evicts && entry.item().is_compressed() {
                entry.expand();
            }
            spent_bytes += len.max(STEP_BYTES);
            expanded += 1;
        }
        // The sweep gets credit to compress strings that have cooled, which makes up for the memory just spent.
        if let Some(mut state) = self.store.shared.compression.state.try_lock() {
            state.credit += expanded * PROBE_LOOKS;
        }
        self.restore_margin();
        true
    }

    fn unused_dictionary(&self, state: &CompressionState) -> Option<DictionaryId> {
        if state.dictionaries.count() == 0 {
            return None;
        }
        let mut items = [0; DICTIONARIES];
        for counts in self.store.databases_in_use().map(|db| self.store.counts(db)) {
            items.iter_mut().zip(counts.compressed()).for_each(|(sum, count)| *sum += count);
        }
        // A capture may still have to read items that were flushed.
        let is_capturing = self.local.running_capture().is_some();
        state.dictionaries.find_unused(items, self.compression_need() > Need::None).filter(|_| !is_capturing)
    }

    /// The counts are exact, and no undo log or compressor is out, only while the gate is closed.
    pub(super) fn drop_unused_dictionaries(&mut self) {
        if std::mem::take(&mut self.compressing.has_unused_dictionary)
            && let Some(_alone) = self.try_close_gate()
        {
            self.follow_settings();
            let mut state = self.store.shared.compression.state.lock();
            while let Some(id) = self.unused_dictionary(&state) {
                state.dictionaries.remove(id);
            }
            self.advance_training(&mut state);
        }
    }
}

fn earn_credit(state: &mut CompressionState, writes: i64) {
    let looks = if state.dictionaries.current().is_some() { LOOKS_PER_REPORT.0 } else { LOOKS_PER_REPORT.1 };
    state.credit = state.credit.saturating_add((writes as isize).saturating_mul(looks) / WRITES_PER_REPORT as isize);
    state.credited_writes += writes;
}

#[inline]
fn is_compressible(item: Item) -> bool {
    item.kind() == Kind::String && (MIN_VALUE_BYTES..=MAX_COMPRESSED_VALUE_BYTES).contains(&item.value().len())
}
