//! `DUMP` and `RESTORE`, whose payloads are those of Redis and Valkey.

use super::expiry::TimeUnit;
use crate::clock::Deadline;
use crate::command::Refusal;
use crate::command::restore::{self, Details};
use crate::protocol::resp::call::{Args, Call, integer, is};
use crate::protocol::resp::error::{Error, Outcome, SYNTAX, TOO_LARGE};
use crate::rdb::payload::{self, Rejection};
use crate::rdb::{ReadError, Unfit, shown};

pub fn dump(call: &mut Call, _: Args) -> Outcome {
    let key = call.key();
    // The payload is held twice until it is in the reply.
    match restore::dump(call.cx, &key, |bytes| call.out.check_budget(2 * bytes))? {
        Some(payload) => call.out.bulk(payload),
        None => call.out.null(),
    }
    Ok(())
}

pub fn restore(call: &mut Call, args: Args) -> Outcome {
    let (mut replaces, mut unit, mut idle_secs, mut has_frequency) = (false, TimeUnit::Ms, None, false);
    let mut options = args[4..].iter();
    while let Some(option) = options.next() {
        if is(option, "replace") {
            replaces = true;
        } else if is(option, "absttl") {
            unit = TimeUnit::UnixMs;
        } else if is(option, "idletime") && !has_frequency {
            let secs = u64::try_from(integer(options.next().ok_or(SYNTAX)?)?);
            idle_secs = Some(secs.map_err(|_| "ERR Invalid IDLETIME value, must be >= 0")?);
        } else if is(option, "freq") && idle_secs.is_none() {
            // Redis too makes no use of it, unless it evicts by such a count.
            let frequency = u8::try_from(integer(options.next().ok_or(SYNTAX)?)?);
            has_frequency = frequency.map(|_| true).map_err(|_| "ERR Invalid FREQ value, must be >= 0 and <= 255")?;
        } else {
            return Err(SYNTAX);
        }
    }
    let key = call.key();
    if !replaces && call.cx.peek(&key, |item| item.is_some()) {
        return Err(Refusal::Exists.into());
    }
    let deadline = match integer(args[2])? {
        ..0 => return Err("ERR Invalid TTL value, must be >= 0".into()),
        0 => Deadline::NEVER,
        _ => unit.positive_deadline(call, args[2])?,
    };
    let value = payload::decode(args[3], call.cx.instance.store.value_limit());
    let value = value.map_err(|rejection| refusal(rejection, key.bytes))?;
    restore::restore(call.cx, &key, &value, Details { deadline, idle_secs })?;
    call.out.ok();
    Ok(())
}

/// `MIGRATE` shows its user one error for many keys, so an error about one value names its key.
fn refusal(rejection: Rejection, key: &[u8]) -> Error {
    match rejection {
        Rejection::Checksum => "ERR DUMP payload version or checksum are wrong".into(),
        Rejection::Unreadable(ReadError::Unknown(what)) => format!("ERR {} cannot be read: {what}", shown(key)).into(),
        Rejection::Unreadable(_) => "ERR Bad data format".into(),
        Rejection::Unfit(Unfit::Type(name)) => format!("ERR {} is {name}, which ostia lacks", shown(key)).into(),
        Rejection::Unfit(Unfit::TooLarge) => TOO_LARGE,
    }
}
