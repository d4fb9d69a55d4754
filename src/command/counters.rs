//! What the commands on counters mean.

use smallvec::SmallVec;

use super::collection::{AfterWrite, ValueLimit, WritePlan, find, grow, look_up};
use super::map::Growth;
use super::members::Seen;
use super::{Context, Refusal, number};
use crate::clock::{Deadline, Now};
use crate::instance::broker::Event;
use crate::store::collection::counters::DATE_FIELD;
use crate::store::collection::{Map, MapMut, Stored};
use crate::store::{Item, Key, Kind};

const COUNTERS: &[Kind] = &[Kind::Counters];

#[derive(Clone, Copy, Debug)]
pub enum CounterField<'a> {
    Count {
        name: Stored<'a>,
        count: i64,
    },
    /// Unix seconds.
    Date(i64),
}

#[derive(Clone, Copy)]
pub struct Counters<'a>(Map<'a>);

impl<'a> Counters<'a> {
    /// The counts and the date, in the order of their first use.
    #[inline]
    pub fn members(self) -> impl Iterator<Item = CounterField<'a>> {
        self.0.iter().map(|pair| match pair.field.equals(DATE_FIELD) {
            true => CounterField::Date(date_in(pair.value)),
            false => CounterField::Count { name: pair.field, count: count_in(pair.value) },
        })
    }

    /// The number of [`Self::members`].
    pub fn member_count(self) -> usize {
        self.0.len()
    }

    /// The date, and then each of `names` that has a count, in that order and once.
    pub fn select<'n>(self, names: impl Iterator<Item = &'n [u8]>) -> SmallVec<[CounterField<'a>; 8]>
    where
        'n: 'a,
    {
        let mut seen = Seen::default();
        let counts = names.filter(|&name| name != DATE_FIELD).filter_map(|name| {
            let count = self.0.get(name)?;
            seen.insert(name).then(|| CounterField::Count { name: name.into(), count: count_in(count) })
        });
        let date = self.0.get(DATE_FIELD).map(|date| CounterField::Date(date_in(date)));
        date.into_iter().chain(counts).collect()
    }
}

#[inline]
fn count_in(value: Stored) -> i64 {
    number::signed(&value.contiguous()).expect("a count is an integer")
}

#[inline]
fn date_in(value: Stored) -> i64 {
    i64::from_le_bytes((*value.contiguous()).try_into().expect("a date is 8 bytes"))
}

#[inline]
pub(super) fn renew_date(map: &mut MapMut, now: Now) {
    map.set(DATE_FIELD, &now.unix_secs().to_le_bytes());
}

pub fn read<'a>(cx: &'a mut Context, key: &Key) -> Result<Counters<'a>, Refusal> {
    look_up(cx, key, COUNTERS).map(|item| Counters(Map::new(item)))
}

/// Adds each amount to its name's count, all or none, and sets the date and the expiry. Every name
/// passes [`is_name`](crate::store::collection::counters::is_name). `show` sees the result, even if the deadline has passed.
#[inline]
pub fn count<R>(
    cx: &mut Context,
    key: &Key,
    amounts: &[(&[u8], i64)],
    deadline: Deadline,
    show: impl FnOnce(Counters) -> R,
) -> Result<R, Refusal> {
    cx.name_event(Event::HIncrBy);
    let (now, limit) = (cx.now(), ValueLimit::of(cx));
    let plan = |item: Option<Item>| {
        let (map, mut growth) = (item.map(Map::new), Growth::default());
        if map.is_none() {
            growth.include(DATE_FIELD, None, size_of::<i64>());
        }
        // Sorting brings a name's repeats together, so that its running total is checked in one go.
        let mut order: SmallVec<[usize; 8]> = (0..amounts.len()).collect();
        order.sort_unstable_by_key(|&index| (amounts[index].0, index));
        let mut totals = SmallVec::<[(usize, i64); 8]>::new();
        for repeats in order.chunk_by(|&a, &b| amounts[a].0 == amounts[b].0) {
            let name = amounts[repeats[0]].0;
            let old = map.and_then(|map| map.get(name));
            let total =
                repeats.iter().try_fold(old.map_or(0, count_in), |total, &index| total.checked_add(amounts[index].1));
            let total = total.ok_or(Refusal::Overflow)?;
            growth.include(name, old, itoa::Buffer::new().format(total).len());
            totals.push((repeats[0], total));
        }
        totals.sort_unstable();
        Ok(WritePlan::Change { room: growth.room(map, limit)?, details: totals })
    };
    grow(cx, key, COUNTERS, plan, |mut entry, totals| {
        let mut map = MapMut::new(&mut entry);
        for &(index, total) in &totals {
            map.set(amounts[index].0, itoa::Buffer::new().format(total).as_bytes());
        }
        renew_date(&mut map, now);
        let shown = show(Counters(map.view()));
        drop(map);
        AfterWrite::expire_at(deadline).apply(entry, false);
        shown
    })
}

/// Sets the date and the expiry. `show` is as for [`count`].
pub fn renew<R>(
    cx: &mut Context,
    key: &Key,
    deadline: Deadline,
    show: impl FnOnce(Counters) -> R,
) -> Result<R, Refusal> {
    let now = cx.now();
    let mut entry = find(cx, key, COUNTERS)?;
    renew_date(&mut MapMut::new(&mut entry), now);
    let shown = show(Counters(Map::new(entry.item())));
    AfterWrite::expire_at(deadline).apply(entry, false);
    Ok(shown)
}
