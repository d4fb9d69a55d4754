//! Redis's list commands, on the lists that ROMA's `alist_*` commands keep.

use std::ops::Range;

use smallvec::SmallVec;

use super::arguments::{multiple_pop, not_negative, pop_count, signed_count, zero_is_all};
use crate::command::Context;
use crate::command::collection::AfterWrite;
use crate::command::list::{self, AddSteps, Added, End, IfMissing, Position};
use crate::protocol::resp::call::{Args, Call, integer, is, keyword, optional};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::protocol::resp::reply::Reply;
use crate::store::Key;
use crate::store::collection::List;

const AFTER: AfterWrite = AfterWrite::DROP_EMPTY;
pub const ENDS: &[(&str, End)] = &[("left", End::Head), ("right", End::Tail)];

pub fn lpush(call: &mut Call, args: Args) -> Outcome {
    push(call, args, End::Head, IfMissing::Create)
}

pub fn rpush(call: &mut Call, args: Args) -> Outcome {
    push(call, args, End::Tail, IfMissing::Create)
}

pub fn lpushx(call: &mut Call, args: Args) -> Outcome {
    push(call, args, End::Head, IfMissing::Skip)
}

pub fn rpushx(call: &mut Call, args: Args) -> Outcome {
    push(call, args, End::Tail, IfMissing::Skip)
}

fn push(call: &mut Call, args: Args, end: End, missing: IfMissing) -> Outcome {
    let len = list::push(call.cx, &call.key(), end, &args[2..], missing)?;
    call.out.count(len);
    Ok(())
}

pub fn lpop(call: &mut Call, args: Args) -> Outcome {
    pop(call, args, End::Head)
}

pub fn rpop(call: &mut Call, args: Args) -> Outcome {
    pop(call, args, End::Tail)
}

fn pop(call: &mut Call, args: Args, end: End) -> Outcome {
    if args.len() > 3 {
        return Err(call.arity_error());
    }
    match pop_count(&args[2..])? {
        count if pop_from(call.cx, &call.key(), (end, count), &mut call.out, |_| {})? => {}
        Some(_) => call.out.null_array(),
        None => call.out.null(),
    }
    Ok(())
}

pub fn lmpop(call: &mut Call, args: Args) -> Outcome {
    let (end, count) = multiple_pop(&args[1..], ENDS)?;
    for key in call.keys {
        let name_key = |out: &mut Reply| {
            out.array(2);
            out.bulk(key.bytes);
        };
        if pop_from(call.cx, key, (end, Some(count)), &mut call.out, name_key)? {
            return Ok(());
        }
    }
    call.out.null_array();
    Ok(())
}

/// Says whether the list has elements, and if so replies with `preface` and one of them, or an array of `count`.
/// Elements that do not fit in the reply stay in the list.
#[inline]
pub fn pop_from(
    cx: &mut Context,
    key: &Key,
    (end, count): (End, Option<usize>),
    out: &mut Reply,
    preface: impl FnOnce(&mut Reply),
) -> Outcome<bool> {
    let mut sent = None;
    let send = |list: List, range: Range<usize>| {
        if list.is_empty() {
            return false;
        }
        preface(out);
        let outcome = match (count, end) {
            (None, _) => list.range(range).try_for_each(|element| out.stored(element.value)),
            (Some(_), End::Head) => out.stored_array(range.len(), list.range(range).map(|element| element.value)),
            (Some(_), End::Tail) => {
                out.stored_array(range.len(), list.range_backwards(range).map(|(_, element)| element.value))
            }
        };
        sent.insert(outcome).is_ok()
    };
    optional(list::pop(cx, key, (end, count.unwrap_or(1)), AFTER, send))?;
    Ok(sent.transpose()?.is_some())
}

pub fn llen(call: &mut Call, _: Args) -> Outcome {
    let list = optional(list::read(call.cx, &call.key()))?;
    call.out.count(list.map_or(0, List::len));
    Ok(())
}

pub fn lindex(call: &mut Call, args: Args) -> Outcome {
    // Redis reads the index only if there is a list.
    if let Some(list) = optional(list::read(call.cx, &call.key()))?
        && let Some(element) = list::resolve(integer(args[2])?, list.len()).and_then(|index| list.get(index))
    {
        return call.out.stored(element.value);
    }
    call.out.null();
    Ok(())
}

pub fn lrange(call: &mut Call, args: Args) -> Outcome {
    let (first, last) = (integer(args[2])?, integer(args[3])?);
    let Some(list) = optional(list::read(call.cx, &call.key()))? else {
        call.out.array(0);
        return Ok(());
    };
    let range = list::resolve_range(first, last, list.len());
    call.out.stored_array(range.len(), list.range(range).map(|element| element.value))
}

pub fn lset(call: &mut Call, args: Args) -> Outcome {
    let (key, index) = (call.key(), integer(args[2]));
    // Redis complains of the key before the index.
    if index.is_err() {
        list::read(call.cx, &key)?;
    }
    list::replace(call.cx, &key, index?, args[3], AFTER)?;
    call.out.ok();
    Ok(())
}

pub fn linsert(call: &mut Call, args: Args) -> Outcome {
    let side = keyword(args[2], &[("before", End::Head), ("after", End::Tail)]).ok_or(SYNTAX)?;
    match list::add(call.cx, &call.key(), args[4], &AddSteps::at(Position::Beside(side, args[3])), AFTER)? {
        Added::Stored(len) => call.out.count(len),
        Added::NoNeighbour(0) => call.out.int(0),
        Added::NoNeighbour(_) | Added::Full => call.out.int(-1),
    }
    Ok(())
}

pub fn lrem(call: &mut Call, args: Args) -> Outcome {
    let (end, most) = count_from_an_end(args[2])?;
    let removed = list::remove_value(call.cx, &call.key(), args[3], (end, zero_is_all(most)), AFTER);
    call.out.count(optional(removed)?.unwrap_or(0));
    Ok(())
}

pub fn ltrim(call: &mut Call, args: Args) -> Outcome {
    optional(list::trim(call.cx, &call.key(), integer(args[2])?, integer(args[3])?, AFTER))?;
    call.out.ok();
    Ok(())
}

pub fn lpos(call: &mut Call, args: Args) -> Outcome {
    const RANK_ZERO: &str = "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... or use \
                             negative to start from the end of the list";
    let ((mut end, mut rank), mut count, mut most_compared) = ((End::Head, 1), None, usize::MAX);
    for option in args[3..].chunks(2) {
        match *option {
            [name, value] if is(name, "rank") => {
                (end, rank) = Some(count_from_an_end(value)?).filter(|&(_, rank)| rank > 0).ok_or(RANK_ZERO)?;
            }
            [name, value] if is(name, "count") => count = Some(not_negative(value, "ERR COUNT can't be negative")?),
            [name, value] if is(name, "maxlen") => {
                most_compared = zero_is_all(not_negative(value, "ERR MAXLEN can't be negative")?);
            }
            _ => return Err(SYNTAX),
        }
    }
    let copies =
        optional(list::read(call.cx, &call.key()))?.map(|it| list::positions(it, args[2], (end, most_compared)));
    let indices: SmallVec<[usize; 8]> =
        copies.map(|copies| copies.skip(rank - 1).take(count.map_or(1, zero_is_all)).collect()).unwrap_or_default();
    if count.is_some() {
        call.out.array(indices.len());
    } else if indices.is_empty() {
        call.out.null();
    }
    for index in indices {
        call.out.check_budget(0)?;
        call.out.count(index);
    }
    Ok(())
}

pub fn lmove(call: &mut Call, args: Args) -> Outcome {
    transfer(call.cx, [call.keys[0], call.keys[1]], ends(&args[3..])?, &mut call.out)
}

/// The ends that a move takes from and adds to.
pub fn ends(words: Args) -> Outcome<[End; 2]> {
    let end = |word| keyword(word, ENDS).ok_or(SYNTAX);
    Ok([end(words[0])?, end(words[1])?])
}

pub fn rpoplpush(call: &mut Call, _: Args) -> Outcome {
    transfer(call.cx, [call.keys[0], call.keys[1]], [End::Tail, End::Head], &mut call.out)
}

pub fn transfer(cx: &mut Context, keys: [Key; 2], ends: [End; 2], out: &mut Reply) -> Outcome {
    // An element that does not fit in the reply stays where it is.
    if !list::transfer(cx, keys, ends, |value| out.stored(value))? {
        out.null();
    }
    Ok(())
}

/// Reads a count whose sign names the end to count from.
fn count_from_an_end(word: &[u8]) -> Outcome<(End, usize)> {
    signed_count(word).map(|(is_negative, count)| (if is_negative { End::Tail } else { End::Head }, count))
}
