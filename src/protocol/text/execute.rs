//! Runs a text request and writes its reply.

use arrayvec::ArrayVec;

use super::parse::{Request, Retrieval};
use super::{Text, admin, key_fits};
use crate::MEMCACHED_VERSION;
use crate::command::memcached::{self, Mode, Put};
use crate::command::{Context, Refusal, keyspace, number, prefix};
use crate::instance::Client;
use crate::protocol::driver::{Flow, OUTPUT_HIGH_WATER, with_key};
use crate::protocol::lines::{Words, reply};
use crate::protocol::roma::hash_name;
use crate::protocol::stats::log_level;
use crate::replies::Replies;
use crate::store::{Item, Key, PREFETCH_KEYS};
use crate::sys::append::Append;

/// The most keys of one get that are answered before other connections have a turn.
const KEYS_PER_TURN: usize = 64 * PREFETCH_KEYS;

#[inline(always)]
pub(super) fn execute(
    request: &Request,
    key: Option<&Key>,
    connection: &Text,
    cx: &mut Context,
    client: &Client,
    out: &mut Replies,
) -> Flow {
    match (request, key) {
        (&Request::Get { key: sent, fetch }, Some(key)) => {
            get(cx, key, sent, fetch, out);
            out.append_all([reply::END]);
            Flow::Next
        }
        (&Request::Store { key: sent, value, mode, if_cas, flags, exptime, noreply }, Some(key)) => {
            let mut refused = None;
            let flow = with_key(
                cx,
                key,
                out,
                #[inline(always)]
                |cx, out| {
                    let mut put = Put { if_cas, ..Put::new(mode, value, flags, cx.deadline_of_exptime(exptime)) };
                    // ROMA's Java client sends a digest as flags, and relies on the exptime of `append` and `prepend`.
                    if (flags != 0 || mode != Mode::Set) && hash_name::is_present(sent, cx) {
                        (put.flags, put.sets_deadline, put.is_large) = (0, true, true);
                    }
                    refused = memcached::put(cx, key, &put).err();
                    if refused.is_none() && !noreply {
                        out.append_all([reply::STORED]);
                    }
                },
            );
            if let (Some(refusal), Flow::Next) = (refused, flow) {
                reply::finish(refusal_to_store(refusal, sent, cx), noreply, cx, out);
            }
            flow
        }
        (Request::Meta(request), Some(key)) => request.execute(key, cx, out),
        (Request::Roma(request), key) => request.execute(key, cx, client, out),
        (request, Some(key)) => {
            let mut ending = Default::default();
            let flow = with_key(cx, key, out, |cx, out| ending = execute_keyed(request, key, cx, out));
            if let ((line, noreply), Flow::Next) = (ending, flow) {
                reply::finish(line, noreply, cx, out);
            }
            flow
        }
        (request, None) => execute_other(request, connection, cx, out),
    }
}

/// Returns the end of the reply, and whether to withhold it.
fn execute_keyed(request: &Request, key: &Key, cx: &mut Context, out: &mut Vec<u8>) -> (&'static [u8], bool) {
    match *request {
        // ROMA's Java client repeats a request for ever if the reply is an error, so it is given none here.
        Request::TooLarge { key: sent, mode, if_cas, noreply } => {
            memcached::refuse_too_large(cx, key, mode, if_cas);
            (if hash_name::is_present(sent, cx) { reply::NOT_STORED } else { reply::TOO_LARGE }, noreply)
        }
        Request::Adjust { key: sent, is_negative: true, noreply, .. } if !hash_name::is_present(sent, cx) => {
            (reply::BAD_DELTA, noreply)
        }
        Request::Adjust { key: sent, by, noreply, .. } => {
            let mut outcome = memcached::adjust(cx, key, by);
            if outcome.is_err() && hash_name::is_present(sent, cx) {
                outcome = match outcome {
                    Err(Refusal::NotANumber) => memcached::adjust_from_digits(cx, key, by),
                    Err(Refusal::WrongType) => Err(Refusal::Missing),
                    outcome => outcome,
                };
            }
            match outcome {
                Ok(value) if !noreply => {
                    number::append(out, value);
                    (b"\r\n", false)
                }
                Ok(_) | Err(Refusal::Missing) => (reply::NOT_FOUND, noreply),
                Err(Refusal::NoRoom) => (reply::NO_ROOM_TO_COUNT, noreply),
                Err(_) => (reply::NOT_A_NUMBER, noreply),
            }
        }
        Request::Touch { exptime, noreply, .. } => {
            let touched = memcached::touch(cx, key, cx.deadline_of_exptime(exptime));
            (if touched { b"TOUCHED\r\n" } else { reply::NOT_FOUND }, noreply)
        }
        Request::Delete { noreply, .. } => {
            (if memcached::delete(cx, key, None).is_ok() { reply::DELETED } else { reply::NOT_FOUND }, noreply)
        }
        _ => unreachable!("no other request has a key"),
    }
}

fn execute_other(request: &Request, connection: &Text, cx: &mut Context, out: &mut Replies) -> Flow {
    let (line, noreply): (&[u8], bool) = match *request {
        Request::Get { .. }
        | Request::Store { .. }
        | Request::Meta(_)
        | Request::Roma(_)
        | Request::TooLarge { .. }
        | Request::Adjust { .. }
        | Request::Touch { .. }
        | Request::Delete { .. } => unreachable!("these have a key"),
        Request::GetMany { keys, fetch } => return get_many(keys, fetch, cx, out),
        Request::Flush { exptime, noreply } => match keyspace::flush_after(cx, exptime) {
            Ok(()) => (reply::OK, noreply),
            Err(_) => (b"CLIENT_ERROR flush_all not allowed\r\n", noreply),
        },
        Request::DeletePrefix { prefix, noreply } => return delete_prefix(prefix, noreply, cx, out),
        Request::Verbosity { level, noreply } => {
            log::set_max_level(log_level(level));
            (reply::OK, noreply)
        }
        Request::Admin(command, words) => return admin::execute(command, words, connection, cx, out),
        Request::MetaNoop => (b"MN\r\n", false),
        Request::Version => {
            out.append_all([b"VERSION "]);
            out.extend_from_slice(MEMCACHED_VERSION.as_bytes());
            (b"\r\n", false)
        }
        Request::RefreshCertificates => {
            match cx.instance.config.certificates.as_ref().map(|certificates| certificates.reload()) {
                Some(true) => (reply::OK, false),
                Some(false) => (b"SERVER_ERROR the old certificates stay in use; the log says why\r\n", false),
                None => (b"CLIENT_ERROR TLS is not enabled\r\n", false),
            }
        }
        Request::EmptyLine | Request::Unknown { .. } => (reply::ERROR, false),
        Request::Invalid(line) => (line, false),
        Request::Withheld(line) => (line, true),
        Request::Quit => return Flow::Close,
        Request::LineTooLong => {
            reply::finish(reply::LINE_TOO_LONG, false, cx, out);
            return Flow::Close;
        }
    };
    reply::finish(line, noreply, cx, out);
    Flow::Next
}

#[inline(always)]
fn get(cx: &mut Context, key: &Key, sent: &[u8], fetch: Retrieval, out: &mut Replies) {
    if let Some(exptime) = fetch.exptime {
        return get_and_touch(cx, key, sent, (fetch.with_cas, exptime), out);
    }
    let shown_key = if fetch.with_cas && hash_name::is_present(sent, cx) { hash_name::cut(sent) } else { sent };
    memcached::get(
        cx,
        key,
        fetch.with_cas,
        #[inline(always)]
        |item, cas| reply::value(out, shown_key, item.flags(), item.value(), cas),
    );
}

#[inline(never)]
fn get_and_touch(cx: &mut Context, key: &Key, sent: &[u8], (with_cas, exptime): (bool, i64), out: &mut Replies) {
    let touch = |cx: &mut Context, out: &mut Replies| {
        let show = |item: Item, cas| reply::value(out, sent, item.flags(), item.value(), cas);
        memcached::get_and_touch(cx, key, with_cas, cx.deadline_of_exptime(exptime), show);
    };
    cx.with_key(key, out, touch).expect("a new deadline is never refused");
}

/// Answers as the socket drains, so naming a large value many times costs little memory.
fn get_many(all: Words, fetch: Retrieval, cx: &mut Context, out: &mut Replies) -> Flow {
    let answered: Option<usize> = cx.resume();
    let (is_first_turn, mut rest) = (answered.is_none(), Words(&all.0[answered.unwrap_or(0)..]));
    let store = &cx.instance.store;
    for round in 0..KEYS_PER_TURN / PREFETCH_KEYS {
        let mut keys = ArrayVec::<Key, PREFETCH_KEYS>::new();
        let mut sent_keys = ArrayVec::<&[u8], PREFETCH_KEYS>::new();
        while !keys.is_full()
            && let Some(key) = rest.next_key()
        {
            sent_keys.push(key);
            keys.push(store.key(cx.db, hash_name::strip(key)));
        }
        let too_long = |key: &[u8]| !key_fits(key);
        if is_first_turn && round == 0 && (sent_keys.iter().copied().any(too_long) || { rest }.any(too_long)) {
            reply::finish(reply::BAD_FORMAT, false, cx, out);
            return Flow::Next;
        }
        cx.prefetch(&keys);
        for (key, sent) in keys.iter().zip(&sent_keys) {
            let is_full = out.total_len() >= OUTPUT_HIGH_WATER;
            if is_full || cx.must_wait_for(key, out) {
                cx.suspend_at(sent.as_ptr().addr() - all.0.as_ptr().addr());
                return if is_full { Flow::Again } else { Flow::WaitForMemory };
            }
            cx.next_prefetched();
            let replied = out.total_len();
            get(cx, key, sent, fetch, out);
            cx.sample_key(key, || sent.len() + out.total_len() - replied);
        }
        if !keys.is_full() {
            out.append_all([reply::END]);
            return Flow::Next;
        }
    }
    cx.suspend_at(all.0.len() - rest.0.len());
    Flow::Again
}

fn delete_prefix(prefix: &[u8], noreply: bool, cx: &mut Context, out: &mut Replies) -> Flow {
    let line = match prefix::delete_step(cx, prefix) {
        Ok(None) => return Flow::Again,
        Ok(Some(deleted)) => format!("DELETED {deleted}\r\n"),
        Err(_) => "CLIENT_ERROR delete_prefix not allowed\r\n".to_owned(),
    };
    reply::finish(line.as_bytes(), noreply, cx, out);
    Flow::Next
}

fn refusal_to_store(refusal: Refusal, sent: &[u8], cx: &Context) -> &'static [u8] {
    match refusal {
        Refusal::NoRoom if !hash_name::is_present(sent, cx) => reply::NO_ROOM,
        Refusal::Missing => reply::NOT_FOUND,
        Refusal::Changed => b"EXISTS\r\n",
        _ => reply::NOT_STORED,
    }
}
