//! Frames commands for the wire. This runs while a load is planned, never while it is timed.

use anyhow::{Result, bail};
use memchr::memmem;

use super::Protocol;

/// A name that ends in `q` is the quiet form of the one without it.
#[rustfmt::skip]
const BINARY_OPCODES: &[(&str, u8)] = &[
    ("get", 0x00), ("getq", 0x09), ("getk", 0x0c), ("getkq", 0x0d),
    ("gat", 0x1d), ("gatq", 0x1e), ("gatk", 0x23), ("gatkq", 0x24), ("touch", 0x1c),
    ("set", 0x01), ("setq", 0x11), ("add", 0x02), ("addq", 0x12), ("replace", 0x03), ("replaceq", 0x13),
    ("append", 0x0e), ("appendq", 0x19), ("prepend", 0x0f), ("prependq", 0x1a),
    ("incr", 0x05), ("incrq", 0x15), ("decr", 0x06), ("decrq", 0x16),
    ("delete", 0x04), ("deleteq", 0x14), ("flush", 0x08), ("flushq", 0x18),
    ("noop", 0x0a), ("version", 0x0b), ("stat", 0x10),
];

/// Frames one command, given as words between spaces.
///
/// On the line protocols a data block is part of `command`, after a CRLF. On the binary protocol
/// the words are an operation's name, the key and the value.
pub fn frame(protocol: Protocol, command: &[u8], ttl: u32) -> Result<Vec<u8>> {
    let words: Vec<&[u8]> = command.split(|&byte| byte == b' ').filter(|word| !word.is_empty()).collect();
    Ok(match protocol {
        Protocol::Text | Protocol::Meta => [command, b"\r\n"].concat(),
        Protocol::Resp => resp(&words),
        Protocol::Binary => {
            let word = |index| words.get(index).copied().unwrap_or_default();
            let (opcode, extras) = binary_operation(word(0), ttl)?;
            binary(opcode, &extras, word(1), word(2))
        }
    })
}

pub fn resp(words: &[&[u8]]) -> Vec<u8> {
    let mut bytes = format!("*{}\r\n", words.len()).into_bytes();
    for word in words {
        bytes.extend(format!("${}\r\n", word.len()).bytes());
        bytes.extend_from_slice(word);
        bytes.extend_from_slice(b"\r\n");
    }
    bytes
}

/// A request that changes nothing, and whose reply shows that the server speaks `protocol`.
pub fn ping(protocol: Protocol) -> Vec<u8> {
    match protocol {
        Protocol::Text => b"version\r\n".to_vec(),
        Protocol::Meta => b"mn\r\n".to_vec(),
        Protocol::Binary => binary(0x0a, b"", b"", b""),
        Protocol::Resp => resp(&[b"PING"]),
    }
}

/// Requests that may be answered with a server's name or version, with the likeliest first.
pub fn identity_questions(protocol: Protocol) -> Vec<Vec<u8>> {
    match protocol {
        Protocol::Text | Protocol::Meta => vec![b"stats\r\n".to_vec(), b"version\r\n".to_vec()],
        Protocol::Binary => vec![binary(0x10, b"", b"", b"")],
        Protocol::Resp => vec![resp(&[b"INFO", b"server"]), resp(&[b"STATS"])],
    }
}

/// The request that logs in with `user:password`, or on RESP with a password alone.
pub fn login(protocol: Protocol, credentials: &str) -> Result<Vec<u8>> {
    Ok(match (protocol, credentials.split_once(':')) {
        (Protocol::Resp, None) => resp(&[b"AUTH", credentials.as_bytes()]),
        (_, None) => bail!("memcached's protocols need --authenticate USER:PASSWORD"),
        (Protocol::Resp, Some((user, password))) => resp(&[b"AUTH", user.as_bytes(), password.as_bytes()]),
        (Protocol::Binary, Some((user, password))) => {
            binary(0x21, b"", b"PLAIN", format!("\0{user}\0{password}").as_bytes())
        }
        (Protocol::Text | Protocol::Meta, Some((user, password))) => {
            format!("set auth 0 0 {}\r\n{user} {password}\r\n", credentials.len()).into_bytes()
        }
    })
}

/// Replaces every `pattern` in `bytes`, calling `replacement` only if there is one.
pub fn replace(bytes: Vec<u8>, pattern: &str, replacement: impl Fn() -> Vec<u8>) -> Vec<u8> {
    let mut replaced = Vec::new();
    let mut copied = 0;
    for found in memmem::find_iter(&bytes, pattern) {
        replaced.extend_from_slice(&bytes[copied..found]);
        replaced.extend(replacement());
        copied = found + pattern.len();
    }
    replaced.extend_from_slice(&bytes[copied..]);
    replaced
}

/// The opcode and extras of an operation.
fn binary_operation(name: &[u8], ttl: u32) -> Result<(u8, Vec<u8>)> {
    const AN_HOUR: [u8; 4] = 3600u32.to_be_bytes();
    let flags_and_ttl = [[0; 4], ttl.to_be_bytes()].concat();
    let by_one_if_present = [&1u64.to_be_bytes()[..], &[0; 8], &[0xff; 4]].concat();
    let Some(&(name, opcode)) = BINARY_OPCODES.iter().find(|(known, _)| known.as_bytes() == name) else {
        bail!("no binary operation is called `{}`", name.escape_ascii());
    };
    let extras = match name.trim_end_matches('q') {
        "set" | "add" | "replace" => flags_and_ttl,
        "incr" | "decr" => by_one_if_present,
        "touch" | "gat" | "gatk" => AN_HOUR.to_vec(),
        _ => Vec::new(),
    };
    Ok((opcode, extras))
}

fn binary(opcode: u8, extras: &[u8], key: &[u8], value: &[u8]) -> Vec<u8> {
    let body_len = extras.len() + key.len() + value.len();
    let mut header = [0; 24];
    header[..2].copy_from_slice(&[0x80, opcode]);
    header[2..4].copy_from_slice(&(key.len() as u16).to_be_bytes());
    header[4] = extras.len() as u8;
    header[8..12].copy_from_slice(&(body_len as u32).to_be_bytes());
    [&header, extras, key, value].concat()
}
