//! Runs a meta request and writes its reply.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::flags::{Flags, LONG_OPAQUE};
use super::reply::{self, Facts, Reply};
use super::{Command, Request};
use crate::clock::Deadline;
use crate::command::memcached::{self, Count, Invalidate, Mode, Put};
use crate::command::string::{self, Delta};
use crate::command::{Context, Refusal, keys, number};
use crate::instance::Counter;
use crate::protocol::driver::Flow;
use crate::protocol::stats::class_id;
use crate::protocol::text::{self, MAX_KEY_BYTES};
use crate::store::{Entry, Key};

impl Request<'_> {
    #[inline]
    pub fn execute(&self, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
        let mut flags = Flags::default();
        let flow = match flags.read(self.flags, cx.now()) {
            Ok(()) if flags.has(b'b') => self.decode_key_and_run(&flags, cx, out),
            Ok(()) => self.run(&cx.key(self.key), &flags, cx, out),
            Err(error) => self.refuse(error, out),
        };
        cx.counters.add(Counter::MetaRequests, u64::from(flow == Flow::Next));
        flow
    }

    fn decode_key_and_run(&self, flags: &Flags, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
        let mut decoded = [0; MAX_KEY_BYTES];
        let Ok(len) = BASE64_STANDARD.decode_slice(self.key, &mut decoded) else {
            return self.refuse(b"CLIENT_ERROR error decoding key\r\n", out);
        };
        // The driver has asked this only of the key as it was sent.
        let key = cx.key(&decoded[..len]);
        if cx.must_wait_for(&key) { Flow::WaitForMemory } else { self.run(&key, flags, cx, out) }
    }

    #[cold]
    fn refuse(&self, error: &[u8], out: &mut Vec<u8>) -> Flow {
        // memcached does not say what is wrong with the flags of these two.
        let is_vague = matches!(self.command, Command::Delete | Command::Arithmetic) && error != LONG_OPAQUE;
        out.extend_from_slice(if is_vague { b"CLIENT_ERROR invalid or duplicate flag\r\n" } else { error });
        Flow::Next
    }

    #[inline]
    fn run(&self, key: &Key, flags: &Flags, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
        let reply = Reply { request: self, flags, now: cx.now() };
        match self.command {
            Command::Get => get(cx, key, &reply, out),
            Command::Set(data) => set(cx, key, data, &reply, out),
            Command::Delete => delete(cx, key, &reply, out),
            Command::Arithmetic => arithmetic(cx, key, &reply, out),
            Command::Debug => debug(cx, key, &reply, out),
        }
        Flow::Next
    }
}

#[inline(always)]
fn get(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Vec<u8>) {
    match memcached::look_up(cx, key, reply.flags.touch.is_some()) {
        Ok(entry) => show(entry, false, reply, out),
        Err(_) => miss(cx, key, reply, out),
    }
}

fn miss(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Vec<u8>) {
    if reply.flags.create.is_some() {
        if let Ok(entry) = memcached::claim_miss(cx, key, reply.flags.new_cas()) {
            return show(entry, true, reply, out);
        }
        // Another client may have got there first.
        if let Ok(entry) = string::string_entry(cx.access.shard(key).entry(key)) {
            return show(entry, false, reply, out);
        }
    }
    if !reply.flags.has(b'q') {
        reply.bare(out, b"EN");
    }
}

/// Replies with the item as it was found, and then records the read.
#[inline(always)]
fn show(mut entry: Entry, is_new: bool, reply: &Reply, out: &mut Vec<u8>) {
    let flags = reply.flags;
    let cas = if flags.has(b'c') { Some(entry.cas()) } else { flags.if_cas.and_then(|_| entry.item().cas()) };
    let item = entry.item();
    let value = item.value();
    let sends_value = flags.has(b'v') && (flags.if_cas.is_none() || flags.if_cas != cas);
    if sends_value {
        out.extend_from_slice(b"VA ");
        number::append(out, value.len());
    } else {
        out.extend_from_slice(b"HD");
    }
    reply.returned_flags(out, reply::OF_GET, || Facts {
        cas: cas.unwrap_or(0),
        client_flags: item.flags(),
        len: value.len(),
        was_fetched: item.was_fetched(),
        idle_secs: item.idle_secs(),
        old_deadline: (!is_new).then(|| item.deadline()),
    });
    let expires_soon = flags
        .refresh
        .is_some_and(|soon| flags.touch.filter(|_| flags.refresh_follows_touch).unwrap_or(item.deadline()) < soon);
    let wins = !item.refresh_won() && (is_new || item.is_stale() || expires_soon);
    for (is_set, mark) in [(item.refresh_won(), b" Z"), (item.is_stale(), b" X"), (wins, b" W")] {
        if is_set {
            out.extend_from_slice(mark);
        }
    }
    out.extend_from_slice(b"\r\n");
    if sends_value {
        value.append_to(out);
        out.extend_from_slice(b"\r\n");
    }

    if wins {
        entry.set_refresh_won(true);
    }
    if !flags.has(b'u') {
        entry.hit();
    }
    if let Some(deadline) = if is_new { flags.deadline_if_created() } else { flags.touch } {
        keys::expire(entry, deadline, reply.now);
    }
}

#[inline(always)]
fn set(cx: &mut Context, key: &Key, data: Option<&[u8]>, reply: &Reply, out: &mut Vec<u8>) {
    let flags = reply.flags;
    let mode = match flags.mode {
        None | Some(b'S') => Mode::Set,
        Some(b'E') => Mode::Add,
        Some(b'R') => Mode::Replace,
        Some(b'A') => Mode::Append,
        Some(b'P') => Mode::Prepend,
        Some(_) => return out.extend_from_slice(b"CLIENT_ERROR invalid mode for ms M token\r\n"),
    };
    let Some(value) = data else {
        memcached::refuse_too_large(cx, key, mode, flags.if_cas);
        return out.extend_from_slice(text::reply::TOO_LARGE);
    };
    let put = Put {
        if_cas: flags.if_cas,
        create: flags.create,
        new_cas: flags.new_cas(),
        ..Put::new(mode, value, flags.client_flags, flags.touch.unwrap_or(Deadline::NEVER))
    };
    let outcome =
        if flags.has(b'I') { memcached::put_even_if_overtaken(cx, key, &put) } else { memcached::put(cx, key, &put) };
    match outcome {
        Ok(_) if flags.has(b'q') => {}
        Ok(new) => reply.line(out, b"HD", reply::OF_SET, || Facts { cas: new.cas, len: new.len, ..Facts::default() }),
        Err(Refusal::NoRoom) => out.extend_from_slice(text::reply::NO_ROOM),
        Err(refusal) => {
            reply.line(out, code(refusal), reply::OF_SET, || Facts { len: value.len(), ..Facts::default() })
        }
    }
}

fn delete(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Vec<u8>) {
    let flags = reply.flags;
    let (if_cas, empty, stale) = (flags.if_cas, flags.has(b'x').then_some(flags.client_flags), flags.has(b'I'));
    let outcome = if stale || empty.is_some() {
        let how = Invalidate { if_cas, empty, stale, deadline: flags.touch, new_cas: flags.new_cas() };
        memcached::invalidate(cx, key, &how)
    } else {
        memcached::delete(cx, key, if_cas)
    };
    match outcome {
        Ok(()) if flags.has(b'q') => {}
        Ok(()) => reply.bare(out, b"HD"),
        Err(refusal) => reply.bare(out, code(refusal)),
    }
}

fn arithmetic(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Vec<u8>) {
    let flags = reply.flags;
    let by = match flags.mode {
        None | Some(b'I' | b'+') => Delta::WrappingUp(flags.delta.unwrap_or(1)),
        Some(b'D' | b'-') => Delta::SaturatingDown(flags.delta.unwrap_or(1)),
        Some(_) => return out.extend_from_slice(b"CLIENT_ERROR invalid mode for ma M token\r\n"),
    };
    let create = flags.deadline_if_created().map(|deadline| (flags.initial, deadline));
    let count = Count { by, if_cas: flags.if_cas, create, touch: flags.touch, new_cas: flags.new_cas() };
    let counted = match memcached::count(cx, key, &count) {
        // As in memcached, a counter's creation is reported even so.
        Ok(counted) if flags.has(b'q') && counted.old_deadline.is_some() => return,
        Ok(counted) => counted,
        Err(Refusal::NotANumber | Refusal::WrongType) => return out.extend_from_slice(text::reply::NOT_A_NUMBER),
        Err(Refusal::NoRoom) => return out.extend_from_slice(text::reply::NO_ROOM_TO_COUNT),
        Err(refusal) => return reply.bare(out, code(refusal)),
    };
    let facts = || Facts { cas: counted.cas, old_deadline: counted.old_deadline, ..Facts::default() };
    if !flags.has(b'v') {
        return reply.line(out, b"HD", reply::OF_ARITHMETIC, facts);
    }
    let mut digits = itoa::Buffer::new();
    let digits = digits.format(counted.number).as_bytes();
    out.extend_from_slice(b"VA ");
    number::append(out, digits.len());
    reply.returned_flags(out, reply::OF_ARITHMETIC, facts);
    [b"\r\n", digits, b"\r\n"].into_iter().for_each(|part| out.extend_from_slice(part));
}

fn debug(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Vec<u8>) {
    let Some(mut entry) = cx.access.shard(key).entry(key) else { return out.extend_from_slice(b"EN\r\n") };
    let (cas, item) = (entry.cas(), entry.item());
    out.extend_from_slice(b"ME ");
    out.extend_from_slice(reply.request.key);
    write!(
        out,
        " exp={} la={} cas={cas} fetch={} cls={} size={}\r\n",
        reply::secs_left(item.deadline(), reply.now),
        item.idle_secs(),
        if item.was_fetched() { "yes" } else { "no" },
        class_id(item.class()),
        item.memory_bytes(),
    )
    .expect("writing to memory succeeds");
}

fn code(refusal: Refusal) -> &'static [u8; 2] {
    match refusal {
        Refusal::Missing => b"NF",
        Refusal::Changed => b"EX",
        _ => b"NS",
    }
}
