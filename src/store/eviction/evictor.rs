//! One worker's side of eviction: the entries that it has yet to queue, and the candidates that it has yet to try.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

use super::policy::{Advice, Chunk, MAX_CHUNK_LEN, Policy, Report, Source, State};
use crate::store::key::{KeyId, Point};
use crate::store::memory::{Allocator, Purpose};

const ENTRY_BYTES: usize = size_of::<u64>();

/// An item that may be evicted, if it still has this ticket.
#[derive(Clone, Copy)]
pub struct Candidate(u64);

impl Candidate {
    #[inline(always)]
    pub fn new(key: KeyId, ticket: u8) -> Self {
        Self(key.with_spare(ticket.into()))
    }

    #[inline(always)]
    pub fn key(self) -> KeyId {
        KeyId::from_bits(self.0)
    }

    /// Zero for an item of the main set.
    #[inline(always)]
    pub fn ticket(self) -> u8 {
        KeyId::spare_of(self.0) as u8
    }
}

/// What to do next in search of victims.
pub enum Task {
    TryCandidates,
    /// Move the hand over the shards that start in this range, in this pass.
    Sweep(Range<Point>, usize),
}

pub struct Evictor {
    policy: Arc<Policy>,
    report: Report,
    advice: Advice,
    arrivals: Vec<Candidate>,
    candidates: VecDeque<Candidate>,
    /// The stretch of the hand's lap that is this worker's.
    hand: Range<Point>,
    pass: usize,
    has_evicted: bool,
}

fn pack(candidates: &[Candidate], allocator: &mut Allocator) -> Option<Chunk> {
    let len = Some(candidates.len()).filter(|&len| len > 0)?;
    let mut entries = allocator.allocate_pinned(len * ENTRY_BYTES, Purpose::Eviction).expect("a chunk is small");
    entries.as_chunks_mut().0.iter_mut().zip(candidates).for_each(|(place, entry)| *place = entry.0.to_ne_bytes());
    Some(Chunk { entries, len })
}

impl Evictor {
    pub fn new(policy: Arc<Policy>) -> Self {
        let (arrivals, candidates) = (Vec::with_capacity(MAX_CHUNK_LEN), VecDeque::with_capacity(MAX_CHUNK_LEN));
        let (report, advice, hand) = Default::default();
        Self { policy, report, advice, arrivals, candidates, hand, pass: 0, has_evicted: false }
    }

    #[inline(always)]
    pub fn has_queue(&self) -> bool {
        self.policy.has_queue()
    }

    /// About how many items the store has.
    #[inline(always)]
    pub fn items(&self) -> usize {
        self.advice.items
    }

    pub fn is_cluttered(&self) -> bool {
        self.advice.is_cluttered
    }

    #[inline(always)]
    pub fn count(&mut self, items: isize, on_probation: isize) {
        self.report.items += items;
        self.report.on_probation += on_probation;
    }

    #[inline]
    pub fn count_eviction(&mut self, from_main: bool) {
        self.report.evicted[usize::from(from_main)] += 1;
        self.has_evicted = true;
    }

    /// Takes in a new key, whose ghost may have been found, and returns its ticket.
    #[inline]
    pub fn enrol(&mut self, key: KeyId, ghost: Option<bool>, allocator: &mut Allocator) -> u8 {
        if let Some(from_main) = ghost {
            self.report.returned[usize::from(from_main)] += 1;
            return 0;
        }
        let ticket = self.advice.ticket;
        self.queue(Candidate::new(key, ticket), allocator);
        ticket
    }

    /// Puts an entry at the back of the queue.
    #[inline]
    pub fn queue(&mut self, entry: Candidate, allocator: &mut Allocator) {
        self.arrivals.push(entry);
        if self.arrivals.len() >= self.advice.chunk_len {
            self.hand_in(allocator);
        }
    }

    fn visit<R>(&mut self, allocator: &mut Allocator, work: impl FnOnce(&mut State) -> R) -> R {
        let chunk = pack(&self.arrivals, allocator);
        self.arrivals.clear();
        let (result, advice) = self.policy.visit(std::mem::take(&mut self.report), |state| {
            chunk.into_iter().for_each(|chunk| state.push(chunk));
            work(state)
        });
        self.advice = advice;
        result
    }

    /// Tells the policy all that it has yet to hear.
    #[cold]
    pub fn hand_in(&mut self, allocator: &mut Allocator) {
        self.visit(allocator, |_| ());
    }

    /// As [`Self::hand_in`], and puts the untried candidates back. For a worker that has stopped evicting.
    pub fn give_back(&mut self, allocator: &mut Allocator) {
        self.candidates.retain(|candidate| candidate.ticket() != 0);
        let untried = pack(self.candidates.make_contiguous(), allocator);
        self.candidates.clear();
        self.visit(allocator, |state| untried.into_iter().for_each(|chunk| state.push_front(chunk)));
    }

    /// Call it now and then. A worker that is evicting keeps its candidates, which would otherwise get a second stay.
    pub fn give_back_if_idle(&mut self, allocator: &mut Allocator) {
        if std::mem::take(&mut self.has_evicted) { self.hand_in(allocator) } else { self.give_back(allocator) }
    }

    fn unpack(&mut self, Chunk { entries, len }: Chunk, allocator: &mut Allocator) {
        let read = entries.as_chunks().0[..len].iter().map(|&entry| Candidate(u64::from_ne_bytes(entry)));
        self.candidates.extend(read);
        allocator.free_pinned(entries, Purpose::Eviction);
    }

    /// Makes the queue's first entries the candidates, unless there are some. Returns whether there now are.
    pub fn take_from_queue(&mut self, allocator: &mut Allocator) -> bool {
        if self.candidates.is_empty()
            && let Some(chunk) = self.visit(allocator, State::pop)
        {
            self.unpack(chunk, allocator);
        }
        !self.candidates.is_empty()
    }

    /// `databases` has a bit for each that is in use.
    #[inline]
    pub fn next_task(&mut self, databases: u16, prefers_queue: bool, allocator: &mut Allocator) -> Task {
        if self.candidates.is_empty() && self.hand.is_empty() {
            match self.visit(allocator, |state| state.next_source(databases, prefers_queue)) {
                Source::Queue(chunk) => self.unpack(chunk, allocator),
                Source::Hand(stretch, pass) => (self.hand, self.pass) = (stretch, pass),
            }
        }
        if self.candidates.is_empty() { Task::Sweep(self.hand.clone(), self.pass) } else { Task::TryCandidates }
    }

    pub fn move_hand(&mut self, to: Point) {
        self.hand.start = to;
    }

    #[inline]
    pub fn nominate(&mut self, key: KeyId) {
        self.candidates.push_back(Candidate::new(key, 0));
    }

    #[inline]
    pub fn candidates(&self) -> impl Iterator<Item = Candidate> {
        self.candidates.iter().copied()
    }

    #[inline]
    pub fn next_candidate(&mut self) -> Option<Candidate> {
        self.candidates.pop_front()
    }
}
