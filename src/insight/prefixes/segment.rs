//! Cuts a key into segments, and puts `*` for those that look like ids.
//!
//! Invariant: a segment holds only ASCII letters, digits, separators and `*`, so it can stand in any reply or metric.

use arrayvec::ArrayString;

use crate::store::KeyStart;

const SEPARATORS: [char; 9] = [':', '/', '_', '.', '-', '|', '#', '{', '}'];
const LONGEST_WORD: usize = 32;
const LONGEST_GAP: usize = 4;
const MOST_SEGMENTS: usize = 10;

/// A word and the separators after it, such as `user:`, `*:` or `page*`. Only a key's last has no separator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct KeySegment(ArrayString<{ LONGEST_WORD + 1 + LONGEST_GAP }>);

fn is_separator(byte: &u8) -> bool {
    SEPARATORS.contains(&char::from(*byte))
}

fn split_while(bytes: &[u8], is_in: impl Fn(&u8) -> bool) -> (&[u8], &[u8]) {
    bytes.split_at(bytes.iter().take_while(|byte| is_in(byte)).count())
}

/// The start of a word that names a kind of key: all of `user` and `i18n`, and `user` of `user7` and `user?id=7`.
fn name_in(word: &[u8], is_first: bool) -> &[u8] {
    let (plain, _) = split_while(word, u8::is_ascii_alphanumeric);
    let name = &plain[..plain.iter().rposition(u8::is_ascii_alphabetic).map_or(0, |last| last + 1)];
    let (digits, is_hex) =
        (name.iter().filter(|byte| byte.is_ascii_digit()).count(), name.iter().all(u8::is_ascii_hexdigit));
    let is_name = match (digits, name.len() == word.len()) {
        (0, true) => true,
        (0, false) => is_first || !is_hex || name.len() > 2,
        (1 | 2, true) => !is_hex,
        _ => false,
    };
    if is_name && name.len() <= LONGEST_WORD { name } else { &[] }
}

impl KeySegment {
    fn new(name: &[u8], is_partial: bool, gap: &[u8]) -> Self {
        let star: &[u8] = if is_partial { b"*" } else { b"" };
        let mut text = ArrayString::new();
        name.iter().chain(star).chain(gap.iter().take(LONGEST_GAP)).for_each(|&byte| text.push(byte.into()));
        Self(text)
    }

    /// Leaves out a last segment that would be `*` alone.
    pub fn all_of(key: &KeyStart) -> impl Iterator<Item = Self> {
        let (mut rest, mut is_first) = (&key.bytes[..], true);
        let next = move || {
            let (mut word, mut after) = split_while(rest, |byte| !is_separator(byte));
            // Django starts its keys with a version, as in `:1:`.
            let is_version = |rest: &[u8]| matches!(rest, [b':', b'0'..=b'9', b':', ..]);
            let is_first = std::mem::take(&mut is_first);
            let name = if is_first && is_version(rest) {
                (word, after) = rest.split_at(2);
                word
            } else {
                name_in(word, is_first)
            };
            let gap;
            (gap, rest) = split_while(after, is_separator);
            let is_nameless_end = gap.is_empty() && (name.is_empty() || key.bytes.is_full());
            (!is_nameless_end).then(|| Self::new(name, name.len() < word.len(), gap))
        };
        // The parts of one id, such as a UUID or a date, are one `*`.
        let mut segments = std::iter::from_fn(next).fuse().peekable();
        let joined = move || {
            let mut segment = segments.next()?;
            while let Some(next) = segments.next_if(|next| segment.is_wild() && next.is_wild()) {
                segment = next;
            }
            Some(segment)
        };
        std::iter::from_fn(joined).take(MOST_SEGMENTS)
    }

    pub fn is_wild(&self) -> bool {
        self.0.starts_with('*')
    }

    pub fn is_last(&self) -> bool {
        !self.0.ends_with(SEPARATORS)
    }

    /// With `*` for its word, unless it is a key's last.
    pub fn wild(&self) -> Option<Self> {
        let gap = &self.0[self.0.trim_end_matches(SEPARATORS).len()..];
        (!gap.is_empty()).then(|| Self::new(b"", true, gap.as_bytes()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// A pattern with more at its end. Two `*` with only separators between them become one.
pub fn extended(pattern: &str, more: &str) -> String {
    match (pattern.trim_end_matches(SEPARATORS), more.strip_prefix('*')) {
        (start, Some(rest)) if start.ends_with('*') => [start, rest].concat(),
        _ => [pattern, more].concat(),
    }
}
