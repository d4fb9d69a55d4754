//! One thread's connections, and how they are renewed after one has broken or a cluster has redirected a request.

use std::time::Duration;

use anyhow::Result;

use super::cluster::{Address, SlotMap};
use crate::net::{self, Connection};
use crate::options::Endpoint;
use crate::workload::Plan;

/// What has gone wrong since the connections were last whole.
#[derive(Default)]
pub struct Disruption {
    /// In no order.
    pub broken: Vec<usize>,
    /// The node that a `MOVED` named.
    pub redirect: Option<Address>,
}

impl Disruption {
    pub fn is_none(&self) -> bool {
        self.broken.is_empty() && self.redirect.is_none()
    }
}

pub struct Pool {
    /// One for each client. On a cluster each client has one for each node, next to each other.
    pub connections: Vec<Connection>,
    pub map: Option<SlotMap>,
}

impl Pool {
    /// Takes from `disruption` what it has put right. After a failure it may be called again.
    pub fn reconnect(
        &mut self,
        disruption: &mut Disruption,
        plan: &Plan,
        seed: &Endpoint,
        timeout: Duration,
    ) -> Result<()> {
        let at = |(server, port): &Address| Endpoint {
            server: server.clone(),
            port: *port,
            unix_socket: None,
            ..seed.clone()
        };
        let connect =
            |endpoint: &Endpoint, count| net::connect(endpoint, plan.protocol, plan.setup.as_deref(), count, timeout);
        // A node whose connection has broken may have left the cluster, so the map is fetched then too.
        let mut map = None;
        for node in disruption.redirect.iter().chain(self.map.iter().flat_map(|map| &map.nodes)) {
            if map.insert(SlotMap::fetch(&at(node), timeout)).is_ok() {
                break;
            }
        }
        if let Some(map) = map.transpose()? {
            if self.map.as_ref().is_none_or(|old| old.nodes != map.nodes) {
                let by_node = map.nodes.iter().map(|node| Ok(connect(&at(node), plan.clients_per_thread)?.into_iter()));
                let mut by_node = by_node.collect::<Result<Vec<_>>>()?;
                let count = by_node.len();
                self.connections = (0..).map_while(|number| by_node[number % count].next()).collect();
                disruption.broken.clear();
            }
            (self.map, disruption.redirect) = (Some(map), None);
        }
        while let Some(&number) = disruption.broken.last() {
            let node = self.map.as_ref().map(|map| at(&map.nodes[number % map.nodes.len()]));
            self.connections[number] = connect(node.as_ref().unwrap_or(seed), 1)?.remove(0);
            disruption.broken.pop();
        }
        Ok(())
    }
}
