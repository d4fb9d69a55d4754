//! Reads the text files that an operator writes, whatever editor saved them.

use std::io;
use std::path::Path;

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();

/// The file's text in UTF-8, each line ending in LF.
pub fn read(path: &Path) -> io::Result<Vec<u8>> {
    Ok(normalize(&std::fs::read(path)?))
}

pub fn normalize(file: &[u8]) -> Vec<u8> {
    let from_utf16 = |units: &[u8], unit_of: fn([u8; 2]) -> u16| {
        let units: Vec<u16> = units.as_chunks().0.iter().copied().map(unit_of).collect();
        normalize(String::from_utf16_lossy(&units).as_bytes())
    };
    match file {
        [0xff, 0xfe, units @ ..] => from_utf16(units, u16::from_le_bytes),
        [0xfe, 0xff, units @ ..] => from_utf16(units, u16::from_be_bytes),
        _ => {
            let mut text = Vec::with_capacity(file.len() + 1);
            for line in file.strip_suffix(b"\n").unwrap_or(file).split(|&byte| byte == b'\n') {
                // Files that were joined with `cat` have a mark where each began.
                let line = line.strip_prefix(BYTE_ORDER_MARK).unwrap_or(line);
                text.extend_from_slice(line.strip_suffix(b"\r").unwrap_or(line));
                text.push(b'\n');
            }
            text
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for saved in ["a\né\n", "a\né", "a\r\né\r\n", "\u{feff}a\r\né", "\u{feff}a\n\u{feff}é\n"] {
            assert_eq!(normalize(saved.as_bytes()), "a\né\n".as_bytes(), "{saved:?}");
        }
        for bytes_of in [u16::to_le_bytes, u16::to_be_bytes] {
            let saved: Vec<u8> = "\u{feff}a\r\né\r\n".encode_utf16().flat_map(bytes_of).collect();
            assert_eq!(normalize(&saved), "a\né\n".as_bytes(), "{saved:?}");
        }
    }
}
