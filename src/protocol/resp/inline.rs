//! Splits an inline command into words, with the quoting that redis-cli uses.

/// `None` if a quote is left open, or is followed by anything but white space.
pub(super) fn split(line: &[u8]) -> Option<Vec<Vec<u8>>> {
    let mut words = Vec::new();
    let mut rest = line.trim_ascii();
    while !rest.is_empty() {
        let bare = rest.iter().position(|byte| byte.is_ascii_whitespace() || b"\"'".contains(byte));
        let mut word = rest.split_off(..bare.unwrap_or(rest.len()))?.to_vec();
        if let [quote @ (b'"' | b'\''), inside @ ..] = rest {
            rest = unquote(*quote, inside, &mut word)?;
            if rest.first().is_some_and(|byte| !byte.is_ascii_whitespace()) {
                return None;
            }
        }
        words.push(word);
        rest = rest.trim_ascii_start();
    }
    Some(words)
}

/// Returns what follows the closing quote.
fn unquote<'a>(quote: u8, mut text: &'a [u8], word: &mut Vec<u8>) -> Option<&'a [u8]> {
    let hex = |digit: &u8| char::from(*digit).to_digit(16).map(|value| value as u8);
    loop {
        let (byte, taken) = match (quote, text) {
            (_, []) => return None,
            (_, [first, rest @ ..]) if *first == quote => return Some(rest),
            (b'"', [b'\\', b'x', high, low, ..]) if hex(high).and(hex(low)).is_some() => {
                (hex(high)? * 16 + hex(low)?, 4)
            }
            (b'"', [b'\\', b'n', ..]) => (b'\n', 2),
            (b'"', [b'\\', b'r', ..]) => (b'\r', 2),
            (b'"', [b'\\', b't', ..]) => (b'\t', 2),
            (b'"', [b'\\', b'b', ..]) => (8, 2),
            (b'"', [b'\\', b'a', ..]) => (7, 2),
            (b'"', [b'\\', escaped, ..]) | (_, [b'\\', escaped @ b'\'', ..]) => (*escaped, 2),
            (_, [byte, ..]) => (*byte, 1),
        };
        word.push(byte);
        text = &text[taken..];
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn words_follow_their_quotes() {
        let cases: [(&str, Option<&[&str]>); 7] = [
            (" \r", Some(&[])),
            ("SET  k\tv\r", Some(&["SET", "k", "v"])),
            (r#"a"b c" "" "\x41\n\"\xZ""#, Some(&["ab c", "", "A\n\"xZ"])),
            (r"'a\'b\n' c\n", Some(&[r"a'b\n", r"c\n"])),
            (r#""open"#, None),
            (r#""open\"#, None),
            ("'a'b", None),
        ];
        for (line, expected) in cases {
            let expected = expected.map(|words| words.iter().map(|word| word.as_bytes().to_vec()).collect());
            assert_eq!(split(line.as_bytes()), expected, "{line:?}");
        }
    }
}
