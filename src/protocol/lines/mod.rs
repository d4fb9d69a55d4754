//! Lines, words and data blocks: the framing that memcached's classic and meta commands share with ROMA's.

pub mod reply;

use memchr::memchr;

use crate::command::number;
use crate::protocol::driver::Resume;

/// The longest key of memcached's and ROMA's protocols. Redis's keys may be longer.
pub const MAX_MEMCACHED_KEY_BYTES: usize = 250;
/// The longest line of a multi-key get, and of any other command.
const MAX_GET_LINE_BYTES: usize = 4 << 20;
const MAX_LINE_BYTES: usize = 64 << 10;

pub enum Line<'a> {
    /// `text` lacks the line ending, which is LF with or without CR; `len` includes it.
    Whole {
        text: &'a [u8],
        len: usize,
    },
    Partial,
    TooLong,
}

#[inline(always)]
pub fn line<'a>(input: &'a [u8], resume: &mut Resume) -> Line<'a> {
    let newline = memchr(b'\n', &input[resume.offset..]).map(|at| resume.offset + at);
    let len = newline.unwrap_or(input.len());
    resume.offset = len;
    let is_get = || input.starts_with(b"get") || input.starts_with(b"gat");
    match newline {
        _ if len > MAX_LINE_BYTES && (len > MAX_GET_LINE_BYTES || !is_get()) => Line::TooLong,
        Some(end) => Line::Whole { text: input[..end].strip_suffix(b"\r").unwrap_or(&input[..end]), len: end + 1 },
        None => Line::Partial,
    }
}

/// Where the first space or line feed is.
#[inline(always)]
pub fn word_end(bytes: &[u8]) -> Option<usize> {
    // Keys are short, so a search that is inlined beats a call to the widest one.
    #[cfg(target_arch = "x86_64")]
    if let Some(search) = memchr::arch::x86_64::sse2::memchr::Two::new(b' ', b'\n') {
        return search.find(bytes);
    }
    memchr::memchr2(b' ', b'\n', bytes)
}

/// The words of a line, between runs of spaces.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Words<'a>(pub &'a [u8]);

impl<'a> Words<'a> {
    /// The next word, which is likely to be long.
    #[inline(always)]
    pub fn next_key(&mut self) -> Option<&'a [u8]> {
        self.next_by(word_end)
    }

    #[inline(always)]
    fn next_by(&mut self, find_space: impl Fn(&[u8]) -> Option<usize>) -> Option<&'a [u8]> {
        while let [b' ', rest @ ..] = self.0 {
            self.0 = rest;
        }
        let word;
        (word, self.0) = self.0.split_at(find_space(self.0).unwrap_or(self.0.len()));
        (!word.is_empty()).then_some(word)
    }
}

impl<'a> Iterator for Words<'a> {
    type Item = &'a [u8];

    #[inline(always)]
    fn next(&mut self) -> Option<&'a [u8]> {
        self.next_by(|rest| rest.iter().position(|&byte| byte == b' '))
    }
}

/// Whether the last word names a version of HTTP.
pub fn ends_as_http(words: Words) -> bool {
    words.last().is_some_and(|word| word.starts_with(b"HTTP/"))
}

/// Takes a final `noreply` off the words.
#[inline(always)]
pub fn strip_noreply(words: &mut Words) -> bool {
    words.0.trim_ascii_end().strip_suffix(b" noreply").map(|rest| words.0 = rest).is_some()
}

/// The announced length of a data block, within what memcached reads as one.
#[inline(always)]
pub fn block_len(word: &[u8]) -> Option<usize> {
    number::unsigned(word).filter(|&len| len <= i32::MAX as u64 - 2).map(|len| len as usize)
}

pub enum Block<'a> {
    Whole(&'a [u8]),
    Partial,
    /// It does not end in CRLF.
    Unterminated,
}

/// The data block of `len` bytes that starts at `start`. It ends at `start + len + 2`.
#[inline(always)]
pub fn block(input: &[u8], start: usize, len: usize) -> Block<'_> {
    match input.get(start..start + len + 2).map(|block| block.strip_suffix(b"\r\n")) {
        Some(Some(data)) => Block::Whole(data),
        Some(None) => Block::Unterminated,
        None => Block::Partial,
    }
}
