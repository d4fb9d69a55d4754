//! The escapes, placeholders and quotes within one line of a transcript.

pub enum Piece<'a> {
    Literal(Vec<u8>),
    Hole(&'a str),
}

/// Splits `text` at its placeholders, resolving escapes and repeats. A literal comes first and last.
pub fn pieces(mut text: &str) -> Vec<Piece<'_>> {
    let mut pieces = Vec::new();
    let mut literal = Vec::new();
    while let Some((before, after)) = text.split_once("%{")
        && let Some((hole, after)) = after.split_once('}')
    {
        literal.extend(unescape(before));
        match hole.rsplit_once('*').map(|(unit, n)| (unit, n.parse())) {
            Some((unit, Ok(count))) => literal.extend(unescape(unit).repeat(count)),
            _ => pieces.extend([Piece::Literal(literal.split_off(0)), Piece::Hole(hole)]),
        }
        text = after;
    }
    literal.extend(unescape(text));
    pieces.push(Piece::Literal(literal));
    pieces
}

pub fn unescape(text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut rest = text;
    while let Some((plain, escape)) = rest.split_once('\\') {
        let (byte, length) = match escape.as_bytes() {
            [b'r', ..] => (b'\r', 1),
            [b'n', ..] => (b'\n', 1),
            [b'\\', ..] => (b'\\', 1),
            [b'x', _, _, ..] => (u8::from_str_radix(&escape[1..3], 16).expect("hex"), 3),
            _ => panic!("unknown escape in {text}"),
        };
        bytes.extend(plain.bytes().chain([byte]));
        rest = &escape[length..];
    }
    bytes.extend(rest.bytes());
    bytes
}

/// Splits at spaces outside quotes. Unlike a shell, it leaves backslashes for `unescape`.
pub fn split_words(text: &str) -> Vec<String> {
    let mut words = Vec::new();
    let mut word: Option<String> = None;
    let mut open_quote = None;
    for character in text.chars() {
        match (open_quote, character) {
            (None, ' ') => words.extend(word.take()),
            (None, '"' | '\'') => {
                open_quote = Some(character);
                word.get_or_insert_default();
            }
            _ if open_quote == Some(character) => open_quote = None,
            _ => word.get_or_insert_default().push(character),
        }
    }
    words.extend(word);
    words
}
