//! Requests rendered once, with eight-byte holes that are patched for each use.
//!
//! A key is its prefix, padding and eight digits, so a request's length does not depend on the
//! key. A value repeats those digits at its start and end, which is how a reply is checked.
//! Between them is noise that depends on the key, so that no server can compress it.
//!
//! | placeholder | stands for |
//! | --- | --- |
//! | `__key__`, `__data__`, `__size__` | the key, a value for it, that value's length |
//! | `__ttl__`, `__ex__` | the expiry in seconds; `EX` and that number, unless it is 0 |
//! | `__elements__`, `__last__` | the size of a collection, and its last index |
//! | `__field__` | one of that many field names |
//! | `__member__`, `__score__` | one of that many members of 20 bytes; a random number below that many |
//! | `__limiter__` | the SHA-1 of the rate-limiter script |

use anyhow::Result;
use aws_lc_rs::digest::{SHA1_FOR_LEGACY_USE_ONLY, digest};
use fastrand::Rng;

use super::catalog::LIMITER_SCRIPT;
use crate::protocol::Protocol;
use crate::protocol::request::{frame, replace};

/// The last eight bytes of a key: its number in decimal.
pub type Digits = [u8; 8];
pub const DIGITS: usize = size_of::<Digits>();

/// Starts a hole while a request is rendered; no text holds these bytes.
/// Five digits follow: which of the request's keys belongs there, or `FIELD_SLOT`.
const MARK: &[u8; 3] = b"\xff\xfe\xfd";
const FIELD_SLOT: usize = 99_999;
/// Added to the slot of the hole that starts a value.
const VALUE_START: usize = 50_000;
/// A shorter value is too short to be worth compressing, and has letters in place of noise.
const LEAST_NOISY_BYTES: usize = 64;
/// Values of this length share their noise, which would take the generator too long to change.
const SHARED_NOISE_BYTES: usize = 64 << 10;

/// Writes a number below 10^8 in decimal, dividing all its parts at once within one word.
#[inline(always)]
pub fn digits(number: u32) -> Digits {
    let fours = u64::from(number / 10_000) | u64::from(number % 10_000) << 32;
    let hundreds = ((fours * 10_486) >> 20) & 0x0000_007f_0000_007f;
    let twos = hundreds | (fours - hundreds * 100) << 16;
    let tens = ((twos * 103) >> 10) & 0x000f_000f_000f_000f;
    (tens | (twos - tens * 10) << 8 | 0x3030_3030_3030_3030).to_le_bytes()
}

/// Reads digits that this module wrote.
pub fn decimal(digits: &[u8]) -> usize {
    digits.iter().fold(0, |number, digit| number * 10 + usize::from(digit - b'0'))
}

/// Everything that is fixed in one template.
#[derive(Clone, Copy)]
pub struct Shape<'a> {
    pub protocol: Protocol,
    pub prefix: &'a str,
    pub key_len: usize,
    pub value_len: usize,
    pub ttl: u32,
    /// How many keys a multi-key request names.
    pub keys: usize,
    pub elements: u32,
}

pub struct Template {
    bytes: Vec<u8>,
    /// An offset in `bytes`, and the slot that fills it.
    holes: Vec<(usize, usize)>,
    /// The same for the values that are long enough to start with a hole.
    values: Vec<(usize, usize)>,
    elements: u32,
    /// How many replies the request earns.
    pub replies: usize,
    pub value_len: usize,
}

impl Template {
    /// Renders a request in the catalog's notation.
    pub fn from_catalog(request: &str, shape: Shape) -> Result<Self> {
        let commands = request.split(" ; ").flat_map(|command| shape.expand(command));
        Self::new(commands, shape)
    }

    /// Renders one command in which only the placeholders are special.
    pub fn from_literal(command: &str, shape: Shape) -> Result<Self> {
        Self::new([shape.substitute(command, 0, None)].into_iter(), shape)
    }

    fn new(commands: impl Iterator<Item = Vec<u8>>, shape: Shape) -> Result<Self> {
        let frames = commands.map(|command| frame(shape.protocol, &command, shape.ttl));
        let frames = frames.collect::<Result<Vec<_>>>()?;
        let mut bytes = frames.concat();
        let slot_at = |offset| decimal(&bytes[offset + MARK.len()..offset + DIGITS]);
        // A length in a binary header may equal the mark, but no digit follows it.
        let is_hole = |at: &usize| bytes.get(at + MARK.len()).is_some_and(u8::is_ascii_digit);
        let mut holes: Vec<_> =
            memchr::memmem::find_iter(&bytes, MARK).filter(is_hole).map(|at| (at, slot_at(at))).collect();
        let (mut values, value_len, mut rng) =
            (Vec::new(), shape.value_len, Rng::with_seed(shape.value_len as u64).fork());
        for (at, slot) in holes.iter_mut().filter(|(_, slot)| (VALUE_START..FIELD_SLOT).contains(slot)) {
            *slot -= VALUE_START;
            values.push((*at, *slot));
            if value_len >= LEAST_NOISY_BYTES {
                rng.fill(&mut bytes[*at..][DIGITS..value_len - DIGITS]);
            }
        }
        Ok(Self { bytes, holes, values, value_len, elements: shape.elements, replies: frames.len() })
    }

    /// Appends the request for `keys` to `output`.
    #[inline(always)]
    pub fn write(&self, keys: &[Digits], rng: &mut Rng, output: &mut Vec<u8>) {
        let start = output.len();
        output.extend_from_slice(&self.bytes);
        let request = &mut output[start..];
        if (LEAST_NOISY_BYTES..SHARED_NOISE_BYTES).contains(&self.value_len) {
            self.vary_noise(keys, request);
        }
        for &(offset, slot) in &self.holes {
            let patch = match keys.get(slot) {
                Some(key) => *key,
                None => digits(rng.u32(..self.elements)),
            };
            request[offset..offset + DIGITS].copy_from_slice(&patch);
        }
    }

    /// A dictionary would learn noise that all keys had in common.
    fn vary_noise(&self, keys: &[Digits], request: &mut [u8]) {
        for &(offset, slot) in &self.values {
            let mask = Rng::with_seed(u64::from_le_bytes(keys[slot])).u64(..);
            for word in request[offset..][..self.value_len].as_chunks_mut().0 {
                *word = (u64::from_ne_bytes(*word) ^ mask).to_ne_bytes();
            }
        }
    }

    /// Puts a record of the right length in place of the values of the request that `output` ends with.
    pub fn insert_record(&self, record: &[u8], output: &mut [u8]) {
        let start = output.len() - self.bytes.len();
        self.values.iter().for_each(|(offset, _)| output[start + offset..][..self.value_len].copy_from_slice(record));
    }
}

impl Shape<'_> {
    /// Repeats a command's group. A group that is the whole command repeats as commands.
    fn expand(&self, command: &str) -> Vec<Vec<u8>> {
        let Some((before, rest)) = command.split_once(['[', '{']) else {
            return vec![self.substitute(command, 0, None)];
        };
        let (group, after) = rest.split_once([']', '}']).unwrap_or((rest, ""));
        let mut copies: Vec<_> = if command.contains('[') {
            (0..self.keys).map(|slot| self.substitute(group, slot, None)).collect()
        } else {
            (0..self.elements).map(|field| self.substitute(group, 0, Some(field))).collect()
        };
        if !before.is_empty() {
            let [before, after] = [before, after].map(|part| self.substitute(part, 0, None));
            copies = vec![[before, copies.concat(), after].concat()];
        }
        copies
    }

    fn substitute(&self, text: &str, slot: usize, field: Option<u32>) -> Vec<u8> {
        let expiry = if self.ttl == 0 { String::new() } else { format!("EX {}", self.ttl) };
        let mut text = text
            .replace("__size__", &self.value_len.to_string())
            .replace("__ttl__", &self.ttl.to_string())
            .replace("__ex__", &expiry)
            .replace("__elements__", &self.elements.to_string())
            .replace("__last__", &(self.elements - 1).to_string());
        if text.contains("__limiter__") {
            let sha = digest(&SHA1_FOR_LEGACY_USE_ONLY, LIMITER_SCRIPT.as_bytes());
            let sha: String = sha.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
            text = text.replace("__limiter__", &sha);
        }
        if matches!(self.protocol, Protocol::Text | Protocol::Meta) {
            text = text.replace(" __data__", "\r\n__data__");
        }
        let field = field.map_or_else(|| hole(FIELD_SLOT), |field| digits(field).to_vec());
        let bytes = replace(text.into_bytes(), "__field__", || [b"f", &field[..]].concat());
        let bytes = replace(bytes, "__member__", || [b"member:00000", &field[..]].concat());
        let bytes = replace(bytes, "__score__", || hole(FIELD_SLOT));
        let bytes = replace(bytes, "__data__", || self.value(slot));
        replace(bytes, "__key__", || self.key(slot))
    }

    fn key(&self, slot: usize) -> Vec<u8> {
        let mut key = self.prefix.as_bytes().to_vec();
        key.resize(self.key_len - DIGITS, b'0');
        [key, hole(slot)].concat()
    }

    fn value(&self, slot: usize) -> Vec<u8> {
        let mut value: Vec<u8> = (b'a'..=b'z').cycle().take(self.value_len).collect();
        mark_value(&mut value, &hole(VALUE_START + slot), &hole(slot));
        value
    }
}

fn hole(slot: usize) -> Vec<u8> {
    [MARK, format!("{slot:05}").as_bytes()].concat()
}

/// Writes eight bytes at each end of a value, as far as it has room for them.
#[inline(always)]
pub fn mark_value(value: &mut [u8], start: &[u8], end: &[u8]) {
    let Some((first, rest)) = value.split_first_chunk_mut::<DIGITS>() else { return };
    first.copy_from_slice(start);
    if let Some(last) = rest.last_chunk_mut::<DIGITS>() {
        last.copy_from_slice(end);
    }
}

/// Whether a value carries the digits that `Shape::value` would have given it for `key`.
#[inline(always)]
pub fn is_value_of(key: &Digits, value: &[u8]) -> bool {
    value.first_chunk().is_none_or(|head| head == key) && (value.len() < 2 * DIGITS || value.last_chunk() == Some(key))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::workload::catalog::Command;
    use Protocol::{Meta, Resp, Text};

    #[test]
    fn digits_are_decimal() {
        let numbers = (0..20_000).chain((0..100_000_000).step_by(9_973)).chain([99_999_999]);
        for number in numbers {
            assert_eq!(digits(number), format!("{number:08}").as_bytes());
        }
    }

    #[test]
    fn values_have_nothing_in_common_that_could_be_compressed() {
        for value_len in [64, 101, 1000] {
            let shape = Shape { protocol: Resp, prefix: "k", key_len: 10, value_len, ttl: 0, keys: 1, elements: 1 };
            let template = Template::from_literal("SET __key__ __data__", shape).unwrap();
            let mut runs = std::collections::HashSet::new();
            for key in (0..100).map(digits) {
                let mut request = Vec::new();
                template.write(&[key], &mut Rng::with_seed(1), &mut request);
                let value = &request[request.len() - value_len - 2..][..value_len];
                let is_new = value[DIGITS..value_len - DIGITS].windows(6).all(|run| runs.insert(run.to_vec()));
                assert!(is_new && is_value_of(&key, value), "{value_len} bytes");
            }
        }
    }

    #[test]
    fn requests_are_rendered_and_patched() {
        let cases = [
            ("set", Text, 1, "set k000000007 0 9 17\r\n00000007i00000007\r\n"),
            ("mget", Text, 1, "get k000000007 k000000008\r\n"),
            ("mget", Meta, 2, "mg k000000007 v\r\nmg k000000008 v\r\n"),
            ("hget", Text, 1, "map_get k000000007 f00000000\r\n"),
            (
                "set",
                Resp,
                1,
                "*5\r\n$3\r\nSET\r\n$10\r\nk000000007\r\n$17\r\n00000007i00000007\r\n$2\r\nEX\r\n$1\r\n9\r\n",
            ),
        ];
        for (name, protocol, replies, expected) in cases {
            let shape = Shape { protocol, prefix: "k", key_len: 10, value_len: 17, ttl: 9, keys: 2, elements: 1 };
            let (request, _) = Command::named(name).unwrap().form(protocol).unwrap();
            let template = Template::from_catalog(request, shape).unwrap();
            let mut output = Vec::new();
            template.write(&[digits(7), digits(8)], &mut Rng::with_seed(1), &mut output);
            let actual = (str::from_utf8(&output).unwrap(), template.replies);
            assert_eq!(actual, (expected, replies), "{name} on {protocol:?}");
        }
    }
}
