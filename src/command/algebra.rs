//! Unions, intersections and differences, of sets and of sorted sets.

use std::borrow::Cow;
use std::iter::repeat;
use std::ops::ControlFlow;

use arrayvec::ArrayVec;
use hashbrown::{HashMap, HashSet};
use smallvec::SmallVec;

use super::collection::{ValueLimit, look_up};
use super::members::CopiedMembers;
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::{Member, Set, SortedSet, Stored, is_worth_prefetching, outgrows_cache};
use crate::store::{Item, Key, Kind};

/// For a member's places in a table that has just doubled, and in the result.
const WORKING_BYTES_PER_MEMBER: usize = 96;

/// With more keys than this, those that repeat are brought together, although that changes the order of a sum.
const FEW_KEYS: usize = 4;
/// A result starts with room for up to this many.
const SMALL_MEMBERS: usize = 30;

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
    /// Neighbours with one number are one key, which is read once for them all.
    number: usize,
}

/// Each key's operands.
#[inline]
fn by_key<'o, 'a>(operands: &'o [Operand<'a>]) -> impl DoubleEndedIterator<Item = &'o [Operand<'a>]> {
    operands.chunk_by(|one, next| one.number == next.number)
}

type Operands<'a> = SmallVec<[Operand<'a>; 4]>;

impl<'a> Operand<'a> {
    fn new(item: Option<Item<'a>>, weight: f64, number: usize) -> Self {
        let len = |item: Item| if item.kind() == Kind::Set { Set::new(item).len() } else { SortedSet::new(item).len() };
        Self { item, len: item.map_or(0, len), weight, number }
    }

    /// Gives members' scores, for about so many `searches`.
    #[inline]
    fn prober(self, searches: usize) -> impl FnMut(Member) -> Option<f64> + use<'a> {
        let mut in_set = self.item.filter(|item| item.kind() == Kind::Set).map(|item| Set::new(item).prober());
        let sorted =
            self.item.filter(|item| item.kind() == Kind::SortedSet).map(|item| SortedSet::new(item).prober(searches));
        #[inline(always)]
        move |member: Member| match (&mut in_set, &sorted) {
            (Some(contains), _) => contains(member).then_some(1.0),
            (None, score_of) => score_of.as_ref()?(member),
        }
    }

    /// As [`Self::visit`], for members that are to be sought in `other`. Unless both are sets, which keep one order,
    /// those searches land anywhere, so several are prefetched together.
    #[inline]
    fn visit_for(self, other: Option<&Operand>, mut show: impl FnMut(Cow<'a, [u8]>, f64) -> ControlFlow<()>) {
        const BATCH: usize = 16;
        let is_set = |item: Item| item.kind() == Kind::Set;
        let is_scattered = |item: Item| {
            is_worth_prefetching(item) && outgrows_cache(item) && !(is_set(item) && self.item.is_some_and(is_set))
        };
        let Some(other) = other.and_then(|it| it.item).filter(|&item| is_scattered(item)) else {
            let _ = self.visit(
                #[inline(always)]
                |member, score| show(member.contiguous(), score),
            );
            return;
        };
        let mut flush = |batch: &mut ArrayVec<(Cow<'a, [u8]>, f64), BATCH>| {
            let names = batch.iter().map(|(name, _)| &name[..]);
            if is_set(other) {
                Set::new(other).prefetch(names)
            } else {
                SortedSet::new(other).prefetch(names)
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
            Some(item) => SortedSet::new(item).visit(
                #[inline(always)]
                |it| show(it.member, it.score),
            ),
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

    /// The most memory that [`Self::evaluate`] takes outside the store.
    fn working_bytes(&self, operands: &[Operand]) -> usize {
        let lens = by_key(operands).map(|same| same[0].len);
        let members = match self.operation {
            Operation::Intersection => lens.min().unwrap_or(0),
            Operation::Union => lens.sum(),
            Operation::Difference => operands[0].len + lens.filter(|&len| len < operands[0].len / 2).sum::<usize>(),
        };
        members * WORKING_BYTES_PER_MEMBER
    }

    /// A sorted set's members are in order. `check_budget` is first told what memory the work takes, and may refuse.
    pub fn evaluate<'c, E>(
        &self,
        cx: &'c mut Context,
        check_budget: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<Members<'c>, E> {
        let (operands, mut members) = (self.operands(cx, self.kind == Kind::SortedSet), Members::new());
        check_budget(self.working_bytes(&operands))?;
        if let [Operand { item: Some(first), len, .. }, Operand { item: Some(second), .. }] = operands[..]
            && self.kind == Kind::Set
            && self.operation != Operation::Union
        {
            members.reserve(len.min(SMALL_MEMBERS));
            let keep = |member: Stored<'c>| members.push((member.contiguous(), 1.0));
            if Set::new(first).filter_if_small(Set::new(second), self.operation == Operation::Intersection, keep) {
                return Ok(members);
            }
        }
        match self.operation {
            Operation::Union => members = self.unite(&operands),
            Operation::Intersection => self.intersect(&operands, usize::MAX, |member, score| {
                members.push((member, score));
                ControlFlow::Continue(())
            }),
            Operation::Difference => members = subtract(&operands),
        }
        if self.kind == Kind::SortedSet {
            members
                .sort_unstable_by(|a, b| a.1.partial_cmp(&b.1).expect("no score is NaN").then_with(|| a.0.cmp(&b.0)));
        }
        Ok(members)
    }

    /// The size of the intersection, or `most` if it is larger.
    pub fn count_common(&self, cx: &mut Context, most: usize) -> usize {
        let mut count = 0;
        self.intersect(&self.operands(cx, false), most, |_, _| {
            count += 1;
            if count < most { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        count
    }

    /// Replaces whatever `target` holds with the result, and gives its size.
    pub fn store<E: From<Refusal>>(
        &self,
        cx: &mut Context,
        target: &Key,
        check_budget: impl FnOnce(usize) -> Result<(), E>,
    ) -> Result<usize, E> {
        let [of_sets, of_sorted_sets] = match self.operation {
            Operation::Union => [Event::SUnionStore, Event::ZUnionStore],
            Operation::Intersection => [Event::SInterStore, Event::ZInterStore],
            Operation::Difference => [Event::SDiffStore, Event::ZDiffStore],
        };
        cx.name_event(if self.kind == Kind::Set { of_sets } else { of_sorted_sets });
        Ok(CopiedMembers::within(ValueLimit::of(cx), self.kind, self.evaluate(cx, check_budget)?)?
            .store(cx, target, self.kind)?)
    }

    /// Smallest first, except in a difference. Redis adds scores in that order, which decides how they are rounded.
    /// A key that is named again counts only towards scores, so it is left out unless the result `has_scores`.
    fn operands<'c>(&self, cx: &'c mut Context, has_scores: bool) -> Operands<'c> {
        let (weights, is_difference) =
            (self.weights.iter().chain(repeat(&1.0)), self.operation == Operation::Difference);
        let mut operands = Operands::new();
        for ((item, &weight), number) in cx.worker.items(self.keys).zip(weights).zip(0..) {
            operands.push(Operand::new(item, weight, number));
        }
        // The first of a difference is apart.
        let (start, is_few, mut firsts) = (usize::from(is_difference), operands.len() <= FEW_KEYS, None);
        for (at, key) in self.keys.iter().enumerate().skip(start) {
            operands[at].number = match is_few {
                true => (start..at).find(|&before| self.keys[before].bytes == key.bytes).unwrap_or(at),
                false => *firsts.get_or_insert_with(HashMap::new).entry(key.bytes).or_insert(at),
            };
        }
        if !has_scores || is_difference {
            let mut places = 0..;
            operands.retain(|operand| places.next() == Some(operand.number));
        }
        if !is_difference {
            operands.sort_by_key(|operand| (operand.len, if is_few { 0 } else { operand.number }));
        }
        operands
    }

    /// Adds a member's score in one key to what it has so far, once for each time that the key is named.
    #[inline]
    fn fold(&self, so_far: Option<f64>, same: &[Operand], score: f64) -> f64 {
        let is_union = self.operation == Operation::Union;
        let add = |so_far: Option<f64>, operand: &Operand| {
            let next = self.aggregate.weigh(score, operand.weight);
            let next = if is_union || so_far.is_none() { nan_as_zero(next) } else { next };
            Some(so_far.map_or(next, |so_far| self.aggregate.combine(so_far, next)))
        };
        same.iter().fold(so_far, add).expect("a key has an operand")
    }

    fn unite<'a>(&self, operands: &[Operand<'a>]) -> Members<'a> {
        let mut others = by_key(operands);
        let Some(largest) = others.next_back() else { return Members::new() };
        let next_largest = operands[..operands.len() - largest.len()].last();
        let mut scores = HashMap::with_capacity(next_largest.map_or(0, |operand| operand.len));
        for same in others {
            same[0].visit_all(|member, score| {
                let known = scores.entry(member).and_modify(|old| *old = self.fold(Some(*old), same, score));
                known.or_insert_with(|| self.fold(None, same, score));
            });
        }
        // The largest need not enter the table.
        let mut members = Members::with_capacity(largest[0].len + scores.len());
        largest[0].visit_all(|member, score| {
            let score = self.fold(scores.remove(&member), largest, score);
            members.push((member, score));
        });
        members.extend(scores);
        members
    }

    /// `show` will break off after `most` members, if not before.
    fn intersect<'a>(
        &self,
        operands: &[Operand<'a>],
        most: usize,
        mut show: impl FnMut(Cow<'a, [u8]>, f64) -> ControlFlow<()>,
    ) {
        let mut others = by_key(operands);
        let Some(smallest) = others.next() else { return };
        // Only the first of the others is sure to be searched for every member.
        let searches = std::iter::once(smallest[0].len.min(most)).chain(repeat(0));
        let mut probers: SmallVec<[_; 2]> =
            others.zip(searches).map(|(same, searches)| (same[0].prober(searches), same)).collect();
        smallest[0].visit_for(
            operands.get(smallest.len()),
            #[inline(always)]
            |name, score| {
                let member = Member::new(&name);
                let mut so_far = None;
                for (score_of, same) in &mut probers {
                    let Some(next) = score_of(member) else { return ControlFlow::Continue(()) };
                    so_far = Some(self.fold(so_far.or_else(|| Some(self.fold(None, smallest, score))), same, next));
                }
                show(name, so_far.unwrap_or_else(|| self.fold(None, smallest, score)))
            },
        );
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
    let mut probers: SmallVec<[_; 2]> = large
        .iter()
        .zip(std::iter::once(first.len).chain(repeat(0)))
        .map(|(other, searches)| other.prober(searches))
        .collect();
    first.visit_for(large.first(), |name, score| {
        let member = Member::new(&name);
        if !gathered.contains(&name) && probers.iter_mut().all(|score_of| score_of(member).is_none()) {
            members.push((name, score));
        }
        ControlFlow::Continue(())
    });
    members
}
