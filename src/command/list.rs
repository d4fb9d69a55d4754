//! What the list commands mean, for ROMA's alists and Redis's lists alike.

use std::ops::Range;

use smallvec::SmallVec;

use super::collection::{AfterWrite, ValueLimit, WritePlan, find, grow, look_up, replace_with_empty};
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::{Element, List, ListMut, Stored};
use crate::store::{Item, Key, Kind};

const LIST: &[Kind] = &[Kind::List];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Head,
    Tail,
}

impl End {
    fn push_event(self) -> Event {
        if self == Self::Head { Event::LPush } else { Event::RPush }
    }

    fn pop_event(self) -> Event {
        if self == Self::Head { Event::LPop } else { Event::RPop }
    }

    /// The indices of the `count` elements at this end of a list of `len`.
    #[inline]
    fn span(self, count: usize, len: usize) -> Range<usize> {
        match self {
            Self::Head => 0..count.min(len),
            Self::Tail => len.saturating_sub(count)..len,
        }
    }
}

/// Where a new element goes.
#[derive(Clone, Copy, Debug)]
pub enum Position<'a> {
    End(End),
    /// -1 is after the last element, and so is any index beyond it.
    Index(i64),
    /// On that side of the first element with this value.
    Beside(End, &'a [u8]),
}

/// The steps of adding one element, in the order in which they run.
#[derive(Clone, Copy, Debug)]
pub struct AddSteps<'a> {
    /// Remove the elements that are at least this many seconds old.
    pub purge_age: Option<u64>,
    /// Remove the first element equal to the new one.
    pub swap: bool,
    pub full: Full,
    pub place: Position<'a>,
    /// Keep this many elements from the head. It goes with [`End::Head`] alone, and is not 0.
    pub cut_to: Option<usize>,
}

impl<'a> AddSteps<'a> {
    pub const fn at(place: Position<'a>) -> Self {
        Self { purge_age: None, swap: false, full: Full::Never, place, cut_to: None }
    }
}

/// When a list takes no new element.
#[derive(Clone, Copy, Debug)]
pub enum Full {
    Never,
    /// At this length or more.
    At(usize),
    /// The same, unless the element only moves.
    AtUnlessSwapped(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Added {
    /// With the list's new length.
    Stored(usize),
    Full,
    /// No element has the value that [`Position::Beside`] names. With the list's length.
    NoNeighbour(usize),
}

/// Resolves an index in which -1 is the tail.
#[inline]
pub fn resolve(index: i64, len: usize) -> Option<usize> {
    usize::try_from(if index < 0 { index + len as i64 } else { index }).ok().filter(|&index| index < len)
}

/// The indices from `first` to `last` inclusive that exist. Negative ones count from the tail.
#[inline]
pub fn resolve_range(first: i64, last: i64, len: usize) -> Range<usize> {
    let len = len as i64;
    let from_head = |index: i64| if index < 0 { index + len } else { index };
    let start = from_head(first).clamp(0, len);
    start as usize..from_head(last).saturating_add(1).clamp(start, len) as usize
}

#[inline]
pub fn read<'a>(cx: &'a mut Context, key: &Key) -> Result<List<'a>, Refusal> {
    look_up(cx, key, LIST).map(List::new)
}

/// The lowest index of `value`.
pub fn position(list: List, value: &[u8]) -> Option<usize> {
    list.iter().position(|element| element.value.equals(value))
}

/// The indices of `value` among the `most_compared` elements nearest to one end, from that end on.
pub fn positions(list: List, value: &[u8], (from, most_compared): (End, usize)) -> impl Iterator<Item = usize> {
    let span = from.span(most_compared, list.len());
    let (mut forwards, mut backwards) = (list.range(span.clone()).enumerate(), list.range_backwards(span));
    let is_copy = |(_, element): &(usize, Element)| element.value.equals(value);
    let next = move || if from == End::Head { forwards.find(is_copy) } else { backwards.find(is_copy) };
    std::iter::from_fn(next).map(|(index, _)| index)
}

fn time_of(cx: &Context) -> u32 {
    cx.now().unix_secs().clamp(0, u32::MAX.into()) as u32
}

/// What is left of a list after the steps that remove elements, found without running them.
#[derive(Default)]
struct Survivors {
    /// How many outlast the purge and the swap.
    len: usize,
    /// The weight of those that outlast the cut too.
    weight: usize,
    purges: bool,
    /// The index of the element to swap, once the purge has run.
    swapped: Option<usize>,
}

impl Survivors {
    #[inline]
    fn of(list: List, value: &[u8], steps: &AddSteps, is_old: impl Fn(Element) -> bool) -> Self {
        let kept = steps.cut_to.map_or(usize::MAX, |size| size - 1);
        if steps.purge_age.is_none() && !steps.swap {
            let cut: usize = list.range(kept..usize::MAX).map(Element::weight).sum();
            return Self { len: list.len(), weight: list.weight() - cut, ..Self::default() };
        }
        let mut survivors = Self::default();
        for element in list.iter() {
            if is_old(element) {
                survivors.purges = true;
            } else if steps.swap && survivors.swapped.is_none() && element.value.equals(value) {
                survivors.swapped = Some(survivors.len);
            } else {
                survivors.weight += if survivors.len < kept { element.weight() } else { 0 };
                survivors.len += 1;
            }
        }
        survivors
    }
}

/// Adds one element by way of `steps`. A missing key is an empty list.
#[inline]
pub fn add(cx: &mut Context, key: &Key, value: &[u8], steps: &AddSteps, after: AfterWrite) -> Result<Added, Refusal> {
    cx.name_event(if let Position::End(end) = steps.place { end.push_event() } else { Event::LInsert });
    let (now, limit, weight) = (time_of(cx), ValueLimit::of(cx), List::weight_of(value.len()));
    // Age 0 takes all, even an element that the wall clock has since stepped back behind.
    let is_old =
        |element: Element| steps.purge_age.is_some_and(|age| u64::from(now.saturating_sub(element.time)) >= age);
    let plan = |item: Option<Item>| {
        let list = item.map(List::new);
        let survivors = list.map_or_else(Survivors::default, |list| Survivors::of(list, value, steps, is_old));
        let len = survivors.len;
        let is_full = match steps.full {
            Full::Never => false,
            Full::At(size) => len >= size,
            Full::AtUnlessSwapped(size) => len >= size && survivors.swapped.is_none(),
        };
        let index = match steps.place {
            _ if is_full => return Ok(WritePlan::Leave(Added::Full)),
            Position::End(end) => end.span(0, len).start,
            Position::Index(index) => resolve(index.min(len as i64), len + 1).ok_or(Refusal::NoSuchIndex)?,
            Position::Beside(side, neighbour) => match list.and_then(|list| position(list, neighbour)) {
                Some(index) => index + usize::from(side == End::Tail),
                None => return Ok(WritePlan::Leave(Added::NoNeighbour(len))),
            },
        };
        let room = room_for(list, 1, weight, survivors.weight, limit)?;
        Ok(WritePlan::Change { room, details: (survivors, index) })
    };
    grow(cx, key, LIST, plan, |mut entry, (survivors, index)| {
        let mut list = ListMut::new(&mut entry);
        if survivors.purges {
            list.remove_where(0, usize::MAX, is_old);
        }
        if let Some(swapped) = survivors.swapped {
            list.remove(swapped..swapped + 1);
        }
        // Cutting before adding lets the new element take the room of the old.
        if let Some(size) = steps.cut_to {
            list.remove(size - 1..survivors.len);
        }
        list.insert(index, value, now);
        drop(list);
        after.apply(entry, false);
        Added::Stored((survivors.len + 1).min(steps.cut_to.unwrap_or(usize::MAX)))
    })
}

/// The memory to reserve for `count` elements of `weight` in all, which join others that weigh `kept`.
#[inline]
fn room_for(list: Option<List>, count: usize, weight: usize, kept: usize, limit: ValueLimit) -> Result<usize, Refusal> {
    let before = list.map_or(0, List::weight);
    limit.check(before, kept + weight)?;
    // A short list of steady size goes on taking writes in a full cache, as a string does.
    let stays = kept + weight <= before && list.is_some_and(List::is_packed);
    Ok(if stays { 0 } else { List::room_for(list, count, weight) })
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfMissing {
    Create,
    Skip,
}

/// Adds each value in turn at one end, all or none. Gives the new length, and keeps the expiry.
#[inline]
pub fn push(cx: &mut Context, key: &Key, end: End, values: &[&[u8]], missing: IfMissing) -> Result<usize, Refusal> {
    cx.name_event(end.push_event());
    let (now, limit) = (time_of(cx), ValueLimit::of(cx));
    let weight = values.iter().map(|value| List::weight_of(value.len())).sum();
    let plan = |item: Option<Item>| {
        let list = item.map(List::new);
        if list.is_none() && missing == IfMissing::Skip {
            return Ok(WritePlan::Leave(0));
        }
        let room = room_for(list, values.len(), weight, list.map_or(0, List::weight), limit)?;
        Ok(WritePlan::Change { room, details: list.map_or(0, List::len) })
    };
    grow(cx, key, LIST, plan, |mut entry, len| {
        ListMut::new(&mut entry).push_all(end == End::Head, values, now);
        len + values.len()
    })
}

/// Replaces whatever the key holds, and its expiry. No values at all remove the key.
pub fn store(cx: &mut Context, key: &Key, values: &[&[u8]]) -> Result<(), Refusal> {
    cx.name_event(Event::SortStore);
    if values.is_empty() {
        cx.worker.remove(key);
        return Ok(());
    }
    let (now, weight) = (time_of(cx), values.iter().map(|value| List::weight_of(value.len())).sum());
    let room = room_for(None, values.len(), weight, 0, ValueLimit::of(cx))?;
    let mut entry = replace_with_empty(cx, key, Kind::List, room, |old| weight <= List::new(old).weight())?;
    ListMut::new(&mut entry).push_all(false, values, now);
    Ok(())
}

/// Gives the element at `index` another value, and the present time.
pub fn replace(cx: &mut Context, key: &Key, index: i64, value: &[u8], after: AfterWrite) -> Result<(), Refusal> {
    cx.name_event(Event::LSet);
    let (now, limit, weight) = (time_of(cx), ValueLimit::of(cx), List::weight_of(value.len()));
    let plan = |item: Option<Item>| {
        let list = List::new(item.ok_or(Refusal::Missing)?);
        let index = resolve(index, list.len()).ok_or(Refusal::NoSuchIndex)?;
        let kept = list.weight() - list.get(index).map_or(0, Element::weight);
        Ok(WritePlan::Change { room: room_for(Some(list), 1, weight, kept, limit)?, details: index })
    };
    grow(cx, key, LIST, plan, |mut entry, index| {
        ListMut::new(&mut entry).replace(index, value, now);
        after.apply(entry, false);
    })
}

/// Runs `remove` and gives the number of elements that went. If none did, nothing else changes.
#[inline]
fn shrink(
    cx: &mut Context,
    key: &Key,
    after: AfterWrite,
    remove: impl FnOnce(&mut ListMut, usize),
) -> Result<usize, Refusal> {
    let mut entry = find(cx, key, LIST)?;
    let before = List::new(entry.item()).len();
    remove(&mut ListMut::new(&mut entry), before);
    let len = List::new(entry.item()).len();
    if len < before {
        after.apply(entry, len == 0);
    }
    Ok(before - len)
}

/// Removes up to `count` elements from one end, after showing `take` the list and their indices.
/// They stay if it answers false.
#[inline]
pub fn pop(
    cx: &mut Context,
    key: &Key,
    (end, count): (End, usize),
    after: AfterWrite,
    take: impl FnOnce(List, Range<usize>) -> bool,
) -> Result<usize, Refusal> {
    cx.name_event(end.pop_event());
    shrink(cx, key, after, |list, len| {
        if take(list.view(), end.span(count, len)) {
            list.remove(end.span(count, len));
        }
    })
}

pub fn remove_at(cx: &mut Context, key: &Key, index: i64, after: AfterWrite) -> Result<usize, Refusal> {
    cx.name_event(Event::LRem);
    shrink(cx, key, after, |list, len| list.remove(resolve(index, len).map_or(0..0, |index| index..index + 1)))
}

/// Removes the `most` copies of `value` that are nearest to one end.
pub fn remove_value(
    cx: &mut Context,
    key: &Key,
    value: &[u8],
    (from, most): (End, usize),
    after: AfterWrite,
) -> Result<usize, Refusal> {
    cx.name_event(Event::LRem);
    let is_copy = |element: Element| element.value.equals(value);
    shrink(cx, key, after, |list, len| {
        let start = match from {
            End::Head => Some(0),
            End::Tail => positions(list.view(), value, (from, len)).take(most).last(),
        };
        if let Some(start) = start {
            list.remove_where(start, most, is_copy);
        }
    })
}

/// Keeps the elements from `first` to `last`, as [`resolve_range`] reads those.
#[inline]
pub fn trim(cx: &mut Context, key: &Key, first: i64, last: i64, after: AfterWrite) -> Result<usize, Refusal> {
    cx.name_event(Event::LTrim);
    shrink(cx, key, after, |list, len| match resolve_range(first, last, len) {
        kept if kept.is_empty() && len > 0 => list.clear(),
        kept => {
            list.remove(kept.end..len);
            list.remove(0..kept.start);
        }
    })
}

/// Empties the list. This counts as a change even if it was empty.
pub fn clear(cx: &mut Context, key: &Key, after: AfterWrite) -> Result<(), Refusal> {
    cx.name_event(Event::LTrim);
    let mut entry = find(cx, key, LIST)?;
    ListMut::new(&mut entry).clear();
    after.apply(entry, true);
    Ok(())
}

/// Moves an element from an end of one list to an end of another, or of the same. `show` sees its value
/// first, and may refuse. Says whether there was one: an empty source is as good as a missing one.
pub fn transfer<E: From<Refusal>>(
    cx: &mut Context,
    keys: [Key; 2],
    ends: [End; 2],
    show: impl FnOnce(Stored) -> Result<(), E>,
) -> Result<bool, E> {
    let list = match find(cx, &keys[0], LIST) {
        Err(Refusal::Missing) => return Ok(false),
        found => List::new(found?.into_item()),
    };
    let Some(element) = list.range(ends[0].span(1, list.len())).next() else { return Ok(false) };
    show(element.value)?;
    let value = SmallVec::<[u8; 128]>::from_slice(&element.value.contiguous());
    move_value(cx, keys, ends, &value)?;
    Ok(true)
}

/// `value` is that of the source's element at the end `from`.
fn move_value(cx: &mut Context, [source, target]: [Key; 2], [from, to]: [End; 2], value: &[u8]) -> Result<(), Refusal> {
    if source.bytes == target.bytes {
        // A rotation adds no weight, so no limit may refuse it.
        let now = time_of(cx);
        cx.name_event(to.push_event());
        shrink(cx, &source, AfterWrite::DROP_EMPTY, |list, len| {
            list.remove(from.span(1, len));
            list.insert(to.span(0, len - 1).start, value, now);
        })?;
        cx.add_event(from.pop_event(), &source);
    } else {
        push(cx, &target, to, &[value], IfMissing::Create)?;
        pop(cx, &source, (from, 1), AfterWrite::DROP_EMPTY, |_, _| true)?;
    }
    Ok(())
}
