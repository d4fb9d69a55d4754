//! The frame of a saved file: a header, then checksummed chunks of records. See `docs/warm-restart.md`.

use super::record::RecordReader;

const MAGIC: [u8; 8] = *b"ostia\0\r\n";
/// Each earlier format is this one without some kinds of item.
pub const VERSION: u32 = 2;
pub const HEADER_BYTES: usize = 64;
pub const CHUNK_HEADER_BYTES: usize = 12;
const SPENT: u32 = 1;
const REFUSING: u32 = 2;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FileHeader {
    /// A server has served from this file, so its contents may be out of date.
    pub spent: bool,
    /// The server that saved it did not evict.
    pub refusing: bool,
    pub saved_unix_ms: i64,
    pub file_bytes: u64,
    pub memory_limit: u64,
    /// No CAS value from here on was issued.
    pub next_cas: u64,
    /// When a delayed `flush_all` is due, or `i64::MAX`.
    pub flush_unix_ms: i64,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Unreadable {
    Foreign,
    Damaged,
    Newer(u32),
}

/// Whether the checksum shows that the version was ours when the header was written.
fn is_ours_but_for_the_version(header: &[u8]) -> bool {
    let Some((fields, checksum)) = header.split_last_chunk().filter(|_| header.len() == HEADER_BYTES) else {
        return false;
    };
    (1..=VERSION).any(|version| {
        let restored = [&MAGIC[..], &version.to_le_bytes(), &fields[MAGIC.len() + size_of_val(&VERSION)..]].concat();
        crc32fast::hash(&restored).to_le_bytes() == *checksum
    })
}

impl FileHeader {
    pub fn encode(&self) -> Vec<u8> {
        self.encode_as(VERSION)
    }

    fn encode_as(&self, version: u32) -> Vec<u8> {
        let marks = (u32::from(self.spent) * SPENT) | (u32::from(self.refusing) * REFUSING);
        let mut bytes = [
            &MAGIC[..],
            &version.to_le_bytes(),
            &marks.to_le_bytes(),
            &self.saved_unix_ms.to_le_bytes(),
            &self.file_bytes.to_le_bytes(),
            &self.memory_limit.to_le_bytes(),
            &self.next_cas.to_le_bytes(),
            &self.flush_unix_ms.to_le_bytes(),
            &[0; 4],
        ]
        .concat();
        bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
        bytes
    }

    /// `bytes` are the file's first `HEADER_BYTES`, or all of a shorter one.
    pub fn decode(bytes: &[u8]) -> Result<Self, Unreadable> {
        let mut reader = RecordReader(bytes.strip_prefix(&MAGIC).ok_or(Unreadable::Foreign)?);
        // Later formats keep the magic and the version where they are, and nothing else is assumed of them.
        let version = match reader.array().map(u32::from_le_bytes) {
            Some(version @ 1..=VERSION) => version,
            Some(version @ 1..) if !is_ours_but_for_the_version(bytes) => return Err(Unreadable::Newer(version)),
            _ => return Err(Unreadable::Damaged),
        };
        let mut read = || {
            let marks = u32::from_le_bytes(reader.array()?);
            let header = Self {
                spent: marks & SPENT != 0,
                refusing: marks & REFUSING != 0,
                saved_unix_ms: i64::from_le_bytes(reader.array()?),
                file_bytes: u64::from_le_bytes(reader.array()?),
                memory_limit: u64::from_le_bytes(reader.array()?),
                next_cas: u64::from_le_bytes(reader.array()?),
                flush_unix_ms: i64::from_le_bytes(reader.array()?),
            };
            (header.encode_as(version) == bytes && header.next_cas < 1 << 63).then_some(header)
        };
        read().ok_or(Unreadable::Damaged)
    }

    /// The checksum also covers the save's time and the chunk's place, so a chunk is good nowhere else.
    pub fn chunk_header(&self, offset: u64, records: &[u8]) -> [u8; CHUNK_HEADER_BYTES] {
        let mut checksum = crc32fast::Hasher::new();
        checksum.update(&self.saved_unix_ms.to_le_bytes());
        checksum.update(&offset.to_le_bytes());
        checksum.update(records);
        let mut bytes = [0; CHUNK_HEADER_BYTES];
        bytes[..8].copy_from_slice(&(records.len() as u64).to_le_bytes());
        bytes[8..].copy_from_slice(&checksum.finalize().to_le_bytes());
        bytes
    }
}
