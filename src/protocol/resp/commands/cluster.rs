//! `CLUSTER`: what clients and tools ask about the map of slots. Nothing here can change it.

use std::fmt::Write as _;
use std::ops::RangeInclusive;

use super::keys::permit_listing;
use crate::cluster::{Cluster, Node, SLOTS, slot_of};
use crate::command::keyspace;
use crate::instance::Instance;
use crate::protocol::driver::Flow;
use crate::protocol::resp::call::{Args, Call, integer};
use crate::protocol::resp::error::{Outcome, quoted};

/// A step of a walk ends with the shard in which it passes this many keys.
const KEYS_PER_STEP: usize = 4096;

/// What `INFO` and `HELLO` call this kind of server.
pub fn mode(instance: &Instance) -> &'static str {
    if instance.config.cluster.is_some() { "cluster" } else { "standalone" }
}

fn cluster<'s>(call: &Call<'_, 's>) -> Outcome<&'s Cluster> {
    Ok(call.cx.instance.config.cluster.as_ref().ok_or("ERR This instance has cluster support disabled")?)
}

/// Each node's ranges of slots.
fn shares(cluster: &Cluster) -> impl ExactSizeIterator<Item = (&Node, Vec<RangeInclusive<u16>>)> {
    let mut ranges = vec![Vec::new(); cluster.nodes().len()];
    cluster.ranges().for_each(|(slots, owner)| ranges[owner].push(slots));
    cluster.nodes().iter().zip(ranges)
}

/// No slot is ever on its way between nodes, so this changes nothing.
pub fn asking(call: &mut Call, _: Args) -> Outcome {
    cluster(call)?;
    call.out.ok();
    Ok(())
}

pub fn info(call: &mut Call, _: Args) -> Outcome {
    let cluster = cluster(call)?;
    let (known, epoch) = (cluster.nodes().len(), cluster.epoch);
    let serving = shares(cluster).filter(|(_, ranges)| !ranges.is_empty()).count();
    call.out.text(&format!(
        "cluster_state:ok\r\ncluster_slots_assigned:{SLOTS}\r\ncluster_slots_ok:{SLOTS}\r\n\
         cluster_slots_pfail:0\r\ncluster_slots_fail:0\r\ncluster_known_nodes:{known}\r\ncluster_size:{serving}\r\n\
         cluster_current_epoch:{epoch}\r\ncluster_my_epoch:{epoch}\r\n\
         cluster_stats_messages_sent:0\r\ncluster_stats_messages_received:0\r\ncluster_nodes_fingerprint:{}\r\n",
        cluster.fingerprint()
    ));
    Ok(())
}

/// A node is a shard of its own, so the two have one id.
pub fn myid(call: &mut Call, _: Args) -> Outcome {
    let id = cluster(call)?.own_id();
    call.out.bulk(id);
    Ok(())
}

pub fn keyslot(call: &mut Call, args: Args) -> Outcome {
    cluster(call)?;
    call.out.int(slot_of(args[2]));
    Ok(())
}

pub fn slots(call: &mut Call, _: Args) -> Outcome {
    let cluster = cluster(call)?;
    let (ids, out) = (cluster.ids(), &mut call.out);
    out.array(cluster.ranges().count());
    for (slots, owner) in cluster.ranges() {
        out.array(3);
        out.int(*slots.start());
        out.int(*slots.end());
        out.array(4);
        out.bulk(&cluster.nodes()[owner].host);
        out.int(cluster.nodes()[owner].port);
        out.bulk(&ids[owner]);
        out.map(0);
    }
    out.check_budget(0)
}

pub fn shards(call: &mut Call, _: Args) -> Outcome {
    let (cluster, config) = (cluster(call)?, &call.cx.instance.config);
    // The list's ports are taken to be alike, and like this node's.
    let is_tls = config.listen.iter().any(|listen| listen.tls && listen.port() == Some(cluster.own().port))
        || config.listen.iter().all(|listen| listen.tls);
    let out = &mut call.out;
    out.array(cluster.nodes().len());
    for ((node, ranges), id) in shares(cluster).zip(cluster.ids()) {
        out.map(2);
        out.bulk("slots");
        out.array(2 * ranges.len());
        ranges.iter().flat_map(|slots| [*slots.start(), *slots.end()]).for_each(|slot| out.int(slot));
        out.bulk("nodes");
        out.array(1);
        out.map(7);
        ["id", id, if is_tls { "tls-port" } else { "port" }].iter().for_each(|word| out.bulk(word));
        out.int(node.port);
        let words = ["ip", &node.host, "endpoint", &node.host, "role", "master", "replication-offset"];
        words.iter().for_each(|word| out.bulk(word));
        out.int(0);
        ["health", "online"].iter().for_each(|word| out.bulk(word));
    }
    out.check_budget(0)
}

pub fn nodes(call: &mut Call, _: Args) -> Outcome {
    let (cluster, mut text) = (cluster(call)?, String::new());
    for ((node, ranges), id) in shares(cluster).zip(cluster.ids()) {
        let own = if node == cluster.own() { "myself," } else { "" };
        // There is no bus between the nodes, so its port and the times of its pings are zero.
        let _ = write!(text, "{id} {node}@0 {own}master - 0 0 {} connected", cluster.epoch);
        ranges.iter().for_each(|slots| _ = write!(text, " {}-{}", slots.start(), slots.end()));
        text.push('\n');
    }
    call.out.check_budget(text.len())?;
    call.out.text(&text);
    Ok(())
}

fn check_node(call: &Call, id: &[u8]) -> Outcome {
    let is_known = cluster(call)?.ids().iter().any(|known| known.as_bytes() == id);
    if is_known { Ok(()) } else { Err(format!("ERR Unknown node {}", quoted(id)).into()) }
}

/// The map has no replicas.
pub fn replicas(call: &mut Call, args: Args) -> Outcome {
    check_node(call, args[2]).map(|()| call.out.array(0))
}

pub fn links(call: &mut Call, _: Args) -> Outcome {
    cluster(call).map(|_| call.out.array(0))
}

#[derive(Default)]
struct SlotWalk {
    cursor: u64,
    count: usize,
    keys: Vec<Vec<u8>>,
    bytes: usize,
}

pub fn countkeysinslot(call: &mut Call, args: Args) -> Outcome {
    cluster(call)?;
    let slot = slot_number(args[2])?.ok_or("ERR Invalid slot")?;
    if let Some(walk) = walk_slot(call, slot, None)? {
        call.out.count(walk.count);
    }
    Ok(())
}

pub fn getkeysinslot(call: &mut Call, args: Args) -> Outcome {
    cluster(call)?;
    permit_listing(call)?;
    let asked = slot_number(args[2])?.zip(usize::try_from(integer(args[3])?).ok());
    let (slot, most) = asked.ok_or("ERR Invalid slot or number of keys")?;
    if let Some(walk) = walk_slot(call, slot, Some(most))? {
        call.out.array(walk.keys.len());
        walk.keys.iter().for_each(|key| call.out.bulk(key));
    }
    Ok(())
}

fn slot_number(word: &[u8]) -> Outcome<Option<u16>> {
    Ok(u16::try_from(integer(word)?).ok().filter(|&slot| slot < SLOTS))
}

/// Counts a slot's keys, or gathers the first that are `wanted`. Keys are not indexed by slot, so this walks them all,
/// in steps. It gives `None` while the request is to be run again.
fn walk_slot(call: &mut Call, slot: u16, wanted: Option<usize>) -> Outcome<Option<SlotWalk>> {
    let (mut walk, mut passed): (SlotWalk, _) = (call.cx.resume().unwrap_or_default(), 0);
    if cluster(call)?.other_owner(slot).is_some() {
        return Ok(Some(walk));
    }
    while passed < KEYS_PER_STEP || call.cx.is_in_scope() {
        passed += 1;
        let next = keyspace::scan(call.cx, walk.cursor, usize::MAX, |item| {
            passed += 1;
            if slot_of(&item.key()) == slot {
                walk.count += 1;
                if wanted.is_some_and(|wanted| walk.count <= wanted) {
                    walk.bytes += item.key().len() + size_of::<Vec<u8>>();
                    walk.keys.push(item.key().into_owned());
                }
            }
        })?;
        call.out.check_budget(walk.bytes)?;
        if next == 0 || wanted.is_some_and(|wanted| walk.count >= wanted) {
            return Ok(Some(walk));
        }
        walk.cursor = next;
    }
    let bytes = walk.bytes;
    call.cx.suspend_repeatable(walk, bytes);
    call.flow = Flow::Again;
    Ok(None)
}
