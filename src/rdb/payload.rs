//! One value, as `DUMP` gives it and `RESTORE` takes it: its encoding, itself, the format's version and a checksum.

use super::input::Input;
use super::{RdbValue, ReadError, Unfit, Vendor, encoding, skip};
use crate::store::collection::{Scored, Stored};
use crate::sys::crc64;

/// We write only the plainest encodings, which Redis has read since 5.0 and Valkey always has.
const VERSION: u16 = 9;
/// Redis's versions stay below this.
const FIRST_VALKEY_VERSION: u16 = 80;

#[derive(Debug)]
pub enum Rejection {
    Checksum,
    Unreadable(ReadError),
    Unfit(Unfit),
}

pub fn decode(payload: &[u8], value_limit: usize) -> Result<RdbValue, Rejection> {
    let (covered, checksum) = payload.split_last_chunk().ok_or(Rejection::Checksum)?;
    let (body, version) = covered.split_last_chunk().ok_or(Rejection::Checksum)?;
    if crc64::extend(0, covered) != u64::from_le_bytes(*checksum) {
        return Err(Rejection::Checksum);
    }
    let vendor = if u16::from_le_bytes(*version) < FIRST_VALKEY_VERSION { Vendor::Redis } else { Vendor::Valkey };
    let (mut input, mut value) = (Input::verified(body), RdbValue::new(value_limit));
    let mut read = || {
        let mut encoding = input.byte()?;
        if (encoding, vendor) == (encoding::REDIS_KEY_METADATA, Vendor::Redis) {
            encoding = skip::key_metadata(&mut input).and_then(|()| input.byte())?;
        }
        match value.read(&mut input, encoding, vendor)? {
            Ok(()) if value.is_empty_collection() => Err(ReadError::Damaged("a collection is empty")),
            read if input.is_at_end()? => Ok(read),
            _ => Err(ReadError::Damaged("more follows the value")),
        }
    };
    read().map_err(Rejection::Unreadable)?.map_err(Rejection::Unfit)?;
    Ok(value)
}

/// Ends a payload that holds an encoding and a value.
pub fn seal(mut body: Vec<u8>) -> Vec<u8> {
    body.extend(VERSION.to_le_bytes());
    body.extend(crc64::extend(0, &body).to_le_bytes());
    body
}

fn put_length(out: &mut Vec<u8>, len: usize) {
    match u32::try_from(len).expect("the value limit is far lower") {
        short @ ..0x40 => out.push(short as u8),
        medium @ ..0x4000 => out.extend((0x4000 | medium as u16).to_be_bytes()),
        long => out.extend([0x80].into_iter().chain(long.to_be_bytes())),
    }
}

fn put_stored(out: &mut Vec<u8>, stored: Stored) {
    put_length(out, stored.len());
    stored.append_to(out);
}

fn encode<T>(encoding: u8, len: usize, parts: impl Iterator<Item = T>, put: impl Fn(&mut Vec<u8>, T)) -> Vec<u8> {
    let mut body = vec![encoding];
    put_length(&mut body, len);
    parts.for_each(|part| put(&mut body, part));
    seal(body)
}

pub fn of_string(len: usize, chunks: impl Iterator<Item = impl AsRef<[u8]>>) -> Vec<u8> {
    encode(encoding::STRING, len, chunks, |out, chunk| out.extend_from_slice(chunk.as_ref()))
}

pub fn of_list<'a>(len: usize, elements: impl Iterator<Item = Stored<'a>>) -> Vec<u8> {
    encode(encoding::LIST, len, elements, put_stored)
}

pub fn of_set<'a>(len: usize, members: impl Iterator<Item = Stored<'a>>) -> Vec<u8> {
    encode(encoding::SET, len, members, put_stored)
}

pub fn of_hash<'a>(len: usize, pairs: impl Iterator<Item = [Stored<'a>; 2]>) -> Vec<u8> {
    encode(encoding::HASH, len, pairs.flatten(), put_stored)
}

pub fn of_sorted_set<'a>(len: usize, members: impl Iterator<Item = Scored<'a>>) -> Vec<u8> {
    encode(encoding::SORTED_SET, len, members, |out, scored| {
        put_stored(out, scored.member);
        out.extend(scored.score.to_le_bytes());
    })
}
