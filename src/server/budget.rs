//! Keeps the memory that connections hold between turns within one budget.
//!
//! Over budget, requests that need much memory wait, a few at a time being let through, and connections that sit
//! on memory without moving their bytes are closed. Small requests are always served, and no key is evicted.
//! Memory that is taken without waiting, such as a transaction's, is kept in check by closing alone.

use std::cmp::Reverse;
use std::sync::atomic::Ordering::Relaxed;

use slab::Slab;

use super::buffers::{BUFFER_BYTES, LARGEST_KEPT_BYTES};
use super::connection::Connection;
use crate::instance::Instance;
use crate::protocol::driver::Status;

/// A loop tells the others of its holdings when they have changed by this much.
const PUBLISH_STEP_BYTES: usize = 256 << 10;
/// A connection that moves fewer bytes than this in `GRACE_MS` counts as stalled.
const PROGRESS_BYTES: u16 = 16 << 10;
const GRACE_MS: u64 = 250;
/// A connection that holds less than this is not closed while the budget is only a little exceeded.
const EXEMPT_BYTES: usize = 4 << 10;
/// Buffers grow past this only for a request that would have had to wait, had memory been short.
const ADMITTED_BYTES: usize = 512 << 10;
/// How often a loop that is over budget looks for connections to close.
pub const REVIEW_MS: u64 = 10;

/// What one connection holds, and how it has behaved.
#[derive(Default)]
pub struct Account {
    held: usize,
    /// What it holds is mostly for a request that the budget has let in, or keeps waiting.
    admitted: bool,
    /// When it last held nothing or made real progress.
    progress_ms: u64,
    moved: u16,
    /// The size of request that it was last let through for.
    granted: u32,
    admission: Admission,
    was_served: bool,
    /// From when its request parks until it has run again.
    is_parked: bool,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Admission {
    #[default]
    Ordinary,
    Waiting,
    /// It has waited, and may now finish one request whatever the budget says.
    LetThrough,
}

impl Account {
    #[inline]
    pub fn moved(&mut self, bytes: usize) {
        self.moved = self.moved.saturating_add(bytes.try_into().unwrap_or(u16::MAX));
    }

    #[inline]
    pub fn served(&mut self) {
        (self.admission, self.was_served) = (Admission::Ordinary, true);
    }

    pub fn progress_ms(&self) -> u64 {
        self.progress_ms
    }

    pub fn is_waiting(&self) -> bool {
        self.admission == Admission::Waiting
    }
}

/// One loop's part of the budget.
pub struct Budget<'s> {
    instance: &'s Instance,
    held: usize,
    published: usize,
    /// How much of `held` is in accounts that are `admitted`.
    admitted: usize,
    /// The connections that wait for memory, oldest first, and how much of `held` is theirs.
    waiting: Vec<usize>,
    held_by_waiting: usize,
    let_through: usize,
    reviewed_ms: u64,
}

impl<'s> Budget<'s> {
    pub fn new(instance: &'s Instance) -> Self {
        Self {
            instance,
            held: 0,
            published: 0,
            admitted: 0,
            waiting: Vec::new(),
            held_by_waiting: 0,
            let_through: 0,
            reviewed_ms: 0,
        }
    }

    /// Whether all connections together hold more than `percent` of the budget.
    #[inline]
    fn exceeds_percent(&self, percent: usize) -> bool {
        let total = self.instance.connection_bytes.load(Relaxed) + self.held - self.published;
        total > PUBLISH_STEP_BYTES && total > self.instance.connection_budget() / 100 * percent
    }

    #[inline]
    pub fn is_tight(&self) -> bool {
        self.exceeds_percent(25)
    }

    /// Whether there is memory for requests that cannot be answered yet.
    #[inline]
    pub fn has_spare(&self) -> bool {
        !self.exceeds_percent(75)
    }

    #[inline]
    pub fn is_over(&self) -> bool {
        self.exceeds_percent(100)
    }

    /// Whether waiting has failed to hold the budget, so that closing cannot be put off.
    fn is_far_over(&self) -> bool {
        self.exceeds_percent(125)
    }

    pub fn has_waiting(&self) -> bool {
        !self.waiting.is_empty()
    }

    /// Whether the connection has to wait before it takes much more.
    #[inline]
    pub fn restrains(&self, account: &Account) -> bool {
        self.is_over() && account.admission != Admission::LetThrough
    }

    /// Records what a connection holds after its turn.
    #[inline]
    pub fn update(&mut self, connection: &mut Connection, now_ms: u64) {
        let mut held = connection.heap_bytes();
        let account = &mut connection.account;
        let mut admitted = held > ADMITTED_BYTES || connection.status == Status::NeedsMemory;
        if account.admission == Admission::LetThrough {
            held = held.max(account.granted as usize).max(connection.session.needed());
            admitted = connection.session.needed() <= account.granted as usize + BUFFER_BYTES;
        }
        let was_parked = std::mem::replace(&mut account.is_parked, connection.status == Status::Parked);
        admitted |= account.is_parked;
        if was_parked || account.held == 0 || account.moved >= PROGRESS_BYTES {
            (account.progress_ms, account.moved) = (now_ms, 0);
        }
        self.set_held(account, held, admitted && connection.session.heap_bytes() <= held / 2);
    }

    #[inline]
    fn set_held(&mut self, account: &mut Account, held: usize, admitted: bool) {
        self.admitted -= account.held * usize::from(std::mem::replace(&mut account.admitted, admitted));
        self.admitted += held * usize::from(admitted);
        self.held = self.held + held - std::mem::replace(&mut account.held, held);
        if self.held.abs_diff(self.published) >= PUBLISH_STEP_BYTES || self.held == 0 && self.published != 0 {
            self.instance.connection_bytes.fetch_add(self.held.wrapping_sub(self.published), Relaxed);
            self.published = self.held;
        }
    }

    pub fn wait(&mut self, number: usize, account: &mut Account) {
        account.admission = Admission::Waiting;
        self.held_by_waiting += account.held;
        self.instance.waiting_bytes.fetch_add(account.held, Relaxed);
        self.waiting.push(number);
    }

    fn end_wait(&mut self, account: &Account) {
        self.held_by_waiting -= account.held;
        self.instance.waiting_bytes.fetch_sub(account.held, Relaxed);
    }

    pub fn close(&mut self, number: usize, account: &mut Account) {
        if account.is_waiting() {
            self.end_wait(account);
            self.waiting.retain(|&waiting| waiting != number);
        }
        self.set_held(account, 0, false);
    }

    /// Lets one waiting connection go on, if there is room or few others are under way.
    pub fn next_to_resume(&mut self, connections: &mut Slab<Connection>, now_ms: u64) -> Option<usize> {
        if self.waiting.is_empty() || self.is_over() && !self.has_few_under_way(now_ms) {
            return None;
        }
        // Mostly the newest, and one that has finished a request before, so that a crowd of stalled clients does
        // not delay a live one; but nobody starves.
        let proven = self.waiting.iter().rposition(|&number| connections[number].account.was_served);
        let favoured = proven.unwrap_or(self.waiting.len() - 1);
        self.let_through += 1;
        let number = self.waiting.remove(if self.let_through.is_multiple_of(4) { 0 } else { favoured });
        let connection = &mut connections[number];
        self.end_wait(&connection.account);
        // A request of many arguments does not say how large it will get.
        let is_long = connection.input.len() > LARGEST_KEPT_BYTES;
        let granted = connection.session.needed().max(if is_long { self.instance.store.value_limit() } else { 0 });
        connection.account.granted = granted.try_into().unwrap_or(u32::MAX);
        (connection.account.admission, connection.account.progress_ms) = (Admission::LetThrough, now_ms);
        self.update(connection, now_ms);
        Some(number)
    }

    fn has_few_under_way(&self, now_ms: u64) -> bool {
        let (instance, budget) = (self.instance, self.instance.connection_budget());
        // One large value on each of many loops is too much, so those of the other loops count too. Each loop
        // then tries only at its reviews, or the one that has just finished a request would always come first.
        let everywhere = instance.connection_bytes.load(Relaxed).saturating_sub(instance.waiting_bytes.load(Relaxed));
        self.held - self.held_by_waiting <= budget / 4 / instance.loops.len()
            && (everywhere <= budget / 4 || !self.is_far_over() && self.reviewed_ms == now_ms)
    }

    /// The connections to close, worst first, for as long as [`Self::must_close`] says so.
    pub fn offenders(&mut self, connections: &Slab<Connection>, now_ms: u64) -> Vec<usize> {
        if !self.is_over() || now_ms < self.reviewed_ms + REVIEW_MS && !self.is_far_over() {
            return Vec::new();
        }
        self.reviewed_ms = now_ms;
        let mut holders: Vec<usize> = connections.iter().filter(|(_, c)| c.account.held > 0).map(|(n, _)| n).collect();
        holders.sort_by_cached_key(|&number| {
            let account = &connections[number].account;
            Reverse(account.held as u64 * (1 + stalled_ms(account, now_ms)))
        });
        holders
    }

    pub fn must_close(&self, account: &Account, now_ms: u64) -> bool {
        let is_stalled = stalled_ms(account, now_ms) >= GRACE_MS;
        let fair_share = self.instance.connection_budget() / 2 / self.instance.loops.len();
        let is_unchecked = !account.admitted && self.held - self.admitted >= fair_share;
        self.is_over() && is_stalled && account.held >= EXEMPT_BYTES || self.is_far_over() && is_unchecked
    }
}

/// A connection that we keep waiting is not to blame for it.
fn stalled_ms(account: &Account, now_ms: u64) -> u64 {
    if account.is_waiting() || account.is_parked { 0 } else { now_ms.saturating_sub(account.progress_ms) }
}
