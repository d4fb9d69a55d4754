//! Setting and reading deadlines.

use crate::clock::Deadline;
use crate::command::keys;
use crate::instance::Counter;
use crate::protocol::resp::call::{Args, Call, integer, keyword};
use crate::protocol::resp::error::{Error, Outcome, quoted};

/// How a client states a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Unit {
    Secs,
    Ms,
    UnixSecs,
    UnixMs,
}

impl Unit {
    pub fn is_unix(self) -> bool {
        matches!(self, Self::UnixSecs | Self::UnixMs)
    }

    fn ms(self) -> i64 {
        if matches!(self, Self::Secs | Self::UnixSecs) { 1000 } else { 1 }
    }

    /// The time must fit 64 bits as Unix milliseconds.
    fn deadline(self, call: &Call, time: i64) -> Outcome<Deadline> {
        let now = call.cx.now();
        let base_ms = if self.is_unix() { 0 } else { now.unix_ms() };
        let unix_ms = time.checked_mul(self.ms()).and_then(|ms| ms.checked_add(base_ms));
        unix_ms.map(|unix_ms| now.at_unix_ms(unix_ms)).ok_or_else(|| invalid_time(call))
    }

    /// For the commands that refuse a time of zero or less.
    pub fn positive_deadline(self, call: &Call, word: &[u8]) -> Outcome<Deadline> {
        match integer(word)? {
            time @ 1.. => self.deadline(call, time),
            _ => Err(invalid_time(call)),
        }
    }
}

fn invalid_time(call: &Call) -> Error {
    format!("ERR invalid expire time in '{}' command", call.command.name).into()
}

pub fn expire(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, Unit::Secs)
}

pub fn pexpire(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, Unit::Ms)
}

pub fn expireat(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, Unit::UnixSecs)
}

pub fn pexpireat(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, Unit::UnixMs)
}

fn set_deadline(call: &mut Call, args: Args, unit: Unit) -> Outcome {
    let mut given = [false; 4];
    for option in &args[3..] {
        let place = keyword(option, &[("nx", 0), ("xx", 1), ("gt", 2), ("lt", 3)]);
        given[place.ok_or_else(|| format!("ERR Unsupported option {}", quoted(option)))?] = true;
    }
    let [nx, xx, gt, lt] = given;
    if nx && (xx || gt || lt) {
        return Err("ERR NX and XX, GT or LT options at the same time are not compatible".into());
    }
    if gt && lt {
        return Err("ERR GT and LT options at the same time are not compatible".into());
    }
    let new = unit.deadline(call, integer(args[2])?)?;
    replace_deadline(call, args[1], new, |old| {
        let timed = old != Deadline::NEVER;
        !(nx && timed || xx && !timed || gt && new <= old || lt && new >= old)
    })
}

pub fn persist(call: &mut Call, args: Args) -> Outcome {
    replace_deadline(call, args[1], Deadline::NEVER, |old| old != Deadline::NEVER)
}

fn replace_deadline(call: &mut Call, key: &[u8], new: Deadline, allows: impl Fn(Deadline) -> bool) -> Outcome {
    let (key, now) = (call.cx.key(key), call.cx.now());
    let entry = call.cx.access.shard(&key).entry(&key);
    call.cx.counters.count(if entry.is_some() { Counter::TouchHits } else { Counter::TouchMisses });
    let entry = entry.filter(|entry| allows(entry.item().deadline()));
    call.out.int(entry.map(|entry| keys::expire(entry, new, now)).is_some());
    Ok(())
}

pub fn ttl(call: &mut Call, args: Args) -> Outcome {
    report(call, args, Unit::Secs)
}

pub fn pttl(call: &mut Call, args: Args) -> Outcome {
    report(call, args, Unit::Ms)
}

pub fn expiretime(call: &mut Call, args: Args) -> Outcome {
    report(call, args, Unit::UnixSecs)
}

pub fn pexpiretime(call: &mut Call, args: Args) -> Outcome {
    report(call, args, Unit::UnixMs)
}

fn report(call: &mut Call, args: Args, unit: Unit) -> Outcome {
    let (key, now) = (call.cx.key(args[1]), call.cx.now());
    let time = call.cx.access.shard(&key).entry(&key).map_or(-2, |entry| {
        let deadline = entry.item().deadline();
        let ms = if unit.is_unix() { now.unix_ms_of(deadline) } else { now.ms_until(deadline).map(|ms| ms as i64) };
        ms.map_or(-1, |ms| ms / unit.ms() + i64::from(ms % unit.ms() >= 500))
    });
    call.out.int(time);
    Ok(())
}
