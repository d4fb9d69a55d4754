//! Reading strings, which needs no scope: the store has a shorter path for it.

use super::sampling::{count_read, sample_key};
use super::{Context, Refusal};
use crate::replies::Replies;
use crate::store::{Halt, Item, Key, Kind, Scope};

#[inline(always)]
pub(super) fn as_string(item: Option<Item>) -> Result<Item, Refusal> {
    match item {
        Some(item) if item.kind() == Kind::String => Ok(item),
        Some(_) => Err(Refusal::WrongType),
        None => Err(Refusal::Missing),
    }
}

/// Shows a string, and counts the hit or miss and the use. If it `needs_cas`, the item has a CAS value.
#[inline(always)]
pub fn string<R>(cx: &mut Context, key: &Key, needs_cas: bool, mut show: impl FnMut(Result<Item, Refusal>) -> R) -> R {
    cx.worker.read(
        key,
        needs_cas,
        #[inline(always)]
        |item| {
            let found = as_string(item);
            count_read(&mut cx.counts, &mut cx.sampler, key, found.ok());
            show(found)
        },
    )
}

/// As [`string`], for a command that may turn out to need a scope. Nothing is counted if `show` returns false.
#[inline(always)]
pub(super) fn string_if(
    cx: &mut Context,
    key: &Key,
    needs_cas: bool,
    mut show: impl FnMut(Option<Item>) -> bool,
) -> bool {
    cx.worker.read(
        key,
        needs_cas,
        #[inline(always)]
        |item| {
            let found = as_string(item).ok();
            let is_served = show(found);
            if is_served {
                count_read(&mut cx.counts, &mut cx.sampler, key, found);
            }
            is_served
        },
    )
}

/// Shows each key's string in turn, all as of one instant. The first of the values that `show` refuses ends that.
///
/// `may_grow` is asked once the reply is `unsized_bytes` long, with what the values still to come add up to. So a
/// reply that cannot fit is refused before the copying.
#[inline]
pub fn strings<E: From<Halt>>(
    cx: &mut Context,
    keys: &[Key],
    out: &mut Replies,
    (unsized_bytes, may_grow): (usize, impl Fn(&mut Replies, usize) -> Result<(), E>),
    mut show: impl FnMut(&mut Replies, Option<Item>) -> Result<(), E>,
) -> Result<(), E> {
    let (start, counts, now_ms) = (out.len(), cx.counts, cx.worker.recent().ms);
    let moved = |key: &Key, item: Option<Item>| key.bytes.len() + item.map_or(0, |item| item.stored_bytes());
    let is_whole = cx.worker.read_together(keys, |key, item| {
        let item = as_string(item).ok();
        count_read(&mut cx.counts, &mut cx.sampler, key, item);
        sample_key(&mut cx.sampler, key, || moved(key, item), now_ms);
        out.len() - start < unsized_bytes && show(out, item).is_ok()
    });
    if is_whole {
        return Ok(());
    }
    out.truncate(start);
    cx.counts = counts;
    cx.atomically(Scope::keys(keys), out, |cx, out| {
        let (mut outcome, mut left) = (Ok(()), keys);
        cx.for_each_key(keys, |cx, key| {
            if outcome.is_ok() && out.len() - start >= unsized_bytes && !left.is_empty() {
                let len = |key| {
                    as_string(cx.worker.item(key)).map_or(0, |item| out.cost_of(item.value(), 0..item.value().len()))
                };
                outcome = may_grow(out, std::mem::take(&mut left).iter().map(len).sum());
            }
            left.split_off_first();
            let bytes = string(cx, key, false, |item| {
                outcome = std::mem::replace(&mut outcome, Ok(())).and_then(|()| show(out, item.ok()));
                moved(key, item.ok())
            });
            cx.sample_key(key, || bytes);
        });
        outcome
    })?
}
