//! `SORT`: a collection's elements, ordered by their own values or by those of keys that they name.

use std::ops::Range;

use memchr::{memchr, memmem};

use super::collection::look_up;
use super::context::Owner;
use super::{Context, Refusal};
use crate::score;
use crate::store::collection::{List, Map, Set, SortedSet};
use crate::store::{Halt, Key, Kind, MAX_KEY_BYTES, Scope, Worker};

const SORTABLE: &[Kind] = &[Kind::List, Kind::Set, Kind::SortedSet];

/// Turns an element into a value: `#` is the element itself, `a*b` a string, and `a*b->c` a field of a hash.
#[derive(Clone, Copy)]
pub enum Pattern<'a> {
    Element,
    /// It has no `*`.
    Nothing,
    Key {
        before: &'a [u8],
        after: &'a [u8],
        field: Option<&'a [u8]>,
    },
}

impl<'a> Pattern<'a> {
    pub fn new(word: &'a [u8]) -> Self {
        let Some(star) = memchr(b'*', word) else { return if word == b"#" { Self::Element } else { Self::Nothing } };
        let (before, rest) = (&word[..star], &word[star + 1..]);
        match memmem::find(rest, b"->").filter(|at| at + 2 < rest.len()) {
            Some(at) => Self::Key { before, after: &rest[..at], field: Some(&rest[at + 2..]) },
            None => Self::Key { before, after: rest, field: None },
        }
    }

    /// Appends the element's value, and says whether it has one. It adds that value's key to the scope.
    pub fn read(self, cx: &mut Context, element: &[u8], into: &mut Vec<u8>) -> Result<bool, Halt> {
        let Self::Key { before, after, field } = self else {
            let is_element = matches!(self, Self::Element);
            into.extend_from_slice(if is_element { element } else { &[] });
            return Ok(is_element);
        };
        if before.len() + element.len() + after.len() > MAX_KEY_BYTES {
            return Ok(false);
        }
        let name = [before, element, after].concat();
        let key = cx.key(&name);
        Worker::atomically(&mut Owner(cx), Scope::keys(&[key]), |Owner(cx)| match field {
            None => look_up(cx, &key, &[Kind::String]).map(|item| item.value().append_to(into)).is_ok(),
            Some(field) => {
                let value = look_up(cx, &key, &[Kind::Map]).ok().and_then(|item| Map::new(item).get(field));
                value.map(|value| value.append_to(into)).is_some()
            }
        })
    }
}

#[derive(Clone, Copy)]
pub struct Order<'a> {
    /// With [`Pattern::Nothing`] the elements keep the collection's order.
    pub by: Pattern<'a>,
    pub is_alphabetic: bool,
    pub is_descending: bool,
    /// A set has no order of its own, so it is sorted by name in place of keeping that.
    pub must_be_repeatable: bool,
    pub skip: usize,
    pub take: usize,
}

/// What an element is compared by.
#[derive(PartialEq, PartialOrd)]
enum Weight {
    Missing,
    Number(f64),
    Text(Vec<u8>),
}

struct Row {
    element: Range<usize>,
    weight: Weight,
}

/// Elements that are copied out of the store, since reading other keys needs that.
#[derive(Default)]
pub struct Rows {
    bytes: Vec<u8>,
    rows: Vec<Row>,
}

/// Why elements could not be sorted, besides the command's refusals.
pub struct NotANumber;

impl Rows {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.rows.iter().map(|row| &self.bytes[row.element.clone()])
    }

    fn push(&mut self, element: &[u8]) {
        let start = self.bytes.len();
        self.bytes.extend_from_slice(element);
        self.rows.push(Row { element: start..self.bytes.len(), weight: Weight::Missing });
    }
}

/// `check_budget` is told how much memory the work has come to, and may refuse it.
pub fn sorted<E: From<Refusal> + From<Halt> + From<NotANumber>>(
    cx: &mut Context,
    key: &Key,
    mut order: Order,
    check_budget: impl Fn(usize) -> Result<(), E>,
) -> Result<Rows, E> {
    let item = match look_up(cx, key, SORTABLE) {
        Err(Refusal::Missing) => return Ok(Rows::default()),
        found => found?,
    };
    let len = match item.kind() {
        Kind::List => List::new(item).len(),
        Kind::Set => Set::new(item).len(),
        _ => SortedSet::new(item).len(),
    };
    let is_set = item.kind() == Kind::Set;
    if is_set && order.must_be_repeatable && matches!(order.by, Pattern::Nothing) {
        (order.by, order.is_alphabetic) = (Pattern::Element, true);
    }
    let start = order.skip.min(len);
    let (wanted, is_sorted) = (start..start + order.take.min(len - start), !matches!(order.by, Pattern::Nothing));
    let is_reversed = order.is_descending && !is_sorted && !is_set;
    let copied = match is_sorted {
        true => 0..len,
        false if is_reversed => len - wanted.end..len - wanted.start,
        false => wanted.clone(),
    };
    // The sort takes up to as many rows again.
    let mut held = copied.len() * 2 * size_of::<Row>();
    check_budget(held)?;
    let mut rows = Rows { bytes: Vec::new(), rows: Vec::with_capacity(copied.len()) };
    let mut copy = |element: &[u8]| {
        held += element.len();
        check_budget(held).map(|()| rows.push(element))
    };
    match item.kind() {
        Kind::List => List::new(item).range(copied).try_for_each(|it| copy(&it.value.contiguous()))?,
        Kind::Set => {
            Set::new(item).iter().take(copied.end).skip(copied.start).try_for_each(|it| copy(&it.contiguous()))?
        }
        _ => SortedSet::new(item).range(copied).try_for_each(|it| copy(&it.member.contiguous()))?,
    }
    if is_reversed {
        rows.rows.reverse();
    }
    if !is_sorted {
        return Ok(rows);
    }

    let (Rows { bytes, rows: all }, mut value) = (&mut rows, Vec::new());
    let is_by_name = order.is_alphabetic && matches!(order.by, Pattern::Element);
    for row in all.iter_mut().filter(|_| !is_by_name) {
        value.clear();
        row.weight = match (order.by.read(cx, &bytes[row.element.clone()], &mut value)?, order.is_alphabetic) {
            (false, true) => Weight::Missing,
            (false, false) => Weight::Number(0.0),
            (true, false) => Weight::Number(score::parse(&value).ok_or(NotANumber)?),
            (true, true) => {
                held += value.len();
                check_budget(held)?;
                Weight::Text(value.clone())
            }
        };
    }
    all.sort_by(|a, b| {
        let by_weight = a.weight.partial_cmp(&b.weight).expect("no weight is NaN");
        // As in Redis, equal texts of other keys leave their elements as they were.
        let by_name = || bytes[a.element.clone()].cmp(&bytes[b.element.clone()]);
        let ordering = if order.is_alphabetic && !is_by_name { by_weight } else { by_weight.then_with(by_name) };
        if order.is_descending { ordering.reverse() } else { ordering }
    });
    all.truncate(wanted.end);
    all.drain(..wanted.start);
    Ok(rows)
}
