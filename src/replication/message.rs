//! The stream from a primary to a replica. `docs/replication.md` describes it.
//!
//! The messages of the store's feed count towards the offset, and a replica passes them on. The others are made for
//! one replica, and come only between those. Numbers are little-endian.

use crate::clock::Now;
use crate::instance::replication::{PUBLISHED, SCRIPT_LOADED, SCRIPTS_FLUSHED, publication};
use crate::snapshot::record::{self, ItemRecord, RecordReader, put_len};
use crate::store::{
    Attributes, Cause, DATABASES, EFFECTS, Edit, Effect, FeedPosition, Item, MAX_KEY_BYTES, MESSAGE_HEADER_BYTES,
    message_header,
};

const COPY: u8 = 16;
pub const RECORDS: u8 = 17;
const COPIED: u8 = 18;
const RESUME: u8 = 19;
const BEAT: u8 = 20;
const SCRIPT: u8 = 21;
const END: u8 = 22;

const CAUSES: [Cause; 3] = [Cause::Deleted, Cause::Expired, Cause::Evicted];
/// Stands for a time that never comes.
const NEVER: i64 = i64::MIN;

#[derive(Clone, Copy, Debug)]
pub enum StreamMessage<'a> {
    /// Of one command, transaction or script, or of one step of expiry or eviction.
    Effects(&'a [u8]),
    ScriptLoaded(&'a [u8]),
    ScriptsFlushed,
    Published {
        is_sharded: bool,
        channel: &'a [u8],
        message: &'a [u8],
    },

    /// A copy of the store as of this position begins. The feed goes on from there at once, and an item's record
    /// comes before any effect on it.
    Copy {
        position: FeedPosition,
        flush_unix_ms: Option<i64>,
        has_losses: bool,
    },
    Records(&'a [u8]),
    /// One that was loaded before the copy began.
    Script(&'a [u8]),
    Copied,
    /// The feed goes on from where the replica is, as this history.
    Resume {
        history: u64,
    },
    /// The replica answers with its offset.
    Beat {
        next_cas: u64,
        unix_ms: i64,
    },
    /// The primary has nothing more to send. It is answered as a beat is.
    End,
}

/// The kind and the length of the message that `bytes` begin, with its header.
#[inline]
pub fn measure(bytes: &[u8]) -> Option<(u8, usize)> {
    let [kind, len @ ..] = *bytes.first_chunk::<MESSAGE_HEADER_BYTES>()?;
    Some((kind, MESSAGE_HEADER_BYTES + u32::from_le_bytes(len) as usize))
}

fn time(unix_ms: Option<i64>) -> [u8; 8] {
    unix_ms.unwrap_or(NEVER).to_le_bytes()
}

fn read_time(reader: &mut RecordReader) -> Option<Option<i64>> {
    reader.array().map(|bytes| Some(i64::from_le_bytes(bytes)).filter(|&unix_ms| unix_ms != NEVER))
}

fn read_u64(reader: &mut RecordReader) -> Option<u64> {
    reader.array().map(u64::from_le_bytes)
}

#[inline]
fn read_u32(reader: &mut RecordReader) -> Option<u32> {
    reader.array().map(u32::from_le_bytes)
}

#[inline]
fn read_u8(reader: &mut RecordReader) -> Option<u8> {
    reader.array().map(u8::from_le_bytes)
}

impl<'a> StreamMessage<'a> {
    pub fn encode(self) -> Vec<u8> {
        let (kind, parts): (u8, &[&[u8]]) = match self {
            Self::Effects(bytes) => (EFFECTS, &[bytes]),
            Self::ScriptLoaded(source) => (SCRIPT_LOADED, &[source]),
            Self::ScriptsFlushed => (SCRIPTS_FLUSHED, &[]),
            Self::Published { is_sharded, channel, message } => {
                (PUBLISHED, &[&publication(is_sharded, channel, message)])
            }
            Self::Copy { position: FeedPosition { history, offset }, flush_unix_ms, has_losses } => {
                (COPY, &[&history.to_le_bytes(), &offset.to_le_bytes(), &time(flush_unix_ms), &[has_losses.into()]])
            }
            Self::Records(bytes) => (RECORDS, &[bytes]),
            Self::Script(source) => (SCRIPT, &[source]),
            Self::Copied => (COPIED, &[]),
            Self::Resume { history } => (RESUME, &[&history.to_le_bytes()]),
            Self::Beat { next_cas, unix_ms } => (BEAT, &[&next_cas.to_le_bytes(), &unix_ms.to_le_bytes()]),
            Self::End => (END, &[]),
        };
        let body = parts.concat();
        [&message_header(kind, body.len()), &body[..]].concat()
    }

    #[inline]
    pub fn decode(kind: u8, body: &'a [u8]) -> Option<Self> {
        let reader = &mut RecordReader(body);
        // Offsets and CAS values are added to, so they must leave room for that.
        let count = |reader: &mut RecordReader| read_u64(reader).filter(|&count| count < 1 << 62);
        let history = |reader: &mut RecordReader| read_u64(reader).filter(|&history| history != 0);
        Some(match kind {
            EFFECTS => Self::Effects(body),
            SCRIPT_LOADED => Self::ScriptLoaded(body),
            SCRIPTS_FLUSHED => Self::ScriptsFlushed,
            PUBLISHED => {
                let (is_sharded, len) = (read_u8(reader)? != 0, read_u32(reader)?);
                let (channel, message) = reader.0.split_at_checked(len as usize)?;
                Self::Published { is_sharded, channel, message }
            }
            COPY => Self::Copy {
                position: FeedPosition { history: history(reader)?, offset: count(reader)? },
                flush_unix_ms: read_time(reader)?,
                has_losses: read_u8(reader)? != 0,
            },
            RECORDS => Self::Records(body),
            SCRIPT => Self::Script(body),
            COPIED => Self::Copied,
            RESUME => Self::Resume { history: history(reader)? },
            BEAT => Self::Beat { next_cas: count(reader)?, unix_ms: read_time(reader)?? },
            END => Self::End,
            _ => return None,
        })
    }
}

const ITEM: u8 = 0;
const SELECT: u8 = 1;
const ATTRIBUTES: u8 = 2;
const REMOVE: u8 = 3;
const MOVE: u8 = 4;
const FLUSH: u8 = 5;
const FLUSH_AT: u8 = 6;
const WRITE: u8 = 7;
const INSERT: u8 = 8;
const CUT: u8 = 9;
const SET_FIELD: u8 = 10;
const ADD_MEMBER: u8 = 11;
const SET_SCORE: u8 = 12;
const DROP: u8 = 13;

/// A tag, fields of fixed sizes, and then counted ones.
fn put(out: &mut Vec<u8>, tag: u8, fixed: &[&[u8]], counted: &[&[u8]]) {
    out.push(tag);
    fixed.iter().for_each(|field| out.extend_from_slice(field));
    for field in counted {
        put_len(out, field.len());
        out.extend_from_slice(field);
    }
}

pub fn encode_effect(effect: &Effect<(Item, Now)>, out: &mut Vec<u8>) {
    // An index past this is past the end of any value.
    let place = |index: usize| u32::try_from(index).unwrap_or(u32::MAX).to_le_bytes();
    match *effect {
        Effect::Item((item, now)) => {
            out.push(ITEM);
            record::encode(item, now, out);
        }
        Effect::Select { db, key } => put(out, SELECT, &[&[db]], &[key]),
        Effect::Attributes(Attributes { expires_unix_ms, flags, cas, is_stale, refresh_won }) => {
            let (cas, marks) = (cas.unwrap_or(0).to_le_bytes(), u8::from(is_stale) | u8::from(refresh_won) << 1);
            put(out, ATTRIBUTES, &[&time(expires_unix_ms), &flags.to_le_bytes(), &cas, &[marks]], &[]);
        }
        Effect::Remove(cause) => {
            put(out, REMOVE, &[&[CAUSES.iter().position(|&known| known == cause).unwrap_or(0) as u8]], &[]);
        }
        Effect::Move { db, key } => put(out, MOVE, &[&[db]], &[key]),
        Effect::Flush(db) => put(out, FLUSH, &[&[db]], &[]),
        Effect::FlushAt(unix_ms) => put(out, FLUSH_AT, &[&time(unix_ms)], &[]),
        Effect::Edit(edit) => match edit {
            Edit::Write { offset, bytes } => put(out, WRITE, &[&place(offset)], &[bytes]),
            Edit::Insert { index, time, value } => put(out, INSERT, &[&place(index), &time.to_le_bytes()], &[value]),
            Edit::Cut { start, end } => put(out, CUT, &[&place(start), &place(end)], &[]),
            Edit::SetField { field, value } => put(out, SET_FIELD, &[], &[field, value]),
            Edit::AddMember(member) => put(out, ADD_MEMBER, &[], &[member]),
            Edit::SetScore { member, score } => put(out, SET_SCORE, &[&score.to_le_bytes()], &[member]),
            Edit::Drop(name) => put(out, DROP, &[], &[name]),
        },
    }
}

/// `None` if the bytes are no effect.
#[inline]
pub fn decode_effect<'a>(reader: &mut RecordReader<'a>) -> Option<Effect<'a, ItemRecord<'a>>> {
    let db = |reader: &mut RecordReader| read_u8(reader).filter(|&db| usize::from(db) < DATABASES);
    let key = |reader: &mut RecordReader<'a>| reader.counted().filter(|key| key.len() <= MAX_KEY_BYTES);
    let place = |reader: &mut RecordReader| read_u32(reader).map(|index| index as usize);
    Some(match read_u8(reader)? {
        ITEM => Effect::Item(ItemRecord::decode(reader)?),
        SELECT => Effect::Select { db: db(reader)?, key: key(reader)? },
        ATTRIBUTES => {
            let (expires_unix_ms, flags, cas) = (read_time(reader)?, read_u32(reader)?, read_u64(reader)?);
            let (cas, marks) = ((cas != 0).then_some(cas), read_u8(reader)?);
            Effect::Attributes(Attributes {
                expires_unix_ms,
                flags,
                cas,
                is_stale: marks & 1 != 0,
                refresh_won: marks & 2 != 0,
            })
        }
        REMOVE => Effect::Remove(*CAUSES.get(usize::from(read_u8(reader)?))?),
        MOVE => Effect::Move { db: db(reader)?, key: key(reader)? },
        FLUSH => Effect::Flush(db(reader)?),
        FLUSH_AT => Effect::FlushAt(read_time(reader)?),
        WRITE => Effect::Edit(Edit::Write { offset: place(reader)?, bytes: reader.counted()? }),
        INSERT => {
            Effect::Edit(Edit::Insert { index: place(reader)?, time: read_u32(reader)?, value: reader.counted()? })
        }
        CUT => Effect::Edit(Edit::Cut { start: place(reader)?, end: place(reader)? }),
        SET_FIELD => Effect::Edit(Edit::SetField { field: reader.counted()?, value: reader.counted()? }),
        ADD_MEMBER => Effect::Edit(Edit::AddMember(reader.counted()?)),
        SET_SCORE => {
            let (score, member) = reader.scored()?;
            Effect::Edit(Edit::SetScore { member, score })
        }
        DROP => Effect::Edit(Edit::Drop(reader.counted()?)),
        _ => return None,
    })
}
