//! What the commands on one set mean, and `SMOVE`. Those that combine sets are in [`algebra`](super::algebra).

use fastrand::Rng;

use super::collection::{AfterWrite, Limit, Plan, find, grow, look_up};
use super::members::{Copied, ahead, check_growth};
use super::random::Draw;
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::{Member, Set, SetMut, Stored};
use crate::store::{Entry, Item, Key, Kind};

const SET: &[Kind] = &[Kind::Set];

#[inline]
pub fn read<'a>(cx: &'a mut Context, key: &Key) -> Result<Set<'a>, Refusal> {
    look_up(cx, key, SET).map(Set::new)
}

/// Adds the members, all or none, and gives the number that were new.
#[inline]
pub fn add(cx: &mut Context, key: &Key, names: &[&[u8]]) -> Result<usize, Refusal> {
    cx.name_event(Event::SAdd);
    let limit = Limit::of(cx);
    let plan = |item: Option<Item>| {
        let set = item.map(Set::new);
        let members = || ahead(names.iter().copied(), |member| set.iter().for_each(|set| set.prefetch(member)));
        let new = || members().filter(|&member| !set.is_some_and(|set| set.contains(member))).map(Member::bytes);
        let (count, weight) =
            new().fold((0, 0), |(count, weight), name| (count + 1, weight + Set::weight_of(name.len())));
        if count == 0 {
            return Ok(Plan::Change { room: 0, details: 0 });
        }
        let new = std::iter::once_with(new).flatten();
        check_growth(limit, (set.map_or(0, Set::weight), weight), new, Set::weight_of)?;
        Ok(Plan::Change { room: Set::room_for(set, count, weight), details: count })
    };
    grow(cx, key, SET, plan, |mut entry, count| match (count, names) {
        // A set whose members are added again and again is in use, although it does not change.
        (0, _) => {
            entry.hit();
            0
        }
        (_, [only]) => {
            SetMut::new(&mut entry).add(Member::new(only));
            1
        }
        _ => SetMut::new(&mut entry).insert_all(names.iter().map(|name| Member::new(name))),
    })
}

#[inline]
fn drop_if_empty(entry: Entry) {
    let is_empty = Set::new(entry.item()).is_empty();
    AfterWrite::DROP_EMPTY.apply(entry, is_empty);
}

/// Gives the number of members that were there.
#[inline]
pub fn remove(cx: &mut Context, key: &Key, names: &[&[u8]]) -> Result<usize, Refusal> {
    cx.name_event(Event::SRem);
    let mut entry = find(cx, key, SET)?;
    let removed = names.iter().filter(|name| SetMut::new(&mut entry).remove(Member::new(name))).count();
    drop_if_empty(entry);
    Ok(removed)
}

/// What [`pop`] shows: first how many members it takes, and then each of them.
pub enum Popped<'a> {
    Count(usize),
    Member(Stored<'a>),
}

/// Removes up to `count` members at random. They all stay if `show` refuses one.
#[inline]
pub fn pop<E>(
    cx: &mut Context,
    key: &Key,
    count: usize,
    mut show: impl FnMut(Popped) -> Result<(), E>,
) -> Result<Result<(), E>, Refusal> {
    cx.name_event(Event::SPop);
    let mut entry = find(cx, key, SET)?;
    let set = Set::new(entry.item());
    let (len, mut drawn) = (set.len(), Copied::default());
    let shown = show(Popped::Count(count.min(len))).and_then(|()| match count {
        1 => SetMut::new(&mut entry).pop(&mut Rng::new(), |member| show(Popped::Member(member))),
        _ => Draw::Distinct(count).run(Set::new(entry.item()), |member| {
            if count < len {
                drawn.push(&member.contiguous(), 0.0);
            }
            show(Popped::Member(member))
        }),
    });
    if shown.is_ok() {
        drawn.iter().for_each(|(member, _)| _ = SetMut::new(&mut entry).remove(member));
        AfterWrite::DROP_EMPTY.apply(entry, count >= len);
    }
    Ok(shown)
}

/// Moves a member from one set to another. Says whether the source had it.
pub fn transfer(cx: &mut Context, [source, target]: [Key; 2], name: &[u8]) -> Result<bool, Refusal> {
    let has_member = Set::new(find(cx, &source, SET)?.item()).contains(Member::new(name));
    if !has_member || source.bytes == target.bytes {
        return match find(cx, &target, SET) {
            Ok(_) | Err(Refusal::Missing) => Ok(has_member),
            Err(refusal) => Err(refusal),
        };
    }
    add(cx, &target, &[name])?;
    remove(cx, &source, &[name]).map(|_| true)
}
