//! What the commands on one sorted set mean. Those that combine several are in [`algebra`](super::algebra).

use std::ops::Range;

use super::collection::{AfterWrite, Limit, Plan, find, grow, look_up};
use super::list::resolve_range;
use super::members::{Copied, ahead, check_growth};
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::{Cut, Member, Scored, SortedSet, SortedSetMut};
use crate::store::{Item, Key, Kind};

const SORTED_SET: &[Kind] = &[Kind::SortedSet];

#[inline]
pub fn read<'a>(cx: &'a mut Context, key: &Key) -> Result<SortedSet<'a>, Refusal> {
    look_up(cx, key, SORTED_SET).map(SortedSet::new)
}

/// What a member that is given a score may become.
#[derive(Clone, Copy, Debug)]
pub struct Rule {
    pub may_add: bool,
    pub may_update: bool,
    pub must_rise: bool,
    pub must_fall: bool,
    /// The score is added to the member's own.
    pub increments: bool,
}

impl Rule {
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
pub fn score_one(cx: &mut Context, key: &Key, (given, name): (f64, &[u8]), rule: Rule) -> Result<Scoring, Refusal> {
    cx.name_event(if rule.increments { Event::ZIncr } else { Event::ZAdd });
    let (limit, member, weight) = (Limit::of(cx), Member::new(name), SortedSet::weight_of(name.len()));
    let plan = |item: Option<Item>| {
        let (set, mut scoring) = (item.map(SortedSet::new), Scoring::default());
        let (found, held) = (set.and_then(|set| set.find(member)), set.map_or(0, SortedSet::weight));
        let old = found.map(|found| found.score);
        match rule.apply(old, given) {
            Some(new) if new.is_nan() => return Ok(Plan::Leave(Scoring { score: Some(new), ..scoring })),
            Some(new) => scoring.count(old, new),
            None if set.is_none() => return Ok(Plan::Leave(scoring)),
            None => {}
        }
        limit.check(held, held + scoring.added * weight)?;
        let room = match scoring {
            Scoring { added: 0, updated: 0, .. } => 0,
            _ => SortedSet::room_for(set, 1, if found.is_some() { SortedSet::weight_of(0) } else { weight }),
        };
        Ok(Plan::of(scoring.added > 0, room, (found, scoring)))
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
pub fn score_all(cx: &mut Context, key: &Key, pairs: &[(f64, &[u8])], rule: Rule) -> Result<Scoring, Refusal> {
    cx.name_event(Event::ZAdd);
    let limit = Limit::of(cx);
    let plan = |item: Option<Item>| {
        let set = item.map(SortedSet::new);
        let (mut new, mut changed, mut weight) = (Vec::new(), 0, 0);
        let members = ahead(pairs.iter().map(|pair| pair.1), |member| set.iter().for_each(|set| set.prefetch(member)));
        for (member, &(given, name)) in members.zip(pairs) {
            let old = set.and_then(|set| set.find(member)).map(|found| found.score);
            changed += usize::from(rule.apply(old, given).is_some_and(|score| Some(score) != old));
            if old.is_none() && rule.may_add {
                new.push(name);
                weight += SortedSet::weight_of(name.len());
            }
        }
        if changed == 0 {
            return Ok(set.map_or(Plan::Leave(Scoring::default()), |_| Plan::Change { room: 0, details: () }));
        }
        let room = SortedSet::room_for(set, changed, weight + (changed - new.len()) * SortedSet::weight_of(0));
        check_growth(limit, (set.map_or(0, SortedSet::weight), weight), new.into_iter(), SortedSet::weight_of)?;
        Ok(Plan::of(weight > 0, room, ()))
    };
    grow(cx, key, SORTED_SET, plan, |mut entry, ()| {
        let (mut set, mut scoring) = (SortedSetMut::new(&mut entry), Scoring::default());
        let mut members = pairs.iter().map(|&(given, name)| (Member::new(name), given)).peekable();
        if rule.may_add {
            scoring.added = set.add_some(&mut members);
        }
        for (member, given) in members {
            let found = set.view().find(member);
            let old = found.map(|found| found.score);
            if let Some(score) = rule.apply(old, given) {
                scoring.count(old, score);
                set.set(member, found, score);
            }
        }
        if scoring.added + scoring.updated == 0 {
            entry.hit();
        }
        scoring
    })
}

/// Gives the number of members that were there.
#[inline]
pub fn remove(cx: &mut Context, key: &Key, names: &[&[u8]]) -> Result<usize, Refusal> {
    cx.name_event(Event::ZRem);
    let mut entry = find(cx, key, SORTED_SET)?;
    let removed = names.iter().filter(|name| SortedSetMut::new(&mut entry).remove(Member::new(name))).count();
    let is_empty = SortedSet::new(entry.item()).is_empty();
    AfterWrite::DROP_EMPTY.apply(entry, is_empty);
    Ok(removed)
}

#[derive(Clone, Copy, Debug)]
pub enum Bounds<'a> {
    /// The first and the last, as [`resolve_range`] reads them.
    Ranks(i64, i64),
    /// The lower cut and the higher.
    Between(Cut<'a>, Cut<'a>),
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
            Bounds::Between(low, high) => {
                let start = set.rank_at(low);
                turned(start..set.rank_at(high).max(start))
            }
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
    let limit = Limit::of(cx);
    let copied = match read(cx, &source) {
        Err(Refusal::Missing) => Copied::default(),
        found => {
            let members = found?.range(selection.ranks(found?)).map(|it| (it.member.contiguous(), it.score));
            Copied::within(limit, Kind::SortedSet, members)?
        }
    };
    copied.store(cx, &target, Kind::SortedSet)
}
