//! The routing table that ROMA's clients fetch on connecting, and shard their keys by.
//!
//! A client maps a key to a *virtual node* by the top bits of a 32-bit digest, and the table maps
//! each virtual node to a server. The table is static: servers do not talk to one another.

use std::net::{IpAddr, SocketAddr};
use std::str::FromStr;

use crate::marshal::Marshal;
use crate::sha1::Sha;

const DIGEST_BITS: u32 = 32;

/// 1,024 virtual nodes. Changing this would move keys between the servers of every cluster.
const DIVISION_BITS: u32 = 10;
pub const VIRTUAL_NODES: u32 = 1 << DIVISION_BITS;

/// A table, in each of the forms in which it is served.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RoutingTable {
    pub node_list: String,
    pub json: String,
    pub marshal: Vec<u8>,
    /// Equal on all the servers of a cluster, and different for any other table.
    pub fingerprint: String,
}

impl RoutingTable {
    /// The table of a lone server that a client reached at `address`, if a node id can name that.
    pub fn of_one(address: SocketAddr) -> Option<RoutingTable> {
        let host = match address.ip().to_canonical() {
            IpAddr::V4(ip) => ip.to_string(),
            IpAddr::V6(ip) => ip.is_loopback().then_some("localhost")?.into(),
        };
        Some(RoutingTable::new(&[format!("{host}_{}", address.port())], &[0]))
    }

    /// `owners` gives, for each of a power of two of virtual nodes, an index into `ids`.
    fn new(ids: &[String], owners: &[usize]) -> RoutingTable {
        let division_bits = owners.len().ilog2();
        let routes = || {
            let starts = (0..).map(|index: i64| index << (DIGEST_BITS - division_bits));
            starts.zip(owners.iter().map(|&owner| &ids[owner]))
        };

        // Node ids hold nothing that JSON would escape.
        let json_routes: Vec<_> = routes().map(|(start, id)| format!(r#""{start}":["{id}"]"#)).collect();
        let json = format!(
            r#"[{{"dgst_bits":{DIGEST_BITS},"div_bits":{division_bits},"rn":1}},["{}"],{{{}}}]"#,
            ids.join(r#"",""#),
            json_routes.join(","),
        );

        let mut marshal = Vec::new();
        let mut document = Marshal::new(&mut marshal);
        document.object("Roma::Routing::RoutingData", 6);
        document.symbol("@dgst_bits").integer(DIGEST_BITS.into());
        document.symbol("@div_bits").integer(division_bits.into());
        document.symbol("@rn").integer(1);
        document.symbol("@nodes").array(ids.len());
        for id in ids {
            document.string(id.as_bytes());
        }
        document.symbol("@v_idx").hash(owners.len());
        for (start, id) in routes() {
            document.integer(start).array(1).string(id.as_bytes());
        }
        document.symbol("@v_clk").hash(owners.len());
        for (start, _) in routes() {
            document.integer(start).integer(0);
        }
        drop(document);

        RoutingTable { node_list: ids.join(" "), fingerprint: Sha::of(json.as_ref()).to_string(), json, marshal }
    }
}

/// Reads `host:port,host:port,...`. The order does not matter.
impl FromStr for RoutingTable {
    type Err = String;

    fn from_str(nodes: &str) -> Result<RoutingTable, String> {
        let mut ids = nodes.split(',').map(node_id).collect::<Result<Vec<_>, _>>()?;
        ids.sort();
        ids.dedup();
        Ok(RoutingTable::new(&ids, &owners(&ids)))
    }
}

/// Splits one entry of a list of nodes.
pub fn host_and_port(node: &str) -> Result<(&str, u16), String> {
    let (host, port) = node.trim().rsplit_once(':').ok_or_else(|| format!("{node:?} is not host:port"))?;
    let port = port.parse().ok().filter(|&port| port > 0);
    Ok((host, port.ok_or_else(|| format!("{node:?} needs a port from 1 to 65535"))?))
}

fn node_id(node: &str) -> Result<String, String> {
    let fault = |what| format!("{node:?} {what}");
    let (host, port) = host_and_port(node)?;
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b".-".contains(&byte);
    if host.is_empty() || !host.bytes().all(is_plain) {
        return Err(fault("needs an IPv4 address or a host name without '_': ROMA's clients take no other"));
    }
    if host == "0.0.0.0" {
        return Err(fault("is not an address that clients can connect to"));
    }
    Ok(format!("{host}_{port}"))
}

/// Rendezvous hashing: each virtual node goes to the server that scores highest for it, so a new
/// server takes its share from the others and nothing else moves.
pub fn owners(ids: &[String]) -> Vec<usize> {
    let owner = |virtual_node: u32| {
        let score = |&index: &usize| Sha::of(format!("{} {virtual_node}", ids[index]).as_bytes());
        (0..ids.len()).max_by_key(score).expect("there is a node")
    };
    (0..VIRTUAL_NODES).map(owner).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ids(count: usize) -> Vec<String> {
        (0..count).map(|n| format!("127.0.0.1_{}", 11211 + n)).collect()
    }

    #[test]
    fn a_lone_server_names_the_address_it_was_reached_at() {
        let table = RoutingTable::of_one("127.0.0.1:11211".parse().unwrap()).unwrap();
        assert_eq!(
            table.json,
            r#"[{"dgst_bits":32,"div_bits":0,"rn":1},["127.0.0.1_11211"],{"0":["127.0.0.1_11211"]}]"#
        );
        let expected: &[u8] = b"\x04\x08o:\x1fRoma::Routing::RoutingData\x0b\
            :\x0f@dgst_bitsi%:\x0e@div_bitsi\x00:\x08@rni\x06\
            :\x0b@nodes[\x06I\"\x14127.0.0.1_11211\x06:\x06ET\
            :\x0b@v_idx{\x06i\x00[\x06I\"\x14127.0.0.1_11211\x06;\x0aT\
            :\x0b@v_clk{\x06i\x00i\x00";
        assert_eq!(table.marshal, expected);

        let cases =
            [("[::ffff:10.0.0.1]:1", Some("10.0.0.1_1")), ("[::1]:1", Some("localhost_1")), ("[2001:db8::1]:1", None)];
        for (address, expected) in cases {
            let table = RoutingTable::of_one(address.parse().unwrap());
            assert_eq!(table.map(|table| table.node_list).as_deref(), expected);
        }
    }

    #[test]
    fn virtual_nodes_are_the_top_bits_of_the_digest() {
        let table = RoutingTable::new(&ids(3), &[0, 1, 2, 0]);
        assert!(table.json.ends_with(
            r#"{"0":["127.0.0.1_11211"],"1073741824":["127.0.0.1_11212"],"2147483648":["127.0.0.1_11213"],"3221225472":["127.0.0.1_11211"]}]"#
        ));
        assert_eq!(table.marshal.len(), 313);
    }

    #[test]
    fn the_table_depends_on_the_set_of_nodes_alone() {
        let table = |nodes: &str| nodes.parse::<RoutingTable>().unwrap();
        assert_eq!(table("a:1,b:2"), table("b:2, a:1,b:2"));
        assert_ne!(table("a:1,b:2").fingerprint, table("a:1,b:3").fingerprint);
    }

    #[test]
    fn a_new_node_takes_about_its_share_and_nothing_else_moves() {
        for count in 1..8 {
            let (before, after) = (owners(&ids(count)), owners(&ids(count + 1)));
            let moved: Vec<_> = after.iter().zip(&before).filter(|(a, b)| a != b).collect();
            assert!(moved.iter().all(|(owner, _)| **owner == count));
            let share = (moved.len() * (count + 1)) as f64 / after.len() as f64;
            assert!((0.8..1.2).contains(&share), "node {count} took {share}");
        }
    }

    #[test]
    fn nodes_that_clients_could_not_reach_are_refused() {
        for nodes in ["", "a", "a:1,", "a:0", "a:65536", ":1", "a_b:1", "[::1]:1", "0.0.0.0:1", "a\":1"] {
            assert!(nodes.parse::<RoutingTable>().is_err(), "{nodes}");
        }
    }
}
