//! Redis's set commands.

use super::arguments::{count_limit, key_count, pop_count};
use super::collection_scan::ScanPage;
use super::drawing::DrawRequest;
use crate::command::algebra::{Aggregate, Formula, Operation};
use crate::command::members::prefetching;
use crate::command::set::{self, Popped};
use crate::protocol::resp::call::{Args, Call, is, optional};
use crate::protocol::resp::error::{Outcome, SYNTAX};
use crate::store::collection::{Member, Set};
use crate::store::{Key, Kind};

pub fn sadd(call: &mut Call, args: Args) -> Outcome {
    let added = set::add(call.cx, &call.key(), &args[2..])?;
    call.out.count(added);
    Ok(())
}

pub fn srem(call: &mut Call, args: Args) -> Outcome {
    let removed = optional(set::remove(call.cx, &call.key(), &args[2..]))?;
    call.out.count(removed.unwrap_or(0));
    Ok(())
}

pub fn smove(call: &mut Call, args: Args) -> Outcome {
    let moved = optional(set::transfer(call.cx, [call.keys[0], call.keys[1]], args[3]))?;
    call.out.int(moved == Some(true));
    Ok(())
}

pub fn scard(call: &mut Call, _: Args) -> Outcome {
    let set = optional(set::read(call.cx, &call.key()))?;
    call.out.count(set.map_or(0, Set::len));
    Ok(())
}

pub fn sismember(call: &mut Call, args: Args) -> Outcome {
    let set = optional(set::read(call.cx, &call.key()))?;
    call.out.int(set.is_some_and(|set| set.contains(Member::new(args[2]))));
    Ok(())
}

pub fn smismember(call: &mut Call, args: Args) -> Outcome {
    let set = optional(set::read(call.cx, &call.key()))?;
    call.out.array(args.len() - 2);
    for name in prefetching(&args[2..], |batch| set.iter().for_each(|set| set.prefetch(batch.iter().copied()))) {
        call.out.int(set.is_some_and(|set| set.contains(Member::new(name))));
    }
    Ok(())
}

pub fn smembers(call: &mut Call, _: Args) -> Outcome {
    let set = optional(set::read(call.cx, &call.key()))?;
    call.out.set(set.map_or(0, Set::len));
    set.map_or(Ok(()), |set| set.iter().try_for_each(|member| call.out.stored(member)))
}

pub fn spop(call: &mut Call, args: Args) -> Outcome {
    let (count, key, out) = (pop_count(&args[2..])?, call.key(), &mut call.out);
    let popped = set::pop(call.cx, &key, count.unwrap_or(1), |popped| match popped {
        Popped::Member(member) => out.stored(member),
        Popped::Count(len) => {
            count.inspect(|_| out.set(len));
            Ok(())
        }
    });
    optional(popped)?.unwrap_or_else(|| {
        if count.is_some() {
            out.set(0)
        } else {
            out.null()
        }
        Ok(())
    })
}

pub fn srandmember(call: &mut Call, args: Args) -> Outcome {
    if args.len() > 3 {
        return Err(SYNTAX);
    }
    DrawRequest::new(&args[2..], "")?.answer(optional(set::read(call.cx, &call.key()))?, &mut call.out, |_, _| Ok(()))
}

pub fn sscan(call: &mut Call, args: Args) -> Outcome {
    let (page, set) = (ScanPage::new(args[2])?, optional(set::read(call.cx, &call.key()))?);
    page.answer(set, (&args[3..], None), &mut call.out, |set, cursor, page| set.scan(cursor, |it| _ = page.offer(it)))
}

pub fn sunion(call: &mut Call, _: Args) -> Outcome {
    combine(call, Operation::Union)
}

pub fn sinter(call: &mut Call, _: Args) -> Outcome {
    combine(call, Operation::Intersection)
}

pub fn sdiff(call: &mut Call, _: Args) -> Outcome {
    combine(call, Operation::Difference)
}

pub fn sunionstore(call: &mut Call, _: Args) -> Outcome {
    store(call, Operation::Union)
}

pub fn sinterstore(call: &mut Call, _: Args) -> Outcome {
    store(call, Operation::Intersection)
}

pub fn sdiffstore(call: &mut Call, _: Args) -> Outcome {
    store(call, Operation::Difference)
}

pub fn sintercard(call: &mut Call, args: Args) -> Outcome {
    let options =
        args[2..].get(key_count(args[1])?..).ok_or("ERR Number of keys can't be greater than number of args")?;
    let mut most = usize::MAX;
    for option in options.chunks(2) {
        match *option {
            [name, value] if is(name, "limit") => most = count_limit(value)?,
            _ => return Err(SYNTAX),
        }
    }
    let count = formula(call, Operation::Intersection, call.keys)?.count_common(call.cx, most);
    call.out.count(count);
    Ok(())
}

fn formula<'f>(call: &mut Call, operation: Operation, keys: &'f [Key<'f>]) -> Outcome<Formula<'f>> {
    let formula = Formula { operation, kind: Kind::Set, keys, weights: &[], aggregate: Aggregate::Sum };
    formula.look_up(call.cx)?;
    Ok(formula)
}

fn combine(call: &mut Call, operation: Operation) -> Outcome {
    let formula = formula(call, operation, call.keys)?;
    let members = formula.evaluate(call.cx, |bytes| call.out.check_budget(bytes))?;
    call.out.set(members.len());
    members.iter().try_for_each(|(member, _)| call.out.stored(member[..].into()))
}

fn store(call: &mut Call, operation: Operation) -> Outcome {
    let formula = formula(call, operation, &call.keys[1..])?;
    let len = formula.store(call.cx, &call.keys[0], |bytes| call.out.check_budget(bytes))?;
    call.out.count(len);
    Ok(())
}
