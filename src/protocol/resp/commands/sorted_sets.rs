//! Redis's sorted set commands, apart from those on [ranges](super::sorted_ranges).

use smallvec::SmallVec;

use super::arguments::count_limit;
use super::collection_scan::ScanPage;
use super::drawing::DrawRequest;
use crate::command::algebra::{Aggregate, Formula, Operation};
use crate::command::members::prefetching;
use crate::command::sorted_set::{self, ScoreRule};
use crate::protocol::resp::call::{Args, Call, integer, is, keyword, optional};
use crate::protocol::resp::error::{NOT_A_FLOAT, Outcome, SYNTAX};
use crate::protocol::resp::reply::Reply;
use crate::score;
use crate::store::Kind;
use crate::store::collection::{Member, Scored, SortedSet};

/// How a list of members shows their scores.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Scores {
    Hidden,
    /// Each after its member.
    Flat,
    /// Each in an array with its member.
    Paired,
}

impl Scores {
    /// As `WITHSCORES` has it.
    #[inline]
    pub fn shown_if(is_wanted: bool, out: &Reply) -> Self {
        match (is_wanted, out.resp3) {
            (false, _) => Self::Hidden,
            (true, false) => Self::Flat,
            (true, true) => Self::Paired,
        }
    }

    #[inline]
    pub fn begin(self, len: usize, out: &mut Reply) {
        out.array(if self == Self::Flat { 2 * len } else { len });
    }

    #[inline(always)]
    pub fn write(self, Scored { member, score }: Scored, out: &mut Reply) -> Outcome {
        if self == Self::Paired {
            out.array(2);
        }
        out.stored(member)?;
        if self != Self::Hidden {
            out.score(score);
        }
        Ok(())
    }
}

#[inline]
fn score_or_null(score: Option<f64>, out: &mut Reply) {
    match score {
        Some(score) => out.score(score),
        None => out.null(),
    }
}

pub fn zadd(call: &mut Call, args: Args) -> Outcome {
    add(call, args, ScoreRule::ANY)
}

pub fn zincrby(call: &mut Call, args: Args) -> Outcome {
    add(call, args, ScoreRule { increments: true, ..ScoreRule::ANY })
}

#[inline]
fn add(call: &mut Call, args: Args, mut rule: ScoreRule) -> Outcome {
    let (mut words, mut counts_updates) = (&args[2..], false);
    while let [option @ [b'A'..=b'z', ..], rest @ ..] = words {
        match option {
            _ if is(option, "nx") => rule.may_update = false,
            _ if is(option, "xx") => rule.may_add = false,
            _ if is(option, "gt") => rule.must_rise = true,
            _ if is(option, "lt") => rule.must_fall = true,
            _ if is(option, "ch") => counts_updates = true,
            _ if is(option, "incr") => rule.increments = true,
            _ => break,
        }
        words = rest;
    }
    let (pairs @ [_, ..], []) = words.as_chunks() else { return Err(SYNTAX) };
    if !rule.may_update && !rule.may_add {
        return Err("ERR XX and NX options at the same time are not compatible".into());
    }
    if u8::from(!rule.may_update) + u8::from(rule.must_rise) + u8::from(rule.must_fall) > 1 {
        return Err("ERR GT, LT, and/or NX options at the same time are not compatible".into());
    }
    let parse = |&[text, name]: &[_; 2]| score::parse(text).map(|score| (score, name)).ok_or(NOT_A_FLOAT);
    let scoring = match pairs {
        [pair] => sorted_set::score_one(call.cx, &call.key(), parse(pair)?, rule)?,
        _ if rule.increments => return Err("ERR INCR option supports a single increment-element pair".into()),
        _ => {
            let pairs = pairs.iter().map(parse).collect::<Outcome<SmallVec<[_; 16]>>>()?;
            sorted_set::score_all(call.cx, &call.key(), &pairs, rule)?
        }
    };
    match scoring.score {
        Some(score) if score.is_nan() => return Err("ERR resulting score is not a number (NaN)".into()),
        score if rule.increments => score_or_null(score, &mut call.out),
        _ => call.out.count(scoring.added + if counts_updates { scoring.updated } else { 0 }),
    }
    Ok(())
}

pub fn zrem(call: &mut Call, args: Args) -> Outcome {
    let removed = optional(sorted_set::remove(call.cx, &call.key(), &args[2..]))?;
    call.out.count(removed.unwrap_or(0));
    Ok(())
}

pub fn zcard(call: &mut Call, _: Args) -> Outcome {
    let set = optional(sorted_set::read(call.cx, &call.key()))?;
    call.out.count(set.map_or(0, SortedSet::len));
    Ok(())
}

pub fn zscore(call: &mut Call, args: Args) -> Outcome {
    let set = optional(sorted_set::read(call.cx, &call.key()))?;
    score_or_null(set.and_then(|set| set.score_of(Member::new(args[2]))), &mut call.out);
    Ok(())
}

pub fn zmscore(call: &mut Call, args: Args) -> Outcome {
    let set = optional(sorted_set::read(call.cx, &call.key()))?;
    call.out.array(args.len() - 2);
    let mut names = prefetching(&args[2..], |batch| set.iter().for_each(|set| set.prefetch(batch.iter().copied())));
    names.try_for_each(|name| {
        score_or_null(set.and_then(|set| set.score_of(Member::new(name))), &mut call.out);
        call.out.check_budget(0)
    })
}

pub fn zrank(call: &mut Call, args: Args) -> Outcome {
    rank(call, args, |rank, _| rank)
}

pub fn zrevrank(call: &mut Call, args: Args) -> Outcome {
    rank(call, args, |rank, len| len - 1 - rank)
}

#[inline]
fn rank(call: &mut Call, args: Args, turn: impl Fn(usize, usize) -> usize) -> Outcome {
    let with_score = match args[3..] {
        [] => false,
        [option] if is(option, "withscore") => true,
        [_] => return Err(SYNTAX),
        _ => return Err(call.arity_error()),
    };
    let (set, out) = (optional(sorted_set::read(call.cx, &call.key()))?, &mut call.out);
    let ranked =
        set.and_then(|set| set.find(Member::new(args[2])).map(|it| (turn(set.rank_of(it), set.len()), it.score)));
    match ranked {
        None if with_score => out.null_array(),
        None => out.null(),
        Some((rank, score)) if with_score => {
            out.array(2);
            out.count(rank);
            out.score(score);
        }
        Some((rank, _)) => out.count(rank),
    }
    Ok(())
}

pub fn zrandmember(call: &mut Call, args: Args) -> Outcome {
    let drawing = DrawRequest::new(&args[2..], "withscores")?;
    drawing.answer(optional(sorted_set::read(call.cx, &call.key()))?, &mut call.out, |scored, out| {
        out.score(scored.score);
        Ok(())
    })
}

pub fn zscan(call: &mut Call, args: Args) -> Outcome {
    let (page, set) = (ScanPage::new(args[2])?, optional(sorted_set::read(call.cx, &call.key()))?);
    page.answer(set, (&args[3..], Some("noscores")), &mut call.out, |set, cursor, page| {
        set.scan(cursor, |scored| {
            if page.offer(scored.member) && page.with_values {
                page.push(&score::format(scored.score));
            }
        })
    })
}

/// What a command does with the sorted set that it has combined.
#[derive(Clone, Copy, PartialEq, Eq)]
enum ResultUse {
    List,
    Store,
    Count,
}

pub fn zunion(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Union, ResultUse::List)
}

pub fn zinter(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Intersection, ResultUse::List)
}

pub fn zdiff(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Difference, ResultUse::List)
}

pub fn zunionstore(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Union, ResultUse::Store)
}

pub fn zinterstore(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Intersection, ResultUse::Store)
}

pub fn zdiffstore(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Difference, ResultUse::Store)
}

pub fn zintercard(call: &mut Call, args: Args) -> Outcome {
    combine(call, args, Operation::Intersection, ResultUse::Count)
}

fn combine(call: &mut Call, args: Args, operation: Operation, purpose: ResultUse) -> Outcome {
    const AGGREGATES: &[(&str, Aggregate)] =
        &[("sum", Aggregate::Sum), ("min", Aggregate::Min), ("max", Aggregate::Max), ("count", Aggregate::Count)];
    let targets = usize::from(purpose == ResultUse::Store);
    let Ok(count @ 1..) = usize::try_from(integer(args[1 + targets])?) else {
        return Err(format!("ERR at least 1 input key is needed for '{}' command", call.command.name).into());
    };
    let mut options = args[2 + targets..].get(count..).ok_or(SYNTAX)?;
    let keys = &call.keys[targets..];
    let mut formula = Formula { operation, kind: Kind::SortedSet, keys, weights: &[], aggregate: Aggregate::Sum };
    // Redis looks at the types before the options.
    formula.look_up(call.cx)?;
    let has_scores = operation != Operation::Difference && purpose != ResultUse::Count;
    let (mut weights, mut with_scores, mut most) = (Vec::new(), false, usize::MAX);
    while let Some(name) = options.split_off_first() {
        if has_scores && is(name, "weights") {
            let words = options.split_off(..count).ok_or(SYNTAX)?.iter();
            weights =
                words.map(|word| score::parse(word)).collect::<Option<_>>().ok_or("ERR weight value is not a float")?;
        } else if has_scores && is(name, "aggregate") {
            formula.aggregate = options.split_off_first().and_then(|word| keyword(word, AGGREGATES)).ok_or(SYNTAX)?;
        } else if purpose == ResultUse::List && is(name, "withscores") {
            with_scores = true;
        } else if purpose == ResultUse::Count && is(name, "limit") {
            most = count_limit(options.split_off_first().ok_or(SYNTAX)?)?;
        } else {
            return Err(SYNTAX);
        }
    }
    formula.weights = &weights;
    let out = &mut call.out;
    match purpose {
        ResultUse::Store => {
            let len = formula.store(call.cx, &call.keys[0], |bytes| out.check_budget(bytes))?;
            out.count(len);
        }
        ResultUse::Count => out.count(formula.count_common(call.cx, most)),
        ResultUse::List => {
            let (members, scores) =
                (formula.evaluate(call.cx, |bytes| out.check_budget(bytes))?, Scores::shown_if(with_scores, out));
            scores.begin(members.len(), out);
            for (member, score) in members {
                scores.write(Scored { member: member[..].into(), score }, out)?;
            }
        }
    }
    Ok(())
}
