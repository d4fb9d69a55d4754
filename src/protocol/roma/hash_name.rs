//! ROMA's clients send a key as `<key>` ESC `<hash name>`, by default with the name `roma`.
//!
//! That name is no part of the stored key. Any other is, and so acts as a namespace.

use memchr::memchr;

const ESCAPE: u8 = 0x1b;

/// The key that the store knows.
#[inline(always)]
pub fn strip(sent: &[u8]) -> &[u8] {
    sent.strip_suffix(b"\x1broma").filter(|key| !key.is_empty()).unwrap_or(sent)
}

/// The key without any hash name, by which the clients look it up in some replies.
#[inline]
pub fn cut(sent: &[u8]) -> &[u8] {
    memchr(ESCAPE, sent).filter(|&at| at > 0).map_or(sent, |at| &sent[..at])
}

pub fn is_present(sent: &[u8]) -> bool {
    cut(sent).len() < sent.len()
}
