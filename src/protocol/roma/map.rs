//! The `map_*` commands.

use super::Arguments;
use super::quote::Syntax;
use super::reply::{CLEARED, Fault, NOT_DELETED, Reply, end_if_missing};
use crate::command::Context;
use crate::command::collection::AfterWrite;
use crate::command::map::{self, Types};
use crate::protocol::lines::reply::{DELETED, STORED};
use crate::store::Key;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    Set,
    Get,
    Delete,
    Clear,
    Size,
    IsEmpty,
    HasField,
    HasValue,
    Fields,
    Values,
    Ruby,
}

impl Command {
    /// `name` is what follows `map_`.
    #[inline]
    pub(super) fn named(name: &[u8]) -> Option<Self> {
        Some(match name {
            b"set" => Self::Set,
            b"get" => Self::Get,
            b"delete" => Self::Delete,
            b"clear" => Self::Clear,
            b"size" => Self::Size,
            b"empty?" => Self::IsEmpty,
            b"key?" => Self::HasField,
            b"value?" => Self::HasValue,
            b"keys" => Self::Fields,
            b"values" => Self::Values,
            b"to_s" => Self::Ruby,
            _ => return None,
        })
    }

    #[inline]
    pub(super) fn block_word(self) -> Option<usize> {
        match self {
            Self::Set => Some(3),
            Self::HasValue => Some(0),
            _ => None,
        }
    }

    pub(super) fn run(
        self,
        key: &Key,
        mut words: Arguments,
        data: &[u8],
        cx: &mut Context,
        reply: &mut Reply,
    ) -> Result<(), Fault> {
        let has_field = matches!(self, Self::Set | Self::Get | Self::Delete | Self::HasField);
        let field = if has_field { words.word()? } else { &[] };
        match self {
            Self::Set => {
                let _flags = words.integer()?;
                let after = AfterWrite::expire_at(words.deadline(cx)?);
                map::set(cx, key, &[[field, data]], after)?;
                reply.line(STORED)
            }
            Self::Get => {
                if let Some(value) = map::read(cx, key, Types::Maps).map_err(end_if_missing)?.get(field) {
                    reply.stored(value)?;
                }
                reply.end()
            }
            Self::Delete => {
                let count = map::remove(cx, key, Types::Maps, &[field], AfterWrite::KEEP_EMPTY)?;
                reply.line(if count > 0 { DELETED } else { NOT_DELETED })
            }
            Self::Clear => reply.line(map::clear(cx, key).map(|()| CLEARED)?),
            Self::Size => reply.number(map::read(cx, key, Types::Maps)?.len()),
            Self::IsEmpty => reply.truth(map::read(cx, key, Types::Maps)?.is_empty()),
            Self::HasField => reply.truth(map::read(cx, key, Types::Maps)?.get(field).is_some()),
            Self::HasValue => reply.truth(map::read(cx, key, Types::Maps)?.iter().any(|pair| pair.value.equals(data))),
            Self::Fields | Self::Values => {
                let fields = map::read(cx, key, Types::Maps).map_err(end_if_missing)?;
                reply.number_value(fields.len());
                reply.values(fields.iter().map(|pair| if self == Self::Fields { pair.field } else { pair.value }))?;
                reply.end()
            }
            Self::Ruby => {
                let fields = map::read(cx, key, Types::Maps).map_err(end_if_missing)?;
                reply.joined_value(fields.iter(), ["{", "}"], b", ", |reply, pair| {
                    reply.quoted(Syntax::Ruby, pair.field)?;
                    reply.out.extend_from_slice(b"=>");
                    reply.quoted(Syntax::Ruby, pair.value)
                })?;
                reply.end()
            }
        }
    }
}
