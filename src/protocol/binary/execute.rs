//! Runs a binary request and writes its response.

use super::frame::{Fault, Request, ResponseStatus};
use super::opcode::Operation;
use crate::MEMCACHED_VERSION;
use crate::clock::Deadline;
use crate::command::memcached::{self, Count, Mode, NewCas, Put};
use crate::command::string::Delta;
use crate::command::{Context, Refusal, keyspace};
use crate::insight::ProtocolName;
use crate::instance::Client;
use crate::protocol::driver::{Flow, with_key};
use crate::protocol::stats;
use crate::replies::Replies;
use crate::store::{Item, Key};

/// The expiry with which a counter is not to be created.
const DO_NOT_CREATE: u32 = u32::MAX;

#[inline(always)]
pub(super) fn execute(
    request: &Request,
    key: Option<&Key>,
    cx: &mut Context,
    client: &Client,
    out: &mut Replies,
) -> Flow {
    if let Some(fault) = request.fault {
        return refuse(request, key, fault, cx, out);
    }
    let key = || key.expect("a request that needs a key and has none is malformed");
    match request.operation {
        Operation::Get { with_key: shows_key, with_value, touches } => {
            let shown = (if shows_key { request.key } else { &[] }, with_value);
            if touches {
                return with_key(cx, key(), out, |cx, out| {
                    let show = |item: Item, cas| hit(request, shown, item, cas, out);
                    if !memcached::get_and_touch(cx, key(), true, deadline(request, 0, cx), show) {
                        miss(request, shown.0, out);
                    }
                });
            }
            if !memcached::get(cx, key(), true, |item, cas| hit(request, shown, item, cas, out)) {
                miss(request, shown.0, out);
            }
        }
        Operation::Store(mode) => return with_key(cx, key(), out, |cx, out| store(request, key(), mode, cx, out)),
        Operation::Delete => {
            return with_key(cx, key(), out, |cx, out| {
                conclude(request, memcached::delete(cx, key(), request.if_cas()), out)
            });
        }
        Operation::Increment => {
            return with_key(cx, key(), out, |cx, out| count(request, key(), Delta::WrappingUp, cx, out));
        }
        Operation::Decrement => {
            return with_key(cx, key(), out, |cx, out| count(request, key(), Delta::SaturatingDown, cx, out));
        }
        Operation::Flush => {
            let exptime = if request.extras.is_empty() { 0 } else { request.extra_u32(0) };
            conclude(request, keyspace::flush_after(cx, exptime.into()), out);
        }
        Operation::Noop => request.succeed(out, 0, b""),
        Operation::Version => request.succeed(out, 0, MEMCACHED_VERSION.as_bytes()),
        Operation::Stat => stat(request, cx, out),
        Operation::ListMechanisms | Operation::LogIn => super::login::sasl(request, cx, client, out),
        Operation::Quit => {
            request.succeed(out, 0, b"");
            return Flow::Close;
        }
    }
    Flow::Next
}

#[cold]
fn refuse(request: &Request, key: Option<&Key>, fault: Fault, cx: &mut Context, out: &mut Replies) -> Flow {
    let (status, flow) = match fault {
        Fault::TooLarge => {
            if let (Operation::Store(mode), Some(key)) = (request.operation, key) {
                with_key(cx, key, out, |cx, _| memcached::refuse_too_large(cx, key, mode, request.if_cas()));
            }
            (ResponseStatus::TooLarge, Flow::Next)
        }
        Fault::Unknown => {
            cx.count_unsupported_opcode(request.opcode());
            (ResponseStatus::Unknown, Flow::Next)
        }
        Fault::Malformed => (ResponseStatus::Invalid, Flow::Close),
        Fault::NotAFrame => return Flow::Close,
    };
    request.fail(out, status);
    flow
}

/// Reads the expiry at this place in the extras.
#[inline(always)]
fn deadline(request: &Request, at: usize, cx: &Context) -> Deadline {
    cx.deadline_of_exptime(request.extra_u32(at).into())
}

#[inline(always)]
fn new_cas(request: &Request) -> NewCas {
    if request.quiet { NewCas::Unasked } else { NewCas::Issued }
}

#[inline(always)]
fn hit(request: &Request, (shown_key, with_value): (&[u8], bool), item: Item, cas: Option<u64>, out: &mut Replies) {
    let value = if with_value { item.value() } else { b""[..].into() };
    request.begin_response(out, ResponseStatus::Ok, cas.unwrap_or(0), [4, shown_key.len(), value.len()]);
    out.extend_from_slice(&item.flags().to_be_bytes());
    if !shown_key.is_empty() {
        out.extend_from_slice(shown_key);
    }
    out.append_value(value);
}

fn miss(request: &Request, shown_key: &[u8], out: &mut Replies) {
    if request.quiet {
        return;
    }
    if shown_key.is_empty() {
        return request.fail(out, ResponseStatus::NotFound);
    }
    request.begin_response(out, ResponseStatus::NotFound, 0, [0, shown_key.len(), 0]);
    out.extend_from_slice(shown_key);
}

#[inline(always)]
fn store(request: &Request, key: &Key, mode: Mode, cx: &mut Context, out: &mut Replies) {
    let if_cas = request.if_cas();
    let put = match mode {
        Mode::Append | Mode::Prepend => Put::new(mode, request.value, 0, Deadline::NEVER),
        // On this protocol a CAS value overrides the mode.
        _ if if_cas.is_some() => Put::new(Mode::Set, request.value, request.extra_u32(0), deadline(request, 4, cx)),
        _ => Put::new(mode, request.value, request.extra_u32(0), deadline(request, 4, cx)),
    };
    match memcached::put(cx, key, &Put { if_cas, new_cas: new_cas(request), ..put }) {
        Ok(written) => request.succeed(out, written.cas, b""),
        Err(Refusal::Declined) if mode == Mode::Replace => request.fail(out, ResponseStatus::NotFound),
        Err(refusal) => request.fail(out, status(refusal)),
    }
}

fn count(request: &Request, key: &Key, delta: fn(u64) -> Delta, cx: &mut Context, out: &mut Replies) {
    let count = Count {
        by: delta(request.extra_u64(0)),
        if_cas: request.if_cas(),
        create: (request.extra_u32(16) != DO_NOT_CREATE).then(|| (request.extra_u64(8), deadline(request, 16, cx))),
        touch: None,
        new_cas: new_cas(request),
    };
    match memcached::count(cx, key, &count) {
        Ok(counted) => request.succeed(out, counted.cas, &counted.number.to_be_bytes()),
        Err(refusal) => request.fail(out, status(refusal)),
    }
}

/// A response for each figure, then an empty one.
fn stat(request: &Request, cx: &mut Context, out: &mut Replies) {
    let outcome = stats::report(request.key, cx, &mut |name, value| {
        request.begin_response(out, ResponseStatus::Ok, 0, [0, name.len(), value.len()]);
        out.extend_from_slice(name.as_bytes());
        out.extend_from_slice(value.as_bytes());
    });
    if outcome == Err(Refusal::Missing) {
        cx.count_unsupported(ProtocolName::Binary, &[b"stat", request.key]);
    }
    conclude(request, outcome, out);
}

fn conclude(request: &Request, outcome: Result<(), Refusal>, out: &mut Replies) {
    match outcome {
        Ok(()) => request.succeed(out, 0, b""),
        Err(refusal) => request.fail(out, status(refusal)),
    }
}

fn status(refusal: Refusal) -> ResponseStatus {
    match refusal {
        Refusal::Missing => ResponseStatus::NotFound,
        Refusal::Exists | Refusal::Changed => ResponseStatus::Exists,
        Refusal::NotANumber | Refusal::WrongType => ResponseStatus::NotANumber,
        Refusal::NoRoom => ResponseStatus::NoRoom,
        Refusal::Disabled => ResponseStatus::Forbidden,
        _ => ResponseStatus::NotStored,
    }
}
