//! The fixed map of Redis Cluster's slots to nodes. Nodes do not talk to one another: each works out the same map from
//! the same list.

use std::fmt;
use std::net::IpAddr;
use std::ops::RangeInclusive;
use std::str::FromStr;

use crc::{CRC_16_XMODEM, Crc, Table};
use memchr::memchr;

use crate::routing;
use crate::sha1::Sha;

pub const SLOTS: u16 = 16_384;
/// Slots are dealt out in runs of this many, which keeps the map short enough for clients to fetch often.
const RUN: u16 = SLOTS / routing::VIRTUAL_NODES as u16;

static CRC: Crc<u16, Table<16>> = Crc::<u16, Table<16>>::new(&CRC_16_XMODEM);

/// What stands between a key's first `{` and the next `}`, if that is not empty. It alone then decides the slot.
#[inline]
pub fn hash_tag(key: &[u8]) -> Option<&[u8]> {
    let rest = &key[memchr(b'{', key)? + 1..];
    Some(&rest[..memchr(b'}', rest)?]).filter(|tag| !tag.is_empty())
}

#[inline]
pub fn slot_of(key: &[u8]) -> u16 {
    CRC.checksum(hash_tag(key).unwrap_or(key)) % SLOTS
}

/// Where clients reach a node.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Node {
    /// A name in lower case, or an address.
    pub host: String,
    pub port: u16,
}

impl Node {
    /// Forty hexadecimal digits, the same at every start.
    fn id(&self) -> String {
        Sha::of(self.to_string().as_bytes()).to_string()
    }
}

/// As Redis writes it, with no brackets round an IPv6 address.
impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

impl FromStr for Node {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let fault = |what| format!("{text:?} {what}");
        let (host, port) = routing::host_and_port(text)?;
        let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        let host =
            match host.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(host).parse::<IpAddr>() {
                Ok(ip) if ip.is_unspecified() => return Err(fault("is not an address that clients can connect to")),
                Ok(ip) => ip.to_string(),
                Err(_) if !host.is_empty() && host.bytes().all(is_plain) => host.to_ascii_lowercase(),
                Err(_) => return Err(fault("needs an address or a host name")),
            };
        Ok(Self { host, port })
    }
}

#[derive(Clone, Debug)]
pub struct Cluster {
    /// In order.
    nodes: Vec<Node>,
    /// Those of `nodes`.
    ids: Vec<String>,
    ranges: Vec<(RangeInclusive<u16>, usize)>,
    /// For each run of slots, a place in `nodes`.
    owners: Vec<usize>,
    own: usize,
    /// The operator raises it with each change of the list.
    pub epoch: u64,
}

impl Cluster {
    /// The order of `nodes` does not matter. Gives `None` if `own` is not among them.
    pub fn new(mut nodes: Vec<Node>, own: &Node, epoch: u64) -> Option<Self> {
        nodes.sort();
        nodes.dedup();
        let own = nodes.iter().position(|node| node == own)?;
        let owners = routing::owners(&nodes.iter().map(Node::to_string).collect::<Vec<_>>());
        let mut next = 0;
        let range = |runs: &[usize]| {
            let first = next;
            next += runs.len() as u16 * RUN;
            (first..=next - 1, runs[0])
        };
        let (ids, ranges) = (nodes.iter().map(Node::id).collect(), owners.chunk_by(usize::eq).map(range).collect());
        Some(Self { nodes, ids, ranges, owners, own, epoch })
    }

    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// In the order of the nodes.
    pub fn ids(&self) -> &[String] {
        &self.ids
    }

    pub fn own_id(&self) -> &str {
        &self.ids[self.own]
    }

    pub fn own(&self) -> &Node {
        &self.nodes[self.own]
    }

    /// The slot's owner, if that is not this node.
    #[inline]
    pub fn other_owner(&self, slot: u16) -> Option<&Node> {
        let owner = self.owners[usize::from(slot / RUN)];
        (owner != self.own).then(|| &self.nodes[owner])
    }

    #[inline]
    pub fn owns(&self, key: &[u8]) -> bool {
        self.other_owner(slot_of(key)).is_none()
    }

    /// The longest ranges of slots that have one owner, in order, with its place among the nodes.
    pub fn ranges(&self) -> impl Iterator<Item = (RangeInclusive<u16>, usize)> {
        self.ranges.iter().cloned()
    }

    /// Equal on nodes that were given the same list, and different otherwise.
    pub fn fingerprint(&self) -> String {
        Sha::of(self.ids.concat().as_bytes()).to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(list: &str) -> Cluster {
        let nodes: Vec<Node> = list.split(',').map(|node| node.parse().unwrap()).collect();
        Cluster::new(nodes.clone(), &nodes[0], 1).unwrap()
    }

    fn owners(list: &str) -> Vec<String> {
        let cluster = cluster(list);
        let nodes = cluster.nodes();
        cluster.ranges().flat_map(|(slots, owner)| slots.map(move |_| nodes[owner].to_string())).collect()
    }

    #[test]
    fn keys_have_the_slots_that_redis_gives_them() {
        for (key, slot) in [("123456789", 0x31c3), ("foo", 12182), ("", 0), ("a{foo}{bar}", 12182), ("{foo}}", 12182)] {
            assert_eq!(slot_of(key.as_bytes()), slot, "{key}");
        }
        for (key, hashed) in [("{}{foo}", "{}{foo}"), ("}foo{", "}foo{"), ("a{{foo}}", "{foo")] {
            assert_eq!(slot_of(key.as_bytes()), CRC.checksum(hashed.as_bytes()) % SLOTS, "{key}");
        }
    }

    #[test]
    fn the_map_covers_every_slot_and_depends_on_the_set_of_nodes_alone() {
        let (map, node) = (owners("a:1,b:2,[::1]:3"), cluster("b:2,a:1,[::1]:3"));
        assert_eq!(map, owners("0:0::1:3, B:2,a:1,a:1"));
        assert_eq!(map.len(), usize::from(SLOTS));
        for slot in 0..SLOTS {
            assert_eq!(node.other_owner(slot).unwrap_or(node.own()).to_string(), map[usize::from(slot)]);
        }
        assert_eq!(node.fingerprint(), cluster("a:1,b:2,[::1]:3").fingerprint());
        assert_ne!(node.fingerprint(), cluster("a:1,b:2").fingerprint());
    }

    #[test]
    fn a_new_node_takes_about_its_share_and_nothing_else_moves() {
        let (before, after) = (owners("a:1,c:1,d:1"), owners("a:1,b:1,c:1,d:1"));
        let moved: Vec<_> = after.iter().zip(&before).filter(|(new, old)| new != old).collect();
        assert!(moved.iter().all(|(new, _)| *new == "b:1"));
        assert!((3500..4700).contains(&moved.len()), "{}", moved.len());
    }

    #[test]
    fn nodes_that_clients_could_not_reach_are_refused() {
        for node in ["", "a", "a:0", "a:65536", ":1", "0.0.0.0:1", "[::]:1", "a b:1", "a@b:1"] {
            assert!(node.parse::<Node>().is_err(), "{node}");
        }
    }
}
