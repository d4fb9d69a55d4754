//! `SORT` and `SORT_RO`.

use smallvec::SmallVec;

use crate::command::byte_strings::ByteStrings;
use crate::command::list;
use crate::command::sort::{self, NotANumber, Order, Pattern};
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::store::collection::Stored;

impl From<NotANumber> for Error {
    fn from(_: NotANumber) -> Self {
        "ERR One or more scores can't be converted into double".into()
    }
}

pub fn sort(call: &mut Call, args: Args) -> Outcome {
    run(call, args, true)
}

pub fn sort_ro(call: &mut Call, args: Args) -> Outcome {
    run(call, args, false)
}

fn run(call: &mut Call, args: Args, may_store: bool) -> Outcome {
    let (mut by, mut is_alphabetic, mut is_descending) = (Pattern::Element, false, false);
    let (mut options, mut gets, mut skip, mut take, mut stores) = (&args[2..], SmallVec::<[_; 4]>::new(), 0, -1, false);
    while let Some(name) = options.split_off_first() {
        match options {
            _ if is(name, "asc") => is_descending = false,
            _ if is(name, "desc") => is_descending = true,
            _ if is(name, "alpha") => is_alphabetic = true,
            [offset, count, rest @ ..] if is(name, "limit") => {
                (skip, take, options) = (integer(offset)?, integer(count)?, rest);
            }
            [_, rest @ ..] if may_store && is(name, "store") => (stores, options) = (true, rest),
            [pattern, rest @ ..] if is(name, "by") => {
                // One pattern without a star turns sorting off for good.
                let is_off = matches!(by, Pattern::Nothing) || !pattern.contains(&b'*');
                (by, options) = (if is_off { Pattern::Nothing } else { Pattern::new(pattern) }, rest);
            }
            [pattern, rest @ ..] if is(name, "get") => {
                gets.push(Pattern::new(pattern));
                options = rest;
            }
            _ => return Err(SYNTAX),
        }
    }
    if gets.is_empty() {
        gets.push(Pattern::Element);
    }
    let (skip, take) = (skip.try_into().unwrap_or(0), take.try_into().unwrap_or(usize::MAX));
    let must_be_repeatable = stores || call.cx.is_in_transaction();
    let order = Order { by, is_alphabetic, is_descending, must_be_repeatable, skip, take };
    let rows = sort::sorted(call.cx, &call.key(), order, |bytes| call.out.check_budget(bytes))?;

    let (count, out) = (rows.iter().len() * gets.len(), &mut call.out);
    let mut wanted = rows.iter().flat_map(|element| gets.iter().map(move |pattern| (element, pattern)));
    if !stores {
        let mut value = Vec::new();
        out.array(count);
        return wanted.try_for_each(|(element, pattern)| {
            value.clear();
            let value = match pattern {
                Pattern::Element => Some(element),
                _ => pattern.read(call.cx, element, &mut value)?.then_some(&value[..]),
            };
            out.stored_or_null(value.map(Stored::from))
        });
    }
    let mut values = ByteStrings::with_capacity(rows.iter().len());
    for (element, pattern) in wanted {
        values.push_with(|bytes| pattern.read(call.cx, element, bytes))?;
        out.check_budget(values.bytes() + values.count() * (size_of::<usize>() + size_of::<&[u8]>()))?;
    }
    list::store(call.cx, &call.keys[1], &values.iter().collect::<SmallVec<[_; 16]>>())?;
    out.count(count);
    Ok(())
}
