//! Redis's hash commands, on ROMA's maps. Counters read as a hash too, and take `HINCRBY` and `HDEL`.

use super::collection_scan::ScanPage;
use super::drawing::DrawRequest;
use super::strings::float_sum;
use crate::command::collection::AfterWrite;
use crate::command::float::Float;
use crate::command::map::{self, Fields, Types};
use crate::command::members::Seen;
use crate::command::{Context, Refusal, number};
use crate::instance::broker::Event;
use crate::protocol::resp::call::{Args, Call, integer, is, optional};
use crate::protocol::resp::error::{Error, NOT_A_FLOAT, Outcome};
use crate::store::Key;
use crate::store::collection::{Pair, Stored};

const AFTER: AfterWrite = AfterWrite::DROP_EMPTY;

#[inline]
fn read<'c>(cx: &'c mut Context, keys: &[Key]) -> Outcome<Option<Fields<'c>>> {
    optional(map::read(cx, &keys[0], Types::MapsAndCounters))
}

#[inline]
fn read_field<'c>(cx: &'c mut Context, keys: &[Key], args: Args) -> Outcome<Option<Stored<'c>>> {
    Ok(read(cx, keys)?.and_then(|fields| fields.get(args[2])))
}

pub fn hset(call: &mut Call, args: Args) -> Outcome {
    let created = set_pairs(call, args)?;
    call.out.count(created);
    Ok(())
}

pub fn hmset(call: &mut Call, args: Args) -> Outcome {
    set_pairs(call, args)?;
    call.out.ok();
    Ok(())
}

fn set_pairs(call: &mut Call, args: Args) -> Outcome<usize> {
    let (pairs, []) = args[2..].as_chunks() else { return Err(call.arity_error()) };
    Ok(map::set(call.cx, &call.key(), pairs, AFTER)?)
}

pub fn hsetnx(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::HSet);
    let if_absent = |old: Option<Stored>| Ok::<_, Refusal>(old.is_none().then_some(args[3]));
    let stored = map::update(call.cx, &call.key(), Types::Maps, args[2], if_absent)?;
    call.out.int(stored.is_some());
    Ok(())
}

pub fn hincrby(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::HIncrBy);
    let (by, mut digits, mut sum) = (integer(args[3])?, itoa::Buffer::new(), 0);
    let digits = &mut digits;
    map::update(call.cx, &call.key(), Types::MapsAndCounters, args[2], |old| {
        let old = old.map_or(Some(0), |old| number::canonical(&old.contiguous()));
        sum = old.ok_or("ERR hash value is not an integer")?.checked_add(by).ok_or(Refusal::Overflow)?;
        Ok::<_, Error>(Some(itoa::Buffer::format(digits, sum)))
    })?;
    call.out.int(sum);
    Ok(())
}

pub fn hincrbyfloat(call: &mut Call, args: Args) -> Outcome {
    call.cx.name_event(Event::HIncrByFloat);
    let by = Float::parse(args[3]).ok_or(NOT_A_FLOAT)?;
    if !by.is_finite() {
        return Err("ERR value is NaN or Infinity".into());
    }
    let sum = map::update(call.cx, &call.key(), Types::Maps, args[2], |old| {
        let old = old.map_or(Some(Float::ZERO), |old| Float::parse(&old.contiguous()));
        float_sum(old.ok_or("ERR hash value is not a float")?, by, &call.out).map(Some)
    })?;
    call.out.bulk(sum.unwrap_or_default());
    Ok(())
}

pub fn hdel(call: &mut Call, args: Args) -> Outcome {
    let removed = map::remove(call.cx, &call.key(), Types::MapsAndCounters, &args[2..], AFTER);
    call.out.count(optional(removed)?.unwrap_or(0));
    Ok(())
}

pub fn hgetdel(call: &mut Call, args: Args) -> Outcome {
    // Redis looks at the type before the arguments.
    let (fields, names) = (read(call.cx, call.keys)?, &args[4..]);
    if !is(args[2], "fields") {
        return Err("ERR Mandatory argument FIELDS is missing or not at the right position".into());
    }
    match number::canonical(args[3]) {
        Some(count) if count == names.len() as i64 => {}
        Some(1..) => return Err("ERR The `numfields` parameter must match the number of arguments".into()),
        _ => return Err("ERR Number of fields must be a positive integer".into()),
    }
    call.out.array(names.len());
    // A field that is named again has gone by then.
    let mut taken = Seen::default();
    for name in names {
        let value = fields.and_then(|fields| fields.get(name));
        call.out.stored_or_null(value.filter(|_| taken.insert(*name)))?;
    }
    optional(map::remove(call.cx, &call.key(), Types::MapsAndCounters, names, AFTER)).map(drop)
}

pub fn hget(call: &mut Call, args: Args) -> Outcome {
    call.out.stored_or_null(read_field(call.cx, call.keys, args)?)
}

pub fn hmget(call: &mut Call, args: Args) -> Outcome {
    let fields = read(call.cx, call.keys)?;
    call.out.array(args.len() - 2);
    match fields {
        Some(fields) => fields.get_all(&args[2..]).try_for_each(|value| call.out.stored_or_null(value)),
        None => args[2..].iter().try_for_each(|_| call.out.stored_or_null(None)),
    }
}

pub fn hexists(call: &mut Call, args: Args) -> Outcome {
    call.out.int(read_field(call.cx, call.keys, args)?.is_some());
    Ok(())
}

pub fn hstrlen(call: &mut Call, args: Args) -> Outcome {
    call.out.count(read_field(call.cx, call.keys, args)?.map_or(0, Stored::len));
    Ok(())
}

pub fn hlen(call: &mut Call, _: Args) -> Outcome {
    call.out.count(read(call.cx, call.keys)?.map_or(0, Fields::len));
    Ok(())
}

pub fn hgetall(call: &mut Call, _: Args) -> Outcome {
    let fields = read(call.cx, call.keys)?;
    call.out.map(fields.map_or(0, Fields::len));
    fields.into_iter().flat_map(Fields::iter).try_for_each(|pair| {
        call.out.stored(pair.field)?;
        call.out.stored(pair.value)
    })
}

pub fn hkeys(call: &mut Call, _: Args) -> Outcome {
    list_halves(call, |pair| pair.field)
}

pub fn hvals(call: &mut Call, _: Args) -> Outcome {
    list_halves(call, |pair| pair.value)
}

fn list_halves(call: &mut Call, half: impl Fn(Pair) -> Stored) -> Outcome {
    let fields = read(call.cx, call.keys)?;
    call.out.stored_array(fields.map_or(0, Fields::len), fields.into_iter().flat_map(Fields::iter).map(half))
}

pub fn hrandfield(call: &mut Call, args: Args) -> Outcome {
    let drawing = DrawRequest::new(&args[2..], "withvalues")?;
    drawing.answer(read(call.cx, call.keys)?, &mut call.out, |pair, out| out.stored(pair.value))
}

pub fn hscan(call: &mut Call, args: Args) -> Outcome {
    ScanPage::new(args[2])?.answer(
        read(call.cx, call.keys)?,
        (&args[3..], Some("novalues")),
        &mut call.out,
        |fields, cursor, page| {
            fields.scan(cursor, |pair| {
                if page.offer(pair.field) && page.with_values {
                    page.push(&pair.value.contiguous());
                }
            })
        },
    )
}
