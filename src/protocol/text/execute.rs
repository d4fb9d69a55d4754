//! Runs a text request and writes its reply.

use arrayvec::ArrayVec;

use super::line::Words;
use super::parse::{Fetch, Request};
use super::{Text, VERSION, admin, key_fits, reply};
use crate::command::keys::{self, deadline_of_exptime};
use crate::command::memcached::{self, Mode, Put};
use crate::command::prefix::PrefixWalk;
use crate::command::string::{self, OnMissing};
use crate::command::{Context, Refusal, number};
use crate::instance::Client;
use crate::protocol::driver::{Flow, OUTPUT_HIGH_WATER};
use crate::protocol::roma::hash_name;
use crate::protocol::stats::log_level;
use crate::store::{Key, PREFETCH_KEYS};

/// The most keys of one get that are answered before other connections have a turn.
const KEYS_PER_TURN: usize = 64 * PREFETCH_KEYS;

#[inline(always)]
pub(super) fn execute(
    text: &mut Text,
    request: &Request,
    cx: &mut Context,
    client: &Client,
    out: &mut Vec<u8>,
) -> Flow {
    match *request {
        Request::Get { key, fetch } => {
            get(cx, &cx.key(hash_name::strip(key)), key, fetch, out);
            out.extend_from_slice(reply::END);
        }
        Request::Store { key, value, mode, if_cas, flags, exptime, noreply } => {
            let put = Put { if_cas, ..Put::new(mode, value, flags, deadline_of_exptime(exptime, cx.now())) };
            match store(cx, key, &put) {
                _ if noreply => {}
                Ok(()) => out.extend_from_slice(reply::STORED),
                Err(refusal) => out.extend_from_slice(refusal_to_store(refusal)),
            }
        }
        Request::Meta(ref request) => return request.execute(cx, out),
        Request::Roma(ref request) => request.execute(cx, client, out),
        _ => return execute_other(text, request, cx, out),
    }
    Flow::Next
}

fn execute_other(text: &mut Text, request: &Request, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
    let (line, noreply): (&[u8], bool) = match *request {
        Request::Get { .. } | Request::Store { .. } | Request::Meta(_) | Request::Roma(_) => {
            unreachable!("`execute` runs these")
        }
        Request::GetMany { keys, fetch } => return get_many(text, keys, fetch, cx, out),
        Request::TooLarge { key, mode, if_cas, noreply } => {
            memcached::refuse_too_large(cx, &cx.key(key), mode, if_cas);
            (reply::TOO_LARGE, noreply)
        }
        Request::Adjust { key, by, noreply } => match string::adjust(cx, &cx.key(key), by, OnMissing::Refuse) {
            Ok((value, _)) if !noreply => {
                number::append(out, value as u64);
                (b"\r\n", false)
            }
            Ok(_) | Err(Refusal::Missing) => (reply::NOT_FOUND, noreply),
            Err(Refusal::NoRoom) => (reply::NO_ROOM_TO_COUNT, noreply),
            Err(_) => (reply::NOT_A_NUMBER, noreply),
        },
        Request::Touch { key, exptime, noreply } => {
            let touched = keys::touch(cx, &cx.key(key), deadline_of_exptime(exptime, cx.now()));
            (if touched { b"TOUCHED\r\n" } else { reply::NOT_FOUND }, noreply)
        }
        Request::Delete { key, noreply } => {
            (if keys::delete(cx, &cx.key(key)) { reply::DELETED } else { reply::NOT_FOUND }, noreply)
        }
        Request::Flush { exptime, noreply } => match keys::flush_after(cx, exptime) {
            Ok(()) => (reply::OK, noreply),
            Err(_) => (b"CLIENT_ERROR flush_all not allowed\r\n", noreply),
        },
        Request::DeletePrefix { prefix, noreply } => return delete_prefix(text, prefix, noreply, cx, out),
        Request::Verbosity { level, noreply } => {
            log::set_max_level(log_level(level));
            (reply::OK, noreply)
        }
        Request::Admin(command, words) => return admin::execute(command, words, &mut text.dump, cx, out),
        Request::MetaNoop => (b"MN\r\n", false),
        Request::Version => {
            out.extend_from_slice(b"VERSION ");
            out.extend_from_slice(VERSION.as_bytes());
            (b"\r\n", false)
        }
        Request::RefreshCertificates => {
            cx.access.release();
            match cx.instance.config.certificates.as_ref().map(|certificates| certificates.reload()) {
                Some(true) => (reply::OK, false),
                Some(false) => (b"SERVER_ERROR the old certificates stay in use; the log says why\r\n", false),
                None => (b"CLIENT_ERROR TLS is not enabled\r\n", false),
            }
        }
        Request::EmptyLine => (reply::ERROR, false),
        Request::Invalid(line) => (line, false),
        Request::Quit => return Flow::Close,
        Request::LineTooLong => {
            out.extend_from_slice(reply::LINE_TOO_LONG);
            return Flow::Close;
        }
    };
    if !noreply {
        out.extend_from_slice(line);
    }
    Flow::Next
}

#[inline(always)]
fn get(cx: &mut Context, key: &Key, sent: &[u8], fetch: Fetch, out: &mut Vec<u8>) {
    let touch = fetch.exptime.map(|exptime| deadline_of_exptime(exptime, cx.now()));
    let shown_key = if fetch.with_cas && touch.is_none() { hash_name::cut(sent) } else { sent };
    memcached::get(
        cx,
        key,
        fetch.with_cas,
        touch,
        #[inline(always)]
        |item, cas| {
            reply::value(out, shown_key, item.flags(), item.value(), cas);
        },
    );
}

/// Answers as the socket drains, so naming a large value many times costs little memory.
fn get_many(text: &mut Text, all: Words, fetch: Fetch, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
    let is_first_turn = text.answered == 0;
    let mut rest = Words(&all.0[std::mem::take(&mut text.answered) as usize..]);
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
            out.extend_from_slice(reply::BAD_FORMAT);
            return Flow::Next;
        }
        cx.access.prefetch(&mut keys);
        for (key, sent) in keys.iter().zip(&sent_keys) {
            let is_full = out.len() >= OUTPUT_HIGH_WATER;
            if is_full || cx.must_wait_for(key) {
                text.answered = (key.bytes.as_ptr().addr() - all.0.as_ptr().addr()) as u32;
                return if is_full { Flow::Again } else { Flow::WaitForMemory };
            }
            cx.access.prefetch_next_value();
            cx.observed(
                key,
                #[inline(always)]
                |cx| get(cx, key, sent, fetch, out),
            );
        }
        if !keys.is_full() {
            out.extend_from_slice(reply::END);
            return Flow::Next;
        }
        cx.access.release();
    }
    text.answered = (all.0.len() - rest.0.len()) as u32;
    Flow::Again
}

#[inline(always)]
fn store(cx: &mut Context, sent: &[u8], put: &Put) -> Result<(), Refusal> {
    let (key, now) = (&cx.key(hash_name::strip(sent)), cx.now());
    memcached::put(cx, key, put)?;
    // memcached ignores the exptime of these two, but ROMA's Java client relies on it.
    if matches!(put.mode, Mode::Append | Mode::Prepend)
        && hash_name::is_present(sent)
        && let Some(entry) = cx.access.shard(key).entry(key)
    {
        keys::expire(entry, put.deadline, now);
    }
    Ok(())
}

fn delete_prefix(text: &mut Text, prefix: &[u8], noreply: bool, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
    let line = match PrefixWalk::step(&mut text.prefix_walk, cx, prefix) {
        Ok(None) => return Flow::Again,
        Ok(Some(deleted)) => format!("DELETED {deleted}\r\n"),
        Err(_) => "CLIENT_ERROR delete_prefix not allowed\r\n".to_owned(),
    };
    if !noreply {
        out.extend_from_slice(line.as_bytes());
    }
    Flow::Next
}

fn refusal_to_store(refusal: Refusal) -> &'static [u8] {
    match refusal {
        Refusal::NoRoom => reply::NO_ROOM,
        Refusal::Missing => reply::NOT_FOUND,
        Refusal::Changed => b"EXISTS\r\n",
        _ => reply::NOT_STORED,
    }
}
