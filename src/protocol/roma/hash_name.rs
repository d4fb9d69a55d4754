//! ROMA's clients send a key as `<key>` ESC `<hash name>`, by default with the name `roma`.
//!
//! That name is no part of the stored key. Any other is, and so acts as a namespace.

use memchr::memchr;

use crate::command::Context;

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

#[inline(always)]
pub fn is_default(sent: &[u8]) -> bool {
    strip(sent).len() < sent.len()
}

pub fn may_be_present(sent: &[u8]) -> bool {
    cut(sent).len() < sent.len()
}

/// Whether a key of one of memcached's commands is from one of ROMA's clients. On a server that has none, an ESC is a
/// byte like any other.
#[inline(always)]
pub fn is_present(sent: &[u8], cx: &Context) -> bool {
    is_default(sent) || cx.instance.has_roma_clients() && may_be_present(sent)
}
