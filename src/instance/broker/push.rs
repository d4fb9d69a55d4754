//! One push, encoded once for all who get it.

use std::sync::Arc;

use super::meter::{Charge, Meter};

/// The push itself, the allocator's share, and its places in an inbox and a bundle.
const OVERHEAD_BYTES: usize = 192;
const BULK_FRAMING_BYTES: usize = "$536870912\r\n\r\n".len();

/// How a push starts in RESP2 and in RESP3. The rest is the same in both.
type Heads = [&'static [u8]; 2];

const MESSAGE: Heads = [b"*3\r\n$7\r\nmessage\r\n", b">3\r\n$7\r\nmessage\r\n"];
const SHARD_MESSAGE: Heads = [b"*3\r\n$8\r\nsmessage\r\n", b">3\r\n$8\r\nsmessage\r\n"];
const PATTERN_MESSAGE: Heads = [b"*4\r\n$8\r\npmessage\r\n", b">4\r\n$8\r\npmessage\r\n"];
const INVALIDATION: Heads = [b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n", b">2\r\n$10\r\ninvalidate\r\n"];
const FLUSH: Heads =
    [b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n$-1\r\n", b">2\r\n$10\r\ninvalidate\r\n_\r\n"];
const BROKEN_REDIRECT: Heads = [b"", b">2\r\n$21\r\ntracking-redir-broken\r\n"];

pub struct Push {
    heads: &'static Heads,
    body: Vec<u8>,
    charge: Charge,
}

fn append_number(body: &mut Vec<u8>, marker: u8, number: u64) {
    body.push(marker);
    body.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
    body.extend_from_slice(b"\r\n");
}

impl Push {
    /// `number` comes before the words, with its marker.
    fn new(heads: &'static Heads, number: Option<(u8, u64)>, words: &[&[u8]], meter: &Meter) -> Arc<Self> {
        let len: usize = words.iter().map(|word| word.len() + BULK_FRAMING_BYTES).sum();
        let mut body = Vec::with_capacity(len + number.map_or(0, |_| BULK_FRAMING_BYTES));
        number.into_iter().for_each(|(marker, number)| append_number(&mut body, marker, number));
        for word in words {
            append_number(&mut body, b'$', word.len() as u64);
            body.extend_from_slice(word);
            body.extend_from_slice(b"\r\n");
        }
        Arc::new(Self { heads, charge: meter.charge(body.capacity() + OVERHEAD_BYTES), body })
    }

    pub(super) fn message(is_sharded: bool, channel: &[u8], message: &[u8], meter: &Meter) -> Arc<Self> {
        Self::new(if is_sharded { &SHARD_MESSAGE } else { &MESSAGE }, None, &[channel, message], meter)
    }

    pub(super) fn pattern_message(pattern: &[u8], channel: &[u8], message: &[u8], meter: &Meter) -> Arc<Self> {
        Self::new(&PATTERN_MESSAGE, None, &[pattern, channel, message], meter)
    }

    pub(super) fn invalidation(keys: &[&[u8]], meter: &Meter) -> Arc<Self> {
        Self::new(&INVALIDATION, Some((b'*', keys.len() as u64)), keys, meter)
    }

    /// Invalidates every key.
    pub(super) fn flush(meter: &Meter) -> Arc<Self> {
        Self::new(&FLUSH, None, &[], meter)
    }

    pub(super) fn broken_redirect(client_id: u64, meter: &Meter) -> Arc<Self> {
        Self::new(&BROKEN_REDIRECT, Some((b':', client_id)), &[], meter)
    }

    /// Its bytes, in two pieces. Both are empty if RESP2 has no form for it.
    #[inline]
    pub fn pieces(&self, resp3: bool) -> [&[u8]; 2] {
        let head = self.heads[usize::from(resp3)];
        [head, if head.is_empty() { &[] } else { &self.body }]
    }

    #[inline]
    pub fn heap_bytes(&self) -> usize {
        self.charge.bytes()
    }
}
