//! Listings of keys: `lru_crawler metadump`, `lru_crawler mgdump` and `stats cachedump`.
//!
//! A listing is written a few shards a turn, as the socket drains. It names each key that was present
//! throughout exactly once, and holds nothing in the store between turns.

use std::io::{self, Write};

use base64::display::Base64Display;
use base64::prelude::BASE64_STANDARD;
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_encode};

use crate::clock::Now;
use crate::command::{Context, keyspace, number, survey};
use crate::insight::ProtocolName;
use crate::protocol::driver::Flow;
use crate::protocol::lines::{MAX_MEMCACHED_KEY_BYTES, Words, reply};
use crate::protocol::stats::{MAX_CLASS_ID, class_id};
use crate::replies::Replies;
use crate::store::{Item, SizeClass};

/// A turn ends with the shard in which it passes this many keys.
const KEYS_PER_TURN: usize = 1024;
/// About what a turn writes.
const TURN_BYTES: usize = 256 * KEYS_PER_TURN;
const ESCAPED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

#[derive(Clone, Copy, PartialEq, Eq)]
enum Format {
    Metadata,
    MetaGets,
    Items,
}

pub struct Dump {
    format: Format,
    /// A bit for each class id to list.
    classes: u64,
    /// How many more keys the client wants.
    wanted: u64,
    cursor: u64,
}

/// A listing, or the line that refuses it.
type Asked = Result<Dump, &'static [u8]>;

impl Dump {
    /// Reads the words after `lru_crawler`.
    pub(super) fn crawl(subcommand: &[u8], mut words: Words, cx: &Context) -> Asked {
        let (format, forbidden): (_, &[u8]) = match subcommand {
            b"metadump" => (Format::Metadata, b"ERROR metadump not allowed\r\n"),
            b"mgdump" => (Format::MetaGets, b"ERROR key dump not allowed\r\n"),
            b"" => return Err(reply::ERROR),
            _ => {
                cx.count_unsupported(ProtocolName::Text, &[b"lru_crawler", subcommand]);
                return Err(b"CLIENT_ERROR there is no crawler to control; only metadump and mgdump exist\r\n");
            }
        };
        let classes = match words.next().ok_or(reply::ERROR)? {
            _ if !cx.instance.config.allow_dumps => return Err(forbidden),
            b"all" | b"hash" => u64::MAX,
            ids => (ids.split(|&byte| byte == b','))
                .try_fold(0, |classes, id| Some(classes | class_bit(number::unsigned(id)?)?))
                .ok_or(&b"BADCLASS invalid class id\r\n"[..])?,
        };
        Ok(Self { format, classes, wanted: u64::MAX, cursor: 0 })
    }

    /// Reads the words after `stats cachedump`: a class id, and the most keys to list or 0.
    pub(super) fn of_class(mut words: Words, cx: &mut Context) -> Asked {
        if !cx.instance.config.allow_dumps {
            return Err(b"CLIENT_ERROR stats cachedump not allowed\r\n");
        }
        let (Some(id), Some(most)) = (words.next(), words.next()) else {
            return Err(b"CLIENT_ERROR bad command line\r\n");
        };
        let (id, most) = number::unsigned(id).zip(number::unsigned(most)).ok_or(reply::BAD_FORMAT)?;
        let classes = class_bit(id).ok_or(&b"CLIENT_ERROR Illegal slab id\r\n"[..])?;
        // Clients ask for all 64 classes in turn, and most are not worth a walk.
        if !(id as usize).checked_sub(1).is_some_and(|class| survey::may_hold(cx, SizeClass(class))) {
            return Err(reply::END);
        }
        Ok(Self { format: Format::Items, classes, wanted: if most == 0 { u64::MAX } else { most }, cursor: 0 })
    }
}

fn class_bit(id: u64) -> Option<u64> {
    (id <= MAX_CLASS_ID as u64).then(|| 1 << id)
}

pub(super) fn start(asked: Asked, cx: &mut Context, out: &mut Replies) -> Flow {
    match asked {
        Ok(dump) => {
            if dump.format != Format::Items {
                out.extend_from_slice(reply::OK);
            }
            go_on(dump, cx, out)
        }
        Err(line) => {
            reply::finish(line, false, cx, out);
            Flow::Next
        }
    }
}

pub(super) fn go_on(mut dump: Dump, cx: &mut Context, out: &mut Vec<u8>) -> Flow {
    let (now, mut passed) = (cx.now(), 0);
    let must_wait = cx.reply_budget().must_wait_for(out.len() + TURN_BYTES);
    while passed < KEYS_PER_TURN && !must_wait {
        passed += 1;
        let scanned = keyspace::scan(cx, dump.cursor, usize::MAX, |item| {
            passed += 1;
            if dump.wanted > 0 && dump.classes >> class_id(item.size_class()) & 1 != 0 {
                dump.wanted -= 1;
                write_line(out, dump.format, item, now).expect("writing to memory succeeds");
            }
        });
        dump.cursor = scanned.expect("it is in no transaction");
        if dump.cursor == 0 || dump.wanted == 0 {
            out.extend_from_slice(if dump.format == Format::MetaGets { b"EN\r\n" } else { reply::END });
            return Flow::Next;
        }
    }
    cx.suspend(dump, 0);
    if must_wait { Flow::WaitForMemory } else { Flow::Again }
}

fn write_line(out: &mut Vec<u8>, format: Format, item: Item, now: Now) -> io::Result<()> {
    let key = item.key();
    let expires = now.unix_ms_of(item.deadline()).map(|unix_ms| (unix_ms as u64).div_ceil(1000));
    let is_a_word =
        (1..=MAX_MEMCACHED_KEY_BYTES).contains(&key.len()) && !key.iter().any(|&b| b == b' ' || b.is_ascii_control());
    match format {
        // These lines end in a bare LF, as memcached's do.
        Format::Metadata => writeln!(
            out,
            "key={} exp={} la={} cas={} fetch={} cls={} size={} flags={}",
            percent_encode(&key, ESCAPED),
            expires.map_or(-1, |secs| secs as i64),
            now.unix_secs() - item.idle_secs(now) as i64,
            item.cas().unwrap_or(0),
            if item.was_fetched() { "yes" } else { "no" },
            class_id(item.size_class()),
            item.memory_bytes(),
            item.flags(),
        ),
        Format::MetaGets if is_a_word => [b"mg ", &*key, b"\r\n"].into_iter().try_for_each(|part| out.write_all(part)),
        Format::MetaGets => write!(out, "mg {} b\r\n", Base64Display::new(&key, &BASE64_STANDARD)),
        Format::Items => {
            out.write_all(b"ITEM ")?;
            if is_a_word { out.write_all(&key) } else { write!(out, "{}", percent_encode(&key, ESCAPED)) }?;
            write!(out, " [{} b; {} s]\r\n", item.stored_bytes(), expires.unwrap_or(0))
        }
    }
}
