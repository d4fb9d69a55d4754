//! Reads a file of keys. Its name gives the format: `.txt` has a key on each line, any other has
//! big-endian 32-bit numbers, and a further `.xz` means compressed.

use std::collections::HashMap;
use std::fs;
use std::hash::Hash;
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};

use crate::options::KEY_LIMIT;

/// Almost any bytes pass for numbers or lines, so files that start like these are refused by name.
const OTHER_FORMATS: [(&[u8], &str); 7] = [
    (b"\xfd7zXZ\0", "compressed with xz, so its name must end in .xz"),
    (b"\x1f\x8b\x08", "compressed with gzip; unpack it first"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd; unpack it first"),
    (b"BZh9", "compressed with bzip2; unpack it first"),
    (b"PK\x03\x04", "a zip archive; unpack it first"),
    (b"\xff\xfe", "UTF-16 text; save it as UTF-8"),
    (b"\xfe\xff", "UTF-16 text; save it as UTF-8"),
];

/// The trace's keys, numbered in order of first use so that any key fits in eight digits.
pub fn read(path: &Path) -> Result<Vec<u32>> {
    let keys = fs::read(path).map_err(Into::into).and_then(|bytes| decode(path, &bytes));
    keys.with_context(|| format!("cannot read the trace {path:?}"))
}

fn decode(name: &Path, bytes: &[u8]) -> Result<Vec<u32>> {
    let is_named = |wanted| name.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted));
    if is_named("xz") {
        let mut unpacked = Vec::new();
        lzma_rust2::XzReader::new(bytes, true).read_to_end(&mut unpacked)?;
        return decode(&name.with_extension(""), &unpacked);
    }
    if let Some((_, format)) = OTHER_FORMATS.iter().find(|(start, _)| bytes.starts_with(start)) {
        bail!("it is {format}");
    }
    let is_text = bytes.iter().all(|byte| !byte.is_ascii_control() || byte.is_ascii_whitespace());
    if is_named("txt") {
        ensure!(is_text, "it has control characters, so it is not text in UTF-8");
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes);
        let lines = text.split(|byte| b"\r\n".contains(byte)).map(<[u8]>::trim_ascii);
        return number(lines.filter(|line| !line.is_empty()));
    }
    ensure!(bytes.is_empty() || !is_text, "it is text; to read a key from each line, end its name in .txt");
    let (keys, rest) = bytes.as_chunks::<4>();
    ensure!(rest.is_empty(), "it is not a series of 32-bit keys");
    number(keys.iter())
}

fn number<K: Hash + Eq>(keys: impl Iterator<Item = K>) -> Result<Vec<u32>> {
    let mut numbers = HashMap::new();
    let renumber = |key| {
        let next = numbers.len() as u32;
        *numbers.entry(key).or_insert(next)
    };
    let trace: Vec<_> = keys.map(renumber).collect();
    ensure!(!trace.is_empty(), "it has no keys");
    ensure!(numbers.len() <= KEY_LIMIT as usize, "it has over {KEY_LIMIT} distinct keys");
    Ok(trace)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_keeps_its_repeats_however_it_was_saved() {
        let cases: [(&str, &[u8]); 5] = [
            ("t", &[u32::MAX, 7, u32::MAX, 9].map(u32::to_be_bytes).concat()),
            ("t.txt", b"a\nb\na\nc\n"),
            ("t.TXT", b"\xef\xbb\xbfa\r\nb\r\n\r\na \r\nc"),
            ("t.txt", b"a\rb\ra\rc\r"),
            ("t.txt", b"caf\xe9\ncaf\xe8\ncaf\xe9\nc\n"),
        ];
        for (name, bytes) in cases {
            assert_eq!(decode(name.as_ref(), bytes).unwrap(), [0, 1, 0, 2], "{}", bytes.escape_ascii());
        }
    }

    #[test]
    fn a_file_in_another_format_is_refused_with_the_cause() {
        let cases: [(&str, &[u8], &str); 8] = [
            ("t", b"", "no keys"),
            ("t.txt", b"\r\n", "no keys"),
            ("t", b"\0\0\0\0\0", "32-bit"),
            ("t.csv", b"a\nb\na\nc\n", ".txt"),
            ("t", b"\xfd7zXZ\0\0\0", ".xz"),
            ("t.gz", b"\x1f\x8b\x08\0", "gzip"),
            ("t.txt", b"\xff\xfea\0", "UTF-16"),
            ("t.txt", b"a\0\n\0", "control"),
        ];
        for (name, bytes, cause) in cases {
            let error = decode(name.as_ref(), bytes).unwrap_err().to_string();
            assert!(error.contains(cause), "{name} {}: {error}", bytes.escape_ascii());
        }
    }
}
