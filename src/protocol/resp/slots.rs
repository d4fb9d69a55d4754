//! Which requests a cluster's node may run: those whose keys are in one slot, which it owns.

use super::call::{Args, keyword};
use super::error::{Error, Outcome};
use super::lookup::Command;
use crate::cluster::{Cluster, hash_tag, slot_of};
use crate::command::Context;

const CROSS_SLOT: Error = Error::fixed("CROSSSLOT Keys in request don't hash to the same slot");

/// The slot of all the keys, if there are any.
pub fn shared_slot<'a>(keys: impl Iterator<Item = &'a [u8]>) -> Outcome<Option<u16>> {
    let mut slots = keys.map(slot_of);
    let first = slots.next();
    if slots.all(|slot| Some(slot) == first) { Ok(first) } else { Err(CROSS_SLOT) }
}

/// For a client's own request.
#[inline(never)]
pub fn admit(cx: &Context, command: &Command, args: Args) -> Outcome {
    let Some(cluster) = &cx.instance.config.cluster else { return Ok(()) };
    let slot = match command.name {
        // Channels of this kind have slots as keys do.
        "spublish" => Some(slot_of(args[1])),
        "ssubscribe" => shared_slot(args[1..].iter().copied())?,
        _ => shared_slot(command.keys.among(args))?,
    };
    match slot.and_then(|slot| Some((slot, cluster.other_owner(slot)?))) {
        Some((slot, owner)) => Err(format!("MOVED {slot} {owner}").into()),
        None => permit(cluster, command, args),
    }
}

/// The slots of this node that a script may use.
#[derive(Clone, Copy)]
pub enum Reach {
    Any,
    /// That of the first key that it declares or uses.
    One(Option<u16>),
}

/// For a command of a script.
#[inline]
pub fn admit_from_script(cx: &Context, command: &Command, args: Args, reach: &mut Reach) -> Outcome {
    let Some(cluster) = &cx.instance.config.cluster else { return Ok(()) };
    let channel = (command.name == "spublish").then(|| args[1]);
    if !command.keys.among(args).chain(channel).all(|key| cluster.owns(key)) {
        return Err("ERR Script attempted to access a non local key in a cluster node".into());
    }
    if let Reach::One(slot) = reach
        && !command.keys.among(args).chain(channel).map(slot_of).all(|used| used == *slot.get_or_insert(used))
    {
        return Err("ERR Script attempted to access keys that do not hash to the same slot".into());
    }
    permit(cluster, command, args)
}

/// A cluster has database 0 alone. `action` is what would use another.
pub fn permit_database(cx: &Context, db: u8, action: &str) -> Outcome<u8> {
    let is_allowed = db == 0 || !cx.instance.is_cluster_node();
    if is_allowed { Ok(db) } else { Err(format!("ERR {action} is not allowed in cluster mode").into()) }
}

fn permit(cluster: &Cluster, command: &Command, args: Args) -> Outcome {
    match command.name {
        "move" => Err("ERR MOVE is not allowed in cluster mode".into()),
        // Redis passes such a message to every node. Here, subscribers elsewhere would miss it and never know.
        "publish" if cluster.nodes().len() > 1 => {
            Err("ERR PUBLISH cannot reach the subscribers of other nodes; use SPUBLISH and SSUBSCRIBE".into())
        }
        // The keys of another server would arrive whatever their slots.
        "replicaof" | "slaveof" => Err("ERR REPLICAOF not allowed in cluster mode.".into()),
        "sort" | "sort_ro" => permit_patterns(args),
        _ => Ok(()),
    }
}

/// The keys that `SORT` looks up must be in its own key's slot, or those of other nodes would seem to be missing.
fn permit_patterns(args: Args) -> Outcome {
    let mut options = args[2..].iter();
    while let Some(option) = options.next() {
        let Some(name) = keyword(option, &[("by", "BY"), ("get", "GET"), ("store", "STORE")]) else { continue };
        let pattern = options.next().filter(|_| name != "STORE");
        let Some(start) = pattern.and_then(|pattern| Some(&pattern[..memchr::memchr(b'*', pattern)?])) else {
            continue;
        };
        if hash_tag(start).is_none() || slot_of(start) != slot_of(args[1]) {
            return Err(format!(
                "ERR {name} option of SORT denied in Cluster mode when keys formed by the pattern may be in different slots."
            )
            .into());
        }
    }
    Ok(())
}
