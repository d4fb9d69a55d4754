//! A script's first line, such as `#!lua flags=no-writes`, which declares what the script may do.

use super::error::{Outcome, quoted};
use super::inline;
use crate::script::MAX_SOURCE_BYTES;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Flags {
    pub no_writes: bool,
    /// It starts even when the cache is refusing writes.
    pub allow_oom: bool,
    pub no_cluster: bool,
    pub allow_cross_slot_keys: bool,
}

/// `None` for a script without such a line. That one declares nothing, so each of its commands is judged as it comes.
#[inline]
pub fn flags(source: &[u8]) -> Outcome<Option<Flags>> {
    if source.starts_with(b"#!") { parse(source).map(Some) } else { Ok(None) }
}

fn parse(source: &[u8]) -> Outcome<Flags> {
    // A source that is too long has yet to be refused, and its words would each take memory.
    let head = &source[..source.len().min(MAX_SOURCE_BYTES)];
    let line = &head[..memchr::memchr(b'\n', head).ok_or("ERR Invalid script shebang")?];
    let words = inline::split(line).unwrap_or_default();
    let (engine, options) = words.split_first().ok_or("ERR Invalid engine in script shebang")?;
    if engine != b"#!lua" {
        return Err(format!("ERR Unexpected engine in script shebang: {}", quoted(engine)).into());
    }
    let mut flags = Flags::default();
    for option in options {
        let unknown = || format!("ERR Unknown lua shebang option: {}", quoted(option));
        let names = option.strip_prefix(b"flags=").ok_or_else(unknown)?;
        for name in names.split(|&byte| byte == b',').filter(|_| !names.is_empty()) {
            *match name {
                b"no-writes" => &mut flags.no_writes,
                b"allow-oom" => &mut flags.allow_oom,
                // A replica goes on serving reads when it has lost its primary, so there is nothing to allow.
                b"allow-stale" => continue,
                b"no-cluster" => &mut flags.no_cluster,
                b"allow-cross-slot-keys" => &mut flags.allow_cross_slot_keys,
                _ => return Err(format!("ERR Unexpected flag in script shebang: {}", quoted(name)).into()),
            } = true;
        }
    }
    Ok(flags)
}
