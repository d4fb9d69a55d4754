//! `SORT`: a collection's elements, ordered by their own values or by those of keys that they name.

use memchr::{memchr, memmem};
use smallvec::SmallVec;

use super::byte_strings::ByteStrings;
use super::collection::look_up;
use super::context::Owner;
use super::{Context, Refusal};
use crate::score;
use crate::store::collection::{List, Map, Set, SortedSet, Stored};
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
        let mut name = SmallVec::<[u8; 128]>::new();
        [before, element, after].into_iter().for_each(|part| name.extend_from_slice(part));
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

/// An element, by its number among those that were copied.
#[derive(Clone, Copy)]
struct Row {
    /// Where the keys of two rows differ, they settle the order.
    key: u64,
    number: usize,
}

/// The elements that were asked for, in order.
#[derive(Default)]
pub struct Rows {
    elements: ByteStrings,
    rows: Vec<Row>,
}

/// Why elements could not be sorted, besides the command's refusals.
pub struct NotANumber;

impl Rows {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[u8]> {
        self.rows.iter().map(|row| self.elements.get(row.number))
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
    // Each has a row, and an end among the elements and among their weights.
    let held = copied.len() * (size_of::<Row>() + 2 * size_of::<usize>());
    check_budget(held)?;
    let mut elements = ByteStrings::with_capacity(copied.len());
    let mut copy = |element: Stored| {
        check_budget(held + elements.bytes() + element.len())
            .map(|()| elements.push_with(|bytes| element.append_to(bytes)))
    };
    match item.kind() {
        Kind::List => List::new(item).range(copied).try_for_each(|it| copy(it.value))?,
        Kind::Set => Set::new(item).iter().take(copied.end).skip(copied.start).try_for_each(copy)?,
        _ => SortedSet::new(item).range(copied).try_for_each(|it| copy(it.member))?,
    }
    let mut rows: Vec<_> = (0..elements.count()).map(|number| Row { key: 0, number }).collect();
    if is_reversed {
        rows.reverse();
    }
    if !is_sorted {
        return Ok(Rows { elements, rows });
    }

    let (is_by_element, mut weights) = (matches!(order.by, Pattern::Element), ByteStrings::default());
    if order.is_alphabetic {
        for element in elements.iter().filter(|_| !is_by_element) {
            weights.push_with(|bytes| append_text_weight(order.by, cx, element, bytes))?;
            check_budget(held + elements.bytes() + weights.bytes())?;
        }
    } else {
        let mut value = Vec::new();
        for (row, element) in rows.iter_mut().zip(elements.iter()) {
            value.clear();
            let text = if is_by_element {
                Some(element)
            } else {
                order.by.read(cx, element, &mut value)?.then_some(&value[..])
            };
            row.key = score::order_key(text.map_or(Some(0.0), score::parse).ok_or(NotANumber)?);
        }
    }
    let texts = if order.is_alphabetic && !is_by_element { &weights } else { &elements };
    if order.is_alphabetic {
        set_text_keys(&mut rows, texts);
    }
    let compare = |a: &Row, b: &Row| {
        let ordering = a.key.cmp(&b.key).then_with(|| texts.get(a.number).cmp(texts.get(b.number)));
        // As in Redis, equal texts of other keys leave their elements as they were.
        if order.is_descending { ordering.reverse() } else { ordering }.then(a.number.cmp(&b.number))
    };
    if wanted.end < len {
        rows.select_nth_unstable_by(wanted.end, compare);
        rows.truncate(wanted.end);
    }
    rows.sort_unstable_by(compare);
    rows.drain(..wanted.start);
    Ok(Rows { elements, rows })
}

/// A weight that exists follows one byte, so that a missing one comes before an empty one.
fn append_text_weight(by: Pattern, cx: &mut Context, element: &[u8], bytes: &mut Vec<u8>) -> Result<(), Halt> {
    bytes.push(1);
    if !by.read(cx, element, bytes)? {
        bytes.pop();
    }
    Ok(())
}

/// Gives each row the eight bytes of its text that follow what all the texts start with.
fn set_text_keys(rows: &mut [Row], texts: &ByteStrings) {
    let shared_start = |shared: &[u8], text: &[u8]| shared.iter().zip(text).take_while(|(a, b)| a == b).count();
    let skipped = texts.iter().reduce(|shared, text| &shared[..shared_start(shared, text)]).map_or(0, <[u8]>::len);
    for (row, text) in rows.iter_mut().zip(texts.iter()) {
        row.key = text[skipped..].iter().zip((0..8).rev()).map(|(&byte, place)| u64::from(byte) << (8 * place)).sum();
    }
}
