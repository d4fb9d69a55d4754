//! A batch of requests that is built once and sent without end, and what its replies must come to.
//!
//! Between two sends only eight bytes of each key change. The batch ends with a request whose
//! reply shows that the server has done all that came before it.

use anyhow::{Result, ensure};
use fastrand::Rng;
use memchr::memmem;

use crate::options::{KEY_LIMIT, Load};
use crate::protocol::{Protocol, request};
use crate::workload::catalog::Answer;
use crate::workload::keys::Cursor;
use crate::workload::template::{DIGITS, Digits, decimal, digits};
use crate::workload::{Plan, named_commands};

pub const BATCH_KEYS: usize = 2000;
/// How many keys are drawn beforehand. Several times the keys there are, so that nearly all come up.
const DRAWS: usize = 2_000_000;

/// Text commands that are sent with `noreply`, each with the figure in `stats` that counts its successes.
const QUIET_COMMANDS: &[(&str, &str)] = &[("set", "total_items"), ("incr", "incr_hits")];

pub struct Prebuilt {
    pub protocol: Protocol,
    pub batch: Vec<u8>,
    /// Where a key's digits are in the batch, and which of the batch's keys it is.
    holes: Vec<(usize, usize)>,
    /// The keys that batches take runs from. With none, every key is a new one.
    draws: Vec<Digits>,
    /// How many lines answer a batch in which every request succeeds.
    pub reply_lines: u64,
    /// For requests without replies, the figure in `stats` that grows by one for each.
    pub counted_by: Option<&'static str>,
}

impl Prebuilt {
    /// Takes a load of one command.
    pub fn new(load: &Load, has_new_keys: bool) -> Result<Self> {
        let (plan, protocol) = (Plan::new(load)?, load.protocol);
        let (operation, (command, _)) = (&plan.operations[0], named_commands(load)?[0]);
        let quiet = QUIET_COMMANDS.iter().find(|&&(name, _)| protocol == Protocol::Text && name == command.name);
        let (template, mut rng) = (operation.template(0), Rng::with_seed(load.seed));
        ensure!(BATCH_KEYS.is_multiple_of(operation.keys), "a batch must hold whole requests");

        let mut batch = Vec::new();
        let numbers: Vec<_> = (0..BATCH_KEYS as u32).map(digits).collect();
        for keys in numbers.chunks(operation.keys) {
            let start = batch.len();
            template.write(keys, &mut rng, &mut batch);
            if quiet.is_some() {
                let line_end = start + memchr::memchr(b'\r', &batch[start..]).expect("a text request is a line");
                batch.splice(line_end..line_end, *b" noreply");
            }
        }
        batch.extend(request::ping(protocol));

        let key_len = plan.key_len.expect("the command is the catalog's");
        let starts = memmem::find_iter(&batch, command.family.prefix).map(|key| key + key_len - DIGITS);
        let holes = starts.map(|at| (at, decimal(&batch[at..at + DIGITS]))).collect();
        let mut cursor = Cursor::new(0, 1, 1);
        let draws = if has_new_keys { 0 } else { DRAWS };
        let draws = (0..draws).map(|_| digits(plan.keys.next(0, &mut cursor, &mut rng))).collect();

        let request_lines = match operation.answer {
            _ if quiet.is_some() => 0,
            // A header and the data for each value; `END` after them, or the array's length before.
            Answer::OwnValues => 2 * operation.keys + usize::from(protocol == Protocol::Text || operation.keys > 1),
            _ => template.replies,
        };
        let reply_lines = (BATCH_KEYS / operation.keys * request_lines + 1) as u64;
        Ok(Self { protocol, batch, holes, draws, reply_lines, counted_by: quiet.map(|&(_, figure)| figure) })
    }

    /// Gives a copy of the batch its next keys. New keys carry `serial`, which must not repeat on a server.
    pub fn patch(&self, batch: &mut [u8], serial: u64) {
        if self.draws.is_empty() {
            // It replaces the padding, since the digits alone would run out within seconds.
            let serial = digits((serial % u64::from(KEY_LIMIT)) as u32);
            self.holes.iter().for_each(|&(at, _)| batch[at - DIGITS..at].copy_from_slice(&serial));
        } else {
            let run = &self.draws[Rng::with_seed(serial).usize(..DRAWS - BATCH_KEYS)..];
            self.holes.iter().for_each(|&(at, key)| batch[at..at + DIGITS].copy_from_slice(&run[key]));
        }
    }

    /// A byte that occurs once in the reply to the batch's last request, and in no other good reply.
    pub fn end_mark(&self) -> u8 {
        // From `PONG` and `VERSION`. Keys and values have no capitals.
        if self.protocol == Protocol::Resp { b'G' } else { b'I' }
    }

    /// A byte that shows a refusal, as in `-ERR`, `$-1`, `NOT_STORED` and `SERVER_ERROR`.
    pub fn refusal_mark(&self) -> u8 {
        if self.protocol == Protocol::Resp { b'-' } else { b'_' }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::super::scenarios::SCENARIOS;
    use super::*;

    fn prebuilt(name: &str, protocol: Protocol) -> Prebuilt {
        let scenario = SCENARIOS.iter().find(|scenario| scenario.name == name).unwrap();
        Prebuilt::new(&scenario.load(protocol).unwrap(), name == "evicting-writes").unwrap()
    }

    /// The keys of a batch, in order.
    fn keys(prebuilt: &Prebuilt, serial: u64) -> Vec<String> {
        let mut batch = prebuilt.batch.clone();
        prebuilt.patch(&mut batch, serial);
        str::from_utf8(&batch).unwrap().split_whitespace().filter(|word| word.contains(':')).map(String::from).collect()
    }

    #[test]
    fn a_batch_has_its_requests_and_knows_its_replies() {
        let cases = [
            ("uniform-reads", Protocol::Text, "get key:0000000000000000 key:0000000000000001 ", 40 * 101),
            ("uniform-reads", Protocol::Resp, "*2\r\n$3\r\nGET\r\n", 4000),
            ("mget-reads", Protocol::Resp, "*51\r\n$4\r\nMGET\r\n", 40 * 101),
            ("overwrites", Protocol::Text, "set key:0000000000000000 0 0 32 noreply\r\n0000", 0),
            ("overwrites", Protocol::Resp, "*3\r\n$3\r\nSET\r\n", 2000),
            ("counters", Protocol::Text, "incr num:0000000000000000 1 noreply\r\nincr ", 0),
            ("list-pushes", Protocol::Text, "alist_sized_insert list:000000000000000 50 32\r\n", 2000),
            ("list-pushes", Protocol::Resp, "*3\r\n$5\r\nLPUSH\r\n", 4000),
        ];
        for (name, protocol, start, lines) in cases {
            let prebuilt = prebuilt(name, protocol);
            assert!(prebuilt.batch.starts_with(start.as_bytes()), "{name} on {protocol:?}");
            assert_eq!(
                (prebuilt.reply_lines, prebuilt.counted_by.is_some()),
                (lines + 1, lines == 0),
                "{name} on {protocol:?}"
            );
        }
    }

    #[test]
    fn new_keys_never_repeat_and_a_hot_key_always_does() {
        for (name, distinct) in [("evicting-writes", 3 * BATCH_KEYS), ("hot-key-reads", 1)] {
            for protocol in [Protocol::Text, Protocol::Resp] {
                let prebuilt = prebuilt(name, protocol);
                let all: HashSet<_> = (0..3).flat_map(|serial| keys(&prebuilt, serial)).collect();
                assert_eq!(all.len(), distinct, "{name} on {protocol:?}");
                assert!(all.iter().all(|key| key.len() == 20 && key.starts_with("key:")));
            }
        }
    }

    #[test]
    fn a_push_and_its_trim_name_the_same_list() {
        let keys = keys(&prebuilt("list-pushes", Protocol::Resp), 1);
        assert_eq!(keys.len(), 2 * BATCH_KEYS);
        assert!(keys.chunks(2).all(|pair| pair[0] == pair[1]));
        assert!(keys.iter().collect::<HashSet<_>>().len() > BATCH_KEYS / 2);
    }
}
