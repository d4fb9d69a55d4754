//! Keeps a replica equal to its primary, on threads of its own. See `docs/replication.md`.
//!
//! | part | job |
//! | --- | --- |
//! | `message` | the stream's format |
//! | `sender`, `applier` | its two ends, which know nothing of sockets |
//! | `effects` | applying one command's effects to the store |
//! | `role` | making the store a replica or a primary |
//! | `feeder` | a primary's thread for one replica |
//! | `following` | a replica's thread, which tries again when a link breaks |
//! | `link` | one connection to a primary |
//! | `foreign` | following a primary that is not an ostia |
//! | `contents` | comparing two stores, for tests |

mod applier;
mod contents;
mod effects;
mod feeder;
mod following;
mod foreign;
mod link;
mod message;
mod role;
mod sender;
#[cfg(test)]
mod tests;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::{Duration, Instant};

pub use contents::StoreContents;
pub use feeder::feed;
pub use following::follow;
pub use role::{Succession, promote};
#[cfg(test)]
pub use {applier::Applier, message::measure, role::demote, sender::Sender};

use crate::instance::Instance;
use crate::instance::replication::Task;

/// How long a server that stops lets its replicas catch up.
const LAST_FEED: Duration = Duration::from_secs(2);

/// Call it once the loops run.
pub fn start(instance: &Arc<Instance>) {
    let known = Arc::downgrade(instance);
    instance.replication.start(move |task| known.upgrade().into_iter().zip([task]).for_each(spawn));
}

fn spawn((instance, task): (Arc<Instance>, Task)) {
    let (owner, replica) =
        (Arc::clone(&instance), if let Task::Feed { replica, .. } = &task { Some(Arc::clone(replica)) } else { None });
    let work = move || match task {
        Task::ChangeRole(number) => following::take_up_role(&instance, number),
        Task::Feed { socket, tls, replica, reached } => feeder::answer(&instance, socket, tls, &replica, reached),
    };
    let name = if replica.is_some() { "ostia-feed" } else { "ostia-link" };
    let spawned = std::thread::Builder::new().name(name.into()).spawn(move || {
        // It may hold the store's locks, as a loop may.
        if catch_unwind(AssertUnwindSafe(work)).is_err() {
            eprintln!("ostia: replication met a broken invariant, so the server stops; please report this");
            std::process::abort();
        }
    });
    if let Err(error) = spawned {
        log::warn!("cannot start a thread for replication: {error}");
        replica.iter().for_each(|replica| owner.replication.remove_replica(replica));
    }
}

/// Call it once the loops have ended. Nothing changes the store afterwards.
pub fn stop(instance: &Instance) {
    let (replication, began) = (&instance.replication, Instant::now());
    replication.stop();
    drop(replication.link_turn.lock());
    while !replication.replicas().is_empty() && began.elapsed() < 2 * LAST_FEED {
        // A copy cannot be finished without the loops.
        let is_hopeless = |offset: Option<u64>| offset.is_none() || began.elapsed() > LAST_FEED;
        replication
            .replicas()
            .iter()
            .filter(|replica| is_hopeless(replica.offset()))
            .for_each(|replica| replica.dismiss());
        std::thread::sleep(Duration::from_millis(1));
    }
}
