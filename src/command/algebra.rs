//! Unions, intersections and differences, of sets and of sorted sets.

use std::borrow::Cow;
use std::ops::ControlFlow;

use arrayvec::ArrayVec;
use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::collection::{Limit, look_up};
use super::members::Copied;
use super::{Context, Refusal};
use crate::instance::post::Event;
use crate::store::collection::{Member, Set, SortedSet, Stored};
use crate::store::{Item, Key, Kind};

/// For a member's places in a table that has just doubled, and in the result.
const WORKING_BYTES_PER_MEMBER: usize = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Union,
    Intersection,
    /// The members of the first that are in none of the others, with their scores.
    Difference,
}

/// How a member's weighted scores become one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Aggregate {
    Sum,
    Min,
    Max,
    /// The sum of the weights alone.
    Count,
}

impl Aggregate {
    #[inline]
    fn weigh(self, score: f64, weight: f64) -> f64 {
        if self == Self::Count { weight } else { score * weight }
    }

    #[inline]
    fn combine(self, so_far: f64, next: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => nan_as_zero(so_far + next),
            Self::Min if next < so_far => next,
            Self::Max if next > so_far => next,
            Self::Min | Self::Max => so_far,
        }
    }
}

#[inline]
fn nan_as_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

#[derive(Clone, Copy)]
pub struct Formula<'f> {
    pub operation: Operation,
    /// Of the result. A sorted set may also be made of sets, whose members all score 1.
    pub kind: Kind,
    pub keys: &'f [Key<'f>],
    /// For each key, or none at all.
    pub weights: &'f [f64],
    pub aggregate: Aggregate,
}

pub type Members<'a> = Vec<(Cow<'a, [u8]>, f64)>;

#[derive(Clone, Copy)]
struct Operand<'a> {
    item: Option<Item<'a>>,
    len: usize,
    weight: f64,
}

type Operands<'a> = SmallVec<[Operand<'a>; 4]>;

impl<'a> Operand<'a> {
    fn new(item: Option<Item<'a>>, weight: f64) -> Self {
        let len = |item: Item| if item.kind() == Kind::Set { Set::new(item).len() } else { SortedSet::new(item).len() };
        Self { item, len: item.map_or(0, len), weight }
    }

    /// Gives members' scores.
    #[inline]
    fn prober(self) -> impl FnMut(Member) -> Option<f64> + use<'a> {
        let mut in_set = self.item.filter(|item| item.kind() == Kind::Set).map(|item| Set::new(item).prober());
        move |member: Member| match &mut in_set {
            Some(contains) => contains(member).then_some(1.0),
            None => SortedSet::new(self.item?).find(member).map(|found| found.score),
        }
    }

    /// As [`Self::visit`], for members that are to be sought in `other`. Unless both are sets, which keep one order,
    /// those searches land anywhere, so several are prefetched together.
    #[inline]
    fn visit_for(self, other: Option<&Operand>, mut show: impl FnMut(Cow<'a, [u8]>, f64) -> ControlFlow<()>) {
        const BATCH: usize = 8;
        let is_set = |item: Item| item.kind() == Kind::Set;
        let Some(other) = other.and_then(|it| it.item).filter(|&it| !(is_set(it) && self.item.is_some_and(is_set)))
        else {
            let _ = self.visit(|member, score| show(member.contiguous(), score));
            return;
        };
        let mut flush = |batch: &mut ArrayVec<(Cow<'a, [u8]>, f64), BATCH>| {
            {
                let members: ArrayVec<_, BATCH> = batch.iter().map(|(name, _)| Member::new(name)).collect();
                match is_set(other) {
                    true => members.iter().for_each(|&member| Set::new(other).prefetch(member)),
                    false => SortedSet::new(other).prefetch_all(&members),
                }
            }
            batch.drain(..).try_for_each(|(name, score)| show(name, score))
        };
        let mut batch = ArrayVec::new();
        let flow = self.visit(|member, score| {
            batch.push((member.contiguous(), score));
            if batch.is_full() { flush(&mut batch) } else { ControlFlow::Continue(()) }
        });
        if flow.is_continue() {
            let _ = flush(&mut batch);
        }
    }

    #[inline]
    fn visit(self, mut show: impl FnMut(Stored<'a>, f64) -> ControlFlow<()>) -> ControlFlow<()> {
        match self.item {
            None => ControlFlow::Continue(()),
            Some(item) if item.kind() == Kind::Set => Set::new(item).iter().try_for_each(|member| show(member, 1.0)),
            Some(item) => SortedSet::new(item).iter().try_for_each(|it| show(it.member, it.score)),
        }
    }

    #[inline]
    fn visit_all(self, mut show: impl FnMut(Cow<'a, [u8]>, f64)) {
        let _ = self.visit(|member, score| {
            show(member.contiguous(), score);
            ControlFlow::Continue(())
        });
    }
}

impl Formula<'_> {
    /// Checks that every key is missing or can be an operand, and counts the reads.
    pub fn look_up(&self, cx: &mut Context) -> Result<(), Refusal> {
        let kinds: &[Kind] = if self.kind == Kind::Set { &[Kind::Set] } else { &[Kind::Set, Kind::SortedSet] };
        self.keys.iter().try_for_each(|key| match look_up(cx, key, kinds) {
            Ok(_) | Err(Refusal::Missing) => Ok(()),
            Err(refusal) => Err(refusal),
        })
    }

    // The methods below follow `look_up`, in the same scope.

    /// The most memory that [`Self::evaluate`] takes outside the store, for the caller to ask the connections' budget.
    pub fn working_bytes(&self, cx: &mut Context) -> usize {
        let operands = self.operands(cx);
        let lens = operands.iter().map(|operand| operand.len);
        let members = match self.operation {
            Operation::Intersection => lens.min().unwrap_or(0),
            Operation::Union => lens.sum(),
            Operation::Difference => operands[0].len + lens.filter(|&len| len < operands[0].len / 2).sum::<usize>(),
        };
        members * WORKING_BYTES_PER_MEMBER
    }

    /// A sorted set's members are in order.
    pub fn evaluate<'c>(&self, cx: &'c mut Context) -> Members<'c> {
        let (operands, mut members) = (self.operands(cx), Members::new());
        match self.operation {
            Operation::Union => members = self.unite(&operands),
            Operation::Intersection => self.intersect(&operands, |member, score| {
                members.push((member, score));
                ControlFlow::Continue(())
            }),
            Operation::Difference => members = subtract(&operands),
        }
        if self.kind == Kind::SortedSet {
            members
                .sort_unstable_by(|a, b| a.1.partial_cmp(&b.1).expect("no score is NaN").then_with(|| a.0.cmp(&b.0)));
        }
        members
    }

    /// The size of the intersection, or `most` if it is larger.
    pub fn count_common(&self, cx: &mut Context, most: usize) -> usize {
        let mut count = 0;
        self.intersect(&self.operands(cx), |_, _| {
            count += 1;
            if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        count
    }

    /// Replaces whatever `target` holds with the result, and gives its size.
    pub fn store(&self, cx: &mut Context, target: &Key) -> Result<usize, Refusal> {
        let [of_sets, of_sorted_sets] = match self.operation {
            Operation::Union => [Event::SUnionStore, Event::ZUnionStore],
            Operation::Intersection => [Event::SInterStore, Event::ZInterStore],
            Operation::Difference => [Event::SDiffStore, Event::ZDiffStore],
        };
        cx.name_event(if self.kind == Kind::Set { of_sets } else { of_sorted_sets });
        Copied::within(Limit::of(cx), self.kind, self.evaluate(cx))?.store(cx, target, self.kind)
    }

    /// Smallest first, except in a difference. Redis adds scores in that order, which decides how they are rounded.
    fn operands<'c>(&self, cx: &'c mut Context) -> Operands<'c> {
        let weights = self.weights.iter().copied().chain(std::iter::repeat(1.0));
        let mut operands: Operands =
            cx.worker.items(self.keys).zip(weights).map(|(it, by)| Operand::new(it, by)).collect();
        if self.kind == Kind::Set && operands.len() > 2 {
            // A set that is named again changes nothing, but would be walked again. The first of a difference is apart.
            let (mut seen, mut keys) = (HashSet::new(), self.keys.iter().enumerate());
            let is_apart = |at| at == 0 && self.operation == Operation::Difference;
            operands.retain(|_| keys.next().is_some_and(|(at, key)| is_apart(at) || seen.insert(key.bytes)));
        }
        if self.operation != Operation::Difference {
            operands.sort_by_key(|operand| operand.len);
        }
        operands
    }

    fn unite<'a>(&self, operands: &[Operand<'a>]) -> Members<'a> {
        let Some((largest, others)) = operands.split_last() else { return Members::new() };
        let weighted = |operand: &Operand, score| nan_as_zero(self.aggregate.weigh(score, operand.weight));
        let mut scores = HashMap::with_capacity(others.last().map_or(0, |operand| operand.len));
        for operand in others {
            operand.visit_all(|member, score| {
                let score = weighted(operand, score);
                scores.entry(member).and_modify(|old| *old = self.aggregate.combine(*old, score)).or_insert(score);
            });
        }
        // The largest need not enter the table.
        let mut members = Members::with_capacity(largest.len + scores.len());
        largest.visit_all(|member, score| {
            let (score, earlier) = (weighted(largest, score), scores.remove(&member));
            members.push((member, earlier.map_or(score, |earlier| self.aggregate.combine(earlier, score))));
        });
        members.extend(scores);
        members
    }

    fn intersect<'a>(&self, operands: &[Operand<'a>], mut show: impl FnMut(Cow<'a, [u8]>, f64) -> ControlFlow<()>) {
        let Some((smallest, others)) = operands.split_first() else { return };
        let mut probers: SmallVec<[_; 2]> = others.iter().map(|other| (other.prober(), other.weight)).collect();
        smallest.visit_for(others.first(), |name, score| {
            let (member, first) = (Member::new(&name), nan_as_zero(self.aggregate.weigh(score, smallest.weight)));
            let score = probers.iter_mut().try_fold(first, |so_far, (score_of, weight)| {
                Some(self.aggregate.combine(so_far, self.aggregate.weigh(score_of(member)?, *weight)))
            });
            score.map_or(ControlFlow::Continue(()), |score| show(name, score))
        });
    }
}

fn subtract<'a>(operands: &[Operand<'a>]) -> Members<'a> {
    let mut members = Members::new();
    let Some((first, others)) = operands.split_first() else { return members };
    // Others that are much smaller are gathered, so that the cost is not the product of many of them and a large first.
    let is_small = |other: &Operand| others.len() > 1 && other.len < first.len / 2;
    let (small, large): (Operands, Operands) = others.iter().copied().filter(|it| it.len > 0).partition(is_small);
    let mut gathered = HashSet::new();
    small.iter().for_each(|other| other.visit_all(|member, _| _ = gathered.insert(member)));
    let mut probers: SmallVec<[_; 2]> = large.iter().map(|other| other.prober()).collect();
    first.visit_for(large.first(), |name, score| {
        let member = Member::new(&name);
        if !gathered.contains(&name) && probers.iter_mut().all(|score_of| score_of(member).is_none()) {
            members.push((name, score));
        }
        ControlFlow::Continue(())
    });
    members
}
