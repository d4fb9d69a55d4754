//! What the map commands mean, for ROMA's maps and Redis's hashes alike.

use std::collections::HashSet;

use fastrand::Rng;

use super::collection::{AfterWrite, Limit, Plan, find, grow, look_up};
use super::counters;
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
    pub(super) fn room(self, map: Option<Map>, limit: Limit) -> Result<usize, Refusal> {
        let before = map.map_or(0, Map::weight);
        limit.check(before, before.saturating_add_signed(self.net))?;
        Ok(if self.count == 0 { 0 } else { Map::room_for(map, self.count, self.weight) })
    }
}

/// Sets each field to its value, all or none, and gives the number of new fields.
#[inline]
pub fn set(cx: &mut Context, key: &Key, pairs: &[[&[u8]; 2]], after: AfterWrite) -> Result<usize, Refusal> {
    cx.name_event(Event::HSet);
    let limit = Limit::of(cx);
    let weight: usize = pairs.iter().map(|[field, value]| Map::weight_of(field.len(), value.len())).sum();
    let plan = |item: Option<Item>| {
        let (map, mut growth) = (item.map(Map::new), Growth::default());
        // Of a field that is named twice the last value counts, which matters only near the limit.
        let mut later = (map.map_or(0, Map::weight) + weight > limit.weight).then(HashSet::new);
        let (mut new, mut new_bytes) = (0, 0);
        for some in pairs.rchunks(PREFETCH_MEMBERS) {
            map.iter().filter(|_| some.len() > 2).for_each(|map| map.prefetch(some.iter().map(|[field, _]| *field)));
            for [field, value] in some.iter().rev() {
                if later.as_mut().is_none_or(|later| later.insert(field)) {
                    let old = map.and_then(|map| map.get(field));
                    growth.include(field, old, value.len());
                    if old.is_none() {
                        (new, new_bytes) = (new + 1, new_bytes + field.len() + value.len());
                    }
                }
            }
        }
        Ok(Plan::Change { room: growth.room(map, limit)?, details: (new, new_bytes) })
    };
    grow(cx, key, MAP, plan, |mut entry, (new, new_bytes)| {
        let mut map = MapMut::new(&mut entry);
        if new > 2 {
            map.expect(new, new_bytes);
        }
        let created = pairs.iter().filter(|[field, value]| map.set(field, value)).count();
        drop(map);
        after.apply(entry, false);
        created
    })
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
    let (now, limit) = (cx.now(), Limit::of(cx));
    let plan = |item: Option<Item>| {
        check_names(item, &[field])?;
        let (map, mut growth) = (item.map(Map::new), Growth::default());
        let old = map.and_then(|map| map.get(field));
        let Some(value) = compute(old)? else { return Ok(Plan::Leave(None)) };
        growth.include(field, old, value.as_ref().len());
        Ok(Plan::Change { room: growth.room(map, limit)?, details: value })
    };
    grow(cx, key, types.kinds(), plan, |mut entry, value| {
        let is_counters = entry.kind() == Kind::Counters;
        let mut map = MapMut::new(&mut entry);
        map.set(field, value.as_ref());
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
    let removed = fields.iter().filter(|field| MapMut::new(&mut entry).remove(field)).count();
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
