//! Keeps the memory that connections hold between turns within one budget.
//!
//! A connection asks before it holds much: for more input here, and for a large reply through `ReplyBudget`. While
//! there is room that takes no lock. Otherwise it waits in the [`queue`], which has the policy. Small requests never
//! ask, and no key is evicted for a connection's sake.
//!
//! This file keeps one loop's accounts. It is told sizes and times, and knows neither sockets nor buffers.

mod account;
mod queue;
mod throttle;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard};

pub use account::Account;
use account::{Admission, Size};
pub use queue::{Decision, DemandKind, SMALL_BYTES};
use queue::{LoopReport, Precedence, Queue, Request, RequestId, SHORTEST_STALL_MS, Stall};
use throttle::Throttle;

use crate::instance::{BudgetLevel, Client, Counter, Instance, LoopState, ORDINARY_BYTES, ReplyTerms};

/// A loop tells the others of its holdings when they have changed by this much, or by less in a small budget.
const PUBLISH_STEP_BYTES: usize = 256 << 10;

/// What the loops share.
pub struct Shared {
    queue: Mutex<Queue>,
    /// For refusals, and for closes.
    warnings: Mutex<[Throttle; 2]>,
}

impl Shared {
    pub fn new(loops: usize) -> Self {
        Self { queue: Mutex::new(Queue::new(loops)), warnings: Mutex::default() }
    }
}

/// All that a connection would hold if it went on.
#[derive(Clone, Copy, Debug)]
pub struct Demand {
    pub bytes: usize,
    pub kind: DemandKind,
}

/// What a connection suffers for the budget's sake.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Penalty {
    /// Its wait could not end.
    Refused,
    /// It had stalled, and its request or transaction was dropped.
    Dropped,
    /// It had stalled, with replies unsent.
    Closed,
}

/// One loop's part of the budget.
pub struct Budget<'s> {
    instance: &'s Instance,
    shared: &'s Shared,
    loop_number: usize,
    /// The sum of its accounts, and how much of that the other loops know of.
    counted: usize,
    published: usize,
    /// These follow from the shared figures, as of [`Self::refresh`].
    limit: usize,
    publish_step: usize,
    has_waiting: bool,
    terms: ReplyTerms,
    /// Memory has been freed or a request has begun to wait, so the queue may have something to decide.
    has_news: bool,
    has_reported: bool,
}

impl<'s> Budget<'s> {
    pub fn new(instance: &'s Instance, shared: &'s Shared, loop_number: usize) -> Self {
        let mut budget = Self {
            instance,
            shared,
            loop_number,
            counted: 0,
            published: 0,
            limit: 0,
            publish_step: 0,
            has_waiting: false,
            terms: ReplyTerms::default(),
            has_news: false,
            has_reported: false,
        };
        budget.tick();
        budget
    }

    fn state(&self) -> &'s LoopState {
        &self.instance.loops[self.loop_number]
    }

    fn queue(&self) -> MutexGuard<'s, Queue> {
        self.shared.queue.lock().expect("no loop panics while it holds the queue")
    }

    fn id(&self, slot: usize) -> RequestId {
        RequestId { loop_number: self.loop_number, slot }
    }

    /// Call it now and then, as the limit can change.
    pub fn tick(&mut self) {
        self.limit = self.instance.connection_budget();
        self.publish_step = PUBLISH_STEP_BYTES.min(self.limit / 16 / self.instance.loops.len());
        self.publish();
        self.has_news = true;
    }

    /// Call it at the start of each turn.
    #[inline]
    pub fn refresh(&mut self) {
        self.has_waiting = self.instance.has_waiting.load(Relaxed);
        let is_memory_short = self.has_waiting || self.instance.connection_memory() > self.limit / 2;
        // With half of the budget free, every loop can take its share of a quarter without telling the others.
        let share = self.limit >> (2 + self.instance.loops.len().next_power_of_two().ilog2());
        let allowed_bytes = if is_memory_short { SMALL_BYTES } else { share.max(ORDINARY_BYTES) };
        let allowed_bytes = allowed_bytes.try_into().unwrap_or(u32::MAX);
        self.terms = ReplyTerms { allowed_bytes, is_memory_short, is_out_of_turn: self.has_waiting };
    }

    /// Whether buffers should be no larger than their contents need.
    #[inline]
    pub fn is_short(&self) -> bool {
        self.terms.is_memory_short
    }

    /// What the loop may keep in buffers that nobody is using. They are not counted, so only while half the budget is free.
    pub fn spare_bytes(&self) -> usize {
        if self.is_short() { 0 } else { self.limit / 4 / self.instance.loops.len() }
    }

    /// Whether a blocked connection that has `len` bytes of input may read more. It may keep them for hours, so all such
    /// connections together must stop well before memory is short.
    pub fn may_read_behind_wait(&self, len: usize) -> bool {
        !self.is_short() && len < self.limit / 8 && self.instance.connection_memory() < self.limit / 4
    }

    /// Whether the loop should call [`Self::decisions`] before it sleeps.
    pub fn has_work(&self) -> bool {
        self.has_news && self.has_waiting
    }

    #[inline]
    pub fn is_past_ceiling(&self) -> bool {
        let level = BudgetLevel { used: self.instance.connection_memory(), limit: self.limit };
        level.used > level.ceiling()
    }

    fn publish(&mut self) {
        if self.counted != self.published {
            self.instance.connection_bytes.fetch_add(self.counted.wrapping_sub(self.published), Relaxed);
            self.has_news |= self.counted < self.published;
            self.published = self.counted;
        }
        self.refresh();
    }

    #[inline]
    fn count(&mut self, account: &mut Account, bytes: usize) {
        let size = Size::of(bytes);
        if size != account.counted {
            self.counted = self.counted + size.bytes() - std::mem::replace(&mut account.counted, size).bytes();
            if self.has_waiting || self.counted == 0 || self.counted.abs_diff(self.published) >= self.publish_step {
                self.publish();
            }
        }
    }

    /// Records what a connection holds.
    #[inline]
    pub fn update(&mut self, slot: usize, account: &mut Account, held: usize) {
        self.count(account, if account.is_denied() { held } else { held.max(account.granted()) });
        if account.is_finisher && account.counted() <= ORDINARY_BYTES {
            self.leave_queue(slot, account);
        }
    }

    /// Grants a demand for input if there is room. Otherwise the connection is denied, and has to [`Self::wait`].
    pub fn ask(&mut self, account: &mut Account, Demand { bytes, kind }: Demand) -> bool {
        if bytes <= account.counted().max(if self.is_short() { SMALL_BYTES } else { ORDINARY_BYTES }) {
            return true;
        }
        let extra = bytes - account.counted();
        let is_granted = !self.is_short() && extra <= self.terms.allowed_bytes as usize || {
            let turn = if account.is_finisher {
                Precedence::Finisher
            } else if self.has_waiting {
                Precedence::Ahead
            } else {
                Precedence::Own
            };
            kind.fits(extra, bytes, turn, self.instance.budget_level())
        };
        account.granted = Size::of(bytes);
        if is_granted {
            self.count(account, bytes);
        } else {
            account.admission = Admission::Denied(kind);
        }
        is_granted
    }

    /// How large a connection's next replies may be. `held` gives the memory that it holds already.
    #[inline]
    pub fn begin_replies(&self, account: &Account, held: impl FnOnce() -> usize) -> ReplyTerms {
        match account.admission {
            Admission::Admitted => {
                let granted = account.granted().saturating_sub(held()).try_into().unwrap_or(u32::MAX);
                ReplyTerms { allowed_bytes: self.terms.allowed_bytes.max(granted), is_out_of_turn: false, ..self.terms }
            }
            Admission::Refused => {
                self.state().reply.refuse_next();
                self.terms
            }
            _ => self.terms,
        }
    }

    /// Whether the connection's request is about to be refused.
    #[inline]
    pub fn refuses(&self, account: &Account) -> bool {
        account.admission == Admission::Refused
    }

    /// Notes that a reply was denied, so that the connection has to [`Self::wait`].
    pub fn deny_reply(&self, account: &mut Account) {
        let denied = self.state().reply.denied_bytes();
        // One that has outgrown its grant is still growing, and each attempt costs as much as it has built.
        let guess = if account.admission == Admission::Admitted { (2 * denied).min(self.limit / 4 * 3) } else { 0 };
        (account.granted, account.admission) = (Size::of(denied.max(guess)), Admission::Denied(DemandKind::Reply));
    }

    /// Queues a connection that was denied. Returns its decision if that is plain at once.
    pub fn wait(&mut self, slot: usize, account: &mut Account, now_ms: u64) -> Option<Decision> {
        let Admission::Denied(kind) = account.admission else { unreachable!("only those that are denied wait") };
        let (asked, holds) = (std::mem::take(&mut account.granted).bytes(), account.counted());
        let wants = if kind == DemandKind::Reply { asked } else { asked.saturating_sub(holds) };
        account.admission = Admission::Waiting(kind);
        if holds + wants > self.limit && kind != DemandKind::ReadAhead {
            return Some(Decision::Refused);
        }
        self.state().counters.count(Counter::BudgetPauses);
        let mut queue = self.queue();
        queue.join(Request { id: self.id(slot), kind, holds, wants, since_ms: now_ms });
        self.instance.has_waiting.store(true, Relaxed);
        self.has_news = true;
        self.publish();
        None
    }

    /// Ends a connection's wait, and its turn as the finisher.
    pub fn leave_queue(&mut self, slot: usize, account: &mut Account) {
        let was_waiting = account.waits_for().is_some();
        if std::mem::take(&mut account.is_finisher) || was_waiting {
            let mut queue = self.queue();
            self.instance.connection_bytes.fetch_sub(queue.leave(self.id(slot)), Relaxed);
            self.instance.has_waiting.store(!queue.is_empty(), Relaxed);
            self.has_news = true;
        }
        if was_waiting {
            account.admission = Admission::Ordinary;
        }
    }

    pub fn close(&mut self, slot: usize, account: &mut Account) {
        self.leave_queue(slot, account);
        self.count(account, 0);
    }

    /// Has the queue decide if there is cause, and returns the decisions on this loop's connections, by slot.
    /// Pass each to [`Self::accept`].
    #[inline]
    pub fn decisions(&mut self, has_mail: bool, now_ms: u64) -> Vec<(usize, Decision)> {
        let has_news = std::mem::take(&mut self.has_news);
        if !(has_news || has_mail) || !self.instance.has_waiting.load(Relaxed) {
            return Vec::new();
        }
        let (mut queue, mut to_wake) = (self.queue(), Vec::new());
        for &(id, decision) in if has_news { queue.decide(self.instance.budget_level(), now_ms) } else { &[] } {
            if let Decision::Admitted { bytes, .. } = decision {
                self.instance.connection_bytes.fetch_add(bytes, Relaxed);
            }
            if id.loop_number != self.loop_number && !to_wake.contains(&id.loop_number) {
                to_wake.push(id.loop_number);
            }
        }
        let decisions = queue.take_decisions(self.loop_number);
        self.instance.has_waiting.store(!queue.is_empty(), Relaxed);
        drop(queue);
        to_wake.into_iter().for_each(|number| self.instance.loops[number].mailbox.wake());
        decisions.into_iter().map(|(id, decision)| (id.slot, decision)).collect()
    }

    /// Ends a connection's wait with its decision, and returns what it had waited for.
    pub fn accept(&mut self, slot: usize, account: &mut Account, decision: Decision, now_ms: u64) -> DemandKind {
        let kind = account.waits_for().expect("a decision is on one that waits");
        match decision {
            Decision::Admitted { bytes, is_finisher } => {
                // The loop that made the decision has already added these bytes to the shared total.
                (self.counted, self.published) = (self.counted + bytes, self.published + bytes);
                account.counted = Size::of(account.counted() + bytes);
                (account.granted, account.is_finisher) = (account.counted, is_finisher);
                account.admission = Admission::Admitted;
            }
            Decision::Refused => {
                self.leave_queue(slot, account);
                account.admission = if kind == DemandKind::Reply { Admission::Refused } else { Admission::Ordinary };
            }
        }
        if kind != DemandKind::ReadAhead {
            account.note_progress(false, now_ms);
        }
        kind
    }

    /// Whether the queue may soon need to know who has stalled, which takes more than one look. If not,
    /// it forgets what this loop last told it.
    pub fn wants_review(&mut self) -> bool {
        let is_wanted = self.is_short();
        if std::mem::replace(&mut self.has_reported, is_wanted) && !is_wanted {
            self.queue().report(self.loop_number, LoopReport::default());
        }
        is_wanted
    }

    /// Takes each connection's slot and account, what it holds with its share of the pinned strings, and whether it is
    /// known to be waiting for its client. Returns the slots of those that have to give up their memory.
    pub fn review<'a>(
        &mut self,
        accounts: impl Iterator<Item = (usize, &'a Account, usize, bool)>,
        now_ms: u64,
    ) -> Vec<usize> {
        let mut report = LoopReport::default();
        for (slot, account, holds, is_awaited) in accounts {
            let since_ms = account.progress_ms();
            if holds <= SMALL_BYTES && account.waits_for().is_none_or(|kind| kind == DemandKind::ReadAhead) {
                report.small_bytes += holds;
            }
            if is_awaited && now_ms >= since_ms + SHORTEST_STALL_MS {
                report.stalls.push(Stall { id: self.id(slot), holds, since_ms });
            }
        }
        let mut queue = self.queue();
        queue.report(self.loop_number, report);
        queue.take_victims(self.loop_number, self.instance.budget_level(), now_ms).iter().map(|id| id.slot).collect()
    }

    /// Counts a penalty, and logs it unless a like one was logged in the last few seconds.
    pub fn record(&self, penalty: Penalty, client: &Client, now_ms: u64) {
        let is_close = penalty == Penalty::Closed;
        self.state().counters.count(if is_close { Counter::BudgetCloses } else { Counter::BudgetRefusals });
        let passed =
            self.shared.warnings.lock().expect("a throttle does not panic")[usize::from(is_close)].pass(now_ms);
        let Some(left_out) = passed else { return };
        let peer = client.peer_address().map_or("a Unix socket".into(), |peer| peer.to_string());
        let (event, cure) = match penalty {
            Penalty::Refused => {
                (format!("refused a request from {peer} that found no room"), "send or ask for less at once")
            }
            Penalty::Dropped => {
                (format!("dropped a stalled request from {peer} to make room"), "send requests promptly")
            }
            Penalty::Closed => {
                (format!("closed a stalled connection from {peer} to make room"), "read replies promptly")
            }
        };
        let others = if left_out > 0 { format!(" ({left_out} more since the last such line)") } else { String::new() };
        let limit_mib = self.limit >> 20;
        log::warn!(
            "{event} in the {limit_mib} MiB for connections; raise --connection-memory, or have clients {cure}{others}"
        );
    }
}
