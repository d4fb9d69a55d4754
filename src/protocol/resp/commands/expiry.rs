//! Setting and reading deadlines.

use crate::clock::{Deadline, Now};
use crate::command::keys::{self, DeadlineCondition};
use crate::command::number;
use crate::protocol::resp::call::{Args, Call, integer, keyword};
use crate::protocol::resp::error::{Error, Outcome, quoted};

/// How a client states a time.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TimeUnit {
    Secs,
    Ms,
    UnixSecs,
    UnixMs,
}

impl TimeUnit {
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

/// How long a client is ready to wait.
pub fn timeout_ms(word: &[u8], now: Now) -> Outcome<u64> {
    let ms = number::canonical(word).ok_or("ERR timeout is not an integer or out of range")?;
    ms.checked_add(now.unix_ms()).ok_or("ERR timeout is out of range")?;
    Ok(ms.try_into().map_err(|_| "ERR timeout is negative")?)
}

fn invalid_time(call: &Call) -> Error {
    format!("ERR invalid expire time in '{}' command", call.command.name).into()
}

pub fn expire(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, TimeUnit::Secs)
}

pub fn pexpire(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, TimeUnit::Ms)
}

pub fn expireat(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, TimeUnit::UnixSecs)
}

pub fn pexpireat(call: &mut Call, args: Args) -> Outcome {
    set_deadline(call, args, TimeUnit::UnixMs)
}

fn set_deadline(call: &mut Call, args: Args, unit: TimeUnit) -> Outcome {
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
    replace_deadline(call, new, DeadlineCondition { has_none: nx, has_one: xx, is_earlier: gt, is_later: lt })
}

pub fn persist(call: &mut Call, _: Args) -> Outcome {
    replace_deadline(call, Deadline::NEVER, DeadlineCondition { has_one: true, ..DeadlineCondition::default() })
}

fn replace_deadline(call: &mut Call, new: Deadline, when: DeadlineCondition) -> Outcome {
    let is_replaced = keys::replace_deadline(call.cx, &call.key(), new, when);
    call.out.int(is_replaced);
    Ok(())
}

pub fn ttl(call: &mut Call, _: Args) -> Outcome {
    report(call, TimeUnit::Secs)
}

pub fn pttl(call: &mut Call, _: Args) -> Outcome {
    report(call, TimeUnit::Ms)
}

pub fn expiretime(call: &mut Call, _: Args) -> Outcome {
    report(call, TimeUnit::UnixSecs)
}

pub fn pexpiretime(call: &mut Call, _: Args) -> Outcome {
    report(call, TimeUnit::UnixMs)
}

fn report(call: &mut Call, unit: TimeUnit) -> Outcome {
    let (key, now) = (call.key(), call.cx.now());
    let time = call.cx.peek(&key, |item| item.map(|item| item.deadline())).map_or(-2, |deadline| {
        let ms = if unit.is_unix() { now.unix_ms_of(deadline) } else { now.ms_until(deadline).map(|ms| ms as i64) };
        ms.map_or(-1, |ms| ms / unit.ms() + i64::from(ms % unit.ms() >= 500))
    });
    call.out.int(time);
    Ok(())
}
