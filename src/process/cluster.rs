//! Keeps a cluster's node from serving saved keys that have been another node's since.
//!
//! The map changes only at a start. So a node that drops other nodes' keys then, from its memory and from its file,
//! holds only keys that it has owned without a break. A node that was not running at a change cannot see that from its
//! list, which may be as it was. It sees it from the epoch, which it keeps beside its file.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::Path;

use crate::cluster::Cluster;
use crate::instance::Instance;
use crate::plural::quantity;
use crate::store::{DATABASES, Upkeep, Worker};

/// Call it once the saved file is loaded, before any client is served.
pub fn drop_moved_keys(instance: &Instance) -> Result<(), String> {
    let (Some(cluster), Some(settings)) = (&instance.config.cluster, &instance.config.snapshot) else { return Ok(()) };
    let (saved, mut note) = (&settings.path, settings.path.clone().into_os_string());
    note.push(".cluster");
    let failure = |error| format!("cannot keep the cluster's epoch in {note:?}: {error}");
    let (this_run, last_run) = ((cluster.epoch, cluster.fingerprint()), read(note.as_ref()).map_err(failure)?);
    let mut was_away = false;
    match &last_run {
        Some((epoch, _)) if !(cluster.epoch - 1..=cluster.epoch).contains(epoch) => {
            log::warn!("this node last ran in epoch {epoch}, so others may have written its keys; starting empty");
            was_away = true;
        }
        Some((epoch, list)) if *epoch == cluster.epoch && *list != this_run.1 => log::warn!(
            "--cluster-nodes has changed and --cluster-epoch has not; raise it on every node, or one that was away \
             cannot tell that its saved keys are out of date"
        ),
        _ => {}
    }
    let dropped = drop_keys(instance, |key| was_away || !cluster.owns(key));
    if dropped > 0 && !was_away {
        log::info!("dropped {} that this node does not own", quantity(dropped, "key"));
    }
    if dropped == 0 && last_run == Some(this_run) {
        return Ok(());
    }
    // A crash would bring such a file back, perhaps under the list that it was saved with.
    if settings.save_every.is_some() && saved.exists() {
        fs::remove_file(saved)
            .and_then(|()| sync_folder(saved))
            .map_err(|e| format!("cannot remove {saved:?}: {e}"))?;
        instance.snapshots.iter().for_each(|snapshots| _ = snapshots.request());
    }
    write(note.as_ref(), cluster).map_err(failure)
}

/// Removes those keys of database 0, and all keys of the others. Returns how many there were.
fn drop_keys(instance: &Instance, is_doomed: impl Fn(&[u8]) -> bool) -> usize {
    let (mut worker, mut doomed, mut dropped) = (Worker::new(&instance.store, &instance.clock), Vec::new(), 0);
    for db in 0..DATABASES as u8 {
        let mut cursor = Some(0);
        while let Some(from) = cursor {
            let next = worker.scan(db, from, usize::MAX, |item| {
                doomed.extend(Some(item.key()).filter(|key| db != 0 || is_doomed(key)).map(|key| key.into_owned()));
            });
            cursor = Some(next.expect("it is in no transaction")).filter(|&next| next != 0);
            dropped += doomed.len();
            for name in doomed.drain(..) {
                let key = instance.store.key(db, &name);
                Worker::with_key(&mut worker, &key, |worker| worker.remove(&key)).expect("removing needs no room");
            }
        }
    }
    while dropped > 0 && worker.upkeep_step(0, 1) == Upkeep::Busy {}
    dropped
}

/// The epoch and the list's fingerprint. A note that cannot be understood reads as an epoch that never comes.
fn read(note: &Path) -> io::Result<Option<(u64, String)>> {
    let text = match fs::read(note) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        bytes => String::from_utf8_lossy(&bytes?).into_owned(),
    };
    let (epoch, list) = text.trim_end().split_once(' ').unwrap_or_default();
    Ok(Some((epoch.parse().unwrap_or(u64::MAX), list.into())))
}

fn write(note: &Path, cluster: &Cluster) -> io::Result<()> {
    let mut file = File::create(note)?;
    file.write_all(format!("{} {}\n", cluster.epoch, cluster.fingerprint()).as_bytes())?;
    file.sync_all().and_then(|()| sync_folder(note))
}

fn sync_folder(file: &Path) -> io::Result<()> {
    file.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
}
