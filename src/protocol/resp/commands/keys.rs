//! Commands on keys of any type, and on whole databases.

use crate::command::keys::{self, Transfer};
use crate::command::{Context, Refusal};
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX};
use crate::store::{DATABASES, Item, Key, Kind, Scope};

const SAME_OBJECT: Error = Error::fixed("ERR source and destination objects are the same");

pub fn database(word: &[u8]) -> Outcome<u8> {
    match integer(word)? {
        db if (0..DATABASES as i64).contains(&db) => Ok(db as u8),
        db if i32::try_from(db).is_ok() => Err("ERR DB index is out of range".into()),
        _ => Err("ERR value is out of range, value must between -2147483648 and 2147483647".into()),
    }
}

pub fn type_name(kind: Kind) -> &'static str {
    match kind {
        Kind::String => "string",
        Kind::List => "list",
        Kind::Map | Kind::Counters => "hash",
    }
}

/// Replies with the number of keys for which `test` holds, at one instant.
#[inline(always)]
fn count_keys(call: &mut Call, args: Args, test: impl Fn(&mut Context, &Key) -> bool) -> Outcome {
    let mut count = 0;
    if let [_, key] = args {
        count += usize::from(test(call.cx, &call.cx.key(key)));
    } else {
        let keys = call.keys(args);
        call.cx.atomically(Scope::Keys(&keys), 0, |cx| {
            cx.for_each_key(&keys, |cx, key| count += usize::from(test(cx, key)))
        });
    }
    call.out.count(count);
    Ok(())
}

pub fn del(call: &mut Call, args: Args) -> Outcome {
    count_keys(call, args, keys::delete)
}

pub fn exists(call: &mut Call, args: Args) -> Outcome {
    count_keys(call, args, |cx, key| cx.access.shard(key).entry(key).is_some())
}

pub fn touch(call: &mut Call, args: Args) -> Outcome {
    count_keys(call, args, |cx, key| cx.access.shard(key).get(key).is_some())
}

/// Looks at an item without counting a use.
fn peek<T>(cx: &mut Context, key: &[u8], look: impl FnOnce(Item) -> T) -> Option<T> {
    let key = cx.key(key);
    cx.access.shard(&key).entry(&key).map(|entry| look(entry.item()))
}

pub fn kind(call: &mut Call, args: Args) -> Outcome {
    call.out.status(peek(call.cx, args[1], |item| type_name(item.kind())).unwrap_or("none"));
    Ok(())
}

fn measure(call: &mut Call, key: &[u8], figure: impl FnOnce(Item) -> usize) -> Outcome {
    match peek(call.cx, key, figure) {
        Some(figure) => call.out.count(figure),
        None => call.out.null(),
    }
    Ok(())
}

pub fn idletime(call: &mut Call, args: Args) -> Outcome {
    measure(call, args[2], |item| item.idle_secs() as usize)
}

/// The size is exact, so `SAMPLES` changes nothing.
pub fn memory_usage(call: &mut Call, args: Args) -> Outcome {
    for option in args[3..].chunks(2) {
        if !matches!(*option, [name, samples] if is(name, "samples") && integer(samples)? >= 0) {
            return Err(SYNTAX);
        }
    }
    measure(call, args[2], |item| item.memory_bytes())
}

pub fn rename(call: &mut Call, args: Args) -> Outcome {
    let how = Transfer { keep_source: false, replace: true };
    keys::transfer(call.cx, call.cx.key(args[1]), call.cx.key(args[2]), how)?;
    call.out.ok();
    Ok(())
}

pub fn renamenx(call: &mut Call, args: Args) -> Outcome {
    let how = Transfer { keep_source: false, replace: false };
    match keys::transfer(call.cx, call.cx.key(args[1]), call.cx.key(args[2]), how) {
        Ok(()) => call.out.int(1),
        Err(Refusal::Exists) => call.out.int(0),
        Err(refusal) => return Err(refusal.into()),
    }
    Ok(())
}

pub fn copy(call: &mut Call, args: Args) -> Outcome {
    let (mut to, mut replace) = (call.cx.key(args[2]), false);
    let mut options = args[3..].iter();
    while let Some(option) = options.next() {
        match option {
            _ if is(option, "replace") => replace = true,
            _ if is(option, "db") => to.db = database(options.next().ok_or(SYNTAX)?)?,
            _ => return Err(SYNTAX),
        }
    }
    transfer(call, args[1], to, Transfer { keep_source: true, replace })
}

pub fn move_to_db(call: &mut Call, args: Args) -> Outcome {
    let to = Key { db: database(args[2])?, ..call.cx.key(args[1]) };
    transfer(call, args[1], to, Transfer { keep_source: false, replace: false })
}

fn transfer(call: &mut Call, from: &[u8], to: Key, how: Transfer) -> Outcome {
    if (call.cx.db, from) == (to.db, to.bytes) {
        return Err(SAME_OBJECT);
    }
    match keys::transfer(call.cx, call.cx.key(from), to, how) {
        Ok(()) => call.out.int(1),
        Err(Refusal::Exists | Refusal::Missing) => call.out.int(0),
        Err(refusal) => return Err(refusal.into()),
    }
    Ok(())
}

pub fn randomkey(call: &mut Call, _: Args) -> Outcome {
    super::scan::permit_listing(call)?;
    match call.cx.access.random_key(call.cx.db, fastrand::u64(..)) {
        Some(key) => call.out.bulk(key),
        None => call.out.null(),
    }
    Ok(())
}

pub fn dbsize(call: &mut Call, _: Args) -> Outcome {
    let db = call.cx.db;
    call.out.count(call.cx.access.atomically(Scope::Everything, 0, |access| access.key_count(db)));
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
    keys::permit_flush(call.cx)?;
    call.cx.access.atomically(Scope::Everything, 0, |access| databases.clone().for_each(|db| access.flush(db)));
    databases.for_each(|db| call.cx.instance.insight.flushed(db));
    call.out.ok();
    Ok(())
}
