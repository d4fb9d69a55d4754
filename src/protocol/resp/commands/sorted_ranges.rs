//! Redis's commands on a run of a sorted set's members: by rank, by score, by name, or at an end.

use super::arguments::{multiple_pop, pop_count};
use super::sorted_sets::Scores;
use crate::command::Context;
use crate::command::sorted_set::{self, Bounds, Selection};
use crate::instance::broker::Event;
use crate::protocol::resp::call::{Args, Call, integer, is, optional};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::protocol::resp::reply::Reply;
use crate::score;
use crate::store::Key;
use crate::store::collection::Boundary;

/// Whether each is the end with the highest scores.
pub const ENDS: &[(&str, bool)] = &[("min", false), ("max", true)];

#[derive(Clone, Copy, PartialEq, Eq)]
enum By {
    Rank,
    Score,
    Name,
}

impl By {
    #[inline]
    fn bounds<'a>(self, low: &'a [u8], high: &'a [u8]) -> Outcome<Bounds<'a>> {
        let (boundaries, complaint) = match self {
            Self::Rank => return Ok(Bounds::Ranks(integer(low)?, integer(high)?)),
            Self::Score => {
                (boundary_at_score(low, false).zip(boundary_at_score(high, true)), "ERR min or max is not a float")
            }
            Self::Name => (
                boundary_at_name(low, false).zip(boundary_at_name(high, true)),
                "ERR min or max not valid string range item",
            ),
        };
        Ok(boundaries.map(|(low, high)| Bounds::Between(low, high)).ok_or(complaint)?)
    }
}

fn boundary_at_score(word: &[u8], is_high: bool) -> Option<Boundary<'_>> {
    let (text, is_open) = word.strip_prefix(b"(").map_or((word, false), |text| (text, true));
    Some(Boundary { score: Some(score::parse_bound(text)?), member: None, is_after: is_high != is_open })
}

fn boundary_at_name(word: &[u8], is_high: bool) -> Option<Boundary<'_>> {
    match word {
        [b'-'] | [b'-', 0, ..] => Some(Boundary::START),
        [b'+'] | [b'+', 0, ..] => Some(Boundary::END),
        [mark @ (b'(' | b'['), name @ ..] => {
            Some(Boundary { score: None, member: Some(name), is_after: is_high != (*mark == b'(') })
        }
        _ => None,
    }
}

/// Reads the two bounds and the options after them, and also says whether scores are wanted.
/// `form` is what an older command has in its name, and takes no option for.
#[inline]
fn selection<'a>(words: Args<'a>, form: Option<(By, bool)>, may_show_scores: bool) -> Outcome<(Selection<'a>, bool)> {
    let (mut by, mut is_reversed) = form.unzip();
    let (mut options, mut with_scores, mut skip, mut take) = (&words[2..], false, 0, -1);
    while let Some(name) = options.split_off_first() {
        match options {
            _ if may_show_scores && is(name, "withscores") => with_scores = true,
            [offset, count, rest @ ..] if is(name, "limit") => {
                (skip, take, options) = (integer(offset)?, integer(count)?, rest)
            }
            _ if is_reversed.is_none() && is(name, "rev") => is_reversed = Some(true),
            _ if by.is_none() && is(name, "byscore") => by = Some(By::Score),
            _ if by.is_none() && is(name, "bylex") => by = Some(By::Name),
            _ => return Err(SYNTAX),
        }
    }
    let (by, is_reversed) = (by.unwrap_or(By::Rank), is_reversed == Some(true));
    let bounds = match by {
        By::Rank if take != -1 => {
            return Err("ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX".into());
        }
        By::Name if with_scores => {
            return Err("ERR syntax error, WITHSCORES not supported in combination with BYLEX".into());
        }
        By::Score | By::Name if is_reversed => by.bounds(words[1], words[0])?,
        _ => by.bounds(words[0], words[1])?,
    };
    // A negative offset skips everything, and a negative count takes everything.
    let [skip, take] = [if by == By::Rank { 0 } else { skip }, take].map(|it| it.try_into().unwrap_or(usize::MAX));
    Ok((Selection { bounds, is_reversed, skip, take }, with_scores))
}

pub fn zrange(call: &mut Call, args: Args) -> Outcome {
    list(call, args, None)
}

pub fn zrevrange(call: &mut Call, args: Args) -> Outcome {
    list(call, args, Some((By::Rank, true)))
}

pub fn zrangebyscore(call: &mut Call, args: Args) -> Outcome {
    list(call, args, Some((By::Score, false)))
}

pub fn zrevrangebyscore(call: &mut Call, args: Args) -> Outcome {
    list(call, args, Some((By::Score, true)))
}

pub fn zrangebylex(call: &mut Call, args: Args) -> Outcome {
    list(call, args, Some((By::Name, false)))
}

pub fn zrevrangebylex(call: &mut Call, args: Args) -> Outcome {
    list(call, args, Some((By::Name, true)))
}

fn list(call: &mut Call, args: Args, form: Option<(By, bool)>) -> Outcome {
    let (selection, with_scores) = selection(&args[2..], form, true)?;
    let (set, out) = (optional(sorted_set::read(call.cx, &call.key()))?, &mut call.out);
    let (scores, ranks) = (Scores::shown_if(with_scores, out), set.map_or(0..0, |set| selection.ranks(set)));
    scores.begin(ranks.len(), out);
    set.map_or(Ok(()), |set| selection.visit(set, ranks, |scored| scores.write(scored, out)))
}

pub fn zrangestore(call: &mut Call, args: Args) -> Outcome {
    let len = sorted_set::store_range(call.cx, [call.keys[0], call.keys[1]], &selection(&args[3..], None, false)?.0)?;
    call.out.count(len);
    Ok(())
}

pub fn zcount(call: &mut Call, args: Args) -> Outcome {
    count(call, args, By::Score)
}

pub fn zlexcount(call: &mut Call, args: Args) -> Outcome {
    count(call, args, By::Name)
}

fn count(call: &mut Call, args: Args, by: By) -> Outcome {
    let selection = Selection::of(by.bounds(args[2], args[3])?);
    let set = optional(sorted_set::read(call.cx, &call.key()))?;
    call.out.count(set.map_or(0, |set| selection.ranks(set).len()));
    Ok(())
}

pub fn zremrangebyrank(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::ZRemRangeByRank);
    remove(call, args, By::Rank)
}

pub fn zremrangebyscore(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::ZRemRangeByScore);
    remove(call, args, By::Score)
}

pub fn zremrangebylex(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::ZRemRangeByLex);
    remove(call, args, By::Name)
}

fn remove(call: &mut Call, args: Args, by: By) -> Outcome {
    let selection = Selection::of(by.bounds(args[2], args[3])?);
    let removed = sorted_set::remove_range(call.cx, &call.key(), &selection, |_, _| Ok::<_, Error>(()));
    call.out.count(optional(removed)?.unwrap_or(Ok(0))?);
    Ok(())
}

pub fn zpopmin(call: &mut Call, args: Args) -> Outcome {
    pop(call, args, false)
}

pub fn zpopmax(call: &mut Call, args: Args) -> Outcome {
    pop(call, args, true)
}

fn pop(call: &mut Call, args: Args, highest: bool) -> Outcome {
    let count = pop_count(&args[2..])?;
    let scores = if count.is_some() { Scores::shown_if(true, &call.out) } else { Scores::Flat };
    let begin = |len, out: &mut Reply| scores.begin(len, out);
    if !pop_from(call.cx, &call.key(), (highest, count.unwrap_or(1)), scores, &mut call.out, begin)? {
        call.out.array(0);
    }
    Ok(())
}

pub fn zmpop(call: &mut Call, args: Args) -> Outcome {
    let wanted = multiple_pop(&args[1..], ENDS)?;
    for key in call.keys {
        let name_key = |len, out: &mut Reply| {
            out.array(2);
            out.bulk(key.bytes);
            out.array(len);
        };
        if pop_from(call.cx, key, wanted, Scores::Paired, &mut call.out, name_key)? {
            return Ok(());
        }
    }
    call.out.null_array();
    Ok(())
}

/// Says whether the key exists, and if so replies with the members, after a `preface` that is told their number.
/// They stay if they do not fit.
#[inline]
pub fn pop_from(
    cx: &mut Context,
    key: &Key,
    (highest, count): (bool, usize),
    scores: Scores,
    out: &mut Reply,
    preface: impl FnOnce(usize, &mut Reply),
) -> Outcome<bool> {
    cx.name_event(if highest { Event::ZPopMax } else { Event::ZPopMin });
    let selection = Selection { is_reversed: highest, take: count, ..Selection::of(Bounds::Ranks(0, -1)) };
    let popped = sorted_set::remove_range(cx, key, &selection, |set, ranks| {
        preface(ranks.len(), out);
        selection.visit(set, ranks, |scored| scores.write(scored, out))
    });
    Ok(optional(popped)?.transpose()?.is_some())
}
