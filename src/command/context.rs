//! What a loop lends to the command that it runs.
//!
//! The store's [`Worker`] is private to this layer. A protocol opens a scope by naming keys, and inside it calls the
//! functions of this layer, which give it items to read and never anything to change or to unlock.

use std::sync::Arc;

use smallvec::SmallVec;

use super::Refusal;
use super::blocking::Serving;
use super::collection::MemberPrefetch;
use super::deferred::Deferred;
use super::parking::Parking;
use super::pushes::Receivers;
use crate::clock::{Deadline, Now};
use crate::insight::Sampler;
use crate::instance::broker::Inbox;
use crate::instance::replication::Access;
use crate::instance::{Client, Counters, Instance, KeyCounts, LoopState, ReplyBudget, ReplyTerms};
use crate::replies::Replies;
use crate::store::{Halt, Item, Key, PREFETCH_KEYS, Scope, Usage, Worker};

/// The longest expiry that memcached's protocols read as relative: 30 days.
const MAX_RELATIVE_SECS: i64 = 2_592_000;

pub type Keys<'a> = SmallVec<[Key<'a>; PREFETCH_KEYS]>;

type Compensation = Box<dyn FnOnce(&Instance, &Client) + Send>;

pub struct Context<'s> {
    pub(super) worker: Worker<'s>,
    /// Counted here and published after the batch, so that a command which runs twice counts once.
    pub(super) counts: KeyCounts,
    pub(super) sampler: Sampler<'s>,
    pub(super) parking: Parking,
    pub(super) serving: Serving,
    pub(super) member_prefetch: MemberPrefetch,
    pub(super) receivers: Receivers,
    pub(super) inbox: &'s Inbox,
    /// What takes back the running transaction's effects outside the store.
    compensations: Vec<Compensation>,
    pub(super) deferred: Deferred,
    pub(super) state: &'s LoopState,
    pub(super) loop_number: usize,
    pub instance: &'s Instance,
    pub counters: &'s Counters,
    /// The database of the connection being served.
    pub db: u8,
    /// What it may do with keys: see [`Self::follow_role`].
    pub access: Access,
    /// How far that connection's output may grow.
    pub reply_terms: ReplyTerms,
}

/// Lets the store's scopes reach the worker inside a context. `Context` itself does not implement `AsMut`, because the
/// protocols could then reach the worker too.
pub(super) struct Owner<'c, 's>(pub &'c mut Context<'s>);

impl<'s> AsMut<Worker<'s>> for Owner<'_, 's> {
    #[inline(always)]
    fn as_mut(&mut self) -> &mut Worker<'s> {
        &mut self.0.worker
    }
}

/// Reads memcached's `exptime`: 0 is never, up to 30 days is relative, and more is a Unix time.
#[inline(always)]
pub fn deadline_of_exptime(exptime: i64, now: impl FnOnce() -> Now) -> Deadline {
    match exptime {
        0 => Deadline::NEVER,
        ..0 => Deadline::PAST,
        1..=MAX_RELATIVE_SECS => now().after_ms(exptime * 1000),
        _ => now().at_unix_ms(exptime.saturating_mul(1000)),
    }
}

impl<'s> Context<'s> {
    pub fn new(instance: &'s Instance, loop_number: usize) -> Self {
        let (state, sampler) = (&instance.loops[loop_number], Sampler::new(&instance.insight, loop_number));
        let mut worker = Worker::new(&instance.store, &instance.clock);
        worker.follow(sampler.mask());
        Self {
            worker,
            counts: KeyCounts::default(),
            sampler,
            parking: Parking::new(Arc::clone(&state.mailbox)),
            serving: Serving::default(),
            member_prefetch: MemberPrefetch::default(),
            receivers: Receivers::default(),
            inbox: instance.broker.inbox(loop_number),
            compensations: Vec::new(),
            deferred: Deferred::default(),
            state,
            loop_number,
            instance,
            counters: &state.counters,
            db: 0,
            access: Access::Open,
            reply_terms: ReplyTerms::default(),
        }
    }

    /// In a scope, the command's one instant.
    #[inline(always)]
    pub fn now(&self) -> Now {
        self.worker.now()
    }

    /// Microseconds from some start, which go on in a scope too.
    #[inline(always)]
    pub fn elapsed_us(&self) -> u64 {
        self.worker.elapsed_us()
    }

    /// Call it in the command's scope, so that a relative time counts from when the command runs.
    #[inline(always)]
    pub fn deadline_of_exptime(&self, exptime: i64) -> Deadline {
        deadline_of_exptime(exptime, || self.now())
    }

    #[inline(always)]
    pub(super) fn has_reached(&self, deadline: Deadline) -> bool {
        // A primary may yet extend a deadline that has passed here. `PAST` is our own way to ask for a removal.
        deadline != Deadline::NEVER
            && self.now().has_reached(deadline)
            && (deadline == Deadline::PAST || !self.worker.serves_primary())
    }

    /// A key in the connection's database.
    #[inline(always)]
    pub fn key<'a>(&self, bytes: &'a [u8]) -> Key<'a> {
        self.instance.store.key(self.db, bytes)
    }

    #[inline(always)]
    pub fn prefetch(&mut self, keys: &[Key]) {
        self.worker.prefetch(keys);
    }

    /// Whether [`Self::prefetch_members`] is likely to pay.
    #[inline(always)]
    pub fn has_met_large_collections(&self) -> bool {
        self.member_prefetch.batches > 0
    }

    /// Starts loading where these members of these keys are.
    #[inline]
    pub fn prefetch_members<'a>(&mut self, sought: impl Iterator<Item = (&'a Key<'a>, &'a [u8])>) {
        self.member_prefetch.batches -= 1;
        self.worker.prefetch_members(sought);
    }

    /// Call it before each prefetched key is used.
    #[inline(always)]
    pub fn next_prefetched(&mut self) {
        self.worker.next_prefetched();
    }

    /// Runs a batch of requests, and then publishes what they counted.
    #[inline(always)]
    pub fn batch<R>(&mut self, work: impl FnOnce(&mut Self) -> R) -> R {
        let result = Worker::batch(&mut Owner(self), |Owner(cx)| work(cx));
        self.counters.publish(&mut self.counts);
        self.report_samples_if_many();
        result
    }

    /// Runs a command at one instant with its key locked. If it has to be run again, or has no result, what it wrote
    /// to `out` and what it counted are taken back.
    #[inline(always)]
    pub fn with_key<R>(
        &mut self,
        key: &Key,
        out: &mut Replies,
        mut work: impl FnMut(&mut Self, &mut Replies) -> R,
    ) -> Result<R, Halt> {
        self.counts.begin_command();
        let mut checkpoint = Checkpoint::new(out, KeyCounts::forget_command);
        let result = Worker::with_key(
            &mut Owner(self),
            key,
            #[inline(always)]
            |Owner(cx)| {
                checkpoint.begin_run(cx, out);
                work(cx, out)
            },
        );
        checkpoint.end(result, self, out)
    }

    /// As [`Self::with_key`], for any scope.
    #[inline]
    pub fn atomically<R>(
        &mut self,
        scope: Scope,
        out: &mut Replies,
        mut work: impl FnMut(&mut Self, &mut Replies) -> R,
    ) -> Result<R, Halt> {
        // A transaction can ask for statistics, which must include the commands before it.
        let is_outermost = !self.worker.is_in_scope();
        if is_outermost {
            self.counters.publish(&mut self.counts);
        }
        let before = self.counts;
        let mut checkpoint = Checkpoint::new(out, |counts: &mut KeyCounts| *counts = before);
        let result = Worker::atomically(&mut Owner(self), scope, |Owner(cx)| {
            checkpoint.begin_run(cx, out);
            work(cx, out)
        });
        let result = checkpoint.end(result, self, out);
        if is_outermost {
            self.counts.attribute_all_to_command();
        }
        result
    }

    /// Call it before a request that opens no scope and may come to [`Self::forget_counts`].
    #[inline(always)]
    pub fn begin_counts(&mut self) {
        self.counts.begin_command();
    }

    /// Takes back the hits and misses of a request that has ended its scope and is to be run again.
    #[cold]
    pub fn forget_counts(&mut self) {
        self.counts.forget_command();
    }

    #[inline(always)]
    pub fn is_in_scope(&self) -> bool {
        self.worker.is_in_scope()
    }

    /// Whether the running scope is that of a transaction or script.
    pub fn is_in_transaction(&self) -> bool {
        self.worker.is_undoable()
    }

    /// Whether the running scope has the whole store.
    pub fn is_alone(&self) -> bool {
        self.worker.is_alone()
    }

    /// For an effect outside the store: `undo` is called if the running transaction is undone or run again.
    pub fn on_rollback(&mut self, undo: impl FnOnce(&Instance, &Client) + Send + 'static) {
        if self.is_in_scope() {
            self.compensations.push(Box::new(undo));
        }
    }

    /// Call it when a transaction's run has ended. Unless that `is_kept`, its effects outside the store are taken back.
    #[inline]
    pub fn end_run(&mut self, is_kept: bool, client: &Client) {
        if self.receivers.has_undo {
            self.settle_receiver(is_kept, client);
        }
        if !self.compensations.is_empty() {
            let compensations = std::mem::take(&mut self.compensations).into_iter().rev();
            compensations.filter(|_| !is_kept).for_each(|undo| undo(self.instance, client));
        }
    }

    /// Refuses, in a scope, if the cache would refuse even the smallest write.
    pub fn require_room(&mut self) -> Result<(), Refusal> {
        Ok(Worker::reserved(&mut Owner(self), 1, |_| ())?)
    }

    /// Has the running transaction undone when it ends, unless it is to be run again anyway.
    pub fn abort(&mut self) {
        if !self.worker.has_setback() {
            self.worker.abort();
        }
    }

    /// Calls `visit` with each key of the scope, after prefetching it along with its neighbours.
    #[inline]
    pub(super) fn for_each_key(&mut self, keys: &[Key], mut visit: impl FnMut(&mut Self, &Key)) {
        if let [key] = keys {
            return visit(self, key);
        }
        for chunk in keys.chunks(PREFETCH_KEYS) {
            self.prefetch(chunk);
            for key in chunk {
                self.next_prefetched();
                visit(self, key);
            }
        }
    }

    /// Looks at an item without counting a use, in the running scope or in one of its own.
    pub fn peek<R>(&mut self, key: &Key, mut look: impl FnMut(Option<Item>) -> R) -> R {
        if self.worker.is_in_scope() {
            return look(self.worker.item(key));
        }
        Worker::with_key(&mut self.worker, key, |worker| look(worker.item(key))).expect("looking writes nothing")
    }

    /// Whether a request has to wait for connection memory before it appends this key's string to `out`.
    #[inline(always)]
    pub fn must_wait_for(&mut self, key: &Key, out: &Replies) -> bool {
        self.reply_terms.is_memory_short && self.lacks_room_for(key, out)
    }

    #[cold]
    fn lacks_room_for(&mut self, key: &Key, out: &Replies) -> bool {
        let cost = |item: Item| out.cost_of(item.value(), 0..item.value().len());
        let cost = self.peek(key, |item| super::read::as_string(item).map_or(0, cost));
        self.reply_budget().must_wait_for(out.held_bytes() + cost)
    }

    #[inline(always)]
    pub fn reply_budget(&self) -> ReplyBudget<'s> {
        ReplyBudget { instance: self.instance, state: &self.state.reply, terms: self.reply_terms }
    }

    /// For a reply to a blocked client, to which the terms of the connection being served do not apply.
    pub fn waiter_reply_budget(&self) -> ReplyBudget<'s> {
        ReplyBudget { instance: self.instance, state: &self.state.waiter_reply, terms: ReplyTerms::default() }
    }

    /// Brings this loop's counters up to date, for statistics. What a running scope has counted is not yet certain.
    pub fn publish_counts(&mut self) {
        if !self.worker.is_in_scope() {
            self.counters.publish(&mut self.counts);
        }
    }

    /// Also calls [`Self::publish_counts`].
    pub fn usage(&mut self) -> Usage {
        self.publish_counts();
        self.instance.store.usage(self.now())
    }

    pub fn reset_statistics(&mut self) {
        self.counters.publish(&mut self.counts);
        self.instance.reset_counters();
    }
}

/// How things stood before a command, which each run of it starts from.
struct Checkpoint<F> {
    rewind_counts: F,
    out_len: usize,
    has_run: bool,
}

impl<F: Fn(&mut KeyCounts)> Checkpoint<F> {
    #[inline(always)]
    fn new(out: &Replies, rewind_counts: F) -> Self {
        Self { rewind_counts, out_len: out.len(), has_run: false }
    }

    #[inline(always)]
    fn begin_run(&mut self, cx: &mut Context, out: &mut Replies) {
        if std::mem::replace(&mut self.has_run, true) {
            self.rewind(cx, out);
        }
    }

    #[cold]
    fn rewind(&self, cx: &mut Context, out: &mut Replies) {
        (self.rewind_counts)(&mut cx.counts);
        out.truncate(self.out_len);
    }

    #[inline(always)]
    fn end<R>(&self, result: Result<R, Halt>, cx: &mut Context, out: &mut Replies) -> Result<R, Halt> {
        if result.is_err() {
            self.rewind(cx, out);
        }
        if cx.worker.has_changes() {
            cx.follow_changes();
        }
        result
    }
}
