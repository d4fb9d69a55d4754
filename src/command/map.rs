//! What the map commands mean, for ROMA's maps and Redis's hashes alike.

use std::collections::HashSet;

use fastrand::Rng;

use super::collection::{AfterWrite, ValueLimit, WritePlan, find, grow, look_up};
use super::counters;
use super::members::{FILL_MIN, if_distinct, prefetching};
use super::random::Population;
use super::{Context, Refusal};
use crate::instance::broker::Event;
use crate::store::collection::counters::{DATE_FIELD, is_name};
use crate::store::collection::{Map, MapMut, PREFETCH_MEMBERS, Pair, Stored};
use crate::store::{Item, Key, Kind};

const MAP: &[Kind] = &[Kind::Map];
const MAP_OR_COUNTERS: &[Kind] = &[Kind::Map, Kind::Counters];

/// Which types a command takes for a map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Types {
    Maps,
    /// Counters too, as a map of their names to their counts in decimal.
    MapsAndCounters,
}

impl Types {
    #[inline]
    fn kinds(self) -> &'static [Kind] {
        match self {
            Self::Maps => MAP,
            Self::MapsAndCounters => MAP_OR_COUNTERS,
        }
    }
}

/// The fields of a map, or the counts of a set of counters.
#[derive(Clone, Copy)]
pub struct Fields<'a> {
    map: Map<'a>,
    has_date: bool,
}

impl<'a> Fields<'a> {
    #[inline]
    pub(super) fn new(item: Item<'a>) -> Self {
        Self { map: Map::new(item), has_date: item.kind() == Kind::Counters }
    }

    #[inline]
    pub fn len(self) -> usize {
        self.map.len() - usize::from(self.has_date)
    }

    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    #[inline]
    pub fn get(self, field: &[u8]) -> Option<Stored<'a>> {
        self.map.get(field).filter(|_| !(self.has_date && field == DATE_FIELD))
    }

    /// The value of each field in turn.
    #[inline]
    pub fn get_all(self, fields: &'a [&'a [u8]]) -> impl Iterator<Item = Option<Stored<'a>>> {
        prefetching(fields, move |batch| self.map.prefetch(batch.iter().copied())).map(move |field| self.get(field))
    }

    /// Oldest first.
    #[inline]
    pub fn iter(self) -> impl Iterator<Item = Pair<'a>> {
        self.map.iter().filter(move |pair| self.shows(pair))
    }

    /// See [`Map::scan`].
    pub fn scan(self, cursor: u32, mut visit: impl FnMut(Pair<'a>)) -> u32 {
        self.map.scan(cursor, |pair| {
            if self.shows(&pair) {
                visit(pair);
            }
        })
    }

    #[inline]
    fn shows(self, pair: &Pair) -> bool {
        !(self.has_date && pair.field.equals(DATE_FIELD))
    }
}

impl<'a> Population<'a> for Fields<'a> {
    type Member = Pair<'a>;

    fn size(self) -> usize {
        self.len()
    }

    fn all(self) -> impl Iterator<Item = Pair<'a>> {
        self.iter()
    }

    fn any(self, random: &mut Rng) -> Pair<'a> {
        std::iter::repeat_with(|| self.map.pick(random)).find(|pair| self.shows(pair)).expect("it draws for ever")
    }

    fn name(pair: Pair<'a>) -> Stored<'a> {
        pair.field
    }

    fn value_len(pair: Pair<'a>) -> usize {
        pair.value.len()
    }
}

#[inline]
pub fn read<'a>(cx: &'a mut Context, key: &Key, types: Types) -> Result<Fields<'a>, Refusal> {
    look_up(cx, key, types.kinds()).map(Fields::new)
}

/// Adds up what a write needs, field by field.
#[derive(Default)]
pub(super) struct Growth {
    /// The number of fields that are new or get longer, and their whole weight.
    count: usize,
    weight: usize,
    /// The change in the map's weight.
    net: isize,
}

impl Growth {
    #[inline]
    pub(super) fn include(&mut self, field: &[u8], old: Option<Stored>, new_length: usize) {
        let weight = Map::weight_of(field.len(), new_length);
        let change = old.map_or(weight as isize, |old| new_length as isize - old.len() as isize);
        self.net += change;
        if change > 0 {
            self.count += 1;
            self.weight += weight;
        }
    }

    /// The memory to reserve. A write that lengthens nothing needs none, so a full cache takes it.
    #[inline]
    pub(super) fn room(self, map: Option<Map>, limit: ValueLimit) -> Result<usize, Refusal> {
        let before = map.map_or(0, Map::weight);
        limit.check(before, before.saturating_add_signed(self.net))?;
        Ok(if self.count == 0 { 0 } else { Map::room_for(map, self.count, self.weight) })
    }
}

/// Sets each field to its value, all or none, and gives the number of new fields.
#[inline]
pub fn set(cx: &mut Context, key: &Key, pairs: &[[&[u8]; 2]], after: AfterWrite) -> Result<usize, Refusal> {
    cx.name_event(Event::HSet);
    let limit = ValueLimit::of(cx);
    let weight: usize = pairs.iter().map(|[field, value]| Map::weight_of(field.len(), value.len())).sum();
    let plan = |item: Option<Item>| {
        let (map, mut growth) = (item.map(Map::new), Growth::default());
        let (most, room) = (map.map_or(0, Map::weight) + weight, Map::room_for(map, pairs.len(), weight));
        if limit.allows_unseen(most, room) {
            return Ok(WritePlan::Change { room, details: () });
        }
        // Of a field that is named twice the last value counts, which matters only near the limit.
        let mut later = (most > limit.weight).then(HashSet::new);
        for batch in pairs.rchunks(PREFETCH_MEMBERS) {
            map.iter().for_each(|map| map.prefetch(batch.iter().map(|[field, _]| *field)));
            for [field, value] in batch.iter().rev() {
                if later.as_mut().is_none_or(|later| later.insert(field)) {
                    growth.include(field, map.and_then(|map| map.get(field)), value.len());
                }
            }
        }
        Ok(WritePlan::Change { room: growth.room(map, limit)?, details: () })
    };
    grow(cx, key, MAP, plan, |mut entry, ()| {
        let created = set_each(&mut MapMut::new(&mut entry), pairs);
        after.apply(entry, false);
        created
    })
}

/// Gives the number of new fields.
#[inline]
fn set_each(map: &mut MapMut, pairs: &[[&[u8]; 2]]) -> usize {
    let (is_new, mut created) = (pairs.len() >= FILL_MIN && map.view().is_empty(), 0);
    if let Some(fields) = is_new.then(|| if_distinct(pairs.iter().map(|[field, _]| *field))).flatten() {
        map.fill(fields.iter().copied().zip(pairs.iter().map(|[_, value]| *value)));
        return pairs.len();
    }
    for (at, [field, value]) in pairs.iter().enumerate() {
        let view = map.view();
        if at % PREFETCH_MEMBERS == 0 {
            view.prefetch(pairs[at..].iter().map(|[field, _]| *field));
        }
        let found = view.find(field).map(|(found, _)| found);
        // After one new field, the rest are probably new too.
        if found.is_none() && created == 0 && pairs.len() - at > 2 {
            map.expect(&pairs[at..]);
        }
        map.set_found(field, found, value);
        created += usize::from(found.is_none());
    }
    created
}

/// Sets a field to what `compute` makes of its value, unless that is `None`, and gives the result.
/// The expiry stays. With [`Types::MapsAndCounters`], the result must be a count in decimal.
#[inline]
pub fn update<V: AsRef<[u8]>, E: From<Refusal>>(
    cx: &mut Context,
    key: &Key,
    types: Types,
    field: &[u8],
    compute: impl FnOnce(Option<Stored>) -> Result<Option<V>, E>,
) -> Result<Option<V>, E> {
    let (now, limit) = (cx.now(), ValueLimit::of(cx));
    let plan = |item: Option<Item>| {
        check_names(item, &[field])?;
        let (map, mut growth) = (item.map(Map::new), Growth::default());
        let (found, old) = map.and_then(|map| map.find(field)).unzip();
        let Some(value) = compute(old)? else { return Ok(WritePlan::Leave(None)) };
        growth.include(field, old, value.as_ref().len());
        Ok(WritePlan::Change { room: growth.room(map, limit)?, details: (found, value) })
    };
    grow(cx, key, types.kinds(), plan, |mut entry, (found, value)| {
        let is_counters = entry.kind() == Kind::Counters;
        let mut map = MapMut::new(&mut entry);
        map.set_found(field, found, value.as_ref());
        if is_counters {
            counters::renew_date(&mut map, now);
        }
        Some(value)
    })
}

/// Removes the fields, and gives the number that were there. If none was, nothing changes.
pub fn remove(
    cx: &mut Context,
    key: &Key,
    types: Types,
    fields: &[&[u8]],
    after: AfterWrite,
) -> Result<usize, Refusal> {
    cx.name_event(Event::HDel);
    let now = cx.now();
    let mut entry = find(cx, key, types.kinds())?;
    check_names(Some(entry.item()), fields)?;
    let (mut map, mut removed) = (MapMut::new(&mut entry), 0);
    for batch in fields.chunks(PREFETCH_MEMBERS) {
        map.view().prefetch(batch.iter().copied());
        removed += batch.iter().filter(|field| map.remove(field)).count();
    }
    drop(map);
    if removed > 0 {
        if entry.kind() == Kind::Counters {
            counters::renew_date(&mut MapMut::new(&mut entry), now);
        }
        let is_empty = Fields::new(entry.item()).is_empty();
        after.apply(entry, is_empty);
    }
    Ok(removed)
}

/// Empties the map and keeps its expiry.
pub fn clear(cx: &mut Context, key: &Key) -> Result<(), Refusal> {
    cx.name_event(Event::HDel);
    find(cx, key, MAP).map(|mut entry| MapMut::new(&mut entry).clear())
}

/// Counters are a map only to writes that name what a count may be called.
#[inline]
fn check_names(item: Option<Item>, fields: &[&[u8]]) -> Result<(), Refusal> {
    let is_counters = item.is_some_and(|item| item.kind() == Kind::Counters);
    if is_counters && !fields.iter().all(|field| is_name(field)) { Err(Refusal::WrongType) } else { Ok(()) }
}
