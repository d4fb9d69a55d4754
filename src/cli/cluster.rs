//! The flags of a cluster's node, and how it finds itself in the list.

use std::net::{SocketAddr, ToSocketAddrs, UdpSocket};

use clap::Args;

use super::values;
use crate::cluster::{Cluster, Node};
use crate::config::{Endpoint, Listen};

#[derive(Args)]
pub struct ClusterFlags {
    /// The servers that Redis Cluster's clients shard over
    #[arg(long, help_heading = "Cluster", value_name = "HOST:PORT,...", value_delimiter = ',')]
    #[arg(env = "OSTIA_CLUSTER_NODES", conflicts_with = "nodes", action = clap::ArgAction::Set)]
    cluster_nodes: Vec<Node>,

    /// Which of them this is (default: found by -l and -p)
    #[arg(long, help_heading = "Cluster", value_name = "HOST:PORT")]
    #[arg(env = "OSTIA_CLUSTER_SELF", requires = "cluster_nodes")]
    cluster_self: Option<Node>,

    /// Raise it by one with each change of the list
    #[arg(long, help_heading = "Cluster", value_name = "N", default_value = "1")]
    #[arg(env = "OSTIA_CLUSTER_EPOCH", value_parser = values::between(1, u64::from(u32::MAX)))]
    cluster_epoch: u64,
}

impl ClusterFlags {
    pub fn cluster(&self, listeners: &[Listen]) -> Result<Option<Box<Cluster>>, String> {
        if self.cluster_nodes.is_empty() {
            return Ok(None);
        }
        let own = self.cluster_self.as_ref().map_or_else(|| self.find_own(listeners), Ok)?;
        let cluster = Cluster::new(self.cluster_nodes.clone(), own, self.cluster_epoch);
        cluster
            .map(|cluster| Some(cluster.into()))
            .ok_or_else(|| format!("--cluster-self {own} is not in --cluster-nodes"))
    }

    fn find_own(&self, listeners: &[Listen]) -> Result<&Node, String> {
        let is_own = |node: &&Node| {
            listeners.iter().any(|listen| matches!(listen.endpoint, Endpoint::Tcp(bound) if leads_to(node, bound)))
        };
        let mut own = self.cluster_nodes.iter().filter(is_own);
        let first = own.next().ok_or(
            "--cluster-nodes names no address that this server listens on; check -l and -p, or give --cluster-self",
        )?;
        match own.find(|other| *other != first) {
            None => Ok(first),
            Some(other) => Err(format!("both {first} and {other} may be this server; choose with --cluster-self")),
        }
    }
}

/// A name that does not resolve is taken for another node's, which may not have started yet.
fn leads_to(node: &Node, bound: SocketAddr) -> bool {
    // Only an address of this machine can be bound.
    let is_bound = |address: SocketAddr| match bound.ip().is_unspecified() {
        true => UdpSocket::bind((address.ip(), 0)).is_ok(),
        false => address.ip() == bound.ip(),
    };
    node.port == bound.port() && (&*node.host, node.port).to_socket_addrs().is_ok_and(|mut all| all.any(is_bound))
}
