//! Writes a client's bytes as a Ruby or JSON string literal.

const UPPER_HEX: &[u8; 16] = b"0123456789ABCDEF";
const LOWER_HEX: &[u8; 16] = b"0123456789abcdef";

/// Writes `bytes` as Ruby's `inspect` does. ROMA's Ruby client evaluates this text as code, so
/// nothing may end the literal or start an interpolation.
pub fn ruby_string(out: &mut Vec<u8>, bytes: &[u8]) {
    let numeric: &[u8] = if bytes.is_ascii() { b"\\u00" } else { b"\\x" };
    out.push(b'"');
    for (index, &byte) in bytes.iter().enumerate() {
        let letter = match byte {
            0x07 => Some(b'a'),
            0x0b => Some(b'v'),
            0x1b => Some(b'e'),
            b'#' if matches!(bytes.get(index + 1), Some(b'{' | b'$' | b'@')) => Some(b'#'),
            _ => escape_letter(byte),
        };
        match (letter, byte) {
            (Some(letter), _) => out.extend([b'\\', letter]),
            (None, b' '..=b'~') => out.push(byte),
            (None, _) => hex_escape(out, numeric, byte, UPPER_HEX),
        }
    }
    out.push(b'"');
}

/// Writes `text`, which is UTF-8, as a JSON string.
pub fn json_string(out: &mut Vec<u8>, text: &[u8]) {
    out.push(b'"');
    for &byte in text {
        match (escape_letter(byte), byte) {
            (Some(letter), _) => out.extend([b'\\', letter]),
            (None, ..b' ') => hex_escape(out, b"\\u00", byte, LOWER_HEX),
            (None, _) => out.push(byte),
        }
    }
    out.push(b'"');
}

/// The escapes that Ruby and JSON share.
fn escape_letter(byte: u8) -> Option<u8> {
    match byte {
        b'"' | b'\\' => Some(byte),
        0x08 => Some(b'b'),
        b'\t' => Some(b't'),
        b'\n' => Some(b'n'),
        0x0c => Some(b'f'),
        b'\r' => Some(b'r'),
        _ => None,
    }
}

fn hex_escape(out: &mut Vec<u8>, prefix: &[u8], byte: u8, digits: &[u8; 16]) {
    out.extend_from_slice(prefix);
    out.extend([byte >> 4, byte & 15].map(|nibble| digits[usize::from(nibble)]));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ruby_text_cannot_end_its_literal_or_interpolate() {
        let cases: [(&[u8], &str); 7] = [
            (b"", r#""""#),
            (br#"a"b\c/"#, r#""a\"b\\c/""#),
            (b"#{x} #$y #@z # #", r##""\#{x} \#$y \#@z # #""##),
            (b"##{", r##""#\#{""##),
            (b"\x07\x08\t\n\x0b\x0c\r\x1b", r#""\a\b\t\n\v\f\r\e""#),
            (b"\x00\x1f\x7f", r#""\u0000\u001F\u007F""#),
            (b"\x1f\x7f\xe3\x81\x82", r#""\x1F\x7F\xE3\x81\x82""#),
        ];
        for (bytes, expected) in cases {
            let mut out = Vec::new();
            ruby_string(&mut out, bytes);
            assert_eq!(String::from_utf8_lossy(&out), expected);
        }
    }

    #[test]
    fn json_escapes_only_quotes_backslashes_and_controls() {
        let cases = [
            (r#"a"b\c/#{"#, r#""a\"b\\c/#{""#),
            ("\x07\x08\t\n\x0b\x0c\r\x1b", r#""\u0007\b\t\n\u000b\f\r\u001b""#),
            ("\x7fあ", "\"\x7fあ\""),
        ];
        for (text, expected) in cases {
            let mut out = Vec::new();
            json_string(&mut out, text.as_bytes());
            assert_eq!(String::from_utf8_lossy(&out), expected);
        }
    }
}
