//! Runs a meta request and writes its reply.

use std::io::Write;

use base64::prelude::{BASE64_STANDARD, Engine};

use super::flags::{Flags, LONG_OPAQUE, Letters};
use super::reply::{self, Facts, Reply};
use super::{Command, Request};
use crate::clock::{Deadline, Now};
use crate::command::memcached::{self, Count, Invalidate, Mode, Put};
use crate::command::refresh::{self, Fetched, MetaRead};
use crate::command::string::Delta;
use crate::command::{Context, Refusal, number};
use crate::instance::Counter;
use crate::protocol::driver::{Flow, with_key};
use crate::protocol::lines::{self, MAX_MEMCACHED_KEY_BYTES};
use crate::protocol::stats::class_id;
use crate::replies::Replies;
use crate::store::{Item, Key};

impl Request<'_> {
    #[inline]
    pub fn execute(&self, key: &Key, cx: &mut Context, out: &mut Replies) -> Flow {
        let mut flags = Flags::default();
        let flow = match flags.read(self.flags) {
            Ok(()) if flags.has(b'b') => self.decode_key_and_run(&mut flags, cx, out),
            Ok(()) => self.run(key, &mut flags, cx, out),
            Err(error) => self.refuse(error, cx, out),
        };
        cx.counters.add(Counter::MetaRequests, u64::from(flow == Flow::Next));
        flow
    }

    fn decode_key_and_run(&self, flags: &mut Flags, cx: &mut Context, out: &mut Replies) -> Flow {
        let mut decoded = [0; MAX_MEMCACHED_KEY_BYTES];
        let Ok(len) = BASE64_STANDARD.decode_slice(self.key, &mut decoded) else {
            return self.refuse(b"CLIENT_ERROR error decoding key\r\n", cx, out);
        };
        // The driver has asked this only of the key as it was sent.
        let key = cx.key(&decoded[..len]);
        if self.sends_value() && cx.must_wait_for(&key, out) {
            Flow::WaitForMemory
        } else {
            self.run(&key, flags, cx, out)
        }
    }

    #[cold]
    fn refuse(&self, error: &[u8], cx: &Context, out: &mut Replies) -> Flow {
        // memcached does not say what is wrong with the flags of this one.
        let is_vague = self.command == Command::Arithmetic && error != LONG_OPAQUE;
        let line = if is_vague { b"CLIENT_ERROR invalid or duplicate flag\r\n" } else { error };
        lines::reply::finish(line, false, cx, out);
        Flow::Next
    }

    #[inline]
    fn run(&self, key: &Key, flags: &mut Flags, cx: &mut Context, out: &mut Replies) -> Flow {
        /// The flags of a get that change the item, ask how it was used before, or need the instant of the read.
        const NEED_SCOPE: Letters = Letters::of(b"TNRhltu");
        const NEED_TIME: Letters = Letters::of(b"tl");
        let needs_time = flags.given.meets(NEED_TIME) || self.command == Command::Debug;
        let now = |cx: &Context| if needs_time { cx.now() } else { Now::default() };
        if self.command == Command::Get && !flags.given.meets(NEED_SCOPE) {
            let reply = Reply { request: self, flags, now: Now::default() };
            if refresh::try_fetch(cx, key, flags.has(b'c'), |fetched| show(fetched, &reply, out)) {
                return Flow::Next;
            }
        }
        let start = out.len();
        let flow = with_key(cx, key, out, |cx, out| {
            flags.resolve(|| cx.now());
            let reply = Reply { request: self, flags, now: now(cx) };
            match self.command {
                Command::Get => get(cx, key, &reply, out),
                Command::Set(data) => set(cx, key, data, &reply, out),
                Command::Delete => delete(cx, key, &reply, out),
                Command::Arithmetic => arithmetic(cx, key, &reply, out),
                Command::Debug => debug(cx, key, &reply, out),
            }
        });
        // Only an error starts with one of these.
        if let Some(b'C' | b'S') = out.get(start) {
            lines::reply::count_if_error(&out[start..], cx);
        }
        flow
    }
}

fn get(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Replies) {
    let flags = reply.flags;
    let how = MetaRead {
        needs_cas: flags.has(b'c'),
        counts_use: !flags.has(b'u'),
        touch: flags.touch,
        create: flags.deadline_if_created().map(|deadline| (deadline, flags.new_cas())),
        refresh: flags.refresh,
        refresh_follows_touch: flags.refresh_follows_touch,
    };
    refresh::fetch(cx, key, &how, |fetched| show(fetched, reply, out));
}

#[inline(always)]
fn show(fetched: Option<Fetched>, reply: &Reply, out: &mut Replies) {
    let flags = reply.flags;
    let Some(Fetched { item, is_new, wins }) = fetched else {
        return if !flags.has(b'q') {
            reply.bare(out, b"EN")
        };
    };
    let value = item.value();
    let sends_value = flags.has(b'v') && (flags.if_cas.is_none() || flags.if_cas != item.cas());
    if sends_value {
        out.extend_from_slice(b"VA ");
        number::append(out, value.len());
    } else {
        out.extend_from_slice(b"HD");
    }
    reply.returned_flags(out, reply::OF_GET, || Facts {
        cas: item.cas().unwrap_or(0),
        client_flags: item.flags(),
        len: value.len(),
        was_fetched: item.was_fetched(),
        idle_secs: item.idle_secs(reply.now),
        old_deadline: (!is_new).then(|| item.deadline()),
    });
    for (is_set, mark) in [(item.refresh_won(), b" Z"), (item.is_stale(), b" X"), (wins, b" W")] {
        if is_set {
            out.extend_from_slice(mark);
        }
    }
    out.extend_from_slice(b"\r\n");
    if sends_value {
        out.append_value(value);
        out.extend_from_slice(b"\r\n");
    }
}

#[inline(always)]
fn set(cx: &mut Context, key: &Key, data: Option<&[u8]>, reply: &Reply, out: &mut Replies) {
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
        return out.extend_from_slice(lines::reply::TOO_LARGE);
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
        Err(Refusal::NoRoom) => out.extend_from_slice(lines::reply::NO_ROOM),
        Err(refusal) => {
            reply.line(out, code(refusal), reply::OF_SET, || Facts { len: value.len(), ..Facts::default() })
        }
    }
}

fn delete(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Replies) {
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

fn arithmetic(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Replies) {
    let flags = reply.flags;
    let by = match flags.mode {
        None | Some(b'I' | b'+') => Delta::WrappingUp(flags.delta.unwrap_or(1)),
        Some(b'D' | b'-') => Delta::SaturatingDown(flags.delta.unwrap_or(1)),
        Some(_) => return out.extend_from_slice(b"CLIENT_ERROR invalid mode for ma M token\r\n"),
    };
    let create = flags.deadline_if_created().map(|deadline| (flags.initial, deadline));
    let count = Count { by, if_cas: flags.if_cas, create, touch: flags.touch, new_cas: flags.new_cas() };
    let counted = match memcached::count(cx, key, &count) {
        Ok(_) if flags.has(b'q') => return,
        Ok(counted) => counted,
        Err(Refusal::NotANumber | Refusal::WrongType) => return out.extend_from_slice(lines::reply::NOT_A_NUMBER),
        Err(Refusal::NoRoom) => return out.extend_from_slice(lines::reply::NO_ROOM_TO_COUNT),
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

fn debug(cx: &mut Context, key: &Key, reply: &Reply, out: &mut Replies) {
    if !memcached::inspect(cx, key, |item, cas| describe(item, cas, reply, out)) {
        out.extend_from_slice(b"EN\r\n");
    }
}

fn describe(item: Item, cas: u64, reply: &Reply, out: &mut Replies) {
    out.extend_from_slice(b"ME ");
    out.extend_from_slice(reply.request.key);
    write!(
        out,
        " exp={} la={} cas={cas} fetch={} cls={} size={}\r\n",
        reply::secs_left(item.deadline(), reply.now),
        item.idle_secs(reply.now),
        if item.was_fetched() { "yes" } else { "no" },
        class_id(item.size_class()),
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
