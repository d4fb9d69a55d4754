//! What the commands on one sorted set mean. Those that combine several are in [`algebra`](super::algebra).

use std::ops::Range;

use smallvec::SmallVec;

use super::collection::{AfterWrite, ValueLimit, WritePlan, find, grow, look_up};
use super::list::resolve_range;
use super::members::{CopiedMembers, FILL_MIN, check_growth, if_distinct, prefetching};
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::score;
use crate::store::collection::{Boundary, Member, PREFETCH_MEMBERS, Scored, SortedSet, SortedSetMut};
use crate::store::{Item, Key, Kind};

const SORTED_SET: &[Kind] = &[Kind::SortedSet];

#[inline]
pub fn read<'a>(cx: &'a mut Context, key: &Key) -> Result<SortedSet<'a>, Refusal> {
    look_up(cx, key, SORTED_SET).map(SortedSet::new)
}

/// What a member that is given a score may become.
#[derive(Clone, Copy, Debug)]
pub struct ScoreRule {
    pub may_add: bool,
    pub may_update: bool,
    pub must_rise: bool,
    pub must_fall: bool,
    /// The score is added to the member's own.
    pub increments: bool,
}

impl ScoreRule {
    pub const ANY: Self =
        Self { may_add: true, may_update: true, must_rise: false, must_fall: false, increments: false };

    /// The member's new score, or `None` if the rule passes it over. A sum may be NaN.
    #[inline]
    fn apply(self, old: Option<f64>, given: f64) -> Option<f64> {
        let Some(old) = old else { return self.may_add.then_some(given) };
        let new = if self.increments { old + given } else { given };
        let is_barred = !self.may_update || self.must_rise && new <= old || self.must_fall && new >= old;
        (!is_barred).then_some(new)
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Scoring {
    pub added: usize,
    pub updated: usize,
    /// From [`score_one`], the score that the rule allowed. If that is NaN, nothing has changed.
    pub score: Option<f64>,
}

impl Scoring {
    #[inline]
    fn count(&mut self, old: Option<f64>, new: f64) {
        self.added += usize::from(old.is_none());
        self.updated += usize::from(old.is_some_and(|old| old != new));
        self.score = Some(new);
    }
}

/// Gives one member a score, with one search.
#[inline]
pub fn score_one(
    cx: &mut Context,
    key: &Key,
    (given, name): (f64, &[u8]),
    rule: ScoreRule,
) -> Result<Scoring, Refusal> {
    cx.name_event(if rule.increments { Event::ZIncr } else { Event::ZAdd });
    let (limit, member, weight) = (ValueLimit::of(cx), Member::new(name), SortedSet::weight_of(name.len()));
    let plan = |item: Option<Item>| {
        let (set, mut scoring) = (item.map(SortedSet::new), Scoring::default());
        let (found, held) = (set.and_then(|set| set.find(member)), set.map_or(0, SortedSet::weight));
        let old = found.map(|found| found.score);
        match rule.apply(old, given) {
            Some(new) if new.is_nan() => return Ok(WritePlan::Leave(Scoring { score: Some(new), ..scoring })),
            Some(new) => scoring.count(old, new),
            None if set.is_none() => return Ok(WritePlan::Leave(scoring)),
            None => {}
        }
        limit.check(held, held + scoring.added * weight)?;
        let room = match scoring {
            Scoring { added: 0, updated: 0, .. } => 0,
            _ => SortedSet::room_for(set, 1, if found.is_some() { SortedSet::weight_of(0) } else { weight }),
        };
        Ok(WritePlan::of(scoring.added > 0, room, (found, scoring)))
    };
    grow(cx, key, SORTED_SET, plan, |mut entry, (found, scoring)| {
        match scoring.score.filter(|_| scoring.added + scoring.updated > 0) {
            Some(score) => SortedSetMut::new(&mut entry).set(member, found, score),
            None => entry.hit(),
        }
        scoring
    })
}

/// Gives each member in turn its score, all or none. The rule does not increment.
pub fn score_all(cx: &mut Context, key: &Key, pairs: &[(f64, &[u8])], rule: ScoreRule) -> Result<Scoring, Refusal> {
    cx.name_event(Event::ZAdd);
    let limit = ValueLimit::of(cx);
    let plan = |item: Option<Item>| {
        let set = item.map(SortedSet::new);
        let held = set.map_or(0, SortedSet::weight);
        let most = pairs.iter().map(|(_, name)| SortedSet::weight_of(name.len())).sum();
        let room = SortedSet::room_for(set, pairs.len(), most);
        if (set.is_some() || rule.may_add) && limit.allows_unseen(held + most, room) {
            return Ok(WritePlan::Change { room, details: () });
        }
        let (mut new, mut changed, mut weight) = (Vec::new(), 0, 0);
        let prefetch = |batch: &[(f64, &[u8])]| set.iter().for_each(|set| set.prefetch(batch.iter().map(|it| it.1)));
        for &(given, name) in prefetching(pairs, prefetch) {
            let old = set.and_then(|set| set.score_of(Member::new(name)));
            changed += usize::from(rule.apply(old, given).is_some_and(|score| Some(score) != old));
            if old.is_none() && rule.may_add {
                new.push(name);
                weight += SortedSet::weight_of(name.len());
            }
        }
        if changed == 0 {
            return Ok(set.map_or(WritePlan::Leave(Scoring::default()), |_| WritePlan::Change { room: 0, details: () }));
        }
        let room = SortedSet::room_for(set, changed, weight + (changed - new.len()) * SortedSet::weight_of(0));
        check_growth(limit, (held, weight), new.into_iter(), SortedSet::weight_of)?;
        Ok(WritePlan::of(weight > 0, room, ()))
    };
    grow(cx, key, SORTED_SET, plan, |mut entry, ()| {
        let (mut set, mut scoring) = (SortedSetMut::new(&mut entry), Scoring::default());
        let is_new = set.view().is_empty() && pairs.len() >= FILL_MIN;
        if let Some(members) = is_new.then(|| if_distinct(pairs.iter().map(|pair| pair.1))).flatten() {
            fill_unordered(&mut set, members.into_iter().zip(pairs.iter().map(|pair| pair.0)));
            return Scoring { added: pairs.len(), ..scoring };
        }
        if rule.may_add {
            scoring.added = set.add_some(&mut pairs.iter().map(|&(given, name)| (Member::new(name), given)).peekable());
        }
        for batch in pairs[scoring.added..].chunks(PREFETCH_MEMBERS) {
            set.prefetch(batch.iter().map(|&(_, name)| name));
            for &(given, name) in batch {
                let member = Member::new(name);
                let found = set.view().find(member);
                let old = found.map(|found| found.score);
                if let Some(score) = rule.apply(old, given).filter(|&score| Some(score) != old) {
                    scoring.count(old, score);
                    set.set(member, found, score);
                }
            }
        }
        if scoring.added + scoring.updated == 0 {
            entry.hit();
        }
        scoring
    })
}

/// Gives an empty sorted set members that all differ.
pub(super) fn fill_unordered<'m>(set: &mut SortedSetMut, members: impl Iterator<Item = (Member<'m>, f64)>) {
    let mut members: SmallVec<[_; 16]> =
        members.map(|(member, score)| (score::order_key(score), member, score)).collect();
    members.sort_unstable_by(|one, other| one.0.cmp(&other.0).then_with(|| one.1.bytes().cmp(other.1.bytes())));
    set.fill(members.into_iter().map(|(_, member, score)| (member, score)));
}

/// Gives the number of members that were there.
#[inline]
pub fn remove(cx: &mut Context, key: &Key, names: &[&[u8]]) -> Result<usize, Refusal> {
    cx.name_event(Event::ZRem);
    let mut entry = find(cx, key, SORTED_SET)?;
    let (mut set, mut removed) = (SortedSetMut::new(&mut entry), 0);
    for batch in names.chunks(PREFETCH_MEMBERS) {
        set.prefetch(batch.iter().copied());
        removed += batch.iter().filter(|name| set.remove(Member::new(name))).count();
    }
    let is_empty = SortedSet::new(entry.item()).is_empty();
    AfterWrite::DROP_EMPTY.apply(entry, is_empty);
    Ok(removed)
}

#[derive(Clone, Copy, Debug)]
pub enum Bounds<'a> {
    /// The first and the last, as [`resolve_range`] reads them.
    Ranks(i64, i64),
    /// The lower boundary and the higher.
    Between(Boundary<'a>, Boundary<'a>),
}

/// A run of members. Ranks, `skip` and `take` count from the highest score if it `is_reversed`.
#[derive(Clone, Copy, Debug)]
pub struct Selection<'a> {
    pub bounds: Bounds<'a>,
    pub is_reversed: bool,
    pub skip: usize,
    pub take: usize,
}

impl<'a> Selection<'a> {
    pub const fn of(bounds: Bounds<'a>) -> Self {
        Self { bounds, is_reversed: false, skip: 0, take: usize::MAX }
    }

    /// The members' ranks from the lowest score.
    #[inline]
    pub fn ranks(&self, set: SortedSet) -> Range<usize> {
        let len = set.len();
        let turned = |ranks: Range<usize>| if self.is_reversed { len - ranks.end..len - ranks.start } else { ranks };
        let ranks = match self.bounds {
            Bounds::Ranks(first, last) => resolve_range(first, last, len),
            Bounds::Between(low, high) => turned(set.ranks_between(low, high)),
        };
        let start = ranks.start.saturating_add(self.skip).min(ranks.end);
        turned(start..start.saturating_add(self.take).min(ranks.end))
    }

    /// Shows the members with these `ranks` in its direction, until `show` refuses one.
    #[inline]
    pub fn visit<'s, E>(
        &self,
        set: SortedSet<'s>,
        ranks: Range<usize>,
        show: impl FnMut(Scored<'s>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.is_reversed {
            set.range_backwards(ranks).try_for_each(show)
        } else {
            set.range(ranks).try_for_each(show)
        }
    }
}

/// Removes a run of members after showing `take` their ranks, and gives their number. They stay if it refuses.
#[inline]
pub fn remove_range<E>(
    cx: &mut Context,
    key: &Key,
    selection: &Selection,
    take: impl FnOnce(SortedSet, Range<usize>) -> Result<(), E>,
) -> Result<Result<usize, E>, Refusal> {
    let mut entry = find(cx, key, SORTED_SET)?;
    let set = SortedSet::new(entry.item());
    let (ranks, len) = (selection.ranks(set), set.len());
    let count = ranks.len();
    Ok(take(set, ranks.clone()).map(|()| {
        if count == len {
            entry.remove()
        } else {
            SortedSetMut::new(&mut entry).remove_range(ranks)
        }
        count
    }))
}

/// Replaces whatever `target` holds with a run of the source's members, and gives their number.
pub fn store_range(cx: &mut Context, [target, source]: [Key; 2], selection: &Selection) -> Result<usize, Refusal> {
    cx.name_event(Event::ZRangeStore);
    let limit = ValueLimit::of(cx);
    let copied = match read(cx, &source) {
        Err(Refusal::Missing) => CopiedMembers::default(),
        found => {
            let members = found?.range(selection.ranks(found?)).map(|it| (it.member.contiguous(), it.score));
            CopiedMembers::within(limit, Kind::SortedSet, members)?
        }
    };
    copied.store(cx, &target, Kind::SortedSet)
}
