//! Writes a client's bytes as a Ruby or JSON string literal.

use crate::sys::append::Append;

const UPPER_HEX: &[u8; 16] = b"0123456789ABCDEF";
const LOWER_HEX: &[u8; 16] = b"0123456789abcdef";

/// Escapes can make a string six times as long, so the output's size is checked after each run of this many bytes.
const RUN_BYTES: usize = 4096;

#[derive(Clone, Copy)]
pub enum Syntax {
    /// As Ruby's `inspect` writes it. ROMA's Ruby client evaluates this text as code, so nothing may
    /// end the literal or start an interpolation.
    Ruby,
    /// The bytes must be UTF-8.
    Json,
}

impl Syntax {
    /// Appends the literal for `bytes`, and stops short if `check` refuses the length of `out`.
    pub fn write<E>(self, out: &mut Vec<u8>, bytes: &[u8], check: impl Fn(usize) -> Result<(), E>) -> Result<(), E> {
        if bytes.len() <= RUN_BYTES && is_plain(bytes) {
            out.append_all([b"\"", bytes, b"\""]);
            return check(out.len());
        }
        let numeric: &[u8] = if matches!(self, Self::Json) || bytes.is_ascii() { b"\\u00" } else { b"\\x" };
        out.push(b'"');
        for start in (0..bytes.len()).step_by(RUN_BYTES) {
            let run = start..bytes.len().min(start + RUN_BYTES);
            match self {
                _ if is_plain(&bytes[run.clone()]) => out.extend_from_slice(&bytes[run]),
                Self::Ruby => run.for_each(|at| ruby_byte(out, bytes[at], bytes.get(at + 1), numeric)),
                Self::Json => run.for_each(|at| json_byte(out, bytes[at], numeric)),
            }
            check(out.len())?;
        }
        out.push(b'"');
        Ok(())
    }
}

/// Whether neither syntax escapes any of these bytes, whatever follows them. It has no early exit, so that it is vectorised.
#[inline]
fn is_plain(bytes: &[u8]) -> bool {
    bytes
        .iter()
        .fold(true, |is_plain, byte| is_plain & matches!(byte, b' '..=b'~') & !matches!(byte, b'"' | b'#' | b'\\'))
}

#[inline]
fn ruby_byte(out: &mut Vec<u8>, byte: u8, next: Option<&u8>, numeric: &[u8]) {
    let letter = match byte {
        0x07 => Some(b'a'),
        0x0b => Some(b'v'),
        0x1b => Some(b'e'),
        b'#' if matches!(next, Some(b'{' | b'$' | b'@')) => Some(b'#'),
        _ => escape_letter(byte),
    };
    match (letter, byte) {
        (Some(letter), _) => out.extend([b'\\', letter]),
        (None, b' '..=b'~') => out.push(byte),
        (None, _) => hex_escape(out, numeric, byte, UPPER_HEX),
    }
}

#[inline]
fn json_byte(out: &mut Vec<u8>, byte: u8, numeric: &[u8]) {
    match (escape_letter(byte), byte) {
        (Some(letter), _) => out.extend([b'\\', letter]),
        (None, ..b' ') => hex_escape(out, numeric, byte, LOWER_HEX),
        (None, _) => out.push(byte),
    }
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

    fn literal(syntax: Syntax, bytes: &[u8]) -> String {
        let mut out = Vec::new();
        syntax.write(&mut out, bytes, |_| Ok::<_, ()>(())).unwrap();
        String::from_utf8(out).unwrap()
    }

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
            assert_eq!(literal(Syntax::Ruby, bytes), expected);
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
            assert_eq!(literal(Syntax::Json, text.as_bytes()), expected);
        }
    }

    #[test]
    fn a_byte_that_is_copied_as_plain_needs_no_escape() {
        for byte in (0..=u8::MAX).filter(|&byte| is_plain(&[byte])) {
            let mut out = Vec::new();
            ruby_byte(&mut out, byte, Some(&b'{'), b"");
            json_byte(&mut out, byte, b"");
            assert_eq!(out, [byte; 2]);
        }
        assert_eq!(literal(Syntax::Json, b"a plain word"), r#""a plain word""#);
    }

    #[test]
    fn an_interpolation_that_spans_two_runs_is_escaped() {
        let lead = "x".repeat(RUN_BYTES - 1);
        assert_eq!(literal(Syntax::Ruby, format!("{lead}#$y").as_bytes()), format!(r#""{lead}\#$y""#));
    }

    #[test]
    fn a_literal_stops_growing_soon_after_it_is_refused() {
        for syntax in [Syntax::Ruby, Syntax::Json] {
            let mut out = Vec::new();
            let outcome = syntax.write(&mut out, &vec![0; 1 << 20], |len| if len < 100_000 { Ok(()) } else { Err(()) });
            assert!(outcome.is_err() && out.len() < 100_000 + 6 * RUN_BYTES);
        }
    }
}
