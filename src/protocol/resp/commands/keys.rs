//! Commands on keys of any type, and on whole databases.

use crate::command::keys::{self, Transfer};
use crate::command::{Refusal, keyspace};
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::protocol::resp::slots;
use crate::store::{DATABASES, Item, Key, Kind};

const SAME_OBJECT: Error = Error::fixed("ERR source and destination objects are the same");

pub fn database(word: &[u8]) -> Outcome<u8> {
    match integer(word)? {
        db if (0..DATABASES as i64).contains(&db) => Ok(db as u8),
        db if i32::try_from(db).is_ok() => Err("ERR DB index is out of range".into()),
        _ => Err("ERR value is out of range, value must between -2147483648 and 2147483647".into()),
    }
}

/// `-X` would be no protection if it held for memcached's protocols alone.
pub fn permit_listing(call: &Call) -> Outcome {
    if call.cx.instance.config.allow_dumps { Ok(()) } else { Err(Refusal::Disabled.into()) }
}

pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::String => "string",
        Kind::List => "list",
        Kind::Map | Kind::Counters => "hash",
        Kind::Set => "set",
        Kind::SortedSet => "zset",
    }
}

pub fn del(call: &mut Call, _: Args) -> Outcome {
    call.out.count(keys::delete_all(call.cx, call.keys));
    Ok(())
}

pub fn exists(call: &mut Call, _: Args) -> Outcome {
    call.out.count(keys::count_existing(call.cx, call.keys));
    Ok(())
}

pub fn touch(call: &mut Call, _: Args) -> Outcome {
    call.out.count(keys::use_all(call.cx, call.keys));
    Ok(())
}

pub fn kind(call: &mut Call, _: Args) -> Outcome {
    let name = call.cx.peek(&call.key(), |item| item.map_or("none", |item| type_name(item.kind())));
    call.out.status(name);
    Ok(())
}

fn measure(call: &mut Call, figure: impl Fn(Item) -> usize) -> Outcome {
    match call.cx.peek(&call.key(), |item| item.map(&figure)) {
        Some(figure) => call.out.count(figure),
        None => call.out.null(),
    }
    Ok(())
}

pub fn idletime(call: &mut Call, _: Args) -> Outcome {
    let now = call.cx.now();
    measure(call, |item| item.idle_secs(now) as usize)
}

/// Grows with the logarithm of a key's use, as Redis's does. An item counts only three uses, so the sample of
/// requests tells hot keys apart.
pub fn freq(call: &mut Call, _: Args) -> Outcome {
    const STEPS_PER_DOUBLING: f64 = 8.0;
    let now = call.cx.now();
    let per_second = call.cx.instance.insight.requests_per_second(call.key().id, now.ms);
    let heat = (STEPS_PER_DOUBLING * (1.0 + per_second).log2()) as u8;
    measure(call, |item| item.popularity(now).hits.saturating_add(heat).into())
}

/// The size is exact, so `SAMPLES` changes nothing.
pub fn memory_usage(call: &mut Call, args: Args) -> Outcome {
    for option in args[3..].chunks(2) {
        if !matches!(*option, [name, samples] if is(name, "samples") && integer(samples)? >= 0) {
            return Err(SYNTAX);
        }
    }
    measure(call, |item| item.memory_bytes())
}

pub fn rename(call: &mut Call, _: Args) -> Outcome {
    let how = Transfer { keep_source: false, replace: true };
    keys::transfer(call.cx, call.key(), call.keys[1], how)??;
    call.out.ok();
    Ok(())
}

pub fn renamenx(call: &mut Call, _: Args) -> Outcome {
    let how = Transfer { keep_source: false, replace: false };
    match keys::transfer(call.cx, call.key(), call.keys[1], how)? {
        Ok(()) => call.out.int(1),
        Err(Refusal::Exists) => call.out.int(0),
        Err(refusal) => return Err(refusal.into()),
    }
    Ok(())
}

pub fn copy(call: &mut Call, args: Args) -> Outcome {
    let (mut to, mut replace) = (call.keys[1], false);
    let mut options = args[3..].iter();
    while let Some(option) = options.next() {
        match option {
            _ if is(option, "replace") => replace = true,
            _ if is(option, "db") => to = to.in_db(database(options.next().ok_or(SYNTAX)?)?),
            _ => return Err(SYNTAX),
        }
    }
    slots::permit_database(call.cx, to.db(), "Copying to another database")?;
    transfer(call, to, Transfer { keep_source: true, replace })
}

pub fn move_to_db(call: &mut Call, args: Args) -> Outcome {
    let to = call.key().in_db(database(args[2])?);
    transfer(call, to, Transfer { keep_source: false, replace: false })
}

fn transfer(call: &mut Call, to: Key, how: Transfer) -> Outcome {
    let from = call.key();
    if (from.db(), from.bytes) == (to.db(), to.bytes) {
        return Err(SAME_OBJECT);
    }
    match keys::transfer(call.cx, from, to, how)? {
        Ok(()) => call.out.int(1),
        Err(Refusal::Exists | Refusal::Missing) => call.out.int(0),
        Err(refusal) => return Err(refusal.into()),
    }
    Ok(())
}

pub fn randomkey(call: &mut Call, _: Args) -> Outcome {
    permit_listing(call)?;
    match keyspace::random_key(call.cx)? {
        Some(key) => call.out.bulk(key),
        None => call.out.null(),
    }
    Ok(())
}

pub fn dbsize(call: &mut Call, _: Args) -> Outcome {
    call.out.count(keyspace::key_count(call.cx)?);
    Ok(())
}

pub fn flushdb(call: &mut Call, args: Args) -> Outcome {
    flush(call, args, call.cx.db..call.cx.db + 1)
}

pub fn flushall(call: &mut Call, args: Args) -> Outcome {
    flush(call, args, 0..DATABASES as u8)
}

/// Whether the words are none, `SYNC` or `ASYNC`. All three take effect at once and free memory in steps.
pub fn is_flush_mode(words: Args) -> bool {
    words.len() <= 1 && words.iter().all(|mode| is(mode, "sync") || is(mode, "async"))
}

fn flush(call: &mut Call, args: Args, databases: std::ops::Range<u8>) -> Outcome {
    if !is_flush_mode(&args[1..]) {
        return Err(SYNTAX);
    }
    keyspace::permit_flush(call.cx)?;
    keyspace::flush(call.cx, databases)?;
    call.out.ok();
    Ok(())
}
