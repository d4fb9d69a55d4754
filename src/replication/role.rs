//! Makes the store a replica or a primary. The caller has the link's turn, and holds none of the store's locks.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use super::message::encode_effect;
use crate::clock::Deadline;
use crate::instance::Instance;
use crate::instance::replication::{Access, DEMOTED};
use crate::mailbox::{Barrier, ConnectionId, LoopMessage, WakeHandle};
use crate::store::{DATABASES, Role, Scope, Worker};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Succession {
    /// The primary has ended its stream, and issues no more CAS values.
    Agreed,
    /// It may have gone on for a while unheard.
    Forced,
}

/// Returns once every loop has ended a turn, and so runs no request under an earlier [`Access`].
fn await_loops(instance: &Instance) {
    if instance.replication.has_running_loops() {
        let barrier = Arc::new(Barrier(WakeHandle { mailbox: Arc::default(), connection: ConnectionId::default() }));
        instance.loops.iter().for_each(|state| state.mailbox.send(LoopMessage::Barrier(Arc::clone(&barrier))));
        while Arc::strong_count(&barrier) > 1 && instance.replication.has_running_loops() {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

pub fn set(instance: &Instance, role: Role) {
    if instance.store.role() != role {
        Worker::new(&instance.store, &instance.clock).set_role(role, encode_effect);
    }
}

/// From its return on, only an [`Applier`](super::Applier) changes the store.
pub fn demote(instance: &Instance) {
    if !instance.replication.is_restricted() {
        instance.replication.set_access(Access::ReadOnly);
    }
    if instance.store.role() == Role::Primary {
        await_loops(instance);
        instance.waiters.dismiss_all(DEMOTED);
        // A loop may have been serving one of those.
        await_loops(instance);
    }
    set(instance, Role::Replica);
}

/// Clients may write once the role is [settled](crate::instance::replication::Replication::settle).
pub fn promote(instance: &Instance, succession: Succession) {
    let beyond = instance.replication.beyond_primary_cas(instance.clock.now().ms);
    beyond.filter(|_| succession == Succession::Forced).into_iter().for_each(|cas| instance.store.skip_cas_below(cas));
    set(instance, Role::Primary);
}

/// Empties the store, and keeps clients from seeing it until it is whole again.
pub fn begin_copy(instance: &Instance, worker: &mut Worker) {
    instance.replication.set_access(Access::Loading);
    await_loops(instance);
    // Those who replicate from this server must not see it either.
    instance.store.close_feed();
    let empty = |worker: &mut Worker| {
        flush(instance, worker, 0..DATABASES as u8);
        flush_at(instance, worker, None);
    };
    Worker::atomically(worker, Scope::everything(), empty).expect("it needs no room");
    instance.store.feed().clear_losses();
}

/// The scope is exclusive.
pub fn flush(instance: &Instance, worker: &mut Worker, databases: Range<u8>) {
    databases.clone().for_each(|db| worker.flush(db));
    instance.insight.flushed(databases.clone());
    instance.snapshots.iter().for_each(|snapshots| drop(snapshots.note_flush(databases.clone(), &instance.store)));
}

/// The scope is exclusive.
pub fn flush_at(instance: &Instance, worker: &mut Worker, unix_ms: Option<i64>) {
    let now = worker.now();
    let deadline = unix_ms.map_or(Deadline::NEVER, |unix_ms| now.at_unix_ms(unix_ms));
    worker.flush_at(deadline);
    instance.snapshots.iter().for_each(|snapshots| snapshots.note_delayed_flush(deadline, &instance.store, now));
}
