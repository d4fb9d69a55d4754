//! A Redis Cluster's map of slots, and how a client's batch is split among the nodes.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use crc::{CRC_16_XMODEM, Crc, Table};
use memchr::memchr;

use super::batch::Batch;
use crate::net;
use crate::options::Endpoint;
use crate::protocol::{Protocol, reply, request};
use crate::workload::Plan;

const SLOTS: usize = 16_384;

static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// A host and a port.
pub type Address = (String, u16);

/// Reads `HOST:PORT`. A node that leaves out the host means the one at which it was reached.
pub fn address(text: &str, reached_at: &str) -> Option<Address> {
    let (host, port) = text.rsplit_once(':')?;
    Some((if host.is_empty() { reached_at } else { host }.to_owned(), port.parse().ok()?))
}

pub fn slot_of(key: &[u8]) -> usize {
    let tag = memchr(b'{', key).map(|open| &key[open + 1..]).and_then(|rest| Some(&rest[..memchr(b'}', rest)?]));
    usize::from(CRC.checksum(tag.filter(|tag| !tag.is_empty()).unwrap_or(key))) % SLOTS
}

pub struct SlotMap {
    /// Those that have slots, in order.
    pub nodes: Vec<Address>,
    /// For each slot, a place in `nodes`. A slot that nobody has goes to the first, which refuses it.
    owners: Vec<u16>,
}

impl SlotMap {
    pub fn fetch(endpoint: &Endpoint, timeout: Duration) -> Result<Self> {
        let text = net::ask_once(endpoint, Protocol::Resp, &request::resp(&[b"CLUSTER", b"NODES"]), timeout)?;
        Self::parse(&String::from_utf8_lossy(&text), &endpoint.server).context("cannot read CLUSTER NODES")
    }

    fn parse(text: &str, reached_at: &str) -> Result<Self> {
        let mut shares = Vec::new();
        for words in text.lines().map(|line| line.split(' ').collect::<Vec<_>>()).filter(|words| words.len() > 8) {
            let node = words[1].split('@').next().and_then(|text| address(text, reached_at));
            shares.push((node.context("a node has no address")?, words[8..].to_vec()));
        }
        ensure!((1..=SLOTS).contains(&shares.len()), "no node has a slot");
        shares.sort();
        let mut owners = vec![0; SLOTS];
        for (owner, (_, ranges)) in shares.iter().enumerate() {
            // Brackets mark a slot that is migrating.
            for range in ranges.iter().filter(|range| !range.starts_with('[')) {
                let (first, last) = range.split_once('-').unwrap_or((range, range));
                owners.get_mut(first.parse()?..=last.parse::<usize>()?).context("no such slot")?.fill(owner as u16);
            }
        }
        Ok(Self { nodes: shares.into_iter().map(|(node, _)| node).collect(), owners })
    }

    /// Deals out the requests of `batch`, whose bytes are `wire`, to one part for each node. `send` is given each
    /// request's node and bytes.
    pub fn split(
        &self,
        batch: &Batch,
        mut wire: &[u8],
        plan: &Plan,
        parts: &mut [Part],
        mut send: impl FnMut(usize, &[u8]),
    ) {
        for part in parts.iter_mut() {
            part.batch.clear();
            part.places.clear();
        }
        let mut keys = &batch.keys[..];
        for (place, request) in batch.requests.iter().enumerate() {
            let own_keys = keys.split_off(..plan.operations[request.operation].keys).expect("it has its keys");
            let (len, key) = measure(wire, request.replies);
            let node = usize::from(self.owners[slot_of(key.unwrap_or(&own_keys[0]))]);
            send(node, wire.split_off(..len).expect("it was measured"));
            parts[node].batch.requests.push(*request);
            parts[node].batch.keys.extend_from_slice(own_keys);
            parts[node].places.push(place);
        }
    }
}

/// What one node has been sent of a client's batch.
#[derive(Default)]
pub struct Part {
    pub batch: Batch,
    /// Each request's place in the whole batch.
    pub places: Vec<usize>,
}

/// The length of the first `commands` in `wire`, and the key that routes them: the first word after a command's name.
fn measure(wire: &[u8], commands: usize) -> (usize, Option<&[u8]>) {
    let (mut len, mut key) = (0, None);
    let mut next = || {
        let element = reply::element(Protocol::Resp, &wire[len..], None).expect("we wrote it");
        let word = &wire[len + element.header_len..][..element.value_len];
        len += element.len();
        (element.promises, word)
    };
    for _ in 0..commands {
        let (words, _) = next();
        let (_, name) = next();
        // A script's first key follows its text and the number of keys.
        let key_place = if name.len() >= 4 && name[..4].eq_ignore_ascii_case(b"eval") { 3 } else { 1 };
        for place in 1..words {
            let (_, word) = next();
            key = key.or((place == key_place).then_some(word));
        }
    }
    (len, key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_is_read_from_the_list_of_nodes() {
        let text = "a :7001@17001 myself,master - 0 0 1 connected 0-9 11 [12->-b]\n\
                    c 10.0.0.3:7000@17000 slave b 0 0 2 connected\n\
                    b 10.0.0.2:7000@17000,name master - 0 0 2 connected 10 12-16383\n";
        let map = SlotMap::parse(text, "host").unwrap();
        assert_eq!(map.nodes, [("10.0.0.2".into(), 7000), ("host".into(), 7001)]);
        assert_eq!(map.owners[8..14], [1, 1, 0, 1, 0, 0]);
        for text in ["", "a b:1@2 master - 0 0 1 connected 5-16384", "a b master - 0 0 1 connected 5"] {
            assert!(SlotMap::parse(text, "host").is_err(), "{text}");
        }
    }

    #[test]
    fn a_request_is_routed_by_its_first_key() {
        let cases = [
            (&["SET foo bar"][..], Some(12182)),
            (&["MULTI", "SET a{foo} 1", "GET a{foo}", "EXEC"], Some(12182)),
            (&["EVALSHA 0123 1 foo 5"], Some(12182)),
            (&["PING"], None),
        ];
        for (commands, slot) in cases {
            let frame = |command: &&str| request::frame(Protocol::Resp, command.as_bytes(), 0).unwrap();
            let wire: Vec<u8> = commands.iter().flat_map(frame).collect();
            let twice = wire.repeat(2);
            let (len, key) = measure(&twice, commands.len());
            assert_eq!((len, key.map(slot_of)), (wire.len(), slot), "{commands:?}");
        }
    }
}
