//! Redis's pops and moves that wait for an element. In a transaction or script they do not wait.

use super::arguments::multiple_pop;
use super::sorted_sets::Scores;
use super::{lists, sorted_ranges};
use crate::clock::{Deadline, Now};
use crate::command::Context;
use crate::command::blocking::{Pop, Resumed, Ticket, Wanted};
use crate::command::float::Float;
use crate::command::list::End;
use crate::command::number;
use crate::instance::replication::{Access, DEMOTED};
use crate::instance::{Answer, Interruption};
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call};
use crate::protocol::resp::error::{Error, ErrorKind, Outcome};
use crate::protocol::resp::reply::Reply;
use crate::replies::Replies;
use crate::store::{Key, KeyId, Kind, Scope};

pub const UNBLOCKED: Error = Error::fixed("UNBLOCKED client unblocked via CLIENT UNBLOCK");

/// What is taken from the first key that has elements. A count makes them an array of their own.
#[derive(Clone, Copy)]
enum Take {
    Elements(End, Option<usize>),
    /// Whether from the highest score.
    Members(bool, Option<usize>),
    Move([End; 2]),
}

impl Take {
    fn run(self, cx: &mut Context, source: &Key, target: Option<&Key>, out: &mut Reply) -> Outcome {
        let name_key = |out: &mut Reply| {
            out.array(if matches!(self, Self::Members(_, None)) { 3 } else { 2 });
            out.bulk(source.bytes);
        };
        match self {
            Self::Elements(end, count) => lists::pop_from(cx, source, (end, count), out, name_key).map(drop),
            Self::Members(highest, count) => {
                let scores = if count.is_some() { Scores::Paired } else { Scores::Flat };
                sorted_ranges::pop_from(cx, source, (highest, count.unwrap_or(1)), scores, out, |len, out| {
                    name_key(out);
                    count.inspect(|_| out.array(len));
                })
                .map(drop)
            }
            Self::Move(ends) => lists::transfer(cx, [*source, *target.expect("a move has a target")], ends, out),
        }
    }

    /// On the loop that has written the source.
    fn run_for_waiter(self, resp3: bool) -> Pop {
        Box::new(move |cx, source, target, bytes| {
            let budget = cx.waiter_reply_budget();
            let run = |source| self.run(cx, source, target, &mut Reply { bytes, resp3, budget });
            source.map_err(Error::from).and_then(run).map_err(|error| match error.kind {
                ErrorKind::Command | ErrorKind::Limit => Answer::Error(error.line),
                ErrorKind::Budget | ErrorKind::Halted(_) => Answer::Retry,
            })
        })
    }
}

pub fn blpop(call: &mut Call, args: Args) -> Outcome {
    block(call, args, args.len() - 1, Take::Elements(End::Head, None))
}

pub fn brpop(call: &mut Call, args: Args) -> Outcome {
    block(call, args, args.len() - 1, Take::Elements(End::Tail, None))
}

pub fn blmpop(call: &mut Call, args: Args) -> Outcome {
    let (end, count) = multiple_pop(&args[2..], lists::ENDS)?;
    block(call, args, 1, Take::Elements(end, Some(count)))
}

pub fn blmove(call: &mut Call, args: Args) -> Outcome {
    block(call, args, 5, Take::Move(lists::ends(&args[3..])?))
}

pub fn brpoplpush(call: &mut Call, args: Args) -> Outcome {
    block(call, args, 3, Take::Move([End::Tail, End::Head]))
}

pub fn bzpopmin(call: &mut Call, args: Args) -> Outcome {
    block(call, args, args.len() - 1, Take::Members(false, None))
}

pub fn bzpopmax(call: &mut Call, args: Args) -> Outcome {
    block(call, args, args.len() - 1, Take::Members(true, None))
}

pub fn bzmpop(call: &mut Call, args: Args) -> Outcome {
    let (highest, count) = multiple_pop(&args[2..], sorted_ranges::ENDS)?;
    block(call, args, 1, Take::Members(highest, Some(count)))
}

/// Reads a timeout in seconds, of which 0 is for ever.
fn deadline(word: &[u8], now: Now) -> Outcome<Deadline> {
    let ms = match number::canonical(word) {
        Some(secs) => secs.saturating_mul(1000),
        None => Float::parse(word).ok_or("ERR timeout is not a float or out of range")?.thousandths(),
    };
    match ms {
        ..0 => Err("ERR timeout is negative".into()),
        0 => Ok(Deadline::NEVER),
        _ if ms.checked_add(now.unix_ms()).is_none() => Err("ERR timeout is out of range".into()),
        // Part of the present millisecond has passed, and a wait must not end early.
        _ => Ok(now.after_ms(ms + 1)),
    }
}

enum Step {
    Answered,
    /// The key has elements, and others came for them first.
    Behind(KeyId),
    Blocked(Ticket),
}

fn block(call: &mut Call, args: Args, timeout_at: usize, take: Take) -> Outcome {
    let (may_wait, client) = (!call.cx.is_in_scope(), call.client);
    let deadline = match may_wait.then(|| call.cx.resume_wait(client)).flatten() {
        None => deadline(args[timeout_at], call.cx.now())?,
        // It has been in no line since its last run, so nobody has told it of these.
        Some(Resumed::Answered(Answer::Retry, _)) if call.cx.access != Access::Open => return Err(DEMOTED.into()),
        Some(Resumed::Answered(Answer::Retry, _)) if client.has_hung_up() => {
            call.flow = Flow::Close;
            return Ok(());
        }
        Some(Resumed::Answered(Answer::Retry, deadline)) => deadline,
        Some(Resumed::Answered(Answer::Error(line), _)) => return Err(line.into_owned().into()),
        Some(Resumed::Unanswered(Interruption::Error)) => return Err(UNBLOCKED),
        Some(Resumed::Answered(Answer::Reply(reply), _)) => {
            call.out.bytes.extend_from_slice(&reply);
            return Ok(());
        }
        Some(Resumed::Unanswered(Interruption::Timeout)) => {
            call.out.null_array();
            return Ok(());
        }
        Some(Resumed::Waiting) => {
            call.flow = Flow::Park;
            return Ok(());
        }
    };
    let (keys, resp3, budget) = (call.keys_among(args), call.out.resp3, call.out.budget);
    let kind = if matches!(take, Take::Members(..)) { Kind::SortedSet } else { Kind::List };
    let wanted = Wanted { kind, keys: &keys, has_target: matches!(take, Take::Move(_)) };
    let attempt = |cx: &mut Context, bytes: &mut Replies| -> Outcome<Step> {
        let mut out = Reply { bytes, resp3, budget };
        match cx.first_with_elements(wanted)? {
            Some(source) if may_wait && cx.has_line(source, kind) => return Ok(Step::Behind(source.id)),
            Some(source) => take.run(cx, source, wanted.target(), &mut out)?,
            None if may_wait => {
                out.check_budget(wanted.heap_bytes())?;
                return Ok(Step::Blocked(cx.join_lines(wanted, client, deadline, take.run_for_waiter(resp3))));
            }
            None if wanted.has_target => out.null(),
            None => out.null_array(),
        }
        Ok(Step::Answered)
    };
    loop {
        let step = match &keys[..] {
            [key] => call.cx.with_key(key, call.out.bytes, attempt),
            keys => call.cx.atomically(Scope::keys(keys), call.out.bytes, attempt),
        };
        let step = step.map_err(Error::from).flatten();
        if may_wait && step.is_err() {
            call.cx.keep_deadline(deadline);
        }
        match step? {
            Step::Answered => return Ok(()),
            Step::Behind(key) => call.cx.serve_line(key),
            Step::Blocked(ticket) => {
                call.cx.keep_ticket(ticket, client);
                call.flow = Flow::Park;
                return Ok(());
            }
        }
    }
}
