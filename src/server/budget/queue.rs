//! The policy for when memory runs out: who is let in, who is refused, and whose memory is taken back.
//!
//! All loops share one queue. It is given the time and the level of the budget, and knows no sockets.
//!
//! - Requests that wait take turns: the oldest, so that none starves; the smallest; and the newest, so that a crowd of
//!   dead clients does not hold up a live one.
//! - Requests that hold memory while they ask for more could wait for each other for ever. So they leave a quarter of
//!   the budget free, and one of them at a time, the *finisher*, may use that.
//! - Once a request has waited for a second, stalled connections lose their memory, the longest stalled first.
//! - A request is refused if it would not fit even when all that is under way has ended, or after half a minute.

use std::cmp::Reverse;

use crate::instance::BudgetLevel;

/// How long a request waits before others lose their memory for it, and how long those must have stalled.
pub const GRACE_MS: u64 = 1000;
pub const LONGEST_WAIT_MS: u64 = 30_000;
/// Past the ceiling, a stall of this length is enough.
pub const SHORTEST_STALL_MS: u64 = 100;
/// A connection may hold this much without asking, however full the budget is.
pub const SMALL_BYTES: usize = 32 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RequestId {
    pub loop_number: usize,
    pub slot: usize,
}

/// What memory is wanted for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DemandKind {
    Reply,
    /// The whole of a request that has announced its length.
    Upload,
    /// More of a request or transaction whose length is not known.
    Part,
    /// Requests behind replies that the client is not reading. The wait also ends if it reads.
    ReadAhead,
}

/// Where a request stands beside those that wait.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Precedence {
    Own,
    /// It would go ahead of others.
    Ahead,
    /// It needs no turn, as it frees memory by finishing.
    Finisher,
}

impl DemandKind {
    /// Whether a connection may take `wants` more now, and so hold `total_bytes`.
    pub fn fits(self, wants: usize, total_bytes: usize, turn: Precedence, level: BudgetLevel) -> bool {
        let reserve = self.reserve(turn == Precedence::Finisher, level.limit);
        wants <= level.room_for(total_bytes, turn != Precedence::Ahead)
            && (reserve == 0 || wants + reserve <= level.free())
    }

    /// What it has to leave free.
    fn reserve(self, is_finisher: bool, limit: usize) -> usize {
        if self == Self::ReadAhead || self == Self::Part && !is_finisher { limit / 4 } else { 0 }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub id: RequestId,
    pub kind: DemandKind,
    pub holds: usize,
    /// On top of what it holds.
    pub wants: usize,
    pub since_ms: u64,
}

/// A connection that holds memory, and waits for its client.
#[derive(Clone, Copy, Debug)]
pub struct Stall {
    pub id: RequestId,
    pub holds: usize,
    pub since_ms: u64,
}

/// What a loop last saw of its connections.
#[derive(Clone, Default)]
pub struct LoopReport {
    pub stalls: Vec<Stall>,
    /// Held by those that are small, and do not wait.
    pub small_bytes: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Decision {
    Admitted { bytes: usize, is_finisher: bool },
    Refused,
}

pub struct Queue {
    /// Oldest first.
    waiters: Vec<Request>,
    /// Those whose wait has ended, until their loops take them.
    decisions: Vec<(RequestId, Decision)>,
    /// By loop.
    reports: Vec<LoopReport>,
    finisher: Option<RequestId>,
    turns: usize,
}

impl Queue {
    pub fn new(loops: usize) -> Self {
        let reports = vec![LoopReport::default(); loops];
        Self { waiters: Vec::new(), decisions: Vec::new(), reports, finisher: None, turns: 0 }
    }

    pub fn is_empty(&self) -> bool {
        self.waiters.is_empty() && self.decisions.is_empty()
    }

    pub fn join(&mut self, waiter: Request) {
        self.waiters.push(waiter);
    }

    /// Forgets a connection. Returns the bytes that it was granted and has not taken.
    pub fn leave(&mut self, id: RequestId) -> usize {
        self.finisher.take_if(|finisher| *finisher == id);
        self.waiters.retain(|waiter| waiter.id != id);
        match self.decisions.extract_if(.., |(judged, _)| *judged == id).next() {
            Some((_, Decision::Admitted { bytes, .. })) => bytes,
            _ => 0,
        }
    }

    pub fn report(&mut self, loop_number: usize, report: LoopReport) {
        self.reports[loop_number] = report;
    }

    pub fn take_decisions(&mut self, loop_number: usize) -> Vec<(RequestId, Decision)> {
        self.decisions.extract_if(.., |(id, _)| id.loop_number == loop_number).collect()
    }

    /// Ends the waits that can end, and returns their decisions. The caller counts what is granted as used.
    pub fn decide(&mut self, mut level: BudgetLevel, now_ms: u64) -> &[(RequestId, Decision)] {
        let known = self.decisions.len();
        self.choose_finisher();
        self.admit(&mut level);
        while let Some(at) = self.next_to_refuse(level, now_ms) {
            let Request { id, holds, .. } = self.waiters[at];
            self.leave(id);
            self.decisions.push((id, Decision::Refused));
            level.used = level.used.saturating_sub(holds);
            self.choose_finisher();
        }
        &self.decisions[known..]
    }

    fn choose_finisher(&mut self) {
        let parts = self.waiters.iter().filter(|waiter| waiter.kind == DemandKind::Part);
        self.finisher = self.finisher.or_else(|| parts.max_by_key(|waiter| waiter.holds).map(|waiter| waiter.id));
    }

    /// What has to be free for a waiter to be let in.
    fn needs(&self, waiter: &Request, level: BudgetLevel) -> usize {
        waiter.wants + waiter.kind.reserve(self.finisher == Some(waiter.id), level.limit)
    }

    /// The waiters that would fit if all that is under way or stalled were gone, with their places.
    fn admissible(&self, level: BudgetLevel) -> impl Iterator<Item = (usize, &Request)> {
        let reads_ahead = |waiter: &Request| waiter.kind == DemandKind::ReadAhead;
        let waiting: usize = self.waiters.iter().filter(|waiter| !reads_ahead(waiter)).map(|waiter| waiter.holds).sum();
        let kept = waiting + self.small_bytes().min(level.limit / 4);
        self.waiters.iter().enumerate().filter(move |(_, waiter)| {
            kept + if reads_ahead(waiter) { waiter.holds } else { 0 } + self.needs(waiter, level) <= level.limit
        })
    }

    fn small_bytes(&self) -> usize {
        self.reports.iter().map(|report| report.small_bytes).sum()
    }

    fn admit(&mut self, level: &mut BudgetLevel) {
        while let Some(at) = self.next_in_turn(*level).or_else(|| self.next_out_of_turn(*level)) {
            let Request { id, wants, .. } = self.waiters.remove(at);
            self.decisions.push((id, Decision::Admitted { bytes: wants, is_finisher: self.finisher == Some(id) }));
            level.used += wants;
        }
    }

    /// A request keeps its turn until there is room for it. Otherwise a large one would starve.
    fn next_in_turn(&mut self, level: BudgetLevel) -> Option<usize> {
        // Reading ahead only helps a client that is not taking its replies, so everybody else comes first.
        let reads_ahead = |waiter: &Request| waiter.kind == DemandKind::ReadAhead;
        let all_read_ahead = self.admissible(level).all(|(_, waiter)| reads_ahead(waiter));
        let due = || self.admissible(level).filter(|(_, waiter)| all_read_ahead || !reads_ahead(waiter));
        let (at, waiter) = match self.turns % 3 {
            0 => due().next(),
            1 => due().min_by_key(|(_, waiter)| self.needs(waiter, level)),
            _ => due().last(),
        }?;
        let fits = self.fits(waiter, Precedence::Own, level);
        self.turns += usize::from(fits);
        fits.then_some(at)
    }

    fn next_out_of_turn(&self, level: BudgetLevel) -> Option<usize> {
        self.waiters.iter().position(|waiter| self.fits(waiter, Precedence::Ahead, level))
    }

    fn fits(&self, waiter: &Request, turn: Precedence, level: BudgetLevel) -> bool {
        let turn = if self.finisher == Some(waiter.id) { Precedence::Finisher } else { turn };
        waiter.kind.fits(waiter.wants, waiter.holds + waiter.wants, turn, level)
    }

    fn next_to_refuse(&self, level: BudgetLevel, now_ms: u64) -> Option<usize> {
        if now_ms >= self.waiters.first()?.since_ms + LONGEST_WAIT_MS {
            return Some(0);
        }
        let stuck = || self.waiters.iter().enumerate().filter(|(_, waiter)| waiter.kind != DemandKind::ReadAhead);
        let is_due = now_ms >= stuck().next()?.1.since_ms + GRACE_MS || level.used > level.ceiling();
        let is_finishing = self.finisher.is_some_and(|id| self.waiters.iter().all(|waiter| waiter.id != id));
        if !is_due || is_finishing || self.admissible(level).any(|(_, waiter)| waiter.kind != DemandKind::ReadAhead) {
            return None;
        }
        stuck().max_by_key(|(_, waiter)| waiter.holds + waiter.wants).map(|(at, _)| at)
    }

    /// The connections of one loop that have to give up their memory. Victims are chosen among all the loops, and each
    /// loop takes back the memory of its own.
    pub fn take_victims(&mut self, loop_number: usize, level: BudgetLevel, now_ms: u64) -> Vec<RequestId> {
        let overdue: Vec<&Request> =
            self.admissible(level).map(|(_, waiter)| waiter).filter(|w| now_ms >= w.since_ms + GRACE_MS).collect();
        let wanted: usize = overdue.iter().map(|waiter| waiter.wants).sum();
        let reserve = overdue.iter().map(|waiter| self.needs(waiter, level) - waiter.wants).max();
        let target = reserve.map(|reserve| level.limit.saturating_sub(wanted + reserve));

        // A small holder frees little, so it is spared unless there is a crowd of them.
        let spares_small = self.small_bytes() <= level.limit / 4;
        let mut stalls: Vec<&Stall> = self.reports.iter().flat_map(|report| &report.stalls).collect();
        stalls.retain(|stall| stall.holds > SMALL_BYTES || !spares_small);
        stalls.sort_by_key(|stall| (stall.since_ms, Reverse(stall.holds)));

        let (mut used, mut victims) = (level.used, Vec::new());
        for &Stall { id, holds, since_ms } in stalls {
            let is_in_the_way =
                target.is_some_and(|target| used > target) && overdue.iter().any(|other| other.id != id);
            if is_in_the_way && now_ms >= since_ms + GRACE_MS
                || used > level.ceiling() && now_ms >= since_ms + SHORTEST_STALL_MS
            {
                used = used.saturating_sub(holds);
                victims.extend((id.loop_number == loop_number).then_some(id));
            }
        }
        victims.sort_by_key(|id| id.slot);
        let is_victim = |stall: &Stall| victims.binary_search_by_key(&stall.id.slot, |id| id.slot).is_ok();
        self.reports[loop_number].stalls.retain(|stall| !is_victim(stall));
        victims
    }
}

#[cfg(test)]
mod tests {
    use super::DemandKind::*;
    use super::*;

    const MIB: usize = 1 << 20;

    /// Odd slots are on the second loop.
    fn id(slot: usize) -> RequestId {
        RequestId { loop_number: slot % 2, slot }
    }

    fn level(used_mib: usize) -> BudgetLevel {
        BudgetLevel { used: used_mib * MIB, limit: 40 * MIB }
    }

    /// Each row is a kind, and the MiB held and wanted. They have waited since 10 s, in slots from 0.
    fn queue(waiters: &[(DemandKind, usize, usize)]) -> Queue {
        let mut queue = Queue::new(2);
        for (slot, &(kind, holds, wants)) in waiters.iter().enumerate() {
            queue.join(Request { id: id(slot), kind, holds: holds * MIB, wants: wants * MIB, since_ms: 10_000 });
        }
        queue
    }

    /// The slots that are admitted, and those that are refused.
    fn decide(queue: &mut Queue, used_mib: usize, now_ms: u64) -> (Vec<usize>, Vec<usize>) {
        let decisions = queue.decide(level(used_mib), now_ms);
        let slots = |refused| decisions.iter().filter(move |(_, decision)| (*decision == Decision::Refused) == refused);
        (slots(false).map(|(id, _)| id.slot).collect(), slots(true).map(|(id, _)| id.slot).collect())
    }

    /// Each row is a slot, the bytes that it holds and when it stalled.
    fn report(queue: &mut Queue, stalls: &[(usize, usize, u64)]) {
        for loop_number in 0..2 {
            let stalls = stalls.iter().map(|&(slot, holds, since_ms)| Stall { id: id(slot), holds, since_ms });
            let stalls: Vec<_> = stalls.filter(|stall| stall.id.loop_number == loop_number).collect();
            let small_bytes = stalls.iter().map(|stall| stall.holds).filter(|&holds| holds <= SMALL_BYTES).sum();
            queue.report(loop_number, LoopReport { stalls, small_bytes });
        }
    }

    fn victims(queue: &mut Queue, loop_number: usize, used_mib: usize, now_ms: u64) -> Vec<usize> {
        queue.take_victims(loop_number, level(used_mib), now_ms).iter().map(|id| id.slot).collect()
    }

    #[test]
    fn the_oldest_the_smallest_and_the_newest_take_turns() {
        let mut queue = queue(&[(Upload, 0, 4), (Upload, 0, 4), (Reply, 0, 2), (Upload, 0, 4), (Upload, 0, 4)]);
        assert_eq!(decide(&mut queue, 40, 10_000), (vec![], vec![]));
        assert_eq!(decide(&mut queue, 29, 10_000), (vec![0, 2, 4], vec![]));
        assert_eq!(decide(&mut queue, 36, 10_000), (vec![1], vec![]));
    }

    #[test]
    fn modest_uploads_may_pass_the_limit_by_a_sixteenth() {
        let mut queue = queue(&[(Upload, 0, 1)]);
        for slot in 1..30 {
            queue.join(Request { id: id(slot), kind: Upload, holds: 0, wants: MIB / 8, since_ms: 10_000 });
        }
        assert_eq!(decide(&mut queue, 40, 10_000), ((1..=20).collect(), vec![]));
    }

    #[test]
    fn reading_ahead_does_not_keep_the_turn_from_a_request() {
        let mut queue = queue(&[(ReadAhead, 0, 1), (Upload, 0, 4)]);
        assert_eq!(decide(&mut queue, 35, 10_000), (vec![1], vec![]));
    }

    #[test]
    fn a_large_request_keeps_its_turn_and_only_much_smaller_ones_pass_it() {
        let mut queue = queue(&[(Reply, 0, 30), (Upload, 0, 10), (Upload, 0, 1)]);
        assert_eq!(decide(&mut queue, 20, 10_000), (vec![2], vec![]));
        assert_eq!(decide(&mut queue, 10, 10_000), (vec![0], vec![]));
    }

    #[test]
    fn the_largest_of_the_requests_that_grow_may_use_the_reserve() {
        let mut queue = queue(&[(Part, 9, 1), (Part, 12, 1), (Part, 9, 1)]);
        assert_eq!(decide(&mut queue, 30, 10_000), (vec![1], vec![]));
        assert_eq!(queue.take_decisions(1), [(id(1), Decision::Admitted { bytes: MIB, is_finisher: true })]);
        assert_eq!(decide(&mut queue, 35, 20_000), (vec![], vec![]), "the others wait for it to finish");
        queue.leave(id(1));
        assert_eq!(decide(&mut queue, 18, 20_000), (vec![2, 0], vec![]));
    }

    #[test]
    fn of_requests_that_wait_for_each_other_the_largest_is_refused() {
        let mut queue = queue(&[(Part, 18, 2), (Part, 21, 2)]);
        assert_eq!(decide(&mut queue, 39, 10_999), (vec![], vec![]));
        assert_eq!(decide(&mut queue, 39, 11_000), (vec![], vec![1]));
        assert_eq!(decide(&mut queue, 18, 11_000), (vec![0], vec![]));
    }

    #[test]
    fn a_wait_that_could_end_is_refused_only_after_the_longest_wait() {
        for waiter in [(Upload, 0, 5), (ReadAhead, 30, 5)] {
            let mut queue = queue(&[waiter]);
            assert_eq!(decide(&mut queue, 38, 39_999), (vec![], vec![]), "{waiter:?}");
            assert_eq!(decide(&mut queue, 38, 40_000), (vec![], vec![0]), "{waiter:?}");
        }
    }

    #[test]
    fn a_request_that_cannot_fit_holds_up_nobody_and_costs_nobody_their_memory() {
        let mut queue = queue(&[(Reply, 10, 35), (Upload, 0, 15)]);
        report(&mut queue, &[(2, 10 * MIB, 0)]);
        assert_eq!(queue.take_victims(0, level(20), 20_000), []);
        assert_eq!(decide(&mut queue, 20, 10_000), (vec![1], vec![]));
    }

    #[test]
    fn a_grant_that_was_not_taken_is_given_back() {
        let mut queue = queue(&[(Upload, 0, 5)]);
        decide(&mut queue, 0, 10_000);
        assert_eq!((queue.leave(id(0)), queue.is_empty()), (5 * MIB, true));
    }

    #[test]
    fn nobody_loses_memory_unless_a_request_has_waited_a_second() {
        for (waiters, now_ms, expected) in [(0, 99_000, vec![]), (1, 10_999, vec![]), (1, 11_000, vec![2])] {
            let mut queue = queue(&vec![(Upload, 0, 5); waiters]);
            report(&mut queue, &[(2, 40 * MIB, 0)]);
            assert_eq!(victims(&mut queue, 0, 40, now_ms), expected, "{waiters} waiting at {now_ms}");
        }
    }

    #[test]
    fn the_longest_stalled_of_all_loops_go_first_and_no_more_than_needed() {
        let mut queue = queue(&[(Upload, 0, 15)]);
        report(&mut queue, &[(2, 10 * MIB, 3000), (3, 10 * MIB, 1000), (4, 10 * MIB, 2000), (6, 1000, 0)]);
        assert_eq!(victims(&mut queue, 0, 40, 11_000), [4]);
        assert_eq!(victims(&mut queue, 1, 30, 11_000), [3]);
        assert_eq!(victims(&mut queue, 0, 20, 11_000), [0; 0]);
    }

    #[test]
    fn a_brief_stall_and_a_connection_s_own_wait_are_no_cause() {
        let mut queue = queue(&[(ReadAhead, 20, 5)]);
        report(&mut queue, &[(0, 20 * MIB, 0), (2, 15 * MIB, 14_001)]);
        assert_eq!(victims(&mut queue, 0, 35, 15_000), [0; 0]);
        assert_eq!(victims(&mut queue, 0, 35, 15_001), [2]);
    }

    #[test]
    fn past_the_ceiling_a_crowd_of_small_holders_is_cut_back_with_nobody_waiting() {
        let mut queue = queue(&[]);
        let crowd: Vec<_> = (0..51 * MIB / SMALL_BYTES).map(|n| (2 * n, SMALL_BYTES, n as u64)).collect();
        report(&mut queue, &crowd);
        assert_eq!(victims(&mut queue, 0, 50, 9000), [0; 0]);
        assert_eq!(victims(&mut queue, 0, 51, 9000), (0..MIB / SMALL_BYTES).map(|n| 2 * n).collect::<Vec<_>>());
    }
}
