//! What the commands on one set mean, and `SMOVE`. Those that combine sets are in [`algebra`](super::algebra).

use fastrand::Rng;

use super::byte_strings::ByteStrings;
use super::collection::{AfterWrite, ValueLimit, WritePlan, find, grow, look_up};
use super::members::{FILL_MIN, check_growth, if_distinct, prefetching};
use super::random::Draw;
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::{Member, PREFETCH_MEMBERS, Set, SetMut, Stored};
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
    let limit = ValueLimit::of(cx);
    let plan = |item: Option<Item>| {
        let set = item.map(Set::new);
        let held = set.map_or(0, Set::weight);
        let most = names.iter().map(|name| Set::weight_of(name.len())).sum();
        let room = Set::room_for(set, names.len(), most);
        if limit.allows_unseen(held + most, room) {
            return Ok(WritePlan::Change { room, details: () });
        }
        let all = || prefetching(names, |batch| set.iter().for_each(|set| set.prefetch(batch.iter().copied())));
        let new = || all().copied().filter(|name| !set.is_some_and(|set| set.contains(Member::new(name))));
        let (count, weight) =
            new().fold((0, 0), |(count, weight), name| (count + 1, weight + Set::weight_of(name.len())));
        check_growth(limit, (held, weight), std::iter::once_with(new).flatten(), Set::weight_of)?;
        Ok(WritePlan::Change { room: if count == 0 { 0 } else { Set::room_for(set, count, weight) }, details: () })
    };
    grow(cx, key, SET, plan, |mut entry, ()| {
        let mut set = SetMut::new(&mut entry);
        let is_new = names.len() >= FILL_MIN && set.view().is_empty();
        if let Some(members) = is_new.then(|| if_distinct(names.iter().copied())).flatten() {
            set.fill(members.into_iter());
            return names.len();
        }
        let packed = if names.len() > 1 { set.add_some(names) } else { 0 };
        let added = packed + change_each(&mut set, &names[packed..], SetMut::insert);
        // A set whose members are added again and again is in use, although it does not change.
        if added == 0 {
            entry.hit();
        }
        added
    })
}

/// Counts the members for which `change` says that it has done something.
#[inline]
fn change_each<'e, 's>(
    set: &mut SetMut<'e, 's>,
    names: &[&[u8]],
    change: impl Fn(&mut SetMut<'e, 's>, Member) -> bool,
) -> usize {
    let mut count = 0;
    for batch in names.chunks(PREFETCH_MEMBERS) {
        set.prefetch(batch.iter().copied());
        count += batch.iter().filter(|name| change(set, Member::new(name))).count();
    }
    count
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
    let removed = change_each(&mut SetMut::new(&mut entry), names, SetMut::remove);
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
    let (len, mut drawn) =
        (set.len(), ByteStrings::with_capacity(if (2..set.len()).contains(&count) { count } else { 0 }));
    let shown = show(Popped::Count(count.min(len))).and_then(|()| match count {
        1 => SetMut::new(&mut entry).pop(&mut Rng::new(), |member| show(Popped::Member(member))),
        _ => Draw::Distinct(count).run(Set::new(entry.item()), |member| {
            if count < len {
                drawn.push_with(|bytes| member.append_to(bytes));
            }
            show(Popped::Member(member))
        }),
    });
    if shown.is_ok() {
        drawn.iter().for_each(|name| _ = SetMut::new(&mut entry).remove(Member::new(name)));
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
