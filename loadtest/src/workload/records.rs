//! Real values, from files. A key always has the same record, so a reply can be checked against it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use super::template::DIGITS;

/// A reply is checked by its first and its last bytes where it arrives in pieces.
const SHORTEST: usize = 2 * DIGITS;
const LINE_EXTENSIONS: [&str; 3] = ["txt", "jsonl", "ndjson"];

pub struct Records(Vec<RecordFile>);

struct RecordFile {
    bytes: Vec<u8>,
    records: Vec<Range<usize>>,
}

impl Records {
    pub fn read(paths: &[PathBuf]) -> Result<Self> {
        let read =
            |path: &PathBuf| RecordFile::read(path).with_context(|| format!("cannot read records from {path:?}"));
        Ok(Self(paths.iter().map(read).collect::<Result<_>>()?))
    }

    pub fn lens(&self) -> impl Iterator<Item = usize> {
        self.0.iter().flat_map(|file| file.records.iter().map(Range::len))
    }

    /// Keys take the files in turn, and each file's records in turn.
    #[inline]
    pub fn of(&self, key: u32) -> &[u8] {
        let file = &self.0[key as usize % self.0.len()];
        &file.bytes[file.records[key as usize / self.0.len() % file.records.len()].clone()]
    }
}

impl RecordFile {
    fn read(path: &Path) -> Result<Self> {
        let has_lines =
            path.extension().is_some_and(|extension| LINE_EXTENSIONS.iter().any(|lines| extension == *lines));
        Self::parse(fs::read(path)?, has_lines)
    }

    fn parse(bytes: Vec<u8>, has_lines: bool) -> Result<Self> {
        let (mut records, mut at) = (Vec::new(), 0);
        while at < bytes.len() {
            let record = if has_lines {
                at..memchr::memchr(b'\n', &bytes[at..]).map_or(bytes.len(), |len| at + len)
            } else {
                let len = bytes[at..].first_chunk().map(|len| u32::from_be_bytes(*len) as usize);
                let record = len.map(|len| at + 4..at + 4 + len).filter(|record| record.end <= bytes.len());
                record.context("a record's length runs past the end; a file of lines is named .txt or .jsonl")?
            };
            at = record.end + usize::from(has_lines);
            records.extend(Some(record).filter(|record| record.len() >= SHORTEST));
        }
        ensure!(!records.is_empty(), "it has no record of {SHORTEST} bytes or more");
        // A file is often in some order, which popular keys should not follow.
        fastrand::Rng::with_seed(1).shuffle(&mut records);
        Ok(Self { bytes, records })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_of_lines_and_of_counted_records_are_read_or_refused() {
        let (first, second) = ("a record with some words", "another\0record, as long");
        let counted = |record: &str| [&(record.len() as u32).to_be_bytes(), record.as_bytes()].concat();
        let cases = [
            (format!("{first}\n\nshort\n{second}").into_bytes(), true, Ok(())),
            ([counted(first), counted(""), counted(second)].concat(), false, Ok(())),
            (counted(first)[..20].to_vec(), false, Err("past the end")),
            ([counted(first), vec![0]].concat(), false, Err("past the end")),
            (b"short\n".to_vec(), true, Err("no record")),
        ];
        for (bytes, has_lines, expected) in cases {
            match (RecordFile::parse(bytes, has_lines), expected) {
                (Ok(file), Ok(())) => {
                    let records = Records(vec![file]);
                    let mut read = [2, 3].map(|key| records.of(key));
                    read.sort_unstable();
                    assert_eq!(read, [first, second].map(str::as_bytes));
                }
                (outcome, expected) => assert!(outcome.err().unwrap().to_string().contains(expected.unwrap_err())),
            }
        }
    }
}
