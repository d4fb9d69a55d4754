//! A whole file: a header, then keys among other records, and a checksum.

use std::io::BufRead;

use super::encoding::REDIS_KEY_METADATA;
use super::input::Input;
use super::{RdbValue, ReadError, Unfit, Vendor, shown, skip};
use crate::store::MAX_KEY_BYTES;

const VALKEY_SLOT_IMPORT: u8 = 243;
const SLOT_SIZES: u8 = 244;
const FUNCTIONS: u8 = 245;
const MODULE_STATE: u8 = 247;
const IDLE_TIME: u8 = 248;
const FREQUENCY: u8 = 249;
const PROPERTY: u8 = 250;
const DATABASE_SIZES: u8 = 251;
const EXPIRY_MS: u8 = 252;
const EXPIRY_SECS: u8 = 253;
const DATABASE: u8 = 254;
const END: u8 = 255;

/// Earlier files end without one.
const FIRST_VERSION_WITH_CHECKSUM: u32 = 5;
/// A key of up to this length is read, so that it can at least be named.
const LONGEST_NAMED_KEY: usize = 16 * MAX_KEY_BYTES;
const LONGEST_PROPERTY: usize = 64;

/// One key of a file. Its name and its database may be beyond the store's limits.
pub struct Saved<'a> {
    pub db: u64,
    pub key: &'a [u8],
    pub expires_unix_ms: Option<i64>,
    pub idle_secs: Option<u64>,
    pub value: Result<&'a RdbValue, Unfit>,
}

pub struct FileReader<R> {
    input: Input<R>,
    vendor: Vendor,
    version: u32,
    db: u64,
    key: Vec<u8>,
    value: RdbValue,
    /// How many libraries of functions have been passed over.
    pub function_libraries: usize,
    /// In a copy for a replica, the database of the commands that follow it.
    pub stream_db: Option<u64>,
}

impl<R: BufRead> FileReader<R> {
    /// Any version is taken. A new one only adds encodings and records, and one of those ends the reading.
    pub fn open(source: R, value_limit: usize) -> Result<Self, ReadError> {
        let mut input = Input::new(source);
        let header: [u8; 9] = input.array()?;
        let named = |name: &[u8], vendor| Some((vendor, decimal(header.strip_prefix(name)?)?));
        let (vendor, version) = named(b"REDIS", Vendor::Redis)
            .or_else(|| named(b"VALKEY", Vendor::Valkey))
            .ok_or_else(|| ReadError::Unknown("it is not an RDB file".into()))?;
        let (key, value) = (Vec::new(), RdbValue::new(value_limit));
        Ok(Self { input, vendor, version, db: 0, key, value, function_libraries: 0, stream_db: None })
    }

    /// Gives `None` once the end has been read and its checksum is right. Until then, any key may be a damaged one.
    pub fn next_key(&mut self) -> Result<Option<Saved<'_>>, ReadError> {
        let (mut expires_unix_ms, mut idle_secs) = (None, None);
        let encoding = loop {
            let input = &mut self.input;
            match (input.byte()?, self.vendor) {
                (END, _) => return self.end().map(|()| None),
                (DATABASE, _) => self.db = input.length()?,
                (EXPIRY_SECS, _) => expires_unix_ms = Some(i64::from(i32::from_le_bytes(input.array()?)) * 1000),
                (EXPIRY_MS, _) => expires_unix_ms = Some(i64::from_le_bytes(input.array()?)),
                (IDLE_TIME, _) => idle_secs = Some(input.length()?),
                (FREQUENCY, _) => input.skip(1)?,
                (DATABASE_SIZES, _) => input.skip_lengths(2)?,
                (SLOT_SIZES, _) => input.skip_lengths(3)?,
                (PROPERTY, _) => self.property()?,
                (MODULE_STATE, _) => input.skip_lengths(1).and_then(|()| skip::module_data(input))?,
                (FUNCTIONS, _) => input.skip_string().map(|()| self.function_libraries += 1)?,
                (REDIS_KEY_METADATA, Vendor::Redis) => skip::key_metadata(input)?,
                (VALKEY_SLOT_IMPORT, Vendor::Valkey) => {
                    return Err(ReadError::Unknown("it holds slots that were only partly migrated".into()));
                }
                (record @ 128.., _) => {
                    return Err(ReadError::Unknown(format!(
                        "it has a record, number {record}, that ostia does not know"
                    )));
                }
                (encoding, _) => break encoding,
            }
        };
        let is_named = self.input.string(LONGEST_NAMED_KEY, &mut self.key)?;
        let read = self.value.read(&mut self.input, encoding, self.vendor).map_err(|fault| match fault {
            ReadError::Unknown(what) => {
                ReadError::Unknown(format!("the key {} cannot be read: {what}", shown(&self.key)))
            }
            fault => fault,
        })?;
        let value = if is_named { read.map(|()| &self.value) } else { Err(Unfit::TooLarge) };
        Ok(Some(Saved { db: self.db, key: &self.key, expires_unix_ms, idle_secs, value }))
    }

    fn property(&mut self) -> Result<(), ReadError> {
        self.input.string(LONGEST_PROPERTY, &mut self.key)?;
        let is_stream_db = self.key == b"repl-stream-db";
        self.input.string(LONGEST_PROPERTY, &mut self.key)?;
        if is_stream_db {
            self.stream_db = decimal(&self.key).map(u64::from);
        }
        Ok(())
    }

    fn end(&mut self) -> Result<(), ReadError> {
        let computed = self.input.checksum();
        // A server that is set not to compute one writes zeros.
        let is_right = self.version < FIRST_VERSION_WITH_CHECKSUM
            || [0, computed].contains(&u64::from_le_bytes(self.input.array()?));
        if is_right { Ok(()) } else { Err(ReadError::Damaged("its checksum is wrong")) }
    }
}

fn decimal(digits: &[u8]) -> Option<u32> {
    str::from_utf8(digits).ok()?.parse().ok()
}
